"""Time partitions: their windows, backfills, shared staging tables and validation."""

import shutil
from datetime import datetime

import pytest

from carrot.config.loader import load_config
from carrot.pipeline.builder import build_project
from tests.support.asset_project import (
    make_export_asset,
    make_load_asset,
    make_shell_asset,
    make_sql_asset,
    on_warehouses,
)

DAILY_PARAMS = {"start": "2024-01-30", "end": "2024-02-02", "schedule_type": "DAILY"}
DAY_KEYS = ["2024-01-30", "2024-01-31", "2024-02-01"]
KEY_VARIABLE = "{{context.partition_key}}"


def list_windows(asset_project, now, jobs=(), **params):
    asset_project.define_assets(
        make_shell_asset("a", "true"), partitions=[{"assets": ["a"], "params": params}], jobs=list(jobs)
    )
    graph = build_project(load_config(asset_project.directory / "config.yml")).graph
    return graph.assets["a"].partitions.list_windows(datetime.fromisoformat(now).timestamp())


@pytest.mark.parametrize(
    ("params", "now", "expected_keys"),
    [
        (DAILY_PARAMS, "2030-01-01T00:00Z", DAY_KEYS),
        (DAILY_PARAMS, "2024-01-31T23:59Z", DAY_KEYS[:1]),
        (DAILY_PARAMS | {"end_offset": 1}, "2024-01-31T23:59Z", DAY_KEYS[:2]),
        (DAILY_PARAMS | {"end_offset": -1}, "2024-02-01T00:00Z", DAY_KEYS[:1]),
        (DAILY_PARAMS | {"timezone": "Asia/Tokyo"}, "2024-01-31T15:00Z", DAY_KEYS[:2]),
        ({"start": "2024-01-01", "schedule_type": "MONTHLY"}, "2024-03-05T00:00Z", ["2024-01-01", "2024-02-01"]),
        ({"start": "2024-01-01", "schedule_type": "WEEKLY"}, "2024-01-14T00:00Z", ["2024-01-07"]),
        ({"start": "2023", "cron_schedule": "@yearly", "fmt": "%Y"}, "2025-01-01T00:00Z", ["2023", "2024"]),
        (
            {"start": "2024-10-27-00:00", "schedule_type": "HOURLY", "timezone": "Europe/London"},
            "2024-10-27T02:00Z",
            ["2024-10-27-00:00", "2024-10-27-01:00", "2024-10-27-01:00+0000"],
        ),
    ],
)
def test_list_windows_returns_windows_that_have_ended(asset_project, params, now, expected_keys):
    assert [window.key for window in list_windows(asset_project, now, **params)] == expected_keys


def test_partition_schedule_delays_window_until_hour_of_day(asset_project):
    params = {"schedule_kind": "partition", "schedule_params": {"hour_of_day": 6}}
    trigger = {"trigger_id": "t", "trigger_type": "schedule", "params": params}
    jobs = [{"job_id": "j", "asset_selection": "a", "triggers": [trigger]}]
    assert [
        len(list_windows(asset_project, f"2024-01-31T{clock_time}Z", jobs, **DAILY_PARAMS))
        for clock_time in ("05:59", "06:00")
    ] == [0, 1]


def test_backfill_builds_missing_partitions_and_isolates_failure(asset_project):
    command = "bash -c '[ ! -e stop-$1 ] && echo $2 >> log' _ " + KEY_VARIABLE + " {{context.partition_window_end}}"
    asset_project.define_assets(
        make_shell_asset("a", command),
        make_shell_asset("month", "true", depends_on=["a"]),
        partitions=[
            {"assets": ["a"], "params": DAILY_PARAMS},
            {"assets": ["month"], "params": {"start": "2024-01-01", "end": "2024-03-01", "schedule_type": "MONTHLY"}},
        ],
    )
    assert asset_project.build_assets("a", "--partition", DAY_KEYS[1]) == [f"a[{DAY_KEYS[1]}]"]
    assert asset_project.read_text("log") == "2024-02-01T00:00:00+00:00\n"
    assert "2 of its 3 partitions" in asset_project.run("plan").stdout
    asset_project.write(f"stop-{DAY_KEYS[0]}", "")
    assert asset_project.build_assets(status=1) == [f"a[{DAY_KEYS[2]}]", "month[2024-02-01]"]
    (asset_project.directory / f"stop-{DAY_KEYS[0]}").unlink()
    assert asset_project.build_assets() == [f"a[{DAY_KEYS[0]}]", "month[2024-01-01]"]
    assert asset_project.build_assets() == []
    assert asset_project.build_assets("a", "--partition", f"{DAY_KEYS[1]}..{DAY_KEYS[2]}") == [
        f"a[{key}]" for key in DAY_KEYS[1:]
    ]
    assert f"The keys are {DAY_KEYS[0]}..{DAY_KEYS[2]}" in asset_project.run_invalid("a", "--partition", "2024-13-01")


