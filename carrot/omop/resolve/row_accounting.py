"""The last step for each source file: select the records to publish, give them ids, and count its rows.

Each row that was read ends in exactly one count: mapped, unmatched, rejected, excluded or filtered.
"""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from carrot.arrays import Indices, Mask, make_empty_indices, sort_unique
from carrot.omop.cdm import PER_PERSON_TABLES
from carrot.omop.hash_index import ABSENT
from carrot.omop.ids.person_registry import REJECT_REASONS, PersonRegistry, PersonStatus
from carrot.omop.mapping.diagnostics import RowLog
from carrot.omop.resolve.id_allocator import IdAllocator, assign_record_ids
from carrot.omop.resolve.record_keys import SUPERSEDED, format_unknown_key_reason, get_reject_causes
from carrot.omop.resolve.resolved_part import ResolvedPart, extract_person_indices
from carrot.omop.resolve.row_links import list_row_link_fields, save_row_link_ids
from carrot.omop.state.catalog import CauseCounts, Part, SourceCounts, SourceFile
from carrot.omop.state.parts import KEY_COLUMN
from carrot.omop.state.store import ContentStore
from carrot.omop.state.stored_names import FileSuffix


def finalize_source(
    store: ContentStore,
    source: SourceFile,
    parts: list[ResolvedPart],
    registry: PersonRegistry,
    allocators: dict[str, IdAllocator],
) -> SourceCounts:
    """Assign ids to the published records of `parts`, which belong to `source`, and return its counts.

    Whatever this reads from `source` must be covered by `SourceFile.compute_counts_digest`.
    """
    counter = _RowCounter(store, source, registry)
    for part in sorted(parts, key=lambda part: bool(list_row_link_fields(part))):
        is_published = counter.filter_and_count_records(part)
        if list_row_link_fields(part) and not (is_linked := save_row_link_ids(part, parts)).all():
            is_published = is_linked if is_published is None else is_published & is_linked
        if part.state.unresolved_reference_count:
            counter.log_unresolved_references(part, is_published)
        if part.table in PER_PERSON_TABLES:
            part.state.published_count = _count_persons(part, is_published, len(registry))
        else:
            assign_record_ids(part, is_published, allocators[part.table], _load_stable_ids(part, is_published))
    counts = counter.finalize_counts()
    counts.input_digest = source.compute_counts_digest()
    return counts


class _LogEntry(NamedTuple):
    row_numbers: Indices
    column: str
    reason: str


