"""Quarantine of destructive and ambiguous dump changes until they are corrected or accepted."""

import gzip
import json
import shutil

import pytest

from tests.support.rules import PEOPLE, make_visit_sources, write_clinic
from tests.support.targets import on_targets

ALL_TARGETS = on_targets("directory", "duckdb", "postgres")


def make_events(row_count, year=2020):
    rows = (f"p{index % 2 + 1},{year}-01-01 00:{index // 60:02}:{index % 60:02},A\n" for index in range(row_count))
    return "id,date,code\n" + "".join(rows)


def make_people(birth_years, prefix="q"):
    rows = (f"{prefix}{index},F,{year}-01-02\n" for index, year in enumerate(birth_years))
    return "id,sex,born\n" + "".join(rows)


def count_conditions(project):
    return len(project.read_table("condition_occurrence"))


@ALL_TARGETS
def test_truncated_file_is_quarantined_until_accepted(project):
    write_clinic(project, events=make_events(100)).run()
    project.write_dump("d1", events=make_events(10), people=PEOPLE + "p3,F,1990-01-01\n")
    project.write_dump("d2", events=make_events(5, 2021))
    for output in (project.run(status=1).output, project.run("status").output):
        assert "dumps/d1 is quarantined. events.csv has 10 rows and had 100: it loses 90%" in output
        assert "`carrot etl --config config.yml accept dumps/d1`" in output
    assert (count_conditions(project), len(project.read_table("person"))) == (105, 2)

    assert "it loses 90%" in project.run("accept", "d1", "--yes").stdout
    assert (count_conditions(project), len(project.read_table("person"))) == (15, 3)
    assert "quarantined" not in project.run("status").output


def test_quarantine_ends_when_file_is_corrected(project):
    write_clinic(project, events=make_events(100)).run()
    expected = project.read_table("condition_occurrence")
    project.write_dump("d1", events=make_events(10))
    project.run(status=1)
    project.write_dump("d1", events=make_events(100))
    project.run()
    assert project.read_table("condition_occurrence") == expected
    assert "neither is any other dump" in project.run("accept", "d1", status=2).stderr


def test_accept_applies_only_to_quarantined_content(project):
    write_clinic(project, events=make_events(100)).run()
    project.write_dump("d1", events=make_events(50))
    project.run(status=1)
    project.write_dump("d1", events=make_events(20))
    assert "has 20 rows and had 100" in project.run("accept", "dumps/d1/", status=1).stderr
    project.run("accept", "d1")

    project.write_dump("d1", events=make_events(100))
    project.run()
    project.write_dump("d1", events=make_events(20))
    project.run(status=1)
    assert count_conditions(project) == 100


@pytest.mark.parametrize(
    ("old_count", "new_count", "expect", "status"),
    [
        (100, 80, {}, 0),
        (100, 79, {}, 1),
        (12, 2, {}, 0),
        (12, 1, {}, 1),
        (100, 89, {"max_row_loss": "5%"}, 1),
        (100, 1, {"max_row_loss": "100%"}, 0),
    ],
)
def test_row_loss_is_quarantined_only_above_threshold(project, old_count, new_count, expect, status):
    write_clinic(project, events=make_events(old_count), expect=expect).run()
    project.write_dump("d1", events=make_events(new_count))
    project.run(status=status)
    assert count_conditions(project) == (old_count if status else new_count)


@ALL_TARGETS
def test_truncated_file_after_state_loss_is_quarantined(project):
    write_clinic(project, events=make_events(100)).run()
    project.write_dump("d1", events=make_events(10))
    shutil.rmtree(project.directory / ".carrot")
    for _ in range(2):
        assert "has 10 rows and had 100" in project.run(status=1).stderr
        assert count_conditions(project) == 100


def test_rule_change_dropping_all_records_is_not_quarantined(project):
    write_clinic(project, events=make_events(100)).run()
    write_clinic(project, events=make_events(100), codes={"B": 12}).run()
    assert count_conditions(project) == 0


