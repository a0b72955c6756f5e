"""Each command and task that reads tables passes the reader options to the table reader."""

import json
from contextlib import closing

import duckdb
import pytest
import yaml

from carrot.errors import InputError
from carrot.transform.datasets.table import read_data_frame
from tests.support.asset_project import make_load_asset, make_task_asset
from tests.support.rules import make_clinic_rules, write_clinic

CONDITION_TABLE = "condition_occurrence"
EXPECTED_CONDITIONS = [("p1", "A"), ("p2", "B")]
# Option name -> (file content, option value that reads it). Each file has the same two rows.
DIALECTS = {
    "encoding": ("id,date,code\np1,2020-01-03,A\np2,2020-02-04,B\n".encode("utf-16"), "utf-16"),
    "separator": ("id¦date¦code\np1¦2020-01-03¦A\np2¦2020-02-04¦B\n", "¦"),
    "quote_char": ('id,date,code,x\np1,2020-01-03,A,"sore\np2,2020-02-04,B,3"\n', "none"),
    "escape_char": ('id,date,x,code\np1,2020-01-03,"\\"a, b\\"",A\np2,2020-02-04,c,B\n', "\\"),
    "column_names": ("p1,2020-01-03,A\np2,2020-02-04,B\n", ["id", "date", "code"]),
}
ALL_OPTIONS = {
    "encoding": "cp1252",
    "separator": "¦",
    "quote_char": "'",
    "escape_char": "\\",
    "header_row": 2,
    "column_names": ["id", "note"],
    "skip_footer_rows": 1,
}
ALL_OPTIONS_CONTENT = "Title\nx¦y\n1¦'é¦\\''\n2¦b\nEnd\n".encode("cp1252")


def read_conditions(project):
    return project.read_values(CONDITION_TABLE, "person_id", "condition_source_value")


@pytest.mark.parametrize("key", DIALECTS)
def test_dump_file_fails_without_reader_option_and_maps_with_it(project, key):
    content, value = DIALECTS[key]
    write_clinic(project, events=content)
    for command in ("validate", "run"):
        message = project.run(command, status=1).output
        assert f"`{key}" in message and "`sources.events.csv.reader`" in message
    project.configure(sources={"events.csv": {"reader": {key: value}}})
    project.run("validate")
    project.run()
    assert read_conditions(project) == EXPECTED_CONDITIONS


def test_source_reader_option_overrides_item_option(project):
    people = "id^sex^born\np1^F^1980-01-02\np2^M^1975-06-07\nEnd\n"
    reader = {"separator": ",", "skip_footer_rows": 0}
    sources = {"events.csv": {"reader": reader}}
    write_clinic(project, people=people, separator="^", skip_footer_rows=1, sources=sources).run()
    assert read_conditions(project) == EXPECTED_CONDITIONS
    assert project.read_rejects() == []


def test_run_map_accepts_reader_options_as_flags(project):
    people = "id^sex^born\np1^F^1980-01-02\np2^M^1975-06-07\n"
    write_clinic(project, people=people, events=DIALECTS["separator"][0].replace("¦", "^"))
    arguments = ("--rules", "rules.json", "--output-folder", "omop", "--separator", "^")
    project.run_cli("run", "map", *arguments, "dumps/d1")
    assert read_conditions(project) == EXPECTED_CONDITIONS


def test_database_input_ignores_reader_options(project):
    with closing(duckdb.connect(project.directory / "source.duckdb")) as connection:
        connection.execute(
            "CREATE TABLE people AS SELECT 'p1' AS id, 'F' AS sex, DATE '1980-01-02' AS born;"
            "CREATE TABLE events (id text, date date, code text)"
        )
        code = "A\np2,2020-01-04,B"
        connection.execute("INSERT INTO events VALUES ('p1', '2020-01-03', ?)", [code])
    project.write_rules(make_clinic_rules({"*": 11}))
    sources = {"events.csv": {"reader": {"separator": "|"}}}
    project.configure(input={"database": "source.duckdb"}, sources=sources, **ALL_OPTIONS)
    project.run()
    assert read_conditions(project) == [("p1", code)]


@pytest.mark.parametrize(("codes", "expected"), [({"*": 11}, ["A"]), ({"A": 11, ".": 12}, [".", "A"])])
def test_dump_null_markers_are_empty_unless_mapped(project, codes, expected):
    rows = "".join(f"p1,2020-01-03,{code}\n" for code in ("A", ".", "\\N", "\0"))
    write_clinic(project, events=f"id,date,code\n{rows}", codes=codes).run()
    assert project.read_values(CONDITION_TABLE, "condition_source_value") == expected
    assert project.read_report("unmapped") == []


