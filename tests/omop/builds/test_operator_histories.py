"""Random sequences of operator actions, compared with a model that shares no code with carrot.

After each run, no record is missing or duplicated, and no id has been reassigned to another person. Set
CARROT_HISTORY_COUNT to run more histories than the default.
"""

import os
import random
import shutil
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from itertools import count
from typing import NamedTuple

import pytest

from tests.support.project import CliProject
from tests.support.rules import make_clinic_rules

HISTORY_COUNT = int(os.environ.get("CARROT_HISTORY_COUNT", "12"))
STEP_COUNT = 8
# The first person is never excluded or forgotten, so the person table is never empty.
PERSON_IDS = [f"patient-{number}" for number in range(6)]
FORGETTABLE_IDS = PERSON_IDS[2:4]
PEOPLE_CSV = "id,sex,born\n" + "".join(f"{person_id},F,1980-01-02\n" for person_id in PERSON_IDS)
CONCEPTS = {"A": 11, "B": 12}


class Event(NamedTuple):
    person_id: str
    timestamp: str
    code: str


@dataclass(eq=False)
class DumpModel:
    """The expected state of one dump."""

    name: str
    # The current rows of events.csv, and its rows when carrot last published it.
    events: list[Event]
    accepted_events: list[Event] = field(default_factory=list)
    # The accepted events that carrot must retain. Unpublished events are lost with the state directory.
    guaranteed_events: set[Event] = field(default_factory=set)
    is_on_disk: bool = True
    was_found_missing: bool = False
    # The records were recovered from the output, so rule edits do not apply to them.
    is_recovered: bool = False

    @property
    def is_ambiguous(self):
        return self.is_on_disk and self.was_found_missing and self.events != self.accepted_events

    @property
    def is_quarantined(self):
        lost_count = len(self.accepted_events) - len(self.events)
        is_truncated = lost_count > max(10, len(self.accepted_events) / 5)
        return self.is_ambiguous or (self.is_on_disk and is_truncated)

    @property
    def is_readable(self):
        return self.is_on_disk and not self.is_quarantined


