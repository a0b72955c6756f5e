"""Lets SQL assets read the OMOP output as `omop.<table>`, whichever target holds it."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

from carrot.engine.context import Context
from carrot.engine.graph import Asset
from carrot.engine.retries import create_asset_retry_policy
from carrot.engine.task import DataReference, Task, TaskIO
from carrot.files import compute_digest
from carrot.load.warehouse.base import Warehouse
from carrot.omop.table_specs import get_table_specs
from carrot.omop.task import OmopTask
from carrot.omop.warehouse_table import OMOP_SCHEMA, OmopTableTask
from carrot.sql.identifiers import TableName

OMOP_ASSET_KEY = "omop"


class OmopViewFactory:
    """Connects the assets of `transform.data` to the declared assets."""

    def __init__(self, omop_assets: list[Asset], warehouses: Mapping[str, Warehouse]) -> None:
        self._warehouses = warehouses
        # With `io` set, so that dependencies on them can be inferred.
        self.omop_assets = [replace(asset, io=self._get_io(asset.task)) for asset in omop_assets]
        # With several outputs, no asset has the key `omop`, and there are no views.
        self._output_asset = next((asset for asset in omop_assets if asset.key == OMOP_ASSET_KEY), None)
        task = self._output_asset.task if self._output_asset else None
        self._specs = get_table_specs(task.options.cdm_version) if isinstance(task, OmopTask) else {}

    def get_default_schemas(self, asset: Asset, outputs: Collection[DataReference]) -> dict[str, str]:
        """Map each CDM table that `asset` reads with no schema to `omop`, unless it is among the assets' `outputs`."""
        warehouse = self._warehouses.get(asset.io.resource_kind)
        if not warehouse or OMOP_ASSET_KEY not in asset.depends_on:
            return {}
        labels = {name: warehouse.get_table_label(TableName("", name)) for name in self._specs}
        return {
            name: OMOP_SCHEMA for name, label in labels.items() if label in asset.io.inputs and label not in outputs
        }

    def create_view_assets(self, assets: list[Asset], context: Context) -> Iterator[Asset]:
        """Yield an asset for each table of the schema `omop` that `assets` read and that no asset creates."""
        missing_inputs = {reference for asset in assets for reference in asset.io.inputs}
        missing_inputs -= {reference for asset in (*self.omop_assets, *assets) for reference in asset.io.creates}
        for warehouse in self._warehouses.values():
            key_prefix = f"{OMOP_ASSET_KEY}/{warehouse.dialect}" if len(self._warehouses) > 1 else OMOP_ASSET_KEY
            for spec in self._specs.values():
                if warehouse.get_table_label(TableName(OMOP_SCHEMA, spec.name)) not in missing_inputs:
                    continue
                assert self._output_asset and isinstance(self._output_asset.task, OmopTask)
                task = OmopTableTask(warehouse=warehouse, target=self._output_asset.task.target, spec=spec)
                yield Asset(
                    key := f"{key_prefix}/{spec.name}",
                    task,
                    identity=f"asset {key} {compute_digest(warehouse.identity)[:16]}",
                    depends_on=(OMOP_ASSET_KEY,),
                    location=self._output_asset.location,
                    io=replace(task.get_io(context), resource_kind=warehouse.dialect),
                    code_version=task.fingerprint_id,
                    retry_policy=create_asset_retry_policy(),
                    task_type="omop_table",
                    description="",
                    group_name="",
                )

    def _get_io(self, task: Task) -> TaskIO:
        """Return the task's paths, and the tables that it loads directly into a warehouse."""
        tables = []
        if isinstance(task, OmopTask):
            for warehouse in self._warehouses.values():
                for spec in get_table_specs(task.options.cdm_version).values():
                    if schema_and_name := task.target.locate_table(warehouse.identity, spec):
                        tables.append(warehouse.get_table_label(TableName(*schema_and_name)))
        return TaskIO(list(task.get_watched_paths()), [*task.writes(), *tables])
