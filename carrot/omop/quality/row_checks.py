"""The checks that evaluate each row independently, so that the counts of a table are the sums over its batches."""

from collections.abc import Callable
from datetime import date
from functools import cached_property

import numpy as np

from carrot.arrays import Indices, Mask
from carrot.omop.quality.checks import QualityCheck
from carrot.omop.quality.numeric_batch import NumericArray, NumericBatch
from carrot.omop.quality.reference_data import ReferenceData

# The number of violations, and the number of rows, people or values that were evaluated.
type CheckCounts = tuple[int, int]
MAX_DAYS_AFTER_DEATH, MAX_DAYS_OUTSIDE_VISIT = 60, 7
# For fields with these prefixes, a null concept counts as unmapped if the row has a `<prefix>_source_value`.
UNMAPPED_IF_NULL_PREFIXES = (
    *("unit", "cause", "specialty", "payer", "plan", "sponsor", "stop_reason", "admitted_from", "discharged_to"),
    *("condition_status", "route", "modifier", "qualifier", "anatomic_site", "disease_status", "country"),
    *("place_of_service", "admitting", "discharge_to"),
)


class CheckBatch:
    """A batch of rows, with the per-row lookups into `reference_data` that several checks share."""

    def __init__(self, values: NumericBatch, reference_data: ReferenceData, today: date) -> None:
        self.values, self.reference_data, self.today = values, reference_data, today

    @cached_property
    def person_indices(self) -> Indices:
        return self.reference_data.person_id_index.find_indices(self.values.get_numbers("person_id"))

    @cached_property
    def birth_days(self) -> NumericArray:
        return self.reference_data.birth_days.take(self.person_indices)

    @cached_property
    def approximate_birth_days(self) -> NumericArray:
        return self.reference_data.approximate_birth_days.take(self.person_indices)

    @cached_property
    def deceased_row_indices(self) -> Indices:
        """The indices of the rows whose person has a death record."""
        has_died = self.reference_data.has_died
        return np.flatnonzero(has_died.take(self.person_indices) if has_died.any() else ())

    @cached_property
    def visit_indices(self) -> Indices:
        visit_ids = self.values.get_numbers("visit_occurrence_id")
        return self.reference_data.id_index_by_table["visit_occurrence"].find_indices(visit_ids)


def count_true(mask: Mask) -> int:
    """Return the number of true values in `mask`, as a Python integer."""
    return int(np.count_nonzero(mask))


def _evaluate_data_type(check: QualityCheck, batch: CheckBatch) -> CheckCounts:
    return batch.values.count_type_errors(check.field), batch.values.row_count


def _evaluate_foreign_key(check: QualityCheck, batch: CheckBatch) -> CheckCounts:
    values = batch.values
    if not (non_null_count := values.non_null_counts[check.field]):
        return 0, values.row_count
    if (check.field, check.argument) == ("person_id", "person"):
        return non_null_count - count_true(
            batch.reference_data.is_valid_person.take(batch.person_indices)
        ), values.row_count
    indices = batch.reference_data.id_index_by_table[check.argument].find_indices(values.get_numbers(check.field))
    return non_null_count - count_true(indices != 0), values.row_count


def _evaluate_concept_completeness(check: QualityCheck, batch: CheckBatch) -> CheckCounts:
    """Count the rows whose concept is 0 and, for some fields, those with a source value but a null concept."""
    values, non_null_count = batch.values, batch.values.non_null_counts[check.field]
    zero_count = count_true(values.get_numbers(check.field) == 0) if non_null_count else 0
    prefix = check.field.removesuffix("_concept_id").removesuffix("_source")
    is_null_unmapped = prefix in UNMAPPED_IF_NULL_PREFIXES or (check.table, prefix) == ("provider", "gender")
    if not is_null_unmapped or not values.non_null_counts.get(source_field := f"{prefix}_source_value"):
        return zero_count, non_null_count
    null_count = count_true(values.get_non_null_mask(source_field) & ~values.get_non_null_mask(check.field))
    return zero_count + null_count, non_null_count + null_count


