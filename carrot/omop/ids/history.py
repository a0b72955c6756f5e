"""Tracks the record ids that an output has issued, so that none is reassigned to another person.

An id is *issued* once any build has used it, *owned* while the catalog still uses it, and *freed* after that.
"""

from collections.abc import Iterable
from contextlib import suppress

import numpy as np
import polars as pl
import pyarrow as pa

from carrot.arrays import Indices
from carrot.config.omop import MAX_CDM_ID
from carrot.errors import CarrotError
from carrot.load.id_ranges import IdRangeSet
from carrot.load.target import TargetReader
from carrot.omop.cdm import EVENT_TABLES, PERIOD_TABLE
from carrot.omop.state.catalog import ID_HISTORIES_KEY, IdHistory, IdRange, OutputCatalog
from carrot.omop.state.recovery_metadata import RecoveryMetadata
from carrot.omop.table_specs import get_table_specs

# The length limit of both lists in an `IdHistory`.
MAX_HISTORY_RANGES = 100


def merge_id_ranges(ranges: Iterable[IdRange]) -> IdRangeSet:
    """Return the union of `ranges`, which may overlap and be in any order."""
    return IdRangeSet.union_all(map(IdRangeSet, ranges))


def list_freed_ranges(history: IdHistory, owned_ids: IdRangeSet) -> list[IdRange]:
    """Return the issued ids that are not in `owned_ids`, in the order in which they were freed."""
    freed_ids, queue = merge_id_ranges(history.issued_ranges) - owned_ids, history.freed_ranges
    if merge_id_ranges(queue) - freed_ids:
        # Some queued ids have been reused.
        queue = [remainder for queued in queue for remainder in (IdRangeSet(queued) & freed_ids).to_ranges()]
    ranges: list[IdRange] = []
    for start, end in (*queue, *(freed_ids - merge_id_ranges(queue)).to_ranges()):
        if ranges and ranges[-1][1] == start:
            start, _ = ranges.pop()
        ranges.append((start, end))
    return ranges


def update_id_histories(catalog: OutputCatalog) -> None:
    """Record the ids that `catalog` owns as issued, and queue those that it no longer owns."""
    owned_ranges = catalog.collect_id_ranges()
    for table in sorted({*owned_ranges, *catalog.id_histories}):
        history = catalog.id_histories.setdefault(table, IdHistory())
        owned_ids = merge_id_ranges(owned_ranges.get(table, ()))
        _add_issued_ids(history, owned_ids)
        history.freed_ranges = list_freed_ranges(history, owned_ids)[:MAX_HISTORY_RANGES]
    catalog.id_histories = {table: history for table, history in catalog.id_histories.items() if history.issued_ranges}


def _add_issued_ids(history: IdHistory, ids: IdRangeSet) -> None:
    """Add `ids` to the issued ranges. Beyond `MAX_HISTORY_RANGES` ranges, the lowest gaps count as issued too."""
    ranges = (merge_id_ranges(history.issued_ranges) | ids).to_ranges()
    history.issued_ranges = ranges[-MAX_HISTORY_RANGES:]
    if ranges:
        (start, _), (_, end) = ranges[0], history.issued_ranges[0]
        history.issued_ranges[0] = (start, end)


def recover_id_histories(catalog: OutputCatalog, target: TargetReader, cdm_version: str) -> dict[str, IdHistory]:
    """Return histories, by CDM table, that cover the ids of both `catalog` and `target`.

    Releases up to 0.4 stored no history. All ids up to the highest in use then count as issued.
    """
    is_behind = catalog.is_behind(target.recovery_metadata)
    if catalog.id_histories and not is_behind:
        return catalog.id_histories
    histories = RecoveryMetadata.from_dict(target.recovery_metadata, target.display_name).id_histories
    for table, history in catalog.id_histories.items():
        _add_issued_ids(histories.setdefault(table, history), merge_id_ranges(history.issued_ranges))
    if not catalog.id_histories:
        for table, ranges in catalog.collect_id_ranges().items():
            max_end = max(end for _, end in ranges)
            _add_issued_ids(histories.setdefault(table, IdHistory()), IdRangeSet([1, max_end]))
    if not target.recovery_metadata.get(ID_HISTORIES_KEY):
        tables = (*EVENT_TABLES, "condition_era", "drug_era") if is_behind else ()
        for table in filter(target.has_table, (PERIOD_TABLE, *tables)):
            _mark_published_ids_issued(histories.setdefault(table, IdHistory()), target, table, cdm_version)
    return histories


