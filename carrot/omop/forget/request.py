"""Runs one `forget` command: reads and counts the ids, commits the erasure, and applies it to each output."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import polars as pl

from carrot.engine.context import Context, Outcome
from carrot.engine.graph import Asset, Graph
from carrot.engine.ledger import RunRecord
from carrot.engine.runner import lock_assets
from carrot.errors import CarrotError, ConfigError, InputError
from carrot.extract.parsers.identifiers import raise_if_rounded
from carrot.extract.readers.table import open_table
from carrot.omop.erasure.output import load_target_erasures
from carrot.omop.exclusion import trim_ids
from carrot.omop.forget.completion import complete_erasure
from carrot.omop.ids.person_registry import PersonRegistry
from carrot.omop.ids.source_ids import build_placeholders, extract_salts, normalize_ids
from carrot.omop.maintenance import find_omop_assets, find_orphaned_states
from carrot.omop.state.erasure_list import ErasureFile, ErasureList
from carrot.omop.state.erasure_matcher import ErasedIdMatcher, add_person_ids
from carrot.omop.state.output_state import OutputState
from carrot.omop.state.store import ContentStore
from carrot.omop.table_specs import PERSON_IDS_TABLE, SOURCE_ID_COLUMN
from carrot.omop.task import OmopTask


class IdFile(NamedTuple):
    """The content of the file of `--ids-from`. `header` is empty if `--column` named the column."""

    path: Path
    header: str
    ids: pl.Series


def parse_requested_ids(values: Iterable[str], location: str) -> pl.Series:
    """Return the trimmed, non-empty `values`. Raise `ConfigError` if there are none."""
    if (ids := trim_ids(pl.Series(list(values), dtype=pl.String))).is_empty():
        raise ConfigError(f"{location} holds no id, so nothing was erased.")
    return ids


def read_id_file(path: Path, column: str | None) -> IdFile:
    """Read `column` of `path`, or its only column.

    Raises:
        ConfigError: The file is not a complete, valid table, or the column to read is ambiguous.
    """
    values: list[str] = []
    try:
        with open_table(path, [column] if column else [], all_columns=not column) as table:
            if not column and len(table.column_names) != 1:
                raise ConfigError(f"{path} has {len(table.column_names)} columns. Name one with --column.")
            if not column and table.rows_above:
                raise ConfigError(f"{path} has rows above its header. Name it with --column.")
            for batch in table.batches:
                [ids] = batch.columns.values()
                batch.raise_if_ragged(path, "Correct that row.")
                raise_if_rounded(ids, batch.row_numbers, path, column or "1")
                values += ids.to_pylist()
    except InputError as error:
        raise ConfigError(f"--ids-from: {error} Nothing was erased.") from None
    header = "" if column else table.column_names[0].strip()
    return IdFile(path, header, parse_requested_ids(values, f"Below its header, {path}"))


@dataclass(frozen=True)
class ErasureIdCounts:
    """How the requested ids compare with the stored ones. The field names are `--json` keys."""

    known: int
    already_erased: int
    unknown: int
    # Stored ids that were not requested, but differ from a requested one only by case, leading zeros or a final .0.
    similar: int


@dataclass(frozen=True)
class ErasureReceipt:
    """The result of an erasure. It holds no id."""

    id_counts: ErasureIdCounts
    # By output name, then by table.
    removed_row_counts: dict[str, Counter[str]]
    updated_assets: list[str]
    not_erased: list[str]
    failures: list[str]


class ErasureRequest:
    """An erasure of `person_ids`. Creating it only computes `id_counts`, so that the user can confirm `execute`."""

    def __init__(self, graph: Graph, context: Context, person_ids: pl.Series, id_file: IdFile | None) -> None:
        self._graph, self._context = graph, replace(context, clean=False)
        self._outputs = find_omop_assets(graph)
        if not self._outputs:
            raise ConfigError("`forget` is for the OMOP outputs of `transform`. There are none.")
        # Invalid rules must fail the command before the erasure is committed.
        for _, task in self._outputs:
            task.load_rules(context)
        self._id_file = id_file
        stored_ids, self._erasures = self._load_ids_and_erasures()
        self._check_id_file_header(stored_ids)
        requested_ids = person_ids.unique()
        placeholders, has_placeholder = _find_placeholders(requested_ids, stored_ids)
        self._person_ids = pl.concat([requested_ids, placeholders])
        self.id_counts = self._count_ids(requested_ids, has_placeholder, stored_ids)

    def execute(self) -> ErasureReceipt:
        """Add the hashes of the ids to the erasure list, which commits the erasure, and then apply it."""
        context = self._context
        erasures = add_person_ids(self._erasures, self._person_ids)
        ErasureFile.from_context(context).merge_list(erasures, context)
        row_counts, failures = {}, []
        for asset, task in self._outputs:
            try:
                row_counts[task.target.display_name] = self._erase_from_output(asset, task)
            except CarrotError as error:
                failures.append(str(error))
        completion = complete_erasure(self._graph, context)
        not_erased = list(dict.fromkeys([*completion.not_erased, *self._list_unerasable_copies()]))
        failures += completion.failures
        return ErasureReceipt(self.id_counts, row_counts, completion.updated_assets, not_erased, failures)

    def _load_ids_and_erasures(self) -> tuple[pl.Series, ErasureList]:
        """Return the source ids in all states, and the union of the erasure lists of the config and the targets."""
        context = self._context
        erasures = ErasureFile.from_context(context).load_list()
        id_lists = [_load_source_ids(state) for state in find_orphaned_states(self._graph, context)]
        for _, task in self._outputs:
            with lock_assets(context), task.lock_output(context):
                state, reader = task.get_state(context), task.target.create_reader()
                erasures |= load_target_erasures(task.target)
                id_lists.append(_load_source_ids(state))
                if state.load_catalog().is_behind(reader.recovery_metadata) and reader.has_table(PERSON_IDS_TABLE):
                    id_lists.append(reader.read_rows(PERSON_IDS_TABLE).collect()[SOURCE_ID_COLUMN])
        return pl.concat(id_lists), erasures

    def _count_ids(
        self, requested_ids: pl.Series, has_placeholder: pl.Series, stored_ids: pl.Series
    ) -> ErasureIdCounts:
        """Count `requested_ids` by how they compare with `stored_ids` and with the erasure list."""
        is_known = _match_stored_ids(requested_ids, stored_ids) | has_placeholder
        unmatched_ids = requested_ids.filter(~is_known)
        erased_count = int(ErasedIdMatcher(self._erasures).match_ids(unmatched_ids).sum())
        unknown_count, similar_count = len(unmatched_ids) - erased_count, self._count_similar_ids(stored_ids)
        return ErasureIdCounts(int(is_known.sum()), erased_count, unknown_count, similar_count)

    def _count_similar_ids(self, stored_ids: pl.Series) -> int:
        prefixes = {omop_input.options.person_id_prefix for _, task in self._outputs for omop_input in task.inputs}
        requested_ids = normalize_ids(self._person_ids, prefixes).implode()
        similar_ids = stored_ids.filter(normalize_ids(stored_ids, prefixes).is_in(requested_ids))
        return similar_ids.filter(~similar_ids.is_in(self._person_ids.implode())).n_unique()

    def _check_id_file_header(self, stored_ids: pl.Series) -> None:
        """Raise `ConfigError` if the file may start with an id, which would not be erased."""
        if not (self._id_file and (header := self._id_file.header)):
            return
        if header in stored_ids or any(map(str.isdigit, header)):
            raise ConfigError(
                f"{self._id_file.path}, row 1: this may be an id and not a header, so nothing was "
                "erased. Add a header such as `id`, or name the header with --column."
            )

    def _erase_from_output(self, asset: Asset, task: OmopTask) -> Counter[str]:
        """Apply the erasure to one output, and return the number of rows removed from each table."""
        context, ledger = self._context, self._context.ledger
        # `lock_assets` is needed because the output may be in the DuckDB file of a warehouse.
        with lock_assets(context), task.lock_output(context):
            reader = task.target.create_reader()
            catalog = task.load_catalog(context)
            row_counts = Counter(catalog.row_counts)
            if catalog.is_behind(reader.recovery_metadata):
                tables = filter(reader.accepts_table, reader.list_tables())
                row_counts = Counter({table: reader.count_rows(table) for table in tables})
            task.apply_erasures(context)
            # The new version makes the downstream assets stale.
            last_run = ledger.get_last_run(asset.identity) or RunRecord({}, "", 0, Outcome().serialize_fields())
            ledger.record_run(asset.identity, replace(last_run, result_version=task.get_result_version(context)))
            return row_counts - Counter(task.load_catalog(context).row_counts)

    def _list_unerasable_copies(self) -> Iterator[str]:
        """Describe each location that may hold the erased persons' data, and that carrot cannot change."""
        context, tasks = self._context, [task for _, task in self._outputs]
        if self._id_file:
            yield f"The list {self._id_file.path}"
        for task in tasks:
            for omop_input in task.inputs:
                yield _format_input(omop_input.path, omop_input.is_extracted, context)
            if id_map := task.options.person_id_map:
                yield f"The `person_id_map` {id_map.path}"
            if exclusion := task.options.exclude_persons:
                yield f"The `exclude_persons` list {exclusion.file}"
            yield from task.target.list_unerasable_copies()
        current_names = {task.target.display_name for task in tasks}
        states = [task.get_state(context) for task in tasks] + find_orphaned_states(self._graph, context)
        for state in states:
            if owner := state.load_owner():
                names = [*owner.former_outputs, owner.output_name]
                yield from (f"The former output {name}" for name in names if name not in current_names)
            elif state.exists():
                yield f"The former output whose state is {state.directory}"
        yield "Backups, file system snapshots, and copies made by people or other programs"


