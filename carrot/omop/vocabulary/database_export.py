"""Defines the task that exports a vocabulary from a database schema to the files that `Vocabulary` reads.

A run takes up to three steps, each more costly than the last. It compares the database's version token for the tables.
If that has changed, the database computes a digest of the rows to export. Only a table whose digest has changed is
exported. A run that stops at the first step imports no data library.
"""

import logging
from collections.abc import Callable, Collection, Iterable
from contextlib import AbstractContextManager, closing
from pathlib import Path
from typing import Annotated

from pydantic import ConfigDict, Field, PrivateAttr

from carrot import __version__
from carrot.config.connections import DatabaseVocabulary
from carrot.config.omop import MappingOptions
from carrot.engine.context import Context, Outcome
from carrot.engine.stored_models import stored_as
from carrot.engine.task import Task
from carrot.errors import CarrotError, ConfigError, suggest_name
from carrot.files import acquire_file_lock, commit_file, compute_digest, get_stat_signature
from carrot.omop import cdm
from carrot.omop.mapping.compiled_rules import CompiledRules
from carrot.omop.state.output_state import list_output_states
from carrot.omop.vocabulary.files import find_vocabulary_files
from carrot.sql.adapter import DatabaseAdapter
from carrot.sql.factory import create_adapter
from carrot.sql.identifiers import quote_identifier, quote_literal

log = logging.getLogger(__name__)

# The columns that `Vocabulary` reads. The others are exported empty. `concept` is last, so that its file exists only
# once a first export is complete.
EXPORTED_COLUMNS = {
    "vocabulary": ("vocabulary_id", "vocabulary_version"),
    "domain": ("domain_id",),
    "concept_class": ("concept_class_id",),
    "relationship": ("relationship_id",),
    "concept_relationship": ("concept_id_1", "concept_id_2", "relationship_id", "invalid_reason"),
    "concept_ancestor": ("ancestor_concept_id", "descendant_concept_id"),
    "concept": (
        *("concept_id", "domain_id", "vocabulary_id", "concept_class_id", "standard_concept", "concept_code"),
        *("valid_start_date", "valid_end_date", "invalid_reason"),
    ),
}


