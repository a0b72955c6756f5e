"""Prevents a project's hooks from hashing person ids with two different salts, which would duplicate every person.

A salt is read from an environment variable, and is never stored. The ledger and each output directory store its scrypt
hash, as `nonce:key`, so the check still works if either is lost.
"""

import hashlib
import os
import re
import secrets
from collections.abc import Iterable
from functools import cache, cached_property
from pathlib import Path
from typing import Annotated

from pydantic import Field

from carrot.config.omop import HookConfig
from carrot.engine.ledger import Ledger
from carrot.engine.quarantine import Quarantine
from carrot.engine.stored_models import VersionedModel, stored_as
from carrot.errors import format_names
from carrot.extract.hooks.state import HookDumpRecord, load_dump_records
from carrot.files import compute_digest

SALT_VARIABLE = "CARROT_SALT"
# A shell variable that has `salt` in its name, or that is the value of `--salt`.
SALT_REFERENCE_PATTERN = re.compile(r"""(?i)\$\{?(\w*salt\w*)|--salt[ =]+["']?\$\{?(\w+)""")
SALT_HISTORY_KEY = "hook salts"


class SaltValidator:
    """The validator compares the salts in the environment with those that the project's earlier dumps used.

    The slow hash is computed only if the hook is about to run on a dump.

    Args:
        output_directories: The output directories of all hooks in the config.
    """

    def __init__(self, hook: HookConfig, output_directories: Iterable[Path], ledger: Ledger) -> None:
        self._hook, self._ledger = hook, ledger
        self._output_directories = list(dict.fromkeys([hook.output_directory, *output_directories]))
        self._history = load_salt_history(ledger)

    def has_retired_salt(self, record: HookDumpRecord) -> bool:
        """Return whether the outputs of `record` were created with a salt that the user has replaced."""
        if not (retired_hashes := self._history.retired_hashes):
            return False
        # carrot 0.4 stored no hash.
        is_unknown = any(variable not in record.salt_hashes for variable in self._variables)
        return is_unknown or any(salt_hash in retired_hashes for salt_hash in record.salt_hashes.values())

    def has_different_salt(self, record: HookDumpRecord) -> bool:
        """Return whether the outputs of `record` were created with any salt other than the current ones."""
        stored_hashes = record.salt_hashes.items()
        return self.has_retired_salt(record) or not all(
            _is_current_salt(variable, salt_hash)
            for variable, salt_hash in stored_hashes
            if variable in self._variables
        )

    def find_conflict(self, dump_path: str) -> Quarantine | None:
        """Return a quarantine for the dump if a current salt differs from that of the earlier dumps."""
        if not self._conflicts:
            return None
        reasons = [
            f"{variable} {'differs from' if os.environ.get(variable) else 'is not set, unlike'} the salt "
            "of the earlier dumps, so each person would get a second id."
            for variable in self._conflicts
        ]
        reasons.append(
            "Set the earlier salt, and run again. `accept` changes the salt for the whole project: "
            "the hooks run again on all dumps, everyone gets a new person_id, and the hashed ids "
            "that were passed to `exclude_persons` or `forget` no longer match."
        )
        if paths := self._find_dumps_with_missing_inputs():
            reasons.append(
                f"Input files of {format_names(paths)} are missing, so their records would keep the old ids, "
                "and those people would have two ids each. Restore those files first."
            )
        effect = "The hook has not run, and the earlier records are unchanged. To change the salt"
        return Quarantine(
            dump_path=dump_path, content_digest=self._compute_conflict_digest(), reasons=reasons, effect=effect
        )

    def accept_salts(self, quarantine: Quarantine) -> None:
        """Replace the project's salts by the current ones, if those are the ones that caused `quarantine`."""
        if self._conflicts and quarantine.content_digest == self._compute_conflict_digest():
            for variable, hashes in self._conflicts.items():
                self._history.retired_hashes += hashes
                self._history.current_hashes[variable] = _hash_with_new_nonce(variable)
            self._ledger.save_state(SALT_HISTORY_KEY, self._history.serialize())

    @cached_property
    def expected_hashes(self) -> dict[str, str]:
        """The hash of each current salt, by variable. In a conflict, it is the hash of the earlier salt."""
        return {
            variable: next(iter(self._list_expected_hashes(variable)), "") or _hash_with_new_nonce(variable)
            for variable in self._variables
        }

    def save_hashes(self) -> None:
        """Store `hashes` as the project's. Call this once the hook has any output."""
        if not self.expected_hashes.items() <= self._history.current_hashes.items():
            self._history.current_hashes |= self.expected_hashes
            self._ledger.save_state(SALT_HISTORY_KEY, self._history.serialize())

    @cached_property
    def _records(self) -> dict[Path, list[HookDumpRecord]]:
        """The records that have outputs, by each hook's output directory."""
        return {
            directory: [record for record in load_dump_records(directory).values() if record.output_names]
            for directory in self._output_directories
        }

    @cached_property
    def _variables(self) -> list[str]:
        """The names of the environment variables that may hold a salt of this hook."""
        variables = {match[1] or match[2] for match in SALT_REFERENCE_PATTERN.finditer(self._hook.bash)}
        # A script that the hook calls may read CARROT_SALT, although the hook does not name it.
        records = self._records[self._hook.output_directory]
        if os.environ.get(SALT_VARIABLE) or any(SALT_VARIABLE in record.salt_hashes for record in records):
            variables.add(SALT_VARIABLE)
        return sorted(variables)

    @cached_property
    def _conflicts(self) -> dict[str, list[str]]:
        """The stored hashes that the current salt does not match, by variable."""
        conflicts: dict[str, list[str]] = {}
        for variable in self._variables:
            for salt_hash in self._list_expected_hashes(variable):
                if not _is_current_salt(variable, salt_hash):
                    conflicts.setdefault(variable, []).append(salt_hash)
        return conflicts

    def _list_expected_hashes(self, variable: str) -> list[str]:
        """Return the distinct hashes for `variable` in the ledger and in all records, except retired ones."""
        record_hashes = (record.salt_hashes.get(variable) for records in self._records.values() for record in records)
        hashes = dict.fromkeys([self._history.current_hashes.get(variable), *record_hashes])
        return [salt_hash for salt_hash in hashes if salt_hash and salt_hash not in self._history.retired_hashes]

    def _compute_conflict_digest(self) -> str:
        """Return a digest of the conflicting current salts, so that an acceptance applies only to those values."""
        conflicts = self._conflicts.items()
        return compute_digest([_hash_with_same_nonce(variable, hashes[0]) for variable, hashes in conflicts])

    def _find_dumps_with_missing_inputs(self) -> list[str]:
        """Return the paths of the dumps that the hook cannot fully reprocess, because input files are missing."""
        return [
            record.path
            for records in self._records.values()
            for record in records
            if any(
                file.was_dump_missing or not (self._ledger.project_directory / record.path / name).exists()
                for name, file in record.files.items()
            )
        ]


