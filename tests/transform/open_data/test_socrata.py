"""Tests of the `socrata` task and its raw, standardized and clean tables, against a fake Socrata portal."""

import json
from datetime import datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.asset_project import AssetProject, make_export_asset, make_sql_asset, make_task_asset, on_warehouses
from tests.support.daemon import Daemon
from tests.support.portals import APP_TOKEN, DATASET_ID, FakeSocrata, serve_portal

RAW_TABLE, CLEAN_TABLE = "data_raw.permits", "clean.permits_clean"
SQL_FILE = "models/standardized/permits_standardized.sql"


@pytest.fixture
def portal():
    with serve_portal(FakeSocrata) as portal:
        portal.publish_rows((1, "A"), (2, "X"), id="number", state="text")
        yield portal


def make_permits_asset(portal, checks=(), **params):
    """Return the `socrata` asset `permits`. A parameter that is None is omitted."""
    default_params = {"table_id": DATASET_ID, "table_name": "permits", "domain": portal.url, "key": "id"}
    task_params = {name: value for name, value in (default_params | params).items() if value}
    return make_task_asset("permits", "socrata", task_params, checks=list(checks), retries=0)


def read_extract_flags(asset_project):
    """Return, for each run in the metadata table, whether it extracted the data."""
    rows = asset_project.query("SELECT data_pulled_this_check FROM metadata.table_metadata ORDER BY id")
    return [was_extracted for (was_extracted,) in rows]


@on_warehouses
@pytest.mark.parametrize("token", [None, APP_TOKEN])
def test_socrata_first_extract_fills_each_layer_and_rerun_adds_no_rows(asset_project, portal, token):
    column_types = {"id": "number", "zip": "text", "cost": "number", "issued": "calendar_date"}
    column_types |= {"order": "checkbox", "the_geom": "point", "pin": "number", ":@computed_region_x": "text"}
    portal.publish_rows(
        (1, "02818", "12.5", "2024-01-02T03:04:05.000", "true", "POINT (1 2)", "007", 'a, "b"\nc'),
        (2, "NA", None, None, None, None, "8", " é\\ "),
        (3, None, "7", None, "false", None, None, None),
        **column_types,
    )
    feature = make_sql_asset("feature", f"CREATE TABLE feature.total AS SELECT sum(cost) AS n FROM {CLEAN_TABLE}")
    asset_project.define_assets(feature, make_permits_asset(portal, app_token=token, page_size=2))
    assert asset_project.run_for_results()["permits"]["metadata"]["row_count"] == 3
    first_row, second_row, _ = asset_project.read_rows(CLEAN_TABLE)
    assert first_row[:8] == (1, "02818", 12.5, datetime(2024, 1, 2, 3, 4, 5), True, "POINT (1 2)", "007", 'a, "b"\nc')
    assert first_row[8] == datetime(2023, 11, 14, 22, 15, 20) < first_row[9]
    assert second_row[:8] == (2, "NA", None, None, None, None, "8", " é\\ ")
    assert asset_project.read_rows("feature.total") == [(19.5,)]
    assert sorted(asset_project.query(asset_project.read_text(SQL_FILE)), key=repr) == asset_project.read_rows(
        CLEAN_TABLE
    )
    assert asset_project.read_rows("standardized.permits_standardized") == asset_project.read_rows(CLEAN_TABLE)
    assert ("POST" in dict(portal.requests)) == bool(token)

    portal.requests.clear()
    assert asset_project.build_assets() == ["permits"]
    assert portal.requests == [("GET", f"/api/views/{DATASET_ID}")]
    assert read_extract_flags(asset_project) == [True, False]
    portal.publish_rows(*portal.rows)
    assert asset_project.build_assets() == ["permits"]
    assert len(asset_project.read_rows(RAW_TABLE)) == 3


@on_warehouses
def test_socrata_reverted_value_and_deleted_record_remain_in_raw_history(asset_project, portal):
    asset_project.define_assets(make_permits_asset(portal))
    asset_project.run()
    portal.publish_rows((1, "B"), (2, "X"))
    asset_project.run()
    assert asset_project.read_rows(CLEAN_TABLE, "id, state") == [(1, "B"), (2, "X")]
    # A restored dataset can have an earlier update time.
    portal.publish_rows((1, "A"), step=-500)
    metadata = asset_project.run_for_results()["permits"]["metadata"]
    assert (metadata["new_rows"], metadata["removed_rows"]) == (1, 2)
    assert asset_project.read_rows(CLEAN_TABLE, "id, state") == [(1, "A")]
    history = asset_project.query(
        f"SELECT id, state, source_data_removed IS NULL FROM {RAW_TABLE} ORDER BY 1, ingestion_check_time"
    )
    assert history == [("1", "A", False), ("1", "B", False), ("1", "A", True), ("2", "X", False)]


