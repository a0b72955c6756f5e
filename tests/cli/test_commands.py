"""Command-line behavior: lazy imports, `init`, `run map`, options, logging and progress bars."""

import os
import re

import pytest

from tests.support.asset_project import make_sql_asset
from tests.support.dump_files import make_events, make_zip
from tests.support.rules import EVENTS, make_lab_rules, write_clinic
from tests.support.terminal import run_on_terminal

DATA_LIBRARIES = {"polars", "pyarrow", "numpy", "pandas", "duckdb"}


def get_imported_modules(project, *arguments):
    result = project.run_subprocess(*arguments, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert result.returncode == 0, result.stderr
    return set(re.findall(r"\| +(\w+)$", result.stderr, re.MULTILINE))


@pytest.mark.parametrize("command", [[], ["etl"], ["run", "map"]], ids=["carrot", "etl", "run map"])
def test_help_imports_no_data_library(project, command):
    modules = get_imported_modules(project, *command, "--help")
    assert "click" in modules
    assert not modules & DATA_LIBRARIES


def test_idle_run_imports_no_data_library(project):
    assert "polars" in get_imported_modules(write_clinic(project), "etl", "--config", "config.yml")
    assert not get_imported_modules(project, "etl", "--config", "config.yml") & DATA_LIBRARIES


def test_idle_run_with_parts_and_zip_imports_no_data_library(project):
    write_clinic(project, sources={"events.csv": {"files": "events_?.csv"}})
    project.write_dump("d2", events_1=make_events(1), events_notes="a,b\n")
    project.write("dumps/d3.zip", make_zip({"events_1.csv": make_events(2)}))
    project.run()
    assert not get_imported_modules(project, "etl", "--config", "config.yml") & DATA_LIBRARIES


def test_pseudonymise_csv_does_not_import_polars(project):
    project.write("in.csv", "id\n1\n")
    command = ("pseudonymise", "--salt", "s", "--id", "id", "-o", "out", "in.csv")
    assert get_imported_modules(project, *command) & {"pyarrow", "polars"} == {"pyarrow"}


def test_init_writes_runnable_project(project):
    project.run_cli("init")
    result = project.run()
    assert re.search(r"Total +7 +7 +0 +0 +0\n", result.stdout)
    assert re.search(r"condition_occurrence +4 +4\n", result.stdout)
    assert "already exists" in project.run_cli("init", status=2).stderr


def test_run_map_replaces_output_unless_write_mode_is_append(project):
    write_clinic(project).write_dump("d2", events=EVENTS.replace("2020", "2021"))
    command = ("run", "map", "--rules", "rules.json", "--output-folder", "omop")
    project.run_cli(*command, "dumps/d1", "dumps/d2")
    assert (project.output / "condition_occurrence.tsv").read_text().count("\n") == 5
    project.run_cli(*command, "dumps/d1/people.csv", "dumps/d2/events.csv")
    assert project.read_values("condition_occurrence", "condition_start_date") == ["2021-01-03", "2021-02-04"]
    project.run_cli(*command, "--write-mode", "a", "dumps/d1/people.csv")
    assert len(project.read_table("condition_occurrence")) == 4


def test_run_map_invalid_encoding_is_usage_error(project):
    command = ("run", "map", "--rules", "rules.json", "--encoding", "klingon", "dumps/d1")
    assert "must name an encoding" in write_clinic(project).run_cli(*command, status=2).stderr


def test_log_file_second_run_appends(project):
    write_clinic(project).run("--log-file", "etl.log")
    project.run("-l", "etl.log")
    lines = (project.directory / "etl.log").read_text().splitlines()
    assert all(re.match(r"[\d-]{10} [\d:]{8} - carrot[\w.]* - INFO - ", line) for line in lines)
    assert [line.split(" - ")[-1] for line in lines[-2:]] == [
        "Built omop, with 9 rows in total",
        "omop is up to date",
    ]


def test_progress_bar_appears_only_on_terminal(project):
    assert "━" not in write_clinic(project).run_subprocess("etl", "--config", "config.yml").stderr
    project.write_dump("d2", events=EVENTS)
    assert re.search(r"Mapping .*100%", run_on_terminal(project))


def test_shared_options_after_subcommand_are_accepted(project):
    write_clinic(project).run()
    result = project.run_cli("etl", "status", "--config", "config.yml", "--pid-file", "p", "--debug")
    assert "omop is up to date" in result.stdout


def test_run_map_parent_directory_error_suggests_glob(project):
    message = write_clinic(project).run_cli("run", "map", "--rules", "rules.json", "dumps", status=1).stderr
    assert "If its subdirectories are the dumps, pass dumps/*/." in message


def test_check_tables_without_omop_output_is_usage_error(asset_project):
    asset_project.define_assets(make_sql_asset("a", "CREATE TABLE a AS SELECT 1 AS n"))
    assert "is for the OMOP outputs" in asset_project.run("check-tables", status=2).stderr


def test_validate_reports_missing_person_rules(project):
    write_clinic(project).write_rules({"measurement": make_lab_rules()["measurement"]})
    assert "there are no rules for `person`" in project.run("validate", status=1).stdout
