"""Oversized configs and rules files are rejected before they use much time or memory."""

import os

import pytest

from carrot.config import yaml_loader
from carrot.omop.rules.loader import MAX_RULES_BYTES
from tests.support.asset_project import make_shell_asset, make_sql_asset
from tests.support.rules import write_clinic


def make_nested_aliases(first_value, template, level_count):
    """Return YAML in which each anchor refers to the previous one ten times."""
    lines = [f"a0: &a0 {first_value}"]
    lines += [
        f"a{index + 1}: &a{index + 1} " + template % ", ".join([f"*a{index}"] * 10) for index in range(level_count)
    ]
    return "\n".join(lines)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        pytest.param(make_nested_aliases("x", "[%s]", 12), "once its aliases are expanded", id="lists"),
        pytest.param(make_nested_aliases("{}", "{<<: [%s]}", 12), "once its aliases are expanded", id="merges"),
        pytest.param(make_nested_aliases("x" * 10**6, "[%s]", 3), "once its aliases are expanded", id="texts"),
        pytest.param("a: [" + "x," * 9_000_000 + "]", "20,000 keys and values", id="flat"),
        pytest.param("a: " + "[" * 100_000, "nested more than 50 deep", id="depth"),
    ],
)
def test_config_past_size_or_depth_limit_is_rejected(project, monkeypatch, text, message):
    monkeypatch.setattr(yaml_loader, "MAX_VALUE_COUNT", 20_000)
    project.write("config.yml", text)
    assert message in project.run(status=2).stderr


def make_nested_params(level_count):
    """Return params of which each repeats the previous one ten times."""
    repeats = {f"p{index + 1}": f"{{{{params.p{index}}}}}" * 10 for index in range(level_count)}
    return {"p0": "0123456789"} | repeats


@pytest.mark.parametrize(
    ("level_count", "assets", "message"),
    [
        pytest.param(10, [make_shell_asset("a", "true")], "50,000,000 characters", id="params"),
        pytest.param(5, [make_shell_asset("a", "{{params.p5}}" * 1000)], "50,000,000", id="command"),
        pytest.param(5, [make_sql_asset("a", "SELECT " + "{{params.p5}}," * 1000 + "1")], "50,000,000", id="sql"),
        pytest.param(
            5, [make_shell_asset(f"a{index}", "{{params.p5}}") for index in range(1000)], "50,000,000", id="assets"
        ),
        pytest.param(5, [make_shell_asset("a", "{{#date}}2024-01-01|{{params.p5}}{{/date}}")], "1,000 char", id="date"),
    ],
)
def test_template_expansion_past_limit_is_rejected(asset_project, level_count, assets, message):
    asset_project.define_assets(*assets, params=make_nested_params(level_count))
    assert message in asset_project.run_invalid()


def test_environment_variables_count_towards_the_value_limit(project, monkeypatch):
    monkeypatch.setenv("LONG", "x" * 100_000)
    project.write("config.yml", "params:\n  a: " + "${LONG}" * 100_000)
    assert "more than 1,000,000 keys and values" in project.run(status=2).stderr


@pytest.mark.parametrize(("section", "key"), [("include", "params"), ("dags", "steps")])
def test_included_files_share_the_value_limit(project, monkeypatch, section, key):
    monkeypatch.setattr(yaml_loader, "MAX_VALUE_COUNT", 20_000)
    names = [f"part{index}.yml" for index in range(3)]
    for name in names:
        project.write(name, f"{key}: {{a: {'x' * 400_000}}}")
    project.write("config.yml", f"{section}: {names}")
    assert "part2.yml: more than 20,000 keys and values" in project.run(status=2).stderr


def test_daemon_survives_config_that_expands_past_limit(asset_project, daemon):
    asset_project.define_assets(make_shell_asset("a", "touch first"))
    daemon.start()
    daemon.wait_until((asset_project.directory / "first").exists)
    asset_project.define_assets(make_shell_asset("a", "true"), params=make_nested_params(10))
    daemon.wait_for_log("expand to more than 50,000,000 characters")
    asset_project.define_assets(make_shell_asset("a", "touch second"))
    daemon.wait_until((asset_project.directory / "second").exists)


@pytest.mark.parametrize(
    ("file_name", "max_bytes", "message"),
    [
        ("config.yml", yaml_loader.MAX_FILE_BYTES, "config.yml: a config may be at most 20,000,000"),
        ("rules.json", MAX_RULES_BYTES, "rules.json: a rules file may be at most 1 GB"),
    ],
)
def test_config_or_rules_file_past_size_limit_is_rejected(project, file_name, max_bytes, message):
    os.truncate(write_clinic(project).directory / file_name, max_bytes + 1)
    assert message in project.run(status=2).stderr


@pytest.mark.parametrize("fragment", ["[", '{"a":', "9"])
def test_rules_with_deep_nesting_or_huge_number_are_rejected(project, fragment):
    write_clinic(project).write("rules.json", '{"cdm": ' + fragment * 100_000)
    assert "nested too deep, or holds a huge number" in project.run(status=2).stderr
