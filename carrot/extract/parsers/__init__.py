"""Converts columns of text to dates, times and numbers, and never guesses between two meanings of a value.

`01/02/2020` and `1,234` depend on a convention. A parser reads such values provisionally and collects evidence. At
the end of the file the convention is inferred, and the file is read again if the provisional one was wrong.

- `columns` parses a column to any type, for `typed_table`. `type_inference` chooses the type of an undeclared column.
- `dates` parses dates, using `date_options`, `date_patterns` and `date_fields`. Add a spelling in `date_patterns`.
- `numbers` and `times` parse numbers and times of day.
- `format_inference` holds the evidence for date orders and decimal marks, and infers them.
- `identifiers` detects rounded ids, and `placeholder_dates` clears dates that stand for a missing value.

`columns`, `type_inference`, `format_inference`, `date_options` and `date_patterns` must not import Polars at load
time, so that a file of plain numbers and ISO dates is read without it.
"""
