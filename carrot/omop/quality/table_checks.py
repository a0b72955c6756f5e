"""The checks that need all of a table's rows, or the vocabulary. They run on the table profiles after the scan."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from carrot.omop.quality.checks import QualityCheck
from carrot.omop.quality.reference_data import FEMALE_CONCEPT_ID, MALE_CONCEPT_ID, ReferenceData
from carrot.omop.quality.row_checks import CheckCounts, count_true
from carrot.omop.quality.table_profile import PERIOD_FIELDS, TableProfile
from carrot.omop.vocabulary.index import Vocabulary

GENDER_CONCEPT_IDS = {"Male": MALE_CONCEPT_ID, "Female": FEMALE_CONCEPT_ID}


@dataclass
class CdmProfile:
    """The profiles of all tables, with the reference data and vocabulary that checks compare them against."""

    table_profiles: dict[str, TableProfile]
    reference_data: ReferenceData
    vocabulary: Vocabulary | None
    # For each concept that a check names. A concept is also its own descendant.
    descendants_by_ancestor: dict[int, list[int]]
    _concept_counts_cache: dict[tuple[str, str], pl.DataFrame] = field(default_factory=dict)

    def count_violations(self, check: QualityCheck) -> CheckCounts:
        """Return the counts that the scan accumulated for a row check, or evaluate a table check."""
        table = self.table_profiles[check.table]
        return table.counts_by_check.get(check) or TABLE_CHECKS[check.type_name](check, table, self)

    def get_concept_counts(self, check: QualityCheck) -> pl.DataFrame:
        """Return each distinct `value` of the checked field, with its `count` and its columns from the vocabulary."""
        assert self.vocabulary
        if (key := (check.table, check.field)) not in self._concept_counts_cache:
            counts = _sum_value_counts(self.table_profiles[check.table], check.field, pl.Int64).fill_null(-1)
            self._concept_counts_cache[key] = counts.hstack(self.vocabulary.lookup_concepts(counts["value"].to_numpy()))
        return self._concept_counts_cache[key]


def _sum_value_counts(table: TableProfile, field_name: str, data_type: type[pl.DataType]) -> pl.DataFrame:
    """Merge the per-batch value counts of a field. A value that cannot be cast to `data_type` becomes null."""
    empty_frame = pl.DataFrame(schema={"value": data_type, "count": pl.Int64})
    frames = (frame.cast(empty_frame.schema, strict=False) for frame in table.value_counts[field_name])
    return pl.concat([empty_frame, *frames]).group_by("value").sum()


def _evaluate_existence(check: QualityCheck, table: TableProfile, cdm: CdmProfile) -> CheckCounts:
    """Always pass: the evaluator fails this check itself if the table or column is missing."""
    return 0, 1


def _evaluate_person_completeness(check: QualityCheck, table: TableProfile, cdm: CdmProfile) -> CheckCounts:
    is_valid_person = cdm.reference_data.is_valid_person
    return count_true(is_valid_person & ~table.has_row), count_true(is_valid_person)


def _evaluate_era_completeness(check: QualityCheck, table: TableProfile, cdm: CdmProfile) -> CheckCounts:
    # Index 0 stands for all unknown person ids.
    has_condition = cdm.table_profiles["condition_occurrence"].has_concept[1:]
    return count_true(has_condition & ~table.has_row[1:]), count_true(has_condition)


def _evaluate_period_overlap(check: QualityCheck, table: TableProfile, cdm: CdmProfile) -> CheckCounts:
    if not table.observation_periods:
        return 0, 0
    person, start, end = PERIOD_FIELDS
    periods = pl.concat(table.observation_periods).drop_nulls(person)
    person_count = periods[person].n_unique()
    if person_count == len(periods):
        return 0, person_count
    # After sorting by person and start, a person has an overlap only if two consecutive rows do.
    overlaps_previous = (pl.col(person) == pl.col(person).shift()) & (pl.col(start) <= pl.col(end).shift() + 1)
    return periods.drop_nulls().sort(person, start).filter(overlaps_previous)[person].n_unique(), person_count


def _evaluate_not_null(check: QualityCheck, table: TableProfile, cdm: CdmProfile) -> CheckCounts:
    return table.row_count - table.non_null_counts[check.field], table.row_count


def _evaluate_primary_key(check: QualityCheck, table: TableProfile, cdm: CdmProfile) -> CheckCounts:
    """Count every row whose key is not unique, including the first row with that key."""
    keys = np.concatenate(table.primary_key_chunks or [np.zeros(0)])
    if not (keys[1:] > keys[:-1]).all():
        keys.sort()
    equals_previous = np.concatenate([[False], keys[1:] == keys[:-1], [False]])
    return count_true(equals_previous[1:] | equals_previous[:-1]), table.row_count


def _evaluate_vocabulary_key(check: QualityCheck, table: TableProfile, cdm: CdmProfile) -> CheckCounts:
    if check.argument == "concept":
        missing = cdm.get_concept_counts(check).filter(pl.col("domain").is_null())
    else:
        valid_ids = cdm.vocabulary.list_ids(check.argument) if cdm.vocabulary else []
        missing = _sum_value_counts(table, check.field, pl.String).filter(~pl.col("value").is_in(valid_ids))
    return int(missing["count"].sum()), table.row_count


def _evaluate_concept_property(check: QualityCheck, table: TableProfile, cdm: CdmProfile) -> CheckCounts:
    """Count the rows whose non-zero concept has the wrong domain or class, or is not standard."""
    is_violation, evaluated_count = {
        "fkDomain": (pl.col("domain") != check.argument, table.row_count),
        "fkClass": (pl.col("class") != check.argument, table.row_count),
        "isStandardValidConcept": (~pl.col("standard"), table.non_null_counts[check.field]),
    }[check.type_name]
    return int(cdm.get_concept_counts(check).filter(is_violation, pl.col("value") != 0)["count"].sum()), evaluated_count


def _evaluate_source_values(check: QualityCheck, table: TableProfile, cdm: CdmProfile) -> CheckCounts:
    def count_distinct(is_unmapped_only: bool) -> int:
        return len(pc.unique(pa.chunked_array(table.distinct_values[check.field, is_unmapped_only], pa.large_string())))

    return count_distinct(is_unmapped_only=True), count_distinct(is_unmapped_only=False)


def _evaluate_gender(check: QualityCheck, table: TableProfile, cdm: CdmProfile) -> CheckCounts:
    concept_ids = list(check.concept_ids)
    if check.needs_vocabulary:
        concept_ids = [descendant for ancestor in concept_ids for descendant in cdm.descendants_by_ancestor[ancestor]]
    counts: Counter[float | None] = Counter()
    for concept_id in concept_ids:
        counts.update(table.attribute_counts_by_concept.get(concept_id))
    return counts.total() - counts[GENDER_CONCEPT_IDS[check.argument]] - counts[None], counts.total()


def _evaluate_units(check: QualityCheck, table: TableProfile, cdm: CdmProfile) -> CheckCounts:
    counts = table.attribute_counts_by_concept.get(check.concept_ids[0], Counter())
    allowed_units = (None, 0, *(int(unit) for unit in check.argument.split(",") if unit))
    return counts.total() - sum(counts[unit] for unit in allowed_units), counts.total() - counts[0]


TABLE_CHECKS: dict[str, Callable[[QualityCheck, TableProfile, CdmProfile], CheckCounts]] = {
    "cdmTable": _evaluate_existence,
    "measurePersonCompleteness": _evaluate_person_completeness,
    "measureConditionEraCompleteness": _evaluate_era_completeness,
    "measureObservationPeriodOverlap": _evaluate_period_overlap,
    "cdmField": _evaluate_existence,
    "isRequired": _evaluate_not_null,
    "isPrimaryKey": _evaluate_primary_key,
    "isForeignKey": _evaluate_vocabulary_key,
    "fkDomain": _evaluate_concept_property,
    "fkClass": _evaluate_concept_property,
    "isStandardValidConcept": _evaluate_concept_property,
    "measureValueCompleteness": _evaluate_not_null,
    "sourceValueCompleteness": _evaluate_source_values,
    "plausibleGender": _evaluate_gender,
    "plausibleGenderUseDescendants": _evaluate_gender,
    "plausibleUnitConceptIds": _evaluate_units,
}
