"""The weight of each cell in each zone: cached coverage, population weights, and their sparse matrices."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import BadZipFile

import numpy as np
from numpy.typing import NDArray

from carrot import __version__
from carrot.config.reader_defaults import READER_VERSION
from carrot.engine.context import Context
from carrot.errors import InputError
from carrot.files import compute_digest, replace_atomically
from carrot.transform.climate.cf_decoding import (
    MAX_PLAUSIBLE_MAGNITUDE,
    ValueDecoder,
    get_text_attribute,
    is_common_fill_value,
)
from carrot.transform.climate.grid import (
    Grid,
    find_variable_name,
    list_gridded_variables,
    make_missing_variable_error,
    open_netcdf,
)
from carrot.transform.climate.grid_axes import (
    SPACING_TOLERANCE,
    CellCoverage,
    FloatArray,
    GridAxis,
    GridCells,
    IntegerArray,
)
from carrot.transform.climate.options import ZonalOptions

MAX_CACHED_COVERAGES = 8
# The names of the arrays in a cache file, in the order of the fields of `CellCoverage`.
STORED_ARRAY_NAMES = ("ids", "inside", "zones", "cells", "fractions", "repaired", "shapes")
DENSITY_UNIT_PATTERN = re.compile(r"(?i)m\^?-2|/\s*(sq\.? ?)?k?m|per\s+(sq|k?m|hect)|/\s*ha\b")
# If more of a zone's area is outside the population grid, too little of its population is known to use.
MAX_UNCOVERED_FRACTION = 0.01


class WeightEntries(NamedTuple):
    """A sparse matrix of zones by cells, in coordinate format."""

    zone_indices: IntegerArray
    cell_indices: IntegerArray
    weights: FloatArray

    def select_entries(self, mask: NDArray[np.bool_]) -> WeightEntries:
        """Return the entries for which `mask` is true."""
        return WeightEntries(self.zone_indices[mask], self.cell_indices[mask], self.weights[mask])


@dataclass(frozen=True)
class ZoneWeights:
    """The weights of all zones on one grid."""

    cells: GridCells
    zone_ids: list[str]
    # For each zone, the fraction of its area that is inside the grid's extent.
    inside_fractions: FloatArray
    is_below_min_coverage: NDArray[np.bool_]
    # "area", and if the options need them, "fraction" (for sums) and "population".
    entries_by_type: dict[str, WeightEntries]
    _strips_by_row_count: dict[int, list[GridStrip]] = field(default_factory=dict)

    @cached_property
    def zone_areas(self) -> FloatArray:
        """The sum of each zone's area weights."""
        entries = self.entries_by_type["area"]
        return np.bincount(entries.zone_indices, entries.weights, len(self.zone_ids)).astype(float)

    @cached_property
    def column_count(self) -> int:
        """The number of columns from the first cell that has a weight to the last."""
        cell_indices = np.concatenate([entries.cell_indices for entries in self.entries_by_type.values()])
        return int(np.ptp(cell_indices % self.cells.x.stored_size)) + 1 if len(cell_indices) else 1

    def get_strips(self, row_count: int) -> list[GridStrip]:
        """Return the weights split at each multiple of `row_count` rows, as a file's chunks are."""
        if row_count not in self._strips_by_row_count:
            self._strips_by_row_count[row_count] = list(self._split_weights(row_count * self.cells.x.stored_size))
        return self._strips_by_row_count[row_count]

    def _split_weights(self, cell_count: int) -> Iterator[GridStrip]:
        for start in range(0, self.cells.count, cell_count):
            entries_by_type = {
                name: entries.select_entries(
                    (entries.cell_indices >= start) & (entries.cell_indices < start + cell_count)
                )
                for name, entries in self.entries_by_type.items()
            }
            if any(len(entries.weights) for entries in entries_by_type.values()):
                yield GridStrip(self.cells, entries_by_type)


class GridStrip:
    """The weights within a range of the grid's rows. `rows` and `columns` are the window to read for them."""

    def __init__(self, cells: GridCells, entries_by_type: dict[str, WeightEntries]) -> None:
        self._cells, self._entries_by_type = cells, entries_by_type
        all_entries = entries_by_type.values()
        self.rows, self.columns = cells.get_window(np.concatenate([entries.cell_indices for entries in all_entries]))
        self.zone_indices = np.unique(np.concatenate([entries.zone_indices for entries in all_entries]))

    @cached_property
    def matrices(self) -> dict[str, Any]:
        """By weight type, a CSR matrix with a row for each of `zone_indices` and a column for each cell to read."""
        # The import takes 0.2 s. Here it overlaps with the first reads, which run on another thread.
        from scipy.sparse import csr_array

        column_count = self.columns.stop - self.columns.start
        shape = (len(self.zone_indices), (self.rows.stop - self.rows.start) * column_count)
        matrices = {}
        for weight_type, entries in self._entries_by_type.items():
            rows, columns = np.divmod(entries.cell_indices, self._cells.x.stored_size)
            window_indices = (rows - self.rows.start) * column_count + columns - self.columns.start
            coordinates = np.array([self.zone_indices.searchsorted(entries.zone_indices), window_indices], np.int32)
            matrices[weight_type] = csr_array((entries.weights, tuple(coordinates)), shape)
        return matrices


