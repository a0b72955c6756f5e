"""Selects the time steps that `dates` asks for, across all variables and files of a run."""

import re
from collections.abc import Mapping
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, NamedTuple

import cftime
import numpy as np

from carrot.errors import InputError
from carrot.transform.climate.cf_decoding import decode_cf, get_text_attribute
from carrot.transform.climate.grid import Grid, find_variable_name, make_missing_variable_error, read_coordinate
from carrot.transform.climate.options import CalendarDay, ZonalOptions, is_term_covered, parse_day_filter

UTC_OFFSET_PATTERN = re.compile(r"(:\d\d(?:\.\d*)?)\s*[-+]\d\d?(:?\d\d)?$")


class GridSelection(NamedTuple):
    """The selected time steps of one grid."""

    grid: Grid
    # By index in the file. A grid with no time has one step, whose timestamp is None.
    timestamp_by_index: dict[int, datetime | None]
    # The day of every step, selected or not.
    all_days: list[CalendarDay]


class TimeAxis:
    """The timestamps of the output, and the steps of each file that supply them."""

    def __init__(self, options: ZonalOptions, file_by_path: Mapping[Path, object]) -> None:
        self._options, self._file_by_path = options, file_by_path
        self.warnings: list[str] = []
        # Whether no day has several steps, so that the output has dates and not timestamps.
        self.is_daily = True
        # For each variable, the grids that have a selected step, the earliest first.
        self.selections = list(map(self._select_variable_steps, options.variable))
        timestamps_by_variable = list(map(_collect_unique_timestamps, self.selections))
        self.timestamps = timestamps_by_variable[0]
        output_times = {
            tuple(timestamp.date() if timestamp and self.is_daily else timestamp for timestamp in timestamps)
            for timestamps in timestamps_by_variable
        }
        if len(output_times) > 1:
            raise InputError("the variables do not have the same days. Narrow `dates`, or give each an asset.")

    def _select_variable_steps(self, variable: str) -> list[GridSelection]:
        grids = self._find_grids(variable)
        selections = list(map(self._select_steps, grids))
        days = {day for selection in selections for day in selection.all_days}
        day_range = f"{_format_day(min(days))} to {_format_day(max(days))}" if days else "no day"
        selections = [selection for selection in selections if selection.timestamp_by_index]
        if not selections:
            location = grids[0].path if len(grids) == 1 else "`grid`"
            raise InputError(f"`dates` selects no day of {location}, which has {day_range}. Correct it.")
        if terms := [term for term in self._options.dates if not is_term_covered(term, days)]:
            self.warnings.append(f"'{variable}' has {day_range}, which does not cover {', '.join(terms)}.")
        step_days = [day for selection in selections for day in selection.all_days]
        self.is_daily &= len(set(step_days)) == len(step_days)
        return sorted(
            selections, key=lambda selection: next(iter(selection.timestamp_by_index.values())) or datetime.min
        )

    def _find_grids(self, variable: str) -> list[Grid]:
        """Return a grid for each file that has `variable`. Every file must have one of the requested variables."""
        options, file_by_path = self._options, self._file_by_path
        names = {path: find_variable_name(file, variable) for path, file in file_by_path.items()}
        for path, file in file_by_path.items():
            if not (any(names.values()) and any(find_variable_name(file, name) for name in options.variable)):
                raise make_missing_variable_error(path, file, variable)
        grids = [Grid(path, file_by_path[path], name, options.grid_crs) for path, name in names.items() if name]
        path_by_unit = {get_text_attribute(grid.variable, "units"): grid.path for grid in grids}
        if len(path_by_unit) > 1:
            details = ", ".join(f"{path} in '{unit}'" for unit, path in path_by_unit.items())
            raise InputError(f"'{variable}' has different units: {details}. Give each an asset.")
        return grids

    def _select_steps(self, grid: Grid) -> GridSelection:
        if grid.time_coordinate is None:
            if self._options.dates:
                raise InputError(f"{grid.path} has no time coordinate. Remove `dates`.")
            return GridSelection(grid, {0: None}, [])
        calendar = get_text_attribute(grid.time_coordinate, "calendar").lower() or "standard"
        try:
            # Round to the second, since a time that was stored as a float may be just before midnight.
            times = [time + timedelta(milliseconds=500) for time in _decode_times(grid, calendar)]
        except ValueError, OverflowError, TypeError:
            raise InputError(
                f"{grid.path}: the times of '{grid.time_coordinate.name}' cannot be read. Give it units like "
                "`days since 1900-01-01`, in one of CF's calendars."
            ) from None
        selection = GridSelection(grid, {}, [(time.year, time.month, time.day) for time in times])
        is_selected, skipped_count = parse_day_filter(self._options.dates), 0
        for index, (day, time) in enumerate(zip(selection.all_days, times, strict=True)):
            if not is_selected(day):
                continue
            try:
                selection.timestamp_by_index[index] = datetime(*day, time.hour, time.minute, time.second)
            except ValueError:
                skipped_count += 1
                if self._options.impossible_dates == "refuse":
                    raise InputError(
                        f"{grid.path} has the calendar {calendar}, and SQL cannot represent its date "
                        f"{_format_day(day)}. Choose other `dates`, or set `impossible_dates: skip`."
                    ) from None
        if skipped_count:
            self.warnings.append(f"{grid.path}: days skipped, since SQL cannot represent them: {skipped_count:,}.")
        return selection


