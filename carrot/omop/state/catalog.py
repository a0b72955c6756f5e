"""The model of an output's catalog: its dumps, their parts, and everything that was resolved from them.

    OutputCatalog > Dump > SourceFile > MappingResult > Part    what mapping wrote
                                      > PartState               what resolving derived from one part
                                      > SourceCounts            the outcome of the file's rows

A field whose name ends in `file` holds the name of a file in the output's store, or "" if there is none. The exception
is `SourceFile.file`, which is a path within the dump. The catalog holds no patient data.

A cached value carries a digest of its inputs, and is computed again when that digest differs. Code that changes an
input therefore needs no knowledge of the values that depend on it.
"""

import math
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import Field

from carrot.engine.stored_models import FORBID_UNKNOWN_KEYS, stored_as
from carrot.extract.discovery import normalize_table_name
from carrot.extract.readers.formats import strip_table_extension
from carrot.files import compute_digest

FORMAT_VERSION = 4
# Stored format: the keys that are also read from a target's unparsed recovery metadata.
GENERATION_ID_KEY, REVISION_KEY, PROJECT_KEY, STATE_KEY = "lineage", "revision", "project", "state"
ID_HISTORIES_KEY = "id_histories"
# The first id, and the id after the last.
type IdRange = tuple[int, int]
# The source column, the reason and the row count of each cause in a row log.
type CauseCounts = list[tuple[str, str, int]]


@dataclass
class PartLinks:
    """How a part's records are tied to others, beyond its key columns."""

    # For each field that refers to the visit that contains the record: that visit's table.
    time_references: Annotated[dict[str, str], stored_as("by_time")] = field(default_factory=dict)
    # The fields that refer to a record of the same source file. See `parts.pack_row_links`.
    row_fields: Annotated[list[str], stored_as("by_row")] = field(default_factory=list)
    # The tables of those records, each with the published value that stands for it.
    row_targets: Annotated[list[tuple[str, str]], stored_as("row_targets")] = field(default_factory=list)
    # Whether its record key is that of `events`, and so also replaces a row's records in other tables.
    has_routed_key: Annotated[bool, stored_as("has_routed_key")] = False


@dataclass
class Part:
    """The records that one source file gives to one CDM table. `parts` describes the format of `file`."""

    table: Annotated[str, stored_as("table")]
    file: Annotated[str, stored_as("file")]
    rules_file: Annotated[str, stored_as("rules")]
    person_column: Annotated[str, stored_as("person_column")]
    row_count: Annotated[int, stored_as("rows")]
    record_count: Annotated[int, stored_as("records")]
    # The source column that holds each record's key.
    key_column: Annotated[str, stored_as("key_column")] = ""
    # For each field that refers to another record: that record's table, and the source column of its key.
    references: Annotated[dict[str, tuple[str, str]], stored_as("links")] = field(default_factory=dict)
    # For a part of `person`: the source column of the year of birth, if there is one.
    birth_column: Annotated[str, stored_as("birth_column")] = ""
    # The source column of the records' start date.
    date_column: Annotated[str, stored_as("date_column")] = ""
    # Whether the records' end date and start date come from different source columns.
    has_separate_end: Annotated[bool, stored_as("has_own_end")] = False
    # If false, the rows belong to no person, and their source person ids are empty.
    has_person: Annotated[bool, stored_as("has_person")] = True
    links: Annotated[PartLinks | None, stored_as("keyless_links")] = None


