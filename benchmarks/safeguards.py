"""Time opt-outs, `forget` and the quarantine guards on the main job's data.

python -m benchmarks.safeguards [CASE...]
"""

import shutil
import statistics
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import click
import polars as pl
import yaml

from benchmarks.changes import ETL_COMMAND
from benchmarks.harness import (
    WORK_DIRECTORY,
    Command,
    Measurement,
    measure_medians,
    print_row,
    remove_directories,
    time_command,
)
from benchmarks.hospital import DumpSpec, write_dump
from benchmarks.main_job import prepare_project

PROJECTS_DIRECTORY = WORK_DIRECTORY / "safeguards"
ID_COLUMN = "patient_id"
# These counts apply at the default row count, and scale with `--rows`.
OPT_OUT_COUNT, FORGOTTEN_COUNT = 100_000, 1_000


def run_in_child(function: Callable[..., None], *arguments: object) -> None:
    """Call `function` in a subprocess, because each timed command inherits the peak RSS of this process."""
    with ProcessPoolExecutor(1) as pool:
        pool.submit(function, *arguments).result()


def read_person_ids(spec: DumpSpec) -> pl.Series:
    return pl.read_csv(prepare_project(spec) / "dump/patients.csv", infer_schema=False)[ID_COLUMN]


def write_id_sample(spec: DumpSpec, id_count: int, path: Path) -> None:
    read_person_ids(spec).sample(id_count, seed=1).to_frame().write_csv(path)


def write_later_dump(spec: DumpSpec, directory: Path) -> None:
    """Write a dump with 1% of the rows, about existing persons whose attributes are unchanged."""
    later_spec = replace(spec, rows=spec.rows // 100, seed=2)
    patients = pl.read_csv(prepare_project(spec) / "dump/patients.csv", infer_schema=False)
    patients = patients.sample(later_spec.person_count, seed=2)
    write_dump(directory, later_spec, patients[ID_COLUMN])
    patients.write_csv(directory / "patients.csv")


def write_second_snapshot(spec: DumpSpec, directory: Path) -> None:
    """Copy the first dump. Each file repeats its first row, so that its content is new."""
    shutil.copytree(prepare_project(spec) / "dump", directory)
    for path in directory.iterdir():
        with path.open("rb") as source, path.open("ab") as target:
            source.readline()
            target.write(source.readline())


def create_project(name: str, spec: DumpSpec, **item_keys: object) -> Path:
    directory = PROJECTS_DIRECTORY / name
    remove_directories(directory)
    (directory / "dumps").mkdir(parents=True)
    (directory / "dumps/d1").symlink_to(prepare_project(spec) / "dump")
    item = {"input": "dumps", "rules": str(prepare_project(spec) / "rules.json"), "output": "omop"}
    (directory / "config.yml").write_text(yaml.safe_dump({"transform": {"data": item | item_keys}}))
    return directory


def delete_results(directory: Path) -> None:
    remove_directories(directory / "omop", directory / ".carrot")


def time_full_run(directory: Path) -> Measurement:
    delete_results(directory)
    return time_command(ETL_COMMAND, directory)


def scale_count(default_count: int, spec: DumpSpec) -> int:
    return max(1, default_count * spec.rows // DumpSpec.rows)


def print_comparison(case: str, seconds: float, megabytes: float, baseline_seconds: float) -> None:
    ratio = f"{seconds / baseline_seconds:.1%}"
    print_row(case, f"{seconds:.3f}", f"{megabytes:.0f}", f"{baseline_seconds:.2f}", ratio)


def compare_opt_outs(spec: DumpSpec, run_count: int) -> None:
    id_count = scale_count(OPT_OUT_COUNT, spec)
    setting = {"file": "optouts.csv", "column": ID_COLUMN}
    directories = (
        create_project("opt-outs", spec, merge_output=True, exclude_persons=setting),
        create_project("baseline", spec, merge_output=True),
    )
    run_in_child(write_id_sample, spec, id_count, directories[0] / "optouts.csv")
    with_opt_outs, baseline = measure_medians(run_count, *(partial(time_full_run, path) for path in directories))
    case = f"A full run with {id_count:,} opt-outs, against one with no list"
    print_comparison(case, with_opt_outs.seconds, with_opt_outs.peak_megabytes, baseline.seconds)


def compare_forget(spec: DumpSpec, run_count: int) -> None:
    id_count = scale_count(FORGOTTEN_COUNT, spec)
    directory = create_project("forget", spec, merge_output=True)
    run_in_child(write_id_sample, spec, id_count, directory / "ids.csv")
    command: Command = [*ETL_COMMAND, "forget", "--ids-from", "ids.csv", "--yes"]
    full_run, forget = measure_medians(
        run_count, partial(time_full_run, directory), partial(time_command, command, directory)
    )
    case = f"`forget` of {id_count:,} people, against a full run"
    print_comparison(case, forget.seconds, forget.peak_megabytes, full_run.seconds)


def time_guards(directory: Path, later_dump: Path | None) -> tuple[float, Measurement]:
    """Return the seconds inside `DumpGuards` and the measurement of the run, for the first dump or `later_dump`."""
    delete_results(directory)
    link, result_path = directory / "dumps/d2", directory / "guard_seconds.txt"
    link.unlink(missing_ok=True)
    if later_dump:
        subprocess.run(ETL_COMMAND, cwd=directory, check=True, capture_output=True)
        link.symlink_to(later_dump)
    driver: Command = [sys.executable, "-m", "benchmarks.guard_timer", result_path]
    measurement = time_command(["env", f"PYTHONPATH={WORK_DIRECTORY.parents[1]}", *driver, *ETL_COMMAND[1:]], directory)
    return float(result_path.read_text()), measurement


def compare_guards(spec: DumpSpec, run_count: int) -> None:
    for description, mode, write_second_dump in (
        ("a full run", "additive", None),
        ("a dump of 1% about known people", "additive", write_later_dump),
        ("a second full snapshot", "snapshot", write_second_snapshot),
    ):
        directory, later_dump = create_project("guards", spec, dumps=mode), None
        if write_second_dump:
            later_dump = directory / "later"
            run_in_child(write_second_dump, spec, later_dump)
        results = [time_guards(directory, later_dump) for _ in range(run_count)]
        print_comparison(
            f"The guards in {description}, against that run",
            statistics.median(seconds for seconds, _ in results),
            max(measurement.peak_megabytes for _, measurement in results),
            statistics.median(measurement.seconds for _, measurement in results),
        )


CASES = {"opt-outs": compare_opt_outs, "forget": compare_forget, "guards": compare_guards}


@click.command()
@click.argument("cases", nargs=-1, type=click.Choice(list(CASES)))
@click.option("--rows", "row_count", default=DumpSpec.rows, show_default=True)
@click.option("--runs", "run_count", default=5, show_default=True)
def main(cases: tuple[str, ...], row_count: int, run_count: int) -> None:
    print_row("Case", "Seconds", "Peak MB", "Baseline's seconds", "Ratio")
    print_row(*["---"] * 5)
    for name in cases or CASES:
        CASES[name](DumpSpec(rows=row_count), run_count)
        remove_directories(PROJECTS_DIRECTORY)


if __name__ == "__main__":
    main()
