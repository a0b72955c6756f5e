"""Random vocabularies and concept maps, against a naive resolver that scans lists for one code and one day."""

import random
from datetime import date, timedelta
from itertools import product

import polars as pl
import pytest

from carrot.omop.mapping.code_resolver import MAX_DAY, MIN_DAY
from carrot.omop.rules.model import CodeSystem

VOCABULARY_IDS = ("ICD10", "Read")
LISTED_CODES = ["".join(parts) for parts in product("Aa", ("10", "01", "11"), ("", ".0", ".1"))]
SOURCE_CODES = sorted({*LISTED_CODES, *(code.replace(".", "") for code in LISTED_CODES), "B10"})
DAYS = (MIN_DAY, *range(-1, 22), MAX_DAY)


def format_day(day):
    return f"{date(1970, 1, 1) + timedelta(day):%Y%m%d}"


def generate_vocabulary(generator, athena):
    """Fill `athena`, and return each concept's validity period by id. No two of a code start on the same day."""
    periods = {}
    for vocabulary_id, code in product(VOCABULARY_IDS, LISTED_CODES):
        for start in generator.sample(range(20), generator.choice([0, 0, 1, 1, 2, 3])):
            end = generator.randint(start, 20)
            attributes = {
                "standard": generator.choice(["S", "", "C"]),
                "invalid_reason": generator.choice(["", "", "D"]),
            }
            concept_id = athena.add_code(
                vocabulary_id, code, start=format_day(start), end=format_day(end), **attributes
            )
            periods[concept_id] = (start, end)
    for _ in range(5 * len(periods)):
        source_id, target_id = generator.choices(list(periods), k=2)
        relationship_id = generator.choice(["Maps to", "Maps to", "Maps to value", "Is a"])
        athena.add_relationship(source_id, relationship_id, target_id, generator.choice(["", "", "D"]))
    return periods


def list_naive_targets(athena, concept_id):
    standard_ids = {concept[0] for concept in athena.concepts if concept[5] == "S" and not concept[9]}
    rows = [row for row in athena.relationships if row[0] == concept_id and row[1] in standard_ids and not row[5]]
    target_ids = {row[1] for row in rows if row[2] == "Maps to"} | ({concept_id} & standard_ids)
    return set(product(target_ids, {row[1] for row in rows if row[2] == "Maps to value"} or {None})) or {(0, None)}


def resolve_naively(athena, periods, targets_by_id, code, vocabulary_ids, day):
    """Return the source concept id, and the pairs of a concept and a value."""

    def get_rank(concept_id, day):
        start, end = periods[concept_id]
        return max(start - day, day - end, 0), -start

    results = []
    for vocabulary_id in vocabulary_ids:
        concepts = [concept for concept in athena.concepts if concept[3] == vocabulary_id]
        matches = [concept for concept in concepts if concept[6] == code]
        if not matches and vocabulary_id == "ICD10":
            matches = [row for row in concepts if row[6].replace(".", "").upper() == code.replace(".", "").upper()]
        if len({concept[6] for concept in matches}) > 1:
            return 0, {(0, None)}
        if matches:
            id_by_day = {day: min((get_rank(row[0], day), row[0]) for row in matches)[1] for day in DAYS}
            results.append((id_by_day[day], targets_by_id[id_by_day[day]]))
            if any(targets_by_id[concept_id] != {(0, None)} for concept_id in id_by_day.values()):
                return results[-1]
    return results[0] if results else (0, {(0, None)})


@pytest.mark.parametrize("seed", range(20))
def test_resolve_codes_random_vocabulary_equals_naive_resolver(lookups, seed):
    generator, athena = random.Random(seed), lookups.athena
    periods = generate_vocabulary(generator, athena)
    targets_by_id = {concept_id: list_naive_targets(athena, concept_id) for concept_id in periods}
    vocabulary_ids = generator.sample(VOCABULARY_IDS, generator.randint(1, 2))
    values = dict.fromkeys(generator.sample(SOURCE_CODES, 3), 1)
    path = lookups.write_map("source_code,target_concept_id", "B10,2")
    rows = lookups.resolve_codes(SOURCE_CODES, *vocabulary_ids, maps=[path], values=values.items())
    overrides, actual, expected = {"B10": 2} | values, {}, {}
    for (index, code), day in product(enumerate(SOURCE_CODES), DAYS):
        source_id, targets = resolve_naively(athena, periods, targets_by_id, code, vocabulary_ids, day)
        targets = {(overrides[code], None)} if code in overrides else targets
        expected[code, day] = [(source_id, *target) for target in sorted(targets)]
        actual[code, day] = [
            (row["source_concept_id"], row["concept_id"], row["value_as_concept_id"])
            for row in rows
            if row["code_index"] == index and row["first_day"] <= day <= row["last_day"]
        ]
    assert actual == expected

    index, system = (
        generator.randrange(len(SOURCE_CODES)),
        CodeSystem(tuple(vocabulary_ids), (path,), tuple(values.items())),
    )
    single_code_rows = lookups.resolver.resolve_codes(pl.Series([SOURCE_CODES[index]]), system).to_dicts()
    assert single_code_rows == [row | {"code_index": 0} for row in rows if row["code_index"] == index]
