"""The config keys of the file reader, which OMOP items, file tasks and data models share."""

from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from carrot.config.base import ConfigModel, StringList
from carrot.config.date_format import validate_date_format
from carrot.config.reader_defaults import parse_character, parse_encoding, parse_quote_char

type ColumnDataType = Literal["text", "integer", "float", "date", "timestamp", "timestamptz", "boolean"]


def _validate_date_formats(value: str | dict[str, str] | None) -> str | dict[str, str] | None:
    if value is not None:
        for date_format in value.values() if isinstance(value, dict) else [value]:
            validate_date_format(date_format)
    return value


class ReaderOptions(ConfigModel):
    """The options that control how a file is split into rows, and how its dates and numbers are parsed."""

    encoding: Annotated[str, AfterValidator(parse_encoding)] = "utf-8"
    """The text encoding, such as `cp1252` or `utf-16`. A byte-order mark is skipped."""
    separator: Annotated[str | None, BeforeValidator(parse_character)] = None
    """The field separator: any single character, or `tab`. By default, a comma, tab, semicolon or pipe is detected."""
    quote_char: Annotated[str | None, BeforeValidator(parse_quote_char)] = None
    """The character that encloses quoted values, or `none` to read quotes as ordinary text."""
    escape_char: Annotated[str | None, BeforeValidator(parse_character)] = None
    """The character that makes the next character literal, usually a backslash."""
    sheet: str | None = None
    """The sheet to read, if the file is a workbook."""
    header_row: Annotated[int, Field(ge=0, le=100)] | None = None
    """The row number of the header, counted from 1. Use 0 for a file that has no header."""
    column_names: StringList = ()
    """The column names of a file that has no header."""
    skip_footer_rows: Annotated[int, Field(ge=0, le=1000)] | None = None
    """The number of rows to skip at the end of the file. By default, none are skipped."""
    date_order: Literal["dmy", "mdy"] | None = None
    """Whether numeric dates have the day first or the month first. By default, it is inferred from the data."""
    date_format: Annotated[str | dict[str, str] | None, AfterValidator(_validate_date_formats)] = None
    """A strptime format for all date columns, or a mapping from column name to format."""
    max_two_digit_year: Annotated[int, Field(ge=1099, le=2998)] | None = None
    """The latest year that a two-digit year can mean. With 2030, `30` is 2030 and `31` is 1931."""
    decimal_mark: Literal[".", ","] | None = None
    """The decimal separator of numbers. By default, it is inferred from the data."""
    na_values: StringList = ()
    """The values that are treated as missing, even in a text column."""


class FileOptions(ReaderOptions):
    """The reader options for a file whose column types are not declared by a data model."""

    columns: dict[str, ColumnDataType] = Field(default_factory=dict)
    """A mapping from column name to data type. The types of the other columns are inferred."""
