"""Turns the config's `params` and `resources` into template variables and warehouses."""

from collections.abc import Mapping
from functools import partial

from carrot.config.assets import (
    UNSUPPORTED_RESOURCES,
    DuckDbParams,
    GraphConfig,
    Located,
    PostgresParams,
    ResourceConfig,
)
from carrot.config.base import ConfigReader
from carrot.config.connections import POSTGRES_URL_PATTERN, IniSection
from carrot.engine.ledger import Ledger
from carrot.engine.templating import ParameterRenderer, TemplateValue, TextBudget
from carrot.errors import ConfigError, collect_errors, prefix_location, raise_config_errors, suggest_name
from carrot.load.warehouse.base import Warehouse
from carrot.load.warehouse.connections import EmbeddedWarehouse, ServerWarehouse
from carrot.sql.duckdb_adapter import DuckDbAdapter

RESOURCE_KINDS = ("duckdb", "postgres")

# By qualified name, such as `params.year`.
type Variables = dict[str, TemplateValue]


def resolve_params(
    config: GraphConfig, overrides: Mapping[str, str], budget: TextBudget, errors: list[str]
) -> Variables:
    """Return a variable for each param, and append to `errors`. A param may use the params above it."""
    for name in sorted(overrides.keys() - config.params.keys()):
        errors.append(f"--param {name} is not under `params`. {suggest_name(name, config.params)}")
    variables: Variables = {}
    for name, param in config.params.items():
        text = overrides.get(name, "")
        if name not in overrides:
            with collect_errors(errors), prefix_location(param.get_location()):
                text = _render_constant(param.value, variables, budget)
        variables[f"params.{name}"] = TemplateValue(text, is_secret=param.key_path in param.file.interpolated_paths)
    return variables


def create_warehouses_and_variables(
    config: GraphConfig, variables: Variables, budget: TextBudget, ledger: Ledger, errors: list[str]
) -> dict[str, Warehouse]:
    """Return the warehouses by `resource_kind`, add their params to `variables`, and append to `errors`."""
    warehouses: dict[str, Warehouse] = {}
    for entry in config.resources:
        with collect_errors(errors):
            if (resource_kind := entry.value.resource_kind) in warehouses:
                raise ConfigError(f"{entry.get_location()}: there are two {resource_kind} resources. Keep one.")
            warehouses[resource_kind] = _create_warehouse_and_variables(entry, variables, budget, ledger)
    if not warehouses:
        warehouses["duckdb"] = _create_duckdb_warehouse(DuckDbParams(), ledger)
    if "duckdb" in warehouses:
        variables["resource.duckdb.database_path"] = TemplateValue(str(warehouses["duckdb"].database_path))
    return warehouses


def _render_constant(text: str, variables: Variables, budget: TextBudget) -> str:
    renderer = ParameterRenderer(variables, expands_environment=False, budget=budget)
    rendered_text = renderer.render_text(text)
    if renderer.template_context.uses_run_time:
        raise ConfigError("a template variable for the time of a run may be used only in an asset's `params`.")
    return rendered_text


def _create_warehouse_and_variables(
    entry: Located[ResourceConfig], variables: Variables, budget: TextBudget, ledger: Ledger
) -> Warehouse:
    resource_kind, reader = entry.value.resource_kind, ConfigReader(entry.file)
    with prefix_location(entry.get_location()):
        if hint := UNSUPPORTED_RESOURCES.get(resource_kind):
            raise ConfigError(f"the resource '{resource_kind}' is not supported. {hint}")
        if resource_kind not in RESOURCE_KINDS:
            raise ConfigError(f"unknown resource_kind '{resource_kind}'. {suggest_name(resource_kind, RESOURCE_KINDS)}")
        values = {name: _render_constant(text, variables, budget) for name, text in entry.value.params.items()}
    for name, text in values.items():
        variables[f"resource.{resource_kind}.{name}"] = TemplateValue(text, is_secret=name == "url")
    params_class = DuckDbParams if resource_kind == "duckdb" else PostgresParams
    params = reader.parse_model(params_class, values, (*entry.key_path, "params"))
    raise_config_errors(reader.errors)
    if isinstance(params, DuckDbParams):
        return _create_duckdb_warehouse(params, ledger)
    from carrot.sql.postgres_adapter import PostgresAdapter
    from carrot.sql.postgres_parameters import parse_connection_url, read_ini_parameters

    assert isinstance(params, PostgresParams)
    with prefix_location(entry.get_location("params")):
        if params.connection_name:
            section = IniSection(ini=params.ini, connection_name=params.connection_name)
            return ServerWarehouse(partial(PostgresAdapter, read_ini_parameters(section)), ledger)
        if not POSTGRES_URL_PATTERN.match(url := str(params.url).strip()):
            raise ConfigError("`url` must start with postgresql://.")
        parameters = parse_connection_url(POSTGRES_URL_PATTERN.sub("postgresql://", url, 1))
        return ServerWarehouse(partial(PostgresAdapter, parameters), ledger)


def _create_duckdb_warehouse(params: DuckDbParams, ledger: Ledger) -> Warehouse:
    return EmbeddedWarehouse(DuckDbAdapter(params.database_path, memory_limit=params.memory_limit), ledger)
