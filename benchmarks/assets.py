"""Time pipelines of declared assets against dagster-odp and plain SQL.

python -m benchmarks.assets
"""

import sys
import time
from functools import partial
from pathlib import Path

import click
import yaml

from benchmarks.changes import ETL_COMMAND, FILE_STABILITY_SECONDS
from benchmarks.harness import (
    WORK_DIRECTORY,
    Command,
    Measurement,
    count_rows,
    install_dated_peer,
    measure_median,
    measure_medians,
    print_row,
    remove_directories,
    time_command,
)
from benchmarks.weather import prepare_sources, serve_directory, write_project


def compare_weather_pipeline(row_count: int, readings_file: str, run_count: int) -> None:
    directory, source_directory = WORK_DIRECTORY / "assets", prepare_sources(row_count)
    export_row_counts = set()

    def time_first_run(command: Command) -> Measurement:
        remove_directories(directory / "data", directory / ".carrot")
        (directory / "data").mkdir()
        measurement = time_command(command, directory)
        export_row_counts.add(count_rows(directory / "data/daily.csv"))
        return measurement

    commands: list[Command] = [
        ETL_COMMAND,
        [install_dated_peer("dagster-odp", "3.11", "2024-11-20") / "python", "peer.py"],
        [sys.executable, "bare.py", source_directory / readings_file, source_directory / "countries.csv"],
    ]
    with serve_directory(source_directory) as url:
        write_project(directory, url, readings_file)
        carrot, peer, plain_sql = measure_medians(
            run_count, *(partial(time_first_run, command) for command in commands)
        )
    if len(export_row_counts) > 1:
        raise SystemExit(f"The exports have {sorted(export_row_counts)} rows.")
    ratios = (f"{peer.seconds / carrot.seconds:.1f}x", f"{carrot.seconds / plain_sql.seconds:.2f}x")
    print_row(
        f"{row_count:,} rows of {Path(readings_file).suffix[1:]}",
        f"{carrot.seconds:.2f}",
        f"{carrot.peak_megabytes:.0f}",
        *ratios,
    )


def time_many_assets(asset_count: int, run_count: int) -> None:
    """Time chains of one load, two queries and one export. Each chain also reads the previous chain's table."""
    remove_directories(directory := WORK_DIRECTORY / "many-assets")
    directory.mkdir(parents=True)
    assets = []
    for index in range(asset_count // 4):
        (directory / f"{index}.csv").write_text(f"k,n\na,{index}\n")
        union_clause = f"UNION ALL SELECT k, n FROM raw_{index - 1}" if index else ""
        for key, task_type, params in (
            ("raw", "file_to_table", {"source_file_uri": f"{index}.csv", "destination_table_id": f"raw_{index}"}),
            ("both", "sql", {"query": f"CREATE TABLE both_{index} AS SELECT k, n FROM raw_{index} {union_clause}"}),
            ("sum", "sql", {"query": f"CREATE TABLE sum_{index} AS SELECT sum(n) AS n FROM both_{index}"}),
            ("out", "table_to_file", {"source_table_id": f"sum_{index}", "destination_file_uri": f"out/{index}.csv"}),
        ):
            assets.append({"asset_key": f"{key}_{index}", "task_type": task_type, "params": params})
    (directory / "config.yml").write_text(yaml.safe_dump({"assets": assets}))
    time.sleep(FILE_STABILITY_SECONDS)
    time_run = partial(time_command, ETL_COMMAND, directory)
    for case, measurement in (("from nothing", time_run()), ("nothing to do", measure_median(run_count, time_run))):
        print_row(
            f"{len(assets):,} assets, {case}", f"{measurement.seconds:.2f}", f"{measurement.peak_megabytes:.0f}", "", ""
        )


@click.command()
@click.argument("cases", nargs=-1, type=click.Choice(["small", "large", "csv", "many"]))
@click.option("--runs", "run_count", default=5)
def main(cases: tuple[str, ...], run_count: int) -> None:
    print_row("Case", "Seconds", "Peak MB", "vs dagster-odp", "Time of bare SQL")
    print_row(*["---"] * 5)
    benchmark_by_case = {
        "small": partial(compare_weather_pipeline, 100_000, "readings.parquet"),
        "large": partial(compare_weather_pipeline, 10_000_000, "readings.parquet"),
        "csv": partial(compare_weather_pipeline, 10_000_000, "readings.csv"),
        "many": partial(time_many_assets, 1000),
    }
    for case in cases or benchmark_by_case:
        benchmark_by_case[case](run_count)


if __name__ == "__main__":
    main()
