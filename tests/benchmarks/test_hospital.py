"""The benchmarks' generator of hospital dumps and rules."""

import pytest

from benchmarks.hospital import DumpSpec, write_dump_and_rules
from tests.support.project import CliProject, count_records

TABLES = ("person", "condition_occurrence", "drug_exposure", "observation", "measurement")


@pytest.mark.parametrize("hashed_ids", [False, True])
def test_generated_v1_and_v2_rules_give_same_records(tmp_path, hashed_ids):
    results = []
    for version in (1, 2):
        project = CliProject(tmp_path / str(version))
        write_dump_and_rules(project.directory, DumpSpec(rows=4000, hashed_ids=hashed_ids, rules_version=version))
        project.configure(input="dump")
        project.run()
        assert (project.sum_summary("rows_read"), project.sum_summary("rows_rejected")) == (4000, 0)
        results.append([count_records(project.read_records(table)) for table in TABLES])
    assert all(results[0])
    assert results[0] == results[1]
