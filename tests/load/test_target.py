"""Behaviour that all output targets share."""

import csv
import io
import json
import shutil

from tests.support.kill_runner import kill_runs
from tests.support.rules import PEOPLE, make_clinic_rules, make_events_in_year, make_lab_rules, write_clinic
from tests.support.targets import on_targets

CONDITIONS = "condition_occurrence"
SPECIAL_TEXTS = [
    "tab\there",
    "two\nlines",
    "\\.",
    "a\n\\.\nb",
    "back\\slash \\N",
    'say "hi", it\'s; --',
    "%s %(x)s $1 ?",
    "=1+1",
    "Zoë 心臓 🫀",
    "é" * 50,
]


def read_condition_concepts(project):
    return project.read_values(CONDITIONS, "person_id", "condition_concept_id")


def run_check_tables(project, status):
    """Return the actual and expected row counts, by table."""
    rows = json.loads(project.run("check-tables", "--json", status=status).stdout)
    return {row["table"]: (row["rows"], row["expected"]) for row in rows}


@on_targets()
def test_target_rule_edit_and_replaced_file_change_only_affected_rows(project):
    write_clinic(project).write_dump("d2", events=make_events_in_year(2021))
    project.run()
    person_ids = project.read_table("person_ids")
    assert "up to date" in project.run().output

    project.write_rules(make_clinic_rules({"A": 21}))
    project.run()
    assert read_condition_concepts(project) == [("p1", "21")] * 2

    unchanged_rows = [row for row in project.read_table(CONDITIONS) if row["condition_start_date"] < "2021"]
    project.write_dump(
        "d2",
        people="id,sex,born\np0,M,1990-01-02\np2,F,1975-06-07\n",
        events="id,date,code\np0,2022-03-04,A\np2,2022-03-05 10:11:12,A\n",
    )
    project.run()
    assert project.read_values(CONDITIONS, "person_id", "condition_start_datetime") == [
        ("p0", "2022-03-04 00:00:00"),
        ("p1", "2020-01-03 00:00:00"),
        ("p2", "2022-03-05 10:11:12"),
    ]
    assert unchanged_rows[0] in project.read_table(CONDITIONS)
    assert project.read_values("person", "person_id", "gender_concept_id") == [
        ("p0", "8507"),
        ("p1", "8532"),
        ("p2", "8532"),
    ]
    assert all(pair in project.read_table("person_ids") for pair in person_ids)
    assert run_check_tables(project, 0)[CONDITIONS] == (3, 3)


@on_targets()
def test_target_preserves_special_characters(project):
    labs = io.StringIO()
    csv.writer(labs).writerows([("id", "date", "result")])
    csv.writer(labs).writerows(("p1", "2020-01-03", text) for text in [*SPECIAL_TEXTS, "1.50"])
    project.write_dump('it\'s a "dump" \\', people=PEOPLE, labs=labs.getvalue())
    project.write_rules(make_lab_rules(), dataset='St Mary\'s \\ "Trust"')
    project.run()
    assert project.read_values("measurement", "measurement_source_value") == sorted([*SPECIAL_TEXTS, "1.50"])
    assert float(project.read_values("measurement", "value_as_number")[-1]) == 1.5
    assert "up to date" in project.run().output


@on_targets()
def test_target_table_commands_create_clean_and_delete_rows(project):
    write_clinic(project).write_dump("d2", events=make_events_in_year(2021))
    project.run("create-tables")
    project.run()
    rows, person_ids = project.read_table(CONDITIONS), project.read_table("person_ids")
    assert "Removed 4 rows" in project.run("clean-table", CONDITIONS).output
    assert (project.read_table(CONDITIONS), len(project.read_table("person"))) == ([], 2)
    assert run_check_tables(project, 1)[CONDITIONS] == (0, 4)
    project.run("clean-tables")
    assert (project.read_table("person"), project.read_table("person_ids")) == ([], person_ids)
    project.run()
    assert project.read_table(CONDITIONS) == rows
    project.run("delete-tables", "--dump", "d2")
    project.run()
    assert project.read_table(CONDITIONS) == rows[:2]
    project.configure({"clean": True})
    project.run()
    assert project.read_table(CONDITIONS) == rows[:2]
    assert run_check_tables(project, 0)[CONDITIONS] == (2, 2)


