"""Parses a step's URI, and derives from it the paths of the step's code and output, relative to the project."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from carrot.engine.globs import expand_to_files
from carrot.errors import ConfigError
from carrot.transform.datasets.imports import find_imported_files
from carrot.transform.datasets.naming import validate_short_name

URI_FORMATS = "snapshot://NAMESPACE/VERSION/NAME.EXT or data://CHANNEL/NAMESPACE/VERSION/NAME"
URI_PATTERN = re.compile(r"(?P<scheme>snapshot|data)(?P<private>-private)?://(?P<path>.*)", re.DOTALL)
VERSION_PATTERN = re.compile(r"[0-9]{4}(-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01]))?|latest")


@dataclass(frozen=True)
class StepUri:
    """A step URI identifies a snapshot or a dataset, such as `data://garden/un/2024/population`."""

    # `snapshots` for a snapshot.
    channel: str
    namespace: str
    version: str
    short_name: str
    # A snapshot's file extension, including the dot. Empty for a dataset.
    extension: str = ""
    is_private: bool = False

    @staticmethod
    def parse(text: str) -> StepUri:
        """Return the URI that `text` spells. Raise `ConfigError` if it is invalid."""
        match = URI_PATTERN.fullmatch(text.strip())
        is_snapshot = bool(match and match["scheme"] == "snapshot")
        parts = match["path"].split("/") if match else []
        if is_snapshot:
            parts.insert(0, "snapshots")
        if not match or len(parts) != 4 or is_snapshot != (parts[0] == "snapshots"):
            raise ConfigError(f"'{text}' is not a supported step URI. Write {URI_FORMATS}.")
        channel, namespace, version, name = parts
        name, dot, extension = name.partition(".") if is_snapshot else (name, "", "")
        if is_snapshot and not re.fullmatch(r"[A-Za-z0-9]+(\.[A-Za-z0-9]+)*", extension):
            raise ConfigError(f"'{text}' needs its file's extension, such as .csv. Add it.")
        if not VERSION_PATTERN.fullmatch(version):
            raise ConfigError(f"the version '{version}' must be like 2024-01-31, 2024 or latest.")
        for label, component in (("channel", channel), ("namespace", namespace), ("name", name)):
            validate_short_name(component, label)
        return StepUri(channel, namespace, version, name, dot + extension, bool(match["private"]))

    def __str__(self) -> str:
        scheme = "snapshot" if self.is_snapshot else "data"
        return f"{scheme}{'-private' if self.is_private else ''}://{self.catalog_path.removeprefix('snapshots/')}"

    @property
    def is_snapshot(self) -> bool:
        return self.channel == "snapshots"

    @property
    def catalog_path(self) -> str:
        """The output's path within data/, which also names the dataset in the grapher tables."""
        return f"{self.channel}/{self.namespace}/{self.version}/{self.short_name}{self.extension}"

    @property
    def index_fields(self) -> dict[str, str]:
        """The components that identify a dataset, by their keys in its index.json."""
        return {
            "channel": self.channel,
            "namespace": self.namespace,
            "version": self.version,
            "short_name": self.short_name,
        }

    def matches_filters(self, filters: Mapping[str, object]) -> bool:
        """Return whether the URI has each value in `filters`, the keyword arguments of `load_dependency`."""
        values = self.index_fields | {"extension": self.extension, "is_private": self.is_private}
        # The channel `snapshots` may be written as `snapshot`.
        return all(values.get(key) in (value, f"{value}s") for key, value in filters.items())

    @property
    def grapher_uri(self) -> str:
        """The key of the asset that upserts this dataset into the warehouse."""
        return f"grapher://{self.catalog_path}"

    @property
    def output_path(self) -> Path:
        """A snapshot's file, or a dataset's directory."""
        return Path("data", self.catalog_path)

    def get_sidecar_path(self, suffix: str) -> Path:
        """Return the path of `NAME<suffix>` in the step's code directory. An empty `suffix` gives its package."""
        directory = Path("" if self.is_snapshot else "etl/steps/data", self.catalog_path).parent
        return directory / f"{self.short_name}{suffix}"

    @property
    def dvc_path(self) -> Path:
        return self.get_sidecar_path(f"{self.extension}.dvc")

    @property
    def code_path(self) -> Path:
        """The step's `NAME/__init__.py` if that exists, and otherwise its `NAME.py`."""
        init_path = self.get_sidecar_path("") / "__init__.py"
        return init_path if init_path.is_file() else self.get_sidecar_path(".py")

    @property
    def source_patterns(self) -> list[Path]:
        """The glob patterns of the step's package, its `NAME.*` files, and any `shared*` in the same directory."""
        return [self.get_sidecar_path(""), self.get_sidecar_path(".*"), self.get_sidecar_path("").with_name("shared*")]

    @property
    def module_search_path(self) -> list[Path]:
        """The directories from which the step can import the project's modules."""
        return [self.get_sidecar_path("").parent, Path()]

    def find_python_files(self) -> list[Path]:
        """Return the step's Python source files, and the project's modules that they import."""
        source_files = [path for path in self.find_source_files() if path.suffix == ".py"]
        return [*source_files, *find_imported_files(source_files, self.module_search_path)]

    def find_source_files(self) -> list[Path]:
        """Return the files that match `source_patterns`, except bytecode caches and editors' backups."""
        paths = filter(Path.is_file, expand_to_files(self.source_patterns))
        return [path for path in paths if "__pycache__" not in path.parts and not path.name.endswith("~")]
