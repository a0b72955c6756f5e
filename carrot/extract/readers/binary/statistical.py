"""Reads SAS, Stata and SPSS files with pyreadstat.

These formats store a date as a number with a display format. Such numbers are converted here, because pyreadstat's
own conversion knows only some display formats, and leaves other dates as plain numbers.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyreadstat

from carrot.errors import InputError
from carrot.extract.readers.batch import SourceBatch, TableReader, get_rows_per_batch
from carrot.extract.readers.binary.isolation import ReadLimits
from carrot.extract.readers.binary.text_conversion import (
    MICROSECONDS_PER_SECOND,
    format_as_text,
    format_durations,
    format_each_value,
    strip_fraction_zeros,
)
from carrot.extract.readers.header import Header, find_header
from carrot.extract.readers.options import ReadOptions

type DateConverter = Callable[[pa.Array], pa.Array]

READ_FUNCTIONS: dict[str, Any] = {
    ".sas7bdat": pyreadstat.read_sas7bdat,
    ".xpt": pyreadstat.read_xport,
    ".dta": pyreadstat.read_dta,
    ".sav": pyreadstat.read_sav,
}
# Any other number is a float64.
ARROW_TYPES = {"string": pa.string(), "float": pa.float32()}
CHUNK_BYTES = 128 << 20
PYTHON_OBJECT_BYTES = 50
# ReadStat reads a file from its start for each chunk, so a large file gets larger chunks.
MAX_CHUNK_COUNT = 32
XPORT_RECORD_BYTES = 80
XPORT_MEMBER_HEADER = re.compile(rb"HEADER RECORD\*{7}MEMB(?:ER|V8)  HEADER RECORD!{7}")
# Stata files are UTF-8 from this format version on.
FIRST_UNICODE_DTA = b"<stata_dta><header><release>118"

SECONDS_PER_DAY = 86_400
# Seconds from each epoch to 1970-01-01. SAS and Stata count from 1960, and SPSS from 1582-10-14.
SAS_EPOCH_SECONDS = 3653 * SECONDS_PER_DAY
SPSS_EPOCH_SECONDS = 141_428 * SECONDS_PER_DAY
# The months that began just after a leap second, which Stata's %tC counts.
LEAP_SECOND_MONTHS = (
    *("1972-07", "1973-01", "1974-01", "1975-01", "1976-01", "1977-01", "1978-01", "1979-01"),
    *("1980-01", "1981-07", "1982-07", "1983-07", "1985-07", "1988-01", "1990-01", "1991-01"),
    *("1992-07", "1993-07", "1994-07", "1996-01", "1997-07", "1999-01", "2006-01", "2009-01"),
    *("2012-07", "2015-07", "2017-01"),
)


class StatisticalReader(TableReader):
    """Reads the stored codes, and not their value labels. Every type of missing value becomes an empty string."""

    def __init__(self, path: Path, options: ReadOptions, limits: ReadLimits) -> None:
        self._path, self._options, self._limits = path, options, limits
        self._suffix = path.suffix.lower()
        if self._suffix == ".xpt":
            _validate_xport(path)
        self._encoding = None
        if options.encoding != "utf-8" and not self._has_declared_encoding():
            self._encoding = options.encoding
        _, self._metadata = self._read_file(metadataonly=True)

    def read_header(self, required_columns: Sequence[str]) -> Header:
        return find_header([self._metadata.column_names], required_columns)

    def read_batches(self, column_indices: dict[str, int]) -> Iterator[SourceBatch]:
        """Yield the columns at `column_indices`. The first row is row 2, as in a CSV export."""
        names = {key: self._metadata.column_names[index] for key, index in column_indices.items()}
        selected_names = list(set(names.values()))
        bytes_by_name = self._metadata.variable_storage_width
        # A transport file stores no row count, and some SPSS files do not.
        stored_row_count = self._metadata.number_rows
        estimated_row_count = stored_row_count or self._limits.file_bytes // sum(bytes_by_name.values())
        row_bytes = sum(bytes_by_name[name] + PYTHON_OBJECT_BYTES for name in selected_names)
        chunk_rows = max(CHUNK_BYTES // row_bytes, estimated_row_count // MAX_CHUNK_COUNT, 1)
        types = self._metadata.readstat_variable_types
        numeric_keys = frozenset(key for key, name in names.items() if types[name] != "string")
        offset = 0
        while True:
            chunk, _ = self._read_file(usecols=selected_names, row_offset=offset, row_limit=chunk_rows)
            row_count = len(chunk[selected_names[0]])
            if not row_count:
                return
            texts = {name: self._convert_column(name, chunk.pop(name)) for name in selected_names}
            batch = SourceBatch(
                {key: texts[name] for key, name in names.items()},
                np.arange(offset + 2, offset + 2 + row_count, dtype=np.uint32),
                file_fraction=row_count / max(estimated_row_count, offset + row_count),
                numeric_columns=numeric_keys,
            )
            yield from batch.split_rows(get_rows_per_batch(len(names)))
            offset += row_count
            if row_count < chunk_rows or offset == stored_row_count:
                return

    def _has_declared_encoding(self) -> bool:
        if self._suffix == ".dta":
            with self._path.open("rb") as file:
                start = file.read(len(FIRST_UNICODE_DTA))
            return start.startswith(b"<") and start >= FIRST_UNICODE_DTA
        return self._suffix != ".xpt"

    def _read_file(self, **arguments: Any) -> Any:
        try:
            return READ_FUNCTIONS[self._suffix](
                self._path.absolute(),
                output_format="dict",
                disable_datetime_conversion=True,
                encoding=self._encoding,
                **arguments,
            )
        except (UnicodeDecodeError, pyreadstat.ReadstatError) as error:
            if isinstance(error, UnicodeDecodeError) or "convert string" in str(error):
                setting = self._options.format_setting("encoding")
                hint = "Export it again." if self._has_declared_encoding() else f"Set {setting}."
                raise InputError(f"{self._path} has text that is not valid in its encoding. {hint}") from None
            raise

    def _convert_column(self, name: str, stored_values: list[Any]) -> pa.Array:
        data_type = ARROW_TYPES.get(self._metadata.readstat_variable_types[name], pa.float64())
        values = pa.array(stored_values, data_type)
        display_format = self._metadata.original_variable_types[name] or ""
        if data_type != pa.string() and (convert := get_date_converter(self._suffix, display_format)):
            try:
                values = convert(values.cast(pa.float64()))
            except pa.ArrowInvalid:
                raise InputError(
                    f"{self._path}: column '{name}' has numbers that are out of range for its "
                    f"date format {display_format}. Correct the format, and export it again."
                ) from None
        return format_as_text(values)


def _validate_xport(path: Path) -> None:
    """Raise `InputError` unless the SAS transport file at `path` is complete and has one data set.

    ReadStat reads a truncated file with no error, and a second data set as rows of the first.
    """
    if path.stat().st_size % XPORT_RECORD_BYTES:
        raise InputError(
            f"{path} is truncated or is not a SAS transport file: its size is not a multiple of "
            f"{XPORT_RECORD_BYTES} bytes. Export or copy it again."
        )
    member_count = 0
    with path.open("rb") as file:
        while block := file.read(XPORT_RECORD_BYTES << 16):
            member_count += len(XPORT_MEMBER_HEADER.findall(block))
    if member_count > 1:
        raise InputError(f"{path} holds {member_count} data sets. Export each to its own file.")


def get_date_converter(suffix: str, display_format: str) -> DateConverter | None:
    """Return the converter of float64 values in `display_format`, or None for plain numbers."""
    if suffix == ".dta":
        converters, name = STATA_CONVERTERS, re.sub(r"^%-?", "", display_format)
    else:
        converters = SPSS_CONVERTERS if suffix == ".sav" else SAS_CONVERTERS
        name = display_format.upper().rstrip("0123456789.")
    return next((converters[pattern] for pattern in converters if re.fullmatch(pattern, name)), None)


def _convert_to_integers(values: pa.Array, factor: float) -> pa.Array:
    return pc.round(pc.multiply(values, factor)).cast(pa.int64())


def _convert_timestamps(values: pa.Array, unit_seconds: float = 1, epoch_seconds: int = SAS_EPOCH_SECONDS) -> pa.Array:
    unix_values = pc.subtract(values, round(epoch_seconds / unit_seconds))
    microseconds = _convert_to_integers(unix_values, unit_seconds * MICROSECONDS_PER_SECOND)
    # Trailing zeros are stripped from each value, so that its text does not depend on its batch.
    return strip_fraction_zeros(microseconds.cast(pa.timestamp("us")).cast(pa.string()))


def _convert_days(values: pa.Array) -> pa.Array:
    days = pc.floor(pc.subtract(values, SAS_EPOCH_SECONDS // SECONDS_PER_DAY))
    return days.cast(pa.int32()).cast(pa.date32())


def _convert_spss_dates(values: pa.Array) -> pa.Array:
    seconds = pc.subtract(values, SPSS_EPOCH_SECONDS - SAS_EPOCH_SECONDS)
    return _convert_days(pc.divide(seconds, SECONDS_PER_DAY))


def _convert_durations(values: pa.Array, unit_seconds: float = 1) -> pa.Array:
    return format_durations(_convert_to_integers(values, unit_seconds * MICROSECONDS_PER_SECOND))


def _convert_stata_clock_times(values: pa.Array) -> pa.Array:
    """Format values on 1960-01-01 as times. Others are timestamps that Stata only displays as times."""
    is_time = pc.and_(pc.greater_equal(values, 0), pc.less(values, SECONDS_PER_DAY * 1000))
    return pc.if_else(is_time, _convert_durations(values, 1e-3), _convert_timestamps(values, 1e-3))


def _convert_stata_leap_timestamps(values: pa.Array) -> pa.Array:
    months = np.array(LEAP_SECOND_MONTHS, "datetime64[s]").astype(np.int64) + SAS_EPOCH_SECONDS
    leap_milliseconds = (months + np.arange(len(months))) * 1000
    leap_counts = leap_milliseconds.searchsorted(values.to_numpy(zero_copy_only=False), "right")
    return _convert_timestamps(pc.subtract(values, pa.array(leap_counts * 1000)), 1e-3)


def _convert_stata_periods(values: pa.Array, periods_per_year: int, template: str) -> pa.Array:
    def format_period(value: float) -> str:
        year, period = divmod(int(value), periods_per_year)
        return template.format(1960 + year, period + 1)

    return format_each_value(values, format_period)


# The first pattern that matches the whole name of a format applies.
SAS_CONVERTERS: dict[str, DateConverter] = {
    r"DATETIME|DATEAMPM|MDYAMPM|DT(DATE|MONYY|WKDATX|YEAR|YYQC|WEEKV)|NLDATM\w*|[A-Z]{3}DFDT"
    r"|(B|E|IS)8601(DT|DN|DX|DZ|LX)": _convert_timestamps,
    r"TIME|TIMEAMPM|TOD|HHMM|HOUR|MMSS|NLTIM(E|AP)|(B|E|IS)8601(TM|TX|TZ|LZ)": _convert_durations,
    r"DATE|DAY|DOWNAME|JULDAY|JULIAN|MONNAME|MONTH|MONYY|QTRR?|YEAR|YYMON|WEEKDAY|WEEK[UVW]"
    r"|(DDMMYY|MMDDYY|YYMMDD|MMYY|YYMM|YYQR?)[BCDNPS]?|(WEEK|WORD)DAT[EX]|YYWEEK[UVW]|NLDATE\w*"
    r"|MINGUO|NENGO|HDATE|HEBDATE|(B|E|IS)8601DA"
    r"|[A-Z]{3}DF(DD|DE|DN|DWN|MN|MY|WDX|WKX)": _convert_days,
}
SPSS_CONVERTERS: dict[str, DateConverter] = {
    r"DATETIME|YMDHMS": partial(_convert_timestamps, epoch_seconds=SPSS_EPOCH_SECONDS),
    r"[AEJS]?DATE|MOYR|QYR|WKYR": _convert_spss_dates,
    r"[DM]?TIME": _convert_durations,
}
STATA_CONVERTERS: dict[str, DateConverter] = {
    r"t[cC](HH|Hh|hH|hh)[^CcYyNnDdJj]*": _convert_stata_clock_times,
    r"tc.*": partial(_convert_timestamps, unit_seconds=1e-3),
    r"tC.*": _convert_stata_leap_timestamps,
    r"t?d.*": _convert_days,
    r"tw.*": partial(_convert_stata_periods, periods_per_year=52, template="{}w{}"),
    r"tm.*": partial(_convert_stata_periods, periods_per_year=12, template="{}-{:02}"),
    r"tq.*": partial(_convert_stata_periods, periods_per_year=4, template="{}q{}"),
    r"th.*": partial(_convert_stata_periods, periods_per_year=2, template="{}h{}"),
}
