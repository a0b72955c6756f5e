"""Builds that are killed, run concurrently, or fail to write."""

import itertools
import os
import resource
import shutil
import signal
import subprocess
from functools import partial

import pytest

from benchmarks.hospital import DumpSpec, write_dump
from tests.support.changing_project import ChangingProject
from tests.support.faults import kill_at_step, simulate_full_disk
from tests.support.forking import run_forked
from tests.support.kill_runner import kill_runs
from tests.support.project import CARROT_EXECUTABLE
from tests.support.targets import DirectoryProject

ETL_ARGUMENTS = ("etl", "--config", "config.yml")


@pytest.fixture
def changing_project(tmp_path):
    changing_project = ChangingProject(DirectoryProject(tmp_path / "site"), row_count=2000)
    changing_project.project.run()
    changing_project.check_readable()
    return changing_project


def add_dump(changing_project, row_count=2000):
    write_dump(changing_project.project.directory / "dumps/d1", DumpSpec(rows=row_count, seed=2))


def test_build_killed_at_random_times_recovers(tmp_path):
    assert kill_runs(DirectoryProject(tmp_path), min_kill_count=12, row_count=10_000, seed=1) >= 3


def test_build_killed_at_each_commit_and_publish_step_recovers(changing_project, tmp_path):
    add_dump(changing_project)
    changing_project.project.configure(merge_output=True)
    initial_directory, initial_person_ids = (
        shutil.copytree(changing_project.project.directory, tmp_path / "start"),
        changing_project.person_ids,
    )
    for step in itertools.count():
        exit_code = run_forked(
            changing_project.project.directory, *ETL_ARGUMENTS, setup=partial(kill_at_step, step)
        ).returncode
        changing_project.check_readable()
        changing_project.project.run()
        changing_project.check_complete()
        if exit_code != -signal.SIGKILL:
            break
        shutil.rmtree(changing_project.project.directory)
        shutil.copytree(initial_directory, changing_project.project.directory)
        changing_project.person_ids = initial_person_ids
    assert (exit_code, step > 12) == (0, True)


def test_build_concurrent_runs_on_same_output_are_serialized(changing_project):
    add_dump(changing_project, row_count=50_000)
    options = {"cwd": changing_project.project.directory, "stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    processes = [subprocess.Popen([CARROT_EXECUTABLE, *ETL_ARGUMENTS], **options) for _ in range(3)]
    logs = b"".join(process.communicate()[1] for process in processes)
    assert [process.returncode for process in processes] == [0, 0, 0]
    assert logs.count(b"Building") == 1
    changing_project.check_complete()


def test_build_sigterm_stops_run_and_next_run_completes(changing_project):
    add_dump(changing_project, row_count=50_000)
    changing_project.project.configure(number_of_rows_per_chunk=1)
    with subprocess.Popen(
        [CARROT_EXECUTABLE, *ETL_ARGUMENTS], cwd=changing_project.project.directory, stderr=subprocess.PIPE
    ) as process:
        next(line for line in process.stderr if b"Source files to map" in line)
        process.terminate()
        assert b"The next run finishes the work" in process.communicate(timeout=30)[1]
    changing_project.project.configure()
    changing_project.project.run()
    changing_project.check_complete()


def assert_failed_safely(changing_project, result, stats_before, expected_message):
    assert (result.returncode, expected_message in result.stderr) == (1, True), result.stderr
    assert "Traceback" not in result.stderr
    assert changing_project.project.stat_output_files() == stats_before


@pytest.mark.parametrize("max_file_bytes", [5_000, 100_000, 600_000])
def test_build_file_size_limit_keeps_previous_output(changing_project, max_file_bytes):
    add_dump(changing_project, row_count=20_000)
    stats_before, limit = changing_project.project.stat_output_files(), (max_file_bytes, max_file_bytes)
    result = changing_project.project.run_subprocess(
        *ETL_ARGUMENTS, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, limit)
    )
    assert_failed_safely(changing_project, result, stats_before, "run again")
    changing_project.project.run()
    changing_project.check_complete()


@pytest.fixture
def small_disk(request, tmp_path):
    """Mount a 32 MB tmpfs at `tmp_path`. Yield None if the parameter is "simulated" or mounting is denied."""
    mount_command = ["mount", "-t", "tmpfs", "-o", "size=32m", "tmpfs", tmp_path]
    if (
        request.param == "simulated"
        or not shutil.which("mount")
        or subprocess.run(mount_command, capture_output=True).returncode
    ):
        yield None
        return
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


@pytest.mark.parametrize("small_disk", ["tmpfs", "simulated"], indirect=True)
@pytest.mark.parametrize("free_bytes", [0, 300_000, 2_500_000])
def test_build_full_disk_keeps_previous_output(small_disk, changing_project, free_bytes):
    add_dump(changing_project, row_count=20_000)
    stats_before = changing_project.project.stat_output_files()
    if small_disk:
        filler_path = small_disk / "filler"
        with filler_path.open("wb") as file:
            os.posix_fallocate(file.fileno(), 0, shutil.disk_usage(small_disk).free - free_bytes)
        result = run_forked(changing_project.project.directory, *ETL_ARGUMENTS)
        filler_path.unlink()
    else:
        setup = partial(simulate_full_disk, free_bytes)
        result = run_forked(changing_project.project.directory, *ETL_ARGUMENTS, setup=setup)
    assert_failed_safely(changing_project, result, stats_before, "space")
    changing_project.project.run()
    changing_project.check_complete()
