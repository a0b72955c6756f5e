"""Fixtures for the dataset tests."""

import pytest

from tests.support.dataset_project import DatasetProject


@pytest.fixture
def dataset_project(asset_project):
    return DatasetProject(asset_project.directory, asset_project.url)
