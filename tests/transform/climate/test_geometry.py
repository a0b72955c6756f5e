"""`zonal_statistics`: shape formats, coordinate systems, and the coverage of grid cells by polygons."""

import zipfile

import geopandas
import netCDF4
import numpy as np
import pytest
import shapely
from hypothesis import example, given, settings
from hypothesis import strategies as st
from pyproj import CRS
from pytest import approx

from tests.support.climate_project import ClimateProject, compute_reference_mean

THREE_COLUMN_GRID = np.array([[[1.0, 3.0, 8.0]] * 3])
GLOBAL_GRID = np.arange(360.0)[None, None].repeat(2, axis=1)


@settings(max_examples=25)
@given(st.integers(0, 2**32), st.permutations(["time", "lat", "lon"]), st.tuples(*[st.booleans()] * 4))
@example(seed=134, order=["time", "lat", "lon"], layout_flags=(True, False, True, True))
def test_zonal_statistics_any_grid_layout_matches_shapely(tmp_path_factory, seed, order, layout_flags):
    is_north_first, is_east_first, uses_0_to_360, is_uneven = layout_flags
    rng, project = np.random.default_rng(seed), ClimateProject(tmp_path_factory.mktemp("climate"))
    west, south = rng.uniform(-170, 170), rng.uniform(-70, 70)
    lon, lat = (
        start + np.cumsum(rng.uniform(0.04, 0.16, size) if is_uneven else [0.1] * size)
        for start, size in ((west, 9), (south, 7))
    )
    x_edges, y_edges = (
        np.convolve(np.pad(centers, 1, "reflect", reflect_type="odd"), [0.5] * 2, "valid") for centers in (lon, lat)
    )
    values = rng.uniform(280, 290, (3, 7, 9))
    values[rng.random(values.shape) < 0.2] = np.nan
    corners = rng.uniform([west - 0.1, south - 0.1], [west + 1, south + 0.8], (6, 8, 2))
    hulls = shapely.convex_hull(shapely.multipoints(corners))
    polygons = [*hulls[:3], *shapely.difference(hulls[:3], hulls[3:])]
    polygons = [polygon for polygon in polygons if polygon.area > 1e-3]
    rows = slice(None, None, -1 if is_north_first else 1)
    columns = slice(None, None, -1 if is_east_first else 1)
    storage = {"chunksizes": list(rng.integers(1, 4, 3))}
    stored_longitudes = (lon % 360 if uses_0_to_360 else lon)[columns]
    project.write_grid(values[:, rows, columns], lat=lat[rows], lon=stored_longitudes, order=order, storage=storage)
    project.write_shapes({str(index): polygon for index, polygon in enumerate(polygons)})
    expected = [compute_reference_mean(day, polygon, x_edges, y_edges) for day in values for polygon in polygons]
    # The reference has no coverage threshold: any overlap with the grid gives a mean.
    assert project.compute_means(min_coverage=0) == approx(expected, abs=0.01)


def test_coverage_weights_cells_by_spherical_area(climate_project):
    climate_project.write_grid([[[0.0, 0.0], [1.0, 1.0]]], lat=[15.0, 45.0])
    climate_project.write_shapes({"a": (0, 0, 1, 60)})
    assert climate_project.compute_means() == approx([1 - 0.5 / np.sin(np.radians(60))])


def test_coverage_handles_holes_multipolygons_and_invalid_rings(climate_project):
    climate_project.write_grid(THREE_COLUMN_GRID, lat=[-1.0, 0.0, 1.0])
    ring = shapely.box(0, -0.5, 3, 0.5).difference(shapely.box(1.1, -0.25, 1.9, 0.25))
    parts = shapely.MultiPolygon([shapely.box(0, 0, 1, 0.5), shapely.box(2, 0, 3, 0.5)])
    bowtie = shapely.Polygon([(0, -0.5), (2, 0.5), (2, -0.5), (0, 0.5)])
    mixed = shapely.GeometryCollection([shapely.box(2, 0, 3, 0.5), shapely.Point(0.5, 0)])
    polygon_3d = shapely.force_3d(shapely.box(1, 0, 2, 0.5), 30)
    climate_project.write_shapes(
        {"ring": ring, "parts": parts, "bow": bowtie, "mixed": mixed, "z": polygon_3d, "no": None}
    )
    assert climate_project.compute_means() == approx([10.8 / 2.6, 4.5, 2, 8, 3, None])
    assert "invalid shapes that were repaired" in climate_project.warnings
    assert "1 of 6 areas have no value" in climate_project.warnings


