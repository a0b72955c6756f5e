"""Access to the example projects and to the code blocks of the docs."""

import json
import re
import shutil
from pathlib import Path

import yaml

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "examples"


def copy_example(name, asset_project):
    """Copy `examples/<name>` into `asset_project`, and point its config at that project's warehouse."""
    ignore = shutil.ignore_patterns(".*", "__pycache__")
    shutil.copytree(EXAMPLES_DIRECTORY / name, asset_project.directory, dirs_exist_ok=True, ignore=ignore)
    shutil.rmtree(asset_project.directory / "data", ignore_errors=True)
    resources = f"resources: {json.dumps(asset_project.resources)}\n"
    asset_project.write("config.yml", re.sub(r"resources:\n( .*\n)+", resources, asset_project.read_text("config.yml")))


def read_code_blocks(page, language="yaml"):
    """Return the fenced `language` blocks of `docs/<page>`. YAML blocks are parsed."""
    text = (Path(__file__).parents[2] / "docs" / page).read_text()
    blocks = re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)
    return list(map(yaml.safe_load, blocks)) if language == "yaml" else blocks
