"""A project with one marked person, and a search for that person in everything that carrot wrote."""

import gzip
import subprocess

import duckdb
import polars as pl

from tests.support.postgres import find_postgres_bin
from tests.support.rules import make_clinic_rules, make_visit_sources

ERASED_ID = "zq7Xk93Lw"
# Occurs in the marked person's mapped value, unmapped value and record key.
MARKER = "vj5Rb8Tm"
TABLES = ("person_ids", "person", "observation_period", "visit_occurrence", "condition_occurrence", "death")
# carrot does not write these, so `find_traces` skips them.
USER_DIRECTORIES = ("dumps", "host", "source")


def write_marked_dump(project, name, year=2020, other_ids=("p1", "p2")):
    """Write a dump in which the marked person is last in people.csv, and so gets the highest `person_id`."""
    first_id, *later_ids = other_ids
    people = [f"{person_id},F,1980-01-02," for person_id in other_ids]
    events = [f"{person_id},{year}-03-10,A,v{year},plain" for person_id in later_ids]
    visits = [f"{person_id},{year}-03-10,v{year}" for person_id in other_ids]
    project.write_dump(
        name,
        people="\n".join(["id,sex,born,died", *people, f"{ERASED_ID},M,1971-02-03,2031-04-05"]),
        visits="\n".join(["id,date,visit", f"{ERASED_ID},{year}-03-10,{MARKER}{year}", *visits]),
        events="\n".join(
            [
                "id,date,code,visit,note",
                f"{first_id},{year}-03-10,A,v{year},plain",
                f"{ERASED_ID},{year}-03-10,B,{MARKER}{year},{MARKER}-note",
                f"{ERASED_ID},{year}-03-11,{MARKER}-code,,",
                f"{ERASED_ID},{year}-03-12,shared-code,,",
                f"{first_id},{year}-03-12,shared-code,,",
                *events,
            ]
        ),
    )


def configure_marked_project(project, **item_keys):
    """Write the rules and config that map a marked dump to visits, conditions and deaths."""
    project.write_rules(make_clinic_rules())
    sources = make_visit_sources()
    sources["events.csv"]["condition_occurrence"]["field_mappings"] = {"stop_reason": "note"}
    sources["people.csv"] = {"death": {"field_mappings": {"death_date": "died"}}}
    project.configure(**{"sources": sources} | item_keys)


def build_marked_project(project, **item_keys):
    """Write, configure and build the marked dump `d1`, and return `project`."""
    write_marked_dump(project, "d1")
    configure_marked_project(project, **item_keys)
    project.run()
    assert find_traces(project)
    return project


def run_forget(project, *person_ids, status=0):
    """Run `forget --yes` for `person_ids`, or by default for the marked person."""
    options = [argument for person_id in person_ids or [ERASED_ID] for argument in ("--id", person_id)]
    return project.run("forget", *options, "--yes", status=status)


def find_traces(project, search_terms=(ERASED_ID, MARKER)):
    """Return the names of the files and databases whose name or content contains any of `search_terms`."""
    contents = {
        str(relative_path): _read_decoded(path)
        for path in project.directory.rglob("*")
        if (relative_path := path.relative_to(project.directory)).parts[0] not in USER_DIRECTORIES
        and path.is_file()
        # `DuckDbProject.export_csv` writes this file.
        and path.name != "exported.csv"
    }
    if url := getattr(project, "url", None):
        command = [find_postgres_bin() / "pg_dump", url]
        contents["postgres"] = subprocess.run(command, capture_output=True, check=True).stdout
    return sorted(
        name
        for name, content in contents.items()
        if any(term.encode() in content or term in name for term in search_terms)
    )


def _read_decoded(path):
    content = path.read_bytes()
    if content.startswith(b"\x1f\x8b"):
        return content + gzip.decompress(content)
    if content.startswith(b"PAR1"):
        return content + pl.read_parquet(content).write_csv().encode()
    if path.suffix == ".duckdb":
        with duckdb.connect(path, read_only=True) as connection:
            tables = connection.sql("SELECT schema_name, table_name FROM duckdb_tables()")
            for schema, table in tables.fetchall():
                rows = connection.sql(f'FROM "{path.stem}"."{schema}"."{table}"').fetchall()
                content += repr(rows).encode()
    return content
