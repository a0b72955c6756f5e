"""Writes `OutputBatch`es as delimited text, quickly.

Formatting costs about the same for each column, and a CDM table is mostly null or dictionary-encoded columns. So
adjacent columns are joined into one preformatted string wherever possible, and Polars writes those with no quoting.
Timestamps are formatted by looking up the text of the day and that of the time of day.
"""

import re
from collections.abc import Sequence
from datetime import date
from functools import cache, lru_cache, partial
from itertools import groupby
from typing import BinaryIO

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from carrot.load.formats.csv_quoting import join_csv_columns, quote_csv_values
from carrot.load.table_data import OutputBatch
from carrot.load.table_spec import ColumnSpec, ColumnType

SECONDS_PER_DAY = 86_400
# The lookup table of dates is built and cached in whole pages, unless an outlier such as 9999-12-31 needs too many.
DAYS_PER_PAGE, MAX_PAGES = 4096, 16
MIN_DAY, MAX_DAY = ((day - date(1970, 1, 1)).days for day in (date.min, date.max))
# In a template, these reserve the bytes of `YYYY-MM-DD` and `HH:MM:SS`.
DATE_PLACEHOLDER, TIME_PLACEHOLDER = "dddddddddd", "tttttttt"

# Adjacent columns that are formatted as one string.
type ColumnGroup = tuple[ColumnSpec, ...]


class CsvWriter:
    """The writer appends rows to `file`, and quotes only the values that need it."""

    def __init__(self, file: BinaryIO, columns: Sequence[ColumnSpec], separator: str) -> None:
        self._file, self._columns, self._separator = file, columns, separator

    def write_header(self) -> None:
        """Write the line of column names."""
        self._file.write(f"{self._separator.join(column.name for column in self._columns)}\n".encode())

    def write_batch(self, batch: OutputBatch) -> None:
        """Write one line for each row of `batch`."""
        if not batch.row_count:
            return
        groups = [(key, tuple(group)) for key, group in groupby(self._columns, partial(_get_group_key, batch))]
        encoded_texts = iter(self._format_encoded_groups(tuple(group for key, group in groups if key is None), batch))
        texts: list[pl.Series] = []
        # An array that fills several groups, such as a start date that is also the end date, is formatted once.
        array_texts: dict[object, pl.Series] = {}
        for key, group in groups:
            cache_key = (key, *(column.data_type for column in group))
            if key is not None and cache_key not in array_texts:
                array_texts[cache_key] = self._format_array(group, batch.arrays[group[0].name])
            texts.append(next(encoded_texts) if key is None else array_texts[cache_key])
        frame = pl.DataFrame({str(index): text for index, text in enumerate(texts)})
        frame.write_csv(self._file, include_header=False, separator=self._separator, quote_style="never")

    def _format_array(self, group: ColumnGroup, values: pa.Array) -> pl.Series:
        if pa.types.is_timestamp(values.type):
            return format_timestamps(values, [column.data_type for column in group], self._separator)
        return pl.Series(quote_csv_values(values, self._separator))

    def _format_encoded_groups(self, groups: tuple[ColumnGroup, ...], batch: OutputBatch) -> list[pl.Series]:
        """Return the text of each of `groups`, whose columns are all null or dictionary-encoded."""
        if not (dictionary := batch.dictionary):
            empty_fields = (pl.Series([self._separator * (len(group) - 1)]) for group in groups)
            return [text.new_from_index(0, batch.row_count) for text in empty_fields]
        if (cache_key := (groups, self._separator)) not in dictionary.text_cache:
            texts = {str(index): self._join_group(group, dictionary.values) for index, group in enumerate(groups)}
            dictionary.text_cache[cache_key] = pl.DataFrame(texts)
        return dictionary.text_cache[cache_key][pl.Series(dictionary.indices)].get_columns() if groups else []

    def _join_group(self, group: ColumnGroup, values: pa.Table) -> pl.Series:
        names, nulls = values.column_names, pa.nulls(len(values), pa.string())
        arrays = [values[column.name].combine_chunks() if column.name in names else nulls for column in group]
        return pl.Series(join_csv_columns(arrays, self._separator))


