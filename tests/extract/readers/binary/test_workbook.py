"""Reading .xlsx and .xls workbooks."""

import re
from datetime import date, datetime

import pytest
import xlsxwriter

from carrot.errors import InputError
from carrot.extract.readers.table import read_table
from tests.support.binary_files import read_table_file, rewrite_member, write_workbook

SHEET_MEMBER = "xl/worksheets/sheet1.xml"
TABLE = [["id", "code"], ["1", "A"], ["2", "B"]]


@pytest.fixture(params=[".xlsx", ".xls"])
def path(request, tmp_path):
    return tmp_path / f"table{request.param}"


@pytest.mark.parametrize("uses_1904", [False, True])
def test_workbook_typed_cells_give_exported_text(path, uses_1904):
    cells = [
        (7, "7"),
        (12345678901234, "12345678901234"),
        (2.5e-11, "2.5e-11"),
        (1 / 3, "0.333333333333333"),
        ("0.50", "0.50"),
        (True, "true"),
        ("\0", ""),
        ((7, "000"), "007"),
        ((0, "000"), "000"),
        ((8.5, "000.0"), "008.5"),
        ((21341234, r"00000\-0000"), "021341234"),
        ((1234, "000"), "1234"),
        (("7", "000"), "7"),
        ((1234.567, "#,##0.00"), "1234.567"),
        ((5, '0 "hrs"'), "5"),
        ((0.45, "0%"), "0.45"),
        (date(2020, 1, 15), "2020-01-15 00:00:00"),
        (datetime(2020, 1, 15, 10, 30), "2020-01-15 10:30:00"),
        ((datetime(2020, 1, 15, 10, 30), "h:mm"), "2020-01-15 10:30:00"),
        ((0.4375, "h:mm"), "10:30:00"),
        ((0, "h:mm"), "00:00:00"),
        ((0.75, "[$-409]h:mm:ss AM/PM;@"), "18:00:00"),
        ((1.5, "[h]:mm"), "36:00:00"),
    ]
    rows = [[None, "id", "value"], *([None, "1", cell] for cell, _ in cells)]
    write_workbook(path, [[], *rows], uses_1904=uses_1904)
    assert read_table_file(path, ["value"]) == [[expected] for _, expected in cells]


def test_workbook_values_right_of_header_are_named_by_index(path):
    rows = [["id", "pressure"], [1, 120, 80], [2, 135, 90, None, "note"]]
    assert read_table_file(write_workbook(path, rows, [(0, 0, 1, 2)])) == [
        ["id", "pressure", "column2", "column4"],
        ["1", "120", "80", ""],
        ["2", "135", "90", "note"],
    ]
    assert read_table_file(path, ["id", "column2"]) == [["1", "80"], ["2", "90"]]


def test_workbook_merged_rows_repeat_value_without_adding_rows(path):
    rows = [["id", "code"], [1, "A"], [None, "B"], [2, "C"], [], [None, "D"]]
    write_workbook(path, rows, [(1, 2, 0, 0), (3, 4, 0, 0), (3, 4, 1, 1)])
    assert read_table_file(path, ["id", "code"]) == [["1", "A"], ["1", "B"], ["2", "C"], ["", "D"]]


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ((), [["id", "pressure high", "pressure low"], ["1", "120", "80"]]),
        (["id", "low"], [["1", "80"]]),
        (["id"], [["1"]]),
    ],
)
def test_workbook_merged_header_rows_are_not_data(path, columns, expected):
    rows = [["id", "pressure"], [None, "high", "low"], [1, 120, 80]]
    assert read_table_file(write_workbook(path, rows, [(0, 1, 0, 0), (0, 0, 1, 2)]), columns) == expected


def test_workbook_row_numbers_match_spreadsheet(path):
    write_workbook(path, [[], ["Title"], TABLE[0], TABLE[1], [], TABLE[2]])
    assert [batch.row_numbers.tolist() for batch in read_table(path, ["id"])] == [[4, 6]]


@pytest.mark.parametrize("columns", [(), ["id", "code"]])
@pytest.mark.parametrize(
    ("sheets", "options"),
    [
        ({"Empty": [], "Notes": [["Exported today"]], "Data": TABLE}, {}),
        ({"Old": [*TABLE, ["3", "C"]], "New": TABLE}, {"sheet": "new"}),
        ([TABLE[0], *TABLE], {"header_row": 2}),
        (TABLE[1:], {"column_names": ["id", "code"]}),
        ([["x", "y"], *TABLE[1:]], {"column_names": ["id", "code"], "header_row": 1}),
        ([*TABLE, ["Total", 2], [], ["Confidential", None, "x"]], {"skip_footer_rows": 3}),
        (TABLE, {"column_names": ["id", "code"]}),
        ([*TABLE[:2], TABLE[0], TABLE[2]], {}),
        ([TABLE[0], ["--", "----"], *TABLE[1:], [], ["(2 rows affected)"]], {}),
        ([*TABLE, ["(2 rows affected)"], [], ["Completion time: 2024-01-02"]], {}),
    ],
)
def test_workbook_reader_options_select_table(path, sheets, options, columns):
    rows = read_table_file(write_workbook(path, sheets), columns, **options)
    assert rows == (TABLE[1:] if columns else TABLE)


