"""Tracks carrot's rows in SQL tables that other loaders may share, for the database and BCLink targets.

The `LoadManifest` records the ids of each chunk that was loaded. A `TableState` compares that with the keys that the
table really has, and computes the `TableDiff` that brings the table up to date. A run with nothing to do imports this
module, so Arrow and Polars must stay out of its run-time imports.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np

from carrot.engine.stored_models import FORBID_UNKNOWN_KEYS, deserialize_stored, serialize_stored, stored_as
from carrot.errors import CarrotError
from carrot.load.id_ranges import IdRangeSet
from carrot.load.table_spec import TableSpec
from carrot.load.target import MatchErasedIds

if TYPE_CHECKING:
    from carrot.load.table_data import Chunk, OutputBatch

FORMAT_VERSION = 1

type QueryFunction = Callable[[str], Sequence[Sequence[Any]]]
# The alias is lazy. A dataclass would evaluate `list[Chunk]` itself, and so load the data libraries.
type Chunks = list[Chunk]


@dataclass
class LoadedChunk:
    """A loaded chunk records which ids the rows of a `Chunk` have."""

    key: Annotated[str, stored_as("key")]
    source_label: Annotated[str, stored_as("origin")]
    id_deltas: Annotated[list[int], stored_as("steps")]

    @cached_property
    def ids(self) -> IdRangeSet:
        return IdRangeSet.from_deltas(self.id_deltas)


@dataclass
class LoadedTable:
    """A loaded table is the manifest's record of carrot's rows in one table."""

    # The CDM name, which may differ from the physical one.
    table_name: Annotated[str, stored_as("table")]
    chunks: Annotated[list[LoadedChunk], stored_as("pieces")] = field(default_factory=list)
    # `TableState.row_checksum` just after the load, or empty if it is unknown.
    digest: Annotated[str, stored_as("digest")] = ""

    @property
    def ids(self) -> IdRangeSet:
        return IdRangeSet.union_all(chunk.ids for chunk in self.chunks)

    def remove_ids(self, ids: IdRangeSet) -> None:
        """Record that the rows `ids` were deleted. A chunk that loses a row also loses its key."""
        for index, chunk in enumerate(self.chunks):
            if chunk.ids & ids:
                self.chunks[index] = LoadedChunk("", chunk.source_label, (chunk.ids - ids).to_deltas())
                self.digest = ""


@FORBID_UNKNOWN_KEYS
@dataclass
class LoadManifest:
    """The load manifest is stored in the table `carrot_loads`, or in `loads.json` for BCLink."""

    format: Annotated[int, stored_as("format")] = FORMAT_VERSION
    # Incremented at each save, which identifies the newer of two copies.
    revision: Annotated[int, stored_as("serial")] = 0
    recovery_metadata: Annotated[dict[str, Any], stored_as("contents")] = field(default_factory=dict)
    # By physical table name.
    tables: Annotated[dict[str, LoadedTable], stored_as("tables")] = field(default_factory=dict)
    # The tables that carrot created and has not yet loaded. They are indexed after their first load.
    unindexed_tables: Annotated[list[str], stored_as("unindexed")] = field(default_factory=list)
    # The stored form of a BCLink `PendingUpload`, whose job may still add rows.
    pending_upload: Annotated[dict[str, Any], stored_as("upload")] = field(default_factory=dict)

    def to_json(self) -> str:
        """Return the stored form."""
        return serialize_stored(self)

    @staticmethod
    def from_json(text: str, location: str) -> LoadManifest:
        """Parse the stored form `text`. Errors name `location`."""
        hint = "carrot cannot tell which rows it loaded. Restore it from a backup, or load into empty tables."
        return deserialize_stored(LoadManifest, text, location, FORMAT_VERSION, hint)


@dataclass
class TableState:
    """A table state compares a table's integer keys with the manifest. A row is carrot's if its key is recorded there.

    Query results are cached, so an instance is stale once the table changes.
    """

    spec: TableSpec
    # The physical name.
    name: str
    loaded_table: LoadedTable
    # The table and its key, as SQL expressions.
    table_sql: str
    key_sql: str
    # None if the table does not exist.
    query: QueryFunction | None
    max_in_list_size: int
    # An aggregate over whole rows, from the database adapter. None if modified rows cannot be detected.
    checksum_sql: str | None = None

    @cached_property
    def aggregates(self) -> list[int]:
        """The key count, the key sum and, if there is a `checksum_sql`, the checksum of all rows, from one scan."""
        if not self.query:
            return [0, 0, 0]
        columns = filter(None, (f"count({self.key_sql})", f"coalesce(sum({self.key_sql}), 0)", self.checksum_sql))
        [row] = self.query(f"SELECT {', '.join(columns)} FROM {self.table_sql}")
        return [int(value or 0) for value in row]

    @property
    def key_checksum(self) -> tuple[int, int]:
        """The count and the sum of the keys, which nearly any lost or added row changes."""
        key_count, key_sum, *_ = self.aggregates
        return key_count, key_sum

    @cached_property
    def row_checksum(self) -> str:
        """The checksum of carrot's rows, or "" if there is no `checksum_sql` or no table."""
        if not (self.query and self.checksum_sql):
            return ""
        return str(self._sum_aggregate(self.checksum_sql, self.owned_ids) if self.external_ids else self.aggregates[-1])

    @property
    def is_modified(self) -> bool:
        """Whether something else has written to carrot's rows since they were loaded."""
        return bool(self.loaded_table.digest and self.row_checksum) and self.row_checksum != self.loaded_table.digest

    @cached_property
    def owned_ids(self) -> IdRangeSet:
        """The keys that the manifest records."""
        return self.loaded_table.ids

    @property
    def present_ids(self) -> IdRangeSet:
        """The keys that the table has."""
        present_ids, _ = self._present_and_repeated_ids
        return present_ids

    @property
    def duplicate_ids(self) -> IdRangeSet:
        """The owned keys that several rows have."""
        _, repeated_ids = self._present_and_repeated_ids
        return repeated_ids & self.owned_ids

    @property
    def external_ids(self) -> IdRangeSet:
        """The keys of rows that other loaders wrote."""
        return self.present_ids - self.owned_ids

    @cached_property
    def invalid_ids(self) -> IdRangeSet:
        """The owned keys that are missing or duplicated."""
        return (self.owned_ids - self.present_ids) | self.duplicate_ids

    def is_boundary_row_missing(self) -> bool:
        """Return whether carrot's first or last row is missing. With an index, this reads no other row."""
        ids = self.owned_ids
        boundary_ids = IdRangeSet.from_ids(np.array([ids.min_id, ids.max_id])) if ids else ids
        return self.count_rows(boundary_ids) != len(boundary_ids)

    def count_owned_rows(self) -> int:
        """Count the rows that have an owned key, including duplicates."""
        return self.count_rows(self.owned_ids) if self.duplicate_ids else len(self.owned_ids & self.present_ids)

    def count_rows(self, ids: IdRangeSet) -> int:
        """Query the number of rows that have one of `ids`. The result is not cached."""
        return self._sum_aggregate("count(*)", ids)

    def find_erased_keys(self, source_id_sql: str, match_erased_ids: MatchErasedIds) -> IdRangeSet:
        """Return the keys of carrot's rows whose column `source_id_sql` holds an erased id."""
        import pyarrow as pa

        select = f"SELECT {self.key_sql}, {source_id_sql} FROM {self.table_sql}"
        rows = [row for row in (self.query(select) if self.query else ()) if len(row) == 2]
        keys = np.array([int(key) for key, _ in rows], np.int64)
        is_erased = match_erased_ids(pa.array([source_id.strip() for _, source_id in rows], pa.string()))
        return IdRangeSet.from_ids(keys[is_erased]) & self.owned_ids

    def build_conditions(self, ids: IdRangeSet) -> Iterator[str]:
        """Return disjoint SQL conditions that together select the rows `ids`."""
        return ids.to_sql_conditions(self.key_sql, self.max_in_list_size)

    def compute_diff(self, chunks: Chunks, clean: bool = False) -> TableDiff:
        """Return the deletions and insertions after which carrot's rows are exactly `chunks`.

        A loaded chunk is retained if its key is among `chunks`, none of its ids is invalid, and `clean` is false.
        """
        labels_by_key = {chunk.key: chunk.source_label for chunk in chunks}
        candidates = [] if clean else self.loaded_table.chunks
        intact = [old for old in candidates if not (self.invalid_ids and old.ids & self.invalid_ids)]
        retained = {old.key for old in intact} & labels_by_key.keys()
        loaded = [LoadedChunk(old.key, labels_by_key[old.key], old.id_deltas) for old in intact if old.key in retained]
        added_chunks = []
        for chunk in chunks:
            if chunk.key in retained:
                continue
            if chunk.compute_delta and (old_ids := [old.ids for old in intact if old.key.startswith(chunk.key_prefix)]):
                remaining_ids, chunk = chunk.compute_delta(IdRangeSet.union_all(old_ids))
                # `TableDiff.read_and_record_batches` merges this entry with the added rows, under the full key.
                loaded.append(LoadedChunk(chunk.key_prefix, chunk.source_label, remaining_ids.to_deltas()))
            added_chunks.append(chunk)
        new_table = LoadedTable(self.spec.name, loaded)
        return TableDiff(self, new_table, (self.owned_ids - new_table.ids) & self.present_ids, added_chunks)

    def _sum_aggregate(self, aggregate_sql: str, ids: IdRangeSet) -> int:
        """Return the value of the additive `aggregate_sql` over the rows `ids`."""
        selects = (f"SELECT {aggregate_sql} FROM {self.table_sql} WHERE {sql}" for sql in self.build_conditions(ids))
        return sum(int(self.query(select)[0][0] or 0) for select in selects) if self.query else 0

    @cached_property
    def _present_and_repeated_ids(self) -> tuple[IdRangeSet, IdRangeSet]:
        """All keys in the table, and those that occur more than once.

        If `key_checksum` agrees with the manifest, no other query is needed. Otherwise a gaps-and-islands query
        returns one row for each range of consecutive keys.
        """
        if not self.query or self.key_checksum == (0, 0):
            return IdRangeSet(), IdRangeSet()
        if self.key_checksum == (len(self.owned_ids), self.owned_ids.sum_ids()):
            return self.owned_ids, IdRangeSet()
        islands = self.query(
            "SELECT min(k), max(k), max(n) FROM ("
            "SELECT k, n, k - row_number() OVER (PARTITION BY n > 1 ORDER BY k) AS island FROM ("
            f"SELECT {self.key_sql} AS k, count(*) AS n FROM {self.table_sql} WHERE {self.key_sql} IS NOT NULL "
            f"GROUP BY {self.key_sql}) AS counted) AS numbered GROUP BY n > 1, island ORDER BY 1"
        )
        unique_bounds: list[int] = []
        repeated_bounds: list[int] = []
        for min_id, max_id, copy_count in islands:
            (repeated_bounds if int(copy_count) > 1 else unique_bounds).extend([int(min_id), int(max_id) + 1])
        return IdRangeSet(unique_bounds) | IdRangeSet(repeated_bounds), IdRangeSet(repeated_bounds)


