"""The two ways in which a warehouse holds connections. Each works with any `DatabaseAdapter` of its type."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from carrot.engine.ledger import Ledger
from carrot.load.warehouse.base import Warehouse
from carrot.sql.adapter import DatabaseAdapter


class EmbeddedWarehouse(Warehouse):
    """A database file, such as DuckDB's. One connection stays open from task to task, until `release_connections`."""

    def __init__(self, database: DatabaseAdapter, ledger: Ledger) -> None:
        super().__init__(database, ledger)
        self._database = database
        database.spill_directory = self.scratch_directory
        self._native_connection_lock = threading.RLock()

    @contextmanager
    def get_connection(self) -> Iterator[Any]:
        self._ledger.create_subdirectory(self.scratch_directory.parent)
        with self._native_connection_lock, self._database.open_native_connection() as connection:
            yield connection

    def release_connections(self) -> None:
        with self._catalog_lock:
            if self._database.is_open:
                self._close_database()

    def interrupt(self) -> None:
        self._database.interrupt()

    def poll_external_changes(self, ledger: Ledger) -> bool:
        return self._catalog is not None and self._catalog.version_token != self._get_version_token()

    @contextmanager
    def _open_connection(self) -> Iterator[DatabaseAdapter]:
        if not self._database.is_open:
            if self.poll_external_changes(self._ledger):
                self._catalog = None
            self._ledger.create_subdirectory(self.scratch_directory.parent)
            self._database.query("SELECT 1")
        try:
            yield self._database
        finally:
            # A failed transaction closes the connection.
            if not self._database.is_open:
                self._close_database()

    def _close_database(self) -> None:
        """Close the file, and mark the catalog as valid for the file's new version."""
        self._database.close()
        if self._catalog:
            self._catalog.version_token = self._get_version_token()

    def _is_catalog_current(self) -> bool:
        return self._database.is_open

    def _get_version_token(self) -> str:
        # The adapter would have to close the file to get its token.
        return "open" if self._database.is_open else self._database.get_version_token()


class ServerWarehouse(Warehouse):
    """A database server, such as PostgreSQL. Each task gets a new connection from `create_adapter`."""

    def __init__(self, create_adapter: Callable[[], DatabaseAdapter], ledger: Ledger) -> None:
        super().__init__(create_adapter(), ledger)
        self._create_adapter = create_adapter
        self._open_adapters: set[DatabaseAdapter] = set()
        self._is_version_checked = False
        self._write_activity = ""

    def get_connection(self) -> AbstractContextManager[Any]:
        return self._create_adapter().open_native_connection()

    def release_connections(self) -> None:
        self._is_version_checked = False

    def interrupt(self) -> None:
        for database in list(self._open_adapters):
            database.interrupt()

    def poll_external_changes(self, ledger: Ledger) -> bool:
        """Compare the server's write statistics, which need no scan but may lag by some seconds."""
        if not (catalog := self._catalog):
            return False
        previous_activity = self._write_activity
        with self.connect() as database:
            tables_sql = [table_sql for table_sql, relation in catalog.relations.items() if relation.checksum]
            self._write_activity = database.get_write_activity_token(tables_sql)
        return self._write_activity != previous_activity

    @contextmanager
    def _open_connection(self) -> Iterator[DatabaseAdapter]:
        self._open_adapters.add(database := self._create_adapter())
        try:
            yield database
        finally:
            self._open_adapters.discard(database)
            database.close()

    def _is_catalog_current(self) -> bool:
        return self._is_version_checked

    def _get_version_token(self) -> str:
        with self.connect() as database:
            version_token = database.get_version_token()
        self._is_version_checked = True
        return version_token
