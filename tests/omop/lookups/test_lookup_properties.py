"""Seeded random vocabularies, concept maps and dumps, against a naive mapper and against fresh runs."""

import random
import shutil
from collections import Counter
from typing import NamedTuple

import pytest

from carrot.omop.cdm import ROUTED_TABLES
from carrot.omop.ingest import ingestor
from carrot.omop.mapping import file_mapper
from carrot.omop.state.stored_names import FileSuffix
from tests.support.cluster import run_dask_cluster
from tests.support.lookup_project import DOMAINS_BY_CONCEPT, LookupCliProject, make_events, make_lookup
from tests.support.project import count_records
from tests.support.vocabulary import AthenaWriter

TARGET_IDS = [11, 12, 21, 22, 31, 41, 51, 61, 71, 81]
TABLES_BY_CONCEPT = {
    **{11: "condition_occurrence", 12: "condition_occurrence", 21: "drug_exposure", 22: "drug_exposure"},
    **{31: "procedure_occurrence", 41: "device_exposure", 51: "measurement", 71: "specimen"},
}
CODES = [f"{letter}1{index}.{index}" for index, letter in enumerate("ABCDEFGHIJ")]
# The first day of a reused code's second concept, and dates on both sides of it.
REUSE_DATE, DATES = "2016-01-01", ("2010-05-06", "2015-12-31", "2016-01-01", "2020-07-08")
NUMBERS, UNITS = ("7", "0.25", "-3"), {"mg": 91, "mL": 92}
LISTED_CONCEPTS = {"J19.9": 51}
EVENT_FIELDS = (
    *("table", "person_id", "source_value", "concept_id", "source_concept_id"),
    *("value_as_concept_id", "value_as_number", "value_as_string", "unit_concept_id"),
)


class SourceConcept(NamedTuple):
    concept_id: int
    target_ids: tuple[int, ...]
    value_ids: tuple[int, ...]


class Row(NamedTuple):
    person: str
    date: str
    code: str
    value: str
    unit: str


