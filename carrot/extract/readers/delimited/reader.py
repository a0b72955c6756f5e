"""Reads delimited text, a block of whole rows at a time."""

import codecs
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from carrot.errors import InputError
from carrot.extract.readers.batch import SourceBatch, TableReader
from carrot.extract.readers.compression import open_uncompressed
from carrot.extract.readers.delimited.block_parser import BlockParser
from carrot.extract.readers.delimited.dialect import (
    AsciiSubstitution,
    RowGrammar,
    contains_whole_rows,
    find_backslash_quote,
    has_inner_quote,
    quote_misquoted_values,
)
from carrot.extract.readers.delimited.layout import (
    MAX_CLIENT_FOOTER_BYTES,
    MAX_FOOTER_BYTES,
    detect_layout,
    find_client_footer_start,
    find_last_rows_start,
)
from carrot.extract.readers.header import HEADER_SEARCH_ROWS, Header
from carrot.extract.readers.options import NO_QUOTE_CHAR, ReadOptions
from carrot.files import MAX_ROW_BYTES

BLOCK_BYTES = 4 << 20
COLUMNS_PER_BLOCK, MAX_BLOCK_COUNT = 250, 4
# The bytes that the layout is detected from. The larger size applies if the smaller holds too few rows.
HEAD_BYTES = 1 << 20
WIDE_HEAD_BYTES = 8 << 20
SEPARATOR_LINE = re.compile(rb'"?sep=([\t -~])"?[,;\t ]*(?:\r\n|\r|\n)', re.IGNORECASE)


