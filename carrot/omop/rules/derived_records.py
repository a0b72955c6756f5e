"""Parses the keys with which Carrot Mapper derives clinical records from the terms that NLP found in notes.

`derived_from` limits a block to the rows that have a `note_nlp` record and are not negated. `code_lookup` finds the
concepts of both records in the vocabulary. Each derived record is linked to its term in `fact_relationship`.
"""

from dataclasses import replace
from typing import Any

from carrot.omop import cdm
from carrot.omop.rules.code_lookups import create_code_lookup
from carrot.omop.rules.computed_fields import parse_exclude_values
from carrot.omop.rules.field_overrides import add_overrides
from carrot.omop.rules.json_validation import (
    RuleError,
    get_name,
    parse_constant,
    parse_known_keys,
    parse_object,
    prefix_error_path,
)
from carrot.omop.rules.model import (
    CodeLookup,
    CodeSystem,
    ColumnExpression,
    Derivation,
    FieldOverrides,
    LookupRole,
    Rule,
    RuleGroup,
)

NLP_TABLE, FACT_TABLE = "note_nlp", "fact_relationship"
# The vocabulary has no concepts for these links. carrot-transform uses the same local ones.
DEFAULT_LINK_CONCEPTS = {
    "source_domain_concept_id": 2_100_000_001,
    "relationship_concept_id": 2_100_000_002,
    "reverse_relationship_concept_id": 2_100_000_003,
}
DERIVED_RECORD_KEYS = ("person_id_mapping", "date_mapping", "type_concept_id", "exclude_values", FACT_TABLE)


def parse_derived_from(tables: dict[str, cdm.CdmTable], table_name: str, node: Any) -> Derivation:
    """Parse the `derived_from` of a block for the table `table_name`."""
    members = parse_known_keys(node, required=("table",), allowed=("table", "exclude_values", FACT_TABLE))
    if get_name(members, "table") != NLP_TABLE:
        raise RuleError(f"records can be derived only from {NLP_TABLE}.", "table")
    if table_name not in cdm.EVENT_TABLES:
        raise RuleError(f"{table_name} cannot be derived from a note. Remove this block.")
    return _parse_derivation(tables, table_name, members)


def _parse_derivation(tables: dict[str, cdm.CdmTable], table_name: str, members: dict[str, Any]) -> Derivation:
    with prefix_error_path(FACT_TABLE):
        allowed_keys = (*DEFAULT_LINK_CONCEPTS, "domain_concept_id", "domain_concept_ids")
        link = parse_known_keys(members.get(FACT_TABLE) or (), allowed=allowed_keys)
        _, standard_concept = cdm.DOMAINS_BY_TABLE.get(table_name, ("", 0))
        table_concept = parse_object(link.pop("domain_concept_ids", None) or ()).get(table_name) or standard_concept
        nodes = DEFAULT_LINK_CONCEPTS | {"domain_concept_id": table_concept}
        nodes |= {key: value for key, value in link.items() if value is not None}
        field = tables[FACT_TABLE].fields["relationship_concept_id"]
        concepts = {key: int(parse_constant(replace(field, name=key), value)) for key, value in nodes.items()}
    return Derivation(NLP_TABLE, parse_exclude_values(members), **concepts)


def expand_code_lookup(tables: dict[str, cdm.CdmTable], nlp_groups: list[RuleGroup], node: Any) -> list[RuleGroup]:
    """Add the `code_lookup` in `node` to the groups of its `note_nlp` block. Return the groups that it adds."""
    members = parse_known_keys(
        node, ("source_field", "vocabulary_id"), ("source_field", "vocabulary_id", "derived_records")
    )
    column, table = get_name(members, "source_field"), tables[NLP_TABLE]
    systems = ((None, CodeSystem((get_name(members, "vocabulary_id"),))),)
    field = str(table.main_concept_field)
    lookup = create_code_lookup(table, field, column, systems)
    for group in nlp_groups:
        if group.match_column is None:
            group.skip_if_empty += (ColumnExpression(column),)
    groups = add_overrides(table, nlp_groups, FieldOverrides(code_lookups={field: lookup}))
    if members.get("derived_records"):
        with prefix_error_path("derived_records"):
            records = parse_known_keys(members["derived_records"], DERIVED_RECORD_KEYS[:2], DERIVED_RECORD_KEYS)
            derived_lookup = CodeLookup(column, systems, role=LookupRole.DERIVED)
            groups += [
                _build_derived_group(tables, name, nlp_groups[0], derived_lookup, records) for name in cdm.ROUTED_TABLES
            ]
    return groups


