"""Opens a NetCDF file, finds a gridded variable and its coordinates, and reads slabs of its raw numbers."""

import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import netCDF4
import numpy as np
from numpy.typing import NDArray

from carrot.errors import InputError, suggest_name
from carrot.transform.climate.cf_decoding import NAME_ATTRIBUTES, decode_cf, get_text_attribute
from carrot.transform.climate.download_tasks import GRIDMET_BANDS
from carrot.transform.climate.grid_axes import FloatArray, GridAxis, GridCells, build_axis

AXIS_NAME_PATTERNS = {
    "x": r"lon|longitude|x|rlon|grid_longitude|projection_x_coordinate|easting|degrees?_?e(ast)?",
    "y": r"lat|latitude|y|rlat|grid_latitude|projection_y_coordinate|northing|degrees?_?n(orth)?",
    "time": r"t|time|valid_time|day|date|\w+ (since|as) .*",
}
METRES_PER_UNIT = dict.fromkeys(("km", "kilometer", "kilometers", "kilometre", "kilometres"), 1000)
# ERA5's experiment version: 1 is the final data, and 5 the preliminary data of recent months.
VERSION_DIMENSION = "expver"


class Grid:
    """One variable of an open NetCDF file, on a rectilinear grid.

    Args:
        crs: Overrides the CRS of the file's `grid_mapping`.
    """

    def __init__(self, path: Path, file: Any, name: str, crs: str | None) -> None:
        self.path, self.variable = path, file[name]
        self._file, self._crs_override = file, crs
        self._coordinate_by_role: dict[str, Any] = {}
        # For each dimension: "version", "time", "y", "x", or "" for any other, whose size is 1.
        self._roles = list(map(self._register_dimension, self.variable.dimensions, self.variable.shape, strict=True))
        if not {"x", "y"} <= self._coordinate_by_role.keys():
            raise InputError(
                f"{path}: '{name}' is not on a rectilinear grid, with one coordinate for its columns and one for its "
                "rows. Regrid it first."
            )

    @cached_property
    def time_coordinate(self) -> Any:
        """The time variable, or None. A forecast's valid time takes precedence over its reference time."""
        axis = self._coordinate_by_role.get("time")
        candidates = [
            variable
            for variable in self._file.variables.values()
            if " since " in get_text_attribute(variable, "units")
            and (variable.size == 1 if axis is None else variable.dimensions == axis.dimensions)
        ]
        return min(
            candidates if axis is None else [axis, *candidates],
            key=lambda variable: "reference" in get_text_attribute(variable, "standard_name") + variable.name,
            default=None,
        )

    @cached_property
    def cells(self) -> GridCells:
        """The edges and the CRS of the grid's cells."""
        x = self._coordinate_by_role["x"]
        units = get_text_attribute(x, "units").lower()
        description = f"{x.name} {get_text_attribute(x, 'standard_name')} {units}".lower()
        is_geographic, scale, wkt = True, 1.0, ""
        if crs := self._read_crs(units):
            is_geographic, wkt = crs.is_geographic, crs.to_wkt()
            if not is_geographic and units.startswith(("m", "k")):
                scale = METRES_PER_UNIT.get(units, 1) / crs.axis_info[0].unit_conversion_factor
        elif not re.search(r"(?<![r_])lon|degree", description) or "grid_lon" in description:
            raise InputError(
                f"{self.path}: its grid is not in longitudes and latitudes, and has no `grid_mapping`. "
                "Set `grid_crs`, as in EPSG:5070."
            )
        y_axis, x_axis = self._read_axis("y", scale, False), self._read_axis("x", scale, is_geographic)
        return GridCells(x_axis, y_axis.extend_to_poles() if is_geographic else y_axis, is_geographic, wkt)

    def read_bounds(self, coordinate: Any) -> FloatArray | None:
        """Return the two bounds of each value of `coordinate`, or None if the file has none."""
        bounds = self._file.variables.get(get_text_attribute(coordinate, "bounds"))
        if bounds is None or bounds.size != 2 * coordinate.size:
            return None
        return read_coordinate(bounds).reshape(-1, 2)

    def get_chunk_size(self, role: str) -> int:
        """Return the length of a storage chunk along the axis `role`."""
        sizes = self.variable.chunking()
        return int(sizes[self._roles.index(role)]) if isinstance(sizes, list) and role in self._roles else 1

    def read_slab(self, steps: slice, rows: slice, columns: slice) -> NDArray[Any]:
        """Return the stored numbers by version, step, row and column, the final version first."""
        slice_by_role = {"version": slice(None), "time": steps, "y": rows, "x": columns}
        numbers = np.asarray(self.variable[tuple(slice_by_role.get(role, 0) for role in self._roles)])
        roles = list(filter(None, self._roles))
        numbers = numbers.transpose([roles.index(role) for role in slice_by_role if role in roles])
        numbers = np.expand_dims(numbers, [axis for axis, role in enumerate(slice_by_role) if role not in roles])
        if len(numbers) > 1 and VERSION_DIMENSION in self._file.variables:
            numbers = numbers[np.argsort(self._file[VERSION_DIMENSION][:])]
        return numbers

    def _register_dimension(self, dimension: str, size: int) -> str:
        """Return the role of `dimension`, and record its coordinate variable."""
        if dimension == VERSION_DIMENSION:
            return "version"
        coordinates = [variable for variable in self._file.variables.values() if variable.dimensions == (dimension,)]
        for coordinate in sorted(coordinates, key=lambda variable: variable.name != dimension):
            if (role := _detect_axis_role(coordinate)) and role not in self._coordinate_by_role:
                self._coordinate_by_role[role] = coordinate
                return role
        if size > 1 and coordinates:
            raise InputError(
                f"{self.path}: '{self.variable.name}' also has the dimension '{dimension}'. "
                "Extract one of its values into a separate file."
            )
        if size > 1:
            raise InputError(
                f"{self.path}: the dimension '{dimension}' has no coordinate variable, as on a curvilinear grid. "
                "Regrid it to a rectilinear one first."
            )
        return ""

    def _read_axis(self, role: str, scale: float, is_longitude: bool) -> GridAxis:
        coordinate = self._coordinate_by_role[role]
        bounds = self.read_bounds(coordinate)
        if axis := build_axis(
            read_coordinate(coordinate) * scale, None if bounds is None else bounds * scale, is_longitude
        ):
            return axis
        raise InputError(
            f"{self.path}: '{coordinate.name}' must be strictly increasing or decreasing with no gap, and have bounds "
            "if it has only one value. Sort it, or extract one contiguous region."
        )

    def _read_crs(self, x_units: str) -> Any:
        """Return a `pyproj.CRS`, or None for plain longitudes and latitudes."""
        mapping = self._file.variables.get(get_text_attribute(self.variable, "grid_mapping").partition(":")[0])
        is_plain = x_units.startswith("degrees_e") and "rotated" not in get_text_attribute(mapping, "grid_mapping_name")
        if not self._crs_override and (mapping is None or is_plain):
            return None
        import pyproj

        try:
            if self._crs_override:
                return pyproj.CRS(self._crs_override)
            # CF gives the false origin in the units of x and y, and pyproj expects metres.
            scale = METRES_PER_UNIT.get(x_units, 1)
            origin = {key: value * scale for key, value in vars(mapping).items() if key.startswith("false_")}
            return pyproj.CRS.from_cf(vars(mapping) | origin)
        except pyproj.exceptions.CRSError, KeyError:
            raise InputError(f"{self.path}: its CRS cannot be read. Set `grid_crs`, as in EPSG:5070.") from None


