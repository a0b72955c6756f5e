"""Resolves record keys, such as a visit's number in the source, and the references to them.

A key gets an id when a record first has it, and keeps that id when the record is corrected or mapped again. Of the
rows that have the same key, the last is published. If an earlier row comes from another source table and another day,
the two are probably different records: that row is rejected, and references to the *ambiguous* key stay empty.

Two kinds of table differ. The keys of a shared table count across all persons, and conflict only if the last rows
of two sites differ. The rows of one delivery that share a note's key are all published, and the first has the key.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import batched, chain
from typing import NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from carrot.arrays import Indices, Mask, make_empty_indices
from carrot.engine.concurrency import map_in_threads
from carrot.files import compute_digest
from carrot.omop import cdm
from carrot.omop.hash_index import ABSENT
from carrot.omop.ids.person_registry import PersonStatus
from carrot.omop.resolve.birth_checks import BEFORE_BIRTH, get_before_birth_reason
from carrot.omop.resolve.id_allocator import IdAllocator
from carrot.omop.resolve.key_table import AMBIGUOUS, RecordKeyTable
from carrot.omop.resolve.record_comparison import hash_all_fields
from carrot.omop.resolve.resolved_part import ResolvedPart, choose_thread_count, extract_person_indices
from carrot.omop.resolve.routed_records import find_corrected_rows
from carrot.omop.state.catalog import CachedArtifact, KeyTableState, Part
from carrot.omop.state.parts import KEY_COLUMN
from carrot.omop.state.store import ContentStore
from carrot.omop.state.stored_names import FileSuffix
from carrot.omop.table_specs import KEYED_TABLES

# Stored format: exclusion codes. `SUPERSEDED` means that a later row has the same key.
# The code for a row's nth reference is `UNRESOLVED + n`.
SUPERSEDED, KEY_CONFLICT, UNRESOLVED = 1, 2, 3
# Output format: these reasons are stored in the catalog, and written to the reports.
KEY_CONFLICT_REASON = "its key also names a record of another file and day"
SHARED_KEY_CONFLICT_REASON = "its key also names a different record of a site with another person_id_prefix"
UNKNOWN_KEY_REASON = "unknown {}: this person has no single record with that key"
UNKNOWN_SHARED_KEY_REASON = "unknown {}: no single record has that key"
BATCHES_PER_INSERT = 8
# Each table precedes those with a required reference to it. A record that NLP derived requires its note.
RESOLUTION_ORDER = sorted(KEYED_TABLES, key=lambda table: table != "note")


def resolve_record_keys(
    store: ContentStore,
    states: dict[str, KeyTableState],
    parts: list[ResolvedPart],
    person_statuses: Indices,
    allocators: Mapping[str, IdAllocator],
) -> dict[str, RecordKeyTable]:
    """Update the key tables in `states`, and the linked ids and exclusion codes of `parts`. Return the key tables.

    `parts` must be in order of precedence.
    """
    parts = [part for part in parts if part.key_targets]
    used_tables = {*states, *(table for part in parts for table in part.key_targets.values())}
    key_tables = {
        table: RecordKeyTable(store, states.setdefault(table, KeyTableState()))
        for table in RESOLUTION_ORDER
        if table in used_tables
    }
    _register_keys([part for part in parts if not part.state.key_indices_file], key_tables)
    routed_parts = [part for part in parts if part.part.links and part.part.links.has_routed_key]
    candidates = {
        part: _select_candidates(part, _compute_exclusion_codes(part, {}), person_statuses) for part in routed_parts
    }
    corrected_rows = find_corrected_rows(candidates, key_tables)

    def compute_codes(part: ResolvedPart) -> Indices:
        codes = _compute_exclusion_codes(part, signed_ids)
        codes[corrected_rows.get(part, make_empty_indices())] = SUPERSEDED
        return codes

    signed_ids: dict[str, Indices] = {}
    resolvers: dict[ResolvedPart, _KeyResolver] = {}
    for table, key_table in key_tables.items():
        resolver = _KeyResolver(len(key_table), keeps_delivered_rows=table == "note")
        for part in parts:
            if part.table == table and KEY_COLUMN in part.key_targets:
                resolver.add_part(part, _select_candidates(part, compute_codes(part), person_statuses))
                resolvers[part] = resolver
        key_table.update_statuses(resolver.get_statuses(), allocators[table])
        signed_ids[table] = key_table.get_signed_ids()

    def save_part(part: ResolvedPart) -> None:
        # A part that only has references is unaffected until a key table that it refers to starts a new epoch.
        digest = compute_digest([states[table].epoch for table in part.key_targets.values()])
        if part in resolvers or digest != part.state.exclusion_codes.input_digest:
            _save_linked_ids_and_codes(part, compute_codes(part), signed_ids, resolvers.get(part), digest)

    map_in_threads(RecordKeyTable.save_changes, list(key_tables.values()))
    map_in_threads(save_part, parts, choose_thread_count(parts))
    return key_tables


def get_reject_causes(part: Part) -> dict[int, tuple[str, str]]:
    """Return the source column and the reason for each exclusion code that rejects a row of `part`."""
    causes = {
        KEY_CONFLICT: (
            part.key_column,
            SHARED_KEY_CONFLICT_REASON if part.table in cdm.SHARED_TABLES else KEY_CONFLICT_REASON,
        ),
        BEFORE_BIRTH: (part.date_column, get_before_birth_reason(part.table)),
    }
    for code, (table, column) in enumerate(part.references.values(), UNRESOLVED):
        causes[code] = (column, format_unknown_key_reason(table))
    return causes


def format_unknown_key_reason(table_name: str) -> str:
    """Return the reason for a reference that finds no record of the table `table_name`."""
    return (UNKNOWN_SHARED_KEY_REASON if table_name in cdm.SHARED_TABLES else UNKNOWN_KEY_REASON).format(table_name)


class _KeyCandidates(NamedTuple):
    """The rows of one part that compete for their keys. They have consecutive sequence numbers."""

    first_sequence_number: int
    row_indices: Indices
    key_indices: Indices


class _OverwrittenRows(NamedTuple):
    row_indices: Indices
    key_indices: Indices
    # Whether the row differs from the last row with its key in both halves of its signature.
    is_conflict: Mask


class _KeyResolver:
    """Finds the last row that has each key of one table: the last write wins.

    Candidate rows are numbered across all parts, and each writes its number at its key's index. A row has been
    overwritten if it does not find its own number there afterwards.
    """

    def __init__(self, key_count: int, keeps_delivered_rows: bool) -> None:
        self._keeps_delivered_rows = keeps_delivered_rows
        self._candidates: dict[ResolvedPart, _KeyCandidates] = {}
        self._candidate_count = 0
        self._last_sequence_numbers = np.full(key_count, ABSENT)
        # With `keeps_delivered_rows`: the first sequence number of each delivery.
        self._delivery_starts: dict[tuple[int, float], int] = {}
        # For a shared table: `_last_sequence_numbers` among the rows of each origin.
        self._last_numbers_by_origin: dict[str, Indices] = defaultdict(lambda: np.full(key_count, ABSENT))

    def add_part(self, part: ResolvedPart, is_candidate: Mask) -> None:
        """Add the rows of `part` that are in `is_candidate`. They overwrite those of earlier parts."""
        key_indices = part.load_key_indices(KEY_COLUMN)
        row_indices = np.flatnonzero(is_candidate).astype(np.uint32)
        key_indices = key_indices.take(row_indices)
        self._candidates[part] = _KeyCandidates(self._candidate_count, row_indices, key_indices)
        sequence_numbers = np.arange(len(row_indices)) + self._candidate_count
        if self._keeps_delivered_rows:
            start = self._delivery_starts.setdefault(part.delivery, self._candidate_count)
            # The last assignment wins, so the reversed order leaves the delivery's first row.
            new_rows = np.flatnonzero(self._last_sequence_numbers.take(key_indices) < start)[::-1]
            key_indices, sequence_numbers = key_indices.take(new_rows), sequence_numbers.take(new_rows)
        self._last_sequence_numbers[key_indices] = sequence_numbers
        if part.table in cdm.SHARED_TABLES:
            self._last_numbers_by_origin[_get_origin(part)][key_indices] = sequence_numbers
        self._candidate_count += len(row_indices)

    def get_statuses(self) -> Indices:
        """Return the status of each key."""
        statuses: Indices = (self._last_sequence_numbers != ABSENT).astype(np.int8)
        if len(self._origin_indices) > 1:
            for rows in map(self._find_overwritten_rows, self._candidates):
                statuses[rows.key_indices[rows.is_conflict]] = AMBIGUOUS
        return statuses

    def exclude_overwritten_rows(self, part: ResolvedPart, exclusion_codes: Indices) -> Indices:
        """Set the element of `exclusion_codes` for each row of `part` that the row with its key replaces.

        Returns:
            The indices of the rows that lose their key to another row, and are still published.
        """
        rows = self._find_overwritten_rows(part)
        is_published = np.zeros(len(rows.row_indices), bool)
        if self._keeps_delivered_rows:
            start = self._delivery_starts[part.delivery]
            end = min(
                (other for other in self._delivery_starts.values() if other > start), default=self._candidate_count
            )
            is_published = self._last_sequence_numbers.take(rows.key_indices) < end
        exclusion_codes[rows.row_indices] = np.where(rows.is_conflict, KEY_CONFLICT, SUPERSEDED) * ~is_published
        return rows.row_indices[is_published]

    @cached_property
    def _origin_indices(self) -> dict[str, int]:
        return {origin: index for index, origin in enumerate(dict.fromkeys(map(_get_origin, self._candidates)))}

    @cached_property
    def _last_signatures(self) -> Indices:
        """By key index, the result of `_pack_signatures` for the row that has the key."""
        signatures = np.zeros(len(self._last_sequence_numbers), np.uint64)
        for part, candidates in self._candidates.items():
            is_last = ~self._select_overwritten(candidates)
            signatures[candidates.key_indices[is_last]] = self._pack_signatures(part, candidates.row_indices[is_last])
        return signatures

    def _select_overwritten(self, candidates: _KeyCandidates) -> Mask:
        sequence_numbers = np.arange(len(candidates.row_indices)) + candidates.first_sequence_number
        is_overwritten: Mask = self._last_sequence_numbers.take(candidates.key_indices) != sequence_numbers
        return is_overwritten

    def _find_overwritten_rows(self, part: ResolvedPart) -> _OverwrittenRows:
        candidates = self._candidates[part]
        is_overwritten = self._select_overwritten(candidates)
        row_indices, key_indices = candidates.row_indices[is_overwritten], candidates.key_indices[is_overwritten]
        if len(self._origin_indices) == 1 or not len(row_indices):
            return _OverwrittenRows(row_indices, key_indices, np.zeros(len(row_indices), bool))
        differences = self._last_signatures.take(key_indices) ^ self._pack_signatures(part, row_indices)
        is_conflict = (differences >> np.uint64(32) != 0) & (differences.astype(np.uint32) != 0)
        if part.table in cdm.SHARED_TABLES:
            # A row that its own site has corrected conflicts with nothing.
            last_numbers = self._last_numbers_by_origin[_get_origin(part)].take(key_indices)
            is_conflict &= last_numbers == np.flatnonzero(is_overwritten) + candidates.first_sequence_number
        return _OverwrittenRows(row_indices, key_indices, is_conflict)

    def _pack_signatures(self, part: ResolvedPart, row_indices: Indices) -> Indices:
        """Return 64 bits for each row: the index of its origin, and then its day or, if it is shared, its hash."""
        values = _hash_rows(part) if part.table in cdm.SHARED_TABLES else part.load_person_day_keys()
        signatures: Indices = values.take(row_indices).astype(np.uint32) | np.uint64(
            self._origin_indices[_get_origin(part)] << 32
        )
        return signatures


def _get_origin(part: ResolvedPart) -> str:
    """Return what stands for the system that issued the part's keys: its source table or, if it is shared, its site."""
    return part.source.mapping_result.person_id_prefix if part.table in cdm.SHARED_TABLES else part.source.table_key