def _format_input(path: Path, is_extracted: bool, context: Context) -> str:
    if not is_extracted:
        return f"The dumps in {path}"
    if path.absolute().is_relative_to(context.ledger.directory):
        return f"The source database {path.name}"
    return f"The hook output {path}, and what the hook reads"


def _match_stored_ids(ids: pl.Series, stored_ids: pl.Series) -> pl.Series:
    """Return whether each of `ids` is in `stored_ids`. Only the few `ids` and their matches are put in hash tables."""
    return ids.is_in(stored_ids.filter(stored_ids.is_in(ids.implode())).implode())


def _find_placeholders(ids: pl.Series, stored_ids: pl.Series) -> tuple[pl.Series, pl.Series]:
    """Return the placeholders in `stored_ids` that stand for any of `ids`, and whether each of `ids` has one.

    After a recovery, a person whom `exclude_persons` withholds has only a placeholder.
    """
    matches, has_placeholder = [ids.clear()], pl.repeat(False, len(ids), eager=True)
    for salt in extract_salts(stored_ids).drop_nulls().unique():
        placeholders = build_placeholders(ids, salt)
        is_stored = _match_stored_ids(placeholders, stored_ids)
        matches.append(placeholders.filter(is_stored))
        has_placeholder |= is_stored
    return pl.concat(matches), has_placeholder


def _load_source_ids(state: OutputState) -> pl.Series:
    store, registry_file = ContentStore(state.directory / "store"), state.load_catalog().registry_file
    return PersonRegistry(store, registry_file if registry_file in store.list_files() else "").source_ids
