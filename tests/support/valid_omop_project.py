"""An OMOP project with ten people and records in the main CDM tables, which violates no data quality check."""

import json

from tests.support.rules import make_clinic_rules, make_v2_rule, make_v2_values, make_visit_sources
from tests.support.vocabulary import ANCESTORS, CONCEPTS, write_vocabulary

# Concepts that the quality checks refer to: a male-only condition, an ancestor of female-only conditions,
# and a lab test with its unit.
MALE_CONDITION_ID, FEMALE_ANCESTOR_ID, LAB_TEST_ID, UNIT_ID = 26662, 4095793, 3034426, 8555
EXTRA_CONCEPTS = {
    MALE_CONDITION_ID: ("Of men", "Condition", "Clinical Finding", "S"),
    14: ("Of women", "Condition", "Clinical Finding", "S"),
    LAB_TEST_ID: ("A test", "Measurement", "Lab Test", "S"),
    UNIT_ID: ("A unit", "Unit", "Unit", "S"),
    9202: ("A visit", "Visit", "Visit", "S"),
}


def write_valid_project(project, **item_keys):
    """Write the dump, rules, vocabulary and config. p0 to p4 are female, p9 has died, and each has one row per file."""

    def make_csv(header, format_row):
        return "\n".join([header, *(format_row(n) for n in range(10))])

    project.write_dump(
        "d1",
        people=make_csv(
            "id,sex,born,died", lambda n: f"p{n},{'FM'[n // 5]},1980-07-0{n % 9 + 1},{'2021-01-01' if n == 9 else ''}"
        ),
        visits=make_csv("id,date,visit", lambda n: f"p{n},2020-03-10,v"),
        events=make_csv("id,date,code,visit", lambda n: f"p{n},2020-03-10,{'AB'[n // 5]},v"),
        drugs=make_csv("id,date,code", lambda n: f"p{n},2020-03-11,T"),
        labs=make_csv("id,date,result", lambda n: f"p{n},2020-03-12,{n}"),
    )
    drugs = make_v2_rule("drug_exposure", "date", code=make_v2_values("drug", {"T": 31}))
    labs = make_v2_rule("measurement", "date", result=make_v2_values("measurement", {"*": LAB_TEST_ID}))
    labs["constant_mappings"] = {"unit_concept_id": UNIT_ID}
    other_rules = {"drug_exposure": {"drugs.csv": drugs}, "measurement": {"labs.csv": labs}}
    project.write_rules(make_clinic_rules({"A": 14, "B": MALE_CONDITION_ID}) | other_rules, dataset="Ward")
    write_vocabulary(project, CONCEPTS | EXTRA_CONCEPTS, [*ANCESTORS, (FEMALE_ANCESTOR_ID, 14)])
    death = {"people.csv": {"death": {"field_mappings": {"death_date": "died"}}}}
    project.configure(**{"sources": make_visit_sources() | death, "vocabulary": "athena"} | item_keys)
    return project


def run_quality(project, status=None):
    """Run `quality --json`, and return its check results by `checkId`."""
    report = json.loads(project.run("quality", "--json", status=status).stdout)
    return {row["checkId"]: row for row in report["CheckResults"]}