def _mark_published_ids_issued(history: IdHistory, target: TargetReader, table: str, cdm_version: str) -> None:
    """Scan the rows that carrot published in `table`, and record their ids as issued."""
    spec = get_table_specs(cdm_version).get(table)
    if not spec or not (view := target.get_view(spec)):
        return
    columns = [column for column in spec.columns if column.name in (spec.key_column, "person_id")]
    external_ids = target.get_external_ids(table)
    min_id, max_id, offsets = MAX_CDM_ID, 0, set()
    # A corrupt file is about to be replaced, so it must not fail the run.
    with suppress(CarrotError, pa.ArrowInvalid):
        for batch in (batch for task in view.scan_tasks for batch in task.read_batches(columns)):
            rows = pl.DataFrame(batch).cast(pl.Int64, strict=False).drop_nulls()
            ids, person_ids = rows.filter(~external_ids.contains(rows[:, 0])).to_numpy().T
            if len(ids):
                min_id, max_id = min(min_id, int(ids.min())), max(max_id, int(ids.max()))
                offsets |= {int((ids - person_ids).min()), int((ids - person_ids).max())}
    if table == PERIOD_TABLE and len(offsets) == 1:
        # The ids of persons with no period yet may be on either side of the published ids.
        history.person_offset, history.person_range = offsets.pop(), (min_id, max_id + 1)
        _add_issued_ids(history, IdRangeSet(history.person_range))
    elif max_id:
        _add_issued_ids(history, IdRangeSet([1, max_id + 1]))


def assign_period_ids(
    history: IdHistory, person_ids: Indices, published_indices: Indices, first_id: int | None, external_ids: IdRangeSet
) -> Indices:
    """Return the ids of inferred periods by person index, and update `history`. They are `person_ids` plus one offset.

    The offset is kept until it would give an id that is below `first_id`, was issued in another way, or is in
    `external_ids`. That last condition applies only to the persons at `published_indices`.

    Raises:
        CarrotError: Every usable offset gives an id above `MAX_CDM_ID`.
    """
    if not person_ids.any():
        return person_ids
    start, end = int(person_ids[person_ids != 0].min()), int(person_ids.max()) + 1
    issued_ids, current_ids = merge_id_ranges(history.issued_ranges), IdRangeSet(history.person_range or ())

    def is_usable(offset: int, reserved_ids: IdRangeSet) -> bool:
        return not (
            start + offset < (first_id or 1)
            or end + offset > MAX_CDM_ID + 1
            or reserved_ids & IdRangeSet([start + offset, end + offset])
            or (external_ids and external_ids.contains(person_ids[published_indices] + np.int64(offset)).any())
        )

    offset = history.person_offset
    if offset is None or not is_usable(offset, issued_ids - current_ids):
        first_ids = [first_id or start, *(ids.max_id + 1 for ids in (external_ids, issued_ids) if ids), first_id or 1]
        offsets = [candidate - start for candidate in first_ids]
        usable_offsets = [candidate for candidate in offsets if is_usable(candidate, issued_ids)]
        if not usable_offsets:
            # No unused range is long enough. The current offset is tried first, since it changes no person's id.
            candidates = offsets if offset is None else [offset, *offsets]
            usable_offsets = [candidate for candidate in candidates if is_usable(candidate, IdRangeSet())]
        if not usable_offsets:
            raise CarrotError(f"{PERIOD_TABLE} needs ids past {MAX_CDM_ID:,}. Lower its first id in `indexing_conf`.")
        offset = usable_offsets[0]
    covered_ids = IdRangeSet([start + offset, end + offset])
    if offset == history.person_offset:
        covered_ids |= current_ids
    history.person_offset, history.person_range = offset, (covered_ids.min_id, covered_ids.max_id + 1)
    return (person_ids + np.int64(offset)).astype(np.int32) if offset else person_ids
