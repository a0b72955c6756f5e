"""Starts a real carrot daemon, waits for its effects, and kills it."""

import os
import signal
import time
from contextlib import suppress
from functools import partial

from carrot.engine.daemon import PidFile
from carrot.engine.watcher import Watcher
from tests.support.forking import run_forked

TIMEOUT_SECONDS = 60
DAEMON_ARGUMENTS = ("etl", "--config", "config.yml", "--daemon")


def wait_until(condition, describe_failure=lambda: ""):
    """Poll `condition` until it is true. After `TIMEOUT_SECONDS`, fail with the message `describe_failure()`."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while True:
        # A split output file can be replaced between listing and reading it.
        with suppress(FileNotFoundError, KeyError):
            if condition():
                return
        assert time.monotonic() < deadline, describe_failure()
        time.sleep(0.05)


def record_polls(path):
    """Make this process append a byte to `path` at each watcher poll that finds its inputs unchanged."""
    poll_external_changes = Watcher._poll_external_changes

    def record_poll(watcher):
        with path.open("ab") as file:
            file.write(b".")
        return poll_external_changes(watcher)

    Watcher._poll_external_changes = record_poll


class Daemon:
    """Controls the daemon of `project`, whose config.yml must exist before the daemon starts."""

    def __init__(self, project):
        self.project = project
        self.pid_file = PidFile(project.directory / "etl.pid")
        # Outside the project, so that writing it sends the daemon no event.
        self._polls_path = project.directory.with_name(f"{project.directory.name}.polls")

    def start(self, *options):
        """Start the daemon from the fork server, with further command-line `options`."""
        self._polls_path.touch()
        setup = partial(record_polls, self._polls_path)
        result = run_forked(self.project.directory, *DAEMON_ARGUMENTS, *options, setup=setup)
        assert result.returncode == 0, result.stderr
        return result

    def start_executable(self):
        """Start the daemon from the executable, with no preloaded modules. `wait_for_polls` is then unavailable."""
        result = self.project.run_subprocess(*DAEMON_ARGUMENTS)
        assert result.returncode == 0, result.stderr
        return result

    @property
    def log(self):
        """The text of the daemon's log file."""
        return (self.project.directory / "carrot.log").read_text()

    def wait_until(self, condition):
        """Wait until `condition()` is true. On timeout, fail with the daemon's log."""
        wait_until(condition, lambda: self.log)

    def wait_for_rows(self, count, table="condition_occurrence"):
        """Wait until the published `table` has exactly `count` rows."""
        self.wait_until(lambda: len(self.project.read_table(table)) == count)

    def wait_for_log(self, text, times=1):
        """Wait until `text` occurs in the log at least `times` times."""
        self.wait_until(lambda: self.log.count(text) >= times)

    def wait_for_polls(self):
        """Wait until two complete watcher polls, and any build that they start, have run since this call."""
        expected_count = self._polls_path.stat().st_size + 3
        self.wait_until(lambda: self._polls_path.stat().st_size >= expected_count)

    def kill(self):
        """Send SIGKILL to the daemon, if it is running."""
        if pid := self.pid_file.get_running_pid():
            os.kill(pid, signal.SIGKILL)
