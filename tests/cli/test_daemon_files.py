"""The daemon while another program writes a dump or rotates the log file."""

import errno
import logging
import os
from contextlib import closing
from pathlib import Path

import pytest

from carrot.cli import logging_setup
from carrot.engine.file_events import FileMonitor
from tests.support.daemon import wait_until
from tests.support.rules import make_events_in_year, write_clinic

NO_POLLING = {"sweep_seconds": 3600, "quiet_seconds": 0.2}


def test_daemon_files_opened_before_watch_are_read_after_close(project, daemon):
    write_clinic(project, settings=NO_POLLING)
    paths = [project.write(name, "") for name in ("dumps/d2/events.csv", "upload/d3/events.csv")]
    with paths[0].open("w", buffering=1) as first_file, paths[1].open("w", buffering=1) as second_file:
        first_file.write("id,date,code\np1,2018-01-01,A\n")
        daemon.start()
        second_file.write("id,date,code\np1,2019-01-01,A\n")
        paths[1].parent.rename(project.directory / "dumps/d3")
        daemon.wait_for_log("Built omop")
        assert len(project.read_table("condition_occurrence")) == 2
        first_file.write("p1,2018-01-02,A\n")
        second_file.write("p1,2019-01-02,A\n")
    daemon.wait_for_rows(6)


def test_file_monitor_without_lease_permission_waits_for_file_close(project, monkeypatch):
    def raise_permission_error(path):
        raise PermissionError(errno.EACCES, "Another user owns the file")

    monkeypatch.setattr("carrot.engine.file_events._has_writer", raise_permission_error)
    (dumps := project.directory / "dumps").mkdir()
    source = project.write("upload/d1/events.csv", "id\n")
    with closing(FileMonitor()) as monitor:
        monitor.watch_paths([dumps], [])
        with source.open("a"):
            source.parent.rename(dumps / "d1")
            wait_until(lambda: monitor.probe_for_writes(dumps / "d1/events.csv"))
        wait_until(lambda: not monitor.probe_for_writes(dumps / "d1/events.csv"))


def test_daemon_log_renamed_sends_lines_and_streams_to_new_file(project, daemon):
    write_clinic(project, settings=NO_POLLING)
    daemon.start()
    daemon.wait_for_log("Built omop")
    path = project.directory / "carrot.log"
    renamed_path = path.rename(f"{path}.1")
    old_content = renamed_path.read_text()
    project.write_dump("d2", events=make_events_in_year(2021))
    daemon.wait_for_log("Built omop")
    assert renamed_path.read_text() == old_content
    descriptor_directory = Path(f"/proc/{daemon.pid_file.get_running_pid()}/fd")
    assert [(descriptor_directory / number).samefile(path) for number in "12"] == [True, True]


@pytest.mark.parametrize("is_recreated", [False, True])
def test_log_renamed_then_rotated_by_size_keeps_each_line(tmp_path, monkeypatch, is_recreated):
    monkeypatch.setattr(logging_setup, "MAX_LOG_BYTES", 1000)
    (path := tmp_path / "carrot.log").touch()
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND)
    logging_setup.configure_logging(debug=False)
    logging_setup.log_to_file(path, [descriptor])
    logging.getLogger("carrot").info("line 0")
    path.rename(f"{path}.1")
    if is_recreated:
        path.touch()
    for number in range(1, 30):
        logging.getLogger("carrot").info("line %d", number)
    os.write(descriptor, b"line 30\n")
    os.close(descriptor)
    logging_setup.configure_logging(debug=False)
    text = "".join(Path(f"{path}{suffix}").read_text() for suffix in (".2", ".1", ""))
    assert [int(line.split()[-1]) for line in text.splitlines()] == list(range(31))
