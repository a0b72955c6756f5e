"""The interface that each database engine implements.

Callers write standard SQL. Where engines differ, they call a method or test a capability flag, and never ask which
engine they have.
"""

import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from carrot.errors import CarrotError, TransientError
from carrot.files import compute_digest, restrict_to_owner
from carrot.sql.identifiers import TableName, quote_identifier, quote_literal

if TYPE_CHECKING:
    import pyarrow as pa

type RecordBatches = Iterable[pa.RecordBatch]
type CsvParser = Callable[[Path], RecordBatches]
# Returns an unused path in a private directory.
type TemporaryPathFactory = Callable[[], Path]
# Inserts rows into the table whose SQL name it is given.
type TableFiller = Callable[[str], None]
# Drops a table on entry, and restores the views that depend on it on exit.
type TableDropper = Callable[[], AbstractContextManager[None]]

# The DuckDB name of each data type that `to_sql_type` accepts. Other engines translate from these names.
DUCKDB_TYPES = {
    "text": "VARCHAR",
    "integer": "INTEGER",
    "bigint": "BIGINT",
    "float": "DOUBLE",
    # Exact in an engine that has a decimal type of unlimited precision.
    "decimal": "DOUBLE",
    "date": "DATE",
    "datetime": "TIMESTAMP",
    "timestamp": "TIMESTAMP",
    "timestamptz": "TIMESTAMP WITH TIME ZONE",
    "boolean": "BOOLEAN",
}


class DatabaseError(CarrotError):
    """A statement or a connection failed. Only `details`, the driver's message, may quote a value."""

    def __init__(self, location: str, cause: str, hint: str, details: str = "") -> None:
        super().__init__(f"{location}: {cause}. {hint}")
        self.cause, self.details = cause, details


class TransientDatabaseError(DatabaseError, TransientError):
    """The database is unavailable or busy, so a retry may succeed."""


class RowSum(NamedTuple):
    """The part of a table's checksum that is additive over disjoint sets of rows."""

    row_count: int
    total: int

    def add_rows(self, other: RowSum) -> RowSum:
        return RowSum(self.row_count + other.row_count, self.total + other.total)

    def subtract_rows(self, other: RowSum) -> RowSum:
        return RowSum(self.row_count - other.row_count, self.total - other.total)


