"""The MIMIC-IV demo, mapped with one config and compared with DuckDB queries over the same files."""

import shutil
from collections import Counter

import duckdb
import pytest

from tests.support.project import CliProject

CONFIG = """
transform:
  data:
    input: dumps/
    output: omop/
    vocabulary: athena/
    merge_output: true
    sources:
      people:
        sql: SELECT *, make_date(anchor_year::INT - anchor_age::INT, 1, 1) AS born FROM patients
        person:
          field_mappings: {person_id: subject_id, birth_datetime: born}
          value_mappings: {gender_concept_id: {source_field: gender, values: {M: 8507, F: 8532}}}
      admissions.csv:
        visit_occurrence:
          record_key: {source_field: hadm_id}
          field_mappings: {person_id: subject_id, visit_start_datetime: admittime, visit_end_datetime: dischtime}
          constant_mappings: {visit_concept_id: 9201}
      diagnoses:
        sql: SELECT d.*, a.admittime FROM diagnoses_icd d LEFT JOIN admissions a USING (hadm_id)
        events:
          default_table: condition_occurrence
          field_mappings: {person_id: subject_id, start_datetime: admittime}
          lookups:
            concept_id:
              source_field: icd_code
              vocabulary_id: {source_field: icd_version, values: {"9": ICD9CM, "10": ICD10}}
          references: {visit_occurrence_id: {table: visit_occurrence, source_field: hadm_id}}
      labevents.csv:
        events:
          default_table: measurement
          field_mappings: {person_id: subject_id, start_datetime: charttime, value_as_number: valuenum}
          constant_mappings: {type_concept_id: 32856}
          lookups:
            concept_id: {source_field: itemid, concept_map: maps/gcpt_meas_lab_loinc_mod.csv}
            unit_concept_id: {source_field: valueuom, concept_map: maps/gcpt_meas_unit.csv}
          references: {visit_occurrence_id: {table: visit_occurrence, by: time}}
"""
LAB_TYPE = "32856"
# Invented standard concepts, to add to the reference data's ICD-10. MIMIC has E8809 and E8881 in both ICD versions.
EXTRA_CONCEPTS = [
    (2_100_000_001, "Observation", "ICD9CM", "E880.9"),
    (2_100_000_002, "Observation", "ICD9CM", "E888.1"),
    (2_100_000_003, "Condition", "ICD9CM", "401.9"),
    (2_100_000_004, "Procedure", "ICD9CM", "V70.7"),
    (2_100_000_005, "Condition", "ICD10", "E88.09"),
    (2_100_000_006, "Condition", "ICD10", "E88.81"),
]
# By domain, the table, the prefix of its fields, and its start field.
EVENT_TABLES = {
    "Condition": ("condition_occurrence", "condition", "condition_start_datetime"),
    "Procedure": ("procedure_occurrence", "procedure", "procedure_datetime"),
    "Measurement": ("measurement", "measurement", "measurement_datetime"),
    "Observation": ("observation", "observation", "observation_datetime"),
}
EXPECTED_DIAGNOSES_SQL = """
WITH targets AS (
    SELECT concept_id_1, t.concept_id, t.domain_id
    FROM concept_relationship r JOIN concept t ON t.concept_id = concept_id_2
    WHERE relationship_id = 'Maps to' AND r.invalid_reason IS NULL AND t.standard_concept = 'S'
    UNION SELECT concept_id, concept_id, domain_id FROM concept WHERE standard_concept = 'S'
)
SELECT coalesce(t.domain_id, 'Condition') AS domain_id, d.subject_id, admittime, d.hadm_id, icd_code,
    coalesce(s.concept_id, '0') AS source_concept_id, coalesce(t.concept_id, '0') AS concept_id
FROM diagnoses_icd d
JOIN admissions a ON a.hadm_id = d.hadm_id
LEFT JOIN concept s ON replace(s.concept_code, '.', '') = icd_code
    AND s.vocabulary_id = CASE icd_version WHEN '9' THEN 'ICD9CM' ELSE 'ICD10' END
LEFT JOIN targets t ON t.concept_id_1 = s.concept_id
"""


@pytest.fixture(scope="module")
def mimic_project(tmp_path_factory, shared_data):
    project = CliProject(tmp_path_factory.mktemp("mimic"))
    for source, name in (
        ("mimic-demo/source", "dumps/demo"),
        ("icd10/athena", "athena"),
        ("concept-maps/ohdsi-mimic", "maps"),
    ):
        (project.directory / name).mkdir(parents=True)
        for path in (shared_data / source).iterdir():
            shutil.copyfile(path, project.directory / name / path.name)
    with (project.directory / "athena/CONCEPT.csv").open("a") as file:
        for concept_id, domain, vocabulary_id, code in EXTRA_CONCEPTS:
            file.write(f"{concept_id}\tInvented\t{domain}\t{vocabulary_id}\tTest\tS\t{code}\t19700101\t20991231\t\n")
    project.write("config.yml", CONFIG)
    project.run()
    return project


