"""Maps the stale files of the discovered dumps, and registers the results in the catalog.

A dump is registered whole or not at all: after any error or quarantine, the catalog keeps its earlier sources.
"""

import logging
import shutil
from collections import defaultdict
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from carrot.config.omop import OutputOptions
from carrot.engine.cancellation import disable_system_call_restart
from carrot.engine.concurrency import map_in_threads
from carrot.engine.context import Context, Outcome, ProgressCallback
from carrot.errors import InputError
from carrot.extract.archives import clean_up_archives
from carrot.extract.readers.formats import strip_table_extension
from carrot.files import natural_sort_key, parse_file_size
from carrot.omop.dumps.discovery import DiscoveredDump, OmopInput
from carrot.omop.dumps.identity import DumpMatch, identify_dumps
from carrot.omop.dumps.query_inputs import skip_reduced_queries
from carrot.omop.dumps.review import record_dump_errors
from carrot.omop.dumps.snapshots import (
    MappingResults,
    count_source_rows,
    find_empty_snapshot_errors,
    is_table_fully_replaced,
    list_files_to_map,
    sort_snapshots,
)
from carrot.omop.guards.dump_guards import DumpGuards
from carrot.omop.ingest.lookup_changes import LookupChecker
from carrot.omop.ingest.removed_rules import update_missing_sources
from carrot.omop.mapping.compiled_rules import CompiledRules
from carrot.omop.mapping.file_mapper import (
    map_file,
    map_file_on_cluster,
    map_query,
    map_query_on_cluster,
    map_small_files,
)
from carrot.omop.mapping.plan import SourcePlan
from carrot.omop.rules.config_locations import format_with_setting_locations
from carrot.omop.state.catalog import Dump, MappingResult, OutputCatalog, PartState, SourceFile
from carrot.omop.state.store import ContentStore

log = logging.getLogger(__name__)

SMALL_FILE_BYTES = 1 << 20
# Threads map fewer small files than this in less time than a process pool takes to start.
MIN_FILES_FOR_PROCESSES = 250


