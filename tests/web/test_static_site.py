"""The static site of the `docs` command: column lineage, pages, file ownership and graph layout."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from carrot.web.graph_layout import LayoutNode, compute_graph_layout
from tests.support.asset_project import (
    make_export_asset,
    make_load_asset,
    make_shell_asset,
    make_sql_asset,
    make_task_asset,
    on_warehouses,
)
from tests.support.browser import open_chromium

MARKUP = "<img src=x onerror=document.title=1> | [a](b)"


def build_site_columns(asset_project, *options):
    asset_project.run("docs", "--output", "site", *options)
    tables = json.loads(asset_project.read_text("site/lineage.json"))["tables"]
    return {(table["name"], column["name"]): column for table in tables for column in table["columns"]}


def list_origins(column):
    return sorted(f"{origin['table']} {origin['column']}" for origin in column["origins"])


@on_warehouses
def test_lineage_before_build_traces_gold_table_to_source_file(asset_project, shared_data):
    params = {
        "registry": str(shared_data / "climate/example1_model.yml"),
        "inputs": {"bronze_temperature": "in/t.csv"},
        "zip_table": "in/zips.csv",
    }
    asset_project.define_assets(make_task_asset("m", "model", params))
    columns = build_site_columns(asset_project)
    mean, state, day = (columns["gold_temperature_by_state", name] for name in ("t_mean_in_C", "us_state", "date"))
    assert (mean["how"], list_origins(mean)) == ("aggregated", ["in/t.csv tmmx"])
    assert mean["sources"] == [{"table": "silver_temperature", "column": "temperature_in_C"}]
    assert list_origins(state) == ["in/t.csv date", "in/t.csv zcta", "in/zips.csv state"]
    assert (state["description"], day["type"]) == ("US State", "DATE")
    assert not list(asset_project.directory.glob("*.duckdb"))


@on_warehouses
@pytest.mark.parametrize("is_built", [False, True])
def test_lineage_traces_through_sql_and_files_to_omop_rules(asset_project, monkeypatch, is_built):
    monkeypatch.setenv("SALT", "s3cret")
    asset_project.run_cli("init", ".")
    asset_project.write("in/names.csv", "id,label\n1,x\n")
    script = """CREATE TEMP TABLE seen AS SELECT * FROM omop.condition_occurrence;
        CREATE TABLE IF NOT EXISTS gold (name text, n bigint, salted text);
        WITH counted AS (SELECT condition_concept_id AS concept, count(DISTINCT person_id) AS people
            FROM seen GROUP BY 1)
        INSERT INTO gold SELECT upper(label), people, ''
        FROM counted LEFT JOIN names ON concept = id;
        UPDATE gold SET salted = md5(name || '${SALT}')"""
    asset_project.define_assets(
        make_load_asset("names", "in/names.csv"),
        make_sql_asset("gold", script),
        make_export_asset("out", "gold", "out/gold.csv"),
        transform={"data": {"input": "dumps", "rules": "rules.json", "output": "omop"}},
    )
    if is_built:
        asset_project.run()
    columns = build_site_columns(asset_project)
    assert list_origins(columns["out/gold.csv", "n"]) == ["diagnoses.csv (in each dump) patient_id"]
    assert list_origins(columns["gold", "salted"]) == ["in/names.csv label"]
    concept = columns["omop.condition_occurrence", "condition_concept_id"]
    assert (concept["how"], list_origins(concept)) == ("mapped", ["diagnoses.csv (in each dump) icd10"])
    assert not [
        page
        for page in (asset_project.directory / "site").glob("*.*")
        if page.is_file() and "s3cret" in page.read_text()
    ]


def test_site_loads_offline_in_browser_and_escapes_markup(asset_project):
    asset_project.write("in.csv", f"n,{MARKUP}\n1,2\n")
    asset_project.define_assets(
        make_load_asset("raw", "in.csv", description=MARKUP),
        make_sql_asset("Big/Totals", "CREATE TABLE totals AS SELECT sum(n) AS total FROM raw"),
        make_shell_asset("broken", "false", depends_on="Big/Totals"),
    )
    asset_project.run(status=1)
    asset_project.run(status=1)
    build_site_columns(asset_project)
    site = asset_project.directory / "site"
    with open_chromium() as browser:
        browser.get((site / "index.html").as_uri())
        nodes = browser.find_elements("css selector", "#graph a")
        assert [node.get_attribute("class") for node in nodes] == ["up-to-date", "up-to-date", "failed"]
        assert len(nodes[2].find_elements("css selector", "circle.bad")) == 2
        assert nodes[0].rect["x"] + nodes[0].rect["width"] < nodes[1].rect["x"]
        assert MARKUP in browser.find_element("id", "raw").text
        browser.find_element("link text", "totals").click()
        browser.find_elements("css selector", "#total svg a")[1].click()
        assert browser.title == "raw" and MARKUP in browser.find_element("id", "columns").text
        browser.get((site / "graph.svg").as_uri())
        assert len(browser.find_elements("tag name", "rect")) == 3
        assert browser.get_log("browser") == []
    for page in (*site.glob("*.html"), *site.glob("*.md")):
        text = page.read_text()
        assert not re.search(r"(?<!\\)<img", text)
        pattern = r'href="([^"#]+)' if page.suffix == ".html" else r"(?<!\\)\]\((table-[^)]+)\)"
        assert all((site / link).is_file() for link in re.findall(pattern, text))


def test_site_replaces_and_removes_only_managed_files(asset_project):
    asset_project.define_assets(make_sql_asset("old", "CREATE TABLE old (n int)"))
    asset_project.write("site/index.html", "mine")
    assert "not created by carrot" in asset_project.run("docs", "--output", "site", status=1).stderr
    (asset_project.directory / "site/index.html").rename(asset_project.directory / "site/mine.html")
    build_site_columns(asset_project)
    asset_project.define_assets(make_sql_asset("new", "CREATE TABLE new_one (n int)"))
    build_site_columns(asset_project)
    pages = sorted(path.name for path in (asset_project.directory / "site").glob("*.html"))
    assert pages == ["index.html", "mine.html", "table-new_one.html"]


def test_site_in_omop_output_directory_is_rejected(project):
    project.run_cli("init", ".")
    project.run()
    assert "holds an output" in project.run("docs", "--output", "omop", status=1).stderr
    assert project.read_table("person")


@given(st.lists(st.lists(st.integers(0, 11), max_size=4), min_size=1, max_size=12))
def test_graph_layout_nodes_are_in_bounds_and_do_not_overlap(parents_by_node):
    layout = compute_graph_layout(
        {
            str(index): LayoutNode("x" * index, "", "", "", list(map(str, parents)))
            for index, parents in enumerate(parents_by_node)
        }
    )
    for node in layout.nodes:
        assert 0 <= node.x <= layout.width - node.width and 0 <= node.y <= layout.height - node.height
        same_column_nodes = [
            other_node for other_node in layout.nodes if other_node is not node and other_node.x == node.x
        ]
        assert all(abs(other_node.y - node.y) >= node.height for other_node in same_column_nodes)


def test_lineage_resolves_unnamed_and_reordered_columns(asset_project, monkeypatch):
    monkeypatch.setenv("SALT", "s3cret")
    asset_project.write("a.csv", "id,x\n1,y\n")
    asset_project.define_assets(
        make_load_asset("a", "a.csv"),
        make_sql_asset("t", "CREATE TABLE t AS SELECT md5(x || '${SALT}'), id, id FROM a"),
        make_sql_asset("u", "CREATE TABLE u AS SELECT id, x FROM a UNION ALL BY NAME SELECT x, id FROM a"),
    )
    asset_project.run()
    columns = build_site_columns(asset_project)
    actual = [list_origins(column) for (table, _), column in columns.items() if table == "t"]
    assert actual == [["./a.csv x"], ["./a.csv id"], ["./a.csv id"]]
    assert list_origins(columns["u", "id"]) == ["./a.csv id"]
    assert "s3cret" not in asset_project.read_text("site/lineage.json") + asset_project.read_text("site/table-t.html")
