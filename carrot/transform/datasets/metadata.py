"""Reads the YAML files that describe snapshots and datasets, and expands the `{references}` in a .meta.yml.

Metadata is a plain dict with OWID's keys. An *origin* says where data came from. A *source* is OWID's legacy form of
an origin, and is converted when it is read. Jinja in the values is rendered later, by `templates`.
"""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from carrot.config.yaml_loader import YamlFile
from carrot.errors import CarrotError, ConfigError, suggest_name

type Metadata = dict[str, Any]

SHARED_FILE_NAME = "shared.meta.yml"
# For each key of an origin, the keys that a source may have instead, in order of priority.
LEGACY_ORIGIN_KEYS = {
    "producer": ("source_name", "name"),
    "citation_full": ("source_published_by", "published_by"),
    "description": ("description",),
    "url_main": ("url",),
    "url_download": ("source_data_url",),
    "date_accessed": ("date_accessed",),
    "date_published": ("publication_date", "publication_year"),
}
MAX_TEXT_LENGTH = 1_000_000
MAX_TOTAL_LENGTH = 100_000_000
MAX_REFERENCE_DEPTH = 50
# An escaped brace, or a key path with an optional number format. Other braces are plain text.
REFERENCE_TOKEN_PATTERN = re.compile(
    r"\{\{|\}\}|\{(?P<path>[^\W\d]\w*(?:\.[\w-]+|\[[\w -]+\])*)"
    r"(?::(?P<format>[,_]?(?:\.\d\d?)?[defg%]?))?\}"
)


def read_meta_file(path: Path, params: Metadata) -> Metadata:
    """Return the file's `dataset`, `tables` and `common`, with their references expanded.

    Args:
        path: The .meta.yml. If it does not exist, the result is empty.
        params: Values that references can name, in addition to the file's keys.
    """
    if not path.is_file():
        return {}
    document, shared_path = read_metadata_yaml(path, keep_types=True), path.with_name(SHARED_FILE_NAME)
    shared_document = read_metadata_yaml(shared_path, keep_types=True) if shared_path.is_file() else {}
    definitions = require_mapping(shared_document.get("definitions"), shared_path, "`definitions`")
    # A list under `definitions` only holds YAML anchors.
    if not isinstance(document.get("definitions"), list):
        definitions |= require_mapping(document.get("definitions"), path, "`definitions`")
    macros = f"{shared_document.get('macros') or ''}{document.get('macros') or ''}"
    namespace = document | {"definitions": definitions, "macros": macros} | params
    sections = {key: document.get(key) for key in ("dataset", "tables")} | {"common": definitions.get("common")}
    return dict(ReferenceExpander(namespace, path).expand_references(sections))


def read_metadata_yaml(path: Path, keep_types: bool = False) -> Metadata:
    """Return the mapping in `path`, as JSON values. With `keep_types`, YAML's numbers and booleans are preserved."""
    file = YamlFile(path, "metadata file")
    if file.errors:
        raise ConfigError(*file.errors)
    try:
        content = yaml.load(path.read_bytes(), yaml.CSafeLoader) if keep_types else file.content
    except yaml.YAMLError, ValueError:
        raise ConfigError(f"{path} has an invalid date or an unsupported YAML tag. Put the value in quotes.") from None
    return require_mapping(json.loads(json.dumps(content, default=str)), path, "the file")


def require_mapping(content: Any, path: Path, label: str) -> Metadata:
    """Return a copy of the mapping `content`, or {} if it is empty. Otherwise raise an error that calls it `label`."""
    if not isinstance(content or {}, dict):
        raise ConfigError(f"{path}: {label} must be a mapping of `key: value` lines.")
    return dict(content or {})


def drop_empty_values(metadata: Metadata) -> Metadata:
    """Return `metadata` without its nulls, empty lists and empty mappings. Empty strings are preserved."""
    return {key: value for key, value in metadata.items() if value not in (None, [], {})}


def concatenate_unique(lists: Iterable[Iterable[Metadata]]) -> list[Metadata]:
    """Concatenate `lists`, omitting duplicate and empty items."""
    return list({json.dumps(item, sort_keys=True): item for items in lists for item in items if item}.values())


def convert_source_to_origin(source: Metadata) -> Metadata:
    """Return the origin that is equivalent to the legacy `source`."""
    origin = {
        key: next((str(source[legacy_key]) for legacy_key in legacy_keys if source.get(legacy_key)), None)
        for key, legacy_keys in LEGACY_ORIGIN_KEYS.items()
    }
    return drop_empty_values(origin | {"title": source.get("title") or source.get("name") or origin["producer"]})


