"""The manifest of the files that carrot published in a directory, and the journaled commit that replaces them."""

import os
import shutil
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from carrot.engine.managed_files import ManagedDirectory
from carrot.engine.stored_models import FORBID_UNKNOWN_KEYS, deserialize_stored, serialize_stored, stored_as
from carrot.files import (
    acquire_file_lock,
    compute_digest,
    create_private_directory,
    fsync_path,
    get_stat_signature,
    move_paths,
    restrict_to_owner,
    write_atomically,
)

FORMAT_VERSION = 1
METADATA_DIRECTORY_NAME = ".carrot-target"


class PublishedChunk(NamedTuple):
    """This locates one chunk in a published file. It is stored as a JSON array, so the order of fields is fixed."""

    key: str
    source_label: str
    row_count: int
    # The chunk's half-open byte range. Both offsets are 0 in a Parquet file.
    start_offset: int
    end_offset: int


@dataclass
class PublishedFile:
    """This is the manifest's record of one file."""

    # A digest of the column names and the separator.
    layout_digest: Annotated[str, stored_as("layout")]
    # Empty for a file that is not a table, such as a report.
    table_name: Annotated[str, stored_as("table")]
    # None for Parquet.
    separator: Annotated[str | None, stored_as("separator")]
    chunks: Annotated[list[PublishedChunk], stored_as("pieces")]
    size: Annotated[int, stored_as("size")] = 0
    mtime_ns: Annotated[int, stored_as("modified")] = 0

    @property
    def row_count(self) -> int:
        return sum(chunk.row_count for chunk in self.chunks)

    def matches_file(self, path: Path | str) -> bool:
        """Return whether `path` exists with the recorded size and modification time."""
        try:
            status = os.stat(path)  # noqa: PTH116 (called for thousands of files at each run)
        except FileNotFoundError:
            return False
        return (status.st_size, status.st_mtime_ns) == (self.size, self.mtime_ns)


@FORBID_UNKNOWN_KEYS
@dataclass
class DirectoryManifest:
    """A manifest lists the published files, and the renames and deletions of the commit that produced them."""

    # By path relative to the directory.
    files: Annotated[dict[str, PublishedFile], stored_as("files")] = field(default_factory=dict)
    # See `TargetReader.recovery_metadata`.
    recovery_metadata: Annotated[dict[str, Any], stored_as("contents")] = field(default_factory=dict)
    # For each file that the commit replaces, the name of its new version in the staging directory.
    staged_files: Annotated[dict[str, str], stored_as("drafts")] = field(default_factory=dict)
    removed_files: Annotated[list[str], stored_as("removals")] = field(default_factory=list)
    format: Annotated[int, stored_as("format")] = FORMAT_VERSION


class JournaledDirectory(ManagedDirectory):
    """A manifest proves ownership, and a journal makes a change of several files all-or-nothing.

    The caller writes new files to `staging_directory`, and calls `commit`. That saves the new manifest as
    `journal.json`, which is the commit point. It then moves the files, and renames the journal to `manifest.json`.
    After a crash, `lock_and_replay_journal` applies a journal that it finds, and otherwise deletes the staged files.
    """

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.metadata_directory = path / METADATA_DIRECTORY_NAME
        self.staging_directory = self.metadata_directory / "staging"
        self._manifest_path = self.metadata_directory / "manifest.json"
        self._journal_path = self.metadata_directory / "journal.json"
        # The last manifest that was parsed or committed, and its JSON.
        self._cached_manifest = DirectoryManifest()
        self._cached_json: bytes | None = None

    @contextmanager
    def lock_and_replay_journal(self) -> Iterator[None]:
        """Lock the directory against other runs, and recover from an interrupted commit."""
        with acquire_file_lock(create_private_directory(self.metadata_directory) / "lock", str(self.path)):
            restrict_to_owner(self.metadata_directory)
            if self._journal_path.exists():
                self._apply_journal(self._load_manifest(self._journal_path))
            self.discard_staged_files()
            yield

    def read_manifest(self) -> DirectoryManifest:
        """Return the manifest of the last completed commit, or an empty one."""
        return self._load_manifest(self._manifest_path) if self._manifest_path.exists() else DirectoryManifest()

    def list_managed_names(self) -> Collection[str]:
        return self.read_manifest().files

    def get_version_token(self) -> str:
        """Return a digest that changes when the manifest or any published file does."""
        names = [f"{METADATA_DIRECTORY_NAME}/{self._manifest_path.name}", *self.list_managed_names()]
        return compute_digest([get_stat_signature(f"{self.path}/{name}") for name in names])

    def commit(self, manifest: DirectoryManifest) -> None:
        """Publish `manifest.staged_files`, which the caller has synced, and delete `manifest.removed_files`."""
        if manifest.staged_files:
            fsync_path(self.staging_directory)
        self._cached_manifest, self._cached_json = manifest, serialize_stored(manifest).encode()
        write_atomically(self._journal_path, self._cached_json)
        self._apply_journal(manifest)

    def replace_text_files(self, texts: Mapping[str, str], recovery_metadata: dict[str, Any]) -> None:
        """Replace all managed files by `texts`, which are keyed by file name.

        The files are not synced, so this suits only content that each call regenerates in full.
        """
        self.check_ownership(texts)
        create_private_directory(self.staging_directory)
        for name, text in texts.items():
            (self.staging_directory / name).write_text(text, "utf-8", "replace")
        records = dict.fromkeys(texts, PublishedFile("", "", None, []))
        removed_names = sorted(self.read_manifest().files.keys() - texts.keys())
        self.commit(DirectoryManifest(records, recovery_metadata, {name: name for name in texts}, removed_names))

    def delete_tables(self, table_names: Collection[str]) -> int:
        """Delete the files of `table_names`, where "" selects the reports. Return the count of table rows deleted."""
        manifest = self.read_manifest()
        removed = {name: record for name, record in manifest.files.items() if record.table_name in table_names}
        remaining = {name: record for name, record in manifest.files.items() if name not in removed}
        self.commit(DirectoryManifest(remaining, manifest.recovery_metadata, removed_files=sorted(removed)))
        return sum(record.row_count for record in removed.values() if record.table_name)

    def discard_staged_files(self) -> None:
        """Delete the staging directory."""
        if self.staging_directory.exists():
            shutil.rmtree(self.staging_directory)

    def _apply_journal(self, manifest: DirectoryManifest) -> None:
        moves = {self.staging_directory / staged: self.path / name for name, staged in manifest.staged_files.items()}
        for directory in {path.parent for path in moves.values()}:
            create_private_directory(directory)
        move_paths(moves)
        for name in manifest.removed_files:
            (self.path / name).unlink(missing_ok=True)
        # The deletions and any new subdirectory must be durable before the journal is renamed.
        for directory in {self.path, *((self.path / name).parent for name in manifest.removed_files)}:
            if directory.is_dir():
                fsync_path(directory)
        move_paths({self._journal_path: self._manifest_path})

    def _load_manifest(self, path: Path) -> DirectoryManifest:
        content = path.read_bytes()
        if content != self._cached_json:
            hint = f"carrot cannot tell which files it created. Move {self.path} away, and run again to rebuild it."
            self._cached_manifest = deserialize_stored(DirectoryManifest, content, str(path), FORMAT_VERSION, hint)
            self._cached_json = content
        return self._cached_manifest
