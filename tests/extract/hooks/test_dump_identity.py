"""Dump identity and salt change detection for dumps that pass through an extract hook."""

import shutil
import stat
from hashlib import sha256
from pathlib import Path

import pytest
import yaml

from carrot.extract.hooks.state import DUMP_RECORD_FILE
from tests.support.project import CARROT_EXECUTABLE
from tests.support.rules import PEOPLE, make_events_in_year, write_clinic

COPY_SCRIPT = "echo {input} >> calls; cp {input} {output}"
# Substitutes for `pseudonymise`, which would start a Python process for each file.
APPEND_SALT_TEMPLATE = 'sed "s/^p[0-9]/&-%s/" {input} > {output}/$(basename {input})'
APPEND_SALT_SCRIPT = APPEND_SALT_TEMPLATE % "$CARROT_SALT"
on_both_config_forms = pytest.mark.parametrize("dump_names", [None, ["d1"]], ids=["parent", "list"])


def configure_hooks(project, dump_names=None, bash=COPY_SCRIPT, settings=None):
    """Configure one hook on the parent directory, or one for each of `dump_names`."""
    items = [
        {"input": {"bash": bash, "input": f"dumps/{name}", "output": f"extracted/{name}"}}
        | {"rules": "rules.json", "output": "omop"}
        for name in dump_names or [""]
    ]
    config = {"settings": settings or {}, "transform": {"data": items if dump_names else items[0]}}
    project.write("config.yml", yaml.safe_dump(config))
    return project


def get_years(project):
    return sorted(
        {start_date[:4] for start_date in project.read_values("condition_occurrence", "condition_start_date")}
    )


def get_event_salts(project):
    return sorted(person_id[3:] for person_id in project.read_values("condition_occurrence", "person_id"))


def replace_symlink(link, target):
    link.unlink(missing_ok=True)
    link.symlink_to(target)


@pytest.mark.parametrize("share_file", [Path.symlink_to, Path.hardlink_to, Path.copy])
def test_hook_dumps_sharing_one_file_are_distinct(project, share_file):
    shared_path = configure_hooks(write_clinic(project)).write("patients.csv", PEOPLE)
    shutil.rmtree(project.directory / "dumps/d1")
    for name, year in (("d1", 2020), (".d2", 2021)):
        project.write_dump(name, events=make_events_in_year(year))
        people_path = project.directory / "dumps" / name / "people.csv"
        if share_file is Path.copy:
            shared_path.copy(people_path)
        else:
            share_file(people_path, shared_path)
    project.run()
    (project.directory / "dumps/d1").rename(project.directory / "archived")
    (project.directory / "dumps/.d2").rename(project.directory / "dumps/d2")
    project.run()
    assert get_years(project) == ["2020", "2021"]


@pytest.mark.parametrize("dump_names", [None, ["latest", "d1"]], ids=["parent", "list"])
def test_hook_symlink_to_dump_resolves_to_same_dump(project, dump_names):
    configure_hooks(write_clinic(project), dump_names)
    replace_symlink(project.directory / "dumps/latest", "d1")
    project.run()
    project.write_dump("d2", events=make_events_in_year(2021))
    replace_symlink(project.directory / "dumps/latest", "d2")
    project.run()
    project.write_dump("d1", events=make_events_in_year(2019))
    project.run()
    assert get_years(project) == ["2019", "2021"]


@on_both_config_forms
def test_hook_symlink_retargeted_and_restored_keeps_both_dumps(project, dump_names):
    configure_hooks(write_clinic(project), dump_names)
    (project.directory / "dumps/d1").rename(project.directory / "a")
    project.write("b/people.csv", PEOPLE)
    project.write("b/events.csv", make_events_in_year(2021))
    for target in ("../a", "../b"):
        replace_symlink(project.directory / "dumps/d1", target)
        project.run()
    assert get_years(project) == ["2020", "2021"]
    replace_symlink(project.directory / "dumps/d1", "../a")
    project.run()
    project.write("a/events.csv", make_events_in_year(2019))
    project.run()
    assert get_years(project) == ["2019", "2021"]


@on_both_config_forms
@pytest.mark.parametrize(
    ("deletes_state", "flag", "expected_years"), [(True, "--add", ["2020", "2021"]), (False, "--replace", ["2021"])]
)
def test_hook_different_content_at_missing_dump_path_is_quarantined(
    project, dump_names, deletes_state, flag, expected_years
):
    configure_hooks(write_clinic(project), dump_names).run()
    shutil.rmtree(project.directory / "dumps/d1")
    project.run()
    if deletes_state:
        shutil.rmtree(project.directory / ".carrot")
    project.write_dump("d1", people=PEOPLE)
    project.run()
    project.write_dump("d1", events=make_events_in_year(2021))
    assert "accept dumps/d1` with --add" in project.run(status=1).stderr
    assert "dumps/d1 is quarantined" in project.run("status").stdout
    assert get_years(project) == ["2020"]
    project.run("accept", "dumps/d1", flag, "--yes")
    assert get_years(project) == expected_years
    project.write_dump("d1", events=make_events_in_year(2022))
    project.run()
    assert get_years(project) == [*expected_years[:-1], "2022"]


def test_hook_dumps_with_swapped_names_keep_outputs(project):
    configure_hooks(write_clinic(project)).write_dump("d2", events=make_events_in_year(2021))
    project.run()
    (project.directory / "calls").unlink()
    for old_name, new_name in (("d1", "swap"), ("d2", "d1"), ("swap", "d2")):
        (project.directory / "dumps" / old_name).rename(project.directory / "dumps" / new_name)
    project.run()
    assert not (project.directory / "calls").exists()
    assert sorted(path.name for path in (project.directory / "extracted").iterdir()) == ["d1", "d2"]
    assert get_years(project) == ["2020", "2021"]


