"""Finds equal records in different parts, while reading as few records as possible.

Equal records have the same person-day key. So a comparison has two stages:

1. `iter_matched_parts` reads only the person-day keys, and selects the rows whose key occurs more than once.
2. `RowHasher` reads only those rows, and hashes their fields.

A *delivery* is a group of parts that arrived together: a dump, or its files that were retired at one time.
The *hashed records* that these functions exchange are a data frame with these columns:

    person_day_key, row_hash    equal for equal records
    record_index                the record's index in its part
    delivery, match_index       the `MatchedPart`'s delivery, and its index in the list of matches
"""

from collections.abc import Callable, Collection, Iterator
from itertools import compress, groupby
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import polars as pl

from carrot.arrays import Indices, Mask, sort_unique
from carrot.omop.cdm import CdmTable
from carrot.omop.resolve.resolved_part import ResolvedPart, extract_person_indices
from carrot.omop.state.parts import KEY_COLUMN, OPEN_END_COLUMN, PartBatch

# To limit memory, more new records than this are compared in several passes, each over a partition of the persons.
RECORDS_PER_PASS = 4_000_000
# 2**64 divided by the golden ratio, for multiplicative hashing.
HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
POLARS_TYPES: dict[str, pl.DataType] = {
    "integer": pl.Int32(),
    "float": pl.Float64(),
    "date": pl.Date(),
    "datetime": pl.Datetime("ms"),
}

type PartGroups = list[list[ResolvedPart]]
# A flag for each record, by part.
type RecordFlags = dict[ResolvedPart, Mask]


class MatchedPart(NamedTuple):
    """A part, with the mask of its rows that may equal other rows."""

    delivery: int
    part: ResolvedPart
    row_mask: Mask

    def iter_batches(self) -> Iterator[tuple[PartBatch, Mask]]:
        """Yield each batch that has a row in `row_mask`, with the mask of those rows' active records."""
        reader = self.part.reader
        columns = [*reader.date_columns.values(), *self.part.key_targets]
        if reader.has_open_ends:
            columns.append(OPEN_END_COLUMN)
        for records in reader.read_batches(columns):
            if (row_mask := self.row_mask[records.row_slice]).any():
                yield records, records.expand_to_records(row_mask) & self.part.is_rule_active(records)


class BloomFilter:
    """A set of 64-bit keys with one hash function. It has false positives, and no false negatives."""

    def __init__(self, keys: Indices) -> None:
        # At least 64 buckets for each key, up to a limit of 64 MB.
        bit_count = min(max(len(keys).bit_length() + 6, 20), 26)
        self._key_count = len(keys)
        self._shift = np.uint64(64 - bit_count)
        self._buckets = np.zeros(1 << bit_count, bool)
        self._buckets[self._compute_buckets(keys)] = True

    def __len__(self) -> int:
        return self._key_count

    def match_keys(self, keys: Indices) -> Mask:
        """Return whether each of `keys` may be in the set."""
        return self._buckets.take(self._compute_buckets(keys))

    def _compute_buckets(self, keys: Indices) -> Indices:
        buckets: Indices = keys * HASH_MULTIPLIER >> self._shift
        return buckets.view(np.int64)


def group_by_delivery(parts: list[ResolvedPart]) -> PartGroups:
    """Group `parts` by delivery, in order of arrival. A dump's retired files come before its other files."""

    get_delivery = attrgetter("delivery")
    return [list(group) for _, group in groupby(sorted(parts, key=get_delivery), get_delivery)]


def select_overlapping(old_parts: list[ResolvedPart], new_groups: PartGroups) -> list[ResolvedPart]:
    """Return the `old_parts` whose ranges of persons and days overlap `new_groups`. It uses only their bounds."""
    if not old_parts:
        return []
    min_indices, max_indices, first_days, last_days = np.array([part.get_or_compute_bounds() for part in old_parts]).T
    overlaps = np.zeros(len(old_parts), bool)
    for keys in (keys for group in new_groups for part in group for keys in part.iter_person_day_keys()):
        person_indices, days = np.sort(extract_person_indices(keys)), keys.astype(np.int32)
        has_person = person_indices.searchsorted(min_indices) < person_indices.searchsorted(max_indices, "right")
        overlaps |= has_person & (first_days <= days.max()) & (last_days >= days.min())
    return list(compress(old_parts, overlaps))


