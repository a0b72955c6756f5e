"""The interface through which mapping turns codes into concepts. `carrot.omop.vocabulary` implements it."""

from typing import Protocol

import polars as pl

from carrot.omop.rules.model import CodeSystem

MIN_DAY, MAX_DAY = -(2**31), 2**31 - 1
# A row is one *target* of a code: the concepts of one record.
TARGET_SCHEMA = pl.Schema(
    {
        # The index of the code among those that were resolved.
        "code_index": pl.UInt32(),
        # The event days, counted from 1970, to which the row applies. They are `MIN_DAY` and `MAX_DAY` unless the code
        # was reused. The distinct ranges of a code cover every day, and do not overlap.
        "first_day": pl.Int32(),
        "last_day": pl.Int32(),
        # Both are 0 if there is none.
        "source_concept_id": pl.Int32(),
        "concept_id": pl.Int32(),
        # The domain of `concept_id`, or null if that is 0 or its domain is unknown.
        "domain_id": pl.String(),
        # From 'Maps to value', or from the mapping types of a Usagi file. Each is null if there is none.
        "value_as_concept_id": pl.Int32(),
        "unit_concept_id": pl.Int32(),
        "operator_concept_id": pl.Int32(),
        "type_concept_id": pl.Int32(),
        "value_as_number": pl.String(),
        # If `concept_id` is 0: the reason, for the report of unmapped values.
        "hint": pl.String(),
    }
)


class CodeResolver(Protocol):
    """Resolves codes against one vocabulary and any concept maps. It is thread-safe, and is small when pickled."""

    def resolve_codes(self, codes: pl.Series, system: CodeSystem) -> pl.DataFrame:
        """Return the targets of `codes`, which are distinct, trimmed and not empty, with `TARGET_SCHEMA`.

        Each code has at least one row for each of its ranges of days. Rows are sorted by all columns. The rows of a
        code do not depend on the other `codes`.

        Raises:
            InputError: A concept map is ambiguous for one of `codes`.
        """
