"""Infers a column's date order and decimal mark from its values.

`31/01/2020` and `12,5` are evidence for a convention, whereas `01/02/2020` and `1,234` are ambiguous. A convention
is accepted if `MIN_EVIDENCE_PERCENT` of the distinct values that depend on it are evidence for it. Evidence can be
merged, so the result does not depend on how a file is split into batches or byte ranges.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from carrot.arrays import MILLISECONDS_PER_DAY, Indices, Mask
from carrot.config.date_format import DateOrder
from carrot.errors import InputError

MIN_EVIDENCE_PERCENT = 20


def is_sufficient_evidence(evidence_count: int, dependent_count: int) -> bool:
    """Return whether enough of the distinct values that depend on a convention show it."""
    return evidence_count > 0 and evidence_count * 100 >= dependent_count * MIN_EVIDENCE_PERCENT


# The only order in which a value is a date, or `ambiguous` if the two orders give two dates.
type DateClass = DateOrder | Literal["ambiguous"]

DATE_ORDERS: tuple[DateOrder, DateOrder] = ("dmy", "mdy")
MIN_DAY = int(np.datetime64("1000-01-01").astype(np.int64))


@dataclass
class DateOrderEvidence:
    """The distinct dates, whatever their times, that were written with the year last.

    Attributes:
        bitsets: For each order, the dates that were parsed in it. Bit n is day `MIN_DAY + n`, so
            a bitset is exact and has at most 411 kB.
        first_rows: The first row of each class of date.
    """

    bitsets: dict[DateOrder, int] = field(default_factory=lambda: dict.fromkeys(DATE_ORDERS, 0))
    first_rows: dict[DateClass, int] = field(default_factory=dict)

    @property
    def orders(self) -> list[DateOrder]:
        """The orders that at least one date shows."""
        return [order for order in DATE_ORDERS if order in self.first_rows]

    def add_dates(self, order: DateOrder, milliseconds: NDArray[np.int64], rows: Indices) -> None:
        """Record the timestamps that the values in `rows` gave when parsed in `order`."""
        if not len(milliseconds):
            return
        min_day = int(milliseconds.min()) // MILLISECONDS_PER_DAY
        day_count = int(milliseconds.max()) // MILLISECONDS_PER_DAY - min_day + 1
        # After a few batches, a large column usually has every day in its range.
        range_bits = ((1 << day_count) - 1) << (min_day - MIN_DAY)
        if not range_bits & ~self.bitsets[order]:
            return
        offsets = milliseconds // MILLISECONDS_PER_DAY
        offsets -= min_day
        is_present = np.zeros(day_count, bool)
        is_present[offsets] = True
        packed = np.packbits(is_present, bitorder="little").tobytes()
        bitset = self.bitsets[order] | int.from_bytes(packed, "little") << (min_day - MIN_DAY)
        if bitset == self.bitsets[order]:
            return
        self.bitsets[order] = bitset
        if order not in self.first_rows or "ambiguous" not in self.first_rows:
            distinct_offsets = np.flatnonzero(is_present)
            for date_class, mask in _classify_dates(_encode_fields(distinct_offsets + min_day, order)).items():
                if date_class not in self.first_rows and mask.any():
                    self.first_rows[date_class] = int(rows[np.isin(offsets, distinct_offsets[mask])].min())

    def merge_evidence(self, other: DateOrderEvidence) -> None:
        """Add the dates of `other`, whose rows follow these."""
        for order, bitset in other.bitsets.items():
            self.bitsets[order] |= bitset
        self.first_rows = other.first_rows | self.first_rows

    def count_dates(self) -> dict[DateClass, int]:
        """Return the number of distinct dates in each class."""
        keys = [_encode_fields(_list_days(bits), order) for order, bits in self.bitsets.items()]
        classes = _classify_dates(np.unique(np.concatenate(keys)))
        return {date_class: int(mask.sum()) for date_class, mask in classes.items()}

    def get_order(self) -> DateOrder | None:
        """Return the order that enough dates show, if no date shows the other."""
        if len(self.orders) != 1:
            return None
        [order], counts = self.orders, self.count_dates()
        return order if is_sufficient_evidence(counts[order], sum(counts.values())) else None


def infer_date_order(
    location: str, evidence: DateOrderEvidence, column_groups: Iterable[Iterable[DateOrderEvidence]]
) -> DateOrder | None:
    """Return the order of the column at `location`, or None if no value depends on it.

    Args:
        location: The file and column, for messages.
        evidence: The dates of the column.
        column_groups: Groups of the file's columns. If `evidence` is insufficient, it is combined with
            each group, in order, until one suffices.

    Raises:
        InputError: Both orders occur, or too few dates show one.
    """
    rows = evidence.first_rows
    if len(evidence.orders) == 2:
        raise InputError(
            f"{location}: both date orders occur, day first in row {rows['dmy']} and month first "
            f"in row {rows['mdy']}. Correct the file, or set `date_order` to reject the rows in "
            "the other order."
        )
    if "ambiguous" not in rows:
        return next(iter(evidence.orders), None)
    if order := evidence.get_order():
        return order
    for columns in column_groups:
        combined = DateOrderEvidence()
        for column in [evidence, *(column for column in columns if column.orders)]:
            combined.merge_evidence(column)
        if order := combined.get_order():
            return order
    counts = evidence.count_dates()
    raise InputError(
        f"{location}, row {rows['ambiguous']}: this date could be day first or month first. Of "
        f"the column's distinct dates that depend on the order, {counts['dmy'] + counts['mdy']:,} "
        f"of {sum(counts.values()):,} show it, and {MIN_EVIDENCE_PERCENT}% must. The file's other "
        "columns do not determine it. Set `date_order` to dmy or mdy."
    )


def _list_days(bitset: int) -> Indices:
    """Return the days in `bitset`, counted from 1970."""
    packed = np.frombuffer(bitset.to_bytes(-(-bitset.bit_length() // 8), "little"), np.uint8)
    return np.flatnonzero(np.unpackbits(packed, bitorder="little").view(bool)) + MIN_DAY


def _encode_fields(days: Indices, order: DateOrder) -> Indices:
    """Return each date's fields in written order, as `year << 10 | first << 5 | next`."""
    dates = days.astype("datetime64[D]")
    months = dates.astype("datetime64[M]")
    year, month_index = np.divmod(months.astype(np.int64), 12)
    day, month = (dates - months).astype(np.int64) + 1, month_index + 1
    first, second = (day, month) if order == "dmy" else (month, day)
    keys: Indices = year << 10 | first << 5 | second
    return keys


