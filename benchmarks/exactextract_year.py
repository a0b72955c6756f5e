"""Compute a year of zonal means with exactextract in its best case: WKB, arrays in memory and no output file.

The means of the last day are saved to peer.npy, for comparison with carrot's.
"""

from collections.abc import Iterator
from typing import Any

import netCDF4
import numpy as np
import pyogrio.raw
from exactextract import exact_extract
from exactextract.feature import FeatureSource, JSONFeature
from exactextract.raster import NumPyRasterSource

*_, WKB_GEOMETRIES, _ = pyogrio.raw.read("areas.shp")


class Area(JSONFeature):  # type: ignore[misc]
    def __init__(self, wkb: bytes) -> None:
        super().__init__()
        self.geometry = lambda: wkb


class Areas(FeatureSource):  # type: ignore[misc]
    def count(self) -> int:
        return len(WKB_GEOMETRIES)

    def srs_wkt(self) -> None:
        return None

    def __iter__(self) -> Iterator[Any]:
        return map(Area, WKB_GEOMETRIES)


with netCDF4.Dataset("tmmx_2019.nc") as file:
    file.set_auto_maskandscale(False)
    days, xs, ys = (file[name][:] for name in ("air_temperature", "lon", "lat"))
extent = (xs[0] - 1 / 48, ys[-1] - 1 / 48, xs[-1] + 1 / 48, ys[0] + 1 / 48)
bands = [NumPyRasterSource(day, *extent, nodata=32767, name=f"d{index}") for index, day in enumerate(days)]
features = exact_extract(bands, Areas(), "mean")
np.save("peer.npy", np.array([feature["properties"]["d364_mean"] for feature in features]) * 0.1 + 220)
