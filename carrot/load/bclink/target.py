"""Implements `Target` and `TargetReader` for BCLink. The writer loads data libraries, so it is imported on use."""

import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

from carrot.config.connections import BclinkOutput
from carrot.config.omop import OutputOptions
from carrot.engine.context import Context
from carrot.engine.ledger import Ledger
from carrot.errors import CarrotError
from carrot.files import compute_digest
from carrot.load.bclink.client import BclinkClient
from carrot.load.bclink.tables import BclinkTables, get_host_column_names
from carrot.load.directory.manifest import METADATA_DIRECTORY_NAME
from carrot.load.directory.target import DirectoryTarget
from carrot.load.id_ranges import IdRangeSet
from carrot.load.table_spec import TableSpec
from carrot.load.target import MatchErasedIds, Publication, TableView, Target, TargetReader

if TYPE_CHECKING:
    import polars as pl

# carrot derives these and few hosts have a form for them, so there is no warning if `bclink.tables` omits them.
DERIVED_TABLES = ("observation_period", "condition_era", "drug_era", "cdm_source")


class BclinkTarget(Target):
    """Tables are published to the cache, which is a complete directory target, and then uploaded to the host.

    Recovery and quality checks read the cache.
    """

    def __init__(
        self, output: BclinkOutput, options: OutputOptions, specs: dict[str, TableSpec], ledger: Ledger
    ) -> None:
        settings = output.bclink
        self._settings, self._specs, self._ledger = settings, specs, ledger
        self.display_name = f"BCLink database {settings.database}"
        # A dry run knows none of the host's ids, so it shares neither state nor a cache with a real run.
        scheme = "bclink-dry-run" if settings.dry_run else "bclink"
        self.identity = f"{scheme}:{settings.database}/{settings.tables['person']}"
        self._state_manifest_path = ledger.directory / "bclink" / compute_digest(self.identity)[:16] / "loads.json"
        self._cache_manifest_path = output.cache / METADATA_DIRECTORY_NAME / "loads.json"
        needs_subdirectory = settings.dry_run and self._cache_manifest_path.exists()
        self.directory = output.cache / "dry-run" if needs_subdirectory else output.cache
        self._cache = DirectoryTarget(self.directory, self.identity, options, specs)
        self._client = BclinkClient(settings, ledger.directory / "bclink.log")
        self._invalidate_table_cache()

    @contextmanager
    def lock_and_recover_output(self) -> Iterator[None]:
        with self._ledger.acquire_lock(self.identity, self.display_name), self._cache.lock_and_recover_output():
            self._invalidate_table_cache()
            if self._tables.manifest.pending_upload:
                from carrot.load.bclink.writer import wait_for_pending_upload

                wait_for_pending_upload(self._tables)
            yield

    def is_new(self) -> bool:
        return self._cache.is_new() and not self._state_manifest_path.exists()

    def get_version_token(self) -> str:
        checksums: list[object] = [state.key_checksum for state in self._tables.list_loaded_tables()]
        checksums += [str(self._tables.compute_link_checksum(name)) for _, name in self._tables.list_link_tables()]
        return compute_digest(self._cache.get_version_token(), self._tables.manifest.revision, checksums)

    def create_reader(self) -> TargetReader:
        return BclinkReader(self._tables, self._cache.create_reader(), self.display_name)

    def publish_output(self, publication: Publication, context: Context) -> list[str]:
        from carrot.load.bclink.links import upload_link_tables
        from carrot.load.bclink.writer import upload_tables

        if self._settings.dry_run:
            publication = replace(publication, recovery_metadata={})
        self._cache.publish_output(publication, context)
        warnings = []
        if publication.tables:
            with self._invalidate_cache_on_exit() as host_tables:
                warnings = upload_tables(host_tables, publication.tables, self.directory / "uploads", context)
                upload_link_tables(host_tables, publication.tables, self.directory / "uploads", context.clean)
        if self._settings.dry_run:
            warnings.append("`dry_run` is set, so nothing was sent to BCLink.")
        for table in publication.tables:
            is_omitted = table.row_count and table.name not in (*self._settings.tables, *DERIVED_TABLES)
            if is_omitted and not self._specs[table.name].is_optional:
                warnings.append(
                    f"{table.name} has no table in `bclink.tables`, so its {table.row_count:,} rows are in "
                    f"{self.directory} and were not uploaded."
                )
        return warnings

    def create_tables(self, table_names: Collection[str]) -> list[str]:
        physical_names, is_dry_run = self._settings.tables, self._settings.dry_run
        if unmapped_names := [name for name in table_names if name not in physical_names]:
            raise CarrotError(f"{unmapped_names[0]} has no table in `bclink.tables`. Add one.")
        selected_names = table_names or physical_names
        missing = [name for name in selected_names if is_dry_run or not self._tables.has_table(physical_names[name])]
        for name in missing:
            self._client.create_table(physical_names[name], name)
        return [] if is_dry_run else [physical_names[name] for name in missing]

    def delete_rows(self, table_names: Collection[str]) -> int:
        """Delete the rows from the host only. The cache keeps its files."""
        from carrot.load.bclink.links import HostLinkTable
        from carrot.load.bclink.writer import delete_owned_rows

        with self._invalidate_cache_on_exit() as host_tables:
            states = [state for state in host_tables.list_loaded_tables() if state.spec.should_clean(table_names)]
            link_count = sum(
                HostLinkTable(host_tables, spec, name).delete_owned_rows()
                for spec, name in host_tables.list_link_tables()
                if spec.should_clean(table_names)
            )
            return link_count + delete_owned_rows(host_tables, states)

    def read_erasure_list(self) -> bytes | None:
        return self._cache.read_erasure_list()

    def write_erasure_list(self, content: bytes) -> None:
        self._cache.write_erasure_list(content)

    def purge_erased_data(self, match_erased_ids: MatchErasedIds, current_tables: Collection[str]) -> None:
        """Purge retired id tables, and delete the upload files and what a dry run wrote inside the cache."""
        from carrot.load.bclink.writer import purge_retired_tables

        with self._invalidate_cache_on_exit() as host_tables:
            purge_retired_tables(host_tables, match_erased_ids, current_tables)
        if (self.directory / "uploads").exists():
            shutil.rmtree(self.directory / "uploads")
        if (self.directory / "dry-run" / METADATA_DIRECTORY_NAME).exists():
            shutil.rmtree(self.directory / "dry-run")

    def list_unerasable_copies(self) -> list[str]:
        return [
            f"What the host of {self.display_name} keeps: its job reports and copies of uploads in "
            f"{self._settings.jobs_folder}, its audit trail, and deleted rows until a vacuum",
            f"Rows that others loaded into {self.display_name}",
        ]

    def _invalidate_table_cache(self) -> None:
        """Discard all that was cached of the host's tables and the manifest."""
        self._tables = BclinkTables(self._client, self._specs, [self._state_manifest_path, self._cache_manifest_path])

    @contextmanager
    def _invalidate_cache_on_exit(self) -> Iterator[BclinkTables]:
        try:
            yield self._tables
        finally:
            self._invalidate_table_cache()


