"""Merges the records of `person` and of `death` into one row for each person, and lists their conflicts.

For `person`, each group of fields comes from the last record that has a known value for it. For `death`, the record
with the latest date wins. A *conflict* is a record that differs from the value that its person had before it.

A *row locator* says where a record came from. It has 64 bits: the index of its part among the table's parts, and then
its row number.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from operator import attrgetter

import numpy as np
import polars as pl

from carrot.arrays import Indices, Mask, sort_unique, stable_argsort
from carrot.extract.parsers.placeholder_dates import BIRTH_PLACEHOLDER
from carrot.files import compute_digest
from carrot.omop.cdm import BIRTH_FIELDS, DEMOGRAPHIC_ATTRIBUTES, CdmTable, get_attribute_group
from carrot.omop.resolve.aggregate_cache import AggregateCache, AggregateResult
from carrot.omop.resolve.record_comparison import HASH_MULTIPLIER
from carrot.omop.resolve.resolved_part import ResolvedPart, extract_person_indices
from carrot.omop.state.parts import PartBatch
from carrot.omop.state.stored_names import (
    BASE_PERSON_AGGREGATE,
    DEATH_AGGREGATE,
    DELTA_PERSON_AGGREGATE,
    EARLIER_ROW_LOCATOR_COLUMN,
    FALLBACK_COLUMN_PREFIX,
    FIRST_SEEN_RANK_COLUMN,
    IS_LATER_SELECTED_COLUMN,
    PERSON_INDEX_COLUMN,
    PROVENANCE_HASH_COLUMN,
    ROW_LOCATOR_COLUMN,
)

# Output format: in the conflicts report, the values of the column `kept`, and the `field` of a date of birth.
LATER_LABEL, EARLIER_LABEL = "later", "earlier"
BIRTH_CONFLICT_FIELD = "birth"
UNKNOWN_RANK = 0
ROW_BITS = np.uint64(32)
# Once the delta's parts have more than this fraction of the base's rows, they are merged into the base.
MAX_DELTA_FRACTION = 0.25


@dataclass(frozen=True)
class PersonTable:
    """The merged persons. A small dump rewrites only `delta`, whose rows replace those of `base`."""

    # Row n is person index n.
    base: pl.DataFrame
    # It also has `PERSON_INDEX_COLUMN`.
    delta: pl.DataFrame

    @cached_property
    def delta_indices(self) -> Indices:
        """The person indices in `delta`, in ascending order."""
        return self.delta[PERSON_INDEX_COLUMN].to_numpy() if len(self.delta) else np.zeros(0, np.int64)

    def get_metadata_column(self, column: str, person_count: int) -> Indices:
        """Return `column` by person index, with 0 for the persons whom no record describes."""
        return self._fill_by_person(pl.col(column), column, np.zeros(person_count, np.uint64))

    def has_birth_year(self, person_count: int) -> Mask:
        """Return by person index whether `year_of_birth` has a value."""
        has_year = pl.col("year_of_birth").is_not_null()
        return self._fill_by_person(has_year, "year_of_birth", np.zeros(person_count, np.uint8)).view(bool)

    def get_integers(self, field_name: str, person_count: int) -> Indices:
        """Return a field of `person` by person index, with 0 where it is empty or not an integer."""
        integers = pl.col(field_name).cast(pl.Int32, strict=False).fill_null(0)
        return self._fill_by_person(integers, field_name, np.zeros(person_count, np.int32))

    def _fill_by_person(self, expression: pl.Expr, column: str, values: Indices) -> Indices:
        for frame, person_indices in ((self.base, slice(len(self.base))), (self.delta, self.delta_indices)):
            if column in frame.columns:
                values[person_indices] = frame.select(expression).to_series()
        return values

    def take_rows(self, person_indices: Indices) -> pl.DataFrame:
        """Return the row of each of `person_indices`. It is all null for a person whom no record describes."""
        rows, row_indices = self._stacked_rows
        return rows[row_indices.take(np.minimum(person_indices, len(row_indices) - 1))]

    @cached_property
    def _stacked_rows(self) -> tuple[pl.DataFrame, Indices]:
        """`base`, `delta` and a null row in one frame, and each person's row in it. The last index is the null row."""
        frames = [self.base, self.delta.drop(PERSON_INDEX_COLUMN, strict=False), self.base.clear(1)]
        rows = pl.concat(frames, how="diagonal_relaxed", rechunk=False)
        row_indices = np.arange(int(self.delta_indices.max(initial=len(self.base))) + 2, dtype=np.uint32)
        row_indices[len(self.base) :] = len(rows) - 1
        row_indices[self.delta_indices] = len(self.base) + np.arange(len(self.delta))
        return rows, row_indices


