"""Matching of dump directories to stored dumps, and of outputs to state directories."""

import shutil
from pathlib import Path

import pytest
import yaml

from tests.support.project import CliProject, count_records, read_records
from tests.support.rules import PEOPLE, make_events_in_year, write_clinic
from tests.support.targets import DuckDbProject, on_targets

ALL_TARGETS = on_targets("directory", "duckdb", "postgres")


def get_years(project):
    """Return the year of each published events file. Each file has two rows."""
    return [day[:4] for day in project.read_values("condition_occurrence", "condition_start_date")][::2]


def write_other_project(project, directory, **files):
    """Return a project in `directory` whose output is that of `project`, by an absolute path."""
    other_project = CliProject(directory)
    other_project.write_dump("d1", people=PEOPLE, **files)
    shutil.copy(project.directory / "rules.json", other_project.directory)
    other_project.configure(output=get_absolute_output(project))
    return other_project


def get_absolute_output(project):
    output = getattr(project, "destination", "omop")
    if isinstance(output, str):
        return str(project.output)
    database = str(project.database_path) if isinstance(project, DuckDbProject) else output["database"]
    return {"database": database, "cache": str(project.output)}


@pytest.mark.parametrize("share_file", [Path.symlink_to, Path.hardlink_to, "copy"])
def test_dumps_sharing_one_file_are_distinct(project, share_file):
    def add_dump(name, year):
        project.write_dump(name, events=make_events_in_year(year))
        people_path = project.directory / "dumps" / name / "people.csv"
        if share_file == "copy":
            shutil.copy(shared_path, people_path)
        else:
            share_file(people_path, shared_path)

    shared_path = write_clinic(project).write("patients.csv", PEOPLE)
    shutil.rmtree(project.directory / "dumps/d1")
    add_dump("january", 2020)
    add_dump(".february", 2021)
    project.run()
    (project.directory / "dumps/january").rename(project.directory / "archived")
    (project.directory / "dumps/.february").rename(project.directory / "dumps/february")
    project.run()
    assert get_years(project) == ["2020", "2021"]


def test_dump_symlink_is_same_dump_as_its_target(project):
    write_clinic(project)
    latest_link = project.directory / "dumps/latest"
    latest_link.symlink_to("d1")
    project.run()
    assert {row["dump"] for row in project.read_report("summary")} == {"d1"}
    project.write_dump("d2", events=make_events_in_year(2021))
    latest_link.unlink()
    latest_link.symlink_to("d2")
    project.run()
    project.write_dump("d1", events=make_events_in_year(2019))
    project.run()
    assert get_years(project) == ["2019", "2021"]


def test_dump_renamed_and_edited_is_same_dump(project):
    write_clinic(project).run()
    (project.directory / "dumps/d1").rename(project.directory / "dumps/first")
    project.write_dump("first", events=make_events_in_year(2019))
    project.run()
    assert get_years(project) == ["2019"]


@ALL_TARGETS
@pytest.mark.parametrize("is_state_lost", [False, True])
@pytest.mark.parametrize(("flag", "expected_years"), [("--add", ["2020", "2021"]), ("--replace", ["2021"])])
def test_missing_dump_path_with_other_content_is_quarantined(project, flag, expected_years, is_state_lost):
    write_clinic(project).run()
    shutil.rmtree(project.directory / "dumps/d1")
    project.run()
    if is_state_lost:
        shutil.rmtree(project.directory / ".carrot")
    project.write_dump("d1", people=PEOPLE + "p3,F,1990-01-01\n", events=make_events_in_year(2021))
    assert "with --add to keep the earlier records too" in project.run(status=1).stderr
    assert "Pass --add" in project.run("accept", "d1", status=2).stderr
    assert get_years(project) == ["2020"]
    project.run("accept", "d1", flag)
    assert get_years(project) == expected_years

    project.write_dump("d1", events=make_events_in_year(2022))
    project.run()
    assert get_years(project) == [*expected_years[:-1], "2022"]


def test_missing_dump_path_refilled_incrementally_is_quarantined(project):
    write_clinic(project).run()
    shutil.rmtree(project.directory / "dumps/d1")
    project.run()
    project.write_dump("d1", people=PEOPLE)
    project.run()
    project.write_dump("d1", events=make_events_in_year(2021))
    project.run(status=1)
    assert get_years(project) == ["2020"]


