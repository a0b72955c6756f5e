"""The tables without a person, and their private id tables, on each target."""

import copy
import re
import shutil

import polars as pl
import pytest
import yaml

from carrot.omop.table_specs import get_table_specs
from tests.support.asset_project import make_sql_asset
from tests.support.duckdb_files import query_file
from tests.support.targets import BclinkProject, on_targets

KEYED_TABLES = ("location", "care_site", "provider", "cost", "note_nlp")
TABLES = (*KEYED_TABLES, "fact_relationship")
PEOPLE = "id,born,city\np1,1980-01-02,Leeds\np2,1975-03-04,York\n"
# The first provider's key is also a person's source id.
STAFF = "key,name,site,city\np1,Doctor A,s1,Hull\nd2,Doctor B,s1,Hull\n"
HEADER = "id,number,day,doctor,price\n"
VISITS = f"{HEADER}p1,v1,2020-01-03,p1,10\np2,v2,2020-01-04,d2,20\n"
LATER_VISITS = f"{HEADER}p2,v3,2021-01-04,p1,30\n"
EXTERNAL_LINK = (19, 1, 8, 1, 999)
PROVIDER_REFERENCE = {"provider_id": {"table": "provider", "source_field": "doctor"}}
SOURCES = {
    "people.csv": {
        "person": {"field_mappings": {"person_id": "id", "birth_datetime": "born"}},
        "location": {"field_mappings": {"city": "city"}},
    },
    "staff.csv": {
        "location": {"field_mappings": {"city": "city"}},
        "care_site": {"record_key": {"source_field": "site"}, "field_mappings": {"care_site_name": "site"}},
        "provider": {
            "record_key": {"source_field": "key"},
            "field_mappings": {"provider_name": "name"},
            "references": {"care_site_id": {"table": "care_site", "by": "row"}},
        },
    },
    "visits.csv": {
        "visit_occurrence": {
            "field_mappings": {"person_id": "id", "visit_start_date": "day"},
            "references": PROVIDER_REFERENCE,
        },
        "condition_occurrence": {
            "field_mappings": {"condition_start_date": "day"},
            "references": {"visit_occurrence_id": {"table": "visit_occurrence", "by": "time"}},
        },
        "note": {
            "record_key": {"source_field": "number"},
            "field_mappings": {"note_date": "day", "note_text": "price"},
        },
        "note_nlp": {
            "field_mappings": {"lexical_variant": "price", "nlp_date": "day"},
            "references": {"note_id": {"table": "note", "by": "row"}},
        },
        "cost": {
            "field_mappings": {"total_cost": "price"},
            "references": {"cost_event_id": {"table": "visit_occurrence", "by": "row"}},
        },
        "fact_relationship": {
            "constant_mappings": {"relationship_concept_id": 7},
            "references": {
                "fact_id_1": {"table": "condition_occurrence", "by": "row"},
                "fact_id_2": {"table": "visit_occurrence", "by": "row"},
            },
        },
    },
}


def write_hospital(project, sources=SOURCES, **item_keys):
    """Write the first dump and the config. A BCLink host gets a table for each of `TABLES`."""
    if isinstance(project, BclinkProject):
        specs = get_table_specs("5.4")
        project.settings["tables"] = {name: name for name in ("person", *TABLES)}
        for name in TABLES:
            columns = ", ".join(f'"{column.name}" {column.data_type}' for column in specs[name].columns)
            # The fake host does not quote the reserved word `offset`.
            columns = columns.replace('"offset" text, ', "").replace('" datetime', '" timestamp')
            project.query(f"CREATE TABLE {name} ({columns}, batch integer)")
    project.write_dump("d1", people=PEOPLE, staff=STAFF, visits=VISITS)
    project.configure(rules=None, sources=sources, **item_keys)
    return project


def read_column(project, table, column):
    return sorted(row[column] for row in project.read_table(table))


def read_links(project):
    return sorted(tuple(map(int, row.values())) for row in project.read_table("fact_relationship"))


def list_expected_links(project):
    """Return a link from each condition to its visit."""
    rows = project.read_table("condition_occurrence")
    return sorted((19, int(row["condition_occurrence_id"]), 8, int(row["visit_occurrence_id"]), 7) for row in rows)