@dataclass
class TableDiff:
    """A diff lists the rows to delete from one table, and the chunks to insert."""

    state: TableState
    # The manifest's record after the change. `read_and_record_batches` adds the new chunks to it.
    loaded_table: LoadedTable
    removed_ids: IdRangeSet
    added_chunks: Chunks
    # Filled by `read_and_record_batches`.
    added_ids: IdRangeSet = field(default_factory=IdRangeSet)

    @property
    def added_row_count(self) -> int:
        return sum(chunk.row_count for chunk in self.added_chunks)

    def read_and_record_batches(self) -> Iterator[OutputBatch]:
        """Yield the rows to insert, and record their ids in `added_ids` and `loaded_table`.

        Raises:
            CarrotError: A row that is not being deleted has one of those ids.
        """
        key_column, occupied_ids = str(self.state.spec.key_column), self.state.present_ids - self.removed_ids
        for chunk in self.added_chunks:
            id_sets = []
            for batch in chunk.read_batches():
                if batch.row_count:
                    id_sets.append(IdRangeSet.from_ids(batch.arrays[key_column].to_numpy()))
                    if conflicting_ids := id_sets[-1] & occupied_ids:
                        raise CarrotError(
                            f"{self.state.name} has {len(conflicting_ids):,} rows that carrot did not load, with ids "
                            "that it needs. Move those rows, or use another output."
                        )
                    yield batch
            chunk_ids = IdRangeSet.union_all(id_sets)
            self.added_ids |= chunk_ids
            for remaining in [loaded for loaded in self.loaded_table.chunks if loaded.key == chunk.key_prefix]:
                self.loaded_table.chunks.remove(remaining)
                chunk_ids |= remaining.ids
            self.loaded_table.chunks.append(LoadedChunk(chunk.key, chunk.source_label, chunk_ids.to_deltas()))

    def verify_inserted_row_count(self, database_name: str) -> None:
        """Raise `CarrotError` if a trigger or a host dropped inserted rows, or another writer used their ids."""
        if (actual_count := self.state.count_rows(self.added_ids)) != self.added_row_count:
            raise CarrotError(
                f"{database_name}: expected {self.added_row_count:,} inserted rows in table {self.state.name}, found "
                f"{actual_count:,}. Check for triggers or concurrent writers, then run again."
            )
