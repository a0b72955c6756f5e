"""Typed access to the JSON nodes of a rules file. An invalid node raises `RuleError` with its key path."""

import re
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from carrot.config.omop import MAX_CDM_ID
from carrot.errors import suggest_name
from carrot.load.table_spec import ColumnSpec
from carrot.omop.cdm import CdmTable
from carrot.omop.rules.model import Constant

# JSON objects are parsed as tuples of pairs. That preserves duplicate keys, so that they can be reported, and lets an
# object that thousands of rules repeat be looked up instead of parsed again.
type JsonPairs = tuple[tuple[str, Any], ...]
NUMBER_PATTERN = re.compile(r"-?[0-9]{1,300}(\.[0-9]+)?(e[+-]?[0-9]{1,3})?")


class RuleError(Exception):
    """An error in the rules. `path` has the keys that lead to the invalid node, outermost first."""

    def __init__(self, message: str, *path: str) -> None:
        self.message = message
        self.path = path

    def with_path_prefix(self, *prefix: str) -> RuleError:
        """Return a copy whose path starts with `prefix`."""
        return RuleError(self.message, *prefix, *self.path)

    def __str__(self) -> str:
        return f"at {' > '.join(self.path)}: {self.message}" if self.path else self.message


@contextmanager
def prefix_error_path(*prefix: str) -> Iterator[None]:
    """Prepend `prefix` to the path of a `RuleError` that the block raises."""
    try:
        yield
    except RuleError as error:
        raise error.with_path_prefix(*prefix) from None


def parse_object(node: Any, example_keys: Collection[str] = ()) -> dict[str, Any]:
    """Return the members of `node`, which must be a JSON object with no duplicate key. Errors show `example_keys`."""
    if type(node) is not tuple:
        example = ", ".join(f'"{key}": ...' for key in example_keys or ["key"])
        raise RuleError(f"must be an object, as in {{{example}}}.")
    members = dict(node)
    if len(members) < len(node):
        [(duplicate_key, _)] = Counter(key for key, _ in node).most_common(1)
        raise RuleError(f"'{duplicate_key}' appears twice. Remove or rename one.")
    return members


def parse_known_keys(node: Any, required: Collection[str] = (), allowed: Collection[str] = ()) -> dict[str, Any]:
    """Return the members of the JSON object `node`, which must have each `required` key and only `allowed` keys.

    `allowed` defaults to `required`.
    """
    members, allowed = parse_object(node, required), allowed or required
    for key in members:
        if key not in allowed:
            raise RuleError(
                f"carrot does not implement the key '{key}', and ignoring it could change the records. "
                + suggest_name(key, allowed)
            )
    for key in required:
        if key not in members:
            raise RuleError(f"'{key}' is missing. Add it.")
    return members


def parse_name(node: Any, error_key: str) -> str:
    """Return the trimmed column or table name in `node`. `error_key` is the path of the error if it is invalid."""
    if not isinstance(node, str) or not node.strip() or "\0" in node:
        raise RuleError("must be a name in quotes.", error_key)
    return node.strip()


def get_name(members: dict[str, Any], key: str) -> str:
    """Return the trimmed column or table name under `key`."""
    return parse_name(members[key], key)


def get_names(members: dict[str, Any], key: str) -> list[str]:
    """Return the strings under the optional `key`, which may hold a list or a single string."""
    names = members.get(key) or []
    names = [names] if isinstance(names, str) else names
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise RuleError("must be a list of names in quotes.", key)
    return names


def get_mappable_field(table: CdmTable, name: str) -> ColumnSpec:
    """Return the field `name` of `table`, which must be a field that rules may fill."""
    if name == "person_id" and name not in table.fields:
        # It is not published, but ties the record to its person's opt-out and erasure.
        return ColumnSpec(name, "integer")
    if name not in table.fields:
        suggestion = suggest_name(name, table.fields)
        raise RuleError(f"{table.name} has no field '{name}' in this `cdm_version`. {suggestion}")
    if name == table.primary_key and name != "person_id":
        raise RuleError(f"carrot assigns {name} itself. Remove it from the rules.")
    return table.fields[name]


def parse_constant(field: ColumnSpec, value: Any) -> Constant:
    """Return `value` as a constant for `field`: an `int` for an integer field, and otherwise text."""
    if field.data_type == "integer" and field.name != "person_id":
        if type(value) is not int:
            digits = str(value).strip().removesuffix(".0")
            value = int(digits) if digits.isdecimal() and len(digits) < 11 else -1
        if 0 <= value <= MAX_CDM_ID:
            return int(value)
        raise RuleError(f"{field.name} takes a whole number from 0 to {MAX_CDM_ID}. Correct it.")
    if field.data_type == "float" and NUMBER_PATTERN.fullmatch(str(value)) and abs(float(value)) < 1e308:
        return str(value)
    if field.data_type == "text" and type(value) in (str, int) and "\0" not in str(value):
        if field.max_length and len(str(value)) > field.max_length:
            raise RuleError(f"{field.name} holds at most {field.max_length} characters. Shorten it.")
        return str(value)
    raise RuleError(f"{field.name} cannot be given this value. Copy it from a column instead.")


def parse_columns(node: Any, error_key: str) -> tuple[str, ...]:
    """Parse a column name, or a list of distinct column names."""
    columns = tuple(parse_name(name, error_key) for name in (node if isinstance(node, list) else [node]))
    if not columns or len(set(columns)) < len(columns):
        raise RuleError("must list at least one column, and each only once.", error_key)
    return columns


def to_json_pairs(node: Any) -> Any:
    """Convert the dictionaries of a config node to `JsonPairs`, so that it can be parsed like a rules file."""
    if isinstance(node, dict):
        return tuple((key, to_json_pairs(value)) for key, value in node.items())
    return node


def normalize_blank_value(value: str) -> str:
    """Return a rule's source value, or "" if it is all whitespace. `resolve_padded_values` trims the others later."""
    return "" if value.isspace() else value
