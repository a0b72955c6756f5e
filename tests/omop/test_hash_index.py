"""`HashIndex`, compared with a dict."""

from unittest.mock import patch

import polars as pl
from hypothesis import given
from hypothesis import strategies as st

from carrot.omop.hash_index import ABSENT, HashIndex

KEY_STRATEGY = st.text("ab1", max_size=14)


@given(st.lists(KEY_STRATEGY, unique=True, max_size=200), st.integers(0, 200), st.lists(KEY_STRATEGY))
def test_hash_index_find_indices_matches_dict_lookup(keys, initial_count, other_keys):
    hash_index = HashIndex(pl.Series(keys[:initial_count], dtype=pl.String))
    hash_index.add_keys(pl.Series(keys[initial_count:], dtype=pl.String))
    index_by_key = {key: key_index for key_index, key in enumerate(keys)}
    indices = hash_index.find_indices(pl.Series(other_keys + keys, dtype=pl.String))
    assert indices.tolist() == [index_by_key.get(key, ABSENT) for key in other_keys + keys]


@given(st.lists(st.lists(KEY_STRATEGY), max_size=3), st.sampled_from([2, 2**64 - 1]))
def test_hash_index_get_or_add_indices_handles_hash_collisions(batches, hash_modulus):
    hash_index, original_hash = HashIndex(pl.Series(dtype=pl.String)), pl.Series.hash
    with patch.object(pl.Series, "hash", lambda keys: original_hash(keys) % hash_modulus):
        for keys in batches:
            indices = hash_index.get_or_add_indices(pl.Series(keys, dtype=pl.String))
            assert hash_index.keys.gather(indices).to_list() == keys
    assert sorted(hash_index.keys) == sorted({key for keys in batches for key in keys})