def update_person_table(
    table: CdmTable, parts: list[ResolvedPart], cache: AggregateCache
) -> tuple[PersonTable, list[pl.DataFrame]]:
    """Merge `parts`, in order of precedence, into `cache`. Return the persons and the conflicts of their records."""
    merge = partial(_merge_persons, table, {part: index for index, part in enumerate(parts)})
    get_token = attrgetter("content_token")
    base_count = cache.count_cached_inputs(BASE_PERSON_AGGREGATE, parts, get_token)
    row_counts = [part.row_count for part in parts]
    if sum(row_counts[base_count:]) > MAX_DELTA_FRACTION * sum(row_counts[:base_count]):
        base_count = len(parts)
    base, base_conflicts = cache.update_aggregate(BASE_PERSON_AGGREGATE, parts[:base_count], get_token, merge)
    delta, delta_conflicts = cache.update_aggregate(
        DELTA_PERSON_AGGREGATE,
        parts[base_count:],
        lambda part: f"{cache.aggregates[BASE_PERSON_AGGREGATE].input_digest} {part.content_token}",
        partial(_merge_delta, merge, base),
    )
    return PersonTable(base, delta), base_conflicts + delta_conflicts


def fill_person_defaults(table: CdmTable, persons: pl.DataFrame) -> pl.DataFrame:
    """Return the CDM fields for rows of a `PersonTable`. An empty field takes its fallback value, or concept 0."""
    fields = []
    for name, spec in table.fields.items():
        choices = [pl.col(column) for column in (name, FALLBACK_COLUMN_PREFIX + name) if column in persons.columns]
        if spec.is_required and name.endswith("_concept_id"):
            choices.append(pl.lit(0, pl.Int32))
        if choices:
            fields.append(pl.coalesce(choices).alias(name))
    return persons.with_columns(fields).select(expression.meta.output_name() for expression in fields)


def _merge_delta(
    merge: Callable[..., AggregateResult], base: pl.DataFrame, delta: pl.DataFrame, parts: list[ResolvedPart]
) -> AggregateResult:
    """Merge `parts` into the rows of only those persons who are in `parts` or in `delta`."""
    persons = PersonTable(base, delta)
    indices_by_part = (extract_person_indices(part.load_person_day_keys()) for part in parts)
    subset = sort_unique(*indices_by_part, persons.delta_indices)
    rows = persons.take_rows(subset).with_columns(pl.col(FIRST_SEEN_RANK_COLUMN, PROVENANCE_HASH_COLUMN).fill_null(0))
    merged, conflicts = merge(rows, parts, subset, int(base[FIRST_SEEN_RANK_COLUMN].to_numpy().max()))
    return merged.with_columns(pl.Series(PERSON_INDEX_COLUMN, subset)), conflicts


def _merge_persons(
    table: CdmTable,
    part_indices: Mapping[ResolvedPart, int],
    persons: pl.DataFrame,
    parts: list[ResolvedPart],
    subset: Indices | None = None,
    last_rank: int = 0,
) -> AggregateResult:
    """Return `persons` merged with the records of `parts`, and the conflicts that those add.

    Args:
        persons: Row n is person index n, or `subset[n]`.
        subset: The sorted person indices of the rows, if `persons` does not hold everyone.
        last_rank: The highest first-seen rank among the persons outside `subset`.
    """
    columns = {series.name: series for series in persons}
    groups = list(_iter_attribute_groups(table, set(columns).union(*(part.reader.fields for part in parts))))
    indices_by_part = [_add_part_candidates(part, part_indices[part], groups, subset) for part in parts]
    ranks = persons[FIRST_SEEN_RANK_COLUMN].to_numpy() if columns else np.zeros(0, np.uint32)
    ranks = _extend_first_seen_ranks(ranks, np.concatenate(indices_by_part), last_rank)
    row_count, conflicts = len(ranks), []
    provenance_hashes = np.zeros(row_count, np.uint64)
    if columns:
        provenance_hashes[: len(persons)] = persons[PROVENANCE_HASH_COLUMN]
    for part, indices in zip(parts, indices_by_part, strict=True):
        part_hash = np.uint64(int(compute_digest(part.content_token)[:16], 16))
        provenance_hashes[indices] = provenance_hashes[indices] * HASH_MULTIPLIER + part_hash
    for group in groups:
        if group.candidates:
            conflicts += group.merge_candidates(columns, row_count)
    columns = {name: series.extend_constant(None, row_count - len(series)) for name, series in columns.items()}
    columns |= {FIRST_SEEN_RANK_COLUMN: pl.Series(ranks), PROVENANCE_HASH_COLUMN: pl.Series(provenance_hashes)}
    return pl.DataFrame(columns), conflicts


