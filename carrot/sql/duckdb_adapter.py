"""The adapter for a DuckDB file.

A file admits one writing process at a time, so callers keep it open only while they use it. `duckdb` is imported at
the first connection, since a run with nothing to do only compares the file's stat signature.
"""

import os
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from carrot.files import commit_file, get_stat_signature
from carrot.sql.adapter import (
    CsvParser,
    DatabaseAdapter,
    DatabaseError,
    RecordBatches,
    TableDropper,
    TableFiller,
    TemporaryPathFactory,
    TransientDatabaseError,
)
from carrot.sql.identifiers import TableName, quote_literal

if TYPE_CHECKING:
    import duckdb
    import pyarrow as pa

IN_MEMORY = Path(":memory:")
# Long enough for another program to run a short query and close the file.
LOCK_TIMEOUT_SECONDS = 3
BATCH_ROWS = 200_000
LOCK_HOLDER_PATTERN = re.compile(r"Conflicting lock is held(?: in (.*?\(PID \d+\)))?")
UNSUPPORTED_TYPE_PATTERN = re.compile(r"(\w+) columns are not supported in storage versions")
# The messages of these exceptions name tables and columns, and never quote a value.
VALUE_FREE_ERROR_PATTERN = re.compile(r"(IO|Catalog|Binder|OutOfMemory|Parser|Dependency)Exception")
RELATIONS_SQL = """
SELECT schema_name, table_name, 'table', '' FROM duckdb_tables() WHERE database_name = current_database() UNION ALL
SELECT schema_name, view_name, 'view', sql FROM duckdb_views() WHERE database_name = current_database() AND NOT internal
"""