@settings(max_examples=6)
@given(st.lists(st.dictionaries(st.integers(1, 5), st.sampled_from(["A", "B", None])), min_size=3, max_size=4))
def test_socrata_clean_table_equals_source_after_random_updates(tmp_path_factory, snapshots):
    project, version_count, previous_rows = AssetProject(tmp_path_factory.mktemp("project")), 0, {}
    with serve_portal(FakeSocrata) as portal:
        project.define_assets(make_permits_asset(portal, page_size=2, allow_empty=True))
        for rows_by_id in snapshots:
            portal.publish_rows(*rows_by_id.items(), id="number", state="text")
            project.run()
            assert project.read_rows(CLEAN_TABLE, "id, state") == sorted(rows_by_id.items())
            version_count, previous_rows = version_count + len(rows_by_id.items() - previous_rows.items()), rows_by_id
            assert len(project.read_rows(RAW_TABLE)) == version_count


@on_warehouses
def test_socrata_schema_changes_preserve_user_edits_to_sql_file(asset_project, portal):
    view = make_sql_asset("view", f"CREATE VIEW seen AS SELECT id FROM {CLEAN_TABLE}")
    asset_project.define_assets(make_permits_asset(portal), view)
    asset_project.run()
    edited_sql = asset_project.read_text(SQL_FILE).replace('"state",', "lower(state) AS phase,")
    asset_project.write(SQL_FILE, edited_sql)
    portal.publish_rows(("A", 1, 2.5), ("X", 2, None), state="text", id="number", fee="number")
    assert "has new columns: fee" in asset_project.run().stderr
    assert asset_project.read_rows(CLEAN_TABLE, "id, phase, fee") == [(1, "a", 2.5), (2, "x", None)]
    assert len(asset_project.read_rows(RAW_TABLE)) == 3
    portal.publish_rows((1, 2.5), id="number", fee="number")
    asset_project.define_assets(make_permits_asset(portal, optional_columns="state"), view)
    asset_project.run()
    assert asset_project.read_rows(CLEAN_TABLE, "id, phase, fee") == [(1, None, 2.5)]
    assert asset_project.read_text(SQL_FILE) == edited_sql

    asset_project.query("CREATE TABLE names AS SELECT '1' AS id, 'one' AS name")
    asset_project.write(SQL_FILE, f"SELECT permits.id, name FROM {RAW_TABLE} JOIN names USING (id); -- mine\n")
    portal.faults = [404]
    asset_project.run_failing()
    assert asset_project.read_rows(CLEAN_TABLE) == [("1", "one")]
    asset_project.query("UPDATE names SET name = 'uno'")
    asset_project.run()
    assert (asset_project.read_rows(CLEAN_TABLE), asset_project.read_rows("seen")) == ([("1", "uno")], [("1",)])


@on_warehouses
def test_socrata_duplicate_records_and_keys_are_counted_in_warnings(asset_project, portal):
    asset_project.define_assets(make_permits_asset(portal))
    asset_project.run()
    portal.publish_rows((1, "A"), (1, "Z"), (None, None), (2, "X"), (2, "X"), (None, "P"), (None, "Q"))
    warnings = " ".join(asset_project.run_for_results()["permits"]["warnings"])
    assert asset_project.read_rows(CLEAN_TABLE, "id, state") == [(1, "Z"), (2, "X"), (None, "P"), (None, "Q")]
    for expected_message in (
        "duplicate records skipped: 1",
        "empty records skipped: 1",
        "no `key`: 2",
        "a duplicate `key`: 1",
    ):
        assert expected_message in warnings


@on_warehouses
def test_socrata_failed_check_keeps_tables_and_next_run_retries(asset_project, portal):
    checks = [
        {"range": {"column": "id", "max": 9}},
        {"columns": ["id", "state"], "severity": "warn"},
        {"sql": "SELECT * FROM data_raw.temp_permits WHERE state = 'bad'"},
        {"row_count": {"min": 1}, "table": CLEAN_TABLE},
    ]
    asset_project.define_assets(make_permits_asset(portal, checks), make_export_asset("out", CLEAN_TABLE, "out.csv"))
    asset_project.run()
    expected = asset_project.read_rows(RAW_TABLE), asset_project.read_rows(CLEAN_TABLE)
    portal.publish_rows((10, "bad", "new"), id="number", state="text", more="text")
    for _ in range(2):
        assert "1 of 1 rows have a value of id that is over 9" in asset_project.run_failing()
        assert (asset_project.read_rows(RAW_TABLE), asset_project.read_rows(CLEAN_TABLE)) == expected
    assert read_extract_flags(asset_project) == [True, False, False]
    asset_project.define_assets(make_permits_asset(portal))
    asset_project.run()
    assert asset_project.read_column(CLEAN_TABLE, "id") == [10]


