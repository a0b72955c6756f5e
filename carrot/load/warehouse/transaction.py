"""One asset's changes to a warehouse: its tables and their ownership records, in one transaction."""

import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from uuid import uuid4

from carrot.engine.context import Context
from carrot.engine.stored_models import serialize_stored
from carrot.errors import CarrotError
from carrot.load.warehouse.base import OWNERSHIP_TABLE, OwnershipRecord, Relation, Warehouse, read_relations
from carrot.sql.adapter import DatabaseAdapter, DatabaseError, RowSum, TableFiller, TransientDatabaseError
from carrot.sql.identifiers import TableName, format_column_definitions, quote_columns, quote_literal

# More rows than this are inserted through Arrow, whose import takes longer than inserting a few rows as literals.
MAX_INLINE_ROWS = 200
# PostgreSQL rejects the second of two concurrent CREATE ... IF NOT EXISTS statements for one name.
_schema_creation_lock = threading.Lock()


class Rollback(Exception):
    """Raise this within `open_transaction` to leave the warehouse unchanged, with no error."""


@contextmanager
def open_transaction(
    warehouse: Warehouse, context: Context, written_tables: Iterable[TableName] | None
) -> Iterator[WarehouseTransaction]:
    """Yield a transaction that may create `written_tables`, or only reads if that is None. Commit it at the end."""
    with suppress(Rollback), warehouse.connect() as database:
        transaction = WarehouseTransaction(warehouse, database, context)
        if written_tables is not None:
            transaction.prepare_schemas(written_tables)
            database.acquire_lock(get_asset_record_key(context.asset_key))
        with database.transaction():
            yield transaction
            if written_tables is not None:
                transaction.save_records()
        warehouse.update_catalog(transaction.changed_relations, transaction.changed_records)


def get_asset_record_key(asset_key: str) -> str:
    """Return the stored key of the record of an asset that creates no table."""
    return f"asset {asset_key}"


