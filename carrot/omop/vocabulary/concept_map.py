"""The index of one concept map, whose targets have been checked against the vocabulary."""

import json
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from carrot.errors import InputError, format_names
from carrot.omop.vocabulary.code_index import CodeIndex, iterate_rows
from carrot.omop.vocabulary.concept_index import ConceptIndex, concat_and_sort
from carrot.omop.vocabulary.index_files import IndexContent, IndexFile
from carrot.omop.vocabulary.map_formats import parse_concept_map
from carrot.omop.vocabulary.map_rows import MapEntry, MappingType, MapTarget
from carrot.omop.vocabulary.normalization import DECIMAL_CODE, SCIENTIFIC_NOTATION, describe_near_miss, match_code
from carrot.omop.vocabulary.search_keys import CodeQuery, compute_search_keys
from carrot.omop.vocabulary.targets import CodeMatch, DayRange, Target, create_collision_match
from carrot.omop.vocabulary.vocabulary_ids import find_vocabulary_id

TYPE_DOMAIN = "Type Concept"
# The columns of `IndexedEntry`, and the search key by which the rows are sorted.
ENTRY_SCHEMA = pa.schema(
    {
        "code": pa.string(),
        "source_vocabulary_id": pa.string(),
        "row_number": pa.int64(),
        "source_concept_id": pa.int32(),
        "targets": pa.string(),
        "skip_reason": pa.string(),
        "key": pa.uint64(),
    }
)


class StaleTarget(NamedTuple):
    """A target in a concept map that is not a valid standard concept. With no `replacement_ids`, it is kept."""

    concept_map: str
    row_number: int
    concept_id: int
    replacement_ids: tuple[int, ...]


class IndexedEntry(NamedTuple):
    """A `MapEntry` in the index. `source_vocabulary_id` is case-folded, and `targets` is canonical JSON."""

    code: str
    source_vocabulary_id: str
    row_number: int
    source_concept_id: int
    targets: str
    skip_reason: str


