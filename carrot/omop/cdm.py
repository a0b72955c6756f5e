"""The tables of the OMOP common data model (CDM), and the roles of their fields.

cdm.txt already has every table of the CDM. A table's DDL, its `omop.<table>` asset and its structural quality checks
are derived from its entry there.

To let rules fill another table (paths are relative to carrot/omop/):

1. Add it to `MAIN_CONCEPT_FIELDS`, and to `EVENT_TABLES`, `SHARED_TABLES` or `DEPENDENT_TABLES`. Those drive parsing,
   mapping, deduplication, ids, observation periods, publishing, recovery and the reports. `CdmTable` finds its dates
   and its type concept by field name.
2. Add the domains of its concept fields to `DOMAINS_BY_FIELD_SUFFIX`, and a domain that it is the table of to
   `TABLES_BY_DOMAIN`. Add any missing Data Quality Dashboard checks to quality/checks.txt.
3. If the CDM requires it to refer to another record, extend `is_required_reference`.
4. Test it in tests/omop/mapping/, and list it in docs/rules.md.

Leave `BCLINK_TABLES` as it is: it is a default that stored digests cover. Users name other tables in `bclink.tables`.

Other tables have code of their own. Each of `PER_PERSON_TABLES` has a merge step in resolve/, and is
assembled in publish/cdm_tables.py. An era table is defined in resolve/interval_specs.py, and also named in
build/interval_tables.py, ids/history.py, `table_specs.INDEXED_CONCEPTS`, carrot/load/bclink/target.py and
carrot/web/lineage/omop.py. A vocabulary table needs an entry in `table_specs.VOCABULARY_TABLES`.
"""

from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import cast

from carrot.load.table_spec import ColumnSpec, ColumnType

VERSION_CONCEPTS = {"5.4": 756265, "5.5": 902984}
# The tables that rules may fill, each with the concept field that identifies what a record describes.
MAIN_CONCEPT_FIELDS = {
    "person": None,
    "observation_period": None,
    "visit_occurrence": "visit_concept_id",
    "visit_detail": "visit_detail_concept_id",
    "condition_occurrence": "condition_concept_id",
    "drug_exposure": "drug_concept_id",
    "procedure_occurrence": "procedure_concept_id",
    "device_exposure": "device_concept_id",
    "measurement": "measurement_concept_id",
    "observation": "observation_concept_id",
    "death": "cause_concept_id",
    "note": "note_class_concept_id",
    "specimen": "specimen_concept_id",
    "payer_plan_period": "payer_concept_id",
    "episode": "episode_concept_id",
    "location": None,
    "care_site": None,
    "provider": None,
    "note_nlp": "note_nlp_concept_id",
    "cost": None,
    "fact_relationship": None,
}
PERIOD_TABLE = "observation_period"
# The records of these tables are merged for each person, rather than published individually.
PER_PERSON_TABLES = ("person", "death", PERIOD_TABLE)
# The records of these tables have a person and a date. Each precedes the tables whose records usually refer to it.
EVENT_TABLES = (
    *("visit_occurrence", "visit_detail", "episode", "condition_occurrence", "drug_exposure", "procedure_occurrence"),
    *("device_exposure", "specimen", "payer_plan_period", "measurement", "observation", "note"),
)
# The records of these tables belong to no person, so their keys count across the whole output.
SHARED_TABLES = ("location", "care_site", "provider")
# The records of these tables describe other records. They have those records' person, but no field for it.
DEPENDENT_TABLES = ("note_nlp", "cost", "fact_relationship")
# The tables whose records are published individually, in the order in which they are loaded.
RECORD_TABLES = (*SHARED_TABLES, *EVENT_TABLES, *DEPENDENT_TABLES)
# The table of each domain that has one. A concept of any other domain may be in `observation`.
TABLES_BY_DOMAIN = {
    "Condition": "condition_occurrence",
    "Drug": "drug_exposure",
    "Procedure": "procedure_occurrence",
    "Device": "device_exposure",
    "Measurement": "measurement",
    "Observation": "observation",
    "Specimen": "specimen",
}
ROUTED_TABLES = tuple(TABLES_BY_DOMAIN.values())
# For `cost` and `fact_relationship`: the id and the concept of the domain that stands for a table.
DOMAINS_BY_TABLE = {
    "visit_occurrence": ("Visit", 8),
    "procedure_occurrence": ("Procedure", 10),
    "drug_exposure": ("Drug", 13),
    "device_exposure": ("Device", 17),
    "condition_occurrence": ("Condition", 19),
    "measurement": ("Measurement", 21),
    "observation": ("Observation", 27),
    "specimen": ("Specimen", 36),
    "note": ("Note", 5085),
    "episode": ("Episode", 32527),
}
# The fields that hold the id of a record of any table, each with the field that names that record's domain.
DOMAIN_FIELDS = {
    "cost_event_id": "cost_domain_id",
    "fact_id_1": "domain_concept_id_1",
    "fact_id_2": "domain_concept_id_2",
}
# The expected domain of a field, by the end of its name before `_concept_id`. The first match applies.
DOMAINS_BY_FIELD_SUFFIX = {
    "_type": "Type Concept",
    "condition_status": "Condition Status",
    "operator": "Meas Value Operator",
    **dict.fromkeys(("visit_detail", "admitted_from", "discharged_to"), "Visit"),
    **{name: name.title() for name in ("gender", "race", "ethnicity", "visit", "condition", "drug", "procedure")},
    **{name: name.title() for name in ("device", "measurement", "specimen", "episode", "unit", "route")},
}
BIRTH_FIELDS = ("year_of_birth", "month_of_birth", "day_of_birth", "birth_datetime")
DEMOGRAPHIC_ATTRIBUTES = ("gender", "race", "ethnicity")
DEMOGRAPHIC_CONCEPT_FIELDS = tuple(f"{attribute}_concept_id" for attribute in DEMOGRAPHIC_ATTRIBUTES)
OPERATOR_CONCEPTS = {"<": 4171756, "<=": 4171754, ">": 4172704, ">=": 4171755}