@pytest.fixture(scope="module")
def count_rows(mimic_project):
    """A function that returns a query's rows as a multiset. Each input and output file is a table of text."""
    patterns = ("dumps/demo/*", "athena/CONCEPT.csv", "athena/CONCEPT_RELATIONSHIP.csv", "maps/*.csv", "omop/*.tsv")
    with duckdb.connect() as connection:
        for path in (path for pattern in patterns for path in mimic_project.directory.glob(pattern)):
            options = {"sep": "\t", "quotechar": ""} if path.parent.name == "athena" else {}
            connection.read_csv(str(path), header=True, all_varchar=True, **options).create(path.name.split(".")[0])
        connection.execute(f"CREATE TABLE expected_diagnoses AS {EXPECTED_DIAGNOSES_SQL}")
        yield lambda query: Counter(connection.execute(query).fetchall())


def select_records(table, fields, condition):
    """Return a query for the source person id and `fields` of `table`. `record_key` is the visit's `hadm_id`."""
    return f"""
        SELECT SOURCE_SUBJECT, {fields} FROM {table} JOIN person_ids ON TARGET_SUBJECT = person_id
        LEFT JOIN visit_occurrence_ids USING (visit_occurrence_id) WHERE {condition}
    """


def select_labs(fields):
    return select_records("measurement", fields, f"measurement_type_concept_id = '{LAB_TYPE}'")


def test_mimic_demo_rejects_no_row(mimic_project):
    assert mimic_project.read_rejects() == []
    assert (len(mimic_project.read_table("person")), len(mimic_project.read_table("visit_occurrence"))) == (100, 275)


@pytest.mark.parametrize("domain", EVENT_TABLES)
def test_diagnoses_joined_to_admissions_match_sql_lookup(count_rows, domain):
    table, prefix, start_field = EVENT_TABLES[domain]
    fields = f"{start_field}, record_key, {prefix}_source_value, {prefix}_source_concept_id, {prefix}_concept_id"
    expected = count_rows(f"SELECT * EXCLUDE (domain_id) FROM expected_diagnoses WHERE domain_id = '{domain}'")
    assert expected
    assert count_rows(select_records(table, fields, f"{prefix}_type_concept_id <> '{LAB_TYPE}'")) == expected


def test_diagnoses_have_only_the_compared_domains(count_rows):
    assert {domain for (domain,) in count_rows("SELECT domain_id FROM expected_diagnoses")} == EVENT_TABLES.keys()


@pytest.mark.parametrize(
    ("table", "prefix", "expected_concept"),
    [("observation", "observation", "2100000001"), ("condition_occurrence", "condition", "2100000005")],
)
def test_code_in_both_icd_versions_follows_icd_version(count_rows, table, prefix, expected_concept):
    concepts = count_rows(f"SELECT {prefix}_concept_id FROM {table} WHERE {prefix}_source_value = 'E8809'")
    assert concepts.keys() == {(expected_concept,)}


def test_labs_and_units_match_sql_join_to_concept_maps(count_rows):
    """The unit `N/A` is one of the default `na_values`."""
    expected = count_rows("""
        SELECT subject_id, charttime, itemid, coalesce(l.source_concept_id, '0'), coalesce(l.target_concept_id, '0'),
            valuenum::DOUBLE, if(trim(valueuom) NOT IN ('', 'N/A'), coalesce(u.target_concept_id, '0'), NULL)
        FROM labevents
        LEFT JOIN gcpt_meas_lab_loinc_mod l ON l.concept_code = itemid
        LEFT JOIN gcpt_meas_unit u ON u.concept_code = valueuom
    """)
    fields = """measurement_datetime, measurement_source_value, measurement_source_concept_id, measurement_concept_id,
        value_as_number::DOUBLE, unit_concept_id"""
    assert expected.total() == 107_727
    assert count_rows(select_labs(fields)) == expected


def test_labs_linked_by_time_match_shortest_containing_stay(count_rows):
    expected = count_rows("""
        SELECT l.subject_id, charttime, itemid, arg_min(a.hadm_id, dischtime::TIMESTAMP - admittime::TIMESTAMP)
        FROM labevents l
        LEFT JOIN admissions a ON a.subject_id = l.subject_id AND charttime BETWEEN admittime AND dischtime
        GROUP BY labevent_id, l.subject_id, charttime, itemid
    """)
    assert len({stay for *_, stay in expected}) > 200
    assert count_rows(select_labs("measurement_datetime, measurement_source_value, record_key")) == expected
