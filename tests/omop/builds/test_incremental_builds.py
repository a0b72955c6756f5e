"""The effect of each type of input, rule and config change on an incremental build."""

import gzip
import json
import os
import shutil

import pytest

from tests.support.rules import EVENTS, PEOPLE, make_clinic_rules, make_events_in_year, make_person_rules, write_clinic

CONDITIONS = "condition_occurrence"


@pytest.fixture
def built_project(project):
    write_clinic(project).run()
    return project


def run_and_count_mapped_files(project):
    lines = project.run().stderr.splitlines()
    return sum(int(line.split()[-1]) for line in lines if "Source files to map" in line)


def read_start_years(project):
    return [start_date[:4] for start_date in project.read_values(CONDITIONS, "condition_start_date")]


def read_concept_ids(project):
    return project.read_values(CONDITIONS, "condition_concept_id")


def test_build_changed_mtime_or_formatting_maps_and_writes_nothing(built_project):
    stats_before = built_project.stat_output_files()
    os.utime(built_project.directory / "dumps/d1/events.csv", (0, 0))
    built_project.write("config.yml", "# A note\n" + (built_project.directory / "config.yml").read_text())
    assert "up to date" in built_project.run().stderr
    rules = json.loads((built_project.directory / "rules.json").read_text())
    built_project.write("rules.json", json.dumps(rules, indent=4))
    assert run_and_count_mapped_files(built_project) == 0
    assert built_project.stat_output_files() == stats_before


def test_build_new_dump_maps_only_its_files_and_keeps_ids(built_project):
    rows, people, stats_before = (
        built_project.read_table(CONDITIONS),
        built_project.read_table("person_ids"),
        built_project.stat_output_files(),
    )
    built_project.write_dump("d0", people="id,sex,born\np0,F,1990-01-01\n", events=make_events_in_year(2019))
    assert run_and_count_mapped_files(built_project) == 2
    assert built_project.read_table(CONDITIONS)[2:] == rows
    assert built_project.read_table("person_ids") == [*people, {"SOURCE_SUBJECT": "p0", "TARGET_SUBJECT": "3"}]
    unchanged_file = f"{CONDITIONS}.d1.events.tsv"
    assert built_project.stat_output_files()[unchanged_file] == stats_before[unchanged_file]


def test_build_edited_file_replaces_records_with_new_ids(built_project):
    built_project.write_dump("d1", events=make_events_in_year(2021))
    assert run_and_count_mapped_files(built_project) == 1
    assert read_start_years(built_project) == ["2021", "2021"]
    assert [row[f"{CONDITIONS}_id"] for row in built_project.read_table(CONDITIONS)] == ["3", "4"]


def test_build_file_in_another_format_replaces_records(built_project):
    (built_project.directory / "dumps/d1/events.csv").unlink()
    built_project.write("dumps/d1/Events.tsv.gz", gzip.compress(make_events_in_year(2021).replace(",", "\t").encode()))
    built_project.run()
    assert read_start_years(built_project) == ["2021", "2021"]


def test_build_changed_rule_remaps_only_its_file(built_project):
    built_project.write_rules(make_clinic_rules({"A": 99}))
    assert run_and_count_mapped_files(built_project) == 1
    assert read_concept_ids(built_project) == ["99"]
    built_project.write_rules(make_person_rules())
    assert run_and_count_mapped_files(built_project) == 0
    assert read_concept_ids(built_project) == []


def test_build_late_person_publishes_pending_event(project):
    write_clinic(project, events="id,date,code\np3,2020-01-01,A\np1,2020-01-01,A\n").run()
    rows_before = project.read_table(CONDITIONS)
    project.write_dump("d2", people="id,sex,born\np3,F,1990-01-01\n")
    assert run_and_count_mapped_files(project) == 1
    assert project.read_table(CONDITIONS)[1:] == rows_before
    assert (len(project.read_table(CONDITIONS)), project.read_rejects()) == (2, [])


def test_build_removed_and_restored_person_keeps_id(built_project):
    people = built_project.read_table("person")
    built_project.write_dump("d1", people="id,sex,born\np2,M,1975-06-07\np3,F,1990-01-01\n")
    built_project.run()
    assert built_project.read_values(CONDITIONS, "person_id") == ["p2"]
    built_project.write_dump("d1", people=PEOPLE)
    built_project.run()
    assert built_project.read_table("person") == people


def test_build_copied_dump_is_deduplicated_until_original_changes(built_project):
    shutil.copytree(built_project.directory / "dumps/d1", built_project.directory / "dumps/d2")
    built_project.run()
    assert (read_start_years(built_project), built_project.sum_summary("repeats")) == (["2020"] * 2, 2)
    built_project.write_dump("d1", events=make_events_in_year(2021))
    built_project.run()
    assert (read_start_years(built_project), built_project.sum_summary("repeats")) == (["2020"] * 2 + ["2021"] * 2, 0)


