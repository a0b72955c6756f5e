"""Records of missing source files after rule changes and recovery, and the state of removed outputs."""

import json
import shutil

import numpy as np
import pytest

from carrot.omop.recovery.state_recovery import decode_ids, encode_ids
from carrot.omop.resolve.id_allocator import expand_id_ranges
from tests.support.rules import (
    EVENTS,
    PEOPLE,
    make_clinic_rules,
    make_person_rules,
    make_v1_rule,
    make_v2_rule,
    make_v2_values,
    write_clinic,
)
from tests.support.targets import on_targets

CONDITIONS = "condition_occurrence"


def write_rules(project, files=("events",), column="code", codes=None):
    values = make_v2_values("condition", codes or {"A": 11, "B": 12})
    rules_by_file = {f"{file}.csv": make_v2_rule(CONDITIONS, "date", **{column: values}) for file in files}
    project.write_rules(make_person_rules() | {CONDITIONS: rules_by_file})


def remove_dumps(project, *names):
    for name in names:
        shutil.rmtree(project.directory / "dumps" / name)


def read_concepts(project):
    return project.read_values(CONDITIONS, "condition_concept_id")


@pytest.mark.parametrize(
    ("file", "column", "second_concept"), [("events", "icd", 12), ("dx", "code", 12), ("dx", "icd", 99)]
)
def test_missing_dump_renamed_in_rules_is_retained_without_duplicates(project, file, column, second_concept):
    write_clinic(project).run()
    remove_dumps(project, "d1")
    write_rules(project, [file], column, {"A": 11, "B": second_concept})
    assert "Their records are kept" in project.run().stderr
    assert read_concepts(project) == ["11", "12"]
    project.write_dump("d2", **{file: EVENTS.replace("code", column)})
    project.run()
    assert read_concepts(project) == ["11", str(second_concept)]


def test_missing_snapshot_renamed_in_rules_is_superseded(project):
    write_clinic(project, snapshots=True).run()
    remove_dumps(project, "d1")
    write_rules(project, ["dx"])
    project.write_dump("d2", people=PEOPLE, dx="id,date,code\np1,2021-01-01,A\n")
    assert "are kept" not in project.run().stderr + project.run("status").stdout
    assert project.read_values(CONDITIONS, "condition_start_date") == ["2021-01-01"]


@pytest.mark.parametrize(
    ("files", "codes", "write_mode", "unpublished_count"),
    [(["events"], {"A": 11}, "a", 1), (["other"], None, "a", 2), (["events"], None, "w", 2)],
)
def test_missing_file_unpublished_records_are_reported_with_count(project, files, codes, write_mode, unpublished_count):
    write_rules(write_clinic(project, write_mode=write_mode), ["events", "other"])
    project.run()
    (project.directory / "dumps/d1/events.csv").unlink()
    write_rules(project, files, codes=codes)
    log, status = project.run().stderr, project.run("status").stdout
    assert len(read_concepts(project)) == 2 - unpublished_count
    assert f"{unpublished_count} of their 2 records are not published" in log
    assert f"events.csv is gone, and {unpublished_count} of its 2 records are not published" in status
    assert "are kept" not in log + status


@pytest.mark.parametrize("ids", [[], [1], [2, 3, 700, 2**31 - 1]])
def test_encode_ids_round_trips(ids):
    assert expand_id_ranges(decode_ids(encode_ids(np.array(ids, np.int32))).to_ranges()).tolist() == ids


@on_targets("directory", "duckdb", "postgres")
def test_delete_dump_after_recovery_removes_only_its_people(project):
    def read_people():
        return project.read_values("person", "year_of_birth"), project.read_values("death", "person_id")

    write_clinic(project)
    project.write_rules(make_clinic_rules() | {"death": {"r": make_v1_rule("deaths.csv", death_date="day")}})
    project.write_dump("d1", deaths="id,day\np2,2022-02-02\n")
    people = "id,sex,born\np2,M,1975-06-07\np3,F,1990\n"
    project.write_dump("d2", people=people, deaths="id,day\np3,2022-02-02\n")
    project.write_dump("d3", people="id,sex,born\np4,F,1999\n")
    project.run()
    remove_dumps(project, "d1", "d2", "d3")
    shutil.rmtree(project.directory / ".carrot")
    project.run()
    assert read_people() == (["1975", "1980", "1990", "1999"], ["p2", "p3"])
    project.run("delete-tables", "--dump", "d1", "--yes")
    assert read_people() == (["1975", "1990", "1999"], ["p3"])
    project.run("delete-tables", "--dump", "d3", "--yes")
    assert read_people() == (["1975", "1990"], ["p3"])


def test_delete_tables_orphaned_state_is_listed_and_discarded_by_name(project):
    def list_names():
        return [part["name"] for part in json.loads(project.run("delete-tables", "--json").stdout)]

    write_clinic(project, output="old").run()
    project.write_dump("../other/d1", people=PEOPLE)
    project.configure(input="other")
    project.run()
    assert "`delete-tables state:old` discards it" in project.run("status").stdout
    project.run("delete-tables", "--all", "--yes")
    assert "state:old" in list_names()
    assert "with 4 records" in project.run("delete-tables", "state:old", "--yes").stdout
    assert "state:old" not in list_names()
    assert len(list(project.directory.glob(".carrot/outputs/*"))) == 1
    assert (project.directory / "old/person.tsv").exists()
