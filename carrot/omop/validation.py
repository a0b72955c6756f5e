"""Implements `validate` for one output: finds what would fail its dumps, from the headers of their files alone."""

from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from carrot.config.omop import OutputOptions
from carrot.engine.concurrency import map_in_threads
from carrot.engine.context import Context, Outcome
from carrot.engine.ledger import Ledger
from carrot.errors import ConfigError, InputError
from carrot.extract.archives import clean_up_archives
from carrot.extract.readers.table import open_table
from carrot.files import parse_file_size
from carrot.omop import cdm
from carrot.omop.dumps.discovery import DiscoveredDump, OmopInput, discover_dumps, format_missing_input
from carrot.omop.dumps.review import record_dump_errors
from carrot.omop.dumps.snapshots import is_table_fully_replaced
from carrot.omop.mapping.compiled_rules import CompiledRules
from carrot.omop.rules.config_locations import format_with_setting_locations
from carrot.omop.state.catalog import Dump, OutputCatalog
from carrot.omop.vocabulary.concept_checks import find_concept_violations
from carrot.omop.vocabulary.files import CPT4_FILE, find_vocabulary_files
from carrot.omop.vocabulary.index import VOCABULARY_READ_OPTIONS, Vocabulary
from carrot.omop.vocabulary.output_resolver import create_output_resolver

# A larger file is assumed to have rows.
MAX_HEADER_ONLY_BYTES = 20_000
NO_ROWS_MESSAGE = "has no rows. Export it again, if it should have some."

type InputRules = list[tuple[OmopInput, CompiledRules]]


class _SourceTable(NamedTuple):
    """One table of one dump. A multi-part table has several `source_keys`."""

    dump: DiscoveredDump
    stored_dump: Dump | None
    table_key: str
    source_keys: list[str]


def find_input_problems(
    input_rules: InputRules,
    options: OutputOptions,
    catalog: OutputCatalog,
    stale_paths: Collection[Path],
    context: Context,
) -> Outcome:
    """Check the dumps of each input that is not in `stale_paths`, and the vocabulary. This changes nothing."""
    outcome = Outcome()
    current_inputs = [(omop_input, rules) for omop_input, rules in input_rules if omop_input.path not in stale_paths]
    tables = _discover_and_report_tables(current_inputs, catalog, context, outcome)
    if options.dumps == "snapshot":
        tables = list({table.table_key: table for table in tables}.values())
    files = [(table.dump, key) for table in tables for key in table.source_keys]
    outcome.metadata["files"] = len(files)
    empty_paths = _report_unreadable_files(files, catalog, context.ledger, outcome)
    for table in tables:
        _report_empty_files(table, empty_paths, options, catalog, outcome)

    has_person_rows = any(
        dump.table_keys[key] in dump.rules.summary.person_source_keys and dump.paths[key] not in empty_paths
        for dump, key in files
    )
    is_fully_checked = len(current_inputs) == len(input_rules) and not any(rules.is_partial for _, rules in input_rules)
    if input_rules and is_fully_checked and not has_person_rows and not catalog.row_counts:
        _report_no_persons(input_rules, outcome)
    if options.vocabulary:
        outcome.failures += _find_vocabulary_errors(
            input_rules, options.vocabulary, options.cdm_version, context.ledger
        )
    _report_lookup_problems(input_rules, options.vocabulary, context.ledger, outcome)
    return outcome


def _report_lookup_problems(input_rules: InputRules, directory: Path | None, ledger: Ledger, outcome: Outcome) -> None:
    """Add the errors and warnings of the concept maps, and of the vocabularies that lookups name."""
    try:
        result = create_output_resolver(input_rules, Vocabulary(directory, ledger) if directory else None, ledger)
    except (ConfigError, InputError) as error:
        if str(error) not in outcome.failures:
            outcome.failures.append(str(error))
        return
    if result:
        resolver, _ = result
        outcome.warnings += resolver.warnings


def _discover_and_report_tables(
    input_rules: InputRules, catalog: OutputCatalog, context: Context, outcome: Outcome
) -> list[_SourceTable]:
    """Return the tables of all dumps, and add the errors and warnings of those dumps to `outcome`."""
    stored_dumps, get_relative_path = {dump.path: dump for dump in catalog.dumps}, context.ledger.get_relative_path
    dump_pairs = [
        (dump, stored_dumps.get(get_relative_path(dump.path)))
        for omop_input, rules in input_rules
        for dump in discover_dumps(omop_input, rules, context)
    ]
    outcome.warnings += record_dump_errors(dump_pairs, catalog, context)
    tables = []
    for dump, stored_dump in dump_pairs:
        if not dump.exists and (stored_dump or catalog.has_dumps_in(get_relative_path(dump.path))):
            outcome.warnings.append(f"{dump.path} is gone. Its records are kept.")
        elif not dump.exists and not dump.input.is_extracted:
            dump.errors.append(format_missing_input(dump.input))
        outcome.failures += dump.errors
        tables += [_SourceTable(dump, stored_dump, table, keys) for table, keys in dump.group_source_keys().items()]
    return tables


