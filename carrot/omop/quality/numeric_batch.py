"""Converts batches of a CDM table to NumPy arrays, whatever column types the target stores.

A null becomes NaN. As with SQL's NULL, `<`, `>` and `==` are then never true for it.
"""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
from numpy.typing import NDArray

from carrot.arrays import Mask
from carrot.omop.cdm import CdmTable

type NumericArray = NDArray[Any]
MIN_BATCH_ROWS = 200_000
TICKS_PER_DAY = {"s": 86_400, "ms": 86_400_000, "us": 86_400_000_000, "ns": 86_400_000_000_000}


class NumericBatch:
    """A batch of rows of a CDM table. Each column is converted to numbers when it is first used."""

    def __init__(self, table: CdmTable, rows: pa.Table) -> None:
        self.table, self.row_count = table, len(rows)
        self.columns: dict[str, pa.ChunkedArray] = dict(zip(rows.column_names, rows.columns, strict=True))
        self.non_null_counts = {name: len(rows) - column.null_count for name, column in self.columns.items()}
        self._numbers_by_field: dict[str, NumericArray] = {}

    def get_numbers(self, field: str) -> NumericArray:
        """Return the values of `field`, with dates as days since 1970-01-01. A missing column is all NaN."""
        if field not in self._numbers_by_field:
            self._numbers_by_field[field] = self._convert_column(field)
        return self._numbers_by_field[field]

    def get_non_null_mask(self, field: str) -> Mask:
        """Return which rows have a value in `field`. A missing column is all False."""
        non_null_count = self.non_null_counts.get(field, 0)
        if non_null_count in (0, self.row_count):
            return np.full(self.row_count, bool(non_null_count))
        return np.asarray(self.columns[field].is_valid())

    def count_type_errors(self, field: str) -> int:
        """Count the non-null values of `field` that are not valid for its CDM data type."""
        column, is_integer = self.columns[field], self.table.fields[field].data_type == "integer"
        is_text = pa.types.is_string(column.type) or pa.types.is_large_string(column.type)
        if not self.non_null_counts[field] or not (is_text or (is_integer and pa.types.is_floating(column.type))):
            return 0
        if is_text and is_integer:
            return int(pl.Series(column).cast(pl.Int64, strict=False).null_count() - column.null_count)
        values = self.get_numbers(field)
        is_valid = np.isfinite(values) & (values == np.floor(values) if is_integer else True)
        return int(self.non_null_counts[field] - np.count_nonzero(is_valid))

    def _convert_column(self, field: str) -> NumericArray:
        if not self.non_null_counts.get(field):
            return np.full(self.row_count, np.nan, np.float32)
        column, is_date = self.columns[field], field in self.table.date_fields
        if pa.types.is_timestamp(column.type):
            ticks = np.asarray(column.cast(pa.int64()).fill_null(0))
            days = (ticks // TICKS_PER_DAY[column.type.unit]).astype(np.float32)
            return np.where(self.get_non_null_mask(field), days, np.nan) if column.null_count else days
        if pa.types.is_integer(column.type) and not is_date:
            return np.asarray(column)
        series = pl.Series(column)
        if not is_date:
            return series.cast(pl.Float64, strict=False).to_numpy()
        if series.dtype == pl.String:
            series = series.str.head(10).str.to_date("%Y-%m-%d", strict=False)
        return series.to_physical().cast(pl.Float32).to_numpy()


def coalesce_batches(table: CdmTable, batches: Iterable[pa.RecordBatch]) -> Iterator[NumericBatch]:
    """Join consecutive `batches` that have the same schema until they reach `MIN_BATCH_ROWS`.

    Every check makes a few library calls per batch, so many small batches would be slow.
    """
    for _, schema_batches in groupby(filter(len, batches), lambda batch: batch.schema):
        pending_batches, row_count = [], 0
        for batch in schema_batches:
            pending_batches.append(batch)
            if (row_count := row_count + len(batch)) >= MIN_BATCH_ROWS:
                yield NumericBatch(table, pa.Table.from_batches(pending_batches))
                pending_batches, row_count = [], 0
        if pending_batches:
            yield NumericBatch(table, pa.Table.from_batches(pending_batches))
