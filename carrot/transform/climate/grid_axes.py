"""The geometry of a rectilinear grid: the edges of its cells, and which cells each zone covers.

A cell index counts the cells row by row, in the file's order. A sorted index counts along an ascending axis.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

type FloatArray = NDArray[np.float64]
type IntegerArray = NDArray[np.integer]

# As a fraction of a cell's width. Coordinates that were stored as 32-bit floats deviate by this much.
SPACING_TOLERANCE = 2e-3
# A step between coordinates is a gap if it exceeds both adjacent steps by this factor.
MIN_GAP_RATIO = 5


@dataclass(frozen=True)
class GridAxis:
    """The cell edges along x or y, and their order in the file."""

    # Ascending, whatever the file's order.
    edges: FloatArray
    is_reversed: bool
    # It exceeds `size` if a global grid repeats its first column at the end. That column is not used.
    stored_size: int
    # The file index at which the axis starts.
    roll_offset: int = 0

    @property
    def size(self) -> int:
        return len(self.edges) - 1

    @property
    def widths(self) -> FloatArray:
        return np.diff(self.edges)

    @property
    def is_uniform(self) -> bool:
        return bool(np.allclose(self.widths, self.widths[0], rtol=1e-9, atol=0))

    @property
    def centres(self) -> FloatArray:
        return (self.edges[1:] + self.edges[:-1]) / 2

    def to_file_indices(self, sorted_indices: IntegerArray) -> IntegerArray:
        """Convert sorted indices to indices in the file."""
        indices = self.size - 1 - sorted_indices if self.is_reversed else sorted_indices
        return (indices + self.roll_offset) % self.size

    def to_sorted_indices(self, file_indices: IntegerArray) -> IntegerArray:
        """Convert indices in the file to sorted indices."""
        indices = (file_indices - self.roll_offset) % self.size
        return self.size - 1 - indices if self.is_reversed else indices

    def extend_to_poles(self) -> GridAxis:
        """Move an outer edge that is close to a pole onto it, since a Gaussian grid's outer cells reach the poles."""
        edges = self.edges.copy()
        for index, pole in ((0, -90), (-1, 90)):
            if 1e-6 < 90 - edges[index] * np.sign(pole) < self.widths[index] * 0.4:
                edges[index] = pole
        return replace(self, edges=edges)


@dataclass(frozen=True)
class GridCells:
    """The cells of a grid: both axes and their CRS."""

    x: GridAxis
    y: GridAxis
    is_geographic: bool
    # WKT, or "" for plain longitudes and latitudes.
    crs: str

    @property
    def count(self) -> int:
        return self.x.stored_size * self.y.stored_size

    @cached_property
    def digest(self) -> str:
        """The hash of the cell edges, their order in the file and the CRS. Cached coverages are keyed by it."""
        x, y = self.x, self.y
        layout = (x.is_reversed, y.is_reversed, x.stored_size, x.roll_offset, self.is_geographic, self.crs)
        edges = (np.round(axis.edges, 9).tobytes() for axis in (x, y))
        return xxhash.xxh3_128_hexdigest(b"|".join([*edges, repr(layout).encode()]))

    def to_cell_indices(self, rows: IntegerArray, columns: IntegerArray) -> IntegerArray:
        """Convert sorted row and column indices to cell indices."""
        row_starts: IntegerArray = self.y.to_file_indices(rows).astype(np.int64) * self.x.stored_size
        return row_starts + self.x.to_file_indices(columns)

    def get_window(self, cell_indices: IntegerArray) -> tuple[slice, slice]:
        """Return the smallest ranges of the file's rows and columns that contain `cell_indices`."""
        rows, columns = np.divmod(cell_indices, self.x.stored_size)
        return slice(int(rows.min()), int(rows.max()) + 1), slice(int(columns.min()), int(columns.max()) + 1)

    def get_centres(self, cell_indices: IntegerArray) -> tuple[FloatArray, FloatArray]:
        """Return the x and y of each cell's centre."""
        rows, columns = np.divmod(cell_indices, self.x.stored_size)
        return self.x.centres[self.x.to_sorted_indices(columns)], self.y.centres[self.y.to_sorted_indices(rows)]

    def wrap_longitudes(self, xs: FloatArray) -> FloatArray:
        """Shift `xs` into the 360 degrees east of the grid's western edge, if the grid is geographic."""
        return (xs - self.x.edges[0]) % 360 + self.x.edges[0] if self.is_geographic else xs

    def locate_points(self, xs: FloatArray, ys: FloatArray) -> IntegerArray:
        """Return the index of the cell that contains each point, or -1."""
        columns = self.x.edges.searchsorted(self.wrap_longitudes(xs), "right") - 1
        rows = self.y.edges.searchsorted(ys, "right") - 1
        is_inside = (columns >= 0) & (columns < self.x.size) & (rows >= 0) & (rows < self.y.size)
        return np.where(is_inside, self.to_cell_indices(rows, columns), -1)

    def compute_areas(self, cell_indices: IntegerArray) -> FloatArray:
        """Return each cell's area on the Earth's surface, in an arbitrary unit."""
        rows, columns = np.divmod(cell_indices, self.x.stored_size)
        heights = self.y.widths
        if self.is_geographic:
            # Polygons cover only the part of a cell up to the pole, so the cell keeps its whole height.
            latitudes = np.radians(self.y.edges.clip(-90, 90))
            heights = heights * np.diff(np.sin(latitudes)) / np.diff(latitudes).clip(1e-12)
        areas = heights[self.y.to_sorted_indices(rows)] * self.x.widths[self.x.to_sorted_indices(columns)]
        if not self.is_geographic and len(cell_indices):
            from pyproj import Proj

            projection = Proj(self.crs)
            areas /= projection.get_factors(*projection(*self.get_centres(cell_indices), inverse=True)).areal_scale
        return areas


