"""The codec of stored JSON formats, whose keys are aliases and so outlive Python names.

A format is either a `VersionedModel` or a dataclass. A dataclass has `FORBID_UNKNOWN_KEYS` on its
root, and goes through `serialize_stored` and `deserialize_stored`. In both, each field is annotated
with `stored_as`.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, with_config

from carrot.errors import CarrotError

VERSION_KEY = "format"
RESTORE_HINT = "Restore it from a backup."
# Decorates the root of a format that is made of dataclasses.
FORBID_UNKNOWN_KEYS = with_config(ConfigDict(extra="forbid"))
# Building a schema takes about a millisecond, so each is built at its first use.
_get_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


def stored_as(key: str) -> Any:
    """Return the annotation that gives a field its stored key."""
    return Field(alias=key)


class StoredModel(BaseModel):
    """A part of a stored format. Each field is annotated with `stored_as`, and an unknown key is an error."""

    model_config = ConfigDict(extra="forbid", validate_by_name=True, defer_build=True)


class VersionedModel(StoredModel):
    """The root of one stored format."""

    format_version: ClassVar[int] = 1

    def serialize(self) -> bytes:
        """Return the model as JSON, with its format version."""
        content = {VERSION_KEY: self.format_version} | self.model_dump(mode="json", by_alias=True)
        return json.dumps(content).encode()

    @classmethod
    def deserialize(cls, content: bytes, location: str) -> Self:
        """Parse `content`, which was read from `location`.

        Raises:
            CarrotError: The content is damaged, or has a newer format version.
        """
        with _translate_parse_errors(location, RESTORE_HINT):
            fields = json.loads(content)
            _validate_version(fields.pop(VERSION_KEY), cls.format_version, location)
            return cls.model_validate(fields, by_name=False)


def to_stored_fields(value: object) -> dict[str, Any]:
    """Return the fields of the dataclass `value` by their stored keys."""
    # JSON mode would reject the surrogate escapes of a file name that is not UTF-8.
    fields: dict[str, Any] = _get_adapter(type(value)).dump_python(value, by_alias=True, warnings=False)
    return fields


def parse_stored[Value](data_type: type[Value], fields: object) -> Value:
    """Return the dataclass for which `to_stored_fields` returned `fields`."""
    value: Value = _get_adapter(data_type).validate_python(fields)
    return value


def serialize_stored(value: object) -> str:
    """Return the dataclass `value` as JSON."""
    return json.dumps(to_stored_fields(value))


def deserialize_stored[Value](
    data_type: type[Value],
    content: str | bytes,
    location: str,
    max_version: int | None = None,
    hint: str = RESTORE_HINT,
) -> Value:
    """Parse the JSON that `serialize_stored` returned.

    Args:
        data_type: The dataclass at the root of the format.
        content: The JSON.
        location: Where `content` was read, for error messages.
        max_version: The newest format version that can be read, if `content` has a version.
        hint: What the user should do if `content` is damaged.

    Raises:
        CarrotError: The content is damaged, or has a newer format version.
    """
    with _translate_parse_errors(location, hint):
        fields = json.loads(content)
        if max_version is not None:
            _validate_version(fields[VERSION_KEY], max_version, location)
        return parse_stored(data_type, fields)


def _validate_version(version: int, max_version: int, location: str) -> None:
    if version > max_version:
        raise CarrotError(f"A newer carrot wrote {location}. Upgrade carrot to use it.")


@contextmanager
def _translate_parse_errors(location: str, hint: str) -> Iterator[None]:
    # pydantic's `ValidationError` is a `ValueError`, and its message may quote stored values.
    try:
        yield
    except ValueError, KeyError, TypeError, AttributeError:
        raise CarrotError(f"{location} is damaged. {hint}") from None
