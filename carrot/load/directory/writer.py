"""Publishes tables as files: `plan_output_files` assigns chunks to files, and `DirectoryWriter` writes them.

A file whose chunk keys equal the manifest's is not touched. Any other is written to the staging directory, with the
bytes of its unchanged chunks copied from the published version.
"""

import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, CancelledError, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from queue import SimpleQueue
from typing import Any, BinaryIO, Self

from carrot.config.omop import OutputOptions
from carrot.engine.concurrency import get_worker_count
from carrot.engine.context import Context
from carrot.files import BackgroundSyncer, compute_digest, create_private_directory, start_writeback
from carrot.load.directory.manifest import DirectoryManifest, JournaledDirectory, PublishedChunk, PublishedFile
from carrot.load.formats.csv_writer import CsvWriter
from carrot.load.table_data import OutputTable, build_arrow_schema

log = logging.getLogger(__name__)

# A longer label is shortened, so that the file name stays within 255 bytes.
MAX_SOURCE_LABEL_BYTES = 180
COPY_BYTES = 4 << 20
PROGRESS_INTERVAL_SECONDS = 0.1


class DirectoryWriter:
    """The writer stages changed files on a thread pool, and then commits them together.

    Readers see no change before the commit. Leaving the context discards uncommitted files, and may be repeated.
    """

    def __init__(self, directory: JournaledDirectory, context: Context) -> None:
        self._directory, self._context, self._old_manifest = directory, context, directory.read_manifest()
        records = self._old_manifest.files
        intact = {name: record for name, record in records.items() if record.matches_file(f"{directory.path}/{name}")}
        if altered := [name for name in records if name not in intact]:
            message = "%s: something else changed or removed %d of carrot's files, such as %s. They are written again."
            log.warning(message, directory.path, len(altered), altered[0])
        self._reusable_records = {} if context.clean else intact
        self._pool, self._syncer = ThreadPoolExecutor(get_worker_count()), BackgroundSyncer()
        # By published name. A file's name in the staging directory is its index in this dict.
        self._futures: dict[str, Future[PublishedFile]] = {}
        self._written_row_counts: SimpleQueue[int] = SimpleQueue()
        self._is_closed = self._has_started_commit = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._is_closed = True
        self._pool.shutdown(cancel_futures=True)
        self._syncer.close()
        # Once the journal may exist, the next run needs the staged files to complete the commit.
        if not self._has_started_commit:
            self._directory.discard_staged_files()

    def stage_files(self, files: Iterable[OutputFile]) -> None:
        """Start writing the largest of `files`, whose content is final, while the caller computes the others."""
        self._submit_files(self._select_stale_files(files)[: 2 * get_worker_count()])

    def publish_files(self, files: list[OutputFile], recovery_metadata: dict[str, Any]) -> None:
        """Make `files` the directory's managed files, and delete any others that carrot created.

        Raises:
            CarrotError: One of `files` exists, and carrot did not create it.
        """
        self._directory.check_ownership(file.name for file in files)
        stale_files, old_records = self._select_stale_files(files), self._old_manifest.files
        removed_names = sorted(old_records.keys() - {file.name for file in files})
        if not stale_files and not removed_names and recovery_metadata == self._old_manifest.recovery_metadata:
            return
        self._submit_files(stale_files)
        self._wait_for_writes(sum(file.table.row_count for file in stale_files))
        self._syncer.wait()
        written = {name: future.result() for name, future in self._futures.items()}
        records = {file.name: written.get(file.name) or file.relabel_record(old_records[file.name]) for file in files}
        staged_names = {name: str(index) for index, name in enumerate(self._futures)}
        self._has_started_commit = True
        self._directory.commit(DirectoryManifest(records, recovery_metadata, staged_names, removed_names))

    def _select_stale_files(self, files: Iterable[OutputFile]) -> list[OutputFile]:
        """Return those of `files` that must be written, the largest first."""
        stale_files = (file for file in files if not file.matches_record(self._reusable_records.get(file.name)))
        return sorted(stale_files, key=lambda file: -file.table.row_count)

    def _submit_files(self, files: list[OutputFile]) -> None:
        for file in files:
            if file.name not in self._futures:
                path = create_private_directory(self._directory.staging_directory) / str(len(self._futures))
                self._futures[file.name] = self._pool.submit(self._write_file, file, path)

    def _wait_for_writes(self, row_count: int) -> None:
        pending, row_counts = set(self._futures.values()), self._written_row_counts
        with self._context.track_progress("Writing", row_count) as advance:
            while pending:
                done, pending = wait(pending, PROGRESS_INTERVAL_SECONDS, FIRST_EXCEPTION)
                for future in done:
                    future.result()
                advance(sum(row_counts.get() for _ in range(row_counts.qsize())))

    # The methods below run on the pool's threads.

    def _report_progress_or_cancel(self, row_count: int) -> None:
        if self._is_closed:
            raise CancelledError
        self._written_row_counts.put(row_count)

    def _write_file(self, file: OutputFile, path: Path) -> PublishedFile:
        mode = 0o600 if file.table.is_private else 0o666
        with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as output:
            if file.separator is None:
                chunks = self._write_parquet(file.table, output)
            else:
                chunks = self._write_delimited(file, output, file.separator)
        # This thread writes the next file while this one reaches the disk.
        self._syncer.submit(path)
        status = path.stat()
        size, mtime_ns = status.st_size, status.st_mtime_ns
        return PublishedFile(file.layout_digest, file.table_name, file.separator, chunks, size, mtime_ns)

    def _write_delimited(self, file: OutputFile, output: BinaryIO, separator: str) -> list[PublishedChunk]:
        old_record, old_chunks, chunks = self._reusable_records.get(file.name), {}, []
        if old_record and old_record.layout_digest == file.layout_digest:
            old_chunks = {chunk.key: chunk for chunk in old_record.chunks}
        writer = CsvWriter(output, file.table.columns, separator)
        writer.write_header()
        for chunk in file.table.chunks:
            start = _flush_and_get_offset(output)
            if chunk.key in old_chunks:
                _copy_chunk(self._directory.path / file.name, old_chunks[chunk.key], output)
                self._report_progress_or_cancel(chunk.row_count)
            else:
                for batch in chunk.read_batches():
                    writer.write_batch(batch)
                    start_writeback(output.fileno())
                    self._report_progress_or_cancel(batch.row_count)
            chunks.append(
                PublishedChunk(chunk.key, chunk.source_label, chunk.row_count, start, _flush_and_get_offset(output))
            )
        return chunks

    def _write_parquet(self, table: OutputTable, output: BinaryIO) -> list[PublishedChunk]:
        from pyarrow.parquet import ParquetWriter

        with ParquetWriter(output, build_arrow_schema(table.columns)) as writer:
            for chunk in table.chunks:
                for batch in chunk.read_batches():
                    writer.write_table(batch.to_arrow(table.columns))
                    self._report_progress_or_cancel(batch.row_count)
        return [PublishedChunk(chunk.key, chunk.source_label, chunk.row_count, 0, 0) for chunk in table.chunks]


