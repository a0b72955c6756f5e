"""Erasure after SIGKILL, and while a daemon is running."""

import signal
from functools import partial

import pytest

from tests.support.erasure import ERASED_ID, build_marked_project, find_traces, run_forget, write_marked_dump
from tests.support.faults import kill_at_replace
from tests.support.forking import run_forked


def kill_forget(project, path_pattern):
    arguments = ["etl", "--config", "config.yml", "forget", "--id", ERASED_ID, "--yes"]
    result = run_forked(project.directory, *arguments, setup=partial(kill_at_replace, path_pattern))
    assert result.returncode == -signal.SIGKILL, result.stderr


@pytest.mark.parametrize(
    ("project", "path_pattern", "resuming_id"),
    [
        ("directory", "*/person_ids.tsv", "unknown"),
        ("duckdb", "*/omop.duckdb", None),
        ("postgres", "*/catalogue.json", None),
        ("bclink", "*/loads.json", None),
    ],
    indirect=["project"],
)
def test_forget_when_killed_is_finished_by_next_command(project, path_pattern, resuming_id):
    build_marked_project(project)
    kill_forget(project, path_pattern)
    assert find_traces(project)
    if resuming_id:
        run_forget(project, resuming_id)
    else:
        project.run()
    assert find_traces(project) == []
    assert project.read_values("condition_occurrence", "person_id") == ["p1", "p2"]


def test_forget_with_running_daemon_excludes_person_from_later_dumps(project, daemon):
    build_marked_project(project, settings={"quiet_seconds": 0.1})
    daemon.start()
    daemon.wait_for_log("Listening")
    run_forget(project)
    write_marked_dump(project, "d2", 2021)
    daemon.wait_for_rows(4)
    project.run("stop")
    assert find_traces(project) == []
