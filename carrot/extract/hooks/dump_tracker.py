"""Maintains one output directory for each input dump of a hook, matching them by the rule in `dump_identity`.

A directory's *name* is its path within the hook's output, and is empty for the output itself. When a dump is renamed,
its outputs move to the new name. When a new dump takes the name of an earlier one, the earlier outputs are *displaced*
to `DISPLACED_DIRECTORY`, and are not deleted.
"""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from carrot.config.omop import HookConfig
from carrot.engine.context import Context
from carrot.engine.ledger import Ledger
from carrot.engine.managed_files import ManagedDirectory
from carrot.engine.quarantine import Quarantine, QuarantineReview
from carrot.errors import format_os_error
from carrot.extract.discovery import list_dump_names, list_visible_files
from carrot.extract.dump_identity import (
    DumpEvidence,
    FileEvidence,
    StoredDump,
    format_ambiguity,
    is_linked_file,
    match_dumps,
)
from carrot.extract.hooks.state import (
    DISPLACED_DIRECTORY,
    DUMP_RECORD_FILE,
    HookDumpRecord,
    HookInputFile,
    HookResultCache,
    load_dump_records,
    save_dump_record,
)
from carrot.files import (
    compute_digest,
    create_private_directory,
    fsync_path,
    get_stat_signature,
    move_paths,
    restrict_to_owner,
)

# A hook's input files belong to no table, so any of them may replace any other.
ANY_TABLE = ""
# A placeholder for the input files of an output directory that has no record.
UNKNOWN_FILE_NAME = ""


@dataclass(eq=False)
class HookInputDump:
    """An input dump is a directory with files for the hook. `DumpTracker` sets the fields that have defaults."""

    # Its path within both the hook's input and its output. Empty for the input directory itself.
    name: str
    directory: Path
    files: list[Path]
    # The value of `{output}`, with a trailing slash if the config has one.
    output_argument: str
    is_being_written: bool = False
    read_error: str = ""
    quarantine_message: str = ""
    record: HookDumpRecord | None = None

    @property
    def is_usable(self) -> bool:
        """Whether the hook may run on the dump now."""
        return not (self.is_being_written or self.read_error or self.quarantine_message)


