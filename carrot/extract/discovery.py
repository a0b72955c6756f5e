"""Lists dumps and their files, and matches file names to table names. Hidden entries are always skipped."""

import glob
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cache, lru_cache
from pathlib import Path

from carrot.errors import InputError
from carrot.extract.readers.formats import TABLE_EXTENSION, is_table_file
from carrot.extract.readers.header import normalize_name
from carrot.files import natural_sort_key

# Dotfiles, Microsoft Office's lock files, and the metadata directory that macOS adds to a zip.
HIDDEN_PREFIXES = (".", "~$", "__MACOSX")
# Scan reports are workbooks, so they truncate table names to the maximum length of a sheet name.
TRUNCATED_NAME_LENGTH = 31


def list_dump_names(parent: Path, managed_directories: Collection[Path]) -> list[str]:
    """Return the subdirectory names of `parent`, except the `managed_directories` that carrot writes."""
    resolved_parent = parent.resolve()
    managed_names = {directory.name for directory in managed_directories if directory.parent == resolved_parent}
    return [name for name in list_subdirectories(parent) if name not in managed_names]


def list_subdirectories(parent: Path) -> list[str]:
    """Return the subdirectory names of `parent`, in natural order."""
    return sorted((entry.name for entry in _scan_directory(parent) if entry.is_dir()), key=natural_sort_key)


def list_visible_files(directory: Path) -> list[str]:
    """Return the sorted names of the files directly in `directory`."""
    return sorted(entry.name for entry in _scan_directory(directory) if not entry.is_dir())


def list_table_files(directory: Path) -> list[str]:
    """Return the sorted names of the files directly in `directory` that have a supported table format."""
    return list(filter(is_table_file, list_visible_files(directory)))


def list_files(directory: Path, get_max_depth: Callable[[str], int | None], excluded: Collection[Path]) -> list[str]:
    """Return the files in and under `directory`, as sorted relative paths.

    Args:
        get_max_depth: Maps the name of a direct subdirectory to the number of levels to list, where 0 skips it. None
            lists all levels, and raises any `OSError`, which is otherwise ignored.
        excluded: The resolved paths of directories to skip.
    """

    def walk_directory(path: Path, max_depth: int | None, ancestors: tuple[Path, ...]) -> Iterator[str]:
        # A link to one of `ancestors` would cause infinite recursion.
        if max_depth == 0 or (resolved_path := path.resolve()) in excluded or resolved_path in ancestors:
            return
        try:
            entries = _scan_directory(path)
        except OSError:
            if max_depth is None:
                raise
            return
        child_depth = None if max_depth is None else max_depth - 1
        for entry in entries:
            if entry.is_dir():
                names = walk_directory(path / entry.name, child_depth, (*ancestors, resolved_path))
                yield from (f"{path.name}/{name}" for name in names)
            else:
                yield f"{path.name}/{entry.name}"

    files: list[str] = []
    for entry in _scan_directory(directory):
        if not entry.is_dir():
            files.append(entry.name)
        elif (max_depth := get_max_depth(entry.name)) != 0:
            files += walk_directory(directory / entry.name, max_depth, (directory.resolve(),))
    return sorted(files)


def _scan_directory(directory: Path) -> list[os.DirEntry[str]]:
    with os.scandir(directory) as entries:
        return [entry for entry in entries if not entry.name.startswith(HIDDEN_PREFIXES)]


def is_pattern_match(path: str, pattern: str) -> bool:
    """Return whether the relative `path` equals `pattern` or matches it as a glob, ignoring case."""
    return bool(_compile_pattern(pattern).match(normalize_name(path)))


@cache
def _compile_pattern(pattern: str) -> re.Pattern[str]:
    pattern = normalize_name(pattern).removeprefix("./").rstrip("/")
    expression = glob.translate(pattern, recursive=True, include_hidden=True, seps="/")
    return re.compile(rf"{re.escape(pattern)}\Z|{expression}")


@lru_cache(maxsize=4096)
def normalize_table_name(name: str) -> str:
    """Return the key by which table names and file names are matched: `Visits.CSV` and `visits` both give `visits`."""
    return TABLE_EXTENSION.sub("", normalize_name(name)).strip()


def find_table_files(table_name: str, file_names: Collection[str]) -> list[str]:
    """Return those of `file_names` that match `table_name`, with an exact match first."""
    key = normalize_table_name(table_name)
    matches = [name for name in file_names if normalize_table_name(name) == key]
    if not matches and TRUNCATED_NAME_LENGTH in (len(table_name), len(key)):
        matches = [name for name in file_names if normalize_name(name).startswith(key)]
    return sorted(matches, key=lambda name: (name != table_name, normalize_name(name) != normalize_name(table_name)))


def find_table_file(table_name: str, directory: Path, file_names: Collection[str]) -> str | None:
    """Return the one of `file_names` that best matches `table_name`, or None if none matches.

    Raises:
        InputError: Two files match equally well. The message names `directory`, which is not read.
    """
    matches = find_table_files(table_name, file_names)
    if len(matches) > 1:
        exact_matches = [name for name in matches if name == table_name]
        normalized_matches = [name for name in matches if normalize_name(name) == normalize_name(table_name)]
        matches = exact_matches or normalized_matches or matches
    if len(matches) > 1:
        raise InputError(
            f"{directory}: both {matches[0]} and {matches[1]} could be the table '{table_name}'. Remove or rename one."
        )
    return matches[0] if matches else None


def find_source_name(table_name: str, source_names: Iterable[str]) -> str | None:
    """Return the key under `sources` in the config that refers to the source table `table_name` of the rules."""
    return next((name for name in source_names if find_table_file(table_name, Path(), [name])), None)
