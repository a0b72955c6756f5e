"""An in-memory DuckDB database that runs a user's SELECT over patient data, reproducibly and with no outside access.

It has one thread and a fixed memory limit, so the same tables give the same rows in the same order on any machine.
`select_analysis` rejects what no setting can disable: the clock, random numbers and DuckDB's own state.
"""

import json
import re
import shutil
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from uuid import uuid4

import duckdb
import pyarrow as pa
from duckdb.func import ARROW, SPECIAL

from carrot.engine.cancellation import Cancelled, raise_if_cancelled
from carrot.errors import CarrotError
from carrot.sql.identifiers import format_column_definitions, quote_identifier

MEMORY_LIMIT = "512MB"
CONNECTION_SETTINGS = {
    "threads": 1,
    "memory_limit": MEMORY_LIMIT,
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
}
LOCKDOWN_SQL = """
SET TimeZone = 'UTC'; SET Calendar = 'gregorian'; SET errors_as_json = true; SET enable_progress_bar = false;
SET enable_external_access = false; SET lock_configuration = true
"""
CANCEL_POLL_SECONDS = 0.1
DESCRIBE_PREFIX = "DESCRIBE "
# DuckDB's own text of a runtime error may quote a value, so only its type selects one of these.
RUNTIME_MESSAGES = {
    "Conversion": "a value cannot be converted to the type that it needs. Every column is text: test equality "
    "with quoted values, or convert it with TRY_CAST, parse_number or parse_date, which give NULL for such a value.",
    "Out of Range": "a number is too large for its type, or is outside the domain of a function.",
    "Invalid Input": "a function does not accept one of its values, such as a date that does not fit the format of "
    "strptime, or a scalar subquery returns several rows. TRY(expression) gives NULL for such a value.",
    "Out of Memory": f"it needs over {MEMORY_LIMIT} of memory for a step that cannot spill to disk, such as list or "
    "string_agg, or the disk of the state directory is full. Select fewer columns or rows for that step.",
    "IO": "it cannot spill to the state directory. Check the free space there.",
}
ERROR_PATTERN = re.compile(r"(?P<type>[A-Za-z ]+) Error: (?P<message>.*)", re.DOTALL)
# A name that the SQL itself has, in the messages about an unknown column.
UNKNOWN_COLUMN_PATTERN = re.compile(r'(?:Referenced column|column named|^Column) "([^"]+)"')


class SqlError(CarrotError):
    """A statement is invalid or has failed. The message quotes no value from a table.

    Attributes:
        line_number: The line of the statement, counted from 1, or 0 if it is unknown.
        unknown_column: The name of the column that was not found, if that is the cause.
    """

    def __init__(self, message: str, line_number: int = 0, unknown_column: str = "") -> None:
        super().__init__(message)
        self.line_number, self.unknown_column = line_number, unknown_column


def get_line_number(sql: str, offset: int) -> int:
    """Return the line of `sql` that has the byte `offset`, or 0 if there is no such byte."""
    content = sql.encode()
    return content.count(b"\n", 0, offset) + 1 if 0 <= offset <= len(content) else 0


