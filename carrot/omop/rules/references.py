"""Parses the key `references`, and links the groups of each source table whose records refer to each other.

A reference finds its record by a key, by time, or as the record that the same source row produces.
"""

from collections.abc import Iterator
from typing import Any

from carrot.errors import suggest_name
from carrot.extract.readers.header import normalize_name
from carrot.omop import cdm
from carrot.omop.rules.json_validation import RuleError, get_name, parse_columns, parse_known_keys
from carrot.omop.rules.model import (
    EVENTS_KEY,
    ColumnExpression,
    Constant,
    ContentKey,
    FieldOverrides,
    RecordReference,
    RuleGroup,
)
from carrot.omop.table_specs import KEYED_TABLES

VISIT_TABLES = ("visit_occurrence", "visit_detail")
TARGET_TABLES = tuple(name for name in KEYED_TABLES if name != "cost")
RECORD_KEY = "record_key"


def add_reference(overrides: FieldOverrides, table: cdm.CdmTable, field: str, node: Any) -> None:
    """Parse the entry of `references` for `field`, and add it to `overrides`."""
    members = parse_known_keys(node, required=("table",), allowed=("table", "source_field", "by"))
    target, method = get_name(members, "table"), members.get("by")
    _check_target(field, target)
    if method not in (None, "time", "row"):
        raise RuleError("must be `time` or `row`.", "by")
    if "source_field" in members:
        if target == EVENTS_KEY:
            raise RuleError(
                "`table: events` means the record of the same row, so it takes no `source_field`. For an event in "
                "another file, name its CDM table, or join the two files with `sql` and use `by: row`."
            )
        if method == "row":
            raise RuleError("a reference to a record of the same row takes no `source_field`. Remove it.")
        overrides.references[field] = RecordReference(target, parse_columns(members["source_field"], "source_field"))
    elif method != "time":
        overrides.row_references[field] = target
    if method == "time":
        if target not in VISIT_TABLES or table.name not in cdm.EVENT_TABLES or table.name in VISIT_TABLES:
            raise RuleError("`time` links an event other than a visit to visit_occurrence or visit_detail.", "by")
        overrides.time_references[field] = target


def _check_target(field: str, target: str) -> None:
    if target not in TARGET_TABLES and not (target == EVENTS_KEY and field in cdm.DOMAIN_FIELDS):
        raise RuleError(f"no record of '{target}' can be referred to. {suggest_name(target, TARGET_TABLES)}", "table")
    if field not in cdm.DOMAIN_FIELDS and not field.endswith((f"{target}_id", f"{target}_parent_id", "_event_id")):
        raise RuleError(f"{field} does not hold the id of a {target} record. Correct the field or `table`.")


def add_implied_mappings(groups: list[RuleGroup]) -> None:
    """Complete the groups of one source table before they are normalized.

    A table with no field for the person takes the person of the other groups. The location in a row is that of its
    person record or, if it has none, of its care site, unless the config fills `location_id`.
    """
    person_columns = [group.person_column for group in groups if group.person_column]
    table_names = {group.table for group in groups}
    located_table = "person" if "person" in table_names else "care_site"
    location_reference = FieldOverrides(row_references={"location_id": "location"})
    for group in groups:
        if group.table in (*cdm.SHARED_TABLES, *cdm.DEPENDENT_TABLES) and person_columns and not group.person_column:
            group.copies = {"person_id": person_columns[0]} | group.copies
        if "location" in table_names and group.table == located_table:
            is_filled = any("location_id" in overrides.fields for overrides in group.overrides)
            if not is_filled and "location_id" not in group.copies:
                group.overrides += (location_reference,)


