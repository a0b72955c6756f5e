"""CaRROT-CDM configs, run by the real executable on the CaRROT-CDM demo data."""

import hashlib
import os
import shutil
import signal
import subprocess

import pytest

from tests.support.project import CARROT_EXECUTABLE, read_table

LOCAL_CONFIG = """
settings:
  listen_for_changes: true
load: &load-local
  output: cache/
  merge_output: true
transform:
  settings: &settings
    rules: demo-dataset/data/rules_small.json
  data:
    - input: demo-dataset/data/part1/
      <<: *settings
      <<: *load-local
"""
EXTRACT_CONFIG = """
extract: &pseudonymise
  bash: |
    echo "Going to run {input} and put output in {output}"
    pseudonymise csv --salt 12345 --id ID --output-folder {output} {input}
transform:
  data:
    - input:
        <<: *pseudonymise
        input: demo-dataset/data/part1/
        output: data_pseudonymised/
      output: output/
      rules: demo-dataset/data/rules_small.json
"""
PERSON_COUNT = 39_952


@pytest.fixture(autouse=True)
def demo_directory(project, shared_data):
    data_directory = project.directory / "demo-dataset/data"
    shutil.copytree(shared_data / "demo/part2", data_directory / "part1", copy_function=shutil.copyfile)
    shutil.copyfile(shared_data / "demo/rules_small.json", data_directory / "rules_small.json")
    (data_directory / "part1").chmod(0o755)
    return data_directory


def test_local_config_builds_and_continues_watching(project, daemon):
    project.write("config.yml", LOCAL_CONFIG)
    project.write("carrot.log", "")
    command = [CARROT_EXECUTABLE, "etl", "--config", "config.yml", "--log-file", "carrot.log"]
    with subprocess.Popen(command, cwd=project.directory, stdout=subprocess.DEVNULL) as process:
        try:
            daemon.wait_for_log("Built omop")
            assert process.poll() is None
        finally:
            process.terminate()
    assert process.returncode == 0
    assert len(read_table(project.directory / "cache", "person")) == PERSON_COUNT


def test_extract_config_maps_pseudonymised_ids(project, demo_directory):
    project.write("config.yml", EXTRACT_CONFIG)
    result = project.run_subprocess("etl", "--config", "config.yml")
    assert result.returncode == 0, result.stderr
    assert "12345" not in result.stderr + result.stdout
    first_id = (demo_directory / "part1/Demographics.csv").read_text().splitlines()[1].split(",")[0]
    source_ids = {row["SOURCE_SUBJECT"] for row in read_table(project.directory / "output", "person_ids")}
    assert hashlib.sha256(f"{first_id}12345".encode()).hexdigest() in source_ids
    assert len(source_ids) == PERSON_COUNT
    assert (
        "Going to run demo-dataset/data/part1/Symptoms.csv and put output in data_pseudonymised/"
        in (project.directory / ".carrot/hooks.log").read_text()
    )


def test_daemon_restarted_after_sigkill_is_up_to_date(project, daemon):
    project.write("config.yml", LOCAL_CONFIG)
    daemon.start_executable()
    daemon.wait_for_log("Built omop")
    os.kill(int((project.directory / "etl.pid").read_text()), signal.SIGKILL)
    daemon.start_executable()
    daemon.wait_for_log("up to date")
    assert project.run_subprocess("etl", "--config", "config.yml", "check-tables").returncode == 0
