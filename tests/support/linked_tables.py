"""A hospital whose dumps fill every table that has no `person_id`, and a reader that follows foreign keys."""

import json
import shutil
from collections import Counter
from functools import cache

from carrot.omop import cdm
from tests.support.vocabulary import AthenaWriter

HEADERS = {
    "people": "id,born,street,doctor",
    "sites": "site,name,street",
    "staff": "doctor,name,site",
    "stays": "id,stay,start,end,doctor,fee",
    "events": "id,time,code,stay,fee",
    "claims": "id,stay,amount",
    "notes": "id,date,note,text",
    "terms": "id,date,note,term,code,negated",
}
KEY_FILES = {"care_site": "sites", "provider": "staff", "visit_occurrence": "stays"}
TABLES = ("person", *cdm.RECORD_TABLES)
TABLES_BY_DOMAIN = {str(domain): table for table, domains in cdm.DOMAINS_BY_TABLE.items() for domain in domains}
TABLES_BY_DOMAIN["2100000001"] = "note_nlp"
EXCLUDE_PERSONS = {"file": "optouts.csv", "column": "id"}


def make_reference(table, column=None, by=None):
    """Return an entry of `references`."""
    return {key: value for key, value in {"table": table, "source_field": column, "by": by}.items() if value}


def make_sources():
    """Return the config's `sources` for all files of `HEADERS` except the notes and the terms."""
    return {
        "people.csv": {
            "person": {
                "field_mappings": {"person_id": "id", "birth_datetime": "born"},
                "references": {"provider_id": make_reference("provider", "doctor")},
            },
            "location": {"field_mappings": {"address_1": "street"}},
        },
        "sites.csv": {
            "care_site": {"record_key": {"source_field": "site"}, "field_mappings": {"care_site_name": "name"}},
            "location": {"field_mappings": {"address_1": "street"}},
        },
        "staff.csv": {
            "provider": {
                "record_key": {"source_field": "doctor"},
                "field_mappings": {"provider_name": "name"},
                "references": {"care_site_id": make_reference("care_site", "site")},
            }
        },
        "stays.csv": {
            "visit_occurrence": {
                "record_key": {"source_field": "stay"},
                "field_mappings": {
                    "person_id": "id",
                    "visit_start_datetime": "start",
                    "visit_end_datetime": "end",
                    "visit_source_value": "stay",
                },
                "references": {"provider_id": make_reference("provider", "doctor")},
            },
            "cost": {
                "field_mappings": {"total_cost": "fee"},
                "references": {"cost_event_id": make_reference("visit_occurrence", by="row")},
            },
        },
        "events.csv": {
            "events": {
                "field_mappings": {"person_id": "id", "start_datetime": "time"},
                "lookups": {"concept_id": {"source_field": "code", "vocabulary_id": "SNOMED"}},
                "references": {"visit_occurrence_id": make_reference("visit_occurrence", "stay", by="time")},
            },
            "cost": {
                "field_mappings": {"total_charge": "fee"},
                "references": {"cost_event_id": make_reference("events", by="row")},
            },
        },
        "claims.csv": {
            "cost": {
                "field_mappings": {"person_id": "id", "total_paid": "amount"},
                "references": {"cost_event_id": make_reference("visit_occurrence", "stay")},
            }
        },
    }


def make_nlp_rules():
    """Return the `cdm` of rules for the notes and the terms, as Carrot Mapper exports them with a `code_lookup`."""
    person, excluded = {"source_field": "id", "dest_field": "person_id"}, {"negated": ["yes"]}
    derived = {"person_id_mapping": person, "date_mapping": {"source_field": "date"}, "exclude_values": excluded}
    note = {
        "person_id_mapping": person,
        "date_mapping": {"source_field": "date", "dest_field": ["note_datetime"]},
        "record_key": {"source_field": "note"},
        "field_mappings": {"note_text": "text"},
        "constant_mappings": {},
    }
    term = {
        "concept_mappings": {},
        "date_mapping": {"source_field": "date", "dest_field": ["nlp_datetime"]},
        "code_lookup": {"source_field": "code", "vocabulary_id": "SNOMED", "derived_records": derived},
        "references": {"note_id": make_reference("note", "note")},
        "field_mappings": {"lexical_variant": "term"},
        "constant_mappings": {},
        "exclusion_flags": {"term_exists": {"exclude_values": excluded, "included": "Y", "excluded": "N"}},
    }
    return {"note": {"notes.csv": note}, "note_nlp": {"terms.csv": term}}