class OperatorHistory:
    def __init__(self, directory, seed):
        self.random, self.serial_numbers = random.Random(seed), count(1)
        self.root_directory, self.project = directory, CliProject(directory)
        self.dumps_directory, self.archive_directory = directory / "dumps", directory / "archive"
        self.archive_directory.mkdir()
        self.project.write("patients.csv", PEOPLE_CSV)
        self.dumps, self.codes = [], set(CONCEPTS)
        self.excluded_ids, self.forgotten_ids, self.has_opt_out_list = set(), set(), False
        self.published_events, self.person_by_id = set(), {}
        self.write_settings()

    def write_settings(self):
        rules = make_clinic_rules({code: CONCEPTS[code] for code in sorted(self.codes)})
        self.project.write_rules(rules, self.root_directory / "rules.json")
        paths = {"input": self.dumps_directory, "rules": self.root_directory / "rules.json"}
        keys = {key: str(path) for key, path in paths.items()}
        if self.has_opt_out_list:
            keys["exclude_persons"] = {"file": str(self.root_directory / "optouts.csv"), "column": "id"}
        CliProject(self.root_directory).configure(output=str(self.project.output), **keys)

    def run(self, *command, status="predicted"):
        if status == "predicted":
            status = int(any(dump.is_quarantined for dump in self.dumps))
        arguments = ("etl", "--config", self.root_directory / "config.yml", *command)
        return self.project.run_cli(*arguments, status=status)

    def make_events(self, event_count):
        return [
            Event(
                self.random.choice(PERSON_IDS),
                str(datetime(2020, 1, 1) + timedelta(days=3 * next(self.serial_numbers))),
                self.random.choice("AAB"),
            )
            for _ in range(event_count)
        ]

    def make_name(self):
        return f"d{self.random.randrange(100)}-{next(self.serial_numbers)}"

    def choose_dump(self, predicate):
        candidates = list(filter(predicate, self.dumps))
        return self.random.choice(candidates) if candidates else None

    def write_events(self, dump, events):
        dump.events = events
        text = "id,date,code\n" + "".join(f"{','.join(event)}\n" for event in events)
        self.project.write(self.dumps_directory / dump.name / "events.csv", text)

    def write_dump(self, dump, events):
        self.write_events(dump, events)
        people_path = self.dumps_directory / dump.name / "people.csv"
        if self.random.random() < 0.5:
            people_path.symlink_to(self.root_directory / "patients.csv")
        else:
            people_path.write_text(PEOPLE_CSV)

    # Each operation returns a true value if it was applicable.

    def add_dump(self):
        earlier_dump = self.choose_dump(lambda dump: self.random.random() < 0.3)
        self.dumps.append(dump := DumpModel(self.make_name(), []))
        self.write_dump(dump, (earlier_dump.events[:5] if earlier_dump else []) + self.make_events(30))
        return True

    def edit_file(self):
        if dump := self.choose_dump(lambda dump: dump.is_readable):
            retained_events = dump.events[self.random.choice([0, 3, 12]) :]
            self.write_events(dump, retained_events + self.make_events(2))
        return dump

    def truncate_file(self):
        def has_enough_rows(dump):
            # Rows of forgotten persons do not count as lost, so the other rows must exceed the threshold.
            lost_count = sum(event.person_id not in FORGETTABLE_IDS for event in dump.events[6:])
            return dump.is_readable and lost_count > max(10, len(dump.events) / 5)

        if dump := self.choose_dump(has_enough_rows):
            self.write_events(dump, dump.events[: self.random.randint(1, 6)])
        return dump

    def restore_file(self):
        if dump := self.choose_dump(lambda dump: dump.is_quarantined):
            self.write_events(dump, dump.accepted_events)
        return dump

    def remove_dump(self):
        if dump := self.choose_dump(lambda dump: dump.is_on_disk):
            if dump.is_readable:
                (self.dumps_directory / dump.name).rename(self.archive_directory / dump.name)
            else:
                shutil.rmtree(self.dumps_directory / dump.name)
            dump.is_on_disk = False
        return dump

    def rotate_dumps(self):
        return self.remove_dump() and self.add_dump()

    def restore_archived_dump(self):
        archived_dumps = (dump for dump in reversed(self.dumps) if (self.archive_directory / dump.name).exists())
        if dump := next(archived_dumps, None):
            archived_path = self.archive_directory / dump.name
            dump.name = self.random.choice([dump.name, self.make_name()])
            if self.random.random() < 0.5:
                archived_path.rename(self.dumps_directory / dump.name)
            else:
                shutil.copytree(archived_path, self.dumps_directory / dump.name, symlinks=True)
                shutil.rmtree(archived_path)
            dump.is_on_disk = True
        return dump

    def reuse_path(self):
        latest_by_name = {dump.name: dump for dump in self.dumps}
        if dump := self.choose_dump(lambda dump: not dump.is_on_disk and latest_by_name[dump.name] is dump):
            shutil.rmtree(self.archive_directory / dump.name, ignore_errors=True)
            dump.is_on_disk = True
            self.write_dump(dump, self.make_events(30))
        return dump

    def rename_dump(self):
        if dump := self.choose_dump(lambda dump: dump.is_readable):
            old_path, dump.name = self.dumps_directory / dump.name, self.make_name()
            old_path.rename(self.dumps_directory / dump.name)
        return dump

    def symlink_dump(self):
        if dump := self.choose_dump(lambda dump: dump.is_on_disk):
            link = self.dumps_directory / self.random.choice(["current", "latest"])
            link.unlink(missing_ok=True)
            link.symlink_to(dump.name)
        return dump

    def accept_dump(self):
        if not (dump := self.choose_dump(lambda dump: dump.is_quarantined)):
            return False
        flags = [self.random.choice(["--add", "--replace"])] if dump.is_ambiguous else []
        if flags == ["--add"]:
            self.dumps.append(DumpModel(dump.name, dump.events))
            dump.is_on_disk = False
        else:
            dump.accepted_events = dump.events
        self.run("accept", dump.name, "--yes", *flags)
        return True

    def edit_rules(self):
        self.codes ^= {"B"}
        self.write_settings()
        return True

    def change_output(self):
        old_output, self.project.output = self.project.output, self.root_directory / self.make_name()
        if self.random.random() < 0.5:
            old_output.rename(self.project.output)
        self.write_settings()
        return True

    def delete_state(self):
        shutil.rmtree(self.project.directory / ".carrot")
        for dump in self.dumps:
            if not dump.is_readable:
                other_dump_events = (other_dump.accepted_events for other_dump in self.dumps if other_dump is not dump)
                dump.guaranteed_events &= self.published_events.difference(*other_dump_events)
                dump.is_recovered = True
        return True

    def change_working_directory(self):
        """Check that a run in a new directory fails while the old state exists, then maybe delete that state."""
        old_directory, new_directory = self.project.directory, self.root_directory / self.make_name()
        new_directory.mkdir()
        self.project.directory = new_directory
        assert str(old_directory / ".carrot") in self.run(status=1).stderr
        self.project.directory = old_directory
        if self.random.random() < 0.5:
            self.delete_state()
            self.project.directory = new_directory
            for dump in self.dumps:
                dump.was_found_missing = True
        return True

    def edit_opt_out_list(self):
        person_id = self.random.choice(sorted(self.excluded_ids) + PERSON_IDS[1:3])
        self.excluded_ids ^= {person_id}
        self.project.write(self.root_directory / "optouts.csv", "\n".join(["id", "other", *self.excluded_ids]))
        self.has_opt_out_list = True
        self.write_settings()
        if person_id not in self.excluded_ids and "optouts.csv is quar" in self.run(status=None).stderr:
            self.run("accept", self.root_directory / "optouts.csv", "--yes")
        return True

    def forget_person(self):
        self.forgotten_ids.add(person_id := self.random.choice(FORGETTABLE_IDS))
        self.run("forget", "--id", person_id, "--yes", status=0)
        return True

    def accept_borderline_truncations(self):
        """Accept each truncation whose quarantine depends on rows of forgotten persons.

        Those rows do not count as lost, but carrot discounts only the rows that produced records.
        """
        for dump in self.dumps:
            unforgotten_events = [event for event in dump.accepted_events if event.person_id not in self.forgotten_ids]
            max_lost_count = max(10, len(dump.accepted_events) / 5)
            is_borderline = len(unforgotten_events) - len(dump.events) <= max_lost_count
            if is_borderline and dump.is_quarantined and not dump.is_ambiguous:
                self.run(status=None)
                self.run("accept", dump.name, "--yes", status=None)
                dump.accepted_events = dump.events

    def run_and_check(self):
        self.accept_borderline_truncations()
        self.run()
        for dump in self.dumps:
            if dump.is_readable:
                dump.accepted_events = dump.events
                dump.guaranteed_events = {event for event in dump.events if event.code in self.codes}
                dump.was_found_missing = dump.is_recovered = False
            dump.was_found_missing |= not dump.is_on_disk
        self.check_records(self.check_ids())

    def check_ids(self):
        """Return the source id of each `person_id`."""
        rows = self.project.read_table("person_ids")
        source_ids = {row["TARGET_SUBJECT"]: row["SOURCE_SUBJECT"] for row in rows}
        assert self.forgotten_ids.isdisjoint(source_ids.values())
        for table in ("person", "condition_occurrence", "condition_era", "observation_period"):
            for row in self.project.read_table(table):
                person_id = source_ids[row["person_id"]]
                assert person_id not in self.excluded_ids | self.forgotten_ids
                assert self.person_by_id.setdefault((table, row[f"{table}_id"]), person_id) == person_id
                assert self.person_by_id.setdefault(person_id, row["person_id"]) == row["person_id"]
        return source_ids

    def check_records(self, source_ids):
        records = [
            Event(source_ids[row["person_id"]], row["condition_start_datetime"], row["condition_source_value"])
            for row in self.project.read_table("condition_occurrence")
        ]
        self.published_events = set(records)
        assert len(records) == len(self.published_events), "a record is duplicated"
        required_events = {
            event
            for dump in self.dumps
            for event in dump.guaranteed_events
            if event.code in self.codes and event.person_id not in self.excluded_ids | self.forgotten_ids
        }
        allowed_events = {
            event
            for dump in self.dumps
            for event in dump.accepted_events
            if event.code in self.codes or dump.is_recovered or dump.is_quarantined
        }
        assert required_events - self.published_events == set(), "a record is missing"
        assert self.published_events - allowed_events == set(), "a record should not be published"


