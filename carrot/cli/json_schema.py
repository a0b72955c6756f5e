"""Builds the JSON Schema of a config file from the pydantic models, for `carrot schema`.

The schema helps an editor to complete keys and to flag typos. It is more permissive than the loader, which does the
real validation. `reference_page` lists the same keys, through `get_config_keys`.
"""

import ast
import inspect
import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from types import NoneType
from typing import Annotated, Any, Literal, TypeAliasType, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from carrot.config.assets import AssetConfig, JobConfig, PartitionConfig, ResourceConfig
from carrot.config.checks import CheckConfig
from carrot.config.connections import OutputConfig
from carrot.config.loader import ProjectSettings
from carrot.config.omop import HookConfig, OmopItemConfig, SourceOverrides
from carrot.pipeline.task_registry import BUILT_IN_TASKS, DUCKDB_TASK_ALIASES, import_task_class

type JsonSchema = dict[str, Any]

# Assets of these types are generated from `dags`, and are not written in a config.
INTERNAL_TASK_TYPES = ("snapshot", "dataset_step", "grapher")
SCALAR_SCHEMA: JsonSchema = {"type": ["string", "number", "boolean", "null"]}
# A string that contains `${VARIABLE}` or `{{ expression }}`.
TEMPLATE_SCHEMA: JsonSchema = {"type": "string", "pattern": r"\$\{|\{\{"}
ITEM_REFERENCE: JsonSchema = {"$ref": "#/definitions/item"}


@dataclass(frozen=True)
class ConfigKey:
    """A config key is a field of a model, under the name that a config file uses."""

    name: str
    # The result of `flatten_annotation`.
    accepted_types: list[Any]
    field: FieldInfo
    description: str


def build_config_schema() -> JsonSchema:
    """Return the schema of a whole config file, in JSON Schema draft 7."""
    data_schema = {"anyOf": [ITEM_REFERENCE, {"type": "array", "items": ITEM_REFERENCE}]}
    sections = {
        "settings": _build_model_schema(ProjectSettings),
        "extract": _build_union_schema([HookConfig]),
        "load": {"anyOf": [SCALAR_SCHEMA, ITEM_REFERENCE]},
        "transform": _build_object_schema({"settings": ITEM_REFERENCE, "data": data_schema}),
        "assets": {"type": "array", "items": _build_asset_schema()},
        "resources": {"type": "array", "items": _build_model_schema(ResourceConfig)},
        "jobs": {"type": "array", "items": _build_model_schema(JobConfig)},
        "partitions": {"type": "array", "items": _build_model_schema(PartitionConfig)},
        "params": {"type": "object", "additionalProperties": SCALAR_SCHEMA},
        **dict.fromkeys(("include", "plugins", "dags"), _build_union_schema([tuple[str, ...]])),
    }
    header = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "carrot config"}
    return header | _build_object_schema(sections) | {"definitions": {"item": _build_omop_item_schema()}}


def _build_omop_item_schema() -> JsonSchema:
    """Return the schema of an item of `transform.data`."""
    schema = _build_model_schema(OmopItemConfig)
    # An output's keys may be written in the item, and the item's keys in its `output`.
    for output_model in filter(is_model_class, flatten_annotation(OutputConfig)):
        schema["properties"] = _build_model_schema(output_model)["properties"] | schema["properties"]
    schema["properties"]["tables"]["anyOf"].append({"type": "object"})
    schema["properties"]["output"]["anyOf"] = [SCALAR_SCHEMA, ITEM_REFERENCE]
    return schema


def _build_asset_schema() -> JsonSchema:
    """Return the schema of an entry of `assets`, whose `params` depend on its `task_type`."""
    schema, task_classes = _build_model_schema(AssetConfig), import_task_classes()
    task_classes |= {alias: task_classes[task_type] for alias, task_type in DUCKDB_TASK_ALIASES.items()}
    # Any other string may be a plugin's task type.
    schema["properties"]["task_type"] = {"anyOf": [{"enum": list(task_classes)}, {"type": "string"}]}
    schema["allOf"] = [
        {
            "if": {"properties": {"task_type": {"const": task_type}}, "required": ["task_type"]},
            "then": {"properties": {"params": _build_model_schema(task_class)}},
        }
        for task_type, task_class in task_classes.items()
    ]
    return schema


