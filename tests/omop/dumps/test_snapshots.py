"""`dumps: snapshot` and `drop_duplicates`."""

import shutil

from tests.support.rules import EVENTS, PEOPLE, make_events_in_year, write_clinic


def get_years(project):
    return sorted({day[:4] for day in project.read_values("condition_occurrence", "condition_start_date")})


def test_snapshot_reads_each_table_from_latest_dump_containing_it(project):
    write_clinic(project, snapshots=True).write_dump("d2", events=make_events_in_year(2021))
    assert "d1/events.csv" not in project.run("plan").stdout
    assert "Source files to map: 2" in project.run().stderr
    assert (get_years(project), len(project.read_table("person"))) == (["2021"], 2)
    assert [(row["dump"], row["file"]) for row in project.read_report("summary")] == [
        ("d1", "people.csv"),
        ("d2", "events.csv"),
    ]
    project.write_dump("d3", people="id,sex,born\np2,M,1975-06-07\n", events=make_events_in_year(2022))
    project.run()
    assert get_years(project) == ["2022"]
    assert [row["person_id"] for row in project.read_table("person")] == ["2"]
    assert [row["condition_occurrence_id"] for row in project.read_table("condition_occurrence")] == ["3"]
    assert "d2/events.csv is superseded" in project.run("status").stdout


def test_snapshot_invalid_empty_or_deleted_falls_back_to_previous(project):
    write_clinic(project, snapshots=True).write_dump("d2", events="id,day\n")
    project.run(status=1)
    assert get_years(project) == ["2020"]
    project.write_dump("d2", events="id,date,code\n")
    assert "d2/events.csv has no rows" in project.run(status=1).stderr
    assert get_years(project) == ["2020"]
    project.write_dump("d2", events=make_events_in_year(2021))
    project.run()
    shutil.rmtree(project.directory / "dumps/d2")
    project.run()
    assert get_years(project) == ["2021"]
    project.run("delete-tables", "--dump", "d2")
    assert get_years(project) == ["2020"]


def test_snapshot_mode_disabled_maps_superseded_dumps(project):
    write_clinic(project, snapshots=True).write_dump("d2", people=PEOPLE, events=make_events_in_year(2021))
    project.run()
    project.configure()
    project.run()
    assert get_years(project) == ["2020", "2021"]


def test_drop_duplicates_publishes_one_record_and_counts_duplicates(project):
    events_with_duplicate = EVENTS + "p1,2020-01-03,A\np1,2020-01-03 10:00,A\n"
    write_clinic(project, events=events_with_duplicate, drop_duplicates=True).run()
    assert (len(project.read_table("condition_occurrence")), project.sum_summary("repeats")) == (3, 1)
    project.write_dump("d2", events=events_with_duplicate + "p2,2021-01-01,A\n" * 3)
    project.run()
    assert (len(project.read_table("condition_occurrence")), project.sum_summary("repeats")) == (4, 7)
    project.configure()
    project.run()
    assert (len(project.read_table("condition_occurrence")), project.sum_summary("repeats")) == (7, 4)
