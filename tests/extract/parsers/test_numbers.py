"""`NumberParser`: decimal marks, comparison operators and trailing units."""

import polars as pl
import pytest

from carrot.extract.parsers.format_inference import DecimalMarkEvidence
from carrot.extract.parsers.numbers import NumberParser


def parse_numbers(values, decimal_mark=None):
    return NumberParser(DecimalMarkEvidence(), decimal_mark).parse_numbers(pl.Series(values), lambda mask: "here")


@pytest.mark.parametrize(
    ("value", "decimal_mark", "expected"),
    [
        ("-0.50", None, "-0.50"),
        ("1e3", None, "1e3"),
        ("POS", None, None),
        ("inf", None, None),
        ("nan", None, None),
        ("12,5", ".", "12.5"),
        ("12.5", ",", "12.5"),
        ("1,234", ".", "1234"),
        ("1,234", ",", "1.234"),
        ("2.500", ",", "2500"),
        ("1.234,5", None, "1234.5"),
        ("1 234,5", None, "1234.5"),
        ("\u2212\uff15\uff0e\uff12", None, "-5.2"),
        ("1'234", None, "1234"),
    ],
)
def test_number_parser_supported_notation_gives_normalized_number(value, decimal_mark, expected):
    assert parse_numbers([value], decimal_mark).text.to_list() == [expected]


def test_number_parser_comparison_sign_gives_operator():
    numbers = parse_numbers(["<5", "≥ 7.5", "=3", "<x"])
    assert numbers.text.to_list() == ["5", "7.5", "3", None]
    assert numbers.operators.to_list() == ["<", ">=", None, None]


@pytest.mark.parametrize(
    ("value", "expected_number", "expected_unit"),
    [
        ("28 tablets", "28", "tablets"),
        ("5.2 mmol/L", "5.2", "mmol/L"),
        ("45%", "45", "%"),
        ("36,6°C", "36.6", "°C"),
        ("72/min", "72", "/min"),
        ("<0.5 µg/L", "0.5", "µg/L"),
        ("24.1 kg/m²", "24.1", "kg/m²"),
        ("1 200 [iU]", "1200", "[iU]"),
        ("1e3 copies", "1e3", "copies"),
    ],
)
def test_number_parser_trailing_unit_is_extracted(value, expected_number, expected_unit):
    numbers = parse_numbers([value, "7"])
    assert numbers.text.to_list() == [expected_number, "7"]
    assert numbers.units.to_list() == [expected_unit, None]


@pytest.mark.parametrize(
    "value", ["2 x 28", "120/80", "120/80 mmHg", "3-5 days", "3+", "1½ tablets", "B12 low", f"5 {'x' * 51}"]
)
def test_number_parser_invalid_unit_gives_no_number(value):
    numbers = parse_numbers([value])
    assert (numbers.text.to_list(), numbers.units) == ([None], None)
