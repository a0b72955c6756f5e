"""`lookups`: where a code is found, what takes precedence, and the fields that it fills in each table's block."""

import pytest

from carrot.omop.mapping.code_table import NO_VOCABULARY_HINT, OTHER_DOMAIN_REASON, SEVERAL_TARGETS_REASON
from tests.support.lookup_project import PERSON_BLOCK, USAGI_HEADER, make_events, make_lookup, make_rows
from tests.support.rules import make_person_rules, make_v1_rule, make_v2_rule, make_v2_values

MAP_HEADER = "source_code,target_concept_id\n"
CONDITION_LOOKUP = {"condition_occurrence": {"lookups": {"condition_concept_id": make_lookup()}}}


def write_rules(project, concepts, table="condition_occurrence", column="code"):
    rule = make_v2_rule(table, "date", **{column: make_v2_values(table.partition("_")[0], concepts)})
    project.write_rules(make_person_rules() | {table: {"codes.csv": rule}})


def test_lookup_ndc_is_padded_and_chosen_by_event_date(project):
    rows = "p1,2015-12-31 23:59,11111-2222-33\np1,2016-01-01,11111222233\np1,2020-01-01,0002-1433-80\np1,,11111222233\n"
    project.map_codes(f"id,date,code\n{rows}", {"events": make_events(make_lookup(vocabulary_id="NDC"))})
    assert project.read_events("source_value", "concept_id", "source_concept_id") == [
        ("0002-1433-80", "21", "1031"),
        ("11111-2222-33", "21", "1071"),
        ("11111222233", "22", "1072"),
    ]
    assert project.read_rejects() == [("codes.csv", 5, "date", "no date")]


def test_lookup_vocabulary_list_takes_first_hit(project):
    lookup = make_lookup(vocabulary_id=["ICD10CM", "ICD9CM", "Electrolytes", "Standard"])
    project.map_codes(make_rows("e119", "2500", "NA", "21.0"), {"events": make_events(lookup)})
    assert project.read_events("source_value", "concept_id") == [
        ("21.0", "21"),
        ("2500", "12"),
        ("NA", "51"),
        ("e119", "11"),
    ]
    assert project.read_unmapped() == []


@pytest.mark.parametrize(("fallback", "other_concept"), [({}, "0"), ({"*": ["Local", "ICD9CM"]}, "61")])
def test_lookup_vocabulary_choice_follows_column(project, fallback, other_concept):
    choice = {"source_field": "system", "values": {9: "ICD9CM", "icd10": "ICD10CM", "": "ICD10CM"} | fallback}
    events = make_events(make_lookup(vocabulary_id=choice), field_mappings={"source_value": "system"})
    rows = (f"E119,{system}" for system in (" 9", "9.0", "ICD10", "", "NULL", "other"))
    project.map_codes(make_rows(*rows, columns="code,system"), {"events": events}, ignore_case=["system"])
    assert project.read_events("source_value", "concept_id") == [
        ("9", "61"),
        ("9.0", "61"),
        *[("E119", "11")] * 2,
        ("ICD10", "11"),
        ("other", other_concept),
    ]
    assert project.read_unmapped("count", "hint") == ([] if fallback else [("1", NO_VOCABULARY_HINT)])


def test_lookup_usagi_mapping_types_fill_fields_that_row_leaves_empty(project):
    types = {"": 51, "_VALUE": 81, "_UNIT": 92, "_OPERATOR": 131, "_TYPE": 121, "_NUMBER": 82}
    rows = [f"test,,APPROVED,{concept_id},4.5,MAPS_TO{suffix}\n" for suffix, concept_id in types.items()]
    project.write("map.csv", "".join([USAGI_HEADER, *rows, "drug,,UNCHECKED,51,,MAPS_TO\n"]))
    events = make_events(
        make_lookup(concept_map="map.csv"),
        field_mappings={"value_source_value": "value"},
        lookups={"unit_concept_id": make_lookup("unit", "UCUM")},
    )
    project.map_codes(make_rows("test,,", "test,<3,mg", "drug,,", columns="code,value,unit"), {"events": events})
    fields = ("value_as_number", "value_as_concept_id", "unit_concept_id", "operator_concept_id", "type_concept_id")
    assert project.read_events("concept_id", *fields) == [
        ("21", "", "", "", "", "32817"),
        ("51", "3", "81", "91", "4171756", "121"),
        ("51", "4.5", "81", "92", "131", "121"),
    ]


