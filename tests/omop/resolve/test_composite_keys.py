"""`record_key` and `references` with a list of columns."""

import pytest

from tests.support.rules import make_visit_sources, write_clinic
from tests.support.targets import on_targets

KEYS = [("a|b", "c"), ("a", "b|c"), ("a\\", "|c"), ("a", ""), ("a", "")]


def write_composite_key_project(project, key_columns, reference_columns):
    sources = make_visit_sources(record_key={"source_field": key_columns})
    references = sources["events.csv"]["condition_occurrence"]["references"]
    references["visit_occurrence_id"]["source_field"] = reference_columns
    rows = "".join(f"p1,2020-01-0{day},A,{site},{visit}\n" for day, (site, visit) in enumerate(KEYS, 1))
    write_clinic(project, events="id,date,code,place,stay\n" + rows, sources=sources)
    project.write_dump("d1", visits="id,date,code,site,visit\n" + rows)


@on_targets("directory", "duckdb", "postgres")
def test_composite_key_with_separators_links_each_record(project):
    write_composite_key_project(project, ["site", "visit"], ["place", "stay"])
    project.run()
    keys = [row["record_key"] for row in project.read_table("visit_occurrence_ids")]
    assert keys == [r"a\|b|c", r"a|b\|c", r"a\\|\|c"]
    assert len(project.read_table("visit_occurrence")) == len(KEYS)
    visit_references = project.read_values("condition_occurrence", "condition_start_date", "visit_occurrence_id")
    assert [visit_id for _, visit_id in visit_references] == ["1", "2", "3", "", ""]


@pytest.mark.parametrize(
    ("key_columns", "message"),
    [(["site", "visit"], "column count of 2"), ([], "at least one column"), (["site", " "], "must be a name")],
)
def test_composite_key_invalid_is_config_error(project, key_columns, message):
    write_composite_key_project(project, key_columns, "stay")
    assert message in project.run(status=2).stderr