def link_groups(tables: dict[str, cdm.CdmTable], groups: list[RuleGroup]) -> None:
    """Give keys to the shared records of one source table, and resolve its references to records of the same row."""
    # A content key covers those of the records that it refers to, so they are built first.
    shared_groups = [group for name in cdm.SHARED_TABLES for group in groups if group.table == name]
    for group in [*shared_groups, *(group for group in groups if group.table not in cdm.SHARED_TABLES)]:
        row_references = group.row_references | dict(_find_address_references(group, groups))
        group.row_references = {}
        for field, target in row_references.items():
            _resolve_row_reference(group, field, target, groups)
        _prefer_keyless_links(group, groups)
        if group.table in cdm.SHARED_TABLES:
            group.content_keys = {RECORD_KEY: _build_content_key(tables[group.table], group)} | group.content_keys
        if group.row_links and group.key_columns:
            message = "a record that refers to its own row is replaced together with that row. Remove `record_key`."
            raise RuleError(message, group.get_location(RECORD_KEY))
        for field, reference in group.references.items():
            if field in cdm.DOMAIN_FIELDS:
                domain = {cdm.DOMAIN_FIELDS[field]: _get_domain(group, field, reference.table)}
                group.rules = [rule._replace(constants=rule.constants | domain) for rule in group.rules]
        _check_has_person(group)


def _build_content_key(table: cdm.CdmTable, group: RuleGroup) -> ContentKey:
    values: dict[str, ColumnExpression | str] = {}
    if group.match_column:
        values |= dict.fromkeys({name for rule in group.rules for name in rule.constants}, group.match_column)
    elif group.rules:
        values |= {name: str(constant) for name, constant in group.rules[0].constants.items()}
    values |= group.copies | {name: lookup.expression for name, lookup in group.lookups.items()}
    values |= {name: ColumnExpression(lookup.column) for name, lookup in group.code_lookups.items()}
    pairs = [(name, values[name]) for name in table.fields if name in values]
    pairs += [
        (name, ColumnExpression(column)) for name, target in group.references.items() for column in target.columns
    ]
    pairs += [(f"{field}.{name}", value) for field, key in group.content_keys.items() for name, value in key.values]
    if not group.key_columns and not any(isinstance(value, ColumnExpression) for _, value in pairs):
        raise RuleError(f"{table.name} reads no column. Add `field_mappings` or `record_key`.", group.location)
    return ContentKey(tuple(pairs))


def _find_address_references(group: RuleGroup, groups: list[RuleGroup]) -> Iterator[tuple[str, str]]:
    """Yield the field and table of each reference that lists the columns of a keyless record of the same row."""
    for field, reference in group.references.items():
        for other in groups:
            if other.table == reference.table and other.content_keys and not other.key_columns:
                record_columns = {normalize_name(expression.column) for expression in other.expressions}
                if record_columns.issuperset(map(normalize_name, reference.columns)):
                    yield field, reference.table


def _resolve_row_reference(group: RuleGroup, field: str, target: str, groups: list[RuleGroup]) -> None:
    targets = [other for other in groups if other.table == target or (target == EVENTS_KEY and other.is_routed)]
    if not targets or target == group.table:
        raise RuleError(
            f"this source has no other block for {target}. Add one, or name the key's column in `source_field`.",
            group.get_location(field),
        )
    if field in cdm.DOMAIN_FIELDS and target not in cdm.SHARED_TABLES:
        if target == EVENTS_KEY and cdm.DOMAIN_FIELDS[field] in group.rules[0].constants:
            message = "`events` chooses each row's table, so carrot fills this field. Remove it."
            raise RuleError(message, group.get_location(cdm.DOMAIN_FIELDS[field]))
        names = dict.fromkeys(other.table for other in targets)
        group.row_links = group.row_links | {field: tuple((name, _get_domain(group, field, name)) for name in names)}
        return
    key_group = targets[0]
    content_key = key_group.content_keys.get(RECORD_KEY)
    if not key_group.key_columns and not content_key:
        raise RuleError(f"the records of {target} have no key. Give them a `record_key`.", group.get_location(field))
    group.references = dict(
        sorted((group.references | {field: RecordReference(target, key_group.key_columns)}).items())
    )
    if content_key:
        group.content_keys = group.content_keys | {field: content_key}


