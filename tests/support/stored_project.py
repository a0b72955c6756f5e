"""Writes and extracts the archives of projects that a release of carrot stored.

To add the fixture of a new stored format, check out that release and run:

    python -m tests.support.stored_project RELEASE_DIRECTORY ARCHIVE FORMS_DIRECTORY

The test suite never calls `main`. An archive is never written again.
"""

import argparse
import os
import shutil
import sqlite3
import subprocess
import sys
import tarfile
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path

import psycopg2
import pytest
import yaml

from tests.support import portals, postgres
from tests.support.asset_project import make_load_asset, make_shell_asset, make_sql_asset, make_task_asset
from tests.support.dataset_project import DVC_PATH, SNAPSHOT_URI, DatasetProject
from tests.support.rules import make_clinic_rules, make_visit_sources
from tests.support.targets import BclinkProject

# The stand-in portal is the HTTP proxy for this URL, so that no stored value holds its port.
PORTAL_URL = "http://portal.invalid"
DATASET = "garden/un/2024/population"
HOST_ROWS = "host-rows"
OUTPUTS = [
    "omop",
    {"database": "omop.duckdb", "cache": "duckdb-cache"},
    {"cache": "bclink-cache", "bclink": {"jobs_folder": "host/jobs"}},
]
# In order of arrival. That is not the order of the config, so a fresh build gives other ids.
DUMPS = {
    "d2": {
        "people": "id,sex,born\np1,F,1980-01-02\np2,M,1975-06-07\n",
        "visits": "id,date,visit\np1,2020-01-03,v1\np2,2020-02-04,v2\n",
        "events": "id,date,code,visit\np1,2020-01-03,A,v1\np2,2020-02-04,B,v2\n",
    },
    "d1": {
        "people": "id,sex,born\np3,F,1990-03-04\n",
        "visits": "id,date,visit\np3,2021-05-06,v3\n",
        "events": "id,date,code,visit\np3,2021-05-06,B,v3\np1,2020-01-10,A,v1\n",
    },
}
VANISHED_DUMP = "d2"
MODEL = """\
hospital:
  tables:
    stays:
      columns: [{number: serial}, {id: int}, ward, {admitted: date}]
      primary_key: [id]
    stays_by_ward:
      create: {type: materialized view, from: stays, group by: [ward]}
      columns: [ward, {stay_count: {source: COUNT(*)}}]
"""
STEP = """
open("step-runs.log", "a").write("run\\n")
create_dataset(dest_dir, [paths.load_dependency("pop").read().set_index("code")])
"""


def make_appending_sql_asset(key, source_table):
    """Return a `sql` asset that appends a row to the table `key` at each run, so that a rerun is detectable."""
    return make_sql_asset(
        key,
        f"CREATE TABLE IF NOT EXISTS {key} (row_count bigint); INSERT INTO {key} SELECT count(*) FROM {source_table}",
    )


def make_logging_shell_asset(key, inputs, parents):
    """Return a shell asset that appends a line to `<key>.log` at each run, so that a rerun is detectable."""
    command = f"bash -c 'echo run >> {key}.log'"
    return make_shell_asset(key, command, {"inputs": inputs}, depends_on=parents)


ASSETS = [
    make_load_asset("wards", "wards.csv", checks=[{"not_null": "ward"}]),
    make_sql_asset("large_wards", "CREATE OR REPLACE TABLE large_wards AS FROM wards WHERE beds > 10"),
    make_task_asset("hospital", "model", {"registry": "model.yml", "inputs": {"stays": "stays/*.csv"}}),
    make_task_asset(
        "permits",
        "socrata",
        {"domain": PORTAL_URL, "table_id": portals.DATASET_ID, "table_name": "permits", "key": "id"},
    ),
    make_appending_sql_asset("ward_counts", "wards"),
    make_appending_sql_asset("stay_counts", "stays"),
    make_appending_sql_asset("permit_counts", "clean.permits_clean"),
    make_logging_shell_asset("after_file", ["wards.csv"], []),
    make_logging_shell_asset("after_tables", [], ["wards", "large_wards", "hospital", "permits"]),
    make_logging_shell_asset("after_dataset", [], [f"data://{DATASET}"]),
]


@contextmanager
def serve_stored_portal(monkeypatch):
    """Answer requests for `PORTAL_URL` with the rows of the stored project's last extract."""
    with portals.serve_portal(portals.FakeSocrata) as portal:
        portal.publish_rows((1, "roof"), (3, "fence"), id="number", work="text")
        monkeypatch.setenv("http_proxy", portal.url)
        monkeypatch.setenv("no_proxy", "localhost")
        yield portal


