"""Computes the report page's figures about the output itself: records over time, ages, and check results."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from carrot.omop.quality.checks import CHECK_TYPES
from carrot.omop.quality.evaluator import CheckResult, QualityEvaluation
from carrot.omop.quality.reference_data import FEMALE_CONCEPT_ID, MALE_CONCEPT_ID, ReferenceData
from carrot.omop.quality.table_profile import FIRST_YEAR, TableProfile
from carrot.omop.report.small_cell_suppression import MIN_REPORTED_COUNT, RoundedCount

MAX_CHART_MONTHS = 60
# Monthly bars are used only if they show at least this fraction of the records that yearly bars would show.
MIN_MONTHLY_COVERAGE = 0.9
AGE_BAND_YEARS, AGE_BAND_COUNT = 10, 10

# For each table, the record count of each reportable period, by the period's index from `FIRST_YEAR`.
type PeriodCountsByTable = dict[str, dict[int, int]]


class RecordTimeSeries(NamedTuple):
    """The bar chart of one table's records over time."""

    table: str
    record_count: RoundedCount
    # The records without a bar: their period has too few people, or their date is null or out of range.
    suppressed_count: RoundedCount
    # The record count by month or year label, in chronological order.
    bars: dict[str, RoundedCount]


class AgeBand(NamedTuple):
    """The number of people of each gender in one age range."""

    name: str
    female: RoundedCount
    male: RoundedCount
    other: RoundedCount


class FailedCheckSummary(NamedTuple):
    """One row of the page's table of failed checks."""

    severity: str
    type_name: str
    subject: str
    description: str
    violation_count: RoundedCount
    evaluated_count: RoundedCount
    threshold: int


class CheckTypeSummary(NamedTuple):
    """The number of checks of one type with each outcome."""

    type_name: str
    severity: str
    failed: int
    passed: int
    skipped: int


def build_time_series(evaluation: QualityEvaluation) -> list[RecordTimeSeries]:
    """Build a chart for each table. All share one time axis, from the first to the last reportable period."""
    profiles = {name: profile for name, profile in evaluation.profile.table_profiles.items() if profile.row_count}
    monthly, yearly = _count_reportable_records(profiles, 1), _count_reportable_records(profiles, 12)
    # In a small output, most months can have too few people although their years do not.
    has_coverage = _sum_records(monthly) >= MIN_MONTHLY_COVERAGE * _sum_records(yearly)
    if has_coverage and 0 < len(months := _get_period_range(monthly)) <= MAX_CHART_MONTHS:
        counts_by_table = monthly
        labels = {month: f"{FIRST_YEAR + month // 12}-{month % 12 + 1:02}" for month in months}
    else:
        counts_by_table = yearly
        labels = {year: str(FIRST_YEAR + year) for year in _get_period_range(yearly)}
    return [
        RecordTimeSeries(
            table,
            RoundedCount.from_exact(profiles[table].row_count),
            RoundedCount.from_exact(profiles[table].row_count - sum(counts.values())),
            {label: RoundedCount.from_exact(counts.get(period, 0)) for period, label in labels.items()},
        )
        for table, counts in counts_by_table.items()
        if counts
    ]


def _count_reportable_records(profiles: dict[str, TableProfile], period_months: int) -> PeriodCountsByTable:
    """Count the records of the periods that have at least `MIN_REPORTED_COUNT` people."""
    counts_by_table = {}
    for table, profile in profiles.items():
        record_counts, person_counts = profile.monthly_counts.sum_by_period(period_months)
        periods = np.flatnonzero(person_counts >= MIN_REPORTED_COUNT)
        counts_by_table[table] = {int(period): int(record_counts[period]) for period in periods}
    return counts_by_table


def _sum_records(counts_by_table: PeriodCountsByTable) -> int:
    return sum(sum(counts.values()) for counts in counts_by_table.values())


def _get_period_range(counts_by_table: PeriodCountsByTable) -> range:
    periods = [period for counts in counts_by_table.values() for period in counts]
    return range(min(periods, default=0), max(periods, default=-1) + 1)


def count_age_bands(reference_data: ReferenceData, year: int) -> list[AgeBand]:
    """Count people by gender and by the age reached in `year` or in their year of death. The oldest band is first."""
    death_years = 1970 + np.floor((reference_data.death_days + 0.5) / 365.2425)
    ages = np.fmin(death_years, year) - reference_data.birth_years
    is_counted = reference_data.is_valid_person & (ages >= 0)
    genders = reference_data.gender_concept_ids[is_counted]
    band_indices = np.minimum(ages[is_counted] // AGE_BAND_YEARS, AGE_BAND_COUNT - 1).astype(np.intp)
    is_female, is_male = genders == FEMALE_CONCEPT_ID, genders == MALE_CONCEPT_ID
    masks = is_female, is_male, ~(is_female | is_male)
    counts_by_gender = [np.bincount(band_indices[mask], minlength=AGE_BAND_COUNT) for mask in masks]
    return [
        AgeBand(_format_age_band(index), *(RoundedCount.from_exact(counts[index]) for counts in counts_by_gender))
        for index in reversed(range(AGE_BAND_COUNT))
    ]


def _format_age_band(index: int) -> str:
    min_age = index * AGE_BAND_YEARS
    return f"{min_age}+" if index == AGE_BAND_COUNT - 1 else f"{min_age}\N{EN DASH}{min_age + AGE_BAND_YEARS - 1}"


def summarize_failures(evaluation: QualityEvaluation) -> list[FailedCheckSummary]:
    """Summarize the failed checks. Those that differ only by concept are summed, as a concept may identify a person."""
    results_by_key: dict[tuple[str, str, str], list[CheckResult]] = {}
    for result in evaluation.failures:
        check = result.check
        results_by_key.setdefault((check.type_name, check.qualified_column, check.description), []).append(result)
    return [
        FailedCheckSummary(
            results[0].severity,
            *key,
            RoundedCount.from_exact(sum(result.violation_count for result in results)),
            RoundedCount.from_exact(sum(result.evaluated_count for result in results)),
            results[0].check.threshold or 0,
        )
        for key, results in results_by_key.items()
    ]


def summarize_check_types(evaluation: QualityEvaluation) -> list[CheckTypeSummary]:
    """Count the failed, passed and skipped checks of each type."""
    totals = Counter(result.check.type_name for result in evaluation.results)
    failed = Counter(result.check.type_name for result in evaluation.failures)
    skipped = Counter(result.check.type_name for result in evaluation.results if result.skip_reason)
    passed = totals - failed - skipped
    return [
        CheckTypeSummary(name, check_type.severity, failed[name], passed[name], skipped[name])
        for name, check_type in CHECK_TYPES.items()
    ]
