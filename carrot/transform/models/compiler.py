"""Compiles a parsed model to a `ModelPlan`: each table's query, staging plan, keys and indexes."""

import re
from collections.abc import Callable, Iterator, Mapping
from fnmatch import fnmatchcase
from functools import partial
from graphlib import CycleError, TopologicalSorter

from sqlglot import exp
from sqlglot.errors import UnsupportedError

from carrot.errors import ConfigError, collect_errors, suggest_name
from carrot.sql.identifiers import TableName, quote_columns, quote_identifier
from carrot.transform.models.duckdb_compatibility import SqlTypeByColumn, generate_sql, infer_sql_type
from carrot.transform.models.expressions import MODEL_DIALECT, ColumnDefinition, SqlType, parse_column_definition
from carrot.transform.models.model import ColumnSourceConfig, IndexConfig, ModelColumn, ModelDomain, ModelTable
from carrot.transform.models.plan import (
    FILE_COLUMN,
    ROW_COLUMN,
    SERIAL_COLUMN,
    ColumnRole,
    ModelPlan,
    PlannedColumn,
    PlannedTable,
    ReversibleDdl,
    StagingColumn,
    StagingPlan,
    truncate_identifier,
)
from carrot.transform.models.query_builder import (
    DerivedQueryBuilder,
    build_staging_query,
    find_zip_calls,
    rewrite_zip_calls,
)

type DefinitionByColumn = Mapping[str, ColumnDefinition]
# The columns that a domain with `index: selected` indexes.
INDEXED_COLUMN_GLOBS = (
    *("date", "fips", "monitor", "name", "state", "st_abbrev", "year", "zip", "date_local"),
    *("*code", "fips*", "*_date", "*_type", "*_name"),
)
UNINDEXED_TYPES = ("text", "hll", "json")
# Matches `{}` or `{:02d}` in the `pattern` of a `multi_column` source, and captures the width.
RANGE_PLACEHOLDER_PATTERN = re.compile(r"\{0?(?::0?(\d)?d)?\}")


