"""Time loading the hospital dump into PostgreSQL against psql's \\copy, and into DuckDB against merged TSV.

python -m benchmarks.databases --server postgresql://user@localhost/postgres
"""

import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit
from uuid import uuid4

import click

from benchmarks.harness import CARROT_EXECUTABLE, Measurement, print_ratio, print_row, remove_directories, time_command
from benchmarks.hospital import DumpSpec
from benchmarks.main_job import prepare_project, time_carrot


def run_psql(url: str, sql: str) -> str:
    command = ["psql", "-XqAt", "-v", "ON_ERROR_STOP=1", "-c", sql, url]
    return subprocess.check_output(command, text=True)


@contextmanager
def create_temporary_database(server_url: str) -> Iterator[str]:
    name = f"carrot_benchmark_{uuid4().hex[:8]}"
    run_psql(server_url, f"CREATE DATABASE {name}")
    try:
        yield urlsplit(server_url)._replace(path=f"/{name}").geturl()
    finally:
        run_psql(server_url, f"DROP DATABASE {name}")


def time_carrot_load(directory: Path, database: str) -> Measurement:
    remove_directories(directory / "database", directory / ".carrot")
    output = f"{{database: '{database}', cache: database/cache}}"
    item = f"{{input: dump, rules: rules.json, output: {output}}}"
    (directory / "database.yml").write_text(f"transform: {{data: [{item}]}}")
    return time_command([CARROT_EXECUTABLE, "etl", "--config", "database.yml"], directory)


def build_copy_script(directory: Path, database_url: str) -> str:
    """Return a psql script that creates the tables of `database_url`, copies the TSV files, then adds the indexes."""
    tables, indexes = (
        subprocess.check_output(["pg_dump", "--no-owner", f"--section={section}", database_url], text=True)
        for section in ("pre-data", "post-data")
    )
    copies = [
        f"\\copy {'cdm_private' if file.stem == 'person_ids' else 'cdm'}.{file.stem} "
        f"FROM 'carrot/{file.name}' (FORMAT csv, DELIMITER E'\\t', HEADER)\n"
        for file in sorted((directory / "carrot").glob("*.tsv"))
    ]
    return "".join([tables, *copies, indexes])


def time_postgres_loads(directory: Path, server_url: str) -> tuple[Measurement, Measurement]:
    with create_temporary_database(server_url) as url:
        carrot = time_carrot_load(directory, url)
        (directory / "copy.sql").write_text(build_copy_script(directory, url))
    with create_temporary_database(server_url) as url:
        return carrot, time_command(["psql", "-Xq", "-v", "ON_ERROR_STOP=1", "-f", "copy.sql", url], directory)


def compare_loads(case: str, run_count: int, measure_pair: Callable[[], tuple[Measurement, Measurement]]) -> None:
    print_ratio(case, [measure_pair() for _ in range(run_count)])


@click.command()
@click.option("--server", help="A PostgreSQL URL whose user may create databases.")
@click.option("--rows", "row_count", default=DumpSpec.rows)
@click.option("--runs", "run_count", default=3)
def main(server: str | None, row_count: int, run_count: int) -> None:
    directory = prepare_project(DumpSpec(rows=row_count))
    print_row("Output, and baseline", "Seconds", "Peak MB", "Baseline's seconds", "Time ratio")
    print_row(*["---"] * 5)
    compare_loads(
        "DuckDB, merged TSV",
        run_count,
        lambda: (time_carrot_load(directory, "database/omop.duckdb"), time_carrot(directory)),
    )
    if server:
        compare_loads("PostgreSQL, psql", run_count, lambda: time_postgres_loads(directory, server))
    remove_directories(directory / "carrot", directory / "database", directory / ".carrot")


if __name__ == "__main__":
    main()
