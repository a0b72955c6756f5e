"""Accumulation of unmapped source values across batches."""

from collections import Counter, defaultdict
from itertools import chain
from unittest.mock import patch

import numpy as np
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from carrot.omop.mapping import diagnostics
from carrot.omop.mapping.plan import ValueDictionary
from carrot.omop.rules.model import ColumnExpression

PERSON_IDS = st.lists(st.none() | st.sampled_from("pqrst"), max_size=6)
# A batch is a list of (source value, row count, person ids).
BATCHES = st.lists(st.tuples(st.text("ab", min_size=1, max_size=4), st.integers(1, 9), PERSON_IDS), min_size=1)


def build_report_rows(batches):
    unmapped_values, column = diagnostics.UnmappedValues(), ColumnExpression("code")
    for batch in batches:
        values, counts, person_ids = zip(*batch, strict=True)
        person_id_lists = pa.array(person_ids, pa.list_(pa.string()))
        unmapped_values.add_values(column, pa.array(values), np.array(counts), person_id_lists)
    dictionary = ValueDictionary(pa.array(["A"]), False, np.array([0, 1, 0], bool), False, None)
    return unmapped_values.to_table({column: dictionary}).to_pylist()


@given(batches=st.lists(BATCHES, min_size=1, max_size=4))
@patch.multiple(diagnostics, MAX_VALUE_LENGTH=3, MAX_SAMPLE_PERSONS=3)
def test_unmapped_values_report_total_count_and_person_sample(batches):
    totals, persons_by_value = Counter(), defaultdict(set)
    for value, count, person_ids in chain.from_iterable(batches):
        totals[value[:3]] += count
        persons_by_value[value[:3]].update(filter(None, person_ids))
    rows = build_report_rows(batches)
    expected = sorted(totals.items(), key=lambda item: (-item[1], item[0]))
    assert [(row["value"], row["count"]) for row in rows] == expected
    for row in rows:
        assert len(persons_by_value[row["value"]].intersection(row["people"])) == len(row["people"])
        assert len(row["people"]) == min(len(persons_by_value[row["value"]]), 3)
        assert row["hint"] == ("differs only by case from 'A'" if row["value"] == "a" else None)


@given(batches=st.lists(BATCHES, min_size=1, max_size=6))
@patch.multiple(diagnostics, MAX_UNMAPPED_VALUES=2)
def test_unmapped_values_over_limit_are_summed_in_last_row(batches):
    rows, entries = build_report_rows(batches), list(chain.from_iterable(batches))
    assert sum(row["count"] for row in rows) == sum(count for _, count, _ in entries)
    is_truncated = len({value for value, _, _ in entries}) > 2
    assert [row["hint"] for row in rows[2:]] == (["all rarer values together"] if is_truncated else [])
    assert all(row["value"] for row in rows[:2])
