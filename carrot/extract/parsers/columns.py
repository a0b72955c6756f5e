"""Converts a column of text to one of `ARROW_TYPES`, for `typed_table`.

Polars and the parsers that need it are imported inside functions, so that plain numbers and ISO dates load neither.
"""

import re
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from carrot.arrays import Indices, Mask, get_string_buffers, try_cast
from carrot.config.date_format import build_format_pattern
from carrot.config.reader_options import ReaderOptions
from carrot.extract.parsers.date_options import DateOptions
from carrot.extract.parsers.format_inference import (
    DecimalMark,
    DecimalMarkEvidence,
    IncompleteEvidenceError,
    infer_decimal_marks,
)
from carrot.extract.parsers.type_inference import INFINITY_PATTERN, LONG_CODE_PATTERN, NUMBER_PATTERN, ZONE_PATTERN

if TYPE_CHECKING:
    import polars as pl

    from carrot.extract.parsers.dates import DateParser, ParsedDates

ARROW_TYPES = {
    "text": pa.string(),
    "integer": pa.int64(),
    "float": pa.float64(),
    # As text, so that no digit changes.
    "decimal": pa.string(),
    "date": pa.date32(),
    "timestamp": pa.timestamp("us"),
    "timestamptz": pa.timestamp("us", "UTC"),
    "boolean": pa.bool_(),
}
TRUE_VALUES, FALSE_VALUES = ("true", "t", "yes", "y", "1"), ("false", "f", "no", "n", "0")
MAX_DATE_LENGTH = len("31/01/2024")
FRACTION_PATTERN = r"(?::\d\d:\d\d|[- T]\d\d?\.\d\d\.\d\d|\d{6})[.,](\d+)"
TIME_PATTERN = r":|\d{4}(-\d\d-\d\d)?[- T]\d\d?\.\d\d"
DIGITS_ONLY_FORMAT = re.compile("(?:%[YymdjHMSf])+")


class ConversionError(Exception):
    """A value is not valid for its column's type. `index` is that of the first, and `hint` may give the cause."""

    def __init__(self, is_invalid: pa.Array | Mask, hint: str = "") -> None:
        self.index, self.hint = int(np.argmax(np.asarray(is_invalid))), hint


def raise_if_invalid(is_invalid: pa.Array, hint: str = "") -> None:
    """Raise `ConversionError` if any of `is_invalid` is true. A null counts as false."""
    if pc.any(is_invalid).as_py():
        raise ConversionError(is_invalid.fill_null(False), hint)


@dataclass(frozen=True)
class ParseOptions:
    """The options of one column of one file, with what earlier passes inferred.

    Attributes:
        decimal_mark: None while it is unknown.
        has_stored_numbers: As for `NumberParser`.
        counts_plain_numbers: As for `NumberParser`.
    """

    date_options: DateOptions
    decimal_mark: DecimalMark | None
    has_stored_numbers: bool
    counts_plain_numbers: bool = False


