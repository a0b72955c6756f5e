"""The task `zonal_statistics`: its input and output files. `zonal_run` does the work."""

from collections.abc import Collection, Iterable
from pathlib import Path

from carrot.config.reader_defaults import READER_VERSION
from carrot.engine.context import Context, Outcome
from carrot.engine.extras import require_extra
from carrot.engine.globs import expand_to_files
from carrot.engine.task import Task
from carrot.errors import CarrotError
from carrot.transform.climate.options import DELIMITED_SUFFIXES, ZonalOptions

REQUIRED_MODULES = ("cftime", "exactextract", "geopandas", "netCDF4", "pyogrio", "pyproj", "scipy", "shapely", "xarray")
# The files beside a shapefile that hold its ids, CRS and encoding.
SIDECAR_SUFFIXES = (".dbf", ".prj", ".cpg")


class ZonalStatistics(Task, ZonalOptions):
    """Aggregates NetCDF grids over polygons, into a table with a row for each time step and area."""

    fingerprint_id = "ZonalStatistics"
    # It uses all cores, and the NetCDF library is not thread-safe.
    runs_alone = True
    is_invalidated_by_parents = False

    def validate_config(self, context: Context) -> None:
        require_extra("climate", REQUIRED_MODULES)

    def get_reader_version(self) -> int:
        return READER_VERSION

    def inspect_inputs(self, context: Context, stale_paths: Collection[Path]) -> Outcome:
        return Outcome({"files": len(self.find_grid_files()) + len(self.find_shape_files())})

    def get_watched_paths(self) -> Iterable[Path]:
        return [*self.grid, *self._list_shape_paths(), *filter(None, [self.weights])]

    def reads(self, context: Context) -> Iterable[Path]:
        return expand_to_files(self.get_watched_paths())

    def writes(self) -> Iterable[Path]:
        return [self.destination_file_path]

    def can_open_database(self, file: Path | None) -> bool:
        return False

    def run(self, context: Context) -> Outcome:
        from carrot.transform.climate.zonal_run import ZonalRun

        return ZonalRun(self, self.find_grid_files(), self.find_shape_files(), context).write_output()

    def find_grid_files(self) -> list[Path]:
        """Return the files that `grid` matches. Raise `CarrotError` if a pattern or `weights` matches none."""
        if self.weights and not self.weights.is_file():
            raise CarrotError(f"{self.weights} does not exist. Correct `weights`.")
        for pattern in self.grid:
            if not any(map(Path.is_file, expand_to_files([pattern]))):
                raise CarrotError(f"no file matches {pattern}. Correct `grid`.")
        return expand_to_files(self.grid)

    def find_shape_files(self) -> list[Path]:
        """Return the files of `shapes`, with any sidecar files. Raise `CarrotError` if it does not exist."""
        if not self.shapes.exists():
            raise CarrotError(f"{self.shapes} does not exist. Correct `shapes`.")
        return list(filter(Path.is_file, expand_to_files(self._list_shape_paths())))

    def _list_shape_paths(self) -> list[Path]:
        suffix = self.shapes.suffix
        if suffix.lower() not in (".shp", *DELIMITED_SUFFIXES):
            return [self.shapes]
        sidecar_suffixes = map(str.upper, SIDECAR_SUFFIXES) if suffix.isupper() else SIDECAR_SUFFIXES
        return [self.shapes, *map(self.shapes.with_suffix, sidecar_suffixes)]
