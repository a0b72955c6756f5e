"""Condition eras, drug eras, and observation periods with gaps."""

from collections import Counter
from unittest.mock import patch

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from carrot.omop.resolve import intervals
from carrot.omop.resolve.intervals import EventBatch
from tests.support.naive_intervals import merge_intervals_naively
from tests.support.rules import PEOPLE, make_person_rules, make_v2_rule, make_v2_values, write_clinic
from tests.support.targets import on_targets
from tests.support.vocabulary import write_vocabulary

ERA_FIELDS = ("condition_concept_id", "condition_era_start_date", "condition_era_end_date")
PERIOD_FIELDS = ("person_id", "observation_period_start_date", "observation_period_end_date")
END_DATE_SOURCES = {"events.csv": {"condition_occurrence": {"field_mappings": {"condition_end_date": "end"}}}}


def format_events(*dates, code="A"):
    return "id,date,code\n" + "".join(f"p1,{date},{code}\n" for date in dates)


def read_condition_eras(project):
    return project.read_values("condition_era", *ERA_FIELDS, "condition_occurrence_count")


def test_condition_era_merges_gaps_of_up_to_30_days(project):
    rows = format_events("2020-01-01", "2020-02-01", "2020-03-04") + "p1,2020-01-05,B\np1,2020-01-05,Z\n"
    write_clinic(project, events=rows, codes={"A": 11, "B": 12, "Z": 0}).run()
    assert read_condition_eras(project) == [
        ("11", "2020-01-01", "2020-02-02", "2"),
        ("11", "2020-03-04", "2020-03-05", "1"),
        ("12", "2020-01-05", "2020-01-06", "1"),
    ]


def test_condition_era_long_condition_absorbs_contained_conditions(project):
    rows = "id,date,code,end\np1,2020-01-01,A,2020-12-31\np1,2020-03-01,A,\n"
    rows += "p1,2021-01-30,A,2019-01-01\n"
    write_clinic(project, events=rows, sources=END_DATE_SOURCES).run()
    assert read_condition_eras(project) == [("11", "2020-01-01", "2021-01-31", "3")]


def test_condition_era_dump_of_new_persons_keeps_existing_file(project):
    write_clinic(project).run()
    stat_before = project.stat_output_files()["condition_era.d1.events.tsv"]
    project.write_dump("d2", people="id,sex,born\np3,F,1990\n", events="id,date,code\np3,2020-01-03,A\n")
    project.run()
    assert project.stat_output_files()["condition_era.d1.events.tsv"] == stat_before
    assert len(read_condition_eras(project)) == 3


@on_targets("postgres")
def test_condition_era_database_reloads_only_changed_rows(project):
    write_clinic(project, events=format_events(*(f"{year}-01-01" for year in range(1990, 2020)))).run()
    row_versions_query = "SELECT condition_era_id, xmin::text FROM cdm.condition_era"
    for dump_number, year in enumerate(range(1990, 1999), 2):
        versions_before = set(project.query(row_versions_query))
        project.write_dump(f"d{dump_number}", events=format_events(f"{year}-01-20"))
        project.run()
        versions_after = set(project.query(row_versions_query))
        assert len(versions_after) == 30
        assert len(versions_before - versions_after) == 1
        assert sum(count == "2" for *_, count in read_condition_eras(project)) == dump_number - 1
    assert max(era_id for era_id, _ in versions_after) == 39
    project.run("check-tables")


@on_targets("directory", "duckdb")
def test_condition_era_table_with_external_rows_is_not_modified(project):
    write_clinic(project, eras=False, merge_output=True).run()
    assert read_condition_eras(project) == []
    if hasattr(project, "query"):
        project.query("INSERT INTO cdm.condition_era VALUES (1, 1, 5, '2020-01-01', '2020-01-01', 1)")
    else:
        project.write("omop/condition_era.tsv", "person_id\tcondition_concept_id\n1\t5\n")
    project.configure(merge_output=True)
    assert "condition_era has rows from another loader" in project.run().stderr
    assert project.read_values("condition_era", "condition_concept_id") == ["5"]


