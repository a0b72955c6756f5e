"""Time each task on a small and a large input, against an equivalent standalone script.

python -m benchmarks.tasks [CASE...]
"""

import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np
import polars as pl
import yaml

from benchmarks.changes import ETL_COMMAND
from benchmarks.harness import (
    CARROT_EXECUTABLE,
    WORK_DIRECTORY,
    Command,
    Measurement,
    measure_medians,
    print_row,
    remove_directories,
    time_command,
)

LARGE_ROW_COUNT = 2_000_000
MODEL = """
site:
  tables:
    visits:
      columns: [{id: int}, country, {year: int}, {day: date}, {value: float}]
      primary_key: [id]
    silver: {create: {type: view, from: visits}, columns: [country, {half: {source: value / 2}}]}
    gold:
      create: {type: materialized view, from: silver, group by: [country]}
      columns: [country, {mean: {source: AVG(half)}}]
"""
MODEL_SQL = """
CREATE TABLE t (id int PRIMARY KEY, country text, year int, day date, value double);
INSERT INTO t FROM '../rows.csv';
CREATE TABLE gold AS SELECT country, avg(value / 2) FROM t GROUP BY ALL
"""
DATASET_SCRIPT = """
import duckdb, pandas as pd
rows = pd.read_csv("../countries.csv", engine="pyarrow")
rows.to_feather("meadow.feather")
rows["country"] = rows["country"].map({"USA": "United States", "Viet Nam": "Vietnam"})
assert rows.set_index(["country", "year"]).index.is_unique
for name in ("garden", "grapher"):
    rows.to_feather(f"{name}.feather")
duckdb.connect("bare.duckdb").execute("CREATE TABLE t AS FROM rows")
"""


@dataclass(frozen=True)
class Case:
    """One carrot command to time, and its baseline."""

    assets: list[dict[str, Any]]
    # Python source code that does the same work without carrot.
    baseline_script: str
    # The row count of the large input, as a fraction of LARGE_ROW_COUNT.
    row_fraction: float = 1
    command: Command = field(default_factory=lambda: ETL_COMMAND)


def make_asset(task_type: str, checks: object = (), **params: object) -> dict[str, Any]:
    return {"asset_key": task_type, "task_type": task_type, "params": params, "checks": checks or []}


def make_duckdb_script(sql: str) -> str:
    return f"import duckdb; duckdb.connect('bare.duckdb').execute({sql!r})"


def make_load_asset(file_name: str, checks: object = ()) -> dict[str, Any]:
    return make_asset("file_to_table", checks, source_file_uri=f"../{file_name}", destination_table_id="t")


def make_load_case(file_name: str, row_fraction: float = 1) -> Case:
    return Case(
        [make_load_asset(file_name)], make_duckdb_script(f"CREATE TABLE t AS FROM '../{file_name}'"), row_fraction
    )


def make_export_case(file_name: str) -> Case:
    export = make_asset("table_to_file", source_table_id="t", destination_file_uri=file_name)
    sql = f"CREATE TABLE t AS FROM '../rows.parquet'; COPY t TO '{file_name}'"
    return Case([make_load_asset("rows.parquet"), export], make_duckdb_script(sql))


CASES = {
    **{f"load-{suffix}": make_load_case(f"rows.{suffix}") for suffix in ("csv", "csv.gz", "jsonl", "parquet")},
    "load-1000-files": make_load_case("many/*.csv"),
    "load-1000-columns": make_load_case("wide.csv", 0.01),
    "load-long-text": make_load_case("long.csv", 0.1),
    "load-xlsx": Case(
        [make_load_asset("rows.xlsx")],
        "import polars; t = polars.read_excel('../rows.xlsx')\n" + make_duckdb_script("CREATE TABLE u AS FROM t"),
        0.1,
    ),
    **{f"export-{suffix}": make_export_case(f"out.{suffix}") for suffix in ("csv.gz", "jsonl", "parquet")},
    "checks": Case(
        [make_load_asset("rows.parquet", [{"unique": "id"}, {"not_null": "day"}])],
        make_duckdb_script("CREATE TABLE t AS FROM '../rows.parquet'; SELECT count(DISTINCT id), count(day) FROM t"),
    ),
    "model": Case(
        [make_asset("model", registry="../model.yml", inputs={"visits": "../rows.csv"})], make_duckdb_script(MODEL_SQL)
    ),
    "shell-command": Case(
        [make_asset("shell_command", command="sort ../rows.csv -o out", inputs="../rows.csv", outputs="out")],
        "import os; os.system('sort ../rows.csv -o out')",
    ),
    "dataset": Case([], DATASET_SCRIPT, command=[*ETL_COMMAND, "--grapher"]),
    "harmonize": Case(
        [],
        "import pandas; pandas.read_csv('../countries.csv', engine='pyarrow').country.unique()",
        command=[CARROT_EXECUTABLE, "harmonize", "../countries.csv", "country", "out.json", "--no-input"],
    ),
}