class RandomProject(LookupCliProject):
    """A project, and a model of its inputs: `concepts` by code, `concept_map`, and `dumps` of rows by name."""

    def __init__(self, directory, seed, **item_keys):
        super().__init__(directory)
        self.random, self.concepts, self.concept_map, self.dumps = random.Random(seed), {}, {}, {}
        self.default_table = self.random.choice(ROUTED_TABLES)
        self.release_vocabulary(CODES)
        self.edit_concept_map(code_count=3)
        events = make_events(
            make_lookup(vocabulary_id="ICD10", concept_map="map.csv"),
            default_table=self.default_table,
            field_mappings={"value_source_value": "value"},
            lookups={"unit_concept_id": make_lookup("unit", "UCUM")},
            value_mappings={
                "concept_id": {"source_field": "code", "values": LISTED_CONCEPTS},
                "route_concept_id": {"source_field": "person", "values": {"p1": 95}},
            },
        )
        self.blocks = {"events": events}
        self.configure_blocks(self.blocks, **item_keys)

    def release_vocabulary(self, codes=None):
        """Give `codes`, or else a random one, new concepts. A code may get none, or be reused."""
        for code in codes or [self.random.choice(CODES)]:
            first_id = 1000 + 2 * CODES.index(code)
            self.concepts[code] = [
                SourceConcept(first_id + offset, self._sample_ids(TARGET_IDS), self._sample_ids([81, 82], (0, 0, 1, 2)))
                for offset in range(self.random.choice((0, 1, 1, 1, 2)))
            ]
        athena = AthenaWriter()
        athena.add_defaults()
        athena.add_code("ICD10", "Z99.9")
        codes_by_unit = {concept_id: unit for unit, concept_id in UNITS.items()}
        for concept_id, domain in DOMAINS_BY_CONCEPT.items():
            athena.add_standard("UCUM", codes_by_unit.get(concept_id, str(concept_id)), domain, concept_id=concept_id)
        for code, concepts in self.concepts.items():
            periods = [{"end": "20151231"}, {"start": "20160101"}] if len(concepts) == 2 else [{}]
            for (concept_id, target_ids, value_ids), period in zip(concepts, periods, strict=False):
                values = value_ids if target_ids else ()
                athena.add_code("ICD10", code, concept_id=concept_id, maps_to=target_ids, values=values, **period)
        athena.write(self.directory / "athena", version=f"v5.0 {self.random.random()}")

    def edit_concept_map(self, code_count=1):
        """Add, change or remove the rows of random codes."""
        for code in self.random.sample(CODES, code_count):
            self.concept_map[code] = self._sample_ids(TARGET_IDS)
        rows = (f"{code},{concept_id}\n" for code, ids in self.concept_map.items() for concept_id in ids)
        self.write("map.csv", "".join(["source_code,target_concept_id\nZ99.9,11\n", *rows]))

    def add_dump(self, row_count=8, code_count=4):
        """Write a dump that has only some of the codes."""
        choose, name = self.random.choice, f"d{len(self.dumps) + 1}"
        codes = [*self.random.sample(CODES, code_count), "other", ""]
        spellings = (str, str, str.lower, lambda code: code.replace(".", ""))
        self.dumps[name] = [
            Row(
                choose(("p1", "p2")),
                # The hour keeps the dumps' rows distinct.
                f"{choose(DATES)} {len(self.dumps):02}:00",
                choose(spellings)(choose(codes)),
                choose((*NUMBERS, "high", "3 days ago", "")),
                choose((*UNITS, "stone", "")),
            )
            for _ in range(row_count)
        ]
        lines = (",".join((row.person, *row)) + "\n" for row in self.dumps[name])
        self.write_dump(name, codes="".join(["id,person,date,code,value,unit\n", *lines]))

    def _sample_ids(self, ids, counts=(0, 1, 1, 1, 2, 3)):
        return tuple(sorted(self.random.sample(ids, self.random.choice(counts))))

    def resolve_code(self, text):
        """Return what the code means before `REUSE_DATE` and from then on: a source concept and its targets."""
        code = next((code for code in CODES if code.replace(".", "") == text.upper().replace(".", "")), None)
        concepts = self.concepts.get(code) or [SourceConcept(0, (), ())]
        local_ids = (LISTED_CONCEPTS[text],) if text in LISTED_CONCEPTS else self.concept_map.get(code)
        results = []
        for concept_id, target_ids, value_ids in (concepts[0], concepts[-1]):
            pairs = [(target_id, value_id) for target_id in target_ids for value_id in value_ids or [""]]
            results.append((concept_id, [(target_id, "") for target_id in local_ids or ()] or pairs or [(0, "")]))
        return results

    def map_row(self, row):
        """Return the distinct events of `row`, with `EVENT_FIELDS`."""
        source_id, pairs = self.resolve_code(row.code)[row.date >= REUSE_DATE] if row.code else (0, [])
        events = set()
        for concept_id, value_id in pairs:
            table = TABLES_BY_CONCEPT.get(concept_id, "observation") if concept_id else self.default_table
            has_value = table in ("measurement", "observation")
            has_unit = has_value or table in ("device_exposure", "specimen")
            event = (
                *(table, row.person, row.code, concept_id, "" if table == "specimen" else source_id),
                value_id if has_value else "",
                row.value if has_value and row.value in NUMBERS else "",
                row.value if table == "observation" and row.value not in NUMBERS else "",
                UNITS.get(row.unit, 0) if has_unit and row.unit else "",
            )
            events.add(tuple(map(str, event)))
        return events

    def assert_matches_naive_mapper(self):
        events, unmapped_counts = [], Counter()
        rows = [row for rows in self.dumps.values() for row in rows]
        for row in rows:
            events += (row_events := self.map_row(row))
            unmapped_counts[row.code] += any(event[EVENT_FIELDS.index("concept_id")] == "0" for event in row_events)
            unmapped_counts[row.unit] += any(event[-1] == "0" for event in row_events)
            # The route lists only p1.
            unmapped_counts[row.person] += row.person == "p2"
        assert self.read_events(*EVENT_FIELDS) == sorted(events)
        assert self.read_unmapped() == sorted((value, str(count)) for value, count in (+unmapped_counts).items())
        assert self.sum_summary("rows_unmatched") == sum(not row.code for row in rows)

    def resolve_dump_codes(self):
        return {name: [self.resolve_code(row.code) for row in rows] for name, rows in self.dumps.items()}

    def discard_state_and_output(self):
        shutil.rmtree(self.directory / ".carrot")
        shutil.rmtree(self.output)


