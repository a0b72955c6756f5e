"""`location`, `care_site` and `provider`: keys that count across the output, and rows that belong to a person."""

import json

import pytest

from tests.support.erasure import find_traces, run_forget
from tests.support.linked_tables import (
    EXCLUDE_PERSONS,
    configure_hospital,
    make_reference,
    make_sources,
    read_paths,
    write_rows,
)

FILES = ("people", "sites", "staff")
PEOPLE = ["p1,1980-01-01,Elm Row,", "p2,1980-01-01,Elm Row,", "p3,1980-01-01,Oak Lane,", "p4,1980-01-01,,"]


def read_addresses(project):
    return dict(read_paths(project, "person", "person_id", "location_id.address_1"))


def test_location_without_key_has_one_record_per_address(project):
    configure_hospital(project, FILES)
    write_rows(project, "d1", people=PEOPLE, sites=["s1,Clinic,Oak Lane"])
    project.run()
    write_rows(project, "d2", people=["p1,1980-01-01,Oak Lane,", "p2,1980-01-01,,", "p5,1980-01-01,Ash Way,"])
    project.run()
    assert read_paths(project, "location", "address_1") == ["Ash Way", "Elm Row", "Oak Lane"]
    assert read_addresses(project) == {"p1": "Oak Lane", "p2": "Elm Row", "p3": "Oak Lane", "p4": "", "p5": "Ash Way"}
    assert read_paths(project, "care_site", "location_id.address_1") == ["Oak Lane"]


def test_provider_late_arrival_fills_references_and_correction_keeps_id(project):
    configure_hospital(project, (*FILES, "stays"))
    write_rows(project, "d1", people=["p1,1980-01-01,,k1"], stays=["p1,v1,2020-01-01,2020-01-02,k1,5"])
    project.run()
    assert {reason for *_, reason in project.read_row_warnings()} == {"unknown provider: no single record has that key"}
    write_rows(project, "d2", staff=["k0,Ames,", "k1,Bell,s1"])
    project.run()
    assert read_paths(project, "person", "provider_id.provider_name") == ["Bell"]
    ids = project.read_table("provider_ids")
    write_rows(project, "d3", staff=["k1,Belle,s1"], sites=["s1,Clinic,"])
    project.run()
    paths = ("provider_id.provider_name", "provider_id.care_site_id.care_site_name")
    assert read_paths(project, "visit_occurrence", *paths) == [("Belle", "Clinic")]
    assert read_paths(project, "provider", "provider_name") == ["Ames", "Belle"]
    assert (project.read_table("provider_ids"), project.read_row_warnings()) == (ids, [])


def test_provider_key_in_two_files_gives_one_record(project):
    sources = make_sources()
    del sources["staff.csv"]["provider"]["references"]
    sources["sites.csv"] = {
        "provider": {"record_key": {"source_field": "site"}, "field_mappings": {"provider_name": "name"}}
    }
    configure_hospital(project, FILES, sources)
    write_rows(project, "d1", people=PEOPLE, staff=["k1,Bell,"])
    write_rows(project, "d2", sites=["k1,Belle,"])
    project.run()
    assert (read_paths(project, "provider", "provider_name"), project.read_rejects()) == (["Belle"], [])


def test_care_site_without_key_differs_by_its_location(project):
    sources = make_sources()
    del sources["sites.csv"]["care_site"]["record_key"]
    configure_hospital(project, ("people", "sites"), sources)
    write_rows(project, "d1", people=PEOPLE, sites=["a,Clinic,North", "b,Clinic,South", "c,Clinic,North"])
    project.run()
    assert read_paths(project, "care_site", "location_id.address_1") == ["North", "South"]


