"""Time the main job on 100 million rows and 6 million persons, against a tenth of that size.

python -m benchmarks.scaling
"""

from benchmarks.harness import measure_median, print_row, remove_directories
from benchmarks.hospital import DumpSpec
from benchmarks.main_job import prepare_project, time_carrot


def main() -> None:
    baseline_directory = prepare_project(DumpSpec())
    large_directory = prepare_project(DumpSpec(rows=10 * DumpSpec.rows))
    baseline, measurement = measure_median(3, lambda: time_carrot(baseline_directory)), time_carrot(large_directory)
    remove_directories(large_directory / "carrot", large_directory / ".carrot")
    print_row("Seconds", "Peak MB", "Seconds for a tenth", "Time per row")
    print_row(*["---"] * 4)
    ratio = measurement.seconds / 10 / baseline.seconds
    print_row(
        f"{measurement.seconds:.1f}", f"{measurement.peak_megabytes:.0f}", f"{baseline.seconds:.2f}", f"{ratio:.2f}x"
    )


if __name__ == "__main__":
    main()
