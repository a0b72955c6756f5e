"""The results of looking up one code. Their fields are the columns of mapping's `TARGET_SCHEMA`."""

from typing import NamedTuple

from carrot.omop.mapping.code_resolver import MAX_DAY, MIN_DAY


class Target(NamedTuple):
    """The concepts of one record."""

    concept_id: int = 0
    domain_id: str | None = None
    value_as_concept_id: int | None = None
    unit_concept_id: int | None = None
    operator_concept_id: int | None = None
    type_concept_id: int | None = None
    value_as_number: str | None = None
    hint: str | None = None


class DayRange(NamedTuple):
    """What a code means from `first_day` to `last_day`, inclusive."""

    source_concept_id: int
    targets: list[Target]
    first_day: int = MIN_DAY
    last_day: int = MAX_DAY


class CodeMatch(NamedTuple):
    """The result of one vocabulary or concept map for one code."""

    # They cover every day. There are none if the code is not listed.
    ranges: list[DayRange]
    # Whether the search ends here, because the code has a target, is mapped to concept 0, or is ambiguous.
    is_final: bool = False
    # With no `ranges`: why the code almost matched.
    hint: str | None = None


def create_collision_match(location: str) -> CodeMatch:
    """Return the result for a code that normalization makes equal to several codes of `location`."""
    return CodeMatch([DayRange(0, [Target(hint=f"matches several codes in {location} after normalization")])], True)
