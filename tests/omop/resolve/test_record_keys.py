"""Record keys, and references to them."""

import shutil

from tests.support.rules import (
    PEOPLE,
    make_person_rules,
    make_v2_rule,
    make_v2_values,
    make_visit_sources,
    write_clinic,
)
from tests.support.targets import on_targets

VISITS = "id,date,visit\np1,2020-01-01,v1\np2,2020-02-02,v1\np1,2020-03-03,v2\n"
EVENTS = "id,date,code,visit\np1,2020-01-01,A,v1\np2,2020-02-02,B,v1\np1,2020-03-04,A,\n"


def write_hospital(project, visits=VISITS, events=EVENTS, sources=None, **keys):
    write_clinic(project, events=events, sources=sources or make_visit_sources(), **keys)
    project.write_dump("d1", visits=visits)
    return project


def read_visit_dates(project):
    return {row["visit_occurrence_id"]: row["visit_start_date"][:10] for row in project.read_table("visit_occurrence")}


def read_condition_visit_dates(project):
    """Return the sorted pairs of a condition's start date and its visit's start date."""
    visit_dates = read_visit_dates(project) | {"": ""}
    rows = project.read_table("condition_occurrence")
    return sorted((row["condition_start_date"][:10], visit_dates[row["visit_occurrence_id"]]) for row in rows)


UNKNOWN_VISIT_REASON = "unknown visit_occurrence: this person has no single record with that key"
CONDITION_VISIT_DATES = [("2020-01-01", "2020-01-01"), ("2020-02-02", "2020-02-02"), ("2020-03-04", "")]


@on_targets()
def test_record_key_edited_visit_keeps_id_and_id_is_not_reused(project):
    write_hospital(project).run()
    assert read_condition_visit_dates(project) == CONDITION_VISIT_DATES
    initial_ids = {day: visit_id for visit_id, day in read_visit_dates(project).items()}

    project.write_dump("d1", visits="id,date,visit\np2,2021-01-01,new\np1,2020-01-02,v1\n")
    project.run()
    assert read_visit_dates(project) == {initial_ids["2020-01-01"]: "2020-01-02", "4": "2021-01-01"}
    assert read_condition_visit_dates(project) == [("2020-01-01", "2020-01-02"), ("2020-02-02", ""), ("2020-03-04", "")]
    assert project.read_row_warnings() == [("events.csv", 3, "visit", UNKNOWN_VISIT_REASON)]

    project.write_dump("d2", visits=VISITS)
    project.run()
    assert {day: visit_id for visit_id, day in read_visit_dates(project).items()} == initial_ids | {"2021-01-01": "4"}
    assert (read_condition_visit_dates(project), project.read_row_warnings(), project.sum_summary("repeats")) == (
        CONDITION_VISIT_DATES,
        [],
        1,
    )
    project.run("check-tables")


@on_targets("postgres")
def test_record_key_updated_visit_satisfies_foreign_key(project):
    write_hospital(project).run()
    project.query(
        "ALTER TABLE cdm.condition_occurrence ADD FOREIGN KEY (visit_occurrence_id) REFERENCES cdm.visit_occurrence"
    )
    project.write_dump("d2", visits=VISITS.replace("01-01", "01-02"))
    project.run()
    assert read_condition_visit_dates(project)[0] == ("2020-01-01", "2020-01-02")


def test_record_key_id_table_is_published_with_mode_0600(project):
    write_hospital(project).run()
    assert [tuple(row.values()) for row in project.read_table("visit_occurrence_ids")] == [
        ("1", "p1", "v1"),
        ("2", "p2", "v1"),
        ("3", "p1", "v2"),
    ]
    assert (project.output / "visit_occurrence_ids.tsv").stat().st_mode & 0o777 == 0o600


@on_targets("directory", "duckdb")
def test_record_key_recovery_of_missing_dump_keeps_ids_and_references(project):
    write_hospital(project).run()
    project.write_dump("d1", visits="id,date,visit\np1,2019-01-01,early\n" + VISITS.partition("\n")[2])
    project.run()
    dates_before = read_visit_dates(project)
    shutil.rmtree(project.directory / ".carrot")
    shutil.rmtree(project.directory / "dumps/d1")
    later_events = EVENTS + "p1,2020-03-05,B,v2\n"
    project.write_dump("d2", people=PEOPLE + "p3,F,1990-01-01\n", events=later_events)
    project.run()
    assert read_visit_dates(project) == dates_before
    assert read_condition_visit_dates(project) == [*CONDITION_VISIT_DATES, ("2020-03-05", "2020-03-03")]


def test_record_key_shared_by_rows_gives_one_visit(project):
    sources = make_visit_sources()
    sources["events.csv"] |= sources.pop("visits.csv")
    events = EVENTS + "p1,2020-01-01,B,v1\n"
    write_clinic(project, events=events, sources=sources).run()
    assert sorted(read_visit_dates(project).values()) == ["2020-01-01", "2020-02-02", "2020-03-04"]
    assert read_condition_visit_dates(project) == [CONDITION_VISIT_DATES[0], *CONDITION_VISIT_DATES]
    assert (project.sum_summary("repeats"), project.sum_summary("rows_rejected")) == (1, 0)