def _add_part_candidates(
    part: ResolvedPart, part_index: int, groups: list[_AttributeGroup], subset: Indices | None
) -> Indices:
    """Add the active records of `part` to the candidates of `groups`. Return the merged row of each active row."""
    described_indices = []
    for records in part.reader.read_batches(["row", *part.reader.date_columns.values()]):
        indices_by_row = extract_person_indices(part.load_person_day_keys(records.row_slice))
        indices_by_row = indices_by_row if subset is None else subset.searchsorted(indices_by_row)
        is_active = part.is_rule_active(records)
        described_indices.append(indices_by_row[records.reduce_to_rows(is_active)])
        indices = records.expand_to_records(indices_by_row.astype(np.uint32))
        locators = _get_row_locators(records, part_index)
        for group in groups:
            group.add_candidates(records, is_active, indices, locators)
    return np.concatenate(described_indices)


def _extend_first_seen_ranks(ranks: Indices, person_indices: Indices, last_rank: int) -> Indices:
    """Give the next ranks to the persons with rank 0, in the order of their first occurrence in `person_indices`."""
    row_count, record_count = max(len(ranks), int(person_indices.max(initial=0)) + 1), len(person_indices)
    ranks = np.pad(ranks, (0, row_count - len(ranks)))
    first_occurrences = np.full(row_count, record_count, np.uint32)
    # The last assignment to an index wins, so the reversed order leaves the first occurrence.
    first_occurrences[person_indices[::-1]] = np.arange(record_count, dtype=np.uint32)[::-1]
    unranked = np.flatnonzero((first_occurrences < record_count) & (ranks == 0))
    next_rank = int(ranks.max(initial=last_rank)) + 1
    ranks[unranked[stable_argsort(first_occurrences[unranked])]] = np.arange(next_rank, next_rank + len(unranked))
    return ranks


@dataclass
class _AttributeGroup:
    """Fields that are always taken from the same record, such as a gender's concept and its source value."""

    # A record is a candidate if it has the first of these.
    fields: list[str]
    # Two records conflict if they differ in any of these.
    compared_fields: list[str]
    # If set, only records that lack this concept field are candidates, and their values go to fallback columns.
    fallback_for: str | None = None
    candidates: list[pl.DataFrame] = field(default_factory=list)

    def add_candidates(self, records: PartBatch, is_active: Mask, person_indices: Indices, locators: Indices) -> None:
        """Collect the active records that have a value for this group. The arrays are by record."""
        record_mask = records.has_value(self.fields[0])
        if self.fallback_for and record_mask.any():
            record_mask &= ~records.has_value(self.fallback_for)
        record_mask &= is_active
        if record_mask.any():
            columns = [pl.Series(PERSON_INDEX_COLUMN, person_indices[record_mask])]
            if self.compared_fields:
                columns.append(pl.Series(ROW_LOCATOR_COLUMN, locators[record_mask]))
            self.candidates.append(records.to_frame(self.fields, record_mask).with_columns(columns))

    def merge_candidates(self, columns: dict[str, pl.Series], row_count: int) -> list[pl.DataFrame]:
        """Update this group's `columns` of the merged table, and return the conflicts. It empties `candidates`."""
        stored_names = {name: FALLBACK_COLUMN_PREFIX + name if self.fallback_for else name for name in self.fields}
        if self.compared_fields:
            stored_names[ROW_LOCATOR_COLUMN] = f"{ROW_LOCATOR_COLUMN} {self.fields[0]}"
        current = pl.DataFrame({name: columns[stored] for name, stored in stored_names.items() if stored in columns})
        if current.width:
            has_current_value = pl.col(self.fields[0]).is_not_null()
            self.candidates.insert(0, current.with_row_index(PERSON_INDEX_COLUMN).filter(has_current_value))
        candidates = pl.concat(self.candidates, how="diagonal_relaxed", rechunk=True)
        self.candidates.clear()
        person_indices = candidates[PERSON_INDEX_COLUMN].to_numpy()
        # By person, the index of the last candidate. A second assignment below prefers the last known value.
        selected = np.full(row_count, -1)
        selected[person_indices] = np.arange(len(person_indices))
        has_value = selected >= 0
        compared_fields = [name for name in self.compared_fields if name in candidates.columns]
        conflicts = []
        if compared_fields and np.count_nonzero(has_value) < len(person_indices):
            is_known = _find_known_values(candidates, compared_fields)
            selected[person_indices[is_known]] = np.flatnonzero(is_known)
            label = BIRTH_CONFLICT_FIELD if compared_fields[0] in BIRTH_FIELDS else compared_fields[0]
            conflicts = [_find_conflicts(candidates, is_known.view(np.uint8), compared_fields, label)]
        merged = candidates.drop(PERSON_INDEX_COLUMN)[pl.Series(selected).set(pl.Series(~has_value), None)]
        columns.update({stored_names[series.name]: series for series in merged})
        return conflicts


