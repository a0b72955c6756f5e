"""Reader size limits: large realistic files are read, and files that would exhaust memory fail early."""

import gzip

import pytest

from carrot.errors import InputError
from carrot.extract.readers.header import MAX_COLUMN_COUNT
from carrot.extract.readers.table import read_table


def read_notes(path):
    batches = read_table(path, ["id", "note"])
    return [note for batch in batches for note in batch.columns["note"].to_pylist()]


def test_read_table_value_spanning_several_blocks_is_read(project):
    note = "n" * (9 << 20)
    assert read_notes(project.write("t.csv", f"id,note\n1,{note}\n")) == [note]


def test_read_table_max_column_count_with_long_names_is_read(project):
    filler_names = [f"{'question ' * 8}{index}" for index in range(MAX_COLUMN_COUNT - 2)]
    rows = [["id", *filler_names, "note"], ["1", *[""] * len(filler_names), "last"]]
    assert read_notes(project.write("t.csv", "\n".join(map(",".join, rows)))) == ["last"]


def test_read_table_above_max_column_count_raises_input_error(project):
    with pytest.raises(InputError, match="more than 20,000 columns"):
        read_notes(project.write("t.csv", "id,note" + ",x" * MAX_COLUMN_COUNT))


def test_read_table_row_with_excess_separators_is_rejected(project):
    path = project.write("t.csv", f"id,note\n1,a{',' * 500_000}\n2,b\n")
    (batch,) = read_table(path, ["id", "note"])
    assert (list(batch.long_rows), list(batch.row_numbers)) == ([2], [3])


@pytest.mark.parametrize(
    ("prefix", "expected_message"),
    [
        ("", "no header within its first 100 rows and 8 MB"),
        ("id,note,", "no header within its first 100 rows and 8 MB"),
        ("id,note\n1,", "row 2: longer than 64 MB"),
    ],
)
def test_read_table_gzip_with_oversized_line_raises_input_error(project, prefix, expected_message):
    content = gzip.compress(prefix.encode()) + gzip.compress(b"x" * (1 << 20)) * 5000
    with pytest.raises(InputError, match=expected_message):
        read_notes(project.write("t.csv.gz", content))