def _hash_rows(part: ResolvedPart) -> Indices:
    """Return a hash of the fields of each row's last record."""
    table, hashes = cdm.get_tables("5.4")[part.table], np.zeros(part.row_count, np.uint64)
    for records in part.reader.read_batches([]):
        hashes[records.row_slice][records.row_indices] = hash_all_fields(table, records)
    return hashes


def _register_keys(parts: list[ResolvedPart], key_tables: dict[str, RecordKeyTable]) -> None:
    """Add the keys of `parts` to their tables, and save their indices. The tables are filled in parallel."""
    indices: dict[tuple[ResolvedPart, str], list[Indices]] = {}

    def fill_table(table: str) -> None:
        columns = [(part, column) for part in parts for column, target in part.key_targets.items() if target == table]
        # Records register their keys before references do, so that their ids follow the order of their rows.
        for part, column in sorted(columns, key=lambda item: item[1] != KEY_COLUMN):
            indices[part, column] = list(_register_column(part, column, key_tables[table]))
        key_tables[table].release_index()

    row_counts: Counter[str] = Counter()
    for part in parts:
        for table in part.key_targets.values():
            row_counts[table] += part.row_count
    map_in_threads(fill_table, [table for table, _ in row_counts.most_common()])
    for part in parts:
        arrays = chain.from_iterable(indices.pop((part, column)) for column in part.key_targets)
        part.state.key_indices_file = part.store.save_arrays(arrays, FileSuffix.KEY_INDICES)


