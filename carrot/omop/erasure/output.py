"""Removes erased persons from one output's store and target. All other persons and records keep their ids.

`erase_stored_data` rewrites the stored files, after which an ordinary build publishes tables without those persons.
`OutputErasure` keeps the output's copies of the erasure list, and purges what publishing leaves in the target.
"""

from dataclasses import replace
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from carrot.arrays import Indices, Mask, make_empty_indices, sort_unique
from carrot.engine.cancellation import raise_if_cancelled
from carrot.engine.concurrency import map_in_threads
from carrot.engine.context import Context
from carrot.engine.managed_files import MarkedFile
from carrot.load.target import Target
from carrot.omop.cdm import SHARED_TABLES
from carrot.omop.ids.person_registry import PersonRegistry
from carrot.omop.mapping.diagnostics import remove_erased_values
from carrot.omop.publish.reports import PAGE_FILE, PAGE_MARKER
from carrot.omop.resolve.id_allocator import load_record_ids
from carrot.omop.resolve.key_table import RecordKeyTable, erase_unused_shared_keys
from carrot.omop.resolve.resolved_part import ResolvedPart, extract_person_indices, get_or_create_resolved_parts
from carrot.omop.resolve.resolver import Resolution
from carrot.omop.state.catalog import CachedArtifact, Dump, IntervalTableState, OutputCatalog, PartState, SourceFile
from carrot.omop.state.erasure_list import ErasureFile, ErasureList
from carrot.omop.state.erasure_matcher import ErasedIdMatcher
from carrot.omop.state.output_state import OutputState
from carrot.omop.state.parts import RECORDS_COLUMN, decode_persons, encode_persons
from carrot.omop.state.store import ContentStore, StoreBatchWriter
from carrot.omop.state.stored_names import PERSON_INDEX_COLUMN, UNMAPPED_VALUES_AGGREGATE, FileSuffix

# A value of `IntervalTableState.inputs`: a digest of a part's events, and its file of person-day keys.
type IntervalInput = tuple[str, str]


class _PartRewrite(NamedTuple):
    """The numbers of the rows that were removed from a part, and its `IntervalInput` before and after."""

    erased_rows: Indices
    old_input: IntervalInput
    new_input: IntervalInput


def erase_stored_data(store: ContentStore, catalog: OutputCatalog) -> None:
    """Apply `store.erasure_matcher` to `catalog`. The old files stay until the store's garbage is collected."""
    matcher = store.erasure_matcher
    if not matcher or catalog.erasure_digest == matcher.digest:
        return
    catalog.erasure_digest = matcher.digest
    # The largest files start first, which balances the threads.
    sources = sorted(catalog.iter_sources(), key=lambda pair: -pair[1].mapping_result.rows_read)
    rewrites = map_in_threads(lambda pair: _erase_from_source(store, matcher, *pair), sources)
    erase_unused_shared_keys(store, catalog)
    # This aggregate may list a value of an erased person who is in no part, and so is not in the registry.
    catalog.aggregates.pop(UNMAPPED_VALUES_AGGREGATE, None)
    registry = PersonRegistry(store, catalog.registry_file)
    if not (is_erased := matcher.match_ids(registry.source_ids)).any():
        return
    registry.erase_persons(is_erased)
    catalog.registry_file = registry.save_to_store()
    catalog.aggregates.clear()
    if catalog.birth_days_file:
        birth_days = store.load_array(catalog.birth_days_file, np.int32)
        catalog.birth_days_file = store.save_array(birth_days * ~is_erased[: len(birth_days)], FileSuffix.BIRTH_DAYS)
    for table, key_state in catalog.key_tables.items():
        if table not in SHARED_TABLES:
            key_table = RecordKeyTable(store, key_state)
            key_table.erase_keys(is_erased.take(key_table.person_keys[PERSON_INDEX_COLUMN].to_numpy()))
    new_inputs = {rewrite.old_input: rewrite.new_input for rewrite in chain(*rewrites)}
    erase_intervals = partial(_erase_intervals, store, is_erased, new_inputs)
    map_in_threads(erase_intervals, list(catalog.interval_tables.values()))


