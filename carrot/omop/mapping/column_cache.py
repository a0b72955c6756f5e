"""Evaluates column expressions on one batch, as text, dictionary codes, code targets or dates."""

from collections.abc import Callable, Sequence
from datetime import date, datetime
from functools import partial
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from carrot.arrays import Indices, Mask, stable_argsort, trim_whitespace
from carrot.extract.parsers.dates import TIMESTAMP_DTYPE, DateParseStatus, ParsedDates
from carrot.extract.parsers.placeholder_dates import clear_placeholder_dates
from carrot.extract.parsers.times import parse_times
from carrot.extract.readers.batch import SourceBatch
from carrot.extract.readers.header import normalize_name
from carrot.omop.mapping.code_resolver import MAX_DAY
from carrot.omop.mapping.code_table import CodeMatches, CodeTable
from carrot.omop.mapping.diagnostics import MAX_SAMPLE_PERSONS, UnmappedValues
from carrot.omop.mapping.format_inference import ColumnFormats, DateParsersByColumn
from carrot.omop.mapping.plan import NA_CODE, SourcePlan
from carrot.omop.rules.model import (
    AGE_OPERATION,
    COLUMN_NAME_OPERATION,
    FIXED_DATE,
    LOWER_CASE,
    SOURCE_CODE,
    TIME_OF_DAY,
    CodeLookup,
    ColumnExpression,
    LookupRole,
    RowCondition,
)

MAX_AGE = 150
FLOAT_SUFFIX = ".0"
DATETIME_FORMAT = "%Y-%m-%d %H:%M:%S"
# For a frequent unmapped value, sampling every nth row is enough to show that many people have it.
ROW_SAMPLE_STEP = 53


