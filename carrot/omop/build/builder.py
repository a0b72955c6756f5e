"""Runs one build of an OMOP output. `OutputBuilder.run` lists its steps.

Until `commit_state`, a build only changes the catalog in memory and adds files to the store, so a failure or a kill
loses nothing. If it stops between the commit and the end of publishing, the next build publishes the committed state.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property
from typing import NamedTuple

from carrot.config.omop import OutputOptions
from carrot.engine.context import Context, Outcome
from carrot.engine.quarantine import QuarantineReview
from carrot.errors import format_names
from carrot.files import compute_digest
from carrot.load.table_data import OutputTable
from carrot.load.target import Publication, Target
from carrot.omop.build.interval_tables import IntervalTableBuilder
from carrot.omop.build.ownership import adopt_orphaned_state, check_output_ownership, rebase_dump_paths
from carrot.omop.dumps.discovery import DiscoveredDump, OmopInput
from carrot.omop.dumps.missing_files import list_missing_file_warnings
from carrot.omop.erasure.exports import apply_export_rewrites
from carrot.omop.erasure.output import OutputErasure, erase_stored_data
from carrot.omop.exclusion import PersonExclusion, build_excluded_ids_table
from carrot.omop.guards.dump_guards import DumpGuards
from carrot.omop.ids.configured_ids import import_person_id_map, load_first_ids
from carrot.omop.ids.history import recover_id_histories, update_id_histories
from carrot.omop.ingest.ingestor import Ingestor
from carrot.omop.ingest.lookup_changes import LookupChecker
from carrot.omop.ingest.prefix_changes import check_retained_prefixes, collect_prefixes, find_prefix_changes
from carrot.omop.mapping.compiled_rules import CompiledRules
from carrot.omop.publish.cdm_source import build_cdm_source, find_last_event_date
from carrot.omop.publish.cdm_tables import CdmTableBuilder
from carrot.omop.publish.reports import (
    add_run_summary,
    build_concepts_report,
    build_reports,
    format_top_reasons,
    truncate_warnings,
)
from carrot.omop.recovery.state_recovery import StateRecovery, update_person_sets
from carrot.omop.resolve.aggregate_cache import AggregateCache
from carrot.omop.resolve.external_rows import ExternalRows
from carrot.omop.resolve.resolver import Resolution, Resolver
from carrot.omop.state.catalog import STATE_KEY, OutputCatalog
from carrot.omop.state.output_state import OutputState
from carrot.omop.state.recovery_metadata import build_recovery_metadata
from carrot.omop.state.store import ContentStore, StoreSyncer
from carrot.omop.vocabulary.concept_checks import (
    ConceptViolation,
    describe_stale_target,
    find_concept_violations,
    summarize_violations,
)
from carrot.omop.vocabulary.index import Vocabulary, build_reference_tables
from carrot.omop.vocabulary.output_resolver import create_output_resolver


@dataclass(frozen=True)
class OutputBuildRequest:
    """What to build. Every build applies pending erasures. With neither `dumps` nor `edit`, it does only that."""

    target: Target
    options: OutputOptions
    input_rules: list[tuple[OmopInput, CompiledRules]]
    # The identities of all outputs in the config.
    current_outputs: list[str]
    # The dumps that the inputs now have, or None to ignore the inputs.
    dumps: list[DiscoveredDump] | None
    # A user's change to the catalog, such as the deletion of parts.
    edit: Callable[[OutputCatalog], None] | None


def build_output(request: OutputBuildRequest, context: Context) -> Outcome:
    """Build and publish one output. The caller must hold the target's lock.

    Only resolving shows that a dump exceeds `max_rejected`. The build then starts again, with that dump quarantined.
    """
    quarantine_reasons: dict[str, list[str]] = {}
    while True:
        # A build appends to the `errors` of each dump.
        dumps = None if request.dumps is None else [replace(dump, errors=list(dump.errors)) for dump in request.dumps]
        try:
            return OutputBuilder(replace(request, dumps=dumps), context).run(quarantine_reasons)
        except _ExcessRejectsError as error:
            quarantine_reasons |= error.reasons_by_dump


class _ExcessRejectsError(Exception):
    def __init__(self, reasons_by_dump: dict[str, list[str]]) -> None:
        self.reasons_by_dump = reasons_by_dump


class _BuiltTables(NamedTuple):
    # Empty if there is no person to publish.
    cdm_tables: list[OutputTable]
    reports: list[OutputTable]


class OutputBuilder:
    """One attempt at a build. Creating it opens the target and the state, and checks that they match."""

    def __init__(self, request: OutputBuildRequest, context: Context) -> None:
        self._request, self._context, self._outcome = request, context, Outcome()
        self._target, self._options = request.target, request.options
        self._inputs = [omop_input for omop_input, _ in request.input_rules]
        self._vocabulary = Vocabulary(self._options.vocabulary, context.ledger) if self._options.vocabulary else None
        self._resolver = create_output_resolver(request.input_rules, self._vocabulary, context.ledger)
        self._concept_violations = self._report_concept_violations()
        self._report_lookup_warnings()
        self._reader = self._target.create_reader()
        self._state = OutputState.from_identity(context.ledger, self._target.identity)
        adopt_orphaned_state(
            self._state, self._reader.recovery_metadata, self._inputs, request.current_outputs, context
        )
        # `recover_state` may replace it.
        self._catalog = self._state.load_catalog_with_digests()
        check_output_ownership(self._state, self._catalog, self._reader.recovery_metadata, self._target.display_name)
        self._state.record_owner(context.config_name, self._target.display_name)
        self._erasure = OutputErasure(self._target, self._state, context)
        self._store = ContentStore(self._state.create_store_directory(), self._erasure.matcher)
        self._committed_files = self._catalog.list_files()
        # A file from a killed run may not have reached the disk, so its name does not prove its content.
        self._store.collect_garbage(self._committed_files)

    def run(self, quarantine_reasons: dict[str, list[str]]) -> Outcome:
        """Run the steps of the build. The dumps whose paths are in `quarantine_reasons` are quarantined."""
        only_erases = self._request.dumps is None and self._request.edit is None
        if only_erases and not (self._state.exists() or self._reader.recovery_metadata):
            self._erasure.finalize_erasure(self._catalog)
            return self._outcome
        with ExitStack() as staged_tables:
            with self._sync_new_files() as syncer:
                recovery = self.recover_state()
                external_rows = self.import_person_ids()
                guards = DumpGuards(self._store, self._catalog, self._options, self._review, quarantine_reasons)
                self.ingest_sources(recovery, guards, syncer)
                resolution = self.resolve_parts(external_rows, guards, syncer)
                tables = self.prepare_tables(resolution, external_rows, staged_tables)
            self.commit_state(guards)
            self.publish_tables(tables, resolution, external_rows)
            self.finalize_outcome(tables, resolution)
        return self._outcome

    def recover_state(self) -> StateRecovery:
        """Bring the catalog in line with the target, with the project's location and with the erasure list."""
        ledger, stored_catalog = self._context.ledger, self._catalog
        id_histories = recover_id_histories(stored_catalog, self._reader, self._options.cdm_version)
        recovery = StateRecovery(self._store, stored_catalog, self._reader, compute_digest(self._state.state_directory))
        catalog = self._catalog = recovery.catalog
        catalog.id_histories = id_histories
        old_state_path = catalog.state_path or self._reader.recovery_metadata.get(STATE_KEY, "")
        rebase_dump_paths(catalog, old_state_path, self._inputs, ledger)
        catalog.state_path = str(self._state.directory.resolve())
        if self._erasure.matcher:
            erase_stored_data(self._store, catalog)
            apply_export_rewrites(catalog, ledger)
        return recovery

    def import_person_ids(self) -> ExternalRows:
        """Register the person ids of `person_id_map` and of other loaders. Return the target's external rows."""
        import_person_id_map(self._store, self._catalog, self._options, self._context.ledger)
        stored_tables = {table for _, source in self._catalog.iter_sources() for table in source.part_states}
        conditional_tables = {
            table for _, rules in self._request.input_rules for table in rules.summary.conditional_tables
        }
        external_rows = ExternalRows(
            self._reader, self._options, self._mapped_tables | conditional_tables | stored_tables
        )
        external_rows.import_person_ids(self._store, self._catalog)
        return external_rows

    def ingest_sources(self, recovery: StateRecovery, guards: DumpGuards, syncer: StoreSyncer) -> None:
        """Map new and changed files, restore lost parts from the target, and apply the user's edit."""
        catalog, options, context, input_rules = self._catalog, self._options, self._context, self._request.input_rules
        old_prefixes = collect_prefixes(catalog)
        if self._request.dumps is not None:
            lookups = LookupChecker(self._store, *self._resolver) if self._resolver else None
            ingestor = Ingestor(
                self._store, catalog, options, context, self._outcome, input_rules, syncer.add_files, guards, lookups
            )
            ingestor.ingest_dumps(self._request.dumps)
        recovery.restore_lost_parts(options)
        if self._request.dumps is not None:
            check_retained_prefixes(catalog, input_rules, options, context.ledger)
            self._outcome.warnings += find_prefix_changes(catalog, old_prefixes)
        if self._request.edit:
            self._request.edit(catalog)

    def resolve_parts(self, external_rows: ExternalRows, guards: DumpGuards, syncer: StoreSyncer) -> Resolution:
        """Resolve all parts with ids that avoid `external_rows`, and check the result against `max_rejected`."""
        external_rows.reassign_conflicting_ids(self._store, self._catalog, self._state.was_published())
        first_ids = external_rows.get_first_ids(self._configured_first_ids)
        exclusion = self._create_exclusion()
        self._catalog.exclusion = exclusion.state if exclusion else None
        resolver = Resolver(self._store, self._catalog, self._options)
        resolution = resolver.resolve_parts(first_ids, syncer.add_files, exclusion)
        if exclusion:
            exclusion.report_problems(self._outcome)
        if reasons_by_dump := guards.find_excess_rejects():
            raise _ExcessRejectsError(reasons_by_dump)
        syncer.add_files(self._catalog.list_files())
        external_rows.check_person_id_conflicts(resolution.registry)
        return resolution

    def prepare_tables(self, resolution: Resolution, external_rows: ExternalRows, staged: ExitStack) -> _BuiltTables:
        """Define the tables and reports to publish, and record their ids and row counts in the catalog."""
        catalog = self._catalog
        reports = build_reports(resolution, AggregateCache(self._store, catalog.aggregates))
        if self._vocabulary:
            reports.append(build_concepts_report(self._concept_violations))
        catalog.erased_person_ids = resolution.registry.list_erased_person_ids()
        cdm_tables = []
        if resolution.has_persons or self._request.edit or self._erasure.must_publish(catalog, resolution):
            cdm_tables = self._prepare_cdm_tables(resolution, external_rows, staged)
            catalog.row_counts = {table.name: table.row_count for table in cdm_tables}
        update_id_histories(catalog)
        update_person_sets(resolution, catalog.generation_id, self._options.no_mask_person_id)
        return _BuiltTables(cdm_tables, reports)

    def commit_state(self, guards: DumpGuards) -> None:
        """Write the catalog, and then delete the files that it no longer names."""
        self._state.commit_catalog(self._catalog)
        if self._request.dumps is not None:
            guards.record_commit()
        self._store.collect_garbage(self._catalog.list_files())

    def publish_tables(self, tables: _BuiltTables, resolution: Resolution, external_rows: ExternalRows) -> None:
        """Write `tables` to the target, and purge erased persons from it."""
        # With no persons, the reports alone are published, unless that would replace existing tables.
        if tables.cdm_tables or (resolution.sources and not self._reader.list_tables()):
            vocabulary_files = self._vocabulary.files if self._vocabulary else {}
            reference_tables = build_reference_tables(vocabulary_files, self._options.cdm_version, self._context.ledger)
            metadata = build_recovery_metadata(self._catalog)
            publication = Publication(tables.cdm_tables, tables.reports, metadata, reference_tables)
            self._outcome.warnings += self._target.publish_output(publication, self._context)
            self._outcome.warnings += external_rows.list_warnings(resolution)
            if tables.cdm_tables:
                self._state.mark_published()
        self._erasure.finalize_erasure(self._catalog)

    def finalize_outcome(self, tables: _BuiltTables, resolution: Resolution) -> None:
        """Add the summary and the final warnings to the outcome, and a failure if there are no persons."""
        has_pending_dump = self._outcome.failures or any(dump.is_being_written for dump in self._request.dumps or ())
        if not tables.cdm_tables and (resolution.sources or not has_pending_dump):
            self._outcome.failures.append(self._format_no_persons_error(resolution))
        self._outcome.warnings += list_missing_file_warnings(self._catalog, self._options)
        if resolution.sources:
            add_run_summary(resolution, tables.cdm_tables, self._target.directory, self._outcome)
            truncate_warnings(self._outcome.warnings)

    @contextmanager
    def _sync_new_files(self) -> Iterator[StoreSyncer]:
        """On exit, wait until all the catalog's files are on the disk. After an error, delete the new files."""
        try:
            with closing(StoreSyncer(self._store, self._committed_files)) as syncer:
                yield syncer
                syncer.add_files(self._catalog.list_files())
                syncer.wait()
        except Exception:
            self._store.collect_garbage(self._committed_files)
            raise

    @cached_property
    def _review(self) -> QuarantineReview:
        return QuarantineReview(self._context, self._target.identity)

    @cached_property
    def _configured_first_ids(self) -> dict[str, int]:
        return load_first_ids(self._options)

    @property
    def _mapped_tables(self) -> set[str]:
        return {table for _, rules in self._request.input_rules for table in rules.summary.tables}

    def _report_concept_violations(self) -> list[ConceptViolation]:
        """Add a warning if the vocabulary contradicts concepts of the rules, and return those concepts."""
        if not self._vocabulary:
            return []
        violations = find_concept_violations(self._request.input_rules, self._vocabulary, self._context.ledger)
        if violations:
            locations = format_names(list(dict.fromkeys(violation.location for violation in violations)))
            self._outcome.warnings.append(
                f"{locations}: concepts that do not fit: {summarize_violations(violations)}. "
                f"They are mapped as written. {self._target.directory}/reports/concepts.tsv lists each one."
            )
        return violations

    def _report_lookup_warnings(self) -> None:
        """Add the warnings of the code lookups, and list the targets of concept maps that were replaced."""
        if self._resolver:
            resolver, _ = self._resolver
            self._outcome.warnings += resolver.warnings
            self._concept_violations += map(describe_stale_target, resolver.stale_targets)

    def _create_exclusion(self) -> PersonExclusion | None:
        """Read the opt-out list, or return None if `exclude_persons` is not set."""
        state, options = self._catalog.exclusion, self._options
        if not options.exclude_persons:
            return None
        prefixes = [omop_input.options.person_id_prefix for omop_input in self._inputs]
        is_being_written = self._context.is_being_written(options.exclude_persons.file)
        return PersonExclusion(self._store, state, options, prefixes, self._reader, self._review, is_being_written)

    def _prepare_cdm_tables(
        self, resolution: Resolution, external_rows: ExternalRows, staged: ExitStack
    ) -> list[OutputTable]:
        """Return all CDM tables. This stages the mapped tables in the target, and updates the interval tables."""
        catalog, options, vocabulary = self._catalog, self._options, self._vocabulary
        first_ids, (_, last_rules) = self._configured_first_ids, self._request.input_rules[-1]
        period_type = last_rules.options.type_concept_id
        builder = CdmTableBuilder(resolution, options, catalog, first_ids, period_type, external_rows)
        table_names = self._mapped_tables | {table for table, parts in resolution.parts_by_table.items() if parts}
        tables = builder.build_tables(table_names)
        # The target may start to write these tables while the intervals are merged.
        staged.enter_context(self._target.stage_tables(tables, self._context))
        intervals = IntervalTableBuilder(self._store, options, external_rows, vocabulary, self._outcome.warnings)
        partitions = intervals.update_tables(catalog, resolution, table_names, external_rows.get_first_ids(first_ids))
        last_event_date = find_last_event_date(resolution, options.cdm_version, date.today())
        vocabulary_version = vocabulary.read_version() if vocabulary else None
        return [
            *tables,
            *(builder.build_intervals(table, table_partitions) for table, table_partitions in partitions.items()),
            build_cdm_source(options, last_rules.summary.metadata, last_event_date, vocabulary_version),
            *build_excluded_ids_table(self._store, catalog.exclusion, self._reader),
        ]

    def _format_no_persons_error(self, resolution: Resolution) -> str:
        if not resolution.sources:
            cause = "no input has a file that the rules read. Check `input` and the file names"
        elif resolution.parts_by_table["person"]:
            cause = f"no row describes a valid person ({format_top_reasons(resolution)}). Check the rules for `person`"
        else:
            cause = "no dump has a person record. Add or check the file that the rules for `person` read"
        return f"{self._target.display_name} would have no persons, so no table is published: {cause}."