def test_build_renamed_dump_is_not_remapped(built_project):
    rows = built_project.read_table(CONDITIONS)
    (built_project.directory / "dumps/d1").rename(built_project.directory / "dumps/first")
    assert run_and_count_mapped_files(built_project) == 0
    assert built_project.read_table(CONDITIONS) == rows
    assert {row["dump"] for row in built_project.read_report("summary")} == {"first"}


def test_build_renamed_and_edited_dump_replaces_records(built_project):
    (built_project.directory / "dumps/d1").rename(built_project.directory / "dumps/first")
    built_project.write_dump("first", events=make_events_in_year(2021))
    built_project.run()
    assert read_start_years(built_project) == ["2021", "2021"]


def test_build_new_dump_sharing_file_with_deleted_dump_is_separate(built_project):
    shutil.rmtree(built_project.directory / "dumps/d1")
    built_project.write_dump("d2", people=PEOPLE)
    built_project.run()
    built_project.write_dump("d2", events=make_events_in_year(2021))
    built_project.run()
    assert read_start_years(built_project) == ["2020", "2020", "2021", "2021"]


def test_build_moved_project_maps_nothing(built_project, tmp_path_factory):
    built_project.directory = shutil.copytree(built_project.directory, tmp_path_factory.mktemp("new") / "home")
    assert run_and_count_mapped_files(built_project) == 0


@pytest.mark.parametrize("missing_path", ["dumps/d1/events.csv", "dumps/d1", "dumps"])
def test_build_missing_source_keeps_records(built_project, missing_path):
    stats_before = built_project.stat_output_files()
    (built_project.directory / missing_path).rename(built_project.directory / "away")
    assert "Their records are kept" in built_project.run().stderr
    assert built_project.stat_output_files() == stats_before


def test_build_dump_removed_from_config_keeps_records(built_project):
    built_project.write_dump("d2", events=make_events_in_year(2021))
    built_project.configure(dumps=["d2"])
    assert "dumps/d1/events.csv" in built_project.run().stderr
    assert len(read_start_years(built_project)) == 4


def test_build_changed_rules_for_missing_file_apply_only_removals(built_project):
    (built_project.directory / "dumps/d1/events.csv").unlink()
    built_project.write_rules(make_clinic_rules({"A": 99, "C": 13}))
    built_project.run()
    assert read_concept_ids(built_project) == ["11"]
    assert built_project.read_values("observation_period", "person_id") == ["p1"]
    assert (built_project.sum_summary("rows_mapped"), built_project.sum_summary("rows_unmatched")) == (3, 1)
    assert "The rest stay on old rules" in built_project.run("status").stdout
    built_project.write_dump("d1", events=EVENTS)
    built_project.run()
    assert read_concept_ids(built_project) == ["99"]


def test_build_clean_rewrites_all_files_including_retained_records(built_project):
    shutil.rmtree(built_project.directory / "dumps/d1")
    stats_before, unmanaged_path = built_project.stat_output_files(), built_project.write("omop/notes.txt", "mine")
    built_project.configure(settings={"clean": True})
    built_project.run()
    assert all(
        built_project.stat_output_files()[name] != stat_signature for name, stat_signature in stats_before.items()
    )
    assert (read_start_years(built_project), unmanaged_path.read_text()) == (["2020", "2020"], "mine")


@pytest.mark.parametrize("content", ["", "id,date,code\n"])
def test_build_emptied_file_fails_and_keeps_records(built_project, content):
    built_project.write_dump("d1", events=content)
    assert "events.csv" in built_project.run(status=1).stderr
    assert read_start_years(built_project) == ["2020", "2020"]


def test_build_edited_or_deleted_output_file_is_rewritten(built_project):
    people = built_project.read_table("person")
    built_project.write("omop/person.tsv", "oops")
    (built_project.output / f"{CONDITIONS}.d1.events.tsv").unlink()
    assert run_and_count_mapped_files(built_project) == 0
    assert (built_project.read_table("person"), len(read_start_years(built_project))) == (people, 2)


def test_plan_lists_files_to_map_and_changes_nothing(project):
    assert "never built" in write_clinic(project).run("plan").stdout
    assert sorted(path.name for path in project.directory.iterdir()) == ["config.yml", "dumps", "rules.json"]
    project.run()
    assert project.run("plan").stdout == "omop is up to date\n"
    project.write_rules(make_clinic_rules({"A": 99}))
    (asset,) = json.loads(project.run("plan", "--json").stdout)["assets"]
    assert asset["reasons"] == ["rules.json changed"]
    assert asset["work"] == ["map dumps/d1/events.csv: its rules or options changed"]
    assert read_concept_ids(project) == ["11", "12"]
