"""Public dumps, and the results that carrot-transform's own tests expect.

Each difference asserted here is listed in docs/migrating.md.
"""

import pytest

from tests.support.project import count_records, read_records, read_table

DEMO_TABLES = ("person", "observation", "condition_occurrence", "drug_exposure")
# The rules match 297 more rows, which are dated more than a year before the year of birth.
DEMO_CONDITION_COUNT = 105_184
# The rules file, input directory and expected output directory of each case.
CASES = {
    "covid": ("rules/rules_14June2021.json", "inputs", "output"),
    "duplications": ("transform-rules.json", "", ""),
    "floats": ("rules.json", "", ""),
    "mapping_person": ("multi_mapping.json", "", ""),
    "observe_smoking": ("mapping.json", "", ""),
}


def run_map(project, rules, *inputs, options=()):
    project.run_cli("run", "map", "--rules", rules, "--output-folder", "omop", *options, *inputs)


def test_run_map_demo_dump_has_expected_row_counts(project, shared_data):
    run_map(project, shared_data / "demo/rules.json", shared_data / "demo/part2")
    assert [len(project.read_table(name)) for name in DEMO_TABLES] == [39_952, 47_633, DEMO_CONDITION_COUNT, 48_030]


@pytest.mark.parametrize("dump_names", [("part2", "part3"), ("part3", "part2")])
def test_run_map_two_demo_dumps_row_counts_are_order_independent(project, shared_data, dump_names):
    run_map(project, shared_data / "demo/rules.json", *(shared_data / "demo" / dump_name for dump_name in dump_names))
    counts = [len(project.read_table(name)) for name in DEMO_TABLES]
    assert counts == [39_952, 47_633 + 11_966, DEMO_CONDITION_COUNT + 11_230, 48_030]
    assert project.sum_summary("repeats") == 2


def apply_known_differences(case, table, expected):
    if (case, table) == ("covid", "condition_occurrence"):
        assert not any("condition_end_date" in record for record in expected)
        return [record | {"condition_end_date": record["condition_end_datetime"][:10]} for record in expected]
    if (case, table) == ("duplications", "person"):
        assert expected[3] == expected[0]
        return expected[:3]
    if (case, table) == ("floats", "person"):
        birth = {"year_of_birth": "1989", "month_of_birth": "7", "day_of_birth": "23"}
        concepts = {f"{attribute}_concept_id": "0" for attribute in ("gender", "race", "ethnicity")}
        person_without_sex = {"person_id": "289", "birth_datetime": "1989-07-23 00:00:00"} | birth | concepts
        return [*expected, person_without_sex]
    return expected


@pytest.mark.parametrize("case", CASES)
def test_run_map_matches_carrot_transform_output(project, shared_data, case):
    rules, inputs, expected_directory = (shared_data / "carrot-transform" / case / name for name in CASES[case])
    run_map(project, rules, inputs, options=["--cdm-version", "5.3", "--type-concept-id", "0"])
    tables = {path.stem for path in expected_directory.glob("*.tsv")} - {"person_ids"}
    assert "person" in tables
    for table in tables:
        expected = apply_known_differences(case, table, read_records(expected_directory, table))
        assert count_records(project.read_records(table)) == count_records(expected), table
        assert list(project.read_table(table)[0]) == list(read_table(expected_directory, table)[0])
    written_tables = {path.stem for path in project.output.glob("*.tsv") if project.read_table(path.stem)}
    assert written_tables - tables - {"condition_era"} == {"person_ids", "observation_period", "cdm_source"}


def test_run_map_defaults_to_cdm_5_4_and_ehr_type_concept(project, shared_data):
    case = shared_data / "carrot-transform/floats"
    run_map(project, case / "rules.json", case)
    assert set(project.read_values("measurement", "measurement_type_concept_id")) == {"32817"}
    assert "measurement_event_id" in project.read_table("measurement")[0]


def test_run_map_v1_and_v2_covid_rules_produce_same_records(project, shared_data):
    case, results = shared_data / "carrot-transform/covid", []
    for version in ("v1", "v2"):
        run_map(project, case / f"rules/{version}.json", case / "inputs")
        tables = ("person", "condition_occurrence", "measurement", "observation")
        results.append([count_records(project.read_records(table)) for table in tables])
    assert [table.total() for table in results[0]] == [1000, 400, 1000, 400]
    assert results[0] == results[1]


def test_run_map_oldest_v1_rules_format_produces_expected_records(project, shared_data):
    run_map(project, shared_data / "lion/lion_structural_mapping.json", shared_data / "lion")
    assert project.read_values("person", "birth_datetime", "gender_concept_id", "race_concept_id") == [
        ("1962-07-18 00:00:00", "8532", "4196428"),
        ("1972-03-01 00:00:00", "8507", "4196428"),
        ("1979-01-23 00:00:00", "8532", "4087917"),
        ("1991-09-13 00:00:00", "8532", "4196428"),
    ]
    assert len(project.read_table("condition_occurrence")) == 15
    assert project.read_values("measurement", "value_as_number") == ["0.1", "0.2", "0.6", "0.7"]
    assert project.read_values("observation", "observation_source_value") == ["smoker", "smoker"]
