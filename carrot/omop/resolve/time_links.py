"""Links events to visits by time: each gets the shortest published visit of its person that contains its start.

A date with no time stands for its whole day. A column has no times if all of its values in a part are at midnight.
A visit with no end lasts until the end of its first day. Only the parts that have a person and a day of a changed visit
are linked again.
"""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from carrot.arrays import MILLISECONDS_PER_DAY, Indices
from carrot.engine.concurrency import map_in_threads
from carrot.files import compute_digest
from carrot.omop.cdm import CdmTable
from carrot.omop.resolve.id_allocator import load_record_ids
from carrot.omop.resolve.resolved_part import ResolvedPart, extract_person_indices
from carrot.omop.rules.references import VISIT_TABLES
from carrot.omop.state.catalog import IncrementalAggregate
from carrot.omop.state.parts import OPEN_END_COLUMN
from carrot.omop.state.store import ContentStore
from carrot.omop.state.stored_names import PERSON_INDEX_COLUMN, VISIT_TIMES_AGGREGATE, FileSuffix

# Stored format. `start` and `end` are inclusive, in milliseconds since 1970.
VISIT_SCHEMA = pl.Schema({PERSON_INDEX_COLUMN: pl.Int64, "start": pl.Int64, "end": pl.Int64, "id": pl.Int32})
NO_VISIT = -1


def update_time_links(
    store: ContentStore,
    aggregates: dict[str, IncrementalAggregate],
    tables: dict[str, CdmTable],
    parts: list[ResolvedPart],
    published_parts: dict[str, list[ResolvedPart]],
) -> None:
    """Update `PartState.time_link_files` of the indexed `parts`. The published visits must have their ids."""
    for part in parts:
        links = part.state.time_link_files.items()
        part.state.time_link_files = {
            name: link for name, link in links if get_time_references(part).get(name) == link[0]
        }
    for table_name in VISIT_TABLES:
        name = VISIT_TIMES_AGGREGATE.format(table_name)
        fields = [
            (part, field)
            for part in parts
            for field, target in get_time_references(part).items()
            if target == table_name
        ]
        old = aggregates.pop(name, None)
        if fields:
            visit_parts = [part for part in published_parts.get(table_name, ()) if part.state.published_count]
            aggregates[name] = new = _update_visits(store, name, old, tables[table_name], visit_parts)
            _link_affected_parts(store, old, new, table_name, tables, fields)


def get_time_references(part: ResolvedPart) -> dict[str, str]:
    """Return the table of each field that `part` links by time."""
    return part.part.links.time_references if part.part.links else {}


def load_time_link_ids(part: ResolvedPart, field: str, rows: slice) -> Indices:
    """Return the id of the visit that contains each of `rows`, or 0."""
    _, file = part.state.time_link_files[field]
    return part.store.load_array(file, np.int32, rows.start, rows.stop - rows.start)


def _update_visits(
    store: ContentStore, name: str, old: IncrementalAggregate | None, table: CdmTable, parts: list[ResolvedPart]
) -> IncrementalAggregate:
    digest = compute_digest([(part.part.file, part.state.ids_file, part.state.id_ranges) for part in parts])
    if old and old.input_digest == digest:
        return old
    visits = pl.concat([VISIT_SCHEMA.to_frame(), *(frame for part in parts for frame in _read_visits(table, part))])
    # Of visits with the same times, the first in order of precedence is used.
    columns = [PERSON_INDEX_COLUMN, "start", "end"]
    visits = visits.unique(columns, keep="first").sort(columns, descending=[False, False, True])
    return IncrementalAggregate(len(parts), digest, store.save_table(visits, name))


def _link_affected_parts(
    store: ContentStore,
    old: IncrementalAggregate | None,
    new: IncrementalAggregate,
    table_name: str,
    tables: dict[str, CdmTable],
    fields: list[tuple[ResolvedPart, str]],
) -> None:
    changed_visits = VISIT_SCHEMA.to_frame()
    if old and old.file != new.file:
        versions = pl.concat([store.load_table(old.file), store.load_table(new.file)])
        changed_visits = versions.unique(keep="none")
    fields = [
        (part, field)
        for part, field in fields
        if not old or field not in part.state.time_link_files or _may_have_event_in(part, changed_visits)
    ]
    if not fields:
        return
    index = VisitIndex(store.load_table(new.file))

    def link_part(item: tuple[ResolvedPart, str]) -> None:
        part, field = item
        ids = _find_visit_ids(index, tables[part.table], part)
        part.state.time_link_files[field] = (table_name, store.save_arrays(ids, FileSuffix.LINKED_IDS))

    map_in_threads(link_part, fields)


