"""Converts source text to the types of CDM fields, and counts the values that are truncated or cannot be converted."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from carrot.arrays import Mask
from carrot.config.omop import MappingOptions
from carrot.errors import InputError
from carrot.extract.parsers.numbers import UNIT_PATTERN, ParsedNumbers
from carrot.load.table_spec import ColumnSpec
from carrot.omop.cdm import OPERATOR_CONCEPTS, CdmTable
from carrot.omop.mapping.format_inference import ValueParsers
from carrot.omop.mapping.plan import DAYS_SUPPLY_FIELD, TablePlan
from carrot.omop.rules.model import RESULT_FIELD

OPERATOR_FIELD = "operator_concept_id"
VALID_RANGES = {"month_of_birth": (1, 12), "day_of_birth": (1, 31), DAYS_SUPPLY_FIELD: (0, 36_500)}
# The types of loss. A file's stored warnings are sorted by these values.
TRUNCATED, UNREADABLE, NO_FIELD = "truncated", "unreadable", "without a field"
# The fields whose number may be followed by a unit, as in `5 mg`. The record keeps the unit only of the first two.
FIELDS_WITH_STORED_UNIT = (RESULT_FIELD, "quantity")
FIELDS_WITH_UNIT = (*FIELDS_WITH_STORED_UNIT, "range_low", "range_high", "refills", DAYS_SUPPLY_FIELD)
UNIT_FIELDS = ("unit_source_value", "dose_unit_source_value")
# The key of the parsed units among the converted fields, until `fill_units` moves them to a unit field.
PARSED_UNIT = "parsed unit"
FREE_TEXT_PATTERN = rf"^\D*$|{UNIT_PATTERN}"
DAYS_PER_UNIT = dict.fromkeys(("d", "day", "days", "day(s)"), 1)
DAYS_PER_UNIT |= dict.fromkeys(("w", "wk", "wks", "week", "weeks", "week(s)"), 7)


class RecordOrigin(NamedTuple):
    """The source of a field's value in `record_count` records: a column, and the first of their row numbers."""

    first_row: int
    column: str
    record_count: int


class ValueLoss(NamedTuple):
    """A type of loss between a source column and a CDM field. For `NO_FIELD`, `field` is the table that lacks one."""

    loss_type: str
    column: str
    field: str


# Takes a mask of records. It is called only for values that are lost or that a message may cite.
type LocateRecords = Callable[[Mask], list[RecordOrigin]]


class ValueConverter:
    """Converts the fields of one pass over a file, as `format_level` requires."""

    def __init__(self, path: Path, options: MappingOptions, parsers: ValueParsers) -> None:
        self._path, self._parsers = path, parsers
        self._format_level = options.format_level
        self._keeps_units = not options.dont_automatically_fill_missing_columns
        self.loss_counts: Counter[ValueLoss] = Counter()

    def convert_field(
        self,
        table: CdmTable,
        field: ColumnSpec,
        text: pa.Array,
        locate_records: LocateRecords,
        may_be_text: Mask | None = None,
    ) -> dict[str, pa.Array]:
        """Return the values of `field`, and for a measured value also its operator and unit, by field name.

        Args:
            may_be_text: For a numeric field, the records in which anything but a number is left empty, and is no loss.

        Raises:
            InputError: `format_level` is 2, and a value does not fit an optional field.
        """
        is_id = field.name.endswith("_id") and field.data_type == "integer"
        if self._format_level == 0 and not field.is_required and not is_id and may_be_text is None:
            return {field.name: text}

        def record_loss(loss_type: str, is_lost: Mask) -> None:
            for origin in locate_records(is_lost) if is_lost.any() else ():
                if self._format_level == 2 and not field.is_required:
                    raise InputError(
                        f"{self._format_location(origin)}: the value does not fit {table.name}.{field.name}. "
                        "Correct it, or set `format_level: 1` to have such values truncated or left empty."
                    )
                self.loss_counts[ValueLoss(loss_type, origin.column, field.name)] += origin.record_count

        if field.data_type == "text":
            return {field.name: _truncate_text(text, field.max_length, record_loss)}
        if may_be_text is not None:
            text = _clear_free_text(text, may_be_text)
        numbers = self._parse_numbers(table, field, pl.Series(text), locate_records)
        values, columns = numbers.text, {}
        if field.name == RESULT_FIELD and OPERATOR_FIELD in table.fields:
            columns[OPERATOR_FIELD] = _get_operator_concepts(numbers)
        elif numbers.operators is not None:
            # With no field for its operator, `<5` must not be stored as 5.
            values = values.set(numbers.operators.is_not_null(), None)
        if numbers.units is not None and field.name not in FIELDS_WITH_UNIT:
            values = values.set(numbers.units.is_not_null(), None)
        if field.data_type == "integer":
            values = parse_integers(values)
            if field.name == DAYS_SUPPLY_FIELD and numbers.units is not None:
                values = _convert_to_days(values, numbers.units)
            if bounds := VALID_RANGES.get(field.name):
                values = values.set(~values.is_between(*bounds).fill_null(True), None)
            columns[field.name] = values.to_arrow()
        else:
            columns[field.name] = text if numbers.is_unchanged else values.to_arrow().cast(pa.string())
        if self._keeps_units and field.name in FIELDS_WITH_STORED_UNIT:
            columns |= self._record_and_select_units(table, numbers, values)
        if values.null_count() > text.null_count:
            is_lost = values.is_null().to_numpy() & text.is_valid().to_numpy(False)
            record_loss(UNREADABLE, is_lost if may_be_text is None else is_lost & ~may_be_text)
        return columns

    def _format_location(self, origin: RecordOrigin) -> str:
        return f"{self._path}, row {origin.first_row}, column '{origin.column}'"

    def _parse_numbers(
        self, table: CdmTable, field: ColumnSpec, text: pl.Series, locate_records: LocateRecords
    ) -> ParsedNumbers:
        is_integer = field.data_type == "integer"
        if is_integer:
            integers = text.cast(pl.Int32, strict=False)
            if integers.null_count() == text.null_count():
                return ParsedNumbers(integers)
            if field.name not in FIELDS_WITH_UNIT:
                return ParsedNumbers(text)
        parser = self._parsers.create_number_parser((table.name, field.name), is_integer)
        return parser.parse_numbers(text, lambda record_mask: self._format_location(min(locate_records(record_mask))))

    def _record_and_select_units(
        self, table: CdmTable, numbers: ParsedNumbers, values: pl.Series
    ) -> dict[str, pa.Array]:
        """Record whether `table` has units. If an earlier pass found any, return those of the non-null `values`."""
        if numbers.units is not None and _get_unit_field(table):
            self._parsers.tables_with_units.add(table.name)
        if table.name not in self._parsers.inferred_settings.tables_with_units:
            return {}
        if numbers.units is None:
            return {PARSED_UNIT: pa.nulls(len(values), pa.string())}
        return {PARSED_UNIT: numbers.units.set(values.is_null(), None).to_arrow().cast(pa.string())}


