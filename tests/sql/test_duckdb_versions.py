"""DuckDB 1.x, which OHDSI's R packages use, opens each file that carrot creates."""

import json
import re
import subprocess
import sys
import venv
from pathlib import Path

import duckdb
import pytest

from tests.support.asset_project import make_load_asset, make_sql_asset, make_task_asset
from tests.support.project import CARROT_EXECUTABLE
from tests.support.rules import write_clinic
from tests.support.targets import on_targets

REQUIREMENT = "duckdb==1.5.*"
QUERY_SCRIPT = """
import duckdb, json, sys
assert duckdb.__version__.startswith("1.5.")
print(json.dumps(duckdb.connect(sys.argv[1], read_only=True).execute(sys.argv[2]).fetchall()))
"""
PLUGIN = """
import carrot

@carrot.task("create")
class Create(carrot.Task):
    def run(self):
        with self._resources["duckdb"].get_connection() as connection:
            connection.execute("CREATE TABLE visits AS SELECT 1 AS id")
"""


@pytest.fixture(scope="module")
def query_with_duckdb_1(tmp_path_factory):
    directory = tmp_path_factory.mktemp("duckdb-1")
    venv.create(directory)
    python = directory / "bin/python"
    pip = [sys.executable, "-m", "pip", "--python", python]
    subprocess.run([*pip, "install", "--quiet", "--no-compile", REQUIREMENT], check=True)

    def run_query(path, query):
        return json.loads(subprocess.check_output([python, "-I", "-c", QUERY_SCRIPT, path, query]))

    return run_query


@on_targets("duckdb")
def test_omop_output_opens_in_duckdb_1(project, query_with_duckdb_1):
    write_clinic(project).run()
    query = "SELECT year_of_birth FROM cdm.person ORDER BY 1"
    assert query_with_duckdb_1(project.database_path, query) == [[1975], [1980]]


@pytest.mark.parametrize(
    "definition",
    [
        make_load_asset("visits", "visits.csv"),
        make_sql_asset("visits", "CREATE VIEW visits AS SELECT 1 AS id"),
        make_task_asset("visits", "create", {}),
    ],
)
def test_warehouse_created_by_asset_opens_in_duckdb_1(asset_project, query_with_duckdb_1, definition):
    asset_project.write("visits.csv", "id\n1\n")
    asset_project.write("tasks.py", PLUGIN)
    asset_project.define_assets(definition, plugins=["tasks.py"])
    asset_project.run()
    assert query_with_duckdb_1(asset_project.directory / "warehouse.duckdb", "FROM visits") == [[1]]


def test_type_that_duckdb_1_lacks_is_named_in_the_error(asset_project):
    asset_project.define_assets(make_sql_asset("values", "CREATE TABLE t AS SELECT 1::VARIANT AS v"))
    assert "cannot hold a VARIANT column. Cast it" in asset_project.run_failing()


def test_existing_duckdb_2_file_keeps_its_types(asset_project):
    asset_project.query("CREATE TABLE source AS SELECT 1::VARIANT AS v")
    asset_project.define_assets(make_sql_asset("values", "CREATE TABLE t AS FROM source"))
    asset_project.run()
    assert asset_project.read_rows("t", "v::int") == [(1,)]


@on_targets("duckdb")
def test_documented_conversion_output_opens_in_duckdb_1(project, query_with_duckdb_1, monkeypatch):
    duckdb.connect(project.database_path).close()
    write_clinic(project).run()
    page = (Path(__file__).parents[2] / "docs/databases.md").read_text()
    monkeypatch.chdir(project.directory)
    [commands] = re.findall(r"```sh\n(.*?COPY FROM DATABASE.*?)```", page, re.DOTALL)
    monkeypatch.setenv("PATH", str(Path(CARROT_EXECUTABLE).parent), prepend=":")
    subprocess.run(["bash", "-ec", commands], check=True)
    project.run()
    assert query_with_duckdb_1(project.database_path, "SELECT count(*) FROM cdm.person") == [[2]]
    assert project.database_path.stat().st_mode & 0o777 == 0o600
