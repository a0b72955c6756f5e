"""The loop that rebuilds a project when its files change, a schedule fires, or a failed build is due for a retry."""

import logging
import os
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, field
from itertools import filterfalse
from math import inf
from pathlib import Path

from carrot.engine.concurrency import release_memory
from carrot.engine.context import Context, FailureCache, ProgressReporter
from carrot.engine.executor import AssetResult
from carrot.engine.file_events import FileMonitor
from carrot.engine.fingerprint import create_step_context, create_step_task
from carrot.engine.globs import expand_glob, expand_to_files, get_glob_root
from carrot.engine.graph import Graph, Project, include_ancestors
from carrot.engine.planner import BuildRequest, plan_steps
from carrot.engine.retries import get_backoff_delay
from carrot.engine.runner import build_assets, open_context
from carrot.errors import CarrotError, ConfigError, format_error
from carrot.files import get_stat_signature

log = logging.getLogger(__name__)
# After this time the stable inputs are built, and those still being written are left for a later build.
MAX_DEBOUNCE_SECONDS = 5
MIN_POLL_INTERVAL_SECONDS = 0.05
INITIAL_RETRY_DELAY_SECONDS = 1

type StatSignatures = dict[Path, str]


@dataclass
class Watcher:
    """Keeps a project up to date until it is cancelled. It reloads the config when that changes."""

    config_path: Path
    load_project: Callable[[], Project]
    report_results: Callable[[list[AssetResult]], object]
    # Receives each error that prevented a build.
    report_error: Callable[[str], object]
    progress: ProgressReporter = field(default_factory=ProgressReporter)

    def run(self, project: Project) -> None:
        """Build `project` now and after each change. Return if the config turns `listen_for_changes` off."""
        self._project, self._schedules = project, ScheduleTracker(project.graph)
        self._definition_signatures: StatSignatures = {}
        self._config_error: str | None = None
        self._was_reloaded, self._existing_outputs = False, list[str]()
        self._failure_cache, self._clean = FailureCache(), project.clean
        # The inputs of the last build, or None if it skipped some.
        built_signatures: StatSignatures | None = None
        failure_count, is_poll = 0, False
        for asset in project.graph.sorted_assets:
            asset.task.preload_modules()
        with closing(FileMonitor()) as self._monitor:
            while True:
                signatures, is_stable = self._wait_for_stable_inputs(built_signatures)
                is_scheduled = self._schedules.get_seconds_until_tick(self._project.graph) <= 0
                is_build_needed = signatures != built_signatures or is_scheduled or self._was_reloaded
                if is_build_needed or (is_poll and (failure_count or self._poll_external_changes())):
                    failure_count = 0 if self._run_build() else failure_count + 1
                    if failure_count:
                        log.info("Trying again in %g s", self._get_poll_delay(failure_count))
                    release_memory()
                    self._existing_outputs = list(filter(os.path.exists, self._output_roots))
                    built_signatures = signatures if is_stable and not self._has_skipped_inputs else None
                if self._project.listen_for_changes is False:
                    return
                # Polling finds the changes on mounts that send no events.
                seconds_until_tick = self._schedules.get_seconds_until_tick(self._project.graph)
                timeout = max(min(self._get_poll_delay(failure_count), seconds_until_tick), 0)
                is_poll = bool(built_signatures) and not self._monitor.wakeup_event.wait(timeout)

    def _get_poll_delay(self, failure_count: int) -> float:
        """Return the poll interval, or a shorter backoff delay after `failure_count` consecutive transient failures."""
        interval = self._project.poll_interval_seconds
        return (
            get_backoff_delay(failure_count - 1, INITIAL_RETRY_DELAY_SECONDS, interval) if failure_count else interval
        )

    def _poll_external_changes(self) -> bool:
        """Return whether an output was deleted, or something changed that sends no file event."""
        graph = self._project.graph
        if not all(map(os.path.exists, self._existing_outputs)):
            return True
        with open_context(self._project) as context:
            try:
                is_changed = any(
                    resource.poll_external_changes(context.ledger) for resource in graph.resources.values()
                )
                return is_changed or any(asset.task.has_external_changes(context) for asset in graph.sorted_assets)
            except CarrotError, OSError:
                # With nothing to load, a database that is unavailable or locked is not an error.
                log.debug("A poll failed:", exc_info=True)
                return False

    def _wait_for_stable_inputs(self, built_signatures: StatSignatures | None) -> tuple[StatSignatures, bool]:
        """Return the inputs' signatures, and whether all are stable. Only configuration files are awaited forever."""
        deadline = time.monotonic() + MAX_DEBOUNCE_SECONDS
        while True:
            self._monitor.wakeup_event.clear()
            self._reload_if_changed()
            data_files, config_files = self._find_and_watch_inputs()
            signatures = self._monitor.scan_files(data_files | config_files)
            unstable_files = self._monitor.get_unstable_files()
            if signatures == built_signatures or not unstable_files:
                return signatures, True
            if time.monotonic() > deadline and config_files.isdisjoint(unstable_files):
                return signatures, False
            time.sleep(max(self._monitor.get_seconds_until_stable(), MIN_POLL_INTERVAL_SECONDS))

    def _find_and_watch_inputs(self) -> tuple[set[Path], set[Path]]:
        """Watch all that carrot reads and does not write. Return the data files and the configuration files."""
        project = self._project
        inexact_tasks = [asset.task for asset in project.graph.sorted_assets if not asset.policy.has_exact_io]
        watched_paths = {path for task in inexact_tasks for path in task.get_watched_paths()}
        with open_context(project) as context:
            input_globs, outputs = self._get_exact_io_paths(context)
            data_files = set(expand_to_files(input_globs))
            for task in inexact_tasks:
                # The build will get the same error, and report it.
                with suppress(CarrotError, OSError):
                    data_files.update(task.reads(context) or ())
        managed_outputs = project.graph.get_managed_outputs()
        outputs |= managed_outputs & watched_paths
        outputs |= {path for path in input_globs if any(map(path.is_relative_to, managed_outputs))}
        self._output_roots = {_normalize_path(get_glob_root(path)) for path in outputs}

        roots = set(map(get_glob_root, (self.config_path, *project.definition_paths, *watched_paths, *input_globs)))
        ignored_paths = [*managed_outputs, *outputs, project.state_directory]
        self._monitor.debounce_seconds = project.debounce_seconds
        self._monitor.watch_paths(filterfalse(self._is_output, roots), ignored_paths)
        config_files = {*filterfalse(os.path.isdir, watched_paths), *self._definition_signatures}
        return set(filterfalse(self._is_output, data_files)), set(filterfalse(self._is_output, config_files))

    def _get_exact_io_paths(self, context: Context) -> tuple[set[Path], set[Path]]:
        """Return the input globs and the outputs of all steps whose policy is `has_exact_io`."""
        graph, input_globs = self._project.graph, set[Path]()
        outputs = {resource.database_path for resource in graph.resources.values() if resource.database_path}
        for step in plan_steps(graph, BuildRequest()):
            # A custom task may raise anything here, and the build will report that.
            with suppress(Exception):
                if step.asset.policy.has_exact_io:
                    last_run = context.ledger.get_last_run(step.identity)
                    task, _ = create_step_task(step, context, last_run.run_timestamp if last_run else 0)
                    io = task.get_io(create_step_context(step, context))
                    input_globs.update(reference for reference in io.inputs if isinstance(reference, Path))
                    outputs.update(reference for reference in io.creates if isinstance(reference, Path))
        return input_globs, outputs

    def _is_output(self, path: Path) -> bool:
        name = _normalize_path(path) if self._output_roots else ""
        while name and name not in self._output_roots:
            name = name.rpartition("/")[0]
        return bool(name)

    def _scan_definition_files(self) -> StatSignatures:
        patterns = (self.config_path, *self._project.definition_paths)
        return {path: get_stat_signature(path) for pattern in patterns for path in expand_glob(pattern)}

    def _reload_if_changed(self) -> None:
        # After an error the config is always reloaded, since the cause may be in a file that is not watched yet.
        while (signatures := self._scan_definition_files()) != self._definition_signatures or self._config_error:
            self._definition_signatures = signatures
            try:
                self._project = self.load_project()
            except CarrotError as error:
                self._config_error = str(error)
                return
            self._config_error, self._was_reloaded = None, True

    def _skip_if_being_written(self, path: Path) -> bool:
        """Return whether `path` is being written, and if so record that this build skips an input."""
        # An asset's output is complete by the time that another asset reads it.
        is_being_written = not self._is_output(path) and self._monitor.probe_for_writes(path)
        self._has_skipped_inputs |= is_being_written
        return is_being_written

    def _run_build(self) -> bool:
        """Run one build, and report it. Return False if it should be retried even with no change to the inputs."""
        self._has_skipped_inputs = self._was_reloaded = False
        project = self._project
        request = self._schedules.start_build_request(project.graph)
        if self._config_error:
            self.report_error(self._config_error)
            return True
        try:
            with open_context(project, self.progress) as context:
                context.is_being_written = self._skip_if_being_written
                context.failure_cache, context.clean = self._failure_cache, self._clean
                results = build_assets(project.graph, context, request, project.max_concurrency)
        except Exception as error:
            log.debug("Traceback of the error:", exc_info=True)
            self.report_error(format_error(error))
            return isinstance(error, ConfigError)
        self.report_results(results)
        self._schedules.record_results(results)
        needs_retry = any(result.is_retryable for result in results)
        self._clean &= needs_retry
        return not needs_retry


