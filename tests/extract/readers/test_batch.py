"""Joining small batches of source rows."""

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from carrot.extract.readers import batch as batch_module
from carrot.extract.readers.batch import SourceBatch, combine_small_batches

# Each batch is (the kind of each row, whether its column was formatted from numbers).
BATCHES = st.lists(st.tuples(st.lists(st.sampled_from(["valid", "long", "short"]), max_size=6), st.booleans()))


def make_batches(descriptions):
    first_row = 2
    for row_kinds, is_numeric in descriptions:
        numbers, kinds = np.arange(first_row, first_row := first_row + len(row_kinds)), np.array(row_kinds, str)
        valid_rows, long_rows, short_rows = (numbers[kinds == kind] for kind in ("valid", "long", "short"))
        columns = {"value": pa.array(map(str, valid_rows), pa.string())}
        yield SourceBatch(
            columns, valid_rows, long_rows, short_rows, numeric_columns=frozenset(columns if is_numeric else ())
        )


def list_rows(batches):
    valid_rows = [
        (number, value, batch.numeric_columns)
        for batch in batches
        for number, value in zip(batch.row_numbers, batch.columns["value"].to_pylist(), strict=True)
    ]
    long_rows = [number for batch in batches for number in batch.long_rows]
    return valid_rows, long_rows, [number for batch in batches for number in batch.short_rows]


@given(BATCHES, st.integers(1, 20))
def test_combine_small_batches_keeps_rows_and_numeric_columns(descriptions, min_row_count):
    batches = list(make_batches(descriptions))
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(batch_module, "MIN_COMBINED_ROWS", min_row_count)
        assert list_rows(list(combine_small_batches(batches))) == list_rows(batches)


def test_combine_small_batches_stops_at_byte_limit(monkeypatch):
    batches = list(make_batches([(["valid"] * 2, False)] * 4))
    assert [batch.input_row_count for batch in combine_small_batches(batches)] == [8]
    monkeypatch.setattr(batch_module, "MAX_COMBINED_BYTES", 1)
    assert [batch.input_row_count for batch in combine_small_batches(batches)] == [2] * 4