def _iter_attribute_groups(table: CdmTable, present_fields: set[str]) -> Iterator[_AttributeGroup]:
    fields_by_attribute = defaultdict(list)
    for name in table.fields:
        if name in present_fields:
            fields_by_attribute[get_attribute_group(name)].append(name)
    for attribute, fields in fields_by_attribute.items():
        if attribute == "birth":
            if BIRTH_FIELDS[0] in fields:
                yield _AttributeGroup(fields, [name for name in fields if name != "birth_datetime"])
        elif attribute in DEMOGRAPHIC_ATTRIBUTES:
            concept_field = f"{attribute}_concept_id"
            if concept_field in fields:
                yield _AttributeGroup(fields, [concept_field])
            yield from (_AttributeGroup([name], [], concept_field) for name in fields if name != concept_field)
        else:
            yield _AttributeGroup(fields, fields)


def _find_known_values(candidates: pl.DataFrame, compared_fields: list[str]) -> Mask:
    """Return False for concept 0, and for the placeholder that source systems write for an unknown date of birth."""
    if compared_fields[0] in BIRTH_FIELDS:
        placeholder = dict(zip(BIRTH_FIELDS, BIRTH_PLACEHOLDER.timetuple()[:3], strict=False))
        is_known = pl.any_horizontal(
            pl.col(name).cast(pl.Int32, strict=False) != placeholder[name] for name in compared_fields
        )
    elif compared_fields[0].endswith("_concept_id"):
        is_known = pl.col(compared_fields[0]) != 0
    else:
        return np.ones(len(candidates), bool)
    return candidates.select(is_known.fill_null(False)).to_series().to_numpy()


def update_death_table(table: CdmTable, parts: list[ResolvedPart], cache: AggregateCache) -> AggregateResult:
    """Merge `parts` into `cache`. Return each person's death in order of `PERSON_INDEX_COLUMN`, and the conflicts."""
    merge = partial(_merge_deaths, table, {part: index for index, part in enumerate(parts)})
    deaths, conflicts = cache.update_aggregate(DEATH_AGGREGATE, parts, ResolvedPart.get_filtered_content_token, merge)
    return deaths.drop(ROW_LOCATOR_COLUMN, strict=False), conflicts


def _merge_deaths(
    table: CdmTable, part_indices: Mapping[ResolvedPart, int], deaths: pl.DataFrame, parts: list[ResolvedPart]
) -> AggregateResult:
    frames = [deaths] if deaths.width else []
    for part in parts:
        for records in part.reader.read_batches(["row", *part.reader.date_columns.values()]):
            is_included = part.is_included(records)
            indices = pl.Series(PERSON_INDEX_COLUMN, part.load_person_indices(records)[is_included].astype(np.uint32))
            locators = pl.Series(ROW_LOCATOR_COLUMN, _get_row_locators(records, part_indices[part])[is_included])
            frames.append(records.to_frame(table.fields, is_included).with_columns(indices, locators))
    candidates = pl.concat(frames, how="diagonal_relaxed")
    date_ranks = candidates[table.start_date_field].rank("dense").to_numpy()
    fields = [name for name in table.fields if name in candidates.columns]
    conflicts = _find_conflicts(candidates, date_ranks, fields, table.name)
    by_date = candidates.sort(table.start_date_field, maintain_order=True)
    return by_date.unique(PERSON_INDEX_COLUMN, keep="last").sort(PERSON_INDEX_COLUMN), [conflicts]


