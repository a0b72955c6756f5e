"""A project that carrot 0.5.0 built, with each task type of that release, stays up to date.

A failure here means that a stored key, a fingerprint or a digest has changed. A new `__version__`
is expected to run `VERSIONED_ASSETS` and to invalidate the cached weights, and nothing else.
"""

import json
import sqlite3
from contextlib import chdir, closing
from pathlib import Path

import duckdb
import pytest

from carrot.config.loader import load_config
from carrot.engine.context import Outcome
from carrot.engine.fingerprint import ALWAYS_RUNS_REASON, CODE_KEY, compute_staleness, create_step_context
from carrot.engine.ledger import RunRecord
from carrot.engine.planner import BuildRequest, plan_steps
from carrot.engine.runner import open_context
from carrot.engine.stored_models import deserialize_stored, serialize_stored
from carrot.load.directory.manifest import DirectoryManifest
from carrot.load.reconciliation import LoadManifest
from carrot.load.warehouse.base import OwnershipRecord, WarehouseCatalog
from carrot.pipeline.builder import build_project
from carrot.transform.models.file_loader import LoadedFile
from carrot.transform.models.plan import ModelPlan
from tests.support.stored_tasks import extract_task_project, serve_portals

ARCHIVE = Path(__file__).with_name("stored") / "0.5.0-tasks.tar.xz"
# The archive is frozen, so a newer task type is not added here.
TASK_TYPES_OF_RELEASE_0_5 = {
    *("url_file_download", "shell_command", "file_to_table", "sql", "table_to_file", "model"),
    *("gridmet", "census_shapes", "zonal_statistics", "socrata", "census_catalog", "census_variables", "census"),
    *("snapshot", "dataset_step", "grapher"),
}
# These assets poll their source on every run.
POLLING_ASSETS = {"permits", "acs", "census_catalog", "census_variables"}
# The code fingerprint of these assets has carrot's version.
VERSIONED_ASSETS = {"extract/extracted", "omop"}
POLLING_REASONS = {key: [ALWAYS_RUNS_REASON] for key in POLLING_ASSETS}
UPGRADE_REASONS = {
    "extract/extracted": ["its code changed"],
    "omop": ["its code changed", "extract/extracted is stale"],
    "omop/condition_era": ["omop is stale"],
    "era_counts": ["omop/condition_era is stale"],
}
LEDGER = ".carrot/ledger.sqlite"


@pytest.fixture
def stored_project(tmp_path, monkeypatch):
    return extract_task_project(ARCHIVE, tmp_path, monkeypatch)


def select_values(path, query):
    connect = duckdb.connect if path.suffix == ".duckdb" else sqlite3.connect
    with closing(connect(path)) as connection:
        return [value for (value,) in connection.execute(query).fetchall()]


@pytest.mark.parametrize(
    ("config", "expected_reasons"),
    [("config.yml", POLLING_REASONS | UPGRADE_REASONS), ("database.yml", {"omop": ["its code changed"]})],
)
def test_plan_unchanged_project_lists_only_polling_and_versioned_assets(stored_project, config, expected_reasons):
    result = stored_project.run_cli("etl", "--config", config, "plan", "--grapher", "--json")
    statuses = json.loads(result.stdout)["assets"]
    reasons = {status["asset"]: status["reasons"] for status in statuses if status["stale"]}
    assert reasons == expected_reasons


@pytest.mark.parametrize(
    ("config", "expected_assets", "file_name", "table"),
    [
        ("config.yml", {*POLLING_ASSETS, *VERSIONED_ASSETS, "omop/condition_era"}, "warehouse.duckdb", "era_counts"),
        ("database.yml", {"omop"}, "omop.duckdb", "cdm.condition_occurrence"),
    ],
)
def test_run_unchanged_project_maps_no_file_and_runs_no_hook_or_dependent(
    stored_project, monkeypatch, config, expected_assets, file_name, table
):
    def read_run_traces():
        rows = select_values(stored_project.directory / file_name, f"SELECT t::TEXT FROM {table} AS t")
        return rows, stored_project.read_text("hook-runs.log"), stored_project.read_text("after_tables.log")

    stored_traces = read_run_traces()
    with serve_portals(monkeypatch):
        output = stored_project.run_cli("etl", "--config", config, "run", "--grapher", "--json").stdout
    built_results = {result["asset"]: result for result in json.loads(output)["assets"] if result["status"] == "built"}
    assert built_results.keys() == expected_assets
    assert built_results["omop"]["metadata"]["files_mapped"] == 0
    assert read_run_traces() == stored_traces


