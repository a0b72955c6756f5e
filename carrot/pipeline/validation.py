"""Implements `validate`: finds all errors in a config, its rules and its files' headers. It changes no output."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from carrot.config.loader import Config, load_partial_config
from carrot.config.omop_parser import PLACEHOLDER_PATH
from carrot.engine.context import Context, Outcome
from carrot.engine.graph import Asset, Graph, Project
from carrot.engine.planner import BuildStep
from carrot.engine.runner import open_context
from carrot.engine.status import get_stale_reasons
from carrot.errors import CarrotError, ConfigError, collect_errors, format_error
from carrot.pipeline.builder import build_project
from carrot.pipeline.omop_assets import OMOP_POLICY


@dataclass
class ValidationReport:
    """All that `validate` found."""

    # These would stop a run.
    config_errors: list[str] = field(default_factory=list)
    # These would fail a dump or corrupt its records.
    input_errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    file_count: int = 0


def build_validation_report(path: Path, params: dict[str, str], flags: Collection[str]) -> ValidationReport:
    """Validate the config at `path`, continuing past each error. `params` and `flags` are as in `build_project`."""
    report = ValidationReport()
    with collect_errors(report.config_errors):
        config, errors = load_partial_config(path)
        report.config_errors += errors
        for project in _build_projects(config, params, flags, report.config_errors):
            with open_context(project) as context:
                _add_asset_problems(project.graph, context, report)
    config_errors, input_errors, warnings = (
        [message for message in dict.fromkeys(messages) if str(PLACEHOLDER_PATH) not in message]
        for messages in (report.config_errors, report.input_errors, report.warnings)
    )
    input_errors = [message for message in input_errors if message not in config_errors]
    return ValidationReport(config_errors, input_errors, warnings, report.file_count)


def _build_projects(config: Config, params: dict[str, str], flags: Collection[str], errors: list[str]) -> list[Project]:
    """Return the whole project or, if that is invalid, a project for each OMOP item that is valid on its own."""
    with collect_errors(errors):
        return [build_project(config, params, flags)]
    projects = []
    for entry in config.omop_items:
        input_only_entry = replace(entry, item=entry.item.model_copy(update={"output": PLACEHOLDER_PATH}))
        with suppress(ConfigError):
            projects.append(build_project(Config(config.settings, [input_only_entry])))
    return projects


def _add_asset_problems(graph: Graph, context: Context, report: ValidationReport) -> None:
    context.clean = False
    stale_paths: set[Path] = set()
    # The assets that have to run before their children's inputs are complete.
    pending_keys: set[str] = set()
    for asset in graph.sorted_assets:
        with collect_errors(report.config_errors):
            asset.task.validate_config(context)
        # An OMOP task skips the `stale_paths` itself. Any other task is checked only if all its inputs exist.
        is_omop = asset.policy is OMOP_POLICY
        is_checkable = is_omop or (not asset.partitions and pending_keys.isdisjoint(asset.depends_on))
        outcome = _inspect_inputs(asset, context, stale_paths) if is_checkable else Outcome()
        report.input_errors += outcome.failures
        report.warnings += outcome.warnings
        report.file_count += outcome.metadata.get("files", 0)
        if not is_omop:
            pending_keys.add(asset.key)
        elif graph.children[asset.key] and get_stale_reasons(BuildStep(asset), context):
            pending_keys.add(asset.key)
            stale_paths.update(asset.task.writes())
            if not outcome.metadata and not outcome.failures:
                report.warnings.append(f"The output of {asset.key} is not checked until it has run.")


def _inspect_inputs(asset: Asset, context: Context, stale_paths: set[Path]) -> Outcome:
    try:
        return asset.task.inspect_inputs(context, stale_paths)
    except (CarrotError, OSError) as error:
        message = format_error(error)
        return Outcome(failures=[asset.prefix_location(message) if asset.policy.prefixes_messages else message])
