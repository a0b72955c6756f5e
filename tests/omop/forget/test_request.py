"""The `forget` command: request validation, and erasure from outputs, state and backups that are restored."""

import shutil

import pytest

from carrot.extract.archives import UNPACK_DIRECTORY
from tests.support.erasure import (
    ERASED_ID,
    MARKER,
    TABLES,
    build_marked_project,
    configure_marked_project,
    find_traces,
    run_forget,
    write_marked_dump,
)
from tests.support.rules import make_clinic_rules, write_clinic
from tests.support.targets import BclinkProject, on_targets
from tests.support.terminal import run_on_terminal

CONDITIONS = "condition_occurrence"


def read_person_ids(project):
    rows = project.read_table("person_ids")
    return {row["SOURCE_SUBJECT"]: int(row["TARGET_SUBJECT"]) for row in rows}


def read_other_rows(project, tables):
    """Return the rows of each table, except those of the erased person, whose `person_id` is 3."""
    return {
        table: [row for row in project.read_table(table) if row.get("person_id", row.get("TARGET_SUBJECT")) != "3"]
        for table in tables
    }


@on_targets()
def test_forget_on_each_target_erases_person_and_preserves_other_rows(project):
    is_bclink = isinstance(project, BclinkProject)
    tables = set(TABLES) - {"observation_period"} if is_bclink else {*TABLES, "condition_era"}
    build_marked_project(project)
    write_marked_dump(project, "d2", 2021)
    shutil.rmtree(project.directory / "dumps/d1")
    project.run()
    expected = read_other_rows(project, tables)

    output = run_forget(project).output
    assert find_traces(project) == []
    assert {table: project.read_table(table) for table in tables} == expected
    assert ERASED_ID not in output
    assert "  condition_occurrence: 2\n" in output

    shutil.rmtree(project.directory / ".carrot")
    write_marked_dump(project, "d3", 2022, ("p1", "p2", "new"))
    assert ERASED_ID not in project.run().output
    assert find_traces(project) == []
    assert read_person_ids(project) == {"p1": 1, "p2": 2, "new": 4}
    assert len(project.read_table(CONDITIONS)) == 7


@pytest.mark.parametrize(
    "keys",
    [{"output_format": "parquet", "snapshots": True}, {"output_format": "csv", "keep_source_ids": True}],
    ids=str,
)
def test_forget_with_output_option_leaves_no_trace(project, keys):
    build_marked_project(project, **keys)
    write_marked_dump(project, "d2", 2021)
    project.run()
    run_forget(project)
    assert find_traces(project) == []
    project.run("check-tables")


def test_forget_counts_rows_as_excluded_and_triggers_no_guard(project):
    build_marked_project(project, expect={"max_rejected": "1%", "max_row_loss": "1%"})
    project.run("report")
    run_forget(project)
    assert not (project.output / "reports/report.html").exists()
    write_marked_dump(project, "d2", 2021)
    project.run()
    assert [row["rows_excluded"] for row in project.read_report("summary")] == ["1"] * 6
    assert project.sum_summary("rows_rejected") == 0
    assert [(row["value"], row["count"]) for row in project.read_report("unmapped")] == [("shared-code", "2")]
    project.run("report")
    assert find_traces(project) == []


def test_forget_then_rows_removed_from_dump_is_not_row_loss(project):
    people, events = (f"id,sex,born\np1,F,1980-01-02\n{ERASED_ID},F,1980-01-02", "id,date,code\np1,2020-01-02,A")
    write_clinic(project, people, events + f"\n{ERASED_ID},2020-01-02,A" * 30).run()
    run_forget(project)
    project.write_dump("d1", events=events)
    project.run()
    assert project.sum_summary("rows_excluded") == 1


def test_forget_with_similar_stored_id_reports_and_preserves_it(project):
    write_clinic(project, "id,sex,born\n007,F,1980-01-02\n7,F,1980-01-02", "id,date,code").run()
    assert "or a final .0: 1. They are not erased" in run_forget(project, "7").output
    assert read_person_ids(project) == {"007": 1}


def test_forget_then_older_output_restored_erases_again(project):
    build_marked_project(project)
    backup = shutil.copytree(project.output, project.directory / "source/backup")
    run_forget(project)
    shutil.rmtree(project.output)
    shutil.copytree(backup, project.output)
    project.run()
    assert find_traces(project) == []
    assert (project.output / ".carrot-target/erased.json").stat().st_mode & 0o777 == 0o600


