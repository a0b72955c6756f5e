"""Writes the archive of a project with a quarantine, an opt-out, an erasure and a salted hook.

    python -m tests.support.stored_safeguards ARCHIVE

It uses the checked-out release. The test suite never calls `main`.
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import duckdb
import yaml

from tests.support.project import CliProject
from tests.support.rules import PEOPLE, make_clinic_rules, make_events_in_year
from tests.support.stored_project import delete_absolute_paths, write_archive

SALT = "fixture salt"
HOOK = {
    "bash": 'test -n "$CARROT_SALT"; echo run >> hook-runs.log; cp {input} {output}',
    "input": "raw",
    "output": "extracted",
}
INPUTS = ["dumps/d1", "dumps/d2", HOOK, {"database": "source.duckdb", "schema": "main"}]
OUTPUTS = ["omop", {"database": "omop.duckdb", "cache": "duckdb-cache"}]
SOURCE_SQL = """
CREATE TABLE people AS FROM (VALUES ('p4', 'F', '1990-01-01'), ('erased', 'M', '1991-01-01'))
    AS rows (id, sex, born);
CREATE TABLE events AS FROM (VALUES ('p4', '2023-01-01', 'A'), ('erased', '2023-01-02', 'A'))
    AS rows (id, date, code)
"""


def make_events(row_count):
    """Return a CSV with `row_count` events of p1 on consecutive days."""
    return "id,date,code\n" + "".join(f"p1,2021-01-{day + 1:02},A\n" for day in range(row_count))


def build_project(project):
    """Build the project, erase a person, then add an opt-out and shrink a dump so that it is quarantined."""
    project.write_rules(make_clinic_rules())
    project.write_dump("d1", people=PEOPLE, events=make_events_in_year(2020))
    project.write_dump("d2", events=make_events(20))
    project.write("raw/people.csv", "id,sex,born\np3,F,1985-01-01\n")
    project.write("optouts.csv", "id\nnobody\n")
    with duckdb.connect(project.directory / "source.duckdb") as connection:
        connection.execute(SOURCE_SQL)
    item = {"rules": "rules.json", "exclude_persons": {"file": "optouts.csv", "column": "id"}}
    items = [item | {"input": dump_input, "output": output} for output in OUTPUTS for dump_input in INPUTS]
    project.write("config.yml", yaml.safe_dump({"transform": {"data": items}}))
    project.run()
    project.run("forget", "--id", "erased", "--yes")
    shutil.rmtree(project.directory / "dumps/d1")
    project.write("optouts.csv", "id\nnobody\np2\n")
    project.write_dump("d2", events=make_events(3))
    project.run(status=1)


def main():
    os.environ["CARROT_SALT"] = SALT
    with tempfile.TemporaryDirectory() as directory:
        build_project(project := CliProject(directory))
        (project.directory / ".carrot/hooks.log").unlink(missing_ok=True)
        delete_absolute_paths(project)
        write_archive(directory, Path(sys.argv[1]).absolute())


if __name__ == "__main__":
    main()
