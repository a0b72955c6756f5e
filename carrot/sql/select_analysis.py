"""Checks that a user's SELECT is a pure function of its tables, and finds the tables and columns that it reads.

It uses the syntax tree of DuckDB's own parser, so it sees exactly what `sandbox` will run.
"""

import json
import re
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import duckdb

from carrot.sql.comparisons import Node, find_date_text_columns, find_null_comparisons
from carrot.sql.identifiers import quote_identifier
from carrot.sql.sandbox import SqlError, get_line_number

IMPURE_FUNCTION = re.compile(
    r"now|today|ago|transaction_timestamp|(get_|txid_)?current.*|random|setseed|uuid(v\d)?|gen_random_uuid"
    r"|(next|curr|set)val|getenv|getvariable|version|in_search_path|get_block_size|stats|vector_type|sleep_ms"
    r"|write_log|json_(de)?serialize_.*|pg_(?!typeof$).*"
)
# Without parentheses, these parse as column names.
CLOCK_KEYWORDS = ("current_date", "current_time", "current_timestamp", "localtime", "localtimestamp")
TABLE_FUNCTIONS = ("unnest", "range", "generate_series")
QUERY_NODES = ("SELECT_NODE", "SET_OPERATION_NODE", "RECURSIVE_CTE_NODE", "CTE_NODE")
# The keys of the tree under which every string is the name of a column or of its table.
COLUMN_KEYS = ("column_names", "using_columns", "exclude_list", "qualified_exclude_list", "rename_list")
NOT_SELECT_MESSAGE = "it must be one SELECT statement. A PIVOT must list its values with IN."
IMPURE_MESSAGE = "{} is not allowed, because the same tables must always give the same rows."


@dataclass(frozen=True)
class SelectAnalysis:
    """What one SELECT reads. Every name except those of `tables` is in lower case.

    Attributes:
        sql: The statement, without a final semicolon.
        tables: The distinct names of its tables, as first written.
        driving_tables: The table that comes first in FROM. A UNION has one for each operand.
        column_names: A superset of the columns that it names.
        date_text_columns: The columns that it compares with a quoted date as text, as in `day > '2020-01-01'`.
        has_star: Whether columns that it does not name can reach its result.
        needs_all_columns: Whether columns that it does not name can change its rows, as in `SELECT DISTINCT *`.
        order_suffix: If not empty, the end of an ORDER BY that breaks ties by the order in which the rows of its
            tables were inserted. It is invalid if the statement turns out to aggregate.
    """

    sql: str
    tables: tuple[str, ...]
    driving_tables: tuple[str, ...]
    column_names: frozenset[str]
    function_names: frozenset[str]
    string_literals: frozenset[str]
    date_text_columns: frozenset[str]
    has_star: bool
    needs_all_columns: bool
    order_suffix: str


@lru_cache(maxsize=256)
def analyze_select(sql: str) -> SelectAnalysis:
    """Return the analysis of `sql`. Raise `SqlError` unless it is one SELECT that depends only on its tables."""
    sql = strip_final_semicolons(sql)
    root = _parse_select(sql)
    nodes = list(_walk_nodes(root))
    for node in nodes:
        if message := _find_violation(node):
            raise SqlError(message, get_line_number(sql, node.get("query_location", -1)))
    for literal, message in find_null_comparisons(nodes):
        raise SqlError(message, get_line_number(sql, literal["query_location"]))
    tables = {name.lower(): name for name in reversed(list(_find_tables(root, frozenset())))}
    expressions = [node for node in nodes if "class" in node]
    literals = (node["literal"] for node in expressions if node["class"] == "CONSTANT")
    column_names = [name for node in nodes for key in COLUMN_KEYS for name in _walk_strings(node.get(key))]
    column_names += (entry["key"] for node in expressions for entry in node.get("replace_list", ()))
    return SelectAnalysis(
        sql,
        tuple(reversed(tables.values())),
        tuple(name.lower() for name in _find_driving_tables(root, {})),
        frozenset(map(str.lower, column_names)),
        frozenset(node["function_name"].lower() for node in expressions if "function_name" in node),
        frozenset(literal["text"] for literal in literals if literal["kind"] == "STRING"),
        find_date_text_columns(nodes),
        any(map(_is_star, expressions)),
        _needs_all_columns(nodes),
        _build_order_suffix(root),
    )


