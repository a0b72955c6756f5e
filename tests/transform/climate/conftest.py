"""Fixtures for the climate tests."""

import pytest

from tests.support.climate_project import ClimateProject


@pytest.fixture
def climate_project(tmp_path):
    return ClimateProject(tmp_path)
