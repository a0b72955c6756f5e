"""Finds the comparisons in a syntax tree that are valid SQL, but go wrong on tables of text in which empty is NULL."""

import re
from collections.abc import Iterator
from typing import Any

type Node = dict[str, Any]

ISO_DATE_PREFIX = "[0-9]{4}-[0-9]{2}-[0-9]{2}"
NULL_TESTS = ("OPERATOR_IS_NULL", "OPERATOR_IS_NOT_NULL")
NULL_SAFE_COMPARISONS = ("COMPARE_DISTINCT_FROM", "COMPARE_NOT_DISTINCT_FROM")
EQUALITY_COMPARISONS = ("COMPARE_EQUAL", "COMPARE_IN", *NULL_SAFE_COMPARISONS)
ORDER_COMPARISONS = ("COMPARE_LESSTHAN", "COMPARE_GREATERTHAN", "COMPARE_BETWEEN")
# These return NULL for NULL, and keep the order of dates.
TEXT_FUNCTIONS = ("trim", "lower", "upper")
NULL_MESSAGE = "a comparison with NULL is never true. Use IS NULL or IS NOT NULL."
EMPTY_MESSAGE = "{0} is never '', because an empty value is NULL. Use `{0} IS NULL` or `{0} IS NOT NULL`."


def find_null_comparisons(nodes: list[Node]) -> Iterator[tuple[Node, str]]:
    """Yield each literal of `nodes` that is meant to match empty values but cannot, with its error message."""
    # `x IS NULL OR x = ''`, `x NOT IN ('')` and `CASE WHEN x = '' THEN NULL` all give the intended result.
    tested_names = {_get_column_name(node["children"][0]) for node in nodes if node.get("type") in NULL_TESTS}
    exempt_ids = {id(node["children"][0]) for node in nodes if node.get("type") == "OPERATOR_NOT"}
    exempt_ids |= {id(node["when_expr"]) for node in nodes if _is_null(node.get("then_expr", {}))}
    for node, literal, name in _list_literal_comparisons(nodes):
        if _is_null(literal) and node["type"] not in NULL_SAFE_COMPARISONS:
            yield literal, NULL_MESSAGE
        is_exempt = not name or name in tested_names or id(node) in exempt_ids
        if _get_string(literal) == "" and node["type"] in EQUALITY_COMPARISONS and not is_exempt:
            yield literal, EMPTY_MESSAGE.format(name)


def find_date_text_columns(nodes: list[Node]) -> frozenset[str]:
    """Return the columns that `nodes` compare with a quoted date by order. That is right only for ISO dates."""
    return frozenset(
        name
        for node, literal, name in _list_literal_comparisons(nodes)
        if name and node["type"].startswith(ORDER_COMPARISONS) and re.match(ISO_DATE_PREFIX, _get_string(literal) or "")
    )


def _list_literal_comparisons(nodes: list[Node]) -> Iterator[tuple[Node, Node, str]]:
    """Yield each comparison with each of its literals, and the name of the table's column that it tests, or ""."""
    computed_names = {node["alias"] for node in nodes if "class" in node}
    computed_names |= {entry["key"] for node in nodes for entry in node.get("replace_list", ())}
    computed_names |= {name for node in nodes for key in ("aliases", "column_name_alias") for name in node.get(key, ())}
    computed_names = set(map(str.lower, computed_names))
    for node in nodes:
        if str(node.get("type")).startswith("COMPARE_"):
            operands = node.get("children") or [
                node[key] for key in ("left", "right", "input", "lower", "upper") if key in node
            ]
            name = next(filter(None, map(_get_column_name, operands[:2])), "")
            for operand in operands:
                if operand["class"] == "CONSTANT":
                    yield node, operand, "" if name in computed_names else name


def _get_column_name(node: Node) -> str:
    """Return the lowercase name of the column that `node` is, apart from `TEXT_FUNCTIONS`, or else ""."""
    if node.get("function_name", "").lower() in TEXT_FUNCTIONS and len(node["arguments"]) == 1:
        return _get_column_name(node["arguments"][0]["expression"])
    return str(node["column_names"][-1]).lower() if node["class"] == "COLUMN_REF" else ""


def _is_null(node: Node) -> bool:
    return node.get("class") == "CONSTANT" and node["literal"]["kind"] == "NULL_LITERAL"


def _get_string(literal: Node) -> str | None:
    return str(literal["literal"]["text"]) if literal["literal"]["kind"] == "STRING" else None
