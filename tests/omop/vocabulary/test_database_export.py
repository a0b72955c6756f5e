"""`vocabulary` as a schema of a real PostgreSQL or DuckDB database."""

import shutil
import subprocess
import sys

import pytest

from tests.support.daemon import wait_until
from tests.support.postgres import PASSWORD
from tests.support.project import read_rows
from tests.support.rules import write_clinic
from tests.support.targets import on_targets
from tests.support.vocabulary import AthenaWriter, write_athena_file, write_vocabulary

EVENTS = {
    "default_table": "condition_occurrence",
    "field_mappings": {"person_id": "id", "start_date": "day"},
    "lookups": {"concept_id": {"source_field": "code", "vocabulary_id": "Local"}},
}
SOURCES = {
    "people.csv": {"person": {"field_mappings": {"person_id": "id", "birth_datetime": "born"}}},
    "events.csv": {"events": EVENTS},
}
REMAP_SQL = "UPDATE cdm.concept_relationship SET concept_id_2 = 12 WHERE concept_id_1 = 13 AND concept_id_2 = 11"


def load_vocabulary(project, **item_keys):
    """Build the project from Athena's files, which loads them into the schema `cdm` of its database."""
    athena = AthenaWriter()
    athena.add_defaults()
    for concept_id in (11, 12):
        athena.add_standard("SNOMED", f"S{concept_id}", concept_id=concept_id)
    athena.add_standard("RxNorm", "R21", "Drug", concept_id=21, concept_class="Ingredient")
    athena.add_standard("Local", "NA", "Drug", concept_id=31)
    athena.add_code("Local", 'A,"1', concept_id=13, maps_to=[11])
    athena.add_relationship(11, "Is a", 12)
    athena.add_ancestor(21, 31)
    athena.add_ancestor(12, 11)
    athena.write(project.directory / "athena")
    events = 'id,day,code\np1,2020-01-03,"A,""1"\np1,2020-01-04,NA\n'
    project.write_dump("d1", people="id,born\np1,1980-01-02\n", events=events)
    write_config(project, "athena", **item_keys)
    project.run()


def write_config(project, vocabulary=None, settings=None, **item_keys):
    """Write the config. By default, `vocabulary` is the schema `cdm` of the project's database."""
    vocabulary = vocabulary or {"database": project.destination["database"], "schema": "cdm"}
    project.configure(
        settings, **{"rules": None, "sources": SOURCES, "na_values": [], "vocabulary": vocabulary} | item_keys
    )


def read_export(project, table):
    [path] = project.directory.glob(f".carrot/vocabulary_exports/*/{table}.csv")
    return read_rows(path, ",")


@on_targets("duckdb", "postgres")
def test_vocabulary_in_output_schema_is_read_and_never_changed(project):
    load_vocabulary(project)
    concepts = project.read_table("concept")
    write_config(project)
    assert "events.csv" not in project.run("plan").output
    project.run("clean-tables", "--yes")
    project.run()
    assert project.read_table("concept") == concepts
    assert project.read_values("condition_occurrence", "condition_concept_id") == ["11"]
    assert project.read_values("drug_era", "drug_concept_id") == ["21"]
    assert "Exporting" not in project.run().output
    project.query(REMAP_SQL)
    output = project.run().output
    assert (output.count("Exporting"), "Exporting concept_relationship" in output) == (1, True)
    assert project.read_values("condition_occurrence", "condition_concept_id") == ["12"]


@on_targets("postgres")
def test_vocabulary_export_serves_all_commands_without_password_or_unused_data(project):
    load_vocabulary(project)
    shutil.rmtree(project.directory / ".carrot")
    write_config(project, output={"database": project.url, "schema": "other"})
    commands = (["plan"], ["validate"], [], ["quality"], ["report"], ["check-tables"])
    outputs = [project.run(*command, status=None if command == ["quality"] else 0).output for command in commands]
    assert "checks" in outputs[3]
    assert "need Athena's files" not in outputs[3]
    assert project.query("SELECT to_regclass('other.concept'), vocabulary_version FROM other.cdm_source") == [
        (None, "v5.0 01-JAN-26")
    ]
    assert {row["concept_name"] for row in read_export(project, "concept")} == {""}
    assert {row["relationship_id"] for row in read_export(project, "concept_relationship")} == {"Maps to"}
    assert [row["ancestor_concept_id"] for row in read_export(project, "concept_ancestor")] == ["21"]
    state_files = filter(lambda path: path.is_file(), (project.directory / ".carrot").rglob("*"))
    assert PASSWORD not in str([outputs, [path.read_bytes() for path in state_files]])


