"""Tracks carrot's rows in a link table, `fact_relationship`, which has no key and which other loaders may share.

The table `carrot_links` has a copy of each of carrot's rows, with an integer key. The manifest records those keys by
chunk, as for any other table. A row of the link table is carrot's if it equals one of the copies.
"""

import logging
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa

from carrot.config.omop import MAX_CDM_ID
from carrot.load.database.rows import STAGING_TABLE, delete_ids, insert_rows
from carrot.load.database.schema import LINK_KEY_COLUMN, DatabaseSchema
from carrot.load.id_ranges import IdRangeSet
from carrot.load.reconciliation import LoadedChunk, TableDiff
from carrot.load.table_data import OutputBatch, OutputTable
from carrot.load.table_spec import TableSpec
from carrot.sql.identifiers import quote_columns, quote_identifier

log = logging.getLogger(__name__)


class LinkTable:
    """The link table `spec`, whose physical name is `name`. An instance is stale once it has changed the table."""

    def __init__(self, schema: DatabaseSchema, spec: TableSpec, name: str) -> None:
        self._schema, self._database, self._spec, self._name = schema, schema.database, spec, name
        self._table_sql = schema.get_qualified_name(spec, name)
        self._columns_sql = quote_columns(column.name for column in spec.columns)
        # The state of `carrot_links`.
        self._copies = schema.get_table_state(spec, name)

    def count_owned_rows(self) -> int:
        """Count those of carrot's rows that are still in the table."""
        if not (self._copies.present_ids and self._schema.has_table(self._spec, self._name)):
            return 0
        missing_count = 0
        if not self._is_unchanged():
            [(missing_count,)] = self._database.query(f"SELECT count(*) FROM ({self._select_missing_rows()}) AS lost")
        return len(self._copies.present_ids) - missing_count

    def load_chunks(self, table: OutputTable, clean: bool) -> None:
        """Make carrot's rows equal to `table`. Only changed chunks are written, unless `clean` is true."""
        copies, schema = self._copies, self._schema
        diff = copies.compute_diff(table.chunks, clean)
        diff.removed_ids |= copies.external_ids
        # A link table that carrot has not loaded may already have the rows, if the manifest is older than the table.
        needs_comparison = bool(copies.invalid_ids) or (
            not self._is_unchanged() and bool(diff.loaded_table.chunks or schema.has_rows(self._spec, self._name))
        )
        if copies.invalid_ids:
            log.warning(
                "%s: something else changed %s. carrot reloads its rows in %s, but cannot identify any obsolete ones.",
                *(self._database.display_name, copies.table_sql, self._name),
            )
        schema.create_link_copies(self._spec)
        if diff.removed_ids:
            self._delete_rows(diff.removed_ids)
        added_ids = self._insert_copies(diff)
        if needs_comparison:
            self._insert_selected_rows(self._select_missing_rows())
        else:
            for condition in copies.build_conditions(added_ids):
                self._insert_selected_rows(f"SELECT {self._columns_sql} FROM {copies.table_sql} WHERE {condition}")
        if len(added_ids) > len(copies.present_ids) / 10:
            schema.index_and_analyze(self._spec, self._name)
        is_written = needs_comparison or diff.removed_ids or added_ids
        digest = schema.compute_table_digest(self._spec, self._name) if is_written else copies.loaded_table.digest
        schema.manifest.tables[self._name] = replace(diff.loaded_table, digest=digest)

    def delete_owned_rows(self) -> None:
        """Delete all of carrot's rows, and their copies."""
        if self._copies.present_ids:
            self._delete_rows(self._copies.present_ids)

    def _is_unchanged(self) -> bool:
        """Return whether nothing has written to the table since carrot loaded it."""
        digest = self._copies.loaded_table.digest
        return bool(digest) and digest == self._schema.compute_table_digest(self._spec, self._name)

    def _select_missing_rows(self) -> str:
        select = f"SELECT {self._columns_sql} FROM"
        return f"{select} {self._copies.table_sql} EXCEPT ALL {select} {self._table_sql}"

    def _insert_selected_rows(self, select: str) -> None:
        self._database.query(f"INSERT INTO {self._table_sql} ({self._columns_sql}) {select}")

    def _delete_rows(self, ids: IdRangeSet) -> None:
        """Delete the copies `ids`, and the rows that equal them."""
        database, copies = self._database, self._copies
        select_copies = f"SELECT {self._columns_sql} FROM {copies.table_sql} AS t"
        # The planner needs the row count of a separate table to choose a hash join, since neither table is indexed.
        database.query(f"CREATE TEMPORARY TABLE {STAGING_TABLE} AS {select_copies} LIMIT 0")
        for condition in copies.build_conditions(ids):
            database.query(f"INSERT INTO {STAGING_TABLE} {select_copies} WHERE {condition}")
        database.analyze_table(STAGING_TABLE)
        delete_ids(database, copies, ids)
        if self._schema.has_table(self._spec, self._name):
            names = (quote_identifier(column.name) for column in self._spec.columns)
            is_equal = " AND ".join(f"s.{name} = t.{name}" for name in names)
            is_staged = f"EXISTS (SELECT 1 FROM {STAGING_TABLE} AS s WHERE {is_equal})"
            database.query(f"DELETE FROM {self._table_sql} AS t WHERE {is_staged}")
            # A retained chunk may have an equal row.
            self._insert_selected_rows(f"{select_copies} WHERE {is_staged}")
        database.query(f"DROP TABLE {STAGING_TABLE}")

    def _insert_copies(self, diff: TableDiff) -> IdRangeSet:
        """Insert the added chunks into `carrot_links`, record them in `diff.loaded_table`, and return their keys."""
        retained_ids = diff.loaded_table.ids
        free_ranges = (IdRangeSet([1, MAX_CDM_ID + 1]) - retained_ids).to_ranges()
        first_id = next(start for start, end in free_ranges if end - start >= diff.added_row_count)

        def read_batches() -> Iterator[OutputBatch]:
            next_id = first_id
            for chunk in diff.added_chunks:
                ids = IdRangeSet([next_id, next_id + chunk.row_count])
                diff.loaded_table.chunks.append(LoadedChunk(chunk.key, chunk.source_label, ids.to_deltas()))
                for batch in chunk.read_batches():
                    keys = pa.array(np.arange(next_id, next_id + batch.row_count, dtype=np.int32))
                    next_id += batch.row_count
                    yield replace(batch, arrays=batch.arrays | {LINK_KEY_COLUMN.name: keys})

        insert_rows(self._database, self._copies.table_sql, [LINK_KEY_COLUMN, *self._spec.columns], read_batches())
        return diff.loaded_table.ids - retained_ids
