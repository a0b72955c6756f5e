"""The tables of a BCLink host, and the manifest of carrot's rows in them."""

from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple

from carrot.errors import CarrotError
from carrot.files import create_private_directory, write_atomically
from carrot.load.bclink.client import BclinkClient
from carrot.load.reconciliation import LoadedTable, LoadManifest, TableState
from carrot.load.table_spec import TableSpec

MAX_IN_LIST_SIZE = 1000


class LinkChecksum(NamedTuple):
    """The row count of a link table, and the sum of each column."""

    row_count: int
    column_sums: tuple[int, ...]

    def __str__(self) -> str:
        return " ".join(map(str, (self.row_count, *self.column_sums)))


class BclinkTables:
    """An instance caches what it reads from the host, so the caller creates a new one after each change.

    A `table_name` is a CDM name, and a `physical_name` is the host's name for that table in `bclink.tables`.

    Args:
        client: The connection to the host.
        specs: The table definitions, by CDM name.
        manifest_paths: The host cannot store the manifest, so it has two local copies, in case one is lost. The first
            is in the state directory.
    """

    def __init__(self, client: BclinkClient, specs: dict[str, TableSpec], manifest_paths: list[Path]) -> None:
        self.client, self.specs, self.state_directory = client, specs, manifest_paths[0].parent
        self.physical_names, self.is_dry_run = client.settings.tables, client.settings.dry_run
        self.has_table = cache(client.has_table)
        self.manifest_paths = [] if self.is_dry_run else manifest_paths
        self._states: dict[str, TableState] = {}

    @cached_property
    def manifest(self) -> LoadManifest:
        """The newest stored copy of the manifest, or an empty one."""
        copies = [LoadManifest.from_json(path.read_text(), str(path)) for path in self.manifest_paths if path.exists()]
        return max(copies, key=lambda manifest: manifest.revision, default=LoadManifest())

    def save_manifest(self) -> None:
        """Increment the manifest's revision, and write both copies. A dry run writes neither."""
        self.manifest.revision += 1
        for path in self.manifest_paths:
            create_private_directory(path.parent)
            write_atomically(path, self.manifest.to_json().encode())

    def is_uploadable(self, table_name: str) -> bool:
        """Return whether the table is in `bclink.tables`, and has the integer key by which rows are tracked."""
        return table_name in self.physical_names and bool(self.specs[table_name].integer_key_column)

    def list_loaded_tables(self) -> list[TableState]:
        """Return the state of each table with an integer key that the manifest records."""
        return [self.get_table_state(spec.name, name) for spec, name in self._list_tables() if spec.integer_key_column]

    def accepts_links(self, table_name: str) -> bool:
        """Return whether the table is a link table that is in `bclink.tables`."""
        return table_name in self.physical_names and self.specs[table_name].is_link_table

    def list_link_tables(self) -> list[tuple[TableSpec, str]]:
        """Return each link table that the manifest records, with its physical name."""
        return [(spec, name) for spec, name in self._list_tables() if spec.is_link_table]

    def compute_link_checksum(self, physical_name: str) -> LinkChecksum:
        """Query the checksum of a link table. The result is not cached."""
        if self.is_dry_run or not self.has_table(physical_name):
            return LinkChecksum(0, ())
        [spec] = (spec for spec in self.specs.values() if spec.is_link_table)
        sums = ", ".join(f"coalesce(sum({column.name}), 0)" for column in spec.columns)
        [(row_count, *column_sums)] = self.client.select_rows(f"SELECT count(*), {sums} FROM {physical_name}")
        return LinkChecksum(int(row_count), tuple(map(int, column_sums)))

    def raise_if_missing(self, table_name: str) -> None:
        """Raise `CarrotError` unless the host has the table."""
        if not self.has_table(physical_name := self.physical_names[table_name]):
            hint = "Run `create-tables`, or correct `bclink.tables`."
            raise CarrotError(f"BCLink has no table {physical_name}, for {table_name}. {hint}")

    def get_table_state(self, table_name: str, physical_name: str = "") -> TableState:
        """Return the table's state. `physical_name` defaults to the one that is configured now."""
        name, spec = physical_name or self.physical_names[table_name], self.specs[table_name]
        if name not in self._states:
            key_column = get_host_column_names(spec)[str(spec.key_column)]
            # A host's form may declare the id table's integer key as text.
            key_sql = f"CAST({key_column} AS integer)" if spec.is_private else key_column
            loaded_table = self.manifest.tables.get(name) or LoadedTable(table_name)
            query = self.client.select_rows if self.has_table(name) and not self.is_dry_run else None
            self._states[name] = TableState(spec, name, loaded_table, name, key_sql, query, MAX_IN_LIST_SIZE)
        return self._states[name]

    def get_upload_spec(self, state: TableState) -> TableSpec:
        """Return the table's spec with only the columns that the host has, and the key first.

        Raises:
            CarrotError: The host lacks the key, `person_id`, or any column of the id table.
        """
        spec, host_names = state.spec, get_host_column_names(state.spec)
        existing_names, columns = self.client.get_column_names(state.name), []
        for column in spec.columns:
            if self.is_dry_run or host_names[column.name].lower() in existing_names:
                columns.append(column)
            elif spec.is_private or column.name in (spec.key_column, "person_id"):
                raise CarrotError(
                    f"BCLink's table {state.name} has no column {host_names[column.name]}, so it cannot hold "
                    f"{spec.name}. Correct `bclink.tables`."
                )
        return replace(spec, columns=sorted(columns, key=lambda column: column.name != spec.key_column))

    def _list_tables(self) -> list[tuple[TableSpec, str]]:
        tables = self.manifest.tables.items()
        return [(self.specs[loaded.table_name], name) for name, loaded in tables if loaded.table_name in self.specs]


def get_host_column_names(spec: TableSpec) -> dict[str, str]:
    """Map carrot's column names to the host's. They are equal, except that the id table's two names are swapped."""
    names = [column.name for column in spec.columns]
    return dict(zip(names, reversed(names) if spec.is_private else names, strict=True))
