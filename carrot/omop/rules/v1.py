"""Parses version 1 rules, which are nested as CDM table > rule label > CDM field > field source.

A field source names a `source_table` and a `source_field`. With a `term_mapping`, the field gets a constant, or a
constant for each listed source value. Without one, the column is copied.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from carrot.errors import suggest_name
from carrot.extract.discovery import normalize_table_name
from carrot.load.table_spec import ColumnSpec
from carrot.omop.cdm import DEMOGRAPHIC_ATTRIBUTES, DEMOGRAPHIC_CONCEPT_FIELDS, CdmTable, get_attribute_group
from carrot.omop.rules.json_validation import (
    JsonPairs,
    RuleError,
    get_mappable_field,
    get_name,
    get_names,
    normalize_blank_value,
    parse_constant,
    parse_known_keys,
    parse_object,
    prefix_error_path,
)
from carrot.omop.rules.model import OPERATIONS, ColumnExpression, Constant, Rule, RuleGroup, ValueLookup

FIELD_SOURCE_KEYS = ("source_table", "source_field", "term_mapping", "operations", "skip_if_null")
type TermMapping = dict[str, Constant] | Constant
type ExpressionsByField = dict[str, ColumnExpression]


class RuleShape(NamedTuple):
    """A rule without its term mappings. Thousands of rules share a shape, so each shape is parsed only once."""

    source: str
    # The CDM field whose source column is the match column.
    match_field: str | None
    copies: ExpressionsByField
    # The fields that have a term mapping.
    mapped_fields: ExpressionsByField
    skip_if_empty: tuple[ColumnExpression, ...]
    # The groups of this shape so far. Equivalent shapes share this dictionary.
    groups: dict[object, RuleGroup]


class V1TableParser:
    """Collects the v1 rules of one CDM table in `groups`.

    Args:
        person_columns: The person id column of each source table, for rules that do not map `person_id`.
    """

    def __init__(self, table: CdmTable, person_columns: dict[str, str]) -> None:
        self.table = table
        self.groups: list[RuleGroup] = []
        self._person_columns = {normalize_table_name(name): column for name, column in person_columns.items()}
        self._shapes_by_key: dict[str, list[RuleShape]] = {}
        self._previous_key: object = None
        self._previous_shapes: list[RuleShape] = []
        self._groups_by_shape: dict[object, dict[object, RuleGroup]] = {}

    def add_rule(self, label: str, node: Any) -> None:
        """Parse the rule in `node`, and add it to a new or an existing group."""
        field_sources, term_mappings = self._split_rule(node)
        key = (field_sources, *term_mappings)
        # Exports list the rules of a column consecutively, and comparing `key` is faster than hashing it.
        if key != self._previous_key:
            # `key` is not hashable if it has a list of operations, but its text is.
            key_text = repr(key)
            if key_text not in self._shapes_by_key:
                self._shapes_by_key[key_text] = list(self._parse_shapes(field_sources, term_mappings))
            self._previous_key, self._previous_shapes = key, self._shapes_by_key[key_text]
        for shape in self._previous_shapes:
            self._add_to_group(shape, term_mappings, label)

    def _split_rule(self, node: Any) -> tuple[JsonPairs, dict[str, TermMapping]]:
        """Return the rule's field sources without their term mappings, and the term mappings by field."""
        field_sources = parse_object(node)
        term_mappings: dict[str, TermMapping] = {}
        for name, field_source in node:
            if type(field_source) is tuple and len(field_source) > 2:
                try:
                    field_sources[name], mapping = _split_term_mapping(field_source)
                    if mapping is not None:
                        term_mappings[name] = _parse_term_mapping(get_mappable_field(self.table, name), mapping)
                except RuleError as error:
                    raise error.with_path_prefix(name) from None
        return tuple(field_sources.items()), term_mappings

    def _parse_shapes(self, field_sources: JsonPairs, term_mappings: dict[str, TermMapping]) -> Iterator[RuleShape]:
        expressions: ExpressionsByField = {}
        sources_by_key: dict[str, str] = {}
        skip_if_empty: tuple[ColumnExpression, ...] = ()
        for name, field_source in field_sources:
            get_mappable_field(self.table, name)
            with prefix_error_path(name):
                members = parse_known_keys(field_source, required=FIELD_SOURCE_KEYS[:2], allowed=FIELD_SOURCE_KEYS)
                if "term_mapping" in members:
                    raise RuleError("'term_mapping' appears twice. Remove one.")
                source = get_name(members, "source_table")
                sources_by_key[normalize_table_name(source)] = source
                expressions[name] = ColumnExpression(get_name(members, "source_field"), _parse_operations(members))
                if not isinstance(skip_if_null := members.get("skip_if_null", False), bool):
                    raise RuleError("must be true or false.", "skip_if_null")
                # In `person`, an empty value never replaces another value, so no row needs to be skipped.
                if skip_if_null and self.table.name != "person":
                    skip_if_empty += (ColumnExpression(expressions[name].column),)
        if len(sources_by_key) != 1:
            source_names = " and ".join(sources_by_key.values()) or "none"
            raise RuleError(f"a rule must read one source table, and this reads {source_names}.")
        [(source_key, source)] = sources_by_key.items()
        if "person_id" not in expressions and source_key in self._person_columns:
            expressions["person_id"] = ColumnExpression(self._person_columns[source_key])
        for fields in _split_by_attribute(expressions) if self.table.name == "person" else [expressions]:
            mapped_fields = {name: expression for name, expression in fields.items() if name in term_mappings}
            copies = {name: expression for name, expression in fields.items() if name not in term_mappings}
            match_field = self._find_match_field(fields, mapped_fields)
            key = (source_key, match_field, frozenset(copies.items()), frozenset(mapped_fields.items()), skip_if_empty)
            groups = self._groups_by_shape.setdefault(key, {})
            yield RuleShape(source, match_field, copies, mapped_fields, skip_if_empty, groups)

    def _find_match_field(self, fields: ExpressionsByField, mapped_fields: ExpressionsByField) -> str | None:
        candidates = [self.table.main_concept_field, *DEMOGRAPHIC_CONCEPT_FIELDS]
        candidates += [name for name in sorted(mapped_fields) if name != self.table.type_concept_field]
        return next((name for name in candidates if name in fields), None)

    def _add_to_group(self, shape: RuleShape, term_mappings: dict[str, TermMapping], label: str) -> None:
        """Add a `Rule` for each listed value of the match column, or a fallback rule if no values are listed."""
        match_field = shape.match_field
        match_column = (shape.mapped_fields.get(match_field) or shape.copies[match_field]) if match_field else None
        match_mapping = term_mappings.get(match_field) if match_field else None
        values = match_mapping if isinstance(match_mapping, dict) else None
        shared_constants: dict[str, Constant] = {}
        value_mappings: dict[str, dict[str, Constant]] = {}
        lookups: dict[str, ValueLookup] = {}
        for field, expression in shape.mapped_fields.items():
            mapping = term_mappings[field]
            if not isinstance(mapping, dict):
                shared_constants[field] = mapping
            elif values is not None and expression == match_column:
                value_mappings[field] = mapping
            else:
                lookups[field] = ValueLookup(expression, tuple(mapping.items()))
        # In v1, a row matches both a whole-column rule and a rule for its value, so the two need separate groups.
        key = (values is None, *lookups.items())
        group = shape.groups.get(key)
        if group is None:
            location = f"cdm > {self.table.name} > {label}"
            group = RuleGroup(self.table.name, shape.source, match_column, dict(shape.copies), lookups, [], location)
            group.skip_if_empty = shape.skip_if_empty
            self.groups.append(shape.groups.setdefault(key, group))
        if values is None:
            group.rules.append(Rule(None, shared_constants, label))
        for value in values or ():
            constants = {field: mapping[value] for field, mapping in value_mappings.items() if value in mapping}
            group.rules.append(Rule(value, constants | shared_constants, label))


