r"""A project of declared assets on DuckDB or PostgreSQL, and builders of asset definitions.

The `asset_project` fixture is an empty one. A typical test:

    @on_warehouses
    def test_file_to_table_csv_loads_rows(asset_project):
        asset_project.write("beds.csv", "number\n1\n2\n")
        asset_project.define_assets(make_load_asset("beds", "beds.csv"))
        assert asset_project.build_assets() == ["beds"]
        assert asset_project.read_column("beds", "number") == [1, 2]
"""

import json

import duckdb
import pytest
import yaml

from tests.support.duckdb_files import query_file
from tests.support.postgres import execute_sql
from tests.support.project import CliProject

on_warehouses = pytest.mark.parametrize("asset_project", ["duckdb", "postgres"], indirect=True)
on_postgres = pytest.mark.parametrize("asset_project", ["postgres"], indirect=True)


def make_task_asset(key, task_type, params, **asset_keys):
    """Return an entry of the config's `assets`. `asset_keys` are further keys, such as `depends_on`."""
    return {"asset_key": key, "task_type": task_type, "params": params} | asset_keys


def make_sql_asset(key, query, **asset_keys):
    """Return the definition of a `sql` asset."""
    return make_task_asset(key, "sql", {"query": query}, **asset_keys)


def make_load_asset(key, file, table=None, params=None, **asset_keys):
    """Return the definition of a `file_to_table` asset. `table` defaults to `key`."""
    default_params = {"source_file_uri": file, "destination_table_id": table or key}
    return make_task_asset(key, "file_to_table", default_params | (params or {}), **asset_keys)


def make_export_asset(key, table, file, **asset_keys):
    """Return the definition of a `table_to_file` asset."""
    return make_task_asset(key, "table_to_file", {"source_table_id": table, "destination_file_uri": file}, **asset_keys)


def make_shell_asset(key, command, params=None, **asset_keys):
    """Return the definition of a `shell_command` asset."""
    return make_task_asset(key, "shell_command", {"command": command} | (params or {}), **asset_keys)


def _format_result_key(result):
    return f"{result['asset']}[{result['partition']}]" if result["partition"] else result["asset"]


class AssetProject(CliProject):
    """A project whose warehouse is the PostgreSQL database at `url`, or else `warehouse.duckdb`."""

    def __init__(self, directory, url=None):
        super().__init__(directory)
        self.url = url

    @property
    def resources(self):
        """The config's `resources` section for this warehouse."""
        return [{"resource_kind": "postgres", "params": {"url": self.url}}] if self.url else []

    def define_assets(self, *assets, **sections):
        """Write config.yml with `assets` and any other top-level `sections`."""
        config = {"resources": self.resources, "assets": list(assets)} | sections
        self.write("config.yml", yaml.safe_dump(config, sort_keys=False))

    def read_text(self, name):
        """Return the text of the file at the relative path `name`."""
        return (self.directory / name).read_text()

    def run_for_results(self, *arguments, status=0):
        """Execute `run --json`, and return each result by its asset key, or by `key[partition]`."""
        results = json.loads(self.run("run", "--json", *arguments, status=status).stdout)["assets"]
        return {_format_result_key(result): result for result in results}

    def build_assets(self, *arguments, status=0):
        """Execute `run`, and return the sorted keys of the assets that it built."""
        results = self.run_for_results(*arguments, status=status)
        return sorted(name for name, result in results.items() if result["status"] == "built")

    def run_failing(self, *arguments):
        """Execute `run`, assert exit status 1 (a failed asset), and return stderr."""
        return self.run("run", *arguments, status=1).stderr

    def run_invalid(self, *arguments):
        """Execute `run`, assert exit status 2 (invalid config or usage), and return stderr."""
        return self.run("run", *arguments, status=2).stderr

    def query(self, sql):
        """Execute `sql` in the warehouse, and return its rows as tuples."""
        if self.url:
            return execute_sql(self.url, sql)
        return query_file(self.directory / "warehouse.duckdb", sql)

    def try_query(self, sql):
        """Execute `sql`. Return the `IOException` if another process has locked the DuckDB file, or else None."""
        try:
            self.query(sql)
        except duckdb.IOException as error:
            return error
        return None

    def read_rows(self, table, columns="*"):
        """Return the rows of `SELECT <columns> FROM <table>`, sorted by `repr`."""
        return sorted(self.query(f"SELECT {columns} FROM {table}"), key=repr)

    def read_column(self, table, column):
        """Return the sorted values of `column`, with nulls last."""
        return sorted((value for (value,) in self.read_rows(table, column)), key=lambda value: (value is None, value))
