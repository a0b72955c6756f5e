"""Finds the columns of the raw table that the standardized SQL reads."""

import re
from collections.abc import Sequence

from sqlglot import exp, parse_one
from sqlglot.errors import SqlglotError
from sqlglot.optimizer.pushdown_projections import pushdown_projections
from sqlglot.optimizer.qualify import qualify
from sqlglot.optimizer.scope import traverse_scope

from carrot.sql.identifiers import TableName


def find_used_columns(sql: str, dialect: str, table: TableName, columns: Sequence[str]) -> set[str]:
    """Return those of the `columns` of `table` that the query `sql` reads.

    If SQLGlot cannot resolve the query, every column whose name occurs in `sql` counts as read.
    """
    try:
        query = qualify(
            parse_one(sql, dialect=dialect),
            dialect=dialect,
            schema={table.schema: {table.name: dict.fromkeys(columns, "text")}},
            validate_qualify_columns=False,
        )
        # A star remains if the query also reads a table whose columns are unknown here.
        has_star = any(node.is_star for node in query.find_all(exp.Select))
        scopes = traverse_scope(query if has_star else pushdown_projections(query))
    except SqlglotError:
        return set(re.findall(r"\w+", sql.lower())).intersection(columns)
    used_columns: set[str] = set()
    for scope in scopes:
        aliases = {
            alias
            for alias, source in scope.sources.items()
            if isinstance(source, exp.Table) and (source.db, source.name) == table
        }
        if not aliases:
            continue
        projections = scope.expression.selects if isinstance(scope.expression, exp.Select) else []
        if any(item.is_star and item.text("table") in {"", *aliases} for item in projections):
            return set(columns)
        used_columns |= {column.name for column in scope.columns if column.table in {"", *aliases}}
    return used_columns.intersection(columns)
