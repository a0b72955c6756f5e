"""Reader subprocesses: a file that crashes its reader or exceeds the memory limit does not affect other files."""

import os
import random
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from carrot.errors import InputError
from carrot.extract.readers.binary import isolation
from carrot.extract.readers.table import open_table
from tests.support.asset_project import make_load_asset
from tests.support.binary_files import read_table_file, rewrite_member, write_workbook
from tests.support.daemon import wait_until
from tests.support.project import CARROT_EXECUTABLE
from tests.support.rules import EVENTS, PEOPLE, make_clinic_rules

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="The memory limit is enforced only on Linux")

HEADER, ROW = ["id", "date", "code"], ["p1", "2020-01-03", "A"]
SHEET_MEMBER = "xl/worksheets/sheet1.xml"
# A child inherits the peak memory usage of its parent, so a small intermediate process starts carrot.
MEASURE_PEAK_MEMORY_SCRIPT = """
import resource, subprocess, sys
status = subprocess.call(sys.argv[1:])
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(status)
"""


def write_distant_cell(path, address, attribute_name="r"):
    """Write a workbook that declares the range A1:C2, but also has a cell at `address`."""
    cell = f'<row r="1048576"><c {attribute_name}="{address}"><v>1</v></c></row></sheetData>'.encode()
    write_workbook(path, [HEADER, ROW])
    rewrite_member(path, SHEET_MEMBER, lambda xml: xml.replace(b"</sheetData>", cell))


def write_shared_string(path):
    text = random.Random(0).randbytes(4 << 20).hex().encode()
    write_workbook(path, [HEADER, *[[*ROW[:2], "long"]] * 3000])
    rewrite_member(path, "xl/sharedStrings.xml", lambda xml: xml.replace(b"long", text))


def write_xls_shared_string(path):
    write_workbook(path, [HEADER, *[[*ROW[:2], "x" * 32_000]] * 40_000])


def write_xls_distant_cell(path):
    write_workbook(path, [HEADER, ROW, *[[]] * 65_533, [*[None] * 255, 1]])


def make_constant_array(value, row_count):
    return pa.DictionaryArray.from_arrays(np.zeros(row_count, np.int8), [value])


def build_table(code, row_count):
    columns = [make_constant_array(value, row_count) for value in (*ROW[:2], code)]
    return pa.table(columns, HEADER)


def write_dictionary(path, value_bytes, row_count, **options):
    table = build_table("x" * value_bytes, row_count)
    pq.write_table(table, path, compression="zstd", max_rows_per_page=1 << 24, **options)


def write_repeated_plain(path, encoding):
    """Write 1 GB of values, whose chunks share one array in memory."""
    values = pa.chunked_array([pa.array(["x" * 500_000] * 20)] * 100)
    table = build_table("", 2000).set_column(2, "code", values)
    options = {"use_dictionary": False, "column_encoding": {"code": encoding}}
    pq.write_table(table, path, compression="zstd", **options)


def write_feather(path, table):
    options = pa.ipc.IpcWriteOptions(compression="zstd")
    with pa.ipc.new_file(path, table.schema, options=options) as writer:
        writer.write_table(table)


def write_feather_runs(path):
    columns = [pa.RunEndEncodedArray.from_arrays([2_000_000_000], [value]) for value in ROW]
    write_feather(path, pa.table(columns, HEADER))


OVERSIZED_FILES = {
    "last-cell.xlsx": (lambda path: write_distant_cell(path, "XFD1048576"), "XFD and row 1,048,576"),
    "distant-cell.xlsx": (lambda path: write_distant_cell(path, "CP1048576"), "CP and row 1,048,576"),
    # The line break hides the address from the scan, so the native reader aborts.
    "unscanned-cell.xlsx": (lambda path: write_distant_cell(path, "XFD1048576", "\nr"), "SIGABRT"),
    "shared-string.xlsx": (write_shared_string, "768 MB"),
    "shared-string.xls": (write_xls_shared_string, "768 MB"),
    "distant-cell.xls": (write_xls_distant_cell, None),
    "dictionary.parquet": (lambda path: write_dictionary(path, 500_000, 20_000), "768 MB"),
    "dictionary-as-strings.parquet": (
        lambda path: write_dictionary(path, 500_000, 20_000, store_schema=False),
        "768 MB",
    ),
    "many-long-values.parquet": (lambda path: write_dictionary(path, 5000, 10**6), "256 MB"),
    "run-length.parquet": (lambda path: write_dictionary(path, 1, 10**7), "5,000,000 rows"),
    "compressed.parquet": (lambda path: write_repeated_plain(path, "PLAIN"), "256 MB"),
    "delta-encoded.parquet": (lambda path: write_repeated_plain(path, "DELTA_BYTE_ARRAY"), "768 MB"),
}


def measure_peak_memory(project, *arguments):
    """Run carrot. Return the result, and the peak memory in bytes of its largest process."""
    command = [sys.executable, "-c", MEASURE_PEAK_MEMORY_SCRIPT, CARROT_EXECUTABLE, *arguments]
    result = subprocess.run(command, cwd=project.directory, capture_output=True, text=True, timeout=60)
    return result, int(result.stdout.splitlines()[-1]) << 10


