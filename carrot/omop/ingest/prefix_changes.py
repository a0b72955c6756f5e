"""Checks a change of `person_id_prefix` against the dumps that were mapped before it."""

from pathlib import Path

from carrot.config.omop import OutputOptions
from carrot.engine.ledger import Ledger
from carrot.errors import CarrotError, format_names
from carrot.omop.dumps.discovery import OmopInput
from carrot.omop.dumps.snapshots import find_missing_sources
from carrot.omop.mapping.compiled_rules import CompiledRules
from carrot.omop.state.catalog import OutputCatalog


def collect_prefixes(catalog: OutputCatalog) -> dict[int, set[str]]:
    """Return the prefixes that each dump's files were mapped with, by dump number."""
    return {
        dump.number: {source.mapping_result.person_id_prefix for source in dump.sources.values()}
        for dump in catalog.dumps
    }


def find_prefix_changes(catalog: OutputCatalog, old_prefixes: dict[int, set[str]]) -> list[str]:
    """Return a warning if a dump has been mapped again with a prefix that is not in its `old_prefixes`."""
    prefixes = collect_prefixes(catalog)
    paths = [
        dump.path
        for dump in catalog.dumps
        if old_prefixes.get(dump.number) and prefixes[dump.number] - old_prefixes[dump.number]
    ]
    message = (
        f"`person_id_prefix` changed for {format_names(paths)}, so those people have other source ids "
        "and another person_id. Restoring the former prefix restores the former ids."
    )
    return [message] if paths else []


def check_retained_prefixes(
    catalog: OutputCatalog, input_rules: list[tuple[OmopInput, CompiledRules]], options: OutputOptions, ledger: Ledger
) -> None:
    """Raise `CarrotError` if a missing file's published records have a prefix that its input no longer uses."""
    prefixes = {input_.options.person_id_prefix for input_, _ in input_rules}
    if options.write_mode != "a" or len(prefixes.union(*collect_prefixes(catalog).values())) < 2:
        return
    input_paths = [(Path(ledger.get_relative_path(input_.path)), input_) for input_, _ in input_rules]
    for dump, source in find_missing_sources(catalog, options):
        dump_path, old_prefix = Path(dump.path), source.mapping_result.person_id_prefix
        inputs = [
            input_
            for path, input_ in input_paths
            if path == dump_path or (input_.contains_dumps and path == dump_path.parent)
        ]
        if inputs and all(input_.options.person_id_prefix != old_prefix for input_ in inputs):
            raise CarrotError(
                f"{inputs[0].location}: `person_id_prefix` is '{inputs[0].options.person_id_prefix}', "
                f"but {dump.path}/{source.file} is gone and was mapped with '{old_prefix}', so its "
                "people would be split in two. Nothing was changed. Restore the former prefix or "
                "that file, or discard its records with `delete-tables --dump`."
            )
