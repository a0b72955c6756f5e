"""Runs a build: executes the planned steps on threads, as far as their dependencies and their locks allow."""

import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import cache, partial
from graphlib import TopologicalSorter
from queue import Empty, SimpleQueue
from typing import NamedTuple

from carrot import __version__
from carrot.engine.cancellation import SIGNAL_POLL_SECONDS, interrupt_on_signals
from carrot.engine.context import Context, Outcome, ProgressReporter
from carrot.engine.executor import AssetResult, StepExecutor
from carrot.engine.graph import Graph, Project
from carrot.engine.ledger import Ledger
from carrot.engine.planner import BuildRequest, BuildStep, plan_steps
from carrot.errors import collect_errors, format_names, raise_config_errors

# After this time, the thread of a custom task that ignores cancellation is abandoned.
STOP_TIMEOUT_SECONDS = 5
MAX_LISTED_FAILED_PARENTS = 3
# A task with `runs_alone` holds this lock exclusively, and all other tasks share it.
GLOBAL_LOCK = "everything"


@contextmanager
def open_context(project: Project, progress: ProgressReporter | None = None) -> Iterator[Context]:
    """Yield the context for a build of `project`, and close its ledger, resources and cluster afterwards."""
    graph = project.graph
    with closing(Ledger(project.state_directory, project.cache_entries)) as ledger, ExitStack() as stack:
        for resource in graph.resources.values():
            stack.callback(resource.release_connections)
        context = Context(ledger, progress or ProgressReporter(), project.clean, resources=graph.resources)
        context.managed_paths = frozenset(path.resolve() for path in (ledger.directory, *graph.get_managed_outputs()))
        context.config_path, context.accepts_all = project.config_path, project.accepts_all
        if project.cluster_address:
            from carrot.engine.cluster import Cluster

            context.cluster = stack.enter_context(closing(Cluster(project.cluster_address, __version__)))
        yield context


def lock_assets(context: Context) -> AbstractContextManager[None]:
    """Return the project-wide lock that excludes other processes' builds. Acquire it before any task's lock."""
    return context.ledger.acquire_lock("assets", "this project's assets")


def validate_graph(graph: Graph, context: Context) -> None:
    """Raise one `ConfigError` with the errors from `validate_config` of all tasks."""
    errors: list[str] = []
    for asset in graph.sorted_assets:
        asset_errors: list[str] = []
        with collect_errors(asset_errors):
            asset.task.validate_config(context)
        errors += map(asset.prefix_location, asset_errors) if asset.policy.prefixes_messages else asset_errors
    raise_config_errors(errors)


def build_assets(
    graph: Graph, context: Context, request: BuildRequest | None = None, max_concurrency: int = 1
) -> list[AssetResult]:
    """Build the stale steps that `request` covers, and return a result for each step in the planned order."""
    request = request or BuildRequest()
    steps = plan_steps(graph, request)
    validate_graph(graph, context)
    results: dict[BuildStep, AssetResult] = {}

    def interrupt_resources() -> None:
        for resource in graph.resources.values():
            resource.interrupt()

    def execute_step(step: BuildStep) -> None:
        parent_results = [results[parent] for parent in step.parents if parent in results]
        results[step] = _execute_step(graph, step, parent_results, context, request.run_timestamp)

    get_locks = cache(partial(_get_locks, graph))
    with ExitStack() as stack:
        if any(step.asset.policy.needs_project_lock for step in steps):
            stack.enter_context(lock_assets(context))
            stack.enter_context(interrupt_on_signals(interrupt_resources))
        StepScheduler(execute_step, get_locks, max_concurrency).run(steps, interrupt_resources)
        _release_resources(graph)
        for resource in graph.resources.values():
            resource.save_cache(context.ledger)
    last_step_by_finalizer = {step.asset.finalizer: step for step in steps if step.asset.finalizer}
    for finalizer, step in last_step_by_finalizer.items():
        results[step].outcome.failures += finalizer(graph, context)
    return [results[step] for step in steps]


def _execute_step(
    graph: Graph, step: BuildStep, parent_results: list[AssetResult], context: Context, run_timestamp: float
) -> AssetResult:
    if failed_names := [result.name for result in parent_results if result.status in ("failed", "blocked")]:
        message = f"{step.name} was not built, because {format_names(failed_names, MAX_LISTED_FAILED_PARENTS)} failed."
        return AssetResult(step.asset.key, "blocked", Outcome(failures=[message]), step.partition_key)
    if any(result.status == "waiting" for result in parent_results):
        return AssetResult(step.asset.key, "waiting", Outcome(), step.partition_key)
    context = replace(context, upstream_outcomes={result.key: result.outcome for result in parent_results})
    if step.asset.task.runs_alone:
        _release_resources(graph)
    else:
        # A terminal shows only one progress bar at a time.
        context.progress = ProgressReporter()
    return StepExecutor(step, context, run_timestamp).execute()


