"""Determines which values of a source column the rules map to a concept other than 0.

The compiler uses this to decide which values are reported as unmapped, and which of them a fallback rule matches.
"""

from collections.abc import Iterator
from typing import NamedTuple

from carrot.omop import cdm
from carrot.omop.rules.model import ColumnExpression, Rule, RuleGroup


class ConceptCoverage(NamedTuple):
    """How one rule group, or one lookup, maps the values of `expression`."""

    expression: ColumnExpression
    table_name: str
    # Whether it selects the record's main concept, rather than a detail such as the unit.
    selects_concept: bool
    mapped_values: list[str]
    # The values that it maps to concept 0.
    zero_values: list[str]
    # Whether a value that it does not list gets a concept other than 0.
    maps_other_values: bool


def get_coverages(table: cdm.CdmTable, group: RuleGroup) -> Iterator[ConceptCoverage]:
    """Yield the coverage of the group's match column, and of each of its lookups."""
    if group.match_column and group.rules and not group.catches_unmapped:
        results = [(rule.value, not has_zero_concept(table, group, rule)) for rule in group.rules]
        yield _build_coverage(group.match_column, table, True, results)
    for name, (expression, pairs) in group.lookups.items():
        is_concept = name.endswith("_concept_id")
        results = [(value, not is_concept or constant != 0) for value, constant in pairs]
        yield _build_coverage(expression, table, name in _get_concept_fields(table), results)
    for name, lookup in group.code_lookups.items():
        # A code lookup reports its own unmapped values, among all those that the rules do not list.
        selects_concept, skipped_codes = name in _get_concept_fields(table), list(lookup.skipped_codes)
        yield ConceptCoverage(ColumnExpression(lookup.column), table.name, selects_concept, [], skipped_codes, True)


def has_zero_concept(table: cdm.CdmTable, group: RuleGroup, rule: Rule) -> bool:
    """Return whether `rule` sets its record's main concept to 0, and no lookup or copy fills that field."""
    concepts = [
        rule.constants[name]
        for name in _get_concept_fields(table)
        if name in rule.constants and name not in group.lookups and name not in group.copies
    ]
    # A group with no concept column matches on its start date, whose values are not codes.
    start = group.copies.get(table.start_date_field)
    matches_on_date = start and group.match_column in (start, ColumnExpression(start.date_column))
    return bool(concepts) and not any(concepts) and not matches_on_date


def _get_concept_fields(table: cdm.CdmTable) -> tuple[str, ...]:
    return cdm.DEMOGRAPHIC_CONCEPT_FIELDS if table.name == "person" else (table.main_concept_field or "",)


def _build_coverage(
    expression: ColumnExpression, table: cdm.CdmTable, selects_concept: bool, results: list[tuple[str | None, bool]]
) -> ConceptCoverage:
    """Build a coverage from `results`, which pairs each value, or None for the fallback, with whether it is mapped."""
    mapped_values = [value for value, is_mapped in results if is_mapped and value is not None]
    zero_values = [value for value, is_mapped in results if not is_mapped and value is not None]
    return ConceptCoverage(expression, table.name, selects_concept, mapped_values, zero_values, (None, True) in results)