def _register_column(part: ResolvedPart, column: str, key_table: RecordKeyTable) -> Iterator[Indices]:
    start, is_shared = 0, part.key_targets[column] in cdm.SHARED_TABLES
    # Each insert copies the table's keys, so a record's own keys, which are mostly new, are inserted in larger groups.
    batch_count = BATCHES_PER_INSERT if column == KEY_COLUMN else 1
    for batches in batched(part.reader.read_columns([column]), batch_count, strict=False):
        keys = pa.chunked_array([batch[column] for batch in batches])
        if is_shared:
            # Many rows name each provider, which is then looked up once.
            encoded = keys.combine_chunks().dictionary_encode(null_encoding="encode")
            key_indices = key_table.get_or_add_indices(
                np.zeros(len(encoded.dictionary), np.uint32), pl.Series(encoded.dictionary)
            )
            yield key_indices.take(encoded.indices)
            continue
        person_indices = extract_person_indices(part.load_person_day_keys(slice(start, start := start + len(keys))))
        # So is a visit that consecutive rows refer to.
        is_new = pc.not_equal(keys[1:], keys[:-1]).fill_null(True).to_numpy() | (np.diff(person_indices) != 0)
        first_rows = np.flatnonzero(np.append(True, is_new))
        first_keys = pl.Series(keys).rechunk()
        if len(first_rows) < len(keys):
            person_indices, first_keys = person_indices.take(first_rows), first_keys.gather(first_rows)
        yield key_table.get_or_add_indices(person_indices, first_keys).repeat(np.diff(first_rows, append=len(keys)))