def test_care_site_in_person_file_does_not_get_home_address(project):
    sources = make_sources()
    sources["people.csv"]["care_site"] = {"field_mappings": {"care_site_name": "doctor"}}
    sources["people.csv"]["person"]["references"] = {"care_site_id": make_reference("care_site", by="row")}
    configure_hospital(project, ["people"], sources)
    write_rows(project, "d1", people=["p1,1980-01-01,Elm Row,Clinic", "p2,1980-01-01,Oak Lane,Clinic"])
    project.run()
    assert read_paths(project, "care_site", "care_site_name", "location_id") == [("Clinic", "")]
    assert read_paths(project, "person", "care_site_id.care_site_name") == ["Clinic", "Clinic"]


def test_provider_key_at_two_sites_conflicts_until_they_agree(project):
    sources = {name: node for name, node in make_sources().items() if name[:-4] in FILES}

    def configure_dumps(*dumps):
        items = [
            {"input": f"dumps/{dump}", "output": "omop", "person_id_prefix": f"{dump[0]}-", "sources": sources}
            for dump in dumps
        ]
        project.write("config.yml", json.dumps({"transform": {"data": items}}))

    configure_dumps("a1", "b1")
    write_rows(project, "a1", people=["p1,1980-01-01,Elm Row,k1"], staff=["k1,Bell,", "k2,Ames,"])
    write_rows(project, "b1", people=["p1,1980-01-01,Elm Row,k2"], staff=["k1,Cole,", "k2,Ames,"])
    project.run()
    assert read_paths(project, "person", "person_id", "provider_id.provider_name") == [("a-p1", ""), ("b-p1", "Ames")]
    assert ["another person_id_prefix" in reason for *_, reason in project.read_rejects()] == [True]
    assert read_paths(project, "location", "address_1") == ["Elm Row"]
    configure_dumps("a1", "a2", "b1")
    write_rows(project, "a2", staff=["k1,Cole,"])
    project.run()
    assert read_paths(project, "person", "provider_id.provider_name") == ["Ames", "Cole"]
    assert project.read_rejects() == []


def test_snapshot_removes_absent_shared_records(project):
    configure_hospital(project, FILES, snapshots=True)
    write_rows(project, "d1", people=["p1,1980-01-01,Elm Row,k1"], staff=["k1,Bell,"])
    project.run()
    write_rows(project, "d2", people=["p1,1980-01-01,Oak Lane,k1"], staff=["k2,Ames,"])
    project.run()
    assert read_paths(project, "person", "location_id.address_1", "provider_id") == [("Oak Lane", "")]
    assert [len(project.read_table(name)) for name in ("location", "location_ids", "provider")] == [1, 1, 1]


def test_opt_out_withholds_only_unshared_address_until_reversed(project):
    configure_hospital(project, ["people"], exclude_persons=EXCLUDE_PERSONS)
    write_rows(project, "d1", people=PEOPLE)
    project.write("optouts.csv", "id\n")
    project.run()
    locations = project.read_table("location")
    project.write("optouts.csv", "id\np2\np3\n")
    project.run()
    assert read_addresses(project) == {"p1": "Elm Row", "p4": ""}
    assert [name for name in find_traces(project, ["Oak Lane"]) if name.startswith("omop")] == []
    configure_hospital(project, ["people"])
    project.run()
    assert project.read_table("location") == locations


@pytest.mark.parametrize("dump", ["d1", "d2"], ids=["edited file", "later dump"])
def test_forget_removes_former_address_and_keeps_shared_one(project, dump):
    configure_hospital(project, ["people"])
    write_rows(project, "d1", people=PEOPLE)
    project.run()
    write_rows(project, dump, people=[*PEOPLE[:2], "p3,1980-01-01,Ash Way,", PEOPLE[3]])
    project.run()
    [shared] = [row for row in project.read_table("location") if row["address_1"] == "Elm Row"]
    run_forget(project, "p2", "p3")
    assert find_traces(project, ["Oak Lane", "Ash Way"]) == []
    assert (project.read_table("location"), read_addresses(project)) == ([shared], {"p1": "Elm Row", "p4": ""})
