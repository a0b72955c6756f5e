"""Implements the commands that create, check, clean and delete the tables and parts of a config's OMOP outputs.

An orphaned state is the state of an output that has left the config. `delete-tables` lists it beside the parts.
"""

import shutil
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial

from carrot.engine.context import Context
from carrot.engine.executor import AssetResult
from carrot.engine.graph import Asset, Graph
from carrot.errors import CarrotError, ConfigError, suggest_name
from carrot.omop.state.catalog import Dump, OutputCatalog, SourceFile, format_output_file_label
from carrot.omop.state.output_state import OUTPUTS_DIRECTORY, OutputState
from carrot.omop.table_specs import get_table_specs
from carrot.omop.task import OmopTask

STATE_NAME_PREFIX = "state:"


@dataclass(frozen=True)
class PartSummary:
    """A line of `delete-tables --list`. The field names are `--json` keys."""

    name: str
    table: str
    dump: str
    records: int
    deleted: bool
    source_present: bool


@dataclass(frozen=True)
class TableCheckResult:
    """A table's actual and expected row counts. The field names are `--json` keys."""

    output: str
    table: str
    rows: int
    expected: int
    # "ok", "edited" or "mismatch".
    state: str


class TableMaintenance:
    """Runs the table commands on all OMOP outputs of `graph`. `tasks` holds their tasks by asset key."""

    def __init__(self, graph: Graph, context: Context, allows_only_orphans: bool = False) -> None:
        """Raise `ConfigError` if there is no output, unless `allows_only_orphans` and an orphaned state exists."""
        self._context = context
        self.tasks = {asset.key: task for asset, task in find_omop_assets(graph)}
        self._orphaned_states = get_orphaned_states_by_name(graph, context)
        if not self.tasks and not (allows_only_orphans and self._orphaned_states):
            raise ConfigError(
                "This command is for the OMOP outputs of `transform`, and there are none. "
                "To rebuild an asset's table, use `run --force`."
            )

    def validate_table_names(self, tables: Collection[str]) -> None:
        """Raise `ConfigError` for each of `tables` that no output's CDM version has."""
        valid_names = {name for task in self.tasks.values() for name in get_table_specs(task.options.cdm_version)}
        if unknown_names := [name for name in tables if name not in valid_names]:
            errors = (f"There is no table '{name}'. {suggest_name(name, valid_names)}" for name in unknown_names)
            raise ConfigError(*errors)

    def create_tables(self, tables: Collection[str]) -> dict[str, list[str]]:
        """Create the missing tables, and return their names by output."""
        self.validate_table_names(tables)
        created_tables = {}
        for task, task_tables in self._iter_task_tables(tables):
            with task.lock_output(self._context):
                created_tables[task.target.display_name] = task.target.create_tables(task_tables)
        return created_tables

    def verify_published_tables(self, tables: Collection[str]) -> list[TableCheckResult]:
        """Compare the row counts in each target with its catalog. If `tables` is empty, check all tables."""
        self.validate_table_names(tables)
        results = []
        for task, task_tables in self._iter_task_tables(tables):
            task.raise_if_unbuilt(self._context)
            with task.lock_output(self._context):
                reader, expected_counts = task.target.create_reader(), task.load_catalog(self._context).row_counts
                names = task_tables or [*expected_counts, *sorted(reader.list_tables() - set(expected_counts))]
                for table in filter(reader.accepts_table, names or ["person"]):
                    row_count, expected_count = reader.count_rows(table), expected_counts.get(table, 0)
                    state = "edited" if reader.is_altered(table) else "ok"
                    state = state if row_count == expected_count else "mismatch"
                    results.append(TableCheckResult(task.target.display_name, table, row_count, expected_count, state))
        return results

    def delete_table_rows(self, tables: Collection[str]) -> int:
        """Delete the rows of `tables`, and return their count. An empty `tables` means all but the person ids."""
        removed_count = 0
        for task, task_tables in self._iter_task_tables(tables):
            if not task.target.is_new() or task.load_catalog(self._context).row_counts:
                with task.lock_output(self._context):
                    self._raise_if_state_is_behind(task)
                    removed_count += task.target.delete_rows(task_tables)
        return removed_count

    def get_parts_by_name(self) -> dict[str, tuple[str, PartSummary]]:
        """Return the asset key and the summary of each part, by the name that users see."""
        return {
            f"{task.target.identity}/{part.name}" if len(self.tasks) > 1 else part.name: (asset_key, part)
            for asset_key, task in self.tasks.items()
            for part in _list_parts(task.load_catalog(self._context))
        }

    def select_parts(self, patterns: Collection[str], dumps: Collection[str], tables: Collection[str]) -> list[str]:
        """Return the names of the parts that pass all three filters. An empty filter passes every part."""
        parts = self.get_parts_by_name()
        self.validate_table_names(tables)
        loaded_dumps = {part.dump for _, part in parts.values()}
        for dump in dumps:
            if dump not in loaded_dumps:
                raise ConfigError(f"No dump '{dump}' is loaded. {suggest_name(dump, sorted(loaded_dumps))}")
        matched_names: set[str] = set() if patterns else set(parts)
        for pattern in patterns:
            stem = pattern.removesuffix(".tsv").removesuffix(".csv").removesuffix(".parquet")
            matches = {stem} if stem in parts else {name for name in parts if fnmatchcase(name, stem)}
            if not matches:
                raise ConfigError(f"No part is named '{pattern}'. --list shows their names.")
            matched_names |= matches
        return [
            name
            for name, (_, part) in parts.items()
            if name in matched_names and (not dumps or part.dump in dumps) and (not tables or part.table in tables)
        ]

    def delete_or_restore_parts(self, names: Collection[str], restore: bool) -> list[AssetResult]:
        """Delete or restore the parts `names`, and publish each output that they belong to."""
        parts, results = self.get_parts_by_name(), []
        selected_parts = [parts[name] for name in names]
        for asset_key, task in self.tasks.items():
            if part_names := {part.name for key, part in selected_parts if key == asset_key}:
                edit = partial(_restore_parts if restore else _delete_parts, part_names)
                results.append(AssetResult(asset_key, "built", task.edit_catalog(self._context, edit)))
        return results

    def summarize_orphaned_states(self) -> dict[str, PartSummary]:
        """Describe each orphaned state as if it were one part."""
        summaries = {}
        for name, state in self._orphaned_states.items():
            record_count = 0
            # A state whose catalog is damaged can be discarded too.
            with suppress(CarrotError):
                record_count = sum(part.records for part in _list_parts(state.load_catalog()))
            summaries[name] = PartSummary(name, "", "", record_count, deleted=False, source_present=False)
        return summaries

    def delete_orphaned_states(self, names: Collection[str]) -> None:
        """Delete the orphaned states `names` from the state directory."""
        for name in names:
            state = self._orphaned_states[name]
            # The catalog is deleted first, so that no output adopts what a kill leaves.
            state.delete_catalog()
            state.delete_scratch_directory()
            shutil.rmtree(state.directory)

    def _iter_task_tables(self, tables: Collection[str]) -> Iterator[tuple[OmopTask, list[str]]]:
        """Yield each task with those of `tables` that its CDM version has. Skip a task that has none of them."""
        for task in self.tasks.values():
            task_tables = [table for table in tables if table in get_table_specs(task.options.cdm_version)]
            if task_tables or not tables:
                yield task, task_tables

    def _raise_if_state_is_behind(self, task: OmopTask) -> None:
        if task.load_catalog(self._context).is_behind(task.target.create_reader().recovery_metadata):
            raise CarrotError(
                f"The state directory does not match {task.target.display_name}, which may hold the only copy of some "
                "records. Run `carrot etl` first, so that they are recovered."
            )


