"""A pipeline that both carrot and dagster-odp can run: two downloads, two loads, a query and an export."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import duckdb
import yaml

from benchmarks.harness import WORK_DIRECTORY

READINGS_QUERY = """
SELECT 'ST' || lpad((range // 31)::text, 9, '0') AS station,
    chr(65 + (range // 31 % 26)::int) || chr(65 + (range // 806 % 8)::int) AS country,
    DATE '2024-01-01' + (range % 31)::int AS day,
    hash(range, 1) % 400 / 10 AS high, hash(range, 2) % 300 / 10 - 15 AS low,
    hash(range, 3) % 350 / 10 - 5 AS mean, hash(range, 4) % 200 / 10 AS rain,
    CASE WHEN range % 9 = 0 THEN hash(range, 5) % 90 / 10 END AS snow
FROM range({rows})
"""
COUNTRIES_QUERY = "SELECT DISTINCT country AS code, 'Country ' || country AS name FROM '{readings}'"
DAILY_QUERY = """CREATE OR REPLACE TABLE daily AS
SELECT code, name, day, avg(high) AS high, avg(low) AS low, avg(mean) AS mean, sum(rain) AS rain,
    sum(snow) AS snow, count(DISTINCT station) AS stations
FROM readings LEFT JOIN countries ON country = code GROUP BY code, name, day"""
PLAIN_SQL_SCRIPT = """import sys, duckdb
with duckdb.connect("data/weather.db") as database:
    for table in ("readings", "countries"):
        [file] = [name for name in sys.argv[1:] if table in name]
        database.execute(f"CREATE TABLE {{table}} AS FROM '{{file}}'")
    database.execute({daily!r})
    database.execute("COPY daily TO 'data/daily.csv'")
"""
# The job runs in one process, which is dagster-odp's faster mode.
DAGSTER_SCRIPT = """import shutil, urllib.request
from dagster_odp import build_definitions
from dagster_odp.tasks.manager import BaseTask, odp_task

@odp_task("url_file_download")
class Download(BaseTask):
    source_url: str
    destination_file_path: str

    def run(self):
        with open(self.destination_file_path, "wb") as file:
            shutil.copyfileobj(urllib.request.urlopen(self.source_url), file)
        return {}

assert build_definitions("odp").get_job_def("weather").execute_in_process().success
"""


class QuietHandler(SimpleHTTPRequestHandler):
    def log_message(self, format: str, *args: Any) -> None:
        pass


def prepare_sources(row_count: int) -> Path:
    directory = WORK_DIRECTORY / f"weather-{row_count}"
    if not (directory / "countries.csv").exists():
        directory.mkdir(parents=True, exist_ok=True)
        for name in ("readings.parquet", "readings.csv"):
            duckdb.execute(f"COPY ({READINGS_QUERY.format(rows=row_count)}) TO '{directory / name}'")
        countries_query = COUNTRIES_QUERY.format(readings=directory / "readings.parquet")
        duckdb.execute(f"COPY ({countries_query}) TO '{directory}/countries.csv'")
    return directory


@contextmanager
def serve_directory(directory: Path) -> Iterator[str]:
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(QuietHandler, directory=directory)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def write_project(directory: Path, url: str, readings_file: str) -> None:
    def make_asset(key: str, task_type: str, *parents: str, **params: str) -> dict[str, Any]:
        return {"asset_key": key, "task_type": task_type, "depends_on": list(parents), "params": params}

    assets = []
    for table, name, *extra_parents in (("readings", readings_file), ("countries", "countries.csv", "readings")):
        file = f"data/{name}"
        assets += [
            make_asset(f"get_{table}", "url_file_download", source_url=f"{url}/{name}", destination_file_path=file),
            make_asset(
                table,
                "file_to_duckdb",
                f"get_{table}",
                *extra_parents,
                source_file_uri=file,
                destination_table_id=table,
            ),
        ]
    assets += [
        make_asset("daily", "duckdb_query", "countries", query=DAILY_QUERY),
        make_asset(
            "export", "duckdb_table_to_file", "daily", source_table_id="daily", destination_file_uri="data/daily.csv"
        ),
    ]
    jobs = [{"job_id": "weather", "asset_selection": ["*export"]}]
    duckdb_resource = {"resource_kind": "duckdb", "params": {"database_path": "data/weather.db"}}
    (directory / "odp/workflows").mkdir(parents=True, exist_ok=True)
    for name, text in {
        "odp/workflows/weather.yaml": yaml.safe_dump({"assets": assets, "jobs": jobs}),
        "odp/dagster_config.yaml": yaml.safe_dump({"resources": [duckdb_resource]}),
        "config.yml": "include: [odp/**/*.yaml]\n",
        "peer.py": DAGSTER_SCRIPT,
        "bare.py": PLAIN_SQL_SCRIPT.format(daily=DAILY_QUERY),
    }.items():
        (directory / name).write_text(text)