OPERATION_WEIGHTS = {
    OperatorHistory.add_dump: 2,
    OperatorHistory.edit_file: 2,
    OperatorHistory.truncate_file: 3,
    OperatorHistory.restore_file: 2,
    OperatorHistory.remove_dump: 3,
    OperatorHistory.rotate_dumps: 2,
    OperatorHistory.restore_archived_dump: 3,
    OperatorHistory.reuse_path: 4,
    OperatorHistory.rename_dump: 2,
    OperatorHistory.symlink_dump: 2,
    OperatorHistory.accept_dump: 6,
    OperatorHistory.edit_rules: 1,
    OperatorHistory.change_output: 2,
    OperatorHistory.delete_state: 3,
    OperatorHistory.change_working_directory: 2,
    OperatorHistory.edit_opt_out_list: 3,
    OperatorHistory.forget_person: 1,
}


@pytest.mark.parametrize("seed", range(HISTORY_COUNT))
def test_build_random_history_loses_and_duplicates_no_record(tmp_path, seed):
    history = OperatorHistory(tmp_path, seed)
    history.add_dump()
    history.run_and_check()
    for _ in range(STEP_COUNT):
        while True:
            [operation] = history.random.choices(list(OPERATION_WEIGHTS), list(OPERATION_WEIGHTS.values()))
            # pytest prints the captured operation names on failure.
            print(operation.__name__)
            if operation(history):
                break
        history.run_and_check()
    shutil.rmtree(tmp_path)
