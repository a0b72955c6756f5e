"""Compiles the `sql` and `where` of one source table, and resolves their table names. It opens no file."""

import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from carrot.config.omop import MappingOptions
from carrot.config.reader_options import ReaderOptions
from carrot.errors import ConfigError, suggest_name
from carrot.extract.discovery import find_source_name, normalize_table_name
from carrot.extract.readers.header import normalize_name
from carrot.sql.identifiers import quote_identifier
from carrot.sql.sandbox import SqlError
from carrot.sql.select_analysis import SelectAnalysis, analyze_select, strip_final_semicolons

QUERY_KEY, FILTER_KEY = "sql", "where"
# The table and the column by which the statement of a `where` refers to the rows of one batch.
BATCH_TABLE, INDEX_COLUMN = "carrot_batch", "carrot_index"
# The reader options that a query inherits from its files, because its text columns hold their values unparsed.
INHERITED_KEYS = ("date_order", "date_format", "max_two_digit_year", "decimal_mark")
SQL_FILE_PATTERN = re.compile(r"\s*\S+\.sql\s*", re.IGNORECASE)
WHERE_KEYWORD_PATTERN = re.compile(r"\s*where\b", re.IGNORECASE)


@dataclass(frozen=True)
class ClauseTable:
    """A table that a clause reads: a file of `reference_tables`, or else a source table of the dump."""

    # As the SQL spells it.
    name: str
    reader_options: ReaderOptions
    reference_path: Path | None

    @property
    def key(self) -> str:
        return normalize_table_name(self.name)


@dataclass(frozen=True)
class SqlClause:
    """The `sql` or the `where` of one source table.

    Attributes:
        label: The start of its messages: its line in the config, its key and its source table.
        analysis: For `where`, that of a statement that selects `INDEX_COLUMN` from `BATCH_TABLE`.
        reader_options: Those of the source table. They configure `parse_date` and `parse_number`.
        result_columns: The normalized names of the columns that are read from the result of `sql`, or None for all.
        literal_values: The values that the rules or the SQL name. They are never NULL, even if in `na_values`.
    """

    label: str
    analysis: SelectAnalysis
    tables: tuple[ClauseTable, ...]
    reader_options: ReaderOptions
    result_columns: frozenset[str] | None = frozenset()
    literal_values: frozenset[str] = frozenset()

    @property
    def dump_tables(self) -> list[ClauseTable]:
        return [table for table in self.tables if not table.reference_path]

    @property
    def column_names(self) -> frozenset[str] | None:
        """The normalized names of the columns that it may need from any of its tables, or None for all."""
        passed_columns = self.result_columns if self.analysis.has_star else frozenset()
        if self.analysis.needs_all_columns or passed_columns is None:
            return None
        return frozenset(map(normalize_name, self.analysis.column_names)) | passed_columns

    def list_digest_inputs(self) -> list[Any]:
        """Return what determines its result, apart from the content of its tables. Stored format."""
        options = [(table.key, table.reader_options.model_dump(exclude_defaults=True)) for table in self.tables]
        return [self.analysis.sql, options, [bool(table.reference_path) for table in self.tables]]


@dataclass(frozen=True)
class SourceSql:
    """The clauses of one source table. `row_filter` applies to the result of `query`, if there are both."""

    query: SqlClause | None
    row_filter: SqlClause | None
    # Those of the source table, with any that `query` inherits.
    reader_options: ReaderOptions

    @property
    def clauses(self) -> list[SqlClause]:
        return [clause for clause in (self.query, self.row_filter) if clause]

    def with_rules(self, columns: Collection[str], is_listed: Callable[[str], bool]) -> SourceSql:
        """Return a copy for rules that read `columns`. `is_listed` returns whether they name a value."""
        options = [self.reader_options, *(table.reader_options for clause in self.clauses for table in clause.tables)]
        na_values = {value.strip() for table_options in options for value in table_options.na_values}
        literals = (clause.analysis.string_literals for clause in self.clauses)
        values = frozenset(filter(is_listed, na_values)).union(*literals)
        row_filter = self.row_filter and replace(self.row_filter, literal_values=values)
        filter_columns = row_filter.column_names if row_filter else frozenset()
        result_columns = None if filter_columns is None else filter_columns.union(map(normalize_name, columns))
        query = self.query and replace(self.query, result_columns=result_columns, literal_values=values)
        return replace(self, query=query, row_filter=row_filter)


def format_sql_error(label: str, error: SqlError) -> str:
    """Return the message of `error` for the clause `label`."""
    return f"{label}, line {error.line_number}: {error}" if error.line_number else f"{label}: {error}"


