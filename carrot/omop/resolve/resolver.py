"""Runs the steps of resolving in order, and returns what publishing needs."""

from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import polars as pl

from carrot.arrays import Mask
from carrot.config.omop import OutputOptions
from carrot.engine.concurrency import map_in_threads, release_memory
from carrot.omop import cdm
from carrot.omop.dumps.snapshots import find_superseded_sources
from carrot.omop.exclusion import PersonExclusion
from carrot.omop.ids.person_registry import PersonRegistry
from carrot.omop.resolve.aggregate_cache import AggregateCache
from carrot.omop.resolve.birth_checks import update_birth_codes
from carrot.omop.resolve.deduplication import mark_completed, mark_duplicates, mark_superseded
from carrot.omop.resolve.id_allocator import IdAllocator, create_allocators
from carrot.omop.resolve.key_table import RecordKeyTable
from carrot.omop.resolve.observation_bounds import ObservationBounds, update_observation_bounds
from carrot.omop.resolve.person_merge import PersonTable, build_conflict_report, update_death_table, update_person_table
from carrot.omop.resolve.record_keys import resolve_record_keys
from carrot.omop.resolve.resolved_part import (
    ResolvedPart,
    choose_thread_count,
    get_or_create_resolved_parts,
    index_event_parts,
    index_person_parts,
)
from carrot.omop.resolve.row_accounting import finalize_source
from carrot.omop.resolve.row_links import list_row_link_fields
from carrot.omop.resolve.time_links import update_time_links
from carrot.omop.state.catalog import Dump, OutputCatalog, PartState, SourceFile
from carrot.omop.state.store import ContentStore
from carrot.omop.state.stored_names import FIRST_SEEN_RANK_COLUMN, PERSON_INDEX_COLUMN

MEMORY_RELEASE_PERSON_COUNT = 2_000_000


@dataclass(frozen=True)
class Resolution:
    """The published sources and parts of one output, and the tables that span them."""

    # In order of precedence: later values win.
    sources: list[tuple[Dump, SourceFile]]
    # A table with no parts has an empty list.
    parts_by_table: dict[str, list[ResolvedPart]]
    registry: PersonRegistry
    persons: PersonTable
    deaths: pl.DataFrame
    observation_bounds: ObservationBounds
    key_tables: dict[str, RecordKeyTable]
    # The rows of `conflicts.tsv`. It has no columns if there are none.
    conflicts: pl.DataFrame
    exclusion: PersonExclusion | None = None

    @property
    def has_persons(self) -> bool:
        """Whether there are tables to publish, if only to remove the persons who are withheld."""
        return bool(self.registry.is_valid_person.any() or self.registry.is_excluded.any())


class _SourceParts(NamedTuple):
    dump: Dump
    source: SourceFile
    parts: list[ResolvedPart]


