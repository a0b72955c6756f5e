"""A source file's cached counts are recomputed exactly when an input changes, with no explicit reset."""

import json

import pytest

from carrot.engine.ledger import Ledger
from carrot.omop.state.catalog import OutputCatalog
from carrot.omop.state.catalog_codec import serialize_next_revision
from carrot.omop.state.output_state import OutputState
from tests.support.stored_parts import StoredParts

CONDITIONS = "condition_occurrence"


@pytest.fixture
def stored_parts(tmp_path):
    """The last source has an event of the person p1, and an event of p2, who is unknown."""
    stored_parts = StoredParts(tmp_path)
    stored_parts.add_persons("p1")
    stored_parts.add_dump(CONDITIONS, ["p1", "p2"], [5, 5], condition_concept_id=[1, 1])
    stored_parts.resolve_parts()
    return stored_parts


@pytest.fixture
def source(stored_parts):
    return stored_parts.catalog.dumps[-1].sources[CONDITIONS]


@pytest.fixture
def state(stored_parts, tmp_path):
    """The state to which the catalog of `stored_parts` has been committed."""
    state = OutputState(Ledger(tmp_path / ".carrot"), tmp_path)
    state.commit_catalog(stored_parts.catalog)
    return state


def test_counts_unrelated_dump_added_are_reused(stored_parts, source):
    counts = source.counts
    stored_parts.add_persons("p3")
    stored_parts.add_dump(CONDITIONS, ["p1", "p3"], [5, 5], condition_concept_id=[1, 1])
    stored_parts.resolve_parts()
    assert source.counts is counts


def test_counts_person_becomes_known_are_recomputed(stored_parts, source):
    assert source.counts.rows_rejected == 1
    stored_parts.add_persons("p2")
    stored_parts.resolve_parts()
    assert (source.counts.rows_mapped, source.counts.rows_rejected) == (2, 0)


def test_counts_birth_moves_after_event_are_recomputed(stored_parts, source):
    stored_parts.add_dump("person", ["p1"], year_of_birth=[2000])
    stored_parts.resolve_parts()
    assert source.counts.rows_rejected == 2


def test_counts_rule_removed_are_recomputed(stored_parts, source):
    source.part_states[CONDITIONS].removed_rule_indices = [0]
    stored_parts.resolve_parts()
    assert (source.counts.rows_unmatched, source.part_states[CONDITIONS].published_count) == (2, 0)


def test_counts_ids_released_are_recomputed_with_ids(stored_parts, source):
    part_state = source.part_states[CONDITIONS]
    part_state.ids_file, part_state.id_ranges, part_state.published_count = "", [], 0
    stored_parts.resolve_parts()
    assert (part_state.id_ranges, part_state.published_count) == ([(1, 2)], 1)


@pytest.mark.parametrize(
    "array", ["duplicates", "superseded", "completed", "birth_codes", "exclusion_codes", "linked_ids"]
)
def test_has_valid_counts_derived_array_changed_is_false(source, array):
    assert source.has_valid_counts()
    setattr(source.part_states[CONDITIONS], f"{array}_file", "other")
    assert not source.has_valid_counts()


def test_has_valid_counts_rows_erased_is_false(source):
    source.mapping_result.erased_rows_file = "other"
    assert not source.has_valid_counts()


def test_commit_catalog_unchanged_keeps_counts_and_revision(state):
    state.commit_catalog(state.load_catalog_with_digests())
    catalog = state.load_catalog()
    assert (catalog.revision, [source.counts.rows_mapped for _, source in catalog.iter_sources()]) == (1, [1, 1])


def test_commit_catalog_input_changed_drops_only_stale_counts(state):
    catalog = state.load_catalog_with_digests()
    catalog.dumps[-1].sources[CONDITIONS].delete_parts([CONDITIONS])
    state.commit_catalog(catalog)
    catalog = state.load_catalog()
    assert (catalog.revision, [source.counts is None for _, source in catalog.iter_sources()]) == (2, [False, True])


def test_serialize_next_revision_changed_catalog_starts_with_header():
    content = serialize_next_revision(OutputCatalog(generation_id="g", revision=9), b"")
    assert content.startswith(b'{"format":4,"lineage":"g","revision":10,"project":')
    assert json.loads(content)["dumps"] == []
