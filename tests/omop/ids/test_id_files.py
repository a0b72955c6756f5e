"""Parsing and validation of `indexing_conf` and `person_id_map` files."""

import pytest

from carrot.config.omop import OutputOptions
from carrot.errors import ConfigError
from carrot.omop.ids.configured_ids import load_first_ids
from tests.support.rules import write_clinic


def parse_first_ids(project, name, text):
    return load_first_ids(OutputOptions(indexing_conf=project.write(name, text)))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("ids.csv", "person;300\nmeasurement;40\n"),
        ("ids.tsv", "person\t300\nmeasurement\t40\n"),
        ("ids.csv", '"person","300",\n  \nmeasurement,40.0,\n,,\n'),
        ("ids.json", '{"person": 300.0, "measurement": "40"}'),
    ],
)
def test_load_first_ids_accepts_format_variants(project, name, text):
    assert parse_first_ids(project, name, text) == {"person": 300, "measurement": 40}


@pytest.mark.parametrize(
    ("name", "text", "message_pattern"),
    [
        ("ids.csv", "", "lines like `person,1000`"),
        ("ids.csv", 'person,"1,000"\n', "lines like `person,1000`"),
        ("ids.csv", "person;1.000\n", "a whole number"),
        ("ids.csv", "person,1\nperson,2\n", "person appears twice"),
        ("ids.json", '{"person": 1, "person": 2}', "person appears twice"),
        ("ids.json", "[1]", "JSON like"),
        ("ids.json", '{\n"person": 1\n"death": 2}', "ids.json, line 3: "),
        ("ids.csv", "person,1\n\nmeasurement,1 000\n", "ids.csv, line 3: .* thousands"),
        ("ids.csv", "person,1\nmeasurement,NA\n", "ids.csv, line 2: give measurement"),
    ],
)
def test_load_first_ids_rejects_ambiguous_file(project, name, text, message_pattern):
    with pytest.raises(ConfigError, match=message_pattern):
        parse_first_ids(project, name, text)


def test_person_id_map_without_rows_is_config_error(project):
    write_clinic(project, person_id_map="old.tsv").write("old.tsv", "SOURCE_SUBJECT\tTARGET_SUBJECT\n")
    assert "old.tsv lists no ids" in project.run(status=2).stderr
    assert not project.output.exists()


def test_person_id_map_bad_integer_names_target_column(project):
    write_clinic(project, person_id_map="old.tsv")
    project.write("old.tsv", "SOURCE_SUBJECT\tTARGET_SUBJECT\np1\tNA\n")
    assert "row 2: TARGET_SUBJECT is not a whole number" in project.run(status=2).stderr


@pytest.mark.parametrize(("row", "column"), [("4.85777E+09\t1", "SOURCE_SUBJECT"), ("p1\t1e+05", "TARGET_SUBJECT")])
def test_person_id_map_rounded_id_fails(project, row, column):
    write_clinic(project, person_id_map="old.tsv")
    project.write("old.tsv", f"SOURCE_SUBJECT\tTARGET_SUBJECT\n{row}\n")
    message = project.run(status=2).stderr
    assert f"row 2, column '{column}': the id is in scientific notation" in message
