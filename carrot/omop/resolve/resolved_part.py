"""A part together with the arrays that resolving derives from it.

The first of those arrays has a *person-day key* for each row: 64 bits, with the person's index in the
`PersonRegistry` in the high half, and the row's start day (signed, counted from 1970) in the low half. Later steps
work on these integers, and so compare no strings. `keys.astype(np.int32)` gives the days. A half is 0 if the row has no
person or no date.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, groupby, starmap

import numpy as np
import polars as pl
import pyarrow as pa

from carrot.arrays import MILLISECONDS_PER_DAY, Indices, Mask
from carrot.engine.concurrency import get_worker_count, map_in_threads
from carrot.files import compute_digest
from carrot.omop.cdm import CdmTable
from carrot.omop.ids.person_registry import PersonRegistry
from carrot.omop.state.catalog import Dump, Part, PartState, SourceFile
from carrot.omop.state.parts import PartBatch, PartReader, get_key_targets
from carrot.omop.state.store import ContentStore
from carrot.omop.state.stored_names import FileSuffix

PERSON_INDEX_SHIFT = np.uint64(32)
SMALL_PART_ROWS = 5000
ROWS_PER_READ = 1 << 17
PERSON_ROWS_PER_INSERT = 1 << 20


@dataclass(frozen=True, eq=False)
class ResolvedPart:
    """A view of one part and its `PartState`. It is hashed by identity."""

    store: ContentStore
    dump: Dump
    source: SourceFile
    part: Part
    state: PartState

    @property
    def table(self) -> str:
        return self.part.table

    @property
    def row_count(self) -> int:
        return self.part.row_count

    @property
    def record_count(self) -> int:
        return self.part.record_count

    @property
    def delivery(self) -> tuple[int, float]:
        """The order of arrival: its dump's number, and its file's `delivery_rank`."""
        return self.dump.number, self.source.delivery_rank

    @cached_property
    def reader(self) -> PartReader:
        return PartReader(self.store, self.part)

    @cached_property
    def key_targets(self) -> dict[str, str]:
        """For each key column in order, the CDM table whose keys it holds."""
        return get_key_targets(self.part)

    @cached_property
    def content_token(self) -> str:
        """A token that changes whenever the records do. Stored format: digests in the catalog cover it."""
        return f"{self.dump.number} {self.part.file} {self.part.rules_file} {self.state.removed_rule_indices}"

    def get_filtered_content_token(self) -> str:
        """Return a token that changes with the records, and with the rows that dates or keys exclude."""
        return self.content_token + self.state.exclusion_codes.file

    def compute_event_digest(self) -> str:
        """Return a digest that changes with the records, the excluded rows and the redundant records."""
        token = self.get_filtered_content_token() + self.state.completed.file
        return compute_digest(token, self.state.duplicates.file, self.state.superseded.file)

    def load_person_day_keys(self, rows: slice | None = None) -> Indices:
        """Return the person-day keys of `rows`, or of all rows."""
        start, count = (rows.start, rows.stop - rows.start) if rows else (0, -1)
        return self.store.load_array(self.state.person_day_keys_file, np.uint64, start, count)

    def iter_person_day_keys(self) -> Iterator[Indices]:
        """Yield the person-day keys of all rows, in chunks."""
        for start in range(0, self.row_count, ROWS_PER_READ):
            yield self.load_person_day_keys(slice(start, start + ROWS_PER_READ))

    def load_person_indices(self, records: PartBatch) -> Indices:
        """Return the person index of each record."""
        return records.expand_to_records(extract_person_indices(self.load_person_day_keys(records.row_slice)))

    def take_by_person(self, values: Indices, rows: slice | None = None) -> Indices:
        """Return for each of `rows` its person's element of `values`, or 0 if the part's rows have no person."""
        keys = self.load_person_day_keys(rows)
        return values.take(extract_person_indices(keys)) if self.part.has_person else np.zeros(len(keys), values.dtype)

    def get_or_compute_bounds(self) -> list[int]:
        """Return the minimum and maximum person index, and the first and last day."""
        if not self.state.bounds:
            index_extremes, day_extremes = [], []
            for keys in self.iter_person_day_keys():
                person_indices, days = extract_person_indices(keys), keys.astype(np.int32)
                index_extremes += [int(person_indices.min()), int(person_indices.max())]
                day_extremes += [int(days.min()), int(days.max())]
            self.state.bounds = [min(index_extremes), max(index_extremes), min(day_extremes), max(day_extremes)]
        return self.state.bounds

    def has_any_person(self, person_mask: Mask) -> bool:
        """Return whether the part has a row of any person in `person_mask`."""
        min_index, max_index, *_ = self.get_or_compute_bounds()
        if not person_mask[min_index : max_index + 1].any():
            return False
        return any(person_mask.take(extract_person_indices(keys)).any() for keys in self.iter_person_day_keys())

    def is_rule_active(self, records: PartBatch) -> Mask:
        """Return whether each record's rule has not been removed."""
        if not self.state.removed_rule_indices:
            return np.ones(len(records), bool)
        return np.isin(records.rule_indices, self.state.removed_rule_indices, invert=True)

    def select_active_rows(self) -> Mask:
        """Return whether each row has a record whose rule has not been removed."""
        if not self.state.removed_rule_indices:
            return np.ones(self.row_count, bool)
        batches = self.reader.read_batches([])
        return np.concatenate([records.reduce_to_rows(self.is_rule_active(records)) for records in batches])

    def load_exclusion_codes(self, rows: slice) -> Indices:
        """Return the exclusion code of each of `rows`, which is 0 for a row that is included."""
        count = rows.stop - rows.start
        if not self.state.exclusion_codes.file:
            return np.zeros(count, np.uint8)
        return self.store.load_array(self.state.exclusion_codes.file, np.uint8, rows.start, count)

    def is_included(self, records: PartBatch) -> Mask:
        """Return whether each record has an active rule and no exclusion code."""
        is_included = self.is_rule_active(records)
        if self.state.exclusion_codes.file:
            is_included &= records.expand_to_records(self.load_exclusion_codes(records.row_slice) == 0)
        return is_included

    def load_key_indices(self, key_column: str, rows: slice | None = None) -> Indices:
        """Return for each row the index of its `key_column` in the `RecordKeyTable`, or `ABSENT` for a null."""
        return self._load_key_array(self.state.key_indices_file, key_column, rows or slice(0, self.row_count))

    def load_linked_ids(self, key_column: str, rows: slice) -> Indices:
        """Return for each of `rows` the id that its `key_column` resolves to, or 0."""
        return self._load_key_array(self.state.linked_ids_file, key_column, rows)

    def _load_key_array(self, file: str, key_column: str, rows: slice) -> Indices:
        start = list(self.key_targets).index(key_column) * self.row_count + rows.start
        return self.store.load_array(file, np.int32, start, rows.stop - rows.start)

    def load_redundant_flags(self) -> Mask:
        """Return whether each record is a duplicate, is superseded by new rules, or is completed by another dump."""
        state = self.state
        is_redundant = self.load_flags(state.duplicates.file) | self.load_flags(state.superseded.file)
        return is_redundant | self.load_flags(state.completed.file) if state.completed.file else is_redundant

    def load_flags(self, file: str) -> Mask:
        """Return the flag of each record. All are False if `file` is empty."""
        if not file:
            return np.zeros(self.record_count, bool)
        bits = self.store.load_array(file, np.uint8)
        return np.unpackbits(bits.view(np.uint8), count=self.record_count).view(bool)

    def save_flags(self, flags: Mask | None) -> str:
        """Save a flag for each record and return the file's name, or return "" if no flag is set."""
        if flags is None or not flags.any():
            return ""
        return self.store.save_array(np.packbits(flags), FileSuffix.RECORD_FLAGS)


