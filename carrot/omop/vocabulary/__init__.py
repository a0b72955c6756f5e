"""Reads the OMOP vocabulary from a directory of files downloaded from Athena, and resolves codes to concepts.

- `files`: finds the file of each vocabulary table.
- `database_export`: the task that writes those files for a vocabulary in a database.
- `index`: reads the files, and caches indexes of the concepts and their hierarchy. Add new queries to `Vocabulary`.
- `index_files`: builds each index once, and memory-maps it.
- `concept_index`: the domain, class and standard flag of each concept id.
- `concept_checks`: validates the concept ids that the rules use.

Code lookups:

- `resolver`: the entry point, which implements mapping's `CodeResolver`.
- `code_index`: the concepts of each code, and their relationships.
- `concept_map`: the index of one concept map, with its targets checked against the vocabulary.
- `map_formats`, `map_rows`, `sssom`: parse the files of concept maps.
- `normalization`: which spellings are the same code. `search_keys`: finds the candidates for that comparison.
- `reused_codes`: which concept a code means on each day.
- `targets`: the result types. `vocabulary_ids`: the names of Athena's vocabularies.
"""
