"""Tracks carrot's rows in a host's link table, `fact_relationship`, which has no key.

A file beside each copy of the manifest lists the rows that carrot may have uploaded. A row on the host is carrot's if
it equals one of them. The host's rows are read only if its checksum differs from the manifest's.
"""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from uuid import uuid4

import polars as pl

from carrot.errors import CarrotError
from carrot.files import create_private_directory, replace_atomically
from carrot.load.bclink.tables import MAX_IN_LIST_SIZE, BclinkTables
from carrot.load.bclink.writer import upload_file
from carrot.load.reconciliation import LoadedChunk, LoadedTable
from carrot.load.table_data import OutputTable
from carrot.load.table_spec import TableSpec

# Each DELETE scans the table. To delete more rows than this, it is faster to empty the table and upload it again.
MAX_SELECTIVE_DELETE_ROWS = 20 * MAX_IN_LIST_SIZE


def upload_link_tables(host: BclinkTables, tables: Sequence[OutputTable], directory: Path, clean: bool) -> None:
    """Upload the link tables among `tables`, and empty those that are no longer published."""
    tables_by_name = {host.physical_names[table.name]: table for table in tables if host.accepts_links(table.name)}
    for spec, name in host.list_link_tables():
        if name not in tables_by_name:
            HostLinkTable(host, spec, name).delete_owned_rows()
    for name, table in tables_by_name.items():
        if table.row_count:
            host.raise_if_missing(table.name)
        if host.has_table(name):
            HostLinkTable(host, host.specs[table.name], name).upload_rows(table, directory, clean)


