"""Writes a whole extract to Parquet files, with a hash of each record, before the warehouse is changed."""

import re
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain, count
from pathlib import Path

import polars as pl
import pyarrow as pa
import xxhash
from pyarrow.parquet import ParquetFile, write_table

from carrot.config.connections import MAX_IDENTIFIER_BYTES
from carrot.errors import TransientError
from carrot.files import compute_digest
from carrot.transform.open_data.tables import AUDIT_COLUMNS, HASH_COLUMN

THREAD_COUNT = 2
# The first six are PostgreSQL's system columns.
RESERVED_COLUMNS = ("xmin", "xmax", "cmin", "cmax", "ctid", "tableoid", *AUDIT_COLUMNS)


@dataclass(frozen=True)
class StagedExtract:
    """A staged extract has one Parquet file for each page that the portal returned."""

    paths: list[Path]
    # Each column's name in the warehouse, by its name in the source.
    column_names: dict[str, str]
    row_count: int

    @property
    def text_schema(self) -> pa.Schema:
        return pa.schema((name, pa.string()) for name in (*self.column_names.values(), HASH_COLUMN))

    def read_text_batches(self) -> Iterator[pa.RecordBatch]:
        """Yield the rows in `text_schema`, with each hash in hexadecimal."""
        for path in self.paths:
            with ParquetFile(path) as file:
                page = file.read()
            hashes = pl.Series(page[HASH_COLUMN].cast(pa.binary(16)).cast(pa.binary())).bin.encode("hex")
            yield from page.drop_columns(HASH_COLUMN).append_column(HASH_COLUMN, hashes.to_arrow()).to_batches()


def stage_pages(pages: Iterable[pa.Table], directory: Path) -> StagedExtract:
    """Write `pages` to `directory`. Each page is hashed and written while the next is fetched."""
    page_iterator = iter(pages)
    first_page = next(page_iterator)
    names = _assign_column_names(first_page.column_names)

    def write_page(index: int, page: pa.Table) -> tuple[Path, int]:
        if set(page.column_names) != names.keys():
            raise TransientError("the source's columns changed during the download. Run again.")
        path = directory / f"{index}.parquet"
        page = page.select(list(names)).rename_columns(list(names.values()))
        write_table(_append_hashes(page), path, compression="lz4", use_dictionary=False, write_statistics=False)
        return path, len(page)

    with ThreadPoolExecutor(THREAD_COUNT) as pool:
        all_pages = chain([first_page], filter(len, page_iterator))
        row_count_by_path = dict(pool.map(write_page, count(), all_pages, buffersize=THREAD_COUNT))
    return StagedExtract(list(row_count_by_path), names, sum(row_count_by_path.values()))


def stage_empty_extract(column_names: Iterable[str], directory: Path) -> StagedExtract:
    """Write an extract that has these columns and no rows."""
    return stage_pages([pa.schema(dict.fromkeys(column_names, pa.string())).empty_table()], directory)


def _append_hashes(page: pa.Table) -> pa.Table:
    """Append `HASH_COLUMN`, which ignores column order and null values. The hashes are stored, so must not change."""
    named_values = [pl.lit(f"{name}\x1e") + pl.col(name) for name in sorted(page.column_names)]
    record_text = pl.concat_str(named_values or pl.lit(""), separator="\x1f", ignore_nulls=True)
    records = pl.DataFrame(page).select(record_text.cast(pl.Binary)).to_series().head(len(page))
    digests = pa.py_buffer(b"".join(map(xxhash.xxh3_128_digest, records.to_list())))
    return page.append_column(HASH_COLUMN, pa.Array.from_buffers(pa.uuid(), len(page), [None, digests]))


def _assign_column_names(source_names: list[str]) -> dict[str, str]:
    """Map each source name to a unique lowercase SQL identifier. A name that already is one has priority."""
    names: dict[str, str] = {}
    for source_name in source_names:
        name = re.sub(r"[^a-z0-9_]+", "_", source_name.lower().lstrip(":@"))
        if name in RESERVED_COLUMNS:
            name += "_"
        is_taken = name in names.values() or (name != source_name and name in source_names)
        if is_taken or not 0 < len(name) <= MAX_IDENTIFIER_BYTES:
            name = f"{name[:50]}_{compute_digest(source_name)[:6]}"
        names[source_name] = name
    return names
