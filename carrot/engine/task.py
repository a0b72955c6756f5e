"""Defines `Task`, the base class of all work, and how a task's parameters enter its fingerprint."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence, Set
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Protocol

from pydantic import BaseModel, ConfigDict

from carrot.engine.context import Context, Outcome, Resource, current_context
from carrot.engine.quarantine import Quarantine
from carrot.files import compute_digest, get_stat_signature

_DOWNLOAD_FIELDS = "sha256 headers timeout"
_READER_FIELDS = "encoding date_order decimal_mark sheet na_values"
_CENSUS_FIELDS = "base_url api_key timeout"
# By `fingerprint_id`, the fields that carrot 0.4.0 put in each stored fingerprint, in order.
# This is a stored format: never add to it.
FIELDS_OF_RELEASE_0_4 = {
    "CensusCatalog": _CENSUS_FIELDS,
    "CensusShapes": f"{_DOWNLOAD_FIELDS} base_url destination_file_path geography year collection",
    "CensusVariables": f"{_CENSUS_FIELDS} identifier",
    "Check": "not_null unique in_set range length pattern row_count columns table severity",
    "Command": "env_vars working_dir inputs outputs",
    "Download": f"{_DOWNLOAD_FIELDS} source_url destination_file_path",
    "FileToTable": f"{_READER_FIELDS} columns header_row separator source_file_uri destination_table_id",
    "Gridmet": f"{_DOWNLOAD_FIELDS} base_url destination_file_path band year",
    "ModelTask": f"{_READER_FIELDS} domain inputs zip_table write_mode",
}

# A file or a directory, or the label of a table.
type DataReference = Path | str


@dataclass(frozen=True)
class TaskIO:
    """What a task reads and writes, as far as its parameters tell. Dependencies are inferred from it."""

    # A path here may be a glob.
    inputs: Sequence[DataReference] = ()
    creates: Sequence[DataReference] = ()
    # What the task changes without creating it.
    modifies: Sequence[DataReference] = ()
    drops: Sequence[DataReference] = ()
    # SQL functions, which have no version token.
    called_functions: Sequence[DataReference] = ()
    # The outputs that depend on the inputs alone, so that recreating them loses nothing.
    derived_outputs: Sequence[DataReference] = ()
    # Whether the existing rows of the tables in `modifies` stay unchanged.
    is_append_only: bool = False
    # The key of the task's warehouse in `Context.resources`.
    resource_kind: str = ""
    # The tables in which several assets each maintain their own rows, in any order.
    shared_tables: Sequence[DataReference] = ()

    def intersect(self, other: TaskIO) -> TaskIO:
        """Return a copy with only the references that `other` has too."""
        common_references: dict[str, Any] = {
            name: [reference for reference in references if reference in getattr(other, name)]
            for name, references in vars(self).items()
            if isinstance(references, list | tuple)
        }
        return replace(self, **common_references)


def is_custom_task(task_class: type[BaseTask]) -> bool:
    """Return whether `task_class` is defined outside carrot."""
    return not task_class.__module__.startswith("carrot.")


class BaseTask(BaseModel):
    """The engine's internal interface to a task. Built-in tasks override parts of it, and custom tasks need not."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)
    # Identifies the task's code in stored fingerprints, so a new value rebuilds all its assets. Each built-in task
    # sets a literal that never changes: its class name in carrot 0.5.0, or the digest of its source file in that
    # release. A custom task gets its class name.
    fingerprint_id: ClassVar[str] = "Task"
    # False if only the content of the inputs matters, so that a parent's new run does not make the task stale.
    is_invalidated_by_parents: ClassVar[bool] = True

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        super().__pydantic_init_subclass__(**kwargs)
        if is_custom_task(cls):
            cls.fingerprint_id = cls.__name__

    @abstractmethod
    def reads(self, context: Context) -> Iterable[Path] | None: ...

    @abstractmethod
    def writes(self) -> Iterable[Path]: ...

    def get_parameters(self, context: Context) -> object:
        """Return the parameters as JSON values. Any change to them makes the asset stale."""
        return self.model_dump(mode="json") if is_custom_task(type(self)) else serialize_parameters(self)

    def get_reader_version(self) -> int | None:
        """Return the version of the file reader, if a new version should make the task run again."""
        return None

    def validate_config(self, context: Context) -> None:
        """Raise `ConfigError` if the task cannot run. This is called before any task changes anything."""

    def inspect_inputs(self, context: Context, stale_paths: Collection[Path]) -> Outcome:
        """Check the inputs quickly for `validate`, except `stale_paths`, which a run would first rebuild.

        This must change nothing. It is called even if `validate_config` has raised.
        """
        return Outcome()

    def get_input_tables(self, context: Context) -> Mapping[str, Callable[[], str] | None]:
        """Map each input table's label to a function that returns its version token, or to None if it has none."""
        return {}

    def get_definition_files(self) -> Iterable[Path]:
        """Return the files that `get_io` depends on, such as an SQL script."""
        return ()

    def get_io(self, context: Context) -> TaskIO:
        """Return what the task reads and writes."""
        inputs = list(self.get_watched_paths()) or self.reads(context) or ()
        return TaskIO(list(map(Path, inputs)), list(map(Path, self.writes())))

    def can_append(self, context: Context) -> bool:
        """Return whether a run might keep what other partitions wrote to the same output."""
        return is_custom_task(type(self))

    def can_open_database(self, file: Path | None) -> bool:
        """Return whether the task might open the database in `file` itself. None stands for a database server."""
        return True

    def get_watched_paths(self) -> Iterable[Path]:
        """Return the files and directories in which a change could alter the task's inputs."""
        return ()

    def get_output_signature(self, context: Context) -> str:
        """Return a value that changes when something else modifies the task's output."""
        return compute_digest([get_stat_signature(path) for path in self.writes()])

    def get_result_version(self, context: Context) -> str:
        """Return a digest of the output after a run, or "" if each run counts as a new result."""
        paths = list(map(Path, self.writes()))
        if paths and all(map(Path.is_file, paths)):
            return compute_digest([context.ledger.get_file_digest(path) for path in paths])
        return ""

    def has_external_changes(self, context: Context) -> bool:
        """Check quickly for a change that sends no file event, as in a database. The watcher polls this."""
        return False

    def lock_output(self, context: Context) -> AbstractContextManager[object]:
        """Return the lock that excludes other processes from the output until the run is recorded."""
        return nullcontext()

    def apply_acceptance(self, context: Context, quarantine: Quarantine) -> None:
        """React to the user's acceptance of `quarantine`. This is called under the lock, before any asset is built."""

    def describe_pending_work(self, context: Context) -> list[str]:
        """Return a line for each piece of work that a run would do, for `plan`."""
        return []

    def get_status_notes(self, context: Context) -> list[str]:
        """Return the lines that `status` prints about the output."""
        return []

    def preload_modules(self) -> None:
        """Import what a run needs, so that the watcher handles its first change as fast as later ones."""


