"""Removes erased persons from stored data. Builds call it, and so does `carrot.omop.forget`, the command.

- `output`: the store and the target of one output. A new stored file with data about persons must be handled there.
- `exports`: the CSV files that are exported from a database input. `export_links` finds their persons' rows.

The list of erased persons and its matcher are in `carrot.omop.state`.
"""
