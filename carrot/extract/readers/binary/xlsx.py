"""Loads the sheets of an .xlsx workbook.

fastexcel reads the values. `scan_sheet_markup` searches the sheet's XML for what fastexcel does not report: number
formats, merged cells and formulas.
"""

import posixpath
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import IO, Any, Literal
from xml.etree import ElementTree
from zipfile import BadZipFile, ZipFile

import fastexcel
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from carrot.errors import InputError
from carrot.extract.readers.binary.isolation import ReadLimits
from carrot.extract.readers.binary.text_conversion import format_as_text
from carrot.extract.readers.binary.workbook import (
    BUILTIN_TIME_FORMATS,
    CellAddress,
    MergedRange,
    NumberFormat,
    WorkbookReader,
    Worksheet,
    format_column_letters,
    parse_number_format,
)
from carrot.extract.readers.options import ReadOptions

BLOCK_BYTES = 1 << 20
NAMESPACE_PREFIX = re.compile(rb"<(\w+:)worksheet\b")
ADDRESS = rb'(?=[^<>]* r="(?P<letters>[A-Z]{1,3})(?P<row>[0-9]{1,9})")'
FORMULA = rb"<f\b[^<>]*(?:/>|>[^<]*</f>)\s*"
CELL_START = re.compile(rb"<c" + ADDRESS)
FORMULA_CELL = re.compile(
    rb"<c%b(?P<attributes>[^<>]*)>\s*%b(?P<tag><v\s*/>|<v\b[^<>]*>(?P<value>[^<]*)</v>)?\s*</c>" % (ADDRESS, FORMULA)
)
# A tag that closes itself is a cell with a format and no value.
COLUMN_PAST_Z = re.compile(rb' r="([A-Z]{2,3})[0-9]+"[^<>/]*>')
MERGED_RANGE = re.compile(rb'<mergeCell ref="([A-Z]{1,3})([0-9]{1,9}):[A-Z]+([0-9]{1,9})"')
# fastexcel's text stops at nine decimals.
LONG_FRACTIONS = (re.compile(rb"\.[0-9]{10}"), re.compile(rb"-(?<=[0-9][eE]-)[0-9]"))
MAX_UNPACKED_BYTES = 4 << 30
# fastexcel allocates this for each cell of the rectangle around a sheet's values, even if empty.
CELL_BYTES = 32
NUMBER_PATTERN = r"^-?[0-9]+(\.[0-9]+)?$"


