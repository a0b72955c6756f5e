"""Erasure from exports of a database input and from warehouses."""

import shutil

import duckdb
import pytest
import yaml

from tests.support.asset_project import make_export_asset, make_sql_asset, on_warehouses
from tests.support.erasure import (
    ERASED_ID,
    MARKER,
    configure_marked_project,
    find_traces,
    run_forget,
    write_marked_dump,
)
from tests.support.rules import make_clinic_rules

CONDITIONS = "condition_occurrence"
COPY_CONDITIONS = make_sql_asset("notes", "CREATE TABLE notes AS SELECT * FROM omop.condition_occurrence")


def execute_in_source(project, statements):
    (project.directory / "source").mkdir(exist_ok=True)
    with duckdb.connect(project.directory / "source/ehr.duckdb") as connection:
        connection.execute(statements)


@pytest.fixture
def database_project(project):
    """Return a project in which `ERASED_ID` has most events, so that dropping them would exceed `max_row_loss`."""
    execute_in_source(
        project,
        f"""
        CREATE TABLE people AS FROM (VALUES ('p1', 'F', '1980-01-02'),
            (' {ERASED_ID}', 'M', '1971-02-03')) t(id, sex, born);
        CREATE TABLE events AS SELECT '{ERASED_ID}' AS id, '2020-03-10' AS date,
            CASE i WHEN 0 THEN '{MARKER}' ELSE 'B' END AS code FROM range(30) t(i);
        INSERT INTO events VALUES ('p1', '2020-03-11', 'A'), ('p1', '2020-03-12', e'two\\n"lines"')
        """,
    )
    project.write_rules(make_clinic_rules())
    project.configure(input={"database": "source/ehr.duckdb"}, person_id_prefix="n-", expect={"max_rejected": "1%"})
    project.run()
    return project


def test_forget_with_database_input_erases_old_and_new_exports(database_project):
    project = database_project
    expected = [row for row in project.read_table(CONDITIONS) if row["person_id"] == "1"]
    assert "The source database ehr" in run_forget(project, f"n-{ERASED_ID}").output
    assert find_traces(project) == []
    project.run("validate")
    assert "Source files to map" not in project.run().output
    assert project.read_table(CONDITIONS) == expected

    execute_in_source(project, "INSERT INTO events VALUES ('p1', '2021-01-01', 'B')")
    project.run()
    assert find_traces(project) == []
    assert project.read_values(CONDITIONS, "person_id") == ["n-p1", "n-p1"]
    assert (project.sum_summary("rows_excluded"), project.sum_summary("rows_rejected")) == (31, 0)
    assert [row["value"] for row in project.read_report("unmapped")] == ['two\n"lines"']

    shutil.rmtree(project.directory / ".carrot")
    project.run()
    assert find_traces(project) == []


def test_forget_with_database_input_removed_from_config_deletes_export(database_project):
    project = database_project
    project.write_dump("d1", people="id,sex,born\np7,F,1980-01-02")
    project.configure(person_id_prefix="n-")
    run_forget(project, f"n-{ERASED_ID}")
    assert find_traces(project) == []
    assert project.read_values(CONDITIONS, "person_id") == ["n-p1"]


def define_assets(asset_project, *assets):
    configure_marked_project(asset_project)
    asset_project.define_assets(*assets, transform=yaml.safe_load(asset_project.read_text("config.yml"))["transform"])


@on_warehouses
def test_forget_with_warehouse_rebuilds_copies_and_derived_assets(asset_project):
    write_marked_dump(asset_project, "d1")
    define_assets(asset_project, COPY_CONDITIONS, make_export_asset("ids", "omop.person_ids", "ids.csv.gz"))
    asset_project.run()
    assert "ids.csv.gz" in find_traces(asset_project)
    output = run_forget(asset_project).output
    assert find_traces(asset_project) == []
    assert asset_project.query("SELECT count(*) FROM notes") == [(2,)]
    [updated_assets] = [line for line in output.splitlines() if line.startswith("Assets")]
    assert "notes" in updated_assets
    assert "ids" in updated_assets.split(": ")[1].split(", ")
    assert set(asset_project.build_assets()) <= {"omop"}


def test_forget_with_removed_asset_refreshes_copy_and_reports_table(asset_project):
    write_marked_dump(asset_project, "d1")
    unrelated_asset = make_sql_asset("one", "CREATE TABLE one AS SELECT 1 AS n")
    define_assets(asset_project, COPY_CONDITIONS, unrelated_asset)
    asset_project.run()
    define_assets(asset_project, unrelated_asset)
    assert '"notes" in warehouse.duckdb, whose asset is not' in run_forget(asset_project).output
    assert asset_project.query("SELECT count(*) FROM omop.condition_occurrence") == [(2,)]


def test_forget_with_failing_downstream_asset_is_completed_by_next_run(asset_project):
    write_marked_dump(asset_project, "d1")
    query = "CREATE TABLE notes AS SELECT {} FROM omop.condition_occurrence"
    define_assets(asset_project, make_sql_asset("notes", query.format("*")))
    asset_project.run()
    define_assets(asset_project, make_sql_asset("notes", query.format("missing_column")))
    assert "unfinished" in run_forget(asset_project, status=1).output
    assert find_traces(asset_project) == ["warehouse.duckdb"]
    define_assets(asset_project, make_sql_asset("notes", query.format("*")))
    asset_project.run()
    assert find_traces(asset_project) == []
