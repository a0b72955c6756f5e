"""Runs the `sql` of a source table, and streams its result as batches of text, like the rows of a file."""

import re
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import numpy as np
import pyarrow as pa

from carrot.engine.concurrency import prefetch
from carrot.errors import find_closest_name, suggest_name
from carrot.extract.parsers.date_options import DateOptions
from carrot.extract.readers.batch import SourceBatch, get_rows_per_batch
from carrot.extract.readers.binary.text_conversion import format_as_text, strip_fraction_zeros
from carrot.extract.readers.header import normalize_name
from carrot.omop.source_sql.clauses import SqlClause
from carrot.omop.source_sql.session import ClauseSession, open_session, translate_sql_errors
from carrot.sql.sandbox import SqlError

# The files of each dump table that a query reads, by table key.
type InputPaths = Mapping[str, Sequence[Path]]

NUMERIC_TYPE = re.compile(r"U?(TINY|SMALL|BIG|HUGE)INT|U?INTEGER|FLOAT|DOUBLE|DECIMAL\(\d+,\d+\)")
DATE_TYPE = re.compile(r"DATE|TIMESTAMP(_S|_MS|_NS| WITH TIME ZONE)?")
OTHER_TYPE = re.compile(r'VARCHAR( COLLATE .*)?|BOOLEAN|TIME|UUID|JSON|ENUM\(.*\)|"?NULL"?')


class QueryResult:
    """The source table `path`, which a query defines. Creating it reads only headers, and checks the query."""

    def __init__(self, session: ClauseSession, path: Path, input_paths: InputPaths) -> None:
        self._session, self._clause, self._path = session, session.clause, path
        self._paths = {
            table.name: [table.reference_path] if table.reference_path else input_paths[table.key]
            for table in self._clause.tables
        }
        for table in self._clause.tables:
            session.create_table(table, self._paths[table.name][0])
        self._columns = session.describe_statement()
        self.column_names = [name for name, _ in self._columns]
        self._sql = self._build_ordered_sql()
        # Both are set by `load_tables`. The counts of the dump's tables are by table key.
        self.input_row_counts: dict[str, int] = {}
        self.driving_row_count = 0

    def _build_ordered_sql(self) -> str:
        """Return the statement with file order as its last sort key, if each of its rows comes from given file rows."""
        analysis, table_columns = self._clause.analysis, self._session.table_columns.values()
        has_rowid_column = any(name.lower() == "rowid" for columns in table_columns for name in columns)
        if analysis.order_suffix and not has_rowid_column:
            # Only binding shows whether the statement aggregates.
            with suppress(SqlError):
                self._session.sandbox.describe_query(analysis.sql + analysis.order_suffix)
                return analysis.sql + analysis.order_suffix
        return analysis.sql

    def load_tables(self, skips_erased_rows: bool) -> None:
        """Read the rows of all tables into the database."""
        for table in self._clause.tables:
            row_count = self._session.load_table(table, self._paths[table.name], skips_erased_rows)
            self.driving_row_count += row_count * self._clause.analysis.driving_tables.count(table.name.lower())
            if not table.reference_path:
                self.input_row_counts[table.key] = row_count

    def get_column_indices(self, columns: Sequence[str]) -> dict[str, int]:
        """Return the index of each of `columns`. Raise `InputError` unless each is unique, with a mappable type."""
        with translate_sql_errors(self._clause, self._path):
            return {name: self._find_column(name) for name in columns}

    def _find_column(self, name: str) -> int:
        key = normalize_name(name)
        indices = [index for index, other in enumerate(self.column_names) if normalize_name(other) == key]
        if not indices:
            hint = suggest_name(name, self.column_names)
            if self._clause.analysis.has_star:
                # These names come from headers, which are values if a file has none, so they are not listed.
                other_names = [other for other in self._session.header_names if normalize_name(other) != key]
                closest_name = find_closest_name(name, [*self.column_names, *other_names])
                hint = f"Did you mean '{closest_name}'?" if closest_name else "Select it, or correct the rules."
            raise SqlError(f"its result has no column '{name}', which the rules read. {hint}")
        if len(indices) > 1:
            raise SqlError(f"its result has {len(indices)} columns named '{name}'. Select one, or rename the others.")
        _, sql_type = self._columns[indices[0]]
        if not any(pattern.fullmatch(sql_type) for pattern in (NUMERIC_TYPE, DATE_TYPE, OTHER_TYPE)):
            raise SqlError(f"the column '{name}' has the type {sql_type}. Convert it to text, a number or a date.")
        if (
            DATE_TYPE.fullmatch(sql_type)
            and DateOptions.from_config(self._clause.reader_options, name).field_order == "ydm"
        ):
            raise SqlError(
                f"the column '{name}' is a {sql_type}, whose day and month `date_format` would swap. "
                "Set `date_format` only for the text columns."
            )
        return indices[0]

    def read_batches(self, columns: Sequence[str]) -> Generator[SourceBatch]:
        """Run the query, and yield `columns` of its result. Rows are numbered from 1."""
        indices = self.get_column_indices(columns)
        with closing(self._convert_batches(indices)) as batches:
            yield from prefetch(batches)

    def _convert_batches(self, indices: dict[str, int]) -> Generator[SourceBatch]:
        session, row_count = self._session, 0
        numeric_columns = frozenset(
            name
            for name, index in indices.items()
            if NUMERIC_TYPE.fullmatch(self._columns[index][1]) or normalize_name(name) in session.numeric_columns
        )
        batches = session.sandbox.stream_query(self._sql, get_rows_per_batch(len(self._columns)))
        with translate_sql_errors(self._clause, self._path), closing(batches):
            for batch in batches:
                yield SourceBatch(
                    {name: _format_column(batch.column(index)) for name, index in indices.items()},
                    np.arange(row_count + 1, row_count + 1 + len(batch)),
                    consumed_row_count=len(batch),
                    numeric_columns=numeric_columns,
                )
                row_count += len(batch)
            session.functions.raise_if_unsafe_dates()


def _format_column(values: pa.Array) -> pa.Array:
    text = format_as_text(values)
    has_fraction = pa.types.is_timestamp(values.type) and values.type.unit != "s"
    return strip_fraction_zeros(text) if has_fraction else text


@contextmanager
def open_query(
    clause: SqlClause, path: Path, input_paths: InputPaths, spill_directory: Path | None
) -> Iterator[QueryResult]:
    """Yield the result of `clause` before its tables are loaded. Raise `InputError` if it does not fit them."""
    with open_session(clause, path, spill_directory) as session:
        yield QueryResult(session, path, input_paths)
