"""Computes the keys by which an index finds the possible spellings of a code.

A search key is a hash of a code that ignores case, dots, hyphens and zeros. Every pair of spellings that
`normalization` accepts, or explains in a hint, therefore has one key. Equal keys only make rows candidates.
"""

import numpy as np
import pyarrow as pa

from carrot.arrays import Indices, get_string_buffers

# The bits above the hash hold the vocabulary's index, so that one vocabulary's rows are adjacent on the disk.
HASH_BITS = 48
# The value of each byte in the hash, or 0 to ignore it.
BYTE_VALUES = np.frombuffer(bytes(range(256)).upper().translate(bytes.maketrans(b".-0", bytes(3))), np.uint8)
# The hash is stored, so it cannot be a library's, which may change with its version.
POSITION_MULTIPLIERS = np.full(64, 0x9E3779B97F4A7C15, np.uint64).cumprod()


def compute_search_keys(codes: pa.Array) -> Indices:
    """Return the search key of each of the strings `codes`, as a uint64 of `HASH_BITS` bits."""
    data, offsets = get_string_buffers(codes)
    byte_values = BYTE_VALUES.take(data.view(np.uint8))
    hashed_indices = np.flatnonzero(byte_values)
    offsets = hashed_indices.searchsorted(offsets)
    positions = np.arange(len(hashed_indices)) - offsets[:-1].repeat(np.diff(offsets))
    sums = np.zeros(len(positions) + 1, np.uint64)
    np.cumsum(byte_values.take(hashed_indices) * POSITION_MULTIPLIERS.take(positions, mode="wrap"), out=sums[1:])
    return np.diff(sums.take(offsets)) >> np.uint64(64 - HASH_BITS)


def add_vocabulary_index(keys: Indices, vocabulary_indices: Indices | int) -> Indices:
    """Return `keys` with `vocabulary_indices` in their high bits."""
    return keys | (np.asarray(vocabulary_indices, np.uint64) << np.uint64(HASH_BITS))


class CodeQuery:
    """The `codes` to look up, also as an Arrow `array`, and their search `keys`."""

    def __init__(self, codes: list[str], ignore_case: bool = False) -> None:
        self.ignore_case = ignore_case
        self.codes, self.array = codes, pa.array(codes, pa.string())
        self.keys = compute_search_keys(self.array)
