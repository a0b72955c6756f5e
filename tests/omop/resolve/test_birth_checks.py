"""Rows dated before a person's birth, and conflicting rows about one person."""

from tests.support.rules import PEOPLE, make_visit_sources, write_clinic

BEFORE_BIRTH_REASON = "more than a year before the year of birth"
DEATH_SOURCES = {"deaths.csv": {"death": {"field_mappings": {"person_id": "id", "death_date": "died"}}}}


def read_conflicts(project):
    return [tuple(row.values()) for row in project.read_report("conflicts")]


def test_event_before_birth_is_rejected_until_birth_is_corrected(project):
    dates = ["1978-12-31", "1979-01-01", "2090-07-07"]
    write_clinic(project, events="id,date,code\n" + "".join(f"p1,{date},A\n" for date in dates)).run()
    assert project.read_values("condition_occurrence", "condition_start_date") == dates[1:]
    assert project.read_values("observation_period", "observation_period_start_date") == dates[1:2]
    assert project.read_values("condition_era", "condition_era_start_date") == dates[1:]
    assert project.read_rejects() == [("events.csv", 2, "date", BEFORE_BIRTH_REASON)]

    project.write_dump("d2", people="id,sex,born\np1,F,1970-01-02\n")
    project.run()
    assert project.read_values("condition_occurrence", "condition_start_date") == dates
    assert project.read_values("observation_period", "observation_period_start_date") == dates[:1]
    assert project.read_rejects() == []


def test_visit_before_birth_is_rejected_and_its_events_are_unlinked(project):
    project.write_dump("d1", visits="id,date,visit\np1,1950-01-01,v1\n")
    events = "id,date,code,visit\np1,2020-01-03,A,v1\n"
    write_clinic(project, events=events, sources=make_visit_sources()).run()
    assert project.read_rejects() == [("visits.csv", 2, "date", BEFORE_BIRTH_REASON)]
    assert project.read_values("condition_occurrence", "visit_occurrence_id") == [""]


def test_death_before_birth_is_rejected(project):
    project.write_dump("d1", deaths="id,died\np1,1980-01-01\np2,1975-06-07\n")
    write_clinic(project, sources=DEATH_SOURCES).run()
    assert project.read_values("death", "person_id") == ["p2"]
    assert project.read_rejects() == [("deaths.csv", 2, "died", "death before birth")]


def test_person_unknown_value_after_known_value_is_reported_and_ignored(project):
    other_person_rows = "".join(f"q{index},F,1990-01-01\n" for index in range(20))
    write_clinic(project, PEOPLE + "p3,U,1900-01-01\n" + other_person_rows).run()
    project.write_dump("d2", people="id,sex,born\np1,U,1900-01-01\np3,M,1960-02-03\n")
    project.run()
    project.write_dump("d3", people="id,sex,born\np1,M,1980-01-02\n")
    result = project.run()
    fields = ("person_id", "year_of_birth", "gender_source_value")
    assert project.read_values("person", *fields)[:3] == [("p1", "1980", "M"), ("p2", "1975", "M"), ("p3", "1960", "M")]
    assert read_conflicts(project) == [
        ("d2", "people.csv", "2", "birth", "d1", "people.csv", "2", "earlier"),
        ("d2", "people.csv", "2", "gender_concept_id", "d1", "people.csv", "2", "earlier"),
        ("d3", "people.csv", "2", "gender_concept_id", "d1", "people.csv", "2", "later"),
    ]
    assert "Conflicts between rows about one person: 3" in result.stderr
    assert project.sum_summary("conflicts") == 3


def test_death_conflicting_dates_are_reported_with_both_rows(project):
    project.write_dump("d1", deaths="id,died\np1,2021-05-05\np1,2021-05-05\n")
    write_clinic(project, sources=DEATH_SOURCES).run()
    project.write_dump("d2", deaths="id,died\np1,2021-01-01\n")
    project.run()
    assert project.read_values("death", "death_date") == ["2021-05-05"]
    assert read_conflicts(project) == [("d2", "deaths.csv", "2", "death", "d1", "deaths.csv", "3", "earlier")]