class VocabularyExportTask(Task):
    """Keeps the files in `directory` up to date with the vocabulary in `source`."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)
    fingerprint_id = "VocabularyExport"
    runs_alone = True
    is_invalidated_by_parents = False

    source: Annotated[DatabaseVocabulary, stored_as("source")]
    directory: Annotated[Path, stored_as("directory")]
    # The rules file, the CDM version and the options of each item that uses the vocabulary.
    readers: list[tuple[Path | None, str, MappingOptions]] = Field(exclude=True)
    # Returns the concepts whose descendants the quality checks need.
    list_checked_ancestors: Callable[[], list[int]] = Field(exclude=True)

    # The token that `has_external_changes` compares, as of this process's last run.
    _poll_token: str = PrivateAttr("")

    def writes(self) -> Iterable[Path]:
        return [self.directory]

    def lock_output(self, context: Context) -> AbstractContextManager[object]:
        return acquire_file_lock(context.ledger.create_subdirectory(self.directory) / ".lock", str(self.directory))

    def has_external_changes(self, context: Context) -> bool:
        with closing(create_adapter(self.source, read_only=True)) as database:
            token = database.get_tables_version_token(self.source.schema_name, EXPORTED_COLUMNS)
            return (token or database.get_version_token()) != self._poll_token

    def describe_pending_work(self, context: Context) -> list[str]:
        """Describe the run. If an existing output has just moved to this vocabulary, export it, for its own plan."""
        if not find_vocabulary_files(self.directory) and list_output_states(context.ledger):
            with self.lock_output(context):
                self.run(context)
        return [f"read any changes to the vocabulary in {create_adapter(self.source).display_name}"]

    def inspect_inputs(self, context: Context, stale_paths: Collection[Path]) -> Outcome:
        """Update the export, which is only a cache, so that the rules are checked against the current vocabulary."""
        with self.lock_output(context):
            self.run(context)
        return Outcome({"files": 0})

    def run(self, context: Context) -> Outcome:
        ledger, state_name = context.ledger, f"vocabulary export {self.directory.name}"
        has_lookups = self._has_lookups(context)
        with closing(create_adapter(self.source, read_only=True, state_directory=ledger.directory)) as database:
            # The token is read before the rows, so that a concurrent write changes the next run's token.
            token = database.get_tables_version_token(self.source.schema_name, EXPORTED_COLUMNS)
            poll_token = token or database.get_version_token()

            def compute_state() -> bytes:
                signatures = [get_stat_signature(self._get_path(table)) for table in EXPORTED_COLUMNS]
                settings = __version__, database.display_name, self.source.schema_name, has_lookups
                return compute_digest(token, settings, signatures).encode()

            if context.clean or not token or ledger.load_state(state_name) != compute_state():
                database.start_snapshot(None)
                self._export_tables(database, has_lookups, context)
                ledger.save_state(state_name, compute_state())
        self._poll_token = poll_token
        return Outcome()

    def _has_lookups(self, context: Context) -> bool:
        try:
            return any(CompiledRules(*reader, context.ledger).summary.code_systems for reader in self.readers)
        except ConfigError:
            # Only `validate` gets here with invalid rules, and `OmopTask` reports them.
            return True

    def _export_tables(self, database: DatabaseAdapter, has_lookups: bool, context: Context) -> None:
        """Export the tables whose rows have changed, and delete the file of each table that is missing or empty."""
        tables = [table for table in EXPORTED_COLUMNS if has_lookups or table != "concept_relationship"]
        queries = _build_queries(database, self.source.schema_name, tables, self.list_checked_ancestors())
        with context.track_progress("Reading the vocabulary", len(EXPORTED_COLUMNS)) as advance:
            for table in EXPORTED_COLUMNS:
                if table in queries:
                    self._export_table(database, table, queries[table], context)
                else:
                    self._get_path(table).unlink(missing_ok=True)
                advance(1)

    def _export_table(self, database: DatabaseAdapter, table: str, query: str, context: Context) -> None:
        path, state_name = self._get_path(table), f"vocabulary export {self.directory.name} {table}"
        rows_digest = database.compute_query_digest(query)
        if context.ledger.load_state(state_name) == compute_digest(rows_digest, get_stat_signature(path)).encode():
            return
        log.info("Exporting %s from %s", table, database.display_name)
        columns = (
            name if name in EXPORTED_COLUMNS[table] else f"NULL AS {name}"
            for name in cdm.get_tables("5.4")[table].fields
        )
        temporary_path = path.with_name(f".{path.name}.draft")
        try:
            database.export_csv(f"SELECT {', '.join(columns)} FROM ({query}) AS exported", temporary_path)
            commit_file(temporary_path, path)
        finally:
            temporary_path.unlink(missing_ok=True)
        context.ledger.save_state(state_name, compute_digest(rows_digest, get_stat_signature(path)).encode())

    def _get_path(self, table: str) -> Path:
        return self.directory / f"{table}.csv"


def _build_queries(
    database: DatabaseAdapter, schema: str | None, tables: list[str], ancestor_ids: list[int]
) -> dict[str, str]:
    """Return a query for the needed rows and columns of each of `tables` that has rows.

    Raises:
        CarrotError: `schema` has no concepts, or a table lacks one of its `EXPORTED_COLUMNS`.
    """
    from carrot.omop.vocabulary.code_index import RELATIONSHIP_IDS

    schema = schema or database.query("SELECT current_schema()")[0][0] or ""
    columns_by_table, queries = database.get_columns_by_table(schema), {}
    # Other tools may create the tables and columns in upper case.
    physical_names = {name.lower(): name for name in sorted(columns_by_table)}
    for table in filter(physical_names.__contains__, tables):
        table_sql = quote_identifier(schema, physical_names[table])
        columns = {name.lower(): name for name in columns_by_table[physical_names[table]]}
        if missing_columns := [name for name in EXPORTED_COLUMNS[table] if name not in columns]:
            raise CarrotError(
                f"{database.display_name}: the vocabulary table {table_sql} has no column "
                f"{', '.join(missing_columns)}. Give it the CDM's columns."
            )
        if database.query(f"SELECT 1 FROM {table_sql} LIMIT 1"):
            fields = ", ".join(f"{quote_identifier(columns[name])} AS {name}" for name in EXPORTED_COLUMNS[table])
            queries[table] = f"SELECT * FROM (SELECT {fields} FROM {table_sql}) AS source_rows"
    if "concept" not in queries:
        hint = "" if columns_by_table else f" {suggest_name(schema, database.list_schemas())}"
        raise CarrotError(
            f"{database.display_name} has no table `concept` with rows in the schema '{schema}'. Load the vocabulary "
            f"there, or correct `vocabulary.schema`.{hint}"
        )
    ancestors = (
        f"SELECT CAST(concept_id AS integer) FROM ({queries['concept']}) AS concepts "
        f"WHERE trim(concept_class_id) = 'Ingredient' UNION ALL SELECT unnest(ARRAY{ancestor_ids})"
    )
    conditions = {
        "concept_relationship": f"trim(relationship_id) IN ({', '.join(map(quote_literal, RELATIONSHIP_IDS))})",
        "concept_ancestor": f"CAST(ancestor_concept_id AS integer) IN ({ancestors})",
    }
    return {table: f"{query} WHERE {conditions.get(table, 'true')}" for table, query in queries.items()}
