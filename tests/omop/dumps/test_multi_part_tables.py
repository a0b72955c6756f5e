"""One source table from several files: `files` patterns, and directories of Parquet parts."""

import gzip
import re
import shutil

import pytest

from tests.support.dump_files import HEADER, assert_dump_fails, get_days, make_events, make_parquet
from tests.support.rules import PEOPLE, make_clinic_rules, make_visit_sources
from tests.support.targets import on_targets

SOURCES = {"events.csv": {"files": "events_*"}}


@pytest.fixture
def dump_directory(project):
    """Return the directory of an unmapped dump whose events table has three parts."""
    project.write_rules(make_clinic_rules())
    project.configure(sources=SOURCES)
    project.write_dump("d1", people=PEOPLE, events_1=make_events(1), events_2=make_events(2), events_10=make_events(3))
    return project.directory / "dumps/d1"


def get_rows(project):
    return sorted(tuple(row.items()) for row in project.read_table("condition_occurrence"))


def list_output_files(project):
    return sorted(path.name.split(".", 1)[1] for path in project.output.glob("condition_occ*"))


def test_parts_are_reported_in_natural_order_with_separate_row_numbers(project, dump_directory):
    project.write_dump("d1", events_10=make_events(3) + "p9,2020-01-04,A\n")
    project.run("validate")
    assert re.search(r"events \(parts\) +4 ", project.run().stdout)
    assert get_days(project) == [1, 2, 3]
    files = [row["file"] for row in project.read_report("summary")]
    assert files == ["events_1.csv", "events_2.csv", "events_10.csv", "people.csv"]
    assert [reject[:2] for reject in project.read_rejects()] == [("events_10.csv", 3)]
    assert list_output_files(project) == ["d1.events_1.tsv", "d1.events_10.tsv", "d1.events_2.tsv"]
    assert len(project.read_table("condition_era")) == 1


def test_float_codes_in_one_part_are_detected_for_that_part_only(project):
    project.write_rules(make_clinic_rules({"5": 11}))
    project.configure(sources=SOURCES)
    mixed_codes = "id,date,code\np2,2020-01-03,5.0\np2,2020-01-04,A\n"
    project.write_dump("d1", people=PEOPLE, events_1="id,date,code\np1,2020-01-03,5.0\n", events_2=mixed_codes)
    project.run()
    assert project.read_values("condition_occurrence", "person_id") == ["p1"]


def test_new_part_is_only_file_mapped(project, dump_directory):
    project.run()
    original_rows = get_rows(project)
    project.write_dump("d1", events_3=make_events(4))
    assert "events_3.csv: it is new" in project.run("plan").stdout
    assert "Source files to map: 1" in project.run().stderr
    assert get_days(project) == [1, 2, 3, 4]
    assert set(original_rows) < set(get_rows(project))
    assert "up to date" in project.run().stderr


@pytest.mark.parametrize("name", ["events_2.csv", "events_2.csv.gz", "events_2.parquet"])
def test_changed_part_replaces_its_records(project, dump_directory, name):
    project.run()
    (dump_directory / "events_2.csv").unlink()
    text = make_events(9).encode()
    contents = {"csv": text, "gz": gzip.compress(text), "parquet": make_parquet(9)}
    (dump_directory / name).write_bytes(contents[name.rpartition(".")[2]])
    project.run()
    assert get_days(project) == [1, 3, 9]


@on_targets("directory", "duckdb")
def test_renumbered_parts_preserve_ids_and_are_not_remapped(project, dump_directory):
    project.run()
    original_rows = get_rows(project)
    for old_number, new_number in ((10, 11), (2, 10), (1, 2)):
        (dump_directory / f"events_{old_number}.csv").rename(dump_directory / f"events_{new_number}.csv")
    dump_directory.rename(dump_directory.with_name("renamed"))
    assert "Source files to map" not in project.run().stderr
    assert get_rows(project) == original_rows


def test_missing_part_retains_records_when_other_parts_are_added(project, dump_directory):
    project.write_dump("d1", events_1=make_events(1, 1))
    project.run()
    (dump_directory / "events_1.csv").unlink()
    project.run()
    assert get_days(project) == [1, 1, 2, 3]
    assert "events_1.csv is gone" in project.run("status").stdout
    project.write_dump("d1", events_11=make_events(4))
    project.run()
    assert get_days(project) == [1, 1, 2, 3, 4]


@pytest.mark.parametrize("has_intermediate_run", [False, True])
def test_repartitioned_table_has_no_duplicate_rows(project, dump_directory, has_intermediate_run):
    project.run()
    for path in dump_directory.glob("events_*"):
        path.unlink()
    if has_intermediate_run:
        project.run()
    project.write_dump("d1", events_a=make_events(1, 2), events_b=make_events(3, 4))
    project.run()
    assert get_days(project) == [1, 2, 3, 4]


