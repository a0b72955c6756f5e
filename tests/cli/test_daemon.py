"""The daemon: start and stop, change detection, error handling and log rotation."""

import json
import logging
import os
import shutil
import signal
import stat
import subprocess

from carrot.cli import logging_setup
from tests.support.daemon import wait_until
from tests.support.project import CARROT_EXECUTABLE
from tests.support.rules import EVENTS, make_clinic_rules, make_events_in_year, write_clinic

# With this polling interval, only a file system event can trigger a build.
NO_POLLING = {"sweep_seconds": 3600, "quiet_seconds": 0.2}
FAST_POLLING = {"sweep_seconds": 0.1, "quiet_seconds": 0.2}


def test_daemon_rebuilds_on_dump_rules_and_config_changes(project, daemon):
    write_clinic(project, settings=NO_POLLING)
    assert "logging to carrot.log" in daemon.start_executable().stderr
    daemon.wait_for_rows(2)
    project.write_dump("d2", events=make_events_in_year(2021))
    daemon.wait_for_rows(4)
    project.write_rules(make_clinic_rules({"A": 11}), "draft.json")
    (project.directory / "draft.json").replace(project.directory / "rules.json")
    daemon.wait_for_rows(2)
    shutil.rmtree(project.directory / "dumps")
    daemon.wait_for_log("are kept")
    project.write_dump("d3", events=make_events_in_year(2022))
    daemon.wait_for_rows(3)
    project.configure(NO_POLLING, merge_output=True)
    daemon.wait_until((project.output / "condition_occurrence.tsv").exists)
    assert stat.S_IMODE((project.output / "person.tsv").stat().st_mode) & 0o002 == 0
    assert "ERROR" not in daemon.log


def test_daemon_is_single_instance_and_restarts_after_sigkill(project, daemon):
    write_clinic(project)
    daemon.start_executable()
    pid = int((project.directory / "etl.pid").read_text())
    second_start = project.run_subprocess("etl", "--config", "config.yml", "-d")
    assert (second_start.returncode, f"as process {pid}" in second_start.stderr) == (1, True)
    assert json.loads(project.run("status", "--json").stdout)["daemon"]["pid"] == pid
    daemon.wait_for_rows(2)
    subprocess.run("kill -9 $(cat etl.pid)", shell=True, cwd=project.directory, check=True)
    project.write_dump("d2", events=make_events_in_year(2021))
    daemon.start()
    daemon.wait_for_rows(4)
    assert daemon.log.count("Listening for changes") == 2
    assert "Stopped process" in project.run("stop").stdout
    assert daemon.log.endswith("Stopped\n")
    assert not (project.directory / "etl.pid").exists()
    assert "not running" in project.run("status").stdout


def test_stop_with_stale_pid_file_signals_no_process(project):
    write_clinic(project).write("etl.pid", f"{os.getpid()}\n")
    assert "No daemon is running" in project.run("stop").stdout


def test_daemon_start_with_invalid_rules_reports_error(project):
    write_clinic(project).write("rules.json", "{")
    result = project.run_subprocess("etl", "--config", "config.yml", "--daemon")
    assert (result.returncode, "not valid JSON" in result.stderr) == (2, True)
    assert not (project.directory / "etl.pid").exists()


def test_daemon_start_with_invalid_pid_file_preserves_that_file(project):
    write_clinic(project).write("rules.json", "{")
    result = project.run_subprocess("etl", "--config", "config.yml", "-d", "--pid-file", "rules.json")
    assert "not a pid file" in result.stderr
    assert (project.directory / "rules.json").read_text() == "{"


def test_daemon_with_listen_for_changes_false_builds_once(project):
    write_clinic(project, settings={"listen_for_changes": False})
    result = project.run_subprocess("etl", "--config", "config.yml", "-d", "-l", "my.log", "--pid-file", "p")
    assert result.returncode == 0
    wait_until(lambda: not (project.directory / "p").exists())
    assert "Built omop" in (project.directory / "my.log").read_text()


def test_daemon_invalid_rules_and_config_are_logged_until_fixed(project, daemon):
    write_clinic(project, settings=NO_POLLING)
    daemon.start()
    daemon.wait_for_rows(2)
    project.write("rules.json", "{")
    daemon.wait_for_log("not valid JSON")
    project.write("config.yml", "transform: [")
    daemon.wait_for_log("not valid YAML")
    project.write_dump("d2", events=make_events_in_year(2021))
    project.write_rules(make_clinic_rules())
    # A different error is logged only after the watcher has seen the two writes above.
    project.write("config.yml", "\n\ntransform: {")
    daemon.wait_for_log("not valid YAML", 2)
    assert len(project.read_table("condition_occurrence")) == 2
    project.configure(NO_POLLING)
    daemon.wait_for_rows(4)
    assert daemon.log.count("ERROR") == 3


