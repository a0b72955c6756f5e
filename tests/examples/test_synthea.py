"""The `synthea` example: on its invented data, and on Synthea's real files against the tables of dbt-synthea."""

import re
import shutil
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import pytest

from carrot import __version__
from tests.support.examples import EXAMPLES_DIRECTORY
from tests.support.project import CliProject, count_records, read_rows

# For each table of clinical events, the prefix of its concept fields and its date field.
EVENT_TABLES = {
    "condition_occurrence": ("condition", "condition_start_date"),
    "drug_exposure": ("drug", "drug_exposure_start_date"),
    "procedure_occurrence": ("procedure", "procedure_date"),
    "device_exposure": ("device", "device_exposure_start_date"),
    "measurement": ("measurement", "measurement_date"),
    "observation": ("observation", "observation_date"),
}
# Each table follows those that it refers to.
TABLES = (
    *(
        "location",
        "care_site",
        "provider",
        "person",
        "visit_detail",
        "visit_occurrence",
        *EVENT_TABLES,
        "death",
        "cost",
    ),
    *("payer_plan_period", "observation_period", "condition_era", "drug_era", "cdm_source"),
)
# For each file with codes that dbt-synthea cannot find: its date column, carrot's table, and the number of such rows.
DROPPED_ROWS = {
    "observations": ("DATE", "observation", 75),
    "immunizations": ("DATE", "drug_exposure", 29),
    "conditions": ("START", "condition_occurrence", 11),
    "procedures": ("START", "procedure_occurrence", 6),
    "allergies": ("START", "observation", 4),
}
COST_TABLES = {
    "Visit": "visit_occurrence",
    "Drug": "drug_exposure",
    "Procedure": "procedure_occurrence",
    "Measurement": "measurement",
}
NUMBER_FIELDS = ("value_as_number", "total_cost", "paid_by_payer")
NUMBER_PATTERN = re.compile(r"-?\d+(\.\d+)?")
DRUG_ALLERGY_CONCEPT = "439224"
LOCAL_UNITS = {"{score}": "44777566", "U/L": "8645"}


class Encounter(NamedTuple):
    """Identifies a visit or a visit detail in both outputs. dbt-synthea does not publish the encounter's id."""

    person: str
    start: str
    end: str
    encounter_class: str
    provider: str


def get_event_key(table, row):
    prefix, date_field = EVENT_TABLES[table]
    return row["person_id"], row[date_field], row[f"{prefix}_source_value"]


def read_content(read_table):
    """Return the rows of each table without their ids. A foreign key becomes the natural key of its target."""
    details = read_table("visit_detail")
    people, providers, care_sites = (
        {row[f"{table}_id"]: row[f"{table}_source_value"] for row in read_table(table)}
        for table in ("person", "provider", "care_site")
    )
    fields = ("visit_detail_start_datetime", "visit_detail_end_datetime", "visit_detail_source_value")
    encounters = [
        Encounter(people[row["person_id"]], *map(row.get, fields), providers[row["provider_id"]]) for row in details
    ]
    keys = {"person_id": people, "provider_id": providers, "care_site_id": care_sites}
    keys["location_id"] = {
        row["location_id"]: (row["address_1"], row["city"], row["zip"]) for row in read_table("location")
    }
    for field in ("visit_detail_id", "visit_occurrence_id"):
        keys[field] = {row[field]: encounter for row, encounter in zip(details, encounters, strict=True)}
    content = {}
    for table in TABLES:
        rows = content[table] = read_table(table)
        for row in rows:
            row.update({field: keys[field][row[field]] for field in keys if row.get(field)})
            row.update({field: float(row[field]) for field in NUMBER_FIELDS if row.get(field)})
        if table in EVENT_TABLES:
            keys[f"{table}_id"] = {row[f"{table}_id"]: get_event_key(table, row) for row in rows}
    for row in content["cost"]:
        row["cost_event_id"] = keys[f"{COST_TABLES[row['cost_domain_id']]}_id"][row["cost_event_id"]]
    for table in (*EVENT_TABLES, "cost", "payer_plan_period", "observation_period", "condition_era", "drug_era"):
        for row in content[table]:
            del row[f"{table}_id"]
    return content


