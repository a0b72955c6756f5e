"""Defines the task of an extract hook, which runs the user's bash command on each new or changed input file."""

import json
import logging
import os
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from datetime import datetime
from fnmatch import fnmatch
from pathlib import Path
from typing import BinaryIO

from pydantic import ConfigDict, Field

from carrot.config.omop import HookConfig
from carrot.engine.context import Context, Outcome
from carrot.engine.ledger import Ledger
from carrot.engine.quarantine import Quarantine, QuarantineReview
from carrot.engine.task import Task
from carrot.errors import ConfigError, format_names
from carrot.extract.discovery import list_dump_names, list_files, list_visible_files
from carrot.extract.dump_identity import drop_aliases
from carrot.extract.hooks.dump_tracker import DumpTracker, HookInputDump, HookOutputDirectory, format_read_error
from carrot.extract.hooks.salts import SaltValidator, load_salt_history
from carrot.extract.hooks.state import DUMP_RECORD_FILE, HookResult, HookResultCache, find_scripts, save_dump_record
from carrot.extract.readers.formats import ARCHIVE_EXTENSION, is_data_file, is_table_file
from carrot.extract.subprocesses import run_program, substitute_shell_variables
from carrot.files import compute_digest, create_private_directory, fsync_path, get_stat_signature, open_private_log

log = logging.getLogger(__name__)

PATH_PLACEHOLDER = re.compile(r"(?<!\$)\{(input|output)\}")
# Stored keys of the run's metadata. They tell dependent assets which output directories are incomplete.
FAILED_DIRECTORIES_KEY, WAITING_DIRECTORIES_KEY = "failed_folders", "waiting_folders"


