"""Builds the query of each table of a model, as a SQLGlot tree in PostgreSQL's dialect."""

from collections.abc import Callable, Mapping

from sqlglot import exp, parse_one

from carrot.errors import ConfigError, suggest_name
from carrot.sql.identifiers import TableName
from carrot.transform.models.duckdb_compatibility import FRACTIONAL_TYPES, SqlTypeByColumn, infer_sql_type
from carrot.transform.models.expressions import (
    BITS_BY_INTEGER_TYPE,
    MODEL_DIALECT,
    ColumnDefinition,
    parse_column_definition,
    parse_sql,
)
from carrot.transform.models.model import ColumnSourceConfig, ModelColumn, ModelTable

type TableNameResolver = Callable[[TableName], TableName]
# Returns None for a table whose columns are unknown, such as one outside the model.
type ColumnNameGetter = Callable[[TableName], list[str] | None]
COLUMN_BY_ZIP_FUNCTION = {"zip_to_state": "carrot_state", "zip_to_city": "carrot_city"}


class DerivedQueryBuilder:
    """This builds a derived table's query from its `create` key and the `source` of each column."""

    def __init__(self, table: ModelTable, resolve_name: TableNameResolver, get_column_names: ColumnNameGetter) -> None:
        assert table.create
        self._table, self._create = table, table.create
        self._resolve_name, self._get_column_names = resolve_name, get_column_names
        base_sql = f"SELECT {self._create.select or '*'} FROM {self._create.source}"
        self._base_query: exp.Select = self._qualify_tables(parse_sql(base_sql, table.location, exp.Select))
        if not isinstance(self._base_query, exp.Select):
            raise ConfigError(f"{table.location}: `select` and `from` must form a single SELECT.")

    def list_source_tables(self) -> list[TableName]:
        """Return the tables that the query reads, including those in its columns' subqueries."""
        trees = [self._base_query, *map(self._build_expression, self._table.columns)]
        return list(dict.fromkeys(TableName(node.db, node.name) for tree in trees for node in _find_tables(tree)))

    def build_queries(self) -> tuple[exp.Select, exp.Select | None]:
        """Return the table's query and, with `group by`, one that counts the rows excluded for a null key."""
        select = self._base_query.copy()
        outer_projections = self._add_projections(select)
        required_keys = [self._build_group_key(name) for name in self._create.group_by]
        count_query = None
        if required_keys:
            count_query = self._base_query.select(exp.Count(this=exp.Star()), append=False)
            count_query.where(exp.or_(*(key.is_(exp.null()) for key in required_keys)), copy=False)
            select.where(*(key.is_(exp.null()).not_() for key in required_keys), copy=False)
        if group_keys := [*required_keys, *map(self._build_group_key, self._create.nullable_group_by)]:
            select.group_by(*group_keys, copy=False)
        if outer_projections:
            select = exp.select("*", *outer_projections).from_(select.subquery("carrot_rows"))
        return select, count_query

    def _add_projections(self, select: exp.Select) -> list[exp.Expr]:
        """Add the table's columns to `select`, and return those that an outer query must compute from its result."""
        create, is_table = self._create, self._table.relation_type == "table"
        source_names = self._list_source_columns()
        if not create.select:
            select.set("expressions", [])
        selected_names = select.named_selects
        outer_projections = []
        for column in self._table.columns:
            is_in_star = "*" in selected_names and (source_names is None or column.name in source_names)
            if column.source is None and (column.name in selected_names or is_in_star):
                if is_table and column.config.type:
                    _cast_projection(select, column)
            elif column.source_type == "generated" or (
                create.select and is_table and column.source is None and not self._is_key(column)
            ):
                outer_projections.append(_build_computed_projection(column.name, parse_column_definition(column)))
            else:
                value = self._build_expression(column)
                if source_names is not None:
                    _validate_column_references(value, source_names, column.location, create.source)
                if is_table and column.config.type:
                    value = exp.Cast(this=value, to=parse_column_definition(column).sql_type)
                select.select(value if value == exp.column(column.name) else value.as_(column.name), copy=False)
        return outer_projections

    def _is_key(self, column: ModelColumn) -> bool:
        parent = self._table.parent
        return column.name in (*self._table.primary_key, *(parent.primary_key if parent else ()))

    def _list_source_columns(self) -> list[str] | None:
        """Return the names of the columns that `from` provides, or None unless all are known."""
        tables = _find_tables(self._base_query)
        names_per_table = [self._get_column_names(TableName(table.db, table.name)) for table in tables]
        if not tables or None in names_per_table or self._base_query.find(exp.Subquery, exp.Unnest, exp.Lateral):
            return None
        return [name for names in names_per_table for name in names or ()]

    def _build_group_key(self, name: str) -> exp.Expr:
        """Resolve `name` as a column with a `source` expression, else as an alias in `select`, else as SQL."""
        column = next((column for column in self._table.columns if column.name == name.lower()), None)
        if column and isinstance(column.source, str):
            return self._build_expression(column)
        aliased = (projection.this for projection in self._base_query.selects if projection.alias == name.lower())
        key: exp.Expr = next(aliased, None) or parse_sql(name, self._table.location)
        return key.copy()

    def _build_expression(self, column: ModelColumn) -> exp.Expr:
        source = column.source
        if isinstance(source, str):
            value: exp.Expr = parse_sql(source.replace("{identifiers}", self._format_identifiers()), column.location)
            return self._qualify_tables(value)
        if isinstance(source, ColumnSourceConfig) and source.type == "select":
            return self._build_subquery(source, column.location)
        name = source.column if isinstance(source, ColumnSourceConfig) and source.column else column.name
        return exp.column(name.lower())

    def _format_identifiers(self) -> str:
        """Return the SQL that replaces `{identifiers}`: a tuple of the columns with `identifier: true`."""
        columns = (column for column in self._table.columns if column.config.identifier)
        return f"({', '.join(column.source if isinstance(column.source, str) else column.name for column in columns)})"

    def _build_subquery(self, source: ColumnSourceConfig, location: str) -> exp.Expr:
        """Return a scalar subquery that is correlated with the outer query on each group key."""
        where_sql = f" WHERE {source.where}" if source.where else ""
        select_sql = f"SELECT {source.select} FROM {source.source or self._create.source}{where_sql}"
        select: exp.Select = self._qualify_tables(parse_sql(select_sql, location, exp.Select))
        inner_table, outer_table = select.args["from_"].this, self._base_query.args["from_"].this
        keys = [name.lower() for name in (*self._create.group_by, *self._create.nullable_group_by)]
        if keys and inner_table.alias_or_name == outer_table.alias_or_name:
            inner_table.set("alias", exp.TableAlias(this=exp.to_identifier("carrot_inner")))
        for key in keys:
            equality = exp.NullSafeEQ if key in map(str.lower, self._create.nullable_group_by) else exp.EQ
            inner_key, outer_key = (exp.column(key, table.alias_or_name) for table in (inner_table, outer_table))
            select.where(equality(this=inner_key, expression=outer_key), copy=False)
        return select.subquery()

    def _qualify_tables[Tree: exp.Expr](self, tree: Tree) -> Tree:
        """Set the schema of each table in `tree`, in place, and return `tree`."""
        for table in _find_tables(tree):
            schema = self._resolve_name(TableName(table.db, table.name)).schema
            table.set("db", exp.to_identifier(schema) if schema else None)
        return tree


