"""Generates, reads and extends `<name>_standardized.sql`, the user's query over a dataset's raw table."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path

from carrot.extract.portals.base import PortalType
from carrot.sql.script import read_sql_file
from carrot.transform.open_data.column_types import PATTERNS_BY_TYPE, format_cast
from carrot.transform.open_data.tables import CHECKED_COLUMN, UPDATED_COLUMN, TableLayers

# Users' SQL files hold this marker, so it cannot be reworded.
NEW_COLUMNS_MARKER = "-- carrot adds here each column of the source other than:"
# A numeric column with any other name may have decimals in a later extract.
INTEGER_COLUMN_NAME = re.compile(r"(^|_)(id|key|year|month|count|number|num|no|code|zip|fips|ward)$")
type SqlTypesByColumn = Mapping[str, str | None]


def choose_column_type(
    name: str, declared_type: PortalType | None, observed_type: str | None, key: Collection[str]
) -> str | None:
    """Return the SQL type for the generated cast, widened if later extracts may have decimals."""
    is_integer = declared_type == "integer" or name in key or INTEGER_COLUMN_NAME.search(name)
    return "double precision" if observed_type == "bigint" and not is_integer else observed_type


def generate_sql(layers: TableLayers, types: SqlTypesByColumn) -> str:
    """Return the initial content of the SQL file, which selects each column of `types`."""
    projections = [*map(format_cast, types, types.values(), strict=True), UPDATED_COLUMN, CHECKED_COLUMN]
    columns_sql = ",\n".join(f"    {projection}" for projection in projections)
    return (
        f"-- This file is yours: rename, cast, add or remove columns.\n"
        f"-- It defines {layers.standardized},\n"
        f"-- and {layers.clean} is the same query over the records that the source has now.\n"
        f"SELECT\n{columns_sql}\n    {NEW_COLUMNS_MARKER} {' '.join(types)}\nFROM {layers.raw}\n"
    )


def read_sql_if_exists(path: Path) -> str | None:
    """Return the content of the SQL file, or None if it has not been generated."""
    return read_sql_file(path, "Fix that and run again.") if path.exists() else None


def add_new_columns(sql: str, types: SqlTypesByColumn) -> str:
    """Replace the `NEW_COLUMNS_MARKER` comment in `sql` with the columns that neither it nor the query names."""
    used_names = _find_identifiers(sql).union(*map(str.split, re.findall(rf"{NEW_COLUMNS_MARKER}(.*)", sql)))
    new_casts = [format_cast(name, sql_type) for name, sql_type in types.items() if name not in used_names]
    return re.sub(rf"{NEW_COLUMNS_MARKER}.*", lambda _: "".join(f", {cast}" for cast in new_casts), sql, count=1)


def _find_identifiers(sql: str) -> set[str]:
    """Return the words of `sql`, except for comments, literals, and the keywords and table of the generated query."""
    code = re.sub(r"--.*|'[^']*'", "", sql.lower())
    code = re.sub(rf"\bcast\(|\bas ({'|'.join(PATTERNS_BY_TYPE)})\)|\bfrom\s+\S+", "", code)
    return (set(re.findall(r"\w+", code)) - {"select", "as"}) | set(re.findall(r'"(\w+)"', code))
