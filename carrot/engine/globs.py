"""Expands paths that may be globs."""

import glob
import os
from collections.abc import Iterable
from itertools import takewhile
from pathlib import Path

from carrot.files import natural_sort_key


def is_glob(path: Path) -> bool:
    """Return whether `path` has wildcards, and is not the literal name of an existing file."""
    return glob.has_magic(os.fspath(path)) and not os.path.lexists(path)


def get_glob_root(path: Path) -> Path:
    """Return the file or directory that contains all matches of `path`."""
    if not is_glob(path):
        return path
    return Path(*takewhile(lambda part: not glob.has_magic(part), path.parts))


def expand_glob(path: Path) -> list[Path]:
    """Return the matches in natural order, without hidden or Office lock files. A plain path matches itself."""
    if not is_glob(path):
        return [path]
    matches = glob.glob(os.fspath(path), recursive=True)  # noqa: PTH207 (Path.glob finds hidden files)
    return [Path(name) for name in sorted(matches, key=natural_sort_key) if "/~$" not in f"/{name}"]


def expand_to_files(paths: Iterable[Path]) -> list[Path]:
    """Return the distinct matches of `paths`, with each directory replaced by the files below it."""
    files: list[Path] = []
    for match in (match for path in paths for match in expand_glob(path)):
        nested_paths = expand_glob(Path(glob.escape(str(match)), "**", "*")) if match.is_dir() else [match]
        files += [path for path in nested_paths if not path.is_dir()]
    return list(dict.fromkeys(files))
