"""Write a seeded vocabulary with the layout of an Athena download, and a similar mix of vocabularies.

python -m benchmarks.athena DIRECTORY --concepts 5000000

A concept's id and code are functions of its index, so `synthea_dump` can choose codes without reading the files.
"""

import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np
import polars as pl

from carrot.arrays import Indices

CONCEPT_COUNT = 5_000_000
RELATIONSHIPS_PER_CONCEPT = 8
MIN_GROUP_SIZE = 20
SLICE_ROWS = 500_000
VALIDITY = {"valid_start_date": 19700101, "valid_end_date": 20991231, "invalid_reason": None}


class ConceptGroup(NamedTuple):
    """A range of concepts. They are standard unless they have `targets`: a group for each 'Maps to' row."""

    vocabulary_id: str
    domain_id: str
    concept_class_id: str
    fraction: float
    targets: tuple[str, ...] = ()
    value_target: str | None = None


GROUPS = {
    "ingredients": ConceptGroup("RxNorm", "Drug", "Ingredient", 0.003),
    "drugs": ConceptGroup("RxNorm", "Drug", "Clinical Drug", 0.03),
    "replaced_drugs": ConceptGroup("RxNorm", "Drug", "Clinical Drug", 0.025, ("drugs",)),
    "drug_packs": ConceptGroup("RxNorm", "Drug", "Clinical Pack", 0.002, ("drugs", "drugs")),
    "extension_drugs": ConceptGroup("RxNorm Extension", "Drug", "Marketed Product", 0.39),
    "packages": ConceptGroup("NDC", "Drug", "11-digit NDC", 0.23, ("drugs",)),
    "vaccines": ConceptGroup("CVX", "Drug", "CVX", 0.00005, ("drugs",)),
    "conditions": ConceptGroup("SNOMED", "Condition", "Disorder", 0.035),
    "findings": ConceptGroup("SNOMED", "Observation", "Clinical Finding", 0.06),
    "procedures": ConceptGroup("SNOMED", "Procedure", "Procedure", 0.015),
    "assessments": ConceptGroup("SNOMED", "Measurement", "Procedure", 0.008),
    "devices": ConceptGroup("SNOMED", "Device", "Physical Object", 0.04),
    "replaced_conditions": ConceptGroup("SNOMED", "Condition", "Disorder", 0.05, ("conditions",)),
    "split_conditions": ConceptGroup("SNOMED", "Condition", "Disorder", 0.005, ("conditions", "findings")),
    "split_procedures": ConceptGroup("SNOMED", "Procedure", "Procedure", 0.002, ("procedures", "assessments")),
    "histories": ConceptGroup("SNOMED", "Observation", "Context-dependent", 0.002, ("findings",), "conditions"),
    "lab_tests": ConceptGroup("LOINC", "Measurement", "Lab Test", 0.03),
    "questions": ConceptGroup("LOINC", "Observation", "Survey", 0.025),
    "diagnoses": ConceptGroup("ICD10CM", "Condition", "7-char billing code", 0.04795, ("conditions",)),
}
DRUG_GROUPS = ("drugs", "extension_drugs")
UNITS = ("mg/dL", "mm[Hg]", "/min", "a", "mmol/L", "cm", "kg", "kg/m2", "%", "fL", "g/dL", "10*3/uL")
UNIT_INDICES = np.arange(-len(UNITS), 0)
# By domain, the real ids that examples/synthea and carrot's defaults use.
FIXED_IDS = {
    "Metadata": (0, 756265),
    "Gender": (8507, 8532),
    "Race": (8515, 8516, 8527),
    "Ethnicity": (38003563, 38003564),
    "Visit": (8546, 8863, 9201, 9202, 9203, 581476, 722455),
    "Type Concept": (32814, 32817, 32827, 32838),
    "Currency": (44818668,),
    "Observation": (439224,),
    "Unit": (8645, 44777566),
}
OTHER_RELATIONSHIPS = (
    ("Is a", "Subsumes"),
    ("RxNorm has dose form", "RxNorm dose form of"),
    ("Has brand name", "Brand name of"),
    ("Has marketed form", "Marketed form of"),
    ("Has finding site", "Finding site of"),
)
NAME_WORDS = ("acute", "oral", "tablet", "serum", "structure", "of", "left", "injectable", "solution", "250 MG")


