"""The SQLite database in the state directory: run records, task state, and caches of digests and computed values."""

import json
import os
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from carrot.engine.stored_models import FORBID_UNKNOWN_KEYS, deserialize_stored, serialize_stored, stored_as
from carrot.errors import CarrotError
from carrot.files import (
    acquire_file_lock,
    compute_digest,
    compute_file_digest,
    create_private_directory,
    get_stat_signature,
    restrict_to_owner,
)

FORMAT_VERSION = 2
SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS files (path BLOB PRIMARY KEY, stamp TEXT NOT NULL, digest TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS runs (identity TEXT PRIMARY KEY, record TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS states (identity TEXT PRIMARY KEY, state BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS memos (name TEXT PRIMARY KEY, basis TEXT NOT NULL, value TEXT NOT NULL);
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""
BUSY_TIMEOUT_SECONDS = 120
# A newer file could be written again within the resolution of its timestamps, and keep its stat signature.
MIN_CACHEABLE_AGE_SECONDS = 2
MAX_HISTORY_LENGTH = 10


class CacheEntry(NamedTuple):
    """A cached value, which is valid for one `cache_key`."""

    cache_key: str
    value: str


type CacheEntries = dict[str, CacheEntry]


@FORBID_UNKNOWN_KEYS
@dataclass(frozen=True)
class RunRecord:
    """A step's last run. The fingerprint is empty unless that run succeeded completely."""

    fingerprint: Annotated[dict[str, str], stored_as("fingerprint")]
    output_signature: Annotated[str, stored_as("output_stamp")]
    finished_at: Annotated[float, stored_as("finished_at")]
    # As `Outcome.serialize_fields` returns it.
    outcome: Annotated[dict[str, Any], stored_as("outcome")]
    # Identifies the last result in the fingerprints of dependent assets.
    result_version: Annotated[str, stored_as("version")] = ""
    # The start of the build, which is the value of the template variables for the time.
    run_timestamp: Annotated[float, stored_as("moment")] = 0
    # The last finished runs, newest first: the end time, the duration in seconds, and whether the run succeeded.
    history: Annotated[list[tuple[float, float, bool]], stored_as("history")] = field(default_factory=list)


class Ledger:
    """Thread-safe access to a state directory's database. Nothing is created on disk until the first write."""

    def __init__(self, directory: Path, new_cache_entries: CacheEntries | None = None) -> None:
        self.directory = directory.absolute()
        self._path = self.directory / "ledger.sqlite"
        self._connection: sqlite3.Connection | None = None
        self._lock = threading.RLock()
        # By encoded path, each digest with the file's stat signature as its key. They are loaded at the first use.
        self._digests: dict[bytes, CacheEntry] | None = None
        # The next `flush_caches` saves these two.
        self._new_digests: dict[bytes, CacheEntry] = {}
        self.new_cache_entries = dict(new_cache_entries or {})

    @cached_property
    def project_directory(self) -> Path:
        return self.directory.resolve().parent

    def close(self) -> None:
        """Close the connection. A later call opens a new one."""
        if self._connection:
            self._connection.close()
            self._connection = None

    def create_subdirectory(self, path: Path) -> Path:
        """Create the private directory `path` within the state directory, which is made private first."""
        restrict_to_owner(create_private_directory(self.directory))
        return create_private_directory(path)

    def acquire_lock(self, identity: str, description: str) -> AbstractContextManager[None]:
        """Return the inter-process lock named `identity`. Messages call what it protects `description`."""
        lock_directory = self.create_subdirectory(self.directory / "locks")
        return acquire_file_lock(lock_directory / compute_digest(identity)[:16], description)

    def get_relative_path(self, path: Path) -> str:
        """Return `path` relative to the project if it is inside it, so that the result survives moving the project."""
        real_path, root = os.path.realpath(path), str(self.project_directory)
        return "." if real_path == root else real_path.removeprefix(f"{root.rstrip('/')}/")

    def get_file_digest(self, path: Path, stat_signature: str = "") -> str:
        """Return the digest of the file's content. The file is hashed again only if its stat signature has changed."""
        with self._lock:
            if self._digests is None:
                rows = self._select_rows("SELECT path, stamp, digest FROM files")
                self._digests = {name: CacheEntry(signature, digest) for name, signature, digest in rows}
        name, stat_signature = os.fsencode(path), stat_signature or get_stat_signature(path)
        entry = self._digests.get(name)
        if not entry or entry.cache_key != stat_signature:
            is_cacheable = abs(time.time() - path.stat().st_ctime) >= MIN_CACHEABLE_AGE_SECONDS
            entry = self._digests[name] = CacheEntry(stat_signature, compute_file_digest(path))
            if is_cacheable:
                with self._lock:
                    self._new_digests[name] = entry
        return entry.value

    def get_or_compute(self, name: str, cache_key: str, compute: Callable[[], Any]) -> Any:
        """Return the JSON value cached as `name`. Call `compute` only if it was cached for another `cache_key`."""
        rows = self._select_rows("SELECT basis, value FROM memos WHERE name = ?", name)
        entry = self.new_cache_entries.get(name) or (CacheEntry(*rows[0]) if rows else None)
        if not entry or entry.cache_key != cache_key:
            entry = CacheEntry(cache_key, json.dumps(compute()))
            with self._lock:
                self.new_cache_entries[name] = entry
        return json.loads(entry.value)

    def flush_caches(self) -> None:
        """Save the new digests and cache entries for later runs."""
        with self._lock:
            digests, self._new_digests = self._new_digests, {}
            cache_entries, self.new_cache_entries = self.new_cache_entries, {}
        self._write_rows("files", [(name, *entry) for name, entry in digests.items()])
        self._write_rows("memos", [(name, *entry) for name, entry in cache_entries.items()])

    def get_last_run(self, identity: str) -> RunRecord | None:
        """Return the record of the step `identity`, or None if it has never run."""
        rows = self._select_rows("SELECT record FROM runs WHERE identity = ?", identity)
        location = f"The run record of {identity} in {self._path}"
        return deserialize_stored(RunRecord, rows[0][0], location) if rows else None

    def record_run(self, identity: str, record: RunRecord) -> None:
        """Replace the record of the step `identity`."""
        self._write_rows("runs", [(identity, serialize_stored(record))])

    def load_state(self, identity: str) -> bytes | None:
        """Return the state that a task last saved as `identity`, if any."""
        rows = self._select_rows("SELECT state FROM states WHERE identity = ?", identity)
        return rows[0][0] if rows else None

    def save_state(self, identity: str, state: bytes) -> None:
        """Commit the state that an incremental task keeps between its runs."""
        self._write_rows("states", [(identity, state)])

    def vacuum(self) -> None:
        """Drop the free pages, which still hold replaced records."""
        with self._acquire_connection() as connection:
            connection.execute("VACUUM")

    def _select_rows(self, query: str, *parameters: str) -> list[Any]:
        if not self._connection and not self._path.exists():
            return []
        with self._acquire_connection() as connection:
            return connection.execute(query, parameters).fetchall()

    def _write_rows(self, table: str, rows: Sequence[tuple[Any, ...]]) -> None:
        if rows:
            placeholders = ", ".join("?" * len(rows[0]))
            with self._acquire_connection() as connection, connection:
                connection.executemany(f"INSERT OR REPLACE INTO {table} VALUES ({placeholders})", rows)

    @contextmanager
    def _acquire_connection(self) -> Iterator[sqlite3.Connection]:
        with self._lock:
            try:
                yield self._connection or self._open_connection()
            except sqlite3.OperationalError as error:
                hint = "Check the free space and the permissions there, then run again."
                raise CarrotError(f"Cannot use the ledger {self._path}: {error}. {hint}") from error
            except sqlite3.DatabaseError as error:
                hint = "Move that file away, and carrot recovers its content from the outputs."
                raise CarrotError(f"The ledger {self._path} is damaged: {error}. {hint}") from error

    def _open_connection(self) -> sqlite3.Connection:
        restrict_to_owner(create_private_directory(self.directory))
        connection = sqlite3.connect(self._path, timeout=BUSY_TIMEOUT_SECONDS, check_same_thread=False)
        try:
            (version,) = connection.execute("PRAGMA user_version").fetchone()
            if version > FORMAT_VERSION:
                hint = "Upgrade carrot to use it."
                raise CarrotError(f"The ledger {self._path} has format {version}, from a newer carrot. {hint}")
            # Format 1 only lacks fields that have defaults.
            if version < FORMAT_VERSION:
                connection.executescript(SCHEMA)
        except BaseException:
            connection.close()
            raise
        self._connection = connection
        return connection
