"""Recognizes the format of a concept map by its header, and parses Usagi's files and source-to-concept maps."""

import re
from collections.abc import Callable
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from carrot.errors import InputError
from carrot.extract.readers.header import normalize_name
from carrot.extract.readers.options import ReadOptions
from carrot.extract.readers.table import OpenTable, open_table
from carrot.omop.vocabulary.code_index import MAPS_TO, MAPS_TO_VALUE, CodeIndex
from carrot.omop.vocabulary.index import NULL_TEXTS
from carrot.omop.vocabulary.map_rows import FileRow, MappingType, MapTarget, ParsedMap
from carrot.omop.vocabulary.sssom import parse_sssom, read_metadata_lines

APPROVED = "APPROVED"
# Rabbit-in-a-Blender adds SEMI-APPROVED to Usagi's own statuses.
UNAPPROVED_STATUSES = (
    *("UNCHECKED", "AUTO_MAPPED", "AUTO_MAPPED_TO_1", "INVALID_TARGET", "FLAGGED", "IGNORED", "SEMI-APPROVED"),
)
USAGI_MAPPING_TYPES = {mapping_type.value: mapping_type for mapping_type in MappingType} | {
    "": MappingType.CONCEPT,
    # Older versions of Usagi wrote these.
    "EVENT": MappingType.CONCEPT,
    "VALUE": MappingType.VALUE,
    "UNIT": MappingType.UNIT,
}
TYPES_BY_RELATIONSHIP = {MAPS_TO.casefold(): MappingType.CONCEPT, MAPS_TO_VALUE.casefold(): MappingType.VALUE}
DECIMAL_NUMBER = re.compile(r"[+-]?[0-9]*\.?[0-9]+")
NOT_APPROVED_REASON, INVALID_REASON = "not approved", "marked invalid"


class MapFormat(NamedTuple):
    """A file format, which its required `columns` identify."""

    name: str
    columns: tuple[str, ...]
    parse: Callable[[list[FileRow]], ParsedMap]


def parse_concept_map(path: Path, code_index: CodeIndex | None) -> ParsedMap:
    """Return the entries of the concept map at `path`.

    Raises:
        InputError: The file cannot be read, has no known format, or has an invalid row.
    """
    formats = _list_formats(code_index)
    metadata_line_count = len(read_metadata_lines(path))
    options = ReadOptions(header_row=metadata_line_count + 1 if metadata_line_count else None)
    errors = []
    for map_format in formats:
        is_format = False
        try:
            # Only with the required columns does the reader find a header below titles, or in another sheet.
            with open_table(path, map_format.columns, options, all_columns=True) as table:
                is_format = True
                return map_format.parse(_read_rows(path, table))
        except InputError as error:
            if is_format:
                raise
            errors.append(error)
    with open_table(path, [], options) as table:
        names = set(map(normalize_name, table.column_names))
    missing_columns = [[name for name in columns if normalize_name(name) not in names] for _, columns, _ in formats]
    if [] in missing_columns:
        raise errors[missing_columns.index([])]
    expected_headers = "; ".join(f"{', '.join(columns)} ({name})" for name, columns, _ in formats)
    raise InputError(
        f"{path} is not a concept map. Its header must have one of these sets of columns: {expected_headers}."
    )


def _list_formats(code_index: CodeIndex | None) -> list[MapFormat]:
    return [
        MapFormat(
            "Usagi's saved file",
            ("sourceCode", "mappingStatus", "conceptId"),
            partial(_parse_usagi, id_column="conceptId", name_column="conceptName", domain_column="domainId"),
        ),
        MapFormat(
            "Usagi's export for review",
            ("sourceCode", "targetConceptId"),
            partial(
                _parse_usagi,
                id_column="targetConceptId",
                name_column="targetConceptName",
                domain_column="targetDomainId",
            ),
        ),
        MapFormat("a source-to-concept map", ("source_code", "target_concept_id"), _parse_source_to_concept_map),
        MapFormat(
            "custom concepts",
            ("concept_code", "source_concept_id", "target_concept_id", "relationship_id"),
            _parse_custom_concepts,
        ),
        MapFormat("SSSOM", ("subject_id", "predicate_id", "object_id"), partial(parse_sssom, code_index=code_index)),
    ]


def _read_rows(path: Path, table: OpenTable) -> list[FileRow]:
    names = [normalize_name(table.column_names[index]) for index in table.column_indices.values()]
    rows = []
    for batch in table.batches:
        batch.raise_if_ragged(path, "Correct or remove it, and put quotes around any value that holds the separator.")
        columns = [map(str.strip, batch.columns[key].to_pylist()) for key in table.column_indices]
        for number, *values in zip(batch.row_numbers.tolist(), *columns, strict=True):
            if any(values):
                # The required columns come first, and win over others whose names differ only by case.
                rows.append(FileRow(path, number, dict(zip(reversed(names), reversed(values), strict=True))))
    return rows


