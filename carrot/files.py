"""File system helpers for all packages: digests, private files, crash-safe replacement and locks.

Every file that carrot replaces goes through the same steps: write it under a temporary name, fsync it, rename it,
and fsync its directory. After a crash or a power loss, the path then has the old content or the new, and never a mix.

- `replace_atomically` and `write_atomically` do all four steps for a file, and `replace_directory` for a directory.
- `commit_file` does the last three, for a file that a library or another program wrote.
- `move_paths` does the last two, for files that a `BackgroundSyncer` has synced.

Whether carrot may replace a user-visible path at all is decided in `carrot.engine.managed_files`.
"""

import fcntl
import hashlib
import json
import logging
import os
import re
import shutil
import stat
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

import xxhash

log = logging.getLogger(__name__)

MAX_PRIVATE_LOG_BYTES = 10 << 20
MAX_CONCURRENT_SYNCS = 8
# The longest row of delimited text, in a source file or in a published table.
MAX_ROW_BYTES = 64 << 20


def compute_digest(*values: Any) -> str:
    """Return a 128-bit hex digest of the JSON form of `values`. It is not cryptographic."""
    return xxhash.xxh3_128_hexdigest(json.dumps(values, default=str).encode())


def compute_file_digest(path: Path) -> str:
    """Return a 128-bit hex digest of the content of `path`."""
    with path.open("rb", buffering=0) as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def natural_sort_key(name: str) -> tuple[list[str | int], str]:
    """Return a key that sorts `dump2` before `dump10`, ignoring case."""
    tokens = re.split(r"([0-9]+)", name.casefold())
    return [int(token) if index % 2 else token for index, token in enumerate(tokens)], name


def get_stat_signature(path: Path | str) -> str:
    """Return `size:mtime:ctime:inode`, which changes with each write or replacement, or "" if `stat` fails."""
    try:
        status = os.stat(path)  # noqa: PTH116 (called for thousands of files at each run)
    except OSError:
        return ""
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}:{status.st_ino}"


def parse_file_size(stat_signature: str) -> int:
    """Return the size in bytes that `stat_signature` records, or 0 if it is empty."""
    return int(stat_signature.partition(":")[0] or 0)


def create_private_directory(path: Path) -> Path:
    """Create `path` with mode 0700 unless it exists, and return it."""
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    return path


def restrict_to_owner(*paths: Path) -> None:
    """Remove the group's and others' permissions from each of `paths` that exists.

    A directory's mode protects all that is in it, so its content is not visited.
    """
    for path in paths:
        try:
            mode = path.stat().st_mode
            if mode & stat.S_ISVTX:
                _warn_once_of_permissions(path, "it is a shared directory with the sticky bit")
            elif mode & 0o077:
                path.chmod(mode & 0o700)
        except FileNotFoundError, NotADirectoryError:
            continue
        except OSError as error:
            _warn_once_of_permissions(path, error.strerror)


@cache
def _warn_once_of_permissions(path: Path, cause: str | None) -> None:
    log.warning("Cannot restrict %s, which holds patient data, to its owner: %s.", path, cause)


def open_private_log(path: Path) -> BinaryIO:
    """Open a log with mode 0600 for appending the output of other programs, which may identify people.

    A log over `MAX_PRIVATE_LOG_BYTES` is first rotated to `<path>.1`.
    """
    if path.exists() and path.stat().st_size > MAX_PRIVATE_LOG_BYTES:
        path.replace(f"{path}.1")
    path.touch(0o600)
    restrict_to_owner(path)
    return path.open("ab", buffering=0)


