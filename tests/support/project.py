r"""`CliProject`, the base of end-to-end tests: it writes inputs, runs real commands and reads the output as text.

The `project` fixture is an empty one. A typical test:

    from tests.support.rules import write_clinic

    def test_mapping_invalid_date_rejects_row(project):
        # Writes dumps/d1/people.csv, dumps/d1/events.csv, rules.json and config.yml.
        write_clinic(project, events="id,date,code\np1,2020-01-03,A\np2,2020-02-30,B\n")
        project.run()  # Asserts exit status 0. Pass `status=1` to expect a failure.
        assert project.read_values("condition_occurrence", "person_id", "condition_concept_id") == [("p1", "11")]
        assert len(project.read_rejects()) == 1

For other inputs, call `write_dump`, `write_rules` and `configure`. To test a message, use the `stdout` or
`stderr` of the result of `run`. targets.py and asset_project.py have the subclasses for databases and for assets.
"""

import csv
import json
import subprocess
import sys
from collections import Counter
from contextlib import chdir
from pathlib import Path

import yaml
from click.testing import CliRunner

from carrot.cli.main import main
from carrot.errors import INTERNAL_ERROR_PREFIX

CARROT_EXECUTABLE = str(Path(sys.executable).with_name("carrot"))


def read_rows(path, separator="\t"):
    """Return the rows of a delimited file as dicts of strings."""
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file, delimiter=separator))


def read_table(directory, table):
    """Return the rows of `table` in the output directory `directory`, from its merged or split TSV files."""
    paths = [*directory.glob(f"{table}.tsv"), *sorted(directory.glob(f"{table}.*.tsv"))]
    return [row for path in paths for row in read_rows(path)]


def read_records(directory, table):
    """Return the rows of `table` in the output directory `directory`, normalized by `normalize_records`."""
    return normalize_records(read_table(directory, table), read_table(directory, "person_ids"), table)


def normalize_records(rows, person_ids, table):
    """Drop each row's empty fields and surrogate key, and replace its `person_id` with the source id."""
    source_ids = {row["TARGET_SUBJECT"]: row["SOURCE_SUBJECT"] for row in person_ids}
    return [
        {field: value for field, value in row.items() if value and field != f"{table}_id"}
        | {"person_id": source_ids[row["person_id"]]}
        for row in rows
    ]


def count_records(records):
    """Return `records` as a multiset, for a comparison that ignores order."""
    return Counter(tuple(sorted(record.items())) for record in records)


class CliProject:
    """A project directory, with methods that write its inputs, run carrot in it and read its OMOP output."""

    def __init__(self, directory):
        self.directory = Path(directory)
        self.output = self.directory / "omop"

    def write(self, name, content):
        """Write text or bytes to the relative path `name`, creating its directories. Return the full path."""
        path = self.directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    def write_dump(self, name, **files):
        """Write each keyword argument's value to `dumps/<name>/<keyword>.csv`."""
        for file_stem, content in files.items():
            self.write(f"dumps/{name}/{file_stem}.csv", content)

    def write_rules(self, cdm, name="rules.json", **metadata):
        """Write a rules file. `cdm` maps CDM table names to rules."""
        self.write(name, json.dumps({"metadata": metadata, "cdm": cdm}))

    def configure(self, settings=None, dumps=None, **item_keys):
        """Write config.yml for an OMOP build. `item_keys` are added to each `transform.data` item.

        The input is the parent directory `dumps/`. If `dumps` lists dump names, each gets an item instead.
        `snapshots=True` sets the config key `dumps: snapshot`.
        """
        item = {"rules": "rules.json", "output": "omop"} | item_keys
        if item.pop("snapshots", False):
            item["dumps"] = "snapshot"
        data = [{"input": f"dumps/{dump}"} | item for dump in dumps] if dumps else {"input": "dumps"} | item
        config = {"settings": settings or {}, "transform": {"data": data}}
        self.write("config.yml", yaml.safe_dump(config))

    def run_cli(self, *arguments, status=0, **options):
        """Run `carrot <arguments>` in this process, and return click's `Result`.

        Asserts that the exit status is `status`, unless that is None, and that no internal error was reported.
        """
        with chdir(self.directory):
            result = CliRunner().invoke(main, list(map(str, arguments)), **options)
        assert status is None or result.exit_code == status, result.output
        assert INTERNAL_ERROR_PREFIX not in result.output, result.output
        return result

    def run(self, *command, status=0):
        """Run `carrot etl --config config.yml <command>` with `run_cli`. A missing config gets the defaults."""
        if not (self.directory / "config.yml").exists():
            self.configure()
        return self.run_cli("etl", "--config", "config.yml", *command, status=status)

    def run_subprocess(self, *arguments, **options):
        """Run the `carrot` executable, and return its `CompletedProcess` without checking the exit status."""
        return subprocess.run(
            [CARROT_EXECUTABLE, *map(str, arguments)],
            cwd=self.directory,
            capture_output=True,
            text=True,
            timeout=120,
            **options,
        )

    def read_table(self, table):
        """Return the published rows of `table` as dicts of strings."""
        return read_table(self.output, table)

    def read_records(self, table):
        """Return the published rows of `table`, normalized by `normalize_records`."""
        return normalize_records(self.read_table(table), self.read_table("person_ids"), table)

    def read_values(self, table, *fields):
        """Return sorted tuples of `fields` from `read_records`, or plain values if there is one field."""
        rows = [tuple(record.get(field, "") for field in fields) for record in self.read_records(table)]
        return sorted(row if len(fields) > 1 else row[0] for row in rows)

    def read_report(self, name):
        """Return the rows of `reports/<name>.tsv` in the output directory."""
        return read_rows(self.output / "reports" / f"{name}.tsv")

    def read_rejects(self):
        """Return `(file, row, column, reason)` for each row of the rejects report."""
        return self._read_row_report("rejects")

    def read_row_warnings(self):
        """Return `(file, row, column, reason)` for each row of the warnings report."""
        return self._read_row_report("warnings")

    def _read_row_report(self, report_name):
        return [(row["file"], int(row["row"]), row["column"], row["reason"]) for row in self.read_report(report_name)]

    def sum_summary(self, column):
        """Return the total of `column` in the summary report."""
        return sum(int(row[column]) for row in self.read_report("summary"))

    def stat_output_files(self):
        """Return each published file's inode and mtime. Compare two results to detect a rewrite."""
        return {
            str(path.relative_to(self.output)): (path.stat().st_ino, path.stat().st_mtime_ns)
            for path in self.output.rglob("*")
            if path.is_file() and ".carrot-target" not in path.parts
        }
