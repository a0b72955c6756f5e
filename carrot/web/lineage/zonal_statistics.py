"""The columns of a `zonal_statistics` result, and its map.

The functions import the geometry libraries themselves, because those belong to the optional extra `climate`.
"""

import logging
from contextlib import suppress
from typing import TYPE_CHECKING

from carrot.errors import CarrotError
from carrot.transform.climate.task import ZonalStatistics
from carrot.web.data_dictionary import DataDictionary

if TYPE_CHECKING:
    from carrot.web.area_map import AreaMap

log = logging.getLogger(__name__)


def add_zonal_lineage(task: ZonalStatistics, dictionary: DataDictionary, units: dict[str, str]) -> None:
    """Link each column of the result to the grid, shape and weight files. `units` is keyed by variable."""
    from carrot.transform.climate.shape_reader import ShapeReader

    result, shapes = dictionary.get_or_add_file(task.destination_file_path), dictionary.get_or_add_file(task.shapes)
    grids, id_fields = list(map(dictionary.get_or_add_file, task.grid)), list(task.id_field)
    # The shapes may not have been downloaded yet.
    with suppress(CarrotError, OSError):
        id_fields = ShapeReader(task).id_fields
    area_keys = [dictionary.get_or_add_key(shapes, "geometry")]
    if task.weights:
        weights = dictionary.get_or_add_file(task.weights)
        area_keys.append(dictionary.get_or_add_key(weights, task.weights_variable or "population"))
    time_keys = [dictionary.get_or_add_key(grid, "time") for grid in grids]
    dictionary.get_or_add_column(result, "date").add_sources(time_keys)
    id_keys = [dictionary.get_or_add_key(shapes, field) for field in id_fields or ["id"]]
    dictionary.get_or_add_column(result, task.geography).add_sources(id_keys)
    for variable in task.variable:
        # With several variables, each is assumed to come from the files named after it, if there are any.
        matching_grids = [grid for grid in grids if variable in grid.name] if len(task.variable) > 1 else []
        grid_keys = [dictionary.get_or_add_key(grid, variable) for grid in matching_grids or grids]
        for name, statistic in zip(task.get_output_columns(variable), task.statistics, strict=True):
            column = dictionary.get_or_add_column(result, name)
            column.add_sources(grid_keys + area_keys, "aggregated", f"{statistic}({variable}) over each area")
            if units.get(variable) and statistic != "coverage":
                column.description = f"In {units[variable]}"


def try_build_area_map(task: ZonalStatistics, units: dict[str, str]) -> AreaMap | None:
    """Return the map of the task's result, or None if it has no values. Warn and return None if it is unreadable."""
    from polars.exceptions import PolarsError

    from carrot.web.area_map import build_area_map

    try:
        return build_area_map(task, "" if task.statistics[0] == "coverage" else units.get(task.variable[0], ""))
    except CarrotError, PolarsError, OSError:
        log.warning("Cannot draw the map of %s until it is rebuilt.", task.destination_file_path)
        return None
