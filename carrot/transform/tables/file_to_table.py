"""The task `file_to_table`, which loads files into a warehouse table.

DuckDB reads Parquet and JSON, whose values have types. carrot's own table reader reads all other formats, and infers
the types.
"""

from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from carrot.config.reader_defaults import READER_VERSION
from carrot.config.reader_options import FileOptions
from carrot.engine.context import Context, Outcome
from carrot.engine.ledger import Ledger
from carrot.engine.task import serialize_parameters
from carrot.errors import CarrotError
from carrot.files import compute_digest
from carrot.load.warehouse.base import translate_database_errors
from carrot.load.warehouse.checks import run_checks
from carrot.load.warehouse.task import TableAccess, TableVersions, WarehouseTask
from carrot.load.warehouse.transaction import Rollback, WarehouseTransaction, open_transaction
from carrot.sql.adapter import DUCKDB_TYPES, DatabaseAdapter, RecordBatches
from carrot.sql.duckdb_adapter import open_memory_database
from carrot.sql.identifiers import TableName, format_column_definitions, quote_identifier, quote_paths
from carrot.transform.tables.file_paths import JSON_EXTENSIONS, LocalFile, find_input_files, get_format_extension
from carrot.transform.tables.partition_merge import PartitionMerge, build_partition_condition

if TYPE_CHECKING:
    import pyarrow as pa

# A file's integers have 64 bits.
DUCKDB_TYPE_BY_FILE_TYPE = DUCKDB_TYPES | {"integer": DUCKDB_TYPES["bigint"]}
# With date formats that match nothing, DuckDB does not take a code such as 10-11-12 for a date.
JSON_OPTIONS_SQL = "sample_size = -1, dateformat = 'never %Y', timestampformat = 'never %Y'"


