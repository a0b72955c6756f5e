"""Runs an asset's `checks` within its transaction. A message gives counts, and never a value from a table."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from carrot.config.checks import CheckConfig, LengthCheck, RangeCheck, RowCountCheck
from carrot.errors import CarrotError, suggest_name
from carrot.load.warehouse.base import translate_database_errors
from carrot.load.warehouse.transaction import WarehouseTransaction
from carrot.sql.identifiers import TableName, quote_identifier, quote_literal
from carrot.sql.script import SqlScript, format_sql_value

# A check that failed, and the description of its failure.
type CheckFailure = tuple[CheckConfig, str]


@dataclass(frozen=True)
class BoundCheck:
    """A check with either the table that it applies to, or its own query."""

    check: CheckConfig
    table: TableName | None
    script: SqlScript | None
    # A table that holds the new rows of `table`, and is checked instead.
    staging_table: TableName | None = None


def run_checks(transaction: WarehouseTransaction, checks: Iterable[BoundCheck]) -> list[str]:
    """Return the messages of failed checks of severity `warn`. Raise `CarrotError` if one of severity `error` fails."""
    messages: dict[str, list[str]] = {"error": [], "warn": []}
    with translate_database_errors("a check cannot be run, possibly because of its column's type"):
        for check, failure in _find_failures(transaction, checks):
            messages[check.severity].append(f"the check {check.description or check.check_types[0]} failed: {failure}")
    if messages["error"]:
        raise CarrotError(f"{'; '.join(messages['error'])}. Nothing was published.")
    return [f"{message}." for message in messages["warn"]]


def _find_failures(transaction: WarehouseTransaction, checks: Iterable[BoundCheck]) -> Iterator[CheckFailure]:
    checks_by_table: dict[tuple[TableName, TableName | None], list[CheckConfig]] = defaultdict(list)
    for bound in checks:
        if bound.table:
            checks_by_table[bound.table, bound.staging_table].append(bound.check)
        for statement in bound.script.statements if bound.script else ():
            if row_count := transaction.query(f"SELECT count(*) FROM ({statement.sql}\n) AS invalid_rows")[0][0]:
                yield bound.check, f"a query that must return no rows returned {row_count:,}"
    for (table, staging_table), table_checks in checks_by_table.items():
        for check, failure in TableCheckRunner(transaction, table, staging_table).find_failures(table_checks):
            yield check, f"in {table}, {failure}"


def build_duplicate_count_sql(table_sql: str, columns_sql: list[str]) -> str:
    """Return a query that counts the rows whose key duplicates another row's. A key with a null is never equal."""
    has_key = " AND ".join(f"{column} IS NOT NULL" for column in columns_sql)
    groups = f"SELECT count(*) AS n FROM {table_sql} WHERE {has_key} GROUP BY {', '.join(columns_sql)}"
    return f"SELECT coalesce(sum(n - 1), 0) FROM ({groups} HAVING count(*) > 1) AS repeated"


