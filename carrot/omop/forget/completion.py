"""Completes an erasure in everything but the config's current outputs.

That covers orphaned states, database exports, downstream assets, warehouses, logs and temporary files. Each step is
idempotent and completion is recorded last, so a killed erasure is simply still pending.
"""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from carrot.engine.context import Context
from carrot.engine.graph import Asset, Graph, include_descendants
from carrot.engine.planner import BuildRequest
from carrot.engine.runner import build_assets, lock_assets
from carrot.errors import CarrotError
from carrot.extract.archives import clean_up_archives
from carrot.load.warehouse.base import Warehouse
from carrot.load.warehouse.task import WarehouseTask
from carrot.omop.database_source import EXPORTS_DIRECTORY, DatabaseInputTask
from carrot.omop.erasure.output import erase_stored_data
from carrot.omop.maintenance import find_omop_assets, find_orphaned_states
from carrot.omop.state.erasure_list import ErasureFile, ErasureList
from carrot.omop.state.erasure_matcher import ErasedIdMatcher
from carrot.omop.state.output_state import OUTPUTS_DIRECTORY, OutputState
from carrot.omop.state.store import ContentStore
from carrot.omop.table_specs import get_table_specs
from carrot.omop.warehouse_table import OMOP_SCHEMA, OmopTableTask
from carrot.sql.identifiers import TableName

# The logs in the state directory that may hold patient data.
PRIVATE_LOGS = ("hooks.log*", "bclink.log*", "logs/*")


@dataclass
class CompletionResult:
    """What `complete_erasure` updated, and what it could not erase."""

    # The keys of the downstream assets that are up to date now.
    updated_assets: list[str] = field(default_factory=list)
    # What may still hold erased data, for the receipt.
    not_erased: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)


def are_outputs_erased(graph: Graph, context: Context, erasures: ErasureList) -> bool:
    """Return whether `erasures` has been applied to every OMOP output of `graph`."""
    return all(
        ErasureFile(task.get_state(context).directory).is_applied(erasures, task.target.identity)
        for _, task in find_omop_assets(graph)
    )


def complete_erasure(graph: Graph, context: Context) -> CompletionResult:
    """Apply the config's erasure list everywhere but in its outputs, which the caller has updated."""
    ledger, result = context.ledger, CompletionResult()
    erasure_file = ErasureFile.from_context(context)
    with ledger.acquire_lock("erasure", "an erasure"):
        erasures = erasure_file.load_list()
        is_complete = are_outputs_erased(graph, context, erasures)
        orphaned_states = find_orphaned_states(graph, context)
        for state in orphaned_states:
            with _collect_failures(result):
                _erase_from_orphaned_state(state, erasures, context)
        with _collect_failures(result):
            _erase_and_prune_exports(graph, context, orphaned_states)
        with _collect_failures(result):
            _update_downstream_assets(graph, replace(context, clean=False), result)
        with lock_assets(context):
            for warehouse in graph.resources.values():
                if isinstance(warehouse, Warehouse):
                    with _collect_failures(result):
                        _refresh_and_compact_warehouse(warehouse, graph, context, result)
            # While anything is pending, a private log may be needed to diagnose a failure.
            if is_complete and not result.failures:
                _delete_logs_and_scratch(context)
                ledger.vacuum()
                erasure_file.mark_applied(erasures)
    return result


@contextmanager
def _collect_failures(result: CompletionResult) -> Iterator[None]:
    """Add a `CarrotError` to `result.failures`, so that the remaining steps still run."""
    try:
        yield
    except CarrotError as error:
        result.failures.append(str(error))


def _erase_from_orphaned_state(state: OutputState, erasures: ErasureList, context: Context) -> None:
    matcher = ErasedIdMatcher(ErasureFile(state.directory).merge_list(erasures, context))
    store, catalog = ContentStore(state.create_store_directory(), matcher), state.load_catalog_with_digests()
    if not catalog.list_files() <= store.list_files():
        raise CarrotError(
            f"Cannot erase from {state.directory}, the state of a former output: some of its files "
            "are missing. Delete that directory, and run again."
        )
    if state.exists():
        committed_files = catalog.list_files()
        store.collect_garbage(committed_files)
        erase_stored_data(store, catalog)
        store.sync_files(catalog.list_files() - committed_files)
        state.commit_catalog(catalog)
    store.collect_garbage(catalog.list_files())
    state.delete_scratch_directory()


