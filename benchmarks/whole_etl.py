"""Time examples/synthea against an equivalent DuckDB script, with a vocabulary of Athena's size.

python -m benchmarks.whole_etl [CASE...] [--rows 10000000] [--concepts 5000000]

The default sizes need about 15 GB of disk space in benchmarks/work/.
"""

import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import click

from benchmarks.harness import (
    CARROT_EXECUTABLE,
    WORK_DIRECTORY,
    Measurement,
    count_rows,
    install_peer,
    measure_medians,
    print_row,
    remove_directories,
    time_command,
)

CASES = ("index", "generated", "release", "repeated")
REPOSITORY_DIRECTORY = WORK_DIRECTORY.parents[1]
EXAMPLE_DIRECTORY = REPOSITORY_DIRECTORY / "examples/synthea"
SAMPLE_DIRECTORY = REPOSITORY_DIRECTORY.parent / "shared/data/synthea"
SAMPLE_COPY_COUNT = 250
SHARED_FILES = ("organizations.csv", "providers.csv", "payers.csv")
UNUSED_FILES = ("careplans.csv", "imaging_studies.csv", "supplies.csv")
# The size of the dump whose run builds the vocabulary's indexes.
INDEXING_ROW_COUNT = 2000
DUCKDB_SCRIPT = "import duckdb, sys; duckdb.connect().execute(open(sys.argv[1]).read())"
LOAD_SQL = """
CREATE OR REPLACE TABLE vocabulary.{table} AS
FROM read_csv('athena/{file_name}', delim = '\t', quote = '', auto_type_candidates = ['INTEGER', 'VARCHAR']{options});
"""


def get_or_generate(name: str, generate: Callable[[Path], object]) -> Path:
    """Return the cached directory `name`. If it is missing, call `generate` with the path to create."""
    directory = WORK_DIRECTORY / name
    if not directory.exists():
        temporary_path = WORK_DIRECTORY / f"{name}.partial"
        remove_directories(temporary_path)
        generate(temporary_path)
        temporary_path.rename(directory)
    return directory


def run_module(name: str, *arguments: str | Path) -> None:
    """Run `benchmarks.<name>` in a subprocess, because each timed command inherits the peak RSS of this process."""
    subprocess.run([sys.executable, "-m", f"benchmarks.{name}", *arguments], check=True)


def get_or_generate_dump(row_count: int, concept_count: int) -> Path:
    options = (f"--rows={row_count}", f"--concepts={concept_count}")
    return get_or_generate(
        f"synthea-{row_count}-{concept_count}", lambda path: run_module("synthea_dump", path / "synthea", *options)
    )


def repeat_sample(directory: Path, copy_count: int) -> None:
    """Write `copy_count` copies of the sample's people. The copy's number replaces the start of their UUIDs."""
    (directory / "synthea").mkdir(parents=True)
    texts = {path.name: path.read_text() for path in (SAMPLE_DIRECTORY / "source").iterdir()}
    ids = {line[:36] for name in ("patients.csv", "encounters.csv") for line in texts[name].splitlines()[1:]}
    for name in texts.keys() - UNUSED_FILES:
        header, _, rows = texts[name].partition("\n")
        template = re.sub(r"[0-9a-f-]{36}", lambda match: f"\0{match[0][4:]}" if match[0] in ids else match[0], rows)
        with (directory / "synthea" / name).open("w") as file:
            file.write(f"{header}\n")
            for index in range(1 if name in SHARED_FILES else copy_count):
                file.write(template.replace("\0", f"{index:04x}"))


