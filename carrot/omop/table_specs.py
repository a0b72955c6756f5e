"""The columns, keys and indexes of every table in an OMOP output: the CDM's tables, and carrot's id tables."""

from functools import cache

from carrot.load.table_spec import ColumnSpec, TableSpec
from carrot.omop import cdm

PERSON_IDS_TABLE = "person_ids"
SOURCE_ID_COLUMN, TARGET_ID_COLUMN = "SOURCE_SUBJECT", "TARGET_SUBJECT"
PERSON_ID_COLUMNS = [
    ColumnSpec(SOURCE_ID_COLUMN, "text", is_required=True),
    ColumnSpec(TARGET_ID_COLUMN, "integer", is_required=True),
]
PERSON_IDS_SPEC = TableSpec(
    PERSON_IDS_TABLE, PERSON_ID_COLUMNS, TARGET_ID_COLUMN, is_private=True, source_id_column=SOURCE_ID_COLUMN
)
# Athena's tables, each before the tables that refer to it, with the columns that are indexed for OHDSI's tools.
VOCABULARY_TABLES = {
    "vocabulary": (),
    "domain": (),
    "concept_class": (),
    "relationship": (),
    "concept": ("concept_code", "vocabulary_id", "domain_id", "concept_class_id"),
    "concept_relationship": ("concept_id_1", "concept_id_2", "relationship_id"),
    "concept_synonym": ("concept_id",),
    "concept_ancestor": ("ancestor_concept_id", "descendant_concept_id"),
    "drug_strength": ("drug_concept_id", "ingredient_concept_id"),
    "pack_content": ("pack_concept_id", "drug_concept_id"),
    "concept_metadata": ("concept_id",),
    "concept_relationship_metadata": ("concept_id_1", "concept_id_2"),
}
RECORD_KEY_COLUMN = "record_key"
LINK_TABLE = "fact_relationship"
# The tables whose records can have a key.
KEYED_TABLES = tuple(name for name in cdm.RECORD_TABLES if name != LINK_TABLE)
EXCLUDED_IDS_SPEC = TableSpec(
    "excluded_ids",
    [
        ColumnSpec("entry_id", "integer", is_required=True),
        ColumnSpec("salt", "text", is_required=True),
        ColumnSpec("hash", "text", is_required=True),
    ],
    "entry_id",
    is_private=True,
    is_optional=True,
)
# The concept field to index, for the tables in which that is not `main_concept_field`.
INDEXED_CONCEPTS = {
    "person": "gender_concept_id",
    "death": None,
    "note_nlp": None,
    "condition_era": "condition_concept_id",
    "drug_era": "drug_concept_id",
}


@cache
def get_table_specs(cdm_version: str) -> dict[str, TableSpec]:
    """Return the specs by table name. Each table precedes the tables that refer to it."""
    tables = cdm.get_tables(cdm_version)
    names = dict.fromkeys((*VOCABULARY_TABLES, *cdm.SHARED_TABLES, *tables))
    specs = [PERSON_IDS_SPEC, *(_build_cdm_table_spec(tables[name]) for name in names if name in tables)]
    specs += [EXCLUDED_IDS_SPEC, *map(get_key_table_spec, KEYED_TABLES)]
    return {spec.name: spec for spec in specs}


def get_key_table_spec(table_name: str) -> TableSpec:
    """Return the spec of `<table_name>_ids`, which pairs the id of each record that has had a key with that key."""
    source_id_column = "" if table_name in cdm.SHARED_TABLES else "person_source_value"
    columns = [
        ColumnSpec(f"{table_name}_id", "integer", is_required=True),
        *(ColumnSpec(name, "text", is_required=True) for name in (source_id_column, RECORD_KEY_COLUMN) if name),
    ]
    return TableSpec(
        f"{table_name}_ids",
        columns,
        f"{table_name}_id",
        is_private=True,
        is_optional=True,
        source_id_column=source_id_column,
    )


def _build_cdm_table_spec(table: cdm.CdmTable) -> TableSpec:
    candidates = ("person_id", INDEXED_CONCEPTS.get(table.name, table.main_concept_field), "visit_occurrence_id")
    indexed_columns = tuple(name for name in candidates if name and name in table.fields and name != table.primary_key)
    return TableSpec(
        table.name,
        list(table.fields.values()),
        "person_id" if table.name == "death" else table.primary_key,
        bool(table.primary_key),
        VOCABULARY_TABLES.get(table.name, indexed_columns),
        is_reference=table.name in VOCABULARY_TABLES,
        is_link_table=table.name == LINK_TABLE,
    )
