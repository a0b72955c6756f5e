"""Parses the fields that Carrot Mapper computes for `note_nlp`: joined columns, exclusion flags and a fixed date."""

from datetime import datetime
from typing import Any

from carrot.load.table_spec import ColumnSpec
from carrot.omop.rules.json_validation import (
    RuleError,
    parse_columns,
    parse_constant,
    parse_known_keys,
    parse_name,
    parse_object,
    prefix_error_path,
)
from carrot.omop.rules.model import FIXED_DATE, ColumnExpression, ConditionFlag, JoinedColumns, RowCondition


def parse_joined_columns(field: ColumnSpec, node: Any) -> JoinedColumns:
    """Parse the entry of `joined_mappings` for `field`."""
    if field.data_type != "text":
        raise RuleError(f"{field.name} does not hold text, so it cannot take several columns.")
    return JoinedColumns(parse_columns(node, "the columns"))


def parse_condition_flag(field: ColumnSpec, node: Any) -> ConditionFlag:
    """Parse the entry of `exclusion_flags` for `field`."""
    members = parse_known_keys(node, ("included", "excluded"), ("exclude_values", "included", "excluded"))
    excluded, included = (str(parse_constant(field, members[key])) for key in ("excluded", "included"))
    return ConditionFlag(parse_exclude_values(members), excluded, included)


def parse_exclude_values(members: dict[str, Any]) -> RowCondition:
    """Parse the optional `exclude_values` of `members`, which lists the values of each column."""
    values_by_column = []
    with prefix_error_path("exclude_values"):
        for column, node in parse_object(members.get("exclude_values") or ()).items():
            values = node if isinstance(node, list) else [node]
            if not all(isinstance(value, str | int) for value in values):
                raise RuleError("must be a list of values in quotes.", column)
            normalized_values = tuple(sorted({str(value).strip().lower() for value in values}))
            values_by_column.append((parse_name(column, "the column"), normalized_values))
    return RowCondition(tuple(values_by_column))


def parse_fixed_date(node: Any) -> ColumnExpression:
    """Parse a constant date. Its expression reads no column."""
    try:
        timestamp = datetime.fromisoformat(str(node)).replace(tzinfo=None)
    except ValueError:
        raise RuleError("must be a date like 2024-12-31.") from None
    return ColumnExpression("", (FIXED_DATE, timestamp.isoformat()))