def find_omop_assets(graph: Graph) -> list[tuple[Asset, OmopTask]]:
    """Return the asset and the task of each OMOP output."""
    return [(asset, asset.task) for asset in graph.sorted_assets if isinstance(asset.task, OmopTask)]


def find_orphaned_states(graph: Graph, context: Context) -> list[OutputState]:
    """Return the states whose output is not in `graph`, except those of another existing config."""
    current_directories = {task.get_state(context).directory for _, task in find_omop_assets(graph)}
    # A state whose first run was killed has parts, but no catalog.
    directories = set(context.ledger.directory.glob(f"{OUTPUTS_DIRECTORY}/*/")) - current_directories
    states = (OutputState(context.ledger, directory) for directory in sorted(directories))
    return [
        state
        for state in states
        if not (owner := state.load_owner())
        or owner.config_name in ("", context.config_name)
        or not (context.ledger.project_directory / owner.config_name).exists()
    ]


def get_orphaned_states_by_name(graph: Graph, context: Context) -> dict[str, OutputState]:
    """Return the orphaned states by the name that `delete-tables` takes.

    The name is that of the output, or of the state's directory if that is unknown or ambiguous.
    """
    output_names = {
        state: owner.output_name if (owner := state.load_owner()) else ""
        for state in find_orphaned_states(graph, context)
    }
    name_counts = Counter(output_names.values())
    return {
        STATE_NAME_PREFIX + (name if name and name_counts[name] == 1 else state.directory.name): state
        for state, name in output_names.items()
    }


def _get_part_name(table: str, dump: Dump, source: SourceFile) -> str:
    return f"{table}.{format_output_file_label(dump.name, source)}"


def _list_parts(catalog: OutputCatalog) -> list[PartSummary]:
    return [
        PartSummary(
            _get_part_name(table, dump, source),
            table,
            dump.name,
            source.part_states[table].published_count if table in source.part_states else 0,
            table in source.deleted_tables,
            source.is_present,
        )
        for dump, source in catalog.iter_sources()
        for table in [*(part.table for part in source.mapping_result.parts), *source.deleted_tables]
    ]


def _delete_parts(names: Collection[str], catalog: OutputCatalog) -> None:
    for dump, source in catalog.iter_sources():
        tables = [part.table for part in source.mapping_result.parts]
        source.delete_parts([table for table in tables if _get_part_name(table, dump, source) in names])


def _restore_parts(names: Collection[str], catalog: OutputCatalog) -> None:
    """Undo the deletion of the parts `names`. The next build maps their files again."""
    for dump, source in catalog.iter_sources():
        deleted_tables = [table for table in source.deleted_tables if _get_part_name(table, dump, source) not in names]
        if deleted_tables != source.deleted_tables:
            source.deleted_tables, source.must_map = deleted_tables, True
