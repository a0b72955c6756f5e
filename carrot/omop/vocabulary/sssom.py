"""Parses SSSOM files, whose subjects and objects are CURIEs such as `ICD10:Z99.1` and `OMOP:8532`."""

import codecs
import re
from collections import defaultdict
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from carrot.omop.vocabulary.code_index import CodeIndex
from carrot.omop.vocabulary.map_rows import FileRow, MappingType, MapTarget, ParsedMap
from carrot.omop.vocabulary.search_keys import CodeQuery
from carrot.omop.vocabulary.vocabulary_ids import WELL_KNOWN_VOCABULARY_IDS

MAX_METADATA_BYTES = 1 << 20
# A spreadsheet quotes some comment lines, and pads blank ones with separators.
METADATA_LINE = re.compile(rb'"?#|[\s,;]*$')
ATHENA_PREFIX_DECLARATION = re.compile(rb"""([\w.-]+)["']*:\s+["']*https?://athena\.ohdsi\.org/search-terms/terms/""")
CURIE = re.compile(r"([^:\s]+):(?!//)(.+)")
# The predicates under which the object can stand for the subject. A subject's best rank, the lowest, applies.
PREDICATE_RANKS = {
    **dict.fromkeys(("skos:exactmatch", "owl:equivalentclass", "owl:sameas"), 0),
    "skos:closematch": 1,
    **dict.fromkeys(("skos:broadmatch", "rdfs:subclassof"), 2),
}
NO_TERM_FOUND = "sssom:NoTermFound"
# Carrot Mapper writes a source value as `carrot:<field>/<value>`.
FIELD_PREFIX = "carrot"
PREFIX_ALIASES = {"snomedct": "SNOMED", "sctid": "SNOMED", "cpt": "CPT4", "rxcui": "RxNorm"}
PREDICATE_REASON = "not an exact, close or broad match"
UNKNOWN_OBJECT_REASON = "mapped to an object that is not in the vocabulary"


class Curie(NamedTuple):
    """A compact URI. `local_id` is still percent-encoded."""

    prefix: str
    local_id: str


def read_metadata_lines(path: Path) -> list[bytes]:
    """Return the comment lines at the start of `path`, with any blank lines among and after them."""
    with path.open("rb") as file:
        lines = file.read(MAX_METADATA_BYTES).removeprefix(codecs.BOM_UTF8).splitlines()
    metadata_lines = list(takewhile(METADATA_LINE.match, lines))
    return metadata_lines if any(b"#" in line for line in metadata_lines) else []


def parse_sssom(rows: list[FileRow], code_index: CodeIndex | None) -> ParsedMap:
    """Return the mappings in `rows`. Objects that are codes are looked up in `code_index`."""
    parsed_map = ParsedMap()
    vocabulary_ids = [*WELL_KNOWN_VOCABULARY_IDS, *(code_index.vocabulary_ids if code_index else ())]
    id_by_prefix = PREFIX_ALIASES | {_normalize_prefix(name): name for name in vocabulary_ids}
    accepted_rows: list[tuple[FileRow, str, str, int]] = []
    for row in rows:
        code, vocabulary_id = _parse_subject(row, id_by_prefix)
        rank = PREDICATE_RANKS.get(":".join(_parse_curie(row, "predicate_id")).casefold())
        modifier = row.get_text("predicate_modifier").casefold()
        if modifier not in ("", "not"):
            raise row.create_error("predicate_modifier", "unknown modifier. Write Not, or leave it empty.")
        if rank is None or modifier:
            parsed_map.get_or_add_entry(row, code, vocabulary_id, skip_reason=PREDICATE_REASON)
            if not modifier:
                parsed_map.add_warning(f"skipped, because the predicate is {PREDICATE_REASON}", row.number)
        elif code:
            accepted_rows.append((row, code, vocabulary_id, rank))
    concept_ids = _resolve_objects([row for row, *_ in accepted_rows], id_by_prefix, code_index)
    best_ranks: dict[tuple[str, str], int] = {}
    for row, code, vocabulary_id, rank in sorted(accepted_rows, key=lambda accepted_row: accepted_row[-1]):
        if row.number not in concept_ids:
            parsed_map.get_or_add_entry(row, code, vocabulary_id, skip_reason=UNKNOWN_OBJECT_REASON)
            parsed_map.add_warning("skipped, because the object is not in the vocabulary", row.number)
            continue
        entry, concept_id = parsed_map.get_or_add_entry(row, code, vocabulary_id), concept_ids[row.number]
        if concept_id and best_ranks.setdefault((code, vocabulary_id), rank) == rank:
            entry.targets.append(MapTarget(row.number, MappingType.CONCEPT, concept_id))
    return parsed_map


def _parse_subject(row: FileRow, id_by_prefix: dict[str, str]) -> tuple[str, str]:
    """Return the code and its source vocabulary. The code is empty if the subject is a whole field, or no term."""
    if not row.get_text("subject_id") and row.get_text("subject_label"):
        return row.get_text("subject_label"), ""
    if row.get_text("subject_id") == NO_TERM_FOUND:
        return "", ""
    prefix, local_id = _parse_curie(row, "subject_id")
    if prefix == FIELD_PREFIX:
        field_name, _, value = local_id.partition("/")
        return unquote(value).strip(), unquote(field_name)
    return unquote(local_id).strip(), id_by_prefix.get(_normalize_prefix(prefix), prefix)


def _resolve_objects(rows: list[FileRow], id_by_prefix: dict[str, str], code_index: CodeIndex | None) -> dict[int, int]:
    """Return the concept id of each row's object, by row number, unless it is a code that the vocabulary lacks."""
    if not rows:
        return {}
    declared_prefixes = ATHENA_PREFIX_DECLARATION.findall(b"\n".join(read_metadata_lines(rows[0].path)))
    concept_prefixes = {"omop", *(prefix.decode().casefold() for prefix in declared_prefixes)}
    concept_ids: dict[int, int] = {}
    codes_by_vocabulary: dict[str, dict[int, str]] = defaultdict(dict)
    for row in rows:
        prefix, local_id = _parse_curie(row, "object_id")
        if row.get_text("object_id") == NO_TERM_FOUND:
            concept_ids[row.number] = 0
        elif prefix.casefold() in concept_prefixes:
            concept_ids[row.number] = row.parse_concept_id("object_id", local_id)
        elif code_index:
            codes_by_vocabulary[id_by_prefix.get(_normalize_prefix(prefix), prefix)][row.number] = unquote(local_id)
        else:
            raise row.create_error(
                "object_id", "a code needs a vocabulary. Set `vocabulary`, or write the object as OMOP:<concept id>."
            )
    for vocabulary_id, code_by_row in codes_by_vocabulary.items():
        matches = code_index.match_codes(CodeQuery(list(code_by_row.values())), vocabulary_id) if code_index else {}
        for index, row_number in enumerate(code_by_row):
            # Of the concepts of a reused code, the current one is meant.
            if index in matches and (ranges := matches[index].ranges) and ranges[-1].source_concept_id:
                concept_ids[row_number] = ranges[-1].source_concept_id
    return concept_ids


def _parse_curie(row: FileRow, column: str) -> Curie:
    if not (match := CURIE.fullmatch(row.get_text(column))):
        raise row.create_error(column, "not a CURIE. Write a prefix, a colon and an id, such as OMOP:8532.")
    return Curie(match[1], match[2].strip())


def _normalize_prefix(name: str) -> str:
    """Keep only letters and digits, because a prefix cannot have every character of a vocabulary id, such as dm+d."""
    return re.sub("[^a-z0-9]", "", name.casefold())
