"""Reads Parquet and Feather files, and directories of Parquet files as Spark, Hive and Arrow write them.

`ColumnarReader` does the reading. `ParquetReader` runs it in this process if the file's metadata proves that the
decoded size is within `ReadLimits`, and otherwise in a worker.
"""

from collections import ChainMap
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import takewhile
from math import inf
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from carrot.errors import InputError
from carrot.extract.readers.batch import SourceBatch, TableReader, get_rows_per_batch
from carrot.extract.readers.binary.isolation import IsolatedReader, ReadLimits
from carrot.extract.readers.binary.text_conversion import format_as_text
from carrot.extract.readers.header import Header, find_header, normalize_name
from carrot.extract.readers.options import ReadOptions
from carrot.files import natural_sort_key

NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
# These formats keep replaced and deleted rows in files that only their transaction logs identify.
LOG_DIRECTORIES = {"_delta_log": "Delta Lake", ".hoodie": "Hudi"}
MAX_BATCH_BYTES = 16 << 20
# No metadata gives the decoded size of dictionary-encoded values, so they are decoded in chunks.
MAX_CHUNK_ROWS = 8192
MAX_CHUNK_BYTES = 128 << 20
# The maximum size of a number, a timestamp or the offset of a string.
MAX_SCALAR_BYTES = 8
DICTIONARY_ENCODINGS = frozenset(("PLAIN_DICTIONARY", "RLE_DICTIONARY"))


class ParquetReader(TableReader):
    """Reads a Parquet file or a directory of them, using a worker process only if its size may exceed the limits."""

    def __init__(self, path: Path, options: ReadOptions) -> None:
        self._path, self._options = path, options
        self._reader = ColumnarReader(path, options, ReadLimits.from_path(path))
        self._required_columns: Sequence[str] = ()

    def read_header(self, required_columns: Sequence[str]) -> Header:
        self._required_columns = required_columns
        return self._reader.read_header(required_columns)

    def read_batches(self, column_indices: dict[str, int]) -> Iterator[SourceBatch]:
        if self._reader.has_bounded_size(column_indices):
            yield from self._reader.read_batches(column_indices)
        else:
            yield from _read_in_worker(self._path, self._options, self._required_columns, column_indices)