class ColumnCache:
    """The columns of one batch. Each derived array is computed once, however many rules and CDM tables read it.

    Evaluation also updates the file's statistics: `date_parsers`, `unmapped`, `formats` and `code_tables`.
    """

    def __init__(
        self,
        batch: SourceBatch,
        plan: SourcePlan,
        date_parsers: DateParsersByColumn,
        unmapped: UnmappedValues,
        formats: ColumnFormats,
        code_tables: dict[CodeLookup, CodeTable],
    ) -> None:
        self.row_numbers = batch.row_numbers
        self._columns, self._plan = batch.columns, plan
        self._date_parsers, self._unmapped, self._formats = date_parsers, unmapped, formats
        self._code_tables = code_tables
        self._cache: dict[object, Any] = {}
        # By normalized column name: the rows whose code a lookup has counted as unmapped.
        self._counted_rows: dict[str, Mask] = {}

    def get_text(self, expression: ColumnExpression) -> pa.Array:
        """Return the values of `expression` as trimmed text, with null for a value that counts as empty."""
        return self._get_or_compute(("text", expression), lambda: self._compute_text(expression))

    def get_person_ids(self, expression: ColumnExpression | None) -> pa.Array:
        """Return the text of `expression` with `person_id_prefix` prepended, or "" if the rows have no person."""
        if not expression:
            return pa.repeat("", len(self.row_numbers))
        ids, prefix = self.get_text(expression), self._plan.options.person_id_prefix
        if not prefix:
            return ids
        return self._get_or_compute(("person", expression), lambda: pc.binary_replace_slice(ids, 0, 0, prefix))

    def encode_column(self, expression: ColumnExpression) -> Indices:
        """Return each row's code in the `ValueDictionary` of `expression`, and count its unmapped values."""
        return self._get_or_compute(("codes", expression), lambda: self._encode_and_count_unmapped(expression))

    def encode_listed_columns(self) -> None:
        """Encode each column that has listed values, so that its unmapped count does not depend on other rows."""
        for expression in self._plan.dictionaries:
            self.encode_column(expression)

    def match_codes(self, lookup: CodeLookup, date: ColumnExpression | None) -> CodeMatches:
        """Return the targets of each row's code. `date` chooses among reused codes.

        For a main concept, this counts the unmapped codes of all rows. A detail needs `record_code_use`.
        """
        return self._get_or_compute((lookup, date), partial(self._match_codes, lookup, date))

    def record_code_use(self, lookup: CodeLookup, matches: CodeMatches, row_indices: Indices) -> None:
        """Mark the codes of the rows `row_indices` as used, and count the unmapped ones, each row only once."""
        targets, target_indices = matches.targets, matches.first_targets.take(row_indices)
        targets.is_used[target_indices] = True
        if not targets.is_unmapped.any():
            return
        is_counted = self._counted_rows.setdefault(normalize_name(lookup.column), np.zeros(len(self.row_numbers), bool))
        was_counted = is_counted.copy()
        is_counted[row_indices.compress(targets.is_unmapped.take(target_indices))] = True
        if not len(row_indices := np.flatnonzero(is_counted & ~was_counted)):
            return
        target_indices = matches.first_targets.take(row_indices)
        counts = np.bincount(target_indices)
        person_ids = self._sample_person_ids(counts > 0, counts, target_indices, row_indices)
        values = targets.get_column("code").take(np.flatnonzero(counts))
        self._unmapped.add_values(lookup, values, counts[counts > 0], person_ids)

    def match_condition(self, condition: RowCondition) -> Mask:
        """Return whether each row matches `condition`. A null marker such as `none` counts as a value here."""
        is_match = np.zeros(len(self.row_numbers), bool)
        for column, values in condition.values_by_column:
            text = pc.utf8_lower(trim_whitespace(self._columns[column]))
            is_match |= np.asarray(pc.is_in(text, pa.array(values, pa.string())))
        return is_match

    def join_values(self, values: Sequence[tuple[str, ColumnExpression | str]], separator: str) -> pa.Array:
        """Return `name=value` for each of `values` that a row has, or null if all of its columns are empty."""
        items, has_value = [], np.zeros(len(self.row_numbers), bool)
        for name, value in values:
            if isinstance(value, ColumnExpression):
                has_value |= np.asarray(self.get_text(value).is_valid())
            items.append(
                pl.lit(f"{name}=") + pl.lit(value if isinstance(value, str) else pl.Series(self.get_text(value)))
            )
        if not has_value.any():
            return pa.nulls(len(has_value), pa.string())
        text = pl.select(pl.concat_str(items, separator=separator, ignore_nulls=True)).to_series()
        return pc.if_else(has_value, text.to_arrow().cast(pa.string()), None)

    def get_dates(self, expression: ColumnExpression, is_birth: bool = False) -> ParsedDates:
        """Return the dates in `expression` or, if it holds ages, the birth dates. A placeholder date becomes null."""
        if FIXED_DATE in expression.operations:
            timestamp, row_count = datetime.fromisoformat(expression.operations[-1]), len(self.row_numbers)
            return ParsedDates(
                pl.repeat(timestamp, row_count, dtype=TIMESTAMP_DTYPE, eager=True), np.zeros(row_count, np.uint8)
            )
        key = ("dates", expression.column, expression.date_column, AGE_OPERATION in expression.operations, is_birth)
        dates = self._get_or_compute(key, lambda: self._parse_dates_and_times(expression, is_birth))
        if "get_date" in expression.operations:
            return ParsedDates(dates.timestamps.dt.truncate("1d"), dates.statuses)
        return dates

    def is_time_of_day(self, expression: ColumnExpression) -> bool:
        """Return whether `expression.column` is declared or inferred to hold only a time of day."""
        return TIME_OF_DAY in expression.operations or expression._replace(operations=()) in self._plan.time_expressions

    def get_date_column(self, expression: ColumnExpression) -> str:
        """Return the name of the source column that holds the date of `expression`."""
        return expression.date_column if self.is_time_of_day(expression) else expression.column

    def find_bad_times(self, expression: ColumnExpression) -> Mask:
        """Return whether each row has a value in `expression.column` that is not a valid time of day."""
        has_text = np.asarray(self.get_text(ColumnExpression(expression.column)).is_valid())
        is_invalid: Mask = has_text & self._get_times(expression).is_null().to_numpy()
        return is_invalid

    def _get_or_compute[Value](self, key: object, compute: Callable[[], Value]) -> Value:
        if key not in self._cache:
            self._cache[key] = compute()
        value: Value = self._cache[key]
        return value

    def _get_times(self, expression: ColumnExpression) -> pl.Series:
        text, is_declared = self.get_text(ColumnExpression(expression.column)), TIME_OF_DAY in expression.operations
        return self._get_or_compute(("times", expression.column, is_declared), lambda: parse_times(text, is_declared))

    def _parse_dates_and_times(self, expression: ColumnExpression, is_birth: bool) -> ParsedDates:
        column, is_age = self.get_date_column(expression), AGE_OPERATION in expression.operations
        dates = self._get_or_compute(("parsed", column, is_age), lambda: self._parse_dates(column, is_age))
        timestamps = clear_placeholder_dates(dates.timestamps, is_birth)
        if self.is_time_of_day(expression):
            timestamps = (timestamps.dt.truncate("1d") + self._get_times(expression)).fill_null(timestamps)
        elif expression.date_column:
            key = expression._replace(operations=())
            self._formats.times_of_day.record_result(key, lambda: self._has_only_times(expression, dates))
        return ParsedDates(timestamps, dates.statuses)

    def _parse_dates(self, column: str, is_age: bool) -> ParsedDates:
        text = self.get_text(ColumnExpression(column))
        if is_age and self._plan.age_reference_date:
            return _compute_birth_dates(pl.Series(text), self._plan.age_reference_date)
        return self._date_parsers[column].parse_dates(text, self.row_numbers)

    def _has_only_times(self, expression: ColumnExpression, dates: ParsedDates) -> bool | None:
        """Return whether the column has times but no real date, or None if it has no date and only midnight."""
        if clear_placeholder_dates(dates.timestamps, is_birth=False).count():
            return False
        return True if self._get_times(expression).to_physical().max() else None

    def _clean_values(self, column: str, raw_values: pa.Array) -> pa.Array:
        values = self._plan.missing_values[column].replace_with_null(trim_whitespace(raw_values))
        if column in self._plan.float_code_columns:
            return pc.utf8_slice_codeunits(values, 0, -len(FLOAT_SUFFIX))
        return values

    def _compute_text(self, expression: ColumnExpression) -> pa.Array:
        column, operations = expression.column, expression.operations
        if not operations:
            return self._clean_values(column, self._columns[column])
        if SOURCE_CODE in operations:
            text = self.get_text(ColumnExpression(column))
            return pc.if_else(_find_na_codes(self._columns[column]), NA_CODE, text) if text.null_count else text
        if LOWER_CASE in operations:
            return pc.utf8_lower(self.get_text(ColumnExpression(column)))
        if COLUMN_NAME_OPERATION in operations:
            return pc.if_else(self.get_text(ColumnExpression(column)).is_valid(), column, None)
        dates = self.get_dates(expression, is_birth=True)
        timestamps, statuses = dates.timestamps, dates.statuses
        match operations[-1]:
            case "get_year":
                values, is_valid = timestamps.dt.year(), statuses <= DateParseStatus.MONTH_ONLY
            case "get_month":
                values, is_valid = timestamps.dt.month(), statuses != DateParseStatus.YEAR_ONLY
            case "get_day":
                values, is_valid = timestamps.dt.day(), statuses == DateParseStatus.OK
            case "get_date":
                values, is_valid = timestamps.dt.date(), statuses == DateParseStatus.OK
            case _:
                values, is_valid = timestamps.dt.strftime(DATETIME_FORMAT), statuses == DateParseStatus.OK
        return pc.if_else(is_valid, values.to_arrow(), None).cast(pa.string())

    def _encode_and_count_unmapped(self, expression: ColumnExpression) -> Indices:
        dictionary, column = self._plan.dictionaries[expression], expression.column
        if not len(dictionary.values) and not dictionary.is_unmapped.any():
            # With no listed values, `other_code` is 0 and `empty_code` is 1.
            codes: Indices = self.get_text(expression).is_null().to_numpy(zero_copy_only=False).view(np.uint8)
            return codes
        raw_values = self.get_text(expression).fill_null("") if expression.operations else self._columns[column]
        value_indices = None
        if not dictionary.is_large:
            # Only the distinct values are cleaned and looked up.
            encoded = raw_values.dictionary_encode()
            raw_values, value_indices = encoded.dictionary, encoded.indices.to_numpy()
        values = self._clean_values(column, raw_values)
        if dictionary.accepts_float_codes and not expression.operations:
            self._formats.float_codes.record_result(column, lambda: pc.all(pc.ends_with(values, FLOAT_SUFFIX)).as_py())
        codes = dictionary.encode_values(values, raw_values)
        is_unmapped = dictionary.is_unmapped.take(codes)
        if dictionary.selects_concept and values.null_count and not self._has_main_lookup(column):
            is_na_code = np.asarray(_find_na_codes(raw_values)) & (codes == dictionary.empty_code)
            values, is_unmapped = pc.if_else(is_na_code, NA_CODE, values), is_unmapped | is_na_code
        if is_unmapped.any():
            counts = np.ones(len(codes), np.int64) if value_indices is None else np.bincount(value_indices)
            person_ids = self._sample_person_ids(is_unmapped, counts, value_indices)
            self._unmapped.add_values(expression, values.filter(is_unmapped), counts[is_unmapped], person_ids)
        return codes if value_indices is None else codes.take(value_indices)

    def _has_main_lookup(self, column: str) -> bool:
        matchers = (matcher for table_plan in self._plan.table_plans for matcher in table_plan.matchers)
        return any(matcher.main_lookup and matcher.main_lookup.column == column for matcher in matchers)

    def _ignores_case(self, column: str) -> bool:
        return normalize_name(column) in map(normalize_name, self._plan.options.ignore_case)

    def _match_codes(self, lookup: CodeLookup, date: ColumnExpression | None) -> CodeMatches:
        def get_days() -> Indices:
            if not date:
                return np.full(len(self.row_numbers), MAX_DAY)
            return self.get_dates(date).timestamps.cast(pl.Date).to_physical().fill_null(MAX_DAY).to_numpy()

        if lookup not in self._code_tables:
            assert self._plan.resolver, "a build sets the resolver of a plan with code lookups"
            self._code_tables[lookup] = CodeTable(lookup, self._plan.resolver)
        matches = self._code_tables[lookup].match_rows(*self._encode_codes(lookup), get_days)
        if lookup.role != LookupRole.DETAIL:
            self.record_code_use(lookup, matches, np.arange(len(self.row_numbers)))
        return matches

    def _encode_codes(self, lookup: CodeLookup) -> tuple[pl.DataFrame, Indices]:
        """Return the distinct pairs of a code and a system, as `CodeTable.match_rows` takes them."""
        encoded = self._columns[lookup.column].dictionary_encode()
        raw_values, row_codes = encoded.dictionary, encoded.indices.to_numpy()
        system_indices = np.zeros(len(raw_values), np.uint32)
        if lookup.selector_column:
            system_count = len(lookup.systems)
            pairs = pa.array(row_codes.astype(np.int64) * system_count + self._select_systems(lookup))
            encoded = pairs.dictionary_encode()
            value_indices, system_indices = np.divmod(encoded.dictionary.to_numpy(), system_count)
            raw_values, row_codes = raw_values.take(value_indices), encoded.indices.to_numpy()
        codes = {"code": trim_whitespace(raw_values), "rule_value": self._clean_values(lookup.column, raw_values)}
        return pl.DataFrame(codes | {"system": system_indices.astype(np.uint32)}), row_codes

    def _select_systems(self, lookup: CodeLookup) -> Indices:
        """Return the index of each row's system. A listed `9` also matches `9.0`, and "" matches a null marker."""
        column = lookup.selector_column
        encoded = self._columns[column].dictionary_encode()
        values, choices = trim_whitespace(encoded.dictionary), pa.array([key for key, _ in lookup.systems], pa.string())
        integers = pc.replace_substring_regex(values, r"^([0-9]+)\.0$", r"\1")
        spellings = [values, integers, self._clean_values(column, values).fill_null("")]
        if self._ignores_case(column):
            spellings, choices = list(map(pc.utf8_lower, spellings)), pc.utf8_lower(choices)
        system_indices = pc.coalesce(*(pc.index_in(spelling, choices) for spelling in spellings), len(choices) - 1)
        row_systems: Indices = system_indices.to_numpy().take(encoded.indices.to_numpy())
        return row_systems

    def _sample_person_ids(
        self, is_selected: Mask, counts: Indices, value_indices: Indices | None, row_indices: Indices | None = None
    ) -> pa.Array:
        """Return a list of person ids for each selected value: from all its rows if it is rare, or else from a sample.

        `is_selected` and `counts` are indexed by value. Row n has the value `value_indices[n]`, or n if that is None.
        With `row_indices`, row n is the batch's row `row_indices[n]`.
        """
        value_indices = np.arange(len(counts)) if value_indices is None else value_indices
        rows = np.flatnonzero(is_selected.take(value_indices[::ROW_SAMPLE_STEP])) * ROW_SAMPLE_STEP
        if (is_rare := is_selected & (counts < ROW_SAMPLE_STEP * MAX_SAMPLE_PERSONS)).any():
            rows = np.concatenate([rows, np.flatnonzero(is_rare.take(value_indices))])
        rows = rows.take(stable_argsort(value_indices.take(rows)))
        offsets = np.append(value_indices.take(rows).searchsorted(np.flatnonzero(is_selected)), len(rows))
        person_ids = self.get_person_ids(self._plan.person).take(
            rows if row_indices is None else row_indices.take(rows)
        )
        return pa.ListArray.from_arrays(offsets.astype(np.int32), person_ids)


def _find_na_codes(raw_values: pa.Array) -> pa.Array:
    return pc.equal(trim_whitespace(raw_values), NA_CODE)


def _compute_birth_dates(ages: pl.Series, reference_date: date) -> ParsedDates:
    """Subtract each age, in whole years, from `reference_date`. An age outside 0 to `MAX_AGE` is invalid."""
    years = ages.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)
    whole_years = years.set(~years.is_between(0, MAX_AGE).fill_null(True), None).cast(pl.UInt32)
    offsets = pl.format("-{}y", pl.int_range(MAX_AGE + 1))
    dates_by_age = pl.select(pl.lit(reference_date).cast(TIMESTAMP_DTYPE).dt.offset_by(offsets)).to_series()
    is_invalid = whole_years.is_null() & ages.is_not_null()
    return ParsedDates(dates_by_age.gather(whole_years), is_invalid.to_numpy() * np.uint8(DateParseStatus.INVALID))
