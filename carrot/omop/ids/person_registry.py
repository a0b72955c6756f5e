"""Registers every source person id that an output has seen.

Each gets a permanent *person index*: its row in the registry. Resolving works on arrays in that order, and translates
an index to the published `person_id` last. Two kinds of text can replace a source id:

- A *tombstone* replaces an erased id, and keeps its `person_id` from being reused.
- A *placeholder* is the salted hash under which an excluded id is published. It enters the registry when person ids are
  recovered from the output.
"""

import threading
from collections.abc import Callable
from enum import IntEnum

import numpy as np
import polars as pl

from carrot.arrays import Indices, Mask
from carrot.config.omop import MAX_CDM_ID
from carrot.errors import CarrotError, ConfigError
from carrot.omop.hash_index import ABSENT, HashIndex
from carrot.omop.ids.source_ids import build_placeholders, extract_salts, normalize_numeric_text
from carrot.omop.state.store import ContentStore
from carrot.omop.state.stored_names import PERSON_STATUS_COLUMN, FileSuffix

# Stored format.
REGISTRY_SCHEMA = pl.Schema({"key": pl.String, "person_id": pl.Int32, PERSON_STATUS_COLUMN: pl.UInt8})
IDS_PER_INSERT = 2_000_000
# Source ids are trimmed, so none starts with a space.
# Stored format.
TOMBSTONE_PREFIX = " erased "


class PersonStatus(IntEnum):
    """Whether a source id is a valid person, and if not, why. The values are a stored format."""

    VALID = 0
    UNKNOWN = 1
    NO_BIRTH_YEAR = 2
    ZEROS_DIFFER = 3
    CASE_DIFFERS = 4
    NOT_A_NUMBER = 5
    FLOAT_SUFFIX_DIFFERS = 6
    # Listed in `exclude_persons`. The person keeps any `person_id` that was already assigned.
    EXCLUDED = 7


# Output format: these reasons are stored in the catalog, and written to the reports.
REJECT_REASONS = {
    PersonStatus.UNKNOWN: "unknown person",
    PersonStatus.NO_BIRTH_YEAR: "unknown person: no usable birth year",
    PersonStatus.ZEROS_DIFFER: "unknown person: a known id differs only by leading zeros",
    PersonStatus.CASE_DIFFERS: "unknown person: a known id differs only by case",
    PersonStatus.NOT_A_NUMBER: "person id is not a plain whole number, as no_mask_person_id needs",
    PersonStatus.FLOAT_SUFFIX_DIFFERS: "unknown person: a known id differs only by a final .0",
}


