"""`where`: the rows that it keeps, its counts and its errors."""

import pytest

from tests.support.rules import make_clinic_rules, write_clinic
from tests.support.source_sql import JOINED_CONDITIONS, read_conditions, read_summary, write_join_project

EVENTS = "id,date,code,Status\np1,2020-01-03,A,final\np1,2020-01-04,A,test\np2,2020-02-04,B, final \np2,2020-02-05,B,\n"
COUNTS = ("rows_read", "rows_mapped", "rows_unmatched", "rows_rejected", "rows_excluded", "rows_filtered")


def write_filter_project(project, condition, events=EVENTS, **item_keys):
    return write_clinic(project, events=events, sources={"events.csv": {"where": condition}}, **item_keys)


@pytest.mark.parametrize(
    "condition",
    [
        "status = 'final'",
        "events.STATUS <> 'test' -- An empty status gives NULL.",
        "status IN (SELECT name FROM statuses);",
        "EXISTS (FROM statuses s WHERE s.name = events.status)",
        "day(parse_date(date)) + month(parse_date(date)) IN (4, 6)",
    ],
)
def test_where_condition_keeps_only_true_rows(project, condition):
    project.write("statuses.csv", "name\nfinal\n")
    write_filter_project(project, condition, reference_tables={"statuses": "statuses.csv"})
    project.run("validate")
    assert "Filtered" in project.run().stdout
    assert read_conditions(project) == JOINED_CONDITIONS
    assert read_summary(project, *COUNTS, "rows_in") == ("4", "2", "0", "0", "0", "2", "")


@pytest.mark.parametrize("chunk_size", [None, 1])
def test_where_every_outcome_sums_to_rows_read_with_file_row_numbers(project, chunk_size):
    project.write("optouts.csv", "id\np2\n")
    write_filter_project(
        project,
        "status = 'final'",
        EVENTS + "p1,never,A,test\np1,never,A,final\np1,2020-03-01,Z,final\np1,2020-03-01\n",
        exclude_persons={"file": "optouts.csv", "column": "id"},
        number_of_rows_per_chunk=chunk_size,
    ).run()
    assert read_summary(project, *COUNTS) == ("8", "1", "1", "2", "1", "3")
    assert [row for _, row, _, _ in project.read_rejects()] == [7, 9]


def test_where_vanished_file_with_removed_rule_keeps_filtered_count(project):
    write_filter_project(project, "status = 'final'").run()
    (project.directory / "dumps/d1/events.csv").unlink()
    project.write_rules(make_clinic_rules({"A": 11}))
    project.run()
    assert read_summary(project, *COUNTS) == ("4", "1", "1", "0", "0", "2")


def test_where_reference_table_edit_maps_file_again(project):
    project.write("statuses.csv", "name\nfinal\n")
    write_filter_project(project, "status IN (FROM statuses)", reference_tables={"statuses": "statuses.csv"}).run()
    project.write("statuses.csv", "name\ntest\n")
    assert "Source files to map: 1" in project.run().output
    assert read_conditions(project) == [("p1", "2020-01-04", "A")]


@pytest.mark.parametrize(("condition", "filtered_count"), [("status IS NULL", "1"), ("status = 'NA'", "2")])
def test_where_na_value_is_null_unless_condition_names_it(project, condition, filtered_count):
    events = "id,date,code,status\np1,2020-01-03,A,NA\np1,2020-01-04,A,\np1,2020-01-05,A,x\n"
    write_filter_project(project, condition, events).run()
    assert read_summary(project, "rows_filtered") == (filtered_count,)


def test_where_with_sql_filters_query_result(project):
    write_join_project(project, sources={"events.csv": {"where": "stay = 's2'"}}).run()
    assert read_conditions(project) == JOINED_CONDITIONS[1:]
    assert read_summary(project, "rows_out", "rows_filtered") == ("2", "1")


def test_terminal_table_without_filtered_rows_omits_column(project):
    assert "Filtered" not in write_filter_project(project, "true").run().stdout


@pytest.mark.parametrize("command", ["run", "validate"])
@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        ("statuss = 'final'", "Did you mean 'Status'?"),
        ("code > 1", "Every column is text"),
        ("true) UNION SELECT (0", "syntax error"),
        ("true LIMIT 1", "syntax error"),
        ("row_number() OVER () = 1", "window functions"),
        ("id IN (SELECT id FROM people)", "people is not in `reference_tables`"),
        ("true\nAND random() < 0.5", "line 2: random() is not allowed"),
    ],
)
def test_where_invalid_condition_reports_config_line(project, command, condition, expected):
    result = write_filter_project(project, condition).run(command, status=None)
    assert result.exit_code
    assert expected in result.output
    assert "config.yml:9: `where` of events.csv" in result.output


def test_where_runtime_error_quotes_no_value(project):
    output = write_filter_project(project, "status::INT = 1").run(status=1).output
    assert "a value cannot be converted" in output
    assert "final" not in output


def test_where_on_table_that_only_query_reads_is_rejected(project):
    output = write_join_project(project, sources={"stays": {"where": "true"}}).run(status=2).output
    assert "Move the condition into the query" in output


@pytest.mark.parametrize(("key", "prefix"), [("where", ""), ("sql", "FROM events WHERE ")])
@pytest.mark.parametrize(("date", "status"), [("2020-01-23", 0), ("23/01/2020", 1)])
def test_clause_text_comparison_with_date_fails_unless_dates_are_iso(project, key, prefix, date, status):
    events = f"id,date,code\np1,{date},A\np2,{date},B\np2,1999,B\n"
    write_clinic(project, events=events, sources={"events.csv": {key: f"{prefix}date >= '2020-01-01'"}})
    assert ("text order is not date order" in project.run(status=status).output) == bool(status)


@pytest.mark.parametrize(
    ("clause", "status", "message"),
    [
        ({"where": "WHERE code = 'A'"}, 2, "Remove the keyword WHERE"),
        ({"where": 'code = "final"'}, 1, "put a value in single quotes"),
        ({"sql": "queries/events.sql"}, 2, "not a path"),
    ],
)
def test_clause_typical_mistake_error_includes_hint(project, clause, status, message):
    assert message in write_clinic(project, sources={"events.csv": clause}).run(status=status).output
