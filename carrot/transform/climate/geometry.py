"""Reprojects polygons to a grid's CRS and repairs them.

GeoPandas transforms the vertices. This module adds what it lacks: rings around a pole or across the antimeridian.
"""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import shapely
from numpy.typing import NDArray
from pyproj import CRS, Transformer
from pyproj.exceptions import ProjError
from shapely import GeometryType

from carrot.errors import InputError

type WkbArray = NDArray[np.object_]
type GeometryArray = NDArray[Any]

WGS84 = "EPSG:4326"
# About 5 metres. NAD83 and WGS 84 differ by less.
MAX_IGNORED_SHIFT_DEGREES = 5e-5
# A straight edge is a curve in another CRS, so a longer edge is subdivided before reprojection.
MAX_EDGE_METRES = 5000
METRES_PER_DEGREE = 111_000
POLYGONAL_TYPES = (GeometryType.POLYGON, GeometryType.MULTIPOLYGON, GeometryType.GEOMETRYCOLLECTION)


class TransformedShapes(NamedTuple):
    """Valid polygons in the target CRS."""

    geometries: GeometryArray
    # Whether each geometry still equals its input WKB, which can then be reused.
    is_unchanged: NDArray[np.bool_]
    repaired_count: int


class GeometryTransformer:
    """Converts the shapes of the file `path` from `crs` to `target_crs`. Both default to longitude and latitude."""

    def __init__(self, path: Path, crs: str | None, target_crs: str = "") -> None:
        self._path, self._has_crs = path, bool(crs)
        try:
            self._source_crs, self._target_crs = CRS(crs or WGS84), CRS(target_crs or WGS84)
            self._transformer = Transformer.from_crs(self._source_crs, self._target_crs, always_xy=True)
        except ProjError:
            raise InputError(f"{path}: its CRS cannot be read. Set `shapes_crs`, as in EPSG:5070.") from None

    def transform_wkb(self, wkb: WkbArray) -> TransformedShapes:
        """Parse, reproject and repair a batch of shapes. One that the target CRS cannot represent becomes None."""
        originals = shapely.from_wkb(wkb, on_invalid="fix")
        self._check_types_and_bounds(originals)
        geometries = self._reproject_geometries(originals) if self._needs_reprojection(originals) else originals.copy()
        if self._target_crs.is_geographic:
            for index in _find_wide_geometries(geometries):
                geometries[index] = _unwrap_antimeridian(geometries[index])
        is_invalid = ~(shapely.is_valid(geometries) | shapely.is_missing(geometries))
        is_invalid |= shapely.get_type_id(geometries) == GeometryType.GEOMETRYCOLLECTION
        geometries[is_invalid] = list(map(_repair_geometry, geometries[is_invalid]))
        is_unchanged = np.array([new is old for new, old in zip(geometries, originals, strict=True)], bool)
        is_unchanged &= ~shapely.has_z(originals) & ~shapely.has_m(originals)
        return TransformedShapes(geometries, is_unchanged, int(is_invalid.sum()))

    def _check_types_and_bounds(self, geometries: GeometryArray) -> None:
        geometries = geometries[~(shapely.is_missing(geometries) | shapely.is_empty(geometries))]
        if not np.isin(shapely.get_type_id(geometries), POLYGONAL_TYPES).all():
            raise InputError(f"{self._path} holds points or lines. Give polygons, such as buffers around them.")
        west, south, east, north = shapely.total_bounds(geometries) if len(geometries) else (0, 0, 0, 0)
        if self._source_crs.is_geographic and not (-361 < west <= east < 361 and -91 < south <= north < 91):
            detail = "has a geographic CRS, but" if self._has_crs else "has no CRS, and"
            raise InputError(
                f"{self._path} {detail} is not in longitudes and latitudes. Set `shapes_crs`, as in EPSG:5070."
            )

    def _needs_reprojection(self, geometries: GeometryArray) -> bool:
        """Return whether reprojection moves the bounding boxes. Equivalent CRSs often have different definitions."""
        corners = np.nan_to_num(shapely.bounds(geometries)).reshape(-1, 2)
        shifts = np.column_stack(self._transformer.transform(*corners.T)) - corners
        return not np.abs(shifts).max(initial=0) < MAX_IGNORED_SHIFT_DEGREES

    def _reproject_geometries(self, geometries: GeometryArray) -> GeometryArray:
        # The import takes 0.3 s in each worker process, and most shapes need no reprojection.
        from geopandas import GeoSeries

        crs = self._source_crs
        metres_per_unit = METRES_PER_DEGREE if crs.is_geographic else crs.axis_info[0].unit_conversion_factor
        series = GeoSeries(geometries, crs=crs).force_2d().segmentize(MAX_EDGE_METRES / metres_per_unit)
        geometries = np.array(series.to_crs(self._target_crs))
        # Many projections map the far side of the globe to infinity.
        geometries[~np.isfinite(shapely.bounds(geometries)).all(axis=1)] = None
        if self._target_crs.is_geographic:
            for index in _find_wide_geometries(geometries):
                geometries[index] = _close_polar_rings(geometries[index])
        return geometries


