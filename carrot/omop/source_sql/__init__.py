"""Runs the `sql` and `where` of an entry of `sources`, in a `carrot.sql.sandbox` database.

- `clauses`: compiles the two keys to `SqlClause`s, which are part of a source table's plan.
- `session`: loads a clause's tables through the file reader.
- `functions`: `parse_date`, `parse_datetime` and `parse_number`.
- `query_result`: the rows of `sql`, as the batches that mapping reads.
- `row_filter`: applies `where` to each batch.

Each module imports DuckDB, so other packages import them only for a config that has one of the keys.
"""
