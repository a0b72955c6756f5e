"""Runs carrot in a process that is forked from a server, which has already done its imports.

This saves over a second for each process. A test of start-up itself runs the executable instead.
"""

import multiprocessing
import os
import subprocess
import sys
import threading
from contextlib import contextmanager

# The fork server imports this module. None of these imports starts a thread pool that a child uses.
import duckdb  # noqa: F401
import psycopg2  # noqa: F401

import carrot.cli.execution
import carrot.omop.build.builder
import carrot.pipeline.builder  # noqa: F401
from carrot.cli.main import main

TIMEOUT_SECONDS = 120
FORK_CONTEXT = multiprocessing.get_context("forkserver")
# Each child imports the parent's main module again, and that imports pytest.
FORK_CONTEXT.set_forkserver_preload([__name__, "pytest"])


@contextmanager
def fork_carrot(directory, *arguments, setup=None):
    """Yield the process and its binary stderr, and kill the process on exit.

    The child calls `setup` first. It must be picklable, and defined in `tests.support`.
    """
    reader, writer = FORK_CONTEXT.Pipe(duplex=False)
    process = FORK_CONTEXT.Process(target=_run_main, args=(directory, arguments, dict(os.environ), writer, setup))
    with reader, open(reader.fileno(), "rb", closefd=False) as stderr:
        with writer:
            process.start()
        try:
            yield process, stderr
        finally:
            process.kill()
            process.join()


def run_forked(directory, *arguments, setup=None):
    """Run carrot with `fork_carrot`, and return a `CompletedProcess` with stderr as text. stdout is discarded."""
    with fork_carrot(directory, *arguments, setup=setup) as (process, stderr):
        timer = threading.Timer(TIMEOUT_SECONDS, process.kill)
        timer.start()
        try:
            log = stderr.read().decode()
            process.join()
        finally:
            timer.cancel()
    return subprocess.CompletedProcess(arguments, process.exitcode, stderr=log)


def _run_main(directory, arguments, environment, stderr, setup):
    os.chdir(directory)
    os.environ.clear()
    os.environ.update(environment)
    with stderr, open(os.devnull, "wb") as null_device:  # noqa: PTH123
        os.dup2(null_device.fileno(), 1)
        os.dup2(stderr.fileno(), 2)
    sys.argv = ["carrot", *map(str, arguments)]
    if setup:
        setup()
    main(prog_name="carrot")