@dataclass
class MappingResult:
    """The result of mapping one source file, which depends on no other file."""

    parts: Annotated[list[Part], stored_as("parts")] = field(default_factory=list)
    rows_read: Annotated[int, stored_as("rows_read")] = 0
    rows_unmatched: Annotated[int, stored_as("rows_unmatched")] = 0
    rows_rejected: Annotated[int, stored_as("rows_rejected")] = 0
    values_truncated: Annotated[int, stored_as("values_cut")] = 0
    values_unreadable: Annotated[int, stored_as("values_unreadable")] = 0
    # The row log of rejected rows.
    rejects_file: Annotated[str, stored_as("rejects")] = ""
    reject_causes: Annotated[CauseCounts, stored_as("causes")] = field(default_factory=list)
    # The row log of rows whose records are published with an empty field or a doubtful value.
    warnings_file: Annotated[str, stored_as("warned_rows")] = ""
    warning_causes: Annotated[CauseCounts, stored_as("warning_causes")] = field(default_factory=list)
    unmapped_file: Annotated[str, stored_as("unmapped")] = ""
    warnings: Annotated[list[str], stored_as("warnings")] = field(default_factory=list)
    person_id_prefix: Annotated[str, stored_as("person_id_prefix")] = ""
    # The numbers of the rows of erased persons.
    erased_rows_file: Annotated[str, stored_as("erased_rows")] = ""
    erased_row_count: Annotated[int, stored_as("erased_row_count")] = 0
    values_without_field: Annotated[int, stored_as("values_without_field")] = 0
    # For a plan with code lookups: the distinct codes, a digest of their targets, and the version of the vocabulary and
    # concept maps that last gave those targets. With no file, any other version counts as a change.
    codes_file: Annotated[str, stored_as("codes")] = ""
    targets_digest: Annotated[str, stored_as("targets_digest")] = ""
    lookup_version: Annotated[str, stored_as("lookup_version")] = ""
    # The rows that `where` dropped. `rows_read` includes them.
    rows_filtered: Annotated[int, stored_as("rows_filtered")] = 0
    # For a query, whose `rows_read` are those of its result: the rows of each dump table that it read, by table key,
    # and the rows of its driving tables.
    input_row_counts: Annotated[dict[str, int], stored_as("input_rows")] = field(default_factory=dict)
    driving_row_count: Annotated[int, stored_as("rows_in")] = 0

    def list_files(self) -> set[str]:
        """Return the names of its files in the store."""
        part_files = (file for part in self.parts for file in (part.file, part.rules_file))
        row_files = (self.rejects_file, self.warnings_file, self.erased_rows_file)
        return {*row_files, self.unmapped_file, self.codes_file, *part_files} - {""}


class CachedArtifact(NamedTuple):
    """An array that is derived from a part, and is valid while its inputs have the digest `input_digest`.

    An array of zeros has no `file`.
    """

    file: str = ""
    input_digest: str = ""