class Resolver:
    """Resolves the parts of `catalog` once. It updates `catalog` in place, and adds files to `store`."""

    def __init__(self, store: ContentStore, catalog: OutputCatalog, options: OutputOptions) -> None:
        self._store, self._catalog, self._options = store, catalog, options
        self._tables = cdm.get_tables(options.cdm_version)
        self._registry = PersonRegistry(store, catalog.registry_file)
        self._aggregates = AggregateCache(store, catalog.aggregates)
        superseded_sources = [source for _, source in find_superseded_sources(catalog, options)]
        _reset_part_states(superseded_sources)
        self._sources = self._select_sources(superseded_sources)
        # A missing file that is not published still has its state kept current, because it may return.
        self._published = [entry for entry in self._sources if entry.source.is_present or options.write_mode == "a"]
        self._parts_by_table: dict[str, list[ResolvedPart]] = defaultdict(list)
        for entry in self._published:
            for part in entry.parts:
                self._parts_by_table[part.table].append(part)
        groups = self._parts_by_table.items()
        self._non_person_parts = [part for table, parts in groups if table != "person" for part in parts]
        self._compared_tables = [table for table, _ in groups if table in (*cdm.EVENT_TABLES, *cdm.DEPENDENT_TABLES)]

    def resolve_parts(
        self, first_ids: dict[str, int], on_stored: Callable[[set[str]], None], exclusion: PersonExclusion | None = None
    ) -> Resolution:
        """Bring the catalog's part states, counts and aggregates up to date.

        Args:
            first_ids: The lowest id to assign, by table. The default is 1.
            on_stored: Receives the names of large new files as soon as they are written.
            exclusion: The persons to withhold.
        """
        store, catalog, registry, parts = self._store, self._catalog, self._registry, self._parts_by_table
        index_person_parts(parts["person"], registry)
        self._release_memory()
        persons, person_conflicts = self._merge_persons_and_index_events(on_stored)
        self._release_memory()
        update_birth_codes(
            store, catalog, persons, len(registry), [part for entry in self._sources for part in entry.parts]
        )
        deaths, death_conflicts = update_death_table(self._tables["death"], parts["death"], self._aggregates)
        has_new_status = self._update_registry(persons, first_ids.get("person", 1), exclusion)
        conflicts = self._list_conflicts({"person": person_conflicts, "death": death_conflicts})
        allocators = create_allocators(catalog, first_ids)
        keyed_parts = [part for entry in self._published for part in entry.parts]
        keys = resolve_record_keys(store, catalog.key_tables, keyed_parts, registry.statuses, allocators)
        self._mark_replaced_records()
        with ThreadPoolExecutor(1) as executor:
            # The bounds depend on no id.
            arguments = (self._tables, self._non_person_parts, deaths, len(registry), self._aggregates)
            bounds = executor.submit(update_observation_bounds, *arguments)
            self._finalize_sources(has_new_status, allocators)
        indexed_parts = [part for entry in self._sources for part in entry.parts if part.state.person_day_keys_file]
        update_time_links(store, catalog.aggregates, self._tables, indexed_parts, parts)
        self._release_memory()
        sources = [(entry.dump, entry.source) for entry in self._published]
        return Resolution(sources, parts, registry, persons, deaths, bounds.result(), keys, conflicts, exclusion)

    def _select_sources(self, superseded_sources: list[SourceFile]) -> list[_SourceParts]:
        """Return the sources to resolve: all except `superseded_sources` and the discarded ones."""
        superseded_ids = set(map(id, superseded_sources))
        selected = []
        for dump, source in self._catalog.iter_sources():
            if id(source) not in superseded_ids and not source.is_discarded:
                parts = [
                    part
                    for part in get_or_create_resolved_parts(self._store, dump, source)
                    if part.table in self._tables
                ]
                selected.append(_SourceParts(dump, source, parts))
        return selected

    def _merge_persons_and_index_events(
        self, on_stored: Callable[[set[str]], None]
    ) -> tuple[PersonTable, list[pl.DataFrame]]:
        """Merge the persons on one thread, while others index the events and mark their duplicates."""
        tables, parts = self._tables, self._parts_by_table

        def mark_table(table: str) -> None:
            mark_duplicates(tables[table], self._list_compared_parts(table), self._options.drop_duplicates)

        thread_count = choose_thread_count(
            [part for part in self._non_person_parts if not part.state.person_day_keys_file]
        )
        with ThreadPoolExecutor(1) as executor:
            person_merge = executor.submit(update_person_table, tables["person"], parts["person"], self._aggregates)
            if thread_count == 1:
                person_merge.result()
            index_event_parts(self._non_person_parts, self._registry, tables, on_stored, thread_count)
            map_in_threads(mark_table, self._compared_tables, thread_count)
        return person_merge.result()

    def _list_compared_parts(self, table: str) -> list[ResolvedPart]:
        """Return the parts to deduplicate. A part with row links follows the records that it refers to instead."""
        return [part for part in self._parts_by_table[table] if not list_row_link_fields(part)]

    def _update_registry(self, persons: PersonTable, first_id: int, exclusion: PersonExclusion | None) -> Mask:
        """Decide who is a person, and assign person ids. Return whether each person's status has changed."""
        registry = self._registry
        first_seen_ranks = persons.get_metadata_column(FIRST_SEEN_RANK_COLUMN, len(registry))
        has_new_status = registry.update_statuses(
            first_seen_ranks,
            persons.has_birth_year(len(registry)),
            self._options.no_mask_person_id,
            exclusion.apply_exclusion_list if exclusion else None,
        )
        registry.assign_person_ids(first_seen_ranks, first_id)
        self._catalog.registry_file = registry.save_to_store()
        return has_new_status

    def _list_conflicts(self, frames_by_table: dict[str, list[pl.DataFrame]]) -> pl.DataFrame:
        """Return the rows of `conflicts.tsv`, without those of withheld persons."""
        located = []
        for table, frames in frames_by_table.items():
            if frames:
                conflicts = pl.concat(frames)
                conflicts = conflicts.filter(~self._registry.is_excluded[conflicts[PERSON_INDEX_COLUMN].to_numpy()])
                located.append(build_conflict_report(conflicts, self._parts_by_table[table]))
        return pl.concat(located) if any(map(len, located)) else pl.DataFrame()

    def _mark_replaced_records(self) -> None:
        mark_superseded(
            self._tables, [part for table in self._compared_tables for part in self._list_compared_parts(table)]
        )
        for table, parts in self._parts_by_table.items():
            mark_completed(self._tables[table], parts, self._options.drop_duplicates)

    def _finalize_sources(self, has_new_status: Mask, allocators: dict[str, IdAllocator]) -> None:
        """Assign record ids and count the rows of each published source whose inputs have changed."""
        # A digest of each source's person statuses would take a read of all its parts in every build.
        has_changes = has_new_status.any()
        unchanged_ids = {
            id(source)
            for _, source, parts in self._sources
            if source.has_valid_counts()
            and not (has_changes and any(part.has_any_person(has_new_status) for part in parts))
        }
        for _, source in self._catalog.iter_sources():
            if id(source) not in unchanged_ids:
                source.counts = None
        for _, source, parts in self._published:
            source.counts = source.counts or finalize_source(self._store, source, parts, self._registry, allocators)

    def _release_memory(self) -> None:
        # Each library's allocator retains what it has freed, so the peaks of the steps would add up.
        if len(self._registry) > MEMORY_RELEASE_PERSON_COUNT:
            release_memory()


def _reset_part_states(sources: list[SourceFile]) -> None:
    """Release the derived arrays and the ids of the parts of `sources`."""
    for source in sources:
        for table, state in source.part_states.items():
            source.part_states[table] = PartState(removed_rule_indices=state.removed_rule_indices)
