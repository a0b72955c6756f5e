"""Builds the files under an output's reports/ directory, and the summary that a run prints."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa

from carrot.arrays import make_empty_indices
from carrot.engine.concurrency import map_in_threads
from carrot.engine.context import Outcome
from carrot.files import compute_digest
from carrot.load.table_data import Chunk, DictionaryColumns, OutputBatch, OutputTable, split_into_chunks
from carrot.load.table_spec import ColumnSpec
from carrot.omop.cdm import EVENT_TABLES, MAIN_CONCEPT_FIELDS
from carrot.omop.exclusion import PersonExclusion
from carrot.omop.ids.person_registry import PersonRegistry
from carrot.omop.resolve.aggregate_cache import AggregateCache, AggregateResult
from carrot.omop.resolve.id_allocator import load_record_ids
from carrot.omop.resolve.resolved_part import ResolvedPart
from carrot.omop.resolve.resolver import Resolution
from carrot.omop.state.catalog import CauseCounts, Dump, SourceCounts, SourceFile
from carrot.omop.state.store import ContentStore
from carrot.omop.state.stored_names import UNMAPPED_VALUES_AGGREGATE
from carrot.omop.vocabulary.concept_checks import ConceptViolation

# Output format: the columns of the reports.
REJECT_COLUMNS = ("dump", "file", "row", "column", "reason")
CONFLICT_COLUMNS = ("dump", "file", "row", "field", "earlier_dump", "earlier_file", "earlier_row", "kept")
UNMAPPED_COLUMNS = ("file", "column", "value", "count", "hint")
# In the order of the fields of `ConceptViolation`.
CONCEPT_REPORT_COLUMNS = ("file", "table", "field", "concept_id", "problem", "location")
# Output format: each key is a column of the summary report, and a key of the outcome's metadata.
COUNT_HEADINGS = {
    "rows_read": "Rows read",
    "rows_mapped": "With a record",
    "rows_unmatched": "Unmatched",
    "rows_rejected": "Rejected",
    "rows_excluded": "Excluded",
    "rows_filtered": "Filtered",
    "repeats": "Duplicates",
}
# The page that `report` writes beside the reports, and the bytes that show that carrot wrote it.
PAGE_FILE, PAGE_MARKER = "report.html", b'<meta name="generator" content="carrot '
# A spreadsheet would evaluate a value that matches `FORMULA_PATTERN`. Plain numbers are safe as they are.
FORMULA_PATTERN = r"^\s*[=+\-@]"
NUMBER_PATTERN = r"^[+-]?[0-9]*\.?[0-9]*$"
REJECTS_PER_BATCH = 200_000
# Limits on what a run prints.
MAX_WARNINGS, MAX_REASONS = 30, 5


def build_reports(resolution: Resolution, aggregates: AggregateCache) -> list[OutputTable]:
    """Return the reports that every output has. This updates the cached concept counts and unmapped values."""
    _update_concept_counts(resolution)
    summary = _build_summary(resolution)
    reject_chunks, warning_chunks = [], []
    for dump, source in resolution.sources:
        counts, build_chunks = _get_counts(source), partial(_build_row_log_chunks, aggregates.store, dump, source)
        reject_chunks += build_chunks(counts.rejects_file, counts.reject_causes)
        warning_chunks += build_chunks(counts.warnings_file, counts.warning_causes)
    return [
        _create_report("summary", summary.columns, _build_report_chunks(summary)),
        _create_report("rejects", REJECT_COLUMNS, reject_chunks),
        _create_report("warnings", REJECT_COLUMNS, warning_chunks),
        _create_report("conflicts", CONFLICT_COLUMNS, _build_report_chunks(resolution.conflicts)),
        _create_report(
            "unmapped", UNMAPPED_COLUMNS, _build_report_chunks(_update_unmapped_values(resolution, aggregates))
        ),
    ]


def build_concepts_report(violations: list[ConceptViolation]) -> OutputTable:
    """Return the report of the concepts in the rules that the vocabulary contradicts."""
    rows = pl.DataFrame(violations, CONCEPT_REPORT_COLUMNS, orient="row").cast(pl.String)
    return _create_report("concepts", CONCEPT_REPORT_COLUMNS, _build_report_chunks(rows))


def escape_formulas(table: pl.DataFrame) -> pa.Table:
    """Prefix an apostrophe to each string that a spreadsheet would evaluate as a formula."""
    text = pl.col(pl.String)
    is_formula = text.str.contains(FORMULA_PATTERN) & ~text.str.contains(NUMBER_PATTERN)
    return table.with_columns(pl.when(is_formula).then("'" + text).otherwise(text).name.keep()).to_arrow()


def _create_report(name: str, column_names: Sequence[str], chunks: list[Chunk]) -> OutputTable:
    return OutputTable(name, [ColumnSpec(column, "text") for column in column_names], chunks)


def _build_report_chunks(rows: pl.DataFrame) -> list[Chunk]:
    return split_into_chunks(escape_formulas(rows))


def _get_counts(source: SourceFile) -> SourceCounts:
    assert source.counts, "resolving sets the counts of every published source"
    return source.counts


def _build_summary(resolution: Resolution) -> pl.DataFrame:
    """Return the rows of the summary report, one for each source file. The concept counts must be current."""
    tables = sorted(name for name, parts in resolution.parts_by_table.items() if parts)
    rows, conflict_counts = [], Counter[tuple[str, str]]()
    if len(resolution.conflicts):
        counts_by_file = resolution.conflicts.group_by("dump", "file").len()
        conflict_counts.update({(dump, file): count for dump, file, count in counts_by_file.rows()})
    for dump, source in resolution.sources:
        result, counts = source.mapping_result, _get_counts(source)
        published_counts = {name: state.published_count for name, state in source.part_states.items()}
        rows.append(
            {
                "dump": dump.name,
                "file": source.file,
                "rows_read": result.rows_read,
                "rows_mapped": counts.rows_mapped,
                "rows_unmatched": counts.rows_unmatched,
                "rows_rejected": counts.rows_rejected,
                "rows_excluded": counts.rows_excluded,
                **{name: published_counts.get(name, 0) for name in tables},
                "repeats": counts.duplicate_count,
                "conflicts": conflict_counts[dump.name, source.file],
                "values_cut": result.values_truncated,
                "values_unreadable": result.values_unreadable,
                "records_with_concept": sum(counts.records_with_concept.values()),
                "warnings": sum(row_count for _, _, row_count in counts.warning_causes),
                "values_without_field": result.values_without_field,
                "rows_filtered": result.rows_filtered,
                "rows_in": result.driving_row_count if result.input_row_counts else None,
                "rows_out": result.rows_read if result.input_row_counts else None,
            }
        )
    if not rows:
        return pl.DataFrame(schema={"dump": str, "file": str})
    return pl.DataFrame(rows, schema_overrides={"rows_in": pl.Int64, "rows_out": pl.Int64})


def _build_row_log_chunks(
    store: ContentStore, dump: Dump, source: SourceFile, log_file: str, cause_counts: CauseCounts
) -> list[Chunk]:
    """Return the report rows for the row log `log_file`, as one chunk or none."""
    if not (row_count := sum(count for _, _, count in cause_counts)):
        return []
    causes = [(dump.name, source.file, column, reason) for column, reason, _ in cause_counts]

    def read_batches() -> Iterator[OutputBatch]:
        names = [name for name in REJECT_COLUMNS if name != "row"]
        dictionary = DictionaryColumns(escape_formulas(pl.DataFrame(causes, names, orient="row")), make_empty_indices())
        for rows in store.load_table(log_file).iter_slices(REJECTS_PER_BATCH):
            cause_columns = replace(dictionary, indices=rows["cause"].to_numpy())
            yield OutputBatch(len(rows), {"row": rows["row"].to_arrow()}, cause_columns)

    return [Chunk(compute_digest(log_file, causes), row_count, read_batches)]


class _UnmappedInput(NamedTuple):
    """Stored format: the aggregate's digest covers the text of these values as a plain tuple."""

    dump_number: int
    source_file: str
    unmapped_file: str


