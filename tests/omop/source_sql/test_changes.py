"""What a query does when its files, its text or its reference tables change, and in the other commands."""

import json
import shutil
import tempfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.cluster import run_dask_cluster
from tests.support.project import CliProject
from tests.support.rules import PEOPLE
from tests.support.source_sql import (
    DIAGNOSES,
    JOIN_SQL,
    JOINED_CONDITIONS,
    STAYS,
    configure_query,
    read_conditions,
    write_join_project,
)

REFERENCE_SQL = JOIN_SQL + " WHERE code IN (SELECT code FROM codes)"
REFERENCES = {"codes": "codes.csv"}
PARTS = {"diagnoses": {"files": ["dx*.csv"]}}


def count_mapped_files(project):
    return int(project.run().output.partition("Source files to map: ")[2].partition("\n")[0] or 0)


def remove_file(project, name):
    (project.directory / "dumps/d1" / name).unlink()


def test_query_runs_again_only_when_its_text_or_tables_change(project):
    project.write("codes.csv", "code\nA\nB\n")
    project.write("other.csv", "code\nA\n")
    references = REFERENCES | {"other": "other.csv"}
    write_join_project(project, REFERENCE_SQL, reference_tables=references).run()
    project.write("other.csv", "code\nB\n")
    project.write_dump("d1", stays=STAYS, people=PEOPLE + "p3,F,1990-01-01\n")
    assert count_mapped_files(project) == 1
    project.write_dump("d1", stays=STAYS + "s3,p1,2020-05-05\n")
    assert "map dumps/d1/events.csv: a table that it reads changed" in project.run("plan").stdout
    assert count_mapped_files(project) == 1
    project.write("codes.csv", "code\nA\n")
    assert (count_mapped_files(project), read_conditions(project)) == (1, JOINED_CONDITIONS[:1])
    configure_query(project)
    assert (count_mapped_files(project), read_conditions(project)) == (1, JOINED_CONDITIONS)


def test_daemon_reference_table_edit_triggers_build(project, daemon):
    project.write("codes.csv", "code\nA\n")
    write_join_project(project, REFERENCE_SQL, reference_tables=REFERENCES, settings={"quiet_seconds": 0.1})
    daemon.start()
    daemon.wait_for_rows(1)
    project.write("codes.csv", "code\nA\nB\n")
    daemon.wait_for_rows(2)


def test_dump_with_no_table_of_query_warns(project):
    write_join_project(project).write_dump("d2", people=PEOPLE)
    assert "dumps/d2 has no diagnoses, stays" in project.run().output
    assert read_conditions(project) == JOINED_CONDITIONS


@pytest.mark.parametrize("files", [{"diagnoses": DIAGNOSES}, {"stays": STAYS}])
def test_dump_with_some_tables_of_query_fails(project, files):
    write_join_project(project).write_dump("d2", **files)
    assert "needs all of its tables" in project.run(status=1).output
    assert read_conditions(project) == JOINED_CONDITIONS


def test_dump_with_only_joined_table_that_rules_also_read_warns(project):
    sql = "SELECT people.id, born AS date, code FROM diagnoses CROSS JOIN people"
    write_join_project(project, sql).write_dump("d2", people=PEOPLE)
    assert "reads diagnoses, so it does not run" in project.run().output


@pytest.mark.parametrize("name", ["stays.csv", "diagnoses.csv"])
def test_vanished_input_keeps_records_until_other_input_changes(project, name):
    write_join_project(project).run()
    remove_file(project, name)
    assert "Their records are kept: an input of dumps/d1/events.csv" in project.run().output
    changed = {"diagnoses": DIAGNOSES + "s1,B\n"} if name == "stays.csv" else {"stays": STAYS + "s3,p1,2020-05-05\n"}
    project.write_dump("d1", **changed)
    assert "needs all of its tables" in project.run(status=1).output
    assert read_conditions(project) == JOINED_CONDITIONS


def test_vanished_part_keeps_records_and_new_part_is_quarantined(project):
    project.write_dump("d1", people=PEOPLE, stays=STAYS, dx1="stay,code\ns1,A\n", dx2="stay,code\ns2,B\n")
    configure_query(project, sources=PARTS)
    project.run()
    remove_file(project, "dx1.csv")
    assert count_mapped_files(project) == 0
    project.write_dump("d1", dx3="stay,code\ns2,A\n")
    assert "dx1.csv is gone" in project.run(status=1).output
    assert read_conditions(project) == JOINED_CONDITIONS
    project.write_dump("d1", dx1="stay,code\ns1,A\n")
    project.run()
    assert len(read_conditions(project)) == 3


