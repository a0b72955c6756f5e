"""How source codes select rules, and which of them are reported as unmapped."""

import json

import pytest

from tests.support.rules import (
    PEOPLE,
    make_clinic_rules,
    make_person_rules,
    make_v1_rule,
    make_v2_rule,
    make_v2_values,
    make_visit_sources,
    write_clinic,
)

LABS = "id,date,code,result\np1,2020-01-03,271649006,128\np2,2020-01-04,555,7\n"


def map_labs(project, column_rules, keys=None, labs=LABS):
    """Map `labs` to measurements, and return their `value_as_number` values."""
    rule = make_v2_rule("measurement", "date", code=column_rules)
    project.write_dump("d1", people=PEOPLE, labs=labs)
    project.write_rules(make_person_rules() | {"measurement": {"labs.csv": rule}})
    project.configure(sources={"labs.csv": {"measurement": keys or {}}})
    project.run()
    return [row["value_as_number"] for row in project.read_table("measurement")]


def read_unmapped_counts(project):
    return [(row["value"], int(row["count"])) for row in project.read_report("unmapped")]


@pytest.mark.parametrize("copied_fields", [[], ["value_as_number"], ["value_source_value"]])
@pytest.mark.parametrize(
    ("concepts", "expected"),
    [
        ({"271649006": 41}, [""]),
        ({"271649006": 41, "*": 0}, ["", ""]),
        ({"271649006": 41, "*": 42}, ["", "555"]),
        ({"*": 42}, ["271649006", "555"]),
    ],
)
def test_value_as_number_from_listed_code_is_empty(project, concepts, expected, copied_fields):
    rules = make_v2_values("measurement", concepts)
    rules["original_value"] += copied_fields
    assert map_labs(project, rules) == expected


@pytest.mark.parametrize("field", ["value_source_value", "value_as_number"])
def test_value_as_number_with_code_comes_from_result_column(project, field):
    rules = make_v2_values("measurement", {"271649006": 41}) | {"original_value": ["value_as_number"]}
    assert map_labs(project, rules, {"field_mappings": {field: "result"}}) == ["128"]


def test_value_as_number_in_field_mappings_copies_listed_value(project):
    keys = {"field_mappings": {"value_as_number": "code"}}
    assert map_labs(project, make_v2_values("measurement", {"555": 41}), keys) == ["555"]


def test_value_as_number_from_lookup_value_is_empty(project):
    keys = {
        "field_mappings": {"value_source_value": "result"},
        "value_mappings": {"value_as_concept_id": {"source_field": "result", "values": {"7": 91}}},
    }
    assert map_labs(project, make_v2_values("measurement", {"*": 42}), keys) == ["128", ""]


@pytest.mark.parametrize(
    ("concepts", "expected"),
    [
        ({"Asthma": 11, "Asthma ": 11}, ["11", "11", "11"]),
        ({"Asthma": 11, "Asthma ": 12}, ["11", "12", "11"]),
        ({"Asthma ": 12}, ["12", "12", "12"]),
        ({" Asthma": 11, "Asthma ": 12}, ["12"]),
    ],
)
def test_rule_values_differing_by_spaces_give_one_record_per_row(project, concepts, expected):
    rows = [f"p1,2020-01-0{day},{value}" for day, value in enumerate(["Asthma", "Asthma ", "Asthma  "], 1)]
    write_clinic(project, events="\n".join(["id,date,code", *rows]), codes=concepts).run()
    records = project.read_table("condition_occurrence")
    assert [row["condition_concept_id"] for row in records] == expected
    assert {row["condition_source_value"] for row in records} == {"Asthma"}


def test_lookup_values_differing_by_spaces_do_not_affect_rules(project):
    lookup = {"source_field": "code", "values": {"A": 5, "A ": 6}}
    keys = {"value_mappings": {"condition_status_concept_id": lookup}}
    events = "id,date,code\np1,2020-01-01,A\np1,2020-01-02,A \n"
    write_clinic(project, events=events, sources={"events.csv": {"condition_occurrence": keys}}).run()
    fields = ("condition_concept_id", "condition_status_concept_id")
    assert project.read_values("condition_occurrence", *fields) == [("11", "5"), ("11", "6")]


