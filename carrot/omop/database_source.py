"""Defines the task that exports a source database to CSV files, which `OmopTask` then reads as a dump.

Only the tables and columns that the rules and SQL read are exported, to a private directory within the state directory.
"""

from collections.abc import Collection, Iterable
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from pydantic import ConfigDict, PrivateAttr

from carrot.config.connections import DatabaseInput
from carrot.config.omop import MappingOptions
from carrot.engine.context import Context, Outcome
from carrot.engine.stored_models import stored_as
from carrot.engine.task import Task
from carrot.errors import CarrotError, suggest_name
from carrot.extract.discovery import find_table_file, list_table_files
from carrot.extract.hooks.task import FAILED_DIRECTORIES_KEY
from carrot.extract.readers.header import normalize_name
from carrot.files import acquire_file_lock, commit_file, compute_file_digest
from carrot.omop.mapping.compiled_rules import ClauseSummary, CompiledRules
from carrot.omop.rules.config_locations import format_with_setting_locations
from carrot.omop.state.erasure_list import ErasureFile
from carrot.sql.adapter import DatabaseAdapter
from carrot.sql.factory import create_adapter
from carrot.sql.identifiers import quote_identifier

EXPORTS_DIRECTORY = "databases"
SYSTEM_SCHEMA_PREFIXES = ("pg_", "information_schema")


@dataclass
class _ColumnSelection:
    """The normalized names of the columns to export from one table."""

    # Those that the rules read.
    required_names: set[str] = field(default_factory=set)
    # Those that `sql` or `where` names, which may belong to another table.
    optional_names: set[str] = field(default_factory=set)
    needs_all_columns: bool = False

    def add_clause(self, clause: ClauseSummary) -> None:
        """Add the columns that `clause` can use."""
        self.optional_names.update(clause.column_names or ())
        self.needs_all_columns |= clause.column_names is None

    def is_selected(self, name: str) -> bool:
        """Return whether the column `name` is to be exported."""
        return self.needs_all_columns or normalize_name(name) in self.required_names | self.optional_names


# Pairs of a source table's name and what one reader needs from it.
type RequiredColumns = list[tuple[str, _ColumnSelection]]


