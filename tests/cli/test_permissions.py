"""File permissions: each run restricts private state to its owner, and shared outputs follow the umask."""

import logging
import stat
from contextlib import closing

import pytest

from carrot.files import restrict_to_owner
from carrot.sql.duckdb_adapter import DuckDbAdapter
from tests.support.rules import write_clinic

DUCKDB_OUTPUT = {"database": "omop.duckdb", "schema": "cdm"}


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def run_with_umask(project):
    result = project.run_subprocess("etl", "--config", "config.yml", umask=0o002)
    assert result.returncode == 0, result.stderr
    return result


@pytest.mark.parametrize(
    ("output", "expected_modes"),
    [
        (
            "omop",
            {".carrot": 0o700, "omop/.carrot-target": 0o700, "omop/reports": 0o700}
            | {"omop/person_ids.tsv": 0o600, "omop": 0o775, "omop/person.tsv": 0o664},
        ),
        (DUCKDB_OUTPUT, {".carrot": 0o700, "carrot-cache/omop-cdm/reports": 0o700, "omop.duckdb": 0o600}),
    ],
)
def test_run_after_unzip_restores_private_modes(project, output, expected_modes):
    run_with_umask(write_clinic(project, output=output))
    assert {name: get_mode(project.directory / name) for name in expected_modes} == expected_modes
    for path in project.directory.rglob("*"):
        path.chmod(0o775 if path.is_dir() else 0o664)
    run_with_umask(project)
    assert {name: get_mode(project.directory / name) for name in expected_modes} == expected_modes


def test_idle_run_restores_private_modes(project):
    write_clinic(project).run()
    paths = [project.directory / ".carrot", project.output / "reports"]
    for path in paths:
        path.chmod(0o755)
    assert "omop is up to date" in project.run().stderr
    assert list(map(get_mode, paths)) == [0o700, 0o700]


@pytest.mark.parametrize("statement", ["SELECT 1", "CHECKPOINT"])
def test_duckdb_new_file_and_wal_are_private(tmp_path, statement):
    with closing(DuckDbAdapter(tmp_path / "new.duckdb")) as database:
        database.query("CREATE TABLE people AS SELECT 1")
        database.query(statement)
        database.query("INSERT INTO people VALUES (2)")
        modes = {path.name: get_mode(path) for path in tmp_path.iterdir()}
        assert modes == {"new.duckdb": 0o600, "new.duckdb.wal": 0o600}


def test_duckdb_existing_file_keeps_its_mode_and_leaves_no_wal(tmp_path):
    with closing(DuckDbAdapter(path := tmp_path / "shared.duckdb")) as database:
        database.query("CREATE TABLE places AS SELECT 1")
        database.close()
        path.chmod(0o640)
        database.query("FROM places")
    assert {path.name: get_mode(path) for path in tmp_path.iterdir()} == {"shared.duckdb": 0o640}


def test_restrict_to_owner_sticky_directory_warns_and_keeps_mode(tmp_path, caplog):
    (shared_directory := tmp_path / "shared").mkdir()
    shared_directory.chmod(0o1777)
    with caplog.at_level(logging.WARNING):
        restrict_to_owner(shared_directory)
    assert (get_mode(shared_directory), "Cannot restrict" in caplog.text) == (0o1777, True)
