"""Writes tables to their destination, and changes only what differs from the last run.

An OMOP build describes its output as `OutputTable`s, each a list of keyed `Chunk`s. A `Target` compares those keys
with its manifest, deletes the chunks that are gone, and writes the new ones.

    target.py           the `Target` and `TargetReader` interfaces
    factory.py          `create_target`, which selects the target for an output's config
    table_spec.py       table and column definitions
    table_data.py       the rows to publish: `OutputTable`, `Chunk`, `OutputBatch`
    id_ranges.py        `IdRangeSet`, a compact set of integer keys
    reconciliation.py   the manifest and the diff for targets that share SQL tables with other loaders
    formats/            writing and reading delimited text, gzip and Parquet
    directory/          the target for TSV, CSV and Parquet files
    database/           the target for DuckDB and PostgreSQL
    bclink/             the target for a BCLink host
    warehouse/          the database in which `assets:` build their tables, which is not a `Target`

CONTRIBUTING.md lists the steps to add a target.
"""
