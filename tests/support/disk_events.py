"""Records the order of fsync calls, renames and successful runs in this process.

SIGKILL keeps the page cache, so the kill tests cannot detect a missing fsync. These events can.
"""

import os
import stat
from pathlib import Path
from typing import NamedTuple

from carrot.engine.ledger import Ledger


class FileVersion(NamedTuple):
    """Identifies a file's content: any write changes it. A directory's version is its inode alone."""

    inode: int
    size: int = 0
    mtime_ns: int = 0


class DiskEvent(NamedTuple):
    """One completed fsync, rename, or ledger record of a successful run."""

    # "fsync", "rename" or "success".
    action: str
    version: FileVersion | None = None
    destination: Path | None = None


def get_version(path_or_descriptor):
    """Return the current `FileVersion` of a file or directory."""
    stat_result = os.stat(path_or_descriptor)  # noqa: PTH116 (`Path` takes no descriptor)
    if stat.S_ISDIR(stat_result.st_mode):
        return FileVersion(stat_result.st_ino)
    return FileVersion(stat_result.st_ino, stat_result.st_size, stat_result.st_mtime_ns)


def record_disk_events(monkeypatch):
    """Return a list that gains a `DiskEvent` as each real call returns."""
    events, real_fsync, real_replace, real_record_run = [], os.fsync, os.replace, Ledger.record_run

    def record_fsync(descriptor):
        version = get_version(descriptor)
        real_fsync(descriptor)
        events.append(DiskEvent("fsync", version))

    def record_rename(source, destination):
        real_replace(source, destination)
        events.append(DiskEvent("rename", get_version(destination), Path(destination).resolve()))

    def record_run(ledger, identity, record):
        real_record_run(ledger, identity, record)
        if record.fingerprint:
            events.append(DiskEvent("success"))

    monkeypatch.setattr(os, "fsync", record_fsync)
    monkeypatch.setattr(os, "replace", record_rename)
    monkeypatch.setattr(os, "rename", record_rename)
    monkeypatch.setattr(Ledger, "record_run", record_run)
    return events


def find_rename_index(events, path):
    """Return the index of the last rename to `path`."""
    return max(index for index, event in enumerate(events) if event.destination == path.resolve())


def list_unsynced_paths(events, paths):
    """Return those of `paths` whose present version has no fsync among `events`."""
    return [path for path in paths if DiskEvent("fsync", get_version(path)) not in events]