class ColumnarReader(TableReader):
    """Reads a Feather file, or the member files of a Parquet table, whose columns are matched by name."""

    def __init__(self, path: Path, options: ReadOptions, limits: ReadLimits) -> None:
        self._path, self._keeps_types, self._limits = path, options.keeps_types, limits
        self._members: list[ParquetMember] = []
        self._is_feather = path.suffix.lower() == ".feather" and not path.is_dir()
        self._column_names: list[str] = []
        # Feather stores no total, so its progress is not reported.
        self._row_count = 0

    def read_header(self, required_columns: Sequence[str]) -> Header:
        """Return the union of the members' columns. Every member must have `required_columns`."""
        required_keys = set(map(normalize_name, required_columns))
        self._members = self._list_members(required_keys)
        names_by_member = {}
        for member in self._members:
            schema = self._register_member(member.path)
            for field in schema:
                if normalize_name(field.name) in required_keys and _is_nested(field.type):
                    raise InputError(f"{member.path}: column '{field.name}' holds lists or records. Flatten it first.")
            if len(set(schema.names)) < len(schema):
                name = next(name for name in schema.names if schema.names.count(name) > 1)
                raise InputError(f"{member.path} has two columns named '{name}'. Rename one.")
            names_by_member[member.path] = [*schema.names, *member.partition_values]
        self._limits.check_expansion(row_count=self._row_count)
        self._column_names = list(dict.fromkeys(name for names in names_by_member.values() for name in names))
        header = find_header([self._column_names], required_columns)
        for path, names in names_by_member.items():
            if not header.missing_columns and (missing := find_header([names], required_columns).missing_columns):
                raise InputError(
                    f"{path} has no column '{missing[0]}', which other parts of {self._path} have. "
                    "Export the table again."
                )
        return header

    def has_bounded_size(self, column_indices: dict[str, int]) -> bool:
        """Return whether the Parquet columns at `column_indices` are certain to be within the limits."""
        names = {self._column_names[index] for index in column_indices.values()}
        decoded_bytes = sum(get_max_decoded_bytes(member.path, names) for member in self._members)
        return decoded_bytes <= self._limits.max_decoded_bytes

    def read_batches(self, column_indices: dict[str, int]) -> Iterator[SourceBatch]:
        """Yield the columns at `column_indices`. The first row is row 2, as in a CSV export."""
        names = {key: self._column_names[index] for key, index in column_indices.items()}
        max_row_count = get_rows_per_batch(len(names))
        next_row = 2
        for member in self._members:
            chunks = self._read_chunks(member.path, set(names.values()), max_row_count)
            for record_batch in _concatenate_chunks(chunks, max_row_count):
                columns = {key: self._convert_column(member, record_batch, name) for key, name in names.items()}
                rows = np.arange(next_row, next_row + len(record_batch), dtype=np.uint32)
                numeric_names = {field.name for field in record_batch.schema if _is_fractional(field.type)}
                yield SourceBatch(
                    columns,
                    rows,
                    file_fraction=len(rows) / self._row_count if self._row_count else 0,
                    numeric_columns=frozenset(key for key in names if names[key] in numeric_names),
                )
                next_row += len(record_batch)

    def _list_members(self, required_keys: set[str]) -> list[ParquetMember]:
        if self._path.is_dir():
            return list_parquet_members(self._path)
        # A dump lists each member as a file. Its directories give only the required columns.
        values = get_partition_values(self._path)
        required_values = {name: value for name, value in values.items() if normalize_name(name) in required_keys}
        return [ParquetMember(self._path, required_values)]

    def _register_member(self, path: Path) -> pa.Schema:
        """Return the schema of the member at `path`, and add its rows to `_row_count`."""
        if self._is_feather:
            with pa.OSFile(bytes(path)) as source:
                return pa.ipc.open_file(source).schema
        try:
            with _open_parquet(path) as file:
                self._row_count += file.metadata.num_rows
                return file.schema_arrow
        except pa.ArrowInvalid:
            if path == self._path:
                raise
            raise InputError(
                f"{path} is truncated or is not Parquet, so {self._path} cannot be read as one "
                "table. Export it again, or move that file."
            ) from None

    def _read_chunks(self, path: Path, names: set[str], max_row_count: int) -> Iterator[pa.RecordBatch]:
        chunk_rows = min(MAX_CHUNK_ROWS, max_row_count)
        if self._is_feather:
            with pa.OSFile(bytes(path)) as source:
                feather_file = pa.ipc.open_file(source)
                for index in range(feather_file.num_record_batches):
                    record_batch = feather_file.get_batch(index).select(list(names))
                    for start in range(0, len(record_batch), chunk_rows):
                        yield record_batch.slice(start, chunk_rows)
            return
        with _open_parquet(path) as file:
            for group in map(file.metadata.row_group, range(file.num_row_groups)):
                row_count = MAX_BATCH_BYTES * group.num_rows // max(group.total_byte_size, 1)
                chunk_rows = min(chunk_rows, row_count or chunk_rows)
            columns = [name for name in file.schema_arrow.names if name in names]
            yield from file.iter_batches(chunk_rows, columns=columns)

    def _convert_column(self, member: ParquetMember, record_batch: pa.RecordBatch, name: str) -> pa.Array:
        """Return the column `name`. If `record_batch` lacks it, repeat its partition value or an empty string."""
        if (index := record_batch.schema.get_field_index(name)) < 0:
            return pa.repeat(member.partition_values.get(name, ""), len(record_batch))
        values = record_batch.column(index)
        if self._keeps_types and (pa.types.is_primitive(values.type) or _is_nested(values.type)):
            return values
        texts = format_as_text(values)
        try:
            texts.validate(full=True)
        except pa.ArrowInvalid:
            raise InputError(
                f"{member.path}: column '{name}' is not valid UTF-8, which the format requires of strings. "
                "Export it again."
            ) from None
        return texts


def check_parquet_size(path: Path) -> None:
    """Raise `InputError` if the file at `path` exceeds the limits, before DuckDB expands it."""
    options = ReadOptions(keeps_types=True)
    # DuckDB reports a damaged file itself.
    with suppress(OSError, pa.ArrowException):
        reader = ColumnarReader(path, options, ReadLimits.from_path(path))
        column_indices = {name: index for index, name in enumerate(reader.read_header(()).names)}
        if not reader.has_bounded_size(column_indices):
            for _ in _read_in_worker(path, options, (), column_indices):
                pass


def _read_in_worker(
    path: Path, options: ReadOptions, required_columns: Sequence[str], column_indices: dict[str, int]
) -> Iterator[SourceBatch]:
    with closing(IsolatedReader(path, options)) as reader:
        reader.read_header(required_columns)
        yield from reader.read_batches(column_indices)


@dataclass(frozen=True)
class ParquetMember:
    """One file of a Parquet table, with the values that its `column=value` directories give each row."""

    path: Path
    partition_values: dict[str, str]


def list_parquet_members(directory: Path) -> list[ParquetMember]:
    """Return the data files under `directory`, in natural order.

    Raises:
        InputError: There are none, or they are not exactly the table's rows.
    """
    for name, table_format in LOG_DIRECTORIES.items():
        if (directory / name).is_dir():
            raise InputError(
                f"{directory} is a {table_format} table, whose files may hold deleted rows. Export it as plain Parquet."
            )
    if (directory / "_temporary").is_dir():
        raise InputError(
            f"{directory} has a directory _temporary, so the job that writes it has not finished. "
            "Wait for that job, or export the table again."
        )
    if not (members := list(_walk_directory(directory, {}))):
        raise InputError(f"{directory} has no Parquet files. Export it again, or remove it.")
    return members


def get_partition_values(path: Path) -> dict[str, str]:
    """Return the values of the `column=value` directories directly above the member at `path`."""
    partitions = takewhile(bool, map(_parse_partition, path.absolute().parents))
    return dict(ChainMap(*partitions))