def load_or_compute_coverage(
    cells: GridCells, options: ZonalOptions, shape_paths: list[Path], context: Context
) -> tuple[CellCoverage, bool]:
    """Return the coverage of `cells` by the shapes, and whether it came from the cache in the state directory."""
    ledger = context.ledger
    shape_options = options.model_dump(include={"id_field", "geography", "strategy", "layer", "reader", "shapes_crs"})
    file_digests = list(map(ledger.get_file_digest, shape_paths))
    cache_key = compute_digest(__version__, READER_VERSION, cells.digest, file_digests, shape_options)
    path = ledger.create_subdirectory(ledger.directory / "weights") / f"{cache_key}.npz"
    with suppress(OSError, KeyError, ValueError, EOFError, BadZipFile), np.load(path) as arrays:
        coverage = CellCoverage(*(arrays[name] for name in STORED_ARRAY_NAMES))
        path.touch()
        return coverage, True
    # Only a cache miss loads GeoPandas, GDAL and exactextract.
    from carrot.transform.climate.rasterization import compute_coverage
    from carrot.transform.climate.shape_reader import ShapeReader

    byte_count = sum(shape_path.stat().st_size for shape_path in shape_paths)
    coverage = compute_coverage(ShapeReader(options), cells, options.strategy, byte_count, context)
    with replace_atomically(path) as file:
        np.savez(file, **dict[str, Any](zip(STORED_ARRAY_NAMES, coverage, strict=True)))
    for old_path in sorted(path.parent.glob("*.npz"), key=lambda entry: entry.stat().st_mtime)[:-MAX_CACHED_COVERAGES]:
        old_path.unlink()
    return coverage, False


def compute_population_weights(
    cells: GridCells, coverage: CellCoverage, options: ZonalOptions, get_coverage: Callable[[GridCells], CellCoverage]
) -> WeightEntries:
    """Return the population of each zone in each of `cells`.

    The population grid may have other cells. The edges of both grids then form a finer grid of subcells, each of which
    is within one cell of each grid. Its weight is the population density times the area that the zone covers of it.
    """
    path = options.weights
    assert path
    with open_netcdf(path) as file:
        grid = _find_population_grid(path, file, options)
        is_plain = grid.cells.is_geographic and cells.is_geographic and "DERIV" not in grid.cells.crs + cells.crs
        if grid.cells.crs != cells.crs and not is_plain:
            raise InputError(f"{path} is not in the CRS of the grid. Reproject it, for `weights`.")
        x_axis = _subdivide_axis(cells.x, cells.wrap_longitudes(grid.cells.x.edges))
        subcells = replace(cells, x=x_axis, y=_subdivide_axis(cells.y, grid.cells.y.edges))
        if subcells.count == cells.x.size * cells.y.size:
            subcells = cells
        else:
            coverage = get_coverage(subcells)
        zones, centres = coverage.zone_indices, subcells.get_centres(coverage.cell_indices)
        population_cells = grid.cells.locate_points(*centres)
        areas = coverage.fractions * subcells.compute_areas(coverage.cell_indices)
        uncovered_areas = np.bincount(zones, areas * (population_cells < 0))
        is_zone_uncovered = uncovered_areas > MAX_UNCOVERED_FRACTION * np.bincount(zones, areas)
        is_used = (population_cells >= 0) & ~is_zone_uncovered[zones]
        if not is_used.any():
            raise InputError(f"{path} covers no area of {options.shapes}. Correct `weights`.")
        densities = _read_densities(grid, population_cells[is_used])
    return WeightEntries(zones[is_used], cells.locate_points(*centres)[is_used], densities * areas[is_used])


def _find_population_grid(path: Path, file: Any, options: ZonalOptions) -> Grid:
    names = list_gridded_variables(file)
    if not options.weights_variable and len(names) != 1:
        raise InputError(f"{path} has several variables, or none. Set `weights_variable`.")
    if not (name := find_variable_name(file, options.weights_variable or names[0])):
        raise make_missing_variable_error(path, file, str(options.weights_variable))
    grid = Grid(path, file, name, options.grid_crs)
    if grid.time_coordinate is not None and grid.time_coordinate.size > 1:
        raise InputError(f"{path} has several time steps. Extract one into a separate file, for `weights`.")
    return grid


def _subdivide_axis(axis: GridAxis, new_edges: FloatArray) -> GridAxis:
    """Add those of `new_edges` that are within `axis`, except where they almost coincide with an existing edge."""
    new_edges = np.unique(new_edges[(new_edges > axis.edges[0]) & (new_edges < axis.edges[-1])].round(9))
    next_indices = axis.edges.searchsorted(new_edges)
    distances = np.minimum(axis.edges[next_indices] - new_edges, new_edges - axis.edges[next_indices - 1])
    edges = np.union1d(axis.edges, new_edges[distances > SPACING_TOLERANCE * axis.widths.min()])
    return GridAxis(edges, is_reversed=False, stored_size=len(edges) - 1)


def _read_densities(grid: Grid, cell_indices: IntegerArray) -> FloatArray:
    """Return the population per unit of area in each cell, with 0 for an empty cell."""
    decoder = ValueDecoder(grid.variable, (), grid.path)
    slab = decoder.coalesce_era5_versions(grid.read_slab(slice(0, 1), *grid.cells.get_window(cell_indices)))
    rows, columns = np.divmod(cell_indices, grid.cells.x.stored_size)
    numbers = slab[0, rows - rows.min(), columns - columns.min()]
    values = decoder.unpack_numbers(numbers)
    values[~decoder.detect_valid_numbers(numbers) | (values > MAX_PLAUSIBLE_MAGNITUDE)] = 0
    if not all(map(is_common_fill_value, np.unique(values[values < 0]))):
        raise InputError(
            f"{grid.path} holds negative values. If they mark empty cells, declare that as its _FillValue."
        )
    is_density = DENSITY_UNIT_PATTERN.search(get_text_attribute(grid.variable, "units"))
    return values.clip(0) if is_density else values.clip(0) / grid.cells.compute_areas(cell_indices)