class ColumnParser:
    """Parses one column of one file, batch by batch.

    With `is_inferred`, the type was not declared. A value is then invalid if conversion would lose information, such
    as the leading zeros of `007`.
    """

    def __init__(self, path: Path, column_name: str | int, is_inferred: bool, options: ParseOptions) -> None:
        self._path, self._column_name, self._is_inferred = path, column_name, is_inferred
        self.options = options
        self.mark_evidence = DecimalMarkEvidence()

    @cached_property
    def _lazy_date_parser(self) -> DateParser:
        from carrot.extract.parsers.dates import DateParser

        return DateParser(f"{self._path}, column '{self._column_name}'", self.options.date_options)

    @property
    def date_parser(self) -> DateParser | None:
        """The date parser, if any value has needed it."""
        return vars(self).get("_lazy_date_parser")

    def parse_values(self, data_type: str, values: pa.Array, rows: Indices) -> pa.Array:
        """Convert the trimmed strings `values`, whose row numbers are `rows`, to `data_type`.

        An inferred `integer` may give floats, and an inferred `date` may give timestamps.

        Raises:
            ConversionError: A value is not valid for `data_type`.
        """
        if values.null_count == len(values):
            return pa.nulls(len(values), ARROW_TYPES[data_type])
        if data_type == "boolean":
            lowercase = pc.utf8_lower(values)
            spellings = ("true", "false") if self._is_inferred else TRUE_VALUES + FALSE_VALUES
            raise_if_invalid(pc.invert(pc.is_in(lowercase, pa.array([*spellings, None]))))
            return pc.if_else(values.is_valid(), pc.is_in(lowercase, pa.array(TRUE_VALUES)), None)
        if data_type in ("integer", "float", "decimal"):
            return self._parse_numbers(data_type, values, rows)
        timestamps = self._parse_timestamps(data_type, values, rows)
        if not self.options.date_options.na_values:
            return timestamps
        import polars as pl

        from carrot.extract.parsers.dates import find_na_dates

        # Conversion to UTC could change the day, so `na_values` is compared with the date as written.
        local_dates = pc.utf8_slice_codeunits(values, 0, 10) if data_type == "timestamptz" else timestamps
        is_missing = find_na_dates(
            pl.Series(local_dates.cast(pa.timestamp("ms"), safe=False)), self.options.date_options
        )
        return pc.if_else(is_missing, None, timestamps)

    def _parse_numbers(self, data_type: str, values: pa.Array, rows: Indices) -> pa.Array:
        data, offsets = get_string_buffers(values)
        content = data.tobytes().lower()
        if self._is_inferred:
            _raise_if_zero_or_plus(data, offsets)
        # Arrow would accept hexadecimal, such as 0x1F.
        is_integer = data_type == "integer" and b"x" not in content
        if is_integer and (numbers := try_cast(values, pa.int64())) is not None:
            return numbers
        if self._can_cast_directly(data_type, content) and (numbers := try_cast(values, pa.float64())) is not None:
            self.mark_evidence.is_incomplete |= b"." in content and not self.options.has_stored_numbers
        else:
            values = self._normalize_numbers(data_type, values, rows)
            if data_type == "integer" and (numbers := try_cast(values, pa.int64())) is not None:
                return numbers
            numbers = values.cast(pa.float64())
        if self._is_inferred:
            is_large = pc.any(pc.greater_equal(pc.abs(numbers), 1e15)).as_py()
            if is_large or b"e" in content or b"n" in content:
                raise_if_invalid(pc.match_substring_regex(values, LONG_CODE_PATTERN))
                # Arrow would read `NAN` and `INF`, and 1e999 as infinity.
                is_infinity = pc.match_substring_regex(values, f"^{INFINITY_PATTERN}$")
                raise_if_invalid(pc.invert(pc.or_(pc.is_finite(numbers), is_infinity)))
        elif data_type == "integer":
            raise_if_invalid(pc.invert(pc.match_substring_regex(values, r"^[+-]?\d{1,18}(\.0*)?$")))
            return pc.replace_substring_regex(values, r"^\+|\.0*$", "").cast(pa.int64())
        return values if data_type == "decimal" else numbers

    def _can_cast_directly(self, data_type: str, content: bytes) -> bool:
        """Return whether a point in `content` can be taken as decimal without being counted."""
        if self.options.has_stored_numbers or b"." not in content:
            return True
        if self.options.decimal_mark:
            return self.options.decimal_mark == "."
        is_counting = self.options.counts_plain_numbers or self.mark_evidence.has_comma
        return not (is_counting or self._is_declared_integer(data_type))

    def _is_declared_integer(self, data_type: str) -> bool:
        return data_type == "integer" and not self._is_inferred

    def _normalize_numbers(self, data_type: str, values: pa.Array, rows: Indices) -> pa.Array:
        """Return `values` as text that Arrow can cast: with a decimal point and no thousands separators."""
        import polars as pl

        from carrot.extract.parsers.numbers import NumberParser

        # A provisional 1.234 would fail as an integer before the mark is known.
        is_strict = self._is_declared_integer(data_type)
        counts_plain_numbers = self.options.counts_plain_numbers or is_strict
        mark, has_stored_numbers = self.options.decimal_mark, self.options.has_stored_numbers
        parser = NumberParser(self.mark_evidence, mark, counts_plain_numbers, is_strict, has_stored_numbers)
        text = pl.Series(values)
        numbers = parser.parse_numbers(
            text, lambda mask: f"{self._path}, row {rows[mask][0]}, column '{self._column_name}'"
        )
        pattern = f"^{INFINITY_PATTERN}$" if self._is_inferred else "(?i)^[+-]?(inf|infinity|nan)$"
        normalized = text.zip_with(text.str.contains(pattern).fill_null(False), numbers.text)
        is_invalid = (normalized.is_null() & text.is_not_null()) | text.str.starts_with("=")
        for annotations in (numbers.operators, numbers.units):
            if annotations is not None:
                is_invalid |= annotations.is_not_null()
        if self._is_inferred:
            is_invalid |= ~text.str.contains(NUMBER_PATTERN)
        raise_if_invalid(is_invalid.to_arrow())
        return normalized.to_arrow().cast(pa.string())

    def _parse_timestamps(self, data_type: str, values: pa.Array, rows: Indices) -> pa.Array:
        if (timestamps := self._cast_iso(data_type, values)) is not None:
            return timestamps
        if data_type == "timestamptz":
            if (timestamps := try_cast(values, pa.timestamp("ns", "UTC"))) is None:
                has_zone = pc.match_substring_regex(values, r"^\d{4}-\d\d-\d\d.*:\d\d[.\d]*(Z|[+-][\d:]+)$")
                raise ConversionError(pc.invert(has_zone).fill_null(False), "Write it as 2024-01-31T12:00:00+01:00.")
            return timestamps.cast(ARROW_TYPES[data_type], safe=False)
        import polars as pl

        text, date_format = pl.Series(values), self.options.date_options.date_format
        format_pattern = build_format_pattern(date_format) if date_format else None
        # Most columns of dates are too short to hold a time, and so need no search for one.
        can_have_time = date_format or pc.max(pc.binary_length(values)).as_py() > MAX_DATE_LENGTH
        if self._is_inferred:
            is_number = text.str.contains(r"^\d+(\.\d*)?$")
            if format_pattern:
                is_number &= ~text.str.contains(format_pattern)
            raise_if_invalid(is_number.to_arrow())
            if can_have_time:
                raise_if_invalid(text.str.contains(ZONE_PATTERN).to_arrow())
        dates = self._lazy_date_parser.parse_dates(values, rows)
        if dates.statuses.any():
            raise ConversionError(dates.statuses != 0, _get_date_hint(dates, text))
        timestamps = dates.timestamps.cast(pl.Datetime("us"))
        if data_type == "date":
            has_time = timestamps != timestamps.dt.truncate("1d")
            has_time_text = can_have_time and (has_time.any() or text.str.contains(TIME_PATTERN).any())
            if not (self._is_inferred and has_time_text):
                raise_if_invalid(has_time.to_arrow(), "It has a time of day.")
                return timestamps.dt.date().to_arrow()
        digits = text.str.extract(FRACTION_PATTERN)
        if format_pattern and "<fraction>" in format_pattern:
            digits = text.str.extract_groups(format_pattern).struct["fraction"].fill_null(digits)
        microseconds = digits.str.head(6).str.pad_end(6, "0").cast(pl.Int64).fill_null(0)
        return (timestamps + microseconds.cast(pl.Duration("us"))).to_arrow()

    def _cast_iso(self, data_type: str, values: pa.Array) -> pa.Array | None:
        """Return `values` as cast by Arrow, or None unless all are ISO dates or timestamps."""
        if self.options.date_options.field_order == "ydm":
            return None
        timestamps = try_cast(values, ARROW_TYPES[data_type])
        if not self._is_inferred or data_type == "timestamptz" or (data_type == "date" and timestamps is not None):
            return timestamps
        if data_type == "date":
            timestamps = try_cast(values, ARROW_TYPES["timestamp"])
        # Arrow alone accepts an hour with no minutes, so the type would depend on the batches.
        has_hour_only = pc.any(pc.equal(pc.binary_length(values), len("2024-01-31T12"))).as_py()
        return None if has_hour_only else timestamps


