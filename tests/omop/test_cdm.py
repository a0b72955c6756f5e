"""The bundled CDM table definitions."""

import csv
import re

import pytest

from carrot.omop import cdm

DATA_TYPE_BY_SQL_TYPE = {"varchar": "text", "bigint": "integer"}
CDM_VERSIONS = ["5.3", "5.4", "5.5"]
TRUE_VALUES = ("Yes", "true")


@pytest.mark.parametrize("version", CDM_VERSIONS)
def test_get_tables_matches_official_specification(shared_data, version):
    path = shared_data / f"omop-spec/OMOP_CDMv{version}_Field_Level.csv"
    expected = {}
    with path.open(encoding="latin-1", newline="") as file:
        for row in csv.DictReader(file):
            sql_type, max_length = re.match(r"(\w+)(?:\((\d+)\))?", row["cdmDatatype"].lower()).groups()
            expected.setdefault(row["cdmTableName"].lower(), []).append(
                (
                    row["cdmFieldName"].strip('"').lower(),
                    DATA_TYPE_BY_SQL_TYPE.get(sql_type, sql_type),
                    max_length and int(max_length),
                    # 5.5 lists the primary key `vocabulary.vocabulary_id` as optional, but a key cannot be null.
                    row["isRequired"] in TRUE_VALUES or row["isPrimaryKey"] in TRUE_VALUES,
                    row["isPrimaryKey"] in TRUE_VALUES,
                )
            )
    actual = {
        name: [
            (field.name, field.data_type, field.max_length, field.is_required, field.name == table.primary_key)
            for field in table.fields.values()
        ]
        for name, table in cdm.get_tables(version).items()
    }
    assert actual == expected


@pytest.mark.parametrize(("table_name", "concept_field"), cdm.MAIN_CONCEPT_FIELDS.items())
def test_mappable_table_has_concept_and_fields_of_its_class(table_name, concept_field):
    table = cdm.get_tables("5.4")[table_name]
    has_person = table_name not in (*cdm.SHARED_TABLES, *cdm.DEPENDENT_TABLES)
    assert ("person_id" in table.fields) == has_person
    assert concept_field is None or concept_field in table.fields
    assert table_name == "person" or not has_person or table.fields[table.start_date_field].is_required


@pytest.mark.parametrize("table_name", cdm.EVENT_TABLES)
@pytest.mark.parametrize("role", ["start_date_field", "end_date_field", "end_fields", "type_concept_field"])
def test_event_table_new_fields_of_5_5_keep_field_roles(table_name, role):
    assert getattr(cdm.get_tables("5.5")[table_name], role) == getattr(cdm.get_tables("5.4")[table_name], role)
