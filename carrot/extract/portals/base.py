"""The interface between the open-data tasks and a portal, and the API client that all portals use."""

import io
import json
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, BinaryIO, Literal

from carrot.engine.retries import NotReadyError, RetryPolicy, retry
from carrot.errors import CarrotError, RetriesExhaustedError, TransientError
from carrot.extract.urls import redact_url

if TYPE_CHECKING:
    import pyarrow as pa

type PortalType = Literal["integer", "number", "timestamp", "boolean"]

# With their delays, these retries take about 30 seconds.
MAX_HTTP_RETRIES = 7
MAX_TRANSFER_RETRIES = 2
INITIAL_RETRY_DELAY_SECONDS, MAX_RETRY_DELAY_SECONDS = 0.25, 10
# Socrata sets this header while a replica lags behind the dataset.
OUT_OF_DATE_HEADER = "X-SODA2-Data-Out-Of-Date"


@dataclass(frozen=True)
class PortalDatasetInfo:
    """The portal's description of one dataset."""

    dataset_id: str
    url: str
    # Both are in UTC, and None if the portal does not report them.
    data_updated: datetime | None
    metadata_updated: datetime | None
    metadata: dict[str, Any]
    # Passed to the next `fetch_info`, which then need not search for the dataset.
    location_hint: str = ""


@dataclass
class PortalSource(ABC):
    """One dataset on a portal. Subclass it to add a portal."""

    # `fetch_pages_and_set_types` fills this with the types that the portal declares. Other columns are text.
    column_types: dict[str, PortalType] = field(default_factory=dict, init=False)
    empty_row_count: int = field(default=0, init=False)

    @abstractmethod
    def fetch_info(self, location_hint: str) -> PortalDatasetInfo:
        """Fetch the dataset's metadata. `location_hint` is that of the previous result, or empty."""

    @abstractmethod
    def fetch_pages_and_set_types(self, dataset_info: PortalDatasetInfo) -> Iterator[pa.Table]:
        """Yield the rows as one or more tables, all with the same text columns.

        `column_types` and `empty_row_count` are set during iteration, and are complete once it ends.
        """


class HtmlResponseError(CarrotError):
    """The server returned a web page instead of data."""


@dataclass(frozen=True)
class PortalClient:
    """Sends API requests, retries interrupted transfers, and polls until a response is ready."""

    timeout: float
    # An API key, which is redacted from error messages.
    secret: str = ""
    secret_headers: Mapping[str, str] = field(default_factory=dict)
    # What the user should do about each HTTP error status.
    hints_by_status: Mapping[int, str] = field(default_factory=dict)

    def fetch_json(self, url: str) -> Any:
        """Return the parsed response, or None if its body is empty."""
        self.download_to_file(url, body := io.BytesIO())
        try:
            return json.loads(body.getvalue() or "null", strict=False)
        except ValueError:
            error_class = HtmlResponseError if body.getvalue().lstrip().startswith(b"<") else TransientError
            raise error_class(f"the response from {redact_url(url)} is not valid JSON. Check the URL.") from None

    def download_to_file(self, url: str, file: BinaryIO, query: object = None) -> None:
        """Replace the content of `file` with the response body. A `query` is posted as JSON."""
        deadline = time.monotonic() + self.timeout
        policy = RetryPolicy(MAX_TRANSFER_RETRIES, INITIAL_RETRY_DELAY_SECONDS, MAX_RETRY_DELAY_SECONDS)
        retry(policy, lambda: self._download_once(url, file, query, deadline))

    def _download_once(self, url: str, file: BinaryIO, query: object, deadline: float) -> None:
        from carrot.extract.http import HttpStatusError, iter_response_blocks, open_url

        try:
            with open_url(url, {}, self.secret_headers, self.timeout, query, MAX_HTTP_RETRIES) as response:
                if response.status_code == 202 or response.headers.get(OUT_OF_DATE_HEADER) == "true":
                    if time.monotonic() <= deadline:
                        raise NotReadyError
                    message = f"{redact_url(url)} was still not ready after {self.timeout:g} seconds."
                    raise RetriesExhaustedError(f"{message} Try again later, or raise `timeout`.")
                if "html" in response.headers.get("Content-Type", "") and response.status_code != 204:
                    raise HtmlResponseError(f"{redact_url(url)} answered with a web page. Check the URL.")
                file.seek(0)
                file.truncate()
                file.writelines(iter_response_blocks(response))
        except HttpStatusError as error:
            hint = self.hints_by_status.get(error.status_code, "Check the asset's params.")
            status = f"{error.status_code}{self._format_server_message(error.body_excerpt)}"
            raise CarrotError(f"{redact_url(url)} answered with status {status}. {hint}") from None

    def _format_server_message(self, body: str) -> str:
        """Return the message in an error response's `body` in parentheses, or "" for a web page."""
        message = body.replace(self.secret, "***") if self.secret else body
        with suppress(ValueError, LookupError, TypeError):
            message = str(json.loads(message)["message"])
        message = " ".join(message.split())[:200]
        return f" ({message})" if message and not message.startswith("<") else ""


def parse_timestamp(value: object) -> datetime | None:
    """Parse Unix seconds or ISO 8601 text as a naive UTC datetime. Return None for any other value."""
    try:
        if isinstance(value, int | float):
            return datetime.fromtimestamp(value, UTC).replace(tzinfo=None)
        timestamp = datetime.fromisoformat(str(value))
    except ValueError, OverflowError, OSError:
        return None
    return timestamp.astimezone(UTC).replace(tzinfo=None) if timestamp.tzinfo else timestamp


def format_json_value(value: object) -> str | None:
    """Return a string or None unchanged, and any other JSON value as JSON text."""
    return value if value is None or isinstance(value, str) else json.dumps(value)
