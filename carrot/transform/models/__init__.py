"""The `model` task, which builds bronze, silver and gold tables from a data model in Dorieh's YAML format.

A table of a model is either *loaded* from files or *derived* from other tables by a query. `task` runs two phases:

1. Compile the model file to a `plan`, which is cached in the ledger.
   - `model` defines the file's keys, and `parser` reads and validates the file. Add a new key in those two.
   - `expressions` parses SQL, `query_builder` builds each table's query, and `compiler` assembles the plan.
   - `duckdb_compatibility` translates the queries for DuckDB. Add the translation of a function there.
2. Execute the plan in one transaction.
   - `file_loader` copies the input files to staging tables, and `zip_table` loads the ZIP code lookup table.
   - `materializer` builds the model's tables, and validates their constraints.
"""
