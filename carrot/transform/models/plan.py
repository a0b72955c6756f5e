"""The compiled form of a model: the SQL and metadata of each table, for one database dialect.

The plan is cached in the ledger, so a run with an unchanged model imports no SQL parser. A table is rebuilt when its
`PlannedTable.digest` changes, so any change to the generated SQL, even to an alias, rebuilds users' tables.
"""

from dataclasses import dataclass, field
from typing import Annotated, Literal, NamedTuple

from carrot.config.connections import MAX_IDENTIFIER_BYTES
from carrot.engine.stored_models import FORBID_UNKNOWN_KEYS, stored_as, to_stored_fields
from carrot.files import compute_digest
from carrot.sql.identifiers import TableName

# The bookkeeping columns of a staging table: the file's number, the row's number in that file, and a running number.
FILE_COLUMN, ROW_COLUMN, SERIAL_COLUMN = "carrot_file", "carrot_row", "carrot_serial"
# A row condition's label is a column name with these around it. The digest covers the labels, so do not reword them.
CHECK_LABEL_PREFIX = "break the CHECK of "
NOT_NULL_LABEL_PREFIX = "have no "
NOT_NULL_LABEL_SUFFIX = ", which is NOT NULL"
# The origin of a staging column's values: one input column, one input column per range value, the range value itself,
# the file's name, the row's number in the file, or a running number.
type ColumnRole = Literal["read", "unpivoted", "range", "file", "record", "serial"]


@dataclass
class StagingColumn:
    """A column of a staging table is read from the input files, or filled according to its `role`."""

    name: Annotated[str, stored_as("name")]
    sql_type: Annotated[str, stored_as("type")]
    role: Annotated[ColumnRole, stored_as("role")]
    data_type: Annotated[str, stored_as("kind")]
    max_size: Annotated[int | None, stored_as("size")]
    # Names or positions of input columns: alternatives to try or, if unpivoted, one for each range value.
    sources: Annotated[list[str | int], stored_as("sources")] = field(default_factory=list)
    is_optional: Annotated[bool, stored_as("is_optional")] = False
    default_sql: Annotated[str, stored_as("default")] = ""


@dataclass
class StagingPlan:
    """A staging plan says how to read a loaded table's files into its staging table, `carrot_rows_<table>`."""

    # The table whose entry in the task's `inputs` lists the files.
    input_table: Annotated[TableName, stored_as("fed_as")]
    staging_table: Annotated[TableName, stored_as("rows")]
    columns: Annotated[list[StagingColumn], stored_as("columns")]
    # Each input row is staged once for each of these values, if there are any.
    range_values: Annotated[list[str], stored_as("range_values")]
    # Empty unless the files have no header.
    input_column_names: Annotated[list[str], stored_as("names")]
    has_quotes: Annotated[bool, stored_as("has_quotes")]

    @property
    def has_serials(self) -> bool:
        return any(column.role in ("serial", "range") for column in self.columns)


class PlannedColumn(NamedTuple):
    """These are the parts of a column's definition in CREATE TABLE."""

    name: str
    sql_type: str
    constraints_sql: str


class ReversibleDdl(NamedTuple):
    """One statement creates a constraint or an index, and the other drops it."""

    create_sql: str
    drop_sql: str


@dataclass
class PlannedTable:
    """A planned table holds all that is needed to build and validate one table or view."""

    name: Annotated[TableName, stored_as("name")]
    relation_type: Annotated[str, stored_as("kind")]
    # For a loaded table, this also selects the staging table's bookkeeping columns.
    select_sql: Annotated[str, stored_as("select")]
    reads: Annotated[list[TableName], stored_as("reads")]
    # Only a loaded table has `columns` and `staging`.
    columns: Annotated[list[PlannedColumn], stored_as("columns")] = field(default_factory=list)
    staging: Annotated[StagingPlan | None, stored_as("loading")] = None
    primary_key: Annotated[list[str], stored_as("primary_key")] = field(default_factory=list)
    unique_keys: Annotated[list[list[str]], stored_as("unique_keys")] = field(default_factory=list)
    parent: Annotated[TableName | None, stored_as("parent")] = None
    foreign_key: Annotated[list[str], stored_as("foreign_key")] = field(default_factory=list)
    # The action for rows that violate the primary or foreign key. With none, they fail the build.
    on_invalid: Annotated[Literal["", "insert", "ignore"], stored_as("on_invalid")] = ""
    audit_table: Annotated[TableName | None, stored_as("audit")] = None
    # Each SQL condition that all rows must satisfy, with its label for `format_violation`.
    row_conditions: Annotated[list[tuple[str, str]], stored_as("conditions")] = field(default_factory=list)
    # Counts the source rows that are excluded because a `group by` key is null.
    null_key_count_sql: Annotated[str, stored_as("left_out")] = ""
    # Only PostgreSQL has constraints and indexes declared.
    constraint_ddl: Annotated[list[ReversibleDdl], stored_as("constraints")] = field(default_factory=list)
    foreign_key_ddl: Annotated[ReversibleDdl | None, stored_as("reference")] = None

    @property
    def digest(self) -> str:
        return compute_digest(to_stored_fields(self))


@FORBID_UNKNOWN_KEYS
@dataclass
class ModelPlan:
    """A plan lists a model's tables in dependency order."""

    tables: Annotated[list[PlannedTable], stored_as("tables")]
    # None unless the model looks up ZIP codes.
    zip_table: Annotated[TableName | None, stored_as("zips")]

    @property
    def public_tables(self) -> list[TableName]:
        """These are the tables that the model declares, and their audit tables."""
        return [name for table in self.tables for name in (table.name, table.audit_table) if name]

    @property
    def internal_tables(self) -> list[TableName]:
        """These are the staging tables and the ZIP code table."""
        staging_tables = [table.staging.staging_table for table in self.tables if table.staging]
        return [*staging_tables, self.zip_table] if self.zip_table else staging_tables

    @property
    def owned_tables(self) -> list[TableName]:
        return [*self.public_tables, *self.internal_tables]


def format_violation(label: str) -> str:
    """Return the words after "N rows" in the error for the row condition with this `label`."""
    if label.startswith(CHECK_LABEL_PREFIX):
        return f"violate the CHECK constraint of column {label.removeprefix(CHECK_LABEL_PREFIX)}"
    column_name = label.removeprefix(NOT_NULL_LABEL_PREFIX).removesuffix(NOT_NULL_LABEL_SUFFIX)
    return f"violate the NOT NULL constraint of column {column_name}"


def truncate_identifier(name: str) -> str:
    """Shorten `name` to PostgreSQL's limit if necessary. A digest suffix keeps shortened names distinct."""
    if len(name.encode()) <= MAX_IDENTIFIER_BYTES:
        return name
    return f"{name.encode()[:54].decode(errors='ignore')}_{compute_digest(name)[:8]}"