def _classify_dates(keys: Indices) -> dict[DateClass, Mask]:
    """Return a mask for each class of the dates that `_encode_fields` encoded as `keys`."""
    first, second = keys >> 5 & 31, keys & 31
    is_ambiguous = (first <= 12) & (second <= 12) & (first != second)
    return {"dmy": first > 12, "mdy": second > 12, "ambiguous": is_ambiguous}


type DecimalMark = Literal[".", ","]

# Up to this many distinct numbers in a column are counted. Beyond it, a sample of this size is.
MAX_SAMPLE_SIZE = 1 << 14
CLASS_BITS = np.uint64(2)


class NumberClass(IntEnum):
    """The evidence that a number with a point or a comma gives for the decimal mark."""

    # 12.5, 1,234.5 or 1,234,567
    POINT = 0
    # 12,5, 1.234,5 or 1.234.567
    COMMA = 1
    # 1.234
    AMBIGUOUS_POINT = 2
    # 1,234
    AMBIGUOUS_COMMA = 3


CONCLUSIVE_CLASSES: dict[DecimalMark, NumberClass] = {".": NumberClass.POINT, ",": NumberClass.COMMA}
AMBIGUOUS_CLASSES: dict[DecimalMark, NumberClass] = {".": NumberClass.AMBIGUOUS_POINT, ",": NumberClass.AMBIGUOUS_COMMA}
OTHER_MARK: dict[DecimalMark, DecimalMark] = {".": ",", ",": "."}


class IncompleteEvidenceError(Exception):
    """The file must be read again, counting the plain numbers that the first pass skipped."""


