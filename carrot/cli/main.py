"""The entry points `carrot` and `pseudonymise`, with their error handler and process-wide settings."""

import atexit
import gc
import logging
import os
from functools import cache
from typing import Any, override

import click

from carrot import __version__
from carrot.cli.commands.editor import EDITOR_COMMANDS
from carrot.cli.commands.etl import run_etl
from carrot.cli.commands.harmonize import harmonize_countries
from carrot.cli.commands.pseudonymise import pseudonymise_files
from carrot.cli.commands.run_map import run_job
from carrot.cli.commands.scaffold import create_scaffold, init_project
from carrot.cli.logging_setup import configure_logging
from carrot.errors import CarrotError, format_error

COMMANDS = (run_etl, run_job, pseudonymise_files, harmonize_countries, init_project, create_scaffold, *EDITOR_COMMANDS)
log = logging.getLogger("carrot")


class ErrorHandlingGroup(click.Group):
    """This command group logs any exception as one message, and exits with the matching status."""

    @override
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except click.ClickException, click.Abort, click.exceptions.Exit, BrokenPipeError:
            raise
        except Exception as error:
            log.debug("Traceback of the error:", exc_info=True)
            log.error("%s", format_error(error))
            ctx.exit(error.exit_status if isinstance(error, CarrotError) else 1)


@click.group(cls=ErrorHandlingGroup, commands=COMMANDS, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="carrot")
@click.option("--debug", is_flag=True, help="Log debug messages and tracebacks.")
def main(debug: bool) -> None:
    """Map health data dumps to the OMOP common data model, and keep the output up to date."""
    configure_logging(debug)
    _configure_process()


@click.group(cls=ErrorHandlingGroup, commands={"csv": pseudonymise_files})
def pseudonymise_main() -> None:
    """Replace ids with salted hashes."""
    configure_logging(debug=False)
    _configure_process()


@cache
def _configure_process() -> None:
    """Apply process-wide settings for speed, once. Only the commands do this: importing carrot changes none."""
    # NumPy's idle BLAS threads would spin for 0.1 s after its import.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
    # Imports and rules create millions of objects that never become garbage.
    gc.set_threshold(1_000_000)
    atexit.register(gc.freeze)
    # Freeing a block this large raises glibc's mmap threshold, so smaller blocks are reused instead of mapped again.
    bytes(30 << 20)
