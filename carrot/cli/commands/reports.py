"""The subcommands of `carrot etl` that check or describe a project: validate, quality, report and docs."""

import json
import logging
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import click

from carrot.cli.options import DIRECTORY_TYPE, CliOptions, graph_options, json_option
from carrot.errors import CarrotError, ConfigError

if TYPE_CHECKING:
    from carrot.omop.report.quality_report import QualityReport

log = logging.getLogger("carrot")


@click.command("validate")
@graph_options
@json_option
@click.pass_obj
def show_validation_report(options: CliOptions, as_json: bool) -> None:
    """List all errors in the config, the rules and the headers of the source files. Nothing is built."""
    from carrot.pipeline.validation import build_validation_report

    result = build_validation_report(options.config_path, options.params, options.flags)
    errors = result.config_errors + result.input_errors
    if as_json:
        click.echo(json.dumps({"problems": errors, "warnings": result.warnings, "files": result.file_count}, indent=2))
    else:
        for label, messages in (("problem", errors), ("warning", result.warnings)):
            for message in messages:
                click.echo(f"{label}: {message}")
        click.echo(f"Source files checked: {result.file_count:,}. Problems: {len(errors) or 'none'}.")
    sys.exit(2 if result.config_errors else int(bool(errors)))


@click.command("quality")
@click.option(
    "--json",
    "json_path",
    is_flag=False,
    flag_value="-",
    type=click.Path(dir_okay=False, allow_dash=True, path_type=Path),
    metavar="[FILE]",
    help="Write the results in the Data Quality Dashboard's JSON format to FILE, or to stdout.",
)
@click.pass_obj
def run_quality_checks(options: CliOptions, json_path: Path | None) -> None:
    """Run the data quality checks, and write the report page. The exit status is 1 if a fatal check fails."""
    from carrot.engine.managed_files import MarkedFile
    from carrot.omop.quality.dqd_results import DQD_RESULTS_MARKER, format_dqd_results

    is_stdout = str(json_path) == "-"

    def print_and_save_results(output_number: int, report: QualityReport) -> bool:
        click.echo(_format_quality_summary(report), err=is_stdout)
        if json_path:
            needs_suffix = output_number > 1 and not is_stdout
            path = json_path.with_stem(f"{json_path.stem}-{output_number}") if needs_suffix else json_path
            MarkedFile(path, DQD_RESULTS_MARKER).check_ownership()
            with click.open_file(path, "w") as file:
                file.write(format_dqd_results(report.evaluation, report.start_time, report.end_time) + "\n")
        return not report.evaluation.has_fatal_failure

    sys.exit(_write_quality_reports(options, print_and_save_results))


@click.command("report")
@click.pass_obj
def write_report(options: CliOptions) -> None:
    """Write reports/report.html, a summary of the output that is safe to share."""

    def print_page_path(output_number: int, report: QualityReport) -> bool:
        click.echo(report.page_path)
        return True

    sys.exit(_write_quality_reports(options, print_page_path))


@click.command("docs")
@click.option("--output", type=DIRECTORY_TYPE, default="carrot-docs", show_default=True, help="The site's directory.")
@graph_options
@click.pass_obj
def write_docs(options: CliOptions, output: Path) -> None:
    """Write a static site with the asset graph, a data dictionary and column lineage."""
    from carrot.web.static_site import write_site

    config_path = options.config_path.absolute()
    with options.open_project() as (graph, context):
        click.echo(write_site(graph, context, f"{config_path.parent.name}/{config_path.name}", output))


REPORT_COMMANDS = (show_validation_report, run_quality_checks, write_report, write_docs)


def _write_quality_reports(options: CliOptions, handle_report: Callable[[int, QualityReport], bool]) -> int:
    """Create the quality report of each OMOP output, and return the exit status.

    An output that cannot be read is logged and counts as a failure, and the other outputs are still processed.

    Args:
        handle_report: Takes an output's number, counted from 1, and its report. Returns whether the output passes.
    """
    from carrot.cli.output import create_progress_reporter
    from carrot.engine.runner import open_context
    from carrot.omop.report.quality_report import evaluate_and_write_report
    from carrot.omop.task import OmopTask

    project, exit_status = options.load_project(), 0
    outputs = [(asset, asset.task) for asset in project.graph.sorted_assets if isinstance(asset.task, OmopTask)]
    if not outputs:
        raise ConfigError(f"{options.config_path} has no OMOP output. To document its assets, use `docs`.")
    with open_context(project, create_progress_reporter()) as context:
        for output_number, (asset, task) in enumerate(outputs, 1):
            try:
                report = evaluate_and_write_report(asset, task, context)
                if report.stale_reasons:
                    log.warning("%s is not up to date: %s", report.target_name, "; ".join(report.stale_reasons))
                if not handle_report(output_number, report):
                    exit_status = 1
            except ConfigError:
                raise
            except CarrotError as error:
                log.error("%s", error)
                exit_status = 1
    return exit_status


def _format_quality_summary(report: QualityReport) -> str:
    """Return a table of the failed checks, followed by the totals and the path of the report page."""
    from carrot.cli.output import format_table
    from carrot.omop.quality.evaluator import NO_VOCABULARY_REASON

    results, failures = report.evaluation.results, report.evaluation.failures
    rows: list[list[str | int]] = [["Severity", "Check", "Subject", "Description", "Violated", "Checked", "Threshold"]]
    for failure in failures:
        labels = (failure.severity, failure.check.type_name, failure.check.subject, failure.check.description)
        rows.append([*labels, failure.violation_count, failure.evaluated_count, f"{failure.check.threshold or 0}%"])
    skip_reasons = [result.skip_reason for result in results if result.skip_reason]
    fatal_count = sum(failure.severity == "fatal" for failure in failures)
    lines = [f"{format_table(rows)}\n"] if failures else []
    lines.append(
        f"{report.target_name}: of {len(results) - len(skip_reasons):,} checks that apply, "
        f"{len(failures) or 'none'} failed, and {fatal_count or 'none'} fatally."
    )
    if no_vocabulary_count := skip_reasons.count(NO_VOCABULARY_REASON):
        lines.append(
            f"{no_vocabulary_count} checks were not run, because they need Athena's files as `vocabulary`, "
            "CONCEPT_ANCESTOR.csv included."
        )
    return "\n".join([*lines, f"The report is {report.page_path}"])