@pytest.mark.parametrize("batch_size", [1, 500])
def test_shapes_with_same_id_are_merged(climate_project, monkeypatch, batch_size):
    monkeypatch.setattr("carrot.transform.climate.shape_reader.SHAPES_PER_BATCH", batch_size)
    climate_project.write_grid(THREE_COLUMN_GRID)
    climate_project.write_shapes([("a", (0, 0, 2, 1)), ("a", (1, 0, 3, 1)), ("b", (0, 0, 1, 1))] * 2)
    assert climate_project.run_zonal(statistics="sum,coverage")[:, 1:].rows() == [("a", 12, 1), ("b", 1, 1)]
    assert "its 6 shapes have 2 ids" in climate_project.warnings
    climate_project.write_grid(THREE_COLUMN_GRID)
    climate_project.write_shapes([("a", (0, 0, 1, 1)), ("b", (1, 0, 2, 1)), ("a", (2, 0, 3, 1))])
    assert climate_project.run_zonal()[:, 1:].rows() == [("a", approx(4.5)), ("b", approx(3))]


@pytest.mark.parametrize("west", [-180, 0])
def test_coverage_across_antimeridian_is_equal_for_each_representation(climate_project, west):
    climate_project.write_grid(np.roll(GLOBAL_GRID, -west, axis=2), lon=np.arange(360) + 0.5 + west)
    split = shapely.MultiPolygon([shapely.box(179, 0, 180, 1), shapely.box(-180, 0, -179, 1)])
    wrapping = shapely.Polygon([(179, 0), (-179, 0), (-179, 1), (179, 1)])
    climate_project.write_shapes(
        {"split": split, "past": (179, 0, 181, 1), "stepping": wrapping, "all": (-180, 0, 180, 1)}
    )
    assert climate_project.compute_means() == approx([179.5] * 4)


def test_grid_duplicate_last_meridian_is_counted_once(climate_project):
    climate_project.write_grid(np.ones((1, 2, 361)), lon=np.arange(361.0))
    climate_project.write_shapes({"a": (-1, 0, 1, 1)})
    assert climate_project.compute_means(statistics="sum") == approx([2])


def test_grid_bounds_variable_defines_cell_edges(climate_project):
    with netCDF4.Dataset(
        climate_project.write_grid(THREE_COLUMN_GRID, other_attributes={"lon": {"bounds": "edges"}}), "a"
    ) as file:
        file.createDimension("ends", 2)
        file.createVariable("edges", "f8", ["lon", "ends"])[:] = [[0, 1.4], [1.4, 2], [2, 3]]
    climate_project.write_shapes({"a": (0.8, 0, 1.6, 1)})
    assert climate_project.compute_means() == approx([1.5])


def test_grid_projected_crs_accepts_shapes_in_degrees(climate_project):
    other_attributes = {"x": {"units": "km"}, "y": {"units": "km"}, "crs": CRS(5070).to_cf()}
    axes = {"time": [0], "y": [1505.0, 1515, 1525], "x": [5.0, 15, 25]}
    box = geopandas.GeoSeries([shapely.box(5e3, 1502e3, 25e3, 1518e3)], crs=5070)
    climate_project.write_shapes({"a": box.segmentize(500).to_crs(4326)[0]})
    climate_project.write_grid(
        THREE_COLUMN_GRID, attributes={"grid_mapping": "crs"}, other_attributes=other_attributes, **axes
    )
    assert climate_project.compute_means() == approx([3.75], abs=1e-3)
    climate_project.write_grid(THREE_COLUMN_GRID, other_attributes=other_attributes, **axes)
    assert "has no `grid_mapping`. Set `grid_crs`" in climate_project.run_for_error()
    assert climate_project.compute_means(grid_crs="EPSG:5070") == approx([3.75], abs=1e-3)


@pytest.mark.filterwarnings("ignore:'crs' was not provided")
def test_shapes_missing_crs_is_inferred_only_for_degrees(climate_project):
    climate_project.write_grid(THREE_COLUMN_GRID)
    climate_project.write_shapes({"a": (1, 0, 2, 1)}, "a.shp", crs=None)
    assert climate_project.compute_means(shapes="a.shp") == [3]
    climate_project.write_shapes({"a": (120_000, 10_000, 200_000, 90_000)}, "a.shp", crs=None)
    assert "a.shp has no CRS, and is not in longitudes" in climate_project.run_for_error(shapes="a.shp")
    assert climate_project.compute_means(shapes="a.shp", shapes_crs="EPSG:3857") == approx([3])


