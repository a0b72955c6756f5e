"""The second stage of a build: everything that depends on more than one source file, computed from parts alone.

Mapping writes parts with source ids and no CDM ids. Resolving decides who is a person, which records are published
and which ids they get. Results are cached in the catalog, so a build reads only the parts that a change affects.

- `resolver`: the steps in order. Start here, and add a new step there.
- `resolved_part`: a part with its derived arrays, and the person-day keys that the other steps work on.
- `person_merge`: one row for each person and each death. `birth_checks`: rows that are dated before a birth.
- `deduplication`: records that another dump replaces. `record_comparison`: the search that it is built on.
- `record_keys`: record keys and the references to them. `key_table`: the stored keys with their ids.
- `row_links`, `time_links`: the references that use no key.
- `routed_records`: the records of `events` that a row in another table replaces.
- `row_accounting`: the final filter and the counts of each source file. `id_allocator`: record ids.
- `observation_bounds`: each person's first and last event day.
- `intervals`: the incremental merge of events into eras and periods. `interval_specs`: the events of each such table.
- `aggregate_cache`: tables that are extended as inputs arrive.
- `external_rows`: rows that other loaders wrote to the target.
"""