class Sample:
    """Synthea's files, with the tables that carrot (`actual`) and dbt-synthea (`expected`) make from them."""

    def __init__(self, directory, project):
        self.directory, self.project = directory, project
        self.actual, self.expected = read_content(project.read_table), read_content(self.read_expected)
        self.source = {path.stem: read_rows(path, ",") for path in (directory / "source").iterdir()}
        self.concept_ids = {
            (row["vocabulary_id"], row["concept_code"]): row["concept_id"]
            for row in read_rows(directory / "athena/CONCEPT.csv")
        }
        self.death_dates = {row["Id"]: row["DEATHDATE"] for row in self.source["patients"]}
        self.organizations = {row["Id"]: row["ORGANIZATION"] for row in self.source["providers"]}
        self.observations = {
            (row["PATIENT"], row["DATE"][:10], row["CODE"]): row for row in self.source["observations"]
        }

    def read_expected(self, table):
        """Return dbt-synthea's rows. Its costs refer to visit details, and here to their visits."""
        rows = read_rows(self.directory / f"expected/{table}.csv", ",")
        if table == "cost":
            visit_ids = {
                row["visit_detail_id"]: row["visit_occurrence_id"] for row in self.read_expected("visit_detail")
            }
            for row in rows:
                if row["cost_domain_id"] == "Visit":
                    row["cost_event_id"] = visit_ids[row["cost_event_id"]]
        return rows

    def get_result(self, observation, column):
        """Return `column` of the row of observations.csv for `observation`. It is empty for another file's record."""
        return self.observations.get(get_event_key("observation", observation), {}).get(column, "")

    def get_unit_concept(self, unit, local_units=LOCAL_UNITS):
        return unit and (local_units.get(unit) or self.concept_ids.get(("UCUM", unit), "0"))

    def list_days(self, person):
        """Return the days of the person's encounters and insurance periods, and of their events' ends."""
        columns = {
            "encounters": ("START", "STOP"),
            "payer_transitions": ("START_YEAR", "END_YEAR"),
            "medications": ("STOP",),
        }
        rows = [(name, row) for name in columns for row in self.source[name] if row["PATIENT"] == person]
        return [row[column][:10] for name, row in rows for column in columns[name] if row[column]]


class Difference(NamedTuple):
    """A field that differs in `row_count` of dbt-synthea's rows. `get_value(sample, row)` returns carrot's value."""

    table: str
    field: str
    row_count: int
    reason: str
    get_value: Callable = lambda sample, row: ""


NO_SOURCE_CONCEPT = "dbt-synthea writes 0 for a concept that it does not look up, and carrot leaves it empty"
NO_PROVIDER = "dbt-synthea copies the encounter's provider to each event, and the example gives it to the visit"
MIDNIGHT = "a datetime field that is mapped to a date gets midnight"
LOST_VALUE = "dbt-synthea drops the value and the unit of every observation"
VISIT_FIELDS = "dbt-synthea gives times and providers only to visit details, and care sites to nothing"
LONG_VISIT = "dbt-synthea calls every encounter that spans two dates inpatient"
DEATH_DATE = "dbt-synthea takes the time of the certificate, seven days after DEATHDATE"
PERIOD = "dbt-synthea's period covers only encounters, and carrot's also covers events and insurance"
METADATA = "cdm_source describes the ETL that ran"


def format_midnight(day):
    return day and f"{day} 00:00:00"


def get_number(sample, row):
    value = sample.get_result(row, "VALUE")
    return float(value) if NUMBER_PATTERN.fullmatch(value) else ""


def get_text(sample, row):
    value = sample.get_result(row, "VALUE")
    return "" if NUMBER_PATTERN.fullmatch(value) else value[:60].strip()


def get_visit_concept(sample, row):
    return "9202" if row["visit_occurrence_id"].encounter_class == "ambulatory" else row["visit_concept_id"]


def get_last_day(sample, row):
    return max(max(sample.list_days(person)) for person in sample.death_dates)


