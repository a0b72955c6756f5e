"""Finds the config file and line of a setting under `sources`, for messages. It imports no data library."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from carrot.config.omop import SourceOverrides
from carrot.extract.discovery import find_source_name, find_table_file

type KeyPath = tuple[str, ...]


def iter_source_settings(sources: SourceOverrides, source_name: str) -> Iterator[tuple[KeyPath, Any]]:
    """Yield the key path and value of each scalar under `sources.<source_name>`. A path starts with the file name."""
    for name, block in sources.blocks.items():
        if find_table_file(source_name, Path(), [name]):
            yield from _iter_scalars((name,), block)


def has_sql_clause(sources: SourceOverrides, source_name: str) -> bool:
    """Return whether the source table `source_name` has `sql` or `where`."""
    return bool(find_source_name(source_name, [*sources.queries, *sources.filters]))


def format_file_locations(sources: SourceOverrides, source_names: list[str]) -> str:
    """Return a sentence, with a leading space, that locates each of `source_names` that is under `sources`."""
    return "".join(
        f" {sources.get_location((name,))} names {name}."
        for source_name in source_names
        for name in sources.blocks
        if find_table_file(source_name, Path(), [name])
    )


def format_with_setting_locations(message: str, sources: SourceOverrides, source_name: str) -> str:
    """Return `message` with the location of each 'column' and reader `option` of `sources` that it quotes."""
    locations: dict[str, str] = {}
    for keys, value in iter_source_settings(sources, source_name):
        if "field_mappings" in keys or keys[-1] == "source_field":
            locations.setdefault(f"'{str(value).strip()}'", sources.get_location(keys))
    for name, options in sources.readers.items():
        if find_table_file(source_name, Path(), [name]):
            locations |= {f"`{key}`": sources.get_location((name, "reader", key)) for key in options}
    return message + "".join(
        f" {location} names {term}." for term, location in locations.items() if term.casefold() in message.casefold()
    )


def find_reference_location(sources: SourceOverrides, table_name: str) -> str | None:
    """Return the location of the first entry of `references` that names `table_name`."""
    for keys, value in _iter_scalars((), sources.blocks):
        if keys[-3:-2] == ("references",) and keys[-1] == "table" and value == table_name:
            return sources.get_location(keys)
    return None


def list_concept_maps(sources: SourceOverrides) -> dict[Path, str]:
    """Return the location of each file that a `concept_map` names, by its path."""
    return {
        Path(value.strip()).expanduser(): sources.get_location(keys)
        for keys, value in _iter_scalars((), sources.blocks)
        if keys[-1] == "concept_map" and keys[-3:-2] == ("lookups",) and isinstance(value, str)
    }


def find_vocabulary_location(sources: SourceOverrides, vocabulary_ids: Collection[str]) -> str | None:
    """Return the location of the first `vocabulary_id` that names one of `vocabulary_ids`."""
    for keys, value in _iter_scalars((), sources.blocks):
        if "vocabulary_id" in keys and str(value).strip() in vocabulary_ids:
            return sources.get_location(keys)
    return None


def _iter_scalars(keys: KeyPath, node: Any) -> Iterator[tuple[KeyPath, Any]]:
    if isinstance(node, dict):
        for key, child in node.items():
            yield from _iter_scalars((*keys, str(key)), child)
    elif isinstance(node, list):
        for index, child in enumerate(node):
            yield from _iter_scalars((*keys, str(index)) if isinstance(child, dict) else keys, child)
    else:
        yield keys, node
