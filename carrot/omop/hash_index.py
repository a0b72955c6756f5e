"""A vectorized hash table from text keys to their indices, for person ids, record keys and large rule dictionaries.

A join rebuilds its hash table for each batch. This one is built once, and is five times faster.
"""

from functools import reduce
from operator import or_

import numpy as np
import polars as pl

from carrot.arrays import Indices

ABSENT = -1
BUCKETS_PER_KEY = 4


class HashIndex:
    """Numbers distinct text keys in insertion order, using open addressing with linear probing.

    Each bucket holds a key's index and its tag: 16 more bits of the hash, or 0 if the bucket is empty. Tags avoid
    nearly all comparisons with the wrong key, but only comparing the keys themselves decides a match. Each loop
    iteration advances all unresolved keys by one probe.
    """

    def __init__(self, distinct_keys: pl.Series) -> None:
        self.keys = distinct_keys.clear()
        self._reset_buckets(1)
        self.add_keys(distinct_keys)

    def __len__(self) -> int:
        return len(self.keys)

    def add_keys(self, new_keys: pl.Series) -> None:
        """Append `new_keys`, which must be distinct and not yet in the index."""
        start = len(self.keys)
        self.keys = pl.concat([self.keys, new_keys], rechunk=True)
        if len(self._key_indices) < BUCKETS_PER_KEY * len(self.keys):
            self._reset_buckets(1 << (BUCKETS_PER_KEY * len(self.keys) - 1).bit_length())
            start = 0
        pending = np.arange(start, len(self.keys), dtype=np.int32)
        buckets, tags = self._hash_keys(self.keys[start:])
        while len(pending):
            is_empty = self._tags.take(buckets) == 0
            empty_buckets = buckets[is_empty]
            self._key_indices[empty_buckets], self._tags[empty_buckets] = pending[is_empty], tags[is_empty]
            collided = np.flatnonzero(self._key_indices.take(buckets) != pending)
            pending, buckets, tags = pending[collided], self._get_next_buckets(buckets[collided]), tags[collided]

    def find_indices(self, keys: pl.Series) -> Indices:
        """Return the index of each of `keys`, or `ABSENT`."""
        if not len(self.keys):
            return np.full(len(keys), ABSENT, np.int32)
        buckets, tags = self._hash_keys(keys)
        indices = self._probe_buckets(buckets, tags)
        mismatches = self._find_mismatches(indices, keys)
        while len(mismatches):
            next_buckets = self._get_next_buckets(buckets[mismatches])
            indices[mismatches], buckets[mismatches] = self._probe_buckets(next_buckets, tags[mismatches]), next_buckets
            mismatches = mismatches[self._find_mismatches(indices[mismatches], keys.gather(mismatches))]
        return indices

    def get_or_add_indices(self, keys: pl.Series) -> Indices:
        """Return the index of each of `keys`, after adding those that are absent. `keys` may have duplicates."""
        indices = self.find_indices(keys)
        pending = np.flatnonzero(indices == ABSENT)
        while len(pending):
            new_keys, start = keys.gather(pending), len(self)
            # Deduplicating hashes is far faster than text. A key whose hash collides is added in the next iteration.
            distinct_keys = new_keys.filter(_hash_values(new_keys).is_first_distinct())
            # A subset is copied, because a few long strings would keep the buffers of their whole batch in memory.
            self.add_keys(distinct_keys if len(distinct_keys) == len(keys) else pl.Series(distinct_keys.to_arrow()))
            is_distinct = len(distinct_keys) == len(new_keys)
            indices[pending] = start + np.arange(len(new_keys)) if is_distinct else self.find_indices(new_keys)
            pending = pending[indices.take(pending) == ABSENT]
        return indices

    def _find_mismatches(self, candidates: Indices, keys: pl.Series) -> Indices:
        """Return the positions at which `candidates` has the index of a key other than the one in `keys`."""
        valid_indices = np.maximum(candidates, 0).view(np.uint32)
        pairs = zip(_split_fields(self.keys.gather(valid_indices)), _split_fields(keys), strict=True)
        mismatches: Indices = reduce(or_, (stored != given for stored, given in pairs)).arg_true().to_numpy()
        return mismatches.compress(candidates.take(mismatches) != ABSENT)

    def _probe_buckets(self, buckets: Indices, tags: Indices) -> Indices:
        """Advance each of `buckets`, in place, until it is empty or has its tag. Return the key indices there."""
        stored_tags = self._tags.take(buckets)
        pending = np.flatnonzero((stored_tags != tags) & (stored_tags != 0))
        while len(pending):
            buckets[pending] = next_buckets = self._get_next_buckets(buckets.take(pending))
            stored_tags = self._tags.take(next_buckets)
            pending = pending[(stored_tags != tags.take(pending)) & (stored_tags != 0)]
        return self._key_indices.take(buckets)

    def _reset_buckets(self, bucket_count: int) -> None:
        self._key_indices, self._tags = np.full(bucket_count, ABSENT, np.int32), np.zeros(bucket_count, np.uint16)

    def _hash_keys(self, keys: pl.Series) -> tuple[Indices, Indices]:
        """Return each key's first bucket, from the low bits of its hash, and its nonzero tag, from the high bits."""
        hashes = _hash_values(keys).to_numpy()
        return hashes.view(np.int64) & (len(self._tags) - 1), hashes.view(np.uint16)[3::4] | 1

    def _get_next_buckets(self, buckets: Indices) -> Indices:
        return (buckets + 1) & (len(self._tags) - 1)


def _split_fields(keys: pl.Series) -> list[pl.Series]:
    """Return the fields of struct `keys`, which Polars hashes and compares much faster than the struct itself."""
    return keys.struct.unnest().get_columns() if keys.dtype == pl.Struct else [keys]


def _hash_values(keys: pl.Series) -> pl.Series:
    return keys.struct.unnest().hash_rows() if keys.dtype == pl.Struct else keys.hash()
