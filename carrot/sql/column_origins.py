"""Finds, with SQLGlot, which table columns a SELECT copies unchanged, and which it joins by equality."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from sqlglot import exp, parse_one
from sqlglot.errors import SqlglotError
from sqlglot.optimizer.qualify import qualify
from sqlglot.optimizer.scope import Scope, traverse_scope

# Each returns one of the values of its argument.
SELECTING_FUNCTIONS = (exp.Min, exp.Max, exp.First, exp.Last, exp.AnyValue, exp.ArgMin, exp.ArgMax)


class TableColumn(NamedTuple):
    """A column of one of the query's tables. Both names are in lower case."""

    table: str
    column: str


class ColumnOrigins:
    """Traces the DuckDB query `sql`, whose tables have `columns_by_table`. An unparsable query has no origins."""

    def __init__(self, sql: str, columns_by_table: Mapping[str, Sequence[str]]) -> None:
        schema = {
            exp.to_identifier(table.lower(), quoted=True).sql("duckdb"): {
                exp.to_identifier(column.lower(), quoted=True).sql("duckdb"): "text" for column in columns
            }
            for table, columns in columns_by_table.items()
        }
        try:
            query = parse_one(sql, dialect="duckdb")
            self._scopes = traverse_scope(
                qualify(query, dialect="duckdb", schema=dict(schema), validate_qualify_columns=False)
            )
        except SqlglotError, RecursionError:
            self._scopes = []
        self._scopes_by_query = {id(scope.expression): scope for scope in self._scopes}

    def find_origins(self, name: str) -> set[TableColumn] | None:
        """Return the columns whose values the result column `name` has, or None if it is computed or unknown."""
        return self._trace_output(self._scopes[-1], name.lower()) if self._scopes else None

    def list_equalities(self) -> Iterator[tuple[TableColumn, TableColumn]]:
        """Yield each pair of columns that the query compares with `=`, `USING` or `IN`."""
        for scope in self._scopes:
            for node in scope.find_all(exp.EQ, exp.NullSafeEQ, exp.In):
                if isinstance(node, exp.In):
                    subquery = node.args.get("query")
                    inner_scope = self._scopes_by_query.get(id(subquery.unnest())) if subquery else None
                    others = self._trace_output(inner_scope, 0) if inner_scope else None
                else:
                    others = self._trace_expression(scope, node.expression)
                for origin in sorted(self._trace_expression(scope, node.this) or ()):
                    yield from ((origin, other) for other in sorted(others or ()))

    def _trace_output(self, scope: Scope, column: str | int) -> set[TableColumn] | None:
        """Trace the output of `scope` that has the name or the index `column`."""
        query = scope.expression
        if not isinstance(query, exp.Query):
            return None
        if isinstance(column, str) and not query.args.get("by_name"):
            if column not in query.named_selects:
                return None
            column = query.named_selects.index(column)
        if isinstance(query, exp.SetOperation):
            operands = [self._scopes_by_query.get(id(operand.unnest())) for operand in (query.left, query.right)]
            return _merge_origins([self._trace_output(operand, column) if operand else None for operand in operands])
        return self._trace_expression(scope, query.selects[int(column)])

    def _trace_expression(self, scope: Scope, node: exp.Expr) -> set[TableColumn] | None:
        is_text_cast = isinstance(node, exp.Cast) and node.to.is_type(*exp.DataType.TEXT_TYPES)
        if is_text_cast or isinstance(node, (exp.Alias, exp.Paren, exp.IgnoreNulls, *SELECTING_FUNCTIONS)):
            return self._trace_expression(scope, node.this)
        if isinstance(node, exp.Coalesce):
            return _merge_origins([self._trace_expression(scope, item) for item in (node.this, *node.expressions)])
        if not isinstance(node, exp.Column):
            return None
        source = scope.sources.get(node.table)
        if isinstance(source, exp.Table):
            return {TableColumn(source.name, node.name)}
        if isinstance(source, Scope):
            # The scope of a recursive reference is not among the query's scopes.
            return self._trace_output(source, node.name) if source in self._scopes else None
        return self._trace_expression(scope.parent, node) if scope.parent else None


def _merge_origins(origins: list[set[TableColumn] | None]) -> set[TableColumn] | None:
    return {origin for item in origins for origin in item or ()} if all(origins) else None
