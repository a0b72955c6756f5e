"""`CsvWriter`, checked against Python's CSV reader."""

import csv
import io
from datetime import datetime
from tempfile import TemporaryFile

import numpy as np
import pyarrow as pa
from hypothesis import example, given
from hypothesis import strategies as st

from carrot.load.formats.csv_writer import CsvWriter
from carrot.load.table_data import DictionaryColumns, OutputBatch
from carrot.load.table_spec import ColumnSpec

COLUMNS = [
    ColumnSpec("id", "integer"),
    ColumnSpec("day", "date"),
    ColumnSpec("moment", "datetime"),
    ColumnSpec("nothing", "text"),
    ColumnSpec("label", "text"),
    ColumnSpec("note", "text"),
]
TEXTS = st.none() | st.text('a\t,:" \r\né', min_size=1)
TIMESTAMPS = st.none() | st.datetimes().map(lambda timestamp: timestamp.replace(microsecond=0))


@example([(datetime.min, None, None)], ",")
@example([(datetime(9999, 12, 31), None, None)], ",")
@given(st.lists(st.tuples(TIMESTAMPS, TEXTS, TEXTS), min_size=1), st.sampled_from("\t,: "))
def test_csv_writer_output_round_trips_through_csv_reader(rows, separator):
    timestamps, labels, notes = zip(*rows, strict=True)
    timestamp_array, row_indices = pa.array(timestamps, pa.timestamp("ms")), np.arange(len(rows))
    arrays = {"id": pa.array(row_indices), "day": timestamp_array, "moment": timestamp_array}
    dictionary_columns = DictionaryColumns(
        pa.table({"label": pa.array(labels[::-1], pa.string())}), row_indices[::-1].copy()
    )
    with TemporaryFile() as file:
        batch = OutputBatch(len(rows), arrays | {"note": pa.array(notes, pa.string())}, dictionary_columns)
        CsvWriter(file, COLUMNS, separator).write_batch(batch)
        file.seek(0)
        text = io.StringIO(file.read().decode(), newline="")
    assert list(csv.reader(text, delimiter=separator)) == [
        [str(index), str(timestamp.date()) if timestamp else "", str(timestamp or ""), "", label or "", note or ""]
        for index, (timestamp, label, note) in enumerate(rows)
    ]
