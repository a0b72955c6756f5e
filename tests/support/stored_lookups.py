"""Writes the archive of a project with code lookups, source SQL and every linked table.

    python -m tests.support.stored_lookups ARCHIVE

It uses the checked-out release. The test suite never calls `main`.
"""

import shutil
import sys
import tempfile
from pathlib import Path

import yaml

from tests.support.linked_tables import configure_hospital, make_reference, make_sources, write_rows
from tests.support.project import CliProject
from tests.support.stored_project import delete_absolute_paths, write_archive

OUTPUTS = ["omop", {"database": "omop.duckdb", "cache": "duckdb-cache"}]
CLAIMS_SQL = "SELECT id, stay, amount::INT * factor::INT AS amount FROM claims, rates"
ORDERS_HEADER = "id,time,code,stay,order_number,status"
# A part encodes its `person` column as runs only if it has at least `RUN_SAMPLE_ROWS` rows.
ORDERS_PER_PERSON = 510
VANISHED_DUMP = "d1"
DUMPS = {
    "d1": {
        "people": ["p1,1980-01-01,Elm Row,k1", "p2,1975-01-01,Oak Lane,"],
        "sites": ["s1,Clinic,High Street"],
        "staff": ["k1,Bell,s1"],
        "stays": ["p1,v1,2020-01-01 08:00,2020-01-05 08:00,k1,1", "p2,v1,2020-01-01 08:00,2020-01-03 08:00,k1,2"],
        "events": ["p1,2020-01-02 10:00,CP,,3", "p1,2020-03-02 10:00,P,v1,4", "p2,2020-01-02 10:00,unknown,,5"],
        "claims": ["p1,v1,6"],
        "notes": ["p1,2020-01-01,n1,first", "p1,2020-01-01,n1,second"],
        "terms": ["p1,2020-01-01,n1,both,CP,", "p1,2020-01-01,n1,negated,C,yes"],
    },
    "d2": {
        "people": ["p3,1990-01-01,Elm Row,k1"],
        "stays": ["p3,v3,2021-01-01 08:00,2021-01-02 08:00,k1,7"],
        "events": ["p3,2021-01-01 10:00,C,,8", "p1,2020-01-02 10:00,CP,,3"],
        "claims": ["p3,v3,9"],
    },
}
ORDERS = {
    "d1": [
        *(
            f"{person},2020-01-02,local,v1,{number},final"
            for person in ("p1", "p2")
            for number in range(ORDERS_PER_PERSON)
        ),
        "p2,2020-01-02,local,v1,filtered,test",
    ],
    "d2": ["p3,2021-01-01,C,v3,0,final"],
}


def make_lookup_sources():
    """Return the hospital's `sources`, with visit details, a query for claims.csv, and keyed events in orders.csv."""
    sources = make_sources()
    sources["claims.csv"]["sql"] = CLAIMS_SQL
    sources["stays.csv"]["visit_detail"] = {
        "record_key": {"source_field": "stay"},
        "field_mappings": {"visit_detail_start_datetime": "start", "visit_detail_end_datetime": "end"},
        "references": {"visit_occurrence_id": make_reference("visit_occurrence", by="row")},
    }
    sources["orders.csv"] = {
        "where": "status = 'final'",
        "events": {
            "record_key": {"source_field": "order_number"},
            "field_mappings": {"person_id": "id", "start_date": "time"},
            "lookups": {"concept_id": {"source_field": "code", "vocabulary_id": "SNOMED", "concept_map": "map.csv"}},
            # Both references read one column, which a part stores once.
            "references": {
                f"{table}_id": make_reference(table, "stay") for table in ("visit_occurrence", "visit_detail")
            },
        },
    }
    return sources


def write_orders(project, dump, rows):
    """Write `rows` to orders.csv in `dump`."""
    project.write_dump(dump, orders="\n".join([ORDERS_HEADER, *rows, ""]))


def write_lookup_project(project):
    """Write `DUMPS` and all other inputs, and a config with one directory output."""
    for dump, rows_by_file in DUMPS.items():
        write_rows(project, dump, **rows_by_file)
        write_orders(project, dump, ORDERS[dump])
    project.write("map.csv", "source_code,target_concept_id\nlocal,12\n")
    project.write("rates.csv", "factor\n100\n")
    file_stems = [*DUMPS[VANISHED_DUMP], "orders"]
    configure_hospital(project, file_stems, make_lookup_sources(), reference_tables={"rates": "rates.csv"})


def configure_outputs(project, dumps):
    """Replace the config's items with one for each pair of a dump in `dumps` and an output in `OUTPUTS`."""
    data = yaml.safe_load((project.directory / "config.yml").read_text())["transform"]["data"]
    item = data[0] if isinstance(data, list) else data
    items = [item | {"input": f"dumps/{dump}", "output": output} for output in OUTPUTS for dump in dumps]
    project.write("config.yml", yaml.safe_dump({"transform": {"data": items}}))


def build_project(project):
    """Build each of `OUTPUTS`, and again after deleting `VANISHED_DUMP`."""
    write_lookup_project(project)
    configure_outputs(project, DUMPS)
    project.run()
    shutil.rmtree(project.directory / "dumps" / VANISHED_DUMP)
    project.run()


def main():
    with tempfile.TemporaryDirectory() as directory:
        build_project(project := CliProject(directory))
        delete_absolute_paths(project)
        write_archive(directory, Path(sys.argv[1]).absolute())


if __name__ == "__main__":
    main()
