"""Finds the table in a workbook: its sheet, its header and its rows of data.

`WorkbookReader` works on a `Worksheet`, whose cells are already text. `xlsx` and `xls` subclass it to load those.
"""

import re
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from carrot.arrays import MILLISECONDS_PER_DAY, Indices, find_blank_indices
from carrot.config.reader_defaults import NA_VALUES
from carrot.errors import InputError, suggest_name
from carrot.extract.readers.batch import SourceBatch, TableReader, get_rows_per_batch
from carrot.extract.readers.binary.isolation import ReadLimits
from carrot.extract.readers.delimited.layout import CLIENT_FOOTER, is_header_underline
from carrot.extract.readers.header import (
    HEADER_SEARCH_ROWS,
    NUMBER_OR_DATE,
    Header,
    detect_header,
    find_header,
    is_data_row,
    normalize_name,
    select_header,
)
from carrot.extract.readers.options import ReadOptions

# The time formats that have a built-in id, so that a workbook does not store their codes.
BUILTIN_TIME_FORMATS = {**dict.fromkeys((18, 19, 20, 21, 45, 47), "h:mm:ss"), 46: "[h]:mm:ss"}
FORMAT_LITERAL = re.compile(r'"[^"]*"|[\\_*].|\[(?![hms]+\])[^\]]*\]|am/pm|a/p')
MAX_HEADER_ROWS = 4


