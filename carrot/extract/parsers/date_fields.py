"""Builds timestamps from the fields of dates, for `dates`.

`extract_fields` finds the fields by regular expression. `parse_fixed_width_dates` is the fast path for formats in
which every field is at a fixed offset.
"""

import re
from collections.abc import Iterable
from functools import cache

import numpy as np
import polars as pl
import pyarrow as pa
from numpy.lib.stride_tricks import sliding_window_view

from carrot.arrays import MILLISECONDS_PER_DAY, Indices, get_string_buffers
from carrot.config.date_format import DateOrder
from carrot.extract.parsers.date_patterns import LEADING_WEEKDAY, MONTHS, TRAILING_WEEKDAY, WEEKDAYS

MIN_MILLISECONDS = int(np.datetime64("1000-01-01", "ms").astype(np.int64))
MAX_MILLISECONDS = int(np.datetime64("9999-12-31T23:59:59.999", "ms").astype(np.int64))
FIELD_NAMES = (
    *("year", "month", "month_name", "day", "day_of_year", "first", "next", "weekday"),
    *("hour", "minute", "second", "meridiem"),
)
# For each strptime directive, its number of digits and its maximum value.
FIXED_WIDTH_FIELDS = {"Y": (4, 9999), "m": (2, 12), "d": (2, 31), "H": (2, 23), "M": (2, 59), "S": (2, 59)}
FIXED_WIDTH_FORMAT = re.compile(r"(?:%[YmdHMS]|[ ,\-./:TZ_])+")
MIN_YEAR = 1000


def extract_fields(text: pl.Series, patterns: Iterable[str]) -> pl.DataFrame:
    """Return the groups of the first pattern that each value matches, or nulls if none does."""
    matches = [pl.DataFrame(schema={"index": pl.UInt32} | dict.fromkeys(FIELD_NAMES, pl.String))]
    remaining = text.to_frame("text").with_row_index()
    for pattern in patterns:
        if remaining.is_empty():
            break
        is_match = remaining["text"].str.contains(pattern).fill_null(False)
        if is_match.any():
            groups = pl.col("text").str.extract_groups(pattern).struct.unnest()
            matches.append(remaining.filter(is_match).select("index", groups))
            remaining = remaining.filter(~is_match)
    fields = pl.concat([*matches, remaining.select("index")], how="diagonal")
    return fields.sort("index").select(FIELD_NAMES)


def extract_fields_and_weekday(text: pl.Series, patterns: Iterable[str]) -> pl.DataFrame:
    """Extract fields as `extract_fields` does, but a value may also start or end with the name of a weekday."""
    has_leading = text.str.contains(LEADING_WEEKDAY)
    if not (has_leading.any() or text.str.contains(TRAILING_WEEKDAY).any()):
        return extract_fields(text, patterns)
    value = pl.col("text")
    parts = text.to_frame("text").select(
        weekday=pl.coalesce(value.str.extract(LEADING_WEEKDAY), value.str.extract(TRAILING_WEEKDAY)),
        date=pl.when(has_leading)
        .then(value.str.replace(LEADING_WEEKDAY, ""))
        .otherwise(value.str.replace(TRAILING_WEEKDAY, "")),
    )
    return extract_fields(parts["date"], patterns).with_columns(parts["weekday"])


def get_numeric_field(name: str) -> pl.Expr:
    """Return an expression for the numeric field `name`."""
    return pl.col(name).cast(pl.Int32)


def is_day_first(order: DateOrder) -> pl.Expr:
    """Return an expression for whether the field `first` is the day. An ambiguous date has the order `order`."""
    return get_numeric_field("next") <= 12 if order == "dmy" else get_numeric_field("first") > 12


def convert_to_24_hour(hour: pl.Expr, meridiem: pl.Expr) -> pl.Expr:
    """Return an expression for `hour` on the 24-hour clock. `meridiem` is AM, PM or null. `13 AM` gives null."""
    is_pm = meridiem.str.to_lowercase().str.starts_with("p")
    return (
        pl.when(is_pm.is_null() | ((hour > 12) & is_pm))
        .then(hour.fill_null(0))
        .when(hour <= 12)
        .then(hour % 12 + 12 * is_pm.cast(pl.Int32))
    )


def build_timestamps(fields: pl.DataFrame, day_first: pl.Expr, max_two_digit_year: int | None = None) -> pl.Series:
    """Return the timestamp of each row of `fields`, or null if it is invalid.

    Args:
        fields: The result of `extract_fields`. Weekdays are ignored.
        day_first: Whether the field `first` is the day.
        max_two_digit_year: Without it, a two-digit year is invalid.
    """
    year, hour = get_numeric_field("year"), get_numeric_field("hour")
    if max_two_digit_year:
        full_year = max_two_digit_year - (max_two_digit_year - year) % 100
        year = pl.when(pl.col("year").str.len_bytes() == 2).then(full_year).otherwise(year)
    named_month = pl.col("month_name").str.to_lowercase().replace_strict(MONTHS, default=0)
    numbers = [
        pl.coalesce(
            get_numeric_field("month"),
            pl.when(day_first).then(get_numeric_field("next")).otherwise(get_numeric_field("first")),
            pl.when(pl.col("month_name").is_not_null()).then(named_month),
            1,
        ),
        pl.coalesce(
            get_numeric_field("day"),
            pl.when(day_first).then(get_numeric_field("first")).otherwise(get_numeric_field("next")),
            1,
        ),
        convert_to_24_hour(hour, pl.col("meridiem")),
        get_numeric_field("minute").fill_null(0),
        # strptime would carry a 60th second into the next minute.
        pl.when(get_numeric_field("second").fill_null(0) < 60).then(get_numeric_field("second").fill_null(0)),
    ]
    iso = pl.format("{}-{}-{} {}:{}:{}", year, *(number.cast(pl.String).str.zfill(2) for number in numbers))
    timestamps = parse_timestamps(fields.select(iso).to_series(), "%Y-%m-%d %H:%M:%S")
    if fields["day_of_year"].null_count() < len(fields):
        shifted = pl.lit(timestamps) + pl.duration(days=get_numeric_field("day_of_year") - 1, time_unit="ms")
        return fields.select(pl.when(shifted.dt.year() == year).then(shifted)).to_series()
    return timestamps


