"""Concept checks against a vocabulary, and loading its tables into a database."""

import csv

import pytest

from carrot.omop.cdm import get_expected_domain
from tests.support.rules import write_clinic
from tests.support.targets import on_targets
from tests.support.vocabulary import CONCEPTS, write_vocabulary

CONCEPT_NAMES_QUERY = "SELECT concept_name FROM cdm.concept WHERE concept_id BETWEEN 11 AND 14 ORDER BY concept_id"


def write_clinic_with_vocabulary(project, **keys):
    write_vocabulary(project)
    return write_clinic(project, vocabulary="athena", **keys)


def test_concept_check_reports_unknown_non_standard_and_wrong_domain(project):
    lookup = {"source_field": "code", "values": {"A": 8507}}
    keys = {
        "value_mappings": {"condition_status_concept_id": lookup},
        "constant_mappings": {"condition_source_concept_id": 13},
    }
    codes = {"A": 11, "B": 13, "C": 21, "D": 999, "E": 0}
    write_clinic_with_vocabulary(project, codes=codes, sources={"events.csv": {"condition_occurrence": keys}})
    assert "2 of another domain; 1 not a valid standard concept; 1 not in" in project.run().stderr
    assert [(row["field"], row["concept_id"], row["problem"]) for row in project.read_report("concepts")] == [
        ("condition_concept_id", "13", "not a valid standard concept"),
        ("condition_concept_id", "21", "of the domain Drug, not Condition"),
        ("condition_concept_id", "999", "not in the vocabulary"),
        ("condition_status_concept_id", "8507", "of the domain Gender, not Condition Status"),
    ]
    assert project.read_table("cdm_source")[0]["vocabulary_version"] == "v5.0 01-JAN-26"


def test_get_expected_domain_matches_specification(shared_data):
    with (shared_data / "omop-spec/DQD_5.4_Field_Level.csv").open(encoding="latin-1") as file:
        rows = [row for row in csv.DictReader(file) if row["fkDomain"] not in ("", "Metadata", "Geography")]
    assert [get_expected_domain(row["cdmFieldName"]) for row in rows] == [row["fkDomain"] for row in rows]


@on_targets("duckdb", "postgres")
def test_vocabulary_database_is_reloaded_only_after_change(project):
    write_clinic_with_vocabulary(project).run()
    assert project.query(CONCEPT_NAMES_QUERY) == [('"Quoted" start',), ("NA",), ('An old code, 5" long',)]
    [row] = [row for row in project.read_table("concept") if row["concept_id"] == "13"]
    assert (row["concept_code"], row["valid_end_date"]) == ("013", "2099-12-31")
    assert project.query("SELECT count(*) FROM cdm.concept WHERE standard_concept IS NULL") == [(2,)]
    project.run("check-tables")

    project.query("UPDATE cdm.concept SET concept_name = 'marked' WHERE concept_id = 12")
    project.write_dump("d2", people="id,sex,born\np3,F,1990\n")
    project.run()
    assert ("marked",) in project.query(CONCEPT_NAMES_QUERY)

    write_vocabulary(project, CONCEPTS | {14: ("New", "Condition", "Clinical Finding", "S")})
    project.run()
    assert [name for (name,) in project.query(CONCEPT_NAMES_QUERY)][1::2] == ["NA", "New"]
    project.query("DELETE FROM cdm.concept_ancestor")
    project.run()
    assert len(project.read_table("concept_ancestor")) == 6
    if hasattr(project, "url"):
        assert project.query("SELECT count(*) FROM pg_indexes WHERE tablename = 'concept'") == [(5,)]


@on_targets("duckdb")
def test_vocabulary_table_with_external_rows_is_not_replaced(project):
    write_clinic_with_vocabulary(project).run()
    external_row_query = "SELECT * REPLACE (2000000001 AS concept_id) FROM cdm.concept LIMIT 1"
    project.query(f"INSERT INTO cdm.concept {external_row_query}")
    write_vocabulary(project, dict(list(CONCEPTS.items())[:-1]))
    assert "rows were added to or removed from concept," in project.run().stderr
    project.run("clean-tables")
    assert len(project.read_table("concept")) == len(CONCEPTS) + 1
    assert project.read_table("concept_ancestor") == []


@pytest.mark.parametrize(
    ("old_text", "new_text", "message"),
    [
        ("\n12\t", "\n1.2E+7\t", "CONCEPT.csv, row 8, column 'concept_id': not a valid integer"),
        ("\tNA\t", "\tN\tA\t\tx\t", "CONCEPT.csv, row 8: it has more fields"),
        ("domain_id", "domain", "has no column 'domain_id'"),
    ],
)
def test_vocabulary_malformed_file_fails_before_publishing(project, old_text, new_text, message):
    path = write_clinic_with_vocabulary(project).directory / "athena/CONCEPT.csv"
    path.write_text(path.read_text().replace(old_text, new_text))
    assert message in project.run(status=1).stderr
    assert project.stat_output_files() == {}


@pytest.mark.parametrize(
    ("directory", "message"), [("nowhere", "Cannot list the vocabulary"), ("dumps", "has no CONCEPT.csv")]
)
def test_vocabulary_invalid_directory_is_config_error(project, directory, message):
    assert message in write_clinic(project, vocabulary=directory).run(status=2).stderr


@pytest.mark.parametrize("concept_count", [0, 1])
def test_vocabulary_without_mapped_concepts_reports_all_as_unknown(project, concept_count):
    write_clinic_with_vocabulary(project)
    write_vocabulary(project, dict(list(CONCEPTS.items())[:concept_count]), [])
    assert "5 not in the vocabulary" in project.run().stderr
    assert "not found in concept" in project.run("quality", status=1).stdout