def extract_person_indices(person_day_keys: Indices) -> Indices:
    """Return the high half of each key."""
    return (person_day_keys >> PERSON_INDEX_SHIFT).view(np.int64)


def pack_person_day_keys(person_indices: Indices, days: Indices) -> Indices:
    """Return the person-day key of each pair."""
    keys = person_indices.astype(np.uint64)
    keys <<= PERSON_INDEX_SHIFT
    keys |= days.astype(np.uint32)
    return keys


def get_or_create_resolved_parts(store: ContentStore, dump: Dump, source: SourceFile) -> list[ResolvedPart]:
    """Return a view of each part of `source`. A part with no state is given an empty one."""
    return [
        ResolvedPart(store, dump, source, part, source.part_states.setdefault(part.table, PartState()))
        for part in source.mapping_result.parts
    ]


def choose_thread_count(parts: list[ResolvedPart]) -> int:
    """Return 1 if `parts` are small. Their time is spent in the interpreter, which threads only slow down."""
    is_small = sum(part.row_count for part in parts) < len(parts) * SMALL_PART_ROWS
    return 1 if is_small else get_worker_count()


def index_person_parts(parts: list[ResolvedPart], registry: PersonRegistry) -> None:
    """Register the source ids in the new parts of `person`, and save their person-day keys, whose day is 0."""
    new_parts = [part for part in parts if not part.state.person_day_keys_file]
    # Each insert copies the registry's keys, so small parts are inserted together.
    row_totals = dict(zip(new_parts, accumulate(part.row_count for part in new_parts), strict=True))
    for _, members in groupby(new_parts, lambda part: row_totals[part] // PERSON_ROWS_PER_INSERT):
        group = list(members)
        batches = (batch for part in group for batch in part.reader.read_columns(["person"]))
        # `concat_arrays` copies each column, which would otherwise keep its whole batch in memory.
        person_indices = registry.bulk_get_or_add_indices(
            pl.concat((pl.Series(pa.concat_arrays([batch["person"]])) for batch in batches), rechunk=True)
        )
        part_ends = np.cumsum([part.row_count for part in group])
        keys_by_part = np.split(person_indices.astype(np.uint64) << PERSON_INDEX_SHIFT, part_ends[:-1])
        for part, keys in zip(group, keys_by_part, strict=True):
            part.state.person_day_keys_file = part.store.save_array(keys, FileSuffix.PERSON_DAY_KEYS)


def index_event_parts(
    parts: list[ResolvedPart],
    registry: PersonRegistry,
    tables: dict[str, CdmTable],
    on_stored: Callable[[set[str]], None],
    thread_count: int,
) -> None:
    """Save the person-day keys of the new parts of other tables. An unknown source id gets an index too."""

    def index_part(part: ResolvedPart) -> None:
        start_column = part.reader.date_columns.get(tables[part.table].start_date_field)

        def compute_keys(persons: pa.Array, run_lengths: Indices | int, batch: pa.RecordBatch) -> Indices:
            days: Indices = np.zeros(len(batch), np.int64)
            if not part.part.has_person:
                return days.view(np.uint64)
            if start_column:
                days = batch[start_column].view(pa.int64()).to_numpy() // MILLISECONDS_PER_DAY
            person_indices = registry.get_or_add_indices(pl.Series(persons))
            return pack_person_day_keys(
                person_indices.repeat(run_lengths) if len(persons) < len(batch) else person_indices, days
            )

        keys = starmap(compute_keys, part.reader.read_person_runs([start_column] if start_column else []))
        part.state.person_day_keys_file = part.store.save_arrays(keys, FileSuffix.PERSON_DAY_KEYS)
        on_stored({part.state.person_day_keys_file})

    new_parts = [part for part in parts if not part.state.person_day_keys_file]
    map_in_threads(index_part, sorted(new_parts, key=lambda part: -part.row_count), thread_count)
