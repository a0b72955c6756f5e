"""Dataset DAG files: validation, step selection, short names and `new dataset`."""

import pytest

from carrot.transform.datasets.naming import to_short_name
from tests.support.dataset_project import SNAPSHOT_URI


@pytest.mark.parametrize(
    ("steps", "expected_message"),
    [
        ({"data://garden/un/2024/Electricity Demand": None}, "Write 'electricity_demand'"),
        ({"data://garden/un/2024/electricity-demand": None}, "Write 'electricity_demand'"),
        ({"data://garden/un/2024/" + "a" * 61: None}, "more than 60 characters"),
        ({"data://garden/un/v1/a": None}, "must be like 2024-01-31"),
        ({"data://garden/../../a": None}, "must be like 2024-01-31"),
        (
            {"data://garden/un/2024/a": ["etag://example.org"]},
            "main.yml:3: 'etag://example.org' is not a supported step",
        ),
        ({"data://garden/un/2024/a": ["snapshot://un/2024/a"]}, "needs its file's extension"),
        ({"data://garden/un/2024/a": ["data://garden/un/2024/b"]}, "depends on the unknown asset"),
        ({"data://garden/un/2024/a": ["data://garden/un/2024/a"]}, "form a cycle"),
        ({"data://garden/un/2024/a": ["snapshot-private://un/2024/a.csv"]}, "the public step"),
    ],
)
def test_dag_invalid_step_is_rejected(dataset_project, steps, expected_message):
    dataset_project.write_dag(steps)
    assert expected_message in dataset_project.run_invalid()


def test_dag_duplicate_step_across_includes_is_rejected(dataset_project):
    dataset_project.write_dag({})
    dataset_project.write("dag/main.yml", "steps:\n  data://garden/un/2024/a:\ninclude: [dag/more.yml]")
    dataset_project.write("dag/more.yml", "include: [dag/main.yml]\nsteps:\n  data://garden/un/2024/a:\n")
    assert "more.yml:3: data://garden/un/2024/a is already defined, at dag/main.yml:2" in dataset_project.run_invalid()


def test_plan_selects_steps_by_uri_substring(dataset_project):
    def get_planned_steps(*arguments):
        text = dataset_project.run("plan", *arguments).stdout
        return {uri for uri in (*steps, SNAPSHOT_URI, upsert_uri) if f"{uri}:" in text or f"{uri} " in text}

    garden_uri, grapher_uri = "data://garden/un/2024/pop", "data://grapher/un/2024/pop"
    other_uri, private_uri = "data://garden/un/2024/pop_2", "data-private://garden/un/2024/secret"
    upsert_uri = "grapher://grapher/un/2024/pop"
    dataset_project.write_dag(
        steps := {garden_uri: [SNAPSHOT_URI], grapher_uri: [garden_uri], other_uri: None, private_uri: [garden_uri]}
    )
    assert get_planned_steps(garden_uri) == {SNAPSHOT_URI, garden_uri}
    assert get_planned_steps("garden/un", "--only") == {garden_uri, other_uri}
    assert get_planned_steps(f"{garden_uri}*", "--private") == {SNAPSHOT_URI, garden_uri, grapher_uri, private_uri}
    assert get_planned_steps(grapher_uri, "--grapher", "--only") == {grapher_uri, upsert_uri}
    assert "Such steps need --private" in dataset_project.run_invalid(private_uri)
    assert "there is no asset 'who'" in dataset_project.run_invalid("who")


def test_validate_checks_private_steps_only_with_flag(dataset_project):
    private_uri = "data-private://garden/un/2024/secret"
    dataset_project.write_dag({private_uri: None, "data-private://grapher/un/2024/secret": [private_uri]})
    assert "secret" not in dataset_project.run("validate").output
    result = dataset_project.run("validate", "--private", status=1)
    assert "there is no etl/steps/data/garden/un/2024/secret.py" in result.output


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        ("GDP (US$)", "gdp__usd"),
        ("Share ≥ 65, %", "share__gte__65__pct"),
        ("Côte d'Ivoire", "cote_divoire"),
        ("2020 total", "_2020_total"),
    ],
)
def test_to_short_name_converts_header_to_snake_case(header, expected):
    assert to_short_name(header) == expected


def test_new_dataset_extends_dag_and_overwrites_nothing(dataset_project):
    dataset_project.write("dag/main.yml", "# mine\nsteps:\n    # old\n    data://garden/a/2020/b:\ninclude: []")
    assert "Write 'world_pop'" in dataset_project.run_cli("new", "dataset", "un/2024/World Pop", status=2).stderr
    dataset_project.run_cli("new", "dataset", "un/2024/pop")
    assert dataset_project.read_text("dag/main.yml").endswith(
        "pop\n    # old\n    data://garden/a/2020/b:\ninclude: []\n"
    )
    assert "already exists" in dataset_project.run_cli("new", "dataset", "un/2024/pop", status=2).stderr
    assert len(dataset_project.build_assets("un/2024/pop", "--grapher")) == 5
    assert dataset_project.read_rows("grapher.entities", "name, code") == [("United States", "USA"), ("Vietnam", "VNM")]
