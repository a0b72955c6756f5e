"""Replaces one dataset's rows in the warehouse schema `grapher`, keeping all ids stable."""

import json
from collections.abc import Iterator
from itertools import count

import polars as pl
import pyarrow as pa

from carrot.load.warehouse.transaction import WarehouseTransaction
from carrot.sql.identifiers import quote_literal
from carrot.transform.datasets.grapher_tables import (
    DATASETS_TABLE,
    ENTITIES_TABLE,
    GRAPHER_TABLES,
    IDS_TABLE,
    VALUES_TABLE,
    VARIABLES_TABLE,
)
from carrot.transform.datasets.grapher_variables import GrapherVariable
from carrot.transform.datasets.metadata import Metadata
from carrot.transform.datasets.regions import RegionIndex
from carrot.transform.datasets.uris import StepUri

ROWS_PER_BATCH = 500_000
VALUES_SCHEMA = pa.schema(zip(VALUES_TABLE.columns, [*[pa.int64()] * 3, pa.float64(), pa.string()], strict=True))


def upsert_dataset(
    transaction: WarehouseTransaction, uri: StepUri, metadata: Metadata, variables: list[GrapherVariable]
) -> int:
    """Replace the dataset's row, variables and values, and return its id. `metadata` is its index.json."""
    for table in GRAPHER_TABLES:
        table.prepare_shared_write(transaction)
    [dataset_id] = _get_or_add_ids(transaction, "dataset", [uri.catalog_path], uri.catalog_path)
    prefix = f"{uri.catalog_path}#"
    variable_names = [prefix + variable.short_name for variable in variables]
    variable_ids = _get_or_add_ids(transaction, "variable", variable_names, prefix)
    variables_by_id = dict(zip(variable_ids, variables, strict=True))
    entity_ids = _get_or_add_entities(transaction, variables)

    ids_query = f"SELECT id FROM {IDS_TABLE.name.sql} WHERE kind = 'variable'"
    ids_query += f" AND starts_with(name, {quote_literal(prefix)})"
    transaction.query(f"DELETE FROM {VALUES_TABLE.name.sql} WHERE variable_id IN ({ids_query})")
    transaction.query(f"DELETE FROM {VARIABLES_TABLE.name.sql} WHERE dataset_id = {dataset_id}")
    transaction.query(f"DELETE FROM {DATASETS_TABLE.name.sql} WHERE id = {dataset_id}")

    DATASETS_TABLE.insert_rows(transaction, [(dataset_id, *_build_dataset_row(metadata, uri))])
    variable_rows = [
        (id_, dataset_id, *_build_variable_row(variable, uri)) for id_, variable in variables_by_id.items()
    ]
    VARIABLES_TABLE.insert_rows(transaction, variable_rows)
    batches = _iterate_batches(variables_by_id, entity_ids)
    transaction.database.insert_batches(VALUES_TABLE.name.sql, VALUES_SCHEMA, batches)
    return dataset_id


def _get_or_add_ids(transaction: WarehouseTransaction, id_type: str, names: list[str], prefix: str) -> list[int]:
    """Return the permanent id of each of `names`. They all start with `prefix`, which narrows the lookup."""
    from_clause = f"FROM {IDS_TABLE.name.sql} WHERE kind = {quote_literal(id_type)}"
    query = f"SELECT name, id {from_clause} AND starts_with(name, {quote_literal(prefix)})"
    stored_ids = dict(transaction.query(query))
    [(max_id,)] = transaction.query(f"SELECT coalesce(max(id), 0) {from_clause}")
    new_ids = dict(zip((name for name in names if name not in stored_ids), count(max_id + 1)))
    IDS_TABLE.insert_rows(transaction, [(id_, id_type, name) for name, id_ in new_ids.items()])
    return [stored_ids.get(name) or new_ids[name] for name in names]


def _get_or_add_entities(transaction: WarehouseTransaction, variables: list[GrapherVariable]) -> dict[str, int]:
    """Return the entity id of each country in `variables`, and insert the entities that are new."""
    names = sorted({name for variable in variables for name in variable.values["country"].unique()})
    entity_ids = dict(zip(names, _get_or_add_ids(transaction, "entity", names, ""), strict=True))
    stored_ids = {id_ for (id_,) in transaction.query(f"SELECT id FROM {ENTITIES_TABLE.name.sql}")}
    if new_names := [name for name in names if entity_ids[name] not in stored_ids]:
        regions = RegionIndex()
        rows = [(entity_ids[name], name, regions.get_code(name)) for name in new_names]
        ENTITIES_TABLE.insert_rows(transaction, rows)
    return entity_ids


def _build_dataset_row(metadata: Metadata, uri: StepUri) -> tuple[object, ...]:
    """Return the values of a row of `DATASETS_TABLE`, after its id."""
    return (
        *(uri.namespace, uri.version, uri.short_name),
        metadata.get("title", uri.short_name),
        metadata.get("description"),
        _encode_json(metadata.get("origins")),
        metadata.get("source_checksum"),
        not metadata.get("is_public", True),
    )


def _build_variable_row(variable: GrapherVariable, uri: StepUri) -> tuple[object, ...]:
    """Return the values of a row of `VARIABLES_TABLE`, after its two ids."""
    metadata, years = variable.metadata, variable.values["year"]
    json_values = (metadata.get("display"), variable.dimensions, metadata["origins"], metadata.get("licenses"))
    return (
        variable.short_name,
        variable.title,
        metadata.get("description") or metadata.get("description_short"),
        metadata["unit"],
        metadata.get("short_unit"),
        f"{years.min()!s}-{years.max()!s}",
        *map(_encode_json, json_values),
        f"{uri.catalog_path}/{variable.table_name}#{variable.short_name}",
    )


def _encode_json(value: object) -> str | None:
    return json.dumps(value, default=str) if value else None


def _iterate_batches(variables: dict[int, GrapherVariable], entity_ids: dict[str, int]) -> Iterator[pa.RecordBatch]:
    """Yield the rows of `VALUES_TABLE`, combining `variables` (by id) until a batch exceeds `ROWS_PER_BATCH`."""
    frames, row_count = [], 0
    for position, (variable_id, variable) in enumerate(variables.items(), 1):
        is_numeric = variable.values["value"].dtype.is_numeric()
        frame = variable.values.with_columns(
            variable_id=pl.lit(variable_id, pl.Int64),
            value=(pl.col("value") if is_numeric else pl.lit(None)).cast(pl.Float64),
            text_value=(pl.lit(None) if is_numeric else pl.col("value")).cast(pl.String),
        )
        frames.append(frame)
        row_count += len(frame)
        if row_count > ROWS_PER_BATCH or position == len(variables):
            rows = pl.concat(frames, rechunk=True).with_columns(entity_id=pl.col("country").replace_strict(entity_ids))
            yield from rows.select(VALUES_SCHEMA.names).to_arrow().cast(VALUES_SCHEMA).to_batches()
            frames, row_count = [], 0