def _copy_chunk(source_path: Path, chunk: PublishedChunk, output: BinaryIO) -> None:
    with source_path.open("rb") as source:
        source.seek(chunk.start_offset)
        for offset in range(chunk.start_offset, chunk.end_offset, COPY_BYTES):
            output.write(source.read(min(COPY_BYTES, chunk.end_offset - offset)))
            start_writeback(output.fileno())


def _flush_and_get_offset(output: BinaryIO) -> int:
    # Polars writes directly to the descriptor, so `output.tell()` would be wrong.
    output.flush()
    return os.lseek(output.fileno(), 0, os.SEEK_CUR)


@dataclass(frozen=True)
class FileLayout:
    """A layout says how tables become files."""

    file_format: str = "tsv"
    separator: str = "\t"
    # If false, a splittable table has one file for each source.
    is_merged: bool = True
    # Empty, or a name that ends with a slash.
    subdirectory: str = ""
    # False for reports, which `DirectoryReader` does not list as tables.
    has_tables: bool = True

    @staticmethod
    def from_options(options: OutputOptions) -> FileLayout:
        """Return the layout of an output's tables."""
        return FileLayout(options.file_format, options.output_separator, options.is_merged)


@dataclass(frozen=True)
class OutputFile:
    """An output file is the content that the path `name`, relative to the output directory, must have."""

    name: str
    table: OutputTable
    # These two are as in `PublishedFile`.
    separator: str | None
    table_name: str

    @property
    def layout_digest(self) -> str:
        return _compute_layout_digest(tuple(column.name for column in self.table.columns), self.separator)

    def matches_record(self, record: PublishedFile | None) -> bool:
        """Return whether the file that `record` describes already has this content."""
        if record is None or record.layout_digest != self.layout_digest:
            return False
        return [chunk.key for chunk in record.chunks] == [chunk.key for chunk in self.table.chunks]

    def relabel_record(self, record: PublishedFile) -> PublishedFile:
        """Return `record` with the current source labels. Renaming a dump changes them, and no byte of the file."""
        pairs = zip(record.chunks, self.table.chunks, strict=True)
        chunks = [old._replace(source_label=new.source_label) for old, new in pairs]
        return record if chunks == record.chunks else replace(record, chunks=chunks)


# Thousands of files may share one layout.
_compute_layout_digest = cache(compute_digest)


def plan_output_files(tables: Sequence[OutputTable], layout: FileLayout) -> Iterator[OutputFile]:
    """Yield the files that hold `tables`, named `<table>.<format>` or `<table>.<source label>.<format>`."""
    separator = None if layout.file_format == "parquet" else layout.separator
    for table in tables:
        tables_by_stem = {table.name: table}
        if table.is_splittable and not layout.is_merged:
            tables_by_stem = {
                f"{table.name}.{_shorten_label(chunk.source_label)}": replace(table, chunks=[chunk])
                for chunk in table.chunks
            }
        for stem, file_table in tables_by_stem.items():
            name = f"{layout.subdirectory}{stem}.{layout.file_format}"
            yield OutputFile(name, file_table, separator, table.name if layout.has_tables else "")


def _shorten_label(source_label: str) -> str:
    if len(os.fsencode(source_label)) <= MAX_SOURCE_LABEL_BYTES:
        return source_label
    # A character takes up to 4 bytes, so a fifth of the limit leaves room for the digest.
    return f"{source_label[: MAX_SOURCE_LABEL_BYTES // 5]}~{compute_digest(source_label)[:12]}"