def _build_derived_group(
    tables: dict[str, cdm.CdmTable], table_name: str, nlp_group: RuleGroup, lookup: CodeLookup, records: dict[str, Any]
) -> RuleGroup:
    table, columns = tables[table_name], []
    for key in DERIVED_RECORD_KEYS[:2]:
        with prefix_error_path(key):
            members = parse_known_keys(records[key], ("source_field",), ("source_field", "dest_field"))
            columns.append(ColumnExpression(get_name(members, "source_field")))
    person, date = columns
    # As in Carrot Mapper's rules, the date also ends a record whose table has a start and an end.
    has_end = table.start_date_field.endswith("_start_date")
    date_fields = (table.start_date_field, table.end_date_field) if has_end else (table.start_date_field,)
    overrides = FieldOverrides(code_lookups={str(table.main_concept_field): lookup})
    if (type_concept := records.get("type_concept_id")) is not None:
        type_field = table.fields[str(table.type_concept_field)]
        overrides.constants[type_field.name] = parse_constant(type_field, type_concept)
    copies = {"person_id": person} | {f"{name}time": date for name in date_fields}
    group = RuleGroup(table_name, nlp_group.source, None, copies, {}, [Rule(None, {})], nlp_group.location)
    group.overrides, group.derivation = (overrides,), _parse_derivation(tables, table_name, records)
    return group


def add_term_persons(groups: list[RuleGroup]) -> None:
    """Give the notes' person column to each `note_nlp` group that has none.

    Carrot Mapper requires a person column in a table of terms, but exports its name only with a derived record.
    """
    person_columns = {group.person_column for group in groups if group.table == "note" and group.person_column}
    for group in groups:
        if group.table == NLP_TABLE and not group.person_column and len(person_columns) == 1:
            group.copies = group.copies | {"person_id": next(iter(person_columns))}


def link_derived_groups(groups: list[RuleGroup]) -> list[RuleGroup]:
    """Tie the derived groups of one source table to the note of its terms. Return the groups of their links."""
    link_groups: dict[str, RuleGroup] = {}
    for group in groups:
        if not (derivation := group.derivation):
            continue
        if not (parent := next((other for other in groups if other.table == derivation.table), None)):
            message = f"this source has no rules for {derivation.table}. Add them, and keep that table in `tables`."
            raise RuleError(message, group.location, "derived_from")
        group.references = group.references | {"note_id": parent.references["note_id"]}
        link_groups.setdefault(group.table, _build_link_group(group, derivation))
    return list(link_groups.values())


def _build_link_group(group: RuleGroup, derivation: Derivation) -> RuleGroup:
    term_domain, event_domain = derivation.source_domain_concept_id, derivation.domain_concept_id
    rules = [
        Rule(None, {"domain_concept_id_1": first, "domain_concept_id_2": second, "relationship_concept_id": concept})
        for first, second, concept in (
            (term_domain, event_domain, derivation.relationship_concept_id),
            (event_domain, term_domain, derivation.reverse_relationship_concept_id),
        )
    ]
    targets = ((derivation.table, term_domain), (group.table, event_domain))
    link_group = RuleGroup(
        FACT_TABLE, group.source, None, {"person_id": group.copies["person_id"]}, {}, rules, group.location
    )
    link_group.derivation, link_group.linked_table = derivation, group.table
    link_group.row_links = dict.fromkeys(("fact_id_1", "fact_id_2"), targets)
    return link_group
