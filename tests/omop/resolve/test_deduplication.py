"""Deduplication of records across dumps."""

import random
import shutil
from collections import Counter

import pytest

from carrot.omop.resolve import record_comparison
from tests.support.rules import make_clinic_rules, write_clinic


def format_events(codes):
    return "id,date,code\n" + "".join(f"p1,2020-01-03,{code}\n" for code in codes)


def test_deduplication_keeps_maximum_copy_count_of_any_dump(project):
    write_clinic(project, events=format_events("AAB"))
    project.write_dump("d2", events=format_events("ABBB"))
    project.write_dump("d3", events=format_events("AAABB"))
    project.run()
    assert "".join(project.read_values("condition_occurrence", "condition_source_value")) == "AAABBB"
    assert project.sum_summary("repeats") == 6


def test_deduplication_ignores_date_format(project):
    write_clinic(project, events=format_events("A"))
    project.write_dump("d2", events="id,date,code\np1,03-JAN-2020,A\np1,2020-01-03 00:00:01,A\n")
    project.run()
    assert len(project.read_table("condition_occurrence")) == 2


@pytest.mark.parametrize("records_per_pass", [150, 10**6])
def test_deduplication_incremental_dumps_match_counter_union(project, monkeypatch, records_per_pass):
    monkeypatch.setattr(record_comparison, "RECORDS_PER_PASS", records_per_pass)
    generator, expected = random.Random(1), Counter()
    write_clinic(
        project, "id,sex,born\n" + "".join(f"p{index},F,1980-01-02\n" for index in range(20)), format_events("")
    )
    for dump_number in range(2, 6):
        events = [
            (f"p{generator.randrange(20)}", f"2020-01-0{generator.randint(1, 4)}", generator.choice("AB"))
            for _ in range(400)
        ]
        expected |= Counter(events)
        project.write_dump(f"d{dump_number}", events="\n".join(["id,date,code", *map(",".join, events)]))
        project.run()
        fields = ("person_id", "condition_start_date", "condition_source_value")
        assert Counter(project.read_values("condition_occurrence", *fields)) == expected


def test_deduplication_rule_edit_with_missing_dump_adds_no_duplicate(project):
    shared_events = "id,date,code\np1,2020-01-03,A\np1,2020-01-03,B\n"
    write_clinic(project, events=shared_events + "p1,2020-01-03,A\np1,2020-01-03 10:00,A\n")
    project.write_dump("d2", events=shared_events + "p1,2020-01-03,B\n")
    project.run()
    shutil.rmtree(project.directory / "dumps/d1")
    for concept_id in (99, 11):
        project.write_rules(make_clinic_rules({"A": concept_id, "B": 12}))
        project.run()
        concept_ids = project.read_values("condition_occurrence", "condition_concept_id")
        assert concept_ids == sorted(["11", "11", "12", "12", str(concept_id)])
        assert sum(map(int, project.read_values("condition_era", "condition_occurrence_count"))) == 5
