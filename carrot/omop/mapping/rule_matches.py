"""Finds the records that each rule group produces from one batch, and the values of their fields."""

from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from carrot.arrays import Indices, Mask, expand_ranges
from carrot.omop.mapping.code_table import CodeMatches
from carrot.omop.mapping.column_cache import ColumnCache
from carrot.omop.mapping.plan import (
    CodedLookup,
    FieldSource,
    FirstValue,
    LinkedDomain,
    MaskedCopy,
    MatcherSet,
    RuleMatcher,
    TablePlan,
    TargetColumn,
)
from carrot.omop.mapping.row_records import NO_RECORD, RowRecords
from carrot.omop.rules.model import CodeLookup, ColumnExpression, ConditionFlag, JoinedColumns
from carrot.omop.state.parts import pack_row_links


@dataclass(frozen=True)
class RuleMatches:
    """The records that one matcher produces. Each has the index of its row in the batch, and of its rule."""

    matcher: RuleMatcher
    row_indices: Indices
    rule_indices: Indices
    # Both by record: its target in the matcher's main lookup, and its row link for each field that has one.
    target_indices: Indices | None = None
    row_links: dict[str, Indices] = field(default_factory=dict)

    def filter_rows(self, row_mask: Mask) -> RuleMatches:
        """Return the records of the rows that are true in `row_mask`, which covers the whole batch."""
        is_selected = row_mask[self.row_indices]
        return RuleMatches(
            self.matcher,
            self.row_indices[is_selected],
            self.rule_indices[is_selected],
            None if self.target_indices is None else self.target_indices[is_selected],
            {name: links[is_selected] for name, links in self.row_links.items()},
        )


class RowMatcher:
    """Applies the matchers of one `MatcherSet` of `plan` to a batch."""

    def __init__(self, columns: ColumnCache, records: RowRecords, plan: TablePlan, matcher_set: MatcherSet) -> None:
        self._columns, self._records, self._plan = columns, records, plan
        start = matcher_set.dates.get(plan.table.start_date_field)
        self._date = start.expression if start else None

    def match_rows(self, matcher: RuleMatcher) -> RuleMatches:
        """Return the records of `matcher`, in row order."""
        if matcher.linked_table:
            return self._match_derivation_links(matcher)
        matches = (
            self._match_targets(matcher, matcher.main_lookup) if matcher.main_lookup else self._match_values(matcher)
        )
        for expression in matcher.skip_if_empty:
            matches = matches.filter_rows(np.asarray(self._columns.get_text(expression).is_valid()))
        if derivation := matcher.derivation:
            has_source = self._records.find_first_records((derivation.table,)).table_indices != NO_RECORD
            matches = matches.filter_rows(has_source & ~self._columns.match_condition(derivation.excluded))
        for name, table_names in matcher.row_links.items():
            table_indices, ordinals = self._records.find_first_records(table_names)
            matches = matches.filter_rows(table_indices != NO_RECORD)
            targets = np.array(list(map(self._get_target_index, table_names))).take(table_indices[matches.row_indices])
            links = pack_row_links(targets, ordinals.take(matches.row_indices))
            matches = replace(matches, row_links=matches.row_links | {name: links})
        return matches

    def match_codes(self, lookup: CodeLookup) -> CodeMatches:
        """Return the targets of each row's code."""
        return self._columns.match_codes(lookup, self._date)

    def take_values(self, source: FieldSource | None, matches: RuleMatches) -> pa.Array:
        """Return what `source` gives each record: text, or the integers of a lookup. None gives nulls."""
        columns, indices = self._columns, matches.row_indices
        match source:
            case None:
                return pa.nulls(len(indices), pa.string())
            case ColumnExpression():
                return columns.get_text(source).take(indices)
            case CodedLookup():
                return source.values_by_code.take(columns.encode_column(source.expression)[indices])
            case MaskedCopy():
                is_masked = source.is_masked.take(columns.encode_column(source.expression)[indices])
                return pc.if_else(is_masked, None, columns.get_text(source.expression).take(indices))
            case TargetColumn():
                codes, is_main = self.match_codes(source.lookup), source.lookup == matches.matcher.main_lookup
                targets = matches.target_indices if is_main else codes.first_targets.take(indices)
                return codes.targets.get_column(source.name).take(targets)
            case FirstValue():
                return pc.coalesce(*unify_types([self.take_values(option, matches) for option in source]))
            case LinkedDomain():
                table_indices, _ = self._records.find_first_records(source.tables)
                return pa.array(source.domains).take(table_indices[indices])
            case ConditionFlag():
                return pc.if_else(
                    columns.match_condition(source.condition)[indices], source.if_matched, source.otherwise
                )
            case JoinedColumns():
                return columns.join_values([(name, ColumnExpression(name)) for name in source.columns], ", ").take(
                    indices
                )

    def _match_values(self, matcher: RuleMatcher) -> RuleMatches:
        row_count = len(self._columns.row_numbers)
        codes = (
            self._columns.encode_column(matcher.match_column) if matcher.match_column else np.zeros(row_count, np.uint8)
        )
        if matcher.has_single_matches:
            row_indices = np.flatnonzero(matcher.has_rules.take(codes))
            offsets = matcher.rule_offsets.take(codes.take(row_indices))
        else:
            # Each row is repeated once for each of its rules, whose offsets are consecutive.
            counts = matcher.rule_counts.take(codes)
            row_indices = np.arange(row_count).repeat(counts)
            offsets = expand_ranges(matcher.rule_offsets.take(codes), counts)
        return RuleMatches(matcher, row_indices, matcher.rule_indices.take(offsets))

    def _match_targets(self, matcher: RuleMatcher, lookup: CodeLookup) -> RuleMatches:
        """Return a record of the matcher's only rule for each target that belongs in the plan's table."""
        codes = self.match_codes(lookup)
        indices = codes.select_table(self._plan.table.name)
        rule_indices = matcher.rule_indices.repeat(len(indices))
        return RuleMatches(matcher, codes.row_indices.take(indices), rule_indices, codes.target_indices.take(indices))

    def _match_derivation_links(self, matcher: RuleMatcher) -> RuleMatches:
        """Return two records for each pair of a derived record and its source: one for each direction."""
        assert matcher.derivation, "only a derived table has links to its source"
        pairs = self._records.pair_records(matcher.derivation.table, matcher.linked_table)
        sources = pack_row_links(self._get_target_index(matcher.derivation.table), pairs.source_ordinals)
        derived = pack_row_links(self._get_target_index(matcher.linked_table), pairs.derived_ordinals)
        links = {"fact_id_1": np.column_stack([sources, derived]), "fact_id_2": np.column_stack([derived, sources])}
        rule_indices = np.tile(matcher.rule_indices, len(sources))
        return RuleMatches(
            matcher, pairs.row_indices.repeat(2), rule_indices, None, {name: links[name].ravel() for name in links}
        )

    def _get_target_index(self, table_name: str) -> int:
        assert self._plan.links, "the compiler lists the targets of all row links"
        return [name for name, _ in self._plan.links.row_targets].index(table_name)


def unify_types(arrays: list[pa.Array]) -> list[pa.Array]:
    """Return `arrays`, as text if their types differ."""
    return arrays if len({array.type for array in arrays}) == 1 else [array.cast(pa.string()) for array in arrays]
