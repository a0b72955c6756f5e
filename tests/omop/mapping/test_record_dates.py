"""Placeholder dates, separate time columns, and end dates."""

import pytest

from tests.support.rules import PEOPLE, make_lab_rules, make_person_rules, make_v2_rule, make_v2_values, write_clinic

PLACEHOLDER_DATES = [
    "1753-01-01",
    "1800-01-01",
    "30-Dec-1899",
    "1899-12-31",
    "1900-01-01 00:00:00.000",
    "2099-12-31",
    "2999-01-01",
    "9999-12-31",
]
END_DATE_SOURCES = {"events.csv": {"condition_occurrence": {"field_mappings": {"condition_end_date": "end"}}}}


def write_labs(project, rows, field_mappings, **keys):
    project.write_dump("d1", people=PEOPLE, labs="id,date,time,result\n" + rows)
    project.write_rules(make_lab_rules())
    project.configure(sources={"labs.csv": {"measurement": {"field_mappings": field_mappings}}}, **keys)
    return project


def write_drugs(project, rows, keys, date_fields=("drug_exposure_start_datetime",)):
    rule = make_v2_rule("drug_exposure", "date", drug=make_v2_values("drug", {"met": 40}))
    rule["date_mapping"]["dest_field"] = list(date_fields)
    project.write_dump("d1", people=PEOPLE, drugs="id,drug,date,days,end\n" + rows)
    project.write_rules(make_person_rules() | {"drug_exposure": {"drugs.csv": rule}})
    project.configure(sources={"drugs.csv": {"drug_exposure": keys}})
    return project


def test_placeholder_as_start_rejects_row_and_as_end_is_empty(project):
    rows = [f"p1,{day},A," for day in PLACEHOLDER_DATES] + [f"p2,2020-01-01,A,{day}" for day in PLACEHOLDER_DATES]
    write_clinic(project, events="\n".join(["id,date,code,end", *rows]), sources=END_DATE_SOURCES).run()
    assert [reject[2:] for reject in project.read_rejects()] == [("date", "no date")] * len(PLACEHOLDER_DATES)
    assert project.read_values("condition_occurrence", "condition_end_date") == [""] * len(PLACEHOLDER_DATES)
    assert project.read_values("observation_period", "observation_period_end_date") == ["2020-01-01"]
    assert project.read_row_warnings() == []


def test_placeholder_as_death_date_creates_no_death(project):
    rows = [f"p{index},F,1980-01-02,{day}" for index, day in enumerate([*PLACEHOLDER_DATES, "2021-03-04"])]
    sources = {"people.csv": {"death": {"field_mappings": {"death_date": "died"}}}}
    write_clinic(project, "\n".join(["id,sex,born,died", *rows]), sources=sources).run()
    assert project.read_values("death", "death_date") == ["2021-03-04"]
    assert project.read_rejects() == []


def test_placeholder_as_birth_date_is_accepted_only_for_1900(project):
    rows = [f"p{index},F,{day}" for index, day in enumerate(PLACEHOLDER_DATES)]
    write_clinic(project, "\n".join(["id,sex,born", *rows])).run()
    assert project.read_values("person", "person_id", "year_of_birth") == [("p4", "1900")]


@pytest.mark.parametrize(
    ("time", "expected"),
    [
        ("10:30", "10:30:00"),
        ("8:05:09.123", "08:05:09"),
        ("12:15 AM", "00:15:00"),
        ("2:15:16 p.m.", "14:15:16"),
        ("0930", "09:30:00"),
        ("235959", "23:59:59"),
        ("1899-12-30 07:45:00", "07:45:00"),
        ("", "00:00:00"),
    ],
)
def test_date_and_time_list_joins_both_columns(project, time, expected):
    write_labs(project, f"p1,2020-01-15,{time},5\n", {"measurement_datetime": ["date", "time"]})
    project.run()
    assert project.read_values("measurement", "measurement_date", "measurement_datetime") == [
        ("2020-01-15", f"2020-01-15 {expected}")
    ]
    assert project.read_row_warnings() == []


def test_date_and_time_list_invalid_value_names_its_column(project):
    rows = "p1,2020-01-15,25:00,5\np1,2020-02-30,10:00,6\np2,2020-01-16,10:00,7\n"
    write_labs(project, rows, {"measurement_datetime": ["date", "time"]}).run()
    assert project.read_row_warnings() == [("labs.csv", 2, "time", "bad time")]
    assert project.read_rejects() == [("labs.csv", 3, "date", "bad date")]


