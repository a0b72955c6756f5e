"""`IdRangeSet`, compared with Python sets."""

import sqlite3
from contextlib import closing

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from carrot.load.id_ranges import IdRangeSet

RANGE_LISTS = st.lists(st.tuples(st.integers(-5, 600), st.integers(1, 150)), max_size=6)
ID_SETS = RANGE_LISTS.map(lambda ranges: {value for first, size in ranges for value in range(first, first + size)})
ALL_IDS = np.arange(-10, 800)


def make_range_set(ids):
    return IdRangeSet.from_ids(np.array(list(ids), np.int32))


def get_members(range_set):
    return set(ALL_IDS[range_set.contains(ALL_IDS)].tolist())


@given(ID_SETS, ID_SETS)
def test_id_range_set_operations_match_python_sets(left, right):
    assert get_members(make_range_set(left) | make_range_set(right)) == left | right
    assert get_members(make_range_set(left) & make_range_set(right)) == left & right
    assert get_members(make_range_set(left) - make_range_set(right)) == left - right
    assert get_members(IdRangeSet.from_deltas(make_range_set(left).to_deltas())) == left
    assert (len(make_range_set(left)), make_range_set(left).sum_ids()) == (len(left), sum(left))


@given(ID_SETS)
def test_id_range_set_sql_conditions_select_each_id_once(ids):
    with closing(sqlite3.connect(":memory:")) as database:
        database.execute("CREATE TABLE t (k)")
        database.executemany("INSERT INTO t VALUES (?)", ALL_IDS.reshape(-1, 1).tolist())
        queries = (f"SELECT k FROM t WHERE {condition}" for condition in make_range_set(ids).to_sql_conditions("k", 40))
        assert sorted(key for query in queries for (key,) in database.execute(query)) == sorted(ids)
