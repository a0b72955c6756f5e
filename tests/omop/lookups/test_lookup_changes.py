"""What a new vocabulary, an edited concept map and `forget` do to an output that has lookups."""

import shutil

import pytest

from tests.support.erasure import ERASED_ID, MARKER, find_traces, run_forget
from tests.support.lookup_project import create_athena, make_events, make_lookup, make_rows
from tests.support.rules import PEOPLE

MAP_EVENTS = {"events": make_events(make_lookup(concept_map="map.csv"))}


def write_map(project, concept_id):
    project.write("map.csv", f"source_code,target_concept_id\nA,{concept_id}\n")


def test_plan_after_concept_map_edit_lists_only_affected_file(project):
    write_map(project, 11)
    project.write_dump("d2", codes=make_rows("drug"))
    project.map_codes(make_rows("A"), MAP_EVENTS)
    write_map(project, 31)
    plan = project.run("plan").output
    assert "map dumps/d1/codes.csv" in plan and "d2" not in plan and "people.csv" not in plan
    assert project.read_events("concept_id") == [("11",), ("21",)]


def test_lookup_change_for_missing_file_keeps_records_until_it_returns(project):
    write_map(project, 11)
    project.write_dump("d2", codes=make_rows("A"))
    project.map_codes(make_rows("drug"), MAP_EVENTS)
    shutil.move(project.directory / "dumps/d2", project.directory / "archive")
    write_map(project, 31)
    project.run()
    assert project.read_events("concept_id") == [("11",), ("21",)]
    assert "old rules" in project.run("status").output
    shutil.move(project.directory / "archive", project.directory / "dumps/d2")
    project.run()
    assert project.read_events("concept_id") == [("21",), ("31",)]


def test_daemon_edited_concept_map_is_applied(project, daemon):
    write_map(project, 11)
    project.map_codes(make_rows("A"), MAP_EVENTS)
    daemon.start()
    write_map(project, 31)
    daemon.wait_until(lambda: project.read_events("table", "concept_id") == [("procedure_occurrence", "31")])


@pytest.mark.parametrize(
    "row",
    [
        pytest.param(f"2020-01-03,{MARKER},", id="published code"),
        pytest.param(f"no date,{MARKER},", id="rejected code"),
        pytest.param(f"2020-01-03,,{MARKER}", id="answer of unmatched row"),
        pytest.param("no date,measurement,7700900123", id="number of rejected row"),
    ],
)
def test_forget_removes_free_text_code_from_state(project, row):
    search_terms = (ERASED_ID, MARKER, "7700900123")
    project.write_dump("d1", people=f"{PEOPLE}{ERASED_ID},F,1990-01-01\n")
    codes = make_rows("measurement,answer", "observation,", "other,", columns="code,value") + f"{ERASED_ID},{row}\n"
    project.map_codes(codes, {"events": make_events(lookups={"value_as_concept_id": make_lookup("value")})})
    run_forget(project)
    assert find_traces(project, search_terms) == []
    athena = create_athena()
    athena.add_code("Local", "other", maps_to=[21])
    athena.write(project.directory / "athena")
    project.run()
    assert project.read_events("concept_id") == [("21",), ("51",), ("61",)]
    assert find_traces(project, search_terms) == []
