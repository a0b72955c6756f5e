"""Implements `carrot new dataset`: writes a snapshot and three steps from the templates in scaffold/."""

import json
import re
from datetime import date
from itertools import pairwise
from pathlib import Path
from string import Template

from carrot.config.yaml_loader import YamlFile
from carrot.errors import ConfigError
from carrot.files import write_atomically
from carrot.transform.datasets.naming import validate_short_name
from carrot.transform.datasets.uris import StepUri

DEFAULT_CONFIG_PATH = Path("config.yml")
TEMPLATE_DIRECTORY = Path(__file__).with_name("scaffold")


def write_scaffold(name: str, dag_path: Path) -> list[Path]:
    """Write the files and dag entries of the dataset `NAMESPACE/VERSION/NAME`, and return the paths written.

    Raises:
        ConfigError: `name` is invalid, or one of its files or steps exists. Nothing is written in that case.
    """
    if (name := name.strip("/")).count("/") != 2:
        raise ConfigError("name the dataset as NAMESPACE/VERSION/NAME, such as un/2024-07-11/population.")
    validate_short_name(name.rpartition("/")[2], "name")
    snapshot = StepUri.parse(f"snapshot://{name}.csv")
    meadow, garden, grapher = (StepUri.parse(f"data://{channel}/{name}") for channel in ("meadow", "garden", "grapher"))
    template_names = {
        snapshot.code_path: "snapshot.py",
        snapshot.dvc_path: "snapshot.dvc",
        meadow.code_path: "meadow.py",
        garden.code_path: "garden.py",
        garden.get_sidecar_path(".meta.yml"): "garden.meta.yml",
        garden.get_sidecar_path(".countries.json"): "countries.json",
        grapher.code_path: "grapher.py",
    }
    if existing_paths := [str(path) for path in template_names if path.exists()]:
        raise ConfigError(f"{', '.join(existing_paths)}: already exists. Choose another dataset name or version.")
    title = snapshot.short_name.replace("_", " ").strip().capitalize()
    variables = {"dataset_path": name, "name": snapshot.short_name, "title": title, "today": date.today()}
    texts_by_path = {
        path: Template((TEMPLATE_DIRECTORY / f"{template_name}.in").read_text()).substitute(variables)
        for path, template_name in template_names.items()
    }
    texts_by_path[dag_path] = _render_dag(dag_path, [snapshot, meadow, garden, grapher])
    if not DEFAULT_CONFIG_PATH.exists():
        texts_by_path[DEFAULT_CONFIG_PATH] = f"dags: [{json.dumps(str(dag_path))}]\n"
    for path, text in texts_by_path.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, text.encode())
    return list(texts_by_path)


def _render_dag(dag_path: Path, steps: list[StepUri]) -> str:
    """Return the text of the dag file with `steps` added, each depending on the previous one.

    Editing the text, and not the parsed YAML, preserves the user's comments and formatting.
    """
    existing_steps = YamlFile(dag_path, "dag").child_keys["steps",] if dag_path.exists() else []
    if duplicates := [uri for uri in map(str, steps[1:]) if uri in existing_steps]:
        raise ConfigError(f"{dag_path} already defines {duplicates[0]}. Choose another dataset name or version.")
    text = dag_path.read_text("utf-8-sig").rstrip() + "\n" if dag_path.exists() else ""
    if not re.search(r"(?m)^steps:", text):
        text += "steps:\n"
    text = re.sub(r"(?m)^steps: *\{ *\}", "steps:", text)
    # The group captures the indentation of the first entry, after any comments and blank lines.
    if not (match := re.search(r"(?m)^steps: *(?:#.*)?\n(?=(?:\s*#.*\n|\s*\n)*( *))", text)):
        raise ConfigError(f"{dag_path} has its `steps` on one line. Write each step on a separate line.")
    indent = match[1] or "  "
    entries = "".join(f"{indent}{step}:\n{indent}  - {dependency}\n" for dependency, step in pairwise(steps))
    return text[: match.end()] + entries + text[match.end() :]
