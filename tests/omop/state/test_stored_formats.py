"""Projects that earlier releases built still open.

Each archive is a whole project as that release wrote it. One of its dumps was deleted, so those records
exist only in the stored state and the outputs. tests/support/stored_*.py generate the archives.
"""

import shutil
from collections import Counter
from datetime import date
from pathlib import Path

import polars as pl
import pytest

from tests.support.asset_project import AssetProject
from tests.support.erasure import run_forget
from tests.support.linked_tables import count_content, read_paths, write_rows
from tests.support.project import count_records
from tests.support.rules import PEOPLE
from tests.support.stored_lookups import ORDERS_PER_PERSON, configure_outputs, write_orders
from tests.support.stored_project import DATASET, extract_archive, extract_project, serve_stored_portal
from tests.support.stored_safeguards import SALT
from tests.support.targets import DirectoryProject, DuckDbProject

ARCHIVE_DIRECTORY = Path(__file__).with_name("stored")
# The ids in these tables never change. Event ids may change when their source file is remapped.
TABLES_WITH_STABLE_IDS = ("person", "person_ids", "visit_occurrence")
COUNT_TABLES = ("ward_counts", "stay_counts", "permit_counts")
COMMAND_LOGS = ("after_file.log", "after_tables.log", "after_dataset.log")
CONDITION_FIELDS = ("person_id", "condition_concept_id", "condition_start_date")

with_and_without_state = pytest.mark.parametrize("deletes_state", [False, True])


@pytest.fixture
def bclink_project(tmp_path, postgres_server, shared_data, monkeypatch):
    """Extract the 0.4.0 project into `tmp_path`, and yield its simulated BCLink target."""
    archive, forms_directory = ARCHIVE_DIRECTORY / "0.4.0.tar.xz", shared_data / "bclink-forms"
    with serve_stored_portal(monkeypatch):
        yield extract_project(archive, tmp_path, postgres_server, forms_directory, monkeypatch)


def read_run_traces(asset_project):
    """Return what each appending SQL asset and each command has appended so far."""
    return {table: asset_project.read_column(table, "row_count") for table in COUNT_TABLES} | {
        name: asset_project.read_text(name).count("run") for name in COMMAND_LOGS
    }


def read_stable_rows(output):
    return {table: count_records(output.read_table(table)) for table in TABLES_WITH_STABLE_IDS}


@pytest.mark.parametrize(
    ("deletes_state", "pending_records"),
    # A row of the deleted dump refers to the unknown person p9, so it exists only in the state directory.
    [(False, [("p9", "11", "2020-01-05")]), (True, [])],
)
def test_release_0_1_project_keeps_records_and_person_ids(tmp_path, deletes_state, pending_records):
    extract_archive(ARCHIVE_DIRECTORY / "0.1.0.tar.xz", tmp_path)
    outputs = [DirectoryProject(tmp_path), DuckDbProject(tmp_path)]
    project = outputs[0]

    def read_outputs():
        return [
            (output.read_table("person_ids"), count_records(output.read_records("condition_occurrence")))
            for output in outputs
        ]

    stored_outputs = read_outputs()
    if deletes_state:
        shutil.rmtree(tmp_path / ".carrot")
    project.run()
    assert read_outputs() == stored_outputs
    era_counts = [output.read_values("condition_era", "condition_occurrence_count") for output in outputs]
    assert era_counts == [["1", "2"]] * 2
    project.run("check-tables")
    project.run("quality")

    events = "id,date,code\np1,2020-01-20,A\np9,2021-03-04,B\n"
    project.write_dump("d2", people=PEOPLE + "p9,F,1990-01-01\n", events=events)
    project.run()
    expected = [
        ("p1", "11", "2020-01-03"),
        ("p1", "11", "2020-01-20"),
        ("p2", "12", "2020-02-04"),
        *pending_records,
        ("p9", "12", "2021-03-04"),
    ]
    conditions = [output.read_values("condition_occurrence", *CONDITION_FIELDS) for output in outputs]
    assert conditions == [expected] * 2


