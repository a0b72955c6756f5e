"""Runs on a Dask cluster or in worker processes give the same output as local runs."""

import re
import shutil
import signal
import socket
import subprocess
import threading
import time
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import carrot
from benchmarks.hospital import DumpSpec, write_dump, write_rules
from carrot.omop.ingest import ingestor
from carrot.omop.mapping import file_mapper
from tests.support.climate_project import ClimateProject
from tests.support.cluster import run_dask_cluster
from tests.support.daemon import wait_until
from tests.support.dump_files import get_days, make_parquet, make_zip
from tests.support.erasure import ERASED_ID, configure_marked_project, find_traces, run_forget, write_marked_dump
from tests.support.examples import read_code_blocks
from tests.support.project import CliProject
from tests.support.rules import PEOPLE, make_clinic_rules, make_lab_rules, make_person_rules

DUMP_SPEC = DumpSpec(rows=20_000)
LOG_TIMESTAMP_LENGTH = len("2020-01-01 00:00:00 ")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with run_dask_cluster(tmp_path_factory.mktemp("cluster")) as processes:
        processes.workers = processes.add_workers(2)
        yield processes


@pytest.fixture(autouse=True)
def use_small_byte_ranges(monkeypatch):
    monkeypatch.setattr("carrot.extract.readers.table.MIN_RANGE_BYTES", 100)


def create_hospital_project(directory):
    project = CliProject(directory)
    write_dump(directory / "dumps/d1", DUMP_SPEC)
    write_rules(directory / "rules.json", DUMP_SPEC)
    return project


def read_output_files(project):
    return {name: (project.output / name).read_bytes() for name in project.stat_output_files()}


def run_local_copy(project, status=0):
    """Run a copy of `project` without a cluster. Return the copy, with the run's log as `stderr`."""
    local_project = CliProject(project.directory / "local")
    shutil.copytree(project.directory / "dumps", local_project.directory / "dumps")
    shutil.copy(project.directory / "rules.json", local_project.directory)
    local_project.stderr = local_project.run(status=status).stderr
    return local_project


def test_cluster_with_forgotten_person_equals_local_run(cluster, tmp_path):
    projects = [CliProject(tmp_path / name) for name in ("cluster", "local")]
    for project, options in zip(projects, (["--cluster", cluster.address], []), strict=True):
        write_marked_dump(project, "d1", other_ids=[f"p{index}" for index in range(20)])
        with (project.directory / "dumps/d1/events.csv").open("a") as file:
            file.write(f"\n{ERASED_ID},2020-04-01,A,," * 3)
        configure_marked_project(project)
        run_forget(project)
        project.run(*options)
        assert find_traces(project) == []
    assert read_output_files(projects[0]) == read_output_files(projects[1])


def test_cluster_file_sorted_by_person_matches_local_run(cluster, tmp_path):
    project = CliProject(tmp_path)
    rows = [f"{person_id},2020-01-02,{result}" for person_id in (1, 2, 3) for result in range(10_000)]
    people = "id,sex,born\n1,F,1990-01-01\n2,M,1991-01-01\n3,F,1992-01-01\n"
    project.write_dump("d1", people=people, labs="\n".join(["id,date,result", *rows]))
    project.write_rules(make_person_rules() | make_lab_rules())
    project.run("--cluster", cluster.address)
    assert read_output_files(project) == read_output_files(run_local_copy(project))
    assert len(project.read_table("measurement")) == len(rows)


def test_cluster_output_matches_local_run(cluster, tmp_path):
    project = create_hospital_project(tmp_path)
    with (tmp_path / "dumps/d1/labs.csv").open("a") as file:
        file.write("\n\nragged\n,,,,,,,,,,,,,,,,,,,,,,,,,x\n")
    project.run("--cluster", cluster.address)
    assert read_output_files(project) == read_output_files(run_local_copy(project))
    assert project.sum_summary("rows_read") > DUMP_SPEC.rows * 0.9
    assert "up to date" in project.run().stderr


