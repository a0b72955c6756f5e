"""The `shell_command` task: quoting, environment, staleness and errors."""

import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from carrot.engine.templating import ParameterRenderer, ParameterTemplate, TemplateValue
from carrot.extract.shell_command import parse_command_line
from carrot.extract.subprocesses import run_program
from tests.support.asset_project import make_shell_asset

COMMAND_TEMPLATES = (
    "printf [%s] {{params.v}} '{{params.v}}'",
    """bash -c 'printf [%s] {{params.v}} "{{params.v}}"'""",
    """sh -ec "printf [%s] '{{params.v}}' {{params.v}}\"""",
)


@settings(max_examples=25)
@given(st.text("a $`'\"\\;*\n(){}&-é"), st.sampled_from(COMMAND_TEMPLATES))
def test_parse_command_line_template_value_stays_one_argument(tmp_path_factory, value, template):
    command_line = parse_command_line(
        ParameterTemplate(template, ParameterRenderer({"params.v": TemplateValue(value)}))
    )
    log_path = tmp_path_factory.mktemp("out") / "printed"
    with log_path.open("wb") as log:
        assert run_program(command_line.arguments, os.environ | command_line.variables, log, 30) is None
    assert log_path.read_text() == f"[{value}]" * 2


def test_shell_command_gets_working_dir_and_only_declared_variables(asset_project, monkeypatch):
    monkeypatch.setenv("SALT", "s3cret")
    asset_project.write("sub/keep", "")
    params = {"working_dir": "sub", "env_vars": {"OWN": "${SALT}!"}}
    asset_project.define_assets(
        make_shell_asset("c", """bash -c 'echo "$1 ${OWN} [${SALT}]" | tee seen' _ ${SALT}""", params)
    )
    result = asset_project.run("run", "--json")
    assert asset_project.read_text("sub/seen") == "s3cret s3cret! []\n"
    assert "s3cret" not in result.output and "s3cret" in asset_project.read_text(".carrot/logs/c.log")
    assert asset_project.build_assets() == ["c"]


def test_shell_command_skips_unchanged_inputs_and_keeps_output_on_failure(asset_project):
    asset_project.write("in/a.txt", "1")
    command = "bash -c 'cat in/* > out/all.txt; ! grep -q bad out/all.txt'"
    asset_project.define_assets(make_shell_asset("c", command, {"inputs": "in", "outputs": ["out/all.txt"]}))
    assert (asset_project.build_assets(), asset_project.build_assets()) == (["c"], [])
    asset_project.write("in/b.txt", "2")
    assert asset_project.build_assets() == ["c"]
    asset_project.write("in/c.txt", "bad")
    assert "ended with status 1" in asset_project.run_failing()
    assert asset_project.read_text("out/all.txt") == "12"


@pytest.mark.parametrize(
    ("command", "params", "expected_status", "expected_message"),
    [
        ("echo a > b", {}, 2, "runs with no shell"),
        ("echo 'a", {}, 2, "unclosed quote"),
        ("no-such-program x", {}, 1, "cannot run no-such-program"),
        ("sleep 30", {"timeout": 0.2}, 1, "`timeout` of 0.2 seconds"),
        ("true", {"outputs": "o.txt"}, 1, "did not create its output o.txt"),
        ("true", {"working_dir": "nowhere"}, 1, "nowhere does not exist"),
    ],
)
def test_shell_command_invalid_or_failing_error_names_cause(
    asset_project, command, params, expected_status, expected_message
):
    asset_project.define_assets(make_shell_asset("c", command, params))
    assert expected_message in asset_project.run(status=expected_status).stderr
