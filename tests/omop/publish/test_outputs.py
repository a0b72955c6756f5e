"""Directory outputs: file layout, formats, permissions and `cdm_source`."""

import json
import stat
from datetime import date, datetime

import pyarrow.parquet
import pytest

from carrot.omop import cdm
from tests.support.project import read_rows
from tests.support.rules import EVENTS, make_clinic_rules, write_clinic

SPECIAL_CHARACTERS = 'a\tb,c;d|e: "f" \\g\r\nh'
UNSPLIT_TABLES = ["cdm_source", "observation_period", "person", "person_ids"]
CONDITION_TABLES = ["condition_occurrence", "condition_era"]


def list_file_stems(project):
    return sorted(path.stem for path in project.output.glob("*.tsv"))


def write_special_character_project(project, **keys):
    escaped_value = SPECIAL_CHARACTERS.replace('"', '""')
    events = f'id,date,code\np1,2020-01-03 04:05:06,"{escaped_value}"\n'
    return write_clinic(project, events=events, merge_output=True, **keys)


def test_output_default_writes_one_file_per_source_file(project):
    write_clinic(project).write_dump("d2", events=EVENTS.replace("2020", "2021"))
    project.run()
    split_stems = [f"{table}.{dump}.events" for table in CONDITION_TABLES for dump in ("d1", "d2")]
    assert list_file_stems(project) == sorted(UNSPLIT_TABLES + split_stems)


@pytest.mark.parametrize("keys", [{"merge_output": True}, {"split_outputs": False}])
def test_merge_output_replaces_split_files(project, keys):
    write_clinic(project).run()
    expected = project.read_table("condition_occurrence")
    project.configure(**keys)
    project.run()
    assert list_file_stems(project) == sorted(UNSPLIT_TABLES + CONDITION_TABLES)
    assert project.read_table("condition_occurrence") == expected


def test_output_dumps_with_same_name_get_distinct_files(project):
    write_clinic(project, dumps=["d1", "site/d1"])
    project.write_dump("site/d1", events=EVENTS.replace("2020", "2021"))
    project.run()
    assert "condition_occurrence.d1-2.events" in list_file_stems(project)


@pytest.mark.parametrize("codes", [{SPECIAL_CHARACTERS: 11}, {"*": 11}])
@pytest.mark.parametrize("separator", ["\t", ",", ";", ":", " ", "|"])
def test_output_special_characters_round_trip_with_each_separator(project, separator, codes):
    write_special_character_project(project, codes=codes, csv_separator=separator).run()
    (path,) = project.output.glob("condition_occurrence.?sv")
    (row,) = read_rows(path, separator)
    assert list(row) == list(cdm.get_tables("5.4")["condition_occurrence"].fields)
    assert row["condition_source_value"] == SPECIAL_CHARACTERS
    assert row["condition_start_datetime"] == "2020-01-03 04:05:06"


def test_output_parquet_has_typed_columns(project):
    write_special_character_project(project, codes={"*": 11}, output_format="parquet").run()
    (row,) = pyarrow.parquet.read_table(project.output / "condition_occurrence.parquet").to_pylist()
    assert {field: value for field, value in row.items() if value is not None} == {
        "condition_occurrence_id": 1,
        "person_id": 1,
        "condition_concept_id": 11,
        "condition_start_date": date(2020, 1, 3),
        "condition_start_datetime": datetime(2020, 1, 3, 4, 5, 6),
        "condition_type_concept_id": 32817,
        "condition_source_value": SPECIAL_CHARACTERS,
    }
    assert len(pyarrow.parquet.read_table(project.output / "cdm_source.parquet")) == 1


def test_output_identifying_files_have_owner_only_permissions(project):
    write_clinic(project).run()
    paths = (project.output / "person_ids.tsv", project.output / "reports", project.directory / ".carrot")
    assert [stat.S_IMODE(path.stat().st_mode) for path in paths] == [0o600, 0o700, 0o700]


def test_cdm_source_combines_rules_metadata_and_config(project):
    write_clinic(project, cdm_source={"cdm_holder": "Ward 9", "cdm_release_date": "2025-01-02"})
    project.write_rules(make_clinic_rules(), dataset="Clinic", date_created="2024-05-06T07:08:09")
    project.run()
    (row,) = project.read_table("cdm_source")
    fields = ("cdm_source_name", "cdm_holder", "source_release_date", "cdm_release_date")
    assert [row[field] for field in fields] == ["Clinic", "Ward 9", "2024-05-06", "2025-01-02"]
    required_fields = [field.name for field in cdm.get_tables("5.4")["cdm_source"].fields.values() if field.is_required]
    assert all(row[name] for name in required_fields)


def test_cdm_source_invalid_is_config_error(project):
    result = write_clinic(project, cdm_source={"holder": "x", "cdm_release_date": "May"}).run(status=2)
    assert "'cdm_holder'?" in result.stderr
    assert "must be a date" in result.stderr


def test_failing_dump_is_not_published_and_other_dumps_are(project):
    write_clinic(project)
    project.write_dump("d2", people="id,sex,born\np3,F,1990-01-01\n", events="id,date,kode\n")
    message = project.run(status=1).stderr
    assert "d2/events.csv" in message
    assert "'code'" in message
    assert project.read_values("person", "person_id") == ["p1", "p2"]


def test_missing_source_file_warns_unless_allow_missing_data_is_false(project):
    write_clinic(project).write_dump("d2", events=EVENTS)
    assert "d2 has no people.csv" in project.run().stderr
    project.configure(allow_missing_data=False)
    assert "allow_missing_data" in project.run(status=1).stderr


def test_output_unmanaged_file_is_not_overwritten(project):
    unmanaged_path = write_clinic(project).write("omop/person.tsv", "mine")
    assert "not created by carrot" in project.run(status=1).stderr
    assert unmanaged_path.read_text() == "mine"
    assert list(project.stat_output_files()) == ["person.tsv"]


def test_logs_manifest_and_ledger_contain_no_source_values(project):
    events = "id,date,code\nSECRET1,2020-01-03,A\np1,SECRET2,A\n" + "p1,2020-01-03,SECRET3\n" * 2
    result = write_clinic(project, events=events).run("--debug")
    manifest = json.loads((project.output / ".carrot-target/manifest.json").read_text())
    assert "SECRET" not in result.output + str(manifest)
    assert b"SECRET" not in (project.directory / ".carrot/ledger.sqlite").read_bytes()


def test_two_outputs_use_separate_cdm_versions(project):
    write_clinic(project).write(
        "config.yml",
        "transform:\n  data:\n"
        "    - {input: dumps/d1, rules: rules.json, output: omop}\n"
        "    - {input: dumps/d1, rules: rules.json, output: old, cdm_version: 5.3}\n",
    )
    project.run()
    assert read_rows(project.directory / "old/cdm_source.tsv")[0]["cdm_version"] == "5.3"
    assert project.read_table("cdm_source")[0]["cdm_version"] == "5.4"
