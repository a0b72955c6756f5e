"""Accumulates the statistics of one table during the scan, for `table_checks` and for the report page's charts."""

import threading
from collections import Counter, defaultdict
from functools import cache

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from carrot.arrays import Indices
from carrot.omop.cdm import EVENT_TABLES, CdmTable
from carrot.omop.quality.checks import QualityCheck
from carrot.omop.quality.numeric_batch import NumericArray, NumericBatch
from carrot.omop.quality.row_checks import ROW_CHECKS, CheckBatch, CheckCounts

PERIOD_FIELDS = ("person_id", "observation_period_start_date", "observation_period_end_date")
# A longer list of arrays of distinct values is merged into one array, to bound memory.
MAX_DISTINCT_CHUNKS = 50
# The years that `MonthlyCounts` covers.
FIRST_YEAR, YEAR_COUNT = 1900, 200
# Must be a power of two.
PERSON_BUCKET_COUNT = 64


class TableProfile:
    """The statistics of one table that its checks need. Several threads may call `add_batch` concurrently."""

    def __init__(self, table: CdmTable, checks: list[QualityCheck], concept_ids: set[int], index_size: int) -> None:
        """Create empty statistics for `checks`.

        Args:
            concept_ids: The main concepts whose rows are counted by gender or, for measurements, by unit.
            index_size: The size of `ReferenceData.person_id_index`.
        """
        self._table = table
        self._primary_key = next((check.field for check in checks if check.type_name == "isPrimaryKey"), None)
        self._row_checks = [check for check in checks if check.type_name in ROW_CHECKS and not check.needs_vocabulary]
        self._vocabulary_fields = {check.field for check in checks if check.needs_vocabulary and not check.concept_ids}
        self._source_value_checks = [check for check in checks if check.type_name == "sourceValueCompleteness"]
        self._concept_ids = pl.Series(sorted(concept_ids), dtype=pl.Int64).implode() if concept_ids else None
        self._lock = threading.Lock()
        self.row_count = 0
        self.non_null_counts: Counter[str] = Counter()
        self.counts_by_check: dict[QualityCheck, CheckCounts] = dict.fromkeys(self._row_checks, (0, 0))
        self.primary_key_chunks: list[NumericArray] = []
        # For each field that is looked up in the vocabulary: one frame of `value` and `count` per batch.
        self.value_counts: dict[str, list[pl.DataFrame]] = defaultdict(list)
        # Chunks of distinct source values, by field and by whether they come from unmapped rows only.
        self.distinct_values: dict[tuple[str, bool], list[pa.Array]] = defaultdict(list)
        # For each of `concept_ids`: the row count by gender concept or unit concept, with None for null.
        self.attribute_counts_by_concept: dict[int, Counter[float | None]] = defaultdict(Counter)
        # By person index. `has_concept` is filled only for `condition_occurrence`.
        self.has_row, self.has_concept = np.zeros((2, index_size), bool)
        self.observation_periods: list[pl.DataFrame] = []
        self.monthly_counts = MonthlyCounts()

    def add_batch(self, batch: CheckBatch) -> None:
        """Run the row checks on `batch`, and add it to the statistics. The lock is held only to merge the results."""
        values = batch.values
        counts_by_check = {check: ROW_CHECKS[check.type_name](check, batch) for check in self._row_checks}
        if "person_id" in self._table.fields:
            self._add_person_statistics(batch)
        fields = [field for field in self._vocabulary_fields if values.non_null_counts[field]]
        value_counts = {field: _count_values(values.columns[field]) for field in fields}
        distinct_values = self._find_distinct_source_values(values)
        attribute_counts = self._count_concept_attributes(batch)
        with self._lock:
            self.row_count += values.row_count
            self.non_null_counts.update(values.non_null_counts)
            for check, (violation_count, evaluated_count) in counts_by_check.items():
                violation_total, evaluated_total = self.counts_by_check[check]
                self.counts_by_check[check] = violation_total + violation_count, evaluated_total + evaluated_count
            if self._primary_key:
                self.primary_key_chunks.append(values.get_numbers(self._primary_key))
            for field, frame in value_counts.items():
                self.value_counts[field].append(frame)
            for key, chunk in distinct_values.items():
                (chunks := self.distinct_values[key]).append(chunk)
                if len(chunks) > MAX_DISTINCT_CHUNKS:
                    chunks[:] = [pc.unique(pa.chunked_array(chunks))]
            for concept_id, attribute, row_count in attribute_counts:
                self.attribute_counts_by_concept[concept_id][attribute] += row_count

    def _add_person_statistics(self, batch: CheckBatch) -> None:
        table_name, values = self._table.name, batch.values
        self.has_row[batch.person_indices] = True
        if table_name == "condition_occurrence":
            # Unlike `!= 0`, this comparison is false for NaN.
            self.has_concept[batch.person_indices[np.abs(values.get_numbers("condition_concept_id")) > 0]] = True
        if table_name == "observation_period":
            periods = pl.DataFrame({field: values.get_numbers(field) for field in PERIOD_FIELDS})
            self.observation_periods.append(periods.cast(pl.Float64).fill_nan(None))
        if table_name in (*EVENT_TABLES, "death"):
            self.monthly_counts.add_records(values.get_numbers(self._table.start_date_field), batch.person_indices)

    def _find_distinct_source_values(self, values: NumericBatch) -> dict[tuple[str, bool], pa.Array]:
        """Return the batch's chunk for each key of `distinct_values`."""
        chunks = {}
        for check in self._source_value_checks:
            field, concept_field = check.field, check.argument
            column = values.columns[field] if values.non_null_counts[field] else pa.nulls(values.row_count)
            chunks[field, False] = pc.unique(column).cast(pa.large_string())
            has_concepts = values.non_null_counts.get(concept_field)
            if has_concepts and (is_unmapped := values.get_numbers(concept_field) == 0).any():
                chunks[field, True] = pc.unique(column.filter(is_unmapped)).cast(pa.large_string())
        return chunks

    def _count_concept_attributes(self, batch: CheckBatch) -> list[tuple[int, float | None, int]]:
        """Return rows of concept id, unit or gender concept, and row count, for the concepts that are checked."""
        if self._concept_ids is None:
            return []
        concept_ids = pl.Series(batch.values.get_numbers(str(self._table.main_concept_field)))
        concept_ids = concept_ids.cast(pl.Int64, strict=False)
        row_indices = concept_ids.is_in(self._concept_ids).arg_true().to_numpy()
        if self._table.name == "measurement":
            attributes = batch.values.get_numbers("unit_concept_id").take(row_indices)
        else:
            attributes = batch.reference_data.gender_concept_ids.take(batch.person_indices.take(row_indices))
        pairs = pl.DataFrame({"concept": concept_ids.gather(row_indices), "attribute": attributes.astype(np.float64)})
        return pairs.fill_nan(None).group_by("concept", "attribute").len().rows()