class ModelCompiler:
    """This compiles one domain for one SQL dialect.

    `default_schemas` gives, by table name, the schema of tables outside the model that a query names without one.
    `compile_plan` also fills `column_types_by_table` and `query_by_table`, which column lineage reads.
    """

    def __init__(self, domain: ModelDomain, dialect: str, default_schemas: Mapping[str, str]) -> None:
        self.domain, self._dialect, self._default_schemas = domain, dialect, default_schemas
        for table in domain.tables:
            table.name = self._normalize_schema(table.name)
            table.audit_table = table.audit_table and self._normalize_schema(table.audit_table)
        self._table_by_name = {table.name: table for table in domain.tables}
        zip_table_name = truncate_identifier(f"carrot_zips_{domain.name.lower()}")
        self._zip_table = self._normalize_schema(TableName(domain.schema, zip_table_name))
        # Has only the tables whose columns are all known.
        self.column_types_by_table: dict[TableName, dict[str, exp.DataType]] = {}
        # In PostgreSQL's dialect, before any call is rewritten.
        self.query_by_table: dict[TableName, exp.Select] = {}

    def compile_plan(self) -> ModelPlan:
        """Return the plan, or raise one `ConfigError` with the errors of all tables."""
        errors: list[str] = []
        builders: dict[TableName, DerivedQueryBuilder] = {}
        reads_by_table: dict[TableName, list[TableName]] = {name: [] for name in self._table_by_name}
        for table in self.domain.tables:
            with collect_errors(errors):
                if table.create:
                    builders[table.name] = DerivedQueryBuilder(table, self._resolve_name, self._get_column_names)
                    reads_by_table[table.name] = builders[table.name].list_source_tables()
        planned_tables = []
        for table in [] if errors else self._sort_tables(reads_by_table):
            with collect_errors(errors):
                try:
                    planned_tables.append(self._plan_table(table, builders.get(table.name), reads_by_table[table.name]))
                except UnsupportedError as error:
                    raise ConfigError(
                        f"{table.location}: this SQL has no DuckDB translation that gives PostgreSQL's result "
                        f"({error}). Rewrite it, or use PostgreSQL."
                    ) from None
        if errors:
            raise ConfigError(*errors)
        uses_zip_table = any(self._zip_table in planned.reads for planned in planned_tables)
        return ModelPlan(planned_tables, self._zip_table if uses_zip_table else None)

    def _normalize_schema(self, name: TableName) -> TableName:
        """Treat `public` as the default schema of the database, whatever the database calls that."""
        return name._replace(schema="") if name.schema == "public" and self._dialect != MODEL_DIALECT else name

    def _resolve_name(self, name: TableName) -> TableName:
        """Qualify a name in a query. A table of the model takes precedence over `default_schemas`."""
        in_domain = self._normalize_schema(name._replace(schema=name.schema or self.domain.schema))
        is_external = not name.schema and in_domain not in self._table_by_name and name.name in self._default_schemas
        return name._replace(schema=self._default_schemas[name.name]) if is_external else in_domain

    def _get_column_names(self, name: TableName) -> list[str] | None:
        return list(self.column_types_by_table[name]) if name in self.column_types_by_table else None

    def _sort_tables(self, reads_by_table: dict[TableName, list[TableName]]) -> list[ModelTable]:
        """Order the tables so that each comes after its parent and the tables that it reads."""
        producer_by_name = {table.audit_table: table.name for table in self.domain.tables}
        producer_by_name |= {name: name for name in self._table_by_name}
        sorter = TopologicalSorter[TableName]()
        for name, table in self._table_by_name.items():
            sources = reads_by_table[name]
            sorter.add(name, *(producer_by_name[source] for source in sources if source in producer_by_name))
            if table.parent:
                sorter.add(name, table.parent.name)
        try:
            return [self._table_by_name[name] for name in sorter.static_order()]
        except CycleError as error:
            cycle = error.args[1]
            raise ConfigError(
                f"{self._table_by_name[cycle[0]].location}: these tables form a cycle: "
                f"{' -> '.join(map(str, cycle))}. Remove one dependency."
            ) from None

    def _plan_table(
        self, table: ModelTable, builder: DerivedQueryBuilder | None, reads: list[TableName]
    ) -> PlannedTable:
        """Compile a derived table, or a loaded table if `builder` is None."""
        is_table = table.relation_type == "table"
        definitions = {column.name: parse_column_definition(column) for column in table.columns if is_table}
        staging_table = table.name._replace(name=truncate_identifier(f"carrot_rows_{table.name.name}"))
        if builder:
            source_types = self._merge_column_types(reads)
            select, count_query = builder.build_queries()
        else:
            source_types = {name: definition.sql_type for name, definition in definitions.items()}
            select, count_query = build_staging_query(table, definitions, staging_table), None
        self.query_by_table[table.name] = select
        self._record_column_types(table.name, select, source_types, reads)

        zip_reads = [self._zip_table] if find_zip_calls(select) else []
        planned = PlannedTable(table.name, table.relation_type, "", reads + zip_reads)
        to_sql = partial(generate_sql, dialect=self._dialect, types=source_types)
        if not builder:
            planned.staging = self._plan_staging(table, definitions, staging_table, to_sql)
            planned.columns = [
                PlannedColumn(name, to_sql(definition.sql_type), " ".join(map(to_sql, definition.constraints)))
                for name, definition in definitions.items()
            ]
            select = select.select(FILE_COLUMN, ROW_COLUMN, *([SERIAL_COLUMN] if planned.staging.has_serials else []))
        planned.select_sql = to_sql(rewrite_zip_calls(select, self._zip_table, source_types, table.location))
        if count_query:
            count_query = rewrite_zip_calls(count_query, self._zip_table, source_types, table.location)
            planned.null_key_count_sql = to_sql(count_query)
        planned.row_conditions = [
            (generate_sql(condition, self._dialect, self.column_types_by_table.get(table.name, {})), label)
            for name, definition in definitions.items()
            for condition, label in definition.get_row_conditions(name)
        ]
        self._plan_constraints(planned, table, definitions)
        return planned

    def _merge_column_types(self, tables: list[TableName]) -> dict[str, exp.DataType]:
        """Return the types of the columns of all `tables`. A name with conflicting types has the type `unknown`."""
        types: dict[str, exp.DataType] = {}
        for table in tables:
            for name, sql_type in self.column_types_by_table.get(table, {}).items():
                if types.setdefault(name, sql_type) != sql_type:
                    types[name] = exp.DataType.build("unknown")
        return types

    def _record_column_types(
        self, name: TableName, select: exp.Select, source_types: SqlTypeByColumn, reads: list[TableName]
    ) -> None:
        """Add the table `name` to `column_types_by_table`, unless `select` has a `*` that cannot be expanded."""
        can_expand_star = not select.find(exp.Subquery) and all(table in self.column_types_by_table for table in reads)
        types: dict[str, exp.DataType] = {}
        for projection in select.selects:
            if not projection.is_star:
                types[projection.alias_or_name] = infer_sql_type(projection.unalias(), source_types)
            elif isinstance(projection, exp.Star) and can_expand_star:
                types |= source_types
            else:
                return
        self.column_types_by_table[name] = types

    def _plan_staging(
        self, table: ModelTable, definitions: DefinitionByColumn, name: TableName, to_sql: Callable[[exp.Expr], str]
    ) -> StagingPlan:
        sources = (column.source for column in table.columns if isinstance(column.source, ColumnSourceConfig))
        range_values = next((list(source.values) for source in sources if source.values), [])
        columns = [
            _plan_staging_column(column, definitions[column.name], range_values, to_sql)
            for column in table.columns
            if not definitions[column.name].generated_expression
        ]
        input_column_names = [] if self.domain.config.header else _list_input_columns(table.input_table)
        has_quotes = self.domain.config.quoting != "none"
        return StagingPlan(table.input_table.name, name, columns, range_values, input_column_names, has_quotes)

    def _plan_constraints(self, planned: PlannedTable, table: ModelTable, definitions: DefinitionByColumn) -> None:
        """Set the keys, indexes and handling of invalid rows in `planned`."""
        if not table.primary_key:
            table.primary_key = [name for name, definition in definitions.items() if definition.is_primary_key]
        if table.relation_type == "table" and not (table.create and table.create.nullable_group_by):
            planned.primary_key = table.primary_key
        if table.parent:
            planned.parent, planned.foreign_key = table.parent.name, table.parent.primary_key
        indexes = _plan_indexes(table, definitions, self.domain.config.index)
        self._validate_key_columns(planned, table, list(indexes.values()))
        planned.unique_keys = [list(map(str.lower, index.columns)) for index in indexes.values() if index.unique]
        planned.on_invalid = table.config.invalid.action if table.config.invalid else ""
        planned.audit_table = table.audit_table
        if self._dialect == MODEL_DIALECT:
            planned.constraint_ddl = list(_build_key_and_index_ddl(planned, indexes))
            if table.parent and table.relation_type == table.parent.relation_type == "table":
                parent, key_sql = table.parent.name, quote_columns(planned.foreign_key)
                clause = f"FOREIGN KEY ({key_sql}) REFERENCES {parent.sql} ({key_sql})"
                planned.foreign_key_ddl = _build_constraint_ddl(table.name, f"to_{parent.name}", clause)

    def _validate_key_columns(self, planned: PlannedTable, table: ModelTable, indexes: list[IndexConfig]) -> None:
        # A group key need not be a column of the table, unless it becomes the primary key.
        is_grouped = table.create and (table.create.group_by or table.create.nullable_group_by)
        key_names = [*(planned.primary_key if is_grouped else table.primary_key), *planned.foreign_key]
        key_names += [name.lower() for index in indexes for name in (*index.columns, *index.include)]
        column_names = self._get_column_names(table.name)
        for name in key_names:
            if column_names is not None and name not in column_names:
                suggestion = suggest_name(name, column_names)
                raise ConfigError(f"{table.location}: a key or index has the unknown column '{name}'. {suggestion}")
        if not all(index.columns for index in indexes):
            raise ConfigError(f"{table.location}: an index has no `columns`. List them.")


