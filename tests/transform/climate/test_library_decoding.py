"""Inputs for which the defaults of xarray or GeoPandas differ from carrot's documented behaviour."""

import json
import subprocess
import sys

import geopandas
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import shapely


@pytest.fixture(autouse=True)
def _write_inputs(climate_project):
    climate_project.write_grid([[[1.0, 3.0]] * 2])
    climate_project.write_shapes({"a": (0, 0, 2, 1)})


@pytest.mark.parametrize(
    ("dtype", "stored_values", "attributes", "expected"),
    [
        ("i2", [7, -2], {"_Unsigned": "true", "missing_value": -2}, 7),
        ("i2", [7, -2], {"_Unsigned": "true", "missing_value": 65534}, 7),
        ("i1", [-56, -2], {"_Unsigned": "true", "valid_range": np.array([0, -6], "i1")}, 200),
        ("u1", [255, 3], {"_Unsigned": "false"}, 1),
        ("i2", [7, 9], {"missing_value": 65543}, 8),
        ("i2", [7, 9], {"missing_value": 7.5}, 8),
        ("i2", [7, 9], {"missing_value": 7.0008}, 9),
        ("i2", [7, -32767], {}, 7),
        ("f4", [7, -3.4028235e38], {"missing_value": -3.4028235e38}, 7),
        ("f4", [7, 9], {"_FillValue": np.nan, "missing_value": "none", "valid_min": "low"}, 8),
    ],
)
def test_value_decoder_unusual_attributes_mask_only_empty_cells(
    climate_project, dtype, stored_values, attributes, expected
):
    climate_project.write_grid(np.array([[stored_values] * 2], dtype), attributes=attributes)
    assert climate_project.compute_means() == [expected]
    assert not climate_project.warnings


@pytest.mark.parametrize(
    ("times", "attributes"),
    [([0, np.nan], {}), ([0, 1], {"units": "days"}), ([0, 1], {"calendar": "lunar"})],
)
def test_time_axis_undecodable_times_fail(climate_project, times, attributes):
    climate_project.write_grid(np.ones((2, 2, 2)), time=times, other_attributes={"time": attributes})
    assert "the times of 'time' cannot be read" in climate_project.run_for_error()


def test_time_axis_packed_times_are_unpacked(climate_project):
    packing = {"scale_factor": 2.0, "add_offset": 10.0}
    climate_project.write_grid(np.ones((2, 2, 2)), time=[10, 12], other_attributes={"time": packing})
    assert climate_project.run_zonal()["date"].dt.day().to_list() == [11, 13]


def test_time_axis_capitalized_units_are_decoded(climate_project):
    climate_project.write_grid(
        np.ones((2, 2, 2)), time=[0, 1], other_attributes={"time": {"units": "Days Since 2020-03-05"}}
    )
    assert climate_project.run_zonal()["date"].dt.day().to_list() == [5, 6]


def test_time_axis_without_steps_fails(climate_project):
    climate_project.write_grid(np.ones((0, 2, 2)))
    assert "which has no day" in climate_project.run_for_error()


def test_geoparquet_id_stored_as_pandas_index_is_read(climate_project):
    frame = geopandas.GeoDataFrame({"id": ["007"]}, geometry=[shapely.box(1, 0, 2, 1)]).set_index("id")
    frame.to_parquet(climate_project.directory / "shapes.parquet", write_covering_bbox=True)
    assert climate_project.run_zonal(shapes="shapes.parquet").row(0)[1:] == ("007", 3)


@pytest.mark.parametrize("crs", ["not a CRS", {"type": "unknown"}])
def test_geoparquet_invalid_crs_is_overridden_by_shapes_crs(climate_project, crs):
    metadata = {"version": "1.0.0", "primary_column": "wkb", "columns": {"wkb": {"encoding": "WKB", "crs": crs}}}
    table = pa.table({"id": ["a"], "wkb": [shapely.box(1, 0, 2, 1).wkb]}, metadata={"geo": json.dumps(metadata)})
    pq.write_table(table, climate_project.directory / "shapes.parquet")
    assert "Set `shapes_crs`" in climate_project.run_for_error(shapes="shapes.parquet")
    assert climate_project.compute_means(shapes="shapes.parquet", shapes_crs="EPSG:4326") == [3]


def test_geoparquet_geoarrow_encoding_fails(climate_project):
    frame = geopandas.read_file(climate_project.directory / "shapes.gpkg")
    frame.to_parquet(climate_project.directory / "shapes.parquet", geometry_encoding="geoarrow")
    assert "is not GeoParquet with WKB" in climate_project.run_for_error(shapes="shapes.parquet")


def test_shapes_without_geometry_fail(climate_project):
    climate_project.write_shapes({"a": shapely.Polygon(), "b": None})
    assert "holds no polygon" in climate_project.run_for_error()


def test_zonal_statistics_cached_coverage_imports_no_geometry_library(climate_project):
    climate_project.run_zonal()
    command = [sys.executable, "-X", "importtime", "-m", "carrot", "etl", "--config", "config.yml", "run", "--force"]
    result = subprocess.run(command, cwd=climate_project.directory, capture_output=True, text=True, check=True)
    modules = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert modules & {"xarray", "geopandas", "pyogrio", "shapely", "dask"} == {"xarray"}
