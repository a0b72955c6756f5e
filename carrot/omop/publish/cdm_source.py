"""Builds the one row of `cdm_source`.

Its dates come from the rules and the published events rather than from the clock, so that a rebuild gives the same row.
"""

from contextlib import suppress
from datetime import date, datetime, time, timedelta

import numpy as np
import pyarrow as pa

from carrot import __version__
from carrot.arrays import Indices
from carrot.config.omop import MAX_CDM_ID, OutputOptions
from carrot.errors import ConfigError, suggest_name
from carrot.load.table_data import OutputTable, split_into_chunks
from carrot.load.table_spec import ColumnSpec
from carrot.omop import cdm
from carrot.omop.resolve.id_allocator import load_record_ids
from carrot.omop.resolve.observation_bounds import MAX_DAY, list_end_columns, to_epoch_days
from carrot.omop.resolve.resolved_part import ResolvedPart
from carrot.omop.resolve.resolver import Resolution
from carrot.omop.state.stored_names import PERSON_INDEX_COLUMN

EPOCH = date(1970, 1, 1)
# Output format: the value of a required field that nothing fills.
UNKNOWN = "unknown"

type CdmSourceValue = str | int | datetime


def build_cdm_source(
    options: OutputOptions, rules_metadata: dict[str, str], last_event_date: date | None, vocabulary_version: str | None
) -> OutputTable:
    """Return the table, which is dated today only if the rules and the events give no date."""
    fields = cdm.get_tables(options.cdm_version)["cdm_source"].fields
    source_name = " ".join(rules_metadata.get("dataset", "").replace("\0", " ").split()) or UNKNOWN
    candidate_dates = [last_event_date] if last_event_date else []
    with suppress(ValueError):
        candidate_dates.append(date.fromisoformat(rules_metadata.get("date_created", "")[:10]))
    default_date = _convert_to_datetime(max(candidate_dates, default=date.today()))
    configured_values = parse_configured_fields(options, "")
    # The source is never released after the CDM, even if the config sets only one of the dates.
    release_dates = [default_date, *(value for value in configured_values.values() if isinstance(value, datetime))]
    row: dict[str, CdmSourceValue | None] = {
        "cdm_source_name": source_name[:255],
        "cdm_source_abbreviation": source_name[:25].rstrip(),
        "cdm_holder": UNKNOWN,
        "cdm_etl_reference": f"carrot {__version__}",
        "source_release_date": min(release_dates),
        "cdm_release_date": max(release_dates),
        "cdm_version": options.cdm_version,
        "cdm_version_concept_id": cdm.VERSION_CONCEPTS.get(options.cdm_version),
        "vocabulary_version": (vocabulary_version or UNKNOWN)[:20],
        **configured_values,
    }
    arrow_types = {"date": pa.timestamp("ms"), "integer": pa.int32(), "text": pa.string()}
    arrays = {name: pa.array([row.get(name)], arrow_types[field.data_type]) for name, field in fields.items()}
    return OutputTable("cdm_source", list(fields.values()), split_into_chunks(pa.table(arrays)))


def parse_configured_fields(options: OutputOptions, location: str) -> dict[str, CdmSourceValue]:
    """Return the values of `options.cdm_source` by field. Raise `ConfigError` at `location` for each invalid one."""
    fields = cdm.get_tables(options.cdm_version)["cdm_source"].fields
    values, errors = {}, []
    for name, text in options.cdm_source.items():
        if name not in fields:
            errors.append(f"{location}: cdm_source has no field '{name}'. {suggest_name(name, fields)}")
            continue
        try:
            values[name] = _parse_value(fields[name], text)
        except ValueError as error:
            errors.append(f"{location}: 'cdm_source.{name}' must be {error}.")
    if errors:
        raise ConfigError(*errors)
    return values


def _parse_value(field: ColumnSpec, text: str) -> CdmSourceValue:
    """Convert `text` to the type of `field`, or raise a `ValueError` that describes the valid values."""
    if field.data_type == "date":
        try:
            return _convert_to_datetime(date.fromisoformat(text))
        except ValueError:
            raise ValueError("a date like 2024-12-31") from None
    if field.data_type == "integer":
        if not text.isdecimal() or len(text) > 10 or int(text) > MAX_CDM_ID:
            raise ValueError(f"a whole number up to {MAX_CDM_ID}")
        return int(text)
    if not text.strip() or len(text) > (field.max_length or len(text)):
        raise ValueError(f"text of 1 to {field.max_length} characters" if field.max_length else "text")
    return text


def _convert_to_datetime(day: date) -> datetime:
    return datetime.combine(day, time())


def find_last_event_date(resolution: Resolution, cdm_version: str, today: date) -> date | None:
    """Return the last published start, end or death date up to `today`, or None if there is none.

    Parts are read only if some person has a date in the future. The result for each part is then cached.
    """
    is_valid_person, current_day = resolution.registry.is_valid_person, (today - EPOCH).days
    last_days = resolution.observation_bounds.last_days[is_valid_person]
    candidates = [last_days]
    if (last_days > current_day).any():
        if len(deaths := resolution.deaths):
            death_days = to_epoch_days(deaths["death_date"].to_arrow())
            candidates.append(death_days[is_valid_person[deaths[PERSON_INDEX_COLUMN].to_numpy()]])
        candidates += [
            np.array(_get_or_find_nearest_days(resolved_part, table, current_day))
            for name, table in cdm.get_tables(cdm_version).items()
            if name in cdm.EVENT_TABLES
            for resolved_part in resolution.parts_by_table.get(name, ())
            if resolved_part.state.published_count
        ]
    last_day, _ = _find_nearest_days(np.concatenate(candidates), current_day)
    return None if last_day == -MAX_DAY else EPOCH + timedelta(last_day)


def _get_or_find_nearest_days(resolved_part: ResolvedPart, table: cdm.CdmTable, current_day: int) -> tuple[int, int]:
    """Apply `_find_nearest_days` to a part. The cached days are valid while `current_day` lies between them."""
    assert resolved_part.source.counts, "resolving sets the counts of every published source"
    cache = resolved_part.source.counts.nearest_event_days
    if table.name in cache:
        last_day, next_day = cache[table.name]
        if last_day <= current_day < next_day:
            return last_day, next_day
    columns = [resolved_part.reader.date_columns[table.start_date_field], *list_end_columns(table, resolved_part)]
    candidates: list[int] = []
    for records in resolved_part.reader.read_batches(columns):
        is_published = records.reduce_to_rows(load_record_ids(resolved_part, records.record_slice) != 0)
        for column in columns:
            if pa.types.is_timestamp(records.batch[column].type):
                days = to_epoch_days(records.batch[column].filter(is_published).drop_null())
                candidates += _find_nearest_days(days, current_day)
    cache[table.name] = _find_nearest_days(np.array(candidates), current_day)
    return cache[table.name]


def _find_nearest_days(days: Indices, current_day: int) -> tuple[int, int]:
    """Return the last of `days` up to `current_day` and the first after it. They default to -`MAX_DAY`, `MAX_DAY`."""
    is_past = days <= current_day
    return int(days.max(initial=-MAX_DAY, where=is_past)), int(days.min(initial=MAX_DAY, where=~is_past))
