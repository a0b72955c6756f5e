"""Tasks that keep a dataset of an open data portal in a warehouse, with its history.

An *extract* is one complete download of a dataset. It passes through these modules:

1. `staged_extract` writes it to Parquet files, with a hash of each record.
2. `raw_merge` merges it into the raw table, which keeps every version of every record as text.
3. `column_types` infers SQL types, from which `sql_template` generates the user's SQL file on the first run.
4. `clean_tables` builds the standardized view and the clean table from that SQL.

`task` runs those steps, `tables` names the tables, and `column_usage` finds the raw columns that the SQL reads.
`socrata_task` and `census_tasks` (with `census_tables`) define each portal's tasks. To add a portal, implement a
`PortalSource` in `carrot.extract.portals`, subclass `OpenDataTask`, and list it in `carrot.pipeline.task_registry`.
"""