def shift_longitudes(geometries: Any, degrees: float) -> Any:
    """Return `geometries` moved east by `degrees`."""
    return shapely.transform(geometries, lambda points: points + np.array([degrees, 0]))


def _find_wide_geometries(geometries: GeometryArray) -> NDArray[np.intp]:
    """Return the indices of the geometries that span over 180 degrees of longitude."""
    west, _, east, _ = shapely.bounds(geometries).T
    return np.flatnonzero(east - west > 180)


def _close_polar_rings(geometry: Any) -> Any:
    """Close each ring around a pole through that pole, since reprojection turns it into a line around the globe."""

    def fill_ring(ring: Any) -> Any:
        xs, ys = shapely.get_coordinates(ring).T
        xs, pole = np.unwrap(xs, period=360), 90 * np.sign(ys.mean())
        pole_points = [(xs[-1], pole), (xs[0], pole)] if abs(xs[-1] - xs[0]) > 180 else []
        polygon = _repair_geometry(shapely.Polygon([*zip(xs, ys, strict=True), *pole_points]))
        copies = [shift_longitudes(polygon, degrees) for degrees in (-360, 0, 360)]
        return shapely.union_all(copies, grid_size=1e-9).intersection(shapely.box(-180, -90, 180, 90))

    filled_rings = [list(map(fill_ring, shapely.get_rings(part))) for part in shapely.get_parts(geometry)]
    polygons = [shell.difference(shapely.union_all(holes)) for shell, *holes in filter(None, filled_rings)]
    return shapely.union_all(polygons)


def _unwrap_antimeridian(geometry: Any) -> Any:
    """Make each ring that steps from 179 to -179 degrees continue to 181."""

    def unwrap_points(xs: NDArray[np.float64], ys: NDArray[np.float64]) -> tuple[Any, Any]:
        return np.where(xs < (xs.min() + xs.max()) / 2, xs + 360, xs), ys

    parts, has_crossing = shapely.get_parts(geometry), False
    for index, part in enumerate(parts):
        steps = np.abs(np.diff(shapely.get_coordinates(shapely.get_exterior_ring(part))[:, 0]))
        if ((steps > 270) & (steps < 360)).any():
            parts[index], has_crossing = shapely.transform(part, unwrap_points, interleaved=False), True
    return shapely.multipolygons(parts) if has_crossing else geometry


def _repair_geometry(geometry: Any) -> Any:
    """Return a valid geometry of only the polygons in `geometry`."""
    valid_geometry = shapely.make_valid(geometry, method="structure", keep_collapsed=False)
    parts = shapely.get_parts(shapely.get_parts(valid_geometry))
    return shapely.union_all(parts[shapely.get_type_id(parts) == GeometryType.POLYGON])
