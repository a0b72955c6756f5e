"""Allocation of record ids, which are not reassigned to another person until the id space is exhausted."""

import json
import shutil

import numpy as np
import pytest

from carrot.config.omop import MAX_CDM_ID
from carrot.errors import CarrotError
from carrot.omop.ids.history import MAX_HISTORY_RANGES, update_id_histories
from carrot.omop.resolve.id_allocator import IdAllocator, assign_missing_ids, expand_id_ranges
from carrot.omop.state.catalog import IdHistory, KeyTableState, OutputCatalog
from tests.support.rules import PEOPLE, make_clinic_rules, write_clinic
from tests.support.targets import on_targets

TABLES = ("condition_occurrence", "condition_era", "observation_period")
EVENTS = "id,date,code\np1,2020-01-03,A\np1,2021-01-03,A\np2,2020-02-04,B\n"


def read_person_ids_by_record_id(project, table="condition_occurrence"):
    """Return the `person_id` of each record id."""
    return {int(row[f"{table}_id"]): int(row["person_id"]) for row in project.read_table(table)}


class IdAudit:
    """Runs carrot, and asserts that no record id was reassigned to another person since the first run."""

    def __init__(self, project):
        self.project, self.person_ids_by_table = project, {table: {} for table in TABLES}
        self.run()

    def run(self, *command):
        self.project.run(*command)
        for table, first_person_ids in self.person_ids_by_table.items():
            person_ids = read_person_ids_by_record_id(self.project, table)
            assert person_ids
            assert {
                record_id: first_person_ids.setdefault(record_id, person_id)
                for record_id, person_id in person_ids.items()
            } == person_ids


def write_events(project, dump_name, *person_ids, year=2020):
    rows = "".join(f"{person},{year + index}-01-03,A\n" for index, person in enumerate(person_ids))
    project.write_dump(dump_name, events="id,date,code\n" + rows)


def test_allocate_ids_returns_unused_ids_then_oldest_freed_ids():
    history = IdHistory(issued_ranges=[(1, MAX_CDM_ID)], freed_ranges=[(8, 10), (1, 3)])
    allocator = IdAllocator("t", history, [(3, 5), (6, 8), (10, MAX_CDM_ID)])
    assert expand_id_ranges(allocator.allocate_ids(6)).tolist() == [MAX_CDM_ID, 8, 9, 1, 2, 5]


def test_expand_id_ranges_slice_spans_several_ranges():
    assert expand_id_ranges([(3, 5), (9, 12)], slice(1, 4)).tolist() == [4, 9, 10]


def test_allocate_ids_exhausted_raises():
    allocator = IdAllocator("measurement", IdHistory(), [(1, MAX_CDM_ID)])
    assert expand_id_ranges(allocator.allocate_ids(1)).tolist() == [MAX_CDM_ID]
    with pytest.raises(CarrotError, match="table measurement: the maximum CDM id is 2,147,483,647"):
        allocator.allocate_ids(1)


@pytest.mark.parametrize(("id_count", "range_count"), [(10, 6), (1000, 2)])
def test_assign_missing_ids_does_not_reuse_spare_ids(id_count, range_count):
    ids = np.arange(1, id_count + 1, dtype=np.int32)
    ids[1::2] = 0
    owned_ranges = [(1, id_count + 1)]
    ranges = assign_missing_ids(ids, ids == 0, owned_ranges, IdAllocator("t", IdHistory(), owned_ranges))
    assert (ids[1::2].min(), len(ranges)) == (id_count + 1, range_count)


@pytest.mark.parametrize(("gap", "range_count"), [(0, 1), (1, MAX_HISTORY_RANGES)])
def test_id_history_many_snapshots_has_bounded_size(gap, range_count):
    catalog = OutputCatalog()
    for snapshot_number in range(300):
        first_id = snapshot_number * (10 + gap) + 1
        catalog.key_tables["note"] = KeyTableState(id_ranges=[(first_id, first_id + 10)])
        update_id_histories(catalog)
    history = catalog.id_histories["note"]
    assert (len(history.issued_ranges), history.freed_ranges[0][0]) == (range_count, 1)
    assert len(history.freed_ranges) <= MAX_HISTORY_RANGES


