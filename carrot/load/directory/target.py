"""Implements `Target` for a directory. The reader and the writer load data libraries, so they are imported on use."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from carrot.config.omop import OutputOptions
from carrot.engine.context import Context
from carrot.files import restrict_to_owner, write_private_file
from carrot.load.directory.manifest import JournaledDirectory
from carrot.load.table_spec import TableSpec
from carrot.load.target import MatchErasedIds, OutputTables, Publication, Target, TargetReader

if TYPE_CHECKING:
    from carrot.load.directory.writer import DirectoryWriter


class DirectoryTarget(Target):
    """Each table is one file, or one file for each source. Reports go in the subdirectory `reports`."""

    def __init__(self, directory: Path, identity: str, options: OutputOptions, specs: dict[str, TableSpec]) -> None:
        self.directory, self.display_name, self.identity = directory, str(directory), identity
        self._output, self._options = JournaledDirectory(directory), options
        self._private_tables = {name for name, spec in specs.items() if spec.is_private}
        self._erasure_path = self._output.metadata_directory / "erased.json"
        # Set only within `stage_tables`.
        self._writer: DirectoryWriter | None = None

    @contextmanager
    def lock_and_recover_output(self) -> Iterator[None]:
        with self._output.lock_and_replay_journal():
            records = self._output.read_manifest().files
            private_names = [name for name, record in records.items() if record.table_name in self._private_tables]
            restrict_to_owner(*(self.directory / name for name in ("reports", *private_names)))
            yield

    def is_new(self) -> bool:
        return not self._output.metadata_directory.exists()

    def get_version_token(self) -> str:
        return self._output.get_version_token()

    def create_reader(self) -> TargetReader:
        from carrot.load.directory.reader import DirectoryReader

        return DirectoryReader(self._output)

    @contextmanager
    def stage_tables(self, tables: OutputTables, context: Context) -> Iterator[None]:
        from carrot.load.directory.writer import DirectoryWriter, FileLayout, plan_output_files

        with DirectoryWriter(self._output, context) as self._writer:
            try:
                self._writer.stage_files(plan_output_files(tables, FileLayout.from_options(self._options)))
                yield
            finally:
                self._writer = None

    def publish_output(self, publication: Publication, context: Context) -> list[str]:
        from carrot.load.directory.writer import DirectoryWriter, FileLayout, plan_output_files

        tables = plan_output_files(publication.tables, FileLayout.from_options(self._options))
        reports = plan_output_files(publication.reports, FileLayout(subdirectory="reports/", has_tables=False))
        with self._writer or DirectoryWriter(self._output, context) as writer:
            writer.publish_files([*tables, *reports], publication.recovery_metadata)
        return []

    def read_erasure_list(self) -> bytes | None:
        return self._erasure_path.read_bytes() if self._erasure_path.exists() else None

    def write_erasure_list(self, content: bytes) -> None:
        write_private_file(self._erasure_path, content)

    def purge_erased_data(self, match_erased_ids: MatchErasedIds, current_tables: Collection[str]) -> None:
        """Do nothing, because publishing has replaced or deleted every file that held an erased person's rows."""

    def list_unerasable_copies(self) -> list[str]:
        return []

    def find_conflicts(self, table_names: Collection[str]) -> list[str]:
        return self._output.find_conflicts(f"{name}.{self._options.file_format}" for name in sorted(table_names))

    def create_tables(self, table_names: Collection[str]) -> list[str]:
        """Create only the directory, because a table has no file until it has rows."""
        self.directory.mkdir(parents=True, exist_ok=True)
        return []

    def delete_rows(self, table_names: Collection[str]) -> int:
        published_names = {record.table_name for record in self._output.read_manifest().files.values()}
        return self._output.delete_tables(table_names or published_names - self._private_tables)
