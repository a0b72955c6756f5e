"""The date fields of records: which column each comes from, its default, and which values reject a row.

`compile_date_fields` decides that once per rule group, and `RecordDates` applies it to each batch.
"""

from collections.abc import Callable, Collection

import numpy as np
import polars as pl
import pyarrow as pa

from carrot.arrays import MILLISECONDS_PER_DAY, Indices, Mask
from carrot.extract.parsers.dates import DateParseStatus
from carrot.omop.cdm import CdmTable
from carrot.omop.mapping.column_cache import DATETIME_FORMAT, ColumnCache
from carrot.omop.mapping.diagnostics import BAD_DATE, BAD_TIME_REASON, NO_DATE_REASON
from carrot.omop.mapping.plan import DAYS_SUPPLY_FIELD, DateField, MatcherSet
from carrot.omop.rules.model import ColumnExpression, RuleGroup

# Output format: these reasons are stored in the catalog, and written to the reports.
END_BEFORE_START = "end before start"
DATE_REASONS = {
    DateParseStatus.YEAR_ONLY: f"{BAD_DATE}: no day",
    DateParseStatus.MONTH_ONLY: f"{BAD_DATE}: no day",
    DateParseStatus.INVALID: BAD_DATE,
    DateParseStatus.TWO_DIGIT_YEAR: f"{BAD_DATE}: two-digit year",
    DateParseStatus.SERIAL_NUMBER: f"{BAD_DATE}: a spreadsheet serial number",
}
# Takes a mask of the batch's rows, a source column and a reason.
type RowReporter = Callable[[Mask, str, str], None]


def compile_date_fields(
    table: CdmTable, group: RuleGroup, format_level: int, birth_columns: Collection[str]
) -> dict[str, DateField]:
    """Return the date fields that `group` fills, by name.

    Args:
        birth_columns: The source columns that fill the required `year_of_birth`.
    """
    fields, start = {}, group.copies.get(table.start_date_field)
    starts = list(filter(None, (start, group.copies.get(f"{table.start_date_field}time"))))
    for name in table.date_fields:
        expression, is_required = group.copies.get(name), table.fields[name].is_required
        is_verbatim, is_strict = format_level == 0 and not is_required, format_level == 2
        is_end = start and name.removesuffix("time") == table.end_date_field
        is_separate = expression and not any(map(expression.has_same_columns, starts))
        if is_end and table.name == "observation_period":
            # With no separate end, a period lasts until the person's last event.
            if expression and is_separate:
                fields[name] = DateField(expression, rejects_unreadable=is_strict)
        elif is_end and (end := expression or start) and (is_required or (expression and not is_separate)):
            supply_start = end if _has_days_supply(table, group) else None
            default_start = start if is_separate else supply_start
            fields[name] = DateField(end, False, is_strict, default_start, is_verbatim)
        elif expression:
            is_strict |= is_required or expression.column in birth_columns
            fields[name] = DateField(expression, is_required, is_strict, None, is_verbatim)
    return fields


def _has_days_supply(table: CdmTable, group: RuleGroup) -> bool:
    return DAYS_SUPPLY_FIELD in table.fields and (
        DAYS_SUPPLY_FIELD in (*group.copies, *group.lookups)
        or any(DAYS_SUPPLY_FIELD in rule.constants for rule in group.rules)
    )


