"""Writes and extracts the archive of a project that has an asset of each built-in task type.

    python -m tests.support.stored_tasks RELEASE_DIRECTORY ARCHIVE

The test suite never calls `main`. An archive is never written again.
"""

import hashlib
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from carrot import files
from tests.support import portals
from tests.support.asset_project import (
    make_export_asset,
    make_load_asset,
    make_shell_asset,
    make_sql_asset,
    make_task_asset,
)
from tests.support.dataset_project import DVC_PATH, SNAPSHOT_URI, DatasetProject
from tests.support.rules import make_clinic_rules, make_visit_sources
from tests.support.stored_project import (
    DUMPS,
    PORTAL_URL,
    STEP,
    delete_absolute_paths,
    make_appending_sql_asset,
    make_logging_shell_asset,
    write_archive,
)

STATS_FILE = "stats.json"
STAT_FIELDS = ("st_size", "st_mtime_ns", "st_ctime_ns", "st_ino")
DOWNLOAD_CONTENT = "code,name\nAB,Alpha\n"
DOWNLOAD_PATHS = ("/codes.csv", "/tmmx_2019.nc", "/GENZ2020/shp/cb_2020_us_county_500k.zip")
DATASET = "grapher/un/2024/population"
MODEL = """\
hospital:
  tables:
    stays:
      columns:
        - {number: serial}
        - {id: int}
        - {ward: text NOT NULL}
        - {nights: int CHECK (nights > 0)}
      primary_key: [id]
      invalid.records: {action: insert, target: {table: invalid_stays}}
    stays_by_ward:
      create: {type: materialized view, from: stays, group by: [ward]}
      columns: [ward, {stay_count: {source: COUNT(*)}}]
"""
PLUGIN = """\
from pathlib import Path

import carrot


@carrot.task("count_lines")
class CountLines(carrot.Task):
    source: Path

    def reads(self, context):
        return [self.source]

    def run(self):
        return {"lines": len(self.source.read_text().splitlines()), "source": self.source}
"""
HOOK = {"bash": "echo run >> hook-runs.log; cp {input} {output}", "input": "raw", "output": "extracted"}
OUTPUT_DATABASE = {"database": "omop.duckdb", "cache": "duckdb-cache"}
SHA256 = {"sha256": hashlib.sha256(DOWNLOAD_CONTENT.encode()).hexdigest()}
BASE_URL = {"base_url": PORTAL_URL}
ACS = BASE_URL | {"identifier": "2021/acs/acs5"}
CHECKS = [
    {"not_null": "ward"},
    {"range": {"column": "beds", "min": 1}},
    {"sql": "SELECT * FROM wards WHERE beds > 1000"},
]
ASSETS = [
    make_task_asset(
        "codes",
        "url_file_download",
        {"source_url": f"{PORTAL_URL}/codes.csv", "destination_file_path": "codes.csv"} | SHA256,
    ),
    make_task_asset("gridmet", "gridmet", {"band": "tmmx", "year": 2019} | BASE_URL | SHA256),
    make_task_asset("counties", "census_shapes", {"geography": "county", "year": 2020} | BASE_URL),
    make_task_asset(
        "zonal",
        "zonal_statistics",
        {"grid": "grid.nc", "variable": "t", "shapes": "shapes.geojson"} | {"destination_file_path": "zonal.csv"},
    ),
    make_load_asset("wards", "wards.csv", checks=CHECKS),
    make_load_asset("beds", "beds.csv"),
    make_sql_asset("add_bed", "INSERT INTO beds VALUES (2)"),
    make_load_asset("admissions", "admissions/{{context.partition_key}}.csv"),
    make_sql_asset("large_wards", "CREATE OR REPLACE TABLE large_wards AS FROM wards WHERE beds > 10"),
    make_export_asset("exported_wards", "large_wards", "large_wards.csv"),
    make_shell_asset("copy", "cp codes.csv copy.csv", {"inputs": "codes.csv", "outputs": "copy.csv"}),
    make_task_asset("line_count", "count_lines", {"source": "wards.csv"}),
    make_task_asset("hospital", "model", {"registry": "model.yml", "inputs": {"stays": "stays/*.csv"}}),
    make_task_asset(
        "permits",
        "socrata",
        {"domain": PORTAL_URL, "table_id": portals.DATASET_ID, "table_name": "permits", "key": "id"},
    ),
    make_task_asset("census_catalog", "census_catalog", BASE_URL),
    make_task_asset("census_variables", "census_variables", ACS),
    make_task_asset(
        "acs",
        "census",
        ACS
        | {"table_name": "acs", "variables": "NAME, B01_001E"}
        | {"geography": {"for": "county:*", "in": "state:06"}},
    ),
    make_appending_sql_asset("ward_counts", "wards"),
    make_appending_sql_asset("permit_counts", "clean.permits_clean"),
    make_logging_shell_asset("after_tables", [], ["wards", "hospital", "permits", "acs"]),
]


class CombinedPortal(portals.FakeSocrata, portals.FakeCensus):
    """Serves Socrata's API, the Census API and the downloads."""

    def respond(self, path, query, body, headers):
        """Return `(status, content, headers)` from the API that `path` belongs to."""
        if path in DOWNLOAD_PATHS:
            return 200, DOWNLOAD_CONTENT, {}
        portal_class = portals.FakeCensus if path.startswith("/data") else portals.FakeSocrata
        return portal_class.respond(self, path, query, body, headers)


