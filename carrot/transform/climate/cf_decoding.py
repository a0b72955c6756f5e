"""Decodes the numbers that a NetCDF variable stores, by the CF conventions.

xarray interprets `_Unsigned`, `_FillValue`, `missing_value`, `scale_factor`, `add_offset`, time units and calendars.
It would convert a whole slab to floats, so it gets only small arrays: the candidate fill numbers, with which the raw
slabs are then compared, and the aggregated results. This module adds what xarray lacks: the valid range, netCDF's
default fill value, and the detection of fill values that a file does not declare.

A "number" is what the file stores. A "value" is that number after the scale and offset are applied.
"""

import re
import warnings
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import netCDF4
import numpy as np
import xarray
from numpy.typing import ArrayLike, NDArray

from carrot.errors import InputError

COMMON_FILL_VALUES = (
    *(sign * limit / 10**exponent for sign in (1, -1) for limit in (32767, 32768, 65535) for exponent in range(3)),
    *(-99, -99.9, -99.99, -999, -999.9, -999.99, -9999, -9999.9, -99999, -999999),
    *(9999, 99999, 999999, 2**31 - 1, -(2**31), 1 - 2**31),
)
MAX_PLAUSIBLE_MAGNITUDE = 1e19
KELVIN_UNITS = ("k", "kelvin")
# The keys omit "degrees". The ranges are wide enough for anomalies and vector components.
PLAUSIBLE_RANGE_BY_UNIT = {
    **dict.fromkeys(KELVIN_UNITS, (-95, 600)),
    **dict.fromkeys(("c", "celsius", "f", "fahrenheit"), (-98, 300)),
    **dict.fromkeys(("m/s", "ms-1", "ms**-1"), (-300, 300)),
    **dict.fromkeys(("true", "clockwisefromnorth"), (-360, 360)),
    **dict.fromkeys(("%", "percent"), (-900, 9000)),
}
# Kelvins that exceed this are absolute temperatures, not anomalies, so none of them can be below it.
MIN_PLAUSIBLE_KELVINS = 130
# Models give slightly negative precipitation.
PRECIPITATION_RANGE = (-0.5, 30_000)
PRECIPITATION_PATTERN = re.compile(r"(?i)precip|(?<![a-z])rain|^pr ")
ANOMALY_PATTERN = re.compile(r"(?i)anom|diff|change|balance|minus|index|trend|bias|deficit")
NAME_ATTRIBUTES = ("name", "standard_name", "long_name")
# cftime's dates hold any year of any calendar.
TIME_CODER = xarray.coders.CFDatetimeCoder(use_cftime=True)


def decode_cf(numbers: ArrayLike, **attributes: Any) -> NDArray[Any]:
    """Return `numbers` as xarray decodes a variable that has `attributes`."""
    dataset = xarray.Dataset({"numbers": ("index", np.ravel(numbers), attributes)})
    # xarray warns of attributes that real files have, such as several missing values.
    with warnings.catch_warnings(action="ignore"):
        decoded = xarray.decode_cf(dataset, decode_times=TIME_CODER, decode_timedelta=False)["numbers"].to_numpy()
    return np.asarray(decoded).reshape(np.shape(numbers))


def get_text_attribute(variable: Any, name: str) -> str:
    """Return the attribute `name` of a NetCDF variable as text, or "" if it has none."""
    return str(getattr(variable, name, "")).strip()


def is_common_fill_value(value: float) -> bool:
    """Return whether files commonly use `value` to mark an empty cell."""
    return abs(value) > MAX_PLAUSIBLE_MAGNITUDE or bool(np.isclose(COMMON_FILL_VALUES, value, rtol=1e-6, atol=0).any())