@pytest.mark.parametrize(
    ("first_row", "middle_row", "last_row", "status"),
    [
        ("01/02/2020,1.234", "bad,1", "01/31/2020,1", 0),
        ('2020-01-02,"1,234"', "2020-01-02,x", '2020-01-02,"1,5"', 0),
        ("2020-01-02,1", '2020-01-02,"' + "a line of a note\n" * 40 + '"', "2020-01-02,2", 0),
        ("2020-01-02,1", '2020-01-02,"' + "1,2020-01-03,4\n" * 40 + '"', "2020-01-02,2", 1),
        ("31/01/2020,1", "01/02/2020,1", "01/31/2020,1", 1),
        ("2020-01-02,1", '2020-01-02,"open', "2020-01-02,2", 1),
        ("2020-01-02,1.025", '2020-01-02,"1,5"', "2020-01-02,2 mg", 0),
    ],
    ids=["date order", "decimals", "quoted lines", "quoted rows", "two date orders", "unclosed quote", "units"],
)
def test_cluster_format_inference_matches_local_run(cluster, tmp_path, first_row, middle_row, last_row, status):
    project, rows = CliProject(tmp_path), [*[first_row] * 20, middle_row, *[last_row] * 20]
    labs = "\ufeffA title\r\nid,date,result\r\n" + "".join(f"1,{row}\r\n" for row in rows)
    project.write_dump("d1", people="id,sex,born\n1,F,1990-01-01\n", labs=labs)
    project.write_rules(make_person_rules() | make_lab_rules())
    stderr = project.run("--cluster", cluster.address, status=status).stderr
    local_project = run_local_copy(project, status)
    assert read_output_files(project) == read_output_files(local_project)
    assert (
        stderr.splitlines()[-1][LOG_TIMESTAMP_LENGTH:] == local_project.stderr.splitlines()[-1][LOG_TIMESTAMP_LENGTH:]
    )
    assert status or len(project.read_table("measurement")) >= 40


@pytest.mark.parametrize("fill_value", [np.nan, -9999])
def test_cluster_zonal_statistics_match_local_run(cluster, tmp_path, fill_value):
    project, values = ClimateProject(tmp_path), np.random.default_rng(1).uniform(0, 9, (100, 4, 4))
    values[40:, 0, 0] = fill_value
    project.write_grid(values, storage={"chunksizes": (10, 2, 2)})
    project.write_shapes({"a": (0.3, 0.2, 2.4, 3.5), "b": (0, 0, 1, 1)})
    expected = project.run_zonal(statistics="mean,max")
    stderr = project.run("run", "--force", "--cluster", cluster.address).stderr
    assert "Working on the cluster" in stderr and ("-9999" in stderr) == (fill_value == -9999)
    assert pl.read_parquet(tmp_path / "out.parquet").equals(expected)


def test_cluster_with_killed_worker_matches_local_run(cluster, tmp_path):
    project, worker = create_hospital_project(tmp_path), cluster.workers.pop()

    def kill_worker_during_run():
        # A stopped worker cannot finish its work items, so it has some when it is killed.
        wait_until(lambda: list(tmp_path.glob(".carrot/**/*.draft")))
        worker.send_signal(signal.SIGSTOP)
        time.sleep(0.3)
        worker.kill()

    (kill_thread := threading.Thread(target=kill_worker_during_run)).start()
    project.configure(number_of_rows_per_chunk=200)
    project.run("--cluster", cluster.address)
    kill_thread.join()
    assert worker.wait() == -signal.SIGKILL
    cluster.workers += cluster.add_workers()
    assert read_output_files(project) == read_output_files(run_local_copy(project))


def test_cluster_worker_without_file_access_is_named_in_error(cluster, tmp_path):
    project = create_hospital_project(tmp_path)
    project.configure(input="/proc/self/cwd/dumps")
    stderr = project.run("--cluster", cluster.address, status=1).stderr
    assert "the worker tcp://127.0.0.1" in stderr and "cannot see /proc/self/cwd/dumps/d1/" in stderr


def test_cluster_unreachable_scheduler_fails_run(tmp_path, monkeypatch):
    monkeypatch.setattr("carrot.engine.cluster.CONNECT_TIMEOUT_SECONDS", 0.3)
    project = create_hospital_project(tmp_path)
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        project.configure({"cluster": f"tcp://127.0.0.1:{unused_socket.getsockname()[1]}"})
        assert "cannot reach the Dask scheduler at tcp://127.0.0.1" in project.run(status=1).stderr


def test_cluster_address_with_unknown_scheme_is_rejected(tmp_path):
    project = create_hospital_project(tmp_path)
    assert "must be `local`" in project.run("--cluster", "http://x", status=2).stderr


