"""Matches discovered dumps, and their files, with the dumps and sources in the catalog.

A dump or file *continues* a stored one if it is the same delivery, perhaps renamed or edited, and so takes over its
records. `carrot.extract.dump_identity` has the rule for dumps, which extract hooks share. The rule for files is here.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from carrot.engine.context import Context
from carrot.errors import InputError, format_os_error
from carrot.extract.discovery import normalize_table_name
from carrot.extract.dump_identity import (
    DumpEvidence,
    FileEvidence,
    StoredDump,
    drop_aliases,
    is_linked_file,
    match_dumps,
    strip_zip_extension,
)
from carrot.omop.dumps.discovery import DiscoveredDump, combine_stat_signatures
from carrot.omop.state.catalog import Dump, InputFile, SourceFile, compute_query_digest

# In order of priority, each returns the value on which files are matched. Content comes before name, so that the
# renumbered files of a multi-part table keep their records.
SOURCE_MATCH_CRITERIA: list[Callable[[str, str], Hashable]] = [
    lambda file, digest: (file, digest),
    lambda file, digest: digest,
    lambda file, digest: file,
    lambda file, digest: normalize_table_name(file),
]


@dataclass(eq=False)
class DumpMatch:
    """A discovered dump with the digests of its files, and the stored dump that it continues, if any."""

    discovered: DiscoveredDump
    # With links resolved, and relative to the project if it is inside the project.
    path: str
    # By key in the dump's `selection`. A digest is empty while the dump is being written.
    input_files: dict[str, InputFile] = field(default_factory=dict)
    # Both by source key.
    stat_signatures: dict[str, str] = field(default_factory=dict)
    digests: dict[str, str] = field(default_factory=dict)
    stored_dump: Dump | None = None
    # The source keys of the files whose codes now have other targets.
    outdated_keys: set[str] = field(default_factory=set)

    @cached_property
    def stored_sources(self) -> dict[str, SourceFile]:
        """The stored source that each file continues, by source key. Read it only after `stored_dump` is set."""
        return _match_sources(self.discovered, self.digests, self.stored_dump) if self.stored_dump else {}

    @property
    def content_digest(self) -> str:
        return self.evidence.content_digest

    @cached_property
    def evidence(self) -> DumpEvidence:
        """The input of `match_dumps`. Read it only after `input_files` is set."""
        discovered, hook_record = self.discovered, self.discovered.hook_record
        files = {key: _to_evidence(input_file) for key, input_file in self.input_files.items()}
        return DumpEvidence(
            self.path,
            files,
            is_linked=lambda key: (
                not discovered.is_archive and is_linked_file(discovered.file_paths[key], discovered.path)
            ),
            label=discovered.rules.name,
            extract_id=hook_record.extract_id if hook_record else "",
            other_extract_ids=hook_record.displaced_ids if hook_record else (),
        )

    def find_ambiguous_files(self) -> list[str]:
        """Return the files that would replace records of a dump that has been missing."""
        sources = self.stored_dump.iter_table_sources() if self.stored_dump else ()
        if not (missing := [(table_key, source) for table_key, source in sources if source.was_dump_missing]):
            return []
        unchanged_ids = {id(source) for key, source in self.stored_sources.items() if not self.has_new_content(key)}
        unreturned = [
            (table_key, source)
            for table_key, source in missing
            if not (source.is_discarded or id(source) in unchanged_ids)
        ]
        changed_keys = dict.fromkeys(
            file_key
            for key in filter(self.has_new_content, self.digests)
            for file_key in self.discovered.query_inputs.get(key, [key])
        )
        keys = self.evidence.find_ambiguous_keys(changed_keys, _list_evidence(missing), _list_evidence(unreturned))
        return [self.input_files[key].file for key in keys]

    def is_matched_by_content_alone(self) -> bool:
        """Return whether it has its stored dump's files, but neither its name nor its inodes."""
        if not self.stored_dump or self.stored_dump.path == self.path:
            return False
        names = {Path(strip_zip_extension(path)).name for path in (self.path, self.stored_dump.path)}
        return len(names) > 1 and not self.evidence.is_same_directory_as(_to_stored_dump(self.stored_dump))

    def detach_stored_dump(self) -> None:
        """Treat it as a new dump. The stored dump that it matched stays missing."""
        self.stored_dump = None
        with suppress(AttributeError):
            del self.stored_sources

    def has_new_content(self, source_key: str) -> bool:
        """Return whether the source `source_key` is new, or a file that it was mapped from has changed."""
        source = self.stored_sources.get(source_key)
        if source is None or source.digest == self.digests[source_key]:
            return source is None
        # An edit of `sql` can add and remove tables, which is not new content.
        versions = (source.list_input_files(self.discovered.table_keys[source_key]), self.list_input_files(source_key))
        common_tables = set.intersection(*({file.table_key for file in files} for files in versions))
        old, new = (sorted(file.content_key for file in files if file.table_key in common_tables) for files in versions)
        return old != new or not common_tables

    def list_input_files(self, source_key: str) -> list[InputFile]:
        """Return the files of the query `source_key`, or else that source's own file."""
        return [self.input_files[key] for key in self.discovered.query_inputs.get(source_key, [source_key])]

    def find_stale_sources(self) -> dict[str, str]:
        """Return, by source key, the reason why each stale file must be mapped. An unusable dump has none."""
        reasons = {}
        for key in self.digests if self.discovered.is_usable else ():
            if (source := self.stored_sources.get(key)) is None:
                reasons[key] = "it is new"
            elif source.digest != self.digests[key]:
                reasons[key] = "a table that it reads changed" if key in self.discovered.query_inputs else "it changed"
            elif source.must_map or not source.plan_digest:
                reasons[key] = "its records are to be restored"
            elif source.plan_digest != self.discovered.get_plan_digest(key):
                reasons[key] = "its rules or options changed"
            elif key in self.outdated_keys:
                reasons[key] = "the vocabulary or a concept map changed for its codes"
        return reasons


