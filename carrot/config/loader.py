"""Builds a `Config` from a config file, or from the arguments of `carrot run map`."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, Field, ValidationError

from carrot.config.assets import GRAPH_SECTIONS, UNSUPPORTED_SECTIONS, GraphConfig, parse_graph_config
from carrot.config.base import ConfigModel, ConfigReader, UserPath, format_validation_error
from carrot.config.connections import DatabaseVocabulary, is_database_address
from carrot.config.omop import HookConfig, OmopItemConfig, OutputOptions
from carrot.config.omop_parser import OUTPUT_KEYS, parse_omop_item
from carrot.config.yaml_loader import YamlFile
from carrot.errors import ConfigError, raise_config_errors

TOP_LEVEL_KEYS = ["settings", "extract", "transform", "load", *GRAPH_SECTIONS]
DATA_KEY_PATH = ("transform", "data")
COMMAND_LINE_LOCATION = "The command line"


def parse_cluster_address(text: str) -> str:
    """Return `text` stripped, or raise `ValueError` unless it is `local` or the address of a Dask scheduler."""
    if not re.fullmatch(r"local|((tcp|tls)://)?([\w.-]+|\[[\w:]+\]):[0-9]{1,5}", text := text.strip()):
        raise ValueError("must be `local`, or an address like tls://scheduler:8786")
    return text


class ProjectSettings(ConfigModel):
    """The top-level `settings` section."""

    clean: bool = False
    """Rewrite every row that carrot owns at the start of the run, including the retained records of removed dumps."""
    listen_for_changes: bool | None = None
    """Keep watching for changes after the first build. By default, only a daemon does."""
    state_dir: UserPath = Path(".carrot")
    """The private state directory. It holds the ledger of runs and the mapped records."""
    quiet_seconds: Annotated[float, Field(gt=0, le=86_400)] = 0.5
    """The number of seconds for which a file must stay unchanged before the watcher reads it."""
    sweep_seconds: Annotated[float, Field(gt=0, le=86_400)] = 30
    """The interval in seconds at which the watcher polls for changes that cause no file event. It is also the maximum
    delay before the watcher retries a failed load."""
    assets_at_once: Annotated[int, Field(ge=1, le=256)] = 4
    """The maximum number of [assets](assets.md) under `assets` that run concurrently."""
    cluster: Annotated[str, AfterValidator(parse_cluster_address)] | None = None
    """The address of a Dask scheduler, or `local`, to [distribute the work](cluster.md)."""


@dataclass(frozen=True)
class LocatedOmopItem:
    """An item of `transform.data`, with its `file:line` location for error messages."""

    item: OmopItemConfig
    location: str
    # Whether `item.input` is a parent directory of dumps, and not a single dump.
    contains_dumps: bool = False
    # The file names passed to `run map`. If empty, the whole directory is read.
    selected_files: tuple[str, ...] = ()


@dataclass(frozen=True)
class Config:
    """A project's whole validated config."""

    settings: ProjectSettings
    omop_items: list[LocatedOmopItem]
    graph: GraphConfig = field(default_factory=GraphConfig)
    # None if the config comes from the arguments of `run map`.
    path: Path | None = None


def load_config(path: Path) -> Config:
    """Load the config file at `path`, or raise `ConfigError` with all of its errors."""
    config, errors = load_partial_config(path)
    raise_config_errors(errors)
    return config


def load_partial_config(path: Path) -> tuple[Config, list[str]]:
    """Return the valid part of the config file at `path`, and the error messages for the invalid part."""
    reader = ConfigReader(YamlFile(path), _get_key_sections())
    sections = reader.parse_known_keys(reader.file.content or {}, (), TOP_LEVEL_KEYS, UNSUPPORTED_SECTIONS)
    settings = reader.parse_model(ProjectSettings, sections.get("settings", {}), ("settings",))
    transform = reader.parse_known_keys(sections.get("transform", {}), ("transform",), ["settings", "data"], {})
    # These three sections only hold YAML anchors, but a misspelled key in them is still an error.
    item_keys = [*OmopItemConfig.get_keys(), *OUTPUT_KEYS]
    for content, key_path in (sections.get("load"), ("load",)), (transform.get("settings"), ("transform", "settings")):
        if isinstance(content, dict):
            reader.parse_known_keys(content, key_path, item_keys, OmopItemConfig.unsupported_keys)
    if isinstance(sections.get("extract"), dict):
        reader.parse_known_keys(sections["extract"], ("extract",), HookConfig.get_keys(), {})
    graph = parse_graph_config(reader, sections)
    # After an error, an empty graph may only be its consequence, so "nothing to build" is not reported too.
    is_graph_only = "transform" not in sections and (graph.assets or graph.dags or (reader.errors and sections))
    omop_items = [] if is_graph_only else _parse_omop_items(reader, transform.get("data"))
    return Config(settings or ProjectSettings(), omop_items, graph, path), reader.errors


def _get_key_sections() -> dict[str, str]:
    """Return where each commonly misplaced key belongs."""
    item_keys = [key for key in OmopItemConfig.get_keys() if key not in ("input", "output", "tables")]
    return (
        dict.fromkeys(item_keys, "beside `rules`, in an item of `transform.data`")
        | dict.fromkeys(ProjectSettings.get_keys(), "under the top-level `settings`")
        | {"time_zone": "into `input`, beside `database`"}
    )