class SaltHistory(VersionedModel):
    """The history is the ledger's record of the salts that all hooks of a project share."""

    # By environment variable.
    current_hashes: Annotated[dict[str, str], stored_as("current")] = Field(default_factory=dict)
    # The hashes of salts that the user has replaced. The hook runs again on each dump that used one.
    retired_hashes: Annotated[list[str], stored_as("retired")] = Field(default_factory=list)


def load_salt_history(ledger: Ledger) -> SaltHistory:
    """Return the project's salt history, which is empty if none is stored."""
    content = ledger.load_state(SALT_HISTORY_KEY)
    return SaltHistory.deserialize(content, f"the salt history in {ledger.directory}") if content else SaltHistory()


def _hash_with_new_nonce(variable: str) -> str:
    """Return the hash of the current value of `variable`, with a new nonce."""
    return _hash_salt(os.environ.get(variable, ""), secrets.token_hex(16))


def _hash_with_same_nonce(variable: str, stored_hash: str) -> str:
    """Return the hash of the current value of `variable`, with the nonce of `stored_hash`."""
    return _hash_salt(os.environ.get(variable, ""), stored_hash.partition(":")[0])


def _is_current_salt(variable: str, stored_hash: str) -> bool:
    return _hash_with_same_nonce(variable, stored_hash) == stored_hash


@cache
def _hash_salt(salt: str, nonce: str) -> str:
    # These cost parameters take 32 MB and about 0.2 seconds.
    key = hashlib.scrypt(os.fsencode(salt), salt=nonce.encode(), n=1 << 15, r=8, p=3, maxmem=64 << 20, dklen=32)
    return f"{nonce}:{key.hex()}"
