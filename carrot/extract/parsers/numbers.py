"""Parses numbers such as `1.234,5` and `< 5 mg`, and never guesses between a decimal mark and a thousands separator.

A plain number is one that casts directly to a finite float, such as `12.5`.
"""

from collections.abc import Callable
from dataclasses import dataclass

import polars as pl

from carrot.arrays import Mask
from carrot.extract.parsers.format_inference import (
    AMBIGUOUS_CLASSES,
    CONCLUSIVE_CLASSES,
    OTHER_MARK,
    DecimalMark,
    DecimalMarkEvidence,
    NumberClass,
)

# Returns the file, row and column of the first value in a mask.
type LocationFormatter = Callable[[Mask], str]

OPERATOR_PATTERN = r"^(<=|>=|=<|=>|≤|≥|<|>|=)\s*"
OPERATOR_SPELLINGS = {"=<": "<=", "≤": "<=", "=>": ">=", "≥": ">=", "=": None}
# The typographic minus sign, and the full-width forms that East Asian input methods type.
ASCII_EQUIVALENTS = {"\u2212": "-"} | {chr(ord(char) + 0xFEE0): char for char in "0123456789.,+-"}
# A unit has at most 50 characters, like its CDM field.
# It has no digit, so `2 x 28` and `120/80` have no number. Nor has the grade `3+`.
UNIT_PATTERN = r"\d\s*((?:[‰°]|[/(\[{]?[\p{L}%])[^\d¼-¾⅐-⅞]{0,48})$"
SPACED_THOUSANDS = r"^[+-]?[0-9]{1,3}([\s'\u2019][0-9]{3})+([.,][0-9]+)?$"
# With one mark and three digits after it, a number could be 1.234 or 1234.
AMBIGUOUS_PATTERNS = {mark: rf"^[+-]?[1-9][0-9]{{0,2}}[{mark}][0-9]{{3}}$" for mark in OTHER_MARK}
DECIMAL_PATTERNS = {
    mark: rf"^[+-]?([1-9][0-9]{{0,2}}([{other}][0-9]{{3}})+([{mark}][0-9]*)?"
    rf"|[0-9]*[{mark}][0-9]+([eE][+-]?[0-9]+)?)$"
    for mark, other in OTHER_MARK.items()
}


@dataclass(frozen=True)
class ParsedNumbers:
    """The numbers of a column, as text in a form that every database reads, so that no digit changes.

    Attributes:
        text: Null where a value is empty or is not a number.
        operators: `<`, `<=`, `>` or `>=`. None if no value has one.
        units: The text after each number. None if no value has any.
        is_unchanged: Whether `text` is the input.
    """

    text: pl.Series
    operators: pl.Series | None = None
    units: pl.Series | None = None
    is_unchanged: bool = False


