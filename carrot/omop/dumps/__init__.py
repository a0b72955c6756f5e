"""Finds the dumps of an input, and relates their files to the output's catalog.

A dump is one delivery of source files: a directory or a zip. Within it, a file has a *source key* and belongs to the
source table with some *table key*; `file_selection.FileSelection` defines both. A query is a source too: its
source key and its table key are its normalized name, and the dump has it if it has every table that the query reads.

- `discovery`: lists an input's dumps as they are on disk now.
- `file_selection`: chooses the files of each source table by name. Add a new naming convention there.
- `identity`: matches a discovered dump and its files with those in the catalog.
- `review`: reports missing tables, and files that hold rows but would not be read.
- `query_inputs`: what happens to a query when a dump has only some of its files.
- `snapshots`: which files need mapping, and which a later snapshot supersedes.
- `missing_files`: messages about files that were mapped and no longer exist.

`plan` and `status` use this package, so it imports a data library only when it has to open a file.
"""
