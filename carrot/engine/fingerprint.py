"""Decides whether a step is stale.

A fingerprint has one digest for each thing that the result depends on: the parameters, the code, each input and some
parents' results. Comparing it with the last run's fingerprint gives the reasons for a rebuild.
"""

import os
from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from carrot.engine.concurrency import map_in_threads
from carrot.engine.context import Context
from carrot.engine.ledger import Ledger, RunRecord
from carrot.engine.planner import BuildStep
from carrot.engine.task import Task
from carrot.engine.templating import TemplateContext
from carrot.files import compute_digest, get_stat_signature, parse_file_size

# The keys of stored fingerprints. A change to any of these strings rebuilds existing assets.
PARAMETERS_KEY = "its settings"
CODE_KEY = "its code"
READER_VERSION_KEY = "the version of the file reader"
PARTITION_LAYOUT_KEY = "the layout of its partitions"
MODIFYING_ASSETS_KEY = "the list of assets that alter its tables"
PARENT_RESULT_PREFIX = "the result of "
# What messages call each key. These labels are not stored, and may be reworded.
KEY_LABELS = {
    PARAMETERS_KEY: "its settings",
    CODE_KEY: "its code",
    READER_VERSION_KEY: "the version of the file reader",
    PARTITION_LAYOUT_KEY: "the layout of its partitions",
    MODIFYING_ASSETS_KEY: "the list of assets that alter its tables",
}
# Replaces the digest of a file that is still being written. It is never stored.
BEING_WRITTEN = "being written"
CLEAN_REASON = "`clean` is set"
ALWAYS_RUNS_REASON = "it runs every time"
MAX_LISTED_REASONS = 5
PARALLEL_HASH_MIN_BYTES = 8 << 20


class Fingerprint(NamedTuple):
    """The digests of all that a step's result is known to depend on."""

    digests: dict[str, str]
    # False if the task cannot list its inputs.
    covers_inputs: bool


class StalenessResult(NamedTuple):
    """Why a step is stale. It is up to date if there are no `reasons`."""

    last_run: RunRecord | None
    fingerprint: dict[str, str]
    reasons: list[str]
    # Whether the only reason is a new version of the file reader.
    is_reload: bool = False


def compute_staleness(step: BuildStep, context: Context, run_timestamp: float) -> StalenessResult:
    """Compare the step's current fingerprint and output with those of its last run."""
    last_run = context.ledger.get_last_run(step.identity)
    # The last run's timestamp is used, so that a template variable for the time is not itself a change.
    task, template_context = create_step_task(step, context, last_run.run_timestamp if last_run else run_timestamp)
    fingerprint, covers_inputs = compute_fingerprint(step, task, context)
    if step.is_forced or context.clean:
        reasons = ["--force was given" if step.is_forced else CLEAN_REASON]
    elif last_run is None:
        reasons = ["it was never built"]
    elif step.is_due and (template_context.uses_run_time or not covers_inputs):
        reasons = [ALWAYS_RUNS_REASON]
    elif not last_run.fingerprint:
        reasons = ["its last run failed, or did not finish in full"]
    else:
        reasons = _describe_changes(last_run.fingerprint, fingerprint)
        if step.keeps_output and last_run.output_signature != task.get_output_signature(context):
            reasons.append("its output was changed or removed")
        elif _has_only_new_reader(last_run.fingerprint, fingerprint):
            return StalenessResult(last_run, fingerprint, [f"{KEY_LABELS[READER_VERSION_KEY]} changed"], is_reload=True)
    return StalenessResult(last_run, fingerprint, reasons)


def compute_fingerprint(step: BuildStep, task: Task, context: Context) -> Fingerprint:
    """Return the fingerprint that `step` has if it runs `task` now."""
    asset = step.asset
    digests = {PARAMETERS_KEY: compute_digest(task.get_parameters(context)), CODE_KEY: asset.code_version}
    if asset.is_reloadable and (reader_version := task.get_reader_version()):
        digests[READER_VERSION_KEY] = str(reader_version)
    if context.merges_partitions:
        digests[PARTITION_LAYOUT_KEY] = "merged"
    if asset.modified_by:
        digests[MODIFYING_ASSETS_KEY] = compute_digest(asset.modified_by)
    input_digests = _compute_input_digests(task, context, asset.untracked_inputs)
    # With unknown inputs, any parent may have written one.
    parent_keys = asset.depends_on if input_digests is None and not asset.policy.is_always_due else asset.invalidated_by
    versions_by_parent = defaultdict(list)
    for parent in step.parents:
        if parent.asset.key in parent_keys:
            parent_run = context.ledger.get_last_run(parent.identity)
            versions_by_parent[parent.asset.key].append(parent_run.result_version if parent_run else None)
    digests |= {PARENT_RESULT_PREFIX + key: compute_digest(versions) for key, versions in versions_by_parent.items()}
    return Fingerprint(digests | (input_digests or {}), input_digests is not None)


