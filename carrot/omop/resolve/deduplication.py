"""Flags the records of one table that another dump makes redundant. A flagged record is not published.

There are three flags. Each step needs the flags of the steps before it:

1. `mark_duplicates`: an earlier dump has an equal record.
2. `mark_superseded`: the record was mapped by old rules, and another dump has its source row under the new rules.
3. `mark_completed`: the record's end is empty, and another dump has the same record with an end.

A row with a record key gets none of them: `record_keys` decides by its key instead.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np
import polars as pl

from carrot.arrays import Mask
from carrot.files import compute_digest
from carrot.omop.cdm import DEPENDENT_TABLES, PER_PERSON_TABLES, ROUTED_TABLES, CdmTable
from carrot.omop.mapping.plan import DAYS_SUPPLY_FIELD
from carrot.omop.resolve.record_comparison import (
    MatchedPart,
    PartGroups,
    RecordFlags,
    RowHasher,
    cast_field,
    concat_hashed_records,
    group_by_delivery,
    is_keyless,
    iter_matched_parts,
    select_later_copies,
    select_overlapping,
    set_record_flags,
)
from carrot.omop.resolve.resolved_part import ResolvedPart
from carrot.omop.resolve.routed_records import find_moved_records
from carrot.omop.resolve.row_links import hash_companions, list_companion_parts
from carrot.omop.state.catalog import CachedArtifact
from carrot.omop.state.parts import OPEN_END_COLUMN, PartBatch

# Stored format: the first input of the digest chain under `drop_duplicates`.
DROP_DUPLICATES_SEED = "once"
# In `mark_completed`, records that agree in these columns differ at most in their end.
GROUP_COLUMNS = ("person_day_key", "row_hash")


def mark_duplicates(table: CdmTable, parts: list[ResolvedPart], drop_duplicates: bool) -> None:
    """Update `PartState.duplicates` of `parts`.

    Equal records are published as often as in the dump that has most of them: the nth copy in a dump is a duplicate
    if an earlier dump has n copies. Earlier means by arrival, so that published records keep their ids. With
    `drop_duplicates`, every copy but the first is a duplicate.

    The input digest of a delivery is chained to that of the delivery before it. So only the first changed delivery
    and those after it are compared again.
    """
    cached_parts: list[ResolvedPart] = []
    new_deliveries: PartGroups = []
    new_digests: dict[ResolvedPart, str] = {}
    digest = DROP_DUPLICATES_SEED if drop_duplicates else ""
    for delivery in group_by_delivery(parts):
        companion_files = [other.file for part in delivery for other in list_companion_parts(part)]
        digest = compute_digest(digest, [part.content_token for part in delivery] + companion_files)
        if not new_deliveries and all(part.state.duplicates.input_digest == digest for part in delivery):
            cached_parts += delivery
        else:
            new_deliveries.append(delivery)
            new_digests |= dict.fromkeys(delivery, digest)
    can_have_duplicates = new_deliveries and (cached_parts or len(new_deliveries) > 1 or drop_duplicates)
    flags = _find_duplicates(table, cached_parts, new_deliveries, drop_duplicates) if can_have_duplicates else {}
    for part, digest in new_digests.items():
        part.state.duplicates = CachedArtifact(part.save_flags(flags.get(part)), digest)


def _find_duplicates(
    table: CdmTable, cached_parts: list[ResolvedPart], new_deliveries: PartGroups, drop_duplicates: bool
) -> RecordFlags:
    def hash_part(hasher: RowHasher, match: MatchedPart) -> Iterator[pl.DataFrame]:
        # Without their duplicates, the cached parts together act as delivery 0.
        part = match.part
        is_skipped = part.load_flags(part.state.duplicates.file if match.delivery == 0 else "")
        for records, record_mask in match.iter_batches():
            record_mask &= is_keyless(part, records) & ~is_skipped[records.record_slice]
            yield hasher.hash_records(part, records, record_mask)

    old_parts = select_overlapping(cached_parts, new_deliveries)
    flags: RecordFlags = {}
    for matches in iter_matched_parts(old_parts, new_deliveries, [old_parts, *new_deliveries], drop_duplicates):
        hasher = RowHasher(table, [match.part for match in matches])
        hashed = concat_hashed_records(matches, partial(hash_part, hasher))
        if not drop_duplicates and any(list_companion_parts(match.part) for match in matches):
            hashed = _sort_repeated_rows_first(matches, hashed)
        set_record_flags(flags, matches, select_later_copies(hashed, drop_duplicates))
    return flags


def _sort_repeated_rows_first(matches: list[MatchedPart], hashed: pl.DataFrame) -> pl.DataFrame:
    """Within each delivery, put first the records that an earlier delivery has with equal companion records.

    Of the events with the costs [10] and then [20, 10], this makes the one that costs 10 the duplicate.
    """
    if not hashed.select(*GROUP_COLUMNS, "delivery").is_duplicated().any():
        return hashed
    companion_hashes = [
        hash_companions(matches[index].part).take(records["record_index"].to_numpy())
        for (index,), records in hashed.partition_by("match_index", as_dict=True).items()
    ]
    indexed = hashed.with_row_index().with_columns(pl.col("row_hash") ^ pl.Series(np.concatenate(companion_hashes)))
    is_new = np.ones(len(hashed), bool)
    is_new[select_later_copies(indexed, drop_duplicates=False)["index"].to_numpy()] = False
    return hashed.sort("delivery", pl.Series(is_new), maintain_order=True)


def mark_superseded(tables: Mapping[str, CdmTable], parts: list[ResolvedPart]) -> None:
    """Update `PartState.superseded` of `parts`, whose duplicates and exclusion codes must be current.

    A missing file cannot be mapped again when the rules change. If another dump has the same source row, the old and
    the new rules would each publish a record for it. They differ, so they are not duplicates. The old one is flagged.
    """
    groups: dict[tuple[str, str], list[ResolvedPart]] = defaultdict(list)
    # By source table: the parts of current code lookups, which can have an old row in another CDM table.
    routed_parts: dict[str, list[ResolvedPart]] = defaultdict(list)
    for part in parts:
        groups[part.source.table_key, part.table].append(part)
        if (
            part.table in ROUTED_TABLES
            and part.source.mapping_result.lookup_version
            and not part.source.is_on_old_rules
        ):
            routed_parts[part.source.table_key].append(part)
    for (table_key, table_name), group in groups.items():
        old_parts = [part for part in group if part.source.is_on_old_rules]
        is_routed = old_parts and table_name in ROUTED_TABLES
        other_parts = [part for part in routed_parts[table_key] if part.table != table_name] if is_routed else []
        digest = compute_digest(list(map(_get_superseded_inputs, group + other_parts))) if old_parts else ""
        if all(part.state.superseded.input_digest == digest for part in group):
            continue
        new_parts = [part for part in group if not part.source.is_on_old_rules]
        flags = _find_superseded(tables[table_name], old_parts, new_parts) if old_parts and new_parts else {}
        for part, is_moved in (
            find_moved_records(tables, old_parts, new_parts + other_parts).items() if other_parts else ()
        ):
            flags[part] = flags.get(part, is_moved) | is_moved
        for part in group:
            part.state.superseded = CachedArtifact(part.save_flags(flags.get(part)), digest)


def _get_superseded_inputs(part: ResolvedPart) -> tuple[object, ...]:
    source = part.source
    return part.get_filtered_content_token(), part.state.duplicates.file, source.is_on_old_rules, source.renamed_columns


def _find_superseded(table: CdmTable, old_parts: list[ResolvedPart], new_parts: list[ResolvedPart]) -> RecordFlags:
    """Match old and new records by their source row, treating the new parts as delivery 0 and the old parts as 1.

    A source row is identified by what no rule edit changes: the person, the start, the numeric value, and the column
    and value that the rule matched. In a dependent table, the keys that it refers to stand for the event.
    """
    parts = [*new_parts, *old_parts]
    hasher, start_field = RowHasher(table, parts), table.start_date_field
    fields, key_fields = [start_field, "value_as_number"], []
    if table.name in DEPENDENT_TABLES:
        fields += ["lexical_variant", *(name for name, field in table.fields.items() if field.data_type == "float")]
        key_fields = [name for name in table.fields if all(name in part.part.references for part in parts)]
    if any(part.source.mapping_result.lookup_version for part in parts):
        # A code lookup has one rule for all codes.
        fields.append(str(table.main_concept_field).removesuffix("concept_id") + "source_value")
    fields = [field for field in fields if all(field in part.reader.fields for part in parts)]

    def hash_part(match: MatchedPart) -> Iterator[pl.DataFrame]:
        part = match.part
        is_duplicate = part.load_flags(part.state.duplicates.file)
        match_column = pl.col("column").str.to_lowercase().replace(part.source.renamed_columns)
        rules = part.reader.rule_table.select(match_column, "value")
        for records, record_mask in match.iter_batches():
            record_mask &= part.is_included(records)
            if part.source.is_on_old_rules:
                # Other records may refer to a record by its key, so that record must stay.
                record_mask &= is_keyless(part, records)
            values = records.to_frame(fields, record_mask)
            source_rows = rules[records.rule_indices[record_mask]].with_columns(
                *(values[field] if field == start_field else cast_field(table, field, values) for field in fields),
                *(pl.Series(name, records.batch[name].take(records.row_indices[record_mask])) for name in key_fields),
            )
            yield hasher.hash_records(part, records, record_mask).with_columns(
                exact_hash="row_hash",
                row_hash=source_rows.hash_rows(),
                is_duplicate=is_duplicate[records.record_slice][record_mask],
            )

    larger, smaller = sorted((old_parts, new_parts), key=lambda side: -sum(part.record_count for part in side))
    flags: RecordFlags = {}
    for matches in iter_matched_parts(larger, [smaller], [new_parts, old_parts]):
        hashed = concat_hashed_records(matches, hash_part)
        # If a new record is an exact duplicate of an old record, the old record is published for both, and must stay.
        protected = hashed.filter("is_duplicate", delivery=0).select("person_day_key", "exact_hash")
        protected = protected.with_columns(delivery=pl.lit(1, pl.UInt32))
        candidates = hashed.filter(~pl.col("is_duplicate"))
        candidates = candidates.join(protected, protected.columns, "anti", maintain_order="left")
        set_record_flags(flags, matches, select_later_copies(candidates, drop_duplicates=False))
    return flags


def mark_completed(table: CdmTable, parts: list[ResolvedPart], drop_duplicates: bool) -> None:
    """Update `PartState.completed` of `parts`, whose duplicate and superseded flags must be current.

    A stay that is still open in one dump has its end in another. The record with the empty end is flagged, whichever
    dump came first. If parts were only added, just the person-days that they share with others are compared again.
    """
    has_ends = any(part.part.has_separate_end for part in parts)
    # Equal periods are merged later, so their number has no meaning.
    drop_duplicates |= table.name in PER_PERSON_TABLES
    digest = _compute_completed_digest(parts, drop_duplicates) if has_ends else ""
    if all(part.state.completed.input_digest == digest for part in parts):
        return
    cached_parts = {part for part in parts if part.state.completed.input_digest}
    cached_digest = _compute_completed_digest(list(cached_parts), drop_duplicates)
    if not has_ends or any(part.state.completed.input_digest != cached_digest for part in cached_parts):
        cached_parts.clear()
    flags = _find_completed(table, parts, cached_parts, drop_duplicates) if has_ends else {}
    for part in parts:
        is_unchanged = part in cached_parts and part not in flags
        file = part.state.completed.file if is_unchanged else part.save_flags(flags.get(part))
        part.state.completed = CachedArtifact(file, digest)


def _compute_completed_digest(parts: list[ResolvedPart], drop_duplicates: bool) -> str:
    inputs = [
        (part.content_token, part.source.retired_rank, part.state.duplicates.file, part.state.superseded.file)
        for part in parts
    ]
    return compute_digest(drop_duplicates, sorted(inputs))


def _find_completed(
    table: CdmTable, parts: list[ResolvedPart], cached_parts: set[ResolvedPart], drop_duplicates: bool
) -> RecordFlags:
    """Return the flags of each part that shares a person-day key with a part that is not in `cached_parts`."""

    def hash_part(hasher: RowHasher, match: MatchedPart) -> Iterator[pl.DataFrame]:
        part = match.part
        is_published = ~(part.load_flags(part.state.duplicates.file) | part.load_flags(part.state.superseded.file))
        for records, record_mask in match.iter_batches():
            record_mask &= is_keyless(part, records)
            yield hasher.hash_records(part, records, record_mask).with_columns(
                end_hash=hasher.hash_fields(records, record_mask, table.end_fields),
                is_open=_read_open_ends(table, records, record_mask),
                is_published=is_published[records.record_slice][record_mask],
                is_cached=part in cached_parts,
            )

    if len(deliveries := group_by_delivery(parts)) < 2:
        return {}
    new_deliveries = group_by_delivery([part for part in parts if part not in cached_parts])
    old_parts = select_overlapping([part for part in parts if part in cached_parts], new_deliveries)
    skipped_parts = cached_parts.difference(old_parts)
    deliveries = [[part for part in delivery if part not in skipped_parts] for delivery in deliveries]
    flags: RecordFlags = {}
    for matches in iter_matched_parts(old_parts, new_deliveries, deliveries):
        matched_parts = [match.part for match in matches]
        for part in cached_parts.intersection(matched_parts).difference(flags):
            flags[part] = part.load_flags(part.state.completed.file)
        hashed = concat_hashed_records(matches, partial(hash_part, RowHasher(table, matched_parts, table.end_fields)))
        # A false positive of the Bloom filter may have more records in `skipped_parts`, so its flags must not change.
        hashed = hashed.filter(~pl.col("is_cached").all().over("person_day_key"))
        set_record_flags(flags, matches, hashed, value=False)
        set_record_flags(flags, matches, _select_surplus_open_records(hashed, drop_duplicates))
    return flags


def _select_surplus_open_records(hashed: pl.DataFrame, drop_duplicates: bool) -> pl.DataFrame:
    """Return the published records with an empty end that their group does not need.

    A group of records that differ only in their end is to have as many records as its largest delivery has. Records
    with a filled end count first. For example, the deliveries [empty, empty] and [filled] publish [filled, empty].
    """
    is_open, is_published, has_default_end = pl.col("is_open"), pl.col("is_published"), pl.col("has_default_end")
    hashed = hashed.join(hashed.filter(is_open), GROUP_COLUMNS, "semi", maintain_order="left")
    hashed = hashed.join(hashed.filter(~is_open), GROUP_COLUMNS, "semi", maintain_order="left")
    # A filled end can equal the default of an empty end. The two are then duplicates, and either may be published.
    hashed = hashed.with_columns(has_default_end=is_open.any().over(*GROUP_COLUMNS, "end_hash"))

    def count_records(is_counted: pl.Expr) -> pl.Expr:
        return pl.col("end_hash").filter(is_counted).n_unique() if drop_duplicates else is_counted.sum()

    by_delivery = hashed.group_by(*GROUP_COLUMNS, "delivery").agg(
        size=count_records(is_open.is_not_null()), filled_with_default=count_records(has_default_end & ~is_open)
    )
    filled_counts = hashed.group_by(GROUP_COLUMNS).agg(filled=count_records(is_published & ~has_default_end))
    counts = by_delivery.group_by(GROUP_COLUMNS).agg(pl.max("size", "filled_with_default"))
    needed_count = pl.max_horizontal(pl.col("size").cast(pl.Int64) - pl.col("filled"), "filled_with_default")
    candidates = hashed.filter(is_published & has_default_end).sort("is_open", maintain_order=True)
    candidates = candidates.join(counts.join(filled_counts, GROUP_COLUMNS), GROUP_COLUMNS, maintain_order="left")
    return candidates.filter(pl.int_range(pl.len()).over(GROUP_COLUMNS) >= needed_count)


def _read_open_ends(table: CdmTable, records: PartBatch, record_mask: Mask) -> pl.Series:
    if records.reader.has_open_ends:
        return pl.Series(records.expand_to_records(np.asarray(records.batch[OPEN_END_COLUMN]))[record_mask])
    values = records.to_frame([*table.date_fields, DAYS_SUPPLY_FIELD], record_mask)
    return values.with_columns(is_open=infer_open_ends(table, values.schema))["is_open"]


def infer_open_ends(table: CdmTable, schema: pl.Schema) -> pl.Expr:
    """Return whether a record's end is empty, or equals the default that carrot gives to an empty required end.

    This is for records that lack `OPEN_END_COLUMN`. Their fields may be typed or text.
    """

    def get_text(field: str) -> pl.Expr:
        return pl.col(field).cast(pl.String) if field in schema else pl.lit(None, pl.String)

    def get_day(field: str) -> pl.Expr:
        return get_text(field).str.head(10).str.to_date("%Y-%m-%d", strict=False).to_physical()

    start_field, end_field = table.start_date_field, str(table.end_date_field)
    end_time, start_time = get_text(f"{end_field}time"), get_text(f"{start_field}time")
    if not table.fields[end_field].is_required:
        return get_text(end_field).is_null() & end_time.is_null()
    supply_days = get_text(DAYS_SUPPLY_FIELD).cast(pl.Int32, strict=False).fill_null(1).clip(1)
    has_default_day = get_day(end_field) == get_day(start_field) + supply_days - 1
    has_default_time = end_time.is_null() | (end_time.str.slice(10) == start_time.str.slice(10))
    return (get_text(end_field).is_null() | (has_default_day & has_default_time)).fill_null(False)
