"""Decides from names alone which files of a dump hold each source table.

It also lists the *suspects*: unread files whose names suggest that they hold rows of a source table. `review` confirms
or dismisses each of them, so that a table is never silently read in part.
"""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from carrot.config.omop import MappingOptions
from carrot.extract.discovery import find_source_name, find_table_files, is_pattern_match, normalize_table_name
from carrot.extract.readers.formats import (
    CONTAINER_EXTENSION,
    is_data_file,
    is_table_file,
    is_text_table_file,
    strip_compression_extension,
)
from carrot.extract.readers.header import normalize_name
from carrot.files import natural_sort_key

# Checksums, signatures, logs and incomplete transfers hold no rows.
SIDECAR_EXTENSION = re.compile(
    r"\.(?:md5|sha\d*|md5sum|sha\d+sum|crc|sig|log|tmp|part|partial|filepart|crdownload)$", re.IGNORECASE
)
NAME_TOKEN = re.compile(r"[^\W\d_]+")
MAX_HEADER_CHECKS_PER_SUBDIRECTORY = 20


class SuspectReason(Enum):
    """The reason why an unread file may hold rows of a source table."""

    # Its name identifies a table that is read from another file, as with `dx.csv` and `dx.csv.gz`.
    SAME_TABLE = auto()
    UNSUPPORTED_FORMAT = auto()
    NOT_A_PARQUET_FILE = auto()
    # It matches the `files` patterns of two tables.
    TWO_TABLES = auto()
    # The reasons below must be confirmed from the file's header, or from the catalog.
    SIMILAR_NAME = auto()
    # A text file whose name differs only in its numbers, as from `split`, which adds no header.
    NUMBERED_NAME = auto()
    # A file that can hold several tables, in a dump that has no file for this table.
    CONTAINER = auto()


class SuspectFile(NamedTuple):
    """An unread `file` that may belong to the table `table_key`."""

    file: str
    table_key: str
    reason: SuspectReason
    # The file that is read instead or, for `TWO_TABLES`, the key of the other table.
    counterpart: str = ""


@dataclass
class FileSelection:
    """The files that are read from one listing, and those that are not. Files are paths relative to the dump.

    A *table key* is the normalized name of a source table. A *source key* identifies one source file in its dump. It is
    the table key for a table in one file, and `<table key>/<file>` for each file of a multi-part table.
    """

    # Both by source key.
    files: dict[str, str] = field(default_factory=dict)
    table_keys: dict[str, str] = field(default_factory=dict)
    suspects: list[SuspectFile] = field(default_factory=list)
    # Data files that are neither read nor ignored.
    unread_files: list[str] = field(default_factory=list)
    # Whether it has files of tables that `tables`, `objects` or `max_rules` excludes.
    has_unselected_tables: bool = False


