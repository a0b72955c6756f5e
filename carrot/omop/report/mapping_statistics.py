"""Computes the report page's figures about the mapping: row counts, rejections, unmapped values and rule usage.

They come from the output's state directory, not from the published tables.
"""

from collections import Counter
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np
import polars as pl

from carrot.arrays import Indices, Mask
from carrot.engine.context import Context
from carrot.omop.cdm import EVENT_TABLES, PER_PERSON_TABLES
from carrot.omop.ids.person_registry import PersonRegistry
from carrot.omop.mapping.compiled_rules import CompiledRules
from carrot.omop.mapping.diagnostics import UNMAPPED_SCHEMA
from carrot.omop.publish.reports import get_or_count_records_with_concept
from carrot.omop.report.small_cell_suppression import MIN_REPORTED_COUNT, RoundedCount
from carrot.omop.resolve.resolved_part import ResolvedPart, get_or_create_resolved_parts
from carrot.omop.state.catalog import SourceFile
from carrot.omop.state.store import ContentStore
from carrot.omop.state.stored_names import IS_FALLBACK_RULE_COLUMN
from carrot.omop.task import OmopTask

MAX_LISTED_VALUES = 30
# Output format: the columns of unused_rules.tsv.
RULE_KEY_SCHEMA = pl.Schema({**dict.fromkeys(("file", "column", "table", "value"), pl.String), "concept_id": pl.Int32})
RULE_KEY_COLUMNS = RULE_KEY_SCHEMA.names()

# The published source files, by the name that the rules use for their source table.
type SourcesByTable = dict[str, list[SourceFile]]


class RowFlow(NamedTuple):
    """What happened to the rows of one source table, or of all source tables together."""

    file: str
    read: RoundedCount
    mapped: RoundedCount
    unmatched: RoundedCount
    rejected: RoundedCount
    excluded: RoundedCount
    filtered: RoundedCount
    duplicates: RoundedCount
    # For a table with one row per person, this counts distinct people.
    records_by_table: dict[str, RoundedCount]
    event_records: RoundedCount
    records_with_concept: RoundedCount


class RejectionCount(NamedTuple):
    """The number of rows that were rejected for one reason."""

    file: str
    column: str
    reason: str
    row_count: RoundedCount


class UnmappedValueCount(NamedTuple):
    """A source value that no rule maps, and the number of times that it occurs."""

    file: str
    column: str
    value: str
    hint: str
    occurrence_count: RoundedCount


class RareRuleCount(NamedTuple):
    """The number of rules that produced records for fewer than `MIN_REPORTED_COUNT` people, or for none.

    It omits the rules' concepts, values and columns, since each of those can name a rare diagnosis.
    """

    file: str
    table: str
    rare_count: int
    rule_count: int


class MappingSummary(NamedTuple):
    """All mapping figures of one output."""

    flows: list[RowFlow]
    total: RowFlow
    rejections: list[RejectionCount]
    unmapped_values: list[UnmappedValueCount]
    # The result of `count_people_by_rule`. It is not safe to share.
    rule_usage: pl.DataFrame


def summarize_mapping(task: OmopTask, context: Context) -> MappingSummary:
    """Compute the mapping figures for the source files whose records are published in the output of `task`."""
    store, catalog = ContentStore(task.get_state(context).create_store_directory()), task.load_catalog(context)
    registry, rule_sets = PersonRegistry(store, catalog.registry_file), task.load_rules(context)
    names_by_key = {key: name for rules in rule_sets for key, (name, _) in rules.summary.sources.items()}
    sources: SourcesByTable = {}
    parts: dict[str, list[ResolvedPart]] = {}
    for dump in catalog.dumps:
        for table_key, source in dump.iter_table_sources():
            if source.counts and (source.is_present or task.options.write_mode == "a"):
                name = names_by_key.get(table_key, source.file)
                sources.setdefault(name, []).append(source)
                source_parts = get_or_create_resolved_parts(store, dump, source)
                parts.setdefault(name, []).extend(part for part in source_parts if part.state.person_day_keys_file)
    return MappingSummary(
        [_build_flow(file, sources[file], parts[file], registry.is_valid_person) for file in sources],
        _build_flow(
            "All files", list(chain(*sources.values())), list(chain(*parts.values())), registry.is_valid_person
        ),
        _count_rejections(sources),
        _find_common_unmapped_values(store, sources, registry),
        count_people_by_rule(rule_sets, parts, registry.is_valid_person),
    )


