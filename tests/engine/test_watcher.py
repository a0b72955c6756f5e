"""The daemon rebuilds assets when inputs change or schedules fire."""

from datetime import UTC, datetime, timedelta

import pytest

from tests.support.asset_project import (
    make_export_asset,
    make_load_asset,
    make_shell_asset,
    make_sql_asset,
    make_task_asset,
    on_warehouses,
)
from tests.support.daemon import Daemon

FAST_POLL_SETTINGS = {"quiet_seconds": 0.05, "sweep_seconds": 0.3}


@pytest.fixture
def daemon(asset_project):
    daemon = Daemon(asset_project)
    yield daemon
    daemon.kill()


def make_logging_asset(key, **options):
    """Return an asset that appends one line to `<key>.log` on each run."""
    return make_shell_asset(key, f"bash -c 'echo >> {key}.log'", **options)


@on_warehouses
def test_daemon_rebuilds_only_dependents_of_changed_files_sql_and_tables(asset_project, daemon):
    asset_project.query("CREATE TABLE factor AS SELECT 1 AS f")
    asset_project.write("in/1.csv", "n\n1\n")
    query = "CREATE OR REPLACE TABLE total AS SELECT sum(n * f) {} AS n FROM raw, factor"
    asset_project.write("total.sql", query.format(""))
    asset_project.define_assets(
        make_load_asset("raw", "in/*.csv"),
        make_task_asset("total", "sql", {"query": "total.sql", "is_file": True}),
        make_export_asset("out", "total", "in/../out.csv"),
        make_logging_asset("once"),
        make_shell_asset("failing", "bash -c 'echo >> failing.log; false'"),
        settings=FAST_POLL_SETTINGS,
    )
    daemon.start()

    def wait_for_total(total, build_count):
        daemon.wait_for_log("Built out", build_count)
        assert asset_project.read_text("out.csv") == f"n\n{total}\n"

    wait_for_total(1, 1)
    asset_project.write("in/2.csv", "n\n2\n")
    wait_for_total(3, 2)
    asset_project.write("total.sql", "SELEC")
    daemon.wait_for_log("total.sql:1")
    asset_project.write("total.sql", query.format("+ 100"))
    wait_for_total(103, 3)
    daemon.wait_until(lambda: not asset_project.try_query("UPDATE factor SET f = 2"))
    wait_for_total(106, 4)
    assert (asset_project.read_text("once.log"), asset_project.read_text("failing.log")) == ("\n", "\n")
    assert daemon.log.count("ERROR - failing:") == 1


def test_daemon_runs_schedules_and_backfills_partitions(asset_project, daemon):
    params = {"schedule_kind": "cron", "schedule_params": {"cron_schedule": "* * * * * *"}}
    trigger = {"trigger_id": "each_second", "trigger_type": "schedule", "params": params}
    start = datetime.now(UTC) - timedelta(seconds=3)
    partition_params = {"start": f"{start:%Y%m%d%H%M%S}", "fmt": "%Y%m%d%H%M%S", "cron_schedule": "* * * * * *"}
    asset_project.define_assets(
        make_logging_asset("scheduled"),
        make_logging_asset("dependent", depends_on="scheduled"),
        make_logging_asset("once"),
        make_sql_asset(
            "add", "CREATE TABLE IF NOT EXISTS t (k text);INSERT INTO t VALUES ('{{context.partition_key}}')"
        ),
        jobs=[{"job_id": "j", "asset_selection": ["scheduled"], "triggers": [trigger]}],
        partitions=[{"assets": ["add"], "params": partition_params}],
    )
    daemon.start()
    daemon.wait_for_log("Built dependent", 4)
    asset_project.run("stop")
    keys = asset_project.read_column("t", "k")
    assert len(keys) >= 6
    assert keys == [f"{start + timedelta(seconds=offset):%Y%m%d%H%M%S}" for offset in range(len(keys))]
    assert asset_project.read_text("once.log") == "\n"
