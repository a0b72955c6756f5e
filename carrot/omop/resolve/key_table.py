"""Stores the record keys of one CDM table with their ids. `record_keys` decides which row has each key."""

from collections import defaultdict
from functools import cached_property

import numpy as np
import polars as pl

from carrot.arrays import Indices, Mask
from carrot.config.omop import MAX_CDM_ID
from carrot.load.id_ranges import IdRangeSet
from carrot.omop.cdm import SHARED_TABLES
from carrot.omop.hash_index import ABSENT, HashIndex
from carrot.omop.ids.history import merge_id_ranges
from carrot.omop.resolve.id_allocator import IdAllocator, expand_id_ranges
from carrot.omop.state.catalog import KeyTableState, OutputCatalog
from carrot.omop.state.parts import PartReader, get_key_targets
from carrot.omop.state.store import ContentStore
from carrot.omop.state.stored_names import KEY_STATUS_COLUMN, PERSON_INDEX_COLUMN, FileSuffix

# Stored format.
KEY_TABLE_SCHEMA = pl.Schema(
    {PERSON_INDEX_COLUMN: pl.UInt32, "key": pl.String, "id": pl.Int32, KEY_STATUS_COLUMN: pl.Int8}
)
# Stored format: the status of a key. It is 1 while a record has the key, and 0 while none has.
AMBIGUOUS = -1


class RecordKeyTable:
    """Every key that one table's records have had or were referred to by. A key keeps its index permanently.

    A key is scoped to its person, so that no record can refer to another person's record. In a shared table, all
    keys have the person index 0.

    Attributes:
        person_keys: The person index and the key, by key index.
        ids: The id by key index, or 0 if no record has ever had the key.
    """

    def __init__(self, store: ContentStore, state: KeyTableState) -> None:
        self._store, self.state = store, state
        stored = store.load_table(state.file) if state.file else KEY_TABLE_SCHEMA.to_frame()
        self.person_keys = stored.select(PERSON_INDEX_COLUMN, "key")
        self.ids: Indices = stored["id"].to_numpy()
        self._statuses: Indices = stored[KEY_STATUS_COLUMN].to_numpy()
        self._is_modified = False

    def __len__(self) -> int:
        return len(self.person_keys)

    @cached_property
    def _index(self) -> HashIndex:
        return HashIndex(self.person_keys.to_struct())

    def get_or_add_indices(self, person_indices: Indices, keys: pl.Series) -> Indices:
        """Return the index of each person's key, or `ABSENT` for a null."""
        pairs = pl.DataFrame({PERSON_INDEX_COLUMN: person_indices.astype(np.uint32), "key": keys}).drop_nulls()
        key_indices = np.full(len(keys), ABSENT, np.int32)
        key_indices[keys.is_not_null().to_numpy()] = self._index.get_or_add_indices(pairs.to_struct())
        self.person_keys = self._index.keys.struct.unnest()
        return key_indices

    def release_index(self) -> None:
        """Free the memory of the hash index, which `get_or_add_indices` builds again on demand."""
        vars(self).pop("_index", None)

    def get_signed_ids(self) -> Indices:
        """Return by key index the id, 0 if no record has the key, or the negated id if the key is ambiguous.

        An extra last element is 0, so that the index `ABSENT` gives 0.
        """
        return np.pad(self.ids * self._statuses, (0, len(self) + 1 - len(self.ids)))

    def update_statuses(self, statuses: Indices, allocator: IdAllocator) -> None:
        """Set the status of each key, and allocate an id for each that has a record for the first time.

        Call `save_changes` afterwards.
        """
        ids = np.pad(self.ids, (0, len(self) - len(self.ids)))
        new_indices = np.flatnonzero((statuses != 0) & (ids == 0))
        new_ranges = allocator.allocate_ids(len(new_indices))
        ids[new_indices] = expand_id_ranges(new_ranges)
        self.state.id_ranges = merge_id_ranges([*self.state.id_ranges, *new_ranges]).to_ranges()
        self._update_keys(ids, statuses)

    def import_ids(self, person_indices: Indices, keys: pl.Series, published_ids: Indices) -> None:
        """Fill an empty table with the keys and ids that a target holds. A repeated key takes its lowest id."""
        key_indices = self.get_or_add_indices(person_indices, keys)
        ids = np.full(len(self), MAX_CDM_ID, np.int32)
        np.minimum.at(ids, key_indices, published_ids)
        self.state.id_ranges = IdRangeSet.from_ids(ids).to_ranges()
        self._update_keys(ids, np.zeros(len(self), np.int8))
        self.save_changes()

    def release_ids(self, external_ids: IdRangeSet) -> None:
        """Remove `external_ids`, which another loader used before carrot could load them, from their keys."""
        is_retained = ~external_ids.contains(self.ids)
        self.state.id_ranges = (merge_id_ranges(self.state.id_ranges) - external_ids).to_ranges()
        self._update_keys(self.ids * is_retained, self._statuses * is_retained)
        self.save_changes()

    def erase_keys(self, is_erased: Mask) -> None:
        """Replace the stored keys in `is_erased` by placeholders with no id. No index changes."""
        if len(key_indices := np.flatnonzero(is_erased)):
            # Keys are trimmed, so none starts with a space.
            keys = self.person_keys["key"].clone().scatter(key_indices, " " + pl.Series(key_indices).cast(pl.String))
            self._save_table(
                self.person_keys.with_columns(key=keys), self.ids * ~is_erased, self._statuses * ~is_erased
            )

    def save_changes(self) -> None:
        """Write the table to the store, if it has changed."""
        if self._is_modified:
            self._save_table(self.person_keys, self.ids, self._statuses)
            self._is_modified = False

    def _update_keys(self, ids: Indices, statuses: Indices) -> None:
        stored_count = len(self.ids)
        has_changed = not np.array_equal((ids * statuses)[:stored_count], self.ids * self._statuses)
        if has_changed:
            self.state.epoch += 1
        self._is_modified |= has_changed or not np.array_equal(ids, self.ids)
        self.ids, self._statuses = ids, statuses

    def _save_table(self, person_keys: pl.DataFrame, ids: Indices, statuses: Indices) -> None:
        table = person_keys.with_columns(pl.Series("id", ids), pl.Series(KEY_STATUS_COLUMN, statuses))
        self.state.file = self._store.save_table(table, FileSuffix.RECORD_KEYS)


def erase_unused_shared_keys(store: ContentStore, catalog: OutputCatalog) -> None:
    """Erase each key of a shared table that no part of `catalog` has or refers to.

    Such a key may be the address or the source id of an erased person, and its table does not show whose it is.
    """
    table_names = catalog.key_tables.keys() & SHARED_TABLES
    used_keys: dict[str, list[pl.Series]] = defaultdict(lambda: [pl.Series(dtype=pl.String)])
    for part in (part for _, source in catalog.iter_sources() for part in source.mapping_result.parts):
        targets = {column: table for column, table in get_key_targets(part).items() if table in table_names}
        for batch in PartReader(store, part).read_columns(targets) if targets else ():
            for column, table in targets.items():
                used_keys[table].append(pl.Series(batch[column].unique()))
    for table in table_names:
        key_table = RecordKeyTable(store, catalog.key_tables[table])
        is_used = key_table.person_keys["key"].is_in(pl.concat(used_keys[table]).implode())
        key_table.erase_keys(~is_used.to_numpy())
