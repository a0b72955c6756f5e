"""The schemas and rows of the metadata tables that `census_catalog` and `census_variables` fill."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from carrot.extract.portals.base import format_json_value, parse_timestamp
from carrot.extract.portals.census import get_dataset_path
from carrot.load.warehouse.transaction import FixedSchemaTable
from carrot.sql.identifiers import TableName

DATASET_COLUMNS = {"identifier": "text", "dataset_base_url": "text", "dataset_last_modified": "timestamp"}
# The API's key for each column.
TEXT_COLUMNS = {"title": "title", "description": "description", "license": "license", "keywords": "keyword"}
FLAG_COLUMNS = {
    f"is_{flag.lower()}": f"c_is{flag}" for flag in ("Aggregate", "Cube", "Microdata", "Timeseries", "Available")
}
CATALOG_TABLE = FixedSchemaTable(
    TableName("metadata", "census_api_metadata"),
    DATASET_COLUMNS
    | {"vintage": "integer"}
    | dict.fromkeys(TEXT_COLUMNS, "text")
    | dict.fromkeys(FLAG_COLUMNS, "boolean"),
)


def get_dataset_values(entry: dict[str, Any], base_url: str) -> tuple[Any, ...]:
    """Return the values of `DATASET_COLUMNS` for one `entry` of the API's catalog."""
    url = f"{base_url}/{get_dataset_path(entry)}"
    return str(entry.get("identifier", url)), url, parse_timestamp(entry.get("modified"))


def build_catalog_row(entry: dict[str, Any], base_url: str) -> tuple[Any, ...]:
    """Return the row of `CATALOG_TABLE` for one `entry` of the API's catalog."""
    vintage = entry.get("c_vintage")
    return (
        *get_dataset_values(entry, base_url),
        vintage if str(vintage).isdecimal() else None,
        *(format_json_value(entry.get(key)) for key in TEXT_COLUMNS.values()),
        *(entry.get(key) is True for key in FLAG_COLUMNS.values()),
    )


@dataclass(frozen=True)
class CensusEndpoint:
    """An endpoint is a JSON file under a dataset's URL, whose `response_key` holds the rows of one table."""

    name: str
    file_name: str
    response_key: str
    keys_by_column: Mapping[str, str]

    @property
    def table(self) -> FixedSchemaTable:
        columns = DATASET_COLUMNS | dict.fromkeys(self.keys_by_column, "text") | {"time_of_check": "timestamp"}
        return FixedSchemaTable(TableName("metadata", f"census_api_dataset_{self.name}_metadata"), columns)

    def build_rows(self, items: Any) -> list[list[str | None]]:
        """Return the values of `keys_by_column` for each of `items`, which is a list or a mapping by name."""
        if isinstance(items, dict):
            # The API lists the geography predicates `for` and `in` as variables, but they are not data.
            items = [item | {"name": name} for name, item in items.items() if name not in ("for", "in")]
        return [[format_json_value(item.get(key)) for key in self.keys_by_column.values()] for item in items]


METADATA_ENDPOINTS = (
    CensusEndpoint(
        "variables",
        "variables.json",
        "variables",
        {"variable": "name", "predicate_type": "predicateType", "variable_group": "group"}
        | {key: key for key in ("label", "concept", "attributes", "required")}
        | {"predicate_only": "predicateOnly", "known_values": "values"},
    ),
    CensusEndpoint(
        "geographies",
        "geography.json",
        "fips",
        {"name": "name", "geo_level": "geoLevelDisplay", "reference_date": "referenceDate"}
        | {"requires": "requires", "wildcard": "wildcard"},
    ),
    CensusEndpoint("groups", "groups.json", "groups", {"name": "name", "description": "description"}),
)
