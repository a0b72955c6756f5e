"""Reads the directory of a built dataset, whose layout is the one that owid-catalog expects.

index.json          the dataset's metadata
TABLE.feather       a table's rows
TABLE.meta.json     the metadata of the table, and of its columns under `fields`
TABLE.templates     the column metadata that depends on a dimension, if there is any
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from carrot.errors import CarrotError, suggest_name
from carrot.transform.datasets.metadata import Metadata
from carrot.transform.datasets.templates import decode_template

if TYPE_CHECKING:
    import pyarrow as pa

INDEX_FILE_NAME = "index.json"


@dataclass(frozen=True)
class DatasetDirectory:
    """A dataset directory gives read access to the files under `path`. Only `read_table` loads a data library."""

    path: Path

    @property
    def table_names(self) -> list[str]:
        return sorted(path.name.removesuffix(".meta.json") for path in self.path.glob("*.meta.json"))

    def read_index(self) -> Metadata:
        """Return the dataset's metadata. Raise `CarrotError` if the dataset has not been built."""
        if not (path := self.path / INDEX_FILE_NAME).is_file():
            raise CarrotError(f"{self.path} contains no dataset. Build it first.")
        return dict(json.loads(path.read_bytes()))

    def read_table_metadata(self, table_name: str) -> Metadata:
        """Return the table's .meta.json. Raise `CarrotError` if there is no such table."""
        if table_name not in self.table_names:
            raise CarrotError(f"{self.path} has no table '{table_name}'. {suggest_name(table_name, self.table_names)}")
        return dict(json.loads((self.path / f"{table_name}.meta.json").read_bytes()))

    def get_templates_path(self, table_name: str) -> Path:
        """Return the path of the JSON file with the templates that depend on dimensions."""
        # owid-catalog would mistake another .json file for a table.
        return self.path / f"{table_name}.templates"

    def read_column_metadata(self, table_name: str) -> dict[str, Metadata]:
        """Return each column's metadata, including its dimension-dependent templates."""
        fields, path = self.read_table_metadata(table_name).get("fields", {}), self.get_templates_path(table_name)
        templates = json.loads(path.read_bytes(), object_hook=decode_template) if path.is_file() else {}
        return {column: metadata | templates.get(column, {}) for column, metadata in fields.items()}

    def read_table(self, table_name: str) -> pa.Table:
        """Return the table's rows, with its primary key among the columns."""
        import pyarrow as pa

        with pa.OSFile(bytes(self.path / f"{table_name}.feather")) as file:
            return pa.ipc.open_file(file).read_all()
