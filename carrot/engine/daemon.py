"""Starts and stops the daemon. Its pid file counts only while it is locked, so a killed daemon never blocks a start."""

import fcntl
import json
import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

from carrot.errors import CarrotError, ConfigError, format_error, format_os_error

# A process that was just killed holds its lock until the kernel has torn it down.
LOCK_TIMEOUT_SECONDS = 3
STOP_TIMEOUT_SECONDS = 60


def wait_until(condition: Callable[[], bool], timeout_seconds: float) -> bool:
    """Poll `condition` every 20 ms. Return False if `timeout_seconds` elapses first."""
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True


class PidFile:
    """A file that holds a process id, and that the process keeps locked."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.descriptor = -1

    def acquire(self) -> None:
        """Lock and empty the file, or raise `CarrotError`. A forked child inherits the lock."""
        if not wait_until(self._try_to_acquire, LOCK_TIMEOUT_SECONDS):
            raise CarrotError(
                f"carrot is already running, as process {self.get_running_pid()} ({self.path}). "
                "End it with the `stop` command, or give this one another --pid-file."
            )
        if (content := os.pread(self.descriptor, 64, 0).strip()) and not content.isdigit():
            os.close(self.descriptor)
            raise ConfigError(f"{self.path} is not a pid file. Give another --pid-file.")
        os.ftruncate(self.descriptor, 0)

    def write_pid(self) -> None:
        """Write the id of the current process."""
        os.pwrite(self.descriptor, f"{os.getpid()}\n".encode(), 0)

    def release(self) -> None:
        """Delete the file, unless it has been replaced, and unlock it."""
        if self._is_same_file():
            self.path.unlink()
        os.close(self.descriptor)

    def get_running_pid(self) -> int | None:
        """Return the id of the process that holds the lock: 0 while it is starting, or None if there is none."""
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return int(file.read() or 0)
        return None

    def _try_to_acquire(self) -> bool:
        try:
            self.descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o644)
        except OSError as error:
            raise ConfigError(f"Cannot write {format_os_error(error)}. Give another --pid-file.") from None
        with suppress(BlockingIOError):
            fcntl.flock(self.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # The last holder may have removed the file between our opening and locking it.
            if self._is_same_file():
                return True
        os.close(self.descriptor)
        return False

    def _is_same_file(self) -> bool:
        try:
            return os.path.samestat(self.path.stat(), os.fstat(self.descriptor))
        except FileNotFoundError:
            return False


def start_daemon(
    pid_file: PidFile, output: TextIO, prepare: Callable[[], object], run_daemon: Callable[[], int]
) -> int:
    """Fork a daemon that calls `prepare` and then `run_daemon`. Return its pid, or raise the error of `prepare`.

    Call this before importing a data library, whose threads would not survive the fork.
    """
    pid_file.acquire()
    read_fd, write_fd = os.pipe()
    if child_pid := os.fork():
        os.close(write_fd)
        os.close(pid_file.descriptor)
        os.waitpid(child_pid, 0)
        return _read_startup_report(read_fd, output)
    with _detach_process(pid_file, output, write_fd):
        try:
            prepare()
        except Exception as error:
            # Removed first, so that a failed start has left nothing behind when it is reported.
            pid_file.path.unlink(missing_ok=True)
            _write_startup_report(
                write_fd, {"message": format_error(error), "is_config_error": isinstance(error, ConfigError)}
            )
            raise
        _write_startup_report(write_fd, {"pid": os.getpid()})
        raise SystemExit(run_daemon())


def stop_daemon(pid_file: PidFile) -> int | None:
    """Send SIGTERM and wait. Return the daemon's pid, or None if none was running."""
    wait_until(lambda: pid_file.get_running_pid() != 0, STOP_TIMEOUT_SECONDS)
    if not (pid := pid_file.get_running_pid()):
        return None
    with suppress(ProcessLookupError):
        os.kill(pid, signal.SIGTERM)
    if not wait_until(lambda: pid_file.get_running_pid() != pid, STOP_TIMEOUT_SECONDS):
        raise CarrotError(f"Process {pid} has not stopped. `kill -9 {pid}` ends it safely.")
    return pid


@contextmanager
def _detach_process(pid_file: PidFile, output: TextIO, write_fd: int) -> Iterator[None]:
    from daemon import DaemonContext

    umask = os.umask(0o077)
    with DaemonContext(
        working_directory=str(Path.cwd()),
        umask=umask,
        detach_process=True,
        files_preserve=[pid_file.descriptor, write_fd],
        stdout=output,
        stderr=output,
        signal_map={signal.SIGHUP: None},
    ):
        pid_file.write_pid()
        try:
            yield
        finally:
            pid_file.release()


def _write_startup_report(descriptor: int, report: dict[str, object]) -> None:
    with suppress(BrokenPipeError), os.fdopen(descriptor, "w") as pipe:
        json.dump(report, pipe)


def _read_startup_report(descriptor: int, output: TextIO) -> int:
    with os.fdopen(descriptor) as pipe:
        report = json.loads(pipe.read() or "{}")
    if "pid" in report:
        return int(report["pid"])
    message = report.get("message", f"The daemon ended as it started. See {output.name}.")
    raise ConfigError(message) if report.get("is_config_error") else CarrotError(message)
