"""`carrot init` and `carrot new`, which write starter files for the user to edit."""

import shlex
import shutil
from pathlib import Path

import click

from carrot.cli.options import DIRECTORY_TYPE, FILE_TYPE
from carrot.errors import ConfigError

STARTER_DIRECTORY = Path(__file__).parents[2] / "starter"


@click.command("init")
@click.argument("directory", type=DIRECTORY_TYPE, default=".")
def init_project(directory: Path) -> None:
    """Write a starter project to DIRECTORY: a config, rules and a small synthetic dump."""
    names = sorted(path.relative_to(STARTER_DIRECTORY) for path in STARTER_DIRECTORY.rglob("*") if path.is_file())
    if existing_paths := [str(directory / name) for name in names if (directory / name).exists()]:
        raise ConfigError(f"{', '.join(existing_paths)}: already exists. Choose an empty directory.")
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(STARTER_DIRECTORY / name, directory / name)
        click.echo(f"Wrote {directory / name}")
    cd_prefix = "" if directory == Path() else f"cd {shlex.quote(str(directory))} && "
    click.echo(f"\nRun it with: {cd_prefix}carrot etl --config config.yml")


@click.group("new")
def create_scaffold() -> None:
    """Add starter files to a project."""


@create_scaffold.command("dataset")
@click.argument("name", metavar="NAMESPACE/VERSION/NAME")
@click.option("--dag", type=FILE_TYPE, default="dag/main.yml", show_default=True, help="The DAG file for the steps.")
def create_dataset(name: str, dag: Path) -> None:
    """Write a snapshot and its meadow, garden and grapher steps, and add them to the DAG file."""
    from carrot.transform.datasets.scaffold_writer import DEFAULT_CONFIG_PATH, write_scaffold

    for path in write_scaffold(name, dag):
        click.echo(f"Wrote {path}")
    if "dags" not in DEFAULT_CONFIG_PATH.read_text():
        click.echo(f"\nAdd `dags: [{dag}]` to {DEFAULT_CONFIG_PATH}.")
    click.echo(f"\nRun it with: carrot etl --config {DEFAULT_CONFIG_PATH} run {name.strip('/')} --grapher")