def _build_flow(file: str, sources: list[SourceFile], parts: list[ResolvedPart], is_valid_person: Mask) -> RowFlow:
    record_counts: Counter[str] = Counter()
    for source in sources:
        record_counts.update({table: state.published_count for table, state in source.part_states.items()})
    for table in PER_PERSON_TABLES:
        # Several parts may each have a record for the same person.
        table_parts = [resolved for resolved in parts if resolved.part.table == table]
        if table in record_counts and len(table_parts) > 1:
            record_counts[table] = min(record_counts[table], _count_people(table_parts, is_valid_person))
    event_parts = [resolved for resolved in parts if resolved.part.table in EVENT_TABLES]
    source_counts = [source.counts for source in sources if source.counts]
    return RowFlow(
        file,
        read=RoundedCount.from_exact(sum(source.mapping_result.rows_read for source in sources)),
        mapped=RoundedCount.from_exact(sum(counts.rows_mapped for counts in source_counts)),
        unmatched=RoundedCount.from_exact(sum(counts.rows_unmatched for counts in source_counts)),
        rejected=RoundedCount.from_exact(sum(counts.rows_rejected for counts in source_counts)),
        excluded=RoundedCount.from_exact(sum(counts.rows_excluded for counts in source_counts)),
        filtered=RoundedCount.from_exact(sum(source.mapping_result.rows_filtered for source in sources)),
        duplicates=RoundedCount.from_exact(sum(counts.duplicate_count for counts in source_counts)),
        records_by_table={table: RoundedCount.from_exact(count) for table, count in record_counts.items() if count},
        event_records=RoundedCount.from_exact(sum(record_counts[table] for table in EVENT_TABLES)),
        records_with_concept=RoundedCount.from_exact(sum(map(get_or_count_records_with_concept, event_parts))),
    )


def _count_people(parts: list[ResolvedPart], is_valid_person: Mask) -> int:
    """Count the distinct people who have a published record in `parts`."""
    has_record = np.zeros(len(is_valid_person), bool)
    for part in parts:
        for records in part.reader.read_batches([]):
            has_record[part.load_person_indices(records)[part.is_included(records)]] = True
    return int(np.count_nonzero(has_record & is_valid_person))


def _count_rejections(sources: SourcesByTable) -> list[RejectionCount]:
    """Count the rejected rows by file, column and reason, with the largest count first."""
    row_counts: Counter[tuple[str, str, str]] = Counter()
    for file, table_sources in sources.items():
        for source in table_sources:
            for column, reason, count in source.counts.reject_causes if source.counts else ():
                row_counts[file, column, reason] += count
    # A column's name can be a diagnosis, so it is omitted from a cause that few rows have.
    reportable_counts: Counter[tuple[str, str, str]] = Counter()
    for (file, column, reason), count in row_counts.items():
        if count > 0:
            reportable_counts[file, column if count >= MIN_REPORTED_COUNT else "", reason] += count
    causes = sorted(reportable_counts)
    rejections = [RejectionCount(*cause, RoundedCount.from_exact(reportable_counts[cause])) for cause in causes]
    return sorted(rejections, key=lambda rejection: rejection.row_count, reverse=True)


def _find_common_unmapped_values(
    store: ContentStore, sources: SourcesByTable, registry: PersonRegistry
) -> list[UnmappedValueCount]:
    """Return the most frequent unmapped values that `MIN_REPORTED_COUNT` people share and that are not person ids."""
    frames = [
        store.load_table(source.mapping_result.unmapped_file).with_columns(file=pl.lit(file))
        for file, table_sources in sources.items()
        for source in table_sources
        if source.mapping_result.unmapped_file
    ]
    if not frames:
        return []
    keys = ["file", "column", "value"]
    values = pl.concat([*frames, UNMAPPED_SCHEMA.to_frame()], how="diagonal").drop_nulls("value")
    # Only the ids of registered people count: five misspellings of one person's id are not five people.
    samples = values.select(*keys, "people").explode("people").unique()
    samples = samples.filter(pl.col("people").is_in(registry.source_ids.filter(registry.is_valid_person).implode()))
    common_values = samples.group_by(keys).len().filter(pl.col("len") >= MIN_REPORTED_COUNT)
    # A hint ends with a rule's quoted value, which is removed because few people may have it.
    redacted_hint = pl.max("hint").str.replace(r"(?s) '.*", " a mapped value").fill_null("")
    totals = values.join(common_values, keys, "semi").group_by(keys).agg(redacted_hint, pl.sum("count"))
    totals = totals.filter(~pl.col("value").str.to_lowercase().is_in(registry.source_ids.str.to_lowercase().implode()))
    totals = totals.sort("count", *keys, descending=[True, False, False, False])
    return [
        UnmappedValueCount(file, column, value, hint, RoundedCount.from_exact(count))
        for file, column, value, hint, count in totals.head(MAX_LISTED_VALUES).rows()
    ]


