"""Reading SAS, Stata and SPSS files."""

import sys
from datetime import date, datetime

import pandas as pd
import polars as pl
import pyarrow as pa
import pyreadstat
import pytest

from carrot.errors import InputError
from carrot.extract.readers.binary import statistical
from carrot.extract.readers.binary.isolation import ReadLimits
from carrot.extract.readers.binary.statistical import get_date_converter
from carrot.extract.readers.binary.text_conversion import format_as_text
from carrot.extract.readers.options import ReadOptions
from tests.support.binary_files import read_table_file

WRITE_FUNCTIONS = {".xpt": pyreadstat.write_xport, ".dta": pyreadstat.write_dta, ".sav": pyreadstat.write_sav}
SAS_DAY = (date(2020, 1, 15) - date(1960, 1, 1)).days
SPSS_SECOND = (date(2020, 1, 15) - date(1582, 10, 14)).days * 86400


def write_statistical(path, columns, **options):
    WRITE_FUNCTIONS[path.suffix](pl.DataFrame(columns), path, **options)
    return path


@pytest.fixture(params=WRITE_FUNCTIONS)
def path(request, tmp_path):
    return tmp_path / f"table{request.param}"


def test_statistical_file_values_give_exported_text(path):
    columns = {
        "id": [12345678901.0, 2.0],
        "code": ["007", ""],
        "value": [0.1, None],
        "day": [date(1950, 1, 15), None],
        "seen": [datetime(2020, 1, 15, 10, 30), None],
    }
    assert read_table_file(write_statistical(path, columns)) == [
        list(columns),
        ["12345678901", "007", "0.1", "1950-01-15", "2020-01-15 10:30:00"],
        ["2", "", "", "", ""],
    ]


@pytest.mark.parametrize(
    ("suffix", "display_format", "number", "expected"),
    [
        (".xpt", "DATE9.", SAS_DAY, "2020-01-15"),
        (".xpt", "yymmddn8", SAS_DAY, "2020-01-15"),
        (".xpt", "WORDDATE18", SAS_DAY, "2020-01-15"),
        (".xpt", "MONYY7", -1, "1959-12-31"),
        (".xpt", "DTDATE9", SAS_DAY * 86400, "2020-01-15 00:00:00"),
        (".xpt", "E8601DT26.6", SAS_DAY * 86400 + 0.25, "2020-01-15 00:00:00.25"),
        (".xpt", "TIME8", 36 * 3600, "36:00:00"),
        (".xpt", "BEST12", 7, None),
        (".sav", "EDATE10", SPSS_SECOND + 60, "2020-01-15"),
        (".sav", "MOYR8", SPSS_SECOND, "2020-01-15"),
        (".sav", "DATETIME20", SPSS_SECOND + 60, "2020-01-15 00:01:00"),
        (".sav", "TIME8", 60, "00:01:00"),
        (".sav", "F8.2", 7, None),
        (".dta", "%tdDD/NN/CCYY", SAS_DAY, "2020-01-15"),
        (".dta", "%-d", SAS_DAY, "2020-01-15"),
        (".dta", "%tc", SAS_DAY * 86400e3 + 1500, "2020-01-15 00:00:01.5"),
        (".dta", "%tC", SAS_DAY * 86400e3 + 27_000, "2020-01-15 00:00:00"),
        (".dta", "%tcHH:MM", 60_000, "00:01:00"),
        (".dta", "%tm", 720, "2020-01"),
        (".dta", "%tq", -1, "1959q4"),
        (".dta", "%ty", 2020, None),
        (".dta", "%9.0g", 7, None),
    ],
)
def test_get_date_converter_display_format_gives_date(suffix, display_format, number, expected):
    convert = get_date_converter(suffix, display_format)
    texts = convert and format_as_text(convert(pa.array([number, None], pa.float64()))).to_pylist()
    assert texts == (expected and [expected, ""])


def test_spss_declared_missing_is_empty_and_labels_are_not_applied(tmp_path):
    path = write_statistical(
        tmp_path / "table.sav",
        {"sex": [1.0, 99.0]},
        missing_ranges={"sex": [99.0]},
        variable_value_labels={"sex": {1: "Male"}},
    )
    assert read_table_file(path, ["sex"]) == [["1"], [""]]


def test_stata_extended_missing_value_is_empty(tmp_path):
    frame = pd.DataFrame({"value": [1.0, "a"]}, dtype=object)
    pyreadstat.write_dta(frame, tmp_path / "missing.dta", missing_user_values={"value": ["a"]})
    assert read_table_file(tmp_path / "missing.dta", ["value"]) == [["1"], [""]]


def test_stata_float32_keeps_shortest_representation(tmp_path):
    pd.DataFrame({"value": [250.1]}, dtype="float32").to_stata(tmp_path / "float.dta")
    assert read_table_file(tmp_path / "float.dta", ["value"]) == [["250.1"]]


@pytest.mark.parametrize("row_count", [0, 40, 47])
def test_statistical_reader_small_chunks_give_each_row_once(path, monkeypatch, row_count):
    ids = pl.Series(range(row_count), dtype=pl.Float64)
    options = {"row_compress": True} if path.suffix == ".sav" else {}
    write_statistical(path, {"id": ids}, **options)
    monkeypatch.setattr(statistical, "CHUNK_BYTES", 10 * (8 + statistical.PYTHON_OBJECT_BYTES))
    reader = statistical.StatisticalReader(path, ReadOptions(), ReadLimits.from_path(path))
    batches = list(reader.read_batches({"id": 0}))
    assert all(len(batch.row_numbers) <= 10 for batch in batches)
    assert [
        pair for batch in batches for pair in zip(batch.row_numbers, batch.columns["id"].to_pylist(), strict=True)
    ] == [(index + 2, str(index)) for index in range(row_count)]


def test_xport_non_utf8_text_requires_encoding_option(tmp_path):
    path = write_statistical(tmp_path / "table.xpt", {"note": ["cafX"]})
    path.write_bytes(path.read_bytes().replace(b"cafX", b"caf\xe9"))
    with pytest.raises(InputError, match="Set `encoding`"):
        read_table_file(path)
    assert read_table_file(path, ["note"], encoding="cp1252") == [["café"]]


@pytest.mark.parametrize("suffix", [".dta", ".sav"])
def test_statistical_file_declared_encoding_overrides_option(tmp_path, suffix):
    path = write_statistical(tmp_path / f"table{suffix}", {"note": ["café"]})
    assert read_table_file(path, ["note"], encoding="cp1252") == [["café"]]


def test_statistical_file_truncated_raises_input_error(path):
    write_statistical(path, {"id": [float(index) for index in range(1000)]})
    path.write_bytes(path.read_bytes()[:-4004])
    with pytest.raises(InputError, match="truncated"):
        read_table_file(path)


@pytest.mark.parametrize("version", [5, 8])
def test_xport_multiple_datasets_raise_input_error(tmp_path, version):
    path = write_statistical(tmp_path / "table.xpt", {"id": [1.0]}, file_format_version=version)
    content = path.read_bytes()
    path.write_bytes(content + content[240:])
    with pytest.raises(InputError, match="holds 2 data sets"):
        read_table_file(path)


def test_statistical_file_missing_extra_gives_install_command(project, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyreadstat", None)
    with pytest.raises(InputError, match=r'table.sas7bdat: .* pip install "/.*\[stats\]"'):
        read_table_file(project.write("table.sas7bdat", ""))