def iter_matched_parts(
    old_parts: list[ResolvedPart], new_groups: PartGroups, deliveries: PartGroups, within_groups: bool = False
) -> Iterator[list[MatchedPart]]:
    """Yield for each pass the parts that have a shared person-day key.

    Args:
        old_parts: Parts that need no comparison with each other. Their keys are only streamed, so they may be large.
        new_groups: A key is shared if one of these groups has it, and another group or `old_parts` has it too.
        deliveries: All those parts, grouped and ordered as the result is to be.
        within_groups: Whether a key is also shared if a single new group has it twice.
    """
    pass_count = -(-sum(part.record_count for group in new_groups for part in group) // RECORDS_PER_PASS)
    for pass_index in range(pass_count):
        if not (shared_keys := _find_shared_keys(old_parts, new_groups, within_groups, pass_index, pass_count)):
            continue
        matches = []
        for delivery, parts in enumerate(deliveries):
            for part in parts:
                row_mask = np.concatenate([shared_keys.match_keys(keys) for keys in part.iter_person_day_keys()])
                if row_mask.any():
                    matches.append(MatchedPart(delivery, part, row_mask))
        yield matches


def _find_shared_keys(
    old_parts: list[ResolvedPart], new_groups: PartGroups, within_groups: bool, pass_index: int, pass_count: int
) -> BloomFilter:
    def iter_keys(parts: list[ResolvedPart]) -> Iterator[Indices]:
        for part in parts:
            for keys in part.iter_person_day_keys():
                yield keys if pass_count == 1 else keys[extract_person_indices(keys) % pass_count == pass_index]

    chunks_by_group = (list(iter_keys(group)) for group in new_groups)
    keys_by_group = [np.concatenate(chunks) if within_groups else sort_unique(*chunks) for chunks in chunks_by_group]
    if old_parts:
        new_keys = BloomFilter(np.concatenate(keys_by_group))
        keys_by_group.append(sort_unique(*(keys[new_keys.match_keys(keys)] for keys in iter_keys(old_parts))))
    all_keys = np.concatenate(keys_by_group)
    all_keys.sort()
    return BloomFilter(all_keys[1:][all_keys[1:] == all_keys[:-1]])


def is_keyless(part: ResolvedPart, records: PartBatch) -> Mask:
    """Return whether each record's row has no record key."""
    if KEY_COLUMN not in part.key_targets:
        return np.ones(len(records), bool)
    return records.expand_to_records(records.batch[KEY_COLUMN].is_null().to_numpy(zero_copy_only=False))


class RowHasher:
    """Hashes the records of `parts` by all their fields and references, except `ignored_fields`.

    A field that a part lacks counts as null, so parts that were mapped by different rules are comparable.
    """

    def __init__(self, table: CdmTable, parts: list[ResolvedPart], ignored_fields: Collection[str] = ()) -> None:
        present_fields = {field for part in parts for field in part.reader.fields}.difference(ignored_fields)
        self._table, self._fields = table, [field for field in table.fields if field in present_fields]
        # The key of a time link is optional: a later dump may add it, and the output does not show if a row had it.
        time_fields = {field for part in parts if part.part.links for field in part.part.links.time_references}
        self._reference_fields = sorted({field for part in parts for field in part.part.references} - time_fields)

    def hash_fields(self, records: PartBatch, record_mask: Mask, fields: list[str]) -> pl.Series:
        """Return a hash of only `fields` for each record in `record_mask`."""
        # The start date gives the frame its rows if the part has none of `fields`.
        values = records.to_frame([self._table.start_date_field, *fields], record_mask)
        return pl.DataFrame([cast_field(self._table, field, values) for field in fields]).hash_rows()

    def hash_records(self, part: ResolvedPart, records: PartBatch, record_mask: Mask) -> pl.DataFrame:
        """Return `person_day_key`, `row_hash` and `record_index` for each record in `record_mask`."""
        values, row_indices = records.to_frame(self._fields, record_mask), records.row_indices[record_mask]
        columns = [cast_field(self._table, field, values) for field in self._fields]
        for field in self._reference_fields:
            if field in part.key_targets:
                columns.append(pl.Series(f"{KEY_COLUMN} {field}", records.batch[field].take(row_indices)))
            else:
                columns.append(pl.Series(f"{KEY_COLUMN} {field}", dtype=pl.String).clear(len(row_indices)))
        return pl.DataFrame(
            {
                "person_day_key": part.load_person_day_keys(records.row_slice)[row_indices],
                "row_hash": pl.DataFrame(columns).hash_rows(),
                "record_index": (np.flatnonzero(record_mask) + records.first_record).astype(np.uint32),
            }
        )


def hash_all_fields(table: CdmTable, records: PartBatch) -> Indices:
    """Return a hash of each record's fields, without its references. `records` must have all date columns."""
    values = records.to_frame(table.fields, np.ones(len(records), bool))
    if not values.width:
        return np.zeros(len(records), np.uint64)
    return pl.DataFrame([cast_field(table, field, values) for field in table.fields]).hash_rows().to_numpy()


def cast_field(table: CdmTable, field: str, values: pl.DataFrame) -> pl.Series:
    """Return the column `field` in its CDM type, so that equal values hash alike. It is null if `values` lacks it."""
    data_type = table.fields[field].data_type
    dtype = POLARS_TYPES.get(data_type, pl.String())
    if field not in values.columns:
        return pl.Series(field, dtype=dtype).clear(len(values))
    column = values[field]
    if column.dtype != pl.String:
        return column.cast(dtype)
    if data_type == "float" and (numbers := column.cast(dtype, strict=False)).null_count() == column.null_count():
        return numbers
    # Text that `format_level: 0` left as written is compared as text.
    return column


def concat_hashed_records(
    matches: list[MatchedPart], hash_part: Callable[[MatchedPart], Iterator[pl.DataFrame]]
) -> pl.DataFrame:
    """Return the frames that `hash_part` yields for all `matches`, with `delivery` and `match_index` added."""
    return pl.concat(
        frame.with_columns(delivery=pl.lit(match.delivery, pl.UInt32), match_index=pl.lit(index, pl.UInt32))
        for index, match in enumerate(matches)
        for frame in hash_part(match)
    )


def select_later_copies(hashed: pl.DataFrame, drop_duplicates: bool) -> pl.DataFrame:
    """Return the records that an earlier delivery already has. `hashed` must be in order of delivery.

    The nth copy of a record in a delivery is selected if an earlier delivery has at least n copies. So of the
    deliveries [A] and [A, A], only the first A of the second is selected. With `drop_duplicates`, every copy but the
    very first is selected.
    """
    sort_columns = ["row_hash", "person_day_key"]
    hashed = hashed.sort(sort_columns, maintain_order=True)
    hashes, keys, deliveries = (hashed[column].to_numpy() for column in (*sort_columns, "delivery"))
    # The copies of a record now form a run, in order of delivery.
    starts_run = np.ones(len(hashed), bool)
    starts_run[1:] = (hashes[1:] != hashes[:-1]) | (keys[1:] != keys[:-1])
    if drop_duplicates:
        return hashed.filter(~starts_run)
    starts_delivery = starts_run.copy()
    starts_delivery[1:] |= deliveries[1:] != deliveries[:-1]
    indices = np.arange(len(hashed))
    copy_numbers = indices - np.maximum.accumulate(indices * starts_delivery)
    # The nth copy in each delivery claims the nth index of its run. It is a later copy if that is already claimed.
    claimed_indices = np.maximum.accumulate(indices * starts_run) + copy_numbers
    is_later_copy = np.zeros(len(hashed), bool)
    is_later_copy[1:] = claimed_indices[1:] <= np.maximum.accumulate(claimed_indices)[:-1]
    return hashed.filter(is_later_copy)


def set_record_flags(flags: RecordFlags, matches: list[MatchedPart], hashed: pl.DataFrame, value: bool = True) -> None:
    """Set the flag of each record in `hashed` to `value`. A part that `flags` lacks starts with no flag set."""
    for (match_index,), part_records in hashed.partition_by("match_index", as_dict=True).items():
        if (part := matches[match_index].part) not in flags:
            flags[part] = np.zeros(part.record_count, bool)
        flags[part][part_records["record_index"].to_numpy()] = value