class PersonRegistry:
    """The source id, `person_id` and status at each person index.

    Args:
        file: The name of the registry's file in `store`, or "" for an empty registry.
    """

    def __init__(self, store: ContentStore, file: str) -> None:
        # A modification resets `_file` to "", so that `save_to_store` writes a new file.
        self._store, self._file = store, file
        table = store.load_table(file) if file else REGISTRY_SCHEMA.to_frame()
        self.source_ids = table["key"]
        # An id that has never been a valid person has the `person_id` 0.
        self.person_ids: Indices = table["person_id"].to_numpy()
        self.statuses: Indices = table[PERSON_STATUS_COLUMN].to_numpy()
        # Threads only read `_index`. They add to `_pending_ids`, which `update_statuses` appends to `source_ids`.
        self._index: HashIndex | None = None
        self._pending_ids = HashIndex(self.source_ids.clear())
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self.source_ids) + len(self._pending_ids)

    @property
    def is_valid_person(self) -> Mask:
        """By person index, whether the status is `VALID`."""
        mask: Mask = self.statuses == PersonStatus.VALID
        return mask

    @property
    def is_excluded(self) -> Mask:
        """By person index, whether the status is `EXCLUDED`."""
        mask: Mask = self.statuses == PersonStatus.EXCLUDED
        return mask

    def get_or_add_indices(self, source_ids: pl.Series) -> Indices:
        """Return the person index of each of `source_ids`, and add those that are new. This is thread-safe."""
        indices = self._get_index().find_indices(source_ids)
        if len(new_rows := np.flatnonzero(indices == ABSENT)):
            with self._lock:
                pending_indices = self._pending_ids.get_or_add_indices(source_ids.gather(new_rows))
                indices[new_rows] = len(self.source_ids) + pending_indices
        return indices

    def bulk_get_or_add_indices(self, source_ids: pl.Series) -> Indices:
        """Do the same as `get_or_add_indices` for many new ids. This is not thread-safe."""
        index = self._get_index()
        chunks = (source_ids.slice(start, IDS_PER_INSERT) for start in range(0, len(source_ids) or 1, IDS_PER_INSERT))
        indices = np.concatenate([index.get_or_add_indices(chunk) for chunk in chunks])
        self.source_ids = index.keys
        return indices

    def register_source_ids(self, source_ids: pl.Series) -> Indices:
        """Call `bulk_get_or_add_indices`, and mark new ids as `UNKNOWN` so that the registry can be saved at once."""
        indices = self.bulk_get_or_add_indices(source_ids.rechunk())
        if added_count := len(self) - len(self.person_ids):
            self.statuses = np.pad(self.statuses, (0, added_count), constant_values=PersonStatus.UNKNOWN)
            self.person_ids, self._file = self._get_padded_person_ids(), ""
        return indices

    def update_statuses(
        self,
        first_seen_ranks: Indices,
        has_birth_year: Mask,
        use_source_ids: bool,
        select_excluded: Callable[[PersonRegistry, Mask], Mask] | None = None,
    ) -> Mask:
        """Recompute all statuses, and return the mask of those that existed and have changed.

        Args:
            first_seen_ranks: Ranks from 1 for the indices that have a `person` record, and 0 for the others.
            use_source_ids: Whether source ids are published as `person_id`, and so must be integers.
            select_excluded: Takes the mask of valid persons, and returns the mask of those to exclude.
        """
        self.source_ids = pl.concat([self.source_ids, self._pending_ids.keys], rechunk=True)
        self._index, self._pending_ids = None, HashIndex(self.source_ids.clear())
        self._reclaim_placeholder_ids(first_seen_ranks > 0)
        statuses = np.full(len(self), PersonStatus.UNKNOWN, np.uint8)
        statuses[first_seen_ranks > 0] = PersonStatus.NO_BIRTH_YEAR
        statuses[has_birth_year] = PersonStatus.VALID
        if use_source_ids:
            is_non_integer = self.source_ids.ne_missing(self.parse_source_ids().cast(pl.String)).to_numpy()
            statuses[has_birth_year & is_non_integer] = PersonStatus.NOT_A_NUMBER
        if select_excluded:
            statuses[select_excluded(self, statuses == PersonStatus.VALID)] = PersonStatus.EXCLUDED
        self._mark_near_matches(statuses)
        is_changed = np.zeros(len(self), bool)
        is_changed[: len(self.statuses)] = statuses[: len(self.statuses)] != self.statuses
        if is_changed.any() or len(statuses) > len(self.statuses):
            self._file = ""
        self.statuses = statuses
        return is_changed

    def assign_person_ids(self, first_seen_ranks: Indices, first_id: int) -> None:
        """Assign consecutive ids to the valid persons that have none, in the order of `first_seen_ranks`.

        Raises:
            CarrotError: An id would exceed `MAX_CDM_ID`, or an imported source id differs only by a final `.0`.
        """
        person_ids = self._get_padded_person_ids()
        new_indices = np.flatnonzero(self.is_valid_person & (person_ids == 0))
        self._raise_if_imported_as_floats(person_ids, new_indices)
        start = max(int(person_ids.max(initial=0)) + 1, first_id)
        end = start + len(new_indices)
        if end - 1 > MAX_CDM_ID:
            raise CarrotError(
                f"person_id would exceed {MAX_CDM_ID:,}, the CDM's largest id. Split the data over several outputs."
            )
        person_ids[new_indices[np.argsort(first_seen_ranks[new_indices], kind="stable")]] = np.arange(start, end)
        self.person_ids = person_ids

    def import_person_ids(self, source_ids: pl.Series, person_ids: pl.Series, location: str) -> None:
        """Register `person_ids` that were assigned elsewhere. An erased source id is imported as a tombstone.

        Raises:
            ConfigError: A pair conflicts with the registry. The message starts with `location`.
        """
        if matcher := self._store.erasure_matcher:
            source_ids = _create_tombstones(person_ids).zip_with(pl.Series(matcher.match_ids(source_ids)), source_ids)
        # An excluded person's placeholder and real source id are the same person, so they do not conflict.
        is_placeholder = extract_salts(source_ids).is_not_null()
        is_imported = ~(is_placeholder & person_ids.is_in(pl.Series(self.person_ids).implode()))
        indices = self.register_source_ids(source_ids.filter(is_imported))
        self._reclaim_placeholder_ids(np.bincount(indices, minlength=len(self)) > 0)
        ids, imported_ids = self.person_ids.copy(), person_ids.filter(is_imported).to_numpy()
        is_conflict = (ids[indices] != imported_ids) & ((ids[indices] != 0) | np.isin(imported_ids, ids))
        if is_conflict.any():
            raise ConfigError(
                f"{location} disagrees with the person ids that this output has already assigned, in "
                f"{is_conflict.sum():,} of its rows. A person's id never changes, so write to a new output, or remove "
                "those rows."
            )
        ids[indices] = imported_ids
        self.person_ids, self._file = ids, ""

    def release_person_ids(self, person_mask: Mask) -> None:
        """Reset the person ids in `person_mask` to 0. They must never have been published."""
        self.person_ids, self._file = self.person_ids * ~person_mask, ""

    def parse_source_ids(self) -> pl.Series:
        """Return each source id as a 32-bit integer, or null if it is not one."""
        return self.source_ids.cast(pl.Int32, strict=False)

    def get_published_ids(self, use_source_ids: bool) -> Indices:
        """Return the value of the published `person_id` column, by person index."""
        return self.parse_source_ids().fill_null(0).to_numpy() if use_source_ids else self.person_ids

    def erase_persons(self, is_erased: Mask) -> None:
        """Replace the source ids in `is_erased` with tombstones, which keep their person ids."""
        indices = np.flatnonzero(is_erased)
        # The negated index makes the tombstone unique where there is no person id.
        numbers = np.where(self.person_ids[indices], self.person_ids[indices], -indices)
        self.source_ids = self.source_ids.clone().scatter(indices, _create_tombstones(pl.Series(numbers)))
        self.statuses = np.where(is_erased, np.uint8(PersonStatus.UNKNOWN), self.statuses)
        self._index, self._file = None, ""

    def is_tombstone(self, indices: Indices) -> Mask:
        """Return whether the source id at each of `indices` has been erased."""
        return self.source_ids.gather(indices).str.starts_with(TOMBSTONE_PREFIX).to_numpy()

    def list_erased_person_ids(self) -> list[int]:
        """Return the person ids of all tombstones, in ascending order."""
        indices = np.flatnonzero(~self.is_valid_person & (self.person_ids != 0))
        return sorted(self.person_ids[indices[self.is_tombstone(indices)]].tolist())

    def reserve_erased_ids(self, person_ids: list[int]) -> None:
        """Add a tombstone for each of `person_ids`."""
        if person_ids:
            ids = pl.Series(person_ids, dtype=pl.Int32)
            self.import_person_ids(_create_tombstones(ids), ids, "The list of erased person ids")

    def save_to_store(self) -> str:
        """Write the registry if it was modified, and return the name of its file."""
        if not self._file:
            columns = (self.source_ids, self.person_ids, self.statuses)
            table = pl.DataFrame(dict(zip(REGISTRY_SCHEMA, columns, strict=True)))
            self._file = self._store.save_table(table, FileSuffix.PERSON_REGISTRY)
        return self._file

    def _get_index(self) -> HashIndex:
        with self._lock:
            if self._index is None:
                self._index = HashIndex(self.source_ids)
            return self._index

    def _get_padded_person_ids(self) -> Indices:
        """Return a copy of `person_ids`, with 0 for each index that was added since it was last set."""
        return np.pad(self.person_ids, (0, len(self) - len(self.person_ids)))

    def _reclaim_placeholder_ids(self, is_candidate: Mask) -> None:
        """Move each person id that was recovered under a placeholder to its real source id, if that is a candidate."""
        owner_indices = np.flatnonzero((self.person_ids != 0) & ~is_candidate[: len(self.person_ids)])
        owner_source_ids = self.source_ids.gather(owner_indices)
        for salt in extract_salts(owner_source_ids).drop_nulls().unique():
            ids = self._get_padded_person_ids()
            candidate_indices = np.flatnonzero(is_candidate & (ids == 0))
            placeholders = build_placeholders(self.source_ids.gather(candidate_indices), salt)
            owner_rows = HashIndex(owner_source_ids).find_indices(placeholders)
            if (is_match := owner_rows != ABSENT).any():
                old_indices = owner_indices[owner_rows[is_match]]
                ids[candidate_indices[is_match]], ids[old_indices] = ids[old_indices], 0
                self.person_ids, self._file = ids, ""

    def _mark_near_matches(self, statuses: Indices) -> None:
        """Refine `UNKNOWN` in `statuses` where a valid id differs only by case, leading zeros or a final `.0`."""
        unknown_indices = np.flatnonzero(statuses == PersonStatus.UNKNOWN)
        unknown_indices = unknown_indices[~self.is_tombstone(unknown_indices)]
        if not len(unknown_indices):
            return
        all_rows = self.source_ids.alias("key").to_frame()
        unknown_rows, valid_rows = all_rows[unknown_indices], all_rows.filter(statuses == PersonStatus.VALID)
        for status, normalized in (
            (PersonStatus.CASE_DIFFERS, pl.col("key").str.to_lowercase()),
            (PersonStatus.ZEROS_DIFFER, normalize_numeric_text(pl.col("key"))),
            (PersonStatus.FLOAT_SUFFIX_DIFFERS, pl.col("key").str.strip_suffix(".0")),
        ):
            unknown_ids, valid_ids = (rows.select(normalized).to_series() for rows in (unknown_rows, valid_rows))
            # Intersecting first avoids building a hash set of all valid ids.
            common_ids = valid_ids.filter(valid_ids.is_in(unknown_ids.implode()))
            statuses[unknown_indices[unknown_ids.is_in(common_ids.implode()).to_numpy()]] = status

    def _raise_if_imported_as_floats(self, person_ids: Indices, new_indices: Indices) -> None:
        """Raise `CarrotError` if a new person `123` would get a new id although `person_id_map` lists `123.0`."""
        unused_ids = self.source_ids.filter((person_ids != 0) & (self.statuses == PersonStatus.FLOAT_SUFFIX_DIFFERS))
        if unused_ids.is_empty():
            return
        new_ids = self.source_ids.gather(new_indices).str.strip_suffix(".0")
        if count := new_ids.is_in(unused_ids.str.strip_suffix(".0").implode()).sum():
            raise CarrotError(
                f"{count:,} source ids differ only by a final .0 from ids that already have a "
                "person_id, for example from `person_id_map`. Write them the same way in both."
            )


def _create_tombstones(numbers: pl.Series) -> pl.Series:
    return TOMBSTONE_PREFIX + numbers.cast(pl.String)
