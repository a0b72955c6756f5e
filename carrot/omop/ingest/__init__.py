"""Runs the first stage of a build: maps the new and changed source files, and records the results in the catalog.

- `ingestor`: `Ingestor`, the entry point. It combines `dumps`, `mapping` and `guards`.
- `removed_rules`: applies rule changes to the records of missing files, which cannot be mapped again.
- `lookup_changes`: finds the files whose codes a new vocabulary or concept map affects.
- `prefix_changes`: checks a change of `person_id_prefix`.
"""