class _ArtifactField:
    """Exposes the flat stored fields `<name>_file` and `<name>_digest` as the `CachedArtifact` `<name>`."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._file_field, self._digest_field = f"{name}_file", f"{name}_digest"

    def __get__(self, state: PartState, owner: type) -> CachedArtifact:
        return CachedArtifact(getattr(state, self._file_field), getattr(state, self._digest_field))

    def __set__(self, state: PartState, artifact: CachedArtifact) -> None:
        setattr(state, self._file_field, artifact.file)
        setattr(state, self._digest_field, artifact.input_digest)


@dataclass
class PartState:
    """The arrays and ids that resolving has derived from one part."""

    # For each row, its person index and its start day. See `resolved_part`.
    person_day_keys_file: Annotated[str, stored_as("footprints")] = ""
    # The minimum and maximum person index, then the first and last day. They let most parts stay unread.
    bounds: Annotated[list[int], stored_as("extent")] = field(default_factory=list)
    # The rules that were removed while the source file was missing.
    removed_rule_indices: Annotated[list[int], stored_as("withdrawn")] = field(default_factory=list)
    # Each `_file` and `_digest` pair is accessed through its `_ArtifactField` below.
    duplicates_file: Annotated[str, stored_as("repeats")] = ""
    duplicates_digest: Annotated[str, stored_as("compared_with")] = ""
    superseded_file: Annotated[str, stored_as("outdated")] = ""
    superseded_digest: Annotated[str, stored_as("outdated_by")] = ""
    completed_file: Annotated[str, stored_as("completed")] = ""
    completed_digest: Annotated[str, stored_as("completed_by")] = ""
    # For each key column in order, each row's index in the `RecordKeyTable`, and the id that this gives.
    key_indices_file: Annotated[str, stored_as("entries")] = ""
    linked_ids_file: Annotated[str, stored_as("linked_ids")] = ""
    # The exclusion codes of rows that are dated before a birth in `OutputCatalog.birth_days_file`.
    birth_codes_file: Annotated[str, stored_as("birth_verdicts")] = ""
    is_birth_checked: Annotated[bool, stored_as("is_birth_checked")] = False
    exclusion_codes_file: Annotated[str, stored_as("verdicts")] = ""
    exclusion_codes_digest: Annotated[str, stored_as("linked_with")] = ""
    # The references that are published empty.
    unresolved_reference_count: Annotated[int, stored_as("loose_ends")] = 0
    # For each record its id, or 0 if it is not published. With no file, the records have the ids of `id_ranges`.
    ids_file: Annotated[str, stored_as("ids")] = ""
    id_ranges: Annotated[list[IdRange], stored_as("id_ranges")] = field(default_factory=list)
    published_count: Annotated[int, stored_as("published")] = 0
    # For each of `PartLinks.row_fields` in order, the id that each record refers to.
    row_link_ids_file: Annotated[str, stored_as("row_link_ids")] = ""
    # By field of `PartLinks.time_references`: its table, and the file with the id of each row's visit.
    time_link_files: Annotated[dict[str, tuple[str, str]], stored_as("time_links")] = field(default_factory=dict)

    # A flag for each record: an earlier dump has the same record.
    duplicates = _ArtifactField()
    # A flag for each record: it was mapped by old rules, and another dump has its source row under the new rules.
    superseded = _ArtifactField()
    # A flag for each record: its end is empty, and another dump has the same record with an end.
    completed = _ArtifactField()
    # A code for each row: why its date or its keys exclude it, or 0.
    exclusion_codes = _ArtifactField()

    def list_files(self) -> tuple[str, ...]:
        """Return the names of the files that its source's counts depend on, with "" for each that it lacks."""
        flag_files = (self.duplicates_file, self.superseded_file, self.completed_file)
        code_files = (self.birth_codes_file, self.exclusion_codes_file)
        id_files = (self.key_indices_file, self.linked_ids_file, self.ids_file, self.row_link_ids_file)
        return (self.person_day_keys_file, *flag_files, *code_files, *id_files)


@dataclass
class SourceCounts:
    """The final row counts and row logs of one source file, once persons and duplicates are resolved."""

    rows_mapped: Annotated[int, stored_as("rows_mapped")]
    rows_unmatched: Annotated[int, stored_as("rows_unmatched")]
    rows_rejected: Annotated[int, stored_as("rows_rejected")]
    duplicate_count: Annotated[int, stored_as("repeats")]
    rejects_file: Annotated[str, stored_as("rejects")]
    reject_causes: Annotated[CauseCounts, stored_as("causes")]
    warnings_file: Annotated[str, stored_as("warned_rows")] = ""
    warning_causes: Annotated[CauseCounts, stored_as("warning_causes")] = field(default_factory=list)
    # By event table, filled on publishing: the number of published records whose main concept is not 0.
    records_with_concept: Annotated[dict[str, int], stored_as("records_with_concept")] = field(default_factory=dict)
    # By event table, filled on demand: the last event day in the past and the first in the future.
    nearest_event_days: Annotated[dict[str, tuple[int, int]], stored_as("nearest_event_days")] = field(
        default_factory=dict
    )
    # The rows of persons whom `exclude_persons` withholds.
    rows_excluded: Annotated[int, stored_as("rows_excluded")] = 0
    # For `person` and `death`, filled on publishing: the encoded ids of the persons that the file describes,
    # and a digest of the id assignment that they belong to.
    person_sets: Annotated[dict[str, str], stored_as("person_sets")] = field(default_factory=dict)
    person_sets_digest: Annotated[str, stored_as("person_numbering")] = ""
    # See `SourceFile.compute_counts_digest`. It is not stored: only valid counts are committed, so
    # `OutputState.load_catalog_with_digests` can compute it from the stored inputs.
    input_digest: Annotated[str, Field(exclude=True)] = ""


