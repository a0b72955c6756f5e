"""The checks of the tables that have no `person_id`, and of the foreign keys that refer to them."""

import csv
import io

import pytest

from carrot.omop import cdm
from tests.support.project import CliProject
from tests.support.targets import DatabaseProject, on_targets
from tests.support.valid_omop_project import run_quality, write_valid_project
from tests.support.vocabulary import write_athena_file

KEYED_TABLES = ("location", "care_site", "provider", "cost", "note_nlp")
# The vocabulary has no concept 999, and 13 is a non-standard condition. No table has a row with the id 99.
CSV_BY_TABLE = {
    "location": "location_id,zip,country_concept_id,latitude\n1,01234,0,51.5\n2,AB1 2CD,999,-0.25\n",
    "care_site": "care_site_id,location_id,place_of_service_concept_id\n1,1,9202\n2,99,13\n3,,\n",
    "provider": (
        "provider_id,care_site_id,gender_concept_id,gender_source_value\n1,3,8507,M\n2,99,13,F\n3,,,U\n4,1,0,X\n"
    ),
    "cost": (
        "cost_id,cost_event_id,cost_domain_id,cost_type_concept_id,total_paid\n"
        "1,1,Drug,32817,10.50\n2,2,Drug,0,\n3,99,drugs,32817,-1\n"
    ),
    "note_nlp": (
        "note_nlp_id,note_id,offset,lexical_variant,note_nlp_concept_id,nlp_date,nlp_datetime\n"
        "1,99,12,cough,11,2020-01-01,2020-01-01 08:30:00\n2,99,,fever,13,2020-01-01,1949-12-31 23:59:59\n"
    ),
    # The table has no primary key, so the duplicate row violates no check.
    "fact_relationship": (
        "domain_concept_id_1,fact_id_1,domain_concept_id_2,fact_id_2,relationship_concept_id\n"
        "11,1,12,2,0\n11,1,12,2,0\n11,1,999,2,11\n"
    ),
    "note": (
        "note_id,person_id,note_date,note_type_concept_id,note_class_concept_id,note_text,encoding_concept_id,"
        "language_concept_id,provider_id\n1,1,2020-01-01,32817,0,a,0,0,4\n2,1,2020-01-01,32817,0,b,0,0,99\n"
    ),
}
# The violation count and the denominator of every check of these tables that finds a violation, other than null values.
EXPECTED_COUNTS = {
    "field_isforeignkey_location_country_concept_id": (1, 2),
    "field_standardconceptrecordcompleteness_location_country_concept_id": (1, 2),
    "field_isforeignkey_care_site_location_id": (1, 3),
    "field_isstandardvalidconcept_care_site_place_of_service_concept_id": (1, 2),
    "field_isforeignkey_provider_care_site_id": (1, 4),
    "field_fkdomain_provider_gender_concept_id": (1, 4),
    "field_isstandardvalidconcept_provider_gender_concept_id": (1, 3),
    "field_standardconceptrecordcompleteness_provider_gender_concept_id": (2, 4),
    "field_sourcevaluecompleteness_provider_gender_source_value": (1, 4),
    "field_isforeignkey_cost_cost_domain_id": (1, 3),
    "field_standardconceptrecordcompleteness_cost_cost_type_concept_id": (1, 3),
    "field_isstandardvalidconcept_note_nlp_note_nlp_concept_id": (1, 2),
    "field_plausiblevaluelow_note_nlp_nlp_datetime": (1, 2),
    "field_isforeignkey_fact_relationship_domain_concept_id_2": (1, 3),
    "field_standardconceptrecordcompleteness_fact_relationship_relationship_concept_id": (2, 3),
}


def add_rows(project, table_name, csv_text):
    """Insert the rows into the target database, or write them as the table's file, with all of its columns."""
    rows = list(csv.DictReader(io.StringIO(csv_text)))
    if isinstance(project, DatabaseProject):
        columns_sql = ", ".join(f'"{name}"' for name in rows[0])
        rows_sql = (", ".join(f"'{value}'" if value else "NULL" for value in row.values()) for row in rows)
        project.query(f"INSERT INTO cdm.{table_name} ({columns_sql}) VALUES ({'), ('.join(rows_sql)})")
        return
    with (project.output / f"{table_name}.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, cdm.get_tables("5.4")[table_name].fields)
        writer.writeheader()
        writer.writerows(rows)


def get_counts(result):
    return result["numViolatedRows"], result["numDenominatorRows"]


@on_targets("directory", "duckdb", "postgres")
def test_quality_tables_without_person_count_only_their_violations(project):
    write_athena_file(project, "DOMAIN", "domain_id domain_name domain_concept_id", [("Drug", "Drug", 0)])
    write_valid_project(project).run()
    for table_name, csv_text in CSV_BY_TABLE.items():
        add_rows(project, table_name, csv_text)
    results = run_quality(project, status=1)
    assert {
        check_id: get_counts(result)
        for check_id, result in results.items()
        if "person_id" not in cdm.get_tables("5.4")[result["cdmTableName"].lower()].fields
        and result["checkName"] != "measureValueCompleteness"
        and result["numViolatedRows"]
        and not result["notApplicable"]
    } == EXPECTED_COUNTS
    assert get_counts(results["field_isforeignkey_note_provider_id"]) == (1, 2)
    assert "care_site<br><small>location_id" in (project.output / "reports/report.html").read_text()


@pytest.fixture(scope="module")
def duplicate_id_results(tmp_path_factory):
    project = write_valid_project(CliProject(tmp_path_factory.mktemp("duplicate_ids")))
    project.run()
    for table_name in KEYED_TABLES:
        add_rows(project, table_name, f"{table_name}_id\n1\n2\n2\n")
    return run_quality(project, status=1)


@pytest.mark.parametrize("table_name", KEYED_TABLES)
def test_quality_duplicate_id_in_table_without_person_is_counted(duplicate_id_results, table_name):
    assert get_counts(duplicate_id_results[f"field_isprimarykey_{table_name}_{table_name}_id"]) == (2, 3)


def test_quality_vocabulary_without_domain_file_skips_cost_domain_check(project):
    write_valid_project(project).run()
    add_rows(project, "cost", CSV_BY_TABLE["cost"])
    result = run_quality(project, status=0)["field_isforeignkey_cost_cost_domain_id"]
    assert result["notApplicableReason"] == "The vocabulary has no rows for the table domain."
