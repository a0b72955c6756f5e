"""The `climate` and `heat-and-health` examples."""

import csv
import io

import pytest

from tests.support.asset_project import AssetProject, on_warehouses
from tests.support.daemon import Daemon
from tests.support.examples import copy_example

GOLD_QUERY = """
    SELECT us_state, t_mean_in_C, t_span FROM gold_temperature_by_state
    WHERE date = '2019-01-15' ORDER BY t_mean_in_C DESC LIMIT 10
"""
TUTORIAL_OPTIONS = ("--param", "band=tmmx", "--param", "date=2019-01-15", "--param", "geography=zcta")


@on_warehouses
def test_climate_example_offline_and_http_results_match(asset_project, http_server):
    def run_offline(*options):
        asset_project.run_cli("etl", "--config", "offline.yml", "run", *options)

    copy_example("climate", asset_project)
    run_offline("--param", "band=tmmn", "--param", "geography=county", "--param", "dates=2019-01")
    assert len(asset_project.read_rows("bronze_temperature")) == 12 * 31
    minimum_rows = asset_project.query(GOLD_QUERY)
    assert sorted(row[0] for row in minimum_rows) == ["09", "25", "44"]
    run_offline(*TUTORIAL_OPTIONS)
    maximum_rows = asset_project.query(GOLD_QUERY)
    assert sorted(row[0] for row in maximum_rows) == ["CT", "MA", "RI"]
    assert maximum_rows[0][1] == pytest.approx(minimum_rows[0][1] + 9, abs=0.2)

    for path, name in (
        ("/tmmx_2019.nc", "tmmx_2019.nc"),
        ("/TIGER2019/ZCTA5/tl_2019_us_zcta510.zip", "zcta_2019.zip"),
        ("/export/zip/US.zip", "US.zip"),
    ):
        http_server.files[path] = (asset_project.directory / "data/offline" / name).read_bytes()
    year_line = '      year: "{{params.year}}"\n'
    config = asset_project.read_text("config.yml").replace(year_line, f"{year_line}      base_url: {http_server.url}\n")
    asset_project.write("config.yml", config.replace("https://download.geonames.org", http_server.url))
    assert len(asset_project.build_assets(*TUTORIAL_OPTIONS)) == 5
    assert sorted(asset_project.query(GOLD_QUERY)) == [pytest.approx(row) for row in sorted(maximum_rows)]


def test_heat_example_new_dump_updates_gold_without_rebuilding_grid(tmp_path):
    def count_diagnoses():
        rows = list(csv.DictReader(io.StringIO(heat_project.read_text("data/asthma_by_heat.csv"))))
        assert all(row["from_degrees_c"] for row in rows)
        return sum(int(row["diagnoses"]) for row in rows)

    copy_example("climate", AssetProject(tmp_path / "climate"))
    copy_example("heat-and-health", heat_project := AssetProject(tmp_path / "heat"))
    daemon = Daemon(heat_project)
    try:
        daemon.start()
        daemon.wait_until(lambda: count_diagnoses() == 36)
        (heat_project.directory / "later/2019-q3").copy_into(heat_project.directory / "dumps")
        daemon.wait_until(lambda: count_diagnoses() == 54)
    finally:
        daemon.kill()
    assert [daemon.log.count(f"Building {name}:") for name in ("grid", "by_area")] == [1, 1]