@pytest.mark.parametrize("token", [None, APP_TOKEN])
def test_socrata_transient_faults_are_retried(asset_project, portal, token):
    portal.faults = [429, 503, None, 202, 202, 500, "stale", "truncated", None, 429]
    asset_project.define_assets(make_permits_asset(portal, app_token=token, page_size=1))
    asset_project.run()
    assert asset_project.read_column(CLEAN_TABLE, "id") == [1, 2]


@pytest.mark.parametrize(
    ("faults", "expected_message"),
    [
        (["truncated"] * 3, "was interrupted"),
        (["truncated_without_length"], "is truncated"),
        ([429] * 8, "status 429, several times"),
        ([202] * 99, "still not ready after 0.5 seconds"),
        (["error"], "is not CSV"),
        ([400], "status 400 (Not now)"),
    ],
)
def test_socrata_failed_download_leaves_raw_table_unchanged(asset_project, portal, faults, expected_message):
    asset_project.define_assets(make_permits_asset(portal, page_size=1, timeout=0.5))
    asset_project.run()
    expected = asset_project.read_rows(RAW_TABLE)
    portal.publish_rows((1, "B"), (2, "Y"))
    portal.faults = [None, None, *faults]
    assert expected_message in asset_project.run_failing()
    assert asset_project.read_rows(RAW_TABLE) == expected
    portal.faults.clear()
    asset_project.run()
    assert asset_project.read_column(CLEAN_TABLE, "state") == ["B", "Y"]
    assert not list(asset_project.directory.glob(".carrot/**/*.parquet"))


def test_socrata_update_during_download_restarts_extract(asset_project, portal):
    portal.faults = [None, None, lambda: portal.publish_rows((2, "X"), (3, "Y"))]
    asset_project.define_assets(make_permits_asset(portal, page_size=1) | {"retries": None})
    assert "changed during the download" in asset_project.run().stderr
    assert asset_project.read_column(CLEAN_TABLE, "id") == [2, 3]


def test_socrata_server_page_limit_loses_no_rows(asset_project, portal):
    portal.max_page_rows = 1
    portal.publish_rows(*((number, "A") for number in range(4)))
    asset_project.define_assets(make_permits_asset(portal, app_token=APP_TOKEN, page_size=2))
    assert "Lower `page_size`" in asset_project.run_failing()
    asset_project.define_assets(make_permits_asset(portal, page_size=2))
    asset_project.run()
    assert asset_project.read_column(CLEAN_TABLE, "id") == [0, 1, 2, 3]


@on_warehouses
def test_socrata_lossy_cast_fails_until_sql_is_edited(asset_project, portal):
    asset_project.define_assets(make_permits_asset(portal))
    asset_project.run()
    for value in ("007", "N/A", 1.5):
        portal.publish_rows((value, "A"))
        assert f"{SQL_FILE} casts id to bigint, but 1 of its values" in asset_project.run_failing()
    assert len(asset_project.read_rows("standardized.permits_standardized")) == 2
    asset_project.write(SQL_FILE, asset_project.read_text(SQL_FILE).replace("bigint", "text"))
    asset_project.run()
    assert asset_project.read_column(CLEAN_TABLE, "id") == ["1.5"]


def test_socrata_without_update_time_extracts_again_with_cached_domain(asset_project, portal):
    portal.updated_at = None
    asset_project.define_assets(make_permits_asset(portal, domain=None, catalog_url=f"{portal.url}/api/catalog/v1"))
    asset_project.run()
    asset_project.run()
    assert [path for _, path in portal.requests].count("/api/catalog/v1") == 1
    assert (read_extract_flags(asset_project), len(asset_project.read_rows(RAW_TABLE))) == ([True, True], 2)


def test_socrata_geospatial_dataset_without_columns_keeps_geometry(asset_project, portal):
    expected_geometry = {"type": "Point", "coordinates": [1.5, 2]}
    portal.columns, portal.features = {}, [{"properties": {"ID": "01"}, "geometry": expected_geometry}]
    asset_project.define_assets(make_permits_asset(portal))
    asset_project.run()
    [(name, geometry)] = asset_project.read_rows(CLEAN_TABLE, "id, geometry")
    assert (name, json.loads(geometry)) == ("01", expected_geometry)