def convert_origin_to_source(origin: Metadata) -> Metadata:
    """Return `origin` in the legacy form, for the `sources` of an index.json."""
    source = {}
    for key, legacy_keys in LEGACY_ORIGIN_KEYS.items():
        # `source_name` and `source_published_by` are read, but are written as `name` and `published_by`.
        source[legacy_keys[-1 if key in ("producer", "citation_full") else 0]] = origin.get(key)
    return drop_empty_values(source)


def normalize_origins(metadata: Metadata, path: Path) -> Metadata:
    """Return `metadata` with its `sources` moved to `origins`, each of which has a `title` and a `producer`."""
    for key in ("sources", "origins", "licenses"):
        items = metadata.get(key) or []
        if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
            raise ConfigError(f"{path}: `{key}` must be a list of mappings, such as `- name: ...`.")
    converted_sources = map(convert_source_to_origin, metadata.get("sources") or ())
    origins = [
        {"title": origin.get("producer", ""), "producer": origin.get("title", "")} | origin
        for origin in concatenate_unique([metadata.get("origins") or (), converted_sources])
    ]
    return drop_empty_values(metadata | {"sources": None, "origins": origins})


class ReferenceExpander:
    """The expander replaces each reference, such as `{definitions.unit}`, by the value at that key path in `document`.

    Values may contain references too. The size limits stop nested references from growing exponentially. `path` is for
    error messages.
    """

    def __init__(self, document: Metadata, path: Path) -> None:
        self._document, self._path = document, path
        self._expanded_texts: dict[str, str] = {}
        self._total_length = 0

    def expand_references(self, value: Any) -> Any:
        """Return `value` with the references in all of its strings replaced.

        Raises:
            CarrotError: A reference is undefined or circular, or a result exceeds a size limit.
        """
        if isinstance(value, dict):
            return {key: self.expand_references(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self.expand_references, value))
        if not isinstance(value, str):
            return value
        text = self._expand_text(value, ())
        self._add_to_total_length(len(text))
        return text

    def _expand_text(self, text: str, stack: tuple[str, ...]) -> str:
        """Return `text` expanded. `stack` has the references being resolved, to detect a cycle."""
        if text in self._expanded_texts:
            return self._expanded_texts[text]
        inserted_length, has_escapes = 0, "{{" in text

        def replace_token(token: re.Match[str]) -> str:
            nonlocal inserted_length
            if not token["path"]:
                # `}}` is an escape only in a text that also has `{{`, so nested JSON stays intact.
                return token[0][0] if has_escapes else token[0]
            replacement = self._resolve_reference(token["path"], token["format"] or "", stack)
            inserted_length += len(replacement)
            if inserted_length > MAX_TEXT_LENGTH:
                raise CarrotError(
                    f"{self._path}: {token[0]} expands a value to more than {MAX_TEXT_LENGTH:,} characters. "
                    "Use fewer nested references."
                )
            return replacement

        self._expanded_texts[text] = expanded_text = REFERENCE_TOKEN_PATTERN.sub(replace_token, text)
        self._add_to_total_length(inserted_length)
        return expanded_text

    def _resolve_reference(self, reference: str, number_format: str, stack: tuple[str, ...]) -> str:
        if reference in stack or len(stack) >= MAX_REFERENCE_DEPTH:
            raise CarrotError(
                f"{self._path}: {{{reference}}} refers to itself, or is nested more than "
                f"{MAX_REFERENCE_DEPTH} references deep. Remove one reference."
            )
        value = self._get_value(reference)
        if value is None or isinstance(value, dict | list):
            raise CarrotError(
                f"{self._path}: {{{reference}}} must refer to a string or a number. To reuse a "
                "list or a mapping, use a YAML anchor."
            )
        if isinstance(value, str):
            value = self._expand_text(value, (*stack, reference))
        try:
            return format(value, number_format)
        except ValueError:
            raise CarrotError(
                f"{self._path}: the format '{number_format}' does not apply to the value of {{{reference}}}. Remove it."
            ) from None

    def _get_value(self, reference: str) -> Any:
        value: Any = self._document
        for key in re.findall(r"[^.\[\]]+", reference):
            if isinstance(value, list):
                value = {str(index): item for index, item in enumerate(value)}
            if not isinstance(value, dict) or key not in value:
                hint = suggest_name(key, value if isinstance(value, dict) else ())
                raise CarrotError(
                    f"{self._path}: {{{reference}}} is not defined. Define it, pass it in "
                    f"`yaml_params`, or write {{{{{reference}}}}} for literal braces. {hint}"
                )
            value = value[key]
        return value

    def _add_to_total_length(self, length: int) -> None:
        self._total_length += length
        if self._total_length > MAX_TOTAL_LENGTH:
            raise CarrotError(
                f"{self._path} expands to more than {MAX_TOTAL_LENGTH:,} characters. Use fewer references."
            )