def _split_by_attribute(expressions: ExpressionsByField) -> list[ExpressionsByField]:
    """Split a `person` rule that maps several demographic attributes, because each is matched independently."""
    shared_fields: ExpressionsByField = {}
    fields_by_attribute: dict[str, ExpressionsByField] = {attribute: {} for attribute in DEMOGRAPHIC_ATTRIBUTES}
    for name, expression in expressions.items():
        fields_by_attribute.get(get_attribute_group(name), shared_fields)[name] = expression
    return [shared_fields | fields for fields in fields_by_attribute.values() if fields] or [shared_fields]


def _split_term_mapping(field_source: JsonPairs) -> tuple[JsonPairs, Any]:
    """Return `field_source` without its `term_mapping`, and that node or None."""
    last_key, last_node = field_source[-1]
    if last_key == "term_mapping":
        return field_source[:-1], last_node
    members = parse_object(field_source)
    mapping = members.pop("term_mapping", None)
    return tuple(members.items()), mapping


def _parse_term_mapping(field: ColumnSpec, node: Any) -> TermMapping:
    if type(node) is not tuple:
        return parse_constant(field, node)
    constants = {}
    for value, constant in node if len(node) == 1 else parse_object(node).items():
        try:
            constants[normalize_blank_value(value)] = parse_constant(field, constant)
        except RuleError as error:
            raise error.with_path_prefix(value) from None
    return constants


def _parse_operations(members: dict[str, Any]) -> tuple[str, ...]:
    operations = get_names(members, "operations")
    for operation in operations:
        if operation not in OPERATIONS:
            raise RuleError(f"unknown operation '{operation}'. {suggest_name(operation, OPERATIONS)}")
    return tuple(operations)
