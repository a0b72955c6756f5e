"""Builds one OMOP output: ingests its dumps, resolves their parts, commits the state and publishes the tables.

- `builder`: the steps of a build in order. Start here.
- `interval_tables`: which tables of eras and periods the output gets. Add a new such table there.
- `ownership`: which state belongs to which output, after an output or the project has moved.
"""
