"""Copies the input files of a loaded table to its staging table, `carrot_rows_<table>`.

The staging table records which file each row came from, so a changed file replaces only its own rows. It is also the
only copy of the rows of deleted files, so no edit of the model may discard a value in it.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
import pyarrow as pa

from carrot.config.reader_defaults import READER_VERSION
from carrot.config.reader_options import ReaderOptions
from carrot.engine.ledger import Ledger
from carrot.engine.stored_models import FORBID_UNKNOWN_KEYS, parse_stored, stored_as, to_stored_fields
from carrot.engine.task import serialize_parameters
from carrot.errors import format_names
from carrot.extract.readers.delimited.dialect import DEFAULT_SEPARATORS
from carrot.extract.readers.options import ReadOptions
from carrot.extract.typed_table import TypedColumn, TypedTable
from carrot.files import compute_digest
from carrot.load.warehouse.transaction import WarehouseTransaction
from carrot.sql.identifiers import quote_columns, quote_identifier
from carrot.transform.models.plan import FILE_COLUMN, ROW_COLUMN, SERIAL_COLUMN, StagingColumn, StagingPlan


@FORBID_UNKNOWN_KEYS
@dataclass
class LoadedFile:
    """This is the stored record of one file whose rows are in a staging table."""

    # Assigned in order of arrival. Its rows have this value in `FILE_COLUMN`.
    number: Annotated[int, stored_as("number")]
    path: Annotated[str, stored_as("path")]
    digest: Annotated[str, stored_as("digest")]
    # Whether the model has changed since the file could last be read.
    is_stale: Annotated[bool, stored_as("is_behind")] = False
    # The `READER_VERSION` that last read it.
    reader_version: Annotated[int, stored_as("reader_version")] = 0


class ColumnSignature(NamedTuple):
    """A signature identifies the content of a staging column, whatever the column's name."""

    # The digest of its role and input columns.
    source_digest: str
    sql_type: str