class RecordDates:
    """The dates of one `MatcherSet` for every row of a batch.

    The constructor parses them, and reports the rows with invalid dates to `reject` or `warn`.
    """

    def __init__(
        self, columns: ColumnCache, table: CdmTable, matcher_set: MatcherSet, reject: RowReporter, warn: RowReporter
    ) -> None:
        self._columns, self._table = columns, table
        self._reject, self._warn = reject, warn
        fields = dict.fromkeys(matcher_set.dates.values())
        self._timestamps = {
            field: self._parse_and_report_dates(field) for field in fields if not self._is_copied_as_text(field)
        }
        if table.end_date_field in matcher_set.dates:
            self._report_reversed_ends(
                matcher_set.dates[table.start_date_field], matcher_set.dates[table.end_date_field]
            )

    def take_field(self, field: DateField, indices: Indices, days_supply: pl.Series | None) -> pa.Array:
        """Return `field` for the rows at `indices`. `days_supply` has a value for each of those rows."""
        if self._is_copied_as_text(field):
            return self._columns.get_text(field.expression).take(indices)
        timestamps = pl.Series(self._timestamps[field].to_arrow().take(indices))
        if field.default_start:
            defaults = self._columns.get_dates(field.default_start).timestamps.gather(indices)
            if days_supply is not None:
                # By OHDSI's THEMIS convention, the end is the last day of the supply. 0 days end on the start date.
                extra_days = (days_supply.cast(pl.Int64).fill_null(1) - 1).clip(0)
                defaults += (extra_days * MILLISECONDS_PER_DAY).cast(pl.Duration("ms"))
            timestamps = defaults if field.expression == field.default_start else timestamps.fill_null(defaults)
        if field.is_verbatim:
            return timestamps.dt.strftime(DATETIME_FORMAT).to_arrow().cast(pa.string())
        return timestamps.to_arrow()

    def find_empty_rows(self, fields: list[DateField], indices: Indices) -> Mask:
        """Return whether each row at `indices` has no source value for any of `fields`."""
        is_empty = np.ones(len(indices), bool)
        for field in fields:
            is_text = self._is_copied_as_text(field)
            values = self._columns.get_text(field.expression) if is_text else self._timestamps[field]
            is_empty &= np.asarray(values.is_null()).take(indices)
        return is_empty

    def _is_copied_as_text(self, field: DateField) -> bool:
        is_derived = (
            field.expression.operations or field.default_start or self._columns.is_time_of_day(field.expression)
        )
        return field.is_verbatim and not is_derived

    def _parse_and_report_dates(self, field: DateField) -> pl.Series:
        dates = self._columns.get_dates(field.expression, is_birth=self._table.name == "person")
        timestamps, statuses = dates.timestamps, dates.statuses
        column = self._columns.get_date_column(field.expression)
        if statuses.any():
            is_partial = (statuses == DateParseStatus.YEAR_ONLY) | (statuses == DateParseStatus.MONTH_ONLY)
            if self._table.name == "death":
                timestamps = _get_last_days(timestamps, statuses).zip_with(pl.Series(is_partial), timestamps)
            else:
                timestamps = timestamps.set(pl.Series(is_partial), None)
            if self._table.name in ("person", "death"):
                # A partial birth or death date is valid, so its status becomes `OK`, which is 0.
                statuses = statuses * ~is_partial
            report = self._reject if field.rejects_unreadable else self._warn
            for status, reason in DATE_REASONS.items():
                report(statuses == status, column, reason)
        if field.required and timestamps.null_count():
            self._reject(timestamps.is_null().to_numpy(), column, NO_DATE_REASON)
        if self._columns.is_time_of_day(field.expression):
            self._warn(self._columns.find_bad_times(field.expression), field.expression.column, BAD_TIME_REASON)
        return timestamps

    def _report_reversed_ends(self, start: DateField, end: DateField) -> None:
        if end.expression == start.expression or end not in self._timestamps:
            return
        start_days, end_days = (self._timestamps[field].dt.date() for field in (start, end))
        is_reversed = (end_days < start_days).fill_null(False).to_numpy()
        # An observation period is published only as an interval, so a reversed one cannot be kept.
        report = self._reject if self._table.name == "observation_period" else self._warn
        report(is_reversed, self._columns.get_date_column(end.expression), END_BEFORE_START)


def find_placeholder_dates(columns: ColumnCache, expression: ColumnExpression) -> Mask:
    """Return whether each row has a placeholder date, such as 9999-12-31, rather than a real date or an empty value."""
    dates = columns.get_dates(expression)
    has_text = columns.get_text(ColumnExpression(columns.get_date_column(expression))).is_valid()
    is_placeholder: Mask = np.asarray(has_text) & dates.timestamps.is_null().to_numpy()
    return is_placeholder & (dates.statuses == DateParseStatus.OK)


def _get_last_days(timestamps: pl.Series, statuses: Indices) -> pl.Series:
    """Return the last day of each year or month, which by convention is the date of a death with a partial date."""
    december = timestamps.dt.offset_by("11mo")
    return december.zip_with(pl.Series(statuses == DateParseStatus.YEAR_ONLY), timestamps).dt.month_end()
