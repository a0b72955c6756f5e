"""Assets, the graph of their dependencies, and the project that holds the graph with its run settings."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from math import inf
from pathlib import Path

from carrot.engine.context import Context, Resource
from carrot.engine.ledger import CacheEntries
from carrot.engine.retries import RetryPolicy
from carrot.engine.schedules import CronSchedule, TimePartitions
from carrot.engine.task import Task, TaskIO
from carrot.engine.templating import TemplateContext
from carrot.errors import MAX_LISTED_ERRORS, ConfigError, raise_config_errors, suggest_name


@dataclass(frozen=True)
class BuildPolicy:
    """How the engine treats an asset. The defaults suit a task that leaves all bookkeeping to the engine."""

    # Whether any exception fails only this asset, with its details in the asset's private log. If False, a
    # `ConfigError` or an unexpected exception ends the whole build.
    isolates_failures: bool = True
    # Whether the watcher retries after any failure, and not only after a transient error.
    assumes_transient_failures: bool = False
    # Whether the engine puts the asset's name or location before the task's messages.
    prefixes_messages: bool = True
    # Whether the run is postponed while any input is being written. If False, the task skips those inputs itself.
    waits_for_inputs: bool = True
    # Whether a build must hold `lock_assets`. If False, the task's `lock_output` is enough.
    needs_project_lock: bool = True
    # Applies if the task cannot list its inputs. If True, it runs in each of the watcher's builds. If False, the
    # watcher runs it at startup, on its schedule, and when any parent has a new result.
    is_always_due: bool = False
    # If False, the task uses only some files of the directories in `Asset.io`. An inferred dependency is then dropped
    # if it would form a cycle, and the watcher uses `get_watched_paths` and `reads` instead of `get_io`.
    has_exact_io: bool = True
    # Whether the task's outputs are in `Context.managed_paths`, and so are never discovered as inputs.
    has_managed_outputs: bool = False
    # Whether `status` includes the metadata of the last run.
    shows_metadata: bool = True


@dataclass(frozen=True)
class Asset:
    """One node of the graph: a task, and all that the engine needs to know to keep its output up to date."""

    key: str
    # If there is a `task_factory`, this task has sample values for the template variables that only a run knows.
    task: Task
    # Names the output. The ledger's records are keyed by it, so that configs with the same output share them.
    identity: str
    depends_on: tuple[str, ...] = ()
    # The `file:line` that declares the asset.
    location: str = ""
    io: TaskIO = field(default_factory=TaskIO)

    # Creates the task of one run. With None, every run uses `task`.
    task_factory: Callable[[TemplateContext], Task] | None = None
    # A new value makes the asset stale.
    code_version: str = ""
    # Set for a custom task, whose errors are located in its source file.
    custom_task_class: type[Task] | None = None
    retry_policy: RetryPolicy = field(default_factory=RetryPolicy)
    policy: BuildPolicy = field(default_factory=BuildPolicy)
    # Maps each secret value in the parameters to the template text that replaces it in messages.
    secrets: Mapping[str, str] = field(default_factory=dict)
    # Runs at the end of each build that includes this asset, and returns failure messages.
    finalizer: Callable[[Graph, Context], list[str]] | None = None

    partitions: TimePartitions | None = None
    # Whether each partition overwrites the output of the previous one.
    reuses_output: bool = False
    # Whether each partition replaces only its own rows of one table.
    merges_partitions: bool = False

    # These are only displayed. The last two are None if the config has no such key for the asset.
    task_type: str = ""
    description: str | None = None
    group_name: str | None = None

    # `DependencyResolver` sets the remaining fields.
    # The parents whose every new result makes the asset stale, because their effect shows in no tracked input.
    invalidated_by: tuple[str, ...] = ()
    # The inputs that other partitions write too, whose content is therefore left out of the fingerprint.
    untracked_inputs: frozenset[str] = frozenset()
    # The parents that must write their output again if it has been overwritten or dropped.
    parents_to_restore: tuple[str, ...] = ()
    # Whether the asset is in another's `parents_to_restore`, so that its output is not expected to persist.
    is_ephemeral: bool = False
    # The parents that must run again, in order, before the asset modifies their table a second time.
    parents_to_rerun: tuple[str, ...] = ()
    modified_by: tuple[str, ...] = ()
    # False if its files or tables do not persist as it read and wrote them. A reload would then have no rows to
    # compare with, and would run other assets again.
    is_reloadable: bool = True

    def prefix_location(self, message: str) -> str:
        """Return `message` with the asset's location before it."""
        return f"{self.location}: {message}" if self.location else message