class Task(BaseTask):
    """A type of work. Its pydantic fields are its parameters. This is the public API, described in docs/tasks.md."""

    # Whether no other task may run at the same time, because this one uses the whole machine.
    runs_alone: ClassVar[bool] = False

    @property
    def _context(self) -> Context:
        """The context of the current run, for a `run` that takes no argument."""
        return current_context.get()

    @property
    def _resources(self) -> Mapping[str, Resource]:
        """The warehouses, by `resource_kind`."""
        return self._context.resources

    def reads(self, context: Context) -> Iterable[Path] | None:
        """Return the files whose content determines the result. With None, the task runs every time."""
        return None

    def writes(self) -> Iterable[Path]:
        """Return the files and directories that the task writes."""
        return ()

    def run(self, context: Context) -> Outcome | dict[str, Any] | None:
        """Do the work. A returned dict is the run's metadata. An override may omit `context`."""
        raise NotImplementedError


class ParameterModel(Protocol):
    """A task or a config model."""

    fingerprint_id: ClassVar[str]

    def model_dump(self, *, mode: str, exclude: set[str], exclude_defaults: bool = False) -> dict[str, Any]: ...


def serialize_parameters(model: ParameterModel, exclude: Set[str] = frozenset()) -> dict[str, Any]:
    """Return the fields of `model` as JSON values, for a fingerprint.

    A field that is newer than carrot 0.4.0 is omitted while it has its default, so adding one rebuilds nothing.
    """
    values = model.model_dump(mode="json", exclude=set(exclude))
    released_names = FIELDS_OF_RELEASE_0_4.get(model.fingerprint_id, "").split()
    non_default_names = model.model_dump(mode="json", exclude=set(exclude), exclude_defaults=True)
    return {name: values[name] for name in (*released_names, *non_default_names) if name in values}
