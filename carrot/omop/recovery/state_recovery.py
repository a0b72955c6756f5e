"""Rebuilds an output's state from its target, when the state is lost, damaged or older than the target.

The target's `RecoveryMetadata` lists the dumps and source files, and its id tables give back the person ids and record
keys. Files that still exist are then mapped again as usual. For each file that has vanished, the parts are restored
from the rows that it published.

A merged row of `person` or `death` does not show which files it came from. Each build therefore records a person set
for each file: the ids of the persons that it describes. Recovery uses it to give each vanished file its own persons.
"""

import base64
import logging
import zlib
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import polars as pl

from carrot.arrays import Indices
from carrot.config.omop import OutputOptions
from carrot.files import compute_digest
from carrot.load.id_ranges import IdRangeSet
from carrot.load.target import TargetReader
from carrot.omop import cdm
from carrot.omop.ids.person_registry import PersonRegistry
from carrot.omop.recovery.part_restorer import PartRestorer
from carrot.omop.resolve.deduplication import infer_open_ends
from carrot.omop.resolve.key_table import RecordKeyTable, erase_unused_shared_keys
from carrot.omop.resolve.resolved_part import ResolvedPart, extract_person_indices
from carrot.omop.resolve.resolver import Resolution
from carrot.omop.state.catalog import (
    PROJECT_KEY,
    Dump,
    KeyTableState,
    OutputCatalog,
    SourceFile,
    format_output_file_label,
)
from carrot.omop.state.recovery_metadata import DumpMetadata, RecoveryMetadata, SourceMetadata
from carrot.omop.state.store import ContentStore
from carrot.omop.table_specs import KEYED_TABLES, PERSON_IDS_TABLE, RECORD_KEY_COLUMN

log = logging.getLogger(__name__)

# The tables whose rows cannot be traced to a source file. Unlike these, a period from the rules has a source label.
MERGED_TABLES = ("person", "death")


class _PublishedSource(NamedTuple):
    """A source file that the target lists."""

    source: SourceFile
    metadata: SourceMetadata
    # The dump's number, and the file's `delivery_rank`.
    delivery_order: tuple[int, float]
    # The label of its rows in the target. Mapping may rename the dump, so it cannot be computed later.
    source_label: str


