"""Time messy files, visits, a vocabulary, `validate` and `quality`, each against the main job on clean files.

python -m benchmarks.real_files
"""

import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import click

from benchmarks.harness import (
    CARROT_EXECUTABLE,
    Measurement,
    count_rows,
    print_ratio,
    print_row,
    remove_directories,
    time_command,
)
from benchmarks.hospital import DumpSpec
from benchmarks.main_job import prepare_project

VISIT_SOURCES = """{
  visits.csv: {visit_occurrence: {
    field_mappings: {person_id: patient_id, visit_start_datetime: time},
    constant_mappings: {visit_concept_id: 9202}, record_key: {source_field: visit}}},
  diagnoses.csv: {condition_occurrence: &linked {
    references: {visit_occurrence_id: {table: visit_occurrence, source_field: visit}}}},
  prescriptions.csv: {drug_exposure: *linked}}"""
CONFIG_BY_CASE = {
    "clean": "input: dump",
    "messy": "input: messy",
    "visits": f"input: visits, sources: {VISIT_SOURCES}",
    "vocabulary": "input: dump, vocabulary: athena",
}


def time_etl(directory: Path, case: str, *command: str) -> Measurement:
    item = f"{{{CONFIG_BY_CASE[case]}, rules: rules.json, output: carrot, merge_output: true}}"
    (directory / "case.yml").write_text(f"transform: {{data: [{item}]}}")
    return time_command([CARROT_EXECUTABLE, "etl", "--config", "case.yml", *command], directory)


def time_first_run(directory: Path, case: str, *preserved_names: str) -> Measurement:
    """Delete the output and the state, except the entries of .carrot in `preserved_names`, then time a run."""
    state_paths = (path for path in (directory / ".carrot").glob("*") if path.name not in preserved_names)
    for path in (directory / "carrot", *state_paths):
        if path.is_dir():
            remove_directories(path)
        else:
            path.unlink(missing_ok=True)
    return time_etl(directory, case)


def compare_with_clean_run(directory: Path, name: str, run_count: int, measure: Callable[[], Measurement]) -> None:
    pairs = [(time_first_run(directory, "clean", "vocabularies"), measure()) for _ in range(run_count)]
    print_ratio(name, [(measurement, baseline) for baseline, measurement in pairs])


def time_messy_run(directory: Path) -> Measurement:
    measurement = time_first_run(directory, "messy")
    source_row_count = sum(map(count_rows, (directory / "messy").iterdir()))
    rejected_fraction = count_rows(directory / "carrot/reports/rejects.tsv") / source_row_count
    if not 0.008 < rejected_fraction < 0.02:
        raise SystemExit(f"{rejected_fraction:.2%} of the messy rows were rejected, and not about 1%.")
    return measurement


@click.command()
@click.option("--rows", "row_count", default=DumpSpec.rows)
@click.option("--runs", "run_count", default=5)
def main(row_count: int, run_count: int) -> None:
    directory = prepare_project(DumpSpec(rows=row_count))
    if not (directory / "athena").exists():
        subprocess.run([sys.executable, "-m", "benchmarks.real_shapes", directory], check=True)
    print_row("Case", "Seconds", "Peak MB", "Clean run's seconds", "Time ratio")
    print_row(*["---"] * 5)
    cases: dict[str, Callable[[], Measurement]] = {
        "Messy files": lambda: time_messy_run(directory),
        "`validate`": lambda: time_etl(directory, "messy", "validate"),
        "`quality`": lambda: time_etl(directory, "clean", "quality"),
        "Visits, and links to them": lambda: time_first_run(directory, "visits"),
        "A vocabulary, the first time": lambda: time_first_run(directory, "vocabulary"),
        "A vocabulary, once indexed": lambda: time_first_run(directory, "vocabulary", "vocabularies"),
    }
    for name, measure in cases.items():
        compare_with_clean_run(directory, name, run_count, measure)
    remove_directories(directory / "carrot", directory / ".carrot")


if __name__ == "__main__":
    main()