@dataclass
class Ingestor:
    """Updates `catalog` from the dumps on disk, and adds the warnings and failures to `outcome`."""

    store: ContentStore
    catalog: OutputCatalog
    options: OutputOptions
    context: Context
    outcome: Outcome
    input_rules: list[tuple[OmopInput, CompiledRules]]
    # Called with the names of new files in `store`, as soon as they are written.
    on_stored: Callable[[set[str]], None]
    guards: DumpGuards
    # None if no input has a code lookup.
    lookups: LookupChecker | None
    # By the identity of a plan with code lookups or SQL: its copy with the resolver and the spill directory.
    _bound_plans: dict[int, SourcePlan] = field(default_factory=dict)

    def ingest_dumps(self, discovered_dumps: list[DiscoveredDump]) -> None:
        """Identify, check, map and register `discovered_dumps`. A dump that fails does not stop the others."""
        # The caller holds the output's lock, so anything here is from a killed run.
        shutil.rmtree(self._spill_directory, ignore_errors=True)
        try:
            matches = self._match_and_screen_dumps(discovered_dumps)
            results = self._map_and_screen_files(matches)
        finally:
            clean_up_archives(self.context.ledger)
            shutil.rmtree(self._spill_directory, ignore_errors=True)
        self.outcome.metadata["files_mapped"] = len(results)
        self.outcome.failures += [
            f"{message} Nothing new from the dump {dump.path} is published."
            for dump in discovered_dumps
            for message in sorted(dump.errors)
        ]
        self.outcome.failures += [dump.quarantine_message for dump in discovered_dumps if dump.quarantine_message]
        _register_dumps(self.catalog, matches, results, self.options)
        update_missing_sources(self.store, self.catalog, matches, self.input_rules, self.context.ledger)
        if self.lookups:
            self.lookups.mark_missing_sources(self.catalog, [rules for _, rules in self.input_rules])
        self.outcome.failures += find_empty_snapshot_errors(self.catalog, self.options)

    @property
    def _spill_directory(self) -> Path:
        """The temporary files of `sql` and `where`. An erasure deletes it too, like all of `scratch`."""
        return self.context.ledger.directory / "scratch" / f"sql-{self.store.directory.parent.name}"

    def _match_and_screen_dumps(self, discovered_dumps: list[DiscoveredDump]) -> list[DumpMatch]:
        """Run the checks that need no mapping, and return the dumps' matches in order of precedence."""
        matches = identify_dumps(discovered_dumps, self.catalog.dumps, self.context)
        for match in matches:
            dump = match.discovered
            is_missing = dump.is_usable and not dump.exists and not dump.input.is_extracted
            # A path that was ingested before may be removed. Any other missing path is a mistake in the config.
            if is_missing and not (match.stored_dump or self.catalog.has_dumps_in(match.path)):
                dump.errors.append(f"{dump.path} does not exist. Correct `input`.")
        dump_pairs = [(match.discovered, match.stored_dump) for match in matches]
        self.outcome.warnings += record_dump_errors(dump_pairs, self.catalog, self.context)
        skip_reduced_queries(matches, self.options)
        self.guards.quarantine_by_identity(matches)
        if self.lookups:
            self.lookups.mark_present_sources(matches)
        return sort_snapshots(matches, self.catalog, self.options)

    def _map_and_screen_files(self, matches: list[DumpMatch]) -> MappingResults:
        """Map and check the stale files. A further pass runs only if an earlier snapshot must replace a failed one."""
        results: dict[tuple[DumpMatch, str], MappingResult | None] = {}
        while jobs := self._create_jobs_or_replay_failures(matches, results):
            log.info("Source files to map: %d", len(jobs))
            disable_system_call_restart()
            with self.context.track_progress("Mapping", sum(job.size for job in jobs)) as report_progress:
                self._map_small_files(report_progress, jobs)
                cluster = self.context.cluster
                map_in_threads(
                    partial(self._run_job, report_progress),
                    jobs,
                    cluster.wait_for_thread_count() if cluster else 0,
                    blocks_signals=any(job.plan.query or job.plan.row_filter for job in jobs),
                )
            results |= {(job.match, job.source_key): job.result for job in jobs}
            for match, table_key in dict.fromkeys((job.match, job.table_key) for job in jobs):
                self._record_emptied_table_errors(match, table_key, results)
            self.guards.quarantine_by_content(matches, results)
        return results

    def _create_jobs_or_replay_failures(self, matches: list[DumpMatch], results: MappingResults) -> list[_MappingJob]:
        """Return the next jobs, largest file first. A dump with a cached failure gets that error, and no jobs."""
        stale_files = list_files_to_map(matches, self.options, results)
        jobs = [_MappingJob(file.dump_match, file.source_key) for file in stale_files]
        for job in jobs:
            if message := self.context.failure_cache.get_message(*self._get_failure_key(job)):
                job.dump.errors.append(message)
        if any(job.dump.errors for job in jobs):
            return self._create_jobs_or_replay_failures(matches, results)
        return sorted(jobs, key=lambda job: -job.size)

    def _get_failure_key(self, job: _MappingJob) -> tuple[str, str]:
        """Return the `work_id` and the `cache_key` of `job` in the failure cache."""
        return (
            f"{self.store.directory} {job.path}",
            f"{job.stat_signature} {job.plan.digest}{self._get_lookup_version(job)}",
        )

    def _get_lookup_version(self, job: _MappingJob) -> str:
        return self.lookups.version if self.lookups and job.plan.code_systems else ""

    def _get_bound_plan(self, job: _MappingJob) -> SourcePlan:
        """Return the plan of `job` with what it needs from this build. Jobs with the same plan get the same object."""
        plan = job.plan
        if self.lookups and plan.code_systems:
            plan = replace(plan, resolver=self.lookups.resolver)
        if plan.query or plan.row_filter:
            plan = replace(plan, spill_directory=self.context.ledger.create_subdirectory(self._spill_directory))
        return self._bound_plans.setdefault(id(job.plan), plan)

    def _map_small_files(self, report_progress: ProgressCallback, jobs: list[_MappingJob]) -> None:
        """Map the small files in processes, if there are many. One that fails gets no result, so `_run_job` retries."""
        small_jobs = [
            job for job in jobs if job.size < SMALL_FILE_BYTES and not (job.dump.is_archive or job.plan.query)
        ]
        if len(small_jobs) < MIN_FILES_FOR_PROCESSES:
            return
        small_jobs.sort(key=lambda job: job.plan.digest)
        files = [(self._get_bound_plan(job), job.path) for job in small_jobs]
        with closing(map_small_files(files, self.store, self.context)) as results:
            for job, result in zip(small_jobs, results, strict=True):
                job.result = result
                report_progress(job.size if result else 0)

    def _run_job(self, report_progress: ProgressCallback, job: _MappingJob) -> None:
        """Map the file unless `job` has a result, verify that it has not changed, and record any error."""
        dump, error_message = job.dump, None
        try:
            job.result = job.result or self._map_file(report_progress, job)
        except InputError as error:
            error_message = format_with_setting_locations(str(error), dump.input.options.sources, job.plan.name)
        if dump.get_source_signature(job.source_key) != job.stat_signature:
            error_message = f"{job.path} changed while it was being read. Run again."
            input_paths = [dump.get_path(input_file.file) for input_file in job.match.list_input_files(job.source_key)]
            if any(map(self.context.is_being_written, [dump.path] if dump.is_archive else input_paths)):
                # The watcher retries automatically once the file is stable.
                dump.is_being_written, error_message = True, None
        self.context.failure_cache.set_message(*self._get_failure_key(job), error_message)
        if error_message:
            dump.errors.append(error_message)
        elif job.result:
            job.result.lookup_version = self._get_lookup_version(job)
            self.on_stored(job.result.list_files())

    def _map_file(self, report_progress: ProgressCallback, job: _MappingJob) -> MappingResult:
        plan, cluster = self._get_bound_plan(job), self.context.cluster
        if plan.query:
            with job.dump.materialize_inputs(job.source_key, self.context.ledger) as input_paths:
                run_query = partial(map_query_on_cluster, cluster) if cluster else map_query
                result = run_query(job.path, input_paths, plan, self.store)
        else:
            with job.dump.materialize_file(job.file, self.context.ledger) as path:
                if not cluster:
                    return map_file(path, plan, self.store, lambda fraction: report_progress(fraction * job.size))
                result = map_file_on_cluster(cluster, path, plan, self.store)
        report_progress(job.size)
        return result

    def _record_emptied_table_errors(self, match: DumpMatch, table_key: str, results: MappingResults) -> None:
        """Fail the dump if a file that had records is now empty. A table that is replaced whole counts as one file."""
        dump = match.discovered
        if not match.stored_dump or not dump.is_usable:
            return
        source_keys = dump.group_source_keys()[table_key]
        is_fully_replaced = is_table_fully_replaced(dump, table_key, self.options)
        if is_fully_replaced:
            sources = match.stored_dump.group_sources().get(table_key, ())
            had_records = any(source.mapping_result.parts for source in sources)
            emptied_keys = source_keys if had_records and not count_source_rows(match, source_keys, results) else []
        else:
            emptied_keys = [
                key
                for key in source_keys
                if key in match.stored_sources and match.stored_sources[key].mapping_result.parts
                if not count_source_rows(match, [key], results)
            ]
        for key in emptied_keys:
            hint = "Check the query and its tables" if key in dump.query_inputs else "Restore the file"
            message = (
                f"{dump.paths[key]} now has no rows, so its earlier records are kept. {hint}, "
                "or discard its records with `delete-tables`."
            )
            dump.errors.append(message)
            # The failure is not cached if a change to another file of the table could resolve it.
            if not is_fully_replaced or len(source_keys) == 1:
                self.context.failure_cache.set_message(*self._get_failure_key(_MappingJob(match, key)), message)


