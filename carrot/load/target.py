"""The interfaces that every output implements: `Target` changes it, and `TargetReader` reads it back.

A run with nothing to do imports this module, so it must not import a data library at run time.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from carrot.engine.context import Context
from carrot.errors import CarrotError
from carrot.load.table_spec import ColumnSpec, TableSpec

if TYPE_CHECKING:
    import polars as pl
    import pyarrow as pa

    from carrot.arrays import Mask
    from carrot.load.id_ranges import IdRangeSet
    from carrot.load.table_data import OutputTable

type BatchIterator = Iterator[pa.RecordBatch]
type OutputTables = Sequence[OutputTable]
# Returns whether each source person id is erased.
type MatchErasedIds = Callable[[pa.Array], Mask]


@dataclass
class Publication:
    """A publication is everything that one build gives to a target."""

    tables: OutputTables
    reports: OutputTables
    # See `TargetReader.recovery_metadata`.
    recovery_metadata: dict[str, Any]
    # The vocabulary, which only a database loads. The row counts of these chunks are unknown.
    reference_tables: OutputTables = ()


class Target(ABC):
    """A target is where one output's tables are published. Constructing it opens no connection and writes nothing.

    Unless a method says otherwise, the caller holds `lock_and_recover_output` while it reads or changes the output.
    """

    # For messages, so it holds no secret.
    display_name: str
    # The same for every config that names this output.
    identity: str
    # The local directory that receives the reports. A remote target needs one too.
    directory: Path

    @abstractmethod
    def lock_and_recover_output(self) -> AbstractContextManager[object]:
        """Exclude other runs from the output, and complete any change that a killed run left."""

    @abstractmethod
    def is_new(self) -> bool:
        """Return whether no run has used the output, as far as local files show. This needs no lock."""

    @abstractmethod
    def get_version_token(self) -> str:
        """Return a token that changes when anything modifies what carrot published."""

    @abstractmethod
    def create_reader(self) -> TargetReader:
        """Return a reader of the output's present content."""

    @abstractmethod
    def publish_output(self, publication: Publication, context: Context) -> list[str]:
        """Add the missing chunks and delete the obsolete ones. Return any warnings."""

    @abstractmethod
    def create_tables(self, table_names: Collection[str]) -> list[str]:
        """Create the missing tables among `table_names`, or among all if it is empty. Return the names created."""

    @abstractmethod
    def delete_rows(self, table_names: Collection[str]) -> int:
        """Delete carrot's rows from the tables that `TableSpec.should_clean` selects. Return their count."""

    @abstractmethod
    def read_erasure_list(self) -> bytes | None:
        """Return what `write_erasure_list` stored, or None."""

    @abstractmethod
    def write_erasure_list(self, content: bytes) -> None:
        """Store `content` durably, where only those who may read the person ids can read it."""

    @abstractmethod
    def purge_erased_data(self, match_erased_ids: MatchErasedIds, current_tables: Collection[str]) -> None:
        """Remove the data of erased people that remains after publishing `current_tables`."""

    @abstractmethod
    def list_unerasable_copies(self) -> list[str]:
        """Describe, for users, what may still hold an erased person's data after `purge_erased_data`."""

    def get_local_paths(self) -> list[Path]:
        """Return all paths that the target writes on this machine. This needs no lock."""
        return [self.directory]

    def locate_table(self, database_identity: str, spec: TableSpec) -> tuple[str, str] | None:
        """Return the table's schema and name if it is in the database `database_identity`. This needs no lock."""
        return None

    def stage_tables(self, tables: OutputTables, context: Context) -> AbstractContextManager[object]:
        """Allow the target to start writing `tables`. A call of `publish_output` within the block must include them."""
        return nullcontext()

    def find_conflicts(self, table_names: Collection[str]) -> list[str]:
        """Return an error for what would prevent publishing `table_names`. This needs no lock and no connection."""
        return []

    def has_lost_rows(self, recovery_metadata: dict[str, Any]) -> bool:
        """Check cheaply, with no lock, whether a database was emptied or restored since `recovery_metadata`."""
        return False


class TargetReader(ABC):
    """A reader gives the present content of a target, for recovery, table commands and quality checks."""

    display_name: str
    # A summary of the catalog, stored with the output so that a build can recover from a lost state directory.
    recovery_metadata: dict[str, Any]

    @property
    def has_manifest(self) -> bool:
        """Whether the target can distinguish carrot's rows from external ones."""
        return bool(self.recovery_metadata)

    @abstractmethod
    def list_tables(self) -> set[str]:
        """Return the names of the tables that carrot has published."""

    @abstractmethod
    def count_rows(self, table_name: str) -> int:
        """Count those of carrot's rows that are still in the table."""

    @abstractmethod
    def is_altered(self, table_name: str) -> bool:
        """Return whether something else has changed carrot's rows since they were published."""

    @abstractmethod
    def read_rows(self, table_name: str, source_labels: Collection[str] | None = None) -> pl.LazyFrame:
        """Return carrot's rows as text, from the chunks that have one of `source_labels` if that is given.

        Raises:
            CarrotError: The rows are missing or were edited. See `create_recovery_error`.
        """

    @abstractmethod
    def get_view(self, spec: TableSpec) -> TableView | None:
        """Return the whole table, including external rows, or None if it is missing."""

    def has_table(self, table_name: str) -> bool:
        """Return whether carrot has published the table."""
        return table_name in self.list_tables()

    def accepts_table(self, table_name: str) -> bool:
        """Return False for a table that carrot does not load into this target."""
        return True

    def get_external_ids(self, table_name: str) -> IdRangeSet:
        """Return the keys of the rows that other loaders wrote, which carrot must not reuse or delete."""
        from carrot.load.id_ranges import IdRangeSet

        return IdRangeSet()

    def has_external_rows(self, table_name: str) -> bool:
        """Return whether another loader has written rows to the table."""
        return bool(self.get_external_ids(table_name))

    def read_unrecorded_rows(self, table_name: str) -> pl.DataFrame | None:
        """Return the rows of a private table that are not in carrot's manifest, as text, or None."""
        return None

    def create_recovery_error(self, name: str) -> CarrotError:
        """Return the error for a table or file `name` that recovery needs and cannot read."""
        return CarrotError(
            f"The state directory is lost, and {name} in {self.display_name} is missing or was edited, so its rows "
            "cannot be recovered. Restore either one. To rebuild from the remaining source files, with new person "
            "ids, use another output."
        )


@dataclass(frozen=True)
class ScanTask:
    """A scan task reads a subset of a table's rows, and may run in parallel with the table's other tasks."""

    # Roughly proportional to the time that it takes.
    estimated_cost: int
    read_batches: Callable[[Sequence[ColumnSpec]], BatchIterator]


@dataclass(frozen=True)
class TableView:
    """A view shows a table as a user's query would, including the rows that other loaders wrote."""

    column_names: Collection[str]
    scan_tasks: list[ScanTask]
