"""The base class of all config models, and the reader that reports their validation errors by file and line."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, ClassVar, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from carrot.config.yaml_loader import KeyPath, YamlFile
from carrot.errors import suggest_name

LIST_REQUIREMENT = "must be a list, with a `-` before each item"
# By the first word of pydantic's error type, such as `int` for `int_parsing`.
REQUIREMENT_BY_ERROR_TYPE = {
    "bool": "must be true or false",
    "int": "must be a whole number",
    "float": "must be a number",
    **dict.fromkeys(("string", "is"), "must be text"),
    **dict.fromkeys(("tuple", "list"), "must be a list"),
    **dict.fromkeys(("model", "dict"), "must be a mapping of `key: value` lines"),
    "date": "must be a date like 2024-12-31",
}


class ConfigModel(BaseModel):
    """A mapping in a config file. It is immutable, and an unknown key is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)
    # Keys that users may expect from other tools, each with a hint that names the alternative.
    unsupported_keys: ClassVar[dict[str, str]] = {}
    # The model's name in stored fingerprints, if they include it. See `Task.fingerprint_id`.
    fingerprint_id: ClassVar[str] = ""

    @classmethod
    def get_keys(cls) -> list[str]:
        """Return the model's keys as they are spelled in a config file."""
        return [field.alias or name for name, field in cls.model_fields.items()]


class ConfigReader:
    """Parses the mappings of one YAML file into models. It collects errors in `errors`, and does not raise them."""

    def __init__(self, file: YamlFile, key_sections: Mapping[str, str] = {}) -> None:
        """Start with the errors of `file`.

        Args:
            key_sections: For keys that are often misplaced, the phrase that completes "Move it ...".
        """
        self.file, self.key_sections = file, key_sections
        self.errors = list(file.errors)

    def add_error(self, key_path: KeyPath, message: str) -> None:
        """Record `message`, prefixed with the file and line of `key_path`."""
        prefix = f"{self.file.get_location(key_path)}: "
        # If the line already has a YAML error, any other error on it is a consequence of that one.
        if not any(error.startswith(prefix) for error in self.file.errors):
            self.errors.append(prefix + message)

    def parse_mapping(self, content: Any, key_path: KeyPath) -> dict[str, Any]:
        """Return a shallow copy of `content`. If it is not a mapping, record an error and return an empty dict."""
        if isinstance(content, dict):
            return dict(content)
        name = next((key for key in reversed(key_path) if isinstance(key, str)), None)
        subject = f"'{name}'" if name else "the config"
        self.add_error(key_path, f"{subject} {REQUIREMENT_BY_ERROR_TYPE['dict']}.")
        return {}

    def parse_strings(self, content: Any, key_path: KeyPath, requirement: str) -> list[str]:
        """Return `content`, a string or a list of non-blank strings, as a list. Or else record `requirement`."""
        items = content if isinstance(content, list) else [content]
        if all(isinstance(item, str) and item.strip() and "\0" not in item for item in items):
            return items
        self.add_error(key_path, f"'{key_path[-1]}' {requirement}.")
        return []

    def parse_known_keys(
        self, content: Any, key_path: KeyPath, allowed_keys: list[str], unsupported_keys: dict[str, str]
    ) -> dict[str, Any]:
        """Return the mapping `content` with only its `allowed_keys`, and record an error for every other key."""
        mapping = self.parse_mapping(content, key_path)
        for key in [key for key in mapping if key not in allowed_keys]:
            del mapping[key]
            if key in unsupported_keys:
                self.add_error((*key_path, key), f"'{key}' is not supported. {unsupported_keys[key]}")
            elif key in self.key_sections:
                self.add_error((*key_path, key), f"'{key}' is in the wrong section. Move it {self.key_sections[key]}.")
            else:
                self.add_error((*key_path, key), f"unknown key '{key}'. {suggest_name(key, allowed_keys)}")
        return mapping

    def parse_model[Model: ConfigModel](
        self, model_class: type[Model], content: Any, key_path: KeyPath
    ) -> Model | None:
        """Validate `content` as a `model_class`, and record each error.

        Returns:
            The model without any invalid keys, or None if it cannot be built without them. A partial model lets the
            caller go on to report errors in the files that it names.
        """
        mapping = self.parse_known_keys(content, key_path, model_class.get_keys(), model_class.unsupported_keys)
        try:
            return model_class.model_validate(mapping) if isinstance(content, dict) else None
        except ValidationError as error:
            for details in error.errors():
                self.add_error((*key_path, *details["loc"]), format_validation_error(details, model_class))
                mapping.pop(str(details["loc"][0]) if details["loc"] else "", None)
        with suppress(ValidationError):
            return model_class.model_validate(mapping)
        return None


def format_validation_error(details: Any, model_class: type[BaseModel] = BaseModel) -> str:
    """Format one item of `ValidationError.errors()` as a sentence. It omits the value, which may be a secret."""
    keys = [key for key in details["loc"] if isinstance(key, str)]
    dotted_key = ".".join(keys)
    if details["type"] == "missing":
        return f"'{dotted_key}' is missing. Add it."
    if details["type"] == "extra_forbidden":
        return f"unknown key '{keys[-1]}'. {suggest_name(keys[-1], _list_nested_keys(model_class, keys[:-1]))}"
    requirement = REQUIREMENT_BY_ERROR_TYPE.get(details["type"].split("_")[0])
    message = details["msg"].removeprefix("Value error, ").replace("Input should", "must")
    return f"'{dotted_key}' {requirement or message}." if dotted_key else f"{message}."


def _list_nested_keys(annotation: Any, parent_keys: list[str]) -> list[str]:
    """Return the valid keys under `parent_keys` in `annotation`, which is a model or a type that contains models."""
    if not (isinstance(annotation, type) and issubclass(annotation, BaseModel)):
        return [key for argument in get_args(annotation) for key in _list_nested_keys(argument, parent_keys)]
    fields = {field.alias or name: field for name, field in annotation.model_fields.items()}
    if not parent_keys:
        return [key for key, field in fields.items() if not field.exclude]
    return _list_nested_keys(fields[parent_keys[0]].annotation, parent_keys[1:]) if parent_keys[0] in fields else []


def parse_user_path(value: Any) -> Path:
    """Return `value` as a path with `~` expanded, or raise `ValueError` if it is blank or not a path."""
    if not isinstance(value, str | Path) or not str(value).strip() or "\0" in str(value):
        raise ValueError("must be a path")
    try:
        return Path(value).expanduser()
    except RuntimeError:
        # `~name` is an ordinary file name if there is no such user.
        return Path(value)


def wrap_single_string(value: Any) -> Any:
    """Return a string as a list of one item, and any other value unchanged."""
    return [value] if isinstance(value, str) else value


UserPath = Annotated[Path, BeforeValidator(parse_user_path)]
StringList = Annotated[tuple[str, ...], BeforeValidator(wrap_single_string)]
