"""Defines `OmopTask`, the engine's task for one OMOP output. It imports no data library until there is work to do."""

from collections.abc import Callable, Collection, Iterable
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Annotated

from pydantic import ConfigDict, Field, PrivateAttr

from carrot.config.omop import OutputOptions
from carrot.engine.context import Context, Outcome
from carrot.engine.stored_models import stored_as
from carrot.engine.task import Task
from carrot.errors import CarrotError, ConfigError, collect_errors
from carrot.extract.hooks.state import DUMP_RECORD_FILE
from carrot.files import compute_digest
from carrot.load.target import Target
from carrot.omop.dumps.discovery import DiscoveredDump, OmopInput, discover_dumps, format_missing_input
from carrot.omop.dumps.identity import DumpMatch, identify_dumps
from carrot.omop.dumps.missing_files import list_missing_file_notes
from carrot.omop.dumps.query_inputs import skip_reduced_queries
from carrot.omop.dumps.review import record_dump_errors
from carrot.omop.dumps.snapshots import find_superseded_sources, list_files_to_map, sort_snapshots
from carrot.omop.mapping.compiled_rules import CompiledRules
from carrot.omop.rules.config_locations import find_reference_location, list_concept_maps
from carrot.omop.state.catalog import OutputCatalog
from carrot.omop.state.erasure_list import ErasureFile
from carrot.omop.state.output_state import OutputState
from carrot.omop.vocabulary.files import find_vocabulary_files

# The tables that a directory stores as one file each, even if it splits the others by source file.
SINGLE_FILE_TABLES = ("person", "person_ids", "observation_period", "cdm_source")
# Stored format: the ledger's name for the record that an output's options are valid.
OPTIONS_CACHE_ENTRY_NAME = "options of {}"