class DatabaseInputTask(Task):
    """Exports the tables of `source` to `directory`, from one snapshot of the database."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)
    fingerprint_id = "d079b41701261b32c1df90c2f469ffd1"
    runs_alone = True
    is_invalidated_by_parents = False

    source: Annotated[DatabaseInput, stored_as("source")]
    directory: Annotated[Path, stored_as("folder")]
    # The rules file, the CDM version and the options of each item that reads the database.
    readers: Annotated[list[tuple[Path | None, str, MappingOptions]], stored_as("readers")]

    # The database's version token at this process's last export.
    _version_token: str = PrivateAttr("")

    def writes(self) -> Iterable[Path]:
        return [self.directory]

    def lock_output(self, context: Context) -> AbstractContextManager[object]:
        return acquire_file_lock(context.ledger.create_subdirectory(self.directory) / ".lock", str(self.directory))

    def has_external_changes(self, context: Context) -> bool:
        with closing(create_adapter(self.source, read_only=True)) as database:
            return database.get_version_token() != self._version_token

    def describe_pending_work(self, context: Context) -> list[str]:
        return [f"read the source tables of {create_adapter(self.source).display_name}"]

    def inspect_inputs(self, context: Context, stale_paths: Collection[Path]) -> Outcome:
        with closing(create_adapter(self.source, read_only=True)) as database:
            try:
                queries = self._build_queries(database, self._get_required_columns(context, allow_partial=True))
            except CarrotError as error:
                return Outcome(failures=str(error).splitlines())
        return Outcome({"files": len(queries)})

    def run(self, context: Context) -> Outcome:
        """Export the tables. An error fails only this dump, whose earlier records stay in the output."""
        required_columns = self._get_required_columns(context)
        with closing(create_adapter(self.source, read_only=True, state_directory=context.ledger.directory)) as database:
            try:
                version_token = database.get_version_token()
                database.start_snapshot(self.source.time_zone)
                staged_files = self._export_tables(database, required_columns, context)
                erasure_file = ErasureFile.from_context(context)
                if not erasure_file.is_applied(erasure_file.load_list()):
                    self._erase_from_files(context, self._list_exports())
                self._erase_from_files(context, staged_files)
                self._commit_exports(staged_files)
            except CarrotError as error:
                return Outcome({FAILED_DIRECTORIES_KEY: [str(self.directory)]}, failures=[str(error)])
            finally:
                self._delete_staged_files()
        self._version_token = version_token
        return Outcome()

    def erase_exports(self, context: Context) -> None:
        """Remove the erased persons from the exported files. The caller holds the lock."""
        self._delete_staged_files()
        create_adapter(self.source, state_directory=context.ledger.directory).delete_spill_files()
        self._erase_from_files(context, self._list_exports())

    def _list_exports(self) -> dict[str, Path]:
        return {file: self.directory / file for file in list_table_files(self.directory)}

    def _delete_staged_files(self) -> None:
        for path in self.directory.glob(".*.draft"):
            path.unlink()

    def _erase_from_files(self, context: Context, paths: dict[str, Path]) -> None:
        """Remove the erased persons from `paths`: the exports or their staged versions, by file name."""
        if erasures := ErasureFile.from_context(context).load_list():
            from carrot.omop.erasure.exports import erase_from_exports

            plans = [plan for reader in self.readers for plan in CompiledRules(*reader, context.ledger).plans.values()]
            erase_from_exports(paths, plans, erasures)

    def _get_required_columns(self, context: Context, allow_partial: bool = False) -> RequiredColumns:
        required_columns: RequiredColumns = []
        for reader in self.readers:
            summary = CompiledRules(*reader, context.ledger, allow_partial).summary
            for key, (table, _) in summary.sources.items():
                selection = _ColumnSelection()
                if query := summary.queries.get(key):
                    selection.add_clause(query)
                    required_columns += [(name, selection) for name in query.dump_tables.values()]
                    continue
                selection.required_names.update(map(normalize_name, summary.columns[key]))
                if key in summary.filters:
                    selection.add_clause(summary.filters[key])
                required_columns.append((table, selection))
        return required_columns

    def _build_queries(self, database: DatabaseAdapter, required_columns: RequiredColumns) -> dict[str, str]:
        """Return the query for each file to export. Raise `CarrotError` if the schema or a column is missing."""
        schema = self.source.schema_name or database.query("SELECT current_schema()")[0][0] or ""
        if not (columns_by_table := database.get_columns_by_table(schema)):
            user_schemas = (name for name in database.list_schemas() if not name.startswith(SYSTEM_SCHEMA_PREFIXES))
            raise CarrotError(
                f"{database.display_name} has no tables in the schema '{schema}'. Correct the input's `schema`. "
                f"{suggest_name(schema, user_schemas)}"
            )
        # Tables are matched to the rules as if they were the files of a dump.
        tables_by_file = {f"{table}.csv": table for table in columns_by_table if "/" not in table}
        selections_by_file: dict[str, list[_ColumnSelection]] = {}
        for source_name, selection in required_columns:
            if file := find_table_file(source_name, Path(schema), tables_by_file):
                selections_by_file.setdefault(file, []).append(selection)
        queries, errors = {}, []
        for file, selections in selections_by_file.items():
            table = tables_by_file[file]
            columns = {name for selection in selections for name in selection.required_names}
            selected_columns = [
                name for name in columns_by_table[table] if any(selection.is_selected(name) for selection in selections)
            ]
            # A query that only counts the table's rows names none of its columns.
            queries[file] = _build_query(database, schema, table, selected_columns or columns_by_table[table][:1])
            for missing_column in sorted(columns - set(map(normalize_name, selected_columns))):
                message = (
                    f"{database.display_name}: {quote_identifier(schema, table)} has no column '{missing_column}', "
                    f"which the rules read. {suggest_name(missing_column, columns_by_table[table])}"
                )
                # The longest variant comes from an item that has a setting for this column.
                variants = (
                    format_with_setting_locations(message, options.sources, file) for *_, options in self.readers
                )
                errors.append(max(variants, key=len))
        if errors:
            raise CarrotError("\n".join(errors))
        return queries

    def _export_tables(
        self, database: DatabaseAdapter, required_columns: RequiredColumns, context: Context
    ) -> dict[str, Path]:
        """Export each table to a staged file, and return those by their final names."""
        queries = self._build_queries(database, required_columns)
        staged_files = {file: self.directory / f".{file}.draft" for file in queries}
        with context.track_progress("Reading", len(queries)) as report_progress:
            for file, query in queries.items():
                database.export_csv(query, staged_files[file])
                report_progress(1)
        return staged_files

    def _commit_exports(self, staged_files: dict[str, Path]) -> None:
        """Replace the exports with `staged_files`. An unchanged file keeps its stat signature."""
        for file in set(list_table_files(self.directory)) - set(staged_files):
            (self.directory / file).unlink()
        for file, staged_path in staged_files.items():
            path = self.directory / file
            if not path.exists() or compute_file_digest(path) != compute_file_digest(staged_path):
                commit_file(staged_path, path)


def _build_query(database: DatabaseAdapter, schema: str, table: str, columns: list[str]) -> str:
    """Return a query for `columns` as text."""
    fields = ", ".join(f"{_build_text_expression(f't.{name}')} AS {name}" for name in map(quote_identifier, columns))
    query = f"SELECT {fields} FROM {quote_identifier(schema, table)} AS t"
    # Later rows take precedence in mapping, and a table's physical order shifts with each update.
    sort_keys = ", ".join(f"t.{quote_identifier(name)}" for name in database.get_primary_key(schema, table))
    return f"{query} ORDER BY {sort_keys}" if sort_keys else query


def _build_text_expression(column: str) -> str:
    """Return SQL that formats numbers as `format_as_text` does, so that ids and codes match those from files."""
    text = f"CAST({column} AS text)"
    # COALESCE gives the base type of a PostgreSQL domain.
    type_prefix = f"left(CAST(pg_typeof(COALESCE({column}, NULL)) AS text), 4)"
    unpadded = f"rtrim(rtrim({text}, '0'), '.')"
    return (
        f"CASE WHEN {type_prefix} IN ('nume', 'deci') AND {text} LIKE '%.%' THEN {unpadded} "
        f"WHEN {type_prefix} = 'doub' THEN {_build_float_expression(text, 53)} "
        f"WHEN {type_prefix} IN ('real', 'floa') THEN {_build_float_expression(text, 24)} "
        f"ELSE {text} END"
    )


def _build_float_expression(text: str, significand_bits: int) -> str:
    """Return SQL that gives a whole number an exponent only if its type is too narrow to store every digit.

    PostgreSQL writes an exact `real` of 7 digits with an exponent, and DuckDB an inexact one of 9 digits without.
    """
    number = f"CAST({text} AS float8)"
    digits = f"CAST(CAST({number} AS bigint) AS text)"
    mantissa = f"rtrim(regexp_replace({digits}, '([0-9])', '\\1.'), '0')"
    scientific = f"{mantissa} || '0e+' || CAST(length(ltrim({digits}, '-')) - 1 AS text)"
    return (
        f"CASE WHEN lower({text}) = 'nan' THEN NULL "
        f"WHEN {number} <> floor({number}) OR abs({number}) >= 1e18 THEN {text} "
        f"WHEN abs({number}) < {2**significand_bits} THEN {digits} ELSE {scientific} END"
    )