class _RowCounter:
    """Adds the outcomes of resolving to the counts and row logs that mapping wrote for one source file."""

    def __init__(self, store: ContentStore, source: SourceFile, registry: PersonRegistry) -> None:
        self._store, self._mapping_result = store, source.mapping_result
        self._statuses = registry.statuses
        self._are_all_persons_valid = not registry.statuses.any()
        self._duplicate_count = 0
        self._new_rejects: list[_LogEntry] = []
        self._new_warnings: list[_LogEntry] = []
        # The row numbers of withheld and erased persons. A row may be listed once for each of its tables.
        self._excluded_rows: list[Indices] = []
        if erased_rows_file := source.mapping_result.erased_rows_file:
            self._excluded_rows.append(store.load_array(erased_rows_file, np.uint32))
        # Collected only if rules or parts were removed, which can leave a row with no record.
        self._matched_rows: list[Indices] | None = None
        if source.deleted_tables or any(state.removed_rule_indices for state in source.part_states.values()):
            self._matched_rows = list(self._excluded_rows)

    def filter_and_count_records(self, part: ResolvedPart) -> Mask | None:
        """Return whether each record is published, or None if all are. Log and count the others."""
        if self._is_fully_published(part):
            return None
        is_published, redundant_flags = np.empty(part.record_count, bool), part.load_redundant_flags()
        for records in part.reader.read_batches(["row"]):
            row_numbers, is_active = records.batch["row"].to_numpy(), part.is_rule_active(records)
            is_matched = records.reduce_to_rows(is_active)
            if self._matched_rows is not None:
                self._matched_rows.append(row_numbers[is_matched])
            statuses = part.take_by_person(self._statuses, records.row_slice)
            self._log_invalid_persons(part.part, row_numbers, is_matched, statuses)
            is_valid = is_active & records.expand_to_records(statuses == PersonStatus.VALID)
            is_duplicate = redundant_flags[records.record_slice]
            if part.state.exclusion_codes.file:
                codes = part.load_exclusion_codes(records.row_slice)
                for code, cause in get_reject_causes(part.part).items():
                    self._new_rejects.append(_LogEntry(row_numbers[is_matched & (codes == code)], *cause))
                # A row whose key a later row has counts as a duplicate, not as a reject.
                is_valid &= records.expand_to_records(codes <= SUPERSEDED)
                is_duplicate = is_duplicate | records.expand_to_records(codes == SUPERSEDED)
            self._duplicate_count += int(np.count_nonzero(is_valid & is_duplicate))
            is_published[records.record_slice] = is_valid & ~is_duplicate
        return is_published

    def _is_fully_published(self, part: ResolvedPart) -> bool:
        """Return whether all records are published, as far as that shows without reading them."""
        artifacts = (part.state.duplicates, part.state.superseded, part.state.completed, part.state.exclusion_codes)
        if self._matched_rows is not None or any(artifact.file for artifact in artifacts):
            return False
        return (
            self._are_all_persons_valid
            or not part.part.has_person
            or not any(self._statuses.take(extract_person_indices(keys)).any() for keys in part.iter_person_day_keys())
        )

    def _log_invalid_persons(self, part: Part, row_numbers: Indices, is_matched: Mask, statuses: Indices) -> None:
        """Log each matched row whose person is not valid, as excluded or as rejected. All arrays are by row."""
        is_excluded = statuses == PersonStatus.EXCLUDED
        if is_excluded.any():
            self._excluded_rows.append(row_numbers.compress(is_matched & is_excluded))
        rejected = np.flatnonzero(is_matched & (statuses != PersonStatus.VALID) & ~is_excluded)
        for status in map(PersonStatus, np.unique(statuses[rejected]).tolist()):
            blames_birth = status == PersonStatus.NO_BIRTH_YEAR and part.birth_column
            column = part.birth_column if blames_birth else part.person_column
            rows = row_numbers[rejected[statuses[rejected] == status]]
            self._new_rejects.append(_LogEntry(rows, column, REJECT_REASONS[status]))

    def log_unresolved_references(self, part: ResolvedPart, is_published: Mask | None) -> None:
        """Log a warning for each published row that has a reference with no matching record."""
        references = part.part.references
        has_key = {field: part.load_key_indices(field) != ABSENT for field in references}
        for records in part.reader.read_batches(["row"]):
            rows = records.row_slice
            has_record = True if is_published is None else records.reduce_to_rows(is_published[records.record_slice])
            for field, (table, column) in references.items():
                is_unresolved = has_record & has_key[field][rows] & (part.load_linked_ids(field, rows) == 0)
                row_numbers = records.batch["row"].to_numpy()[is_unresolved]
                self._new_warnings.append(_LogEntry(row_numbers, column, format_unknown_key_reason(table)))

    def finalize_counts(self) -> SourceCounts:
        """Save the merged row logs, and return the counts."""
        result, is_excluded = self._mapping_result, self._build_exclusion_mask()
        rejects_file, reject_causes = self._save_merged_log(
            RowLog(first_cause_only=True), result.rejects_file, result.reject_causes, self._new_rejects, is_excluded
        )
        warnings_file, warning_causes = self._save_merged_log(
            RowLog(first_cause_only=False), result.warnings_file, result.warning_causes, self._new_warnings, is_excluded
        )
        unmatched_count, unfiltered_count = result.rows_unmatched, result.rows_read - result.rows_filtered
        if self._matched_rows is not None:
            rejected = self._store.load_table(rejects_file)["row"].to_numpy() if rejects_file else make_empty_indices()
            unmatched_count = unfiltered_count - len(sort_unique(rejected, *self._matched_rows))
        rejected_count = sum(row_count for _, _, row_count in reject_causes)
        excluded_count = int(np.count_nonzero(is_excluded))
        mapped_count = unfiltered_count - unmatched_count - rejected_count - excluded_count
        totals = (mapped_count, unmatched_count, rejected_count, self._duplicate_count)
        logs = (rejects_file, reject_causes, warnings_file, warning_causes)
        return SourceCounts(*totals, *logs, rows_excluded=excluded_count)

    def _build_exclusion_mask(self) -> Mask:
        """Return a mask by row number. Its last element is False, so `take(mode="clip")` covers all later rows."""
        last_row = max((int(rows.max(initial=0)) for rows in self._excluded_rows), default=0)
        is_excluded = np.zeros(last_row + 2, bool)
        for rows in self._excluded_rows:
            is_excluded[rows] = True
        return is_excluded

    def _save_merged_log(
        self, log: RowLog, file: str, causes: CauseCounts, entries: list[_LogEntry], is_excluded: Mask
    ) -> tuple[str, CauseCounts]:
        """Merge the stored log `file` and `entries` in `log`, without excluded rows. Return its file and causes."""
        if not any(len(entry.row_numbers) for entry in entries) and not (file and self._excluded_rows):
            return file, causes
        for batch in self._store.iter_batches(file) if file else ():
            log.add_batch(batch.filter(~is_excluded.take(batch["row"].to_numpy(), mode="clip")), causes)
        for row_numbers, column, reason in entries:
            log.add_rows(row_numbers[~is_excluded.take(row_numbers, mode="clip")], column, reason)
        if (merged := log.flush()) is None:
            return "", []
        return self._store.save_table(pa.table(merged), FileSuffix.ROW_LOG), log.causes


def _load_stable_ids(part: ResolvedPart, is_published: Mask | None) -> Indices | None:
    """Return for each record the id of its row's key, or 0. Only a row's first published record gets that id."""
    if KEY_COLUMN not in part.key_targets:
        return None
    stable_ids = np.zeros(part.record_count, np.int32)
    for records in part.reader.read_batches([]):
        indices = np.arange(len(records)) if is_published is None else is_published[records.record_slice].nonzero()[0]
        row_indices = records.row_indices.take(indices).astype(np.int64)
        is_first = np.diff(row_indices, prepend=-1) != 0
        key_ids = part.load_linked_ids(KEY_COLUMN, records.row_slice)
        stable_ids[indices[is_first] + records.first_record] = key_ids.take(row_indices[is_first])
    return stable_ids


def _count_persons(part: ResolvedPart, is_published: Mask | None, person_count: int) -> int:
    """Return the number of distinct persons who have a published record in `part`."""
    has_record = np.zeros(person_count, bool)
    if is_published is None:
        has_record[extract_person_indices(part.load_person_day_keys())] = True
    else:
        for records in part.reader.read_batches([]):
            has_record[part.load_person_indices(records)[is_published[records.record_slice]]] = True
    return int(np.count_nonzero(has_record))
