"""Type inference for undeclared columns: types, values and warnings, in any row order and batch size."""

import random
import re
from contextlib import contextmanager
from dataclasses import replace
from datetime import date, datetime
from unittest.mock import patch

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter
from hypothesis import given, settings
from hypothesis import strategies as st

from carrot.config.reader_options import FileOptions
from carrot.errors import InputError
from carrot.extract.readers.table import open_table
from carrot.extract.typed_table import open_typed_table
from tests.support import naive_parsers

VALUES_BY_FAMILY = [
    ["9.5e-10", "1.2E-05", "0.03", "-7", "12", ".5", "5.", "inf", "1 234", "20200115", "NA"],
    ["1,234", "1.025", "12,5", "12.5", "1.234,5", "7"],
    ["2020-01-15", "15JAN2020", "Wed, 15 Jan 2020", "2020-01-15 10:30", "2020-01-15-10.30.00"],
    ["01/02/2020", "13/02/2020", "02/13/2020", "2020-01-15", "15.01.2020 00.00"],
    ["true", "FALSE"],
]
OTHER_VALUES = [
    *("Smith", "007", "+15550", "1e5", "28 tablets", "<5", "NAN", "15-JAN-20", "2020-02-30"),
    *("2020-01-15T10:00:00Z", "2020-01-15T10", "1234567890123456", "2020-01", "true", "1"),
]


def read_file(path, batch_size=1000, **options):
    """Return the columns of `path`, and the warnings."""

    @contextmanager
    def open_in_batches(*arguments, **keywords):
        with open_table(*arguments, **keywords) as table:
            batches = (small_batch for batch in table.batches for small_batch in batch.split_rows(batch_size))
            yield replace(table, batches=batches)

    tables = []
    with patch("carrot.extract.typed_table.open_table", open_in_batches):
        table = open_typed_table([path], FileOptions(**options))
        table.read_into(lambda _, schema, batches: tables.append(pa.Table.from_batches(batches, schema)))
    return tables[-1], table.warnings


@pytest.fixture(scope="module")
def read_column(tmp_path_factory):
    path = tmp_path_factory.mktemp("typed") / "in.csv"

    def read_values(values, batch_size=1000, seed=0, **options):
        rows = [f"row{index:03}|{value}\n" for index, value in enumerate(values)]
        random.Random(seed).shuffle(rows)
        path.write_text("id|x\n" + "".join(rows))
        table, warnings = read_file(path, batch_size, header_row=1, separator="|", **options)
        return table.sort_by("id")["x"], [re.sub(r"row \d+", "row", text) for text in warnings]

    return read_values


@st.composite
def generate_column(draw):
    values = draw(st.lists(st.sampled_from(draw(st.sampled_from(VALUES_BY_FAMILY))), max_size=5))
    return values + draw(st.lists(st.sampled_from(OTHER_VALUES), max_size=2))


@settings(max_examples=120)
@given(generate_column(), st.integers(1, 3), st.integers(1, 99))
def test_typed_table_any_row_order_gives_same_result(read_column, values, batch_size, seed):
    def get_outcome(*arguments):
        try:
            return read_column(values, *arguments)
        except InputError as error:
            return re.sub(r"row \d+", "row", str(error))

    assert get_outcome(batch_size, seed) == get_outcome()


@settings(max_examples=40)
@given(st.lists(st.sampled_from(VALUES_BY_FAMILY[1]), min_size=1), st.integers(1, 4), st.integers())
def test_typed_table_decimal_mark_matches_naive(read_column, values, batch_size, seed):
    try:
        expected = list(map(float, naive_parsers.parse_number_column(values)))
    except naive_parsers.AmbiguousColumnError:
        with pytest.raises(InputError, match="`decimal_mark`"):
            read_column(values, batch_size, seed)
    else:
        assert read_column(values, batch_size, seed)[0].to_pylist() == expected


