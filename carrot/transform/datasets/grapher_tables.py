"""Defines the tables of the warehouse schema `grapher`, which all grapher datasets share."""

from carrot.load.warehouse.transaction import FixedSchemaTable
from carrot.sql.identifiers import TableName


def _define_table(name: str, bigint_names: str, text_names: str, **other_types: str) -> FixedSchemaTable:
    """Return a table with its columns in argument order. Spaces separate the names in each string."""
    column_types = dict.fromkeys(bigint_names.split(), "bigint") | dict.fromkeys(text_names.split(), "text")
    return FixedSchemaTable(TableName("grapher", name), column_types | other_types)


ENTITIES_TABLE = _define_table("entities", "id", "name code")
DATASETS_TABLE = _define_table(
    "datasets", "id", "namespace version short_name name description origins source_checksum", is_private="boolean"
)
VARIABLES_TABLE = _define_table(
    "variables",
    "id dataset_id",
    "short_name name description unit short_unit timespan display dimensions origins licenses catalog_path",
)
VALUES_TABLE = _define_table(
    "data_values", "variable_id entity_id year", "", value="double precision", text_value="text"
)
# Every id that was ever assigned. Its rows are never deleted, so no id is reused for another name.
IDS_TABLE = _define_table("carrot_ids", "id", "kind name")
GRAPHER_TABLES = (ENTITIES_TABLE, DATASETS_TABLE, VARIABLES_TABLE, VALUES_TABLE, IDS_TABLE)
