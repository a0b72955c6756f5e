"""Write a seeded, hospital-like dump and its rules.

python -m benchmarks.hospital DIRECTORY --rows 10000000
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from hashlib import sha256
from pathlib import Path
from typing import Any

import click
import numpy as np
import polars as pl

ROW_FRACTIONS = {"diagnoses": 0.40, "prescriptions": 0.30, "symptoms": 0.12, "labs": 0.1175}
ROWS_PER_PERSON = 16
UNMAPPED_CODE_FRACTION = 0.1
SEXES = {"M": 8507, "F": 8532}
RACES = {"White": 8527, "Black": 8516, "Asian": 8515}
SLICE_ROWS = 500_000
FIRST_EVENT_TIME = datetime(2010, 1, 1)


@dataclass(frozen=True)
class DumpSpec:
    """The size and shape of a generated dump and its rules. Each field is also a command-line option."""

    rows: int = 10_000_000
    diagnosis_codes: int = 600
    drug_codes: int = 250
    symptom_columns: int = 8
    lab_columns: int = 6
    hashed_ids: bool = False
    rules_version: int = 1
    seed: int = 1

    @property
    def person_count(self) -> int:
        return max(1, self.rows // ROWS_PER_PERSON)


@dataclass(frozen=True)
class ColumnMapping:
    """One source column and the CDM fields that it feeds."""

    table: str
    prefix: str
    source: str
    column: str
    date_column: str
    date_fields: tuple[str, ...]
    concepts: dict[str, int] | int
    copy_fields: tuple[str, ...] = ()


def format_diagnosis_code(number: int) -> str:
    return f"{chr(65 + number % 26)}{number // 26 // 10:02d}.{number // 26 % 10}"


def format_drug_code(number: int) -> str:
    return f"RX{number:05d}"


def list_mappings(spec: DumpSpec) -> list[ColumnMapping]:
    birth_fields = ("birth_datetime",)
    condition_date_fields = ("condition_end_datetime", "condition_start_datetime")
    drug_date_fields = ("drug_exposure_end_datetime", "drug_exposure_start_datetime")
    diagnoses = {format_diagnosis_code(index): 400_000 + index for index in range(spec.diagnosis_codes)}
    drugs = {format_drug_code(index): 1_500_000 + index for index in range(spec.drug_codes)}
    return [
        ColumnMapping("person", "gender", "patients", "sex", "birth_date", birth_fields, SEXES),
        ColumnMapping("person", "race", "patients", "ethnicity", "birth_date", birth_fields, RACES),
        ColumnMapping(
            "condition_occurrence", "condition", "diagnoses", "code", "time", condition_date_fields, diagnoses
        ),
        ColumnMapping("drug_exposure", "drug", "prescriptions", "code", "time", drug_date_fields, drugs),
        *(
            ColumnMapping(
                "observation",
                "observation",
                "symptoms",
                f"symptom_{index}",
                "time",
                ("observation_datetime",),
                {"Y": 4_000_000 + index},
            )
            for index in range(spec.symptom_columns)
        ),
        *(
            ColumnMapping(
                "measurement",
                "measurement",
                "labs",
                f"test_{index}",
                "time",
                ("measurement_datetime",),
                3_000_000 + index,
                ("value_as_number",),
            )
            for index in range(spec.lab_columns)
        ),
    ]


def build_v1_rules(spec: DumpSpec) -> dict[str, Any]:
    cdm: dict[str, Any] = {}
    for mapping in list_mappings(spec):
        file = f"{mapping.source}.csv"
        value_source = {"source_table": file, "source_field": mapping.column}
        date_source = {"source_table": file, "source_field": mapping.date_column}
        terms: list[Any] = (
            [mapping.concepts]
            if isinstance(mapping.concepts, int)
            else [{value: concept} for value, concept in mapping.concepts.items()]
        )
        rules = cdm.setdefault(mapping.table, {})
        for term in terms:
            rules[f"{mapping.column} {len(rules)}"] = {
                "person_id": {"source_table": file, "source_field": "patient_id"},
                **dict.fromkeys(mapping.date_fields, date_source),
                f"{mapping.prefix}_concept_id": {**value_source, "term_mapping": term},
                f"{mapping.prefix}_source_concept_id": {**value_source, "term_mapping": term},
                **dict.fromkeys((f"{mapping.prefix}_source_value", *mapping.copy_fields), value_source),
            }
    return cdm


def build_v2_rules(spec: DumpSpec) -> dict[str, Any]:
    cdm: dict[str, Any] = {}
    for mapping in list_mappings(spec):
        source_rules = cdm.setdefault(mapping.table, {}).setdefault(
            f"{mapping.source}.csv",
            {
                "person_id_mapping": {"source_field": "patient_id", "dest_field": "person_id"},
                "date_mapping": {"source_field": mapping.date_column, "dest_field": list(mapping.date_fields)},
                "concept_mappings": {},
            },
        )
        concepts = mapping.concepts
        fields = (f"{mapping.prefix}_concept_id", f"{mapping.prefix}_source_concept_id")
        source_rules["concept_mappings"][mapping.column] = {
            **{
                value: {field: [concept] for field in fields}
                for value, concept in ({"*": concepts} if isinstance(concepts, int) else concepts).items()
            },
            "original_value": [f"{mapping.prefix}_source_value", *mapping.copy_fields],
        }
    return cdm


def write_rules(path: Path, spec: DumpSpec) -> None:
    rules = {
        "metadata": {"date_created": "2026-01-01T00:00:00+00:00", "dataset": "Hospital"},
        "cdm": build_v1_rules(spec) if spec.rules_version == 1 else build_v2_rules(spec),
    }
    path.write_text(json.dumps(rules, indent=4))


class DumpGenerator:
    """Generates the tables of one dump. The data depends on the order of calls, which share one random generator."""

    def __init__(self, spec: DumpSpec) -> None:
        self.spec = spec
        self.generator = np.random.default_rng(spec.seed)
        numbers = self.generator.choice(90_000_000, spec.person_count, replace=False) + 10_000_000
        ids = [f"P{number}" for number in numbers]
        self.person_ids = pl.Series([sha256(text.encode()).hexdigest() for text in ids] if spec.hashed_ids else ids)

    def sample_values(self, values: list[str], row_count: int, weights: Any = None) -> pl.Series:
        return pl.Series(values).gather(self.generator.choice(len(values), row_count, p=weights))

    def generate_patients(self) -> pl.DataFrame:
        person_count = self.spec.person_count
        days = pl.Series(self.generator.integers(-14_600, 14_600, person_count), dtype=pl.Int32)
        return pl.DataFrame(
            {
                "patient_id": self.person_ids,
                "sex": self.sample_values(list(SEXES), person_count),
                "birth_date": days.cast(pl.Date),
                "ethnicity": self.sample_values([*RACES, "Not stated"], person_count, [0.7, 0.1, 0.15, 0.05]),
            }
        )

    def generate_events(self, source: str, row_count: int) -> pl.DataFrame:
        seconds = pl.lit(pl.Series(self.generator.integers(0, 15 * 365 * 86_400, row_count)))
        return pl.DataFrame(
            {
                "patient_id": self.person_ids.gather(self.generator.integers(0, len(self.person_ids), row_count)),
                "time": pl.select(pl.lit(FIRST_EVENT_TIME) + pl.duration(seconds=seconds)).to_series(),
                **self.generate_value_columns(source, row_count),
            }
        )

    def generate_value_columns(self, source: str, row_count: int) -> dict[str, pl.Series]:
        if source == "diagnoses":
            return {
                "code": self.sample_codes(format_diagnosis_code, self.spec.diagnosis_codes, row_count),
                "ward": self.sample_values([f"W{index:02d}" for index in range(40)], row_count),
            }
        if source == "prescriptions":
            return {
                "code": self.sample_codes(format_drug_code, self.spec.drug_codes, row_count),
                "dose": self.sample_values(["5 mg", "10 mg", "250 mg", "1 g"], row_count),
            }
        if source == "symptoms":
            return {
                f"symptom_{index}": self.sample_values(["Y", "N"], row_count, [0.3, 0.7])
                for index in range(self.spec.symptom_columns)
            }
        return {
            f"test_{index}": pl.Series(
                np.where(
                    self.generator.random(row_count) < 0.5, self.generator.lognormal(3, 1, row_count).round(2), np.nan
                ),
                nan_to_null=True,
            )
            for index in range(self.spec.lab_columns)
        }

    def sample_codes(self, format_code: Callable[[int], str], mapped_count: int, row_count: int) -> pl.Series:
        code_count = round(mapped_count / (1 - UNMAPPED_CODE_FRACTION))
        return self.sample_values([format_code(index) for index in range(code_count)], row_count)


def write_dump(directory: Path, spec: DumpSpec, existing_ids: pl.Series | None = None) -> None:
    """Write a dump about new persons, or about a sample of `existing_ids` if it is given."""
    directory.mkdir(parents=True, exist_ok=True)
    dump_generator = DumpGenerator(spec)
    if existing_ids is not None:
        dump_generator.person_ids = existing_ids.sample(spec.person_count, seed=spec.seed)
    dump_generator.generate_patients().write_csv(directory / "patients.csv")
    for source, fraction in ROW_FRACTIONS.items():
        row_count = round(spec.rows * fraction)
        with (directory / f"{source}.csv").open("wb") as file:
            for start in range(0, row_count, SLICE_ROWS):
                dump_generator.generate_events(source, min(SLICE_ROWS, row_count - start)).write_csv(
                    file, include_header=start == 0, datetime_format="%Y-%m-%d %H:%M:%S"
                )


def write_dump_and_rules(directory: Path, spec: DumpSpec) -> None:
    write_dump(directory / "dump", spec)
    write_rules(directory / "rules.json", spec)


@click.command()
@click.argument("directory", type=click.Path(path_type=Path))
@click.option("--rows", default=DumpSpec.rows)
@click.option("--diagnosis-codes", default=DumpSpec.diagnosis_codes)
@click.option("--drug-codes", default=DumpSpec.drug_codes)
@click.option("--symptom-columns", default=DumpSpec.symptom_columns)
@click.option("--lab-columns", default=DumpSpec.lab_columns)
@click.option("--hashed-ids", is_flag=True)
@click.option("--rules-version", default=DumpSpec.rules_version)
@click.option("--seed", default=DumpSpec.seed)
def main(directory: Path, **options: Any) -> None:
    """Write DIRECTORY/dump and DIRECTORY/rules.json."""
    write_dump_and_rules(directory, DumpSpec(**options))


if __name__ == "__main__":
    main()
