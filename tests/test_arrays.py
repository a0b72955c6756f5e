"""Whitespace trimming and missing-value replacement on Arrow arrays."""

import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from carrot.arrays import trim_whitespace
from carrot.extract.readers.batch import MissingValues

VALUE_LISTS = st.lists(st.text("NAé \t\u00a0", max_size=3) | st.sampled_from(["NA", "é"]), max_size=12)


@given(VALUE_LISTS, st.integers(0, 3))
def test_trim_and_replace_with_null_match_python_strings(values, offset):
    actual = MissingValues(["NA", "é"]).replace_with_null(trim_whitespace(pa.array(values, pa.string())[offset:]))
    stripped_values = [value.strip() for value in values[offset:]]
    assert actual.to_pylist() == [None if text in ("", "NA", "é") else text for text in stripped_values]
