"""Generate a seeded year of data on gridMET's grid, and areas that match US ZCTAs in count and detail."""

from pathlib import Path
from typing import Any

import geopandas
import netCDF4
import numpy as np
import shapely

LONGITUDES = -124.766666666 + np.arange(1386) / 24
LATITUDES = 49.4 - np.arange(585) / 24
CHUNK_SHAPE, FILL_VALUE = (61, 98, 231), 32767
AREA_COUNT, VERTICES_PER_AREA = 33_000, 1000
# About 60% of the grid, as in gridMET.
LAND = shapely.Polygon(
    [(-124, 49), (-90, 49), (-82, 42), (-68, 47), (-81, 31), (-80, 25.5), (-85, 30), (-97, 27), (-120, 34)]
)


def write_year(path: Path) -> None:
    generator, (xs, ys) = np.random.default_rng(1), np.meshgrid(LONGITUDES, LATITUDES)
    is_land = shapely.contains_xy(LAND.buffer(0.05), xs, ys)
    terrain = 320 - 0.8 * ys + 2 * np.sin(3 * xs) * np.cos(5 * ys)
    with netCDF4.Dataset(path, "w") as file:
        for name, points, units in (
            ("day", 43464.0 + np.arange(365), "days since 1900-01-01 00:00:00"),
            ("lat", LATITUDES, "degrees_north"),
            ("lon", LONGITUDES, "degrees_east"),
        ):
            file.createDimension(name, len(points))
            axis = file.createVariable(name, "f8", [name])
            axis[:], axis.units = points, units
        storage: dict[str, Any] = {"zlib": True, "chunksizes": CHUNK_SHAPE, "fill_value": FILL_VALUE}
        band = file.createVariable("air_temperature", "u2", ["day", "lat", "lon"], **storage)
        band.setncatts({"standard_name": "tmmx", "units": "K", "scale_factor": 0.1, "add_offset": 220.0})
        band.set_auto_maskandscale(False)
        for start in range(0, 365, CHUNK_SHAPE[0]):
            slab = []
            for day in range(start, min(start + CHUNK_SHAPE[0], 365)):
                weather = 4 * np.sin(xs / 3 + day) * np.cos(ys / 2 - day) - 12 * np.cos(day / 58)
                kelvins = terrain + weather + generator.normal(0, 0.25, xs.shape)
                slab.append(np.where(is_land, (kelvins - 220) * 10, FILL_VALUE).astype("u2"))
            band[start : start + len(slab)] = np.array(slab)


def write_areas(path: Path) -> None:
    """Write a shapefile of Voronoi polygons. Half are in dense clusters, where many are smaller than a grid cell."""
    generator = np.random.default_rng(2)
    uniform_points = generator.uniform((-125, 25), (-67, 49), (2 * AREA_COUNT, 2))
    uniform_points = uniform_points[shapely.contains_xy(LAND, *uniform_points.T)]
    cluster_centres = uniform_points[generator.integers(0, 120, AREA_COUNT)]
    clustered_points = cluster_centres + generator.normal(0, 0.15, (AREA_COUNT, 2))
    clustered_points = clustered_points[shapely.contains_xy(LAND, *clustered_points.T)][: AREA_COUNT // 2]
    seeds = generator.permutation(
        np.concatenate([clustered_points, uniform_points[: AREA_COUNT - len(clustered_points)]])
    )
    cells = shapely.voronoi_polygons(shapely.multipoints(seeds), extend_to=LAND, ordered=True)
    areas = shapely.intersection(shapely.get_parts(cells), LAND)
    areas = shapely.segmentize(areas, shapely.length(areas) / VERTICES_PER_AREA)
    areas = shapely.transform(areas, lambda points: points + np.sin(points[:, ::-1] * 200) / 500)
    ids = [f"{index:05}" for index in range(601, 601 + AREA_COUNT)]
    geopandas.GeoDataFrame({"ZCTA5CE10": ids}, geometry=areas, crs="EPSG:4269").to_file(path)
