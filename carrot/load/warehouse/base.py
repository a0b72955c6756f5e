"""A warehouse, its cached catalog, and the records of the tables that carrot created in it.

The records are rows of the table `carrot_tables`, so they commit together with the tables that they describe. The
catalog is cached in the ledger with the database's version token, so a run with nothing to do scans no table.
"""

import threading
import time
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, NamedTuple
from uuid import uuid4

from carrot import __version__
from carrot.engine.context import Resource
from carrot.engine.ledger import Ledger
from carrot.engine.stored_models import FORBID_UNKNOWN_KEYS, deserialize_stored, serialize_stored, stored_as
from carrot.errors import CarrotError, RetriesExhaustedError
from carrot.files import compute_digest
from carrot.sql.adapter import DatabaseAdapter, DatabaseError, TransientDatabaseError
from carrot.sql.identifiers import TableName

FORMAT_VERSION = 1
OWNERSHIP_TABLE = TableName("", "carrot_tables")
# Once an outage has lasted this long, the remaining assets fail at once instead of each waiting for a connection.
OUTAGE_SECONDS = 8


@FORBID_UNKNOWN_KEYS
@dataclass
class OwnershipRecord:
    """What carrot knows about a table that it created."""

    asset_key: Annotated[str, stored_as("asset")]
    # Changes whenever the table is recreated.
    version_token: Annotated[str, stored_as("token")]
    definition_digest: Annotated[str, stored_as("recipe")] = ""
    # The checksum when its asset finished. Empty once rows were added that carrot cannot rebuild.
    checksum: Annotated[str, stored_as("checksum")] = ""
    # Whether its content depends on its inputs alone.
    is_derived: Annotated[bool, stored_as("is_derived")] = True
    # Any other state of its task, whose keys are a stored format too.
    task_state: Annotated[dict[str, Any], stored_as("notes")] = field(default_factory=dict)
    format: Annotated[int, stored_as("format")] = FORMAT_VERSION

    @property
    def row_count(self) -> int | None:
        return int(self.checksum.split()[0]) if self.checksum else None


@dataclass
class Relation:
    """A table or view in the catalog."""

    # "table", "view", "materialized view" or "foreign table".
    relation_type: Annotated[str, stored_as("kind")]
    # The SQL of a view.
    definition: Annotated[str, stored_as("definition")] = ""
    # The checksum of its current rows. Empty until it is first needed.
    checksum: Annotated[str, stored_as("checksum")] = ""


@FORBID_UNKNOWN_KEYS
@dataclass
class WarehouseCatalog:
    """The relations and ownership records of a warehouse, at the time when it had `version_token`."""

    version_token: Annotated[str, stored_as("version")]
    # The schemas in which an unqualified name is looked up. A new table goes in the first.
    search_path: Annotated[list[str], stored_as("path")]
    # Both are keyed by the quoted, qualified name.
    relations: Annotated[dict[str, Relation], stored_as("relations")] = field(default_factory=dict)
    records: Annotated[dict[str, OwnershipRecord], stored_as("records")] = field(default_factory=dict)

    def qualify_name(self, name: TableName) -> TableName:
        """Return `name` with the schema in which it would be created."""
        return name if name.schema else name._replace(schema=self.search_path[0])

    def resolve_name(self, name: TableName, preferred_schema: str = "") -> TableName | None:
        """Return the qualified name of the existing relation that a query would read as `name`."""
        schemas = [name.schema] if name.schema else filter(None, [preferred_schema, *self.search_path])
        candidates = (TableName(schema, name.name) for schema in schemas)
        return next((candidate for candidate in candidates if candidate.sql in self.relations), None)

    def get_relation(self, name: TableName) -> Relation | None:
        """Return the relation that creating `name` would replace."""
        return self.relations.get(self.qualify_name(name).sql)

    def get_record(self, name: TableName) -> OwnershipRecord | None:
        """Return the ownership record of `name`, or None if the table is missing or carrot did not create it."""
        return self.records.get(self.qualify_name(name).sql) if self.get_relation(name) else None


class Outage(NamedTuple):
    """Consecutive transient errors, with times from `time.monotonic`."""

    start_time: float
    last_error_time: float
    last_error: TransientDatabaseError


