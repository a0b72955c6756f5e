"""The indexes from a vocabulary's codes to their concepts, and from those to standard concepts.

NumPy finds the candidate rows of all codes at once. Python then decides for each distinct code.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from carrot.arrays import Indices, sort_unique, trim_whitespace
from carrot.omop.vocabulary.concept_index import (
    CONCEPT_FIELDS,
    ConceptIndex,
    ConceptIndexBuilder,
    NameEncoder,
    concat_and_sort,
)
from carrot.omop.vocabulary.index import Vocabulary
from carrot.omop.vocabulary.index_files import IndexContent, IndexFile
from carrot.omop.vocabulary.normalization import DECIMAL_CODE, describe_near_miss, match_code
from carrot.omop.vocabulary.reused_codes import SourceConcept, partition_days
from carrot.omop.vocabulary.search_keys import CodeQuery, add_vocabulary_index, compute_search_keys
from carrot.omop.vocabulary.targets import CodeMatch, Target, create_collision_match
from carrot.omop.vocabulary.vocabulary_ids import find_vocabulary_id

MAPS_TO, MAPS_TO_VALUE = "Maps to", "Maps to value"
# In order of preference.
REPLACEMENT_RELATIONSHIPS = ("Concept replaced by", "Concept same_as to", "Concept poss_eq to")
RELATIONSHIP_IDS = (MAPS_TO, MAPS_TO_VALUE, *REPLACEMENT_RELATIONSHIPS)
NO_STANDARD_CONCEPT_HINT = "its {} concept maps to no standard concept"
CODE_FIELDS = (*CONCEPT_FIELDS, "vocabulary_id", "concept_code", "valid_start_date", "valid_end_date")
# Sorted by `key`. `domain` indexes the list of that name in the metadata.
CODE_SCHEMA = pa.schema(
    {
        "key": pa.uint64(),
        "code": pa.string(),
        "id": pa.int32(),
        "start_day": pa.int32(),
        "end_day": pa.int32(),
        "valid": pa.uint8(),
        "standard": pa.uint8(),
        "domain": pa.uint16(),
    }
)
# Sorted by `source`. `relationship` indexes `RELATIONSHIP_IDS`. `standard` and `domain` describe the target.
RELATIONSHIP_SCHEMA = pa.schema(
    {
        "source": pa.int32(),
        "relationship": pa.uint8(),
        "target": pa.int32(),
        "standard": pa.uint8(),
        "domain": pa.uint16(),
    }
)


class Relationship(NamedTuple):
    """A valid relationship to a concept of the vocabulary. Only a replacement can be non-standard."""

    relationship_id: str
    target_id: int
    is_standard: bool
    domain_id: str


class CodeIndex:
    """Looks up codes and relationships. It is pickled as the paths of its files."""

    def __init__(self, codes: IndexFile, relationships: IndexFile) -> None:
        self._codes, self._relationships = codes, relationships

    @property
    def vocabulary_ids(self) -> list[str]:
        """The vocabularies that have at least one concept."""
        vocabulary_ids: list[str] = self._codes.content.metadata["vocabulary"]
        return vocabulary_ids

    def match_codes(self, query: CodeQuery, vocabulary_id: str) -> dict[int, CodeMatch]:
        """Return the results in one vocabulary, by index in `query`. A code that is nothing like its codes has none."""
        if not (name := find_vocabulary_id(vocabulary_id, self.vocabulary_ids)):
            return {}
        location, has_decimal_codes = f"the vocabulary {name}", name in self._codes.content.metadata["decimal"]
        matches = {}
        for code_index, concepts_by_code in self._find_candidates(query, name).items():
            code = query.codes[code_index]
            matching_codes = match_code(code, concepts_by_code, [name], has_decimal_codes, query.ignore_case)
            if len(matching_codes) == 1:
                ranges = partition_days(concepts_by_code[matching_codes[0]])
                matches[code_index] = CodeMatch(ranges, any(days.targets[0].concept_id for days in ranges))
            elif matching_codes:
                matches[code_index] = create_collision_match(location)
            elif hint := describe_near_miss(code, concepts_by_code, location):
                matches[code_index] = CodeMatch([], hint=hint)
        return matches

    def find_replacements(self, concept_id: int) -> list[Target]:
        """Return the standard targets of the non-standard `concept_id`, following its replacements if it has none."""
        targets: set[Target] = set()
        pending_ids, visited_ids = [concept_id], {concept_id}
        while pending_ids:
            source_id = pending_ids.pop()
            relationships = self._find_relationships(np.array([source_id], np.int32)).get(source_id, [])
            if mapped_targets := _pair_targets(relationships):
                targets.update(mapped_targets)
                continue
            for replacement in _select_replacements(relationships):
                if replacement.is_standard:
                    targets.add(Target(replacement.target_id, replacement.domain_id))
                elif replacement.target_id not in visited_ids:
                    visited_ids.add(replacement.target_id)
                    pending_ids.append(replacement.target_id)
        return list(targets)

    def _find_candidates(self, query: CodeQuery, vocabulary_id: str) -> dict[int, dict[str, list[SourceConcept]]]:
        """Return, by index in `query`, the concepts that share its search key, grouped by their codes."""
        keys = add_vocabulary_index(query.keys, self.vocabulary_ids.index(vocabulary_id))
        code_indices, row_indices = self._codes.find_equal_rows("key", keys)
        rows = self._codes.take_rows(row_indices, CODE_SCHEMA.names[1:])
        domain_ids = self._codes.content.metadata["domain"]
        # An exact match wins, so the other candidates of its code need not reach Python.
        is_exact = pc.equal(rows["code"], query.array.take(code_indices)).to_numpy(False)
        is_selected = is_exact | (np.bincount(code_indices[is_exact], minlength=len(keys)) == 0)[code_indices]
        rows = rows.filter(is_selected)
        relationships_by_id = self._find_relationships(sort_unique(rows["id"].to_numpy()))
        no_targets = [Target(hint=NO_STANDARD_CONCEPT_HINT.format(vocabulary_id))]
        candidates: dict[int, dict[str, list[SourceConcept]]] = {}
        for code_index, (code, concept_id, start_day, end_day, is_valid, is_standard, domain) in zip(
            code_indices[is_selected].tolist(), iterate_rows(rows), strict=True
        ):
            relationships = relationships_by_id.get(concept_id, [])
            if is_standard:
                relationships = [*relationships, Relationship(MAPS_TO, concept_id, True, domain_ids[domain])]
            targets = _pair_targets(relationships) or no_targets
            concept = SourceConcept(concept_id, start_day, end_day, is_valid, targets)
            candidates.setdefault(code_index, {}).setdefault(code, []).append(concept)
        return candidates

    def _find_relationships(self, concept_ids: Indices) -> dict[int, list[Relationship]]:
        _, row_indices = self._relationships.find_equal_rows("source", concept_ids)
        rows = self._relationships.take_rows(row_indices, RELATIONSHIP_SCHEMA.names)
        metadata = self._relationships.content.metadata
        relationships = defaultdict(list)
        for source_id, index, target_id, is_standard, domain in iterate_rows(rows):
            relationship = Relationship(RELATIONSHIP_IDS[index], target_id, is_standard, metadata["domain"][domain])
            relationships[source_id].append(relationship)
        return relationships


def open_code_index(vocabulary: Vocabulary) -> CodeIndex:
    """Return the code index of `vocabulary`, building what is missing. With no relationship file, there are none.

    Raises:
        InputError: A vocabulary file is invalid.
    """
    cache = vocabulary.index_cache
    return CodeIndex(
        cache.get_or_build("codes", vocabulary.get_table_digest, partial(_build_code_index, vocabulary)),
        cache.get_or_build("relationships", vocabulary.get_mapping_digest, partial(_build_relationships, vocabulary)),
    )


def iterate_rows(rows: pa.RecordBatch) -> Iterator[tuple[Any, ...]]:
    """Yield the rows as tuples. Their columns must have no nulls."""
    return zip(*(column.to_numpy(zero_copy_only=False).tolist() for column in rows.columns), strict=True)


def _pair_targets(relationships: list[Relationship]) -> list[Target]:
    """Return a target for each pair of a 'Maps to' and a 'Maps to value', in a canonical order."""
    if len(relationships) == 1 and relationships[0].relationship_id == MAPS_TO:
        return [Target(relationships[0].target_id, relationships[0].domain_id)]
    distinct = sorted(set(relationships))
    value_ids: list[int | None] = [value.target_id for value in distinct if value.relationship_id == MAPS_TO_VALUE]
    return [
        Target(relationship.target_id, relationship.domain_id, value_id)
        for relationship in distinct
        if relationship.relationship_id == MAPS_TO
        for value_id in value_ids or [None]
    ]


def _select_replacements(relationships: list[Relationship]) -> list[Relationship]:
    for relationship_id in REPLACEMENT_RELATIONSHIPS:
        if selected := [candidate for candidate in relationships if candidate.relationship_id == relationship_id]:
            return selected
    return []


def _build_code_index(vocabulary: Vocabulary) -> IndexContent:
    """Read the concept files. The concept index is built from the same pass, if it is missing too."""
    input_digest, concept_builder, vocabularies = vocabulary.get_table_digest(), ConceptIndexBuilder(), NameEncoder()
    batches, decimal_vocabulary_ids = [], set()
    for arrays in vocabulary.read_columns("concept", *CODE_FIELDS):
        concepts, codes = concept_builder.add_batch(arrays), trim_whitespace(arrays["concept_code"])
        is_decimal = pc.match_substring_regex(codes, DECIMAL_CODE.pattern)
        decimal_vocabulary_ids.update(arrays["vocabulary_id"].filter(is_decimal).unique().to_pylist())
        columns = [
            add_vocabulary_index(compute_search_keys(codes), vocabularies.encode_names(arrays["vocabulary_id"])),
            codes,
            concepts["id"],
            *(arrays[name].cast(pa.date32(), safe=False).view(pa.int32()) for name in CODE_FIELDS[-2:]),
            arrays["invalid_reason"].is_null().cast(pa.uint8()),
            concepts["standard"],
            concepts["domain"],
        ]
        batches.append(pa.record_batch(columns, schema=CODE_SCHEMA))
    if vocabulary.get_table_digest() == input_digest:
        vocabulary.open_concept_index(concept_builder.build_index)
    metadata = {
        "vocabulary": vocabularies.names,
        "domain": concept_builder.domains.names,
        "decimal": sorted(decimal_vocabulary_ids),
    }
    return IndexContent(concat_and_sort(batches, CODE_SCHEMA, "key"), metadata)


def _build_relationships(vocabulary: Vocabulary) -> IndexContent:
    concepts = vocabulary.open_concept_index()
    batches = [_select_relationships(arrays, concepts) for arrays in vocabulary.read_relationships(RELATIONSHIP_IDS)]
    return IndexContent(concat_and_sort(batches, RELATIONSHIP_SCHEMA, "source"), {"domain": concepts.domain_ids})


def _select_relationships(arrays: dict[str, pa.Array], concepts: ConceptIndex) -> pa.RecordBatch:
    """Return the rows of `arrays` that a lookup can follow, with `RELATIONSHIP_SCHEMA`."""
    source_ids, target_ids = arrays["concept_id_1"].to_numpy(), arrays["concept_id_2"].to_numpy()
    relationships = pc.index_in(arrays["relationship_id"], pa.array(RELATIONSHIP_IDS)).to_numpy().astype(np.uint8)
    # A standard concept is its own target whether or not it has that row.
    is_self_mapping = (source_ids == target_ids) & (relationships == RELATIONSHIP_IDS.index(MAPS_TO))
    indices = np.flatnonzero(arrays["invalid_reason"].is_null().to_numpy(False) & ~is_self_mapping)
    target_rows, is_present = concepts.find_rows(target_ids[indices])
    indices, target_rows = indices[is_present], target_rows[is_present]
    standard_flags, domains = (concepts.file.get_column(name)[target_rows] for name in ("standard", "domain"))
    columns = [source_ids[indices], relationships[indices], target_ids[indices], standard_flags, domains]
    is_replacement = relationships[indices] > RELATIONSHIP_IDS.index(MAPS_TO_VALUE)
    return pa.record_batch(columns, schema=RELATIONSHIP_SCHEMA).filter(is_replacement | (standard_flags == 1))
