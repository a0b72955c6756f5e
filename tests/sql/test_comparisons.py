"""Comparisons that are wrong for text columns in which empty is NULL."""

import pytest

from carrot.sql.sandbox import SqlError
from carrot.sql.select_analysis import analyze_select


@pytest.mark.parametrize(
    "condition",
    [
        "a = ''",
        "'' = t.A",
        "trim(a) = ''",
        "a IN ('x', '')",
        "a IS DISTINCT FROM ''",
        "CASE a WHEN '' THEN true END",
        "a = NULL",
        "a <> NULL",
        "a NOT IN ('x', NULL)",
    ],
)
def test_analyze_select_comparison_that_misses_empty_values_raises_with_line(condition):
    with pytest.raises(SqlError, match=r"IS NULL.* or .*IS NOT NULL") as error:
        analyze_select(f"FROM t\nWHERE {condition}")
    assert error.value.line_number == 2


@pytest.mark.parametrize(
    "sql",
    [
        "FROM t WHERE a IS NULL OR a = ''",
        "FROM t WHERE a <> '' AND b NOT IN ('', 'x')",
        "FROM t WHERE coalesce(a, '') = ''",
        "FROM t WHERE a IS DISTINCT FROM NULL",
        "SELECT CASE WHEN a = '' THEN NULL ELSE a END, nullif(b, '') FROM t",
        "FROM (SELECT substr(a, 5) AS b FROM t) WHERE b = ''",
        "FROM (SELECT * REPLACE (substr(a, 5) AS a) FROM t) WHERE a = ''",
        "FROM t, unnest(string_split(a, ',')) u(b) WHERE b = ''",
    ],
)
def test_analyze_select_comparison_that_handles_empty_values_is_accepted(sql):
    assert analyze_select(sql).tables == ("t",)


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        ("t.Day >= '2020-01-01' AND '2020-01-01 10:00' > other", {"day", "other"}),
        ("day BETWEEN '2020-01-01' AND '2021-01-01'", {"day"}),
        ("parse_date(day) >= '2020-01-01' AND code > '250' AND other <> '1900-01-01'", set()),
    ],
)
def test_analyze_select_ordering_by_quoted_date_lists_column(condition, expected):
    assert analyze_select(f"FROM t WHERE {condition}").date_text_columns == expected
