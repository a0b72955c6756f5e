"""`cost` and `fact_relationship`, by row and by key."""

import shutil

import pytest

from tests.support.linked_tables import configure_hospital, make_reference, make_sources, read_paths, write_rows

PEOPLE = ["p1,1980-01-01,,", "p2,1980-01-01,,"]
STAY = "p1,v1,2020-01-01,2020-01-05,,"
LOOKUP = {"concept_id": {"source_field": "stay", "vocabulary_id": "SNOMED"}}


def test_cost_by_row_follows_routed_event_through_overlapping_dumps(project):
    configure_hospital(project, ("people", "events"))
    rows = ["p1,2020-01-01,C,,1", "p1,2020-01-01,P,,2", "p2,2020-01-01,CP,,3", "p2,2020-01-01,?,,4"]
    write_rows(project, "d1", people=PEOPLE, events=[*rows, "p1,2020-01-01,,,5", "p9,2020-01-01,C,,6"])
    project.run()
    write_rows(project, "d2", events=["p1,2020-01-01,P,,7", *rows])
    project.run()
    assert read_paths(project, "cost", "total_charge", "cost_domain_id", "cost_event_id.person_id") == [
        ("1", "Condition", "p1"),
        ("2", "Procedure", "p1"),
        ("3", "Condition", "p2"),
        ("4", "Observation", "p2"),
        ("7", "Procedure", "p1"),
    ]


@pytest.mark.parametrize("other_block", ["condition_occurrence", "events"])
def test_cost_by_row_refers_to_first_events_block(project, other_block):
    sources = make_sources()
    blocks, dates = sources["events.csv"], {"person_id": "id", "start_date": "time"}
    del blocks["events"]["references"]
    if other_block == "events":
        blocks["events"] = [blocks["events"], {"field_mappings": dates, "lookups": LOOKUP}]
    else:
        blocks[other_block] = {"field_mappings": {"condition_start_date": "time"}}
    configure_hospital(project, ("people", "events"), sources)
    write_rows(project, "d1", people=PEOPLE, events=["p1,2020-01-01,P,C,1"])
    project.run()
    assert len(project.read_table("condition_occurrence")) == 1
    assert read_paths(project, "cost", "cost_event_id.procedure_concept_id") == ["12"]


def test_cost_by_row_skips_other_record_in_table_of_event(project):
    sources = make_sources()
    sources["events.csv"]["condition_occurrence"] = {"field_mappings": {"condition_start_date": "time"}}
    configure_hospital(project, ("people", "events"), sources)
    write_rows(project, "d1", people=PEOPLE, events=["p1,2020-01-01,C,,1"])
    project.run()
    assert project.read_values("condition_occurrence", "condition_concept_id") == ["0", "11"]
    assert read_paths(project, "cost", "cost_event_id.condition_concept_id") == ["11"]


def test_cost_of_corrected_visit_is_replaced_by_row_and_retained_by_key(project):
    configure_hospital(project, ("people", "stays", "claims"))
    claims = ["p1,v1,8", "p1,v1,8", "p2,v1,9"]
    write_rows(project, "d1", people=PEOPLE, claims=claims)
    project.run()
    assert (project.read_table("cost"), len(project.read_rejects())) == ([], 3)
    write_rows(project, "d2", stays=[f"{STAY}10"])
    project.run()
    write_rows(project, "d3", stays=["p1,v1,2020-01-01,2020-01-06,,20"], claims=claims)
    project.run()
    assert read_paths(project, "cost", "total_cost", "total_paid", "cost_event_id.visit_end_date") == [
        ("", "8", "2020-01-06"),
        ("", "8", "2020-01-06"),
        ("20", "", "2020-01-06"),
    ]