class DumpTracker:
    """The tracker reconciles a hook's output directories with its input dumps. The caller must hold the hook's lock."""

    def __init__(
        self, hook: HookConfig, has_dumps: bool, results: HookResultCache, review: QuarantineReview, context: Context
    ) -> None:
        self._hook, self._has_dumps, self._output_directory = hook, has_dumps, hook.output_directory
        self._results, self._review, self._context = results, review, context
        # By directory name.
        self._records = {
            name: record
            for name, record in load_dump_records(self._output_directory).items()
            if has_dumps or not name or name.startswith(DISPLACED_DIRECTORY)
        }

    def assign_directories(self, dumps: list[HookInputDump]) -> None:
        """Set the `record` of each usable dump, and move its earlier outputs to its current name."""
        evidence_by_dump = {dump: self._inspect_dump(dump) for dump in dumps}
        self._adopt_unrecorded_directories(evidence_by_dump)
        self._assign_records(evidence_by_dump)
        self._mark_or_delete_missing({dump.record.extract_id for dump in dumps if dump.record})
        self._move_outputs([dump for dump in dumps if dump.record or dump.is_usable])
        displaced_ids = [
            record.extract_id for name, record in self._records.items() if name.startswith(DISPLACED_DIRECTORY)
        ]
        for dump, evidence in evidence_by_dump.items():
            if dump.is_usable:
                self._update_record(dump, evidence, displaced_ids)
                self._review.discard_decisions(str(dump.directory))

    def _inspect_dump(self, dump: HookInputDump) -> DumpEvidence:
        """Return the digests and stat signatures of the dump's files, and set `is_being_written` and `read_error`."""
        ledger, files = self._context.ledger, {}
        # `any` must not short-circuit, because each call also records the file's state for the next check.
        dump.is_being_written = any([self._context.is_being_written(file) for file in dump.files])  # noqa: C419
        for file in dump.files:
            signature, digest = get_stat_signature(file), ""
            try:
                digest = "" if dump.is_being_written else ledger.get_file_digest(file, signature)
            except OSError as error:
                dump.read_error = format_read_error(error)
            if signature:
                files[file.name] = FileEvidence(ANY_TABLE, digest, signature)
        path = ledger.get_relative_path(dump.directory)
        return DumpEvidence(path, files, lambda name: is_linked_file(dump.directory / name, dump.directory), dump.name)

    def _adopt_unrecorded_directories(self, evidence_by_dump: dict[HookInputDump, DumpEvidence]) -> None:
        """Write a record for each output directory of carrot 0.4, which stored none.

        The directory belongs to the dump with its name or, if there is none, to a dump whose cached results cover
        all of its files.
        """
        if not self._output_directory.is_dir():
            return
        names = list_dump_names(self._output_directory, self._context.managed_paths) if self._has_dumps else []
        dumps_by_name = {dump.name: dump for dump in evidence_by_dump}
        for name in ("", *names):
            if name in self._records or not (file_names := list_visible_files(self._output_directory / name)):
                continue
            path = self._context.ledger.get_relative_path(self._hook.input / name)
            record = self._records[name] = HookDumpRecord(path=path, owns_directory=bool(name))
            record.files[UNKNOWN_FILE_NAME] = HookInputFile(digest="unknown", stat_signature="")
            for dump in [dumps_by_name[name]] if name in dumps_by_name else evidence_by_dump:
                output_names = self._results.list_outputs(name, dump.files) if dump.is_usable else []
                if name in dumps_by_name or set(file_names) <= set(output_names):
                    record.files, record.output_names = _to_input_files(evidence_by_dump[dump]), output_names
                    break
            save_dump_record(self._output_directory / name, record)

    def _assign_records(self, evidence_by_dump: dict[HookInputDump, DumpEvidence]) -> None:
        """Set the `record` of each dump that continues a recorded one."""
        # The records of missing dumps sort last, so they lose ties.
        names = sorted(self._records, key=lambda name: _is_dump_missing(self._records[name]))
        names_by_stored_dump = {_to_stored_dump(self._records[name], name): name for name in names}
        matches = match_dumps(list(evidence_by_dump.values()), list(names_by_stored_dump))
        for dump, evidence in evidence_by_dump.items():
            if evidence in matches:
                name = names_by_stored_dump[matches[evidence]]
                dump.record = self._records[name]
                if dump.is_usable:
                    self._resolve_ambiguity(dump, evidence, name)

    def _resolve_ambiguity(self, dump: HookInputDump, evidence: DumpEvidence, directory_name: str) -> None:
        """Handle a dump that matches the record of one that was missing, and so may be either new or edited.

        If its content differs, it is quarantined until the user decides. The decision `add` makes it a new dump.
        """
        assert dump.record
        stored_files = list(dump.record.files.values())
        missing_files = [_to_file_evidence(file) for file in stored_files if file.was_dump_missing]
        old_digests = {file.digest for file in stored_files}
        new_digests = {file.digest for file in evidence.files.values()}
        changed_names = [
            file.name
            for file in (dump.files if missing_files else ())
            if evidence.files[file.name].digest not in old_digests
            and not self._results.is_current(directory_name, file)
        ]
        unrestored_files = [file for file in missing_files if file.digest not in new_digests]
        if ambiguous_names := evidence.find_ambiguous_keys(changed_names, missing_files, unrestored_files):
            decision = self._review.get_and_retain_decision(str(dump.directory), evidence.content_digest)
            if decision is None:
                quarantine = Quarantine(
                    dump_path=str(dump.directory),
                    content_digest=evidence.content_digest,
                    reasons=[format_ambiguity(ambiguous_names)],
                    requires_choice=True,
                )
                dump.quarantine_message = self._review.add_quarantine(quarantine)
                return
            if decision == "add":
                dump.record = None
                return
        if ambiguous_names or evidence.has_same_file(missing_files):
            for file in stored_files:
                file.was_dump_missing = False

    def _mark_or_delete_missing(self, present_ids: set[str]) -> None:
        """Flag each record whose dump is absent. If the dump has no outputs, nothing can be lost, so delete it."""
        for name, record in list(self._records.items()):
            if record.extract_id in present_ids:
                continue
            directory = self._output_directory / name
            if record.output_names or list_visible_files(directory):
                for file in record.files.values():
                    file.was_dump_missing = True
                save_dump_record(directory, record)
                continue
            del self._records[name]
            (directory / DUMP_RECORD_FILE).unlink()
            if name:
                with suppress(OSError):
                    directory.rmdir()

    def _move_outputs(self, dumps: list[HookInputDump]) -> None:
        """Move each dump's outputs to its name, and displace any other outputs that have that name."""
        assigned_records = {dump.name: dump.record for dump in dumps}
        new_names_by_id = {dump.record.extract_id: dump.name for dump in dumps if dump.record}
        # Two passes are needed, because dumps may swap names.
        for name, record in list(self._records.items()):
            is_displaced = name in assigned_records and assigned_records[name] is not record
            if is_displaced or new_names_by_id.get(record.extract_id, name) != name:
                self._move_directory(name, f"{DISPLACED_DIRECTORY}/{record.extract_id}")
        for name, record in list(self._records.items()):
            self._move_directory(name, new_names_by_id.get(record.extract_id, name))

    def _move_directory(self, old_name: str, new_name: str) -> None:
        """Move one dump's outputs, record and cached results."""
        if old_name == new_name:
            return
        record = self._records[new_name] = self._records.pop(old_name)
        source, target = self._output_directory / old_name, self._output_directory / new_name
        self._results.move_results(old_name, new_name, record.files)
        if new_name:
            create_private_directory(target.parent)
        if old_name and new_name:
            move_paths({source: target})
        else:
            # The hook's `output` directory itself is never renamed, and keeps any files that the hook did not create.
            fsync_path(create_private_directory(target).parent)
            move_paths({source / name: target / name for name in (*record.output_names, DUMP_RECORD_FILE)})
        for directory in (source, self._output_directory / DISPLACED_DIRECTORY) if old_name else ():
            with suppress(OSError):
                directory.rmdir()

    def _update_record(self, dump: HookInputDump, evidence: DumpEvidence, displaced_ids: list[str]) -> None:
        """Save the current state of `dump` in its record, creating the record and the directory if necessary."""
        directory, hook = self._output_directory / dump.name, self._hook
        record = dump.record = dump.record or HookDumpRecord(path=evidence.path)
        record.owns_directory |= not directory.exists()
        HookOutputDirectory(self._output_directory, self._context.ledger).create_if_missing()
        create_private_directory(directory)
        files = _to_input_files(evidence)
        # A ledger that was restored from a backup may have results that the hook has since overwritten.
        for name in files.keys() & record.files.keys():
            if files[name].digest != record.files[name].digest:
                self._results.invalidate_result(dump.name, name)
        digests = {file.digest for file in files.values()}
        removed_files = {
            name: file
            for name, file in record.files.items()
            if file.digest not in digests and (name != UNKNOWN_FILE_NAME or file.was_dump_missing)
        }
        record.files, record.path = removed_files | files, evidence.path
        record.output_names = sorted({*record.output_names, *self._results.list_outputs(dump.name, dump.files)})
        record.is_link = dump.directory.is_symlink()
        record.provenance_digest = compute_digest(evidence.path, evidence.content_digest, hook.bash, hook.files)
        record.displaced_ids = sorted({*record.displaced_ids, *displaced_ids} - {record.extract_id})
        save_dump_record(directory, record)


