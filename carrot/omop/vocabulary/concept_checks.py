"""Checks that each concept id in the rules is in the vocabulary, is standard, and has the domain of its field."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import polars as pl
import pyarrow as pa

from carrot.engine.ledger import Ledger
from carrot.files import compute_digest
from carrot.omop import cdm
from carrot.omop.dumps.discovery import OmopInput
from carrot.omop.mapping.compiled_rules import CompiledRules
from carrot.omop.mapping.plan import CodedLookup, FirstValue, TablePlan
from carrot.omop.rules.config_locations import iter_source_settings
from carrot.omop.rules.events import CONCEPT_FIELD, get_field_names
from carrot.omop.rules.model import EVENTS_KEY, LookupRole
from carrot.omop.vocabulary.concept_map import StaleTarget
from carrot.omop.vocabulary.index import Vocabulary

# Output format: these reasons are cached in the ledger, and written to the concepts report.
NOT_IN_VOCABULARY, NOT_STANDARD = "not in the vocabulary", "not a valid standard concept"
DEDICATED_TABLE_REASON = "of the domain {}, which has a table of its own"
REPLACED_REASON = f"{NOT_STANDARD}, and is replaced by {{}}"
WRONG_DOMAIN_REASON = "of the domain {}, not {}"
# Stored format: the ledger key of the violations of one rules file against one vocabulary.
CACHE_ENTRY_NAME = "concepts of {} in {}"


class ConceptViolation(NamedTuple):
    """A concept id that is invalid in the field that the rules of one source file assign it to.

    Stored format: the ledger and the concepts report hold these fields in this order.
    """

    file: str
    table: str
    field: str
    concept_id: int
    reason: str
    # The rules file, or the config file and its line.
    location: str = ""


def find_concept_violations(
    input_rules: list[tuple[OmopInput, CompiledRules]], vocabulary: Vocabulary, ledger: Ledger
) -> list[ConceptViolation]:
    """Return each invalid concept, once for each location that assigns it. Results are cached in `ledger`."""
    first_inputs: dict[CompiledRules, OmopInput] = {}
    for omop_input, rules in input_rules:
        first_inputs.setdefault(rules, omop_input)
    violations: list[ConceptViolation] = []
    for rules, omop_input in first_inputs.items():
        input_digest = compute_digest(rules.summary.sources, vocabulary.get_table_digest())
        entry_name = CACHE_ENTRY_NAME.format(rules.identity, ledger.get_relative_path(vocabulary.directory))
        rows = ledger.get_or_compute(entry_name, input_digest, partial(_find_rule_violations, rules, vocabulary))
        violations += _locate_violations([ConceptViolation(*row) for row in rows], omop_input)
    return list(dict.fromkeys(violations))


def describe_stale_target(target: StaleTarget) -> ConceptViolation:
    """Return the row of the concepts report for a concept map's target that is not a valid standard concept."""
    replacements = ", ".join(map(str, target.replacement_ids))
    reason = REPLACED_REASON.format(replacements) if replacements else NOT_STANDARD
    return ConceptViolation(
        target.concept_map, "", "", target.concept_id, reason, f"{target.concept_map}:{target.row_number}"
    )


def summarize_violations(violations: list[ConceptViolation]) -> str:
    """Return the counts by reason as text, such as "2 not in the vocabulary; 1 of another domain"."""
    counts = Counter(
        violation.reason if violation.reason in (NOT_IN_VOCABULARY, NOT_STANDARD) else "of another domain"
        for violation in violations
    )
    return "; ".join(f"{count:,} {reason}" for reason, count in counts.most_common())