def strip_final_semicolons(sql: str) -> str:
    """Return `sql` up to the semicolons at its end, which comments may follow."""
    content = sql.encode()
    for offset, token_type in reversed(duckdb.tokenize(sql)):
        if content[offset : offset + 1] == b";":
            content = content[:offset]
        elif token_type != duckdb.token_type.comment:
            break
    return content.decode().rstrip()


def _parse_select(sql: str) -> Node:
    with closing(duckdb.connect(config={"threads": 1, "enable_external_access": False})) as connection:
        [(text,)] = connection.execute("SELECT json_serialize_sql(?)", [sql]).fetchall()
    try:
        result = json.loads(text)
    except RecursionError:
        raise SqlError("it is nested too deep. Simplify it.") from None
    if result["error"] and result["error_type"] == "parser":
        message = result["error_message"].partition("\n")[0].rstrip(".")
        raise SqlError(f"{message}.", get_line_number(sql, int(result.get("position", -1))))
    if result["error"] or len(result["statements"]) != 1:
        raise SqlError(NOT_SELECT_MESSAGE)
    root: Node = result["statements"][0]["node"]
    return root


def _walk_nodes(tree: Any) -> Iterator[Node]:
    pending = [tree]
    while pending:
        if isinstance(item := pending.pop(), dict):
            yield item
            pending += reversed(item.values())
        elif isinstance(item, list):
            pending += reversed(item)


def _walk_strings(tree: Any) -> Iterator[str]:
    if isinstance(tree, str):
        yield tree
    elif tree:
        for child in tree.values() if isinstance(tree, dict) else tree:
            yield from _walk_strings(child)


def _find_violation(node: Node) -> str | None:
    """Return why `node` is not allowed, or None."""
    node_type, function_name = str(node.get("type")), node.get("function_name", "").lower()
    if node_type == "SHOW_REF" or (node_type.endswith("_NODE") and node_type not in QUERY_NODES):
        return NOT_SELECT_MESSAGE
    if node_type == "TABLE_FUNCTION" and (name := node["function"].get("function_name", "")) not in TABLE_FUNCTIONS:
        return (
            f"the table function {name} is not allowed. Name a file of the dump without its extension, or add the "
            "file to `reference_tables`."
        )
    if node_type == "BASE_TABLE" and (len(path := node["qualified_name"]["path"]) > 1 or "/" in path[0]):
        return (
            f"{'.'.join(path)} is not a table. Name a file of the dump without its directory and extension, or add "
            "the file to `reference_tables`."
        )
    if node.get("sample"):
        return IMPURE_MESSAGE.format("sampling")
    if node.get("class") == "PARAMETER":
        return "it may not have parameters such as ? or $1."
    if node.get("class") == "COLUMN_REF" and (name := node["column_names"][-1].lower()) in CLOCK_KEYWORDS:
        return IMPURE_MESSAGE.format(name)
    if function_name == "age" and len(node["arguments"]) != 2:
        return IMPURE_MESSAGE.format("age() without two arguments")
    return IMPURE_MESSAGE.format(f"{function_name}()") if IMPURE_FUNCTION.fullmatch(function_name) else None


def _list_ctes(node: Node) -> list[tuple[str, Node]]:
    return [(entry["key"].lower(), entry["value"]["query_node"]) for entry in node.get("cte_map", {}).get("map", ())]


def _find_tables(tree: Any, cte_names: frozenset[str]) -> Iterator[str]:
    """Yield the name of each table in `tree` that is not a common table expression in its scope."""
    if isinstance(tree, list):
        for child in tree:
            yield from _find_tables(child, cte_names)
    elif isinstance(tree, dict):
        if tree.get("type") == "BASE_TABLE" and tree["table_name"].lower() not in cte_names:
            yield tree["table_name"]
        for name, query in _list_ctes(tree):
            yield from _find_tables(query, cte_names)
            cte_names |= {name}
        for key, child in tree.items():
            if key == "right" and tree.get("type") == "RECURSIVE_CTE_NODE":
                yield from _find_tables(child, cte_names | {tree["cte_name"].lower()})
            elif key != "cte_map":
                yield from _find_tables(child, cte_names)


