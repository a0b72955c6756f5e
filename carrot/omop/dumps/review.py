"""Finds the files of a dump that are missing, or that hold rows and would not be read.

`run`, `plan` and `validate` all call `record_dump_errors`, so they report the same errors.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from carrot.config.loader import COMMAND_LINE_LOCATION
from carrot.engine.context import Context
from carrot.engine.ledger import Ledger
from carrot.errors import InputError, find_closest_name, format_names, format_os_error
from carrot.extract.readers.formats import is_table_file, is_zip
from carrot.extract.readers.header import NUMBER_OR_DATE, normalize_name
from carrot.files import compute_digest, parse_file_size
from carrot.omop.dumps.discovery import DiscoveredDump
from carrot.omop.dumps.file_selection import SuspectFile, SuspectReason
from carrot.omop.dumps.query_inputs import find_incomplete_query_errors, locate_query
from carrot.omop.rules.config_locations import format_file_locations
from carrot.omop.state.catalog import Dump, OutputCatalog

# The number of file or table names that one message lists.
MAX_NAME_COUNT = 8
# Stored format: the ledger's name for the result of comparing two headers.
HEADER_CACHE_ENTRY_NAME = "header {}"


def record_dump_errors(
    dumps: Sequence[tuple[DiscoveredDump, Dump | None]], catalog: OutputCatalog, context: Context
) -> list[str]:
    """Append to the `errors` of each discovered dump, and return the warnings.

    Args:
        dumps: All dumps of one output, each with its entry in `catalog` if it has one.
    """
    read_paths: set[Path] = set()
    if any(dump.unread_paths for dump, _ in dumps):
        # Another input of the output may read the same directory, or one of its subdirectories.
        read_paths = {path.absolute() for dump, _ in dumps for path in dump.file_paths.values()}
    warnings = []
    for dump, stored_dump in dumps:
        if not dump.exists or not dump.is_usable:
            continue
        if dump.input.contains_dumps and dump.path == dump.input.path and not (dump.is_archive or dump.selection.files):
            # It is still a parent directory when all of its dumps have been removed.
            dump.contains_dumps |= catalog.has_dumps_in(context.ledger.get_relative_path(dump.path))
        review = _DumpReview(dump, stored_dump, read_paths, context.ledger)
        try:
            errors = review.find_errors()
        except InputError as error:
            errors = [str(error)]
        except OSError as error:
            errors = [f"Cannot read {format_os_error(error)}. Check its permissions."]
        # While a file is being compressed or copied, two files of one table exist temporarily.
        if errors and any(map(context.is_being_written, dump.unread_paths)):
            dump.is_being_written = True
        elif errors:
            dump.errors += errors
        elif message := review.find_missing_tables_error():
            if dump.input.options.allow_missing_data:
                warnings.append(message)
            else:
                dump.errors.append(f"{message} Add that, or set `allow_missing_data: true`.")
    return warnings


class _DumpReview:
    """The checks of one dump. `read_paths` are the absolute paths of the files that any input of the output reads."""

    def __init__(self, dump: DiscoveredDump, stored_dump: Dump | None, read_paths: set[Path], ledger: Ledger) -> None:
        self._dump, self._read_paths, self._ledger = dump, read_paths, ledger
        self._table_names = dump.rules.summary.file_tables
        self._stored_files = stored_dump.list_input_files() if stored_dump else []
        self._stored_tables = {input_file.table_key for input_file in self._stored_files}
        delivered_tables = {*dump.selection.table_keys.values(), *self._stored_tables}
        self._missing_tables = [key for key in self._table_names if key not in delivered_tables]

    def find_errors(self) -> list[str]:
        """Return a message for each group of files that makes the dump ambiguous."""
        groups: dict[SuspectFile, list[str]] = defaultdict(list)
        reported_files: set[str] = set()
        for suspect in self._dump.selection.suspects:
            if suspect.file not in reported_files and self._is_suspect_confirmed(suspect):
                reported_files.add(suspect.file)
                groups[suspect._replace(file="")].append(suspect.file)
        errors = [self._format_suspects(suspect, files) for suspect, files in groups.items()]
        errors = errors or list(self._find_unread_dump_error())
        errors = errors or [
            message + self._suggest_file()
            for message in find_incomplete_query_errors(self._dump, self._stored_files, self._ledger)
        ]
        return [*errors, *self._find_identical_files(), *self._find_archive_mismatch()]

    def find_missing_tables_error(self) -> str | None:
        """Return a message if the dump never had a file for some source table."""
        dump, names = self._dump, [self._table_names[key] for key in self._missing_tables]
        if not names or (dump.contains_dumps and not dump.selection.files):
            return None
        message = f"{dump.path} has no {format_names(names, MAX_NAME_COUNT)}, which the rules read."
        message += format_file_locations(dump.input.options.sources, names[:MAX_NAME_COUNT])
        message += "".join(
            f" {locate_query(dump, key)} reads {format_names(query_names, MAX_NAME_COUNT)}, so it does not run."
            for key, query in dump.rules.summary.queries.items()
            if (query_names := [name for table, name in query.dump_tables.items() if table in self._missing_tables])
        )
        return message + self._suggest_file() + self._suggest_parent_input()

    def _suggest_file(self) -> str:
        """Return a hint if an unread file has a name close to that of the first missing table."""
        name = self._table_names[self._missing_tables[0]] if self._missing_tables else ""
        candidates = [file for file in self._dump.selection.unread_files if "/" not in file and is_table_file(file)]
        closest_file = find_closest_name(name, candidates)
        return f" Should {closest_file} be {name}?" if closest_file else ""

    def _suggest_parent_input(self) -> str:
        """Return a hint if the input is configured as one dump, but looks like a parent directory of dumps."""
        dump = self._dump
        if dump.selection.files or dump.input.contains_dumps or dump.members:
            return ""
        if not any("/" in file or is_zip(file) for file in dump.listing):
            return ""
        if dump.input.location == COMMAND_LINE_LOCATION:
            return f" If its subdirectories are the dumps, pass {dump.path}/*/."
        return " If its subdirectories or zips are the dumps, write `data` as one item, with no dash."

    def _is_file_read(self, file: str) -> bool:
        return self._dump.get_path(file).absolute() in self._read_paths

    def _is_suspect_confirmed(self, suspect: SuspectFile) -> bool:
        if suspect.reason is SuspectReason.TWO_TABLES:
            return True
        if self._is_file_read(suspect.file):
            return False
        if suspect.reason is SuspectReason.CONTAINER:
            return suspect.table_key in self._missing_tables
        if suspect.reason in (SuspectReason.SIMILAR_NAME, SuspectReason.NUMBERED_NAME):
            return self._has_same_layout(suspect)
        return True

    def _has_same_layout(self, suspect: SuspectFile) -> bool:
        """Return the result of `_compare_layouts`, which is cached in the ledger."""
        dump, files = self._dump, [file for file in (suspect.counterpart, suspect.file) if file]
        file_digests = [dump.get_digest(file, self._ledger) for file in files]
        cache_key = compute_digest(
            file_digests, dump.rules.summary.sources.get(suspect.table_key), *self._get_reader_key(suspect)
        )
        entry_name = HEADER_CACHE_ENTRY_NAME.format(compute_digest(dump.get_path(suspect.file), suspect.table_key))
        return bool(self._ledger.get_or_compute(entry_name, cache_key, lambda: self._compare_layouts(suspect, files)))

    def _get_reader_key(self, suspect: SuspectFile) -> list[str]:
        """Return what determines how a query's table is read. For any other table, its plan's digest covers that."""
        rules = self._dump.rules
        return [] if rules.summary.is_mapped_directly(suspect.table_key) else [rules.identity]

    def _compare_layouts(self, suspect: SuspectFile, files: list[str]) -> bool:
        """Return whether the suspect has its counterpart's header, or continues that file without a header.

        With no counterpart in `files`, it is enough that the suspect has the columns that the rules read.
        """
        if not (suspect.counterpart or self._dump.rules.summary.is_mapped_directly(suspect.table_key)):
            # Which of a query's columns this table has is unknown.
            return False
        headers = []
        with suppress(InputError):
            for file in files:
                with self._dump.open_table(file, suspect.table_key, self._ledger) as table:
                    headers.append(table.column_names)
            return len({frozenset(map(normalize_name, names)) - {""} for names in headers}) == 1
        with suppress(InputError):
            if headers and suspect.reason is SuspectReason.NUMBERED_NAME:
                return self._is_headerless(suspect, headers[0])
        return False

    def _is_headerless(self, suspect: SuspectFile, column_names: list[str]) -> bool:
        """Return whether the suspect's first row fits `column_names`, and has a number or a date."""
        with self._dump.open_table(
            suspect.file, suspect.table_key, self._ledger, column_names=column_names, header_row=None
        ) as table:
            batch = next(table.batches, None)
        if batch is None or not len(batch.row_numbers) or batch.row_numbers[0] != 1:
            return False
        return any(NUMBER_OR_DATE.fullmatch(column[0].as_py()) for column in batch.columns.values())

    def _format_suspects(self, suspect: SuspectFile, files: list[str]) -> str:
        """Return the error message for `files`, which share the table, reason and counterpart of `suspect`."""
        name, counterpart = self._table_names[suspect.table_key], suspect.counterpart
        prefix = f"{self._dump.path}: {format_names(files, MAX_NAME_COUNT)}"
        hint = (
            f"To read several files as that table, list them in `files` under `sources.{name}`. "
            "To skip a file, add it to `ignore_files`."
        )
        match suspect.reason:
            case SuspectReason.SAME_TABLE:
                return f"{prefix} and {counterpart} could each be the table {name}. {hint}"
            case SuspectReason.NUMBERED_NAME:
                return f"{prefix} would not be read, despite having the same header or columns as {counterpart}. {hint}"
            case SuspectReason.SIMILAR_NAME if counterpart:
                return f"{prefix} would not be read, despite having the same header as {counterpart}. {hint}"
            case SuspectReason.SIMILAR_NAME:
                return (
                    f"{prefix} would not be read, despite having the columns of {name}, which is "
                    f"missing.{self._suggest_parent_input()} {hint}"
                )
            case SuspectReason.UNSUPPORTED_FORMAT:
                return (
                    f"{prefix} may hold the table {name}, in an unsupported format. Export it as CSV or Parquet, "
                    "convert it with an extract hook, or add it to `ignore_files`."
                )
            case SuspectReason.NOT_A_PARQUET_FILE:
                return (
                    f"{prefix} is in the Parquet directory of the table {name}, but is not a Parquet part. Delta and "
                    "Iceberg tables are unsupported. Export the table as plain Parquet, or add the file to "
                    "`ignore_files`."
                )
            case SuspectReason.CONTAINER:
                return (
                    f"{prefix} would not be read, and may hold {name}, which is missing. Unpack or "
                    f"export its tables, or add it to `ignore_files`.{self._suggest_parent_input()}"
                )
            case SuspectReason.TWO_TABLES:
                other_name = self._table_names.get(counterpart, counterpart)
                locations = format_file_locations(self._dump.input.options.sources, [other_name, name])
                return f"{prefix} matches `files` of both {other_name} and {name}. Narrow one pattern.{locations}"

    def _find_unread_dump_error(self) -> Iterator[str]:
        """Yield an error if the dump has data files or zip members, and the rules read none of them."""
        dump, unread_files = self._dump, self._dump.selection.unread_files
        if dump.selection.files or dump.contains_dumps or dump.selection.has_unselected_tables:
            return
        # Other files may remain after the user has archived those that were mapped.
        was_archived = not self._stored_tables.isdisjoint(self._table_names)
        # With partial rules, those that could not be parsed may be the ones that read these files.
        if was_archived or dump.rules.is_partial or any(map(self._is_file_read, unread_files)):
            return
        if unread_files or dump.members:
            yield (
                f"{dump.path} has {format_names(unread_files, MAX_NAME_COUNT) or 'no table file'}, and the rules read "
                f"none of its files: they read {format_names(list(self._table_names.values()), MAX_NAME_COUNT)}."
                f"{self._suggest_file()}{self._suggest_parent_input()} Rename the files, set `files` under `sources`, "
                "or add them to `ignore_files`."
            )

    def _find_identical_files(self) -> Iterator[str]:
        """Yield an error for each group of identical, non-empty files in a multi-part table."""
        dump = self._dump
        files_by_size: dict[tuple[str, int], list[str]] = defaultdict(list)
        for source_key, table_key in dump.selection.table_keys.items():
            if source_key != table_key:
                file = dump.selection.files[source_key]
                files_by_size[table_key, parse_file_size(dump.get_stat_signature(file))].append(file)
        files_by_digest: dict[tuple[str, str], list[str]] = defaultdict(list)
        for (table_key, _), files in files_by_size.items():
            # A file with a unique size has no copy, so it needs no digest.
            for file in files if len(files) > 1 else ():
                files_by_digest[table_key, dump.get_digest(file, self._ledger)].append(file)
        for (table_key, _), files in files_by_digest.items():
            if len(files) > 1 and dump.has_rows(files[0], table_key, self._ledger):
                yield (
                    f"{dump.path}: the parts {format_names(files, MAX_NAME_COUNT)} of {self._table_names[table_key]} "
                    "are identical, so their rows would be doubled. Remove the copy, or add it to `ignore_files`."
                )

    def _find_archive_mismatch(self) -> Iterator[str]:
        """Yield an error unless the directory has every source file of the zip with the same name."""
        archive = self._dump.sibling_archive
        if archive and not (
            archive.selection.files and self._collect_digests(archive) <= self._collect_digests(self._dump)
        ):
            yield (
                f"{archive.path} and the directory {self._dump.path} name the same dump, and their "
                "source files differ. Remove one, or add it to `ignore_files`."
            )

    def _collect_digests(self, dump: DiscoveredDump) -> set[str]:
        return {dump.get_digest(file, self._ledger) for file in dump.selection.files.values()}
