"""A source row whose record moves to another table: through a correction, or through a new concept map."""

import random
import shutil

import pytest

from tests.support.lookup_project import make_events, make_lookup, make_rows

KEYED_EVENTS = {"events": make_events(record_key={"source_field": "key"})}
MAP_EVENTS = {"events": make_events(make_lookup(concept_map="map.csv"))}
CONCEPTS_BY_CODE = {"drug": ["21"], "two conditions": ["11", "12"], "two domains": ["11", "31"], "unknown": ["0"]}


def make_keyed_rows(*rows):
    return make_rows(*rows, columns="code,key")


def write_map(project, concept_id):
    project.write("map.csv", f"source_code,target_concept_id\nA,{concept_id}\n")


@pytest.mark.parametrize("seed", range(3))
def test_events_with_record_key_publish_only_last_row_of_each_key(project, seed):
    generator, last_codes = random.Random(seed), {}
    project.configure_blocks(KEYED_EVENTS)
    for number in range(1, 4):
        rows = [(generator.choice(list(CONCEPTS_BY_CODE)), generator.randrange(8)) for _ in range(6)]
        last_codes |= {key: code for code, key in rows}
        project.write_dump(f"d{number}", codes=make_keyed_rows(*(f"{code},{key}" for code, key in rows)))
        project.run()
        expected = sorted((code, concept) for code in last_codes.values() for concept in CONCEPTS_BY_CODE[code])
        assert project.read_events("source_value", "concept_id") == expected


def test_events_correction_removed_again_restores_record_with_its_id(project):
    project.map_codes(make_keyed_rows("drug,7"), KEYED_EVENTS, write_mode="w")
    [drug] = project.read_records("drug_exposure")
    project.write_dump("d2", codes=make_keyed_rows("two conditions,7"))
    project.run()
    assert project.read_records("drug_exposure") == [] and project.sum_summary("repeats") == 1
    shutil.rmtree(project.directory / "dumps/d2")
    project.run()
    assert project.read_records("drug_exposure") == [drug]


def test_events_with_record_key_after_recovery_keep_each_record_of_a_row(project):
    project.write_dump("d2", codes=make_keyed_rows("two domains,7"))
    project.map_codes(make_keyed_rows("drug,8"), KEYED_EVENTS)
    shutil.rmtree(project.directory / "dumps/d2")
    shutil.rmtree(project.directory / ".carrot")
    project.run()
    assert project.read_events("concept_id") == [("11",), ("21",), ("31",)]


def test_cost_by_key_of_event_refers_to_its_record(project):
    reference = {"table": "drug_exposure", "source_field": "key"}
    cost = {"field_mappings": {"person_id": "id", "total_cost": "fee"}, "references": {"cost_event_id": reference}}
    project.write_dump("d1", bills="id,key,fee\np1,8,2.5\n")
    project.map_codes(make_keyed_rows("drug,7", "drug,8"), KEYED_EVENTS, sources={"bills.csv": {"cost": cost}})
    [record] = project.read_table("cost")
    assert (record["cost_event_id"], record["cost_domain_id"], record["total_cost"]) == ("2", "Drug", "2.5")


@pytest.mark.parametrize(("copy_count", "expected"), [(1, ["11", "31"]), (2, ["31", "31"]), (3, ["31", "31", "31"])])
def test_row_of_missing_dump_repeated_in_another_table_is_published_once(project, copy_count, expected):
    write_map(project, 11)
    project.write_dump("d2", codes=make_rows("A", "A", "two conditions"))
    project.map_codes(make_rows("drug"), MAP_EVENTS)
    shutil.rmtree(project.directory / "dumps/d2")
    write_map(project, 31)
    project.write_dump("d3", codes=make_rows(*["A"] * copy_count))
    project.run()
    events = project.read_events("source_value", "concept_id")
    assert [concept for code, concept in events if code == "A"] == expected
    assert len(events) == len(expected) + 3
