"""Extract hooks: bash commands that the user configures to preprocess each input file before the OMOP job maps it.

    task            `HookTask`, which runs the command on each outdated file; start reading here
    dump_tracker    assigns each input dump its output directory, and moves that when the dump is renamed
    salts           detects a changed pseudonymisation salt
    state           the record in each output directory, and the ledger's cache of results

The config model is `HookConfig`, in `carrot.config.omop`. See docs/extract.md.
"""