def _update_unmapped_values(resolution: Resolution, aggregates: AggregateCache) -> pl.DataFrame:
    """Return the unmapped values of all source files, most frequent first."""
    inputs = sorted(
        _UnmappedInput(dump.number, source.file, source.mapping_result.unmapped_file)
        for dump, source in resolution.sources
        if source.mapping_result.unmapped_file
    )
    token = resolution.exclusion.get_version_token(resolution.registry) if resolution.exclusion else ""
    combine = partial(_combine_unmapped_values, aggregates.store, resolution)
    totals, _ = aggregates.update_aggregate(
        UNMAPPED_VALUES_AGGREGATE, inputs, lambda unmapped_input: f"{tuple(unmapped_input)}{token}", combine
    )
    return totals


def _combine_unmapped_values(
    store: ContentStore, resolution: Resolution, totals: pl.DataFrame, inputs: list[_UnmappedInput]
) -> AggregateResult:
    """Return `totals` combined with the counts of `inputs`."""
    names = ["column", "value", "hint", "count", *(["people"] if resolution.exclusion else [])]
    tables = []
    for _, source_file, unmapped_file in inputs:
        for batch in store.iter_batches(unmapped_file):
            selected = batch.select([name for name in names if name in batch.column_names])
            tables.append(pa.table(selected.append_column("file", pa.repeat(source_file, len(batch)))))
    new_values = pl.DataFrame(pa.concat_tables(tables, promote_options="permissive").combine_chunks())
    if resolution.exclusion:
        new_values = _drop_withheld_values(new_values, resolution.exclusion, resolution.registry)
    keys = ["file", "column", "value"]
    groups = pl.concat([totals, new_values] if totals.width else [new_values], how="diagonal").group_by(keys)
    totals = groups.agg(pl.sum("count"), pl.max("hint"))
    return totals.sort(["count", *keys], descending=[True, False, False, False]), []