def test_forget_deletes_abandoned_temporary_files_and_hook_logs(project):
    build_marked_project(project)
    for name in ("scratch/0a/rows.csv", f"{UNPACK_DIRECTORY}/tmp0/a.csv", "outputs/0b/store/0.draft", "hooks.log.1"):
        project.write(f".carrot/{name}", ERASED_ID)
    run_forget(project)
    assert find_traces(project) == []


def test_forget_then_remap_keeps_record_ids(project):
    build_marked_project(project)
    run_forget(project)
    expected = project.read_table(CONDITIONS)
    with (project.directory / "dumps/d1/events.csv").open("a") as file:
        file.write("\np1,2020-04-01,another-code,,")
    assert "Source files to map: 1" in project.run().output
    assert project.read_table(CONDITIONS) == expected
    project.write_rules(make_clinic_rules({"A": 21, "B": 22, f"{MARKER[:3]}": 23}))
    project.run()
    assert project.read_values(CONDITIONS, "person_id") == ["p1", "p2"]
    assert find_traces(project) == []


def test_forget_then_older_state_restored_erases_again(project):
    build_marked_project(project)
    backup = shutil.copytree(project.directory / ".carrot", project.directory / "source/backup")
    shutil.rmtree(project.directory / "dumps/d1")
    run_forget(project)
    shutil.rmtree(project.directory / ".carrot")
    shutil.copytree(backup, project.directory / ".carrot")
    write_marked_dump(project, "d2", 2021, ("p1", "new"))
    project.run()
    assert find_traces(project) == []
    assert read_person_ids(project) == {"p1": 1, "p2": 2, "new": 4}


def test_forget_with_lost_state_erases_from_output(project):
    build_marked_project(project)
    shutil.rmtree(project.directory / ".carrot")
    assert "Known ids: 1\n" in run_forget(project).output
    assert find_traces(project) == []
    assert project.read_values(CONDITIONS, "person_id") == ["p1", "p2"]


def test_forget_then_changed_output_still_excludes_person(project):
    build_marked_project(project)
    run_forget(project)
    configure_marked_project(project, output="elsewhere")
    project.run()
    assert (project.directory / "elsewhere/person_ids.tsv").exists()
    assert find_traces(project) == []


def test_forget_with_output_removed_from_config_erases_state_and_reports_it(project):
    write_marked_dump(project, "d1")
    project.write_rules(make_clinic_rules())
    items = [f"{{input: dumps/d1, rules: rules.json, output: {output_name}}}" for output_name in ("omop", "former")]
    project.write("config.yml", f"transform: {{data: [{', '.join(items)}]}}")
    project.run()
    project.write("config.yml", f"transform: {{data: [{items[0]}]}}")
    assert "  - The former output former\n" in run_forget(project).output
    assert {name.split("/")[0] for name in find_traces(project)} == {"former"}
    project.write("config.yml", f"transform: {{data: [{', '.join(items)}]}}")
    project.run()
    assert find_traces(project) == []


def test_forget_preserves_state_of_other_config(project):
    build_marked_project(project, output="other")
    (project.directory / "config.yml").rename(project.directory / "other.yml")
    build_marked_project(project)
    run_forget(project)
    project.run_cli("etl", "--config", "other.yml")
    assert ERASED_ID in (project.directory / "other/person_ids.tsv").read_text()


def test_forget_before_first_run_records_unknown_id(project):
    write_marked_dump(project, "d1")
    configure_marked_project(project)
    assert "Known ids: 0\nIds that were already forgotten: 0\nUnknown ids: 1\n" in run_forget(project).output
    project.run()
    assert find_traces(project) == []
    output = run_forget(project, ERASED_ID, "p1", "absent").output
    assert "Known ids: 1\nIds that were already forgotten: 1\nUnknown ids: 1\n" in output


def test_forget_all_persons_publishes_empty_tables(project):
    build_marked_project(project)
    run_forget(project, ERASED_ID, "p1", "p2")
    project.run()
    assert find_traces(project) == []
    assert project.read_table("person") == []


