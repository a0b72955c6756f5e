"""Parses and applies the keys that add fields, a record key and references to all records of one source table.

The same keys are valid in a v2 block, and in the config under `sources.<file>.<CDM table>`. Only the config has
`lookups`, because it names the files that a build depends on.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

from carrot.load.table_spec import ColumnSpec
from carrot.omop.cdm import PER_PERSON_TABLES, CdmTable
from carrot.omop.rules.code_lookups import add_listed_values, matches_code_column, parse_code_lookup
from carrot.omop.rules.computed_fields import parse_condition_flag, parse_fixed_date, parse_joined_columns
from carrot.omop.rules.json_validation import (
    RuleError,
    get_mappable_field,
    get_name,
    normalize_blank_value,
    parse_columns,
    parse_constant,
    parse_known_keys,
    parse_name,
    parse_object,
    prefix_error_path,
)
from carrot.omop.rules.model import (
    AGE_OPERATION,
    TIME_OF_DAY,
    CodeLookup,
    ColumnExpression,
    FieldOverrides,
    LookupRole,
    Rule,
    RuleGroup,
    ValueLookup,
)
from carrot.omop.rules.references import add_reference
from carrot.omop.table_specs import KEYED_TABLES

FIELD_KEYS = (
    *("field_mappings", "constant_mappings", "value_mappings", "lookups"),
    *("joined_mappings", "exclusion_flags", "references"),
)
OVERRIDE_KEYS = (*FIELD_KEYS, "record_key")
# Takes a key path. Its context manager records a `RuleError` under that path and suppresses it, so parsing continues.
type ErrorCollector = Callable[..., AbstractContextManager[None]]


def parse_overrides(
    table: CdmTable,
    block: dict[str, Any],
    collect_errors: ErrorCollector,
    get_field_name: Callable[[str], str | None] = str,
) -> FieldOverrides:
    """Parse the `OVERRIDE_KEYS` of `block`. An invalid entry is reported to `collect_errors` and omitted.

    Args:
        get_field_name: Translates a name in the block to a field of `table`, or to None to skip its entry.
    """
    overrides = FieldOverrides()
    for key in FIELD_KEYS:
        with collect_errors(key):
            for name, node in parse_object(block.get(key) or ()).items():
                with collect_errors(key, name):
                    if (field_name := get_field_name(name)) is not None:
                        _add_override(overrides, table, key, get_mappable_field(table, field_name), node)
                        overrides.locations[field_name] = f"{key} > {name}"
    if block.get("record_key"):
        with collect_errors("record_key"):
            if table.name not in KEYED_TABLES:
                raise RuleError(_format_key_error(table))
            members = parse_known_keys(block["record_key"], ["source_field"])
            overrides.key_columns = parse_columns(members["source_field"], "source_field")
            overrides.locations["record_key"] = "record_key"
    return overrides


def _format_key_error(table: CdmTable) -> str:
    cause = "has one row for each person" if table.name in PER_PERSON_TABLES else "has no id"
    return f"{table.name} {cause}, so this key is not allowed."


def _add_override(overrides: FieldOverrides, table: CdmTable, key: str, field: ColumnSpec, node: Any) -> None:
    name = field.name
    filled_fields = overrides.fields if key == "references" else overrides.fields - overrides.constants.keys()
    if key == "constant_mappings" and table.name == "note_nlp" and name in table.date_fields:
        overrides.copies.setdefault(name, parse_fixed_date(node))
    elif key == "constant_mappings":
        overrides.constants[name] = parse_constant(field, node)
    elif key == "lookups" and name in overrides.lookups:
        overrides.code_lookups[name] = _combine_lookups(
            parse_code_lookup(table, field, node), overrides.lookups.pop(name)
        )
    elif name in filled_fields:
        raise RuleError(f"another key already fills {name}. Remove one.")
    elif key == "field_mappings":
        overrides.copies[name] = _parse_copy(field, node)
    elif key == "value_mappings":
        overrides.lookups[name] = _parse_lookup(field, node)
    elif key == "lookups":
        overrides.code_lookups[name] = parse_code_lookup(table, field, node)
    elif key == "joined_mappings":
        overrides.computed_fields[name] = parse_joined_columns(field, node)
    elif key == "exclusion_flags":
        overrides.computed_fields[name] = parse_condition_flag(field, node)
    else:
        add_reference(overrides, table, name, node)


def _combine_lookups(lookup: CodeLookup, value_lookup: ValueLookup) -> CodeLookup:
    combined = add_listed_values(lookup, value_lookup)
    if not all(value for value, _ in value_lookup.values) or (value_lookup.values and combined == lookup):
        raise RuleError(
            '`value_mappings` also fills this field, so it must read the same column and not list "*" or "".'
        )
    return combined


def _parse_copy(field: ColumnSpec, node: Any) -> ColumnExpression:
    """Parse a column name or, for a datetime field, a list of a date column and a time column."""
    if not isinstance(node, list):
        return ColumnExpression(parse_name(node, "the column"))
    if field.data_type != "datetime" or len(node) != 2:
        raise RuleError("only a `_datetime` field takes a list, as [date column, time column].")
    date_column, time_column = (parse_name(name, "the column") for name in node)
    return ColumnExpression(time_column, (TIME_OF_DAY,), date_column)


def _parse_lookup(field: ColumnSpec, node: Any) -> ValueLookup:
    members = parse_known_keys(node, ("source_field", "values"))
    pairs = []
    with prefix_error_path("values"):
        for value, constant in parse_object(members["values"]).items():
            with prefix_error_path(value):
                pairs.append((None if value == "*" else normalize_blank_value(value), parse_constant(field, constant)))
    return ValueLookup(ColumnExpression(get_name(members, "source_field")), tuple(pairs))


def apply_column_overrides(table: CdmTable, group: RuleGroup, overrides: FieldOverrides) -> RuleGroup:
    """Return a copy of `group` with `overrides.copies` applied."""
    copies = dict(group.copies)
    for name, expression in overrides.copies.items():
        if (
            name in table.date_fields
            and name.endswith("time")
            and not (expression.date_column or expression.operations)
        ):
            expression = expression._replace(date_column=_find_date_column(group, overrides, name))
        # A date field and its datetime field come from different columns only if `overrides` names both.
        paired_fields = (name.removesuffix("time"), f"{name}time") if name in table.date_fields else ()
        copies |= {field: expression for field in paired_fields if field in copies and field not in overrides.copies}
        copies[name] = expression
    return replace(group, copies=copies)


def _find_date_column(group: RuleGroup, overrides: FieldOverrides, datetime_field: str) -> str:
    """Return another source column that holds the date of the overridden `datetime_field`, or "" if there is none."""
    date_field = datetime_field.removesuffix("time")
    date = overrides.copies.get(date_field) or group.copies.get(datetime_field) or group.copies.get(date_field)
    if not date or AGE_OPERATION in date.operations or date.column == overrides.copies[datetime_field].column:
        return ""
    return date.primary_column


def apply_value_overrides(group: RuleGroup, overrides: FieldOverrides) -> RuleGroup:
    """Return a copy of `group` with the constants, lookups, record key and references of `overrides` applied."""
    replaced = overrides.fields if overrides.replaces_rules else overrides.reference_fields

    def omit_replaced_fields[Value](values: dict[str, Value]) -> dict[str, Value]:
        return {name: value for name, value in values.items() if name not in replaced}

    copies = {name: copy for name, copy in group.copies.items() if name not in replaced or name in overrides.copies}
    # The values that the rules list for a field take precedence over its code lookup.
    code_lookups = {
        name: add_listed_values(lookup, group.lookups[name]) if name in group.lookups else lookup
        for name, lookup in overrides.code_lookups.items()
    }
    rules = group.rules
    if overrides.constants and overrides.replaces_rules:
        rules = [rule._replace(constants=rule.constants | overrides.constants) for rule in rules]
    elif overrides.constants:
        rules = [rule._replace(constants=overrides.constants | rule.constants) for rule in rules]
    return replace(
        group,
        copies=copies,
        lookups=omit_replaced_fields(group.lookups) | overrides.lookups,
        rules=rules,
        key_columns=overrides.key_columns or group.key_columns,
        references=omit_replaced_fields(group.references) | overrides.references,
        code_lookups=omit_replaced_fields(group.code_lookups) | code_lookups,
        computed_fields=omit_replaced_fields(group.computed_fields) | overrides.computed_fields,
        time_references=omit_replaced_fields(group.time_references) | overrides.time_references,
        row_references=omit_replaced_fields(group.row_references) | overrides.row_references,
        mixed_value_fields=(*group.mixed_value_fields, *overrides.mixed_value_fields),
        unstored_columns=group.unstored_columns | overrides.unstored_columns,
    )


def add_overrides(table: CdmTable, groups: list[RuleGroup], overrides: FieldOverrides) -> list[RuleGroup]:
    """Attach `overrides` to `groups`, which have one source and one CDM table. Return the group to add, if any.

    A lookup of the main concept produces records itself. It joins a group that matches every row, and otherwise
    becomes a new group with the person, the dates and the keys of the others.
    """
    field = str(table.main_concept_field)
    lookup = overrides.code_lookups.get(field)
    template = next((group for group in groups if lookup and matches_code_column(group, lookup)), None)
    is_detail = lookup and lookup.role == LookupRole.DETAIL and not template
    if not lookup or is_detail or all(group.match_column is None for group in groups):
        for group in groups:
            group.overrides += (overrides,)
        return []
    # Even a visit or a death needs a record for each code that the rules do not list.
    main_lookup = lookup._replace(role=LookupRole.MAIN, table=table.name, needs_code=True)
    overrides = replace(overrides, code_lookups=overrides.code_lookups | {field: main_lookup})
    copies = {
        name: expression
        for name, expression in (template or groups[0]).copies.items()
        if template or name in ("person_id", *table.date_fields)
    }
    lookup_group = replace(template or groups[0], match_column=None, copies=copies, lookups={}, rules=[Rule(None, {})])
    lookup_group.overrides += (overrides,)
    for group in groups:
        group.overrides += (remove_main_lookup(table, overrides),)
    return [lookup_group]


def remove_main_lookup(table: CdmTable, overrides: FieldOverrides) -> FieldOverrides:
    """Return `overrides` for the records that rules produce, which have their main concept already."""
    lookups = {name: lookup for name, lookup in overrides.code_lookups.items() if name != table.main_concept_field}
    return replace(overrides, code_lookups=lookups)
