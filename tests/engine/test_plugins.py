"""Custom tasks: discovery, staleness, access to resources and error reports."""

import os

import pytest

from carrot.engine import retries
from tests.support.asset_project import (
    make_export_asset,
    make_shell_asset,
    make_sql_asset,
    make_task_asset,
    on_warehouses,
)

PLUGIN = """
import carrot
from pathlib import Path

@carrot.task("repeat")
class Repeat(carrot.Task):
    source: Path
    times: int = 2

    def reads(self, context):
        return [self.source]

    def writes(self):
        return ["repeated.txt"]

    def run(self):
        Path("repeated.txt").write_text(self.source.read_text() * self.times)
        self._context.log.info("Repeating")
        return {"times": self.times}

@carrot.task("fill")
class Fill(carrot.Task):
    kind: str
    n: int

    def run(self, context):
        with self._resources[self.kind].get_connection() as connection:
            connection.cursor().execute(f"UPDATE t SET n = {self.n}")

@carrot.task("sql")
class Failing(carrot.Task):
    failure_mode: str

    def run(self):
        with open("attempts", "a") as file:
            file.write("x")
        if self.failure_mode == "explicit":
            raise ValueError("the ward is unknown")
        if self.failure_mode == "transient":
            raise ConnectionError
        return {"a": 1}["Smith"] if self.failure_mode == "library" else exit(3)
"""


def test_custom_task_reruns_only_if_input_or_code_changes(asset_project):
    asset_project.write("tasks.py", PLUGIN)
    asset_project.write("in.txt", "a")
    asset_project.define_assets(
        make_shell_asset("copy", "cp repeated.txt copy-{{twice.times}}.txt", {"inputs": "repeated.txt"}),
        make_task_asset("twice", "repeat", {"source": "in.txt", "times": "{{params.n}}"}),
        plugins=["tasks.py"],
        params={"n": 3},
    )
    assert "carrot.asset.twice - INFO - Repeating" in asset_project.run().stderr
    assert asset_project.read_text("copy-3.txt") == "aaa"
    asset_project.write("tasks.py", "# A comment\n" + PLUGIN)
    assert asset_project.build_assets() == []
    asset_project.write("tasks.py", PLUGIN.replace("Repeating", "Again"))
    assert asset_project.build_assets() == ["twice"]
    asset_project.write("in.txt", "b")
    assert asset_project.build_assets() == ["copy", "twice"]
    stderr = asset_project.run_invalid("--param", "n=many")
    assert "config.yml:" in stderr and "whole number" in stderr


@on_warehouses
def test_custom_task_uses_warehouse_and_parent_metadata(asset_project):
    asset_project.write("tasks.py", PLUGIN.replace('"sql"', '"failing"'))
    asset_project.define_assets(
        make_sql_asset("t", "CREATE TABLE t AS SELECT 0 AS n UNION ALL SELECT 0"),
        make_task_asset(
            "fill", "fill", {"kind": "postgres" if asset_project.url else "duckdb", "n": "{{t.row_count}}"}
        ),
        make_export_asset("out", "t", "out.csv", depends_on="fill"),
        plugins="tasks.py",
    )
    for _ in range(2):
        asset_project.run()
        assert asset_project.read_text("out.csv") == "n\n2\n2\n"


@pytest.mark.parametrize(
    ("failure_mode", "message", "attempt_count"),
    [
        ("explicit", "tasks.py:38: the ward is unknown", 1),
        ("library", "KeyError at", 1),
        ("transient", "ConnectionError at", 3),
        ("exit", "SystemExit at", 1),
    ],
)
def test_custom_task_failure_names_line_and_omits_source_values(
    asset_project, monkeypatch, failure_mode, message, attempt_count
):
    monkeypatch.setattr(retries, "INITIAL_RETRY_DELAY_SECONDS", 0)
    asset_project.write("tasks.py", PLUGIN.replace("exit(3)", "__import__('sys').exit(3)"))
    asset_project.define_assets(
        make_task_asset("f", "sql", {"failure_mode": failure_mode}),
        make_shell_asset("other", "touch other"),
        plugins="tasks.py",
    )
    stderr = asset_project.run_failing()
    assert message in stderr and "Smith" not in stderr
    assert (len(asset_project.read_text("attempts")), asset_project.read_text("other")) == (attempt_count, "")
    assert "Traceback" in asset_project.read_text(".carrot/logs/f.log")


@pytest.mark.parametrize("is_installed", [False, True])
def test_custom_task_loads_from_module_or_entry_point(asset_project, is_installed):
    asset_project.write("site/lab/tasks.py", PLUGIN)
    asset_project.write("in.txt", "a")
    if is_installed:
        asset_project.write("site/lab-1.dist-info/METADATA", "Name: lab\nVersion: 1\n")
        asset_project.write("site/lab-1.dist-info/entry_points.txt", "[carrot.tasks]\nrepeat = lab.tasks:Repeat\n")
    asset_project.define_assets(
        make_task_asset("r", "repeat", {"source": "in.txt"}), plugins=[] if is_installed else ["lab.tasks"]
    )
    result = asset_project.run_subprocess("etl", "--config", "config.yml", env=os.environ | {"PYTHONPATH": "site"})
    assert result.returncode == 0, result.stderr
    assert asset_project.read_text("repeated.txt") == "aa"


def test_custom_task_reruns_if_imported_module_changes(asset_project):
    asset_project.write("tasks.py", "from factors import FACTOR\n" + PLUGIN.replace("* self.times", "* FACTOR"))
    asset_project.write("in.txt", "a")
    asset_project.define_assets(make_task_asset("r", "repeat", {"source": "in.txt"}), plugins="tasks.py")
    for factor in (1, 2):
        asset_project.write("factors.py", f"FACTOR = {factor}")
        assert (asset_project.build_assets(), asset_project.read_text("repeated.txt")) == (["r"], "a" * factor)
