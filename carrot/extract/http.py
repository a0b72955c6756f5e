"""The HTTP client of all tasks. No message holds a URL's credentials or query, which may be secret."""

import logging
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

import requests
from requests.adapters import HTTPAdapter
from urllib3 import exceptions
from urllib3.util import Retry

from carrot import __version__
from carrot.engine.cancellation import raise_if_cancelled
from carrot.errors import CarrotError, RetriesExhaustedError, TransientError
from carrot.extract.urls import redact_url

TRANSIENT_STATUSES = (408, 425, 429, 500, 502, 503, 504)
# urllib3 retries a request until the response headers arrive, and honours Retry-After.
RETRY = Retry(
    connect=4,
    read=4,
    allowed_methods=None,
    other=0,
    backoff_factor=0.25,
    status_forcelist=TRANSIENT_STATUSES,
    retry_after_max=120,
    raise_on_status=False,
)
CONNECT_TIMEOUT_SECONDS = 20
BLOCK_BYTES = 1 << 20
# urllib3 would log each retry with the URL's query.
logging.getLogger("urllib3").propagate = False


class HttpStatusError(CarrotError):
    """The server returned an error status that is not transient."""

    status_code = 0
    # The start of the response body. It may echo a secret.
    body_excerpt = ""


@contextmanager
def open_url(
    url: str,
    headers: Mapping[str, str],
    secret_headers: Mapping[str, str],
    timeout_seconds: float,
    json_body: object = None,
    max_retries: int = 4,
) -> Iterator[requests.Response]:
    """Send a request, and yield a response whose status is below 400 and whose body is not yet read.

    `secret_headers` are dropped on a redirect to another host. With a `json_body` the request is a POST, which must
    be idempotent because it may be retried.

    Raises:
        HttpStatusError: The status is an error, and is not in `TRANSIENT_STATUSES`.
        RetriesExhaustedError: The server stayed unreachable or unavailable through all retries.
        TransientError: The connection broke while the caller read the body.
    """
    method, timeouts = "POST" if json_body else "GET", (min(CONNECT_TIMEOUT_SECONDS, timeout_seconds), timeout_seconds)
    with HttpSession(secret_headers, max_retries) as session:
        try:
            all_headers = {**headers, **secret_headers}
            response = session.request(method, url, json=json_body, headers=all_headers, stream=True, timeout=timeouts)
        except (requests.RequestException, exceptions.HTTPError, ValueError) as error:
            raise _translate_request_error(redact_url(url), error) from None
        with response:
            if response.status_code >= 400:
                raise _create_status_error(redact_url(url), response)
            try:
                yield response
            except exceptions.HTTPError as error:
                message = f"the transfer from {redact_url(url)} was interrupted ({type(error).__name__}). Run again."
                raise TransientError(message) from None


def iter_response_blocks(response: requests.Response, decompress: bool = True) -> Iterator[bytes]:
    """Yield the body as it arrives, and stop if the run is cancelled."""
    while block := response.raw.read1(BLOCK_BYTES, decode_content=decompress):
        raise_if_cancelled()
        yield block


class HttpSession(requests.Session):
    """A session that retries, never leaves TLS on a redirect, and sends secret headers to one host only."""

    def __init__(self, secret_header_names: Collection[str], max_retries: int) -> None:
        super().__init__()
        self._secret_header_names = secret_header_names
        self.headers["User-Agent"] = f"carrot/{__version__}"
        for scheme in ("http://", "https://"):
            self.mount(scheme, HTTPAdapter(max_retries=RETRY.new(total=max_retries)))

    def rebuild_auth(self, prepared_request: requests.PreparedRequest, response: requests.Response) -> None:
        """Check a redirect. requests calls this before it follows each one."""
        old_url, new_url = response.url, str(prepared_request.url)
        if (urlsplit(old_url).scheme, urlsplit(new_url).scheme) == ("https", "http"):
            raise CarrotError(f"{redact_url(old_url)} redirects to a URL without TLS. Use that URL, if you trust it.")
        if self.should_strip_auth(old_url, new_url):  # type: ignore[no-untyped-call]
            for name in self._secret_header_names:
                prepared_request.headers.pop(name, None)
        super().rebuild_auth(prepared_request, response)  # type: ignore[no-untyped-call]


def _translate_request_error(redacted_url: str, error: Exception) -> CarrotError:
    if isinstance(error, requests.exceptions.SSLError):
        return CarrotError(
            f"the TLS certificate of {redacted_url} cannot be verified. If your site has its own certificate "
            "authority, set REQUESTS_CA_BUNDLE to the file of its certificate."
        )
    if not isinstance(error, requests.ConnectionError | requests.Timeout):
        return CarrotError(f"cannot fetch {redacted_url} ({type(error).__name__}). Check the URL and headers.")
    # requests wraps urllib3's `MaxRetryError`, whose `reason` is the last error.
    cause = getattr(next(iter(error.args), None), "reason", error)
    return RetriesExhaustedError(
        f"cannot reach {redacted_url} ({type(cause).__name__}). Check the address, the network and any HTTPS_PROXY."
    )


def _create_status_error(redacted_url: str, response: requests.Response) -> CarrotError:
    message = f"{redacted_url} answered with status {response.status_code}"
    if response.status_code in TRANSIENT_STATUSES:
        return RetriesExhaustedError(f"{message}, several times. Try again later.")
    error = HttpStatusError(f"{message}. Check the URL, and your permission to access it.")
    error.status_code = response.status_code
    with suppress(exceptions.HTTPError):
        error.body_excerpt = response.raw.read(2000, decode_content=True).decode(errors="replace")
    return error
