"""Creates the assets that are declared under `assets`.

An asset's parameters may use values that only a run knows: its partition, the time, and its parents' metadata. The
graph is needed before any run, so each task is first created from sample values, and asked what it reads and writes.
Comparing two samples shows which inputs and outputs depend on those values.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError

from carrot.config.assets import AssetConfig, GraphConfig, Located
from carrot.config.base import format_validation_error
from carrot.config.yaml_loader import KeyPath
from carrot.engine.context import Context
from carrot.engine.dependencies import DependencyResolver
from carrot.engine.graph import Asset, Graph
from carrot.engine.plugins import get_code_version, wrap_plugin_error
from carrot.engine.retries import create_asset_retry_policy
from carrot.engine.schedules import PartitionWindow, TimePartitions
from carrot.engine.task import Task, TaskIO, is_custom_task
from carrot.engine.templating import ParameterRenderer, ParameterTemplate, TemplateContext, TextBudget
from carrot.errors import ConfigError, collect_errors, prefix_location, raise_config_errors, suggest_name
from carrot.files import compute_digest
from carrot.load.warehouse.base import Warehouse
from carrot.load.warehouse.task import WarehouseTask
from carrot.pipeline.resources import create_warehouses_and_variables, resolve_params
from carrot.pipeline.schedules import create_partitions
from carrot.pipeline.task_registry import DUCKDB_TASK_ALIASES, TaskRegistry

# Stored asset identities include the output paths that this year's sample window gives, so it cannot change.
SAMPLE_YEAR = 2000


class UnresolvedTask(Task):
    """Represents a task that cannot be created until its parents have run. It declares no I/O, and never runs."""


class TaskSample(NamedTuple):
    """A task that was created from sample values, its I/O, and the record of the template variables that it used."""

    task: Task
    io: TaskIO
    template_context: TemplateContext


class AssetFactory:
    """Builds the graph of the declared assets and the given `omop_assets`. Invalid config raises `ConfigError`."""

    def __init__(
        self, config: GraphConfig, params: Mapping[str, str], omop_assets: list[Asset], context: Context
    ) -> None:
        self._config, self._omop_assets, self._context = config, omop_assets, context
        errors: list[str] = []
        budget = TextBudget()
        variables = resolve_params(config, params, budget, errors)
        self._warehouses = create_warehouses_and_variables(config, variables, budget, context.ledger, errors)
        keys = [*(asset.key for asset in omop_assets), *(entry.value.asset_key for entry in config.assets)]
        self._renderer = ParameterRenderer(variables, {key.replace("/", "_"): key for key in keys}, budget=budget)
        self._partitions = create_partitions(config, self._renderer, errors)
        self._registry = TaskRegistry(config, errors)
        # The assets of which each partition replaces every output, and those whose parameters vary by partition.
        self._overwriting_keys, self._varying_keys = set[str](), set[str]()
        # The files, other than the config, whose change may change the graph.
        self.definition_paths: list[Path] = self._registry.plugin_files
        raise_config_errors(errors)

    def build_graph(self) -> Graph:
        """Create all assets, and infer their dependencies."""
        errors: list[str] = []
        assets = []
        for entry in self._config.assets:
            with collect_errors(errors):
                assets.append(self._create_asset(entry, {}))
        raise_config_errors(errors)
        if self._omop_assets:
            assets = self._bind_to_omop_assets(assets)
        assets = [_apply_partition_merging(asset, assets, self._context) for asset in assets]
        assets = DependencyResolver(assets).resolve_dependencies()
        self._validate_overwritten_outputs(assets)
        return Graph(assets, self._warehouses)

    def _bind_to_omop_assets(self, assets: list[Asset]) -> list[Asset]:
        from carrot.pipeline.omop_views import OmopViewFactory

        views = OmopViewFactory(self._omop_assets, self._warehouses)
        outputs = {output for asset in assets for output in (*asset.io.creates, *asset.io.modifies)}
        # An asset that names a CDM table with no schema is created again, to read that table from the schema `omop`.
        assets = [
            self._create_asset(entry, schemas) if (schemas := views.get_default_schemas(asset, outputs)) else asset
            for entry, asset in zip(self._config.assets, assets, strict=True)
        ]
        return [*views.omop_assets, *views.create_view_assets(assets, self._context), *assets]

    def _create_asset(self, entry: Located[AssetConfig], default_schemas: dict[str, str]) -> Asset:
        config, partitions = entry.value, self._partitions.get(entry.value.asset_key)
        with prefix_location(entry.get_location("task_type")):
            task_class = self._registry.get_task_class(config.task_type)
            warehouse = self._select_warehouse(config, task_class)
        injected_fields = {"warehouse": warehouse, "default_schemas": default_schemas} if warehouse else {}
        factory = TaskFactory(entry, task_class, self._renderer, injected_fields)

        window = partitions.create_sample_window(SAMPLE_YEAR) if partitions else None
        task, io, usage = sample = self._create_sample(factory, window)
        if usage.referenced_parents:
            # A path or table that changes with the placeholder is named by a parent's metadata, and is not known yet.
            io = io.intersect(self._create_sample(factory, window, placeholder="other").io)
        io = replace(io, resource_kind=warehouse.dialect if warehouse else "")
        definition_files = list(task.get_definition_files())
        self.definition_paths += definition_files
        varies_by_run = partitions or definition_files or usage.referenced_parents or usage.uses_run_time
        reuses_output = partitions is not None and self._detect_and_record_reuse(factory, partitions, sample)
        return Asset(
            config.asset_key,
            task,
            identity=self._compute_identity(config.asset_key, io, warehouse),
            depends_on=tuple(dict.fromkeys((*config.depends_on, *usage.referenced_parents))),
            location=entry.get_location(),
            io=io,
            # A custom task may keep state, so each run gets a new instance.
            task_factory=factory.create_task if varies_by_run or is_custom_task(task_class) else None,
            code_version=get_code_version(task_class),
            custom_task_class=task_class if is_custom_task(task_class) else None,
            retry_policy=create_asset_retry_policy(config.retries),
            secrets=usage.secrets,
            partitions=partitions,
            reuses_output=reuses_output,
            task_type=config.task_type,
            description=config.description,
            group_name=config.group_name,
        )

    def _create_sample(
        self, factory: TaskFactory, window: PartitionWindow | None, placeholder: str = "unknown"
    ) -> TaskSample:
        template_context = TemplateContext(window=window, placeholder=placeholder)
        task = factory.create_task(template_context)
        with prefix_location(factory.entry.get_location()):
            try:
                return TaskSample(task, task.get_io(self._context), template_context)
            except Exception as error:
                if isinstance(error, ConfigError) or not is_custom_task(type(task)):
                    raise
                raise ConfigError(f"its `reads` or `writes` failed: {wrap_plugin_error(error, type(task))}") from None

    def _detect_and_record_reuse(self, factory: TaskFactory, partitions: TimePartitions, sample: TaskSample) -> bool:
        """Return whether two partitions write the same output, and record the asset if the second overwrites it."""
        key, context = factory.entry.value.asset_key, self._context
        distant_pair = [sample, self._create_sample(factory, partitions.create_sample_window(SAMPLE_YEAR + 1))]
        # An output name that holds only the year differs in `distant_pair`, but is shared by adjacent months.
        adjacent_pair = [
            self._create_sample(factory, window) for window in partitions.create_adjacent_sample_windows(SAMPLE_YEAR)
        ]
        for pair in (distant_pair, adjacent_pair):
            first, second = pair
            if set(first.io.creates).isdisjoint(second.io.creates):
                continue
            with prefix_location(factory.entry.get_location()):
                if first.task.get_parameters(context) != second.task.get_parameters(context):
                    self._varying_keys.add(key)
                elif pair is adjacent_pair:
                    # Both partitions write the same content, so nothing is lost.
                    return False
                can_keep_rows = first.io.modifies or first.task.can_append(context)
            if set(first.io.creates) == set(second.io.creates) and not can_keep_rows:
                self._overwriting_keys.add(key)
            return True
        return False

    def _validate_overwritten_outputs(self, assets: list[Asset]) -> None:
        """Raise `ConfigError` if only the last partition of an asset would have any effect."""
        consumed = {(parent_key, asset.partitions) for asset in assets for parent_key in asset.depends_on}
        errors = []
        for asset in assets:
            is_overwritten = asset.reuses_output and asset.key in self._overwriting_keys
            varies_by_partition = asset.key in self._varying_keys or asset.parents_to_restore
            if is_overwritten and varies_by_partition and (asset.key, asset.partitions) not in consumed:
                message = (
                    f"each partition of {asset.key} overwrites {asset.io.creates[0]}, and no asset of the same "
                    "partitions reads it, so only the last would remain. Put {{context.partition_key}} in that name, "
                    "add each partition's rows to a table with DELETE and INSERT, or remove the asset from "
                    "`partitions`."
                )
                errors.append(asset.prefix_location(message))
        raise_config_errors(errors)

    def _compute_identity(self, key: str, io: TaskIO, warehouse: Warehouse | None) -> str:
        """Return the asset's key in the ledger. This is a stored format."""
        ledger = self._context.ledger
        outputs = [output if isinstance(output, str) else ledger.get_relative_path(output) for output in io.creates]
        is_file_producer = any(isinstance(output, Path) for output in io.creates) and not (io.modifies or io.drops)
        digest = compute_digest(warehouse.identity if warehouse else "", outputs if is_file_producer else ())
        return f"asset {key} {digest[:16]}"

    def _select_warehouse(self, config: AssetConfig, task_class: type[Task]) -> Warehouse | None:
        if not issubclass(task_class, WarehouseTask):
            if config.checks or config.resource:
                raise ConfigError(
                    f"{config.task_type} creates no table through carrot, so it takes no `checks` or `resource`. Put "
                    "them on a `sql` asset that depends on it."
                )
            return None
        warehouses = self._warehouses
        if config.resource and config.resource not in warehouses:
            raise ConfigError(f"there is no resource '{config.resource}'. {suggest_name(config.resource, warehouses)}")
        if not config.resource and len(warehouses) > 1 and config.task_type not in DUCKDB_TASK_ALIASES:
            raise ConfigError("there are two warehouses. Add `resource: duckdb` or `resource: postgres`.")
        return warehouses[config.resource or min(warehouses)]


