"""Builds a graph of assets, and rebuilds only what is stale. It knows no specific task, and no config format.

A build goes through these modules in order:

- `task`, `context`: what a task implements, and what it receives. `plugins` loads custom tasks.
- `graph`, `dependencies`: the assets, and the edges inferred from what they read and write.
- `planner`: one step for each asset or partition. `schedules` has cron schedules and time partitions.
- `runner`: schedules the steps on threads. `executor` runs one step, and `fingerprint` decides if it is stale.
- `ledger`: the SQLite record of runs. `stored_models` is the codec of all stored JSON.

`status` reports on the assets without building them. `watcher` rebuilds on `file_events` and on schedules, optionally
in a `daemon`. `quarantine` and `acceptance` withhold a change until the user accepts it.

Tasks also use `templating`, `retries`, `cancellation`, `concurrency`, `cluster`, `globs`, `managed_files` and `extras`.
Tasks are defined outside this package. CONTRIBUTING.md lists the steps to add one.
"""