class CellCoverage(NamedTuple):
    """The fraction of each cell that each zone covers. Cache files depend on the order of these fields."""

    zone_ids: NDArray[np.str_]
    # For each zone, the fraction of its area that is inside the grid's extent.
    inside_fractions: FloatArray
    # These three have one entry for each pair of a zone and a cell.
    zone_indices: IntegerArray
    cell_indices: IntegerArray
    fractions: NDArray[np.float32]
    # The number of invalid shapes.
    repaired_count: int
    # It exceeds the number of zones if shapes share an id.
    shape_count: int


def build_axis(centres: FloatArray, bounds: FloatArray | None, is_longitude: bool) -> GridAxis | None:
    """Return the axis of these cell centres, or None unless they are strictly monotonic and have no gap."""
    stored_size, roll_offset = len(centres), 0
    if is_longitude:
        if len(gaps := _find_gaps(np.diff(np.unwrap(centres, period=360)))) == 1:
            # A region across the first meridian may be sorted, as in 0, 1, 358, 359.
            roll_offset = int(gaps[0]) + 1
        centres = np.roll(centres, -roll_offset)
        # 358, 359, 0, 1 becomes 358, 359, 360, 361.
        unwrapped = np.unwrap(centres, period=360)
        if bounds is not None:
            bounds = np.roll(bounds, -roll_offset, axis=0) + (unwrapped - centres)[:, None]
        centres = unwrapped[np.abs(unwrapped - unwrapped[0]) < 360 - 1e-4]
    steps = np.diff(centres)
    if not ((steps > 0).all() or (steps < 0).all()) or len(_find_gaps(steps)):
        return None
    if (edges := _compute_edges(np.sort(centres), bounds)) is None:
        return None
    uniform_edges = np.linspace(edges[0], edges[-1], len(edges))
    rounding_error = np.abs(edges).max() * np.finfo(np.float32).eps * 2
    if np.abs(edges - uniform_edges).max() < SPACING_TOLERANCE * (uniform_edges[1] - uniform_edges[0]) + rounding_error:
        edges = uniform_edges
    return GridAxis(edges, bool((steps < 0).any()), stored_size, roll_offset)


def _find_gaps(steps: FloatArray) -> IntegerArray:
    sizes = np.pad(np.abs(steps), 1)
    return np.flatnonzero((sizes[1:-1] > MIN_GAP_RATIO * np.maximum(sizes[:-2], sizes[2:])) & (len(steps) > 1))


def _compute_edges(centres: FloatArray, bounds: FloatArray | None) -> FloatArray | None:
    """Return the edges in `bounds` if they enclose `centres`, or else the midpoints. One centre needs `bounds`."""
    if bounds is not None:
        bounds = bounds[: len(centres)]
        edges = np.append(np.sort(bounds.min(axis=1)), bounds.max())
        if (edges[:-1] <= centres).all() and (centres <= edges[1:]).all():
            return edges
    if len(centres) < 2:
        return None
    midpoints = (centres[1:] + centres[:-1]) / 2
    return np.concatenate([2 * centres[:1] - midpoints[:1], midpoints, 2 * centres[-1:] - midpoints[-1:]])
