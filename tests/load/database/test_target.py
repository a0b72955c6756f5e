"""Behaviour specific to PostgreSQL and DuckDB outputs."""

import csv
import shutil
import subprocess
from contextlib import closing, contextmanager

import duckdb
import psycopg2
import pytest

from tests.support.daemon import wait_until
from tests.support.postgres import PASSWORD, find_postgres_bin
from tests.support.project import CARROT_EXECUTABLE, CliProject
from tests.support.rules import make_clinic_rules, make_events_in_year, write_clinic
from tests.support.targets import on_targets

CONDITIONS = "condition_occurrence"
EXTRA_PEOPLE = "id,sex,born\np3,M,1990-01-02\n"


def add_person_foreign_keys(project):
    for (table,) in project.query(
        "SELECT table_name FROM information_schema.columns WHERE table_schema = 'cdm' "
        "AND column_name = 'person_id' AND table_name <> 'person'"
    ):
        project.query(f"ALTER TABLE cdm.{table} ADD FOREIGN KEY (person_id) REFERENCES cdm.person")


@on_targets("duckdb", "postgres")
@pytest.mark.parametrize("version", ["5.3", "5.4"])
def test_database_schema_matches_cdm_specification(project, shared_data, version):
    write_clinic(project, cdm_version=version).run()
    path = shared_data / f"omop-spec/OMOP_CDMv{version}_Field_Level.csv"
    with path.open(encoding="utf-8", errors="replace") as file:
        expected_columns = {
            (row["cdmTableName"].lower(), row["cdmFieldName"].strip('"').lower()) for row in csv.DictReader(file)
        }
    columns_query = "SELECT table_name, column_name FROM information_schema.columns"
    actual_columns = set(project.query(f"{columns_query} WHERE table_schema = 'cdm'"))
    assert actual_columns == expected_columns | {("carrot_loads", "record")}
    assert project.read_table("cdm_source")[0]["cdm_version"] == version


@on_targets("postgres")
def test_postgres_loads_demo_with_foreign_keys_enforced(project, shared_data):
    demo = shared_data / "demo"
    for name in ("part2", "part3"):
        shutil.copytree(demo / name, project.directory / "dumps" / name, copy_function=shutil.copyfile)
    project.configure(rules=str(demo / "rules.json"))
    project.run("create-tables")
    add_person_foreign_keys(project)
    project.run()
    tables = ("person", "observation", CONDITIONS, "drug_exposure")
    counts = [project.query(f"SELECT count(*) FROM cdm.{table}")[0][0] for table in tables]
    assert counts == [39_952, 47_633 + 11_966, 105_184 + 11_230, 48_030]
    indexes = project.query(f"SELECT indexname FROM pg_indexes WHERE tablename = '{CONDITIONS}'")
    assert {f"{CONDITIONS}_pkey", f"{CONDITIONS}_person_id_idx"} < {name for (name,) in indexes}


@on_targets("postgres")
def test_postgres_updates_and_deletes_persons_under_foreign_keys(project):
    write_clinic(project).run()
    add_person_foreign_keys(project)
    project.write_dump("d1", people="id,sex,born\np1,M,1980-01-02\n")
    project.run()
    assert project.read_values("person", "person_id", "gender_concept_id") == [("p1", "8507")]
    assert project.read_values(CONDITIONS, "person_id") == ["p1"]
    project.run("clean-tables")
    assert project.read_table("person") == []


@on_targets("duckdb", "postgres")
def test_database_quotes_identifiers_and_moves_rows_of_renamed_table(project):
    project.destination |= {"schema": 'My "cdm"; --', "tables": {CONDITIONS: "Select %s"}}
    write_clinic(project).run()
    assert project.query('SELECT count(*) FROM "My ""cdm""; --"."Select %s"') == [(2,)]
    project.destination["tables"] = {}
    write_clinic(project).run()
    assert project.query('SELECT count(*) FROM "My ""cdm""; --"."Select %s"') == [(0,)]
    assert project.query(f'SELECT count(*) FROM "My ""cdm""; --".{CONDITIONS}') == [(2,)]


@on_targets("duckdb", "postgres")
def test_database_schema_of_other_cdm_version_is_rejected(project):
    write_clinic(project, cdm_version="5.3").run("create-tables")
    assert "`cdm_version`" in write_clinic(project).run(status=1).output
    assert project.read_table("person") == []


@on_targets("duckdb", "postgres")
def test_database_keeps_externally_edited_cdm_source(project):
    write_clinic(project).run()
    project.query("UPDATE cdm.cdm_source SET cdm_holder = 'Example Trust'")
    project.write_rules(make_clinic_rules(), dataset="renamed")
    project.run()
    assert [row["cdm_holder"] for row in project.read_table("cdm_source")] == ["Example Trust"]
    project.run("check-tables")


