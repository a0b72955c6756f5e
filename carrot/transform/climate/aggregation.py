"""Multiplies a slab of a grid by the zones' weights, and turns the sums into statistics."""

from collections import defaultdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from carrot.transform.climate.cf_decoding import ValueDecoder
from carrot.transform.climate.grid_axes import FloatArray
from carrot.transform.climate.weights import GridStrip, ZoneWeights

# Directions that cancel each other have no mean.
MIN_RESULTANT_LENGTH = 1e-9
# Coverage fractions are 32-bit floats, so further digits of a mean are noise.
MEAN_DIGITS, OTHER_DIGITS = 8, 12


class SlabAggregator:
    """Accumulates one slab strip by strip. It works on stored numbers, and unpacks only the results.

    Args:
        period: A full circle in the variable's units if it is a direction, and otherwise None.
    """

    def __init__(
        self,
        weights: ZoneWeights,
        decoder: ValueDecoder,
        statistics: tuple[str, ...],
        period: float | None,
        step_count: int,
    ) -> None:
        self._weights, self._decoder, self._statistics, self._period = weights, decoder, statistics, period
        shape = (step_count, len(weights.zone_ids))
        # By weight type and term. The term "weight" is the total weight of the valid cells.
        self._sums: dict[tuple[str, str], FloatArray] = defaultdict(lambda: np.zeros(shape))
        self._extremes = {name: np.full(shape, np.nan) for name in ("min", "max") if name in statistics}

    def add_strip(self, strip: GridStrip, slab: NDArray[Any]) -> None:
        """Add the stored numbers of `strip`, which `slab` holds by step, row and column."""
        slab = slab.reshape(len(slab), -1)
        valid_masks = self._decoder.detect_valid_numbers(slab)
        for step, (numbers, is_valid) in enumerate(zip(slab, valid_masks, strict=True)):
            # In most grids the same cells are empty at every step.
            if not step or not np.array_equal(is_valid, valid_masks[step - 1]):
                valid_weights = {name: matrix @ is_valid.astype(float) for name, matrix in strip.matrices.items()}
            terms = {"value": np.where(is_valid, numbers, 0).astype(float)}
            if self._period and "mean" in self._statistics:
                angles = self._decoder.unpack_numbers(terms["value"]) * (2 * np.pi / self._period)
                terms |= {"sine": np.sin(angles) * is_valid, "cosine": np.cos(angles) * is_valid}
            for weight_type, matrix in strip.matrices.items():
                self._sums[weight_type, "weight"][step, strip.zone_indices] += valid_weights[weight_type]
                for term, values in terms.items():
                    self._sums[weight_type, term][step, strip.zone_indices] += matrix @ values
            if self._extremes:
                self._update_extremes(step, strip, np.where(is_valid, terms["value"], np.nan))

    def compute_statistic(self, statistic: str) -> FloatArray:
        """Return `statistic` by step and zone, with NaN where a zone has no valid cell."""
        with np.errstate(invalid="ignore", divide="ignore"):
            values = self._compute_unrounded(statistic)
            _round_significant(values, MEAN_DIGITS if statistic == "mean" else OTHER_DIGITS)
        if statistic != "coverage":
            values[:, self._weights.is_below_min_coverage] = np.nan
        return values

    def count_unweighted_means(self) -> int:
        """Return how many means are weighted by area for lack of population, although `weights` is set."""
        if "mean" not in self._statistics or "population" not in self._weights.entries_by_type:
            return 0
        is_unweighted = (self._sums["population", "weight"] == 0) & (self._sums["area", "weight"] > 0)
        return int(np.count_nonzero(is_unweighted & ~self._weights.is_below_min_coverage))

    def _update_extremes(self, step: int, strip: GridStrip, numbers: FloatArray) -> None:
        matrix = strip.matrices["area"]
        rows = np.flatnonzero(np.diff(matrix.indptr))
        zones, numbers = strip.zone_indices[rows], numbers[matrix.indices]
        for name, extremes in self._extremes.items():
            # With a negative scale, the highest stored number is the lowest value.
            ufunc = np.fmin if (name == "min") == (self._decoder.scale >= 0) else np.fmax
            extremes[step, zones] = ufunc(extremes[step, zones], ufunc.reduceat(numbers, matrix.indptr[rows]))

    def _compute_unrounded(self, statistic: str) -> FloatArray:
        sums, decoder = self._sums, self._decoder
        if statistic == "coverage":
            fractions = sums["area", "weight"] / self._weights.zone_areas * self._weights.inside_fractions
            return np.nan_to_num(fractions).round(6)
        if statistic == "sum":
            # Each cell adds the offset once, so a sum is not unpacked as a single number is.
            weight = sums["fraction", "weight"]
            return np.where(weight > 0, sums["fraction", "value"] * decoder.scale + weight * decoder.offset, np.nan)
        if statistic in self._extremes:
            return decoder.unpack_numbers(self._extremes[statistic])
        if "population" in self._weights.entries_by_type:
            # An uninhabited zone still gets a mean.
            has_population = sums["population", "weight"] > 0
            return np.where(has_population, self._compute_mean("population"), self._compute_mean("area"))
        return self._compute_mean("area")

    def _compute_mean(self, weight_type: str) -> FloatArray:
        weight = self._sums[weight_type, "weight"]
        if not self._period:
            return self._decoder.unpack_numbers(self._sums[weight_type, "value"] / weight)
        sine, cosine = self._sums[weight_type, "sine"], self._sums[weight_type, "cosine"]
        angles = (np.arctan2(sine, cosine) / (2 * np.pi)).round(12) % 1 * self._period
        return np.where(np.hypot(sine, cosine) > MIN_RESULTANT_LENGTH * weight, angles, np.nan)


def _round_significant(values: FloatArray, digit_count: int) -> None:
    """Round in place to `digit_count` significant digits or one more. The binary exponent selects the scale."""
    scales = 10.0 ** (digit_count - np.ceil(np.arange(-1100, 1100) * np.log10(2) - 0.31)).clip(0, 300)
    for row in values:
        scale = scales[np.frexp(row)[1] + 1100]
        np.divide(np.rint(row * scale), scale, out=row)
