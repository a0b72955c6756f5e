"""Derive a messy dump, a dump with visits and a vocabulary from a generated hospital dump.

python -m benchmarks.real_shapes DIRECTORY
"""

from pathlib import Path

import click
import numpy as np
import polars as pl

from benchmarks.hospital import DumpSpec, list_mappings

CONCEPTS_PER_ROW, ANCESTORS_PER_CONCEPT, INGREDIENT_COUNT = 0.5, 8, 100
ROW_INDEX = pl.int_range(pl.len())


def write_messy_file(source: Path, target: Path) -> None:
    """Copy `source` with semicolons, day-first dates and decimal commas. 1% of event rows get one of four errors."""
    frame = pl.read_csv(source, infer_schema=False)
    date_columns = [name for name in frame.columns if name in ("time", "birth_date")]
    frame = frame.with_columns(
        pl.col(date_columns).str.replace(r"^(\d{4})-(\d\d)-(\d\d)", "$3/$2/$1"),
        pl.col("^test_.*$").str.replace(".", ",", literal=True),
    )
    line = pl.concat_str(pl.all().fill_null(""), separator=";")
    if "time" in date_columns:
        line = (
            pl.when(ROW_INDEX % 400 == 1)
            .then(line.str.replace(r";\d\d/\d\d/", ";31/02/"))
            .when(ROW_INDEX % 400 == 101)
            .then(line + ";spare")
            .when(ROW_INDEX % 400 == 201)
            .then(line.str.replace(r";[^;]*$", ""))
            .when(ROW_INDEX % 400 == 301)
            .then("unknown " + line)
            .otherwise(line)
        )
    frame.select(line.alias(";".join(frame.columns))).write_csv(target, quote_style="never")


def write_dump_with_visits(source: Path, target: Path) -> None:
    """Copy the dump, adding one visit per person and five-year period. Diagnoses and prescriptions refer to them."""
    visit = pl.format("{}-{}", "patient_id", pl.col("time").str.head(4).cast(pl.Int32) // 5)
    visits = []
    for file in sorted(source.iterdir()):
        frame = pl.read_csv(file, infer_schema=False)
        if file.stem in ("diagnoses", "prescriptions"):
            frame = frame.with_columns(visit=visit)
            visits.append(frame.select("patient_id", "time", "visit"))
        frame.write_csv(target / file.name)
    unique_visits = pl.concat(visits).unique("visit", keep="first", maintain_order=True)
    unique_visits.write_csv(target / "visits.csv")


def write_vocabulary(target: Path, concept_count: int) -> None:
    generator, domains = (np.random.default_rng(1), {0: "Metadata", 756265: "Metadata", 32817: "Type Concept"})
    for mapping in list_mappings(DumpSpec()):
        concept_ids = [mapping.concepts] if isinstance(mapping.concepts, int) else mapping.concepts.values()
        domains |= dict.fromkeys(concept_ids, mapping.prefix.title())
    drugs = np.array([concept for concept, domain in domains.items() if domain == "Drug"])
    ingredients = np.arange(INGREDIENT_COUNT) + 1
    filler_ids = np.arange(concept_count) * 7 + 5_000_000
    concept_id = pl.col("concept_id")
    concepts = pl.DataFrame({"concept_id": np.concatenate([ingredients, list(domains), filler_ids])})
    concepts.with_columns(
        concept_name=pl.format('A made-up concept, of about the usual length, {}" wide', concept_id),
        domain_id=concept_id.replace_strict(domains, default="Drug"),
        vocabulary_id=pl.lit("RxNorm"),
        concept_class_id=pl.when(concept_id <= INGREDIENT_COUNT).then(pl.lit("Ingredient")).otherwise(pl.lit("Other")),
        standard_concept=pl.lit("S"),
        concept_code=concept_id * 3,
        valid_start_date=19700101,
        valid_end_date=20991231,
        invalid_reason=None,
    ).write_csv(target / "CONCEPT.csv", separator="\t", quote_style="never")
    parents = np.concatenate([filler_ids, ingredients.repeat(concept_count // 10 // INGREDIENT_COUNT)])
    pairs = {
        "ancestor_concept_id": np.concatenate(
            [drugs % INGREDIENT_COUNT + 1, generator.choice(parents, concept_count * ANCESTORS_PER_CONCEPT)]
        ),
        "descendant_concept_id": np.concatenate([drugs, filler_ids.repeat(ANCESTORS_PER_CONCEPT)]),
    }
    ancestors = pl.DataFrame(pairs).with_columns(min_levels_of_separation=1, max_levels_of_separation=2)
    ancestors.write_csv(target / "CONCEPT_ANCESTOR.csv", separator="\t")


@click.command()
@click.argument("directory", type=click.Path(path_type=Path))
def main(directory: Path) -> None:
    for name in ("messy", "visits", "athena"):
        (directory / name).mkdir(exist_ok=True)
    files = sorted((directory / "dump").iterdir())
    for file in files:
        write_messy_file(file, directory / "messy" / file.name)
    write_dump_with_visits(directory / "dump", directory / "visits")
    row_count = sum(pl.scan_csv(file).select(pl.len()).collect().item() for file in files)
    write_vocabulary(directory / "athena", int(row_count * CONCEPTS_PER_ROW))


if __name__ == "__main__":
    main()