def test_drug_era_groups_by_ingredient(project):
    write_vocabulary(project)
    codes = make_v2_values("drug", {"first": 31, "both": 32, "bare": 22, "other": 33, "none": 0})
    rule = make_v2_rule("drug_exposure", "date", code=codes)
    rule["field_mappings"] = {"drug_exposure_end_date": "end"}
    project.write_rules(make_person_rules() | {"drug_exposure": {"drugs.csv": rule}})
    rows = [
        "2020-01-01,2020-01-10,first",
        "2020-01-05,2020-01-08,first",
        "2020-02-09,2020-02-10,both",
        "2020-03-12,,bare",
        "2020-01-01,,other",
        "2020-01-01,,none",
    ]
    drugs = "id,date,end,code\n" + "".join(f"p1,{row}\n" for row in rows)
    project.write_dump("d1", people=PEOPLE, drugs=drugs)
    project.configure(vocabulary="athena")
    project.run()
    fields = ("drug_concept_id", "drug_era_start_date", "drug_era_end_date")
    assert project.read_values("drug_era", *fields, "drug_exposure_count", "gap_days") == [
        ("21", "2020-01-01", "2020-02-10", "3", "30"),
        ("22", "2020-02-09", "2020-02-10", "1", "0"),
        ("22", "2020-03-12", "2020-03-12", "1", "0"),
    ]
    write_vocabulary(project, ancestors=[(22, 33)])
    project.run()
    assert project.read_values("drug_era", "drug_era_start_date") == ["2020-01-01", "2020-03-12"]


@on_targets("directory", "postgres")
def test_observation_period_splits_at_gap_and_merges_when_filled(project):
    death_sources = {"people.csv": {"death": {"field_mappings": {"death_date": "died"}}}}
    people = "id,sex,born,died\np1,F,1980-01-02,2020-01-25\np2,M,1975-06-07,\n"
    rows = format_events("2020-01-01", "2020-01-10", "2020-01-20")
    write_clinic(project, people, rows, sources=death_sources, observation_period_gap=10).run()
    assert project.read_values("observation_period", *PERIOD_FIELDS) == [
        ("p1", "2020-01-01", "2020-01-10"),
        ("p1", "2020-01-20", "2020-01-25"),
    ]
    merged_periods = [("p1", "2020-01-01", "2020-01-25")]
    project.write_dump("d2", events=format_events("2020-01-15"))
    project.run()
    assert project.read_values("observation_period", *PERIOD_FIELDS) == merged_periods
    project.configure(sources=death_sources)
    project.run()
    assert project.read_values("observation_period", *PERIOD_FIELDS) == merged_periods


@pytest.mark.parametrize(("max_person_index", "max_start_day"), [(3, 60), (2**31 - 1, 2_900_000)])
@given(data=st.data(), gap=st.integers(0, 9))
def test_merge_intervals_random_events_matches_naive(max_person_index, max_start_day, data, gap):
    person_indices = st.sampled_from([0, 1, max_person_index])
    start_days = st.integers(-30, 30) | st.integers(-30, max_start_day)
    row_strategy = st.tuples(person_indices, st.sampled_from([5, 2**31 - 1]), start_days, st.integers(0, 12))
    rows_by_source = data.draw(st.lists(st.lists(row_strategy, min_size=1, max_size=12), min_size=1, max_size=3))
    batches = []
    for source_index, source_rows in enumerate(rows_by_source):
        person_index, concept, start, length = np.array(source_rows).T
        day_columns = (start.astype(np.int32), (start + length).astype(np.int32))
        batches.append(
            (source_index * 2**12, EventBatch(person_index, *day_columns, concept, np.arange(len(source_rows))))
        )
    with patch.object(intervals, "KEYS_PER_CHUNK", 4):
        actual = pl.concat(intervals.merge_intervals(batches, gap, {}, True))
    actual = actual.select("slot", "concept", "start", "end", "count", "gap_days")
    events = [
        ((person_index, concept), start, start + length)
        for source_rows in rows_by_source
        for person_index, concept, start, length in source_rows
    ]
    assert Counter(actual.rows()) == Counter(
        (*group, *interval) for group, *interval in merge_intervals_naively(events, gap)
    )