class WorkbookReader(TableReader):
    """Reads the one sheet that holds the required columns. A subclass sets the sheet names, and loads the sheets."""

    sheet_names: list[str]
    hidden_sheet_names: set[str]

    def __init__(self, path: Path, options: ReadOptions, limits: ReadLimits) -> None:
        self._path, self._options, self._limits = path, options, limits

    @abstractmethod
    def load_sheet(self, name: str) -> Worksheet:
        """Return the sheet `name`, with its cells formatted as text."""

    def read_header(self, required_columns: Sequence[str]) -> Header:
        """Select the sheet, and return its header.

        Raises:
            InputError: No sheet has the name in `sheet`, or several could hold the table.
        """
        names = self.sheet_names
        if (sheet_name := self._options.sheet) is not None:
            names = [name for name in names if normalize_name(name) == normalize_name(sheet_name)]
        if not names:
            hint = suggest_name(str(sheet_name), self.sheet_names)
            raise InputError(f"{self._path} has no sheet '{sheet_name}'. {hint}")
        if required_columns:
            self._table = self._select_by_columns(names, required_columns)
        else:
            self._table = self._select_only_table(names)
        return self._table.header

    def read_batches(self, column_indices: dict[str, int]) -> Iterator[SourceBatch]:
        """Yield the columns at `column_indices`, without blank rows, repeated headers and the footer."""
        table = self._table
        self._reject_uncalculated_formulas({table.sheet_indices[index] for index in column_indices.values()})
        rows = table.sheet.find_nonblank_rows()
        rows = rows[(rows >= table.data_rows.start) & (rows < table.data_rows.stop)]
        rows = np.setdiff1d(rows, _find_repeated_headers(table, rows), assume_unique=True)
        batch_rows = get_rows_per_batch(len(column_indices))
        numeric_keys = frozenset(
            key for key, index in column_indices.items() if not _has_decimal_commas(table.columns[index])
        )
        for indices in np.split(rows, range(batch_rows, len(rows), batch_rows)):
            columns = {key: table.columns[index].take(indices) for key, index in column_indices.items()}
            fraction = len(indices) / len(rows) if len(rows) else 1
            yield SourceBatch(columns, indices + 1, file_fraction=fraction, numeric_columns=numeric_keys)

    def _select_by_columns(self, names: list[str], required_columns: Sequence[str]) -> SheetTable:
        """Return the table, among the sheets `names`, that has the most `required_columns`."""
        best = self._find_table(self.load_sheet(names[0]), required_columns)
        for name in names[1:]:
            table = self._find_table(self.load_sheet(name), required_columns)
            if not table.header.missing_columns and not best.header.missing_columns:
                raise InputError(
                    f"{self._path}: sheets {self._format_sheet_name(best.sheet.name)} and "
                    f"{self._format_sheet_name(name)} both hold the required columns. Put all rows on "
                    f"one sheet, or set {self._options.format_setting('sheet')}."
                )
            if len(table.header.missing_columns) < len(best.header.missing_columns) or not best.sheet.columns:
                best = table
        return best

    def _select_only_table(self, names: list[str]) -> SheetTable:
        """Return the only table, preferring visible sheets. A one-column sheet beside a wider one is taken as notes."""
        visible_names = [name for name in names if name not in self.hidden_sheet_names]
        sheets = list(map(self.load_sheet, visible_names or names))
        min_column_count = min(2, max(len(sheet.columns) for sheet in sheets))
        tables = [sheet for sheet in sheets if len(sheet.columns) >= min_column_count]
        if min_column_count and len(tables) > 1:
            raise InputError(
                f"{self._path} has tables on the sheets '{tables[0].name}' and "
                f"'{tables[1].name}'. Set {self._options.format_setting('sheet')}."
            )
        return self._find_table(tables[0], ())

    def _format_sheet_name(self, name: str) -> str:
        return f"'{name}' (hidden)" if name in self.hidden_sheet_names else f"'{name}'"

    def _find_table(self, sheet: Worksheet, required_columns: Sequence[str]) -> SheetTable:
        columns = sheet.expand_merged_columns()
        top_rows = _get_rows(columns, np.arange(min(sheet.row_count, HEADER_SEARCH_ROWS + 1)))
        header, first_row = self._select_header(sheet, top_rows, required_columns)
        data_rows = range(first_row, self._find_footer_start(sheet, first_row))
        named_count = header.column_count
        indices, names = list(range(named_count)), header.names[:named_count]
        columns += [pa.repeat("", sheet.row_count)] * (named_count - len(columns))
        # Values to the right of the last name are kept.
        for index in range(named_count, len(columns)):
            values = columns[index][data_rows.start : data_rows.stop]
            if len(find_blank_indices([values], len(values))) < len(values):
                indices.append(index)
                names.append(f"column{index}" if self._options.generates_names else "")
        header = replace(find_header([names], required_columns), rows_above=header.rows_above)
        sheet_indices = [sheet.first_column + index for index in indices]
        return SheetTable(sheet, header, [columns[index] for index in indices], sheet_indices, data_rows)

    def _select_header(
        self, sheet: Worksheet, rows: list[list[str]], required_columns: Sequence[str]
    ) -> tuple[Header, int]:
        """Return the header among the top `rows`, and the index of the first row of data."""
        options = self._options
        if options.header_row is not None or options.column_names:
            header = select_header(rows, required_columns, options)
            first_row = header.rows_above + 1
        else:
            header = find_header(rows, required_columns or _infer_column_names(rows))
            first_row = _find_header_end(sheet, rows, header.rows_above)
            if first_row > header.rows_above + 1 and not required_columns:
                names = _join_header_rows(rows[header.rows_above : first_row])
                header = replace(header, names=names)
            elif not required_columns and _starts_with_group_row(rows[header.rows_above :]):
                header, first_row = Header(first_row, rows[first_row], []), first_row + 1
        if 0 < first_row < len(rows) and is_header_underline(rows[first_row], header):
            first_row += 1
        return header, first_row

    def _find_footer_start(self, sheet: Worksheet, first_row: int) -> int:
        """Return the index of the first row of `skip_footer_rows`, or of a client's row count."""
        nonblank_rows = sheet.find_nonblank_rows()
        stop_row = int(nonblank_rows.max(initial=0)) + 1 - self._options.skip_footer_rows
        last_rows = nonblank_rows[(nonblank_rows >= first_row) & (nonblank_rows < stop_row)][-2:]
        lines = list(map(",".join, _get_rows(sheet.columns, last_rows)))
        for index, row in enumerate(last_rows):
            if CLIENT_FOOTER.match("\n".join(lines[index:]).encode()):
                return int(row)
        return max(first_row, stop_row)

    def _reject_uncalculated_formulas(self, sheet_indices: set[int]) -> None:
        """Raise `InputError` if a data cell in the columns `sheet_indices` has a formula with no stored result."""
        table = self._table
        stop_row = table.data_rows.stop if self._options.skip_footer_rows else float("inf")
        for row, column in table.sheet.uncalculated_formulas:
            if column in sheet_indices and table.data_rows.start <= row < stop_row:
                raise InputError(
                    f"{self._path}, sheet '{table.sheet.name}', cell "
                    f"{format_column_letters(column)}{row + 1}: the formula has no stored result. "
                    "Open the workbook in a spreadsheet program, recalculate it and save it."
                )