def add_foreign_keys(project):
    """Declare each foreign key between the tables that the project fills."""
    targets = ("person", "location", "care_site", "provider", "visit_occurrence", "note")
    project.query(
        ";".join(
            f"ALTER TABLE cdm.{spec.name} ADD FOREIGN KEY ({column.name}) REFERENCES cdm.{target}"
            for spec in get_table_specs("5.4").values()
            for column in spec.columns
            if not spec.is_private and (target := column.name.removesuffix("_id")) in targets and target != spec.name
        )
    )


@on_targets("directory", "duckdb", "postgres")
def test_linked_tables_follow_increment_forget_clean_and_delete(project):
    write_hospital(project).run()
    project.write_dump("d2", visits=LATER_VISITS)
    project.run()
    assert [len(project.read_table(table)) for table in TABLES] == [3, 1, 2, 3, 3, 3]
    assert read_links(project) == list_expected_links(project)
    project.run("forget", "--id", "p1", "--yes")
    assert [len(project.read_table(table)) for table in TABLES] == [2, 1, 2, 2, 2, 2]
    assert read_column(project, "provider_ids", "record_key") == ["d2", "p1"]
    assert "Leeds" not in str(project.read_table("location_ids"))
    assert "fact_relationship" in project.run("check-tables").output
    project.run("clean-tables", "--yes")
    assert [len(project.read_table(table)) for table in TABLES] == [0] * 6
    project.run("delete-tables", "--dump", "d2", "--yes")
    assert [len(project.read_table(table)) for table in TABLES] == [2, 1, 2, 1, 1, 1]
    assert read_links(project) == list_expected_links(project)


@pytest.mark.parametrize(("output_format", "is_merged"), [("tsv", True), ("parquet", True), ("parquet", False)])
def test_directory_formats_hold_linked_tables_after_increment(project, output_format, is_merged):
    write_hospital(project, output_format=output_format, merge_output=is_merged).run()
    project.write_dump("d2", visits=LATER_VISITS)
    project.run()
    project.run("check-tables")
    read_file = pl.read_parquet if output_format == "parquet" else lambda path: pl.read_csv(path, separator="\t")
    row_counts = [sum(len(read_file(path)) for path in project.output.glob(f"{table}.*")) for table in TABLES]
    assert row_counts == [3, 1, 2, 3, 3, 3]


@on_targets("bclink")
def test_bclink_repairs_and_erases_linked_tables_and_keeps_external_link(project):
    write_hospital(project).query(f"INSERT INTO fact_relationship VALUES {EXTERNAL_LINK}")
    fault_path = project.write("host/discard.fact_relationship", "")
    project.run(status=1)
    fault_path.unlink()
    project.run()
    assert [len(project.read_table(table)) for table in TABLES] == [3, 1, 2, 2, 2, 3]
    project.run("forget", "--id", "p1", "--yes")
    assert read_column(project, "location", "city") == ["Hull", "York"]
    assert [len(project.read_table(table)) for table in TABLES] == [2, 1, 2, 1, 1, 2]
    assert read_links(project) == [EXTERNAL_LINK, (19, 2, 8, 2, 7)]
    project.run("check-tables", "--tables", "fact_relationship")
    project.run("clean-table", "fact_relationship", "--yes")
    assert read_links(project) == [EXTERNAL_LINK]


@on_targets("bclink")
def test_bclink_many_obsolete_links_are_replaced_as_whole_table(project, monkeypatch):
    monkeypatch.setattr("carrot.load.bclink.links.MAX_SELECTIVE_DELETE_ROWS", 0)
    write_hospital(project)
    project.settings["tables"] = {"person": "person", "fact_relationship": "fact_relationship"}
    project.configure(rules=None, sources=SOURCES)
    project.run()
    project.run("forget", "--id", "p1", "--yes")
    assert project.read_commands("delete-all-rows fact_relationship")
    assert read_links(project) == [(19, 2, 8, 2, 7)]


