"""Merges the events of one person and concept into intervals, and keeps a table of such intervals up to date.

Eras are intervals, and so are observation periods that the rules give or that a gap splits. `interval_specs` says
which events each table has. An interval is stored in the partition of the source that has its first event, with the
columns `count`, optionally `gap_days`, `start`, `end`, `concept`, the person index and `id`.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import NamedTuple
from uuid import uuid4

import numpy as np
import polars as pl
import pyarrow as pa

from carrot.arrays import Indices, Mask, sort_unique
from carrot.engine.concurrency import map_in_threads, release_memory
from carrot.omop.resolve.id_allocator import IdAllocator, assign_missing_ids, expand_id_ranges
from carrot.omop.resolve.resolved_part import extract_person_indices
from carrot.omop.state.catalog import IdHistory, IdRange, IntervalPartition, IntervalTableState
from carrot.omop.state.store import ContentStore, StoreBatchWriter
from carrot.omop.state.stored_names import PERSON_INDEX_COLUMN, FileSuffix

# To limit memory, more events than this are merged in several passes, each over a partition of the persons.
EVENTS_PER_PASS = 6_000_000
ROWS_PER_BATCH = 200_000
KEY_BITS = 63
# A chunk of this many keys stays in the processor's cache.
KEYS_PER_CHUNK = 1 << 17
SOURCE_INDEX_COLUMN = "source_index"


class EventBatch(NamedTuple):
    """Event n has the concept `concepts[concept_indices[n]]`. Days count from 1970. No end precedes its start."""

    person_indices: Indices
    start_days: Indices
    # If all events end on their start day, this is the same object as `start_days`, which saves a sort.
    end_days: Indices
    concepts: Indices
    concept_indices: Indices


@dataclass(frozen=True)
class EventSource:
    """The events that one part gives to a table of intervals."""

    # Its key in `IntervalTableState`.
    name: str
    source_label: str
    content_digest: str
    person_day_keys_file: str
    record_count: int
    # Both take a mask by person index. `has_any_person` may have false positives.
    has_any_person: Callable[[Mask], bool]
    read_events: Callable[[Mask], Iterator[EventBatch]]
    # The type concept of its intervals, if that is not the table's default.
    type_concept_id: int | None = None


@dataclass(frozen=True)
class IntervalSpec:
    """The definition of one table of intervals."""

    table: str
    event_sources: list[EventSource]
    # By person index: whether the person is to have intervals.
    is_covered: Mask
    # An event joins an interval if it starts at most this many days after that interval's end.
    max_gap_days: int
    has_gap_days: bool = False
    # Changes with anything else that affects the result.
    input_digest: str = ""
    # The concepts whose maximum gap is shorter than `max_gap_days`.
    gaps_by_concept: Mapping[int, int] = field(default_factory=dict)


def update_intervals(
    store: ContentStore, state: IntervalTableState, spec: IntervalSpec, history: IdHistory, first_id: int
) -> None:
    """Bring `state` up to date with `spec`. Only the intervals of persons whose events may differ are merged again."""
    spec_digest = f"{spec.input_digest} {spec.max_gap_days}"
    inputs = {source.name: (source.content_digest, source.person_day_keys_file) for source in spec.event_sources}
    covered_file = store.save_array(np.packbits(spec.is_covered), FileSuffix.COVERED_PEOPLE)
    if (spec_digest, inputs, covered_file) == (state.spec_digest, state.inputs, state.covered_persons_file):
        return
    if spec_digest == state.spec_digest:
        is_affected = _find_affected_persons(store, state, inputs, spec.is_covered)
    else:
        is_affected = np.ones(len(spec.is_covered), bool)
    sources = [
        source
        for source in spec.event_sources
        if inputs[source.name] != state.inputs.get(source.name) or source.has_any_person(is_affected)
    ]
    buffers = _merge_in_passes(store, sources, is_affected & spec.is_covered, spec)
    partitions = {name: partition for name, partition in state.partitions.items() if name in inputs}
    owned_ranges = (id_range for partition in partitions.values() for id_range in partition.id_ranges)
    allocator = IdAllocator(spec.table, history, owned_ranges, first_id)
    for source in sources:
        old_partition, buffer = partitions.pop(source.name, None), buffers.pop(source.name, _IntervalBuffer(store))
        if partition := _update_partition(store, old_partition, is_affected, buffer, allocator):
            partitions[source.name] = partition
    state.spec_digest, state.inputs = spec_digest, inputs
    state.covered_persons_file, state.partitions = covered_file, partitions


def _find_affected_persons(
    store: ContentStore, state: IntervalTableState, inputs: dict[str, tuple[str, str]], is_covered: Mask
) -> Mask:
    """Return the persons whose coverage has changed, or who have a row in an added, changed or removed input."""
    bits = store.load_array(state.covered_persons_file, np.uint8).view(np.uint8)
    is_affected: Mask = np.unpackbits(np.pad(bits, (0, 1)), count=len(is_covered)).view(bool) != is_covered
    for keys_file in {file for _, (_, file) in state.inputs.items() ^ inputs.items()}:
        is_affected[extract_person_indices(store.load_array(keys_file, np.uint64))] = True
    return is_affected


class _IntervalBuffer:
    """The new intervals of one source, as frames in memory or as files in the store."""

    def __init__(self, store: ContentStore) -> None:
        self._store, self.row_count = store, 0
        self._chunks: list[pl.DataFrame | str] = []

    def add_rows(self, rows: pl.DataFrame, spill_to_disk: bool) -> None:
        self.row_count += len(rows)
        self._chunks.append(self._store.save_table(rows, FileSuffix.INTERVAL_PASS) if spill_to_disk else rows)

    def __iter__(self) -> Iterator[pl.DataFrame]:
        for chunk in self._chunks:
            yield self._store.load_table(chunk) if isinstance(chunk, str) else chunk


def _merge_in_passes(
    store: ContentStore, sources: list[EventSource], person_mask: Mask, spec: IntervalSpec
) -> dict[str, _IntervalBuffer]:
    """Return the intervals of the persons in `person_mask`, by the name of the source of their first event."""
    buffers: dict[str, _IntervalBuffer] = defaultdict(lambda: _IntervalBuffer(store))
    person_indices = np.flatnonzero(person_mask)
    estimated_count = sum(source.record_count for source in sources) * len(person_indices) // max(len(person_mask), 1)
    has_several_passes = estimated_count > EVENTS_PER_PASS
    for pass_indices in np.array_split(person_indices, estimated_count // EVENTS_PER_PASS + 1):
        pass_mask = np.zeros(len(person_mask), bool)
        pass_mask[pass_indices] = True
        batches = [
            (source_index, events)
            for source_index, source in enumerate(sources)
            for events in source.read_events(pass_mask)
            if len(events.person_indices)
        ]
        if not batches:
            continue
        frames = merge_intervals(batches, spec.max_gap_days, spec.gaps_by_concept, spec.has_gap_days)
        rows = pl.concat(frames, rechunk=False)
        has_sources = SOURCE_INDEX_COLUMN in rows
        groups = (
            rows.partition_by(SOURCE_INDEX_COLUMN, as_dict=True, include_key=False) if has_sources else {(0,): rows}
        )
        for (source_index,), source_rows in groups.items():
            buffers[sources[source_index].name].add_rows(source_rows, has_several_passes)
        if has_several_passes:
            del frames, rows, groups, source_rows
            release_memory()
    return buffers


def _update_partition(
    store: ContentStore,
    partition: IntervalPartition | None,
    is_affected: Mask,
    buffer: _IntervalBuffer,
    allocator: IdAllocator,
) -> IntervalPartition | None:
    """Replace the rows of the affected persons by `buffer`. An unchanged row keeps its id. Return None if empty."""
    if not partition:
        if not buffer.row_count:
            return None
        id_ranges = allocator.allocate_ids(buffer.row_count)
        return _save_partition(store, buffer, partial(expand_id_ranges, id_ranges), id_ranges, uuid4().hex)
    old_rows = store.load_chunked_table(partition.file)
    index_chunks = old_rows[PERSON_INDEX_COLUMN].get_chunks()
    is_stale = pl.concat(pl.Series(is_affected.take(indices.to_numpy())) for indices in index_chunks)
    stale_rows = old_rows.filter(is_stale)
    new_rows = pl.concat(list(buffer) or [stale_rows.drop("id").clear()])
    new_rows = new_rows.join(stale_rows, new_rows.columns, "left", maintain_order="left")
    if len(new_rows) == len(stale_rows) and not new_rows["id"].has_nulls():
        return partition
    rows = pl.concat([old_rows.filter(~is_stale), new_rows])
    if rows.is_empty():
        allocator.release_ids(partition.id_ranges)
        return None
    ids = rows["id"].fill_null(0).to_numpy(writable=True)
    id_ranges = assign_missing_ids(ids, ids == 0, partition.id_ranges, allocator)
    id_epoch = uuid4().hex if allocator.has_reused_ids else partition.id_epoch
    return _save_partition(store, [rows.drop("id")], ids.__getitem__, id_ranges, id_epoch)


def _save_partition(
    store: ContentStore,
    frames: Iterable[pl.DataFrame],
    get_ids: Callable[[slice], Indices],
    id_ranges: list[IdRange],
    id_epoch: str,
) -> IntervalPartition:
    with StoreBatchWriter(store) as writer:
        row_count = 0
        for batch in (batch for frame in frames for batch in frame.to_arrow().to_batches(ROWS_PER_BATCH)):
            writer.write(batch.append_column("id", pa.array(get_ids(slice(row_count, row_count + len(batch))))))
            row_count += len(batch)
        return IntervalPartition(writer.finish_file(FileSuffix.INTERVALS), row_count, id_ranges, id_epoch)


def merge_intervals(
    batches: list[tuple[int, EventBatch]], max_gap_days: int, gaps_by_concept: Mapping[int, int], has_gap_days: bool
) -> list[pl.DataFrame]:
    """Merge events into intervals. To save memory, this empties `batches`.

    The starts and the ends are sorted separately. Where start n + 1 is more than the gap after end n, all events that
    have started have also ended, so an interval ends there. For example, the events 1-9, 2-3 and 20-21 have the starts
    [1, 2, 20] and the ends [3, 9, 21]. With a gap of 5, only 20 - 9 exceeds it, which gives 1-9 and 20-21.

    Args:
        batches: Pairs of a source index and a batch that is not empty.

    Returns:
        Frames of intervals. If any source index is above 0, `SOURCE_INDEX_COLUMN` has that of each first event.
    """
    packed = _PackedEvents(batches, max_gap_days)
    map_in_threads(np.ndarray.sort, [packed.starts] if packed.ends is None else [packed.starts, packed.ends])
    # Each chunk must begin with the first key of a group.
    shift = packed.day_bits + packed.source_bits
    chunk_starts = np.unique(packed.starts.searchsorted(packed.starts[::KEYS_PER_CHUNK] >> shift << shift))
    chunks = [slice(start, stop) for start, stop in pairwise([*chunk_starts, len(packed.starts)])]
    return map_in_threads(partial(packed.merge_chunk, max_gap_days, gaps_by_concept, has_gap_days), chunks)


class _PackedEvents:
    """The starts and ends of events as integer keys, since sorting a single array of integers is fastest.

    From the highest bits to the lowest, a start is (group, day, source index), and an end is (group, day).
    A group is (person index, concept index).
    """

    def __init__(self, batches: list[tuple[int, EventBatch]], max_gap_days: int) -> None:
        self._concepts = np.unique(np.concatenate([events.concepts for _, events in batches]))
        self._first_day = min(int(events.start_days.min()) for _, events in batches)
        last_day = max(int(events.end_days.max()) for _, events in batches)
        # The room for a gap keeps an interval from continuing into the next group.
        self.day_bits = (last_day - self._first_day + max_gap_days + 1).bit_length()
        self._concept_bits = (len(self._concepts) - 1).bit_length()
        self.source_bits = max(source_index for source_index, _ in batches).bit_length()
        person_bits = max(int(events.person_indices.max()) for _, events in batches).bit_length()
        # If a key would be too long, each group is replaced by its index among the distinct groups.
        self._distinct_groups: Indices | None = None
        if person_bits + self._concept_bits + self.day_bits + self.source_bits > KEY_BITS:
            self._distinct_groups = sort_unique(*(self._pack_groups(events) for _, events in batches))

        stop = sum(len(events.person_indices) for _, events in batches)
        has_ends = any(events.end_days is not events.start_days for _, events in batches)
        self.starts = np.empty(stop, np.int64)
        self.ends = np.empty(stop, np.int64) if has_ends else None
        while batches:
            source_index, events = batches.pop()
            start = stop - len(events.person_indices)
            keys = self._pack_groups(events) << self.day_bits
            if self.ends is not None:
                self.ends[start:stop] = keys | (events.end_days - self._first_day)
            keys |= events.start_days - self._first_day
            self.starts[start:stop] = keys << self.source_bits | source_index if self.source_bits else keys
            stop = start

    def _pack_groups(self, events: EventBatch) -> Indices:
        groups = events.person_indices.astype(np.int64) << self._concept_bits
        groups |= self._concepts.searchsorted(events.concepts).take(events.concept_indices)
        return groups if self._distinct_groups is None else self._distinct_groups.searchsorted(groups)

    def _unpack_groups(self, keys: Indices) -> tuple[Indices, Indices]:
        """Return the person index and the concept of each of `keys`, which are (group, day)."""
        groups = keys >> self.day_bits
        groups = groups if self._distinct_groups is None else self._distinct_groups.take(groups)
        person_indices = (groups >> self._concept_bits).astype(np.uint32)
        return person_indices, self._concepts.take(groups & _make_bit_mask(self._concept_bits))

    def merge_chunk(
        self, max_gap_days: int, gaps_by_concept: Mapping[int, int], has_gap_days: bool, chunk: slice
    ) -> pl.DataFrame:
        """Return the intervals of `chunk`, a range of whole groups in the sorted keys."""
        starts = self.starts[chunk] >> self.source_bits
        ends = starts if self.ends is None else self.ends[chunk]
        gaps = starts[1:] - ends[:-1]
        is_split = gaps > max_gap_days
        for concept, concept_gap_days in gaps_by_concept.items():
            _, next_concepts = self._unpack_groups(starts[1:])
            is_split |= (gaps > concept_gap_days) & (next_concepts == concept)
        boundaries = np.flatnonzero(np.concatenate([[True], is_split, [True]]))
        first_events, last_events = boundaries[:-1], boundaries[1:] - 1
        columns: dict[str, Indices] = {"count": np.diff(boundaries).astype(np.int32)}
        if has_gap_days:
            gap_totals = np.concatenate([[0], (gaps * ((gaps > 0) & (gaps <= max_gap_days))).cumsum()])
            columns["gap_days"] = (gap_totals.take(last_events) - gap_totals.take(first_events)).astype(np.int32)
        first_keys: Indices = starts.take(first_events)
        for name, keys in (("start", first_keys), ("end", ends.take(last_events))):
            columns[name] = (keys.astype(np.int32) & _make_bit_mask(self.day_bits)) + self._first_day
        person_indices, concepts = self._unpack_groups(first_keys)
        columns["concept"], columns[PERSON_INDEX_COLUMN] = concepts.astype(np.int32, copy=False), person_indices
        if self.source_bits:
            low_bits = self.starts[chunk].take(first_events).astype(np.int32)
            columns[SOURCE_INDEX_COLUMN] = low_bits & _make_bit_mask(self.source_bits)
        return pl.DataFrame(columns)


def _make_bit_mask(bit_count: int) -> int:
    return (1 << bit_count) - 1
