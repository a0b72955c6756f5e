"""Builds a choropleth map of the last date in a `zonal_statistics` result, for templates/map.svg."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import polars as pl
import shapely

from carrot.transform.climate.geometry import GeometryArray, GeometryTransformer
from carrot.transform.climate.options import ZonalOptions
from carrot.transform.climate.shape_reader import ShapeReader

# In SVG units. A screen shows about two units per pixel.
MAX_MAP_WIDTH, MAX_MAP_HEIGHT = 2000, 1300
SCALE_COLOURS = ("#fff3c4", "#fedd8a", "#fdbb57", "#f79339", "#e7682b", "#c5412b", "#962331", "#5e1230")
NO_VALUE_COLOUR = "#9aa5af"
# Only the ids of these geographies are shown. Any other id might identify a person.
PUBLIC_GEOGRAPHIES = ("zcta", "zip", "county", "state", "tract", "fips", "geoid", "country")


class MapArea(NamedTuple):
    """An area is drawn as one filled SVG path, with `label` as its tooltip."""

    path: str
    colour: str
    label: str


@dataclass(frozen=True)
class AreaMap:
    """A map has everything that its template needs, in SVG units."""

    caption: str
    width: int
    height: int
    areas: list[MapArea]
    # Each colour with its label, which is the lower edge of its bin.
    legend: list[tuple[str, str]]


def build_area_map(options: ZonalOptions, units: str) -> AreaMap | None:
    """Map the first value column of the result file. Return None if no area has a value."""
    column = options.get_output_columns(options.variable[0])[0]
    last_date, value_by_id = _read_last_values(options, column)
    area_ids, geometries = _read_geometries(options)
    values = np.array([value_by_id.get(area_id) for area_id in area_ids], float)
    if (is_missing := np.isnan(values)).all():
        return None
    geometries, width, height = _project_geometries(geometries, ~is_missing)
    bin_edges = np.linspace(np.nanmin(values), np.nanmax(values), len(SCALE_COLOURS) + 1)
    colours = np.where(is_missing, NO_VALUE_COLOUR, np.take(SCALE_COLOURS, bin_edges[1:-1].searchsorted(values)))

    areas, is_public = [], options.geography.lower() in PUBLIC_GEOGRAPHIES
    for area_id, path, colour, value in zip(area_ids, _format_paths(geometries), colours, values, strict=True):
        label = "no value" if np.isnan(value) else f"{value:g}"
        areas.append(MapArea(path, colour, f"{area_id}: {label}" if is_public else label))

    legend_colours = SCALE_COLOURS[:1] if bin_edges[0] == bin_edges[-1] else SCALE_COLOURS
    legend = [(colour, f"{edge:.5g}") for colour, edge in zip(legend_colours, bin_edges, strict=False)]
    if is_missing.any():
        legend.append((NO_VALUE_COLOUR, "no value"))
    subject = column + (f" in {units}" if units else "") + (f" on {last_date}" if last_date else "")
    return AreaMap(f"{subject}, from {bin_edges[0]:.5g} to {bin_edges[-1]:.5g}", width, height, areas, legend)


def _read_last_values(options: ZonalOptions, column: str) -> tuple[object, dict[str, float]]:
    """Return the last date on which `column` has values, or None if there are no dates, and those values by area id."""
    path = options.destination_file_path
    is_parquet = path.suffix.lower() == ".parquet"
    rows = pl.scan_parquet(path, glob=False) if is_parquet else pl.scan_csv(path, glob=False, infer_schema=False)
    rows, last_date = rows.drop_nulls(column), None
    if "date" in rows.collect_schema():
        last_date = rows.select(pl.max("date")).collect().item()
        rows = rows.filter(pl.col("date").eq_missing(last_date))
    return last_date, dict(rows.select(options.geography, pl.col(column).cast(float)).collect().rows())


def _read_geometries(options: ZonalOptions) -> tuple[list[str], GeometryArray]:
    """Return the ids and geometries, in degrees, of the non-empty areas. More areas are simplified more."""
    reader = ShapeReader(options)
    transformer = GeometryTransformer(reader.path, reader.crs)
    # The approximate width of one area in SVG units.
    resolution = max(MAX_MAP_WIDTH / np.sqrt(reader.feature_count), 20)
    area_ids, batches = [], []
    for batch_ids, wkb_values in reader.read_batches():
        geometries = transformer.transform_wkb(wkb_values)[0]
        has_area = shapely.area(geometries) > 0
        area_ids += np.array(batch_ids, object)[has_area].tolist()
        geometries = geometries[has_area]
        tolerances = np.sqrt(shapely.area(geometries)) / resolution
        simplified = shapely.simplify(geometries, tolerances, preserve_topology=False)
        batches.append(np.where(shapely.is_empty(simplified), shapely.envelope(geometries), simplified))
    return area_ids, np.concatenate(batches)


def _project_geometries(geometries: GeometryArray, visible_mask: np.ndarray) -> tuple[GeometryArray, int, int]:
    """Convert `geometries` from degrees to SVG units, and return them with the map's width and height.

    The projection is equirectangular, and is fitted to the geometries in `visible_mask`. If the map is narrower when
    it crosses the antimeridian, longitudes are taken from 0 to 360.
    """
    longitudes, latitudes = shapely.get_coordinates(geometries[visible_mask]).T
    if crosses_antimeridian := np.ptp(longitudes % 360) < min(np.ptp(longitudes) - 1, 270):
        longitudes = longitudes % 360
    west, longitude_span = longitudes.min(), np.ptp(longitudes)
    north, latitude_span = latitudes.max(), np.ptp(latitudes)
    # The length of a degree of longitude relative to a degree of latitude, at the centre of the map.
    aspect = np.cos(np.radians(north - latitude_span / 2))
    scale = min(MAX_MAP_WIDTH / (longitude_span * aspect), MAX_MAP_HEIGHT / latitude_span)

    def project_points(xs: np.ndarray, ys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return ((xs % 360 if crosses_antimeridian else xs) - west) * aspect * scale, (north - ys) * scale

    projected = shapely.transform(geometries, project_points, interleaved=False)
    return projected, max(round(longitude_span * aspect * scale), 1), max(round(latitude_span * scale), 1)


def _format_paths(geometries: GeometryArray) -> list[str]:
    """Return the SVG path data of each geometry. It uses relative integer offsets, which keep the file small."""
    polygons, geometry_indices = shapely.get_parts(geometries, return_index=True)
    rings, polygon_indices = shapely.get_rings(polygons, return_index=True)
    points, ring_indices = shapely.get_coordinates(rings, return_index=True)
    points = points.round().astype(int)
    ring_starts = np.flatnonzero(np.diff(ring_indices, prepend=-1))
    paths = [""] * len(geometries)
    for geometry_index, ring in zip(geometry_indices[polygon_indices], np.split(points, ring_starts[1:]), strict=True):
        offsets = " ".join(f"{dx} {dy}" for dx, dy in np.diff(ring[:-1], axis=0).tolist() if dx or dy)
        paths[geometry_index] += f"M{ring[0, 0]} {ring[0, 1]}l{offsets or '0 0'}z"
    return paths
