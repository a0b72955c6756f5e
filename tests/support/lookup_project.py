"""A project that maps codes.csv through `lookups`, with an invented vocabulary.

A standard concept's code is its id. Most codes of the vocabulary `Local` name the domain of their target.
"""

import yaml

from carrot.omop.cdm import ROUTED_TABLES
from tests.support.project import CliProject
from tests.support.rules import PEOPLE
from tests.support.vocabulary import AthenaWriter

DOMAINS_BY_CONCEPT = {
    **{11: "Condition", 12: "Condition", 21: "Drug", 22: "Drug", 31: "Procedure", 41: "Device", 51: "Measurement"},
    **{61: "Observation", 71: "Specimen", 81: "Meas Value", 82: "Meas Value", 91: "Unit", 92: "Unit", 95: "Route"},
    **{101: "Visit", 102: "Visit", 111: "Provider", 121: "Type Concept", 131: "Meas Value Operator"},
}
# By vocabulary and code: the source concept, and its targets.
SOURCE_CONCEPTS = {
    ("Local", "condition"): (1001, [11]),
    ("Local", "drug"): (1002, [21]),
    ("Local", "procedure"): (1003, [31]),
    ("Local", "device"): (1004, [41]),
    ("Local", "measurement"): (1005, [51]),
    ("Local", "observation"): (1006, [61]),
    ("Local", "specimen"): (1007, [71]),
    ("Local", "answer"): (1008, [81]),
    ("Local", "two conditions"): (1009, [11, 12]),
    ("Local", "two domains"): (1010, [11, 31]),
    ("Local", "no target"): (1011, []),
    ("Local", "visit"): (1012, [101]),
    ("Local", "two visits"): (1013, [101, 102]),
    ("Local", "specialty"): (1014, [111]),
    ("Local", "female"): (1015, [8532]),
    ("Local", "oral"): (1016, [95]),
    ("Local", "250"): (1017, [11]),
    ("ICD9CM", "250"): (1021, [11]),
    ("ICD9CM", "250.0"): (1022, [12]),
    ("ICD9CM", "E11.9"): (1023, [61]),
    ("ICD10CM", "E11.9"): (1024, [11]),
    ("NDC", "00002143380"): (1031, [21]),
    ("UCUM", "mg"): (1041, [91]),
    ("Electrolytes", "NA"): (1051, [51]),
}
PERSON_BLOCK = {"field_mappings": {"person_id": "id", "birth_datetime": "born"}}
USAGI_HEADER = "sourceCode,sourceName,mappingStatus,conceptId,conceptName,mappingType\n"


def create_athena():
    """Return the vocabulary. It also has a code with values, `history`, and an NDC that was reused in 2016."""
    athena = AthenaWriter()
    athena.add_defaults()
    for concept_id, domain in DOMAINS_BY_CONCEPT.items():
        athena.add_standard("Standard", str(concept_id), domain, concept_id=concept_id)
    for (vocabulary_id, code), (concept_id, targets) in SOURCE_CONCEPTS.items():
        athena.add_code(vocabulary_id, code, concept_id=concept_id, maps_to=targets)
    athena.add_code("Local", "history", concept_id=1061, maps_to=[61], values=[11, 12])
    athena.add_code("NDC", "11111222233", concept_id=1071, maps_to=[21], end="20151231", invalid_reason="R")
    athena.add_code("NDC", "11111222233", concept_id=1072, maps_to=[22], start="20160101")
    return athena


def make_lookup(column="code", vocabulary_id="Local", **keys):
    """Return an entry of `lookups`."""
    return {"source_field": column, "vocabulary_id": vocabulary_id} | keys


def make_events(lookup=None, *, field_mappings=None, lookups=None, **keys):
    """Return an `events` block for the columns id, date and code. The arguments add to its keys."""
    return {
        "field_mappings": {"person_id": "id", "start_datetime": "date"} | (field_mappings or {}),
        "lookups": {"concept_id": lookup or make_lookup()} | (lookups or {}),
    } | keys


def make_rows(*rows, columns="code"):
    """Return a CSV file in which each of `rows` has the person p1 and the same date."""
    return "".join([f"id,date,{columns}\n", *(f"p1,2020-01-03,{row}\n" for row in rows)])


class LookupCliProject(CliProject):
    """A `CliProject` with the vocabulary of `create_athena`, or with `athena`, and the people p1 and p2."""

    def __init__(self, directory, athena=None):
        super().__init__(directory)
        (athena or create_athena()).write(self.directory / "athena")
        self.write_dump("d1", people=PEOPLE)

    def configure_blocks(self, blocks, sources=None, **item_keys):
        """Write a config with `blocks` for codes.csv. An item key whose value is None is omitted."""
        person_sources = {} if "rules" in item_keys else {"people.csv": {"person": PERSON_BLOCK}}
        item = {"input": "dumps", "output": "omop", "vocabulary": "athena"} | item_keys
        item["sources"] = person_sources | {"codes.csv": blocks} | (sources or {})
        item = {key: value for key, value in item.items() if value is not None}
        self.write("config.yml", yaml.safe_dump({"transform": {"data": item}}, sort_keys=False))

    def map_codes(self, codes, blocks=None, status=0, **item_keys):
        """Write `codes` as codes.csv, and run with `blocks`, or else with the default `events`. Return the log."""
        self.write_dump("d1", codes=codes)
        self.configure_blocks(blocks or {"events": make_events()}, **item_keys)
        return self.run(status=status).stderr

    def read_events(self, *fields):
        """Return sorted tuples of `fields` from all routed tables. A name may be neutral, or `table`."""
        events = []
        for table in ROUTED_TABLES:
            stem = table.partition("_")[0]
            for record in self.read_records(table):
                record["table"] = table
                events.append(tuple(record.get(f"{stem}_{name}", record.get(name, "")) for name in fields))
        return sorted(events)

    def read_unmapped(self, *fields):
        """Return sorted tuples of `fields` from unmapped.tsv, by default the value and its count."""
        return sorted(tuple(row[name] for name in fields or ("value", "count")) for row in self.read_report("unmapped"))

    def read_output_files(self):
        """Return the content of each published file."""
        return {name: (self.output / name).read_bytes() for name in self.stat_output_files()}