def _find_driving_tables(node: Node, tables_by_cte: dict[str, list[str]]) -> list[str]:
    for name, query in _list_ctes(node):
        tables_by_cte = tables_by_cte | {name: _find_driving_tables(query, tables_by_cte)}
    if node["type"] == "BASE_TABLE":
        return tables_by_cte.get(node["table_name"].lower(), [node["table_name"]])
    children = node.get("children", [])
    if not node.get("setop_type", "").startswith("UNION"):
        first_children = (*children[:1], *map(node.get, ("from_table", "left", "source")))
        children = list(filter(None, (*first_children, node.get("subquery", {}).get("node"))))[:1]
    return [name for child in children for name in _find_driving_tables(child, tables_by_cte)]


def _is_star(node: Node) -> bool:
    return node.get("class") == "STAR"


def _needs_all_columns(nodes: list[Node]) -> bool:
    selected_ids = {id(item) for node in nodes for item in node.get("select_list", ())}
    stars = list(filter(_is_star, nodes))
    relations = (node for node in nodes if node.get("type") in ("BASE_TABLE", "SUBQUERY") and "class" not in node)
    relation_names = {(node.get("alias") or node.get("table_name", "")).lower() for node in relations}
    # A table's name as a value is a struct of its whole row.
    row_values = (node for node in nodes if node.get("class") == "COLUMN_REF" and len(node["column_names"]) == 1)
    return (
        any(star["columns"] or id(star) not in selected_ids for star in stars)
        or any(node["column_names"][0].lower() in relation_names for node in row_values)
        or any(node.get("ref_type") == "NATURAL" or node.get("column_name_alias") for node in nodes)
        or any(node.get("type") in ("PIVOT", "POSITIONAL_REFERENCE") for node in nodes)
        or any(_depends_on_all_columns(node) and any(map(_is_star, _walk_nodes(node))) for node in nodes)
    )


def _depends_on_all_columns(node: Node) -> bool:
    """Return whether `node` compares all columns of a query, or identifies them by position."""
    if node.get("setop_type") == "UNION_BY_NAME" and node["setop_all"] and not node["modifiers"]:
        return False
    modifiers = node.get("modifiers", ())
    keys = [
        *node.get("group_expressions", ()),
        *(key for modifier in modifiers for key in modifier.get("distinct_on_targets", ())),
        *(order["expression"] for modifier in modifiers for order in modifier.get("orders", ())),
    ]
    return bool(
        node.get("type") in ("SET_OPERATION_NODE", "RECURSIVE_CTE_NODE")
        or (node.get("class") == "SUBQUERY" and node["subquery_type"] != "EXISTS")
        or node.get("aliases")
        or node.get("aggregate_handling") == "FORCE_AGGREGATES"
        or any(
            modifier["type"] == "DISTINCT_MODIFIER" and not modifier["distinct_on_targets"] for modifier in modifiers
        )
        or any(key["class"] == "CONSTANT" for key in keys)
    )


def _build_order_suffix(root: Node) -> str:
    if root["type"] != "SELECT_NODE" or root["group_expressions"] or root["aggregate_handling"] != "STANDARD_HANDLING":
        return ""
    if any(modifier["type"] != "ORDER_MODIFIER" for modifier in root["modifiers"]):
        return ""
    cte_names = {name for name, _ in _list_ctes(root)}
    keys = [
        quote_identifier(table["alias"] or table["table_name"], "rowid")
        for table in _list_joined_tables(root["from_table"])
        if table["type"] == "BASE_TABLE" and table["table_name"].lower() not in cte_names
    ]
    if not keys:
        return ""
    return ("\n, " if root["modifiers"] else "\nORDER BY ") + ", ".join(keys)


def _list_joined_tables(node: Node) -> list[Node]:
    """Return the items of a FROM clause whose columns are in scope, from left to right."""
    if node["type"] != "JOIN":
        return [node]
    is_filter = node["join_type"] in ("SEMI", "ANTI")
    return _list_joined_tables(node["left"]) + ([] if is_filter else _list_joined_tables(node["right"]))
