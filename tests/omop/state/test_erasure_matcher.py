"""Matching of source person ids against the hashes in an erasure list."""

import pickle

import polars as pl
import pyarrow as pa
from hypothesis import given, settings
from hypothesis import strategies as st

from carrot.omop.state.erasure_list import ErasureList
from carrot.omop.state.erasure_matcher import ErasedIdMatcher, add_person_ids

# Some ids differ only after the 64 bytes that the fingerprint covers.
PERSON_IDS = st.builds(
    str.__add__, st.sampled_from(["", "1234567", "x" * 64]), st.text("a0é\0", min_size=1, max_size=3)
)


@settings(max_examples=60)
@given(st.lists(PERSON_IDS, min_size=2), st.lists(PERSON_IDS | st.none()), st.integers(0, 3))
def test_erased_id_matcher_merged_lists_match_set_lookup(erased_ids, other_ids, offset):
    first_list, second_list = (add_person_ids(ErasureList(), pl.Series(erased_ids[start::2])) for start in (0, 1))
    stored_list = ErasureList.deserialize((first_list | second_list).serialize(), "a test")
    matcher = pickle.loads(pickle.dumps(ErasedIdMatcher(stored_list)))
    ids = pa.array([*other_ids, *erased_ids], pa.string())[offset:]
    assert matcher.match_ids(ids).tolist() == [value in erased_ids for value in ids.to_pylist()]


def test_erased_id_matcher_stored_format_1_matches_its_ids():
    content = b"""{
      "format": 1,
      "hashes": {
        "de558d5fdd088a5db65a114140654c80c14d4f2cbf4af17d04f68e618cab00bc": [
          "c51e0a338e24c84ef47d460514399b189287b691",
          "e3439ed2323813c5db73bcd898e275f5d6bdb7b5"
        ]
      }
    }"""
    matcher = ErasedIdMatcher(ErasureList.deserialize(content, "a test"))
    ids = pl.Series(["7", "07", "patient-0042-é", "patient-0042-e"])
    assert matcher.match_ids(ids).tolist() == [True, False, True, False]