class XlsxReader(WorkbookReader):
    """Reads an .xlsx workbook, which is a zip of XML members."""

    def __init__(self, path: Path, options: ReadOptions, limits: ReadLimits) -> None:
        super().__init__(path, options, limits)
        try:
            self._archive = ZipFile(path)
            self._check_unpacked_size()
            self._excel_reader = fastexcel.read_excel(path.absolute())
        except BadZipFile, fastexcel.FastExcelError:
            raise InputError(
                f"{path} is not a workbook that can be read. Save it again as .xlsx with no password, or as CSV."
            ) from None
        self._members = {_normalize_member_name(name): name for name in self._archive.namelist()}
        workbook_member, *_ = self._read_relationships("/", "officeDocument").values()
        workbook = self._parse_member(workbook_member)
        targets = self._read_relationships(workbook_member, "worksheet")
        self._sheet_members: dict[str, str] = {}
        self.hidden_sheet_names = set()
        for sheet in workbook.iterfind("{*}sheets/{*}sheet"):
            sheet_id = next(value for key, value in sheet.items() if key.endswith("}id"))
            if sheet_id in targets:
                self._sheet_members[sheet.attrib["name"]] = targets[sheet_id]
                if sheet.get("state", "visible") != "visible":
                    self.hidden_sheet_names.add(sheet.attrib["name"])
        self.sheet_names = list(self._sheet_members)
        self._is_uncalculated = any(
            settings.get("fullCalcOnLoad") in ("1", "true") for settings in workbook.iterfind("{*}calcPr")
        )
        self._formats_by_style = self._read_number_formats(workbook_member)

    def load_sheet(self, name: str) -> Worksheet:
        """Return the sheet `name`, or raise `InputError` if its extent would exhaust memory."""
        with self._open_member(self._sheet_members[name]) as xml:
            markup = scan_sheet_markup(xml, self._formats_by_style)
        self._check_sheet_size(name, markup)
        columns, first_column = self._load_columns(name, "string")
        columns = list(map(format_as_text, columns))
        if markup.has_long_fractions:
            numbers, _ = self._load_columns(name, "float")
            columns = list(map(_restore_digits, columns, numbers, strict=True))
        uncalculated_cells = markup.formulas_without_result
        # XlsxWriter stores 0 for every formula, and asks the spreadsheet program to recalculate.
        if self._is_uncalculated and not markup.has_other_formulas:
            uncalculated_cells = sorted(uncalculated_cells + markup.formulas_with_zero)
        sheet = Worksheet(name, columns, first_column, markup.merged_ranges, uncalculated_cells)
        sheet.replace_values(markup.formatted_values)
        return sheet

    def _load_columns(self, name: str, data_type: Literal["string", "float"]) -> tuple[list[pa.Array], int]:
        """Return the columns, and the index in the worksheet of the first."""
        indices = []

        def record_index(column: Any) -> bool:
            indices.append(column.absolute_index)
            return True

        try:
            values = self._excel_reader.load_sheet(
                name, header_row=None, skip_rows=0, dtypes=data_type, use_columns=record_index, eager=True
            )
        except fastexcel.FastExcelError:
            raise InputError(
                f"{self._path}: sheet '{name}' is damaged, or has an error value such as #SPILL! "
                "or #CALC!. Correct it and save it again, or save it as CSV."
            ) from None
        return values.columns, min(indices, default=0)

    def _open_member(self, name: str) -> IO[bytes]:
        return self._archive.open(self._members[name])

    def _parse_member(self, name: str) -> ElementTree.Element:
        with self._open_member(name) as xml:
            return ElementTree.parse(xml).getroot()

    def _read_relationships(self, source: str, relationship_type: str) -> dict[str, str]:
        """Return the members of that type that the member `source` refers to, by id."""
        directory, name = posixpath.split(source)
        relationships = self._parse_member(posixpath.join(directory, "_rels", f"{name}.rels"))
        return {
            relationship.attrib["Id"]: _normalize_member_name(relationship.attrib["Target"], directory)
            for relationship in relationships
            if relationship.attrib["Type"].endswith(f"/{relationship_type}")
        }

    def _read_number_formats(self, workbook_member: str) -> dict[int, NumberFormat]:
        members = list(self._read_relationships(workbook_member, "styles").values())
        if not members or members[0] not in self._members:
            return {}
        styles = self._parse_member(members[0])
        codes = BUILTIN_TIME_FORMATS | {
            int(number_format.attrib["numFmtId"]): number_format.get("formatCode", "")
            for number_format in styles.iterfind("{*}numFmts/{*}numFmt")
        }
        return {
            index: number_format
            for index, style in enumerate(styles.iterfind("{*}cellXfs/{*}xf"))
            if (number_format := parse_number_format(codes.get(int(style.get("numFmtId", 0)), "")))
        }

    def _check_unpacked_size(self) -> None:
        unpacked_bytes = sum(member.file_size for member in self._archive.infolist())
        if unpacked_bytes > min(MAX_UNPACKED_BYTES, self._limits.max_memory_bytes):
            raise InputError(
                f"{self._path} unpacks to {unpacked_bytes >> 20:,} MB, which is more than the "
                "limit for a workbook of its size. Save it as CSV."
            )

    def _check_sheet_size(self, name: str, markup: SheetMarkup) -> None:
        if markup.row_count * markup.column_count * CELL_BYTES > self._limits.max_memory_bytes:
            raise InputError(
                f"{self._path}: sheet '{name}' reaches column {format_column_letters(markup.column_count - 1)} and row "
                f"{markup.row_count:,}, which needs more than {self._limits.max_memory_bytes >> 20:,} MB of memory. "
                "Delete any stray cells there, save it as CSV, or choose another sheet with "
                f"{self._options.format_setting('sheet')}."
            )


def _normalize_member_name(name: str, directory: str = "/") -> str:
    return posixpath.normpath(posixpath.join(directory, name.replace("\\", "/"))).lower()


def _restore_digits(texts: pa.Array, numbers: pa.Array) -> pa.Array:
    """Return `texts` with the 15 digits of `numbers` that a spreadsheet shows.

    fastexcel's text stops at nine decimals, so it gives 0 for 2e-10.
    """
    stored_numbers = numbers.cast(pa.float64()).to_numpy(zero_copy_only=False)
    parsed = pc.if_else(pc.match_substring_regex(texts, NUMBER_PATTERN), texts, None).cast(pa.float64())
    is_rounded = np.abs(parsed.to_numpy(zero_copy_only=False) - stored_numbers) > np.abs(stored_numbers) * 1e-15
    digits = pa.array([f"{number:.15g}" for number in stored_numbers[is_rounded]], pa.string())
    return pc.replace_with_mask(texts, pa.array(is_rounded), digits)