def test_sqlcmd_dump_rejects_only_invalid_row_with_file_row_number(project):
    rows = ["id  ,date      ,code", "----,----------,----", "p1  ,2020-01-03,A   "]
    rows += [*["p2  ,2020-02-04,B   "] * 2, "p2  ,2020-02-30,B   ", "", "(4 rows affected)", ""]
    write_clinic(project, events="\r\n".join(rows)).run()
    assert read_conditions(project) == [*EXPECTED_CONDITIONS, EXPECTED_CONDITIONS[1]]
    assert [row_number for _, row_number, _, _ in project.read_rejects()] == [6]


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        (ALL_OPTIONS_CONTENT, ALL_OPTIONS, {"id": [1, 2], "note": ["b", "é¦'"]}),
        ("id,a,,,\n1,2,,4,\n", {}, {"id": [1], "a": [2], "column2": [None], "column3": [4]}),
        ("id,a,,\n1,2,,\n", {}, {"id": [1], "a": [2]}),
        ("State,2004-05,2005/2006\nOhio,1,2\n", {}, {"State": ["Ohio"], "2004-05": [1], "2005/2006": [2]}),
        ("n,t\n1,a\n.,\\N\n\\N,.\n", {}, {"n": [1, None, None], "t": ["a", None, None]}),
        ("id ,v   \n---,----\n  1,NULL\n  2,   3\n\n(2 rows affected)\n", {}, {"id": [1, 2], "v": [3, None]}),
        ("sex,n\nF,1\nTotal,1\n", {}, {"sex": ["F", "Total"], "n": [1, 1]}),
        ("a,n\n,NA\nx,1\n", {}, {"a": ["x", None], "n": [1, None]}),
        ("1,2\n", {"header_row": 0}, {"column0": [1], "column1": [2]}),
    ],
)
def test_file_to_table_loads_expected_columns(asset_project, content, options, expected):
    asset_project.write("in.csv", content)
    asset_project.define_assets(make_load_asset("t", "in.csv", params=options))
    asset_project.run()
    column_names = [row[0] for row in asset_project.query("DESCRIBE t")]
    assert {name: asset_project.read_column("t", f'"{name}"') for name in column_names} == expected


TOTALS_ROW_CSV = "id,code,n\n1,A,2\n2,B,3\nTotal,,5\n"
UNITS_ROW_CSV = "id,n\n,mg\n1,2\n2,3\n"
GROUP_HEADER_CSV = "Who,,Values\nid,code,n\n1,A,2\n2,B,3\n"


@pytest.mark.parametrize(
    ("content", "message", "options", "expected"),
    [
        (TOTALS_ROW_CSV, "row 4: it looks like a row of totals", {"skip_footer_rows": 1}, [2, 3]),
        (TOTALS_ROW_CSV, "`skip_footer_rows: 0`", {"skip_footer_rows": 0}, [2, 3, 5]),
        (UNITS_ROW_CSV, "`column_names`", {"header_row": 2, "column_names": ["id", "n"]}, [2, 3]),
        (UNITS_ROW_CSV, "`header_row: 1`", {"header_row": 1}, ["2", "3", "mg"]),
        (GROUP_HEADER_CSV, "`header_row: 2`", {"header_row": 2}, [2, 3]),
    ],
)
def test_file_to_table_label_row_fails_until_option_is_set(asset_project, content, message, options, expected):
    asset_project.write("in.csv", content)
    asset_project.define_assets(make_load_asset("t", "in.csv"))
    assert message in asset_project.run_failing()
    asset_project.define_assets(make_load_asset("t", "in.csv", params=options))
    asset_project.run()
    assert asset_project.read_column("t", "n") == expected


def test_file_to_table_months_in_first_row_error_names_header_row(asset_project):
    asset_project.write("in.csv", "Ohio,2004-07,2004-09\nUtah,2005-01,2005-02\n")
    asset_project.define_assets(make_load_asset("t", "in.csv"))
    assert "`header_row`" in asset_project.run_failing()


def test_model_reader_options_apply_to_inputs_but_not_zip_table(asset_project):
    asset_project.write("in.csv", ALL_OPTIONS_CONTENT.replace(b"\n1", b"\n2903"))
    asset_project.write("zips.csv", "zip,city,state\n02903,Providence,RI\n")
    view = {
        "create": {"type": "view", "from": "t"},
        "columns": ["note", {"state": {"source": "zip_to_state(2020, id)"}}],
    }
    tables = {"t": {"columns": [{"id": "int"}, "note"]}, "v": view}
    asset_project.write("model.yml", yaml.safe_dump({"lab": {"tables": tables}}))
    params = {"registry": "model.yml", "inputs": {"t": "in.csv"}, "zip_table": "zips.csv"}
    asset_project.define_assets(make_task_asset("m", "model", params | ALL_OPTIONS))
    asset_project.run()
    assert asset_project.read_rows("v") == [("é¦'", "RI"), ("b", None)]


def test_read_data_frame_applies_reader_options(project):
    path = project.write("in.csv", ALL_OPTIONS_CONTENT)
    frame, _ = read_data_frame(path, ALL_OPTIONS)
    assert frame.to_dict("list") == {"id": [1, 2], "note": ["é¦'", "b"]}
    with pytest.raises(InputError, match="`separator"):
        read_data_frame(project.write("in.csv", "id^note\n1^a\n"), {})


def test_harmonize_accepts_reader_options_as_flags(project):
    project.write("in.csv", "France^1\nTotal\n")
    flags = ("--separator", "^", "--column-names", "country,n", "--skip-footer-rows", "1")
    project.run_cli("harmonize", "in.csv", "country", "out.json", "--non-interactive", *flags)
    assert json.loads((project.directory / "out.json").read_text()) == {"France": "France"}
