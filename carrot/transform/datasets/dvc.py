"""Reads and updates a snapshot's .dvc file, which has its metadata under `meta` and its checksum under `outs`."""

import hashlib
import re
from pathlib import Path

from carrot.errors import CarrotError
from carrot.files import write_atomically
from carrot.transform.datasets.metadata import (
    Metadata,
    convert_source_to_origin,
    drop_empty_values,
    normalize_origins,
    read_metadata_yaml,
    require_mapping,
)
from carrot.transform.datasets.uris import StepUri


class DvcFile:
    """A .dvc file describes one snapshot and pins its content. `md5` is empty until the snapshot is pinned."""

    def __init__(self, uri: StepUri) -> None:
        self._uri, self.path = uri, uri.dvc_path
        document = read_metadata_yaml(self.path)
        self._meta = require_mapping(document.get("meta"), self.path, "`meta`")
        outputs = document.get("outs") or [{}]
        output = require_mapping(outputs[0] if isinstance(outputs, list) else outputs, self.path, "each item of `outs`")
        self.md5 = str(output.get("md5", "")).lower()

    @property
    def metadata(self) -> Metadata:
        """The snapshot's metadata, in the same form as a dataset's.

        The file may have an `origin`, or one of OWID's two legacy forms: a `source`, or its keys directly in `meta`.
        """
        meta = self._meta
        origin, source = (require_mapping(meta.get(key), self.path, f"`{key}`") for key in ("origin", "source"))
        origin = origin or convert_source_to_origin({"title": meta.get("name")} | (source or meta))
        legacy_license = drop_empty_values({"name": meta.get("license_name"), "url": meta.get("license_url")})
        declared_license = origin.get("license") or meta.get("license") or legacy_license
        if isinstance(declared_license, str):
            declared_license = {"name": declared_license}
        license_info = require_mapping(declared_license, self.path, "`license`")
        metadata = {"title": origin.get("title"), "description": meta.get("description") or origin.get("description")}
        if str(meta.get("is_public")).lower() in ("false", "no"):
            metadata["is_public"] = False
        metadata["origins"] = [drop_empty_values(origin | {"license": license_info})] if origin else []
        metadata["licenses"] = [license_info] if license_info else []
        return normalize_origins(metadata, self.path)

    @property
    def download_url(self) -> str:
        """The origin's `url_download`, or an empty string."""
        return str(self.metadata.get("origins", [{}])[0].get("url_download", "")).strip()

    def matches_checksum(self, data_path: Path) -> bool:
        """Return whether `data_path` exists and has the pinned MD5."""
        return data_path.is_file() and _compute_md5(data_path) == self.md5

    def verify_checksum(self, data_path: Path) -> None:
        """Raise `CarrotError` if an MD5 is pinned and that of `data_path` differs."""
        if self.md5 and (actual_md5 := _compute_md5(data_path)) != self.md5:
            raise CarrotError(
                f"the source of {self._uri} has changed: its MD5 is {actual_md5}, but {self.path} pins {self.md5}. "
                "Add a new version of the snapshot, or remove `outs` from that file to accept the change."
            )

    def pin_checksum(self, data_path: Path) -> None:
        """Write the MD5 of `data_path` under `outs`, unless one is pinned."""
        if self.md5:
            return
        self.md5, size = _compute_md5(data_path), data_path.stat().st_size
        # Editing the text, and not the parsed YAML, preserves the user's comments and formatting.
        text = re.sub(r"(?m)^outs:.*\n?(?:[ -].*\n?)*", "", self.path.read_text("utf-8-sig")).rstrip("\n")
        text += f'\nouts:\n  - md5: "{self.md5}"\n    size: {size}\n    path: {self._uri.output_path.name}\n'
        write_atomically(self.path, text.encode())


def _compute_md5(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