class NumberParser:
    """Parses one column batch by batch.

    Args:
        evidence: Receives the numbers that show the decimal mark, for `infer_decimal_marks`.
        mark: The decimal mark. Without it, ambiguous numbers are parsed provisionally.
        counts_plain_numbers: Whether to add plain numbers to `evidence` before any comma occurs.
        skips_ambiguous: Whether the provisional value of an ambiguous number is 0.
        has_stored_numbers: Whether plain numbers were formatted from a binary type. They then
            neither depend on the decimal mark nor show it.
    """

    def __init__(
        self,
        evidence: DecimalMarkEvidence,
        mark: DecimalMark | None = None,
        counts_plain_numbers: bool = False,
        skips_ambiguous: bool = False,
        has_stored_numbers: bool = False,
    ) -> None:
        self.evidence, self._mark = evidence, mark
        self._counts_plain_numbers, self._skips_ambiguous = counts_plain_numbers, skips_ambiguous
        self._has_stored_numbers = has_stored_numbers

    def parse_numbers(self, text: pl.Series, format_location: LocationFormatter) -> ParsedNumbers:
        """Parse the trimmed `text`, and update `evidence`. `format_location` locates the first ambiguous number."""
        is_plain = _is_plain_number(text)
        needs_parsing = ~is_plain & text.is_not_null()
        if self._must_parse_points(text, needs_parsing):
            needs_parsing |= text.str.contains(".", literal=True)
        elif not (self._has_stored_numbers or self._mark or self.evidence.is_incomplete):
            self.evidence.is_incomplete = text.str.contains(".", literal=True).any()
        if (indices := needs_parsing.arg_true()).is_empty():
            return ParsedNumbers(text, is_unchanged=True)
        encoded = text.gather(indices).to_arrow().dictionary_encode()
        parsed = self._parse_distinct(pl.Series(encoded.dictionary))[pl.Series(encoded.indices)]

        def expand_column(name: str) -> pl.Series | None:
            if parsed[name].null_count() == len(indices):
                return None
            return parsed[name].clear(len(text)).scatter(indices, parsed[name])

        if not (self._mark or self.evidence.ambiguous_location) and parsed["is_ambiguous"].any():
            is_ambiguous = needs_parsing.clone().scatter(indices, parsed["is_ambiguous"])
            self.evidence.ambiguous_location = format_location(is_ambiguous.fill_null(False).to_numpy())
        numbers = text.clone().scatter(indices, parsed["text"])
        return ParsedNumbers(numbers, expand_column("operator"), expand_column("unit"))

    def _must_parse_points(self, text: pl.Series, is_not_plain: pl.Series) -> bool:
        """Return whether plain numbers with a point need parsing, to apply or to infer the decimal mark."""
        if self._has_stored_numbers:
            return False
        if self._mark:
            return self._mark == ","
        if self._counts_plain_numbers or self.evidence.has_comma:
            return True
        return is_not_plain.any() and text.filter(is_not_plain).str.contains(",", literal=True).any()

    def _parse_distinct(self, text: pl.Series) -> pl.DataFrame:
        """Return the columns `text`, `operator`, `unit` and `is_ambiguous`, and add the numbers to `evidence`."""
        operators = text.str.extract(OPERATOR_PATTERN).replace(OPERATOR_SPELLINGS)
        units = text.str.extract(UNIT_PATTERN)
        digits = text.str.strip_suffix(units.fill_null("")).str.strip_chars_end()
        digits = digits.str.replace(OPERATOR_PATTERN, "").str.replace_many(ASCII_EQUIVALENTS)
        unspaced = digits.str.replace_all(r"[\s'\u2019]", "")
        digits = unspaced.zip_with(digits.str.contains(SPACED_THOUSANDS), digits)
        ambiguous_masks = {mark: digits.str.contains(AMBIGUOUS_PATTERNS[mark]) for mark in OTHER_MARK}
        is_ambiguous = ambiguous_masks["."] | ambiguous_masks[","]
        numbers = digits
        for mark, pattern in DECIMAL_PATTERNS.items():
            if (is_match := ~is_ambiguous & digits.str.contains(pattern)).any():
                self._add_evidence(CONCLUSIVE_CLASSES[mark], digits.filter(is_match))
                numbers = _normalize_marks(digits, mark).zip_with(is_match, numbers)
        for mark, is_match in ambiguous_masks.items():
            if is_match.any():
                self._add_evidence(AMBIGUOUS_CLASSES[mark], digits.filter(is_match))
                decimal_mark = self._mark or self._assume_decimal_mark(mark)
                values = _normalize_marks(digits, decimal_mark) if decimal_mark else pl.Series(["0"])
                numbers = values.zip_with(is_match, numbers)
        is_invalid = ~_is_plain_number(numbers)
        columns = {"text": numbers, "operator": operators, "unit": units}
        return pl.DataFrame(
            {name: column.set(is_invalid, None) for name, column in columns.items()} | {"is_ambiguous": is_ambiguous}
        )

    def _add_evidence(self, number_class: NumberClass, numbers: pl.Series) -> None:
        if self._mark is None:
            self.evidence.add_hashes(number_class, numbers.hash().to_numpy())
            if number_class == NumberClass.COMMA:
                self.evidence.has_point_grouping |= numbers.str.contains(".", literal=True).any()

    def _assume_decimal_mark(self, written_mark: DecimalMark) -> DecimalMark | None:
        """Record and return the provisional decimal mark for ambiguous numbers that have `written_mark`."""
        conclusive_marks = [mark for mark in CONCLUSIVE_CLASSES if CONCLUSIVE_CLASSES[mark] in self.evidence.classes]
        likely_mark = conclusive_marks[0] if len(conclusive_marks) == 1 else written_mark
        assumed_mark = None if self._skips_ambiguous else likely_mark
        self.evidence.assumed_marks.add(assumed_mark)
        return assumed_mark


def _is_plain_number(text: pl.Series) -> pl.Series:
    return text.cast(pl.Float64, strict=False).is_finite().fill_null(False)


def _normalize_marks(text: pl.Series, decimal_mark: DecimalMark) -> pl.Series:
    ungrouped = text.str.replace_all(OTHER_MARK[decimal_mark], "", literal=True)
    return ungrouped.str.replace(",", ".", literal=True)
