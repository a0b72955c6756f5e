"""Scans the tables of a target, evaluates every check, and decides which checks fail or are skipped."""

from collections import defaultdict
from dataclasses import dataclass
from datetime import date
from typing import Any, NamedTuple

from carrot.engine.concurrency import map_in_threads
from carrot.engine.context import Context
from carrot.load.table_spec import ColumnSpec
from carrot.load.target import ScanTask, TableView, TargetReader
from carrot.omop import cdm
from carrot.omop.quality.checks import CHECK_TYPES, FATAL, UNCHECKED_TABLES, QualityCheck, get_checks
from carrot.omop.quality.numeric_batch import coalesce_batches
from carrot.omop.quality.reference_data import ReferenceData
from carrot.omop.quality.row_checks import CheckBatch
from carrot.omop.quality.table_checks import CdmProfile
from carrot.omop.quality.table_profile import TableProfile
from carrot.omop.table_specs import get_table_specs
from carrot.omop.vocabulary.index import Vocabulary

# Output format: this and the other skip reasons are written to the DQD results.
NO_VOCABULARY_REASON = "It needs the vocabulary."


@dataclass(frozen=True)
class CheckResult:
    """The outcome of one check."""

    check: QualityCheck
    violation_count: int = 0
    evaluated_count: int = 0
    # Why the check is not applicable. It is empty if the check ran.
    skip_reason: str = ""

    @property
    def violation_fraction(self) -> float:
        return self.violation_count / self.evaluated_count if self.evaluated_count else 0

    @property
    def is_failed(self) -> bool:
        return not self.skip_reason and self.violation_count * 100 > (self.check.threshold or 0) * self.evaluated_count

    @property
    def severity(self) -> str:
        return CHECK_TYPES[self.check.type_name].severity


@dataclass(frozen=True)
class QualityEvaluation:
    """The results of all checks on one output, and the statistics that were collected to evaluate them."""

    results: list[CheckResult]
    profile: CdmProfile
    # The first row of `cdm_source`, or an empty dict if it has none.
    cdm_source_row: dict[str, Any]

    @property
    def failures(self) -> list[CheckResult]:
        """The failed results, most severe first."""
        severities = list(dict.fromkeys(check_type.severity for check_type in CHECK_TYPES.values()))
        failures = (result for result in self.results if result.is_failed)
        return sorted(failures, key=lambda result: severities.index(result.severity))

    @property
    def has_fatal_failure(self) -> bool:
        return any(result.severity == FATAL for result in self.failures)


class _TableScan(NamedTuple):
    table: cdm.CdmTable
    view: TableView
    task: ScanTask


def evaluate_checks(
    reader: TargetReader, version: str, vocabulary: Vocabulary | None, context: Context
) -> QualityEvaluation:
    """Run the checks for CDM `version` on the tables of `reader`. Without `vocabulary`, some checks are skipped."""
    checks, tables, specs = get_checks(version), cdm.get_tables(version), get_table_specs(version)
    views = {name: reader.get_view(specs[name]) for name in dict.fromkeys(check.table for check in checks)}
    for name in ("person", "cdm_source"):
        # A CDM needs rows in these tables. If an empty one did not count as missing, its checks would only be skipped.
        if (view := views[name]) and not view.scan_tasks:
            views[name] = None
    skip_reasons = {check: _get_missing_input_reason(check, views[check.table], vocabulary) for check in checks}
    profile = _create_profile(tables, views, [check for check in checks if not skip_reasons[check]], vocabulary)
    _scan_into_profile(tables, views, profile, context)
    results = [_evaluate_check(check, skip_reasons[check], bool(views[check.table]), profile) for check in checks]
    return QualityEvaluation(results, profile, _read_first_row(tables["cdm_source"], views["cdm_source"]))


def _get_missing_input_reason(check: QualityCheck, view: TableView | None, vocabulary: Vocabulary | None) -> str:
    """Return a skip reason if `check` needs a missing table, column or vocabulary, or else an empty string."""
    if not view:
        return f"The table {check.table} is missing."
    if check.field and check.field not in view.column_names:
        return f"The column {check.table}.{check.field} is missing."
    if check.needs_vocabulary and (not vocabulary or (check.concept_ids and not vocabulary.has_hierarchy)):
        return NO_VOCABULARY_REASON
    # `concept` is the only table that every vocabulary has.
    references_optional_table = check.type_name == "isForeignKey" and check.argument in UNCHECKED_TABLES - {"concept"}
    if vocabulary and references_optional_table and not vocabulary.list_ids(check.argument):
        return f"The vocabulary has no rows for the table {check.argument}."
    return ""


