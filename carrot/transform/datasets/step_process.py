"""Runs a user's step or snapshot script in a child process, whose entry point is `step_worker`."""

import json
import os
import sys
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path

from carrot.engine.context import Context
from carrot.errors import CarrotError, TransientError
from carrot.extract.subprocesses import run_program
from carrot.files import open_private_log

STEP_TIMEOUT_SECONDS = 86_400


@dataclass
class StepProcess:
    """A step process holds the arguments and the result of one run. It passes to the child and back in a JSON file."""

    uri: str
    # The file or directory that the child writes. It replaces the output only if the step succeeds.
    staging_path: str
    dependency_uris: list[str] = field(default_factory=list)
    # The digest of all the step's inputs, for its index.json.
    source_checksum: str = ""
    # The child sets the remaining fields.
    warnings: list[str] = field(default_factory=list)
    error_message: str = ""
    is_retryable: bool = False
    has_logged_traceback: bool = False

    def run(self, context: Context) -> list[str]:
        """Run the step, with its stdout and stderr in the private log, and return its warnings.

        Raises:
            CarrotError: The step failed. This is a `TransientError` if the step raised one.
        """
        scratch_directory = context.ledger.create_subdirectory(context.ledger.directory / "scratch")
        path = scratch_directory / f"{self.uri.replace('/', '-').replace(':', '')}.json"
        command = [sys.executable, "-P", "-m", "carrot.transform.datasets.step_worker", str(path.absolute())]
        try:
            self.write_json(path)
            with open_private_log(context.private_log_path) as log_file:
                failure = run_program(command, os.environ, log_file, STEP_TIMEOUT_SECONDS)
            result = StepProcess.read_json(path)
        finally:
            path.unlink(missing_ok=True)
        if result.error_message or failure:
            message = result.error_message or f"its process {failure}."
            if result.has_logged_traceback or not result.error_message:
                message += f" See {context.private_log_path} for details."
            raise TransientError(message) if result.is_retryable else CarrotError(message)
        return result.warnings

    def write_json(self, path: Path) -> None:
        """Write all fields to `path`, for the other process."""
        path.write_text(json.dumps(vars(self)))

    @staticmethod
    def read_json(path: Path) -> StepProcess:
        """Return the instance that the other process wrote to `path`."""
        return StepProcess(**json.loads(path.read_text()))


# Set only in the child process.
current_step = ContextVar[StepProcess | None]("current_step", default=None)


def add_step_warning(message: str) -> None:
    """Add `message` to the warnings of the running step. Outside a step, do nothing."""
    if step := current_step.get():
        step.warnings.append(message)