@pytest.mark.parametrize("directory_prefix", ["", "my shapes/"])
def test_shapefile_in_zip_archive_is_read(climate_project, directory_prefix):
    climate_project.write_grid(THREE_COLUMN_GRID)
    climate_project.write_shapes({"02818": (1, 0, 2, 1)}, "a.shp", field="ZCTA5CE20")
    with zipfile.ZipFile(climate_project.directory / "areas.zip", "w") as archive:
        for path in climate_project.directory.glob("a.*"):
            archive.write(path, directory_prefix + path.name)
    assert climate_project.run_zonal(shapes="areas.zip", geography="zcta").row(0)[1:] == ("02818", 3)


@pytest.mark.parametrize("crs", [4326, 3857])
def test_geoparquet_is_read_and_plain_parquet_fails(climate_project, crs):
    climate_project.write_grid(THREE_COLUMN_GRID)
    frame = geopandas.read_file(climate_project.write_shapes({"007": (1.1, 0, 1.9, 1)}))
    frame.to_crs(crs).to_parquet(climate_project.directory / "a.parquet")
    assert climate_project.run_zonal(shapes="a.parquet").row(0)[1:] == ("007", 3)
    climate_project.write("plain.parquet", (climate_project.directory / "out.parquet").read_bytes())
    assert "is not GeoParquet" in climate_project.run_for_error(shapes="plain.parquet")


def test_coverage_multiprocess_result_matches_single_process(climate_project, monkeypatch):
    climate_project.write_grid(THREE_COLUMN_GRID)
    boxes = {str(index): (index / 10, 0, index / 10 + 0.7, 1) for index in range(20)}
    climate_project.write_shapes(boxes)
    single_process_result = climate_project.run_zonal()
    monkeypatch.setattr("carrot.transform.climate.rasterization.MIN_BYTES_PER_PROCESS", 1)
    monkeypatch.setattr("carrot.transform.climate.shape_reader.SHAPES_PER_BATCH", 3)
    assert climate_project.run_zonal(id_field="id").equals(single_process_result)
    assert not climate_project.result["metadata"]["cached_weights"]
    climate_project.write_shapes(boxes | {"last": shapely.Point(1, 1)})
    assert "holds points or lines" in climate_project.run_for_error()


def test_centre_and_all_touched_strategies_weight_cells_equally(climate_project):
    climate_project.write_grid(THREE_COLUMN_GRID)
    climate_project.write_shapes({"a": (0.4, 0.1, 2.1, 0.9), "tiny": (0.1, 0.1, 0.2, 0.2), "edge": (1, 0, 2, 1)})
    assert climate_project.compute_means(strategy="centre") == [2, None, 3]
    assert "contain no centre of a cell" in climate_project.warnings
    assert climate_project.compute_means(strategy="all_touched") == [4, 1, 3]


@pytest.mark.parametrize(
    ("shapes", "params", "expected_message"),
    [
        ({"a": shapely.Point(1, 1)}, {}, "holds points or lines"),
        ({"a": (0, 0, 1, 1), None: (1, 0, 2, 1)}, {}, "shape 2 has no id"),
        ({"a": (0, 0, 1, 1)}, {"id_field": "idd"}, "has no field 'idd'. Correct `id_field`. Did you"),
        ({"a": (0, 0, 1, 1)}, {"geography": "tract"}, "has no default id field. Set `id_field`"),
        ({"a": (0, 0, 1, 1)}, {"layer": "roads"}, "has no layer 'roads'"),
        ({"a": (0, 0, 1, 1)}, {"shapes": "grid.nc"}, "grid.nc cannot be read as shapes"),
        ({"a": (0, 0, 1, 1)}, {"shapes": "none.shp"}, "none.shp does not exist"),
        ({"a": (0, 0, 1, 1)}, {"shapes_crs": "EPSG:1"}, "its CRS cannot be read"),
    ],
)
def test_shapes_invalid_input_fails_without_output(climate_project, shapes, params, expected_message):
    climate_project.write_grid(THREE_COLUMN_GRID)
    climate_project.write_shapes(shapes)
    assert expected_message in climate_project.run_for_error(**params)
    assert not (climate_project.directory / "out.parquet").exists()