def test_lookup_concept_map_without_vocabulary_uses_default_table(project):
    project.write("map.csv", f"{MAP_HEADER}A,21\n")
    events = make_events({"source_field": "code", "concept_map": "map.csv"}, default_table="drug_exposure")
    project.map_codes(make_rows("A", "B"), {"events": events}, vocabulary=None)
    assert project.read_events("table", "concept_id") == [("drug_exposure", "0"), ("drug_exposure", "21")]


@pytest.mark.parametrize("rules_version", [1, 2])
def test_lookup_precedence_is_rules_then_values_then_maps_then_vocabulary(project, rules_version):
    write_rules(project, {"drug": 12, "answer": 0, "*": 0})
    if rules_version == 1:
        fields = {"condition_start_datetime": "date", "condition_source_value": "code"}
        rule = make_v1_rule("codes.csv", **fields, condition_concept_id=("code", {"drug": 12, "answer": 0}))
        project.write_rules(make_person_rules() | {"condition_occurrence": {"a": rule}})
    project.write("first.csv", f"{MAP_HEADER}drug,51\ndevice,51\nspecimen,51\n")
    project.write("second.csv", f"{MAP_HEADER}specimen,61\nprocedure,61\n")
    events = make_events(
        make_lookup(concept_map=["first.csv", "second.csv"]),
        value_mappings={"concept_id": {"source_field": "code", "values": {"drug": 22, "device": 22}}},
        constant_mappings={"type_concept_id": 121, "stop_reason": "unknown"},
    )
    codes = make_rows("drug", "device", "specimen", "procedure", "condition", "answer", "other", "NA")
    project.map_codes(codes, {"events": events}, rules="rules.json")
    assert project.read_events("source_value", "table", "concept_id") == [
        ("answer", "condition_occurrence", "0"),
        ("condition", "condition_occurrence", "11"),
        ("device", "drug_exposure", "22"),
        ("drug", "condition_occurrence", "12"),
        ("other", "observation", "0"),
        ("procedure", "observation", "61"),
        ("specimen", "measurement", "51"),
    ]
    assert set(project.read_events("type_concept_id")) == {("121",)}
    assert project.read_unmapped() == [("NA", "1"), ("answer", "1"), ("other", "1")]


@pytest.mark.parametrize(("concepts", "drug_concept"), [({"drug": 12, "*": 0}, "12"), ({"*": 0}, "0")])
def test_lookup_in_table_block_maps_codes_that_rules_do_not_list(project, concepts, drug_concept):
    write_rules(project, concepts, column="CODE")
    project.map_codes(make_rows("drug", "condition", "other", ""), CONDITION_LOOKUP, rules="rules.json")
    assert project.read_events("source_value", "concept_id") == [
        ("condition", "11"),
        ("drug", drug_concept),
        ("other", "0"),
    ]


def test_lookup_beside_rules_maps_null_marker_that_is_a_code(project):
    write_rules(project, {"drug": 12})
    project.write("map.csv", f"{MAP_HEADER}NA,11\n")
    blocks = {"condition_occurrence": {"lookups": {"condition_concept_id": make_lookup(concept_map="map.csv")}}}
    project.map_codes(make_rows("NA", "NULL"), blocks, rules="rules.json")
    assert project.read_events("source_value", "concept_id") == [("NA", "11")]
    assert project.read_unmapped() == []


@pytest.mark.parametrize("blocks", [CONDITION_LOOKUP, {"events": make_events()}])
def test_lookup_beside_wildcard_rule_with_concept_is_config_error(project, blocks):
    write_rules(project, {"*": 12})
    log = project.map_codes(make_rows("condition"), blocks, status=2, rules="rules.json")
    assert log.count("each code would get two records") == 1 and "config.yml:" in log


