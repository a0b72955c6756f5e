"""The cached indexes: versions, other processes, and interrupted builds."""

import logging
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import polars as pl
import pyarrow as pa
import pytest

from carrot.errors import TransientError
from carrot.omop.rules.model import CodeSystem
from carrot.omop.vocabulary import index_files
from carrot.omop.vocabulary.index_files import IndexCache, IndexContent
from carrot.omop.vocabulary.resolver import compute_lookup_version

SYSTEM = CodeSystem(("LOINC",), ("map.csv",))
WORKER_SCRIPT = """
import pickle, sys
resolver, codes, system = pickle.load(sys.stdin.buffer)
print(resolver.resolve_codes(codes, system)["concept_id"].to_list())
"""


@pytest.fixture(autouse=True)
def write_inputs(lookups):
    lookups.athena.add_standard("LOINC", "1-8", concept_id=1)
    lookups.write_map("source_code,target_concept_id", "a,1")


def resolve_concept_ids(resolver):
    return resolver.resolve_codes(pl.Series(["1-8", "2-6", "a"]), SYSTEM)["concept_id"].to_list()


def list_index_names():
    return sorted(path.name.partition(".")[0] for path in Path(".carrot").rglob("*.arrow*"))


def test_resolver_pickled_works_in_another_process_and_directory(lookups):
    resolver = lookups.create_resolver(SYSTEM)
    assert len(pickle.dumps(resolver)) < 2000
    payload = pickle.dumps((resolver, pl.Series(["1-8", "2-6", "a"]), SYSTEM))
    Path("map.csv").unlink()
    command = [sys.executable, "-c", WORKER_SCRIPT]
    assert (
        subprocess.run(command, input=payload, cwd="athena", capture_output=True, check=True).stdout == b"[1, 0, 1]\n"
    )


def test_create_resolver_concurrent_calls_build_each_index_once(lookups, caplog):
    lookups.vocabulary_directory = lookups.open_vocabulary().directory
    with caplog.at_level(logging.INFO, index_files.log.name), ThreadPoolExecutor(4) as pool:
        resolvers = list(pool.map(lookups.create_resolver, [SYSTEM] * 4))
        assert list(pool.map(resolve_concept_ids, resolvers)) == [[1, 0, 1]] * 4
    assert caplog.text.count("Indexing the") == len(list_index_names()) == 4


def test_create_resolver_new_release_replaces_indexes_and_leftovers(lookups):
    old_resolver = lookups.create_resolver(SYSTEM)
    old_pickle, index_names = pickle.dumps(old_resolver), list_index_names()
    for path in list(Path(".carrot").rglob("*.arrow")):
        path.with_name(f"{path.name}.draft").write_bytes(b"ARROW1")
    lookups.athena.add_standard("LOINC", "2-6", concept_id=2)
    lookups.write_map("source_code,target_concept_id", "a,2")
    assert resolve_concept_ids(lookups.create_resolver(SYSTEM)) == [1, 2, 2]
    assert list_index_names() == index_names
    assert resolve_concept_ids(old_resolver) == [1, 0, 1]
    with pytest.raises(TransientError, match="changed during this run"):
        resolve_concept_ids(pickle.loads(old_pickle))


def test_create_resolver_damaged_index_is_rebuilt_by_next_run(lookups, monkeypatch):
    lookups.create_resolver(SYSTEM)
    [path] = Path(".carrot").rglob("relationships.*")
    path.unlink()
    path.write_bytes(b"ARROW1")
    monkeypatch.setattr(index_files, "_open_indexes", {})
    with pytest.raises(TransientError, match="was damaged"):
        lookups.create_resolver(SYSTEM)
    assert resolve_concept_ids(lookups.create_resolver(SYSTEM)) == [1, 0, 1]


def test_index_cache_input_changed_during_build_stores_nothing(lookups):
    cache, digests = IndexCache(lookups.ledger, lookups.ledger.directory / "cache", Path("input")), ["new", "old"]
    with pytest.raises(TransientError, match="input changed while it was being indexed"):
        cache.get_or_build("name", digests.pop, lambda: IndexContent(pa.record_batch({"id": [1]}), {}))
    assert list_index_names() == []


@pytest.mark.parametrize(
    ("file_name", "is_input"),
    [
        ("map.csv", True),
        ("athena/CONCEPT.csv", True),
        ("athena/CONCEPT_CPT4.csv", True),
        ("athena/CONCEPT_RELATIONSHIP.csv", True),
        ("athena/CONCEPT_ANCESTOR.csv", False),
    ],
)
def test_compute_lookup_version_changes_only_with_inputs(lookups, file_name, is_input):
    lookups.vocabulary_directory = lookups.open_vocabulary().directory
    version = compute_lookup_version(lookups.open_vocabulary(), [SYSTEM], lookups.ledger)
    Path(file_name).write_text("changed")
    assert (compute_lookup_version(lookups.open_vocabulary(), [SYSTEM], lookups.ledger) != version) == is_input
    assert list_index_names() == []
