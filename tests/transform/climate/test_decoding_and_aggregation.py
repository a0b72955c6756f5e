"""`zonal_statistics`: decoding of stored values, statistics, and population weights."""

import numpy as np
import pytest
import shapely
from pytest import approx


@pytest.fixture(autouse=True)
def _write_default_shape(climate_project):
    climate_project.write_shapes({"a": (0, 0, 3, 1)})


def make_grid(*values, dtype="f4"):
    """Return a grid of one time step and two rows, each of which is `values`."""
    return np.array([[values] * 2], dtype)


def test_zonal_statistics_each_statistic_matches_expected_value(climate_project):
    climate_project.write_grid(make_grid(2, 4, np.nan, 50))
    climate_project.write_shapes({"a": (0.5, 0, 3, 1), "half out": (3, 0, 5, 1), "out": (9, 0, 10, 1)})
    result = climate_project.run_zonal(statistics="mean, min, max, sum, covered_share")
    assert result.columns[2:] == ["t_mean", "t_min", "t_max", "t_sum", "t_coverage"]
    assert result[:, 2:].rows() == [
        approx((5 / 1.5, 2, 4, 5, 0.6)),
        approx((50, 50, 50, 50, 0.5)),
        (None, None, None, None, 0),
    ]


@pytest.mark.parametrize("strategy", ["exact", "centre", "all_touched"])
def test_decoding_packed_zero_is_not_masked(climate_project, strategy):
    climate_project.write_grid(make_grid(0, 0, 0, dtype="u2"), attributes={"scale_factor": 0.1, "_FillValue": 32767})
    assert climate_project.compute_means(strategy=strategy) == [0]


@pytest.mark.parametrize(
    ("values", "attributes"),
    [
        (make_grid(100, 300, 32767, dtype="u2"), {"scale_factor": np.float32(0.1), "missing_value": 32767}),
        (make_grid(100, 300, -5, dtype=">i2"), {"scale_factor": 0.1, "_FillValue": -5}),
        (make_grid(10, -10, 99, dtype="i1"), {"scale_factor": -1.0, "add_offset": 20.0, "valid_max": np.int8(50)}),
        (make_grid(100, 300, 900, dtype="i2"), {"scale_factor": 0.1, "valid_range": [0.0, 50.0]}),
        (make_grid(10, 30, -1.1), {"missing_value": -1.1}),
        (make_grid(10, 30, -7), {"missing_value": "-7"}),
        (make_grid(10, 30, np.inf), {}),
    ],
)
@pytest.mark.filterwarnings("ignore:endian-ness")
def test_decoding_declared_missing_values_are_masked(climate_project, values, attributes):
    climate_project.write_grid(values, attributes=attributes)
    result = climate_project.run_zonal(statistics="mean,min,max,sum")
    assert result.row(0)[2:] == approx((20, 10, 30, 40), abs=1e-9)
    assert not climate_project.warnings


@pytest.mark.parametrize("fill_value", [-9999, -3276.7, 32767, 1e20, -999.9])
def test_decoding_undeclared_common_fill_value_is_masked_with_warning(climate_project, fill_value):
    climate_project.write_grid(make_grid(10, 30, fill_value))
    assert climate_project.compute_means() == approx([20])
    assert "count as empty" in climate_project.warnings


def test_decoding_valid_value_equal_to_common_fill_is_not_masked(climate_project):
    climate_project.write_grid(make_grid(-999, -990, -3))
    assert climate_project.compute_means() == approx([-664])


def test_decoding_packed_maximum_with_other_declared_fill_is_not_masked(climate_project):
    climate_project.write_grid(
        make_grid(32767, 0, 1, dtype="i2"), attributes={"_FillValue": -32767, "scale_factor": 0.003}
    )
    assert climate_project.compute_means() == approx([32.768])


@pytest.mark.parametrize(("units", "value"), [("K", -888), ("K", 0), ("K", 8888), ("degC", -888), ("mm", -1)])
def test_decoding_impossible_value_fails_until_nodata_is_set(climate_project, units, value):
    attributes = {"units": units, "long_name": "precipitation" if units == "mm" else "heat"}
    climate_project.write_grid(make_grid(280, 290, value), attributes=attributes)
    assert f"holds {value}, which is impossible in its units" in climate_project.run_for_error()
    assert climate_project.compute_means(nodata=value) == approx([285])


@pytest.mark.parametrize("attributes", [{"units": "K"}, {"long_name": "precipitation anomaly"}])
def test_decoding_negative_anomalies_are_accepted(climate_project, attributes):
    climate_project.write_grid(make_grid(-12, 0, 3), attributes=attributes)
    assert climate_project.compute_means() == approx([-3])


@pytest.mark.parametrize("value", [294.8, 1.5e-9, -20.0, 331_449_281.0])
def test_zonal_statistics_constant_grid_has_no_rounding_error(climate_project, value):
    climate_project.write_shapes({"a": (0.13, 0.07, 2.71, 1.9)})
    climate_project.write_grid(make_grid(value, value, value, dtype="f8"))
    assert climate_project.run_zonal(statistics="mean,max").row(0)[2:] == (value, value)


