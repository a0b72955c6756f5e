"""Sets of integer ids, stored as ranges. carrot assigns ids densely, so millions of rows need few ranges."""

from collections.abc import Callable, Iterable, Iterator
from itertools import batched

import numpy as np
from numpy.typing import ArrayLike, NDArray

# A table with no index evaluates each BETWEEN on every row, so shorter ranges go into an IN list.
MIN_BETWEEN_LENGTH = 100
MAX_RANGES_PER_CONDITION = 50


class IdRangeSet:
    """An immutable set of ids supports `&`, `|`, `-` and `len`.

    `bounds` holds the ascending starts and ends of half-open ranges: `[1, 4, 7, 8]` is the set {1, 2, 3, 7}.
    """

    def __init__(self, bounds: ArrayLike = ()) -> None:
        self._bounds = np.asarray(bounds, np.int64)

    @staticmethod
    def from_ids(ids: NDArray[np.integer]) -> IdRangeSet:
        """Return the set of `ids`, which may be in any order."""
        ids = ids.astype(np.int64)
        if len(ids) and (np.diff(ids) == 1).all():
            return IdRangeSet([ids[0], ids[-1] + 1])
        return IdRangeSet(np.setxor1d(ids, ids + 1))

    @staticmethod
    def from_sorted(ids: NDArray[np.integer]) -> IdRangeSet:
        """Return the set of `ids`, which are ascending and may repeat. This is faster than `from_ids`."""
        gaps = np.flatnonzero(np.diff(ids) > 1)
        first_ids, last_ids = np.append(ids[:1], ids[gaps + 1]), np.append(ids[gaps], ids[-1:])
        return IdRangeSet(np.column_stack([first_ids, last_ids.astype(np.int64) + 1]).ravel())

    @staticmethod
    def union_all(id_sets: Iterable[IdRangeSet]) -> IdRangeSet:
        """Return the union of `id_sets`, in one pass."""
        if not (all_bounds := [id_set._bounds for id_set in id_sets]):
            return IdRangeSet()
        starts = np.sort(np.concatenate([bounds[::2] for bounds in all_bounds]))
        ends = np.sort(np.concatenate([bounds[1::2] for bounds in all_bounds]))
        gaps = np.flatnonzero(starts[1:] > ends[:-1])
        return IdRangeSet(np.sort(np.concatenate([starts[:1], starts[gaps + 1], ends[gaps], ends[-1:]])))

    @staticmethod
    def from_deltas(deltas: list[int]) -> IdRangeSet:
        """Return the set for which `to_deltas` returned `deltas`."""
        return IdRangeSet(np.cumsum(deltas))

    def to_deltas(self) -> list[int]:
        """Return the differences between successive bounds, which are short in JSON."""
        return [int(delta) for delta in np.diff(self._bounds, prepend=0)]

    def to_ranges(self) -> list[tuple[int, int]]:
        """Return the half-open ranges, in ascending order."""
        return [(start, end) for start, end in self._bounds.reshape(-1, 2).tolist()]

    def __len__(self) -> int:
        return int((self._bounds[1::2] - self._bounds[::2]).sum())

    def __and__(self, other: IdRangeSet) -> IdRangeSet:
        return self._combine_sets(other, np.logical_and)

    def __or__(self, other: IdRangeSet) -> IdRangeSet:
        return IdRangeSet.union_all([self, other])

    def __sub__(self, other: IdRangeSet) -> IdRangeSet:
        return self._combine_sets(other, np.greater)

    @property
    def min_id(self) -> int:
        return int(self._bounds[0])

    @property
    def max_id(self) -> int:
        return int(self._bounds[-1]) - 1

    def sum_ids(self) -> int:
        """Return what SQL's `sum` would give for these ids."""
        starts, ends = self._bounds[::2], self._bounds[1::2]
        return int(((starts + ends - 1) * (ends - starts) // 2).sum())

    def contains(self, ids: ArrayLike) -> NDArray[np.bool_]:
        """Return whether each of `ids` is in the set."""
        return np.asarray(np.searchsorted(self._bounds, ids, "right") % 2, bool)

    def to_sql_conditions(self, key_sql: str, max_in_list_size: int) -> Iterator[str]:
        """Yield disjoint SQL conditions on the column `key_sql` that together select exactly these ids."""
        starts, lengths = self._bounds[::2], self._bounds[1::2] - self._bounds[::2]
        is_long = lengths >= MIN_BETWEEN_LENGTH
        for ranges in batched(self._bounds.reshape(-1, 2)[is_long].tolist(), MAX_RANGES_PER_CONDITION, strict=False):
            yield " OR ".join(f"{key_sql} BETWEEN {start} AND {end - 1}" for start, end in ranges)
        starts, lengths = starts[~is_long], lengths[~is_long]
        ids = np.repeat(starts - (lengths.cumsum() - lengths), lengths) + np.arange(lengths.sum())
        for offset in range(0, len(ids), max_in_list_size):
            yield f"{key_sql} IN ({','.join(map(str, ids[offset : offset + max_in_list_size].tolist()))})"

    def _combine_sets(self, other: IdRangeSet, operator: Callable[..., NDArray[np.bool_]]) -> IdRangeSet:
        """Apply `operator` to both sets' membership at each bound, and keep the bounds where its result changes."""
        bounds = np.union1d(self._bounds, other._bounds)
        is_member = operator(self.contains(bounds), other.contains(bounds))
        return IdRangeSet(bounds[np.diff(is_member, prepend=False)])
