"""The code blocks in docs/, run as written."""

import json
import re
import shlex
import shutil

import pytest
import yaml

from tests.support import portals
from tests.support.asset_project import make_load_asset, make_sql_asset, make_task_asset, on_warehouses
from tests.support.climate_project import write_grid, write_shapes
from tests.support.examples import read_code_blocks
from tests.support.rules import make_v2_rule, make_v2_values


@on_warehouses
def test_assets_page_job_exports_counts(asset_project):
    pipeline, *_, jobs, _ = read_code_blocks("assets.md")
    asset_project.write("visits_2024.csv", "ward\nA\nA\n")
    asset_project.define_assets(**pipeline, **jobs)
    asset_project.run("run", "--job", "nightly")
    assert asset_project.read_text("out/by_ward.csv") == "ward,n\nA,2\n"


def test_tasks_page_check_warns_and_custom_task_returns_metadata(asset_project):
    asset_project.write("tasks.py", *read_code_blocks("tasks.md", "python"))
    asset_project.write("in.csv", "id,day,sex,age,zip\n1,2101-01-01,F,30,02818\n")
    count_asset = make_task_asset("count", "count_lines", {"source": "in.csv", "skip": 1})
    asset_project.define_assets(
        make_load_asset("visits", "in.csv", **read_code_blocks("tasks.md")[2]), count_asset, plugins="tasks.py"
    )
    results = asset_project.run_for_results()
    assert results["count"]["metadata"] == {"lines": 1}
    assert "no visit lies far ahead" in results["visits"]["warnings"][0]


@on_warehouses
def test_models_page_model_aggregates_valid_rows(asset_project):
    config, model, _ = read_code_blocks("models.md")
    asset_project.write("model.yml", yaml.safe_dump(model))
    asset_project.write("stays/1.csv", "id,ward,admitted,hours\n1,A,2024-01-31,36\n1,B,2024-02-01,1\n")
    asset_project.define_assets(**config)
    asset_project.run()
    assert (asset_project.read_rows("by_ward"), asset_project.read_column("bad_stays", "ward")) == ([("A", 1.5)], ["B"])


def test_climate_page_pipeline_computes_zonal_mean(asset_project, http_server):
    [config] = read_code_blocks("climate.md")
    for download in config["assets"][:2]:
        download["params"]["base_url"] = http_server.url
    grid = write_grid(asset_project.directory / "g.nc", [[[280.0] * 2] * 2], name="air_temperature")
    shapes = write_shapes(asset_project.directory / "s.shp.zip", {"02818": (0, 0, 1, 1)}, field="ZCTA5CE10")
    http_server.files["/tmmx_2019.nc"] = grid.read_bytes()
    http_server.files["/TIGER2019/ZCTA5/tl_2019_us_zcta510.zip"] = shapes.read_bytes()
    asset_project.define_assets(**config)
    asset_project.run()
    assert asset_project.query(f"SELECT zcta, tmmx FROM '{asset_project.directory}/data/highs.parquet'") == [
        ("02818", 280)
    ]


def test_open_data_page_pipelines_load_tables(asset_project, monkeypatch):
    permits, census = read_code_blocks("open-data.md")
    monkeypatch.setenv("CENSUS_API_KEY", portals.API_KEY)
    with (
        portals.serve_portal(portals.FakeSocrata) as socrata_portal,
        portals.serve_portal(portals.FakeCensus) as census_portal,
    ):
        socrata_portal.publish_rows((1,), id="number")
        census_portal.variables["B01003_001E"] = {}
        permits["assets"][0]["params"]["domain"] = socrata_portal.url
        for asset in census["assets"]:
            asset.setdefault("params", {})["base_url"] = census_portal.url
        census_portal.value_overrides = {(county, "B01003_001E"): "5" for county in census_portal.counties}
        asset_project.define_assets(*permits["assets"], *census["assets"])
        asset_project.run()
    assert asset_project.read_column("clean.permits_clean", "id") == [1]
    assert asset_project.read_column("clean.people_clean", "b01003_001e") == [5] * 3


def test_datasets_page_commands_build_dataset_and_chart(asset_project):
    create_command, *other_commands = (
        shlex.split(line, comments=True)[1:] for line in read_code_blocks("datasets.md", "sh")[0].splitlines()
    )
    asset_project.run_cli(*create_command)
    asset_project.write("etl/steps/data/garden/un/2024-07-11/population.py", *read_code_blocks("datasets.md", "python"))
    for command in other_commands:
        asset_project.run_cli(*command)
    assert len(asset_project.read_rows("grapher.data_values")) == 6
    assert len(list(asset_project.directory.glob("site/table-*.svg"))) == 1