def _parse_omop_items(reader: ConfigReader, data: Any) -> list[LocatedOmopItem]:
    """Parse `transform.data`: a list with one item per dump, or a single item for a parent directory of dumps."""
    if not data:
        hint = "Add `transform.data` with an input, rules and an output, or `assets`. `carrot init` writes an example."
        reader.add_error(DATA_KEY_PATH, f"there is nothing to build. {hint}")
        return []
    is_list = isinstance(data, list)
    contents = {(*DATA_KEY_PATH, index): item for index, item in enumerate(data)} if is_list else {DATA_KEY_PATH: data}
    return [
        LocatedOmopItem(item, reader.file.get_location(key_path), contains_dumps=not is_list)
        for key_path, content in contents.items()
        if (item := parse_omop_item(reader, content, key_path))
    ]


def create_config_from_arguments(inputs: Sequence[Path], state_dir: Path, item_options: dict[str, Any]) -> Config:
    """Build the config of `run map`. Each directory in `inputs` is a dump, and so are files that share a directory."""
    directories = [path for path in inputs if path.is_dir()]
    names_by_directory: dict[Path, list[str]] = {}
    for path in inputs:
        names = names_by_directory.setdefault(path if path in directories else path.parent, [])
        if path not in directories and path.parent not in directories and path.name not in names:
            names.append(path.name)
    if is_database_address(str(item_options["output"])):
        raise ConfigError(f"{COMMAND_LINE_LOCATION}: the output must be a directory. For a database, use `carrot etl`.")
    omop_items = []
    try:
        for directory, names in names_by_directory.items():
            item = OmopItemConfig(input=directory, **item_options)
            omop_items.append(LocatedOmopItem(item, COMMAND_LINE_LOCATION, selected_files=tuple(names)))
    except ValidationError as error:
        messages = map(format_validation_error, error.errors())
        raise ConfigError(*(f"{COMMAND_LINE_LOCATION}: {message}" for message in messages)) from None
    return Config(ProjectSettings(state_dir=state_dir), omop_items)


def merge_output_options(entries: list[LocatedOmopItem]) -> OutputOptions:
    """Combine the output options of `entries`, which share an output. A key that one of them sets applies to all.

    A `vocabulary` in a database is left out, for the caller to set to the directory of its export.

    Raises:
        ConfigError: Two entries set a key to different values, or the combined options conflict.
    """
    first_entry_by_key: dict[str, LocatedOmopItem] = {}
    errors = []
    for entry in entries:
        for key in sorted(entry.item.model_fields_set & set(OutputOptions.model_fields)):
            first_entry = first_entry_by_key.setdefault(key, entry)
            if getattr(first_entry.item, key) != getattr(entry.item, key):
                errors.append(
                    f"{entry.location}: '{key}' differs from that of the item at {first_entry.location}, "
                    "which has the same output. Make them equal, or use another output."
                )
    values = {key: getattr(entry.item, key) for key, entry in first_entry_by_key.items()}
    options = OutputOptions(
        **{key: value for key, value in values.items() if not isinstance(value, DatabaseVocabulary)}
    )
    if options.file_format == "tsv" and options.output_separator != "\t":
        location = first_entry_by_key["csv_separator"].location
        errors.append(f"{location}: TSV files are separated by tabs. Remove `csv_separator` or `output_format`.")
    is_typed = options.file_format == "parquet" or not isinstance(entries[0].item.output, Path)
    errors += [
        f"{entry.location}: the columns of Parquet files and databases are typed, so they cannot store the "
        "unformatted values of `format_level: 0`. Remove that key, or write text files."
        for entry in entries
        if is_typed and entry.item.format_level == 0
    ]
    errors += _find_prefix_errors(entries, options)
    raise_config_errors(errors)
    return options


def _find_prefix_errors(entries: list[LocatedOmopItem], options: OutputOptions) -> Iterator[str]:
    """Yield an error for each `person_id_prefix` that would merge, duplicate or reject people."""
    for entry in entries:
        if not (prefix := entry.item.person_id_prefix):
            continue
        subject = f"{entry.location}: `person_id_prefix` '{prefix}'"
        if options.no_mask_person_id and not re.fullmatch("[1-9][0-9]*", prefix):
            yield f"{subject} must be a whole number, because `no_mask_person_id` is set."
        for other_entry in entries:
            if (other_prefix := other_entry.item.person_id_prefix) == prefix:
                continue
            if prefix.startswith(other_prefix) and (other_prefix or prefix.isdecimal()):
                yield (
                    f"{subject} can give the same ids as the item at {other_entry.location}, whose prefix is "
                    f"'{other_prefix}'. Use prefixes such that neither starts with the other."
                )
            elif other_entry.item.model_copy(update={"person_id_prefix": prefix}) == entry.item:
                yield (
                    f"{subject} is the only difference from the item at {other_entry.location}, so each person would "
                    "be published twice. Give each site its own `input`."
                )
