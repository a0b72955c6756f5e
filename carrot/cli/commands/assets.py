"""The subcommands of `carrot etl` that build assets or show their status: run, plan, status, stop and accept."""

import json
import shlex
import sys
from typing import TYPE_CHECKING, Any

import click

from carrot.cli.options import (
    CliOptions,
    cluster_option,
    combine_options,
    confirm_change,
    graph_options,
    json_option,
    yes_option,
)
from carrot.engine.daemon import stop_daemon
from carrot.errors import ConfigError, suggest_name

if TYPE_CHECKING:
    from carrot.engine.graph import Graph
    from carrot.engine.planner import BuildRequest
    from carrot.engine.status import AssetStatus

# The arguments of `_create_build_request`.
selection_options = combine_options(
    click.argument("selection", nargs=-1),
    click.option("--job", "job_ids", multiple=True, metavar="ID", help="Select the assets of this job."),
    click.option("--force", is_flag=True, help="Build the selected assets even if they are up to date."),
    click.option("--only", is_flag=True, help="Do not build stale upstream assets."),
    click.option("--partition", metavar="KEY|FIRST..LAST", help="Select only this partition, or this range."),
)


@click.command("run")
@selection_options
@graph_options
@json_option
@cluster_option
@click.pass_obj
def run_assets(options: CliOptions, /, as_json: bool, **selection_arguments: Any) -> None:
    """Build the SELECTION and its stale upstream assets. With no SELECTION, build all stale assets.

    `a` selects one asset. `a*` adds all its downstream assets, and `*a` all its upstream assets. Use `+` instead of
    `*` to add one level, `++` for two, and so on. Quote `*` in a shell.
    """
    from carrot.cli.execution import build_once
    from carrot.cli.output import BuildReporter, JsonBuildReporter

    project = options.load_project()
    reporter = JsonBuildReporter() if as_json else BuildReporter()
    sys.exit(build_once(project, reporter, _create_build_request(project.graph, **selection_arguments)))


@click.command("plan")
@selection_options
@graph_options
@json_option
@click.pass_obj
def show_plan(options: CliOptions, /, as_json: bool, **selection_arguments: Any) -> None:
    """Show what `run` would do, and why. Nothing is changed."""
    from carrot.engine.status import get_asset_statuses

    with options.open_project() as (graph, context):
        statuses = get_asset_statuses(graph, context, _create_build_request(graph, **selection_arguments))
    if as_json:
        click.echo(json.dumps({"assets": list(map(_serialize_status, statuses))}, indent=2))
        return
    for status in statuses:
        _print_status(status, status.pending_work)


@click.command("status")
@graph_options
@json_option
@click.pass_obj
def show_status(options: CliOptions, as_json: bool) -> None:
    """Show whether the daemon is running, each asset's last run, and what is stale or missing."""
    from carrot.engine.status import get_asset_statuses
    from carrot.omop.maintenance import get_orphaned_states_by_name

    pid = options.pid_file.get_running_pid()
    daemon_line = "Daemon: not running" if pid is None else f"Daemon: running, as process {pid}"
    try:
        with options.open_project() as (graph, context):
            statuses = get_asset_statuses(graph, context)
            orphaned_state_names = list(get_orphaned_states_by_name(graph, context))
    except ConfigError:
        # The daemon keeps running while the config is invalid.
        click.echo(daemon_line, err=as_json)
        raise
    if as_json:
        daemon, assets = {"running": pid is not None, "pid": pid}, list(map(_serialize_status, statuses))
        click.echo(json.dumps({"daemon": daemon, "assets": assets, "former_states": orphaned_state_names}, indent=2))
        return
    click.echo(daemon_line)
    for status in statuses:
        failures = [f"failed: {failure}" for failure in status.failures]
        _print_status(status, [f"last run: {status.last_run or 'never'}", *failures, *status.notes])
    for name in orphaned_state_names:
        click.echo(
            f"{name} holds the ids and records of an output that is not in the config. "
            f"`delete-tables {shlex.quote(name)}` discards it."
        )


@click.command("stop")
@click.pass_obj
def stop_running_daemon(options: CliOptions) -> None:
    """Stop the daemon, and wait until it has exited."""
    pid = stop_daemon(options.pid_file)
    click.echo(f"Stopped process {pid}." if pid else "No daemon is running.")


@click.command("accept")
@click.argument("dump")
@click.option("--add", is_flag=True, help="Treat the content as a new dump, and keep the earlier records too.")
@click.option("--replace", is_flag=True, help="Treat the content as a new version, and drop the earlier records.")
@yes_option
@graph_options
@click.pass_obj
def accept_dump(options: CliOptions, dump: str, add: bool, replace: bool, assume_yes: bool) -> None:
    """Publish the quarantined content of DUMP, which is a path or a directory name.

    The decision applies only to the dump's current content. --add or --replace is required only if the quarantine
    message asks for it.
    """
    from carrot.cli.execution import build_once
    from carrot.cli.output import BuildReporter
    from carrot.engine.acceptance import find_quarantines, record_decision, validate_decision
    from carrot.engine.quarantine import Decision
    from carrot.engine.runner import open_context

    if add and replace:
        raise click.UsageError("Pass --add or --replace, not both.")
    decision: Decision = "add" if add else "replace" if replace else "accept"
    project = options.load_project()
    with open_context(project) as context:
        quarantines = find_quarantines(project.graph, context, dump)
        validate_decision(quarantines, decision)
        for reason in dict.fromkeys(reason for quarantine in quarantines for reason in quarantine.reasons):
            click.echo(reason)
        confirm_change(f"Publish {quarantines[0].dump_path} as it is?", assume_yes)
        record_decision(project.graph, context, quarantines, decision)
    sys.exit(build_once(project, BuildReporter()))


ASSET_COMMANDS = (run_assets, show_plan, show_status, stop_running_daemon, accept_dump)


def _create_build_request(
    graph: Graph, selection: tuple[str, ...], job_ids: tuple[str, ...], force: bool, only: bool, partition: str | None
) -> BuildRequest:
    from carrot.engine.planner import BuildRequest
    from carrot.pipeline.selection import include_grapher_upserts, select_assets

    for job_id in job_ids:
        if job_id not in graph.jobs:
            raise ConfigError(f"there is no job '{job_id}'. {suggest_name(job_id, graph.jobs)}")
    asset_keys = select_assets(graph, selection).union(*(graph.jobs[job_id].asset_keys for job_id in job_ids))
    return BuildRequest(include_grapher_upserts(graph, asset_keys, only) or None, only, force, partition)


def _serialize_status(status: AssetStatus) -> dict[str, Any]:
    """Return one asset's entry in `--json` output."""
    return {
        "asset": status.asset_key,
        "stale": status.is_stale,
        "reasons": status.reasons,
        "work": status.pending_work,
        "last_run": status.last_run,
        "failures": status.failures,
        "notes": status.notes,
        "metadata": status.metadata,
        "history": status.history,
        "stale_partitions": status.stale_partitions,
    }


def _print_status(status: AssetStatus, detail_lines: list[str]) -> None:
    from carrot.engine.fingerprint import ALWAYS_RUNS_REASON

    if status.reasons == [ALWAYS_RUNS_REASON]:
        state = f"due: {ALWAYS_RUNS_REASON}"
    else:
        state = f"stale: {'; '.join(status.reasons)}" if status.is_stale else "up to date"
    click.echo("\n  ".join([f"{status.asset_key} is {state}", *detail_lines]))
