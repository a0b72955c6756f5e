"""Partitions of one asset that write to the same table or file."""

from datetime import date, datetime

import pytest

from tests.support.asset_project import (
    make_export_asset,
    make_load_asset,
    make_shell_asset,
    make_sql_asset,
    make_task_asset,
    on_warehouses,
)
from tests.support.older_reader import use_older_reader
from tests.support.stored_project import make_appending_sql_asset, make_logging_shell_asset

PARTITION_KEY = "{{context.partition_key}}"
MONTHS = ["2024-01-01", "2024-02-01", "2024-03-01"]
VISIT_PARTITIONS = [f"visits[{month}]" for month in MONTHS]


def define_monthly_assets(asset_project, *assets, partitioned=("visits",)):
    partition_params = {"start": MONTHS[0], "end": "2024-04-01", "schedule_type": "MONTHLY"}
    asset_project.define_assets(*assets, partitions=[{"assets": list(partitioned), "params": partition_params}])


def write_monthly_files(asset_project, *texts):
    for month, text in zip(MONTHS, texts or ["id\n1\n2\n"] * 3, strict=True):
        asset_project.write(f"{month}.csv", text)


def make_visits_asset(**options):
    return make_load_asset("visits", f"{PARTITION_KEY}.csv", **options)


@on_warehouses
def test_partition_reload_keeps_other_partitions(asset_project):
    write_monthly_files(asset_project)
    define_monthly_assets(asset_project, make_visits_asset(), make_appending_sql_asset("counts", "visits"))
    assert (asset_project.build_assets(), asset_project.build_assets()) == (["counts", *VISIT_PARTITIONS], [])
    asset_project.write(f"{MONTHS[1]}.csv", "id\n7\n")
    assert (asset_project.build_assets(), asset_project.build_assets()) == (["counts", VISIT_PARTITIONS[1]], [])
    expected = [(1, MONTHS[0]), (1, MONTHS[2]), (2, MONTHS[0]), (2, MONTHS[2]), (7, MONTHS[1])]
    assert (asset_project.read_rows("visits"), asset_project.read_column("counts", "row_count")) == (expected, [5, 6])
    # After any write to the warehouse, the table's checksum is computed by a scan.
    asset_project.query("CREATE TABLE unrelated (id int)")
    assert asset_project.build_assets() == []
    asset_project.run("run", "--force")
    assert asset_project.read_rows("visits") == expected


@on_warehouses
@pytest.mark.parametrize(
    "statement",
    [
        "DROP TABLE visits",
        "UPDATE visits SET id = 9 WHERE id = 1",
        "INSERT INTO visits (id) VALUES (9)",
        "ALTER TABLE visits DROP COLUMN carrot_partition",
    ],
)
def test_partitions_are_reloaded_after_external_table_change(asset_project, statement):
    write_monthly_files(asset_project)
    define_monthly_assets(asset_project, make_visits_asset())
    asset_project.run()
    asset_project.query(statement)
    assert (asset_project.build_assets(), asset_project.build_assets()) == (VISIT_PARTITIONS, [])
    assert asset_project.read_column("visits", "id") == [1, 1, 1, 2, 2, 2]


@on_warehouses
def test_partitions_with_different_columns_and_types_are_merged(asset_project):
    write_monthly_files(
        asset_project,
        "id,dose,seen,note\n1,1,2024-01-05,\n",
        "id,Dose,seen,note,ward\n2,1.5,2024-02-05 10:00,7,North\n",
        "id,dose,note\n3,2,\n",
    )
    define_monthly_assets(asset_project, make_visits_asset())
    assert (asset_project.build_assets(), asset_project.build_assets()) == (VISIT_PARTITIONS, [])
    assert asset_project.read_rows("visits", "id, dose, seen, note, ward") == [
        (1, 1.0, datetime(2024, 1, 5), None, None),
        (2, 1.5, datetime(2024, 2, 5, 10), 7, "North"),
        (3, 2.0, None, None, None),
    ]


