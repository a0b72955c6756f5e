"""Quarantines the changes to a dump that are destructive or ambiguous.

Only new content is checked. An edit of the rules is deliberate, and is never quarantined.
"""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from carrot.config.omop import OutputOptions, exceeds_percentage
from carrot.engine.quarantine import Quarantine, QuarantineReview
from carrot.extract.discovery import find_source_name
from carrot.extract.dump_identity import format_ambiguity
from carrot.files import natural_sort_key
from carrot.omop.dumps.discovery import DiscoveredDump
from carrot.omop.dumps.identity import DumpMatch
from carrot.omop.dumps.query_inputs import find_lost_input_reasons
from carrot.omop.dumps.snapshots import MappingResults, find_current_snapshots, is_table_fully_replaced
from carrot.omop.guards.collisions import add_collision_reasons
from carrot.omop.state.catalog import Dump, OutputCatalog, SourceFile
from carrot.omop.state.store import ContentStore

# A table may lose this many rows at any `expect.max_row_loss`.
MAX_IGNORED_ROW_LOSS = 10


class _RowLoss(NamedTuple):
    display_name: str
    old_count: int
    new_count: int
    # The difference, without the rows of erased persons.
    lost_count: int


class DumpGuards:
    """The quarantine checks of one build attempt. A dump that fails a check is unusable for the rest of the attempt.

    A build calls `quarantine_by_identity` before mapping, `quarantine_by_content` after mapping,
    `find_excess_rejects` after resolving, and `record_commit` last.

    Args:
        earlier_reasons: The results of `find_excess_rejects` in the earlier attempts of this build.
    """

    def __init__(
        self,
        store: ContentStore,
        catalog: OutputCatalog,
        options: OutputOptions,
        review: QuarantineReview,
        earlier_reasons: Mapping[str, list[str]],
    ) -> None:
        self._store, self._catalog, self._options = store, catalog, options
        self._review, self._earlier_reasons = review, earlier_reasons
        self._current_snapshots = find_current_snapshots(catalog, options)
        self._accepted_matches: set[DumpMatch] = set()
        # The source keys of the new or changed files that this attempt has mapped.
        self._changed_keys: dict[DumpMatch, list[str]] = {}

    def quarantine_by_identity(self, matches: list[DumpMatch]) -> None:
        """Apply the user's decisions, and quarantine each dump that fails a check that needs no mapping.

        `matches` are in config order.
        """
        config_indices = {match.stored_dump.number: index for index, match in enumerate(matches) if match.stored_dump}
        for index, match in enumerate(matches):
            if not match.discovered.is_usable:
                continue
            path = str(match.discovered.path)
            if reasons := self._find_snapshot_order_conflict(match, index, config_indices):
                # A later snapshot that only repeats the files of a superseded one may be a new delivery.
                match.detach_stored_dump()
            if decision := self._review.get_and_retain_decision(path, match.content_digest):
                self._accepted_matches.add(match)
                if decision == "add" and match.find_ambiguous_files():
                    match.detach_stored_dump()
            else:
                self._quarantine_dump(match, [*reasons, *self._earlier_reasons.get(path, ())])

    def quarantine_by_content(self, matches: list[DumpMatch], results: MappingResults) -> None:
        """Quarantine each dump whose new content in `results` fails a check. `matches` are in order of precedence."""
        mapped_keys: dict[DumpMatch, list[str]] = {}
        for match, key in results:
            if match.discovered.is_usable:
                mapped_keys.setdefault(match, []).append(key)
        mapped_matches = [match for match in matches if match in mapped_keys]
        self._changed_keys, reasons = {}, {}
        for match in mapped_matches:
            changed_keys = list(filter(match.has_new_content, mapped_keys[match]))
            if changed_keys and match not in self._accepted_matches:
                self._changed_keys[match] = changed_keys
                reasons[match] = [
                    *_find_reused_dump_path(match),
                    *_find_undone_deletions(match, changed_keys, self._options),
                    *find_lost_input_reasons(match, changed_keys, self._options),
                    *self._find_excess_row_loss(match, changed_keys, results),
                    *self._find_min_rows_violations(match, results),
                ]
        if reasons:
            add_collision_reasons(self._store, self._catalog, mapped_matches, results, reasons)
        for match, dump_reasons in reasons.items():
            self._quarantine_dump(match, dump_reasons)

    def find_excess_rejects(self) -> dict[str, list[str]]:
        """Return the quarantine reasons of each dump that exceeds `expect.max_rejected`, by dump path.

        Call it after resolving, which rejects the rows of unknown persons.
        """
        reasons: dict[str, list[str]] = {}
        for match, changed_keys in self._changed_keys.items():
            discovered, limit = match.discovered, match.discovered.input.options.expect.max_rejected
            if not (limit and discovered.is_usable and match.stored_dump):
                continue
            for table_key, source_keys in discovered.group_source_keys().items():
                sources = [match.stored_dump.sources[key] for key in source_keys if key in changed_keys]
                row_count = sum(source.mapping_result.rows_read for source in sources)
                rejected_count = sum(source.counts.rows_rejected for source in sources if source.counts)
                if exceeds_percentage(rejected_count, row_count, limit):
                    reasons.setdefault(str(discovered.path), []).append(
                        f"{_get_display_name(discovered, table_key)} has {rejected_count:,} rejected rows of "
                        f"{row_count:,} ({rejected_count / row_count:.1%}), and `expect.max_rejected` is {limit}. "
                        f"{_format_top_reject_cause(sources)}"
                    )
        return reasons

    def record_commit(self) -> None:
        """Save the quarantines, and discard each decision whose content is now in the catalog."""
        for match in self._accepted_matches:
            if match.discovered.is_usable:
                self._review.discard_decisions(str(match.discovered.path))
        self._review.save_quarantines()

    def _quarantine_dump(self, match: DumpMatch, reasons: list[str]) -> None:
        """Quarantine the dump, unless `reasons` is empty."""
        if reasons:
            quarantine = Quarantine(
                dump_path=str(match.discovered.path),
                content_digest=match.content_digest,
                reasons=reasons,
                requires_choice=bool(match.find_ambiguous_files()),
            )
            match.discovered.quarantine_message = self._review.add_quarantine(quarantine)

    def _find_snapshot_order_conflict(self, match: DumpMatch, index: int, config_indices: dict[int, int]) -> list[str]:
        """Return a reason if a snapshot's name and its arrival disagree on whether it is the latest.

        Args:
            index: The index of `match` in config order.
            config_indices: The same index for each stored dump that was discovered, by dump number.
        """
        dump = match.stored_dump
        if dump and not match.is_matched_by_content_alone():
            return []
        for current in filter(None, map(self._current_snapshots.get, match.discovered.table_keys.values())):
            if current.number in config_indices:
                is_earlier = index < config_indices[current.number]
            else:
                is_sibling = Path(current.path).parent == Path(match.path).parent
                is_earlier = is_sibling and natural_sort_key(match.path) < natural_sort_key(current.path)
            if is_earlier and not dump:
                return [
                    f"It is a new snapshot, but it sorts before the current one, {current.path}. "
                    "Remove it if it is older. Names such as 2024-02-29 sort by date."
                ]
            if dump and not is_earlier and self._is_older(dump, current):
                return [
                    f"It would replace the current snapshot, {current.path}, with the files of the "
                    f"older {dump.path}. If it is that one, restore its name or remove it."
                ]
        return []

    def _is_older(self, dump: Dump, other_dump: Dump) -> bool:
        numbers = [stored_dump.number for stored_dump in self._catalog.dumps]
        return numbers.index(dump.number) < numbers.index(other_dump.number)

    def _find_excess_row_loss(
        self, match: DumpMatch, changed_keys: list[str], results: MappingResults
    ) -> Iterator[str]:
        """Yield a reason for each changed table that exceeds `expect.max_row_loss`."""
        limit = match.discovered.input.options.expect.max_row_loss
        for table_key in dict.fromkeys(match.discovered.table_keys[key] for key in changed_keys):
            if not (baseline := self._find_replaced_dump(match, table_key)):
                continue
            old_sources = baseline.group_sources().get(table_key, [])
            old_count = sum(source.row_count for source in old_sources)
            new_count = self._count_rows(match, table_key, results)
            lost_count = old_count - new_count - _count_removed_erased_rows(old_sources, match, table_key, results)
            # An empty snapshot replaces nothing, and `find_empty_snapshot_errors` reports it.
            is_replaced = new_count or self._options.dumps != "snapshot"
            losses = [_RowLoss(_get_display_name(match.discovered, table_key), old_count, new_count, lost_count)]
            losses += _list_input_losses(match, table_key, old_sources, results)
            for name, old_count, new_count, lost_count in losses if is_replaced else ():
                if lost_count > MAX_IGNORED_ROW_LOSS and exceeds_percentage(lost_count, old_count, limit):
                    location = "" if baseline is match.stored_dump else f" in {baseline.path}"
                    yield (
                        f"{name} has {new_count:,} rows and had {old_count:,}{location}: it loses "
                        f"{lost_count / old_count:.0%}, and `expect.max_row_loss` is {limit}. Check that "
                        "the file is complete."
                    )

    def _find_replaced_dump(self, match: DumpMatch, table_key: str) -> Dump | None:
        """Return the stored dump whose rows of a table `match` would replace."""
        current = self._current_snapshots.get(table_key)
        if current and match.stored_dump and self._is_older(match.stored_dump, current):
            return None
        return current or match.stored_dump

    def _count_rows(self, match: DumpMatch, table_key: str, results: MappingResults) -> int:
        """Return the row count that a table would have in the dump, including missing files whose records stay."""
        source_keys = match.discovered.group_source_keys().get(table_key, [])
        row_count = 0
        for key in source_keys:
            if result := results.get((match, key)):
                row_count += result.rows_read
            elif source := match.stored_sources.get(key):
                row_count += source.row_count
        is_replaced = source_keys and is_table_fully_replaced(match.discovered, table_key, self._options)
        if match.stored_dump and not is_replaced:
            matched_ids = set(map(id, match.stored_sources.values()))
            sources = match.stored_dump.group_sources().get(table_key, ())
            row_count += sum(source.row_count for source in sources if id(source) not in matched_ids)
        return row_count

    def _find_min_rows_violations(self, match: DumpMatch, results: MappingResults) -> Iterator[str]:
        """Yield a reason for each table that has fewer rows than `expect.min_rows`."""
        discovered, min_rows = match.discovered, match.discovered.input.options.expect.min_rows
        summary, row_counts = discovered.rules.summary, []
        for table_key, (name, _) in summary.sources.items() if min_rows else ():
            source_keys = discovered.group_source_keys().get(table_key, [])
            # A file that a later snapshot supersedes is not mapped, so its row count is unknown.
            if all((match, key) in results or key in match.stored_sources for key in source_keys):
                row_counts.append((name, self._count_rows(match, table_key, results)))
        # A table that only queries read has the count that they found, or 0 if the dump never had it.
        stored_files = match.stored_dump.list_input_files() if match.stored_dump else []
        delivered_tables = {file.table_key for file in (*match.input_files.values(), *stored_files)}
        input_counts = dict.fromkeys(summary.file_tables.keys() - delivered_tables, 0)
        for key in discovered.query_inputs:
            input_counts |= result.input_row_counts if (result := results.get((match, key))) else {}
        row_counts += sorted(
            (summary.file_tables[key], count) for key, count in input_counts.items() if key not in summary.sources
        )
        for name, row_count in row_counts:
            if (config_key := find_source_name(name, min_rows)) and row_count < min_rows[config_key]:
                yield f"{name} has {row_count:,} rows, and `expect.min_rows` is {min_rows[config_key]:,}."


