"""Parses version 2 rules, which are nested as CDM table > source table > block.

A block has a person mapping, a date mapping and `concept_mappings`: source column > source value > CDM field > ids.
Each column becomes one rule group.
"""

from typing import Any

from carrot.omop.cdm import CdmTable
from carrot.omop.rules.derived_records import NLP_TABLE, expand_code_lookup, parse_derived_from
from carrot.omop.rules.field_overrides import OVERRIDE_KEYS, ErrorCollector, parse_overrides
from carrot.omop.rules.json_validation import (
    RuleError,
    get_mappable_field,
    get_name,
    get_names,
    normalize_blank_value,
    parse_constant,
    parse_known_keys,
    parse_name,
    parse_object,
    prefix_error_path,
)
from carrot.omop.rules.model import ANSWER_FIELD, ColumnExpression, Constant, Rule, RuleGroup

BLOCK_KEYS = (
    *("person_id_mapping", "date_mapping", "concept_mappings", "derived_from", "code_lookup"),
    *(key for key in OVERRIDE_KEYS if key != "lookups"),
)
# The constants of one record, by field name.
type Constants = dict[str, Constant]


def is_block(node: Any) -> bool:
    """Return whether `node` is a v2 block rather than a v1 rule."""
    return type(node) is tuple and any(key in BLOCK_KEYS for key, _ in node)


def parse_block(
    tables: dict[str, CdmTable], table_name: str, source: str, node: Any, collect_errors: ErrorCollector
) -> list[RuleGroup]:
    """Return the groups of the block in `node`. A block with no concept rules gets a group with no match column."""
    block, table = parse_known_keys(node, allowed=BLOCK_KEYS), tables[table_name]
    location = f"cdm > {table.name} > {source}"
    copies: dict[str, ColumnExpression] = {}
    for key in ("person_id_mapping", "date_mapping"):
        if key in block:
            with prefix_error_path(key):
                copies |= _parse_copies(table, block[key])
    groups = []
    with prefix_error_path("concept_mappings"):
        for column, mapping in parse_object(block.get("concept_mappings", ())).items():
            with prefix_error_path(column):
                match_column = ColumnExpression(parse_name(column, "the column"))
                nodes_by_value = parse_object(mapping)
                copied_fields = [
                    get_mappable_field(table, name).name for name in get_names(nodes_by_value, "original_value")
                ]
                nodes_by_value.pop("original_value", None)
                rules = _parse_rules(table, nodes_by_value)
            if rules or copied_fields:
                group_copies = copies | dict.fromkeys(copied_fields, match_column)
                groups.append(RuleGroup(table.name, source, match_column, group_copies, {}, rules, location))
    if not any(group.rules for group in groups):
        groups.append(RuleGroup(table.name, source, None, copies, {}, [Rule(None, {})], location))
    if any(block.get(key) for key in OVERRIDE_KEYS):
        overrides = parse_overrides(table, block, collect_errors)
        overrides.locations = {}
        for group in groups:
            group.overrides = (overrides,)
    if block.get("derived_from"):
        with prefix_error_path("derived_from"):
            derivation = parse_derived_from(tables, table_name, block["derived_from"])
        for group in groups:
            group.derivation = derivation
    if block.get("code_lookup"):
        with prefix_error_path("code_lookup"):
            if table_name != NLP_TABLE:
                raise RuleError(f"only {NLP_TABLE} takes this key. For other tables, use `lookups` in the config.")
            groups += expand_code_lookup(tables, groups, block["code_lookup"])
    return groups


def _parse_copies(table: CdmTable, node: Any) -> dict[str, ColumnExpression]:
    members = parse_known_keys(node, ("source_field", "dest_field"))
    expression = ColumnExpression(get_name(members, "source_field"))
    return {get_mappable_field(table, name).name: expression for name in get_names(members, "dest_field")}


def _parse_rules(table: CdmTable, nodes_by_value: dict[str, Any]) -> list[Rule]:
    records_by_value: dict[str, list[Constants]] = {}
    for value, node in nodes_by_value.items():
        try:
            records_by_value[value] = _parse_records(table, node)
        except RuleError as error:
            raise error.with_path_prefix(value) from None
    if ANSWER_FIELD in table.fields and (main_field := table.main_concept_field):
        column_tests = [record for record in records_by_value.get("*", []) if not _is_answer(record, main_field)]
        for value, records in records_by_value.items():
            records_by_value[value] = _join_answers(records, column_tests, main_field)
    return [
        Rule(None if value == "*" else normalize_blank_value(value), constants)
        for value, records in records_by_value.items()
        for constants in records
    ]


def _parse_records(table: CdmTable, node: Any) -> list[Constants]:
    """Return the records of one source value. `node` has a list of ids for each field, and record n takes id n.

    A shorter list repeats its last id. For example, `{a: [1, 2], b: [3]}` gives `{a: 1, b: 3}` and `{a: 2, b: 3}`.
    """
    ids_by_field: dict[str, list[Constant]] = {}
    for name, ids in parse_object(node).items():
        field = get_mappable_field(table, name)
        if ids := [parse_constant(field, id_) for id_ in (ids if type(ids) is list else [ids])]:
            ids_by_field[name] = ids
    record_count = max(map(len, ids_by_field.values()), default=0)
    if record_count < 2:
        return [{name: ids[0] for name, ids in ids_by_field.items()}] if record_count else []
    # Exported lists are unordered, so lists with the same ids all take the order of the first, and are paired by id.
    main_first = sorted(ids_by_field.items(), key=lambda item: item[0] != table.main_concept_field)
    id_orders: dict[tuple[str, ...], list[Constant]] = {}
    ids_by_field = {name: id_orders.setdefault(tuple(sorted(map(str, ids))), ids) for name, ids in main_first}
    answers = ids_by_field.get(ANSWER_FIELD, [])
    concepts = ids_by_field.get(table.main_concept_field or "", [])
    if answers and set(answers) <= set(concepts):
        del ids_by_field[ANSWER_FIELD]
    records = [
        {name: ids[min(index, len(ids) - 1)] for name, ids in ids_by_field.items()} for index in range(record_count)
    ]
    if ANSWER_FIELD not in ids_by_field:
        for record, concept in zip(records, concepts, strict=False):
            if concept in answers:
                record[ANSWER_FIELD] = concept
    return records


def _is_answer(record: Constants, main_field: str) -> bool:
    """Return whether `record` has only an answer, such as "positive". Exports repeat its id as the main concept."""
    return ANSWER_FIELD in record and record.get(main_field, record[ANSWER_FIELD]) == record[ANSWER_FIELD]


def _join_answers(records: list[Constants], column_tests: list[Constants], main_field: str) -> list[Constants]:
    """Combine each answer in `records` with each test in `records`, or with `column_tests` if there is none.

    A test is a record that is not an answer. `column_tests` are those of the column's `*` value.
    """
    answers = [record for record in records if _is_answer(record, main_field)]
    if not answers:
        return records
    tests = [record for record in records if not _is_answer(record, main_field)] or column_tests
    return [answer | test | {ANSWER_FIELD: answer[ANSWER_FIELD]} for test in tests for answer in answers] or records
