"""The `census_catalog`, `census_variables` and `census` tasks, which read the US Census Bureau's API."""

import os
import re
from collections.abc import Iterable
from datetime import UTC, datetime
from functools import partial
from typing import Annotated, Any, Self
from urllib.parse import parse_qsl

from pydantic import BaseModel, BeforeValidator, Field, model_validator

from carrot.config.base import StringList
from carrot.engine.context import Context, Outcome
from carrot.engine.ledger import Ledger
from carrot.errors import CarrotError
from carrot.extract.portals.census import REASON_SUFFIX, CensusClient, CensusSource, get_dataset_path
from carrot.extract.urls import WebUrl, redact_url
from carrot.files import compute_digest
from carrot.load.warehouse.task import TableAccess, WarehouseTask
from carrot.load.warehouse.transaction import open_transaction
from carrot.sql.identifiers import quote_literal
from carrot.transform.open_data import census_tables
from carrot.transform.open_data.census_tables import CATALOG_TABLE, METADATA_ENDPOINTS
from carrot.transform.open_data.task import OpenDataTask

METADATA_TABLES = [endpoint.table.name for endpoint in METADATA_ENDPOINTS]


class CensusApiConfig(BaseModel):
    """These connection parameters are common to all Census tasks."""

    base_url: WebUrl = "https://api.census.gov"
    """The base URL of the API. The key is sent only to this address."""
    api_key: str = ""
    """The API key. By default, it is read from `CENSUS_API_KEY`."""
    timeout: Annotated[float, Field(gt=0, le=86_400)] = 600
    """The timeout of one request, in seconds."""

    def create_client(self) -> CensusClient:
        """Return a client for `base_url`, with or without the suffix `/data`."""
        key = (self.api_key or os.environ.get("CENSUS_API_KEY", "")).strip()
        return CensusClient(self.base_url.rstrip("/").removesuffix("/data"), key, self.timeout)


class CensusCatalogTask(WarehouseTask, CensusApiConfig):
    """This task replaces `CATALOG_TABLE` with one row for each dataset of the API."""

    fingerprint_id = "CensusCatalog"

    def get_table_access(self, ledger: Ledger) -> TableAccess:
        return TableAccess(creates=[CATALOG_TABLE.name], is_complete=False)

    def get_result_version(self, context: Context) -> str:
        record = self.warehouse.get_catalog(context.ledger).get_record(CATALOG_TABLE.name)
        return record.definition_digest if record else ""

    def run(self, context: Context) -> Outcome:
        client = self.create_client()
        rows = [census_tables.build_catalog_row(entry, redact_url(client.base_url)) for entry in client.fetch_catalog()]
        with open_transaction(self.warehouse, context, [CATALOG_TABLE.name]) as transaction:
            transaction.raise_if_unmanaged(CATALOG_TABLE.name)
            insert_rows = partial(CATALOG_TABLE.insert_rows, transaction, rows)
            transaction.create_table(CATALOG_TABLE.name, CATALOG_TABLE.columns_sql, insert_rows)
            row_count = transaction.record_created(CATALOG_TABLE.name, compute_digest(rows))
            return self.check_and_build_outcome(transaction, context, {"row_count": row_count})


class CensusVariablesTask(WarehouseTask, CensusApiConfig):
    """This task replaces one dataset's rows in the shared tables of variables, geographies and groups."""

    fingerprint_id = "CensusVariables"

    identifier: str
    """The dataset's identifier in the catalog, or its path, such as `2021/acs/acs5`."""

    def get_table_access(self, ledger: Ledger) -> TableAccess:
        return TableAccess(is_complete=False, default_check_tables=METADATA_TABLES[:1], shared_tables=METADATA_TABLES)

    def run(self, context: Context) -> Outcome:
        client, now = self.create_client(), datetime.now(UTC).replace(tzinfo=None)
        path = get_dataset_path(entry := client.fetch_catalog_entry(self.identifier))
        identifier, url, modified_at = census_tables.get_dataset_values(entry, redact_url(client.base_url))
        rows_by_name = {}
        for endpoint in METADATA_ENDPOINTS:
            items = client.fetch_metadata_field(f"{path}/{endpoint.file_name}", endpoint.response_key)
            rows = endpoint.build_rows(items)
            rows_by_name[endpoint.name] = [(identifier, url, modified_at, *row, now) for row in rows]
        with open_transaction(self.warehouse, context, METADATA_TABLES) as transaction:
            for endpoint in METADATA_ENDPOINTS:
                endpoint.table.prepare_shared_write(transaction)
                old_rows_sql = f"FROM {endpoint.table.name.sql} WHERE identifier = {quote_literal(identifier)}"
                if not rows_by_name[endpoint.name] and transaction.query(f"SELECT 1 {old_rows_sql} LIMIT 1"):
                    raise CarrotError(
                        f"{url}/{endpoint.file_name} lists no {endpoint.name}, but the last run found some. "
                        f"Nothing was changed. If that is expected, delete the old rows from {endpoint.table.name}."
                    )
                transaction.query(f"DELETE {old_rows_sql}")
                endpoint.table.insert_rows(transaction, rows_by_name[endpoint.name])
            row_counts = {name: len(rows) for name, rows in rows_by_name.items()}
            return self.check_and_build_outcome(transaction, context, row_counts)


def _split_names(value: Any) -> Any:
    return re.findall(r"[^\s,]+", value) if isinstance(value, str) else value


def _parse_geography(value: Any) -> Any:
    """Convert a query string such as `for=county:*&in=state:06`, or only its `for` value, to a mapping."""
    if not isinstance(value, str):
        return value
    values_by_name: dict[str, list[str]] = {}
    for name, text in parse_qsl(value if "=" in value else f"for={value}"):
        values_by_name.setdefault(name.strip(), []).append(text)
    return values_by_name


class CensusTask(OpenDataTask, CensusApiConfig):
    """This task keeps the result of one query of a Census dataset in the warehouse."""

    fingerprint_id = "CensusTask"

    identifier: str
    """The dataset's identifier in the catalog, or its path, such as `2021/acs/acs5`."""
    variables: Annotated[tuple[str, ...], BeforeValidator(_split_names)] = ()
    """The variables to fetch."""
    group: Annotated[tuple[str, ...], BeforeValidator(_split_names)] = ()
    """The groups of variables to fetch."""
    geography: Annotated[dict[str, StringList], BeforeValidator(_parse_geography)] = Field(default_factory=dict)
    """The geography predicates, such as `{for: "county:*", in: "state:06"}`."""
    predicates: dict[str, StringList] = Field(default_factory=dict)
    """Any other predicates, such as `{time: 2020}`."""

    @model_validator(mode="after")
    def _validate_query(self) -> Self:
        if not (self.variables or self.group):
            raise ValueError("set `variables` or `group`")
        if self.geography and self.geography.keys() - {"in"} not in ({"for"}, {"ucgid"}):
            raise ValueError('`geography` must be like {for: "tract:*", in: "state:17 county:031"}')
        return self

    def get_request_params(self) -> object:
        return self.model_dump(include={"base_url", "identifier", "variables", "group", "geography", "predicates"})

    def get_implied_columns(self, source_columns: Iterable[str]) -> set[str]:
        return {f"{name}{REASON_SUFFIX}" for name in source_columns}

    def create_source(self) -> CensusSource:
        predicates = [(name, value) for name, values in (self.geography | self.predicates).items() for value in values]
        return CensusSource(self.create_client(), self.identifier, self.variables, self.group, predicates)
