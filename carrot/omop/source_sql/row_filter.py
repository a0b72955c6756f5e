"""Applies the `where` of a source table to one batch at a time, so that its file is never held in memory."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa

from carrot.extract.readers.batch import SourceBatch
from carrot.omop.source_sql.clauses import BATCH_TABLE, INDEX_COLUMN, SqlClause
from carrot.omop.source_sql.session import ClauseSession, open_session


class RowFilter:
    """The condition for the file `path`. Creating it reads only headers, and checks the condition.

    Attributes:
        columns: Those of `header_names` that each batch must have.
    """

    def __init__(self, session: ClauseSession, path: Path, header_names: Sequence[str]) -> None:
        self._session, clause = session, session.clause
        self._missing_values = session.get_missing_values(clause.reader_options)
        self._reference_paths = [(table, table.reference_path) for table in clause.tables if table.reference_path]
        self.columns = session.select_columns(path, header_names)
        for table, reference_path in self._reference_paths:
            session.create_table(table, reference_path)
        self._register_batch({name: pa.array([], pa.string()) for name in self.columns}, 0)
        session.describe_statement()

    def load_tables(self) -> None:
        """Read the reference tables into the database."""
        for table, path in self._reference_paths:
            self._session.load_table(table, [path])

    def filter_rows(self, batch: SourceBatch) -> SourceBatch:
        """Return the rows of `batch` for which the condition is true, with their row numbers."""
        if not (row_count := len(batch.row_numbers)):
            return batch
        self._register_batch(self._session.convert_columns(batch, self.columns, self._missing_values), row_count)
        is_selected = np.zeros(row_count, bool)
        for rows in self._session.sandbox.stream_query(self._session.clause.analysis.sql, row_count):
            is_selected[rows.column(0).to_numpy()] = True
        return batch if is_selected.all() else batch.take_rows(np.flatnonzero(is_selected))

    def _register_batch(self, columns: dict[str, pa.Array], row_count: int) -> None:
        rows = pa.record_batch(columns | {INDEX_COLUMN: np.arange(row_count)})
        self._session.sandbox.register_stream(BATCH_TABLE, rows)


@contextmanager
def open_row_filter(
    clause: SqlClause, path: Path, header_names: Sequence[str], spill_directory: Path | None
) -> Iterator[RowFilter]:
    """Yield the filter of `clause` before its tables are loaded. Its errors are raised as `InputError`."""
    with open_session(clause, path, spill_directory) as session:
        yield RowFilter(session, path, header_names)
        session.functions.raise_if_unsafe_dates()
        session.raise_if_dates_are_unordered()
