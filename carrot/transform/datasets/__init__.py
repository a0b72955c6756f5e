"""Versioned datasets in the layout of Our World in Data's (OWID's) ETL. See docs/datasets.md.

A *snapshot* is a source file that a checksum pins. A *step* is the user's Python code that builds a dataset from
snapshots and other datasets. A step's *channel* (`meadow`, `garden`, `grapher`) is its stage in the pipeline.

In carrot's process:
    tasks                       the tasks for `snapshot://`, `data://` and `grapher://` assets; start reading here
    uris, naming, imports       a step's URI, short names, files and imported modules
    dvc, download               a snapshot's metadata, checksum and download
    storage                     reads a built dataset
    step_process                starts a step's process
    grapher_*                   upserts a dataset into the warehouse schema `grapher`

In a step's process, whose entry point is `step_worker`:
    path_finder, readers, table, countries      the public API; export any addition from `carrot.datasets`
    writer                                      saves the tables and computes their metadata
    metadata, templates, jinja_worker           parse a .meta.yml, and render its Jinja

For commands:
    harmonize_session, regions  `carrot harmonize`
    scaffold_writer             `carrot new dataset`
"""
