"""`sql` and `where` over a database input, and the erasure of its exports."""

import duckdb
import pytest

from tests.support.erasure import ERASED_ID, MARKER, find_traces, run_forget
from tests.support.source_sql import JOIN_SQL, JOINED_CONDITIONS, configure_query, read_conditions

TABLES_SQL = f"""
CREATE TABLE people AS FROM (VALUES ('p1', 'F', '1980-01-02', 'no'), ('p2', 'M', '1975-06-07', 'no'),
  ('p3', 'M', '1975-06-07', 'yes'), ('{ERASED_ID}', 'M', '1971-02-03', 'no')) t(id, sex, born, is_test);
CREATE TABLE stays AS FROM (VALUES ('{MARKER}', '{ERASED_ID}', DATE '2020-01-01', 'Unread'),
  ('s1', 'p1', '2020-01-03', 'Unread'), ('s2', 'p2', '2020-02-04', 'Unread')) t(stay, id, date, name);
CREATE TABLE diagnoses AS FROM (VALUES ('{MARKER}', 'A', '1'), ('{MARKER}', '{MARKER}-code', '1'),
  ('s1', 'A', '1'), ('s2', 'B', '2')) t(stay, code, rank);
CREATE TABLE labels AS FROM (VALUES ('A', 'A'), ('B', 'B'), ('{MARKER}-code', 'B')) t(old, new);
"""
LABEL_SQL = """WITH ranked AS (SELECT stay, code FROM diagnoses WHERE rank::INT < 3)
SELECT id, date, new AS code FROM ranked JOIN labels ON old = ranked.code JOIN stays s ON s.stay = ranked.stay"""


def run_source_sql(project, sql):
    with duckdb.connect(project.directory / "source/db.duckdb") as connection:
        connection.execute(sql)


def build_database_project(project, sql):
    (project.directory / "source").mkdir()
    run_source_sql(project, TABLES_SQL)
    configure_query(project, sql, {"people.csv": {"where": "is_test = 'no'"}}, input="source/db.duckdb")
    project.run()


@pytest.mark.parametrize("sql", [JOIN_SQL, LABEL_SQL])
def test_forget_erases_joined_rows_from_exports_and_keeps_other_ids(project, sql):
    build_database_project(project, sql)
    assert project.sum_summary("rows_filtered") == 1
    assert not find_traces(project, ["Unread"])
    retained_rows = [row for row in project.read_table("condition_occurrence") if row["person_id"] in "12"]
    project.write(".carrot/scratch/sql-killed/spill.tmp", ERASED_ID)
    run_forget(project)
    assert find_traces(project) == []
    assert "Source files to map" not in project.run().output
    assert project.read_table("condition_occurrence") == retained_rows
    run_source_sql(project, "INSERT INTO diagnoses VALUES ('s2', 'A', '1')")
    project.run()
    assert read_conditions(project) == sorted([*JOINED_CONDITIONS, ("p2", "2020-02-04", "A")])
    assert find_traces(project) == []


def test_forget_with_computed_person_column_deletes_exports_and_blocks_new_ones(project):
    build_database_project(project, JOIN_SQL.replace("s.id", "s.id || '' AS id"))
    run_forget(project)
    assert find_traces(project) == []
    assert "Compute that column in a view" in project.run(status=1).output
    assert find_traces(project) == []
    assert read_conditions(project) == JOINED_CONDITIONS


def test_reference_table_beside_database_input_keeps_reader_options(project):
    (project.directory / "source").mkdir()
    run_source_sql(project, TABLES_SQL)
    project.write("codes.csv", "A;B\nB;A\n")
    sql = JOIN_SQL.replace("d.*", "new AS code") + " JOIN codes ON old = d.code WHERE id LIKE 'p_'"
    sources = {"codes": {"reader": {"separator": ";", "column_names": ["old", "new"]}}}
    configure_query(project, sql, sources, input="source/db.duckdb", reference_tables={"codes": "codes.csv"})
    project.run()
    assert read_conditions(project) == [("p1", "2020-01-03", "B"), ("p2", "2020-02-04", "A")]
