"""Transforms dumps of source data into the OMOP common data model (CDM), and keeps the output up to date.

A dump is one delivery of source files. A part is the set of records that one source file gives to one CDM table.
An output is one set of CDM tables, and its target (`carrot.load`) is the directory or database that holds them.

How a dump flows through the package (`build.builder.OutputBuilder.run` lists the steps):

1. `task.OmopTask` tells the engine what an output reads. When any of that changes, the engine runs a build.
2. `dumps` finds the dump's files and matches them to the catalog, to see which are new or changed.
3. `ingest` has `mapping` apply the `rules` to each of those files, which writes parts to the `state`. `guards`
   quarantines a dump that looks wrong.
4. `resolve` combines the parts of all dumps: it merges persons, removes duplicates and assigns ids.
5. `publish` defines the tables and reports. The build commits the catalog, and the target then writes what changed.

The layers, from the top. A module may import only from the lines below its own. `lint-imports` checks this against
pyproject.toml, where a new module must be listed.

    report                                report.html, a summary of an output that is safe to share
    quality                               the checks of OHDSI's Data Quality Dashboard
    forget                                the `forget` command, across all outputs and their downstream assets
    maintenance                           the commands that create, check, clean and delete tables
    task                                  the engine's task for one output
    build, database_source                one build of an output; the export of a source database as a dump
    erasure                               the removal of erased persons from one output and from database exports
    publish, recovery, validation         the tables to write; the rebuilding of a lost state; `validate`
    resolve                               everything that depends on more than one source file
    exclusion, ingest, vocabulary         the opt-out list; the mapping of changed files; Athena's vocabulary
    guards                                the checks that quarantine a dump
    dumps                                 the discovery and identity of dumps and their files
    mapping                               one source file to parts: the hot path
    ids, rules, source_sql                person ids and id histories; the rule model; `sql` and `where`
    state                                 the catalog and the file store of each output
    table_specs                           the keys and indexes of each output table
    cdm, hash_index, warehouse_table      the CDM's tables; a text hash table; the `omop.<table>` assets

To add a CDM table, follow the steps in `cdm`. A run with nothing to do imports `task`, `database_source`,
`warehouse_table` and `forget.resumption`, so they and their module-level imports must not load a data library.
"""