@dataclass(frozen=True)
class TaskFactory:
    """Creates the task of one asset, with its parameters rendered."""

    entry: Located[AssetConfig]
    task_class: type[Task]
    renderer: ParameterRenderer
    # The task's fields that carrot sets, and users may not.
    injected_fields: dict[str, Any]

    def create_task(self, template_context: TemplateContext) -> Task:
        """Return the task, or an `UnresolvedTask` if only placeholders keep the parameters from being valid."""
        config, is_sample = self.entry.value, template_context.get_parent_metadata is None
        # While the config loads, all assets share one budget. Each run has its own.
        budget = self.renderer.budget if is_sample else TextBudget()
        renderer = replace(self.renderer, template_context=template_context, budget=budget)
        errors: list[str] = []
        placeholder_fields: set[str | int] = set()

        def render_value(text: str, key_path: KeyPath) -> object:
            if self._is_rendered_by_task(key_path):
                return ParameterTemplate(text, renderer)
            if "{" not in text:
                return text
            with collect_errors(errors), prefix_location(self.entry.get_location(*key_path)):
                reference_count = len(template_context.referenced_parents)
                text = renderer.render_text(text)
                if is_sample and len(template_context.referenced_parents) > reference_count:
                    placeholder_fields.add(key_path[1])
            return text

        fields = _map_scalars(config.params, ("params",), render_value)
        if self.injected_fields:
            for name in fields.keys() & {*self.injected_fields, "checks"}:
                errors.append(f"{self.entry.get_location('params', name)}: '{name}' does not go under `params`.")
        if config.checks:
            fields["checks"] = _map_scalars(list(config.checks), ("checks",), render_value)
        raise_config_errors(errors)
        try:
            return self.task_class.model_validate(fields | self.injected_fields)
        except ValidationError as error:
            # A placeholder need not have its field's type.
            failures = [failure for failure in error.errors() if placeholder_fields.isdisjoint(failure["loc"][:1])]
        for failure in failures:
            key_path = failure["loc"] if failure["loc"][:1] == ("checks",) else ("params", *failure["loc"])
            errors.append(f"{self.entry.get_location(*key_path)}: {format_validation_error(failure, self.task_class)}")
        raise_config_errors(errors)
        return UnresolvedTask()

    def _is_rendered_by_task(self, key_path: KeyPath) -> bool:
        section, name, *nested_keys = key_path
        if section == "checks":
            return nested_keys == ["sql"]
        field = self.task_class.model_fields.get(str(name))
        return not nested_keys and field is not None and field.annotation is ParameterTemplate


