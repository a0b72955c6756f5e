"""The reader options that apply to one column of dates."""

from dataclasses import dataclass

from carrot.config.date_format import DateOrder, get_field_order
from carrot.config.reader_options import ReaderOptions
from carrot.extract.readers.header import normalize_name


@dataclass(frozen=True)
class DateOptions:
    """How to parse one column.

    Attributes:
        order: From `date_order`, or implied by `date_format`.
        date_format: A strptime format.
        max_two_digit_year: The latest year that two digits can mean.
        na_values: The configured `na_values` that have enough digits to be dates.
        inferred_order: The order that an earlier pass over the file inferred.
        has_compact_year_last: Whether that pass found a column of dates such as `15012020`.
    """

    order: DateOrder | None = None
    date_format: str | None = None
    max_two_digit_year: int | None = None
    na_values: tuple[str, ...] = ()
    inferred_order: DateOrder | None = None
    has_compact_year_last: bool = False

    @classmethod
    def from_config(cls, options: ReaderOptions, column_name: str) -> DateOptions:
        """Return the part of `options` that applies to `column_name`."""
        date_format, order = options.date_format, options.date_order
        if isinstance(date_format, dict):
            formats = {normalize_name(name): value for name, value in date_format.items()}
            date_format = formats.get(normalize_name(column_name))
        if date_format and (field_order := get_field_order(date_format)) in ("dmy", "mdy"):
            order = "dmy" if field_order == "dmy" else "mdy"
        na_values = tuple(value.strip() for value in options.na_values if sum(map(str.isdigit, value)) > 2)
        return cls(order, date_format, options.max_two_digit_year, na_values)

    @property
    def field_order(self) -> str:
        """The order of the fields in `date_format`, or an empty string."""
        return get_field_order(self.date_format) if self.date_format else ""
