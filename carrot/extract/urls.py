"""Validates the URLs in a config, and redacts them for messages."""

from contextlib import suppress
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator


def redact_url(url: str) -> str:
    """Return `url` without its credentials and its query, which may hold secrets."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def _validate_web_url(url: str) -> str:
    with suppress(ValueError):
        parts = urlsplit(url.strip())
        # A password that contains a slash is parsed as a port, and `parts.port` then raises.
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return url.strip()
    raise ValueError("must be a URL that starts with https:// or http://")


WebUrl = Annotated[str, AfterValidator(_validate_web_url)]
