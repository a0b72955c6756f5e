"""Compresses delimited text, and reads it directly with the table reader."""

import bz2
import gzip
from compression import zstd

from carrot.extract.readers.options import ReadOptions
from carrot.extract.readers.table import open_table
from tests.support.dump_files import make_zip

COMPRESSORS = {
    "": bytes,
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".zst": zstd.compress,
    ".zip": lambda content: make_zip({"t.csv": content}),
}


def read_text_table(path, columns=(), **options):
    """Return the header and the rows, with all columns. Raise `InputError` for a ragged row."""
    with open_table(path, columns, ReadOptions(**options), all_columns=True) as table:
        keys = sorted(table.column_indices, key=table.column_indices.get)
        rows = [table.column_names]
        for batch in table.batches:
            batch.raise_if_ragged(path)
            rows += map(list, zip(*(batch.columns[key].to_pylist() for key in keys), strict=True))
    return rows
