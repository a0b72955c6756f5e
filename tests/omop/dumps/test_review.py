"""Detection of source files that may contain rows but would not be read, in `validate`, `plan` and `run`."""

import bz2
import gzip
import shutil
from compression import zstd

import pytest

from tests.support.dump_files import assert_dump_fails, get_days, make_events, make_parquet, make_zip
from tests.support.rules import PEOPLE, make_clinic_rules, make_v1_rule, write_clinic


@pytest.fixture
def dump_directory(project):
    write_clinic(project, events=make_events(1))
    return project.directory / "dumps/d1"


@pytest.mark.parametrize(
    "name",
    [
        "events_002.csv",
        "events (1).csv",
        "Copy of EVENTS.txt",
        "events.tsv",
        "late/events.csv",
        "2020/01/events_2.csv",
        "events/january.csv",
    ],
)
def test_unread_file_with_same_header_fails_until_ignored(project, dump_directory, name):
    project.run()
    project.write(dump_directory / name, make_events(2))
    assert_dump_fails(project, name, "`files`", "`ignore_files`")
    project.configure(ignore_files=[name])
    project.run()
    assert get_days(project) == [1]


@pytest.mark.parametrize("name", ["events.parquet", "events/part-0.parquet"])
def test_table_in_two_formats_fails_dump(project, dump_directory, name):
    project.write(dump_directory / name, make_parquet(2))
    assert_dump_fails(project, f"{name} and events.csv could each be the table")


def test_numbered_file_without_base_file_fails_dump(project, dump_directory):
    (dump_directory / "events.csv").rename(dump_directory / "events_001.csv")
    assert_dump_fails(project, "events_001.csv would not be read", "`files`")


def test_numbered_file_without_header_fails_dump(project, dump_directory):
    project.write(dump_directory / "events_2.csv", "p1,2020-01-02,A\np2,2020-01-03,A\n")
    assert_dump_fails(project, "events_2.csv would not be read")


def test_parent_directory_with_all_dumps_removed_does_not_fail(project, dump_directory):
    project.write("dumps/manifest.csv", "file\n")
    project.run()
    shutil.rmtree(dump_directory)
    project.run("validate")
    project.run()
    assert get_days(project) == [1]


def test_dump_named_after_table_is_read_as_dump(project, dump_directory):
    project.write("dumps/events/events.parquet", make_parquet(2))
    project.run()
    assert project.read_report("summary")[-1]["dump"] == "events"


def test_unrelated_files_do_not_fail_dump(project, dump_directory):
    files = {
        "events_dictionary.csv": "column,meaning\nid,person\n",
        "events2.csv": "id,name,town\np1,Ann,1\n",
        "events3.csv": "1,2\n3,4\n",
        "events_notes.txt": b"\xff\x00\xfe",
        "procedures.csv": make_events(2),
        "events.csv.md5": "0",
        "events.json": "{}",
        "events.pdf": "",
        "manuals.7z": "",
        "docs/readme.txt": "Hello",
        "../manifest.csv": "file\n",
    }
    for name, content in files.items():
        project.write(dump_directory / name, content)
    (dump_directory / "docs/loop").symlink_to(dump_directory)
    project.run("validate")
    project.run()
    assert get_days(project) == [1]


def test_file_read_by_other_item_is_not_reported_as_unread(project, dump_directory):
    project.write_dump("d1", events_2=make_events(2))
    rule = make_v1_rule("events_2.csv", condition_start_datetime="date", condition_concept_id=("code", 5))
    project.write_rules({"condition_occurrence": {"rule": rule}}, "other.json")
    project.write(
        "config.yml",
        "transform:\n  data:\n"
        "    - {input: dumps/d1, rules: rules.json, output: omop}\n"
        "    - {input: dumps/d1, rules: other.json, output: omop}\n",
    )
    project.run()
    assert get_days(project) == [1, 2]


@pytest.mark.parametrize(
    "name",
    [
        "events.json",
        "events.json.gz",
        "events.7z",
        "events.accdb",
        "events.csv.xz",
        "events.hyper",
        "events.tar.gz",
        "events_1.avro",
    ],
)
def test_table_in_unsupported_format_fails_dump(project, dump_directory, name):
    (dump_directory / "events.csv").rename(dump_directory / name)
    assert_dump_fails(project, f"{name} may hold the table events.csv, in an unsupported format")