def test_hook_dump_renamed_with_changed_script_keeps_identity(project):
    configure_hooks(write_clinic(project)).run()
    (project.directory / "dumps/d1").rename(project.directory / "dumps/first")
    bash = "sed s/2020/2019/ {input} > {output}/$(basename {input})"
    configure_hooks(project, bash=bash).run()
    assert get_years(project) == ["2019"]


def test_hook_output_without_record_is_renamed_with_dump(project):
    configure_hooks(write_clinic(project)).run()
    for name in (f"extracted/d1/{DUMP_RECORD_FILE}", "calls"):
        (project.directory / name).unlink()
    (project.directory / "dumps/d1").rename(project.directory / "dumps/first")
    project.run()
    assert not (project.directory / "calls").exists()
    assert [path.name for path in (project.directory / "extracted").iterdir()] == ["first"]


@pytest.mark.parametrize(("is_created_by_user", "private_name"), [(False, "."), (True, "d1")])
def test_hook_noop_run_restricts_permissions_of_managed_directories(project, is_created_by_user, private_name):
    output_directory = configure_hooks(write_clinic(project)).directory / "extracted"
    if is_created_by_user:
        output_directory.mkdir()
    project.run()
    for path in (output_directory, output_directory / "d1"):
        path.chmod(0o755)
    project.run()
    modes = {name: stat.S_IMODE((output_directory / name).stat().st_mode) for name in (".", "d1")}
    assert modes == {".": 0o755, "d1": 0o755, private_name: 0o700}


@pytest.mark.parametrize(
    ("variable", "second_salt", "deleted_directory"),
    [("CARROT_SALT", "second", ".carrot"), ("CARROT_SALT", "second", "extracted"), ("SITE_SALT", "", None)],
)
def test_hook_changed_salt_is_quarantined_until_restored(
    project, monkeypatch, variable, second_salt, deleted_directory
):
    monkeypatch.setenv(variable, "first")
    configure_hooks(write_clinic(project), bash=APPEND_SALT_TEMPLATE % f"${variable}").run()
    if deleted_directory:
        shutil.rmtree(project.directory / deleted_directory)
    project.write_dump("d2", events=make_events_in_year(2021))
    monkeypatch.setenv(variable, second_salt)
    assert f"dumps/d2 is quarantined. {variable} " in project.run(status=1).stderr
    assert not (project.directory / "extracted/d2/events.csv").exists()
    assert get_event_salts(project) == ["first"] * 2
    monkeypatch.setenv(variable, "first")
    project.run()
    assert get_event_salts(project) == ["first"] * 4
    assert "quarantined" not in project.run("status").stdout


@pytest.mark.parametrize("has_record", [True, False])
def test_hook_accepted_salt_rehashes_dumps_of_all_hooks(project, monkeypatch, has_record):
    monkeypatch.setenv("CARROT_SALT", "first")
    configure_hooks(write_clinic(project), ["d1"], APPEND_SALT_SCRIPT).run()
    if not has_record:
        (project.directory / "extracted/d1" / DUMP_RECORD_FILE).unlink()
    configure_hooks(project, ["d1", "d2"], APPEND_SALT_SCRIPT).write_dump("d2", events=make_events_in_year(2021))
    monkeypatch.setenv("CARROT_SALT", "second")
    assert "are missing" not in project.run(status=1).stderr
    monkeypatch.setenv("CARROT_SALT", "third")
    project.run("accept", "dumps/d2", "--yes", status=1)
    assert get_event_salts(project) == ["first"] * 2
    project.run("accept", "dumps/d2", "--yes")
    assert get_event_salts(project) == ["third"] * 4
    assert project.read_values("person", "person_id") == ["p1-third", "p2-third"]


def test_hook_noop_run_skips_salt_hashing(project, monkeypatch):
    monkeypatch.setenv("CARROT_SALT", "first")
    configure_hooks(write_clinic(project), bash=APPEND_SALT_SCRIPT).run()
    monkeypatch.delattr("carrot.extract.hooks.salts._hash_salt")
    assert "extract/extracted is up to date" in project.run().stderr
    (project.directory / "dumps/d1").rename(project.directory / "dumps/first")
    project.run()


def test_daemon_changed_salt_is_logged_once_and_never_stored(project, daemon, monkeypatch):
    monkeypatch.setenv("CARROT_SALT", "first-salt")
    bash = f"{CARROT_EXECUTABLE} pseudonymise --id id -o {{output}} {{input}}"
    settings = {"sweep_seconds": 0.1, "quiet_seconds": 0.2}
    configure_hooks(write_clinic(project), bash=bash, settings=settings).run()
    shutil.rmtree(project.directory / "dumps/d1")
    project.write_dump("d2", people=PEOPLE.replace("p2", "p3"))
    monkeypatch.setenv("CARROT_SALT", "second-salt")
    daemon.start()
    daemon.wait_for_log("Input files of dumps/d1 are missing")
    project.write("rules.json", (project.directory / "rules.json").read_text() + "\n")
    daemon.wait_for_log("Built omop", 2)
    assert daemon.log.count("dumps/d2 is quarantined") == 1
    assert project.run_subprocess("etl", "--config", "config.yml", "accept", "d2", "--yes").returncode == 0
    assert sha256(b"p3second-salt").hexdigest() in project.read_values("person", "person_id")
    project.run("stop")
    stored_bytes = b"".join(path.read_bytes() for path in project.directory.rglob("*") if path.is_file())
    assert b"first-salt" not in stored_bytes
    assert b"second-salt" not in stored_bytes
