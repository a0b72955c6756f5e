"""`exclude_persons`: reversible exclusion, invalid exclusion lists, and recovery after state loss."""

import shutil
from dataclasses import replace

import polars as pl
import pytest

from carrot.errors import InputError
from carrot.omop import exclusion
from carrot.omop.task import OmopTask
from tests.support.rules import make_visit_sources, write_clinic
from tests.support.targets import on_targets

EXCLUSION_CONFIG = {"file": "optouts.csv", "column": "patient_id"}
SOURCE_IDS = [f"pat{index}x" for index in range(8)]


def make_people(source_ids):
    return "id,sex,born\n" + "".join(f"{source_id},F,1980-01-02\n" for source_id in source_ids)


def make_events(source_ids, year=2020):
    return "id,date,code\n" + "".join(f"{source_id},{year}-01-03,A\n" for source_id in source_ids)


def write_exclusion_list(project, source_ids):
    project.write("optouts.csv", "patient_id\n" + "".join(f"{source_id}\n" for source_id in source_ids))


def create_project(project, listed_ids, source_ids=SOURCE_IDS, **keys):
    write_exclusion_list(project, listed_ids)
    return write_clinic(
        project, make_people(source_ids), make_events(source_ids), exclude_persons=EXCLUSION_CONFIG, **keys
    )


def get_published_ids(project):
    """Return the `person_id` of each published person, by source id."""
    published_ids = {row["person_id"] for row in project.read_table("person")}
    pairs = ((row["SOURCE_SUBJECT"], row["TARGET_SUBJECT"]) for row in project.read_table("person_ids"))
    return {source_id: person_id for source_id, person_id in pairs if person_id in published_ids}


def delete_state(project):
    shutil.rmtree(project.directory / ".carrot")


@on_targets()
def test_exclusion_of_published_person_is_reversible(project):
    absent_ids = [f"absent{index}" for index in range(5)]
    create_project(project, absent_ids).run()
    original_ids = get_published_ids(project)
    write_exclusion_list(project, [*absent_ids, f" {SOURCE_IDS[-1]} "])
    project.write_dump("d2", events=make_events(SOURCE_IDS, 2021))
    project.run()
    assert list(get_published_ids(project)) == SOURCE_IDS[:-1]
    assert project.read_values("condition_occurrence", "person_id") == sorted(SOURCE_IDS[:-1] * 2)
    assert project.sum_summary("rows_excluded") == 3

    write_exclusion_list(project, absent_ids)
    project.run()
    assert get_published_ids(project) == original_ids
    assert project.read_values("condition_occurrence", "person_id") == sorted(SOURCE_IDS * 2)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "The file does not exist."),
        ("", "cannot read it"),
        ("id\npat0x\n", "patient_id"),
        ("patient_id\n", "It lacks 2 of the 2 ids of the last good list (100%)"),
    ],
)
def test_exclusion_list_invalid_publishes_no_new_person(project, content, message):
    create_project(project, SOURCE_IDS[:2]).run()
    (project.directory / "optouts.csv").unlink()
    if content is not None:
        project.write("optouts.csv", content)
    project.write_dump("d2", people=make_people(["new"]))
    assert message in project.run(status=1).stderr
    assert "accept optouts.csv`" in project.run("status").output
    assert list(get_published_ids(project)) == SOURCE_IDS[2:]

    write_exclusion_list(project, SOURCE_IDS[:2])
    project.run()
    assert list(get_published_ids(project)) == [*SOURCE_IDS[2:], "new"]


def test_exclusion_list_truncated_excludes_old_and_new_ids_until_accepted(project):
    create_project(project, SOURCE_IDS[:3]).run()
    write_exclusion_list(project, SOURCE_IDS[2:4])
    project.write_dump("d2", people=make_people(["new"]), events=make_events(SOURCE_IDS, 2021))
    assert "It lacks 2 of the 3 ids" in project.run(status=1).stderr
    assert project.read_values("condition_occurrence", "person_id") == sorted(SOURCE_IDS[4:] * 2)

    project.run("accept", "optouts.csv", "--yes")
    assert sorted(get_published_ids(project)) == ["new", *SOURCE_IDS[:2], *SOURCE_IDS[4:]]
    write_exclusion_list(project, SOURCE_IDS[:1])
    project.run(status=1)


def test_exclusion_list_missing_and_accepted_applies_last_valid_list(project):
    create_project(project, [SOURCE_IDS[0], "listed"]).run()
    (project.directory / "optouts.csv").unlink()
    project.write_dump("d2", people=make_people(["listed", "new"]))
    project.run(status=1)
    assert "the last good list applies" in project.run("accept", "optouts.csv", "--yes").stderr
    project.write_dump("d3", people=make_people(["newer"]))
    project.run()
    assert list(get_published_ids(project)) == [*SOURCE_IDS[1:], "new", "newer"]


def accept_unreadable_list(project):
    create_project(project, SOURCE_IDS[:1]).run()
    project.write("optouts.csv", "wrong_column\npat0x\n")
    project.run(status=1)
    project.run("accept", "optouts.csv", "--yes")