class DatabaseAdapter(ABC):
    """One connection to a database. It opens at first use, and again after `close`."""

    # Both the `resource_kind` in the config and SQLGlot's name for the dialect.
    dialect: ClassVar[str]
    default_schema: ClassVar[str]

    # Capability flags.
    # Whether quoted names that differ only in letter case are different names.
    is_case_sensitive: ClassVar[bool] = False
    # Whether tables should be given primary keys and indexes.
    uses_indexes: ClassVar[bool] = False
    has_materialized_views: ClassVar[bool] = False
    # Whether its SQL reads and writes local files as DuckDB's does, with `read_parquet` and `COPY`.
    can_access_files: ClassVar[bool] = False
    # Whether it loads text natively, so that `insert_tsv` is the fastest way to insert rows.
    loads_tsv: ClassVar[bool] = False

    # An aggregate over a table that changes when one of its rows is modified.
    row_checksum_sql: ClassVar[str]
    # The type that the driver returns for `row_checksum_sql`. Stored checksums depend on it.
    _checksum_type: ClassVar[type[int | Decimal]] = int
    # An aggregate over the subquery `carrot_row` that depends only on its values.
    _row_hash_sum_sql: ClassVar[str]

    # The location of the database, without any secret.
    display_name: str
    name: str
    # The file of an embedded database, or None for a server.
    path: Path | None = None
    # Where an embedded database writes the rows that do not fit in memory. It is read when the connection opens.
    spill_directory: Path | None = None

    # Connections and transactions

    @property
    @abstractmethod
    def is_open(self) -> bool: ...

    @abstractmethod
    def query(self, sql: str) -> list[tuple[Any, ...]]:
        """Run any statement, and return its rows."""

    @abstractmethod
    def run_and_measure_query(self, select: str) -> tuple[int, list[str]]:
        """Run `select`, and return its row count and column names."""

    @abstractmethod
    def interrupt(self) -> None:
        """Cancel the running statement, from another thread."""

    @abstractmethod
    def close(self) -> None:
        """Close the connection, and roll back any open transaction."""

    @abstractmethod
    def open_native_connection(self) -> AbstractContextManager[Any]:
        """Open a separate connection of the driver's own class, for a custom task."""

    @abstractmethod
    def start_snapshot(self, time_zone: str | None) -> None:
        """Make all queries until `close` see one state of the database, with timestamps in `time_zone`."""

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Commit when the block ends, or roll back if it raises."""
        self._begin_transaction()
        try:
            yield
            self._commit_transaction()
        except BaseException:
            with suppress(CarrotError):
                self._abort_transaction()
            raise

    def acquire_lock(self, name: str) -> bool:
        """Exclude other carrot runs until the next commit or `close`. An embedded database's file lock does that.

        Returns:
            Whether another run could write until now, so that earlier reads may be outdated.
        """
        return False

    def schedule_session_reset(self) -> None:
        """Keep this transaction's settings and temporary objects from any later client of a pooled connection."""
        return

    def _begin_transaction(self) -> None:
        self.query("BEGIN")

    def _commit_transaction(self) -> None:
        self.query("COMMIT")

    def _abort_transaction(self) -> None:
        """Roll back by closing the connection, whatever state it is in."""
        self.close()

    # Names and types

    @classmethod
    def normalize_name(cls, name: TableName) -> TableName:
        """Return the one spelling of `name` among those that mean the same table."""
        return name if cls.is_case_sensitive else TableName(name.schema.lower(), name.name.lower())

    def normalize_column_name(self, name: str) -> str:
        """Return the name to give a file's column, so that the same unquoted SQL finds it in every engine."""
        return name.lower() if self.is_case_sensitive and name.isidentifier() else name

    def to_sql_type(self, data_type: str) -> str:
        """Return this engine's name for a key of `DUCKDB_TYPES`."""
        return self.translate_duckdb_type(DUCKDB_TYPES[data_type])

    def translate_duckdb_type(self, duckdb_type: str) -> str:
        """Return the type that holds the values of any DuckDB type in this engine."""
        return duckdb_type

    def build_import_expression(self, column_sql: str, duckdb_type: str) -> str:
        """Return DuckDB SQL that converts a column to values that this engine's `insert_batches` accepts."""
        return column_sql

    # The catalog

    @abstractmethod
    def list_relations(self) -> dict[TableName, tuple[str, str]]:
        """Return the relation type of each table and view, and the definition of each view."""

    @abstractmethod
    def get_columns(self, table: TableName) -> list[tuple[str, str]]:
        """Return the name and SQL type of each column of `table`, in order."""

    def get_columns_by_table(self, schema: str) -> dict[str, list[str]]:
        """Return the column names of every table and view in `schema`, with one query."""
        columns_by_table: dict[str, list[str]] = {}
        for table, column in self.query(
            "SELECT table_name, column_name FROM information_schema.columns "
            f"WHERE table_catalog = current_database() AND table_schema = {quote_literal(schema)} "
            "ORDER BY ordinal_position"
        ):
            columns_by_table.setdefault(table, []).append(column)
        return columns_by_table

    def list_schemas(self) -> list[str]:
        """Return the names of the database's schemas."""
        rows = self.query("SELECT schema_name FROM information_schema.schemata WHERE catalog_name = current_database()")
        return [name for (name,) in rows]

    def get_search_path(self) -> list[str]:
        """Return the schemas in which an unqualified name is looked up. A new table goes in the first."""
        return [self.default_schema]

    def get_primary_key(self, schema: str, table: str) -> list[str]:
        """Return the columns to sort by for a stable row order. An engine whose scans are stable needs none."""
        return []

    def get_dependent_views(self, table: TableName) -> dict[TableName, list[str]]:
        """Return the views that block a drop of `table`, in creation order, with the statements that create each."""
        return {}

    def has_secondary_index(self, table_sql: str) -> bool:
        """Return whether the table has an index besides its primary key."""
        return False

    def can_create_index(self, table_sql: str) -> bool:
        """Return whether the connected user may index the table."""
        return True

    # Schemas, tables and rows

    def create_schema(self, schema: str) -> None:
        """Create `schema` unless it exists."""
        # IF NOT EXISTS alone needs the privilege to create schemas, even if the schema exists.
        if schema not in self.list_schemas():
            self.query(f"CREATE SCHEMA IF NOT EXISTS {quote_identifier(schema)}")

    @abstractmethod
    def replace_table(
        self, table: TableName, body: str, fill: TableFiller, old_type: str | None, drop_old: TableDropper
    ) -> None:
        """Create `table` in the open transaction, in place of any relation of that name.

        Args:
            table: The name, which has a schema if the relation exists.
            body: The text after the name in CREATE TABLE.
            fill: Inserts the rows, possibly into a staging table.
            old_type: The relation type of the existing relation, or None if there is none.
            drop_old: Drops the existing relation. It is called only if the engine cannot replace that in place.
        """

    def create_unlogged_table(self, table_sql: str, body: str) -> None:
        """Create a table whose rows need not survive a crash."""
        self.query(f"CREATE TABLE {table_sql} {body}")

    def analyze_table(self, table_sql: str, column_sql: str = "") -> None:
        """Update the planner's statistics for a table or one column, unless the engine maintains them itself."""
        return

    @abstractmethod
    def insert_batches(
        self, table_sql: str, schema: pa.Schema, batches: RecordBatches, preserve_order: bool = True
    ) -> None:
        """Stream `batches` into the table's columns that `schema` names."""

    def insert_tsv(self, table_sql: str, columns: list[str], non_null: list[str], blocks: Iterator[bytes]) -> None:
        """Stream `blocks` of tab-separated, CSV-quoted rows into `columns`. Requires `loads_tsv`.

        An empty field is null, except in the `non_null` columns, where it is the empty string.
        """
        raise NotImplementedError

    @abstractmethod
    def read_batches(self, select: str, create_path: TemporaryPathFactory, parse_csv: CsvParser) -> RecordBatches:
        """Stream the rows of `select`. Several threads may do so at once.

        An engine with no Arrow output exports a CSV file to `create_path()`, and reads it with `parse_csv`.
        """

    @abstractmethod
    def export_csv(self, select: str, path: Path) -> None:
        """Stream the rows of `select` into a CSV file with a header."""

    @abstractmethod
    def open_in_duckdb(
        self, table: TableName, create_path: TemporaryPathFactory, as_text: bool
    ) -> AbstractContextManager[tuple[DatabaseAdapter, str]]:
        """Yield a DuckDB database, and the FROM clause that reads the rows of `table` there.

        With `as_text`, a value whose type DuckDB lacks keeps this engine's text format.
        """

    # Change detection

    @abstractmethod
    def get_version_token(self) -> str:
        """Return a cheap token that changes with any write to the database. This closes an embedded database."""

    def get_write_activity_token(self, tables_sql: Iterable[str]) -> str:
        """Return a cheap token that changes, possibly some seconds late, when one of the tables is written."""
        return self.get_version_token()

    def get_tables_version_token(self, schema: str | None, names: Iterable[str]) -> str | None:
        """Return a cheap token that changes, possibly some seconds late, when any of the tables `names` does.

        Args:
            schema: None means the connection's current schema.
            names: In lower case. They match in any case, and need not exist.

        Returns:
            None if only a scan can detect a change.
        """
        return self.get_version_token()

    def compute_checksum(self, table: TableName) -> str:
        """Return a checksum that changes when `table` is written. It starts with the row count and a space."""
        return self.build_checksum(table, self.compute_row_sum(table.sql))

    def compute_row_sum(self, from_sql: str) -> RowSum:
        """Return the `RowSum` of `from_sql`, which is a table with an optional WHERE clause."""
        [(row_count, total)] = self.query(f"SELECT count(*), {self.row_checksum_sql} FROM {from_sql}")
        return RowSum(row_count, int(total or 0))

    def build_checksum(self, table: TableName, row_sum: RowSum) -> str:
        """Return the checksum of `table` from the `row_sum` of all its rows, with no scan."""
        total = self._checksum_type(row_sum.total) if row_sum.row_count else None
        return f"{row_sum.row_count} {compute_digest(total, self.get_columns(table))}"

    def compute_query_digest(self, select: str) -> str:
        """Return a digest of the values of `select`, whatever the order of its rows."""
        return compute_digest(self.query(f"SELECT count(*), {self._row_hash_sum_sql} FROM ({select}) AS carrot_row"))

    def compute_table_digest(self, table: TableName) -> str:
        """Return a digest of the columns and values of `table`, whoever wrote them and when."""
        rows_digest = self.compute_query_digest(f"SELECT * FROM {table.sql}")
        return compute_digest(self.get_columns(table), rows_digest)

    # Privacy

    def list_files(self) -> list[Path]:
        """Return the local files that hold the database's data, whether or not they exist now."""
        return []

    def restrict_file_access(self) -> None:
        """Let only their owner read `list_files`. A server's new schemas are private until they are granted."""
        restrict_to_owner(*self.list_files())

    def compact_storage(self) -> None:
        """Remove the bytes of deleted rows from storage, if a client can."""
        return

    def delete_spill_files(self) -> None:
        """Delete the temporary files that a killed process left. The connection must be closed."""
        if self.spill_directory:
            shutil.rmtree(self.spill_directory, ignore_errors=True)

    def list_unerasable_copies(self) -> list[str]:
        """Describe, for users, what may still hold deleted data after `compact_storage`."""
        return [f"Rows that others loaded into {self.display_name}"]
