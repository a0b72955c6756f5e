"""Regular expressions for the date spellings that need no `date_format`.

Python, Polars and Arrow all compile them, so they keep to the syntax that the three share. The
groups `first` and `next` are a day and a month in either order.
"""

import re

MONTH_NAMES = "january february march april may june july august september october november december"
MONTHS = {"sept": 9} | {
    spelling: number for number, name in enumerate(MONTH_NAMES.split(), 1) for spelling in (name, name[:3])
}
WEEKDAY_NAMES = "monday tuesday wednesday thursday friday saturday sunday"
WEEKDAYS = {"tues": 2, "weds": 3, "thur": 4, "thurs": 4} | {
    spelling: number for number, name in enumerate(WEEKDAY_NAMES.split(), 1) for spelling in (name, name[:3])
}

_ZONE = (
    r"(?:\s*(?:Z|UTC|GMT|BST|[A-Z]{1,2}[SDE]T|(?:UTC|GMT)?[+-][0-9]{2}(?::?[0-9]{2})?"
    r"(?: \([A-Z ]+\))?))?"
)
_SECOND = r"(?P<second>[0-5][0-9])"
_CLOCK = (
    rf"(?P<hour>[0-9]{{1,2}})[:.](?P<minute>[0-9]{{2}})(?:[:.]{_SECOND}(?P<fraction>[.,:][0-9]+)?)?"
    rf"(?:\s*(?P<meridiem>[AP]\.?M\.?))?{_ZONE}"
)
_TIME = rf"(?:(?:[T_:]|,?\s+(?:AT\s+)?){_CLOCK})?"
# A database or a data frame that stored the digits as a float appends `.0`.
_COMPACT_TIME = (
    r"(?:\.0+|[T ]?(?P<hour>[0-9]{2}):?(?P<minute>[0-9]{2})"
    rf"(?::?{_SECOND}(?P<fraction>\.[0-9]+)?)?{_ZONE})?"
)
_DB2_TIME = rf"-(?P<hour>[0-9]{{2}})\.(?P<minute>[0-9]{{2}})\.{_SECOND}(?P<fraction>\.[0-9]+)?"
_YEAR = "(?P<year>[0-9]{4})"
_SHORT_YEAR = "(?P<year>[0-9]{2})"
_PARTIAL_YEAR = "(?P<year>(?:1[89]|2[0-2])[0-9]{2})"
_MONTH = "(?P<month>[0-9]{1,2})"
_DAY = "(?P<day>[0-9]{1,2})"
_ORDINAL_DAY = f"{_DAY}(?:ST|ND|RD|TH)?"
_MONTH_NAME = r"(?P<month_name>[A-Z]{3,9})\.?"
_SEPARATOR = r"(?:[-/]|\. ?)"
_GAP = r"[-/., ]{0,2}"
_DAY_AND_MONTH = rf"(?P<first>[0-9]{{1,2}}){_SEPARATOR}(?P<next>[0-9]{{1,2}}){_SEPARATOR}"
_DAY_THEN_NAME = f"{_ORDINAL_DAY}{_GAP}{_MONTH_NAME}{_GAP}"
_NAME_THEN_DAY = f"{_MONTH_NAME}{_GAP}{_ORDINAL_DAY}[-/., ]{{1,2}}"
_WEEKDAY = "|".join(WEEKDAYS)
LEADING_WEEKDAY = rf"(?i)^({_WEEKDAY})\.?,?\s+"
TRAILING_WEEKDAY = rf"(?i),?\s+\(?({_WEEKDAY})\)?$"


def _make_full_match(pattern: str) -> str:
    """Return a pattern that matches only a whole value, ignoring case."""
    return f"(?i)^(?:{pattern})$"


YEAR_LAST = _make_full_match(f"{_DAY_AND_MONTH}{_YEAR}{_TIME}")
COMPACT = _make_full_match(f"{_YEAR}(?P<month>[0-9]{{2}})(?P<day>[0-9]{{2}}){_COMPACT_TIME}")
# The century of a year from 1700 is not a month, so no such value is also a valid YYYYMMDD.
COMPACT_YEAR_LAST = _make_full_match(
    "(?P<first>[0-9]{2})(?P<next>[0-9]{2})(?P<year>(?:1[7-9]|[2-9][0-9])[0-9]{2})" + _COMPACT_TIME
)
FULL_DATES = (
    _make_full_match(f"{_YEAR}{_SEPARATOR}{_MONTH}{_SEPARATOR}{_DAY}{_TIME}"),
    YEAR_LAST,
    COMPACT_YEAR_LAST,
    COMPACT,
    _make_full_match(f"{_DAY_THEN_NAME}{_YEAR}{_TIME}"),
    _make_full_match(f"{_NAME_THEN_DAY}{_YEAR}{_TIME}"),
    _make_full_match(f"{_YEAR}{_GAP}{_MONTH_NAME}{_GAP}{_DAY}{_TIME}"),
    _make_full_match(f"{_YEAR}-{_MONTH}-{_DAY}{_DB2_TIME}"),
    # The output of C's ctime and of the `date` command.
    _make_full_match(f"{_NAME_THEN_DAY}{_CLOCK} {_YEAR}"),
)
PARTIAL_DATES = (
    _make_full_match(rf"{_PARTIAL_YEAR}(?:\.0+|[-/]{_MONTH})?"),
    _make_full_match(rf"{_PARTIAL_YEAR}(?P<month>[0-9]{{2}})(?:\.0+)?"),
    _make_full_match(f"(?:{_MONTH}[-/]|{_MONTH_NAME}{_GAP}){_PARTIAL_YEAR}"),
)
SHORT_YEAR_NUMERIC = _make_full_match(f"{_DAY_AND_MONTH}{_SHORT_YEAR}{_TIME}")
SHORT_YEAR_NAMED = (
    _make_full_match(f"{_DAY_THEN_NAME}{_SHORT_YEAR}{_TIME}"),
    _make_full_match(f"{_NAME_THEN_DAY}{_SHORT_YEAR}{_TIME}"),
)
_MM, _DD = "(?:0[1-9]|1[0-2])", "(?:0[1-9]|[12][0-9]|3[01])"
SHORT_YEAR_COMPACT = _make_full_match(f"[0-9]{{2}}{_MM}{_DD}|(?:{_MM}{_DD}|{_DD}{_MM})[0-9]{{2}}")
# A spreadsheet's day number.
SERIAL = r"^[1-7][0-9]{3,4}(?:[.,][0-9]+)?$"


def join_patterns(*patterns: str) -> str:
    """Return a pattern without groups that matches any of `patterns`, with or without a weekday."""
    bodies = (pattern.removeprefix("(?i)^").removesuffix("$") for pattern in patterns)
    alternatives = re.sub(r"\(\?P<\w+>", "(?:", "|".join(bodies))
    leading = LEADING_WEEKDAY.removeprefix("(?i)^")
    trailing = TRAILING_WEEKDAY.removeprefix("(?i)").removesuffix("$")
    return _make_full_match(f"(?:{leading})?(?:{alternatives})(?:{trailing})?")


SHORT_YEAR = join_patterns(SHORT_YEAR_NUMERIC, *SHORT_YEAR_NAMED)
SHORT_YEAR_MESSAGE = (
    "two-digit years, whose century is unknown. Set `date_format`, such as %d-%b-%y, and "
    "`max_two_digit_year`, such as 2030. Or export the dates with four-digit years."
)