@dataclass(frozen=True)
class CdmTable:
    """A table of one CDM version, with its fields in the CDM's order."""

    name: str
    fields: dict[str, ColumnSpec]
    primary_key: str | None

    @property
    def main_concept_field(self) -> str | None:
        return MAIN_CONCEPT_FIELDS.get(self.name)

    @cached_property
    def date_fields(self) -> list[str]:
        return [name for name, field in self.fields.items() if field.data_type in ("date", "datetime")]

    @cached_property
    def start_date_field(self) -> str:
        """The field with a record's date, or "" if it has none. The CDM always lists it first among the dates."""
        return next(iter(self.date_fields), "")

    @cached_property
    def end_date_field(self) -> str | None:
        return next((name for name in self.date_fields if name.endswith("_end_date")), None)

    @cached_property
    def end_fields(self) -> list[str]:
        """The end date, the end datetime and `verbatim_end_date`."""
        return [name for name in self.date_fields if "_end_date" in name]

    @cached_property
    def type_concept_field(self) -> str | None:
        return next((name for name in self.fields if name.endswith("_type_concept_id")), None)


def get_expected_domain(field: str) -> str | None:
    """Return the domain that the concepts in `field` must have, or None if no single domain is required."""
    stem = field.removesuffix("_concept_id")
    return next((domain for suffix, domain in DOMAINS_BY_FIELD_SUFFIX.items() if stem.endswith(suffix)), None)


def is_valid_domain(field: str, domain: str) -> bool:
    """Return whether `field` may hold a standard concept of `domain`."""
    if field == "observation_concept_id":
        return TABLES_BY_DOMAIN.get(domain, "observation") == "observation"
    return get_expected_domain(field) in (None, domain)


def is_required_reference(table_name: str, field: str) -> bool:
    """Return whether a row is rejected if its reference in `field` finds no record. Any other is published empty.

    A record that is derived from a `note_nlp` record also has its `note_id`, although its table lacks that field.
    """
    return field in (*DOMAIN_FIELDS, "note_id") or (table_name, field) == ("visit_detail", "visit_occurrence_id")


def get_attribute_group(person_field: str) -> str:
    """Return the name of the group of `person` fields that take their values from the same source row.

    For example, `gender_concept_id` and `gender_source_value` are both in the group "gender".
    """
    if person_field in BIRTH_FIELDS:
        return "birth"
    prefix = person_field.partition("_")[0]
    return prefix if prefix in DEMOGRAPHIC_ATTRIBUTES else person_field


@cache
def get_tables(version: str) -> dict[str, CdmTable]:
    """Return the tables of CDM `version` by name, in the order of cdm.txt."""
    fields_by_table: dict[str, dict[str, ColumnSpec]] = {}
    primary_keys: dict[str, str] = {}
    table_name = ""
    for line in Path(__file__).with_name("cdm.txt").read_text().splitlines():
        if not line.startswith(" "):
            table_name = line
            continue
        name, declared_type, *flags = line.split()
        if flags and flags[-1].startswith("@") and version not in flags[-1][1:].split(","):
            continue
        data_type, _, max_length = declared_type.rstrip(")").partition("(")
        is_required = "required" in flags or "key" in flags
        column = ColumnSpec(name, cast(ColumnType, data_type), int(max_length) if max_length else None, is_required)
        fields_by_table.setdefault(table_name, {})[name] = column
        if "key" in flags:
            primary_keys[table_name] = name
    return {name: CdmTable(name, fields, primary_keys.get(name)) for name, fields in fields_by_table.items()}
