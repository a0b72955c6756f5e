"""The keys that add fields to a source's records, in the rules and in the config."""

import pytest

from tests.support.rules import (
    PEOPLE,
    make_person_rules,
    make_v1_rule,
    make_v2_rule,
    make_v2_values,
    make_visit_sources,
    write_clinic,
)

DRUGS = (
    "id,date,stop,code,dose,route\n"
    "p1,2020-01-03,2020-01-09,A,2.5,oral\n"
    "p1,2020-02-03,,A,,nasal\n"
    "p2,2020-03-03,9999-12-31,A,1,\n"
)
OVERRIDE_KEYS = {
    "field_mappings": {"drug_exposure_end_date": "stop", "quantity": "dose"},
    "constant_mappings": {"drug_type_concept_id": 32838, "sig": "as directed"},
    "value_mappings": {"route_concept_id": {"source_field": "route", "values": {"oral": 41}}},
}
OVERRIDDEN_FIELDS = ("drug_exposure_end_date", "quantity", "drug_type_concept_id", "sig", "route_concept_id")


def write_drugs(project, rule_keys=None, **keys):
    rule = make_v2_rule("drug_exposure", "date", code=make_v2_values("drug", {"A": 21}))
    rule["date_mapping"]["dest_field"].append("drug_exposure_end_datetime")
    project.write_dump("d1", people=PEOPLE, drugs=DRUGS)
    rules = {"drug_exposure": {"drugs.csv": rule | (rule_keys or {})}}
    project.write_rules(make_person_rules() | rules)
    project.configure(**keys)
    return project


def make_drug_sources(**keys):
    return {"drugs.csv": {"drug_exposure": keys}}


@pytest.mark.parametrize("location", ["rules", "config", "config with v1 rules"])
def test_field_overrides_in_rules_or_config_fill_drug_fields(project, location):
    if location == "rules":
        write_drugs(project, OVERRIDE_KEYS)
    else:
        write_drugs(project, sources=make_drug_sources(**OVERRIDE_KEYS))
    if "v1" in location:
        dates = {"drug_exposure_start_datetime": "date", "drug_exposure_end_datetime": "date"}
        rule = make_v1_rule("drugs.csv", **dates, drug_concept_id=("code", {"A": 21}))
        project.write_rules(make_person_rules() | {"drug_exposure": {"a": rule}})
    project.run()
    assert project.read_values("drug_exposure", *OVERRIDDEN_FIELDS) == [
        ("2020-01-09", "2.5", "32838", "as directed", "41"),
        ("2020-02-03", "", "32838", "as directed", ""),
        ("2020-03-03", "1", "32838", "as directed", ""),
    ]
    end_datetimes = project.read_values("drug_exposure", "drug_exposure_end_datetime")
    assert end_datetimes == ["", "", "2020-01-09 00:00:00"]
    assert max(project.read_values("observation_period", "observation_period_end_date")) == "2020-03-03"
    assert [row["value"] for row in project.read_report("unmapped")] == ["nasal"]


def test_value_mappings_unlisted_value_uses_wildcard_and_empty_uses_constant(project):
    lookup = {"source_field": "route", "values": {"oral": 41, "*": 0}}
    keys = {"value_mappings": {"route_concept_id": lookup}}
    write_drugs(project, keys | {"constant_mappings": {"route_concept_id": 7}}).run()
    assert project.read_values("drug_exposure", "route_concept_id") == ["0", "41", "7"]
    assert [row["value"] for row in project.read_report("unmapped")] == ["nasal"]


def test_constant_mappings_in_rules_fill_gaps_and_in_config_override(project):
    write_drugs(project, {"constant_mappings": {"drug_concept_id": 5, "refills": 1}}).run()
    assert set(project.read_values("drug_exposure", "drug_concept_id", "refills")) == {("21", "1")}
    constants = {"drug_concept_id": 6, "drug_source_value": "hidden", "quantity": 0.5}
    project.configure(sources=make_drug_sources(constant_mappings=constants))
    project.run()
    assert set(project.read_values("drug_exposure", *constants, "refills")) == {("6", "hidden", "0.5", "1")}


def test_sources_table_without_rules_gets_records(project):
    visit_keys = {"field_mappings": {"visit_start_date": "date"}, "constant_mappings": {"visit_concept_id": 9202}}
    events = "id,date,code\np1,2020-01-03,A\np1,2020-01-04,unmapped\np2,,unmapped\n"
    write_clinic(project, events=events, sources={"EVENTS.csv": {"visit_occurrence": visit_keys}}).run()
    assert project.read_values("visit_occurrence", "visit_concept_id", "visit_end_date") == [
        ("9202", "2020-01-03"),
        ("9202", "2020-01-04"),
    ]
    assert project.read_rejects() == [("events.csv", 4, "date", "no date")]