def test_cluster_over_tls_requires_certificates_and_same_carrot_version(tmp_path, monkeypatch):
    monkeypatch.setattr("carrot.engine.cluster.CONNECT_TIMEOUT_SECONDS", 0.3)
    project, (key_commands, _, export_commands) = (
        create_hospital_project(tmp_path),
        read_code_blocks("cluster.md", "sh"),
    )
    subprocess.run(["bash", "-ec", key_commands], cwd=tmp_path, check=True, capture_output=True)
    other_version_path = shutil.copytree(Path(carrot.__file__).parent, tmp_path / "other/carrot") / "__init__.py"
    other_version_path.write_text(other_version_path.read_text().replace(carrot.__version__, "0.0.1"))
    file_by_option = {"ca-file": "ca.pem", "cert": "host.pem", "key": "host.key"}
    tls_options = (argument for name, file in file_by_option.items() for argument in (f"--tls-{name}", tmp_path / file))
    with run_dask_cluster(tmp_path / "cluster", "--protocol", "tls", *tls_options) as tls_cluster:
        stderr = project.run("--cluster", tls_cluster.address, status=1).stderr
        assert "Set DASK_DISTRIBUTED__COMM__TLS__CA_FILE and " in stderr
        for name, value in re.findall(r"export (\w+)=(.*)", export_commands):
            monkeypatch.setenv(name, value)
        tls_cluster.add_workers(PYTHONPATH=str(other_version_path.parents[1]))
        project.configure()
        stderr = project.run_subprocess("etl", "--config", "config.yml", "--cluster", tls_cluster.address).stderr
    assert "the worker tls://127.0.0.1" in stderr and "has carrot 0.0.1," in stderr


def test_cluster_local_setting_starts_workers_and_matches_local_run(tmp_path):
    project = create_hospital_project(tmp_path)
    project.configure({"cluster": "local"})
    result = project.run_subprocess("etl", "--config", "config.yml")
    assert result.returncode == 0 and "Working on the cluster" in result.stderr
    assert all(" - carrot" in line for line in result.stderr.splitlines()), result.stderr
    assert read_output_files(project) == read_output_files(run_local_copy(project))


@pytest.mark.parametrize("uses_cluster", [False, True])
def test_small_file_batches_in_worker_processes_match_local_run(cluster, tmp_path, monkeypatch, uses_cluster):
    project = CliProject(tmp_path)
    for index in range(7):
        labs = f"id,date,result\n{index},2020-01-02,{index}\n" + ('0,2020-01-02,"open\n' if index == 3 else "")
        project.write_dump(f"d{index}", people=f"id,sex,born\n{index},x,1990-01-01\n", labs=labs)
    project.write_rules(make_person_rules() | make_lab_rules())
    local_project = run_local_copy(project, status=1)
    monkeypatch.setattr(ingestor, "MIN_FILES_FOR_PROCESSES", 5)
    monkeypatch.setattr(file_mapper, "FILES_PER_BATCH", 3)
    monkeypatch.setattr(file_mapper, "get_worker_count", lambda: 2)
    unbatched_paths, map_file = [], ingestor.Ingestor._map_file

    def record_and_map_file(self, on_progress, job):
        unbatched_paths.append(job.path)
        return map_file(self, on_progress, job)

    monkeypatch.setattr(ingestor.Ingestor, "_map_file", record_and_map_file)

    options = ["--cluster", cluster.address] if uses_cluster else []
    stderr = project.run(*options, status=1).stderr
    assert unbatched_paths == [Path("dumps/d3/labs.csv")] and "dumps/d3/labs.csv, row 3: an unclosed quote" in stderr
    assert (
        read_output_files(project) == read_output_files(local_project) and len(project.read_table("measurement")) == 6
    )


def test_cluster_maps_parts_in_a_zip_like_a_local_run(cluster, tmp_path):
    project = CliProject(tmp_path)
    parts = {f"events/{day}.parquet": make_parquet(day) for day in (1, 2)}
    project.write("dumps/d1.zip", make_zip(parts | {"people.csv": PEOPLE + "p3,F,1990\n" * 50}))
    project.write_rules(make_clinic_rules())
    project.run("--cluster", cluster.address)
    assert get_days(project) == [1, 2]
    assert read_output_files(project) == read_output_files(run_local_copy(project))
