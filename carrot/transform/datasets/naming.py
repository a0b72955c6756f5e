"""Derives and validates *short names*, OWID's snake_case identifiers for datasets, tables and columns."""

import re
from unicodedata import normalize

from carrot.errors import ConfigError

MAX_SHORT_NAME_LENGTH = 60
# Applied in order, so `us$` must precede `$`.
SYMBOL_REPLACEMENTS = {"us$": "usd", "$": "dollar", "%": "pct", "+": "plus", "&": "_and_"}
SYMBOL_REPLACEMENTS |= {"<": "_lt_", ">": "_gt_", "≥": "_gte_", "≤": "_lte_", "ß": "ss", "ø": "o", "æ": "ae"}


def to_short_name(name: str) -> str:
    """Convert `name` by OWID's rules: `GDP (US$)` gives `gdp__usd`. The result may be empty."""
    text = name.lower()
    for symbol, replacement in SYMBOL_REPLACEMENTS.items():
        text = text.replace(symbol, replacement)
    # NFKD turns accents into combining marks, which are dropped along with quotes.
    text = re.sub(r"""['"\u2018\u2019\u201c\u201d#^\u0300-\u036f]""", "", normalize("NFKD", text))
    text = re.sub(r"[^a-z0-9_]", "_", re.sub(r"[()\[\]{}:;]", "__", text))
    text = re.sub(r"_{3,}", "__", text).strip("_")
    return f"_{text}" if text[:1].isdigit() else text


def is_short_name(name: str) -> bool:
    """Return whether `name` has only lower-case letters, digits and underscores, and does not start with a digit."""
    return bool(re.fullmatch(r"[a-z_][a-z0-9_]*", name))


def validate_short_name(name: str, label: str) -> str:
    """Return `name` if it is a valid short name. Otherwise raise a `ConfigError` that calls it `label`."""
    if not is_short_name(name):
        hint = f" Write '{suggestion}'." if (suggestion := to_short_name(name)) else ""
        raise ConfigError(f"the {label} '{name}' is not a short name (lower-case letters, digits, underscores).{hint}")
    if len(name) > MAX_SHORT_NAME_LENGTH:
        raise ConfigError(f"the {label} '{name}' has more than {MAX_SHORT_NAME_LENGTH} characters. Shorten it.")
    return name
