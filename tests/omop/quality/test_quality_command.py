"""The `quality` command: its results on each target, its JSON output and its errors."""

import csv
import json

import pytest

from carrot.omop.quality.checks import CHECK_TYPES, VALIDATION_CHECK_TYPES, QualityCheck
from carrot.omop.quality.evaluator import CheckResult
from tests.support.project import CliProject
from tests.support.rules import write_clinic
from tests.support.targets import on_targets
from tests.support.valid_omop_project import run_quality, write_valid_project


def read_specification(shared_data, name):
    with (shared_data / f"omop-spec/DQD_5.4_{name}.csv").open(encoding="latin-1") as file:
        return list(csv.DictReader(file))


def test_check_types_match_dashboard_descriptions(shared_data):
    columns = ("checkName", "checkLevel", "severity", "kahnCategory", "kahnSubcategory")
    assert [
        (*(row[name] for name in columns), row["kahnContext"] == "Validation")
        for row in read_specification(shared_data, "Check_Descriptions")
    ] == [
        (type_name, check_type.level, check_type.severity, *check_type.category, type_name in VALIDATION_CHECK_TYPES)
        for type_name, check_type in CHECK_TYPES.items()
    ]


@pytest.mark.parametrize(
    ("threshold", "violation_count", "expected"), [(0, 0, False), (0, 1, True), (5, 50, False), (5, 51, True)]
)
def test_check_result_fails_only_above_threshold(threshold, violation_count, expected):
    assert (
        CheckResult(QualityCheck("isRequired", "person", "person_id", threshold), violation_count, 1000).is_failed
        is expected
    )


def build_and_get_check_counts(project):
    project.run()
    fields = ("numViolatedRows", "numDenominatorRows", "failed", "notApplicable")
    return {check_id: [row[field] for field in fields] for check_id, row in run_quality(project, status=0).items()}


@pytest.fixture(scope="module")
def merged_output_counts(tmp_path_factory):
    return build_and_get_check_counts(
        write_valid_project(CliProject(tmp_path_factory.mktemp("merged_output")), merge_output=True)
    )


@on_targets()
def test_quality_any_target_gives_same_results(project, merged_output_counts):
    assert build_and_get_check_counts(write_valid_project(project)) == merged_output_counts
    assert (project.output / "reports/report.html").exists()
    assert "is up to date" in project.run().stderr


@pytest.mark.parametrize("keys", [{"output_format": "parquet"}, {"csv_separator": ":"}, {"format_level": 0}])
def test_quality_any_output_format_gives_same_results(project, merged_output_counts, keys):
    assert build_and_get_check_counts(write_valid_project(project, **keys)) == merged_output_counts


@on_targets("duckdb", "postgres")
def test_quality_database_includes_external_rows_and_schema_changes(project):
    write_valid_project(project).run()
    project.query("INSERT INTO cdm.death (person_id, death_date) VALUES (77, '2020-01-01')")
    project.query("DROP TABLE cdm.note; ALTER TABLE cdm.specimen DROP COLUMN quantity")
    failed_check_ids = {check_id for check_id, row in run_quality(project, status=1).items() if row["failed"]}
    assert {check_id for check_id in failed_check_ids if "completeness" not in check_id} == {
        "field_isforeignkey_death_person_id",
        "table_cdmtable_note",
        "field_cdmfield_specimen_quantity",
    }


def test_quality_without_vocabulary_skips_only_vocabulary_checks(project):
    write_valid_project(project, vocabulary=None, cdm_version="5.3").run()
    assert "checks were not run, because they need" in project.run("quality").stdout
    results = run_quality(project)
    assert results["field_fkdomain_person_gender_concept_id"]["notApplicable"] == 1
    assert results["field_isforeignkey_death_person_id"]["passed"] == 1


def test_quality_json_has_dashboard_structure(project):
    write_valid_project(project).run()
    assert "2 failed, and none fatally" in project.run("quality", "--json", "results.json").stdout
    content = json.loads((project.directory / "results.json").read_text())
    assert content["Metadata"][0]["cdmSourceName"] == "Ward"
    assert content["Metadata"][0]["vocabularyVersion"] == "v5.0 01-JAN-26"
    rows, overview = content["CheckResults"], content["Overview"]
    assert len({row["checkId"] for row in rows}) == len(rows)
    assert (overview["countTotal"], overview["countPassed"]) == ([len(rows)], [len(rows) - 2])
    assert overview["countFailedCompleteness"] == overview["countOverallFailed"] == [2]
    [row] = [row for row in rows if row["checkId"] == "table_measurepersoncompleteness_death"]
    assert (row["pctViolatedRows"], row["thresholdValue"], row["cdmTableName"]) == (0.9, 100, "DEATH")


def test_quality_missing_output_fails(project):
    assert "was never built" in write_clinic(project).run("quality", status=1).stderr
    project.run()
    project.run("clean-tables")
    assert run_quality(project, status=1)["table_cdmtable_person"]["failed"] == 1


def test_quality_json_does_not_overwrite_unmanaged_file(project):
    write_clinic(project).run()
    for _ in range(2):
        project.run("quality", "--json", "results.json")
    assert "not created by carrot" in project.run("quality", "--json", "rules.json", status=1).stderr
    project.run()


def test_quality_external_table_with_uppercase_header_is_checked(project):
    write_clinic(project).run()
    project.write("omop/location.csv", "LOCATION_ID\n1\n1\n")
    assert run_quality(project)["field_isprimarykey_location_location_id"]["numViolatedRows"] == 2


def test_quality_malformed_external_table_error_names_file(project):
    write_clinic(project).run()
    project.write("omop/location.csv", "location_id\n1\n2,3\n")
    assert "location.csv, row 3: the wrong number" in project.run("quality", status=1).stderr
    project.write("omop/care_site.parquet", "cut short")
    assert "care_site.parquet is damaged" in project.run("quality", status=1).stderr


@on_targets("duckdb")
def test_quality_infinite_date_fails_plausibility_check(project):
    write_clinic(project).run()
    project.query("UPDATE cdm.cdm_source SET cdm_release_date = 'infinity'")
    assert run_quality(project)["field_plausiblevaluehigh_cdm_source_cdm_release_date"]["failed"]


@on_targets("duckdb")
def test_quality_missing_part_file_fails(project):
    write_clinic(project).run()
    next(project.directory.glob(".carrot/outputs/*/store/*.part")).unlink()
    assert "does not match" in project.run("quality", status=1).stderr


@on_targets("duckdb")
def test_quality_missing_database_file_fails(project):
    write_clinic(project).run()
    project.database_path.unlink()
    assert "holds none of carrot's tables" in project.run("quality", status=1).stderr


@pytest.mark.parametrize("repeated_text", ["long ", 'a\n""b"" '])
def test_quality_multi_megabyte_note_is_read(project, repeated_text):
    note = {"field_mappings": {"person_id": "id", "note_date": "date", "note_text": "text"}}
    text = f'"{repeated_text * 800_000}"'
    write_clinic(project, sources={"notes.csv": {"note": note}})
    project.write_dump("d1", notes=f"id,date,text\np1,2020-01-01,x\np2,2020-01-01,{text}\n")
    project.run()
    result = run_quality(project, status=0)["field_isrequired_note_note_text"]
    assert (result["numViolatedRows"], result["numDenominatorRows"]) == (0, 2)
