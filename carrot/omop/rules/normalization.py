"""Turns parsed rule groups into groups that can be compiled: applies overrides, adds defaults, checks consistency.

Everything here applies equally to v1 rules, v2 rules and the config's `sources`.
"""

from dataclasses import replace
from functools import partial, reduce

from carrot.config.omop import MappingOptions
from carrot.extract.readers.header import normalize_name
from carrot.omop.cdm import (
    BIRTH_FIELDS,
    DEMOGRAPHIC_ATTRIBUTES,
    DEPENDENT_TABLES,
    DOMAIN_FIELDS,
    CdmTable,
    get_attribute_group,
    is_required_reference,
)
from carrot.omop.rules.field_overrides import apply_column_overrides, apply_value_overrides
from carrot.omop.rules.json_validation import RuleError
from carrot.omop.rules.model import (
    ANSWER_FIELD,
    COLUMN_NAME_OPERATION,
    DATE_PART_OPERATIONS,
    RESULT_FIELD,
    TIME_OF_DAY,
    ColumnExpression,
    Constant,
    FieldOverrides,
    Rule,
    RuleGroup,
    ValueLookup,
)

CORE_PERSON_FIELDS = ("person_id", *BIRTH_FIELDS)


def normalize_groups(table: CdmTable, groups: list[RuleGroup], options: MappingOptions) -> list[RuleGroup]:
    """Return the groups of one CDM table and one source table, ready to be compiled. `groups` may be modified.

    Raises:
        RuleError: A required field is not mapped, a date has an invalid operation, or a record key is ambiguous.
    """
    auto_fill = not options.dont_automatically_fill_missing_columns
    if table.name == "person":
        groups = [_apply_core_overrides(table, group) for group in groups]
        _check_person_and_dates(table, groups)
        return _split_person_groups(groups, auto_fill)
    groups = [reduce(partial(apply_column_overrides, table), group.overrides, group) for group in groups]
    _check_person_and_dates(table, groups)
    groups = [reduce(apply_value_overrides, group.overrides, group) for group in _merge_detail_groups(table, groups)]
    for group in groups:
        _fill_date_fields(table, group, auto_fill)
        _check_required_fields(table, group)
        # A group with no match column only matches rows that have a start date. A block of overrides is the
        # exception, and produces a record from every row, except in `death`: most people have not died.
        if group.match_column is None and table.date_fields and (not group.overrides or table.name == "death"):
            start = group.copies[table.start_date_field]
            group.match_column = ColumnExpression(start.date_column) if TIME_OF_DAY in start.operations else start
        _assign_result_column(table, group, auto_fill)
    _check_keyed_groups(table, [group for group in groups if group.key_columns])
    return groups


def _check_person_and_dates(table: CdmTable, groups: list[RuleGroup]) -> None:
    for group in groups:
        if "person_id" not in group.copies and "person_id" in table.fields:
            raise RuleError("no column is mapped to person_id. Add one.", group.location)
        for name in table.date_fields:
            operations = group.copies[name].operations if name in group.copies else ()
            if invalid_operations := {*DATE_PART_OPERATIONS, COLUMN_NAME_OPERATION} & set(operations):
                raise RuleError(f"{invalid_operations.pop()} does not give a date. Remove it.", group.location, name)


def _check_required_fields(table: CdmTable, group: RuleGroup) -> None:
    for name, field in table.fields.items():
        has_default = name in (table.primary_key, table.end_date_field) or name.endswith("_concept_id")
        has_default |= name in DOMAIN_FIELDS.values()
        if (
            not field.is_required
            or has_default
            or name in (*group.copies, *group.computed_fields, *group.reference_fields)
        ):
            continue
        if is_required_reference(table.name, name) and table.name in DEPENDENT_TABLES:
            raise RuleError(f"{table.name} requires {name}. Add it under `references`.", group.location)
        if name not in group.lookups and not all(name in rule.constants for rule in group.rules):
            alternatives = f"{name} or {name}time" if f"{name}time" in table.fields else name
            raise RuleError(f"{table.name} requires {alternatives}. Map a column to it.", group.location)


def _check_keyed_groups(table: CdmTable, groups: list[RuleGroup]) -> None:
    """Raise `RuleError` unless all `groups` take their person, dates and record key from the same columns."""
    for group in groups:
        if not _has_same_person_and_dates(table, group, groups[0]) or group.key_columns != groups[0].key_columns:
            raise RuleError(
                "`record_key` names one record, but this file's rules take its person, dates or key from different "
                "columns. Make them agree, or remove `record_key`.",
                group.get_location("record_key"),
            )


