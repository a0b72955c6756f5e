"""`carrot run map`, which maps source files to OMOP with options in place of a config file."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from carrot.cli.options import PATH_TYPE, debug_option, reader_options


@click.group("run")
def run_job() -> None:
    """Run one job without a config file."""


# Apart from `inputs`, `state_dir` and `accept`, each parameter's name is a key of an item of `transform.data`.
@run_job.command("map")
@click.argument("inputs", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option("--rules", type=PATH_TYPE, required=True, help="The JSON rules file, in format v1 or v2.")
@click.option("--output-folder", "output", type=PATH_TYPE, default="output_data", show_default=True)
@click.option("--state-dir", type=PATH_TYPE, default=".carrot", show_default=True, help="The private state directory.")
@click.option("--cdm-version", type=click.Choice(["5.3", "5.4", "5.5"]), help="The version of the OMOP CDM to write.")
@click.option("--output-format", type=click.Choice(["tsv", "csv", "parquet"]), help="The format of the output files.")
@click.option("--csv-separator", help="The output's field separator: tab, comma, space, ; : or |.")
@click.option("--split-outputs", is_flag=True, help="Write a separate file for each source file of a table.")
@click.option("--merge-output", is_flag=True, help="Write a single file for each table (the default).")
@click.option(
    "--write-mode",
    type=click.Choice(["w", "a"]),
    default="w",
    help="w: the output contains only these inputs (the default). a: it also keeps the records of earlier inputs.",
)
@click.option("--date-order", type=click.Choice(["dmy", "mdy"]), help="The order of day and month in numeric dates.")
@click.option("--date-format", help="A strptime format for all date columns, such as %d-%b-%y.")
@click.option("--max-two-digit-year", type=int, help="The latest year that a two-digit year can mean.")
@click.option("--decimal-mark", type=click.Choice([".", ","]), help="The decimal separator of numbers.")
@reader_options
@click.option("--na-value", "na_values", multiple=True, help="A value that is treated as missing.")
@click.option("--ignore-case", multiple=True, help="A source column whose values match rules case-insensitively.")
@click.option("--ignore-files", multiple=True, help="A glob pattern of files to skip.")
@click.option("--type-concept-id", type=int, help="The value of each `*_type_concept_id` field that no rule sets.")
@click.option("--age-reference-date", help="The date at which source ages were measured, such as 2024-12-31.")
@click.option("--keep-source-ids", is_flag=True, help="Write each person's source id to `person_source_value`.")
@click.option("--format-level", type=click.IntRange(0, 2), help="How strictly values must fit their CDM fields.")
@click.option("-nc", "--number-of-rows-per-chunk", help="The maximum number of rows in a batch.")
@click.option("-np", "--number-of-rows-to-process", help="The maximum number of rows to read from each file.")
@click.option("--no-fill-missing-columns", "dont_automatically_fill_missing_columns", is_flag=True)
@click.option("--parse-original-person-id", "no_mask_person_id", is_flag=True, help="Use source ids as `person_id`.")
@click.option("--allow-missing-data/--require-all-data", default=True, help="Warn or fail if a source file is missing.")
@click.option("--table", "tables", multiple=True, help="Build only this CDM table, in addition to `person`.")
@click.option("--object", "objects", multiple=True, help="Run only this v1 rule, in addition to the `person` rules.")
@click.option("--max-rules", type=int, help="The maximum number of v1 rules to run, in addition to the `person` rules.")
@click.option("--person-id-map", type=PATH_TYPE, help="The `person_ids` file of an earlier tool, whose ids are kept.")
@click.option("--indexing-conf", type=PATH_TYPE, help="A JSON or CSV file with the first id of each table.")
@click.option("--accept", is_flag=True, help="Publish changes that would otherwise be quarantined.")
@debug_option()
@click.pass_context
def map_inputs(ctx: click.Context, /, inputs: tuple[Path, ...], state_dir: Path, accept: bool, **settings: Any) -> None:
    """Map INPUTS to OMOP. Each input is a dump directory or a source file.

    An option has the same meaning as the config key of the same name.
    """
    from carrot.cli.execution import build_once
    from carrot.cli.output import BuildReporter
    from carrot.config.loader import create_config_from_arguments
    from carrot.pipeline.builder import build_project

    item_settings = {key: value for key, value in settings.items() if value is not None and value != ()}
    project = build_project(create_config_from_arguments(inputs, state_dir, item_settings))
    ctx.exit(build_once(replace(project, accepts_all=accept), BuildReporter()))
