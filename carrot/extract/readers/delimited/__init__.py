"""Reads CSV and other delimited text, and the fixed-width output of sqlcmd.

- `reader` splits the byte stream into blocks of whole rows, and validates their encoding and quoting.
- `layout` detects the dialect, the header and the footer.
- `dialect` holds the separator, quote and escape characters, and the row grammar that they define.
- `block_parser` parses one block into a `SourceBatch`, with Arrow.
"""
