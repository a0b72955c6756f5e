"""Defines the task that makes one table of an OMOP output readable in a warehouse, as `omop.<table>`."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Annotated

from pydantic import ConfigDict, Field

from carrot.engine.cancellation import raise_if_cancelled
from carrot.engine.context import Context, Outcome
from carrot.engine.ledger import Ledger
from carrot.engine.stored_models import stored_as
from carrot.errors import CarrotError
from carrot.files import restrict_to_owner
from carrot.load.table_spec import ColumnSpec, TableSpec
from carrot.load.target import TableView, Target
from carrot.load.warehouse.task import TableAccess, WarehouseTask
from carrot.load.warehouse.transaction import WarehouseTransaction, open_transaction
from carrot.sql.identifiers import TableName, format_column_definitions

OMOP_SCHEMA = "omop"


class OmopTableTask(WarehouseTask):
    """Creates `omop.<table>`: a view if `target` is in the warehouse's database, and otherwise a copy."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)
    fingerprint_id = "OmopTable"
    runs_alone = True

    target: Target = Field(exclude=True)
    spec: Annotated[TableSpec, stored_as("spec")]

    @property
    def name(self) -> TableName:
        return TableName(OMOP_SCHEMA, self.spec.name)

    def get_table_access(self, ledger: Ledger) -> TableAccess:
        return TableAccess(creates=[self.name])

    def lock_output(self, context: Context) -> AbstractContextManager[object]:
        # The file is restricted here because every run takes the lock, even one that has nothing to copy.
        if self.warehouse.database_path:
            restrict_to_owner(self.warehouse.database_path)
        return super().lock_output(context)

    def run(self, context: Context) -> Outcome:
        location = self.target.locate_table(self.warehouse.identity, self.spec)
        with open_transaction(self.warehouse, context, [self.name]) as transaction:
            transaction.raise_if_unmanaged(self.name)
            if not location:
                with self.target.lock_and_recover_output():
                    self._copy_table(self.target.create_reader().get_view(self.spec), transaction)
            elif transaction.catalog.get_relation(source := transaction.database.normalize_name(TableName(*location))):
                self._create_view(source, transaction)
            else:
                self._copy_table(None, transaction)
            row_count = transaction.record_created(self.name, "", task_state={"output": self.target.identity})
        return Outcome({} if row_count is None else {"row_count": row_count})

    def _create_view(self, source: TableName, transaction: WarehouseTransaction) -> None:
        definition = f"VIEW {self.name.sql} AS SELECT * FROM {source.sql}"
        if (existing := transaction.catalog.get_relation(self.name)) and existing.relation_type == "view":
            transaction.query(f"CREATE OR REPLACE {definition}")
        else:
            with transaction.replace_relation(self.name):
                transaction.query(f"CREATE {definition}")
        transaction.refresh_catalog()

    def _copy_table(self, view: TableView | None, transaction: WarehouseTransaction) -> None:
        """Create the table with the rows of `view`. It is empty if `view` is None."""
        import pyarrow as pa

        from carrot.load.formats.scanner import SCANNED_TYPES

        columns = [ColumnSpec(column.name.lower(), column.data_type) for column in self.spec.columns]
        present_columns = [column for column in columns if view and column.name in view.column_names]
        schema = pa.schema((column.name, SCANNED_TYPES[column.data_type]) for column in present_columns)

        def read_batches() -> Iterator[pa.RecordBatch]:
            for scan_task in view.scan_tasks if view else ():
                for batch in scan_task.read_batches(present_columns):
                    raise_if_cancelled()
                    try:
                        yield batch.select(schema.names).cast(schema)
                    except pa.ArrowException:
                        raise CarrotError(
                            f"{self.spec.name} in {self.target.display_name} has a value that is not of its column's "
                            "type. Run `quality` to find the column."
                        ) from None

        def insert_rows(table: str) -> None:
            if present_columns:
                transaction.database.insert_batches(table, schema, read_batches())

        transaction.database.restrict_file_access()
        sql_types = ((column.name, transaction.database.to_sql_type(column.data_type)) for column in columns)
        transaction.create_table(self.name, format_column_definitions(sql_types), insert_rows)
