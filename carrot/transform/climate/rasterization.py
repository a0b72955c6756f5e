"""Computes the fraction of each grid cell that each zone covers, with exactextract."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import shapely
from exactextract import exact_extract
from exactextract.feature import FeatureSource, JSONFeature
from exactextract.raster import NumPyRasterSource

from carrot.engine.concurrency import get_worker_count, map_in_processes
from carrot.errors import InputError
from carrot.transform.climate.geometry import GeometryArray, GeometryTransformer, WkbArray, shift_longitudes
from carrot.transform.climate.grid_axes import CellCoverage, FloatArray, GridAxis, GridCells

# Worker processes import this module, and need neither the engine nor GeoPandas.
if TYPE_CHECKING:
    from carrot.engine.context import Context
    from carrot.transform.climate.shape_reader import ShapeBatch, ShapeReader

# A smaller fraction of a cell is rounding error, along an edge that the cell and the polygon share.
MIN_CELL_FRACTION = 1e-6
# Fewer bytes of shapes take less time to rasterize than a process takes to start.
MIN_BYTES_PER_PROCESS = 30_000_000


def compute_coverage(
    shapes: ShapeReader, cells: GridCells, strategy: str, byte_count: int, context: Context
) -> CellCoverage:
    """Rasterize `shapes` in batches, in as many processes as their `byte_count` justifies.

    Raises:
        InputError: No shape overlaps the grid.
    """
    transformer = GeometryTransformer(shapes.path, shapes.crs, cells.crs)
    rasterize = partial(_rasterize_batch, transformer, cells, strategy)
    process_count = min(get_worker_count(), byte_count // MIN_BYTES_PER_PROCESS)
    batches = []
    with (
        context.track_progress("Covering", shapes.feature_count) as advance,
        closing(map_in_processes(rasterize, shapes.read_batches(), process_count)) as results,
    ):
        for batch in results:
            batches.append(batch)
            advance(len(batch.zone_ids))
    # Shapes of one zone may overlap, so a zone that spans several batches is rasterized again as their union.
    batch_count_by_id = Counter(zone_id for batch in batches for zone_id in batch.zone_ids.tolist())
    if split_ids := {zone_id for zone_id, count in batch_count_by_id.items() if count > 1}:
        batches.append(rasterize(shapes.read_zones(split_ids))._replace(repaired_count=0, shape_count=0))
    if not any(len(batch.fractions) for batch in batches):
        raise _make_no_overlap_error(shapes, transformer, cells)
    return _merge_batches(batches)


def _merge_batches(batches: list[CellCoverage]) -> CellCoverage:
    """Number the zones in order of first appearance, and take each zone from the last batch that has it."""
    last_batch_by_id = {zone_id: batch for batch in batches for zone_id in batch.zone_ids.tolist()}
    index_by_id = {zone_id: index for index, zone_id in enumerate(last_batch_by_id)}
    inside_fractions, entries = np.zeros(len(index_by_id)), []
    for batch in batches:
        zone_ids = batch.zone_ids.tolist()
        zones = np.array([index_by_id[zone_id] for zone_id in zone_ids], np.int32)
        inside_fractions[zones] = batch.inside_fractions
        is_last = np.array([last_batch_by_id[zone_id] is batch for zone_id in zone_ids], bool)
        is_used = is_last[batch.zone_indices] & (batch.fractions > 0)
        entries.append((zones[batch.zone_indices[is_used]], batch.cell_indices[is_used], batch.fractions[is_used]))
    zones, cell_indices, fractions = map(np.concatenate, zip(*entries, strict=True))
    counts = sum(batch.repaired_count for batch in batches), sum(batch.shape_count for batch in batches)
    return CellCoverage(np.array(list(index_by_id)), inside_fractions, zones, cell_indices, fractions, *counts)


def _rasterize_batch(
    transformer: GeometryTransformer, cells: GridCells, strategy: str, batch: ShapeBatch
) -> CellCoverage:
    """Return the coverage of one batch. It also lists the overlapped cells to which `strategy` gives no weight."""
    ids, wkb = batch
    shape_count = len(ids)
    geometries, is_unchanged, repaired_count = transformer.transform_wkb(wkb)
    wkb[~is_unchanged] = None
    if len(set(ids)) < len(ids):
        ids, geometries = _dissolve_by_id(ids, geometries)
        wkb = np.full(len(ids), None)
    # The empty arrays set the types if nothing overlaps.
    overlaps = [tuple(np.empty(0, dtype) for dtype in (int, int, np.float32, float))]
    overlaps += _compute_overlaps(cells, strategy, geometries, wkb)
    zones, cell_indices, weights, covered_areas = map(np.concatenate, zip(*overlaps, strict=True))
    areas = shapely.area(geometries)
    inside_fractions = np.bincount(zones, covered_areas, len(ids)) / np.where(areas > 0, areas, 1)
    inside_fractions[inside_fractions > 1 - 1e-4] = 1
    return CellCoverage(np.array(ids), inside_fractions, zones, cell_indices, weights, repaired_count, shape_count)


def _dissolve_by_id(ids: list[str], geometries: GeometryArray) -> tuple[list[str], GeometryArray]:
    groups = defaultdict(list)
    for zone_id, geometry in zip(ids, geometries, strict=True):
        groups[zone_id].append(geometry)
    unions = [shapely.union_all(group) if len(group) > 1 else group[0] for group in groups.values()]
    return list(groups), np.array(unions, object)


def _compute_overlaps(
    cells: GridCells, strategy: str, geometries: GeometryArray, wkb: WkbArray
) -> Iterator[tuple[Any, ...]]:
    """Yield arrays of geometry index, cell index, weight and shared area, for each longitude shift that overlaps."""
    x, y = cells.x, cells.y
    west, south, east, north = shapely.bounds(geometries).T
    for shift in (0, 360, -360) if cells.is_geographic else (0,):
        overlaps_x = (east + shift > x.edges[0]) & (west + shift < x.edges[-1])
        indices = np.flatnonzero(overlaps_x & (north > y.edges[0]) & (south < y.edges[-1]))
        if not len(indices):
            continue
        shapes, shape_wkb = geometries[indices], wkb[indices]
        if shift:
            shapes, shape_wkb = shift_longitudes(shapes, shift), np.full(len(shapes), None)
        zones, rows, columns, fractions = _extract_fractions(x, y, shapes, shape_wkb)
        weights = fractions * (fractions > MIN_CELL_FRACTION * np.bincount(zones, fractions).clip(max=1)[zones])
        if strategy == "all_touched":
            weights = weights > 0
        elif strategy == "centre":
            shapely.prepare(shapes)
            weights = shapely.contains_xy(shapes[zones], x.centres[columns], y.centres[rows])
        shared_areas = fractions * y.widths[rows] * x.widths[columns]
        yield indices[zones], cells.to_cell_indices(rows, columns), weights.astype(np.float32), shared_areas


def _extract_fractions(x: GridAxis, y: GridAxis, geometries: GeometryArray, wkb: WkbArray) -> tuple[Any, ...]:
    """Return arrays of geometry index, sorted row, sorted column and covered fraction.

    Args:
        wkb: The WKB of each geometry, or None where it must be serialized again.
    """
    extent = (x.edges[0], y.edges[0], x.edges[-1], y.edges[-1])
    if not (x.is_uniform and y.is_uniform):
        # exactextract needs uniform cells, so the grid becomes unit squares and the polygons are warped to match.
        cell_width = min(np.quantile(axis.widths, 0.25) for axis in (x, y))
        max_lengths = np.minimum(cell_width / 8, shapely.length(geometries) / 200).clip(1e-12)
        geometries = shapely.transform(
            shapely.segmentize(geometries, max_lengths),
            lambda points: np.column_stack([_to_cell_units(x, points[:, 0]), _to_cell_units(y, points[:, 1])]),
        )
        extent, wkb = (0, 0, x.size, y.size), np.full(len(geometries), None)
    is_missing = np.array([value is None for value in wkb])
    wkb[is_missing] = shapely.to_wkb(geometries[is_missing], output_dimension=2)
    raster = NumPyRasterSource(np.broadcast_to(np.int8(0), (y.size, x.size)), *extent)
    results = [item["properties"] for item in exact_extract(raster, WkbFeatureSource(wkb), ["cell_id", "coverage"])]
    cell_ids, fractions = (np.concatenate([result[key] for result in results]) for key in ("cell_id", "coverage"))
    geometry_indices = np.arange(len(results)).repeat([len(result["cell_id"]) for result in results])
    rows, columns = np.divmod(cell_ids.astype(np.int64), x.size)
    # exactextract numbers the rows from the north.
    return geometry_indices, y.size - 1 - rows, columns, fractions


def _to_cell_units(axis: GridAxis, coordinates: FloatArray) -> FloatArray:
    """Convert `coordinates` to fractional sorted indices, extrapolating from the outer cells."""
    indices = (axis.edges.searchsorted(coordinates) - 1).clip(0, axis.size - 1)
    return indices + (coordinates - axis.edges[indices]) / axis.widths[indices]


def _make_no_overlap_error(shapes: ShapeReader, transformer: GeometryTransformer, cells: GridCells) -> InputError:
    envelopes = [shapely.envelope(transformer.transform_wkb(wkb).geometries) for _, wkb in shapes.read_batches()]
    corners = shapely.get_coordinates(np.concatenate([np.empty(0, object), *envelopes]))
    if not len(corners):
        return InputError(
            f"{shapes.path} holds no polygon that the grid's CRS can represent. Check the file and its CRS."
        )
    shape_extent, grid_extent = (
        f"x {xs.min():g} to {xs.max():g} and y {ys.min():g} to {ys.max():g}"
        for xs, ys in (corners.T, (cells.x.edges, cells.y.edges))
    )
    return InputError(
        f"no shape of {shapes.path} overlaps the grid. They span {shape_extent}, and the grid {grid_extent}. Check "
        "that both cover the same region and that x and y are not swapped, or set `shapes_crs`."
    )


class WkbFeatureSource(FeatureSource):  # type: ignore[misc]
    """Gives exactextract WKB. Its own source for GeoPandas goes through JSON, which is far slower."""

    def __init__(self, wkb: WkbArray) -> None:
        super().__init__()
        self._wkb = wkb

    def count(self) -> int:
        return len(self._wkb)

    def __iter__(self) -> Iterator[WkbFeature]:
        return map(WkbFeature, self._wkb)

    def srs_wkt(self) -> None:
        return None


class WkbFeature(JSONFeature):  # type: ignore[misc]
    """One geometry of a `WkbFeatureSource`."""

    def __init__(self, wkb: bytes) -> None:
        super().__init__()
        self._wkb = wkb

    def geometry(self) -> bytes:
        return self._wkb