def get_group_ranges(concept_count: int) -> dict[str, range]:
    """Return the concept indices of each group. An index from `2 * concept_count` on is in no group."""
    ranges, start = {}, 0
    for name, group in GROUPS.items():
        ranges[name] = range(start, start + max(MIN_GROUP_SIZE, round(concept_count * group.fraction)))
        start = ranges[name].stop
    return ranges


def to_concept_ids(indices: Indices) -> Indices:
    return indices * 7 + 1_000_000


def format_codes(vocabulary_id: str, indices: Indices) -> pl.Series:
    """Return the code of each concept index, in the style of `vocabulary_id`."""
    index = pl.lit(pl.Series(indices))
    formats = {
        "SNOMED": pl.format("{}00{}", index + 100_000, index % 10),
        "LOINC": pl.format("{}-{}", index // 10, index % 10),
        "NDC": (index * 9973).cast(pl.String).str.zfill(11),
        "ICD10CM": pl.format("S{}.{}", index // 1000, (index % 1000).cast(pl.String).str.zfill(3)),
        "RxNorm Extension": pl.format("OMOP{}", index),
    }
    return pl.select(formats.get(vocabulary_id, (index + 1000).cast(pl.String))).to_series()


def build_concepts(ids: Indices, codes: Iterable[str], names: Iterable[str], group: ConceptGroup) -> pl.DataFrame:
    columns = {
        "concept_id": ids,
        "concept_name": names,
        "domain_id": group.domain_id,
        "vocabulary_id": group.vocabulary_id,
        "concept_class_id": group.concept_class_id,
        "standard_concept": None if group.targets else "S",
        "concept_code": codes,
    }
    return pl.DataFrame(columns | VALIDITY)


def build_relationships(source_indices: Indices, target_indices: Indices, names: tuple[str, str]) -> pl.DataFrame:
    """Return a relationship and its reverse for each pair of indices."""
    ids = to_concept_ids(source_indices), to_concept_ids(target_indices)
    return pl.concat(
        pl.DataFrame({"concept_id_1": first, "concept_id_2": second, "relationship_id": name} | VALIDITY)
        for (first, second), name in zip((ids, ids[::-1]), names, strict=True)
    )


def build_ancestors(ancestor_indices: Indices, descendant_indices: Indices, level: int) -> pl.DataFrame:
    columns = {
        "ancestor_concept_id": to_concept_ids(ancestor_indices),
        "descendant_concept_id": to_concept_ids(descendant_indices),
        "min_levels_of_separation": level,
        "max_levels_of_separation": level,
    }
    return pl.DataFrame(columns)


class VocabularyGenerator:
    """Yields the rows of each file. The data depends on the order of calls, which share one random generator."""

    def __init__(self, concept_count: int) -> None:
        self.ranges = get_group_ranges(concept_count)
        self.concept_count = concept_count
        self.generator = np.random.default_rng(1)

    def slice_groups(self) -> Iterator[tuple[str, Indices]]:
        """Yield the name of each group with slices of its indices, which are shuffled, as Athena's rows are."""
        for name, indices in self.ranges.items():
            shuffled = self.generator.permutation(len(indices)) + indices.start
            for start in range(0, len(shuffled), SLICE_ROWS):
                yield name, shuffled[start : start + SLICE_ROWS]

    def select_related(self, indices: Indices, group_name: str, ordinal: int = 0) -> Indices:
        """Return a concept of `group_name` for each of `indices`. Each `ordinal` gives a different one."""
        group_range = self.ranges[group_name]
        return (indices * 7919 + ordinal) % len(group_range) + group_range.start

    def generate_concepts(self) -> Iterator[pl.DataFrame]:
        for domain_id, ids in FIXED_IDS.items():
            codes = list(map(str, ids))
            yield build_concepts(np.array(ids), codes, codes, ConceptGroup("None", domain_id, "Undefined", 0))
        yield build_concepts(to_concept_ids(UNIT_INDICES), UNITS, UNITS, ConceptGroup("UCUM", "Unit", "Unit", 0))
        names = pl.Series(" ".join(self.generator.choice(NAME_WORDS, 3 + index % 14)) for index in range(5000))
        for name, indices in self.slice_groups():
            group_codes = format_codes(GROUPS[name].vocabulary_id, indices)
            yield build_concepts(to_concept_ids(indices), group_codes, names.gather(indices % 5000), GROUPS[name])

    def generate_mappings(self) -> Iterator[pl.DataFrame]:
        yield build_relationships(UNIT_INDICES, UNIT_INDICES, ("Maps to", "Mapped from"))
        for name, indices in self.slice_groups():
            group = GROUPS[name]
            targets = [self.select_related(indices, target, ordinal) for ordinal, target in enumerate(group.targets)]
            for target_indices in targets or [indices]:
                yield build_relationships(indices, target_indices, ("Maps to", "Mapped from"))
            if group.value_target:
                value_indices = self.select_related(indices, group.value_target)
                yield build_relationships(indices, value_indices, ("Maps to value", "Value mapped from"))

    def generate_relationships(self) -> Iterator[pl.DataFrame]:
        remaining_count = self.concept_count * RELATIONSHIPS_PER_CONCEPT
        for frame in self.generate_mappings():
            remaining_count -= len(frame)
            yield frame
        for slice_index, start in enumerate(range(0, remaining_count, SLICE_ROWS)):
            pair_count = min(SLICE_ROWS, remaining_count - start) // 2
            sources, targets = self.generator.integers(0, self.concept_count, (2, pair_count))
            yield build_relationships(sources, targets, OTHER_RELATIONSHIPS[slice_index % len(OTHER_RELATIONSHIPS)])

    def generate_ancestors(self) -> Iterator[pl.DataFrame]:
        """Give each standard concept itself and four others as ancestors. A drug also has one or two ingredients."""
        for name, indices in self.slice_groups():
            if GROUPS[name].targets:
                continue
            yield build_ancestors(indices, indices, 0)
            for level in range(1, 5) if name != "ingredients" else ():
                yield build_ancestors(self.select_related(indices, name, level), indices, level)
            for ordinal, drugs in enumerate((indices, indices[indices % 4 == 0]) if name in DRUG_GROUPS else ()):
                yield build_ancestors(self.select_related(drugs, "ingredients", ordinal), drugs, 2)


def append_frames(path: Path, frames: Iterable[pl.DataFrame]) -> None:
    with path.open("ab", buffering=0) as file:
        for frame in frames:
            frame.write_csv(file, separator="\t", include_header=path.stat().st_size == 0, quote_style="never")


def write_version(directory: Path, version: str) -> None:
    ids = sorted({"None", "UCUM", *(group.vocabulary_id for group in GROUPS.values())})
    columns = {
        "vocabulary_id": ids,
        "vocabulary_name": ids,
        "vocabulary_reference": None,
        "vocabulary_version": version,
        "vocabulary_concept_id": 0,
    }
    append_frames(directory / "VOCABULARY.csv", [pl.DataFrame(columns)])


def write_releases(directory: Path, concept_count: int) -> None:
    """Write `release-1`, and `release-2`, which adds the SNOMED procedure of index `2 * concept_count`."""
    first, second = directory / "release-1", directory / "release-2"
    for release in (first, second):
        release.mkdir(parents=True)
        write_version(release, f"v5.0 {release.name}")
    generator = VocabularyGenerator(concept_count)
    append_frames(first / "CONCEPT.csv", generator.generate_concepts())
    append_frames(first / "CONCEPT_RELATIONSHIP.csv", generator.generate_relationships())
    append_frames(first / "CONCEPT_ANCESTOR.csv", generator.generate_ancestors())
    for name in ("CONCEPT_RELATIONSHIP.csv", "CONCEPT_ANCESTOR.csv"):
        (second / name).symlink_to(Path("..", first.name, name))
    index = np.array([2 * concept_count])
    addition = build_concepts(to_concept_ids(index), format_codes("SNOMED", index), ["New"], GROUPS["procedures"])
    append_frames(shutil.copyfile(first / "CONCEPT.csv", second / "CONCEPT.csv"), [addition])


@click.command()
@click.argument("directory", type=click.Path(path_type=Path))
@click.option("--concepts", "concept_count", default=CONCEPT_COUNT, type=click.IntRange(1000))
def main(directory: Path, concept_count: int) -> None:
    """Write two releases of a vocabulary into DIRECTORY."""
    write_releases(directory, concept_count)


if __name__ == "__main__":
    main()
