"""The interface of every table reader, and the batches of rows that it yields."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from carrot.arrays import Indices, get_string_buffers, make_empty_indices
from carrot.errors import InputError
from carrot.extract.readers.header import Header

VALUES_PER_BATCH = 500_000
MIN_COMBINED_ROWS, MAX_COMBINED_BYTES = 60_000, 12 << 20
RAGGED_ROW_HINT = (
    "Correct or remove it, and put quotes around any value that holds the separator. For another dialect, set "
    "`separator`, `quote_char` or `escape_char`. For titles and footers, set `header_row` or `skip_footer_rows`."
)


class TableReader(Protocol):
    """Reads one table. The caller calls `read_header` once, and then `read_batches` at most once.

    A reader in `BINARY_FORMATS` must have the constructor `(path: Path, options: ReadOptions, limits: ReadLimits)`,
    which the worker process calls.
    """

    def read_header(self, required_columns: Sequence[str]) -> Header:
        """Return the header that has the most `required_columns`. The caller reports any that are missing."""

    def read_batches(self, column_indices: dict[str, int]) -> Iterator[SourceBatch]:
        """Yield the rows in batches of bounded size.

        Args:
            column_indices: For each key of a batch's `columns`, the index of that column in `Header.names`.
        """


@dataclass(frozen=True)
class SourceBatch:
    """Consecutive rows of a file. Row numbers are those that a spreadsheet would show.

    Attributes:
        columns: Arrays of strings with no nulls, unless `ReadOptions.keeps_types` is set.
        row_numbers: The number of each row of `columns`.
        long_rows: The numbers of the rows with too many fields, which are not in `columns`.
        short_rows: The same, for too few fields.
        file_fraction: The fraction of the file that this batch covers, for progress reports.
        consumed_row_count: For delimited text, the number of rows parsed, including blank ones.
        irregular_rows: Those of `row_numbers` with more or fewer trailing separators than the file's first rows.
        numeric_columns: The keys of the columns that were formatted from stored numbers, so that a point is decimal.
    """

    columns: dict[str, pa.Array]
    row_numbers: Indices
    long_rows: Indices = field(default_factory=make_empty_indices)
    short_rows: Indices = field(default_factory=make_empty_indices)
    file_fraction: float = 0.0
    consumed_row_count: int = 0
    irregular_rows: Indices = field(default_factory=make_empty_indices)
    numeric_columns: frozenset[str] = frozenset()

    @property
    def input_row_count(self) -> int:
        """The number of rows, including ragged ones."""
        return len(self.row_numbers) + len(self.long_rows) + len(self.short_rows)

    def raise_if_ragged(self, path: Path, hint: str = RAGGED_ROW_HINT) -> None:
        """Raise `InputError` for the first row with too many or too few fields."""
        ragged_rows = ((self.long_rows, "more"), (self.short_rows, "fewer"))
        if first_rows := [(rows[0], comparison) for rows, comparison in ragged_rows if len(rows)]:
            row, comparison = min(first_rows)
            raise InputError(f"{path}, row {row}: it has {comparison} fields than there are columns. {hint}")

    def take_rows(self, indices: Indices) -> SourceBatch:
        """Return a batch of the rows at `indices`, with the same ragged rows."""
        columns = {key: values.take(indices) for key, values in self.columns.items()}
        return replace(self, columns=columns, row_numbers=self.row_numbers[indices])

    def split_rows(self, max_row_count: int) -> list[SourceBatch]:
        """Return consecutive batches of at most `max_row_count` rows each, including ragged ones."""
        if self.input_row_count <= max_row_count:
            return [self]
        row_groups = (self.row_numbers, self.long_rows, self.short_rows)
        first_rows = np.sort(np.concatenate(row_groups))[::max_row_count]
        slices = [np.split(rows, rows.searchsorted(first_rows[1:])) for rows in row_groups]
        offsets = self.row_numbers.searchsorted(first_rows)
        return [
            SourceBatch(
                {key: values.slice(offset, len(row_numbers)) for key, values in self.columns.items()},
                row_numbers,
                long_rows,
                short_rows,
                self.file_fraction / len(first_rows),
                numeric_columns=self.numeric_columns,
            )
            for offset, row_numbers, long_rows, short_rows in zip(offsets, *slices, strict=True)
        ]


def drop_rows(batch: SourceBatch, indices: Indices) -> SourceBatch:
    """Return `batch` without the rows at `indices`."""
    if not len(indices):
        return batch
    return batch.take_rows(np.delete(np.arange(len(batch.row_numbers)), indices))


def combine_small_batches(batches: Iterable[SourceBatch]) -> Iterator[SourceBatch]:
    """Yield `batches`, joining consecutive ones that have few rows. A consumer has a fixed cost for each batch."""
    pending: list[SourceBatch] = []
    row_count = byte_count = 0
    for batch in batches:
        if pending and batch.numeric_columns != pending[0].numeric_columns:
            yield _concat_batches(pending)
            pending, row_count, byte_count = [], 0, 0
        pending.append(batch)
        row_count += batch.input_row_count
        byte_count += sum(values.get_total_buffer_size() for values in batch.columns.values())
        if row_count >= MIN_COMBINED_ROWS or byte_count >= MAX_COMBINED_BYTES:
            yield _concat_batches(pending)
            pending, row_count, byte_count = [], 0, 0
    if pending:
        yield _concat_batches(pending)


def _concat_batches(batches: list[SourceBatch]) -> SourceBatch:
    if len(batches) == 1:
        return batches[0]
    return SourceBatch(
        {key: pa.concat_arrays([batch.columns[key] for batch in batches]) for key in batches[0].columns},
        np.concatenate([batch.row_numbers for batch in batches]),
        np.concatenate([batch.long_rows for batch in batches]),
        np.concatenate([batch.short_rows for batch in batches]),
        sum(batch.file_fraction for batch in batches),
        sum(batch.consumed_row_count for batch in batches),
        np.concatenate([batch.irregular_rows for batch in batches]),
        batches[0].numeric_columns,
    )


def get_rows_per_batch(column_count: int) -> int:
    """Return the number of rows for a batch of `column_count` columns of a binary file."""
    return max(VALUES_PER_BATCH // column_count, 1000)


class MissingValues:
    """A set of strings that mark a missing value, such as `NA`. It always includes the empty string."""

    def __init__(self, markers: Iterable[str]) -> None:
        encoded = [marker.encode() for marker in markers if marker]
        self._markers = pa.array(encoded, pa.binary()).view(pa.string())
        self._max_length = max(map(len, encoded), default=0)
        self._first_bytes = {marker[:1] for marker in encoded}

    def replace_with_null(self, values: pa.Array) -> pa.Array:
        """Return the strings `values`, with null for each that is empty or a marker."""
        data, offsets = get_string_buffers(values)
        lengths = np.diff(offsets)
        if lengths.min(initial=self._max_length + 1) > self._max_length:
            return values
        is_valid, content = lengths > 0, data.tobytes()
        # Hashing every value is slow, and most columns do not contain the first byte of any marker.
        if any(byte in content for byte in self._first_bytes):
            is_valid &= ~pc.is_in(values, self._markers).to_numpy(zero_copy_only=False)
        if is_valid.all():
            return values
        buffers = [np.packbits(is_valid, bitorder="little"), offsets, content]
        return pa.Array.from_buffers(pa.string(), len(values), list(map(pa.py_buffer, buffers)))