def test_query_removed_from_config_drops_its_records(project):
    write_join_project(project).run()
    project.configure()
    project.run()
    assert read_conditions(project) == []


def test_renamed_dump_with_one_changed_input_continues_stored_dump(project):
    project.write_dump("d0", people=PEOPLE)
    project.write_dump("d1", stays=STAYS, diagnoses=DIAGNOSES)
    configure_query(project)
    project.run()
    (project.directory / "dumps/d1").rename(project.directory / "dumps/d2")
    project.write_dump("d2", diagnoses="stay,code\ns1,A\n")
    project.run()
    assert read_conditions(project) == JOINED_CONDITIONS[:1]


def test_snapshot_replaces_query_records(project):
    write_join_project(project, snapshots=True).run()
    project.write_dump("d2", people=PEOPLE, stays=STAYS, diagnoses="stay,code\ns2,B\n")
    project.run()
    assert read_conditions(project) == JOINED_CONDITIONS[1:]


def test_truncated_joined_table_is_quarantined(project):
    write_join_project(project, stays=STAYS + "".join(f"x{n},p1,2020-01-01\n" for n in range(20))).run()
    project.write_dump("d1", stays=STAYS)
    assert "stays has 2 rows and had 22" in project.run(status=1).output


def test_min_rows_applies_to_table_that_only_query_reads(project):
    output = write_join_project(project, expect={"min_rows": {"stays.csv": 3}}).run(status=1).output
    assert "stays has 2 rows, and `expect.min_rows` is 3" in output


def test_query_edit_that_adds_table_and_drops_rows_is_not_quarantined(project):
    write_join_project(project, diagnoses=DIAGNOSES + "s2,A\n" * 20).run()
    project.write_dump("d1", codes="code\nB\n")
    configure_query(project, REFERENCE_SQL)
    project.run()
    assert read_conditions(project) == JOINED_CONDITIONS[1:]


def test_delete_tables_removes_and_restores_query_part(project):
    write_join_project(project).run()
    project.run("delete-tables", "condition_occurrence.d1.events", "--yes")
    project.run()
    assert read_conditions(project) == []
    project.run("delete-tables", "condition_occurrence.d1.events", "--restore", "--yes")
    project.run()
    assert read_conditions(project) == JOINED_CONDITIONS


@pytest.mark.parametrize("is_input_removed", [False, True])
def test_recovery_after_lost_state_keeps_query_records(project, is_input_removed):
    write_join_project(project).run()
    shutil.rmtree(project.directory / ".carrot")
    if is_input_removed:
        remove_file(project, "stays.csv")
    project.run()
    assert read_conditions(project) == JOINED_CONDITIONS


def test_next_build_deletes_spill_files_of_killed_run(project):
    write_join_project(project).run()
    [state] = project.directory.glob(".carrot/outputs/*")
    path = project.write(f".carrot/scratch/sql-{state.name}/killed/spill.tmp", "rows")
    project.write_dump("d2", people=PEOPLE)
    project.run()
    assert not path.exists()


def test_cluster_runs_query_and_filter_like_local_run(project, tmp_path_factory, monkeypatch):
    monkeypatch.setattr("carrot.extract.readers.table.MIN_RANGE_BYTES", 20)
    project.write("codes.csv", "code\nA\nB\n")
    project.write("sexes.csv", "sex\nF\n")
    sources = {"people.csv": {"where": "sex IN (FROM sexes)"}}
    write_join_project(project, REFERENCE_SQL, sources, reference_tables=REFERENCES | {"sexes": "sexes.csv"})
    with run_dask_cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.add_workers(1)
        project.run("--cluster", cluster.address)
    assert read_conditions(project) == JOINED_CONDITIONS[:1]
    assert project.sum_summary("rows_filtered") == 1


