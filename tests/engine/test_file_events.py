"""File system events that wake the watcher."""

import errno
from contextlib import closing
from pathlib import Path

import pytest
from watchdog.observers import Observer
from watchdog.observers.polling import PollingObserver

from carrot.engine.file_events import FileMonitor
from tests.support.daemon import wait_until


@pytest.mark.parametrize("successful_stat_count", range(4))
@pytest.mark.parametrize("error_number", [errno.ENOENT, errno.ESTALE])
def test_file_monitor_stat_error_on_directory_still_wakes_watcher(
    tmp_path, monkeypatch, successful_stat_count, error_number
):
    (dump_directory := tmp_path / "dumps").mkdir()
    original_stat, remaining_calls = Path.stat, iter(range(successful_stat_count))

    def stat_or_raise(path, **options):
        if path == dump_directory and next(remaining_calls, None) is None:
            raise OSError(error_number, "gone")
        return original_stat(path, **options)

    with closing(FileMonitor()) as monitor:
        with monkeypatch.context() as patch:
            patch.setattr(Path, "stat", stat_or_raise)
            monitor.watch_paths([dump_directory], [])
        dump_directory.rename(tmp_path / "moved")
        assert monitor.wakeup_event.wait(10)


@pytest.mark.parametrize(("observer_class", "expected"), [(Observer, True), (PollingObserver, False)])
def test_file_monitor_waits_for_close_only_if_observer_reports_it(tmp_path, monkeypatch, observer_class, expected):
    monkeypatch.setattr("carrot.engine.file_events.Observer", observer_class)
    (path := tmp_path / "events.csv").touch()
    with closing(FileMonitor()) as monitor, path.open("ab", buffering=0) as file:
        monitor.watch_paths([tmp_path], [])

        def write_and_wait_for_event():
            file.write(b"row\n")
            return monitor.wakeup_event.wait(0.1)

        wait_until(write_and_wait_for_event)
        assert monitor.probe_for_writes(path) == expected
