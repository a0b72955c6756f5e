"""Finds each person's first and last event day, from which their default observation period is inferred."""

import numpy as np
import polars as pl
import pyarrow as pa

from carrot.arrays import MILLISECONDS_PER_DAY, Indices
from carrot.omop.cdm import EVENT_TABLES, CdmTable
from carrot.omop.mapping.plan import DAYS_SUPPLY_FIELD
from carrot.omop.resolve.aggregate_cache import AggregateCache, AggregateResult
from carrot.omop.resolve.resolved_part import ResolvedPart, extract_person_indices
from carrot.omop.state.stored_names import OBSERVATION_BOUNDS_AGGREGATE, PERSON_INDEX_COLUMN

MAX_DAY = np.iinfo(np.int32).max


class ObservationBounds:
    """`first_days` and `last_days` by person index, counted from 1970. With no event, the first is after the last."""

    def __init__(self, cached: pl.DataFrame, person_count: int) -> None:
        self.first_days = np.full(person_count, MAX_DAY, np.int32)
        self.last_days = np.full(person_count, -MAX_DAY, np.int32)
        if cached.width:
            self.first_days[: len(cached)], self.last_days[: len(cached)] = cached["first"], cached["last"]

    def add_events(self, person_indices: Indices, start_days: Indices, end_days: Indices) -> None:
        """Extend the bounds to cover these events."""
        np.minimum.at(self.first_days, person_indices, start_days)
        np.maximum.at(self.last_days, person_indices, end_days)

    def add_part(self, table: CdmTable, part: ResolvedPart) -> None:
        """Extend the bounds to cover the included records of `part`."""
        end_columns = list_end_columns(table, part)
        if not (end_columns or part.state.removed_rule_indices or part.state.exclusion_codes.file):
            for keys in part.iter_person_day_keys():
                days = keys.astype(np.int32)
                self.add_events(extract_person_indices(keys), days, days)
            return
        is_completed = part.load_flags(part.state.completed.file)
        for records in part.reader.read_batches(end_columns):
            is_counted = part.is_included(records) & ~is_completed[records.record_slice]
            row_indices = np.flatnonzero(records.reduce_to_rows(is_counted))
            keys = part.load_person_day_keys(records.row_slice).take(row_indices)
            days, ends = keys.astype(np.int32), [records.batch[column].take(row_indices) for column in end_columns]
            self.add_events(extract_person_indices(keys), days, get_end_days(days, ends, days))


def update_observation_bounds(
    tables: dict[str, CdmTable],
    parts: list[ResolvedPart],
    deaths: pl.DataFrame,
    person_count: int,
    cache: AggregateCache,
) -> ObservationBounds:
    """Return the bounds of the events in `parts` and of `deaths`. Those of the events are cached."""

    def add_parts(cached: pl.DataFrame, new_parts: list[ResolvedPart]) -> AggregateResult:
        bounds = ObservationBounds(cached, person_count)
        for part in new_parts:
            bounds.add_part(tables[part.table], part)
        return pl.DataFrame({"first": bounds.first_days, "last": bounds.last_days}), []

    event_parts = [part for part in parts if part.table in EVENT_TABLES]
    # In order of arrival, so that a new dump extends the cached table.
    event_parts.sort(key=lambda part: (part.dump.number, part.source.file, part.table))
    event_bounds, _ = cache.update_aggregate(OBSERVATION_BOUNDS_AGGREGATE, event_parts, _get_bounds_token, add_parts)
    bounds = ObservationBounds(event_bounds, person_count)
    if len(deaths):
        death_days = to_epoch_days(deaths["death_date"].to_arrow())
        bounds.add_events(deaths[PERSON_INDEX_COLUMN].to_numpy(), death_days, death_days)
    return bounds


def _get_bounds_token(part: ResolvedPart) -> str:
    token, completed_file = part.get_filtered_content_token(), part.state.completed.file
    # Only a default end from `days_supply` can lie after the end that replaces it.
    return token + completed_file if completed_file and DAYS_SUPPLY_FIELD in part.reader.fields else token


def list_end_columns(table: CdmTable, part: ResolvedPart) -> list[str]:
    """Return the columns of `part` that hold an end date, unless they also hold the start date."""
    columns = part.reader.date_columns
    end_columns = {column for field, column in columns.items() if "_end_date" in field and "verbatim" not in field}
    return sorted(end_columns - {columns[table.start_date_field]})


def get_end_days(start_days: Indices, end_columns: list[pa.Array], default_days: Indices) -> Indices:
    """Return each row's end day, or its default where the end is empty or before the start."""
    end_days = default_days
    for timestamps in end_columns:
        if pa.types.is_timestamp(timestamps.type):
            days = to_epoch_days(timestamps.view(pa.int64()).fill_null(0))
            is_valid = timestamps.is_valid().to_numpy(zero_copy_only=False) & (days >= start_days)
            end_days = np.where(is_valid, days, end_days)
    return end_days


def to_epoch_days(timestamps: pa.Array) -> Indices:
    """Convert `timestamps`, which are in milliseconds and have no nulls, to days since 1970."""
    days: Indices = timestamps.view(pa.int64()).to_numpy() // MILLISECONDS_PER_DAY
    return days.astype(np.int32)
