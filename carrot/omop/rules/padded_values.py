"""Resolves rule values that differ only by leading or trailing whitespace, such as `Asthma` and `Asthma `.

Values are normally trimmed. If two spellings of a value map differently, each keeps its whitespace, and matches the
source values that have exactly that whitespace.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from carrot.omop.rules.model import ColumnExpression, RuleGroup, ValueLookup

# What the rules, or one lookup, map each spelling to. Results are only compared for equality.
type ResultsByValue = Mapping[str, object]


def resolve_padded_values(groups: list[RuleGroup]) -> None:
    """Trim, merge or keep the padded values in the rules and lookups of one source table, modifying `groups`."""
    padded_expressions = {
        expression
        for group in groups
        for expression, values in group.get_listed_values()
        if any(value and value != value.strip() for value in values)
    }
    for expression in padded_expressions:
        _resolve_padded_column(groups, expression)


def _resolve_padded_column(groups: list[RuleGroup], expression: ColumnExpression) -> None:
    matching_groups = [group for group in groups if group.match_column == expression]
    rule_results: dict[str, list[object]] = defaultdict(list)
    for index, group in enumerate(matching_groups):
        for rule in group.rules:
            if rule.value is not None:
                rule_results[rule.value].append((index, rule.constants))
    lookup_results: dict[tuple[int, str], ResultsByValue] = {
        (index, name): {value: constant for value, constant in lookup.values if value is not None}
        for index, group in enumerate(groups)
        for name, lookup in group.lookups.items()
        if lookup.expression == expression
    }
    exact_spellings: dict[str, set[str]] = defaultdict(set)
    all_results: list[ResultsByValue] = [rule_results, *lookup_results.values()]
    for results in all_results:
        for trimmed, spellings in _group_by_trimmed(results).items():
            if not _has_equal_results(spellings, results):
                exact_spellings[trimmed].update(spellings)

    replacements = _get_replacements(rule_results, exact_spellings)
    for group in matching_groups:
        group.rules = [rule._replace(value=value) for rule in group.rules for value in replacements[rule.value]]
    for (index, name), results in lookup_results.items():
        group, replacements = groups[index], _get_replacements(results, exact_spellings)
        pairs = [(spelling, result) for value, result in group.lookups[name].values for spelling in replacements[value]]
        group.lookups = group.lookups | {name: ValueLookup(expression, tuple(pairs))}


def _group_by_trimmed(spellings: Iterable[str]) -> dict[str, list[str]]:
    spellings_by_trimmed = defaultdict(list)
    for spelling in spellings:
        spellings_by_trimmed[spelling.strip()].append(spelling)
    return spellings_by_trimmed


def _has_equal_results(spellings: list[str], results: ResultsByValue) -> bool:
    return all(results[spelling] == results[spellings[0]] for spelling in spellings[1:])


def _get_replacements(
    results: ResultsByValue, exact_spellings: dict[str, set[str]]
) -> dict[str | None, list[str | None]]:
    """Return the spellings that replace each spelling in `results`. The fallback value None is unchanged.

    If all spellings of a value have equal results, only the first is kept. It is then listed under the trimmed value
    and under each of its `exact_spellings`, which other rules or lookups distinguish.
    """
    replacements: dict[str | None, list[str | None]] = {None: [None]}
    for trimmed, spellings in _group_by_trimmed(results).items():
        if _has_equal_results(spellings, results):
            replacements |= {spelling: [] for spelling in spellings}
            replacements[spellings[0]].extend(sorted({trimmed, *exact_spellings.get(trimmed, ())}))
        else:
            replacements |= {spelling: [spelling] for spelling in spellings}
    return replacements