def identify_dumps(discovered_dumps: list[DiscoveredDump], dumps: list[Dump], context: Context) -> list[DumpMatch]:
    """Digest the files of each distinct dump in `discovered_dumps`, and match it with one of the catalog's `dumps`."""

    def get_alias_key(discovered: DiscoveredDump) -> object:
        provenance_digest = discovered.hook_record and discovered.hook_record.provenance_digest
        origin = provenance_digest or context.ledger.get_relative_path(discovered.path)
        # Several inputs may read one directory with different rules.
        return origin, discovered.rules.identity, discovered.input.only_files

    def is_link(discovered: DiscoveredDump) -> bool:
        return discovered.path.is_symlink() or bool(discovered.hook_record and discovered.hook_record.is_link)

    matches = [_digest_dump(dump, context) for dump in drop_aliases(discovered_dumps, get_alias_key, is_link)]
    # In a tie, a present dump wins, and then the newest.
    by_priority = sorted(dumps, key=lambda dump: (not dump.is_present, -dump.number))
    candidates = {_to_stored_dump(dump): dump for dump in by_priority}
    candidate_by_evidence = match_dumps([match.evidence for match in matches], list(candidates))
    for match in matches:
        if candidate := candidate_by_evidence.get(match.evidence):
            match.stored_dump = candidates[candidate]
    return matches


def _digest_dump(discovered: DiscoveredDump, context: Context) -> DumpMatch:
    """Return a match with digests but no stored dump yet. Read errors are added to `discovered.errors`."""
    match = DumpMatch(discovered, context.ledger.get_relative_path(discovered.path))
    paths = [*discovered.read_paths, *discovered.input.options.reference_tables.values()]
    if any([context.is_being_written(path) for path in paths]):  # noqa: C419 (each must be observed)
        discovered.is_being_written = True
        if discovered.is_archive or discovered.sibling_archive:
            # A zip cannot be listed until its last bytes are written.
            discovered.errors.clear()
    try:
        for key, file in discovered.selection.files.items():
            signature = discovered.get_stat_signature(file)
            # If the file cannot be read, its stat signature still identifies the dump.
            match.input_files[key] = input_file = InputFile(discovered.selection.table_keys[key], file, "", signature)
            if not discovered.is_being_written:
                digest = discovered.get_digest(file, context.ledger, signature)
                match.input_files[key] = InputFile(input_file.table_key, file, digest, signature)
        for key in discovered.files:
            inputs, is_query = match.list_input_files(key), key in discovered.query_inputs
            signatures = [input_file.stat_signature for input_file in inputs]
            match.stat_signatures[key] = combine_stat_signatures(signatures) if is_query else signatures[0]
            if not discovered.is_being_written:
                match.digests[key] = compute_query_digest(inputs) if is_query else inputs[0].digest
    except InputError as error:
        discovered.errors.append(str(error))
    except OSError as error:
        discovered.errors.append(f"Cannot read {format_os_error(error)}. Fix that, and run again.")
    return match


def _match_sources(discovered: DiscoveredDump, digests: Mapping[str, str], dump: Dump) -> dict[str, SourceFile]:
    """Return the source of `dump` that each file of `discovered` continues, by source key."""
    matches: dict[str, SourceFile] = {}
    sources_by_table = dump.group_sources()
    for table_key, source_keys in discovered.group_source_keys().items():
        if source_keys == [table_key] and table_key in dump.sources:
            matches[table_key] = dump.sources[table_key]
            continue
        unmatched = sources_by_table.get(table_key, [])
        for get_match_value in SOURCE_MATCH_CRITERIA:
            candidates: dict[Hashable, list[SourceFile]] = defaultdict(list)
            for source in reversed(unmatched):
                candidates[get_match_value(source.file, source.digest)].append(source)
            for key in source_keys:
                value = get_match_value(discovered.files[key], digests.get(key, ""))
                if key not in matches and candidates.get(value):
                    matches[key] = candidates[value].pop()
            unmatched = [source for sources in candidates.values() for source in sources]
    return matches


def _to_stored_dump(dump: Dump) -> StoredDump:
    files = _list_evidence(dump.iter_table_sources())
    return StoredDump(dump.path, files, dump.content_digest, dump.rules_name, dump.extract_id)


def _list_evidence(table_sources: Iterable[tuple[str, SourceFile]]) -> list[FileEvidence]:
    return [_to_evidence(file) for table_key, source in table_sources for file in source.list_input_files(table_key)]


def _to_evidence(input_file: InputFile) -> FileEvidence:
    return FileEvidence(input_file.table_key, input_file.digest, input_file.stat_signature)
