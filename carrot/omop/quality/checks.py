"""The check types of the Data Quality Dashboard (DQD), and the list of checks for each CDM version."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

from carrot.omop import cdm

FATAL, CONVENTION, CHARACTERIZATION = "fatal", "convention", "characterization"
RELATIONAL, VALUE = ("Conformance", "Relational"), ("Conformance", "Value")
COMPLETENESS = ("Completeness", "")
TEMPORAL, ATEMPORAL = ("Plausibility", "Temporal"), ("Plausibility", "Atemporal")
# In the DQD's terms, these validate the data against an external benchmark. All others verify it against itself.
VALIDATION_CHECK_TYPES = (
    *("measurePersonCompleteness", "measureConditionEraCompleteness", "isRequired"),
    *("plausibleGender", "plausibleGenderUseDescendants"),
)


class CheckType(NamedTuple):
    """The DQD's classification of a check type."""

    # What one check covers: `TABLE`, `FIELD` or `CONCEPT`.
    level: str
    severity: str
    # The category and the subcategory.
    category: tuple[str, str]
    # Describes the violations. `{}` is replaced with `QualityCheck.argument`.
    description_template: str


# Output format: the names, the order and the descriptions appear in the DQD results and on the report page.
CHECK_TYPES = {
    "cdmTable": CheckType("TABLE", FATAL, RELATIONAL, "missing, or lacks the rows that it needs"),
    "measurePersonCompleteness": CheckType("TABLE", CONVENTION, COMPLETENESS, "people with no row"),
    "measureConditionEraCompleteness": CheckType(
        "TABLE", CONVENTION, COMPLETENESS, "people with a condition and no era"
    ),
    "measureObservationPeriodOverlap": CheckType("TABLE", FATAL, TEMPORAL, "people whose periods overlap or touch"),
    "cdmField": CheckType("FIELD", FATAL, RELATIONAL, "the column is missing"),
    "isRequired": CheckType("FIELD", FATAL, RELATIONAL, "empty, though required"),
    "cdmDatatype": CheckType("FIELD", FATAL, VALUE, "not of the column's type"),
    "isPrimaryKey": CheckType("FIELD", FATAL, RELATIONAL, "rows that share their id"),
    "isForeignKey": CheckType("FIELD", FATAL, RELATIONAL, "not found in {}"),
    "fkDomain": CheckType("FIELD", CONVENTION, VALUE, "concepts outside the domain {}"),
    "fkClass": CheckType("FIELD", CONVENTION, ("Conformance", "Computational"), "concepts outside the class {}"),
    "isStandardValidConcept": CheckType("FIELD", CONVENTION, VALUE, "not a valid standard concept"),
    "measureValueCompleteness": CheckType("FIELD", CHARACTERIZATION, COMPLETENESS, "empty"),
    "standardConceptRecordCompleteness": CheckType("FIELD", CONVENTION, COMPLETENESS, "no concept"),
    "sourceConceptRecordCompleteness": CheckType("FIELD", CONVENTION, COMPLETENESS, "no source concept"),
    "sourceValueCompleteness": CheckType("FIELD", CONVENTION, COMPLETENESS, "distinct values whose {} is 0"),
    "plausibleValueLow": CheckType("FIELD", CHARACTERIZATION, ATEMPORAL, "less than, or before, {}"),
    "plausibleValueHigh": CheckType("FIELD", CHARACTERIZATION, ATEMPORAL, "more than, or after, {}"),
    "plausibleTemporalAfter": CheckType("FIELD", CHARACTERIZATION, TEMPORAL, "before {}"),
    "plausibleDuringLife": CheckType("FIELD", CHARACTERIZATION, TEMPORAL, "over 60 days after death"),
    "withinVisitDates": CheckType("FIELD", CHARACTERIZATION, ("Plausibility", ""), "over 7 days outside the visit"),
    "plausibleAfterBirth": CheckType("FIELD", CHARACTERIZATION, TEMPORAL, "before birth"),
    "plausibleBeforeDeath": CheckType("FIELD", CHARACTERIZATION, TEMPORAL, "over 60 days after death"),
    "plausibleStartBeforeEnd": CheckType("FIELD", CHARACTERIZATION, TEMPORAL, "after {}"),
    "plausibleGender": CheckType("CONCEPT", CHARACTERIZATION, ATEMPORAL, "people who are not {}"),
    "plausibleGenderUseDescendants": CheckType("CONCEPT", CHARACTERIZATION, ATEMPORAL, "people who are not {}"),
    "plausibleUnitConceptIds": CheckType("CONCEPT", CHARACTERIZATION, ATEMPORAL, "an unusual unit"),
}

