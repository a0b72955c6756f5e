"""Time the main job on other input formats and layouts, against the same rows as plain CSV files.

python -m benchmarks.inputs [CASE...]
"""

import shutil
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import click
import polars as pl
import yaml

from benchmarks.changes import ETL_COMMAND
from benchmarks.harness import (
    WORK_DIRECTORY,
    Measurement,
    measure_medians,
    print_ratio,
    print_row,
    remove_directories,
    time_command,
)
from benchmarks.hospital import DumpSpec
from benchmarks.main_job import prepare_project

DUMP_COUNT = 1000
NOTE = "Seen in clinic; no change, review in six weeks. " * 40


def write_gzip(frame: pl.DataFrame, path: Path) -> None:
    frame.write_csv(path.with_suffix(".csv.gz"), compression="gzip")


def write_parquet(frame: pl.DataFrame, path: Path) -> None:
    frame.write_parquet(path.with_suffix(".parquet"))


def write_workbook(frame: pl.DataFrame, path: Path) -> None:
    frame.write_excel(path.with_suffix(".xlsx"))


def write_wide_csv(frame: pl.DataFrame, path: Path) -> None:
    frame.with_columns(pl.lit(index % 97).alias(f"extra_{index}") for index in range(1000)).write_csv(path)


def write_csv_with_notes(frame: pl.DataFrame, path: Path) -> None:
    frame.with_columns(note=pl.lit(f"{NOTE}\nSigned")).write_csv(path)


def write_many_dumps(frame: pl.DataFrame, path: Path) -> None:
    for index, dump_frame in enumerate(frame.iter_slices(-(-len(frame) // DUMP_COUNT))):
        (directory := path.parent / f"d{index}").mkdir(exist_ok=True)
        dump_frame.write_csv(directory / path.name)


def write_duckdb(frame: pl.DataFrame, path: Path) -> None:
    import duckdb

    with duckdb.connect(path.with_name("source.duckdb")) as connection:
        connection.from_arrow(frame.to_arrow()).create(path.stem)


def write_plain_csv(frame: pl.DataFrame, path: Path) -> None:
    frame.write_csv(path)


# By case name: the row count, and the function that writes one source table.
CASES: dict[str, tuple[int, Callable[[pl.DataFrame, Path], None]]] = {
    "gzip": (2_000_000, write_gzip),
    "parquet": (2_000_000, write_parquet),
    "duckdb": (2_000_000, write_duckdb),
    "xlsx": (200_000, write_workbook),
    "1000-columns": (200_000, write_wide_csv),
    "long-text": (200_000, write_csv_with_notes),
    "1000-dumps": (2_000_000, write_many_dumps),
    "cluster": (10_000_000, write_plain_csv),
}


def write_case(name: str, directory: Path) -> None:
    row_count, write_table = CASES[name]
    source_directory = prepare_project(DumpSpec(rows=row_count))
    (directory / "in").mkdir(parents=True, exist_ok=True)
    for path in (source_directory / "dump").iterdir():
        write_table(pl.read_csv(path, infer_schema=False), directory / "in" / path.name)
    shutil.copy(source_directory / "rules.json", directory)
    input_path = "in/source.duckdb" if name == "duckdb" else "in"
    item = {"input": input_path, "rules": "rules.json", "output": "carrot", "merge_output": True}
    settings = {"cluster": "local"} if name == "cluster" else {}
    (directory / "config.yml").write_text(yaml.safe_dump({"settings": settings, "transform": {"data": item}}))


def time_first_run(directory: Path) -> Measurement:
    remove_directories(directory / "carrot", directory / ".carrot")
    return time_command(ETL_COMMAND, directory)


@click.command()
@click.argument("cases", nargs=-1, type=click.Choice(list(CASES)))
@click.option("--runs", "run_count", default=3)
def main(cases: tuple[str, ...], run_count: int) -> None:
    print_row("Case", "Seconds", "Peak MB", "Plain run's seconds", "Time ratio")
    print_row(*["---"] * 5)
    for name in cases or CASES:
        directory, row_count = WORK_DIRECTORY / f"inputs-{name}", CASES[name][0]
        if not (directory / "config.yml").exists():
            # Use a subprocess, because each timed command inherits the peak RSS of this process.
            with ProcessPoolExecutor(1) as pool:
                pool.submit(write_case, name, directory).result()
        measurement, baseline = measure_medians(
            run_count,
            *(partial(time_first_run, path) for path in (directory, prepare_project(DumpSpec(rows=row_count)))),
        )
        print_ratio(f"{name}, {row_count:,} rows", [(measurement, baseline)])


if __name__ == "__main__":
    main()