def _parse_partition(directory: Path) -> dict[str, str]:
    column, equals_sign, value = map(unquote, directory.name.partition("="))
    return {column: "" if value == NULL_PARTITION else value} if equals_sign else {}


def _walk_directory(directory: Path, partition_values: dict[str, str]) -> Iterator[ParquetMember]:
    for path in sorted(directory.iterdir(), key=lambda path: natural_sort_key(path.name)):
        if path.name.startswith(".") or path.name.endswith("_$folder$"):
            continue
        if (partition := _parse_partition(path)) and path.is_dir():
            yield from _walk_directory(path, partition_values | partition)
        elif path.name.startswith("_"):
            continue
        elif path.is_dir():
            yield from _walk_directory(path, partition_values)
        else:
            yield ParquetMember(path, partition_values)


def get_max_decoded_bytes(path: Path, names: Collection[str]) -> float:
    """Return an upper bound of the decoded size of the columns `names`.

    It is infinite if the metadata gives no bound, or if `MAX_CHUNK_ROWS` rows could exceed `MAX_CHUNK_BYTES`.
    """
    metadata = pq.read_metadata(path)
    fields = metadata.schema.to_arrow_schema()
    if any(field.name in names and pa.types.is_nested(field.type) for field in fields):
        return inf
    columns = {index: column for index, column in enumerate(metadata.schema) if column.path in names}
    string_columns = [column.path for column in columns.values() if column.physical_type == "BYTE_ARRAY"]
    total_bytes = 0
    with pq.ParquetFile(
        path, metadata=metadata, read_dictionary=string_columns, pre_buffer=False, buffer_size=1 << 16
    ) as file:
        for group_index in range(metadata.num_row_groups):
            group = metadata.row_group(group_index)
            chunks = list(map(group.column, columns))
            # Each value of DELTA_BYTE_ARRAY may repeat all of the one before it.
            if any("DELTA_BYTE_ARRAY" in chunk.encodings for chunk in chunks):
                return inf
            stored_bytes = sum(chunk.total_uncompressed_size for chunk in chunks)
            if stored_bytes > MAX_CHUNK_BYTES:
                return inf
            row_bytes = sum(max(column.length, MAX_SCALAR_BYTES) for column in columns.values())
            row_bytes += sum(
                _get_max_entry_bytes(file, group_index, chunk)
                for chunk in chunks
                if group.num_rows
                and chunk.physical_type == "BYTE_ARRAY"
                and not DICTIONARY_ENCODINGS.isdisjoint(chunk.encodings)
            )
            if row_bytes * min(group.num_rows, MAX_CHUNK_ROWS) > MAX_CHUNK_BYTES:
                return inf
            total_bytes += stored_bytes + row_bytes * group.num_rows
    return total_bytes


def _get_max_entry_bytes(file: pq.ParquetFile, group_index: int, chunk: pq.ColumnChunkMetaData) -> int:
    """Return the size of the longest value in the dictionary of `chunk`, or else the size of `chunk`."""
    # The first row is read together with the whole dictionary.
    first_row = next(file.iter_batches(1, [group_index], [chunk.path_in_schema], use_threads=False))
    values = first_row.column(0)
    if pa.types.is_dictionary(values.type) and len(values.dictionary):
        return int(pc.max(pc.binary_length(values.dictionary)).as_py())
    return int(chunk.total_uncompressed_size)


def _open_parquet(path: Path) -> pq.ParquetFile:
    # In nanoseconds, Spark's INT96 timestamps overflow outside the years 1677 to 2262.
    return pq.ParquetFile(path, pre_buffer=False, buffer_size=1 << 20, coerce_int96_timestamp_unit="us")


def _is_fractional(data_type: pa.DataType) -> bool:
    return bool(pa.types.is_floating(data_type) or pa.types.is_decimal(data_type))


def _is_nested(data_type: pa.DataType) -> bool:
    return bool(pa.types.is_nested(data_type)) and not pa.types.is_run_end_encoded(data_type)


def _concatenate_chunks(chunks: Iterator[pa.RecordBatch], max_row_count: int) -> Iterator[pa.RecordBatch]:
    """Join consecutive `chunks` until they reach `max_row_count` or `MAX_BATCH_BYTES`."""
    pending: list[pa.RecordBatch] = []
    row_count = byte_count = 0
    for chunk in chunks:
        # A chunk's size tells nothing of its decoded size while any column is still encoded.
        for index, field in enumerate(chunk.schema):
            if _is_encoded(field.type):
                chunk = chunk.set_column(index, field.name, format_as_text(chunk.column(index)))
        pending.append(chunk)
        row_count += len(chunk)
        byte_count += chunk.nbytes
        if row_count >= max_row_count or byte_count >= MAX_BATCH_BYTES:
            yield pa.concat_batches(pending)
            pending, row_count, byte_count = [], 0, 0
    if row_count:
        yield pa.concat_batches(pending)


def _is_encoded(data_type: pa.DataType) -> bool:
    return (
        pa.types.is_dictionary(data_type)
        or pa.types.is_run_end_encoded(data_type)
        or data_type in (pa.string_view(), pa.binary_view())
    )
