"""Looks up arrays of source person ids in an `ErasureList`, and adds ids to such a list.

A stored hash is a 32-bit fingerprint followed by a keyed BLAKE2b digest. The fingerprint is a keyed
multiply-shift hash of the id's bytes. It is plain integer arithmetic, so it is vectorized and does
not depend on a library's version. BLAKE2b runs only on the distinct ids whose fingerprint matches.
"""

import hashlib
import secrets

import numpy as np
import polars as pl
import pyarrow as pa

from carrot.arrays import Indices, Mask, get_string_buffers
from carrot.omop.state.erasure_list import ErasureList

# Stored format: replaces the person id in an exported row whose values were erased.
ERASED_ROW_ID = "(erased by carrot)"
KEY_BYTES, DIGEST_BYTES, WORD_BYTES = 32, 16, 8
# The fingerprint covers this many words at the start of an id.
MAX_WORD_COUNT = 8
FINGERPRINT_DIGITS = 8
# The fingerprint's top 18 bits index a table that fits in the processor's cache.
BUCKET_SHIFT = 14
WORD_MASKS = np.array([(1 << 8 * byte_count) - 1 for byte_count in range(9)], np.uint64)


def add_person_ids(erasures: ErasureList, person_ids: pl.Series) -> ErasureList:
    """Return `erasures` with the hashes of `person_ids`. An empty list gets a new random key."""
    key = next(iter(erasures.hashes_by_key), None) or secrets.token_hex(KEY_BYTES)
    hasher = _KeyedHasher(key)
    fingerprints = hasher.compute_fingerprints(_convert_to_arrow(person_ids)).tolist()
    hashes = [
        f"{fingerprint:0{FINGERPRINT_DIGITS}x}{hasher.compute_digest(person_id)}"
        for fingerprint, person_id in zip(fingerprints, person_ids, strict=True)
    ]
    return erasures | ErasureList(hashes_by_key={key: hashes})


class ErasedIdMatcher:
    """Finds the ids that are in an `ErasureList`. It can be pickled, and shared by threads."""

    def __init__(self, erasures: ErasureList) -> None:
        self.digest = erasures.digest
        self._hash_sets = [_HashSet(key, hashes) for key, hashes in erasures.hashes_by_key.items()]

    def match_ids(self, person_ids: pa.Array | pl.Series) -> Mask:
        """Return whether each of `person_ids` is erased. A null is not."""
        ids = _convert_to_arrow(person_ids)
        is_erased = np.zeros(len(ids), bool)
        if len(ids):
            for hash_set in self._hash_sets:
                is_erased[hash_set.find_indices(ids)] = True
        return is_erased


class _KeyedHasher:
    """Computes both halves of a stored hash under one key."""

    def __init__(self, key: str) -> None:
        self._key = bytes.fromhex(key)
        seed = hashlib.blake2b(key=self._key, person=b"multipliers").digest()
        self._multipliers = np.frombuffer(seed, "<u8") | np.uint64(1)

    def compute_digest(self, person_id: str) -> str:
        return hashlib.blake2b(person_id.encode(), key=self._key, digest_size=DIGEST_BYTES).hexdigest()

    def compute_fingerprints(self, ids: pa.Array) -> Indices:
        """Return for each id the top 32 bits of the sum of its 8-byte words, each times its keyed multiplier."""
        text, offsets = get_string_buffers(ids)
        starts, lengths = offsets[:-1].astype(np.intp), np.diff(offsets)
        min_length, max_length = int(lengths.min()), int(lengths.max())
        padded = np.concatenate([text, np.zeros(MAX_WORD_COUNT * WORD_BYTES, np.int8)])
        totals = np.zeros(len(ids), np.uint64)
        word_offsets = range(0, max_length, WORD_BYTES)
        for offset, multiplier in zip(word_offsets, self._multipliers, strict=False):
            # A view with a stride of one byte has a word at every position, so `starts` can index it.
            words = np.ndarray((len(text) + 1,), "<u8", padded, offset, (1,))[starts]
            # Clear the bytes that belong to the next id.
            if min_length == max_length:
                words &= WORD_MASKS[min(max_length - offset, WORD_BYTES)]
            elif min_length < offset + WORD_BYTES:
                words &= WORD_MASKS.take(lengths - offset, mode="clip")
            words *= multiplier
            totals += words
        totals >>= np.uint64(32)
        return totals.view(np.int64)


class _HashSet(_KeyedHasher):
    """The stored hashes of one key."""

    def __init__(self, key: str, hashes: list[str]) -> None:
        super().__init__(key)
        self._digests = {stored[FINGERPRINT_DIGITS:] for stored in hashes}
        fingerprints = [int(stored[:FINGERPRINT_DIGITS], 16) for stored in hashes]
        self._fingerprints = np.sort(np.array(fingerprints, np.int64))
        self._is_bucket_used = np.zeros(1 << (32 - BUCKET_SHIFT), bool)
        self._is_bucket_used[self._fingerprints >> BUCKET_SHIFT] = True

    def find_indices(self, ids: pa.Array) -> Indices:
        """Return the indices of the erased `ids`. Filter by bucket, by fingerprint and by digest, cheapest first."""
        fingerprints = self.compute_fingerprints(ids)
        indices = np.flatnonzero(self._is_bucket_used.take(fingerprints >> BUCKET_SHIFT))
        fingerprints = fingerprints.take(indices)
        nearest = self._fingerprints.searchsorted(fingerprints)
        indices = indices[self._fingerprints.take(nearest, mode="clip") == fingerprints]
        if not len(indices):
            return indices
        candidates = ids.take(indices).dictionary_encode(null_encoding="encode")
        is_erased = np.array(
            [
                person_id is not None and self.compute_digest(person_id) in self._digests
                for person_id in candidates.dictionary.to_pylist()
            ]
        )
        return indices.compress(is_erased.take(candidates.indices.to_numpy()))


def _convert_to_arrow(ids: pa.Array | pl.Series) -> pa.Array:
    return (ids.rechunk().to_arrow() if isinstance(ids, pl.Series) else ids).cast(pa.string())