def _select_candidates(part: ResolvedPart, exclusion_codes: Indices, person_statuses: Indices) -> Mask:
    """Return whether each row has a key, and could be published."""
    has_person = part.take_by_person(person_statuses) == PersonStatus.VALID
    has_key: Mask = part.load_key_indices(KEY_COLUMN) != ABSENT
    return has_key & (exclusion_codes == 0) & has_person & part.select_active_rows()


def _compute_exclusion_codes(part: ResolvedPart, signed_ids: dict[str, Indices]) -> Indices:
    """Return the exclusion code of each row, as far as its date and its required references decide it."""
    codes = np.zeros(part.row_count, np.uint8)
    for code, (field, (table, _)) in enumerate(part.part.references.items(), UNRESOLVED):
        if cdm.is_required_reference(part.table, field) and table in signed_ids:
            key_indices = part.load_key_indices(field)
            codes[(key_indices != ABSENT) & (signed_ids[table].take(key_indices) <= 0)] = code
    if file := part.state.birth_codes_file:
        return np.maximum(codes, part.store.load_array(file, np.uint8))
    return codes


def _save_linked_ids_and_codes(
    part: ResolvedPart, codes: Indices, signed_ids: dict[str, Indices], resolver: _KeyResolver | None, input_digest: str
) -> None:
    """Complete and save the exclusion `codes` of `part`, and save the id that each of its keys resolves to."""
    keyless_rows = resolver.exclude_overwritten_rows(part, codes) if resolver else make_empty_indices()
    id_columns, is_included, unresolved_count = [], codes == 0, 0
    for column, table in part.key_targets.items():
        key_indices = part.load_key_indices(column)
        ids = signed_ids[table].take(key_indices) * is_included
        if column == KEY_COLUMN:
            ids = np.abs(ids)
            ids[keyless_rows] = 0
        else:
            # A reference to an ambiguous key could point at the wrong record, so it stays empty.
            ids = np.maximum(ids, 0)
            unresolved_count += int(np.sum(is_included & (key_indices != ABSENT) & (ids == 0)))
        id_columns.append(ids)
    codes_file = part.store.save_array(codes, FileSuffix.EXCLUSION_CODES) if codes.any() else ""
    part.state.exclusion_codes = CachedArtifact(codes_file, input_digest)
    part.state.linked_ids_file = part.store.save_arrays(id_columns, FileSuffix.LINKED_IDS)
    part.state.unresolved_reference_count = unresolved_count
