"""References and Jinja templates in dataset metadata files."""

import json
import re

import pytest
import yaml

from carrot.errors import CarrotError
from carrot.transform.datasets.metadata import read_meta_file
from carrot.transform.datasets.templates import TemplateRenderer, mark_templates

GARDEN, GRAPHER = "garden/un/2024/births", "grapher/un/2024/births"
GARDEN_STEP = """\
rows = {'country': 'Peru', 'year': 2000, 'sex': ['female', 'male'], 'Births <<1 kg': [3, 4]}
table = pd.DataFrame(rows).assign(rate=[0.5, 0.25]).set_index(['country', 'year', 'sex'])
create_dataset(dest_dir, [table], yaml_params={'base_year': 2015})
"""
GARDEN_META = """\
definitions:
  noun: births
  unit: "{definitions.noun} per person"
  common:
    unit: ""
    sources: [{name: "<< 'un' | upper >> ({YEAR})"}]
dataset:
  title: "<< '{definitions.noun}' | title >>"
tables:
  births:
    description: "<% if true %>As of {base_year}<% endif %>"
    variables:
      rate:
        title: "{macros}Rate among << plural(sex) >>"
        unit: "{definitions.unit}"
        description: "<% if 1 > 2 %>Wrong<% else %>Live {definitions.noun}<% endif %>"
        display:
          includeInTable: true
          numDecimalPlaces: "<% if sex == 'male' %>2<% endif %>"
"""
SHARED_META = "macros: '<% macro plural(noun) %><< noun >>s<% endmacro %>'"


def expand_title(tmp_path, title, **document):
    path = tmp_path / "step.meta.yml"
    path.write_text(yaml.safe_dump(document | {"dataset": {"title": title}}))
    return read_meta_file(path, {"limit": 12345.678})["dataset"]["title"]


def render_metadata(metadata, **dimensions):
    with TemplateRenderer() as renderer:
        return renderer.render_metadata(mark_templates(metadata), dimensions, "column t.x")


@pytest.fixture
def births_project(dataset_project):
    dataset_project.write_dag({f"data://{GARDEN}": None, f"data://{GRAPHER}": [f"data://{GARDEN}"]})
    dataset_project.write_step(GARDEN, GARDEN_STEP)
    dataset_project.write(f"etl/steps/data/{GARDEN}.meta.yml", GARDEN_META)
    dataset_project.write("etl/steps/data/garden/un/2024/shared.meta.yml", SHARED_META)
    return dataset_project


def test_create_dataset_templates_are_rendered_for_each_dimension_value(births_project):
    births_project.write_step(GRAPHER, "create_dataset(dest_dir, paths.load_dependency('births')['births'])")
    births_project.run("--grapher")
    table_metadata = json.loads(births_project.read_text(f"data/{GARDEN}/births.meta.json"))
    assert (table_metadata["dataset"]["title"], table_metadata["description"]) == ("Births", "As of 2015")
    assert table_metadata["fields"]["rate"] == {
        "unit": "births per person",
        "description": "Live births",
        "display": {"includeInTable": True},
        "origins": [{"title": "UN (2024)", "producer": "UN (2024)"}],
    }
    assert births_project.read_rows("grapher.variables", "name, display") == [
        ("Births <<1 kg - Sex: female", None),
        ("Births <<1 kg - Sex: male", None),
        ("Rate among females", '{"includeInTable": true}'),
        ("Rate among males", '{"includeInTable": true, "numDecimalPlaces": 2}'),
    ]
    assert not re.search(r"<%|>>|{definitions", births_project.read_text(f"data/{GRAPHER}/births.meta.json"))


def test_create_dataset_inherited_template_without_its_dimension_fails(births_project):
    births_project.write_step(
        GRAPHER,
        "table = paths.load_dependency('births')['births']\ncreate_dataset(dest_dir, table.xs('male', level='sex'))",
    )
    assert "of column births.rate: 'sex' is undefined" in births_project.run_for_error()
    assert not (births_project.directory / "data" / GRAPHER).exists()


@pytest.mark.parametrize(
    ("title", "expected"),
    [
        ("{definitions.a} and {definitions.a}", "x 7 and x 7"),
        ("{definitions.items[1]} {definitions[b]}", "second 7"),
        ("{limit:,.1f}", "12,345.7"),
        ("{{definitions.a}}", "{definitions.a}"),
        ('{"a": {"b": 1}} {}', '{"a": {"b": 1}} {}'),
    ],
)
def test_read_meta_file_references_are_expanded(tmp_path, title, expected):
    definitions = {"a": "x {definitions.b}", "b": 7, "items": ["first", "second"], "unused": "{x}"}
    assert expand_title(tmp_path, title, definitions=definitions) == expected


@pytest.mark.parametrize(
    ("title", "expected_message"),
    [
        ("{definitions.lop}", "Did you mean 'loop'?"),
        ("{max_year}", "pass it in `yaml_params`"),
        ("{definitions.text.__class__}", "is not defined"),
        ("{definitions.loop}", "refers to itself"),
        ("{definitions}", "must refer to a string or a number"),
        ("{definitions.text:d}", "the format 'd' does not apply"),
        ("{definitions.level12}", "more than 1,000,000 characters"),
        (["{definitions.level5}"] * 200, "more than 100,000,000 characters"),
    ],
)
def test_read_meta_file_invalid_reference_fails(tmp_path, title, expected_message):
    definitions = {"loop": "{definitions.loop}", "text": "a", "level0": "12345678"}
    definitions |= {f"level{level + 1}": f"{{definitions.level{level}}}" * 10 for level in range(12)}
    with pytest.raises(CarrotError, match=re.escape(expected_message)):
        expand_title(tmp_path, title, definitions=definitions)


def test_template_renderer_output_is_converted_and_empty_values_are_omitted():
    metadata = {
        "title": "<# a comment #><< age >>",
        "unit": "<% if age == 0 %>years<% endif %>",
        "description_key": ["<% if age == 0 %>Infants<% endif %>", "All", ""],
        "config": {
            "min": "<< (age / 2) | as_value >>",
            "max": "<% if age == 0 %><< 1 | as_value >><% endif %>",
            "hasMapTab": "<< age > 9 >>",
            "note": "<% if sex is defined %>By sex<% endif %>",
        },
    }
    assert render_metadata(metadata, age=5, sex=None) == {
        "title": "5",
        "unit": "",
        "description_key": ["All", ""],
        "config": {"min": 2.5, "hasMapTab": False, "note": ""},
    }


@pytest.mark.parametrize(
    ("template", "expected_message"),
    [
        ("<< sx >>", "'sx' is undefined"),
        ("<% if sex %>", "Unexpected end of template"),
        ("<< raise('unknown sex') >>", "unknown sex"),
        ("<< sex.__class__.__mro__ >>", "is unsafe"),
        ("<% include 'config.yml' %>", "no loader"),
        ("<< sex * 10**6 >>", "more than 1,000,000 characters"),
        ("<< sex | center(10**10) >>", "more than 512 MB"),
        ("<% macro f() %><< f() >><% endmacro %><< f() >>", "recursion"),
        ("<% for a in range(99999) %><% for b in range(99999) %><% endfor %><% endfor %>", "limit on CPU time"),
    ],
)
def test_template_renderer_invalid_or_unbounded_template_fails(template, expected_message):
    with pytest.raises(CarrotError, match=f"`title` of column t.x: .*{expected_message}"):
        render_metadata({"title": template}, sex="male")
