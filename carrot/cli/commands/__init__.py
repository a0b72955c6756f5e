"""The click commands. A command's docstring is its `--help` text.

- `etl`: the group `carrot etl`. Its subcommands are in `assets`, `maintenance` and `reports`.
- `run_map`, `pseudonymise`, `harmonize`: commands that need no config file.
- `scaffold`: `init` and `new`.
- `editor`: `schema` and `completion`.

Every invocation imports all of these modules. To keep `--help` fast, a command imports its implementation inside its
function.
"""