@on_warehouses
def test_partitions_sharing_staging_table_rebuild_only_stale_steps(asset_project):
    for index, key in enumerate(DAY_KEYS):
        asset_project.write(f"in/{key[5:]}.csv", f"n\n{index}\n")
    append_query = f"""CREATE TABLE IF NOT EXISTS whole (day date, n int);
        DELETE FROM whole WHERE day = {KEY_VARIABLE}; INSERT INTO whole SELECT {KEY_VARIABLE}, n FROM stage"""
    asset_project.define_assets(
        make_load_asset("stage", f"in/{{{{#date}}}}{KEY_VARIABLE}|%m-%d{{{{/date}}}}.csv"),
        make_export_asset("day", "stage", f"out/{KEY_VARIABLE}.csv"),
        make_sql_asset("append", append_query),
        make_export_asset("all", "whole", "all.csv"),
        partitions=[{"assets": ["stage", "day", "append"], "params": DAILY_PARAMS}],
    )
    asset_project.run()
    assert asset_project.build_assets() == []
    (asset_project.directory / f"out/{DAY_KEYS[0]}.csv").unlink()
    assert asset_project.build_assets() == [f"day[{DAY_KEYS[0]}]"]
    asset_project.write("in/01-31.csv", "n\n10\n")
    assert asset_project.build_assets() == ["all", *(f"{name}[{DAY_KEYS[1]}]" for name in ("append", "day", "stage"))]
    assert [asset_project.read_text(f"out/{key}.csv") for key in DAY_KEYS] == ["n\n0\n", "n\n10\n", "n\n2\n"]
    asset_project.query("DROP TABLE whole")
    asset_project.run()
    assert (asset_project.read_column("whole", "n"), asset_project.build_assets()) == ([0, 2, 10], [])


@pytest.mark.parametrize(
    ("params", "message"),
    [
        (DAILY_PARAMS | {"cron_schedule": "@daily"}, "either `schedule_type` or `cron_schedule`"),
        (DAILY_PARAMS | {"fmt": "%Y"}, "the same key"),
        (DAILY_PARAMS | {"start": "30/01/2024"}, "must be a date"),
        (DAILY_PARAMS | {"timezone": "Mars"}, "must name a time zone"),
    ],
)
def test_invalid_partition_params_are_rejected(asset_project, params, message):
    asset_project.define_assets(make_shell_asset("a", "true"), partitions=[{"assets": ["a"], "params": params}])
    assert message in asset_project.run_invalid()


def test_staging_table_allows_partitioned_update_but_not_unpartitioned_read(asset_project):
    for index, key in enumerate(DAY_KEYS):
        asset_project.write(f"{key}.csv", f"n\n{index}\n")
    assets = [
        make_load_asset("stage", f"{KEY_VARIABLE}.csv"),
        make_sql_asset("add", "UPDATE stage SET n = n + 10"),
        make_export_asset("day", "stage", f"out/{KEY_VARIABLE}.csv"),
    ]
    asset_project.define_assets(*assets, partitions=[{"assets": ["stage", "add", "day"], "params": DAILY_PARAMS}])
    asset_project.run()
    shutil.rmtree(asset_project.directory / "out")
    assert (asset_project.build_assets(), asset_project.build_assets()) == ([f"day[{key}]" for key in DAY_KEYS], [])
    assert [asset_project.read_text(f"out/{key}.csv") for key in DAY_KEYS] == ["n\n10\n", "n\n11\n", "n\n12\n"]
    assets[2] = make_export_asset("day", "stage", "all.csv")
    asset_project.define_assets(*assets, partitions=[{"assets": ["stage", "add"], "params": DAILY_PARAMS}])
    assert "day would see only one" in asset_project.run_invalid()