class DuckDbAdapter(DatabaseAdapter):
    """A connection to one DuckDB file, or to `IN_MEMORY`. A `memory_limit` of None means DuckDB's default."""

    dialect, default_schema = "duckdb", "main"
    # `uses_indexes` stays false: keys and indexes slow a load badly, and DuckDB's scans need none.
    can_access_files = True
    row_checksum_sql = _row_hash_sum_sql = "sum(hash(*COLUMNS(*)))"
    path: Path

    def __init__(self, path: Path, read_only: bool = False, memory_limit: str | None = "800MB") -> None:
        self.path, self.display_name, self.name = path, str(path), path.stem
        self._read_only, self._memory_limit = read_only, memory_limit
        self._writes_file = not read_only and path != IN_MEMORY
        self._connection: duckdb.DuckDBPyConnection | None = None

    @property
    def is_open(self) -> bool:
        return self._connection is not None

    def query(self, sql: str) -> list[tuple[Any, ...]]:
        with self._use_connection() as connection:
            return list(connection.execute(sql).fetchall())

    def run_and_measure_query(self, select: str) -> tuple[int, list[str]]:
        with self._use_connection() as connection:
            result = connection.execute(select)
            column_names = [name for name, *_ in result.description]
            return sum(map(len, iter(lambda: result.fetchmany(10_000), []))), column_names

    def interrupt(self) -> None:
        if connection := self._connection:
            import duckdb

            with suppress(duckdb.Error):
                connection.interrupt()

    def close(self) -> None:
        if self._connection:
            with self._use_connection() as connection:
                self._connection = None
                if self._writes_file:
                    _remove_unused_wal(self.path)
                connection.close()

    @contextmanager
    def open_native_connection(self) -> Iterator[duckdb.DuckDBPyConnection]:
        import duckdb

        self.path.parent.mkdir(parents=True, exist_ok=True)
        is_new = not self.path.exists()
        with closing(duckdb.connect(self.path, config=self._build_config())) as connection:
            if is_new:
                self.restrict_file_access()
            _create_wal(self.path)
            try:
                yield connection
            finally:
                _remove_unused_wal(self.path)

    def start_snapshot(self, time_zone: str | None) -> None:
        # No other process can write while the file is open. The default time zone would be the machine's.
        self.query(f"SET TimeZone = {quote_literal(time_zone or 'UTC')}")

    def list_relations(self) -> dict[TableName, tuple[str, str]]:
        return {
            self.normalize_name(TableName(schema, name)): (relation_type, definition)
            for schema, name, relation_type, definition in self.query(RELATIONS_SQL)
        }

    def get_columns(self, table: TableName) -> list[tuple[str, str]]:
        return self.describe_columns(table.sql)

    def describe_columns(self, sql: str) -> list[tuple[str, str]]:
        """Return the name and DuckDB type of each column of a table or a query."""
        return [(name, sql_type) for name, sql_type, *_ in self.query(f"DESCRIBE {sql}")]

    def replace_table(
        self, table: TableName, body: str, fill: TableFiller, old_type: str | None, drop_old: TableDropper
    ) -> None:
        # OR REPLACE cannot replace a view with a table.
        with drop_old() if old_type == "view" else nullcontext():
            self.query(f"CREATE OR REPLACE TABLE {table.sql} {body}")
            fill(table.sql)

    def insert_batches(
        self, table_sql: str, schema: pa.Schema, batches: RecordBatches, preserve_order: bool = True
    ) -> None:
        import pyarrow as pa

        errors: list[BaseException] = []

        def read_until_error() -> Iterator[pa.RecordBatch]:
            # DuckDB would wrap the error in an exception of its own.
            try:
                yield from batches
            except BaseException as error:
                errors.append(error)

        reader = pa.RecordBatchReader.from_batches(schema, read_until_error())
        with self._use_connection() as connection:
            if not preserve_order:
                # Preserving the order, or buffering row groups, takes 50% longer.
                connection.execute("SET preserve_insertion_order = false; SET write_buffer_row_group_count = 1")
            connection.register("new_rows", reader.__arrow_c_stream__())
            connection.execute(f"INSERT INTO {table_sql} BY NAME FROM new_rows")
            connection.unregister("new_rows")
        if errors:
            raise errors[0]

    def read_batches(self, select: str, create_path: TemporaryPathFactory, parse_csv: CsvParser) -> RecordBatches:
        return self.stream_query(select)

    def stream_query(self, select: str) -> Iterator[pa.RecordBatch]:
        """Yield the rows of `select` from a new cursor, so that several threads may call this at once."""
        with self._use_connection() as connection, connection.cursor() as cursor:
            cursor.execute("USE carrot_file")
            yield from cursor.sql(select).to_arrow_reader(BATCH_ROWS)

    def export_csv(self, select: str, path: Path) -> None:
        self.query(f"COPY ({select}) TO {quote_literal(str(path.absolute()))} (FORMAT csv, HEADER)")

    @contextmanager
    def open_in_duckdb(
        self, table: TableName, create_path: TemporaryPathFactory, as_text: bool
    ) -> Iterator[tuple[DatabaseAdapter, str]]:
        yield self, table.sql

    def get_version_token(self) -> str:
        # Closing writes to the file.
        self.close()
        return get_stat_signature(self.path) + get_stat_signature(_get_wal_path(self.path))

    def list_files(self) -> list[Path]:
        return [self.path, _get_wal_path(self.path)]

    def compact_storage(self) -> None:
        """Replace the file with a copy, since deleted rows stay in its row groups and free blocks."""
        self.close()
        self.delete_spill_files()
        path = self.path.resolve()
        copy_path = path.with_name(f".{path.name}.compact")
        [(tags,)] = self.query("SELECT tags FROM duckdb_databases() WHERE path IS NOT NULL")
        version = quote_literal(tags["storage_version"].split()[0].rstrip("+"))
        try:
            _delete_database_file(copy_path)
            # The old file's WAL must not be replayed into the copy.
            self.query("CHECKPOINT; PRAGMA disable_checkpoint_on_shutdown")
            options = f"TYPE duckdb, STORAGE_VERSION {version}"
            self.query(f"ATTACH {quote_literal(str(copy_path))} AS carrot_copy ({options})")
            shutil.copymode(path, copy_path)
            _create_wal(copy_path)
            self.query("COPY FROM DATABASE carrot_file TO carrot_copy")
            self.query("CHECKPOINT carrot_copy; DETACH carrot_copy")
            # The old file is still locked, so no other process has written to it.
            commit_file(copy_path, path)
        finally:
            self.close()
            _delete_database_file(copy_path)

    @contextmanager
    def _use_connection(self) -> Iterator[duckdb.DuckDBPyConnection]:
        """Yield the connection, opening it if necessary, and raise its errors as `DatabaseError`."""
        import duckdb

        try:
            connection = self._connection or self._open_connection()
            if self._writes_file:
                _create_wal(self.path)
            yield connection
        except duckdb.Error as error:
            raise _translate_error(error, self.display_name) from None

    def _build_config(self, **settings: object) -> dict[str, Any]:
        # Every DuckDB 1.x opens a new file of this storage version. An existing file keeps its version.
        settings |= {"autoinstall_known_extensions": False, "storage_compatibility_version": "v1.0.0"}
        settings["temp_directory"] = self.spill_directory and str(self.spill_directory)
        return {name: value for name, value in settings.items() if value is not None}

    def _open_connection(self) -> duckdb.DuckDBPyConnection:
        import duckdb

        if not self._read_only:
            self.path.parent.mkdir(parents=True, exist_ok=True)
        config = self._build_config(python_enable_replacements=False, memory_limit=self._memory_limit)
        connection = duckdb.connect(config=config)
        path_sql = quote_literal(str(self.path if self.path == IN_MEMORY else self.path.absolute()))
        options = "TYPE duckdb, READ_ONLY" if self._read_only else "TYPE duckdb"
        is_new = self._writes_file and not self.path.exists()
        deadline = time.monotonic() + LOCK_TIMEOUT_SECONDS
        while True:
            try:
                # The alias is fixed, because the default alias of `cdm.duckdb` would make the schema `cdm` ambiguous.
                connection.execute(f"ATTACH {path_sql} AS carrot_file ({options})")
                break
            except duckdb.IOException as error:
                if not LOCK_HOLDER_PATTERN.search(str(error)) or time.monotonic() > deadline:
                    raise
                time.sleep(0.1)
        if is_new:
            self.restrict_file_access()
        connection.execute("USE carrot_file; SET enable_progress_bar = false")
        self._connection = connection
        return connection


