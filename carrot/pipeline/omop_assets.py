"""Creates the assets of `transform.data`: one for each output, and one for each hook or database that they read."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import assert_never

from carrot import __version__
from carrot.config.base import ConfigModel
from carrot.config.connections import BclinkOutput, DatabaseInput, DatabaseOutput, DatabaseVocabulary, OutputConfig
from carrot.config.loader import Config, LocatedOmopItem, merge_output_options
from carrot.config.omop import HookConfig, MappingOptions, OutputOptions
from carrot.engine.graph import Asset, BuildPolicy
from carrot.engine.ledger import Ledger
from carrot.engine.task import Task
from carrot.errors import ConfigError, prefix_location, suggest_name
from carrot.extract.discovery import find_source_name
from carrot.extract.hooks.task import HookTask
from carrot.extract.readers.options import FILE_KEYS, ReadOptions
from carrot.files import compute_digest
from carrot.load.factory import create_target
from carrot.load.target import Target
from carrot.omop import cdm
from carrot.omop.database_source import EXPORTS_DIRECTORY, DatabaseInputTask
from carrot.omop.dumps.discovery import OmopInput
from carrot.omop.forget.resumption import resume_erasure
from carrot.omop.table_specs import get_table_specs
from carrot.omop.task import OmopTask
from carrot.omop.vocabulary.database_export import VocabularyExportTask
from carrot.omop.vocabulary.files import VOCABULARY_EXPORTS_DIRECTORY, is_database_export
from carrot.sql.factory import create_adapter

# These tasks are incremental. They lock their own output, and track, skip and report each dump themselves.
OMOP_POLICY = BuildPolicy(
    isolates_failures=False,
    assumes_transient_failures=True,
    prefixes_messages=False,
    waits_for_inputs=False,
    needs_project_lock=False,
    is_always_due=True,
    has_exact_io=False,
    has_managed_outputs=True,
    shows_metadata=False,
)

# For each input or vocabulary that is not a plain directory, the asset that extracts it.
type ExtractAssets = dict[HookConfig | DatabaseInput | DatabaseVocabulary, Asset]
# The items that have one output, and their merged options.
type OutputGroup = tuple[list[LocatedOmopItem], OutputOptions]


def create_omop_assets(config: Config, ledger: Ledger) -> list[Asset]:
    """Return the extract assets and then the output assets. Raise `ConfigError` if the items conflict."""
    entries_by_output: dict[str, list[LocatedOmopItem]] = defaultdict(list)
    for entry in config.omop_items:
        entries_by_output[_create_target(entry, OutputOptions(), ledger).identity].append(entry)
    groups = [(entries, merge_output_options(entries)) for entries in entries_by_output.values()]
    extracts = _create_hook_assets(config.omop_items, ledger) | _create_database_assets(groups, ledger)
    extracts |= _create_vocabulary_assets(groups, ledger)
    tasks = [_create_omop_task(group, extracts, list(entries_by_output), ledger) for group in groups]
    _validate_distinct_directories(tasks)
    assets = list({asset.key: asset for asset in extracts.values()}.values())
    for task, (entries, _) in zip(tasks, groups, strict=True):
        identity = task.target.identity
        parent_keys = {extracts[entry.item.input].key for entry in entries if not isinstance(entry.item.input, Path)}
        if vocabulary := _get_database_vocabulary(entries):
            parent_keys.add(extracts[vocabulary].key)
        asset = _create_asset("omop" if len(tasks) == 1 else f"omop/{identity}", task, identity, "omop")
        assets.append(
            replace(asset, depends_on=(*parent_keys,), location=entries[0].location, finalizer=resume_erasure)
        )
    return assets


def _create_asset(key: str, task: Task, identity: str, task_type: str) -> Asset:
    # These tasks can safely run twice, so each release of carrot runs them again.
    code_version = compute_digest(__version__, task.fingerprint_id)
    return Asset(key, task, identity, code_version=code_version, policy=OMOP_POLICY, task_type=task_type)


def _create_target(entry: LocatedOmopItem, options: OutputOptions, ledger: Ledger) -> Target:
    specs = get_table_specs(options.cdm_version)
    if isinstance(entry.item.output, DatabaseOutput) and options.vocabulary and is_database_export(options.vocabulary):
        # The output's vocabulary tables may be the source, or lie behind its views, so the target must not change them.
        specs = {name: spec for name, spec in specs.items() if not spec.is_reference}
    with prefix_location(entry.location):
        return create_target(entry.item.output, options, specs, ledger)


def _create_hook_assets(entries: list[LocatedOmopItem], ledger: Ledger) -> ExtractAssets:
    hooks = [(entry, entry.item.input) for entry in entries if isinstance(entry.item.input, HookConfig)]
    outputs = [hook.output_directory for _, hook in hooks]
    assets: ExtractAssets = {}
    first_entry_by_key: dict[str, LocatedOmopItem] = {}
    for entry, hook in hooks:
        key = f"extract/{ledger.get_relative_path(hook.output_directory)}"
        if (first_entry := first_entry_by_key.setdefault(key, entry)).item.input != hook:
            raise ConfigError(
                f"{entry.location}: this hook has the same `output` as the one at {first_entry.location}, so their "
                "files would overwrite each other. Give each its own directory."
            )
        task = HookTask(
            hook=hook, holds_dumps=entry.contains_dumps, location=entry.location, identity=key, all_outputs=outputs
        )
        assets[hook] = _create_asset(key, task, key, "extract")
    return assets


def _create_database_assets(groups: list[OutputGroup], ledger: Ledger) -> ExtractAssets:
    readers = [
        (entry, entry.item.input, options.cdm_version)
        for entries, options in groups
        for entry in entries
        if isinstance(entry.item.input, DatabaseInput)
    ]
    names = _build_database_names([(entry, source) for entry, source, _ in readers])
    assets: ExtractAssets = {}
    tasks: dict[str, DatabaseInputTask] = {}
    for entry, source, cdm_version in readers:
        name = names[source]
        directory = ledger.directory / EXPORTS_DIRECTORY / name
        task = tasks.setdefault(name, DatabaseInputTask(source=source, directory=directory, readers=[]))
        task.readers.append((entry.item.rules, cdm_version, entry.item.mapping_options))
        assets[source] = _create_asset(f"extract/{name}", task, f"extract/{name}", "extract")
    return assets


def _create_vocabulary_assets(groups: list[OutputGroup], ledger: Ledger) -> ExtractAssets:
    readers = [
        (entry, source, options.cdm_version)
        for entries, options in groups
        if (source := _get_database_vocabulary(entries))
        for entry in entries
    ]
    names = _build_database_names([(entry, source) for entry, source, _ in readers])
    assets: ExtractAssets = {}
    tasks: dict[str, VocabularyExportTask] = {}
    for entry, source, cdm_version in readers:
        key, directory = f"vocabulary/{names[source]}", ledger.directory / VOCABULARY_EXPORTS_DIRECTORY / names[source]
        task = VocabularyExportTask(
            source=source, directory=directory, readers=[], list_checked_ancestors=_list_checked_ancestors
        )
        task = tasks.setdefault(key, task)
        task.readers.append((entry.item.rules, cdm_version, entry.item.mapping_options))
        assets[source] = _create_asset(key, task, key, "extract")
    return assets


def _get_database_vocabulary(entries: list[LocatedOmopItem]) -> DatabaseVocabulary | None:
    """Return the vocabulary of the output that `entries` share, if it is in a database."""
    vocabularies = (entry.item.vocabulary for entry in entries)
    return next((vocabulary for vocabulary in vocabularies if isinstance(vocabulary, DatabaseVocabulary)), None)


def _list_checked_ancestors() -> list[int]:
    """Return the concepts whose descendants the quality checks of any CDM version look up."""
    from carrot.omop.quality.checks import get_checks

    checks = (check for version in ("5.3", *cdm.VERSION_CONCEPTS) for check in get_checks(version))
    return sorted({concept_id for check in checks if check.needs_vocabulary for concept_id in check.concept_ids})


def _build_database_names[Source: (DatabaseInput, DatabaseVocabulary)](
    sources: list[tuple[LocatedOmopItem, Source]],
) -> dict[Source, str]:
    """Return the name of each source's asset and directory.

    It depends on the server only if it would not be unique, so that a database keeps its name on a new server.
    """
    names: dict[Source, str] = {}
    display_names: dict[Source, str] = {}
    for entry, source in sources:
        with prefix_location(entry.location):
            database = create_adapter(source)
        names[source] = re.sub(r"[^\w-]", "_", "-".join(filter(None, (database.name, source.schema_name))))
        display_names[source] = database.display_name
    return {
        source: f"{name}-{compute_digest(display_names[source])[:8]}"
        if any(names[other] == name and display_names[other] != display_names[source] for other in names)
        else name
        for source, name in names.items()
    }


def _create_omop_task(group: OutputGroup, extracts: ExtractAssets, identities: list[str], ledger: Ledger) -> OmopTask:
    entries, options = group
    first_entry, output = entries[0], entries[0].item.output
    if vocabulary := _get_database_vocabulary(entries):
        [directory] = extracts[vocabulary].task.writes()
        options = options.model_copy(update={"vocabulary": directory})
    for entry in entries:
        if not isinstance(output, Path) and entry.item.output != output:
            raise ConfigError(
                f"{entry.location}: this output's keys differ from those at {first_entry.location}, which names the "
                "same destination. Make them equal."
            )
    with prefix_location(first_entry.location):
        _validate_table_names(output, options)
    return OmopTask(
        inputs=[_create_input(entry, extracts) for entry in entries],
        target=_create_target(first_entry, options, ledger),
        destination=_compute_output_digest(output),
        options=options,
        current_outputs=identities,
    )


def _compute_output_digest(output: OutputConfig) -> str:
    """Return the digest of the output's settings, without any password. Fingerprints store it."""
    return compute_digest(output if isinstance(output, Path) else " ".join(_format_digest_fields(output)))


