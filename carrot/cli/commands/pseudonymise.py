"""`carrot pseudonymise`, which is also installed as `pseudonymise csv`."""

from pathlib import Path
from typing import Any

import click

from carrot.cli.options import FILE_TYPE, PATH_TYPE, reader_options
from carrot.extract.readers.options import ReadOptions


@click.command("pseudonymise")
@click.argument("inputs", nargs=-1, required=True, type=FILE_TYPE)
@click.option("-s", "--salt", required=True, envvar="CARROT_SALT", show_envvar=True, help="The secret salt.")
@click.option(
    "columns",
    *("-c", "--column", "-i", "--id", "--person-id"),
    required=True,
    multiple=True,
    help="A column to hash. Repeat the option for more columns.",
)
@click.option("-o", "--output-folder", "output_directory", required=True, type=PATH_TYPE, help="The output directory.")
@click.option("--na-value", "na_values", multiple=True, help="An extra value that means missing, and is not hashed.")
@reader_options
@click.option("--chunksize", type=int, expose_value=False, help="Ignored, because memory use is already bounded.")
def pseudonymise_files(
    inputs: tuple[Path, ...],
    salt: str,
    columns: tuple[str, ...],
    output_directory: Path,
    na_values: tuple[str, ...],
    **reader_flags: Any,
) -> None:
    """Copy the files INPUTS, and replace each id with the SHA-256 hash of the id and the salt."""
    from carrot.transform.pseudonymise import Pseudonymiser

    read_options = ReadOptions.from_flags(reader_flags)
    Pseudonymiser(columns, salt, read_options, na_values).write_files(inputs, output_directory)