def open_memory_database(spill_directory: Path) -> closing[DuckDbAdapter]:
    """Open an empty in-memory database, to read and write files for an engine that cannot."""
    database = DuckDbAdapter(IN_MEMORY, memory_limit=None)
    database.spill_directory = spill_directory
    return closing(database)


def _get_wal_path(database_path: Path) -> Path:
    return Path(f"{database_path}.wal")


def _create_wal(database_path: Path) -> None:
    """Create an empty WAL with the mode of `database_path`, which the caller has open for writing.

    DuckDB appends to an existing WAL, and deletes it at each checkpoint.
    """
    # DuckDB reports the cause if it needs the WAL.
    with suppress(OSError):
        mode = database_path.stat().st_mode & 0o666
        os.close(os.open(_get_wal_path(database_path), os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode))


def _remove_unused_wal(database_path: Path) -> None:
    """Delete an empty WAL, which DuckDB would leave. Call this before closing `database_path`."""
    with suppress(FileNotFoundError):
        if not (wal_path := _get_wal_path(database_path)).stat().st_size:
            wal_path.unlink()


def _delete_database_file(path: Path) -> None:
    path.unlink(missing_ok=True)
    _get_wal_path(path).unlink(missing_ok=True)


def _translate_error(error: Exception, location: str) -> DatabaseError:
    """Return a `DatabaseError` whose message quotes no value from a table."""
    class_name, message = type(error).__name__, str(error)
    if holder := LOCK_HOLDER_PATTERN.search(message):
        cause = f"the file is in use by {holder[1] or 'another program'}"
        return TransientDatabaseError(location, cause, "Close it there.")
    if unsupported := UNSUPPORTED_TYPE_PATTERN.search(message):
        cause = f"a file that DuckDB 1.x can open cannot hold a {unsupported[1]} column"
        return DatabaseError(location, f"{cause}. Cast it to JSON or to a STRUCT with named fields", "Then run again.")
    if VALUE_FREE_ERROR_PATTERN.fullmatch(class_name) or "No space left" in message:
        lines = message.splitlines()
        suggestions = [line for line in lines[1:2] if line.startswith(("Did you mean", "Candidate bind"))]
        return DatabaseError(location, " ".join([lines[0], *suggestions]).rstrip("."), "Fix that, and run again.")
    cause = "division by zero" if "Division by zero" in message else class_name
    hint = "Check that the tables have the CDM's types, and no constraints that the rows violate. Nothing was lost."
    return DatabaseError(location, f"DuckDB rejected the statement ({cause})", hint, message)