@on_targets("postgres")
def test_postgres_foreign_keys_hold_when_referenced_rows_change(project):
    write_hospital(project).run("create-tables")
    add_foreign_keys(project)
    project.run()
    # A person moves, and a provider leaves, which changes a visit that has no key and keeps its id.
    project.write_dump("d1", people=PEOPLE.replace("Leeds", "Bath"), staff=STAFF.replace("d2,", "d3,"))
    project.run()
    assert project.query("SELECT city FROM cdm.person JOIN cdm.location USING (location_id) ORDER BY 1") == [
        ("Bath",),
        ("York",),
    ]
    assert read_column(project, "provider_ids", "record_key") == ["d3", "p1"]
    project.write_dump("d1", staff=STAFF)
    project.run()
    assert read_column(project, "provider_ids", "provider_id") == ["1", "2"]
    project.run("clean-tables", "--yes")
    project.run()
    sources = copy.deepcopy(SOURCES)
    del sources["people.csv"]["location"], sources["staff.csv"]["location"]
    project.configure(rules=None, sources=sources)
    project.run()
    assert project.read_table("location") == project.read_table("location_ids") == []


@on_targets("duckdb", "postgres")
def test_database_keeps_external_rows_and_deletes_loaded_links(project):
    write_hospital(project).run("create-tables")
    project.query(
        f"INSERT INTO cdm.fact_relationship VALUES {EXTERNAL_LINK};"
        "INSERT INTO cdm.location (location_id, city) VALUES (1, 'Ely')"
    )
    project.run()
    assert read_links(project) == sorted([*list_expected_links(project), EXTERNAL_LINK])
    project.run("forget", "--id", "p1", "--yes")
    assert read_links(project) == [EXTERNAL_LINK, (19, 2, 8, 2, 7)]
    project.run("check-tables")
    project.run("clean-tables", "--yes")
    assert (read_links(project), read_column(project, "location", "city")) == ([EXTERNAL_LINK], ["Ely"])


@on_targets("duckdb", "postgres")
@pytest.mark.parametrize(
    "sql", ["DELETE FROM cdm.fact_relationship WHERE fact_id_1 = 1", "DROP TABLE cdm.carrot_links"]
)
def test_database_lost_links_are_reported_and_restored(project, sql):
    write_hospital(project).run()
    project.query(sql)
    assert "mismatch" in project.run("check-tables", "--tables", "fact_relationship", status=1).output
    project.run()
    assert read_links(project) == list_expected_links(project)


@on_targets("postgres")
def test_postgres_increment_does_not_rewrite_earlier_links(project):
    write_hospital(project).run()
    select = "SELECT xmin::text FROM cdm.fact_relationship WHERE fact_id_1 < 3"
    row_versions = project.query(select)
    project.write_dump("d2", visits=LATER_VISITS)
    project.run()
    project.write_dump("d2", visits=LATER_VISITS.replace("01-04", "01-05"))
    project.run()
    assert (project.query(select), read_links(project)) == (row_versions, list_expected_links(project))
    assert "Building" not in project.run().output


@on_targets("duckdb", "postgres")
def test_database_links_are_recovered_without_state_or_source(project):
    write_hospital(project).write_dump("d2", visits=LATER_VISITS)
    project.run()
    shutil.rmtree(project.directory / ".carrot")
    shutil.rmtree(project.directory / "dumps/d2")
    project.run()
    assert [len(project.read_table(table)) for table in TABLES] == [3, 1, 2, 3, 3, 3]
    assert read_links(project) == list_expected_links(project)


@on_targets("directory", "duckdb")
def test_omop_table_assets_read_linked_tables(project):
    write_hospital(project)
    counts = ", ".join(f"(SELECT count(*) FROM omop.{table}) AS {table}" for table in (*TABLES, "provider_ids"))
    assets = yaml.safe_dump({"assets": [make_sql_asset("counts", f"CREATE TABLE counts AS SELECT {counts}")]})
    project.write("config.yml", (project.directory / "config.yml").read_text() + assets)
    project.run()
    assert query_file(project.directory / "warehouse.duckdb", "FROM counts") == [(3, 1, 2, 2, 2, 2, 2)]


@on_targets("duckdb", "postgres")
def test_database_upgrade_to_cdm_5_5_lists_all_statements(project):
    write_hospital(project).run()
    message = write_hospital(project, cdm_version="5.5").run(status=1).output
    statements = re.findall(r"ALTER TABLE .*?;", message)
    assert len(statements) == 7
    project.query("".join(statements))
    project.run()
    assert read_column(project, "cdm_source", "cdm_version") == ["5.5"]
