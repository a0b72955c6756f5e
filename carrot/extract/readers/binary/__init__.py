"""Reads binary formats, in a memory-limited worker process unless the file's metadata bounds its decoded size.

- `isolation` starts the workers and talks to them. `worker` is their main module.
- `columnar` reads Parquet and Feather, and `statistical` reads SAS, Stata and SPSS.
- `workbook` finds the table in a workbook. `xlsx` and `xls` load the sheets of each workbook format.
- `text_conversion` formats typed values as text.

CONTRIBUTING.md lists the steps to add a format.
"""
