"""Infers the formats that depend on a whole column: date orders, decimal marks, units, float codes and times of day.

The first pass over a file uses defaults and collects evidence. If the evidence contradicts a default, `file_mapper`
maps the file again with the inferred formats. The result therefore does not depend on how the file is split up.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

import polars as pl

from carrot.arrays import trim_whitespace
from carrot.config.reader_options import ReaderOptions
from carrot.extract.parsers.date_options import DateOptions
from carrot.extract.parsers.dates import DateParser, collect_order_evidence
from carrot.extract.parsers.format_inference import (
    DateOrderEvidence,
    DecimalMark,
    DecimalMarkEvidence,
    IncompleteEvidenceError,
    infer_decimal_marks,
)
from carrot.extract.parsers.numbers import NumberParser
from carrot.extract.readers.batch import SourceBatch
from carrot.omop.mapping.plan import FirstValue, SourcePlan, get_source_column
from carrot.omop.rules.model import ColumnExpression

# The names of a CDM table and of one of its fields.
type FieldKey = tuple[str, str]


@dataclass
class ColumnHypothesis[Key: Hashable]:
    """A property that a column has if at least one batch confirms it and no batch refutes it."""

    confirmed: set[Key] = field(default_factory=set)
    refuted: set[Key] = field(default_factory=set)

    def record_result(self, key: Key, test: Callable[[], bool | None]) -> None:
        """Run `test` for one batch, unless `key` is already refuted. A result of None means no evidence."""
        if key not in self.refuted and (result := test()) is not None:
            (self.confirmed if result else self.refuted).add(key)

    def merge_results(self, other: ColumnHypothesis[Key]) -> None:
        """Add the results that `other` recorded."""
        self.confirmed |= other.confirmed
        self.refuted |= other.refuted

    def get_confirmed_keys(self) -> frozenset[Key]:
        """Return the columns that have the property."""
        return frozenset(self.confirmed - self.refuted)


@dataclass
class ColumnFormats:
    """The evidence for the formats that change a file's plan."""

    # Code columns that were saved as floats, so that `1` became `1.0`.
    float_codes: ColumnHypothesis[str] = field(default_factory=ColumnHypothesis)
    # Columns that are mapped to a datetime field, but hold only a time of day.
    times_of_day: ColumnHypothesis[ColumnExpression] = field(default_factory=ColumnHypothesis)

    def merge_results(self, other: ColumnFormats) -> None:
        """Add the results that `other` recorded."""
        self.float_codes.merge_results(other.float_codes)
        self.times_of_day.merge_results(other.times_of_day)

    def specialize_plan(self, plan: SourcePlan) -> SourcePlan | None:
        """Return a copy of `plan` with the confirmed formats, or None if there are none."""
        float_columns, time_expressions = self.float_codes.get_confirmed_keys(), self.times_of_day.get_confirmed_keys()
        if not (float_columns or time_expressions):
            return None
        date_columns = sorted(expression.date_column for expression in time_expressions)
        columns = list(dict.fromkeys([*plan.columns, *date_columns]))
        return replace(plan, columns=columns, float_code_columns=float_columns, time_expressions=time_expressions)


@dataclass(frozen=True)
class InferredSettings:
    """The parser settings that earlier passes over a file have inferred.

    Attributes:
        date_options: The options of the date columns that were misparsed. None until date orders have been inferred.
        decimal_marks: The decimal mark of the numbers that fill each field.
        counts_plain_numbers: Passed to `NumberParser`.
        tables_with_units: The CDM tables in which a number is followed by its unit. Only their parts get a column for
            it, so that files without units incur no cost.
    """

    date_options: dict[str, DateOptions] | None = None
    decimal_marks: dict[FieldKey, DecimalMark] = field(default_factory=dict)
    counts_plain_numbers: bool = False
    tables_with_units: frozenset[str] = frozenset()


class DateParsersByColumn(dict[str, DateParser]):
    """Creates the date parser of each source column on first use."""

    def __init__(self, path: Path, options: ReaderOptions, inferred_options: dict[str, DateOptions]) -> None:
        self._path, self._options, self._inferred_options = path, options, inferred_options

    def __missing__(self, column: str) -> DateParser:
        options = self._inferred_options.get(column) or DateOptions.from_config(self._options, column)
        self[column] = DateParser(f"{self._path}, column '{column}'", options)
        return self[column]


