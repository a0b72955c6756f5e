"""The parameters of `zonal_statistics`, and the syntax of its `dates`."""

import re
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from carrot.config.base import ConfigModel, StringList, UserPath, wrap_single_string
from carrot.config.reader_options import ReaderOptions

# Year, month and day. Unlike `datetime.date`, it holds the days of any calendar, such as 30 February.
type CalendarDay = tuple[int, int, int]
type DayFilter = Callable[[CalendarDay], bool]

OPTION_ALIASES = {"center": "centre", "covered_share": "coverage", "covered": "coverage"}
OUTPUT_EXTENSIONS = (".csv", ".csv.gz", ".parquet")
DELIMITED_SUFFIXES = (".csv", ".tsv", ".psv")

MONTH_PATTERN = r"(?:0?[1-9]|1[0-2])"
DAY_PATTERN = r"(?:0?[1-9]|[12]\d|3[01])"
DATE_PATTERN = rf"\d{{4}}(?:-{MONTH_PATTERN}(?:-{DAY_PATTERN})?)?"
# For terms such as `month:1,2`: the pattern of one item, and the indices in a `CalendarDay` that it must match.
LIST_SELECTORS = {
    "month": (MONTH_PATTERN, [1]),
    "dayofmonth": (DAY_PATTERN, [2]),
    "date": (f"{MONTH_PATTERN}-{DAY_PATTERN}", [1, 2]),
}


def _normalize_choice(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    choice = re.sub(r"[ -]", "_", value.strip().lower())
    return OPTION_ALIASES.get(choice, choice)


def _make_splitter(separator: str) -> BeforeValidator:
    return BeforeValidator(
        lambda value: [item.strip() for item in value.split(separator)] if isinstance(value, str) else value
    )


def _restore_date_terms(value: Any) -> Any:
    """Undo YAML's parsing, which takes `month: 6` for a mapping and splits `[month:6,7]` at its comma."""
    terms: list[Any] = []
    for item in value if isinstance(value, list) else [value]:
        if isinstance(item, dict):
            terms += [f"{selector}:{','.join(wrap_single_string(numbers))}" for selector, numbers in item.items()]
        elif terms and re.fullmatch(r"\d\d?(-\d\d?)?", str(item)):
            terms[-1] = f"{terms[-1]},{item}"
        else:
            terms.append(item)
    return terms


Statistic = Annotated[Literal["mean", "min", "max", "sum", "coverage"], BeforeValidator(_normalize_choice)]


class ZonalOptions(ConfigModel):
    """The `params` of a `zonal_statistics` asset. docs/climate.md describes each of them."""

    grid: Annotated[tuple[UserPath, ...], BeforeValidator(wrap_single_string), Field(min_length=1)]
    variable: Annotated[tuple[str, ...], _make_splitter(","), Field(min_length=1)]
    shapes: UserPath
    destination_file_path: UserPath
    # Several fields are concatenated into one id.
    id_field: Annotated[tuple[str, ...], _make_splitter("+")] = ()
    geography: str = "id"
    dates: Annotated[StringList, BeforeValidator(_restore_date_terms)] = ()
    statistics: Annotated[tuple[Statistic, ...], _make_splitter(","), Field(min_length=1)] = ("mean",)
    strategy: Annotated[Literal["exact", "centre", "all_touched"], BeforeValidator(_normalize_choice)] = "exact"
    # A zone with a smaller fraction of its area inside the grid's extent gets no value.
    min_coverage: Annotated[float, Field(ge=0, le=1)] = 0.01
    # An empty tuple turns off the detection of undeclared fill values.
    nodata: Annotated[tuple[float, ...], BeforeValidator(wrap_single_string)] | None = None
    weights: UserPath | None = None
    weights_variable: str | None = None
    circular: bool | None = None
    impossible_dates: Literal["refuse", "skip"] = "refuse"
    map: bool = True
    layer: str | None = None
    # Applies to `shapes` in delimited text.
    reader: ReaderOptions = Field(default_factory=ReaderOptions)
    shapes_crs: str | None = None
    grid_crs: str | None = None

    @field_validator("dates")
    @classmethod
    def _validate_dates(cls, terms: tuple[str, ...]) -> tuple[str, ...]:
        terms = tuple(filter(str.strip, terms))
        parse_day_filter(terms)
        return terms

    @field_validator("destination_file_path")
    @classmethod
    def _validate_extension(cls, path: Path) -> Path:
        if not path.name.lower().endswith(OUTPUT_EXTENSIONS):
            raise ValueError(f"must end in one of {', '.join(OUTPUT_EXTENSIONS)}")
        return path

    @model_validator(mode="after")
    def _validate_columns_and_weights(self) -> Self:
        names = ["date", self.geography, *self.value_columns]
        if len({name.lower() for name in names}) < len(names) or not all(names):
            raise ValueError("two columns of the output would have the same name, or a column would have no name")
        if self.weights_variable and not self.weights:
            raise ValueError("`weights_variable` requires `weights`")
        if self.weights and self.strategy != "exact":
            raise ValueError("`weights` requires `strategy: exact`")
        return self

    @property
    def value_columns(self) -> list[str]:
        return [name for variable in self.variable for name in self.get_output_columns(variable)]

    def get_output_columns(self, variable: str) -> list[str]:
        """Return the name of the output column for each statistic of `variable`."""
        return [f"{variable}_{statistic}" for statistic in self.statistics] if len(self.statistics) > 1 else [variable]


def parse_day_filter(terms: Iterable[str]) -> DayFilter:
    """Return a predicate for the days that any of `terms` selects, or for all days if there are no terms."""
    filters = [_parse_date_term(re.sub(r"\s", "", term.lower())) for term in terms]
    return lambda day: not filters or any(is_selected(day) for is_selected in filters)


def is_term_covered(term: str, days: Collection[CalendarDay]) -> bool:
    """Return whether `term` selects one of `days`, and names no day before or after all of them."""
    named_days = map(_parse_date_components, re.findall(r"\d{4}-\d+-\d+", term))
    return any(map(parse_day_filter([term]), days)) and all(min(days) <= day <= max(days) for day in named_days)


def _parse_date_term(term: str) -> DayFilter:
    selector, _, items = term.partition(":")
    if selector in LIST_SELECTORS:
        pattern, indices = LIST_SELECTORS[selector]
        if re.fullmatch(f"{pattern}(,{pattern})*", items):
            selected = set(map(_parse_date_components, items.split(",")))
            return lambda day: tuple(day[index] for index in indices) in selected
    if match := re.fullmatch(rf"({DATE_PATTERN})(?:(?::|\.\.)({DATE_PATTERN}))?", term):
        first, last = _parse_date_components(match[1]), _parse_date_components(match[2] or match[1])
        if first[: len(last)] <= last:
            return lambda day: first <= day and day[: len(last)] <= last
    raise ValueError(
        "must be like 2019-01-15, 2019-01, 2019, 2019-01-15:2019-02-15 (the earlier first), "
        "month:1,2, dayofmonth:12 or date:03-14"
    )


def _parse_date_components(text: str) -> tuple[int, ...]:
    return tuple(map(int, text.split("-")))
