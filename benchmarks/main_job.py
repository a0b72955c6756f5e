"""Time the main job against carrot-transform and an equivalent DuckDB script.

python -m benchmarks.main_job [SHAPE...]
"""

import subprocess
import sys
from dataclasses import asdict, replace
from pathlib import Path

import click

from benchmarks import duckdb_mapping
from benchmarks.harness import (
    CARROT_EXECUTABLE,
    WORK_DIRECTORY,
    Command,
    Measurement,
    count_rows,
    install_peer,
    measure_medians,
    print_row,
    remove_directories,
    time_command,
)
from benchmarks.hospital import DumpSpec

DUMP_SPECS = {
    "hospital": DumpSpec(),
    "small": DumpSpec(rows=100_000),
    "hashed-ids": DumpSpec(hashed_ids=True),
    "50k-rules": DumpSpec(diagnosis_codes=35_000, drug_codes=15_000),
    "100x-rules": DumpSpec(diagnosis_codes=61_000, drug_codes=26_000),
    "100x-rules-no-data": DumpSpec(rows=1000, diagnosis_codes=61_000, drug_codes=26_000),
    "200-columns": DumpSpec(rows=1_000_000, symptom_columns=200, lab_columns=200),
    "v2": DumpSpec(rules_version=2),
    "75mb-v2": DumpSpec(diagnosis_codes=170_000, drug_codes=75_000, rules_version=2),
}
EVENT_TABLES = ("condition_occurrence", "drug_exposure", "observation", "measurement")
CONFIG = """
transform:
  data:
    - {input: dump, rules: rules.json, output: carrot, merge_output: true}
"""
DUCKDB_SCRIPT = "import duckdb; duckdb.connect().execute(open('mapping.sql').read())"


def prepare_project(spec: DumpSpec) -> Path:
    """Return the directory of the project for `spec`. Generate the project if it does not exist."""
    directory = WORK_DIRECTORY / "-".join(str(int(value)) for value in asdict(spec).values())
    if not (directory / "config.yml").exists():
        options = [
            f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}")
            for name, value in asdict(spec).items()
            if value is not False
        ]
        # Use a subprocess, because each timed command inherits the peak RSS of this process.
        subprocess.run([sys.executable, "-m", "benchmarks.hospital", directory, *options], check=True)
        (directory / "config.yml").write_text(CONFIG)
    return directory


def time_carrot(directory: Path) -> Measurement:
    remove_directories(directory / "carrot", directory / ".carrot")
    return time_command([CARROT_EXECUTABLE, "etl", "--config", "config.yml"], directory)


def time_duckdb(directory: Path, spec: DumpSpec) -> Measurement:
    remove_directories(directory / "duckdb")
    (directory / "duckdb").mkdir()
    (directory / "mapping.sql").write_text(duckdb_mapping.build_mapping_sql(spec, directory))
    return time_command([install_peer("duckdb") / "python", "-P", "-c", DUCKDB_SCRIPT], directory)


def time_carrot_transform(directory: Path) -> Measurement:
    remove_directories(directory / "transform")
    (directory / "transform").mkdir()
    command: Command = [
        install_peer("carrot-transform==0.7.5") / "carrot-transform",
        *("run", "v1", "--inputs", "dump", "--rules-file", "rules.json"),
        *("--person", "patients", "--output", "transform"),
    ]
    return time_command(command, directory)


def count_events_and_delete(directory: Path) -> list[int]:
    counts = [count_rows(directory / f"{table}.tsv") for table in EVENT_TABLES]
    remove_directories(directory)
    return counts


def estimate_carrot_transform_seconds(spec: DumpSpec, max_rows: int, expected: list[int]) -> float:
    """Time carrot-transform. Above `max_rows`, extrapolate from two smaller runs, so start-up is counted once."""
    if spec.rows <= max_rows:
        seconds = time_carrot_transform(prepare_project(spec)).seconds
        if (counts := count_events_and_delete(prepare_project(spec) / "transform")) != expected:
            raise SystemExit(f"carrot wrote {expected} events, and carrot-transform {counts}.")
        return seconds
    small_spec, large_spec = (replace(spec, rows=row_count) for row_count in (max_rows // 10, max_rows))
    small_seconds, large_seconds = (
        time_carrot_transform(prepare_project(sample_spec)).seconds for sample_spec in (small_spec, large_spec)
    )
    seconds_per_row = (large_seconds - small_seconds) / (large_spec.rows - small_spec.rows)
    return large_seconds + seconds_per_row * (spec.rows - large_spec.rows)


def compare_tools(name: str, run_count: int, slice_rows: int) -> None:
    spec = DUMP_SPECS[name]
    directory = prepare_project(spec)
    carrot, duckdb = measure_medians(run_count, lambda: time_carrot(directory), lambda: time_duckdb(directory, spec))
    expected_counts = count_events_and_delete(directory / "carrot")
    remove_directories(directory / ".carrot")
    if (counts := count_events_and_delete(directory / "duckdb")) != expected_counts:
        raise SystemExit(f"carrot wrote {expected_counts} events, and the DuckDB script {counts}.")
    ratio = "not run"
    # Only carrot-transform's v1 mode is compared, because it needs no additional files.
    if slice_rows and spec.rules_version == 1:
        speedup = estimate_carrot_transform_seconds(spec, slice_rows, expected_counts) / carrot.seconds
        ratio = f"{'about ' if spec.rows > slice_rows else ''}{speedup:.0f}x"
    print_row(
        name,
        f"{spec.rows:,}",
        f"{carrot.seconds:.2f}",
        f"{carrot.cpu_seconds:.1f}",
        f"{carrot.peak_megabytes:.0f}",
        f"{duckdb.seconds / carrot.seconds:.2f}x",
        ratio,
    )


@click.command()
@click.argument("shapes", nargs=-1, type=click.Choice(list(DUMP_SPECS)))
@click.option("--runs", "run_count", default=5, help="Number of runs of carrot and of DuckDB. The median is reported.")
@click.option(
    "--slice-rows", default=200_000, help="The maximum number of rows that carrot-transform maps. 0 skips it."
)
def main(shapes: tuple[str, ...], run_count: int, slice_rows: int) -> None:
    """Print a table of times and ratios, for all shapes or the named ones."""
    print_row("Shape", "Rows", "Seconds", "CPU seconds", "Peak MB", "vs DuckDB script", "vs carrot-transform")
    print_row(*["---"] * 7)
    for name in shapes or DUMP_SPECS:
        compare_tools(name, run_count, slice_rows)


if __name__ == "__main__":
    main()