def test_files_pattern_added_preserves_records_of_existing_file(project):
    project.write_rules(make_clinic_rules())
    project.write_dump("d1", people=PEOPLE, events=make_events(1))
    project.run()
    original_rows = get_rows(project)
    project.write("dumps/d1/events (1).csv", make_events(2))
    project.configure(sources={"events.csv": {"files": "events*.csv"}})
    assert "Source files to map: 1" in project.run().stderr
    assert get_days(project) == [1, 2]
    project.configure(ignore_files="events (1).csv")
    project.run()
    assert get_rows(project) == original_rows


def test_dumps_with_different_parts_publish_duplicate_events_once(project, dump_directory):
    project.write_dump("d2", events=make_events(1, 2, 3, 4))
    project.write_dump("d3", events_a=make_events(4, 1), events_b=make_events(5))
    project.run()
    assert get_days(project) == [1, 2, 3, 4, 5]


def test_snapshot_reads_all_parts_from_latest_dump(project, dump_directory):
    project.configure(sources=SOURCES, snapshots=True)
    project.run()
    project.write_dump("d2", events_1=make_events(7), events_2=HEADER, events_3=make_events(8))
    project.run("validate")
    project.run()
    assert get_days(project) == [7, 8]
    (project.directory / "dumps/d2/events_3.csv").unlink()
    project.write_dump("d2", events_1=make_events(9))
    project.run()
    assert get_days(project) == [9]


def test_record_key_in_later_part_replaces_record(project, dump_directory):
    sources = make_visit_sources()
    sources["visits.csv"]["files"] = "visits_*.csv"
    sources["events.csv"]["files"] = "events_1.csv"
    project.configure(sources=sources, ignore_files=["events_2.csv", "events_10.csv"])
    project.write_dump(
        "d1",
        events_1="id,date,code,visit\np1,2020-01-03,A,v1\n",
        visits_2="id,date,visit\np1,2020-01-01,v1\n",
        visits_10="id,date,visit\np1,2020-01-02,v1\n",
    )
    project.run()
    [visit], [event] = (project.read_table("visit_occurrence"), project.read_table("condition_occurrence"))
    assert visit["visit_start_date"] == "2020-01-02"
    assert event["visit_occurrence_id"] == visit["visit_occurrence_id"]


def test_parts_with_same_stem_get_separate_output_files(project, dump_directory):
    (dump_directory / "events_1.parquet").write_bytes(make_parquet(4))
    project.run()
    assert get_days(project) == [1, 2, 3, 4]
    assert len(list_output_files(project)) == 4


def test_deleted_part_stays_deleted_when_renamed_until_restored(project, dump_directory):
    project.run()
    project.run("delete-tables", "condition_occurrence.d1.events_2", "--yes")
    (dump_directory / "events_2.csv").rename(dump_directory / "events_5.csv")
    project.run()
    assert get_days(project) == [1, 3]
    project.run("delete-tables", "condition_occurrence.d1.events_5", "--restore")
    project.run()
    assert get_days(project) == [1, 2, 3]


@on_targets("directory", "duckdb")
@pytest.mark.parametrize("is_dump_missing", [False, True])
def test_recovery_restores_missing_and_renamed_parts_once(project, dump_directory, is_dump_missing):
    project.run()
    (dump_directory / "events_2.csv").unlink()
    project.write_dump("d1", events_3=make_events(2, 2, 4))
    project.run()
    shutil.rmtree(project.directory / ".carrot")
    (dump_directory / "events_1.csv").rename(dump_directory / "events_0.csv")
    if is_dump_missing:
        shutil.rmtree(dump_directory)
    assert "recovers from that output" in project.run().stderr
    assert get_days(project) == [1, 2, 2, 3, 4]


def test_recovery_from_older_state_does_not_duplicate_renamed_part(project, dump_directory):
    project.run()
    shutil.copytree(project.directory / ".carrot", project.directory / "backup")
    (dump_directory / "events_1.csv").rename(dump_directory / "events_0.csv")
    project.run()
    shutil.rmtree(project.directory / ".carrot")
    (project.directory / "backup").rename(project.directory / ".carrot")
    project.run()
    assert get_days(project) == [1, 2, 3]


def test_rule_removal_applies_to_missing_part(project, dump_directory):
    project.write_dump("d1", events_2=HEADER + "p1,2020-01-02,B\np1,2020-01-04,A\n")
    project.run()
    (dump_directory / "events_2.csv").unlink()
    project.write_rules(make_clinic_rules({"A": 11}))
    project.run()
    assert get_days(project) == [1, 3, 4]


def test_emptied_part_fails_dump(project, dump_directory):
    project.run()
    project.write_dump("d1", events_2=HEADER)
    assert "events_2.csv has no rows" in project.run("validate", status=1).output
    assert "events_2.csv now has no rows" in project.run(status=1).stderr
    assert get_days(project) == [1, 2, 3]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("events_3.csv", make_events(2), "are identical"),
        ("events_2.csv.gz", gzip.compress(make_events(2).encode()), "could each be the table"),
        ("events_3.json", "[]", "unsupported format"),
        ("events.csv", make_events(1, 2, 3), "could each be the table"),
        ("events-3.csv", make_events(4), "same header"),
    ],
    ids=["copy", "compressed copy", "unsupported", "whole table", "outside the pattern"],
)
def test_ambiguous_file_among_parts_fails_dump(project, dump_directory, name, content, message):
    project.write(dump_directory / name, content)
    assert_dump_fails(project, name, message, "`ignore_files`")