@ALL_TARGETS
def test_truncated_snapshot_is_quarantined_until_superseded(project):
    write_clinic(project, events=make_events(100), snapshots=True).run()
    project.write_dump("d2", people=PEOPLE, events=make_events(30))
    assert "has 30 rows and had 100 in dumps/d1" in project.run(status=1).stderr
    assert count_conditions(project) == 100
    project.write_dump("d3", people=PEOPLE, events=make_events(101))
    project.run()
    assert count_conditions(project) == 101


@pytest.mark.parametrize("is_current_removed", [False, True])
def test_new_snapshot_sorting_before_current_is_quarantined(project, is_current_removed):
    write_clinic(project, snapshots=True)
    shutil.rmtree(project.directory / "dumps/d1")
    project.write_dump("31-01-2024", people=PEOPLE, events=make_events(3))
    project.run()
    if is_current_removed:
        shutil.rmtree(project.directory / "dumps/31-01-2024")
    project.write_dump("29-02-2024", people=PEOPLE, events=make_events(4))
    assert "sorts before the current one, dumps/31-01-2024" in project.run(status=1).stderr
    assert count_conditions(project) == 3
    project.run("accept", "29-02-2024")
    assert count_conditions(project) == 4

    project.write_dump("30-04-2024", people=PEOPLE, events=make_events(5))
    shutil.rmtree(project.directory / ".carrot")
    project.run()
    assert count_conditions(project) == 5


def test_renamed_old_snapshot_does_not_become_current(project):
    write_clinic(project, events=make_events(3), snapshots=True).run()
    project.write_dump("d2", people=PEOPLE, events=make_events(4))
    project.run()
    (project.directory / "dumps/d1").rename(project.directory / "dumps/old")
    project.run()
    assert count_conditions(project) == 4


def test_new_snapshot_identical_to_removed_older_snapshot_is_quarantined(project):
    write_clinic(project, events=make_events(3), snapshots=True)
    project.write_dump("d2", people=PEOPLE, events=make_events(4))
    project.run()
    shutil.rmtree(project.directory / "dumps/d1")
    project.write_dump("d3", people=PEOPLE, events=make_events(3))
    for _ in range(2):
        assert "with the files of the older dumps/d1" in project.run(status=1).stderr
    assert count_conditions(project) == 4
    project.run("accept", "d3")
    project.write_dump("d3", people=PEOPLE + "p3,F,1990-01-01\n")
    project.run()
    assert count_conditions(project) == 3


@pytest.mark.parametrize("is_same_run", [False, True])
@pytest.mark.parametrize(
    ("new_years", "status"), [([1950] * 2 + [1980] * 8, 1), ([1950] + [1980] * 9, 0), ([1950] * 9, 0), ([1900] * 12, 0)]
)
def test_conflicting_birth_years_are_quarantined_only_above_threshold(project, new_years, status, is_same_run):
    write_clinic(project, make_people([1980] * 12).replace("-01-02", "-01-01"))
    if not is_same_run:
        project.run()
    project.write_dump("d2", people=make_people(new_years).replace("-01-02", "-01-01"))
    project.write_dump("d3", people=make_people([1990] * 12, "r"))
    message = project.run(status=status).stderr
    assert ("dumps/d2 is quarantined" in message and "`person_id_prefix`" in message) == (status == 1)
    years = project.read_values("person", "year_of_birth")
    assert (len(years), years.count("1950")) == (24, 0 if status else new_years.count(1950))


def test_birth_year_guard_checks_only_changes_in_overridden_dump(project):
    write_clinic(project, make_people([1980] * 12)).run()
    project.write_dump("d2", people=make_people([1950] * 12))
    project.run(status=1)
    project.run("accept", "d2")
    project.write_dump("d1", people=make_people([1980] * 13))
    project.run()
    assert project.read_values("person", "year_of_birth") == ["1950"] * 12 + ["1980"]