@with_and_without_state
def test_release_0_4_outputs_keep_records_ids_and_load_manifest(tmp_path, bclink_project, deletes_state):
    directory_project, duckdb_project = DirectoryProject(tmp_path), DuckDbProject(tmp_path)
    outputs = [directory_project, duckdb_project, bclink_project]

    def read_outputs():
        return [
            (read_stable_rows(output), count_records(output.read_records("condition_occurrence"))) for output in outputs
        ]

    stored_outputs = read_outputs()
    if deletes_state:
        shutil.rmtree(tmp_path / ".carrot")
    directory_project.run()
    assert read_outputs() == stored_outputs
    expected_keys = [("1", "p1", "v1"), ("2", "p2", "v2"), ("3", "p3", "v3")]
    keys = [sorted(output.read_frame("visit_occurrence_ids").rows()) for output in (directory_project, duckdb_project)]
    assert keys == [expected_keys] * 2
    directory_project.run("check-tables")

    # Replacing the rows that release 0.4.0 loaded requires its load manifest.
    directory_project.write_dump("d1", events="id,date,code,visit\np2,2022-07-08,A,v2\np3,2021-05-06,A,v3\n")
    directory_project.run()
    expected = [
        ("p1", "11", "2020-01-03", "1"),
        ("p2", "11", "2022-07-08", "2"),
        ("p2", "12", "2020-02-04", "2"),
        ("p3", "11", "2021-05-06", "3"),
    ]
    fields = (*CONDITION_FIELDS, "visit_occurrence_id")
    assert [output.read_values("condition_occurrence", *fields) for output in outputs] == [expected] * 3


def test_release_0_4_missing_dump_keeps_event_ids(tmp_path, bclink_project):
    bclink_project.run()
    columns = ("condition_start_date", "condition_occurrence_id")
    event_ids = [
        dict(output.read_frame("condition_occurrence").select(columns).rows())
        for output in (DirectoryProject(tmp_path), DuckDbProject(tmp_path), bclink_project)
    ]
    assert [(ids["2020-01-03"], ids["2020-02-04"]) for ids in event_ids] == [("1", "2")] * 3


@with_and_without_state
def test_release_0_4_assets_keep_rows(tmp_path, bclink_project, deletes_state):
    asset_project = AssetProject(tmp_path)
    if deletes_state:
        shutil.rmtree(tmp_path / ".carrot")
    asset_project.run()
    assert asset_project.read_rows("wards") == [("North", 12, date(2001, 2, 3)), ("South", 8, date(2004, 5, 6))]
    assert asset_project.read_column("large_wards", "ward") == ["North"]
    # The source file of stay 3 was deleted.
    assert asset_project.read_rows("stays", "number, id") == [(1, 1), (2, 2), (3, 3), (4, 4)]
    assert asset_project.read_rows("stays_by_ward") == [("North", 2), ("South", 2)]
    history = asset_project.read_rows("data_raw.permits", "id, work, source_data_removed IS NOT NULL")
    assert history == [("1", "roof", False), ("2", "porch", True), ("3", "fence", False)]
    assert asset_project.read_rows("clean.permits_clean", "id, work") == [(1, "roof"), (3, "fence")]
    dataset = pl.read_ipc((tmp_path / f"data/{DATASET}/population.feather").read_bytes())
    assert dataset.rows() == [("AB", 10), ("CD", 20)]


def test_release_0_4_sql_and_commands_run_only_after_an_input_changes(tmp_path, bclink_project):
    asset_project = AssetProject(tmp_path)
    stored_traces = read_run_traces(asset_project)
    results = asset_project.run_for_results()
    assert read_run_traces(asset_project) == stored_traces
    assert results["large_wards"]["status"] == "fresh"
    assert results["permits"]["metadata"]["pulled"] is False

    asset_project.write("wards.csv", asset_project.read_text("wards.csv") + "East,30,2010-01-01\n")
    asset_project.run()
    assert read_run_traces(asset_project) == stored_traces | {
        "ward_counts": [2, 3],
        "after_file.log": stored_traces["after_file.log"] + 1,
        "after_tables.log": stored_traces["after_tables.log"] + 1,
    }