def _count_values(column: pa.ChunkedArray) -> pl.DataFrame:
    value_counts = pc.value_counts(column.drop_null())
    return pl.DataFrame({"value": value_counts.field("values"), "count": value_counts.field("counts")})


class MonthlyCounts:
    """Counts a table's records by month, with a lower bound on the number of people that they belong to.

    Each month has `PERSON_BUCKET_COUNT` buckets, and a record is counted in the one for its person index modulo that
    number. The number of non-empty buckets therefore never exceeds the number of distinct people. An extra month at the
    start collects the records whose date is null or out of range.
    """

    def __init__(self) -> None:
        self._bucket_counts: Indices | None = None
        self._lock = threading.Lock()

    def add_records(self, days: NumericArray, person_indices: Indices) -> None:
        """Count one record for each of `days`, which are days since 1970-01-01."""
        first_day, bucket_offsets = _get_bucket_offsets()
        day_indices = np.nan_to_num(days, nan=first_day).astype(np.intp) - first_day
        buckets = bucket_offsets.take(day_indices, mode="clip") + (person_indices & (PERSON_BUCKET_COUNT - 1))
        counts = np.bincount(buckets, minlength=(YEAR_COUNT * 12 + 1) * PERSON_BUCKET_COUNT)
        with self._lock:
            self._bucket_counts = counts if self._bucket_counts is None else self._bucket_counts + counts

    def sum_by_period(self, period_months: int) -> tuple[Indices, Indices]:
        """Return the record counts and the minimum person counts of consecutive periods, from `FIRST_YEAR` on."""
        if self._bucket_counts is None:
            return np.zeros(0, int), np.zeros(0, int)
        counts = self._bucket_counts[PERSON_BUCKET_COUNT:].reshape(-1, period_months, PERSON_BUCKET_COUNT).sum(axis=1)
        return counts.sum(axis=1), np.count_nonzero(counts, axis=1)


@cache
def _get_bucket_offsets() -> tuple[int, Indices]:
    """Return the day before `FIRST_YEAR`, and for each day from then on, the index of its month's first bucket.

    The first and last entries are 0, and out-of-range days are clipped to them.
    """
    start, end = (np.datetime64(f"{year}-01-01") for year in (FIRST_YEAR, FIRST_YEAR + YEAR_COUNT))
    months = np.arange(start, end).astype("datetime64[M]").astype(np.intp)
    return int(start.astype(int)) - 1, np.pad((months - months[0] + 1) * PERSON_BUCKET_COUNT, 1)
