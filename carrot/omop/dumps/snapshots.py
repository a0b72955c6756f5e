"""Decides which source files count, and which of them must be mapped.

With `dumps: snapshot`, each source table is taken from its *current* snapshot: the latest dump that has rows of it.
That table's files in all other dumps are *superseded*. In any other mode, no file is superseded.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from carrot.config.omop import OutputOptions
from carrot.omop.dumps.discovery import DiscoveredDump
from carrot.omop.dumps.identity import DumpMatch
from carrot.omop.state.catalog import Dump, MappingResult, OutputCatalog, SourceFile

# The results so far in this run, by dump and source key. A file that failed has None.
type MappingResults = Mapping[tuple[DumpMatch, str], MappingResult | None]


class StaleFile(NamedTuple):
    """A source file that must be mapped, and the reason that `plan` shows."""

    dump_match: DumpMatch
    source_key: str
    reason: str


def find_current_snapshots(catalog: OutputCatalog, options: OutputOptions) -> dict[str, Dump]:
    """Return the current snapshot of each table, by table key."""
    return {
        source.renamed_table or table_key: dump
        for dump in (catalog.dumps if options.dumps == "snapshot" else ())
        for table_key, source in dump.iter_table_sources()
        if source.row_count and (source.is_present or options.write_mode == "a")
    }


def find_superseded_sources(catalog: OutputCatalog, options: OutputOptions) -> Iterator[tuple[Dump, SourceFile]]:
    """Yield each source whose table is taken from another snapshot, with its dump."""
    current_snapshots = find_current_snapshots(catalog, options)
    for dump in catalog.dumps:
        for table_key, source in dump.iter_table_sources():
            if current_snapshots.get(source.renamed_table or table_key, dump) is not dump:
                yield dump, source


def find_missing_sources(catalog: OutputCatalog, options: OutputOptions) -> Iterator[tuple[Dump, SourceFile]]:
    """Yield each source that has records and no file, with its dump. A superseded source contributes no records."""
    superseded_ids = {id(source) for _, source in find_superseded_sources(catalog, options)}
    for dump, source in catalog.iter_sources():
        if not source.is_present and source.mapping_result.parts and id(source) not in superseded_ids:
            yield dump, source


def find_empty_snapshot_errors(catalog: OutputCatalog, options: OutputOptions) -> Iterator[str]:
    """Yield an error message for each empty file that is later than its table's current snapshot.

    An empty export must not be taken to mean that all of the table's rows were deleted.
    """
    current_snapshots, visited_tables = find_current_snapshots(catalog, options), set()
    for dump in catalog.dumps:
        for stored_table_key, source in dump.iter_table_sources():
            table_key = source.renamed_table or stored_table_key
            if current_snapshots.get(table_key) is dump:
                visited_tables.add(table_key)
            elif table_key in visited_tables and source.is_present and not source.is_discarded:
                yield (
                    f"{dump.path}/{source.file} has no rows, so the records of an earlier "
                    "snapshot are kept. Export it again, or remove it."
                )


def sort_snapshots(matches: list[DumpMatch], catalog: OutputCatalog, options: OutputOptions) -> list[DumpMatch]:
    """Sort snapshots in order of arrival, so that renaming one never changes which is current."""
    if options.dumps != "snapshot":
        return matches
    indices = {dump.number: index for index, dump in enumerate(catalog.dumps)}
    return sorted(matches, key=lambda match: indices[match.stored_dump.number] if match.stored_dump else len(indices))


def list_files_to_map(matches: list[DumpMatch], options: OutputOptions, results: MappingResults) -> list[StaleFile]:
    """Return the stale files that are not yet in `results`, in the order of `matches`.

    Of the snapshots of a table, only the latest usable one is listed. If that one then fails or has no rows, the next
    call lists the one before it.
    """
    stale_files, covered_tables = [], set()
    for match in reversed(matches):
        if not match.discovered.is_usable:
            continue
        reasons = match.find_stale_sources()
        for table_key, source_keys in reversed(match.discovered.group_source_keys().items()):
            if table_key in covered_tables:
                continue
            pending_keys = [key for key in source_keys if key in reasons and (match, key) not in results]
            stale_files += [StaleFile(match, key, reasons[key]) for key in reversed(pending_keys)]
            if options.dumps == "snapshot" and (pending_keys or count_source_rows(match, source_keys, results)):
                covered_tables.add(table_key)
    return stale_files[::-1]


def count_source_rows(match: DumpMatch, source_keys: list[str], results: MappingResults) -> int:
    """Return the total row count of the files `source_keys`, each of which is in `results` or in the catalog."""
    return sum((results.get((match, key)) or match.stored_sources[key].mapping_result).rows_read for key in source_keys)


def is_table_fully_replaced(discovered: DiscoveredDump, table_key: str, options: OutputOptions) -> bool:
    """Return whether new content of a table also replaces the records of its missing files."""
    is_query = table_key in discovered.rules.summary.queries
    return is_query or table_key not in discovered.patterned_tables or options.dumps == "snapshot"