@dataclass(frozen=True)
class InputFile:
    """A file of a dump from which a source's rows come. `file` is a path within the dump."""

    table_key: Annotated[str, stored_as("table")]
    file: Annotated[str, stored_as("file")]
    digest: Annotated[str, stored_as("digest")]
    stat_signature: Annotated[str, stored_as("stamp")] = ""

    @property
    def content_key(self) -> tuple[str, str]:
        """What identifies it under any name."""
        return self.table_key, self.digest


def compute_query_digest(inputs: list[InputFile]) -> str:
    """Return the `SourceFile.digest` of a query that reads `inputs`."""
    return compute_digest([input_file.content_key for input_file in inputs])


@dataclass
class SourceFile:
    """One file of a dump, which may have vanished since it was mapped, or the result of a query over such files."""

    file: Annotated[str, stored_as("file")]
    digest: Annotated[str, stored_as("digest")]
    plan_digest: Annotated[str, stored_as("plan")]
    mapping_result: Annotated[MappingResult, stored_as("mapped")]
    # By CDM table.
    part_states: Annotated[dict[str, PartState], stored_as("segments")] = field(default_factory=dict)
    counts: Annotated[SourceCounts | None, stored_as("tally")] = None
    is_present: Annotated[bool, stored_as("present")] = True
    # The digest of the newest plan that a missing file's records were checked against.
    checked_plan_digest: Annotated[str, stored_as("checked_against")] = ""
    stat_signature: Annotated[str, stored_as("stamp")] = ""
    # The tables whose parts the user deleted. A change to the file is then quarantined.
    deleted_tables: Annotated[list[str], stored_as("deleted")] = field(default_factory=list)
    must_map: Annotated[bool, stored_as("must_map")] = False
    # Only for a file of a multi-part table: that table's key, and the file's name in output files.
    multi_part_table: Annotated[str, stored_as("table")] = ""
    label: Annotated[str, stored_as("label")] = ""
    # Set on a vanished file of a multi-part table once the table gets new content, which may repeat the file's rows.
    # Files that are retired together have the same rank, counted from 1.
    retired_rank: Annotated[int, stored_as("retired_rank")] = 0
    # Set from when its whole dump is missing until the file is seen again.
    was_dump_missing: Annotated[bool, stored_as("was_dump_missing")] = False
    # For a source that was recovered from the output: the number of rows that its file had.
    recovered_row_count: Annotated[int, stored_as("recovered_row_count")] = 0
    # The rank that its table last had in `OutputCatalog.table_ranks`.
    table_rank: Annotated[int, stored_as("table_rank")] = 0
    # For a vanished file: the table key and the columns by which the rules now read its data,
    # and by CDM table, the number of its records whose rule was removed.
    renamed_table: Annotated[str, stored_as("renamed_table")] = ""
    renamed_columns: Annotated[dict[str, str], stored_as("renamed_columns")] = field(default_factory=dict)
    removed_record_counts: Annotated[dict[str, int], stored_as("withdrawn_counts")] = field(default_factory=dict)
    # For a vanished file: whether its codes now have other targets, and the lookup version for which that holds.
    has_outdated_targets: Annotated[bool, stored_as("has_outdated_targets")] = False
    checked_lookup_version: Annotated[str, stored_as("checked_lookup_version")] = ""
    # Only for a query, whose `file` is its name: the files that it read.
    query_inputs: Annotated[list[InputFile], stored_as("inputs")] = field(default_factory=list)

    def list_input_files(self, table_key: str) -> list[InputFile]:
        """Return the files of a query, or else the source's own file, which was mapped as the table `table_key`."""
        return self.query_inputs or [InputFile(table_key, self.file, self.digest, self.stat_signature)]

    @property
    def row_count(self) -> int:
        """The number of rows in the file, or 0 if all their records were deleted."""
        return self.recovered_row_count or self.mapping_result.rows_read

    @property
    def table_key(self) -> str:
        """The key that the files of one source table share, in all dumps."""
        return self.renamed_table or self.multi_part_table or normalize_table_name(self.file)

    @property
    def delivery_rank(self) -> float:
        """The order of delivery within the dump. Retired files came before all its other files."""
        return self.retired_rank or math.inf

    @property
    def is_discarded(self) -> bool:
        """Whether the user has deleted all its parts."""
        return bool(self.deleted_tables) and not self.mapping_result.parts

    @property
    def is_on_old_rules(self) -> bool:
        """Whether its rules or its codes' targets have changed while it was missing, and could not be applied."""
        has_old_plan = self.checked_plan_digest not in ("", self.plan_digest)
        return not self.is_present and (has_old_plan or self.has_outdated_targets)

    def compute_counts_digest(self) -> str:
        """Return a digest of all that `counts` depends on, except the statuses of the file's persons.

        The record ids are among the inputs: the step that computes `counts` also assigns ids, so it must run again
        when they are released. `deleted_tables` is not: deleting a part changes `parts`, and restoring it has no
        effect until the file is mapped again.
        """
        result = self.mapping_result
        return compute_digest(
            (result.rows_read, result.rejects_file, result.warnings_file, result.erased_rows_file),
            [(part.table, part.file, part.rules_file) for part in result.parts],
            [
                (state.list_files(), state.removed_rule_indices, state.id_ranges, state.published_count)
                for state in self.part_states.values()
            ],
        )

    def has_valid_counts(self) -> bool:
        """Return whether `counts` exists, and its inputs are unchanged since it was computed."""
        return self.counts is not None and self.counts.input_digest == self.compute_counts_digest()

    def delete_parts(self, tables: list[str]) -> None:
        """Delete the parts of the CDM tables `tables`, and record that the user asked for it."""
        if not tables:
            return
        self.deleted_tables = sorted({*self.deleted_tables, *tables})
        self.mapping_result.parts = [part for part in self.mapping_result.parts if part.table not in tables]
        self.part_states = {table: state for table, state in self.part_states.items() if table not in tables}
        if self.is_discarded:
            self.mapping_result, self.recovered_row_count = MappingResult(), 0


