"""Builds the records of one batch: matches rows with rules, rejects invalid rows, and fills the fields."""

from functools import partial

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from carrot.arrays import Indices, Mask, stable_argsort, take_rows
from carrot.omop.cdm import CdmTable, is_required_reference
from carrot.omop.mapping.code_table import IMPLIED_COLUMNS, OTHER_DOMAIN_REASON, SEVERAL_TARGETS_REASON
from carrot.omop.mapping.column_cache import ColumnCache
from carrot.omop.mapping.diagnostics import EMPTY_FIELD_REASON, NO_PERSON_ID_REASON, RowLog
from carrot.omop.mapping.plan import (
    DAYS_SUPPLY_FIELD,
    FieldSource,
    FirstValue,
    MatcherSet,
    TablePlan,
    TargetColumn,
    get_source_column,
)
from carrot.omop.mapping.record_dates import RecordDates, find_placeholder_dates
from carrot.omop.mapping.row_records import RowRecords
from carrot.omop.mapping.rule_matches import RowMatcher, RuleMatches, unify_types
from carrot.omop.mapping.value_converter import (
    NO_FIELD,
    VALID_RANGES,
    RecordOrigin,
    ValueConverter,
    ValueLoss,
    fill_units,
    parse_integers,
)
from carrot.omop.rules.model import RESULT_FIELD, ColumnExpression, LookupRole
from carrot.omop.state.parts import KEY_COLUMN, OPEN_END_COLUMN, ROW_LINK_FIELD, build_part_batch, list_key_columns

ARROW_TIMESTAMP = pa.timestamp("ms")