@pytest.mark.parametrize("is_same_run", [False, True])
@pytest.mark.parametrize(
    ("moved_day", "moved_count", "status"), [("2020-04-01", 2, 1), ("2020-04-01", 1, 0), ("2020-03-31", 10, 0)]
)
def test_reused_record_keys_are_quarantined_only_above_threshold(project, moved_day, moved_count, status, is_same_run):
    def make_visits(days):
        return "id,date,visit\n" + "".join(f"p1,{day},v{index}\n" for index, day in enumerate(days))

    project.write_dump("d1", visits=make_visits(["2020-01-01"] * 10))
    write_clinic(project, events="id,date,code,visit\np1,2020-01-01,A,v0\n", sources=make_visit_sources())
    if not is_same_run:
        project.run()
    days = [moved_day] * moved_count + ["2020-01-01"] * (10 - moved_count)
    project.write_dump("d2", visits=make_visits(days))
    assert ("record keys that it repeats" in project.run(status=status).stderr) == (status == 1)
    starts = project.read_values("visit_occurrence", "visit_start_date")
    assert starts.count(moved_day) == (0 if status else moved_count)


@ALL_TARGETS
def test_gzipped_file_of_deleted_part_is_quarantined(project):
    write_clinic(project).run()
    project.run("delete-tables", "condition_occurrence.d1.events")
    events = project.directory / "dumps/d1/events.csv"
    project.write("dumps/d1/events.csv.gz", gzip.compress(events.read_bytes()))
    events.unlink()
    assert "condition_occurrence were deleted" in project.run(status=1).stderr
    assert count_conditions(project) == 0
    assert "Remove --add" in project.run("accept", "d1", "--add", status=2).stderr
    project.run("accept", "d1")
    assert count_conditions(project) == 2


def test_max_rejected_counts_unknown_persons_and_publishes_other_dumps(project):
    write_clinic(project, expect={"max_rejected": "1%"}).run()
    project.write_dump("d2", events=make_events(98, 2021) + "nobody,2021-01-01,A\np1,,A\n")
    project.write_dump("d3", events=make_events(99, 2022) + "nobody,2022-01-01,A\n")
    message = project.run(status=1).stderr
    assert "dumps/d2 is quarantined. events.csv has 2 rejected rows of 100 (2.0%)" in message
    assert count_conditions(project) == 2 + 99
    project.run("accept", "d2")
    assert count_conditions(project) == 2 + 99 + 98


def test_min_rows_quarantines_dump_until_file_is_complete(project):
    write_clinic(project, expect={"min_rows": {"events.csv": 2}}).run()
    project.write_dump("d2", people="id,sex,born\np3,F,1990-01-01\n")
    assert "events.csv has 0 rows, and `expect.min_rows` is 2" in project.run(status=1).stderr
    assert len(project.read_table("person")) == 2
    project.write_dump("d2", events=make_events(2, 2021))
    project.run()
    assert len(project.read_table("person")) == 3


@pytest.mark.parametrize(
    ("expect", "message"),
    [
        ({"max_row_loss": 20}, "'max_row_loss' must be a percentage"),
        ({"max_rejected": "101%"}, "'max_rejected' must be a percentage"),
        ({"max_rows_loss": "5%"}, "Did you mean 'max_row_loss'?"),
        ({"min_rows": {"event.csv": 5}}, "Did you mean 'events.csv'?"),
    ],
)
def test_invalid_expect_is_config_error(project, expect, message):
    assert message in write_clinic(project, expect=expect).run(status=2).stderr


def test_run_map_publishes_truncated_file_only_with_accept(project):
    command = ("run", "map", "--rules", "rules.json", "--output-folder", "omop", "dumps/d1")
    write_clinic(project, events=make_events(100)).run_cli(*command)
    project.write_dump("d1", events=make_events(10))
    assert "again with --accept" in project.run_cli(*command, status=1).stderr
    project.run_cli(*command, "--accept")
    assert count_conditions(project) == 10


def test_daemon_logs_quarantine_once_and_resumes_after_accept(project, daemon):
    write_clinic(project, events=make_events(100), settings={"quiet_seconds": 0.1})
    daemon.start()
    daemon.wait_for_rows(100)
    project.write_dump("d1", events=make_events(10))
    daemon.wait_for_log("dumps/d1 is quarantined")
    project.write_dump("d2", events=make_events(5, 2021))
    daemon.wait_for_rows(105)
    [asset] = json.loads(project.run("status", "--json").stdout)["assets"]
    assert any("is quarantined" in line for line in asset["failures"])

    project.run("accept", "d1")
    project.write_dump("d3", events=make_events(1, 2022))
    daemon.wait_for_rows(16)
    assert daemon.log.count("is quarantined") == 1