@on_warehouses
def test_partition_with_conflicting_type_fails_until_columns_is_set(asset_project):
    write_monthly_files(asset_project, "zip\n10001\n", "zip\n02818\n", "zip\n10002\n")
    define_monthly_assets(asset_project, make_visits_asset())
    assert "Set its type under `columns`" in asset_project.run_failing()
    define_monthly_assets(asset_project, make_visits_asset(params={"columns": {"zip": "text"}}))
    asset_project.run()
    assert asset_project.read_column("visits", "zip") == ["02818", "10001", "10002"]


@on_warehouses
def test_partition_checks_ignore_other_partitions(asset_project):
    write_monthly_files(asset_project, "id\n1\n2\n", "id\n1\n1\n", "id\n1\n2\n")
    define_monthly_assets(asset_project, make_visits_asset(checks=[{"unique": "id"}, {"columns": ["id"]}]))
    assert "in visits, 1 of 2 rows duplicate" in asset_project.run_failing()
    assert asset_project.read_column("visits", "id") == [1, 1, 2, 2]


def test_partitions_with_same_yearly_table_name_are_merged(asset_project):
    write_monthly_files(asset_project)
    define_monthly_assets(asset_project, make_visits_asset(table="visits_{{#date}}" + PARTITION_KEY + "|%Y{{/date}}"))
    assert (asset_project.build_assets(), asset_project.build_assets()) == (VISIT_PARTITIONS, [])
    assert len(asset_project.read_rows("visits_2024")) == 6


@pytest.mark.parametrize(
    "downstream_asset",
    [
        make_export_asset("reader", "visits", f"out/{PARTITION_KEY}.csv"),
        make_shell_asset("reader", "true", depends_on=["visits"]),
    ],
)
def test_partitions_with_partitioned_dependent_replace_staging_table(asset_project, downstream_asset):
    write_monthly_files(asset_project, "day\n2024-01-05\n", "day\n2024-02-05\n", "day\n2024-03-05\n")
    define_monthly_assets(asset_project, make_visits_asset(), downstream_asset, partitioned=["visits", "reader"])
    asset_project.run()
    assert asset_project.read_rows("visits") == [(date(2024, 3, 5),)]
    define_monthly_assets(asset_project, make_visits_asset())
    asset_project.run()
    assert len(asset_project.read_rows("visits")) == 3


@on_warehouses
@pytest.mark.parametrize(("drops_last_row", "dependents"), [(False, []), (True, ["a", "counts"])])
def test_partition_reload_runs_dependents_only_if_rows_differ(asset_project, drops_last_row, dependents):
    write_monthly_files(asset_project)
    command = make_logging_shell_asset("a", [], ["visits"])
    define_monthly_assets(asset_project, make_visits_asset(), make_appending_sql_asset("counts", "visits"), command)
    with use_older_reader(drops_last_row):
        asset_project.run()
    assert (asset_project.build_assets(), len(asset_project.read_rows("visits"))) == (
        [*dependents, *VISIT_PARTITIONS],
        6,
    )


@pytest.mark.parametrize(
    "assets",
    [
        [make_sql_asset("last", f"CREATE OR REPLACE TABLE latest AS SELECT {PARTITION_KEY} AS month")],
        [make_visits_asset(), make_export_asset("last", "visits", "visits.csv")],
        [
            make_task_asset(
                "last",
                "url_file_download",
                {"source_url": f"http://a.invalid/{PARTITION_KEY}", "destination_file_path": "a.csv"},
            )
        ],
    ],
)
def test_partitions_overwriting_unconsumed_output_are_rejected(asset_project, assets):
    define_monthly_assets(asset_project, *assets, partitioned=[asset["asset_key"] for asset in assets])
    assert "each partition of last overwrites" in asset_project.run_invalid()


@pytest.mark.parametrize(
    "query",
    [
        "CREATE OR REPLACE TABLE constant AS SELECT 1 AS n",
        f"CREATE OR REPLACE TABLE scratch AS SELECT {PARTITION_KEY} AS month; "
        "CREATE TABLE IF NOT EXISTS months (month text); INSERT INTO months FROM scratch",
    ],
)
def test_partitioned_sql_without_data_loss_is_accepted(asset_project, query):
    define_monthly_assets(asset_project, make_sql_asset("visits", query))
    assert asset_project.build_assets() == VISIT_PARTITIONS