@dataclass(frozen=True)
class Job:
    """A named selection of assets, and the schedules on which the watcher builds it."""

    asset_keys: frozenset[str]
    schedules: tuple[CronSchedule, ...] = ()


class Graph:
    """The assets of a project, with their shared resources and their jobs. A cycle raises `ConfigError`."""

    def __init__(
        self,
        assets: Iterable[Asset],
        resources: Mapping[str, Resource] | None = None,
        jobs: Mapping[str, Job] | None = None,
    ) -> None:
        self.assets, self.resources, self.jobs = index_assets(assets), resources or {}, jobs or {}
        self.parents = {key: asset.depends_on for key, asset in self.assets.items()}
        try:
            self.sorted_assets = [self.assets[key] for key in TopologicalSorter(self.parents).static_order()]
        except CycleError as error:
            _, cycle = error.args
            message = f"these assets form a cycle: {' -> '.join(cycle)}. Remove one dependency."
            hint = "An asset also depends on any asset that writes a file or table which it reads."
            raise ConfigError(self.assets[cycle[0]].prefix_location(f"{message} {hint}")) from None
        self.children: dict[str, list[str]] = {key: [] for key in self.assets}
        for asset in self.sorted_assets:
            for parent_key in asset.depends_on:
                self.children[parent_key].append(asset.key)

    def get_managed_outputs(self) -> set[Path]:
        """Return the paths that are written by the assets whose policy is `has_managed_outputs`."""
        return {
            path for asset in self.sorted_assets if asset.policy.has_managed_outputs for path in asset.task.writes()
        }


@dataclass(frozen=True)
class Project:
    """A graph and its run settings: all that is loaded from one config."""

    graph: Graph
    state_directory: Path
    clean: bool
    listen_for_changes: bool | None
    debounce_seconds: float
    poll_interval_seconds: float
    max_concurrency: int
    # The paths or globs of the other files that define the graph, such as includes and plugins.
    definition_paths: tuple[Path, ...]
    # The values that were computed while the config was loaded. A build saves them in the ledger.
    cache_entries: CacheEntries
    # The address of a Dask scheduler, or `local`.
    cluster_address: str | None = None
    config_path: Path | None = None
    # Whether to publish every change that would otherwise be quarantined.
    accepts_all: bool = False


def index_assets(assets: Iterable[Asset]) -> dict[str, Asset]:
    """Return `assets` by key. Raise `ConfigError` for a duplicate key or an unknown parent."""
    asset_by_key: dict[str, Asset] = {}
    errors = []
    for asset in assets:
        if (first_asset := asset_by_key.setdefault(asset.key, asset)) is not asset:
            locations = f", here and at {first_asset.location}" if first_asset.location else ""
            errors.append(asset.prefix_location(f"two assets are named '{asset.key}'{locations}. Rename one."))
    broken_edges = [
        (asset, key) for asset in asset_by_key.values() for key in asset.depends_on if key not in asset_by_key
    ]
    for asset, key in broken_edges[:MAX_LISTED_ERRORS]:
        hint = suggest_name(key, asset_by_key)
        errors.append(asset.prefix_location(f"{asset.key} depends on the unknown asset '{key}'. {hint}"))
    raise_config_errors(errors)
    return asset_by_key


def include_ancestors(graph: Graph, keys: Iterable[str], max_depth: float = inf) -> set[str]:
    """Return `keys` and the keys of their ancestors, up to `max_depth` edges away."""
    return find_reachable_keys(graph.parents, keys, max_depth)


def include_descendants(graph: Graph, keys: Iterable[str], max_depth: float = inf) -> set[str]:
    """Return `keys` and the keys of their descendants, up to `max_depth` edges away."""
    return find_reachable_keys(graph.children, keys, max_depth)


def find_reachable_keys(edges: Mapping[str, Iterable[str]], keys: Iterable[str], max_depth: float = inf) -> set[str]:
    """Return `keys` and all keys that at most `max_depth` of the `edges` lead to."""
    reached_keys = set(keys)
    frontier = set(reached_keys)
    while frontier and max_depth > 0:
        frontier = {neighbor for key in frontier for neighbor in edges[key]} - reached_keys
        reached_keys |= frontier
        max_depth -= 1
    return reached_keys
