"""Decides what happens to a query when a dump has only some of its files.

A query never runs without one of its tables. It is then a missing source, whose records are kept. That fails the dump
if the files that are present have new rows, which would otherwise be dropped without a count.
"""

from collections.abc import Iterator

from carrot.config.omop import OutputOptions
from carrot.engine.ledger import Ledger
from carrot.errors import format_names
from carrot.extract.discovery import find_source_name
from carrot.omop.dumps.discovery import DiscoveredDump
from carrot.omop.dumps.identity import DumpMatch
from carrot.omop.state.catalog import InputFile


def locate_query(dump: DiscoveredDump, query_key: str) -> str:
    """Return the name and the config line of a query, as the subject of a sentence."""
    sources = dump.input.options.sources
    name = str(find_source_name(dump.get_table_name(query_key), sources.queries))
    return f"The query {name} ({sources.get_location((name, 'sql'))})"


def find_incomplete_query_errors(dump: DiscoveredDump, stored_files: list[InputFile], ledger: Ledger) -> Iterator[str]:
    """Yield an error for each query that lacks a table, and has a file that is not in `stored_files`.

    A file is exempt if something else reads it, unless it belongs to a driving table of the query.
    """
    summary, selection = dump.rules.summary, dump.selection
    read_tables = {table_key for key in dump.query_inputs for table_key in summary.queries[key].dump_tables}
    read_tables.update(filter(summary.is_mapped_directly, summary.file_tables))
    stored_keys = {input_file.content_key for input_file in stored_files}
    for query_key, query in summary.queries.items():
        if query_key in dump.query_inputs:
            continue
        new_files = [
            selection.files[key]
            for key, table_key in selection.table_keys.items()
            if table_key in query.driving_table_keys or table_key in query.dump_tables.keys() - read_tables
            if (table_key, dump.get_digest(selection.files[key], ledger)) not in stored_keys
        ]
        if new_files:
            names = [name for key, name in query.dump_tables.items() if key not in selection.table_keys.values()]
            yield (
                f"{dump.path} has {format_names(new_files)}, but no {format_names(names)}. "
                f"{locate_query(dump, query_key)} needs all of its tables. Add the missing file, with only a header "
                "if it has no rows, or correct the query."
            )


def skip_reduced_queries(matches: list[DumpMatch], options: OutputOptions) -> None:
    """Treat as missing each query whose only change is that files of a multi-part table have vanished."""
    for match in matches if options.write_mode == "a" else ():
        for key in list(match.discovered.query_inputs) if match.discovered.is_usable else ():
            if _find_lost_inputs(match, key):
                stored_keys = {input_file.content_key for input_file in match.stored_sources[key].query_inputs}
                if all(input_file.content_key in stored_keys for input_file in match.list_input_files(key)):
                    match.discovered.skip_query(key)
                    del match.digests[key], match.stat_signatures[key], match.stored_sources[key]


def find_lost_input_reasons(match: DumpMatch, changed_keys: list[str], options: OutputOptions) -> Iterator[str]:
    """Yield a quarantine reason for each changed query that would drop the rows of a vanished file.

    The rules alone would keep the records of that file, because it belongs to a table with `files` patterns.
    """
    dump = match.discovered
    for key in changed_keys if options.write_mode == "a" and options.dumps != "snapshot" else ():
        lost_inputs = _find_lost_inputs(match, key) if key in dump.query_inputs else []
        if files := [input_file.file for input_file in lost_inputs if input_file.table_key in dump.patterned_tables]:
            yield (
                f"{format_names(files)} is gone. {locate_query(dump, key)} would run again without its rows, and "
                "drop their records. Restore the file to keep them."
            )


def _find_lost_inputs(match: DumpMatch, query_key: str) -> list[InputFile]:
    """Return the files that a query last read from its current tables, and that exist under no name."""
    source, inputs = match.stored_sources.get(query_key), match.list_input_files(query_key)
    if not source or source.digest == match.digests[query_key]:
        return []
    content_keys, listed_files = {input_file.content_key for input_file in inputs}, set(match.discovered.listing)
    return [
        input_file
        for input_file in source.query_inputs
        if input_file.table_key in match.discovered.rules.summary.queries[query_key].dump_tables
        if input_file.content_key not in content_keys and input_file.file not in listed_files
    ]