def _drop_withheld_values(values: pl.DataFrame, exclusion: PersonExclusion, registry: PersonRegistry) -> pl.DataFrame:
    """Drop the unmapped values that are a withheld id, or that only withheld persons have."""
    if "people" not in values.columns:
        return values.clear()
    value_persons = values.select("people").with_row_index().explode("people").drop_nulls()
    value_indices = value_persons["index"].to_numpy()
    is_withheld = exclusion.match_excluded_ids(value_persons["people"], registry)
    is_retained = np.ones(len(values), bool)
    is_retained[value_indices[is_withheld]] = False
    is_retained[value_indices[~is_withheld]] = True
    is_withheld_id = pl.col("value").is_in(registry.source_ids.filter(registry.is_excluded).implode())
    return values.filter(is_retained).filter(~is_withheld_id.fill_null(False)).drop("people")


def _update_concept_counts(resolution: Resolution) -> Counter[str]:
    """Fill `SourceCounts.records_with_concept` where it is missing, and return the totals by table.

    Resolving replaces a file's `SourceCounts` whenever its records change, so only changed parts are read.
    """
    parts = [resolved for name in EVENT_TABLES for resolved in resolution.parts_by_table.get(name, ())]
    uncounted_parts = [
        resolved for resolved in parts if resolved.part.table not in _get_counts(resolved.source).records_with_concept
    ]
    # The counts are stored on this thread, so that their order in the catalog is deterministic.
    for resolved, count in zip(
        uncounted_parts, map_in_threads(_count_records_with_concept, uncounted_parts), strict=True
    ):
        _get_counts(resolved.source).records_with_concept[resolved.part.table] = count
    totals: Counter[str] = Counter()
    for resolved in parts:
        totals[resolved.part.table] += get_or_count_records_with_concept(resolved)
    return totals


def get_or_count_records_with_concept(resolved_part: ResolvedPart) -> int:
    """Return how many published records of an event part have a main concept other than 0."""
    cache, table = _get_counts(resolved_part.source).records_with_concept, resolved_part.part.table
    if table not in cache:
        cache[table] = _count_records_with_concept(resolved_part)
    return cache[table]


def _count_records_with_concept(resolved_part: ResolvedPart) -> int:
    reader, field = resolved_part.reader, str(MAIN_CONCEPT_FIELDS[resolved_part.part.table])
    if not resolved_part.state.published_count or field not in reader.fields:
        return 0
    is_copied = field in reader.copied_fields
    if not is_copied:
        rule_has_concept = reader.rule_table[field].fill_null(0).to_numpy() != 0
        if rule_has_concept.all() or not rule_has_concept.any():
            return resolved_part.state.published_count if rule_has_concept.all() else 0
    record_count = 0
    for records in reader.read_batches([]):
        if is_copied:
            has_concept = records.get_copied_field(field).fill_null(0).to_numpy() != 0
        else:
            has_concept = rule_has_concept.take(records.rule_indices)
        if resolved_part.state.ids_file:
            has_concept &= load_record_ids(resolved_part, records.record_slice) != 0
        record_count += int(np.count_nonzero(has_concept))
    return record_count