@on_targets("duckdb", "postgres")
def test_database_person_ids_survive_loss_of_cdm_schema_and_state(project):
    write_clinic(project).run()
    person_ids = project.read_table("person_ids")
    project.query("DROP SCHEMA cdm CASCADE")
    shutil.rmtree(project.directory / ".carrot")
    project.write_dump("d0", people=EXTRA_PEOPLE)
    project.run()
    assert project.read_table("person_ids") == [*person_ids, {"SOURCE_SUBJECT": "p3", "TARGET_SUBJECT": "3"}]


@on_targets("duckdb", "postgres")
def test_database_missing_load_manifest_fails_without_duplicating_rows(project):
    write_clinic(project).run()
    project.query("DROP TABLE cdm.carrot_loads")
    assert "no record of loading" in project.run(status=1).output
    assert len(project.read_table(CONDITIONS)) == 2


@on_targets("duckdb", "postgres")
@pytest.mark.parametrize(("table", "column"), [("person", "year_of_birth"), ("condition_occurrence", "person_id")])
def test_database_edited_value_is_reported_and_restored(project, table, column):
    write_clinic(project).run()
    expected = project.read_table(table)
    project.query(f"UPDATE cdm.{table} SET {column} = 2 WHERE {table}_id = 1")
    assert "edited" in project.run("check-tables", status=1).output
    assert f"wrote to carrot's rows in {table}" in project.run().output
    assert project.read_table(table) == expected
    project.run("check-tables")


@on_targets("duckdb", "postgres")
def test_database_added_column_keeps_its_values(project):
    write_clinic(project).run()
    project.query("ALTER TABLE cdm.condition_occurrence ADD COLUMN note text")
    project.query("UPDATE cdm.condition_occurrence SET note = 'reviewed'")
    project.run()
    assert project.read_values("condition_occurrence", "note") == ["reviewed", "reviewed"]


@on_targets("duckdb", "postgres")
def test_database_edit_of_external_row_is_ignored(project):
    write_clinic(project).run()
    columns = "person_id, gender_concept_id, year_of_birth, race_concept_id, ethnicity_concept_id"
    project.query(f"INSERT INTO cdm.person ({columns}) VALUES (99, 0, 1950, 0, 0)")
    project.query("UPDATE cdm.person SET year_of_birth = 1951 WHERE person_id = 99")
    assert "something else" not in project.run().output
    assert project.query("SELECT year_of_birth FROM cdm.person WHERE person_id = 99") == [(1951,)]


@on_targets("duckdb")
def test_duckdb_duplicate_rows_are_repaired(project):
    write_clinic(project).run()
    project.query(f"INSERT INTO cdm.{CONDITIONS} FROM cdm.{CONDITIONS};INSERT INTO cdm.person FROM cdm.person")
    project.run("check-tables", status=1)
    project.run()
    assert (len(project.read_table(CONDITIONS)), len(project.read_table("person"))) == (2, 2)


@on_targets("postgres")
def test_postgres_restored_backup_is_updated(project):
    write_clinic(project).run()
    backup = subprocess.check_output([find_postgres_bin() / "pg_dump", "--clean", project.url])
    project.write_dump("d2", people=EXTRA_PEOPLE, events=make_events_in_year(2021))
    project.run()
    rows = project.read_table(CONDITIONS), project.read_table("person_ids")
    subprocess.run([find_postgres_bin() / "psql", "-Xq", project.url], input=backup, capture_output=True, check=True)
    assert len(project.read_table(CONDITIONS)) == 2
    project.run()
    assert (project.read_table(CONDITIONS), project.read_table("person_ids")) == rows


@on_targets("postgres")
def test_postgres_output_rejects_other_project_with_other_dump_name(project):
    write_clinic(project).run()
    other_project = CliProject(project.directory / "other")
    write_clinic(other_project, people=EXTRA_PEOPLE, events="id,date,code\np3,2020-01-03,A\n", output=project.url)
    (other_project.directory / "dumps/d1").rename(other_project.directory / "dumps/north")
    assert str(project.directory / ".carrot") in other_project.run(status=1).output
    project.run()
    assert project.read_values(CONDITIONS, "person_id") == ["p1", "p2"]


