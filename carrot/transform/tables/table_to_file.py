"""The task `table_to_file`, which exports a warehouse table. DuckDB writes the file, whatever the engine."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from pathlib import Path
from typing import BinaryIO

from pydantic import field_validator

from carrot.engine.context import Context, Outcome
from carrot.engine.ledger import Ledger
from carrot.engine.managed_files import RecordedFile
from carrot.errors import CarrotError, suggest_name
from carrot.files import compute_digest
from carrot.load.formats.gzip_writer import write_blocks
from carrot.load.warehouse.task import TableAccess, WarehouseTask
from carrot.load.warehouse.transaction import open_transaction
from carrot.sql.identifiers import quote_literal
from carrot.transform.tables.file_paths import JSON_EXTENSIONS, LocalFile, get_format_extension

COPY_OPTIONS_BY_EXTENSION = {
    ".csv": "FORMAT csv, HEADER",
    ".tsv": "FORMAT csv, HEADER, DELIMITER '\t'",
    ".parquet": "FORMAT parquet",
    **dict.fromkeys(JSON_EXTENSIONS, "FORMAT json"),
}
BLOCK_BYTES = 4 << 20


class TableToFileTask(WarehouseTask):
    """Exports a table or view, in the format that the file's extension names."""

    fingerprint_id = "TableToFile"

    source_table_id: str
    """The table or view to export, as `table` or `schema.table`."""
    destination_file_uri: LocalFile
    """The file to write: `.csv`, `.tsv`, `.json`, `.jsonl`, `.ndjson` or `.parquet`. Add `.gz` to compress any but
    Parquet."""

    @field_validator("destination_file_uri")
    @classmethod
    def _validate_extension(cls, path: Path) -> Path:
        if get_format_extension(path) not in COPY_OPTIONS_BY_EXTENSION or path.name.lower().endswith(".parquet.gz"):
            raise ValueError(f"must end in one of {', '.join(COPY_OPTIONS_BY_EXTENSION)}. Text may add .gz")
        return path

    def get_table_access(self, ledger: Ledger) -> TableAccess:
        table = self.resolve_table_name(self.source_table_id, is_read=True)
        return TableAccess(reads=[table], output_files=[self.destination_file_uri], default_check_tables=[table])

    def writes(self) -> Iterable[Path]:
        return [self.destination_file_uri]

    def run(self, context: Context) -> Outcome:
        path, warehouse = self.destination_file_uri, self.warehouse
        name = self.resolve_table_name(self.source_table_id, is_read=True)
        catalog = warehouse.get_catalog(context.ledger)
        if not (table := catalog.resolve_name(name)):
            names = [key.replace('"', "").removeprefix(f"{catalog.search_path[0]}.") for key in catalog.relations]
            raise CarrotError(f"{warehouse.display_name} has no table {name}. {suggest_name(str(name), names)}")
        options = f"{COPY_OPTIONS_BY_EXTENSION[get_format_extension(path)]}, USE_TMP_FILE false"
        metadata = {"source_table_id": self.source_table_id, "destination_file_uri": str(path)}
        with open_transaction(warehouse, context, None) as transaction:
            outcome = self.check_and_build_outcome(transaction, context, metadata)
            source = transaction.database.open_in_duckdb(table, warehouse.create_temporary_path, "csv" in options)
            with (
                source as (duckdb, from_sql),
                RecordedFile(path, context.ledger).open_replacement() as file,
                self._stage_and_compress(file, context.ledger) as output_path,
            ):
                [(row_count,)] = duckdb.query(f"COPY (FROM {from_sql}) TO {quote_literal(output_path)} ({options})")
        outcome.metadata["row_count"] = row_count
        return outcome

    @contextmanager
    def _stage_and_compress(self, file: BinaryIO, ledger: Ledger) -> Iterator[str]:
        """Yield the path for DuckDB to write. For `.gz`, compress that into `file`, ten times faster than DuckDB."""
        if (path := self.destination_file_uri).suffix.lower() != ".gz":
            yield file.name
            return
        scratch_directory = ledger.create_subdirectory(ledger.directory / "scratch")
        uncompressed_path = scratch_directory / compute_digest(ledger.get_relative_path(path))
        try:
            yield str(uncompressed_path)
            with uncompressed_path.open("rb") as source:
                # Even an empty file needs one gzip stream.
                blocks = chain([source.read(BLOCK_BYTES)], iter(partial(source.read, BLOCK_BYTES), b""))
                write_blocks(file, blocks, compress=True)
        finally:
            uncompressed_path.unlink(missing_ok=True)
