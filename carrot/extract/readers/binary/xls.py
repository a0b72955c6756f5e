"""Loads the sheets of an .xls workbook, with xlrd, which also reports formats and merges."""

import io
from pathlib import Path

import pyarrow as pa
import xlrd

from carrot.errors import InputError
from carrot.extract.readers.binary.isolation import ReadLimits
from carrot.extract.readers.binary.text_conversion import format_as_text
from carrot.extract.readers.binary.workbook import MergedRange, WorkbookReader, Worksheet, parse_number_format
from carrot.extract.readers.options import ReadOptions

# The serial number of 10000-01-01 in each date system, by `Book.datemode`.
MAX_DATE_SERIALS = (2_958_466, 2_957_004)


class XlsReader(WorkbookReader):
    """Reads an Excel 97-2003 workbook."""

    def __init__(self, path: Path, options: ReadOptions, limits: ReadLimits) -> None:
        super().__init__(path, options, limits)
        try:
            self._book = xlrd.open_workbook(
                file_contents=path.read_bytes() or b"\0", logfile=io.StringIO(), formatting_info=True, ragged_rows=True
            )
        except xlrd.XLRDError:
            raise InputError(
                f"{path} is not a workbook that can be read. Some programs give the name .xls to "
                "HTML or text. Save it again as .xlsx with no password, or as CSV."
            ) from None
        self.sheet_names = self._book.sheet_names()
        self.hidden_sheet_names = {sheet.name for sheet in self._book.sheets() if sheet.visibility}
        codes = {key: code.format_str or "" for key, code in self._book.format_map.items()}
        self._formats_by_style = {
            style.xf_index: parse_number_format(codes.get(style.format_key, "")) for style in self._book.xf_list
        }

    def load_sheet(self, name: str) -> Worksheet:
        sheet = self._book.sheet_by_name(name)
        texts_by_column: dict[int, dict[int, str]] = {}
        row_count = 0
        for row in range(sheet.nrows):
            for column, cell_type in enumerate(sheet.row_types(row)):
                if cell_type and (text := self._format_cell(sheet.cell(row, column))):
                    texts_by_column.setdefault(column, {})[row] = text
                    row_count = row + 1
        first_column = min(texts_by_column, default=0)
        columns = []
        for column in range(first_column, max(texts_by_column, default=-1) + 1):
            texts = map(texts_by_column.pop(column, {}).get, range(row_count))
            columns.append(format_as_text(pa.array(texts, pa.string(), size=row_count)))
        merged_ranges = [
            MergedRange(column, start_row, stop_row)
            for start_row, stop_row, column, _ in sheet.merged_cells
            if stop_row > start_row + 1
        ]
        return Worksheet(name, columns, first_column, merged_ranges)

    def _format_cell(self, cell: xlrd.sheet.Cell) -> str:
        """Return the text that the same cell has in an .xlsx workbook."""
        if cell.ctype == xlrd.XL_CELL_TEXT:
            return str(cell.value)
        if cell.ctype == xlrd.XL_CELL_BOOLEAN:
            return "true" if cell.value else "false"
        if cell.ctype not in (xlrd.XL_CELL_NUMBER, xlrd.XL_CELL_DATE):
            return ""
        number = float(cell.value)
        number_format = self._formats_by_style.get(cell.xf_index)
        if number_format and (text := number_format.format_number(number)):
            return text
        if cell.ctype == xlrd.XL_CELL_DATE and 0 <= number < MAX_DATE_SERIALS[self._book.datemode]:
            timestamp = xlrd.xldate_as_datetime(number, self._book.datemode)
            return str(timestamp.isoformat(" ", "milliseconds")).removesuffix(".000")
        return f"{number:.0f}" if number.is_integer() else f"{number:.15g}"
