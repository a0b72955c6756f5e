"""The procedures of docs/runbook.md: restoring a backup, and moving a project."""

import shutil

import pytest

from tests.support.project import CliProject, count_records
from tests.support.rules import make_events_in_year, write_clinic
from tests.support.targets import on_targets

COPY_HOOK = {"bash": "cp {input} {output}", "input": "dumps", "output": "extracted"}


def get_years(project):
    """Return the year of each published events file. Each file has two rows."""
    return [day[:4] for day in project.read_values("condition_occurrence", "condition_start_date")][::2]


def read_output(project):
    return project.read_table("person_ids"), count_records(project.read_records("condition_occurrence"))


@on_targets("directory", "duckdb")
@pytest.mark.parametrize("input_config", ["dumps", COPY_HOOK], ids=["plain", "hook"])
def test_restore_older_state_beside_newer_output_keeps_later_changes(project, input_config):
    write_clinic(project, input=input_config).run()
    shutil.copytree(project.directory / ".carrot", project.directory / "backup")
    project.write_dump("d1", events=make_events_in_year(2019))
    people = "id,sex,born\np0,F,1990-01-01\n"
    project.write_dump("d2", people=people, events=make_events_in_year(2021))
    project.write_dump("d3", events=make_events_in_year(2022))
    project.run()
    project.run("delete-tables", "--dump", "d3", "--yes")
    shutil.rmtree(project.directory / "dumps/d2")
    project.run()
    expected = read_output(project)
    shutil.rmtree(project.directory / ".carrot")
    (project.directory / "backup").rename(project.directory / ".carrot")
    assert "recovers from that output" in project.run().stderr
    assert read_output(project) == expected
    project.run("check-tables")


def test_restore_older_state_and_dump_with_newer_hook_output_reruns_hook(project):
    write_clinic(project, input=COPY_HOOK).run()
    shutil.copytree(project.directory / ".carrot", project.directory / "backup")
    project.write_dump("d1", events=make_events_in_year(2019))
    project.run()
    shutil.rmtree(project.directory / ".carrot")
    (project.directory / "backup").rename(project.directory / ".carrot")
    project.write_dump("d1", events=make_events_in_year(2020))
    project.run()
    assert get_years(project) == ["2020"]


@on_targets("directory", "duckdb")
def test_restore_older_output_beside_newer_state_updates_output(project):
    write_clinic(project).run()
    backup = shutil.copytree(project.directory, project.directory.with_name(f"{project.directory.name}-old"))
    project.write_dump("d2", people="id,sex,born\np0,F,1990-01-01\n", events=make_events_in_year(2021))
    project.run()
    expected = read_output(project)
    for name in ("dumps/d2", "omop"):
        shutil.rmtree(project.directory / name)
    for path in backup.glob("omop*"):
        path.copy_into(project.directory)
    project.run()
    assert read_output(project) == expected


@pytest.mark.parametrize("has_hook", [False, True], ids=["plain", "hook"])
@pytest.mark.parametrize("path_style", ["relative", "absolute", "outside"])
def test_move_project_keeps_ids_and_records_of_missing_dumps(tmp_path, path_style, has_hook):
    def open_project(name):
        project = CliProject(tmp_path / name)
        data_project = CliProject(tmp_path / "data") if path_style == "outside" else project
        prefix = "" if path_style == "relative" else f"{data_project.directory}/"
        hook = COPY_HOOK | {"input": f"{prefix}dumps", "output": f"{prefix}extracted"}
        project.configure(input=hook if has_hook else f"{prefix}dumps", output=f"{prefix}omop")
        return project, data_project

    write_clinic(CliProject(tmp_path / "old"))
    project, data_project = open_project("old")
    data_project.write_dump("d2", people="id,sex,born\np0,F,1990-01-01\n", events=make_events_in_year(2021))
    if path_style == "outside":
        write_clinic(data_project)
    project.run()
    shutil.rmtree(data_project.directory / "dumps/d2")
    project.run()
    person_ids = data_project.read_table("person_ids")
    shutil.copytree(tmp_path / "old", tmp_path / "new")
    shutil.rmtree(tmp_path / "old")
    project, data_project = open_project("new")
    data_project.write_dump("d1", events=make_events_in_year(2019))
    assert "recovers" not in project.run().stderr
    assert (data_project.read_table("person_ids"), get_years(data_project)) == (person_ids, ["2019", "2021"])


def test_move_project_with_outdated_absolute_paths_is_config_error(tmp_path):
    old_directory = tmp_path / "old"
    write_clinic(CliProject(old_directory), input=f"{old_directory}/dumps", output=f"{old_directory}/omop").run()
    project = CliProject(old_directory.rename(tmp_path / "new"))
    assert f"{old_directory}/dumps does not exist" in project.run(status=2).stderr
    assert not old_directory.exists()
