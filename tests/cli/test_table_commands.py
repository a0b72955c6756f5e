"""`check-tables`, `clean-table`, `clean-tables` and `delete-tables`."""

import json
import shutil

import pytest

from tests.support.rules import make_clinic_rules, make_events_in_year, write_clinic
from tests.support.terminal import run_on_terminal

CONDITIONS = "condition_occurrence"
PART_NAME = f"{CONDITIONS}.d2.events"


@pytest.fixture
def built_project(project):
    write_clinic(project).write_dump("d2", events=make_events_in_year(2021))
    project.run()
    return project


def run_check_tables(project, *options, status):
    rows = json.loads(project.run("check-tables", "--json", *options, status=status).stdout)
    return {row["table"]: (row["rows"], row["expected"], row["state"]) for row in rows}


def test_check_tables_reports_missing_and_edited_rows(built_project):
    assert run_check_tables(built_project, status=0)[CONDITIONS] == (4, 4, "ok")
    (built_project.output / f"{PART_NAME}.tsv").unlink()
    built_project.write("omop/person.tsv", (built_project.output / "person.tsv").read_text().replace("1980", "1981"))
    assert run_check_tables(built_project, "--tables", f"person,{CONDITIONS}", status=1) == {
        "person": (2, 2, "edited"),
        CONDITIONS: (2, 4, "mismatch"),
    }


def test_clean_tables_preserves_person_ids_parts_and_unmanaged_files(built_project):
    rows = built_project.read_table(CONDITIONS)
    built_project.write("omop/person.mine.tsv", "mine")
    shutil.rmtree(built_project.directory / "dumps")
    built_project.run("clean-table", CONDITIONS)
    assert run_check_tables(built_project, status=1)[CONDITIONS] == (0, 4, "mismatch")
    assert (built_project.output / "person.tsv").exists()
    built_project.run("clean-tables")
    assert sorted(built_project.stat_output_files()) == ["person.mine.tsv", "person_ids.tsv"]
    built_project.run()
    assert built_project.read_table(CONDITIONS) == rows


def test_table_commands_unknown_or_missing_name_is_usage_error(built_project):
    assert "'person'?" in built_project.run("clean-table", "persn", status=2).stderr
    assert "No part is named" in built_project.run("delete-tables", "nothing", status=2).stderr
    assert "No dump 'd3'" in built_project.run("delete-tables", "--dump", "d3", status=2).stderr
    assert "Name the parts" in built_project.run("delete-tables", status=2).stderr


def test_delete_tables_part_stays_deleted_until_change_is_accepted(built_project):
    built_project.run("delete-tables", f"{PART_NAME}.tsv")
    assert built_project.read_values("observation_period", "observation_period_end_date")[-1] == "2020-02-04"
    built_project.write_rules(make_clinic_rules({"A": 1, "B": 2}))
    built_project.configure(settings={"clean": True})
    built_project.run()
    assert len(built_project.read_table(CONDITIONS)) == 2
    shutil.rmtree(built_project.directory / ".carrot")
    built_project.run()
    assert len(built_project.read_table(CONDITIONS)) == 2
    built_project.run("check-tables")
    built_project.write_dump("d2", events=make_events_in_year(2022))
    built_project.run(status=1)
    assert len(built_project.read_table(CONDITIONS)) == 2
    built_project.run("accept", "d2")
    assert len(built_project.read_table(CONDITIONS)) == 4


def test_delete_tables_restore_republishes_part(built_project):
    built_project.run("delete-tables", "--dump", "d2")
    parts = json.loads(built_project.run("delete-tables", "--list", "--json").stdout)
    assert [part["name"] for part in parts if part["deleted"]] == [PART_NAME]
    built_project.run("delete-tables", "--restore", "*.d2.*")
    assert len(built_project.read_table(CONDITIONS)) == 4


def test_delete_tables_missing_dump_discards_stored_records(built_project):
    built_project.write_dump("d2", events="id,date,code\np1,2021-01-01,A\np1,2021-01-01,UNMAPPED\n")
    built_project.run()
    shutil.rmtree(built_project.directory / "dumps/d2")
    built_project.run("delete-tables", "--dump", "d2")
    assert "are kept" not in built_project.run().stderr
    assert len(list(built_project.directory.glob(".carrot/outputs/*/store/*.part"))) == 2
    assert built_project.read_report("unmapped") == []


def test_delete_tables_all_leaves_empty_tables(built_project):
    built_project.run("delete-tables", "--all")
    assert built_project.read_table("person") == built_project.read_table(CONDITIONS) == []
    built_project.run("check-tables")


def test_clean_tables_on_terminal_prompts_unless_yes(built_project):
    run_on_terminal(built_project, "clean-tables", replies=[("[y/N]", "n\n")])
    assert len(built_project.read_table("person")) == 2
    assert "[y/N]" not in run_on_terminal(built_project, "clean-tables", "--yes")
    assert built_project.read_table("person") == []


def test_delete_tables_on_terminal_deletes_selected_parts(built_project):
    replies = [(PART_NAME, " "), ("[X]", "\r"), ("Delete 1 parts, with 2 records?", "y\n")]
    output = run_on_terminal(built_project, "delete-tables", replies=replies)
    assert built_project.read_values(CONDITIONS, "condition_start_date") == ["2021-01-03", "2021-02-04"], output
