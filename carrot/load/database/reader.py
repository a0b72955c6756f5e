"""Reads published rows back from a database target."""

from collections.abc import Collection, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING
from uuid import uuid4

from carrot.files import create_private_directory
from carrot.load.database.schema import DatabaseSchema
from carrot.load.id_ranges import IdRangeSet
from carrot.load.reconciliation import TableState
from carrot.load.table_spec import ColumnSpec, TableSpec
from carrot.load.target import ScanTask, TableView, TargetReader
from carrot.sql.identifiers import quote_identifier

if TYPE_CHECKING:
    import polars as pl
    import pyarrow as pa


class DatabaseReader(TargetReader):
    """Reads the tables of `schema`. Its exports go to `scratch_directory`, which the target deletes on unlocking."""

    def __init__(self, schema: DatabaseSchema, display_name: str, scratch_directory: Path) -> None:
        self.display_name, self.recovery_metadata = display_name, schema.manifest.recovery_metadata
        self._schema, self._scratch_directory = schema, scratch_directory

    def list_tables(self) -> set[str]:
        return {spec.name for spec, _ in self._schema.list_loaded_tables() if not spec.is_reference}

    def accepts_table(self, table_name: str) -> bool:
        spec, name = self._schema.specs.get(table_name), self._schema.get_physical_name(table_name)
        if not spec or spec.is_reference:
            return False
        return bool(spec.integer_key_column) or spec.is_link_table or not self._schema.has_external_rows(spec, name)

    def count_rows(self, table_name: str) -> int:
        spec, name = self._schema.specs[table_name], self._schema.get_physical_name(table_name)
        if spec.integer_key_column:
            return self._schema.get_table_state(spec).count_owned_rows()
        if spec.is_link_table:
            from carrot.load.database.links import LinkTable

            return LinkTable(self._schema, spec, name).count_owned_rows()
        return self._schema.count_rows(spec, name) if name in self._schema.manifest.tables else 0

    def is_altered(self, table_name: str) -> bool:
        spec = self._schema.specs[table_name]
        state = self._schema.get_table_state(spec) if spec.integer_key_column or spec.is_link_table else None
        return bool(state and (state.invalid_ids or state.is_modified))

    def get_external_ids(self, table_name: str) -> IdRangeSet:
        if (spec := self._schema.specs[table_name]).is_private:
            return IdRangeSet()
        self._schema.validate_columns(spec)
        return self._schema.get_table_state(spec).external_ids

    def read_unrecorded_rows(self, table_name: str) -> pl.DataFrame | None:
        state = self._schema.get_table_state(self._schema.specs[table_name])
        return self._read_text_rows(state, state.external_ids).collect() if state.external_ids else None

    def read_rows(self, table_name: str, source_labels: Collection[str] | None = None) -> pl.LazyFrame:
        for spec, name in self._schema.list_loaded_tables():
            if spec.name == table_name:
                state = self._schema.get_table_state(spec, name)
                chunks = state.loaded_table.chunks
                if source_labels is not None:
                    chunks = [chunk for chunk in chunks if chunk.source_label in source_labels]
                ids = IdRangeSet.union_all(chunk.ids for chunk in chunks)
                if not ids & state.invalid_ids:
                    return self._read_text_rows(state, ids)
        raise self.create_recovery_error(table_name)

    def get_view(self, spec: TableSpec) -> TableView | None:
        schema = self._schema
        if not schema.has_table(spec, name := schema.get_physical_name(spec.name)):
            return None
        read_batches = partial(self._scan_table, schema.get_qualified_name(spec, name))
        row_count = len(schema.manifest.tables[name].ids) if name in schema.manifest.tables else 0
        scan_tasks = [ScanTask(row_count * len(spec.columns), read_batches)] if schema.has_rows(spec, name) else []
        return TableView(schema.get_column_names(spec, name), scan_tasks)

    def _scan_table(self, table_sql: str, columns: Sequence[ColumnSpec]) -> Iterator[pa.RecordBatch]:
        from carrot.load.formats.scanner import scan_file

        # The aliases fix the letter case of the names in an engine that ignores it.
        names = (quote_identifier(column.name) for column in columns)
        select = f"SELECT {', '.join(f'{name} AS {name}' for name in names)} FROM {table_sql}"
        parse_csv = partial(scan_file, separator=",", columns=columns)
        yield from self._schema.database.read_batches(select, self._create_scratch_path, parse_csv)

    def _read_text_rows(self, state: TableState, ids: IdRangeSet) -> pl.LazyFrame:
        import polars as pl

        names = [column.name for column in state.spec.columns]
        columns_sql = ", ".join(f"{quote_identifier(name.lower())} AS {quote_identifier(name)}" for name in names)
        frames = [pl.LazyFrame(schema=dict.fromkeys(names, pl.String))]
        for condition in state.build_conditions(ids):
            select = f"SELECT {columns_sql} FROM {state.table_sql} WHERE {condition} ORDER BY {state.key_sql}"
            self._schema.database.export_csv(select, path := self._create_scratch_path())
            frames.append(pl.scan_csv(path, infer_schema=False, glob=False))
        return pl.concat(frames)

    def _create_scratch_path(self) -> Path:
        return create_private_directory(self._scratch_directory) / f"{uuid4().hex}.csv"
