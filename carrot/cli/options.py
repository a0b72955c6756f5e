"""The options that several commands share.

Options that may appear both before and after a subcommand of `carrot etl` are not passed to the command's function.
Their callbacks store them in one `CliOptions`, which the command receives through `click.pass_obj`.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from carrot.cli.logging_setup import enable_debug_logging
from carrot.config.reader_defaults import parse_character, parse_encoding, parse_quote_char
from carrot.engine.daemon import PidFile

if TYPE_CHECKING:
    from carrot.engine.context import Context, ProgressReporter
    from carrot.engine.graph import Graph, Project

type CommandDecorator = Callable[[Callable[..., Any]], Callable[..., Any]]

PATH_TYPE = click.Path(path_type=Path)
FILE_TYPE = click.Path(dir_okay=False, path_type=Path)
DIRECTORY_TYPE = click.Path(file_okay=False, path_type=Path)


@dataclass
class CliOptions:
    """The options of `carrot etl` select the project, and apply to all its subcommands."""

    config_argument: Path | None = None
    pid_file_argument: Path | None = None
    params: dict[str, str] = field(default_factory=dict)
    # The names of the flags that add assets to the graph: "private" and "grapher".
    flags: set[str] = field(default_factory=set)
    cluster_address: str | None = None

    @property
    def config_path(self) -> Path:
        """The value of `--config`. It is checked here because `stop` and `--help` do not need it."""
        if self.config_argument is None:
            raise click.UsageError("Missing option '--config'.")
        return self.config_argument

    @property
    def pid_file(self) -> PidFile:
        return PidFile(self.pid_file_argument or Path("etl.pid"))

    def load_project(self) -> Project:
        """Read the config, and build its asset graph with these options applied."""
        from carrot.config.loader import load_config
        from carrot.pipeline.builder import build_project

        project = build_project(load_config(self.config_path), self.params, self.flags)
        return replace(project, cluster_address=self.cluster_address or project.cluster_address)

    @contextmanager
    def open_project(self, progress: ProgressReporter | None = None) -> Iterator[tuple[Graph, Context]]:
        """Load the project and open its state directory. Yield its graph and the context for running its tasks."""
        from carrot.engine.runner import open_context

        project = self.load_project()
        with open_context(project, progress) as context:
            yield project.graph, context


def confirm_change(question: str, assume_yes: bool) -> None:
    """Abort unless the user confirms `question`. Do not prompt with `assume_yes`, or if stdin is not a terminal."""
    if sys.stdin.isatty() and not assume_yes:
        click.confirm(question, abort=True)


def combine_options(*decorators: CommandDecorator) -> CommandDecorator:
    """Return one decorator that adds the parameters of all `decorators`, in this order."""

    def add_options(command: Callable[..., Any]) -> Callable[..., Any]:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return add_options


def _store_config_path(ctx: click.Context, option: click.Parameter, path: Path | None) -> None:
    if path is not None:
        ctx.ensure_object(CliOptions).config_argument = path


def _store_pid_file_path(ctx: click.Context, option: click.Parameter, path: Path | None) -> None:
    if path is not None:
        ctx.ensure_object(CliOptions).pid_file_argument = path


def _store_params(ctx: click.Context, option: click.Parameter, assignments: tuple[str, ...]) -> None:
    for assignment in assignments:
        name, equals_sign, value = assignment.partition("=")
        if not equals_sign:
            raise click.BadParameter("expected NAME=VALUE.")
        ctx.ensure_object(CliOptions).params[name] = value


def _store_flag(ctx: click.Context, option: click.Parameter, is_set: bool) -> None:
    if is_set:
        ctx.ensure_object(CliOptions).flags.add(str(option.name))


def _store_cluster_address(ctx: click.Context, option: click.Parameter, address: str | None) -> None:
    if address is not None:
        from carrot.config.loader import parse_cluster_address

        try:
            ctx.ensure_object(CliOptions).cluster_address = parse_cluster_address(address)
        except ValueError as error:
            raise click.BadParameter(f"it {error}.") from None


def _apply_debug_flag(ctx: click.Context, option: click.Parameter, is_set: bool) -> None:
    if is_set:
        enable_debug_logging()


def _create_parsed_option(name: str, parse: Callable[[str], Any], help_text: str, **settings: Any) -> CommandDecorator:
    """Return an option whose value is converted by `parse`, which raises `ValueError` if the value is invalid."""

    def parse_value(ctx: click.Context, option: click.Parameter, value: str | None) -> Any:
        try:
            return None if value is None else parse(value)
        except ValueError as error:
            raise click.UsageError(f"{name} {error}.", ctx) from None

    return click.option(name, callback=parse_value, help=help_text, **settings)


def _split_names(text: str) -> tuple[str, ...]:
    return tuple(name.strip() for name in text.split(",")) if text else ()


yes_option = click.option("-y", "--yes", "assume_yes", is_flag=True, help="Do not ask for confirmation.")
json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")

_stored_option = partial(click.option, expose_value=False)
_path_option = partial(_stored_option, type=PATH_TYPE)
_flag_option = partial(_stored_option, is_flag=True)

# These three are factories, so that `etl` can add them to its subcommands with `hidden=True`.
config_option = partial(
    _path_option, "--config", "--config-file", callback=_store_config_path, help="The YAML config file.  [required]"
)
pid_file_option = partial(
    _path_option, "--pid-file", callback=_store_pid_file_path, help="The daemon's pid file.  [default: etl.pid]"
)
debug_option = partial(_flag_option, "--debug", callback=_apply_debug_flag, help="Log debug messages and tracebacks.")

cluster_option: CommandDecorator = _stored_option(
    "--cluster",
    metavar="ADDRESS",
    callback=_store_cluster_address,
    help="Distribute the work to the workers of this Dask scheduler. `local` starts a local cluster.",
)

# The options that change which assets the graph has, or their parameters.
graph_options = combine_options(
    _stored_option(
        "--param", multiple=True, metavar="NAME=VALUE", callback=_store_params, help="Override a value under `params`."
    ),
    _flag_option("--grapher", callback=_store_flag, help="Also upsert the grapher steps of `dags` into the warehouse."),
    _flag_option("--private", callback=_store_flag, help="Include the private steps of `dags`."),
)

# The command receives one keyword argument for each file option of `ReadOptions`.
reader_options = combine_options(
    _create_parsed_option("--encoding", parse_encoding, "The input's text encoding, if not UTF-8.", default="utf-8"),
    _create_parsed_option("--separator", parse_character, "The input's field separator: one character, or `tab`."),
    _create_parsed_option("--quote-char", parse_quote_char, "The character that encloses quoted values, or `none`."),
    _create_parsed_option("--escape-char", parse_character, "The character that makes the next character literal."),
    click.option("--sheet", help="The sheet to read, if the input is a workbook."),
    click.option("--header-row", type=click.IntRange(0, 100), help="The header's row number, from 1. 0: no header."),
    _create_parsed_option("--column-names", _split_names, "Comma-separated names, if there is no header.", default=""),
    click.option("--skip-footer-rows", type=click.IntRange(0, 1000), help="The number of rows to skip at the end."),
)