class _MappingJob:
    """One source file to map, and its result once it is mapped."""

    def __init__(self, match: DumpMatch, source_key: str) -> None:
        self.match, self.dump, self.source_key = match, match.discovered, source_key
        self.file, self.path = self.dump.files[source_key], self.dump.paths[source_key]
        self.table_key = self.dump.table_keys[source_key]
        self.plan = self.dump.rules.plans[self.table_key]
        self.stat_signature = match.stat_signatures[source_key]
        self.size = parse_file_size(self.stat_signature)
        self.result: MappingResult | None = None


def _register_dumps(
    catalog: OutputCatalog, matches: list[DumpMatch], results: MappingResults, options: OutputOptions
) -> None:
    """Add or update the catalog's entry for each of `matches`, and then order and name all of its dumps."""
    next_number = max((dump.number for dump in catalog.dumps), default=0) + 1
    matched_dumps, base_names = [], {}
    for match in matches:
        discovered = match.discovered
        if discovered.is_usable and discovered.files and not match.stored_dump:
            match.stored_dump = Dump(next_number, name="", path="", rules_name="")
            next_number += 1
        if dump := match.stored_dump:
            dump.path, dump.rules_name = match.path, discovered.rules.name
            if discovered.is_usable:
                _update_sources(dump, match, results, options)
                dump.content_digest, dump.extract_id = match.content_digest, match.evidence.extract_id
            matched_dumps.append(dump)
            base_names[dump.number] = _get_base_name(discovered)
    if options.dumps == "snapshot":
        # Snapshots stay in order of arrival.
        catalog.dumps = list({dump.number: dump for dump in (*catalog.dumps, *matched_dumps)}.values())
    else:
        catalog.dumps = _merge_dump_order(matched_dumps, catalog.dumps)
    _assign_dump_names(catalog.dumps, base_names)


