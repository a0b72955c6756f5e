"""Formats check results as the JSON that the Data Quality Dashboard (DQD) writes, so that its viewer can open them."""

import json
import re
from datetime import datetime
from typing import Any

from carrot import __version__
from carrot.omop.quality.checks import CHECK_TYPES, VALIDATION_CHECK_TYPES
from carrot.omop.quality.evaluator import CheckResult, QualityEvaluation

CATEGORIES = ("Plausibility", "Conformance", "Completeness")
# The DQD release that the checks and thresholds are taken from.
DQD_VERSION = "2.9.1"
# Identifies an existing file as DQD results, which carrot may overwrite.
DQD_RESULTS_MARKER = b'"startTimestamp"'


def format_dqd_results(evaluation: QualityEvaluation, start: datetime, end: datetime) -> str:
    """Return the JSON document for an `evaluation` that ran from `start` to `end`."""
    rows = [_format_result(result) for result in evaluation.results]
    seconds = (end - start).total_seconds()
    metadata = {
        re.sub(r"_(.)", lambda match: match[1].upper(), name): value
        for name, value in evaluation.cdm_source_row.items()
        if value is not None
    }
    content = {
        # The DQD is written in R, which serializes a scalar as a list of one item.
        "startTimestamp": [f"{start:%Y-%m-%d %H:%M:%S}"],
        "endTimestamp": [f"{end:%Y-%m-%d %H:%M:%S}"],
        "executionTime": [f"{seconds:.0f} secs"],
        "executionTimeSeconds": [round(seconds, 4)],
        "CheckResults": rows,
        "Metadata": [metadata | {"dqdVersion": DQD_VERSION, "carrotVersion": __version__}],
        "Overview": {name: [value] for name, value in _build_overview(rows).items()},
    }
    return json.dumps(content, default=str)


def _format_result(result: CheckResult) -> dict[str, Any]:
    check, check_type = result.check, CHECK_TYPES[result.check.type_name]
    concept_ids = ", ".join(map(str, check.concept_ids))
    id_parts = filter(None, (check_type.level, check.type_name, check.table, check.field, concept_ids))
    category, subcategory = check_type.category
    row = {
        "numViolatedRows": result.violation_count,
        "pctViolatedRows": round(result.violation_fraction, 4),
        "numDenominatorRows": result.evaluated_count,
        # carrot does not run a query for each check.
        "executionTime": "0 secs",
        "queryText": "",
        "sqlFile": "",
        "checkName": check.type_name,
        "checkLevel": check_type.level,
        "checkDescription": f"{check.subject}: {check.description}.",
        "cdmTableName": check.table.upper(),
        "cdmFieldName": check.field.upper() or None,
        "conceptId": concept_ids or None,
        "category": category,
        "subcategory": subcategory or None,
        "context": "Validation" if check.type_name in VALIDATION_CHECK_TYPES else "Verification",
        "checkId": "_".join(id_parts).replace(" ", "").lower(),
        "failed": int(result.is_failed),
        "passed": int(not result.is_failed and not result.skip_reason),
        "isError": 0,
        "notApplicable": int(bool(result.skip_reason)),
        "notApplicableReason": result.skip_reason or None,
        "thresholdValue": check.threshold,
    }
    return {name: value for name, value in row.items() if value is not None}


def _build_overview(rows: list[dict[str, Any]]) -> dict[str, float]:
    failed_count = sum(row["failed"] for row in rows)
    overview = {
        "countTotal": len(rows),
        # Only in this total does a skipped check count as passed.
        "countPassed": len(rows) - failed_count,
        "countErrorFailed": 0,
        "countThresholdFailed": failed_count,
        "countOverallFailed": failed_count,
        "percentPassed": round(100 - 100 * failed_count / len(rows), 2),
        "percentFailed": round(100 * failed_count / len(rows), 2),
    }
    for category in CATEGORIES:
        category_rows = [row for row in rows if row["category"] == category]
        overview[f"countTotal{category}"] = len(category_rows)
        overview[f"countFailed{category}"] = sum(row["failed"] for row in category_rows)
        overview[f"countPassed{category}"] = sum(row["passed"] for row in category_rows)
    return overview
