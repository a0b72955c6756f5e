"""Recovery of person ids and records from the output after the state directory is lost."""

import shutil
from itertools import pairwise

import pytest

from tests.support.project import count_records
from tests.support.rules import EVENTS, make_clinic_rules, make_events_in_year, make_v1_rule, write_clinic

TABLES = ("person", "death", "observation_period", "condition_occurrence")
EVENTS_WITH_DUPLICATE = EVENTS + 'p1,2020-01-03,A\np1,2020-05-05 06:07:08,"say ""x"",\n\tthen y"\n'


def read_output(project):
    return [project.read_table("person_ids"), *(count_records(project.read_records(name)) for name in TABLES)]


@pytest.fixture
def built_project(project):
    """Return a project whose ids differ from a clean build's, and whose dump d2 duplicates and extends d1."""
    write_clinic(project)
    deaths = {"death": {"r": make_v1_rule("deaths.csv", death_datetime="died")}}
    project.write_rules(make_clinic_rules({"A": 11, "*": 12}) | deaths)
    project.run()
    project.write_dump("d0", people="id,sex,born\np0,F,1990\n")
    project.write_dump(
        "d2", people="id,sex,born\np1,M,\n", events=EVENTS_WITH_DUPLICATE, deaths="id,died\np2,2022-02-02\n"
    )
    project.run()
    return project


def delete_state(project):
    shutil.rmtree(project.directory / ".carrot")


@pytest.mark.parametrize("missing_dumps", [[], ["d1"], ["d2"], ["d0", "d1", "d2"]])
@pytest.mark.parametrize("keys", [{}, {"merge_output": True}, {"output_format": "parquet"}, {"csv_separator": " "}])
def test_recovery_restores_person_ids_and_all_records(built_project, missing_dumps, keys):
    expected = read_output(built_project)
    built_project.configure(**keys)
    built_project.run()
    delete_state(built_project)
    for dump in missing_dumps:
        shutil.rmtree(built_project.directory / "dumps" / dump)
    built_project.configure()
    assert "recovers from that output" in built_project.run().stderr
    assert read_output(built_project) == expected
    assert "up to date" in built_project.run().stderr


def test_recovery_restored_dump_replaces_recovered_records(built_project):
    expected = read_output(built_project)
    delete_state(built_project)
    (built_project.directory / "dumps/d2").rename(built_project.directory / "away")
    built_project.run()
    (built_project.directory / "away").rename(built_project.directory / "dumps/d2")
    built_project.run()
    assert read_output(built_project) == expected


@pytest.mark.parametrize(
    "deleted_pattern",
    ["ledger.sqlite", "outputs/*/catalogue.json", "outputs/*/store/*.part", "outputs/*/store/*.registry"],
)
def test_recovery_partial_state_loss_preserves_output(built_project, deleted_pattern):
    expected = read_output(built_project)
    shutil.rmtree(built_project.directory / "dumps/d1")
    for path in (built_project.directory / ".carrot").glob(deleted_pattern):
        path.unlink()
    built_project.run()
    assert read_output(built_project) == expected


def test_output_accepts_new_state_directory_only_after_old_is_deleted(built_project):
    for index, (old_state_dir, state_dir) in enumerate(pairwise([".carrot", "other"] * 2)):
        expected = built_project.read_table("person_ids")
        built_project.write_dump(
            f"c{9 - index}", people=f"id,sex,born\nq{index},F,1990\n", events=make_events_in_year(2001 + index)
        )
        built_project.configure(settings={"state_dir": state_dir})
        assert str(built_project.directory / old_state_dir) in built_project.run(status=1).stderr
        shutil.rmtree(built_project.directory / old_state_dir)
        built_project.run()
        assert built_project.read_table("person_ids")[:-1] == expected
    assert len(built_project.read_table("condition_occurrence")) == 10


def test_output_renamed_preserves_ids_and_records(built_project):
    expected = read_output(built_project)
    shutil.rmtree(built_project.directory / "dumps/d1")
    built_project.output = built_project.output.rename(built_project.directory / "cdm")
    built_project.configure(output="cdm")
    built_project.run()
    assert read_output(built_project) == expected


def test_recovery_without_person_ids_fails_and_changes_nothing(built_project):
    delete_state(built_project)
    (built_project.output / "person_ids.tsv").unlink()
    expected = built_project.stat_output_files()
    assert "cannot be recovered" in built_project.run(status=1).stderr
    assert built_project.stat_output_files() == expected


def test_clean_tables_after_state_loss_fails_and_preserves_output(built_project):
    delete_state(built_project)
    assert "only copy" in built_project.run("clean-tables", status=1).stderr
    assert len(built_project.read_table("person")) == 3
