"""Collects what the reports show about one source file: rejected rows, rows with warnings, and unmapped values."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import NamedTuple, Protocol

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from carrot.arrays import Indices, sort_unique
from carrot.omop.rules.model import CodeLookup, ColumnExpression
from carrot.omop.state.catalog import CauseCounts
from carrot.omop.state.erasure_matcher import ErasedIdMatcher

# Output format: these reasons are stored in the catalog, and written to the reports.
TOO_MANY_FIELDS = "too many cells"
TOO_FEW_FIELDS = "too few cells"
BAD_DATE = "bad date"
BAD_TIME_REASON = "bad time"
NO_DATE_REASON = "no date"
NO_PERSON_ID_REASON = "no person id"
# Formatted with the name of a required CDM field.
EMPTY_FIELD_REASON = "no {}"
UNREADABLE_REASONS = (TOO_MANY_FIELDS, TOO_FEW_FIELDS, BAD_DATE)
CAUSE_BITS = 16

# Stored format. `people` has the source ids of a few people with the value, to show that it is not a rare one.
UNMAPPED_SCHEMA = pl.Schema(
    {
        "column": pl.String(),
        "value": pl.String(),
        "hint": pl.String(),
        "count": pl.Int64(),
        "people": pl.List(pl.String),
    }
)
MAX_SAMPLE_PERSONS = 20
# These limits stop a free-text column from exhausting memory. Less frequent values share one overflow row.
MAX_UNMAPPED_VALUES = 100_000
MAX_VALUE_LENGTH = 255
MAX_PENDING_BATCHES = 500
# Output format: the hint of the overflow row, whose value is null.
OVERFLOW_HINT = "all rarer values together"


class RowCause(NamedTuple):
    """Why a row was rejected or has a warning. `column` is "" if the reason concerns the whole row."""

    column: str
    reason: str


class RowLog:
    """Buffers row numbers with causes, and emits batches with the columns `row` and `cause` (an index into `causes`).

    Args:
        first_cause_only: Keep only the first cause that was added for each row, rather than each distinct cause.
    """

    def __init__(self, first_cause_only: bool) -> None:
        self._first_cause_only = first_cause_only
        self._cause_indices: dict[RowCause, int] = {}
        self._row_counts: Counter[int] = Counter()
        self._pending: list[tuple[Indices, int]] = []

    @property
    def causes(self) -> CauseCounts:
        """The column, reason and flushed row count of each cause, by index, as the catalog stores them."""
        return [(*cause, self._row_counts[index]) for cause, index in self._cause_indices.items()]

    def add_rows(self, row_numbers: Indices, column: str, reason: str) -> None:
        """Buffer `row_numbers` with one cause until the next `flush`."""
        if len(row_numbers):
            index = self._cause_indices.setdefault(RowCause(column, reason), len(self._cause_indices))
            self._pending.append((row_numbers, index))

    def add_batch(self, batch: pa.RecordBatch, causes: CauseCounts) -> None:
        """Add a batch that another log flushed, given that log's `causes`."""
        row_numbers, cause_indices = batch["row"].to_numpy(), batch["cause"].to_numpy()
        for index, (column, reason, _) in enumerate(causes):
            self.add_rows(row_numbers[cause_indices == index], column, reason)

    def flush(self) -> pa.RecordBatch | None:
        """Return the rows added since the last call, in row order, or None if there are none."""
        pending, self._pending = self._pending, []
        if not pending:
            return None
        rows: Indices = np.concatenate([rows for rows, _ in pending]).astype(np.int64)
        causes = np.concatenate([np.full(len(rows), index, np.uint16) for rows, index in pending])
        if self._first_cause_only:
            rows, first_indices = np.unique(rows, return_index=True)
            causes = causes.take(first_indices)
        else:
            # The indices follow the order of arrival, which depends on the batches. A row's causes are sorted instead.
            order = np.array([index for _, index in sorted(self._cause_indices.items())], np.uint16)
            pairs = sort_unique(rows << CAUSE_BITS | order.argsort().take(causes))
            rows, causes = pairs >> CAUSE_BITS, order.take(pairs.astype(np.uint16))
        self._row_counts.update(dict(enumerate(np.bincount(causes).tolist())))
        return pa.record_batch({"row": rows.astype(np.uint32), "cause": causes})


class HintSource(Protocol):
    """Knows why the values of one column are unmapped."""

    def get_hints(self, unmapped_values: pa.Array) -> pa.Array:
        """Return a reason for each value, or null."""


type ValueSource = ColumnExpression | CodeLookup


