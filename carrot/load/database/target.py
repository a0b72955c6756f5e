"""A schema of a database as a target. Its reports are files in the cache directory.

The other modules of this package import data libraries, so they are imported only once there is work to do.
"""

import re
import shutil
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from carrot.config.connections import DatabaseOutput
from carrot.engine.context import Context
from carrot.engine.ledger import Ledger
from carrot.files import compute_digest, create_private_directory, restrict_to_owner
from carrot.load.directory.manifest import METADATA_DIRECTORY_NAME, JournaledDirectory
from carrot.load.table_spec import TableSpec
from carrot.load.target import MatchErasedIds, Publication, Target, TargetReader
from carrot.sql.factory import create_adapter

if TYPE_CHECKING:
    from carrot.load.database.schema import DatabaseSchema


class DatabaseTarget(Target):
    """Publishes the tables of `specs` to the database that `settings` names."""

    def __init__(self, settings: DatabaseOutput, specs: dict[str, TableSpec], ledger: Ledger) -> None:
        self._settings, self._specs, self._ledger = settings, specs, ledger
        self._database = database = create_adapter(settings, state_directory=ledger.directory)
        self.display_name = f"{database.display_name}, schema {settings.schema_name}"
        location = ledger.get_relative_path(database.path) if database.path else database.display_name
        self.identity = f"{location}#{settings.schema_name}"
        directory_name = re.sub(r"[^\w.-]", "_", f"{database.name}-{settings.schema_name}")
        self.directory = settings.cache or Path("carrot-cache", directory_name)
        self._reports = JournaledDirectory(self.directory / "reports")
        self._scratch_directory = ledger.directory / "scratch" / compute_digest(self.identity)[:16]
        self._cached_schema: DatabaseSchema | None = None
        # The database's version token when `has_lost_rows` last found none.
        self._verified_token = ""

    def get_local_paths(self) -> list[Path]:
        return [self.directory, *self._database.list_files()]

    def locate_table(self, database_identity: str, spec: TableSpec) -> tuple[str, str] | None:
        settings = self._settings
        if self.identity != f"{database_identity}#{settings.schema_name}":
            return None
        schema_name = settings.person_ids_schema if spec.is_private else settings.schema_name
        return schema_name, settings.tables.get(spec.name, spec.name)

    @contextmanager
    def lock_and_recover_output(self) -> Iterator[None]:
        # Runs on one database file queue here, whatever their schemas.
        lock_name = str(self._database.path.resolve()) if self._database.path else self.identity
        # A database file holds the table of person ids.
        restrict_to_owner(create_private_directory(self._reports.path), *self._database.list_files())
        with (
            self._ledger.acquire_lock(lock_name, self.display_name),
            self._reports.lock_and_replay_journal(),
            closing(self._database),
        ):
            try:
                self._cached_schema = None
                self._database.acquire_lock(self._settings.schema_name)
                yield
            finally:
                self._cached_schema = None
                shutil.rmtree(self._scratch_directory, ignore_errors=True)

    def is_new(self) -> bool:
        return not (self._reports.path / METADATA_DIRECTORY_NAME).exists()

    def get_version_token(self) -> str:
        if self._database.path:
            # The file is not opened, since someone may be querying it.
            self._cached_schema = None
            return compute_digest(self._reports.get_version_token(), self._database.get_version_token())
        schema, table_tokens = self._schema, list[object]()
        for spec, name in schema.list_loaded_tables():
            if spec.integer_key_column:
                table_tokens.append(schema.get_table_state(spec, name).aggregates)
            elif spec.is_link_table:
                copy_aggregates = schema.get_table_state(spec, name).aggregates
                table_tokens.append([copy_aggregates, schema.compute_table_digest(spec, name)])
            elif spec.is_reference:
                table_tokens.append(schema.has_rows(spec, name))
            else:
                table_tokens.append(schema.compute_table_digest(spec, name))
        exists_flags = list(map(schema.has_table, self._specs.values()))
        return compute_digest(
            self._reports.get_version_token(), schema.stored_manifest_json, table_tokens, exists_flags
        )

    def has_lost_rows(self, recovery_metadata: dict[str, Any]) -> bool:
        with closing(self._database):
            if (version_token := self._database.get_version_token()) == self._verified_token:
                return False
            if self._database.path and not self._database.path.exists():
                return True
            self._cached_schema = None
            schema = self._schema
            is_lost = schema.manifest.recovery_metadata != recovery_metadata or any(
                schema.has_lost_rows(spec, name) for spec, name in schema.list_loaded_tables()
            )
        self._verified_token = "" if is_lost else version_token
        return is_lost

    def create_reader(self) -> TargetReader:
        from carrot.load.database.reader import DatabaseReader

        return DatabaseReader(self._schema, self.display_name, self._scratch_directory)

    def publish_output(self, publication: Publication, context: Context) -> list[str]:
        from carrot.load.database.writer import load_publication
        from carrot.load.directory.writer import DirectoryWriter, FileLayout, plan_output_files

        warnings = []
        if publication.tables:
            with self._modify_schema() as schema:
                warnings = load_publication(schema, publication, context)
        report_files = list(plan_output_files(publication.reports, FileLayout(has_tables=False)))
        with DirectoryWriter(self._reports, context) as writer:
            writer.publish_files(report_files, {})
        return warnings

    def create_tables(self, table_names: Collection[str]) -> list[str]:
        with self._modify_schema() as schema, self._database.transaction():
            required_tables = [name for name, spec in self._specs.items() if not spec.is_optional]
            specs = [self._specs[name] for name in table_names or required_tables if name in self._specs]
            schema.create_tables(specs)
            for spec in specs:
                if spec.is_link_table and table_names:
                    schema.create_link_copies(spec)
            schema.add_primary_keys()
            for spec, name in schema.list_loaded_tables():
                schema.add_indexes(spec, name)
            schema.save_manifest()
            return sorted(schema.created_tables)

    def delete_rows(self, table_names: Collection[str]) -> int:
        from carrot.load.database.writer import clean_tables

        with self._modify_schema() as schema:
            deleted_count = clean_tables(schema, table_names)
        if not table_names:
            self._reports.delete_tables({""})
        return deleted_count

    def read_erasure_list(self) -> bytes | None:
        return self._schema.read_erasure_list()

    def write_erasure_list(self, content: bytes) -> None:
        with self._modify_schema() as schema, self._database.transaction():
            schema.write_erasure_list(content)
        # The commit released the lock.
        self._database.acquire_lock(self._settings.schema_name)

    def purge_erased_data(self, match_erased_ids: MatchErasedIds, current_tables: Collection[str]) -> None:
        from carrot.load.database.writer import purge_retired_tables

        with self._modify_schema() as schema:
            purge_retired_tables(schema, match_erased_ids, current_tables)
        self._database.compact_storage()

    def list_unerasable_copies(self) -> list[str]:
        return self._database.list_unerasable_copies()

    @property
    def _schema(self) -> DatabaseSchema:
        from carrot.load.database.schema import DatabaseSchema

        self._cached_schema = self._cached_schema or DatabaseSchema(self._database, self._settings, self._specs)
        return self._cached_schema

    @contextmanager
    def _modify_schema(self) -> Iterator[DatabaseSchema]:
        """Yield the current schema under the database's lock, and discard it afterwards."""
        try:
            # Any earlier commit of this run released the lock.
            if self._database.acquire_lock(self._settings.schema_name):
                self._cached_schema = None
            yield self._schema
        finally:
            self._cached_schema = None
