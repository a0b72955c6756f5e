"""Fixtures and Hypothesis settings for all tests.

Most tests write input files into a temporary project, run a real carrot command, and assert on its output.
To add one, put it in the directory that mirrors the package under test, name it
`test_<unit>_<condition>_<result>`, and request a fixture:

    To test                 Fixture                    API and example in tests/support/
    OMOP mapping, commands  project                    project.py, rules.py
    each OMOP target        project, with @on_targets  targets.py
    assets and tasks        asset_project              asset_project.py
    the daemon              daemon                     daemon.py
    downloads               http_server                http_server.py

Run one file or one test with `.venv/bin/pytest tests/test_files.py` or `.venv/bin/pytest tests/omop -k NAME`.
"""

import importlib.metadata
import os
from functools import cache
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, settings

from tests.support import postgres, targets
from tests.support.asset_project import AssetProject
from tests.support.daemon import Daemon
from tests.support.http_server import serve_http
from tests.support.project import CliProject

# Shrinking a failure can take minutes, so it needs HYPOTHESIS_SHRINK=1.
SHRINK_PHASES = [Phase.shrink] if os.environ.get("HYPOTHESIS_SHRINK") == "1" else []
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    phases=[Phase.explicit, Phase.generate, *SHRINK_PHASES],
    print_blob=True,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def cache_entry_points():
    """Scan the installed packages once. A test that installs one must start the executable."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(importlib.metadata, "entry_points", cache(importlib.metadata.entry_points))
        yield


@pytest.fixture
def project(request, tmp_path):
    """An empty `CliProject` that publishes to a directory, or to each target that `@on_targets` names."""
    if target_name := getattr(request, "param", None):
        return targets.PROJECT_FACTORIES[target_name](tmp_path, request.getfixturevalue)
    return CliProject(tmp_path)


@pytest.fixture
def asset_project(request, tmp_path):
    """An empty `AssetProject` on DuckDB, or on the warehouses that `@on_warehouses` or `@on_postgres` selects."""
    if getattr(request, "param", None) == "postgres":
        return AssetProject(tmp_path, request.getfixturevalue("postgres_server").create_database())
    return AssetProject(tmp_path)


@pytest.fixture
def http_server():
    """A running `FakeHttpServer` with no files."""
    with serve_http() as server:
        yield server


@pytest.fixture(scope="session")
def postgres_server():
    """A running `PostgresServer` that all tests share. Call `create_database()` for an isolated database."""
    with postgres.run_postgres("fsync=off", "autovacuum=off", "jit=off") as server:
        yield server


@pytest.fixture(scope="session")
def shared_data():
    """The directory of the reference data. Outside CI, the test is skipped if it is missing."""
    data_directory = Path(__file__).parents[2] / "shared" / "data"
    if not data_directory.is_dir() and os.environ.get("CI") != "true":
        pytest.skip("needs the reference data in ../shared/data")
    return data_directory


@pytest.fixture
def daemon(project):
    """A `Daemon` for `project`. The test starts it, and it is killed at teardown."""
    daemon = Daemon(project)
    yield daemon
    daemon.kill()
