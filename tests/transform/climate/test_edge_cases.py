"""`zonal_statistics` on inputs that commonly cause errors in other tools."""

from datetime import date

import numpy as np
import pytest
from pyproj import CRS
from pytest import approx

GLOBAL_GRID = np.arange(360.0)[None, None].repeat(2, axis=1)


def test_zonal_statistics_area_without_cell_center_has_value(climate_project):
    climate_project.write_grid([[[1.0, 3.0], [5.0, 7.0]]])
    climate_project.write_shapes({"tiny": (0.1, 0.1, 0.1001, 0.1001), "astride": (0.9, 0.1, 1.3, 0.2)})
    assert climate_project.compute_means() == approx([1, 2.5])


def test_zonal_statistics_missing_cells_are_excluded_per_day(climate_project):
    days = [[240.0, 260.0], [np.nan, 260.0], [np.nan, np.nan], [240.0, 260.0]]
    climate_project.write_grid(np.array(days)[:, None].repeat(2, axis=1))
    climate_project.write_shapes({"a": (0, 0, 2, 1)})
    assert climate_project.compute_means() == approx([250, 260, None, 250])
    assert climate_project.result["metadata"]["empty_rows"] == 1


def test_zonal_statistics_weighted_coastal_area_ignores_missing_cells(climate_project):
    climate_project.write_grid([[[10.0, 20.0, np.nan]] * 2])
    climate_project.write_grid([[1.0, 3.0, np.nan]] * 2, "people.nc")
    climate_project.write_shapes({"coast": (0, 0, 3, 1)})
    result = climate_project.run_zonal(weights="people.nc", statistics=["mean", "covered share"])
    assert result.row(0)[2:] == approx((17.5, 2 / 3))


def test_zonal_statistics_area_across_prime_meridian_wraps_on_0_360_grid(climate_project):
    climate_project.write_grid(GLOBAL_GRID, lon=np.arange(360) + 0.5)
    climate_project.write_shapes({"astride": (-1, 0, 1, 1), "west": (-75, 0, -74, 1)})
    assert climate_project.compute_means() == approx([359 / 2, 285])


@pytest.mark.parametrize("first_longitude", [-180, 0])
def test_zonal_statistics_cell_on_longitude_seam_does_not_span_globe(climate_project, first_longitude):
    values = np.full((1, 2, 360), 280.0)
    values[..., 0] = 200
    climate_project.write_grid(values, lon=np.arange(360.0) + first_longitude, lat=[59.5, 60.5])
    west_of_seam = (179.6, 59, 179.9, 60) if first_longitude else (-0.4, 59, -0.1, 60)
    east_of_seam = (first_longitude, 59, first_longitude + 0.4, 60)
    climate_project.write_shapes({"oslo": (10, 59, 11, 60), "after": east_of_seam, "before": west_of_seam})
    assert climate_project.compute_means() == approx([280, 200, 200])


def test_zonal_statistics_latitude_order_does_not_change_means(climate_project):
    values, lat = np.arange(12.0).reshape(1, 4, 3), np.arange(4) + 0.5
    climate_project.write_shapes({"south": (0, 0, 1, 1), "other": (0.2, 1.4, 2.5, 3.1)})
    climate_project.write_grid(values, lat=lat)
    ascending_means = climate_project.compute_means()
    climate_project.write_grid(values[:, ::-1], lat=lat[::-1])
    assert climate_project.compute_means() == approx(ascending_means)
    assert ascending_means[0] == 0


def test_zonal_statistics_accepts_equivalent_or_projected_crs(climate_project):
    climate_project.write_grid([[[1.0, 3.0], [5.0, 7.0]]])
    climate_project.write_shapes({"a": (1, 0, 2, 1)}, "a.shp", crs=CRS(4326).to_wkt("WKT1_ESRI"))
    assert climate_project.compute_means(shapes="a.shp") == [3]
    assert not climate_project.warnings
    climate_project.write_shapes({"a": (120_000, 10_000, 200_000, 90_000)}, crs="EPSG:3857")
    assert climate_project.compute_means() == approx([3])


def test_zonal_statistics_shapes_outside_grid_fail(climate_project):
    climate_project.write_grid([[[1.0, 3.0], [5.0, 7.0]]])
    climate_project.write_shapes({"a": (50, 50, 51, 51)})
    assert "no shape of shapes.gpkg overlaps the grid. They span x 50 to 51" in climate_project.run_for_error()


@pytest.mark.parametrize("ids", [("06037", "01001"), (6037, 1001), (6037.0, 1001.0)])
def test_zonal_statistics_county_ids_have_leading_zeros(climate_project, ids):
    climate_project.write_grid([[[1.0, 3.0]] * 2])
    climate_project.write_shapes(dict(zip(ids, [(0, 0, 1, 1), (1, 0, 2, 1)], strict=True)), field="FIPS")
    climate_project.define_zonal(geography="county", destination_file_path="out.csv").run()
    assert climate_project.read_text("out.csv") == "date,county,t\n2019-01-01,06037,1.0\n2019-01-01,01001,3.0\n"


def test_time_axis_360_day_calendar_is_decoded(climate_project):
    days = np.arange(360.0)
    climate_project.write_grid(
        days[:, None, None] * np.ones((2, 2)), other_attributes={"time": {"calendar": "360_day"}}
    )
    climate_project.write_shapes({"a": (0, 0, 1, 1)})
    assert climate_project.run_zonal(dates="2019-12-29:2019-12-31").rows() == [
        (date(2019, 12, 29), "a", approx(358)),
        (date(2019, 12, 30), "a", approx(359)),
    ]
    assert "calendar 360_day, and SQL cannot represent its date 2019-02-29" in climate_project.run_for_error()
    assert climate_project.compute_means(impossible_dates="skip") == approx(list(np.delete(days, [58, 59])))
    assert "days skipped, since SQL cannot represent them: 2" in climate_project.warnings


@pytest.mark.parametrize("order", ["time lon lat", "lon lat time", "lat time lon"])
def test_zonal_statistics_dimension_order_does_not_change_means(climate_project, order):
    climate_project.write_grid(np.arange(8.0).reshape(2, 2, 2), order=order.split())
    climate_project.write_shapes({"east": (1, 0, 2, 1), "north": (0, 1, 1, 2)})
    assert climate_project.compute_means() == approx([1, 2, 5, 6])


@pytest.mark.parametrize(("unsigned_flag", "expected_mean"), [("false", 99), ("true", 754.36), ("TRUE", 754.36)])
def test_decoding_parses_unsigned_flag_and_masks_before_scaling(climate_project, unsigned_flag, expected_mean):
    attributes = {"_Unsigned": unsigned_flag, "_FillValue": -1, "scale_factor": 0.01, "add_offset": 100.0}
    climate_project.write_grid(np.array([[[-100, -1]] * 2], "i2"), attributes=attributes)
    climate_project.write_shapes({"a": (0, 0, 2, 1)})
    assert climate_project.compute_means() == approx([expected_mean])
