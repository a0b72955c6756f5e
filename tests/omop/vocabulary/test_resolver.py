"""Code lookups in a vocabulary: relationships, normalization, reused codes, precedence and config errors."""

from datetime import date

import pytest

from carrot.errors import InputError
from carrot.omop.mapping.code_resolver import MAX_DAY, MIN_DAY
from carrot.omop.rules.model import CodeSystem
from carrot.omop.vocabulary.resolver import CodeSystemError


def count_days(text):
    return (date.fromisoformat(text) - date(1970, 1, 1)).days


def test_resolve_codes_maps_to_value_gives_every_pair(lookups):
    athena = lookups.athena
    history, test = athena.add_standard("SNOMED", "1", "Observation"), athena.add_standard("LOINC", "2", "Measurement")
    values = [athena.add_standard("SNOMED", code) for code in "34"]
    source_id = athena.add_code("ICD10", "Z82.4", maps_to=[history, test], values=values)
    columns = "source_concept_id concept_id domain_id value_as_concept_id"
    assert lookups.resolve_code("Z82.4", "ICD10", columns=columns) == [
        (source_id, *target, value) for target in ((history, "Observation"), (test, "Measurement")) for value in values
    ]


@pytest.mark.parametrize(
    ("target_attributes", "invalid_reason"),
    [({"standard": "S"}, "D"), ({"standard": "S", "invalid_reason": "U"}, ""), ({"standard": "C"}, ""), ({}, "")],
)
def test_resolve_codes_invalid_relationship_or_target_is_not_followed(lookups, target_attributes, invalid_reason):
    athena = lookups.athena
    target_id = athena.add_code("SNOMED", "1", maps_to=[athena.add_standard("SNOMED", "2")], **target_attributes)
    source_id = athena.add_code("Read", "A", maps_to=[404])
    athena.add_relationship(source_id, "Maps to", target_id, invalid_reason)
    assert lookups.resolve_code("A", "Read", columns="source_concept_id concept_id domain_id hint") == [
        (source_id, 0, None, "its Read concept maps to no standard concept")
    ]


def test_resolve_codes_standard_concept_without_relationship_maps_to_itself(lookups):
    concept_id = lookups.athena.add_code("LOINC", "1-8", standard="S")
    assert lookups.resolve_code("1-8", "loinc", columns="source_concept_id concept_id") == [(concept_id, concept_id)]


def test_resolve_codes_no_codes_gives_no_rows(lookups):
    lookups.athena.add_standard("LOINC", "1-8")
    assert lookups.resolve_codes([], "LOINC", values=[("a", 1)]) == []


def test_resolve_codes_cpt4_file_is_included(lookups):
    concept_id = lookups.athena.add_standard("CPT4", "99213", "Procedure")
    lookups.vocabulary_directory = directory = lookups.open_vocabulary().directory
    header, row = (directory / "CONCEPT.csv").read_text().splitlines(keepends=True)
    (directory / "CONCEPT.csv").write_text(header)
    (directory / "CONCEPT_CPT4.csv").write_text(header + row)
    assert lookups.resolve_code("99213", "CPT4") == [concept_id]


@pytest.mark.parametrize(
    ("vocabulary_id", "listed_codes", "code", "expected"),
    [
        ("ICD10CM", "E11.9 E11.90", "e119", "E11.9"),
        ("ICD10", "E11", "E11.", "E11"),
        ("ICD9CM", "E850.0", "E8500", "E850.0"),
        ("ICD9CM", "250 250.0 250.00", "2500", "250.0"),
        ("OPCS4", "W37.1", "w37.1", "W37.1"),
        ("ICD10", "A1.23 A12.3", "A12.3", "A12.3"),
        ("ICD10", "A1.23 A123", "A123", "A123"),
        ("NDC", "00002143380", "0002-1433-80", "00002143380"),
        ("NDC", "12345067890", "12345-678-90", "12345067890"),
        ("NDC", "12345678901", "12345-6789-1", "12345678901"),
        ("NDC", "000021433", "0002-1433", "000021433"),
        ("NDC", "12345678901", "12345678901.0", "12345678901"),
        ("SNOMED", "22298006 222980060", "22298006.0", "22298006"),
        ("Read", "65EB.00 65eB.00", "65eB.00", "65eB.00"),
        ("CVX", "03 3", "03", "03"),
        ("UCUM", "µg", "µg", "µg"),
    ],
)
def test_resolve_codes_other_spelling_matches(lookups, vocabulary_id, listed_codes, code, expected):
    ids = {listed: lookups.athena.add_standard(vocabulary_id, listed) for listed in listed_codes.split()}
    assert lookups.resolve_code(code, vocabulary_id) == [ids[expected]]