def compile_source_sql(source_name: str, options: MappingOptions) -> SourceSql:
    """Compile the clauses of the source table that the rules call `source_name`. Raise `ConfigError` if invalid."""
    reader_options = options.get_reader_options(find_source_name(source_name, options.sources.readers))
    query = row_filter = None
    if name := find_source_name(source_name, options.sources.queries):
        query = _compile_query(name, options)
        reader_options = query.reader_options
    if name := find_source_name(source_name, options.sources.filters):
        row_filter = _compile_filter(name, options, reader_options)
    return SourceSql(query, row_filter, reader_options)


def _compile_query(name: str, options: MappingOptions) -> SqlClause:
    sources = options.sources
    with _locate_errors(name, QUERY_KEY, options) as label:
        if SQL_FILE_PATTERN.fullmatch(sources.queries[name]):
            raise SqlError("it takes the text of a SELECT, and not a path. Copy the query into the config.")
        analysis = analyze_select(sources.queries[name])
        tables = tuple(_resolve_table(table_name, options) for table_name in analysis.tables)
        dump_tables = [table for table in tables if not table.reference_path]
        if not dump_tables:
            raise SqlError("it reads no table of the dump. Name at least one, by its file name without the extension.")
        for table in dump_tables:
            if (other_name := find_source_name(table.name, sources.queries)) and not _is_named_after_input(
                other_name, options
            ):
                raise SqlError(
                    f"{table.name} is another query, and a query reads only files. Repeat it under WITH, as in "
                    f"`WITH {table.name} AS (...) SELECT ...`."
                )
        return SqlClause(label, analysis, tables, _inherit_reader_options(name, dump_tables, options))


def _is_named_after_input(name: str, options: MappingOptions) -> bool:
    with _locate_errors(name, QUERY_KEY, options):
        return bool(find_source_name(name, analyze_select(options.sources.queries[name]).tables))


def _compile_filter(name: str, options: MappingOptions, reader_options: ReaderOptions) -> SqlClause:
    with _locate_errors(name, FILTER_KEY, options) as label:
        prefix = f"SELECT {INDEX_COLUMN} FROM {BATCH_TABLE} AS {quote_identifier(normalize_table_name(name))} WHERE "
        condition = strip_final_semicolons(options.sources.filters[name])
        if WHERE_KEYWORD_PATTERN.match(condition):
            raise SqlError("it takes only the condition. Remove the keyword WHERE.")
        # Only a single expression parses both with and without parentheses.
        analyze_select(prefix + condition)
        analysis = analyze_select(f"{prefix}({condition}\n)")
        tables = tuple(_resolve_table(table, options) for table in analysis.tables if table != BATCH_TABLE)
        for table in tables:
            if not table.reference_path:
                raise SqlError(
                    f"{table.name} is not in `reference_tables`. To read a table of the dump, use `sql`. "
                    + (suggest_name(table.name, options.reference_tables) if options.reference_tables else "")
                )
        return SqlClause(label, analysis, tables, reader_options)


@contextmanager
def _locate_errors(name: str, key: str, options: MappingOptions) -> Iterator[str]:
    """Yield the label of a clause, and raise the block's `SqlError` as a `ConfigError` with that label."""
    label = f"{options.sources.get_location((name, key))}: `{key}` of {name}"
    try:
        yield label
    except SqlError as error:
        raise ConfigError(format_sql_error(label, error).rstrip()) from None


def _resolve_table(name: str, options: MappingOptions) -> ClauseTable:
    reader_name = find_source_name(name, options.sources.readers)
    if not (reference_name := find_source_name(name, options.reference_tables)):
        return ClauseTable(name, options.get_reader_options(reader_name), None)
    # The item's other reader options describe the files of its dumps.
    settings = {"na_values": options.na_values} | options.sources.readers.get(reader_name or "", {})
    # A worker of a cluster has another working directory.
    return ClauseTable(
        name, ReaderOptions.model_validate(settings), options.reference_tables[reference_name].absolute()
    )


def _inherit_reader_options(name: str, tables: list[ClauseTable], options: MappingOptions) -> ReaderOptions:
    """Return the reader options of the query `name`, with the `INHERITED_KEYS` that only its `tables` set."""
    readers = options.sources.readers
    reader_name = find_source_name(name, readers)
    inherited: dict[str, Any] = {}
    for table in tables:
        for key, value in readers.get(find_source_name(table.name, readers) or "", {}).items():
            if key not in INHERITED_KEYS or key in readers.get(reader_name or "", {}):
                continue
            earlier = inherited.get(key, value)
            if isinstance(value, dict) and isinstance(earlier, dict) and value | earlier == earlier | value:
                value = earlier | value
            elif earlier != value:
                raise SqlError(f"its tables set `{key}` to different values. Set it under `sources.{name}.reader`.")
            inherited[key] = value
    return options.get_reader_options(reader_name).model_copy(update=inherited)
