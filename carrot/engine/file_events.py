"""Wakes the watcher on file system events, and debounces files that are still being written."""

import fcntl
import logging
import os
import signal
import stat
import threading
import time
from collections import Counter
from collections.abc import Collection, Iterable
from functools import cache
from pathlib import Path
from typing import NamedTuple

from watchdog import events
from watchdog.observers import Observer
from watchdog.observers.api import BaseObserver

from carrot.errors import format_os_error
from carrot.files import get_stat_signature

log = logging.getLogger(__name__)
# A writer that has stalled for this long with its file open is no longer waited for.
STALLED_WRITER_TIMEOUT_SECONDS = 30
# Each watch takes a thread, so many siblings share their parent's.
MAX_SIBLING_WATCHES = 4
WRITE_EVENT_TYPES = [
    events.FileCreatedEvent,
    events.FileModifiedEvent,
    events.FileAttribEvent,
    events.FileClosedEvent,
    events.FileMovedEvent,
    events.FileDeletedEvent,
    events.DirCreatedEvent,
    events.DirMovedEvent,
    events.DirDeletedEvent,
    events.EventsLostEvent,
]


class DirectoryWatch(NamedTuple):
    """A watched directory. A new inode needs a new watch."""

    directory: Path
    is_recursive: bool
    inode: int


