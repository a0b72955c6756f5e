"""Clears the dates that source systems write in place of a missing date."""

from datetime import date, datetime, timedelta

import polars as pl

# SQL Server stores an empty date as this day, but it is also a possible date of birth.
BIRTH_PLACEHOLDER = date(1900, 1, 1)
# SQL Server's minimum, common defaults, and day zero of Access and of Excel.
PLACEHOLDER_DAYS = (
    date(1753, 1, 1),
    date(1800, 1, 1),
    date(1899, 12, 30),
    date(1899, 12, 31),
    BIRTH_PLACEHOLDER,
    date(2099, 12, 31),
)
# Systems write 2999-12-31, 4712-12-31 or 9999-12-31 for what has not ended.
MIN_PLACEHOLDER_YEAR = 2999
# No placeholder lies between these bounds.
_LOWER_BOUND = datetime.combine(BIRTH_PLACEHOLDER + timedelta(1), datetime.min.time())
_UPPER_BOUND = datetime.combine(PLACEHOLDER_DAYS[-1], datetime.min.time())


def clear_placeholder_dates(timestamps: pl.Series, is_birth: bool) -> pl.Series:
    """Return `timestamps` with null for each placeholder. A birth keeps `BIRTH_PLACEHOLDER`."""
    earliest, latest = timestamps.min(), timestamps.max()
    if not (isinstance(earliest, datetime) and isinstance(latest, datetime)):
        return timestamps
    if earliest >= _LOWER_BOUND and latest < _UPPER_BOUND:
        return timestamps
    days = [day for day in PLACEHOLDER_DAYS if not (is_birth and day == BIRTH_PLACEHOLDER)]
    dates = timestamps.dt.date()
    is_placeholder = dates.is_in(days) | (dates >= date(MIN_PLACEHOLDER_YEAR, 1, 1))
    return timestamps.set(is_placeholder.fill_null(False), None)