class SqlSandbox:
    """One database, whose tables have only text columns. `open_sandbox` creates it. Its methods raise `SqlError`."""

    def __init__(self, connection: duckdb.DuckDBPyConnection) -> None:
        self._connection = connection
        # DuckDB replaces an exception of a Python callback with its own, so the original is kept here.
        self._callback_error: BaseException | None = None

    def create_table(self, name: str, column_names: list[str]) -> None:
        """Create an empty table."""
        columns = format_column_definitions((column, "VARCHAR") for column in column_names)
        with self._translate_errors(""):
            self._connection.execute(f"CREATE TABLE {quote_identifier(name)} {columns}")

    def insert_batches(self, name: str, column_names: list[str], batches: Iterable[pa.RecordBatch]) -> None:
        """Append `batches` to the table `name`, in order."""

        def read_batches() -> Iterator[pa.RecordBatch]:
            with self._save_callback_error():
                yield from batches

        stream_name, schema = f"carrot_{uuid4().hex}", pa.schema(dict.fromkeys(column_names, pa.string()))
        self.register_stream(stream_name, pa.RecordBatchReader.from_batches(schema, read_batches()))
        with self._translate_errors(""):
            self._connection.execute(f"INSERT INTO {quote_identifier(name)} FROM {stream_name}")
            self._connection.unregister(stream_name)

    def register_stream(self, name: str, rows: pa.RecordBatchReader | pa.RecordBatch) -> None:
        """Make `rows` readable once, as the table `name`, with no copy."""
        self._connection.register(name, rows.__arrow_c_stream__())

    def create_function(self, name: str, function: Callable[[pa.Array], pa.Array], return_type: str) -> None:
        """Define a scalar function of one text argument. `function` gets a vector of values at a time."""

        def call_function(values: pa.ChunkedArray) -> pa.Array:
            with self._save_callback_error():
                return function(values.combine_chunks().cast(pa.string()))

        self._connection.create_function(
            name,
            call_function,
            [duckdb.sqltype("VARCHAR")],
            duckdb.sqltype(return_type),
            type=ARROW,
            null_handling=SPECIAL,
        )

    def describe_query(self, sql: str) -> list[tuple[str, str]]:
        """Return the name and type of each column of `sql`. Call it before any row is inserted.

        With no rows, an error cannot quote a value, so it has DuckDB's own text.
        """
        try:
            rows = self._connection.execute(DESCRIBE_PREFIX + sql).fetchall()
        except duckdb.Error as error:
            _, message, offset = _parse_error(error)
            # The other lines list columns, whose names are values if a file has no header.
            message = message.partition("\n")[0].rstrip(".!") + "."
            column = UNKNOWN_COLUMN_PATTERN.search(message)
            line_number = get_line_number(sql, offset - len(DESCRIBE_PREFIX))
            raise SqlError(message, line_number, column[1] if column else "") from None
        return [(name, sql_type) for name, sql_type, *_ in rows]

    def stream_query(self, sql: str, batch_row_count: int) -> Generator[pa.RecordBatch]:
        """Yield the rows of `sql`, without holding all of them in memory."""
        with self._translate_errors(sql), self._connection.sql(sql).to_arrow_reader(batch_row_count) as reader:
            yield from reader

    @contextmanager
    def _save_callback_error(self) -> Iterator[None]:
        try:
            yield
        except GeneratorExit:
            raise
        except BaseException as error:
            self._callback_error = error
            raise

    @contextmanager
    def _translate_errors(self, sql: str) -> Iterator[None]:
        try:
            yield
        except (duckdb.Error, pa.ArrowException, OSError) as error:
            raise_if_cancelled()
            if self._callback_error:
                raise self._callback_error from None
            error_type, _, offset = _parse_error(error)
            message = RUNTIME_MESSAGES.get(error_type, f"DuckDB could not run it ({error_type} Error).")
            raise SqlError(message, get_line_number(sql, offset) if sql else 0) from None


def _parse_error(error: Exception) -> tuple[str, str, int]:
    """Return the type and text of a DuckDB error, and its offset in the statement or -1."""
    match = ERROR_PATTERN.match(str(error))
    error_type, message = match.groups() if match else ("Unknown", str(error))
    with suppress(ValueError, KeyError):
        fields, _ = json.JSONDecoder(strict=False).raw_decode(message, message.index('{"exception_type"'))
        return fields["exception_type"], fields["exception_message"], int(fields.get("position", -1))
    return error_type, message, -1


@contextmanager
def open_sandbox(spill_parent: Path | None) -> Iterator[SqlSandbox]:
    """Yield an empty database. It spills to a new directory in the private `spill_parent`, or with None not at all."""
    spill_directory = spill_parent and spill_parent / uuid4().hex
    is_closed = threading.Event()

    def interrupt_on_cancel() -> None:
        while not is_closed.wait(CANCEL_POLL_SECONDS):
            try:
                raise_if_cancelled()
            except Cancelled:
                with suppress(duckdb.Error):
                    connection.interrupt()

    try:
        settings = CONNECTION_SETTINGS | {"temp_directory": str(spill_directory or "")}
        with closing(duckdb.connect(config={name: str(value) for name, value in settings.items()})) as connection:
            connection.execute(LOCKDOWN_SQL)
            threading.Thread(target=interrupt_on_cancel, daemon=True).start()
            yield SqlSandbox(connection)
    finally:
        is_closed.set()
        if spill_directory:
            shutil.rmtree(spill_directory, ignore_errors=True)