class ConceptMap:
    """Looks up codes in the index `file` of the concept map that the config calls `name`."""

    def __init__(self, name: str, file: IndexFile) -> None:
        self.name, self._file = name, file

    @property
    def source_vocabulary_ids(self) -> list[str]:
        return list(self._file.content.metadata["vocabulary"])

    @property
    def warnings(self) -> list[str]:
        return list(self._file.content.metadata["warnings"])

    @property
    def stale_targets(self) -> list[StaleTarget]:
        rows = self._file.content.metadata["stale"]
        return [StaleTarget(self.name, row, concept_id, tuple(new_ids)) for row, concept_id, new_ids in rows]

    def match_codes(self, query: CodeQuery, vocabulary_ids: Sequence[str]) -> dict[int, CodeMatch | InputError]:
        """Return the results by index in `query`. That of a code with conflicting rows is the error to raise.

        Args:
            vocabulary_ids: They give the normalization. If any are source vocabularies, only their rows count.
        """
        source_ids = self.source_vocabulary_ids
        selected_ids = [name.strip().casefold() for name in vocabulary_ids if find_vocabulary_id(name, source_ids)]
        code_indices, row_indices = self._file.find_equal_rows("key", query.keys)
        rows = iterate_rows(self._file.take_rows(row_indices, IndexedEntry._fields))
        candidates = defaultdict(list)
        for code_index, entry in zip(code_indices.tolist(), map(IndexedEntry._make, rows), strict=True):
            if not selected_ids or entry.source_vocabulary_id in selected_ids:
                candidates[code_index].append(entry)
        return {
            code_index: self._match_code(
                query.codes[code_index], entries, vocabulary_ids, selected_ids, query.ignore_case
            )
            for code_index, entries in candidates.items()
        }

    def _match_code(
        self,
        code: str,
        candidates: list[IndexedEntry],
        vocabulary_ids: Sequence[str],
        selected_ids: list[str],
        ignore_case: bool,
    ) -> CodeMatch | InputError:
        def select_matches(entries: list[IndexedEntry]) -> list[IndexedEntry]:
            has_decimal_codes = self._file.content.metadata["decimal"]
            codes = match_code(code, {entry.code for entry in entries}, vocabulary_ids, has_decimal_codes, ignore_case)
            return [entry for entry in entries if entry.code in codes]

        location = f"the concept map {self.name}"
        active_entries = [entry for entry in candidates if not entry.skip_reason]
        groups = [[entry for entry in active_entries if entry.source_vocabulary_id == name] for name in selected_ids]
        matches = next(filter(None, map(select_matches, groups or [active_entries])), [])
        if not matches:
            if skipped_entries := select_matches(candidates):
                return CodeMatch([], hint=f"{skipped_entries[0].skip_reason or 'ambiguous'} in {location}")
            return CodeMatch([], hint=describe_near_miss(code, {entry.code for entry in active_entries}, location))
        if len({entry.targets for entry in matches}) > 1:
            is_collision = len({entry.code for entry in matches}) > 1
            return create_collision_match(location) if is_collision else self._create_conflict_error(matches)
        targets = [Target(*values) for values in json.loads(matches[0].targets)]
        if not targets[0].concept_id:
            targets = [target._replace(hint=f"mapped to concept 0 in {location}") for target in targets]
        return CodeMatch([DayRange(matches[0].source_concept_id, targets)], True)

    def _create_conflict_error(self, entries: list[IndexedEntry]) -> InputError:
        rows = format_names([str(entry.row_number) for entry in entries])
        folded_ids = {entry.source_vocabulary_id for entry in entries}
        if len(folded_ids) == 1:
            cause = "different values of sourceName. Give the rows one name, or keep only one mapping"
        else:
            names = format_names([f"'{name}'" for name in self.source_vocabulary_ids if name.casefold() in folded_ids])
            cause = f"the source vocabularies {names}. Set the lookup's `vocabulary_id` to the one that applies"
        return InputError(f"{self.name}, rows {rows}: one code has different targets under {cause}.")


