"""Ownership of files and directories: carrot replaces or deletes only the paths that it created.

Code that writes outside the state directory goes through a `ManagedFile` or a `ManagedDirectory`. Their subclasses
differ in where the proof of ownership is stored:

    RecordedFile          a ledger entry and an extended attribute   downloads, exports, statistics, snapshots
    MarkedFile            a marker in the file's first bytes         the report page, quality results
    ListedDirectory       `.carrot-files`                            datasets, which are replaced whole
    JournaledDirectory    `.carrot-target/manifest.json`             OMOP outputs and the static site (in `load`)
    HookOutputDirectory   a ledger entry, or each dump's record      outputs of extract hooks (in `extract`)

A new task that writes one file uses `RecordedFile`. Database tables have their own ownership records, in
`carrot_loads` and `carrot_tables`.
"""

import json
import os
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from carrot.engine.ledger import Ledger
from carrot.errors import CarrotError, format_names
from carrot.files import compute_file_digest, replace_atomically, replace_directory

MAX_LISTED_PATHS = 10
# Proves ownership if the ledger is lost. Not every operating system or file system has extended attributes.
OWNERSHIP_XATTR = "user.carrot"
MARKER_SEARCH_BYTES = 1000
FILE_LIST_NAME = ".carrot-files"


def format_unmanaged_error(paths: Iterable[Path]) -> str:
    """Return the error message for existing `paths` that carrot would have to replace, but did not create."""
    names = format_names(list(map(str, paths)), MAX_LISTED_PATHS)
    return f"Cannot overwrite {names}: not created by carrot. Move what is there, or choose another output path."


@dataclass(frozen=True)
class ManagedFile(ABC):
    """A file is replaced atomically, and only if carrot created it."""

    path: Path

    @abstractmethod
    def is_managed(self) -> bool:
        """Return whether carrot created the file, which must exist."""

    def check_ownership(self) -> None:
        """Raise `CarrotError` if the file exists and carrot did not create it."""
        if self.path.is_file() and not self.is_managed():
            raise CarrotError(format_unmanaged_error([self.path]))

    def open_replacement(self) -> AbstractContextManager[BinaryIO]:
        """Return a context manager for a temporary file, which replaces `path` if the block succeeds.

        Raises:
            CarrotError: The file exists, and carrot did not create it.
        """
        self.check_ownership()
        return replace_atomically(self.path)


@dataclass(frozen=True)
class MarkedFile(ManagedFile):
    """The content proves ownership: carrot always writes `marker` near its start. An empty file counts too."""

    marker: bytes

    def is_managed(self) -> bool:
        with self.path.open("rb") as file:
            head = file.read(MARKER_SEARCH_BYTES)
        return not head or self.marker in head


@dataclass(frozen=True)
class RecordedFile(ManagedFile):
    """A ledger entry or an extended attribute proves ownership, so the file may have any content."""

    ledger: Ledger

    @property
    def _ledger_key(self) -> str:
        return f"made {self.ledger.get_relative_path(self.path)}"

    def is_recorded(self) -> bool:
        """Return whether the ledger says that carrot has written this path."""
        return self.ledger.load_state(self._ledger_key) is not None

    def is_managed(self) -> bool:
        with suppress(OSError, AttributeError):
            if os.getxattr(self.path, OWNERSHIP_XATTR) == os.fsencode(self.path.resolve().name):
                return True
        return self.is_recorded()

    @contextmanager
    def open_replacement(self) -> Iterator[BinaryIO]:
        """Yield a temporary file, which replaces `path`, or the target of that link, and takes its mode.

        Ownership is checked after the block, because an unmanaged file is adopted if it equals the new content.
        """
        resolved_path = self.path.resolve()
        if resolved_path.is_dir():
            raise CarrotError(f"{self.path} is a directory. Specify a file path.")
        resolved_path.parent.mkdir(parents=True, exist_ok=True)
        # The temporary name keeps the extension, from which a program may infer the format.
        with replace_atomically(resolved_path, ".draft.{}") as file:
            yield file
            file.flush()
            temporary_path = Path(file.name)
            is_unmanaged = resolved_path.exists() and not self.is_managed()
            if is_unmanaged and compute_file_digest(resolved_path) != compute_file_digest(temporary_path):
                raise CarrotError(format_unmanaged_error([self.path]))
            if not self.is_recorded():
                self.ledger.save_state(self._ledger_key, b"")
            with suppress(OSError, AttributeError):
                os.setxattr(temporary_path, OWNERSHIP_XATTR, os.fsencode(resolved_path.name))
            if resolved_path.exists():
                temporary_path.chmod(resolved_path.stat().st_mode)


class ManagedDirectory(ABC):
    """A directory records which of its entries carrot created. Users may keep other files in it."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @abstractmethod
    def list_managed_names(self) -> Collection[str]:
        """Return the paths that carrot created, relative to `path`."""

    def find_conflicts(self, names: Iterable[str]) -> list[str]:
        """Return an error message if any of `names` exists and carrot did not create it, or else an empty list."""
        managed_names = self.list_managed_names()
        paths = [self.path / name for name in names if name not in managed_names and os.path.lexists(self.path / name)]
        return [format_unmanaged_error(paths)] if paths else []

    def check_ownership(self, names: Iterable[str]) -> None:
        """Raise `CarrotError` if any of `names` exists and carrot did not create it."""
        if messages := self.find_conflicts(names):
            raise CarrotError(messages[0])


class ListedDirectory(ManagedDirectory):
    """The directory is replaced whole. It has a list of its files, so that no user's file is deleted with it."""

    def list_managed_names(self) -> Collection[str]:
        list_path = self.path / FILE_LIST_NAME
        return set(json.loads(list_path.read_text())) if list_path.is_file() else ()

    @contextmanager
    def replace(self, staging_path: Path, backup_path: Path) -> Iterator[None]:
        """Replace the directory by what the block writes to `staging_path`. See `replace_directory`.

        Raises:
            CarrotError: The directory has a visible entry that carrot did not create.
        """
        with replace_directory(self.path, staging_path, backup_path):
            self.check_ownership(_list_visible_names(self.path))
            yield
            (staging_path / FILE_LIST_NAME).write_text(json.dumps(_list_visible_names(staging_path)))


def _list_visible_names(directory: Path) -> list[str]:
    return sorted(str(path.relative_to(directory)) for path in directory.glob("**/[!.]*"))
