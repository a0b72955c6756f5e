"""The rows of a concept map as its file has them, and the one form to which every format is parsed."""

import re
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from carrot.errors import InputError

CONCEPT_ID = re.compile(r"([0-9]{1,10})(?:\.0+)?")
MAX_CONCEPT_ID = 2**31 - 1


class MappingType(StrEnum):
    """Which field of a record a target fills. The values are Usagi's."""

    CONCEPT = "MAPS_TO"
    VALUE = "MAPS_TO_VALUE"
    UNIT = "MAPS_TO_UNIT"
    OPERATOR = "MAPS_TO_OPERATOR"
    TYPE = "MAPS_TO_TYPE"
    NUMBER = "MAPS_TO_NUMBER"


class FileRow(NamedTuple):
    """A row of the file at `path`, with its trimmed values by lowercase column name."""

    path: Path
    number: int
    values: dict[str, str]

    def get_text(self, column: str) -> str:
        """Return the value in `column`, or "" if the file has no such column."""
        return self.values.get(column.casefold(), "")

    def parse_concept_id(self, column: str, text: str | None = None) -> int:
        """Return the concept id in `column`, or in `text`, which is a part of its value."""
        match = CONCEPT_ID.fullmatch(self.get_text(column) if text is None else text)
        if not match or int(match[1]) > MAX_CONCEPT_ID:
            raise self.create_error(
                column, f"not a concept id. Write a whole number up to {MAX_CONCEPT_ID}, or 0 for no concept."
            )
        return int(match[1])

    def create_error(self, column: str, message: str) -> InputError:
        """Return an error that locates `message` at `column` of this row."""
        return InputError(f"{self.path}, row {self.number}, column '{column}': {message}")


class MapTarget(NamedTuple):
    """A target as row `row_number` of the file gives it."""

    row_number: int
    mapping_type: MappingType
    concept_id: int
    domain_id: str | None = None
    # For `MappingType.NUMBER`, which has no concept.
    number: str | None = None


@dataclass
class MapEntry:
    """One code of one source vocabulary, with all its targets. `row_number` is its first row."""

    code: str
    source_vocabulary_id: str
    row_number: int
    source_concept_id: int = 0
    targets: list[MapTarget] = field(default_factory=list)
    # If the entry does not count: why not, for the hint.
    skip_reason: str = ""


class ParsedMap:
    """Groups the rows of a concept map into entries, and collects the warnings about them."""

    def __init__(self) -> None:
        self._entries: dict[tuple[str, ...], MapEntry] = {}
        # By message, the rows to which it applies.
        self.warning_rows: dict[str, list[int]] = {}

    @property
    def entries(self) -> list[MapEntry]:
        """The entries that have a code. Mapping looks up no empty value."""
        return [entry for entry in self._entries.values() if entry.code]

    def get_or_add_entry(
        self, row: FileRow, code: str, source_vocabulary_id: str = "", name: str = "", skip_reason: str = ""
    ) -> MapEntry:
        """Return the entry of the rows that have the same values for all the other arguments."""
        key = (code, source_vocabulary_id.casefold(), name, skip_reason)
        if key not in self._entries:
            self._entries[key] = MapEntry(code, source_vocabulary_id, row.number, skip_reason=skip_reason)
        return self._entries[key]

    def add_warning(self, message: str, row_number: int) -> None:
        """Record that `message` applies to a row."""
        self.warning_rows.setdefault(message, []).append(row_number)
