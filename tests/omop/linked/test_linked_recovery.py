"""Recovery of the linked tables after the state and the source files are lost, and erasure from them."""

import pytest

from tests.support.erasure import find_traces, run_forget
from tests.support.linked_tables import (
    configure_hospital,
    count_content,
    delete_state_and_dumps,
    read_paths,
    write_rows,
)
from tests.support.targets import on_targets

# Only the rows of the person `erased` have these.
SECRETS = ("Secret", "7654321")
ROWS = {
    "people": ["p1,1980-01-01,Elm Row,k1", "p2,1980-01-01,Elm Row,", "erased,1980-01-01,Secret Lane,k1"],
    "sites": ["s1,Clinic,High Street"],
    "staff": ["k1,Bell,s1"],
    "stays": ["p1,v1,2020-01-01 08:00,2020-01-05 08:00,k1,1", "erased,v1,2020-01-01 08:00,,k1,7654321"],
    "events": ["p1,2020-01-02 10:00,CP,,2", "p1,2020-03-02 10:00,P,v1,3", "erased,2020-01-01 10:00,P,,7654321"],
    "claims": ["p1,v1,4", "erased,v1,7654321"],
    "notes": ["p1,2020-01-01,n1,first", "p1,2020-01-01,n1,second", "erased,2020-01-01,n1,Secret text"],
    "terms": ["p1,2020-01-01,n1,both,CP,", "erased,2020-01-01,n1,Secret term,C,"],
}


@on_targets("directory")
def test_recovery_then_repeated_dump_and_forget_equals_intact_state(project):
    configure_hospital(project)
    write_rows(project, "d1", **ROWS)
    project.run()
    content, providers = count_content(project), project.read_table("provider")
    delete_state_and_dumps(project, "d1")
    project.run()
    assert count_content(project) == content
    write_rows(project, "d2", **ROWS)
    project.run()
    assert count_content(project) == content
    run_forget(project, "erased")
    assert find_traces(project, SECRETS) == []
    assert count_content(project) == {key: count for key, count in content.items() if not has_erased_data(key[1])}
    assert project.read_table("provider") == providers


def has_erased_data(text):
    return any(word in text for word in ("erased", *SECRETS))


@pytest.mark.parametrize("lost_dumps", [None, [], ["d1"]], ids=["nothing lost", "state lost", "dump lost"])
def test_forget_leaves_no_linked_data_in_any_file(project, lost_dumps):
    configure_hospital(project)
    write_rows(project, "d1", **ROWS)
    project.run()
    content, site_ids = count_content(project), project.read_table("care_site_ids")
    if lost_dumps is not None:
        delete_state_and_dumps(project, *lost_dumps)
    run_forget(project, "erased")
    assert find_traces(project, SECRETS) == []
    project.run()
    assert count_content(project) == {key: count for key, count in content.items() if not has_erased_data(key[1])}
    assert project.read_table("care_site_ids") == site_ids


@pytest.mark.parametrize("lost_dumps", [["d1"], ["d2"], ["d1", "d2"]])
def test_forget_after_recovery_removes_former_address_and_keeps_shared_one(project, lost_dumps):
    configure_hospital(project, ["people"])
    write_rows(project, "d1", people=["p1,1980-01-01,Elm Row,", "erased,1980-01-01,Secret Lane,"])
    write_rows(project, "d2", people=["erased,1980-01-01,Elm Row,"])
    project.run()
    delete_state_and_dumps(project, *lost_dumps)
    project.run()
    run_forget(project, "erased")
    assert find_traces(project, SECRETS) == []
    assert read_paths(project, "person", "location_id.address_1") == ["Elm Row"]