def configure_hospital(project, file_stems=HEADERS, sources=None, rules=None, **item_keys):
    """Write the config, the rules and the vocabulary for the files `file_stems`, without references to other files.

    The code C is the condition 11, P is the procedure 12, CP is both, and U is a unit.
    """
    if not (project.directory / "athena").exists():
        athena = AthenaWriter()
        athena.add_defaults()
        athena.add_standard("SNOMED", "C", "Condition", concept_id=11)
        athena.add_standard("SNOMED", "P", "Procedure", concept_id=12)
        athena.add_standard("SNOMED", "U", "Unit", concept_id=13)
        athena.add_code("SNOMED", "CP", maps_to=[11, 12], concept_id=14)
        athena.write(project.directory / "athena")
    project.write_rules(rules or (make_nlp_rules() if "terms" in file_stems else {}))
    sources = {name: node for name, node in (sources or make_sources()).items() if name[:-4] in file_stems}
    for block in (block for blocks in sources.values() for block in blocks.values() if "references" in block):
        references = block["references"]
        for field, reference in list(references.items()):
            if "source_field" in reference and KEY_FILES.get(reference["table"], "people") not in file_stems:
                del references[field]
    project.configure(**{"sources": sources, "vocabulary": "athena"} | item_keys)


def write_rows(project, dump, **rows_by_file):
    """Write the given files of `dump`. Each argument has the rows below the file's header."""
    project.write_dump(dump, **{stem: "\n".join([HEADERS[stem], *rows, ""]) for stem, rows in rows_by_file.items()})


def delete_state_and_dumps(project, *dumps):
    """Delete the state directory, and the directories of `dumps`."""
    for name in (".carrot", *(f"dumps/{dump}" for dump in dumps)):
        shutil.rmtree(project.directory / name)


def read_linked_records(project):
    """Return the records by table, without ids or empty fields. A foreign key becomes the record that it refers to.

    Asserts that ids are unique, that every foreign key finds its record, and that it stays within one person.
    """
    source_ids = {row["TARGET_SUBJECT"]: row["SOURCE_SUBJECT"] for row in project.read_table("person_ids")}
    rows_by_id = {}
    for table in TABLES:
        rows = project.read_table(table)
        rows_by_id[table] = {row.get(f"{table}_id", index): row for index, row in enumerate(rows)}
        assert len(rows_by_id[table]) == len(rows), table

    @cache
    def read_record(table, record_id):
        assert record_id in rows_by_id[table], f"no {table} has the id {record_id}"
        row = rows_by_id[table][record_id]
        record = {field: value for field, value in row.items() if value and field != f"{table}_id"}
        for field in record:
            target = TABLES_BY_DOMAIN[row[cdm.DOMAIN_FIELDS[field]]] if field in cdm.DOMAIN_FIELDS else field[:-3]
            if target in TABLES:
                record[field] = read_record(target, row[field])
        if "person_id" in row:
            record["person_id"] = source_ids[row["person_id"]]
        linked_persons = {value.get("person_id") for value in record.values() if isinstance(value, dict)}
        assert len({record.get("person_id"), *linked_persons} - {None}) <= 1
        return record

    return {table: [read_record(table, record_id) for record_id in rows_by_id[table]] for table in TABLES}


def count_content(project):
    """Return the multiset of all tables' linked records."""
    records_by_table = read_linked_records(project).items()
    return Counter((table, json.dumps(record)) for table, records in records_by_table for record in records)


def read_paths(project, table, *paths):
    """Return sorted tuples of the values at `paths`, such as `location_id.city`, or plain values for one path."""

    def get_value(record, path):
        for field in path.split("."):
            record = record and record.get(field, "")
        return record

    rows = [tuple(get_value(record, path) for path in paths) for record in read_linked_records(project)[table]]
    return sorted(row if len(paths) > 1 else row[0] for row in rows)
