"""Runs users' programs for shell commands, hooks and dataset steps, and passes values to their scripts safely."""

import os
import re
import subprocess
import sysconfig
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from carrot.engine.cancellation import raise_if_cancelled

# Enough of bash's quoting rules to find text in single quotes, where no variable expands. That text is group 1.
BASH_TOKEN = re.compile(r"""('[^']*')|\\.|"(?:\\.|[^"\\])*"|(?<!\S)#[^\n]*|[^'"\\#]+""", re.DOTALL)
# Kills its process group if stdin closes before a line arrives, as it does when carrot dies.
WATCHDOG_SCRIPT = "read -r || kill -KILL 0"
POLL_INTERVAL_SECONDS = 0.1


def run_program(
    arguments: Sequence[str],
    environment: Mapping[str, str],
    log_file: BinaryIO,
    timeout_seconds: float,
    working_directory: Path | None = None,
) -> str | None:
    """Run a program, with its stdout and stderr in `log_file`.

    The program joins the process group of a watchdog. On a failure, a timeout, cancellation or carrot's own death,
    the watchdog kills the program and its children.

    Returns:
        None on success, or else a phrase such as "ended with status 1".
    """
    # The scripts directory has `pseudonymise`, even if carrot's virtual environment is not activated.
    search_path = os.pathsep.join([*os.get_exec_path(environment), sysconfig.get_path("scripts")])
    deadline = time.monotonic() + timeout_seconds
    with (
        subprocess.Popen(["bash", "-c", WATCHDOG_SCRIPT], stdin=subprocess.PIPE, process_group=0) as watchdog,
        subprocess.Popen(
            arguments,
            stdin=subprocess.DEVNULL,
            stdout=log_file,
            stderr=log_file,
            cwd=working_directory,
            env={**environment, "PATH": search_path},
            process_group=watchdog.pid,
        ) as process,
    ):
        exit_status = None
        try:
            while exit_status is None:
                raise_if_cancelled()
                if time.monotonic() > deadline:
                    return f"was stopped after its `timeout` of {timeout_seconds:g} seconds"
                with suppress(subprocess.TimeoutExpired):
                    exit_status = process.wait(POLL_INTERVAL_SECONDS)
        finally:
            watchdog.communicate(b"\n" if exit_status == 0 else b"")
    return f"ended with status {exit_status}" if exit_status else None


def substitute_shell_variables(
    script: str, placeholder_pattern: re.Pattern[str], get_variable_name: Callable[[re.Match[str]], str]
) -> str:
    """Replace each placeholder in the bash `script` by a reference to an environment variable.

    The reference expands to one word in any quoting context. Within single quotes it is `'"$NAME"'`, and elsewhere
    `${NAME+"$NAME"}`, which works both inside and outside double quotes.
    """

    def substitute_token(token: re.Match[str]) -> str:
        template = "'\"${0}\"'" if token[1] else '${{{0}+"${0}"}}'
        return placeholder_pattern.sub(lambda placeholder: template.format(get_variable_name(placeholder)), token[0])

    return BASH_TOKEN.sub(substitute_token, script)