def test_exclusion_list_unreadable_stays_accepted_when_error_text_changes(project, monkeypatch):
    def raise_reworded_error(path, columns):
        raise InputError("A different wording.")

    accept_unreadable_list(project)
    monkeypatch.setattr(exclusion, "read_table", raise_reworded_error)
    assert "A different wording." in project.run("validate", status=1).output
    project.write_dump("d2", people=make_people(["new"]))
    assert "the last good list applies" in project.run().stderr
    assert list(get_published_ids(project)) == [*SOURCE_IDS[1:], "new"]


def test_exclusion_list_unreadable_is_quarantined_again_when_content_changes(project):
    accept_unreadable_list(project)
    project.write("optouts.csv", "wrong_column\npat0x\nnew\n")
    project.write_dump("d2", people=make_people(["new"]))
    assert "optouts.csv is quarantined" in project.run(status=1).stderr
    assert list(get_published_ids(project)) == SOURCE_IDS[1:]


def test_exclusion_list_rounded_id_fails_and_other_ids_are_excluded(project):
    create_project(project, []).run()
    write_exclusion_list(project, ["4.85777E+09", SOURCE_IDS[0]])
    message = "row 2, column 'patient_id': the id is in scientific notation"
    assert message in project.run(status=1).stderr
    assert list(get_published_ids(project)) == SOURCE_IDS[1:]
    assert message in project.run("validate", status=1).output


def test_exclusion_list_parquet_matches_ids_altered_by_spreadsheet(project):
    pl.DataFrame({"id": ["7", "ab1", "12.0", "0030"]}).write_parquet(project.directory / "a.parquet")
    source_ids = ["007", "AB1", "12", "30", "70", "3"]
    exclusion_config = {"file": "a.parquet", "column": "id"}
    write_clinic(project, make_people(source_ids), make_events(source_ids), exclude_persons=exclusion_config)
    assert "4 people are withheld whose id differs" in project.run().stderr
    assert list(get_published_ids(project)) == ["70", "3"]


def test_exclusion_list_without_matches_logs_warning(project):
    assert "none of its 1 ids is a known person" in create_project(project, ["x"]).run().stderr


@on_targets()
def test_exclusion_after_state_loss_preserves_ids_and_last_valid_list(project):
    create_project(project, [SOURCE_IDS[0]]).run()
    original_ids = get_published_ids(project)
    write_exclusion_list(project, [SOURCE_IDS[0], SOURCE_IDS[-1]])
    project.run()
    assert SOURCE_IDS[-1] not in str(project.read_table("person_ids"))

    delete_state(project)
    write_exclusion_list(project, ["other1", "other2"])
    project.write_dump("d2", people=make_people(["new"]))
    assert "It lacks 2 of the 2 ids" in project.run(status=1).stderr
    assert list(get_published_ids(project)) == SOURCE_IDS[1:-1]

    project.run("accept", "optouts.csv", "--yes")
    assert get_published_ids(project) == original_ids | {SOURCE_IDS[0]: "8", "new": "9"}


def test_exclusion_after_state_loss_reserves_id_of_person_in_no_dump(project):
    create_project(project, []).run()
    original_ids = get_published_ids(project)
    write_exclusion_list(project, SOURCE_IDS[-1:])
    shutil.move(project.directory / "dumps/d1", project.directory / "away")
    project.write_dump("d2", events=make_events(SOURCE_IDS[:1], 2021))
    project.run()
    assert project.read_values("condition_occurrence", "person_id") == [SOURCE_IDS[0], *SOURCE_IDS[:-1]]

    delete_state(project)
    project.write_dump("d3", people=make_people(["new"]))
    project.run()
    assert get_published_ids(project)["new"] == "9"
    project.write_dump("d4", people=make_people(SOURCE_IDS[-1:]))
    project.configure()
    project.run()
    assert get_published_ids(project) == original_ids | {"new": "9"}
    assert project.read_table("excluded_ids") == []


def test_exclusion_after_state_loss_agrees_with_person_id_map(project):
    pairs = "".join(f"{source_id},{number}\n" for number, source_id in enumerate(SOURCE_IDS, 50))
    project.write("ids.csv", "SOURCE_SUBJECT,TARGET_SUBJECT\n" + pairs)
    create_project(project, SOURCE_IDS[:1], person_id_map="ids.csv").run()
    delete_state(project)
    project.configure(person_id_map="ids.csv")
    project.run()
    assert get_published_ids(project)[SOURCE_IDS[0]] == "50"


def test_exclusion_after_state_and_list_loss_publishes_no_new_unmasked_person(project):
    create_project(project, ["2"], ["1", "2"], no_mask_person_id=True).run()
    delete_state(project)
    (project.directory / "optouts.csv").unlink()
    project.run(status=1)
    assert [row["person_id"] for row in project.read_table("person")] == ["1"]