def count_people_by_rule(
    rule_sets: list[CompiledRules], parts_by_file: dict[str, list[ResolvedPart]], is_valid_person: Mask
) -> pl.DataFrame:
    """Return `RULE_KEY_COLUMNS` for each user-defined rule, with a column `people`.

    `people` is a lower bound on the number of people for whom the rule produced a published record, and is 0 only if
    there are none. Each person sets one bit in a 64-bit mask per rule, and `people` is the number of bits set.
    A record that has no person, such as a provider, counts as one.

    Args:
        parts_by_file: The parts, by the name that the rules use for their source table.
    """
    rule_frames = [
        _select_rule_keys(plan.name, table_plan.table.name, pl.DataFrame(table_plan.rule_table))
        for rules in rule_sets
        for plan in rules.plans.values()
        for table_plan in plan.table_plans
    ]
    rule_keys = pl.concat([RULE_KEY_SCHEMA.to_frame(), *rule_frames]).drop_nulls("column").unique(maintain_order=True)
    bit_frames = [RULE_KEY_SCHEMA.to_frame().with_columns(bits=pl.lit(0, pl.UInt64))]
    for file, parts in parts_by_file.items():
        bit_frames += _compute_person_bits(file, parts, is_valid_person)
    person_count = pl.col("bits").bitwise_or().bitwise_count_ones()
    counts = pl.concat(bit_frames).group_by(RULE_KEY_COLUMNS).agg(people=person_count)
    usage = rule_keys.join(counts, RULE_KEY_COLUMNS, "left", nulls_equal=True, maintain_order="left")
    return usage.with_columns(pl.col("people").fill_null(0))


def _compute_person_bits(file: str, parts: list[ResolvedPart], is_valid_person: Mask) -> Iterator[pl.DataFrame]:
    """Yield the rule keys of each distinct rule table in `parts`, with each rule's person mask in the column `bits`."""
    rules_and_bits: dict[tuple[str, str], tuple[pl.DataFrame, Indices]] = {}
    for resolved in parts:
        if (key := (resolved.part.table, resolved.part.rules_file)) not in rules_and_bits:
            rules = _select_rule_keys(file, resolved.part.table, resolved.reader.rule_table)
            rules_and_bits[key] = rules, np.zeros(len(rules), np.uint64)
        rules, bits = rules_and_bits[key]
        is_user_rule = rules["column"].is_not_null().to_numpy()
        for records in resolved.reader.read_batches([]):
            # The page only needs to know which rules are rare, so stop reading once none is.
            if (np.bitwise_count(bits[is_user_rule]) >= MIN_REPORTED_COUNT).all():
                break
            is_published = resolved.is_included(records)
            if resolved.part.has_person:
                person_indices = resolved.load_person_indices(records)
                is_published &= is_valid_person.take(person_indices)
            else:
                person_indices = np.arange(len(records)) + records.first_record
            person_bits = np.uint64(1) << (person_indices[is_published] & 63).astype(np.uint64)
            np.bitwise_or.at(bits, records.rule_indices[is_published], person_bits)
    return (rules.with_columns(bits=bits) for rules, bits in rules_and_bits.values())


def _select_rule_keys(file: str, table: str, rules: pl.DataFrame) -> pl.DataFrame:
    """Return `RULE_KEY_COLUMNS` for `rules`. `column` is null for the fallback rules that carrot adds itself."""
    concept_ids = [
        pl.when(pl.col(name) != 0).then(name)
        for name in rules.columns
        if name.endswith("_concept_id") and not name.endswith("_type_concept_id")
    ]
    is_user_rule = ~pl.col(IS_FALLBACK_RULE_COLUMN).cast(pl.Int8).cast(pl.Boolean)
    return rules.with_columns(
        file=pl.lit(file),
        column=pl.when(is_user_rule).then("column"),
        table=pl.lit(table),
        concept_id=pl.coalesce(*concept_ids, pl.lit(None, pl.Int32)),
    ).select(RULE_KEY_COLUMNS)


def count_rare_rules(rule_usage: pl.DataFrame) -> list[RareRuleCount]:
    """Count the rare rules in a result of `count_people_by_rule`, for each file and table that has any."""
    counts = rule_usage.group_by("file", "table", maintain_order=True).agg(
        rare_count=(pl.col("people") < MIN_REPORTED_COUNT).sum(), rule_count=pl.len()
    )
    return [RareRuleCount(*row) for row in counts.filter(pl.col("rare_count") > 0).rows()]
