"""The resolve algorithms, called directly and compared with naive Python implementations."""

import random
from collections import Counter

import numpy as np
import polars as pl
import pytest

from carrot.omop.resolve.aggregate_cache import AggregateCache
from carrot.omop.resolve.id_allocator import IdAllocator, expand_id_ranges, load_record_ids
from carrot.omop.resolve.intervals import SOURCE_INDEX_COLUMN, EventBatch, merge_intervals
from carrot.omop.resolve.record_comparison import BloomFilter, RowHasher, select_later_copies
from carrot.omop.resolve.record_keys import KEY_CONFLICT, SUPERSEDED
from carrot.omop.state.catalog import IdHistory
from carrot.omop.state.store import ContentStore
from tests.support.stored_parts import CDM_TABLES, StoredParts

CONDITIONS, VISITS = "condition_occurrence", "visit_occurrence"
with_seeds = pytest.mark.parametrize("seed", range(3))


@pytest.fixture
def stored_parts(tmp_path):
    return StoredParts(tmp_path)


def load_ids(part):
    return load_record_ids(part, slice(0, part.record_count)).tolist()


@with_seeds
def test_allocate_ids_fragmented_history_gives_lowest_unused_ids(seed):
    generator = random.Random(seed)
    issued_ids, owned_ids = generator.sample(range(1, 80), 25), generator.sample(range(1, 80), 25)
    history = IdHistory([(id_, id_ + 1) for id_ in issued_ids])
    allocator = IdAllocator(CONDITIONS, history, [(id_, id_ + 1) for id_ in owned_ids], first_id=10)
    ranges = [id_range for _ in range(15) for id_range in allocator.allocate_ids(generator.randint(0, 8))]
    ids = expand_id_ranges(ranges).tolist()
    assert ids == sorted(set(range(10, ids[-1] + 1)).difference(issued_ids, owned_ids))
    assert not allocator.has_reused_ids


def test_merge_intervals_several_sources_and_gaps_assigns_source_of_first_event():
    def make_batch(days):
        start_days = np.array(days * 2, np.int32)
        concept_indices = np.repeat([0, 1], len(days))
        return EventBatch(
            np.zeros(len(start_days), np.uint32), start_days, start_days, np.array([7, 8]), concept_indices
        )

    frames = merge_intervals([(0, make_batch([4, 20])), (1, make_batch([1, 21]))], 5, {8: 1}, False)
    intervals = pl.concat(frames).select("concept", "start", "end", SOURCE_INDEX_COLUMN)
    assert intervals.rows() == [(7, 1, 4, 1), (7, 20, 21, 0), (8, 1, 1, 1), (8, 4, 4, 0), (8, 20, 21, 0)]


@with_seeds
def test_bloom_filter_random_keys_matches_all_members_and_few_others(seed):
    members, non_members = np.split(np.random.default_rng(seed).integers(0, 2**64, 40_000, np.uint64), 2)
    bloom_filter = BloomFilter(members)
    assert bloom_filter.match_keys(members).all()
    assert bloom_filter.match_keys(non_members).mean() < 1 / 64


def test_row_hasher_absent_field_hashes_like_null(stored_parts):
    stored_parts.add_dump(CONDITIONS, ["p1"] * 3, [5] * 3, condition_concept_id=[1, 1, 2], provider_id=[None, 9, None])
    stored_parts.add_dump(CONDITIONS, ["p1"] * 2, [5, 6], condition_concept_id=[1, 1])
    parts = stored_parts.resolve_parts().parts_by_table[CONDITIONS]
    hasher = RowHasher(CDM_TABLES[CONDITIONS], parts)
    hashes = [
        row_hash
        for part in parts
        for records in part.reader.read_batches()
        for row_hash in hasher.hash_records(part, records, np.ones(len(records), bool))["row_hash"]
    ]
    assert [hashes.index(row_hash) for row_hash in hashes] == [0, 1, 2, 0, 4]


