"""`format_as_text`: conversion of each Arrow type to text."""

from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from hypothesis import given
from hypothesis import strategies as st

from carrot.extract.readers.binary.text_conversion import format_as_text

UUID_TEXT = "12345678-1234-5678-1234-567812345678"


@pytest.mark.parametrize(
    ("value", "data_type", "expected"),
    [
        (Decimal(100), pa.decimal128(38, 10), "100"),
        (Decimal(0), pa.decimal128(38, 10), "0"),
        (Decimal("250.1"), pa.decimal128(38, 10), "250.1"),
        (Decimal("-0.00000001"), pa.decimal256(50, 10), "-0.00000001"),
        (Decimal("1.5"), pa.decimal32(5, 2), "1.5"),
        (Decimal(10**30), pa.decimal128(38, 0), "1" + "0" * 30),
        (Decimal(1200), pa.decimal128(5, -2), "1200"),
        (12345678901.0, pa.float64(), "12345678901"),
        (2.0**53, pa.float64(), "9.007199254740992e+15"),
        (float("nan"), pa.float64(), ""),
        (float("inf"), pa.float64(), "inf"),
        (250.1, pa.float32(), "250.1"),
        (16777215.0, pa.float32(), "16777215"),
        (123456789.0, pa.float32(), "1.2345679e+08"),
        (np.float16(0.1), pa.float16(), "0.1"),
        (2**64 - 1, pa.uint64(), "18446744073709551615"),
        (True, pa.bool_(), "true"),
        (None, pa.null(), ""),
        ("é", pa.large_string(), "é"),
        ("\0", pa.string(), ""),
        ("a\0", pa.string(), "a\0"),
        ("é", pa.string_view(), "é"),
        (date(2020, 1, 2), pa.date64(), "2020-01-02"),
        (time(9, 5), pa.time32("s"), "09:05:00"),
        (time(9, 5, 1, 250000), pa.time64("ns"), "09:05:01.25"),
        (timedelta(hours=36), pa.duration("ms"), "36:00:00"),
        (timedelta(seconds=-90), pa.duration("ns"), "-00:01:30"),
        (datetime(2024, 6, 7, 23, 30, tzinfo=UTC), pa.timestamp("s", "Europe/London"), "2024-06-08 00:30:00"),
        (b"E11", pa.binary(), "E11"),
        ("é".encode(), pa.large_binary(), "é"),
        (b"\xff\x10", pa.binary(), r"\xff10"),
        (b"\x00\x01", pa.binary(2), r"\x0001"),
        (UUID(UUID_TEXT).bytes, pa.uuid(), UUID_TEXT),
        ('{"a": 1}', pa.json_(), '{"a": 1}'),
        ([1, 2], pa.list_(pa.int8()), "[1, 2]"),
    ],
    ids=ascii,
)
def test_format_as_text_each_type_gives_exported_text(value, data_type, expected):
    values = pa.array([None, value, None], data_type)[1:]
    assert format_as_text(values).to_pylist() == [expected, ""]


@pytest.mark.parametrize("encode", [pc.dictionary_encode, pc.run_end_encode])
@pytest.mark.parametrize("row_count", [1, 3])
def test_format_as_text_encoded_floats_have_no_exponent(encode, row_count):
    values = encode(pa.array([12345678901.0, None, 0.5]))[:row_count]
    assert format_as_text(values).to_pylist() == ["12345678901", "", "0.5"][:row_count]


@given(st.decimals(-(10**12), 10**12, places=10))
def test_format_as_text_any_decimal_keeps_value_without_padding(value):
    (text,) = format_as_text(pa.array([value], pa.decimal128(38, 10))).to_pylist()
    assert text == (f"{value.normalize():f}" if value else "0")


@given(st.floats(allow_nan=False))
def test_format_as_text_any_float_round_trips(value):
    assert float(format_as_text(pa.array([value]))[0].as_py()) == value
