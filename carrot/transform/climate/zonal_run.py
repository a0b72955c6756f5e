"""One run of `zonal_statistics`: selects the time steps, builds the weights, and writes the statistics."""

from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from itertools import chain, compress
from pathlib import Path

import numpy as np

from carrot.arrays import Mask
from carrot.engine.context import Context, Outcome
from carrot.engine.managed_files import RecordedFile
from carrot.errors import format_names
from carrot.transform.climate.cf_decoding import get_text_attribute
from carrot.transform.climate.grid import open_netcdf
from carrot.transform.climate.grid_axes import CellCoverage, FloatArray, GridCells
from carrot.transform.climate.options import ZonalOptions
from carrot.transform.climate.output import write_statistics
from carrot.transform.climate.slab_reader import SlabReader
from carrot.transform.climate.time_axis import GridSelection, TimeAxis
from carrot.transform.climate.weights import (
    WeightEntries,
    ZoneWeights,
    compute_population_weights,
    load_or_compute_coverage,
)

# Coverage fractions are 32-bit floats, so a zone at exactly `min_coverage` may be slightly below.
COVERAGE_TOLERANCE = 1e-6


class ZonalRun:
    """Builds the output of one `zonal_statistics` asset, and collects its warnings and metadata."""

    def __init__(
        self, options: ZonalOptions, grid_paths: list[Path], shape_paths: list[Path], context: Context
    ) -> None:
        self._options, self._grid_paths, self._shape_paths, self._context = options, grid_paths, shape_paths, context
        self._weights_by_digest: dict[str, ZoneWeights] = {}
        self._warnings: list[str] = []
        self._is_coverage_cached = True
        self._empty_row_count = 0

    def write_output(self) -> Outcome:
        """Write `destination_file_path` atomically."""
        options = self._options
        with ExitStack() as stack:
            time_axis = TimeAxis(options, {path: stack.enter_context(open_netcdf(path)) for path in self._grid_paths})
            self._warnings += time_axis.warnings
            executor = stack.enter_context(ThreadPoolExecutor(1))
            # For each variable, a reader for each of its files.
            readers = [[self._create_reader(item, executor) for item in items] for items in time_axis.selections]
            units = [get_text_attribute(first_reader.grid.variable, "units") for first_reader, *_ in readers]
            zone_ids, step_count = readers[0][0].weights.zone_ids, len(time_axis.timestamps)
            is_empty = np.ones(len(zone_ids), bool)
            with (
                RecordedFile(options.destination_file_path, self._context.ledger).open_replacement() as file,
                closing(self._aggregate_steps(readers, step_count, is_empty)) as steps,
            ):
                write_statistics(file, options, zone_ids, time_axis, steps)
        self._warnings += [warning for reader in chain(*readers) for warning in reader.decoder.warnings]
        low_coverage_count = self._warn_of_empty_zones(zone_ids, is_empty)
        if unweighted_count := sum(reader.unweighted_mean_count for reader in chain(*readers)):
            self._warnings.append(
                "means that are weighted by area, since `weights` does not cover the area or has no population in "
                f"its cells with a value: {unweighted_count:,}."
            )
        metadata = {
            "destination": str(options.destination_file_path),
            "row_count": len(zone_ids) * step_count,
            "units": dict(zip(options.variable, units, strict=True)),
            "areas": len(zone_ids),
            "empty_areas": int(is_empty.sum()),
            "low_coverage_areas": low_coverage_count,
            "empty_rows": self._empty_row_count,
            "unweighted_means": unweighted_count,
            "cached_weights": self._is_coverage_cached,
        }
        return Outcome(metadata, warnings=list(dict.fromkeys(self._warnings)))

    def _create_reader(self, selection: GridSelection, executor: ThreadPoolExecutor) -> SlabReader:
        cells = selection.grid.cells
        if cells.digest not in self._weights_by_digest:
            self._weights_by_digest[cells.digest] = self._build_weights(cells)
        weights = self._weights_by_digest[cells.digest]
        return SlabReader(selection.grid, list(selection.timestamp_by_index), weights, self._options, executor)

    def _build_weights(self, cells: GridCells) -> ZoneWeights:
        options, coverage = self._options, self._load_coverage_and_warn(cells)
        fractions = coverage.fractions.astype(float)
        areas = fractions * cells.compute_areas(coverage.cell_indices) if options.strategy == "exact" else fractions
        entries = {"area": WeightEntries(coverage.zone_indices, coverage.cell_indices, areas)}
        if "sum" in options.statistics:
            entries["fraction"] = entries["area"]._replace(weights=fractions)
        if options.weights:
            entries["population"] = compute_population_weights(cells, coverage, options, self._load_coverage_and_warn)
        is_below_minimum = coverage.inside_fractions < options.min_coverage * (1 - COVERAGE_TOLERANCE)
        return ZoneWeights(cells, coverage.zone_ids.tolist(), coverage.inside_fractions, is_below_minimum, entries)

    def _load_coverage_and_warn(self, cells: GridCells) -> CellCoverage:
        coverage, is_cached = load_or_compute_coverage(cells, self._options, self._shape_paths, self._context)
        self._is_coverage_cached &= is_cached
        path = self._options.shapes
        if coverage.repaired_count:
            self._warnings.append(f"{path}: invalid shapes that were repaired: {coverage.repaired_count:,}.")
        if coverage.shape_count > len(coverage.zone_ids):
            self._warnings.append(
                f"{path}: its {coverage.shape_count:,} shapes have {len(coverage.zone_ids):,} ids, and shapes that "
                "share an id are one area. If they should not be, correct `id_field`, for example to STATE+COUNTY."
            )
        return coverage

    def _aggregate_steps(
        self, readers: list[list[SlabReader]], step_count: int, is_empty: Mask
    ) -> Generator[list[FloatArray]]:
        """Yield the value columns of each step, and clear `is_empty` for each zone that has a value."""
        streams = [chain(*(reader.iterate_step_statistics(self._context) for reader in group)) for group in readers]
        # Coverage is never null, so it decides whether a row is empty only if it is the sole statistic.
        nullable_indices = [index for index, name in enumerate(self._options.statistics) if name != "coverage"]
        with self._context.track_progress("Summarising", step_count) as advance:
            for columns_by_variable in zip(*streams, strict=True):
                columns = list(chain(*columns_by_variable))
                is_missing = np.isnan(columns[nullable_indices[0]]) if nullable_indices else columns[0] == 0
                is_empty &= is_missing
                self._empty_row_count += int(np.count_nonzero(is_missing))
                advance(1)
                yield columns

    def _warn_of_empty_zones(self, zone_ids: list[str], is_empty: Mask) -> int:
        """Add a warning for each cause of empty zones, and return the number that are below `min_coverage`."""
        options, all_weights = self._options, self._weights_by_digest.values()
        is_low = np.logical_or.reduce(
            [item.is_below_min_coverage & (item.inside_fractions > 0) for item in all_weights]
        )
        low_cause = f"the fraction of them inside the grid is below `min_coverage` ({options.min_coverage:g})"
        other_cause = "they have no shape, or lie outside the grid or on its empty cells"
        if options.strategy == "centre":
            other_cause = "they contain no centre of a cell with a value"
        for mask, cause in ((is_low, low_cause), (is_empty & ~is_low, other_cause)):
            if ids := list(compress(zone_ids, mask)):
                self._warnings.append(
                    f"{len(ids):,} of {len(zone_ids):,} areas have no value, since {cause}: {format_names(ids)}."
                )
        return int(is_low.sum())