def _has_same_person_and_dates(table: CdmTable, group: RuleGroup, other: RuleGroup) -> bool:
    fields = [name for name in ("person_id", *table.date_fields) if name != "value_as_date"]
    return all(group.copies.get(name) == other.copies.get(name) for name in fields)


def _fill_date_fields(table: CdmTable, group: RuleGroup, auto_fill: bool) -> None:
    """Fill each unmapped date field from the column of its datetime field."""
    for name in table.date_fields:
        if f"{name}time" in group.copies and (auto_fill or table.fields[name].is_required):
            group.copies.setdefault(name, group.copies[f"{name}time"])


def _merge_detail_groups(table: CdmTable, groups: list[RuleGroup]) -> list[RuleGroup]:
    """Merge each group that has no main concept, such as a specimen's site, into the row's other records.

    A detail group that cannot be merged produces records of its own.
    """
    main_field = table.main_concept_field
    main_groups, detail_groups = [], []
    for group in groups:
        has_concept = main_field in group.copies or any(main_field in rule.constants for rule in group.rules)
        if has_concept or group.match_column is None:
            main_groups.append(group)
        else:
            detail_groups.append(group)
    unmerged_groups = []
    for group in detail_groups:
        targets = [main_group for main_group in main_groups if _has_same_person_and_dates(table, main_group, group)]
        if not _try_merge_as_lookups(group, targets) and group.rules:
            unmerged_groups.append(group)
    return main_groups + unmerged_groups


def _try_merge_as_lookups(group: RuleGroup, targets: list[RuleGroup]) -> bool:
    """Add the rules of `group` to each of `targets` as lookups. Return False, with no change, if that is impossible."""
    values = [rule.value for rule in group.rules]
    if not group.match_column or not targets or None in values or len(set(values)) < len(values):
        return False
    pairs_by_field: dict[str, list[tuple[str | None, Constant]]] = {}
    for rule in group.rules:
        for name, constant in rule.constants.items():
            pairs_by_field.setdefault(name, []).append((rule.value, constant))
    lookups = {name: ValueLookup(group.match_column, tuple(pairs)) for name, pairs in pairs_by_field.items()}
    if any(name in target.lookups for target in targets for name in lookups):
        return False
    for target in targets:
        target.copies = group.copies | target.copies
        target.lookups = group.lookups | lookups | target.lookups
    return True


def _assign_result_column(table: CdmTable, group: RuleGroup, auto_fill: bool) -> None:
    """Choose the column that `group` copies to `RESULT_FIELD`, and set `group.result_codes`.

    A column named in `field_mappings` is always copied. Otherwise the candidates are the column that the rules name
    and, with `auto_fill`, a measurement's source value. A candidate that has no codes is preferred.
    """
    if RESULT_FIELD not in table.fields or any(RESULT_FIELD in overrides.copies for overrides in group.overrides):
        return
    columns = [group.copies.pop(RESULT_FIELD, None), _find_source_value_column(table, group) if auto_fill else None]
    codes_by_column = {column: _find_codes(table, group, column) for column in columns if column}
    if candidates := [column for column in codes_by_column if not _is_code_column(table, group, column)]:
        column = min(candidates, key=lambda candidate: bool(codes_by_column[candidate]))
        group.copies[RESULT_FIELD], group.result_codes = column, codes_by_column[column]


def _find_source_value_column(table: CdmTable, group: RuleGroup) -> ColumnExpression | None:
    """Return the column of a measurement's source value, unless a lookup or a constant fills `RESULT_FIELD`."""
    expression = group.copies.get("value_source_value")
    # Beside a code lookup, `measurement_source_value` is another code or the name of the test.
    if not expression and not group.main_lookup:
        expression = group.copies.get("measurement_source_value")
    if not expression or table.name != "measurement" or COLUMN_NAME_OPERATION in expression.operations:
        return None
    has_result = RESULT_FIELD in group.lookups or any(RESULT_FIELD in rule.constants for rule in group.rules)
    return None if has_result else expression


def _find_codes(table: CdmTable, group: RuleGroup, expression: ColumnExpression) -> frozenset[str]:
    """Return the listed values of `expression` that select the record's main concept or its answer."""
    values = [rule.value for rule in group.rules] if group.match_column == expression else []
    for name in (table.main_concept_field, ANSWER_FIELD):
        if (lookup := group.lookups.get(name or "")) and lookup.expression == expression:
            values += [value for value, _ in lookup.values]
    return frozenset(value.strip() for value in values if value)


