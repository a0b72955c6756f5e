"""Finds the project's modules that a step imports, by parsing its code. Editing one of them makes the step stale."""

import ast
import os
import warnings
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path

from carrot.files import get_stat_signature

MAX_CACHED_MODULES = 10_000


def find_imported_files(source_files: Sequence[Path], search_path: Sequence[Path]) -> list[Path]:
    """Return the files under `search_path` that `source_files` import, directly or indirectly."""
    visited_files, pending_files = set(source_files), list(source_files)
    while pending_files:
        path = pending_files.pop()
        for level, module_name in _parse_imports(path.absolute(), get_stat_signature(path)):
            directories = path.parents[level - 1 : level] if level else search_path
            new_files = set(_find_module_files(module_name, directories)) - visited_files
            visited_files |= new_files
            pending_files += new_files
    return sorted(visited_files.difference(source_files))


@lru_cache(MAX_CACHED_MODULES)
def _parse_imports(path: Path, stat_signature: str) -> list[tuple[int, str]]:
    """Return each import's relative level and module name. `stat_signature` is a cache key."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(path.read_bytes())
    except OSError, SyntaxError, RecursionError:
        # The step reports the error when it runs.
        return []
    imports = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imports += [(0, alias.name) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            # Each imported name may be a submodule.
            prefix = f"{node.module}." if node.module else ""
            imports += [(node.level, prefix + alias.name) for alias in node.names]
    return imports


def _find_module_files(module_name: str, directories: Sequence[Path]) -> Iterator[Path]:
    """Yield the files of the module and of its parent packages."""
    for directory in directories:
        for part in module_name.split("."):
            directory /= part
            candidates = (directory / "__init__.py", directory.with_name(f"{part}.py"))
            yield from filter(os.path.isfile, candidates)
            if not directory.is_dir():
                break