def test_lineage_traces_query_columns_to_files(project):
    project.write("codes.csv", "old,new\n")
    sql = "SELECT s.*, upper(c.new) AS code FROM diagnoses d JOIN stays s USING (stay) JOIN codes c ON d.code = c.old"
    write_join_project(project, sql, reference_tables=REFERENCES).run("docs", "--output", "site")
    tables = json.loads((project.directory / "site/lineage.json").read_text())["tables"]
    [conditions] = (table for table in tables if table["name"] == "omop.condition_occurrence")
    origins = {column["name"]: column["origins"] for column in conditions["columns"]}
    assert origins["condition_source_value"] == [{"table": "./codes.csv", "column": "new"}]
    assert origins["condition_start_datetime"] == [{"table": "stays (in each dump)", "column": "date"}]


def test_mimic_diagnoses_get_dates_from_admissions(project, shared_data):
    person = {"person_id": "subject_id", "year_of_birth": "born"}
    condition = {
        "person_id": "subject_id",
        "condition_start_datetime": "admittime",
        "condition_source_value": "icd_code",
    }
    sources = {
        "patients": {
            "sql": "SELECT *, anchor_year::INT - anchor_age::INT AS born FROM patients",
            # MIMIC shifts its dates, and a bare year after 2099 is otherwise taken for a spreadsheet's serial number.
            "reader": {"date_format": {"born": "%Y"}},
            "person": {"field_mappings": person, "constant_mappings": {"gender_concept_id": 0}},
        },
        "diagnoses": {
            "sql": "SELECT d.*, a.admittime FROM diagnoses_icd d LEFT JOIN admissions a USING (hadm_id)",
            "condition_occurrence": {"field_mappings": condition, "constant_mappings": {"condition_concept_id": 0}},
        },
    }
    project.configure(input=str(shared_data / "mimic-demo/source"), rules=None, sources=sources)
    project.run()
    counts = [(row["rows_in"], row["rows_out"], row["rows_mapped"]) for row in project.read_report("summary")]
    assert counts == [("4506",) * 3, ("100",) * 3]
    assert ("10000032", "2128") in project.read_values("person", "person_id", "year_of_birth")


def make_csv_strategy(header, *columns):
    rows = st.lists(st.tuples(*map(st.sampled_from, columns)).map(",".join), min_size=1, max_size=5)
    return rows.map(lambda lines: "\n".join([header, *lines]))


STAY_KEYS = ["s1", "s2", ""]
QUERIES = [
    JOIN_SQL,
    "SELECT id, min(date) AS date, first(code) AS code FROM diagnoses LEFT JOIN stays USING (stay) GROUP BY id",
    "SELECT s.*, c.code FROM stays s, codes c QUALIFY row_number() OVER (PARTITION BY stay) = 1",
]
EDITS = st.one_of(
    st.tuples(
        st.sampled_from(["dumps/d1/stays.csv", "dumps/d2/stays.csv"]),
        make_csv_strategy("stay,id,date", STAY_KEYS, ["p1", "p2"], ["2020-01-03", "2021-05-06"]),
    ),
    st.tuples(
        st.sampled_from(["dumps/d1/diagnoses.csv", "dumps/d2/diagnoses.csv"]),
        make_csv_strategy("stay,code", STAY_KEYS, "ABZ"),
    ),
    st.tuples(st.just("codes.csv"), make_csv_strategy("code", "AB")),
    st.tuples(st.just("sql"), st.sampled_from(QUERIES)),
    st.tuples(st.just("where"), st.sampled_from(["true", "id = 'p1'", "code IN (FROM codes)"])),
)


@settings(max_examples=5)
@given(st.lists(EDITS, min_size=3, max_size=4))
def test_random_edits_give_same_result_as_fresh_run(edits):
    with tempfile.TemporaryDirectory() as directory:
        incremental, fresh = CliProject(f"{directory}/incremental"), CliProject(f"{directory}/fresh")
        for project in (incremental, fresh):
            clauses = {"sql": JOIN_SQL, "where": "true"}
            project.write_dump("d1", people=PEOPLE, stays=STAYS, diagnoses=DIAGNOSES)
            project.write_dump("d2", stays=STAYS, diagnoses=DIAGNOSES + "s1,B\n")
            for name, content in [("codes.csv", "code\nA\n"), *edits]:
                if name in clauses:
                    clauses[name] = content
                else:
                    project.write(name, content)
                configure_query(project, sources={"events.csv": clauses}, reference_tables=REFERENCES)
                if project is incremental:
                    project.run()
        fresh.run()
        assert read_conditions(incremental) == read_conditions(fresh)
        assert incremental.read_report("summary") == fresh.read_report("summary")
        assert incremental.read_rejects() == fresh.read_rejects()
