"""Cron schedules, and the time windows into which a partitioned asset is divided. A tick is a firing of a schedule."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, tzinfo
from itertools import islice, pairwise
from math import inf
from typing import NamedTuple

from cronsim import CronSim, CronSimError

from carrot.errors import ConfigError

CRON_ALIASES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
MAX_PARTITION_COUNT = 200_000


@dataclass(frozen=True)
class CronSchedule:
    """A cron expression in a time zone. An invalid expression raises `ConfigError`."""

    expression: str
    time_zone: tzinfo = UTC

    def __post_init__(self) -> None:
        try:
            self.iterate_ticks(0)
        except CronSimError as error:
            raise ConfigError(
                f"'{self.expression}' is not a cron schedule: {str(error).lower()}. Write the minute, hour, day, month "
                "and weekday, as in `0 6 * * *`, or an alias such as `@daily`."
            ) from None

    @property
    def fields(self) -> list[str]:
        return CRON_ALIASES.get(self.expression.lower(), self.expression).split()

    def iterate_ticks(self, timestamp: float, reverse: bool = False) -> Iterator[datetime]:
        """Iterate over the ticks strictly after `timestamp`, or strictly before it if `reverse` is set."""
        return CronSim(" ".join(self.fields), datetime.fromtimestamp(int(timestamp), self.time_zone), reverse)

    def get_next_tick(self, timestamp: float) -> float:
        """Return the first tick after `timestamp`, or infinity if there is none."""
        return next((tick.timestamp() for tick in self.iterate_ticks(timestamp)), inf)

    def get_previous_tick(self, timestamp: float) -> float:
        """Return the last tick at or before `timestamp`, or minus infinity if there is none."""
        return next((tick.timestamp() for tick in self.iterate_ticks(timestamp + 1, reverse=True)), -inf)


class TimeRange(NamedTuple):
    """A half-open range of Unix timestamps."""

    start: float
    end: float


class PartitionWindow(NamedTuple):
    """The key and the time bounds of one partition."""

    key: str
    start: datetime
    end: datetime

    @property
    def time_range(self) -> TimeRange:
        """The bounds as timestamps. As datetimes, the hour that is repeated when DST ends would equal the first."""
        return TimeRange(self.start.timestamp(), self.end.timestamp())


@dataclass(frozen=True)
class TimePartitions:
    """The windows between consecutive ticks of `cron`, from `start` to `end`."""

    cron: CronSchedule
    start: datetime
    end: datetime | None
    key_format: str
    # The number of unfinished windows to include. A negative number omits that many finished windows.
    end_offset: int = 0
    # If set, a finished window is listed only from this schedule's next tick.
    release_schedule: CronSchedule | None = None

    def list_windows(self, now: float) -> list[PartitionWindow]:
        """Return the windows that exist at `now`. Raise `ConfigError` if there are too many, or keys collide."""
        now = self.release_schedule.get_previous_tick(now) if self.release_schedule else now
        end_timestamp = self.end.timestamp() if self.end else inf
        windows, unfinished_count = [], 0
        for start, end in self._iterate_bounds(self.start):
            unfinished_count += end.timestamp() > now
            if end.timestamp() > end_timestamp or unfinished_count > max(self.end_offset, 0):
                break
            windows.append(self._create_window(start, end))
            if len(windows) > MAX_PARTITION_COUNT:
                hint = "Start later, or make them longer."
                raise ConfigError(f"there are more than {MAX_PARTITION_COUNT:,} partitions. {hint}")
        if len({window.key for window in windows}) < len(windows):
            raise ConfigError("two partitions get the same key. Give `fmt` a finer unit of time.")
        return windows[: self.end_offset] if self.end_offset < 0 and unfinished_count else windows

    def create_sample_window(self, year: int) -> PartitionWindow:
        """Return an artificial window in `year`, whose key is the same for all partitions with this `key_format`."""
        start = datetime(year, 1 + year % 12, 1 + year % 28, year % 24, tzinfo=self.cron.time_zone)
        return self._create_window(start, start.replace(year=year + 1))

    def create_adjacent_sample_windows(self, year: int) -> list[PartitionWindow]:
        """Return two consecutive windows, which share a month or a year if any two do."""
        bounds = self._iterate_bounds(self.create_sample_window(year).start)
        return [self._create_window(start, end) for start, end in islice(bounds, 2)]

    def _iterate_bounds(self, start: datetime) -> Iterator[tuple[datetime, datetime]]:
        return pairwise(self.cron.iterate_ticks(start.timestamp() - 1))

    def _create_window(self, start: datetime, end: datetime) -> PartitionWindow:
        is_repeated_hour = start.fold and start.utcoffset() != start.replace(fold=0).utcoffset()
        return PartitionWindow(start.strftime(self.key_format + ("%z" if is_repeated_hour else "")), start, end)