class BclinkReader(TargetReader):
    """Keys and row counts come from the host, and the rows themselves from the cache."""

    def __init__(self, host_tables: BclinkTables, cache_reader: TargetReader, display_name: str) -> None:
        self._tables, self._cache, self.display_name = host_tables, cache_reader, display_name
        self.recovery_metadata = {} if host_tables.is_dry_run else cache_reader.recovery_metadata

    @property
    def has_manifest(self) -> bool:
        return bool(self._tables.manifest.revision)

    def list_tables(self) -> set[str]:
        return self._cache.list_tables()

    def accepts_table(self, table_name: str) -> bool:
        tables = self._tables
        return (tables.is_uploadable(table_name) or tables.accepts_links(table_name)) and not tables.is_dry_run

    def count_rows(self, table_name: str) -> int:
        if (tables := self._tables).accepts_links(table_name):
            from carrot.load.bclink.links import HostLinkTable

            return HostLinkTable(tables, tables.specs[table_name], tables.physical_names[table_name]).count_owned_rows()
        return tables.get_table_state(table_name).count_owned_rows()

    def is_altered(self, table_name: str) -> bool:
        return self._tables.is_uploadable(table_name) and bool(self._tables.get_table_state(table_name).invalid_ids)

    def read_rows(self, table_name: str, source_labels: Collection[str] | None = None) -> pl.LazyFrame:
        return self._cache.read_rows(table_name, source_labels)

    def get_view(self, spec: TableSpec) -> TableView | None:
        return self._cache.get_view(spec)

    def get_external_ids(self, table_name: str) -> IdRangeSet:
        tables = self._tables
        return tables.get_table_state(table_name).external_ids if tables.is_uploadable(table_name) else IdRangeSet()

    def read_unrecorded_rows(self, table_name: str) -> pl.DataFrame | None:
        if not (external_ids := self.get_external_ids(table_name)):
            return None
        import polars as pl

        state = self._tables.get_table_state(table_name)
        host_names = get_host_column_names(state.spec)
        key_column, source_id_column = str(state.spec.key_column), state.spec.source_id_column
        select = f"SELECT {host_names[key_column]}, {host_names[source_id_column]} FROM {state.name}"
        rows = self._tables.client.select_rows(select, max_splits=1)
        valid_rows = [row for row in rows if len(row) == 2 and row[0].strip().isdecimal()]
        frame = pl.DataFrame(valid_rows, dict.fromkeys((key_column, source_id_column), pl.String), orient="row")
        frame = frame.select(pl.col(source_id_column, key_column).str.strip_chars())
        frame = frame.filter(external_ids.contains(frame[key_column].cast(pl.Int64).to_numpy()))
        if len(frame) != len(external_ids):
            raise CarrotError(
                f"BCLink's table {state.name} has rows that carrot cannot read as one integer and one source id each. "
                "Correct them, or `bclink.tables`."
            )
        return frame