def _format_digest_fields(model: ConfigModel) -> Iterator[str]:
    """Yield `attribute=value` for each field of `model`, as the input of a stored digest.

    The text has Python attribute names, such as `schema_name`, and not config keys. Renaming, adding or reordering a
    field therefore makes existing outputs stale. tests/engine/test_stored_keys.py pins the digests.
    """
    for key, value in model:
        if isinstance(value, ConfigModel):
            yield f"{key}={value.fingerprint_id}({', '.join(_format_digest_fields(value))})"
        else:
            yield f"{key}={value!r}"


def _create_input(entry: LocatedOmopItem, extracts: ExtractAssets) -> OmopInput:
    source, options = entry.item.input, entry.item.mapping_options
    [path] = [source] if isinstance(source, Path) else extracts[source].task.writes()
    is_database = isinstance(source, DatabaseInput)
    return OmopInput(
        path=path,
        rules=entry.item.rules,
        options=_apply_export_dialect(options) if is_database else options,
        contains_dumps=entry.contains_dumps and not is_database,
        only_files=entry.selected_files,
        is_extracted=not isinstance(source, Path),
        location=entry.location,
    )


def _apply_export_dialect(options: MappingOptions) -> MappingOptions:
    """Return `options` with the `FILE_KEYS` of the CSV files that are exported from a database input.

    A reference table is the user's own file, so it keeps its reader options.
    """
    dialect = ReadOptions(separator=",", quote_char='"', header_row=1)
    readers = options.sources.readers | {
        source_name: {key: value for key, value in reader.items() if key not in FILE_KEYS}
        for source_name, reader in options.sources.readers.items()
        if not any(find_source_name(table_name, [source_name]) for table_name in options.reference_tables)
    }
    sources = options.sources.model_copy(update={"readers": readers})
    return options.model_copy(update={key: getattr(dialect, key) for key in FILE_KEYS} | {"sources": sources})


