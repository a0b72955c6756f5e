"""Parses one item of `transform.data`, normalizing the alternative forms of its `input` and `output`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from carrot.config import connections
from carrot.config.base import ConfigModel, ConfigReader
from carrot.config.omop import (
    Expectations,
    HookConfig,
    OmopItemConfig,
    PersonIdMapConfig,
    SourceOverrides,
    SourceSelection,
)
from carrot.config.reader_options import ReaderOptions
from carrot.config.yaml_loader import UNREADABLE_PLACEHOLDER, KeyPath

# Replaces an invalid or missing value after its error is recorded, so that the item's other keys are validated too.
PLACEHOLDER_PATH = Path(UNREADABLE_PLACEHOLDER)
OUTPUT_KEYS = ["database", "schema", "private_schema", "cache", "bclink"]
NESTED_MODEL_BY_KEY: dict[str, type[ConfigModel]] = {
    "database": connections.IniSection,
    "bclink": connections.BclinkConfig,
}


def parse_omop_item(reader: ConfigReader, content: Any, key_path: KeyPath) -> OmopItemConfig | None:
    """Parse the item at `key_path`, and record its errors in `reader`. Return None if it cannot be built."""
    if not isinstance(content, dict):
        return reader.parse_model(OmopItemConfig, content, key_path)
    item = _move_keys_out_of_output(reader, _move_keys_into_output(reader, content, key_path), key_path)
    for key in ("input", "output", "vocabulary"):
        if connections.is_database_address(item.get(key)):
            item[key] = {"database": item[key]}
    for key in ("input", "output", "vocabulary", "person_id_map"):
        if isinstance(item.get(key), dict):
            item[key] = _parse_nested_model(reader, key, item[key], (*key_path, key)) or PLACEHOLDER_PATH
    if "expect" in item:
        item["expect"] = reader.parse_model(Expectations, item["expect"], (*key_path, "expect")) or Expectations()
    if "output" not in item:
        reader.add_error(key_path, "'output' is missing. Add it.")
        item["output"] = PLACEHOLDER_PATH
    if not item.get("rules") and not item.get("sources"):
        reader.add_error(key_path, "'rules' is missing. Add it, or map the source files under `sources`.")
    if "sources" in item:
        item["sources"] = _parse_sources(reader, item["sources"], (*key_path, "sources"))
    return reader.parse_model(OmopItemConfig, item, key_path)


def _move_keys_into_output(reader: ConfigReader, item: dict[str, Any], key_path: KeyPath) -> dict[str, Any]:
    """Return a copy of `item` with its output keys moved under `output`.

    A merge such as `<<: *load-bclink` puts the keys of an output directly in the item.
    """
    output_keys = [key for key in item if key in OUTPUT_KEYS]
    if "output" in item or not output_keys:
        return dict(item)
    # As a mapping, `tables` renames the output's tables. As a list, it is the item's own key.
    if isinstance(item.get("tables"), dict):
        output_keys.append("tables")
    for key in output_keys:
        reader.file.line_numbers[(*key_path, "output", key)] = reader.file.line_numbers[(*key_path, key)]
    output = {key: item[key] for key in output_keys}
    return {key: value for key, value in item.items() if key not in output} | {"output": output}


def _move_keys_out_of_output(reader: ConfigReader, item: dict[str, Any], key_path: KeyPath) -> dict[str, Any]:
    """Return `item` with any item keys under `output` moved up one level. A key that `item` has itself wins.

    An alias such as `output: *load` nests the anchored mapping, which may hold `output` itself and other item keys.
    """
    if not isinstance(output := item.get("output"), dict):
        return item
    hoisted = output
    if "output" not in output:
        item_keys = set(OmopItemConfig.get_keys()) - {"tables"}
        hoisted = {key: value for key, value in output.items() if key in item_keys}
        item = item | {"output": {key: value for key, value in output.items() if key not in hoisted}}
    hoisted = {key: value for key, value in hoisted.items() if key == "output" or key not in item}
    for key in hoisted:
        reader.file.line_numbers[(*key_path, key)] = reader.file.line_numbers[(*key_path, "output", key)]
    return item | hoisted


def _parse_nested_model(
    reader: ConfigReader, item_key: str, mapping: dict[str, Any], key_path: KeyPath
) -> ConfigModel | None:
    """Parse the `mapping` under `item_key`, which is `input`, `output`, `vocabulary` or `person_id_map`."""
    children = {
        key: reader.parse_model(model_class, mapping[key], (*key_path, key))
        for key, model_class in NESTED_MODEL_BY_KEY.items()
        if isinstance(mapping.get(key), dict)
    }
    if not all(children.values()):
        return None
    return reader.parse_model(_select_model_class(item_key, mapping), mapping | children, key_path)


def _select_model_class(item_key: str, mapping: dict[str, Any]) -> type[ConfigModel]:
    if item_key == "input":
        return connections.DatabaseInput if "database" in mapping else HookConfig
    if item_key == "output":
        is_bclink = "bclink" in mapping or list(mapping) == ["cache"]
        return connections.BclinkOutput if is_bclink else connections.DatabaseOutput
    return connections.DatabaseVocabulary if item_key == "vocabulary" else PersonIdMapConfig


def _parse_sources(reader: ConfigReader, content: Any, key_path: KeyPath) -> SourceOverrides:
    """Split each entry of `sources` into its reader options, its selection of files and rows, and its mappings."""
    locations = {
        tuple(map(str, path[len(key_path) :])): reader.file.get_location(path)
        for path in _walk_key_paths(content, key_path)
    }
    blocks, readers, selections = reader.parse_mapping(content, key_path), {}, {}
    for name, source in blocks.items():
        if not isinstance(source, dict):
            continue
        selection = {key: value for key, value in source.items() if key in SourceSelection.model_fields}
        blocks[name] = {key: value for key, value in source.items() if key not in ("reader", *selection)}
        if "reader" in source:
            options = reader.parse_model(ReaderOptions, source["reader"], (*key_path, name, "reader"))
            readers[name] = options.model_dump(exclude_unset=True) if options else {}
        selections[name] = reader.parse_model(SourceSelection, selection, (*key_path, name)) or SourceSelection()
    return SourceOverrides(
        blocks=blocks,
        readers=readers,
        files={name: selection.files for name, selection in selections.items() if selection.files},
        queries={name: selection.sql for name, selection in selections.items() if selection.sql},
        filters={name: selection.where for name, selection in selections.items() if selection.where},
        locations=locations,
    )


def _walk_key_paths(content: Any, key_path: KeyPath) -> Iterator[KeyPath]:
    """Yield `key_path`, and then the path of every key in the nested mappings of `content`."""
    yield key_path
    if isinstance(content, dict):
        for key, child in content.items():
            yield from _walk_key_paths(child, (*key_path, key))
    elif isinstance(content, list):
        for index, child in enumerate(content):
            if isinstance(child, dict):
                yield from _walk_key_paths(child, (*key_path, index))
