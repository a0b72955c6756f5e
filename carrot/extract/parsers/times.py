"""Parses a column of times of day, which may be stored on a placeholder date."""

import polars as pl
import pyarrow as pa

from carrot.extract.parsers.date_fields import convert_to_24_hour

CLOCK_TIME = (
    r"(?i)(?:^|[T\s])(?P<hour>[0-9]{1,2})[:.](?P<minute>[0-5][0-9])"
    r"(?:[:.](?P<second>[0-5][0-9])(?:[.,:][0-9]+)?)?(?:\s*(?P<meridiem>[AP])\.?M\.?)?"
    r"(?:\s*(?:Z|UTC|[+-][0-9]{2}(?::?[0-9]{2})?))?$"
)
COMPACT_TIME = r"^([0-9]{2})([0-9]{2})([0-9]{2})?$"


def parse_times(text: pa.Array, allow_compact: bool) -> pl.Series:
    """Return the duration since midnight for each value, or null if it holds no valid time.

    Args:
        text: Values such as `14:05`, `2:05:30 PM` or `1899-12-30 14:05:00`.
        allow_compact: Also read `1405` and `140530`, which could otherwise be a year or a date.
    """
    encoded = text.dictionary_encode(null_encoding="encode")
    values = pl.Series(encoded.dictionary)
    if allow_compact:
        values = values.str.replace(COMPACT_TIME, "$1:$2:$3").str.strip_suffix(":")
    hour, minute, second = (pl.col(name).cast(pl.Int64) for name in ("hour", "minute", "second"))
    hour_of_day = pl.when(hour < 24).then(convert_to_24_hour(hour, pl.col("meridiem")))
    seconds = hour_of_day * 3600 + minute * 60 + second.fill_null(0)
    groups = values.str.extract_groups(CLOCK_TIME).struct.unnest()
    durations = groups.select((seconds * 1000).cast(pl.Duration("ms"))).to_series()
    return durations.gather(encoded.indices.to_numpy())
