"""The asset graph: selections, concurrency, retries, template variables, includes and validation."""

import json
import time

import pytest
import yaml

from tests.support.asset_project import (
    make_export_asset,
    make_load_asset,
    make_shell_asset,
    make_sql_asset,
    make_task_asset,
)


def make_noop_asset(key, *parents):
    return make_shell_asset(key, "true", depends_on=list(parents))


@pytest.mark.parametrize(
    ("arguments", "expected_keys"),
    [
        ("c", "a b c"),
        ("c --only", "c"),
        ("b* --only", "b c p/d"),
        ("*c --only", "a b c"),
        ("*b* --only", "a b c p/d"),
        ("a+ --only", "a b"),
        ("a++ e --only", "a b c e"),
        ("+p/d --only", "c p/d"),
        ("*", "a b c e p/d"),
        ("--job ends --only", "a e"),
    ],
)
def test_selection_plans_and_builds_expected_assets(asset_project, arguments, expected_keys):
    assets = (
        make_noop_asset("a"),
        make_noop_asset("b", "a"),
        make_noop_asset("c", "b"),
        make_noop_asset("p/d", "c"),
        make_noop_asset("e"),
    )
    asset_project.define_assets(*assets, jobs=[{"job_id": "ends", "asset_selection": ["a", "e"]}])
    statuses = json.loads(asset_project.run("plan", "--json", *arguments.split()).stdout)["assets"]
    assert not (asset_project.directory / ".carrot").exists()
    assert (
        asset_project.build_assets(*arguments.split())
        == sorted(status["asset"] for status in statuses)
        == expected_keys.split()
    )


def test_force_rebuilds_selection_but_not_parents(asset_project):
    asset_project.write("in.csv", "n\n1\n")
    asset_project.define_assets(make_load_asset("t", "in.csv"), make_export_asset("e", "t", "out.csv"))
    asset_project.run()
    assert asset_project.build_assets("e", "--force") == ["e"]
    [_, status] = json.loads(asset_project.run("status", "--json").stdout)["assets"]
    assert (status["stale"], status["metadata"]["row_count"], len(status["history"])) == (False, 1, 2)


def test_independent_assets_run_concurrently(asset_project):
    barrier_command = "bash -c 'touch {}; until [ -e {} ]; do sleep 0.01; done'"
    asset_project.define_assets(
        *(
            make_shell_asset(key, barrier_command.format(key, other_key), {"timeout": 20})
            for key, other_key in ("ab", "ba")
        )
    )
    assert asset_project.build_assets() == ["a", "b"]


def test_retries_setting_applies_to_non_transient_failure(asset_project):
    fail_once_command = "bash -c '[ -e tried ] || ! touch tried'"
    asset_project.define_assets(make_shell_asset("c", fail_once_command))
    asset_project.run(status=1)
    (asset_project.directory / "tried").unlink()
    asset_project.define_assets(make_shell_asset("c", fail_once_command, retries=1))
    assert "Trying again" in asset_project.run().stderr


def test_template_variables_render_from_params_parents_and_run(asset_project):
    asset_project.write("2019/in & <out>.csv", "n\n1\n2\n")
    template = "{{ stage_t.row_count }} {{{stage/t.source_file_uri}}} {{resource.duckdb.database_path}}"
    asset_project.define_assets(
        make_shell_asset("note", f"bash -c 'echo {template} > note.txt'", {"inputs": []}),
        make_shell_asset(
            "timed", "touch run-{{context.run_id}} {{#date}}{{utils.now}}|%Y{{/date}}.txt", {"inputs": []}
        ),
        make_load_asset("stage/t", "{{params.year}}/in & <out>.csv", "t"),
        params={"day": "2018-03-04", "year": "{{#date}}{{params.day}}|%Y{{/date}}"},
    )
    asset_project.run_cli("etl", "--config", "config.yml", "--param", "day=March 4, 2019")
    assert asset_project.read_text("note.txt") == "2 2019/in & <out>.csv warehouse.duckdb\n"
    assert asset_project.build_assets("--param", "year=2019") == ["timed"]
    assert len(list(asset_project.directory.glob("run-????????"))) == 2
    assert (asset_project.directory / f"{time.localtime().tm_year}.txt").exists()


