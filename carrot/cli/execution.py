"""Runs one build or the watcher, in this process or in a daemon."""

import logging
import sys
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path

from carrot.cli.logging_setup import log_to_file, open_log_file, stop_logging_to_stderr
from carrot.cli.options import CliOptions
from carrot.cli.output import BuildReporter, create_progress_reporter
from carrot.config.loader import load_config
from carrot.engine.cancellation import CANCELLED_MESSAGE, Cancelled, cancel_on_signals
from carrot.engine.daemon import start_daemon
from carrot.engine.graph import Project
from carrot.engine.planner import BuildRequest
from carrot.engine.runner import build_assets, open_context, validate_graph

log = logging.getLogger("carrot")


def build_once(project: Project, reporter: BuildReporter, request: BuildRequest | None = None) -> int:
    """Build the assets of `request`, or all stale assets if it is None, and return the exit status."""
    try:
        with cancel_on_signals(), open_context(project, create_progress_reporter()) as context:
            return reporter.report_results(build_assets(project.graph, context, request, project.max_concurrency))
    except Cancelled:
        log.error(CANCELLED_MESSAGE)
        return 1


def build_or_watch(options: CliOptions) -> int:
    """Build in this process, keep watching if `listen_for_changes` is true, and return the exit status."""
    project = options.load_project()
    with ExitStack() as stack:
        if options.pid_file_argument:
            pid_file = options.pid_file
            pid_file.acquire()
            stack.callback(pid_file.release)
            pid_file.write_pid()
        if not project.listen_for_changes:
            return build_once(project, BuildReporter())
        _validate_task_configs(project)
        return _watch_project(options, project, BuildReporter())


def start_build_daemon(options: CliOptions, log_path: Path) -> None:
    """Start a daemon that builds, and then keeps watching unless `listen_for_changes` is false."""
    # The parent only checks the config. Loading the project imports plugins, whose threads would not survive the fork.
    load_config(options.config_path)
    load_project = cache(options.load_project)

    def prepare_daemon() -> None:
        stop_logging_to_stderr()
        log_to_file(log_path, (sys.stdout.fileno(), sys.stderr.fileno()))
        _validate_task_configs(load_project())

    def run_daemon() -> int:
        project, reporter = load_project(), BuildReporter(print_tables=False)
        if project.listen_for_changes is False:
            return build_once(project, reporter)
        return _watch_project(options, project, reporter)

    with open_log_file(log_path) as log_file:
        pid = start_daemon(options.pid_file, log_file, prepare_daemon, run_daemon)
    log.info("Running as a daemon, logging to %s", log_path)
    log.info("Its process id, %d, is in %s", pid, options.pid_file.path)


def _validate_task_configs(project: Project) -> None:
    with open_context(project) as context:
        validate_graph(project.graph, context)


def _watch_project(options: CliOptions, project: Project, reporter: BuildReporter) -> int:
    """Rebuild after each change until a signal stops the process, and return exit status 0."""
    from carrot.engine.watcher import Watcher

    config_path, progress = options.config_path, create_progress_reporter()
    watcher = Watcher(config_path, options.load_project, reporter.report_results, reporter.report_error, progress)
    with suppress(Cancelled), cancel_on_signals():
        log.info("Listening for changes to %s and its inputs", config_path)
        watcher.run(project)
    log.info("Stopped")
    return 0