@dataclass
class Dump:
    """One delivery of source files."""

    # Counts the dumps in order of arrival.
    number: Annotated[int, stored_as("number")]
    name: Annotated[str, stored_as("name")]
    path: Annotated[str, stored_as("path")]
    rules_name: Annotated[str, stored_as("rules")]
    # By source key. See `FileSelection`.
    sources: Annotated[dict[str, SourceFile], stored_as("sources")] = field(default_factory=dict)
    # The digest of its files when it was last seen, including any that were not mapped.
    content_digest: Annotated[str, stored_as("content_digest")] = ""
    # The id that an extract hook gave it, if a hook wrote its files.
    extract_id: Annotated[str, stored_as("extract_id")] = ""

    @property
    def is_present(self) -> bool:
        return any(source.is_present for source in self.sources.values())

    def mark_if_missing(self) -> None:
        """Set `was_dump_missing` on all its sources if none of them is present."""
        if not self.is_present:
            for source in self.sources.values():
                source.was_dump_missing = True

    def iter_table_sources(self) -> Iterator[tuple[str, SourceFile]]:
        """Yield each source with the key of the table that it was mapped as, which ignores `renamed_table`."""
        return ((source.multi_part_table or key, source) for key, source in self.sources.items())

    def list_input_files(self) -> list[InputFile]:
        """Return the files that its sources were mapped from. One that several read is listed for each."""
        return [file for table_key, source in self.iter_table_sources() for file in source.list_input_files(table_key)]

    def group_sources(self) -> dict[str, list[SourceFile]]:
        """Return the sources by table key."""
        groups: dict[str, list[SourceFile]] = {}
        for table_key, source in self.iter_table_sources():
            groups.setdefault(table_key, []).append(source)
        return groups


