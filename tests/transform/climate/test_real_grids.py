"""`zonal_statistics` on real gridMET files, with real ZCTA and county boundaries."""

import geopandas
import netCDF4
import numpy as np
import polars as pl
import pytest
from exactextract import exact_extract
from exactextract.raster import NumPyRasterSource

from tests.support.asset_project import make_task_asset, on_warehouses
from tests.support.climate_project import compute_reference_mean

TEMPERATURE_FILE, PRECIPITATION_FILE = "gridmet_tmmx_2010-05-22.nc", "gridmet_pr_2018-09-12_to_16_southeast.nc"
WEST, NORTH, CELL_DEGREES = -124.7875, 49.420833333, 1 / 24
GOLD_QUERY = """
    SELECT us_state, t_mean_in_C, t_span FROM gold_temperature_by_state
    WHERE date = '2010-05-22' ORDER BY t_mean_in_C DESC LIMIT 10
"""


@pytest.fixture
def data_directory(shared_data):
    return shared_data / "climate"


@pytest.fixture
def temperatures(data_directory):
    """The temperatures in kelvins as netCDF4 unpacks them, with rows from north to south."""
    with netCDF4.Dataset(data_directory / TEMPERATURE_FILE) as file:
        return file["daily_maximum_temperature"][0].astype(float).filled(np.nan)


def make_zcta_params(data_directory, state):
    shapes = data_directory / f"zcta2010_{state}.geojson"
    return {"grid": data_directory / TEMPERATURE_FILE, "variable": "tmmx", "shapes": shapes, "geography": "zcta"}


@pytest.mark.parametrize(("state", "expected_count"), [("ri", 77), ("dc", 53)])
def test_zcta_means_match_exactextract_and_shapely(
    climate_project, data_directory, temperatures, state, expected_count
):
    result = climate_project.run_zonal(**make_zcta_params(data_directory, state))
    shapes = geopandas.read_file(data_directory / f"zcta2010_{state}.geojson")
    assert result.columns == ["date", "zcta", "tmmx"]
    assert result["zcta"].to_list() == list(shapes["ZCTA5CE10"])
    assert result["tmmx"].count() == expected_count
    x_edges, y_edges = WEST + np.arange(1387) * CELL_DEGREES, NORTH - np.arange(586)[::-1] * CELL_DEGREES
    raster = NumPyRasterSource(temperatures, x_edges[0], y_edges[0], x_edges[-1], y_edges[-1])
    features = [{"type": "Feature", "geometry": polygon.__geo_interface__} for polygon in shapes.geometry]
    exactextract_means = [feature["properties"]["mean"] for feature in exact_extract(raster, features, "mean")]
    assert result["tmmx"].to_list() == pytest.approx(exactextract_means, abs=0.005)
    shapely_means = [
        compute_reference_mean(temperatures[::-1], polygon, x_edges, y_edges)
        for polygon in shapes.geometry.make_valid()
    ]
    assert result["tmmx"].to_list() == pytest.approx(shapely_means, abs=2e-4)


@pytest.mark.parametrize(("state", "expected_null_count"), [("ri", 16), ("dc", 42)])
def test_centre_strategy_null_count_matches_rasterstats(climate_project, data_directory, state, expected_null_count):
    params = make_zcta_params(data_directory, state)
    assert climate_project.compute_means(**params, strategy="centre").count(None) == expected_null_count
    assert f"{expected_null_count} of" in climate_project.warnings
    assert None not in climate_project.compute_means(**params, strategy="all_touched")


def test_county_means_are_null_only_outside_grid(climate_project, data_directory):
    shapes = data_directory / "counties_us.geojson"
    result = climate_project.run_zonal(
        grid=data_directory / TEMPERATURE_FILE, variable="tmmx", shapes=shapes, geography="county"
    )
    null_state_codes = result.filter(pl.col("tmmx").is_null())["county"].str.head(2)
    assert dict(null_state_codes.value_counts().rows()) == {"72": 78, "02": 29, "15": 5}
    assert result.row(by_predicate=pl.col("county") == "01001")[2] == pytest.approx(305.509, abs=1e-3)
    assert "112 of 3,221 areas have no value" in climate_project.warnings


def test_gridmet_2018_undeclared_fill_value_is_masked(climate_project, data_directory):
    params = {"grid": data_directory / PRECIPITATION_FILE, "variable": "pr", "geography": "county", "statistics": "min"}
    params["shapes"] = data_directory / "counties_us.geojson"
    result = climate_project.run_zonal(**params)
    assert result["pr"].min() == 0
    assert "cells that hold -3276.7 count as empty" in climate_project.warnings
    assert climate_project.run_zonal(**params, nodata=-3276.7).equals(result)
    assert "-3276.7" not in climate_project.warnings
    assert climate_project.run_zonal(**params, nodata=[])["pr"].min() == pytest.approx(-3276.7)


@on_warehouses
def test_tutorial_gold_query_returns_state_temperatures(asset_project, data_directory):
    def make_zonal_asset(state):
        params = {key: str(value) for key, value in make_zcta_params(data_directory, state).items()}
        return make_task_asset(state, "zonal_statistics", params | {"destination_file_path": f"{state}.csv.gz"})

    model_params = {
        "registry": str(data_directory / "example1_model.yml"),
        "inputs": {"bronze_temperature": "*.csv.gz"},
        "zip_table": str(data_directory / "geonames_us_zips.csv"),
    }
    asset_project.define_assets(
        make_task_asset("tutorial", "model", model_params), make_zonal_asset("ri"), make_zonal_asset("dc")
    )
    asset_project.run()
    assert len(asset_project.read_rows("bronze_temperature")) == 130
    dc_row, ri_row = asset_project.query(GOLD_QUERY)
    ri_temperatures = pl.read_csv(asset_project.directory / "ri.csv.gz")["tmmx"]
    assert dc_row[0] == "DC"
    assert ri_row == (
        "RI",
        pytest.approx(ri_temperatures.mean() - 273.15),
        pytest.approx(ri_temperatures.max() - ri_temperatures.min()),
    )
