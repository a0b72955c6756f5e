"""`carrot etl`. With no subcommand it builds once or keeps watching, in the foreground or as a daemon."""

from pathlib import Path

import click

from carrot.cli.commands.assets import ASSET_COMMANDS
from carrot.cli.commands.maintenance import MAINTENANCE_COMMANDS
from carrot.cli.commands.reports import REPORT_COMMANDS
from carrot.cli.logging_setup import log_to_file
from carrot.cli.options import (
    PATH_TYPE,
    CliOptions,
    cluster_option,
    config_option,
    debug_option,
    graph_options,
    pid_file_option,
)


@click.group("etl", invoke_without_command=True)
@config_option()
@click.option("-d", "--daemon", is_flag=True, help="Run in the background, and watch for changes.")
@click.option("-l", "--log-file", "log_path", type=PATH_TYPE, help="Append the log to this file.  [daemon: carrot.log]")
@pid_file_option()
@graph_options
@cluster_option
@debug_option()
@click.pass_context
def run_etl(ctx: click.Context, daemon: bool, log_path: Path | None) -> None:
    """Build the assets that a config file defines. Only stale assets are rebuilt."""
    options = ctx.ensure_object(CliOptions)
    if daemon and ctx.invoked_subcommand:
        raise click.UsageError(f"--daemon cannot be combined with `{ctx.invoked_subcommand}`.")
    if log_path and not daemon:
        log_to_file(log_path)
    if ctx.invoked_subcommand:
        return

    from carrot.cli.execution import build_or_watch, start_build_daemon

    if daemon:
        start_build_daemon(options, log_path or Path("carrot.log"))
    else:
        ctx.exit(build_or_watch(options))


for command in (*ASSET_COMMANDS, *MAINTENANCE_COMMANDS, *REPORT_COMMANDS):
    # These options are also accepted after the subcommand.
    for create_option in (config_option, pid_file_option, debug_option):
        create_option(hidden=True)(command)
    run_etl.add_command(command)
