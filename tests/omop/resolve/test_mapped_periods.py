"""Observation periods that rules map from a source file, such as enrolments."""

import shutil
from datetime import date, timedelta
from tempfile import TemporaryDirectory

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.naive_intervals import merge_intervals_naively
from tests.support.project import CliProject
from tests.support.rules import write_clinic
from tests.support.targets import on_targets

START_FIELD, END_FIELD = "observation_period_start_date", "observation_period_end_date"
FIELD_MAPPINGS = {"person_id": "id", START_FIELD: "from", END_FIELD: "to"}
FIRST_DAY = date(2020, 1, 1)


def write_enrolments(project, rows, constants=None, **keys):
    table_keys = {"field_mappings": FIELD_MAPPINGS, "constant_mappings": constants or {}}
    project.write_dump("d1", enrolments="id,from,to\n" + rows)
    return write_clinic(project, sources={"enrolments.csv": {"observation_period": table_keys}}, **keys)


def read_periods(project):
    rows = project.read_values("observation_period", "person_id", START_FIELD, END_FIELD)
    return [(person, start[:10], end[:10]) for person, start, end in rows]


@on_targets("directory", "duckdb", "postgres")
def test_mapped_periods_merge_only_if_overlapping_or_adjacent(project):
    rows = "p1,2010-01-01,2010-12-31\np1,2011-01-01,2011-03-01\np1,2011-03-03,2011-04-01\n"
    write_enrolments(project, rows).run()
    mapped_periods = [("p1", "2010-01-01", "2011-03-01"), ("p1", "2011-03-03", "2011-04-01")]
    assert read_periods(project) == [*mapped_periods, ("p2", "2020-02-04", "2020-02-04")]

    project.write_dump("d2", enrolments="id,from,to\np2,2019-01-01,2019-06-30\n")
    project.run()
    assert read_periods(project) == [*mapped_periods, ("p2", "2019-01-01", "2019-06-30")]


def test_mapped_period_without_end_extends_to_last_event(project):
    write_enrolments(project, "p1,2010-01-01,9999-12-31\np2,2021-01-01,\n").run()
    assert read_periods(project) == [("p1", "2010-01-01", "2020-01-03"), ("p2", "2021-01-01", "2021-01-01")]
    project.write_dump("d2", events="id,date,code\np2,2022-02-02,A\n")
    project.run()
    assert read_periods(project)[1] == ("p2", "2021-01-01", "2022-02-02")


def test_mapped_period_ending_before_start_is_rejected(project):
    write_enrolments(project, "p1,2010-01-01,2009-01-01\n").run()
    assert project.read_rejects() == [("enrolments.csv", 2, "to", "end before start")]
    assert read_periods(project)[0] == ("p1", "2020-01-03", "2020-01-03")


def test_period_type_from_rules_applies_only_to_mapped_periods(project):
    write_enrolments(project, "p1,2010-01-01,2010-12-31\n", {"period_type_concept_id": 32813}).run()
    assert project.read_values("observation_period", "period_type_concept_id") == ["32813", "32817"]


@on_targets("directory", "duckdb")
def test_recovery_of_mapped_periods_still_extends_inferred_periods(project):
    write_enrolments(project, "p1,2010-01-01,2010-12-31\n").run()
    (project.directory / "dumps/d1/enrolments.csv").unlink()
    shutil.rmtree(project.directory / ".carrot")
    project.write_dump("d2", events="id,date,code\np1,2022-02-02,A\np2,2022-02-02,A\n")
    project.run()
    assert read_periods(project) == [("p1", "2010-01-01", "2010-12-31"), ("p2", "2020-02-04", "2022-02-02")]


PERSON, DAY = st.sampled_from(["p1", "p2"]), st.integers(0, 30)


@settings(max_examples=25)
@given(
    enrolments=st.lists(st.tuples(PERSON, DAY, st.integers(0, 6)), min_size=1, max_size=6),
    events=st.lists(st.tuples(PERSON, DAY), min_size=1, max_size=6),
    gap=st.sampled_from([None, 5]),
)
def test_periods_random_enrolments_and_events_match_naive(enrolments, events, gap):
    def format_day(offset):
        return str(FIRST_DAY + timedelta(offset))

    mapped_periods = [(person, start, start + length) for person, start, length in enrolments]
    enrolled_persons = {person for person, _, _ in enrolments}
    event_days = [(person, day, day) for person, day in events if person not in enrolled_persons]
    expected = merge_intervals_naively(mapped_periods, 1) + merge_intervals_naively(event_days, (gap or 99) - 1)
    with TemporaryDirectory() as directory:
        project = write_enrolments(
            CliProject(directory),
            "".join(f"{person},{format_day(start)},{format_day(end)}\n" for person, start, end in mapped_periods),
            events="id,date,code\n" + "".join(f"{person},{format_day(day)},A\n" for person, day in events),
            **({"observation_period_gap": gap} if gap else {}),
        )
        project.run()
        assert read_periods(project) == sorted(
            (person, format_day(start), format_day(end)) for person, start, end, *_ in expected
        )