def clear_wrong_weekdays(timestamps: pl.Series, weekdays: pl.Series) -> pl.Series:
    """Return `timestamps`, with null where the name in `weekdays` contradicts the date."""
    if weekdays.null_count() == len(weekdays):
        return timestamps
    numbers = weekdays.str.to_lowercase().replace_strict(WEEKDAYS, default=0)
    is_wrong = weekdays.is_not_null() & (numbers != timestamps.dt.weekday())
    return timestamps.set(is_wrong.fill_null(False), None)


def parse_timestamps(text: pl.Series, polars_format: str) -> pl.Series:
    """Return each value to the second, or null if it is not in `polars_format`."""
    timestamps = text.str.to_datetime(polars_format, time_unit="ms", strict=False, cache=False)
    if "%.f" in polars_format:
        timestamps = timestamps.dt.truncate("1s")
    milliseconds = timestamps.to_physical()
    # strptime accepts `20` as a year.
    is_out_of_range = (milliseconds < MIN_MILLISECONDS) | (milliseconds > MAX_MILLISECONDS)
    is_out_of_range = is_out_of_range.fill_null(False)
    return timestamps.set(is_out_of_range, None) if is_out_of_range.any() else timestamps


def parse_fixed_width_dates(values: pa.Array, date_format: str) -> pl.Series | None:
    """Parse `values` by arithmetic on their bytes, giving null for each that is not a valid date in `date_format`.

    Returns:
        None if `date_format` has a field of variable width, or if `values` is too short to hold one date.
    """
    if not FIXED_WIDTH_FORMAT.fullmatch(date_format):
        return None
    template = re.sub("%(.)", lambda match: match[1] * FIXED_WIDTH_FIELDS[match[1]][0], date_format)
    data, offsets = get_string_buffers(values)
    if len(data) < len(template):
        return None
    is_valid = np.diff(offsets) == len(template)
    if is_valid.all():
        byte_matrix = data.reshape(-1, len(template))
    else:
        byte_matrix = sliding_window_view(data, len(template))[offsets[:-1] * is_valid]
    numbers: dict[str, Indices] = dict.fromkeys(FIXED_WIDTH_FIELDS, np.zeros(1, np.uint16))
    for symbol, characters in zip(template, np.ascontiguousarray(byte_matrix.T).view(np.uint8), strict=True):
        if symbol in FIXED_WIDTH_FIELDS:
            digits = characters - ord("0")
            is_valid &= digits <= 9
            numbers[symbol] = numbers[symbol] * 10 + digits
        else:
            is_valid &= characters == ord(symbol)
    for symbol, (_, max_value) in FIXED_WIDTH_FIELDS.items():
        is_valid &= numbers[symbol] <= max_value
    # The 16-bit fields are widened as late as possible, which halves the memory traffic.
    year, month, day, hour, minute, second = numbers.values()
    month_indices = (year.astype(np.int32) * 12 + month - (MIN_YEAR * 12 + 1)).astype(np.intp)
    first_days, month_lengths = _get_month_tables()
    is_valid &= (year >= MIN_YEAR) & (month > 0) & (day > 0)
    is_valid &= day <= month_lengths.take(month_indices, mode="clip")
    milliseconds = first_days.take(month_indices, mode="clip")
    milliseconds += day - 1
    milliseconds *= MILLISECONDS_PER_DAY
    if set(template) & set("HMS"):
        milliseconds += ((hour * 60 + minute).astype(np.int32) * 60 + second) * 1000
    if values.null_count:
        is_valid &= values.is_valid().to_numpy(zero_copy_only=False)
    validity = None if is_valid.all() else pa.py_buffer(np.packbits(is_valid, bitorder="little"))
    return pl.Series(pa.Array.from_buffers(pa.timestamp("ms"), len(values), [validity, pa.py_buffer(milliseconds)]))


@cache
def _get_month_tables() -> tuple[Indices, Indices]:
    """Return the first day of each month, counted from 1970, and its number of days."""
    months = np.arange((MIN_YEAR - 1970) * 12, (10_000 - 1970) * 12 + 1).astype("datetime64[M]")
    first_days = months.astype("datetime64[D]").astype(np.int64)
    return first_days, np.diff(first_days).astype(np.uint8)