class DelimitedReader(TableReader):
    """Reads a text file, which may be compressed, and must be closed. `read_header` sets `layout`.

    The file is transcoded to UTF-8 and appended to `_unread`. Each batch consumes the whole rows at the start of that
    buffer, except for the last bytes, which may turn out to be a footer.
    """

    def __init__(self, path: Path, options: ReadOptions) -> None:
        self.path, self._options = path, options
        with ExitStack() as stack:
            self._file = stack.enter_context(pa.OSFile(bytes(path)))
            self._stream = open_uncompressed(path, self._file, stack)
            self.close = stack.pop_all().close
        self._size = max(self._file.size(), 1)
        if options.encoding != "utf-8":
            self._stream = pa.transcoding_input_stream(pa.input_stream(self._stream), options.encoding, "utf-8")
        self._unread = b""
        self._is_at_end = False
        self._next_row = 1
        # Whether a quoted value has spanned lines, so that a line end may not be a row end.
        self._is_multiline = False
        # With `options.byte_range`, the offset at which reading stops.
        self._end_offset: int | None = None

    def read_header(self, required_columns: Sequence[str]) -> Header:
        self._fill_buffer(HEAD_BYTES)
        if not self._is_at_end and _count_lines(self._unread) <= HEADER_SEARCH_ROWS:
            self._fill_buffer(WIDE_HEAD_BYTES - HEAD_BYTES)
        head_bytes = len(self._unread)
        self._unread = self._unread.removeprefix(codecs.BOM_UTF8)
        options = self._options
        # A spreadsheet obeys this line and does not show it, so it does not count as a row.
        if separator_line := SEPARATOR_LINE.match(self._unread):
            options = replace(options, separator=options.separator or separator_line[1].decode())
            self._unread = self._unread[separator_line.end() :]
        # A partial last line could be mistaken for a complete header.
        head = self._unread[: self._find_last_line_end(len(self._unread))]
        # In UTF-16, even the first line has NUL bytes, so the detected layout would be wrong.
        if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise InputError(self._format_encoding_error(1))
        self.layout = layout = detect_layout(
            self.path, head.decode(errors="surrogateescape"), required_columns, options
        )
        self._substitution = AsciiSubstitution(layout.dialect)
        self._dialect = self._substitution.dialect
        self._grammar = RowGrammar(self._dialect, layout.header.column_count)
        header_block = head if layout.header.missing_columns else head[: layout.header_bytes]
        header_block = self._substitution.swap_bytes(header_block)
        self._validate_and_strip_nuls(header_block)
        if not layout.header.column_count and self._unread.strip():
            raise InputError(
                f"{self.path} has no header within its first {HEADER_SEARCH_ROWS} rows and "
                f"{WIDE_HEAD_BYTES >> 20} MB. Check the file's line ends, its first rows, and "
                f"{options.format_setting('header_row')}."
            )
        if not layout.header.missing_columns and self._has_quote_or_escape(header_block):
            self._check_backslash_quotes(header_block)
            self._check_quotes_and_find_end(header_block)
        self._unread = self._unread[layout.header_bytes :]
        if byte_range := options.byte_range:
            start = min(max(byte_range[0], head_bytes - len(self._unread)), self._file.size())
            self._file.seek(start)
            self._unread, self._is_at_end, self._end_offset = b"", False, max(byte_range[1], start)
        self._next_row = layout.first_row_number
        return layout.header

    def read_batches(self, column_indices: dict[str, int]) -> Iterator[SourceBatch]:
        parser = BlockParser(self.layout, self._dialect, column_indices)
        # The consumer has a fixed cost for each column of each batch, so a wide table gets larger batches.
        block_count = min(1 + len(column_indices) // COLUMNS_PER_BLOCK, MAX_BLOCK_COUNT)
        has_footer = self._end_offset is None or self._end_offset >= self._file.size()
        reserved_bytes = MAX_FOOTER_BYTES if self._options.skip_footer_rows else MAX_CLIENT_FOOTER_BYTES
        offset = 0
        while self._unread or not self._is_at_end:
            self._fill_buffer(BLOCK_BYTES * block_count)
            if self._is_at_end and has_footer:
                self._remove_footer()
                has_footer = False
            end = max(len(self._unread) - (0 if self._is_at_end else reserved_bytes), 0)
            if batch := self._consume_batch(parser, self._find_last_line_end(end)):
                file_fraction, offset = (self._file.tell() - offset) / self._size, self._file.tell()
                yield replace(batch, file_fraction=file_fraction)
            elif self._unread and (self._is_at_end or end > MAX_ROW_BYTES):
                self._raise_incomplete_row()

    def _fill_buffer(self, size: int) -> None:
        """Append `size` bytes to `_unread`, or all that are left and a final line end."""
        while size and not self._is_at_end:
            limit = size if self._end_offset is None else self._end_offset - self._file.tell()
            try:
                data = self._stream.read(min(size, limit))
            except UnicodeError:
                raise InputError(self._format_encoding_error(None)) from None
            self._unread += data
            size -= len(data)
            self._is_at_end = not data
            if self._is_at_end and self._unread and not self._unread.endswith(b"\n"):
                self._unread += b"\n"

    def _find_last_line_end(self, end: int) -> int:
        """Return the offset after the last line end within the first `end` bytes of `_unread`."""
        line_feed = self._unread.rfind(b"\n", 0, end)
        if end and not (self._is_at_end and end >= len(self._unread)):
            # A final CR may be half of a CRLF.
            end = min(end, len(self._unread)) - 1
        return max(line_feed, self._unread.rfind(b"\r", line_feed + 1, end)) + 1

    def _remove_footer(self) -> None:
        """Remove `skip_footer_rows` and any database client's row count from the end of `_unread`."""
        if row_count := self._options.skip_footer_rows:
            block = self._substitution.swap_bytes(self._unread)
            end = find_last_rows_start(block, row_count, self._dialect.separator, self._grammar)
            if end is None and (self._next_row > self.layout.first_row_number or self._options.byte_range):
                raise InputError(
                    f"{self.path}: its last {row_count} rows exceed {MAX_FOOTER_BYTES >> 20} MB. "
                    f"Reduce {self._options.format_setting('skip_footer_rows')}."
                )
            # A stray quote could join rows of data to the footer.
            self._check_quotes_and_find_end(block)
            self._unread = self._substitution.swap_bytes(block[: end or 0])
        self._unread = self._unread[: find_client_footer_start(self._unread)]

    def _consume_batch(self, parser: BlockParser, end: int) -> SourceBatch | None:
        """Consume the whole rows in the first `end` bytes of `_unread`. None if there are none."""
        block = self._substitution.swap_bytes(self._unread[:end])
        has_quotes = self._has_quote_or_escape(block)
        if has_quotes and self._is_multiline:
            rows_end = self._check_quotes_and_find_end(block)
            end -= len(self._substitution.swap_bytes(block[rows_end:]))
            block = block[:rows_end]
        if not block:
            return None
        text = self._validate_and_strip_nuls(block)
        if has_quotes:
            text = self._dialect.preserve_literal_escapes(text)
            if self._dialect.quote_char and has_inner_quote(text, self._dialect):
                text = quote_misquoted_values(text, self._dialect, self._grammar)
        batch = parser.parse_block(text, self._next_row)
        if has_quotes:
            # Arrow reads the rows after an unclosed quote as part of its value. So once a quote spans lines,
            # blocks are split by a slower scan that checks how each value ends.
            if not self._is_multiline and not self._has_row_per_line(block, batch.consumed_row_count):
                self._is_multiline = True
                return self._consume_batch(parser, end)
            self._check_backslash_quotes(block)
        self._unread = self._unread[end:]
        self._next_row += batch.consumed_row_count
        columns = {key: self._substitution.swap_values(values) for key, values in batch.columns.items()}
        return parser.drop_repeated_headers(replace(batch, columns=columns))

    def _has_quote_or_escape(self, block: bytes) -> bool:
        """Return whether `block` holds the quote or the escape character."""
        characters = (self._dialect.quote_char, self._dialect.escape_char)
        return any(character.encode() in block for character in characters if character)

    def _has_row_per_line(self, block: bytes, row_count: int) -> bool:
        """Return whether `block` has `row_count` lines, of which the last is a complete row."""
        end = len(block)
        while end and block[end - 1] in b"\r\n":
            end -= 1
        line_feed = block.rfind(b"\n", 0, end)
        last_line = block[max(line_feed, block.rfind(b"\r", line_feed + 1, end)) + 1 :]
        return row_count == _count_lines(block) and bool(self._grammar.row.match(last_line))

    def _check_quotes_and_find_end(self, block: bytes) -> int:
        """Return the offset after the last whole row of `block`.

        Raises:
            InputError: `quote_char` is unset, and a quoted value holds what look like rows.
        """
        offset, pattern = 0, self._grammar.next_suspect_row
        while (match := pattern.match(block, offset)) and match[1]:
            offset = match.end()
            if not self._options.quote_char and contains_whole_rows(match[1], self._dialect, self.layout.header):
                self._check_backslash_quotes(block[:offset])
                raise InputError(self._format_stray_quote_error(block, match))
        return match.end() if match else offset

    def _get_row_number(self, block: bytes, offset: int) -> int:
        return self._next_row + len(self._grammar.row_or_line.findall(block, 0, offset))

    def _check_backslash_quotes(self, block: bytes) -> None:
        """Raise `InputError` if a row of `block` is valid only with a backslash as `escape_char`."""
        offset = find_backslash_quote(block, self._dialect, self._grammar)
        if offset is not None:
            raise InputError(
                f"{self.path}, row {self._get_row_number(block, offset)}: a backslash precedes a "
                f"quote inside a value. Set {self._options.format_setting('escape_char', r"'\'")}."
            )

    def _validate_and_strip_nuls(self, block: bytes) -> bytes:
        """Return `block` without the NUL bytes that are whole values, as bcp writes empty text.

        Raises:
            InputError: `block` holds any other NUL, or is not UTF-8.
        """
        if (offset := block.find(b"\0")) >= 0:
            boundary = re.escape(f"{self._dialect.separator}{self._dialect.quote_char or ''}\r\n ")
            block = re.sub(f"\0(?<![^{boundary}]\0)(?=[{boundary}])".encode(), b"", block)
            offset = block.find(b"\0")
        if offset < 0 and not block.isascii():
            try:
                block.decode()
            except UnicodeDecodeError as error:
                offset = error.start
        if offset >= 0:
            message = self._format_encoding_error(self._next_row + _count_lines(block[:offset]))
            if block[offset] == 0:
                message += " If that is right, remove the NUL character there."
            raise InputError(message)
        return block

    def _format_encoding_error(self, row: int | None) -> str:
        location = f"{self.path}, near row {row}" if row else str(self.path)
        return (
            f"{location}: not valid {self._options.encoding} text. Set "
            f"{self._options.format_setting('encoding')} to the one that the file was saved in, "
            "such as cp1252 or utf-16, or save it as UTF-8."
        )

    def _format_stray_quote_error(self, block: bytes, match: re.Match[bytes]) -> str:
        format_setting = self._options.format_setting
        return (
            f"{self.path}, row {self._get_row_number(block, match.start(1))}: a quoted value spans "
            f"{_count_lines(match[1]):,} lines that are also well-formed rows. If quotes are text "
            f"in this file, set {format_setting('quote_char', NO_QUOTE_CHAR)}. If it is one "
            f"value, set {format_setting('quote_char', "'\"'")}."
        )

    def _raise_incomplete_row(self) -> None:
        location = f"{self.path}, row {self._next_row}"
        if not self._is_multiline:
            raise InputError(f"{location}: longer than {MAX_ROW_BYTES >> 20} MB. Check the file's line ends.")
        head = self._unread[: self._find_last_line_end(BLOCK_BYTES + HEAD_BYTES)]
        self._check_backslash_quotes(self._substitution.swap_bytes(head))
        raise InputError(
            f"{location}: an unclosed quote. Close or remove the quote that opens a value there; "
            'a quote inside a quoted value is written twice (""). If quotes are text in this '
            f"file, set {self._options.format_setting('quote_char', NO_QUOTE_CHAR)}."
        )


def _count_lines(block: bytes) -> int:
    """Return the number of line ends in `block`: LF, CR or CRLF."""
    text = np.frombuffer(block, np.uint8)
    is_line_feed = text == ord("\n")
    count = np.count_nonzero(is_line_feed)
    if b"\r" in block:
        is_return = text == ord("\r")
        count += np.count_nonzero(is_return) - np.count_nonzero(is_return[:-1] & is_line_feed[1:])
    return int(count)