def _is_code_column(table: CdmTable, group: RuleGroup, expression: ColumnExpression) -> bool:
    """Return whether only listed values of `expression` give the record a main concept."""
    if group.main_lookup and normalize_name(group.main_lookup.column) == normalize_name(expression.column):
        return True
    main_field = table.main_concept_field or ""
    concepts: list[tuple[str | None, Constant | None]] = []
    if (lookup := group.lookups.get(main_field)) and lookup.expression == expression:
        concepts += lookup.values
    elif group.match_column == expression:
        concepts += [(rule.value, rule.constants.get(main_field)) for rule in group.rules]
    has_listed_values = any(value is not None for value, _ in concepts)
    return has_listed_values and all(concept == 0 for value, concept in concepts if value is None)


def _apply_core_overrides(table: CdmTable, group: RuleGroup) -> RuleGroup:
    for overrides in group.overrides:
        copies = {name: copy for name, copy in overrides.copies.items() if name in CORE_PERSON_FIELDS}
        group = apply_column_overrides(table, group, FieldOverrides(copies))
    return group


def _split_person_groups(groups: list[RuleGroup], auto_fill: bool) -> list[RuleGroup]:
    """Split the groups of `person`, so that each row gives a person even if no rule matches their sex or race.

    A base group matches every row, and copies the id, the birth date and other plain fields. An attribute group sets a
    demographic attribute. A fallback group keeps the source value, with concept 0, where that has no matching rule.
    The records of a row are merged later, and the last one takes precedence, so the order of the result matters.
    """
    base_groups: dict[object, RuleGroup] = {}
    fallback_groups: dict[object, RuleGroup] = {}
    attribute_groups = []
    for group in groups:
        _fill_birth_fields(group, auto_fill)
        has_rules = bool(group.match_column and group.rules)
        attribute_copies, base_copies = {}, {}
        for name, expression in group.copies.items():
            if has_rules and get_attribute_group(name) in DEMOGRAPHIC_ATTRIBUTES:
                attribute_copies[name] = expression
            else:
                base_copies[name] = expression
        base_group = replace(group, match_column=None, copies=base_copies, lookups={}, rules=[Rule(None, {})])
        base_groups.setdefault(frozenset(base_copies.items()), base_group)
        if not has_rules and not group.lookups:
            continue
        copies: dict[str, ColumnExpression] = {
            name: base_copies[name] for name in ("person_id", "birth_datetime") if name in base_copies
        }
        copies |= attribute_copies
        attribute_groups.append(replace(group, copies=copies))
        if all(rule.value is not None for rule in group.rules):
            attributes = {get_attribute_group(name) for rule in group.rules for name in rule.constants}
            rule = Rule(None, {f"{name}_concept_id": 0 for name in DEMOGRAPHIC_ATTRIBUTES if name in attributes})
            fallback_group = replace(group, copies=copies, lookups={}, rules=[rule], catches_unmapped=True)
            fallback_groups.setdefault((group.match_column, frozenset(copies.items()), *rule.constants), fallback_group)
    return [
        *base_groups.values(),
        *fallback_groups.values(),
        *_build_override_groups(groups, replaces_rules=False),
        *attribute_groups,
        *_build_override_groups(groups, replaces_rules=True),
    ]


def _fill_birth_fields(group: RuleGroup, auto_fill: bool) -> None:
    """Fill the year of birth, and with `auto_fill` the month and day too, from the column of `birth_datetime`."""
    if birth := group.copies.get("birth_datetime"):
        for name, operation in zip(BIRTH_FIELDS[: 3 if auto_fill else 1], DATE_PART_OPERATIONS, strict=False):
            group.copies.setdefault(name, birth.with_operation(operation))
    year = group.copies.get("year_of_birth")
    if year and "get_year" not in year.operations:
        group.copies["year_of_birth"] = year.with_operation("get_year")


def _build_override_groups(groups: list[RuleGroup], replaces_rules: bool) -> list[RuleGroup]:
    """Return a group that matches every row for each distinct `FieldOverrides` of `person` with that precedence."""
    groups_by_id = {}
    for group in groups:
        for overrides in group.overrides:
            core_fields = overrides.copies.keys() & CORE_PERSON_FIELDS
            if overrides.replaces_rules == replaces_rules and overrides.fields - core_fields:
                copies = {"person_id": group.copies["person_id"]}
                copies |= {name: copy for name, copy in overrides.copies.items() if name not in core_fields}
                groups_by_id[id(overrides)] = replace(
                    group,
                    match_column=None,
                    copies=copies,
                    lookups=overrides.lookups,
                    rules=[Rule(None, overrides.constants)],
                    references=overrides.references,
                    code_lookups=overrides.code_lookups,
                    computed_fields=overrides.computed_fields,
                    row_references=overrides.row_references,
                )
    return list(groups_by_id.values())
