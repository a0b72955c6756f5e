"""Decides whether a dump on disk is a new dump or *continues* a stored one. The OMOP job and extract hooks share this.

A *dump* is one delivery of source files: a directory or a zip, with links resolved. It continues a stored dump if, in
order of priority:

1. it is the same directory, possibly renamed, or contains all of that dump's files unchanged; or
2. it is at that dump's path.

Any other dump is new. Sharing, copying or linking some of a dump's files is not a match. Rule 2 alone is ambiguous if
the dump was missing in an earlier run, so a file with different content is then quarantined, not treated as an edit.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from carrot.errors import format_names
from carrot.extract.readers.formats import is_zip
from carrot.files import compute_digest


class FileEvidence(NamedTuple):
    """A file is identified by its content and by its stat signature."""

    # Files are compared only within one table.
    table_name: str
    # Empty while the file is being written.
    digest: str
    stat_signature: str


@dataclass(eq=False)
class StoredDump:
    """A stored dump is the state that was recorded when the dump was last seen."""

    path: str
    files: Collection[FileEvidence]
    content_digest: str
    # Among several stored dumps at one path, one with the same label as the `DumpEvidence` is preferred.
    label: str
    # The id that an extract hook assigned to the dump, if any.
    extract_id: str = ""


@dataclass(eq=False)
class DumpEvidence:
    """The evidence describes a dump as it is on disk now."""

    # With links resolved, and relative to the project directory if it is inside that.
    path: str
    files: Mapping[str, FileEvidence]
    # Returns, for a key of `files`, whether another directory may reach the same file through a link.
    is_linked: Callable[[str], bool]
    label: str
    extract_id: str = ""
    # The ids of the dumps that its extract hook has determined to be different dumps.
    other_extract_ids: Collection[str] = ()

    @cached_property
    def content_digest(self) -> str:
        """The digest of the files' tables and contents, which does not depend on their names."""
        return compute_digest(sorted(self._table_digests))

    @cached_property
    def _table_digests(self) -> set[tuple[str, str]]:
        return {(file.table_name, file.digest) for file in self.files.values() if file.digest}

    def has_all_files_of(self, stored_dump: StoredDump) -> bool:
        """Return whether this dump has the content of every file of `stored_dump`. An empty dump never matches."""
        stored_digests = {(file.table_name, file.digest) for file in stored_dump.files}
        is_identical = bool(self._table_digests) and stored_dump.content_digest == self.content_digest
        return is_identical or (bool(stored_digests) and stored_digests <= self._table_digests)

    def is_same_directory_as(self, stored_dump: StoredDump) -> bool:
        """Return whether this dump is the directory of `stored_dump`, possibly renamed, and not a copy."""
        is_same_extract = bool(self.extract_id) and self.extract_id == stored_dump.extract_id
        return is_same_extract or self.has_same_file(stored_dump.files)

    def has_same_file(self, stored_files: Iterable[FileEvidence]) -> bool:
        """Return whether a file that is not a link has the stat signature of one of `stored_files`.

        Renaming a directory preserves the inode and the ctime of its files. Copying or moving a file does not.
        """
        signatures = {(file.table_name, file.stat_signature) for file in stored_files}
        return any(
            (file.table_name, file.stat_signature) in signatures and not self.is_linked(key)
            for key, file in self.files.items()
        )

    def find_ambiguous_keys(
        self, changed_keys: Iterable[str], missing: Iterable[FileEvidence], unrestored: Iterable[FileEvidence]
    ) -> list[str]:
        """Return those of `changed_keys` that would replace records of a dump that was missing.

        Args:
            changed_keys: The keys of `files` whose content is new.
            missing: The stored files that have not been seen since their dump was missing.
            unrestored: Those of `missing` that have records, and whose content has not reappeared.
        """
        table_names = {file.table_name for file in unrestored}
        keys = [key for key in changed_keys if self.files[key].table_name in table_names]
        return [] if keys and self.has_same_file(missing) else keys


