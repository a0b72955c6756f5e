"""Invalid `lookups` and `events`: each error is reported once, with its line in the config."""

import re

import pytest

from tests.support.lookup_project import make_events, make_lookup, make_rows

CONFIG = """\
transform:
  data:
    input: dumps
    output: omop
    vocabulary: athena
    sources:
      people.csv:
        person:
          field_mappings: {person_id: id, birth_datetime: born}
          lookups: {gender_concept_id: {source_field: sex, vocabulary_id: Local}}
      codes.csv:
        events:
"""
FIELDS = "field_mappings: {person_id: id, start_date: date}"
LOOKUP = "lookups: {concept_id: {source_field: code, vocabulary_id: Local}}"


def run_events(project, lines, *command, status=2):
    """Run with `lines` under `events`. Return each message's index in `lines`, and its text."""
    project.write_dump("d1", codes=make_rows("drug"))
    project.write("config.yml", CONFIG + "".join(f"          {line}\n" for line in lines))
    messages = re.findall(r"config\.yml:(\d+)(.*)", project.run(*command, status=status).output)
    return [(int(line_number) - CONFIG.count("\n") - 1, text) for line_number, text in messages]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("default_table: conditions", "events cannot go to 'conditions'"),
        ("default_table: visit_occurrence", "Give visit_occurrence its own block"),
        ("constant_mappings: {drug_concept_id: 11}", "calls the main concept of every table `concept_id`"),
        ("default_tabel: observation", "Did you mean 'default_table'?"),
        ("constant_mappings: {type_concept: 1}", "Did you mean 'type_concept_id'?"),
        ("constant_mappings: {type_concept_id: chart}", ": type_concept_id takes a whole number"),
        ("constant_mappings: {concept_id: 11}", "a row's code gives its concept"),
        ("constant_mappings: [quantity]", "must be an object"),
        ("references: {visit_occurrence_id: {table: visits}}", "no record of 'visits'"),
    ],
)
def test_events_invalid_key_is_reported_once_with_its_line(project, line, message):
    [(index, text)] = run_events(project, [FIELDS, LOOKUP, line])
    assert index == 2 and message in text


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("concept_id: {source_field: code}", "has nothing to look codes up in"),
        ("concept_id: {vocabulary_id: Local}", "'source_field' is missing"),
        ("concept_id: {source_field: code, vocabulary: Local}", "Did you mean 'vocabulary_id'?"),
        ("concept_id: {source_field: code, vocabulary_id: {source_field: code}}", "'values' is missing"),
        ("concept_id: {source_field: code, vocabulary_id: [Local, ICD10CMM]}", "Did you mean 'ICD10CM'?"),
        ("concept_id: {source_field: code, concept_map: missing.csv}", "missing.csv is not a file"),
        ("concept_id: {source_field: [code, date], vocabulary_id: Local}", "Combine several with `sql`"),
        ("concept_id: Local", 'must be an object, as in {"source_field": ...}'),
    ],
)
def test_lookup_invalid_entry_is_reported_once_with_its_line(project, entry, message):
    [(index, text)] = run_events(project, [FIELDS, "lookups:", f"  {entry}"])
    assert index == 2 and message in text


@pytest.mark.parametrize(
    ("lines", "expected_index", "message"),
    [
        ([FIELDS], -1, "Add `concept_id` under `lookups`"),
        (["field_mappings: {person_id: id}", LOOKUP], -1, "every event needs a date"),
        (["field_mappings: {start_date: date}", LOOKUP], -1, "must name its person_id"),
        (["[]"], -1, "must be an object"),
        ([FIELDS, 'value_mappings: {concept_id: {source_field: code, values: {"*": 1}}}'], 1, 'cannot list "*"'),
        ([FIELDS, LOOKUP, "value_mappings: {concept_id: {source_field: id, values: {a: 1}}}"], 1, "the same column"),
        ([FIELDS, LOOKUP.replace("}}", "}, source_concept_id: {}}")], 1, "only a standard concept field"),
        ([f"- {FIELDS}", f"  {LOOKUP}", f"- {FIELDS}", f"  {LOOKUP}", "  default_table: x"], 4, "cannot go to 'x'"),
    ],
)
def test_events_inconsistent_block_is_reported_once_with_its_line(project, lines, expected_index, message):
    [(index, text)] = run_events(project, lines)
    assert index == expected_index and message in text


def test_events_several_errors_are_reported_together(project):
    lines = ["default_table: x", "field_mappings: {person_id: id, begin_date: date}", "lookups: {concept_id: {}}"]
    assert sorted(index for index, _ in run_events(project, lines)) == [-1, 0, 1, 2]


def test_validate_invalid_concepts_in_events_are_reported_once_with_their_lines(project):
    lines = [
        f"- {FIELDS}",
        f"  {LOOKUP}",
        "  constant_mappings: {type_concept_id: 21}",
        "  value_mappings:",
        "    concept_id: {source_field: code, values: {a: 1001, b: 21}}",
        "    value_as_concept_id: {source_field: code, values: {a: 999}}",
    ]
    assert sorted(run_events(project, lines, "validate", status=None)) == [
        (
            2,
            ": codes.csv gives events.type_concept_id the concept 21, which is of the domain Drug, not Type Concept.",
        ),
        (4, ": codes.csv gives events.concept_id the concept 1001, which is not a valid standard concept."),
        (5, ": codes.csv gives events.value_as_concept_id the concept 999, which is not in the vocabulary."),
    ]


@pytest.mark.parametrize("command", [(), ("validate",)])
def test_lookup_missing_column_is_reported_with_its_line(project, command):
    lines = [FIELDS, LOOKUP.replace("code", "kode")]
    assert [index for index, _ in run_events(project, lines, *command, status=None)] == [1]


def test_lookup_without_vocabulary_is_config_error(project):
    log = project.map_codes(make_rows("drug"), status=2, vocabulary=None)
    assert log.count("`vocabulary_id` needs a vocabulary") == 1


@pytest.mark.parametrize(
    ("file", "line", "message"),
    [
        ("map.csv", "B,many\n", "map.csv, row 3"),
        ("athena/CONCEPT_RELATIONSHIP.csv", "1\t2\n", "CONCEPT_RELATIONSHIP.csv"),
        ("athena/CONCEPT.csv", "x\ta\tDrug\tLocal\tTest\t\tb\t19700101\t20991231\t\n", "CONCEPT.csv"),
    ],
)
def test_lookup_invalid_vocabulary_or_concept_map_changes_nothing(project, file, line, message):
    project.write("map.csv", "source_code,target_concept_id\nA,11\n")
    project.map_codes(make_rows("A", "drug"), {"events": make_events(make_lookup(concept_map="map.csv"))})
    output_files, content = project.stat_output_files(), (project.directory / file).read_text()
    project.write(file, content + line)
    project.write_dump("d2", codes=make_rows("device"))
    results = [project.run(status=None), project.run("validate", status=None)]
    assert all(result.exit_code and message in result.output for result in results)
    assert project.stat_output_files() == output_files
    project.write(file, content)
    assert "Source files to map: 1\n" in project.run().stderr
    assert project.read_events("concept_id") == [("11",), ("21",), ("41",)]
