"""carrot's checks equal the Data Quality Dashboard's lists for each CDM version."""

import csv
import re
from collections import Counter

import pytest

from carrot.omop.quality.checks import CHECK_TYPES, UNCHECKED_TABLES, QualityCheck, get_checks
from carrot.omop.quality.dqd_results import DQD_VERSION

SQL_BOUNDS = {"DATEADD(dd,1,GETDATE())": "tomorrow", "YEAR(GETDATE())+1": "next year"}
ARGUMENT_COLUMNS = {
    "isForeignKey": "fkTableName",
    "sourceValueCompleteness": "standardConceptFieldName",
    "plausibleStartBeforeEnd": "plausibleStartBeforeEndFieldName",
}


def parse_argument(type_name, row):
    if type_name in ARGUMENT_COLUMNS:
        return row[ARGUMENT_COLUMNS[type_name]].lower()
    if type_name == "plausibleTemporalAfter":
        table, field = (row[f"{type_name}{suffix}"].lower() for suffix in ("TableName", "FieldName"))
        if (table, field) == ("person", "birth_datetime"):
            return "birth"
        assert table == row["cdmTableName"].lower()
        return field
    if type_name == "plausibleUnitConceptIds":
        # -1 means no unit, which is always plausible.
        return ",".join(map(str, sorted(set(map(int, row[type_name].split(","))) - {-1})))
    if type_name == "cdmDatatype" or row[type_name] == "Yes":
        return ""
    return SQL_BOUNDS.get(row[type_name]) or re.sub(r"'(\d{4})(\d\d)(\d\d)'", r"\1-\2-\3", row[type_name])


def parse_checks(level, row):
    table, field = row["cdmTableName"].lower(), row.get("cdmFieldName", "").lower().strip('"')
    concept_ids = tuple(map(int, row["conceptId"].split(","))) if level == "CONCEPT" else ()
    if level != "CONCEPT":
        yield QualityCheck(f"cdm{level.title()}", table, field)
    for type_name in CHECK_TYPES:
        if CHECK_TYPES[type_name].level != level or row.get(type_name, "") in ("", "No"):
            continue
        if type_name == "cdmDatatype" and row[type_name].lower().startswith(("varchar", "string")):
            continue
        threshold = int(row[f"{type_name}Threshold"] or 0)
        yield QualityCheck(type_name, table, field, threshold, parse_argument(type_name, row), concept_ids)


@pytest.mark.parametrize("level", ["TABLE", "FIELD", "CONCEPT"])
@pytest.mark.parametrize("version", ["5.3", "5.4", "5.5"])
def test_get_checks_matches_dashboard_list(shared_data, version, level):
    directory = shared_data / f"omop-spec/dqd-{DQD_VERSION}"
    with (directory / f"OMOP_CDMv{version}_{level.title()}_Level.csv").open(encoding="latin-1") as file:
        expected = Counter(
            check
            for row in csv.DictReader(file)
            for check in parse_checks(level, row)
            if check.table not in UNCHECKED_TABLES
        )
    assert Counter(check for check in get_checks(version) if CHECK_TYPES[check.type_name].level == level) == expected
