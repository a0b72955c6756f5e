"""The task `shell_command`, which runs a user's program.

The command is split into arguments before its template variables are rendered, so that a value can never add an
argument or be run as shell code.
"""

import os
import re
import shlex
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from pathlib import Path, PurePath
from typing import Annotated, Any

from pydantic import BeforeValidator, ConfigDict, Field

from carrot.config.base import UserPath, wrap_single_string
from carrot.engine.context import Context
from carrot.engine.globs import expand_to_files
from carrot.engine.task import Task, TaskIO, serialize_parameters
from carrot.engine.templating import PLACEHOLDER_PATTERN, ParameterTemplate, TemplateValue
from carrot.errors import CarrotError, ConfigError
from carrot.extract.subprocesses import run_program, substitute_shell_variables
from carrot.files import commit_file, compute_digest, get_stat_signature, open_private_log

SHELL_NAMES = {"sh", "bash", "dash", "zsh", "ksh"}
QUOTED_TEXT = re.compile(r"""'[^']*'|\\.|"(?:\\.|[^"\\])*\"""", re.DOTALL)
SHELL_OPERATOR = re.compile(r"(?<!\S)(\|\|?|&&|;|[12&]?>>?|<|2>&1)(?!\S)")
# A program inherits these even if `env_vars` replaces its environment.
INHERITED_VARIABLES = ("PATH", "HOME", "LANG", "LC_ALL", "TMPDIR", "TZ")

PathList = Annotated[tuple[UserPath, ...], BeforeValidator(wrap_single_string)]


class ShellCommandTask(Task):
    """The task runs `command` with no shell, and restores its output files if it fails."""

    fingerprint_id = "Command"
    model_config = ConfigDict(arbitrary_types_allowed=True)

    command: ParameterTemplate
    env_vars: dict[str, str] | None = None
    working_dir: UserPath | None = None
    inputs: PathList | None = None
    outputs: PathList = ()
    timeout: Annotated[float, Field(gt=0)] = 86_400

    @cached_property
    def _command_line(self) -> CommandLine:
        return parse_command_line(self.command)

    def get_parameters(self, context: Context) -> object:
        other_parameters = serialize_parameters(self, exclude={"command", "timeout"})
        return [self._command_line.arguments, self._command_line.variables, other_parameters]

    def get_io(self, context: Context) -> TaskIO:
        # This reports an invalid `command` while the graph is built.
        self.get_parameters(context)
        return TaskIO(self.inputs or (), self.outputs)

    def reads(self, context: Context) -> Iterable[Path] | None:
        if self.inputs is None:
            return None
        return [path for path in expand_to_files(self.inputs) if not any(map(path.is_relative_to, self.outputs))]

    def writes(self) -> Iterable[Path]:
        return self.outputs

    def get_output_signature(self, context: Context) -> str:
        return compute_digest([(path, get_stat_signature(path)) for path in expand_to_files(self.outputs)])

    def can_append(self, context: Context) -> bool:
        return True

    def can_open_database(self, file: Path | None) -> bool:
        """Return False only if the task declares both `inputs` and `outputs`, and never mentions `file`."""
        if file is None or self.inputs is None or not self.outputs:
            return True
        variables = (*self._command_line.variables.values(), *(self.env_vars or {}).values())
        values = (*self._command_line.arguments, *variables, *self.inputs, *self.outputs)
        return any(file.name in str(value) for value in values)

    def run(self, context: Context) -> dict[str, Any]:
        for path in (*expand_to_files(self.inputs or ()), self.working_dir):
            if path and not path.exists():
                raise CarrotError(f"{path} does not exist. Correct `inputs` or `working_dir`.")
        for output in self.outputs:
            output.parent.mkdir(parents=True, exist_ok=True)
        command_line, environment = self._command_line, self._build_environment()
        with self._restore_outputs_on_failure(context), open_private_log(context.private_log_path) as log_file:
            log_file.write(f"\n--- {datetime.now():%F %T} {context.asset_key}\n".encode())
            try:
                failure = run_program(command_line.arguments, environment, log_file, self.timeout, self.working_dir)
            except (FileNotFoundError, PermissionError) as error:
                program = command_line.redacted_text.split()[0]
                raise CarrotError(f"cannot run {program}: {error.strerror}. Correct `command`.") from None
            if not failure and (missing_outputs := [path for path in self.outputs if not path.exists()]):
                failure = f"did not create its output {missing_outputs[0]}"
            if failure:
                raise CarrotError(f"the command {failure}. See {log_file.name} for what it printed.")
        return {"command": command_line.redacted_text, "return_code": 0}

    def _build_environment(self) -> dict[str, str]:
        inherited = dict(os.environ)
        if self.env_vars is not None:
            inherited = {name: value for name, value in inherited.items() if name in INHERITED_VARIABLES}
        return inherited | (self.env_vars or {}) | self._command_line.variables

    @contextmanager
    def _restore_outputs_on_failure(self, context: Context) -> Iterator[None]:
        """Back up each output file, because programs write in place, and restore it if the block fails.

        A backup that already exists was left by a killed run, and is restored before the block starts.
        """
        ledger = context.ledger
        backups = {
            path: ledger.create_subdirectory(ledger.directory / "kept") / compute_digest(ledger.get_relative_path(path))
            for path in self.outputs
            if not path.is_dir()
        }
        for path, backup_path in backups.items():
            if backup_path.exists():
                shutil.copy2(backup_path, path)
            elif path.is_file():
                shutil.copy2(path, temporary_path := backup_path.with_suffix(".draft"))
                commit_file(temporary_path, backup_path)
        try:
            yield
        except BaseException:
            for path, backup_path in backups.items():
                if backup_path.exists():
                    # The state directory may be on another file system, where a rename would fail.
                    shutil.move(backup_path, path.resolve())
                elif path.is_file():
                    path.unlink()
            raise
        for backup_path in backups.values():
            backup_path.unlink(missing_ok=True)


