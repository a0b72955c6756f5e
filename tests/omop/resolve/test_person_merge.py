"""Merging of person and death rows across files and dumps, and handling of source person ids."""

import shutil

from tests.support.project import CliProject
from tests.support.rules import (
    EVENTS,
    PEOPLE,
    make_clinic_rules,
    make_v1_rule,
    make_v2_rule,
    make_v2_values,
    write_clinic,
)


def test_person_merge_latest_known_value_wins_with_its_source_value(project):
    write_clinic(project)
    project.write_dump("d10", people="id,sex,born\np1,,1981-01-01\np2,U,\n")
    project.write_dump("d2", people="id,sex,born\np1,M,1990-01-01\n")
    project.run()
    fields = ("person_id", "year_of_birth", "gender_concept_id", "gender_source_value")
    assert project.read_values("person", *fields) == [("p1", "1981", "8507", "M"), ("p2", "1975", "8507", "M")]
    assert [(row["dump"], row["conflicts"]) for row in project.read_report("summary")][2:] == [
        ("d2", "2"),
        ("d10", "2"),
    ]


def test_person_merge_precedence_follows_config_order(project):
    write_clinic(project, dumps=["d2", "d1"])
    project.write_dump("d2", people="id,sex,born\np1,M,1990-01-01\n")
    project.run()
    assert project.read_values("person", "person_id", "year_of_birth")[0] == ("p1", "1980")


def test_person_merge_combines_attributes_from_two_files(project):
    rules = make_clinic_rules()
    rule = make_v2_rule("person", "", race=make_v2_values("race", {"W": 8527, "Mixed": [8527, 8516]}))
    del rule["date_mapping"]
    rules["person"]["races.csv"] = rule
    project.write_dump("d1", people=PEOPLE, events=EVENTS, races="id,race\np1,W\np2,Mixed\n")
    project.write_rules(rules)
    project.run()
    fields = ("gender_concept_id", "race_concept_id", "year_of_birth")
    assert project.read_values("person", *fields) == [("8507", "8516", "1975"), ("8532", "8527", "1980")]
    assert project.sum_summary("conflicts") == 1


def test_person_source_value_from_separate_column_accompanies_concept(project):
    sex_mapping = {"F": {"gender_concept_id": [8532]}}
    rule = make_v2_rule("person", "born", sex=sex_mapping, label={"original_value": ["gender_source_value"]})
    project.write_dump("d1", people="id,sex,born,label\np1,F,1980-01-02,Woman\n")
    project.write_rules({"person": {"people.csv": rule}})
    project.run()
    assert project.read_values("person", "gender_concept_id", "gender_source_value") == [("8532", "Woman")]


def test_person_id_similar_to_known_id_is_rejected_with_hint(project):
    people = "id,sex,born\n01,F,1980-01-02\nab,F,1980-01-02\n"
    rows = "".join(f"{person_id},2020-01-03,A\n" for person_id in ("01", "1", "AB", "7"))
    write_clinic(project, people, f"id,date,code\n{rows}").run()
    assert [reason for *_, reason in project.read_rejects()] == [
        "unknown person: a known id differs only by leading zeros",
        "unknown person: a known id differs only by case",
        "unknown person",
    ]


def test_death_merge_keeps_latest_row_per_person(project):
    rule = make_v1_rule("deaths.csv", death_datetime="died", cause_source_value="cause")
    write_clinic(project).write_rules(make_clinic_rules() | {"death": {"died": rule}})
    deaths = "id,died,cause\np1,2022-05-01,late\np1,2021-01-01,early\np9,2021-01-01,stranger\n"
    project.write_dump("d1", deaths=deaths)
    project.run()
    assert project.read_values("death", "death_date", "cause_source_value") == [("2022-05-01", "late")]
    assert project.read_rejects() == [("deaths.csv", 4, "id", "unknown person")]
    assert project.sum_summary("conflicts") == 1


def test_person_without_events_has_no_observation_period(project):
    write_clinic(project, events="id,date,code\np2,2020-05-01,A\np2,2019-01-01,B\n").run()
    fields = ("person_id", "observation_period_start_date", "observation_period_end_date")
    assert project.read_values("observation_period", *fields) == [("p2", "2019-01-01", "2020-05-01")]


def test_person_source_value_is_empty_unless_keep_source_ids(project):
    write_clinic(project).run()
    assert project.read_values("person", "person_source_value") == ["", ""]
    project.configure(keep_source_ids=True)
    project.run()
    assert project.read_values("person", "person_source_value") == ["p1", "p2"]


def test_no_mask_person_id_keeps_only_plain_integer_ids(project):
    people = "id,sex,born\n70,F,1980-01-02\n070,M,1980-01-02\n"
    write_clinic(project, people, "id,date,code\n70,2020-01-03,A\n", no_mask_person_id=True).run()
    assert [row["person_id"] for row in project.read_table("person")] == ["70"]
    assert [row["person_id"] for row in project.read_table("condition_occurrence")] == ["70"]
    assert "not a plain whole number" in project.read_rejects()[0][3]
    assert not (project.output / "person_ids.tsv").exists()


def test_build_without_persons_fails_and_publishes_only_reports(project):
    message = write_clinic(project, people="id,sex,born\np1,F,\n").run(status=1).stderr
    assert "no persons" in message
    assert all(name.startswith("reports/") for name in project.stat_output_files())
    assert len(project.read_rejects()) == 3


def test_person_merge_small_dumps_on_large_base_match_full_build(project, tmp_path):
    base_people = "id,sex,born\n" + "".join(f"p{index},F,{1950 + index}\n" for index in range(20))
    write_clinic(project, people=base_people).run()
    rebuilt_project = write_clinic(CliProject(tmp_path / "fresh"), people=base_people)
    # Six dumps are enough for the person table's delta to be merged into its base.
    for dump_number in range(2, 8):
        sex = "M" if dump_number % 2 else ""
        people = f"id,sex,born\np{dump_number % 3},{sex},\nnew{dump_number % 4},F,{1990 + dump_number}\n"
        for current_project in (project, rebuilt_project):
            current_project.write_dump(f"d{dump_number}", people=people)
            current_project.run()
        assert project.read_table("person") == rebuilt_project.read_table("person")
        assert project.read_report("summary") == rebuilt_project.read_report("summary")
        for name in (".carrot", "omop"):
            shutil.rmtree(rebuilt_project.directory / name)
    assert project.sum_summary("conflicts") == 5
