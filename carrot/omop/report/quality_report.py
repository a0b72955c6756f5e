"""Runs the quality checks on an OMOP output and writes its report page, for `carrot etl quality` and `report`."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

import jinja2
import polars as pl

from carrot import __version__
from carrot.engine.context import Context
from carrot.engine.fingerprint import compute_staleness
from carrot.engine.graph import Asset
from carrot.engine.managed_files import MarkedFile
from carrot.engine.planner import BuildStep
from carrot.errors import CarrotError
from carrot.files import create_private_directory
from carrot.omop.publish.reports import PAGE_FILE, PAGE_MARKER, escape_formulas
from carrot.omop.quality.evaluator import QualityEvaluation, evaluate_checks
from carrot.omop.report import output_statistics
from carrot.omop.report.mapping_statistics import RULE_KEY_COLUMNS, MappingSummary, count_rare_rules, summarize_mapping
from carrot.omop.report.sankey import OUTCOME_BY_LABEL, compute_sankey_layout
from carrot.omop.report.small_cell_suppression import MIN_REPORTED_COUNT, RoundedCount
from carrot.omop.state.store import ContentStore
from carrot.omop.task import OmopTask
from carrot.omop.vocabulary.index import Vocabulary


@dataclass(frozen=True)
class QualityReport:
    """The check results of one output, and the path of its report page."""

    target_name: str
    evaluation: QualityEvaluation
    page_path: Path
    # Why a run would change the output. It is empty if the output is up to date.
    stale_reasons: list[str]
    start_time: datetime
    end_time: datetime


def evaluate_and_write_report(asset: Asset, task: OmopTask, context: Context) -> QualityReport:
    """Evaluate the checks on the published output of `task`, and write its report files.

    Raises:
        CarrotError: The output has not been built, or does not match the state directory.
    """
    task.validate_config(context)
    task.raise_if_unbuilt(context)
    start_time = datetime.now()
    vocabulary = Vocabulary(task.options.vocabulary, context.ledger) if task.options.vocabulary else None
    with task.lock_output(context):
        stale_reasons = compute_staleness(BuildStep(asset), replace(context, clean=False), 0).reasons
        reader, catalog = task.target.create_reader(), task.load_catalog(context)
        if not reader.list_tables():
            raise CarrotError(f"{reader.display_name} holds none of carrot's tables. Run `carrot etl`.")
        stored_files = ContentStore(task.get_state(context).create_store_directory()).list_files()
        if catalog.is_behind(reader.recovery_metadata) or not catalog.list_files() <= stored_files:
            raise CarrotError(f"The state directory does not match {reader.display_name}. Run `carrot etl`.")
        with ThreadPoolExecutor(1) as pool:
            mapping_future = pool.submit(summarize_mapping, task, context)
            evaluation = evaluate_checks(reader, task.options.cdm_version, vocabulary, context)
        page_path = write_report_files(task, mapping_future.result(), evaluation, bool(stale_reasons))
    return QualityReport(task.target.display_name, evaluation, page_path, stale_reasons, start_time, datetime.now())


def write_report_files(task: OmopTask, mapping: MappingSummary, evaluation: QualityEvaluation, is_stale: bool) -> Path:
    """Write the shareable page and the private unused_rules.tsv to the output's `reports/`. Return the page's path."""
    path = create_private_directory(task.target.directory / "reports") / PAGE_FILE
    page_file = MarkedFile(path, PAGE_MARKER)
    page_file.check_ownership()
    unused_rules = pl.DataFrame(escape_formulas(mapping.rule_usage.filter(people=0).select(RULE_KEY_COLUMNS)))
    with MarkedFile(
        path.with_name("unused_rules.tsv"), "\t".join(RULE_KEY_COLUMNS).encode()
    ).open_replacement() as file:
        file.write(unused_rules.write_csv(separator="\t").encode())
    now, reference_data = datetime.now(), evaluation.profile.reference_data
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    page = environment.get_template("page.html").render(
        carrot_version=__version__,
        now=now,
        min_count=MIN_REPORTED_COUNT,
        source_name=evaluation.cdm_source_row.get("cdm_source_name"),
        cdm_version=task.options.cdm_version,
        has_vocabulary=bool(evaluation.profile.vocabulary),
        is_stale=is_stale,
        person_count=RoundedCount.from_exact(reference_data.is_valid_person.sum()),
        mapping=mapping,
        sankey=compute_sankey_layout(mapping.flows),
        outcome_by_label=OUTCOME_BY_LABEL,
        rare_rule_counts=count_rare_rules(mapping.rule_usage),
        time_series=output_statistics.build_time_series(evaluation),
        age_bands=output_statistics.count_age_bands(reference_data, now.year),
        failures=output_statistics.summarize_failures(evaluation),
        check_types=output_statistics.summarize_check_types(evaluation),
    )
    with page_file.open_replacement() as file:
        file.write(page.encode(errors="replace"))
    return path
