"""Generates a model's SQL, rewritten where necessary so that DuckDB returns the same results as PostgreSQL.

SQLGlot translates the syntax. This module corrects the semantics that still differ: division, rounding, overflow,
pattern matching, substrings and date formats. tests/transform/models/expressions.txt lists the compared expressions.
"""

import re
from collections.abc import Mapping

from sqlglot import ErrorLevel, exp, parse_one
from sqlglot.errors import UnsupportedError
from sqlglot.optimizer.annotate_types import annotate_types

from carrot.transform.models.expressions import BITS_BY_INTEGER_TYPE, MODEL_DIALECT, SqlType

type SqlTypeByColumn = Mapping[str, exp.DataType]
FRACTIONAL_TYPES = (SqlType.DECIMAL, SqlType.DOUBLE, SqlType.FLOAT)
# An arithmetic result has the first of these types that either operand has.
ARITHMETIC_TYPE_PRECEDENCE = (
    *(SqlType.DATE, SqlType.TIMESTAMP, SqlType.INTERVAL),
    *(SqlType.DOUBLE, SqlType.FLOAT, SqlType.UNKNOWN, SqlType.DECIMAL, SqlType.BIGINT),
)
# PostgreSQL's FLOAT(p) is a 32-bit REAL up to this precision.
MAX_REAL_BITS = 24
# A placeholder function for a value to round half to even, as a float is, unless it is a DECIMAL at run time.
HALF_TO_EVEN = "carrot_half_to_even"

# A field is an element of a PostgreSQL date format.
STRFTIME_CODE_BY_FIELD = {
    **{"YYYY": "%Y", "IYYY": "%G", "YY": "%y", "MM": "%m", "DDD": "%j", "DD": "%d", "IW": "%V"},
    **{"HH24": "%H", "HH12": "%I", "HH": "%I", "MI": "%M", "SS": "%S", "MS": "%g", "US": "%f"},
    **{"ID": "%u", "AM": "%p", "PM": "%p", "MONTH": "%B", "MON": "%b", "DAY": "%A", "DY": "%a"},
}
SQL_BY_COMPUTED_FIELD = {"Q": "quarter(:value)", "D": "dayofweek(:value) + 1"}
PARSEABLE_FIELDS = {"YYYY", "MM", "DD", "MON", "MONTH", "HH24", "MI", "SS"}
FIELD_REGEX = "|".join(STRFTIME_CODE_BY_FIELD | SQL_BY_COMPUTED_FIELD)
# Matches literal text or a field. The last alternative matches a character that is not supported.
FORMAT_TOKEN_PATTERN = re.compile(
    rf'(?is)"(?P<quoted>[^"]*)"|(?P<no_padding>FM)?(?P<field>{FIELD_REGEX})|(?P<unquoted>[^A-Z%"]+|T)|.'
)
# Matches an escaped character, a character class, or a character that means something else in a regular expression.
SIMILAR_TO_TOKEN_PATTERN = re.compile(r"\\(.)|\[[^]]*\]|[%_.^$]", re.DOTALL)


def generate_sql(tree: exp.Expr, dialect: str, types: SqlTypeByColumn) -> str:
    """Return the SQL of `tree` in `dialect`. `types` holds the known types of the columns that `tree` reads.

    Raises:
        UnsupportedError: `tree` has no DuckDB translation with the same result.
    """
    unsupported_level = ErrorLevel.IGNORE
    if dialect != MODEL_DIALECT:
        tree, unsupported_level = _rewrite_for_duckdb(tree, types), ErrorLevel.IMMEDIATE
    return tree.sql(dialect, identify=True, comments=False, unsupported_level=unsupported_level)


def infer_sql_type(tree: exp.Expr, types: SqlTypeByColumn) -> exp.DataType:
    """Return the type that the expression `tree` has in PostgreSQL, or the type `unknown`."""
    annotated = annotate_types(tree.transform(_replace_with_typed_null, types), dialect=MODEL_DIALECT)
    return annotated.type or exp.DataType.build("unknown")