def test_assets_page_partitions_accumulate_in_one_table(asset_project):
    for month, rows in (("01", "a\n"), ("02", "a\nb\n")):
        asset_project.write(f"2024-{month}-01.csv", f"ward\n{rows}")
    [partitions] = read_code_blocks("assets.md")[2]["partitions"]
    partitions["params"]["end"] = "2024-03-01"
    partitions["assets"] = ["visits", "totals"]
    assets = (
        make_load_asset("visits", "{{context.partition_key}}.csv"),
        make_sql_asset("totals", *read_code_blocks("assets.md", "sql")),
    )
    asset_project.define_assets(*assets, partitions=[partitions])
    asset_project.run()
    asset_project.run("run", "totals", "--force")
    assert asset_project.read_column("totals", "visits") == [1, 2]


@pytest.fixture
def starter_project(project):
    project.run_cli("init")
    return project


def write_config(project, config):
    project.write("config.yml", yaml.safe_dump(config))


def add_rules(project, cdm):
    existing_rules = json.loads((project.directory / "rules.json").read_text())["cdm"]
    project.write_rules(existing_rules | cdm)


def test_tables_page_commands_list_delete_and_restore_part(starter_project, monkeypatch):
    monkeypatch.setenv("SITE_DUMPS", "site")
    starter_project.write("site/2024-02/diagnoses.csv", "patient_id,seen,icd10\nA001,2024-02-01,J45\n")
    write_config(starter_project, read_code_blocks("config.md")[1])
    starter_project.run()
    list_command, delete_command, _, restore_command = (
        shlex.split(line, comments=True)[1:] for line in read_code_blocks("tables.md", "sh")[0].splitlines()
    )
    assert "condition_occurrence.2024-02.diagnoses" in starter_project.run_cli(*list_command).stdout
    starter_project.run_cli(*delete_command)
    assert starter_project.read_table("condition_occurrence") == []
    starter_project.run_cli(*restore_command)
    assert len(starter_project.read_table("condition_occurrence")) == 5


@pytest.mark.parametrize("rules", read_code_blocks("rules.md", "json")[:2], ids=["v2", "v1"])
def test_rules_page_examples_map_conditions(starter_project, rules):
    add_rules(starter_project, json.loads(rules)["cdm"])
    starter_project.run()
    assert set(starter_project.read_values("condition_occurrence", "condition_concept_id")) == {"320128"}


def test_fields_page_config_links_visit_and_maps_end_date(starter_project):
    starter_project.write_dump(
        "2024-01",
        admissions="patient_id,admitted,left,kind,admission_no\nA001,2024-01-02,2024-01-05,inpatient,7\n",
        prescriptions="patient_id,day,drug,stopped,amount,admission_no\nA001,2024-01-03,T,2024-01-09,2,7\n",
    )
    drugs = make_v2_rule("drug_exposure", "day", drug=make_v2_values("drug", {"T": 31}))
    drugs["person_id_mapping"]["source_field"] = "patient_id"
    add_rules(starter_project, {"drug_exposure": {"prescriptions.csv": drugs}})
    write_config(starter_project, read_code_blocks("fields.md")[0])
    starter_project.run()
    [visit], [drug] = starter_project.read_table("visit_occurrence"), starter_project.read_table("drug_exposure")
    assert drug["visit_occurrence_id"] == visit["visit_occurrence_id"]
    assert (visit["visit_concept_id"], drug["drug_exposure_end_date"]) == ("9201", "2024-01-09")


def test_extract_page_hook_pseudonymises_ids(starter_project, monkeypatch):
    monkeypatch.setenv("CARROT_SALT", "salt")
    shutil.move(starter_project.directory / "dumps", starter_project.directory / "raw")
    write_config(starter_project, *read_code_blocks("extract.md"))
    starter_project.run()
    assert {len(person_id) for person_id in starter_project.read_values("condition_occurrence", "person_id")} == {64}


def test_databases_page_config_loads_tables(starter_project):
    config = read_code_blocks("databases.md")[0]
    config["transform"]["data"]["output"]["database"] = "omop.duckdb"
    write_config(starter_project, config)
    starter_project.run()
    assert re.search(r"condition_occurrence +4 +4 +ok", starter_project.run("check-tables").stdout)


def test_bclink_page_dry_run_logs_commands(starter_project):
    [config] = read_code_blocks("bclink.md")
    config["load"]["bclink"]["dry_run"] = True
    write_config(starter_project, config)
    assert "--table=ds100000" in starter_project.run().stderr