def _evaluate_bound(check: QualityCheck, batch: CheckBatch) -> CheckCounts:
    if not (non_null_count := batch.values.non_null_counts[check.field]):
        return 0, 0
    numbers, bound = batch.values.get_numbers(check.field), _parse_bound(check.argument, batch.today)
    return count_true(numbers < bound if check.type_name == "plausibleValueLow" else numbers > bound), non_null_count


def _parse_bound(argument: str, today: date) -> float:
    """Convert a bound in checks.txt to a number. A date becomes days since 1970-01-01."""
    if argument == "next year":
        return today.year + 1
    if argument == "tomorrow":
        return (today - date(1970, 1, 1)).days + 1
    if "-" in argument:
        return (date.fromisoformat(argument) - date(1970, 1, 1)).days
    return float(argument)


def _evaluate_temporal_after(check: QualityCheck, batch: CheckBatch) -> CheckCounts:
    min_days = batch.approximate_birth_days if check.argument == "birth" else batch.values.get_numbers(check.argument)
    return count_true(batch.values.get_numbers(check.field) < min_days), batch.values.row_count


def _evaluate_after_birth(check: QualityCheck, batch: CheckBatch) -> CheckCounts:
    is_before_birth = batch.values.get_numbers(check.field) < batch.birth_days
    return count_true(is_before_birth), batch.values.non_null_counts[check.field]


def _evaluate_before_death(check: QualityCheck, batch: CheckBatch) -> CheckCounts:
    days = batch.values.get_numbers(check.field).take(batch.deceased_row_indices)
    death_days = batch.reference_data.death_days.take(batch.person_indices.take(batch.deceased_row_indices))
    evaluated_count = len(days) if check.type_name == "plausibleDuringLife" else count_true(~np.isnan(days))
    return count_true(days > death_days + MAX_DAYS_AFTER_DEATH), evaluated_count


def _evaluate_start_before_end(check: QualityCheck, batch: CheckBatch) -> CheckCounts:
    start_days, end_days = batch.values.get_numbers(check.field), batch.values.get_numbers(check.argument)
    violation_count = count_true(start_days > end_days)
    # A row with a null date satisfies neither comparison, so it is not evaluated.
    return violation_count, violation_count + count_true(start_days <= end_days)


def _evaluate_within_visit(check: QualityCheck, batch: CheckBatch) -> CheckCounts:
    if not batch.values.non_null_counts.get("visit_occurrence_id"):
        return 0, 0
    days, visit_indices = batch.values.get_numbers(check.field), batch.visit_indices
    is_early = days < batch.reference_data.visit_start_days.take(visit_indices) - MAX_DAYS_OUTSIDE_VISIT
    is_late = days > batch.reference_data.visit_end_days.take(visit_indices) + MAX_DAYS_OUTSIDE_VISIT
    return count_true(is_early | is_late), count_true(visit_indices != 0)


ROW_CHECKS: dict[str, Callable[[QualityCheck, CheckBatch], CheckCounts]] = {
    "cdmDatatype": _evaluate_data_type,
    "isForeignKey": _evaluate_foreign_key,
    "standardConceptRecordCompleteness": _evaluate_concept_completeness,
    "sourceConceptRecordCompleteness": _evaluate_concept_completeness,
    "plausibleValueLow": _evaluate_bound,
    "plausibleValueHigh": _evaluate_bound,
    "plausibleTemporalAfter": _evaluate_temporal_after,
    "plausibleDuringLife": _evaluate_before_death,
    "withinVisitDates": _evaluate_within_visit,
    "plausibleAfterBirth": _evaluate_after_birth,
    "plausibleBeforeDeath": _evaluate_before_death,
    "plausibleStartBeforeEnd": _evaluate_start_before_end,
}
