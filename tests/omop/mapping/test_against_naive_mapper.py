"""The mapping engine compared with a row-by-row mapper, on random rules and dumps."""

import json
from tempfile import TemporaryDirectory

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import random_inputs
from tests.support.naive_mapper import map_dumps
from tests.support.project import CliProject


@settings(max_examples=90)
@given(random_inputs.draw_rules(), random_inputs.draw_dumps(), st.sampled_from([1, 3, "auto"]), st.booleans())
def test_mapping_random_rules_and_dumps_matches_naive_mapper(rules_by_table, dumps, chunk_size, merge_output):
    expected_tables, outcome_counts = map_dumps(rules_by_table, dumps)
    with TemporaryDirectory() as directory:
        project = CliProject(directory)
        project.write_rules(rules_by_table)
        for dump_number, dump in enumerate(dumps, 9):
            for file_name, rows in dump.items():
                project.write(f"dumps/d{dump_number}/{file_name}", random_inputs.format_csv(rows))
        unmapped_files = [file_name for file_name in random_inputs.FILES if file_name not in json.dumps(rules_by_table)]
        project.configure(number_of_rows_per_chunk=chunk_size, merge_output=merge_output, ignore_files=unmapped_files)
        project.run(status=0 if expected_tables["person"] else 1)

        random_inputs.assert_tables_equal(project, expected_tables)
        for outcome in ("mapped", "unmatched", "rejected"):
            assert project.sum_summary(f"rows_{outcome}") == outcome_counts[outcome], outcome
        assert project.sum_summary("rows_read") == outcome_counts.total()
        assert expected_tables["unmapped"] == {
            (row["file"], row["column"], row["value"]): int(row["count"]) for row in project.read_report("unmapped")
        }
        assert len(project.read_rejects()) == outcome_counts["rejected"]