def _prefer_keyless_links(group: RuleGroup, groups: list[RuleGroup]) -> None:
    """If only one of the two row links of `group` has a keyed target, replace it by a reference to that key.

    Of a repeated row, the first keyless record is published and the last keyed one, so no one row would have both.
    """
    keys_by_table = {other.table: other.key_columns for other in groups if other.key_columns}
    references = {
        field: RecordReference(table, keys_by_table[table])
        for field, ((table, _), *other_targets) in group.row_links.items()
        if table in keys_by_table and not other_targets
    }
    if len(references) < len(group.row_links):
        group.references = dict(sorted((group.references | references).items()))
        group.row_links = {field: targets for field, targets in group.row_links.items() if field not in references}


def _get_domain(group: RuleGroup, field: str, target: str) -> Constant:
    """Return the value that says that `field` refers to the table `target`: the group's constant, or the standard."""
    domain_field = cdm.DOMAIN_FIELDS[field]
    if group.rules and domain_field in group.rules[0].constants:
        return group.rules[0].constants[domain_field]
    if target not in cdm.DOMAINS_BY_TABLE:
        message = f"no domain stands for {target}. Set {domain_field} under `constant_mappings`."
        raise RuleError(message, group.get_location(field))
    domain_id, concept_id = cdm.DOMAINS_BY_TABLE[target]
    return domain_id if group.table == "cost" else concept_id


def _check_has_person(group: RuleGroup) -> None:
    targets = [reference.table for reference in group.references.values()]
    if "person_id" not in group.copies and (group.row_links or not set(targets).issubset(cdm.SHARED_TABLES)):
        raise RuleError(
            "a key identifies a record only among those of one person. Add person_id under `field_mappings`, "
            f"in the config's `sources.{group.source}.{group.table}`.",
            group.location,
        )


def check_references(tables: dict[str, cdm.CdmTable], groups: list[RuleGroup]) -> None:
    """Raise `RuleError` if a foreign key is not filled by `references`, or a reference can match no record key.

    carrot assigns record ids itself, so an id that is copied from the source would refer to the wrong record.
    """
    tables_by_key = {tables[group.table].primary_key: group.table for group in groups if group.table != "person"}
    tables_by_key |= dict.fromkeys(cdm.DOMAIN_FIELDS, "all")
    for group in groups:
        mapped_fields = {*group.copies, *group.lookups}.union(*(rule.constants for rule in group.rules))
        for name in sorted(mapped_fields - group.references.keys()):
            for primary_key, table_name in tables_by_key.items():
                if primary_key and name.endswith(primary_key):
                    raise RuleError(
                        f"carrot assigns the ids of {table_name} records itself, so a {name} from the rules or from "
                        "`sources` would refer to the wrong record. Use `record_key` and `references` instead.",
                        group.get_location(name),
                    )
    _check_key_lengths(groups)


def _check_key_lengths(groups: list[RuleGroup]) -> None:
    """Raise `RuleError` for a reference whose column count matches no record key of its table."""
    key_lengths = {
        (group.table, len(group.key_columns))
        for group in groups
        if group.key_columns or group.table in cdm.SHARED_TABLES
    }
    for group in groups:
        for name, reference in group.references.items():
            expected = sorted(length for table_name, length in key_lengths if table_name == reference.table)
            if expected == [0] and reference.columns:
                message = f"the records of {reference.table} have no key. Give them a `record_key`."
                raise RuleError(message, group.get_location(name))
            if expected and len(reference.columns) not in expected:
                raise RuleError(
                    f"the `record_key` of {reference.table} has a column count of {max(expected)}, and this "
                    f"`source_field` has {len(reference.columns)}. List the same key's columns, in the same order.",
                    group.get_location(name),
                )