def _create_profile(
    tables: dict[str, cdm.CdmTable],
    views: dict[str, TableView | None],
    checks: list[QualityCheck],
    vocabulary: Vocabulary | None,
) -> CdmProfile:
    """Load the reference data that `checks` need, and return a profile whose table statistics are still empty."""
    foreign_keys = [check for check in checks if check.type_name == "isForeignKey" and not check.needs_vocabulary]
    reference_data = ReferenceData(tables, views, [check.argument for check in foreign_keys])
    ancestor_ids = {concept_id for check in checks if check.needs_vocabulary for concept_id in check.concept_ids}
    descendants_by_ancestor = defaultdict(list)
    if vocabulary and ancestor_ids:
        for ancestor_id, descendant_id in vocabulary.load_descendant_pairs(sorted(ancestor_ids)).rows():
            descendants_by_ancestor[ancestor_id].append(descendant_id)
    profiles = {}
    for name in views:
        table_checks = [check for check in checks if check.table == name]
        concept_ids: set[int] = set()
        for check in table_checks:
            for concept_id in check.concept_ids:
                concept_ids.update(descendants_by_ancestor.get(concept_id, [concept_id]))
        profiles[name] = TableProfile(tables[name], table_checks, concept_ids, reference_data.person_id_index.size)
    return CdmProfile(profiles, reference_data, vocabulary, descendants_by_ancestor)


def _scan_into_profile(
    tables: dict[str, cdm.CdmTable], views: dict[str, TableView | None], profile: CdmProfile, context: Context
) -> None:
    """Add every row of `views` to `profile`. The scan tasks run in threads, the most expensive first."""
    scans = [_TableScan(tables[name], view, task) for name, view in views.items() if view for task in view.scan_tasks]
    scans.sort(key=lambda scan: -scan.task.estimated_cost)
    today = date.today()

    def run_scan(scan: _TableScan) -> None:
        if columns := _list_present_fields(scan.table, scan.view):
            for batch in coalesce_batches(scan.table, scan.task.read_batches(columns)):
                profile.table_profiles[scan.table.name].add_batch(CheckBatch(batch, profile.reference_data, today))
                report_progress(0)
        report_progress(scan.task.estimated_cost)

    with context.track_progress("Checking", sum(scan.task.estimated_cost for scan in scans)) as report_progress:
        map_in_threads(run_scan, scans)


def _evaluate_check(check: QualityCheck, skip_reason: str, has_table: bool, profile: CdmProfile) -> CheckResult:
    if not skip_reason:
        violation_count, evaluated_count = profile.count_violations(check)
        return CheckResult(
            check, violation_count, evaluated_count, _get_empty_input_reason(check, evaluated_count, profile)
        )
    # The existence check of a missing table or column fails, and all other checks on it are skipped.
    is_existence_check = check.type_name == ("cdmField" if has_table else "cdmTable")
    return CheckResult(check, 1, 1) if is_existence_check else CheckResult(check, skip_reason=skip_reason)


def _get_empty_input_reason(check: QualityCheck, evaluated_count: int, profile: CdmProfile) -> str:
    """Return a skip reason if `check` had no data to evaluate, or else an empty string."""
    if check.type_name in ("cdmTable", "cdmField", "measurePersonCompleteness"):
        return ""
    table = "condition_occurrence" if check.type_name == "measureConditionEraCompleteness" else check.table
    if not (table_profile := profile.table_profiles[table]).row_count:
        return f"The table {table} is empty."
    # A required column that is entirely null must fail, as one with a single null does.
    if check.type_name in ("measureValueCompleteness", "isRequired") or not check.field:
        return ""
    if not table_profile.non_null_counts[check.field]:
        return f"The column {table}.{check.field} is empty."
    return f"No row of {table} has that concept." if check.concept_ids and not evaluated_count else ""


def _read_first_row(table: cdm.CdmTable, view: TableView | None) -> dict[str, Any]:
    if view and (columns := _list_present_fields(table, view)):
        for scan_task in view.scan_tasks:
            for batch in filter(len, scan_task.read_batches(columns)):
                row = {name: batch[name][0].as_py() for name in batch.schema.names if name not in table.date_fields}
                # Dates are read as text, because a database may hold one that is outside Python's range.
                date_fields = [name for name in table.date_fields if name in batch.schema.names]
                return row | {name: batch[name].cast("string")[0].as_py() for name in date_fields}
    return {}


def _list_present_fields(table: cdm.CdmTable, view: TableView) -> list[ColumnSpec]:
    return [field for field in table.fields.values() if field.name in view.column_names]
