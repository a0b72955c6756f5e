"""A `CliProject` subclass for each OMOP target, so that one test can run against all of them with `@on_targets`."""

import io
import os
from contextlib import closing
from pathlib import Path

import polars as pl
import psycopg2
import pytest

from carrot.omop.table_specs import get_table_specs
from tests.support.duckdb_files import query_file
from tests.support.postgres import execute_sql, find_postgres_bin
from tests.support.project import CliProject, read_rows

FORM_TYPES = {"Integer": "integer", "Float": "float", "Date": "date", "Timestamp": "timestamp"}


def on_targets(*targets):
    """Parametrize the `project` fixture with `targets`, or by default with all of `PROJECT_FACTORIES`."""
    return pytest.mark.parametrize("project", targets or list(PROJECT_FACTORIES), indirect=True)


class DirectoryProject(CliProject):
    """A project that publishes TSV files. Subclasses set `destination`, the config's `output`, to their target."""

    destination = "omop"

    def configure(self, settings=None, dumps=None, **item_keys):
        """Write config.yml as `CliProject.configure` does, with `destination` as the default output."""
        super().configure(settings, dumps, **{"output": self.destination} | item_keys)

    def read_frame(self, table):
        """Return the published `table` as a DataFrame of strings."""
        paths = [*self.output.glob(f"{table}.tsv"), *sorted(self.output.glob(f"{table}.*.tsv"))]
        frames = [pl.read_csv(path, separator="\t", infer_schema=False) for path in paths]
        return pl.concat(frames) if frames else pl.DataFrame()

    def read_table(self, table):
        """Return the published rows of `table` as dicts of strings, with "" for null."""
        return self.read_frame(table).fill_null("").to_dicts()


class DatabaseProject(DirectoryProject):
    """The base of projects that publish to a database. Subclasses define `query` and `export_csv`."""

    def qualify_table(self, table):
        """Return the name of `table` in the database."""
        return f"cdm_private.{table}" if table.endswith("_ids") else f"cdm.{table}"

    def read_frame(self, table):
        """Return the database's `table` as a DataFrame of strings, ordered by its first column."""
        csv_bytes = self.export_csv(f"SELECT * FROM {self.qualify_table(table)} ORDER BY 1")
        frame = pl.read_csv(csv_bytes, infer_schema=False)
        return frame.rename(str.upper) if table == "person_ids" else frame


class DuckDbProject(DatabaseProject):
    """A project that publishes to omop.duckdb."""

    def __init__(self, directory):
        super().__init__(directory)
        self.database_path = self.directory / "omop.duckdb"
        self.destination = {"database": "omop.duckdb", "cache": "omop"}

    def query(self, sql):
        """Execute `sql` in the target database, and return its rows."""
        return query_file(self.database_path, sql)

    def export_csv(self, select_sql):
        """Return the result of `select_sql` as CSV bytes with a header."""
        self.query(f"COPY ({select_sql}) TO '{self.directory}/exported.csv' (HEADER)")
        return (self.directory / "exported.csv").read_bytes()


class PostgresProject(DatabaseProject):
    """A project that publishes to a new database on `server`."""

    def __init__(self, directory, server):
        super().__init__(directory)
        self.server, self.url = server, server.create_database()
        self.destination = {"database": self.url, "cache": "omop"}

    def query(self, sql):
        """Execute `sql` in the target database, and return its rows."""
        return execute_sql(self.url, sql)

    def export_csv(self, select_sql):
        """Return the result of `select_sql` as CSV bytes with a header."""
        with closing(psycopg2.connect(self.url)) as connection, io.BytesIO() as buffer:
            connection.cursor().copy_expert(f"COPY ({select_sql}) TO STDOUT (FORMAT csv, HEADER)", buffer)
            return buffer.getvalue()


class BclinkProject(PostgresProject):
    """A project that uploads through the fake BCLink programs in bclink/, which store rows in PostgreSQL."""

    def __init__(self, directory, server, forms_directory, monkeypatch):
        super().__init__(directory, server)
        self.home_directory = self.directory / "host"
        self.settings = {"jobs_folder": str(self.home_directory / "jobs")}
        self.destination = {"cache": "omop", "bclink": self.settings}
        self.forms = {
            path.stem.removeprefix("export-"): _read_column_definitions(path) for path in forms_directory.iterdir()
        }
        self.forms["PERSON_IDS"] = "source_subject varchar(64) PRIMARY KEY, target_subject text"
        visit_columns = get_table_specs("5.3")["visit_occurrence"].columns
        self.forms["VISIT_OCCURRENCE"] = ", ".join(
            f"{column.name} {column.data_type.replace('datetime', 'timestamp')}" for column in visit_columns
        )
        for form, columns in self.forms.items():
            self.write(f"host/forms/{form}", columns)
        monkeypatch.setenv("PATH", str(Path(__file__).with_name("bclink")), prepend=os.pathsep)
        monkeypatch.setenv("BCLINK_HOME", str(self.home_directory))
        monkeypatch.setenv("BCLINK_URL", self.url)
        monkeypatch.setenv("BCLINK_PSQL", str(find_postgres_bin() / "psql"))

    def create_tables(self):
        """Create an empty table for each BCLink form, and return the project."""
        statements = (f"CREATE TABLE {form} ({columns}, batch integer)" for form, columns in self.forms.items())
        self.query(";".join(statements))
        return self

    def qualify_table(self, table):
        """Return the BCLink dataset that the `tables` setting assigns to `table`."""
        return self.settings.get("tables", {}).get(table, table)

    def read_frame(self, table):
        """Return `table` in the layout of the other targets: no batch column, and the id columns swapped back."""
        frame = super().read_frame(table)
        swapped = {"SOURCE_SUBJECT": "TARGET_SUBJECT", "TARGET_SUBJECT": "SOURCE_SUBJECT"}
        return frame.drop("batch", "BATCH", strict=False).rename(swapped, strict=False)

    def read_commands(self, substring=""):
        """Return the logged BCLink command lines that contain `substring`."""
        lines = (self.home_directory / "commands").read_text().splitlines()
        return [line for line in lines if substring in line]


def _read_column_definitions(form_path):
    definitions = []
    for row in read_rows(form_path):
        data_type = FORM_TYPES.get(row["TYPE"]) or f"varchar({row['LENGTH']})"
        constraint = " PRIMARY KEY" if row["KEY"] else ""
        definitions.append(f"{row['DESCRIPTION']} {data_type}{constraint}")
    return ", ".join(definitions)


def _create_bclink_project(directory, get_fixture):
    forms_directory, server = get_fixture("shared_data") / "bclink-forms", get_fixture("postgres_server")
    return BclinkProject(directory, server, forms_directory, get_fixture("monkeypatch")).create_tables()


# By target name. Each takes the project's directory, and a function that returns a fixture's value by its name.
PROJECT_FACTORIES = {
    "directory": lambda directory, get_fixture: DirectoryProject(directory),
    "duckdb": lambda directory, get_fixture: DuckDbProject(directory),
    "postgres": lambda directory, get_fixture: PostgresProject(directory, get_fixture("postgres_server")),
    "bclink": _create_bclink_project,
}