class ModelFileLoader:
    """This updates one staging table. `select_files` decides what to read, and then `load_files` reads it."""

    def __init__(
        self, transaction: WarehouseTransaction, staging: StagingPlan, options: ReaderOptions, ledger: Ledger
    ) -> None:
        self._transaction, self._staging, self._options, self._ledger = transaction, staging, options, ledger
        self._table = staging.staging_table
        task_fields = type(options).model_fields.keys() - ReaderOptions.model_fields.keys()
        self._definition_digest = compute_digest(
            to_stored_fields(staging), serialize_parameters(options, exclude=task_fields)
        )
        record = transaction.catalog.get_record(self._table)
        state = record.task_state if record else {}
        # Whether the staging table is missing, or its plan or the reader options have changed.
        self.needs_rebuild = not record or record.definition_digest != self._definition_digest
        self.files = [parse_stored(LoadedFile, fields) for fields in state.get("files", ())]
        self.files_to_read: list[LoadedFile] = []
        # The files whose staged rows are to be deleted.
        self.outdated_file_numbers: list[int] = []
        self.warnings: list[str] = []
        # The oldest column is first.
        self._signature_by_column = {name: ColumnSignature(*pair) for name, pair in state.get("columns", {}).items()}
        self._last_serial: int = state.get("serial", 0)

    @property
    def has_changed_files(self) -> bool:
        return bool(self.files_to_read or self.outdated_file_numbers)

    def select_files(self, paths: list[Path], keeps_absent: bool, is_forced: bool) -> None:
        """Compare the current input `paths` with `files`, and set `files_to_read` and `outdated_file_numbers`.

        Args:
            keeps_absent: Whether to keep the rows of loaded files that are not in `paths`.
            is_forced: Whether to read unchanged files again.
        """
        file_by_path = {file.path: file for file in self.files}
        digest_by_path = {self._ledger.get_relative_path(path): self._ledger.get_file_digest(path) for path in paths}
        absent_files = [file for file in self.files if file.path not in digest_by_path]
        deleted_by_digest = {file.digest: file for file in absent_files if not self._resolve_path(file).exists()}
        has_file_name_column = any(column.role == "file" for column in self._staging.columns)
        last_number = max((file.number for file in self.files), default=0)
        for path, digest in digest_by_path.items():
            file = file_by_path.get(path)
            if not file and (file := deleted_by_digest.pop(digest, None)):
                # The file was renamed. If its rows hold its name, the empty digest makes it count as changed.
                absent_files.remove(file)
                file.path, file.digest = path, "" if has_file_name_column else digest
            if not file:
                last_number += 1
                self.files.append(file := LoadedFile(last_number, path, digest))
                self.files_to_read.append(file)
            elif file.digest != digest or file.is_stale or is_forced or self.needs_rebuild:
                file.digest, file.is_stale = digest, False
                self._schedule_reload(file)
        deleted_copies = [file for file in deleted_by_digest.values() if file.digest in digest_by_path.values()]
        dropped_files = deleted_copies if keeps_absent else absent_files
        self.outdated_file_numbers += [file.number for file in dropped_files]
        self.files = [file for file in self.files if file not in dropped_files]
        self._retain_absent_files([file for file in absent_files if file not in dropped_files])
        self._update_reader_versions()

    def load_files(self) -> None:
        """Apply the changes that `select_files` chose, and record the new state of the staging table."""
        if self.outdated_file_numbers:
            self._delete_rows(self.outdated_file_numbers)
        if self.needs_rebuild:
            self._rebuild_table()
        for file in self.files_to_read:
            self._stage_file(file)
        if self.needs_rebuild:
            self._fill_defaults("true")
        elif self.files_to_read:
            self._fill_defaults(build_file_condition([file.number for file in self.files_to_read]))
        files = list(map(to_stored_fields, self.files))
        state = {"files": files, "serial": self._last_serial, "columns": self._signature_by_column}
        if self.has_changed_files or self.needs_rebuild:
            self._transaction.record_created(
                self._table, self._definition_digest, is_tracked=False, is_derived=False, task_state=state
            )
        else:
            self._transaction.update_record(self._table, task_state=state)
        if self.files_to_read:
            self._transaction.database.analyze_table(self._table.sql)

    def list_unchanged_paths(self) -> list[Path]:
        """Return the paths of the loaded files that still exist with the content that was loaded."""
        return [self._resolve_path(file) for file in self.files if self._is_unchanged(file)]

    def get_file_path(self, number: int) -> str:
        """Return the path, relative to the project, of the loaded file with this `number`."""
        return next(file.path for file in self.files if file.number == number)

    def _resolve_path(self, file: LoadedFile) -> Path:
        path = self._ledger.project_directory / file.path
        return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path

    def _is_unchanged(self, file: LoadedFile) -> bool:
        path = self._resolve_path(file)
        return path.is_file() and self._ledger.get_file_digest(path) == file.digest

    def _schedule_reload(self, file: LoadedFile) -> None:
        self.outdated_file_numbers.append(file.number)
        self.files_to_read.append(file)

    def _retain_absent_files(self, files: list[LoadedFile]) -> None:
        """Warn that the rows of `files` are kept. After a change of the model, reload those that can still be read."""
        if files:
            self.warnings.append(
                f"files that were deleted or are no longer in `inputs`: {len(files):,}. Their rows are kept, "
                f"unless `write_mode` is `w`: {format_names([file.path for file in files])}."
            )
        for file in files if self.needs_rebuild else ():
            if self._is_unchanged(file):
                self._schedule_reload(file)
            else:
                file.is_stale = True
                self.warnings.append(f"{file.path} was deleted or changed, so only its staged values are available.")

    def _update_reader_versions(self) -> None:
        """Reload each file that another `READER_VERSION` loaded, if this version reads different rows from it."""
        selected_numbers = {file.number for file in self.files_to_read}
        for file in self.files:
            if file.number in selected_numbers:
                file.reader_version = READER_VERSION
            elif file.reader_version != READER_VERSION and self._is_unchanged(file):
                file.reader_version = READER_VERSION
                if not self._restage_and_compare(file):
                    self._schedule_reload(file)

    def _restage_and_compare(self, file: LoadedFile) -> bool:
        """Read `file` under a temporary number, and return whether the result equals its staged rows."""
        copy, last_serial = replace(file, number=-file.number), self._last_serial
        self._stage_file(copy)
        self._last_serial = last_serial
        self._fill_defaults(build_file_condition([copy.number]))
        names = [column.name for column in self._staging.columns if column.role != "serial"]
        select_sql = f"SELECT {quote_columns([*names, ROW_COLUMN])} FROM {self._table.sql} WHERE "
        staged_digest, new_digest = (
            self._transaction.database.compute_query_digest(select_sql + build_file_condition([number]))
            for number in (file.number, copy.number)
        )
        self._delete_rows([copy.number])
        return staged_digest == new_digest

    def _delete_rows(self, file_numbers: list[int]) -> None:
        self._transaction.query(f"DELETE FROM {self._table.sql} WHERE {build_file_condition(file_numbers)}")

    def _rebuild_table(self) -> None:
        """Recreate the staging table with the plan's columns, and migrate the rows of files that cannot be reread.

        While there are such files, a column that the model no longer has is kept as `carrot_old_<digest>`, so that
        its values return if the edit is reverted.
        """
        old_signatures = self._signature_by_column
        new_signatures = {column.name: _compute_signature(column) for column in self._staging.columns}
        sql_by_column = {name: _build_migration_sql(name, new, old_signatures) for name, new in new_signatures.items()}
        retired_signatures = {}
        if any(file.is_stale for file in self.files):
            for old_name, signature in old_signatures.items():
                if signature not in new_signatures.values():
                    name = f"carrot_old_{compute_digest(signature)[:12]}"
                    sql_by_column[name], retired_signatures[name] = quote_identifier(old_name), signature
        existing_columns = dict(self._transaction.database.get_columns(self._table)) if old_signatures else {}
        for name, sql_type in ((FILE_COLUMN, "integer"), (ROW_COLUMN, "bigint"), (SERIAL_COLUMN, "bigint")):
            if name != SERIAL_COLUMN or self._staging.has_serials:
                sql_by_column[name] = name if name in existing_columns else f"CAST(NULL AS {sql_type})"
        columns_sql = ", ".join(f"{sql} AS {quote_identifier(name)}" for name, sql in sql_by_column.items())
        source_sql = f"FROM {self._table.sql}" if old_signatures else "WHERE false"
        self._transaction.create_table(self._table, f"AS SELECT {columns_sql} {source_sql}")
        self._signature_by_column = retired_signatures | new_signatures

    def _fill_defaults(self, condition: str) -> None:
        """Store defaults in the rows that satisfy `condition`, so that one such as `now()` is evaluated only once."""
        for column in self._staging.columns:
            if column.default_sql:
                name_sql = quote_identifier(column.name)
                self._transaction.query(
                    f"UPDATE {self._table.sql} SET {name_sql} = {column.default_sql} "
                    f"WHERE {name_sql} IS NULL AND {condition}"
                )

    def _stage_file(self, file: LoadedFile) -> None:
        initial_serial, is_retry = self._last_serial, False
        range_indices = range(len(self._staging.range_values) or 1)

        def insert_batches(type_names: dict[str, str], schema: pa.Schema, batches: Iterator[pa.RecordBatch]) -> None:
            # `TypedTable.read_into` calls this again, with all rows, if later rows change how the file is parsed.
            nonlocal is_retry
            if is_retry:
                self._delete_rows([file.number])
            is_retry, self._last_serial = True, initial_serial
            staged_schema = self._build_staged_batch(pa.RecordBatch.from_pylist([], schema), file, 0).schema
            staged = (self._build_staged_batch(batch, file, index) for batch in batches for index in range_indices)
            self._transaction.database.insert_batches(self._table.sql, staged_schema, staged)

        read_options = ReadOptions.from_config(
            self._options,
            unquoted_separators="" if self._staging.has_quotes else self._options.separator or DEFAULT_SEPARATORS,
            column_names=self._options.column_names or self._staging.input_column_names,
            keeps_types=True,
        )
        fields = [field for column in self._staging.columns for field in _build_reader_fields(column)]
        table = TypedTable([self._resolve_path(file)], fields, self._options, read_options, adds_row_numbers=True)
        table.read_into(insert_batches)

    def _build_staged_batch(self, batch: pa.RecordBatch, file: LoadedFile, range_index: int) -> pa.RecordBatch:
        """Convert a `batch` of `file` to the staging table's columns, for one of the `range_values`."""
        row_count = len(batch)
        file_numbers = pa.repeat(pa.scalar(file.number, pa.int32()), row_count)
        bookkeeping_columns = {FILE_COLUMN: file_numbers, ROW_COLUMN: batch[ROW_COLUMN]}
        if self._staging.has_serials:
            bookkeeping_columns[SERIAL_COLUMN] = pa.array(np.arange(1, row_count + 1) + self._last_serial)
            self._last_serial += row_count

        def get_values(column: StagingColumn) -> pa.Array:
            match column.role:
                case "range":
                    return pa.repeat(self._staging.range_values[range_index], row_count)
                case "file":
                    return pa.repeat(Path(file.path).name, row_count)
                case "record":
                    return batch[ROW_COLUMN]
                case "serial":
                    return bookkeeping_columns[SERIAL_COLUMN]
            return batch[f"{column.name} {range_index if column.role == 'unpivoted' else 0}"]

        model_columns = {column.name: get_values(column) for column in self._staging.columns}
        return pa.record_batch(model_columns | bookkeeping_columns)


