"""The names of a dataset's tables and audit columns, and the log of source checks that all datasets share."""

import json
from dataclasses import dataclass
from datetime import datetime

from carrot.extract.portals.base import PortalDatasetInfo
from carrot.load.warehouse.transaction import FixedSchemaTable, WarehouseTransaction
from carrot.sql.identifiers import TableName

UPDATED_COLUMN, CHECKED_COLUMN, REMOVED_COLUMN = "source_data_updated", "ingestion_check_time", "source_data_removed"
HASH_COLUMN = "record_hash"
AUDIT_COLUMNS = {
    UPDATED_COLUMN: "timestamp",
    CHECKED_COLUMN: "timestamp",
    REMOVED_COLUMN: "timestamp",
    HASH_COLUMN: "uuid",
}


@dataclass(frozen=True)
class TableLayers:
    """This derives the names of one dataset's tables from the task's `table_name`."""

    name: str

    @property
    def staged(self) -> TableName:
        """This view of the extract, with typed columns, exists only while the checks run."""
        return TableName("data_raw", f"temp_{self.name}")

    @property
    def raw(self) -> TableName:
        return TableName("data_raw", self.name)

    @property
    def standardized(self) -> TableName:
        return TableName("standardized", f"{self.name}_standardized")

    @property
    def clean(self) -> TableName:
        return TableName("clean", f"{self.name}_clean")

    @property
    def tables(self) -> list[TableName]:
        return [self.raw, *self.derived_tables]

    @property
    def derived_tables(self) -> list[TableName]:
        return [self.standardized, self.clean]

    @property
    def current_rows_sql(self) -> str:
        """This subquery selects the raw rows that were in the last extract."""
        return f"(SELECT * FROM {self.raw.sql} WHERE {REMOVED_COLUMN} IS NULL)"


CHECK_LOG_TABLE = FixedSchemaTable(
    TableName("metadata", "table_metadata"),
    {
        "id": "bigint",
        **dict.fromkeys(("table_id", "table_name", "source_url"), "text"),
        **dict.fromkeys(("source_data_last_updated", "source_metadata_last_updated"), "timestamp"),
        **dict.fromkeys(("updated_data_available", "data_pulled_this_check"), "boolean"),
        "time_of_check": "timestamp",
        "metadata_json": "text",
    },
)


def insert_source_check(
    transaction: WarehouseTransaction,
    name: str,
    dataset: PortalDatasetInfo,
    now: datetime,
    is_new: bool,
    was_extracted: bool,
) -> None:
    """Log in `CHECK_LOG_TABLE` whether the source of the table `name` had new data, and whether that was loaded."""
    CHECK_LOG_TABLE.prepare_shared_write(transaction)
    [(next_id,)] = transaction.query(f"SELECT coalesce(max(id), 0) + 1 FROM {CHECK_LOG_TABLE.name.sql}")
    source_values = (dataset.dataset_id, name, dataset.url, dataset.data_updated, dataset.metadata_updated)
    row = (next_id, *source_values, is_new, was_extracted, now, json.dumps(dataset.metadata))
    CHECK_LOG_TABLE.insert_rows(transaction, [row])
