"""Runs the worked examples of the pages about OMOP outputs, and compares the results with those that they show.

An example is a section that has a `console` block. It runs in a new starter project, and has these steps:

- A code block after a line that ends with a path in backticks and a colon writes that file. A `diff` block edits the
  file, and a block for `rules.json` replaces only the CDM tables that it names.
- A `console` block runs each `$ command`, and compares its stdout. `...` matches any text. The exit status must be 0,
  unless the command ends with a comment such as `# exit status 1`.
- A Markdown table after such a line is compared with the same columns of that TSV file.
"""

import csv
import doctest
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from carrot.cli.commands.scaffold import STARTER_DIRECTORY
from tests.support.project import CARROT_EXECUTABLE

DOCS_DIRECTORY = Path(__file__).parents[2] / "docs"
PAGES = ["rules", "fields", "inputs", "outputs", "vocabulary", "quality", "config", "migrating"]
PAGES += ["changes", "quarantine", "opt-outs", "erasure", "extract", "tables", "databases"]
PAGES += ["lookups", "linked-tables"]
PAGES += ["source-sql"]
STEP_PATTERN = re.compile(
    r"(?:`(?P<path>[\w./-]+)`:\n\n)?"
    r"(?:^```(?P<language>\w+)\n(?P<code>(?s:.*?))^```$|(?P<table>(?:^\|.*\n)+))",
    re.MULTILINE,
)


def list_examples():
    for page in PAGES:
        for section in re.split(r"(?m)^##+ ", (DOCS_DIRECTORY / f"{page}.md").read_text()):
            if "```console" in section:
                yield pytest.param(section, id=f"{page}: {section.splitlines()[0].lstrip('# ')}")


def write_file(path, language, code):
    if language == "diff":
        lines = code.splitlines(keepends=True)
        old_text, new_text = ("".join(line[1:] for line in lines if line[0] != sign) for sign in "+-")
        assert path.read_text().count(old_text) == 1
        code = path.read_text().replace(old_text, new_text)
    elif path.name == "rules.json":
        rules = json.loads(path.read_text())
        rules["cdm"] |= json.loads(code)["cdm"]
        code = json.dumps(rules)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(code)


def assert_commands_match(directory, transcript):
    environment = os.environ | {"PATH": f"{Path(CARROT_EXECUTABLE).parent}:{os.environ['PATH']}"}
    for entry in re.split(r"(?m)^\$ ", transcript)[1:]:
        command, _, expected_stdout = entry.partition("\n")
        result = subprocess.run(["bash", "-c", command], cwd=directory, env=environment, capture_output=True, text=True)
        assert result.returncode == int(command.partition("# exit status ")[2] or 0), result.stderr
        flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
        assert doctest.OutputChecker().check_output(expected_stdout, result.stdout, flags), result.stdout


def assert_table_matches(path, table):
    header, _, *expected_rows = ([value.strip(" `") for value in line.split("|")[1:-1]] for line in table.splitlines())
    with path.open(newline="") as file:
        assert [[row[name] for name in header] for row in csv.DictReader(file, delimiter="\t")] == expected_rows


def assert_example_matches(directory, text):
    for step in STEP_PATTERN.finditer(text):
        if step["language"] == "console":
            assert_commands_match(directory, step["code"])
        elif step["path"] and step["table"]:
            assert_table_matches(directory / step["path"], step["table"])
        elif step["path"]:
            write_file(directory / step["path"], step["language"], step["code"])


def test_tutorial_in_empty_directory_gives_documented_output(tmp_path):
    assert_example_matches(tmp_path, (DOCS_DIRECTORY / "getting-started.md").read_text())


@pytest.mark.parametrize("section", list(list_examples()))
def test_example_in_starter_project_gives_documented_output(tmp_path, section):
    shutil.copytree(STARTER_DIRECTORY, tmp_path, dirs_exist_ok=True)
    assert_example_matches(tmp_path, section)
