"""Overrides the three download tasks with tasks that generate synthetic data for part of New England."""

import tempfile
import zipfile
from pathlib import Path
from typing import Any

import carrot

# The bounding box of the areas, in degrees.
WEST, SOUTH, EAST, NORTH = -72.5, 41.3, -70.9, 42.3
COLUMN_COUNT, ROW_COUNT = 20, 15
AREA_COUNT = COLUMN_COUNT * ROW_COUNT
AREAS_PER_COUNTY = 25
# Each state's abbreviation, ZIP code prefix and FIPS code, from west to east.
STATES = (("CT", "06", "09"), ("RI", "02", "44"), ("MA", "01", "25"))


def generate_areas() -> list[dict[str, str]]:
    """Return the `zcta`, `county` and `state` of each area, in column-major order from the west."""
    areas = []
    for index in range(AREA_COUNT):
        state, zip_prefix, state_fips = STATES[index * len(STATES) // AREA_COUNT]
        county = f"{state_fips}{index // AREAS_PER_COUNTY:03}"
        areas.append({"zcta": f"{zip_prefix}{index:03}", "county": county, "state": state})
    return areas


class SyntheticFileTask(carrot.Task):
    """Replaces `destination_file_path` atomically with the file that a subclass generates in `write_file`."""

    destination_file_path: Path

    def reads(self, context: carrot.Context) -> list[Path]:
        return []

    def writes(self) -> list[Path]:
        return [self.destination_file_path]

    def run(self) -> None:
        self.destination_file_path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self.destination_file_path.parent) as temporary_directory:
            self.write_file(temporary_path := Path(temporary_directory, self.destination_file_path.name))
            temporary_path.replace(self.destination_file_path)

    def write_file(self, path: Path) -> None:
        """Write the generated content to `path`."""
        raise NotImplementedError


@carrot.task("gridmet")
class SyntheticGridTask(SyntheticFileTask):
    """Generates a NetCDF grid of daily temperatures in kelvins, for one `band` and `year`."""

    runs_alone = True
    band: str
    year: int

    def write_file(self, path: Path) -> None:
        import netCDF4
        import numpy as np

        days = np.arange(np.datetime64(f"{self.year}-01-01"), np.datetime64(f"{self.year + 1}-01-01"))
        axes: dict[str, Any] = {
            "day": (np.arange(len(days)), f"days since {self.year}-01-01"),
            "lat": (np.arange(NORTH + 0.1, SOUTH - 0.1, -1 / 24), "degrees_north"),
            "lon": (np.arange(WEST - 0.1, EAST + 0.1, 1 / 24), "degrees_east"),
        }
        day, latitude, longitude = np.meshgrid(*(coordinates for coordinates, _ in axes.values()), indexing="ij")
        seasonal_mean = 289 - 13 * np.cos((day - 20) / 58) - (9 if self.band == "tmmn" else 0)
        anomaly = 4 * np.sin(day / 2) + np.sin(longitude * 5 + day) - 3 * (latitude - SOUTH)
        with netCDF4.Dataset(path, "w") as dataset:
            for name, (coordinates, units) in axes.items():
                dataset.createDimension(name, len(coordinates))
                axis = dataset.createVariable(name, "f8", [name])
                axis[:], axis.units = coordinates, units
            temperature = dataset.createVariable("air_temperature", "f4", list(axes))
            temperature.setncatts({"standard_name": self.band, "units": "K"})
            temperature[:] = seasonal_mean + anomaly


@carrot.task("census_shapes")
class SyntheticShapesTask(SyntheticFileTask):
    """Generates a zipped shapefile with one Voronoi polygon for each area, identified by `geography`."""

    geography: str
    year: int

    def write_file(self, path: Path) -> None:
        import numpy as np
        import pyogrio.raw
        import shapely

        positions = np.column_stack(np.divmod(np.arange(AREA_COUNT), ROW_COUNT))
        positions = positions + np.random.default_rng(1).uniform(0.1, 0.9, positions.shape)
        seed_points = positions / (COLUMN_COUNT, ROW_COUNT) * (EAST - WEST, NORTH - SOUTH) + (WEST, SOUTH)
        polygons = shapely.get_parts(shapely.voronoi_polygons(shapely.multipoints(seed_points), ordered=True))
        geometries = shapely.to_wkb(shapely.clip_by_rect(polygons, WEST, SOUTH, EAST, NORTH))
        area_ids = np.array([area[self.geography] for area in generate_areas()], object)
        # GDAL selects the format by the file's extension.
        archive_path = path.with_suffix(".shp.zip")
        pyogrio.raw.write(
            archive_path, geometries, [area_ids], [self.geography], geometry_type="Polygon", crs="EPSG:4269"
        )
        archive_path.replace(path)


@carrot.task("url_file_download")
class SyntheticZipTableTask(SyntheticFileTask):
    """Generates a table of ZIP codes in the format of GeoNames' postal file. It ignores `source_url`."""

    source_url: str

    def write_file(self, path: Path) -> None:
        lines = (
            f"US\t{area['zcta']}\tTown {area['zcta']}\t\t{area['state']}" + "\t" * 7 + "\n" for area in generate_areas()
        )
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("US.txt", "".join(lines))