class RecordBuilder:
    """Builds the records of one batch for each CDM table, and logs rows to `rejects` and `warnings`."""

    def __init__(self, columns: ColumnCache, converter: ValueConverter, rejects: RowLog, warnings: RowLog) -> None:
        self._columns, self._converter = columns, converter
        self._rejects, self._warnings = rejects, warnings
        self._row_count = len(columns.row_numbers)
        self._records = RowRecords(columns.row_numbers)
        # The rows that matched a rule, including those that were then rejected.
        self.is_matched = np.zeros(self._row_count, bool)
        columns.encode_listed_columns()

    def map_table_rows(self, plan: TablePlan) -> pa.RecordBatch | None:
        """Return the records for `plan.table` as a batch of its part, in row order, or None if there are none."""
        results = [self._map_matcher_set(plan, matcher_set) for matcher_set in plan.matcher_sets]
        batches = [batch for batch in results if batch is not None]
        if not batches:
            return None
        batch = pa.concat_batches(batches).sort_by("row") if len(batches) > 1 else batches[0]
        self._records.add_batch(plan, batch)
        return batch

    def _map_matcher_set(self, plan: TablePlan, matcher_set: MatcherSet) -> pa.RecordBatch | None:
        row_matcher = RowMatcher(self._columns, self._records, plan, matcher_set)
        all_matches = [row_matcher.match_rows(matcher) for matcher in matcher_set.matchers]
        if plan.is_conditional and not any(len(matches.row_indices) for matches in all_matches):
            return None
        if plan.table.name == "death":
            is_dead = ~find_placeholder_dates(self._columns, matcher_set.dates[plan.table.start_date_field].expression)
            all_matches = [matches.filter_rows(is_dead) for matches in all_matches]
        if KEY_COLUMN in matcher_set.content_keys:
            has_content = np.asarray(self._take_key(matcher_set, KEY_COLUMN, np.arange(self._row_count)).is_valid())
            all_matches = [matches.filter_rows(has_content) for matches in all_matches]
        is_matched = self._get_row_mask(all_matches)
        self.is_matched |= is_matched

        is_accepted = is_matched.copy()
        reject = partial(self._reject_rows, is_accepted)
        person_ids = self._columns.get_person_ids(matcher_set.person)
        if matcher_set.person and person_ids.null_count:
            reject(person_ids.is_null().to_numpy(False), matcher_set.person.column, NO_PERSON_ID_REASON)
        # Warnings are deferred, because a row that a later check rejects gets none.
        warnings: list[tuple[Mask, str, str]] = []
        dates = RecordDates(self._columns, plan.table, matcher_set, reject, lambda *warning: warnings.append(warning))
        self._reject_empty_fields(plan.table, row_matcher, all_matches, is_accepted)
        self._reject_empty_references(plan, matcher_set, is_accepted)
        if not is_accepted.any():
            return None
        if not np.array_equal(is_accepted, is_matched):
            all_matches = [matches.filter_rows(is_accepted) for matches in all_matches]
        for has_warning, column, reason in warnings:
            self._warnings.add_rows(self._columns.row_numbers[is_accepted & has_warning], column, reason)

        for matches in all_matches:
            self._report_losses(plan.table, row_matcher, matches)
        indices = np.flatnonzero(is_accepted)
        record_counts, fields = self._build_record_fields(plan, row_matcher, all_matches, indices)
        days_supply = _get_days_supply(plan, record_counts, fields)
        row_columns = {"row": pa.array(self._columns.row_numbers[indices]), "person": take_rows(person_ids, indices)}
        for name in dict.fromkeys(plan.date_columns.values()):
            if field := matcher_set.dates.get(name):
                row_columns[name] = dates.take_field(field, indices, days_supply)
            else:
                is_text = any(other.dates[name].is_verbatim for other in plan.matcher_sets if name in other.dates)
                row_columns[name] = pa.nulls(len(indices), pa.string() if is_text else ARROW_TIMESTAMP)
        if plan.has_separate_end:
            row_columns[OPEN_END_COLUMN] = pa.array(
                dates.find_empty_rows(matcher_set.get_separate_ends(plan.table), indices)
            )
        for name in list_key_columns(plan.key_column, plan.references):
            if name not in plan.key_aliases:
                row_columns[name] = self._take_key(matcher_set, name, indices)
        return build_part_batch(row_columns, record_counts, fields)

    def _take_key(self, matcher_set: MatcherSet, name: str, indices: Indices) -> pa.Array:
        """Return the value of the part's key column `name` for the rows at `indices`."""
        columns = [
            take_rows(self._columns.get_text(expression), indices) for expression in matcher_set.keys.get(name, ())
        ]
        keys = _join_key(columns) if columns else pa.nulls(len(indices), pa.string())
        if keys.null_count and (content_key := matcher_set.content_keys.get(name)):
            return pc.coalesce(keys, self._columns.join_values(content_key.values, "|").take(indices))
        return keys

    def _report_losses(self, table: CdmTable, row_matcher: RowMatcher, matches: RuleMatches) -> None:
        """Report the unmapped details, the targets with no record, and the values that `table` has no field for."""
        for lookup in matches.matcher.code_lookups:
            codes = row_matcher.match_codes(lookup)
            if lookup.role == LookupRole.DETAIL:
                self._columns.record_code_use(lookup, codes, matches.row_indices)
            if codes.targets.is_incomplete.any():
                is_incomplete = codes.targets.is_incomplete.take(codes.first_targets.take(matches.row_indices))
                reason = SEVERAL_TARGETS_REASON if lookup.takes_first_target else OTHER_DOMAIN_REASON
                self._warnings.add_rows(
                    self._columns.row_numbers[matches.row_indices[is_incomplete]], lookup.column, reason
                )
        if (main_lookup := matches.matcher.main_lookup) and matches.target_indices is not None:
            targets = row_matcher.match_codes(main_lookup).targets
            for name in set(IMPLIED_COLUMNS) - table.fields.keys():
                values = targets.get_column(name)
                if values.null_count < len(values) and (count := pc.count(values.take(matches.target_indices)).as_py()):
                    self._converter.loss_counts[ValueLoss(NO_FIELD, main_lookup.column, table.name)] += count
        for column in set(matches.matcher.unstored_columns.values()):
            has_value = np.asarray(self._columns.get_text(ColumnExpression(column)).is_valid())
            if count := int(np.count_nonzero(has_value.take(matches.row_indices))):
                self._converter.loss_counts[ValueLoss(NO_FIELD, column, table.name)] += count

    def _get_row_mask(self, all_matches: list[RuleMatches]) -> Mask:
        has_records = np.zeros(self._row_count, bool)
        for matches in all_matches:
            has_records[matches.row_indices] = True
        return has_records

    def _reject_rows(self, is_accepted: Mask, is_invalid: Mask, column: str, reason: str) -> None:
        """Log the rows that are invalid and still accepted, and clear them in `is_accepted`."""
        self._rejects.add_rows(self._columns.row_numbers[is_accepted & is_invalid], column, reason)
        is_accepted &= ~is_invalid

    def _reject_empty_fields(
        self, table: CdmTable, row_matcher: RowMatcher, all_matches: list[RuleMatches], is_accepted: Mask
    ) -> None:
        for matches in all_matches:
            for name, source in matches.matcher.field_sources.items():
                field = table.fields[name]
                if not field.is_required or name.endswith("_concept_id") or table.name == "person":
                    continue
                values = pl.Series(row_matcher.take_values(source, matches))
                values = parse_integers(values) if field.data_type == "integer" else values
                is_empty = np.zeros(self._row_count, bool)
                is_empty[matches.row_indices[values.is_null().to_numpy()]] = True
                self._reject_rows(is_accepted, is_empty, get_source_column(source), EMPTY_FIELD_REASON.format(name))

    def _reject_empty_references(self, plan: TablePlan, matcher_set: MatcherSet, is_accepted: Mask) -> None:
        for name in plan.references:
            if is_required_reference(plan.table.name, name) and name not in matcher_set.content_keys:
                for expression in matcher_set.keys.get(name, ()):
                    is_empty = self._columns.get_text(expression).is_null().to_numpy(False)
                    self._reject_rows(is_accepted, is_empty, expression.column, EMPTY_FIELD_REASON.format(name))
            elif is_required_reference(plan.table.name, name):
                is_empty = self._take_key(matcher_set, name, np.arange(self._row_count)).is_null().to_numpy(False)
                self._reject_rows(is_accepted, is_empty, "", EMPTY_FIELD_REASON.format(name))

    def _build_record_fields(
        self, plan: TablePlan, row_matcher: RowMatcher, all_matches: list[RuleMatches], accepted_indices: Indices
    ) -> tuple[Indices, dict[str, pa.Array]]:
        """Return the record count of each accepted row, and the fields of all records, sorted by row."""
        row_indices = np.concatenate([matches.row_indices for matches in all_matches])
        record_counts = np.bincount(row_indices)[accepted_indices]
        order = stable_argsort(row_indices) if len(all_matches) > 1 else None

        def sort_by_row(chunks: list[pa.Array]) -> pa.Array:
            return chunks[0] if order is None else pa.concat_arrays(unify_types(chunks)).take(order)

        def take_field(sources: list[FieldSource | None]) -> pa.Array:
            return sort_by_row(list(map(row_matcher.take_values, sources, all_matches, strict=True)))

        fields = {"rule": sort_by_row([pa.array(matches.rule_indices) for matches in all_matches])}
        # Fields with the same sources share one array.
        texts: dict[object, pa.Array] = {}
        for name in plan.copied_fields:
            pairs = [_split_implied_number(matches.matcher.field_sources.get(name)) for matches in all_matches]
            row_sources, implied_sources = map(list, zip(*pairs, strict=True))
            key = tuple(source if isinstance(source, ColumnExpression) else id(source) for source in row_sources)
            if key not in texts:
                texts[key] = take_field(row_sources)
            text, is_mixed = texts[key], None
            if any(name in matcher.mixed_value_fields for matcher in plan.matchers):
                flags = [
                    pa.repeat(name in item.matcher.mixed_value_fields, len(item.row_indices)) for item in all_matches
                ]
                is_mixed = np.asarray(sort_by_row(flags))
                if name != RESULT_FIELD and RESULT_FIELD in fields:
                    text = pc.if_else(pc.and_(is_mixed, fields[RESULT_FIELD].is_valid()), None, text)
            sources = [(source, matches.row_indices) for source, matches in zip(row_sources, all_matches, strict=True)]
            locate_records = partial(self._locate_records, sources, order)
            converted = self._converter.convert_field(
                plan.table, plan.table.fields[name], text, locate_records, is_mixed
            )
            if any(implied_sources):
                converted[name] = pc.if_else(text.is_null(), take_field(implied_sources), converted[name])
            for target, values in converted.items():
                # An operator in the source value, as in `<5`, takes precedence over an operator from the rules.
                fields[target] = pc.coalesce(values, fields[target]) if target in fields else values
        for name in plan.links.row_fields if plan.links else ():
            links = [
                pa.array(item.row_links.get(name, [None] * len(item.row_indices)), pa.int64()) for item in all_matches
            ]
            fields[ROW_LINK_FIELD.format(name)] = sort_by_row(links)
        return record_counts, fill_units(plan, fields)

    def _locate_records(
        self, sources: list[tuple[FieldSource | None, Indices]], order: Indices | None, record_mask: Mask
    ) -> list[RecordOrigin]:
        """Return where one field of the records in `record_mask` comes from, for each matcher.

        Args:
            sources: For each matcher, its source of that field and the row indices of its records.
            order: The permutation that sorted the concatenated records by row. `record_mask` is in sorted order.
        """
        records = np.flatnonzero(record_mask) if order is None else np.sort(order[record_mask])
        ends = np.cumsum([len(row_indices) for _, row_indices in sources])
        records_by_matcher = np.split(records, records.searchsorted(ends[:-1]))
        origins = []
        for (source, row_indices), end, selected in zip(sources, ends, records_by_matcher, strict=True):
            if source and len(selected):
                # The index is negative: it counts back from the end of the matcher's records.
                first_row = self._columns.row_numbers[row_indices[selected[0] - end]]
                origins.append(RecordOrigin(int(first_row), get_source_column(source), len(selected)))
        return origins


