"""The `gridmet` and `census_shapes` download tasks."""

import pytest

from carrot.transform.climate import download_tasks
from carrot.transform.climate.download_tasks import get_county_file
from tests.support.asset_project import make_task_asset


def test_gridmet_downloads_again_only_when_remote_file_changes(asset_project, http_server):
    http_server.files["/tmmx_2019.nc"] = b"provisional"
    asset_project.define_assets(
        make_task_asset("grid", "gridmet", {"band": "tmmx", "year": 2019, "base_url": http_server.url})
    )
    asset_project.run()
    asset_project.run()
    assert http_server.statuses == [200, 304]
    http_server.files["/tmmx_2019.nc"] = b"final"
    asset_project.run()
    assert asset_project.read_text("data/tmmx_2019.nc") == "final"


def test_gridmet_unknown_band_is_rejected(asset_project):
    asset_project.define_assets(make_task_asset("grid", "gridmet", {"band": "tmax", "year": 2019}))
    assert "tmmx" in asset_project.run_invalid()


@pytest.mark.parametrize(
    ("geography_and_collection", "year", "path", "id_field"),
    [
        ("zcta", 2009, "TIGER2008/tl_2008_us_zcta500.zip", "ZCTA5CE00"),
        ("zcta", 2011, "TIGER2010/ZCTA5/2010/tl_2010_us_zcta510.zip", "ZCTA5CE10"),
        ("zcta", 2012, "TIGER2012/ZCTA5/tl_2012_us_zcta510.zip", "ZCTA5CE10"),
        ("zcta", 2019, "TIGER2019/ZCTA5/tl_2019_us_zcta510.zip", "ZCTA5CE10"),
        ("zcta", 2020, "TIGER2020/ZCTA520/tl_2020_us_zcta520.zip", "ZCTA5CE20"),
        ("zcta", 2025, "TIGER2025/ZCTA520/tl_2025_us_zcta520.zip", "ZCTA5CE20"),
        ("zcta genz", 2005, "PREVGENZ/zt/z500shp/zt99_d00_shp.zip", "ZCTA"),
        ("zcta genz", 2012, "GENZ2010/gz_2010_us_860_00_500k.zip", "ZCTA5"),
        ("zcta genz", 2013, "GENZ2013/cb_2013_us_zcta510_500k.zip", "ZCTA5CE10"),
        ("zcta genz", 2019, "GENZ2019/shp/cb_2019_us_zcta510_500k.zip", "ZCTA5CE10"),
        ("zcta genz", 2023, "GENZ2020/shp/cb_2020_us_zcta520_500k.zip", "ZCTA5CE20"),
        ("county", 1990, "PREVGENZ/co/co90shp/co99_d90_shp.zip", "ST+CO"),
        ("county", 2000, "PREVGENZ/co/co00shp/co99_d00_shp.zip", "STATE+COUNTY"),
        ("county", 2009, "TIGER2009/tl_2009_us_county.zip", "STATEFP+COUNTYFP"),
        ("county", 2010, "GENZ2010/gz_2010_us_050_00_500k.zip", "STATE+COUNTY"),
        ("county", 2012, "TIGER2012/COUNTY/tl_2012_us_county.zip", "STATEFP+COUNTYFP"),
        ("county", 2013, "GENZ2013/cb_2013_us_county_500k.zip", "STATEFP+COUNTYFP"),
        ("county", 2022, "GENZ2022/shp/cb_2022_us_county_500k.zip", "STATEFP+COUNTYFP"),
    ],
)
def test_census_shapes_downloads_file_for_year_once(
    asset_project, http_server, geography_and_collection, year, path, id_field
):
    http_server.files[f"/{path}"] = b"shapes"
    params = dict(zip(["geography", "collection"], geography_and_collection.split(), strict=False))
    asset_project.define_assets(
        make_task_asset("shapes", "census_shapes", params | {"year": year, "base_url": http_server.url})
    )
    assert asset_project.run_for_results()["shapes"]["metadata"]["id_field"] == id_field
    assert asset_project.read_text(f"data/{path.rpartition('/')[2]}") == "shapes"
    assert asset_project.build_assets() == []
    assert http_server.statuses == [200]


@pytest.mark.parametrize(
    ("geography", "year", "nearest_year", "path"),
    [
        ("county", 2001, 2000, "PREVGENZ/co/co00shp/co99_d00_shp.zip"),
        ("county", 2006, 2008, "TIGER2008/tl_2008_us_county.zip"),
        ("zcta", 1985, 2000, "TIGER2008/tl_2008_us_zcta500.zip"),
    ],
)
def test_census_shapes_year_without_file_requires_use_nearest_year(
    asset_project, http_server, geography, year, nearest_year, path
):
    http_server.files[f"/{path}"] = b"shapes"
    params = {"geography": geography, "year": year, "base_url": http_server.url}
    asset_project.define_assets(make_task_asset("shapes", "census_shapes", params))
    assert f"such as {nearest_year}, or set `use_nearest_year: true`" in asset_project.run_invalid()
    asset_project.define_assets(make_task_asset("shapes", "census_shapes", params | {"use_nearest_year": True}))
    assert asset_project.run_for_results()["shapes"]["metadata"]["year"] == nearest_year


def test_census_shapes_changed_url_replaces_destination_file(asset_project, http_server, monkeypatch):
    http_server.files["/GENZ2020/shp/cb_2020_us_county_500k.zip"] = b"counties"
    http_server.files["/GENZ2022/shp/cb_2022_us_county_500k.zip"] = b"planning regions"
    params = {"geography": "county", "year": 2022, "destination_file_path": "counties.zip"}
    asset_project.define_assets(make_task_asset("shapes", "census_shapes", params | {"base_url": http_server.url}))
    with monkeypatch.context() as patch:
        patch.setattr(download_tasks, "get_county_file", lambda year: get_county_file(2020))
        asset_project.run()
    assert asset_project.read_text("counties.zip") == "counties"
    asset_project.run()
    assert asset_project.read_text("counties.zip") == "planning regions"


def test_census_shapes_html_response_fails_and_writes_no_file(asset_project, http_server):
    http_server.files["/GENZ2020/shp/cb_2020_us_county_500k.zip"] = b"\n<!DOCTYPE html><p>Back soon"
    params = {"geography": "county", "year": 2020, "base_url": http_server.url}
    asset_project.define_assets(make_task_asset("shapes", "census_shapes", params))
    assert "answered with a web page" in asset_project.run_failing()
    assert not list(asset_project.directory.glob("data/*"))
