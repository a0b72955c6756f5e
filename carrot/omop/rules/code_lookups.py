"""Parses the key `lookups`, and gives the rules precedence over it."""

from collections.abc import Iterable
from typing import Any

from carrot.extract.readers.header import normalize_name
from carrot.load.table_spec import ColumnSpec
from carrot.omop.cdm import MAIN_CONCEPT_FIELDS, ROUTED_TABLES, CdmTable
from carrot.omop.rules.json_validation import (
    RuleError,
    get_name,
    normalize_blank_value,
    parse_known_keys,
    parse_name,
    parse_object,
    prefix_error_path,
)
from carrot.omop.rules.model import (
    ANSWER_FIELD,
    MULTI_TARGET_TABLES,
    CodeLookup,
    CodeSystem,
    LookupRole,
    RuleGroup,
    ValueLookup,
)

LOOKUP_KEYS = ("source_field", "vocabulary_id", "concept_map", "description_field")


def parse_code_lookup(table: CdmTable, field: ColumnSpec, node: Any) -> CodeLookup:
    """Parse the entry of `lookups` for `field`."""
    # `admitting_source_concept_id` of CDM 5.3 holds a standard concept, and has no such counterpart.
    counterpart = field.name.replace("_source_concept_id", "_concept_id")
    if not field.name.endswith("_concept_id") or (counterpart != field.name and counterpart in table.fields):
        raise RuleError("only a standard concept field takes a lookup. That also fills its source concept and value.")
    members = parse_known_keys(node, required=("source_field",), allowed=LOOKUP_KEYS)
    if isinstance(members["source_field"], list):
        raise RuleError(
            "must be one column. Combine several with `sql`, as in `a || '-' || b AS code`.", "source_field"
        )
    concept_maps = _parse_names(members.get("concept_map"), "concept_map")
    selector_column, ids_by_value = _parse_vocabulary_choice(members.get("vocabulary_id"))
    if not concept_maps and not any(ids_by_value.values()):
        raise RuleError("has nothing to look codes up in. Add `vocabulary_id`, `concept_map` or both.")
    systems = tuple((value, CodeSystem(ids, concept_maps)) for value, ids in ids_by_value.items())
    return create_code_lookup(table, field.name, get_name(members, "source_field"), systems, selector_column)


def create_code_lookup(
    table: CdmTable, field: str, column: str, systems: tuple[tuple[str | None, CodeSystem], ...], selector: str = ""
) -> CodeLookup:
    """Return a lookup with the role that `field` has in `table`."""
    if field == table.main_concept_field and table.name in MULTI_TARGET_TABLES:
        return CodeLookup(column, systems, selector, field, LookupRole.MAIN, table.name)
    return CodeLookup(column, systems, selector, field)


def _parse_names(node: Any, key: str) -> tuple[str, ...]:
    nodes = node if isinstance(node, list) else [] if node is None else [node]
    return tuple(dict.fromkeys(parse_name(name, key) for name in nodes))


def _parse_vocabulary_choice(node: Any) -> tuple[str, dict[str | None, tuple[str, ...]]]:
    """Return the column that chooses the vocabularies, and their ids by its value. The last value is None."""
    if type(node) is not tuple:
        return "", {None: _parse_names(node, "vocabulary_id")}
    with prefix_error_path("vocabulary_id"):
        members = parse_known_keys(node, ("source_field", "values"))
        with prefix_error_path("values"):
            nodes = parse_object(members["values"])
            fallback_ids = _parse_names(nodes.pop("*", None), "*")
            ids_by_value: dict[str | None, tuple[str, ...]] = {
                normalize_blank_value(value).strip(): _parse_names(ids, value) for value, ids in nodes.items()
            }
        return get_name(members, "source_field"), ids_by_value | {None: fallback_ids}


def add_listed_values(lookup: CodeLookup, value_lookup: ValueLookup) -> CodeLookup:
    """Return `lookup` with the values that `value_lookup` lists for the same column, which take precedence."""
    if normalize_name(value_lookup.expression.column) != normalize_name(lookup.column):
        return lookup
    values = tuple((value.strip(), int(concept)) for value, concept in value_lookup.values if value)
    systems = tuple((key, system._replace(values=(*system.values, *values))) for key, system in lookup.systems)
    return lookup._replace(systems=systems)


