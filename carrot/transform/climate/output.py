"""Writes the result of `zonal_statistics`: for each time step, a row for each zone in the order of the shapes."""

import io
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import batched, count
from typing import BinaryIO

import numpy as np
import pyarrow as pa

from carrot.engine.concurrency import get_worker_count
from carrot.files import start_writeback
from carrot.load.formats.gzip_writer import write_blocks
from carrot.transform.climate.grid_axes import FloatArray
from carrot.transform.climate.options import ZonalOptions
from carrot.transform.climate.time_axis import TimeAxis

PARQUET_GROUP_ROWS = 1_000_000
CSV_BATCH_ROWS = 100_000


def write_statistics(
    file: BinaryIO, options: ZonalOptions, zone_ids: list[str], time_axis: TimeAxis, steps: Iterable[list[FloatArray]]
) -> None:
    """Write `steps`, each of which has an array by zone for each of `options.value_columns`, to `file`."""
    ids = pa.array(zone_ids, pa.string())
    time_type = pa.date32() if time_axis.is_daily else pa.timestamp("s")
    times = pa.array(time_axis.timestamps, pa.timestamp("s")).cast(time_type, safe=False)

    def build_tables(row_count: int) -> Iterator[pa.Table]:
        for batch in batched(enumerate(steps), max(row_count // len(ids), 1), strict=False):
            step_indices, step_values = zip(*batch, strict=True)
            columns = {"date": times.take(np.repeat(step_indices, len(ids)))} if time_axis.timestamps[0] else {}
            zone_indices = np.tile(np.arange(len(ids), dtype=np.int32), len(batch))
            columns[options.geography] = pa.DictionaryArray.from_arrays(zone_indices, ids)
            for name, *arrays in zip(options.value_columns, *step_values, strict=True):
                values = np.concatenate(arrays)
                columns[name] = pa.array(values, mask=np.isnan(values))
            yield pa.table(columns)

    file_name = options.destination_file_path.name.lower()
    if file_name.endswith(".parquet"):
        _write_parquet(file, build_tables(PARQUET_GROUP_ROWS), options.value_columns)
    else:
        _write_csv(file, build_tables(CSV_BATCH_ROWS), file_name.endswith(".gz"))


def _write_parquet(file: BinaryIO, tables: Iterator[pa.Table], value_columns: list[str]) -> None:
    from pyarrow.parquet import ParquetWriter

    first_table = next(tables)
    key_columns = [name for name in first_table.column_names if name not in value_columns]
    # With no Arrow schema in the file, every reader gets the ids as plain text.
    settings = {"use_dictionary": key_columns, "write_statistics": key_columns[:-1], "store_schema": False}
    compression = dict.fromkeys(key_columns, "zstd") | dict.fromkeys(value_columns, "none")
    with ParquetWriter(file, first_table.schema, compression=compression, **settings) as writer:
        writer.write_table(first_table)
        for table in tables:
            writer.write_table(table)
            start_writeback(file.fileno())


def _write_csv(file: BinaryIO, tables: Iterator[pa.Table], is_gzipped: bool) -> None:
    import polars as pl

    def format_table(index: int, table: pa.Table) -> bytes:
        buffer = io.BytesIO()
        pl.DataFrame(table).write_csv(buffer, include_header=index == 0, datetime_format="%F %T")
        return buffer.getvalue()

    with ThreadPoolExecutor(get_worker_count()) as pool:
        write_blocks(file, pool.map(format_table, count(), tables, buffersize=2 * get_worker_count()), is_gzipped)
