"""Time the main job against an earlier revision of carrot, in alternating runs.

python -m benchmarks.regression REVISION [SHAPE...]
"""

import compileall
import subprocess
import sys
from functools import partial
from pathlib import Path

import click

from benchmarks.harness import WORK_DIRECTORY, Measurement, measure_medians, print_row, remove_directories, time_command
from benchmarks.main_job import DUMP_SPECS, prepare_project

REPOSITORY = WORK_DIRECTORY.parents[1]


def export_revision(revision: str) -> Path:
    """Return a directory that holds the package `carrot` as it was at `revision`."""
    directory = WORK_DIRECTORY / "revisions" / revision
    remove_directories(directory)
    directory.mkdir(parents=True)
    command = ["git", "archive", revision, "carrot"]
    archive = subprocess.run(command, cwd=REPOSITORY, check=True, capture_output=True).stdout
    subprocess.run(["tar", "-x", "-C", directory], input=archive, check=True)
    compileall.compile_dir(directory, quiet=1)
    return directory


def time_first_run(source_directory: Path, project_directory: Path) -> Measurement:
    remove_directories(project_directory / "carrot", project_directory / ".carrot")
    # -P keeps the output directory, which is also named carrot, off the import path.
    command = ["env", f"PYTHONPATH={source_directory}", sys.executable, "-P", "-m", "carrot"]
    return time_command([*command, "etl", "--config", "config.yml"], project_directory)


@click.command()
@click.argument("revision")
@click.argument("shapes", nargs=-1, type=click.Choice(list(DUMP_SPECS)))
@click.option("--runs", "run_count", default=7, show_default=True)
def main(revision: str, shapes: tuple[str, ...], run_count: int) -> None:
    source_directories = (REPOSITORY, export_revision(revision))
    print_row("Shape", "Seconds", "MB", f"Seconds at {revision}", f"MB at {revision}", "Ratio")
    for name in shapes or ("hospital",):
        directory = prepare_project(DUMP_SPECS[name])
        new, old = measure_medians(
            run_count, *(partial(time_first_run, source, directory) for source in source_directories)
        )
        columns = (f"{result.seconds:.2f} | {result.peak_megabytes:.0f}" for result in (new, old))
        print_row(name, *columns, f"{new.seconds / old.seconds:.3f}")


if __name__ == "__main__":
    main()