def test_cost_of_missing_file_on_old_rules_is_not_doubled(project):
    sources = make_sources()
    configure_hospital(project, ("people", "stays", "claims"), sources)
    write_rows(project, "d1", people=PEOPLE, stays=[f"{STAY}10"])
    write_rows(project, "d2", claims=["p1,v1,7", "p1,v1,8"])
    project.run()
    shutil.rmtree(project.directory / "dumps/d2")
    sources["claims.csv"]["cost"]["constant_mappings"] = {"currency_concept_id": 5}
    configure_hospital(project, ("people", "stays", "claims"), sources)
    write_rows(project, "d3", claims=["p1,v1,8"])
    project.run()
    assert read_paths(project, "cost", "total_paid", "currency_concept_id") == [("", ""), ("7", ""), ("8", "5")]


@pytest.mark.parametrize(
    "reference", [make_reference("visit_occurrence", by="row"), make_reference("visit_occurrence", "stay")]
)
def test_fact_relationship_of_keyed_and_keyless_records_is_published_once(project, reference):
    sources = make_sources()
    sources["stays.csv"] |= {
        "specimen": {"field_mappings": {"specimen_date": "start"}},
        "fact_relationship": {
            "constant_mappings": {"relationship_concept_id": 7},
            "references": {"fact_id_1": make_reference("specimen", by="row"), "fact_id_2": reference},
        },
    }
    configure_hospital(project, ("people", "stays"), sources)
    write_rows(project, "d1", people=PEOPLE, stays=[f"{STAY}10"])
    write_rows(project, "d2", stays=[f"{STAY}10"])
    project.run()
    paths = ("domain_concept_id_1", "fact_id_1.specimen_date", "domain_concept_id_2", "fact_id_2.visit_source_value")
    assert read_paths(project, "fact_relationship", *paths) == [("36", "2020-01-01", "8", "v1")]


def test_fact_relationship_of_shared_records_needs_no_person(project):
    sources = make_sources()
    sources["staff.csv"]["fact_relationship"] = {
        "constant_mappings": {"domain_concept_id_1": 55, "domain_concept_id_2": 57},
        "references": {
            "fact_id_1": make_reference("provider", by="row"),
            "fact_id_2": make_reference("care_site", "site"),
        },
    }
    configure_hospital(project, ("people", "sites", "staff"), sources)
    write_rows(project, "d1", people=PEOPLE, sites=["s0,A,", "s1,B,"], staff=["k1,Bell,s1"])
    write_rows(project, "d2", staff=["k1,Belle,s1", "k2,Ames,s0", "k3,Cole,s9"])
    project.run()
    links = [(row["fact_id_1"], row["fact_id_2"]) for row in project.read_table("fact_relationship")]
    assert (links, len(project.read_rejects())) == ([("1", "2"), ("2", "1")], 1)


@pytest.mark.parametrize(
    ("file", "keys", "message"),
    [
        ("stays", {"record_key": {"source_field": "stay"}}, "Remove `record_key`"),
        ("events", {"constant_mappings": {"cost_domain_id": "Drug"}}, "`events` chooses each row's table"),
        ("stays", {"references": {"cost_event_id": make_reference("note", by="row")}}, "no other block for note"),
        ("stays", {"references": {"cost_event_id": make_reference("cost", "stay")}}, "no record of 'cost'"),
        ("stays", {"references": {"cost_event_id": make_reference("events", "stay")}}, "takes no `source_field`"),
        ("stays", {"references": {"cost_event_id": make_reference("note", by="time")}}, "`time` links an event"),
        ("stays", {"references": {}}, "cost requires cost_event_id"),
        ("claims", {"field_mappings": {"total_paid": "amount"}}, "Add person_id under `field_mappings`"),
    ],
)
def test_cost_with_invalid_keys_reports_cause(project, file, keys, message):
    sources = make_sources()
    sources[f"{file}.csv"]["cost"] |= keys
    configure_hospital(project, ("people", "stays", file), sources)
    write_rows(project, "d1", people=PEOPLE)
    result = project.run(status=None)
    assert result.exit_code and message in " ".join(result.stderr.split())