def _replace_with_typed_null(node: exp.Expr, types: SqlTypeByColumn) -> exp.Expr:
    """Return a null of the type of `node` where SQLGlot would not infer that type, and otherwise `node`."""
    match node:
        case exp.Column() if node.name in types:
            return exp.cast(exp.null(), types[node.name])
        case exp.Div() | exp.Mul() | exp.Add() | exp.Sub():
            return exp.cast(exp.null(), _infer_arithmetic_type(node, types))
        case exp.Sum() | exp.Avg():
            integer_types = (SqlType.BIGINT,) if isinstance(node, exp.Sum) else tuple(BITS_BY_INTEGER_TYPE)
            argument = node.this.expressions[0] if isinstance(node.this, exp.Distinct) else node.this
            is_decimal = infer_sql_type(argument, types).is_type(*integer_types, SqlType.DECIMAL)
        case _:
            is_decimal = isinstance(node, exp.Extract) or (node.is_number and not node.is_int)
    return exp.cast(exp.null(), "decimal") if is_decimal else node


def _infer_arithmetic_type(node: exp.Binary, types: SqlTypeByColumn) -> exp.DType | str:
    operand_types = {infer_sql_type(operand, types).this for operand in (node.left, node.right)}
    if operand_types in ({SqlType.TIMESTAMP}, {SqlType.TIMESTAMPTZ}):
        return "interval"
    if operand_types == {SqlType.DATE}:
        return "int"
    return next((sql_type for sql_type in ARITHMETIC_TYPE_PRECEDENCE if sql_type in operand_types), "int")


def _rewrite_for_duckdb(tree: exp.Expr, types: SqlTypeByColumn) -> exp.Expr:
    # The extra parent lets a rewrite replace the root of `tree`.
    root = exp.Paren(this=tree.copy())
    # Top down, so that types are inferred from operands that have not been rewritten yet.
    for node in list(root.walk()):
        _rewrite_arithmetic(node, types)
        if isinstance(node, exp.DataType):
            _rewrite_type(node)
    # Bottom up, since these rewrites copy their arguments.
    for node in reversed(list(root.walk())):
        _rewrite_function(node)
    rewritten: exp.Expr = root.this
    return rewritten


def _rewrite_arithmetic(node: exp.Expr, types: SqlTypeByColumn) -> None:
    match node:
        case exp.Div():
            _rewrite_division(node, types)
        case exp.Cast() | exp.Round() if infer_sql_type(node.this, types).is_type(SqlType.DECIMAL):
            is_rounding = isinstance(node, exp.Round) or node.to.is_type(*BITS_BY_INTEGER_TYPE) or node.to.expressions
            # DuckDB may hold the value as a float, which would round a half to even instead of away from zero.
            if is_rounding and not (isinstance(node, exp.Cast) and node.to.is_type(*exp.DataType.TEXT_TYPES)):
                _wrap_in_cast(node.this, "decimal(38, 12)")
        case exp.Round() if not node.args.get("decimals"):
            _wrap_in_call(node.this, HALF_TO_EVEN)
        case exp.Mul() | exp.Add() | exp.Sub():
            for operand in (node.left, node.right):
                if infer_sql_type(operand, types).is_type(SqlType.SMALLINT):
                    _wrap_in_cast(operand, "int")
        case exp.Extract() if node.this.name.upper() in ("SECOND", "SECONDS"):
            # PostgreSQL includes the fraction of a second.
            node.set("this", exp.var("MICROSECOND"))
            _wrap_in_call(node, "MULTIPLY", exp.Literal.number("0.000001"))


