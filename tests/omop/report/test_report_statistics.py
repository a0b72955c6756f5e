"""The statistics in the report page and the run summary, and the data that shareable pages omit."""

import json
import re

import pytest

from carrot.omop.publish import reports
from tests.support.project import CliProject
from tests.support.rules import make_clinic_rules, make_v2_values, write_clinic

RARE_CONCEPT_ID, UNUSED_CONCEPT_ID = 374341, 4063381
PEOPLE = "id,sex,born,died\n" + "".join(
    f"p{index},F,1980-01-02,{'2021-01-01' if index < 20 else ''}\n" for index in range(100)
)
DEATH_SOURCES = {"people.csv": {"death": {"field_mappings": {"death_date": "died"}}}}


def build_events(codes, year=2020):
    rows = (f"p{index % 100},{year}-01-{index // 100 + 1:02},{code}\n" for index, code in enumerate(codes))
    return "id,date,code\n" + "".join(rows)


def render_report_page(project):
    project.run("report")
    return (project.output / "reports/report.html").read_text()


def parse_tiles(page):
    return {label: value for value, label in re.findall("<b>([^<]*)</b><span>(.*?)</span>", page)}


@pytest.mark.parametrize(
    ("codes", "label", "expected"),
    [
        ({"A": 0, "B": 0}, "event records with a concept", "none"),
        ({"A": 11, "B": 0}, "of event records with a concept", "25%"),
        ({"A": 11, "*": 0}, "of event records with a concept", "25%"),
        ({"A": 11, "B": 12}, "of event records with a concept", "100%"),
    ],
)
def test_report_page_concept_zero_counts_as_record_without_concept(project, codes, label, expected):
    write_clinic(project, PEOPLE, build_events("ABBB" * 200), codes).run()
    tiles = parse_tiles(render_report_page(project))
    assert (tiles["of rows with a record"], tiles[label]) == ("100%", expected)


def test_report_page_persons_in_two_dumps_are_counted_once(project):
    write_clinic(project, PEOPLE, sources=DEATH_SOURCES)
    project.write_dump("d2", people=PEOPLE + "p100,M,1990-01-01,\n")
    project.run()
    page = render_report_page(project)
    assert parse_tiles(page)["people"] == "100"
    assert "people.csv to person: 100<" in page
    assert "people.csv to death: 20<" in page
    assert re.search(r">person</text>\s*<text[^>]*>100<", page)


@pytest.mark.parametrize(
    "condition_keys",
    [
        {},
        {"field_mappings": {"condition_concept_id": "code"}},
        {"value_mappings": {"condition_concept_id": {"source_field": "code", "values": {"11": 12, "0": 0}}}},
    ],
)
def test_summary_unpublished_records_are_not_counted(project, condition_keys):
    events = build_events(["11", "11", "0"]) + "stranger,2020-01-01,11\n"
    sources = {"events.csv": {"condition_occurrence": condition_keys}}
    write_clinic(project, PEOPLE, events, {"11": 11, "0": 0}, sources=sources)
    project.write_dump("d2", events=build_events(["11", "0", "0", "11"]))
    output = project.run().stdout
    concept_ids = project.read_values("condition_occurrence", "condition_concept_id")
    assert (len(concept_ids), concept_ids.count("0")) == (5, 2)
    assert project.sum_summary("records_with_concept") == 3
    assert re.search(r"Rows out +With a concept\n", output)
    assert re.search(r"condition_occurrence +5 +3\n", output)


def test_summary_late_person_updates_count(project):
    events = build_events("AB") + "late,2020-01-01,A\n"
    write_clinic(project, PEOPLE, events, {"A": 11, "B": 0}).run()
    assert project.sum_summary("records_with_concept") == 1
    project.write_dump("d2", people="id,sex,born\nlate,F,1990-01-01\n")
    [asset] = json.loads(project.run("run", "--json").stdout)["assets"]
    assert asset["metadata"]["records_with_concept"] == {"condition_occurrence": 2}


def test_summary_new_dump_counts_only_its_part(project, monkeypatch):
    write_clinic(project, PEOPLE, build_events("AB"), {"A": 11, "B": 0}).run()
    count_records, dump_names = reports._count_records_with_concept, []

    def record_call(resolved_part):
        dump_names.append(resolved_part.dump.name)
        return count_records(resolved_part)

    monkeypatch.setattr(reports, "_count_records_with_concept", record_call)
    project.write_dump("d2", events=build_events("AB", 2019))
    project.run()
    assert (dump_names, project.sum_summary("records_with_concept")) == (["d2"], 2)


@pytest.fixture(scope="module")
def rare_diagnosis_project(tmp_path_factory):
    project = CliProject(tmp_path_factory.mktemp("rare"))
    events = "id,date,code,chorea\n" + "".join(
        f"p{index},2020-01-01,A,{'confirmed' if index < 2 else ''}\n" for index in range(100)
    )
    write_clinic(project, PEOPLE, events)
    rules = make_clinic_rules({"A": 11})
    rare_values = make_v2_values("condition", {"confirmed": RARE_CONCEPT_ID, "suspected": UNUSED_CONCEPT_ID})
    rules["condition_occurrence"]["events.csv"]["concept_mappings"]["chorea"] = rare_values
    project.write_rules(rules)
    project.run()
    return project


@pytest.mark.parametrize("text", [RARE_CONCEPT_ID, UNUSED_CONCEPT_ID, "chorea", "confirmed"])
def test_report_page_rare_rule_is_counted_but_not_named(rare_diagnosis_project, text):
    page = render_report_page(rare_diagnosis_project)
    assert ">2 of 3<" in page
    assert str(text) not in page


def render_docs_site(project):
    project.run("docs", "--output", "site")
    return "".join(path.read_text() for path in (project.directory / "site").glob("*.*") if path.is_file())


@pytest.mark.parametrize("text", [RARE_CONCEPT_ID, UNUSED_CONCEPT_ID, "confirmed", "p99"])
def test_docs_site_rare_rule_omits_concept_and_value(rare_diagnosis_project, text):
    assert str(text) not in render_docs_site(rare_diagnosis_project)


def test_docs_site_failed_asset_omits_error_message(project):
    write_clinic(project, events="id,date,code\np1,never,A\np2,never,A\n")
    assert "2 of 2 rows" in project.run(status=1).stderr
    site = render_docs_site(project)
    assert 'class="runs failed"' in site
    assert "2 of 2 rows" not in site
