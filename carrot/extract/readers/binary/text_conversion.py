"""Formats typed values as the text that a CSV export of them would hold."""

import json
import re
from collections.abc import Callable
from typing import Any
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from carrot.arrays import get_string_buffers

MICROSECONDS_PER_SECOND = 1_000_000
CONTROL_BYTE = re.compile(rb"[\x00-\x08\x0e-\x1f\x7f]")


def format_as_text(values: pa.Array) -> pa.Array:
    """Return `values` as strings, with an empty string for each null, NaN and lone NUL."""
    texts = _format_values(values).fill_null("")
    # bcp writes an empty string as a NUL, which survives conversion to other formats.
    if not get_string_buffers(texts)[0].all():
        return pc.if_else(pc.equal(texts, "\0"), "", texts)
    return texts


def format_durations(microseconds: pa.Array) -> pa.Array:
    """Return `HH:MM:SS`, with any fraction of a second. The hours may exceed 23."""
    remainder = pc.abs(microseconds)
    fields = []
    for unit_seconds in (3600, 60, 1):
        unit = unit_seconds * MICROSECONDS_PER_SECOND
        count = pc.divide(remainder, unit)
        remainder = pc.subtract(remainder, pc.multiply(count, unit))
        fields.append(pc.utf8_lpad(count.cast(pa.string()), 2, "0"))
    fraction = pc.utf8_lpad(remainder.cast(pa.string()), 6, "0")
    clock = pc.binary_join_element_wise(*fields, ":")
    text = strip_fraction_zeros(pc.binary_join_element_wise(clock, fraction, "."))
    return pc.binary_join_element_wise(pc.if_else(pc.less(microseconds, 0), "-", ""), text, "")


def format_each_value(values: pa.Array, format_value: Callable[[Any], str]) -> pa.Array:
    """Apply the Python function `format_value` to each of `values` that is not null."""
    texts = [None if value is None else format_value(value) for value in values.to_pylist()]
    return pa.array(texts, pa.string())


def strip_fraction_zeros(texts: pa.Array) -> pa.Array:
    """Turn `1.50` into `1.5`, and `2.00` into `2`. Each of `texts` must have a decimal point."""
    return pc.ascii_rtrim(pc.ascii_rtrim(texts, "0"), ".")


def _format_values(values: pa.Array) -> pa.Array:
    data_type, types = values.type, pa.types
    if types.is_dictionary(data_type):
        if len(values.dictionary) > len(values):
            return _format_values(values.dictionary_decode())
        return _format_values(values.dictionary).take(values.indices)
    if types.is_run_end_encoded(data_type):
        return _format_values(pc.run_end_decode(values))
    if data_type == pa.uuid():
        return format_each_value(values.storage, lambda value: str(UUID(bytes=value)))
    if isinstance(data_type, pa.BaseExtensionType):
        return _format_values(values.storage)
    if types.is_floating(data_type):
        return _format_floats(values)
    if types.is_decimal(data_type):
        return _format_decimals(values)
    if types.is_timestamp(data_type) and data_type.tz:
        return pc.local_timestamp(values).cast(pa.string())
    if types.is_time(data_type):
        return format_durations(values.cast(pa.time64("us"), safe=False).cast(pa.int64()))
    if types.is_duration(data_type):
        return format_durations(values.cast(pa.duration("us"), safe=False).cast(pa.int64()))
    if data_type in (pa.binary(), pa.large_binary(), pa.binary_view()) or types.is_fixed_size_binary(data_type):
        return _format_binary(values.cast(pa.binary()))
    if types.is_nested(data_type):
        return format_each_value(values, lambda value: json.dumps(value, ensure_ascii=False, default=str))
    return values.cast(pa.string())


def _format_floats(values: pa.Array) -> pa.Array:
    """Format floats. A whole number has neither decimals nor an exponent, because ids are often stored as floats.

    A number too large for its type to store every digit has an exponent, to show the loss.
    """
    numbers = values.to_numpy(zero_copy_only=False)
    is_inexact = np.abs(numbers) >= 2.0 ** (np.finfo(numbers.dtype).nmant + 1)
    is_exact_integer = (np.floor(numbers) == numbers) & ~is_inexact
    integers = np.where(is_exact_integer, numbers, 0).astype(np.int64)
    texts = pa.array(integers, mask=~is_exact_integer).cast(pa.string())
    if (is_fraction := ~(is_exact_integer | is_inexact | np.isnan(numbers))).any():
        # Arrow would write a half float with the digits of a wider type.
        fractions = numbers.astype(str) if numbers.dtype == np.float16 else numbers
        texts = pc.coalesce(texts, pa.array(fractions, mask=~is_fraction).cast(pa.string()))
    if is_inexact.any():
        exponents = [np.format_float_scientific(number, trim="0") for number in numbers[is_inexact]]
        texts = pc.replace_with_mask(texts, pa.array(is_inexact), pa.array(exponents))
    return texts


def _format_decimals(values: pa.Array) -> pa.Array:
    """Format decimals, without the trailing zeros that only pad a value to the scale of its column."""
    scale = values.type.scale
    types_by_bit_width = {32: pa.decimal32, 64: pa.decimal64, 128: pa.decimal128, 256: pa.decimal256}
    # Arrow writes small scaled values with an exponent, such as 0E-10.
    unscaled = values.view(types_by_bit_width[values.type.bit_width](values.type.precision, 0))
    texts = unscaled.cast(pa.string())
    if scale <= 0:
        padded = pc.binary_join_element_wise(texts, "0" * -scale, "")
        return pc.if_else(pc.equal(texts, "0"), texts, padded)
    digits = pc.ascii_lpad(pc.ascii_ltrim(texts, "-"), scale + 1, "0")
    magnitude = strip_fraction_zeros(pc.binary_replace_slice(digits, -scale, -scale, "."))
    sign = pc.if_else(pc.starts_with(texts, "-"), "-", "")
    return pc.binary_join_element_wise(sign, magnitude, "")


def _format_binary(values: pa.Array) -> pa.Array:
    """Format bytes as text if they are, since Hive and Impala store strings so. Others are in PostgreSQL hex format."""
    if not pc.any(pc.match_substring_regex(values, r"[^\t\n\r -~]")).as_py():
        return values.view(pa.string())
    return format_each_value(values, _format_bytes)


def _format_bytes(value: bytes) -> str:
    text = value.decode(errors="replace")
    is_text = text.encode() == value and not CONTROL_BYTE.search(value)
    return text if is_text else f"\\x{value.hex()}"