@contextmanager
def serve_portals(monkeypatch):
    """Serve on loopback as the HTTP proxy for `PORTAL_URL`."""
    with portals.serve_portal(CombinedPortal) as portal:
        portal.publish_rows((1, "roof"), (3, "fence"), id="number", work="text")
        monkeypatch.setenv("http_proxy", portal.url)
        monkeypatch.setenv("no_proxy", "localhost")
        monkeypatch.setenv("CENSUS_API_KEY", portals.API_KEY)
        yield


class StoredStatOs:
    """The `os` module, except that an unmodified file has the status that the archive recorded."""

    def __init__(self, stored_stats):
        self._stored_stats = stored_stats

    def __getattr__(self, name):
        return getattr(os, name)

    def stat(self, path):
        """Return the archived status of `path`, or its real status if it changed after extraction."""
        status = Path(path).stat()
        return self._stored_stats.get((status.st_ino, status.st_ctime_ns), status)


def extract_task_project(archive, directory, monkeypatch):
    """Extract `archive` so that carrot finds each file as the release left it.

    Extraction cannot restore inodes and change times, which carrot compares to detect edits.
    """
    with tarfile.open(archive) as file:
        file.extractall(directory, filter="tar")
    stored_stats = {}
    for name, fields in json.loads((directory / STATS_FILE).read_text()).items():
        os.utime(directory / name, ns=(fields["st_mtime_ns"], fields["st_mtime_ns"]))
        status = (directory / name).stat()
        stored_stats[status.st_ino, status.st_ctime_ns] = SimpleNamespace(**fields)
    monkeypatch.setattr(files, "os", StoredStatOs(stored_stats))
    return DatasetProject(directory)


def write_inputs(project):
    """Write the input files of `ASSETS`, the dataset step and the OMOP build."""
    from tests.support.climate_project import write_grid, write_shapes

    project.write_rules(make_clinic_rules())
    for table, content in DUMPS["d2"].items():
        project.write(f"raw/{table}.csv", content)
    project.write("wards.csv", "ward,beds\nNorth,12\nSouth,8\n")
    project.write("beds.csv", "number\n1\n")
    project.write("admissions/2024-01-01.csv", "id\n1\n")
    project.write("admissions/2024-02-01.csv", "id\n2\n3\n")
    project.write("model.yml", MODEL)
    project.write("stays/1.csv", "id,ward,nights\n1,North,3\n2,South,1\n2,South,4\n")
    project.write("plugin.py", PLUGIN)
    write_grid(project.directory / "grid.nc", [[[1.0, 2.0], [3.0, 4.0]]])
    write_shapes(project.directory / "shapes.geojson", {"a": (0, 0, 1, 1), "b": (1, 0, 2, 2)})
    project.write(DVC_PATH, "meta: {source_name: UN}")
    project.write("data/snapshots/un/2024/pop.csv", "country,year,people\nFrance,2020,10\n")
    variables = {"people": {"title": "People", "unit": "people"}}
    metadata = {"dataset": {"title": "Population"}, "tables": {"population": {"variables": variables}}}
    project.write(f"etl/steps/data/{DATASET}.meta.yml", yaml.safe_dump(metadata))
    project.write_step(DATASET, STEP.replace('"code"', '["country", "year"]'))
    project.write("dag/main.yml", yaml.safe_dump({"steps": {f"data://{DATASET}": [SNAPSHOT_URI]}}))


def write_configs(project):
    """Write two configs, because `omop.<table>` needs a config with a single OMOP output."""
    item = {"rules": "rules.json", "sources": make_visit_sources()}
    project.define_assets(transform={"data": item | {"input": "raw", "output": OUTPUT_DATABASE}})
    (project.directory / "config.yml").rename(project.directory / "database.yml")
    months = {"start": "2024-01-01", "end": "2024-03-01", "schedule_type": "MONTHLY"}
    project.define_assets(
        *ASSETS,
        make_appending_sql_asset("era_counts", "omop.condition_era"),
        dags=["dag/main.yml"],
        plugins=["plugin.py"],
        partitions=[{"assets": ["admissions"], "params": months}],
        transform={"data": item | {"input": HOOK, "output": "omop"}},
    )


def build_project(project, release_directory):
    """Write the project, and build it with the release in `release_directory`."""
    write_inputs(project)
    write_configs(project)
    # The first extract writes an open-data asset's SQL file, so only its second run has a fingerprint.
    for config in ("database.yml", "config.yml", "config.yml"):
        subprocess.run(
            [sys.executable, "-P", "-m", "carrot", "etl", "--config", config, "run", "--grapher"],
            cwd=project.directory,
            env=os.environ | {"PYTHONPATH": str(release_directory)},
            check=True,
        )


def write_stats(directory):
    """Record each file's `STAT_FIELDS` in `STATS_FILE`, for `extract_task_project`."""
    stats = {
        str(path.relative_to(directory)): {name: getattr(path.stat(), name) for name in STAT_FIELDS}
        for path in sorted(directory.rglob("*"))
        if not path.is_relative_to(directory / ".carrot/logs")
    }
    (directory / STATS_FILE).write_text(json.dumps(stats))


def main():
    release_directory, archive = (Path(argument).absolute() for argument in sys.argv[1:])
    with (
        tempfile.TemporaryDirectory() as directory,
        pytest.MonkeyPatch.context() as monkeypatch,
        serve_portals(monkeypatch),
    ):
        build_project(project := DatasetProject(directory), release_directory)
        (project.directory / ".carrot/hooks.log").unlink()
        delete_absolute_paths(project)
        write_stats(project.directory)
        write_archive(directory, archive)


if __name__ == "__main__":
    main()
