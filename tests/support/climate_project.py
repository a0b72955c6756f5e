"""Small NetCDF grids and polygon files, and a project that computes zonal statistics from them."""

import geopandas
import netCDF4
import numpy as np
import polars as pl
import shapely

from tests.support.asset_project import AssetProject, make_task_asset

COORDINATES = {
    "time": {"units": "days since 2019-01-01"},
    "lat": {"units": "degrees_north"},
    "lon": {"units": "degrees_east"},
}


def write_grid(
    path,
    values,
    *,
    name="t",
    order=None,
    attributes=None,
    other_attributes=None,
    storage=None,
    file_format="NETCDF4",
    **axes,
):
    """Write a NetCDF file with the variable `name`, and return `path`.

    `values` is indexed by time, latitude and longitude. By default the cells start at (0, 0) and are 1 degree wide.
    `axes` gives coordinates by axis name, and `order` the dimension order in the file.

    `attributes` holds the variable's attributes, and `other_attributes` those of other variables by name. `storage`
    is passed to `createVariable`. `file_format` is the NetCDF file format.
    """
    values, attributes, other_attributes = np.asarray(values), dict(attributes or {}), other_attributes or {}
    axis_names = list(axes) if axes.keys() - COORDINATES else list(COORDINATES)[-values.ndim :]
    path.parent.mkdir(parents=True, exist_ok=True)
    with netCDF4.Dataset(path, "w", format=file_format) as file:
        for axis, size in zip(axis_names, values.shape, strict=True):
            file.createDimension(axis, size)
            offset = 0.0 if axis == "time" else 0.5
            points = np.asarray(axes.get(axis, np.arange(size) + offset))
            coordinate = file.createVariable(axis, points.dtype, [axis])
            coordinate.setncatts(COORDINATES.get(axis, {}) | other_attributes.get(axis, {}))
            coordinate[:] = points
        for other_name in other_attributes.keys() - set(axis_names):
            file.createVariable(other_name, "i4").setncatts(other_attributes[other_name])
        order, fill_value = order or axis_names, attributes.pop("_FillValue", False)
        variable = file.createVariable(name, values.dtype, order, fill_value=fill_value, **storage or {})
        variable.set_auto_maskandscale(False)
        variable.setncatts(attributes)
        variable[...] = values.transpose([axis_names.index(axis) for axis in order])
    return path


def write_shapes(path, shapes, crs="EPSG:4326", field="id", **options):
    """Write a vector file, and return `path`. `shapes` maps ids to geometries or to `(west, south, east, north)`."""
    pairs = list(shapes.items() if isinstance(shapes, dict) else shapes)
    geometries = [shapely.box(*shape) if isinstance(shape, tuple) else shape for _, shape in pairs]
    frame = geopandas.GeoDataFrame({field: [shape_id for shape_id, _ in pairs]}, geometry=geometries, crs=crs)
    frame.to_file(path, **options)
    return path


def compute_reference_mean(values, polygon, x_edges, y_edges):
    """Return the area-weighted mean of `values` over `polygon`, by intersecting it with each cell, or None if empty."""

    def project_to_equal_area(shape):
        densified = shapely.segmentize(shape, (x_edges[1] - x_edges[0]) / 20)
        return shapely.transform(densified, lambda points: np.c_[points[:, 0], np.sin(np.radians(points[:, 1]))])

    west, south, east, north = polygon.bounds
    weighted_sum = total_area = 0
    for row in np.flatnonzero((y_edges[1:] > south) & (y_edges[:-1] < north)):
        for column in np.flatnonzero((x_edges[1:] > west) & (x_edges[:-1] < east)):
            cell = shapely.box(x_edges[column], y_edges[row], x_edges[column + 1], y_edges[row + 1])
            if not np.isnan(values[row, column]):
                area = project_to_equal_area(polygon.intersection(cell)).area
                weighted_sum, total_area = weighted_sum + area * values[row, column], total_area + area
    return weighted_sum / total_area if total_area > 1e-12 else None


class ClimateProject(AssetProject):
    """A project with one `zonal_statistics` asset, which reads grid.nc and shapes.gpkg by default."""

    def write_grid(self, values, file="grid.nc", **options):
        """Write a grid into the project with the module's `write_grid`."""
        return write_grid(self.directory / file, values, **options)

    def write_shapes(self, shapes, file="shapes.gpkg", **options):
        """Replace a vector file in the project with the module's `write_shapes`."""
        (self.directory / file).unlink(missing_ok=True)
        return write_shapes(self.directory / file, shapes, **options)

    def define_zonal(self, **params):
        """Write the config of the asset `zonal`, with `params` overriding its defaults. Return the project."""
        default_params = {"grid": "grid.nc", "variable": "t", "shapes": "shapes.gpkg"}
        default_params["destination_file_path"] = "out.parquet"
        overrides = {key: str(value) if hasattr(value, "stem") else value for key, value in params.items()}
        self.define_assets(make_task_asset("zonal", "zonal_statistics", default_params | overrides))
        return self

    def run_zonal(self, **params):
        """Define and build the asset, store its result in `self.result`, and return its output as a DataFrame."""
        self.result = self.define_zonal(**params).run_for_results("--force")["zonal"]
        return pl.read_parquet(self.directory / "out.parquet")

    def compute_means(self, **params):
        """Build the asset, and return the last column of its output."""
        return self.run_zonal(**params)[:, -1].to_list()

    def run_for_error(self, **params):
        """Define the asset, assert that it fails, and return stderr with whitespace collapsed."""
        return " ".join(self.define_zonal(**params).run_failing().split())

    @property
    def warnings(self):
        """The warnings of the last `run_zonal`, as one string."""
        return " ".join(self.result["warnings"])