def test_file_matching_patterns_of_two_tables_fails_dump(project, dump_directory):
    project.configure(sources=SOURCES | {"people.csv": {"files": "*_1.csv"}})
    assert_dump_fails(project, "events_1.csv matches `files` of both")


def test_hook_output_of_renamed_part_is_not_duplicated(project, dump_directory):
    hook = {"bash": "cp {input} {output}", "input": "dumps", "output": "extracted"}
    project.configure(input=hook, sources=SOURCES)
    project.run()
    (dump_directory / "events_1.csv").rename(dump_directory / "events_4.csv")
    project.run()
    assert get_days(project) == [1, 2, 3]


def test_daemon_detects_new_parts_and_unread_files(project, dump_directory, daemon):
    project.configure({"sweep_seconds": 3600, "quiet_seconds": 0.2}, sources=SOURCES)
    daemon.start()
    daemon.wait_for_rows(3)
    project.write_dump("d1", **{"events-3": make_events(4)})
    daemon.wait_for_log("events-3.csv would not be read")
    (dump_directory / "events-3.csv").rename(dump_directory / "events_3.csv")
    daemon.wait_for_rows(4)


@pytest.mark.parametrize("key", ["files", "reader"])
def test_source_setting_for_unknown_file_is_config_error(project, dump_directory, key):
    value = "events_*" if key == "files" else {"encoding": "cp1252"}
    project.configure(sources={"event.csv": {key: value}})
    lines = (project.directory / "config.yml").read_text().splitlines()
    line_number = next(number for number, line in enumerate(lines, 1) if "event.csv" in line)
    output = project.run(status=2).stderr
    assert f"config.yml:{line_number}" in output
    assert "Did you mean 'events.csv'?" in output
    assert "has no effect" in project.run("validate", status=2).output


def test_source_setting_for_unselected_table_is_accepted(project, dump_directory):
    project.write_dump("d2", events_1=make_events(4))
    project.configure(sources=SOURCES, tables=["person"])
    project.run()
    assert len(project.read_table("person")) == 2


@pytest.fixture
def parquet_dump_directory(project):
    project.write_rules(make_clinic_rules())
    project.write_dump("d1", people=PEOPLE)
    project.write("dumps/d1/events/year=2020/part-0-abc.snappy.parquet", make_parquet(1))
    project.write("dumps/d1/events/part-1-abc.snappy.parquet", make_parquet(2))
    project.write("dumps/d1/events/_SUCCESS", "")
    project.write("dumps/d1/events/_temporary/part-2.parquet", make_parquet(3))
    return project.directory / "dumps/d1"


@pytest.mark.parametrize("name", ["events", "events.parquet"])
@pytest.mark.parametrize("input_path", ["dumps", "dumps/d1"])
def test_parquet_directory_is_one_table(project, parquet_dump_directory, name, input_path):
    (parquet_dump_directory / "events").rename(parquet_dump_directory / name)
    project.configure(input=input_path)
    project.run("validate")
    project.run()
    assert get_days(project) == [1, 2]
    assert project.read_report("summary")[0]["file"] == f"{name}/part-1-abc.snappy.parquet"


def test_parquet_directory_reexported_replaces_records(project, parquet_dump_directory):
    project.run()
    shutil.rmtree(parquet_dump_directory / "events")
    project.write(parquet_dump_directory / "events/part-0-def.parquet", make_parquet())
    assert "now has no rows" in project.run(status=1).stderr
    project.write(parquet_dump_directory / "events/part-1-def.parquet", make_parquet(2, 5))
    project.run()
    assert get_days(project) == [2, 5]


@pytest.mark.parametrize("name", ["_delta_log/0.json", "metadata/snap-1.avro", "more.csv"])
def test_parquet_directory_with_other_data_fails_dump(project, parquet_dump_directory, name):
    project.write(parquet_dump_directory / "events" / name, make_events(4))
    assert_dump_fails(project, name, "is not a Parquet part")


@pytest.mark.parametrize(("input_path", "pattern"), [("dumps", "**/events.csv"), ("dumps/d1", "years/*/events.csv")])
def test_files_pattern_reads_subdirectories(project, input_path, pattern):
    project.write_rules(make_clinic_rules())
    project.write_dump("d1", people=PEOPLE)
    project.write_dump("d1/years/2019", events=make_events(1))
    project.write_dump("d1/years/2020", events=make_events(2))
    project.configure(input=input_path, sources={"events.csv": {"files": pattern}})
    project.run()
    assert get_days(project) == [1, 2]