def list_lookup_fields(table: CdmTable, field: str, lookup: CodeLookup) -> dict[str, str]:
    """Return the fields of `table` that the lookup of `field` fills, each with the column of the targets to take."""
    stem = field.removesuffix("_concept_id").removesuffix("_source")
    columns = {
        f"{stem}_source_concept_id": "source_concept_id",
        field: "concept_id",
        "value_source_value" if field == ANSWER_FIELD else f"{stem}_source_value": "code",
    }
    if lookup.role != LookupRole.DETAIL:
        columns[ANSWER_FIELD] = ANSWER_FIELD
        if any(system.concept_maps for _, system in lookup.systems):
            columns |= {name: name for name in ("unit_concept_id", "operator_concept_id", "value_as_number")}
            columns[str(table.type_concept_field)] = "type_concept_id"
    return {name: column for name, column in columns.items() if name in table.fields}


def apply_ignore_case(groups: list[RuleGroup], columns: Iterable[str]) -> None:
    """Set `CodeSystem.ignore_case` in each lookup of `groups` that reads one of `columns`."""
    column_keys = set(map(normalize_name, columns))
    for group in groups:
        for name, lookup in group.code_lookups.items():
            if normalize_name(lookup.column) in column_keys:
                systems = tuple((key, system._replace(ignore_case=True)) for key, system in lookup.systems)
                group.code_lookups = group.code_lookups | {name: lookup._replace(systems=systems)}


def matches_code_column(group: RuleGroup, lookup: CodeLookup) -> bool:
    """Return whether the rules of `group` match on the column that `lookup` reads."""
    return group.match_column is not None and normalize_name(group.match_column.column) == normalize_name(lookup.column)


def skip_codes_of_rules(groups: list[RuleGroup]) -> None:
    """Make the lookups in `groups`, which have one source table, skip the codes that its rules map.

    Raises:
        RuleError: A rule and a lookup would both produce a record for every code.
    """
    for group in groups:
        for name, lookup in group.code_lookups.items():
            rule_groups = [other for other in groups if _has_precedence(other, group, lookup)]
            is_detail = lookup.role == LookupRole.DETAIL
            rules = (rule for other in rule_groups for rule in other.rules if not is_detail or name in rule.constants)
            codes = tuple(sorted({rule.value.strip() for rule in rules if rule.value}))
            # The rules' spelling of the column lets the two share their list of unmapped values.
            column = next((other.match_column.column for other in rule_groups if other.match_column), lookup.column)
            group.code_lookups = group.code_lookups | {name: lookup._replace(column=column, skipped_codes=codes)}
            for rule_group in () if is_detail else rule_groups:
                _remove_fallback_rules(rule_group, group.get_location(name))


def _has_precedence(rule_group: RuleGroup, group: RuleGroup, lookup: CodeLookup) -> bool:
    """Return whether the rules of `rule_group` replace `lookup`, which `group` has, for the codes that they list."""
    if not matches_code_column(rule_group, lookup):
        return False
    if lookup.takes_first_target:
        return rule_group.table == group.table
    is_nlp = lookup.role == LookupRole.DERIVED or group.table == "note_nlp"
    return rule_group.table == "note_nlp" if is_nlp else rule_group.table in ROUTED_TABLES


def _remove_fallback_rules(group: RuleGroup, lookup_location: str) -> None:
    """Remove each rule that gives all unlisted values the concept 0. The lookup produces those records instead."""
    field = MAIN_CONCEPT_FIELDS[group.table] or ""
    concepts = {rule.constants.get(field) for rule in group.rules if rule.value is None}
    # Carrot Mapper's rules for `note_nlp` apply in addition to its `code_lookup`.
    if any(concepts) and group.table != "note_nlp" and not group.derivation:
        raise RuleError(
            f"the rule at {group.location} gives every unlisted value of this column a concept, so each code would "
            "get two records. Remove that rule, give it concept 0, or remove this lookup.",
            lookup_location,
        )
    group.rules = [rule for rule in group.rules if rule.value is not None or rule.constants.get(field)]
