"""Chooses by date among the concepts that share a code. In Athena's files, their validity periods may overlap."""

from typing import NamedTuple

from carrot.omop.mapping.code_resolver import MAX_DAY, MIN_DAY
from carrot.omop.vocabulary.targets import DayRange, Target

SAME_PERIOD_HINT = "several concepts have this code and the same validity dates"


class SourceConcept(NamedTuple):
    """A concept that has the code, with its validity period in days from 1970, and its targets."""

    concept_id: int
    start_day: int
    end_day: int
    is_valid: bool
    targets: list[Target]


def partition_days(concepts: list[SourceConcept]) -> list[DayRange]:
    """Return consecutive ranges that cover every day, each with the concept that applies."""
    if len(concepts) == 1:
        return [DayRange(concepts[0].concept_id, concepts[0].targets)]
    concepts = [concept._replace(end_day=max(concept.start_day, concept.end_day)) for concept in concepts]
    start_days, end_days = {concept.start_day for concept in concepts}, {concept.end_day for concept in concepts}
    midpoints = {(end + start + 1) // 2 for start in start_days for end in end_days if end < start}
    ranges: list[DayRange] = []
    for day in sorted({MIN_DAY, *start_days, *(end + 1 for end in end_days), *midpoints}):
        concept_id, targets = _select_concept(concepts, day)
        if not ranges or (ranges[-1].source_concept_id, ranges[-1].targets) != (concept_id, targets):
            if ranges:
                ranges[-1] = ranges[-1]._replace(last_day=day - 1)
            ranges.append(DayRange(concept_id, targets, day, MAX_DAY))
    return ranges


def _select_concept(concepts: list[SourceConcept], day: int) -> tuple[int, list[Target]]:
    """Return the id and the targets of the concept nearest to `day`. Of overlapping periods, the newest applies."""

    def get_rank(concept: SourceConcept) -> tuple[int, ...]:
        distance = max(concept.start_day - day, day - concept.end_day, 0)
        return distance, -concept.start_day, concept.end_day, not concept.is_valid, not concept.targets[0].concept_id

    best_rank = min(map(get_rank, concepts))
    best_concepts = [concept for concept in concepts if get_rank(concept) == best_rank]
    if any(concept.targets != best_concepts[0].targets for concept in best_concepts):
        return 0, [Target(hint=SAME_PERIOD_HINT)]
    return min(concept.concept_id for concept in best_concepts), best_concepts[0].targets