@dataclass(frozen=True)
class CommandLine:
    """A command line is `command` after splitting and rendering."""

    arguments: list[str]
    # Environment variables that carry values into a `bash -c` script, where their text would be parsed as code.
    variables: dict[str, str]
    # For logs and metadata. Secrets and the values of environment variables are replaced by `***`.
    redacted_text: str


def parse_command_line(template: ParameterTemplate) -> CommandLine:
    """Split `template` into arguments, and then render the template variables in each.

    In the script argument of a shell, `${NAME}` is left for the shell to expand, and `{{name}}` becomes a reference to
    the environment variable `CARROT_VALUE_<index>`.

    Raises:
        ConfigError: The command is empty, or has an unclosed quote or an unquoted shell operator.
    """
    # Each placeholder holds an index into `references`, which are the matches of `{{name}}` and `${NAME}`.
    text, references = template.insert_placeholders()
    text = text.replace("\\\n", " ")
    tokens = _split_command(text)
    arguments: list[str] = []
    variables: dict[str, str] = {}

    def get_value(placeholder: re.Match[str]) -> TemplateValue:
        return template.renderer.evaluate_match(references[int(placeholder[1])])

    def redact_value(placeholder: re.Match[str]) -> str:
        is_hidden = references[int(placeholder[1])]["variable"] or get_value(placeholder).is_secret
        return "***" if is_hidden else get_value(placeholder).text

    def restore_environment_reference(placeholder: re.Match[str]) -> str:
        reference = references[int(placeholder[1])]
        return reference[0] if reference["variable"] else placeholder[0]

    def export_value(placeholder: re.Match[str]) -> str:
        name = f"CARROT_VALUE_{placeholder[1]}"
        variables[name] = get_value(placeholder).text
        return name

    for index, token in enumerate(tokens):
        if _is_script_expected(tokens[:index]):
            script = PLACEHOLDER_PATTERN.sub(restore_environment_reference, token)
            arguments.append(substitute_shell_variables(script, PLACEHOLDER_PATTERN, export_value))
        else:
            arguments.append(PLACEHOLDER_PATTERN.sub(lambda placeholder: get_value(placeholder).text, token))
    return CommandLine(arguments, variables, PLACEHOLDER_PATTERN.sub(redact_value, text).strip())


def _split_command(text: str) -> list[str]:
    try:
        tokens = shlex.split(text)
    except ValueError:
        raise ConfigError("`command` has an unclosed quote. Close it.") from None
    if not tokens:
        raise ConfigError("`command` is empty. Name a program.")
    if operator := SHELL_OPERATOR.search(QUOTED_TEXT.sub("_", text)):
        raise ConfigError(
            f"`command` runs with no shell, so its `{operator[1]}` would be a plain argument. "
            "Write it as `bash -c '...'`, or put quotes around that argument."
        )
    return tokens


def _is_script_expected(preceding_tokens: list[str]) -> bool:
    """Return whether `preceding_tokens` name a shell, and end with an option such as `-c` or `-ec`."""
    has_script_option = bool(preceding_tokens and re.fullmatch(r"-[a-z]*c[a-z]*", preceding_tokens[-1]))
    return has_script_option and any(PurePath(token).name in SHELL_NAMES for token in preceding_tokens)