class CellAddress(NamedTuple):
    """The indices of a cell, from 0."""

    row: int
    column: int


class MergedRange(NamedTuple):
    """The first column of merged cells, which holds their value. `stop_row` is exclusive."""

    column: int
    start_row: int
    stop_row: int


@dataclass(frozen=True)
class NumberFormat:
    """The part of a number format that changes what a stored number means."""

    # A format such as `00000` restores the leading zeros of a code.
    min_digits: int = 0
    is_time: bool = False
    is_duration: bool = False

    def format_number(self, number: float) -> str | None:
        """Return the text of `number`, or None if this format does not change it."""
        if self.is_duration or (self.is_time and 0 <= number < 1):
            seconds, milliseconds = divmod(round(abs(number) * MILLISECONDS_PER_DAY), 1000)
            clock = f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"
            text = f"{clock}.{milliseconds:03}".rstrip("0").rstrip(".")
            return f"-{text}" if number < 0 else text
        if self.min_digits and (number == 0 or 1e-4 <= number < 10 ** (self.min_digits - 1)):
            integer_part, point, fraction = f"{number:.15g}".partition(".")
            return integer_part.zfill(self.min_digits) + point + fraction
        return None


def parse_number_format(code: str) -> NumberFormat | None:
    """Return the meaning of the format `code`, or None if it changes only the display."""
    symbols = FORMAT_LITERAL.sub("", code.lower()).partition(";")[0]
    if re.search(r"\[[hms]+\]", symbols):
        return NumberFormat(is_duration=True)
    if re.fullmatch(r"[hms:.0 ]*[hs][hms:.0 ]*", symbols):
        return NumberFormat(is_time=True)
    if (digits := re.fullmatch(r"([0 -]+)(\.[0#]*)?", symbols)) and digits[1].count("0") > 1:
        return NumberFormat(min_digits=min(digits[1].count("0"), 15))
    return None


