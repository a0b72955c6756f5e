"""Erasure from random dumps, compared with a project whose dumps omit the erased persons."""

import random
import shutil

import pytest

from tests.support.erasure import find_traces, run_forget
from tests.support.project import CliProject, count_records
from tests.support.rules import make_clinic_rules, make_visit_sources

TABLES = ("person", "observation_period", "visit_occurrence", "condition_era", "death")
PERSON_IDS = [f"person-{index:02}" for index in range(12)]


def create_dump_rows(generator):
    """Return random rows by file. Few distinct values force duplicate events and keys. Some dates precede birth."""

    def create_rows(row_count, create_values):
        return [(generator.choice(PERSON_IDS), create_values()) for _ in range(row_count)]

    def create_date():
        return generator.choice(["1950-01-13", "2020-01-13", "2020-02-01", "2020-06-13", "2021-01-13"])

    return {
        "people": create_rows(10, lambda: f"F,1980-01-13,{generator.choice(['', create_date()])}"),
        "visits": create_rows(10, lambda: f"2020-01-13,v{generator.randrange(3)}"),
        "events": create_rows(50, lambda: f"{create_date()},{generator.choice('AABC')},v{generator.randrange(3)}"),
    }


def write_dump(project, name, rows, omitted_ids=()):
    headers = {"people": "id,sex,born,died", "visits": "id,date,visit", "events": "id,date,code,visit"}
    files = {
        file: "\n".join([header, *(",".join(row) for row in rows[file] if row[0] not in omitted_ids)])
        for file, header in headers.items()
    }
    project.write_dump(name, **files)


@pytest.mark.parametrize("seed", range(2))
def test_forget_random_dumps_matches_project_without_erased_persons(tmp_path, seed):
    generator = random.Random(seed)
    actual, expected = CliProject(tmp_path / "actual"), CliProject(tmp_path / "expected")
    erased_ids = generator.sample(PERSON_IDS, 3)
    sources = make_visit_sources() | {"people.csv": {"death": {"field_mappings": {"death_date": "died"}}}}
    keys = {"observation_period_gap": 60} if seed % 2 else {}
    dumps = {name: create_dump_rows(generator) for name in ("d1", "d2", "d3")}
    for project, omitted_ids in ((actual, ()), (expected, erased_ids)):
        project.write_rules(make_clinic_rules())
        project.configure(sources=sources, **keys)
        write_dump(project, "d1", dumps["d1"], omitted_ids)
        write_dump(project, "d2", dumps["d2"], omitted_ids)
        project.run()
        shutil.rmtree(project.directory / "dumps/d1")
        write_dump(project, "d3", dumps["d3"], omitted_ids)

    old_rows = {table: actual.read_table(table) for table in (*TABLES, "condition_occurrence")}
    run_forget(actual, *erased_ids)
    person_ids = {row["TARGET_SUBJECT"] for row in actual.read_table("person_ids")}
    assert {table: count_records(actual.read_table(table)) for table in old_rows} == {
        table: count_records(row for row in rows if row["person_id"] in person_ids) for table, rows in old_rows.items()
    }

    actual.run()
    expected.run()
    assert find_traces(actual, erased_ids) == []
    assert {table: count_records(actual.read_records(table)) for table in TABLES} == {
        table: count_records(expected.read_records(table)) for table in TABLES
    }
    count_columns = ("rows_mapped", "rows_rejected", "repeats", "warnings", "condition_occurrence")
    assert list(map(actual.sum_summary, count_columns)) == list(map(expected.sum_summary, count_columns))
