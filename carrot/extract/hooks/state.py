"""The stored state of an extract hook: a record for each dump, and a cached result for each input file.

A `HookDumpRecord` is a file in the dump's output directory, so it moves with that directory and survives the loss of
the state directory. The `HookResultCache` is in the ledger.
"""

import json
import os
import re
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Annotated, NamedTuple
from uuid import uuid4

from pydantic import Field

from carrot.config.base import parse_user_path
from carrot.config.omop import HookConfig
from carrot.engine.ledger import Ledger
from carrot.engine.stored_models import StoredModel, VersionedModel, stored_as
from carrot.extract.discovery import list_subdirectories
from carrot.files import compute_digest, write_private_file

DUMP_RECORD_FILE = ".carrot-dump.json"
# Holds the outputs of each dump whose directory name was taken by another dump. The OMOP job does not map it.
DISPLACED_DIRECTORY = ".carrot-displaced"
SCRIPT_PATH_PATTERN = re.compile(r"[\w./~-]+\.(?:sh|bash|py|[rR]|pl|rb|js|awk|sed|jq|sql)(?![\w./-])")


class HookInputFile(StoredModel):
    """An input file is recorded as it was when the hook's task last read it."""

    digest: Annotated[str, stored_as("digest")]
    stat_signature: Annotated[str, stored_as("stamp")]
    # Set when the whole dump is missing, and cleared when the file is seen again.
    was_dump_missing: Annotated[bool, stored_as("was_dump_missing")] = False


class HookDumpRecord(VersionedModel):
    """A record identifies the input dump from which an output directory was created. It holds no patient data."""

    extract_id: Annotated[str, stored_as("id")] = Field(default_factory=lambda: uuid4().hex)
    # The ids of the dumps whose outputs were displaced. This dump continues none of them.
    displaced_ids: Annotated[list[str], stored_as("displaced")] = Field(default_factory=list)
    # The input dump's path, with links resolved.
    path: Annotated[str, stored_as("path")]
    is_link: Annotated[bool, stored_as("is_link")] = False
    # A digest of `path`, its content and the hook. Output directories with equal digests are aliases.
    provenance_digest: Annotated[str, stored_as("origin")] = ""
    # The input files by name, including those that have been removed.
    files: Annotated[dict[str, HookInputFile], stored_as("files")] = Field(default_factory=dict)
    output_names: Annotated[list[str], stored_as("outputs")] = Field(default_factory=list)
    # The scrypt hash of each salt that was used for the outputs, by environment variable.
    salt_hashes: Annotated[dict[str, str], stored_as("salts")] = Field(default_factory=dict)
    # Whether carrot created the directory, and so controls its permissions.
    owns_directory: Annotated[bool, stored_as("owns_directory")] = False


def load_dump_record(directory: Path) -> HookDumpRecord | None:
    """Return the record in `directory`, or None if it has none."""
    path = directory / DUMP_RECORD_FILE
    try:
        return HookDumpRecord.deserialize(path.read_bytes(), str(path))
    except FileNotFoundError, NotADirectoryError:
        return None


def save_dump_record(directory: Path, record: HookDumpRecord) -> None:
    """Write `record` to `directory`, unless the stored record is equal."""
    if load_dump_record(directory) != record:
        write_private_file(directory / DUMP_RECORD_FILE, record.serialize())


def load_dump_records(output_directory: Path) -> dict[str, HookDumpRecord]:
    """Return all records of one hook, by their directory's path within `output_directory`."""
    names = [""]
    for prefix in ("", f"{DISPLACED_DIRECTORY}/"):
        if (output_directory / prefix).is_dir():
            names += (prefix + name for name in list_subdirectories(output_directory / prefix))
    return {name: record for name in names if (record := load_dump_record(output_directory / name))}


def find_scripts(command: str) -> list[Path]:
    """Return the existing script files that a hook's bash `command` names."""
    paths = dict.fromkeys(map(parse_user_path, SCRIPT_PATH_PATTERN.findall(command)))
    return list(filter(os.path.isfile, paths))


class HookResult(NamedTuple):
    """A result describes a successful run of the hook on one file. It is stored as a JSON list in this order."""

    input_digest: str
    output_names: list[str]


class HookResultCache:
    """The cache stores a `HookResult` for each input file, so the hook runs only on new or changed files.

    Each `dump_name` parameter is the path of a dump's directory within the hook's output.
    """

    def __init__(self, hook: HookConfig, ledger: Ledger) -> None:
        self._hook, self._ledger = hook, ledger
        self._relative_output_path = ledger.get_relative_path(hook.output_directory)
        self._scripts_key = f"hook scripts {compute_digest(self._relative_output_path, hook.bash)}"

    @cached_property
    def scripts_digest(self) -> str:
        """The digest of the content of the scripts that the hook names."""
        return compute_digest(list(map(self._ledger.get_file_digest, find_scripts(self._hook.bash))))

    def record_initial_scripts(self) -> None:
        """Store `scripts_digest` on the hook's first run, as the baseline for `get_input_digest`."""
        if self._ledger.load_state(self._scripts_key) is None:
            self._ledger.save_state(self._scripts_key, self.scripts_digest.encode())

    def get_input_digest(self, file: Path) -> str:
        """Return the digest of everything that determines the hook's result for `file`."""
        inputs = [self._hook.bash, self._ledger.get_file_digest(file)]
        # The initial version of the scripts is omitted, so the digests that carrot 0.4 stored remain valid.
        if self._ledger.load_state(self._scripts_key) not in (None, self.scripts_digest.encode()):
            inputs.append(self.scripts_digest)
        return compute_digest(*inputs)

    def is_current(self, dump_name: str, file: Path) -> bool:
        """Return whether the hook has run on the current content of `file`, and its outputs still exist."""
        result, directory = self._load_result(dump_name, file.name), self._hook.output_directory / dump_name
        has_outputs = all((directory / name).exists() for name in result.output_names)
        return has_outputs and result.input_digest == self.get_input_digest(file)

    def list_outputs(self, dump_name: str, files: Iterable[Path]) -> list[str]:
        """Return the sorted output names of those `files` whose results are current."""
        results = (self._load_result(dump_name, file.name) for file in files if self.is_current(dump_name, file))
        return sorted({name for result in results for name in result.output_names})

    def save_result(self, dump_name: str, file_name: str, result: HookResult) -> None:
        """Store `result` for the input file, replacing any earlier one."""
        self._ledger.save_state(self._get_key(dump_name, file_name), json.dumps(result).encode())

    def invalidate_result(self, dump_name: str, file_name: str) -> None:
        """Clear the file's result, so the hook runs on it again."""
        self._ledger.save_state(self._get_key(dump_name, file_name), b"")

    def move_results(self, old_dump_name: str, new_dump_name: str, file_names: Iterable[str]) -> None:
        """Transfer the results of `file_names` to a renamed dump."""
        for file_name in filter(None, file_names):
            self.save_result(new_dump_name, file_name, self._load_result(old_dump_name, file_name))
            self.invalidate_result(old_dump_name, file_name)

    def _load_result(self, dump_name: str, file_name: str) -> HookResult:
        content = self._ledger.load_state(self._get_key(dump_name, file_name))
        return HookResult(*json.loads(content)) if content else HookResult("", [])

    def _get_key(self, dump_name: str, file_name: str) -> str:
        return f"hook {compute_digest(self._relative_output_path, os.fspath(Path(dump_name, file_name)))}"