def match_dumps(
    current_dumps: Sequence[DumpEvidence], stored_dumps: Sequence[StoredDump]
) -> dict[DumpEvidence, StoredDump]:
    """Return the stored dump that each of `current_dumps` continues. A new dump has no entry.

    Matching runs in passes, from the strongest evidence to the weakest, and each stored dump matches at most once.
    Content takes priority over the path, so renumbered directories keep their records. Earlier `stored_dumps` win ties.
    """
    dumps_by_path: dict[str, list[StoredDump]] = defaultdict(list)
    # A token is an extract id, a digest or a stat signature. This index avoids comparing every pair of dumps.
    dumps_by_token: dict[str, list[StoredDump]] = defaultdict(list)
    for stored_dump in stored_dumps:
        dumps_by_path[strip_zip_extension(stored_dump.path)].append(stored_dump)
        dumps_by_token[stored_dump.extract_id].append(stored_dump)
        dumps_by_token[stored_dump.content_digest].append(stored_dump)
        for file in stored_dump.files:
            dumps_by_token[file.digest].append(stored_dump)
            dumps_by_token[file.stat_signature].append(stored_dump)

    def find_by_path(evidence: DumpEvidence) -> list[StoredDump]:
        dumps = dumps_by_path.get(strip_zip_extension(evidence.path), ())
        return sorted(dumps, key=lambda dump: (dump.label != evidence.label, dump.path != evidence.path))

    def find_by_token(evidence: DumpEvidence) -> list[StoredDump]:
        signatures = (file.stat_signature for file in evidence.files.values())
        digests = (file.digest for file in evidence.files.values())
        tokens = (evidence.extract_id, *signatures, evidence.content_digest, *digests)
        return [dump for token in tokens if token for dump in dumps_by_token.get(token, ())]

    passes: list[tuple[Callable[[DumpEvidence], list[StoredDump]], Callable[[DumpEvidence, StoredDump], bool]]] = [
        (find_by_path, DumpEvidence.is_same_directory_as),
        (find_by_token, DumpEvidence.is_same_directory_as),
        (find_by_path, DumpEvidence.has_all_files_of),
        (find_by_token, DumpEvidence.has_all_files_of),
        (find_by_path, lambda evidence, stored_dump: True),
    ]
    matches: dict[DumpEvidence, StoredDump] = {}
    matched_dumps: set[StoredDump] = set()
    for find_candidates, is_match in passes:
        for evidence in current_dumps:
            for candidate in () if evidence in matches else find_candidates(evidence):
                is_available = candidate not in matched_dumps and candidate.extract_id not in evidence.other_extract_ids
                if is_available and is_match(evidence, candidate):
                    matches[evidence] = candidate
                    matched_dumps.add(candidate)
                    break
    return matches


def drop_aliases[Dump](
    dumps: Iterable[Dump], get_location: Callable[[Dump], object], is_link: Callable[[Dump], bool]
) -> list[Dump]:
    """Return one of `dumps` for each location: the first that is not a link, or else the first."""
    dumps_by_location: dict[object, Dump] = {}
    for dump in dumps:
        location = get_location(dump)
        if location not in dumps_by_location or (is_link(dumps_by_location[location]) and not is_link(dump)):
            # Removing the link first keeps the result in the order of `dumps`.
            dumps_by_location.pop(location, None)
            dumps_by_location[location] = dump
    return list(dumps_by_location.values())


def is_linked_file(path: Path, directory: Path) -> bool:
    """Return whether the file `path` may also be reachable from outside `directory`, by a symbolic or hard link."""
    target = path.resolve()
    return not target.is_relative_to(directory.resolve()) or target.stat().st_nlink > 1


def format_ambiguity(file_names: list[str]) -> str:
    """Return the reason to quarantine a dump that has these ambiguous files."""
    return (
        f"An earlier dump was at this path, and {format_names(file_names)} now has different content. "
        "This could be a new dump, or a new version of the earlier one."
    )


def strip_zip_extension(path: str) -> str:
    """Return `path` without `.zip`, because a directory and a zip of the same name count as one location."""
    return path[: -len(".zip")] if is_zip(path) else path
