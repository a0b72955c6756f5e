"""References with `by: time`."""

import random

import numpy as np
import polars as pl
import pytest

from carrot.omop.resolve import time_links
from carrot.omop.resolve.time_links import VISIT_SCHEMA, VisitIndex
from tests.support.linked_tables import configure_hospital, make_sources, read_paths, write_rows

FILES = ("people", "stays", "events")
PEOPLE = ["p1,1980-01-01,,", "p2,1980-01-01,,"]


def make_events(times, person="p1"):
    return [f"{person},{time},C,," for time in times]


def read_links(project):
    """Return the visit's key by the start of each event."""
    paths = ("condition_start_datetime", "visit_occurrence_id.visit_source_value")
    return {start[:16]: key for start, key in read_paths(project, "condition_occurrence", *paths)}


def test_time_link_chooses_shortest_visit_unless_row_has_key(project):
    configure_hospital(project, FILES)
    stays = [
        "p1,outer,2020-01-01 08:00,2020-01-20 08:00,,",
        "p1,inner,2020-01-05 10:00,2020-01-05 12:00,,",
        "p1,overlap,2020-01-19 08:00,2020-01-22 08:00,,",
        "p1,open,2020-02-01 10:00,,,",
        "p1,reversed,2020-03-05 10:00,2020-03-01 10:00,,",
        "p2,other,2020-01-01 01:00,2020-12-01 01:00,,",
    ]
    expected = {
        "2020-01-01 07:59": "",
        "2020-01-01 08:00": "outer",
        "2020-01-05 12:00": "inner",
        "2020-01-05 12:01": "outer",
        "2020-01-19 09:00": "overlap",
        "2020-02-01 23:00": "open",
        "2020-02-02 01:00": "",
        "2020-03-03 10:00": "",
    }
    events = [*make_events(expected), "p1,2020-01-05 11:00,C,outer,", "p1,2020-01-05 11:01,C,unknown,"]
    write_rows(project, "d1", people=PEOPLE, stays=stays, events=events)
    project.run()
    assert read_links(project) == expected | {"2020-01-05 11:00": "outer", "2020-01-05 11:01": ""}


@pytest.mark.parametrize(
    ("end_field", "format_level", "start", "end", "event_time"),
    [
        ("visit_end_datetime", 1, "2020-01-01", "2020-01-02", "2020-01-02 23:00"),
        ("visit_end_datetime", 1, "2020-01-02 10:00", "2020-01-02 11:00", "2020-01-02"),
        ("visit_end_datetime", 0, "2020-01-01 10:00", "2020-01-02", "2020-01-02 23:00"),
        ("visit_end_date", 1, "2020-01-02 10:00", "2020-01-02", "2020-01-02 23:00"),
        (None, 1, "2020-01-02 10:00", "", "2020-01-02 23:00"),
    ],
)
def test_time_link_date_without_time_covers_whole_day(project, end_field, format_level, start, end, event_time):
    sources = make_sources()
    fields = sources["stays.csv"]["visit_occurrence"]["field_mappings"]
    del fields["visit_end_datetime"]
    fields |= {end_field: "end"} if end_field else {}
    configure_hospital(project, FILES, sources, format_level=format_level)
    stays = [f"p1,v1,{start},{end},,", f"p2,open,{start},,,"]
    events = make_events([event_time, event_time.replace("01-02", "01-03")])
    write_rows(project, "d1", people=PEOPLE, stays=stays, events=events)
    project.run()
    assert list(read_links(project).values()) == ["v1", ""]


def test_time_link_event_repeated_with_key_is_duplicate(project):
    configure_hospital(project, FILES)
    write_rows(project, "d1", people=PEOPLE, stays=["p1,v1,2020-01-01,2020-01-09,,"], events=["p1,2020-01-03,C,,"])
    write_rows(project, "d2", events=["p1,2020-01-03,C,v1,"])
    project.run()
    assert read_paths(project, "condition_occurrence", "visit_occurrence_id.visit_source_value") == ["v1"]


def test_time_link_changed_visit_relinks_only_affected_parts(project, monkeypatch):
    configure_hospital(project, FILES)
    write_rows(project, "d1", people=PEOPLE, events=make_events(["2020-01-03"]))
    write_rows(project, "d2", events=make_events(["2021-01-03"]))
    write_rows(project, "d3", events=make_events(["2020-01-04"], "p2"))
    project.run()
    linked_dumps, find_visit_ids = [], time_links._find_visit_ids

    def record_dump(index, table, part):
        linked_dumps.append(part.dump.name)
        return find_visit_ids(index, table, part)

    def add_stay_and_read_links(dump, stay):
        write_rows(project, dump, stays=[stay])
        project.run()
        return list(read_links(project).values())

    monkeypatch.setattr(time_links, "_find_visit_ids", record_dump)
    assert add_stay_and_read_links("d4", "p1,long,2020-01-01,2020-01-09,,") == ["long", "", ""]
    assert add_stay_and_read_links("d5", "p1,short,2020-01-02,2020-01-04,,") == ["short", "", ""]
    assert add_stay_and_read_links("d5", "p1,long,2020-01-05,2020-01-09,,") == ["", "", ""]
    assert linked_dumps == ["d1"] * 3


@pytest.mark.parametrize("seed", range(20))
def test_visit_index_random_visits_match_naive_search(seed):
    rng = random.Random(seed)

    def draw_range(max_length):
        start = rng.randint(-50, 50)
        return rng.randrange(4), start, start + rng.randint(0, max_length)

    ranges = {draw_range(rng.choice([0, 3, 20, 90])) for _ in range(seed * 8)}
    visits = [(*visit, index) for index, visit in enumerate(sorted(ranges, key=lambda v: (*v[:2], -v[2])), 1)]
    events = [draw_range(rng.choice([0, 5])) for _ in range(200)]

    def find_naively(person, first, last):
        matches = (visit for visit in visits if visit[0] == person and visit[1] <= last and first <= visit[2])
        return min(matches, key=lambda visit: (visit[2] - visit[1], -visit[1]), default=[0])[-1]

    index = VisitIndex(pl.DataFrame(visits, VISIT_SCHEMA, orient="row"))
    assert index.find_ids(*np.array(events).T).tolist() == [find_naively(*event) for event in events]
