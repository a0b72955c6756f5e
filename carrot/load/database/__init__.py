"""A schema of a database as the target of an OMOP output.

- `target`: `DatabaseTarget`, the entry point, which imports no data library.
- `schema`: the tables' names, DDL and indexes, and the load manifest in `carrot_loads`.
- `reader`: reads published rows back.
- `writer`: applies a publication in one transaction. `rows` has its inserts and deletes.
- `links`: carrot's rows in `fact_relationship`, which has no key.

The tables may also hold other loaders' rows, so carrot owns rows here, and not whole tables as in a warehouse.
Dialect code belongs in `carrot.sql`.
"""