def _get_date_hint(dates: ParsedDates, text: pl.Series) -> str:
    """Return the likely cause of the first parse failure in `dates`, or an empty string."""
    from carrot.extract.parsers.dates import ANY_COMPACT_YEAR_LAST, UNSAFE_STATUS_MESSAGES, DateParseStatus

    index = int(dates.statuses.nonzero()[0][0])
    if message := UNSAFE_STATUS_MESSAGES.get(DateParseStatus(dates.statuses[index])):
        return f"It holds {message}"
    if text.slice(index, 1).str.contains(ANY_COMPACT_YEAR_LAST).any():
        return "For dates such as 31012024, set `date_order` or `date_format`."
    return ""


def _raise_if_zero_or_plus(data: Indices, offsets: Indices) -> None:
    """Raise `ConversionError` for a leading zero or plus sign, which marks a code or a telephone number."""
    starts, lengths = offsets[:-1], np.diff(offsets)
    is_negative = data.take(starts, mode="clip") == ord("-")
    first, second = (data.take(starts + is_negative + index, mode="clip") for index in (0, 1))
    is_padded = (first == ord("0")) & (lengths > 1 + is_negative) & (second != ord(".")) & (second != ord(","))
    if (is_code := is_padded | ((first == ord("+")) & (lengths > 0))).any():
        raise ConversionError(is_code)


