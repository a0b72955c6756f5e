"""The compact forms of a part: runs of one person, and key columns that equal another."""

import pyarrow as pa

from tests.support.erasure import ERASED_ID, configure_marked_project, find_traces, run_forget, write_marked_dump
from tests.support.linked_tables import configure_hospital, make_reference, make_sources, read_paths, write_rows

ROWS_PER_PERSON = 400


def read_part_schemas(project):
    return [pa.ipc.open_file(path.read_bytes()).schema for path in project.directory.rglob("*.part")]


def count_encoded_parts(project):
    return sum(pa.types.is_run_end_encoded(schema.field("person").type) for schema in read_part_schemas(project))


def write_sorted_events(project):
    write_marked_dump(project, "d1")
    rows = [
        f"{person_id},2020-03-10,A,,{person_id[0]}{index}"
        for person_id in ("p1", ERASED_ID, "p2")
        for index in range(ROWS_PER_PERSON)
    ]
    project.write_dump("d1", events="\n".join(["id,date,code,visit,note", *rows]))
    configure_marked_project(project)


def list_expected_events(*person_ids):
    return sorted((person_id, f"{person_id[0]}{index}") for person_id in person_ids for index in range(ROWS_PER_PERSON))


def test_part_sorted_by_person_keeps_person_of_each_row(project):
    write_sorted_events(project)
    project.run()
    assert count_encoded_parts(project) == 1
    events = read_paths(project, "condition_occurrence", "person_id", "stop_reason")
    assert events == list_expected_events("p1", ERASED_ID, "p2")


def test_part_sorted_by_person_loses_only_forgotten_person(project):
    write_sorted_events(project)
    project.run()
    run_forget(project)
    assert (find_traces(project), count_encoded_parts(project)) == ([], 1)
    assert read_paths(project, "condition_occurrence", "person_id", "stop_reason") == list_expected_events("p1", "p2")


def test_part_with_two_references_from_one_column_stores_it_once(project):
    sources = make_sources()
    sources["stays.csv"]["visit_detail"] = {
        "record_key": {"source_field": "stay"},
        "field_mappings": {
            "person_id": "id",
            "visit_detail_start_datetime": "start",
            "visit_detail_source_value": "stay",
        },
        "references": {"visit_occurrence_id": make_reference("visit_occurrence", "stay")},
    }
    configure_hospital(project, ("people", "stays"), sources)
    stays = ["p1,v1,2020-01-01,2020-01-02,,", "p1,v2,2021-01-01,2021-01-02,,"]
    write_rows(project, "d1", people=["p1,1980-01-01,,"], stays=stays)
    project.run()
    (schema,) = [schema for schema in read_part_schemas(project) if b"key_aliases" in schema.metadata]
    assert "visit_occurrence_id" not in schema.names
    paths = ("visit_detail_source_value", "visit_occurrence_id.visit_source_value")
    assert read_paths(project, "visit_detail", *paths) == [("v1", "v1"), ("v2", "v2")]
