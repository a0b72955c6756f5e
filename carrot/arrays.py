"""Type aliases and helpers for NumPy and Arrow arrays.

Importing this module loads and initializes Arrow, so a run with nothing to do must not import it.
"""

import sys
import threading
from collections.abc import Iterable
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

type Indices = NDArray[np.integer]
type Mask = NDArray[np.bool_]

MILLISECONDS_PER_DAY = 86_400_000


def make_empty_indices() -> Indices:
    """Return an empty array of type uint32."""
    return np.empty(0, np.uint32)


def pad_mask(mask: Mask, length: int) -> Mask:
    """Return `mask`, extended to `length` with False."""
    return np.pad(mask, (0, length - len(mask)))


def expand_ranges(starts: Indices, sizes: Indices) -> Indices:
    """Concatenate the integers of each range: starts [5, 20] and sizes [2, 3] give [5, 6, 20, 21, 22]."""
    indices: Indices = (starts - (sizes.cumsum() - sizes)).repeat(sizes) + np.arange(sizes.sum())
    return indices


def stable_argsort(values: Indices) -> Indices:
    """Return the indices that sort the 32-bit `values`, keeping equal values in order."""
    # Sorting the values packed with their indices is faster than NumPy's stable argsort.
    packed = values.astype(np.uint64) << np.uint64(32)
    packed |= np.arange(len(values), dtype=np.uint64)
    packed.sort()
    return packed.astype(np.uint32)


def sort_unique(*arrays: Indices) -> Indices:
    """Return the distinct values of `arrays`, sorted. `np.unique` hashes them, which is many times slower."""
    values = np.concatenate(arrays)
    values.sort()
    is_first = np.ones(len(values), bool)
    is_first[1:] = values[1:] != values[:-1]
    return values.compress(is_first)


def take_rows(values: pa.Array, sorted_indices: Indices) -> pa.Array:
    """Return `values` at the distinct `sorted_indices`, with no copy if those are all of its rows."""
    return values if len(sorted_indices) == len(values) else values.take(sorted_indices)


def try_cast(values: pa.Array, data_type: pa.DataType) -> pa.Array | None:
    """Return `values` cast to `data_type`, or None if any value cannot be cast."""
    with suppress(pa.ArrowInvalid):
        # A failing cast is slow, so a short slice is tried first.
        values.slice(0, 20).cast(data_type)
        return values.cast(data_type)
    return None


def get_string_buffers(values: pa.Array) -> tuple[Indices, Indices]:
    """Return the concatenated bytes of a string array as int8, and the `len(values) + 1` offsets into them."""
    _, offset_buffer, data_buffer = values.buffers()
    offsets = np.frombuffer(offset_buffer, np.int32, len(values) + 1, 4 * values.offset)
    return np.frombuffer(data_buffer or b"", np.int8)[offsets[0] : offsets[-1]], offsets - offsets[0]


def trim_whitespace(values: pa.Array) -> pa.Array:
    """Return the strings `values` without leading and trailing whitespace. With no whitespace, nothing is copied."""
    data, offsets = get_string_buffers(values)
    if not len(data):
        return values
    length = int(offsets[1])
    if length * len(values) == len(data) and (np.diff(offsets) == length).all():
        # All values have the same length, so their first and last bytes can be checked alone.
        data = np.concatenate([data[::length], data[length - 1 :: length]])
    # As signed bytes, all whitespace and all non-ASCII bytes are at or below the space.
    return values if data.min() > ord(" ") else pc.utf8_trim_whitespace(values)


def find_blank_indices(columns: Iterable[pa.Array], row_count: int) -> Indices:
    """Return the indices of the rows in which all the string `columns` are empty or whitespace."""
    indices = np.arange(row_count)
    for values in columns:
        # The first byte rules out most values, so that few need trimming.
        data, offsets = get_string_buffers(values if len(indices) == row_count else values.take(indices))
        if len(data):
            indices = indices[(data.take(offsets[:-1], mode="clip") <= ord(" ")) | (np.diff(offsets) == 0)]
        if not len(indices):
            break
        indices = indices[pc.binary_length(trim_whitespace(values.take(indices))).to_numpy() == 0]
    return indices


class _PandasImportBlocker:
    """An import hook that makes `import pandas` fail in the thread that created it."""

    def __init__(self) -> None:
        self._thread_id = threading.get_ident()

    def find_spec(self, name: str, *arguments: object) -> None:
        if name == "pandas" and threading.get_ident() == self._thread_id:
            raise ModuleNotFoundError(name)


def initialize_arrow_without_pandas() -> None:
    """Create Arrow's first array with pandas hidden.

    If pandas is installed, pyarrow imports it for the first array, which takes a fifth of a small run. An explicit
    conversion to pandas still imports it later.
    """
    blocker = _PandasImportBlocker()
    sys.meta_path = [blocker, *sys.meta_path]
    try:
        pa.array([0])
    finally:
        sys.meta_path = [finder for finder in sys.meta_path if finder is not blocker]


initialize_arrow_without_pandas()
