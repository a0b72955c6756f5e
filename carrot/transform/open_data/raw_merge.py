"""Merges an extract into the raw table, which keeps every version of every record.

A record version is identified by its hash. It is *current* until an extract lacks it, which sets `REMOVED_COLUMN`.
If it reappears later, it is inserted as a new row.
"""

from datetime import datetime
from typing import TYPE_CHECKING, NamedTuple

from carrot.load.warehouse.transaction import WarehouseTransaction
from carrot.sql.identifiers import (
    format_column_definitions,
    quote_columns,
    quote_identifier,
    quote_literal,
    quote_paths,
)
from carrot.transform.open_data.column_types import ExtractedRows
from carrot.transform.open_data.tables import (
    AUDIT_COLUMNS,
    CHECKED_COLUMN,
    HASH_COLUMN,
    REMOVED_COLUMN,
    UPDATED_COLUMN,
    TableLayers,
)

if TYPE_CHECKING:
    from carrot.transform.open_data.staged_extract import StagedExtract


class RawMergeCounts(NamedTuple):
    """These are the numbers of rows that a merge inserted, marked as removed and left unchanged."""

    inserted: int
    removed: int
    unchanged: int


class RawMerger:
    """This merges one extract. A database that cannot read its Parquet files gets a copy, which `close` drops."""

    def __init__(self, transaction: WarehouseTransaction, layers: TableLayers, extract: StagedExtract) -> None:
        self._transaction, self._raw_table, self._names = transaction, layers.raw, list(extract.column_names.values())
        if (database := transaction.database).can_access_files:
            self._rows_sql = f"read_parquet({quote_paths(extract.paths)}, hive_partitioning = false)"
        else:
            self._rows_sql = quote_identifier(layers.raw.schema, f"carrot_pull_{layers.name}")
            columns_sql = "".join(f"{quote_identifier(name)} text, " for name in self._names)
            database.create_unlogged_table(self._rows_sql, f"({columns_sql}{HASH_COLUMN} uuid)")
            database.insert_batches(self._rows_sql, extract.text_schema, extract.read_text_batches())
            database.analyze_table(self._rows_sql, HASH_COLUMN)
        self.extracted_rows = ExtractedRows(transaction, self._rows_sql, self._names)

    def close(self) -> None:
        if not self._transaction.database.can_access_files:
            self._transaction.query(f"DROP TABLE {self._rows_sql}")
            self._transaction.refresh_catalog()

    def merge_rows(self, updated_at: datetime, checked_at: datetime, keeps_duplicates: bool) -> RawMergeCounts:
        """Merge an extract of data that the source updated at `updated_at`, and that was fetched at `checked_at`."""
        query, raw_sql = self._transaction.query, self._raw_table.sql
        extract_sql = f"{self._build_unique_rows_sql(keeps_duplicates)} AS extracted"
        self._create_or_extend_raw_table()
        updated_sql, checked_sql = (
            f"CAST({quote_literal(timestamp.isoformat())} AS timestamp)" for timestamp in (updated_at, checked_at)
        )
        is_same, is_current = f"extracted.{HASH_COLUMN} = old.{HASH_COLUMN}", f"old.{REMOVED_COLUMN} IS NULL"

        def count_current_rows() -> int:
            return int(query(f"SELECT count(*) FROM {raw_sql} AS old WHERE {is_current}")[0][0])

        if initial_count := count_current_rows():
            query(
                f"UPDATE {raw_sql} AS old SET {REMOVED_COLUMN} = {updated_sql} "
                f"WHERE {is_current} AND NOT EXISTS (SELECT 1 FROM {extract_sql} WHERE {is_same})"
            )
        unchanged_count, names = count_current_rows(), [*self._names, HASH_COLUMN]
        is_new = f"NOT EXISTS (SELECT 1 FROM {raw_sql} AS old WHERE {is_current} AND {is_same})"
        query(
            f"INSERT INTO {raw_sql} ({quote_columns([*names, UPDATED_COLUMN, CHECKED_COLUMN])}) "
            f"SELECT {quote_columns(names)}, {updated_sql}, {checked_sql} FROM {extract_sql} WHERE {is_new}"
        )
        return RawMergeCounts(count_current_rows() - unchanged_count, initial_count - unchanged_count, unchanged_count)

    def _build_unique_rows_sql(self, keeps_duplicates: bool) -> str:
        """Return the extract's rows with unique hashes. A duplicate is dropped, or rehashed with its copy number.

        Only duplicated rows pass through the window function, which holds its input in memory.
        """
        rows_sql, columns_sql = f"{self._rows_sql} AS extracted", quote_columns(self._names)
        duplicates_sql = f"SELECT {HASH_COLUMN} FROM {rows_sql} GROUP BY 1 HAVING count(*) > 1"
        if not self._transaction.query(f"{duplicates_sql} LIMIT 1"):
            return self._rows_sql
        numbered_sql = (
            f"SELECT *, row_number() OVER (PARTITION BY {HASH_COLUMN}) AS carrot_copy FROM {rows_sql} "
            f"WHERE {HASH_COLUMN} IN ({duplicates_sql})"
        )
        copy_hash_sql = f"CAST(md5(concat({HASH_COLUMN}, carrot_copy)) AS uuid)"
        return (
            f"(SELECT {columns_sql}, {HASH_COLUMN} FROM {rows_sql} WHERE NOT EXISTS "
            f"(SELECT 1 FROM ({duplicates_sql}) AS repeated WHERE repeated.{HASH_COLUMN} = extracted.{HASH_COLUMN}) "
            f"UNION ALL SELECT {columns_sql}, CASE carrot_copy WHEN 1 THEN {HASH_COLUMN} ELSE {copy_hash_sql} END "
            f"FROM ({numbered_sql}) AS copies{'' if keeps_duplicates else ' WHERE carrot_copy = 1'})"
        )

    def _create_or_extend_raw_table(self) -> None:
        transaction, table = self._transaction, self._raw_table
        if not transaction.catalog.get_relation(table):
            types = dict.fromkeys(self._names, "text") | AUDIT_COLUMNS
            transaction.create_table(table, format_column_definitions(types.items()))
            return
        existing_columns = dict(transaction.database.get_columns(table))
        for name in self._names:
            if name not in existing_columns:
                transaction.query(f"ALTER TABLE {table.sql} ADD COLUMN {quote_identifier(name)} text")
