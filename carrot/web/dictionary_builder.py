"""Builds the data dictionary from an asset graph, and from the schemas of the warehouse tables that already exist.

The lineage modules for OMOP, SQL and models are imported only when an asset needs them, since they load slowly.
"""

import logging
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from carrot.engine.context import Context
from carrot.engine.fingerprint import create_step_task
from carrot.engine.graph import Asset, Graph
from carrot.engine.ledger import RunRecord
from carrot.engine.planner import BuildRequest, BuildStep, plan_steps
from carrot.engine.task import Task
from carrot.engine.templating import redact_secrets
from carrot.errors import CarrotError
from carrot.extract.download import BaseDownloadTask
from carrot.extract.urls import redact_url
from carrot.load.warehouse.base import Warehouse
from carrot.load.warehouse.task import WarehouseTask
from carrot.omop.table_specs import get_table_specs
from carrot.omop.task import OmopTask
from carrot.omop.warehouse_table import OMOP_SCHEMA, OmopTableTask
from carrot.sql.identifiers import TableName
from carrot.transform.climate.task import ZonalStatistics
from carrot.transform.datasets.tasks import GrapherTask, SnapshotTask, StepTask
from carrot.transform.datasets.uris import StepUri
from carrot.transform.models.task import ModelTask
from carrot.transform.open_data.task import OpenDataTask
from carrot.transform.tables.file_to_table import FileToTableTask
from carrot.transform.tables.sql_task import SqlTask
from carrot.transform.tables.table_to_file import TableToFileTask
from carrot.web.data_dictionary import DataDictionary, TableEntry, WarehouseNamespace
from carrot.web.lineage.datasets import add_dataset_lineage, build_dataset_charts, get_or_add_dataset_tables
from carrot.web.lineage.zonal_statistics import add_zonal_lineage, try_build_area_map

if TYPE_CHECKING:
    from carrot.web.area_map import AreaMap
    from carrot.web.charts import Chart

log = logging.getLogger(__name__)