class FileToTableTask(WarehouseTask, FileOptions):
    """Replaces a table, or one partition's rows in it, with the rows of the files that a glob matches."""

    fingerprint_id = "FileToTable"
    is_invalidated_by_parents = False
    can_merge_partitions = True

    source_file_uri: LocalFile
    """The file to load, or a glob. The columns of several files are matched by name."""
    destination_table_id: str
    """The table to create or replace, as `table` or `schema.table`."""

    @property
    def _table(self) -> TableName:
        return self.resolve_table_name(self.destination_table_id)

    def get_table_access(self, ledger: Ledger) -> TableAccess:
        return TableAccess([self.source_file_uri], creates=[self._table])

    def get_reader_version(self) -> int:
        return READER_VERSION

    def get_definition(self, ledger: Ledger) -> object:
        # Stored fingerprints spell a tab as the config does.
        return serialize_parameters(self) | ({"separator": "tab"} if self.separator == "\t" else {})

    def inspect_inputs(self, context: Context, stale_paths: Collection[Path]) -> Outcome:
        return Outcome({"files": len(find_input_files(self.source_file_uri))})

    def get_result_version(self, context: Context) -> str:
        if not context.merges_partitions:
            return ""
        with self.warehouse.connect() as database:
            return self._compute_loaded_digest(database, context)

    def run(self, context: Context) -> Outcome:
        paths, table = find_input_files(self.source_file_uri), self._table
        is_intact = context.merges_partitions and TableVersions(self.warehouse, context).is_intact(table)
        checks = self.get_bound_checks(context.ledger)
        with open_transaction(self.warehouse, context, [table]) as transaction:
            transaction.raise_if_unmanaged(table)
            old_digest = self._compute_loaded_digest(transaction.database, context) if context.is_reload else None
            if context.merges_partitions:
                staging = table.create_staging_name()
                warnings = self._load_files(transaction, staging, paths)
                merge = PartitionMerge(transaction, table, staging, str(context.partition_key), self.columns, is_intact)
                row_count: int | None = merge.run()
                checks = [replace(check, staging_table=staging) if check.table == table else check for check in checks]
                warnings += run_checks(transaction, checks) + transaction.get_warnings()
                transaction.drop_relation(staging)
            else:
                reader_warnings = self._load_files(transaction, table, paths)
                row_count = transaction.record_created(table, compute_digest(self.get_definition(context.ledger)))
                warnings = run_checks(transaction, checks) + transaction.get_warnings() + reader_warnings
            # If a reload gives the same rows, the table keeps its version, and no dependent becomes stale.
            if old_digest and self._compute_loaded_digest(transaction.database, context) == old_digest:
                raise Rollback
        metadata = {"source_file_uri": str(self.source_file_uri), "destination_table_id": self.destination_table_id}
        return Outcome({**metadata, "row_count": row_count}, warnings=warnings)

    def _compute_loaded_digest(self, database: DatabaseAdapter, context: Context) -> str:
        if not context.merges_partitions:
            return database.compute_table_digest(self._table)
        condition = build_partition_condition(str(context.partition_key))
        return database.compute_query_digest(f"SELECT * FROM {self._table.sql} WHERE {condition}")

    def _load_files(self, transaction: WarehouseTransaction, table: TableName, paths: list[Path]) -> list[str]:
        """Create `table` from the files, and return the reader's warnings."""
        if select := self._build_duckdb_query(paths):
            with translate_database_errors(f"cannot load {self.source_file_uri}"):
                self._load_duckdb_query(transaction, table, select)
            return []
        from carrot.extract.typed_table import open_typed_table

        def load_batches(data_types: dict[str, str], schema: pa.Schema, batches: RecordBatches) -> None:
            duckdb_types = map(DUCKDB_TYPE_BY_FILE_TYPE.__getitem__, data_types.values())
            _create_table(transaction, table, schema, duckdb_types, batches)

        reader = open_typed_table(paths, self)
        reader.read_into(load_batches)
        return reader.warnings

    def _build_duckdb_query(self, paths: list[Path]) -> str | None:
        """Return the DuckDB query that reads `paths` if they are all Parquet files or all JSON files."""
        if any(map(Path.is_dir, paths)):
            return None
        extensions = set(map(get_format_extension, paths))
        arguments = f"{quote_paths(paths)}, union_by_name = true, hive_partitioning = false"
        if extensions == {".parquet"}:
            from carrot.extract.readers.binary.columnar import check_parquet_size

            for path in paths:
                check_parquet_size(path)
            from_sql = f"read_parquet({arguments})"
        elif extensions.issubset(JSON_EXTENSIONS):
            from_sql = f"read_json({arguments}, {JSON_OPTIONS_SQL})"
        elif extensions.isdisjoint(JSON_EXTENSIONS):
            return None
        else:
            raise CarrotError(f"{self.source_file_uri} matches JSON and other files. Narrow it.")
        casts = ", ".join(
            f"CAST({quote_identifier(name)} AS {DUCKDB_TYPE_BY_FILE_TYPE[data_type]}) AS {quote_identifier(name)}"
            for name, data_type in self.columns.items()
        )
        return f"SELECT * REPLACE ({casts}) FROM {from_sql}" if casts else f"SELECT * FROM {from_sql}"

    def _load_duckdb_query(self, transaction: WarehouseTransaction, table: TableName, select: str) -> None:
        """Create `table` from `select`. For an engine that cannot read files, a temporary DuckDB runs the query."""
        if (database := transaction.database).can_access_files:
            transaction.create_table(table, f"AS {select}")
            return
        import pyarrow as pa

        with open_memory_database(self.warehouse.create_temporary_path()) as duckdb:
            types = dict(duckdb.describe_columns(select))
            expressions = (database.build_import_expression(quote_identifier(name), types[name]) for name in types)
            batches = duckdb.stream_query(f"SELECT {', '.join(expressions)} FROM ({select})")
            _create_table(transaction, table, pa.schema((name, pa.null()) for name in types), types.values(), batches)


def _create_table(
    transaction: WarehouseTransaction, table: TableName, schema: pa.Schema, types: Iterable[str], batches: RecordBatches
) -> None:
    """Create `table` from `batches`. `types` has the DuckDB type of each column of `schema`."""
    import pyarrow as pa

    database = transaction.database
    names = list(map(database.normalize_column_name, schema.names))
    body = format_column_definitions(zip(names, map(database.translate_duckdb_type, types), strict=True))
    renamed_schema = pa.schema(zip(names, schema.types, strict=True))
    transaction.create_table(table, body, partial(database.insert_batches, schema=renamed_schema, batches=batches))