@with_and_without_state
def test_release_0_5_project_keeps_quarantine_opt_out_and_erasure(tmp_path, monkeypatch, deletes_state):
    monkeypatch.setenv("CARROT_SALT", SALT)
    extract_archive(ARCHIVE_DIRECTORY / "0.5.0.tar.xz", tmp_path)
    outputs = [DirectoryProject(tmp_path), DuckDbProject(tmp_path)]
    project = outputs[0]

    def read_outputs():
        return [
            (count_records(output.read_table("person")), count_records(output.read_records("condition_occurrence")))
            for output in outputs
        ]

    stored_outputs = read_outputs()
    if deletes_state:
        shutil.rmtree(tmp_path / ".carrot")
    else:
        assert "has 3 rows and had 20" in project.run("status").stdout
    assert "has 3 rows and had 20" in project.run(status=1).stderr
    assert read_outputs() == stored_outputs
    assert (tmp_path / "hook-runs.log").read_text().count("run") == (2 if deletes_state else 1)

    project.run("accept", "d2", *(["--replace"] if deletes_state else []))
    project.write("optouts.csv", "id\nnobody\n")
    project.write("raw/people.csv", "id,sex,born\np2,M,1975-06-07\np3,F,1985-01-01\np5,F,1999\n")
    project.run(status=1)
    project.run("accept", "optouts.csv")
    for output in outputs:
        person_ids = dict(output.read_frame("person_ids").rows())
        # Id 5 belonged to the erased person, who is still in the source database.
        assert person_ids == {"p1": "1", "p2": "2", "p3": "3", "p4": "4", "p5": "6"}
        assert output.read_values("condition_occurrence", "person_id").count("p1") == 4


@pytest.mark.parametrize(
    ("deletes_state", "expected_visit"),
    # The output does not show that a row's visit key was empty, so a recovered record keeps the visit that it had.
    [(False, "v2"), (True, "v1")],
)
def test_release_0_6_project_keeps_and_updates_linked_records(tmp_path, deletes_state, expected_visit):
    extract_archive(ARCHIVE_DIRECTORY / "0.6.0.tar.xz", tmp_path)
    outputs = [DirectoryProject(tmp_path), DuckDbProject(tmp_path)]
    project = outputs[0]
    stored_contents, stored_providers = list(map(count_content, outputs)), project.read_table("provider")
    if deletes_state:
        shutil.rmtree(tmp_path / ".carrot")
    project.run()
    assert list(map(count_content, outputs)) == stored_contents

    # Each row changes records of the deleted dump: a shorter visit, a repeated term, and an order with another domain.
    rows_by_file = {"stays": ["p1,v2,2020-01-02 09:00,2020-01-02 11:00,k1,10"], "terms": ["p1,2020-01-01,n1,both,CP,"]}
    write_rows(project, "d3", **rows_by_file)
    write_orders(project, "d3", ["p1,2020-01-02,C,v1,0,final"])
    configure_outputs(project, ["d1", "d2", "d3"])
    project.run()
    paths = ("procedure_source_value", "visit_occurrence_id.visit_source_value", "visit_detail_id.person_id")

    def count_procedures():
        return [Counter(read_paths(output, "procedure_occurrence", *paths)) for output in outputs]

    p1_orders, p2_orders = {("local", "v1", "p1"): ORDERS_PER_PERSON - 1}, {("local", "v1", "p2"): ORDERS_PER_PERSON}
    other_procedures = {("CP", expected_visit, ""): 1, ("CP", "", ""): 1, ("P", "v1", ""): 1}
    assert count_procedures() == [p1_orders | p2_orders | other_procedures] * 2
    assert [len(output.read_table("fact_relationship")) for output in outputs] == [4, 4]

    # Deleting the links that release 0.6.0 loaded requires its `carrot_links`.
    run_forget(project, "p1")
    assert count_procedures() == [p2_orders] * 2
    assert [output.read_table("fact_relationship") for output in outputs] == [[], []]
    assert project.read_table("provider") == stored_providers
