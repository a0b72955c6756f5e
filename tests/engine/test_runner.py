"""Building a graph of assets directly, without a config or the CLI."""

import os
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from carrot.engine.context import Context, Outcome
from carrot.engine.graph import Asset, Graph
from carrot.engine.ledger import Ledger
from carrot.engine.runner import build_assets
from carrot.engine.task import Task
from carrot.errors import CarrotError, ConfigError


class CopyTask(Task):
    source: Path
    target: Path
    suffix: str = ""

    def reads(self, context):
        return [self.source]

    def writes(self):
        return [self.target]

    def run(self, context):
        self.target.write_text(self.source.read_text() + self.suffix)
        return Outcome()


def build_and_get_statuses(directory, suffix=""):
    first = CopyTask(source=directory / "a", target=directory / "b", suffix=suffix)
    second = CopyTask(source=directory / "b", target=directory / "c")
    graph = Graph([Asset("second", second, "c", ("first",)), Asset("first", first, "b")])
    with closing(Ledger(directory / ".carrot")) as ledger:
        return [result.status for result in build_assets(graph, Context(ledger))]


def test_build_assets_builds_only_stale_assets(tmp_path):
    (tmp_path / "a").write_text("1")
    assert build_and_get_statuses(tmp_path) == ["built", "built"]
    os.utime(tmp_path / "a", (0, 0))
    assert build_and_get_statuses(tmp_path) == ["fresh", "fresh"]
    (tmp_path / "b").unlink()
    assert build_and_get_statuses(tmp_path) == ["built", "fresh"]
    assert build_and_get_statuses(tmp_path, "!") == ["built", "built"]
    assert (tmp_path / "c").read_text() == "1!"


def test_build_assets_failure_blocks_dependents(tmp_path):
    assert build_and_get_statuses(tmp_path) == ["failed", "blocked"]


def test_ledger_with_newer_version_raises(tmp_path):
    (tmp_path / ".carrot").mkdir()
    with closing(sqlite3.connect(tmp_path / ".carrot/ledger.sqlite")) as connection:
        connection.execute("PRAGMA user_version = 99")
    with pytest.raises(CarrotError, match="newer carrot"):
        Ledger(tmp_path / ".carrot").get_last_run("b")


@pytest.mark.parametrize(("parent", "message"), [("a", "form a cycle"), ("bb", "unknown asset 'bb'")])
def test_graph_with_invalid_dependency_raises(parent, message):
    with pytest.raises(ConfigError, match=message):
        Graph([Asset("a", Task(), "a", ("b",)), Asset("b", Task(), "b", (parent,))])