def _plan_staging_column(
    column: ModelColumn, definition: ColumnDefinition, range_values: list[str], to_sql: Callable[[exp.Expr], str]
) -> StagingColumn:
    if definition.sql_type.is_type(SqlType.ARRAY):
        message = "arrays are not supported in a loaded table. Load each column, and combine them in a view."
        raise ConfigError(f"{column.location}: {message}")
    role: ColumnRole = "read"
    sources = _list_sources(column)
    match column.source:
        case ColumnSourceConfig(type="multi_column", pattern=pattern):
            if not RANGE_PLACEHOLDER_PATTERN.search(pattern):
                raise ConfigError(f"{column.location}: `pattern` must contain {{}}, or {{:02d}} for two digits.")
            role, sources = "unpivoted", [_render_pattern(pattern, value) for value in range_values]
        case ColumnSourceConfig(type="range" | "file" | "record" as source_type):
            role, sources = source_type, []
        case None if definition.is_serial:
            role, sources = "serial", []
    sql_type, default_sql = to_sql(definition.sql_type), to_sql(definition.default) if definition.default else ""
    is_optional = column.config.optional or definition.default is not None
    return StagingColumn(
        column.name, sql_type, role, definition.data_type, definition.max_size, sources, is_optional, default_sql
    )


def _list_sources(column: ModelColumn) -> list[str | int]:
    """Return the alternative names, or the position, of the input column that `column` is read from."""
    match column.source:
        case str(text):
            return [int(text) if text.isdecimal() else text]
        case tuple(names):
            return list(names)
        case ColumnSourceConfig(column=name) if name:
            return [name]
    return [column.original_name]