def build_staging_query(
    table: ModelTable, definitions: Mapping[str, ColumnDefinition], staging_table: TableName
) -> exp.Select:
    """Return the query of a loaded `table`, which reads `staging_table` and computes the generated columns."""
    staged_names = [name for name, definition in definitions.items() if not definition.generated_expression]
    projections: list[exp.Expr] = []
    for column in table.columns:
        if expression := definitions[column.name].generated_expression:
            _validate_column_references(expression, staged_names, column.location, str(table.name))
            projections.append(_build_computed_projection(column.name, definitions[column.name]))
        else:
            projections.append(exp.column(column.name))
    return exp.select(*projections).from_(exp.table_(staging_table.name, staging_table.schema or None))


def _find_tables(tree: exp.Expr) -> list[exp.Table]:
    """Return the references in `tree` to tables and views, without those to table functions and CTEs."""
    cte_names = {cte.alias for cte in tree.find_all(exp.CTE)}
    tables = (table for table in tree.find_all(exp.Table) if isinstance(table.this, exp.Identifier))
    return [table for table in tables if table.db or table.name not in cte_names]


def _validate_column_references(tree: exp.Expr, valid_names: list[str], location: str, table_name: str) -> None:
    # A subquery may read the columns of other tables.
    if tree.find(exp.Select):
        return
    for column in tree.find_all(exp.Column):
        if not column.is_star and column.name not in valid_names:
            suggestion = suggest_name(column.name, valid_names)
            raise ConfigError(f"{location}: {table_name} has no column '{column.name}'. {suggestion}")