def _release_resources(graph: Graph) -> None:
    for resource in graph.resources.values():
        resource.release_connections()


class LockSet(NamedTuple):
    """The names of the reader-writer locks that a step holds while it runs."""

    exclusive: frozenset[str] = frozenset()
    shared: frozenset[str] = frozenset()


def _get_locks(graph: Graph, asset_key: str) -> LockSet:
    asset = graph.assets[asset_key]
    if asset.task.runs_alone:
        return LockSet(frozenset([GLOBAL_LOCK]))
    # A database file admits one connection, so it is locked whole. On a server, only the changed tables are locked.
    paths = {name: resource.database_path for name, resource in graph.resources.items() if resource.database_path}
    shared = {GLOBAL_LOCK, *(name for name, path in paths.items() if asset.task.can_open_database(path))}
    changed_tables = (*asset.io.modifies, *asset.io.drops, *asset.io.shared_tables)
    exclusive = {asset.io.resource_kind} if asset.io.resource_kind in paths else set(map(str, changed_tables))
    # The step may have to run these parents again.
    for parent_key in (*asset.parents_to_restore, *asset.parents_to_rerun):
        parent_locks = _get_locks(graph, parent_key)
        exclusive |= {*parent_locks.exclusive, f"the output of {parent_key}"}
        shared |= parent_locks.shared
    return LockSet(frozenset(exclusive), frozenset(shared - exclusive))


class StepScheduler:
    """Starts each step when its predecessors have finished and the locks of its asset key are free."""

    def __init__(
        self, execute_step: Callable[[BuildStep], None], get_locks: Callable[[str], LockSet], max_concurrency: int
    ) -> None:
        self._execute_step, self._get_locks, self._max_concurrency = execute_step, get_locks, max_concurrency
        self._ready_steps: dict[LockSet, deque[BuildStep]] = defaultdict(deque)
        self._running_steps: dict[BuildStep, threading.Thread | None] = {}
        self._finished_steps: SimpleQueue[tuple[BuildStep, BaseException | None]] = SimpleQueue()
        self._exclusive_locks: set[str] = set()
        self._shared_lock_counts: Counter[str] = Counter()

    def run(self, steps: list[BuildStep], interrupt: Callable[[], None]) -> None:
        """Run all `steps`. If one raises, call `interrupt` until the others have stopped, and re-raise."""
        planned_steps, sorter = set(steps), TopologicalSorter(dict.fromkeys(steps, ()))
        for step in steps:
            sorter.add(step, *(earlier for earlier in (*step.parents, *step.runs_after) if earlier in planned_steps))
        sorter.prepare()
        try:
            while sorter.is_active():
                for step in sorter.get_ready():
                    self._ready_steps[self._get_locks(step.asset.key)].append(step)
                self._start_ready_steps()
                step, error = self._wait_for_finished_step()
                del self._running_steps[step]
                if error:
                    raise error
                locks = self._get_locks(step.asset.key)
                self._exclusive_locks -= locks.exclusive
                self._shared_lock_counts.subtract(locks.shared)
                sorter.done(step)
        finally:
            deadline = time.monotonic() + STOP_TIMEOUT_SECONDS
            for thread in filter(None, self._running_steps.values()):
                while thread.is_alive() and time.monotonic() < deadline:
                    interrupt()
                    thread.join(0.05)

    def _wait_for_finished_step(self) -> tuple[BuildStep, BaseException | None]:
        while True:
            with suppress(Empty):
                return self._finished_steps.get(timeout=SIGNAL_POLL_SECONDS)

    def _start_ready_steps(self) -> None:
        new_steps = []
        for locks, queue in self._ready_steps.items():
            if len(self._running_steps) >= self._max_concurrency:
                break
            while queue and len(self._running_steps) < self._max_concurrency and self._try_acquire(locks):
                self._running_steps[step := queue.popleft()] = None
                new_steps.append(step)
        for locks in {self._get_locks(step.asset.key) for step in new_steps}:
            if not self._ready_steps[locks]:
                del self._ready_steps[locks]
        # A single running step uses this thread, which is faster and receives signals.
        if len(new_steps) == len(self._running_steps) == 1:
            self._execute_and_queue_result(new_steps.pop())
        for step in new_steps:
            self._running_steps[step] = thread = threading.Thread(
                target=self._execute_and_queue_result, args=[step], daemon=True
            )
            thread.start()

    def _try_acquire(self, locks: LockSet) -> bool:
        is_locked_exclusively = not self._exclusive_locks.isdisjoint(locks.exclusive | locks.shared)
        if is_locked_exclusively or any(self._shared_lock_counts[name] for name in locks.exclusive):
            return False
        self._exclusive_locks |= locks.exclusive
        self._shared_lock_counts.update(locks.shared)
        return True

    def _execute_and_queue_result(self, step: BuildStep) -> None:
        try:
            self._execute_step(step)
        except BaseException as error:
            self._finished_steps.put((step, error))
        else:
            self._finished_steps.put((step, None))
