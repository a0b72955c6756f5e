"""The adapter for PostgreSQL, through psycopg2. No error message holds a password or a value from a table.

Every lock and setting lasts for one transaction, because a pooler such as PgBouncer may give the server's session
to another client after each.
"""

import getpass
import io
import logging
import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, contextmanager, nullcontext, suppress
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import psycopg2
from psycopg2 import errorcodes, extensions

from carrot.errors import CarrotError
from carrot.files import MAX_ROW_BYTES, compute_digest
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
from carrot.sql.duckdb_adapter import open_memory_database
from carrot.sql.identifiers import TableName, quote_columns, quote_identifier, quote_literal

if TYPE_CHECKING:
    import pyarrow as pa

log = logging.getLogger(__name__)
COPY_BUFFER_BYTES = 1 << 20
# The connection to a server that stops responding times out after about two minutes.
KEEPALIVE_PARAMETERS = {"keepalives_idle": "60", "keepalives_interval": "10", "keepalives_count": "6"}
# READ COMMITTED, so that a read after waiting for a lock includes the last holder's writes.
BEGIN_SQL = "BEGIN ISOLATION LEVEL READ COMMITTED"
# The idle timeout is off because a transaction that holds a lock is idle while files are mapped.
LOCAL_SETTINGS_SQL = """
SET LOCAL standard_conforming_strings = on; SET LOCAL DateStyle = ISO; SET LOCAL extra_float_digits = 1;
SET LOCAL client_min_messages = warning; SET LOCAL idle_in_transaction_session_timeout = 0
"""
# DISCARD ALL cannot share a query with the COMMIT, after which a pooler takes the session back.
RESET_SESSION_SQL = """
CLOSE ALL; SET SESSION AUTHORIZATION DEFAULT; RESET ALL; DEALLOCATE ALL; UNLISTEN *;
SELECT pg_advisory_unlock_all(); DISCARD TEMP
"""
RELATION_TYPE_SQL = (
    "CASE relkind WHEN 'v' THEN 'view' WHEN 'm' THEN 'materialized view' WHEN 'f' THEN 'foreign table' ELSE 'table' END"
)
RELATIONS_SQL = f"""
SELECT nspname::text, relname::text, {RELATION_TYPE_SQL},
    CASE relkind WHEN 'v' THEN coalesce(pg_get_viewdef(c.oid), '') ELSE '' END
FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
WHERE relkind IN ('r', 'p', 'v', 'm', 'f') AND nspname !~ '^(pg_|information_schema$)'
"""
DEPENDENT_VIEWS_SQL = f"""
WITH RECURSIVE dependents(oid, depth) AS (
    SELECT {{0}}::oid, 0
    UNION SELECT ev_class, depth + 1 FROM dependents
    JOIN pg_depend ON refobjid = dependents.oid AND classid = 'pg_rewrite'::regclass
    JOIN pg_rewrite r ON r.oid = objid WHERE ev_class <> dependents.oid
)
SELECT nspname::text, relname::text, {RELATION_TYPE_SQL}, pg_get_viewdef(c.oid), reloptions,
    ARRAY(SELECT pg_get_indexdef(indexrelid) FROM pg_index WHERE indrelid = c.oid)
FROM (SELECT oid, max(depth) AS depth FROM dependents GROUP BY oid) deepest
JOIN pg_class c USING (oid) JOIN pg_namespace n ON n.oid = relnamespace WHERE depth > 0 ORDER BY depth
"""
TABLE_CLAUSES_SQL = """
SELECT concat_ws(' ', attname, attnotnull, attidentity, attgenerated, pg_get_expr(adbin, adrelid))
FROM pg_attribute LEFT JOIN pg_attrdef ON adrelid = attrelid AND adnum = attnum
WHERE attrelid = {0} AND attnum > 0 AND NOT attisdropped
UNION ALL SELECT pg_get_constraintdef(oid) FROM pg_constraint WHERE conrelid = {0} ORDER BY 1
"""
# The write counters are reset by a crash, and do not cover views, parent tables or a standby's replayed writes.
TABLE_VERSIONS_SQL = """
SELECT relkind IN ('r', 'm') AND NOT relhassubclass AND NOT pg_is_in_recovery()
    AND current_setting('track_counts')::bool,
    c.oid, relname::text, relfilenode, pg_relation_size(c.oid), pg_stat_get_tuples_inserted(c.oid),
    pg_stat_get_tuples_updated(c.oid), pg_stat_get_tuples_deleted(c.oid), pg_postmaster_start_time()::text,
    (SELECT stats_reset::text FROM pg_stat_database WHERE datname = current_database()),
    (SELECT stats_reset::text FROM pg_stat_bgwriter)
FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
WHERE nspname = {schema} AND lower(relname) IN ({names}) ORDER BY c.oid
"""
# The types that no entry matches become text, apart from those that `translate_duckdb_type` handles.
POSTGRES_TYPE_BY_DUCKDB_TYPE = {
    **dict.fromkeys(("TINYINT", "UTINYINT", "SMALLINT"), "smallint"),
    **dict.fromkeys(("USMALLINT", "INTEGER"), "integer"),
    **dict.fromkeys(("UINTEGER", "BIGINT"), "bigint"),
    **dict.fromkeys(("UBIGINT", "HUGEINT", "UHUGEINT"), "numeric"),
    **dict.fromkeys(("TIMESTAMP", "TIMESTAMP_S", "TIMESTAMP_MS", "TIMESTAMP_NS"), "timestamp"),
    **{name: name.lower() for name in ("BOOLEAN", "DATE", "TIME", "UUID", "INTERVAL")},
    "TIMESTAMP WITH TIME ZONE": "timestamptz",
    "FLOAT": "real",
    "DOUBLE": "double precision",
    "BLOB": "bytea",
    "JSON": "jsonb",
}
# DuckDB SQL that formats a value as PostgreSQL parses it.
IMPORT_SQL_BY_POSTGRES_TYPE = {
    "jsonb": "CAST(to_json({}) AS VARCHAR)",
    "bytea": "'\\x' || hex({})",
    "timestamp": "CAST({} AS TIMESTAMP)",
    **dict.fromkeys(("text", "uuid", "interval", "numeric", "timestamptz"), "CAST({} AS VARCHAR)"),
}
# The types that have the same name in DuckDB.
PORTABLE_TYPE_PATTERN = re.compile(
    r"smallint|integer|bigint|real|double precision|boolean|date|uuid"
    r"|time(stamp)? without time zone|timestamp with time zone|numeric\(([12]?\d|3[0-8]),\d+\)"
)
# The messages of data exceptions, and of users' triggers, may quote a value.
SENSITIVE_SQLSTATE_CLASSES = ("22", "P0")
# A lost connection, a deadlock, too many clients, an unavailable lock, and a shutdown.
TRANSIENT_SQLSTATES = ("08", "40", "53300", "55P03", "57P")
HINT_BY_SQLSTATE_CLASS = {
    "22": "Give that column the CDM's type",
    "23": "Fix that constraint, or the rows that it protects",
    "42": "Check the tables there, and this user's privileges",
    "53": "Free some space or memory on the server",
}