class StateRecovery:
    """Reconciles the local catalog with the target. The build continues with `catalog`.

    That is the local catalog itself if no recovery is needed. Call `restore_lost_parts` once files are mapped.
    """

    def __init__(
        self, store: ContentStore, local_catalog: OutputCatalog, reader: TargetReader, project_digest: str
    ) -> None:
        """Recover the ids and the list of dumps if necessary. `project_digest` identifies the state directory."""
        self._store, self._reader = store, reader
        self._restorer = PartRestorer(store, reader)
        self._published_sources: list[_PublishedSource] = []
        # Those of `_published_sources` whose parts are not in the store.
        self._lost_sources: list[_PublishedSource] = []
        # Another project's dump must not be taken for an edit of this project's dump just because it has the same path.
        self._is_other_project = reader.recovery_metadata.get(PROJECT_KEY) != project_digest
        self._is_behind, self._stored_files = local_catalog.is_behind(reader.recovery_metadata), store.list_files()
        self.catalog = local_catalog
        self._must_recover = self._is_behind or not local_catalog.list_files() <= self._stored_files
        if self._must_recover:
            log.warning(
                "The state directory does not match %s, so carrot recovers from that output.", reader.display_name
            )
            metadata = RecoveryMetadata.from_dict(reader.recovery_metadata, reader.display_name)
            registry_file = self._recover_registry(local_catalog, metadata)
            self.catalog = OutputCatalog(registry_file=registry_file, table_ranks=local_catalog.table_ranks)
            self._recover_record_keys(name for name in KEYED_TABLES if name not in cdm.SHARED_TABLES)
            self._recover_dumps(local_catalog, metadata)
        self.catalog.project_digest = project_digest

    def restore_lost_parts(self, options: OutputOptions) -> None:
        """Restore from the target the parts of each lost source that mapping has not replaced."""
        if not self._must_recover:
            return
        tables, restorer = cdm.get_tables(options.cdm_version), self._restorer
        retained_ids = {id(source) for _, source in self.catalog.iter_sources()}
        lost_sources = [
            lost
            for lost in self._lost_sources
            if id(lost.source) in retained_ids and (lost.source.is_present or options.write_mode == "a")
        ]
        # The metadata of earlier releases has no person sets, so the last file gets the whole table.
        owner_by_table = {table: lost for lost in lost_sources for table in lost.metadata.published_tables}
        for lost in lost_sources:
            source, metadata = lost.source, lost.metadata
            # A dependent table follows the tables that it refers to. Another file may have published an address.
            names = {*metadata.published_tables, *(metadata.key_targets.keys() & {"location"})}
            for table in (tables[name] for name in cdm.MAIN_CONCEPT_FIELDS if name in names and name in tables):
                if table.name == "location" and _has_home_addresses(metadata):
                    resident_ids = decode_ids(ids) if (ids := metadata.person_sets.get("person")) else IdRangeSet()
                    rows = restorer.read_home_addresses(self._read_event_rows(lost, table), resident_ids)
                elif table.name not in MERGED_TABLES:
                    rows = restorer.mark_open_ends(table, self._read_event_rows(lost, table))
                elif person_set := metadata.person_sets.get(table.name):
                    rows = restorer.read_person_rows(table, decode_ids(person_set))
                elif owner_by_table[table.name] is lost:
                    rows = self._reader.read_rows(table.name)
                else:
                    continue
                restorer.restore_part(source, table, rows, metadata)
        # Only now that all parts exist do they show which shared keys belong to no one but erased persons.
        self._recover_record_keys(cdm.SHARED_TABLES)
        if self._store.erasure_matcher:
            erase_unused_shared_keys(self._store, self.catalog)

    def _recover_registry(self, local_catalog: OutputCatalog, metadata: RecoveryMetadata) -> str:
        """Return the file of a person registry that has all published person ids."""
        if not self._is_behind and local_catalog.registry_file in self._stored_files:
            return local_catalog.registry_file
        registry = PersonRegistry(self._store, "")
        if self._reader.has_table(PERSON_IDS_TABLE):
            source_ids, person_ids = self._reader.read_rows(PERSON_IDS_TABLE).collect()[:, :2]
            registry.import_person_ids(source_ids, person_ids.cast(pl.Int32), self._reader.display_name)
        registry.reserve_erased_ids(metadata.erased_person_ids)
        return registry.save_to_store()

    def _recover_record_keys(self, table_names: Iterable[str]) -> None:
        registry = PersonRegistry(self._store, self.catalog.registry_file)
        for table in table_names:
            if (rows := self._restorer.read_key_table(table)) is not None:
                state = self.catalog.key_tables[table] = KeyTableState()
                is_shared, record_ids = table in cdm.SHARED_TABLES, rows[:, 0].cast(pl.Int32).to_numpy()
                person_indices = (
                    np.zeros(len(rows), np.uint32) if is_shared else registry.register_source_ids(rows[:, 1])
                )
                RecordKeyTable(self._store, state).import_ids(person_indices, rows[RECORD_KEY_COLUMN], record_ids)
        self.catalog.registry_file = registry.save_to_store()

    def _recover_dumps(self, local_catalog: OutputCatalog, metadata: RecoveryMetadata) -> None:
        """Add the target's dumps to `catalog`, and then the dumps that only `local_catalog` has."""
        unmatched_dumps = list(local_catalog.dumps)
        for dump_metadata in metadata.dumps:
            local_dump = next((dump for dump in unmatched_dumps if dump.path == dump_metadata.path), None)
            unmatched_dumps = [dump for dump in unmatched_dumps if dump is not local_dump]
            self.catalog.dumps.append(self._recover_dump(dump_metadata, local_dump))
        next_number = max((dump.number for dump in self.catalog.dumps), default=0) + 1
        for number, dump in enumerate(unmatched_dumps, next_number):
            dump.number, dump.sources = number, self._copy_intact_sources(dump)
            self.catalog.dumps.append(dump)

    def _recover_dump(self, dump_metadata: DumpMetadata, local_dump: Dump | None) -> Dump:
        """Return the dump that the target describes, with each source of `local_dump` that is still usable."""
        dump, metadata_by_key = dump_metadata.create_dump(), dump_metadata.sources
        local_sources = self._copy_intact_sources(local_dump) if local_dump else {}
        # The files of a multi-part table can change keys, so only the newer side decides which files a table has.
        if self._is_behind:
            published_tables = {metadata.multi_part_table or key for key, metadata in metadata_by_key.items()}
            local_sources = {
                key: source
                for key, source in local_sources.items()
                if key in metadata_by_key or (source.multi_part_table or key) not in published_tables
            }
        local_tables = local_dump.group_sources() if local_dump and not self._is_behind else {}
        for key, metadata in metadata_by_key.items():
            if local_dump and (metadata.multi_part_table or key) in local_tables and key not in local_dump.sources:
                continue
            recovered = metadata.create_source()
            recovered.was_dump_missing |= self._is_other_project and not local_dump
            order, label = (dump.number, recovered.delivery_rank), format_output_file_label(dump.name, recovered)
            published = _PublishedSource(recovered, metadata, order, label)
            self._published_sources.append(published)
            source = local_sources.pop(key, None)
            if not source or (self._is_behind and source.digest != metadata.digest):
                source = recovered
                self._lost_sources.append(published)
            elif self._is_behind:
                source.delete_parts(metadata.deleted_tables)
                source.label, source.retired_rank = metadata.label, metadata.retired_rank
            dump.sources[key] = source
        dump.sources |= local_sources
        return dump

    def _copy_intact_sources(self, dump: Dump) -> dict[str, SourceFile]:
        """Return the sources whose parts are all in the store, without anything that was resolved from them."""
        return {
            key: replace(
                source, part_states={}, counts=None, is_present=True, checked_plan_digest="", stat_signature=""
            )
            for key, source in dump.sources.items()
            if source.mapping_result.list_files() <= self._stored_files
        }

    def _read_event_rows(self, lost: _PublishedSource, table: cdm.CdmTable) -> pl.LazyFrame:
        """Return the rows that `lost` published in `table`, and those of earlier files that it duplicated."""
        rows = self._reader.read_rows(table.name, {lost.source_label})
        if not lost.metadata.has_duplicates or table.name in cdm.SHARED_TABLES:
            return rows
        # Only the copies of a record beyond those of earlier files are published, so the file had those copies too.
        earlier_labels = {
            other.source_label for other in self._published_sources if other.delivery_order < lost.delivery_order
        }
        links = lost.metadata.links.get(table.name)
        ignored_fields = (table.primary_key, *(links.time_references if links else ()))
        fields = [name for name in rows.collect_schema() if name not in ignored_fields]
        earlier_rows = self._reader.read_rows(table.name, earlier_labels)
        if (keys := self._restorer.read_key_table(table.name)) is not None:
            # A record with a key is no duplicate, and a copy of it would replace it.
            earlier_rows = earlier_rows.join(keys.lazy(), table.primary_key, how="anti", maintain_order="left")
        duplicates = [earlier_rows.join(rows, fields, "semi", nulls_equal=True)]
        if table.end_date_field:
            # It also had any earlier copy with an empty end that its own copy, with an end, has not replaced.
            is_open = infer_open_ends(table, rows.collect_schema())
            open_rows = earlier_rows.filter(is_open).join(rows, fields, "anti", nulls_equal=True)
            start_fields = [name for name in fields if name not in table.end_fields]
            duplicates.append(open_rows.join(rows, start_fields, "semi", nulls_equal=True))
        return pl.concat([*duplicates, rows])