def _report_unreadable_files(
    files: list[tuple[DiscoveredDump, str]], catalog: OutputCatalog, ledger: Ledger, outcome: Outcome
) -> set[Path]:
    """Open the `files` that a build would map, add their errors to `outcome`, and return those that have no rows."""
    mapped_versions = {(source.stat_signature, source.plan_digest) for _, source in catalog.iter_sources()}
    changed_files = [
        (dump, key)
        for dump, key in files
        if (dump.get_source_signature(key), dump.get_plan_digest(key)) not in mapped_versions
    ]
    try:
        errors = map_in_threads(lambda file: _find_file_error(*file, ledger), changed_files)
    finally:
        clean_up_archives(ledger)
    outcome.failures += [error for error in errors if error and error != NO_ROWS_MESSAGE]
    return {
        dump.paths[key] for (dump, key), error in zip(changed_files, errors, strict=True) if error == NO_ROWS_MESSAGE
    }


def _find_file_error(dump: DiscoveredDump, source_key: str, ledger: Ledger) -> str | None:
    """Return the error of reading the file's header, `NO_ROWS_MESSAGE`, or None."""
    file, table_key = dump.files[source_key], dump.table_keys[source_key]
    try:
        if source_key in dump.query_inputs:
            _check_query(dump, source_key, ledger)
            return None
        with dump.open_table(file, table_key, ledger) as table:
            _check_row_filter(dump, source_key, table.column_names)
            is_small = parse_file_size(dump.get_stat_signature(file)) < MAX_HEADER_ONLY_BYTES
            return NO_ROWS_MESSAGE if is_small and not any(batch.input_row_count for batch in table.batches) else None
    except InputError as error:
        source_name, _ = dump.rules.summary.sources[table_key]
        return format_with_setting_locations(str(error), dump.input.options.sources, source_name)


def _check_query(dump: DiscoveredDump, source_key: str, ledger: Ledger) -> None:
    """Raise `InputError` unless the query fits the headers of its tables, and gives the columns that the rules read."""
    if dump.rules.is_partial:
        return
    from carrot.omop.source_sql.query_result import open_query

    plan = dump.rules.plans[source_key]
    assert plan.query
    with (
        dump.materialize_inputs(source_key, ledger) as input_paths,
        open_query(plan.query, dump.paths[source_key], input_paths, None) as query,
    ):
        query.get_column_indices(plan.columns)
    _check_row_filter(dump, source_key, query.column_names)


def _check_row_filter(dump: DiscoveredDump, source_key: str, header_names: list[str]) -> None:
    """Raise `InputError` if the source has a `where` that does not fit `header_names` and its reference tables."""
    table_key = dump.table_keys[source_key]
    if table_key in dump.rules.summary.filters and (clause := dump.rules.plans[table_key].row_filter):
        from carrot.omop.source_sql.row_filter import open_row_filter

        with open_row_filter(clause, dump.paths[source_key], header_names, None):
            pass


def _report_empty_files(
    table: _SourceTable, empty_paths: set[Path], options: OutputOptions, catalog: OutputCatalog, outcome: Outcome
) -> None:
    """Add a failure for each empty file of `table` that would replace records, and a warning for each other one."""
    dump = table.dump
    empty_keys = [key for key in table.source_keys if dump.paths[key] in empty_paths]
    is_fully_replaced = is_table_fully_replaced(dump, table.table_key, options)
    if not empty_keys or (is_fully_replaced and empty_keys != table.source_keys):
        return
    stored_dumps = catalog.dumps if options.dumps == "snapshot" else filter(None, [table.stored_dump])
    files_with_records = {
        source.file
        for stored_dump in stored_dumps
        for source in stored_dump.group_sources().get(table.table_key, ())
        if source.mapping_result.parts
    }
    for key in empty_keys:
        had_records = bool(files_with_records) if is_fully_replaced else dump.files[key] in files_with_records
        (outcome.failures if had_records else outcome.warnings).append(f"{dump.paths[key]} {NO_ROWS_MESSAGE}")


def _report_no_persons(input_rules: InputRules, outcome: Outcome) -> None:
    """Add the failure that the output would have no persons, unless an earlier failure may be the cause."""
    if not any(rules.summary.person_source_keys for _, rules in input_rules):
        cause, hint = "there are no rules for `person`", "Add them"
    elif outcome.failures:
        return
    else:
        cause, hint = "no input has rows that the rules for `person` read", "Check `input` and the file names"
    first_input, _ = input_rules[0]
    outcome.failures.append(f"{first_input.location}: {cause}, so there would be no persons. {hint}.")


def _find_vocabulary_errors(input_rules: InputRules, directory: Path, cdm_version: str, ledger: Ledger) -> list[str]:
    """Return the errors in the headers of the vocabulary files of `cdm_version`, and in the rules' concepts."""
    try:
        vocabulary = Vocabulary(directory, ledger)
        valid_inputs = [(omop_input, rules) for omop_input, rules in input_rules if not rules.is_partial]
        violations = find_concept_violations(valid_inputs, vocabulary, ledger)
    except (ConfigError, InputError) as error:
        return [str(error)]
    errors = []
    for name, path in find_vocabulary_files(directory).items():
        if not (table := cdm.get_tables(cdm_version).get("concept" if name == CPT4_FILE else name)):
            continue
        try:
            with open_table(path, list(table.fields), VOCABULARY_READ_OPTIONS):
                pass
        except InputError as error:
            errors.append(str(error))
    return errors + [
        f"{violation.location}: {violation.file} gives {violation.table}.{violation.field} the concept "
        f"{violation.concept_id}, which is {violation.reason}."
        for violation in violations
    ]
