"""Data checks on warehouse tables."""

import pytest

from tests.support.asset_project import (
    make_export_asset,
    make_load_asset,
    make_shell_asset,
    make_sql_asset,
    on_warehouses,
)

VALID_CSV = "id,sex,age,zip\n1,F,30,02818\n2,M,,10001\n"
INVALID_CSV = "id,sex,age,zip\n1,Smith,-1,2818\n1,M,200,ABCDE\n,F,5,028180\n"
CHECK_BY_MESSAGE = {
    "1 of 3 rows have no ID": {"not_null": ["ID", "sex"]},
    "1 of 3 rows duplicate the key id": {"unique": "id"},
    "1 of 3 rows have a value of sex that is not listed": {"in_set": {"column": "sex", "values": ["F", "M"]}},
    "2 of 3 rows have a value of age that is under 0 or over 120": {"range": {"column": "age", "min": 0, "max": 120}},
    "2 of 3 rows have a value of zip whose length is": {"length": {"column": "zip", "min": 5, "max": 5}},
    "3 of 3 rows have a value of zip that does not match": {"pattern": {"column": "zip", "regex": "[0-9]{5}|x"}},
    "there are 3 rows, which is over 2": {"row_count": {"max": 2}},
    "returned 1": {"sql": "SELECT * FROM people WHERE age > {{params.oldest}};"},
}


@on_warehouses
def test_failed_checks_are_all_reported_and_table_is_unchanged(asset_project):
    checks = [*CHECK_BY_MESSAGE.values(), {"columns": ["zip", "id", "sex", "age"]}]
    asset_project.write("in.csv", VALID_CSV)
    asset_project.define_assets(
        make_load_asset("people", "in.csv", checks=checks),
        make_export_asset("out", "people", "out.csv"),
        params={"oldest": 120},
    )
    asset_project.run()
    asset_project.write("in.csv", INVALID_CSV)
    stderr = asset_project.run_failing()
    assert [message for message in CHECK_BY_MESSAGE if message not in stderr] == []
    assert "Smith" not in stderr
    assert asset_project.read_column("people", "id") == [1, 2]
    assert asset_project.read_text("out.csv") == VALID_CSV
    asset_project.write("in.csv", "id,sex,age,zip,more\n1,F,1,02818,x\n")
    assert "the columns more are not listed" in asset_project.run_failing()


@on_warehouses
def test_warn_check_publishes_table_and_reruns_if_its_inputs_change(asset_project):
    asset_project.write("known.csv", "n\n1\n")
    check = {"sql": "SELECT n FROM t EXCEPT SELECT n FROM known", "severity": "warn", "description": "all known"}
    asset_project.define_assets(
        make_sql_asset("t", "CREATE TABLE t AS SELECT 2 AS n", checks=[check]), make_load_asset("known", "known.csv")
    )
    assert "WARNING - t: the check all known failed" in asset_project.run().stderr
    assert asset_project.read_rows("t") == [(2,)]
    asset_project.write("known.csv", "n\n2\n")
    assert asset_project.run_for_results()["t"]["warnings"] == []


@pytest.mark.parametrize(
    ("definition", "message"),
    [
        (make_load_asset("t", "in.csv", checks=[{"notnull": "a"}]), "Did you mean 'not_null'?"),
        (make_load_asset("t", "in.csv", checks=[{"range": {"column": "a"}}]), "must have `min` or `max`"),
        (make_load_asset("t", "in.csv", checks=[{"unique": "a", "not_null": "a"}]), "must each be one of"),
        (make_load_asset("t", "in.csv", checks=[{"sql": "DELETE FROM t"}]), "must be a query"),
        (
            make_sql_asset("t", "CREATE TABLE a (n int); CREATE TABLE b (n int)", checks=[{"unique": "n"}]),
            "name its `table`",
        ),
        (make_shell_asset("t", "true", checks=[{"unique": "n"}]), "takes no `checks`"),
    ],
)
def test_invalid_check_is_rejected_with_location(asset_project, definition, message):
    asset_project.define_assets(definition)
    stderr = asset_project.run_invalid()
    assert message in stderr and "config.yml:" in stderr