def _merge_dump_order(matched_dumps: list[Dump], stored_dumps: list[Dump]) -> list[Dump]:
    """Return `matched_dumps` in their order, with each missing dump directly after its stored predecessor.

    A new dump at the position of a missing dump is therefore later than it.
    """
    matched_numbers = {dump.number for dump in matched_dumps}
    missing_after: dict[int | None, list[Dump]] = defaultdict(list)
    predecessor_number = None
    for dump in stored_dumps:
        if dump.number in matched_numbers:
            predecessor_number = dump.number
        else:
            missing_after[predecessor_number].append(dump)
    return missing_after[None] + [dump for head in matched_dumps for dump in (head, *missing_after[head.number])]


def _assign_dump_names(dumps: list[Dump], base_names: dict[int, str]) -> None:
    """Give each dump a unique name from `base_names`, by dump number. Of two equal names, the newer gets a suffix."""
    used_names: set[str] = set()
    for dump in sorted(dumps, key=lambda dump: dump.number):
        base_name = dump.name = base_names.get(dump.number, dump.name)
        copy_number = 1
        while dump.name.casefold() in used_names:
            copy_number += 1
            dump.name = f"{base_name}-{copy_number}"
        used_names.add(dump.name.casefold())


def _get_base_name(discovered: DiscoveredDump) -> str:
    """Return the name of the dump's directory, or of its zip without the extension."""
    path = Path(discovered.path.stem) if discovered.is_archive else discovered.path
    return (path.name if path.name not in ("", "..") else path.resolve().name) or "root"


