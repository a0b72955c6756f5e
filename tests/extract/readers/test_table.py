"""`read_table`: common variants of each file format, and errors for unreadable files."""

import gzip
from datetime import date

import polars as pl
import pytest
import xlsxwriter

from carrot.errors import InputError
from carrot.extract.readers.options import ReadOptions
from carrot.extract.readers.table import read_table

PLAIN_CSV = "id,note\n01,NA\n2,x\n"
ROWS = [("01", "NA"), ("2", "x")]


def read_rows(path, encoding="utf-8", **options):
    batches = read_table(path, ["id", "note"], ReadOptions(encoding), **options)
    return [
        row for batch in batches for row in zip(*(column.to_pylist() for column in batch.columns.values()), strict=True)
    ]


@pytest.mark.parametrize(
    "text",
    [
        *(PLAIN_CSV.replace(",", separator) for separator in ",;\t|"),
        *(PLAIN_CSV.replace("\n", line_ending) for line_ending in ("\r", "\r\n", "\n\n", ",,\n", "\n,\n")),
        PLAIN_CSV.rstrip(),
        "\ufeff" + PLAIN_CSV,
        "Ward export\n\n" + PLAIN_CSV,
        "sep=;\n" + PLAIN_CSV.replace(",", ";"),
        '"id","note"\n"01","NA"\n"2","x"\n',
    ],
)
def test_read_table_csv_variants_give_same_rows(project, text):
    assert read_rows(project.write("t.csv", text)) == ROWS


def test_read_table_gzip_gives_same_rows(project):
    assert read_rows(project.write("t.csv.gz", gzip.compress(PLAIN_CSV.encode()))) == ROWS


def test_read_table_utf16_text_gives_same_rows(project):
    assert read_rows(project.write("t.txt", PLAIN_CSV.encode("utf-16")), encoding="utf-16") == ROWS


def test_read_table_parquet_and_xlsx_give_same_rows(project):
    frame = pl.DataFrame(ROWS, ["id", "note"], orient="row")
    frame.write_parquet(project.directory / "t.parquet")
    frame.write_excel(project.directory / "t.xlsx")
    assert read_rows(project.directory / "t.parquet") == read_rows(project.directory / "t.xlsx") == ROWS


def test_read_table_typed_values_give_exported_text(project):
    frame = pl.DataFrame({"id": [12345678901.0, None], "note": [date(2020, 1, 3), date(1999, 1, 1)]})
    frame.write_parquet(project.directory / "t.parquet")
    assert read_rows(project.directory / "t.parquet") == [("12345678901", "2020-01-03"), ("", "1999-01-01")]


def test_read_table_workbook_preserves_number_precision_and_text(project):
    cells = [2.5e-11, 0.00000012345, 1 / 3, 7, 0.1, "0.50", "007", "nan", True]
    with xlsxwriter.Workbook(project.directory / "t.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        sheet.write_row("B3", ["id", "note"])
        sheet.write_column("C4", cells)
    assert [note for _, note in read_rows(project.directory / "t.xlsx")] == [
        *("2.5e-11", "1.2345e-07", "0.333333333333333", "7", "0.1", "0.50", "007", "nan", "true")
    ]


def test_read_table_quote_inside_unquoted_value_is_literal(project):
    assert read_rows(project.write("t.csv", "id,note\n1,5'10\"\n2,x\n")) == [("1", "5'10\""), ROWS[1]]


@pytest.mark.parametrize(
    ("name", "content", "expected_message"),
    [
        ("t.csv", 'id,note\n1,ok\n2,"open\n3,x\n', "t.csv, row 3: an unclosed quote"),
        ("t.csv", 'id,note\n1,"open\n2,"shut"\n', "t.csv, row 2: an unclosed quote"),
        ("t.csv", b"id,note\n1,caf\xe9\n", "near row 2: not valid utf-8 text. Set `encoding`"),
        ("t.csv", "id,notes\n1,x\n", "'note'"),
        ("t.csv", "i d;no te\n1;x\n", "it has 'no te'"),
        ("t.csv", "id,note,id\n1,x,2\n", "'id'"),
        ("t.csv", "", "t.csv"),
        ("t.csv.gz", gzip.compress(PLAIN_CSV.encode(), mtime=0)[:-9], "truncated"),
        ("t.parquet", PLAIN_CSV, "not what its extension says"),
        ("t.xlsx", PLAIN_CSV, "not a workbook"),
    ],
)
def test_read_table_unreadable_file_error_names_cause(project, name, content, expected_message):
    with pytest.raises(InputError, match=expected_message):
        read_rows(project.write(name, content))
