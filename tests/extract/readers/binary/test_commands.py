"""Each binary format gives the same result through the commands that read tables."""

import shutil
from datetime import date
from decimal import Decimal
from pathlib import Path

import polars as pl
import pyreadstat
import pytest

from tests.support.asset_project import make_load_asset
from tests.support.binary_files import write_workbook
from tests.support.project import read_rows
from tests.support.rules import PEOPLE, make_clinic_rules

EVENTS = pl.DataFrame(
    {
        "id": ["p1", "p2", "p2"],
        "date": [date(2020, 1, 3), date(2020, 2, 4), date(2020, 2, 5)],
        "code": [250.0, 250.1, None],
    }
)
CODES = {"250": 11, "250.1": 12}
EXPECTED_CONDITIONS = [("p1", "2020-01-03", "11"), ("p2", "2020-02-04", "12")]
SUFFIXES = [".parquet", ".xlsx", ".xls", ".sas7bdat", ".xpt", ".dta", ".sav"]


def write_events(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    match path.suffix:
        case ".parquet":
            codes = pl.Series([Decimal(250), Decimal("250.1"), None], dtype=pl.Decimal(38, 10))
            EVENTS.with_columns(code=codes).write_parquet(path)
        case ".xlsx" | ".xls":
            write_workbook(path, [EVENTS.columns, *EVENTS.rows()])
        case ".sas7bdat":
            # pyreadstat has no writer for it. ReadStat wrote EVENTS, with .A as the missing code.
            shutil.copy(Path(__file__).with_name("events.sas7bdat"), path)
        case suffix:
            name = {".xpt": "write_xport", ".dta": "write_dta", ".sav": "write_sav"}[suffix]
            getattr(pyreadstat, name)(EVENTS, path)


def get_conditions(project):
    fields = ("person_id", "condition_start_date", "condition_concept_id")
    return project.read_values("condition_occurrence", *fields)


@pytest.fixture
def clinic_project(project):
    project.write_rules(make_clinic_rules(CODES))
    project.write_dump("d1", people=PEOPLE)
    project.configure()
    return project


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_etl_binary_file_validates_and_maps(clinic_project, suffix):
    write_events(clinic_project.directory / f"dumps/d1/events{suffix}")
    clinic_project.run("validate")
    clinic_project.run()
    assert get_conditions(clinic_project) == EXPECTED_CONDITIONS


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_pseudonymise_binary_file_writes_csv(project, suffix):
    write_events(project.directory / f"events{suffix}")
    project.run_cli("pseudonymise", "-s", "salt", "-i", "id", "-o", "out", f"events{suffix}")
    rows = read_rows(project.directory / "out/events.csv", ",")
    assert [(len(row["id"]), row["code"]) for row in rows] == [(64, "250"), (64, "250.1"), (64, "")]


@pytest.mark.parametrize("suffix", [".xls", ".sas7bdat"])
def test_file_to_table_binary_file_gives_numbers(asset_project, suffix):
    write_events(asset_project.directory / f"events{suffix}")
    asset_project.define_assets(make_load_asset("events", f"events{suffix}"))
    asset_project.run()
    assert set(asset_project.read_rows("events", "id, code")) == {("p1", 250), ("p2", 250.1), ("p2", None)}


def test_etl_workbook_reader_options_select_rows(clinic_project):
    rows = [["Patient", "Day", "Code"], *EVENTS.rows(), ["p1", date(2021, 1, 1), 250]]
    write_workbook(clinic_project.directory / "dumps/d1/events.xlsx", {"Old": rows[:2], "New": rows})
    reader = {"sheet": "New", "header_row": 1, "column_names": EVENTS.columns, "skip_footer_rows": 1}
    clinic_project.configure(sources={"events.csv": {"reader": reader}})
    clinic_project.run()
    assert get_conditions(clinic_project) == EXPECTED_CONDITIONS


def test_etl_renamed_partition_directory_updates_column(clinic_project):
    table_directory = clinic_project.directory / "dumps/d1/events"
    for name in ("code=250", "code=9"):
        (table_directory / name).mkdir(parents=True)
        EVENTS.drop("code").head(1).write_parquet(table_directory / name / "part-0.parquet")
    clinic_project.run()
    assert get_conditions(clinic_project) == [("p1", "2020-01-03", "11")]
    (table_directory / "code=250").rename(table_directory / "code=250.1")
    clinic_project.run()
    assert get_conditions(clinic_project) == [("p1", "2020-01-03", "12")]


def test_etl_zipped_dump_keeps_partition_columns(clinic_project):
    dump_directory = clinic_project.directory / "dumps/d1"
    (dump_directory / "events/code=250").mkdir(parents=True)
    EVENTS.drop("code").head(1).write_parquet(dump_directory / "events/code=250/part-0.parquet")
    shutil.make_archive(dump_directory, "zip", dump_directory)
    shutil.rmtree(dump_directory)
    clinic_project.run()
    assert get_conditions(clinic_project) == EXPECTED_CONDITIONS[:1]


def test_pseudonymise_workbook_value_right_of_header_fails_file(project):
    write_workbook(project.directory / "events.xlsx", [["id", "code"], ["p1", "A", "p1"]])
    result = project.run_cli("pseudonymise", "-s", "salt", "-i", "id", "-o", "out", "events.xlsx", status=1)
    assert "a value after the last named column" in result.output
    assert not (project.directory / "out/events.csv").exists()