def test_sources_death_without_date_creates_no_record(project):
    death_keys = {"field_mappings": {"death_date": "died"}}
    people = "id,sex,born,died\np1,F,1980-01-02,\np2,M,1975-06-07,2021-02-03\n"
    people += "p3,F,1990-01-01,9999-12-31\n"
    write_clinic(project, people=people, sources={"people.csv": {"death": death_keys}}).run()
    assert project.read_values("death", "person_id", "death_date") == [("p2", "2021-02-03")]
    assert project.read_rejects() == []


def test_constant_visit_id_with_generated_visit_ids_is_config_error(project):
    sources = make_visit_sources()
    sources["events.csv"]["condition_occurrence"] = {"constant_mappings": {"visit_occurrence_id": 7}}
    assert "would refer to the wrong record" in write_clinic(project, sources=sources).run(status=2).stderr


def test_verbatim_end_date_does_not_extend_observation_period(project):
    write_drugs(project, {"field_mappings": {"verbatim_end_date": "stop"}})
    project.write_dump("d1", drugs=DRUGS.replace("2020-01-09", "2030-01-09"))
    project.run()
    assert max(project.read_values("observation_period", "observation_period_end_date")) == "2020-03-03"


def test_field_overrides_for_person_fill_race_and_ethnicity(project):
    person_keys = {
        "field_mappings": {"race_source_value": "race"},
        "value_mappings": {"race_concept_id": {"source_field": "race", "values": {"A": 8515}}},
        "constant_mappings": {"ethnicity_concept_id": 38003564},
    }
    people = "id,sex,born,race\np1,F,1980-01-02,A\np2,M,1975-06-07,?\n"
    write_clinic(project, people=people, sources={"people.csv": {"person": person_keys}}).run()
    fields = ("gender_concept_id", "race_concept_id", "race_source_value", "ethnicity_concept_id")
    assert project.read_values("person", *fields) == [("8507", "0", "?", "38003564"), ("8532", "8515", "A", "38003564")]
    assert project.sum_summary("conflicts") == 0


def test_sources_errors_are_reported_together_with_line_numbers(project):
    write_drugs(project).write(
        "config.yml",
        """\
transform:
  data:
    input: dumps
    rules: rules.json
    output: omop
    sources:
      drugs.csv:
        drug_exposure:
          field_mapping: {quantity: dose}
          constant_mappings:
            refils: 1
            days_supply: many
          references:
            quantity: {table: visit_occurrence, source_field: route}
      drug.csv:
        measurement: {}
""",
    )
    message = project.run(status=2).stderr
    for line_number, expected in {
        9: "Did you mean 'field_mappings'?",
        11: "Did you mean 'refills'?",
        12: "days_supply takes a whole number",
        14: "quantity does not hold the id of a visit_occurrence record",
        16: "Did you mean 'drugs.csv'?",
    }.items():
        assert any(f"config.yml:{line_number}:" in line and expected in line for line in message.splitlines())


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"derived_from": {"table": "note"}}, "records can be derived only from note_nlp"),
        ({"code_lookup": {"source_field": "code"}}, "only note_nlp takes this key"),
        ({"constant_mappings": {"drug_exposure_end_date": "2020-01-01"}}, "Copy it from a column"),
        ({"field_mappings": {"drug_exposure_id": "code"}}, "carrot assigns drug_exposure_id"),
        (
            {"field_mappings": {"route_concept_id": "route"}, "value_mappings": OVERRIDE_KEYS["value_mappings"]},
            "already fills",
        ),
        (
            {"references": {"provider_id": {"table": "provider", "source_field": "code"}}},
            "provider, which nothing maps. Map it with a `record_key`",
        ),
        (
            {"references": {"visit_detail_id": {"table": "visit_detail", "source_field": "code"}}},
            "visit_detail, which nothing maps. Map it with a `record_key`",
        ),
    ],
)
def test_field_overrides_invalid_key_is_config_error(project, keys, message):
    assert message in write_drugs(project, keys).run(status=2).stderr


def test_references_mapped_table_without_record_key_is_config_error(project):
    blocks = {
        "visit_occurrence": {"field_mappings": {"visit_start_date": "date"}},
        "condition_occurrence": {
            "references": {"visit_occurrence_id": {"table": "visit_occurrence", "source_field": "code"}}
        },
    }
    assert "whose records have no keys" in write_clinic(project, sources={"events.csv": blocks}).run(status=2).stderr
