"""Reads one grid in slabs that are aligned with its file's chunks, and aggregates them locally or on a cluster.

A slab is a group of time steps. It is read one strip of rows at a time, which bounds the memory use.
"""

import re
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from itertools import batched, chain, groupby, product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from carrot.engine.context import Context
from carrot.errors import InputError
from carrot.transform.climate.aggregation import SlabAggregator
from carrot.transform.climate.cf_decoding import NAME_ATTRIBUTES, ValueDecoder, get_text_attribute
from carrot.transform.climate.grid import Grid, open_netcdf
from carrot.transform.climate.grid_axes import FloatArray
from carrot.transform.climate.options import ZonalOptions
from carrot.transform.climate.weights import GridStrip, ZoneWeights

# The indices of its time steps in the file.
type Slab = tuple[int, ...]

# These three are approximate, since reads are aligned with chunks.
CELLS_PER_READ = 8_000_000
RESULTS_PER_SLAB = 8_000_000
STEPS_PER_SLAB = 32
PREFETCH_READ_COUNT = 3
DIRECTION_NAME_PATTERN = re.compile(r"(?i)direction|(?<![a-z])w?(ind)?_?dir(?![a-z])|^(th|mwd)$")
# Degrees other than those of temperature, radians, or no units.
ANGLE_UNIT_PATTERN = re.compile(r"(deg(ree)?s?|°)(?![ _]?[cfk]\b|[ _]?(cels|fahr|kelv))([ _].*)?|rad(ian)?s?|1?")
# The NetCDF library is not thread-safe, and a cluster worker may have several threads.
_netcdf_lock = threading.Lock()


class SlabResult(NamedTuple):
    """The statistics of one slab, each by step and zone."""

    statistics: list[FloatArray]
    unweighted_mean_count: int


@dataclass
class SlabReader:
    """Computes the statistics of one variable of one file."""

    grid: Grid
    step_indices: list[int]
    weights: ZoneWeights
    options: ZonalOptions
    # All readers share one thread, since the NetCDF library is not thread-safe.
    read_executor: ThreadPoolExecutor

    def __post_init__(self) -> None:
        # What the reads need of the file's metadata is fetched now, before `read_executor` uses the library.
        self._chunk_step_count, self._chunk_row_count = self.grid.get_chunk_size("time"), self.grid.get_chunk_size("y")
        self._variable_name = self.grid.variable.name
        self._period = _get_circular_period(self.grid.variable, self.options.circular)
        self.decoder = ValueDecoder(self.grid.variable, self.options.nodata, self.grid.path)
        self.unweighted_mean_count = 0

    def iterate_step_statistics(self, context: Context) -> Iterator[list[FloatArray]]:
        """Yield each statistic by zone, for each of `step_indices`."""
        slabs = self._plan_slabs()
        # It sets the order in which cells are summed, so cluster workers get the same value.
        chunk_row_cell_count = max(map(len, slabs)) * self._chunk_row_count * self.weights.column_count
        strip_row_count = self._chunk_row_count * max(CELLS_PER_READ // chunk_row_cell_count, 1)
        remote_results = self._consume_slabs_on_cluster(slabs, strip_row_count, context)
        for result in chain(remote_results, self.aggregate_slabs(slabs, strip_row_count)):
            self.unweighted_mean_count += result.unweighted_mean_count
            yield from map(list, zip(*result.statistics, strict=True))

    def aggregate_slabs(self, slabs: list[Slab], strip_row_count: int) -> Iterator[SlabResult]:
        """Yield the result of each slab, while `read_executor` reads ahead."""
        statistics, strips = self.options.statistics, self.weights.get_strips(strip_row_count)
        reads = self.read_executor.map(self._read_strip, product(slabs, strips), buffersize=PREFETCH_READ_COUNT)
        for slab in slabs:
            aggregator = SlabAggregator(self.weights, self.decoder, statistics, self._period, len(slab))
            for strip in strips:
                aggregator.add_strip(strip, self.decoder.coalesce_era5_versions(next(reads)))
            yield SlabResult(list(map(aggregator.compute_statistic, statistics)), aggregator.count_unweighted_means())

    def _consume_slabs_on_cluster(
        self, slabs: list[Slab], strip_row_count: int, context: Context
    ) -> Iterator[SlabResult]:
        """Yield results and remove their slabs from `slabs`, up to the first slab that must be aggregated locally."""
        if not context.cluster:
            return
        path, ledger = self.grid.path.absolute(), context.ledger
        aggregate = partial(
            _aggregate_on_worker, path, self._variable_name, self.weights, self.options, strip_row_count
        )
        scratch_directory = ledger.create_subdirectory(ledger.directory / "scratch")
        with closing(context.cluster.map_items(aggregate, list(slabs), [path], scratch_directory)) as results:
            for result in results:
                if result is None:
                    return
                del slabs[0]
                yield result

    def _plan_slabs(self) -> list[Slab]:
        aligned_length = self._chunk_step_count * max(STEPS_PER_SLAB // self._chunk_step_count, 1)
        # `batched` allocates `max_length` items for each slab, so it is capped.
        max_length = min(max(RESULTS_PER_SLAB // len(self.weights.zone_ids), 1), aligned_length)
        groups = groupby(self.step_indices, lambda step: step // aligned_length)
        return [slab for _, steps in groups for slab in batched(steps, max_length, strict=False)]

    def _read_strip(self, request: tuple[Slab, GridStrip]) -> NDArray[Any]:
        """Read each chunk that holds a step of the slab once, and no other chunk."""
        slab, strip = request
        # Each run of steps is within consecutive chunks.
        run_starts = np.flatnonzero(np.diff(np.array(slab) // self._chunk_step_count) > 1) + 1
        parts = []
        for steps in np.split(np.array(slab), run_starts):
            numbers = self.grid.read_slab(slice(steps[0], steps[-1] + 1), strip.rows, strip.columns)
            parts.append(numbers if numbers.shape[1] == len(steps) else numbers[:, steps - steps[0]])
        return np.concatenate(parts, axis=1) if len(parts) > 1 else parts[0]


def _aggregate_on_worker(
    path: Path, variable_name: str, weights: ZoneWeights, options: ZonalOptions, strip_row_count: int, slab: Slab
) -> SlabResult | None:
    """Return the result of `slab`, or None for an error or an undeclared fill, which later slabs must mask too."""
    with _netcdf_lock, open_netcdf(path) as file, ThreadPoolExecutor(1) as executor, suppress(InputError):
        reader = SlabReader(Grid(path, file, variable_name, options.grid_crs), list(slab), weights, options, executor)
        [result] = reader.aggregate_slabs([slab], strip_row_count)
        return None if reader.decoder.warnings else result
    return None


def _get_circular_period(variable: Any, is_circular: bool | None) -> float | None:
    """Return a full circle in the units of `variable`, or None unless it is a direction."""
    units = get_text_attribute(variable, "units").lower()
    if is_circular is None:
        is_circular = any(DIRECTION_NAME_PATTERN.search(get_text_attribute(variable, key)) for key in NAME_ATTRIBUTES)
    if is_circular and ANGLE_UNIT_PATTERN.fullmatch(units):
        return 2 * np.pi if units.startswith("rad") else 360
    return None