def _decode_times(grid: Grid, calendar: str) -> list[Any]:
    """Return each step's time in the file's time zone. A period that is labelled with its end gets its start."""
    numbers = read_coordinate(grid.time_coordinate)
    if (bounds := grid.read_bounds(grid.time_coordinate)) is not None:
        numbers = np.where(numbers == bounds.max(axis=1), bounds.min(axis=1), numbers)
    if not np.isfinite(numbers).all():
        # xarray would decode it as the reference date.
        raise ValueError("a time is NaN or infinite")
    # xarray would convert to UTC, which can change the day.
    units = UTC_OFFSET_PATTERN.sub(r"\1", get_text_attribute(grid.time_coordinate, "units"))
    # xarray recognizes only a lower-case "since".
    units = re.sub("(?i)since", "since", units)
    # xarray decodes neither CDO's absolute dates nor months of unequal length.
    if units.startswith("day as %Y%m%d"):
        days = (cftime.datetime.strptime(f"{int(number):08}", "%Y%m%d", calendar) for number in numbers)
        return [day + timedelta(days=number % 1) for day, number in zip(days, numbers, strict=True)]
    if units.startswith("months since") and calendar != "360_day":
        [origin] = decode_cf([0], units=units.replace("months", "days"), calendar=calendar)
        months = (divmod(origin.year * 12 + origin.month - 1 + int(number // 1), 12) for number in numbers)
        return [cftime.datetime(year, month + 1, 1, calendar=calendar) for year, month in months]
    return list(decode_cf(numbers, units=units, calendar=calendar))


def _collect_unique_timestamps(selections: list[GridSelection]) -> list[datetime | None]:
    """Return all selected timestamps. Raise if one repeats, or if a daily file shares a day with another file."""
    daily_path_by_day = {
        day: grid.path for grid, _, days in selections if len(set(days)) == len(days) > 1 for day in days
    }
    path_by_timestamp: dict[datetime | None, Path] = {}
    for grid, timestamp_by_index, _ in selections:
        for timestamp in timestamp_by_index.values():
            day = timestamp.timetuple()[:3] if timestamp else (0, 0, 0)
            other_path = path_by_timestamp.get(timestamp) or daily_path_by_day.get(day, grid.path)
            if other_path != grid.path or timestamp in path_by_timestamp:
                subject = (
                    f"two steps of {grid.path}" if other_path == grid.path else f"both {other_path} and {grid.path}"
                )
                raise InputError(f"{subject} hold {_format_day(day) if timestamp else 'no time'}. Give each day once.")
            path_by_timestamp[timestamp] = grid.path
    return list(path_by_timestamp)


def _format_day(day: CalendarDay) -> str:
    return "{:04}-{:02}-{:02}".format(*day)