def test_workbook_header_row_zero_names_columns_by_index(path):
    assert read_table_file(write_workbook(path, TABLE[1:]), ["column1"], header_row=0) == [["A"], ["B"]]


def test_workbook_header_only_has_no_rows(path):
    assert read_table_file(write_workbook(path, TABLE[:1])) == TABLE[:1]


def test_workbook_hidden_lookup_sheet_is_ignored(path):
    write_workbook(path, {"Lists": [["a", "b"], [1, 2]], "Data": TABLE}, hidden_sheets=["Lists"])
    assert read_table_file(path) == TABLE


@pytest.mark.parametrize(
    ("sheets", "options", "message"),
    [
        ({"Old": TABLE, "New": TABLE}, {}, r"'Old' \(hidden\) and 'New' both hold .* set `sheet`"),
        (TABLE, {"sheet": "Date"}, "no sheet 'Date'. Did you mean 'Data'"),
        (TABLE, {"header_row": 2}, "no column 'id'"),
        ([], {}, "is empty"),
    ],
)
def test_workbook_table_not_found_names_cause(path, sheets, options, message):
    with pytest.raises(InputError, match=message):
        read_table_file(write_workbook(path, sheets, hidden_sheets=["Old"]), ["id"], **options)


@pytest.mark.parametrize("content", [b"", b"<html><table></table></html>"])
def test_workbook_non_workbook_content_raises_input_error(path, content):
    path.write_bytes(content)
    with pytest.raises(InputError, match="not a workbook"):
        read_table_file(path)


def write_formulas(path, results):
    with xlsxwriter.Workbook(path) as workbook:
        sheet = workbook.add_worksheet()
        sheet.write_row(0, 0, ["id", "value"])
        for row, result in enumerate(results, 1):
            sheet.write(row, 0, row)
            sheet.write_formula(row, 1, "=A2*2", None, result)
    return path


def test_xlsx_formulas_give_stored_results(tmp_path):
    path = write_formulas(tmp_path / "table.xlsx", [2, 0, "text", "#DIV/0!", "blank"])
    rewrite_member(path, SHEET_MEMBER, lambda xml: xml.replace(b"blank", b""))
    assert read_table_file(path, ["value"]) == [["2"], ["0"], ["text"], [""], [""]]


@pytest.mark.parametrize("result", [b"<v />", b"<v></v>", b"", b"<v>0</v>"])
def test_xlsx_formula_without_result_fails_only_its_column(tmp_path, result):
    path = write_formulas(tmp_path / "table.xlsx", [99])
    rewrite_member(path, SHEET_MEMBER, lambda xml: xml.replace(b"<v>99</v>", result))
    assert read_table_file(path, ["id"]) == [["1"]]
    with pytest.raises(InputError, match="cell B2: the formula has no stored result"):
        read_table_file(path, ["value"])


def test_xlsx_large_namespace_prefixed_sheet_keeps_formats_and_merges(tmp_path):
    path = tmp_path / "table.xlsx"
    with xlsxwriter.Workbook(path) as workbook:
        sheet = workbook.add_worksheet()
        sheet.write_row(0, 0, ["id", "code"])
        sheet.merge_range(1, 0, 30_000, 0, "P1")
        sheet.write_column(1, 1, range(30_000), workbook.add_format({"num_format": "000000"}))
    rewrite_member(path, SHEET_MEMBER, lambda xml: re.sub(rb"<(/?)\b", rb"<\1x:", xml).replace(b"xmlns=", b"xmlns:x="))
    assert read_table_file(path, ["id", "code"]) == [["P1", f"{index:06}"] for index in range(30_000)]


@pytest.mark.parametrize("blank_rows", [[], [[]]])
def test_workbook_narrow_preamble_is_not_header(path, blank_rows):
    table = [["id", "day", "code", "value"], ["1", "2020-01-02", "A", "5"]]
    write_workbook(path, [["Period", "Q1"], ["By", "A B"], *blank_rows, *table])
    assert read_table_file(path) == table


def test_xlsx_error_value_unknown_to_library_names_sheet(tmp_path):
    path = write_formulas(tmp_path / "table.xlsx", ["#NUM!"])
    rewrite_member(path, SHEET_MEMBER, lambda xml: xml.replace(b"#NUM!", b"#SPILL!"))
    with pytest.raises(InputError, match="sheet 'Sheet1' is damaged, or has an error value"):
        read_table_file(path)


@pytest.mark.parametrize(
    ("second_row", "expected"),
    [
        (["id", "high", "low"], ["id", "high", "low"]),
        (["p0", "NA", "NA"], ["person", "pressure", "column2"]),
        (["p0", 130, "refused"], ["person", "pressure", "column2"]),
    ],
)
def test_workbook_second_row_is_header_only_if_it_names_every_column(path, second_row, expected):
    write_workbook(path, [["person", "pressure"], second_row, ["p1", 120, 80]])
    assert read_table_file(path)[0] == expected
