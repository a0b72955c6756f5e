"""The `file_to_table` and `table_to_file` tasks."""

import csv
import gzip
import io
import json
import shutil
import subprocess
from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter

from tests.support.asset_project import make_export_asset, make_load_asset, make_sql_asset, on_postgres, on_warehouses

PLAIN_CSV = """code,iso,n,x,day,seen,ok,phone
02818,NA,1,1.5,2024-01-31,2024-01-31 10:00:00.25,true,+441234
10001,GB,NA,2,,2024-02-01T00:00:00,FALSE,+15550
"""
EXPECTED_ROWS = [
    ("02818", "NA", 1, 1.5, date(2024, 1, 31), datetime(2024, 1, 31, 10, 0, 0, 250000), True, "+441234"),
    ("10001", "GB", None, 2.0, None, datetime(2024, 2, 1), False, "+15550"),
]
CSV_VARIANTS = {
    "plain": PLAIN_CSV,
    "european": PLAIN_CSV.replace(",", ";").replace("1.5", "1,5").replace("2024-01-31;", "31.01.2024;"),
    "titled": "\ufeffAn export\r\n\r\n" + PLAIN_CSV.replace("\n", "\r\n") + ",,,\r\n",
    "padded tabs": PLAIN_CSV.replace(",", " \t"),
    "american": PLAIN_CSV.replace("2024-01-31 10:00:00.25", "1/31/2024 10:00:00.25 AM"),
}


@on_warehouses
def test_file_to_table_csv_variants_give_same_typed_rows(asset_project):
    for index, text in enumerate(CSV_VARIANTS.values()):
        asset_project.write(f"{index}.csv", text)
    asset_project.write("packed.csv.gz", gzip.compress(PLAIN_CSV.encode()))
    file_stems = [*map(str, range(len(CSV_VARIANTS))), "packed"]
    asset_project.define_assets(*(make_load_asset(f"t{stem}", f"{stem}.csv*") for stem in file_stems))
    asset_project.run()
    assert [asset_project.read_rows(f"t{stem}") for stem in file_stems] == [EXPECTED_ROWS] * len(file_stems)


@on_warehouses
def test_file_to_table_type_inference_includes_last_row(asset_project):
    filler = "".join(f"{index},{index},01/02/2024,,{'-' * 90}\n" for index in range(1, 45_000))
    asset_project.write("in.csv", f"code,x,day,late,pad\n{filler}007,0.5,12/31/2024,4,\n")
    asset_project.define_assets(make_load_asset("t", "in.csv"))
    asset_project.run()
    summary = "count(*), min(code), min(x), min(day), sum(late)"
    assert asset_project.read_rows("t", summary) == [(45_000, "007", 0.5, date(2024, 1, 2), 4)]


@on_warehouses
def test_file_to_table_multiple_files_are_combined_by_column_name(asset_project):
    asset_project.write("in/1.csv", "a,b\n1,x\n")
    asset_project.write("in/2.csv", "C,A\n2.5,2\n")
    asset_project.define_assets(make_load_asset("t", "in/*.csv", "stage.t", {"columns": {"a": "text"}}))
    asset_project.run()
    assert asset_project.read_rows("stage.t", "a, b, c") == [("1", "x", None), ("2", None, 2.5)]


@pytest.mark.parametrize(
    ("text", "params", "expected_message"),
    [
        ("a,b\n1,2\n3,4,5\n6,7\n", {}, "in.csv, row 3: it has more fields"),
        ("a,b\n1,2\n3,4\nTotal\n", {}, "in.csv, row 4: it has fewer fields"),
        ("a,A\n1,2\n", {}, "columns 1 and 2 have the same name"),
        ("day\n01/02/2024\n", {}, "Set `date_order`"),
        ('a,n\nx,"1,234"\n', {}, "row 2, column 'n': the mark in this number"),
        ("n\n1\nSmith\n", {"columns": {"n": "integer"}}, "row 3, column 'n': this value is not a whole"),
        ("n\n1\n", {"columns": {"nn": "text"}}, "Did you mean 'n'?"),
        ("1,Smith,2020-01-01\n2,Bob,2020-01-02\n", {}, "row 1 looks like data"),
        ("", {}, "in.csv is empty"),
        ("a\n\udce9\n", {}, "Set `encoding`"),
    ],
)
def test_file_to_table_invalid_file_fails_and_keeps_previous_table(asset_project, text, params, expected_message):
    asset_project.write("in.csv", "old\n1\n")
    asset_project.define_assets(make_load_asset("t", "in.csv"))
    asset_project.run()
    asset_project.write("in.csv", text.encode(errors="surrogateescape"))
    asset_project.define_assets(make_load_asset("t", "in.csv", params=params))
    message = asset_project.run_failing()
    assert expected_message in message and "Smith" not in message
    assert asset_project.read_rows("t") == [(1,)]