class HookTask(Task):
    """The task runs one hook on all dumps of its input. A failure in one dump does not stop the others."""

    fingerprint_id = "b44679160fdd1723222927f633f5e31e"
    model_config = ConfigDict(serialize_by_alias=True)
    runs_alone = True
    is_invalidated_by_parents = False

    # The aliases are the keys in stored fingerprints.
    hook: HookConfig = Field(serialization_alias="hook")
    # Whether each subdirectory of the input is a dump.
    holds_dumps: bool = Field(False, serialization_alias="holds_dumps")
    # Where the config defines the hook, for error messages.
    location: str = Field("", exclude=True)
    # The identity of its asset, and the output directories of all hooks in the config.
    identity: str = Field("", exclude=True)
    all_outputs: list[Path] = Field(default_factory=list, exclude=True)

    def validate_config(self, context: Context) -> None:
        input_path, output_directory = self.hook.input, self.hook.output_directory
        if input_path.resolve() == output_directory.resolve():
            raise ConfigError(f"{self.location}: the hook's `output` is its `input`. Choose another directory.")
        if input_path.is_file() or not (input_path.exists() or output_directory.exists()):
            raise ConfigError(f"{self.location}: the hook's input {input_path} is not a directory. Correct it.")

    def inspect_inputs(self, context: Context, stale_paths: Collection[Path]) -> Outcome:
        if not (skipped_paths := self._find_skipped_files(context)):
            return Outcome()
        message = (
            f"The extract hook would skip {format_names(list(map(str, skipped_paths)))}: by default it runs on the "
            "files of a supported format that are directly in a dump. Set the hook's `files` to the patterns to run on."
        )
        return Outcome(failures=[message])

    def get_watched_paths(self) -> Iterable[Path]:
        return [self.hook.input, *find_scripts(self.hook.bash)]

    def reads(self, context: Context) -> Iterable[Path]:
        inputs = [file for dump in self._list_dumps(context) for file in dump.files]
        return [*inputs, *self._find_skipped_files(context), *find_scripts(self.hook.bash)]

    def writes(self) -> Iterable[Path]:
        return [self.hook.output_directory]

    def get_output_signature(self, context: Context) -> str:
        directories = [Path(dump.output_argument) for dump in self._list_dumps(context)]
        states = [
            (sorted(_read_stat_signatures(path)), get_stat_signature(path / DUMP_RECORD_FILE)) for path in directories
        ]
        # A salt change that was accepted for another hook makes this hook's outputs stale too.
        return compute_digest(states, *load_salt_history(context.ledger).retired_hashes)

    @contextmanager
    def lock_output(self, context: Context) -> Iterator[None]:
        ledger, directory = context.ledger, self.hook.output_directory
        with ledger.acquire_lock(ledger.get_relative_path(directory), self.hook.output):
            HookOutputDirectory(directory, ledger).restrict_permissions()
            yield

    def describe_pending_work(self, context: Context) -> list[str]:
        results = HookResultCache(self.hook, context.ledger)
        return [
            f"run the hook on {file}"
            for dump in self._list_dumps(context)
            for file in dump.files
            if not results.is_current(dump.name, file)
        ]

    def apply_acceptance(self, context: Context, quarantine: Quarantine) -> None:
        SaltValidator(self.hook, self.all_outputs, context.ledger).accept_salts(quarantine)

    def run(self, context: Context) -> Outcome:
        outcome = Outcome(metadata={FAILED_DIRECTORIES_KEY: [], WAITING_DIRECTORIES_KEY: []})
        outcome.failures += self.inspect_inputs(context, ()).failures
        results = HookResultCache(self.hook, context.ledger)
        results.record_initial_scripts()
        dumps, review = self._list_dumps(context), QuarantineReview(context, self.identity)
        DumpTracker(self.hook, self.holds_dumps, results, review, context).assign_directories(dumps)
        salts = SaltValidator(self.hook, self.all_outputs, context.ledger)
        for dump in dumps:
            failure: str | None = dump.read_error
            if dump.is_usable and _is_outdated(dump, results, salts):
                if quarantine := salts.find_conflict(str(dump.directory)):
                    dump.quarantine_message = review.add_quarantine(quarantine)
                else:
                    failure = self._extract_dump(dump, results, salts, context)
            if failure:
                outcome.metadata[FAILED_DIRECTORIES_KEY].append(str(Path(dump.output_argument)))
            elif not dump.is_usable:
                outcome.metadata[WAITING_DIRECTORIES_KEY].append(str(Path(dump.output_argument)))
            outcome.failures += filter(None, (failure, dump.quarantine_message))
        if any(dump.record and dump.record.output_names for dump in dumps):
            salts.save_hashes()
        review.save_quarantines()
        return outcome

    def _list_dumps(self, context: Context) -> list[HookInputDump]:
        """Return the dumps that have files for the hook, omitting links to any of them."""
        input_path, slash = self.hook.input, "/" if self.hook.output.endswith("/") else ""
        if not input_path.is_dir():
            return []
        names = list_dump_names(input_path, context.managed_paths) if self.holds_dumps else []
        dumps = []
        for name in ("", *names):
            directory = input_path / name
            if files := [directory / file for file in list_visible_files(directory) if self._is_input_file(file)]:
                dumps.append(HookInputDump(name, directory, files, f"{self.hook.output_directory / name}{slash}"))
        return drop_aliases(dumps, lambda dump: dump.directory.resolve(), lambda dump: dump.directory.is_symlink())

    def _find_skipped_files(self, context: Context) -> list[Path]:
        """Return the archives, nested Parquet files and whole dumps that the hook skips because `files` is not set."""
        input_path = self.hook.input
        if self.hook.files or not input_path.is_dir():
            return []
        dump_names = list_dump_names(input_path, context.managed_paths) if self.holds_dumps else [""]
        file_names = list_visible_files(input_path) if self.holds_dumps else []
        paths = [input_path / name for name in file_names if ARCHIVE_EXTENSION.search(name) and not is_table_file(name)]
        for name in dump_names:
            files = list_files(input_path / name, lambda _: 1, context.managed_paths)
            has_output = (self.hook.output_directory / name).exists()
            is_extracted = has_output or any("/" not in file and is_table_file(file) for file in files)
            paths += [
                input_path / name / file
                for file in filter(is_data_file, files)
                if not is_extracted or ("/" in file and file.lower().endswith(".parquet"))
            ]
        return paths

    def _is_input_file(self, name: str) -> bool:
        patterns = self.hook.files
        return any(fnmatch(name, pattern) for pattern in patterns) if patterns else is_table_file(name)

    def _extract_dump(
        self, dump: HookInputDump, results: HookResultCache, salts: SaltValidator, context: Context
    ) -> str | None:
        """Run the hook on the outdated files of `dump`. Stop at the first failure, and return its message."""
        assert dump.record
        record, directory = dump.record, Path(dump.output_argument)
        if salts.has_different_salt(record):
            for file_name in filter(None, record.files):
                results.invalidate_result(dump.name, file_name)
        record.salt_hashes = dict(salts.expected_hashes)
        save_dump_record(directory, record)
        signatures = list(map(get_stat_signature, dump.files))
        attempt_digest = compute_digest(self.hook.model_dump(), results.scripts_digest, signatures)
        failure = context.failure_cache.get_message(dump.output_argument, attempt_digest)
        for file in dump.files:
            try:
                if failure or results.is_current(dump.name, file):
                    continue
            except OSError as error:
                failure = format_read_error(error)
                break
            failure = self._extract_file(file, dump, results, context)
        context.failure_cache.set_message(dump.output_argument, attempt_digest, failure)
        save_dump_record(directory, record)
        return failure

    def _extract_file(self, file: Path, dump: HookInputDump, results: HookResultCache, context: Context) -> str | None:
        """Run the hook on `file`, and record each file that it wrote as an output. Return any failure message."""
        assert dump.record
        directory = Path(dump.output_argument)
        input_signature, input_digest = get_stat_signature(file), results.get_input_digest(file)
        # A failed run may leave partial outputs, so the old result must not become current if the input is reverted.
        results.invalidate_result(dump.name, file.name)
        old_signatures = _read_stat_signatures(create_private_directory(directory))
        # The log is private because hooks may print ids and salts.
        with open_private_log(context.ledger.directory / "hooks.log") as log_file:
            log.info("Running the extract hook on %s. Its output goes to %s", file, log_file.name)
            log_file.write(os.fsencode(f"\n--- {datetime.now():%F %T} {file}\n"))
            failure = run_hook(self.hook.bash, str(file), dump.output_argument, log_file, self.hook.timeout)
        if failure:
            return f"The extract hook on {file} {failure}. See {log_file.name} for its output."
        if get_stat_signature(file) not in (input_signature, ""):
            return f"{file} changed while its extract hook ran. Run again."
        new_signatures = _read_stat_signatures(directory)
        output_names = [name for name, signature in new_signatures.items() if old_signatures.get(name) != signature]
        result = HookResult(input_digest, output_names)
        for name in (*output_names, ""):
            fsync_path(directory / name)
        _remove_outputs_of_old_name(file, directory, result, context.ledger)
        _record_output_signatures(file, directory, result, context.ledger)
        dump.record.output_names = sorted({*dump.record.output_names, *output_names})
        results.save_result(dump.name, file.name, result)
        return None


