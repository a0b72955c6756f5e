"""Saves a step's tables, with metadata that comes from its .meta.yml and from the dependencies that it loaded.

A column's metadata is merged from these layers, of which later ones take priority:

1. its original header, as `title`;
2. loaded columns of the same name, and the origins and licenses of everything that the step loaded;
3. `definitions.common`, and then the table's `common`, unless the column is in the primary key;
4. its entry under the table's `variables`.
"""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
from pydantic import TypeAdapter, ValidationError

from carrot.errors import CarrotError, find_closest_name, suggest_name
from carrot.transform.datasets.metadata import (
    Metadata,
    concatenate_unique,
    convert_origin_to_source,
    drop_empty_values,
    normalize_origins,
    read_meta_file,
    require_mapping,
)
from carrot.transform.datasets.naming import validate_short_name
from carrot.transform.datasets.readers import Dataset, loaded_column_metadata, loaded_dataset_metadata
from carrot.transform.datasets.step_process import StepProcess, add_step_warning
from carrot.transform.datasets.storage import INDEX_FILE_NAME, DatasetDirectory
from carrot.transform.datasets.table import Table, to_unique_short_names
from carrot.transform.datasets.templates import TEXT_KEYS, TemplateRenderer, encode_templates, mark_templates
from carrot.transform.datasets.uris import StepUri

type DatasetTables = pd.DataFrame | Iterable[pd.DataFrame] | Mapping[str, pd.DataFrame]
# The metadata of each column, as under `fields` in a .meta.json.
type Fields = dict[str, Metadata]

PROVENANCE_KEYS = ("origins", "licenses")
# Other keys are allowed too, but one that resembles these causes a warning.
STANDARD_KEYS = {*TEXT_KEYS, *PROVENANCE_KEYS, "sources", "license", "display", "presentation", "version"}


