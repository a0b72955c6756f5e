"""Time each command on a small and a large OMOP output, against a full run of the large one.

python -m benchmarks.commands
"""

import statistics
import time
from collections import defaultdict

import click

from benchmarks.changes import ETL_COMMAND, FILE_STABILITY_SECONDS, IncrementalProject
from benchmarks.harness import CARROT_EXECUTABLE, Command, print_row, remove_directories, time_command
from benchmarks.hospital import DumpSpec

RUN_MAP: Command = [CARROT_EXECUTABLE, "run", "map", "--rules", "rules.json", "dumps/d1", "--state-dir", "scratch"]
PART_NAME = "drug_exposure.d1.prescriptions"
# The order matters: each command needs the state that the previous ones leave.
COMMANDS: dict[str, Command] = {
    **{name: [*ETL_COMMAND, name] for name in ("plan", "status", "validate", "stop", "docs")},
    **{name: [*ETL_COMMAND, name] for name in ("check-tables", "quality", "report", "create-tables")},
    "delete-tables --list": [*ETL_COMMAND, "delete-tables", "--list"],
    "delete-tables PART": [*ETL_COMMAND, "delete-tables", PART_NAME],
    "delete-tables --restore": [*ETL_COMMAND, "delete-tables", PART_NAME, "--restore"],
    "clean-tables": [*ETL_COMMAND, "clean-tables"],
    "a run after that": ETL_COMMAND,
    "run map": [*RUN_MAP, "--output-folder", "scratch/omop"],
    "run map, to Parquet": [*RUN_MAP, "--output-folder", "scratch/omop", "--output-format", "parquet"],
    "--help": [CARROT_EXECUTABLE, "--help"],
    "init": [CARROT_EXECUTABLE, "init", "scratch"],
    "schema": [CARROT_EXECUTABLE, "schema"],
    "completion": [CARROT_EXECUTABLE, "completion", "bash"],
}
FULL_RUN_CASE = "a full run"


def time_commands(row_count: int, run_count: int) -> dict[str, float]:
    project, durations_by_case = IncrementalProject(DumpSpec(rows=row_count), "commands"), defaultdict(list)
    time.sleep(FILE_STABILITY_SECONDS)
    for _ in range(run_count):
        durations_by_case[FULL_RUN_CASE].append(project.time_full_run().seconds)
        for name, command in COMMANDS.items():
            durations_by_case[name].append(time_command(command, project.directory).seconds)
            remove_directories(project.directory / "scratch")
    remove_directories(project.directory)
    return {name: statistics.median(durations) for name, durations in durations_by_case.items()}


@click.command()
@click.option("--rows", "row_count", default=DumpSpec.rows)
@click.option("--runs", "run_count", default=3)
def main(row_count: int, run_count: int) -> None:
    small_seconds, large_seconds = (time_commands(dump_rows, run_count) for dump_rows in (1000, row_count))
    print_row("Command", "Seconds, 1,000 rows", f"Seconds, {row_count:,}", "Time of a full run")
    print_row(*["---"] * 4)
    for name, seconds in large_seconds.items():
        print_row(
            name, f"{small_seconds[name]:.2f}", f"{seconds:.2f}", f"{seconds / large_seconds[FULL_RUN_CASE]:.2f}x"
        )


if __name__ == "__main__":
    main()
