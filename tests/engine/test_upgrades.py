"""Which assets rerun after an upgrade that changes the file reader or adds task parameters."""

import pytest
from pydantic import create_model

from carrot.engine.task import serialize_parameters
from carrot.errors import InputError
from carrot.extract.typed_table import TypedTable
from carrot.files import compute_digest
from carrot.pipeline.task_registry import BUILT_IN_TASKS, import_task_class
from tests.support.asset_project import make_load_asset, make_sql_asset, make_task_asset, on_warehouses
from tests.support.older_reader import use_older_reader
from tests.support.stored_project import make_appending_sql_asset, make_logging_shell_asset

MODEL = """\
hospital:
  tables:
    stays:
      columns: [{number: serial}, {id: int}, {zip: text}, {ward: "text DEFAULT 'none'"}]
    stay_states:
      create: {type: materialized view, from: stays}
      columns: [id, {state: {source: "zip_to_state(2020, zip)"}}]
    ward_copies:
      create: {type: materialized view, from: wards}
      columns: [ward]
"""
MODEL_PARAMS = {"registry": "model.yml", "inputs": {"stays": "stays/*.csv"}, "zip_table": "zip.csv"}
DOWNLOAD_DEFAULTS = {"sha256": None, "headers": {}, "timeout": 60.0}


def define_load(asset_project, *extra_assets):
    asset_project.write("wards.csv", "ward\nNorth\nSouth\n")
    asset_project.define_assets(
        make_load_asset("wards", "wards.csv"),
        *extra_assets,
        make_appending_sql_asset("counts", "wards"),
        make_logging_shell_asset("command", [], ["wards"]),
    )


def define_model(asset_project):
    asset_project.query("CREATE TABLE wards AS SELECT 'North' AS ward")
    asset_project.write("model.yml", MODEL)
    asset_project.write("zip.csv", "zip,city,state\n10001,New York,NY\n")
    asset_project.write("stays/1.csv", "id,zip,ward\n1,10001,\n2,10001,North\n")
    asset_project.write("stays/2.csv", "id,zip,ward\n3,10001,\n4,10001,North\n")
    asset_project.define_assets(
        make_task_asset("hospital", "model", MODEL_PARAMS),
        make_appending_sql_asset("counts", "stays, stay_states, ward_copies"),
        make_logging_shell_asset("command", [], ["hospital"]),
    )


@on_warehouses
def test_file_to_table_reload_with_equal_rows_runs_no_dependent(asset_project):
    define_load(asset_project)
    with use_older_reader():
        asset_project.run()
    assert "the version of the file reader changed" in asset_project.run("plan").stdout
    assert (asset_project.build_assets(), asset_project.build_assets()) == (["wards"], [])
    assert asset_project.read_column("wards", "ward") == ["North", "South"]


@on_warehouses
def test_file_to_table_reload_with_other_rows_runs_dependents(asset_project):
    define_load(asset_project)
    with use_older_reader(loses_last_row=True):
        asset_project.run()
    assert (asset_project.build_assets(), asset_project.build_assets()) == (["command", "counts", "wards"], [])
    assert asset_project.read_column("counts", "row_count") == [1, 2]


def test_file_to_table_retry_of_failed_reload_runs_no_dependent(asset_project, monkeypatch):
    def raise_input_error(table, consume):
        raise InputError("The file cannot be read.")

    define_load(asset_project)
    with use_older_reader():
        asset_project.run()
    with monkeypatch.context() as patch:
        patch.setattr(TypedTable, "read_into", raise_input_error)
        asset_project.run_failing()
    assert asset_project.build_assets() == ["wards"]


@pytest.mark.parametrize("query", ["INSERT INTO wards VALUES ('East')", "DROP TABLE wards"])
def test_file_to_table_whose_table_is_modified_is_not_reloaded(asset_project, query):
    define_load(asset_project, make_sql_asset("modify", query))
    with use_older_reader():
        asset_project.run()
    assert asset_project.build_assets() == []


def test_file_to_table_into_staging_table_is_not_reloaded(asset_project):
    asset_project.write("2024-01-01.csv", "id\n1\n")
    asset_project.write("2024-02-01.csv", "id\n2\n3\n")
    months = {"start": "2024-01-01", "end": "2024-03-01", "schedule_type": "MONTHLY"}
    asset_project.define_assets(
        make_load_asset("staging", "{{context.partition_key}}.csv"),
        make_appending_sql_asset("counts", "staging"),
        partitions=[{"assets": ["staging", "counts"], "params": months}],
    )
    with use_older_reader():
        asset_project.run()
    assert (asset_project.build_assets(), asset_project.read_column("counts", "row_count")) == ([], [1, 2])


@on_warehouses
def test_model_reload_with_equal_rows_keeps_serials_and_runs_no_dependent(asset_project):
    define_model(asset_project)
    with use_older_reader():
        asset_project.run()
    assert (asset_project.build_assets(), asset_project.build_assets()) == (["hospital"], [])
    assert asset_project.read_rows("stays", "number, id") == [(1, 1), (2, 2), (3, 3), (4, 4)]
    assert asset_project.read_column("carrot_rows_stays", "id") == [1, 2, 3, 4]


@on_warehouses
def test_model_reload_with_other_rows_replaces_only_rows_of_existing_files(asset_project):
    define_model(asset_project)
    with use_older_reader(loses_last_row=True):
        asset_project.run()
        (asset_project.directory / "stays/2.csv").unlink()
        asset_project.run()
    assert (asset_project.build_assets(), asset_project.build_assets()) == (["command", "counts", "hospital"], [])
    assert asset_project.read_column("stays", "id") == asset_project.read_column("stay_states", "id") == [1, 2, 3]


@pytest.mark.parametrize(
    ("task_type", "params", "stored_params"),
    [
        (
            "url_file_download",
            {"source_url": "http://a.invalid/f", "destination_file_path": "f"},
            DOWNLOAD_DEFAULTS | {"source_url": "http://a.invalid/f"} | {"destination_file_path": "f"},
        ),
        (
            "gridmet",
            {"band": "tmmx", "year": 2020, "base_url": "http://a.invalid"},
            DOWNLOAD_DEFAULTS
            | {"base_url": "http://a.invalid", "destination_file_path": None}
            | {"band": "tmmx", "year": 2020},
        ),
    ],
)
def test_dump_parameters_includes_new_field_only_if_set(task_type, params, stored_params):
    released_class = import_task_class(BUILT_IN_TASKS[task_type])
    new_class = create_model("Extended", __base__=released_class, __module__=released_class.__module__, added=(int, 5))
    assert compute_digest(serialize_parameters(new_class(**params))) == compute_digest(stored_params)
    assert serialize_parameters(new_class(**params, added=6)) == stored_params | {"added": 6}
