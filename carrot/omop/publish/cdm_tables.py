"""Defines the CDM tables and the private id tables of an output, from the result of resolving.

`record_tables` has the tables of records. An era table has a chunk for each partition. The tables with one row for
each person are split into chunks of `CHUNK_ROWS` persons.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa
import xxhash

from carrot.arrays import MILLISECONDS_PER_DAY, Indices, Mask
from carrot.config.omop import OutputOptions
from carrot.extract.parsers.dates import TIMESTAMP_DTYPE
from carrot.files import compute_digest
from carrot.load.id_ranges import IdRangeSet
from carrot.load.table_data import CHUNK_ROWS, Chunk, OutputBatch, OutputTable, split_into_chunks
from carrot.omop import cdm
from carrot.omop.hash_index import ABSENT
from carrot.omop.ids.history import assign_period_ids
from carrot.omop.ids.source_ids import build_placeholders
from carrot.omop.publish.record_tables import RecordTableBuilder, mask_zero_ids
from carrot.omop.resolve.external_rows import ExternalRows
from carrot.omop.resolve.person_merge import fill_person_defaults
from carrot.omop.resolve.resolved_part import ResolvedPart, extract_person_indices
from carrot.omop.resolve.resolver import Resolution
from carrot.omop.state.catalog import IdHistory, IntervalPartition, OutputCatalog
from carrot.omop.state.stored_names import PERSON_INDEX_COLUMN, PROVENANCE_HASH_COLUMN
from carrot.omop.table_specs import (
    PERSON_ID_COLUMNS,
    PERSON_IDS_TABLE,
    SOURCE_ID_COLUMN,
    TARGET_ID_COLUMN,
)

# The stored column of an era's field, by the suffix of the field's name.
ERA_COLUMNS_BY_SUFFIX = {"_concept_id": "concept", "_count": "count", "gap_days": "gap_days"}

type BatchLoader = Callable[[], Iterable[pa.RecordBatch]]


class PublishedPartition(NamedTuple):
    """A partition of eras or periods to publish. With no `type_concept_id`, the output's default applies."""

    source_label: str
    partition: IntervalPartition
    load_batches: BatchLoader
    type_concept_id: int | None


