"""Infers SQL types for the columns of an extract, whose values are all text."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import batched

from carrot.extract.portals.base import PortalType
from carrot.load.warehouse.transaction import WarehouseTransaction
from carrot.sql.identifiers import TableName, quote_identifier, quote_literal

# The text that can be cast to each type without loss. A float would round an integer of more than 15 digits.
PATTERNS_BY_TYPE = {
    "bigint": r"-?(0|[1-9][0-9]{0,17})",
    "double precision": r"-?((0|[1-9][0-9]{0,14})(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]{1,2})?",
    "timestamp": r"[0-9]{4}-[0-9]{2}-[0-9]{2}([T ][0-9:.]+Z?)?",
    "boolean": "true|false",
}
# In order of preference.
NUMERIC_TYPES = ("bigint", "double precision")
MAX_CASTS_PER_QUERY = 500


@dataclass(frozen=True)
class ExtractedRows:
    """These are the rows of one extract, as the warehouse can query them."""

    transaction: WarehouseTransaction
    # A table, a table function or a parenthesized query.
    relation_sql: str
    column_names: Sequence[str]

    def count_cast_failures(self, casts: Sequence[tuple[str, str]]) -> list[int]:
        """Return, for each column name and SQL type in `casts`, how many values the cast would reject or alter."""
        failure_counts: list[int] = []
        for batch in batched(casts, MAX_CASTS_PER_QUERY, strict=False):
            counts_sql = ", ".join(
                f"count(*) FILTER (WHERE NOT {quote_identifier(name)} ~ "
                f"{quote_literal(f'^(?:{PATTERNS_BY_TYPE[sql_type]})$')})"
                for name, sql_type in batch
            )
            failure_counts += self.transaction.query(f"SELECT {counts_sql} FROM {self.relation_sql} AS extracted")[0]
        return failure_counts

    def infer_column_types(self, declared_types: Mapping[str, PortalType]) -> dict[str, str]:
        """Return the SQL type of each column whose values all match the type that the portal declares for it."""
        casts = [
            (name, sql_type)
            for name, declared_type in declared_types.items()
            for sql_type in (NUMERIC_TYPES if declared_type in ("integer", "number") else [declared_type])
        ]
        valid_casts = [cast for cast, count in zip(casts, self.count_cast_failures(casts), strict=True) if not count]
        # Reversed, so that a column gets the first of its valid types.
        return dict(reversed(valid_casts))

    @contextmanager
    def create_staging_view(self, name: TableName, types: Mapping[str, str]) -> Iterator[None]:
        """Expose the rows, cast to `types`, as the view `name` until the block ends."""
        columns_sql = ", ".join(format_cast(column, types.get(column)) for column in self.column_names)
        self.transaction.query(f"CREATE VIEW {name.sql} AS SELECT {columns_sql} FROM {self.relation_sql} AS extracted")
        self.transaction.refresh_catalog()
        yield
        self.transaction.drop_relation(name)


def format_cast(name: str, sql_type: str | None) -> str:
    """Return the item of a SELECT list that casts the column `name` to `sql_type`, or leaves it as text for None."""
    name_sql = quote_identifier(name)
    return f"CAST({name_sql} AS {sql_type}) AS {name_sql}" if sql_type else name_sql