class HookOutputDirectory(ManagedDirectory):
    """carrot owns a hook's whole `output` if it created it, and otherwise only the subdirectories that it created."""

    def __init__(self, path: Path, ledger: Ledger) -> None:
        super().__init__(path)
        self._ledger, self._ledger_key = ledger, f"hook made {ledger.get_relative_path(path)}"

    def list_managed_names(self) -> list[str]:
        if self._ledger.load_state(self._ledger_key):
            return [""]
        records = load_dump_records(self.path)
        return [*(name for name, record in records.items() if record.owns_directory), DISPLACED_DIRECTORY]

    def create_if_missing(self) -> None:
        """Create the directory unless it exists, and record that carrot created it."""
        if not self.path.exists():
            self._ledger.save_state(self._ledger_key, b"1")
            create_private_directory(self.path)

    def restrict_permissions(self) -> None:
        """Enforce mode 0700 on the directories that carrot created."""
        restrict_to_owner(*(self.path / name for name in self.list_managed_names()))


def format_read_error(error: OSError) -> str:
    """Return the failure message for an input file that cannot be read."""
    return f"Cannot read {format_os_error(error)}. Fix that, and run again."


def _to_stored_dump(record: HookDumpRecord, name: str) -> StoredDump:
    return StoredDump(record.path, list(map(_to_file_evidence, record.files.values())), "", name)


def _to_file_evidence(file: HookInputFile) -> FileEvidence:
    return FileEvidence(ANY_TABLE, file.digest, file.stat_signature)


def _to_input_files(evidence: DumpEvidence) -> dict[str, HookInputFile]:
    files = evidence.files.items()
    return {name: HookInputFile(digest=file.digest, stat_signature=file.stat_signature) for name, file in files}


def _is_dump_missing(record: HookDumpRecord) -> bool:
    return all(file.was_dump_missing for file in record.files.values())
