"""The SQL functions that parse text as mapping does. Each call handles a vector of values.

Mapping infers a date order or a decimal mark from a whole column. A function never sees one, so a value that needs
either is an error unless the reader options set it.
"""

from collections.abc import Collection

import numpy as np
import polars as pl
import pyarrow as pa

from carrot.arrays import trim_whitespace
from carrot.config.reader_options import ReaderOptions
from carrot.extract.parsers import date_patterns
from carrot.extract.parsers.date_options import DateOptions
from carrot.extract.parsers.dates import MAX_UNSAFE_FRACTION, UNSAFE_STATUS_MESSAGES, DateParser, DateParseStatus
from carrot.extract.parsers.format_inference import DecimalMarkEvidence
from carrot.extract.parsers.numbers import NumberParser
from carrot.extract.parsers.placeholder_dates import clear_placeholder_dates
from carrot.sql.sandbox import SqlError, SqlSandbox

ORDER_DEPENDENT_DATE = date_patterns.join_patterns(date_patterns.YEAR_LAST, date_patterns.COMPACT_YEAR_LAST)


class ParseFunctions:
    """The functions of one sandbox, configured by `options`."""

    def __init__(self, options: ReaderOptions) -> None:
        self._decimal_mark = options.decimal_mark
        self._date_parser = DateParser("", DateOptions.from_config(options, ""))
        self._number_parser = NumberParser(DecimalMarkEvidence(), options.decimal_mark or ".")
        self._date_count = 0
        self._status_counts = np.zeros(len(DateParseStatus), np.int64)

    def create_functions(self, sandbox: SqlSandbox, names: Collection[str]) -> None:
        """Define in `sandbox` those of the functions that are in `names`."""
        for name, function, return_type in (
            ("parse_date", self._parse_dates, "DATE"),
            ("parse_datetime", self._parse_datetimes, "TIMESTAMP"),
            ("parse_number", self._parse_numbers, "DOUBLE"),
        ):
            if name in names:
                sandbox.create_function(name, function, return_type)

    def raise_if_unsafe_dates(self) -> None:
        """Raise `SqlError` if too many of the dates so far are in a form that cannot be parsed safely."""
        for status, message in UNSAFE_STATUS_MESSAGES.items():
            if self._status_counts[status] > self._date_count * MAX_UNSAFE_FRACTION:
                raise SqlError(f"the text given to parse_date or parse_datetime has {message}")

    def _parse_dates(self, values: pa.Array) -> pa.Array:
        return self._parse_datetimes(values).cast(pa.date32())

    def _parse_datetimes(self, values: pa.Array) -> pa.Array:
        text = trim_whitespace(values)
        if text.null_count == len(text):
            return pa.nulls(len(text), pa.timestamp("us"))
        if not self._date_parser.options.order and pl.Series(text).str.contains(ORDER_DEPENDENT_DATE).any():
            raise SqlError("a date to parse has its year last, so its day and month are ambiguous. Set `date_order`.")
        dates = self._date_parser.parse_dates(text, np.arange(len(text)))
        timestamps = clear_placeholder_dates(dates.timestamps, is_birth=True)
        self._date_count += len(text) - text.null_count
        if dates.statuses.any():
            self._status_counts += np.bincount(dates.statuses, minlength=len(DateParseStatus))
            timestamps = timestamps.set(pl.Series(dates.statuses != DateParseStatus.OK), None)
        return timestamps.to_arrow().cast(pa.timestamp("us"))

    def _parse_numbers(self, values: pa.Array) -> pa.Array:
        text = pl.Series(trim_whitespace(values))
        parsed = self._number_parser.parse_numbers(text, lambda mask: "")
        numbers = parsed.text.cast(pl.Float64, strict=False)
        # `<5` and `5 mg` are not the number 5.
        for annotations in (parsed.operators, parsed.units):
            if annotations is not None:
                numbers = numbers.set(annotations.is_not_null(), None)
        if (
            not (self._decimal_mark or parsed.is_unchanged)
            and text.filter(numbers.is_not_null()).str.contains(",").any()
        ):
            raise SqlError('a number to parse has a comma. Set `decimal_mark` to "." or ",".')
        return numbers.to_arrow()
