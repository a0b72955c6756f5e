"""Turns a config into a graph of assets, which `carrot.engine` builds. The entry point is `builder.build_project`.

- `omop_assets`: the assets of `transform.data`. `omop_views` exposes their tables to SQL.
- `asset_factory`: the assets of `assets`, with `resources` (params, warehouses) and `schedules` (partitions, jobs).
- `owid_dags`: the assets of `dags`.
- `task_registry`: the class of each `task_type`. Add a new built-in task there.
- `selection`: selectors such as `a*`.
- `validation`: the checks of `validate`.
"""
