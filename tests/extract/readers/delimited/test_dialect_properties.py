"""Property tests: `read_table` reads what Python's csv module writes, in any dialect."""

import csv
import io
import re
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

from hypothesis import assume, given, settings
from hypothesis import strategies as st

from carrot.errors import InputError
from carrot.extract.readers.delimited import reader
from carrot.extract.readers.options import FILE_KEYS, ReadOptions
from carrot.extract.readers.table import read_table, split_into_byte_ranges
from tests.support.delimited import COMPRESSORS, read_text_table

COLUMN_NAMES = ["id", "note", "code", "unit"]
OPTION_KEY_PATTERN = re.compile("|".join(f"`{key}" for key in FILE_KEYS))
ALPHABET = "ab1 ,;\t|^¦§\"'«\\¬\r\né\x01\x02"


@dataclass
class Sample:
    rows: list[list[str]]
    content: bytes
    suffix: str
    options: dict
    block_bytes: int


@st.composite
def generate_sample(draw, encodings=("utf-8", "utf-16", "cp1252"), suffixes=tuple(COMPRESSORS)):
    separator = draw(st.sampled_from(",;\t|^¦ \x01"))
    quote_char = draw(st.sampled_from(['"', '"', "'", "«", None]))
    escape_char = draw(st.sampled_from([None, None, "\\", "¬"]))
    is_literal = not quote_char and not escape_char
    alphabet = [character for character in ALPHABET if not (is_literal and character in f"{separator}\r\n")]
    column_count = draw(st.integers(2, len(COLUMN_NAMES)))
    values = st.lists(st.text(alphabet, max_size=6), min_size=column_count - 1, max_size=column_count - 1)
    row_count = draw(st.sampled_from([1, 2, 15]))
    rows = [COLUMN_NAMES[:column_count]]
    for number, row in enumerate(draw(st.lists(values, min_size=row_count, max_size=row_count))):
        rows.append([str(number), *row])

    line_end = draw(st.sampled_from(["\n", "\r\n", "\r"]))
    quotings = [csv.QUOTE_MINIMAL, csv.QUOTE_ALL] if quote_char else [csv.QUOTE_NONE]
    has_header, title_count = draw(st.booleans()), draw(st.integers(0, 2))
    footer_count = draw(st.integers(0, 2))
    text = io.StringIO()
    text.write(f"Title{line_end}" * title_count if has_header else "")
    csv.writer(
        text,
        delimiter=separator,
        quotechar=quote_char,
        escapechar=escape_char,
        doublequote=not escape_char or draw(st.booleans()),
        quoting=draw(st.sampled_from(quotings)),
        lineterminator=line_end,
    ).writerows(rows if has_header else rows[1:])
    text.write(f"Note{line_end}" * footer_count)

    encoding, suffix = draw(st.sampled_from(encodings)), draw(st.sampled_from(suffixes))
    options = {
        "encoding": encoding,
        "separator": separator,
        "quote_char": quote_char or "none",
        "escape_char": escape_char,
        "skip_footer_rows": footer_count,
    } | ({"header_row": title_count + 1} if has_header else {"column_names": rows[0]})
    content = COMPRESSORS[suffix](text.getvalue().encode(encoding))
    return Sample(rows, content, suffix, options, draw(st.sampled_from([3, 17, 4096])))


@contextmanager
def write_sample(sample):
    """Write `sample` and yield its path, with the reader's block sizes patched so that rows span blocks."""
    with (
        TemporaryDirectory() as directory,
        patch.multiple(reader, BLOCK_BYTES=sample.block_bytes, HEAD_BYTES=128, WIDE_HEAD_BYTES=128),
        patch.multiple(reader, MAX_CLIENT_FOOTER_BYTES=1, MAX_FOOTER_BYTES=13),
    ):
        path = Path(directory, f"t.csv{sample.suffix}")
        path.write_bytes(sample.content)
        yield path


@settings(max_examples=120)
@given(generate_sample(), st.booleans())
def test_read_table_with_matching_options_round_trips(sample, has_required_columns):
    columns = sample.rows[0] if has_required_columns else ()
    with write_sample(sample) as path:
        assert read_text_table(path, columns, **sample.options) == sample.rows


@settings(max_examples=120)
@given(generate_sample(), st.booleans())
def test_read_table_without_options_round_trips_or_error_names_option(sample, has_required_columns):
    options, columns = sample.options, sample.rows[0] if has_required_columns else ()
    text = "".join(value for row in sample.rows for value in row)
    # Some files are also valid in the default dialect, so their dialect cannot be detected.
    assume(options["quote_char"] == '"' or not set(text) & {'"', options["quote_char"]})
    assume(not options["escape_char"] or not set(text) & set(f"{options['escape_char']}\r\n"))
    assume(options["escape_char"] != "¬" or not set(text) & {'"', options["separator"]})
    # `read_table` detects a missing header only through the required columns.
    assume(columns or "header_row" in options)
    # Without required columns, space-separated text is also a valid single column.
    assume(columns or options["separator"] != " ")
    with write_sample(sample) as path:
        try:
            assert read_text_table(path, columns) == sample.rows
        except InputError as error:
            assert OPTION_KEY_PATTERN.search(str(error))


@settings(max_examples=40)
@given(generate_sample(encodings=["utf-8"], suffixes=[""]), st.integers(2, 5))
def test_read_table_in_byte_ranges_round_trips_or_fails(sample, range_count):
    with write_sample(sample) as path, patch("carrot.extract.readers.table.MIN_RANGE_BYTES", 1):
        byte_ranges = split_into_byte_ranges(path, ReadOptions(**sample.options), range_count)
        assume(byte_ranges)
        rows, row_count = sample.rows[:1], 1
        try:
            for byte_range in byte_ranges:
                options = ReadOptions(**sample.options, byte_range=byte_range)
                for batch in read_table(path, rows[0], options):
                    row_count += batch.input_row_count
                    rows += map(list, zip(*(column.to_pylist() for column in batch.columns.values()), strict=True))
        except InputError:
            # The caller then reads the whole file.
            assume(False)
    assert (rows, row_count) == (sample.rows, len(sample.rows))