def _get_row_locators(records: PartBatch, part_index: int) -> Indices:
    """Return the row locator of each record. The batch must have been read with its `row` column."""
    row_numbers = records.batch["row"].to_numpy().astype(np.uint64)
    return records.expand_to_records(row_numbers | np.uint64(part_index) << ROW_BITS)


def _find_conflicts(candidates: pl.DataFrame, ranks: Indices, compared_fields: list[str], label: str) -> pl.DataFrame:
    """Compare each record with the record that was current for its person when it arrived.

    Args:
        candidates: The records in order of arrival, with `PERSON_INDEX_COLUMN` and `ROW_LOCATOR_COLUMN`.
        ranks: A record becomes current unless an earlier record has a higher rank. A current record of
            `UNKNOWN_RANK` is replaced without a conflict.
        compared_fields: The records conflict if they differ in any of these.
        label: The value for the report's column `field`.
    """
    person_indices = candidates[PERSON_INDEX_COLUMN].to_numpy()
    # Only persons with several records matter. Sort them by person, and within a person by arrival.
    repeated = np.flatnonzero(np.bincount(person_indices).take(person_indices) > 1)
    order = repeated.take(stable_argsort(person_indices.take(repeated)))
    person_indices, ranks = person_indices.take(order), ranks.take(order)
    # With the person in the high bits, one running maximum restarts at each person.
    person_ranks = person_indices.astype(np.uint64) << ROW_BITS | ranks.astype(np.uint64)
    becomes_current = person_ranks == np.maximum.accumulate(person_ranks)
    # For each record but the first, the record that was current before it.
    current = np.maximum.accumulate(np.arange(len(order)) * becomes_current)[:-1]
    is_compared = (person_indices[1:] == person_indices[:-1]) & (ranks.take(current) != UNKNOWN_RANK)
    values = candidates.select(ROW_LOCATOR_COLUMN, *compared_fields)
    later, earlier = values[order[1:][is_compared]], values[order.take(current[is_compared])]
    pairs = {
        PERSON_INDEX_COLUMN: person_indices[1:][is_compared].astype(np.uint32),
        ROW_LOCATOR_COLUMN: later[ROW_LOCATOR_COLUMN],
        EARLIER_ROW_LOCATOR_COLUMN: earlier[ROW_LOCATOR_COLUMN],
        IS_LATER_SELECTED_COLUMN: becomes_current[1:][is_compared],
    }
    differs = pl.any_horizontal(later[name].ne_missing(earlier[name]) for name in compared_fields)
    return pl.DataFrame(pairs).filter(differs).with_columns(pl.lit(label).alias("field"))


def build_conflict_report(conflicts: pl.DataFrame, parts: list[ResolvedPart]) -> pl.DataFrame:
    """Return the report rows of `conflicts`, in which each row locator has become a dump, a file and a row number."""
    conflicts = conflicts.sort(ROW_LOCATOR_COLUMN, "field", maintain_order=True)
    files = pl.DataFrame([(part.dump.name, part.source.file) for part in parts], ["dump", "file"], orient="row")

    def locate_rows(locator_column: str) -> pl.DataFrame:
        locators = conflicts[locator_column].to_numpy()
        return files[locators >> ROW_BITS].with_columns(pl.Series("row", locators.astype(np.uint32)))

    selected_label = pl.when(IS_LATER_SELECTED_COLUMN).then(pl.lit(LATER_LABEL)).otherwise(pl.lit(EARLIER_LABEL))
    return (
        locate_rows(ROW_LOCATOR_COLUMN)
        .hstack(locate_rows(EARLIER_ROW_LOCATOR_COLUMN).select(pl.all().name.prefix("earlier_")))
        .hstack(conflicts.select("field", selected_label.alias("kept")))
    )
