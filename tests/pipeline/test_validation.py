"""The `validate` command."""

import json

import duckdb
import pytest

from tests.support.rules import EVENTS, PEOPLE, make_clinic_rules, write_clinic
from tests.support.vocabulary import write_vocabulary


def run_validate(project, status):
    return project.run("validate", status=status).stdout.splitlines()


def test_validate_valid_project_passes_and_writes_nothing(project):
    original_paths = set(write_clinic(project).directory.iterdir())
    assert run_validate(project, 0) == ["Source files checked: 2. Problems: none."]
    assert set(project.directory.iterdir()) == original_paths


def test_validate_reports_config_rules_and_file_errors_together(project):
    write_clinic(project, people="id,gender,born\n", merge_ouput=True, date_order="ymd", cdm_source={"x": "y"})
    project.write_dump("d2", events=b"id,date,c\xf6de\n")
    project.write_dump("d3", events="id,dates,code\n", people=PEOPLE)
    rules = make_clinic_rules() | {"measurment": {}}
    project.write_rules(rules | {"death": {"people.csv": {"constant_mappings": {"cause": 1}}}})
    lines = run_validate(project, 2)
    for message in (
        "Did you mean 'merge_output'?",
        "'date_order' must be 'dmy' or 'mdy'",
        "cdm_source has no field 'x'",
        "Did you mean 'measurement'?",
        "death has no field 'cause'",
        "d1/people.csv has no column 'sex'",
        "d2/events.csv, near row 1: not valid utf-8",
        "d3/events.csv has no column 'date' (it has 'dates')",
        "warning: dumps/d2 has no people.csv",
    ):
        assert sum(message in line for line in lines) == 1, message


@pytest.mark.parametrize("output", [None, {"database": "mysql://db"}, {"database": "postgresql://a@b@c/d"}])
def test_validate_invalid_output_still_reports_file_errors(project, output):
    write_clinic(project, events="id,date\n", output=output)
    config_error, file_error, _ = run_validate(project, 2)
    assert "config.yml" in config_error
    assert "events.csv has no column 'code'" in file_error


def test_validate_missing_input_beside_mapped_dump_exits_1(project):
    write_clinic(project).run()
    project.configure(dumps=["d1", "typo/d2"])
    assert "the input dumps/typo/d2 does not exist" in run_validate(project, 1)[0]


def test_validate_reports_each_invalid_concept(project):
    write_vocabulary(project)
    write_clinic(project, codes={"A": 21, "B": 999}, vocabulary="athena")
    assert [line.partition("the concept ")[2] for line in run_validate(project, 1)[:-1]] == [
        "21, which is of the domain Drug, not Condition.",
        "999, which is not in the vocabulary.",
    ]


def test_validate_checks_database_columns_and_does_not_run_hook(project):
    with duckdb.connect(project.directory / "ehr.duckdb") as database:
        database.execute("CREATE TABLE people (id text); CREATE TABLE events (id text, date date)")
    hook = {"bash": "touch ran", "input": "dumps/d1", "output": "extracted"}
    items = [{"input": source, "rules": "rules.json", "output": "omop"} for source in ("ehr.duckdb", hook)]
    write_clinic(project).write("config.yml", json.dumps({"transform": {"data": items}}))
    lines = run_validate(project, 1)
    assert sorted(line.split("'")[1] for line in lines[:3]) == ["born", "code", "sex"]
    assert "The output of extract/extracted is not checked until it has run" in lines[3]
    assert not (project.directory / "ran").exists()


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"dumps/d1/people.csv": None}, "there would be no persons"),
        ({"dumps/d1/people.csv": "id,sex,born\n"}, "there would be no persons"),
        ({"dumps/d1/events.csv": None, "dumps/d1/event.csv": "x", "dumps/d1/people.csv": ""}, "Should event.csv be"),
        ({"omop/person.tsv": "mine"}, "omop/person.tsv: not created by carrot"),
        ({".carrot": "a file"}, ".carrot is a file"),
        ({"athena/CONCEPT_ANCESTOR.csv": "ancestor\tdescendant\n"}, "no column 'ancestor_concept_id'"),
    ],
)
def test_validate_reports_errors_that_fail_run_at_startup(project, files, message):
    write_vocabulary(write_clinic(project, vocabulary="athena"))
    for name, content in files.items():
        if content is None:
            (project.directory / name).unlink()
        else:
            project.write(name, content)
    result = project.run("validate", "--json", status=None)
    report = json.loads(result.stdout)
    assert result.exit_code and report["problems"]
    assert message in " ".join(report["problems"] + report["warnings"])


def test_validate_reports_emptied_file_unless_snapshot_supersedes_it(project):
    write_clinic(project).run()
    project.write_dump("d1", events="id,date,code\n")
    assert "events.csv has no rows" in run_validate(project, 1)[0]
    project.write_dump("d2", people=PEOPLE, events=EVENTS)
    project.configure(snapshots=True)
    assert run_validate(project, 0) == ["Source files checked: 2. Problems: none."]


def test_validate_reports_unset_variable_and_invalid_options_together(project):
    options = {"vocabulary": "nowhere", "person_id_map": "lost.tsv", "indexing_conf": {"people": "1"}}
    write_clinic(project, events="id,date\n", type_concept_id="${CARROT_UNSET}", **options)
    lines = run_validate(project, 2)[:-1]
    for message in ("CARROT_UNSET", "nowhere", "lost.tsv", "no table 'people'", "no column 'code'"):
        assert sum(message in line for line in lines) == 1, message
    assert len(lines) == 5