def fill_units(plan: TablePlan, fields: dict[str, pa.Array]) -> dict[str, pa.Array]:
    """Return `fields` with each parsed unit moved to the table's unit field, except where the rules fill that field."""
    if PARSED_UNIT not in fields:
        return fields
    fields = dict(fields)
    units, unit_field = fields.pop(PARSED_UNIT), _get_unit_field(plan.table)
    if unit_field in plan.rule_table.column_names:
        has_constant = plan.rule_table[unit_field].combine_chunks().is_valid().take(fields["rule"])
        units = pc.if_else(has_constant, None, units)
    fields[unit_field] = pc.coalesce(fields[unit_field], units) if unit_field in fields else units
    return fields


def parse_integers(text: pl.Series) -> pl.Series:
    """Return `text` as 32-bit integers, with null for an invalid value. `5.0` and `5,00` are accepted as 5."""
    values = text.cast(pl.Int32, strict=False)
    if values.null_count() == text.null_count():
        return values
    return text.str.replace(r"[.,]0{1,2}$", "").cast(pl.Int32, strict=False)


def _clear_free_text(text: pa.Array, record_mask: Mask) -> pa.Array:
    """Clear each value in `record_mask` with words: `12,5 Oak` is no quantity, and shows no decimal mark."""
    values = pl.Series(text)
    is_not_plain = values.cast(pl.Float64, strict=False).is_null() & values.is_not_null()
    if not len(indices := np.flatnonzero(is_not_plain.to_numpy() & record_mask)):
        return text
    encoded, is_text = text.take(indices).dictionary_encode(), np.zeros(len(text), bool)
    is_text[indices] = pl.Series(encoded.dictionary).str.contains(FREE_TEXT_PATTERN).to_numpy().take(encoded.indices)
    return pc.if_else(is_text, None, text)


def _get_unit_field(table: CdmTable) -> str:
    return next((name for name in UNIT_FIELDS if name in table.fields), "")


def _get_operator_concepts(numbers: ParsedNumbers) -> pa.Array:
    if numbers.operators is None:
        return pa.nulls(len(numbers.text), pa.int32())
    return numbers.operators.replace_strict(OPERATOR_CONCEPTS, return_dtype=pl.Int32).to_arrow()


def _convert_to_days(counts: pl.Series, units: pl.Series) -> pl.Series:
    """Return each duration in days, or null if its unit, such as months, is not a fixed number of days."""
    factors = units.fill_null("days").str.to_lowercase().replace_strict(DAYS_PER_UNIT, default=None)
    return (counts.cast(pl.Int64) * factors).cast(pl.Int32, strict=False)


def _truncate_text(text: pa.Array, max_length: int | None, record_loss: Callable[[str, Mask], None]) -> pa.Array:
    if max_length is None or (pc.max(pc.binary_length(text)).as_py() or 0) <= max_length:
        return text
    record_loss(TRUNCATED, np.asarray(pc.greater(pc.utf8_length(text), max_length).fill_null(False)))
    return pc.utf8_slice_codeunits(text, 0, max_length)
