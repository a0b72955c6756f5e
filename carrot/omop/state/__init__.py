"""What carrot stores for each OMOP output, under `<state directory>/outputs/`.

An output's state is a catalog (one JSON file) and a store (the immutable files that the catalog names).
Writing the catalog commits a build.

- `output_state`: the directory of one output. It loads and commits the catalog.
- `catalog`: the catalog's model. `catalog_codec`: its JSON form, and the migration of older formats.
- `store`: the content-addressed files. `stored_names`: their suffixes and column names.
- `parts`: the file format of mapped records.
- `recovery_metadata`: the summary of the catalog that each target stores.
- `erasure_list`, `erasure_matcher`: the hashes of erased person ids, and the vectorized lookup in them.

To store a new value, add a field with `stored_as` to `catalog`, increment its `FORMAT_VERSION`, and migrate older
catalogs in `catalog_codec`. A new type of file needs a `FileSuffix`, and must be returned by `list_files`.

Only `store`, `parts`, `erasure_matcher` and `recovery_metadata` may import a data library.
"""
