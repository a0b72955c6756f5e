"""Athena's CONCEPT_CPT4.csv, before and after cpt.sh has appended its rows to CONCEPT.csv."""

import pytest

from tests.support.rules import write_clinic
from tests.support.targets import on_targets
from tests.support.valid_omop_project import run_quality
from tests.support.vocabulary import CONCEPTS, write_concepts, write_vocabulary

CPT4_NAMES_QUERY = "SELECT concept_id, concept_name FROM cdm.concept WHERE concept_id > 2000000 ORDER BY 1"


def build_cpt4_concepts(name, *concept_ids):
    return [(concept_id, (name, "Condition", "CPT4", "S")) for concept_id in concept_ids]


def create_cpt4_project(project):
    write_vocabulary(project)
    write_concepts(project, "CONCEPT_CPT4", build_cpt4_concepts("", 2100001, 2100002))
    return write_clinic(project, vocabulary="athena", codes={"A": 2100001, "B": 2100002})


def test_cpt4_concepts_without_names_pass_concept_checks(project):
    create_cpt4_project(project).run("validate")
    project.run()
    assert project.read_report("concepts") == []
    result = run_quality(project, status=0)["field_isforeignkey_condition_occurrence_condition_concept_id"]
    assert (result["numViolatedRows"], result["numDenominatorRows"]) == (0, 2)


@pytest.mark.parametrize("concept_ids", [(), (2100001,)])
def test_cpt4_file_changed_alone_updates_index(project, concept_ids):
    create_cpt4_project(project).run()
    write_concepts(project, "CONCEPT_CPT4", build_cpt4_concepts("", *concept_ids))
    project.run()
    unknown_ids = {int(row["concept_id"]) for row in project.read_report("concepts")}
    assert unknown_ids == {2100001, 2100002} - set(concept_ids)


@on_targets("duckdb", "postgres")
@pytest.mark.parametrize("script_run_count", [1, 2])
def test_cpt4_concepts_after_script_are_loaded_once(project, script_run_count):
    create_cpt4_project(project).run()
    assert project.query(CPT4_NAMES_QUERY) == [(2100001, ""), (2100002, "")]
    named_concepts = build_cpt4_concepts("Named", 2100002) * script_run_count
    write_concepts(project, "CONCEPT", [*CONCEPTS.items(), *named_concepts])
    project.run()
    assert project.query(CPT4_NAMES_QUERY) == [(2100001, ""), (2100002, "Named")]
    assert len(project.read_table("concept")) == len(CONCEPTS) + 2


def test_cpt4_file_invalid_value_error_names_row_and_column(project):
    path = create_cpt4_project(project).directory / "athena/CONCEPT_CPT4.csv"
    path.write_text(path.read_text().replace("\n2100002", "\n2.1E+6"))
    assert "CONCEPT_CPT4.csv, row 3, column 'concept_id'" in project.run(status=1).stderr
