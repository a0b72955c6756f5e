"""The `grapher` task: stable ids, atomic upserts and validation of variables."""

import json

import polars as pl
import pytest

from carrot.errors import CarrotError
from carrot.transform.datasets.grapher_variables import read_variables
from carrot.transform.datasets.storage import DatasetDirectory
from tests.support.asset_project import make_sql_asset, make_task_asset, on_warehouses

VARIABLE_METADATA = {"unit": "", "origins": [{"title": "T", "producer": "P"}]}
VALUES_QUERY = """SELECT v.id, v.short_name, e.id, e.name, year, value, text_value
    FROM grapher.data_values
    JOIN grapher.variables v ON v.id = variable_id JOIN grapher.entities e ON e.id = entity_id
    ORDER BY 1, 3"""


def write_dataset(asset_project, name, metadata=VARIABLE_METADATA, **columns):
    directory = f"data/grapher/un/2024/{name}"
    fields = {column: {"title": column} | metadata for column in columns}
    asset_project.write(f"{directory}/index.json", "{}")
    asset_project.write(f"{directory}/t.meta.json", json.dumps({"fields": fields}))
    pl.DataFrame(columns).write_ipc(asset_project.directory / directory / "t.feather")
    return DatasetDirectory(asset_project.directory / directory)


def make_grapher_asset(name):
    return make_task_asset(name, "grapher", {"uri": f"data://grapher/un/2024/{name}"})


@on_warehouses
def test_grapher_upsert_ids_are_stable_and_never_reused(asset_project):
    count_asset = make_sql_asset("count", "CREATE TABLE counted AS SELECT count(*) AS n FROM grapher.data_values")
    asset_project.define_assets(count_asset, make_grapher_asset("a"))
    write_dataset(
        asset_project, "a", country=["Peru", "O'Land"], year=[2000, -500], x=[1.5, float("nan")], y=["a", None]
    )
    asset_project.run()
    assert asset_project.query(VALUES_QUERY) == [
        (1, "x", 1, "Peru", 2000, 1.5, None),
        (2, "y", 1, "Peru", 2000, None, "a"),
    ]
    assert asset_project.build_assets() == []

    asset_project.define_assets(count_asset, make_grapher_asset("a"), make_grapher_asset("b"))
    write_dataset(asset_project, "a", country=["O'Land", "Peru"], year=[-500, 2000], w=[7, None], x=[None, 2.5])
    asset_project.run("run", "a")
    write_dataset(asset_project, "b", country=["Peru"], year=[2000], x=[9])
    asset_project.run()
    previous_rows = asset_project.query(VALUES_QUERY)
    assert [row[:4] for row in previous_rows] == [(1, "x", 1, "Peru"), (3, "w", 2, "O'Land"), (4, "x", 1, "Peru")]
    assert asset_project.read_rows("counted") == [(3,)]

    asset_project.query("ALTER TABLE grapher.data_values RENAME COLUMN text_value TO other")
    write_dataset(asset_project, "a", country=["Chad"], year=[2000], y=[1])
    asset_project.run_failing()
    asset_project.query("ALTER TABLE grapher.data_values RENAME COLUMN other TO text_value")
    assert asset_project.query(VALUES_QUERY) == previous_rows
    asset_project.run()
    assert [row[:4] for row in asset_project.query(VALUES_QUERY)] == [(2, "y", 3, "Chad"), (4, "x", 1, "Peru")]


@pytest.mark.parametrize(
    ("columns", "metadata", "expected_message"),
    [
        ({"year": [1, 1]}, VARIABLE_METADATA, "1 rows have a duplicate country and year"),
        ({"year": ["1", "2"]}, VARIABLE_METADATA, "needs the columns `country` and `year`"),
        ({"country": ["A", None]}, VARIABLE_METADATA, "1 rows have no country or year"),
        ({"x": [1.0, float("inf")]}, VARIABLE_METADATA, "has an infinite value"),
        ({}, {"unit": ""}, "t.x has no `origins`"),
        ({}, {}, "t.x has no `unit`"),
        ({"y": [1, 2]}, VARIABLE_METADATA | {"title": "Same"}, "two variables have the title 'Same'"),
    ],
)
def test_read_variables_invalid_data_or_metadata_raises_error(asset_project, columns, metadata, expected_message):
    dataset = write_dataset(
        asset_project, "a", metadata, **{"country": ["A", "A"], "year": [1, 2], "x": [1, 2]} | columns
    )
    with pytest.raises(CarrotError, match=expected_message):
        read_variables(dataset)