class PostgresAdapter(DatabaseAdapter):
    """A connection to a PostgreSQL server, from libpq's connection `parameters` and `PG*` environment variables."""

    dialect, default_schema = "postgres", "public"
    is_case_sensitive = uses_indexes = has_materialized_views = loads_tsv = True
    # Each write of a row changes its xmin.
    row_checksum_sql = "sum(xmin::text::bigint)"
    _checksum_type = Decimal
    _row_hash_sum_sql = "sum(hashtextextended(ROW(carrot_row.*)::text, 0))"

    def __init__(self, parameters: dict[str, str]) -> None:
        def get_setting(key: str, variable: str, default: str = "") -> str:
            return parameters.get(key) or os.environ.get(variable) or default

        service = get_setting("service", "PGSERVICE")
        self.name = get_setting("dbname", "PGDATABASE", service or get_setting("user", "PGUSER")) or getpass.getuser()
        host = get_setting("host", "PGHOST", get_setting("hostaddr", "PGHOSTADDR", service or "localhost"))
        self.display_name = f"postgresql://{host}:{get_setting('port', 'PGPORT', '5432')}/{self.name}"
        timeout = get_setting("connect_timeout", "PGCONNECT_TIMEOUT", "10")
        overrides = {"connect_timeout": timeout, "client_encoding": "UTF8"}
        self._parameters = {"application_name": "carrot"} | KEEPALIVE_PARAMETERS | parameters | overrides
        self._connection: extensions.connection | None = None
        self._has_session_state = False
        self._export_lock = threading.Lock()

    @property
    def is_open(self) -> bool:
        return self._connection is not None

    def query(self, sql: str) -> list[tuple[Any, ...]]:
        with self._open_cursor_in_transaction() as cursor:
            _execute_statement(cursor, sql)
            return cursor.fetchall() if cursor.description else []

    def run_and_measure_query(self, select: str) -> tuple[int, list[str]]:
        with self._open_cursor_in_transaction() as cursor:
            _execute_statement(cursor, select)
            return cursor.rowcount, [column.name for column in cursor.description or ()]

    def interrupt(self) -> None:
        if connection := self._connection:
            with suppress(psycopg2.Error):
                connection.cancel()

    def close(self) -> None:
        try:
            # A pooler drops the server connection of a client that disconnects within a transaction.
            if self._is_in_transaction:
                with suppress(DatabaseError):
                    self._send_statement("ROLLBACK")
        finally:
            self._abort_transaction()

    @contextmanager
    def open_native_connection(self) -> Iterator[extensions.connection]:
        with closing(psycopg2.connect(extensions.make_dsn(**self._parameters))) as connection, connection:
            yield connection

    def start_snapshot(self, time_zone: str | None) -> None:
        self._begin_transaction("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")
        if time_zone:
            self.query(f"SET LOCAL TimeZone = {quote_literal(time_zone)}")

    def acquire_lock(self, name: str) -> bool:
        lock_id = int(compute_digest("carrot", name)[:15], 16)
        was_unlocked = not self._is_in_transaction
        self._begin_transaction()
        if not self.query(f"SELECT pg_try_advisory_xact_lock({lock_id})")[0][0]:
            log.info("Waiting for another carrot run to finish with %s", self.display_name)
            self.query(f"SELECT pg_advisory_xact_lock({lock_id})")
        return was_unlocked

    def schedule_session_reset(self) -> None:
        self._has_session_state = True

    def to_sql_type(self, data_type: str) -> str:
        return "numeric" if data_type == "decimal" else super().to_sql_type(data_type)

    def translate_duckdb_type(self, duckdb_type: str) -> str:
        if duckdb_type.endswith("]") or duckdb_type.startswith(("STRUCT", "MAP")):
            return "jsonb"
        if duckdb_type.startswith("DECIMAL"):
            return duckdb_type
        return POSTGRES_TYPE_BY_DUCKDB_TYPE.get(duckdb_type, "text")

    def build_import_expression(self, column_sql: str, duckdb_type: str) -> str:
        return IMPORT_SQL_BY_POSTGRES_TYPE.get(self.translate_duckdb_type(duckdb_type), "{}").format(column_sql)

    def list_relations(self) -> dict[TableName, tuple[str, str]]:
        rows = self.query(RELATIONS_SQL)
        return {TableName(*name): (relation_type, definition) for *name, relation_type, definition in rows}

    def get_columns(self, table: TableName) -> list[tuple[str, str]]:
        return self.query(
            "SELECT attname::text, format_type(atttypid, atttypmod) FROM pg_attribute "
            f"WHERE attrelid = {_format_regclass(table.sql)} AND attnum > 0 AND NOT attisdropped ORDER BY attnum"
        )

    def get_columns_by_table(self, schema: str) -> dict[str, list[str]]:
        # information_schema omits materialized views, and is slower.
        rows = self.query(
            "SELECT relname::text, array_agg(attname::text ORDER BY attnum) FROM pg_class c JOIN pg_namespace n "
            f"ON n.oid = relnamespace JOIN pg_attribute ON attrelid = c.oid WHERE nspname = {quote_literal(schema)} "
            "AND relkind IN ('r', 'p', 'v', 'm', 'f') AND attnum > 0 AND NOT attisdropped GROUP BY relname"
        )
        return {table: columns for table, columns in rows}  # noqa: C416 (typed as pairs)

    def list_schemas(self) -> list[str]:
        return [name for (name,) in self.query("SELECT nspname FROM pg_namespace")]

    def get_search_path(self) -> list[str]:
        [(schemas,)] = self.query("SELECT current_schemas(false)::text[]")
        if not schemas:
            raise CarrotError(f"{self.display_name}: no schema on the search path exists. Create one.")
        return list(schemas)

    def get_primary_key(self, schema: str, table: str) -> list[str]:
        rows = self.query(
            "SELECT attname FROM pg_index JOIN pg_attribute ON attrelid = indrelid "
            f"WHERE indrelid = {_format_regclass(quote_identifier(schema, table))} AND indisprimary "
            "AND attnum = ANY(indkey) ORDER BY array_position(indkey::smallint[], attnum)"
        )
        return [name for (name,) in rows]

    def get_dependent_views(self, table: TableName) -> dict[TableName, list[str]]:
        statements_by_view = {}
        rows = self.query(DEPENDENT_VIEWS_SQL.format(_format_regclass(table.sql)))
        for *name, relation_type, select, options, indexes in rows:
            view, options_sql = TableName(*name), f" WITH ({', '.join(options)})" if options else ""
            statements_by_view[view] = [f"CREATE {relation_type} {view.sql}{options_sql} AS {select}", *indexes]
        return statements_by_view

    def has_secondary_index(self, table_sql: str) -> bool:
        regclass = _format_regclass(table_sql)
        return bool(self.query(f"SELECT 1 FROM pg_index WHERE indrelid = {regclass} AND NOT indisprimary"))

    def can_create_index(self, table_sql: str) -> bool:
        condition = "pg_has_role(relowner, 'USAGE') AND has_schema_privilege(relnamespace, 'CREATE')"
        return self._evaluate_table_condition(table_sql, condition)

    def replace_table(
        self, table: TableName, body: str, fill: TableFiller, old_type: str | None, drop_old: TableDropper
    ) -> None:
        # A replacement is built under another name, so that readers wait only for the swap.
        new_table = table.create_staging_name() if old_type else table
        self.query(f"CREATE TABLE {new_table.sql} {body}")
        fill(new_table.sql)
        if old_type == "table" and self._should_refill(table, new_table):
            self.query(f"TRUNCATE {table.sql} RESTART IDENTITY; INSERT INTO {table.sql} TABLE {new_table.sql}")
            self.query(f"DROP TABLE {new_table.sql}")
        elif old_type:
            with drop_old():
                self.query(f"ALTER TABLE {new_table.sql} RENAME TO {quote_identifier(table.name)}")

    def create_unlogged_table(self, table_sql: str, body: str) -> None:
        self.query(f"CREATE UNLOGGED TABLE {table_sql} {body}")

    def analyze_table(self, table_sql: str, column_sql: str = "") -> None:
        self.query(f"ANALYZE {table_sql} ({column_sql})" if column_sql else f"ANALYZE {table_sql}")

    def insert_batches(
        self, table_sql: str, schema: pa.Schema, batches: RecordBatches, preserve_order: bool = True
    ) -> None:
        self.insert_tsv(table_sql, schema.names, [], map(_format_tsv, batches))

    def insert_tsv(self, table_sql: str, columns: list[str], non_null: list[str], blocks: Iterator[bytes]) -> None:
        null_option = f", FORCE_NOT_NULL ({quote_columns(non_null)})" if non_null else ""
        sql = f"COPY {table_sql} ({quote_columns(columns)}) FROM STDIN (FORMAT csv, DELIMITER E'\\t'{null_option})"
        block = next(blocks, None)
        while block is not None:
            # PostgreSQL's text type cannot hold a NUL.
            stream = io.BytesIO(block.replace(b"\0", "\N{REPLACEMENT CHARACTER}".encode()))
            with self._open_cursor_in_transaction() as cursor:
                copy_block = partial(cursor.copy_expert, sql, stream, COPY_BUFFER_BYTES)
                # The next block is formatted while the server loads this one.
                with _run_in_thread(cursor, copy_block):
                    block = next(blocks, None)

    def read_batches(self, select: str, create_path: TemporaryPathFactory, parse_csv: CsvParser) -> RecordBatches:
        path = create_path()
        with self._export_lock:
            self.export_csv(select, path)
        yield from parse_csv(path)
        path.unlink()

    def export_csv(self, select: str, path: Path) -> None:
        sql = f"COPY ({select}) TO STDOUT (FORMAT csv, HEADER)"
        with self._open_cursor_in_transaction() as cursor, path.open("wb", COPY_BUFFER_BYTES) as file:
            _execute_statement(cursor, sql, file)

    @contextmanager
    def open_in_duckdb(
        self, table: TableName, create_path: TemporaryPathFactory, as_text: bool
    ) -> Iterator[tuple[DatabaseAdapter, str]]:
        expressions, column_types = [], []
        for column, sql_type in self.get_columns(table):
            column_sql = quote_identifier(column)
            is_nested = not as_text and (sql_type.endswith("]") or sql_type.startswith("json"))
            duckdb_type = "JSON" if is_nested else self._choose_duckdb_type(table, column_sql, sql_type, as_text)
            expressions.append(f"to_json({column_sql}) AS {column_sql}" if is_nested else column_sql)
            column_types.append(f"{quote_literal(column)}: {quote_literal(duckdb_type)}")
        path = create_path()
        from_sql = (
            f"read_csv({quote_literal(str(path))}, header = true, auto_detect = false, escape = '\"', "
            f"allow_quoted_nulls = false, max_line_size = {MAX_ROW_BYTES}, strict_mode = false, new_line = '\\n', "
            f"columns = {{{', '.join(column_types)}}})"
        )
        try:
            self.export_csv(f"SELECT {', '.join(expressions)} FROM {table.sql}", path)
            with open_memory_database(create_path()) as duckdb:
                yield duckdb, from_sql
        finally:
            path.unlink(missing_ok=True)

    def get_version_token(self) -> str:
        return str(self.query("SELECT txid_current_snapshot()::text")[0][0])

    def get_write_activity_token(self, tables_sql: Iterable[str]) -> str:
        statistics = self.query(
            "SELECT sum(n_tup_ins + n_tup_upd + n_tup_del), sum(pg_relation_filenode(relid)::bigint) "
            """FROM pg_stat_user_tables WHERE format('"%s"."%s"', schemaname, relname) """
            f"= ANY(ARRAY[{', '.join(map(quote_literal, tables_sql))}]::text[])"
        )
        return compute_digest(statistics)

    def get_tables_version_token(self, schema: str | None, names: Iterable[str]) -> str | None:
        schema_sql = quote_literal(schema) if schema else "current_schema()"
        rows = self.query(TABLE_VERSIONS_SQL.format(schema=schema_sql, names=", ".join(map(quote_literal, names))))
        return compute_digest(rows) if all(has_counters for has_counters, *_ in rows) else None

    def list_unerasable_copies(self) -> list[str]:
        dead_rows = f"Dead rows and statistics in {self.display_name}, until `VACUUM (FULL, ANALYZE)`"
        return [f"{dead_rows}, and its WAL, server log and replicas", *super().list_unerasable_copies()]

    def _evaluate_table_condition(self, table_sql: str, condition: str) -> bool:
        return bool(self.query(f"SELECT {condition} FROM pg_class c WHERE oid = {_format_regclass(table_sql)}")[0][0])

    def _should_refill(self, table: TableName, new_table: TableName) -> bool:
        """Return whether a drop would lose grants, policies or views of `table`, and `new_table` is defined alike."""
        has_column_grants = "EXISTS (SELECT FROM pg_attribute WHERE attrelid = c.oid AND attacl IS NOT NULL)"
        has_grants = self._evaluate_table_condition(
            table.sql, f"relacl IS NOT NULL OR relrowsecurity OR {has_column_grants}"
        )
        has_dependents = has_grants or bool(self.get_dependent_views(table))
        return has_dependents and self._get_table_definition(table) == self._get_table_definition(new_table)

    def _get_table_definition(self, table: TableName) -> object:
        """Return the columns, defaults and constraints of `table`, for comparison."""
        clauses = self.query(TABLE_CLAUSES_SQL.format(_format_regclass(table.sql)))
        # Each table's serial column has its own sequence, whose name must not count.
        return self.get_columns(table), [re.sub(r"nextval\(.*", "serial", clause) for (clause,) in clauses]

    def _choose_duckdb_type(self, table: TableName, column_sql: str, sql_type: str, as_text: bool) -> str:
        """Return the type in which DuckDB should read a column. For an unbounded numeric, this scans its values."""
        if sql_type.startswith("timestamp"):
            sql_type = re.sub(r"\(\d\)", "", sql_type)
        if PORTABLE_TYPE_PATTERN.fullmatch(sql_type):
            return sql_type
        if as_text or not re.fullmatch(r"numeric[^\[]*", sql_type):
            return "VARCHAR"
        [(scale, integer_digits, has_non_finite)] = self.query(
            f"SELECT coalesce(max(scale({column_sql})), 0), coalesce(max(length(trunc(abs({column_sql}))::text)), 0), "
            f"bool_or(scale({column_sql}) IS NULL AND {column_sql} IS NOT NULL) FROM {table.sql}"
        )
        return "DOUBLE" if has_non_finite or scale + integer_digits > 38 else f"DECIMAL(38, {scale})"

    @property
    def _is_in_transaction(self) -> bool:
        status = self._connection and self._connection.info.transaction_status
        return status not in (None, extensions.TRANSACTION_STATUS_IDLE)

    def _begin_transaction(self, statement: str = BEGIN_SQL) -> None:
        """Start a transaction, unless `acquire_lock` or `start_snapshot` has."""
        if not self._is_in_transaction:
            self._send_statement(f"{statement}; {LOCAL_SETTINGS_SQL}")

    def _commit_transaction(self) -> None:
        self._send_statement(f"COMMIT; {RESET_SESSION_SQL}" if self._has_session_state else "COMMIT")
        self._has_session_state = False

    def _abort_transaction(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None

    def _send_statement(self, sql: str) -> None:
        with self._open_cursor() as cursor:
            _execute_statement(cursor, sql)

    @contextmanager
    def _open_cursor_in_transaction(self) -> Iterator[extensions.cursor]:
        """Yield a cursor within the open transaction, or else within a new one."""
        with nullcontext() if self._is_in_transaction else self.transaction(), self._open_cursor() as cursor:
            yield cursor

    @contextmanager
    def _open_cursor(self) -> Iterator[extensions.cursor]:
        """Yield a cursor, connecting if necessary, and raise its errors as `DatabaseError`."""
        try:
            if not self._connection:
                self._connection = psycopg2.connect(extensions.make_dsn(**self._parameters))
                self._connection.autocommit = True
            with self._connection.cursor() as cursor:
                yield cursor
        except psycopg2.Error as error:
            raise _translate_error(error, self.display_name) from None


def _format_regclass(table_sql: str) -> str:
    return f"{quote_literal(table_sql)}::regclass"


def _format_tsv(batch: pa.RecordBatch) -> bytes:
    import pyarrow.csv

    buffer = io.BytesIO()
    pyarrow.csv.write_csv(batch, buffer, pyarrow.csv.WriteOptions(include_header=False, delimiter="\t"))
    return buffer.getvalue()


def _execute_statement(cursor: extensions.cursor, sql: str, copy_file: BinaryIO | None = None) -> None:
    """Run `sql` so that a signal can interrupt it. `copy_file` receives the output of a COPY."""
    statement = partial(cursor.copy_expert, sql, copy_file) if copy_file else partial(cursor.execute, sql)
    with _run_in_thread(cursor, statement):
        pass


@contextmanager
def _run_in_thread(cursor: extensions.cursor, statement: Callable[[], object]) -> Iterator[None]:
    """Run `statement` concurrently with the block, and then wait for it. Cancel it if the block or the wait raises.

    In the calling thread, psycopg2 would delay signals until the statement ends, which may be never.
    """
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(statement)
        try:
            yield
            wait([future])
        finally:
            while not future.done():
                cursor.connection.cancel()
                wait([future], timeout=1)
    future.result()


def _translate_error(error: psycopg2.Error, location: str) -> DatabaseError:
    """Return a `DatabaseError` whose message quotes no value from a table."""
    if not error.pgcode:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        hint = "Check that the server is up, and the address and login. Nothing was lost."
        return TransientDatabaseError(location, cause, hint)
    sqlstate_class, cause = error.pgcode[:2], error.diag.message_primary or ""
    if sqlstate_class in SENSITIVE_SQLSTATE_CLASSES:
        context = (error.diag.context or "").partition(":")[0].partition("\n")[0]
        condition = errorcodes.lookup(error.pgcode) if sqlstate_class == "22" else "rejected by a trigger"
        cause = f"{condition.replace('_', ' ').lower()} ({context or error.pgcode})"
    hint = f"{HINT_BY_SQLSTATE_CLASS.get(sqlstate_class, 'Fix that')}, and run again. Nothing was lost."
    error_class = TransientDatabaseError if error.pgcode.startswith(TRANSIENT_SQLSTATES) else DatabaseError
    return error_class(location, cause, hint, str(error))
