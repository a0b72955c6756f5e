"""Time incremental runs after a full run of the hospital dump, in the default split layout.

python -m benchmarks.changes
"""

import os
import statistics
import subprocess
import time
from collections.abc import Callable
from dataclasses import replace
from itertools import count
from pathlib import Path

import click
import polars as pl

from benchmarks.harness import (
    CARROT_EXECUTABLE,
    WORK_DIRECTORY,
    Command,
    Measurement,
    measure_median,
    measure_medians,
    print_row,
    remove_directories,
    time_command,
)
from benchmarks.hospital import DumpSpec, write_dump
from benchmarks.main_job import prepare_project

ETL_COMMAND: Command = [CARROT_EXECUTABLE, "etl", "--config", "config.yml"]
# A generated dump about existing persons gives them new dates of birth, which would otherwise be quarantined.
CONFIG = "transform:\n  data: {input: dumps, rules: rules.json, output: omop, expect: {max_birth_changes: 100%}}\n"
SMALL_DUMP_ROWS = 1000
# A file older than this has a trusted stat signature, so carrot does not hash it again.
FILE_STABILITY_SECONDS = 2.5


class IncrementalProject:
    """A project that starts with one hospital dump, and to which further dumps can be added."""

    def __init__(self, spec: DumpSpec, name: str) -> None:
        self.spec, self.directory, self._dump_numbers = spec, WORK_DIRECTORY / name, count(2)
        remove_directories(self.directory)
        (self.directory / "dumps").mkdir(parents=True)
        (self.directory / "dumps/d1").symlink_to(prepare_project(spec) / "dump")
        (self.directory / "rules.json").symlink_to(prepare_project(spec) / "rules.json")
        (self.directory / "config.yml").write_text(CONFIG)

    def time_full_run(self) -> Measurement:
        remove_directories(self.directory / "omop", self.directory / ".carrot")
        return self.time_run()

    def time_run(self) -> Measurement:
        return time_command(ETL_COMMAND, self.directory)

    def add_dump(self, row_count: int, has_existing_persons: bool = False) -> None:
        dump_number = next(self._dump_numbers)
        person_ids = pl.read_csv(self.directory / "dumps/d1/patients.csv")[:, 0] if has_existing_persons else None
        write_dump(self.directory / "staging", replace(self.spec, rows=row_count, seed=dump_number), person_ids)
        (self.directory / "staging").rename(self.directory / f"dumps/d{dump_number}")

    def time_new_dump(self, row_count: int, has_existing_persons: bool = False) -> Measurement:
        self.add_dump(row_count, has_existing_persons)
        return self.time_run()

    def count_logged_builds(self) -> int:
        log = (self.directory / "carrot.log").read_text()
        if " - ERROR - " in log:
            raise SystemExit(f"The daemon failed. See {self.directory / 'carrot.log'}.")
        return log.count(" - Built ")

    def time_daemon_update(self) -> Measurement:
        """Measure the time from a new dump's arrival until it is published, and the daemon's RSS afterwards."""
        build_count = self.count_logged_builds()
        self.add_dump(SMALL_DUMP_ROWS)
        start = time.perf_counter()
        while self.count_logged_builds() == build_count:
            time.sleep(0.02)
        seconds, pid = time.perf_counter() - start, int((self.directory / "etl.pid").read_text())
        time.sleep(0.1)
        resident_page_count = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
        return Measurement(seconds, resident_page_count * os.sysconf("SC_PAGE_SIZE") / 2**20)

    def time_daemon_updates(self, dump_count: int) -> list[Measurement]:
        subprocess.run([*ETL_COMMAND, "--daemon"], cwd=self.directory, check=True, capture_output=True)
        try:
            while "up to date" not in (self.directory / "carrot.log").read_text():
                time.sleep(0.1)
            return [self.time_daemon_update() for _ in range(dump_count)]
        finally:
            subprocess.run([*ETL_COMMAND, "stop"], cwd=self.directory, check=True, capture_output=True)


@click.command()
@click.option("--rows", "row_count", default=DumpSpec.rows)
@click.option("--dumps", "dump_count", default=500, help="Number of small dumps to deliver to the daemon in sequence.")
@click.option("--runs", "run_count", default=5)
def main(row_count: int, dump_count: int, run_count: int) -> None:
    project, baseline_project = (
        IncrementalProject(DumpSpec(rows=row_count), name) for name in ("changes", "changes-in-full")
    )
    time.sleep(FILE_STABILITY_SECONDS)
    project.time_run()

    def compare_with_full_run(case: str, measure: Callable[[], Measurement]) -> None:
        """Alternate `measure` with a full run, because the machine's speed drifts."""
        full_seconds, case_seconds = (
            measurement.seconds for measurement in measure_medians(run_count, baseline_project.time_full_run, measure)
        )
        print_row(
            case, f"{case_seconds:.2f}", f"{case_seconds / full_seconds:.1%} of a full run of {full_seconds:.2f} s"
        )

    print_row("Case", "Seconds", "")
    print_row(*["---"] * 3)
    compare_with_full_run("Nothing to do", project.time_run)
    compare_with_full_run("A dump of 1%, about new people", lambda: project.time_new_dump(row_count // 100))
    compare_with_full_run("A dump of 1%, about known people", lambda: project.time_new_dump(row_count // 100, True))
    remove_directories(baseline_project.directory)
    early_seconds = measure_median(run_count, lambda: project.time_new_dump(SMALL_DUMP_ROWS)).seconds
    print_row("A small dump", f"{early_seconds:.2f}", "")

    updates, sample_size = project.time_daemon_updates(dump_count), max(dump_count // 10, 1)
    for case, sample in (
        (f"first {sample_size}", updates[:sample_size]),
        (f"last {sample_size}", updates[-sample_size:]),
    ):
        seconds = statistics.median(update.seconds for update in sample)
        megabytes = statistics.median(update.peak_megabytes for update in sample)
        print_row(f"A small dump on the daemon, {case}", f"{seconds:.2f}", f"{megabytes:.0f} MB resident")
    late_seconds = measure_median(run_count, lambda: project.time_new_dump(SMALL_DUMP_ROWS)).seconds
    print_row(
        f"A small dump after {dump_count} more",
        f"{late_seconds:.2f}",
        f"{late_seconds / early_seconds:.2f}x the early time",
    )
    remove_directories(project.directory)


if __name__ == "__main__":
    main()