def _parse_usagi(rows: list[FileRow], id_column: str, name_column: str, domain_column: str) -> ParsedMap:
    parsed_map = ParsedMap()
    # Usagi lets a user import terms that have no codes.
    code_column = "sourceCode" if any(row.get_text("sourceCode") for row in rows) else "sourceName"
    # The rows of one mapping may differ in the whitespace of their name after an edit.
    groups = groupby(rows, lambda row: (row.get_text(code_column), " ".join(row.get_text("sourceName").split())))
    for (code, name), group in groups:
        mapping_rows = list(group)
        if not _is_approved(mapping_rows[0]):
            parsed_map.get_or_add_entry(mapping_rows[0], code, skip_reason=NOT_APPROVED_REASON)
            continue
        entry = parsed_map.get_or_add_entry(mapping_rows[0], code, name=name)
        entry.targets += [_parse_usagi_target(row, id_column, name_column, domain_column) for row in mapping_rows]
    for entry in parsed_map.entries:
        # In a file of answers, units or operators, the concept is what a lookup of that field needs.
        mapping_types = {target.mapping_type for target in entry.targets}
        main_type = next((mapping_type for mapping_type in MappingType if mapping_type in mapping_types), None)
        if main_type != MappingType.NUMBER:
            entry.targets = [
                target._replace(mapping_type=MappingType.CONCEPT) if target.mapping_type == main_type else target
                for target in entry.targets
            ]
    return parsed_map


def _is_approved(row: FileRow) -> bool:
    # An export for review has no status if it has only approved rows.
    status = row.values.get("mappingstatus", APPROVED).upper()
    if status not in (APPROVED, "", *UNAPPROVED_STATUSES):
        raise row.create_error("mappingStatus", f"unknown status. Use {APPROVED}, {', '.join(UNAPPROVED_STATUSES)}.")
    return status == APPROVED


def _parse_usagi_target(row: FileRow, id_column: str, name_column: str, domain_column: str) -> MapTarget:
    if not (mapping_type := USAGI_MAPPING_TYPES.get(row.get_text("mappingType").upper())):
        raise row.create_error("mappingType", f"unknown mapping type. Use one of: {', '.join(MappingType)}.")
    if mapping_type != MappingType.NUMBER:
        return MapTarget(row.number, mapping_type, row.parse_concept_id(id_column), _get_nullable(row, domain_column))
    # Each target in Usagi is a concept, so a number is a concept that is named by it.
    if not DECIMAL_NUMBER.fullmatch(number := row.get_text(name_column)):
        raise row.create_error(name_column, f"not a number, which {mapping_type} requires. Write one, such as 2.5.")
    return MapTarget(row.number, mapping_type, 0, number=number)


def _parse_source_to_concept_map(rows: list[FileRow]) -> ParsedMap:
    parsed_map = ParsedMap()
    for row in rows:
        skip_reason = INVALID_REASON if _get_nullable(row, "invalid_reason") else ""
        code, vocabulary_id = row.get_text("source_code"), row.get_text("source_vocabulary_id")
        entry = parsed_map.get_or_add_entry(row, code, vocabulary_id, skip_reason=skip_reason)
        if not skip_reason:
            entry.source_concept_id = entry.source_concept_id or _parse_optional_id(row, "source_concept_id")
            entry.targets.append(MapTarget(row.number, MappingType.CONCEPT, row.parse_concept_id("target_concept_id")))
    return parsed_map


def _parse_custom_concepts(rows: list[FileRow]) -> ParsedMap:
    parsed_map = ParsedMap()
    for row in rows:
        # `invalid_reason` is that of the source concept, which need not be valid.
        skip_reason = INVALID_REASON if _get_nullable(row, "invalid_reason_cr") else ""
        code, vocabulary_id = row.get_text("concept_code"), row.get_text("source_vocabulary_id")
        entry = parsed_map.get_or_add_entry(row, code, vocabulary_id, skip_reason=skip_reason)
        if skip_reason:
            continue
        source_id, target_id = (_parse_optional_id(row, name) for name in ("source_concept_id", "target_concept_id"))
        entry.source_concept_id = entry.source_concept_id or source_id
        if mapping_type := TYPES_BY_RELATIONSHIP.get(row.get_text("relationship_id").casefold()):
            entry.targets.append(MapTarget(row.number, mapping_type, target_id))
        elif target_id:
            parsed_map.add_warning(f"the relationship is neither '{MAPS_TO}' nor '{MAPS_TO_VALUE}'", row.number)
        if row.get_text("standard_concept") == "S" and not _get_nullable(row, "invalid_reason"):
            entry.targets.append(MapTarget(row.number, MappingType.CONCEPT, source_id))
    return parsed_map


def _get_nullable(row: FileRow, column: str) -> str | None:
    text = row.get_text(column)
    return text if text and text not in NULL_TEXTS else None


def _parse_optional_id(row: FileRow, column: str) -> int:
    return row.parse_concept_id(column) if _get_nullable(row, column) else 0