def test_forget_excluded_person_after_recovery_removes_placeholder(project):
    project.write("source/optouts.csv", "id\np9\n")
    build_marked_project(project, exclude_persons={"file": "source/optouts.csv", "column": "id"})
    project.write("source/optouts.csv", f"id\np9\n{ERASED_ID}\n")
    project.run()
    shutil.rmtree(project.directory / ".carrot")
    assert "Known ids: 1\n" in run_forget(project).output
    write_marked_dump(project, "d2", 2021, ("new",))
    project.run()
    assert find_traces(project) == []
    assert read_person_ids(project) == {"p1": 1, "p2": 2, "new": 4}


def test_forget_with_prefix_takes_prefixed_id(project):
    build_marked_project(project, person_id_prefix="north-")
    run_forget(project, f"north-{ERASED_ID}")
    write_marked_dump(project, "d2", 2021)
    project.run()
    assert find_traces(project) == []


def test_forget_with_person_id_map_does_not_adopt_id_again(project):
    pairs = f"SOURCE_SUBJECT,TARGET_SUBJECT\np1,7\n{ERASED_ID},9\n"
    project.write("source/ids.csv", pairs)
    build_marked_project(project, person_id_map="source/ids.csv")
    run_forget(project)
    project.write("source/ids.csv", f"{pairs}p5,5\n")
    project.run()
    assert find_traces(project) == []
    assert read_person_ids(project) == {"p1": 7, "p2": 10, "p5": 5}


@on_targets("duckdb", "bclink")
def test_forget_deletes_from_id_table_that_is_no_longer_published(project):
    project.write_dump("d1", people="id,sex,born\n1,F,1980-01-02\n987654321,M,1971-02-03")
    project.write_rules({"person": make_clinic_rules()["person"]})
    project.run()
    project.configure(no_mask_person_id=True)
    project.run()
    assert "987654321" in read_person_ids(project)
    run_forget(project, "987654321")
    assert read_person_ids(project) == {"1": 1}


@on_targets("duckdb")
def test_forget_keeps_other_objects_in_duckdb_file(project):
    build_marked_project(project)
    project.query(
        "CREATE SEQUENCE numbers; CREATE TYPE mood AS ENUM ('good');"
        "CREATE MACRO twice(x) AS 2 * x;"
        "CREATE TABLE parents (id int PRIMARY KEY DEFAULT nextval('numbers'), mood mood);"
        "CREATE TABLE children (id int REFERENCES parents (id));"
        "INSERT INTO parents (mood) VALUES ('good'); INSERT INTO children VALUES (1);"
        "CREATE VIEW total AS SELECT twice(count(*)) FROM cdm.person, children"
    )
    run_forget(project)
    assert project.query("SELECT *, nextval('numbers') FROM total") == [(4, 2)]
    assert project.database_path.stat().st_mode & 0o777 == 0o600
    assert "something else" not in project.run().output


@pytest.mark.parametrize(
    ("content", "options"), [(f"id\n {ERASED_ID} \n\n", []), (f"why,who\nasked,{ERASED_ID}\n", ["--column", "who"])]
)
def test_forget_ids_from_file_erases_them(project, content, options):
    build_marked_project(project)
    project.write("source/ids.csv", content)
    output = project.run("forget", "--ids-from", "source/ids.csv", *options, "--yes").output
    assert "  - The list source/ids.csv\n" in output
    assert find_traces(project) == []


@pytest.mark.parametrize(
    ("arguments", "content", "message"),
    [
        (["--id", ERASED_ID], "", "Pass --yes"),
        (["--yes"], "", "either --id or --ids-from"),
        (["--yes", "--id", " "], "", "holds no id"),
        (["--yes", "--ids-from", "ids.csv"], f"{ERASED_ID}\np1\n", "row 1: this may be an id"),
        (["--yes", "--ids-from", "ids.csv"], "a,b\np1,p2\n", "Name one with --column"),
        (["--yes", "--ids-from", "ids.csv"], "id\n4.85777E+09\n", "scientific notation"),
    ],
)
def test_forget_with_ambiguous_request_changes_nothing(project, arguments, content, message):
    write_marked_dump(project, "d1")
    configure_marked_project(project)
    project.write("ids.csv", content)
    output = project.run("forget", *arguments, status=2).output
    assert message in output
    assert ERASED_ID not in output
    assert not (project.directory / ".carrot/erasures").exists()


def test_forget_on_terminal_when_declined_changes_nothing(project):
    build_marked_project(project)
    output = run_on_terminal(project, "forget", "--id", ERASED_ID, replies=[("permanently?", "n\n")])
    assert "Known ids: 1" in output
    project.run()
    assert ERASED_ID in read_person_ids(project)