class OmopTask(Task):
    """Keeps one OMOP output up to date with the dumps of its `inputs`."""

    model_config = ConfigDict(arbitrary_types_allowed=True, validate_by_name=True, serialize_by_alias=True)
    fingerprint_id = "269248252a90efddb263952947c79c95"
    runs_alone = True
    is_invalidated_by_parents = False

    inputs: Annotated[list[OmopInput], stored_as("inputs")]
    target: Target = Field(exclude=True)
    # A digest of the output's settings, without any password.
    destination: Annotated[str, stored_as("destination")]
    options: Annotated[OutputOptions, stored_as("options")]
    # The identities of all outputs in the config.
    current_outputs: list[str] = Field(exclude=True)

    # By rules file and serialized mapping options.
    _rules_cache: dict[tuple[Path | None, str], CompiledRules] = PrivateAttr(default_factory=dict)

    def run(self, context: Context) -> Outcome:
        return self._build_output(context, self._discover_dumps(context), None)

    def edit_catalog(self, context: Context, edit: Callable[[OutputCatalog], None]) -> Outcome:
        """Apply `edit` to the catalog and publish the result, without reading the inputs."""
        with self.lock_output(context):
            return self._build_output(context, None, edit)

    def apply_erasures(self, context: Context) -> Outcome:
        """Remove erased persons and publish the result, without reading the inputs. The caller holds the lock."""
        return self._build_output(context, None, None)

    def validate_config(self, context: Context) -> None:
        errors: list[str] = []
        for omop_input in self.inputs:
            with collect_errors(errors):
                self._load_input_rules(omop_input, context).check_source_settings()
        errors = errors or self._find_reference_errors(context)
        errors += [
            f"{location}: the concept map {path} is not a file. Correct `concept_map`; relative paths "
            f"start from {Path.cwd()}."
            for omop_input in self.inputs
            for path, location in list_concept_maps(omop_input.options.sources).items()
            if not path.is_file()
        ]
        errors += [
            f"{omop_input.location}: the reference table {name} is {path}, which is not a file. Correct "
            f"`reference_tables`; relative paths start from {Path.cwd()}."
            for omop_input in self.inputs
            for name, path in omop_input.options.reference_tables.items()
            if not path.is_file()
        ]
        location = self.inputs[0].location
        for role, directory in (("output", self.target.directory), ("state directory", context.ledger.directory)):
            if file := next(filter(Path.is_file, (directory, *directory.parents)), None):
                errors.append(f"{location}: the {role} {file} is a file. Name a directory instead.")
        has_input = any(omop_input.is_extracted or omop_input.path.exists() for omop_input in self.inputs)
        if self.target.is_new() and not has_input:
            errors += map(format_missing_input, self.inputs)
        if errors := errors + self._find_option_errors(location, context):
            raise ConfigError(*errors)

    def inspect_inputs(self, context: Context, stale_paths: Collection[Path]) -> Outcome:
        from carrot.omop.exclusion import find_exclusion_list_errors
        from carrot.omop.validation import find_input_problems

        input_rules = []
        for omop_input in self.inputs:
            try:
                input_rules.append((omop_input, self._load_input_rules(omop_input, context)))
            except ConfigError:
                # `validate_config` reports the error. The valid rules can still be checked against the files.
                with suppress(ConfigError):
                    settings = (omop_input.rules, self.options.cdm_version, omop_input.options)
                    input_rules.append((omop_input, CompiledRules(*settings, context.ledger, allow_partial=True)))
        outcome = find_input_problems(input_rules, self.options, self.load_catalog(context), stale_paths, context)
        if exclusion := self.options.exclude_persons:
            outcome.failures += find_exclusion_list_errors(exclusion)
        tables = {table for _, rules in input_rules for table in rules.summary.tables}
        outcome.failures += self.target.find_conflicts(
            {*tables, *SINGLE_FILE_TABLES} if self.options.is_merged else SINGLE_FILE_TABLES
        )
        return outcome

    def get_watched_paths(self) -> Iterable[Path]:
        directories = (self.options.vocabulary, *(omop_input.path for omop_input in self.inputs))
        return [*self._list_setting_files(), *filter(None, directories)]

    def reads(self, context: Context) -> Iterable[Path]:
        paths = self._list_setting_files()
        paths += filter(Path.exists, [ErasureFile.from_context(context).path])
        for dump in self._discover_dumps(context):
            # A dump with no usable file still determines the warnings and failures.
            paths += dump.read_paths if dump.selection.files and not dump.errors else [dump.path]
            paths += dump.unread_paths
            if dump.input.is_extracted and (dump.path / DUMP_RECORD_FILE).exists():
                paths.append(dump.path / DUMP_RECORD_FILE)
            if dump.errors and dump.sibling_archive:
                paths.append(dump.sibling_archive.path)
        return paths

    def writes(self) -> Iterable[Path]:
        return self.target.get_local_paths()

    def get_output_signature(self, context: Context) -> str:
        return self.target.get_version_token() + self.get_state(context).get_stat_signature()

    def get_result_version(self, context: Context) -> str:
        catalog = self.load_catalog(context)
        return compute_digest(catalog.generation_id, catalog.revision, self.get_parameters(context))

    def lock_output(self, context: Context) -> AbstractContextManager[object]:
        return self.target.lock_and_recover_output()

    def has_external_changes(self, context: Context) -> bool:
        from carrot.omop.state.recovery_metadata import build_recovery_metadata

        catalog = self.load_catalog(context)
        return bool(catalog.row_counts) and self.target.has_lost_rows(build_recovery_metadata(catalog))

    def preload_modules(self) -> None:
        import carrot.omop.build.builder  # noqa: F401

    def describe_pending_work(self, context: Context) -> list[str]:
        catalog = self.load_catalog(context)
        matches = identify_dumps(self._discover_dumps(context), catalog.dumps, context)
        matches = sort_snapshots(matches, catalog, self.options)
        record_dump_errors([(match.discovered, match.stored_dump) for match in matches], catalog, context)
        skip_reduced_queries(matches, self.options)
        self._mark_outdated_lookups(matches, context)
        lines = [f"fail: {error}" for match in matches for error in match.discovered.errors]
        for match, key, reason in list_files_to_map(matches, self.options, {}):
            lines.append(f"map {match.discovered.paths[key]}: {reason}")
        return lines

    def get_status_notes(self, context: Context) -> list[str]:
        catalog = self.load_catalog(context)
        notes = [
            f"{dump.path}/{source.file} is superseded by a later snapshot"
            for dump, source in find_superseded_sources(catalog, self.options)
            if source.mapping_result.parts
        ]
        for dump, source in catalog.iter_sources():
            if tables := ", ".join(source.deleted_tables):
                notes.append(f"{dump.path}/{source.file}: its records for {tables} were deleted")
        return [*notes, *list_missing_file_notes(catalog, self.options)]

    def raise_if_unbuilt(self, context: Context) -> None:
        """Raise `CarrotError` if neither the target nor the catalog shows that tables were published."""
        if self.target.is_new() and not self.load_catalog(context).row_counts:
            raise CarrotError(f"{self.target.display_name} was never built. Run `carrot etl` first.")

    def get_state(self, context: Context) -> OutputState:
        """Return the output's state, which need not exist yet."""
        return OutputState.from_identity(context.ledger, self.target.identity)

    def load_catalog(self, context: Context) -> OutputCatalog:
        """Return the committed catalog, or an empty one."""
        return self.get_state(context).load_catalog()

    def load_rules(self, context: Context) -> list[CompiledRules]:
        """Return the distinct rules of the inputs. Raise `ConfigError` if any are invalid."""
        return list(dict.fromkeys(self._load_input_rules(omop_input, context) for omop_input in self.inputs))

    def _build_output(
        self, context: Context, dumps: list[DiscoveredDump] | None, edit: Callable[[OutputCatalog], None] | None
    ) -> Outcome:
        from carrot.omop.build.builder import OutputBuildRequest, build_output

        input_rules = [(omop_input, self._load_input_rules(omop_input, context)) for omop_input in self.inputs]
        request = OutputBuildRequest(self.target, self.options, input_rules, self.current_outputs, dumps, edit)
        return build_output(request, context)

    def _load_input_rules(self, omop_input: OmopInput, context: Context) -> CompiledRules:
        path, options = omop_input.rules, omop_input.options
        key = (path, options.model_dump_json())
        if key not in self._rules_cache or not self._rules_cache[key].is_current:
            self._rules_cache[key] = CompiledRules(path, self.options.cdm_version, options, context.ledger)
        return self._rules_cache[key]

    def _discover_dumps(self, context: Context) -> list[DiscoveredDump]:
        return [
            dump
            for omop_input in self.inputs
            for dump in discover_dumps(omop_input, self._load_input_rules(omop_input, context), context)
        ]

    def _mark_outdated_lookups(self, matches: list[DumpMatch], context: Context) -> None:
        input_rules = [(omop_input, self._load_input_rules(omop_input, context)) for omop_input in self.inputs]
        if not any(match.stored_dump and match.discovered.rules.summary.code_systems for match in matches):
            return
        from carrot.omop.ingest.lookup_changes import LookupChecker
        from carrot.omop.state.store import ContentStore
        from carrot.omop.vocabulary.index import Vocabulary
        from carrot.omop.vocabulary.output_resolver import create_output_resolver

        vocabulary = Vocabulary(self.options.vocabulary, context.ledger) if self.options.vocabulary else None
        if resolver := create_output_resolver(input_rules, vocabulary, context.ledger):
            store = ContentStore(self.get_state(context).create_store_directory())
            LookupChecker(store, *resolver).mark_present_sources(matches)

    def _list_setting_files(self) -> list[Path]:
        """Return the rules files, concept maps and reference tables, and the files that the output's options name."""
        files = list(dict.fromkeys(omop_input.rules for omop_input in self.inputs if omop_input.rules))
        files += dict.fromkeys(
            path
            for omop_input in self.inputs
            for path in (*list_concept_maps(omop_input.options.sources), *omop_input.options.reference_tables.values())
        )
        files += self.options.list_referenced_files()
        if exclusion := self.options.exclude_persons:
            files.append(exclusion.file)
        if self.options.vocabulary:
            with suppress(ConfigError):
                files += find_vocabulary_files(self.options.vocabulary).values()
        return files

    def _find_reference_errors(self, context: Context) -> list[str]:
        """Return an error for each table that `references` names, but that no input maps with what it needs."""
        summaries = [(omop_input, self._load_input_rules(omop_input, context).summary) for omop_input in self.inputs]
        keyed_tables = {table for _, summary in summaries for table in summary.keyed_tables}
        mapped_tables = {table for _, summary in summaries for table in summary.tables}
        errors = []
        for omop_input, summary in summaries:
            causes = dict.fromkeys(set(summary.timed_tables) - mapped_tables, "which nothing maps. Map it")
            unkeyed_tables = set(summary.referenced_tables) - keyed_tables
            causes |= dict.fromkeys(unkeyed_tables, "whose records have no keys. Give them a `record_key`")
            causes |= dict.fromkeys(unkeyed_tables - mapped_tables, "which nothing maps. Map it with a `record_key`")
            errors += [
                f"{find_reference_location(omop_input.options.sources, table) or omop_input.location}: `references` "
                f"names {table}, {cause}, and keep that table in `tables`."
                for table, cause in sorted(causes.items())
            ]
        return errors

    def _find_option_errors(self, location: str, context: Context) -> list[str]:
        """Return the errors in the output's options, and in the files that they name."""
        options, id_map, ledger = self.options, self.options.person_id_map, context.ledger
        errors: list[str] = []
        if options.vocabulary:
            with collect_errors(errors):
                find_vocabulary_files(options.vocabulary)
        if id_map and not id_map.list_files() and not self.load_catalog(context).person_id_map_digest:
            errors.append(f"{location}: `person_id_map` finds no file at {id_map.path}. Correct it.")
        if id_map or options.cdm_source or options.indexing_conf:
            # Parsing loads data libraries, so its success is cached.
            file_digests = [file.is_file() and ledger.get_file_digest(file) for file in options.list_referenced_files()]
            cache_key = compute_digest(options.model_dump(), file_digests)
            entry_name = OPTIONS_CACHE_ENTRY_NAME.format(self.target.identity)
            with collect_errors(errors):
                ledger.get_or_compute(entry_name, cache_key, lambda: _validate_parsed_options(options, location))
        return errors


def _validate_parsed_options(options: OutputOptions, location: str) -> None:
    """Raise `ConfigError` if `cdm_source`, `indexing_conf` or `person_id_map` cannot be parsed."""
    from carrot.omop.ids.configured_ids import load_first_ids, read_person_id_map
    from carrot.omop.publish.cdm_source import parse_configured_fields

    errors: list[str] = []
    with collect_errors(errors):
        parse_configured_fields(options, location)
    with collect_errors(errors):
        load_first_ids(options)
    with collect_errors(errors):
        if options.person_id_map and options.person_id_map.list_files():
            read_person_id_map(options.person_id_map)
    if errors:
        raise ConfigError(*errors)
