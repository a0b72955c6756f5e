"""Reports the state of each asset and what a build would do, for `plan` and `status`. It changes nothing."""

from collections import defaultdict
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from carrot.engine.context import Context, current_context
from carrot.engine.fingerprint import ALWAYS_RUNS_REASON, compute_staleness, create_step_context
from carrot.engine.graph import Asset, Graph
from carrot.engine.ledger import MAX_HISTORY_LENGTH, RunRecord
from carrot.engine.planner import BuildRequest, BuildStep, plan_steps
from carrot.engine.quarantine import load_quarantines
from carrot.engine.runner import validate_graph
from carrot.errors import CarrotError

MAX_LISTED_PARTITIONS = 10


@dataclass(frozen=True)
class AssetStatus:
    """The state of one asset, over all its partitions."""

    asset_key: str
    is_stale: bool
    reasons: list[str]
    pending_work: list[str]
    # The time at which the last run finished, in ISO 8601.
    last_run: str | None
    failures: list[str]
    notes: list[str]
    metadata: dict[str, Any]
    # The last runs, newest first, with their `--json` keys.
    history: list[dict[str, Any]]
    stale_partitions: list[str]


def get_asset_statuses(graph: Graph, context: Context, request: BuildRequest | None = None) -> list[AssetStatus]:
    """Return the status of each asset that `request` covers, parents first."""
    request = request or BuildRequest()
    steps = plan_steps(graph, request)
    validate_graph(graph, context)
    reasons_by_asset: dict[str, dict[BuildStep, list[str]]] = defaultdict(dict)
    for step in steps:
        stale_parent_keys = dict.fromkeys(
            parent.asset.key
            for parent in step.parents
            if _is_stale_for_child(parent, reasons_by_asset.get(parent.asset.key, {}).get(parent, []), step)
        )
        reasons = get_stale_reasons(step, context, request.run_timestamp)
        reasons_by_asset[step.asset.key][step] = reasons + [f"{key} is stale" for key in stale_parent_keys]
    is_whole_graph = request.asset_keys is None and request.partition is None
    assets = [asset for asset in graph.sorted_assets if is_whole_graph or asset.key in reasons_by_asset]
    return [_create_status(asset, reasons_by_asset[asset.key], context) for asset in assets]


def get_stale_reasons(step: BuildStep, context: Context, run_timestamp: float = 0) -> list[str]:
    """Return why `step` is stale, ignoring stale parents. An error during the check counts as a reason."""
    step_context = create_step_context(step, context)
    try:
        with current_context.set(step_context):
            return compute_staleness(step, step_context, run_timestamp).reasons
    except (CarrotError, OSError) as error:
        return [f"it cannot be checked: {error}"]


def _is_stale_for_child(parent: BuildStep, parent_reasons: list[str], child: BuildStep) -> bool:
    if parent_reasons == [ALWAYS_RUNS_REASON] and not parent.asset.policy.is_always_due:
        # Whether the output of such a parent, a download for example, has changed is known only after it runs.
        return not parent.asset.io.creates and parent.asset.key in child.asset.invalidated_by
    return bool(parent_reasons)


def _create_status(asset: Asset, reasons_by_step: dict[BuildStep, list[str]], context: Context) -> AssetStatus:
    stale_steps = [step for step, reasons in reasons_by_step.items() if reasons]
    reasons, pending_work = [], []
    if stale_steps and asset.partitions:
        reasons = [f"{len(stale_steps):,} of its {len(reasons_by_step):,} partitions are to be built"]
        pending_work = [f"{step.partition_key}: {'; '.join(reasons_by_step[step])}" for step in stale_steps]
        if len(pending_work) > MAX_LISTED_PARTITIONS:
            pending_work[MAX_LISTED_PARTITIONS:] = [f"and {len(pending_work) - MAX_LISTED_PARTITIONS:,} more"]
    elif stale_steps:
        reasons, pending_work = reasons_by_step[stale_steps[0]], asset.task.describe_pending_work(context)

    runs = {step: run for step in reasons_by_step if (run := context.ledger.get_last_run(step.identity))}
    last_run = max(runs.values(), key=lambda run: run.finished_at, default=None)
    failures = []
    for step, run in runs.items():
        failures += [f"{step.window.key}: {failure}" if step.window else failure for failure in run.outcome["failures"]]
    # The record of a run in progress does not list its quarantines yet.
    quarantines = load_quarantines(context, asset.identity)
    failures += [quarantine.format_message(context) for quarantine in quarantines if not quarantine.decision]
    return AssetStatus(
        asset_key=asset.key,
        is_stale=bool(stale_steps),
        reasons=reasons,
        pending_work=pending_work,
        last_run=_format_timestamp(last_run.finished_at) if last_run else None,
        failures=list(dict.fromkeys(failures)),
        notes=asset.task.get_status_notes(context),
        metadata=last_run.outcome["metadata"] if last_run and asset.policy.shows_metadata else {},
        history=_merge_histories(runs),
        stale_partitions=[step.window.key for step in stale_steps if step.window],
    )


def _merge_histories(runs: dict[BuildStep, RunRecord]) -> list[dict[str, Any]]:
    entries: list[dict[str, Any]] = [
        {"ended": end_time, "seconds": seconds, "succeeded": has_succeeded, "partition": step.partition_key}
        for step, run in runs.items()
        for end_time, seconds, has_succeeded in run.history
    ]
    entries.sort(key=lambda entry: -entry["ended"])
    return [entry | {"ended": _format_timestamp(entry["ended"])} for entry in entries[:MAX_HISTORY_LENGTH]]


def _format_timestamp(timestamp: float) -> str:
    return datetime.fromtimestamp(timestamp).astimezone().isoformat(timespec="seconds")
