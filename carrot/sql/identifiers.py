"""Table names, and the quoting of names and values for SQL."""

import glob
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple
from uuid import uuid4

from carrot.config.connections import MAX_IDENTIFIER_BYTES
from carrot.errors import ConfigError

IDENTIFIER_REGEX = r'[^\W\d][\w$]*|"(?:[^"\0]|"")+"'
TABLE_NAME_PATTERN = re.compile(rf"(?:({IDENTIFIER_REGEX})\.)?({IDENTIFIER_REGEX})")


class TableName(NamedTuple):
    """The unquoted name of a table or view. An empty `schema` means the default schema."""

    schema: str
    name: str

    @staticmethod
    def parse(text: str) -> TableName:
        """Parse `table` or `schema.table`, or raise `ConfigError`. A name keeps its case only in double quotes."""
        parts = match.groups("") if (match := TABLE_NAME_PATTERN.fullmatch(text.strip())) else ()
        names = [part[1:-1].replace('""', '"') if part.startswith('"') else part.lower() for part in parts]
        if not names or any(len(name.encode()) > MAX_IDENTIFIER_BYTES for name in names):
            raise ConfigError(
                f"'{text[:100]}' is not the name of a table. Write `table` or `schema.table`, each "
                f"of at most {MAX_IDENTIFIER_BYTES} letters, digits and underscores."
            )
        return TableName(*names)

    @property
    def sql(self) -> str:
        return quote_identifier(*filter(None, self))

    def create_staging_name(self) -> TableName:
        """Return a new random name in the same schema."""
        return TableName(self.schema, f"carrot_{uuid4().hex[:12]}")

    def __str__(self) -> str:
        return ".".join(filter(None, self))


def quote_identifier(*names: str) -> str:
    """Quote a name, or the parts of a qualified name: `"schema"."table"`."""
    return ".".join('"{}"'.format(name.replace('"', '""')) for name in names)


def quote_columns(names: Iterable[str]) -> str:
    """Return a comma-separated list of quoted names."""
    return ", ".join(map(quote_identifier, names))


def quote_literal(text: str) -> str:
    """Return `text` as a string literal."""
    return "'{}'".format(text.replace("'", "''"))


def quote_paths(paths: Iterable[Path]) -> str:
    """Return a list literal for DuckDB's file readers, escaped because they treat each path as a glob."""
    return f"[{', '.join(quote_literal(glob.escape(str(path.absolute()))) for path in paths)}]"


def format_column_definitions(columns: Iterable[tuple[str, str]]) -> str:
    """Return the column list of CREATE TABLE for pairs of a name and an SQL type: `("id" integer, "name" text)`."""
    return f"({', '.join(f'{quote_identifier(name)} {sql_type}' for name, sql_type in columns)})"