def test_zonal_statistics_wind_direction_uses_circular_mean(climate_project):
    climate_project.write_shapes({"north": (0, 0, 2, 1), "opposed": (1, 0, 3, 1)})
    climate_project.write_grid(make_grid(340, 10, 190), name="wind_from_direction", attributes={"standard_name": "th"})
    assert climate_project.compute_means(variable="th") == approx([355, None])
    assert climate_project.compute_means(variable="th", circular=False) == approx([175, 100])


def test_weights_on_finer_grid_count_only_inside_area(climate_project):
    climate_project.write_grid(make_grid(10, 20, 30))
    population = np.array([[5.0, 1, 3, 7, 0, 0]] * 2)
    climate_project.write_grid(population, "people.nc", lon=np.arange(6) / 2 + 0.25, lat=[0.25, 0.75])
    climate_project.write_shapes({"a": (0.5, 0, 1.5, 1), "desert": (2, 0, 3, 1)})
    assert climate_project.compute_means(weights="people.nc") == approx([17.5, 30])
    assert climate_project.result["metadata"]["unweighted_means"] == 1


def test_weights_on_coarser_grid_are_distributed_by_area(climate_project):
    climate_project.write_grid(make_grid(10, 20, 30, 40))
    climate_project.write_grid([[2.0, 12.0]] * 2, "people.nc", lon=[1.0, 3.0], lat=[1.0, 3.0])
    assert climate_project.compute_means(weights="people.nc") == approx([(10 + 20 + 30 * 6) / 8])


def test_weights_cell_split_by_grid_edge_counts_on_both_sides(climate_project):
    climate_project.write_grid(make_grid(10, 20, 30))
    climate_project.write_grid([[0, 9999.0, -9999, 1]] * 2, "people.nc", lon=[0.0, 1, 2, 3])
    climate_project.write_shapes({"a": (0, 0, 2, 1)})
    assert climate_project.compute_means(weights="people.nc") == approx([15])


def test_weights_uniform_density_gives_area_weighted_mean(climate_project):
    climate_project.write_grid(np.random.default_rng(1).uniform(0, 9, (1, 3, 3)))
    coordinates = np.arange(-0.3, 3.4, 0.37)
    climate_project.write_grid(
        np.ones((len(coordinates),) * 2),
        "people.nc",
        lon=coordinates + 360,
        lat=coordinates,
        attributes={"units": "km-2"},
    )
    climate_project.write_shapes({"a": shapely.Point(1.4, 1.6).buffer(1.2)})
    assert climate_project.compute_means(weights="people.nc") == approx(climate_project.compute_means(), abs=1e-3)


def test_weights_with_partial_coverage_are_ignored_for_area(climate_project):
    climate_project.write_grid(make_grid(10, 20, 30))
    climate_project.write_grid([[1.0, 3.0]] * 2, "people.nc")
    climate_project.write_shapes({"within": (0, 0, 2, 1), "beyond": (0, 0, 3, 1)})
    assert climate_project.compute_means(weights="people.nc") == approx([17.5, 20])
    climate_project.write_shapes({"beyond": (2, 0, 3, 1)})
    assert "people.nc covers no area" in climate_project.run_for_error(weights="people.nc")


@pytest.mark.parametrize(
    ("name", "attributes", "values", "expected_mean"),
    [
        ("u10", {"long_name": "wind speed in x direction", "units": "m/s"}, (-2, -3, -4), -3),
        ("th", {"units": "K"}, (370, 380, 390), 380),
        ("mwd", {"units": "Degree true"}, (350, 10, 30), 10),
        ("wdir", {"units": "radians"}, (6.183185, 0.1, 0.3), 0.1),
        ("height", {"long_name": "Terrain height", "units": "m"}, (-80, 0, 20), -20),
    ],
)
def test_decoding_identifies_variable_by_units_and_name(climate_project, name, attributes, values, expected_mean):
    climate_project.write_grid(make_grid(*values), name=name, attributes=attributes)
    assert climate_project.compute_means(variable=name) == approx([expected_mean], abs=1e-5)


@pytest.mark.parametrize("units", ["degrees C", "degree_C", "°C", "degF", "%", "W m-2"])
def test_decoding_minus_99_is_masked_for_each_unit_spelling(climate_project, units):
    climate_project.write_grid(make_grid(-99, 0, 120), attributes={"units": units})
    assert climate_project.compute_means() == approx([60])


@pytest.mark.parametrize("default_fill_value", [9.969209968386869e36, -3.4028235e38])
@pytest.mark.parametrize("nodata", [-5, [-5, -3.40282e38]])
def test_decoding_nodata_option_still_masks_default_fill_values(climate_project, default_fill_value, nodata):
    climate_project.write_grid(make_grid(-5, default_fill_value, 280))
    assert climate_project.compute_means(nodata=nodata) == [280]