def test_file_to_table_options_resolve_ambiguous_values(asset_project):
    asset_project.write("in.csv", "day;n;note\n01/02/2024;1.234;-\n".encode("utf-16"))
    options = {"date_order": "mdy", "decimal_mark": ",", "na_values": "-", "encoding": "utf-16"}
    asset_project.define_assets(make_load_asset("t", "in.csv", params=options))
    asset_project.run()
    assert asset_project.read_rows("t") == [(date(2024, 1, 2), 1234, None)]


def test_file_to_table_workbook_with_two_tables_requires_sheet(asset_project):
    with xlsxwriter.Workbook(asset_project.directory / "in.xlsx") as workbook:
        for name, row in (("Old", ["007", 1]), ("New", ["008", 2.5])):
            sheet = workbook.add_worksheet(name)
            for index, cells in enumerate([["Results"], ["code", "x"], row]):
                sheet.write_row(index, 0, cells)
    asset_project.define_assets(make_load_asset("t", "in.xlsx"))
    assert "Set `sheet`" in asset_project.run_failing()
    asset_project.define_assets(make_load_asset("t", "in.xlsx", params={"sheet": "new"}))
    assert "its header is row 2" in asset_project.run().stderr
    assert asset_project.read_rows("t") == [("008", 2.5)]


@on_warehouses
def test_load_and_export_preserve_parquet_and_json_types(asset_project):
    table = pa.table(
        {
            "code": ["007", "", None],
            "note": ['a\t"b"\r\nc\\', "NA", "é"],
            "n": pa.array([1, None, -3], pa.int32()),
            "x": [0.1, 1e300, None],
            "price": pa.array([Decimal("1.50"), None, Decimal("-0.01")], pa.decimal128(9, 2)),
            "day": [date(2024, 1, 31), None, None],
            "seen": [datetime(2024, 1, 31, 1, 2, 3, 4), None, None],
            "zoned": [datetime(2024, 6, 1, tzinfo=UTC), None, None],
            "ok": [True, False, None],
        }
    )
    pq.write_table(table, asset_project.directory / "in [1].parquet")
    asset_project.write("in.jsonl", '{"code": "007", "tags": ["a"]}\n')
    outputs = ("out.parquet", "out.csv.gz", "out.tsv", "out.json")
    asset_project.define_assets(
        make_load_asset("t", "in [1].parquet"),
        make_load_asset("j", "in.jsonl"),
        *(make_export_asset(f"e{index}", "t", f"new/{name}") for index, name in enumerate(outputs)),
    )
    assert asset_project.run_for_results()["e0"]["metadata"]["row_count"] == 3
    assert asset_project.read_rows("j") == [("007", ["a"])]
    assert pq.read_table(asset_project.directory / "new/out.parquet").to_pylist() == table.to_pylist()
    text = gzip.decompress((asset_project.directory / "new/out.csv.gz").read_bytes()).decode()
    first_row = next(csv.DictReader(io.StringIO(text, newline="")))
    assert [first_row[name] for name in ("code", "note", "price", "ok")] == [
        "007",
        table["note"][0].as_py(),
        "1.50",
        "true",
    ]
    assert asset_project.read_text("new/out.tsv").startswith("code\tnote\t")
    assert json.loads(asset_project.read_text("new/out.json").splitlines()[0])["n"] == 1


@on_warehouses
def test_table_to_file_exports_single_column_null_rows(asset_project):
    asset_project.define_assets(
        make_sql_asset("t", "CREATE TABLE t AS SELECT * FROM (VALUES (NULL), (1), (NULL)) AS v(n)"),
        make_export_asset("e", "t", "t.parquet"),
    )
    asset_project.run()
    assert pq.read_table(asset_project.directory / "t.parquet")["n"].to_pylist() == [None, 1, None]


