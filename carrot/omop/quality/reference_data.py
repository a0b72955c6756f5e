"""Loads the data that the rows of other tables are checked against: people, deaths, visits and referenced ids."""

from collections.abc import Iterable

import numpy as np
import polars as pl

from carrot.arrays import Indices
from carrot.engine.concurrency import map_in_threads
from carrot.load.target import TableView
from carrot.omop.cdm import BIRTH_FIELDS, CdmTable
from carrot.omop.quality.numeric_batch import NumericArray, coalesce_batches

MALE_CONCEPT_ID, FEMALE_CONCEPT_ID = 8507, 8532
# Ids are found with a lookup array if it needs at most this many entries per id, and otherwise by binary search.
MAX_LOOKUP_ENTRIES_PER_ID = 8
MAX_INDEXED_ID = 2**62
# The fields to load, with the id first. For any other table, only `<table>_id` is loaded.
REFERENCE_FIELDS = {
    "person": ("person_id", "gender_concept_id", *BIRTH_FIELDS),
    "death": ("person_id", "death_date"),
    "visit_occurrence": ("visit_occurrence_id", "visit_start_date", "visit_end_date"),
    "cohort": ("cohort_definition_id",),
}


class ReferenceData:
    """Holds arrays of person and visit attributes, and an id index for each table that a foreign key references.

    The person arrays are indexed by `person_id_index`, and the visit arrays by the index of `visit_occurrence`.
    Dates are days since 1970-01-01, and an unknown value is NaN.
    """

    def __init__(
        self, tables: dict[str, CdmTable], views: dict[str, TableView | None], referenced_tables: Iterable[str]
    ) -> None:
        names = [name for name in dict.fromkeys((*REFERENCE_FIELDS, *referenced_tables)) if name in views]
        table_columns = map_in_threads(lambda name: _read_reference_columns(tables[name], views[name]), names)
        columns_by_table = dict(zip(names, table_columns, strict=True))
        self.id_index_by_table = {name: DenseIdIndex(ids) for name, (ids, *_) in columns_by_table.items()}

        ids, genders, years, months, days, birth_days = columns_by_table["person"]
        deceased_ids, death_days = columns_by_table["death"]
        # A death is indexed even if its person is missing from the person table.
        self.person_id_index = index = DenseIdIndex(np.concatenate([ids, deceased_ids]))
        self.is_valid_person = index.scatter_values(ids, np.ones(len(ids), np.float32)) == 1
        self.has_died = index.scatter_values(deceased_ids, np.ones(len(deceased_ids), np.float32)) == 1
        self.gender_concept_ids = index.scatter_values(ids, genders)
        self.birth_years = index.scatter_values(ids, years)
        self.birth_days = index.scatter_values(ids, _fill_missing_dates(birth_days, years, months, days))
        # The DQD's older check, `plausibleTemporalAfter`, assumes 1 June if `birth_datetime` is null.
        mid_year_days = _fill_missing_dates(birth_days, years, np.full(len(ids), 6), np.ones(len(ids)))
        self.approximate_birth_days = index.scatter_values(ids, mid_year_days)
        self.death_days = index.scatter_values(deceased_ids, death_days)

        visit_ids, start_days, end_days = columns_by_table["visit_occurrence"]
        self.visit_start_days = self.id_index_by_table["visit_occurrence"].scatter_values(visit_ids, start_days)
        self.visit_end_days = self.id_index_by_table["visit_occurrence"].scatter_values(visit_ids, end_days)


class DenseIdIndex:
    """Maps distinct ids to the indices 1, 2, 3... in ascending order. Any other value, including NaN, maps to 0."""

    def __init__(self, ids: NumericArray) -> None:
        ids = np.sort(ids[np.abs(ids) < MAX_INDEXED_ID].astype(np.int64))
        self._sorted_ids = ids[np.diff(ids, prepend=ids[:1] - 1) != 0]
        self.size = len(self._sorted_ids) + 1
        # One less than the lowest id, so it is never in the index itself.
        self._id_offset = int(ids[0]) - 1 if len(ids) else 0
        id_range_length = int(ids[-1]) - self._id_offset if len(ids) else 0
        self._lookup: Indices | None = None
        if id_range_length <= MAX_LOOKUP_ENTRIES_PER_ID * len(ids):
            # The first and last entries stay 0, and out-of-range ids are clipped to them.
            self._lookup = np.zeros(id_range_length + 2, np.int32)
            self._lookup[self._sorted_ids - self._id_offset] = np.arange(1, self.size)

    def find_indices(self, ids: NumericArray) -> Indices:
        """Return the index of each of `ids`, or 0 if it is unknown."""
        if ids.dtype.kind == "f":
            ids = np.where((ids == np.floor(ids)) & (np.abs(ids) < MAX_INDEXED_ID), ids, self._id_offset)
        ids = ids.astype(np.int64, copy=False)
        if self._lookup is not None:
            return np.asarray(self._lookup.take(ids - self._id_offset, mode="clip"), np.intp)
        positions = self._sorted_ids.searchsorted(ids)
        return np.where(self._sorted_ids.take(positions, mode="clip") == ids, positions + 1, 0)

    def scatter_values(self, ids: NumericArray, values: NumericArray) -> NumericArray:
        """Return an array of length `size` that has each of `values` at the index of its id, and NaN elsewhere."""
        scattered = np.full(self.size, np.nan, np.result_type(values, np.float32))
        scattered[self.find_indices(ids)] = values
        scattered[0] = np.nan
        return scattered


def _read_reference_columns(table: CdmTable, view: TableView | None) -> list[NumericArray]:
    """Return one array for each reference field of `table`. They are empty if the table or its id column is missing."""
    fields = REFERENCE_FIELDS.get(table.name, (f"{table.name}_id",))
    batch_columns = []
    if view and fields[0] in view.column_names:
        columns = [table.fields[field] for field in fields if field in view.column_names]
        for scan_task in view.scan_tasks:
            for batch in coalesce_batches(table, scan_task.read_batches(columns)):
                batch_columns.append([batch.get_numbers(field) for field in fields])
    if not batch_columns:
        return [np.zeros(0, np.float32) for _ in fields]
    return [np.concatenate(chunks) for chunks in zip(*batch_columns, strict=True)]


def _fill_missing_dates(
    epoch_days: NumericArray, years: NumericArray, months: NumericArray, days: NumericArray
) -> NumericArray:
    """Return `epoch_days` with each NaN computed from `years`, `months` and `days`. A missing month or day is 1."""
    missing_indices = np.flatnonzero(np.isnan(epoch_days))
    parts = pl.DataFrame({"y": years[missing_indices], "m": months[missing_indices], "d": days[missing_indices]})
    parts = parts.cast(pl.Float64).fill_nan(None).cast(pl.Int32, strict=False)
    month_start = pl.date(pl.col("y").clip(1, 9999), pl.col("m").fill_null(1).clip(1, 12), 1)
    epoch_day = month_start.to_physical() + pl.col("d").fill_null(1).clip(1, 31) - 1
    filled_days = epoch_days.copy()
    filled_days[missing_indices] = parts.select(epoch_day.cast(pl.Float32)).to_series().to_numpy()
    return filled_days
