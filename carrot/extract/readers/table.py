"""The entry point for reading a table file: chooses its reader, and reports read failures as `InputError`."""

import os
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import pyarrow as pa

from carrot.engine.concurrency import prefetch
from carrot.errors import InputError
from carrot.extract.readers.batch import SourceBatch, TableReader
from carrot.extract.readers.binary.isolation import IsolatedReader
from carrot.extract.readers.compression import ZIP_ERRORS, decompress_temporarily, get_uncompressed_name, is_compressed
from carrot.extract.readers.delimited.reader import DelimitedReader
from carrot.extract.readers.formats import is_binary, is_parquet, make_corrupt_file_error
from carrot.extract.readers.options import ReadOptions
from carrot.files import MAX_ROW_BYTES

type ByteRange = tuple[int, int]

DEFAULT_OPTIONS = ReadOptions()
# Inside a compressed file, these would otherwise be read as delimited text.
NON_TABLE_SUFFIXES = (".json", ".jsonl", ".ndjson", ".xml", ".tar", ".zip")
MIN_RANGE_BYTES = 16 << 20


@dataclass(frozen=True)
class OpenTable:
    """A table whose header has been read.

    Attributes:
        column_names: All names in the header, as written.
        rows_above: The number of rows above the header, or -1 if the file has no header row.
        column_indices: For each key of a batch's `columns`, its index in `column_names`.
        separator: The separator of delimited text, or a comma for any other format.
        batches: The rows. They can be iterated once, while the table is open.
    """

    column_names: list[str]
    rows_above: int
    column_indices: dict[str, int]
    separator: str
    batches: Iterator[SourceBatch]


@contextmanager
def open_table(
    path: Path, columns: Sequence[str], options: ReadOptions = DEFAULT_OPTIONS, all_columns: bool = False
) -> Iterator[OpenTable]:
    """Open the table at `path`, and read its header.

    Args:
        columns: The required columns, which are the keys of each batch. The header is the row that has them. With
            none, it is the first row below any titles.
        all_columns: Whether to read the other columns too. `OpenTable.column_indices` gives their keys.

    Raises:
        InputError: The file cannot be read, or lacks one of `columns`.
    """
    with ExitStack() as stack:
        with _translate_errors(path):
            reader = _open_reader(path, options, stack)
            header = reader.read_header(columns)
        column_indices = header.get_column_indices(path, columns, all_columns, options)
        separator = reader.layout.dialect.separator if isinstance(reader, DelimitedReader) else ","
        batches = stack.enter_context(closing(_prefetch_batches(path, reader, column_indices)))
        yield OpenTable(header.names, header.rows_above, column_indices, separator, batches)


def read_table(
    path: Path, columns: Sequence[str], options: ReadOptions = DEFAULT_OPTIONS, all_columns: bool = False
) -> Generator[SourceBatch]:
    """Yield the batches of the table at `path`. The arguments are those of `open_table`."""
    with open_table(path, columns, options, all_columns) as table:
        yield from table.batches


def split_into_byte_ranges(path: Path, options: ReadOptions, max_range_count: int) -> list[ByteRange]:
    """Return values of `ReadOptions.byte_range` that cover the file, or an empty list if it cannot be split.

    Each range ends at a line end. If that is inside a quoted value, reading the range fails.
    """
    file_bytes = path.stat().st_size
    range_count = min(max_range_count, file_bytes // MIN_RANGE_BYTES)
    if range_count < 2 or options.encoding != "utf-8" or is_binary(path) or is_compressed(path):
        return []
    boundaries = {0, file_bytes}
    with path.open("rb") as file:
        for index in range(1, range_count):
            file.seek(file_bytes * index // range_count)
            if file.readline(MAX_ROW_BYTES).endswith(b"\n"):
                boundaries.add(file.tell())
    return list(pairwise(sorted(boundaries))) if len(boundaries) > 2 else []


def _open_reader(path: Path, options: ReadOptions, stack: ExitStack) -> TableReader:
    """Return the reader for `path`. `stack` closes it, and deletes any temporary copy."""
    if is_compressed(path) and path.is_file():
        inner_path = path / get_uncompressed_name(path)
        if inner_path.suffix.lower() in NON_TABLE_SUFFIXES:
            raise InputError(f"{path} holds a {inner_path.suffix} file. Unpack it.")
        if is_binary(inner_path):
            path = stack.enter_context(decompress_temporarily(path, inner_path.suffix))
    if is_parquet(path):
        # Only a Parquet table pays for importing pyarrow.parquet.
        from carrot.extract.readers.binary.columnar import ParquetReader

        return ParquetReader(path, options)
    if is_binary(path):
        return stack.enter_context(closing(IsolatedReader(path, options)))
    return stack.enter_context(closing(DelimitedReader(path, options)))


def _prefetch_batches(path: Path, reader: TableReader, column_indices: dict[str, int]) -> Generator[SourceBatch]:
    """Yield the batches of `reader`, reading those after the first in a background thread."""
    with _translate_errors(path):
        batches = reader.read_batches(column_indices)
        for batch in batches:
            yield batch
            # A file of one batch is not worth starting a thread for.
            if batch.file_fraction < 1:
                yield from prefetch(batches)


@contextmanager
def _translate_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, pa.ArrowException, *ZIP_ERRORS) as error:
        # The message of `error` is not used, because Arrow's may quote source values.
        if errno := getattr(error, "errno", None):
            raise InputError(f"Cannot read {path}: {os.strerror(errno)}. Fix that and run again.") from error
        raise make_corrupt_file_error(path) from error
