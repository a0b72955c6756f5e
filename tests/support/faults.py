"""Fault injection for a forked process. Pass one of these as `setup`, through `partial`."""

import errno
import fnmatch
import os
import re
import signal
import sys
from contextlib import suppress
from itertools import count
from pathlib import Path


def kill_at_step(step):
    """Send SIGKILL before rename or removal number `step` of the catalog or an output file."""
    step_counter = count()

    def handle_event(event, arguments):
        if (
            event in ("os.rename", "os.remove")
            and re.search("omop/|catalogue", str(arguments))
            and next(step_counter) >= step
        ):
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(handle_event)


def kill_at_replace(path_pattern):
    """Send SIGKILL just before a file that matches `path_pattern` is replaced."""

    def handle_event(event, arguments):
        if event == "os.rename" and fnmatch.fnmatch(os.fspath(arguments[1]), path_pattern):
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(handle_event)


def simulate_full_disk(free_bytes):
    """Fail each file creation with ENOSPC once the working directory has grown by `free_bytes`."""
    capacity = _sum_file_sizes() + free_bytes

    def handle_event(event, arguments):
        if event == "open" and arguments[2] & os.O_CREAT and _sum_file_sizes() >= capacity:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), arguments[0])

    sys.addaudithook(handle_event)


def _sum_file_sizes():
    total_bytes = 0
    for path in Path().rglob("*"):
        # Another thread may rename or remove the file.
        with suppress(FileNotFoundError):
            total_bytes += path.stat().st_size
    return total_bytes
