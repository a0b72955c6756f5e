"""The separator, quote and escape characters of delimited text, and the grammar that they give."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from carrot.config.reader_defaults import NA_VALUES
from carrot.extract.readers.header import NUMBER_OR_DATE, Header

DEFAULT_SEPARATORS = ",\t;|"
LINE_END = r"(?:\r\n|\r|\n)"
PLACEHOLDERS = "\x01\x02\x03\x04\x05\x06"
# The arrays for a slice of this size stay in the processor's cache.
SCAN_BYTES = 128 << 10
NUMBER_OR_CODE = re.compile(rf"{NUMBER_OR_DATE.pattern}|\s*[^\s\d]*\d\S*\s*")


@dataclass(frozen=True)
class CsvDialect:
    """The special characters of delimited text. None means that the file has no such character."""

    separator: str
    quote_char: str | None = '"'
    escape_char: str | None = None

    def split_rows(self, lines: Iterable[str]) -> Iterator[list[str]]:
        """Parse `lines` in Python, consuming no line past the row last returned."""
        if self.escape_char:
            lines = (self._escape_pattern.sub(r"\1\2\2", line) for line in lines)
        with suppress(csv.Error):
            yield from csv.reader(
                lines,
                delimiter=self.separator,
                quotechar=self.quote_char,
                escapechar=self.escape_char,
                quoting=csv.QUOTE_MINIMAL if self.quote_char else csv.QUOTE_NONE,
            )

    def preserve_literal_escapes(self, block: bytes) -> bytes:
        r"""Double each `escape_char` before an ordinary character, so that `\N` and `C:\x` stay."""
        if not self.escape_char or self.escape_char.encode() not in block:
            return block
        return self._escape_pattern.sub(r"\1\2\2", block.decode()).encode()

    @cached_property
    def _escape_pattern(self) -> re.Pattern[str]:
        escape = re.escape(self.escape_char or "")
        special = re.escape(self.separator + (self.quote_char or '"'))
        return re.compile(rf"({escape}[{escape}{special}\r\n])|({escape})")


class AsciiSubstitution:
    """Swaps each character of a dialect that Arrow's parser does not accept with a control byte.

    A swap is its own inverse, so a control byte that the file really holds survives too.
    """

    def __init__(self, dialect: CsvDialect) -> None:
        characters = (dialect.separator, dialect.quote_char, dialect.escape_char)
        unused = (placeholder for placeholder in PLACEHOLDERS if placeholder not in characters)
        swaps = {character: next(unused) for character in characters if character and not 0 < ord(character) < 128}
        quote_char, escape_char = (swaps.get(char, char) if char else None for char in characters[1:])
        self.dialect = CsvDialect(swaps.get(dialect.separator, dialect.separator), quote_char, escape_char)
        self._pairs = [(original.encode(), byte.encode()) for original, byte in swaps.items()]

    def swap_bytes(self, block: bytes) -> bytes:
        """Return `block` with each such character and its control byte exchanged."""
        for original, placeholder in self._pairs:
            parts = block.split(placeholder)
            block = original.join(part.replace(original, placeholder) for part in parts)
        return block

    def swap_values(self, values: pa.Array) -> pa.Array:
        """Apply the exchange of `swap_bytes` to each of the strings `values`."""
        for original, placeholder in self._pairs:
            # 0xFF is the temporary value of the exchange, since it does not occur in UTF-8.
            steps = ((placeholder, b"\xff"), (original, placeholder), (b"\xff", original))
            binary = values.view(pa.binary())
            for old, new in steps:
                binary = pc.replace_substring(binary, old, new)
            values = binary.view(pa.string())
        return values


class RowGrammar:
    """Regular expressions for the rows of a dialect of ASCII characters, compiled on first use."""

    def __init__(self, dialect: CsvDialect, column_count: int = 1) -> None:
        # In a pattern, an absent character is 0xFF, which UTF-8 does not have.
        separator, quote, escape = (
            rf"\x{ord(character or '\xff'):02x}"
            for character in (dialect.separator, dialect.quote_char, dialect.escape_char)
        )
        self._quote, self._escape = quote, escape
        boundary = rf"{separator}\r\n"
        # A negated class of one character is several times faster than one of two.
        special = quote + escape if dialect.escape_char else quote
        escaped = rf"{escape}[\s\S]"
        escaped_in_line = rf"{escape}[^\r\n]"
        quoted = rf"{quote}(?:[^{special}]++|{quote}{quote}|{escaped})*+{quote}"
        quoted_line = rf"{quote}(?:[^{special}\r\n]++|{quote}{quote}|{escaped_in_line})*+{quote}"
        closed = rf"{quoted}(?= *[{boundary}])"
        # A quote opens a value only at its start.
        unquoted = rf"[^{special}\r\n]++|(?<=[^{boundary}]){quote}"
        if dialect.escape_char:
            unquoted += rf"|{escaped}{quote}*+"
        self._row = rf"(?:{unquoted}|{closed}|{quoted_line})*+{LINE_END}"
        short_line = rf"[\r\n](?!(?:[^{boundary}]*+{separator}){{{max(column_count - 1, 0)}}})"
        short_text = rf"[^{special}\r\n]++|{quote}{quote}|{escaped}|{short_line}"
        short_closed = rf"{quote}(?:{short_text})*+{quote}(?= *[{boundary}])"
        self._plain_row = rf"(?:{unquoted}|{short_closed}|{quoted_line})*+{LINE_END}"
        strict_value = rf"(?:{quoted}|(?:[^{special}{boundary}]++|{escaped})*+)"
        self._strict_row = rf"{strict_value}(?: *{separator}{strict_value})*+ *{LINE_END}"
        unclosed = rf"{quoted_line}(?:[^{escape}{boundary}]++|{escaped})*+"
        self._misquoted_value = rf"((?:{unquoted}|{closed}|[\r\n])*+)({unclosed})?"

    @cached_property
    def row(self) -> re.Pattern[bytes]:
        """The pattern of one row. A value that spans lines must end at its closing quote."""
        return re.compile(self._row.encode())

    @cached_property
    def row_or_line(self) -> re.Pattern[bytes]:
        """The pattern of one row or, where there is no valid row, of one line."""
        return re.compile(rf"{self._row}|[^\r\n]*+{LINE_END}".encode())

    @cached_property
    def next_suspect_row(self) -> re.Pattern[bytes]:
        """The pattern of any whole rows, then as group 1 a row that has a line of `column_count` fields in quotes."""
        return re.compile(rf"(?:{self._plain_row})*+({self._row})?".encode())

    @cached_property
    def strict_row(self) -> re.Pattern[bytes]:
        """The pattern of one row in which each quote encloses a whole value, or is doubled or escaped."""
        return re.compile(self._strict_row.encode())

    @cached_property
    def misquoted_value(self) -> re.Pattern[bytes]:
        """The pattern of any valid text, then as group 2 a value that continues after its closing quote."""
        return re.compile(self._misquoted_value.encode())

    @cached_property
    def unescaped_quote(self) -> re.Pattern[bytes]:
        """The pattern of an escaped character as group 1, or of a quote as group 2."""
        return re.compile(rf"({self._escape}[\s\S])|({self._quote})".encode())


@dataclass(frozen=True)
class _Field:
    """A field of a physical line, as it would be read if the multi-line quotes were text."""

    text: str
    is_in_quotes: bool


def has_inner_quote(block: bytes, dialect: CsvDialect) -> bool:
    """Return whether a quote touches neither a separator, a control byte nor another quote."""
    text = np.frombuffer(block, np.uint8)
    for start in range(0, len(text), SCAN_BYTES):
        part = text[start : start + SCAN_BYTES + 2]
        is_quote = part == ord(dialect.quote_char or "\0")
        is_boundary = part == ord(dialect.separator)
        is_boundary |= part <= ord("\r")
        is_boundary |= is_quote
        if (is_quote[1:-1] > (is_boundary[:-2] | is_boundary[2:])).any():
            return True
    return False


def quote_misquoted_values(block: bytes, dialect: CsvDialect, grammar: RowGrammar) -> bytes:
    """Quote each value such as `"Big" toe`, so that it is read as typed and loses no quote."""
    quote = (dialect.quote_char or "").encode()

    def quote_value(match: re.Match[bytes]) -> bytes:
        if not match[2]:
            return match[0]
        return match[1] + quote + grammar.unescaped_quote.sub(rb"\1\2\2", match[2]) + quote

    return grammar.misquoted_value.sub(quote_value, block)


def find_backslash_quote(block: bytes, dialect: CsvDialect, grammar: RowGrammar) -> int | None:
    """Return the offset of the first row that is valid only if a backslash escapes quotes."""
    if dialect.escape_char or not dialect.quote_char or b"\\" not in block:
        return None
    escaped_quote = f"\\{dialect.quote_char}".encode()
    if "\\" in (dialect.separator, dialect.quote_char) or escaped_quote not in block:
        return None
    escaped_row = RowGrammar(replace(dialect, escape_char="\\")).strict_row
    for row in grammar.row_or_line.finditer(block):
        if escaped_quote in row[0] or not grammar.row.fullmatch(row[0]):
            match = escaped_row.match(block, row.start())
            is_escaped = match is not None and escaped_quote in match[0]
            if is_escaped and not grammar.strict_row.match(block, row.start()):
                return row.start()
    return None


def contains_whole_rows(row: bytes, dialect: CsvDialect, header: Header) -> bool:
    """Return whether at least two, and half, of the lines of a multi-line `row` are rows too.

    A line is a row if it has the header's number of fields, unless it has plain text in every column
    where `row` has a number, a date or a code.
    """
    separator, min_separator_count = dialect.separator.encode(), header.column_count - 1
    if row.count(separator) < 2 * min_separator_count:
        return False
    separator_counts = [line.count(separator) for line in row.splitlines() if line.strip()]
    min_row_count = max(2, len(separator_counts) / 2)
    if sum(count >= min_separator_count for count in separator_counts) < min_row_count:
        return False

    text = io.StringIO(row.decode(errors="replace"), newline="")
    if not (values := next(dialect.split_rows(text), None)):
        # A value exceeds the field size limit of Python's parser, so the counts alone decide.
        return True
    if len(lines := _split_lines(values, dialect.separator)) < 2:
        return False
    first_line, *middle_lines, last_line = lines
    leading = [field.text for field in first_line if not field.is_in_quotes]
    trailing = [field.text for field in last_line if not field.is_in_quotes]

    def is_row(line: list[_Field], leading: Sequence[str], trailing: Sequence[str]) -> bool:
        values = [field.text for field in line]
        # The value that opens the quote often holds a separator as well.
        is_too_long = line is not first_line and any(map(str.strip, values[len(header.names) :]))
        if is_too_long or len(values) < header.column_count:
            return False
        pairs = [*zip(leading, values, strict=False), *zip(reversed(trailing), reversed(values), strict=False)]
        compared = [
            value for other, value in pairs if NUMBER_OR_CODE.fullmatch(other) and value.strip() not in ("", *NA_VALUES)
        ]
        return not compared or any(map(NUMBER_OR_CODE.fullmatch, compared))

    row_count = is_row(first_line, (), trailing) + is_row(last_line, leading, ())
    row_count += sum(is_row(line, leading, trailing) for line in middle_lines)
    return row_count >= min_row_count


def _split_lines(values: Sequence[str], separator: str) -> list[list[_Field]]:
    """Return the fields of each physical line of the row that was parsed into `values`."""
    lines: list[list[_Field]] = [[]]
    for value in values:
        first_line, *later_lines = re.split(LINE_END, value)
        if later_lines:
            lines[-1] += [_Field(text, True) for text in first_line.split(separator)]
            lines += [[_Field(text, True) for text in line.split(separator)] for line in later_lines]
        else:
            lines[-1].append(_Field(value, False))
    return lines
