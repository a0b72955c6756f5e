"""Lookups in real vocabularies and concept maps."""

import csv

import duckdb
import pytest

from carrot.errors import InputError
from carrot.omop.rules.model import CodeSystem

ICD10_QUERY = """
WITH concept AS (FROM read_csv($directory || '/CONCEPT.csv', delim = '\t', quote = '', all_varchar = true)),
relationship AS (
    FROM read_csv($directory || '/CONCEPT_RELATIONSHIP.csv', delim = '\t', quote = '', all_varchar = true)
),
target AS (
    SELECT concept_id_1 AS source_id, concept_id, domain_id
    FROM relationship JOIN concept ON concept_id = concept_id_2
    WHERE relationship_id = 'Maps to' AND relationship.invalid_reason IS NULL
        AND standard_concept = 'S' AND concept.invalid_reason IS NULL
)
SELECT concept_code, concept.concept_id::INT, coalesce(target.concept_id::INT, 0), target.domain_id
FROM concept LEFT JOIN target ON source_id = concept.concept_id
WHERE vocabulary_id = 'ICD10'
"""
USAGI_FILES = """
admissions_gender admissions_origin admissions_specialty drugitems_administeredunit drugitems_item
drugitems_ordercategory freetextitems_item freetextitems_value listitems_item listitems_value numericitems_lab
numericitems_other numericitems_tag numericitems_unit procedureorderitems_item processitems_item providers
reason_for_admission specimen_source
"""


def read_csv_rows(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def resolve_pairs(lookups, codes, *vocabulary_ids, path):
    codes = sorted(set(codes))
    rows = lookups.resolve_codes(codes, *vocabulary_ids, maps=[str(path)])
    return {(codes[row["code_index"]], row["concept_id"]) for row in rows if row["concept_id"]}


@pytest.mark.parametrize("dot", [".", ""])
def test_resolve_codes_all_icd10_codes_equal_sql_lookup(lookups, shared_data, dot):
    lookups.vocabulary_directory = shared_data / "icd10/athena"
    with duckdb.connect() as connection:
        expected = connection.execute(ICD10_QUERY, {"directory": str(lookups.vocabulary_directory)}).fetchall()
    codes = sorted({code for code, *_ in expected})
    rows = lookups.resolve_codes([code.replace(".", dot) for code in codes], "ICD10")
    actual = [(codes[row["code_index"]], row["source_concept_id"], row["concept_id"], row["domain_id"]) for row in rows]
    assert len(codes) == 16_638
    assert sorted(actual) == sorted(expected)


def test_resolve_codes_synthea_without_cvx_gives_concept_zero(lookups, shared_data):
    lookups.vocabulary_directory = shared_data / "synthea/athena"
    assert lookups.resolve_code("08", "CVX", columns="concept_id hint") == [(0, "the vocabulary has no CVX concepts")]
    assert ["has no CVX concepts" in warning for warning in lookups.resolver.warnings] == [True]


@pytest.mark.parametrize("name", USAGI_FILES.split())
def test_concept_map_real_usagi_file_gives_approved_targets(lookups, shared_data, name):
    path = shared_data / f"concept-maps/amstel/{name}.usagi.csv"
    rows = [row | {"sourceCode": row["sourceCode"].strip()} for row in read_csv_rows(path) if row["sourceCode"].strip()]
    event_codes = {row["sourceCode"] for row in rows if row["mappingType"] == "MAPS_TO"}
    expected = {
        (row["sourceCode"], int(row["conceptId"]))
        for row in rows
        if row["mappingStatus"] == "APPROVED"
        and row["conceptId"] != "0"
        and (row["mappingType"] == "MAPS_TO" or row["sourceCode"] not in event_codes)
    }
    assert resolve_pairs(lookups, [row["sourceCode"] for row in rows], path=path) == expected


@pytest.mark.parametrize(
    ("name", "code_column"),
    [
        ("amstel/source_to_concept_map.csv", "source_code"),
        ("ohdsi-mimic/gcpt_meas_unit.csv", "concept_code"),
        ("ohdsi-mimic/gcpt_meas_lab_loinc_mod.csv", "concept_code"),
    ],
)
def test_concept_map_real_source_vocabularies_give_their_targets(lookups, shared_data, name, code_column):
    path = shared_data / "concept-maps" / name
    expected, actual = {}, {}
    for row in read_csv_rows(path):
        if code := row[code_column].strip():
            expected.setdefault(row["source_vocabulary_id"], set()).add((code, int(row["target_concept_id"])))
    for vocabulary_id, pairs in expected.items():
        actual[vocabulary_id] = resolve_pairs(lookups, [code for code, _ in pairs], vocabulary_id, path=path)
    assert actual == {name: {pair for pair in pairs if pair[1]} for name, pairs in expected.items()}


def test_concept_map_source_to_value_map_is_rejected(lookups, shared_data):
    path = shared_data / "concept-maps/amstel/source_to_value_map.csv"
    with pytest.raises(InputError, match=r"source_to_value_map.csv is not a concept map.*source_code, target_concept"):
        lookups.create_resolver(CodeSystem(concept_maps=(str(path),)))
