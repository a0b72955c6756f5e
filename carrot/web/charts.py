"""Builds a line chart of one variable of a grapher dataset, for templates/chart.svg."""

from dataclasses import dataclass
from math import ceil, floor, log10

import polars as pl

from carrot.transform.datasets.grapher_variables import GrapherVariable

# The plot area in SVG units. The template's grid lines and labels assume these values.
PLOT_LEFT, PLOT_TOP, PLOT_WIDTH, PLOT_HEIGHT = 70, 14, 560, 240
LINE_COLOURS = ("#e0741f", "#2f7f93", "#8b5fbf", "#2e9160", "#c2457a", "#a68a00", "#5b7fd6", "#8a6a52")


@dataclass(frozen=True)
class ChartLine:
    """A line shows one series over the years."""

    name: str
    colour: str
    # The x and y of each point, in SVG units.
    points: list[tuple[float, float]]


@dataclass(frozen=True)
class Chart:
    """A chart has everything that its template needs, in SVG units."""

    name: str
    title: str
    caption: str
    lines: list[ChartLine]
    # The coordinate and the label of each tick.
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def build_chart(variable: GrapherVariable) -> Chart:
    """Chart `variable` by year, with a line for each of a sample of countries.

    For a non-numeric variable, each line is one of its values, and shows how many countries have that value.
    """
    rows, series_noun, unit = variable.values, "countries", variable.metadata.get("unit")
    if not rows["value"].dtype.is_numeric():
        rows = rows.group_by("year", country=pl.col("value").cast(pl.String)).len("value")
        series_noun, unit = "values", "number of countries"
    elif isinstance(display := variable.metadata.get("display"), dict):
        if isinstance(factor := display.get("conversionFactor"), int | float):
            rows = rows.with_columns(pl.col("value") * float(factor))
        unit = display.get("unit", unit)
    names, series_count = _sample_series(rows), rows["country"].n_unique()
    rows = rows.filter(pl.col("country").is_in(names)).sort("year").cast({"value": pl.Float64})
    years, values = rows["year"].to_list(), rows["value"].to_list()
    first_year, last_year = years[0], years[-1]
    tick_values = _compute_ticks(min(0, *values), max(0, *values), min_step=0)

    def scale_year(year: float) -> float:
        return round(float(PLOT_LEFT + (year - first_year) / max(last_year - first_year, 1) * PLOT_WIDTH), 1)

    def scale_value(value: float) -> float:
        return round(PLOT_TOP + (tick_values[-1] - value) / (tick_values[-1] - tick_values[0]) * PLOT_HEIGHT, 1)

    lines = []
    for name, colour in zip(names, LINE_COLOURS, strict=False):
        series = rows.filter(pl.col("country") == name).select("year", "value").rows()
        lines.append(ChartLine(name, colour, [(scale_year(year), scale_value(value)) for year, value in series]))
    tick_years = _compute_ticks(first_year, last_year, min_step=1)
    x_ticks = [(scale_year(year), f"{year:.0f}") for year in tick_years if first_year <= year <= last_year]
    y_ticks = [(scale_value(value), _format_tick(value)) for value in tick_values]
    sample_note = f"{len(names)} of {series_count} {series_noun}" if len(names) < series_count else ""
    producers = ", ".join(dict.fromkeys(origin["producer"] for origin in variable.metadata.get("origins", ())))
    caption = ". ".join(filter(None, (unit, sample_note, f"Source: {producers}" if producers else "")))
    return Chart(variable.short_name, variable.title, caption, lines, x_ticks, y_ticks)


def _sample_series(rows: pl.DataFrame) -> list[str]:
    """Choose at most one `country` for each line colour, evenly spaced from the first rank to the last.

    "World" ranks first. The others are ranked by their last year, and then by their value in that year.
    """
    last_rows = rows.sort("year").group_by("country").last()
    ranked_names = last_rows.sort(pl.col("country") == "World", "year", "value", "country", descending=True)["country"]
    line_count = min(len(ranked_names), len(LINE_COLOURS))
    return [ranked_names[index * (len(ranked_names) - 1) // max(line_count - 1, 1)] for index in range(line_count)]


def _compute_ticks(low: float, high: float, min_step: float) -> list[float]:
    """Return evenly spaced values that cover `low` to `high`. The step is 1, 2 or 5 times a power of ten."""
    target_step = max(((high - low) or 1) / 6, min_step)
    magnitude = 10.0 ** floor(log10(target_step))
    step = next(factor * magnitude for factor in (1, 2, 5, 10) if factor * magnitude >= target_step)
    first_index = floor(low / step)
    return [index * step for index in range(first_index, max(ceil(high / step), first_index + 1) + 1)]


def _format_tick(value: float) -> str:
    for magnitude, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M")):
        if magnitude <= abs(value) < magnitude * 1000:
            return f"{value / magnitude:g}{suffix}"
    return f"{value:,g}"
