"""Splits a grapher dataset into variables, for the warehouse and for the site's charts.

A *dimension* is a key column other than `country` and `year`. Each value column gives one variable for each
combination of dimension values: `rate` by `sex` gives `rate__sex_female` and `rate__sex_male`.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import starmap
from typing import Any

import polars as pl

from carrot.errors import CarrotError
from carrot.files import compute_digest
from carrot.transform.datasets.metadata import Metadata
from carrot.transform.datasets.naming import to_short_name
from carrot.transform.datasets.storage import DatasetDirectory
from carrot.transform.datasets.templates import MetadataTemplate, TemplateRenderer

KEY_COLUMNS = ["country", "year"]


@dataclass(frozen=True)
class GrapherVariable:
    """A variable is one series of values by country and year."""

    table_name: str
    short_name: str
    title: str
    metadata: Metadata
    # The value of each dimension, by column name.
    dimensions: dict[str, Any]
    # The columns `country`, `year` and `value`, with no nulls.
    values: pl.DataFrame


def read_variables(dataset: DatasetDirectory) -> list[GrapherVariable]:
    """Return the variables of all tables in `dataset`, omitting those that have only nulls.

    Raises:
        CarrotError: A key or a value is invalid, required metadata is missing, or two variables have the same name.
    """
    variables: list[GrapherVariable] = []
    with TemplateRenderer() as renderer:
        for table_name in dataset.table_names:
            variables += _split_into_variables(dataset, table_name, renderer)
    _raise_if_duplicated(f"short name '{variable.short_name}'" for variable in variables)
    _raise_if_duplicated(f"title '{variable.title}' in '{variable.table_name}'" for variable in variables)
    return variables


def _raise_if_duplicated(descriptions: Iterable[str]) -> None:
    for description, count in Counter(descriptions).items():
        if count > 1:
            raise CarrotError(f"two variables have the {description}. Change one.")


def _split_into_variables(
    dataset: DatasetDirectory, table_name: str, renderer: TemplateRenderer
) -> Iterator[GrapherVariable]:
    """Yield a variable for each value column and each combination of dimension values that has data."""
    primary_key = dataset.read_table_metadata(table_name).get("primary_key", ())
    dimension_names = [name for name in primary_key if name not in KEY_COLUMNS]
    rows = _cast_and_validate_keys(pl.DataFrame(dataset.read_table(table_name)), table_name, dimension_names)
    groups = rows.partition_by(dimension_names, as_dict=True) if dimension_names else {(): rows}
    metadata_by_column = dataset.read_column_metadata(table_name)
    for column in (name for name in rows.columns if name not in (*KEY_COLUMNS, *dimension_names)):
        metadata, value = metadata_by_column.get(column, {}), pl.col(column)
        if rows[column].dtype.is_float():
            if rows[column].is_infinite().any():
                raise CarrotError(
                    f"{table_name}.{column} has an infinite value, perhaps from a division by zero. Set it to null."
                )
            value = value.fill_nan(None)
        if rows.select(value.is_null().all()).item():
            continue
        for key in ("title", "unit", "origins"):
            # Only the unit may be empty.
            if key not in metadata or (key != "unit" and not metadata[key]):
                raise CarrotError(f"{table_name}.{column} has no `{key}`. Set it in a step's .meta.yml.")
        for dimension_values, group in groups.items():
            if len(values := group.select(*KEY_COLUMNS, value.alias("value")).drop_nulls()):
                dimensions = dict(zip(dimension_names, dimension_values, strict=True))
                short_name = "__".join([column, *starmap(_format_name_suffix, dimensions.items())])
                location = f"variable {table_name}.{short_name}"
                rendered_metadata = renderer.render_metadata(metadata, dimensions, location)
                title = _format_title(metadata["title"], rendered_metadata["title"], dimensions, location)
                yield GrapherVariable(table_name, short_name, title, rendered_metadata, dimensions, values)


def _format_name_suffix(dimension_name: str, value: object) -> str:
    """Return a suffix such as `sex_female`. If letters are dropped, as non-Latin ones are, a digest keeps it unique."""
    text = f"{dimension_name}_{value}"
    is_lossy = any(character.isalpha() and not to_short_name(character) for character in text)
    return f"{to_short_name(text)}_{compute_digest(text)[:6]}" if is_lossy else to_short_name(text)


def _format_title(declared_title: str, rendered_title: str, dimensions: dict[str, Any], location: str) -> str:
    """Return `rendered_title`, with suffixes such as ` - Sex: female` unless `declared_title` is a template."""
    if not rendered_title:
        raise CarrotError(f"the `title` of {location} renders as empty. Handle its dimension values in the template.")
    if isinstance(declared_title, MetadataTemplate):
        return rendered_title
    suffixes = (f" - {name.replace('_', ' ').capitalize()}: {value}" for name, value in dimensions.items())
    return rendered_title + "".join(suffixes)


def _cast_and_validate_keys(rows: pl.DataFrame, table_name: str, dimension_names: list[str]) -> pl.DataFrame:
    """Return `rows` with `country` as a string and `year` as an Int64. Raise if a key is null or duplicated."""
    if not set(KEY_COLUMNS) <= set(rows.columns) or not rows["year"].dtype.is_integer():
        raise CarrotError(f"{table_name} needs the columns `country` and `year`, with integer years. Add them.")
    rows = rows.with_columns(pl.col("country").cast(pl.String), pl.col("year").cast(pl.Int64))
    if null_count := rows.select(pl.any_horizontal(pl.col(KEY_COLUMNS).is_null()).sum()).item():
        raise CarrotError(f"in {table_name}, {null_count:,} rows have no country or year. Remove them.")
    if duplicate_count := len(rows) - rows.n_unique([*KEY_COLUMNS, *dimension_names]):
        raise CarrotError(
            f"in {table_name}, {duplicate_count:,} rows have a duplicate country and year. "
            "Add the columns that distinguish them to the table's index."
        )
    return rows
