"""The database of one clause, with tables that the file reader fills.

A table has only the columns that the clause can use. Each value is trimmed text, or NULL if it is missing.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from carrot.arrays import trim_whitespace
from carrot.config.reader_options import ReaderOptions
from carrot.engine.cancellation import raise_if_cancelled
from carrot.errors import InputError, find_closest_name
from carrot.extract.readers.batch import RAGGED_ROW_HINT, MissingValues, SourceBatch, drop_rows
from carrot.extract.readers.header import normalize_name
from carrot.extract.readers.options import ReadOptions
from carrot.extract.readers.table import open_table, read_table
from carrot.omop.source_sql.clauses import ClauseTable, SqlClause, format_sql_error
from carrot.omop.source_sql.functions import ParseFunctions
from carrot.omop.state.erasure_matcher import ERASED_ROW_ID
from carrot.sql.comparisons import ISO_DATE_PREFIX
from carrot.sql.sandbox import SqlError, SqlSandbox, open_sandbox


class ClauseSession:
    """Creates the tables of `clause` in `sandbox`, checks its statement while they are empty, and then fills them."""

    def __init__(self, clause: SqlClause, sandbox: SqlSandbox) -> None:
        self.clause, self.sandbox = clause, sandbox
        self.functions = ParseFunctions(clause.reader_options)
        self.functions.create_functions(sandbox, clause.analysis.function_names)
        # By table name.
        self.table_columns: dict[str, list[str]] = {}
        # The normalized names of the columns that a file stores as numbers.
        self.numeric_columns: set[str] = set()
        self.header_names: list[str] = []
        # For each of the `date_text_columns`: the count of its ISO dates minus the count of its other values.
        self._iso_date_margins: Counter[str] = Counter()

    def select_columns(self, path: Path, header_names: Sequence[str]) -> list[str]:
        """Return those of `header_names` that the clause can use. Raise `InputError` if one is a duplicate."""
        names, used_names = [name.strip() for name in header_names if name.strip()], self.clause.column_names
        self.header_names += names
        columns = [name for name in names if used_names is None or normalize_name(name) in used_names]
        for name, count in Counter(map(normalize_name, columns)).items():
            if count > 1:
                first, second, *_ = (n for n, other in enumerate(header_names, 1) if normalize_name(other) == name)
                raise InputError(
                    f"{self.clause.label}: columns {first} and {second} of {path} have the same name. Rename or "
                    "remove one."
                )
        return columns

    def create_table(self, table: ClauseTable, path: Path) -> None:
        """Create `table` with no rows, from the header of its file `path`."""
        with open_table(path, [], _get_read_options(table)) as file:
            # A table needs a column even if only its rows are counted.
            columns = self.select_columns(path, file.column_names) or [next(filter(str.strip, file.column_names))]
        self.sandbox.create_table(table.name, columns)
        self.table_columns[table.name] = columns

    def describe_statement(self) -> list[tuple[str, str]]:
        """Return the name and type of each column of the clause's statement. Call it before `load_table`."""
        try:
            return self.sandbox.describe_query(self.clause.analysis.sql)
        except SqlError as error:
            if not error.unknown_column:
                if "VARCHAR" not in str(error):
                    raise
                hint = "Every column is text: convert it with CAST, parse_number or parse_date."
            elif closest_name := find_closest_name(
                error.unknown_column, set(self.header_names) - {error.unknown_column}
            ):
                hint = f"Did you mean '{closest_name}'?"
            elif f'"{error.unknown_column}"' in self.clause.analysis.sql:
                hint = "Double quotes enclose the name of a column. Correct the name, or put a value in single quotes."
            else:
                hint = "Correct the name. If a file's header is not its first row, set `header_row` under `reader`."
            raise SqlError(f"{error} {hint}".rstrip(), error.line_number) from None

    def load_table(self, table: ClauseTable, paths: Iterable[Path], skips_erased_rows: bool = False) -> int:
        """Insert the rows of `paths` into `table`, and return their count. Raise `InputError` for a ragged row."""
        columns, row_count = self.table_columns[table.name], 0
        missing_values = self.get_missing_values(table.reader_options)
        hint = f"A table that SQL reads must be complete. {RAGGED_ROW_HINT}"

        def read_batches() -> Iterator[pa.RecordBatch]:
            nonlocal row_count
            for path in paths:
                for batch in read_table(path, columns, _get_read_options(table)):
                    raise_if_cancelled()
                    batch.raise_if_ragged(path, hint)
                    row_count += batch.input_row_count
                    self.numeric_columns.update(map(normalize_name, batch.numeric_columns))
                    if skips_erased_rows:
                        batch = drop_rows(batch, np.flatnonzero(pc.equal(batch.columns[columns[0]], ERASED_ROW_ID)))
                    yield pa.record_batch(self.convert_columns(batch, columns, missing_values))

        self.sandbox.insert_batches(table.name, columns, read_batches())
        self.raise_if_dates_are_unordered()
        return row_count

    def convert_columns(
        self, batch: SourceBatch, names: Collection[str], missing_values: MissingValues
    ) -> dict[str, pa.Array]:
        """Return the columns `names` of `batch` as SQL sees them, and count their ISO dates where that matters."""
        columns = {name: missing_values.replace_with_null(trim_whitespace(batch.columns[name])) for name in names}
        for name, values in columns.items():
            if name.lower() in self.clause.analysis.date_text_columns:
                is_iso_date = pc.match_substring_regex(values, f"^{ISO_DATE_PREFIX}")
                self._iso_date_margins[name] += is_iso_date.true_count - is_iso_date.false_count
        return columns

    def raise_if_dates_are_unordered(self) -> None:
        """Raise `SqlError` if the clause compares a column with a quoted date, and it mostly had no ISO dates."""
        for name, margin in self._iso_date_margins.items():
            if margin < 0:
                raise SqlError(
                    f"it compares the column '{name}' with a date as text, but most of its values do not start with "
                    "YYYY-MM-DD, so text order is not date order. Convert the column with parse_date."
                )
        self._iso_date_margins.clear()

    def get_missing_values(self, options: ReaderOptions) -> MissingValues:
        """Return the values that are NULL in a table with `options`."""
        return MissingValues(set(map(str.strip, options.na_values)) - self.clause.literal_values)


def _get_read_options(table: ClauseTable) -> ReadOptions:
    return ReadOptions.from_config(table.reader_options, source_name=table.name)


@contextmanager
def translate_sql_errors(clause: SqlClause, path: Path) -> Iterator[None]:
    """Raise the block's `SqlError` as an `InputError` that locates `clause`, and names the source table `path`."""
    try:
        yield
    except SqlError as error:
        raise InputError(f"{path}: {format_sql_error(clause.label, error)}") from None


@contextmanager
def open_session(clause: SqlClause, path: Path, spill_directory: Path | None) -> Iterator[ClauseSession]:
    """Yield a session with no tables, for the source table `path`. Its errors are raised as `InputError`."""
    with translate_sql_errors(clause, path), open_sandbox(spill_directory) as sandbox:
        yield ClauseSession(clause, sandbox)
