"""The extract hook task: quoting, staleness, failures, timeouts and configuration errors."""

import stat
from hashlib import sha256
from pathlib import Path

import pytest

from carrot.extract.hooks.task import run_hook
from tests.support.daemon import wait_until
from tests.support.forking import fork_carrot
from tests.support.rules import make_events_in_year, write_clinic

COPY_SCRIPT = "echo {input} >> calls\ncp {input} {output}"
SPECIAL_CHARACTER_PATH = "-a b $(touch hacked) `touch hacked`; '\"*{output}\n.csv"


def configure_hook(project, bash=COPY_SCRIPT, **hook_options):
    project.configure(input={"bash": bash, "input": "dumps", "output": "extracted"} | hook_options)
    return project


def pop_hook_calls(project):
    """Return the input paths that the hook has logged, and delete the log."""
    path = project.directory / "calls"
    lines = path.read_text().split() if path.exists() else []
    path.unlink(missing_ok=True)
    return lines


@pytest.mark.parametrize(
    ("script", "expected_output"),
    [
        ("printf '[%s]' {input}", f"[./{SPECIAL_CHARACTER_PATH}]"),
        ('printf "[%s]" "{input}"', f"[./{SPECIAL_CHARACTER_PATH}]"),
        ("printf '[%s]' '{input}'", f"[./{SPECIAL_CHARACTER_PATH}]"),
        (
            "# it's\nprintf '[%s]' \"it's {input} in {output}\" {output}/x",
            f"[it's ./{SPECIAL_CHARACTER_PATH} in o p][o p/x]",
        ),
        ("input=a; printf %s ${input} {other} {1..2} | awk '{print $1}'", "a{other}12\n"),
    ],
)
def test_run_hook_path_with_shell_metacharacters_is_not_interpreted(tmp_path, monkeypatch, script, expected_output):
    monkeypatch.chdir(tmp_path)
    with (tmp_path / "log").open("wb") as log:
        assert run_hook(script, SPECIAL_CHARACTER_PATH, "o p", log, 60) is None
    assert [path.read_text() for path in tmp_path.iterdir()] == [expected_output]


def test_hook_reruns_only_when_input_or_script_changes(project):
    configure_hook(write_clinic(project)).run()
    assert pop_hook_calls(project) == ["dumps/d1/events.csv", "dumps/d1/people.csv"]
    (project.directory / "dumps/d1/people.csv").touch()
    project.write_dump("d2", events=make_events_in_year(2021))
    assert "run the hook on dumps/d2/events.csv" in project.run("plan").stdout
    project.run()
    assert pop_hook_calls(project) == ["dumps/d2/events.csv"]
    assert len(project.read_table("condition_occurrence")) == 4
    configure_hook(project, COPY_SCRIPT + "\ntrue").run()
    assert len(pop_hook_calls(project)) == 3


def test_hook_renamed_dump_is_not_duplicated(project):
    configure_hook(write_clinic(project)).run()
    pop_hook_calls(project)
    (project.directory / "dumps/d1").rename(project.directory / "dumps/january")
    project.write_dump("january", events=make_events_in_year(2021))
    project.run()
    assert pop_hook_calls(project) == ["dumps/january/events.csv"]
    dates = project.read_values("condition_occurrence", "condition_start_date")
    assert dates == ["2021-01-03", "2021-02-04"]


def test_hook_failure_affects_one_dump_and_writes_output_to_private_log(project):
    script = "echo SECRET\ncp {input} {output}\ngrep -qv 2021 <(tail -n1 {input})\necho unreached"
    configure_hook(write_clinic(project), script).write_dump("d2", events=make_events_in_year(2021))
    message = project.run(status=1).stderr
    assert "The extract hook on dumps/d2/events.csv ended with status 1" in message
    assert "SECRET" not in message
    log = project.directory / ".carrot/hooks.log"
    assert str(log) in message
    assert "SECRET" in log.read_text()
    assert stat.S_IMODE(log.stat().st_mode) == 0o600
    assert len(project.read_table("condition_occurrence")) == 2