def _list_input_columns(table: ModelTable) -> list[str]:
    """Return the column names, in file order, of an input file of `table` that has no header."""
    names = []
    for column in table.columns:
        if column.source_type in ("", "column") and "serial" not in column.config.type.lower():
            source = _list_sources(column)[0]
            names.append(source if isinstance(source, str) else column.name)
    return list(table.config.source_columns) or names


def _render_pattern(pattern: str, value: str) -> str:
    return RANGE_PLACEHOLDER_PATTERN.sub(lambda match: value.zfill(int(match[1] or 0)), pattern)


def _plan_indexes(table: ModelTable, definitions: DefinitionByColumn, policy: str) -> dict[str, IndexConfig]:
    """Return, by name, the indexes from the table's `indices`, each column's `index`, `policy` and UNIQUE clauses."""
    if table.relation_type == "view":
        return {}
    prefix = table.name.name
    index_by_default_name = {f"{prefix}_{key}_idx": index for key, index in table.indexes.items()}
    for column in table.columns:
        if _is_indexed(column, policy):
            index = column.index if isinstance(column.index, IndexConfig) else IndexConfig()
            method = index.using or ("gin" if column.config.type.endswith("]") else None)
            index = index.model_copy(update={"columns": (column.name,), "using": method})
            index_by_default_name.setdefault(f"{prefix}_{column.name}_idx", index)
    indexes = {
        truncate_identifier((index.name or name).lower()): index for name, index in index_by_default_name.items()
    }
    for name, definition in definitions.items():
        if definition.is_unique:
            indexes[truncate_identifier(f"{prefix}_{name}_key")] = IndexConfig(columns=(name,), unique=True)
    return indexes


def _is_indexed(column: ModelColumn, policy: str) -> bool:
    if column.index is False or column.config.type.lower().partition(" ")[0] in UNINDEXED_TYPES:
        return False
    is_selected = policy == "selected" and any(fnmatchcase(column.name, glob) for glob in INDEXED_COLUMN_GLOBS)
    return bool(column.index) or is_selected or policy in ("all", "unless excluded")


def _build_key_and_index_ddl(table: PlannedTable, indexes: dict[str, IndexConfig]) -> Iterator[ReversibleDdl]:
    if table.primary_key:
        yield _build_constraint_ddl(table.name, "pkey", f"PRIMARY KEY ({quote_columns(table.primary_key)})")
    for name, index in indexes.items():
        create_sql = (
            f"CREATE {'UNIQUE INDEX' if index.unique else 'INDEX'} {quote_identifier(name)} ON {table.name.sql} "
            f"USING {index.using or 'btree'} ({quote_columns([column.lower() for column in index.columns])})"
        )
        if index.include:
            create_sql += f" INCLUDE ({quote_columns([column.lower() for column in index.include])})"
        yield ReversibleDdl(create_sql, f"DROP INDEX IF EXISTS {table.name._replace(name=name).sql}")


def _build_constraint_ddl(table: TableName, name_suffix: str, clause: str) -> ReversibleDdl:
    name_sql = quote_identifier(truncate_identifier(f"{table.name}_{name_suffix}"))
    create_sql = f"ALTER TABLE {table.sql} ADD CONSTRAINT {name_sql} {clause}"
    return ReversibleDdl(create_sql, f"ALTER TABLE IF EXISTS {table.sql} DROP CONSTRAINT IF EXISTS {name_sql}")
