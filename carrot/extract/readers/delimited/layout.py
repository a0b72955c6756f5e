"""Detects the layout of delimited text: its dialect and header from the start of the file, and its footer."""

import io
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, islice
from pathlib import Path

from carrot.errors import InputError
from carrot.extract.readers.delimited.dialect import DEFAULT_SEPARATORS, CsvDialect, RowGrammar
from carrot.extract.readers.header import (
    HEADER_SEARCH_ROWS,
    MAX_COLUMN_COUNT,
    NUMBER_OR_DATE,
    Header,
    detect_header,
    is_data_row,
    select_header,
)
from carrot.extract.readers.options import NO_QUOTE_CHAR, ReadOptions

FIXED_WIDTH_UNDERLINE = re.compile(r"-+(?: -+)+\s*")
SAMPLE_ROW_COUNT = 50
# Punctuation that may separate the names of a header.
POSSIBLE_SEPARATOR = re.compile(r"""[^\w ./()\[\]%'",;|\t\r\n\0\udc80-\udcff-]""")
# Characters that are rarely anything but a separator.
LIKELY_SEPARATORS = "^~¦§¬\x01\x1c\x1d\x1e\x1f"
MAX_FOOTER_ROW_COUNT = 3
SINGLE_QUOTE_IN_YAML = '"\'"'
# The bytes that stay unparsed until the end of the file is known, by default and with `skip_footer_rows`.
MAX_CLIENT_FOOTER_BYTES = 512
MAX_FOOTER_BYTES = 1 << 20
# The row count that sqlcmd, psql or SQL*Plus prints, and the end-of-file byte of DOS.
CLIENT_FOOTER = re.compile(
    rb"(?<![^\r\n])"
    rb"(?:(?:\(\d+ row(?:s|\(s\))?(?: affected)?\)|\d+ rows? selected\.)[\s,;|]*"
    rb"(?:Completion time: [^\r\n]*\s*)?|\x1a\s*)\Z"
)


@dataclass(frozen=True)
class TextLayout:
    """The structure of a text file.

    Attributes:
        header_bytes: The size in UTF-8 of all that precedes the first row of data.
        first_row_number: The number of that row.
        usual_field_count: The most common number of fields in the first rows, which often have more or fewer
            trailing separators than the header.
        column_ranges: For fixed-width text, each column's start and end in characters.
    """

    dialect: CsvDialect
    header: Header
    header_bytes: int
    first_row_number: int
    usual_field_count: int
    column_ranges: Sequence[tuple[int, int]] = ()


def detect_layout(path: Path, head: str, required_columns: Sequence[str], options: ReadOptions) -> TextLayout:
    """Return the layout of the file at `path` that starts with `head`.

    The header is the row that holds `required_columns`. With none, it is detected from the field counts.
    """
    if not options.separator and (layout := _detect_fixed_width(head, required_columns, options)):
        return layout
    dialects = _list_dialects(path, head, options)
    searched_columns = required_columns
    if options.column_names:
        dialects = [min(dialects, key=lambda dialect: _measure_column_mismatch(head, dialect, options))]
    elif not required_columns or options.header_row == 0:
        headers = {dialect: detect_header(_split_rows(head, dialect), options.header_row) for dialect in dialects}
        dialects = [max(headers, key=lambda dialect: (headers[dialect].score, len(headers[dialect].names)))]
        searched_columns = required_columns or headers[dialects[0]].names
    layouts = []
    for dialect in dialects:
        layouts.append(_read_layout(head, dialect, searched_columns, options))
        if not layouts[-1].header.missing_columns:
            break
    layout = min(layouts, key=lambda layout: (len(layout.header.missing_columns), -layout.header.column_count))
    if layout.header.column_count and (layout.header.missing_columns or not required_columns):
        _check_dialect(path, head, layout.dialect, layout.header, options)
    if options.column_names:
        _check_column_count(path, head, layout, options)
    return layout


def _list_dialects(path: Path, head: str, options: ReadOptions) -> list[CsvDialect]:
    """Return the candidate dialects that `options` allow, one for each separator."""
    quote_char = None if options.quote_char == NO_QUOTE_CHAR else options.quote_char or '"'
    # A quote that escapes itself is the default grammar.
    escape_char = None if options.escape_char == quote_char else options.escape_char
    dialects = []
    for separator in options.separator or DEFAULT_SEPARATORS:
        is_unquoted = not options.quote_char and separator in options.unquoted_separators
        if separator not in (quote_char, escape_char):
            has_quotes = not is_unquoted or head.startswith('"')
            dialects.append(CsvDialect(separator, quote_char if has_quotes else None, escape_char))
    if not dialects:
        raise InputError(
            f"{path}: {options.format_setting('separator')} equals the quote or the escape character. They must differ."
        )
    return dialects


