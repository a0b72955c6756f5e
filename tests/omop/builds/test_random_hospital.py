"""After any sequence of changes, visits, references, eras and periods equal those of a naive model."""

import shutil
from collections import Counter
from datetime import date, timedelta
from tempfile import TemporaryDirectory

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule

from tests.support.naive_intervals import merge_intervals_naively
from tests.support.project import CliProject
from tests.support.rules import make_clinic_rules, make_visit_sources

FIRST_DAY = date(2020, 1, 1)
PERSON, DAY = st.sampled_from(["p1", "p2", "p3"]), st.sampled_from([0, 20, 40, 72, 200])
KEY = st.sampled_from(["v1", "v2", ""])
# The number of days from a row's start to its end, or None for an empty end.
LENGTH = st.sampled_from([None, None, 0, 15])
ROW_STRATEGIES = {
    "people": st.tuples(PERSON),
    "visits": st.tuples(PERSON, DAY, KEY, LENGTH),
    "events": st.tuples(PERSON, DAY, st.sampled_from(["A", "B"]), KEY, LENGTH),
}
FILE_STRATEGIES = {name: st.lists(rows, min_size=1, max_size=5) for name, rows in ROW_STRATEGIES.items()}
HEADERS = {"people": "id,sex,born", "visits": "id,date,visit,end", "events": "id,date,code,visit,end"}
OPTIONS = st.fixed_dictionaries(
    {"snapshots": st.booleans(), "drop_duplicates": st.booleans(), "merge_output": st.booleans()},
    optional={"observation_period_gap": st.sampled_from([20, 33])},
)


def parse_day_offset(text):
    return (date.fromisoformat(text) - FIRST_DAY).days


def get_duration(row, prefix):
    end = row[f"{prefix}_end_date"]
    return parse_day_offset(end) - parse_day_offset(row[f"{prefix}_start_date"]) if end else None


def format_event(person, day, *values):
    *values, length = values
    start = FIRST_DAY + timedelta(day)
    return person, start, *values, "" if length is None else start + timedelta(length)


def create_sources():
    sources = make_visit_sources()
    sources["visits.csv"]["visit_occurrence"]["field_mappings"]["visit_end_date"] = "end"
    sources["events.csv"]["condition_occurrence"]["field_mappings"] = {"condition_end_date": "end"}
    return sources


def compute_expected_tables(dumps, options):
    """Return the expected visits, conditions, condition eras and observation periods."""

    def get_current_files(name):
        rows_by_dump = [dump[name] for dump in dumps if name in dump]
        return rows_by_dump[-1:] if options["snapshots"] else rows_by_dump

    def merge_dumps(rows_by_dump, default_length):
        """Count the published rows. A row's last value is its length, or `default_length` if its end is empty."""
        closed_counts, total_counts = Counter(), Counter()
        for rows in rows_by_dump:
            published = [(*row[:-1], default_length) if row[-1] is None else row for row in rows]
            collection_type = set if options["drop_duplicates"] else list
            closed_counts |= Counter(collection_type(row for row in rows if row[-1] is not None))
            total_counts |= Counter(row[:-1] for row in collection_type(published))
        open_counts = total_counts - Counter(row[:-1] for row in closed_counts.elements())
        return closed_counts + Counter((*row, default_length) for row in open_counts.elements())

    person_ids = {row[0] for rows in get_current_files("people") for row in rows}
    visits = [[row for row in rows if row[0] in person_ids] for rows in get_current_files("visits")]
    visit_by_key = {
        (person, key): (person, day, key, length or 0) for rows in visits for person, day, key, length in rows if key
    }
    visit_counts = merge_dumps(([row for row in rows if not row[2]] for rows in visits), 0)
    visit_counts.update(visit_by_key.values())
    events_by_dump = ([row for row in rows if row[0] in person_ids] for rows in get_current_files("events"))
    events = Counter(
        (person, day, code, key if (person, key) in visit_by_key else "", length)
        for person, day, code, key, length in merge_dumps(events_by_dump, None).elements()
    )
    eras = merge_intervals_naively(
        [
            ((person, code), day, day + (1 if length is None else length))
            for person, day, code, _, length in events.elements()
        ],
        30,
    )
    event_intervals = [(person, day, day + (length or 0)) for person, day, *_, length in (*visit_counts, *events)]
    periods = merge_intervals_naively(event_intervals, options.get("observation_period_gap", 9999) - 1)
    return visit_counts, events, [row[:4] for row in eras], [row[:3] for row in periods]


class HospitalMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.temporary_directory = TemporaryDirectory()
        self.project, self.dumps, self.visit_keys = CliProject(self.temporary_directory.name), [], {}

    def teardown(self):
        self.temporary_directory.cleanup()

    def write_file(self, dump_index, name, rows):
        if name == "people":
            rows = [*rows, (f"founder {dump_index}",)]
        self.dumps[dump_index][name] = rows
        lines = [(row[0], "F", "1980") if name == "people" else format_event(*row) for row in rows]
        text = "\n".join([HEADERS[name], *(",".join(map(str, line)) for line in lines)])
        self.project.write_dump(f"d{dump_index}", **{name: text})

    def build_and_check(self):
        project = self.project
        project.configure(sources=create_sources(), expect={"max_moved_keys": "100%"}, **self.options)
        project.run()
        visit_keys = {
            row["visit_occurrence_id"]: tuple(row.values())[1:] for row in project.read_table("visit_occurrence_ids")
        }
        assert self.visit_keys.items() <= visit_keys.items()
        self.visit_keys = visit_keys
        source_ids = {row["TARGET_SUBJECT"]: row["SOURCE_SUBJECT"] for row in project.read_table("person_ids")}

        def get_visit_key(row):
            person, key = visit_keys.get(row["visit_occurrence_id"], (source_ids[row["person_id"]], ""))
            assert person == source_ids[row["person_id"]]
            return key

        visits, events, eras, periods = compute_expected_tables(self.dumps, self.options)
        assert visits == Counter(
            (
                source_ids[row["person_id"]],
                parse_day_offset(row["visit_start_date"]),
                get_visit_key(row),
                get_duration(row, "visit"),
            )
            for row in project.read_table("visit_occurrence")
        )
        assert events == Counter(
            (
                source_ids[row["person_id"]],
                parse_day_offset(row["condition_start_date"]),
                row["condition_source_value"],
                get_visit_key(row),
                get_duration(row, "condition"),
            )
            for row in project.read_table("condition_occurrence")
        )
        assert eras == sorted(
            (
                (source_ids[person], {"11": "A", "12": "B"}[concept]),
                parse_day_offset(start),
                parse_day_offset(end),
                int(count),
            )
            for _, person, concept, start, end, count in map(dict.values, project.read_table("condition_era"))
        )
        assert periods == sorted(
            (source_ids[person], parse_day_offset(start), parse_day_offset(end))
            for _, person, start, end, _ in map(dict.values, project.read_table("observation_period"))
        )
        for table in ("visit_occurrence", "condition_occurrence", "condition_era", "observation_period"):
            ids = [row[f"{table}_id"] for row in project.read_table(table)]
            assert len(set(ids)) == len(ids)
        outcome_total = sum(project.sum_summary(f"rows_{outcome}") for outcome in ("mapped", "unmatched", "rejected"))
        assert (outcome_total, project.sum_summary("rows_rejected")) == (
            project.sum_summary("rows_read"),
            len(project.read_rejects()),
        )

    @initialize(options=OPTIONS, rows_by_file=st.fixed_dictionaries(FILE_STRATEGIES))
    def create_project(self, options, rows_by_file):
        self.project.write_rules(make_clinic_rules())
        self.options = options
        self.add_dump(rows_by_file)

    @rule(
        rows_by_file=st.fixed_dictionaries(
            {"people": FILE_STRATEGIES["people"]},
            optional={name: FILE_STRATEGIES[name] for name in ("visits", "events")},
        )
    )
    def add_dump(self, rows_by_file):
        self.dumps.append({})
        for name, rows in rows_by_file.items():
            self.write_file(len(self.dumps) - 1, name, rows)
        self.build_and_check()

    @rule(random_index=st.integers(0, 9), name=st.sampled_from(list(FILE_STRATEGIES)), data=st.data())
    def edit_file(self, random_index, name, data):
        self.write_file(random_index % len(self.dumps), name, data.draw(FILE_STRATEGIES[name]))
        self.build_and_check()

    @rule(random_index=st.integers(0, 9), data=st.data())
    def add_dump_with_other_ends(self, random_index, data):
        rows_by_file = self.dumps[random_index % len(self.dumps)]
        self.add_dump(
            {
                name: [(*row[:-1], data.draw(LENGTH)) for row in rows]
                for name, rows in rows_by_file.items()
                if name != "people"
            }
            | {"people": [("p1",)]}
        )

    @rule(options=OPTIONS)
    def change_options(self, options):
        self.options = options
        self.build_and_check()

    @rule()
    def delete_state(self):
        shutil.rmtree(self.project.directory / ".carrot")
        self.build_and_check()


TestHospitalBuild = HospitalMachine.TestCase
TestHospitalBuild.settings = settings(max_examples=12, stateful_step_count=10)
