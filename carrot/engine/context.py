"""What a task receives and returns: its `Context`, the shared `Resource` objects, and the run's `Outcome`."""

import json
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import SkipValidation

from carrot.engine.cancellation import raise_if_cancelled
from carrot.engine.ledger import Ledger
from carrot.engine.stored_models import FORBID_UNKNOWN_KEYS, stored_as, to_stored_fields

if TYPE_CHECKING:
    from carrot.engine.cluster import Cluster

type ProgressCallback = Callable[[float], None]


class ProgressReporter:
    """Receives the progress of long-running work. This base class displays nothing."""

    @contextmanager
    def track_progress(self, title: str, total: float) -> Iterator[ProgressCallback]:
        """Yield a callback that advances the progress of `title` towards `total`."""
        yield lambda amount: None


@FORBID_UNKNOWN_KEYS
@dataclass
class Outcome:
    """The report of one run. With `failures` the asset stays stale, but what the run published is kept.

    The fields are not validated, because a custom task may put any value in them.
    """

    metadata: Annotated[dict[str, Any], stored_as("metadata"), SkipValidation] = field(default_factory=dict)
    tables: Annotated[list[list[list[str | int]]], stored_as("tables"), SkipValidation] = field(default_factory=list)
    warnings: Annotated[list[str], stored_as("warnings"), SkipValidation] = field(default_factory=list)
    failures: Annotated[list[str], stored_as("failures"), SkipValidation] = field(default_factory=list)

    def serialize_fields(self) -> dict[str, Any]:
        """Return the fields by their stored keys. A value that JSON cannot hold becomes text."""
        values = [getattr(self, outcome_field.name) for outcome_field in fields(self)]
        return to_stored_fields(Outcome(*json.loads(json.dumps(values, default=str))))


class FailureCache:
    """Remembers failures, so that the watcher does not repeat failed work until its inputs change."""

    def __init__(self) -> None:
        self._failures: dict[str, tuple[str, str]] = {}

    def get_message(self, work_id: str, cache_key: str) -> str | None:
        """Return the message with which `work_id` failed for this `cache_key`, if it did."""
        stored_key, message = self._failures.get(work_id, ("", None))
        return message if stored_key == cache_key else None

    def set_message(self, work_id: str, cache_key: str, message: str | None) -> None:
        """Record a failure of `work_id`, or forget it if `message` is None."""
        if message:
            self._failures[work_id] = (cache_key, message)
        else:
            self._failures.pop(work_id, None)


@dataclass
class Context:
    """The settings and services of a build. Each step gets its own copy."""

    ledger: Ledger
    progress: ProgressReporter = field(default_factory=ProgressReporter)
    clean: bool = False
    # Resolved paths that carrot writes, which are never discovered as inputs.
    managed_paths: frozenset[Path] = frozenset()
    upstream_outcomes: Mapping[str, Outcome] = field(default_factory=dict)
    # Whether a file is still being written. Only the watcher can tell, and it then builds again later.
    is_being_written: Callable[[Path], bool] = lambda path: False
    failure_cache: FailureCache = field(default_factory=FailureCache)
    # By `resource_kind`.
    resources: Mapping[str, Resource] = field(default_factory=dict)
    cluster: Cluster | None = None
    # As in `Project`.
    config_path: Path | None = None
    accepts_all: bool = False
    # The asset that is being built, and its partition if it has any.
    asset_key: str = ""
    partition_key: str | None = None
    # Whether each partition is to replace only its own rows of the asset's table.
    merges_partitions: bool = False
    # Whether it runs only for a new reader version. It then keeps an output whose rows are equal.
    is_reload: bool = False

    @property
    def config_name(self) -> str:
        """The config's path within the project, or "" if there is no config."""
        return self.ledger.get_relative_path(self.config_path) if self.config_path else ""

    @property
    def log(self) -> logging.Logger:
        return logging.getLogger(f"carrot.asset.{self.asset_key}")

    @property
    def private_log_path(self) -> Path:
        """The log for the output of the asset's programs and libraries, which may identify people.

        Reading this property creates the log's private directory.
        """
        name = "".join(
            character if character.isalnum() or character in "-." else "_" for character in self.asset_key[:60]
        )
        return self.ledger.create_subdirectory(self.ledger.directory / "logs") / f"{name}.log"

    @contextmanager
    def track_progress(self, title: str, total: float) -> Iterator[ProgressCallback]:
        """Yield a progress callback, which also raises `Cancelled` if the run is cancelled."""
        with self.progress.track_progress(title, total) as report_progress:

            def advance_progress(amount: float) -> None:
                raise_if_cancelled()
                report_progress(amount)

            yield advance_progress


current_context = ContextVar[Context]("current_context")


class Resource(ABC):
    """A service that several assets share during a build, such as a warehouse."""

    # The database file, which admits one connection at a time. It is None for a server.
    database_path: Path | None = None

    @abstractmethod
    def get_connection(self) -> AbstractContextManager[Any]:
        """Open a connection of the database's own library, for a custom task."""

    @abstractmethod
    def release_connections(self) -> None:
        """Close the connections, because something else may be about to use the resource, or just has."""

    @abstractmethod
    def interrupt(self) -> None:
        """Cancel the current operation. This is called from another thread."""

    @abstractmethod
    def save_cache(self, ledger: Ledger) -> None:
        """Save, after `release_connections`, what lets the next build skip inspecting the resource."""

    @abstractmethod
    def poll_external_changes(self, ledger: Ledger) -> bool:
        """Check quickly whether something else has changed the resource. The watcher polls this."""
