"""Stores indexes as immutable Arrow files in the state directory, and memory-maps them.

A file is named `<name>.<digest of its inputs>.arrow`, and appears atomically. So a reader needs no lock, and a path
always has the same content. The files are caches: increment `INDEX_VERSION` after changing their columns.
"""

import json
import logging
import mmap
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from carrot.arrays import Indices, expand_ranges
from carrot.engine.ledger import Ledger
from carrot.errors import TransientError
from carrot.files import compute_digest, replace_atomically

log = logging.getLogger(__name__)

INDEX_VERSION = 1
METADATA_KEY = b"carrot"


class IndexContent(NamedTuple):
    """The rows of an index, and its JSON metadata."""

    rows: pa.RecordBatch
    metadata: dict[str, Any]


class MappedIndex(NamedTuple):
    """The file at `path`. The rows of `content` are views of `memory`."""

    path: Path
    memory: mmap.mmap
    content: IndexContent


# By directory and index name, the version that this process opened last. A daemon thus unmaps replaced versions.
_open_indexes: dict[tuple[Path, str], MappedIndex] = {}


class IndexFile:
    """An index that is memory-mapped at its first use. It is pickled as its absolute `path`."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def __reduce__(self) -> tuple[type[IndexFile], tuple[Path]]:
        return IndexFile, (self.path,)

    @property
    def content(self) -> IndexContent:
        return self._mapped_index.content

    def get_column(self, name: str) -> Indices:
        """Return a view of the integer column `name`, without reading it."""
        values: Indices = self.content.rows.column(name).to_numpy()
        return values

    def find_equal_rows(self, sorted_column: str, keys: Indices) -> tuple[Indices, Indices]:
        """Return the index in `keys` and the row index of each equal pair. `keys` must have the column's type."""
        values = self.get_column(sorted_column)
        starts = values.searchsorted(keys)
        sizes = values.searchsorted(keys, "right") - starts
        self._unmap_pages()
        return np.arange(len(keys)).repeat(sizes), expand_ranges(starts, sizes)

    def take_rows(self, row_indices: Indices | pa.Array, column_names: Sequence[str]) -> pa.RecordBatch:
        """Return a copy of some rows and columns."""
        indices, columns = pa.array(row_indices), {}
        for name in column_names:
            columns[name] = self.content.rows.column(name).take(indices)
            self._unmap_pages()
        return pa.record_batch(columns)

    @cached_property
    def _mapped_index(self) -> MappedIndex:
        key = (self.path.parent, self.path.name.partition(".")[0])
        index = _open_indexes.get(key)
        if not index or index.path != self.path:
            index = _open_indexes[key] = _map_file(self.path)
        return index

    def _unmap_pages(self) -> None:
        """Keep the index out of the process's resident memory. Its pages stay in the page cache.

        The kernel maps up to 2 MB around each row that is read, so a few hundred codes would map most of the file.
        """
        self._mapped_index.memory.madvise(mmap.MADV_DONTNEED)


class IndexCache:
    """The indexes of the input `source` in `directory`, which is within the state directory."""

    def __init__(self, ledger: Ledger, directory: Path, source: Path) -> None:
        self._ledger, self._directory, self._source = ledger, directory, source

    def get_or_build(self, name: str, get_digest: Callable[[], str], build: Callable[[], IndexContent]) -> IndexFile:
        """Return the open index `name`. If its inputs have changed, `build` it and delete the previous version.

        Args:
            get_digest: Returns the current digest of the inputs.
            build: May use other indexes, because each has its own lock.

        Raises:
            TransientError: The inputs changed during `build`.
        """
        input_digest = get_digest()
        index = IndexFile(self._directory / f"{name}.{compute_digest(input_digest, INDEX_VERSION)}.arrow")
        if not index.path.exists():
            self._ledger.create_subdirectory(self._directory)
            with self._ledger.acquire_lock(str(self._directory.resolve() / name), str(self._source)):
                if not index.path.exists():
                    log.info("Indexing the %s of %s, once for this version", name, self._source)
                    content = build()
                    if get_digest() != input_digest:
                        raise TransientError(f"{self._source} changed while it was being indexed. Run again.")
                    # This includes the temporary file of a killed run.
                    for stale_path in self._directory.glob(f"{name}.*"):
                        stale_path.unlink()
                    _write_file(index.path, content)
        # Once mapped, the file stays readable even if another process replaces this version.
        _ = index.content
        return index


def _write_file(path: Path, content: IndexContent) -> None:
    rows = content.rows.replace_schema_metadata({METADATA_KEY: json.dumps(content.metadata)})
    with replace_atomically(path, "{}.draft") as file, pa.ipc.new_file(file, rows.schema) as writer:
        writer.write_batch(rows)


def _map_file(path: Path) -> MappedIndex:
    try:
        with path.open("rb") as file:
            memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ, trackfd=False)
        rows = pa.ipc.open_file(pa.py_buffer(memory)).get_batch(0)
    except FileNotFoundError:
        raise TransientError(
            f"The index {path} is missing, because the vocabulary or a concept map changed during this run. Run again."
        ) from None
    except ValueError:
        path.unlink(missing_ok=True)
        raise TransientError(f"The index {path} was damaged, and has been deleted. Run again to rebuild it.") from None
    return MappedIndex(path, memory, IndexContent(rows, json.loads(rows.schema.metadata[METADATA_KEY])))
