"""The summary of the catalog that each target stores beside its tables.

With it, `carrot.omop.recovery` can rebuild a lost state from the published rows. Fields without a comment are copies
of the catalog's fields of the same name.
"""

from dataclasses import dataclass, field, replace
from functools import cache
from operator import not_
from typing import Annotated, Any

from pydantic import Field, TypeAdapter, ValidationError

from carrot.engine.stored_models import FORBID_UNKNOWN_KEYS, stored_as
from carrot.errors import CarrotError
from carrot.omop.state.catalog import (
    GENERATION_ID_KEY,
    ID_HISTORIES_KEY,
    PROJECT_KEY,
    REVISION_KEY,
    STATE_KEY,
    Dump,
    IdHistory,
    InputFile,
    MappingResult,
    OutputCatalog,
    PartLinks,
    SourceFile,
)
from carrot.omop.state.parts import get_key_targets

OMIT_EMPTY = Field(exclude_if=not_)


@dataclass
class SourceMetadata:
    """The summary of a `SourceFile`."""

    file: Annotated[str, stored_as("file")]
    digest: Annotated[str, stored_as("digest")]
    # The CDM tables in which it has published records.
    published_tables: Annotated[list[str], stored_as("tables")]
    deleted_tables: Annotated[list[str], stored_as("deleted")]
    has_duplicates: Annotated[bool, stored_as("has_repeats")]
    # For each CDM table whose part has key columns: by key column, the table whose keys it holds.
    key_targets: Annotated[dict[str, dict[str, str]], stored_as("keys")] = field(default_factory=dict)
    multi_part_table: Annotated[str, stored_as("table")] = ""
    label: Annotated[str, stored_as("label")] = ""
    retired_rank: Annotated[int, stored_as("retired_rank")] = 0
    was_dump_missing: Annotated[bool, stored_as("was_dump_missing")] = False
    row_count: Annotated[int, stored_as("row_count")] = 0
    person_id_prefix: Annotated[str, stored_as("person_id_prefix")] = ""
    renamed_table: Annotated[str, stored_as("renamed_table")] = ""
    person_sets: Annotated[dict[str, str], stored_as("person_sets")] = field(default_factory=dict)
    # Each is omitted if it is empty, so that the metadata that an earlier release published stays equal.
    tables_without_person: Annotated[list[str], stored_as("no_person"), OMIT_EMPTY] = field(default_factory=list)
    links: Annotated[dict[str, PartLinks], stored_as("keyless_links"), OMIT_EMPTY] = field(default_factory=dict)
    query_inputs: Annotated[list[InputFile], stored_as("inputs"), OMIT_EMPTY] = field(default_factory=list)

    @staticmethod
    def from_source(source: SourceFile) -> SourceMetadata:
        """Summarize `source`."""
        key_targets = {
            part.table: targets for part in source.mapping_result.parts if (targets := get_key_targets(part))
        }
        return SourceMetadata(
            source.file,
            source.digest,
            [table for table, state in source.part_states.items() if state.published_count],
            source.deleted_tables,
            bool(source.counts and source.counts.duplicate_count),
            key_targets,
            source.multi_part_table,
            source.label,
            source.retired_rank,
            source.was_dump_missing,
            source.row_count,
            person_id_prefix=source.mapping_result.person_id_prefix,
            renamed_table=source.renamed_table,
            person_sets=source.counts.person_sets if source.counts else {},
            tables_without_person=[part.table for part in source.mapping_result.parts if not part.has_person],
            links={part.table: part.links for part in source.mapping_result.parts if part.links},
            query_inputs=[replace(input_file, stat_signature="") for input_file in source.query_inputs],
        )

    def create_source(self) -> SourceFile:
        """Return a source that has neither a plan nor parts."""
        return SourceFile(
            self.file,
            self.digest,
            plan_digest="",
            mapping_result=MappingResult(person_id_prefix=self.person_id_prefix),
            deleted_tables=self.deleted_tables,
            multi_part_table=self.multi_part_table,
            label=self.label,
            retired_rank=self.retired_rank,
            was_dump_missing=self.was_dump_missing,
            recovered_row_count=self.row_count,
            renamed_table=self.renamed_table,
            query_inputs=self.query_inputs,
        )


@dataclass
class DumpMetadata:
    """The summary of a `Dump`."""

    number: Annotated[int, stored_as("number")]
    name: Annotated[str, stored_as("name")]
    path: Annotated[str, stored_as("path")]
    rules_name: Annotated[str, stored_as("rules")]
    sources: Annotated[dict[str, SourceMetadata], stored_as("sources")]
    content_digest: Annotated[str, stored_as("content_digest")] = ""
    extract_id: Annotated[str, stored_as("extract_id")] = ""

    @staticmethod
    def from_dump(dump: Dump) -> DumpMetadata:
        """Summarize `dump`."""
        sources = {key: SourceMetadata.from_source(source) for key, source in dump.sources.items()}
        return DumpMetadata(
            dump.number, dump.name, dump.path, dump.rules_name, sources, dump.content_digest, dump.extract_id
        )

    def create_dump(self) -> Dump:
        """Return a dump that has no sources."""
        return Dump(self.number, self.name, self.path, self.rules_name, {}, self.content_digest, self.extract_id)


@FORBID_UNKNOWN_KEYS
@dataclass
class RecoveryMetadata:
    """The summary of an `OutputCatalog`. `generation_id` is empty if nothing was ever published."""

    generation_id: Annotated[str, stored_as(GENERATION_ID_KEY)] = ""
    revision: Annotated[int, stored_as(REVISION_KEY)] = 0
    project_digest: Annotated[str, stored_as(PROJECT_KEY)] = ""
    state_path: Annotated[str, stored_as(STATE_KEY)] = ""
    dumps: Annotated[list[DumpMetadata], stored_as("dumps")] = field(default_factory=list)
    id_histories: Annotated[dict[str, IdHistory], stored_as(ID_HISTORIES_KEY)] = field(default_factory=dict)
    erased_person_ids: Annotated[list[int], stored_as("erased_person_ids")] = field(default_factory=list)

    @staticmethod
    def from_dict(fields: dict[str, Any], output_name: str) -> RecoveryMetadata:
        """Parse the JSON values that the target `output_name` stores. Raise `CarrotError` if they are invalid."""
        try:
            return _get_adapter().validate_python(fields)
        except ValidationError:
            raise CarrotError(
                f"The recovery metadata in {output_name} is damaged, or a newer carrot wrote it. "
                "Upgrade carrot, or restore the output from a backup."
            ) from None


def build_recovery_metadata(catalog: OutputCatalog) -> dict[str, Any]:
    """Return the summary of `catalog` as the JSON values that a target stores."""
    dumps = list(map(DumpMetadata.from_dump, catalog.dumps))
    metadata = RecoveryMetadata(
        catalog.generation_id, catalog.revision, catalog.project_digest, catalog.state_path, dumps
    )
    metadata.id_histories = catalog.id_histories
    metadata.erased_person_ids = catalog.erased_person_ids
    fields: dict[str, Any] = _get_adapter().dump_python(metadata, mode="json", by_alias=True)
    return fields


@cache
def _get_adapter() -> TypeAdapter[RecoveryMetadata]:
    return TypeAdapter(RecoveryMetadata)
