"""Ids configured by `person_id_map` and `indexing_conf`."""

import pytest

from tests.support.rules import write_clinic

HEADER = "SOURCE_SUBJECT\tTARGET_SUBJECT\n"
NUMERIC_PEOPLE = "id,sex,born\n5,F,1980-01-02\n"


def read_person_ids(project):
    return {row["SOURCE_SUBJECT"]: int(row["TARGET_SUBJECT"]) for row in project.read_table("person_ids")}


@pytest.mark.parametrize("rows", ["p2\t7\nold\t40\n", "7\tp2\n40\told\n7\tp2\n"])
def test_person_id_map_in_either_column_order_is_adopted_and_extended(project, rows):
    map_file = write_clinic(project, person_id_map="old.tsv").write("old.tsv", HEADER + rows)
    project.run()
    assert read_person_ids(project) == {"p2": 7, "old": 40, "p1": 41}
    assert sorted(row["person_id"] for row in project.read_table("condition_occurrence")) == ["41", "7"]
    map_file.unlink()
    project.run()
    assert read_person_ids(project)["p2"] == 7


def test_person_id_map_directory_reads_all_files(project):
    write_clinic(project, person_id_map="old").write("old/person_ids.0x1.2022.tsv", HEADER + "8\tp1\n")
    project.write("old/person_ids.0x2.2022.tsv", HEADER + "9\tp2\n")
    project.run()
    assert read_person_ids(project) == {"p1": 8, "p2": 9}


@pytest.mark.parametrize(("tool", "rows"), [("CaRROT-CDM", "9\t5\n"), ("carrot-transform", "5\t9\n")])
def test_person_id_map_with_two_integer_columns_requires_tool(project, tool, rows):
    write_clinic(project, NUMERIC_PEOPLE, person_id_map="old.tsv").write("old.tsv", HEADER + rows)
    assert "opposite meanings" in project.run(status=2).stderr
    project.configure(person_id_map={"path": "old.tsv", "tool": tool})
    project.run()
    assert read_person_ids(project) == {"5": 9}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (HEADER + "p1\t1\np1\t2\n", "row 3: this source id already has"),
        (HEADER + "p1\t1\np2\t1\n", "row 3: this person id already belongs"),
        (HEADER + "p1\t1\np2\t9999999999\n", "row 3: TARGET_SUBJECT is not a whole number"),
        ("a,b\n1,2\n", "has no column 'SOURCE_SUBJECT'"),
        (None, "finds no file"),
    ],
)
def test_person_id_map_invalid_is_config_error(project, content, message):
    write_clinic(project, person_id_map="old.tsv")
    if content:
        project.write("old.tsv", content)
    assert message in project.run(status=2).stderr
    assert not project.output.exists()


@pytest.mark.parametrize("row", ["p1\t7\n", "other\t1\n"])
def test_person_id_map_conflicting_with_assigned_ids_is_config_error(project, row):
    write_clinic(project).run()
    project.write("old.tsv", HEADER + row)
    project.configure(person_id_map="old.tsv")
    assert "never changes" in project.run(status=2).stderr
    assert read_person_ids(project) == {"p1": 1, "p2": 2}


@pytest.mark.parametrize(
    "indexing_conf", [{"person": 100, "condition_occurrence": 500, "observation_period": 7}, "ids.json", "ids.csv"]
)
def test_indexing_conf_sets_first_id_of_each_table(project, indexing_conf):
    project.write("ids.json", '{"person": 100, "condition_occurrence": 500, "observation_period": 7}')
    project.write("ids.csv", "\ufeffperson,100\r\ncondition_occurrence, 500\r\n\r\nobservation_period,7")
    write_clinic(project, indexing_conf=indexing_conf).run()
    for table, first_id in (("person", 100), ("condition_occurrence", 500), ("observation_period", 7)):
        assert [int(row[f"{table}_id"]) for row in project.read_table(table)] == [first_id, first_id + 1]


@pytest.mark.parametrize(
    ("indexing_conf", "message"), [({"persons": 5}, "'person'?"), ({"person": 0}, "from 1 to"), ("no.csv", "no.csv")]
)
def test_indexing_conf_invalid_is_config_error(project, indexing_conf, message):
    assert message in write_clinic(project, indexing_conf=indexing_conf).run(status=2).stderr


def test_person_id_map_with_float_source_ids_fails_until_corrected(project):
    project.write("old.tsv", "SOURCE_SUBJECT\tTARGET_SUBJECT\n123.0\t70\n")
    person_id_map = {"path": "old.tsv", "tool": "carrot-transform"}
    write_clinic(project, "id,sex,born\n123,F,1980-01-02\n", person_id_map=person_id_map)
    assert "differ only by a final .0" in project.run(status=1).stderr
    project.write("old.tsv", "SOURCE_SUBJECT\tTARGET_SUBJECT\n123\t70\n")
    project.run()
    assert [row["person_id"] for row in project.read_table("person")] == ["70"]
