"""The file reader's defaults and option parsers.

They are separate from `reader_options` so that commands without a config file can use them without importing pydantic.
"""

import codecs

# Increment this when a change in carrot/extract gives different rows, values or types for the same file and options.
# Files that were loaded under another version are then read again.
READER_VERSION = 1

SPREADSHEET_ERRORS = ("#N/A", "#NULL!", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!")
# What SAS and MySQL write for a null. Unlike `NA`, neither can be a real word or code.
NULL_MARKERS = (".", "\\N")
NA_VALUES = ("NA", "N/A", "NULL", "NaN", *NULL_MARKERS, *SPREADSHEET_ERRORS)
CHARACTER_BY_NAME = {"tab": "\t", "\\t": "\t", "comma": ",", "space": " "}


def parse_encoding(name: str) -> str:
    """Return Python's canonical name for the text encoding `name`, or raise `ValueError` if there is none."""
    try:
        # Unlike `codecs.lookup`, this rejects codecs that are not text encodings, such as `hex`.
        "".encode(name)
    except LookupError, ValueError:
        raise ValueError("must name an encoding, such as utf-8, cp1252 or utf-16") from None
    return codecs.lookup(name).name


def parse_character(value: object) -> str | None:
    """Return the single character that `value` is or names, such as a tab for `tab`."""
    if value is None:
        return None
    character = CHARACTER_BY_NAME.get(str(value), str(value))
    if len(character) != 1 or character in "\r\n":
        raise ValueError("must be one character, or `tab`")
    return character


def parse_quote_char(value: object) -> str | None:
    """Parse `value` like `parse_character`, but also accept `none` in any letter case, which disables quoting."""
    return "none" if isinstance(value, str) and value.lower() == "none" else parse_character(value)
