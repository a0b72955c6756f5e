"""Chooses the type to try for an undeclared column, and explains why a column became text."""

import random
import re
from collections import Counter
from dataclasses import dataclass
from functools import cache
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from carrot.arrays import Indices
from carrot.config.date_format import build_format_pattern
from carrot.extract.parsers import date_patterns

type ValueShape = Literal["boolean", "number", "date", "short_year"]

ZONE_PATTERN = r":\d\d(\.\d+)?\s*(Z|UTC|GMT|[A-Z]{1,2}[SDE]T|[+-]\d\d(:?\d\d)?)$"
INFINITY_PATTERN = "-?(?:inf|Inf|[Ii]nfinity)"
# Values that look like numbers, but that would lose digits in conversion or are more likely to be codes.
LONG_CODE_PATTERN = r"^\d+[eE]\d+$|^-?\d{16,}$"
CODE_PATTERN = rf"{LONG_CODE_PATTERN}|^-?0\d|^\+\d"
NUMBER_PATTERN = (
    "^(?:[-\u2212]?(?:"
    r"(?:[0-9]+\.?|[0-9]*[.,][0-9]+)(?:[eE][+-]?[0-9]+)?"
    "|[0-9]{1,3}(?:(?:[\\s'\u2019\u00a0\u2009\u202f][0-9]{3})+(?:[.,][0-9]+)?"
    r"|(?:,[0-9]{3})+(?:\.[0-9]*)?|(?:\.[0-9]{3})+(?:,[0-9]*)?)"
    rf")|{INFINITY_PATTERN})$"
)
# A value has the first shape that it matches. So `20200115` is a number.
SHAPE_PATTERNS: dict[ValueShape, str] = {
    "boolean": "(?i)^(?:true|false)$",
    "number": NUMBER_PATTERN,
    "date": date_patterns.join_patterns(*date_patterns.FULL_DATES),
    "short_year": date_patterns.SHORT_YEAR,
}
SHAPE_DESCRIPTIONS = {"boolean": "true or false", "number": "a number", "date": "a date"}
SAMPLE_SIZE = 40


def infer_data_type(value: str, date_format: str | None) -> str:
    """Return the only data type that a column with `value` can have.

    Every value of a typed column gives the same result. Integers may then widen to floats, and
    dates to timestamps.
    """
    shape = "date" if _matches_date_format(value, date_format) else _get_shape(value)
    if shape in ("date", "short_year"):
        return "timestamptz" if re.search(ZONE_PATTERN, value) else "date"
    return "integer" if shape == "number" else shape or "text"


def _matches_date_format(value: str, date_format: str | None) -> bool:
    return bool(date_format and re.match(_get_format_pattern(date_format), value))


_get_format_pattern = cache(build_format_pattern)


def _get_shape(value: str) -> ValueShape | None:
    # Compiling the date patterns takes longer than reading a small file.
    if re.fullmatch(r"\d{4}-\d\d-\d\d", value):
        return "date"
    shapes = list(SHAPE_PATTERNS) if re.search(r"\d\d", value) else list(SHAPE_PATTERNS)[:2]
    return next((shape for shape in shapes if re.match(SHAPE_PATTERNS[shape], value)), None)


@dataclass(frozen=True)
class RowLocation:
    """A row of a file, for messages."""

    path: str
    row_number: int


class TextColumnProfile:
    """Decides whether a column that became text gets a warning, whatever the order of its rows.

    It gets one if at least half of its values have one type, and none is a code such as `007`.
    Counting takes another pass over the file, so `sample_batch` first rules out ordinary text.
    """

    def __init__(self, date_format: str | None) -> None:
        self._date_format = date_format
        self._has_typed_sample = False
        self.has_code = False
        # A value that the parser rejected, although it may have the right shape.
        self.error_location: RowLocation | None = None
        self._value_count = 0
        self._counts: Counter[ValueShape] = Counter()
        self._first_matches: dict[ValueShape, RowLocation] = {}
        self._first_mismatches: dict[ValueShape, RowLocation] = {}

    @property
    def needs_counting(self) -> bool:
        """Whether the column may get a warning."""
        return self._has_typed_sample and not self.has_code

    def sample_batch(self, values: pa.Array) -> None:
        """Record whether at least a tenth of a random sample of `values` has a type other than text.

        If half of the column has a type, so has half of some batch. The probability that the sample of that batch
        misses this is 1e-8.
        """
        if self._has_typed_sample or self.has_code or values.null_count == len(values):
            return
        indices = np.flatnonzero(values.is_valid()) if values.null_count else np.arange(len(values))
        if len(indices) > SAMPLE_SIZE:
            indices = indices[(_get_random_fractions() * len(indices)).astype(np.intp)]
        sample = values.take(indices).to_pylist()
        typed_values = [value for value in sample if infer_data_type(value, self._date_format) != "text"]
        self._has_typed_sample = len(typed_values) * 10 >= len(sample)
        self.has_code = any(re.match(CODE_PATTERN, value) and re.match(NUMBER_PATTERN, value) for value in typed_values)

    def count_batch(self, values: pa.Array, rows: Indices, path: str) -> None:
        """Count the values of each shape."""
        rows, values = rows[np.asarray(values.is_valid())], values.drop_null()
        self._value_count += len(values)

        def match_values(pattern: str) -> np.ndarray:
            return np.asarray(pc.match_substring_regex(values, pattern))

        masks = {shape: match_values(pattern) for shape, pattern in SHAPE_PATTERNS.items()}
        masks["date"] &= ~masks["number"]
        masks["short_year"] &= ~masks["number"]
        self.has_code |= bool((masks["number"] & match_values(CODE_PATTERN) | match_values(r"^\+\d+$")).any())
        if self._date_format:
            masks["date"] |= match_values(build_format_pattern(self._date_format))
        for shape, mask in masks.items():
            self._counts[shape] += int(mask.sum())
            for locations, selected_rows in ((self._first_matches, rows[mask]), (self._first_mismatches, rows[~mask])):
                if len(selected_rows):
                    locations.setdefault(shape, RowLocation(path, int(selected_rows[0])))

    def get_warning(self, column_name: str | int, has_century: bool) -> str | None:
        """Return the warning, if any. With `has_century`, two-digit years could be parsed."""
        shape = max(reversed(SHAPE_PATTERNS), key=lambda shape: self._counts[shape])
        if self.has_code or self._counts[shape] * 2 < max(self._value_count, 1):
            return None
        is_date = shape in ("date", "short_year")
        if is_date and self._counts["short_year"] and not has_century:
            location: RowLocation | None = self._first_matches["short_year"]
            message = f"this column is text. It holds {date_patterns.SHORT_YEAR_MESSAGE}"
        else:
            location = self._first_mismatches.get(shape, self.error_location)
            expected = SHAPE_DESCRIPTIONS.get(shape, "a date")
            message = f"this value is not {expected}, so its column is text. Set `na_values` or `columns`."
        if location is None:
            return None
        return f"{location.path}, row {location.row_number}, column '{column_name}': {message}"


@cache
def _get_random_fractions() -> np.ndarray:
    """Return `SAMPLE_SIZE` numbers from 0 to 1, which are the same in every run."""
    generator = random.Random(0)
    return np.array([generator.random() for _ in range(SAMPLE_SIZE)])