@pytest.mark.parametrize(
    ("vocabulary_id", "listed_codes", "code", "expected_hint"),
    [
        ("ICD10", "A1.23 A12.3", "A123", "matches several codes"),
        ("ICD9CM", "389 038.9", "38.9", "differs only by leading zeros"),
        ("ICD9CM", "250", "250.0", "not in the vocabulary ICD9CM"),
        ("ICD9CM", "250.0", "25.00", "differs only by dots"),
        ("NDC", "00002143380", "0002143380", "ten digits is ambiguous"),
        ("NDC", "000021433", "00002143380", "not in the vocabulary NDC"),
        ("NDC", "123456789", "123456789.0", "not in the vocabulary NDC"),
        ("Read", "65EB.00", "65eb.00", "differs only by case"),
        ("Read", "65EB.00", "65EB00", "differs only by dots"),
        ("UCUM", "mg/dL", "MG/DL", "differs only by case"),
        ("CVX", "08", "8", "differs only by leading zeros"),
        ("CVX", "08", "8.0", "differs only by leading zeros"),
        ("CVX", "08 8", "8.0", "matches several codes"),
        ("Local", "17 17.1", "17.0", "not in the vocabulary Local"),
        ("SNOMED", "9007199254740992", "9007199254740992.0", "not in the vocabulary SNOMED"),
        ("SNOMED", "1", "1.23457E+15", "scientific notation"),
    ],
)
def test_resolve_codes_near_miss_gives_hint(lookups, vocabulary_id, listed_codes, code, expected_hint):
    for listed_code in listed_codes.split():
        lookups.athena.add_standard(vocabulary_id, listed_code)
    [row] = lookups.resolve_codes([code], vocabulary_id)
    assert (row["source_concept_id"], row["concept_id"]) == (0, 0)
    assert expected_hint in row["hint"]
    assert code not in row["hint"]


@pytest.mark.parametrize(
    ("periods", "expected_changes"),
    [
        ([("20000101", "20011231")], {}),
        ([("19700101", "20181231"), ("20190101", "20991231")], {"20190101": 2}),
        ([("20000101", "20000110"), ("20000121", "20000131")], {"20000116": 2}),
        ([("19941001", "20160311"), ("20041001", "20070930")], {"20041001": 2, "20071001": 1}),
        ([("19700101", "20101231"), ("19700101", "20991231")], {"20110101": 2}),
    ],
    ids=["single", "consecutive", "gap", "nested", "same start"],
)
def test_resolve_codes_reused_code_partitions_days(lookups, periods, expected_changes):
    for concept_id, (start, end) in enumerate(periods, 1):
        lookups.athena.add_standard("HCPCS", "Q2041", concept_id=concept_id, start=start, end=end)
    first_days = [MIN_DAY, *map(count_days, expected_changes)]
    last_days = [*(day - 1 for day in first_days[1:]), MAX_DAY]
    assert lookups.resolve_code("Q2041", "HCPCS", columns="first_day last_day concept_id") == list(
        zip(first_days, last_days, [1, *expected_changes.values()], strict=True)
    )


def test_resolve_codes_indistinguishable_concepts_give_concept_zero(lookups):
    for _ in range(2):
        lookups.athena.add_standard("DRG", "014")
    [row] = lookups.resolve_codes(["014"], "DRG")
    assert (row["concept_id"], row["hint"]) == (0, "several concepts have this code and the same validity dates")


