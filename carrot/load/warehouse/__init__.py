"""The database in which the assets under `assets:` create their tables.

- `base`: `Warehouse`, with its cached catalog and the record of which tables carrot owns.
- `connections`: the two ways to hold connections, to an embedded database and to a server.
- `transaction`: one asset's changes, committed together with their ownership records.
- `task`: `WarehouseTask`, the base class for a new task that reads or writes tables.
- `checks`: runs an asset's `checks` before its transaction commits.

Nothing here depends on the engine. Dialect code belongs in `carrot.sql`.
"""