def _split_implied_number(source: FieldSource | None) -> tuple[FieldSource | None, FieldSource | None]:
    """Separate a row's own value from the number that a concept map gives, which the file's decimal mark must skip."""
    row_source, last_source = source if isinstance(source, FirstValue) else (None, source)
    is_implied = isinstance(last_source, TargetColumn) and last_source.name == RESULT_FIELD
    return (row_source, last_source) if is_implied else (source, None)


def _join_key(columns: list[pa.Array]) -> pa.Array:
    """Join several columns with `|`, escaping `|` and backslash. Any null gives a null."""
    if len(columns) == 1:
        return columns[0]
    escaped = (pc.replace_substring(values, "\\", "\\\\") for values in columns)
    return pc.binary_join_element_wise(*(pc.replace_substring(values, "|", "\\|") for values in escaped), "|")


def _get_days_supply(plan: TablePlan, record_counts: Indices, fields: dict[str, pa.Array]) -> pl.Series | None:
    """Return the `days_supply` of each row's first record, or None if the rules do not fill that field."""
    sources = [fields[DAYS_SUPPLY_FIELD]] if DAYS_SUPPLY_FIELD in fields else []
    if DAYS_SUPPLY_FIELD in plan.rule_table.column_names:
        sources.append(plan.rule_table[DAYS_SUPPLY_FIELD].take(fields["rule"]))
    if not sources:
        return None
    first_records = record_counts.cumsum() - record_counts
    frame = pl.DataFrame({str(index): source.take(first_records) for index, source in enumerate(sources)})
    # `format_level: 0` leaves the field as text.
    candidates = [pl.col(name).cast(pl.Int32, strict=False) for name in frame.columns]
    valid_days = (pl.when(days.is_between(*VALID_RANGES[DAYS_SUPPLY_FIELD])).then(days) for days in candidates)
    return frame.select(pl.coalesce(valid_days)).to_series()