@pytest.fixture
def clinic_project(project):
    project.write_rules(make_clinic_rules())
    project.write_dump("good", people=PEOPLE, events=EVENTS)
    project.configure()
    return project


@pytest.mark.parametrize("name", OVERSIZED_FILES)
def test_etl_oversized_file_affects_one_dump_and_uses_under_1_gb(clinic_project, name):
    write_file, message = OVERSIZED_FILES[name]
    (clinic_project.directory / "dumps/large").mkdir()
    write_file(clinic_project.directory / f"dumps/large/events{Path(name).suffix}")
    result, peak_bytes = measure_peak_memory(clinic_project, "etl", "--config", "config.yml")
    assert result.returncode == (1 if message else 0), result.stderr
    assert (message or "") in result.stderr
    assert len(clinic_project.read_table("condition_occurrence")) == 2
    assert peak_bytes < 800 << 20


@pytest.mark.parametrize(
    "write_file",
    [lambda path: write_feather(path, build_table("x" * 500_000, 20_000)), write_feather_runs],
    ids=["dictionary", "runs"],
)
def test_pseudonymise_oversized_feather_fails_under_1_gb(project, write_file):
    write_file(project.directory / "events.feather")
    options = ["--salt", "salt", "--id", "id", "--output-folder", "out", "events.feather"]
    result, peak_bytes = measure_peak_memory(project, "pseudonymise", *options)
    assert re.search(r"events.feather: .* more than", result.stderr)
    assert peak_bytes < 800 << 20


def test_file_to_table_oversized_parquet_fails_under_1_gb(asset_project):
    write_dictionary(asset_project.directory / "events.parquet", 500_000, 4000)
    asset_project.define_assets(make_load_asset("events", "events.parquet"))
    result, peak_bytes = measure_peak_memory(asset_project, "etl", "--config", "config.yml")
    assert "events.parquet: it needs more than 768 MB" in result.stderr
    assert peak_bytes < 800 << 20


def test_daemon_continues_after_reader_aborts(clinic_project, daemon):
    (clinic_project.directory / "dumps/large").mkdir()
    write_distant_cell(clinic_project.directory / "dumps/large/events.xlsx", "XFD1048576", "\nr")
    daemon.start()
    daemon.wait_for_log("SIGABRT")
    write_workbook(clinic_project.directory / "fixed.xlsx", [HEADER, ["p1", "2021-01-01", "B"]])
    (clinic_project.directory / "fixed.xlsx").replace(clinic_project.directory / "dumps/large/events.xlsx")
    daemon.wait_for_rows(3)


def start_idle_worker():
    """Start a worker and return it. It is the only idle worker, so it reads the next file."""
    isolation.READER_POOL.stop_idle_workers()
    worker = isolation.READER_POOL.acquire_worker()
    isolation.READER_POOL.release_worker(worker)
    return worker


@pytest.mark.parametrize("signal_number", [signal.SIGSEGV, signal.SIGKILL])
def test_open_table_reader_killed_between_batches_raises_input_error(tmp_path, signal_number):
    write_feather(path := tmp_path / "table.feather", pa.table({"id": np.arange(1_200_000)}))
    worker = start_idle_worker()
    with open_table(path, ["id"]) as table:
        next(table.batches)
        os.kill(worker.process.pid, signal_number)
        with pytest.raises(InputError, match=f"table.feather: its reader ended .* {signal_number.name}"):
            list(table.batches)
    assert read_table_file(write_workbook(tmp_path / "next.xlsx", [HEADER, ROW])) == [HEADER, ROW]


def test_open_table_closed_early_stops_reader(tmp_path):
    write_feather(path := tmp_path / "table.feather", pa.table({"id": np.arange(1_200_000)}))
    worker = start_idle_worker()
    with open_table(path, ["id"]) as table:
        next(table.batches)
    assert worker.process.returncode == -signal.SIGKILL


def test_reader_pool_reuses_worker_until_idle_timeout(tmp_path, monkeypatch):
    path = write_workbook(tmp_path / "table.xlsx", [HEADER, ROW])
    worker = start_idle_worker()
    with open_table(path, ["id"]) as table:
        assert table.column_names == HEADER
    assert worker.process.poll() is None
    monkeypatch.setattr(isolation, "IDLE_TIMEOUT_SECONDS", 0.05)
    assert read_table_file(path) == [HEADER, ROW]
    wait_until(lambda: worker.process.returncode is not None)


def test_reader_process_exits_when_parent_closes_channel():
    worker = isolation.ReaderProcess()
    worker.channel.close()
    assert worker.process.wait(30) == 0


def test_parquet_long_notes_beyond_batch_size_are_read(tmp_path):
    notes = [random.Random(row).randbytes(10_000).hex() for row in range(2000)]
    pq.write_table(pa.table({"note": notes}), path := tmp_path / "table.parquet")
    with open_table(path, ["note"]) as table:
        batches = [batch.columns["note"] for batch in table.batches]
    assert len(batches) > 1
    assert pa.concat_arrays(batches).to_pylist() == notes