def _build_computed_projection(name: str, definition: ColumnDefinition) -> exp.Expr:
    value = definition.generated_expression or definition.default or exp.null()
    return exp.Cast(this=value.copy(), to=definition.sql_type.copy()).as_(name)


def _cast_projection(select: exp.Select, column: ModelColumn) -> None:
    for projection in select.selects:
        if projection.alias_or_name == column.name:
            value = exp.Cast(this=projection.unalias().copy(), to=parse_column_definition(column).sql_type)
            projection.replace(value.as_(column.name))


def find_zip_calls(tree: exp.Expr) -> list[exp.Anonymous]:
    """Return the calls of `zip_to_state` and `zip_to_city` in `tree`."""
    return [call for call in tree.find_all(exp.Anonymous) if call.name.lower() in COLUMN_BY_ZIP_FUNCTION]


def rewrite_zip_calls(select: exp.Select, zip_table: TableName, types: SqlTypeByColumn, location: str) -> exp.Select:
    """Return a copy of `select` in which each ZIP code function is a lookup in `zip_table`.

    A lookup is a left join where that cannot change the query's other columns, and otherwise a scalar subquery.
    The year argument is ignored, since `zip_table` has no years.
    """
    select = select.copy()
    can_join = not (any(projection.is_star for projection in select.selects) or select.args.get("joins"))
    alias_by_code_sql: dict[str, str] = {}
    for call in reversed(find_zip_calls(select)):
        if len(call.expressions) != 2:
            raise ConfigError(f"{location}: {call.name} takes two arguments: a year and a ZIP code.")
        qualified_call = call.parent if isinstance(call.parent, exp.Dot) else call
        code = call.expressions[1]
        uses_join = can_join and call.parent_select is select and not code.find(exp.AggFunc, exp.Window)
        is_new_join = code.sql() not in alias_by_code_sql
        alias = "carrot_zips"
        if uses_join:
            alias = alias_by_code_sql.setdefault(code.sql(), f"carrot_zips_{len(alias_by_code_sql)}")
        table = exp.table_(zip_table.name, zip_table.schema or None, alias=alias)
        value = exp.column(COLUMN_BY_ZIP_FUNCTION[call.name.lower()], alias)
        condition = _build_zip_condition(code, alias, types)
        if not uses_join:
            qualified_call.replace(exp.select(value).from_(table).where(condition).subquery())
            continue
        if select.args.get("group") and not call.find_ancestor(exp.AggFunc, exp.Group, exp.Where):
            select.group_by(value.copy(), copy=False)
        qualified_call.replace(value)
        if is_new_join:
            select.join(table, on=condition, join_type="left", copy=False)
    return select


def _build_zip_condition(code: exp.Expr, alias: str, types: SqlTypeByColumn) -> exp.Expr:
    """Match `code` to the ZIP table. A ZIP+4 matches by its first five digits, even if it has lost a leading zero."""
    if infer_sql_type(code, types).is_type(*BITS_BY_INTEGER_TYPE, *FRACTIONAL_TYPES):
        column_name, template = "carrot_zip", "CASE WHEN :code > 99999 THEN :code / 10000 ELSE :code END"
        value: exp.Expr = exp.cast(code.copy(), "int")
    else:
        column_name = "carrot_code"
        template = "LEFT(LPAD(:code, CASE WHEN LENGTH(:code) > 5 THEN 9 ELSE 5 END, '0'), 5)"
        arguments = [exp.cast(code.copy(), "text"), exp.Literal.string("-"), exp.Literal.number(1)]
        value = exp.Anonymous(this="SPLIT_PART", expressions=arguments)
    five_digit_code = exp.replace_placeholders(parse_one(template, dialect=MODEL_DIALECT), code=value)
    return exp.column(column_name, alias).eq(five_digit_code)