def test_missing_dump_restored_unchanged_preserves_ids(project):
    write_clinic(project).run()
    expected = project.read_table("condition_occurrence")
    shutil.rmtree(project.directory / "dumps/d1")
    project.run()
    write_clinic(project).run()
    assert project.read_table("condition_occurrence") == expected
    project.write_dump("d1", events=make_events_in_year(2019))
    project.run()
    assert get_years(project) == ["2019"]


@ALL_TARGETS
def test_run_from_other_directory_fails_and_names_state_directory(project, tmp_path_factory):
    write_clinic(project)
    item = {"input": str(project.directory / "dumps"), "rules": str(project.directory / "rules.json")}
    item["output"] = get_absolute_output(project)
    config = project.write("config.yml", yaml.safe_dump({"transform": {"data": item}}))
    project.run()
    cron_project = CliProject(tmp_path_factory.mktemp("cron"))
    message = cron_project.run_cli("etl", "--config", config, status=1).stderr
    assert f"whose state directory is {project.directory / '.carrot'}" in message
    project.run()
    assert get_years(project) == ["2020"]


@ALL_TARGETS
def test_second_project_on_same_output_fails_then_is_quarantined(project, tmp_path_factory):
    write_clinic(project).run()
    other_project = write_other_project(project, tmp_path_factory.mktemp("other"), events=make_events_in_year(2021))
    assert str(project.directory / ".carrot") in other_project.run(status=1).stderr
    shutil.rmtree(project.directory / ".carrot")
    assert "dumps/d1 is quarantined" in other_project.run(status=1).stderr
    assert get_years(project) == ["2020"]
    other_project.run("accept", "d1", "--add")
    assert get_years(project) == ["2020", "2021"]


@pytest.mark.parametrize("transfer", [shutil.copytree, shutil.move])
def test_project_copied_or_moved_with_state_needs_no_recovery(tmp_path, transfer):
    write_clinic(CliProject(tmp_path / "old")).run()
    transfer(tmp_path / "old", tmp_path / "new")
    project = CliProject(tmp_path / "new")
    project.write_dump("d1", events=make_events_in_year(2019))
    assert "recovers" not in project.run().stderr
    assert get_years(project) == ["2019"]


def build_with_missing_dump(project):
    project.write_dump("d2", people="id,sex,born\np0,F,1990-01-01\n", events=make_events_in_year(2021))
    write_clinic(project).run()
    shutil.rmtree(project.directory / "dumps/d1")
    project.run()
    return project.read_table("person_ids"), project.read_records("condition_occurrence")


@pytest.mark.parametrize("is_renamed", [False, True])
def test_output_directory_changed_preserves_person_ids_and_records(project, is_renamed):
    expected = build_with_missing_dump(project)
    if is_renamed:
        project.output.rename(project.directory / "cdm")
    project.configure(output="cdm")
    assert "recovers" not in project.run().stderr
    project.output = project.directory / "cdm"
    assert (project.read_table("person_ids"), project.read_records("condition_occurrence")) == expected
    assert len(list(project.directory.glob(".carrot/outputs/*"))) == 1
    project.run("delete-tables", "--dump", "d1")
    assert project.read_values("person", "person_id") == ["p0"]


@on_targets("duckdb", "postgres")
def test_output_changed_to_database_and_back_preserves_ids_and_records(project):
    directory_project = CliProject(project.directory)
    directory_project.output = project.directory / "files"
    project.write_dump("d2", people="id,sex,born\np0,F,1990-01-01\n")
    write_clinic(project, output="files").run()
    person_ids = count_records(directory_project.read_table("person_ids"))
    shutil.rmtree(project.directory / "dumps/d1")
    project.configure()
    project.run()
    assert (count_records(project.read_table("person_ids")), get_years(project)) == (person_ids, ["2020"])

    project.write_dump("d2", events=make_events_in_year(2021))
    project.configure(output="files")
    project.run()
    assert get_years(directory_project) == ["2020", "2021"]


@pytest.mark.parametrize(("config_name", "input_path"), [("other.yml", "dumps"), ("config.yml", "new")])
def test_new_output_with_other_config_or_input_starts_empty(project, config_name, input_path):
    build_with_missing_dump(project)
    project.write("new/d1/people.csv", "id,sex,born\np0,F,1990-01-01\n")
    item = {"input": input_path, "rules": "rules.json", "output": "study"}
    project.write(config_name, yaml.safe_dump({"transform": {"data": item}}))
    project.run_cli("etl", "--config", config_name)
    assert [row["person_id"] for row in read_records(project.directory / "study", "person")] == ["p0"]
