"""Queries DuckDB files through one shared instance, since creating an instance takes 30 ms."""

from functools import cache

import duckdb

from carrot.sql.identifiers import quote_literal


@cache
def _get_instance():
    return duckdb.connect()


def query_file(path, sql):
    """Return the rows of `sql`. The file is locked only during the call."""
    with _get_instance().cursor() as cursor:
        cursor.execute(f'ATTACH {quote_literal(str(path))} AS "{path.stem}"')
        try:
            return cursor.execute(f'USE "{path.stem}"').execute(sql).fetchall()
        finally:
            cursor.execute(f'USE memory; DETACH "{path.stem}"')
