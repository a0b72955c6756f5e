"""Reading Parquet and Feather files, and partitioned Parquet directories."""

from datetime import datetime
from math import isfinite

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from carrot.errors import InputError
from carrot.extract.readers.binary.columnar import get_max_decoded_bytes
from carrot.extract.readers.table import read_table
from tests.support.asset_project import make_load_asset
from tests.support.binary_files import read_table_file


def write_columnar(path, columns, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    table = pa.table(columns)
    if path.suffix == ".feather":
        with pa.ipc.new_file(path, table.schema) as writer:
            writer.write_table(table)
    else:
        pq.write_table(table, path, **options)
    return path


@pytest.fixture(params=[".parquet", ".feather"])
def path(request, tmp_path):
    return tmp_path / f"table{request.param}"


def test_columnar_file_all_columns_include_nested_and_dictionary_encoded(path):
    code = pa.array(["A", None]).dictionary_encode()
    write_columnar(path, {"id": [1, 2], "code.1": code, "tags": [["x"], None]})
    assert read_table_file(path) == [["id", "code.1", "tags"], ["1", "A", '["x"]'], ["2", "", ""]]


def test_columnar_file_text_reader_options_drop_no_rows(path):
    write_columnar(path, {"id": [1, 2]})
    assert read_table_file(path, header_row=2, skip_footer_rows=1, sheet="x") == [["id"], ["1"], ["2"]]


def test_columnar_file_required_nested_column_raises_input_error(path):
    with pytest.raises(InputError, match="column 'tags' holds lists or records"):
        read_table_file(write_columnar(path, {"tags": [["x"]]}), ["tags"])


def test_columnar_file_invalid_utf8_string_raises_input_error(path):
    write_columnar(path, {"note": pa.array([b"caf\xe9"]).view(pa.string())})
    with pytest.raises(InputError, match="column 'note' is not valid UTF-8"):
        read_table_file(path)


def test_columnar_file_many_batches_keep_order_and_row_numbers(path):
    write_columnar(path, {"id": pa.array(range(600_000))})
    batches = list(read_table(path, ["id"]))
    assert len(batches) > 1
    ids = pa.concat_arrays([batch.columns["id"] for batch in batches]).cast(pa.int64())
    assert ids.to_pylist() == list(range(600_000))
    assert [batch.row_numbers[0] - 2 for batch in batches] == [int(batch.columns["id"][0].as_py()) for batch in batches]


def test_parquet_int96_far_dates_do_not_overflow(tmp_path):
    columns = {"end": [datetime(9999, 12, 31)]}
    path = write_columnar(tmp_path / "table.parquet", columns, flavor="spark", store_schema=False)
    assert read_table_file(path, ["end"]) == [["9999-12-31 00:00:00.000000"]]


def test_parquet_directory_is_one_table_with_partition_columns(tmp_path):
    parts = {
        "site=007/day=2020-01-02 10%3A00/part-10.snappy.parquet": {"id": [2], "note": ["x"]},
        "site=007/day=2020-01-02 10%3A00/part-2.snappy.parquet": {"id": [1.0]},
        "site=__HIVE_DEFAULT_PARTITION__/day=2021/000000_0": {"note": ["y"], "id": ["3"]},
    }
    for name, columns in parts.items():
        write_columnar(tmp_path / "dx" / name, columns)
    for name in ("_SUCCESS", "_metadata", ".part-2.snappy.parquet.crc", "site=007_$folder$"):
        (tmp_path / "dx" / name).touch()
    assert read_table_file(tmp_path / "dx") == [
        ["id", "site", "day", "note"],
        ["1", "007", "2020-01-02 10:00", ""],
        ["2", "007", "2020-01-02 10:00", "x"],
        ["3", "", "2021", "y"],
    ]
    assert read_table_file(tmp_path / "dx", ["site"]) == [["007"], ["007"], [""]]


@pytest.mark.parametrize(
    ("other_file", "message"),
    [
        ("part-1.parquet", "part-1.parquet is truncated or is not Parquet"),
        ("_delta_log/0.json", "is a Delta Lake table"),
        ("_temporary/0", "has not finished"),
    ],
)
def test_parquet_directory_incomplete_or_delta_raises_input_error(project, other_file, message):
    write_columnar(project.directory / "dx/part-0.parquet", {"id": [1]})
    project.write(f"dx/{other_file}", "")
    with pytest.raises(InputError, match=message):
        read_table_file(project.directory / "dx", ["id"])


def test_parquet_directory_part_without_required_column_raises_input_error(tmp_path):
    write_columnar(tmp_path / "part-0.parquet", {"id": [1], "code": ["A"]})
    write_columnar(tmp_path / "part-1.parquet", {"id": [2]})
    with pytest.raises(InputError, match=r"part-1.parquet has no column 'code'"):
        read_table_file(tmp_path, ["id", "code"])


def test_parquet_directory_without_parts_raises_input_error(tmp_path):
    with pytest.raises(InputError, match="has no Parquet files"):
        read_table_file(tmp_path, ["id"])


def test_parquet_single_part_has_only_required_partition_columns(tmp_path):
    path = write_columnar(tmp_path / "x=1/dx/site=007/year=2020/part-0.parquet", {"id": [1]})
    assert read_table_file(path, ["id", "Site", "year"]) == [["1", "007", "2020"]]
    assert read_table_file(path) == [["id"], ["1"]]
    with pytest.raises(InputError, match="no column 'x'"):
        read_table_file(path, ["x"])


@pytest.mark.parametrize(
    ("notes", "options", "is_bounded"),
    [
        (["short"] * 10_000, {}, True),
        ([None] * 10_000, {}, True),
        ([None] * 9_999 + ["x" * 50_000], {}, False),
        (["short"] * 19_999 + ["x" * 50_000], {"row_group_size": 10_000}, False),
        (["x" * 50_000] * 10, {}, True),
        (["short"], {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}, False),
        ([["short"]], {}, False),
    ],
    ids=["short", "null", "long-last", "later-group", "few-rows", "delta-encoded", "nested"],
)
def test_get_max_decoded_bytes_is_upper_bound(tmp_path, notes, options, is_bounded):
    path = write_columnar(tmp_path / "table.parquet", {"note": notes}, **options)
    max_bytes = get_max_decoded_bytes(path, {"note"})
    assert max_bytes >= pq.read_table(path).nbytes
    assert isfinite(max_bytes) == is_bounded


def test_parquet_unbounded_file_within_limits_is_read(tmp_path):
    notes = [*["short"] * 9_999, "x" * 50_000]
    path = write_columnar(tmp_path / "table.parquet", {"note": notes})
    assert read_table_file(path, ["note"]) == [[note] for note in notes]


def test_file_to_table_parquet_directory_reloads_on_new_part(asset_project):
    write_columnar(asset_project.directory / "dx.parquet/site=007/part-0.parquet", {"id": [1]})
    asset_project.define_assets(make_load_asset("dx", "dx.parquet"))
    asset_project.run()
    write_columnar(asset_project.directory / "dx.parquet/site=008/part-0.parquet", {"id": [2]})
    asset_project.run()
    assert asset_project.read_rows("dx") == [(1, "007"), (2, "008")]