class ValueParsers:
    """The date and number parsers of one pass over a file or a byte range, with the evidence that they collect."""

    def __init__(self, path: Path, options: ReaderOptions, inferred_settings: InferredSettings) -> None:
        self._numeric_fields: set[FieldKey] = set()
        self._decimal_mark, self.inferred_settings = options.decimal_mark, inferred_settings
        self.date_parsers = DateParsersByColumn(path, options, inferred_settings.date_options or {})
        self.tables_with_units: set[str] = set()
        self._mark_evidence: dict[FieldKey, DecimalMarkEvidence] = defaultdict(DecimalMarkEvidence)

    def set_numeric_columns(self, plan: SourcePlan, column_names: frozenset[str]) -> None:
        """Record which fields the next batch fills from `column_names`, which the file stores as numbers, not text."""
        self._numeric_fields = {
            (table_plan.table.name, name)
            for table_plan in (plan.table_plans if column_names else ())
            for name, source in table_plan.field_sources
            if isinstance(source, ColumnExpression | FirstValue) and get_source_column(source) in column_names
        }

    def create_number_parser(self, key: FieldKey, is_integer: bool) -> NumberParser:
        """Return a parser for the values that fill the field `key`."""
        return NumberParser(
            self._mark_evidence[key],
            self._decimal_mark or self.inferred_settings.decimal_marks.get(key),
            # A provisional 1.234 would fail as an integer at `format_level: 2`.
            counts_plain_numbers=self.inferred_settings.counts_plain_numbers or is_integer,
            skips_ambiguous=is_integer,
            has_stored_numbers=key in self._numeric_fields,
        )

    def merge_evidence(self, other: ValueParsers) -> None:
        """Add the evidence of `other`, which parsed later rows."""
        for column, parser in other.date_parsers.items():
            self.date_parsers[column].merge_statistics(parser)
        for key, evidence in other._mark_evidence.items():
            self._mark_evidence[key].merge_evidence(evidence)
        self.tables_with_units |= other.tables_with_units

    def infer_settings(self, read_all_columns: Callable[[], Iterator[SourceBatch]]) -> InferredSettings | None:
        """Return the settings for another pass, or None if this pass parsed every value correctly.

        Args:
            read_all_columns: Reads the whole file. It is called if the mapped columns do not determine a date order.

        Raises:
            InputError: A date order or a decimal mark is ambiguous.
        """
        current = self.inferred_settings
        inferred = replace(current, tables_with_units=frozenset(self.tables_with_units))
        needs_pass = inferred != current
        if current.date_options is None:
            inferred = replace(inferred, date_options=self._infer_date_options(read_all_columns))
            needs_pass |= bool(inferred.date_options)
        if not (self._decimal_mark or current.decimal_marks):
            try:
                decimal_marks = infer_decimal_marks(self._mark_evidence)
            except IncompleteEvidenceError:
                return replace(inferred, counts_plain_numbers=True)
            inferred = replace(inferred, decimal_marks=decimal_marks)
            needs_pass |= any(self._mark_evidence[key].is_misread(decimal_marks[key]) for key in decimal_marks)
        return inferred if needs_pass else None

    def _infer_date_options(self, read_all_columns: Callable[[], Iterator[SourceBatch]]) -> dict[str, DateOptions]:
        @cache
        def scan_file() -> list[DateOrderEvidence]:
            evidence: dict[str, DateOrderEvidence] = defaultdict(DateOrderEvidence)
            for batch in read_all_columns():
                for column, values in batch.columns.items():
                    collect_order_evidence(evidence[column], pl.Series(trim_whitespace(values)), batch.row_numbers)
            return list(evidence.values())

        def iter_evidence() -> Iterator[list[DateOrderEvidence]]:
            """Yield the evidence of the mapped date columns and then, only on demand, that of all columns."""
            yield [parser.evidence for parser in self.date_parsers.values()]
            yield scan_file()

        parsers = sorted(self.date_parsers.items())
        return {column: options for column, parser in parsers if (options := parser.infer_options(iter_evidence()))}