def test_fingerprint_each_task_type_differs_only_by_version(stored_project):
    with chdir(stored_project.directory):
        project = build_project(load_config(Path("config.yml")), {}, {"grapher"})
        with open_context(project) as context:
            results = {
                step.name: compute_staleness(step, create_step_context(step, context), 0)
                for step in plan_steps(project.graph, BuildRequest())
            }
    task_types = {asset.task_type for asset in project.graph.sorted_assets} - {"omop", "extract"}
    assert task_types == {*TASK_TYPES_OF_RELEASE_0_5, "omop_table", "count_lines"}
    differences = {
        (name, key)
        for name, result in results.items()
        for key, _ in result.fingerprint.items() ^ result.last_run.fingerprint.items()
    }
    assert differences == {(name, CODE_KEY) for name in VERSIONED_ASSETS}


@pytest.mark.parametrize(
    ("data_type", "file_name", "query"),
    [
        (RunRecord, LEDGER, "SELECT record FROM runs"),
        (Outcome, LEDGER, "SELECT record -> 'outcome' FROM runs"),
        (WarehouseCatalog, LEDGER, "SELECT state FROM states WHERE identity LIKE 'warehouse %'"),
        (ModelPlan, LEDGER, "SELECT value FROM memos WHERE name LIKE 'model %'"),
        (OwnershipRecord, "warehouse.duckdb", "SELECT record FROM carrot_tables"),
        (
            LoadedFile,
            "warehouse.duckdb",
            "SELECT record -> '$.notes.files[0]' FROM carrot_tables WHERE name LIKE '%rows_stays%'",
        ),
        (LoadManifest, "omop.duckdb", "SELECT record FROM cdm.carrot_loads"),
        (DirectoryManifest, "omop/.carrot-target/manifest.json", None),
    ],
)
def test_stored_format_round_trip_keeps_content(stored_project, data_type, file_name, query):
    path = stored_project.directory / file_name
    contents = select_values(path, query) if query else [path.read_text()]
    assert contents
    assert [serialize_stored(deserialize_stored(data_type, content, file_name)) for content in contents] == [
        json.dumps(json.loads(content)) for content in contents
    ]


def test_run_changed_inputs_rebuilds_only_dependents(stored_project, monkeypatch):
    project = stored_project
    [weights_path] = project.directory.glob(".carrot/weights/*.npz")
    weights_inode = weights_path.stat().st_ino
    # The name of the cached weights has the version. With the archive's version, its other inputs must match.
    monkeypatch.setattr("carrot.transform.climate.weights.__version__", "0.5.0")
    project.write("wards.csv", project.read_text("wards.csv") + "East,30\n")
    project.write("stays/2.csv", "id,ward,nights\n3,North,2\n")
    (project.directory / "zonal.csv").unlink()
    with serve_portals(monkeypatch):
        results = project.run_for_results("--grapher")

    assert {key for key, result in results.items() if result["status"] == "built"} == {
        *POLLING_ASSETS,
        *VERSIONED_ASSETS,
        "omop/condition_era",
        *("wards", "large_wards", "exported_wards", "ward_counts", "line_count"),
        *("hospital", "after_tables", "zonal"),
    }
    assert [results[key]["metadata"]["pulled"] for key in ("permits", "acs")] == [False, False]
    assert results["hospital"]["metadata"]["tables"]["stays"] == {"rows": 3, "left_out": {"DUPLICATE": 1}}
    assert project.read_column("ward_counts", "row_count") == [2, 3]
    assert project.read_rows("stays", "number, id") == [(1, 1), (2, 2), (4, 3)]
    assert [path.stat().st_ino for path in weights_path.parent.iterdir()] == [weights_inode]
