"""The data dictionary: every table and file of an asset graph, their columns, and the lineage between them."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Literal, NamedTuple

from carrot.load.warehouse.base import Warehouse
from carrot.sql.identifiers import TableName

type DerivationType = Literal["copied", "mapped", "transformed", "aggregated"]
# In order of precedence: a column that is derived in several ways is labelled with the last of them.
DERIVATION_TYPES: tuple[DerivationType, ...] = ("copied", "mapped", "transformed", "aggregated")


class ColumnKey(NamedTuple):
    """A column is identified by its table's name and its own name in lower case."""

    table: str
    column: str


@dataclass
class ColumnEntry:
    """A column entry describes one column, and lists the columns that it is directly derived from."""

    name: str
    data_type: str = ""
    description: str = ""
    # A URL or a citation.
    reference: str = ""
    # The SQL or the prose that explains the derivation.
    expression: str = ""
    derivation: DerivationType = "copied"
    sources: list[ColumnKey] = field(default_factory=list)

    def add_sources(self, keys: list[ColumnKey], derivation: DerivationType = "copied", expression: str = "") -> None:
        """Record that this column is derived from `keys`. The first non-empty `expression` is kept."""
        self.sources += [key for key in dict.fromkeys(keys) if key not in self.sources]
        self.derivation = max(self.derivation, derivation, key=DERIVATION_TYPES.index)
        self.expression = self.expression or expression


@dataclass
class TableEntry:
    """A table entry describes one table, view or file."""

    name: str
    # The label on the page, such as "view", "OMOP table" or "source file".
    entry_type: str = "table"
    # The assets that write it.
    asset_keys: list[str] = field(default_factory=list)
    description: str = ""
    reference: str = ""
    sql_statements: list[str] = field(default_factory=list)
    primary_key: list[str] = field(default_factory=list)
    # Keyed by name in lower case.
    columns: dict[str, ColumnEntry] = field(default_factory=dict)
    # The names of the entries that it is directly derived from.
    dependencies: list[str] = field(default_factory=list)
    # The dependencies whose columns it copies unchanged, as with `SELECT *`, even if those are discovered later.
    inherits_from: list[str] = field(default_factory=list)

    @property
    def is_file(self) -> bool:
        return self.entry_type.endswith("file")

    @property
    def has_column_types(self) -> bool:
        """Whether its schema was read from a built table or a definition, and not only inferred from queries."""
        return any(column.data_type for column in self.columns.values())

    def add_dependency(self, source: TableEntry) -> None:
        """Record that this table is derived from `source`."""
        if source is not self and source.name not in self.dependencies:
            self.dependencies.append(source.name)


