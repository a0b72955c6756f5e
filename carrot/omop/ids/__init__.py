"""Keeps person ids and record ids stable from one build to the next.

- `person_registry`: gives each source person id a permanent index, a status and a `person_id`.
- `source_ids`: normalizes and hashes source person ids.
- `history`: the record ids that each table has issued. `resolve.id_allocator` allocates new ones from it.
- `configured_ids`: reads the `person_id_map` and `indexing_conf` settings.
"""
