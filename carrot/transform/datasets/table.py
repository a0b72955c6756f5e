"""Defines the public `Table` class, and reads a snapshot's file into pandas."""

from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
from pydantic import ValidationError

from carrot.config.base import format_validation_error
from carrot.config.reader_options import FileOptions
from carrot.errors import CarrotError
from carrot.extract.typed_table import open_typed_table
from carrot.transform.datasets.naming import is_short_name, to_short_name

# By default, pandas converts an integer or boolean column that has a null to another type.
NULLABLE_DTYPES = {pa.int64(): pd.Int64Dtype(), pa.bool_(): pd.BooleanDtype()}


class Table(pd.DataFrame):  # type: ignore[misc]
    """A table is a DataFrame with a name.

    Args:
        short_name: The name under which `create_dataset` saves it.
        underscore: Whether to convert the column headers to short names.
    """

    _metadata = ["short_name", "titles"]  # noqa: RUF012 (pandas declares it as a list)
    columns: Any
    short_name: str | None = None
    # The original header of each column that `underscore` renamed, by short name.
    titles: dict[str, str] | None = None

    def __init__(self, *args: Any, short_name: str | None = None, underscore: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        source = args[0] if args and isinstance(args[0], Table) else self
        self.short_name, self.titles = short_name or source.short_name, source.titles
        if underscore:
            self.columns = list(map(_flatten_header, self.columns))
            headers = dict(zip(to_unique_short_names(list(self.columns)), self.columns, strict=True))
            new_titles = {name: str(header) for name, header in headers.items() if name != header}
            self.columns, self.titles = list(headers), (self.titles or {}) | new_titles

    @property
    def _constructor(self) -> type[Table]:
        return Table


def _flatten_header(header: Any) -> Any:
    """Join the levels of a multi-level header, such as a pivot table has."""
    return " ".join(filter(None, map(str, header))) if isinstance(header, tuple) else header


def to_unique_short_names(headers: list[Any]) -> list[str]:
    """Return the short name of each of `headers`. Raise `CarrotError` if a name is empty or duplicated."""
    headers_by_name: dict[str, Any] = {}
    for header in headers:
        name = header if isinstance(header, str) and is_short_name(header) else to_short_name(str(header))
        if name in headers_by_name or not name:
            conflict = f", as '{headers_by_name[name]}' does" if name else ""
            raise CarrotError(f"the column '{header}' gets the short name '{name}'{conflict}. Rename it.")
        headers_by_name[name] = header
    return list(headers_by_name)


def read_data_frame(path: Path, options: dict[str, Any]) -> tuple[pd.DataFrame, list[str]]:
    """Parse `path` with the reader options of `file_to_table`, and return its rows and the reader's warnings."""
    try:
        file_options = FileOptions.model_validate(options)
    except ValidationError as error:
        raise CarrotError(f"`read`: {format_validation_error(error.errors()[0], FileOptions)}") from None
    # The callback runs again whenever an inferred type changes, so only its last result is valid.
    typed_table, results = open_typed_table([path], file_options), []
    typed_table.read_into(lambda type_names, schema, batches: results.append(pa.Table.from_batches(batches, schema)))
    return results[-1].to_pandas(types_mapper=NULLABLE_DTYPES.get), typed_table.warnings
