"""Applies a `CodeLookup` to the batches of one source file. Each distinct code is resolved once, when it first occurs.

The records get their concepts as copied fields, so a plan and its rule table do not depend on the data.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl
import pyarrow as pa
import xxhash

from carrot.arrays import Indices, Mask, expand_ranges
from carrot.omop import cdm
from carrot.omop.hash_index import HashIndex
from carrot.omop.mapping.code_resolver import MAX_DAY, MIN_DAY, TARGET_SCHEMA, CodeResolver
from carrot.omop.mapping.plan import NA_CODE, NA_HINT
from carrot.omop.rules.model import ANSWER_FIELD, CodeLookup, CodeSystem, LookupRole

# A table with more codes is emptied, so that a free-text column cannot exhaust memory.
MAX_CODES = 1_000_000
NO_TABLE = ""
# Output format: these are stored in the catalog, and written to the reports.
WRONG_DOMAIN_HINT = "its concept is of the domain {}, which this field does not take"
NO_VOCABULARY_HINT = "`vocabulary_id` lists no vocabulary for its row"
OTHER_DOMAIN_REASON = "the code also has a concept of another domain, which only `events` keeps"
SEVERAL_TARGETS_REASON = "the code has several concepts, and the field takes only the first"
NUMBER_PATTERN = r"^[<>=≤≥\s]*[+-]?([0-9]*|[0-9]{1,3}([.,][0-9]{3})+)[.,]?[0-9]+([eE][+-]?[0-9]+)?$"
# Stored format: the distinct codes of a file. `system` is an index into its plan's `code_systems`.
CODES_SCHEMA = pl.Schema({"system": pl.UInt32(), "code": pl.String()})
CONCEPT_COLUMNS = ("concept_id", "source_concept_id")
IMPLIED_COLUMNS = (ANSWER_FIELD, "unit_concept_id", "operator_concept_id", "value_as_number")
# The rows with equal values here are the targets of one code on one range of days.
RANGE_COLUMNS = ("code_index", "first_day")


@dataclass(frozen=True)
class CodeMatches:
    """The targets that the rows of one batch have, in row order. Each row has at least one."""

    targets: Targets
    row_indices: Indices
    target_indices: Indices

    @cached_property
    def first_targets(self) -> Indices:
        """By row, the index of its first target."""
        is_first = np.diff(self.row_indices, prepend=-1) != 0
        return self.target_indices if is_first.all() else self.target_indices[is_first]

    def select_table(self, table_name: str) -> Indices:
        """Return the indices of the matches that produce a record in the table `table_name`."""
        is_selected = self.targets.select_table(table_name)
        return np.flatnonzero(is_selected.take(self.target_indices) if is_selected.any() else ())


class Targets:
    """The targets of consecutive codes. A code that produces no record has one whose `table` is `NO_TABLE`."""

    def __init__(self, frame: pl.DataFrame, earlier: Targets | None) -> None:
        frame = pl.concat([earlier.frame, frame], rechunk=True) if earlier else frame
        self.frame: pl.DataFrame = frame
        # Whether a row has used the target. A detail's code may be free text in a row that has no record, and `forget`
        # could not tell whose it is. So only these codes are stored.
        self.is_used = np.zeros(len(frame), bool)
        if earlier:
            self.is_used[: len(earlier.frame)] = earlier.is_used
        self._columns: dict[str, pa.Array] = {}
        self._table_masks: dict[str, Mask] = {}
        self.counts = np.bincount(frame["code_index"].to_numpy())
        self.offsets = self.counts.cumsum() - self.counts
        self.has_reused_codes = bool((frame["first_day"] != MIN_DAY).any())

    def get_column(self, name: str) -> pa.Array:
        """Return a column as Arrow."""
        if name not in self._columns:
            values = self.frame[name].to_arrow()
            self._columns[name] = values.cast(pa.string()) if self.frame.schema[name] == pl.String else values
        return self._columns[name]

    def select_table(self, table_name: str) -> Mask:
        """Return whether each target produces a record in the table `table_name`."""
        if table_name not in self._table_masks:
            self._table_masks[table_name] = (self.frame["table"] == table_name).to_numpy()
        return self._table_masks[table_name]

    @cached_property
    def is_unmapped(self) -> Mask:
        return self.frame["is_unmapped"].to_numpy()

    @cached_property
    def is_incomplete(self) -> Mask:
        """Whether the code has further targets, for which the lookup has no record."""
        return self.frame["is_incomplete"].to_numpy()


class CodeTable:
    """The codes that one pass over a file has seen for `lookup`, and their targets."""

    def __init__(self, lookup: CodeLookup, resolver: CodeResolver) -> None:
        self._lookup, self._resolver = lookup, resolver
        self._ignore_case = any(system.ignore_case for _, system in lookup.systems)
        self._keys = HashIndex(pl.Series(dtype=pl.String))
        self._targets: Targets | None = None
        # The targets that the tables of other byte ranges found.
        self._merged_frames: list[pl.DataFrame] = []
        # Whether `list_codes` has every code that was seen.
        self.is_complete = True

    def match_rows(self, codes: pl.DataFrame, row_codes: Indices, get_days: Callable[[], Indices]) -> CodeMatches:
        """Return the targets of a batch in which row n has the code `codes[row_codes[n]]`.

        Args:
            codes: The trimmed `code`, the index of its `system` in the lookup, and the `rule_value` that rules see.
                That is null for a marker of a missing value.
            get_days: Returns the day of each row. It is called only if a code was reused.
        """
        code_indices = self._get_or_add_codes(codes).take(row_codes)
        assert self._targets
        targets = self._targets
        row_indices: Indices = np.arange(len(row_codes))
        target_indices: Indices = targets.offsets.take(code_indices)
        if len(targets.frame) > len(targets.counts):
            counts = targets.counts.take(code_indices)
            row_indices, target_indices = row_indices.repeat(counts), expand_ranges(target_indices, counts)
        if targets.has_reused_codes:
            first_days, last_days = (targets.frame[name].to_numpy() for name in ("first_day", "last_day"))
            days = get_days().take(row_indices)
            is_current = (first_days.take(target_indices) <= days) & (days <= last_days.take(target_indices))
            row_indices, target_indices = row_indices[is_current], target_indices[is_current]
        return CodeMatches(targets, row_indices, target_indices)

    def merge_codes(self, other: CodeTable) -> None:
        """Add what `other` has seen to `list_codes` and `get_hints`."""
        self._merged_frames += other._list_frames()
        self.is_complete &= other.is_complete

    def list_codes(self, systems: list[CodeSystem]) -> pl.DataFrame:
        """Return the codes that rows have used, with `CODES_SCHEMA`. `systems` are those of the whole plan."""
        system_indices = pl.Series([systems.index(system) for _, system in self._lookup.systems], dtype=pl.UInt32)
        codes = pl.concat(frame.select("system", code="resolved_code") for frame in self._list_frames()).drop_nulls()
        return codes.with_columns(system=system_indices.gather(codes["system"]))

    def get_hints(self, unmapped_values: pa.Array) -> pa.Array:
        """Return the reason why each code has no concept."""
        frames = (frame.filter("is_unmapped").select("code", "system", "hint") for frame in self._list_frames())
        hints = pl.concat(frames).sort("system", "hint").unique("code", keep="first")
        values = pl.DataFrame({"code": unmapped_values}).join(hints, "code", "left", maintain_order="left")
        return values["hint"].to_arrow().cast(pa.string())

    def _list_frames(self) -> list[pl.DataFrame]:
        targets = self._targets
        return [*self._merged_frames, *([targets.frame.filter(targets.is_used)] if targets else [])]

    def _get_or_add_codes(self, codes: pl.DataFrame) -> Indices:
        if len(self._keys) > MAX_CODES:
            self._keys, self._targets, self.is_complete = HashIndex(self._keys.keys.clear()), None, False
        keys = (
            codes["code"] if len(self._lookup.systems) == 1 else codes["system"].cast(pl.String) + " " + codes["code"]
        )
        old_count = len(self._keys)
        indices = self._keys.get_or_add_indices(keys)
        if len(self._keys) > old_count:
            new_codes = codes.with_columns(code_index=indices.astype(np.uint32)).filter(indices >= old_count)
            frame = self._build_targets(new_codes.unique("code_index"))
            self._targets = Targets(frame, self._targets)
        return indices

    def _build_targets(self, codes: pl.DataFrame) -> pl.DataFrame:
        lookup = self._lookup
        spelling = pl.col("rule_value").fill_null(pl.col("code"))
        spelling = spelling.str.to_lowercase() if self._ignore_case else spelling
        normalize = str.lower if self._ignore_case else str
        listed_codes = {normalize(code): code for _, system in lookup.systems for code, _ in system.values}
        codes = codes.with_columns(
            is_skipped=spelling.is_in([normalize(code) for code in lookup.skipped_codes]),
            is_listed=spelling.is_in(list(listed_codes)),
            resolved_code=spelling.replace_strict(listed_codes, default=pl.col("code")) if listed_codes else "code",
        )
        is_resolved = (pl.col("code") != "") & ~pl.col("is_skipped")
        codes = codes.with_columns(resolved_code=pl.when(is_resolved).then("resolved_code"))
        distinct_codes = codes.select("system", code="resolved_code").drop_nulls().unique()
        targets = resolve_by_system(distinct_codes, [system for _, system in lookup.systems], self._resolver)
        rows = codes.join(targets.rename({"code": "resolved_code"}), ["system", "resolved_code"], "left")
        rows = rows.with_columns(pl.col("first_day").fill_null(MIN_DAY), pl.col("last_day").fill_null(MAX_DAY))
        rows = rows.sort(*RANGE_COLUMNS, *CONCEPT_COLUMNS, *IMPLIED_COLUMNS, "type_concept_id", nulls_last=True)
        return _assign_tables(lookup, _select_targets(lookup, _clear_empty_codes(lookup, rows))).rechunk()


def resolve_by_system(codes: pl.DataFrame, systems: Sequence[CodeSystem], resolver: CodeResolver) -> pl.DataFrame:
    """Return the targets of the distinct `codes`, with `system` and `code` instead of `code_index`."""
    frames = [pl.DataFrame(schema=dict(CODES_SCHEMA) | dict(TARGET_SCHEMA))]
    for (system_index,), system_codes in sorted(codes.partition_by("system", as_dict=True).items()):
        targets = resolver.resolve_codes(system_codes["code"], systems[system_index])
        frames.append(system_codes[targets["code_index"]].hstack(targets))
    return pl.concat(frames).drop("code_index")


def compute_targets_digest(codes: pl.DataFrame, systems: Sequence[CodeSystem], resolver: CodeResolver) -> str:
    """Return a digest of all that the sorted `codes` resolve to."""
    return xxhash.xxh3_128_hexdigest(resolve_by_system(codes, systems, resolver).write_csv().encode())


def _clear_empty_codes(lookup: CodeLookup, rows: pl.DataFrame) -> pl.DataFrame:
    """Set `is_empty`, and clear the concepts, for a null marker that is no code and for a number that is no answer."""
    is_unknown = (pl.col("concept_id") == 0) & (pl.col("source_concept_id") == 0) & ~pl.col("is_listed")
    is_null = (pl.col("code") == "") | (pl.col("rule_value").is_null() & is_unknown).fill_null(False)
    is_number = pl.col("code").str.contains(NUMBER_PATTERN) & is_unknown if lookup.field == ANSWER_FIELD else False
    is_empty = is_null | pl.col("is_skipped") | is_number
    # `NA` is likely to be the code for sodium where it stands for the main concept.
    is_lost_code = is_null & (pl.col("code") == NA_CODE) & (lookup.role != LookupRole.DETAIL)
    fallback_index = len(lookup.systems) - 1
    has_no_vocabulary = bool(lookup.selector_column) and not lookup.systems[fallback_index][1].vocabulary_ids
    hint = pl.when((pl.col("system") == fallback_index) & has_no_vocabulary).then(pl.lit(NO_VOCABULARY_HINT))
    return rows.with_columns(
        pl.when(~is_empty).then(pl.col(*CONCEPT_COLUMNS)),
        code=pl.when(~is_null | is_lost_code).then("code"),
        is_empty=is_empty,
        is_lost_code=is_lost_code,
        hint=pl.when(is_lost_code).then(pl.lit(NA_HINT)).otherwise(hint.otherwise("hint")),
    )


def _select_targets(lookup: CodeLookup, rows: pl.DataFrame) -> pl.DataFrame:
    """Drop the targets that the lookup's field cannot hold. A code that loses them all gets concept 0."""
    if not lookup.field:
        return rows.with_columns(is_incomplete=False)
    invalid_domains = [
        name for name in rows["domain_id"].drop_nulls().unique() if not cdm.is_valid_domain(lookup.field, name)
    ]
    is_invalid = pl.col("domain_id").is_in(invalid_domains).fill_null(False) & ~pl.col("is_listed")
    is_first = pl.col("code_index").is_first_distinct().over("first_day")
    rows = rows.with_columns(is_invalid=is_invalid, has_no_target=is_invalid.all().over(RANGE_COLUMNS))
    if lookup.takes_first_target:
        is_incomplete = pl.col("concept_id").filter(~pl.col("is_invalid")).n_unique().over(RANGE_COLUMNS) > 1
    else:
        is_incomplete = pl.col("is_invalid").any().over(RANGE_COLUMNS) & ~pl.col("has_no_target")
    rows = rows.with_columns(is_incomplete=is_incomplete).filter(
        ~pl.col("is_invalid") | (pl.col("has_no_target") & is_first)
    )
    rows = rows.with_columns(
        pl.when(~pl.col("has_no_target")).then(pl.col(*IMPLIED_COLUMNS)),
        concept_id=pl.when("has_no_target").then(0).otherwise("concept_id"),
        hint=pl.when("has_no_target").then(pl.format(WRONG_DOMAIN_HINT, "domain_id")).otherwise("hint"),
    )
    return (rows.filter(is_first) if lookup.takes_first_target else rows).drop("is_invalid", "has_no_target")