class ScheduleTracker:
    """Tracks which assets are due. Several ticks of a schedule during one build count as one."""

    def __init__(self, graph: Graph) -> None:
        self._last_request_time = time.time()
        # Every asset is due once at startup.
        self._startup_keys, self._triggered_keys = set(graph.assets), set[str]()

    def get_seconds_until_tick(self, graph: Graph) -> float:
        """Return the time until a job is due or a new partition exists. It is negative if that has happened."""
        schedules = {schedule for job in graph.jobs.values() for schedule in job.schedules}
        all_partitions = filter(None, (asset.partitions for asset in graph.sorted_assets))
        schedules |= {partitions.release_schedule or partitions.cron for partitions in all_partitions}
        return (
            min((schedule.get_next_tick(self._last_request_time) for schedule in schedules), default=inf) - time.time()
        )

    def start_build_request(self, graph: Graph) -> BuildRequest:
        """Return the request for a build that starts now, with the jobs that were triggered since the last one."""
        now = time.time()
        for name, job in graph.jobs.items():
            if any(schedule.get_next_tick(self._last_request_time) <= now for schedule in job.schedules):
                log.info("It is time for the job %s", name)
                self._triggered_keys |= include_ancestors(graph, job.asset_keys)
        self._last_request_time = now
        due_keys = self._startup_keys | self._triggered_keys
        return BuildRequest(due_keys=due_keys, triggered_keys=set(self._triggered_keys), run_timestamp=now)

    def record_results(self, results: list[AssetResult]) -> None:
        """Mark the assets that ran as no longer due. One that was blocked or waiting stays due."""
        postponed_keys = {result.key for result in results if result.status in ("blocked", "waiting")}
        self._startup_keys &= postponed_keys
        self._triggered_keys &= postponed_keys


def _normalize_path(path: Path) -> str:
    return os.path.abspath(path)  # noqa: PTH100 (it also drops `..`)
