"""Checks that an optional extra is installed."""

import json
from collections.abc import Iterable
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from carrot.errors import ConfigError


def require_extra(name: str, modules: Iterable[str]) -> None:
    """Raise `ConfigError` with the install command for the extra `name`, unless all its `modules` are installed."""
    if all(map(find_spec, modules)):
        return
    from importlib.metadata import distributions

    source_directory = "<the directory of carrot's source>"
    # The egg-info in a source directory comes first, and does not record its origin.
    for distribution in distributions(name="carrot-etl"):
        with suppress(ValueError, KeyError):
            origin = distribution.read_text("direct_url.json")
            source_directory = str(Path.from_uri(json.loads(origin or "")["url"]))
    raise ConfigError(f'this task needs the extra `{name}`. Run: pip install "{source_directory}[{name}]"')