@on_targets()
def test_target_with_deleted_state_directory_keeps_ids_and_records(project):
    write_clinic(project).write_dump("d2", events=make_events_in_year(2021))
    project.run()
    person_ids, records = project.read_table("person_ids"), project.read_records(CONDITIONS)
    shutil.rmtree(project.directory / ".carrot")
    shutil.rmtree(project.directory / "dumps/d2")
    project.write_dump("d0", people="id,sex,born\np0,M,1990-01-02\n")
    project.run()
    assert all(pair in project.read_table("person_ids") for pair in person_ids)
    assert len(project.read_table("person")) == 3
    assert sorted(map(str, project.read_records(CONDITIONS))) == sorted(map(str, records))


@on_targets("duckdb", "postgres", "bclink")
def test_target_reloads_externally_deleted_rows(project):
    write_clinic(project).run()
    rows = {name: project.read_table(name) for name in (CONDITIONS, "person", "person_ids")}
    project.query(f"DELETE FROM {project.qualify_table(CONDITIONS)} WHERE person_id = 1")
    assert run_check_tables(project, 1)[CONDITIONS] == (1, 2)
    project.run()
    assert project.read_table(CONDITIONS) == rows[CONDITIONS]
    project.query(";".join(f"DELETE FROM {project.qualify_table(name)}" for name in rows))
    project.run()
    assert {name: project.read_table(name) for name in rows} == rows


def insert_external_rows(project, row_id):
    project.query(
        f"INSERT INTO {project.qualify_table('person')} (person_id, gender_concept_id, "
        "year_of_birth, "
        f"race_concept_id, ethnicity_concept_id) VALUES ({row_id}, 0, 1900, 0, 0);"
        f"INSERT INTO {project.qualify_table(CONDITIONS)} (condition_occurrence_id, person_id, "
        "condition_concept_id, condition_start_date, condition_type_concept_id) "
        f"VALUES ({row_id}, {row_id}, 999, '1999-01-01', 0)"
    )


@on_targets("duckdb", "postgres", "bclink")
def test_target_never_modifies_external_rows(project):
    def read_ids(table):
        return [int(row[f"{table}_id"]) for row in project.read_table(table)]

    write_clinic(project).run("create-tables")
    insert_external_rows(project, 7)
    project.run()
    assert read_ids("person") == read_ids(CONDITIONS) == [7, 8, 9]
    insert_external_rows(project, 10)
    project.write_dump("d2", people="id,sex,born\np3,M,1990-01-02\n", events=make_events_in_year(2021))
    project.configure({"clean": True})
    project.run()
    assert (read_ids("person"), read_ids(CONDITIONS)) == ([7, 8, 9, 10, 11], [7, 8, 9, 10, 11, 12])
    assert run_check_tables(project, 0)[CONDITIONS] == (4, 4)
    project.run("clean-tables")
    assert read_ids("person") == read_ids(CONDITIONS) == [7, 10]

    # An external row takes an id that carrot has assigned, but whose row is not currently loaded.
    insert_external_rows(project, 8)
    project.configure()
    assert "no record of loading" in project.run(status=1).output
    assert read_ids("person") == [7, 8, 10]
    project.query(f"DELETE FROM {project.qualify_table('person')} WHERE person_id = 8")
    project.run()
    concept_ids = [row["condition_concept_id"] for row in project.read_table(CONDITIONS)]
    assert sorted(concept_ids) == ["11", "11", "12", "12", "999", "999", "999"]


@on_targets("duckdb", "postgres", "bclink")
def test_target_after_random_kills_has_no_missing_or_duplicate_rows(project, monkeypatch):
    monkeypatch.setattr("carrot.load.bclink.writer.QUEUE_TIMEOUT_SECONDS", 2)
    assert kill_runs(project, min_kill_count=4, row_count=4000, seed=3) >= 1
