"""Tests of the `census`, `census_catalog` and `census_variables` tasks, against a fake Census API."""

import pytest

from tests.support.asset_project import make_sql_asset, make_task_asset, on_warehouses
from tests.support.portals import API_KEY, FakeCensus, serve_portal

CLEAN_TABLE = "clean.acs_clean"
SQL_FILE = "models/standardized/acs_standardized.sql"


@pytest.fixture
def portal(monkeypatch):
    monkeypatch.setenv("CENSUS_API_KEY", API_KEY)
    with serve_portal(FakeCensus) as portal:
        yield portal


def make_acs_asset(portal, checks=(), **params):
    default_params = {"base_url": portal.url, "identifier": "2021/acs/acs5", "table_name": "acs"}
    default_params |= {"variables": "NAME, B01_001E", "geography": {"for": "county:*", "in": "state:06"}}
    return make_task_asset("acs", "census", default_params | params, checks=list(checks))


def find_files_containing(asset_project, secret):
    return [
        path for path in asset_project.directory.rglob("*") if path.is_file() and secret.encode() in path.read_bytes()
    ]


@on_warehouses
def test_census_variables_over_request_limit_are_joined_by_geography(asset_project, portal):
    identifier = "http://api.census.gov/data/id/ACSDT5Y2021"
    names = [f"b01_{number:03}e" for number in range(1, 121)]
    asset_project.define_assets(
        make_acs_asset(portal, variables=names, identifier=identifier, geography="for=county:*&in=state:06")
    )
    asset_project.run()
    assert asset_project.read_rows(CLEAN_TABLE, "state, county, b01_001e, b01_060e, b01_120e") == [
        ("06", f"{number:03}", number * 1000 + 1, number * 1000 + 60, number * 1000 + 120) for number in (1, 3, 5)
    ]
    portal.requests.clear()
    asset_project.run()
    assert len(portal.requests) == 1
    portal.modified, portal.value_overrides = "2023-01-01 00:00:00.0", {("003", "B01_120E"): "7"}
    assert asset_project.run_for_results()["acs"]["metadata"]["new_rows"] == 1
    assert asset_project.read_column(CLEAN_TABLE, "b01_120e") == [7, 1120, 5120]
    assert API_KEY not in str(asset_project.read_rows("metadata.table_metadata"))
    assert not find_files_containing(asset_project, API_KEY)


@on_warehouses
def test_census_sentinel_values_become_null_with_reason(asset_project, portal):
    portal.value_overrides = {("001", "B01_001E"): "-666666666", ("003", "B01_001M"): "-555555555.0"}
    checks = [{"range": {"column": "b01_001e", "min": 0}}]
    asset_project.define_assets(make_acs_asset(portal, checks, variables=[], group="B01"))
    asset_project.run()
    assert asset_project.read_rows(CLEAN_TABLE, "name, b01_001e, b01_001e_reason, b01_001m, b01_001m_reason") == [
        ("County 001", None, "the sample is too small", 1001, None),
        ("County 003", 3001, None, None, "no margin, as the estimate is controlled"),
        ("County 005", 5001, None, 5001, None),
    ]


@on_warehouses
def test_census_empty_response_replaces_rows_only_with_allow_empty(asset_project, portal):
    asset_project.define_assets(make_acs_asset(portal, geography={"for": "county:*", "in": "state:99"}))
    assert "has no rows" in asset_project.run().stderr
    assert asset_project.read_rows(CLEAN_TABLE) == []
    asset_project.define_assets(make_acs_asset(portal))
    asset_project.run()
    assert asset_project.read_rows(CLEAN_TABLE, "county, b01_001e")[0] == ("001", 1001)
    portal.modified, portal.counties = "2023-01-01", []
    assert "has no rows, but the last extract had 3" in asset_project.run_failing()
    assert len(asset_project.read_rows(CLEAN_TABLE)) == 3
    asset_project.define_assets(make_acs_asset(portal, allow_empty=True))
    asset_project.run()
    assert (asset_project.read_rows(CLEAN_TABLE), len(asset_project.read_rows("data_raw.acs"))) == ([], 3)


@pytest.mark.parametrize(
    ("api_key", "params", "expected_message"),
    [
        ("wr0ng-key", {}, "the key is wrong"),
        ("", {}, "there is no key. Set CENSUS_API_KEY"),
        (API_KEY, {"variables": "B99_001E"}, "unknown variable 'B99_001E' with key ***"),
        (API_KEY, {"identifier": "2021/acs/acs9"}, "status 404. Correct `identifier`"),
        (API_KEY, {"identifier": "ACSDT5Y2012"}, "Did you mean 'ACSDT5Y2021'?"),
    ],
)
def test_census_invalid_request_reports_error_without_api_key(
    asset_project, portal, monkeypatch, api_key, params, expected_message
):
    monkeypatch.setenv("CENSUS_API_KEY", api_key)
    portal.faults = [503, "truncated"]
    asset_project.define_assets(make_acs_asset(portal, **params))
    stderr = asset_project.run("--debug", status=1).stderr
    assert expected_message in stderr
    assert not api_key or (api_key not in stderr and not find_files_containing(asset_project, api_key))


