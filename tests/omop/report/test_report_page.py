"""The HTML report, rendered in Chromium, and its suppression of small counts."""

import re
from datetime import date

import pytest
from hypothesis import given
from hypothesis import strategies as st

from carrot.omop.report.small_cell_suppression import RoundedCount
from tests.support.browser import open_chromium
from tests.support.project import CliProject
from tests.support.rules import write_clinic

MARKUP = "<img src=x onerror=document.title=1>"
READ_CELLS_SCRIPT = """return [...document.querySelectorAll(arguments[0])]
    .map(row => [...row.cells].map(cell => cell.innerText))"""


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    year = date.today().year
    people = [f"patient{index},{'F' if index < 23 else 'M'},{year - 44}-01-01" for index in range(40)]
    people += [f"patient{index},M,{year - 95}-01-01" for index in (40, 41)]
    events = [
        *(f"patient{index},{2019 + index % 2}-01-15,A" for index in range(40)),
        *(f"patient{index},2020-01-15,{code}" for index in range(21) for code in ("b", MARKUP)),
        # Many rows from too few persons to be shown.
        *(f"patient{index % 4},1987-01-{index % 28 + 1:02},{code}" for index in range(48) for code in ("A", "RARE")),
        *(f"stranger{index},2020-01-15,A" for index in range(12)),
        *["patient1,2020-02-30,A"] * 3,
        # One person id with varying zero padding, a person id used as a code, and a rule that matches one person.
        *(f"{'patient1'.zfill(9 + index)},2020-01-15,SPELT" for index in range(7)),
        *(f"patient{index},2020-01-15,PATIENT7" for index in range(9)),
        "patient2,2020-01-15,LONE",
        *["patient3,2020-01-15,TEST"] * 10,
    ]
    project = write_clinic(
        CliProject(tmp_path_factory.mktemp("page")),
        "\n".join(["id,sex,born", *people]),
        "\n".join(["id,date,code", *events]),
        {"A": 11, "B": 12, "UNSEEN": 13, "LONE": 14},
        cdm_source={"cdm_source_name": MARKUP},
        sources={"events.csv": {"where": "code <> 'TEST'"}},
    )
    project.run()
    path = project.directory / project.run("report").stdout.strip()
    with open_chromium() as browser:
        browser.get(path.as_uri())
        yield browser


def read_table_rows(page, table_id):
    return page.execute_script(READ_CELLS_SCRIPT, f"#{table_id} tbody tr")


def test_report_page_loads_no_resources_and_escapes_markup(page):
    assert page.title == f"{MARKUP}: report"
    assert page.find_elements("css selector", "script, img, link, iframe, a") == []
    assert page.execute_script("return performance.getEntriesByType('resource').length") == 0
    assert page.get_log("browser") == []


def test_report_page_flow_counts_are_rounded_or_suppressed(page):
    assert read_table_rows(page, "flows") == [
        ["events.csv", "220", "90", "105", "15", "none", "10", "none", "90", "90"],
        ["people.csv", "40", "40", "none", "none", "none", "none", "none", "none", "none"],
    ]
    bands = page.find_elements("css selector", "#sankey path title")
    assert [band.get_property("textContent") for band in bands] == [
        "events.csv to condition_occurrence: 90",
        "events.csv to no rule fired: 105",
        "events.csv to rejected: 15",
        "events.csv to filtered: 10",
        "people.csv to person: 40",
    ]
    assert read_table_rows(page, "rejections") == [
        ["events.csv", "id", "unknown person", "10"],
        ["events.csv", "", "bad date", "<5"],
    ]


def test_report_page_omits_person_ids_and_rare_values(page):
    assert read_table_rows(page, "unmapped") == [
        ["events.csv", "code", MARKUP, "", "20"],
        ["events.csv", "code", "b", "differs only by case from a mapped value", "20"],
    ]
    for sensitive_text in ("patient", "stranger", "RARE", "SPELT", "PATIENT", "LONE", "UNSEEN", "1987"):
        assert sensitive_text not in page.page_source


def test_report_page_counts_unused_rules(page):
    assert read_table_rows(page, "silences") == [["events.csv", "condition_occurrence", "3 of 4"]]


def test_report_page_time_series_omits_rare_months(page):
    bars = page.find_elements("css selector", "#series rect title")
    assert [bar.get_property("textContent") for bar in bars] == ["2019-01: 20", "2020-01: 20"]


def test_report_page_age_table_omits_rare_groups(page):
    ages = {row[2]: (row[0], row[4]) for row in read_table_rows(page, "ages") if row[0] != row[4]}
    assert ages == {"40\N{EN DASH}49": ("25", "15")}


def test_report_page_failed_check_count_is_suppressed(page):
    assert ["observation_period\n", "<5", "", "0%"] in [row[2:] for row in read_table_rows(page, "failures")]


def test_report_page_fits_narrow_viewport(page):
    page.set_window_size(400, 800)
    assert page.execute_script("return document.documentElement.scrollWidth <= innerWidth")


def test_report_does_not_overwrite_unmanaged_page(project):
    write_clinic(project).run()
    project.run("report")
    project.run("report")
    project.write("omop/reports/report.html", "mine")
    assert "not created by carrot" in project.run("report", status=1).stderr


@given(st.integers(0, 10**7))
def test_rounded_count_is_suppressed_or_multiple_of_five(exact_count):
    count = RoundedCount.from_exact(exact_count)
    assert count.value % 5 == 0
    assert str(count) == "<5" if 0 < exact_count < 5 else abs(count.value - exact_count) <= 2


def test_unused_rules_report_lists_rules_without_published_records(project):
    events = "id,date,code\np1,2020-01-01,A\nstranger,2020-01-01,B\n"
    write_clinic(project, events=events, codes={"A": 11, "B": 12, "=C": 13}).run()
    project.run("report")
    assert [(row["value"], row["concept_id"]) for row in project.read_report("unused_rules")] == [
        ("B", "12"),
        ("'=C", "13"),
    ]


def test_report_page_too_few_persons_shows_only_flows_and_stale_notice(project):
    path = write_clinic(project).output / "reports/report.html"
    project.run()
    project.run("report")
    assert re.findall('<table id="(.*?)"', path.read_text()) == ["flows"]
    assert 'id="stale"' not in path.read_text()
    project.write_dump("d2", events="id,day\n")
    project.run(status=1)
    assert "is not up to date" in project.run("report").stderr
    assert 'id="stale"' in path.read_text()