def _list_input_losses(
    match: DumpMatch, table_key: str, old_sources: list[SourceFile], results: MappingResults
) -> list[_RowLoss]:
    """Return the change in each table that only queries read, if `table_key` is a query. A join can hide a loss."""
    summary, result = match.discovered.rules.summary, results.get((match, table_key))
    new_counts = result.input_row_counts if result else {}
    erased_count = _count_removed_erased_rows(old_sources, match, table_key, results)
    return [
        _RowLoss(summary.file_tables[key], old_count, new_counts[key], old_count - new_counts[key] - erased_count)
        for source in old_sources
        for key, old_count in source.mapping_result.input_row_counts.items()
        if key in new_counts and not summary.is_mapped_directly(key)
    ]


def _count_removed_erased_rows(
    old_sources: list[SourceFile], match: DumpMatch, table_key: str, results: MappingResults
) -> int:
    """Return the number of rows of erased persons that the table no longer has. They do not count as lost."""
    row_count = sum(source.mapping_result.erased_row_count for source in old_sources)
    for key in match.discovered.group_source_keys().get(table_key, []):
        if result := results.get((match, key)):
            row_count -= result.erased_row_count
        elif source := match.stored_sources.get(key):
            row_count -= source.mapping_result.erased_row_count
    return max(row_count, 0)