def test_lookup_ignore_case_applies_to_rules_and_value_mappings(project):
    write_rules(project, {"Drug": 12})
    events = make_events(value_mappings={"concept_id": {"source_field": "code", "values": {"Device": 22, "NA": 51}}})
    codes = make_rows("drug", "DRUG", "device", "NA")
    project.map_codes(codes, {"events": events}, rules="rules.json", ignore_case=["code"])
    assert project.read_events("source_value", "concept_id") == [
        ("DRUG", "12"),
        ("NA", "51"),
        ("device", "22"),
        ("drug", "12"),
    ]


def test_lookup_ignore_case_applies_to_concept_maps_and_vocabulary(project):
    project.write("map.csv", f"{MAP_HEADER}F,12\nMs,21\nmS,22\n")
    events = make_events(make_lookup(concept_map="map.csv"))
    project.map_codes(make_rows("f", "DEVICE", "mS", "ms"), {"events": events}, ignore_case=["CODE"])
    assert project.read_events("source_value", "concept_id") == [
        ("DEVICE", "41"),
        ("f", "12"),
        ("mS", "22"),
        ("ms", "0"),
    ]


@pytest.mark.parametrize(("vocabulary_id", "expected"), [("Local", "21"), ("ICD9CM", "12")])
def test_lookup_listed_integer_matches_float_unless_vocabulary_has_dots(project, vocabulary_id, expected):
    value_mappings = {"concept_id": {"source_field": "code", "values": {"250": 21}}}
    events = make_events(make_lookup(vocabulary_id=vocabulary_id), value_mappings=value_mappings)
    project.map_codes(make_rows("250.0"), {"events": events})
    assert project.read_events("concept_id") == [(expected,)]


def test_lookup_beside_rules_for_float_saved_codes_keeps_decimal_codes(project):
    write_rules(project, {"9999": 11})
    events = make_events(make_lookup(vocabulary_id="ICD9CM"))
    project.map_codes(make_rows("9999.0", "250.0"), {"events": events}, rules="rules.json")
    assert project.read_events("source_value", "concept_id") == [("250.0", "12"), ("9999", "11")]


def test_lookup_of_main_concept_keeps_only_targets_of_its_table(project):
    block = CONDITION_LOOKUP["condition_occurrence"] | {
        "field_mappings": {"person_id": "id", "condition_start_date": "date"}
    }
    project.map_codes(make_rows("two conditions", "two domains", "drug", ""), {"condition_occurrence": block})
    assert project.read_events("source_value", "concept_id", "source_concept_id") == [
        ("", "0", ""),
        ("drug", "0", "1002"),
        ("two conditions", "11", "1009"),
        ("two conditions", "12", "1009"),
        ("two domains", "11", "1010"),
    ]
    assert project.read_row_warnings() == [("codes.csv", 3, "code", OTHER_DOMAIN_REASON)]
    assert project.read_unmapped("value", "hint") == [
        ("drug", "its concept is of the domain Drug, which this field does not take")
    ]


def test_lookup_in_person_death_visit_and_provider_fills_one_record(project):
    people = "id,born,sex,died,cause\np1,1980-01-02,female,2021-01-01,two conditions\np2,1975-06-07,other,,ignored\n"
    project.write_dump("d1", people=people, staff="number,specialty\n1,specialty\n2,\n")
    person = PERSON_BLOCK | {"lookups": {"gender_concept_id": make_lookup("sex")}}
    death = {"field_mappings": {"death_date": "died"}, "lookups": {"cause_concept_id": make_lookup("cause")}}
    provider = {"record_key": {"source_field": "number"}, "lookups": {"specialty_concept_id": make_lookup("specialty")}}
    visit = {
        "field_mappings": {"person_id": "id", "visit_start_date": "date"},
        "lookups": {"visit_concept_id": make_lookup(), "admitting_source_concept_id": make_lookup("origin")},
    }
    sources = {"people.csv": {"person": person, "death": death}, "staff.csv": {"provider": provider}}
    codes = make_rows("two visits,visit", "drug,", ",", columns="code,origin")
    project.map_codes(codes, {"visit_occurrence": visit}, sources=sources, cdm_version="5.3")

    def read_lookup_fields(table, stem):
        names = (f"{stem}_concept_id", f"{stem}_source_concept_id", f"{stem}_source_value")
        return [tuple(row[name] for name in names) for row in project.read_table(table)]

    assert read_lookup_fields("person", "gender") == [("8532", "1015", "female"), ("0", "0", "other")]
    assert read_lookup_fields("death", "cause") == [("11", "1009", "two conditions")]
    assert read_lookup_fields("provider", "specialty") == [("111", "1014", "specialty"), ("", "", "")]
    assert read_lookup_fields("visit_occurrence", "visit") == [
        ("101", "1013", "two visits"),
        ("0", "1002", "drug"),
        ("0", "", ""),
    ]
    origins = project.read_values("visit_occurrence", "admitting_source_concept_id", "admitting_source_value")
    assert origins == [("", ""), ("", ""), ("101", "visit")]
    assert sorted(project.read_row_warnings()) == [
        ("codes.csv", 2, "code", SEVERAL_TARGETS_REASON),
        ("people.csv", 2, "cause", SEVERAL_TARGETS_REASON),
    ]
    assert project.read_unmapped() == [("drug", "1"), ("other", "1")]


