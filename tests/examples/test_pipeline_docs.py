"""Runs the examples in the docs on asset pipelines, and compares the results with the documented output."""

import gzip
import shlex
import subprocess

import pytest
import yaml

from tests.support.asset_project import make_task_asset
from tests.support.climate_project import write_grid, write_shapes
from tests.support.examples import read_code_blocks


def run_transcript(project, transcript):
    """Run each command of a `console` block, and assert that it prints the documented lines.

    `cat` of a file that does not exist creates it as an input. A transcript may omit lines, and the start of a line.
    """
    for entry in f"\n{transcript}".split("\n$ ")[1:]:
        command, *expected_lines = entry.splitlines()
        program, *arguments = shlex.split(command)
        if program == "cat" and not (project.directory / arguments[0]).exists():
            project.write(arguments[0], "\n".join(expected_lines) + "\n")
        elif program == "carrot":
            actual_lines = project.run_cli(*arguments, status=None).output.splitlines()
            assert [line for line in expected_lines if not any(actual.endswith(line) for actual in actual_lines)] == []
        else:
            assert subprocess.check_output(command, shell=True, cwd=project.directory, text=True).splitlines() == (
                expected_lines
            )


def test_assets_page_build_plan_and_failure_match_transcripts(asset_project):
    asset_project.define_assets(**read_code_blocks("assets.md")[0])
    run_transcript(asset_project, "".join(read_code_blocks("assets.md", "console")[:3]))
    assert asset_project.read_column("visits", "id") == [1, 2, 3]


def test_assets_page_partitioned_load_merges_columns_by_name(asset_project):
    asset_project.define_assets(**read_code_blocks("assets.md")[2])
    run_transcript(asset_project, read_code_blocks("assets.md", "console")[3])
    assert asset_project.read_rows("visits") == [
        (1, "A", None, "2024-01-01"),
        (2, "B", None, "2024-01-01"),
        (3, "A", 36, "2024-02-01"),
    ]


@pytest.fixture
def stays_project(asset_project):
    asset_project.define_assets(**read_code_blocks("tasks.md")[0])
    run_transcript(asset_project, *read_code_blocks("tasks.md", "console"))
    return asset_project


def test_tasks_page_shell_command_writes_compressed_input(stays_project):
    stays_project.define_assets(**read_code_blocks("tasks.md")[1])
    stays_project.run()
    compressed = (stays_project.directory / "out/stays.csv.gz").read_bytes()
    assert gzip.decompress(compressed).decode() == stays_project.read_text("stays.csv")


def test_tasks_page_plugin_config_returns_line_count(stays_project):
    stays_project.write("tasks.py", *read_code_blocks("tasks.md", "python"))
    stays_project.define_assets(**read_code_blocks("tasks.md")[-1])
    assert stays_project.run_for_results()["line_count"]["metadata"] == {"lines": 2}


def test_models_page_first_model_matches_transcript(asset_project):
    config, model, _ = read_code_blocks("models.md")
    asset_project.write("model.yml", yaml.safe_dump(model))
    asset_project.define_assets(**config)
    run_transcript(asset_project, read_code_blocks("models.md", "console")[0])
    assert asset_project.read_rows("by_ward") == [("A", 1), ("B", 2)]
    assert asset_project.read_rows("bad_stays", "id, reason, source_row") == [(3, "DUPLICATE", 5)]


def test_models_page_range_source_unpivots_columns(asset_project):
    asset_project.write("model.yml", yaml.safe_dump(read_code_blocks("models.md")[2]))
    asset_project.define_assets(
        make_task_asset("costs", "model", {"registry": "model.yml", "inputs": {"costs": "costs.csv"}})
    )
    run_transcript(asset_project, read_code_blocks("models.md", "console")[1])
    asset_project.run()
    assert asset_project.read_rows("costs") == [(1, 2020, 10), (1, 2021, 12)]


def test_datasets_page_harmonize_writes_documented_mapping(asset_project):
    input_and_command, mapping = read_code_blocks("datasets.md", "console")[0].split("$ cat births.countries.json\n")
    run_transcript(asset_project, input_and_command)
    assert asset_project.read_text("births.countries.json") == mapping


def test_climate_page_partly_covered_area_has_documented_statistics(asset_project):
    write_grid(asset_project.directory / "grid.nc", [[[2, 4, float("nan")], [0, 0, 0]]])
    write_shapes(asset_project.directory / "shapes.gpkg", {"a": (0.5, 0, 3, 1)})
    params = {"grid": "grid.nc", "variable": "t", "shapes": "shapes.gpkg", "destination_file_path": "out.csv"}
    asset_project.define_assets(
        make_task_asset("zonal", "zonal_statistics", params | {"statistics": ["mean", "sum", "coverage"]})
    )
    asset_project.run()
    assert asset_project.read_text("out.csv").endswith(",a,3.3333333,5.0,0.6\n")