def run_hook(command: str, input_path: str, output_path: str, log_file: BinaryIO, timeout_seconds: float) -> str | None:
    """Run a hook's bash `command` on one file. Return a description of the failure, or None on success.

    `{input}` and `{output}` become environment variables, so bash never interprets a path as code.
    """
    paths = {"CARROT_INPUT": input_path, "CARROT_OUTPUT": output_path}
    # A program would parse a path with a leading hyphen as an option.
    variables = {name: f"./{path}" if path.startswith("-") else path for name, path in paths.items()}
    script = substitute_shell_variables(command, PATH_PLACEHOLDER, lambda match: f"CARROT_{match[1].upper()}")
    arguments = ["bash", "-e", "-o", "pipefail", "-c", script]
    return run_program(arguments, os.environ | variables, log_file, timeout_seconds)


def _remove_outputs_of_old_name(file: Path, directory: Path, result: HookResult, ledger: Ledger) -> None:
    """If `file` was renamed, delete the unmodified outputs of its old name, which would duplicate its rows."""
    ledger_key = _get_content_key(directory, result, ledger)
    old_name, old_signatures = json.loads(ledger.load_state(ledger_key) or '["", {}]')
    if result.output_names and not (file.parent / old_name).exists():
        for name, signature in old_signatures.items():
            if name not in result.output_names and get_stat_signature(directory / name) == signature:
                (directory / name).unlink()


def _record_output_signatures(file: Path, directory: Path, result: HookResult, ledger: Ledger) -> None:
    """Store the name of `file` and the stat signatures of its outputs, so that a later rename can be detected."""
    signatures = {name: get_stat_signature(directory / name) for name in result.output_names}
    ledger.save_state(_get_content_key(directory, result, ledger), json.dumps([file.name, signatures]).encode())


def _get_content_key(directory: Path, result: HookResult, ledger: Ledger) -> str:
    return f"hook content {compute_digest(ledger.get_relative_path(directory), result.input_digest)}"


def _is_outdated(dump: HookInputDump, results: HookResultCache, salts: SaltValidator) -> bool:
    assert dump.record
    is_current = all(results.is_current(dump.name, file) for file in dump.files)
    return not is_current or salts.has_retired_salt(dump.record)


def _read_stat_signatures(directory: Path) -> dict[str, str]:
    """Return the stat signature of each visible file in `directory`, by name."""
    names = list_visible_files(directory) if directory.is_dir() else []
    return {name: get_stat_signature(f"{directory}/{name}") for name in names}