@dataclass
class IncrementalAggregate:
    """A table that combines the first `input_count` inputs of a list. See `AggregateCache`."""

    input_count: Annotated[int, stored_as("inputs")]
    input_digest: Annotated[str, stored_as("digest")]
    file: Annotated[str, stored_as("file")]
    # The conflicts between those inputs.
    conflicts_file: Annotated[str, stored_as("conflicts")] = ""


@dataclass
class KeyTableState:
    """The record keys of one CDM table, and the ids that they own. See `RecordKeyTable`."""

    file: Annotated[str, stored_as("file")] = ""
    id_ranges: Annotated[list[IdRange], stored_as("id_ranges")] = field(default_factory=list)
    # Incremented when an existing key gains or loses its record.
    epoch: Annotated[int, stored_as("epoch")] = 0


@dataclass
class IntervalPartition:
    """The eras or periods whose first event comes from one source file."""

    file: Annotated[str, stored_as("file")]
    row_count: Annotated[int, stored_as("rows")]
    id_ranges: Annotated[list[IdRange], stored_as("id_ranges")]
    # While this is unchanged, no id passes from one row to another.
    id_epoch: Annotated[str, stored_as("family")]


@dataclass
class IntervalTableState:
    """A table of eras or periods, and the inputs that it was computed from."""

    spec_digest: Annotated[str, stored_as("basis")] = ""
    # A flag for each person index: the person's intervals are in the table.
    covered_persons_file: Annotated[str, stored_as("covered")] = ""
    # Both by the name of an `EventSource`. An input is a digest of its events, and its file of person-day keys.
    inputs: Annotated[dict[str, tuple[str, str]], stored_as("inputs")] = field(default_factory=dict)
    partitions: Annotated[dict[str, IntervalPartition], stored_as("stretches")] = field(default_factory=dict)

    def list_files(self) -> list[str]:
        """Return the names of its files in the store."""
        key_files = (file for _, file in self.inputs.values())
        return [self.covered_persons_file, *key_files, *(partition.file for partition in self.partitions.values())]


@dataclass
class ExclusionState:
    """The last valid list of `exclude_persons`."""

    salt: Annotated[str, stored_as("salt")] = field(default_factory=lambda: uuid.uuid4().hex)
    # The sorted, salted hashes of its ids.
    hashes_file: Annotated[str, stored_as("hashes")] = ""
    digest: Annotated[str, stored_as("digest")] = ""
    # The digest of the current list, if the user accepted it.
    accepted_digest: Annotated[str, stored_as("accepted")] = ""


@dataclass
class IdHistory:
    """The ids that one table has issued. A freed id is reused only when no unused id remains."""

    issued_ranges: Annotated[list[IdRange], stored_as("issued")] = field(default_factory=list)
    # The head of the queue of freed ids, oldest first. Any other freed ids come after it, in id order.
    freed_ranges: Annotated[list[IdRange], stored_as("freed")] = field(default_factory=list)
    # Only while ids are derived from person ids, as those of inferred periods are: the id minus `person_id`,
    # and the ids that this offset covers.
    person_offset: Annotated[int | None, stored_as("person_offset")] = None
    person_range: Annotated[IdRange | None, stored_as("person_range")] = None