def _map_scalars(value: Any, key_path: KeyPath, convert: Callable[[str, KeyPath], object]) -> Any:
    """Return the nested dicts and lists of `value` with `convert` applied to each scalar."""
    if isinstance(value, dict):
        return {key: _map_scalars(item, (*key_path, key), convert) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_scalars(item, (*key_path, index), convert) for index, item in enumerate(value)]
    return convert(value, key_path)


def _apply_partition_merging(asset: Asset, assets: list[Asset], context: Context) -> Asset:
    """Return `asset`, set to keep all its partitions in its table unless another asset uses that for staging."""
    task, tables = asset.task, set(asset.io.creates)
    if not (asset.reuses_output and isinstance(task, WarehouseTask) and task.can_merge_partitions):
        return asset

    def is_staging_consumer(other: Asset) -> bool:
        if not tables.isdisjoint((*other.io.modifies, *other.io.drops)):
            return True
        if other.partitions != asset.partitions:
            return False
        if not tables.isdisjoint(other.io.inputs):
            return True
        if asset.key not in other.depends_on:
            return False
        if isinstance(other.task, WarehouseTask):
            return other.task.reads(context) is None
        return other.task.can_open_database(task.warehouse.database_path)

    is_staging = any(map(is_staging_consumer, assets))
    return asset if is_staging else replace(asset, reuses_output=False, merges_partitions=True)