def _erase_and_prune_exports(graph: Graph, context: Context, orphaned_states: list[OutputState]) -> None:
    """Erase from the export of each database input, and delete the exports of inputs that have left the config."""
    tasks = [asset.task for asset in graph.sorted_assets if isinstance(asset.task, DatabaseInputTask)]
    for task in tasks:
        with task.lock_output(context):
            task.erase_exports(context)
    ledger = context.ledger
    states = [*orphaned_states, *(task.get_state(context) for _, task in find_omop_assets(graph))]
    dump_paths = {dump.path for state in states for dump in state.load_catalog().dumps}
    for directory in set(ledger.directory.glob(f"{EXPORTS_DIRECTORY}/*/")) - {task.directory for task in tasks}:
        if ledger.get_relative_path(directory) in dump_paths:
            shutil.rmtree(directory)


def _update_downstream_assets(graph: Graph, context: Context, result: CompletionResult) -> None:
    """Rebuild the assets that depend on an output, except those that were never built."""
    output_keys = {asset.key for asset, _ in find_omop_assets(graph)}
    downstream_keys = include_descendants(graph, output_keys) - output_keys
    assets = [
        asset
        for asset in graph.sorted_assets
        if asset.key in downstream_keys and (asset.partitions or context.ledger.get_last_run(asset.identity))
    ]
    if not assets:
        return
    request, failed_keys = BuildRequest([asset.key for asset in assets], skips_parents=True, due_keys=()), set()
    for asset_result in build_assets(graph, context, request):
        result.failures += asset_result.outcome.failures
        if asset_result.outcome.failures:
            failed_keys.add(asset_result.key)
    for asset in assets:
        if _is_fully_replaced(asset) and asset.key not in failed_keys:
            result.updated_assets.append(asset.key)
        else:
            result.not_erased.append(f"Rows that the asset {asset.key} keeps from earlier runs")


def _is_fully_replaced(asset: Asset) -> bool:
    """Return whether a run of `asset` is known to keep nothing of its earlier runs."""
    task_io = asset.io
    return (
        isinstance(asset.task, WarehouseTask)
        and not (task_io.modifies or task_io.shared_tables or asset.partitions)
        and all(isinstance(output, Path) or output in task_io.derived_outputs for output in task_io.creates)
    )


def _refresh_and_compact_warehouse(
    warehouse: Warehouse, graph: Graph, context: Context, result: CompletionResult
) -> None:
    """Refresh the `omop.<table>` copies whose assets have left the graph, and then compact the warehouse."""
    if warehouse.database_path and not warehouse.database_path.exists():
        return
    catalog = warehouse.get_catalog(context.ledger)
    copy_sources = {
        (task.target.identity, TableName(OMOP_SCHEMA, spec.name).sql): (task.target, spec)
        for _, task in find_omop_assets(graph)
        for spec in get_table_specs(task.options.cdm_version).values()
    }
    for name, record in list(catalog.records.items()):
        if record.asset_key in graph.assets or name not in catalog.relations:
            continue
        if copy_source := copy_sources.get((record.task_state.get("output", ""), name)):
            target, spec = copy_source
            warehouse.release_connections()
            task = OmopTableTask(warehouse=warehouse, target=target, spec=spec)
            task.run(replace(context, asset_key=record.asset_key))
        else:
            result.not_erased.append(f"The table {name} in {warehouse.display_name}, whose asset is not in the config")
    # An output in the same DuckDB file takes the same lock.
    lock_name = str(warehouse.database_path and warehouse.database_path.resolve())
    with context.ledger.acquire_lock(lock_name, warehouse.display_name):
        result.not_erased += warehouse.compact_storage()


def _delete_logs_and_scratch(context: Context) -> None:
    """Delete private logs, and the scratch files of killed runs. The caller holds the lock of the assets."""
    state_directory = context.ledger.directory
    clean_up_archives(context.ledger)
    paths = [path for pattern in PRIVATE_LOGS for path in state_directory.glob(pattern)]
    # A target's scratch directory has the name of its state, and is deleted under its own lock.
    paths += (
        path
        for path in state_directory.glob("scratch/*")
        if not (state_directory / OUTPUTS_DIRECTORY / path.name).exists()
    )
    for path in paths:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