def _find_reused_dump_path(match: DumpMatch) -> Iterator[str]:
    """Yield a reason if the path of a missing dump exists again, with different content."""
    if files := match.find_ambiguous_files():
        yield format_ambiguity(files)


def _find_undone_deletions(match: DumpMatch, changed_keys: list[str], options: OutputOptions) -> Iterator[str]:
    """Yield a reason for each source whose records the user deleted, and that new content would replace."""
    key_by_source_id = {id(source): key for key, source in match.stored_sources.items()}
    changed_tables = {match.discovered.table_keys[key] for key in changed_keys}
    for table_key, source in match.stored_dump.iter_table_sources() if match.stored_dump else ():
        if id(source) in key_by_source_id:
            is_replaced = key_by_source_id[id(source)] in changed_keys
        else:
            is_replaced = table_key in changed_tables and is_table_fully_replaced(match.discovered, table_key, options)
        if source.deleted_tables and is_replaced:
            yield (
                f"{source.file} has changed since its records for {', '.join(source.deleted_tables)} "
                "were deleted, and mapping it would bring them back."
            )


def _get_display_name(discovered: DiscoveredDump, table_key: str) -> str:
    """Return the file name of a table in one file, and otherwise the table's name."""
    source_keys = discovered.group_source_keys().get(table_key, [])
    return discovered.files[source_keys[0]] if len(source_keys) == 1 else discovered.get_table_name(table_key)


def _format_top_reject_cause(sources: list[SourceFile]) -> str:
    causes = [cause for source in sources if source.counts for cause in source.counts.reject_causes]
    column, reason, _ = max(causes, key=lambda cause: cause[2])
    return f"The most common reason is '{reason}'" + (f", in column '{column}'." if column else ".")