def test_deduplication_events_of_different_visits_are_distinct(project):
    write_hospital(project).write_dump("d2", events=EVENTS + "p1,2020-01-01,A,v2\n")
    project.configure(sources=make_visit_sources(), drop_duplicates=True)
    project.run()
    assert read_condition_visit_dates(project) == sorted([*CONDITION_VISIT_DATES, ("2020-01-01", "2020-03-03")])


def test_record_key_conflict_between_files_is_rejected(project):
    sources = make_visit_sources()
    sources["wards.csv"] = sources["visits.csv"]
    ward_visits = "id,date,visit\np1,2020-01-01,v1\np1,2022-02-02,v2\n"
    write_hospital(project, sources=sources).write_dump("d1", wards=ward_visits)
    project.run()
    reason = "its key also names a record of another file and day"
    assert project.read_rejects() == [("visits.csv", 4, "visit", reason)]
    assert project.sum_summary("repeats") == 1
    project.write_dump("d2", events="id,date,code,visit\np1,2020-03-03,A,v2\n")
    project.run()
    assert project.read_row_warnings() == [("events.csv", 2, "visit", UNKNOWN_VISIT_REASON)]
    assert read_condition_visit_dates(project) == sorted([*CONDITION_VISIT_DATES, ("2020-03-03", "")])


def test_visit_detail_without_visit_is_rejected(project):
    sources = make_visit_sources()
    detail_keys = {"field_mappings": {"visit_detail_start_date": "date"}}
    sources["events.csv"]["visit_detail"] = detail_keys | sources["events.csv"]["condition_occurrence"]
    write_hospital(project, sources=sources).run()
    assert project.read_values("visit_detail", "visit_occurrence_id") == ["1", "2"]
    assert project.read_rejects() == [("events.csv", 4, "visit", "no visit_occurrence_id")]


def test_record_key_respects_ignore_case(project):
    write_hospital(project, events=EVENTS.replace("v1", "V1"), ignore_case="visit").run()
    assert read_condition_visit_dates(project) == CONDITION_VISIT_DATES


def test_record_key_removed_keeps_records_of_missing_file(project):
    write_hospital(project).run()
    (project.directory / "dumps/d1/events.csv").unlink()
    project.configure()
    project.run()
    assert read_condition_visit_dates(project) == [(day, "") for day, _ in CONDITION_VISIT_DATES]


def test_record_key_added_after_overlapping_dump_deleted_adds_no_duplicate(project):
    keyless_sources = {"visits.csv": make_visit_sources(record_key={})["visits.csv"]}
    write_hospital(project, events=EVENTS + "p1,2019-01-01,A,\n", sources=keyless_sources)
    project.write_dump("d2", events=EVENTS, visits=VISITS)
    project.run()
    shutil.rmtree(project.directory / "dumps/d1")
    project.configure(sources=make_visit_sources())
    project.run()
    assert read_condition_visit_dates(project) == [("2019-01-01", ""), *CONDITION_VISIT_DATES]
    assert (len(read_visit_dates(project)), project.sum_summary("repeats")) == (3, 6)


def test_reference_to_unknown_preceding_visit_is_empty_with_warning(project):
    reference = {"table": "visit_occurrence", "source_field": "before"}
    sources = make_visit_sources(references={"preceding_visit_occurrence_id": reference})
    visits = "id,date,visit,before\np1,2020-03-03,v2,v1\np1,2020-01-01,v1,v0\np2,2020-02-02,v1,\n"
    result = write_hospital(project, visits, sources=sources).run()
    assert "Warnings on published rows: 1" in result.stderr
    assert project.read_row_warnings() == [("visits.csv", 3, "before", UNKNOWN_VISIT_REASON)]
    visit_dates = read_visit_dates(project) | {"": ""}
    rows = project.read_table("visit_occurrence")
    assert [visit_dates[row["preceding_visit_occurrence_id"]] for row in rows] == ["2020-01-01", "", ""]


def test_record_key_row_with_two_concepts_identifies_first_record(project):
    rule = make_v2_rule("visit_occurrence", "date", visit=make_v2_values("visit", {"*": [9201, 9203]}))
    project.write_dump("d1", people=PEOPLE, visits=VISITS)
    rule["record_key"] = {"source_field": "visit"}
    project.write_rules(make_person_rules() | {"visit_occurrence": {"visits.csv": rule}})
    project.run()
    concept_ids = {
        row["visit_occurrence_id"]: row["visit_concept_id"] for row in project.read_table("visit_occurrence")
    }
    assert len(concept_ids) == 6
    key_rows = project.read_table("visit_occurrence_ids")
    assert [concept_ids[row["visit_occurrence_id"]] for row in key_rows] == ["9201"] * 3
