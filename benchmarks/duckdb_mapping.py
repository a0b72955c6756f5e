"""A baseline that maps the hospital dump to the same tables and columns as carrot, in plain DuckDB SQL.

It does no validation, writes no reports or derived tables, and does not call fsync.
"""

from collections import defaultdict
from pathlib import Path

from benchmarks.hospital import ColumnMapping, DumpSpec, list_mappings
from carrot.omop import cdm

CREATE_PEOPLE_SQL = """
CREATE TABLE people AS
SELECT row_number() OVER ()::INTEGER AS person_id, * FROM read_csv('dump/patients.csv');
"""


def build_mapping_sql(spec: DumpSpec, directory: Path) -> str:
    mappings_by_table = defaultdict(list)
    for mapping in list_mappings(spec):
        mappings_by_table[mapping.table].append(mapping)
    statements = [
        "SET preserve_insertion_order = false;",
        CREATE_PEOPLE_SQL,
        _build_person_sql(mappings_by_table.pop("person")),
    ]
    statements += [_build_event_sql(table, mappings, directory) for table, mappings in mappings_by_table.items()]
    ids_query = "SELECT patient_id AS SOURCE_SUBJECT, person_id AS TARGET_SUBJECT FROM people"
    return "\n".join([*statements, f"COPY ({ids_query}) TO 'duckdb/person_ids.tsv' (DELIMITER '\t');"])


def _build_copy_sql(table: str, fields: dict[str, str], source: str) -> str:
    columns = ", ".join(f"{fields.get(name, 'NULL')} AS {name}" for name in cdm.get_tables("5.4")[table].fields)
    return f"COPY (SELECT {columns} FROM {source}) TO 'duckdb/{table}.tsv' (DELIMITER '\t');"


def _build_person_sql(mappings: list[ColumnMapping]) -> str:
    fields = {
        "person_id": "person_id",
        "birth_datetime": "birth_date::TIMESTAMP",
        "ethnicity_concept_id": "0",
        **{f"{part}_of_birth": f"{part}(birth_date)" for part in ("year", "month", "day")},
    }
    for mapping in mappings:
        assert isinstance(mapping.concepts, dict)
        cases = " ".join(f"WHEN '{value}' THEN {concept_id}" for value, concept_id in mapping.concepts.items())
        concept = f"CASE {mapping.column} {cases} END"
        fields[f"{mapping.prefix}_concept_id"] = f"coalesce({concept}, 0)"
        fields[f"{mapping.prefix}_source_concept_id"] = concept
        fields[f"{mapping.prefix}_source_value"] = mapping.column
    return _build_copy_sql("person", fields, "people")


def _build_event_sql(table: str, mappings: list[ColumnMapping], directory: Path) -> str:
    first_mapping, schema = mappings[0], cdm.get_tables("5.4")[table]
    joined_rows = f"(FROM read_csv('dump/{first_mapping.source}.csv') JOIN people USING (patient_id))"
    if isinstance(first_mapping.concepts, dict) and len(mappings) == 1:
        lines = [f"{value},{concept}\n" for value, concept in first_mapping.concepts.items()]
        (directory / f"{table}.csv").write_text("".join(["code,concept\n", *lines]))
        source = f"(SELECT *, code AS cell FROM {joined_rows} JOIN '{table}.csv' USING (code))"
    else:
        columns = ", ".join(mapping.column for mapping in mappings)
        concepts = [
            mapping.concepts if isinstance(mapping.concepts, int) else mapping.concepts["Y"] for mapping in mappings
        ]
        row_filter = "cell IS NOT NULL" if isinstance(first_mapping.concepts, int) else "cell = 'Y'"
        source = (
            f"(SELECT person_id, time, unnest([{columns}]) AS cell, unnest({concepts}) AS concept "
            f"FROM {joined_rows}) WHERE {row_filter}"
        )
    fields = {
        str(schema.primary_key): "row_number() OVER ()",
        "person_id": "person_id",
        str(schema.type_concept_field): "32817",
        f"{first_mapping.prefix}_concept_id": "concept",
        f"{first_mapping.prefix}_source_concept_id": "concept",
        **dict.fromkeys((f"{first_mapping.prefix}_source_value", *first_mapping.copy_fields), "cell"),
        **dict.fromkeys(first_mapping.date_fields, "time"),
        **{name.removesuffix("time"): "time::DATE" for name in first_mapping.date_fields},
    }
    return _build_copy_sql(table, fields, source)
