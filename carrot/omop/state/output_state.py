"""The directory in which one output's catalog and store lie. This module imports no data library.

<state directory>/outputs/<digest of the output's identity>/
    catalogue.json    the catalog
    store/            the files that it names
    owner.json        the config and the output that last used this state
    published         exists once tables have been published from it
"""

import shutil
from pathlib import Path
from typing import Annotated

from pydantic import Field

from carrot.engine.ledger import Ledger
from carrot.engine.stored_models import VersionedModel, stored_as
from carrot.files import compute_digest, get_stat_signature, move_paths, write_atomically
from carrot.omop.state.catalog import OutputCatalog
from carrot.omop.state.catalog_codec import parse_catalog, serialize_next_revision

OUTPUTS_DIRECTORY = "outputs"
CATALOG_FILE = "catalogue.json"


class StateOwner(VersionedModel):
    """The config and the output that last used a state."""

    # Empty for `run map`.
    config_name: Annotated[str, stored_as("config")]
    output_name: Annotated[str, stored_as("output")]
    # The outputs that used the state before, which may still hold its records.
    former_outputs: Annotated[list[str], stored_as("former_outputs")] = Field(default_factory=list)


class OutputState:
    """The state of one output, which need not exist yet."""

    def __init__(self, ledger: Ledger, directory: Path) -> None:
        self._ledger, self.directory = ledger, directory
        self._catalog_path = directory / CATALOG_FILE
        self._owner_path = directory / "owner.json"
        self._published_marker = directory / "published"
        self._stored_content = b""

    @staticmethod
    def from_identity(ledger: Ledger, identity: str) -> OutputState:
        """Return the state of the output whose `Target.identity` is `identity`."""
        return OutputState(ledger, ledger.directory / OUTPUTS_DIRECTORY / compute_digest(identity)[:16])

    @property
    def state_directory(self) -> Path:
        """The project's state directory, which holds the states of all outputs."""
        return self._ledger.directory.resolve()

    def create_store_directory(self) -> Path:
        """Create the store's directory if it is missing, and return its path."""
        return self._ledger.create_subdirectory(self.directory / "store")

    def exists(self) -> bool:
        """Return whether a catalog has been committed."""
        return self._catalog_path.exists()

    def get_stat_signature(self) -> str:
        """Return a token that changes with the catalog, and with the list of files in the store."""
        return get_stat_signature(self._catalog_path) + get_stat_signature(self.directory / "store")

    def load_catalog(self) -> OutputCatalog:
        """Return the committed catalog, or an empty catalog of a new generation."""
        if not self.exists():
            return OutputCatalog()
        self._stored_content = self._catalog_path.read_bytes()
        return parse_catalog(self._stored_content, self._catalog_path)

    def load_catalog_with_digests(self) -> OutputCatalog:
        """Load the catalog, and record the input digest of each file's counts, so that later changes are detected."""
        catalog = self.load_catalog()
        for _, source in catalog.iter_sources():
            if source.counts:
                source.counts.input_digest = source.compute_counts_digest()
        return catalog

    def commit_catalog(self, catalog: OutputCatalog) -> None:
        """Write `catalog` atomically as the next revision, unless it is unchanged. Stale counts are dropped.

        The caller must have synced the files that `catalog` names.
        """
        for _, source in catalog.iter_sources():
            if not source.has_valid_counts():
                source.counts = None
        if content := serialize_next_revision(catalog, self._stored_content):
            write_atomically(self._catalog_path, content)
            self._stored_content = content

    def delete_catalog(self) -> None:
        """Delete the catalog, after which the state no longer `exists`."""
        self._catalog_path.unlink(missing_ok=True)

    def delete_scratch_directory(self) -> None:
        """Delete the temporary files of the output's target, whose directory has the same name as this one."""
        shutil.rmtree(self._ledger.directory / "scratch" / self.directory.name, ignore_errors=True)

    def was_published(self) -> bool:
        """Return whether tables have been published. Until then, no user has seen the ids, and they may change."""
        return self._published_marker.exists()

    def mark_published(self) -> None:
        """Record that tables have been published."""
        if not self.was_published():
            write_atomically(self._published_marker, b"")

    def load_owner(self) -> StateOwner | None:
        """Return the recorded owner, if there is one."""
        if not self._owner_path.exists():
            return None
        return StateOwner.deserialize(self._owner_path.read_bytes(), str(self._owner_path))

    def record_owner(self, config_name: str, output_name: str) -> None:
        """Record the current owner. Any previous output joins `former_outputs`."""
        previous = self.load_owner()
        previous_outputs = dict.fromkeys([*previous.former_outputs, previous.output_name] if previous else [])
        former_outputs = [name for name in previous_outputs if name != output_name]
        owner = StateOwner(config_name=config_name, output_name=output_name, former_outputs=former_outputs)
        if owner != previous:
            self._ledger.create_subdirectory(self.directory)
            write_atomically(self._owner_path, owner.serialize())

    def move_from(self, former: OutputState, is_same_output: bool) -> None:
        """Atomically move the state `former` to this directory, which must have no catalog.

        Args:
            is_same_output: Whether the output was only renamed, and so holds what `former` published.
        """
        if not is_same_output:
            former._published_marker.unlink(missing_ok=True)
        if self.directory.exists():
            shutil.rmtree(self.directory)
        move_paths({former.directory: self.directory})

    def find_other_project_state(self, recorded_directory: str) -> Path | None:
        """Return another project's state directory, if it has a catalog in `recorded_directory`."""
        state_directory = get_state_directory(recorded_directory)
        if state_directory.resolve() == self.state_directory:
            return None
        try:
            Path(recorded_directory, CATALOG_FILE).stat()
        except FileNotFoundError, NotADirectoryError:
            return None
        except PermissionError:
            # Another user's state directory is private, so this error shows that it exists.
            pass
        return state_directory


def get_state_directory(output_state_directory: str) -> Path:
    """Return the project's state directory that contains `output_state_directory`."""
    return Path(output_state_directory).parent.parent


def list_output_states(ledger: Ledger) -> list[OutputState]:
    """Return every state in the state directory, including those of other configs."""
    catalog_paths = sorted(ledger.directory.glob(f"{OUTPUTS_DIRECTORY}/*/{CATALOG_FILE}"))
    return [OutputState(ledger, path.parent) for path in catalog_paths]
