"""Vectorized CSV quoting of Arrow arrays. This module must not import Polars."""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc


def quote_csv_values(values: pa.Array, separator: str) -> pa.Array:
    """Quote each string that contains `separator`, a quote or a line break. Other values are unchanged."""
    if values.type not in (pa.string(), pa.large_string()):
        return values
    # Most arrays need no quoting, which a search of the raw data buffer shows fastest.
    content = (values.buffers()[2] or pa.py_buffer(b"")).to_pybytes()
    if not (special_characters := [character for character in f'{separator}"\n\r' if character.encode() in content]):
        return values
    values = values.cast(pa.string())
    pattern = "|".join(f"\\x{{{ord(character):x}}}" for character in special_characters)
    quoted = pc.binary_join_element_wise('"', pc.replace_substring(values, '"', '""'), '"', "")
    return pc.if_else(pc.match_substring_regex(values, pattern), quoted, values)


def join_csv_columns(columns: Sequence[pa.Array], separator: str) -> pa.Array:
    """Return each row of `columns` as one line of CSV, with no line break. A null becomes an empty field."""
    fields = [quote_csv_values(column, separator).cast(pa.string()) for column in columns]
    return pc.binary_join_element_wise(*fields, separator, null_handling="replace")