class TableCheckRunner:
    """Runs checks on `table`, or on `staging_table` if there is one."""

    def __init__(self, transaction: WarehouseTransaction, table: TableName, staging_table: TableName | None) -> None:
        if not (resolved_name := transaction.catalog.resolve_name(staging_table or table)):
            raise CarrotError(f"a check names the table {table}, which does not exist. Correct `table`.")
        self._query, self._table_sql, self._table_name = transaction.query, resolved_name.sql, table.name
        self._type_by_column = dict(transaction.database.get_columns(resolved_name))

    def find_failures(self, checks: list[CheckConfig]) -> Iterator[CheckFailure]:
        """Yield the checks that fail. All checks of individual rows share one scan."""
        filters, descriptions = ["count(*)"], []
        for check in checks:
            for condition, description in self._build_row_conditions(check):
                filters.append(f"count(*) FILTER (WHERE {condition})")
                descriptions.append((check, description))
        [(row_count, *invalid_counts)] = self._query(f"SELECT {', '.join(filters)} FROM {self._table_sql}")
        for (check, description), invalid_count in zip(descriptions, invalid_counts, strict=True):
            if invalid_count:
                yield check, f"{invalid_count:,} of {row_count:,} rows have {description}"
        for check in checks:
            if failure := self._find_whole_table_failure(check, row_count):
                yield check, failure

    def _build_row_conditions(self, check: CheckConfig) -> Iterator[tuple[str, str]]:
        """Yield the SQL condition of an invalid row, and what such a row has. Only `not_null` rejects a null."""
        for column in check.not_null or ():
            yield f"{self._quote_column(column)} IS NULL", f"no {column}"
        if in_set := check.in_set:
            # As a string literal, 1.4 would be rounded to match an integer column.
            is_integer = "int" in self._type_by_column[self._resolve_column(in_set.column)].lower()
            values = ", ".join(map(format_sql_value if is_integer else quote_literal, in_set.values)) or "NULL"
            condition = f"{self._quote_column(in_set.column)} NOT IN ({values})"
            yield condition, f"a value of {in_set.column} that is not listed"
        if bounds := check.range:
            condition = _build_bounds_condition(self._quote_column(bounds.column), bounds, format_sql_value)
            yield condition, f"a value of {bounds.column} that is {_describe_bounds(bounds)}"
        if length := check.length:
            length_sql = f"length(CAST({self._quote_column(length.column)} AS text))"
            condition = _build_bounds_condition(length_sql, length, str)
            yield condition, f"a value of {length.column} whose length is {_describe_bounds(length)}"
        if pattern := check.pattern:
            regex_sql = quote_literal(f"^(?:{pattern.regex})$")
            condition = f"NOT (CAST({self._quote_column(pattern.column)} AS text) ~ {regex_sql})"
            yield condition, f"a value of {pattern.column} that does not match"

    def _find_whole_table_failure(self, check: CheckConfig, row_count: int) -> str | None:
        """Return the failure of a `unique`, `row_count` or `columns` check, if any."""
        if key := check.unique:
            [(count,)] = self._query(build_duplicate_count_sql(self._table_sql, list(map(self._quote_column, key))))
            return f"{count:,} of {row_count:,} rows duplicate the key {', '.join(key)}" if count else None
        if bounds := check.row_count:
            is_valid = (bounds.min or 0) <= row_count <= (row_count if bounds.max is None else bounds.max)
            return None if is_valid else f"there are {row_count:,} rows, which is {_describe_bounds(bounds)}"
        if check.columns:
            expected, actual = set(map(str.lower, check.columns)), set(map(str.lower, self._type_by_column))
            differences = {"missing": sorted(expected - actual), "not listed": sorted(actual - expected)}
            return " and ".join(
                f"the columns {', '.join(names)} are {state}" for state, names in differences.items() if names
            )
        return None

    def _quote_column(self, name: str) -> str:
        return quote_identifier(self._resolve_column(name))

    def _resolve_column(self, name: str) -> str:
        """Return the column called exactly `name`, or else the first that differs from it only in letter case."""
        if name in self._type_by_column:
            return name
        for column in self._type_by_column:
            if column.lower() == name.lower():
                return column
        raise CarrotError(
            f"a check names the column '{name}', which {self._table_name} lacks. "
            f"{suggest_name(name, list(self._type_by_column))} Nothing was published."
        )


def _build_bounds_condition(value_sql: str, bounds: RangeCheck | LengthCheck, to_sql: Callable[[str], str]) -> str:
    """Return the condition that `value_sql` is out of `bounds`."""
    limits = (("<", bounds.min), (">", bounds.max))
    return " OR ".join(
        f"{value_sql} {operator} {to_sql(str(limit))}" for operator, limit in limits if limit is not None
    )


def _describe_bounds(bounds: RangeCheck | RowCountCheck) -> str:
    limits = (("under", bounds.min), ("over", bounds.max))
    return " or ".join(f"{comparison} {limit}" for comparison, limit in limits if limit is not None)
