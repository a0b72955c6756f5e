"""Parses a block of whole rows of delimited or fixed-width text into a batch."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from carrot.arrays import Indices, find_blank_indices
from carrot.extract.readers.batch import SourceBatch, drop_rows
from carrot.extract.readers.delimited.dialect import CsvDialect
from carrot.extract.readers.delimited.layout import TextLayout
from carrot.extract.readers.header import MAX_COLUMN_COUNT


class BlockParser:
    """Parses the columns at `column_indices`. `dialect` is `layout.dialect` after `AsciiSubstitution`."""

    def __init__(self, layout: TextLayout, dialect: CsvDialect, column_indices: dict[str, int]) -> None:
        self._layout, self._dialect, self._column_indices = layout, dialect, column_indices
        self._empty_columns = dict.fromkeys(column_indices, pa.array([], pa.string()))

    def parse_block(self, block: bytes, first_row: int) -> SourceBatch:
        """Return the rows of `block`, numbered from `first_row`."""
        if self._layout.column_ranges:
            return self._parse_fixed_width(block, first_row)
        return self._parse_delimited(block, self._layout.usual_field_count, first_row)

    def drop_repeated_headers(self, batch: SourceBatch) -> SourceBatch:
        """Drop the rows that equal the header, which concatenating files leaves."""
        header = self._layout.header
        keys = [key for key, index in self._column_indices.items() if header.names[index].strip()]
        if len(keys) < 2 or header.rows_above < 0:
            return batch
        # The first column may start with a byte-order mark, so it is compared last.
        keys.sort(key=self._column_indices.__getitem__, reverse=True)
        is_equal = pc.equal(batch.columns[keys[0]], header.names[self._column_indices[keys[0]]])
        if not is_equal.true_count:
            return batch
        indices = np.flatnonzero(is_equal.to_numpy(zero_copy_only=False))
        for key in keys[1:]:
            values = pc.utf8_trim(batch.columns[key].take(indices), '\ufeff"')
            is_equal = pc.equal(values, header.names[self._column_indices[key]])
            indices = indices[is_equal.to_numpy(zero_copy_only=False)]
        return drop_rows(batch, indices)

    def _parse_delimited(self, block: bytes, field_count: int, row_numbers: Indices | int) -> SourceBatch:
        """Parse the rows of `block` that have `field_count` fields, and then recursively those with each other count.

        Args:
            row_numbers: The number of each row of `block`, or only that of the first.
        """
        header = self._layout.header
        # Arrow allocates about 10 kB for each column, even an empty one.
        if field_count > MAX_COLUMN_COUNT and not isinstance(row_numbers, int):
            return SourceBatch(self._empty_columns, row_numbers[:0], long_rows=row_numbers)
        # Values under unnamed last columns are data, unless the row has more fields than usual.
        is_regular = field_count <= min(len(header.names), self._layout.usual_field_count)
        surplus_indices = range(field_count if is_regular else header.column_count, field_count)
        is_short = field_count < header.column_count
        indices = {index for index in self._column_indices.values() if index < field_count and not is_short}
        columns, ragged = self._read_csv(block, field_count, sorted({*indices, *surplus_indices}) or range(field_count))
        row_count = len(next(iter(columns.values())))
        if isinstance(row_numbers, int):
            row_numbers = np.arange(row_count + len(ragged), dtype=np.uint32) + row_numbers
        rows = np.delete(row_numbers, [row.number - 1 for row in ragged]) if ragged else row_numbers

        blank_indices = find_blank_indices(columns.values(), row_count)
        if len(blank_indices) and len(columns) < field_count:
            all_columns, _ = self._read_csv(block, field_count, range(field_count))
            blank_indices = find_blank_indices(all_columns.values(), row_count)
        if is_short:
            batch = SourceBatch(self._empty_columns, rows[:0], short_rows=np.delete(rows, blank_indices))
        else:
            selected = {
                key: columns[index] if index < field_count else pa.repeat("", row_count)
                for key, index in self._column_indices.items()
            }
            batch, dropped_indices = SourceBatch(selected, rows), blank_indices
            if surplus_indices:
                valid_indices = find_blank_indices([columns[index] for index in surplus_indices], row_count)
                long_indices = np.delete(np.arange(row_count), valid_indices)
                batch = replace(batch, long_rows=rows[long_indices])
                dropped_indices = np.concatenate([blank_indices, long_indices])
            batch = drop_rows(batch, dropped_indices)
        merged = _merge_batches(batch, self._parse_ragged_rows(ragged, row_numbers))
        return replace(merged, consumed_row_count=len(row_numbers))

    def _parse_ragged_rows(self, ragged: list[pyarrow.csv.InvalidRow], row_numbers: Indices) -> list[SourceBatch]:
        """Return a batch for each field count in `ragged`. `row_numbers` are those of the whole block."""
        rows_by_field_count = defaultdict(list)
        for row in ragged:
            rows_by_field_count[row.actual_columns].append(row)
        batches = []
        for field_count, rows in rows_by_field_count.items():
            block = "".join(f"{row.text}\n" for row in rows).encode()
            batches.append(self._parse_delimited(block, field_count, row_numbers[[row.number - 1 for row in rows]]))
        return batches

    def _read_csv(
        self, block: bytes, field_count: int, indices: Sequence[int]
    ) -> tuple[dict[int, pa.Array], list[pyarrow.csv.InvalidRow]]:
        """Return the columns at `indices` of the rows of `field_count` fields, and the other rows."""
        ragged = []

        def collect_ragged_row(row: pyarrow.csv.InvalidRow) -> str:
            ragged.append(row)
            return "skip"

        # Arrow is faster with no quote character.
        names, quote_char = [str(index) for index in indices], self._dialect.quote_char
        table = pyarrow.csv.read_csv(
            pa.BufferReader(block),
            # Ragged rows are numbered only when parsing is unthreaded.
            pyarrow.csv.ReadOptions(
                use_threads=False, block_size=len(block) + 1, column_names=[str(index) for index in range(field_count)]
            ),
            pyarrow.csv.ParseOptions(
                delimiter=self._dialect.separator,
                quote_char=quote_char if quote_char and quote_char.encode() in block else False,
                escape_char=self._dialect.escape_char or False,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=collect_ragged_row,
            ),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()), include_columns=names, check_utf8=False
            ),
        )
        columns = [column.chunk(0) if column.num_chunks == 1 else column.combine_chunks() for column in table.columns]
        return dict(zip(indices, columns, strict=True)), ragged

    def _parse_fixed_width(self, block: bytes, first_row: int) -> SourceBatch:
        """Slice each line at `column_ranges`. A line with text between or after the ranges is a long row."""
        lines = pa.array(block.splitlines(), pa.binary()).view(pa.string())
        ranges = self._layout.column_ranges
        rows = np.arange(len(lines), dtype=np.uint32) + first_row
        columns = {
            key: pc.utf8_trim(pc.utf8_slice_codeunits(lines, *ranges[index]), " ")
            for key, index in self._column_indices.items()
        }
        is_nonblank = np.ones(len(lines), bool)
        is_nonblank[find_blank_indices([lines], len(lines))] = False
        is_short = pc.utf8_length(lines).to_numpy() < ranges[-1][0] - 1
        is_misaligned = np.zeros(len(lines), bool)
        gaps = [*((end, end + 1) for _, end in ranges[:-1]), (ranges[-1][1], None)]
        for gap in gaps:
            text = pc.utf8_trim(pc.utf8_slice_codeunits(lines, *gap), " ")
            is_misaligned |= pc.binary_length(text).to_numpy() > 0
        batch = SourceBatch(
            columns,
            rows,
            long_rows=rows[is_nonblank & is_misaligned & ~is_short],
            short_rows=rows[is_nonblank & is_short],
            consumed_row_count=len(lines),
        )
        return batch.take_rows(np.flatnonzero(is_nonblank & ~is_misaligned & ~is_short))


def _merge_batches(first: SourceBatch, others: list[SourceBatch]) -> SourceBatch:
    """Merge batches in row order. The rows of `others` become `irregular_rows`."""
    batches = [first, *others]
    merged = replace(
        first,
        long_rows=np.sort(np.concatenate([batch.long_rows for batch in batches])),
        short_rows=np.sort(np.concatenate([batch.short_rows for batch in batches])),
    )
    if not any(len(batch.row_numbers) for batch in others):
        return merged
    rows = np.concatenate([batch.row_numbers for batch in batches])
    columns = {name: pa.concat_arrays([batch.columns[name] for batch in batches]) for name in first.columns}
    irregular_rows = np.sort(rows[len(first.row_numbers) :])
    merged = replace(merged, columns=columns, row_numbers=rows, irregular_rows=irregular_rows)
    return merged.take_rows(np.argsort(rows, kind="stable"))
