"""Parses a column of dates in any common spelling, and never guesses between day and month.

`DateParser` tries the fastest method first: Arrow's ISO cast, then fixed-width arithmetic, then strptime with the
formats that it has learned from the column, and last the regular expressions of `date_patterns` on distinct values.
"""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from carrot.arrays import Indices, Mask, try_cast
from carrot.config.date_format import DateOrder, build_format_pattern
from carrot.errors import InputError
from carrot.extract.parsers import date_patterns as patterns
from carrot.extract.parsers.date_fields import (
    MIN_MILLISECONDS,
    build_timestamps,
    clear_wrong_weekdays,
    extract_fields,
    extract_fields_and_weekday,
    is_day_first,
    parse_fixed_width_dates,
    parse_timestamps,
)
from carrot.extract.parsers.date_options import DateOptions
from carrot.extract.parsers.format_inference import DATE_ORDERS, DateOrderEvidence, infer_date_order

TIMESTAMP_DTYPE = pl.Datetime("ms")
# The lengths of an ISO date, and of a timestamp to the minute and to the second.
ISO_LENGTHS = (10, 16, 19)
# A batch with fewer values is not worth learning a format for.
MIN_VALUES_TO_LEARN = 200
MAX_LEARNED_FORMATS = 8
# A column fails when a larger fraction of it is in a form that cannot be parsed safely.
MAX_UNSAFE_FRACTION = 0.01
DEFAULT_OPTIONS = DateOptions()
ANY_COMPACT_YEAR_LAST = patterns.join_patterns(patterns.COMPACT_YEAR_LAST)


class DateParseStatus(IntEnum):
    """The result of parsing one value. An empty value is `OK`, and the last three give no timestamp."""

    OK = 0
    YEAR_ONLY = 1
    MONTH_ONLY = 2
    INVALID = 3
    TWO_DIGIT_YEAR = 4
    SERIAL_NUMBER = 5


UNSAFE_STATUS_MESSAGES = {
    DateParseStatus.TWO_DIGIT_YEAR: patterns.SHORT_YEAR_MESSAGE,
    DateParseStatus.SERIAL_NUMBER: "spreadsheet serial numbers rather than dates. "
    "Format the column as dates (YYYY-MM-DD) and export it again.",
}


@dataclass(frozen=True)
class ParsedDates:
    """The timestamp and `DateParseStatus` of each value.

    A timestamp is null if its value is empty or invalid. A partial date gives its first day.
    """

    timestamps: pl.Series
    statuses: NDArray[np.uint8]


class LearnedFormat(NamedTuple):
    """A spelling that is common in a column, and so is parsed without capture groups."""

    polars_format: str
    # strptime alone would accept a date that has lost a digit.
    pattern: str
    # None if the spelling does not depend on the order.
    order: DateOrder | None


