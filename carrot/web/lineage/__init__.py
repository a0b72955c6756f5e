"""Adds the tables, columns and lineage of each type of task to a `DataDictionary`.

- `omop`: OMOP outputs, from their rules.
- `sql`: SQL scripts and open data tasks, by parsing their queries.
- `models`: model tasks, from their compiled plans.
- `datasets`: snapshots and dataset steps, from their metadata.
- `zonal_statistics`: climate aggregations, from their parameters.

`DictionaryBuilder` chooses the module for each asset, and itself handles tasks that only copy or download data.
"""
