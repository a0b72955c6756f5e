"""The public classes through which a step reads its dependencies: `Snapshot` and `Dataset`."""

from pathlib import Path
from typing import Any

import pandas as pd

from carrot.errors import CarrotError
from carrot.files import replace_atomically
from carrot.transform.datasets.dvc import DvcFile
from carrot.transform.datasets.metadata import Metadata
from carrot.transform.datasets.step_process import add_step_warning, current_step
from carrot.transform.datasets.storage import DatasetDirectory
from carrot.transform.datasets.table import Table, read_data_frame
from carrot.transform.datasets.uris import StepUri

# The metadata of everything that the step has loaded, which its output inherits. Each step has its own process.
loaded_dataset_metadata: list[Metadata] = []
loaded_column_metadata: dict[str, list[Metadata]] = {}


class Snapshot:
    """A snapshot is a source file that is pinned by its checksum.

    While carrot runs the snapshot's own script, `path` is a temporary file, which `SnapshotTask` then verifies and
    pins. In a script that the user runs directly, `download_from_source` and `dvc_add` do that.

    Args:
        name: `NAMESPACE/VERSION/NAME.EXT`, or the snapshot's URI.
    """

    def __init__(self, name: str | StepUri) -> None:
        self.uri = name if isinstance(name, StepUri) else StepUri.parse(f"snapshot://{name.rpartition('://')[2]}")
        step = current_step.get()
        self._is_being_built = bool(step and StepUri.parse(step.uri).catalog_path == self.uri.catalog_path)
        self.path = Path(step.staging_path) if step and self._is_being_built else self.uri.output_path.absolute()
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.metadata = DvcFile(self.uri).metadata

    def download_from_source(self) -> None:
        """Download the `url_download` of the .dvc file to `path`."""
        from carrot.transform.datasets.download import download_snapshot

        with replace_atomically(self.path) as file:
            download_snapshot(self.uri, file)
            if not self._is_being_built and self.path.exists():
                DvcFile(self.uri).verify_checksum(Path(file.name))

    def dvc_add(self, upload: bool = False) -> None:
        """Pin the checksum of `path`, or verify it if it is pinned. `upload` is ignored: nothing is uploaded."""
        if not self._is_being_built:
            dvc_file = DvcFile(self.uri)
            dvc_file.verify_checksum(self.path)
            dvc_file.pin_checksum(self.path)

    def read(self, **options: Any) -> pd.DataFrame:
        """Parse the file as a table. `options` are the reader options of the task `file_to_table`."""
        frame, warnings = read_data_frame(self.path, options)
        for warning in warnings:
            add_step_warning(warning)
        return frame


class Dataset:
    """A dataset is the output of a step: a directory of tables and their metadata."""

    def __init__(self, path: Path | str) -> None:
        self.path, self._directory = Path(path), DatasetDirectory(Path(path))
        self.metadata, self.table_names = self._directory.read_index(), self._directory.table_names

    def __getitem__(self, name: str) -> Table:
        """Return the table `name`, with its primary key as its index."""
        return self.read(name, reset_index=False)

    def read(self, name: str | None = None, reset_index: bool = True) -> Table:
        """Return the table `name`, or the only table. With `reset_index`, its primary key is among its columns."""
        if not name and len(self.table_names) != 1:
            raise CarrotError(f"{self.path} has the tables {', '.join(self.table_names)}. Pass one as `name`.")
        name = name or self.table_names[0]
        primary_key = self._directory.read_table_metadata(name).get("primary_key")
        for column, metadata in self._directory.read_column_metadata(name).items():
            loaded_column_metadata.setdefault(column, []).append(metadata)
        table = Table(self._directory.read_table(name).to_pandas(), short_name=name)
        return Table(table.set_index(primary_key), short_name=name) if primary_key and not reset_index else table
