"""Parses the SQL expressions and column definitions of a model, which are always in PostgreSQL's dialect."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from sqlglot import Dialect, exp
from sqlglot.errors import ParseError, SqlglotError
from sqlglot.optimizer.normalize_identifiers import normalize_identifiers

from carrot.errors import ConfigError
from carrot.transform.models.model import ColumnSourceConfig, ModelColumn
from carrot.transform.models.plan import CHECK_LABEL_PREFIX, NOT_NULL_LABEL_PREFIX, NOT_NULL_LABEL_SUFFIX

MODEL_DIALECT = "postgres"
SqlType = exp.DType
BITS_BY_INTEGER_TYPE = {SqlType.SMALLINT: 16, SqlType.INT: 32, SqlType.BIGINT: 64}
INTEGER_TYPE_BY_SERIAL_TYPE = {SqlType.SMALLSERIAL: "smallint", SqlType.SERIAL: "int", SqlType.BIGSERIAL: "bigint"}
READER_TYPE_BY_SQL_TYPE = {
    **dict.fromkeys(BITS_BY_INTEGER_TYPE, "integer"),
    **dict.fromkeys((SqlType.FLOAT, SqlType.DOUBLE), "float"),
    SqlType.DECIMAL: "decimal",
    SqlType.DATE: "date",
    SqlType.TIMESTAMP: "timestamp",
    SqlType.TIMESTAMPTZ: "timestamptz",
    SqlType.BOOLEAN: "boolean",
}
# Captures the name of a function that takes a date format. The first alternative skips string literals.
FORMAT_FUNCTION_PATTERN = re.compile(r"(?i)'[^']*'|\b(to_(?:char|date|timestamp))(?=\s*\()")


def parse_sql(text: str, location: str, into: Any = exp.Condition) -> Any:
    """Parse `text` as one SQLGlot node of the class `into`, and lowercase its unquoted identifiers.

    Raises:
        ConfigError: `text` is invalid, or holds several statements. The message starts with `location`.
    """
    # SQLGlot converts date formats to its own notation, which loses some fields. A temporary prefix makes it parse
    # those calls as unknown functions, with their arguments intact.
    text = FORMAT_FUNCTION_PATTERN.sub(lambda match: f"carrot_{match[1]}" if match[1] else match[0], text)
    try:
        trees = list(filter(None, Dialect.get_or_raise(MODEL_DIALECT).parse_into(into, text)))
    except (SqlglotError, RecursionError) as error:
        details = error.errors if isinstance(error, ParseError) else []
        position = f" near `{details[0]['highlight']}`" if details and details[0].get("highlight") else ""
        raise ConfigError(f"{location}: this is not valid SQL{position}. Correct it.") from None
    if len(trees) != 1:
        raise ConfigError(f"{location}: this must be a single SQL expression or clause, with no semicolon.")
    for call in trees[0].find_all(exp.Anonymous):
        call.set("this", call.name.removeprefix("carrot_"))
    return normalize_identifiers(trees[0], dialect=MODEL_DIALECT)


@dataclass(frozen=True)
class ColumnDefinition:
    """A column definition is the parsed form of a column's `type`, such as `varchar(9) NOT NULL DEFAULT 'x'`."""

    sql_type: exp.DataType
    is_serial: bool
    # Only the NOT NULL, DEFAULT and CHECK clauses.
    constraints: Sequence[exp.Expr]
    generated_expression: exp.Expr | None
    is_primary_key: bool
    is_unique: bool

    @property
    def default(self) -> exp.Expr | None:
        return next((node.this for node in self.constraints if isinstance(node, exp.DefaultColumnConstraint)), None)

    @property
    def data_type(self) -> str:
        """This is the type that the file reader converts to. Other SQL types are read as text, for the database."""
        return READER_TYPE_BY_SQL_TYPE.get(self.sql_type.this, "text")

    @property
    def max_size(self) -> int | None:
        """This limits the characters of a string, the integer digits of a decimal or the bits of an integer."""
        if self.sql_type.is_type(SqlType.VARCHAR, SqlType.CHAR) and self.sql_type.expressions:
            return int(self.sql_type.expressions[0].name)
        if self.sql_type.is_type(SqlType.DECIMAL) and self.sql_type.expressions:
            precision, *scale = (int(parameter.name) for parameter in self.sql_type.expressions)
            return precision - sum(scale)
        return None if self.sql_type.this == SqlType.BIGINT else BITS_BY_INTEGER_TYPE.get(self.sql_type.this)

    def get_row_conditions(self, column_name: str) -> Iterator[tuple[exp.Expr, str]]:
        """Yield the condition of each CHECK and NOT NULL clause, with its label for `format_violation`."""
        for constraint in self.constraints:
            if isinstance(constraint, exp.CheckColumnConstraint):
                yield constraint.this, CHECK_LABEL_PREFIX + column_name
            elif isinstance(constraint, exp.NotNullColumnConstraint) and not constraint.args.get("allow_null"):
                label = NOT_NULL_LABEL_PREFIX + column_name + NOT_NULL_LABEL_SUFFIX
                yield exp.column(column_name).is_(exp.null()).not_(), label


def parse_column_definition(column: ModelColumn) -> ColumnDefinition:
    """Parse the `type` of `column`, together with the `code` of a generated column."""
    code = column.source.code if isinstance(column.source, ColumnSourceConfig) else ""
    if code and not code.strip().upper().startswith("GENERATED"):
        code = f"GENERATED ALWAYS AS ({code}) STORED"
    node: exp.ColumnDef = parse_sql(f"c {column.config.type or 'VARCHAR'} {code}", column.location, exp.ColumnDef)
    if not isinstance(sql_type := node.args.get("kind"), exp.DataType):
        raise ConfigError(f"{column.location}: '{column.config.type}' is not an SQL type. Correct it.")
    row_constraints, generated_expression = [], None
    is_serial = is_primary_key = is_unique = False
    for constraint in (clause.args["kind"] for clause in node.constraints):
        match constraint:
            case exp.ComputedColumnConstraint():
                generated_expression = constraint.this
            case exp.GeneratedAsIdentityColumnConstraint() if constraint.args.get("expression"):
                generated_expression = constraint.args["expression"]
            case exp.GeneratedAsIdentityColumnConstraint():
                is_serial = True
            case exp.PrimaryKeyColumnConstraint():
                is_primary_key = True
            case exp.UniqueColumnConstraint():
                is_unique = True
            case exp.NotNullColumnConstraint() | exp.DefaultColumnConstraint() | exp.CheckColumnConstraint():
                row_constraints.append(constraint)
            case _:
                raise ConfigError(
                    f"{column.location}: a column's `type` supports only NOT NULL, DEFAULT, CHECK, UNIQUE, "
                    "PRIMARY KEY and GENERATED clauses. For a foreign key, use `children`."
                )
    if integer_type := INTEGER_TYPE_BY_SERIAL_TYPE.get(sql_type.this):
        sql_type, is_serial = exp.DataType.build(integer_type), True
    return ColumnDefinition(sql_type, is_serial, row_constraints, generated_expression, is_primary_key, is_unique)