def _rewrite_division(node: exp.Div, types: SqlTypeByColumn) -> None:
    """Use DuckDB's `//`. Like PostgreSQL's `/`, it truncates only integers, and fails on a zero divisor."""
    dividend_type, divisor_type = infer_sql_type(node.left, types), infer_sql_type(node.right, types)
    if dividend_type.is_type(SqlType.INTERVAL):
        return
    dividend = node.left
    if dividend_type.is_type(*FRACTIONAL_TYPES) or divisor_type.is_type(*FRACTIONAL_TYPES):
        dividend = exp.Cast(this=dividend, to=exp.DataType.build("double"))
    node.replace(exp.IntDiv(this=dividend, expression=node.right))


def _rewrite_type(sql_type: exp.DataType) -> None:
    # A DECIMAL with no precision would keep only three decimal places in DuckDB.
    if sql_type.this == SqlType.DECIMAL and not sql_type.expressions:
        sql_type.set("this", SqlType.DOUBLE)
    elif sql_type.this == SqlType.DOUBLE and sql_type.expressions:
        is_real = int(sql_type.expressions[0].name) <= MAX_REAL_BITS
        sql_type.set("this", SqlType.FLOAT if is_real else SqlType.DOUBLE)
        sql_type.set("expressions", None)


def _rewrite_function(node: exp.Expr) -> None:
    """Rewrite a call or an operator whose arguments have already been rewritten."""
    match node:
        case exp.Cast() if node.to.is_type("char") or (node.to.is_type("varchar") and node.to.expressions):
            max_length = int(node.to.expressions[0].name) if node.to.expressions else 1
            _replace_with_sql(node, f"left(CAST(:value AS VARCHAR), {max_length})", value=node.this)
        case exp.Like() | exp.ILike() if not isinstance(node.parent, exp.Escape) and node.expression.is_string:
            node.replace(exp.Escape(this=node.copy(), expression=exp.Literal.string("\\")))
        case exp.SimilarTo():
            pattern = _get_string_literal(node.expression, "SIMILAR TO")
            regex = exp.Literal.string("(?s)" + SIMILAR_TO_TOKEN_PATTERN.sub(_convert_similar_to_token, pattern))
            _replace_with_sql(node, "regexp_full_match(:value, :regex)", value=node.this, regex=regex)
        case exp.Substring():
            _rewrite_substring(node)
        case exp.Anonymous() if node.name == HALF_TO_EVEN:
            template = "CASE WHEN typeof(:value) LIKE 'DECIMAL%' THEN round(:value) ELSE round_even(:value, 0) END"
            _replace_with_sql(node, template, value=node.expressions[0])
        case exp.Anonymous(expressions=[value, format_node]) if node.name.lower() == "to_char":
            _rewrite_to_char(node, value, _get_string_literal(format_node, "to_char"))
        case exp.Anonymous(expressions=[value, format_node]) if node.name.lower() in ("to_date", "to_timestamp"):
            codes = FORMAT_TOKEN_PATTERN.sub(_convert_to_strptime, _get_string_literal(format_node, node.name))
            result_type = "DATE" if node.name.lower() == "to_date" else "TIMESTAMPTZ"
            template = f"CAST(strptime(:value, :codes) AS {result_type})"
            _replace_with_sql(node, template, value=value, codes=exp.Literal.string(codes))


def _convert_similar_to_token(token: re.Match[str]) -> str:
    if token[0].startswith("["):
        return token[0]
    return {"%": ".*", "_": "."}.get(token[0]) or re.escape(token[1] or token[0])


def _rewrite_substring(node: exp.Substring) -> None:
    start, length = node.args.get("start"), node.args.get("length")
    if start and start.is_string:
        # `start` is a regular expression. The result is its first capture group if it has any, else the whole match.
        group = 1 if re.search(r"(?<!\\)\((?!\?)", start.name) else 0
        template = f"CASE WHEN regexp_matches(:value, :regex) THEN regexp_extract(:value, :regex, {group}) END"
        _replace_with_sql(node, template, value=node.this, regex=start)
    elif start and not (start.is_int and start.to_py() > 0):
        # DuckDB would count a `start` below 1 from the end of the string.
        arguments = ":value, CASE WHEN :start < 1 THEN 1 ELSE :start END"
        if length:
            arguments += ", CASE WHEN :length + least(:start, 1) < 1 THEN 0 ELSE :length + least(:start, 1) - 1 END"
        _replace_with_sql(node, f"substring({arguments})", value=node.this, start=start, length=length or start)