# The child sleeps longer than the timeout of `wait_until`, so it exits in time only if it is killed.
START_CHILD_SCRIPT = "sleep 100 & echo $! > child.tmp; mv child.tmp child.pid; wait"


def has_exited(pid):
    try:
        return "State:\tZ" in Path(f"/proc/{pid}/status").read_text()
    except FileNotFoundError, ProcessLookupError:
        return True


def wait_for_child_exit(project):
    pid = int((project.directory / "child.pid").read_text())
    wait_until(lambda: has_exited(pid), lambda: f"The hook's child {pid} is still running")


def test_hook_timeout_kills_child_processes(project):
    configure_hook(write_clinic(project), START_CHILD_SCRIPT, timeout=1.5)
    assert "`timeout` of 1.5 seconds" in project.run(status=1).stderr
    wait_for_child_exit(project)


def test_hook_exits_with_killed_parent_and_reruns(project):
    script = "head -n2 {input} > {output}/$(basename {input})\n"
    script += "[ -e child.pid ] || { " + START_CHILD_SCRIPT + "; }\ncp {input} {output}"
    configure_hook(write_clinic(project), script)
    with fork_carrot(project.directory, "etl", "--config", "config.yml") as (process, _):
        wait_until((project.directory / "child.pid").exists)
        process.kill()
    wait_for_child_exit(project)
    project.run()
    assert len(project.read_table("condition_occurrence")) == 2


def test_hook_files_pattern_selects_other_extensions(project):
    write_clinic(project)
    for path in list(project.directory.glob("dumps/d1/*")):
        path.rename(f"{path}.enc")
    configure_hook(project, 'cp {input} {output}/"$(basename {input} .enc)"', files="*.enc").run()
    assert len(project.read_table("condition_occurrence")) == 2


def test_hook_list_form_with_pseudonymise_hashes_ids(project):
    write_clinic(project).write(
        "config.yml",
        """
extract: &pseudonymise
  bash: |
    echo "Hashing {input} into {output}"
    pseudonymise csv --salt 12345 --id id --output-folder {output} {input}
transform:
  data:
    - input:
        <<: *pseudonymise
        input: dumps/d1/
        output: hashed/
      output: omop/
      rules: rules.json
""",
    )
    assert "12345" not in project.run().output
    expected = sorted(sha256(person_id + b"12345").hexdigest() for person_id in (b"p1", b"p2"))
    assert project.read_values("condition_occurrence", "person_id") == expected
    assert "dumps/d1/events.csv into hashed/" in (project.directory / ".carrot/hooks.log").read_text()


@pytest.mark.parametrize(
    ("hook_options", "expected_message"),
    [({"output": "dumps/"}, "is its `input`"), ({"input": "no"}, "is not a directory"), ({"bsh": 1}, "'bash'?")],
)
def test_hook_invalid_config_is_rejected(project, hook_options, expected_message):
    assert expected_message in configure_hook(write_clinic(project), **hook_options).run(status=2).stderr


def test_hooks_with_same_output_directory_are_rejected(project):
    item_template = "\n    - {input: {bash: x, input: %s, output: same}, rules: rules.json, output: omop}"
    write_clinic(project).write("config.yml", "transform:\n  data:" + item_template % "a" + item_template % "b")
    assert "overwrite each other" in project.run(status=2).stderr


def test_hook_reruns_when_referenced_script_file_changes(project):
    project.write("scripts/copy.sh", 'cp "$1" "$2"')
    configure_hook(write_clinic(project), "echo {input} >> calls; bash scripts/copy.sh {input} {output}").run()
    first_calls = pop_hook_calls(project)
    project.run()
    assert pop_hook_calls(project) == []
    project.write("scripts/copy.sh", 'sed s/2020/2021/ "$1" > "$2/$(basename "$1")"')
    project.run()
    assert pop_hook_calls(project) == first_calls
    dates = project.read_values("condition_occurrence", "condition_start_date")
    assert dates == ["2021-01-03", "2021-02-04"]