class HostLinkTable:
    """The link table `spec`, which the host calls `name`. An instance is stale once it has changed the table."""

    def __init__(self, host: BclinkTables, spec: TableSpec, name: str) -> None:
        self._host, self._spec, self._name = host, spec, name
        self._columns = [column.name for column in spec.columns]
        self._no_rows = pl.DataFrame(schema=dict.fromkeys(self._columns, pl.Int32))
        self._paths = [path.with_name(f"{name}.links.arrow") for path in host.manifest_paths]
        self._loaded_table = host.manifest.tables.get(name) or LoadedTable(spec.name)

    def count_owned_rows(self) -> int:
        """Count those of carrot's rows that are still on the host."""
        return len(self._find_host_rows(self._recorded_rows))

    def upload_rows(self, table: OutputTable, directory: Path, clean: bool) -> None:
        """Make carrot's rows equal to `table`, through a file in `directory`. Only the differences are sent."""
        host, chunks = self._host, [LoadedChunk(chunk.key, chunk.source_label, []) for chunk in table.chunks]
        if not clean and chunks == self._loaded_table.chunks and self._is_unchanged:
            return
        batches = (batch.to_arrow(self._spec.columns) for chunk in table.chunks for batch in chunk.read_batches())
        expected_rows = pl.concat([self._no_rows, *map(pl.DataFrame, batches)])
        known_rows = pl.concat([self._recorded_rows, expected_rows])
        present_rows = self._find_host_rows(known_rows)
        # With no checksum, the run after a failure compares the host's rows with all that this run may have uploaded.
        host.manifest.tables[self._name] = LoadedTable(table.name)
        host.save_manifest()
        self._save_rows(known_rows)
        obsolete_rows = present_rows if clean else _subtract_rows(present_rows, expected_rows)
        missing_rows = _subtract_rows(expected_rows, self._delete_rows(obsolete_rows, present_rows))
        if len(missing_rows):
            self._upload_missing_rows(missing_rows, directory)
        self._save_rows(expected_rows)
        host.manifest.tables[self._name] = LoadedTable(table.name, chunks, str(host.compute_link_checksum(self._name)))
        host.save_manifest()

    def delete_owned_rows(self) -> int:
        """Delete all of carrot's rows, and return their count. The table leaves the manifest."""
        present_rows = self._find_host_rows(self._recorded_rows)
        self._delete_rows(present_rows, present_rows)
        del self._host.manifest.tables[self._name]
        self._host.save_manifest()
        for path in self._paths:
            path.unlink(missing_ok=True)
        return len(present_rows)

    @cached_property
    def _recorded_copies(self) -> list[pl.DataFrame]:
        return [pl.read_ipc(path.read_bytes()) for path in self._paths if path.exists()]

    @cached_property
    def _has_equal_copies(self) -> bool:
        copies = self._recorded_copies
        return len(copies) == 2 and copies[0].equals(copies[1])

    @cached_property
    def _recorded_rows(self) -> pl.DataFrame:
        copies = self._recorded_copies
        return copies[0] if self._has_equal_copies else pl.concat([self._no_rows, *copies])

    @cached_property
    def _is_unchanged(self) -> bool:
        """Whether carrot's rows on the host are exactly `_recorded_rows`."""
        return self._has_equal_copies and self._loaded_table.digest == str(self._host.compute_link_checksum(self._name))

    def _find_host_rows(self, known_rows: pl.DataFrame) -> pl.DataFrame:
        """Return the host's rows that equal one of `known_rows`, which include `_recorded_rows`."""
        if self._is_unchanged:
            return self._recorded_rows
        if not self._host.compute_link_checksum(self._name).row_count:
            return self._no_rows
        rows = self._host.client.select_rows(f"SELECT {', '.join(self._columns)} FROM {self._name}")
        text_rows = pl.DataFrame(rows, dict.fromkeys(self._columns, pl.String), orient="row")
        host_rows = text_rows.select(pl.all().str.strip_chars().cast(pl.Int32, strict=False))
        return host_rows.join(known_rows, self._columns, "semi")

    def _delete_rows(self, obsolete_rows: pl.DataFrame, present_rows: pl.DataFrame) -> pl.DataFrame:
        """Delete at least the rows that equal one of `obsolete_rows`, and return the remaining `present_rows`."""
        client, is_large = self._host.client, len(obsolete_rows) > MAX_SELECTIVE_DELETE_ROWS
        if is_large and self._host.compute_link_checksum(self._name).row_count == len(present_rows):
            client.delete_all_rows(self._name)
            return self._no_rows
        for rows in obsolete_rows.unique().iter_slices(MAX_IN_LIST_SIZE):
            values = rows.select(pl.concat_str(self._columns, separator=",").str.join("),(")).item()
            client.delete_rows(self._name, f"({', '.join(self._columns)}) IN (({values}))")
        return present_rows.join(obsolete_rows, self._columns, "anti")

    def _upload_missing_rows(self, rows: pl.DataFrame, directory: Path) -> None:
        host, path = self._host, create_private_directory(directory) / f"{self._spec.name}.{uuid4().hex}.tsv"
        old_count = host.compute_link_checksum(self._name).row_count
        rows.write_csv(path, separator="\t")
        upload_file(host, self._name, path)
        if host.is_dry_run:
            return
        path.unlink()
        if (added_count := host.compute_link_checksum(self._name).row_count - old_count) != len(rows):
            raise CarrotError(
                f"BCLink: expected {len(rows):,} inserted rows in table {self._name}, found {added_count:,}. Check "
                "that its form has no key, and that nothing else writes to it, then run again."
            )

    def _save_rows(self, rows: pl.DataFrame) -> None:
        for path in self._paths:
            with replace_atomically(path) as file:
                rows.write_ipc(file)


def _subtract_rows(rows: pl.DataFrame, other_rows: pl.DataFrame) -> pl.DataFrame:
    """Return the difference of two multisets of rows, as SQL's EXCEPT ALL does."""
    copy_index = pl.int_range(pl.len()).over(rows.columns).alias("copy_index")
    left, right = rows.with_columns(copy_index), other_rows.with_columns(copy_index)
    return left.join(right, left.columns, "anti", maintain_order="left").drop("copy_index")