class UnmappedValues:
    """Counts the source values that get no concept, for each column expression and code lookup, in bounded memory."""

    def __init__(self) -> None:
        self._batches: dict[ValueSource, list[pa.RecordBatch]] = defaultdict(list)
        # The number of values and person ids added since the expression's batches were last aggregated.
        self._pending_counts: Counter[ValueSource] = Counter()

    def add_values(self, expression: ValueSource, values: pa.Array, counts: Indices, person_ids: pa.Array) -> None:
        """Add `values`, each with its row count and a list of the ids of people who have it."""
        batches = self._batches[expression]
        batches.append(pa.record_batch({"value": values, "count": counts, "people": person_ids}))
        self._pending_counts[expression] += len(values) + len(person_ids.values)
        if len(batches) > MAX_PENDING_BATCHES or self._pending_counts[expression] > 5 * MAX_UNMAPPED_VALUES:
            batches[:], self._pending_counts[expression] = [_aggregate_values(batches)], 0

    def merge_counts(self, other: UnmappedValues) -> None:
        """Add the values that `other` counted."""
        for expression, batches in other._batches.items():
            self._batches[expression] += batches

    def to_table(self, hint_sources: Mapping[ValueSource, HintSource]) -> pa.Table | None:
        """Return the totals with the columns of `UNMAPPED_SCHEMA`, or None if no value is unmapped."""
        totals = []
        for expression, batches in self._batches.items():
            values, counts, person_ids = _aggregate_values(batches).columns
            hints = pc.if_else(values.is_null(), OVERFLOW_HINT, hint_sources[expression].get_hints(values))
            column_names = pa.repeat(expression.column, len(values))
            totals.append(pa.record_batch([column_names, values, hints, counts, person_ids], UNMAPPED_SCHEMA.names()))
        return pa.table(pa.concat_batches(totals)) if totals else None


def remove_erased_values(values: pa.Table, matcher: ErasedIdMatcher) -> pa.Table:
    """Return the unmapped `values` without erased people, and without the values whose sample has only such people.

    The result is `values` itself if it names no erased person.
    """
    if "people" not in values.column_names:
        # An early stored format has no person ids, so any value could be an erased person's.
        return values.slice(0, 0)
    person_ids = values["people"].combine_chunks()
    if not (is_erased := matcher.match_ids(person_ids.flatten())).any():
        return values
    row_indices = person_ids.value_parent_indices().to_numpy()
    erased_counts = np.bincount(row_indices[is_erased], minlength=len(values))
    retained_counts = np.bincount(row_indices[~is_erased], minlength=len(values))
    offsets = np.append(0, retained_counts.cumsum()).astype(np.int32)
    columns = dict(zip(values.column_names, values.columns, strict=True))
    columns["count"] = values["count"].to_numpy() - erased_counts
    columns["people"] = pa.ListArray.from_arrays(offsets, person_ids.flatten().filter(~is_erased))
    return pa.table(columns).filter((retained_counts > 0) | (erased_counts == 0))


def _aggregate_values(batches: list[pa.RecordBatch]) -> pa.RecordBatch:
    """Return a row for each distinct value, most frequent first, and then the overflow row if it is needed.

    This uses NumPy, because one group-by in Polars takes longer than mapping a small file.
    """
    values, counts, person_ids = pa.concat_batches(batches).columns
    encoded = pc.utf8_slice_codeunits(values, 0, MAX_VALUE_LENGTH).dictionary_encode()
    value_counts = np.bincount(encoded.indices.drop_null(), counts.filter(values.is_valid()))
    sort_keys = pa.record_batch({"count": -value_counts, "value": encoded.dictionary})
    order = pc.sort_indices(sort_keys, [("count", "ascending"), ("value", "ascending")])[:MAX_UNMAPPED_VALUES]
    # Values beyond the limit, and earlier overflow rows, go to the last output row.
    ranks = np.full(len(sort_keys) + 1, len(order))
    ranks[order] = np.arange(len(order))
    output_rows = ranks.take(encoded.indices.fill_null(len(sort_keys)))
    totals = np.bincount(output_rows, counts).astype(np.int64)
    output_values = pa.concat_arrays([encoded.dictionary.take(order), pa.nulls(1, pa.string())])
    columns = [output_values[: len(totals)], totals, _merge_person_samples(person_ids, output_rows)]
    return pa.record_batch(columns, batches[0].column_names)


def _merge_person_samples(samples: pa.Array, output_rows: Indices) -> pa.Array:
    """Merge the id list `samples[n]` into row `output_rows[n]`, keeping up to `MAX_SAMPLE_PERSONS` distinct ids."""
    ids = samples.flatten().dictionary_encode()
    rows = output_rows.take(samples.value_parent_indices().filter(ids.is_valid()))
    pairs = sort_unique(rows << 32 | ids.indices.drop_null().to_numpy())
    rows = pairs >> 32
    is_retained = np.arange(len(pairs)) - rows.searchsorted(rows) < MAX_SAMPLE_PERSONS
    offsets = rows[is_retained].searchsorted(np.arange(output_rows.max() + 2))
    return pa.ListArray.from_arrays(offsets.astype(np.int32), ids.dictionary.take(pairs[is_retained].astype(np.int32)))
