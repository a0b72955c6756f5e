"""The release dates and source name in `cdm_source`."""

from datetime import date, timedelta

import pytest

from carrot.omop.build import builder
from tests.support.rules import make_clinic_rules, write_clinic

TODAY = date.today()
FUTURE = TODAY + timedelta(30)
SOURCES = {
    "events.csv": {"condition_occurrence": {"field_mappings": {"condition_end_date": "end"}}},
    "people.csv": {"death": {"field_mappings": {"death_date": "died"}}},
}


def create_project(project, events, rules_date="", death_date="", **keys):
    """Write a project. Each of `events` is a CSV row of person id, start date and end date."""
    people = f"id,sex,born,died\np1,F,1980-01-02,{death_date}\np2,M,1975-06-07,\n"
    rows = "".join(f"{event},A\n" for event in events)
    write_clinic(project, people, f"id,date,end,code\n{rows}", sources=SOURCES, **keys)
    project.write_rules(make_clinic_rules(), date_created=rules_date)
    return project


def get_release_dates(project):
    project.run()
    [row] = project.read_table("cdm_source")
    return row["source_release_date"], row["cdm_release_date"]


@pytest.mark.parametrize(
    ("events", "rules_date", "death_date", "expected"),
    [
        (["p1,2020-01-03,"], "2022-05-06T07:08:09", "", "2022-05-06"),
        (["p1,2023-01-03,"], "2022-05-06T07:08:09", "", "2023-01-03"),
        (["p1,2023-01-03,2023-02-01"], "", "", "2023-02-01"),
        ([f"p1,{TODAY},"], "2022-05-06", "", TODAY),
        (["p1,2023-01-03,", f"p1,{FUTURE},", "p2,2021-01-01,"], "2022-05-06", "", "2023-01-03"),
        ([f"p1,2023-01-03,{FUTURE}", "p1,2020-01-01,2023-02-01"], "", "", "2023-02-01"),
        ([f"p1,2023-01-03,{FUTURE}"], "", "2023-03-01", "2023-03-01"),
        (["p1,2021-01-01,", "stranger,2023-01-03,"], "", "", "2021-01-01"),
        ([f"p1,2021-01-01,{FUTURE}", "stranger,2023-01-03,"], "", "", "2021-01-01"),
        ([f"p1,{FUTURE},"], "2022-05-06", "", "2022-05-06"),
        ([f"p1,{FUTURE},"], "", "", TODAY),
    ],
)
def test_release_dates_default_to_latest_past_date(project, events, rules_date, death_date, expected):
    create_project(project, events, rules_date, death_date)
    assert get_release_dates(project) == (str(expected), str(expected))


def test_release_dates_new_dump_advances_them(project):
    create_project(project, ["p1,2023-01-03,", f"p1,{FUTURE},"], "2022-05-06").run()
    project.write_dump("d2", events="id,date,end,code\np1,2024-01-01,,A\n")
    assert get_release_dates(project) == ("2024-01-01", "2024-01-01")


def test_release_dates_future_event_counts_once_past(project, monkeypatch):
    class LaterDate(date):
        @classmethod
        def today(cls):
            return FUTURE

    events = ["p1,2023-01-03,", f"p1,{FUTURE},", f"p1,{FUTURE + timedelta(1)},"]
    create_project(project, events).run()
    monkeypatch.setattr(builder, "date", LaterDate)
    project.write_dump("d2", events="id,date,end,code\np2,2020-01-01,,A\n")
    assert get_release_dates(project) == (str(FUTURE), str(FUTURE))


@pytest.mark.parametrize(
    ("configured", "expected"),
    [
        ({"source_release_date": "2024-01-01"}, ("2024-01-01", "2024-01-01")),
        ({"source_release_date": "2021-01-01"}, ("2021-01-01", "2023-01-03")),
        ({"cdm_release_date": "2021-01-01"}, ("2021-01-01", "2021-01-01")),
    ],
)
def test_release_dates_one_configured_stay_in_order(project, configured, expected):
    create_project(project, ["p1,2023-01-03,"], cdm_source=configured)
    assert get_release_dates(project) == expected


def test_source_name_control_characters_become_spaces(project):
    write_clinic(project).write_rules(make_clinic_rules(), dataset="North\nClinic\0\0")
    project.run()
    assert project.read_table("cdm_source")[0]["cdm_source_name"] == "North Clinic"
