"""The tables of a database target: their names, DDL and indexes, and the manifest of the rows that carrot loaded."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property

from carrot.config.connections import DatabaseOutput
from carrot.errors import CarrotError
from carrot.files import compute_digest
from carrot.load.reconciliation import LoadedTable, LoadManifest, TableState
from carrot.load.table_spec import ColumnSpec, TableSpec
from carrot.sql.adapter import DatabaseAdapter
from carrot.sql.identifiers import format_column_definitions, quote_identifier, quote_literal

log = logging.getLogger(__name__)
# Each of these tables holds one JSON document, in the column `record`.
MANIFEST_TABLE = "carrot_loads"
ERASURE_TABLE = "carrot_erasures"
# A copy of carrot's rows in the link table, with a key. See `links`.
LINK_COPIES_TABLE = "carrot_links"
LINK_KEY_COLUMN = ColumnSpec("link_id", "integer", is_required=True)
MAX_IN_LIST_SIZE = 50_000


class DatabaseSchema:
    """The state of a target's tables. It caches all that it reads, so create a new one to see later changes.

    A method that takes `spec` and `name` expects the table's physical name, which `tables` in the config may set.
    """

    def __init__(self, database: DatabaseAdapter, settings: DatabaseOutput, specs: dict[str, TableSpec]) -> None:
        self.database, self.specs, self._settings = database, specs, settings
        self._table_states: dict[str, TableState] = {}
        self.created_tables: set[str] = set()

    @cached_property
    def stored_manifest_json(self) -> str:
        return self._read_document(self._settings.schema_name, MANIFEST_TABLE) or ""

    @cached_property
    def manifest(self) -> LoadManifest:
        location = f"{quote_identifier(self._settings.schema_name, MANIFEST_TABLE)} in {self.database.display_name}"
        return LoadManifest.from_json(text, location) if (text := self.stored_manifest_json) else LoadManifest()

    def save_manifest(self) -> None:
        """Store `manifest` if it has changed."""
        if (text := self.manifest.to_json()) != self.stored_manifest_json:
            self._write_document(self._settings.schema_name, MANIFEST_TABLE, text)

    def read_erasure_list(self) -> bytes | None:
        """Return what `write_erasure_list` stored, or None."""
        text = self._read_document(self._settings.person_ids_schema, ERASURE_TABLE)
        return None if text is None else text.encode()

    def write_erasure_list(self, content: bytes) -> None:
        """Store `content` in the private schema."""
        self._write_document(self._settings.person_ids_schema, ERASURE_TABLE, content.decode(), is_private=True)

    def get_physical_name(self, table: str) -> str:
        """Return the database's name for the CDM table `table`."""
        return self._settings.tables.get(table, table)

    def get_qualified_name(self, spec: TableSpec, name: str) -> str:
        """Return the quoted schema and name of the table."""
        return quote_identifier(self._get_schema_name(spec), name)

    def has_table(self, spec: TableSpec, name: str = "") -> bool:
        """Return whether the table exists. `name` defaults to its current physical name."""
        name = name or self.get_physical_name(spec.name)
        return name in self._columns[self._get_schema_name(spec)] or name in self.created_tables

    def list_loaded_tables(self) -> list[tuple[TableSpec, str]]:
        """Return the tables that carrot has loaded, with the physical names that they had then."""
        tables = self.manifest.tables.items()
        return [(self.specs[table.table_name], name) for name, table in tables if table.table_name in self.specs]

    def get_table_state(self, spec: TableSpec, name: str = "") -> TableState:
        """Return the cached state of a table with an integer key, or of the copies of a link table's rows.

        `name` defaults to the table's current physical name.
        """
        name = name or self.get_physical_name(spec.name)
        if name not in self._table_states:
            keyed_name = LINK_COPIES_TABLE if spec.is_link_table else name
            key_column = LINK_KEY_COLUMN.name if spec.is_link_table else str(spec.key_column)
            self._table_states[name] = TableState(
                spec,
                name,
                self.manifest.tables.get(name) or LoadedTable(spec.name),
                self.get_qualified_name(spec, keyed_name),
                quote_identifier(key_column.lower()),
                self.database.query if self.has_table(spec, keyed_name) else None,
                MAX_IN_LIST_SIZE,
                None if spec.is_link_table else self.database.row_checksum_sql,
            )
        return self._table_states[name]

    def count_rows(self, spec: TableSpec, name: str) -> int:
        """Count all rows of the table, or return 0 if it is missing."""
        select = f"SELECT count(*) FROM {self.get_qualified_name(spec, name)}"
        return int(self.database.query(select)[0][0]) if self.has_table(spec, name) else 0

    def has_rows(self, spec: TableSpec, name: str) -> bool:
        """Return whether the table exists and has a row."""
        select = f"SELECT 1 FROM {self.get_qualified_name(spec, name)} LIMIT 1"
        return self.has_table(spec, name) and bool(self.database.query(select))

    def has_lost_rows(self, spec: TableSpec, name: str) -> bool:
        """Check whether a loaded table was emptied or restored, by reading few of its rows."""
        if spec.is_link_table:
            return bool(self.manifest.tables[name].chunks) and not self.has_rows(spec, name)
        return bool(spec.integer_key_column) and self.get_table_state(spec, name).is_boundary_row_missing()

    def compute_table_digest(self, spec: TableSpec, name: str) -> str:
        """Return a digest of a table with no integer key, or the row count of a reference table, or "" if empty."""
        if spec.is_reference:
            return str(self.count_rows(spec, name) or "")
        if not self.has_table(spec, name):
            return ""
        table_sql = self.get_qualified_name(spec, name)
        if spec.is_link_table:
            row_sum = self.database.compute_row_sum(table_sql)
            return compute_digest(*row_sum) if row_sum.row_count else ""
        rows = self.database.query(f"SELECT * FROM {table_sql}")
        return compute_digest(rows) if rows else ""

    def has_external_rows(self, spec: TableSpec, name: str) -> bool:
        """Return whether a table that carrot owns as a whole holds anything but what carrot loaded."""
        if not (loaded_table := self.manifest.tables.get(name)):
            return self.has_rows(spec, name)
        if self.compute_table_digest(spec, name) in ("", loaded_table.digest):
            return False
        if spec.is_reference:
            return True
        # A change of CDM version adds or drops last columns that are null in every row, which changes no value.
        rows = self.database.query(f"SELECT * FROM {self.get_qualified_name(spec, name)}")
        while rows and all(row and row[-1] is None for row in rows):
            rows = [row[:-1] for row in rows]
        padded_rows = ([(*row, *[None] * null_count) for row in rows] for null_count in range(len(spec.columns)))
        return loaded_table.digest not in map(compute_digest, padded_rows)

    def get_column_names(self, spec: TableSpec, name: str) -> list[str]:
        """Return the table's columns, in lower case if the engine ignores case."""
        names = self._columns[self._get_schema_name(spec)].get(name, [])
        return names if self.database.is_case_sensitive else list(map(str.lower, names))

    def validate_columns(self, spec: TableSpec) -> None:
        """Raise `CarrotError` if the table lacks a column of `spec`. The message covers all the existing tables."""
        if not (missing_columns := self._find_missing_columns(spec)):
            return
        statements = (
            f"ALTER TABLE {self.get_qualified_name(other_spec, self.get_physical_name(other_spec.name))} "
            f"ADD COLUMN {column.name.lower()} {self._format_type(replace(column, is_required=False))};"
            for other_spec in self.specs.values()
            for column in self._find_missing_columns(other_spec)
        )
        raise CarrotError(
            f"{self.database.display_name}: {self.get_qualified_name(spec, self.get_physical_name(spec.name))} has no "
            f"column {', '.join(column.name for column in missing_columns)}. Set `cdm_version` to that schema's, or "
            f"add all the missing columns: {' '.join(statements)}"
        )

    def create_tables(self, specs: Iterable[TableSpec]) -> None:
        """Create the missing tables. `add_primary_keys` adds their keys later, since a load is faster without."""
        missing_specs = [spec for spec in specs if not self.has_table(spec)]
        for schema_name in sorted(set(map(self._get_schema_name, missing_specs))):
            self.database.create_schema(schema_name)
        for spec in missing_specs:
            name = self.get_physical_name(spec.name)
            self._create_table(spec, name, spec.columns)
            if spec.is_private:
                self.database.restrict_file_access()
            if not spec.is_reference:
                self.schedule_indexes(spec, name)

    def create_link_copies(self, spec: TableSpec) -> None:
        """Create `LINK_COPIES_TABLE` for the link table `spec`, unless it exists."""
        if not self.has_table(spec, LINK_COPIES_TABLE):
            self._create_table(spec, LINK_COPIES_TABLE, [LINK_KEY_COLUMN, *spec.columns])

    def add_primary_keys(self) -> None:
        """Add the primary keys of `created_tables`."""
        for spec in self.specs.values() if self.database.uses_indexes else ():
            name = self.get_physical_name(spec.name)
            if name in self.created_tables and spec.key_column and spec.has_primary_key:
                key_sql = quote_identifier(spec.key_column.lower())
                self.database.query(f"ALTER TABLE {self.get_qualified_name(spec, name)} ADD PRIMARY KEY ({key_sql})")

    def schedule_indexes(self, spec: TableSpec, name: str) -> None:
        """Record in the manifest that `add_indexes` should index the table."""
        if self.database.uses_indexes and spec.indexed_columns and name not in self.manifest.unindexed_tables:
            self.manifest.unindexed_tables.append(name)

    def add_indexes(self, spec: TableSpec, name: str) -> None:
        """Create the table's indexes if they are scheduled. Log a warning if this user may not."""
        if name not in self.manifest.unindexed_tables or not self.has_table(spec, name):
            return
        table_sql = self.get_qualified_name(spec, name)
        if not self.database.can_create_index(table_sql):
            log.warning("This user may not index %s. Run `create-tables` as its owner.", table_sql)
            return
        self.manifest.unindexed_tables.remove(name)
        for column in spec.indexed_columns:
            self.database.query(f"CREATE INDEX ON {table_sql} ({quote_identifier(column)})")

    def index_and_analyze(self, spec: TableSpec, name: str) -> None:
        """Prepare the table for queries, after a large load."""
        if self.database.uses_indexes:
            self.add_indexes(spec, name)
        self.database.analyze_table(self.get_qualified_name(spec, name))

    @cached_property
    def _columns(self) -> dict[str, dict[str, list[str]]]:
        """The column names by schema and then by table."""
        schema_names = (self._settings.schema_name, self._settings.person_ids_schema)
        return {schema_name: self.database.get_columns_by_table(schema_name) for schema_name in schema_names}

    def _get_schema_name(self, spec: TableSpec) -> str:
        return self._settings.person_ids_schema if spec.is_private else self._settings.schema_name

    def _find_missing_columns(self, spec: TableSpec) -> list[ColumnSpec]:
        """Return the columns of `spec` that its table lacks, or none if the table does not exist."""
        actual_columns = self.get_column_names(spec, self.get_physical_name(spec.name))
        return [column for column in spec.columns if actual_columns and column.name.lower() not in actual_columns]

    def _create_table(self, spec: TableSpec, name: str, columns: list[ColumnSpec]) -> None:
        body = format_column_definitions((column.name.lower(), self._format_type(column)) for column in columns)
        self.database.query(f"CREATE TABLE {self.get_qualified_name(spec, name)} {body}")
        self.created_tables.add(name)

    def _read_document(self, schema_name: str, table: str) -> str | None:
        select = f"SELECT record FROM {quote_identifier(schema_name, table)}"
        rows = self.database.query(select) if table in self._columns[schema_name] else []
        return rows[0][0] if rows else None

    def _write_document(self, schema_name: str, table: str, text: str, is_private: bool = False) -> None:
        table_sql = quote_identifier(schema_name, table)
        if table not in self._columns[schema_name]:
            self.database.create_schema(schema_name)
            self.database.query(f"CREATE TABLE {table_sql} (record text NOT NULL)")
            if is_private:
                self.database.restrict_file_access()
        self.database.query(f"DELETE FROM {table_sql}")
        self.database.query(f"INSERT INTO {table_sql} VALUES ({quote_literal(text)})")

    def _format_type(self, column: ColumnSpec) -> str:
        if column.data_type == "text" and column.max_length:
            sql_type = f"varchar({column.max_length})"
        else:
            # A CDM float keeps its digits as written where the engine allows.
            sql_type = self.database.to_sql_type("decimal" if column.data_type == "float" else column.data_type)
        return f"{sql_type} NOT NULL" if column.is_required else sql_type