class DataDictionary:
    """A data dictionary holds the entries of a project. Tables and columns are added when first referenced."""

    def __init__(self, redact_secrets: Callable[[str], str]) -> None:
        # Removes the values of environment variables from a text.
        self.redact_secrets = redact_secrets
        self.tables: dict[str, TableEntry] = {}
        # Maps another name of a table to its key in `tables`.
        self.aliases: dict[str, str] = {}

    def get_or_add_table(self, name: str, entry_type: str | None = None) -> TableEntry:
        """Return the entry with this name or alias. If `entry_type` is given, it replaces the entry's type."""
        name = self.aliases.get(name, name)
        table = self.tables.setdefault(name, TableEntry(name))
        table.entry_type = entry_type or table.entry_type
        return table

    def get_or_add_file(self, path: Path | str) -> TableEntry:
        """Return the entry of a file. A glob pattern inherits the columns of the matching files that assets write."""
        name = os.path.relpath(path) if Path(path).absolute().is_relative_to(Path.cwd()) else str(path)
        # A file name without a slash could collide with a table's name.
        name = self.redact_secrets(name if "/" in name else f"./{name}")
        is_new_pattern = "*" in name and name not in self.tables
        file = self.get_or_add_table(name, "file")
        if is_new_pattern:
            for entry in list(self.tables.values()):
                if entry.is_file and entry.asset_keys and PurePath(entry.name).full_match(name):
                    self.inherit_columns(file, entry)
        return file

    def get_or_add_column(self, table: TableEntry, name: str) -> ColumnEntry:
        """Return a column of `table`, ignoring case. A new column is linked to the tables in `inherits_from`."""
        name = self.redact_secrets(name)
        if (key := name.lower()) not in table.columns:
            table.columns[key] = column = ColumnEntry(name)
            for source in map(self.get_or_add_table, table.inherits_from):
                if key in source.columns or source.is_file or len(table.inherits_from) == 1:
                    column.add_sources([self.get_or_add_key(source, name)])
        return table.columns[key]

    def get_or_add_key(self, table: TableEntry, column_name: str) -> ColumnKey:
        """Add the column to `table` if it is new, and return its key."""
        return ColumnKey(table.name, self.get_or_add_column(table, column_name).name.lower())

    def get_column(self, key: ColumnKey) -> ColumnEntry:
        """Return the existing column with this key."""
        return self.tables[key.table].columns[key.column]

    def inherit_columns(self, table: TableEntry, source: TableEntry) -> None:
        """Record that `table` copies all columns of `source`. If `table` has a known schema, it gains no columns."""
        if source is table:
            return
        table.add_dependency(source)
        table.inherits_from.append(source.name)
        has_schema = table.has_column_types
        for key, column in list(source.columns.items()):
            if key in table.columns or not has_schema:
                self.get_or_add_column(table, column.name).add_sources([self.get_or_add_key(source, column.name)])

    def has_all_columns(self, table: TableEntry) -> bool:
        """Return whether the columns of `table` are complete, from its schema or from the query that creates it."""
        if table.has_column_types:
            return True
        is_derived = bool(table.columns and table.asset_keys and table.dependencies)
        return is_derived and all(self.has_all_columns(self.tables[name]) for name in table.inherits_from)

    def walk_upstream(self, start: ColumnKey) -> Iterator[ColumnKey]:
        """Yield `start` and every column that it is derived from, breadth first."""
        visited, queue = {start}, [start]
        for key in queue:
            yield key
            new_keys = [source for source in self.get_column(key).sources if source not in visited]
            visited.update(new_keys)
            queue += new_keys

    def find_origins(self, table: TableEntry, column_key: str) -> list[ColumnKey]:
        """Return the upstream columns of `table.columns[column_key]` that have no sources themselves."""
        _, *upstream_keys = self.walk_upstream(ColumnKey(table.name, column_key))
        return [key for key in upstream_keys if not self.get_column(key).sources]

    def copy_descriptions(self) -> None:
        """Give each undescribed column that is a plain copy of one source the description of that source."""
        for table in self.tables.values():
            for column in table.columns.values():
                if column.derivation == "copied" and len(column.sources) == 1:
                    column.description = column.description or self.get_column(column.sources[0]).description


@dataclass(frozen=True)
class WarehouseNamespace:
    """A namespace maps the table names of one warehouse to entries of the dictionary."""

    dictionary: DataDictionary
    warehouse: Warehouse
    is_only_warehouse: bool

    def get_entry_name(self, name: TableName) -> str:
        """Return the entry's name. With several warehouses it starts with the dialect, as in `duckdb:visits`."""
        # The label has the form "<dialect> table <name>".
        dialect, _, table_name = self.warehouse.get_table_label(name).split(" ", 2)
        entry_name = table_name if self.is_only_warehouse else f"{dialect}:{table_name}"
        return self.dictionary.aliases.get(entry_name, entry_name)

    def get_or_add_table(self, name: TableName, entry_type: str | None = None) -> TableEntry:
        """Return the entry of the warehouse table `name`."""
        return self.dictionary.get_or_add_table(self.get_entry_name(name), entry_type)