@on_warehouses
def test_socrata_assets_share_metadata_table_and_fail_independently(asset_project, portal):
    missing_asset = make_permits_asset(portal, table_id="zzzz-zzzz", table_name="lost") | {"asset_key": "lost"}
    second_asset = make_permits_asset(portal, table_name="again") | {"asset_key": "again"}
    asset_project.define_assets(missing_asset, make_permits_asset(portal), second_asset)
    assert asset_project.build_assets(status=1) == ["again", "permits"]
    asset_project.define_assets(
        make_export_asset("log", "metadata.table_metadata", "log.csv"), make_permits_asset(portal), second_asset
    )
    asset_project.run()
    assert len(asset_project.read_text("log.csv").splitlines()) == 5
    assert asset_project.read_column("metadata.table_metadata", "id") == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("params", "expected_message"),
    [
        ({"table_id": "zzzz-zzzz"}, "status 404 (Not found). Correct `table_id` or `domain`"),
        ({"app_token": "wr0ng-token"}, "Invalid app_token *** specified). Check `app_token`"),
        ({"key": "idd"}, "`key` names 'idd'"),
    ],
)
def test_socrata_invalid_parameter_is_named_in_error(asset_project, portal, params, expected_message):
    asset_project.define_assets(make_permits_asset(portal, **params))
    assert expected_message in asset_project.run_failing()


def test_socrata_rejects_unmanaged_table(asset_project, portal):
    asset_project.query(f"CREATE SCHEMA data_raw; CREATE TABLE {RAW_TABLE} AS SELECT 1 AS mine")
    asset_project.define_assets(make_permits_asset(portal))
    assert "carrot did not create data_raw.permits" in asset_project.run_failing()
    assert asset_project.read_rows(RAW_TABLE) == [(1,)]


def test_socrata_daemon_applies_source_update_and_sql_edit(asset_project, portal):
    schedule = {"schedule_kind": "cron", "schedule_params": {"cron_schedule": "* * * * * *"}}
    trigger = {"trigger_id": "often", "trigger_type": "schedule", "params": schedule}
    job = {"job_id": "job", "asset_selection": ["out"], "triggers": [trigger]}
    asset_project.define_assets(
        make_permits_asset(portal), make_export_asset("out", CLEAN_TABLE, "out.csv"), jobs=[job]
    )
    daemon = Daemon(asset_project)
    try:
        daemon.start()
        daemon.wait_until(lambda: "2,X" in asset_project.read_text("out.csv"))
        portal.publish_rows((3, "C"))
        asset_project.write(SQL_FILE, f"SELECT id FROM {RAW_TABLE}")
        daemon.wait_until(lambda: asset_project.read_text("out.csv") == "id\n3\n")
    finally:
        daemon.kill()


def test_socrata_lineage_links_clean_table_to_portal(asset_project, portal):
    asset_project.define_assets(make_permits_asset(portal))
    asset_project.run("docs", "--output", "site")
    asset_project.run()
    asset_project.run("docs", "--output", "site")
    tables = {table["name"]: table for table in json.loads(asset_project.read_text("site/lineage.json"))["tables"]}
    assert tables[CLEAN_TABLE]["columns"][1]["origins"] == [{"table": RAW_TABLE, "column": "state"}]
    assert tables[RAW_TABLE]["reference"] == f"{portal.url}/d/{DATASET_ID}"


@on_warehouses
def test_socrata_without_key_keeps_duplicate_records(asset_project, portal):
    asset_project.define_assets(make_permits_asset(portal, key=None))
    for copy_count, expected_raw_count in ((3, 3), (1, 3), (2, 4)):
        portal.publish_rows(*[(1, "A")] * copy_count)
        asset_project.run()
        assert (len(asset_project.read_rows(CLEAN_TABLE)), len(asset_project.read_rows(RAW_TABLE))) == (
            copy_count,
            expected_raw_count,
        )


