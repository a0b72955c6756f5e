"""Allocates record ids in dense ranges, and assigns them to the records of parts.

Each range has one owner: a part, a key table or an interval partition. An id that its owner releases is *freed*. Freed
ids are reused only when no unused id remains, so that an id does not pass from one person to another.
"""

from collections import deque
from collections.abc import Iterable
from itertools import compress

import numpy as np

from carrot.arrays import Indices, Mask
from carrot.config.omop import MAX_CDM_ID
from carrot.errors import CarrotError
from carrot.load.id_ranges import IdRangeSet
from carrot.omop.cdm import RECORD_TABLES
from carrot.omop.ids.history import list_freed_ranges, merge_id_ranges
from carrot.omop.resolve.resolved_part import ResolvedPart
from carrot.omop.state.catalog import IdHistory, IdRange, OutputCatalog
from carrot.omop.state.stored_names import FileSuffix

# An owner keeps the unused ids inside its ranges if releasing them would leave it with more ranges than this.
MAX_OWNED_RANGES = 100


class IdAllocator:
    """The available ids of one table from `first_id` on: first the unused ids, then the freed ids, oldest first."""

    def __init__(self, table: str, history: IdHistory, owned_ranges: Iterable[IdRange], first_id: int = 1) -> None:
        self._table, self._first_id = table, first_id
        owned_ids = merge_id_ranges(owned_ranges)
        unused_ids = IdRangeSet([first_id, MAX_CDM_ID + 1]) - merge_id_ranges(history.issued_ranges) - owned_ids
        self._unused = deque(unused_ids.to_ranges())
        self._freed: deque[IdRange] = deque()
        self.has_reused_ids = False
        self.release_ids(list_freed_ranges(history, owned_ids))

    def release_ids(self, ranges: Iterable[IdRange]) -> None:
        """Append `ranges` to the queue of freed ids."""
        self._freed.extend((max(first, self._first_id), end) for first, end in ranges if end > self._first_id)

    def allocate_ids(self, id_count: int) -> list[IdRange]:
        """Reserve the next `id_count` ids, and return them as half-open ranges.

        Raises:
            CarrotError: Fewer than `id_count` ids are available up to `MAX_CDM_ID`.
        """
        ranges, missing_count = [], id_count
        while missing_count:
            if not (queue := self._unused or self._freed):
                raise CarrotError(
                    f"Cannot allocate {id_count:,} ids for table {self._table}: the maximum CDM id is {MAX_CDM_ID:,}. "
                    "Split the data across several outputs."
                )
            self.has_reused_ids |= queue is self._freed
            first, end = queue.popleft()
            allocated_end = min(end, first + missing_count)
            if allocated_end < end:
                queue.appendleft((allocated_end, end))
            ranges.append((first, allocated_end))
            missing_count -= allocated_end - first
        return ranges


def create_allocators(catalog: OutputCatalog, first_ids: dict[str, int]) -> dict[str, IdAllocator]:
    """Return an allocator for each table of records. Those of `fact_relationship` are not published."""
    histories, owned = catalog.id_histories, catalog.collect_id_ranges()
    return {
        table: IdAllocator(table, histories.get(table, IdHistory()), owned.get(table, ()), first_ids.get(table, 1))
        for table in RECORD_TABLES
    }


def expand_id_ranges(ranges: list[IdRange], selection: slice = slice(0, MAX_CDM_ID)) -> Indices:
    """Return the slice `selection` of the concatenated ids of `ranges`: [(3, 5), (9, 11)] has [3, 4, 9, 10]."""
    chunks, offset = [np.zeros(0, np.int32)], 0
    for first, end in ranges:
        start, stop = max(selection.start - offset, 0), min(selection.stop - offset, end - first)
        if start < stop:
            chunks.append(np.arange(start, stop, dtype=np.int32) + np.int32(first))
        offset += end - first
    return np.concatenate(chunks)


def load_record_ids(part: ResolvedPart, records: slice) -> Indices:
    """Return the id of each of `records`, or 0 for a record that is not published."""
    state, count = part.state, records.stop - records.start
    if state.ids_file:
        return part.store.load_array(state.ids_file, np.int32, records.start, count)
    if state.published_count:
        return expand_id_ranges(state.id_ranges, records)
    return np.zeros(count, np.int32)


def assign_record_ids(
    part: ResolvedPart, is_published: Mask | None, allocator: IdAllocator, stable_ids: Indices | None = None
) -> None:
    """Give an id to each published record that has none, and release the ids of the other records.

    Args:
        is_published: A flag for each record, or None if all are published.
        stable_ids: For a part with record keys, the id that each record's key gives it, or 0.
    """
    state, record_count = part.state, part.record_count
    published_count = record_count if is_published is None else int(np.count_nonzero(is_published))
    is_dense = stable_ids is None and published_count == record_count
    if not published_count:
        allocator.release_ids(state.id_ranges)
        state.ids_file, state.id_ranges = "", []
    elif is_dense and not state.published_count:
        # The usual case needs no file: the records have the ids of the ranges in order.
        state.id_ranges = allocator.allocate_ids(record_count)
    elif not is_dense or state.published_count < record_count:
        is_published = np.ones(record_count, bool) if is_published is None else is_published
        ids = load_record_ids(part, slice(0, record_count)) * is_published
        if stable_ids is not None:
            # An id outside `id_ranges` came from a key, and the record may have lost that key since.
            ids = np.where(stable_ids, stable_ids, ids * merge_id_ranges(state.id_ranges).contains(ids))
        state.id_ranges = assign_missing_ids(ids, is_published & (ids == 0), state.id_ranges, allocator)
        state.ids_file = part.store.save_array(ids, FileSuffix.RECORD_IDS)
    state.published_count = published_count


def assign_missing_ids(
    ids: Indices, needs_id: Mask, owned_ranges: list[IdRange], allocator: IdAllocator
) -> list[IdRange]:
    """Fill `ids[needs_id]` with new ids, and release the ids in `owned_ranges` that `ids` no longer has.

    Returns:
        The ranges that the caller owns from now on.
    """
    retained_ranges = []
    if owned_ranges:
        owned_ids = merge_id_ranges(owned_ranges)
        retained_ranges = _find_used_ranges(ids, owned_ids)
        allocator.release_ids((owned_ids - merge_id_ranges(retained_ranges)).to_ranges())
    new_ranges = allocator.allocate_ids(int(np.count_nonzero(needs_id)))
    ids[needs_id] = expand_id_ranges(new_ranges)
    return retained_ranges + new_ranges


def _find_used_ranges(ids: Indices, owned_ids: IdRangeSet) -> list[IdRange]:
    """Return the `owned_ids` that are in `ids`. If they are too fragmented, return each whole range that has any."""
    sorted_ids = np.sort(ids[owned_ids.contains(ids)])
    if np.count_nonzero(np.diff(sorted_ids) > 1) < MAX_OWNED_RANGES:
        return IdRangeSet.from_sorted(sorted_ids).to_ranges()
    ranges = owned_ids.to_ranges()
    starts, ends = np.searchsorted(sorted_ids, ranges).T
    return list(compress(ranges, starts < ends))