@dataclass
class DecimalMarkEvidence:
    """The distinct numbers of one column that have a point or a comma.

    Attributes:
        sample: The lowest hashes of those numbers, each with its `NumberClass` in the low bits.
            This bottom-k sample is the same for any order or partition of the rows.
        classes: The classes that occur, whether or not the sample has them.
        has_point_grouping: Whether a number such as `1.234,5` occurs.
        is_incomplete: Whether plain numbers were skipped. That is done until a comma occurs.
        assumed_marks: The decimal marks with which ambiguous numbers were provisionally parsed.
        ambiguous_location: The file, row and column of the first ambiguous number.
    """

    sample: NDArray[np.uint64] = field(default_factory=lambda: np.empty(0, np.uint64))
    classes: set[NumberClass] = field(default_factory=set)
    has_point_grouping: bool = False
    is_incomplete: bool = False
    assumed_marks: set[DecimalMark | None] = field(default_factory=set)
    ambiguous_location: str = ""

    @property
    def has_comma(self) -> bool:
        """Whether a comma occurs that could be the decimal mark."""
        return bool(self.classes & {NumberClass.COMMA, NumberClass.AMBIGUOUS_COMMA})

    def add_hashes(self, number_class: NumberClass, hashes: NDArray[np.uint64]) -> None:
        """Record numbers of one class by the hashes of their text."""
        self.classes.add(number_class)
        self._add_to_sample(hashes >> CLASS_BITS << CLASS_BITS | np.uint64(number_class))

    def merge_evidence(self, other: DecimalMarkEvidence) -> None:
        """Add the numbers of `other`, whose rows follow these."""
        self._add_to_sample(other.sample)
        self.classes |= other.classes
        self.has_point_grouping |= other.has_point_grouping
        self.is_incomplete |= other.is_incomplete
        self.assumed_marks |= other.assumed_marks
        self.ambiguous_location = self.ambiguous_location or other.ambiguous_location

    def is_misread(self, mark: DecimalMark) -> bool:
        """Return whether an ambiguous number was parsed otherwise than `mark` requires."""
        return bool(self.assumed_marks - {mark})

    def get_mark(self) -> DecimalMark | None:
        """Return the one mark that enough numbers show, if no number contradicts its use."""
        if self.is_incomplete:
            raise IncompleteEvidenceError
        counts = np.bincount((self.sample % len(NumberClass)).astype(np.intp), minlength=2)
        marks = [
            mark
            for mark, number_class in CONCLUSIVE_CLASSES.items()
            if is_sufficient_evidence(int(counts[number_class]), len(self.sample))
        ]
        if len(marks) != 1:
            return None
        # A mark that is decimal in one number is never dropped as a thousands separator in another.
        other_mark = OTHER_MARK[marks[0]]
        return None if {CONCLUSIVE_CLASSES[other_mark], AMBIGUOUS_CLASSES[other_mark]} <= self.classes else marks[0]

    def _add_to_sample(self, keys: NDArray[np.uint64]) -> None:
        if len(self.sample) == MAX_SAMPLE_SIZE:
            keys = keys[keys < self.sample[-1]]
        if len(keys):
            keys = np.sort(np.concatenate([self.sample, keys]))
            self.sample = keys[np.append(True, keys[1:] != keys[:-1])][:MAX_SAMPLE_SIZE].copy()


def infer_decimal_marks[Key](columns: Mapping[Key, DecimalMarkEvidence]) -> dict[Key, DecimalMark]:
    """Return the decimal mark of each of one file's `columns`.

    Raises:
        IncompleteEvidenceError: The result depends on numbers that were skipped.
        InputError: A column has an ambiguous number, and too few numbers show the mark.
    """
    conclusive_columns = [column for column in columns.values() if column.classes & {*CONCLUSIVE_CLASSES.values()}]
    has_decimal_comma = any(NumberClass.COMMA in column.classes for column in conclusive_columns)
    marks: dict[Key, DecimalMark] = {}
    for key, column in columns.items():
        if not column.has_comma and (not has_decimal_comma or NumberClass.POINT in column.classes):
            # `1.025` is a decimal unless a comma in the file could be the decimal mark.
            marks[key] = "."
        elif not column.is_incomplete and not column.classes & {*AMBIGUOUS_CLASSES.values()}:
            # No number depends on it.
            marks[key] = "."
        elif any(other.is_incomplete for other in columns.values()) and not column.get_mark():
            raise IncompleteEvidenceError
        else:
            marks[key] = column.get_mark() or _infer_from_other_columns(column, conclusive_columns)
    return marks


def _infer_from_other_columns(column: DecimalMarkEvidence, other_columns: list[DecimalMarkEvidence]) -> DecimalMark:
    combined = DecimalMarkEvidence()
    for evidence in (column, *other_columns):
        combined.merge_evidence(evidence)
    mark = combined.get_mark()
    # `12,5` in another column does not show that `1.025` has a thousands separator.
    if mark == "," and AMBIGUOUS_CLASSES["."] in column.classes and not combined.has_point_grouping:
        mark = None
    if mark is None:
        raise InputError(
            f"{column.ambiguous_location}: the mark in this number may stand before decimals or "
            f"between thousands. At least {MIN_EVIDENCE_PERCENT}% of the distinct numbers with a "
            "point or a comma must show one decimal mark, and they do not. Set `decimal_mark` to "
            '"." or ",".'
        )
    return mark