@contextmanager
def open_netcdf(path: Path) -> Iterator[Any]:
    """Open `path` for raw reads, and raise `InputError` if it proves corrupt then or while it is open."""
    try:
        with closing(netCDF4.Dataset(path.absolute())) as file:
            file.set_auto_maskandscale(False)
            if _is_truncated(path, file):
                raise RuntimeError
            yield file
    except (OSError, RuntimeError) as error:
        # The NetCDF library's error numbers are negative, and the operating system's are positive.
        if isinstance(error, OSError) and (error.errno or 0) > 0:
            raise
        raise InputError(f"{path} is not a NetCDF file, or is corrupt or truncated. Replace it.") from None


def read_coordinate(variable: Any) -> FloatArray:
    """Return all values of a coordinate or bounds variable, with its scale and offset applied."""
    packing = {key: float(value) for key, value in vars(variable).items() if key in ("scale_factor", "add_offset")}
    return decode_cf(np.array(variable[...], float, ndmin=1), **packing)


def list_gridded_variables(file: Any) -> list[str]:
    """Return the names of the variables that have several dimensions, except coordinates and their bounds."""
    bounds_names = {get_text_attribute(variable, "bounds") for variable in file.variables.values()}
    names = [name for name in file.variables if name not in bounds_names]
    return [name for name in names if file[name].ndim >= 2 and not _detect_axis_role(file[name])]


def find_variable_name(file: Any, requested_name: str) -> str | None:
    """Return the gridded variable whose name, `standard_name`, `long_name` or gridMET band is `requested_name`."""
    names = list_gridded_variables(file)
    if requested_name in names:
        return requested_name
    for key in NAME_ATTRIBUTES:
        matches = [name for name in names if get_text_attribute(file[name], key).lower() == requested_name.lower()]
        if len(matches) == 1:
            return matches[0]
    # Two bands can share a variable name. A `standard_name` that is a band would have matched above.
    name = GRIDMET_BANDS.get(requested_name, "")
    return name if name in names and get_text_attribute(file[name], "standard_name") not in GRIDMET_BANDS else None


def make_missing_variable_error(path: Path, file: Any, name: str) -> InputError:
    """Return the error for a variable that `file` lacks, with the closest name that it has."""
    return InputError(f"{path} has no variable '{name}' on a grid. {suggest_name(name, list_gridded_variables(file))}")


def _is_truncated(path: Path, file: Any) -> bool:
    """Return whether a classic-format file is truncated. The NetCDF library would read zeros past its end."""
    if file.data_model == "NETCDF3_64BIT_DATA":
        data_size = sum(variable.size * variable.dtype.itemsize for variable in file.variables.values())
        return bool(path.stat().st_size < data_size)
    if file.data_model.startswith("NETCDF3"):
        from scipy.io import netcdf_file

        try:
            with path.open("rb") as stream:
                netcdf_file(stream, mmap=True).close()
        except ValueError, TypeError, IndexError:
            return True
    return False


def _detect_axis_role(variable: Any) -> str | None:
    for key in ("axis", "standard_name", "units", "name"):
        for role, pattern in AXIS_NAME_PATTERNS.items():
            if re.fullmatch(pattern, get_text_attribute(variable, key).lower()):
                # A gridded variable named `t` is a temperature, not a time.
                return role if variable.ndim < 2 or role != "time" else None
    return None
