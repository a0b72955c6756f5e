"""The keyed hashes of erased person ids, and the files that store them. This module imports no data library.

A config, each of its output states and each of its targets has a copy of the list. Copies only grow, so they are
reconciled by their union.
"""

from pathlib import Path
from typing import Annotated

from pydantic import Field

from carrot.engine.context import Context
from carrot.engine.stored_models import VersionedModel, stored_as
from carrot.files import compute_digest, write_private_file

ERASURES_DIRECTORY = "erasures"


class ErasureList(VersionedModel):
    """Sorted hashes by their secret key, all in hexadecimal. `erasure_matcher` computes them."""

    hashes_by_key: Annotated[dict[str, list[str]], stored_as("hashes")] = Field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.hashes_by_key)

    def __or__(self, other: ErasureList) -> ErasureList:
        left, right = self.hashes_by_key, other.hashes_by_key
        merged = {key: sorted({*left.get(key, ()), *right.get(key, ())}) for key in left | right}
        return ErasureList(hashes_by_key=dict(sorted(merged.items())))

    @property
    def digest(self) -> str:
        return compute_digest(self.hashes_by_key) if self else ""


class ErasureFile:
    """One copy of the list, with a marker file that records which version of it has been applied."""

    def __init__(self, directory: Path, name: str = "erased") -> None:
        self.path = directory / f"{name}.json"
        self._marker_path = directory / f"{name}.done"

    @staticmethod
    def from_context(context: Context) -> ErasureFile:
        """Return the copy that belongs to the running config."""
        name = compute_digest(context.config_name)[:16]
        return ErasureFile(context.ledger.directory / ERASURES_DIRECTORY, name)

    def load_list(self) -> ErasureList:
        """Return the stored list, which is empty if the file is missing."""
        if not self.path.exists():
            return ErasureList()
        return ErasureList.deserialize(self.path.read_bytes(), str(self.path))

    def merge_list(self, erasures: ErasureList, context: Context) -> ErasureList:
        """Add `erasures` to this copy, and return the union."""
        if not erasures:
            return self.load_list()
        with context.ledger.acquire_lock(str(self.path), "the list of erased people"):
            stored = self.load_list()
            if (merged := stored | erasures) != stored:
                context.ledger.create_subdirectory(self.path.parent)
                write_private_file(self.path, merged.serialize())
        return merged

    def is_applied(self, erasures: ErasureList, location: str = "") -> bool:
        """Return whether `erasures` has been applied in full to `location`."""
        marker = self._marker_path.read_text() if erasures and self._marker_path.exists() else ""
        return not erasures or marker == compute_digest(erasures.digest, location)

    def mark_applied(self, erasures: ErasureList, location: str = "") -> None:
        """Record that `erasures` has been applied in full to `location`."""
        write_private_file(self._marker_path, compute_digest(erasures.digest, location).encode())

    def mark_pending(self) -> None:
        """Record that the list must be applied again."""
        self._marker_path.unlink(missing_ok=True)
