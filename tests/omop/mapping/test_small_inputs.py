"""End-to-end mapping of small source files. Most cases are in small_inputs.yml."""

import gzip
import io
import json
from pathlib import Path

import polars as pl
import pytest
import yaml

from tests.support.rules import PEOPLE, make_clinic_rules, make_lab_rules, make_person_rules, write_clinic

RULES = {"clinic": make_clinic_rules(), "labs": make_lab_rules()}
INPUT_KEYS = {"files", "file_encoding", "previous_files", "rules", "options", "each"}
EXPECTATION_KEYS = {"status", "messages", "tables", "totals", "rejects", "unmapped"}


def load_cases():
    text = Path(__file__).with_name("small_inputs.yml").read_text("utf-8")
    for name, case in yaml.load(text, yaml.BaseLoader).items():
        for number, value in enumerate(case.get("each", [""]), 1):
            case_json = json.dumps(case).replace("$each", json.dumps(value)[1:-1])
            yield pytest.param(json.loads(case_json), id=f"{name} {number}")


def encode_file(name, text, encoding):
    content, buffer = text.encode(encoding), io.BytesIO()
    match Path(name).suffix:
        case ".gz":
            return gzip.compress(content)
        case ".parquet":
            pl.read_csv(content, try_parse_dates=True).write_parquet(buffer)
        case ".xlsx":
            pl.read_csv(content, try_parse_dates=True).write_excel(buffer)
        case _:
            return content
    return buffer.getvalue()


def write_files(project, files, encoding="utf-8"):
    if not any(name.lower().startswith("people.") for name in files):
        files = files | {"people.csv": PEOPLE}
    for name, text in files.items():
        project.write(f"dumps/d1/{name}", encode_file(name, text, encoding))


@pytest.mark.parametrize("case", list(load_cases()))
def test_mapping_small_input_gives_expected_output(project, case):
    # A misspelled key would silently skip its assertion.
    assert set(case) <= INPUT_KEYS | EXPECTATION_KEYS
    rules, status = case.get("rules", "clinic"), int(case.get("status", 0))
    project.write_rules(RULES[rules] if isinstance(rules, str) else make_person_rules() | rules)
    project.configure(**case.get("options", {}))
    if "previous_files" in case:
        write_files(project, case["previous_files"])
        project.run()
    write_files(project, case["files"], case.get("file_encoding", "utf-8"))

    log = project.run(status=status).stderr

    for message in case.get("messages", []):
        assert message in log
    if status and "previous_files" not in case:
        assert project.stat_output_files() == {}
        return
    for table, fields in case.get("tables", {}).items():
        records = project.read_records(table)
        assert {field: [row.get(field, "") for row in records] for field in fields} == fields
    for column, total in case.get("totals", {}).items():
        assert project.sum_summary(column) == int(total), column
    assert [list(row.values())[1:] for row in project.read_report("rejects")] == case.get("rejects", [])
    if "unmapped" in case:
        assert [list(row.values()) for row in project.read_report("unmapped")] == case["unmapped"]
    outcomes = ("rows_mapped", "rows_unmatched", "rows_rejected")
    assert project.sum_summary("rows_read") == sum(map(project.sum_summary, outcomes))


def test_date_order_evidence_in_last_batch_applies_to_whole_column(project):
    rows = "p1,1/2/2020,A\n" * 500 + "p1,2/25/2020,A\n"
    write_clinic(project, events=f"id,date,code\n{rows}", number_of_rows_per_chunk=100).run()
    dates = project.read_values("condition_occurrence", "condition_start_date")
    assert dates == ["2020-01-02"] * 500 + ["2020-02-25"]


def test_datetime_is_independent_of_local_time_zone(project, monkeypatch):
    # This local time does not exist in New York: daylight saving time began at 02:00.
    write_clinic(project, events="id,date,code\np1,2021-03-14T02:30:00+09:00,A\n")
    monkeypatch.setenv("TZ", "America/New_York")
    assert project.run_subprocess("etl", "--config", "config.yml").returncode == 0
    timestamps = project.read_values("condition_occurrence", "condition_start_datetime")
    assert timestamps == ["2021-03-14 02:30:00"]


@pytest.mark.parametrize("ignore_case", [[], ["code"]])
def test_mapping_thousands_of_codes_matches_listed_values(project, ignore_case):
    codes = {f"C{number}": number for number in range(1, 6001)} | {"NA": 7}
    rows = "".join(f"p1,2020-01-03,{code}\n" for code in ("C6000", " C1 ", "NA", "c2", "", "Z", "Z"))
    write_clinic(project, events=f"id,date,code\n{rows}", codes=codes, ignore_case=ignore_case).run()
    concept_ids = project.read_values("condition_occurrence", "condition_concept_id")
    assert concept_ids == ["1", *(["2"] if ignore_case else []), "6000", "7"]
    assert project.read_report("unmapped")[0]["count"] == "2"


def test_deduplication_units_in_only_one_dump_finds_duplicates(project):
    labs = "id,date,result\np1,2020-01-03,5\n"
    project.write_dump("d1", people=PEOPLE, labs=labs)
    project.write_dump("d2", people=PEOPLE, labs=f"{labs}p1,2020-01-04,6 mg\n")
    project.write_rules(make_lab_rules())
    project.run()
    values = project.read_values("measurement", "value_as_number", "unit_source_value")
    assert values == [("5", ""), ("6", "mg")]
