"""The map and lineage of a zonal statistics asset in the static site."""

import json
import re

import numpy as np
import pytest

from tests.support.browser import open_chromium
from tests.support.climate_project import ClimateProject

MARKUP = "<img src=x onerror=document.title=1>"


@pytest.fixture
def climate_project(tmp_path):
    project = ClimateProject(tmp_path)
    project.write_grid([[[250.0] * 3] * 2, [[280.0, np.nan, 300.0]] * 2], attributes={"units": "K"})
    areas = {"01": (0, 0, 1, 1), "sea": (1, 0, 2, 1), MARKUP: (2, 1, 3, 2)}
    project.write_shapes(areas, field="ZCTA5CE20")
    return project


def build_maps(climate_project):
    climate_project.run("docs", "--output", "site")
    return list(climate_project.directory.glob("site/table-*.svg"))


@pytest.mark.parametrize("file", ["out.parquet", "out.csv.gz"])
def test_area_map_shows_last_day_with_north_up(climate_project, file):
    climate_project.define_zonal(geography="zcta", destination_file_path=file).run()
    [map_path] = build_maps(climate_project)
    assert f"]({map_path.name})" in map_path.with_suffix(".md").read_text()
    with open_chromium() as browser:
        browser.get(map_path.with_suffix(".html").as_uri())
        assert "t in K on 2019-01-02, from 280 to 300" in browser.page_source
        paths = browser.find_elements("css selector", "#map path")
        areas = {path.get_attribute("textContent"): path for path in paths}
        cool_area, hot_area = areas["01: 280"], areas[f"{MARKUP}: 300"]
        assert cool_area.rect["x"] < areas["sea: no value"].rect["x"] < hot_area.rect["x"]
        assert hot_area.rect["y"] < cool_area.rect["y"]
        assert len({path.value_of_css_property("fill") for path in paths}) == 3
        browser.get(map_path.as_uri())
        assert len(browser.find_elements("tag name", "path")) == 3
        assert browser.get_log("browser") == []


def test_area_map_omits_possible_person_ids_and_can_be_disabled(climate_project):
    climate_project.define_zonal(geography="patient", id_field="ZCTA5CE20")
    assert build_maps(climate_project) == []
    climate_project.run()
    assert sorted(re.findall("<title>(.*?)<", build_maps(climate_project)[0].read_text())) == ["280", "300", "no value"]
    climate_project.define_zonal(geography="patient", id_field="ZCTA5CE20", map=False)
    assert build_maps(climate_project) == []


def test_area_map_across_antimeridian_is_contiguous(climate_project):
    climate_project.write_grid(np.ones((1, 2, 360)), lon=np.arange(360) + 0.5)
    climate_project.write_shapes({"west": (179, 0, 180, 1), "east": (-180, 0, -179, 1)})
    climate_project.define_zonal().run()
    start_coordinates = re.findall(r'd="M(\d+) ', build_maps(climate_project)[0].read_text())
    assert start_coordinates == ["1000", "2000"]


def test_zonal_lineage_traces_to_grid_and_shapes(climate_project):
    climate_project.define_zonal(geography="zcta")
    build_maps(climate_project)
    tables = json.loads(climate_project.read_text("site/lineage.json"))["tables"]
    [columns] = [table["columns"] for table in tables if table["assets"]]
    assert {column["name"]: [tuple(origin.values()) for origin in column["origins"]] for column in columns} == {
        "date": [("./grid.nc", "time")],
        "zcta": [("./shapes.gpkg", "ZCTA5CE20")],
        "t": [("./grid.nc", "t"), ("./shapes.gpkg", "geometry")],
    }
