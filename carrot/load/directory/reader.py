"""Implements `TargetReader` for a directory, from its manifest and its files."""

from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path

import polars as pl

from carrot.load.directory.manifest import JournaledDirectory, PublishedFile
from carrot.load.formats.scanner import read_column_names, scan_as_text, scan_file
from carrot.load.table_spec import ColumnSpec, TableSpec
from carrot.load.target import BatchIterator, ScanTask, TableView, TargetReader

SEPARATOR_BY_EXTENSION = {"tsv": "\t", "csv": ",", "parquet": None}
# Files are grouped into one `ScanTask` until their total size exceeds this.
SCAN_TASK_BYTES = 32 << 20

# The separator of each file, which is None for Parquet.
type SeparatorByPath = dict[Path, str | None]


class DirectoryReader(TargetReader):
    """The reader uses the manifest as it was at construction."""

    def __init__(self, directory: JournaledDirectory) -> None:
        manifest = directory.read_manifest()
        self.display_name, self.recovery_metadata = str(directory.path), manifest.recovery_metadata
        self._directory = directory.path
        self._records = {name: record for name, record in manifest.files.items() if record.table_name}

    def list_tables(self) -> set[str]:
        return {record.table_name for record in self._records.values()}

    def count_rows(self, table_name: str) -> int:
        return sum(map(self._count_file_rows, self._get_file_records(table_name)))

    def is_altered(self, table_name: str) -> bool:
        records = self._get_file_records(table_name)
        return not all(record.matches_file(self._directory / name) for name, record in records.items())

    def has_external_rows(self, table_name: str) -> bool:
        return bool(self._find_external_files(table_name))

    def get_view(self, spec: TableSpec) -> TableView | None:
        """Return None only if a published file was deleted, because a table with no rows has no file."""
        files = {self._directory / name: record.separator for name, record in self._get_file_records(spec.name).items()}
        files |= self._find_external_files(spec.name)
        if not all(path.exists() for path in files):
            return None
        column_names = {column.name.lower() for column in spec.columns}
        scan_tasks, group, group_size = [], {}, 0
        for file_count, (path, separator) in enumerate(files.items(), 1):
            column_names.intersection_update(read_column_names(path, separator))
            group[path] = separator
            group_size += path.stat().st_size
            if group_size > SCAN_TASK_BYTES or file_count == len(files):
                scan_tasks.append(ScanTask(group_size, partial(_scan_files, group)))
                group, group_size = {}, 0
        return TableView(column_names, scan_tasks)

    def read_rows(self, table_name: str, source_labels: Collection[str] | None = None) -> pl.LazyFrame:
        frames = [
            frame for name in self._get_file_records(table_name) for frame in self._scan_chunks(name, source_labels)
        ]
        if not frames:
            raise self.create_recovery_error(table_name)
        return pl.concat(frames)

    def _get_file_records(self, table_name: str) -> dict[str, PublishedFile]:
        return {name: record for name, record in self._records.items() if record.table_name == table_name}

    def _find_external_files(self, table_name: str) -> SeparatorByPath:
        """Return the files `<table_name>.<extension>` that carrot did not create."""
        files = {f"{table_name}.{extension}": separator for extension, separator in SEPARATOR_BY_EXTENSION.items()}
        names = [name for name in files if name not in self._records and (self._directory / name).exists()]
        return {self._directory / name: files[name] for name in names}

    def _scan_chunks(self, file_name: str, source_labels: Collection[str] | None) -> list[pl.LazyFrame]:
        """Return the rows of the file's chunks that have one of `source_labels`, or all rows if that is None."""
        record, row_ranges, row_count = self._records[file_name], [], 0
        for chunk in record.chunks:
            if source_labels is not None and chunk.source_label in source_labels:
                row_ranges.append((row_count, chunk.row_count))
            row_count += chunk.row_count
        if source_labels is not None and not row_ranges:
            # An empty frame still gives the caller the table's columns.
            return [self._scan_file(file_name).clear()] if self._count_file_rows(file_name) else []
        if not record.matches_file(self._directory / file_name) and self._count_file_rows(file_name) != row_count:
            raise self.create_recovery_error(file_name)
        rows = self._scan_file(file_name)
        return [rows] if source_labels is None else [rows.slice(offset, length) for offset, length in row_ranges]

    def _scan_file(self, file_name: str) -> pl.LazyFrame:
        return scan_as_text(self._directory / file_name, self._records[file_name].separator)

    def _count_file_rows(self, file_name: str) -> int:
        try:
            return int(self._scan_file(file_name).select(pl.len()).collect().item())
        except FileNotFoundError, pl.exceptions.PolarsError:
            return 0


def _scan_files(files: SeparatorByPath, columns: Sequence[ColumnSpec]) -> BatchIterator:
    for path, separator in files.items():
        yield from scan_file(path, separator, columns)
