"""Tests of `find_used_columns`, which finds the columns of a table that a SELECT statement reads."""

import pytest

from carrot.sql.identifiers import TableName
from carrot.transform.open_data.column_usage import find_used_columns

COLUMNS = ["id", "state", "fee"]


@pytest.mark.parametrize("dialect", ["duckdb", "postgres"])
@pytest.mark.parametrize(
    ("select", "expected"),
    [
        ("SELECT * FROM data_raw.permits", "id state fee"),
        ("SELECT count(*) FROM data_raw.permits", ""),
        ("SELECT ID FROM DATA_RAW.Permits WHERE State = 'fee' -- fee", "id state"),
        ("SELECT id, NULL AS state FROM data_raw.permits ORDER BY state", "id"),
        ("SELECT lower(state) AS state FROM data_raw.permits", "state"),
        ("WITH source AS (SELECT * FROM data_raw.permits) SELECT id FROM source", "id"),
        ("SELECT p.id, n.state FROM data_raw.permits p JOIN names n ON n.id = p.id", "id"),
        ("SELECT n.*, p.fee FROM data_raw.permits p JOIN names n USING (id)", "id fee"),
        ("SELECT * FROM data_raw.permits JOIN names USING (id)", "id state fee"),
        ("SELECT (SELECT max(x) FROM names WHERE x = p.fee) FROM data_raw.permits p", "fee"),
        ("SELECT id FROM data_raw.permits UNION SELECT state FROM names", "id"),
        ("SELECT state FROM data_raw.permits WHERE (", "state"),
    ],
)
def test_find_used_columns_returns_columns_read_from_table(dialect, select, expected):
    table = TableName("data_raw", "permits")
    assert find_used_columns(select, dialect, table, COLUMNS) == set(expected.split())


def test_find_used_columns_star_with_exclude_omits_excluded_column():
    select, table = "SELECT * EXCLUDE (state) FROM data_raw.p", TableName("data_raw", "p")
    assert find_used_columns(select, "duckdb", table, COLUMNS) == {"id", "fee"}