class Warehouse(Resource):
    """A database that tasks share. A subclass decides how long a connection stays open.

    `database` is an adapter that is not connected. It gives the engine and the location.
    """

    def __init__(self, database: DatabaseAdapter, ledger: Ledger) -> None:
        self.adapter_class, self.dialect = type(database), database.dialect
        self.database_path, self.display_name = database.path, database.display_name
        self.identity = ledger.get_relative_path(database.path) if database.path else database.display_name
        self.scratch_directory = ledger.directory / "scratch" / compute_digest(self.identity)[:16]
        self._ledger, self._cache_key = ledger, f"warehouse {self.identity} {__version__}"
        self._catalog_lock = threading.RLock()
        self._catalog: WarehouseCatalog | None = None
        self._outage: Outage | None = None

    def get_table_label(self, name: TableName) -> str:
        """Return the label that links assets by a table. It is a key of stored fingerprints, so it cannot change."""
        name = self.adapter_class.normalize_name(name)
        return f"{self.dialect} table {name.name if name.schema == self.adapter_class.default_schema else name}"

    def create_temporary_path(self) -> Path:
        """Return an unused path in the private `scratch_directory`."""
        return self._ledger.create_subdirectory(self.scratch_directory) / uuid4().hex

    @contextmanager
    def connect(self) -> Iterator[DatabaseAdapter]:
        """Yield a connection. During an outage of over `OUTAGE_SECONDS`, raise its last error without trying."""
        start_time, outage = time.monotonic(), self._outage
        if outage and start_time - outage.last_error_time > OUTAGE_SECONDS:
            outage = None
        if outage and outage.last_error_time - outage.start_time > OUTAGE_SECONDS:
            raise RetriesExhaustedError.from_error(outage.last_error)
        try:
            with translate_database_errors(self.display_name), self._open_connection() as database:
                yield database
        except TransientDatabaseError as error:
            self._outage = Outage(outage.start_time if outage else start_time, time.monotonic(), error)
            raise
        self._outage = None

    def get_catalog(self, ledger: Ledger) -> WarehouseCatalog:
        """Return the current catalog: from memory, else from the ledger, else from the database."""
        with self._catalog_lock:
            if self._catalog and self._is_catalog_current():
                return self._catalog
            version_token = self._get_version_token()
            if not self._catalog or self._catalog.version_token != version_token:
                content, location = ledger.load_state(self._cache_key), "The ledger's cache of a warehouse catalog"
                self._catalog = deserialize_stored(WarehouseCatalog, content, location) if content else None
            if not self._catalog or self._catalog.version_token != version_token:
                self._catalog = None
                self._catalog = self._load_catalog(version_token)
            return self._catalog

    def update_catalog(self, relations: dict[str, Relation | None], records: dict[str, OwnershipRecord | None]) -> None:
        """Apply the changes of a committed transaction to the cached catalog. A value of None removes its key."""
        with self._catalog_lock:
            if catalog := self._catalog:
                catalog.relations = {key: value for key, value in (catalog.relations | relations).items() if value}
                catalog.records = {key: value for key, value in (catalog.records | records).items() if value}

    def invalidate_catalog(self) -> None:
        """Discard the cached catalog, after a change that may have affected any table."""
        with self._catalog_lock:
            self._catalog = None

    def save_cache(self, ledger: Ledger) -> None:
        content = self._catalog and serialize_stored(self._catalog).encode()
        if content and content != ledger.load_state(self._cache_key):
            ledger.save_state(self._cache_key, content)

    def get_or_compute_checksum(self, name: TableName, relation: Relation) -> str:
        """Return the checksum of the table `name`, and cache it in its `relation`."""
        if not relation.checksum:
            with self.connect() as database:
                relation.checksum = database.compute_checksum(name)
        return relation.checksum

    def compact_storage(self) -> list[str]:
        """Remove the bytes of deleted rows from storage, and describe what may still hold them."""
        with self.connect() as database:
            database.compact_storage()
            return database.list_unerasable_copies()

    def _load_catalog(self, version_token: str) -> WarehouseCatalog:
        # Connecting would create the file.
        if self.database_path and not self.database_path.exists():
            return WarehouseCatalog(version_token, [self.adapter_class.default_schema])
        with self.connect() as database:
            catalog = WarehouseCatalog(version_token, database.get_search_path(), read_relations(database))
            if catalog.get_relation(OWNERSHIP_TABLE):
                location = f"{OWNERSHIP_TABLE} in {self.display_name}"
                hint = "carrot cannot tell which tables are its own. Restore it from a backup."
                select = f"SELECT name, record FROM {catalog.qualify_name(OWNERSHIP_TABLE).sql}"
                for key, text in database.query(select):
                    catalog.records[key] = deserialize_stored(OwnershipRecord, text, location, FORMAT_VERSION, hint)
        return catalog

    @abstractmethod
    def _open_connection(self) -> AbstractContextManager[DatabaseAdapter]: ...

    @abstractmethod
    def _is_catalog_current(self) -> bool:
        """Return whether only this build can have changed the database since the catalog was last checked."""

    @abstractmethod
    def _get_version_token(self) -> str: ...


def read_relations(database: DatabaseAdapter) -> dict[str, Relation]:
    """Return the relations that `database` has now, keyed as in `WarehouseCatalog`."""
    return {name.sql: Relation(*fields) for name, fields in database.list_relations().items()}


@contextmanager
def translate_database_errors(location: str) -> Iterator[None]:
    """Report a `DatabaseError` as arising at `location`. A transient error passes unchanged, so that it is retried."""
    try:
        yield
    except TransientDatabaseError:
        raise
    except DatabaseError as error:
        sentence = error.cause if error.cause.endswith("?") else f"{error.cause}."
        translated_error = CarrotError(f"{location}: {sentence} Nothing was changed.")
        translated_error.details = error.details
        raise translated_error from None
