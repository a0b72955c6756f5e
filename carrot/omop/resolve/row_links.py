"""Resolves row links: the references of `cost` and `fact_relationship` to other records of the same source file.

A record with row links is published only while all of the records that it refers to are. It therefore follows them
through deduplication and corrections, and needs neither itself.
"""

import numpy as np

from carrot.arrays import Indices, Mask
from carrot.omop import cdm
from carrot.omop.resolve.id_allocator import load_record_ids
from carrot.omop.resolve.record_comparison import hash_all_fields
from carrot.omop.resolve.resolved_part import ResolvedPart
from carrot.omop.state.catalog import Part
from carrot.omop.state.parts import ROW_LINK_FIELD, PartReader, unpack_row_links
from carrot.omop.state.stored_names import FileSuffix


def list_row_link_fields(part: ResolvedPart) -> list[str]:
    """Return the fields in which `part` has row links."""
    return part.part.links.row_fields if part.part.links else []


def save_row_link_ids(part: ResolvedPart, siblings: list[ResolvedPart]) -> Mask:
    """Save the ids that the row links of `part` refer to, and return whether each record has all of them.

    Args:
        siblings: The parts of the same source file. Those that `part` refers to must have their final ids.
    """
    assert part.part.links, "the part has row links"
    fields, parts_by_table = part.part.links.row_fields, {sibling.table: sibling for sibling in siblings}
    targets = {
        index: (load_record_rows(target), load_record_ids(target, slice(0, target.record_count)))
        for index, (table, _) in enumerate(part.part.links.row_targets)
        if (target := parts_by_table.get(table))
    }
    ids, is_resolved = np.zeros((len(fields), part.record_count), np.int32), np.ones(part.record_count, bool)
    for records in part.reader.read_batches(["row"]):
        rows = records.expand_to_records(records.batch["row"].to_numpy())
        for field, field_ids in zip(fields, ids[:, records.record_slice], strict=True):
            links = records.get_copied_field(ROW_LINK_FIELD.format(field))
            has_link = np.asarray(links.is_valid())
            target_indices, ordinals, row_offsets = unpack_row_links(links.fill_null(0).to_numpy())
            for index, (target_rows, target_ids) in targets.items():
                selected = np.flatnonzero(has_link & (target_indices == index))
                linked_rows = (rows[selected] + row_offsets[selected]).astype(target_rows.dtype)
                positions = target_rows.searchsorted(linked_rows) + ordinals[selected]
                exists = (positions < len(target_rows)) & (target_rows.take(positions, mode="clip") == linked_rows)
                field_ids[selected] = target_ids.take(positions, mode="clip") * exists
            is_resolved[records.record_slice] &= ~has_link | (field_ids != 0)
    part.state.row_link_ids_file = part.store.save_array(ids, FileSuffix.LINKED_IDS)
    return is_resolved


def load_row_link_ids(part: ResolvedPart, field: str, records: slice) -> Indices:
    """Return the id that each of `records` refers to in `field`, or 0."""
    start = list_row_link_fields(part).index(field) * part.record_count + records.start
    return part.store.load_array(part.state.row_link_ids_file, np.int32, start, records.stop - records.start)


def load_record_rows(part: ResolvedPart) -> Indices:
    """Return the source row number of each record, in ascending order."""
    batches = part.reader.read_batches(["row"])
    return np.concatenate([records.expand_to_records(records.batch["row"].to_numpy()) for records in batches])


def list_companion_parts(part: ResolvedPart) -> list[Part]:
    """Return the parts that describe the events of `part` row by row: their costs, or the terms they derive from."""
    is_derived = part.table in cdm.EVENT_TABLES and "note_id" in part.part.references
    return [
        other
        for other in part.source.mapping_result.parts
        if (other.table == "note_nlp" and is_derived)
        or (other.table == "cost" and other.links and part.table in dict(other.links.row_targets))
    ]


def hash_companions(part: ResolvedPart) -> Indices:
    """Return for each record of `part` a hash of the records that its source row has in `list_companion_parts`."""
    record_rows = load_record_rows(part)
    hashes_by_row = np.zeros(record_rows[-1] + 1, np.uint64)
    for companion in list_companion_parts(part):
        table = cdm.get_tables("5.4")[companion.table]
        reader = PartReader(part.store, companion)
        for records in reader.read_batches(["row", *reader.date_columns.values()]):
            rows = records.expand_to_records(records.batch["row"].to_numpy())
            is_in_range = rows < len(hashes_by_row)
            np.add.at(hashes_by_row, rows[is_in_range], hash_all_fields(table, records)[is_in_range])
    return hashes_by_row.take(record_rows)
