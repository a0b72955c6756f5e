"""Expands a build request into steps: one for each asset, or for each partition of a partitioned asset."""

import time
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import pairwise
from operator import attrgetter

from carrot.engine.graph import Asset, Graph, include_ancestors
from carrot.engine.schedules import PartitionWindow, TimeRange
from carrot.errors import ConfigError


@dataclass(frozen=True)
class BuildRequest:
    """Which assets and partitions to build."""

    # None selects all assets.
    asset_keys: Collection[str] | None = None
    skips_parents: bool = False
    force: bool = False
    # A partition key, or `FIRST..LAST`.
    partition: str | None = None
    # Of the assets that cannot list their inputs, those that should run. None means all of them.
    due_keys: Collection[str] | None = None
    # The assets whose schedule has fired, so that their last partition is due too.
    triggered_keys: Collection[str] = ()
    run_timestamp: float = field(default_factory=time.time)


@dataclass(eq=False)
class BuildStep:
    """The unit of scheduling and of staleness: an asset, or one of its partitions."""

    asset: Asset
    window: PartitionWindow | None = None
    # Some of these may be outside the request.
    parents: list[BuildStep] = field(default_factory=list)
    # The steps that must finish first, whether or not they succeed.
    runs_after: list[BuildStep] = field(default_factory=list)
    # Whether the step runs if its task cannot list its inputs.
    is_due: bool = True
    is_forced: bool = False
    # False if its output is expected to be overwritten or dropped.
    keeps_output: bool = True

    @property
    def partition_key(self) -> str | None:
        return self.window.key if self.window else None

    @property
    def name(self) -> str:
        return f"{self.asset.key}[{self.window.key}]" if self.window else self.asset.key

    @property
    def identity(self) -> str:
        """The key of the step's run record in the ledger."""
        return f"{self.asset.identity} {self.window.key}" if self.window else self.asset.identity


def plan_steps(graph: Graph, request: BuildRequest) -> list[BuildStep]:
    """Return the steps that `request` covers, each after its parents."""
    selected_keys = set(graph.assets if request.asset_keys is None else request.asset_keys)
    planned_keys = selected_keys if request.skips_parents else include_ancestors(graph, selected_keys)
    all_partitions = {asset.partitions for asset in graph.sorted_assets}
    windows = {
        partitions: partitions.list_windows(request.run_timestamp) for partitions in all_partitions if partitions
    }
    requested_range = None
    if request.partition is not None:
        planned_partitions = dict.fromkeys(graph.assets[key].partitions for key in sorted(planned_keys))
        window_lists = [windows[partitions] for partitions in planned_partitions if partitions]
        requested_range = _parse_partition_range(request.partition, window_lists)

    steps_by_key: dict[str, list[BuildStep]] = {}
    planned_steps = []
    for asset in graph.sorted_assets:
        steps = (
            [BuildStep(asset, window) for window in windows[asset.partitions]]
            if asset.partitions
            else [BuildStep(asset)]
        )
        steps_by_key[asset.key] = steps
        for step in _select_overlapping(steps, requested_range):
            time_range, is_last = step.window.time_range if step.window else None, step is steps[-1]
            for parent_key in asset.depends_on:
                step.parents += _select_overlapping(steps_by_key[parent_key], time_range)
            step.is_forced = request.force and asset.key in selected_keys
            step.keeps_output = not asset.is_ephemeral and (is_last or not asset.reuses_output)
            if step.window:
                step.is_due = requested_range is not None or (is_last and asset.key in request.triggered_keys)
            else:
                step.is_due = asset.policy.is_always_due or request.due_keys is None or asset.key in request.due_keys
            if asset.key in planned_keys:
                planned_steps.append(step)
    _add_partition_ordering(graph, planned_steps)
    return planned_steps


def _select_overlapping(steps: list[BuildStep], time_range: TimeRange | None) -> list[BuildStep]:
    """Return those of one asset's `steps` whose windows overlap `time_range`, or all if either has no time."""
    if not (time_range and steps and steps[0].window):
        return steps
    first_index = bisect_right(steps, time_range.start, key=attrgetter("window.time_range.end"))
    return steps[first_index : bisect_left(steps, time_range.end, key=attrgetter("window.time_range.start"))]


def _parse_partition_range(text: str, window_lists: list[list[PartitionWindow]]) -> TimeRange:
    """Return the time that `--partition text` covers: the longest, if it has keys of several `window_lists`."""
    if not window_lists:
        raise ConfigError("--partition was given, but none of these assets has partitions.")
    first_key, separator, last_key = text.partition("..")
    time_ranges = []
    for windows in filter(None, window_lists):
        window_by_key = {window.key: window for window in windows}
        first = window_by_key.get(first_key or windows[0].key)
        last = window_by_key.get(last_key or windows[-1].key) if separator else first
        if first and last and first.time_range <= last.time_range:
            time_ranges.append(TimeRange(first.time_range.start, last.time_range.end))
    if not time_ranges:
        key_ranges = dict.fromkeys(f"{windows[0].key}..{windows[-1].key}" for windows in window_lists if windows)
        hint = f"The keys are {' and '.join(key_ranges)}" if key_ranges else "None has ended yet"
        raise ConfigError(f"--partition {text} names no partition, or runs backwards. {hint}.")
    return max(time_ranges, key=lambda time_range: time_range.end - time_range.start)


def _add_partition_ordering(graph: Graph, steps: list[BuildStep]) -> None:
    """Make connected assets finish one partition before any starts the next, since they may share a staging table.

    An asset's stage counts the changes of partitioning on the way to it. A group is a set of partitioned assets that
    are connected within one stage, so that the added ordering cannot form a cycle.
    """
    stages: dict[str, int] = {}
    groups = {key: {key} for key in graph.assets}
    for asset in graph.sorted_assets:
        parents = [graph.assets[key] for key in asset.depends_on]
        parent_stages = (stages[parent.key] + (parent.partitions != asset.partitions) for parent in parents)
        stages[asset.key] = max(parent_stages, default=0)
        for parent in parents:
            if asset.partitions and stages[parent.key] == stages[asset.key]:
                groups[parent.key] |= groups[asset.key]
                groups |= dict.fromkeys(groups[asset.key], groups[parent.key])
    steps_by_group: dict[int, dict[TimeRange, list[BuildStep]]] = defaultdict(dict)
    for step in steps:
        if step.window:
            steps_by_group[id(groups[step.asset.key])].setdefault(step.window.time_range, []).append(step)
    for steps_by_range in steps_by_group.values():
        for earlier_steps, later_steps in pairwise(steps_by_range.values()):
            for step in later_steps:
                step.runs_after = earlier_steps
