"""The journaled commit of a directory's files."""

from carrot.load.directory.manifest import DirectoryManifest, JournaledDirectory
from tests.support.disk_events import find_rename_index, list_unsynced_paths, record_disk_events


def test_commit_with_removed_file_syncs_its_directory_before_the_manifest(tmp_path, monkeypatch):
    directory, report_path = JournaledDirectory(tmp_path), tmp_path / "reports/rejected.tsv"
    report_path.parent.mkdir()
    report_path.touch()
    events = record_disk_events(monkeypatch)
    with directory.lock_and_replay_journal():
        directory.commit(DirectoryManifest(removed_files=["reports/rejected.tsv"]))

    assert not report_path.exists()
    manifest_index = find_rename_index(events, directory.metadata_directory / "manifest.json")
    assert list_unsynced_paths(events[:manifest_index], [report_path.parent, tmp_path]) == []
