"""A project whose generated dumps and rules change at random, and the invariants of its output."""

import random
import shutil

import polars as pl

from benchmarks.hospital import DumpSpec, write_dump, write_rules
from carrot.omop.table_specs import SOURCE_ID_COLUMN, TARGET_ID_COLUMN
from tests.support.targets import BclinkProject, DirectoryProject

TABLES = ("person", "observation_period", "condition_occurrence", "drug_exposure", "measurement", "observation")
MAX_DUMPS = 4


def read_comparable_records(project, table):
    """Return `table` as a DataFrame with source person ids, and without its surrogate key."""
    rows, person_ids = project.read_frame(table), project.read_frame("person_ids")
    assert rows[f"{table}_id"].is_unique().all(), f"{table} has a duplicate id"
    source_ids = rows["person_id"].replace_strict(person_ids[TARGET_ID_COLUMN], person_ids[SOURCE_ID_COLUMN])
    rows = rows.drop(f"{table}_id").with_columns(person_id=source_ids)
    # Each database formats floats differently.
    return rows.with_columns(pl.selectors.matches("^value_as_number$").cast(pl.Float64))


class ChangingProject:
    """Gives `project` generated dumps of `row_count` rows, and changes its inputs reproducibly from `seed`."""

    def __init__(self, project, row_count, seed=1):
        self.project, self.row_count, self.rng = project, row_count, random.Random(seed)
        self.item_keys, self.person_ids = {}, set()
        write_dump(self.project.directory / "dumps/d0", DumpSpec(rows=row_count))
        write_rules(self.project.directory / "rules.json", DumpSpec())
        self.project.configure()

    def apply_random_change(self):
        """Write or copy a dump, replace the rules, or toggle `merge_output`."""
        rng, dumps_directory = self.rng, self.project.directory / "dumps"
        dump_directory = dumps_directory / f"d{rng.randrange(MAX_DUMPS)}"
        match rng.choice(["dump", "dump", "copy", "rules", "layout"]):
            case "dump":
                write_dump(dump_directory, DumpSpec(rows=self.row_count, seed=rng.randrange(1000)))
            case "copy":
                shutil.copytree(dumps_directory / "d0", dumps_directory / "copy", dirs_exist_ok=True)
            case "rules":
                spec = DumpSpec(diagnosis_codes=rng.randint(300, 600), lab_columns=rng.randint(1, 6))
                write_rules(self.project.directory / "rules.json", spec)
            case "layout":
                self.item_keys = {} if self.item_keys else {"merge_output": True}
                self.project.configure(**self.item_keys)

    def check_readable(self):
        """Assert what holds even after a kill: no output file is truncated, and no person id has changed."""
        for path in self.project.output.glob("*.tsv"):
            content = path.read_bytes()
            assert content.endswith(b"\n"), path
            assert content.count(b"\t") == content.count(b"\n") * content.partition(b"\n")[0].count(b"\t"), path
        if (self.project.output / "person_ids.tsv").exists():
            id_pairs = set(DirectoryProject.read_frame(self.project, "person_ids").rows())
            assert self.person_ids <= id_pairs, "a person id changed"
            self.person_ids = id_pairs

    def check_complete(self):
        """Assert what holds after a successful run: the output equals that of a fresh build."""
        self.check_readable()
        fresh_directory = self.project.directory / "fresh"
        shutil.rmtree(fresh_directory, ignore_errors=True)
        self.project.run_cli(
            *("run", "map", "--rules", "rules.json", "--output-folder", fresh_directory / "omop"),
            *("--state-dir", fresh_directory / "state", *sorted((self.project.directory / "dumps").iterdir())),
        )
        for table in TABLES:
            if table != "observation_period" or not isinstance(self.project, BclinkProject):
                actual = read_comparable_records(self.project, table)
                expected = read_comparable_records(DirectoryProject(fresh_directory), table)
                columns = actual.columns
                assert actual.sort(columns).equals(expected.select(columns).sort(columns)), table
        shutil.rmtree(fresh_directory)
        self.project.run("check-tables")