def write_inputs(directory: Path, row_count: int) -> None:
    generator = np.random.default_rng(1)
    frame = pl.select(
        id=pl.int_range(row_count),
        country=pl.Series(["USA", "Viet Nam"]).gather(np.arange(row_count) % 2),
        year=pl.int_range(row_count) // 2,
        day=pl.Series(generator.integers(10_000, 20_000, row_count)).cast(pl.Date),
        value=generator.uniform(0, 100, row_count).round(2),
    )
    (directory / "many").mkdir(parents=True, exist_ok=True)
    for index, file_frame in enumerate(frame.iter_slices(max(row_count // 1000, 100))):
        file_frame.write_csv(directory / f"many/{index}.csv")
    frame.write_csv(directory / "rows.csv")
    frame.write_csv(directory / "rows.csv.gz", compression="gzip")
    frame.write_ndjson(directory / "rows.jsonl")
    frame.write_parquet(directory / "rows.parquet")
    frame.select("country", "year", "value").write_csv(directory / "countries.csv")
    tenth_frame, hundredth_frame = (frame.head(max(row_count // divisor, 1000)) for divisor in (10, 100))
    tenth_frame.write_excel(directory / "rows.xlsx")
    tenth_frame.with_columns(note=pl.lit("No change, review. " * 100 + "\nSigned")).write_csv(directory / "long.csv")
    hundredth_frame.with_columns(pl.col("value").alias(f"v{index}") for index in range(1000)).write_csv(
        directory / "wide.csv"
    )
    (directory / "model.yml").write_text(MODEL)


def prepare_inputs(row_count: int) -> Path:
    if not ((directory := WORK_DIRECTORY / f"tasks-{row_count}") / "model.yml").exists():
        # Use a subprocess, because each timed command inherits the peak RSS of this process.
        with ProcessPoolExecutor(1) as pool:
            pool.submit(write_inputs, directory, row_count).result()
    return directory


def time_first_run(name: str, row_count: int, command: Command) -> Measurement:
    remove_directories(directory := prepare_inputs(row_count) / "run")
    directory.mkdir()
    if name == "dataset":
        subprocess.run(
            [CARROT_EXECUTABLE, "new", "dataset", "a/2024/b"], cwd=directory, check=True, capture_output=True
        )
        (directory / "snapshots/a/2024/b.py").unlink()
        (directory / "data/snapshots/a/2024").mkdir(parents=True)
        (directory / "data/snapshots/a/2024/b.csv").hardlink_to(directory / "../countries.csv")
    else:
        (directory / "config.yml").write_text(yaml.safe_dump({"assets": CASES[name].assets}))
    return time_command(command, directory)


@click.command()
@click.argument("cases", nargs=-1, type=click.Choice(list(CASES)))
@click.option("--runs", "run_count", default=3)
def main(cases: tuple[str, ...], run_count: int) -> None:
    print_row("Case", "Seconds, 1,000 rows", "Rows", "Seconds", "Peak MB", "Time of the bare script")
    print_row(*["---"] * 6)
    for name in cases or CASES:
        case = CASES[name]
        small, large, baseline = measure_medians(
            run_count,
            partial(time_first_run, name, 1000, case.command),
            partial(time_first_run, name, LARGE_ROW_COUNT, case.command),
            partial(time_first_run, name, LARGE_ROW_COUNT, [sys.executable, "-c", case.baseline_script]),
        )
        columns = (f"{large.seconds:.2f}", f"{large.peak_megabytes:.0f}", f"{large.seconds / baseline.seconds:.2f}x")
        print_row(name, f"{small.seconds:.2f}", f"{LARGE_ROW_COUNT * case.row_fraction:,.0f}", *columns)


if __name__ == "__main__":
    main()