def fsync_path(path: Path) -> None:
    """Flush a file's content, or a directory's entries, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class BackgroundSyncer:
    """A thread pool flushes files to the disk while the caller writes the next ones."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(MAX_CONCURRENT_SYNCS)
        self._futures: dict[Path, Future[None]] = {}

    def close(self) -> None:
        """Cancel the syncs that have not started, and stop the threads."""
        self._pool.shutdown(cancel_futures=True)

    def submit(self, path: Path) -> None:
        """Queue an fsync of `path`, unless one was queued before."""
        if path not in self._futures:
            self._futures[path] = self._pool.submit(fsync_path, path)

    def wait(self) -> None:
        """Block until all submitted files are on the disk, and raise the first error."""
        for future in self._futures.values():
            future.result()


def start_writeback(descriptor: int) -> None:
    """Start writing a file's dirty pages without waiting, and keep a large file from filling the page cache."""
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


def start_readahead(file: BinaryIO, byte_count: int) -> None:
    """Start reading the next `byte_count` bytes of `file` into the page cache, without waiting."""
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(file.fileno(), file.tell(), byte_count, os.POSIX_FADV_WILLNEED)


def move_paths(destinations: Mapping[Path, Path]) -> None:
    """Rename each key of `destinations` to its value, and then fsync each destination directory once.

    The sources must already be on the disk. A missing source is skipped, so an interrupted call can be repeated.
    """
    for source, destination in destinations.items():
        with suppress(FileNotFoundError):
            source.replace(destination)
    for directory in {destination.parent for destination in destinations.values()}:
        fsync_path(directory)


def commit_file(temporary_path: Path, path: Path) -> None:
    """Replace `path` by the complete file `temporary_path`, atomically and durably."""
    fsync_path(temporary_path)
    move_paths({temporary_path: path})


@contextmanager
def replace_atomically(path: Path, name_template: str = ".{}.draft") -> Iterator[BinaryIO]:
    """Yield a temporary file, which replaces `path` if the block succeeds and is deleted if it fails.

    Args:
        path: The file to create or replace.
        name_template: Gives the temporary file's name from that of `path`. The name is the same at each run, so a
            file that a killed run left is overwritten.
    """
    temporary_path = path.with_name(name_template.format(path.name))
    try:
        with temporary_path.open("wb") as file:
            yield file
        commit_file(temporary_path, path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes) -> None:
    """Replace the content of `path`, atomically and durably."""
    with replace_atomically(path) as file:
        file.write(content)


def write_private_file(path: Path, content: bytes) -> None:
    """Write `path` atomically, with mode 0600."""
    with replace_atomically(path) as file:
        os.fchmod(file.fileno(), 0o600)
        file.write(content)


@contextmanager
def replace_directory(path: Path, staging_path: Path, backup_path: Path) -> Iterator[None]:
    """Create the empty directory `staging_path`, which replaces `path` if the block succeeds.

    A rename cannot overwrite a directory that has files, so `path` is first renamed to `backup_path`. If a run is
    killed between the two renames, the next call restores the backup before it enters the block.
    """
    if backup_path.exists() and not path.exists():
        backup_path.rename(path)
    for directory in (staging_path, backup_path):
        shutil.rmtree(directory, ignore_errors=True)
    try:
        staging_path.mkdir(parents=True)
        yield
        for staged_path in (*staging_path.glob("**/*"), staging_path):
            fsync_path(staged_path)
        for directory in (path, backup_path):
            directory.parent.mkdir(parents=True, exist_ok=True)
        if path.exists():
            path.rename(backup_path)
        move_paths({staging_path: path})
        shutil.rmtree(backup_path, ignore_errors=True)
    finally:
        shutil.rmtree(staging_path, ignore_errors=True)


@contextmanager
def acquire_file_lock(path: Path, display_name: str) -> Iterator[None]:
    """Wait for an exclusive lock on `path`. The kernel releases it when the process dies, even by SIGKILL.

    Args:
        path: The lock file, which is created if it is missing.
        display_name: What the lock protects, for the message that is logged while waiting.
    """
    with path.open("ab") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            log.info("Waiting for another carrot run to finish with %s", display_name)
            fcntl.flock(file, fcntl.LOCK_EX)
        yield
