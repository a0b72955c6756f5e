"""Each format of concept map, its errors, and stale targets."""

import csv
from pathlib import Path

import pytest
import xlsxwriter

from carrot.errors import InputError

USAGI_HEADER = "sourceCode,sourceName,mappingStatus,conceptId,conceptName,domainId,mappingType"
SOURCE_TO_CONCEPT_HEADER = "source_code,source_concept_id,source_vocabulary_id,target_concept_id,invalid_reason"
CUSTOM_HEADER = "concept_code,source_concept_id,standard_concept,target_concept_id,relationship_id,invalid_reason_cr"
SSSOM_HEADER = "subject_id\tpredicate_id\tobject_id\tpredicate_modifier\tsubject_label"


def format_sssom_rows(*rows):
    return [SSSOM_HEADER, *("\t".join([*row.split(" "), "", ""][:5]) for row in rows)]


def test_usagi_mapping_types_fill_their_fields(lookups):
    path = lookups.write_map(
        USAGI_HEADER,
        "a,Name,APPROVED,1,,Measurement,MAPS_TO",
        "a,Name,UNCHECKED,2,,Observation,EVENT",
        "a,Name,,3,,Meas Value,VALUE",
        "a,Name,APPROVED,4,,Unit,MAPS_TO_UNIT",
        "a,Name,APPROVED,5,,Meas Value Operator,MAPS_TO_OPERATOR",
        "a,Name,APPROVED,6,,Type Concept,MAPS_TO_TYPE",
        "a,Name,APPROVED,7,2.5,Meas Value,MAPS_TO_NUMBER",
        "a,Name,APPROVED,8,,Route,MAPS_TO_TYPE",
    )
    columns = "concept_id domain_id value_as_concept_id unit_concept_id operator_concept_id type_concept_id"
    assert lookups.resolve_code("a", maps=[path], columns=f"{columns} value_as_number") == [
        (1, "Measurement", 3, 4, 5, 6, "2.5"),
        (2, "Observation", 3, 4, 5, 6, "2.5"),
    ]
    assert lookups.resolver.warnings == [
        "map.csv, row 9: the MAPS_TO_TYPE target is not a Type Concept, and is ignored."
    ]


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ([USAGI_HEADER, "a,,APPROVED,1,,,MAPS_TO_UNIT"], [1]),
        ([USAGI_HEADER, "a,,APPROVED,1,,,MAPS_TO_VALUE", "a,,APPROVED,2,,,MAPS_TO_UNIT"], [1]),
        ([USAGI_HEADER, "a,,APPROVED,0,,,MAPS_TO", "a,,APPROVED,2,,,MAPS_TO_UNIT"], [0]),
        ([USAGI_HEADER, "a,,FLAGGED,1,,,", "a,,APPROVED,2,,,"], [0]),
        ([USAGI_HEADER, "a,,APPROVED,1,,,", "b,,APPROVED,3,,,", " a ,,approved,2.0,,,"], [1, 2]),
        ([USAGI_HEADER, ",a,APPROVED,1,,,"], [1]),
        ([USAGI_HEADER, "a,Two words,APPROVED,1,,,", "a,Two\N{NO-BREAK SPACE}words,APPROVED,2,,,"], [1, 2]),
        (["sourceCode,sourceName,targetConceptId,targetDomainId", "a,,1,Drug"], [1]),
        (["sourceCode,mappingStatus,targetConceptId", "a,UNCHECKED,1"], [0]),
        ([SOURCE_TO_CONCEPT_HEADER, "a,0,V,1,D", "a,0,V,2,NULL", "a,0,V,3,", "a,0,V,0,"], [2, 3]),
        ([SOURCE_TO_CONCEPT_HEADER, "a,0,V,1,", "a,0,W,1,"], [1]),
        ([CUSTOM_HEADER, "a,2000000001,,1,Maps to,", "a,2000000001,,2,Maps to,D", "a,2000000001,,3,Is a,"], [1]),
        ([CUSTOM_HEADER, "a,2000000001,S,,,"], [2000000001]),
        (format_sssom_rows("V:a skos:closeMatch OMOP:1", "V:a skos:closeMatch OMOP:2"), [1, 2]),
        (format_sssom_rows("V:a skos:broadMatch OMOP:1", "V:a skos:exactMatch OMOP:2"), [2]),
        (format_sssom_rows("V:a skos:broadMatch OMOP:1", "V:a skos:exactMatch OMOP:2 Not"), [1]),
        (format_sssom_rows("V:a skos:narrowMatch OMOP:1", "V:a skos:relatedMatch OMOP:2"), [0]),
        (format_sssom_rows("V:a skos:exactMatch sssom:NoTermFound"), [0]),
        (format_sssom_rows("carrot:a skos:closeMatch OMOP:1", "carrot:field/%61 skos:closeMatch OMOP:2"), [2]),
        (format_sssom_rows(" skos:exactMatch OMOP:1  a"), [1]),
        (
            [
                "# curie_map:",
                '#   athena: "https://athena.ohdsi.org/search-terms/terms/"',
                *['# comment: one, "two; three'] * 150,
                *format_sssom_rows("V:a skos:exactMatch athena:1"),
            ],
            [1],
        ),
    ],
)
def test_concept_map_rows_give_expected_concepts(lookups, lines, expected):
    assert lookups.resolve_code("a", maps=[lookups.write_map(*lines)]) == expected


