"""A project with `cdm_version: 5.5`, from its run to its checks, and a change of an output's version."""

from carrot.omop import cdm
from tests.support.project import count_records
from tests.support.rules import make_visit_sources
from tests.support.targets import on_targets
from tests.support.valid_omop_project import EXTRA_CONCEPTS, UNIT_ID, run_quality, write_valid_project
from tests.support.vocabulary import ANCESTORS, CONCEPTS, write_vocabulary

VERSION_CONCEPT_ID = 902984
# The columns that 5.5 adds to the tables of 5.4.
NEW_COLUMNS = [
    (table_name, column)
    for table_name, table in cdm.get_tables("5.4").items()
    for column in cdm.get_tables("5.5")[table_name].fields.values()
    if column.name not in table.fields
]
COMPARED_TABLES = ("person", "visit_occurrence", "measurement", "observation", "specimen")


def configure_version(project, version):
    """Write a project that fills the new fields if `version` is 5.5. Its vocabulary has only the tables of 5.4."""
    observation = {
        "field_mappings": {"person_id": "id", "observation_date": "date"},
        "constant_mappings": {"observation_concept_id": 0},
    }
    specimen = {
        "field_mappings": {"person_id": "id", "specimen_date": "date"},
        "record_key": {"source_field": "visit"},
    }
    sources = make_visit_sources() | {"samples.csv": {"observation": observation, "specimen": specimen}}
    cdm_source = {}
    if version == "5.5":
        observation["field_mappings"]["value_as_date"] = "onset"
        observation["constant_mappings"] |= {"unit_source_concept_id": UNIT_ID, "value_as_source_concept_id": 13}
        specimen["references"] = {"visit_occurrence_id": {"table": "visit_occurrence", "source_field": "visit"}}
        sources["labs.csv"] = {"measurement": {"constant_mappings": {"value_as_source_concept_id": 13}}}
        cdm_source = {"cdm_release_identifier": "2026-Q1"}
    write_valid_project(project, cdm_version=version, sources=sources, cdm_source=cdm_source)
    project.write_dump("d1", samples="id,date,visit,onset\np1,2020-03-10,v,1940-05-06\np2,2020-03-10,v,2090-01-02\n")
    version_concept = {VERSION_CONCEPT_ID: ("CDM 5.5", "Metadata", "CDM", "S")}
    write_vocabulary(project, CONCEPTS | EXTRA_CONCEPTS | version_concept, ANCESTORS)
    return project


def read_version_records(project):
    """Return the CDM version and the records. Their ids are omitted, since a remap gives unkeyed events new ones."""
    records = {table_name: count_records(project.read_records(table_name)) for table_name in COMPARED_TABLES}
    return project.read_table("cdm_source")[0]["cdm_version"], records


def assert_new_fields_are_published(project):
    assert project.read_values(
        "observation", "observation_date", "value_as_date", "unit_source_concept_id", "value_as_source_concept_id"
    ) == [("2020-03-10", "1940-05-06", str(UNIT_ID), "13"), ("2020-03-10", "2090-01-02", str(UNIT_ID), "13")]
    assert project.read_values("measurement", "value_as_source_concept_id") == ["13"] * 10
    visit_ids = {row["person_id"]: row["visit_occurrence_id"] for row in project.read_table("visit_occurrence")}
    specimens = project.read_table("specimen")
    assert [row["visit_occurrence_id"] for row in specimens] == [visit_ids[row["person_id"]] for row in specimens]
    [cdm_source] = project.read_table("cdm_source")
    assert (cdm_source["cdm_version"], cdm_source["cdm_release_identifier"]) == ("5.5", "2026-Q1")


@on_targets("directory", "duckdb", "postgres")
def test_run_cdm_5_5_publishes_new_fields_and_passes_checks(project):
    configure_version(project, "5.5").run()
    assert_new_fields_are_published(project)
    # `value_as_date` is not the date of an event, so it extends no observation period.
    assert set(
        project.read_values("observation_period", "observation_period_start_date", "observation_period_end_date")
    ) == {("2020-03-10", "2020-03-12")}
    results = run_quality(project, status=0)
    assert results["field_isforeignkey_specimen_visit_occurrence_id"]["passed"] == 1
    assert results["field_isforeignkey_measurement_value_as_source_concept_id"]["passed"] == 1
    assert results["field_cdmdatatype_observation_value_as_date"]["passed"] == 1
    assert "table_cdmtable_pack_content" not in results
    project.run("report")
    assert "OMOP CDM 5.5" in (project.output / "reports/report.html").read_text()
    assert "is up to date" in project.run().stderr


def test_run_directory_version_change_to_5_5_and_back_restores_records(project):
    configure_version(project, "5.4").run()
    expected = read_version_records(project)
    configure_version(project, "5.5").run()
    assert_new_fields_are_published(project)
    configure_version(project, "5.4").run()
    assert read_version_records(project) == expected
    assert "value_as_date" not in project.read_table("observation")[0]


@on_targets("duckdb", "postgres")
def test_run_database_version_change_succeeds_only_with_added_columns(project):
    configure_version(project, "5.4").run()
    expected = read_version_records(project)
    assert "has no column value_as_source_concept_id" in configure_version(project, "5.5").run(status=1).stderr
    assert read_version_records(project) == expected
    for table_name, column in NEW_COLUMNS:
        project.query(f"ALTER TABLE cdm.{table_name} ADD COLUMN {column.name} {column.data_type}")
    project.run()
    assert_new_fields_are_published(project)
    configure_version(project, "5.4").run()
    for table_name, column in NEW_COLUMNS:
        project.query(f"ALTER TABLE cdm.{table_name} DROP COLUMN {column.name}")
    assert read_version_records(project) == expected
    write_valid_project(project, cdm_source={"cdm_holder": "Example Trust"}).run()
    assert project.read_table("cdm_source")[0]["cdm_holder"] == "Example Trust"