def test_resolve_codes_vocabulary_list_prefers_first_hit_with_target(lookups):
    athena = lookups.athena
    expected = [athena.add_standard("A", "both"), athena.add_standard("B", "second"), athena.add_code("A", "neither")]
    athena.add_standard("B", "both")
    athena.add_code("A", "second")
    athena.add_code("B", "neither")
    rows = lookups.resolve_codes(["both", "second", "neither", "unknown"], "A", "B")
    assert [row["source_concept_id"] for row in rows] == [*expected, 0]
    assert rows[-1]["hint"] == "not in the vocabulary A or the vocabulary B"


def test_resolve_codes_values_then_maps_then_vocabulary_decide(lookups):
    source_ids = [lookups.athena.add_standard("Local", code) for code in "abcde"]
    lookups.athena.add_code("Other", "1", "Drug", concept_id=1, maps_to=source_ids)
    first_map = lookups.write_map("source_code,target_concept_id", "a,2", "b,2", "e,0", name="first.csv")
    second_map = lookups.write_map("source_code,target_concept_id", "a,3", "b,3", "c,3", "e,3", name="second.csv")
    rows = lookups.resolve_codes(list("abcde"), "Local", maps=[first_map, second_map], values=[("a", 1)])
    assert [row["concept_id"] for row in rows] == [1, 2, 3, source_ids[3], 0]
    assert [row["source_concept_id"] for row in rows] == source_ids
    assert rows[0]["domain_id"] == "Drug"


@pytest.mark.parametrize("vocabulary_id", ["cvx", "Listed"])
def test_create_resolver_known_vocabulary_without_concepts_warns(lookups, tmp_path, vocabulary_id):
    lookups.vocabulary_directory = lookups.athena.write(tmp_path / "athena", empty_vocabulary_ids=["Listed"])
    assert lookups.resolve_code("1", vocabulary_id, columns="hint") == [
        f"the vocabulary has no {vocabulary_id} concepts"
    ]
    [warning] = lookups.resolver.warnings
    assert f"has no {vocabulary_id} concepts".lower() in warning.lower()


@pytest.mark.parametrize(
    ("system", "deleted_file", "message"),
    [
        (CodeSystem(("SNOMED CT",)), None, "unknown `vocabulary_id` 'SNOMED CT'. Did you mean 'SNOMED'"),
        (CodeSystem(("SNOMED",)), "CONCEPT_RELATIONSHIP.csv", "has no CONCEPT_RELATIONSHIP.csv"),
        (CodeSystem(concept_maps=("absent.csv",)), None, "cannot read the concept map absent.csv"),
    ],
)
def test_create_resolver_invalid_system_error_has_system(lookups, system, deleted_file, message):
    lookups.athena.add_standard("SNOMED", "1")
    lookups.vocabulary_directory = lookups.open_vocabulary().directory
    if deleted_file:
        (lookups.vocabulary_directory / deleted_file).unlink()
    with pytest.raises(CodeSystemError, match=message) as error:
        lookups.create_resolver(CodeSystem(), system)
    assert error.value.system == system


def test_create_resolver_vocabulary_id_without_vocabulary_is_rejected(lookups):
    with pytest.raises(CodeSystemError, match="`vocabulary_id` needs a vocabulary"):
        lookups.create_resolver(CodeSystem(("LOINC",)))


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"maps_to": ["1E+6"]}, "CONCEPT_RELATIONSHIP.csv, row 3, column 'concept_id_2'"),
        ({"start": "soon"}, "CONCEPT.csv, row 3, column 'valid_start_date'"),
    ],
)
def test_create_resolver_invalid_vocabulary_error_names_row(lookups, attributes, message):
    lookups.athena.add_standard("SNOMED", "1")
    lookups.athena.add_code("SNOMED", "2", **attributes)
    with pytest.raises(InputError, match=message):
        lookups.create_resolver(CodeSystem(("SNOMED",)))
