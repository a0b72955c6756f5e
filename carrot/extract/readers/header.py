"""Finds a table's header row: by the reader options, by the required column names, or by the shape of the rows."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import islice, takewhile
from pathlib import Path
from typing import NamedTuple
from unicodedata import normalize

from carrot.errors import InputError, find_closest_name
from carrot.extract.readers.options import ReadOptions

HEADER_SEARCH_ROWS = 100
MAX_COLUMN_COUNT = 20_000
NUMBER_OR_DATE = re.compile(r"[\s+-]*\d[\d\s.,:/T+-]*")


@dataclass(frozen=True)
class Header:
    """A table's header row.

    Attributes:
        rows_above: The number of rows above it, or -1 if the names do not come from a row of the file.
        names: The column names as written, including blank ones.
        missing_columns: The required columns that are not in `names`.
    """

    rows_above: int
    names: list[str]
    missing_columns: list[str]

    @property
    def column_count(self) -> int:
        """The number of columns up to the last one that has a name."""
        return count_to_last_name(self.names)

    def get_column_indices(
        self, path: Path, required_columns: Sequence[str], all_columns: bool, options: ReadOptions
    ) -> dict[str, int]:
        """Return the index of each required column. With `all_columns`, the others are keyed by NUL and their index.

        Raises:
            InputError: A required column is missing or duplicated, or there are no columns or too many.
        """
        if self.missing_columns or not self.column_count:
            raise InputError(self._format_missing_columns(path, required_columns, options))
        if self.column_count > MAX_COLUMN_COUNT:
            raise InputError(f"{path} has more than {MAX_COLUMN_COUNT:,} columns. Split it.")
        indices_by_name: dict[str, list[int]] = {}
        for index, name in enumerate(self.names):
            indices_by_name.setdefault(normalize_name(name), []).append(index)
        column_indices = {}
        for name in required_columns:
            candidates = indices_by_name[normalize_name(name)]
            # Of names that differ only in case, an exact match wins.
            exact_matches = [index for index in candidates if self.names[index].strip() == name.strip()]
            first, *duplicates = exact_matches or candidates
            if duplicates:
                raise InputError(
                    f"{path}: columns {first + 1} and {duplicates[0] + 1} are both named '{name}'. "
                    "Rename or remove one."
                )
            column_indices[name] = first
        column_count = min(len(self.names), MAX_COLUMN_COUNT) if all_columns else 0
        other_indices = set(range(column_count)) - set(column_indices.values())
        return column_indices | {f"\0{index}": index for index in sorted(other_indices)}

    def _format_missing_columns(self, path: Path, required_columns: Sequence[str], options: ReadOptions) -> str:
        if not self.column_count:
            return f"{path} is empty. Export it again, or remove it."
        # Only near matches are quoted, because this row may be data and not a header.
        required_names = set(map(normalize_name, required_columns))
        other_names = [name.strip() for name in self.names if normalize_name(name) not in required_names]
        missing_names = ", ".join(
            f"'{name}' (it has '{match}')" if (match := find_closest_name(name, other_names)) else f"'{name}'"
            for name in self.missing_columns[:10]
        )
        if len(self.missing_columns) > 10:
            missing_names += f" and {len(self.missing_columns) - 10} more"
        names_setting = options.format_setting("column_names")
        if options.column_names:
            hint = f"The names come from {names_setting}."
        elif options.header_row is not None:
            hint = f"The header is set by {options.format_setting('header_row')}."
        else:
            hint = f"The header must be within the first {HEADER_SEARCH_ROWS} rows."
            hint += f" If there is none, set {names_setting}."
        if self.column_count == 1 and len(self.missing_columns) == len(required_columns):
            hint += f" Only one column was found: check {options.format_setting('separator')}."
        return f"{path} has no column {missing_names}. Correct the name in the file, or in the rules or config. {hint}"


class DetectedHeader(NamedTuple):
    """The non-blank names of a probable header. A higher `score` means that the rows are more like a table."""

    names: list[str]
    score: float


def select_header(rows: Iterable[Sequence[str]], required_columns: Sequence[str], options: ReadOptions) -> Header:
    """Return the header that `header_row` and `column_names` specify. With neither, search `rows` for it."""
    if options.header_row is None and not options.column_names:
        return find_header(rows, required_columns)
    row_index = (options.header_row or 0) - 1
    if names := options.column_names:
        first_row = next(iter(rows), ())
        # A first row that repeats `column_names` is a header, and not data.
        if options.header_row is None and [*map(normalize_name, first_row)] == [*map(normalize_name, names)]:
            row_index = 0
    elif row_index < 0:
        names = detect_header(rows, 0).names
    else:
        names = next(islice(rows, row_index, None), ())
    return replace(find_header([names], required_columns), rows_above=row_index)


def find_header(rows: Iterable[Sequence[str]], required_columns: Sequence[str]) -> Header:
    """Return the first row with the most `required_columns`. A row with all of them ends the search."""
    best = Header(0, [], list(required_columns))
    for index, row in enumerate(islice(rows, HEADER_SEARCH_ROWS)):
        names = set(map(normalize_name, row))
        header = Header(index, list(row), [name for name in required_columns if normalize_name(name) not in names])
        if len(header.missing_columns) < len(best.missing_columns) or not best.column_count:
            best = header
        if not best.missing_columns:
            break
    return best


def detect_header(rows: Iterable[Sequence[str]], header_row: int | None) -> DetectedHeader:
    """Detect the header from the shape of `rows`. The score is the fraction of rows with the usual field count.

    Args:
        header_row: The header's row number. 0 generates the names `column<N>`, and None takes the first row that is
            not a title.
    """
    top_rows = list(islice(rows, HEADER_SEARCH_ROWS))
    nonblank_rows = [row for row in top_rows if any(map(str.strip, row))]
    frequencies = Counter(map(len, nonblank_rows))
    if not frequencies:
        return DetectedHeader([], 0)
    field_count = max(frequencies, key=lambda count: (frequencies[count], count))
    score = frequencies[field_count] / len(nonblank_rows) if field_count > 1 else 0
    if header_row == 0:
        return DetectedHeader([f"column{index}" for index in range(field_count)], score)
    if header_row is not None:
        return DetectedHeader(_drop_blanks(top_rows[header_row - 1]) if header_row <= len(top_rows) else [], score)
    is_table = field_count > 1 and any(len(_drop_blanks(row)) > 1 for row in nonblank_rows)
    titles = list(takewhile(lambda row: len(row) <= field_count // 2 or (is_table and _is_title(row)), nonblank_rows))
    names = _drop_blanks(nonblank_rows[len(titles)])
    if titles and all(map(NUMBER_OR_DATE.fullmatch, names)):
        # That row is data, so the last title is the header: of decimals such as `1,5`, or of a single named column.
        return DetectedHeader(_drop_blanks(titles[-1]), score if len(titles[-1]) >= field_count else -1)
    return DetectedHeader(names, score)


def normalize_name(name: str) -> str:
    """Return the key by which file and column names are matched, ignoring case and surrounding whitespace."""
    return normalize("NFC", name).strip().casefold()


def count_to_last_name(names: Sequence[str]) -> int:
    """Return the length of `names` without its trailing blank ones."""
    return max((index + 1 for index, name in enumerate(names) if name.strip()), default=0)


def is_data_row(row: Sequence[str]) -> bool:
    """Return whether at least half of `row` is numbers or dates. Blanks, years and year ranges are not counted."""
    values = [value.strip() for value in _drop_blanks(row) if not _is_year_or_range(value.strip())]
    return bool(values) and 2 * sum(bool(NUMBER_OR_DATE.fullmatch(value)) for value in values) >= len(values)


def _is_year_or_range(value: str) -> bool:
    """Return whether `value` is like `2004`, `2004-05` or `2004/2008`, and not like the month `2004-07`."""
    if not (match := re.fullmatch(r"((?:19|20)\d\d)(?: ?[-/] ?((?:19|20)?\d\d))?", value)):
        return False
    first_year, last_year = int(match[1]), match[2]
    return last_year is None or int(last_year) > 12 or int(last_year) == (first_year + 1) % 100


def _drop_blanks(row: Sequence[str]) -> list[str]:
    return [value for value in row if value.strip()]


def _is_title(row: Sequence[str]) -> bool:
    """Return whether only the first field of `row` has a value."""
    return _drop_blanks(row) == list(row[:1])
