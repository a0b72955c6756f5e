"""Defines what a target must hold after a build, as `OutputTable`s. The targets in `carrot.load` do the writing.

A table is a list of chunks. Each has a key that is computed without reading its rows, and a function that reads them.
A target reads only the chunks whose keys it lacks, so each key must cover everything that its rows depend on.

- `cdm_tables`: the CDM tables and the private id tables, using `record_tables`. A new event table needs no code here.
- `cdm_source`: the one row of `cdm_source`.
- `reports`: the files under reports/, and the summary that a run prints. Add a new report to `build_reports`.
"""
