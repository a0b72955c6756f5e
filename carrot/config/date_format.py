"""Validates a strptime format, and translates it to a regular expression with named groups."""

import re
from typing import Literal, NamedTuple

type DateOrder = Literal["dmy", "mdy"]

_DIRECTIVE_ALIASES = {"%F": "%Y-%m-%d", "%T": "%H:%M:%S", "%R": "%H:%M", "%D": "%m/%d/%y"}
_TOKEN_PATTERN = re.compile(r"%.?|\s+|.", re.DOTALL)


class _Directive(NamedTuple):
    # The date parser reads the regex groups by these names.
    group_name: str
    pattern: str


_DIRECTIVES = {
    "%Y": _Directive("year", "[0-9]{4}"),
    "%y": _Directive("year", "[0-9]{2}"),
    "%m": _Directive("month", "[0-9]{1,2}"),
    "%b": _Directive("month_name", "[A-Z]{3,9}"),
    "%B": _Directive("month_name", "[A-Z]{3,9}"),
    "%d": _Directive("day", "[0-9]{1,2}"),
    "%e": _Directive("day", "[0-9]{1,2}"),
    "%j": _Directive("day_of_year", "[0-9]{1,3}"),
    "%a": _Directive("weekday", "[A-Z]{3,9}"),
    "%A": _Directive("weekday", "[A-Z]{3,9}"),
    "%H": _Directive("hour", "[0-9]{1,2}"),
    "%I": _Directive("hour", "[0-9]{1,2}"),
    "%M": _Directive("minute", "[0-9]{1,2}"),
    "%S": _Directive("second", "[0-9]{1,2}"),
    "%f": _Directive("fraction", "[0-9]{1,9}"),
    "%p": _Directive("meridiem", "[AP]M"),
    "%z": _Directive("utc_offset", "Z|[+-][0-9]{2}(?::?[0-9]{2})?"),
    "%Z": _Directive("zone_name", "[A-Z]{1,5}"),
}


def _tokenize_format(date_format: str) -> list[str]:
    """Split `date_format` into directives, runs of whitespace and single characters, with aliases expanded."""
    expanded = "".join(_DIRECTIVE_ALIASES.get(token, token) for token in _TOKEN_PATTERN.findall(date_format.strip()))
    return _TOKEN_PATTERN.findall(expanded)


def get_group_names(date_format: str) -> list[str]:
    """Return the group name of each directive in `date_format`, in order."""
    return [_DIRECTIVES[token].group_name for token in _tokenize_format(date_format) if token in _DIRECTIVES]


def validate_date_format(date_format: str) -> str:
    """Return `date_format`, or raise `ValueError` if it cannot identify a date."""
    tokens, names = _tokenize_format(date_format), get_group_names(date_format)
    for token in tokens:
        if token.startswith("%") and token != "%%" and token not in _DIRECTIVES:
            supported = " ".join([*_DIRECTIVES, *_DIRECTIVE_ALIASES])
            raise ValueError(f"has the unsupported directive {token}. Use {supported}")
    month_count = sum(name in ("month", "month_name", "day_of_year") for name in names)
    if len(set(names)) < len(names) or month_count > 1:
        raise ValueError("has two directives for one field. %m is the month, and %M the minute")
    if "year" not in names or ("day" in names and not {"month", "month_name"} & set(names)):
        raise ValueError("must be a strptime format with a year and a month, such as %d-%b-%y")
    if ("%I" in tokens) != ("%p" in tokens):
        raise ValueError("must have both %I and %p, or neither")
    return date_format


def build_format_pattern(date_format: str) -> str:
    """Return a regular expression that matches a whole value in `date_format`, even if it is not a valid date."""
    tokens = _tokenize_format(date_format)
    is_numeric = [token in _DIRECTIVES and _DIRECTIVES[token].pattern.startswith("[0-9]") for token in tokens]
    pattern = ""
    for index, token in enumerate(tokens):
        if token in _DIRECTIVES:
            name, group_pattern = _DIRECTIVES[token]
            # With no separator between two numbers, each must have its full width, or the split is ambiguous.
            if sum(is_numeric[max(index - 1, 0) : index + 2]) > 1 and name != "fraction":
                group_pattern = group_pattern.replace("{1,", "{")
            pattern += f"(?P<{name}>{group_pattern})"
        else:
            pattern += r"\s+" if token.isspace() else re.escape(token[-1])
    return f"(?i)^{pattern}$"


def get_field_order(date_format: str) -> str:
    """Return the order of the year and the numeric month and day, such as `dmy` or `ydm`."""
    names = get_group_names(date_format)
    return "".join(name[0] for name in names if name in ("year", "month", "day"))