def _assign_tables(lookup: CodeLookup, rows: pl.DataFrame) -> pl.DataFrame:
    """Add the `table` of each target's record, and whether the target `is_unmapped`."""
    table, has_no_record = pl.lit(lookup.table), pl.col("is_empty" if lookup.needs_code else "is_skipped")
    if lookup.role in (LookupRole.ROUTED, LookupRole.DERIVED):
        other_table = "observation" if lookup.role == LookupRole.ROUTED else NO_TABLE
        routed_table = pl.col("domain_id").replace_strict(cdm.TABLES_BY_DOMAIN, default=other_table)
        table = pl.when(pl.col("domain_id").is_not_null()).then(routed_table).otherwise(table)
        has_no_record = pl.col("is_empty")
    is_unmapped = (pl.col("concept_id") == 0).fill_null(False) | pl.col("is_lost_code")
    rows = rows.with_columns(
        table=pl.when(has_no_record).then(pl.lit(NO_TABLE)).otherwise(table),
        # The term's own lookup reports the codes that derive no record.
        is_unmapped=is_unmapped & (lookup.role != LookupRole.DERIVED),
    )
    # Only these tables have a field for a value, so any other needs one record for each concept.
    has_values = pl.col("table").is_in(["measurement", "observation"])
    return rows.filter(has_values | pl.struct(*RANGE_COLUMNS, "concept_id").is_first_distinct())
