"""An OMOP project that uses every feature that has stored state."""

from tests.support.rules import make_clinic_rules, make_v1_rule, make_v2_rule, make_v2_values, make_visit_sources
from tests.support.vocabulary import write_vocabulary

PEOPLE = """id,sex,born,race,died
p1,F,1980-01-02,x,
p2,M,1975-06-07,y,2021-01-01
p3,?,1990-03-04,x,
p4,F,1960-01-01,x,
p5,M,1961-01-01,x,
"""
VISITS = "id,date,visit\np1,2020-01-03,v1\np2,2020-02-04,v2\np5,2020-02-04,v5\n"
EVENTS = """id,date,time,end,code,visit
p1,2020-01-03,10:30,,A,v1
p2,2020-02-04,never,2020-01-01,B,v9
p1,2020-03-01,,,a,
p5,2020-03-01,,,A,v5
p1,1900-05-05,,,A,
p9,2020-03-01,,,A,
,2020-03-01,,,A,
p3,,,,A,
p3,soon,,,B,
"""
DRUGS = "id,date,code,days,route\np1,2020-03-11,T,5,oral\np2,2020-03-12,t,many,\n"
LABS = "id,date,test,result\np1,2020-03-12,NA,<5 mg\np2,2020-03-12,K,\n"


def write_feature_project(project, **item_keys):
    """Write v1 and v2 rules, a vocabulary, an opt-out list, the config, and the dump `d1`."""
    drugs = make_v2_rule("drug_exposure", "date", code=make_v2_values("drug", {"T": 31, "*": 13}))
    drugs["field_mappings"] = {"days_supply": "days"}
    drugs["value_mappings"] = {"route_concept_id": {"source_field": "route", "values": {"oral": 7}}}
    lab_rule = make_v1_rule(
        "labs.csv",
        measurement_datetime=("date", None, ["get_datetime"]),
        measurement_concept_id=("test", {"NA": 3000, "K": 11}),
        value_as_number="result",
    )
    lab_rule["value_as_number"]["skip_if_null"] = True
    rules = make_clinic_rules() | {"drug_exposure": {"drugs.csv": drugs}, "measurement": [lab_rule]}
    project.write_rules(rules, dataset="Features", date_created="2024-01-01")
    sources = make_visit_sources()
    sources["events.csv"]["condition_occurrence"]["field_mappings"] = {
        "condition_start_datetime": ["date", "time"],
        "condition_end_date": "end",
    }
    sources["labs.csv"] = {"reader": {"decimal_mark": "."}, "files": ["labs*.csv"]}
    sources["people.csv"] = {
        "death": {"field_mappings": {"death_date": "died"}},
        "person": {"field_mappings": {"race_source_value": "race"}},
    }
    write_vocabulary(project)
    project.write("optouts.csv", "id\np4\n")
    project.write_dump("d1", people=PEOPLE, visits=VISITS, events=EVENTS, drugs=DRUGS, labs=LABS)
    defaults = {
        "sources": sources,
        "vocabulary": "athena",
        "ignore_case": ["visit"],
        "observation_period_gap": 30,
        "exclude_persons": {"file": "optouts.csv", "column": "id"},
        "indexing_conf": {"person": "100"},
    }
    project.configure(**defaults | item_keys)


def write_second_dump(project):
    """Write a dump that contradicts a person, repeats an event, and fills an empty end."""
    header = EVENTS.partition("\n")[0]
    project.write_dump(
        "d2",
        people="id,sex,born,race,died\np2,F,1975-06-08,y,2021-01-02\n",
        events=f"{header}\np1,2020-01-03,10:30,2020-01-09,A,v1\np5,2020-03-01,,,A,v5\n",
    )
