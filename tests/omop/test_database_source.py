"""A PostgreSQL or DuckDB database as the `input` of an OMOP output."""

import pytest

from tests.support.postgres import PASSWORD, execute_sql
from tests.support.rules import make_clinic_rules
from tests.support.targets import DuckDbProject

CONDITIONS = "condition_occurrence"
SOURCE_TABLES_SQL = """
CREATE TABLE "People" ("ID" text PRIMARY KEY, sex text, born date, name text);
INSERT INTO "People" VALUES ('01', 'F', '1980-01-02', 'Unread'),
  ('1', NULL, '1975-06-07', 'Unread');
CREATE TABLE events (id text, date timestamp, code text);
INSERT INTO events VALUES ('01', '2020-01-03 04:05:06', 'A'), ('1', '2020-02-04', 'B');
"""


@pytest.fixture
def database_url(project, postgres_server):
    database_url = postgres_server.create_database()
    execute_sql(database_url, SOURCE_TABLES_SQL)
    project.write_rules(make_clinic_rules())
    project.configure(input=database_url)
    return database_url


@pytest.fixture(params=["postgres", "duckdb"])
def create_database(request, project):
    """Return a function that runs SQL in a new database of each engine, and returns its `input` value."""

    def create_postgres_database(sql):
        database_url = request.getfixturevalue("postgres_server").create_database()
        execute_sql(database_url, sql)
        return database_url

    def create_duckdb_database(sql):
        DuckDbProject(project.directory).query(sql.replace("CREATE DOMAIN", "CREATE TYPE"))
        return "omop.duckdb"

    return create_postgres_database if request.param == "postgres" else create_duckdb_database


def read_conditions(project):
    return project.read_values(CONDITIONS, "person_id", "condition_start_datetime")


def test_database_input_exports_only_columns_that_rules_read(project, database_url):
    project.run()
    assert read_conditions(project) == [("01", "2020-01-03 04:05:06"), ("1", "2020-02-04 00:00:00")]
    state_bytes = b"".join(path.read_bytes() for path in project.directory.glob(".carrot/**/*") if path.is_file())
    assert b"Unread" not in state_bytes
    assert PASSWORD.encode() not in state_bytes
    assert "omop is up to date" in project.run().output
    execute_sql(database_url, "DELETE FROM events WHERE id = '1'")
    project.run()
    assert len(read_conditions(project)) == 1


def test_database_input_error_fails_dump_and_preserves_records(project, database_url, postgres_server):
    project.run()
    with postgres_server.simulate_outage():
        assert PASSWORD not in project.run(status=1).output
    execute_sql(database_url, "ALTER TABLE events RENAME code TO codes")
    assert "Did you mean 'codes'?" in project.run(status=1).output
    assert len(read_conditions(project)) == 2


def test_daemon_database_input_change_triggers_build(project, database_url, daemon):
    project.configure({"sweep_seconds": 0.3}, input={"database": database_url, "schema": "public"})
    daemon.start()
    daemon.wait_for_rows(2)
    execute_sql(database_url, "INSERT INTO events VALUES ('1', '2021-02-04', 'B')")
    daemon.wait_for_rows(3)


def test_database_input_changed_host_name_is_same_dump(project, database_url):
    project.run()
    execute_sql(database_url, "UPDATE events SET code = 'B'; UPDATE \"People\" SET sex = 'M'")
    project.configure(input=database_url.replace("127.0.0.1", "localhost"))
    project.run()
    assert project.read_values(CONDITIONS, "condition_concept_id") == ["12", "12"]


@pytest.mark.parametrize("id_type", ["numeric(10, 2)", "float8"])
def test_database_input_numeric_id_and_time_zone_are_converted(project, create_database, id_type):
    sql = f"""{SOURCE_TABLES_SQL} DROP TABLE events;
        CREATE TABLE events (id {id_type}, date timestamptz, code text);
        INSERT INTO events VALUES (1, '2024-06-08 00:30:00+01', 'A')"""
    project.write_rules(make_clinic_rules())
    project.configure(input={"database": create_database(sql), "time_zone": "Europe/London"})
    project.run()
    assert read_conditions(project) == [("1", "2024-06-08 00:30:00")]
    assert project.read_rejects() == []


def test_database_input_duckdb_file_is_mapped(project):
    DuckDbProject(project.directory).query(SOURCE_TABLES_SQL)
    project.write_rules(make_clinic_rules())
    project.configure(input="omop.duckdb")
    project.run()
    assert read_conditions(project) == [("01", "2020-01-03 04:05:06"), ("1", "2020-02-04 00:00:00")]


@pytest.mark.parametrize(
    ("column_type", "literal", "expected"),
    [
        ("numeric(38, 10)", "250.1", "250.1"),
        ("numeric(38, 10)", "100", "100"),
        ("numeric(38, 10)", "0.00000001", "0.00000001"),
        ("numeric(10, 0)", "100", "100"),
        ("code_number", "100", "100"),
        ("float8", "1234567890123450", "1234567890123450"),
        ("float8", "0.5", "0.5"),
        ("real", "1234567", "1234567"),
        ("real", "123456789", "1.23456790e+8"),
        ("text", "'1.50'", "1.50"),
    ],
)
def test_database_input_number_matches_rule_value(project, create_database, column_type, literal, expected):
    sql = f"""{SOURCE_TABLES_SQL} CREATE DOMAIN code_number AS numeric(9, 2); DROP TABLE events;
        CREATE TABLE events (id text, date date, code {column_type});
        INSERT INTO events VALUES ('1', '2024-06-08', {literal})"""
    project.write_rules(make_clinic_rules({expected: 11}))
    project.configure(input=create_database(sql))
    project.run()
    assert project.read_values(CONDITIONS, "condition_source_value") == [expected]
