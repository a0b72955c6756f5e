"""Loading of v1 and v2 rules files: validation errors, rule selection and operations."""

import json

import pytest

from tests.support.rules import PEOPLE, make_person_rules, make_v1_rule, make_v2_rule, write_clinic


def make_condition_rule(**fields):
    fields = {"condition_start_datetime": "date", "condition_concept_id": ("code", 1)} | fields
    return make_v1_rule("events.csv", **{name: source for name, source in fields.items() if source})


def make_rules_with_conditions(rules):
    return make_person_rules() | {"condition_occurrence": rules}


def map_condition_concepts(project, rules, **keys):
    write_clinic(project, **keys).write_rules(make_rules_with_conditions(rules))
    project.run()
    fields = ("person_id", "condition_concept_id", "condition_source_concept_id")
    return project.read_values("condition_occurrence", *fields)


@pytest.mark.parametrize(
    ("rules_by_table", "message_parts"),
    [
        ({"conditon_occurrence": {}}, ["cdm > conditon_occurrence", "'condition_occurrence'?"]),
        (
            make_rules_with_conditions({"r": make_condition_rule(condition_sorce_value="code")}),
            ["cdm > condition_occurrence > r", "'condition_source_value'?"],
        ),
        (
            make_rules_with_conditions({"r": make_condition_rule(condition_concept_id=("code", {"A": "eleven"}))}),
            ["r > condition_concept_id > A", "whole number"],
        ),
        (make_rules_with_conditions({"r": make_condition_rule(condition_start_datetime=None)}), ["requires"]),
        (
            make_rules_with_conditions({"r": make_condition_rule(stop_reason=("code", None, ["get_yaer"]))}),
            ["'get_year'?"],
        ),
        (
            make_rules_with_conditions({"events.csv": make_v2_rule("condition_occurrence", "date") | {"if": 1}}),
            ["does not implement the key 'if'"],
        ),
        (
            make_rules_with_conditions({"r": make_condition_rule(visit_occurrence_id="code")})
            | {"visit_occurrence": {"v": make_v1_rule("events.csv", visit_start_datetime="date")}},
            ["would refer to the wrong record"],
        ),
        ({}, ["holds no rules"]),
    ],
)
def test_rules_invalid_error_names_location_and_keeps_output(project, rules_by_table, message_parts):
    write_clinic(project).run()
    before = project.stat_output_files()
    project.write_rules(rules_by_table)
    message = project.run(status=2).stderr
    assert all(part in message for part in ["rules.json", *message_parts]), message
    assert project.stat_output_files() == before


def test_rules_invalid_json_error_names_line(project):
    write_clinic(project).write("rules.json", '{\n"cdm": {,}}')
    assert "rules.json: line 2, column 9" in project.run(status=2).stderr
    assert not project.output.exists()


def test_rules_duplicate_label_is_config_error(project):
    text = json.dumps({"cdm": make_rules_with_conditions({"one": make_condition_rule(), "two": make_condition_rule()})})
    write_clinic(project).write("rules.json", text.replace('"two"', '"one"'))
    assert "'one' appears twice" in project.run(status=2).stderr


def test_rules_field_of_other_cdm_version_is_config_error(project):
    rule = make_v1_rule("events.csv", observation_datetime="date", value_source_value="code")
    write_clinic(project, cdm_version="5.3").write_rules(make_person_rules() | {"observation": {"r": rule}})
    assert "cdm_version" in project.run(status=2).stderr


def test_v1_column_rule_and_value_rule_both_match(project):
    rules = {"any": make_condition_rule(), "a": make_condition_rule(condition_concept_id=("code", {"A": 2}))}
    assert map_condition_concepts(project, rules) == [("p1", "1", ""), ("p1", "2", ""), ("p2", "1", "")]


def test_v2_wildcard_matches_only_unlisted_values(project):
    code_mapping = {"*": {"condition_concept_id": [1]}, "A": {"condition_concept_id": [2]}}
    rules = {"events.csv": make_v2_rule("condition_occurrence", "date", code=code_mapping)}
    assert map_condition_concepts(project, rules) == [("p1", "2", ""), ("p2", "1", "")]


def test_v2_concept_lists_pair_by_id_or_else_by_position(project):
    code_mapping = {
        "A": {"condition_concept_id": [1, 2], "condition_source_concept_id": [2, 1]},
        "B": {"condition_concept_id": [1, 2], "condition_source_concept_id": [9, 8]},
    }
    rules = {"events.csv": make_v2_rule("condition_occurrence", "date", code=code_mapping)}
    expected = [("p1", "1", "1"), ("p1", "2", "2"), ("p2", "1", "9"), ("p2", "2", "8")]
    assert map_condition_concepts(project, rules) == expected


@pytest.mark.parametrize(
    ("keys", "expected"), [({"objects": ["two"]}, {"2"}), ({"max_rules": 1}, {"1"}), ({"tables": ["person"]}, set())]
)
def test_rules_selection_options_filter_rules(project, keys, expected):
    rules = {"one": make_condition_rule(), "two": make_condition_rule(condition_concept_id=("code", 2))}
    assert {concept for _, concept, _ in map_condition_concepts(project, rules, **keys)} == expected
    assert len(project.read_table("person")) == 2


@pytest.mark.parametrize(
    ("operation", "expected"),
    [
        ("get_datetime", "2020-03-04 05:06:07"),
        ("get_date", "2020-03-04"),
        ("get_year", "2020"),
        ("get_month", "3"),
        ("get_day", "4"),
        ("get_source_field_name_as_value", "date"),
    ],
)
def test_v1_operation_transforms_value(project, operation, expected):
    rule = make_condition_rule(condition_source_value=("date", None, [operation]))
    map_condition_concepts(project, {"r": rule}, events="id,date,code\np1,4 March 2020 05:06:07,A\n")
    assert project.read_values("condition_occurrence", "condition_source_value") == [expected]


def test_v1_visit_rule_fills_required_fields(project):
    rule = make_v1_rule("visits.csv", visit_start_datetime="date", visit_concept_id=("kind", 9201))
    project.write_dump("d1", people=PEOPLE, visits="id,date,kind\np1,2020-01-03,in\n")
    project.write_rules(make_person_rules() | {"visit_occurrence": {"stay": rule}})
    project.configure(type_concept_id=32810)
    project.run()
    fields = ("visit_end_date", "visit_type_concept_id")
    assert project.read_values("visit_occurrence", *fields) == [("2020-01-03", "32810")]
