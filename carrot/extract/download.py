"""The task `url_file_download`, and the base class of other tasks that download one file.

`carrot.extract.http` is imported lazily, because a run with nothing to do must not load requests.
"""

import hashlib
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, BinaryIO

from pydantic import Field, field_validator

from carrot.config.base import UserPath
from carrot.engine.context import Context
from carrot.engine.ledger import Ledger
from carrot.engine.managed_files import RecordedFile
from carrot.engine.task import Task
from carrot.errors import CarrotError
from carrot.extract.urls import WebUrl, redact_url
from carrot.files import compute_digest

if TYPE_CHECKING:
    from requests import Response

# For each response header, the request header that makes the next download conditional on it.
CONDITIONAL_HEADERS = {"ETag": "If-None-Match", "Last-Modified": "If-Modified-Since"}
HTML_START = re.compile(rb"(?i)\s*<(!doctype html|html)")
DATA_SUFFIXES = (".csv", ".tsv", ".json", ".geojson", ".parquet", ".xlsx", ".nc", ".zip", ".gz")


class BaseDownloadTask(Task):
    """Keeps the file at `path` up to date with `url`. Subclasses define both properties."""

    is_invalidated_by_parents = False

    sha256: str | None = None
    headers: dict[str, str] = Field(default_factory=dict)
    timeout: Annotated[float, Field(gt=0, le=86_400)] = 60

    @field_validator("sha256")
    @classmethod
    def _validate_sha256(cls, text: str) -> str:
        if not re.fullmatch(r"[0-9a-fA-F]{64}", text):
            raise ValueError("must be 64 hexadecimal digits")
        return text.lower()

    @property
    def url(self) -> str:
        raise NotImplementedError

    @property
    def path(self) -> Path:
        raise NotImplementedError

    def reads(self, context: Context) -> Iterable[Path] | None:
        # `sha256` pins the content, so the server need not be asked at each run.
        return () if self.sha256 else None

    def writes(self) -> Iterable[Path]:
        return [self.path]

    def can_open_database(self, file: Path | None) -> bool:
        return file is not None and file.resolve() == self.path.resolve()

    def run(self, context: Context) -> dict[str, Any]:
        path = self.path
        was_downloaded = (context.clean or not self._has_pinned_content()) and self._download_if_modified(context)
        return {"file_size": path.stat().st_size, "destination": str(path), "downloaded": was_downloaded}

    def _has_pinned_content(self) -> bool:
        if not (self.sha256 and self.path.is_file()):
            return False
        with self.path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest() == self.sha256

    def _compute_cache_key(self, ledger: Ledger) -> str:
        """Return the digest of all that the stored conditional headers are valid for."""
        return compute_digest(self.url, self.sha256, self.path.is_file() and ledger.get_file_digest(self.path))

    def _download_if_modified(self, context: Context) -> bool:
        """Download the file, or return False if the server reports that it is not modified."""
        from carrot.extract.http import open_url

        path, ledger, redacted_url = self.path, context.ledger, redact_url(self.url)
        state_key = f"download {ledger.get_relative_path(path)}"
        stored_cache_key, conditions = json.loads(ledger.load_state(state_key) or '["", {}]')
        if stored_cache_key != self._compute_cache_key(ledger) or context.clean:
            conditions = {}
        with open_url(self.url, {"Accept-Encoding": "identity", **conditions}, self.headers, self.timeout) as response:
            status = response.status_code
            if status == 304 and conditions:
                return False
            if status not in (200, 203):
                raise CarrotError(f"{redacted_url} answered with status {status} instead of the file. Check the URL.")
            digest = hashlib.sha256() if self.sha256 else None
            with RecordedFile(path, ledger).open_replacement() as file:
                write_response_body(response, self.url, path, file, digest)
                if digest and digest.hexdigest() != self.sha256:
                    raise CarrotError(
                        f"{redacted_url} has the SHA-256 {digest.hexdigest()}, so it was not kept. If the source was "
                        "meant to change, correct `sha256`."
                    )
        headers = response.headers
        conditions = {condition: headers[name] for name, condition in CONDITIONAL_HEADERS.items() if name in headers}
        # A file that is modified again within the same second would keep its Last-Modified value.
        if headers.get("Last-Modified") == headers.get("Date"):
            conditions.pop("If-Modified-Since", None)
        ledger.save_state(state_key, json.dumps([self._compute_cache_key(ledger), conditions]).encode())
        return True


class DownloadTask(BaseDownloadTask):
    """Downloads `source_url` to `destination_file_path`."""

    fingerprint_id = "Download"

    source_url: WebUrl
    destination_file_path: UserPath

    @property
    def url(self) -> str:
        return self.source_url

    @property
    def path(self) -> Path:
        return self.destination_file_path


def write_response_body(
    response: Response, url: str, path: Path, file: BinaryIO, digest: hashlib._Hash | None = None
) -> None:
    """Write the body to `file`, the temporary file that will replace `path`, and update `digest` with it.

    Raises:
        CarrotError: `path` names a data file, and the body is a web page.
    """
    from carrot.extract.http import iter_response_blocks

    # Some servers send Content-Encoding: gzip for a file that is itself a gzip file.
    for block in iter_response_blocks(response, decompress=path.suffix not in (".gz", ".tgz")):
        if not file.tell() and HTML_START.match(block) and path.suffix.lower() in DATA_SUFFIXES:
            hint = "Check the URL, and whether it needs a login."
            raise CarrotError(f"{redact_url(url)} answered with a web page instead of the file. {hint}")
        file.write(block)
        if digest:
            digest.update(block)