def _split_rows(text: str | io.StringIO, dialect: CsvDialect) -> Iterator[list[str]]:
    lines = io.StringIO(text, newline="") if isinstance(text, str) else text
    return dialect.split_rows(iter(lines.readline, ""))


def _sample_data_rows(head: str, dialect: CsvDialect, options: ReadOptions) -> list[list[str]]:
    first_index = options.header_row or 0
    rows = islice(_split_rows(head, dialect), first_index, first_index + SAMPLE_ROW_COUNT)
    return [row for row in rows if any(map(str.strip, row))]


def _measure_column_mismatch(head: str, dialect: CsvDialect, options: ReadOptions) -> float:
    """Return the mean difference between a row's number of fields and that of `column_names`."""
    rows = _sample_data_rows(head, dialect, options)
    return sum(abs(len(row) - len(options.column_names)) for row in rows) / max(len(rows), 1)


def _read_layout(head: str, dialect: CsvDialect, searched_columns: Sequence[str], options: ReadOptions) -> TextLayout:
    """Return the layout that `head` has if its dialect is `dialect`."""
    text = io.StringIO(head, newline="")
    header = select_header(_split_rows(text, dialect), searched_columns, options)
    text.seek(0)
    rows = _split_rows(text, dialect)
    header_row_count = sum(1 for _ in islice(rows, header.rows_above + 1))
    header_end = text.tell()
    sample = list(islice(rows, 1))
    if header.rows_above >= 0 and sample and is_header_underline(sample[0], header):
        header_row_count, header_end, sample = header_row_count + 1, text.tell(), []
    sample += islice(rows, SAMPLE_ROW_COUNT - 1)
    field_counts = Counter(len(row) for row in sample if header.column_count <= len(row) <= MAX_COLUMN_COUNT)
    return TextLayout(
        dialect,
        header,
        0 if header.missing_columns else len(head[:header_end].encode(errors="replace")),
        header_row_count + 1,
        max(field_counts, key=field_counts.__getitem__, default=header.column_count),
    )


def is_header_underline(row: list[str], header: Header) -> bool:
    """Return whether `row` is the dashes that a database client prints under the header."""
    if len(row) == 1 and header.column_count > 1:
        return bool(re.fullmatch(r"-+(?:\+-+)+", row[0]))
    # A shorter run of dashes is a missing value.
    return (
        len(row) >= header.column_count > 0
        and "-" in "".join(row)
        and all(
            not value.strip(" -") and value.count("-") >= len(name.strip())
            for value, name in zip(row, header.names, strict=False)
        )
    )


def _detect_fixed_width(head: str, required_columns: Sequence[str], options: ReadOptions) -> TextLayout | None:
    """Return the layout of sqlcmd's default output, whose dashes mark the columns."""
    lines = list(islice(io.StringIO(head, newline=""), HEADER_SEARCH_ROWS + 1))
    underline_index = next((index for index, line in enumerate(lines) if FIXED_WIDTH_UNDERLINE.fullmatch(line)), 0)
    if not underline_index or options.column_names or options.header_row not in (None, underline_index):
        return None
    ranges = [match.span() for match in re.finditer("-+", lines[underline_index])]
    header_line = lines[underline_index - 1]
    names = [header_line[start:end].strip() for start, end in ranges]
    is_aligned = all(not header_line[end : end + 1].strip() for _, end in ranges)
    # Without padding, the dashes only repeat the lengths of the names.
    is_padded = any(len(name) < end - start for name, (start, end) in zip(names, ranges, strict=True))
    has_separator = any(separator in "".join(lines[:underline_index]) for separator in DEFAULT_SEPARATORS)
    if not (is_aligned and is_padded and all(names)) or has_separator:
        return None
    header = select_header([names], required_columns, ReadOptions(header_row=1))
    return TextLayout(
        CsvDialect(",", None),
        replace(header, rows_above=underline_index - 1),
        len("".join(lines[: underline_index + 1]).encode(errors="replace")),
        underline_index + 2,
        len(names),
        ranges,
    )