def _has_home_addresses(metadata: SourceMetadata) -> bool:
    """Return whether the source's rows of `location` have a person, and are not the addresses of its care sites."""
    person_fields, site_fields = (metadata.key_targets.get(name, {}) for name in ("person", "care_site"))
    is_for_sites = "location_id" in site_fields and "location_id" not in person_fields
    return "location" not in metadata.tables_without_person and not is_for_sites


def update_person_sets(resolution: Resolution, generation_id: str, publishes_source_ids: bool) -> None:
    """Fill `SourceCounts.person_sets` where it is missing, or belongs to another assignment of person ids."""
    digest = compute_digest(generation_id, publishes_source_ids)[:8]
    pending_parts = [
        (resolved_part, counts)
        for table in MERGED_TABLES
        for resolved_part in resolution.parts_by_table[table]
        if (counts := resolved_part.source.counts) and counts.person_sets_digest != digest
    ]
    if not pending_parts:
        return
    registry = resolution.registry
    # By person index. An unpublished person has the id 0, which is left out of the sets.
    person_ids = registry.get_published_ids(publishes_source_ids) * registry.is_valid_person
    for resolved_part, counts in pending_parts:
        ids = person_ids.take(_load_included_person_indices(resolved_part))
        ids.sort()
        counts.person_sets[resolved_part.part.table] = encode_ids(ids[ids.searchsorted(np.int32(1)) :])
        counts.person_sets_digest = digest


def _load_included_person_indices(resolved_part: ResolvedPart) -> Indices:
    """Return the person index of each row that is not excluded, and whose rule was not removed."""
    person_indices = extract_person_indices(resolved_part.load_person_day_keys())
    if not (resolved_part.state.removed_rule_indices or resolved_part.state.exclusion_codes.file):
        return person_indices
    is_included = resolved_part.load_exclusion_codes(slice(0, len(person_indices))) == 0
    return person_indices.compress(resolved_part.select_active_rows() & is_included)


def encode_ids(sorted_ids: Indices) -> str:
    """Return the runs of consecutive ids in `sorted_ids`, compressed, as text."""
    deltas = np.array(IdRangeSet.from_sorted(sorted_ids).to_deltas(), "<u4")
    # Gaps and run lengths alternate. Grouping their bytes by position leaves long runs of zeros.
    byte_planes = deltas.view(np.uint8).reshape(-1, 8).T.tobytes()
    compressor = zlib.compressobj(strategy=zlib.Z_RLE)
    return base64.b64encode(compressor.compress(byte_planes) + compressor.flush()).decode()


def decode_ids(text: str) -> IdRangeSet:
    """Return the ids that `encode_ids` encoded as `text`."""
    byte_planes = np.frombuffer(zlib.decompress(base64.b64decode(text)), np.uint8).reshape(8, -1)
    return IdRangeSet.from_deltas(byte_planes.T.ravel().view("<u4").tolist())
