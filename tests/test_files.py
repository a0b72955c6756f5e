"""Durability: each file is synced before it is published, its directory afterwards, and success is recorded last."""

import pytest

from carrot.files import replace_directory
from tests.support.asset_project import make_export_asset, make_sql_asset
from tests.support.disk_events import DiskEvent, find_rename_index, list_unsynced_paths, record_disk_events
from tests.support.project import CliProject
from tests.support.rules import make_events_in_year, write_clinic

MAX_STORED_FILES_PER_SOURCE = 3
MAX_SYNCS_PER_SOURCE = 5


@pytest.fixture
def events(monkeypatch):
    return record_disk_events(monkeypatch)


def list_store_files(project):
    return list(project.directory.glob(".carrot/outputs/*/store/*"))


def list_unsafe_renames(events):
    """Return the destinations whose content was not synced before the rename, or whose directory was not after it."""
    return [
        event.destination
        for index, event in enumerate(events)
        # A file in the store is published by the catalog's commit, and not by its own rename.
        if event.action == "rename" and event.destination.parent.name != "store"
        if DiskEvent("fsync", event.version) not in events[:index]
        or list_unsynced_paths(events[index:], [event.destination.parent])
    ]


@pytest.mark.parametrize("is_incremental", [False, True])
def test_omop_build_syncs_before_each_commit_and_records_success_last(project, events, is_incremental):
    write_clinic(project)
    if is_incremental:
        project.run()
        project.write_dump("d2", events=make_events_in_year(2021))
        events.clear()
    old_store_files = list_store_files(project)
    project.run()

    assert list_unsafe_renames(events) == []
    assert events.index(DiskEvent("success")) == len(events) - 1

    store_files = set(list_store_files(project)).difference(old_store_files)
    [store_directory] = {path.parent for path in store_files}
    catalog_index = find_rename_index(events, store_directory.with_name("catalogue.json"))
    last_store_index = max(find_rename_index(events, path) for path in store_files)
    assert list_unsynced_paths(events[:catalog_index], store_files) == []
    assert list_unsynced_paths(events[last_store_index:catalog_index], [store_directory]) == []

    journal_index = find_rename_index(events, project.output / ".carrot-target/journal.json")
    manifest_index = find_rename_index(events, project.output / ".carrot-target/manifest.json")
    table_path = max(project.output.glob("condition_occurrence.*.tsv"))
    table_index = find_rename_index(events, table_path)
    assert catalog_index < journal_index < table_index < manifest_index
    assert list_unsynced_paths(events[:journal_index], [table_path]) == []
    assert list_unsynced_paths(events[journal_index:table_index], [project.output / ".carrot-target"]) == []
    assert list_unsynced_paths(events[table_index:manifest_index], [project.output]) == []


def test_file_task_syncs_its_output_before_success_is_recorded(asset_project, events):
    asset_project.define_assets(
        make_sql_asset("t", "CREATE TABLE t AS SELECT 1 AS n"), make_export_asset("export", "t", "out.csv")
    )
    asset_project.run()

    assert list_unsafe_renames(events) == []
    assert DiskEvent("success") not in events[find_rename_index(events, asset_project.directory / "out.csv") : -1]
    assert events[-1] == DiskEvent("success")


def test_replace_directory_syncs_tree_before_rename(tmp_path, events):
    path, staging_path = tmp_path / "dataset", tmp_path / "staging"
    with replace_directory(path, staging_path, tmp_path / "backup"):
        (staging_path / "tables").mkdir()
        (staging_path / "tables/a.csv").write_text("new")

    assert list_unsafe_renames(events) == []
    assert list_unsynced_paths(events[: find_rename_index(events, path)], path.rglob("*")) == []


def test_replace_directory_failure_after_killed_run_leaves_old_content(tmp_path):
    path, backup_path = tmp_path / "dataset", tmp_path / "backup"
    backup_path.mkdir()
    (backup_path / "a.csv").write_text("old")
    with pytest.raises(ValueError, match="failed"), replace_directory(path, tmp_path / "staging", backup_path):
        raise ValueError("failed")

    assert list(tmp_path.iterdir()) == [path]
    assert (path / "a.csv").read_text() == "old"


def count_build_costs(directory, events, extra_source_count):
    """Return the number of stored files, and of fsync calls, in a first build."""
    project = write_clinic(CliProject(directory))
    for index in range(extra_source_count):
        project.write_dump(f"extra{index}", events=make_events_in_year(2001 + index))
    events.clear()
    project.run()
    return len(list_store_files(project)), sum(event.action == "fsync" for event in events)


def test_omop_build_cost_per_extra_source_file_stays_within_limits(tmp_path, events):
    base_file_count, base_sync_count = count_build_costs(tmp_path / "small", events, 1)
    file_count, sync_count = count_build_costs(tmp_path / "large", events, 11)

    assert 0 < (file_count - base_file_count) / 10 <= MAX_STORED_FILES_PER_SOURCE
    assert 0 < (sync_count - base_sync_count) / 10 <= MAX_SYNCS_PER_SOURCE