class ConceptMapBuilder:
    """Parses the concept map that the config calls `name`. With no vocabulary, both indexes are None."""

    def __init__(self, name: str, concept_index: ConceptIndex | None, code_index: CodeIndex | None) -> None:
        self._name, self._parsed_map = name, parse_concept_map(Path(name), code_index)
        concept_ids = {target.concept_id for entry in self._parsed_map.entries for target in entry.targets}
        self._concepts = concept_index.get_concepts(concept_ids) if concept_index else {}
        self._find_replacements = cache(code_index.find_replacements) if code_index else None
        self._stale_targets: set[tuple[int, int, tuple[int, ...]]] = set()

    def build_index(self) -> IndexContent:
        """Return the index for `ConceptMap`.

        Raises:
            InputError: A code has several targets for a field that takes one.
        """
        entries = self._parsed_map.entries
        columns = [
            codes := pa.array([entry.code for entry in entries], pa.string()),
            [entry.source_vocabulary_id.casefold() for entry in entries],
            [entry.row_number for entry in entries],
            [entry.source_concept_id for entry in entries],
            [json.dumps(self._combine_targets(entry)) for entry in entries],
            [entry.skip_reason for entry in entries],
            compute_search_keys(codes),
        ]
        metadata = {
            "vocabulary": sorted({entry.source_vocabulary_id for entry in entries} - {""}),
            "decimal": any(DECIMAL_CODE.match(entry.code) for entry in entries),
            "stale": sorted(self._stale_targets),
            "warnings": self._format_warnings(entries),
        }
        rows = pa.record_batch(columns, schema=ENTRY_SCHEMA)
        return IndexContent(concat_and_sort([rows], ENTRY_SCHEMA, "key"), metadata)

    def _combine_targets(self, entry: MapEntry) -> list[Target]:
        """Return a target for each pair of a concept and a value, in a canonical order."""
        targets_by_type: dict[MappingType, list[Target]] = defaultdict(list)
        for map_target in entry.targets:
            if map_target.concept_id or map_target.number:
                targets_by_type[map_target.mapping_type] += self._check_target(map_target)
        unit, operator, record_type, number = (
            self._get_only_target(entry, mapping_type, targets_by_type[mapping_type])
            for mapping_type in (MappingType.UNIT, MappingType.OPERATOR, MappingType.TYPE, MappingType.NUMBER)
        )
        value_ids: list[int | None] = [target.concept_id for target in targets_by_type[MappingType.VALUE]]
        domain_by_pair = {
            (target.concept_id, value_id): target.domain_id
            for target in targets_by_type[MappingType.CONCEPT] or [Target()]
            for value_id in value_ids or [target.value_as_concept_id]
        }
        unit_id, operator_id, type_id = (target.concept_id or None for target in (unit, operator, record_type))
        targets = [
            Target(concept_id, domain_id, value_id, unit_id, operator_id, type_id, number.value_as_number)
            for (concept_id, value_id), domain_id in domain_by_pair.items()
        ]
        return sorted(targets, key=lambda target: (target.concept_id, target.value_as_concept_id or 0))

    def _check_target(self, map_target: MapTarget) -> list[Target]:
        """Return what `map_target` stands for in this vocabulary, and record any warning."""
        row_number, mapping_type, concept_id, domain_id, number = map_target
        if number:
            return [Target(value_as_number=number)]
        concept = self._concepts.get(concept_id)
        targets = [Target(concept_id, concept.domain_id if concept else domain_id)]
        if self._find_replacements and not concept:
            self._parsed_map.add_warning("the target is not in the vocabulary, and is kept as written", row_number)
        elif self._find_replacements and concept and not concept.is_standard:
            replacements = self._find_replacements(concept_id)
            # A record has one unit, operator and type, so there is no way to use several replacements.
            if len(replacements) > 1 and mapping_type not in (MappingType.CONCEPT, MappingType.VALUE):
                replacements = []
            replacement_ids = tuple(sorted({target.concept_id for target in replacements}))
            self._stale_targets.add((row_number, concept_id, replacement_ids))
            outcome = "is replaced" if replacements else "is kept as written, since it has no replacement"
            self._parsed_map.add_warning(f"the target is not a valid standard concept, and {outcome}", row_number)
            targets = replacements or targets
        # Real files use this mapping type for routes and body sites too.
        if mapping_type == MappingType.TYPE and targets[0].domain_id not in (None, TYPE_DOMAIN):
            self._parsed_map.add_warning(
                f"the {mapping_type} target is not a {TYPE_DOMAIN}, and is ignored", row_number
            )
            return []
        return targets

    def _get_only_target(self, entry: MapEntry, mapping_type: MappingType, targets: list[Target]) -> Target:
        if len({(target.concept_id, target.value_as_number) for target in targets}) > 1:
            rows = format_names(
                [str(target.row_number) for target in entry.targets if target.mapping_type == mapping_type]
            )
            raise InputError(f"{self._name}, rows {rows}: one code has several {mapping_type} targets. Keep one.")
        return targets[0] if targets else Target()

    def _format_warnings(self, entries: list[MapEntry]) -> list[str]:
        for entry in entries:
            if SCIENTIFIC_NOTATION.fullmatch(entry.code):
                message = "the code is in scientific notation, so a spreadsheet has probably rounded it"
                self._parsed_map.add_warning(message, entry.row_number)
        warnings = []
        for message, row_numbers in self._parsed_map.warning_rows.items():
            rows = [str(row_number) for row_number in sorted(set(row_numbers))]
            location = f"row {rows[0]}" if len(rows) == 1 else f"{len(rows):,} rows ({format_names(rows)})"
            warnings.append(f"{self._name}, {location}: {message}.")
        if all(entry.skip_reason for entry in entries):
            warnings.append(f"{self._name} maps no code, because it has no approved or valid row.")
        return warnings