def list_codes_files(project):
    """Return the names of the stored lists of codes, which are digests of their content."""
    return sorted(path.name for path in (project.directory / ".carrot").rglob(f"*{FileSuffix.CODES}"))


def read_content(project):
    tables = {table: count_records(project.read_records(table)) for table in (*ROUTED_TABLES, "observation_period")}
    return tables | {name: project.read_report(name) for name in ("summary", "unmapped", "rejects", "warnings")}


@pytest.mark.parametrize("seed", range(6))
def test_events_random_inputs_match_naive_mapper(tmp_path, seed):
    project = RandomProject(tmp_path, seed, number_of_rows_per_chunk=[None, 60][seed % 2])
    project.add_dump(row_count=200, code_count=len(CODES))
    project.run()
    project.assert_matches_naive_mapper()


@pytest.mark.parametrize("seed", range(3))
def test_random_changes_map_only_affected_files_and_match_fresh_run(tmp_path, monkeypatch, seed):
    mapped_dumps = []

    def record_and_map_file(path, *arguments):
        mapped_dumps.append(path.parent.name)
        return file_mapper.map_file(path, *arguments)

    project = RandomProject(tmp_path / "incremental", seed)
    project.add_dump()
    project.add_dump()
    project.run()
    monkeypatch.setattr(ingestor, "map_file", record_and_map_file)
    changes = [project.add_dump, *[project.release_vocabulary, project.edit_concept_map] * 3]
    for change in project.random.sample(changes, len(changes)):
        old_results = project.resolve_dump_codes()
        change()
        mapped_dumps.clear()
        project.run()
        new_results = project.resolve_dump_codes()
        assert sorted(mapped_dumps) == [name for name in new_results if new_results[name] != old_results.get(name)]
        project.assert_matches_naive_mapper()
    content = read_content(project)
    project.discard_state_and_output()
    project.run()
    assert read_content(project) == content


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with run_dask_cluster(tmp_path_factory.mktemp("cluster")) as processes:
        processes.add_workers(2)
        yield processes


@pytest.mark.parametrize("mode", ["chunks", "processes", "cluster"])
def test_events_output_bytes_do_not_depend_on_how_work_is_split(request, tmp_path, monkeypatch, mode):
    project = RandomProject(tmp_path, seed=7)
    project.add_dump(row_count=40, code_count=len(CODES))
    project.add_dump()
    project.run()
    expected = project.read_output_files()
    expected_codes = list_codes_files(project)
    project.discard_state_and_output()
    options = []
    if mode == "chunks":
        project.configure_blocks(project.blocks, number_of_rows_per_chunk=2)
    elif mode == "processes":
        monkeypatch.setattr(ingestor, "MIN_FILES_FOR_PROCESSES", 2)
        monkeypatch.setattr(file_mapper, "get_worker_count", lambda: 2)
        # A file that fails in a worker would be mapped again in this process.
        monkeypatch.delattr(ingestor, "map_file")
    else:
        monkeypatch.setattr("carrot.extract.readers.table.MIN_RANGE_BYTES", 100)
        options = ["--cluster", request.getfixturevalue("cluster").address]
    project.run(*options)
    assert project.read_output_files() == expected
    assert list_codes_files(project) == expected_codes != []
