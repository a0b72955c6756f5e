"""The rows that a target publishes: an `OutputTable` has `Chunk`s, which are read as `OutputBatch`es."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import polars as pl
import pyarrow as pa
import xxhash
from numpy.typing import NDArray

from carrot.files import compute_digest
from carrot.load.id_ranges import IdRangeSet
from carrot.load.table_spec import ColumnSpec

CHUNK_ROWS = 65_536
ARROW_TYPES = {
    "integer": pa.int32(),
    "float": pa.float64(),
    "date": pa.date32(),
    "datetime": pa.timestamp("us"),
    "text": pa.string(),
}


@dataclass(frozen=True)
class DictionaryColumns:
    """Columns with few distinct combinations of values share one dictionary: row n is `values[indices[n]]`."""

    values: pa.Table
    indices: NDArray[np.integer]
    # `CsvWriter` caches the formatted `values` here. Instances with the same `values` may share the cache.
    text_cache: dict[object, pl.DataFrame] = field(default_factory=dict)


@dataclass(frozen=True)
class OutputBatch:
    """A batch holds rows by column. A column that is in neither `arrays` nor `dictionary` is null.

    Dates are timestamps in milliseconds. Floats are text, which preserves their digits as the source wrote them.
    """

    row_count: int
    arrays: dict[str, pa.Array]
    dictionary: DictionaryColumns | None = None

    @staticmethod
    def from_arrow(table: pa.Table) -> OutputBatch:
        """Return a batch with each column of `table` in `arrays`."""
        return OutputBatch(len(table), {name: table[name].combine_chunks() for name in table.column_names})

    def to_arrow(self, columns: Sequence[ColumnSpec]) -> pa.Table:
        """Return `columns`, decoded and cast to their `ARROW_TYPES`."""
        schema = build_arrow_schema(columns)
        return pa.table([self._cast_column(column) for column in schema], schema)

    def _cast_column(self, column: pa.Field) -> pa.Array:
        if column.name in self.arrays:
            return self.arrays[column.name].cast(column.type)
        if self.dictionary and column.name in self.dictionary.values.column_names:
            return self.dictionary.values[column.name].cast(column.type).take(self.dictionary.indices)
        return pa.nulls(self.row_count, column.type)


@dataclass(frozen=True)
class Chunk:
    """A chunk is the unit of replacement. Equal keys mean equal rows, so a target reads only chunks that it lacks."""

    key: str
    row_count: int
    read_batches: Callable[[], Iterable[OutputBatch]]
    # `<dump>.<source>`, for outputs that have one file for each source.
    source_label: str = ""
    # For a chunk that gains and loses rows but never changes one: the common prefix of all its versions' keys.
    key_prefix: str = ""
    # Takes the ids of an earlier version, and returns those that remain and a chunk of the added rows.
    compute_delta: Callable[[IdRangeSet], tuple[IdRangeSet, Chunk]] | None = None


@dataclass(frozen=True)
class OutputTable:
    """An output table is the complete content that a table or a report must have after publishing."""

    name: str
    columns: Sequence[ColumnSpec]
    chunks: list[Chunk] = field(default_factory=list)
    # Whether a directory may store each chunk as a separate file, named by its `source_label`.
    is_splittable: bool = False
    # Whether it could identify people, so that only its owner may read it.
    is_private: bool = False
    # Whether a row may keep its id when it changes, or moves to another chunk.
    has_stable_ids: bool = True

    @property
    def row_count(self) -> int:
        return sum(chunk.row_count for chunk in self.chunks)


def build_arrow_schema(columns: Sequence[ColumnSpec]) -> pa.Schema:
    """Return the schema in which `columns` are published."""
    return pa.schema((column.name, ARROW_TYPES[column.data_type]) for column in columns)


def split_into_chunks(table: pa.Table) -> list[Chunk]:
    """Split `table` into chunks of `CHUNK_ROWS`, keyed by content so that unchanged ones are not written again."""
    chunks = []
    for start in range(0, len(table), CHUNK_ROWS):
        rows = table.slice(start, CHUNK_ROWS)
        # Arrow's buffers cannot be hashed directly, because the bytes under a null are arbitrary.
        row_hashes = pl.DataFrame(rows).hash_rows().to_numpy()
        key = compute_digest(rows.column_names, xxhash.xxh3_128_hexdigest(row_hashes.data))
        chunks.append(Chunk(key, len(rows), partial(list, [OutputBatch.from_arrow(rows)])))
    return chunks
