"""Downloads a snapshot's source. This module loads the HTTP library, so callers import it only when they download."""

from typing import BinaryIO

from carrot.errors import CarrotError
from carrot.extract.download import write_response_body
from carrot.extract.http import open_url
from carrot.transform.datasets.dvc import DvcFile
from carrot.transform.datasets.uris import StepUri

DOWNLOAD_TIMEOUT_SECONDS = 60


def download_snapshot(uri: StepUri, file: BinaryIO) -> None:
    """Download the `url_download` of the snapshot's .dvc file into `file`, and flush it."""
    if not (url := DvcFile(uri).download_url):
        raise CarrotError(
            f"{uri.dvc_path} has no `url_download`. Add it, write {uri.code_path}, "
            f"or put the file at {uri.output_path}."
        )
    with open_url(url, {"Accept-Encoding": "identity"}, {}, DOWNLOAD_TIMEOUT_SECONDS) as response:
        if response.status_code not in (200, 203):
            raise CarrotError(f"the source of {uri} returned HTTP status {response.status_code}. Try again.")
        write_response_body(response, url, uri.output_path, file)
    file.flush()