@on_warehouses
def test_table_to_file_replaces_only_managed_file_even_without_ledger(asset_project):
    asset_project.write("in.csv", "n\n1\n")
    asset_project.write("out.csv", "mine")
    asset_project.define_assets(make_load_asset("t", "in.csv"), make_export_asset("e", "t", "out.csv"))
    assert "out.csv: not created by carrot" in asset_project.run_failing()
    assert asset_project.read_text("out.csv") == "mine"
    (asset_project.directory / "out.csv").unlink()
    asset_project.run()
    shutil.rmtree(asset_project.directory / ".carrot")
    assert asset_project.build_assets() == ["e", "t"]
    asset_project.write("in.csv", "n\n2\n")
    asset_project.run()
    assert asset_project.read_text("out.csv") == "n\n2\n"


@pytest.mark.parametrize(
    ("text", "params", "columns", "expected_rows"),
    [
        (",age\n0,34\n1,51\n", {}, "column0, age", [(0, 34), (1, 51)]),
        (",,mean\nA,x,1.5\n", {}, "column1, mean", [("x", 1.5)]),
        ("dose\n1,5\n2,25\n", {}, "dose", [(1.5,), (2.25,)]),
        ("place,2019,2020\nGB,1,n/a\nNA,2,3\n", {}, 'place, "2020"', [("GB", None), ("NA", 3)]),
        ("1;Jane\n2;Bob\n", {"header_row": 0}, "column0, column1", [(1, "Jane"), (2, "Bob")]),
        ("a,b\nc,d\n1,2\n", {"header_row": 2}, "c, d", [(1, 2)]),
        ("name\nDoe, Jane\nRoe, Bob\n", {"separator": "tab"}, "name", [("Doe, Jane",), ("Roe, Bob",)]),
    ],
)
def test_file_to_table_header_and_separator_are_detected_or_configured(
    asset_project, text, params, columns, expected_rows
):
    asset_project.write("in.csv", text)
    asset_project.define_assets(make_load_asset("t", "in.csv", params=params))
    assert asset_project.run_for_results()["t"]["warnings"] == []
    assert asset_project.read_rows("t", columns) == expected_rows


def test_file_to_table_text_in_numeric_column_gives_warning(asset_project):
    asset_project.write("in.csv", "n,code\n1,10\nSmith,010\n")
    asset_project.define_assets(make_load_asset("t", "in.csv"))
    [warning] = asset_project.run_for_results()["t"]["warnings"]
    assert "row 3, column 'n': this value is not a number" in warning


def test_file_to_table_json_string_is_not_parsed_as_date(asset_project):
    asset_project.write("in.json", '[{"c": "10-11-12"}]')
    asset_project.define_assets(make_load_asset("j", "in.json"))
    asset_project.run()
    assert asset_project.read_rows("j") == [("10-11-12",)]


@on_postgres
def test_table_to_file_preserves_postgres_numeric_array_and_json(asset_project):
    query = """CREATE TABLE t AS SELECT 9007199254740993.5 AS n,
        ARRAY[1] AS a, '{"b": 2}'::jsonb AS j"""
    asset_project.define_assets(
        make_sql_asset("t", query), make_export_asset("p", "t", "t.parquet"), make_export_asset("j", "t", "t.json")
    )
    asset_project.run()
    assert pq.read_table(asset_project.directory / "t.parquet")["n"][0].as_py() == Decimal("9007199254740993.5")
    assert [json.loads(asset_project.read_text("t.json"))[name] for name in "aj"] == [[1], {"b": 2}]


@pytest.mark.parametrize("row_count", [0, 500])
def test_table_to_file_empty_or_multistream_gzip_round_trips(asset_project, monkeypatch, row_count):
    monkeypatch.setattr("carrot.transform.tables.table_to_file.BLOCK_BYTES", 100)
    numbers_asset = make_sql_asset("t", f"CREATE TABLE t AS SELECT range AS n FROM range({row_count})")
    exports = [make_export_asset(extension, "t", f"out.{extension}.gz") for extension in ("csv", "jsonl")]
    asset_project.define_assets(numbers_asset, *exports, make_load_asset("back", "out.csv.gz"))
    asset_project.run()
    assert asset_project.read_column("back", "n") == list(range(row_count))
    lines = subprocess.check_output(["gzip", "-dc", asset_project.directory / "out.jsonl.gz"]).splitlines()
    assert len(lines) == row_count
    assert not [path for path in asset_project.directory.glob(".carrot/scratch/*") if path.is_file()]