# The DQD's default `tablesToExclude`. Checks look up ids in these tables, but do not check the tables themselves.
UNCHECKED_TABLES = {
    *("concept", "vocabulary", "domain", "concept_class", "relationship", "concept_relationship", "concept_synonym"),
    *("concept_ancestor", "pack_content", "concept_metadata", "concept_relationship_metadata"),
}
# By CDM version: the tables that the DQD does not list, and the tables that it lists without any fields.
UNLISTED_TABLES = {"5.3": {"attribute_definition"}}
EXISTENCE_ONLY_TABLES = {
    "5.3": {"cdm_source", "cohort_definition", "drug_strength", "metadata", "source_to_concept_map"}
}
VOCABULARY_CHECK_TYPES = ("fkDomain", "fkClass", "isStandardValidConcept", "plausibleGenderUseDescendants")


@dataclass(frozen=True)
class QualityCheck:
    """A check type applied to one table, one field, or some concepts of a field."""

    type_name: str
    table: str
    field: str = ""
    # The maximum percentage of violations with which the check passes.
    threshold: int | None = None
    # Depends on the check type: a referenced table, a domain, a bound, another field, a gender or a list of units.
    argument: str = ""
    concept_ids: tuple[int, ...] = ()

    @property
    def qualified_column(self) -> str:
        return ".".join(filter(None, (self.table, self.field)))

    @property
    def subject(self) -> str:
        """What the check covers, such as `person.year_of_birth` or `measurement.measurement_concept_id = 3004249`."""
        return " = ".join(filter(None, (self.qualified_column, ", ".join(map(str, self.concept_ids)))))

    @property
    def description(self) -> str:
        return CHECK_TYPES[self.type_name].description_template.format(self.argument)

    @property
    def needs_vocabulary(self) -> bool:
        references_vocabulary = self.type_name == "isForeignKey" and self.argument in UNCHECKED_TABLES
        return references_vocabulary or self.type_name in VOCABULARY_CHECK_TYPES


@cache
def get_checks(version: str) -> list[QualityCheck]:
    """Return the DQD's checks for CDM `version`, in the order of `CHECK_TYPES`."""
    excluded_tables = UNCHECKED_TABLES | UNLISTED_TABLES.get(version, set())
    tables = {name: table for name, table in cdm.get_tables(version).items() if name not in excluded_tables}
    checks = [check for table in tables.values() for check in _generate_schema_checks(table)]
    for check in _read_listed_checks(version):
        if check.table in tables and check.field in ("", *tables[check.table].fields):
            checks.append(check)
    existence_only_tables = EXISTENCE_ONLY_TABLES.get(version, set())
    checks = [check for check in checks if check.type_name == "cdmTable" or check.table not in existence_only_tables]
    type_names = list(CHECK_TYPES)
    return sorted(checks, key=lambda check: type_names.index(check.type_name))


def _generate_schema_checks(table: cdm.CdmTable) -> Iterator[QualityCheck]:
    """Yield the checks that are derived from the CDM's definition of `table`."""
    yield QualityCheck("cdmTable", table.name)
    for name, field in table.fields.items():
        yield QualityCheck("cdmField", table.name, name)
        yield QualityCheck("measureValueCompleteness", table.name, name, 0 if field.is_required else 100)
        if field.is_required:
            yield QualityCheck("isRequired", table.name, name, 0)
        if field.data_type != "text":
            yield QualityCheck("cdmDatatype", table.name, name, 0)
        if name == table.primary_key:
            yield QualityCheck("isPrimaryKey", table.name, name, 0)


def _read_listed_checks(version: str) -> Iterator[QualityCheck]:
    """Yield the checks in checks.txt, whose header describes its format, except those for other CDM versions."""
    text = Path(__file__).with_name("checks.txt").read_text()
    table = ""
    for line in re.sub(r"\n {4}", " ", text).splitlines():
        if not line.startswith(" "):
            table = line
            continue
        definition, _, subjects = line.partition(":")
        tokens = definition.split()
        if tokens[0].startswith("@") and version not in tokens.pop(0)[1:].split(","):
            continue
        type_name, threshold, *arguments = tokens
        for subject in subjects.split() or [""]:
            field, concept_ids = subject, tuple[int, ...]()
            if CHECK_TYPES[type_name].level == "CONCEPT":
                field, concept_ids = str(cdm.MAIN_CONCEPT_FIELDS[table]), tuple(map(int, subject.split(",")))
            yield QualityCheck(type_name, table, field, int(threshold), " ".join(arguments), concept_ids)