class FileMonitor(events.FileSystemEventHandler):
    """Watches paths. An event only sets `wakeup_event`: changes are detected by comparing stat signatures."""

    def __init__(self) -> None:
        self.debounce_seconds = 0.0
        self.wakeup_event = threading.Event()
        self._observer: BaseObserver | None = None
        self._watches: set[DirectoryWatch] = set()
        self._roots: set[str] = set()
        self._root_ancestors: set[str] = set()
        self._ignored_paths: set[str] = set()
        # Each file's stat signature, and the monotonic time at which it was first seen.
        self._observations: dict[Path, tuple[str, float]] = {}
        # Files that were written to and not closed since.
        self._open_files: set[str] = set()
        # Files that appeared and were not closed since. In a new directory, the close may have
        # preceded the watch.
        self._created_files: set[str] = set()
        self._reports_closes = False

    def watch_paths(self, paths: Iterable[Path], ignored_paths: Iterable[Path]) -> None:
        """Watch these files and directories, even if they are replaced or do not exist yet."""
        roots = {candidate for path in paths for candidate in (path.absolute(), path.resolve())}
        self._roots, self._ignored_paths = set(map(str, roots)), {str(path.resolve()) for path in ignored_paths}
        self._root_ancestors = {str(parent) for root in roots for parent in root.parents}
        watches = _plan_watches(roots)
        if watches == self._watches:
            return
        self.close()
        self._watches, self._observer = watches, Observer()
        # Only inotify reports that a file was closed. With another observer, none counts as open.
        self._reports_closes = type(self._observer).__name__ == "InotifyObserver"
        self._observer.start()
        for directory, recursive, _ in watches:
            try:
                self._observer.schedule(self, str(directory), recursive=recursive, event_filter=WRITE_EVENT_TYPES)
            except OSError as error:
                log.warning("%s is only polled, since watching it fails: %s", directory, format_os_error(error))

    def close(self) -> None:
        """Stop watching."""
        if self._observer:
            self._observer.stop()
            self._observer.join()
        self._observer, self._watches = None, set()

    def on_any_event(self, event: events.FileSystemEvent) -> None:
        source = str(event.src_path)
        if not any(map(self._is_relevant, filter(None, (source, str(event.dest_path))))):
            return
        if isinstance(event, events.FileModifiedEvent) and self._reports_closes:
            self._open_files.add(source)
        elif isinstance(event, events.FileCreatedEvent):
            self._created_files.add(source)
        elif isinstance(event, events.FileClosedEvent | events.FileMovedEvent | events.FileDeletedEvent):
            self._open_files.discard(source)
            self._created_files.discard(source)
        elif isinstance(event, events.DirDeletedEvent | events.DirMovedEvent):
            # A directory created at the same path may get the same inode, but not the watch.
            self._watches = {watch for watch in self._watches if str(watch.directory) != source}
        self.wakeup_event.set()

    def _is_relevant(self, path: str) -> bool:
        for candidate in (path, *map(str, Path(path).parents)):
            if candidate in self._roots or candidate in self._ignored_paths:
                return candidate in self._roots
        return path in self._root_ancestors

    def scan_files(self, paths: Collection[Path]) -> dict[Path, str]:
        """Return the stat signatures of `paths`, and forget all other files."""
        self._observations = {path: self._observe_file(path) for path in paths}
        return {path: signature for path, (signature, _) in self._observations.items()}

    def get_unstable_files(self) -> list[Path]:
        """Return the files of the last scan that may still be being written."""
        return [
            path for path, (_, first_seen_at) in self._observations.items() if self._is_unstable(path, first_seen_at)
        ]

    def get_seconds_until_stable(self) -> float:
        """Return the time until the debounce period of the last change ends."""
        latest = max((first_seen_at for _, first_seen_at in self._observations.values()), default=0)
        return latest + self.debounce_seconds - time.monotonic()

    def probe_for_writes(self, path: Path) -> bool:
        """Observe `path` again, and return whether it changed within the debounce period, or is open for writing."""
        self._observations[path] = self._observe_file(path)
        return self._is_unstable(path, self._observations[path][1])

    def _observe_file(self, path: Path) -> tuple[str, float]:
        """Return the stat signature of `path` and when it was first seen. Forget a writer that has stalled."""
        signature, previous = get_stat_signature(path), self._observations.get(path)
        if not previous or previous[0] != signature:
            return signature, time.monotonic()
        _, first_seen_at = previous
        is_stalled = time.monotonic() - first_seen_at > STALLED_WRITER_TIMEOUT_SECONDS
        if is_stalled and (self._open_files or self._created_files):
            self._open_files.discard(str(path.absolute()))
            self._created_files.discard(str(path.absolute()))
        return previous

    def _is_unstable(self, path: Path, first_seen_at: float) -> bool:
        age = time.monotonic() - first_seen_at
        if age < self.debounce_seconds:
            return True
        return age <= STALLED_WRITER_TIMEOUT_SECONDS and self._reports_closes and self._is_open_for_writing(path)

    def _is_open_for_writing(self, path: Path) -> bool:
        name = str(path.absolute())
        if name in self._open_files:
            return True
        # No event reports a write that preceded the watch, or that went through a link.
        try:
            return time.time() - path.stat().st_mtime < STALLED_WRITER_TIMEOUT_SECONDS and _has_writer(path)
        except OSError:
            return name in self._created_files


def _has_writer(path: Path) -> bool:
    """Return whether any process has `path` open for writing. Linux then refuses a read lease.

    Raises:
        OSError: Another user owns the file, or its file system has no leases.
    """
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        # A writer that opens the file during the lease would send SIGIO, which ends the process.
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        # A child process that another thread forks could otherwise keep the lease.
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except BlockingIOError:
        return True
    finally:
        os.close(descriptor)
    return False


def _plan_watches(roots: set[Path]) -> set[DirectoryWatch]:
    # Each directory is checked once, since it may be deleted at any time.
    get_inode = cache(_get_directory_inode)
    directories = {root for root in roots if get_inode(root) is not None}
    sibling_counts = Counter(directory.parent for directory in directories)
    recursive_roots = {
        path.parent if sibling_counts[path.parent] > MAX_SIBLING_WATCHES else path for path in directories
    }
    existing_parents = {next((path for path in root.parents if get_inode(path) is not None), root) for root in roots}
    return {
        DirectoryWatch(directory, directory in recursive_roots, get_inode(directory) or 0)
        for directory in recursive_roots | existing_parents
    }


def _get_directory_inode(path: Path) -> int | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino if stat.S_ISDIR(status.st_mode) else None