class DictionaryBuilder:
    """A builder visits each asset in dependency order, and collects its entries, maps and charts."""

    def __init__(self, graph: Graph, context: Context) -> None:
        self._graph, self._context = graph, context
        secrets = {value: template for asset in graph.sorted_assets for value, template in asset.secrets.items()}
        self._dictionary = DataDictionary(partial(redact_secrets, secrets=secrets))
        warehouses = [resource for resource in graph.resources.values() if isinstance(resource, Warehouse)]
        self._namespace_by_dialect = {
            warehouse.dialect: WarehouseNamespace(self._dictionary, warehouse, len(warehouses) == 1)
            for warehouse in warehouses
        }
        self._unreachable_dialects: set[str] = set()
        # Both are keyed by the name of the entry that they illustrate, and are filled by `populate_dictionary`.
        self.maps: dict[str, AreaMap] = {}
        self.charts: dict[str, list[Chart]] = {}

    def populate_dictionary(self) -> DataDictionary:
        """Return the dictionary of all assets. A partitioned asset is described by its newest partition."""
        last_steps = {step.asset.key: step for step in plan_steps(self._graph, BuildRequest())}
        for asset in self._graph.sorted_assets:
            task, last_run = self._render_task(asset, last_steps.get(asset.key))
            if isinstance(task, OmopTableTask):
                # Its table is an alias of an entry of the OMOP output.
                continue
            if isinstance(task, OmopTask):
                self._add_omop_output(asset, task)
            elif isinstance(task, SnapshotTask | StepTask):
                dependencies = task.needs if isinstance(task, StepTask) else ()
                add_dataset_lineage(task.step_uri, list(map(StepUri.parse, dependencies)), self._dictionary)
                self.charts |= build_dataset_charts(task.step_uri)
            elif isinstance(task, WarehouseTask):
                self._add_warehouse_tables(asset, task, self._namespace_by_dialect[task.warehouse.dialect])
            elif asset.policy.has_exact_io:
                self._add_output_files(asset, task)
                if isinstance(task, ZonalStatistics):
                    self._add_zonal_result(task, last_run)
        self._redact_entries()
        self._dictionary.copy_descriptions()
        return self._dictionary

    def _render_task(self, asset: Asset, step: BuildStep | None) -> tuple[Task, RunRecord | None]:
        """Return the task with its parameters rendered as in the last run of `step`, and that run's record.

        If the parameters cannot be rendered or resolved yet, return the asset's unrendered task.
        """
        last_run = None
        with suppress(CarrotError):
            if step:
                last_run = self._context.ledger.get_last_run(step.identity)
                task, _ = create_step_task(step, self._context, last_run.run_timestamp if last_run else 0)
                task.get_parameters(self._context)
                return task, last_run
        return asset.task, last_run

    def _add_omop_output(self, asset: Asset, task: OmopTask) -> None:
        """Add the output's CDM tables, with aliases for the names by which SQL in each warehouse refers to them."""
        from carrot.web.lineage.omop import OmopLineage

        OmopLineage(task, asset.key, self._dictionary).add_to_dictionary()
        for namespace in self._namespace_by_dialect.values():
            for spec in get_table_specs(task.options.cdm_version).values():
                target_name = task.target.locate_table(namespace.warehouse.identity, spec)
                default_name = (OMOP_SCHEMA, spec.name) if asset.key == OMOP_SCHEMA else None
                for name in filter(None, (target_name, default_name)):
                    self._dictionary.aliases[namespace.get_entry_name(TableName(*name))] = f"{asset.key}.{spec.name}"

    def _add_output_files(self, asset: Asset, task: Task) -> None:
        """Add each file that `task` creates, as derived from all its input files."""
        task_io = task.get_io(self._context)
        input_paths = [path for path in task_io.inputs if isinstance(path, Path)]
        for output_path in (path for path in task_io.creates if isinstance(path, Path)):
            file = self._dictionary.get_or_add_file(output_path)
            _record_producer(file, asset)
            file.reference = redact_url(task.url) if isinstance(task, BaseDownloadTask) else ""
            for input_path in input_paths:
                file.add_dependency(self._dictionary.get_or_add_file(input_path))

    def _add_zonal_result(self, task: ZonalStatistics, last_run: RunRecord | None) -> None:
        units = last_run.outcome.get("metadata", {}).get("units", {}) if last_run else {}
        add_zonal_lineage(task, self._dictionary, units)
        if task.map and task.destination_file_path.is_file() and (area_map := try_build_area_map(task, units)):
            self.maps[self._dictionary.get_or_add_file(task.destination_file_path).name] = area_map

    def _add_warehouse_tables(self, asset: Asset, task: WarehouseTask, namespace: WarehouseNamespace) -> None:
        from carrot.web.lineage.models import add_model_lineage
        from carrot.web.lineage.sql import ScriptLineage, add_open_data_lineage

        dictionary, ledger = self._dictionary, self._context.ledger
        access = task.get_table_access(ledger)
        if isinstance(task, ModelTask):
            output_names = task.get_plan(ledger).public_tables
        else:
            output_names = [*access.creates, *access.modifies, *access.shared_tables]
        for name in (*access.reads, *output_names):
            self._add_schema_columns(name, namespace)
        match task:
            case FileToTableTask():
                table = namespace.get_or_add_table(output_names[0])
                file = dictionary.get_or_add_file(task.source_file_uri)
                dictionary.inherit_columns(table, file)
                for column in table.columns.values():
                    column.add_sources([dictionary.get_or_add_key(file, column.name)])
            case TableToFileTask():
                file = dictionary.get_or_add_file(task.destination_file_uri)
                dictionary.inherit_columns(file, namespace.get_or_add_table(access.reads[0]))
            case SqlTask():
                ScriptLineage(task.get_script(ledger), namespace, asset.key).add_to_dictionary()
            case ModelTask():
                add_model_lineage(task, namespace)
            case GrapherTask():
                for source in get_or_add_dataset_tables(StepUri.parse(task.uri), dictionary):
                    for name in output_names:
                        namespace.get_or_add_table(name).add_dependency(source)
            case OpenDataTask():
                add_open_data_lineage(task, namespace, ledger, asset.key)
        output_tables = list(map(namespace.get_or_add_table, output_names))
        for entry in (*output_tables, *map(dictionary.get_or_add_file, access.output_files)):
            _record_producer(entry, asset)

    def _add_schema_columns(self, name: TableName, namespace: WarehouseNamespace) -> None:
        """Add the table `name`, with the columns and types that it has in the warehouse if it exists there."""
        warehouse, table = namespace.warehouse, namespace.get_or_add_table(name)
        if table.columns or warehouse.dialect in self._unreachable_dialects:
            return
        try:
            if qualified_name := warehouse.get_catalog(self._context.ledger).resolve_name(name):
                with warehouse.connect() as database:
                    for column_name, data_type in database.get_columns(qualified_name):
                        self._dictionary.get_or_add_column(table, column_name).data_type = data_type.upper()
        except CarrotError as error:
            log.warning("Cannot read table schemas, so the docs list only the columns named in the config. %s", error)
            self._unreachable_dialects.add(warehouse.dialect)

    def _redact_entries(self) -> None:
        """Remove secrets from SQL, references and expressions. File and column names are redacted when added."""
        redact = self._dictionary.redact_secrets
        for table in self._dictionary.tables.values():
            table.sql_statements, table.reference = list(map(redact, table.sql_statements)), redact(table.reference)
            for column in table.columns.values():
                column.expression = redact(column.expression)


def _record_producer(table: TableEntry, asset: Asset) -> None:
    table.asset_keys.append(asset.key)
    table.description = table.description or asset.description or ""
