"""Defines the events of each table of intervals: condition eras, drug eras and observation periods."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial

import numpy as np
import polars as pl

from carrot.arrays import Indices, Mask, expand_ranges
from carrot.omop.cdm import EVENT_TABLES, PERIOD_TABLE, CdmTable
from carrot.omop.resolve.intervals import EventBatch, EventSource, IntervalSpec
from carrot.omop.resolve.observation_bounds import get_end_days, list_end_columns, to_epoch_days
from carrot.omop.resolve.resolved_part import ResolvedPart, extract_person_indices, pack_person_day_keys
from carrot.omop.resolve.resolver import Resolution
from carrot.omop.state.catalog import format_output_file_label
from carrot.omop.state.parts import PartBatch
from carrot.omop.state.store import ContentStore
from carrot.omop.state.stored_names import PERSON_INDEX_COLUMN, FileSuffix

# For each table of eras, the table whose records it merges.
ERA_SOURCES = {"condition_era": "condition_occurrence", "drug_era": "drug_exposure"}
MAX_ERA_GAP_DAYS = 30
NO_CONCEPT = np.zeros(1, np.int32)
# The concept of a period that the rules give. It tells such a period from an event, which has `NO_CONCEPT`.
MAPPED_PERIOD_CONCEPT = 1
PERIOD_TYPE_FIELD = "period_type_concept_id"
# More days than lie between any two dates.
UNLIMITED_GAP = 4_000_000
# Stored format: the key of the merged deaths among the inputs of observation periods.
DEATHS_INPUT_KEY = "deaths"

# Yields the events of a part for the persons in a mask.
type EventReader = Callable[[ResolvedPart, Mask], Iterator[EventBatch]]


def build_condition_era_spec(table: CdmTable, resolution: Resolution) -> IntervalSpec:
    """Return the spec of `condition_era`. `table` is `condition_occurrence`."""

    def read_conditions(part: ResolvedPart, person_mask: Mask) -> Iterator[EventBatch]:
        # By convention, a condition with no end lasts until the next day.
        return _read_events(table, part, person_mask, table.main_concept_field, default_duration=1)

    sources = _create_event_sources(resolution.parts_by_table[table.name], read_conditions)
    return IntervalSpec("condition_era", sources, resolution.registry.is_valid_person, MAX_ERA_GAP_DAYS)


def build_drug_era_spec(
    table: CdmTable, resolution: Resolution, load_ingredient_pairs: Callable[[], pl.DataFrame], hierarchy_digest: str
) -> IntervalSpec:
    """Return the spec of `drug_era`, in which an exposure is one event for each ingredient of its drug.

    Args:
        table: `drug_exposure`.
        load_ingredient_pairs: Returns pairs of a drug, `descendant`, and an ingredient, `ancestor`, sorted by drug.
        hierarchy_digest: Changes when those pairs do.
    """

    def read_ingredients(part: ResolvedPart, person_mask: Mask) -> Iterator[EventBatch]:
        drugs, ingredients = (load_ingredient_pairs()[column].to_numpy() for column in ("descendant", "ancestor"))
        for events in _read_events(table, part, person_mask, table.main_concept_field):
            yield _expand_ingredients(events, drugs, ingredients)

    sources = _create_event_sources(resolution.parts_by_table[table.name], read_ingredients)
    is_valid_person = resolution.registry.is_valid_person
    return IntervalSpec(
        "drug_era", sources, is_valid_person, MAX_ERA_GAP_DAYS, has_gap_days=True, input_digest=hierarchy_digest
    )


def build_period_spec(
    store: ContentStore, tables: dict[str, CdmTable], resolution: Resolution, is_covered: Mask, gap_days: int | None
) -> IntervalSpec:
    """Return the spec of `observation_period`, and save the person-day keys of the deaths to `store`.

    A person gets the periods that the rules give, merged where they overlap or touch. A person with no such period
    gets periods that are inferred from their events, and split at each gap of `gap_days` or more.
    """
    period_parts = resolution.parts_by_table[PERIOD_TABLE]

    @cache
    def find_persons_with_periods() -> Mask:
        has_period = np.zeros(len(is_covered), bool)
        for part in period_parts:
            for records in part.reader.read_batches([]):
                has_period[part.load_person_indices(records)[part.is_included(records)]] = True
        return has_period

    def read_periods(part: ResolvedPart, person_mask: Mask) -> Iterator[EventBatch]:
        last_event_days = resolution.observation_bounds.last_days
        for events in _read_events(tables[PERIOD_TABLE], part, person_mask, default_end_days=last_event_days):
            yield events._replace(concepts=np.array([MAPPED_PERIOD_CONCEPT], np.int32))

    def skip_persons_with_periods(source: EventSource) -> EventSource:
        return replace(source, read_events=lambda mask: source.read_events(mask & ~find_persons_with_periods()))

    event_parts = [
        part for table, parts in resolution.parts_by_table.items() if table in EVENT_TABLES for part in parts
    ]
    event_sources = _create_death_sources(store, resolution.deaths)
    event_sources += _create_event_sources(event_parts, lambda part, mask: _read_events(tables[part.table], part, mask))
    sources = [*_create_event_sources(period_parts, read_periods), *map(skip_persons_with_periods, event_sources)]
    max_gap_days = gap_days - 1 if gap_days else UNLIMITED_GAP
    return IntervalSpec(PERIOD_TABLE, sources, is_covered, max_gap_days, gaps_by_concept={MAPPED_PERIOD_CONCEPT: 1})


def _create_event_sources(parts: list[ResolvedPart], read_events: EventReader) -> list[EventSource]:
    return [
        EventSource(
            f"{part.dump.number} {part.table} {part.source.label or part.source.table_key}",
            format_output_file_label(part.dump.name, part.source),
            part.compute_event_digest(),
            part.state.person_day_keys_file,
            part.record_count,
            part.has_any_person,
            partial(read_events, part),
            _get_period_type(part),
        )
        for part in sorted(parts, key=lambda part: part.dump.number)
    ]


def _get_period_type(part: ResolvedPart) -> int | None:
    """Return the type concept of the periods in `part`, if all its rules give the same."""
    if part.table != PERIOD_TABLE or PERIOD_TYPE_FIELD not in part.reader.rule_table:
        return None
    concepts = part.reader.rule_table[PERIOD_TYPE_FIELD].unique()
    return concepts.item() if len(concepts) == 1 else None


def _create_death_sources(store: ContentStore, deaths: pl.DataFrame) -> list[EventSource]:
    """Return one source with an event for each of the merged `deaths`, or no source if there is no death."""
    if deaths.is_empty():
        return []
    person_indices = deaths[PERSON_INDEX_COLUMN].to_numpy().astype(np.int64)
    death_days = to_epoch_days(deaths["death_date"].to_arrow())
    keys_file = store.save_array(pack_person_day_keys(person_indices, death_days), FileSuffix.PERSON_DAY_KEYS)

    def read_deaths(person_mask: Mask) -> Iterator[EventBatch]:
        is_selected = person_mask.take(person_indices)
        days = death_days[is_selected]
        yield EventBatch(person_indices[is_selected], days, days, NO_CONCEPT, np.zeros(len(days), np.uint8))

    return [EventSource(DEATHS_INPUT_KEY, "", keys_file, keys_file, len(deaths), lambda _: True, read_deaths)]


def _expand_ingredients(events: EventBatch, drugs: Indices, ingredients: Indices) -> EventBatch:
    """Repeat each event once for each ingredient of its drug. `drugs` is sorted, and is paired with `ingredients`."""
    # By the batch's concept: the range of its pairs.
    first_pairs = drugs.searchsorted(events.concepts)
    pair_counts = drugs.searchsorted(events.concepts, "right") - first_pairs
    repeat_counts = pair_counts.take(events.concept_indices)
    event_indices = np.arange(len(repeat_counts)).repeat(repeat_counts)
    start_days = events.start_days.take(event_indices)
    return EventBatch(
        events.person_indices.take(event_indices),
        start_days,
        start_days if events.end_days is events.start_days else events.end_days.take(event_indices),
        ingredients.take(expand_ranges(first_pairs, pair_counts)),
        expand_ranges((pair_counts.cumsum() - pair_counts).take(events.concept_indices), repeat_counts),
    )


def _read_events(
    table: CdmTable,
    part: ResolvedPart,
    person_mask: Mask,
    concept_field: str | None = None,
    default_duration: int = 0,
    default_end_days: Indices | None = None,
) -> Iterator[EventBatch]:
    """Yield the published records of the persons in `person_mask`.

    Args:
        concept_field: If set, records whose concept is 0 are skipped. Otherwise all events have `NO_CONCEPT`.
        default_duration: The days from start to end for a record with no end.
        default_end_days: By person index, the end of a record with no end. It overrides `default_duration`.
    """
    end_columns, is_redundant = list_end_columns(table, part), part.load_redundant_flags()
    # If the end field shares the start's column, each record has an end, on its start day.
    ends_at_start = not end_columns and any("_end_date" in field for field in part.reader.date_columns)
    for records in part.reader.read_batches(end_columns):
        keys = part.load_person_day_keys(records.row_slice)
        record_mask = records.expand_to_records(person_mask.take(extract_person_indices(keys)))
        if not record_mask.any():
            continue
        concepts, concept_indices = _encode_concepts(records, concept_field)
        record_mask = record_mask & part.is_included(records) & ~is_redundant[records.record_slice]
        if concept_field and not concepts.all():
            record_mask &= (concepts != 0).take(concept_indices)
        ends = [records.batch[column] for column in end_columns]
        if not record_mask.all() or len(records) > len(keys):
            row_indices, concept_indices = records.row_indices[record_mask], concept_indices[record_mask]
            keys, ends = keys.take(row_indices), [timestamps.take(row_indices) for timestamps in ends]
        person_indices = extract_person_indices(keys)
        start_days: Indices = keys.astype(np.int32)
        end_days = start_days
        if default_end_days is not None:
            end_days = np.maximum(start_days, default_end_days.take(person_indices))
        elif default_duration and not ends_at_start:
            end_days = start_days + default_duration
        end_days = get_end_days(start_days, ends, end_days)
        yield EventBatch(person_indices.astype(np.uint32), start_days, end_days, concepts, concept_indices)


def _encode_concepts(records: PartBatch, field: str | None) -> tuple[Indices, Indices]:
    """Return a list of concepts, and for each record the index of its value of `field` in that list."""
    if field is None:
        return NO_CONCEPT, np.zeros(len(records), np.uint8)
    if field in records.reader.copied_fields:
        encoded = records.get_copied_field(field).fill_null(0).dictionary_encode()
        return encoded.dictionary.to_numpy(), encoded.indices.to_numpy()
    return records.reader.rule_table[field].to_numpy(), records.rule_indices