@on_targets("directory", "duckdb")
def test_exclusion_of_all_persons_empties_tables(project):
    create_project(project, []).run()
    write_exclusion_list(project, SOURCE_IDS)
    project.run()
    tables = ("person", "condition_occurrence", "condition_era", "observation_period")
    assert [project.read_table(name) for name in tables] == [[]] * len(tables)


def test_exclusion_removes_person_data_from_tables_and_reports(project):
    death = {"field_mappings": {"person_id": "id", "death_date": "date"}}
    sources = make_visit_sources() | {"deaths.csv": {"death": death}}
    create_project(project, ["notindump"], sources=sources, keep_source_ids=True)
    project.write_dump(
        "d1",
        people=make_people(["kept", "gone"]) + "gone,M,1971-02-03\n",
        visits="id,date,visit\nkept,2020-01-03,v1\ngone,1999-01-03,secretkey\n",
        deaths="id,date\ngone,1999-05-05\ngone,1999-06-06\n",
        events="id,date,code,visit\nkept,2020-01-03,A,v1\ngone,1999-01-03,A,unknownkey\n"
        "gone,1999-01-04,secretcode,\ngone,1999-01-04,common,\nkept,2020-01-04,common,\n"
        "gone,1960-01-01,A,\n",
    )
    project.run()
    assert all(map(project.read_report, ("conflicts", "warnings", "rejects")))
    visits = project.read_table("visit_occurrence")

    write_exclusion_list(project, ["notindump", "gone"])
    assert "Excluded" in project.run().stdout
    assert not any(map(project.read_report, ("conflicts", "warnings", "rejects")))
    assert [row["value"] for row in project.read_report("unmapped")] == ["common"]
    output = "".join(path.read_text() for path in project.output.glob("**/*.tsv"))
    assert [text for text in ("gone", "secret", "1999-", "1971-") if text in output] == []
    written_paths = [path for directory in (".carrot", "omop") for path in (project.directory / directory).rglob("*")]
    assert not [path for path in written_paths if path.is_file() and b"notindump" in path.read_bytes()]
    counts = [project.sum_summary(f"rows_{name}") for name in ("mapped", "unmatched", "excluded")]
    assert (project.sum_summary("rows_read"), counts) == (13, [3, 3, 7])
    assert '"rows_excluded": 7' in project.run("run", "--force", "--json").stdout
    project.run("report")
    assert "events.csv to excluded: &lt;5" in (project.output / "reports/report.html").read_text()

    project.configure(sources=sources, keep_source_ids=True)
    project.run()
    assert project.read_table("visit_occurrence") == visits


def test_daemon_exclusion_list_change_triggers_build(project, daemon):
    create_project(project, [], settings={"quiet_seconds": 0.1})
    daemon.start()
    daemon.wait_for_rows(len(SOURCE_IDS))
    with (project.directory / "optouts.csv").open("a") as file:
        file.write(f"{SOURCE_IDS[0]}\n")
    daemon.wait_for_rows(len(SOURCE_IDS) - 1)
    assert SOURCE_IDS[0] not in get_published_ids(project)


def test_exclusion_list_opened_during_run_publishes_no_excluded_person(project, monkeypatch):
    create_project(project, SOURCE_IDS[:6]).run()
    write_exclusion_list(project, SOURCE_IDS[:5])
    run_task = OmopTask.run

    def run_with_open_list(task, context):
        return run_task(task, replace(context, is_being_written=lambda path: path.name == "optouts.csv"))

    monkeypatch.setattr(OmopTask, "run", run_with_open_list)
    project.run()
    assert list(get_published_ids(project)) == SOURCE_IDS[6:]


def test_exclusion_after_state_loss_does_not_reuse_record_ids(project):
    create_project(project, [], sources={"visits.csv": make_visit_sources()["visits.csv"]})
    project.write_dump("d1", visits=f"id,date,visit\n{SOURCE_IDS[0]},2020-01-03,a\n")
    project.run()
    write_exclusion_list(project, SOURCE_IDS[:1])
    project.run()
    delete_state(project)
    project.write_dump("d2", visits=f"id,date,visit\n{SOURCE_IDS[1]},2020-01-03,b\n")
    project.run()
    assert [row["visit_occurrence_id"] for row in project.read_table("visit_occurrence")] == ["2"]


def test_forget_excluded_person_erases_id_permanently(project):
    create_project(project, []).run()
    write_exclusion_list(project, SOURCE_IDS[-1:])
    project.run()
    project.run("forget", "--id", SOURCE_IDS[-1], "--yes")
    written_paths = [path for directory in (".carrot", "omop") for path in (project.directory / directory).rglob("*")]
    marker = SOURCE_IDS[-1].encode()
    assert not [path for path in written_paths if path.is_file() and marker in path.read_bytes()]
    delete_state(project)
    project.configure()
    project.write_dump("d2", people=make_people(["new"]))
    project.run()
    assert list(get_published_ids(project).items())[-2:] == [(SOURCE_IDS[-2], "7"), ("new", "9")]