def _check_column_count(path: Path, head: str, layout: TextLayout, options: ReadOptions) -> None:
    """Raise `InputError` if none of the first rows has as many fields as `column_names` has names."""
    name_count = len(options.column_names)
    rows = _sample_data_rows(head, layout.dialect, options)
    if rows and not any(len(row) >= name_count and not any(map(str.strip, row[name_count:])) for row in rows):
        raise InputError(
            f"{path}: its first row has {len(rows[0])} values, but {name_count} columns are "
            f"expected. Correct {options.format_setting('column_names')} or `separator`."
        )


def _check_dialect(path: Path, head: str, dialect: CsvDialect, header: Header, options: ReadOptions) -> None:
    """Raise `InputError` if `head` evidently has another separator or quote than `dialect`."""
    lines = list(islice(io.StringIO(head, newline=""), HEADER_SEARCH_ROWS))
    if not options.separator and (separator := _find_other_separator(lines, dialect, header)):
        value = "space" if separator == " " else json.dumps(separator, ensure_ascii=False)
        raise InputError(
            f"{path}: its separator could not be detected. Set "
            f"{options.format_setting('separator', value)}. If it has only one column, set the "
            "separator to `comma`."
        )
    names = [name for name in header.names if name]
    if not options.quote_char and names and all(re.fullmatch("'.*'", name) for name in names):
        raise InputError(
            f"{path}: the names in its header are in single quotes. Set "
            f"{options.format_setting('quote_char', SINGLE_QUOTE_IN_YAML)}."
        )


def _find_other_separator(lines: list[str], dialect: CsvDialect, header: Header) -> str | None:
    """Return a character that splits `lines` into a table where `dialect` does not."""
    text = "".join(lines)
    first_line = next(filter(str.strip, lines), dialect.separator)
    first_line_candidates = []
    if dialect.separator not in first_line:
        first_line_candidates = POSSIBLE_SEPARATOR.findall(first_line)
    other_candidates = []
    if header.column_count <= 1 or dialect.separator not in first_line:
        other_candidates = [character for character in f"{LIKELY_SEPARATORS}{DEFAULT_SEPARATORS} " if character in text]
    for separator in dict.fromkeys([*first_line_candidates, *other_candidates]):
        if separator in (dialect.quote_char, dialect.escape_char):
            continue
        rows = [row for row in replace(dialect, separator=separator).split_rows(lines) if row]
        if separator in first_line_candidates and _is_table(rows):
            return separator
        if header.column_count > 1:
            is_match = _is_table(rows) and _has_numeric_column(rows[:4])
        elif separator == " ":
            # Values of one column hold spaces too, so the table must be most of the rows.
            is_match = any(_has_numeric_column(run) and 2 * len(run) > len(rows) for run in _group_by_field_count(rows))
        else:
            is_match = any(map(_has_numeric_column, _group_by_field_count(rows)))
        if is_match:
            return separator
    return None


def _group_by_field_count(rows: list[list[str]]) -> list[list[list[str]]]:
    """Return the runs of consecutive `rows` that have the same number of fields, above 1."""
    return [list(group) for field_count, group in groupby(rows, len) if field_count > 1]


def _is_table(rows: list[list[str]]) -> bool:
    """Return whether `rows` are a header and rows with as many fields, perhaps above a short footer."""
    body = rows[: max(len(rows) - MAX_FOOTER_ROW_COUNT, 4)]
    field_counts = set(map(len, body))
    return len(body) > 1 and len(field_counts) == 1 and field_counts != {1} and not is_data_row(rows[0])


def _has_numeric_column(rows: list[list[str]]) -> bool:
    """Return whether `rows` are a header of names, over at least one column of numbers or dates."""
    if len(rows) < 2 or any(map(NUMBER_OR_DATE.fullmatch, rows[0])):
        return False
    return any(all(map(NUMBER_OR_DATE.fullmatch, column)) for column in zip(*rows[1:], strict=False))


def find_client_footer_start(block: bytes) -> int:
    """Return the offset of a database client's footer in the file's last `block`, or its length."""
    match = CLIENT_FOOTER.search(block, max(len(block) - MAX_CLIENT_FOOTER_BYTES, 0))
    return match.start() if match else len(block)


def find_last_rows_start(block: bytes, row_count: int, separator: str, grammar: RowGrammar) -> int | None:
    """Return the offset of the last `row_count` rows of `block`, or None if it has fewer.

    Blank rows count, unless they end the block.
    """
    rows = grammar.row_or_line.findall(block)
    while rows and not rows[-1].replace(separator.encode(), b"").strip():
        rows.pop()
    return sum(map(len, rows[:-row_count])) if len(rows) >= row_count else None