class DateParser:
    """Parses one column batch by batch, and collects the evidence for its date order.

    Until the whole column is read, its order is provisional. `infer_options` then says whether
    the column must be read again.
    """

    def __init__(self, location: str, options: DateOptions = DEFAULT_OPTIONS) -> None:
        self.location, self.options = location, options
        self.evidence = DateOrderEvidence()
        self._fixed_order = options.order or options.inferred_order
        self._has_assumed_day_first = False
        # Dates such as `15012020` that were not accepted, since one may be a mistyped YYYYMMDD.
        self._compact_evidence = DateOrderEvidence()
        self._compact_count = 0
        self._formats: list[LearnedFormat] = []
        self._first_unsafe_rows: dict[DateParseStatus, int] = {}
        self._unsafe_counts: Counter[DateParseStatus] = Counter()
        self._value_count = 0

    def parse_dates(self, text: pa.Array, rows: Indices) -> ParsedDates:
        """Parse the trimmed values `text`, whose row numbers are `rows`, and add them to `evidence`."""
        self._value_count += len(text) - text.null_count
        if self.options.field_order != "ydm" and (timestamps := _parse_iso(text)) is not None:
            dates = ParsedDates(timestamps, np.zeros(len(text), np.uint8))
        elif self.options.date_format:
            dates = self._parse_with_format(text, rows, self.options.date_format)
        else:
            dates = self._parse_without_format(text, rows)
        if self.options.na_values:
            is_missing = find_na_dates(dates.timestamps, self.options) & (dates.statuses == DateParseStatus.OK)
            return ParsedDates(dates.timestamps.set(pl.Series(is_missing), None), dates.statuses)
        return dates

    def merge_statistics(self, other: DateParser) -> None:
        """Add the statistics of `other`, which read later rows of the same column."""
        self.evidence.merge_evidence(other.evidence)
        self._has_assumed_day_first |= other._has_assumed_day_first
        self._compact_evidence.merge_evidence(other._compact_evidence)
        self._compact_count += other._compact_count
        self._first_unsafe_rows = other._first_unsafe_rows | self._first_unsafe_rows
        self._unsafe_counts += other._unsafe_counts
        self._value_count += other._value_count

    def infer_options(self, column_groups: Iterable[Iterable[DateOrderEvidence]] = ()) -> DateOptions | None:
        """Return the options to read the column again with, or None if it was read correctly.

        Args:
            column_groups: The evidence of the file's other columns, as for `infer_date_order`.

        Raises:
            InputError: The order is ambiguous, or too many values are in an unsafe form.
        """
        max_count = self._value_count * MAX_UNSAFE_FRACTION
        for status, message in UNSAFE_STATUS_MESSAGES.items():
            if self._unsafe_counts[status] > max_count:
                row = self._first_unsafe_rows[status]
                raise InputError(f"{self.location}, from row {row}: {message}")
        evidence = DateOrderEvidence()
        evidence.merge_evidence(self.evidence)
        if is_compact := self._compact_count > max_count:
            evidence.merge_evidence(self._compact_evidence)
        order = infer_date_order(self.location, evidence, column_groups)
        if is_compact or (self._has_assumed_day_first and order == "mdy"):
            return replace(self.options, inferred_order=order or "dmy", has_compact_year_last=is_compact)
        return None

    @property
    def _order(self) -> DateOrder | None:
        return self._fixed_order or next(iter(self.evidence.orders), None)

    def _parse_with_format(self, text: pa.Array, rows: Indices, date_format: str) -> ParsedDates:
        """Parse `text` with `date_format`. Values of another shape, such as ISO dates, are parsed without it."""
        statuses = np.zeros(len(text), np.uint8)
        timestamps = parse_fixed_width_dates(text, date_format)
        if timestamps is None:
            timestamps = pl.Series(dtype=TIMESTAMP_DTYPE).clear(len(text))
        if timestamps.null_count() == text.null_count:
            return ParsedDates(timestamps, statuses)
        indices = _find_unparsed(timestamps, text)
        pattern = build_format_pattern(date_format)
        has_format = pl.Series(text.take(indices)).str.contains(pattern).to_numpy()
        if self.options.field_order == "ydm":
            # Without the format, the day would be taken for the month.
            has_format = np.ones(len(indices), bool)
        if len(selected := indices[has_format]):
            dates = self._parse_distinct(text.take(selected), rows[selected], pattern)
            timestamps, statuses[selected] = timestamps.scatter(selected, dates.timestamps), dates.statuses
        if len(selected := indices[~has_format]):
            dates = self._parse_without_format(text.take(selected), rows[selected])
            timestamps, statuses[selected] = timestamps.scatter(selected, dates.timestamps), dates.statuses
        return ParsedDates(timestamps, statuses)

    def _parse_without_format(self, text: pa.Array, rows: Indices) -> ParsedDates:
        """Try each learned format on the values that are still unparsed, and then the regular expressions."""
        statuses = np.zeros(len(text), np.uint8)
        timestamps = parse_fixed_width_dates(text, self._formats[0].polars_format) if self._formats else None
        indices: Indices
        if timestamps is None:
            indices, unparsed = np.arange(len(text)), pl.Series(text)
        else:
            self._add_evidence(self._formats[0].order, timestamps, rows)
            if timestamps.null_count() == text.null_count:
                return ParsedDates(timestamps, statuses)
            indices = _find_unparsed(timestamps, text)
            unparsed = pl.Series(text.take(indices))
        format_index = 0
        while format_index < len(self._formats) or self._try_learn_format(unparsed):
            polars_format, pattern, order = self._formats[format_index]
            format_index += 1
            is_mismatch = ~unparsed.str.contains(pattern).fill_null(True)
            matching = unparsed.set(is_mismatch, None) if is_mismatch.any() else unparsed
            parsed = parse_timestamps(matching, polars_format)
            self._add_evidence(order, parsed, rows[indices] if order else rows)
            timestamps = parsed if timestamps is None else timestamps.scatter(indices, parsed)
            if parsed.null_count() == unparsed.null_count():
                return ParsedDates(timestamps, statuses)
            has_failed = parsed.is_null() & unparsed.is_not_null()
            indices, unparsed = indices[has_failed.to_numpy()], unparsed.filter(has_failed)
        dates = self._parse_distinct(unparsed.to_arrow(), rows[indices])
        statuses[indices] = dates.statuses
        if timestamps is None:
            return ParsedDates(dates.timestamps, statuses)
        return ParsedDates(timestamps.scatter(indices, dates.timestamps), statuses)

    def _add_evidence(self, order: DateOrder | None, timestamps: pl.Series, rows: Indices) -> None:
        if order and not self._fixed_order:
            _record_dates(self.evidence, order, timestamps, rows)

    def _try_learn_format(self, unparsed: pl.Series) -> bool:
        """Add the most common new format in a sample of `unparsed`. Return whether one was added."""
        values = unparsed.drop_nulls()
        if len(values) < MIN_VALUES_TO_LEARN or len(self._formats) == MAX_LEARNED_FORMATS:
            return False
        sample = values.gather_every(len(values) // 50)
        order = self._order
        if order is None:
            sample_evidence = DateOrderEvidence()
            collect_order_evidence(sample_evidence, sample, np.arange(len(sample)))
            order = next(iter(sample_evidence.orders), None)
        formats = Counter(_derive_format(value, order) for value in sample)
        for learned, count in formats.most_common():
            if learned and learned not in self._formats and count >= 5:
                self._formats.append(learned)
                return True
        return False

    def _parse_distinct(self, text: pa.Array, rows: Indices, format_pattern: str | None = None) -> ParsedDates:
        """Parse each distinct value once, with `format_pattern` or else with the built-in patterns."""
        encoded = text.dictionary_encode(null_encoding="encode")
        distinct, indices = pl.Series(encoded.dictionary), encoded.indices.to_numpy()
        if format_pattern:
            fields = extract_fields(distinct, [format_pattern])
        else:
            fields = extract_fields_and_weekday(distinct, _select_patterns(self.options))
        if self._fixed_order:
            day_first = pl.lit(self._fixed_order == "dmy")
            timestamps = build_timestamps(fields, day_first, self.options.max_two_digit_year)
        else:
            timestamps = self._build_provisional_timestamps(distinct, fields, indices, rows)
        if not (format_pattern or self.options.order or self.options.has_compact_year_last):
            is_compact = distinct.str.contains(ANY_COMPACT_YEAR_LAST).fill_null(False)
            if (is_compact := is_compact & timestamps.is_not_null()).any():
                self._compact_count += int(is_compact.to_numpy()[indices].sum())
                timestamps = timestamps.set(is_compact, None)
        timestamps = clear_wrong_weekdays(timestamps, fields["weekday"])
        statuses = _get_statuses(distinct, fields, timestamps, self.options)[indices]
        for status in UNSAFE_STATUS_MESSAGES:
            if len(unsafe_rows := rows[statuses == status]):
                self._unsafe_counts[status] += len(unsafe_rows)
                self._first_unsafe_rows.setdefault(status, int(unsafe_rows[0]))
        return ParsedDates(timestamps.gather(indices), statuses)

    def _build_provisional_timestamps(
        self, distinct: pl.Series, fields: pl.DataFrame, indices: Indices, rows: Indices
    ) -> pl.Series:
        """Parse ambiguous dates in the order shown so far, or else day first."""
        order, max_year = self._order or "dmy", self.options.max_two_digit_year
        timestamps = build_timestamps(fields, is_day_first(order), max_year)
        if fields["first"].null_count() == len(fields):
            return timestamps
        first_rows = rows[np.unique(indices, return_index=True)[1]]
        is_compact = distinct.str.contains(ANY_COMPACT_YEAR_LAST).fill_null(False)
        for evidence, mask in ((self.evidence, ~is_compact), (self._compact_evidence, is_compact)):
            selected = timestamps.set(~mask, None)
            _record_dates_by_order(evidence, fields, order, selected, first_rows)
        if order == "dmy" and self._order == "mdy":
            return build_timestamps(fields, is_day_first("mdy"), max_year)
        self._has_assumed_day_first |= order == "dmy"
        return timestamps


def collect_order_evidence(evidence: DateOrderEvidence, text: pl.Series, rows: Indices) -> None:
    """Add the dates such as `31/01/2020` among `text`, which may hold anything, to `evidence`."""
    is_candidate = text.str.contains(patterns.YEAR_LAST).fill_null(False) & text.is_first_distinct()
    if is_candidate.any():
        fields = extract_fields(text.filter(is_candidate), [patterns.YEAR_LAST])
        timestamps = build_timestamps(fields, is_day_first("dmy"))
        _record_dates_by_order(evidence, fields, "dmy", timestamps, rows[is_candidate.to_numpy()])


def find_na_dates(timestamps: pl.Series, options: DateOptions) -> Mask:
    """Return a mask of the timestamps in `options.na_values`. A date matches at any time of day."""
    na_dates = _parse_na_values(options).cast(timestamps.dtype).implode()
    is_na = timestamps.is_in(na_dates) | timestamps.dt.truncate("1d").is_in(na_dates)
    return is_na.fill_null(False).to_numpy()


@lru_cache(maxsize=64)
def _parse_na_values(options: DateOptions) -> pl.Series:
    """Return the full dates among `options.na_values`, except those whose order is unknown."""
    text = pa.array(options.na_values, pa.string())
    candidates = []
    for order in DATE_ORDERS:
        parser = DateParser("", replace(options, order=order, na_values=()))
        dates = parser.parse_dates(text, np.arange(len(text)))
        candidates.append(dates.timestamps.set(pl.Series(dates.statuses != DateParseStatus.OK), None))
    preferred, other = candidates[::-1] if options.order == "mdy" else candidates
    if options.order is None:
        return preferred.fill_null(other).filter((preferred == other).fill_null(True)).drop_nulls()
    return preferred.fill_null(other).drop_nulls()


def _record_dates(evidence: DateOrderEvidence, order: DateOrder, timestamps: pl.Series, rows: Indices) -> None:
    if timestamps.null_count():
        rows, timestamps = rows[timestamps.is_not_null().to_numpy()], timestamps.drop_nulls()
    evidence.add_dates(order, timestamps.to_physical().to_numpy(), rows)


def _record_dates_by_order(
    evidence: DateOrderEvidence, fields: pl.DataFrame, default_order: DateOrder, timestamps: pl.Series, rows: Indices
) -> None:
    """Add `timestamps` to `evidence`, each under the order in which its `fields` were parsed."""
    if timestamps.null_count() < len(timestamps):
        day_first = fields.select(is_day_first(default_order)).to_series()
        for order, mask in zip(DATE_ORDERS, (day_first, ~day_first), strict=True):
            _record_dates(evidence, order, timestamps.set(~mask.fill_null(False), None), rows)


def _select_patterns(options: DateOptions) -> list[str]:
    selected = [*patterns.FULL_DATES, *patterns.PARTIAL_DATES]
    if options.max_two_digit_year and not options.field_order.startswith("y"):
        selected += patterns.SHORT_YEAR_NAMED
        # No value could show that `20-01-15` is not year first.
        if options.order:
            selected.append(patterns.SHORT_YEAR_NUMERIC)
    return selected


def _get_statuses(
    text: pl.Series, fields: pl.DataFrame, timestamps: pl.Series, options: DateOptions
) -> NDArray[np.uint8]:
    """Return the `DateParseStatus` of each value of `text`."""
    value, is_invalid = pl.col("text"), pl.col("timestamp").is_null()
    lacks_century = value.str.contains(patterns.SHORT_YEAR_COMPACT) & pl.col("day").is_null()
    lacks_century |= value.str.contains(patterns.SHORT_YEAR) & pl.col("year").is_null()
    if options.max_two_digit_year is None:
        lacks_century |= pl.col("year").str.len_bytes() == 2
    status = (
        pl.when(value.is_null())
        .then(DateParseStatus.OK.value)
        .when(is_invalid & lacks_century)
        .then(DateParseStatus.TWO_DIGIT_YEAR.value)
        .when(is_invalid & value.str.contains(patterns.SERIAL))
        .then(DateParseStatus.SERIAL_NUMBER.value)
        .when(is_invalid)
        .then(DateParseStatus.INVALID.value)
        .when(pl.coalesce("day", "first", "day_of_year").is_not_null())
        .then(DateParseStatus.OK.value)
        .when(pl.coalesce("month", "month_name").is_not_null())
        .then(DateParseStatus.MONTH_ONLY.value)
        .otherwise(DateParseStatus.YEAR_ONLY.value)
    )
    columns = fields.with_columns(text=text, timestamp=timestamps)
    return columns.select(status.cast(pl.UInt8)).to_series().to_numpy()


def _find_unparsed(timestamps: pl.Series, text: pa.Array) -> Indices:
    return np.flatnonzero(timestamps.is_null().to_numpy() & text.is_valid().to_numpy(False))


def _parse_iso(text: pa.Array) -> pl.Series | None:
    """Return the timestamps if every value is an ISO date, or else None. Arrow is three times faster than strptime."""
    lengths = pc.min_max(pc.binary_length(text)).as_py()
    if lengths["min"] != lengths["max"] or lengths["min"] not in ISO_LENGTHS:
        return None
    if (cast_values := try_cast(text, pa.timestamp("ms"))) is None:
        return None
    timestamps = pl.Series(cast_values)
    return None if (timestamps.to_physical() < MIN_MILLISECONDS).any() else timestamps


def _derive_format(value: str, order: DateOrder | None) -> LearnedFormat | None:
    """Return the format of `value`, if it is a full date that strptime can parse safely."""
    match = next(filter(None, (re.fullmatch(pattern, value) for pattern in patterns.FULL_DATES)), None)
    if not match or match.re.pattern == patterns.COMPACT_YEAR_LAST:
        return None
    groups = {name: text for name, text in match.groupdict().items() if text}
    if "first" in groups and order is None:
        return None
    two_digits = "[0-9]{2}"
    digits = two_digits if match.re.pattern == patterns.COMPACT else "[0-9]{1,2}"
    directives = {
        "year": ("%Y", "[0-9]{4}"),
        "month": ("%m", digits),
        "month_name": ("%b" if len(groups.get("month_name", "")) == 3 else "%B", "[A-Za-z]{3,9}"),
        "day": ("%d", digits),
        "first": ("%d" if order == "dmy" else "%m", digits),
        "next": ("%m" if order == "dmy" else "%d", digits),
        "hour": ("%I" if "meridiem" in groups else "%H", digits),
        "minute": ("%M", two_digits),
        # strptime would carry a 60th second into the next minute, or day.
        "second": ("%S", "[0-5][0-9]"),
        "fraction": ("%.f", "[.][0-9]+"),
        "meridiem": ("%p", "[AaPp][Mm]"),
    }
    polars_format, pattern, end = "", "^", 0
    for name in sorted(groups, key=match.start):
        literal, end = value[end : match.start(name)], match.end(name)
        directive, group_pattern = directives[name]
        polars_format += literal + directive
        pattern += pl.escape_regex(literal) + group_pattern
    return LearnedFormat(
        polars_format + value[end:], f"{pattern}{pl.escape_regex(value[end:])}$", order if "first" in groups else None
    )
