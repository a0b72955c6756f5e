"""Reads a table file of any supported format as batches of text columns.

- `table` is the entry point: `open_table` and `read_table` choose the reader for a path.
- `batch` defines `TableReader`, the interface of every reader, and `SourceBatch`, which it yields.
- `formats` lists the file extensions, `options` the reader options, and `header` finds the header row. These three
  must not import NumPy or Arrow, because a run with nothing to do imports them.
- `compression` opens compressed files.
- `delimited/` reads CSV and similar text. `binary/` reads all other formats.

CONTRIBUTING.md lists the steps to add a file format.
"""