def test_fallback_to_concept_zero_skips_value_mapped_by_other_table(project):
    observation_rule = make_v2_rule("observation", "date", code=make_v2_values("observation", {"B": 21}))
    events = "id,date,code\n" + "".join(f"p1,2020-01-03,{code}\n" for code in "ABXXZ")
    write_clinic(project, events=events)
    rules = make_clinic_rules({"A": 11, "Z": 0, "*": 0})
    project.write_rules(rules | {"observation": {"events.csv": observation_rule}})
    project.run()
    assert project.read_values("condition_occurrence", "condition_source_value") == list("AXXZ")
    assert project.read_values("observation", "observation_source_value") == ["B"]
    assert read_unmapped_counts(project) == [("X", 2), ("Z", 1)]


def test_code_na_is_reported_and_stored_as_source_value(project):
    keys = {
        "field_mappings": {
            "person_id": "id",
            "measurement_date": "date",
            "measurement_source_value": "test",
            "value_source_value": "result",
        },
        "value_mappings": {"measurement_concept_id": {"source_field": "test", "values": {"K": 31}}},
    }
    labs = "id,date,test,result\np1,2020-01-03,NA,139\np1,2020-01-03,K,NA\np1,2020-01-04,NULL,1\n"
    project.write_dump("d1", labs=labs)
    write_clinic(project, sources={"labs.csv": {"measurement": keys}}).run()
    fields = ("measurement_source_value", "value_source_value")
    assert project.read_values("measurement", *fields) == [("", "1"), ("K", ""), ("NA", "139")]
    assert read_unmapped_counts(project) == [("NA", 1)]


@pytest.mark.parametrize("chunk_size", [1, "auto"])
@pytest.mark.parametrize(
    ("values", "concepts", "expected"),
    [
        (["1.0", "", "250.0"], {"1": 11, "250": 12}, ["1", "250"]),
        (["250.0", "1"], {"1": 11, "250": 12}, ["1"]),
        (["250.0", "1.0"], {"250": 12, "250.1": 13}, []),
    ],
)
def test_float_codes_match_only_if_whole_column_is_floats(project, values, concepts, expected, chunk_size):
    events = "id,date,code\n" + "".join(f"p1,2020-01-03,{value}\n" for value in values)
    write_clinic(project, events=events, codes=concepts, number_of_rows_per_chunk=chunk_size).run()
    assert project.read_values("condition_occurrence", "condition_source_value") == expected


@pytest.mark.parametrize("rounded_id", ["4.85777E+09", '"4,85777E+09"', "5e+15", "4.85777E9"])
@pytest.mark.parametrize("column", ["id", "visit"])
def test_id_in_scientific_notation_fails_dump(project, column, rounded_id):
    row = {"id": "p1", "date": "2020-01-03", "code": "A", "visit": "v1"} | {column: rounded_id}
    events = f"{','.join(row)}\np1,2020-01-02,A,v1\n{','.join(row.values())}\n"
    project.write_dump("d1", visits="id,date,visit\np1,2020-01-03,v1\n")
    message = write_clinic(project, events=events, sources=make_visit_sources()).run(status=1).stderr
    assert f"events.csv, row 3, column '{column}': the id is in scientific notation" in message
    assert "85777" not in message
    assert project.read_table("person") == []


def test_id_with_exponent_letter_or_point_alone_is_valid(project):
    write_clinic(project, PEOPLE + "1E5,F,1990-01-01\n3.1,F,1990-01-01\n").run()
    assert project.read_values("person", "person_id") == ["1E5", "3.1", "p1", "p2"]


def test_v1_rule_with_na_values_and_skip_if_null_skips_null_rows(project):
    rule = make_v1_rule(
        "events.csv", observation_datetime="date", observation_concept_id=("code", {"A": 21}), value_as_string="note"
    )
    rule["value_as_string"]["skip_if_null"] = True
    rule["observation_datetime"]["skip_if_null"] = False
    notes = ["calm", "missing", "NULL", ""]
    write_clinic(project, events="id,date,code,note\n" + "".join(f"p1,2020-01-03,A,{note}\n" for note in notes))
    rules_by_table = make_person_rules() | {"observation": {"mood": rule}}
    project.write("rules.json", json.dumps({"na_values": ["missing", ""], "cdm": rules_by_table}))
    project.run()
    assert project.read_values("observation", "value_as_string") == ["calm"]
    assert project.sum_summary("rows_unmatched") == 3