@FORBID_UNKNOWN_KEYS
@dataclass
class OutputCatalog:
    """The index of one output's state. A file in the store is garbage unless the catalog names it."""

    format: Annotated[int, stored_as("format")] = FORMAT_VERSION
    # A person id means the same person in all revisions of one generation.
    generation_id: Annotated[str, stored_as(GENERATION_ID_KEY)] = field(default_factory=lambda: uuid.uuid4().hex)
    # Incremented by each commit that changes the catalog.
    revision: Annotated[int, stored_as(REVISION_KEY)] = 0
    # A digest of the state directory's path at the last run, and the path of this output's state.
    project_digest: Annotated[str, stored_as(PROJECT_KEY)] = ""
    state_path: Annotated[str, stored_as(STATE_KEY)] = ""
    # In order of precedence: a later dump's values win.
    dumps: Annotated[list[Dump], stored_as("dumps")] = field(default_factory=list)
    registry_file: Annotated[str, stored_as("registry")] = ""
    # By person index, the day of birth that rows were last checked against.
    birth_days_file: Annotated[str, stored_as("birth_days")] = ""
    aggregates: Annotated[dict[str, IncrementalAggregate], stored_as("folds")] = field(default_factory=dict)
    # Both by CDM table.
    key_tables: Annotated[dict[str, KeyTableState], stored_as("keys")] = field(default_factory=dict)
    interval_tables: Annotated[dict[str, IntervalTableState], stored_as("intervals")] = field(default_factory=dict)
    # The digest of the `person_id_map` whose ids are in the registry.
    person_id_map_digest: Annotated[str, stored_as("adopted")] = ""
    exclusion: Annotated[ExclusionState | None, stored_as("exclusion")] = None
    # The digest of the erasure list that was last applied to the store.
    erasure_digest: Annotated[str, stored_as("erasure")] = ""
    # These ids are never assigned to another person.
    erased_person_ids: Annotated[list[int], stored_as("erased_person_ids")] = field(default_factory=list)
    # By published table.
    row_counts: Annotated[dict[str, int], stored_as("row_counts")] = field(default_factory=dict)
    # By rules file and table key: a number that is higher for tables that were added to the rules later.
    table_ranks: Annotated[dict[str, dict[str, int]], stored_as("table_ranks")] = field(default_factory=dict)
    # By CDM table.
    id_histories: Annotated[dict[str, IdHistory], stored_as(ID_HISTORIES_KEY)] = field(default_factory=dict)

    def is_behind(self, recovery_metadata: dict[str, Any]) -> bool:
        """Return whether a target's `recovery_metadata` comes from another generation, or from a later revision."""
        return bool(recovery_metadata) and (
            recovery_metadata[GENERATION_ID_KEY] != self.generation_id
            or recovery_metadata[REVISION_KEY] > self.revision
        )

    def iter_sources(self) -> Iterator[tuple[Dump, SourceFile]]:
        """Yield each source file with its dump, in order of precedence."""
        return ((dump, source) for dump in self.dumps for source in dump.sources.values())

    def has_dumps_in(self, directory: str) -> bool:
        """Return whether `directory`, written like `Dump.path`, is the parent of any dump."""
        return Path(directory) in (Path(dump.path).parent for dump in self.dumps)

    def collect_id_ranges(self) -> dict[str, list[IdRange]]:
        """Return the ids that parts, keys, eras and periods own, for each table that has any."""
        owners: list[tuple[str, PartState | KeyTableState | IntervalPartition]] = []
        for _, source in self.iter_sources():
            owners += source.part_states.items()
        owners += self.key_tables.items()
        for table, intervals in self.interval_tables.items():
            owners += ((table, partition) for partition in intervals.partitions.values())
        ranges = {table: [history.person_range] for table, history in self.id_histories.items() if history.person_range}
        for table, owner in owners:
            if owner.id_ranges:
                ranges.setdefault(table, []).extend(owner.id_ranges)
        return ranges

    def list_files(self) -> set[str]:
        """Return the names of all files in the store that the catalog refers to."""
        files = {self.registry_file, self.birth_days_file, self.exclusion.hashes_file if self.exclusion else ""}
        for aggregate in self.aggregates.values():
            files.update((aggregate.file, aggregate.conflicts_file))
        files.update(key_table.file for key_table in self.key_tables.values())
        files.update(file for intervals in self.interval_tables.values() for file in intervals.list_files())
        for _, source in self.iter_sources():
            files |= source.mapping_result.list_files()
            if source.counts:
                files.update((source.counts.rejects_file, source.counts.warnings_file))
            for state in source.part_states.values():
                files.update(state.list_files(), (file for _, file in state.time_link_files.values()))
        return files - {""}


def format_output_file_label(dump_name: str, source: SourceFile) -> str:
    """Return the `<dump>.<source>` label that names the output files of `source`."""
    return f"{dump_name}.{source.label or strip_table_extension(source.file)}"