@pytest.mark.parametrize("half_width", [10, 100])
def test_grid_sorted_subset_across_prime_meridian_has_no_cells_in_gap(climate_project, half_width):
    lon = np.r_[:half_width, 360 - half_width : 360] + 0.5
    climate_project.write_grid(np.tile(lon, (1, 2, 1)), lon=lon)
    climate_project.write_shapes({"astride": (-2, 0, 1, 1), "gap": (130, 0, 140, 1)})
    assert climate_project.compute_means() == approx([(358.5 + 359.5 + 0.5) / 3, None])


def test_grid_with_latitude_gap_fails(climate_project):
    climate_project.write_shapes({"astride": (-2, 0, 1, 1), "gap": (130, 0, 140, 1)})
    climate_project.write_grid(np.ones((1, 4, 2)), lat=[0.0, 1, 50, 51])
    assert "with no gap" in climate_project.run_for_error()


def test_coverage_polygon_around_pole_includes_pole(climate_project):
    lat = np.r_[np.arange(60.7, 89.5, 1.0), 89.3]
    climate_project.write_grid(np.tile(np.arange(30.0)[:, None], (1, 1, 360)), lat=lat, lon=np.arange(360) + 0.5)
    cap = shapely.Point(0, 0).buffer(500_000, 64)
    climate_project.write_shapes({"cap": cap, "ring": cap.difference(shapely.Point(0, 0).buffer(200_000))}, crs=3413)
    assert climate_project.compute_means(statistics="max") == [29, 27]


def test_grid_false_easting_uses_coordinate_units(climate_project):
    mapping = {"grid_mapping_name": "transverse_mercator", "longitude_of_central_meridian": 9.0}
    mapping |= {"scale_factor_at_central_meridian": 1.0, "latitude_of_projection_origin": 50.0}
    other_attributes = {"x": {"units": "km"}, "y": {"units": "km"}, "crs": mapping | {"false_easting": 500.0}}
    axes = {"time": [0], "y": [-50.0, 0, 50], "x": [450.0, 500, 550]}
    climate_project.write_grid(
        THREE_COLUMN_GRID, attributes={"grid_mapping": "crs"}, other_attributes=other_attributes, **axes
    )
    climate_project.write_shapes({"a": (8.9, 49.9, 9.1, 50.1)})
    assert climate_project.compute_means() == [3]


@pytest.fixture
def numeric_id_project(climate_project):
    climate_project.write_grid(THREE_COLUMN_GRID)
    fields = {"STATEFP10": [1, 11], "COUNTYFP10": [11, 1], "ward": [1, 2]}
    frame = geopandas.GeoDataFrame(fields, geometry=[shapely.box(0, 0, 1, 1)] * 2, crs=4326)
    frame.to_file(climate_project.directory / "shapes.gpkg")
    return climate_project


@pytest.mark.parametrize("params", [{"geography": "county"}, {"id_field": "STATEFP10+COUNTYFP10"}])
def test_joined_id_numeric_census_fields_are_zero_padded(numeric_id_project, params):
    assert numeric_id_project.run_zonal(**params)[:, 1].to_list() == ["01011", "11001"]


def test_joined_id_numeric_field_of_unknown_width_fails(numeric_id_project):
    assert "joined ids could collide" in numeric_id_project.run_for_error(id_field="STATEFP10+ward")


def test_shapefile_without_cpg_decodes_cp1252_ids(climate_project):
    climate_project.write_grid(THREE_COLUMN_GRID)
    climate_project.write_shapes({"Doña Ana": (0, 0, 1, 1)}, "a.shp", encoding="cp1252")
    (climate_project.directory / "a.cpg").unlink()
    assert climate_project.run_zonal(shapes="a.shp")["id"].to_list() == ["Doña Ana"]


def test_geojson_feature_id_is_used_as_area_id(climate_project):
    climate_project.write_grid(THREE_COLUMN_GRID)
    geometry_json = shapely.to_geojson(shapely.box(0, 0, 1, 1))
    climate_project.write("a.geojson", f'{{"type": "Feature", "id": 44, "geometry": {geometry_json}}}')
    assert climate_project.run_zonal(shapes="a.geojson", id_field="id")["id"].to_list() == ["44"]
