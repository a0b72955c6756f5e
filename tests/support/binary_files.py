"""Writes .xls and .xlsx workbooks, and reads a table file of any format as lists of strings."""

from datetime import date, datetime
from functools import cache
from zipfile import ZIP_DEFLATED, ZipFile

import xlsxwriter
import xlwt

from carrot.extract.readers.options import ReadOptions
from carrot.extract.readers.table import open_table


def read_table_file(path, columns=(), **options):
    """Return the header and the rows. With `columns`, return only their rows."""
    with open_table(path, columns, ReadOptions(**options), all_columns=not columns) as table:
        keys = list(columns) or sorted(table.column_indices, key=table.column_indices.get)
        rows = [] if columns else [[table.column_names[table.column_indices[key]] for key in keys]]
        for batch in table.batches:
            rows += map(list, zip(*(batch.columns[key].to_pylist() for key in keys), strict=True))
        return rows


def write_workbook(path, sheets, merges=(), hidden_sheets=(), uses_1904=False):
    """Write `sheets`, a list of rows or a mapping from name to rows.

    A cell is None, a value or `(value, number_format)`. Each of `merges` is `(first_row,
    last_row, first_column, last_column)`, counted from 0.
    """
    sheets = sheets if isinstance(sheets, dict) else {"Data": sheets}
    write = _write_xls if path.suffix == ".xls" else _write_xlsx
    write(path, sheets, merges, hidden_sheets, uses_1904)
    return path


def _iterate_cells(rows):
    for row, values in enumerate(rows):
        for column, cell in enumerate(values):
            if cell is not None:
                default_format = "yyyy-mm-dd hh:mm" if isinstance(cell, date | datetime) else "General"
                yield row, column, *(cell if isinstance(cell, tuple) else (cell, default_format))


def _write_xlsx(path, sheets, merges, hidden_sheets, uses_1904):
    with xlsxwriter.Workbook(path, {"date_1904": uses_1904}) as workbook:
        for name, rows in sheets.items():
            sheet = workbook.add_worksheet(name)
            if name in hidden_sheets:
                sheet.hide()
            else:
                sheet.activate()
            for first_row, last_row, first_column, last_column in merges:
                sheet.merge_range(first_row, first_column, last_row, last_column, "")
            for row, column, value, number_format in _iterate_cells(rows):
                sheet.write(row, column, value, workbook.add_format({"num_format": number_format}))


def _write_xls(path, sheets, merges, hidden_sheets, uses_1904):
    workbook = xlwt.Workbook()
    get_style = cache(lambda number_format: xlwt.easyxf(num_format_str=number_format))
    workbook.dates_1904 = uses_1904
    for name, rows in sheets.items():
        sheet = workbook.add_sheet(name, cell_overwrite_ok=True)
        sheet.visibility = int(name in hidden_sheets)
        for merge in merges:
            sheet.merge(*merge)
        for row, column, value, number_format in _iterate_cells(rows):
            sheet.write(row, column, value, get_style(number_format))
    workbook.save(str(path))


def rewrite_member(path, name, rewrite):
    """Replace the bytes of the member `name` of an .xlsx file with `rewrite(bytes)`."""
    with ZipFile(path) as archive:
        members = {member: archive.read(member) for member in archive.namelist()}
    rewritten = rewrite(members[name])
    assert rewritten != members[name]
    with ZipFile(path, "w", ZIP_DEFLATED) as archive:
        for member, content in (members | {name: rewritten}).items():
            archive.writestr(member, content)
    return path