@on_targets("directory", "duckdb", "postgres")
def test_ids_rule_removed_and_state_deleted_are_not_reassigned(project):
    audit = IdAudit(write_clinic(project, events=EVENTS, observation_period_gap=30))
    project.write_rules(make_clinic_rules({"B": 12}))
    audit.run()
    shutil.rmtree(project.directory / ".carrot")
    audit.run()
    assert read_person_ids_by_record_id(project) == {5: 2}


def test_ids_state_restored_from_backup_are_not_reassigned(project):
    audit = IdAudit(write_clinic(project, observation_period_gap=30))
    shutil.copytree(project.directory / ".carrot", project.directory / "backup")
    write_events(project, "d1", "p2", "p2", "p2")
    audit.run()
    shutil.rmtree(project.directory / ".carrot")
    (project.directory / "backup").rename(project.directory / ".carrot")
    write_events(project, "d1", "p1", "p1", "p1")
    audit.run()
    assert read_person_ids_by_record_id(project) == {6: 1, 7: 1, 8: 1}


def test_ids_of_deleted_part_are_not_reused(project):
    write_events(write_clinic(project), "d2", "p1", year=2010)
    audit = IdAudit(project)
    audit.run("delete-tables", "--dump", "d2", "--yes")
    write_events(project, "d3", "p2", year=2011)
    audit.run()
    assert read_person_ids_by_record_id(project) == {1: 1, 2: 2, 4: 2}


@pytest.mark.parametrize("indexing_conf", [{}, {"observation_period": 50}])
def test_period_ids_gap_option_toggled_are_not_reassigned(project, indexing_conf):
    audit = IdAudit(write_clinic(project, events=EVENTS, indexing_conf=indexing_conf))
    project.configure(observation_period_gap=30, indexing_conf=indexing_conf)
    audit.run()
    project.configure(indexing_conf=indexing_conf)
    audit.run()
    inferred_periods = read_person_ids_by_record_id(project, "observation_period")
    shutil.rmtree(project.directory / ".carrot")
    project.write_dump("d2", people=PEOPLE + "p3,F,1990\n")
    write_events(project, "d2", "p3")
    audit.run()
    assert read_person_ids_by_record_id(project, "observation_period") == inferred_periods | {
        max(inferred_periods) + 1: 3
    }


@on_targets("directory", "duckdb", "postgres")
def test_ids_exhausted_by_snapshots_are_reused_oldest_first(project):
    first_id = MAX_CDM_ID - 4
    write_clinic(project, snapshots=True, indexing_conf=dict.fromkeys(TABLES[:2], first_id))
    offsets = []
    for snapshot_number in range(1, 5):
        write_events(project, f"d{snapshot_number}", "p1", "p2", year=2010 + snapshot_number)
        project.run()
        assert read_person_ids_by_record_id(project, "condition_era") == read_person_ids_by_record_id(project)
        offsets.append({record_id - first_id for record_id in read_person_ids_by_record_id(project)})
    assert offsets == [{0, 1}, {2, 3}, {4, 0}, {1, 2}]


@on_targets("directory", "duckdb")
def test_era_id_exhausted_and_reused_in_same_partition_is_reloaded(project):
    write_clinic(project, indexing_conf={"condition_era": MAX_CDM_ID - 1}).run()
    project.write_dump("d2", events="id,date,code\np1,2020-01-20,A\n")
    project.run()
    assert project.read_values("condition_era", "condition_era_end_date") == ["2020-01-21", "2020-02-05"]


@pytest.mark.parametrize("deletes_state", [False, True])
def test_ids_without_stored_history_start_above_highest_in_use(project, deletes_state):
    audit = IdAudit(write_clinic(project, events=EVENTS))
    for path in project.directory.rglob("*.json"):
        content = json.loads(path.read_text())
        if content.get("contents", content).pop("id_histories", None):
            path.write_text(json.dumps(content))
    if deletes_state:
        shutil.rmtree(project.directory / ".carrot")
    write_events(project, "d1", "p2", "p2")
    audit.run()
    assert read_person_ids_by_record_id(project) == {4: 2, 5: 2}
    assert read_person_ids_by_record_id(project, "observation_period") == {2: 2}
