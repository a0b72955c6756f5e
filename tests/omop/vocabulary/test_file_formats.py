"""Vocabulary files that were re-exported by a database, R or pandas."""

import pytest

from carrot.errors import InputError
from carrot.omop import cdm
from carrot.omop.vocabulary.index import read_typed_batches
from tests.support.rules import write_clinic
from tests.support.vocabulary import write_vocabulary


def read_value(project, table, field, text):
    path = project.write(f"{table}.csv", f"position\t{field}\n1\t{text}\n")
    [batch] = read_typed_batches(path, [cdm.get_tables("5.4")[table].fields[field]])
    return batch.arrays[field][0].as_py()


@pytest.mark.parametrize(
    ("table", "field", "text", "expected"),
    [
        ("concept", "invalid_reason", "NULL", None),
        ("concept", "invalid_reason", "\\N", None),
        ("concept", "standard_concept", "NA", None),
        ("concept", "standard_concept", " S", "S"),
        ("concept", "domain_id", " Drug ", "Drug"),
        ("concept", "concept_code", "NA", "NA"),
        ("concept", "concept_code", "é" * 50, "é" * 50),
        ("concept", "concept_name", "NULL", "NULL"),
        ("concept", "concept_name", "é" * 256, "é" * 255),
        ("drug_strength", "amount_unit_concept_id", "8576.0", 8576),
        ("drug_strength", "amount_value", "NaN", None),
        ("drug_strength", "box_size", "NA", None),
        ("drug_strength", "amount_value", "\\N", None),
    ],
    ids=lambda value: str(value)[:20],
)
def test_read_typed_batches_exported_value_is_normalized(project, table, field, text, expected):
    assert read_value(project, table, field, text) == expected


@pytest.mark.parametrize(
    ("field", "text", "message"),
    [
        ("concept_code", "1" * 51, "maximum length of 50"),
        ("vocabulary_id", "V" * 21, "maximum length of 20"),
        ("invalid_reason", "Valid", "maximum length of 1"),
        ("concept_id", "1.5", "not a valid integer"),
        ("concept_id", "NULL", "not a valid integer"),
    ],
)
def test_read_typed_batches_invalid_value_names_row_and_column(project, field, text, message):
    with pytest.raises(InputError, match=f"row 2, column '{field}': .*{message}"):
        read_value(project, "concept", field, text)


def test_read_typed_batches_ambiguous_date_is_rejected(project):
    with pytest.raises(InputError, match="'valid_start_date': its dates could be day first"):
        read_value(project, "concept", "valid_start_date", "2/3/2010")


def test_vocabulary_null_invalid_reason_keeps_concepts_standard(project):
    write_vocabulary(write_clinic(project, vocabulary="athena"))
    path = project.directory / "athena/CONCEPT.csv"
    path.write_text(path.read_text().replace("\t\n", "\tNULL\n"))
    project.run()
    assert project.read_report("concepts") == []