def _rewrite_to_char(node: exp.Expr, value: exp.Expr, format_text: str) -> None:
    """Support zero-padded integers, such as `FM000`, and date formats, which become a concatenation of tokens."""
    if zeros := re.fullmatch(r"FM(0+)", format_text):
        _replace_with_sql(node, f"printf('%0{len(zeros[1])}d', CAST(:value AS BIGINT))", value=value)
        return
    if re.search(r"[09]", re.sub(r'"[^"]*"', "", format_text)):
        raise UnsupportedError(f"the format '{format_text}'")
    # This is the empty string, or null if `value` is null.
    concatenation = _render_template("left(strftime(:value, '%Y'), 0)", value=value)
    for token in FORMAT_TOKEN_PATTERN.finditer(format_text):
        text = exp.Literal.string(token["quoted"] or token["unquoted"] or "")
        operand = _render_template(_build_token_template(token), value=value, text=text)
        concatenation = exp.DPipe(this=concatenation, expression=operand)
    node.replace(exp.paren(concatenation, copy=False))


def _build_token_template(token: re.Match[str]) -> str:
    """Return the SQL template that formats `:value` as one token of a `to_char` format does."""
    if token["quoted"] is not None or token["unquoted"]:
        return ":text"
    if not (spelling := token["field"]):
        raise UnsupportedError(f"the format '{token.string}'")
    field = spelling.upper()
    if field in SQL_BY_COMPUTED_FIELD:
        return f"CAST({SQL_BY_COMPUTED_FIELD[field]} AS VARCHAR)"
    template = f"strftime(:value, '{STRFTIME_CODE_BY_FIELD[field]}')"
    if field not in ("MONTH", "MON", "DAY", "DY", "AM", "PM"):
        return f"CAST(CAST({template} AS INT) AS VARCHAR)" if token["no_padding"] else template
    if spelling.isupper():
        template = f"upper({template})"
    elif spelling.islower():
        template = f"lower({template})"
    return f"rpad({template}, 9, ' ')" if field in ("MONTH", "DAY") and not token["no_padding"] else template


def _convert_to_strptime(token: re.Match[str]) -> str:
    if token["field"] and token["field"].upper() in PARSEABLE_FIELDS:
        return STRFTIME_CODE_BY_FIELD[token["field"].upper()]
    if token["quoted"] is None and not token["unquoted"]:
        raise UnsupportedError(f"the format '{token.string}'")
    return token["quoted"] or token["unquoted"] or ""


def _get_string_literal(node: exp.Expr, function_name: str) -> str:
    if not node.is_string:
        raise UnsupportedError(f"{function_name} needs a constant pattern")
    return node.name


def _wrap_in_cast(node: exp.Expr, sql_type: str) -> None:
    cast = exp.Cast(to=exp.DataType.build(sql_type))
    node.replace(cast)
    cast.set("this", node)


def _wrap_in_call(node: exp.Expr, function_name: str, *other_arguments: exp.Expr) -> None:
    call = exp.Anonymous(this=function_name)
    node.replace(call)
    call.set("expressions", [node, *other_arguments])


def _replace_with_sql(node: exp.Expr, template: str, **arguments: exp.Expr) -> None:
    node.replace(exp.paren(_render_template(template, **arguments), copy=False))


def _render_template(template: str, **arguments: exp.Expr) -> exp.Expr:
    """Parse the DuckDB SQL `template`, and replace each `:name` with a parenthesized copy of that argument."""
    tree = parse_one(template.replace(":", "$"), dialect="duckdb")
    return exp.replace_placeholders(tree, **{name: exp.paren(argument) for name, argument in arguments.items()})
