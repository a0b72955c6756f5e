"""Generates docs/reference.md from the commands' help texts and the config models. Run it with `make reference`."""

import inspect
from collections.abc import Iterator
from datetime import date
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import click
from pydantic import BaseModel

from carrot.cli.json_schema import ConfigKey, flatten_annotation, get_config_keys, import_task_classes, is_model_class
from carrot.cli.main import main
from carrot.config.assets import AssetConfig, DuckDbParams, JobConfig, PartitionConfig, PostgresParams
from carrot.config.loader import ProjectSettings
from carrot.config.omop import MappingOptions, OmopItemConfig, OutputOptions

PAGE_HEADER = """\
# Reference

This page lists every command, option and config key. `make reference` generates it from the code.
For explanations and examples, see [config](config.md) and [tasks](tasks.md).
"""
LABEL_BY_TYPE = {bool: "boolean", int: "integer", float: "number", Path: "path", date: "date"}
MODEL_BY_TITLE: dict[str, type[BaseModel]] = {
    "`settings`": ProjectSettings,
    "An item of `transform.data`": OmopItemConfig,
    "Mapping keys of an item": MappingOptions,
    "Output keys, which one item may set for all items of its output": OutputOptions,
    "An asset": AssetConfig,
    "A job": JobConfig,
    "An entry of `partitions`": PartitionConfig,
    "`params` of a `duckdb` resource": DuckDbParams,
    "`params` of a `postgres` resource": PostgresParams,
}


def render_reference() -> str:
    """Return the whole page as Markdown."""
    models = MODEL_BY_TITLE | {
        f"`params` of `{name}`": task_class for name, task_class in import_task_classes().items()
    }
    model_sections = (_render_model(title, model) for title, model in models.items())
    return "\n".join([PAGE_HEADER, *_render_command(main, "carrot"), *model_sections])


def _render_command(command: click.Command, command_path: str) -> Iterator[str]:
    """Yield the paragraphs for `command`, and then those for its subcommands."""
    context = click.Context(command)
    yield f"## `{' '.join([command_path, *command.collect_usage_pieces(context)])}`\n"
    yield f"{inspect.cleandoc(command.help or '')}\n"
    # A hidden option has no help record.
    records = (option.get_help_record(context) for option in command.params if isinstance(option, click.Option))
    if rows := [_format_row(f"`{name}`", help_text) for name, help_text in filter(None, records)]:
        yield "\n".join(["| Option | Meaning |\n|---|---|", *rows, ""])
    for name, subcommand in sorted(getattr(command, "commands", {}).items()):
        yield from _render_command(subcommand, f"{command_path} {name}")


def _render_model(title: str, model: type[BaseModel]) -> str:
    """Return a section with a table of the keys of `model`."""
    # An item inherits these keys, which have their own sections.
    omitted_keys = {*MappingOptions.model_fields, *OutputOptions.model_fields} if model is OmopItemConfig else set()
    # An item accepts more types for some of them.
    item_keys = dict(_walk_keys(OmopItemConfig)) if model is OutputOptions else {}
    # Alternative nested models may define the same key.
    key_rows = dict.fromkeys(
        (
            f"`{key_path}`",
            _format_types(item_keys.get(key_path, key).accepted_types),
            _format_default(key),
            key.description,
        )
        for key_path, key in _walk_keys(model)
        if key_path.split(".")[0] not in omitted_keys
    )
    column_count = 4 if any(description for *_, description in key_rows) else 3
    rows = [("Key", "Type", "Default", "Meaning"), ("---",) * 4, *key_rows]
    return "\n".join([f"## {title}\n", *(_format_row(*row[:column_count]) for row in rows), ""])


def _walk_keys(model: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, ConfigKey]]:
    """Yield each key of `model` and of its nested models, with a dotted path such as `expect.min_rows`."""
    for key in get_config_keys(model):
        yield prefix + key.name, key
        for value_type in key.accepted_types:
            item_type = get_args(value_type)[0] if get_origin(value_type) is tuple else value_type
            if is_model_class(item_type):
                yield from _walk_keys(item_type, f"{prefix}{key.name}.")


def _format_types(accepted_types: list[Any]) -> str:
    return " or ".join(dict.fromkeys(map(_format_type, accepted_types)))


def _format_type(value_type: Any) -> str:
    origin = get_origin(value_type)
    if origin is Literal:
        return ", ".join(f"`{value}`" for value in get_args(value_type) if str(value).strip())
    if origin is tuple:
        return f"list: {_format_types(flatten_annotation(get_args(value_type)[0]))}"
    return "mapping" if origin is dict or is_model_class(value_type) else LABEL_BY_TYPE.get(value_type, "string")


def _format_default(key: ConfigKey) -> str:
    if key.field.is_required():
        return "required"
    default = key.field.default
    if key.field.default_factory or default in (None, ""):
        return ""
    values = default if isinstance(default, tuple) else (default,)
    return ", ".join(f"`{str(value).lower() if isinstance(value, bool) else value}`" for value in values)


def _format_row(*values: str) -> str:
    return f"| {' | '.join(value.replace('|', r'\|') for value in values)} |"


if __name__ == "__main__":
    print(render_reference(), end="")