def _validate_table_names(output: OutputConfig, options: OutputOptions) -> None:
    """Raise `ConfigError` if `tables` renames an unknown table, or gives two tables one name."""
    cdm_tables = [name for name, spec in get_table_specs(options.cdm_version).items() if not spec.is_optional]
    match output:
        case Path():
            return
        case DatabaseOutput():
            renames, loaded_tables = output.tables, cdm_tables
        case BclinkOutput():
            renames, loaded_tables = output.bclink.tables, list(output.bclink.tables)
        case _:
            assert_never(output)
    for table in renames:
        if table not in cdm_tables:
            raise ConfigError(f"`tables` names '{table}'. {suggest_name(table, cdm_tables)}")
    table_by_name: dict[str, str] = {}
    for table in loaded_tables:
        name = renames.get(table, table)
        if (other_table := table_by_name.setdefault(name.lower(), table)) != table:
            raise ConfigError(f"`tables` puts both {other_table} and {table} in {name}. Rename one.")
    if isinstance(output, DatabaseOutput) and output.private_schema == output.schema_name:
        raise ConfigError("`private_schema` holds the mapping to source person ids. Name another schema.")


def _validate_distinct_directories(tasks: list[OmopTask]) -> None:
    task_by_directory: dict[Path, OmopTask] = {}
    for task in tasks:
        if (owner := task_by_directory.setdefault(task.target.directory.resolve(), task)) is not task:
            raise ConfigError(
                f"{task.inputs[0].location}: {task.target.directory} also belongs to the output at "
                f"{owner.inputs[0].location}. Give each a `cache` of its own."
            )
