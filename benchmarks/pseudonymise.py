"""Time `pseudonymise csv` against co-connect-pseudonymise, and check that their outputs are identical.

python -m benchmarks.pseudonymise
"""

import filecmp
from functools import partial

import click

from benchmarks.harness import (
    CARROT_EXECUTABLE,
    install_peer,
    measure_median,
    print_row,
    remove_directories,
    time_command,
)
from benchmarks.main_job import DUMP_SPECS, prepare_project

CASES = [("small", "patients.csv"), ("small", "diagnoses.csv"), ("hospital", "labs.csv"), ("hospital", "diagnoses.csv")]


@click.command()
@click.option("--runs", "run_count", default=3)
def main(run_count: int) -> None:
    bin_by_output = {"carrot-output": CARROT_EXECUTABLE.parent, "peer-output": install_peer("co-connect-pseudonymise")}
    print_row("File", "MB", "Seconds", "Peak MB", "vs co-connect-pseudonymise")
    print_row(*["---"] * 5)
    for spec_name, file_name in CASES:
        directory = prepare_project(DUMP_SPECS[spec_name])
        arguments = ["csv", "--salt", "12345", "--id", "patient_id", f"dump/{file_name}", "-o"]
        carrot, peer = (
            measure_median(
                run_count, partial(time_command, [bin_directory / "pseudonymise", *arguments, output], directory)
            )
            for output, bin_directory in bin_by_output.items()
        )
        if not filecmp.cmp(
            directory / "carrot-output" / file_name, directory / "peer-output" / file_name, shallow=False
        ):
            raise SystemExit(f"The two tools wrote different files for {file_name}.")
        remove_directories(*(directory / output for output in bin_by_output))
        file_megabytes = (directory / "dump" / file_name).stat().st_size / 1e6
        ratio = f"{peer.seconds / carrot.seconds:.1f}x"
        print_row(file_name, f"{file_megabytes:.1f}", f"{carrot.seconds:.2f}", f"{carrot.peak_megabytes:.0f}", ratio)


if __name__ == "__main__":
    main()
