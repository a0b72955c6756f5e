"""Detects identifiers that a spreadsheet has rounded to scientific notation."""

from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from carrot.arrays import Indices, get_string_buffers
from carrot.errors import InputError

# An id such as `12E45` has neither a decimal mark nor a sign, and is valid.
SCIENTIFIC_NOTATION = r"^\s*[0-9](?:[.,][0-9]+[eE]\+?|[eE]\+)[0-9]{1,3}\s*$"


def raise_if_rounded(ids: pa.Array, rows: Indices, path: Path, column: str) -> None:
    """Raise `InputError` if one of `ids` is a number like 4.85777E+09, which many ids round to."""
    content = get_string_buffers(ids)[0].tobytes()
    if not any(character in content for character in (b"+", b".", b",")):
        return
    index = pc.index(pc.match_substring_regex(ids, SCIENTIFIC_NOTATION), True).as_py()
    if index >= 0:
        raise InputError(
            f"{path}, row {rows[index]}, column '{column}': the id is in scientific notation, so "
            "its last digits are lost and different ids would be merged. Export the file again "
            "with that column as text, and do not save it from a spreadsheet."
        )