class EtlProject:
    """A new directory with the example's config, and with links to a dump and a vocabulary."""

    def __init__(self, dumps_directory: Path, indexing_dumps_directory: Path, vocabulary_directory: Path) -> None:
        self.directory = WORK_DIRECTORY / "whole-etl"
        self.row_count = sum(map(count_rows, dumps_directory.glob("*/*.csv")))
        remove_directories(self.directory)
        shutil.copytree(
            EXAMPLE_DIRECTORY, self.directory, ignore=shutil.ignore_patterns(".*", "dumps", "athena", "omop")
        )
        (self.directory / "dumps").symlink_to(dumps_directory)
        (self.directory / "indexing-dumps").symlink_to(indexing_dumps_directory)
        config = (self.directory / "config.yml").read_text()
        (self.directory / "indexing.yml").write_text(re.sub(r"\b(input|output): ", r"\1: indexing-", config))
        self.select_vocabulary(vocabulary_directory)

    def select_vocabulary(self, vocabulary_directory: Path) -> None:
        (self.directory / "athena").unlink(missing_ok=True)
        (self.directory / "athena").symlink_to(vocabulary_directory)

    def time_config(self, name: str) -> Measurement:
        return time_command([CARROT_EXECUTABLE, "etl", "--config", name], self.directory)

    def time_indexing(self) -> Measurement:
        """Build the vocabulary's indexes by mapping a small dump, and save the state directory's ledger."""
        measurement = self.time_config("indexing.yml")
        shutil.copyfile(self.directory / ".carrot/ledger.sqlite", self.directory / "indexed-ledger.sqlite")
        return measurement

    def time_carrot(self) -> Measurement:
        """Time a first build, whose state has the vocabulary's indexes and nothing about the dump."""
        remove_directories(*(self.directory / name for name in ("omop", "indexing-omop", ".carrot/outputs")))
        shutil.copyfile(self.directory / "indexed-ledger.sqlite", self.directory / ".carrot/ledger.sqlite")
        return self.time_config("config.yml")

    def time_sql(self, path: Path) -> Measurement:
        return time_command([install_peer("duckdb") / "python", "-P", "-c", DUCKDB_SCRIPT, path], self.directory)

    def load_duckdb_vocabulary(self) -> None:
        statements = ["ATTACH 'vocabulary.duckdb';"]
        for table in ("concept", "concept_relationship", "concept_ancestor"):
            options = ", types = {concept_code: 'VARCHAR'}" if table == "concept" else ""
            statements.append(LOAD_SQL.format(table=table, file_name=f"{table.upper()}.csv", options=options))
        (self.directory / "load.sql").write_text("".join(statements))
        self.time_sql(self.directory / "load.sql")

    def time_duckdb(self) -> Measurement:
        remove_directories(self.directory / "duckdb")
        (self.directory / "duckdb").mkdir()
        return self.time_sql(Path(__file__).absolute().with_name("synthea_etl.sql"))

    def compare_tools(self, case: str, run_count: int) -> None:
        """Print the times of carrot and of the script. Exit if their tables differ."""
        self.load_duckdb_vocabulary()
        carrot, duckdb = measure_medians(run_count, self.time_carrot, self.time_duckdb)
        print_case(case, self.row_count, carrot, duckdb)
        run_module("cdm_comparison", self.directory / "omop", self.directory / "duckdb")

    def time_release(self, vocabulary_directory: Path) -> Measurement:
        """Time the update of a built output to another vocabulary release, which is indexed first."""
        self.time_carrot()
        self.select_vocabulary(vocabulary_directory)
        self.time_indexing()
        measurement = self.time_config("config.yml")
        if "Source files to map: 1\n" not in (self.directory / "benchmark.log").read_text():
            raise SystemExit(f"The release did not remap exactly one file. See {self.directory / 'benchmark.log'}.")
        return measurement


def print_case(case: str, row_count: int, carrot: Measurement, duckdb: Measurement | None = None) -> None:
    baseline = ["", "", ""]
    if duckdb:
        baseline = [f"{duckdb.seconds:.2f}", f"{duckdb.peak_megabytes:.0f}", f"{duckdb.seconds / carrot.seconds:.2f}x"]
    figures = (f"{carrot.seconds:.2f}", f"{carrot.cpu_seconds:.1f}", f"{carrot.peak_megabytes:.0f}")
    print_row(case, f"{row_count:,}", *figures, *baseline)


def run_generated_cases(cases: tuple[str, ...], row_count: int, concept_count: int, run_count: int) -> None:
    releases = get_or_generate(
        f"athena-{concept_count}", lambda path: run_module("athena", path, f"--concepts={concept_count}")
    )
    dumps, indexing_dumps = (get_or_generate_dump(count, concept_count) for count in (row_count, INDEXING_ROW_COUNT))
    project = EtlProject(dumps, indexing_dumps, releases / "release-1")
    indexing = project.time_indexing()
    if "index" in cases:
        print_case("index", sum(map(count_rows, (releases / "release-1").iterdir())), indexing)
    if "generated" in cases:
        project.compare_tools("generated", run_count)
    if "release" in cases:
        print_case("release", project.row_count, project.time_release(releases / "release-2"))


def run_repeated_case(copy_count: int, run_count: int) -> None:
    dumps = get_or_generate(f"synthea-sample-{copy_count}", lambda path: repeat_sample(path, copy_count))
    indexing_dumps = get_or_generate("synthea-sample-indexing", lambda path: repeat_sample(path, 1))
    project = EtlProject(dumps, indexing_dumps, SAMPLE_DIRECTORY / "athena")
    project.time_indexing()
    project.compare_tools("repeated", run_count)


@click.command()
@click.argument("cases", nargs=-1, type=click.Choice(CASES))
@click.option("--rows", "row_count", default=10_000_000, help="Number of generated source rows.")
@click.option("--concepts", "concept_count", default=5_000_000, help="Number of concepts. Each has 8 relationships.")
@click.option("--copies", "copy_count", default=SAMPLE_COPY_COUNT, help="Number of copies of the sample's people.")
@click.option("--runs", "run_count", default=3, help="Number of runs of carrot and of DuckDB. The median is reported.")
def main(cases: tuple[str, ...], row_count: int, concept_count: int, copy_count: int, run_count: int) -> None:
    """Print a table of times and memory, for all cases or the named ones.

    \b
    index      The first run with a vocabulary, on a very small dump.
    generated  A first build of generated data, with the vocabulary indexed.
    release    The update to an indexed release that affects only procedures.csv.
    repeated   A first build of copies of dbt-synthea's sample, if ../shared/data has it.
    """
    cases = cases or CASES
    print_row("Case", "Rows", "Seconds", "CPU seconds", "Peak MB", "Script seconds", "Script MB", "vs DuckDB script")
    print_row(*["---"] * 8)
    if set(cases) - {"repeated"}:
        run_generated_cases(cases, row_count, concept_count, run_count)
    if "repeated" in cases and SAMPLE_DIRECTORY.is_dir():
        run_repeated_case(copy_count, run_count)


if __name__ == "__main__":
    main()