class DatasetWriter:
    """The writer implements `create_dataset`. It writes to the step's staging directory."""

    def __init__(
        self, step: StepProcess, default_metadata: Metadata | None, yaml_params: Metadata, renderer: TemplateRenderer
    ) -> None:
        self._uri, self._renderer = StepUri.parse(step.uri), renderer
        self._directory, self._meta_path = Path(step.staging_path), self._uri.get_sidecar_path(".meta.yml")
        version_params = {} if self._uri.version == "latest" else {"YEAR": int(self._uri.version[:4])}
        sections = read_meta_file(self._meta_path, version_params | yaml_params)
        self._dataset_section = self._parse_dataset_section(sections.get("dataset"))
        self._table_sections = require_mapping(sections.get("tables"), self._meta_path, "`tables`")
        self._common_section = self._parse_section(sections.get("common"), "`common`")
        self._index = self._build_index(default_metadata, step.source_checksum)

    def write_tables(self, tables: DatasetTables) -> CreatedDataset:
        """Write each table with its metadata, and then the dataset's index.json."""
        frames = self._assign_table_names(tables)
        for name in self._table_sections.keys() - frames.keys():
            hint = suggest_name(name, frames)
            raise CarrotError(f"{self._meta_path} describes a table '{name}', which the step does not save. {hint}")
        for name, frame in frames.items():
            self._write_table(validate_short_name(name, "table"), frame)
        _write_json(self._directory / INDEX_FILE_NAME, self._index)
        return CreatedDataset(self._directory)

    def _parse_section(self, content: Any, label: str) -> Metadata:
        """Return the metadata of a dataset or a column in the .meta.yml, normalized and with its templates marked."""
        section = require_mapping(content, self._meta_path, label)
        for key in map(str, section.keys() - STANDARD_KEYS):
            if "_" not in key and (match := find_closest_name(key, STANDARD_KEYS)):
                add_step_warning(f"{self._meta_path}: {label} has the key '{key}'. Did you mean '{match}'?")
        if "unit" in section and section["unit"] is None:
            section["unit"] = ""
        metadata = normalize_origins(section, self._meta_path)
        metadata |= {key: str(metadata[key]) for key in TEXT_KEYS if key in metadata}
        return dict(mark_templates(metadata))

    def _parse_dataset_section(self, content: Any) -> Metadata:
        location = f"the dataset in {self._meta_path}"
        section = self._renderer.render_metadata(self._parse_section(content, "`dataset`"), {}, location)
        for flag in section.keys() & {"is_public", "non_redistributable"}:
            try:
                section[flag] = TypeAdapter(bool).validate_python(section[flag])
            except ValidationError:
                raise CarrotError(f"{self._meta_path}: `{flag}` must be true or false.") from None
        for key, value in self._uri.index_fields.items():
            if str(section.get(key, value)) != value:
                raise CarrotError(f"{self._meta_path}: `{key}` must be '{value}', as in the file's path. Remove it.")
        return section

    def _build_index(self, default_metadata: Metadata | None, source_checksum: str) -> Metadata:
        """Return the content of index.json. A restriction on any loaded dependency applies to this dataset too."""
        defaults = default_metadata or next(iter(loaded_dataset_metadata), {})
        index: Metadata = {key: defaults.get(key) for key in ("title", "description")} | self._dataset_section
        for key in PROVENANCE_KEYS:
            index[key] = index.get(key) or concatenate_unique(
                metadata.get(key, ()) for metadata in loaded_dataset_metadata
            )
        index |= self._uri.index_fields
        datasets = [self._dataset_section, *loaded_dataset_metadata]
        index["is_public"] = not self._uri.is_private and all(metadata.get("is_public", True) for metadata in datasets)
        index["source_checksum"] = source_checksum
        index["non_redistributable"] = any(metadata.get("non_redistributable") for metadata in datasets) or None
        index["sources"] = list(map(convert_origin_to_source, index["origins"]))
        return drop_empty_values(index)

    def _assign_table_names(self, tables: DatasetTables) -> dict[str, pd.DataFrame]:
        """Return `tables` by name. A table with no `short_name` gets the dataset's."""
        if isinstance(tables, Mapping):
            return dict(tables)
        frames = {}
        for frame in [tables] if isinstance(tables, pd.DataFrame) else tables:
            # On a plain DataFrame, the attribute may be a column.
            short_name = getattr(frame, "short_name", None)
            name = short_name if isinstance(short_name, str) else self._uri.short_name
            if name in frames:
                raise CarrotError(f"two tables have the name '{name}'. Pass `tables` as a dict with distinct names.")
            frames[name] = frame
        return frames

    def _write_table(self, name: str, frame: pd.DataFrame) -> None:
        primary_key = self._derive_primary_key(name, frame)
        table = Table(frame.reset_index(drop=not primary_key), underscore=True)
        section = require_mapping(self._table_sections.get(name), self._meta_path, f"the table {name}")
        fields = self._build_fields(name, table, primary_key, section)
        _write_feather(self._directory / f"{name}.feather", table)
        fields = self._render_or_save_templates(name, fields, primary_key)
        table_section = {key: value for key, value in section.items() if key not in ("variables", "common")}
        location = f"table {name} in {self._meta_path}"
        metadata = self._renderer.render_metadata(mark_templates(table_section), {}, location)
        metadata |= {"short_name": name, "primary_key": primary_key, "dataset": self._index, "fields": fields}
        _write_json(self._directory / f"{name}.meta.json", drop_empty_values(metadata))

    def _derive_primary_key(self, table_name: str, frame: pd.DataFrame) -> list[str]:
        """Return the short names of the index levels of `frame`. Raise `CarrotError` if the index has duplicates."""
        primary_key = to_unique_short_names([name for name in frame.index.names if name is not None])
        if not primary_key:
            # A meadow table keeps the rows of its source, so it needs no key.
            if self._uri.channel != "meadow":
                add_step_warning(f"the table {table_name} has no primary key. Set one with `set_index`.")
        elif duplicate_count := int(frame.index.duplicated().sum()):
            raise CarrotError(
                f"in {table_name}, {duplicate_count:,} rows have a duplicate key ({', '.join(primary_key)}). "
                "Remove or aggregate them."
            )
        return primary_key

    def _build_fields(self, table_name: str, table: Table, primary_key: list[str], section: Metadata) -> Fields:
        """Return each column's metadata, with templates not yet rendered. `section` is the table's in the .meta.yml."""
        variables = require_mapping(section.get("variables"), self._meta_path, f"`variables` of {table_name}")
        common = _merge_recursively(self._common_section, self._parse_section(section.get("common"), "`common`"))
        for column in variables.keys() - set(table.columns):
            hint = suggest_name(column, table.columns)
            raise CarrotError(f"{self._meta_path} describes a column '{column}', which {table_name} lacks. {hint}")
        provenance = self._collect_provenance()
        return {
            column: _merge_recursively(
                {"title": (table.titles or {}).get(column)},
                _get_inherited_metadata(column) | ({} if column in primary_key else provenance),
                {} if column in primary_key else common,
                self._parse_section(variables.get(column), f"the column {column}"),
            )
            for column in table.columns
        }

    def _collect_provenance(self) -> Metadata:
        """Return the origins and licenses of each value column.

        Anything that the step loaded may have contributed to any column, unless the `dataset` section says otherwise.
        """
        loaded_columns = [metadata for columns in loaded_column_metadata.values() for metadata in columns]
        provenance = {}
        for key in PROVENANCE_KEYS:
            inherited = concatenate_unique(metadata.get(key, ()) for metadata in (self._index, *loaded_columns))
            provenance[key] = self._dataset_section.get(key, inherited)
        return provenance

    def _render_or_save_templates(self, table_name: str, fields: Fields, primary_key: list[str]) -> Fields:
        """Return each column's metadata, rendered and without the values that vary by dimension.

        Templates with variables are written to a separate file, for dependent steps and the grapher tables.
        """
        # Before the grapher channel, any column may yet become a dimension.
        dimensions = set(primary_key) - {"country", "year"} if self._uri.channel == "grapher" else set(fields)
        renderer, rendered_fields, templates = self._renderer, {}, {}
        for column, metadata in fields.items():
            location = f"column {table_name}.{column}"
            constant_metadata = renderer.drop_dependent_keys(metadata, dimensions, location)
            rendered_fields[column] = drop_empty_values(renderer.render_metadata(constant_metadata, {}, location))
            templates[column] = {
                key: value for key, value in metadata.items() if renderer.find_variables(value, location)
            }
        if any(templates.values()):
            path = DatasetDirectory(self._directory).get_templates_path(table_name)
            _write_json(path, encode_templates(drop_empty_values(templates)))
        return rendered_fields