def format_column_letters(column: int) -> str:
    """Return the letters of the column with index `column`, such as `AA` for 26."""
    prefix = format_column_letters(column // 26 - 1) if column >= 26 else ""
    return prefix + chr(ord("A") + column % 26)


@dataclass
class Worksheet:
    """The cells from row 1 and from the first column that has a value."""

    name: str
    columns: list[pa.Array]
    # The index in the worksheet of `columns[0]`. The addresses below are the worksheet's.
    first_column: int
    merged_ranges: list[MergedRange]
    uncalculated_formulas: list[CellAddress] = field(default_factory=list)

    @property
    def row_count(self) -> int:
        """The number of the last row that has a value."""
        return len(self.columns[0]) if self.columns else 0

    def replace_values(self, texts: Iterable[tuple[CellAddress, str]]) -> None:
        """Replace the text of each cell in `texts`."""
        texts_by_column: dict[int, dict[int, str]] = defaultdict(dict)
        for address, text in texts:
            texts_by_column[address.column - self.first_column][address.row] = text
        for index, texts_by_row in texts_by_column.items():
            mask = np.zeros(self.row_count, bool)
            mask[list(texts_by_row)] = True
            replacements = pa.array([texts_by_row[row] for row in sorted(texts_by_row)])
            self.columns[index] = pc.replace_with_mask(self.columns[index], pa.array(mask), replacements)

    def find_nonblank_rows(self) -> Indices:
        """Return the indices of the rows that have a value of their own."""
        rows = np.arange(self.row_count, dtype=np.uint32)
        return np.delete(rows, find_blank_indices(self.columns, self.row_count))

    def expand_merged_columns(self) -> list[pa.Array]:
        """Return `columns`, with the value of merged cells repeated in each of their rows."""
        source_rows: dict[int, Indices] = defaultdict(lambda: np.arange(self.row_count))
        for column, start_row, stop_row in self.merged_ranges:
            if 0 <= (index := column - self.first_column) < len(self.columns):
                source_rows[index][start_row:stop_row] = start_row
        return [
            values.take(source_rows[index]) if index in source_rows else values
            for index, values in enumerate(self.columns)
        ]


@dataclass(frozen=True)
class SheetTable:
    """The table of one sheet. `columns` line up with the names in `header`."""

    sheet: Worksheet
    header: Header
    columns: list[pa.Array]
    # The index in the worksheet of each of `columns`.
    sheet_indices: list[int]
    # The indices of the rows under the header, without the footer.
    data_rows: range


def _get_rows(columns: list[pa.Array], indices: Indices) -> list[list[str]]:
    selected = [values.take(indices).to_pylist() for values in columns]
    return list(map(list, zip(*selected, strict=True)))


def _infer_column_names(rows: list[list[str]]) -> list[str]:
    """Return the header's names. Rows such as `Period | 2024` are titles if a header twice as wide follows them."""
    names = detect_header(rows, None).names
    start_row = find_header(rows, names).rows_above
    for index in range(start_row + 1, len(rows)):
        row_names = list(filter(str.strip, rows[index]))
        if len(row_names) >= 2 * len(names):
            follows_blank_row = not any(map(str.strip, rows[index - 1]))
            follows_titles = index > start_row + 1 and _starts_with_group_row(rows[index - 1 :])
            is_header = follows_titles or (follows_blank_row and not is_data_row(row_names))
            return row_names if is_header else names
    return names


def _has_decimal_commas(values: pa.Array) -> bool:
    """Return whether a column has numbers such as `12,5`, which are text, and none like `12.5`."""

    def has_match(pattern: str) -> bool:
        return bool(pc.any(pc.match_substring_regex(values, pattern)).as_py())

    return (
        bool(pc.any(pc.match_substring(values, ",")).as_py())
        and has_match(r"^-?[0-9.]+,[0-9]+$")
        and not has_match(r"^-?[0-9]+\.([0-9]{1,2}|[0-9]{4,})$")
    )


def _starts_with_group_row(rows: list[list[str]]) -> bool:
    """Return whether the first of `rows` only names groups of the columns that the second names.

    Then the second has a name for each column, even above numbers that the first leaves unnamed.
    """
    if len(rows) < 3 or any(map(NUMBER_OR_DATE.fullmatch, rows[1])):
        return False
    columns = [cells for cells in zip(*rows[:3], strict=True) if any(cells[1:])]
    return all(name.strip() not in ("", *NA_VALUES) for _, name, _ in columns) and any(
        not group.strip() and NUMBER_OR_DATE.fullmatch(value) for group, _, value in columns
    )


def _find_repeated_headers(table: SheetTable, rows: Indices) -> Indices:
    """Return those of `rows` that equal the header, as pasting tables together leaves them."""
    header_index = table.header.rows_above
    if header_index < 0 or len(table.columns) < 2:
        return rows[:0]
    for values in table.columns:
        if len(rows):
            rows = rows[pc.equal(values.take(rows), values[header_index]).to_numpy(False)]
    return rows


def _find_header_end(sheet: Worksheet, rows: list[list[str]], start_row: int) -> int:
    """Return the index of the row under the header, whose first cell may span several rows."""
    names = rows[start_row] if rows else []
    first_name_index = next((index for index, name in enumerate(names) if name.strip()), 0)
    for merged_range in sheet.merged_ranges:
        if (
            merged_range.column == sheet.first_column + first_name_index
            and merged_range.start_row <= start_row < merged_range.stop_row
            and merged_range.stop_row - merged_range.start_row <= MAX_HEADER_ROWS
            and not any(map(is_data_row, rows[start_row + 1 : merged_range.stop_row]))
        ):
            return merged_range.stop_row
    return start_row + 1


def _join_header_rows(rows: list[list[str]]) -> list[str]:
    """Return names such as `pressure systolic`. A group's name covers the blanks to its right."""
    names, groups = [], [""] * len(rows)
    for cells in zip(*rows, strict=True):
        parts = [cell.strip() for cell in cells]
        level = next((level for level, part in enumerate(parts) if part), None)
        if level is not None:
            groups[level:] = parts[level:]
        names.append("" if level is None else " ".join(dict.fromkeys(filter(None, groups))))
    return names
