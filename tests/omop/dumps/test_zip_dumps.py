"""Zip archives as dumps."""

import shutil
import stat
import zipfile

import pytest

from carrot.engine.ledger import Ledger
from carrot.extract import archives
from tests.support.dump_files import assert_dump_fails, get_days, make_events, make_parquet, make_zip
from tests.support.rules import PEOPLE, make_clinic_rules, write_clinic

MEMBERS = {"people.csv": PEOPLE, "events.csv": make_events(1)}


@pytest.fixture(autouse=True)
def _write_rules(project):
    project.write_rules(make_clinic_rules())


def list_unpacked_files(project):
    return list((project.directory / ".carrot/unpacked").iterdir())


@pytest.mark.parametrize("prefix", ["", "export/2020/", "export\\"])
@pytest.mark.parametrize("dumps", [None, ["d1.zip"]], ids=["parent", "listed"])
def test_zip_is_read_as_dump(project, prefix, dumps):
    members = {prefix + name: content for name, content in MEMBERS.items()}
    project.write("dumps/d1.zip", make_zip(members | {"__MACOSX/._events.csv": "x"}))
    project.configure(dumps=dumps)
    project.run("validate")
    project.run()
    assert get_days(project) == [1]
    assert (project.output / "condition_occurrence.d1.events.tsv").exists()
    assert not list_unpacked_files(project)
    assert "up to date" in project.run().stderr


def test_run_map_reads_zip(project):
    project.write("d1.zip", make_zip(MEMBERS))
    project.run_cli("run", "map", "--rules", "rules.json", "--output-folder", "omop", "d1.zip")
    assert get_days(project) == [1]


def test_zips_and_directories_are_ordered_together(project):
    write_clinic(project, snapshots=True).write_dump("d3", events=make_events(3))
    project.write("dumps/d2.zip", make_zip({"events.csv": make_events(2)}))
    project.run()
    assert get_days(project) == [3]
    parts = {"events/a.parquet": make_parquet(4), "events/b.parquet": make_parquet(5)}
    project.write("dumps/d10.zip", make_zip(parts))
    project.run()
    assert get_days(project) == [4, 5]


def test_replaced_zip_maps_only_its_changed_member(project):
    project.write("dumps/d1.zip", make_zip(MEMBERS))
    project.run()
    (project.directory / "dumps/d1").mkdir()
    project.write("dumps/d1.zip", make_zip(MEMBERS | {"events.csv": make_events(2)}))
    assert "Source files to map: 1" in project.run().stderr
    assert get_days(project) == [2]


def test_zipped_directory_is_same_dump(project):
    write_clinic(project, events=make_events(1)).run()
    project.write("dumps/d1.zip", make_zip(MEMBERS))
    assert "Source files to map" not in project.run().stderr
    shutil.rmtree(project.directory / "dumps/d1")
    assert "Source files to map" not in project.run().stderr
    assert [row["dump"] for row in project.read_report("summary")] == ["d1", "d1"]


def test_zip_differing_from_directory_fails_until_either_is_removed(project):
    path = project.write("dumps/d1.zip", make_zip(MEMBERS))
    project.run()
    project.write_dump("d1", people=PEOPLE, events=make_events(2))
    assert_dump_fails(project, "name the same dump")
    path.unlink()
    project.run()
    assert get_days(project) == [2]


def test_zip_member_error_names_member_and_leaves_no_unpacked_file(project):
    project.write("dumps/d1.zip", make_zip(MEMBERS | {"events.csv": "id,code\np1,A\n"}))
    outputs = [project.run(*command, status=1).output for command in (["validate"], [])]
    assert all("dumps/d1.zip/events.csv" in text and "unpacked" not in text for text in outputs)
    assert not list_unpacked_files(project)


def set_encrypted_flag(content):
    index = content.index(b"PK\x01\x02") + 8
    return content[:index] + b"\x01" + content[index + 1 :]


INVALID_ARCHIVE_BY_MESSAGE = {
    "whose path leaves the archive": make_zip(MEMBERS | {"a/../../events.csv": ""}),
    "'/events.csv'": make_zip({"/events.csv": ""}),
    "two members named": make_zip(MEMBERS | {"./events.csv": ""}),
    "damaged or truncated": make_zip(MEMBERS)[:-30],
    "events.csv: the zip is damaged": make_zip(MEMBERS, zipfile.ZIP_STORED).replace(b",A", b",B"),
    "only Deflate": make_zip(MEMBERS, zipfile.ZIP_BZIP2),
    "is encrypted": set_encrypted_flag(make_zip(MEMBERS)),
    "events_2.csv would not be read": make_zip(MEMBERS | {"events_2.csv": make_events(2)}),
    "the rules read none of its files": make_zip({"manual.pdf": ""}),
}


@pytest.mark.parametrize("message", INVALID_ARCHIVE_BY_MESSAGE)
def test_invalid_zip_fails_only_its_dump(project, message):
    write_clinic(project, events=make_events(9)).write("dumps/d2.zip", INVALID_ARCHIVE_BY_MESSAGE[message])
    assert_dump_fails(project, "dumps/d2.zip", message)
    assert get_days(project) == [9]


@pytest.mark.parametrize("limit_name", ["MAX_MEMBER_COUNT", "MAX_UNPACKED_BYTES"])
def test_zip_exceeding_limit_fails_dump(project, monkeypatch, limit_name):
    monkeypatch.setattr(archives, limit_name, 1)
    project.write("dumps/d1.zip", make_zip(MEMBERS))
    assert_dump_fails(project, "the limit is 1.")


def test_release_archives_deletes_only_abandoned_unpacked_files(project):
    ledger = Ledger(project.directory / ".carrot")
    member = archives.list_members(project.write("d1.zip", make_zip(MEMBERS)))["people.csv"]
    with member.unpack_temporarily(ledger) as unpacked_path:
        project.write(".carrot/unpacked/killed/people.csv", PEOPLE)
        archives.clean_up_archives(ledger)
        assert unpacked_path.read_text() == PEOPLE
        assert stat.S_IMODE(unpacked_path.parent.stat().st_mode) == 0o700
    archives.clean_up_archives(ledger)
    assert not list_unpacked_files(project)


def test_daemon_defers_zip_until_it_is_closed(project, daemon):
    write_clinic(project, events=make_events(9), settings={"sweep_seconds": 3600, "quiet_seconds": 0.2})
    daemon.start()
    daemon.wait_for_rows(1)
    content = make_zip(MEMBERS)
    with (project.directory / "dumps/d2.zip").open("wb", buffering=0) as file:
        file.write(content[:50])
        project.write_dump("d3", events=make_events(8))
        daemon.wait_for_rows(2)
        file.write(content[50:])
    daemon.wait_for_rows(3)
    assert "ERROR" not in daemon.log