class CdmTableBuilder:
    """Builds the tables of one output. Most rows are read only when a target asks for their chunk."""

    def __init__(
        self,
        resolution: Resolution,
        options: OutputOptions,
        catalog: OutputCatalog,
        first_ids: dict[str, int],
        period_type_id: int,
        external_rows: ExternalRows,
    ) -> None:
        self._resolution, self._registry, self._options = resolution, resolution.registry, options
        self._external_rows, self._id_histories = external_rows, catalog.id_histories
        self._first_period_id, self._period_type_id = first_ids.get(cdm.PERIOD_TABLE), period_type_id
        self._tables = cdm.get_tables(options.cdm_version)
        # While this is unchanged, so is the `person_id` of each person.
        self._id_generation = (catalog.generation_id, options.no_mask_person_id)
        # Within a generation, a person index always stands for the same source id.
        self._settings_digest = compute_digest(catalog.generation_id, options.keep_source_ids, period_type_id)
        # By person index.
        self._person_ids = self._registry.get_published_ids(options.no_mask_person_id)
        self._published_indices = _list_indices_by_id(self._registry.is_valid_person, self._person_ids)

    def build_tables(self, names: set[str]) -> list[OutputTable]:
        """Return all tables but those of `build_intervals`. Each precedes the tables that refer to it.

        This assigns the ids of the default observation periods, and updates their history in the catalog.

        Args:
            names: The tables that have rules or parts. Other event tables and `death` are left out.
        """
        tables = [] if self._options.no_mask_person_id else [self._build_person_id_table()]
        record_builder = RecordTableBuilder(self._resolution, self._person_ids, self._id_generation)
        tables += [record_builder.build_table(self._tables[name]) for name in cdm.SHARED_TABLES if name in names]
        tables.append(self._build_person_table())
        if not (self._options.observation_period_gap or self._resolution.parts_by_table[cdm.PERIOD_TABLE]):
            tables.append(self._build_period_table(self._assign_period_ids()))
        for name in (*cdm.EVENT_TABLES, *cdm.DEPENDENT_TABLES):
            if name in names and name in self._tables:
                tables.append(record_builder.build_table(self._tables[name]))
        if "death" in names:
            tables.append(self._build_death_table())
        return [*tables, *record_builder.build_key_tables()]

    def build_intervals(self, name: str, partitions: list[PublishedPartition]) -> OutputTable:
        """Return the table `name`, whose eras or periods were merged from events into `partitions`."""
        table, is_era = self._tables[name], name not in cdm.PER_PERSON_TABLES
        partitions = sorted(partitions, key=lambda published: published.partition.id_ranges[0])
        chunks = [self._build_interval_chunk(table, published, is_era) for published in partitions]
        return OutputTable(name, list(table.fields.values()), chunks, is_splittable=is_era, has_stable_ids=not is_era)

    def _build_interval_chunk(self, table: cdm.CdmTable, published: PublishedPartition, is_era: bool) -> Chunk:
        source_label, partition, load_batches, type_id = published
        type_id = self._period_type_id if type_id is None else type_id
        era_columns = {
            name: column
            for name in table.fields
            for suffix, column in ERA_COLUMNS_BY_SUFFIX.items()
            if is_era and name.endswith(suffix)
        }

        def read_batches(load: BatchLoader = load_batches) -> Iterator[OutputBatch]:
            for batch in filter(len, load()):
                arrays = {
                    str(table.primary_key): batch["id"],
                    "person_id": pa.array(self._person_ids.take(batch[PERSON_INDEX_COLUMN].to_numpy())),
                    table.start_date_field: _convert_to_timestamps(batch["start"]),
                    str(table.end_date_field): _convert_to_timestamps(batch["end"]),
                    **{name: batch[column] for name, column in era_columns.items()},
                }
                if table.type_concept_field:
                    arrays[table.type_concept_field] = pa.array(np.full(len(batch), type_id, np.int32))
                yield OutputBatch(len(batch), arrays)

        def compute_delta(old_ids: IdRangeSet) -> tuple[IdRangeSet, Chunk]:
            retained_ids, new_batches = [], []
            for batch in load_batches():
                is_retained = old_ids.contains(ids := batch["id"].to_numpy())
                retained_ids.append(IdRangeSet.from_ids(ids[is_retained]))
                new_batches.append(batch.filter(~is_retained))
            read_new_batches = partial(read_batches, lambda: new_batches)
            delta = replace(chunk, row_count=sum(map(len, new_batches)), read_batches=read_new_batches)
            return IdRangeSet.union_all(retained_ids), delta

        prefix = compute_digest(partition.id_epoch, self._id_generation, type_id if table.type_concept_field else None)
        chunk = Chunk(prefix + partition.file, partition.row_count, read_batches, source_label, prefix)
        return replace(chunk, compute_delta=compute_delta) if is_era else chunk

    def _build_person_id_table(self) -> OutputTable:
        """Return `person_ids`. It lists everyone who ever had an id, so that no id passes to another person."""
        registry, exclusion = self._registry, self._resolution.exclusion
        all_source_ids, ids, is_excluded = registry.source_ids, registry.person_ids, registry.is_excluded

        def build_rows(indices: Indices) -> pl.DataFrame:
            source_ids = all_source_ids.gather(indices)
            if exclusion and len(excluded_rows := np.flatnonzero(is_excluded[indices])):
                placeholders = build_placeholders(source_ids.gather(excluded_rows), exclusion.salt)
                source_ids = source_ids.scatter(excluded_rows, placeholders)
            return pl.DataFrame({SOURCE_ID_COLUMN: source_ids, TARGET_ID_COLUMN: ids[indices]})

        is_listed = ids != 0
        unpublished_indices = np.flatnonzero(is_listed & ~registry.is_valid_person)
        is_listed[unpublished_indices] = ~registry.is_tombstone(unpublished_indices)
        indices = self._drop_external_persons(PERSON_IDS_TABLE, _list_indices_by_id(is_listed, ids), ids)
        chunks = self._build_person_chunks(indices, [np.where(is_excluded, -ids, ids)], build_rows)
        return OutputTable(PERSON_IDS_TABLE, PERSON_ID_COLUMNS, chunks, is_private=True)

    def _build_person_table(self) -> OutputTable:
        table, persons, person_ids = self._tables["person"], self._resolution.persons, self._person_ids
        linked_ids = _collect_person_references(self._resolution.parts_by_table["person"], len(person_ids))

        def build_rows(indices: Indices) -> pl.DataFrame:
            rows = fill_person_defaults(table, persons.take_rows(indices)).with_columns(person_id=person_ids[indices])
            for name, ids in linked_ids.items():
                rows = rows.with_columns(pl.Series(name, mask_zero_ids(ids[indices])))
            if not self._options.keep_source_ids:
                return rows
            max_length = table.fields["person_source_value"].max_length or 0
            return rows.with_columns(person_source_value=self._registry.source_ids.gather(indices).str.head(max_length))

        key_arrays = [
            person_ids,
            persons.get_metadata_column(PROVENANCE_HASH_COLUMN, len(person_ids)),
            *linked_ids.values(),
        ]
        indices = self._drop_external_persons("person", self._published_indices, person_ids)
        return self._create_table("person", self._build_person_chunks(indices, key_arrays, build_rows))

    def _assign_period_ids(self) -> Indices:
        """Return the period ids by person index. They are derived from the person ids, so they never change either."""
        return assign_period_ids(
            self._id_histories.setdefault(cdm.PERIOD_TABLE, IdHistory()),
            self._person_ids,
            self._drop_external_persons("person", self._published_indices, self._person_ids),
            self._first_period_id,
            self._external_rows.ids_by_table[cdm.PERIOD_TABLE],
        )

    def _build_period_table(self, period_ids: Indices) -> OutputTable:
        """Return one observation period for each person who has events, from the first event to the last."""
        bounds, person_ids = self._resolution.observation_bounds, self._person_ids
        first_days, last_days = bounds.first_days, bounds.last_days

        def build_rows(indices: Indices) -> pl.DataFrame:
            columns = {
                "observation_period_id": period_ids[indices],
                "person_id": person_ids[indices],
                "observation_period_start_date": pl.Series(first_days[indices]).cast(pl.Date).cast(TIMESTAMP_DTYPE),
                "observation_period_end_date": pl.Series(last_days[indices]).cast(pl.Date).cast(TIMESTAMP_DTYPE),
                "period_type_concept_id": np.full(len(indices), self._period_type_id, np.int32),
            }
            return pl.DataFrame(columns)

        needs_period = (first_days <= last_days) & self._external_rows.select_persons_without_periods(self._registry)
        indices = self._published_indices[needs_period.take(self._published_indices)]
        chunks = self._build_person_chunks(indices, [period_ids, person_ids, first_days, last_days], build_rows)
        return self._create_table(cdm.PERIOD_TABLE, chunks)

    def _build_death_table(self) -> OutputTable:
        deaths = self._resolution.deaths
        if len(deaths):
            indices = deaths[PERSON_INDEX_COLUMN].to_numpy()
            deaths = deaths.with_columns(person_id=self._person_ids[indices]).drop(PERSON_INDEX_COLUMN)
            has_external_row = self._external_rows.ids_by_table["death"].contains(self._person_ids[indices])
            deaths = deaths.filter(self._registry.is_valid_person[indices] & ~has_external_row).sort("person_id")
        return self._create_table("death", split_into_chunks(deaths.to_arrow()))

    def _create_table(self, name: str, chunks: list[Chunk]) -> OutputTable:
        return OutputTable(name, list(self._tables[name].fields.values()), chunks)

    def _drop_external_persons(self, table: str, person_indices: Indices, person_ids: Indices) -> Indices:
        """Return `person_indices` without the persons for whom another loader has written a row to `table`."""
        external_ids = self._external_rows.ids_by_table[table]
        return person_indices[~external_ids.contains(person_ids[person_indices])] if external_ids else person_indices

    def _build_person_chunks(
        self, person_indices: Indices, key_arrays: Sequence[Indices], build_rows: Callable[[Indices], pl.DataFrame]
    ) -> list[Chunk]:
        """Split `person_indices` into chunks, whose rows `build_rows` returns on demand.

        Args:
            key_arrays: Arrays by person index that determine a person's row. A chunk's key is their digest.
        """

        def read_batches(indices: Indices) -> list[OutputBatch]:
            return [OutputBatch.from_arrow(build_rows(indices).to_arrow())]

        chunks = []
        for start in range(0, len(person_indices), CHUNK_ROWS):
            indices = person_indices[start : start + CHUNK_ROWS]
            hasher = xxhash.xxh3_128(self._settings_digest.encode())
            for values in (indices, *(array.take(indices) for array in key_arrays)):
                hasher.update(values.data)
            chunks.append(Chunk(hasher.hexdigest(), len(indices), partial(read_batches, indices)))
        return chunks


def _collect_person_references(parts: list[ResolvedPart], person_count: int) -> dict[str, Indices]:
    """Return, by field and person index, the id that the person's last row with a key refers to."""
    ids_by_field: dict[str, Indices] = {}
    for part in parts:
        for name in part.part.references:
            has_key = (part.load_key_indices(name) != ABSENT) & part.select_active_rows()
            person_indices = extract_person_indices(part.load_person_day_keys())[has_key]
            ids = ids_by_field.setdefault(name, np.zeros(person_count, np.int32))
            ids[person_indices] = part.load_linked_ids(name, slice(0, part.row_count))[has_key]
    return ids_by_field


def _list_indices_by_id(is_selected: Mask, person_ids: Indices) -> Indices:
    """Return the indices of the selected persons, in order of their `person_ids`."""
    indices = np.flatnonzero(is_selected)
    return indices.take(np.argsort(person_ids.take(indices), kind="stable"))


def _convert_to_timestamps(days: pa.Array) -> pa.Array:
    return pa.array(days.to_numpy() * np.int64(MILLISECONDS_PER_DAY)).view(pa.timestamp("ms"))