def copy_host_rows(bclink_project, direction):
    """Copy each table of the BCLink stand-in `TO STDOUT` or `FROM STDIN`, as a CSV file."""
    (bclink_project.directory / HOST_ROWS).mkdir(exist_ok=True)
    with closing(psycopg2.connect(bclink_project.url)) as connection, connection:
        for table in bclink_project.forms:
            path = bclink_project.directory / HOST_ROWS / f"{table}.csv"
            with path.open("w" if direction == "TO STDOUT" else "r") as file:
                connection.cursor().copy_expert(f"COPY {table} {direction} (FORMAT csv)", file)


def extract_archive(archive, directory):
    """Extract the tar file `archive` into `directory`."""
    with tarfile.open(archive) as file:
        file.extractall(directory, filter="data")


def extract_project(archive, directory, server, forms_directory, monkeypatch):
    """Extract `archive`, and return a BCLink stand-in that holds its uploaded rows."""
    extract_archive(archive, directory)
    bclink_project = BclinkProject(directory, server, forms_directory, monkeypatch).create_tables()
    copy_host_rows(bclink_project, "FROM STDIN")
    return bclink_project


def write_inputs(project):
    """Write the rules and the input files of `ASSETS` and of the dataset step."""
    project.write_rules(make_clinic_rules())
    project.write("wards.csv", "ward,beds,opened\nNorth,12,2001-02-03\nSouth,8,2004-05-06\n")
    project.write("model.yml", MODEL)
    project.write("stays/1.csv", "id,ward,admitted\n1,North,2020-01-03\n2,South,2020-02-04\n")
    project.write("stays/2.csv", "id,ward,admitted\n3,North,2021-05-06\n")
    project.write("stays/3.csv", "id,ward,admitted\n4,South,2022-07-08\n")
    project.write(DVC_PATH, "meta: {source_name: UN}")
    project.write("data/snapshots/un/2024/pop.csv", "code,people\nAB,10\nCD,20\n")
    project.write_step(DATASET, STEP)
    project.write("dag/main.yml", yaml.safe_dump({"steps": {f"data://{DATASET}": [SNAPSHOT_URI]}}))


def write_config(project):
    """Write a config with `ASSETS`, and an OMOP item for each pair of an existing dump and an output."""
    item = {"rules": "rules.json", "sources": make_visit_sources()}
    items = [
        item | {"input": f"dumps/{dump.name}", "output": output}
        for output in OUTPUTS
        for dump in sorted((project.directory / "dumps").iterdir())
    ]
    project.define_assets(*ASSETS, dags=["dag/main.yml"], transform={"data": items})


def build_project(project, portal, release_directory):
    """Run the release after adding each dump, and again after deleting a dump and a model input."""

    def run_release():
        write_config(project)
        subprocess.run(
            [sys.executable, "-m", "carrot", "etl", "--config", "config.yml"],
            cwd=project.directory,
            env=os.environ | {"PYTHONPATH": str(release_directory), "PYTHONDONTWRITEBYTECODE": "1"},
            check=True,
        )

    write_inputs(project)
    last_rows, last_timestamp = portal.rows, portal.updated_at
    portal.publish_rows((1, "roof"), (2, "porch"), step=-60)
    for name, files in DUMPS.items():
        project.write_dump(name, **files)
        run_release()
        portal.rows, portal.updated_at = last_rows, last_timestamp
    shutil.rmtree(project.directory / "dumps" / VANISHED_DUMP)
    (project.directory / "stays/2.csv").unlink()
    run_release()


def delete_absolute_paths(project):
    """Delete the ledger's cached digests of the release's own source files."""
    with closing(sqlite3.connect(project.directory / ".carrot/ledger.sqlite")) as connection:
        connection.executescript("DELETE FROM files WHERE CAST(path AS TEXT) LIKE '/%'; VACUUM")


def write_archive(directory, archive):
    """Write `directory` to the new file `archive`, without owners or files that hold absolute paths."""

    def filter_member(member):
        # The stand-in's own files and the logs hold absolute paths.
        if member.name in ("./host", "./.carrot/logs"):
            return None
        return member.replace(uid=0, gid=0, uname="", gname="", deep=False)

    with tarfile.open(archive, "x:xz", preset=9) as file:
        file.add(directory, ".", filter=filter_member)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("release_directory", "archive", "forms_directory"):
        parser.add_argument(name, type=lambda text: Path(text).absolute())
    arguments = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as directory,
        pytest.MonkeyPatch.context() as monkeypatch,
        postgres.run_postgres("fsync=off") as server,
        serve_stored_portal(monkeypatch) as portal,
    ):
        bclink_project = BclinkProject(directory, server, arguments.forms_directory, monkeypatch).create_tables()
        build_project(DatasetProject(directory), portal, arguments.release_directory)
        copy_host_rows(bclink_project, "TO STDOUT")
        delete_absolute_paths(bclink_project)
        write_archive(directory, arguments.archive)


if __name__ == "__main__":
    main()