# fmt: off
DIFFERENCES = [
    Difference("location", "location_source_value", 90, "dbt-synthea stores a hash of the address"),
    Difference("provider", "care_site_id", 166, "dbt-synthea refers to no care site",
               lambda sample, row: sample.organizations[row["provider_source_value"]]),
    Difference("provider", "specialty_concept_id", 166, NO_SOURCE_CONCEPT),
    Difference("provider", "specialty_source_concept_id", 166, NO_SOURCE_CONCEPT),
    Difference("provider", "gender_source_concept_id", 166, "dbt-synthea repeats the standard concept"),
    Difference("person", "birth_datetime", 27, MIDNIGHT,
               lambda _, row: "{year_of_birth}-{month_of_birth:0>2}-{day_of_birth:0>2} 00:00:00".format(**row)),
    *(Difference("person", f"{name}_source_concept_id", 27, NO_SOURCE_CONCEPT)
      for name in ("gender", "race", "ethnicity")),
    Difference("visit_detail", "visit_detail_source_concept_id", 604, NO_SOURCE_CONCEPT),
    Difference("visit_occurrence", "visit_source_concept_id", 604, NO_SOURCE_CONCEPT),
    Difference("visit_occurrence", "visit_start_datetime", 604, VISIT_FIELDS,
               lambda _, row: row["visit_occurrence_id"].start),
    Difference("visit_occurrence", "visit_end_datetime", 604, VISIT_FIELDS,
               lambda _, row: row["visit_occurrence_id"].end),
    Difference("visit_occurrence", "provider_id", 604, VISIT_FIELDS,
               lambda _, row: row["visit_occurrence_id"].provider),
    Difference("visit_occurrence", "care_site_id", 604, VISIT_FIELDS,
               lambda sample, row: sample.organizations[row["visit_occurrence_id"].provider]),
    Difference("visit_occurrence", "visit_concept_id", 3, LONG_VISIT, get_visit_concept),
    Difference("visit_occurrence", "visit_source_value", 3, LONG_VISIT,
               lambda _, row: row["visit_occurrence_id"].encounter_class),
    *(Difference(table, "provider_id", row_count, NO_PROVIDER)
      for table, row_count in zip(EVENT_TABLES, (59, 663, 144, 3, 562, 856), strict=True)),
    Difference("condition_occurrence", "condition_start_datetime", 59, MIDNIGHT,
               lambda _, row: format_midnight(row["condition_start_date"])),
    Difference("condition_occurrence", "condition_end_datetime", 11, MIDNIGHT,
               lambda _, row: format_midnight(row["condition_end_date"])),
    Difference("drug_exposure", "drug_exposure_end_datetime", 46, "with no STOP, carrot fills only the required date",
               lambda _, row: row["verbatim_end_date"] and row["drug_exposure_end_datetime"]),
    Difference("drug_exposure", "days_supply", 617, "dbt-synthea calculates it, which THEMIS forbids"),
    Difference("measurement", "measurement_time", 562, "it repeats the time of measurement_datetime"),
    Difference("measurement", "unit_concept_id", 30, "an unmapped unit is 0 in THEMIS, and empty in dbt-synthea",
               lambda _, row: row["unit_source_value"] and (row["unit_concept_id"] or "0")),
    Difference("measurement", "unit_source_concept_id", 463, "a lookup also fills the source concept",
               lambda sample, row: sample.get_unit_concept(row["unit_source_value"], {})),
    Difference("observation", "value_source_value", 452, LOST_VALUE,
               lambda sample, row: sample.get_result(row, "VALUE")[:50].strip()),
    Difference("observation", "value_as_number", 79, LOST_VALUE, get_number),
    Difference("observation", "value_as_string", 373, LOST_VALUE, get_text),
    Difference("observation", "unit_source_value", 81, LOST_VALUE,
               lambda sample, row: sample.get_result(row, "UNITS")),
    Difference("observation", "unit_concept_id", 81, LOST_VALUE,
               lambda sample, row: sample.get_unit_concept(sample.get_result(row, "UNITS"))),
    Difference("death", "death_date", 2, DEATH_DATE, lambda sample, row: sample.death_dates[row["person_id"]]),
    Difference("death", "death_datetime", 2, DEATH_DATE),
    Difference("payer_plan_period", "plan_source_value", 1051, "the example does not join payers.csv for the name"),
    Difference("observation_period", "observation_period_start_date", 26, PERIOD,
               lambda sample, row: min(sample.list_days(row["person_id"]))),
    Difference("observation_period", "observation_period_end_date", 27, PERIOD,
               lambda sample, row: max(sample.list_days(row["person_id"]))),
    Difference("observation_period", "period_type_concept_id", 27, "a derived period has the config's type",
               lambda *_: "32827"),
    Difference("cdm_source", "cdm_source_name", 1, METADATA, lambda *_: "Synthea"),
    Difference("cdm_source", "cdm_source_abbreviation", 1, METADATA, lambda *_: "Synthea"),
    Difference("cdm_source", "cdm_holder", 1, METADATA, lambda *_: "unknown"),
    Difference("cdm_source", "source_description", 1, METADATA),
    Difference("cdm_source", "source_documentation_reference", 1, METADATA),
    Difference("cdm_source", "cdm_etl_reference", 1, METADATA, lambda *_: f"carrot {__version__}"),
    Difference("cdm_source", "cdm_version_concept_id", 1, "dbt-synthea names CDM 5.4.1", lambda *_: "756265"),
    *(Difference("cdm_source", field, 1, "dbt-synthea takes the day of its run", get_last_day)
      for field in ("source_release_date", "cdm_release_date")),
]
# fmt: on