def test_concept_map_custom_concepts_give_source_concept_and_value(lookups):
    path = lookups.write_map(CUSTOM_HEADER, "a,2000000001,,1,Maps to,", "a,2000000001,,2,Maps to value,")
    columns = "source_concept_id concept_id value_as_concept_id"
    assert lookups.resolve_code("a", maps=[path], columns=columns) == [(2000000001, 1, 2)]


def test_sssom_object_codes_are_looked_up(lookups):
    concept_id = lookups.athena.add_standard("SNOMED", "22298006")
    lookups.athena.add_code("dm+d", "17", maps_to=[concept_id])
    rows = ("V:a skos:exactMatch SNOMEDCT:22298006", "V:b skos:exactMatch dmd:17", "V:c skos:exactMatch MONDO:1")
    targets = lookups.resolve_codes(list("abc"), maps=[lookups.write_map(*format_sssom_rows(*rows))])
    assert [row["concept_id"] for row in targets] == [concept_id, concept_id, 0]
    assert "map.csv, row 4: skipped, because the object is not in the vocabulary." in lookups.resolver.warnings


@pytest.mark.parametrize("file_format", ["semicolons", "xlsx"])
def test_concept_map_saved_by_spreadsheet_gives_same_result(lookups, file_format):
    rows = list(csv.reader(["Mappings", "", USAGI_HEADER.upper(), "007,Name,APPROVED,8532,,Gender,MAPS_TO"]))
    if file_format == "xlsx":
        with xlsxwriter.Workbook(name := "map.xlsx") as workbook:
            sheet = workbook.add_worksheet()
            for index, row in enumerate(rows):
                sheet.write_row(index, 0, [8532 if value == "8532" else value for value in row])
    else:
        Path(name := "map.csv").write_text("".join(";".join(row) + "\r\n" for row in rows), "utf-8-sig")
    assert lookups.resolve_code("007", maps=[name], columns="concept_id domain_id") == [(8532, "Gender")]


@pytest.mark.parametrize(
    ("vocabulary_ids", "listed_code", "code", "expected"),
    [
        (["ICD10CM"], "E11.9", "e119", 1),
        (["ICD10CM"], "E119", "E11.9", 1),
        (["ICD9Proc"], "3893", "38.93", 1),
        (["ICD9CM"], "389", "38.9", 0),
        (["NDC"], "0002-1433-80", "00002143380", 1),
        ([], "E11.9", "E119", 0),
        ([], "50801", "50801.0", 1),
    ],
)
def test_concept_map_codes_use_normalization_of_vocabulary(lookups, vocabulary_ids, listed_code, code, expected):
    path = lookups.write_map(USAGI_HEADER, f"{listed_code},,APPROVED,1,,,")
    assert lookups.resolve_code(code, *vocabulary_ids, maps=[path]) == [expected]


@pytest.mark.parametrize(
    ("code", "hint"),
    [
        ("unchecked", "not approved in the concept map map.csv"),
        ("zero", "mapped to concept 0 in the concept map map.csv"),
        ("007", "differs only by leading zeros from a code in the concept map map.csv"),
        ("A123", "matches several codes in the concept map map.csv after normalization"),
        ("other", "not in the concept map map.csv"),
    ],
)
def test_concept_map_miss_gives_hint(lookups, code, hint):
    rows = ["unchecked,,UNCHECKED,1", "zero,,APPROVED,0", "7,,APPROVED,1", "A1.23,,APPROVED,1", "A12.3,,APPROVED,2"]
    path = lookups.write_map(USAGI_HEADER, *(f"{row},,," for row in rows))
    assert lookups.resolve_code(code, "ICD10", maps=[path], columns="hint") == [hint]


def test_concept_map_unapproved_code_falls_back_to_vocabulary(lookups):
    concept_id = lookups.athena.add_standard("LOINC", "1-8")
    path = lookups.write_map(USAGI_HEADER, "1-8,,UNCHECKED,1,,,")
    assert lookups.resolve_code("1-8", "LOINC", maps=[path]) == [concept_id]
    assert lookups.resolver.warnings == ["map.csv maps no code, because it has no approved or valid row."]


