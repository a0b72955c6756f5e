"""A Dask scheduler and its workers, as separate processes on loopback."""

import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager

from tests.support.daemon import wait_until


class DaskProcesses(ExitStack):
    """The processes of one cluster. Each gets the command-line `options`, and is killed on exit."""

    def __init__(self, directory, *options):
        super().__init__()
        self.directory, self._options, self._scheduler_file = directory, options, directory / "scheduler.json"

    def start(self, role, *options, prefix=(), **environment):
        """Start a "scheduler" or "worker" process outside the project directory, as on a remote host."""
        command = [*prefix, sys.executable, "-m", f"distributed.cli.dask_{role}", "--host", "127.0.0.1"]
        command += ["--scheduler-file", self._scheduler_file, "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        log_file = self.enter_context((self.directory / f"{role}-{time.time_ns()}.log").open("w"))
        process = subprocess.Popen(
            [*command, *self._options, *options],
            cwd=self.directory,
            env=os.environ | environment,
            stdout=log_file,
            stderr=log_file,
        )
        self.enter_context(process)
        self.callback(process.kill)
        return process

    def start_scheduler(self):
        """Start the scheduler, and set `self.address` once it is listening."""
        self.scheduler = self.start("scheduler", "--port", "0")
        wait_until(lambda: self._scheduler_file.read_text().endswith("}"))
        self.address = json.loads(self._scheduler_file.read_text())["address"]

    def add_workers(self, count=1, **start_options):
        """Start `count` single-threaded workers, and return their processes once all have registered."""
        initial_count = self._count_registered_workers()
        workers = [self.start("worker", "--no-nanny", "--nthreads", "1", **start_options) for _ in range(count)]
        wait_until(lambda: self._count_registered_workers() == initial_count + count)
        return workers

    def _count_registered_workers(self):
        return sum("Registered to" in path.read_text() for path in self.directory.glob("worker-*.log"))


@contextmanager
def run_dask_cluster(directory, *options):
    """Yield a `DaskProcesses` with a running scheduler and no workers."""
    directory.mkdir(exist_ok=True)
    with DaskProcesses(directory, *options) as processes:
        processes.start_scheduler()
        yield processes
