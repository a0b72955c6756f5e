"""A message about a key under `sources` gives the config file and line number."""

import duckdb
import pytest

from tests.support.rules import make_clinic_rules, make_v2_values, write_clinic
from tests.support.vocabulary import CONCEPTS, write_vocabulary

CONFIG = """\
transform:
  data:
    input: dumps
    rules: rules.json
    output: omop
    vocabulary: athena
    sources:
      events.csv:
        condition_occurrence:
          field_mappings:
            stop_reason: code
"""
# Lines to append to `CONFIG`, with the invalid line marked `# fault`, and a substring of the expected message.
CONCEPT_FAULTS = [
    ("constant_mappings:\n  condition_status_concept_id: 777 # fault", "777"),
    (
        "value_mappings:\n  condition_source_concept_id:\n    source_field: code\n    values:\n"
        "      A: 13\n      B: 778 # fault",
        "778",
    ),
]
OTHER_FAULTS = [
    ("  condition_status_source_value: state # fault", "has no column 'state'"),
    ("record_key:\n  source_field: serial # fault", "has no column 'serial'"),
    (
        "references:\n  visit_occurrence_id:\n    source_field: code\n    table: visit_occurrence # fault",
        "which nothing maps",
    ),
    ("constant_mappings:\n  provider_id: none # fault", "takes a whole number"),
]


def write_config(project, config):
    """Write the project, and return the location of the line marked `# fault`."""
    write_vocabulary(project)
    project.write("config.yml", config)
    return f"config.yml:{config[: config.index('# fault')].count('\n') + 1}"


def extend_config(lines):
    return CONFIG + "".join(f"{' ' * 10}{line}\n" for line in lines.splitlines())


def find_message(result, message_part):
    [message] = [line for line in result.output.splitlines() if message_part in line]
    assert "rules.json" not in message
    return message


@pytest.mark.parametrize(("lines", "message_part"), CONCEPT_FAULTS + OTHER_FAULTS)
def test_validate_fault_under_sources_gives_config_line(project, lines, message_part):
    location = write_config(write_clinic(project), extend_config(lines))
    assert location in find_message(project.run("validate", status=None), message_part)


@pytest.mark.parametrize(("lines", "message_part"), OTHER_FAULTS)
def test_run_fault_under_sources_gives_config_line(project, lines, message_part):
    location = write_config(write_clinic(project), extend_config(lines))
    assert location in find_message(project.run(status=None), message_part)


@pytest.mark.parametrize(("lines", "concept_id"), CONCEPT_FAULTS)
def test_concepts_report_mixed_origins_gives_each_location(project, lines, concept_id):
    location = write_config(write_clinic(project, codes={"A": 11, "B": 999}), extend_config(lines))
    assert location in project.run().stderr
    assert {row["concept_id"]: row["location"] for row in project.read_report("concepts")} == {
        "999": "rules.json",
        concept_id: location,
    }


def test_validate_moved_line_gives_new_location(project):
    config = extend_config(CONCEPT_FAULTS[0][0])
    write_config(write_clinic(project), config)
    project.run("validate", status=1)
    location = write_config(project, "# A comment\n" + config)
    assert location in find_message(project.run("validate", status=1), "777")


def test_validate_unknown_default_type_names_option(project):
    write_clinic(project, vocabulary="athena")
    write_vocabulary(project, {key: value for key, value in CONCEPTS.items() if key != 32817})
    assert "`type_concept_id`" in find_message(project.run("validate", status=1), "32817")


def test_run_missing_file_under_sources_gives_config_line(project):
    lines = "      stays.csv: # fault\n        visit_occurrence:\n"
    lines += "          field_mappings: {person_id: id, visit_start_date: day}\n"
    location = write_config(write_clinic(project), CONFIG + lines)
    assert location in find_message(project.run(), "has no stays.csv")


def test_run_copied_record_id_under_sources_gives_config_line(project):
    lines = "            visit_occurrence_id: code # fault\n        visit_occurrence:\n"
    lines += "          field_mappings: {visit_start_date: date}\n"
    location = write_config(write_clinic(project), CONFIG + lines)
    assert location in find_message(project.run(status=2), "would refer to the wrong record")


def test_run_record_key_of_two_dates_gives_config_line(project):
    rules = make_clinic_rules()
    rule = rules["condition_occurrence"]["events.csv"]
    rules["condition_occurrence"]["EVENTS"] = rule | {
        "date_mapping": rule["date_mapping"] | {"source_field": "onset"},
        "concept_mappings": {"kind": make_v2_values("condition", {"A": 12})},
    }
    location = write_config(write_clinic(project), extend_config("record_key: {source_field: id} # fault"))
    project.write_rules(rules)
    assert location in find_message(project.run(status=2), "names one record")


def test_validate_missing_database_column_gives_config_line(project):
    with duckdb.connect(project.directory / "ehr.duckdb") as database:
        database.execute("CREATE TABLE events (id TEXT, date DATE, code TEXT)")
    config = extend_config(OTHER_FAULTS[0][0]).replace("dumps", "{database: ehr.duckdb}")
    location = write_config(write_clinic(project), config)
    assert location in find_message(project.run("validate", status=1), "has no column 'state'")


@pytest.mark.parametrize("command", [(), ("validate",)])
def test_run_and_validate_wrong_reader_option_gives_config_line(project, command):
    write_clinic(project).write("dumps/d1/events.csv", "id,date,code\np1,2020-01-03,é\n")
    location = write_config(project, CONFIG + "        reader: {encoding: ascii} # fault\n")
    assert location in find_message(project.run(*command, status=1), "`encoding`")


def test_run_overlapping_file_patterns_gives_config_line(project):
    lines = "        files: '*.csv'\n      people.csv: # fault\n        files: 'p*.csv'\n"
    location = write_config(write_clinic(project), CONFIG + lines)
    project.write("dumps/d1/part2.csv", "id,date,code\n")
    assert location in find_message(project.run(status=1), "matches `files` of both")
