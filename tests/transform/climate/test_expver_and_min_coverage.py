"""`zonal_statistics`: ERA5's `expver` dimension, `min_coverage`, and the fallback to area weights."""

import numpy as np
import pytest

SINGLE_CELL_SHAPES = {"west": (0, 0, 1, 1), "east": (1, 1, 2, 2)}


def write_era5_grid(climate_project, fill_value, dtype, version_order=(1, 5), **options):
    """Write a grid where day 1 is final, day 3 is preliminary, and day 2 has both versions in one cell."""
    slices = {
        1: [[[271, 272], [273, 274]], [[275, fill_value], [fill_value, fill_value]], np.full((2, 2), fill_value)],
        5: [np.full((2, 2), fill_value), [[281, 282], [283, 284]], [[291, 292], [293, fill_value]]],
    }
    values = np.stack([slices[version] for version in version_order], axis=1).astype(dtype)
    axes = {"time": [0, 1, 2], "expver": version_order, "lat": [0.5, 1.5], "lon": [0.5, 1.5]}
    climate_project.write_grid(values, **axes, **options)
    climate_project.write_shapes(SINGLE_CELL_SHAPES)


@pytest.mark.parametrize(
    ("fill_value", "dtype", "options"),
    [
        (np.nan, "f4", {}),
        (np.nan, "f4", {"version_order": (5, 1)}),
        (np.nan, "f4", {"order": ["expver", "lon", "lat", "time"]}),
        (-32767, "i2", {"attributes": {"_FillValue": -32767}, "file_format": "NETCDF3_64BIT_DATA"}),
        (-9999, "f4", {"attributes": {"units": "K"}}),
    ],
)
def test_zonal_statistics_expver_dimension_prefers_final_version(climate_project, fill_value, dtype, options):
    write_era5_grid(climate_project, fill_value, dtype, **options)
    assert climate_project.compute_means() == [271, 274, 275, 284, 291, None]


def test_zonal_statistics_expver_dimension_honors_dates(climate_project):
    write_era5_grid(climate_project, np.nan, "f4")
    assert climate_project.compute_means(dates=["2019-01-01", "2019-01-03"]) == [271, 274, 291, None]


@pytest.fixture
def partial_coverage_project(climate_project):
    climate_project.write_grid(np.full((2, 2), 7.0))
    climate_project.write_shapes(
        {
            "inside": (0, 0, 1, 1),
            "half": (1.5, 0, 2.5, 1),
            "one_percent": (1.99, 0, 2.99, 1),
            "sliver": (1.995, 0, 2.995, 1),
            "outside": (5, 0, 6, 1),
        }
    )
    return climate_project


@pytest.mark.parametrize(
    ("params", "expected_means", "expected_count"),
    [
        ({}, [7, 7, 7, None, None], 1),
        ({"strategy": "all_touched"}, [7, 7, 7, None, None], 1),
        ({"min_coverage": 0}, [7, 7, 7, 7, None], 0),
        ({"min_coverage": 0.5}, [7, 7, None, None, None], 2),
        ({"min_coverage": 1}, [7, None, None, None, None], 3),
    ],
)
def test_zonal_statistics_area_below_min_coverage_is_null_and_counted(
    partial_coverage_project, params, expected_means, expected_count
):
    assert partial_coverage_project.compute_means(**params) == expected_means
    metadata = partial_coverage_project.result["metadata"]
    assert metadata["low_coverage_areas"] == expected_count
    assert metadata["empty_areas"] == expected_count + 1
    assert ("`min_coverage`" in partial_coverage_project.warnings) == bool(expected_count)


def test_zonal_statistics_area_below_min_coverage_reports_only_coverage(partial_coverage_project):
    result = partial_coverage_project.run_zonal(statistics="mean, min, max, sum, coverage")
    assert result.row(3) == ("sliver", None, None, None, None, 0.005)


def test_zonal_statistics_day_with_zero_weights_is_counted_as_unweighted(climate_project):
    climate_project.write_grid([[[10, 20], [0, 0]], [[np.nan, 30], [0, 0]], [[np.nan, np.nan], [0, 0]]])
    climate_project.write_grid([[5.0, 0], [0, 0]], "people.nc")
    climate_project.write_shapes({"a": (0, 0, 2, 1)})
    assert climate_project.compute_means(weights="people.nc") == [10, 30, None]
    assert climate_project.result["metadata"]["unweighted_means"] == 1
    assert "weighted by area" in climate_project.warnings
