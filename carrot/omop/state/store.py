"""The content-addressed store: the private directory of one output's parts and derived arrays.

A file is named `<digest of its content>.<suffix>` and never changes. Writing new files therefore cannot damage the
committed state: the catalog alone decides which files are in use, and the others are garbage.
"""

import os
import uuid
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import polars as pl
import pyarrow as pa
import xxhash
from numpy.typing import DTypeLike

from carrot.arrays import Indices
from carrot.files import BackgroundSyncer, compute_file_digest, fsync_path
from carrot.omop.state.erasure_matcher import ErasedIdMatcher


@dataclass(frozen=True)
class ContentStore:
    """Saves and loads Arrow tables and raw NumPy arrays. Each `save_` method returns the name of its file."""

    directory: Path
    # The persons who must not be written to any part or list of unmapped values.
    erasure_matcher: ErasedIdMatcher | None = None

    def get_path(self, name: str) -> Path:
        """Return the path of the file `name`."""
        return self.directory / name

    def create_temporary_path(self) -> Path:
        """Return an unused path at which to write a file for `add_file`."""
        return self.directory / f"{uuid.uuid4().hex}.draft"

    def add_file(self, temporary_path: Path, suffix: str, digest: str = "") -> str:
        """Rename a finished file after its content, and return the name. `digest` saves reading the file."""
        name = f"{digest or compute_file_digest(temporary_path)}.{suffix}"
        # An existing file may be the only synced copy, so it must not be replaced.
        if self.get_path(name).exists():
            temporary_path.unlink()
        else:
            temporary_path.replace(self.get_path(name))
        return name

    def save_table(self, table: pa.Table | pl.DataFrame, suffix: str) -> str:
        """Save `table` as an Arrow file. A data frame is written as one batch, which loads with no copy."""
        table = table.rechunk().to_arrow() if isinstance(table, pl.DataFrame) else table
        with StoreBatchWriter(self) as writer:
            for batch in table.to_batches() or [pa.RecordBatch.from_pylist([], table.schema)]:
                writer.write(batch)
            return writer.finish_file(suffix)

    def load_table(self, name: str) -> pl.DataFrame:
        """Return an Arrow file as a data frame with contiguous columns."""
        return self.load_chunked_table(name).rechunk()

    def load_chunked_table(self, name: str) -> pl.DataFrame:
        """Return an Arrow file as a memory-mapped data frame, which reads from the disk only what is accessed."""
        with pa.memory_map(bytes(self.get_path(name))) as file:
            return pl.DataFrame(pa.ipc.open_file(file).read_all())

    def load_mapped_batches(self, name: str) -> list[pa.RecordBatch]:
        """Return the batches of an Arrow file, memory-mapped."""
        with pa.memory_map(bytes(self.get_path(name))) as file:
            reader = pa.ipc.open_file(file)
            return list(map(reader.get_batch, range(reader.num_record_batches)))

    def iter_batches(self, name: str) -> Iterator[pa.RecordBatch]:
        """Read the batches of an Arrow file into memory, one at a time."""
        with pa.OSFile(bytes(self.get_path(name))) as file:
            reader = pa.ipc.open_file(file)
            yield from map(reader.get_batch, range(reader.num_record_batches))

    def save_array(self, values: Indices, suffix: str) -> str:
        """Save the bytes of `values`. The data type is not stored."""
        return self.save_arrays([values], suffix)

    def save_arrays(self, arrays: Iterable[Indices], suffix: str) -> str:
        """Save the concatenation of `arrays`."""
        temporary_path, digest = self.create_temporary_path(), xxhash.xxh3_128()
        with temporary_path.open("wb") as file:
            for values in arrays:
                file.write(values.data)
                digest.update(values.data)
        return self.add_file(temporary_path, suffix, digest.hexdigest())

    def load_array(self, name: str, dtype: DTypeLike, start: int = 0, count: int = -1) -> Indices:
        """Return `count` elements of an array from index `start`. By default, return the whole array."""
        offset = start * np.dtype(dtype).itemsize
        return np.fromfile(f"{self.directory}/{name}", dtype, count, offset=offset)

    def list_files(self) -> set[str]:
        """Return the names of all files, including temporary files and garbage."""
        return set(os.listdir(self.directory)) if self.directory.is_dir() else set()  # noqa: PTH208

    def sync_files(self, names: Iterable[str]) -> None:
        """Flush the files `names` and their directory entries to the disk."""
        for path in (*map(self.get_path, names), self.directory):
            fsync_path(path)

    def collect_garbage(self, used_names: Collection[str]) -> None:
        """Delete every file that is not in `used_names`."""
        for name in self.list_files().difference(used_names):
            self.get_path(name).unlink()


class StoreBatchWriter:
    """Streams batches to a new Arrow file, whose schema is that of the first batch.

    Use it as a context manager. Without a call to `finish_file`, the file is deleted on exit.
    """

    def __init__(self, store: ContentStore, metadata: dict[str, str] | None = None) -> None:
        self._store = store
        self._metadata = metadata
        self._temporary_path = store.create_temporary_path()
        self._file: pa.NativeFile | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        if self._file is not None:
            self._file.close()
        self._temporary_path.unlink(missing_ok=True)

    def write(self, batch: pa.RecordBatch) -> None:
        """Append `batch` to the file."""
        if self._file is None:
            self._file = pa.OSFile(bytes(self._temporary_path), "wb")
            self._writer = pa.ipc.new_file(self._file, batch.schema.with_metadata(self._metadata or {}))
        self._writer.write_batch(batch)

    def finish_file(self, suffix: str) -> str:
        """Add the file to the store and return its name, or return "" if no batch was written."""
        if self._file is None:
            return ""
        self._writer.close()
        self._file.close()
        return self._store.add_file(self._temporary_path, suffix)


class StoreSyncer(BackgroundSyncer):
    """Flushes a build's new files to the disk in the background, so that the commit has little to wait for."""

    def __init__(self, store: ContentStore, synced_names: set[str]) -> None:
        super().__init__()
        self._store, self._seen_names = store, synced_names & store.list_files()

    def add_files(self, names: Collection[str]) -> None:
        """Start to flush each of `names` that is neither synced nor queued."""
        new_names = set(names) - self._seen_names
        self._seen_names |= new_names
        for name in new_names:
            self.submit(self._store.get_path(name))

    def wait(self) -> None:
        """Block until the queued files and the store's directory are flushed."""
        super().wait()
        fsync_path(self._store.directory)