def _locate_violations(violations: list[ConceptViolation], omop_input: OmopInput) -> Iterator[ConceptViolation]:
    """Yield each violation once for each location. These are not cached: moving a config line changes no digest."""
    options = omop_input.options
    locations: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for file in {violation.file for violation in violations}:
        for keys, value in iter_source_settings(options.sources, file):
            # The blocks in a list of `events` have an index.
            match [key for index, key in enumerate(keys[1:]) if index != 1 or not key.isdecimal()]:
                case (table, "constant_mappings" | "value_mappings", field, *tail) if "source_field" not in tail:
                    digits = str(value).strip().removesuffix(".0").lstrip("0")
                    locations[file, table, field, digits].append(options.sources.get_location(keys))
    for violation in violations:
        located = [
            violation._replace(table=table, field=field, location=location)
            for table, field in _list_config_names(violation)
            for location in locations.get((violation.file, table, field, str(violation.concept_id)), ())
        ]
        is_default = violation.field.endswith("_type_concept_id") and violation.concept_id == options.type_concept_id
        fallback = (
            f"{omop_input.location} (`type_concept_id`)" if is_default else str(omop_input.rules or omop_input.location)
        )
        yield from located or [violation._replace(location=fallback)]


def _list_config_names(violation: ConceptViolation) -> list[tuple[str, str]]:
    """Return each block and field name by which the config can fill the field of `violation`."""
    names = [(violation.table, violation.field)]
    if violation.table in cdm.ROUTED_TABLES:
        # The concept fields of the newest version include those of the others.
        fields = get_field_names(cdm.get_tables("5.5")[violation.table])
        names += [(EVENTS_KEY, name) for name, field in fields.items() if field == violation.field]
    return names


def _find_rule_violations(rules: CompiledRules, vocabulary: Vocabulary) -> list[ConceptViolation]:
    violations = []
    for plan in rules.plans.values():
        # The default links of derived records have local concepts, which no downloaded vocabulary has.
        for table_plan in (table_plan for table_plan in plan.table_plans if not table_plan.has_derivation_links):
            for table, field, values in _iter_concept_columns(table_plan):
                ids = pl.Series(values).cast(pl.Int32).drop_nulls().unique().sort()
                ids = ids.filter(ids != 0)
                concepts = vocabulary.lookup_concepts(ids.to_numpy()).select("domain", "standard")
                for concept_id, (domain, is_standard) in zip(ids, concepts.rows(), strict=True):
                    if reason := _get_violation_reason(field, domain, is_standard):
                        violations.append(ConceptViolation(plan.name, table, field, concept_id, reason))
    return violations


def _iter_concept_columns(plan: TablePlan) -> Iterator[tuple[str, str, pa.Array]]:
    """Yield the table and name of each concept field that constants or `value_mappings` fill, with its values."""
    columns = [(name, plan.rule_table[name]) for name in plan.rule_table.column_names]
    for name, source in plan.field_sources:
        primary_source = source.preferred if isinstance(source, FirstValue) else source
        if isinstance(primary_source, CodedLookup):
            columns.append((name, primary_source.values_by_code))
    yield from ((plan.table.name, name, values) for name, values in columns if name.endswith("_concept_id"))
    for lookup in dict.fromkeys(lookup for matcher in plan.matchers for lookup in matcher.code_lookups):
        if concept_ids := [concept_id for _, system in lookup.systems for _, concept_id in system.values]:
            # The main concept of `events` may have any domain.
            names = (EVENTS_KEY, CONCEPT_FIELD) if lookup.role == LookupRole.ROUTED else (plan.table.name, lookup.field)
            yield *names, pa.array(concept_ids)


def _get_violation_reason(field: str, domain: str | None, is_standard: bool | None) -> str | None:
    if domain is None:
        return NOT_IN_VOCABULARY
    if field.endswith("_source_concept_id"):
        return None
    if not is_standard:
        return NOT_STANDARD
    if cdm.is_valid_domain(field, domain):
        return None
    expected_domain = cdm.get_expected_domain(field)
    return (
        WRONG_DOMAIN_REASON.format(domain, expected_domain)
        if expected_domain
        else DEDICATED_TABLE_REASON.format(domain)
    )
