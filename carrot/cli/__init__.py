"""The `carrot` command line. It parses arguments, calls the other packages and prints their results.

- `main`: the entry points, and the handler that turns an exception into a message and an exit status.
- `commands/`: the click commands.
- `options`: the options that several commands share, and `CliOptions`, which stores their values.
- `execution`: runs one build or the watcher, in this process or in a daemon.
- `output`: progress bars, build results and text tables.
- `logging_setup`, `log_file`: logging to stderr and to a rotated file.
- `json_schema`, `reference_page`: generate the config's JSON Schema and docs/reference.md from the code.

To add a command, write it in `commands/`, register it in `main` or `commands.etl`, and run `make reference`.
"""
