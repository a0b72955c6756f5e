"""A keyless record with an empty end date is superseded by a copy from another dump that has one."""

import shutil

import pytest

from carrot.omop import cdm
from tests.support.rules import PEOPLE, make_person_rules
from tests.support.targets import on_targets

START_DATE, END_DATE, LATER_END_DATE = "2024-01-05", "2024-01-10", "2024-01-20"
TABLES = cdm.get_tables("5.4")
TABLES_WITH_END = [name for name in cdm.MAIN_CONCEPT_FIELDS if TABLES[name].end_date_field and name != "visit_detail"]


def write_end_date_project(project, table_name="drug_exposure", fields=None, **keys):
    table = TABLES[table_name]
    mappings = {"person_id": "id", table.start_date_field: "start", table.end_date_field: "stop"}
    table_keys = {"field_mappings": mappings | (fields or {})}
    project.write_rules(make_person_rules())
    project.write_dump("d0", people=PEOPLE)
    project.configure(sources={"rows.csv": {table_name: table_keys}}, cdm_version="5.4", **keys)


def write_ends(project, dump_name, ends):
    rows = "".join(f"p1,{START_DATE},{end},30\n" for end in ends)
    project.write_dump(dump_name, rows="id,start,stop,supply\n" + rows)


def read_ends(project, table_name="drug_exposure"):
    return project.read_values(table_name, TABLES[table_name].end_date_field)


@pytest.mark.parametrize("table_name", TABLES_WITH_END)
def test_open_end_filled_in_any_table_is_replaced(project, table_name):
    write_end_date_project(project, table_name)
    for dump_name, end in (("d1", ""), ("d2", END_DATE), ("d3", "")):
        write_ends(project, dump_name, [end])
    project.run()
    assert read_ends(project, table_name) == [END_DATE]
    assert project.sum_summary("repeats") == 2
    assert project.sum_summary("rows_mapped") == project.sum_summary("rows_read")


@pytest.mark.parametrize(
    ("ends_by_dump", "expected"),
    [
        ([["", ""], [END_DATE]], [START_DATE, END_DATE]),
        ([[""], ["", END_DATE]], [START_DATE, END_DATE]),
        ([[END_DATE], [""]], [END_DATE]),
        ([["", ""], [END_DATE], [LATER_END_DATE]], [END_DATE, LATER_END_DATE]),
        ([[START_DATE], [END_DATE]], [START_DATE, END_DATE]),
        ([[""], [START_DATE], [END_DATE]], [START_DATE, END_DATE]),
    ],
)
def test_open_end_counts_of_equal_records_survive_recovery(project, ends_by_dump, expected):
    write_end_date_project(project)
    for dump_number, ends in enumerate(ends_by_dump, 1):
        write_ends(project, f"d{dump_number}", ends)
        project.run()
    assert read_ends(project) == expected
    shutil.rmtree(project.directory / ".carrot")
    shutil.rmtree(project.directory / f"dumps/d{1 if ends_by_dump[0][1:] else len(ends_by_dump)}")
    project.run()
    assert read_ends(project) == expected


@on_targets("directory", "duckdb", "postgres")
def test_open_end_from_days_supply_recovered_and_filled_shortens_period(project):
    fields = {"days_supply": "supply", "drug_exposure_end_datetime": "stop"}
    write_end_date_project(project, fields=fields | {"verbatim_end_date": "stop"})
    write_ends(project, "d1", [""])
    project.run()
    shutil.rmtree(project.directory / ".carrot")
    shutil.rmtree(project.directory / "dumps/d1")
    project.run()
    assert read_ends(project, "observation_period") == ["2024-02-03"]
    write_ends(project, "d2", [END_DATE])
    project.run()
    assert read_ends(project) == read_ends(project, "observation_period") == [END_DATE]
    project.run("delete-tables", "--dump", "d2", "--yes")
    assert read_ends(project) == read_ends(project, "observation_period") == ["2024-02-03"]