@pytest.mark.parametrize(("vocabulary_ids", "expected"), [(["labs"], [1, 0]), (["Drugs", "Labs"], [2, 3])])
def test_concept_map_vocabulary_id_selects_source_vocabulary(lookups, vocabulary_ids, expected):
    path = lookups.write_map(SOURCE_TO_CONCEPT_HEADER, "a,0,Labs,1,", "a,0,Drugs,2,", "b,0,Drugs,3,")
    assert [row["concept_id"] for row in lookups.resolve_codes(["a", "b"], *vocabulary_ids, maps=[path])] == expected
    assert lookups.resolver.warnings == []


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([SOURCE_TO_CONCEPT_HEADER, "a,0,L,1,", "a,0,D,2,", "b,0,D,3,"], "'D', 'L'. Set the lookup's `vocabulary_id`"),
        ([USAGI_HEADER, "a,Yes,APPROVED,1,,,", "a,Male,APPROVED,2,,,", "b,,APPROVED,3,,,"], "values of sourceName"),
    ],
)
def test_concept_map_ambiguous_code_fails_only_when_it_decides(lookups, lines, message):
    maps = [lookups.write_map(*lines)]
    assert lookups.resolve_code("b", maps=maps) == [3]
    assert lookups.resolve_code("a", maps=maps, values=[("a", 4)]) == [4]
    with pytest.raises(InputError, match=f"map.csv, rows 2, 3: .*{message}"):
        lookups.resolve_code("a", maps=maps)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([], "map.csv is empty"),
        (["code,concept", "a,1"], "map.csv is not a concept map"),
        (["source_code,target_concept_id,target_concept_id", "a,1,2"], "both named 'target_concept_id'"),
        ([USAGI_HEADER, "a,,APPROVED,1,,,,,x", "b,,APPROVED,1,,,"], "row 2: it has more fields"),
        ([USAGI_HEADER, "a,,APROVED,1,,,"], "row 2, column 'mappingStatus'"),
        ([USAGI_HEADER, "a,,APPROVED,4.5E+7,,,"], "row 2, column 'conceptId': not a concept id"),
        ([USAGI_HEADER, "a,,APPROVED,1,,,ROUTE"], "row 2, column 'mappingType'"),
        ([USAGI_HEADER, "a,,APPROVED,1,Many,,MAPS_TO_NUMBER"], "row 2, column 'conceptName': not a number"),
        (
            [USAGI_HEADER, "a,,APPROVED,1,,,", "a,,APPROVED,2,,,UNIT", "a,,APPROVED,3,,,UNIT"],
            "rows 3, 4: one code has several MAPS_TO_UNIT",
        ),
        ([SOURCE_TO_CONCEPT_HEADER, "a,0,V,2147483648,"], "row 2, column 'target_concept_id'"),
        ([CUSTOM_HEADER, "a,x,,1,Maps to,"], "row 2, column 'source_concept_id'"),
        (["# a: b", *format_sssom_rows("a skos:exactMatch OMOP:1")], "row 3, column 'subject_id': not a CURIE"),
        (format_sssom_rows("V:a skos:exactMatch OMOP:1 No"), "row 2, column 'predicate_modifier'"),
        (format_sssom_rows("V:a skos:exactMatch LOINC:1-8"), "row 2, column 'object_id': a code needs a vocabulary"),
    ],
)
def test_concept_map_invalid_file_error_names_location(lookups, lines, message):
    with pytest.raises(InputError, match=message):
        lookups.resolve_codes([], maps=[lookups.write_map(*lines)])


@pytest.mark.parametrize(
    ("relationships", "expected_ids"),
    [
        ([(1, "Maps to", 8), (1, "Maps to", 9)], (8, 9)),
        ([(1, "Maps to", 8), (1, "Concept replaced by", 9)], (8,)),
        ([(1, "Concept poss_eq to", 8), (1, "Concept replaced by", 9)], (9,)),
        ([(1, "Concept same_as to", 2), (2, "Concept poss_eq to", 3), (3, "Maps to", 8)], (8,)),
        ([(1, "Concept replaced by", 2), (2, "Concept replaced by", 1)], ()),
        ([(1, "Is a", 8)], ()),
    ],
)
def test_concept_map_stale_target_is_replaced_and_reported(lookups, relationships, expected_ids):
    for concept_id in (1, 2, 3):
        lookups.athena.add_code("SNOMED", concept_id, concept_id=concept_id, invalid_reason="U")
    for concept_id in (8, 9):
        lookups.athena.add_standard("SNOMED", concept_id, "Observation", concept_id=concept_id)
    for relationship in relationships:
        lookups.athena.add_relationship(*relationship)
    path = lookups.write_map(USAGI_HEADER, "a,,APPROVED,1,,Drug,")
    expected = [(concept_id, "Observation") for concept_id in expected_ids] or [(1, "Condition")]
    assert lookups.resolve_code("a", maps=[path], columns="concept_id domain_id") == expected
    assert lookups.resolver.stale_targets == [("map.csv", 2, 1, expected_ids)]
    assert ["not a valid standard concept" in warning for warning in lookups.resolver.warnings] == [True]


def test_concept_map_target_missing_from_vocabulary_is_unchanged_and_counted(lookups):
    lookups.athena.add_defaults()
    path = lookups.write_map(USAGI_HEADER, "a,,APPROVED,1,,Drug,", "b,,APPROVED,2,,Drug,", "1.2E+15,,APPROVED,8507,,,")
    assert lookups.resolve_code("a", maps=[path], columns="concept_id domain_id") == [(1, "Drug")]
    assert lookups.resolver.warnings == [
        "map.csv, 2 rows (2, 3): the target is not in the vocabulary, and is kept as written.",
        "map.csv, row 4: the code is in scientific notation, so a spreadsheet has probably rounded it.",
    ]