def _may_have_event_in(part: ResolvedPart, visits: pl.DataFrame) -> bool:
    if visits.is_empty():
        return False
    min_index, max_index, first_day, last_day = part.get_or_compute_bounds()
    person_indices, starts, ends = (visits[name].to_numpy() for name in (PERSON_INDEX_COLUMN, "start", "end"))
    overlaps = (starts // MILLISECONDS_PER_DAY <= last_day) & (ends // MILLISECONDS_PER_DAY >= first_day)
    person_mask = np.zeros(max_index + 1, bool)
    person_mask[person_indices[overlaps & (min_index <= person_indices) & (person_indices <= max_index)]] = True
    return part.has_any_person(person_mask)


class _TimeColumn:
    """The most precise column that `part` has for the date field `field`.

    A date field keeps its source's time of day in a part, so it serves if there is no typed datetime field.

    Attributes:
        names: The columns that `read_range` needs.
    """

    def __init__(self, part: ResolvedPart, table: CdmTable, field: str) -> None:
        self._part, date_columns = part, part.reader.date_columns
        self._date_column = self._time_column = date_columns[field]
        time_column = date_columns.get(f"{field}time")
        if time_column and pa.types.is_timestamp(next(part.reader.read_columns([time_column]))[time_column].type):
            self._time_column = time_column
        # The default of an empty or unmapped end date is the start, whose time of day is not that of the end.
        has_defaults = field == table.end_date_field and self._time_column == self._date_column
        self._has_open_ends = has_defaults and part.reader.has_open_ends
        self._is_unmapped = has_defaults and not (time_column or part.part.has_separate_end)
        self.names = [self._date_column, self._time_column, *([OPEN_END_COLUMN] if self._has_open_ends else [])]

    def read_range(self, batch: pa.RecordBatch) -> tuple[Indices, Indices]:
        """Return the first and the last millisecond that each row's value stands for."""
        times = self._read_times(batch)
        if self._has_times and not times.null_count:
            return times.to_numpy(), times.to_numpy()
        dates = batch[self._date_column].view(pa.int64()).to_numpy()
        first = dates - dates % MILLISECONDS_PER_DAY
        has_time, values = np.asarray(times.is_valid()) & self._has_times, times.fill_null(0).to_numpy()
        return np.where(has_time, values, first), np.where(has_time, values, first + (MILLISECONDS_PER_DAY - 1))

    def _read_times(self, batch: pa.RecordBatch) -> pa.Array:
        times = batch[self._time_column].view(pa.int64())
        return pc.if_else(batch[OPEN_END_COLUMN], None, times) if self._has_open_ends else times

    @cached_property
    def _has_times(self) -> bool:
        columns = (self._read_times(batch).drop_null() for batch in self._part.reader.read_columns(self.names))
        return not self._is_unmapped and any((times.to_numpy() % MILLISECONDS_PER_DAY).any() for times in columns)


def _read_visits(table: CdmTable, part: ResolvedPart) -> Iterator[pl.DataFrame]:
    start, end = (_TimeColumn(part, table, str(field)) for field in (table.start_date_field, table.end_date_field))
    for records in part.reader.read_batches([*start.names, *end.names]):
        (starts, _), (_, ends) = start.read_range(records.batch), end.read_range(records.batch)
        columns = [part.load_person_indices(records), *map(records.expand_to_records, (starts, ends))]
        visits = pl.DataFrame([*columns, load_record_ids(part, records.record_slice)], VISIT_SCHEMA, orient="col")
        yield visits.filter(pl.col("id") != 0, pl.col("start") <= pl.col("end"))


def _find_visit_ids(index: VisitIndex, table: CdmTable, part: ResolvedPart) -> Iterator[Indices]:
    start, first_row = _TimeColumn(part, table, table.start_date_field), 0
    for batch in part.reader.read_columns(start.names):
        keys = part.load_person_day_keys(slice(first_row, first_row := first_row + len(batch)))
        yield index.find_ids(extract_person_indices(keys), *start.read_range(batch))


class VisitIndex:
    """Finds the shortest visit that overlaps a range of time. Of equally long visits, it prefers the later.

    Args:
        visits: Rows of `VISIT_SCHEMA`, sorted by person and start.
    """

    def __init__(self, visits: pl.DataFrame) -> None:
        self._persons, self._starts, self._ends, self._ids = (column.to_numpy() for column in visits)
        self._distinct_starts = np.unique(self._starts)
        self._keys = self._pack_keys(self._persons, self._starts)
        self._previous = np.arange(len(visits)) - 1
        self._previous[np.diff(self._persons, prepend=NO_VISIT) != 0] = NO_VISIT
        # For each visit, the person's nearest earlier visit that ends later. Each round doubles the distance.
        self._enclosing = self._previous.copy()
        pending = np.flatnonzero(self._enclosing != NO_VISIT)
        while len(pending := pending[self._ends[self._enclosing[pending]] <= self._ends[pending]]):
            self._enclosing[pending] = self._enclosing[self._enclosing[pending]]
            pending = pending[self._enclosing[pending] != NO_VISIT]

    def find_ids(self, person_indices: Indices, first_times: Indices, last_times: Indices) -> Indices:
        """Return the id of the visit for each inclusive range, or 0."""
        ids, durations = np.zeros(len(person_indices), np.int32), np.full(len(person_indices), np.iinfo(np.int64).max)
        if not len(self._ids):
            return ids
        visits = self._keys.searchsorted(self._pack_keys(person_indices, last_times), "right") - 1
        events = np.flatnonzero((visits != NO_VISIT) & (self._persons.take(visits) == person_indices))
        visits = visits.take(events)
        # Each event moves back through the visits that start by its time, until none of them can be shorter.
        while len(events):
            starts, ends, times = self._starts.take(visits), self._ends.take(visits), first_times.take(events)
            is_overlap = ends >= times
            is_best = is_overlap & (ends - starts < durations.take(events))
            ids[events[is_best]], durations[events[is_best]] = self._ids[visits[is_best]], (ends - starts)[is_best]
            visits = np.where(is_overlap, self._previous.take(visits), self._enclosing.take(visits))
            is_pending = (visits != NO_VISIT) & (times - self._starts.take(visits) < durations.take(events))
            events, visits = events[is_pending], visits[is_pending]
        return ids

    def _pack_keys(self, person_indices: Indices, times: Indices) -> Indices:
        keys: Indices = person_indices << 32 | self._distinct_starts.searchsorted(times, "right")
        return keys