def add_run_summary(resolution: Resolution, tables: list[OutputTable], directory: Path, outcome: Outcome) -> None:
    """Add the counts by source file and by table to `outcome`, with warnings that name the reports in `directory`."""
    concept_totals = _update_concept_counts(resolution)
    summary = _build_summary(resolution)
    optional_names = ["rows_filtered"] if resolution.exclusion else ["rows_filtered", "rows_excluded"]
    headings = {
        name: heading for name, heading in COUNT_HEADINGS.items() if name not in optional_names or summary[name].sum()
    }
    # A multi-part table gets one line, because it can have thousands of files. summary.tsv lists each.
    labels = [
        f"{source.multi_part_table} (parts)" if source.multi_part_table else source.file
        for _, source in resolution.sources
    ]
    file_counts = summary.group_by(file=pl.Series(labels), maintain_order=True).agg(pl.sum(*headings))
    totals = file_counts.select(pl.lit("Total"), pl.sum(*headings))
    outcome.tables.append([["Source file", *headings.values()], *map(list, file_counts.rows() + totals.rows())])

    row_counts = {table.name: table.row_count for table in tables if not table.is_private}
    concept_counts = {name: concept_totals[name] for name in row_counts if name in EVENT_TABLES}
    if row_counts:
        outcome.tables.append([["Table", "Rows out", "With a concept"]])
        outcome.tables[-1] += [[name, count, concept_counts.get(name, "")] for name, count in row_counts.items()]
    outcome.metadata |= {"records": row_counts, "records_with_concept": concept_counts}
    outcome.metadata |= summary.select(pl.sum(*COUNT_HEADINGS)).row(0, named=True)
    outcome.metadata |= {"row_warnings": summary["warnings"].sum(), "conflicts": len(resolution.conflicts)}
    _add_warnings(resolution, f"{directory}/reports", outcome)


def _add_warnings(resolution: Resolution, reports_path: str, outcome: Outcome) -> None:
    """Warn of the counts in `outcome.metadata`, and add the warnings of mapping."""
    warnings = outcome.warnings
    if rejected_count := outcome.metadata["rows_rejected"]:
        reasons = format_top_reasons(resolution)
        warnings.append(f"Rows rejected: {rejected_count:,} ({reasons}). {reports_path}/rejects.tsv lists each one.")
    if warning_count := outcome.metadata["row_warnings"]:
        reasons = format_top_reasons(resolution, lambda counts: counts.warning_causes)
        warnings.append(
            f"Warnings on published rows: {warning_count:,} ({reasons}). {reports_path}/warnings.tsv lists each one."
        )
    if conflict_count := outcome.metadata["conflicts"]:
        warnings.append(
            f"Conflicts between rows about one person: {conflict_count:,}. "
            f"{reports_path}/conflicts.tsv lists both rows of each."
        )
    for dump, source in resolution.sources:
        warnings += [f"{dump.path}/{source.file}, {warning}" for warning in source.mapping_result.warnings]


def truncate_warnings(warnings: list[str]) -> None:
    """Replace the `warnings` after the first `MAX_WARNINGS` by one that gives their number."""
    if len(warnings) > MAX_WARNINGS:
        warnings[MAX_WARNINGS:] = [f"There are {len(warnings) - MAX_WARNINGS:,} more warnings like these."]


def format_top_reasons(
    resolution: Resolution, get_causes: Callable[[SourceCounts], CauseCounts] = lambda counts: counts.reject_causes
) -> str:
    """Return the most frequent reasons in all source files with their row counts, by default those of rejected rows."""
    row_counts: Counter[str] = Counter()
    for _, source in resolution.sources:
        for _, reason, count in get_causes(source.counts) if source.counts else ():
            row_counts[reason] += count
    return "; ".join(f"{count:,} {reason}" for reason, count in row_counts.most_common(MAX_REASONS) if count)
