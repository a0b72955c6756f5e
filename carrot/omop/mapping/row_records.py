"""The records that the rows of one batch have produced so far, for the tables whose records refer to them."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa

from carrot.arrays import Indices
from carrot.omop.mapping.plan import TablePlan
from carrot.omop.rules.model import LookupRole
from carrot.omop.state.parts import RECORDS_COLUMN

NO_RECORD = -1
NO_RANK = np.iinfo(np.int32).max


class RecordPairs(NamedTuple):
    """Pairs of records of the same row. An ordinal is a record's index among those of its row and table."""

    row_indices: Indices
    source_ordinals: Indices
    derived_ordinals: Indices


class FirstRecords(NamedTuple):
    """For each row of a batch: the index of a record's table, or `NO_RECORD`, and the record's ordinal."""

    table_indices: Indices
    ordinals: Indices


class RowRecords:
    """The part batches of the tables that are mapped already, for a batch with the source rows `row_numbers`."""

    def __init__(self, row_numbers: Indices) -> None:
        self._row_numbers = row_numbers
        self._batches: dict[str, tuple[TablePlan, pa.RecordBatch]] = {}

    def add_batch(self, plan: TablePlan, batch: pa.RecordBatch) -> None:
        """Add the records of `plan.table`."""
        self._batches[plan.table.name] = plan, batch

    def find_first_records(self, table_names: tuple[str, ...]) -> FirstRecords:
        """Return each row's first record in the first of `table_names` in which it has one.

        Several tables are those of `events`. Only its records count then, and those of an earlier block come first.
        """
        row_count = len(self._row_numbers)
        first, best_ranks = (
            FirstRecords(np.full(row_count, NO_RECORD), np.zeros(row_count, int)),
            np.full(row_count, NO_RANK),
        )
        for index, name in enumerate(table_names):
            if name not in self._batches:
                continue
            plan, batch = self._batches[name]
            rows = self._locate_records(batch)
            ranks = np.zeros(len(rows), int)
            if len(table_names) > 1:
                ranks = _rank_rules_by_block(plan).take(batch[RECORDS_COLUMN].flatten().field("rule"))
            for rank in np.flatnonzero(np.bincount(ranks[ranks != NO_RANK])):
                # The last assignment wins, so the reversed order leaves a row's first record.
                records = np.flatnonzero((ranks == rank) & (best_ranks.take(rows) > rank))[::-1]
                selected_rows = rows.take(records)
                best_ranks[selected_rows], first.table_indices[selected_rows] = rank, index
                # With one block, a row's first record is that of the block.
                first.ordinals[selected_rows] = records - rows.searchsorted(selected_rows) if ranks.any() else 0
        return first

    def pair_records(self, source_table: str, derived_table: str) -> RecordPairs:
        """Pair each derived record with its row's source records that have its concept or, if none has, with all."""
        derived, sources = self._list_records(derived_table), self._list_records(source_table)
        pairs = derived.join(sources, "row", suffix="_source", maintain_order="left_right")
        is_same = (pl.col("concept") == pl.col("concept_source")).fill_null(False) & (pl.col("concept") != 0)
        pairs = pairs.filter(is_same | ~is_same.any().over("row", "ordinal"))
        return RecordPairs(*(pairs[name].to_numpy() for name in ("row", "ordinal_source", "ordinal")))

    def _list_records(self, table_name: str) -> pl.DataFrame:
        """Return the index of each record's `row`, its `ordinal` and its main `concept`."""
        if table_name not in self._batches:
            return pl.DataFrame(schema={"row": pl.Int64, "ordinal": pl.Int64, "concept": pl.Int32})
        plan, batch = self._batches[table_name]
        records, field = batch[RECORDS_COLUMN].flatten(), str(plan.table.main_concept_field)
        rows, concepts = self._locate_records(batch), pl.Series(dtype=pl.Int32).clear(len(records))
        if field in plan.copied_fields:
            concepts = pl.Series(records.field(field)).cast(pl.Int32, strict=False)
        if field in plan.rule_table.column_names:
            concepts = concepts.fill_null(pl.Series(plan.rule_table[field].take(records.field("rule"))))
        return pl.DataFrame(
            {"row": rows, "ordinal": np.arange(len(rows)) - rows.searchsorted(rows), "concept": concepts}
        )

    def _locate_records(self, batch: pa.RecordBatch) -> Indices:
        """Return the row index of each record of a part's `batch`."""
        row_indices: Indices = self._row_indices.take(batch["row"].to_numpy() - self._row_numbers[0])
        records = batch[RECORDS_COLUMN]
        return row_indices if len(records.values) == len(records) else row_indices.take(records.value_parent_indices())

    @cached_property
    def _row_indices(self) -> Indices:
        """By row number, counted from the batch's first: the index of that row."""
        indices = np.zeros(self._row_numbers[-1] - self._row_numbers[0] + 1, np.intp)
        indices[self._row_numbers - self._row_numbers[0]] = np.arange(len(self._row_numbers))
        return indices


def _rank_rules_by_block(plan: TablePlan) -> Indices:
    """Return for each rule the rank of the `events` block whose codes it maps, or `NO_RANK`."""
    ranks = np.full(len(plan.rule_table), NO_RANK)
    for matcher in plan.matchers:
        if (lookup := matcher.main_lookup) and lookup.role == LookupRole.ROUTED:
            [rule_index] = matcher.rule_indices
            # The rules for some of a block's codes replace its lookup, and have its rank.
            rule_columns = pl.Series(plan.rule_table["column"])
            ranks[rule_columns.eq_missing(lookup.column).to_numpy()] = ranks[rule_index] = rule_index
    _, dense_ranks = np.unique(ranks, return_inverse=True)
    block_ranks: Indices = np.where(ranks == NO_RANK, NO_RANK, dense_ranks)
    return block_ranks