@pytest.mark.parametrize("name", ["export.zip", "export.mdb"])
def test_container_file_in_dump_with_missing_table_fails_dump(project, dump_directory, name):
    (dump_directory / "events.csv").rename(dump_directory / name)
    assert_dump_fails(project, f"{name} would not be read, and may hold events.csv")


@pytest.mark.parametrize("name", ["labs.csv", "nested/labs.parquet", "labs.json"])
def test_dump_with_only_unread_files_fails_in_isolation_until_ignored(project, dump_directory, name):
    project.write(f"dumps/d2/{name}", "a,b\n")
    assert_dump_fails(project, f"dumps/d2 has {name}, and the rules read none of its files")
    assert get_days(project) == [1]
    project.configure(ignore_files="d2")
    project.run()


def test_dump_with_mapped_files_removed_does_not_fail(project, dump_directory):
    project.write_dump("d2", events=make_events(2), labs="a,b\n")
    project.run()
    (project.directory / "dumps/d2/events.csv").unlink()
    project.run("validate")
    project.run()
    assert get_days(project) == [1, 2]


@pytest.mark.parametrize("name", ["d2.7z", "d2.tar.gz", "d1.tgz"])
def test_unsupported_archive_in_parent_directory_fails_until_ignored(project, dump_directory, name):
    project.run()
    project.write(f"dumps/{name}", "")
    assert_dump_fails(project, f"dumps/{name} is an archive in an unsupported format")
    project.configure(ignore_files="d*.*z")
    project.run()
    assert get_days(project) == [1]


@pytest.mark.parametrize("name", ["d2.7z", "d2/events.json", "d1/events/part-0.parquet"])
def test_file_skipped_by_hook_fails_until_files_is_set(project, dump_directory, name):
    hook = {"bash": "cp {input} {output}", "input": "dumps", "output": "extracted"}
    project.configure(input=hook)
    project.run()
    project.write(f"dumps/{name}", "")
    message = f"The extract hook would skip dumps/{name}"
    assert message in project.run("validate", status=1).output
    assert message in project.run(status=1).stderr
    project.configure(input=hook | {"files": "*.csv"})
    project.run()
    assert get_days(project) == [1]


def test_ignore_files_pattern_with_dump_name_applies_only_to_that_dump(project, dump_directory):
    project.write_dump("d1", events_2=make_events(2))
    project.write_dump("d2", events=make_events(3), events_2=make_events(4))
    project.configure(ignore_files="d1/events_2.csv")
    assert_dump_fails(project, "dumps/d2: events_2.csv")
    assert get_days(project) == [1]


def compress_text(extension, text):
    compressors = {
        "gz": gzip.compress,
        "bz2": bz2.compress,
        "zst": zstd.compress,
        "zip": lambda content: make_zip({"events.csv": content}),
    }
    return compressors.get(extension.rpartition(".")[2], bytes)(text.encode())


@pytest.mark.parametrize("extension", ["zip", "csv.zip", "csv.bz2", "csv.zst", "bz2", "gz", "dat", "psv", "tab.gz"])
@pytest.mark.parametrize("directory", ["dumps/d1", "dumps"])
def test_table_with_supported_extension_is_read(project, extension, directory):
    project.write_rules(make_clinic_rules())
    project.write(f"{directory}/people.csv", PEOPLE)
    project.write(f"{directory}/events.{extension}", compress_text(extension, make_events(1)))
    project.run()
    assert get_days(project) == [1]


def test_run_map_unread_part_fails_until_ignored(project, dump_directory):
    project.write_dump("d1", events_2=make_events(2))
    command = ("run", "map", "--rules", "rules.json", "--output-folder", "omop", "dumps/d1")
    assert "events_2.csv would not be read" in project.run_cli(*command, status=1).stderr
    project.run_cli(*command, "--ignore-files", "*_2.csv")
    assert get_days(project) == [1]