def create_step_context(step: BuildStep, context: Context) -> Context:
    """Return a copy of the build's `context` for one step."""
    return replace(
        context,
        asset_key=step.asset.key,
        partition_key=step.partition_key,
        merges_partitions=step.asset.merges_partitions,
        clean=context.clean or step.is_forced,
    )


def create_step_task(step: BuildStep, context: Context, run_timestamp: float) -> tuple[Task, TemplateContext]:
    """Return the step's task with its parameters rendered for `run_timestamp`, and the context of that rendering."""

    def get_parent_metadata(key: str) -> dict[str, Any]:
        parents = [parent for parent in step.parents if parent.asset.key == key]
        parent_run = context.ledger.get_last_run(parents[-1].identity) if parents else None
        return parent_run.outcome["metadata"] if parent_run else {}

    asset, template_context = step.asset, TemplateContext(run_timestamp, step.window, get_parent_metadata)
    return asset.task_factory(template_context) if asset.task_factory else asset.task, template_context


def _compute_input_digests(task: Task, context: Context, untracked_inputs: Collection[str]) -> dict[str, str] | None:
    """Return a digest for each input file and table, or None if the task cannot list them all."""
    if (files := task.reads(context)) is None:
        return None
    token_getters = {
        name: getter for name, getter in task.get_input_tables(context).items() if name not in untracked_inputs
    }
    if None in token_getters.values():
        return None
    # A custom task may return strings.
    all_paths = (file if isinstance(file, Path) else Path(file) for file in files)
    paths = [path for path in all_paths if os.fspath(path) not in untracked_inputs]
    signatures = {path: get_stat_signature(path) for path in paths if not context.is_being_written(path)}
    get_digest = partial(_get_file_digest, context.ledger)
    # This fills the ledger's cache of digests in parallel.
    large_paths = [path for path in signatures if parse_file_size(signatures[path]) > PARALLEL_HASH_MIN_BYTES]
    map_in_threads(get_digest, large_paths)
    digests = {str(path): get_digest(path, signatures[path]) if path in signatures else BEING_WRITTEN for path in paths}
    return digests | {name: get_token() for name, get_token in token_getters.items() if get_token}


def _get_file_digest(ledger: Ledger, path: Path, stat_signature: str = "") -> str:
    try:
        return ledger.get_file_digest(path, stat_signature)
    except OSError as error:
        # The task will get the same error, and can explain it to the user.
        return type(error).__name__


def _format_key(key: str) -> str:
    """Return what messages call a fingerprint's `key`. A path or a table's label is shown unchanged."""
    if key.startswith(PARENT_RESULT_PREFIX):
        return f"the result of {key.removeprefix(PARENT_RESULT_PREFIX)}"
    return KEY_LABELS.get(key, key)


def _describe_changes(old: dict[str, str], new: dict[str, str]) -> list[str]:
    reasons = [f"{_format_key(key)} {'changed' if key in old else 'is new'}" for key in new if old.get(key) != new[key]]
    reasons += [f"{_format_key(key)} is no longer read" for key in old if key not in new]
    if len(reasons) > MAX_LISTED_REASONS:
        reasons[MAX_LISTED_REASONS:] = [f"{len(reasons) - MAX_LISTED_REASONS:,} more changes"]
    return reasons


def _has_only_new_reader(old: dict[str, str], new: dict[str, str]) -> bool:
    changed_keys = {key for key in old | new if old.get(key) != new.get(key)}
    # A new reader may also spell its options differently.
    return changed_keys - {PARAMETERS_KEY} == {READER_VERSION_KEY}