@pytest.mark.parametrize(
    ("values", "options", "expected"),
    [
        (["9.5e-10", "0.5"], {}, [9.5e-10, 0.5]),
        (["Wednesday, January 15, 2020"], {}, [date(2020, 1, 15)]),
        (["2020-01-15-10.30.00.250000"], {}, [datetime(2020, 1, 15, 10, 30, 0, 250_000)]),
        (["15-JAN-31"], {"max_two_digit_year": 2030}, [date(1931, 1, 15)]),
        (["15012020"], {"date_order": "dmy"}, [15012020]),
        (["15012020"], {"date_order": "dmy", "columns": {"x": "date"}}, [date(2020, 1, 15)]),
        (["15012020", "01022020"], {"date_format": "%d%m%Y"}, [date(2020, 1, 15), date(2020, 2, 1)]),
        (["15012020", "99999999"], {"date_format": "%d%m%Y"}, [15012020, 99999999]),
        (["2020-01-02"], {"date_format": {"X": "%Y-%d-%m"}}, [date(2020, 2, 1)]),
        (["2020-01-02", "1900-01-01"], {"na_values": "1 Jan 1900"}, [date(2020, 1, 2), None]),
        (["1900-01-01T00:00+01:00"], {"na_values": "1900-01-01"}, [None]),
        (["1.234", "1.234.567"], {"columns": {"x": "integer"}}, [1234, 1234567]),
        (["1,234", "1,234,567"], {"columns": {"x": "integer"}}, [1234, 1234567]),
        (["28 tablets", "5 mg", "56"], {}, ["28 tablets", "5 mg", "56"]),
        (["007", "12", "Smith"], {}, ["007", "12", "Smith"]),
    ],
)
@pytest.mark.parametrize("batch_size", [1, 1000])
def test_typed_table_supported_notation_gives_value_without_warning(read_column, values, options, expected, batch_size):
    column, warnings = read_column(values, batch_size, **options)
    assert (column.to_pylist(), warnings) == (expected, [])


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["Smith", "1", "2"], "this value is not a number"),
        (["28 tablets", "56"], "this value is not a number"),
        (["2020-02-30", "2020-02-28"], "this value is not a date"),
        (["15-JAN-20", "soon"], "`max_two_digit_year`"),
    ],
)
@pytest.mark.parametrize("seed", [0, 1])
def test_typed_table_mostly_typed_column_is_text_with_warning(read_column, values, message, seed):
    column, [warning] = read_column(values, seed=seed)
    assert column.to_pylist() == values and message in warning


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        ([f"{month}/1/2024" for month in range(1, 14)], {}, "`date_order`"),
        ([f"{number},000" for number in range(1, 9)] + ["1,2"], {}, "`decimal_mark`"),
        (["15012020"], {"columns": {"x": "date"}}, "`date_order`"),
        (["15-JAN-20"], {"date_format": {"x": "%d-%b-%y"}}, "`max_two_digit_year`"),
        (["1.234"], {"columns": {"x": "integer"}}, "not a whole number"),
    ],
)
def test_typed_table_ambiguous_column_error_names_key(read_column, values, options, message):
    with pytest.raises(InputError, match=message):
        read_column(values, **options)


def test_typed_table_infers_date_order_and_decimal_mark_from_other_columns(tmp_path):
    (path := tmp_path / "in.csv").write_text("a;b;c;d\n01/02/2024;01/31/2024;1,234;12.5\n")
    [row] = read_file(path)[0].to_pylist()
    assert (row["a"], row["c"]) == (date(2024, 1, 2), 1234)


def test_typed_table_decimal_comma_in_other_column_leaves_dot_ambiguous(tmp_path):
    (path := tmp_path / "in.csv").write_text("gravity;weight\n1.025;70,5\n")
    with pytest.raises(InputError, match=r"row 2, column 'gravity'.*`decimal_mark`"):
        read_file(path)


@pytest.mark.parametrize("name", ["in.parquet", "in.xlsx"])
def test_typed_table_decimal_comma_leaves_stored_numbers_unchanged(tmp_path, name):
    columns = {"stored": [1.234, 2.0], "text": ["1.234", "2,5"]}
    pq.write_table(pa.table(columns), tmp_path / "in.parquet")
    with xlsxwriter.Workbook(tmp_path / "in.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        for index, (column_name, values) in enumerate(columns.items()):
            sheet.write_column(0, index, [column_name, *values])
    table, _ = read_file(tmp_path / name, decimal_mark=",")
    assert table.to_pydict() == {"stored": [1.234, 2], "text": [1234, 2.5]}
