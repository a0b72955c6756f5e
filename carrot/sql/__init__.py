"""Database engines behind one interface, and the analysis of users' SQL.

- `adapter`: `DatabaseAdapter`, through which all other packages use a database.
- `duckdb_adapter`, `postgres_adapter`: the driver and the dialect of one engine each.
- `postgres_parameters`: parses a PostgreSQL URL, or a section of an INI file.
- `factory`: chooses the adapter for a `database` setting.
- `identifiers`: table names and quoting.
- `script`, `analyzer`: a user's SQL script, and the tables and files that it reads and writes.
- `sandbox`, `select_analysis`, `column_origins`: run, check and trace a SELECT that must depend only on its tables.
- `comparisons`: finds the comparisons in such a SELECT that are wrong for text columns in which empty is NULL.

To add an engine, subclass `DatabaseAdapter` in a new module. Then construct it from the config in `factory` (OMOP
inputs and outputs) and in `carrot.pipeline.resources` (warehouses).
"""