@on_warehouses
def test_socrata_reserved_column_names_and_nul_characters_are_loaded(asset_project, portal):
    asset_project.define_assets(make_permits_asset(portal, optional_columns="state"))
    asset_project.run()
    column_types = dict.fromkeys(("source", "clean", "select", "xmin"), "text")
    portal.publish_rows((1, "a\0", "b", "c", "d"), id="number", **column_types)
    assert "no longer has the columns: state" in asset_project.run().stderr
    assert asset_project.read_rows(CLEAN_TABLE, 'source, clean, "select", xmin_') == [("a\ufffd", "b", "c", "d")]
    asset_project.write(SQL_FILE, f"SELECT id, '{RAW_TABLE}' AS origin FROM {RAW_TABLE}")
    asset_project.run()
    assert asset_project.read_rows(CLEAN_TABLE) == [("1", RAW_TABLE)]


def test_socrata_page_of_null_rows_does_not_end_pagination(asset_project, portal):
    portal.respond_with_csv = lambda header, rows: (
        200,
        "id\n" + "".join(f"{number or ''}\n" for (number,) in rows),
        {},
    )
    portal.publish_rows((1,), (None,), (None,), (None,), (2,), id="number")
    asset_project.define_assets(make_permits_asset(portal, page_size=2))
    assert "empty records skipped: 3" in asset_project.run().stderr
    assert asset_project.read_column(CLEAN_TABLE, "id") == [1, 2]


@on_warehouses
def test_socrata_added_check_and_clean_table_check_fail_run(asset_project, portal):
    asset_project.define_assets(make_permits_asset(portal))
    asset_project.run()
    asset_project.define_assets(make_permits_asset(portal, [{"range": {"column": "id", "max": 1}}]))
    assert "1 of 2 rows" in asset_project.run_failing()
    asset_project.define_assets(make_permits_asset(portal, [{"row_count": {"min": 2}, "table": CLEAN_TABLE}]))
    expected = asset_project.read_rows(RAW_TABLE)
    portal.publish_rows((3, "C"))
    assert "there are 1 rows" in asset_project.run_failing()
    assert asset_project.read_rows(RAW_TABLE) == expected


@on_warehouses
def test_socrata_removed_column_fails_until_sql_is_edited(asset_project, portal):
    asset_project.define_assets(make_permits_asset(portal))
    asset_project.run()
    expected_tables = asset_project.read_rows(RAW_TABLE), asset_project.read_rows(CLEAN_TABLE)
    portal.publish_rows((1, "B"), (2, "Y"), id="number", status="text")
    assert "the source no longer has: state. Nothing was changed" in asset_project.run_failing()
    assert (asset_project.read_rows(RAW_TABLE), asset_project.read_rows(CLEAN_TABLE)) == expected_tables
    asset_project.write(SQL_FILE, asset_project.read_text(SQL_FILE).replace('"state",', "status AS state,"))
    asset_project.run()
    assert asset_project.read_rows(CLEAN_TABLE, "id, state") == [(1, "B"), (2, "Y")]


def test_socrata_removed_column_that_sql_gained_automatically_fails(asset_project, portal):
    asset_project.define_assets(make_permits_asset(portal))
    asset_project.run()
    portal.publish_rows((1, "A", 5), id="number", state="text", fee="number")
    asset_project.run()
    portal.publish_rows((1, "A"), id="number", state="text")
    assert "the source no longer has: fee." in asset_project.run_failing()
    asset_project.write(SQL_FILE, asset_project.read_text(SQL_FILE).replace("other than:", "other than: fee"))
    asset_project.run()
    assert asset_project.read_rows(CLEAN_TABLE, "id, state") == [(1, "A")]


def test_socrata_deleted_sql_file_is_generated_from_current_columns(asset_project, portal):
    asset_project.define_assets(make_permits_asset(portal))
    asset_project.run()
    portal.publish_rows((1, "B"), id="number", status="text")
    (asset_project.directory / SQL_FILE).unlink()
    asset_project.run()
    assert "state" not in asset_project.read_text(SQL_FILE)
    assert asset_project.read_rows(CLEAN_TABLE, "id, status") == [(1, "B")]


@on_warehouses
def test_socrata_empty_response_keeps_tables_unless_allow_empty(asset_project, portal):
    asset_project.define_assets(make_permits_asset(portal))
    asset_project.run()
    expected_tables = asset_project.read_rows(RAW_TABLE), asset_project.read_rows(CLEAN_TABLE)
    portal.publish_rows()
    assert "has no rows, but the last extract had 2" in asset_project.run_failing()
    assert "`allow_empty: true`" in asset_project.run_failing("--force")
    assert (asset_project.read_rows(RAW_TABLE), asset_project.read_rows(CLEAN_TABLE)) == expected_tables
    asset_project.define_assets(make_permits_asset(portal, allow_empty=True))
    asset_project.run()
    assert asset_project.read_rows(CLEAN_TABLE) == []
