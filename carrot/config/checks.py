"""The models for an asset's `checks`: conditions that a table must satisfy before it is published."""

from typing import Any, Literal, Self

from pydantic import NonNegativeInt, model_validator

from carrot.config.base import ConfigModel, StringList


class BoundedCheck(ConfigModel):
    """The base of checks that have a lower bound, an upper bound, or both."""

    min: Any = None
    """The inclusive lower bound."""
    max: Any = None
    """The inclusive upper bound."""

    @model_validator(mode="after")
    def _require_bound(self) -> Self:
        if self.min is None and self.max is None:
            raise ValueError("must have `min` or `max`")
        return self


class RangeCheck(BoundedCheck):
    """Bounds the values of a column."""

    column: str
    """The column to check."""
    min: str | None = None
    max: str | None = None


class RowCountCheck(BoundedCheck):
    """Bounds the number of rows in a table."""

    min: NonNegativeInt | None = None
    max: NonNegativeInt | None = None


class LengthCheck(RowCountCheck):
    """Bounds the length of the values of a column."""

    column: str
    """The column to check."""


class InSetCheck(ConfigModel):
    """Restricts a column to a list of values."""

    column: str
    """The column to check."""
    values: StringList
    """The allowed values."""


class PatternCheck(ConfigModel):
    """Requires the values of a column to match a regular expression."""

    column: str
    """The column to check."""
    regex: str
    """The regular expression that each whole value must match."""


class CheckConfig(ConfigModel):
    """One item of `checks`. Exactly one of the fields from `not_null` to `sql` is set."""

    fingerprint_id = "Check"

    not_null: StringList | None = None
    """The columns that may not contain nulls. A null passes every other check."""
    unique: StringList | None = None
    """The columns whose combination of values must be unique."""
    in_set: InSetCheck | None = None
    """Require each value of a column to be in a list."""
    range: RangeCheck | None = None
    """Require each value of a column to be between `min` and `max`."""
    length: LengthCheck | None = None
    """Require the length of each value of a column to be between `min` and `max`."""
    pattern: PatternCheck | None = None
    """Require each value of a column to match a regular expression."""
    row_count: RowCountCheck | None = None
    """Require the table's row count to be between `min` and `max`."""
    columns: StringList | None = None
    """The exact set of columns that the table must have, in any order."""
    # `Any`, because the asset passes it as a template and not as a string.
    sql: Any = None
    """A query that must return no rows."""
    table: str | None = None
    """The table to check, if the asset creates several."""
    severity: Literal["error", "warn"] = "error"
    """If the check fails, `error` rolls back the asset's change, and `warn` logs a warning and publishes it."""
    description: str = ""
    """A description of the check."""

    @property
    def check_types(self) -> list[str]:
        """The names of the fields that are set, other than `table`, `severity` and `description`."""
        names = type(self).model_fields.keys() - {"table", "severity", "description"}
        return sorted(name for name in names if getattr(self, name))

    @model_validator(mode="after")
    def _require_single_type(self) -> Self:
        if len(self.check_types) != 1:
            check_types = "not_null, unique, in_set, range, length, pattern, row_count, columns and sql"
            raise ValueError(f"must each be one of {check_types}. Start each with a `-`")
        return self
