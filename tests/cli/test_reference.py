"""The generated reference page, documentation links, the config schema and shell completion."""

import json
import os
import re
import subprocess
from pathlib import Path

import jsonschema
import pytest
import yaml

from carrot.cli.json_schema import build_config_schema
from carrot.cli.reference_page import render_reference
from carrot.config.loader import TOP_LEVEL_KEYS
from tests.support.project import CARROT_EXECUTABLE

REPOSITORY_ROOT = Path(__file__).parents[2]


def test_reference_page_matches_generated_text():
    assert (REPOSITORY_ROOT / "docs/reference.md").read_text() == render_reference(), "Run `make reference`."


def read_heading_ids(path):
    headings = re.findall(r"(?m)^#+ (.*)", path.read_text())
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "page", [REPOSITORY_ROOT / "README.md", *sorted(REPOSITORY_ROOT.glob("docs/*.md"))], ids=lambda page: page.name
)
def test_docs_relative_links_resolve(page):
    for name, fragment in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not fragment or fragment in read_heading_ids(target), f"{name}#{fragment}"


def test_schema_accepts_all_configs_in_docs_and_examples(project):
    schema = json.loads(project.run_cli("schema").stdout)
    assert set(schema["properties"]) == set(TOP_LEVEL_KEYS)
    config_paths = [*REPOSITORY_ROOT.glob("configs/*.yml"), *REPOSITORY_ROOT.glob("examples/*/config.yml")]
    texts = [path.read_text() for path in config_paths]
    for path in REPOSITORY_ROOT.glob("docs/*.md"):
        texts += re.findall(r"```yaml\n(.*?)```", path.read_text(), re.DOTALL)
    # Editors parse YAML dates as strings.
    configs = [json.loads(json.dumps(yaml.safe_load(text), default=str)) for text in texts]
    complete_configs = [
        config for config in configs if isinstance(config, dict) and config.keys() <= set(TOP_LEVEL_KEYS)
    ]
    assert len(complete_configs) > 15
    validator = jsonschema.Draft7Validator(schema)
    for config in complete_configs:
        validator.validate(config)


@pytest.mark.parametrize(
    "text",
    [
        "transform: {data: {merge_outputs: true}}",
        "transform: {data: [{write_mode: append}]}",
        "assets: [{task_type: socrata, params: {tableid: x}}]",
    ],
)
def test_schema_rejects_misspelled_config(text):
    assert not jsonschema.Draft7Validator(build_config_schema()).is_valid(yaml.safe_load(text))


def test_bash_completion_completes_subcommand():
    script = 'eval "$(carrot completion bash)"; COMP_WORDS=(carrot etl sta); COMP_CWORD=2\n'
    script += '_carrot_completion carrot; echo "${COMPREPLY[@]}"'
    environment = os.environ | {"PATH": f"{Path(CARROT_EXECUTABLE).parent}:{os.environ['PATH']}"}
    assert subprocess.check_output(["bash", "-c", script], env=environment, text=True) == "status\n"