@with_seeds
@pytest.mark.parametrize("drop_duplicates", [False, True])
def test_select_later_copies_random_deliveries_matches_counter(seed, drop_duplicates):
    generator, published_counts, rows, expected = random.Random(seed), Counter(), [], []
    for delivery in range(4):
        copy_counts = Counter()
        for _ in range(25):
            record = generator.randrange(3), generator.randrange(3)
            copy_counts[record] = 1 if drop_duplicates else copy_counts[record] + 1
            if copy_counts[record] <= published_counts[record]:
                expected.append(len(rows))
            published_counts |= copy_counts
            rows.append((*record, delivery, len(rows)))
    hashed_records = pl.DataFrame(rows, ["person_day_key", "row_hash", "delivery", "record_index"], orient="row")
    assert sorted(select_later_copies(hashed_records, drop_duplicates)["record_index"]) == expected


@with_seeds
def test_record_keys_random_rows_last_write_wins_and_keeps_id(stored_parts, seed):
    generator, last_rows, ids_by_key = random.Random(seed), {}, {}
    stored_parts.add_persons("p1", "p2")
    for dump_index in range(3):
        persons, keys = generator.choices(["p1", "p2"], k=8), generator.choices("abcd", k=8)
        stored_parts.add_dump(VISITS, persons, generator.choices(range(9), k=8), keys)
        last_rows |= {key: (dump_index, index) for index, key in enumerate(zip(persons, keys, strict=True))}
        ids = [load_ids(part) for part in stored_parts.resolve_parts().parts_by_table[VISITS]]
        current_ids = {key: ids[part_index][row_index] for key, (part_index, row_index) in last_rows.items()}
        assert sorted(filter(None, np.ravel(ids))) == sorted(current_ids.values()) == list(range(1, len(last_rows) + 1))
        assert ids_by_key.items() <= current_ids.items()
        ids_by_key = current_ids


@pytest.mark.parametrize(
    ("file", "day", "expected_code"), [("a.csv", 2, SUPERSEDED), ("b.csv", 1, SUPERSEDED), ("b.csv", 2, KEY_CONFLICT)]
)
def test_record_keys_repeated_key_conflicts_only_if_file_and_day_differ(stored_parts, file, day, expected_code):
    stored_parts.add_persons("p1")
    stored_parts.add_dump(VISITS, ["p1"], [1], ["v1"], "a.csv")
    stored_parts.add_dump(VISITS, ["p1"], [day], ["v1"], file)
    parts = stored_parts.resolve_parts().parts_by_table[VISITS]
    assert [part.load_exclusion_codes(slice(0, 1))[0] for part in parts] == [expected_code, 0]


@with_seeds
def test_person_merge_base_and_delta_selects_last_known_value(stored_parts, seed):
    generator, expected, conflict_count = random.Random(seed), {}, 0
    for row_count in (40, 4, 4, 20, 5):
        persons = [f"p{generator.randrange(20)}" for _ in range(row_count)]
        genders = generator.choices([0, 8507, 8532], k=row_count)
        for person, gender in zip(persons, genders, strict=True):
            conflict_count += expected.get(person, 0) not in (0, gender)
            expected[person] = gender or expected.get(person, 0)
        stored_parts.add_dump("person", persons, year_of_birth=[1950] * row_count, gender_concept_id=genders)
        resolution = stored_parts.resolve_parts()
        gender_ids = resolution.persons.get_integers("gender_concept_id", len(resolution.registry))
        assert dict(zip(resolution.registry.source_ids, gender_ids, strict=True)) == expected
        assert len(resolution.conflicts) == conflict_count
        assert resolution.persons.delta.is_empty() == (row_count >= 20)


@pytest.mark.parametrize(
    ("inputs", "expected_reads"), [("ab", ""), ("abc", "c"), ("ac", "ac"), ("ba", "ba"), ("a", "a"), ("", "")]
)
def test_aggregate_cache_changed_inputs_reuses_only_a_prefix(tmp_path, inputs, expected_reads):
    cache, reads = AggregateCache(ContentStore(tmp_path), {}), []

    def append_letters(table, letters):
        reads.extend(letters)
        new_rows = pl.DataFrame({"letter": letters})
        return pl.concat([table, new_rows], how="diagonal"), [new_rows]

    cache.update_aggregate("letters", ["a", "b"], str, append_letters)
    reads.clear()
    table, conflicts = cache.update_aggregate("letters", list(inputs), str, append_letters)
    assert "".join(reads) == expected_reads
    assert table.rows() == [row for frame in conflicts for row in frame.rows()] == [(letter,) for letter in inputs]