@on_targets("postgres")
def test_vocabulary_behind_upper_case_views_follows_changes(project):
    load_vocabulary(project)
    project.query(
        'CREATE VIEW "CONCEPT" AS TABLE cdm.concept; ALTER VIEW "CONCEPT" RENAME concept_id TO "CONCEPT_ID";'
        'CREATE VIEW "CONCEPT_RELATIONSHIP" AS TABLE cdm.concept_relationship'
    )
    write_config(project, project.url)
    project.run()
    project.query(REMAP_SQL)
    project.run()
    assert project.read_values("condition_occurrence", "condition_concept_id") == ["12"]


@on_targets("postgres")
def test_daemon_remaps_after_vocabulary_update(project, daemon):
    load_vocabulary(project)
    write_config(project, settings={"sweep_seconds": 0.3})
    daemon.start()
    daemon.wait_for_log("Built omop")
    project.query(REMAP_SQL)
    wait_until(lambda: project.query("SELECT condition_concept_id FROM cdm.condition_occurrence") == [(12,)])


@on_targets("duckdb")
def test_unchanged_vocabulary_imports_no_data_library(project):
    load_vocabulary(project)
    write_config(project, output="files")
    project.run()
    command = [sys.executable, "-X", "importtime", "-m", "carrot", "etl", "--config", "config.yml"]
    log = subprocess.run(command, cwd=project.directory, capture_output=True, text=True, check=True).stderr
    assert [name for name in ("numpy", "pyarrow", "polars", "duckdb") if f" {name}\n" in log] == []


@on_targets("duckdb")
@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        ("DELETE FROM cdm.concept", "no table `concept` with rows in the schema 'cdm'"),
        ("DROP TABLE cdm.concept_relationship", "no table `concept_relationship` with rows"),
        ("ALTER TABLE cdm.concept DROP COLUMN domain_id", '"cdm"."concept" has no column domain_id'),
    ],
)
def test_invalid_vocabulary_schema_fails_before_mapping(project, sql, expected):
    load_vocabulary(project)
    project.query(sql)
    write_config(project, output="files")
    assert expected in project.run(status=None).output
    assert expected in project.run("validate", status=1).output
    assert not list(project.directory.glob("files/*.tsv"))


@on_targets("duckdb")
@pytest.mark.parametrize(("version", "expected"), [("5.4", []), ("5.5", [(31, 21, 2, None)])])
def test_vocabulary_files_of_cdm_5_5_load_only_in_that_version(project, version, expected):
    write_athena_file(project, "PACK_CONTENT", "pack_concept_id drug_concept_id amount box_size", [(31, 21, 2, "")])
    write_athena_file(project, "CONCEPT_METADATA", "concept_id concept_category reuse_status", [(31, "A", "")])
    load_vocabulary(project, cdm_version=version)
    project.run("validate")
    has_table = project.query("FROM duckdb_tables() WHERE table_name = 'pack_content'")
    assert (has_table and project.query("FROM cdm.pack_content")) == expected


@pytest.mark.parametrize(("version", "expected_status"), [("5.4", 0), ("5.5", 1)])
def test_validate_checks_header_of_cdm_5_5_file_only_in_that_version(project, version, expected_status):
    write_vocabulary(project)
    write_athena_file(project, "PACK_CONTENT", "pack_concept_id drug_concept_id amount", [(31, 21, 2)])
    write_clinic(project, vocabulary="athena", cdm_version=version)
    output = project.run("validate", status=expected_status).output
    assert ("PACK_CONTENT.csv has no column 'box_size'" in output) == bool(expected_status)