def _erase_from_source(
    store: ContentStore, matcher: ErasedIdMatcher, dump: Dump, source: SourceFile
) -> list[_PartRewrite]:
    """Remove the erased persons from the unmapped values and the parts of `source`, and record their row numbers."""
    result = source.mapping_result
    if result.unmapped_file:
        values = pa.Table.from_batches(list(store.iter_batches(result.unmapped_file)))
        retained_values = remove_erased_values(values, matcher)
        if retained_values is not values:
            result.codes_file = ""
            result.unmapped_file = (
                store.save_table(retained_values, FileSuffix.UNMAPPED_VALUES) if len(retained_values) else ""
            )
    resolved_parts = get_or_create_resolved_parts(store, dump, source)
    rewrites = [rewrite for resolved_part in resolved_parts if (rewrite := _erase_from_part(resolved_part, matcher))]
    if not rewrites:
        return []
    # A code can be free text, and that file does not show whose it is.
    result.codes_file = ""
    old_rows = store.load_array(result.erased_rows_file, np.uint32) if result.erased_rows_file else make_empty_indices()
    erased_rows = sort_unique(old_rows, *(rewrite.erased_rows for rewrite in rewrites))
    result.erased_rows_file = store.save_array(erased_rows, FileSuffix.ERASED_ROWS)
    result.erased_row_count = len(erased_rows)
    for part in result.parts:
        if not part.row_count:
            del source.part_states[part.table]
    result.parts = [part for part in result.parts if part.row_count]
    return rewrites


def _erase_from_part(resolved_part: ResolvedPart, matcher: ErasedIdMatcher) -> _PartRewrite | None:
    """Rewrite the part without the erased persons' rows, or return None if it has none."""
    store, part, state = resolved_part.store, resolved_part.part, resolved_part.state
    stored_batches = store.load_mapped_batches(part.file)
    batches = list(map(decode_persons, stored_batches))
    row_masks = [~matcher.match_ids(batch["person"]) for batch in batches]
    if all(mask.all() for mask in row_masks):
        return None
    erased_rows, record_masks = [], []
    with StoreBatchWriter(store, stored_batches[0].schema.metadata) as writer:
        for batch, is_retained in zip(batches, row_masks, strict=True):
            raise_if_cancelled()
            erased_rows.append(batch["row"].to_numpy()[~is_retained])
            record_masks.append(is_retained.repeat(np.diff(batch[RECORDS_COLUMN].offsets.to_numpy())))
            if is_retained.any():
                rows = batch if is_retained.all() else batch.filter(is_retained)
                writer.write(rows if batches[0] is stored_batches[0] else encode_persons(rows))
        file = writer.finish_file(FileSuffix.PART)
    row_mask, record_mask = np.concatenate(row_masks), np.concatenate(record_masks)
    # The next resolution recomputes every field that is not set here.
    new_state = PartState(removed_rule_indices=state.removed_rule_indices, id_ranges=state.id_ranges)
    if state.person_day_keys_file:
        person_day_keys = resolved_part.load_person_day_keys()[row_mask]
        new_state.person_day_keys_file = store.save_array(person_day_keys, FileSuffix.PERSON_DAY_KEYS)
    if state.ids_file or state.id_ranges:
        ids = load_record_ids(resolved_part, slice(0, part.record_count))[record_mask]
        new_state.published_count = int(np.count_nonzero(ids))
        new_state.ids_file = store.save_array(ids, FileSuffix.RECORD_IDS) if new_state.published_count else ""
    old_input = resolved_part.compute_event_digest(), state.person_day_keys_file
    predicted_state = _predict_part_state(resolved_part, row_mask, record_mask)
    resolved_part.source.part_states[part.table] = new_state
    part.file, part.row_count, part.record_count = file, int(row_mask.sum()), int(record_mask.sum())
    new_input = replace(resolved_part, state=predicted_state).compute_event_digest(), new_state.person_day_keys_file
    return _PartRewrite(np.concatenate(erased_rows), old_input, new_input)


