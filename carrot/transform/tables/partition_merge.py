"""Keeps the rows of all partitions of a `file_to_table` asset in one table, with their key in `PARTITION_COLUMN`."""

from collections.abc import Collection
from dataclasses import dataclass

from carrot.errors import CarrotError
from carrot.files import compute_digest
from carrot.load.warehouse.transaction import WarehouseTransaction
from carrot.sql.adapter import RowSum
from carrot.sql.identifiers import TableName, quote_identifier, quote_literal

PARTITION_COLUMN = "carrot_partition"
# Within each tuple, a type can hold the values of the types before it.
WIDENING_TYPES = (
    ("smallint", "integer", "bigint", "double", "double precision"),
    ("date", "timestamp", "timestamp without time zone"),
)


@dataclass
class PartitionMerge:
    """Replaces one partition's rows in `table` with those of `staging_table`, adding and widening columns as needed."""

    transaction: WarehouseTransaction
    table: TableName
    staging_table: TableName
    partition_key: str
    # The columns whose types the asset's `columns` sets.
    declared_columns: Collection[str]
    # Whether only carrot has changed the table's rows.
    is_intact: bool

    def run(self) -> int:
        """Merge the partition, and return its row count."""
        transaction, database = self.transaction, self.transaction.database
        new_types = dict(database.get_columns(self.staging_table))
        old_types = dict(database.get_columns(self.table)) if transaction.catalog.get_relation(self.table) else {}
        is_partitioned = old_types.pop(PARTITION_COLUMN, None) is not None
        old_types = old_types if is_partitioned else {}
        types = self._merge_types(old_types, new_types)
        record = transaction.catalog.get_record(self.table)
        # The version token stays while the other partitions' rows can be trusted, so that they stay up to date.
        keeps_token = is_partitioned and self.is_intact
        if types != old_types:
            self._rebuild_table(old_types, types)
        partition_rows = f"{self.table.sql} WHERE {self._condition}"
        if record and keeps_token and types == old_types and "row_sum" in record.task_state:
            # The stored sum is adjusted, so that a backfill does not scan the whole table for each partition.
            other_sum = RowSum(*record.task_state["row_sum"]).subtract_rows(database.compute_row_sum(partition_rows))
            database.query(f"DELETE FROM {partition_rows}")
        else:
            database.query(f"DELETE FROM {partition_rows}")
            database.query(f"DELETE FROM {self.table.sql} WHERE {PARTITION_COLUMN} IS NULL")
            other_sum = database.compute_row_sum(self.table.sql)
        values = [*(_build_cast_sql(name, new_types, types[name]) for name in types), quote_literal(self.partition_key)]
        database.query(f"INSERT INTO {self.table.sql} SELECT {', '.join(values)} FROM {self.staging_table.sql}")
        partition_sum = database.compute_row_sum(partition_rows)
        if not keeps_token:
            transaction.record_created(self.table, PARTITION_COLUMN, is_tracked=False)
        transaction.record_row_sum(self.table, other_sum.add_rows(partition_sum))
        return partition_sum.row_count

    @property
    def _condition(self) -> str:
        return build_partition_condition(self.partition_key)

    def _merge_types(self, old_types: dict[str, str], new_types: dict[str, str]) -> dict[str, str]:
        """Return the SQL type of each column of the merged table. Names match in any letter case."""
        types = dict(old_types)
        old_names = {name.lower(): name for name in old_types}
        for new_name, new_type in new_types.items():
            name = old_names.get(new_name.lower(), new_name)
            if types.setdefault(name, new_type) != new_type:
                types[name] = self._choose_type(name, new_name, types[name], new_type)
        return types

    def _choose_type(self, name: str, new_name: str, old_type: str, new_type: str) -> str:
        is_declared = name.lower() in map(str.lower, self.declared_columns)
        if is_declared or not self._has_values(self.table, name, f"NOT {self._condition}"):
            return new_type
        if not self._has_values(self.staging_table, new_name):
            return old_type
        for order in WIDENING_TYPES:
            if old_type.lower() in order and new_type.lower() in order:
                return new_type if order.index(new_type.lower()) > order.index(old_type.lower()) else old_type
        raise CarrotError(
            f"column '{name}' is {new_type.lower()} in this partition's file, and {old_type.lower()} in the other "
            f"partitions of {self.table}. Set its type under `columns`."
        )

    def _has_values(self, table: TableName, column: str, condition: str = "true") -> bool:
        select = f"SELECT 1 FROM {table.sql} WHERE {condition} AND {quote_identifier(column)} IS NOT NULL LIMIT 1"
        return bool(self.transaction.query(select))

    def _rebuild_table(self, old_types: dict[str, str], types: dict[str, str]) -> None:
        """Recreate the table with `types`, keeping the rows of any other partitions."""
        values = ", ".join(
            f"{_build_cast_sql(name, old_types, types[name])} AS {quote_identifier(name)}" for name in types
        )
        if old_types:
            select = f"SELECT {values}, {PARTITION_COLUMN} FROM {self.table.sql} WHERE NOT {self._condition}"
        else:
            select = f"SELECT {values}, CAST(NULL AS text) AS {PARTITION_COLUMN} WHERE false"
        self.transaction.create_table(self.table, f"AS {select}")
        if self.transaction.database.uses_indexes:
            index_name = f"{PARTITION_COLUMN}_{compute_digest(self.table)[:12]}"
            self.transaction.query(f"CREATE INDEX IF NOT EXISTS {index_name} ON {self.table.sql} ({PARTITION_COLUMN})")


def build_partition_condition(partition_key: str) -> str:
    """Return the SQL condition that selects one partition's rows."""
    return f"{PARTITION_COLUMN} = {quote_literal(partition_key)}"


def _build_cast_sql(name: str, source_types: dict[str, str], sql_type: str) -> str:
    """Return SQL for the column `name` as `sql_type`. The source may spell it in another case, or lack it."""
    source_name = next((column for column in source_types if column.lower() == name.lower()), None)
    if source_name is None:
        return f"CAST(NULL AS {sql_type})"
    if source_types[source_name] == sql_type:
        return quote_identifier(source_name)
    # The cast goes through text, since PostgreSQL has no cast between some types even for a null.
    return f"CAST(CAST({quote_identifier(source_name)} AS text) AS {sql_type})"
