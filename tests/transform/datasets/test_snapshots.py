"""Snapshot steps: downloads, pinned checksums and .dvc metadata."""

import hashlib
import subprocess
import sys

import pytest

from carrot.transform.datasets.dvc import DvcFile
from carrot.transform.datasets.uris import StepUri
from tests.support.dataset_project import DVC_PATH, SNAPSHOT_URI

SNAPSHOT_PATH = "data/snapshots/un/2024/pop.csv"
DATE_ACCESSED_YAML = "date_accessed: 2024-01-31"


@pytest.fixture(autouse=True)
def _define_snapshot(dataset_project, http_server):
    http_server.files["/pop.csv"] = b"first"
    dataset_project.write(DVC_PATH, f"# mine\nmeta:\n  origin:\n    url_download: {http_server.url}/pop.csv\nouts:\n")
    dataset_project.write_dag({SNAPSHOT_URI: None})


def test_snapshot_checksum_mismatch_fails_until_pin_is_removed(dataset_project, http_server):
    assert dataset_project.build_assets() == [SNAPSHOT_URI]
    pinned_dvc_text = dataset_project.read_text(DVC_PATH)
    assert pinned_dvc_text.startswith("# mine") and hashlib.md5(b"first").hexdigest() in pinned_dvc_text
    http_server.files["/pop.csv"] = b"second"
    assert (dataset_project.build_assets(), len(http_server.requests)) == ([], 1)
    assert f"the source of {SNAPSHOT_URI} has changed" in dataset_project.run_for_error("--force")
    assert (dataset_project.read_text(SNAPSHOT_PATH), dataset_project.read_text(DVC_PATH)) == ("first", pinned_dvc_text)
    dataset_project.write(SNAPSHOT_PATH, "edited")
    assert "has changed" in dataset_project.run_for_error()
    dataset_project.write(DVC_PATH, pinned_dvc_text.partition("outs")[0])
    dataset_project.run()
    assert dataset_project.read_text(SNAPSHOT_PATH) == "second"


def test_snapshot_without_url_pins_local_file(dataset_project):
    dataset_project.write(DVC_PATH, "meta: {name: By hand}")
    assert f"put the file at {SNAPSHOT_PATH}" in dataset_project.run_for_error()
    dataset_project.write(SNAPSHOT_PATH, "mine")
    dataset_project.run()
    dataset_project.write(SNAPSHOT_PATH, "other")
    assert "has changed" in dataset_project.run_for_error()
    assert dataset_project.read_text(SNAPSHOT_PATH) == "other"


def test_snapshot_script_runs_standalone_and_verifies_checksum(dataset_project, http_server):
    def run_script():
        return subprocess.run([sys.executable, script], cwd=dataset_project.directory, capture_output=True, text=True)

    script = dataset_project.write(
        "snapshots/un/2024/pop.py",
        "from carrot.datasets import Snapshot\nsnap = Snapshot('un/2024/pop.csv')\n"
        "snap.download_from_source()\nsnap.dvc_add(upload=True)\n",
    )
    assert run_script().returncode == 0
    dataset_project.run()
    assert len(http_server.requests) == 1
    http_server.files["/pop.csv"] = b"second"
    assert "has changed" in run_script().stderr
    assert "has changed" in dataset_project.run_for_error("--force")
    assert dataset_project.read_text(SNAPSHOT_PATH) == "first"


@pytest.mark.parametrize(
    "metadata_yaml",
    [
        f"name: Pop, source_name: UN, source_data_url: u, {DATE_ACCESSED_YAML}, license_name: L",
        f"name: Pop, source: {{name: UN, source_data_url: u, {DATE_ACCESSED_YAML}}}, license: {{name: L}}",
        f"origin: {{title: Pop, producer: UN, url_download: u, {DATE_ACCESSED_YAML}, license: {{name: L}}}}",
    ],
)
def test_dvc_file_each_metadata_layout_gives_same_metadata(dataset_project, monkeypatch, metadata_yaml):
    dataset_project.write(DVC_PATH, f"meta: {{{metadata_yaml}}}")
    monkeypatch.chdir(dataset_project.directory)
    origin = {"title": "Pop", "producer": "UN", "url_download": "u", "date_accessed": "2024-01-31"}
    assert DvcFile(StepUri.parse(SNAPSHOT_URI)).metadata == {
        "title": "Pop",
        "origins": [origin | {"license": {"name": "L"}}],
        "licenses": [{"name": "L"}],
    }


def test_snapshot_changed_url_must_match_pinned_checksum(dataset_project, http_server):
    dataset_project.run()
    http_server.files |= {"/moved.csv": b"first", "/other.csv": b"other"}
    dataset_project.write(DVC_PATH, dataset_project.read_text(DVC_PATH).replace("/pop.csv", "/moved.csv"))
    assert (dataset_project.build_assets(), dataset_project.build_assets(), len(http_server.requests)) == (
        [SNAPSHOT_URI],
        [],
        2,
    )
    dataset_project.write(DVC_PATH, dataset_project.read_text(DVC_PATH).replace("/moved.csv", "/other.csv"))
    assert "has changed" in dataset_project.run_for_error() and "has changed" in dataset_project.run_for_error()
    dataset_project.write(DVC_PATH, dataset_project.read_text(DVC_PATH).partition("outs")[0])
    dataset_project.run()
    assert dataset_project.read_text(SNAPSHOT_PATH) == "other"