class WarehouseTransaction:
    """Creates and drops relations, and keeps `catalog` and the ownership records consistent with them."""

    def __init__(self, warehouse: Warehouse, database: DatabaseAdapter, context: Context) -> None:
        self.warehouse, self.database, self.query = warehouse, database, database.query
        self.asset_key, self._is_partition = context.asset_key, bool(context.partition_key)
        self._initial_catalog = catalog = replace(warehouse.get_catalog(context.ledger))
        # The catalog with this transaction's changes.
        self.catalog = replace(catalog, relations=dict(catalog.relations), records=dict(catalog.records))
        # Those changes alone. None marks a removal.
        self.changed_relations: dict[str, Relation | None] = {}
        self.changed_records: dict[str, OwnershipRecord | None] = {}
        self._broken_views: list[TableName] = []

    def prepare_schemas(self, names: Iterable[TableName]) -> None:
        """Create the schemas of the tables `names`, and the ownership table, if they are missing."""
        schemas = {name.schema for name in names if name.schema and not self.catalog.get_relation(name)}
        with _schema_creation_lock:
            for schema in sorted(schemas):
                self.database.create_schema(schema)
            if not self.catalog.get_relation(OWNERSHIP_TABLE):
                self.query(f"CREATE TABLE IF NOT EXISTS {OWNERSHIP_TABLE.sql} (name text, record text)")
                self._set_relation(OWNERSHIP_TABLE, Relation("table"))

    def raise_if_unmanaged(self, name: TableName) -> None:
        """Raise `CarrotError` if `name` existed before this transaction, and has no ownership record."""
        if self._initial_catalog.get_relation(name) and not self._initial_catalog.get_record(name):
            raise CarrotError(
                f"carrot did not create {name} in {self.warehouse.display_name}, and so will not replace it. "
                "Drop it, or name another table."
            )

    def create_table(self, name: TableName, body: str, fill: TableFiller = lambda table_sql: None) -> None:
        """Create a table in place of any relation called `name`. `body` is the text after the name in CREATE TABLE."""
        if old_relation := self.catalog.get_relation(name):
            name = self.catalog.qualify_name(name)
        old_type = old_relation.relation_type if old_relation else None
        self.database.replace_table(name, body, fill, old_type, partial(self.replace_relation, name))
        self._set_relation(name, Relation("table"))

    @contextmanager
    def replace_relation(self, name: TableName) -> Iterator[None]:
        """Drop `name` for the block to recreate. Then recreate those of carrot's views of it that are still valid."""
        statements_by_view = self.drop_relation(name)
        yield
        for view, statements in statements_by_view.items():
            if view in self.database.list_relations():
                continue
            self.query("SAVEPOINT carrot_view")
            try:
                self.query("; ".join(statements))
            except TransientDatabaseError:
                raise
            except DatabaseError:
                self.query("ROLLBACK TO carrot_view")
                self._broken_views.append(view)
        if statements_by_view:
            self.refresh_catalog()

    def get_warnings(self) -> list[str]:
        """Return a warning for each view that `replace_relation` could not recreate, and that is still missing."""
        views = (view for view in self._broken_views if not self.catalog.get_relation(view))
        return [f"the view {view} is no longer valid for its tables, and was dropped." for view in views]

    def has_only_owned_views(self, name: TableName) -> bool:
        """Return whether views block a drop of `name`, and carrot created all of them."""
        views = self._get_dependent_views(name)
        return bool(views) and all(map(self._initial_catalog.get_record, views))

    def drop_relation(self, name: TableName) -> dict[TableName, list[str]]:
        """Drop `name` if it exists, with the views that block that. Return the statements that recreate each view.

        Raises:
            CarrotError: carrot did not create one of the views.
        """
        if not (relation := self.catalog.get_relation(name)):
            return {}
        statements_by_view = self._get_dependent_views(name)
        if external_views := [view for view in statements_by_view if not self._initial_catalog.get_record(view)]:
            raise CarrotError(
                f"{name} has to be recreated, but the view {external_views[0]} depends on it and is not carrot's. "
                "Drop that view, and run again. If a `sql` asset defines the view, carrot recreates it too."
            )
        for dropped_name in (*reversed(statements_by_view), name):
            self.query(f"DROP {(self.catalog.get_relation(dropped_name) or relation).relation_type} {dropped_name.sql}")
            self._set_relation(dropped_name, None)
        return statements_by_view

    def refresh_catalog(self) -> None:
        """Reread the relations, after SQL that may have created or dropped any. Unchanged ones keep their checksums."""
        relations = read_relations(self.database)
        for key in relations.keys() | self.catalog.relations.keys():
            old, new = self.catalog.relations.get(key), relations.get(key)
            if old and new and (old.relation_type, old.definition) == (new.relation_type, new.definition):
                relations[key] = old
            else:
                self.changed_relations[key] = new
        self.catalog.relations = relations

    def record_created(
        self,
        name: TableName,
        definition_digest: str,
        is_tracked: bool = True,
        is_derived: bool = True,
        task_state: dict[str, Any] | None = None,
    ) -> int | None:
        """Record this asset as the owner of `name`, with a new version token.

        Returns:
            The row count, if `is_tracked` and it is not a view. Such a table is scanned for its checksum.
        """
        if not (relation := self.catalog.get_relation(name)):
            return None
        checksum = self.database.compute_checksum(name) if is_tracked and relation.relation_type != "view" else ""
        self._set_relation(name, replace(relation, checksum=checksum))
        record = OwnershipRecord(self.asset_key, uuid4().hex, definition_digest, checksum, is_derived, task_state or {})
        self._set_record(name, record)
        return record.row_count

    def update_record(self, name: TableName, **fields: Any) -> None:
        """Set `fields` in the `OwnershipRecord` of `name`. Its version token stays, so no dependent becomes stale."""
        record = self.catalog.get_record(name)
        assert record
        self._set_record(name, replace(record, **fields))

    def record_row_sum(self, name: TableName, row_sum: RowSum) -> None:
        """Set the checksum of the table `name` from `row_sum`, with no scan."""
        checksum = self.database.build_checksum(name, row_sum)
        self._set_relation(name, Relation("table", checksum=checksum))
        self.update_record(name, checksum=checksum, task_state={"row_sum": row_sum})

    def record_modified(self, name: TableName) -> None:
        """Record that this asset changed the rows of `name`, so that they are not taken for an external edit."""
        relation, record = self.catalog.get_relation(name), self._initial_catalog.get_record(name)
        if not self._initial_catalog.get_relation(name):
            self.record_created(name, "", is_tracked=False, is_derived=False)
        elif relation:
            is_tracked = record and record.is_derived and record.checksum and not self._is_partition
            checksum = self.database.compute_checksum(name) if is_tracked else ""
            self._set_relation(name, replace(relation, checksum=checksum))
            if record:
                self._set_record(name, replace(record, definition_digest="", checksum=checksum))

    def record_asset_run(self) -> None:
        """Record a run that created no table but something else, such as a macro, which a new warehouse lacks."""
        self.changed_records[get_asset_record_key(self.asset_key)] = OwnershipRecord(self.asset_key, uuid4().hex)

    def save_records(self) -> None:
        """Write the changed records to the ownership table, and delete those of tables that no longer exist."""
        # A table's key is a quoted name, unlike the key from `get_asset_record_key`.
        orphan_keys = [key for key in self.catalog.records if key not in self.catalog.relations and key.startswith('"')]
        self.changed_records |= dict.fromkeys(orphan_keys)
        if records := self.changed_records:
            table_sql = self.catalog.qualify_name(OWNERSHIP_TABLE).sql
            self.query(f"DELETE FROM {table_sql} WHERE name IN ({', '.join(map(quote_literal, records))})")
            if rows := [(key, serialize_stored(record)) for key, record in records.items() if record]:
                self.query(f"INSERT INTO {table_sql} VALUES {_format_rows(rows)}")

    def _get_dependent_views(self, name: TableName) -> dict[TableName, list[str]]:
        exists = self.catalog.get_relation(name)
        return self.database.get_dependent_views(self.catalog.qualify_name(name)) if exists else {}

    def _set_relation(self, name: TableName, relation: Relation | None) -> None:
        self.changed_relations[key := self.catalog.qualify_name(name).sql] = relation
        self.catalog.relations.pop(key, None)
        if relation:
            self.catalog.relations[key] = relation

    def _set_record(self, name: TableName, record: OwnershipRecord) -> None:
        key = self.catalog.qualify_name(name).sql
        self.changed_records[key] = self.catalog.records[key] = record