class CreatedDataset(Dataset):
    """`create_dataset` returns the dataset that it has written, with a `save` method as in OWID's API."""

    def save(self) -> None:
        """Write any later change to `metadata`. The tables are already saved."""
        _write_json(self.path / INDEX_FILE_NAME, self.metadata)


def _get_inherited_metadata(column: str) -> Metadata:
    """Return the metadata of the loaded columns named `column`, without the keys on which they disagree."""
    candidates = loaded_column_metadata.get(column, [])
    return {
        key: value
        for metadata in candidates
        for key, value in metadata.items()
        if all(other.get(key, value) == value for other in candidates)
    }


def _merge_recursively(*layers: Metadata) -> Metadata:
    """Merge `layers`, including nested mappings such as `display`. Later layers take priority."""
    merged: Metadata = {}
    for layer in layers:
        for key, value in layer.items():
            is_nested = isinstance(value, dict) and isinstance(merged.get(key), dict)
            merged[key] = _merge_recursively(merged[key], value) if is_nested else value
    return drop_empty_values(merged)


def _write_feather(path: Path, table: Table) -> None:
    for column, dtype in table.dtypes.items():
        # Interval categories, which `pd.cut` creates, cannot be read back from the file.
        if isinstance(getattr(dtype, "categories", None), pd.IntervalIndex):
            table[column] = table[column].cat.rename_categories(str)
    try:
        table.to_feather(path)
    except (pa.ArrowInvalid, pa.ArrowTypeError) as error:
        raise CarrotError(f"cannot save the table {path.stem}. {error.args[-1]}. Convert it to one type.") from None


def _write_json(path: Path, metadata: Metadata) -> None:
    path.write_text(json.dumps(metadata, indent=2, default=str))
