"""The keys of `--json` output and lineage.json, which are a stable interface for users' scripts."""

import json

import pytest

from tests.support.project import CliProject
from tests.support.rules import write_clinic

STATUS_KEYS = "asset stale reasons work last_run failures notes metadata history stale_partitions"


@pytest.fixture(scope="module")
def built_project(tmp_path_factory):
    project = write_clinic(CliProject(tmp_path_factory.mktemp("project")))
    project.run()
    return project


def join_keys(content, path):
    for key in path:
        content = content[key]
    return " ".join(content)


@pytest.mark.parametrize(
    ("command", "path", "expected"),
    [
        ("run", (), "assets"),
        ("run", ("assets", 0), "asset partition status metadata warnings failures"),
        ("plan", (), "assets"),
        ("plan", ("assets", 0), STATUS_KEYS),
        ("status", (), "daemon assets former_states"),
        ("status", ("daemon",), "running pid"),
        ("status", ("assets", 0), STATUS_KEYS),
        ("status", ("assets", 0, "history", 0), "ended seconds succeeded partition"),
        ("validate", (), "problems warnings files"),
        ("check-tables", (0,), "output table rows expected state"),
        ("delete-tables", (0,), "name table dump records deleted source_present"),
        (
            "quality",
            (),
            "startTimestamp endTimestamp executionTime executionTimeSeconds CheckResults Metadata Overview",
        ),
    ],
)
def test_json_output_each_command_has_frozen_keys(built_project, command, path, expected):
    assert join_keys(json.loads(built_project.run(command, "--json").stdout), path) == expected


def test_lineage_json_has_frozen_keys(built_project):
    built_project.run("docs")
    [path] = built_project.directory.rglob("lineage.json")
    content = json.loads(path.read_text())
    assert " ".join(content["assets"][0]) == "asset task_type group description depends_on state runs"
    assert {" ".join(table) for table in content["tables"]} == {
        "name kind assets description reference sql key columns reads"
    }
    assert {" ".join(column) for table in content["tables"] for column in table["columns"]} == {
        "name type description reference expression how sources origins"
    }
