"""Keeps carrot's ids apart from those of *external* rows: rows that other loaders wrote to the target's tables."""

from collections.abc import Iterable

import polars as pl

from carrot.arrays import Mask
from carrot.config.omop import OutputOptions
from carrot.errors import CarrotError
from carrot.load.id_ranges import IdRangeSet
from carrot.load.target import TargetReader
from carrot.omop import cdm
from carrot.omop.ids.history import merge_id_ranges
from carrot.omop.ids.person_registry import PersonRegistry
from carrot.omop.resolve.key_table import RecordKeyTable
from carrot.omop.resolve.resolver import Resolution
from carrot.omop.state.catalog import IdRange, OutputCatalog
from carrot.omop.state.store import ContentStore
from carrot.omop.state.stored_names import PERSON_INDEX_COLUMN
from carrot.omop.table_specs import PERSON_IDS_TABLE, SOURCE_ID_COLUMN, TARGET_ID_COLUMN


class ExternalRows:
    """The ids of the external rows in `tables`, in the per-person tables and in the table of person ids."""

    def __init__(self, reader: TargetReader, options: OutputOptions, tables: Iterable[str]) -> None:
        self._reader, self._options = reader, options
        all_tables = {*tables, *cdm.PER_PERSON_TABLES, PERSON_IDS_TABLE} - {"fact_relationship"}
        self.ids_by_table = {table: reader.get_external_ids(table) for table in sorted(all_tables)}

    def import_person_ids(self, store: ContentStore, catalog: OutputCatalog) -> None:
        """Add the external rows of the target's id table to the registry, so that those persons keep their ids."""
        if (pairs := self._reader.read_unrecorded_rows(PERSON_IDS_TABLE)) is None:
            return
        pairs, location = pairs.unique(maintain_order=True), f"The id table of {self._reader.display_name}"
        if pairs[SOURCE_ID_COLUMN].is_duplicated().any() or pairs[TARGET_ID_COLUMN].is_duplicated().any():
            raise CarrotError(f"{location} pairs one id with several others. Correct it.")
        registry = PersonRegistry(store, catalog.registry_file)
        registry.import_person_ids(pairs[SOURCE_ID_COLUMN], pairs[TARGET_ID_COLUMN].cast(pl.Int32), location)
        catalog.registry_file = registry.save_to_store()

    def get_first_ids(self, configured_ids: dict[str, int]) -> dict[str, int]:
        """Return each table's first id: that in `configured_ids`, or the one after its external rows if higher."""
        # The ids of deaths and periods are derived from person ids.
        person_ids = IdRangeSet.union_all(self.ids_by_table[table] for table in cdm.PER_PERSON_TABLES)
        ids_by_table = self.ids_by_table | {"person": person_ids}
        return configured_ids | {
            table: max(configured_ids.get(table, 1), ids.max_id + 1) for table, ids in ids_by_table.items() if ids
        }

    def reassign_conflicting_ids(self, store: ContentStore, catalog: OutputCatalog, was_published: bool) -> None:
        """Release the ids in `catalog` that external rows took before carrot loaded them. Resolving assigns new ids.

        Raises:
            CarrotError: Ids conflict, `was_published` is true, and the target has no load manifest.
        """
        if not (was_published or self._reader.has_manifest) and (external_ids := self._get_unrelated_person_ids()):
            registry = PersonRegistry(store, catalog.registry_file)
            if (has_conflict := external_ids.contains(registry.person_ids)).any():
                registry.release_person_ids(has_conflict)
                catalog.registry_file = registry.save_to_store()
                # Person ids change their meaning, which starts a new generation.
                catalog.generation_id = OutputCatalog().generation_id
        for _, source in catalog.iter_sources():
            for table, state in source.part_states.items():
                if self._has_conflict(table, state.id_ranges):
                    self._check_can_reassign(table, was_published)
                    state.ids_file, state.id_ranges, state.published_count = "", [], 0
        for table, key_state in catalog.key_tables.items():
            if self._has_conflict(table, key_state.id_ranges):
                self._check_can_reassign(table, was_published)
                RecordKeyTable(store, key_state).release_ids(self.ids_by_table[table])
        if periods := catalog.interval_tables.get(cdm.PERIOD_TABLE):
            ranges = [id_range for partition in periods.partitions.values() for id_range in partition.id_ranges]
            if self._has_conflict(cdm.PERIOD_TABLE, ranges):
                self._check_can_reassign(cdm.PERIOD_TABLE, was_published)
                del catalog.interval_tables[cdm.PERIOD_TABLE]

    def _has_conflict(self, table: str, ranges: list[IdRange]) -> bool:
        external_ids = self.ids_by_table.get(table)
        return bool(external_ids and external_ids & merge_id_ranges(ranges))

    def _check_can_reassign(self, table: str, was_published: bool) -> None:
        """Raise `CarrotError` if the conflicting rows of `table` may be carrot's own, with the manifest lost."""
        if was_published and not self._reader.has_manifest:
            raise self._create_conflict_error(table)

    def find_external_location(self, table: str) -> str | None:
        """Return the target's display name if `table` has external rows."""
        return self._reader.display_name if self._reader.has_external_rows(table) else None

    def select_persons_without_periods(self, registry: PersonRegistry) -> Mask:
        """Return whether each person may get periods from carrot, which must not overlap external periods."""
        if not self.ids_by_table[cdm.PERIOD_TABLE]:
            return registry.is_valid_person
        # The loader that wrote a person is assumed to have written that person's periods too.
        person_ids = registry.get_published_ids(self._options.no_mask_person_id)
        return registry.is_valid_person & ~self.ids_by_table["person"].contains(person_ids)

    def check_person_id_conflicts(self, registry: PersonRegistry) -> None:
        """Raise `CarrotError` if a person in `registry` has the id of an unrelated external person."""
        external_ids = self._get_unrelated_person_ids()
        if external_ids and external_ids.contains(registry.person_ids[registry.is_valid_person]).any():
            raise self._create_conflict_error("person")

    def list_warnings(self, resolution: Resolution) -> list[str]:
        """Return a warning for each of `person` and `death` in which external rows replace carrot's rows."""
        registry, deaths = resolution.registry, resolution.deaths
        person_ids = registry.get_published_ids(self._options.no_mask_person_id)
        resolved_ids = {"person": person_ids[registry.is_valid_person]}
        if len(deaths):
            resolved_ids["death"] = person_ids[deaths[PERSON_INDEX_COLUMN].to_numpy()]
        return [
            f"{self._reader.display_name}: {table} already has rows from another loader for {count:,} people. "
            "carrot keeps those rows, and does not load its own."
            for table, ids in resolved_ids.items()
            if self.ids_by_table[table] and (count := self.ids_by_table[table].contains(ids).sum())
        ]

    def _get_unrelated_person_ids(self) -> IdRangeSet:
        """Return the ids of the external persons who are not known to be in carrot's sources too."""
        if self._options.person_id_map or self._options.no_mask_person_id:
            return IdRangeSet()
        return self.ids_by_table["person"] - self.ids_by_table[PERSON_IDS_TABLE]

    def _create_conflict_error(self, table: str) -> CarrotError:
        return CarrotError(
            f"{self._reader.display_name}: {table} has rows with ids that carrot assigned, but carrot has no record of "
            "loading them. Nothing was changed. If carrot loaded these rows, delete them and run again. Otherwise, "
            "use another schema or other tables."
        )