@dataclass(frozen=True)
class FixedSchemaTable:
    """A table whose columns carrot defines, such as a log or a catalog of variables."""

    name: TableName
    # The SQL type of each column, which every engine must accept.
    columns: Mapping[str, str]

    @property
    def columns_sql(self) -> str:
        return format_column_definitions(self.columns.items())

    def prepare_shared_write(self, transaction: WarehouseTransaction) -> None:
        """Create the table if it is missing. Call this before changing rows of a table that several assets write."""
        transaction.raise_if_unmanaged(self.name)
        if not transaction.catalog.get_relation(self.name):
            transaction.create_table(self.name, self.columns_sql)
        transaction.record_modified(self.name)

    def insert_rows(
        self, transaction: WarehouseTransaction, rows: Iterable[Sequence[Any]], table_sql: str = ""
    ) -> None:
        """Insert `rows`, each with a value for every column, into this table or else into `table_sql`."""
        text_rows = [[None if value is None else str(value).replace("\0", "") for value in row] for row in rows]
        table_sql = table_sql or self.name.sql
        if len(text_rows) > MAX_INLINE_ROWS:
            import pyarrow as pa

            arrays = [pa.array(values, pa.string()) for values in zip(*text_rows, strict=True)]
            batch = pa.record_batch(arrays, list(self.columns))
            transaction.database.insert_batches(table_sql, batch.schema, [batch])
        elif text_rows:
            names_sql = quote_columns(self.columns)
            transaction.query(f"INSERT INTO {table_sql} ({names_sql}) VALUES {_format_rows(text_rows)}")


def _format_rows(rows: Iterable[Iterable[str | None]]) -> str:
    """Return the rows of a VALUES clause."""
    rows_sql = (", ".join("NULL" if text is None else quote_literal(text) for text in row) for row in rows)
    return ", ".join(f"({row_sql})" for row_sql in rows_sql)