def _build_object_schema(properties: JsonSchema) -> JsonSchema:
    return {"type": "object", "properties": properties, "additionalProperties": False}


def _build_model_schema(model: type[BaseModel]) -> JsonSchema:
    """Return the schema of `model`. No key is required, because a mapping may exist only to be merged into others."""
    properties = {}
    for key in get_config_keys(model):
        properties[key.name] = _build_union_schema(key.accepted_types)
        if key.description:
            # Replace each Markdown link with its text.
            properties[key.name]["description"] = re.sub(r"\[(.*?)\]\(.*?\)", r"\1", key.description)
    return _build_object_schema(properties)


def _build_union_schema(accepted_types: list[Any]) -> JsonSchema:
    schemas: list[JsonSchema] = []
    for value_type in accepted_types:
        origin, arguments = get_origin(value_type), get_args(value_type)
        if origin is Literal:
            # YAML parses an unquoted version such as 5.4 as a number.
            versions = [float(value) for value in arguments if re.fullmatch(r"\d\.\d", str(value))]
            schemas += [{"enum": [*arguments, *versions]}, TEMPLATE_SCHEMA]
        elif value_type is bool:
            schemas += [{"type": "boolean"}, TEMPLATE_SCHEMA]
        elif origin is tuple:
            item_schema = _build_union_schema(flatten_annotation(arguments[0]))
            schemas += [{"type": "array", "items": item_schema}, SCALAR_SCHEMA]
        elif origin is dict:
            schemas += [{"type": "object"}, SCALAR_SCHEMA]
        elif is_model_class(value_type):
            schemas += [_build_model_schema(value_type), SCALAR_SCHEMA]
        else:
            schemas.append({} if value_type is Any else SCALAR_SCHEMA)
    return {"anyOf": [schema for index, schema in enumerate(schemas) if schema not in schemas[:index]]}


def import_task_classes() -> dict[str, type[BaseModel]]:
    """Import the built-in tasks that a config may use, and return them by `task_type`."""
    return {name: import_task_class(path) for name, path in BUILT_IN_TASKS.items() if name not in INTERNAL_TASK_TYPES}


def get_config_keys(model: type[BaseModel]) -> Iterator[ConfigKey]:
    """Yield the keys that a config may set in `model`, each described by its field's docstring."""
    model.model_rebuild()
    docstrings = {name: text for base in reversed(model.__mro__) for name, text in _read_field_docstrings(base).items()}
    for name, field in model.model_fields.items():
        if not field.exclude:
            annotation = tuple[CheckConfig, ...] if (model, name) == (AssetConfig, "checks") else field.annotation
            yield ConfigKey(field.alias or name, flatten_annotation(annotation), field, docstrings.get(name, ""))


def flatten_annotation(annotation: Any) -> list[Any]:
    """Return the alternatives of `annotation` except None, with type aliases and `Annotated` unwrapped.

    Each is a plain type, a model, a `Literal`, or a parameterized tuple or dict.
    """
    if isinstance(annotation, TypeAliasType):
        return flatten_annotation(annotation.__value__)
    if get_origin(annotation) is Annotated:
        return flatten_annotation(get_args(annotation)[0])
    if get_origin(annotation) in (None, Literal, tuple, dict):
        return [] if annotation is NoneType else [dict[str, Any] if annotation is SourceOverrides else annotation]
    return [value_type for member in get_args(annotation) for value_type in flatten_annotation(member)]


def is_model_class(value_type: Any) -> bool:
    """Return whether `value_type` is a pydantic model, which a config writes as a nested mapping."""
    return isinstance(value_type, type) and issubclass(value_type, BaseModel)


@cache
def _read_field_docstrings(model: type) -> dict[str, str]:
    """Parse the docstring under each field of `model`. pydantic could read them, but would do so at every start-up."""
    if not model.__module__.startswith("carrot."):
        return {}
    [class_node] = ast.parse(textwrap.dedent(inspect.getsource(model))).body
    assert isinstance(class_node, ast.ClassDef)
    return {
        ast.unparse(statement.target): " ".join(ast.literal_eval(next_statement.value).split())
        for statement, next_statement in pairwise(class_node.body)
        if isinstance(statement, ast.AnnAssign) and isinstance(next_statement, ast.Expr)
    }
