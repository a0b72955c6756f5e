"""Rounds and suppresses counts for the report page. Every number about patients on the page is a `RoundedCount`."""

from dataclasses import dataclass
from typing import SupportsInt

MIN_REPORTED_COUNT = 5


@dataclass(frozen=True, order=True)
class RoundedCount:
    """A count rounded to a multiple of `MIN_REPORTED_COUNT`. A smaller non-zero count is suppressed, with `value` 0.

    Large counts are rounded too, because subtracting exact counts from an exact total would reveal a suppressed one.
    """

    value: int
    is_suppressed: bool

    @staticmethod
    def from_exact(count: SupportsInt) -> RoundedCount:
        """Round or suppress `count`."""
        if (exact_count := int(count)) < MIN_REPORTED_COUNT:
            return RoundedCount(0, is_suppressed=exact_count > 0)
        return RoundedCount(MIN_REPORTED_COUNT * round(exact_count / MIN_REPORTED_COUNT), is_suppressed=False)

    def __bool__(self) -> bool:
        return bool(self.value or self.is_suppressed)

    def __str__(self) -> str:
        return self.text_with_zero_suppressed if self else "none"

    @property
    def text_with_zero_suppressed(self) -> str:
        """The count as text, with zero shown as suppressed: that nobody has an attribute is a fact about everyone."""
        return f"{self.value:,}" if self.value else f"<{MIN_REPORTED_COUNT}"

    def format_percentage(self, total: RoundedCount) -> str:
        """Format this count as a percentage of `total`, with only as many digits as the rounding justifies.

        The result is empty if the count is zero or suppressed, or if `total` is too small for a whole percentage.
        """
        if not self.value or total.value < 100 * MIN_REPORTED_COUNT:
            return ""
        percent = 100 * self.value / total.value
        decimals = 1 if total.value >= 1000 * MIN_REPORTED_COUNT else 0
        resolution = 0.1**decimals
        if percent < resolution or 100 - resolution < percent < 100:
            return f"<{resolution:g}%" if percent < 50 else f">{100 - resolution:g}%"
        return f"{percent:.{decimals}f}%"
