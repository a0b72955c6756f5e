"""Reads published tables. In each function, a `separator` of None means that the file is Parquet.

`scan_file` streams typed batches from any file, which users may have edited. It uses Arrow, which reports a row with
too many fields where Polars would accept it. `scan_as_text` is for recovery from carrot's own files. It uses Polars,
which is lazy, and which read 400,000 rows 3 times as fast as `scan_file` and counted them 15 times as fast.
"""

import csv
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import polars as pl
import pyarrow as pa
from pyarrow.csv import ConvertOptions, ParseOptions, ReadOptions, read_csv

from carrot.errors import CarrotError
from carrot.files import MAX_ROW_BYTES, start_readahead
from carrot.load.table_data import ARROW_TYPES
from carrot.load.table_spec import ColumnSpec

BLOCK_BYTES = 2 << 20
MAX_HEADER_LENGTH = 1 << 16
# Rows that other loaders wrote may have ids beyond 32 bits.
SCANNED_TYPES = ARROW_TYPES | {"integer": pa.int64()}


def read_column_names(path: Path, separator: str | None) -> list[str]:
    """Return the file's column names, in lower case."""
    if separator is None:
        from pyarrow.parquet import read_schema

        with _translate_errors(path):
            return [name.lower() for name in read_schema(path).names]
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        return next(csv.reader([file.readline(MAX_HEADER_LENGTH).lower()], delimiter=separator), [])


def scan_as_text(path: Path, separator: str | None) -> pl.LazyFrame:
    """Return all columns of the file as strings."""
    if separator is None:
        timestamps = pl.col(pl.Datetime).cast(pl.Datetime("ms"))
        return pl.scan_parquet(path, glob=False).with_columns(timestamps).cast(pl.String)
    return pl.scan_csv(path, separator=separator, infer_schema=False, glob=False)


def scan_file(path: Path, separator: str | None, columns: Sequence[ColumnSpec]) -> Iterator[pa.RecordBatch]:
    """Yield batches of `columns`.

    In delimited text, a column has its `SCANNED_TYPES` type, or may have the null type while it is empty. If any value
    in a batch cannot be converted, all columns of that batch are strings.

    Raises:
        CarrotError: The file is damaged, is not UTF-8, or has a row with the wrong number of fields.
    """
    types = {column.name: SCANNED_TYPES[column.data_type] for column in columns}
    if separator is not None:
        yield from _scan_delimited(path, separator, types)
        return
    from pyarrow.parquet import ParquetFile

    with _translate_errors(path), ParquetFile(path) as file:
        names = [name for name in file.schema_arrow.names if name.lower() in types]
        for batch in file.iter_batches(columns=names, use_threads=False):
            yield batch.rename_columns([name.lower() for name in names])


def _scan_delimited(path: Path, separator: str, types: dict[str, pa.DataType]) -> Iterator[pa.RecordBatch]:
    # Most columns are empty throughout, and Arrow confirms that faster than it converts them.
    expected_types = dict.fromkeys(types, pa.null())
    # `row_count` includes the header.
    column_names, row_count = read_column_names(path, separator), 0
    for block in _read_blocks(path):
        header_row_count = 0 if row_count else 1
        parse_as = partial(_parse_block, block, separator, column_names, header_row_count)
        try:
            table = parse_as(expected_types)
        except pa.ArrowInvalid:
            try:
                table = parse_as(types)
            except pa.ArrowInvalid:
                with _translate_errors(path, row_count):
                    table = parse_as(dict.fromkeys(types, pa.string()))
            expected_types |= {name: types[name] for name in types if table[name].null_count < len(table)}
        row_count += header_row_count + len(table)
        yield from table.to_batches()


def _read_blocks(path: Path) -> Iterator[bytes]:
    """Yield blocks of about `BLOCK_BYTES`, each ending at a line break outside quotes."""
    with path.open("rb") as file:
        while True:
            # The line break is located first, so that one read gives the block with no copy.
            start = file.tell()
            file.seek(BLOCK_BYTES, os.SEEK_CUR)
            size = BLOCK_BYTES + len(file.readline())
            file.seek(start)
            if not (block := file.read(size)):
                return
            start_readahead(file, 8 * BLOCK_BYTES)
            lines, is_in_quotes = [block], b'"' in block and block.count(b'"') % 2 == 1
            while is_in_quotes and size < MAX_ROW_BYTES and (line := file.readline()):
                lines.append(line)
                is_in_quotes, size = line.count(b'"') % 2 == 0, size + len(line)
            yield b"".join(lines)


def _parse_block(
    block: bytes, separator: str, column_names: list[str], skip_rows: int, types: dict[str, pa.DataType]
) -> pa.Table:
    has_quotes = b'"' in block
    return read_csv(
        pa.BufferReader(block if block.endswith(b"\n") else block + b"\n"),
        ReadOptions(use_threads=False, block_size=len(block) + 2, column_names=column_names, skip_rows=skip_rows),
        ParseOptions(delimiter=separator, quote_char='"' if has_quotes else False, newlines_in_values=has_quotes),
        ConvertOptions(column_types=types, include_columns=[*types], null_values=[""], strings_can_be_null=True),
    )


@contextmanager
def _translate_errors(path: Path, row_offset: int = 0) -> Iterator[None]:
    """Replace an Arrow error, which may quote a row, by a `CarrotError` that has only the row number."""
    try:
        yield
    except pa.ArrowException as error:
        message = f"{path} is damaged"
        if match := re.search(r"Row #([0-9]+)", str(error)):
            cause = "it is not UTF-8" if "UTF8" in str(error) else "the wrong number of fields"
            message = f"{path}, row {row_offset + int(match[1])}: {cause}"
        raise CarrotError(f"{message}. Correct the file or, if carrot created it, run `carrot etl`.") from None