class ValueDecoder:
    """Masks and unpacks the stored numbers of one variable.

    Args:
        nodata: Additional fill values, packed or unpacked. An empty tuple turns off the detection of undeclared ones.
    """

    def __init__(self, variable: Any, nodata: tuple[float, ...] | None, path: Path) -> None:
        self.warnings: list[str] = []
        self._location = f"{path}, '{variable.name}'"
        self._nodata, self._detects_fills = nodata or (), nodata != ()
        self._file_dtype = np.dtype(variable.dtype).newbyteorder("=")
        unsigned_flag = get_text_attribute(variable, "_Unsigned").lower()
        self._dtype = decode_cf(np.empty(0, self._file_dtype), _Unsigned=unsigned_flag).dtype
        # Converting through text turns a 32-bit 0.1 into 0.1, and not into 0.10000000149.
        self.scale = float(str(np.ravel(getattr(variable, "scale_factor", 1))[0]))
        self.offset = float(str(np.ravel(getattr(variable, "add_offset", 0))[0]))
        self._valid_range = self._read_valid_range(variable)

        markers = [*np.ravel(getattr(variable, "_FillValue", [])), *np.ravel(getattr(variable, "missing_value", []))]
        self._fill_numbers = self._convert_to_stored_numbers(
            [*markers, *self._nodata, *map(self._pack_value, self._nodata)]
        )
        self._has_declared_fill = bool(self._fill_numbers)
        if self._detects_fills and self._dtype.itemsize > 1 and not hasattr(variable, "_FillValue"):
            # Cells that were never written hold netCDF's default fill value, which xarray does not mask.
            self._fill_numbers |= self._convert_to_stored_numbers([netCDF4.default_fillvals[self._file_dtype.str[1:]]])

        self._units = re.sub(r"deg(ree)?s?|[°_ ]", "", get_text_attribute(variable, "units").lower())
        names = " ".join(get_text_attribute(variable, key) for key in NAME_ATTRIBUTES)
        is_precipitation = PRECIPITATION_PATTERN.search(names) and not ANOMALY_PATTERN.search(names)
        self._plausible_range = PRECIPITATION_RANGE if is_precipitation else PLAUSIBLE_RANGE_BY_UNIT.get(self._units)

    def coalesce_era5_versions(self, versions: NDArray[Any]) -> NDArray[Any]:
        """Return each cell's number from the first of `versions` in which it is valid, with `_Unsigned` applied."""
        versions = np.ascontiguousarray(versions, self._file_dtype).view(self._dtype)
        numbers: NDArray[Any] = versions[0]
        for version in versions[1:]:
            numbers = np.where(self.detect_valid_numbers(numbers), numbers, version)
        return numbers

    def unpack_numbers(self, numbers: ArrayLike) -> NDArray[np.float64]:
        """Apply the scale and offset. They are linear, so `numbers` may be means of stored numbers."""
        return decode_cf(np.asarray(numbers, float), scale_factor=self.scale, add_offset=self.offset)

    def detect_valid_numbers(self, numbers: NDArray[Any]) -> NDArray[np.bool_]:
        """Return which of `numbers` are data. An undeclared fill value among them is masked in later calls too.

        Raises:
            InputError: A value is impossible in the variable's units, and is not a common fill value.
        """
        masks = [numbers != fill_number for fill_number in self._fill_numbers]
        if self._dtype.kind == "f":
            masks.append(np.isfinite(numbers))
        if self._valid_range:
            masks.append((numbers >= self._valid_range[0]) & (numbers <= self._valid_range[1]))
        is_valid = masks.pop() if masks else np.ones(numbers.shape, bool)
        for mask in masks:
            is_valid &= mask
        if (
            self._detects_fills
            and is_valid.any()
            and (fill_number := self._detect_and_report_fill(numbers, is_valid)) is not None
        ):
            self._fill_numbers.add(fill_number)
            return self.detect_valid_numbers(numbers)
        return is_valid

    def _detect_and_report_fill(self, numbers: NDArray[Any], is_valid: NDArray[np.bool_]) -> Any:
        """Return the lowest or highest valid number if it is an undeclared fill, and otherwise None."""
        numbers = np.where(is_valid, numbers, numbers.flat[is_valid.argmax()])
        extremes = (numbers.min(), numbers.max())
        values = self.unpack_numbers(extremes).tolist()
        for number, value in zip(extremes, values, strict=True):
            # Users copy `nodata` from the messages below, which round it to six digits.
            if abs(value) > 1e6 and np.isclose(self._nodata, value, rtol=1e-5).any():
                return number
            is_impossible = self._is_impossible(value, max(values))
            # If the file declares a fill, the limits of its packed type may be real data.
            is_common = is_common_fill_value(value) or (
                not self._has_declared_fill and is_common_fill_value(float(number))
            )
            if is_common and (is_impossible or self._is_outlier(value, self.unpack_numbers(numbers))):
                self.warnings.append(
                    f"{self._location}: cells that hold {value:g} count as empty, though the file does not declare "
                    f"that. Set `nodata: {value:g}` to confirm it, or `nodata: []` to use them."
                )
                return number
            if is_impossible:
                raise InputError(
                    f"{self._location} holds {value:g}, which is impossible in its units. If that marks an empty "
                    f"cell, set `nodata: {value:g}`. If not, set `nodata: []`."
                )
        return None

    def _is_impossible(self, value: float, max_value: float) -> bool:
        low, high = self._plausible_range or (-MAX_PLAUSIBLE_MAGNITUDE, MAX_PLAUSIBLE_MAGNITUDE)
        if self._units in KELVIN_UNITS and MIN_PLAUSIBLE_KELVINS < max_value < high:
            low = MIN_PLAUSIBLE_KELVINS
        return not low <= value <= high

    def _is_outlier(self, extreme: float, values: NDArray[np.float64]) -> bool:
        """Return whether only `extreme` is negative, or it is farther from the other values than their range."""
        other_values = values[values != extreme]
        if not len(other_values):
            return not self._plausible_range
        return bool(extreme < 0 <= other_values.min() or np.abs(other_values - extreme).min() > np.ptp(other_values))

    def _pack_value(self, value: float) -> float:
        return (value - self.offset) / self.scale

    def _convert_to_stored_numbers(self, markers: Iterable[Any]) -> set[Any]:
        """Return the stored numbers that xarray masks if `markers` are the `missing_value`."""
        parsed_markers = []
        for marker in markers:
            # Some files give a marker as text.
            with suppress(ValueError):
                parsed_markers.append(float(marker))
        with np.errstate(all="ignore"):
            if self._dtype.kind == "f":
                missing_values = candidates = np.array(parsed_markers).astype(self._dtype)
            else:
                # A marker within 0.001 of an integer is rounded, since `_pack_value` is inexact.
                rounded_markers = np.round(parsed_markers)
                missing_values = np.where(np.abs(rounded_markers - parsed_markers) < 1e-3, rounded_markers, np.nan)
                candidates = missing_values.astype(np.int64).astype(self._dtype)
        # Under `_Unsigned`, files write a marker as signed or as unsigned: -1 or 65535.
        decoded = decode_cf([candidates, candidates.view(self._file_dtype)], missing_value=missing_values)
        return set(candidates[np.isnan(decoded).any(axis=0) & np.isfinite(missing_values)])

    def _read_valid_range(self, variable: Any) -> list[float] | None:
        """Return the lowest and highest valid numbers, if they are declared. xarray ignores these attributes."""
        limits = [getattr(variable, "valid_min", None), getattr(variable, "valid_max", None)]
        if hasattr(variable, "valid_range"):
            limits = list(np.ravel(variable.valid_range))
        if len(limits) != 2:
            return None
        numbers = [-np.inf, np.inf]
        for index, limit in enumerate(limits):
            if isinstance(limit, np.floating) and self._dtype.kind != "f":
                # Many files give the range of packed integers as unpacked values.
                numbers[index] = self._pack_value(float(limit))
            elif isinstance(limit, np.number):
                numbers[index] = float(next(iter(self._convert_to_stored_numbers([limit])), limit))
        return None if numbers == [-np.inf, np.inf] else sorted(numbers)