@on_warehouses
def test_census_metadata_tasks_load_catalog_variables_and_geographies(asset_project, portal):
    variables_table = "metadata.census_api_dataset_variables_metadata"
    asset_project.define_assets(
        make_sql_asset("count", f"CREATE TABLE counted AS SELECT count(*) AS n FROM {variables_table}"),
        make_task_asset("catalog", "census_catalog", {"base_url": portal.url}),
        make_task_asset("variables", "census_variables", {"base_url": portal.url, "identifier": "ACSDT5Y2021"}),
    )
    for _ in range(2):
        asset_project.run()
        assert asset_project.read_rows("counted") == [(121,)]
    catalog_rows = asset_project.query(
        "SELECT dataset_base_url, vintage FROM metadata.census_api_metadata WHERE is_aggregate"
    )
    assert catalog_rows == [(f"{portal.url}/data/2021/acs/acs5", 2021)]
    assert asset_project.query(f"SELECT label FROM {variables_table} WHERE variable = 'B01_002E'") == [("It's 2",)]
    assert asset_project.read_rows("metadata.census_api_dataset_geographies_metadata", "name, requires") == [
        ("county", '["state"]')
    ]
    assert not find_files_containing(asset_project, API_KEY)


def test_census_time_series_is_extracted_although_modified_is_unchanged(asset_project, portal):
    portal.is_time_series = True
    asset_project.define_assets(make_acs_asset(portal))
    asset_project.run()
    portal.value_overrides = {("003", "B01_001E"): "7"}
    assert asset_project.run_for_results()["acs"]["metadata"]["new_rows"] == 1
    assert asset_project.read_column(CLEAN_TABLE, "b01_001e") == [7, 1001, 5001]


@pytest.mark.parametrize("variable_count", [1, 60])
def test_census_without_geography_extracts_national_row(asset_project, portal, variable_count):
    names = [f"B01_{number:03}E" for number in range(1, variable_count + 1)]
    definition = make_acs_asset(portal, variables=names)
    del definition["params"]["geography"]
    asset_project.define_assets(definition)
    asset_project.run()
    assert asset_project.read_rows(CLEAN_TABLE, ", ".join(names)) == [tuple(range(1, variable_count + 1))]


@on_warehouses
def test_census_int_variables_are_integers_unless_values_have_decimals(asset_project, portal):
    portal.variables["B01_002E"]["predicateType"] = "float"
    portal.value_overrides = {("001", "B01_001E"): "9007199254740993", ("001", "B01_003E"): "35.5"}
    asset_project.define_assets(make_acs_asset(portal, variables="B01_002E, B01_003E", group="B01"))
    asset_project.run()
    [row] = asset_project.query(
        f"SELECT b01_001e, b01_001m, b01_002e, b01_003e FROM {CLEAN_TABLE} WHERE county = '001'"
    )
    assert list(map(repr, row)) == ["9007199254740993", "1001", "1002.0", "35.5"]


def test_census_deleted_sql_file_is_generated_with_declared_types(asset_project, portal):
    portal.variables["B01_001E"]["predicateType"] = "float"
    asset_project.define_assets(make_acs_asset(portal))
    asset_project.run()
    portal.variables["B01_001E"]["predicateType"] = "int"
    (asset_project.directory / SQL_FILE).unlink()
    asset_project.run()
    assert repr(asset_project.read_column(CLEAN_TABLE, "b01_001e")) == "[1001, 3001, 5001]"


def test_census_removed_variable_fails_but_absent_reason_column_does_not(asset_project, portal):
    portal.value_overrides = {("001", "B01_001E"): "-666666666"}
    asset_project.define_assets(make_acs_asset(portal))
    asset_project.run()
    portal.modified, portal.value_overrides = "2023-01-01", {}
    assert asset_project.run_for_results()["acs"]["warnings"] == []
    asset_project.define_assets(make_acs_asset(portal, variables="NAME"))
    assert "the source no longer has: b01_001e, b01_001e_reason." in asset_project.run_failing()
    assert asset_project.read_column(CLEAN_TABLE, "b01_001e") == [1001, 3001, 5001]


def test_census_group_with_allow_empty_accepts_response_without_header(asset_project, portal):
    asset_project.define_assets(make_acs_asset(portal, variables=[], group="B01", allow_empty=True))
    asset_project.run()
    portal.modified, portal.counties = "2023-01-01", []
    asset_project.run()
    assert asset_project.read_rows(CLEAN_TABLE, "county, b01_001e") == []


def test_census_variables_empty_list_keeps_stored_rows(asset_project, portal):
    params = {"base_url": portal.url, "identifier": "2021/acs/acs5"}
    asset_project.define_assets(make_task_asset("variables", "census_variables", params))
    asset_project.run()
    portal.variables = {}
    assert "lists no variables, but the last run found some" in asset_project.run_failing()
    assert len(asset_project.read_rows("metadata.census_api_dataset_variables_metadata")) == 121