def _get_group_key(batch: OutputBatch, column: ColumnSpec) -> int | tuple[int, str] | None:
    """Return a key that is equal for adjacent columns of one group, and None if `column` has no array.

    Only columns that share a timestamp array, such as a date and its datetime, have equal keys that are not None.
    """
    if (values := batch.arrays.get(column.name)) is None:
        return None
    return id(values) if pa.types.is_timestamp(values.type) else (id(values), column.name)


def format_timestamps(timestamps: pa.Array, data_types: Sequence[ColumnType], separator: str) -> pl.Series:
    """Format each of `timestamps`, which are in milliseconds, once for each of `data_types`.

    For `["date", "datetime"]` and a comma, one result is `2020-01-03,2020-01-03 08:30:00`. All results have the same
    length, so they are built as the rows of a byte matrix.
    """
    milliseconds = timestamps.view(pa.int64())
    if timestamps.null_count:
        milliseconds = milliseconds.fill_null(pc.min(milliseconds).as_py() or 0)
    seconds = milliseconds.to_numpy() // 1000
    days = seconds // SECONDS_PER_DAY
    quote = '"' if separator in " :" else ""
    datetime_field = f"{quote}{DATE_PLACEHOLDER} {TIME_PLACEHOLDER}{quote}"
    template = separator.join(DATE_PLACEHOLDER if data_type == "date" else datetime_field for data_type in data_types)

    first_page, last_page = (int(day) // DAYS_PER_PAGE for day in (days.min(), days.max()))
    if last_page - first_page < MAX_PAGES:
        matrix = _format_day_pages(first_page, last_page, template).take(days - first_page * DAYS_PER_PAGE, axis=0)
    else:
        distinct_days, indices = np.unique(days, return_inverse=True)
        matrix = _format_days(distinct_days, template).take(indices, axis=0)
    if time_offsets := [match.start() for match in re.finditer(TIME_PLACEHOLDER, template)]:
        times = _build_time_lookup().take(seconds - days * SECONDS_PER_DAY)
        for offset in time_offsets:
            np.ndarray(len(matrix), np.uint64, matrix, offset, strides=len(template))[:] = times

    buffers = [None, pa.py_buffer(np.arange(0, matrix.size + 1, len(template))), pa.py_buffer(matrix)]
    texts = pl.Series(pa.Array.from_buffers(pa.large_string(), len(matrix), buffers))
    if timestamps.null_count:
        return texts.set(pl.Series(timestamps.is_null()), separator * (len(data_types) - 1))
    return texts


@lru_cache(16)
def _format_day_pages(first_page: int, last_page: int, template: str) -> NDArray[np.uint8]:
    days = np.arange(first_page * DAYS_PER_PAGE, (last_page + 1) * DAYS_PER_PAGE)
    return _format_days(days.clip(MIN_DAY, MAX_DAY), template)


def _format_days(days: NDArray[np.int64], template: str) -> NDArray[np.uint8]:
    """Return one row of bytes for each of `days`: `template`, with the date in each `DATE_PLACEHOLDER`."""
    matrix = np.tile(np.frombuffer(template.encode(), np.uint8), (len(days), 1))
    dates = _format_as_byte_matrix(pa.array(days.astype(np.int32), pa.date32()))
    for match in re.finditer(DATE_PLACEHOLDER, template):
        matrix[:, match.start() : match.end()] = dates
    return matrix


def _format_as_byte_matrix(values: pa.Array) -> NDArray[np.uint8]:
    """Return one row of bytes for each of `values`, whose texts must all have the same length."""
    texts = values.cast(pa.string())
    return np.frombuffer(texts.buffers()[2], np.uint8, len(texts) * len(texts[0].as_py())).reshape(len(texts), -1)


@cache
def _build_time_lookup() -> NDArray[np.uint64]:
    """Return the 8 bytes of `HH:MM:SS` for each second of a day, as one integer."""
    seconds = pa.array(np.arange(SECONDS_PER_DAY, dtype=np.int32), pa.time32("s"))
    return _format_as_byte_matrix(seconds).view(np.uint64).ravel()
