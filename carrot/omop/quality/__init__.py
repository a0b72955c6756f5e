"""Runs the checks of OHDSI's Data Quality Dashboard (DQD) on a published output, in one scan of each table.

- `evaluator`: the entry point (`evaluate_checks`), which scans the tables and decides which checks fail.
- `checks`, checks.txt: the check types, and the list of checks for each CDM version.
- `reference_data`: the people, visits and ids that rows are checked against. They are loaded before the scan.
- `numeric_batch`: a batch of rows, with its columns as NumPy arrays.
- `row_checks`: the checks that are evaluated on each batch during the scan.
- `table_profile`: the statistics that the scan accumulates for each table.
- `table_checks`: the checks that are evaluated on those statistics after the scan.
- `dqd_results`: the results in the DQD's JSON format.

To add a check type, add it to `checks.CHECK_TYPES`, list its fields in checks.txt, and add its function to
`row_checks.ROW_CHECKS` or `table_checks.TABLE_CHECKS`.
"""
