"""Reference implementations of date and number parsing, one value at a time. They share no code with carrot."""

import re
from datetime import datetime
from decimal import Decimal

DATE_FORMATS = {"dmy": "%d/%m/%Y", "mdy": "%m/%d/%Y"}


class AmbiguousColumnError(Exception):
    """The values of a column do not determine its date order or decimal mark."""


def parse_date(value, date_format):
    """Return `value` as a datetime, or None if it does not match `date_format`."""
    try:
        return datetime.strptime(value, date_format)
    except ValueError:
        return None


def parse_date_column(values):
    """Return the dates of values such as 31/01/2020, with None for invalid ones."""
    candidates = {
        order: [parse_date(value, date_format) for value in values] for order, date_format in DATE_FORMATS.items()
    }
    format_dependent = {pair for pair in zip(*candidates.values(), strict=True) if pair[0] != pair[1]}
    counts = {
        "dmy": sum(month_first is None for _, month_first in format_dependent),
        "mdy": sum(day_first is None for day_first, _ in format_dependent),
    }
    order = max(counts, key=counts.get)
    if all(counts.values()) or counts[order] * 5 < len(format_dependent):
        raise AmbiguousColumnError
    return candidates[order]


def parse_number(value, decimal_mark):
    """Return the number that `value` is with this decimal mark, or None."""
    integer_part, _, fraction = value.partition(decimal_mark)
    first_group, *groups = integer_part.split("," if decimal_mark == "." else ".")
    is_grouped = re.fullmatch(r"-?[1-9]\d?\d?", first_group) and {*map(len, groups)} == {3}
    if (groups and not is_grouped) or not (fraction or "0").isdigit():
        return None
    return Decimal(f"{first_group}{''.join(groups)}.{fraction or 0}")


def parse_number_column(values):
    """Return the numbers of `values`, each of which is valid with at least one decimal mark."""
    candidates = {value: {mark: parse_number(value, mark) for mark in ".,"} for value in values}
    format_dependent = {value: by_mark for value, by_mark in candidates.items() if {*value} & {*".,"}}
    ambiguous = "".join(value for value, by_mark in format_dependent.items() if None not in by_mark.values())
    counts = {
        ".": sum(by_mark[","] is None for by_mark in format_dependent.values()),
        ",": sum(by_mark["."] is None for by_mark in format_dependent.values()),
    }
    mark, other_mark = ".", ","
    if ambiguous and (counts[","] or "," in ambiguous):
        mark, other_mark = sorted(counts, key=counts.get, reverse=True)
        if (
            counts[mark] * 5 < len(format_dependent)
            or counts[other_mark] * 5 >= len(format_dependent)
            or (counts[other_mark] and other_mark in ambiguous)
        ):
            raise AmbiguousColumnError
    return [candidates[value][other_mark if candidates[value][mark] is None else mark] for value in values]


def expand_year(two_digits, max_year):
    """Return the latest year up to `max_year` that ends in `two_digits`."""
    return next(year for year in range(max_year, 0, -1) if year % 100 == two_digits)


def split_unit(value):
    """Return the number and the unit of a value such as `5.2 mmol/L`, or None."""
    rest = value.lstrip("0123456789.")
    number, unit = value.removesuffix(rest), rest.strip()
    is_unit = not unit or unit[0].isalpha() or unit[0] == "%"
    return (number, unit or None) if is_unit and not any(map(str.isdigit, unit)) else None