class ColumnParserRegistry:
    """Holds a `ColumnParser` for each field in each file, since each file has its own conventions."""

    def __init__(self, options: ReaderOptions) -> None:
        self._options = options
        self._date_options: dict[str, DateOptions] = {}
        self._parsers: dict[Path, dict[str, ColumnParser]] = defaultdict(dict)
        self._inferred_options: dict[tuple[Path, str], ParseOptions] = {}
        self._has_date_orders = False

    def get_date_options(self, field_name: str, column_name: str | int) -> DateOptions:
        """Return the configured options for the dates of a field."""
        if field_name not in self._date_options:
            options = DateOptions.from_config(self._options, str(column_name))
            self._date_options[field_name] = options
        return self._date_options[field_name]

    def get_or_create_parser(
        self, path: Path, field_name: str, column_name: str | int, is_inferred: bool, has_stored_numbers: bool
    ) -> ColumnParser:
        """Return the parser of a field in `path`, creating it on first use in this pass."""
        parsers = self._parsers[path]
        if field_name not in parsers:
            options = self._inferred_options.get((path, field_name)) or ParseOptions(
                self.get_date_options(field_name, column_name), self._options.decimal_mark, has_stored_numbers
            )
            parsers[field_name] = ColumnParser(path, column_name, is_inferred, options)
        return parsers[field_name]

    def discard_inferred_type(self, field_name: str, column_name: str | int) -> bool:
        """Drop the evidence of a field that does not have its inferred type.

        Returns:
            Whether to infer its type again. A `date_format` of digits alone also matches some integers, so
            it is withdrawn from the field.
        """
        for path, parsers in self._parsers.items():
            parsers.pop(field_name, None)
            self._inferred_options.pop((path, field_name), None)
        if not DIGITS_ONLY_FORMAT.fullmatch(self.get_date_options(field_name, column_name).date_format or ""):
            return False
        options = self._options.model_copy(update={"date_format": None})
        self._date_options[field_name] = DateOptions.from_config(options, str(column_name))
        return True

    def reset_parsers(self) -> None:
        """Discard all parsers before another pass over the files. Inferred options are kept."""
        self._parsers.clear()

    def update_inferred_options(self) -> set[str]:
        """Infer and store date orders and decimal marks. Return the fields that must be parsed again.

        Raises:
            InputError: A column is ambiguous.
        """
        misread_names = set()
        for path, parsers in self._parsers.items():
            date_orders = {} if self._has_date_orders else _infer_corrected_date_options(parsers)
            for name, options in (date_orders | _infer_mark_options(parsers)).items():
                self._inferred_options[path, name] = options
                misread_names.add(name)
        self._has_date_orders = True
        return misread_names


def _infer_corrected_date_options(parsers: dict[str, ColumnParser]) -> dict[str, ParseOptions]:
    """Return new options for each field whose dates were parsed in the wrong order."""
    date_parsers = {name: parser.date_parser for name, parser in parsers.items() if parser.date_parser}
    evidence = [date_parser.evidence for date_parser in date_parsers.values()]
    return {
        name: replace(parsers[name].options, date_options=date_options)
        for name, date_parser in date_parsers.items()
        if (date_options := date_parser.infer_options([evidence]))
    }


def _infer_mark_options(parsers: dict[str, ColumnParser]) -> dict[str, ParseOptions]:
    """Return new options for the fields whose numbers must be parsed again, to apply or to find a decimal mark."""
    evidence_by_name = {
        name: parser.mark_evidence
        for name, parser in parsers.items()
        if not (parser.options.decimal_mark or parser.date_parser)
    }
    try:
        marks = infer_decimal_marks(evidence_by_name)
    except IncompleteEvidenceError:
        return {name: replace(parsers[name].options, counts_plain_numbers=True) for name in evidence_by_name}
    if not any(evidence_by_name[name].is_misread(mark) for name, mark in marks.items()):
        return {}
    return {name: replace(parsers[name].options, decimal_mark=mark) for name, mark in marks.items()}
