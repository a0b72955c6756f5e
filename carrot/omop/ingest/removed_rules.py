"""Applies rule changes to the records of missing source files, which cannot be mapped again.

Each part stores the rules that it was mapped with, and those are compared with the current rules. The records of a
removed rule are no longer published. Those of an edited rule stay as they are. A renamed source table or column must
not count as a removal, so renames are inferred from the rules that the old and the new name have in common.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa

from carrot.engine.ledger import Ledger
from carrot.files import compute_digest
from carrot.omop.dumps.discovery import OmopInput
from carrot.omop.dumps.identity import DumpMatch
from carrot.omop.mapping.compiled_rules import CompiledRules
from carrot.omop.mapping.plan import SourcePlan
from carrot.omop.state.catalog import Dump, OutputCatalog, Part, PartState, SourceFile
from carrot.omop.state.parts import PartReader
from carrot.omop.state.store import ContentStore
from carrot.omop.state.stored_names import IS_FALLBACK_RULE_COLUMN


class RuleChange(NamedTuple):
    """The difference between the old rules of one part and the current rules."""

    old_rule_count: int
    # The number of old rules that still have the same value and concepts.
    unchanged_count: int
    # The indices of the old rules that were neither retained nor edited.
    removed_indices: list[int]
    # From the old name to the new one, both in lower case.
    renamed_columns: dict[str, str]


class _RuleIdentity(NamedTuple):
    column: str | None
    # The matched value, and whether the rule is the fallback for unmapped values.
    condition: tuple[str | None, bool]
    # Pairs of a CDM field and its concept id.
    concepts: frozenset[tuple[str, int]]


def update_missing_sources(
    store: ContentStore,
    catalog: OutputCatalog,
    matches: list[DumpMatch],
    input_rules: list[tuple[OmopInput, CompiledRules]],
    ledger: Ledger,
) -> None:
    """Mark the sources of dumps that are not in `matches` as missing, and apply the rules to all missing sources."""
    rules_by_dump_number = {match.stored_dump.number: match.discovered.rules for match in matches if match.stored_dump}
    rules_by_parent_path = {
        Path(ledger.get_relative_path(input_.path)): rules for input_, rules in input_rules if input_.contains_dumps
    }
    rules_by_name = {rules.name: rules for _, rules in input_rules}

    def find_rules(dump: Dump) -> CompiledRules | None:
        path = Path(dump.path)
        parent_rules = rules_by_parent_path.get(path.parent) or rules_by_parent_path.get(path)
        return rules_by_dump_number.get(dump.number) or parent_rules or rules_by_name.get(dump.rules_name)

    _update_table_ranks(catalog, [rules for _, rules in input_rules])
    for dump in catalog.dumps:
        for table_key, source in dump.iter_table_sources():
            source.is_present &= dump.number in rules_by_dump_number
            if source.is_present:
                source.renamed_table, source.renamed_columns, source.removed_record_counts = "", {}, {}
            # A source that was recovered from a target has no plan, and no old rules to compare.
            elif source.plan_digest and (rules := find_rules(dump)):
                _record_rule_changes(store, dump, source, table_key, rules, catalog.table_ranks[rules.name])
        dump.mark_if_missing()


def _update_table_ranks(catalog: OutputCatalog, all_rules: list[CompiledRules]) -> None:
    """Rank the source tables that are new to the rules above all others."""
    old_ranks = catalog.table_ranks
    sources = [source for _, source in catalog.iter_sources()]
    used_ranks = [rank for ranks in old_ranks.values() for rank in ranks.values()]
    next_rank = max([0, *used_ranks, *(source.table_rank for source in sources)]) + 1
    # Catalog formats 1 and 2 have no ranks.
    unranked_tables = [] if old_ranks else [source.table_key for source in sources if source.part_states]
    catalog.table_ranks = {}
    for rules in all_rules:
        ranks = dict.fromkeys(unranked_tables, 0) | old_ranks.get(rules.name, {})
        new_ranks = {table_key: ranks.get(table_key, next_rank) for table_key in rules.summary.sources}
        catalog.table_ranks.setdefault(rules.name, {}).update(new_ranks)
    for dump in catalog.dumps:
        ranks = catalog.table_ranks.get(dump.rules_name, {})
        for table_key, source in dump.iter_table_sources():
            source.table_rank = ranks.get(table_key, source.table_rank)


def _record_rule_changes(
    store: ContentStore, dump: Dump, source: SourceFile, table_key: str, rules: CompiledRules, ranks: Mapping[str, int]
) -> None:
    """Record in `source` which of its rules are no longer in `rules`. `ranks` has the rank of each table key."""
    tables = rules.summary.sources
    digest = tables[table_key][1] if table_key in tables else compute_digest(tables, list(dump.sources))
    if digest == (source.checked_plan_digest or source.plan_digest):
        return
    if table_key in tables:
        source.renamed_table = ""
    else:
        # The new name cannot be another table of the dump, or a table that was in the rules together with this one.
        other_tables = {other.renamed_table for key, other in dump.iter_table_sources() if key != table_key}
        other_tables.update(dump.group_sources())
        candidates = {
            key: plan
            for key, plan in rules.plans.items()
            if key not in other_tables and (key == source.renamed_table or ranks[key] > source.table_rank)
        }
        source.renamed_table = _find_renamed_table(store, source, candidates)
    plan = rules.plans.get(source.renamed_table or table_key)
    source.checked_plan_digest, source.renamed_columns, source.removed_record_counts = digest, {}, {}
    for part in source.mapping_result.parts:
        change = _compare_part_rules(store, part, plan)
        source.renamed_columns |= change.renamed_columns
        source.part_states.setdefault(part.table, PartState()).removed_rule_indices = change.removed_indices
        if change.removed_indices:
            source.removed_record_counts[part.table] = _count_rule_records(store, part, change.removed_indices)


def _find_renamed_table(store: ContentStore, source: SourceFile, plans: Mapping[str, SourcePlan]) -> str:
    """Return the key of the plan that has the most rules of `source`, or "" unless it has at least half of them."""
    unchanged_counts: dict[str, int] = {}
    for table_key, plan in plans.items():
        changes = [_compare_part_rules(store, part, plan) for part in source.mapping_result.parts]
        unchanged_count = sum(change.unchanged_count for change in changes)
        if unchanged_count and 2 * unchanged_count >= sum(change.old_rule_count for change in changes):
            unchanged_counts[table_key] = unchanged_count
    return max(unchanged_counts, key=unchanged_counts.__getitem__, default="")


def _compare_part_rules(store: ContentStore, part: Part, plan: SourcePlan | None) -> RuleChange:
    rule_tables = {table_plan.table.name: table_plan.rule_table for table_plan in plan.table_plans} if plan else {}
    return compare_rules(store.load_table(part.rules_file), rule_tables.get(part.table))


def _count_rule_records(store: ContentStore, part: Part, rule_indices: list[int]) -> int:
    batches = PartReader(store, part).read_batches([])
    return sum(int(np.isin(records.rule_indices, rule_indices).sum()) for records in batches)


def compare_rules(old_table: pl.DataFrame, new_table: pa.Table | None) -> RuleChange:
    """Compare two rule tables. An old rule counts as edited, not removed, if a new rule has its column and value."""
    old_rules = _list_rule_identities(old_table)
    new_rules = set(() if new_table is None else _list_rule_identities(pl.DataFrame(new_table)))
    renames = _find_renamed_columns(set(old_rules), new_rules)
    old_rules = [rule._replace(column=renames[rule.column]) if rule.column in renames else rule for rule in old_rules]
    added_rules = new_rules.difference(old_rules)
    edited_keys = {(rule.column, rule.condition) for rule in added_rules}
    # Some of a column's rules may have moved to another column.
    moved_keys = {(rule.condition, rule.concepts) for rule in added_rules}
    unchanged_count, removed_indices = 0, []
    for index, rule in enumerate(old_rules):
        if rule in new_rules or (rule.condition, rule.concepts) in moved_keys:
            unchanged_count += 1
        elif (rule.column, rule.condition) not in edited_keys:
            removed_indices.append(index)
    return RuleChange(len(old_rules), unchanged_count, removed_indices, renames)


def _list_rule_identities(rule_table: pl.DataFrame) -> list[_RuleIdentity]:
    concept_fields = [name for name in rule_table.columns if name.endswith("_concept_id")]
    concept_fields = [name for name in concept_fields if not name.endswith("_type_concept_id")]
    return [
        _RuleIdentity(
            row["column"],
            (row["value"], row[IS_FALLBACK_RULE_COLUMN]),
            frozenset((name, row[name]) for name in concept_fields if row[name]),
        )
        for row in rule_table.with_columns(pl.col("column").str.to_lowercase()).rows(named=True)
    ]


def _find_renamed_columns(old_rules: set[_RuleIdentity], new_rules: set[_RuleIdentity]) -> dict[str, str]:
    """Map each column that is no longer in the rules to the added column that has the most of its rules."""
    old_columns, new_columns = {rule.column for rule in old_rules}, {rule.column for rule in new_rules}
    added_columns = defaultdict(list)
    for rule in new_rules:
        if rule.column and rule.column not in old_columns:
            added_columns[rule.condition, rule.concepts].append(rule.column)
    shared_rule_counts = Counter(
        (rule.column, added_column)
        for rule in old_rules
        if rule.column and rule.column not in new_columns
        for added_column in added_columns.get((rule.condition, rule.concepts), ())
    )
    renames: dict[str, str] = {}
    for old_name, new_name in sorted(shared_rule_counts, key=lambda pair: (-shared_rule_counts[pair], pair)):
        if old_name not in renames and new_name not in renames.values():
            renames[old_name] = new_name
    return renames
