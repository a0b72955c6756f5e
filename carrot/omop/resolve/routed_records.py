"""Compares the records of `events` across tables. One source row can reach another table when its code changes.

That happens when a later row with the same record key corrects the code, and when a new vocabulary gives the code
another domain while the row's first dump is missing.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping

import numpy as np
import polars as pl

from carrot.arrays import Indices, Mask
from carrot.omop.cdm import CdmTable
from carrot.omop.resolve.key_table import RecordKeyTable
from carrot.omop.resolve.record_comparison import (
    MatchedPart,
    RecordFlags,
    concat_hashed_records,
    iter_matched_parts,
    set_record_flags,
)
from carrot.omop.resolve.resolved_part import ResolvedPart
from carrot.omop.state.parts import KEY_COLUMN

# Records with equal values here come from equal source rows.
SOURCE_ROW_COLUMNS = ("person_day_key", "start", "code")


def find_corrected_rows(
    candidates: Mapping[ResolvedPart, Mask], key_tables: Mapping[str, RecordKeyTable]
) -> dict[ResolvedPart, Indices]:
    """Return the indices of the rows whose key a later row of the same source table has, in any CDM table.

    Args:
        candidates: For each part of `events` with a record key, in order of precedence: the rows that compete.
    """
    source_ranks = {id(part.source): rank for rank, part in enumerate(candidates)}
    parts_by_source_table = defaultdict(list)
    for part in candidates:
        parts_by_source_table[part.source.table_key].append(part)
    corrected_rows = {}
    for parts in parts_by_source_table.values():
        if len(tables := {part.table for part in parts}) < 2:
            continue
        key_hashes = {table: key_tables[table].person_keys.hash_rows() for table in tables}
        rows = pl.concat(
            _read_key_rows(part, candidates[part], key_hashes[part.table], source_ranks[id(part.source)]).with_columns(
                part_index=index
            )
            for index, part in enumerate(parts)
        )
        rows = rows.filter(pl.col("sequence") < pl.col("sequence").max().over("key"))
        for (index,), part_rows in rows.partition_by("part_index", as_dict=True).items():
            corrected_rows[parts[index]] = part_rows["row_index"].to_numpy()
    return corrected_rows


def _read_key_rows(part: ResolvedPart, row_mask: Mask, key_hashes: pl.Series, source_rank: int) -> pl.DataFrame:
    row_indices = np.flatnonzero(row_mask)
    sequence = np.full(len(row_indices), source_rank << 32)
    # A recovered file has only current records, and a row for each of them.
    if part.source.plan_digest:
        sequence |= np.concatenate([batch["row"].to_numpy() for batch in part.reader.read_columns(["row"])])[
            row_indices
        ]
    keys = key_hashes.gather(part.load_key_indices(KEY_COLUMN)[row_indices])
    return pl.DataFrame({"key": keys, "sequence": sequence, "row_index": row_indices})


def find_moved_records(
    tables: Mapping[str, CdmTable], old_parts: list[ResolvedPart], new_parts: list[ResolvedPart]
) -> RecordFlags:
    """Flag the records of `old_parts`, which have one table, whose source row `new_parts` have only in other tables.

    If a dump has n copies of such a row, the first n copies are flagged.
    """

    def read_source_rows(match: MatchedPart) -> Iterator[pl.DataFrame]:
        part, table = match.part, tables[match.part.table]
        code_field = str(table.main_concept_field).removesuffix("concept_id") + "source_value"
        is_duplicate = part.load_flags(part.state.duplicates.file if match.delivery else "")
        for records, record_mask in match.iter_batches():
            record_mask &= part.is_included(records) & ~is_duplicate[records.record_slice]
            values, row_indices = (
                records.to_frame([table.start_date_field, code_field], record_mask),
                records.row_indices,
            )
            columns = {
                "person_day_key": part.load_person_day_keys(records.row_slice)[row_indices[record_mask]],
                "start": values[table.start_date_field],
                "code": values.get_column(code_field, default=pl.Series(dtype=pl.String).clear(len(values))),
                "row": row_indices[record_mask] + np.uint32(records.first_row),
                "record_index": np.flatnonzero(record_mask) + records.first_record,
            }
            yield pl.DataFrame(columns).with_columns(is_same_table=part.table == old_parts[0].table)

    flags: RecordFlags = {}
    for matches in iter_matched_parts(new_parts, [old_parts], [new_parts, old_parts]):
        records = concat_hashed_records(matches, read_source_rows).drop_nulls("code")
        by_part = records.filter(delivery=0).group_by(*SOURCE_ROW_COLUMNS, "match_index")
        copies = by_part.agg(pl.col("row").n_unique().alias("copy_count"), pl.col("is_same_table").any())
        copies = copies.group_by(SOURCE_ROW_COLUMNS).agg(pl.max("copy_count", "is_same_table"))
        moved = records.filter(delivery=1).join(copies.filter(~pl.col("is_same_table")), SOURCE_ROW_COLUMNS)
        copy_number = pl.struct("match_index", "row").rank("dense").over(SOURCE_ROW_COLUMNS)
        set_record_flags(flags, matches, moved.filter(copy_number <= pl.col("copy_count")))
    return flags
