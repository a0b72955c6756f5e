"""Each check type counts exactly the violations that injected_violations.yml adds to a valid output."""

import csv
import shutil
from datetime import date, timedelta
from pathlib import Path

import pytest
import yaml

from carrot.omop.quality import numeric_batch
from carrot.omop.quality.checks import CHECK_TYPES
from tests.support.project import CliProject, read_rows
from tests.support.valid_omop_project import run_quality, write_valid_project

CASES_YAML = Path(__file__).with_name("injected_violations.yml").read_text()
CASES = yaml.load(CASES_YAML.replace("$tomorrow", str(date.today() + timedelta(1))), yaml.BaseLoader)


@pytest.fixture(scope="module")
def valid_project(tmp_path_factory):
    project = write_valid_project(CliProject(tmp_path_factory.mktemp("valid")), merge_output=True)
    project.run()
    return project


@pytest.fixture(scope="module")
def baseline_results(valid_project):
    return run_quality(valid_project, status=0)


def apply_edits(path, edits):
    if edits == "removed":
        path.unlink()
        return
    rows = read_rows(path)
    fields = [name for name in rows[0] if name != edits.get("dropped")]
    for row_index in edits.keys() - {"dropped"}:
        assert edits[row_index].keys() <= set(fields)
        rows[int(row_index)] |= edits[row_index]
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, fields, delimiter="\t", extrasaction="ignore")
        writer.writeheader()
        writer.writerows(rows)


@pytest.mark.parametrize("check_id", CASES)
def test_check_injected_violations_are_counted(valid_project, baseline_results, project, check_id, monkeypatch):
    edits, violation_count, denominator = CASES[check_id]
    assert baseline_results[check_id]["numViolatedRows"] == 0
    shutil.copytree(valid_project.directory, project.directory, dirs_exist_ok=True)
    for table, table_edits in edits.items():
        apply_edits(project.output / f"{table}.tsv", table_edits)
    # Force several row batches per table, as for a large table.
    monkeypatch.setattr("carrot.load.formats.scanner.BLOCK_BYTES", 600)
    monkeypatch.setattr(numeric_batch, "MIN_BATCH_ROWS", 2)
    is_fatal = CHECK_TYPES[baseline_results[check_id]["checkName"]].severity == "fatal"
    result = run_quality(project, status=1 if is_fatal else None)[check_id]
    assert (result["numViolatedRows"], result["numDenominatorRows"]) == (int(violation_count), int(denominator))
    assert result["failed"] == (100 * int(violation_count) / int(denominator) > result.get("thresholdValue", 0))


def test_violation_cases_cover_all_check_types(baseline_results):
    assert {baseline_results[check_id]["checkName"] for check_id in CASES} == CHECK_TYPES.keys()


def test_quality_valid_project_fails_only_for_empty_tables(baseline_results):
    assert [check_id for check_id, result in baseline_results.items() if result["failed"]] == [
        "table_measurepersoncompleteness_procedure_occurrence",
        "table_measurepersoncompleteness_observation",
    ]
