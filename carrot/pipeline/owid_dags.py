"""Reads dag files in the format of Our World in Data (OWID) as asset configs. Each key is a step's URI."""

from collections.abc import Collection
from typing import Any

from carrot.config.assets import AssetConfig, GraphConfig, Located
from carrot.config.base import LIST_REQUIREMENT, ConfigReader, parse_user_path
from carrot.config.yaml_loader import ValueBudget, YamlFile
from carrot.errors import ConfigError, collect_errors, prefix_location, raise_config_errors
from carrot.transform.datasets.uris import StepUri


class OwidDagLoader:
    """Loads the config's `dags` into `assets`, and lists in `files` those files and all that they include.

    Private steps are loaded only with `private` in `flags`, and grapher upserts only with `grapher`.
    """

    def __init__(self, config: GraphConfig, flags: Collection[str]) -> None:
        self.files = [parse_user_path(entry.value) for entry in config.dags]
        # The dependencies of each step. A snapshot is defined by its first use as a dependency.
        self._steps: dict[StepUri, Located[list[StepUri]]] = {}
        errors: list[str] = []
        visited_paths, budget = set(), ValueBudget()
        # `_add_dag_file` appends the included files to this list.
        for path in self.files:
            if path.resolve() not in visited_paths and not budget.is_exceeded:
                visited_paths.add(path.resolve())
                with collect_errors(errors):
                    self._add_dag_file(ConfigReader(YamlFile(path, "dag", budget)))
        raise_config_errors(errors)

        has_postgres = any(entry.value.resource_kind == "postgres" for entry in config.resources)
        self.assets: list[Located[AssetConfig]] = []
        for uri, step in self._steps.items():
            if uri.is_private and "private" not in flags:
                continue
            key, dependencies = str(uri), list(map(str, step.value))
            if uri.is_snapshot:
                self._add_asset(step, key, "snapshot", params={"uri": key})
            else:
                self._add_asset(step, key, "dataset_step", dependencies, params={"uri": key, "needs": dependencies})
            if uri.channel == "grapher" and "grapher" in flags:
                resource = "postgres" if has_postgres else None
                self._add_asset(step, uri.grapher_uri, "grapher", [key], params={"uri": key}, resource=resource)

    def _add_asset(
        self, step: Located[list[StepUri]], key: str, task_type: str, parents: Collection[str] = (), **fields: Any
    ) -> None:
        config = AssetConfig.model_construct(asset_key=key, task_type=task_type, depends_on=tuple(parents), **fields)
        self.assets.append(Located(config, step.file, step.key_path))

    def _add_dag_file(self, reader: ConfigReader) -> None:
        root = reader.parse_known_keys(reader.file.content or {}, (), ["steps", "include"], {})
        steps = reader.parse_mapping(root.get("steps", {}), ("steps",))
        for name in map(str, reader.file.child_keys["steps",]):
            with collect_errors(reader.errors):
                self._define_step(reader, name, steps.get(name, []))
        includes = reader.parse_strings(root.get("include", []), ("include",), LIST_REQUIREMENT)
        self.files += map(parse_user_path, includes)
        raise_config_errors(reader.errors)

    def _define_step(self, reader: ConfigReader, name: str, value: object) -> None:
        file, key_path, dependencies = reader.file, ("steps", name), []
        with prefix_location(file.get_location(key_path)):
            uri = StepUri.parse(name)
            if not uri.is_snapshot and uri in self._steps:
                raise ConfigError(f"{uri} is already defined, at {self._steps[uri].get_location()}. Remove one.")
        for index, text in enumerate(reader.parse_strings(value, key_path, LIST_REQUIREMENT)):
            with collect_errors(reader.errors), prefix_location(file.get_location((*key_path, index))):
                dependencies.append(parent := StepUri.parse(text))
                if parent.is_private and not uri.is_private:
                    raise ConfigError(f"the public step {uri} may not depend on {parent}. Make it `data-private://`.")
                if parent.is_snapshot:
                    self._steps.setdefault(parent, Located([], file, (*key_path, index)))
        self._steps[uri] = Located(list(dict.fromkeys(dependencies)), file, key_path)
