"""Violations of checks that depend on the CDM version, or on tables that the valid project leaves empty."""

import csv
import json

import pytest

from carrot.omop import cdm
from tests.support.project import CliProject, read_rows
from tests.support.valid_omop_project import MALE_CONDITION_ID, run_quality, write_valid_project

VISIT_CONCEPT_ID, UNKNOWN_CONCEPT_ID, NON_STANDARD_CONCEPT_ID = 9202, 999, 13
# For each measurement concept, one unit that the Data Quality Dashboard accepts.
UNIT_BY_CONCEPT = {3010910: 9428, 3026361: 8848, 3012030: 8576, 3019550: 8784}
ADMISSION_ROWS = [
    {"admitting_source_concept_id": concept, "discharge_to_concept_id": concept}
    | {"admitting_source_value": value, "discharge_to_source_value": value}
    for concept, value in [
        *((VISIT_CONCEPT_ID, "a"), (UNKNOWN_CONCEPT_ID, "b"), (NON_STANDARD_CONCEPT_ID, "c")),
        *((MALE_CONDITION_ID, "d"), (0, "e"), ("", "f")),
    ]
]
COMMON_ROWS = {
    "death": [{"person_id": 1}, {"person_id": 2}, {"person_id": 2}],
    "measurement": [
        {"measurement_concept_id": concept, "unit_concept_id": unit}
        for concept, plausible_unit in UNIT_BY_CONCEPT.items()
        for unit in (plausible_unit, plausible_unit, UNKNOWN_CONCEPT_ID)
    ],
    "specimen": [{"quantity": -1}, {"quantity": 0.5}, {"quantity": 1}],
    "condition_era": [
        {"person_id": 1, "condition_era_start_date": "2020-01-02", "condition_era_end_date": end}
        for end in ("1970-01-01", "2020-01-01", "2020-01-02")
    ],
}
ROWS_BY_VERSION = {
    "5.4": COMMON_ROWS | {"episode": [{"person_id": 1}, {"person_id": 1}, {"person_id": 2}]},
    "5.3": COMMON_ROWS
    | {
        "visit_occurrence": ADMISSION_ROWS,
        "visit_detail": [
            row
            | {"visit_detail_id": index, "visit_detail_parent_id": index + 2}
            | {"visit_detail_concept_id": VISIT_CONCEPT_ID if index else 0, "visit_detail_source_value": index}
            for index, row in enumerate(ADMISSION_ROWS)
        ],
        "condition_occurrence": [{"condition_status_concept_id": concept} for concept in (0, 11, "")],
        "note": [{"note_id": 1}],
        "note_nlp": [{"note_id": 1}, {"note_id": 2}],
        "payer_plan_period": [{"payer_plan_period_id": 1}],
        "cost": [{"payer_plan_period_id": 1}, {"payer_plan_period_id": 2}],
    },
}
UNIT_CHECK_PREFIX = "concept_plausibleunitconceptids_measurement_measurement_concept_id"
ADMISSION_FIELDS = [
    (f"{table}_{concept}_concept_id", f"{table}_{value}_source_value")
    for table in ("visit_occurrence", "visit_detail")
    for concept, value in (("admitting_source", "admitting"), ("discharge_to", "discharge_to"))
]
# The CDM version, the check id, the violation count and the denominator.
CASES = [
    *((version, "field_isprimarykey_death_person_id", 2, 3) for version in ROWS_BY_VERSION),
    *(
        (version, f"{UNIT_CHECK_PREFIX}_{concept}", 1, 3)
        for version in ROWS_BY_VERSION
        for concept in UNIT_BY_CONCEPT
        if (version, concept) != ("5.4", 3019550)
    ),
    ("5.4", f"{UNIT_CHECK_PREFIX}_3019550", 3, 3),
    ("5.4", "table_measurepersoncompleteness_episode", 8, 10),
    ("5.4", "field_plausiblevaluelow_specimen_quantity", 2, 3),
    ("5.3", "field_plausiblevaluelow_specimen_quantity", 1, 3),
    ("5.4", "field_plausibletemporalafter_condition_era_condition_era_end_date", 2, 3),
    ("5.3", "field_plausibletemporalafter_condition_era_condition_era_end_date", 1, 3),
    ("5.3", "field_isforeignkey_note_nlp_note_id", 1, 2),
    ("5.3", "field_isforeignkey_cost_payer_plan_period_id", 1, 2),
    ("5.3", "field_isforeignkey_visit_detail_visit_detail_parent_id", 2, 6),
    ("5.3", "field_sourcevaluecompleteness_visit_detail_visit_detail_source_value", 1, 6),
    ("5.3", "field_sourceconceptrecordcompleteness_visit_detail_admitting_source_concept_id", 2, 6),
    ("5.3", "field_standardconceptrecordcompleteness_condition_occurrence_condition_status_concept_id", 1, 2),
    *(
        ("5.3", f"field_sourceconceptrecordcompleteness_person_{attribute}_source_concept_id", 1, 10)
        for attribute in cdm.DEMOGRAPHIC_ATTRIBUTES
    ),
    *(("5.3", f"field_fkdomain_{concept}", 2, 6) for concept, _ in ADMISSION_FIELDS[:2]),
    *(
        case
        for concept, value in ADMISSION_FIELDS
        for case in (
            ("5.3", f"field_isforeignkey_{concept}", 1, 6),
            ("5.3", f"field_isstandardvalidconcept_{concept}", 1, 5),
            ("5.3", f"field_standardconceptrecordcompleteness_{concept}", 2, 6),
            ("5.3", f"field_sourcevaluecompleteness_{value}", 1, 6),
        )
    ),
]


def run_quality_on_injected_rows(directory, version):
    project = write_valid_project(CliProject(directory), merge_output=True, cdm_version=version)
    project.run()
    person_rows = [
        row | {f"{attribute}_source_concept_id": index for attribute in cdm.DEMOGRAPHIC_ATTRIBUTES}
        for index, row in enumerate(read_rows(project.output / "person.tsv"))
    ]
    for table, rows in (ROWS_BY_VERSION[version] | {"person": person_rows}).items():
        with (project.output / f"{table}.tsv").open("w", newline="") as file:
            writer = csv.DictWriter(file, cdm.get_tables(version)[table].fields, delimiter="\t")
            writer.writeheader()
            writer.writerows(rows)
    return run_quality(project, status=1)


@pytest.fixture(scope="module")
def results_by_version(tmp_path_factory):
    return {
        version: run_quality_on_injected_rows(tmp_path_factory.mktemp("injected"), version)
        for version in ROWS_BY_VERSION
    }


@pytest.mark.parametrize(("version", "check_id", "violation_count", "denominator"), CASES)
def test_check_injected_violation_is_counted(results_by_version, version, check_id, violation_count, denominator):
    result = results_by_version[version][check_id]
    assert result["notApplicable"] == 0
    assert result["numViolatedRows"] == violation_count
    assert result["numDenominatorRows"] == denominator


@pytest.mark.parametrize("version", ROWS_BY_VERSION)
def test_quality_two_deaths_of_one_person_exits_1(project, version):
    write_valid_project(project, merge_output=True, cdm_version=version).run()
    project.run("quality")
    path = project.output / "death.tsv"
    path.write_text(path.read_text() + path.read_text().splitlines(keepends=True)[-1])
    content = json.loads(project.run("quality", "--json", status=1).stdout)
    assert [
        row["checkId"] for row in content["CheckResults"] if row["failed"] and row["category"] == "Conformance"
    ] == ["field_isprimarykey_death_person_id"]