def copy_files(source_directory, target_directory):
    """Copy the content of the files, without the permissions of the read-only reference data."""
    target_directory.mkdir(parents=True)
    for path in source_directory.iterdir():
        shutil.copyfile(path, target_directory / path.name)


def create_example_project(directory, *excluded_names):
    ignore = shutil.ignore_patterns(".*", "omop", *excluded_names)
    return CliProject(shutil.copytree(EXAMPLES_DIRECTORY / "synthea", directory / "synthea", ignore=ignore))


def list_fatal_failures(project, status):
    """Return the check, the subject and the violation count of each fatal failure that `quality` prints."""
    rows = [re.split(" {2,}", line) for line in project.run("quality", status=status).stdout.splitlines()]
    return sorted((row[1], row[2], row[4]) for row in rows if row[0] == "fatal")


@pytest.fixture(scope="module")
def sample(tmp_path_factory, shared_data):
    project = create_example_project(tmp_path_factory.mktemp("sample"), "dumps", "athena")
    copy_files(shared_data / "synthea/source", project.directory / "dumps/sample")
    copy_files(shared_data / "synthea/athena", project.directory / "athena")
    project.run()
    return Sample(shared_data / "synthea", project)


@pytest.fixture(scope="module")
def invented_project(tmp_path_factory):
    project = create_example_project(tmp_path_factory.mktemp("invented"))
    project.run()
    return project


def count_events(content):
    return Counter(
        (table, *get_event_key(table, row), row[f"{prefix}_source_concept_id"], row[f"{prefix}_concept_id"])
        for table, (prefix, _) in EVENT_TABLES.items()
        for row in content[table]
    )


def is_dropped_by_dbt(sample, table, row):
    """Return whether `row` is an event with no source concept, or the cost of a procedure that dbt-synthea lacks."""
    if table == "cost":
        procedures = {get_event_key("procedure_occurrence", other) for other in sample.expected["procedure_occurrence"]}
        return row["cost_domain_id"] in ("Procedure", "Measurement") and row["cost_event_id"] not in procedures
    return table in EVENT_TABLES and row[f"{EVENT_TABLES[table][0]}_source_concept_id"] in ("", "0")


def test_sample_has_all_clinical_events_of_dbt_synthea(sample):
    expected = count_events(sample.expected)
    assert expected.total() == 2287
    assert not expected - count_events(sample.actual)


def test_sample_other_events_are_the_rows_that_dbt_synthea_drops(sample):
    expected = Counter()
    for name, (date_column, table, row_count) in DROPPED_ROWS.items():
        published_codes = {code for _, _, _, code, _, _ in count_events(sample.expected)}
        rows = [row for row in sample.source[name] if row["CODE"] not in published_codes]
        assert len(rows) == row_count
        for row in rows:
            concepts = ("", DRUG_ALLERGY_CONCEPT) if row.get("SYSTEM") == "RxNorm" else ("0", "0")
            expected[table, row["PATIENT"], row[date_column][:10], row["CODE"], *concepts] += 1
    assert expected.total() == 125
    assert count_events(sample.actual) - count_events(sample.expected) == expected


def test_sample_observations_keep_the_values_that_dbt_synthea_drops(sample):
    rows = [row for row in sample.actual["observation"] if sample.get_result(row, "VALUE")]
    values = [(row["value_as_number"], row["value_as_string"]) for row in rows]
    assert values == [(get_number(sample, row), get_text(sample, row)) for row in rows]
    assert ("", "") not in values
    assert Counter(row["observation_concept_id"] != "0" for row in rows) == {True: 452, False: 75}


@pytest.mark.parametrize("table", TABLES)
def test_sample_table_equals_dbt_synthea_apart_from_listed_differences(sample, table):
    differences = [difference for difference in DIFFERENCES if difference.table == table]
    expected = [
        row | {difference.field: difference.get_value(sample, row) for difference in differences}
        for row in sample.expected[table]
    ]
    actual = [row for row in sample.actual[table] if not is_dropped_by_dbt(sample, table, row)]
    assert count_records(actual) == count_records(expected)


@pytest.mark.parametrize("difference", DIFFERENCES, ids=lambda difference: f"{difference.table}.{difference.field}")
def test_sample_listed_difference_affects_its_row_count(sample, difference):
    rows = sample.expected[difference.table]
    row_count = sum(row[difference.field] != difference.get_value(sample, row) for row in rows)
    assert row_count == difference.row_count, difference.reason


