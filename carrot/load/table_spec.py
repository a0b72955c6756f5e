"""The definition of an output table. The fingerprint of an `omop.<table>` asset covers the stored keys."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from carrot.engine.stored_models import stored_as

type ColumnType = Literal["integer", "float", "date", "datetime", "text"]


@dataclass(frozen=True)
class ColumnSpec:
    """A column spec has a portable type, which each target translates to its own."""

    name: Annotated[str, stored_as("name")]
    data_type: Annotated[ColumnType, stored_as("kind")]
    max_length: Annotated[int | None, stored_as("width")] = None
    is_required: Annotated[bool, stored_as("required")] = False


@dataclass(frozen=True)
class TableSpec:
    """A table spec has all that a target needs to create the table and to track carrot's rows in it."""

    name: Annotated[str, stored_as("name")]
    columns: Annotated[list[ColumnSpec], stored_as("columns")]
    # The column that identifies a row, and whether it is declared as the primary key.
    key_column: Annotated[str | None, stored_as("key")] = None
    has_primary_key: Annotated[bool, stored_as("has_primary_key")] = True
    indexed_columns: Annotated[tuple[str, ...], stored_as("indexed")] = ()
    # Whether it could identify people. A row of such a table may be deleted, but never changes.
    is_private: Annotated[bool, stored_as("private")] = False
    # Whether it is created only once it has rows.
    is_optional: Annotated[bool, stored_as("optional")] = False
    # Whether it is a large table of reference data, which is loaded and owned as a whole.
    is_reference: Annotated[bool, stored_as("reference")] = False
    # The column that holds source person ids, or "". Such a table keeps its rows when it is no longer published.
    source_id_column: Annotated[str, Field(exclude=True)] = ""
    # Whether it has no key, and may be too large to replace as a whole. All its columns are required.
    is_link_table: Annotated[bool, Field(exclude=True)] = False

    @property
    def integer_key_column(self) -> str | None:
        """The column by which carrot tracks its rows in a database, or None if there is no such column."""
        is_integer = any(column.name == self.key_column and column.data_type == "integer" for column in self.columns)
        return self.key_column if is_integer and not self.is_reference else None

    def should_clean(self, table_names: Collection[str]) -> bool:
        """Return whether `table_names` selects this table. An empty collection selects all but private tables."""
        return self.name in table_names if table_names else not self.is_private