class FileSelector:
    """Applies one input's table names, `files` patterns and `ignore_files` to the listings of its dumps.

    Args:
        table_names: The names of the source tables to read, by table key.
        unselected_names: The names of the source tables whose rules do not run. Their files are not suspects.
    """

    def __init__(self, table_names: dict[str, str], unselected_names: Iterable[str], options: MappingOptions) -> None:
        self._selected_tables = table_names
        self._table_names = {normalize_table_name(name): name for name in unselected_names} | table_names
        self._ignore_patterns = options.ignore_files
        self.patterns = {
            table_key: options.sources.files[config_key]
            for table_key, name in self._table_names.items()
            if (config_key := find_source_name(name, options.sources.files))
        }
        patterns = [pattern.removeprefix("./") for patterns in self.patterns.values() for pattern in patterns]
        self._directory_patterns = [pattern.partition("/")[0] for pattern in patterns if "/" in pattern]
        self._cache: dict[tuple[str, ...], FileSelection] = {}

    def select_files(self, dump_name: str, listing: Sequence[str]) -> FileSelection:
        """Return the selection for `listing`. Dumps with equal listings share one object."""
        files = tuple(file for file in listing if not self.is_ignored(dump_name, file))
        if files not in self._cache:
            self._cache[files] = self._compute_selection(files)
        return self._cache[files]

    def is_ignored(self, dump_name: str, file: str) -> bool:
        """Return whether `ignore_files` matches `file`, or a directory that holds it."""
        if not self._ignore_patterns:
            return False
        components = file.split("/")
        paths = ["/".join(components[:count]) for count in range(1, len(components) + 1)]
        for pattern in self._ignore_patterns:
            # A pattern with an inner slash may start with the dump's name. Any other may match at any depth.
            aliases = [f"{dump_name}/{path}" for path in paths] if "/" in pattern.rstrip("/") else components
            if any(is_pattern_match(name, pattern) for name in {*paths, *aliases}):
                return True
        return False

    def can_hold_table_files(self, name: str) -> bool:
        """Return whether the subdirectory `name` of a dump can hold files of a multi-part table."""
        is_table_name = normalize_table_name(name) in self._table_names
        return is_table_name or any(is_pattern_match(name, pattern) for pattern in self._directory_patterns)

    def is_table_directory_name(self, name: str) -> bool:
        """Return whether `name` is a table's name, or the literal directory of a `files` pattern."""
        literal_names = map(normalize_name, self._directory_patterns)
        return normalize_table_name(name) in self._table_names or normalize_name(name) in literal_names

    def _compute_selection(self, listing: Sequence[str]) -> FileSelection:
        """Read each table from its `files` patterns, or else a file with its name, or else a Parquet directory."""
        listing = [file for file in listing if not SIDECAR_EXTENSION.search(file)]
        top_level_files = [file for file in listing if "/" not in file and is_table_file(file)]
        name_matches = {key: find_table_files(name, top_level_files) for key, name in self._table_names.items()}
        # A file that the rules read by name never belongs to another table.
        reserved_files = {file: table_key for table_key, files in name_matches.items() for file in files}
        selection, table_by_file = FileSelection(), dict[str, str]()
        for table_key in self._table_names:
            matched_files = []
            if table_key in self.patterns:
                candidates = [file for file in listing if reserved_files.get(file, table_key) == table_key]
                matched_files = self._classify_pattern_matches(table_key, candidates, table_by_file, selection.suspects)
            if not matched_files and not name_matches[table_key]:
                matched_files = _classify_parquet_directory(table_key, listing, selection.suspects)
            files = {f"{table_key}/{file}": file for file in sorted(matched_files, key=natural_sort_key)}
            if not files and name_matches[table_key]:
                files = {table_key: name_matches[table_key][0]}
            table_by_file |= dict.fromkeys(files.values(), table_key)
            if table_key in self._selected_tables:
                selection.files |= files
                selection.table_keys |= dict.fromkeys(files, table_key)
            elif files:
                selection.has_unselected_tables = True
        classified_files = {*table_by_file, *(suspect.file for suspect in selection.suspects)}
        if unread_files := [file for file in listing if file not in classified_files]:
            selection.unread_files = list(filter(is_data_file, unread_files))
            for table_key in self._selected_tables:
                table_files = [file for file, key in table_by_file.items() if key == table_key]
                selection.suspects += _find_suspects(table_key, table_files, name_matches[table_key], unread_files)
        selection.suspects = [suspect for suspect in selection.suspects if suspect.table_key in self._selected_tables]
        return selection

    def _classify_pattern_matches(
        self, table_key: str, files: list[str], table_by_file: dict[str, str], suspects: list[SuspectFile]
    ) -> list[str]:
        """Return the `files` that match the table's patterns. Append those that cannot be read to `suspects`."""
        patterns, matched_files = self.patterns[table_key], dict[str, str]()
        for file in files:
            uncompressed_name = strip_compression_extension(file)
            matches = (is_pattern_match(name, pattern) for pattern in patterns for name in (file, uncompressed_name))
            if _is_metadata_file(file) or not any(matches):
                continue
            if file in table_by_file:
                suspects.append(SuspectFile(file, table_key, SuspectReason.TWO_TABLES, table_by_file[file]))
            elif not is_table_file(file):
                suspects.append(SuspectFile(file, table_key, SuspectReason.UNSUPPORTED_FORMAT))
            elif uncompressed_name in matched_files:
                suspects.append(
                    SuspectFile(file, table_key, SuspectReason.SAME_TABLE, matched_files[uncompressed_name])
                )
            else:
                matched_files[uncompressed_name] = file
        return list(matched_files.values())


def _is_metadata_file(file: str) -> bool:
    """Return whether Spark, Hive and Arrow skip `file` in a directory, as with `dx/_SUCCESS`."""
    return any(component.startswith("_") for component in file.split("/")[1:])


