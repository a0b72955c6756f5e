"""Fetches source data, and reads it into columns.

From the highest layer to the lowest:

- `download`, `shell_command` and `hooks/` are tasks that produce source files. `portals/` has the clients of open
  data portals, and `archives` unpacks zips.
- `typed_table` reads files into typed Arrow batches, for the tasks that load files into tables.
- `parsers/` converts columns of text to dates and numbers.
- `readers/` reads any supported file format as columns of text. Add a file format there.
"""