def test_daemon_failing_dump_is_retried_only_after_change(project, daemon):
    write_clinic(project, settings=FAST_POLLING).write_dump("d0", events="id,date\np1,2020-01-01\n")
    daemon.start()
    daemon.wait_for_log("Built omop in part")
    project.write_dump("d2", events=make_events_in_year(2021))
    daemon.wait_for_log("Built omop in part", 2)
    assert (daemon.log.count("ERROR"), daemon.log.count("files to map: 1")) == (1, 1)
    project.write_dump("d0", events=make_events_in_year(2019))
    daemon.wait_for_rows(6)


def test_daemon_output_writes_trigger_no_build(project, daemon):
    hook = {"bash": "cp {input} {output}", "input": ".", "output": "extracted"}
    write_clinic(project, settings=FAST_POLLING, input=hook)
    (project.directory / "dumps/d1").rename(project.directory / "d1")
    daemon.start()
    daemon.wait_for_log("Built omop")
    log = daemon.log
    daemon.wait_for_polls()
    assert daemon.log == log
    assert log.count("Building") == 2
    project.write("d2/events.csv", make_events_in_year(2021))
    daemon.wait_for_rows(4)


def test_daemon_defers_open_file_and_builds_other_dumps(project, daemon):
    write_clinic(project, settings=NO_POLLING).write_dump("d2", people="id,sex,born\n")
    daemon.start()
    daemon.wait_for_rows(2)
    with (project.directory / "dumps/d2/events.csv").open("w", buffering=1) as file:
        file.write("id,date,code\np1,2018-01-01,A\n")
        project.write_dump("d3", events=make_events_in_year(2021))
        daemon.wait_for_rows(4)
        file.write("p1,2018-01-02,A\n")
    daemon.wait_for_rows(6)
    assert "2018" not in daemon.log


def test_daemon_polling_detects_change_without_event(project, daemon):
    # Writes through a link are reported in the target's directory, which is not watched.
    target = write_clinic(project, settings=FAST_POLLING).write("far/away/events.csv", EVENTS)
    (project.directory / "dumps/d1/events.csv").unlink()
    (project.directory / "dumps/d1/events.csv").symlink_to(target)
    daemon.start()
    daemon.wait_for_rows(2)
    target.write_text(EVENTS + "p1,2021-01-01,A\n")
    daemon.wait_for_rows(3)


def test_daemon_retries_failed_publish(project, daemon):
    unmanaged_path = write_clinic(project, settings=FAST_POLLING).write("omop/person.tsv", "mine")
    daemon.start()
    daemon.wait_for_log("not created by carrot")
    unmanaged_path.unlink()
    daemon.wait_for_rows(2)
    assert daemon.log.count("ERROR") == 1


def test_table_commands_succeed_while_daemon_runs(project, daemon):
    write_clinic(project, settings=FAST_POLLING)
    daemon.start()
    daemon.wait_for_rows(2)
    project.run("delete-tables", "--tables", "condition_occurrence")
    project.write_dump("d2", events="id,date,code\np1,2021-01-01,A\n")
    daemon.wait_for_rows(1)
    project.run("check-tables")
    project.run("clean-tables")
    daemon.wait_for_polls()
    assert project.read_table("person") == []


def test_foreground_watcher_exits_cleanly_on_sigterm(project):
    write_clinic(project, settings={"listen_for_changes": True})
    command = [CARROT_EXECUTABLE, "etl", "--config", "config.yml"]
    with subprocess.Popen(command, cwd=project.directory, stderr=subprocess.PIPE, text=True) as process:
        try:
            wait_until(lambda: len(project.read_table("condition_occurrence")) == 2)
        finally:
            process.send_signal(signal.SIGTERM)
        assert process.communicate()[1].endswith("Stopped\n")
    assert process.returncode == 0


def test_log_rotation_preserves_inode_and_all_lines(tmp_path, monkeypatch):
    monkeypatch.setattr(logging_setup, "MAX_LOG_BYTES", 1000)
    logging_setup.configure_logging(debug=False)
    logging_setup.log_to_file(path := tmp_path / "carrot.log")
    inode = path.stat().st_ino
    for number in range(30):
        logging.getLogger("carrot").info("line %d", number)
    logging_setup.configure_logging(debug=False)
    assert path.stat().st_ino == inode
    lines = ((tmp_path / "carrot.log.1").read_text() + path.read_text()).splitlines()
    assert [int(line.split()[-1]) for line in lines] == list(range(30))