@dataclass
class SheetMarkup:
    """What `scan_sheet_markup` collects from a worksheet's XML."""

    # Lower bounds of the extent of the cells that have values.
    row_count: int = 0
    column_count: int = 0
    has_long_fractions: bool = False
    formatted_values: list[tuple[CellAddress, str]] = field(default_factory=list)
    merged_ranges: list[MergedRange] = field(default_factory=list)
    formulas_without_result: list[CellAddress] = field(default_factory=list)
    formulas_with_zero: list[CellAddress] = field(default_factory=list)
    has_other_formulas: bool = False


def scan_sheet_markup(xml: IO[bytes], formats_by_style: Mapping[int, NumberFormat]) -> SheetMarkup:
    """Scan the worksheet `xml`. Numbers in the styles of `formats_by_style` are formatted."""
    markup = SheetMarkup()
    for block in _read_blocks(xml):
        _record_extent(block, markup)
        markup.has_long_fractions |= any(pattern.search(block) for pattern in LONG_FRACTIONS)
        markup.merged_ranges += [
            MergedRange(_parse_column_letters(letters), int(first_row) - 1, int(last_row))
            for letters, first_row, last_row in MERGED_RANGE.findall(block)
            if int(last_row) > int(first_row)
        ]
        if b"<f>" in block or b"<f " in block:
            _record_formulas(block, markup)
        if formats_by_style:
            markup.formatted_values += _format_numbers(block, formats_by_style)
    return markup


def _read_blocks(xml: IO[bytes]) -> Iterator[bytes]:
    """Yield the XML with no namespace prefix, in blocks that end before a cell or a merge."""
    block = xml.read(BLOCK_BYTES)
    prefix = NAMESPACE_PREFIX.search(block)
    while block:
        if prefix:
            block = block.replace(b"<" + prefix[1], b"<").replace(b"</" + prefix[1], b"</")
        next_block = xml.read(BLOCK_BYTES)
        end = max(block.rfind(b"<c "), block.rfind(b"<mergeCell "))
        if not next_block:
            end = len(block)
        elif end <= 0:
            end = max(block.rfind(b"<"), 0) or len(block)
        yield block[:end]
        block = block[end:] + next_block


def _record_extent(block: bytes, markup: SheetMarkup) -> None:
    columns = set(COLUMN_PAST_Z.findall(block))
    last_value = max(block.rfind(b"</v>"), block.rfind(b"</is>"), 0)
    if cell := CELL_START.match(block, max(block.rfind(b"<c ", 0, last_value), 0), last_value):
        markup.row_count = max(markup.row_count, int(cell["row"]))
        columns.add(cell["letters"])
    for letters in columns:
        markup.column_count = max(markup.column_count, _parse_column_letters(letters) + 1)


def _record_formulas(block: bytes, markup: SheetMarkup) -> None:
    for cell in FORMULA_CELL.finditer(block):
        is_empty_string = cell["tag"] and b't="str"' in cell["attributes"]
        if cell["value"] == b"0":
            markup.formulas_with_zero.append(_parse_address(cell))
        elif cell["value"] or is_empty_string:
            markup.has_other_formulas = True
        else:
            markup.formulas_without_result.append(_parse_address(cell))


def _format_numbers(block: bytes, formats_by_style: Mapping[int, NumberFormat]) -> Iterator[tuple[CellAddress, str]]:
    """Yield the address and text of each number in `block` that its format changes."""
    styles = b"|".join(b"%d" % style for style in formats_by_style)
    pattern = (
        rb'<c(?=[^<>]* s="(?P<style>%b)")%b(?![^<>]* t="(?!n"))[^<>]*>\s*(?:%b)?'
        rb"<v>(?P<value>-?[0-9.]+(?:[eE][-+]?[0-9]+)?)</v>" % (styles, ADDRESS, FORMULA)
    )
    for cell in re.finditer(pattern, block):
        if text := formats_by_style[int(cell["style"])].format_number(float(cell["value"])):
            yield _parse_address(cell), text


def _parse_address(cell: re.Match[bytes]) -> CellAddress:
    return CellAddress(int(cell["row"]) - 1, _parse_column_letters(cell["letters"]))


@cache
def _parse_column_letters(letters: bytes) -> int:
    number = 0
    for letter in letters:
        number = number * 26 + letter - ord("A") + 1
    return number - 1