def build_file_condition(file_numbers: list[int]) -> str:
    """Return the SQL condition that selects the staged rows of these files."""
    return f"{FILE_COLUMN} IN ({', '.join(map(str, file_numbers))})"


def _build_reader_fields(column: StagingColumn) -> Iterator[TypedColumn]:
    """Yield what to read for `column`, named `<column> <index>`. An unpivoted column has a field per range value."""
    if column.sources:
        source_groups = [[source] for source in column.sources] if column.role == "unpivoted" else [column.sources]
        for index, sources in enumerate(map(tuple, source_groups)):
            yield TypedColumn(f"{column.name} {index}", column.data_type, sources, column.is_optional, column.max_size)


def _compute_signature(column: StagingColumn) -> ColumnSignature:
    sources = [str(source).lower() for source in column.sources]
    return ColumnSignature(compute_digest(column.role, sources)[:12], column.sql_type)


def _build_migration_sql(name: str, signature: ColumnSignature, old_signatures: dict[str, ColumnSignature]) -> str:
    """Return the SQL that fills the column `name` from the old columns with the same source, or else the same name.

    The oldest non-null value is preferred, since a later one may be a lossy cast of it.
    """
    old_names = [old_name for old_name, old in old_signatures.items() if old.source_digest == signature.source_digest]
    if not old_names and name in old_signatures:
        old_names = [name]
    casts = (f"CAST({value} AS {signature.sql_type})" for value in (*map(quote_identifier, old_names), "NULL"))
    return f"COALESCE({', '.join(casts)})"