@on_targets("postgres")
def test_postgres_non_owner_loads_after_privileges_are_granted(project):
    user = f"etl_{project.url.rpartition('/')[2]}"
    project.query(f"CREATE USER {user} PASSWORD '{PASSWORD}'")
    user_url = project.url.replace("//carrot:", f"//{user}:")
    assert "permission denied" in write_clinic(project, output=user_url).run(status=1).output
    write_clinic(project).run("create-tables")
    project.query(
        f"GRANT USAGE ON SCHEMA cdm, cdm_private TO {user};"
        f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA cdm, cdm_private TO {user};"
        "INSERT INTO cdm.person VALUES (1, 0, 1900, NULL, NULL, NULL, 0, 0)"
    )
    assert "as its owner" in write_clinic(project, output=user_url).run().output
    assert [row["year_of_birth"] for row in project.read_table("person")] == ["1900", "1975", "1980"]
    assert project.read_values(CONDITIONS, "person_id", "condition_concept_id") == [("p1", "11"), ("p2", "12")]
    write_clinic(project).run("create-tables")
    assert project.query(f"SELECT 1 FROM pg_indexes WHERE indexname = '{CONDITIONS}_person_id_idx'")


@on_targets("duckdb")
def test_duckdb_existing_file_becomes_private_and_period_ids_skip_external_rows(project):
    project.query("CREATE TABLE mine (n integer)")
    write_clinic(project).run()
    assert project.database_path.stat().st_mode & 0o777 == 0o600
    project.query("INSERT INTO cdm.observation_period VALUES (3, 99, '2000-01-01', '2000-01-02', 0)")
    project.write_dump("d2", people=EXTRA_PEOPLE, events="id,date,code\np3,2020-01-03,A\n")
    project.run()
    periods_query = "SELECT observation_period_id, person_id FROM cdm.observation_period ORDER BY 1"
    assert project.query(periods_query) == [(1, 1), (2, 2), (3, 99), (4, 4)]


@contextmanager
def start_blocked_load(project):
    """Yield a carrot process that has written its persons and is waiting for a lock on the conditions table.

    On exit, assert that its transaction was rolled back, and that the next run completes the load.
    """
    write_clinic(project).run()
    project.write_dump("d2", people=EXTRA_PEOPLE, events=make_events_in_year(2021))
    command = [CARROT_EXECUTABLE, "etl", "--config", "config.yml"]
    with closing(psycopg2.connect(project.url)) as lock_connection:
        lock_connection.cursor().execute(f"LOCK cdm.{CONDITIONS} IN SHARE MODE")
        with subprocess.Popen(command, cwd=project.directory, stderr=subprocess.PIPE, text=True) as process:
            try:
                wait_until(lambda: project.query("SELECT 1 FROM pg_locks WHERE NOT granted"))
                assert len(project.read_table("person")) == 2
                yield process
            finally:
                process.kill()
    assert (len(project.read_table("person")), len(project.read_table(CONDITIONS))) == (2, 2)
    project.run()
    assert (len(project.read_table("person")), len(project.read_table(CONDITIONS))) == (3, 4)


@on_targets("postgres")
def test_postgres_kill_during_load_rolls_back(project):
    with start_blocked_load(project) as process:
        process.kill()


@on_targets("postgres")
def test_postgres_sigterm_ends_load_waiting_for_lock(project):
    with start_blocked_load(project) as process:
        process.terminate()
        assert process.wait(20) == 1


@on_targets("postgres")
def test_postgres_server_restart_during_load_rolls_back(project):
    with start_blocked_load(project) as process, project.server.simulate_outage():
        log = process.stderr.read()
        assert (process.wait(), "Nothing was lost" in log, PASSWORD in log) == (1, True, False)


@on_targets("postgres")
def test_daemon_survives_postgres_outage_and_reloads_truncated_table(project, daemon):
    write_clinic(project).configure({"sweep_seconds": 2})
    with project.server.simulate_outage():
        daemon.start()
        daemon.wait_for_log("Trying again in 2 s")
    daemon.wait_for_log("Built omop")
    project.query(f"TRUNCATE cdm.{CONDITIONS}")
    daemon.wait_for_rows(2)
    assert PASSWORD not in daemon.log


@on_targets("duckdb")
def test_daemon_waits_for_locked_duckdb_file_and_releases_it(project, daemon):
    write_clinic(project).run()
    with duckdb.connect(project.database_path):
        assert project.run_subprocess("etl", "--config", "config.yml").returncode == 0
        project.write_dump("d2", events=make_events_in_year(2021))
        daemon.start()
        daemon.wait_for_log("in use by")
    daemon.wait_for_log("Built omop")
    assert len(project.read_table(CONDITIONS)) == 4
    assert project.database_path.stat().st_mode & 0o777 == 0o600


@on_targets("postgres")
def test_postgres_insert_error_omits_source_value(project):
    write_clinic(project).run("create-tables")
    project.query("ALTER TABLE cdm.person ALTER gender_source_value TYPE integer USING 0")
    message = project.run(status=1).output
    assert "gender_source_value" in message
    assert '"F"' not in message