def _update_sources(dump: Dump, match: DumpMatch, results: MappingResults, options: OutputOptions) -> None:
    """Replace `dump.sources` with the files of `match`, and the missing files whose records are retained."""
    discovered, stale_keys = match.discovered, match.find_stale_sources()
    sources = _mark_missing_sources(dump, match, results, options)
    for key, file in discovered.files.items():
        source = old_source = match.stored_sources.get(key)
        if result := results.get((match, key)):
            source = SourceFile(file, match.digests[key], discovered.get_plan_digest(key), result)
            if old_source:
                source.part_states = _copy_unchanged_part_states(old_source, result)
                source.delete_parts(old_source.deleted_tables if old_source.digest == source.digest else [])
        elif not source:
            # The file was never mapped, because a later snapshot supersedes it.
            continue
        elif source.checked_plan_digest and key not in stale_keys:
            # The file is back, with the rules that it was mapped with, so none of them counts as removed.
            source.checked_plan_digest = ""
            for state in source.part_states.values():
                state.removed_rule_indices = []
        source.file, source.stat_signature = file, match.stat_signatures[key]
        if key in discovered.query_inputs and source.digest == match.digests[key]:
            source.query_inputs = match.list_input_files(key)
        source.multi_part_table = "" if discovered.table_keys[key] == key else discovered.table_keys[key]
        source.is_present, source.retired_rank, source.was_dump_missing = True, 0, False
        sources[key] = source

    def get_sort_key(key: str) -> tuple[object, ...]:
        source = sources[key]
        return natural_sort_key(source.multi_part_table or key), source.delivery_rank, natural_sort_key(source.file)

    dump.sources = {key: sources[key] for key in sorted(sources, key=get_sort_key)}
    _assign_table_file_labels(dump)


def _mark_missing_sources(
    dump: Dump, match: DumpMatch, results: MappingResults, options: OutputOptions
) -> dict[str, SourceFile]:
    """Mark the sources that no file continues as missing. Return those whose records stay, by source key."""
    discovered = match.discovered
    matched_ids = set(map(id, match.stored_sources.values()))
    missing_sources = {key: source for key, source in dump.sources.items() if id(source) not in matched_ids}
    if not missing_sources:
        return {}
    changed_tables = {
        table_key
        for key, table_key in discovered.table_keys.items()
        if (result := results.get((match, key))) and result.rows_read and match.has_new_content(key)
    }
    next_rank = max(source.retired_rank for source in dump.sources.values()) + 1
    listed_files, retained_sources = set(discovered.listing), {}
    for key, source in missing_sources.items():
        table_key = source.multi_part_table or key
        source.is_present = False
        has_all_files = all(input_file.file in listed_files for input_file in source.list_input_files(table_key))
        is_incomplete_query = table_key in discovered.rules.summary.queries and table_key not in discovered.table_keys
        if has_all_files and not (source.deleted_tables or is_incomplete_query):
            # Its files still exist, but no rule reads them any more.
            continue
        if table_key in changed_tables:
            if is_table_fully_replaced(discovered, table_key, options):
                continue
            source.retired_rank = source.retired_rank or next_rank
        retained_sources[key] = source
    return retained_sources


def _assign_table_file_labels(dump: Dump) -> None:
    """Give each file of a multi-part table a label that is unique in `dump`, for the names of its output files."""
    sources = dump.sources.values()
    used_labels = {strip_table_extension(source.file).casefold() for source in sources if not source.multi_part_table}
    for source in sources:
        source.label = ""
        if source.multi_part_table:
            file = source.file.replace("/", ".")
            source.label, collision_count = strip_table_extension(file), 0
            while source.label.casefold() in used_labels:
                collision_count += 1
                source.label = f"{file}-{collision_count}" if collision_count > 1 else file
            used_labels.add(source.label.casefold())


def _copy_unchanged_part_states(old_source: SourceFile, result: MappingResult) -> dict[str, PartState]:
    """Return the states of the parts that `result` reproduces exactly, so that their records keep their ids."""
    old_parts = {(part.table, part.file) for part in old_source.mapping_result.parts}
    return {
        part.table: replace(old_source.part_states[part.table], removed_rule_indices=[])
        for part in result.parts
        if (part.table, part.file) in old_parts and part.table in old_source.part_states
    }
