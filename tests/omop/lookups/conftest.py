"""Whole runs with `lookups` and `events`."""

import pytest

from tests.support.lookup_project import LookupCliProject


@pytest.fixture
def project(tmp_path):
    return LookupCliProject(tmp_path)