def test_date_and_time_list_for_date_field_is_config_error(project):
    write_labs(project, "", {"measurement_date": ["date", "time"]})
    assert "only a `_datetime` field takes a list" in project.run(status=2).stderr


@pytest.mark.parametrize("chunk_size", [1, "auto"])
@pytest.mark.parametrize("prefix", ["", "1900-01-01 ", "30/12/1899 "])
@pytest.mark.parametrize("date_mapping", [{}, {"measurement_date": "date"}])
def test_time_column_mapped_to_datetime_keeps_date(project, date_mapping, prefix, chunk_size):
    rows = f"p1,2020-01-14,,4\np1,2020-01-15,{prefix}10:30:00,5\n"
    mappings = date_mapping | {"measurement_datetime": "time"}
    write_labs(project, rows, mappings, number_of_rows_per_chunk=chunk_size).run()
    assert project.read_values("measurement", "measurement_date", "measurement_datetime") == [
        ("2020-01-14", "2020-01-14 00:00:00"),
        ("2020-01-15", "2020-01-15 10:30:00"),
    ]


def test_date_column_mapped_to_datetime_replaces_date(project):
    rows = "p1,2020-01-14,1900-01-01 09:00,4\np1,2020-01-15,2021-05-06 10:30,5\n"
    write_labs(project, rows, {"measurement_datetime": "time"}, number_of_rows_per_chunk=1).run()
    assert project.read_values("measurement", "measurement_datetime") == ["2021-05-06 10:30:00"]
    assert project.read_rejects() == [("labs.csv", 2, "time", "no date")]


def test_optional_date_unreadable_is_empty_with_warning(project):
    events = "id,date,code,end\np1,2020-01-03,A,ongoing\np2,2020-01-03,A,2020-02\n"
    result = write_clinic(project, events=events, sources=END_DATE_SOURCES).run()
    assert project.read_values("condition_occurrence", "condition_end_date") == ["", ""]
    assert project.read_row_warnings() == [
        ("events.csv", 2, "end", "bad date"),
        ("events.csv", 3, "end", "bad date: no day"),
    ]
    assert (project.sum_summary("warnings"), project.read_rejects()) == (2, [])
    assert "ongoing" not in result.stderr


def test_end_before_start_is_published_but_ignored_by_periods_and_eras(project):
    events = "id,date,code,end\np1,2020-06-01,A,2015-01-01\n"
    write_clinic(project, events=events, sources=END_DATE_SOURCES).run()
    assert project.read_values("condition_occurrence", "condition_end_date") == ["2015-01-01"]
    assert project.read_row_warnings() == [("events.csv", 2, "end", "end before start")]
    assert project.read_values("observation_period", "observation_period_start_date") == ["2020-06-01"]
    assert project.read_values("condition_era", "condition_era_end_date") == ["2020-06-02"]


@pytest.mark.parametrize(
    "date_fields",
    [
        ["drug_exposure_start_datetime"],
        ["drug_exposure_start_datetime", "drug_exposure_end_datetime"],
        ["drug_exposure_start_date", "drug_exposure_end_date"],
    ],
)
def test_days_supply_without_end_date_derives_end_date(project, date_fields):
    rows = "".join(f"p1,met,2020-01-01,{days},\n" for days in ("90", "1", "0", "-30", "99999", ""))
    write_drugs(project, rows, {"field_mappings": {"days_supply": "days"}}, date_fields).run()
    assert [(row["days_supply"], row["drug_exposure_end_date"]) for row in project.read_table("drug_exposure")] == [
        ("90", "2020-03-30"),
        *((days, "2020-01-01") for days in ("1", "0", "", "", "")),
    ]
    assert project.sum_summary("values_unreadable") == 2
    assert project.read_values("observation_period", "observation_period_end_date") == ["2020-03-30"]


@pytest.mark.parametrize(
    "supply_keys",
    [
        {"constant_mappings": {"days_supply": 28}},
        {"value_mappings": {"days_supply": {"source_field": "days", "values": {"pack": 28}}}},
    ],
)
def test_days_supply_from_constant_or_lookup_fills_only_empty_end(project, supply_keys):
    rows = "p1,met,2020-01-01,pack,\np1,met,2020-01-01,pack,2020-01-05\n"
    write_drugs(project, rows, {"field_mappings": {"drug_exposure_end_date": "end"}} | supply_keys)
    project.run()
    assert project.read_values("drug_exposure", "drug_exposure_end_date") == ["2020-01-05", "2020-01-28"]