def test_lookup_of_visit_and_gender_maps_codes_that_rules_do_not_list(project):
    write_rules(project, {"visit": 102}, "visit_occurrence")
    project.write_dump("d1", people="id,born,sex\np1,1980-01-02,M\np2,1975-06-07,female\np3,1975-06-07,x\n")
    sources = {"people.csv": {"person": {"lookups": {"gender_concept_id": make_lookup("sex")}}}}
    blocks = {"visit_occurrence": {"lookups": {"visit_concept_id": make_lookup()}}}
    project.map_codes(make_rows("visit", "two visits", "other", ""), blocks, sources=sources, rules="rules.json")
    assert project.read_values("visit_occurrence", "visit_source_value", "visit_concept_id") == [
        ("other", "0"),
        ("two visits", "101"),
        ("visit", "102"),
    ]
    genders = project.read_values("person", "gender_source_value", "gender_concept_id")
    assert genders == [("M", "8507"), ("female", "8532"), ("x", "0")]
    assert project.read_unmapped() == [("other", "1"), ("x", "1")]
    assert project.sum_summary("conflicts") == 0


def test_lookup_with_record_key_in_table_block_replaces_corrected_record(project):
    block = CONDITION_LOOKUP["condition_occurrence"] | {
        "field_mappings": {"person_id": "id", "condition_start_date": "date"},
        "record_key": {"source_field": "key"},
    }
    project.write_dump("d2", codes=make_rows("drug,7", columns="code,key"))
    project.map_codes(make_rows("two conditions,7", columns="code,key"), {"condition_occurrence": block})
    assert project.read_events("source_value", "concept_id") == [("drug", "0")]


def test_report_with_lookups_and_providers_lists_shared_codes_and_unused_rules(project):
    rule = {"concept_mappings": {"role": make_v2_values("specialty", {"nurse": 111, "surgeon": 111})}}
    project.write_rules(make_person_rules() | {"provider": {"staff.csv": rule}})
    # The first person is invalid, and must not decide whether a provider's rule is used.
    people = "".join(["id,sex,born\np0,F,\n", *(f"p{index},F,1980-01-02\n" for index in range(1, 9))])
    project.write_dump("d1", people=people, staff="role\nnurse\n")
    rows = "".join(f"p{index},2020-01-03,{code}\n" for index in range(1, 9) for code in ("drug", "shared-code"))
    project.map_codes(f"id,date,code\n{rows}p1,2020-01-03,rare-code\n", rules="rules.json")
    project.run("report")
    page = (project.output / "reports/report.html").read_text()
    assert "shared-code" in page and "not in the vocabulary Local" in page and "rare-code" not in page
    assert "staff.csv to provider" in page and "codes.csv to drug_exposure" in page
    assert [(row["table"], row["value"]) for row in project.read_report("unused_rules")] == [
        ("person", "M"),
        ("provider", "surgeon"),
    ]


def test_report_with_no_rules_omits_rule_usage(project):
    project.write_dump("d1", people="".join(["id,born\n", *(f"p{index},1980-01-02\n" for index in range(8))]))
    project.map_codes(make_rows("drug"))
    project.run("report")
    page = (project.output / "reports/report.html").read_text()
    assert "<h2>Checks" in page and "Rules that never fired" not in page
    assert project.read_report("unused_rules") == []
