"""Fixtures for the open-data tests."""

import pytest

from carrot.extract import http
from carrot.extract.portals import base


@pytest.fixture(autouse=True)
def shorten_retry_delays(monkeypatch):
    monkeypatch.setattr(http, "RETRY", http.RETRY.new(backoff_factor=0))
    monkeypatch.setattr(base, "INITIAL_RETRY_DELAY_SECONDS", 0.001)
