"""After any sequence of changes, the output equals the naive mapper's output for the last-read files."""

import json
import re
import shutil
from collections import defaultdict
from tempfile import TemporaryDirectory

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

from tests.support import random_inputs
from tests.support.naive_mapper import map_dumps
from tests.support.project import CliProject

# Each dump's person file has one unique person, so that a new dump is never matched as a renamed dump.
UNIQUE_PERSON_ROW = dict.fromkeys(random_inputs.COLUMN_STRATEGIES, "") | {"born": "2020-01-03"}
FILE_NAMES = st.sampled_from(random_inputs.FILES)
INDICES = st.integers(0, 11)
SPLIT_FILE = "c.csv"


class IncrementalBuildMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.temporary_directory = TemporaryDirectory()
        self.project = CliProject(self.temporary_directory.name)
        self.dumps, self.dump_names, self.missing_files, self.person_ids, self.event_rows = [], [], set(), {}, {}
        # By dump index: the rows of each part of `SPLIT_FILE`, by part number.
        self.parts, self.part_count, self.merge_output = defaultdict(dict), 0, False

    def teardown(self):
        self.temporary_directory.cleanup()

    def write_file(self, dump_index, file_name, rows):
        if file_name == "a.csv":
            rows = [*rows, UNIQUE_PERSON_ROW | {"id": f"founder {dump_index}"}]
        self.missing_files.discard((dump_index, file_name))
        if file_name == SPLIT_FILE and self.parts[dump_index]:
            self.rewrite_parts(dump_index, rows)
            return
        self.dumps[dump_index][file_name] = rows
        self.project.write(f"dumps/{self.dump_names[dump_index]}/{file_name}", random_inputs.format_csv(rows))

    def get_part_path(self, dump_index, part_number):
        return self.project.directory / "dumps" / self.dump_names[dump_index] / f"c_{part_number}.csv"

    def write_part(self, dump_index, part_number, rows):
        parts = self.parts[dump_index]
        parts[part_number] = rows
        self.dumps[dump_index][SPLIT_FILE] = [row for key in sorted(parts) for row in parts[key]]
        # Blank lines keep two parts from being identical, which would fail the dump.
        self.part_count += 1
        content = random_inputs.format_csv(rows) + "\n" * self.part_count
        self.project.write(self.get_part_path(dump_index, part_number), content)

    def rewrite_parts(self, dump_index, rows):
        for index, part_number in enumerate(sorted(self.parts[dump_index])):
            self.write_part(dump_index, part_number, rows[index :: len(self.parts[dump_index])] or rows[:1])

    def write_config(self):
        is_split_file_mapped = any(SPLIT_FILE in json.dumps(rules) for rules in self.rules_by_table.values())
        sources = {SPLIT_FILE: {"files": "c_*.csv"}} if is_split_file_mapped else {}
        self.project.configure(merge_output=self.merge_output, sources=sources, expect={"max_row_loss": "100%"})

    def build_and_check(self, keeps_rows=False):
        self.write_config()
        result = self.project.run(status=None)
        # In this model, a file that reappears in a missing dump is always an edit.
        for dump_path in re.findall(r"(\S+) is quarantined. An earlier dump", result.stderr):
            result = self.project.run("accept", dump_path, "--replace", status=None)
        assert result.exit_code == 0, result.output
        # Float codes are detected in each part separately, so the model needs the parts.
        dumps = [
            dump | {SPLIT_FILE: self.parts[dump_index]} if self.parts[dump_index] else dump
            for dump_index, dump in enumerate(self.dumps)
        ]
        expected_tables, outcome_counts = map_dumps(self.rules_by_table, dumps)
        random_inputs.assert_tables_equal(self.project, expected_tables)
        for outcome in ("mapped", "unmatched", "rejected"):
            assert self.project.sum_summary(f"rows_{outcome}") == outcome_counts[outcome], outcome
        person_ids = {row["SOURCE_SUBJECT"]: row["TARGET_SUBJECT"] for row in self.project.read_table("person_ids")}
        assert self.person_ids.items() <= person_ids.items()
        rows = {
            tuple(row.items())
            for table in ("condition_occurrence", "drug_exposure", "observation", "measurement")
            for row in self.project.read_table(table)
        }
        # A new date of birth can reject a person's earlier events.
        birth_by_person_id = {row["person_id"]: row["birth_datetime"] for row in self.project.read_table("person")}
        unchanged_ids = {person_id for person_id, _ in birth_by_person_id.items() & self.birth_by_person_id.items()}
        retained_rows = {row for row in self.event_rows if dict(row)["person_id"] in unchanged_ids}
        assert not keeps_rows or retained_rows <= rows
        self.person_ids, self.event_rows, self.birth_by_person_id = person_ids, rows, birth_by_person_id

    @initialize(
        rules_by_table=random_inputs.draw_rules(),
        rows=random_inputs.draw_source_rows(),
        parts=st.lists(random_inputs.draw_source_rows(), max_size=3),
    )
    def create_project(self, rules_by_table, rows, parts):
        self.rules_by_table = rules_by_table
        self.project.write_rules(rules_by_table)
        self.event_rows, self.birth_by_person_id = set(), {}
        self.add_dump(rows, "b.csv", None)
        for part_rows in parts:
            self.write_part(0, len(self.parts[0]) + 1, part_rows)
        self.build_and_check()

    @rule(rows=random_inputs.draw_source_rows(), file_name=FILE_NAMES, copied_index=st.none() | INDICES)
    def add_dump(self, rows, file_name, copied_index):
        copied_files = {} if copied_index is None else self.dumps[copied_index % len(self.dumps)]
        self.dump_names.append(f"d{len(self.dumps)}")
        self.dumps.append({})
        for name in {"a.csv", file_name, *copied_files}:
            self.write_file(len(self.dumps) - 1, name, copied_files.get(name, []) + rows)
        self.build_and_check(keeps_rows=True)

    @rule(random_index=INDICES, file_name=FILE_NAMES, rows=random_inputs.draw_source_rows())
    def edit_file(self, random_index, file_name, rows):
        self.write_file(random_index % len(self.dumps), file_name, rows)
        self.build_and_check()

    @rule(random_index=INDICES, rows=random_inputs.draw_source_rows())
    def add_part(self, random_index, rows):
        dump_index = random_index % len(self.dumps)
        parts = self.parts[dump_index]
        if (dump_index, SPLIT_FILE) in self.missing_files:
            return
        if not parts and SPLIT_FILE in self.dumps[dump_index]:
            # The table's one file becomes its first part.
            first_part = self.get_part_path(dump_index, 1)
            first_part.with_name(SPLIT_FILE).rename(first_part)
            parts[1] = self.dumps[dump_index][SPLIT_FILE]
        self.write_part(dump_index, max(parts, default=0) + 1, rows)
        self.build_and_check()

    @precondition(lambda self: any(self.parts.values()))
    @rule(
        random_index=INDICES,
        rows=random_inputs.draw_source_rows(),
        action=st.sampled_from(["edit", "renumber", "delete"]),
    )
    def change_part(self, random_index, rows, action):
        candidates = [(dump_index, part_number) for dump_index, parts in self.parts.items() for part_number in parts]
        dump_index, part_number = candidates[random_index % len(candidates)]
        if (dump_index, SPLIT_FILE) in self.missing_files:
            return
        parts = self.parts[dump_index]
        if action == "edit":
            self.write_part(dump_index, part_number, rows)
        elif action == "renumber":
            # Rotate the names as logrotate does: part N becomes part N + 1.
            for old_number in sorted(parts, reverse=True):
                self.get_part_path(dump_index, old_number).rename(self.get_part_path(dump_index, old_number + 1))
            self.parts[dump_index] = {old_number + 1: part_rows for old_number, part_rows in parts.items()}
        else:
            self.get_part_path(dump_index, part_number).unlink()
            self.missing_files.add((dump_index, SPLIT_FILE))
        self.build_and_check(keeps_rows=action != "edit")

    @rule(random_index=INDICES)
    def rename_dump(self, random_index):
        dump_index = random_index % len(self.dumps)
        if (dump_index, "a.csv") not in self.missing_files:
            dump_directory = self.project.directory / "dumps" / self.dump_names[dump_index]
            self.dump_names[dump_index] += "x"
            dump_directory.rename(dump_directory.with_name(self.dump_names[dump_index]))
            self.build_and_check(keeps_rows=True)

    @rule(random_index=INDICES, file_name=FILE_NAMES)
    def delete_file(self, random_index, file_name):
        dump_index = random_index % len(self.dumps)
        if file_name in self.dumps[dump_index]:
            for part_number in self.parts[dump_index] if file_name == SPLIT_FILE else ():
                self.get_part_path(dump_index, part_number).unlink(missing_ok=True)
            (self.project.directory / "dumps" / self.dump_names[dump_index] / file_name).unlink(missing_ok=True)
            self.missing_files.add((dump_index, file_name))
            self.build_and_check(keeps_rows=True)

    @rule(rules_by_table=random_inputs.draw_rules())
    def change_rules(self, rules_by_table):
        for dump_index, file_name in sorted(self.missing_files):
            self.write_file(
                dump_index,
                file_name,
                [row for row in self.dumps[dump_index][file_name] if row["id"] != f"founder {dump_index}"],
            )
        self.rules_by_table = rules_by_table
        self.project.write_rules(rules_by_table)
        self.build_and_check()

    @rule(merge_output=st.booleans())
    def change_layout(self, merge_output):
        self.merge_output = merge_output
        self.build_and_check(keeps_rows=True)

    @precondition(lambda self: not self.missing_files)
    @rule()
    def delete_state(self):
        shutil.rmtree(self.project.directory / ".carrot")
        self.build_and_check()

    @rule()
    def clean_tables(self):
        self.project.run("clean-tables")
        self.build_and_check(keeps_rows=True)


TestIncrementalBuild = IncrementalBuildMachine.TestCase
TestIncrementalBuild.settings = settings(max_examples=15, stateful_step_count=12)
