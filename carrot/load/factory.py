"""Selects the `Target` implementation for an output's config."""

from pathlib import Path
from typing import assert_never

from carrot.config.connections import BclinkOutput, DatabaseOutput, OutputConfig
from carrot.config.omop import OutputOptions
from carrot.engine.ledger import Ledger
from carrot.load.directory.target import DirectoryTarget
from carrot.load.table_spec import TableSpec
from carrot.load.target import Target


def create_target(output: OutputConfig, options: OutputOptions, specs: dict[str, TableSpec], ledger: Ledger) -> Target:
    """Return the target for `output`, importing only its package. `specs` defines its tables, by name."""
    match output:
        case Path():
            return DirectoryTarget(output, ledger.get_relative_path(output), options, specs)
        case DatabaseOutput():
            from carrot.load.database.target import DatabaseTarget

            return DatabaseTarget(output, specs, ledger)
        case BclinkOutput():
            from carrot.load.bclink.target import BclinkTarget

            return BclinkTarget(output, options, specs, ledger)
        case _:
            assert_never(output)
