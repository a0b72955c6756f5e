"""A malformed rules file either loads or gives errors that name the file. It never raises."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from carrot.config.omop import MappingOptions
from carrot.omop.rules.loader import read_rules
from tests.support.rules import make_clinic_rules, make_v1_rule

MEASUREMENT_RULE = make_v1_rule(
    "labs.csv",
    measurement_datetime=("date", None, ["get_datetime"]),
    measurement_concept_id=("test", {"HB": 3000, "PLT": 3001}),
    unit_concept_id=("unit", {"g": 8504}),
    range_low=("test", 1.5),
    value_source_value="result",
)
VISIT_RULE = {
    "field_mappings": {"person_id": "id", "visit_start_date": "date"},
    "constant_mappings": {"visit_concept_id": 9202},
    "value_mappings": {"visit_type_concept_id": {"source_field": "kind", "values": {"a": 1}}},
    "record_key": {"source_field": "key"},
    "references": {"preceding_visit_occurrence_id": {"table": "visit_occurrence", "source_field": "last"}},
}
RULES = {
    "metadata": {"date_created": "2024-01-02T03:04:05", "person_id": {"labs.csv": "id"}},
    "cdm": make_clinic_rules()
    | {"measurement": {"blood": MEASUREMENT_RULE}, "visit_occurrence": {"v.csv": VISIT_RULE}},
}
REPLACEMENT_VALUES = [
    *(None, True, 0, -1, 2**70, 1.5, float("nan"), "", " ", "*", "\0", "\ud800", "²", "get_year"),
    *([], [[]], [None], [1, "x"], [{}], {}, {"": {}}, {"a": [1]}, {"term_mapping": 1}),
]
REPLACEMENT_KEYS = [
    *("", "*", "\0", "\ud800", "person_id", "term_mapping", "operations", "original_value"),
    *("date_mapping", "death", "value_as_concept_id", "measurement_date", "year_of_birth"),
]


def iter_key_paths(node, parent_path=()):
    if isinstance(node, dict | list):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield (*parent_path, key)
            yield from iter_key_paths(node[key], (*parent_path, key))


def mutate_rules(key_path, mutation):
    rules = parent = json.loads(json.dumps(RULES))
    for key in key_path[:-1]:
        parent = parent[key]
    match mutation:
        case ("value", value):
            parent[key_path[-1]] = value
        case ("key", key) if isinstance(parent, dict):
            parent[key] = parent.pop(key_path[-1])
        case _:
            del parent[key_path[-1]]
    return json.dumps(rules)


def read_rule_errors(text):
    with TemporaryDirectory() as directory:
        path = Path(directory, "site.json")
        path.write_text(text)
        rules, errors = read_rules(path, "5.4", MappingOptions())
    assert errors or rules.groups
    return errors


MUTATIONS = [
    *(("value", value) for value in REPLACEMENT_VALUES),
    *(("key", key) for key in REPLACEMENT_KEYS),
    ("remove",),
]


def test_read_rules_valid_file_has_no_errors():
    assert read_rule_errors(json.dumps(RULES)) == []


def test_read_rules_rejects_unpaired_surrogate_but_not_pair():
    key_path = ("cdm", "measurement", "blood", "unit_concept_id", "term_mapping", "g")
    assert "\\ud83d is an unpaired Unicode surrogate" in read_rule_errors(mutate_rules(key_path, ("key", "\ud83d")))[0]
    assert read_rule_errors(mutate_rules(key_path, ("key", "\U0001f600"))) == []


@pytest.mark.parametrize("field", ["source_field", "term_mapping"])
def test_read_rules_deeply_nested_value_is_error(field):
    text = mutate_rules(("cdm", "measurement", "blood", "range_low", field), ("value", "here"))
    assert read_rule_errors(text.replace('"here"', '{"a":' * 600 + "1" + "}" * 600))


@settings(max_examples=500)
@given(st.sampled_from(list(iter_key_paths(RULES))), st.sampled_from(MUTATIONS))
def test_read_rules_any_mutation_loads_or_names_file(key_path, mutation):
    assert all("site.json" in error for error in read_rule_errors(mutate_rules(key_path, mutation)))


@settings(max_examples=100)
@given(st.integers(0, 1500), st.integers(0, 9), st.text('{}[]",:\\0e- ', max_size=2))
def test_read_rules_any_text_edit_loads_or_names_file(offset, deleted_length, inserted_text):
    text = json.dumps(RULES)
    errors = read_rule_errors(text[:offset] + inserted_text + text[offset + deleted_length :])
    assert all("site.json" in error for error in errors)