def _predict_part_state(resolved_part: ResolvedPart, row_mask: Mask, record_mask: Mask) -> PartState:
    """Return the flags and exclusion codes that resolving will give the retained rows if nothing else changes.

    They determine the part's next event digest. A wrong prediction only causes its intervals to be computed again.
    """

    def filter_flags(flags: CachedArtifact) -> CachedArtifact:
        return CachedArtifact(resolved_part.save_flags(resolved_part.load_flags(flags.file)[record_mask]))

    state = replace(resolved_part.state)
    state.duplicates = filter_flags(state.duplicates)
    state.superseded = filter_flags(state.superseded)
    state.completed = filter_flags(state.completed)
    codes = resolved_part.load_exclusion_codes(slice(0, len(row_mask)))[row_mask]
    codes_file = resolved_part.store.save_array(codes, FileSuffix.EXCLUSION_CODES) if codes.any() else ""
    state.exclusion_codes = CachedArtifact(codes_file)
    return state


def _erase_intervals(
    store: ContentStore, is_erased: Mask, new_inputs: dict[IntervalInput, IntervalInput], intervals: IntervalTableState
) -> None:
    """Drop the erased persons' intervals, and update `intervals.inputs` so that no other interval is recomputed."""
    for name, (digest, file) in intervals.inputs.items():
        if (digest, file) in new_inputs:
            intervals.inputs[name] = new_inputs[digest, file]
            continue
        person_day_keys = store.load_array(file, np.uint64)
        if not (is_retained := ~is_erased.take(extract_person_indices(person_day_keys))).all():
            intervals.inputs[name] = ("", store.save_array(person_day_keys[is_retained], FileSuffix.PERSON_DAY_KEYS))
    for name, partition in list(intervals.partitions.items()):
        batches = store.load_mapped_batches(partition.file)
        masks = [~is_erased.take(batch[PERSON_INDEX_COLUMN].to_numpy()) for batch in batches]
        row_count = sum(int(mask.sum()) for mask in masks)
        if not row_count:
            del intervals.partitions[name]
        elif row_count < partition.row_count:
            with StoreBatchWriter(store) as writer:
                for batch, is_retained in zip(batches, masks, strict=True):
                    writer.write(batch.filter(is_retained))
                partition.file, partition.row_count = writer.finish_file(FileSuffix.INTERVALS), row_count


class OutputErasure:
    """Tracks the erasures of one output during a build. The caller holds the target's lock.

    Creating it merges the copies of the erasure list in the config, the state and the target. `matcher` is None if the
    list is empty.
    """

    def __init__(self, target: Target, state: OutputState, context: Context) -> None:
        self._target, self._state_file = target, ErasureFile(state.directory)
        target_erasures = load_target_erasures(target)
        output_erasures = self._state_file.load_list() | target_erasures
        self._erasures = ErasureFile.from_context(context).merge_list(output_erasures, context)
        self._state_file.merge_list(self._erasures, context)
        if self._erasures != target_erasures:
            self._state_file.mark_pending()
            target.write_erasure_list(self._erasures.serialize())
        self.matcher = ErasedIdMatcher(self._erasures) if self._erasures else None
        # Whether the target may still hold an erased person.
        self._is_pending = not self._state_file.is_applied(self._erasures, target.identity)

    def must_publish(self, catalog: OutputCatalog, resolution: Resolution) -> bool:
        """Return whether the tables must be published even though they have no persons, because all were erased."""
        erased_count = len(catalog.erased_person_ids)
        if self._is_pending and (erased_count or catalog.row_counts):
            return True
        return 0 < erased_count == np.count_nonzero(resolution.registry.person_ids)

    def finalize_erasure(self, catalog: OutputCatalog) -> None:
        """Remove the erased data that publishing leaves in the target, and mark the erasures as applied."""
        if not (self.matcher and self._is_pending):
            return
        page_path = self._target.directory / "reports" / PAGE_FILE
        if page_path.is_file() and MarkedFile(page_path, PAGE_MARKER).is_managed():
            page_path.unlink()
        self._target.purge_erased_data(self.matcher.match_ids, catalog.row_counts)
        self._state_file.mark_applied(self._erasures, self._target.identity)


def load_target_erasures(target: Target) -> ErasureList:
    """Return the copy of the erasure list that `target` stores. The caller holds its lock."""
    if (content := target.read_erasure_list()) is None:
        return ErasureList()
    return ErasureList.deserialize(content, f"The list of erased people in {target.display_name}")
