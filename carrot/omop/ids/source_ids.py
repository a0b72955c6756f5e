"""Normalizes source person ids, and hashes those that must not be written in plain text."""

import re
from collections.abc import Collection
from hashlib import blake2b

import numpy as np
import polars as pl

from carrot.arrays import Indices

HASH_BYTES = 8
# A placeholder includes its salt, so that the `person_ids` table alone is enough to restore a person's `person_id`.
# Output format.
PLACEHOLDER_PATTERN = r"^excluded:([0-9a-f]{32}):[0-9a-f]{16}$"


def normalize_ids(ids: pl.Series, prefixes: Collection[str]) -> pl.Series:
    """Convert `ids` to lower case, and remove a final `.0` and any zeros at the start or after one of `prefixes`."""
    normalized = pl.first().str.to_lowercase()
    if any(prefixes):
        normalized = normalized.str.replace(f"{build_prefix_pattern(prefixes)}0+", "${1}")
    return ids.to_frame().select(normalize_numeric_text(normalized)).to_series()


def build_prefix_pattern(prefixes: Collection[str]) -> str:
    """Return a Polars regular expression whose only group matches any of `prefixes` in lower case."""
    escaped = (re.sub(r"[^\w]", lambda match: f"\\x{{{ord(match[0]):x}}}", prefix.lower()) for prefix in prefixes)
    return f"^({'|'.join(sorted(filter(None, escaped)))})"


def normalize_numeric_text(text: pl.Expr) -> pl.Expr:
    """Remove leading zeros and a final `.0`, which a spreadsheet may drop or add."""
    return text.str.strip_suffix(".0").str.strip_chars_start("0")


def hash_ids(ids: pl.Series, salt: str) -> Indices:
    """Return a salted 64-bit hash of each id. It is the same in every version of carrot."""
    salted_hasher = blake2b(key=salt.encode(), digest_size=HASH_BYTES)
    digests = []
    for source_id in ids.cast(pl.Binary).to_list():
        hasher = salted_hasher.copy()
        hasher.update(source_id)
        digests.append(hasher.digest())
    return np.frombuffer(b"".join(digests), "<u8")


def build_placeholders(source_ids: pl.Series, salt: str) -> pl.Series:
    """Return the text that replaces each excluded source id in the `person_ids` table."""
    hashes = hash_ids(source_ids, salt).tolist()
    return pl.Series([f"excluded:{salt}:{value:016x}" for value in hashes], dtype=pl.String)


def extract_salts(source_ids: pl.Series) -> pl.Series:
    """Return the salt of each value that is a placeholder, and null for any other value."""
    return source_ids.str.extract(PLACEHOLDER_PATTERN)