def test_sample_every_procedure_row_has_its_cost(sample):
    """dbt-synthea has no cost for the 6 procedures that it drops, or for the 99 that are measurements."""
    costs = [row for row in sample.actual["cost"] if row["cost_domain_id"] in ("Procedure", "Measurement")]
    assert Counter((*row["cost_event_id"], row["total_cost"]) for row in costs) == Counter(
        (row["PATIENT"], row["START"][:10], row["CODE"], float(row["BASE_COST"])) for row in sample.source["procedures"]
    )
    assert sum(is_dropped_by_dbt(sample, "cost", row) for row in costs) == 105


def test_sample_lacks_only_the_table_source_to_concept_map(sample):
    """Its two units are in the example's config."""
    assert {path.stem for path in (sample.directory / "expected").iterdir()} == {*TABLES, "source_to_concept_map"}
    rows = sample.read_expected("source_to_concept_map")
    assert {row["source_code"]: row["target_concept_id"] for row in rows} == LOCAL_UNITS
    assert sample.project.read_table("source_to_concept_map") == []


def test_sample_has_no_rejects_or_row_warnings(sample):
    assert (sample.project.read_rejects(), sample.project.read_row_warnings()) == ([], [])


def test_sample_fatal_quality_failures_end_when_two_concepts_are_added(sample):
    assert list_fatal_failures(sample.project, status=1) == [
        ("isForeignKey", "cdm_source.cdm_version_concept_id", "1"),
        ("isForeignKey", "observation.observation_concept_id", "3"),
    ]
    with (sample.project.directory / "athena/CONCEPT.csv").open("a") as file:
        file.write("756265\tCDM 5.4\tMetadata\tCDM\tCDM\tS\tA\t19700101\t20991231\t\n")
        file.write(f"{DRUG_ALLERGY_CONCEPT}\tDrug allergy\tObservation\tSNOMED\tDisorder\tS\tB\t19700101\t20991231\t\n")
    assert list_fatal_failures(sample.project, status=0) == []


@pytest.mark.parametrize(
    ("table", "fields", "expected"),
    [
        (
            "condition_occurrence",
            ("person_id", "condition_source_value", "condition_concept_id"),
            [
                ("p1", "1001", "2000000001"),
                ("p2", "1999", "0"),
                ("p3", "1003", "2000000001"),
                ("p3", "1003", "2000000002"),
            ],
        ),
        (
            "observation",
            ("observation_source_value", "observation_concept_id", "value_as_concept_id", "value_as_string"),
            [
                ("0002-2", "2000000022", "", "Never"),
                ("1004", "2000000004", "", ""),
                ("1005", "2000000005", "", ""),
                ("2002", DRUG_ALLERGY_CONCEPT, "2000000012", ""),
                ("QALY", "0", "", ""),
            ],
        ),
        (
            "measurement",
            ("measurement_source_value", "value_as_number", "unit_concept_id"),
            [("0001-1", "168.5", "2000000031"), ("0003-3", "8.0", "44777566"), ("1007", "", "")],
        ),
        ("drug_exposure", ("person_id", "drug_source_value"), [("p1", "2003"), ("p1", "2004"), ("p2", "0901")]),
        (
            "drug_era",
            ("drug_concept_id", "drug_era_start_date", "drug_exposure_count"),
            [("2000000011", "2023-02-06", "2"), ("2000000012", "2023-03-20", "1")],
        ),
        ("death", ("person_id", "death_date", "cause_concept_id"), [("p3", "2023-10-20", "2000000002")]),
        (
            "visit_occurrence",
            ("visit_concept_id",),
            ["581476", "722455", "8546", "8863", "9201", "9202", "9202", "9202"],
        ),
        (
            "payer_plan_period",
            ("payer_plan_period_end_date", "payer_source_value"),
            [("2023-10-20", "i2"), ("2023-12-31", "i1"), ("2023-12-31", "i1")],
        ),
    ],
)
def test_invented_data_gives_expected_records(invented_project, table, fields, expected):
    assert invented_project.read_values(table, *fields) == expected


def test_invented_data_locations_have_state_codes_and_plain_zips(invented_project):
    locations = sorted((row["state"], row["zip"]) for row in invented_project.read_table("location"))
    assert locations == [("MA", "01001"), ("MA", "010011234"), ("RI", "02801"), ("RI", "02801")]


def test_invented_data_has_no_fatal_quality_failure(invented_project):
    assert list_fatal_failures(invented_project, status=0) == []
    assert invented_project.read_report("concepts") == []