def test_include_adds_assets_and_reports_errors_with_location(asset_project):
    asset_project.write("more/a.yml", yaml.safe_dump({"assets": [make_noop_asset("a", "b")], "include": "more/*"}))
    asset_project.write("more/b.json", json.dumps({"assets": [make_noop_asset("b")]}))
    asset_project.write("config.yml", "include: [more/*.yml]\n")
    assert asset_project.build_assets() == ["a", "b"]
    asset_project.write("more/a.yml", "assets:\n- asset_key: a\n  task_type: sql\n  params:\n    querry: x\n")
    assert "more/a.yml:5: unknown key 'querry'. Did you mean 'query'?" in asset_project.run_invalid()


def make_jobs(**trigger):
    return [{"job_id": "j", "asset_selection": ["a"], "triggers": [{"trigger_id": "t"} | trigger]}]


def make_cron_jobs(cron_expression):
    params = {"schedule_kind": "cron", "schedule_params": {"cron_schedule": cron_expression}}
    return make_jobs(trigger_type="schedule", params=params)


@pytest.mark.parametrize(
    ("assets", "sections", "message"),
    [
        ([make_noop_asset("a", "b"), make_noop_asset("b", "a")], {}, "form a cycle"),
        (
            [make_sql_asset("a", "CREATE TABLE a AS FROM b"), make_sql_asset("b", "CREATE TABLE b AS FROM a")],
            {},
            "form a cycle",
        ),
        ([make_noop_asset("alpha"), make_noop_asset("b", "alpah")], {}, "Did you mean 'alpha'?"),
        ([make_noop_asset("a"), make_noop_asset("a")], {}, "two assets are named 'a'"),
        ([make_load_asset("a", "x.csv", "t"), make_load_asset("b", "y.csv", "main.T")], {}, "both a and b write"),
        ([make_task_asset("a", "sqll", {})], {}, "Did you mean 'sql'?"),
        ([make_task_asset("a", "dbt", {})], {}, "'dbt' is not supported"),
        ([make_load_asset("a", "gs://bucket/x.csv")], {}, "gs:// is not supported"),
        ([make_load_asset("a", "x.csv", "t; DROP TABLE u")], {}, "not the name of a table"),
        ([make_task_asset("a", "sql", {"query": "q.sql", "is_file": True})], {}, "cannot read the SQL"),
        ([make_shell_asset("a", "echo {{params.yaer}}")], {"params": {"year": 1}}, "Did you mean 'params.year'?"),
        ([make_shell_asset("a", "echo {{context.partition_key}}")], {}, "under `partitions`"),
        ([make_load_asset("a", "{{sensor.file_uri}}")], {}, "{{sensor.file_uri}} is unknown"),
        ([make_load_asset("a", "{{#each}}x{{/each}}")], {}, "not supported template syntax"),
        ([make_load_asset("a", "${CARROT_UNSET}")], {}, "CARROT_UNSET is not set"),
        ([make_noop_asset("a")], {"soda_checks": [{}]}, "'soda_checks' is not supported"),
        ([make_noop_asset("a")], {"resources": [{"resource_kind": "bigquery"}]}, "'bigquery' is not supported"),
        ([make_noop_asset("a")], {"resources": [{"resource_kind": "duckdb"}] * 2}, "two duckdb resources"),
        ([make_noop_asset("a")], {"jobs": make_jobs(trigger_type="sensor")}, "no sensors"),
        ([make_noop_asset("a")], {"jobs": make_cron_jobs("61 * * * *")}, "not a cron schedule"),
        ([make_noop_asset("a"), make_noop_asset("t")], {"jobs": make_cron_jobs("@daily")}, "'t' already names"),
        ([make_noop_asset("b")], {"jobs": make_cron_jobs("@daily")}, "no asset 'a'"),
        ([make_noop_asset("a")], {"include": "none/*.yml"}, "no file matches"),
        ([make_noop_asset("a")], {"plugins": ["none.py"]}, "cannot be loaded"),
    ],
)
def test_invalid_graph_is_rejected_with_location(asset_project, assets, sections, message):
    asset_project.define_assets(*assets, **sections)
    stderr = asset_project.run_invalid()
    assert message in stderr and "config.yml:" in stderr
    assert message in asset_project.run("validate", status=2).stdout
    assert [path.name for path in asset_project.directory.iterdir()] == ["config.yml"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("al*", "is not a wildcard"),
        ("--job nightly", "no job 'nightly'"),
        ("--param yaer=1", "Did you mean 'year'?"),
        ("--partition 2024-01-01", "none of these assets has partitions"),
    ],
)
def test_invalid_selection_or_option_is_rejected(asset_project, arguments, message):
    asset_project.define_assets(make_noop_asset("alpha"), params={"year": 1})
    assert message in asset_project.run_invalid(*arguments.split())
