"""The tasks that load, query and export a warehouse's tables.

- `file_to_table`, `sql_task`, `table_to_file`: one task each.
- `partition_merge`: keeps all partitions of a `file_to_table` asset in one table.
- `file_paths`: the file parameters that these tasks share.

CONTRIBUTING.md lists the steps to add a task.
"""
