"""Inserts and deletes the rows of a database target's tables."""

import io
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

import pyarrow as pa

from carrot.load.formats.csv_writer import CsvWriter
from carrot.load.id_ranges import IdRangeSet
from carrot.load.reconciliation import TableState
from carrot.load.table_data import ARROW_TYPES, OutputBatch
from carrot.load.table_spec import ColumnSpec
from carrot.sql.adapter import DatabaseAdapter
from carrot.sql.identifiers import quote_identifier

STAGING_TABLE = "carrot_stage"


def upsert_rows(database: DatabaseAdapter, state: TableState, batches: Iterator[OutputBatch]) -> None:
    """Insert the rows with new keys, and update those existing rows that differ."""
    table_sql, key_sql = state.table_sql, state.key_sql
    names = [quote_identifier(column.name.lower()) for column in state.spec.columns]
    columns_sql, non_key_names = ", ".join(names), [name for name in names if name != key_sql]
    database.query(f"CREATE TEMPORARY TABLE {STAGING_TABLE} AS SELECT {columns_sql} FROM {table_sql} LIMIT 0")
    insert_rows(database, STAGING_TABLE, state.spec.columns, batches)
    database.query(
        f"UPDATE {table_sql} AS t SET {', '.join(f'{name} = s.{name}' for name in non_key_names)} "
        f"FROM {STAGING_TABLE} AS s WHERE t.{key_sql} = s.{key_sql} "
        f"AND ({' OR '.join(f't.{name} IS DISTINCT FROM s.{name}' for name in non_key_names)})"
    )
    database.query(
        f"INSERT INTO {table_sql} ({columns_sql}) SELECT {columns_sql} FROM {STAGING_TABLE} AS s "
        f"WHERE NOT EXISTS (SELECT 1 FROM {table_sql} AS t WHERE t.{key_sql} = s.{key_sql})"
    )
    database.query(f"DROP TABLE {STAGING_TABLE}")


def delete_ids(database: DatabaseAdapter, state: TableState, ids: IdRangeSet) -> None:
    """Delete the rows whose keys are in `ids`."""
    for condition in state.build_conditions(ids):
        database.query(f"DELETE FROM {state.table_sql} WHERE {condition}")


def insert_rows(
    database: DatabaseAdapter, table_sql: str, columns: Sequence[ColumnSpec], batches: Iterable[OutputBatch]
) -> None:
    """Insert `batches` in the format that the engine loads fastest. The table has `columns` in lower case."""
    if database.loads_tsv:
        non_null = [column.name.lower() for column in columns if column.is_required and column.data_type == "text"]
        names = [column.name.lower() for column in columns]
        database.insert_tsv(table_sql, names, non_null, _format_tsv_blocks(columns, batches))
        return
    record_batches = (_to_record_batch(columns, batch) for batch in batches)
    for arrow_schema, group in groupby(record_batches, lambda batch: batch.schema):
        database.insert_batches(table_sql, arrow_schema, group, preserve_order=False)


def _format_tsv_blocks(columns: Sequence[ColumnSpec], batches: Iterable[OutputBatch]) -> Iterator[bytes]:
    for batch in batches:
        CsvWriter(buffer := io.BytesIO(), columns, "\t").write_batch(batch)
        yield buffer.getvalue()


def _to_record_batch(columns: Sequence[ColumnSpec], batch: OutputBatch) -> pa.RecordBatch:
    """Convert only the columns that have values. Text stays dictionary-encoded."""
    arrays = {}
    for column in columns:
        arrow_type = ARROW_TYPES[column.data_type]
        if column.name in batch.arrays:
            arrays[column.name] = batch.arrays[column.name].cast(arrow_type)
        elif batch.dictionary and column.name in batch.dictionary.values.column_names:
            values = batch.dictionary.values[column.name].combine_chunks().cast(arrow_type)
            indices, is_text = batch.dictionary.indices, column.data_type == "text"
            arrays[column.name] = pa.DictionaryArray.from_arrays(indices, values) if is_text else values.take(indices)
    return pa.record_batch(arrays)