def _is_parquet(file: str) -> bool:
    return file.lower().endswith(".parquet")


def _is_in_table_directory(table_key: str, file: str) -> bool:
    return "/" in file and normalize_table_name(file.partition("/")[0]) == table_key


def _classify_parquet_directory(table_key: str, listing: Sequence[str], suspects: list[SuspectFile]) -> list[str]:
    """Return the Parquet files in the directory named after the table. Append its other data files to `suspects`."""
    files = [file for file in listing if _is_in_table_directory(table_key, file)]
    parquet_files = [file for file in files if _is_parquet(file) and not _is_metadata_file(file)]
    if not parquet_files:
        return []
    directory = parquet_files[0].partition("/")[0]
    for file in files:
        # A Delta table also holds the files of its old versions.
        is_delta_log = "/_delta_log/" in file
        is_other_data = is_data_file(file) and not _is_parquet(file) and not _is_metadata_file(file)
        if is_delta_log or is_other_data:
            suspects.append(SuspectFile(file, table_key, SuspectReason.NOT_A_PARQUET_FILE))
    return [file for file in parquet_files if file.startswith(f"{directory}/")]


def _tokenize_name(file: str) -> tuple[str, ...]:
    """Return the runs of letters in a file's name: `dir/Lab_results_2.csv` gives `("lab", "results")`."""
    return tuple(NAME_TOKEN.findall(normalize_table_name(file.rpartition("/")[2])))


def _find_suspects(
    table_key: str, table_files: list[str], name_matches: list[str], unread_files: list[str]
) -> list[SuspectFile]:
    """Return the `unread_files` that may hold rows of a table.

    Args:
        table_files: The files from which the table is read.
        name_matches: The files that have the table's name.
    """
    table_tokens = {_tokenize_name(name) for name in (table_key, *table_files) if "/" not in name}
    counterpart = table_files[0] if table_files else ""
    header_check_counts: Counter[str] = Counter()
    suspects = []
    for file in unread_files:
        directory, _, name = file.rpartition("/")
        is_in_table_directory = _is_in_table_directory(table_key, file) and not _is_metadata_file(file)
        if file in name_matches or (is_in_table_directory and _is_parquet(file)):
            reason = SuspectReason.SAME_TABLE
        elif is_table_file(file) and (is_in_table_directory or _is_similar_name(name, table_tokens)):
            header_check_counts[directory] += 1
            if directory and header_check_counts[directory] > MAX_HEADER_CHECKS_PER_SUBDIRECTORY:
                continue
            is_numbered = table_files and is_text_table_file(file) and _tokenize_name(name) in table_tokens
            reason = SuspectReason.NUMBERED_NAME if is_numbered else SuspectReason.SIMILAR_NAME
        elif not is_table_file(file) and _is_unsupported_table_file(table_key, file, bool(table_files), table_tokens):
            reason = SuspectReason.UNSUPPORTED_FORMAT
        elif not table_files and not directory and CONTAINER_EXTENSION.search(name):
            reason = SuspectReason.CONTAINER
        else:
            continue
        suspects.append(SuspectFile(file, table_key, reason, counterpart))
    return suspects


def _is_similar_name(name: str, table_tokens: set[tuple[str, ...]]) -> bool:
    """Return whether `name` has the first token, or all the tokens, of any entry in `table_tokens`."""
    name_tokens = _tokenize_name(name)
    return any(name_tokens[:1] == tokens[:1] or (tokens and set(tokens) <= set(name_tokens)) for tokens in table_tokens)


def _is_unsupported_table_file(
    table_key: str, file: str, is_table_read: bool, table_tokens: set[tuple[str, ...]]
) -> bool:
    """Return whether `file`, which no reader opens, is named like the table or like a numbered file of it."""
    name = normalize_name(file.rpartition("/")[2])
    if name == table_key or name.startswith(f"{table_key}."):
        # Beside a file that is read, `dx.pdf` or `dx.json` is its documentation or schema.
        is_documentation = not is_data_file(file) or name.endswith((".json", ".xml"))
        return not (is_documentation and (is_table_read or "/" in file))
    if not is_data_file(file) or _is_metadata_file(file):
        return False
    if not is_table_read and _is_in_table_directory(table_key, file):
        return True
    return _tokenize_name(name.partition(".")[0]) in table_tokens
