"""Write a seeded dump with the files and columns of Synthea's CSV export. Its codes are those of `athena`.

python -m benchmarks.synthea_dump DIRECTORY --rows 10000000 --concepts 5000000
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import click
import numpy as np
import polars as pl

from benchmarks.athena import CONCEPT_COUNT, GROUPS, UNITS, format_codes, get_group_ranges
from carrot.arrays import Indices

# The row counts of dbt-synthea's sample, which has 27 people.
SAMPLE_ROW_COUNTS = {
    "patients": 27,
    "encounters": 604,
    "conditions": 438,
    "allergies": 40,
    "procedures": 249,
    "observations": 990,
    "medications": 663,
    "immunizations": 29,
    "devices": 3,
    "payer_transitions": 1051,
}
SLICE_ROWS = 1_000_000
DAY = 86_400
YEAR = 365 * DAY
LAST_TIME = 54 * YEAR
DEATH_CERTIFICATE_CODE = "308646001"
ENCOUNTER_CLASSES = {
    "wellness": 0.55,
    "ambulatory": 0.28,
    "outpatient": 0.085,
    "emergency": 0.03,
    "inpatient": 0.02,
    "urgentcare": 0.015,
    "home": 0.008,
    "virtual": 0.006,
    "snf": 0.004,
    "hospice": 0.002,
}
ANSWERS = ("Yes", "No", "Never smoker", "Full-time work", "I have housing", "I choose not to answer this question")
PAYER_NAMES = ("Medicare", "Medicaid", "Dual Eligible", "NO_INSURANCE", *(f"Insurer {index}" for index in range(6)))
PAYER_TOTALS = (
    "AMOUNT_COVERED AMOUNT_UNCOVERED REVENUE COVERED_ENCOUNTERS UNCOVERED_ENCOUNTERS COVERED_MEDICATIONS "
    "UNCOVERED_MEDICATIONS COVERED_PROCEDURES UNCOVERED_PROCEDURES COVERED_IMMUNIZATIONS UNCOVERED_IMMUNIZATIONS "
    "UNIQUE_CUSTOMERS QOLS_AVG MEMBER_MONTHS"
)

type Columns = dict[str, Any]


class CodeMix(NamedTuple):
    """The codes of one column: the fraction of rows for each concept group, and the number of codes in each group.

    The remaining rows have codes that are not in the vocabulary.
    """

    fractions: dict[str, float]
    codes_per_group: int


# The second vocabulary release adds the commonest unknown code of the first entry.
CODE_MIXES = {
    "procedures": CodeMix({"procedures": 0.55, "assessments": 0.39, "split_procedures": 0.035}, 600),
    "conditions": CodeMix(
        {
            "findings": 0.79,
            "conditions": 0.12,
            "replaced_conditions": 0.02,
            "split_conditions": 0.03,
            "histories": 0.015,
        },
        600,
    ),
    "observations": CodeMix({"lab_tests": 0.47, "questions": 0.455}, 1000),
    "medications": CodeMix({"drugs": 0.9, "replaced_drugs": 0.06, "drug_packs": 0.03}, 800),
    "immunizations": CodeMix({"vaccines": 0.98}, 40),
    "allergies": CodeMix({"findings": 0.9, "ingredients": 0.075}, 50),
    "devices": CodeMix({"devices": 0.98}, 50),
    "reasons": CodeMix({"conditions": 0.98}, 200),
}


def format_times(seconds: Indices, is_present: Any = True) -> pl.Series:
    """Return the timestamps that are `seconds` after 1970, with null where `is_present` is false."""
    times = pl.Series(seconds * 1000).cast(pl.Datetime("ms"))
    return mask_values(times, is_present)


def mask_values(values: pl.Series, is_present: Any) -> pl.Series:
    return pl.select(pl.when(pl.Series(np.broadcast_to(is_present, len(values)))).then(values)).to_series()


def format_numbers(template: str, numbers: Indices) -> pl.Series:
    return pl.select(pl.format(template, pl.Series(numbers))).to_series()


class SyntheaGenerator:
    """Generates the files of one dump. The data depends on the order of calls, which share one random generator."""

    def __init__(self, row_count: int, concept_count: int) -> None:
        self.generator = np.random.default_rng(1)
        self.code_pools = {
            name: self.build_code_pool(mix, concept_count, 2 * concept_count + index * 1000)
            for index, (name, mix) in enumerate(CODE_MIXES.items())
        }
        self.payer_ids = self.generate_uuids(len(PAYER_NAMES))
        self.organization_ids = self.generate_uuids(min(2000, row_count // 1000 + 2))
        self.provider_ids = self.generate_uuids(3 * len(self.organization_ids))

    def build_code_pool(self, mix: CodeMix, concept_count: int, first_unknown_index: int) -> pl.DataFrame:
        """Return each code of `mix` with its probability, which follows Zipf's law within a group."""
        ranges, first_group = get_group_ranges(concept_count), next(iter(mix.fractions))
        unknown_indices = np.arange(mix.codes_per_group // 10) + first_unknown_index
        selections = [(first_group, unknown_indices, 1 - sum(mix.fractions.values()))]
        for name, fraction in mix.fractions.items():
            size = len(ranges[name])
            offsets = self.generator.choice(size, min(size, mix.codes_per_group), replace=False)
            selections.append((name, offsets + ranges[name].start, fraction))
        frames = []
        for name, indices, fraction in selections:
            weights = 1 / np.arange(1, len(indices) + 1)
            columns = {
                "CODE": format_codes(GROUPS[name].vocabulary_id, indices),
                "DESCRIPTION": format_numbers(f"Generated term number {{}} among {name}", indices),
                "group": name,
                "index": indices,
                "probability": weights / weights.sum() * fraction,
            }
            frames.append(pl.DataFrame(columns))
        return pl.concat(frames)

    def sample_codes(self, pool_name: str, row_count: int) -> pl.DataFrame:
        pool = self.code_pools[pool_name]
        return pool[self.generator.choice(len(pool), row_count, p=pool["probability"].to_numpy())]

    def sample_values(self, values: Sequence[str] | pl.Series, row_count: int, weights: Any = None) -> pl.Series:
        return pl.Series(values).gather(self.generator.choice(len(values), row_count, p=weights))

    def sample_mask(self, fraction: float, row_count: int) -> Any:
        return self.generator.random(row_count) < fraction

    def generate_uuids(self, row_count: int) -> pl.Series:
        digits: Indices = np.asarray(self.generator.integers(0, 16, (row_count, 36)))
        characters = np.frombuffer(b"0123456789abcdef", np.uint8).take(digits)
        characters[:, [8, 13, 18, 23]] = ord("-")
        return pl.Series(characters.view("S36").ravel()).cast(pl.String)

    def generate_text(self, template: str, limit: int, row_count: int) -> pl.Series:
        return format_numbers(template, self.generator.integers(limit // 10, limit, row_count))

    def generate_amounts(self, row_count: int) -> pl.Series:
        return pl.Series(self.generator.lognormal(5, 1.5, row_count).round(2)).cast(pl.Decimal(12, 2))

    def generate_reasons(self, is_present: Any) -> Columns:
        reasons = self.sample_codes("reasons", len(is_present))
        return {f"REASON{name}": mask_values(reasons[name], is_present) for name in ("CODE", "DESCRIPTION")}

    def generate_addresses(self, row_count: int, state: str, zip_template: str, **county: pl.Series) -> Columns:
        return {
            "ADDRESS": self.generate_text("{} Station Road", 100_000, row_count),
            "CITY": self.generate_text("Town{}", 400, row_count),
            "STATE": state,
            **county,
            "ZIP": self.generate_text(zip_template, 10_000, row_count),
            "LAT": self.generator.uniform(41, 43, row_count),
            "LON": self.generator.uniform(-73, -70, row_count),
        }

    def generate_shared_tables(self) -> Iterator[tuple[str, Columns]]:
        site_count, provider_count = len(self.organization_ids), len(self.provider_ids)
        organizations = {
            "Id": self.organization_ids,
            "NAME": self.generate_text("MEDICAL CENTER {}", 100_000, site_count),
            **self.generate_addresses(site_count, "MA", "0{}-1234"),
            **{"PHONE": "5550100000", "REVENUE": 0.0, "UTILIZATION": 10},
        }
        yield "organizations", organizations
        providers = {
            "Id": self.provider_ids,
            "ORGANIZATION": self.organization_ids.gather(np.arange(provider_count) % site_count),
            "NAME": self.generate_text("Given{} Family", 1000, provider_count),
            "GENDER": self.sample_values(["M", "F"], provider_count),
            "SPECIALITY": self.sample_values(["GENERAL PRACTICE", "INTERNAL MEDICINE"], provider_count),
            **self.generate_addresses(provider_count, "MA", "0{}"),
            "UTILIZATION": 10,
        }
        yield "providers", providers
        address = {"ADDRESS": "1 Main St", "CITY": "Town", "STATE_HEADQUARTERED": "MA", "ZIP": "01000", "PHONE": "555"}
        yield "payers", {"Id": self.payer_ids, "NAME": PAYER_NAMES, **address, **dict.fromkeys(PAYER_TOTALS.split(), 0)}

    def generate_person_tables(self, row_count: int) -> Iterator[tuple[str, Columns]]:
        """Yield the files of new people, with about `row_count` rows in total. Each is ordered by person."""
        scale = row_count / sum(SAMPLE_ROW_COUNTS.values())
        counts = {name: max(1, round(count * scale)) for name, count in SAMPLE_ROW_COUNTS.items()}
        person_count = counts.pop("patients")
        person_ids = self.generate_uuids(person_count)
        birth_times = LAST_TIME - self.generator.integers(2 * 365, 90 * 365, person_count) * DAY
        weights = self.generator.gamma(1.5, size=person_count)

        def sample_timeline(event_count: int) -> tuple[Indices, Indices]:
            persons = self.generator.choice(person_count, event_count, p=weights / weights.sum())
            ages = (LAST_TIME - birth_times[persons] - DAY) * self.generator.power(3, event_count)
            times = birth_times[persons] + DAY + ages.astype(np.int64)
            order = np.lexsort((times, persons))
            return persons[order], times[order]

        persons, times = sample_timeline(counts.pop("payer_transitions"))
        yield "payer_transitions", self.generate_payer_transitions(person_ids.gather(persons), times)
        persons, times = sample_timeline(counts.pop("encounters"))
        is_death = (np.diff(persons, append=-1) != 0) & self.sample_mask(0.1, len(persons))
        death_dates = pl.Series([None] * person_count, dtype=pl.Date)
        death_dates.scatter(persons[is_death], format_times(times[is_death]).dt.date())
        yield "patients", self.generate_patients(person_ids, format_times(birth_times).dt.date(), death_dates)
        encounters = self.generate_encounters(person_ids.gather(persons), times, is_death)
        yield "encounters", encounters
        for name, event_count in counts.items():
            rows = np.sort(self.generator.integers(0, len(times), event_count))
            links = {"PATIENT": encounters["PATIENT"].gather(rows), "ENCOUNTER": encounters["Id"].gather(rows)}
            yield name, self.generate_events(name, links, times[rows])

    def generate_patients(self, person_ids: pl.Series, birth_dates: pl.Series, death_dates: pl.Series) -> Columns:
        count = len(person_ids)
        return {
            "Id": person_ids,
            "BIRTHDATE": birth_dates,
            "DEATHDATE": death_dates,
            "SSN": self.generate_text("999-10-{}", 10_000, count),
            "DRIVERS": self.generate_text("S999{}", 100_000, count),
            "PASSPORT": self.generate_text("X{}X", 10**8, count),
            "PREFIX": self.sample_values(["Mr.", "Ms."], count),
            "FIRST": self.generate_text("Given{}", 1000, count),
            "LAST": self.generate_text("Family{}", 1000, count),
            **dict.fromkeys(("SUFFIX", "MAIDEN")),
            "MARITAL": self.sample_values(["M", "S"], count),
            "RACE": self.sample_values(["white", "black", "asian", "other"], count, [0.8, 0.09, 0.07, 0.04]),
            "ETHNICITY": self.sample_values(["nonhispanic", "hispanic"], count, [0.9, 0.1]),
            "GENDER": self.sample_values(["M", "F"], count),
            "BIRTHPLACE": self.generate_text("Town{}  Massachusetts  US", 400, count),
            **self.generate_addresses(count, "Massachusetts", "0{}", COUNTY=self.generate_text("County {}", 15, count)),
            "HEALTHCARE_EXPENSES": self.generate_amounts(count),
            "HEALTHCARE_COVERAGE": self.generate_amounts(count),
        }

    def generate_payer_transitions(self, person_ids: pl.Series, times: Indices) -> Columns:
        count = len(times)
        return {
            "PATIENT": person_ids,
            "MEMBERID": self.generate_uuids(count),
            "START_YEAR": format_times(times),
            "END_YEAR": format_times(times + YEAR),
            "PAYER": self.sample_values(self.payer_ids, count),
            "SECONDARY_PAYER": None,
            "OWNERSHIP": self.sample_values(["Self", "Guardian", "Spouse"], count),
            "OWNERNAME": self.generate_text("Given{} Family", 1000, count),
        }

    def generate_encounters(self, person_ids: pl.Series, times: Indices, is_death: Any) -> Columns:
        count = len(times)
        classes = self.sample_values(list(ENCOUNTER_CLASSES), count, list(ENCOUNTER_CLASSES.values()))
        max_durations = np.where(classes.is_in(["inpatient", "snf", "hospice"]).to_numpy(), 10 * DAY, 3600)
        providers = self.generator.integers(0, len(self.provider_ids), count)
        codes = self.generate_text("1853450{}", 100, count)
        return {
            "Id": self.generate_uuids(count),
            "START": format_times(times),
            "STOP": format_times(times + self.generator.integers(900, max_durations)),
            "PATIENT": person_ids,
            "ORGANIZATION": self.organization_ids.gather(providers % len(self.organization_ids)),
            "PROVIDER": self.provider_ids.gather(providers),
            "PAYER": self.sample_values(self.payer_ids, count),
            "ENCOUNTERCLASS": classes,
            "CODE": mask_values(codes, ~is_death).fill_null(DEATH_CERTIFICATE_CODE),
            "DESCRIPTION": "Generated type of encounter (procedure)",
            **{
                name: self.generate_amounts(count)
                for name in ("BASE_ENCOUNTER_COST", "TOTAL_CLAIM_COST", "PAYER_COVERAGE")
            },
            **self.generate_reasons(is_death | self.sample_mask(0.3, count)),
        }

    def generate_events(self, name: str, links: Columns, times: Indices) -> Columns:
        """Return the columns of the clinical file `name`. `links` has its `PATIENT` and `ENCOUNTER`."""
        count = len(times)
        codes, start = self.sample_codes(name, count), format_times(times)
        code = {"CODE": codes["CODE"], "DESCRIPTION": codes["DESCRIPTION"]}
        stop = format_times(times + self.generator.integers(0, 400, count) * DAY, self.sample_mask(0.75, count))
        match name:
            case "conditions":
                return {"START": start.dt.date(), "STOP": stop.dt.date(), **links, **code}
            case "allergies":
                system = codes["group"].replace_strict({"ingredients": "RxNorm"}, default="SNOMED-CT")
                reactions = [
                    f"{column}{number}" for number in "12" for column in ("REACTION", "DESCRIPTION", "SEVERITY")
                ]
                details = {"TYPE": "allergy", "CATEGORY": "environment", **dict.fromkeys(reactions)}
                coding = {"CODE": code["CODE"], "SYSTEM": system, "DESCRIPTION": code["DESCRIPTION"]}
                return {"START": start.dt.date(), "STOP": None, **links, **coding, **details}
            case "procedures":
                stop = format_times(times + self.generator.integers(300, 3600, count))
                details = {
                    "BASE_COST": self.generate_amounts(count),
                    **self.generate_reasons(self.sample_mask(0.3, count)),
                }
                return {"START": start, "STOP": stop, **links, **code, **details}
            case "medications":
                payer = {"PATIENT": links["PATIENT"], "PAYER": self.sample_values(self.payer_ids, count)}
                details = {
                    "BASE_COST": self.generate_amounts(count),
                    "PAYER_COVERAGE": self.generate_amounts(count),
                    "DISPENSES": self.generator.integers(1, 13, count),
                    "TOTALCOST": self.generate_amounts(count),
                    **self.generate_reasons(self.sample_mask(0.8, count)),
                }
                return {"START": start, "STOP": stop, **payer, "ENCOUNTER": links["ENCOUNTER"], **code, **details}
            case "immunizations":
                return {"DATE": start, **links, **code, "BASE_COST": self.generate_amounts(count)}
            case "devices":
                udi = self.generate_text("(01){}(11)760704(17)010719(10)84777914(21)488266988", 10**14, count)
                return {"START": start, "STOP": stop, **links, **code, "UDI": udi}
            case _:
                return {"DATE": start, **links, "CATEGORY": "laboratory", **code, **self.generate_results(codes)}

    def generate_results(self, codes: pl.DataFrame) -> Columns:
        """Return a text answer for most questions, and otherwise a number with the code's unit."""
        count, indices = len(codes), codes["index"].to_numpy()
        is_number = (codes["group"] != "questions").to_numpy() | (indices % 5 == 0)
        numbers = pl.Series(self.generator.lognormal(3, 1, count).round(1)).cast(pl.String)
        units = pl.Series([*UNITS, "{score}", "U/L", "kU/L"])
        return {
            "VALUE": mask_values(numbers, is_number).fill_null(self.sample_values(ANSWERS, count)),
            "UNITS": mask_values(units.gather(indices % len(units)), is_number),
            "TYPE": pl.Series(["text", "numeric"]).gather(is_number.astype(np.int64)),
        }


def append_tables(directory: Path, tables: Iterator[tuple[str, Columns]]) -> None:
    for name, columns in tables:
        path = directory / f"{name}.csv"
        is_new = not path.exists()
        with path.open("ab") as file:
            pl.DataFrame(columns).write_csv(file, include_header=is_new, datetime_format="%Y-%m-%dT%H:%M:%SZ")


@click.command()
@click.argument("directory", type=click.Path(path_type=Path))
@click.option("--rows", "row_count", default=10_000_000)
@click.option("--concepts", "concept_count", default=CONCEPT_COUNT, help="The size of the generated vocabulary.")
def main(directory: Path, row_count: int, concept_count: int) -> None:
    """Write the files into DIRECTORY, which must not exist."""
    directory.mkdir(parents=True)
    generator = SyntheaGenerator(row_count, concept_count)
    append_tables(directory, generator.generate_shared_tables())
    for start in range(0, row_count, SLICE_ROWS):
        append_tables(directory, generator.generate_person_tables(min(SLICE_ROWS, row_count - start)))


if __name__ == "__main__":
    main()
