"""Maps source files to parts in the content store: in this process, in a process pool, or on a cluster.

A `MappingPass` streams a file's batches through `RecordBuilder`, and returns `MappingStatistics`. If those show that
a column's format differs from the default, the file gets another pass. The last pass gives the `MappingResult`.
"""

from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import batched, chain, groupby
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from carrot.arrays import Indices, make_empty_indices, sort_unique
from carrot.engine.concurrency import get_worker_count, map_in_processes
from carrot.engine.context import Context, ProgressCallback
from carrot.errors import InputError
from carrot.extract.parsers.identifiers import raise_if_rounded
from carrot.extract.readers.batch import SourceBatch, combine_small_batches, drop_rows
from carrot.extract.readers.table import ByteRange, open_table, read_table, split_into_byte_ranges
from carrot.omop.mapping.code_table import CODES_SCHEMA, CodeTable, compute_targets_digest
from carrot.omop.mapping.column_cache import ColumnCache
from carrot.omop.mapping.diagnostics import (
    TOO_FEW_FIELDS,
    TOO_MANY_FIELDS,
    UNREADABLE_REASONS,
    HintSource,
    RowCause,
    RowLog,
    UnmappedValues,
    ValueSource,
    remove_erased_values,
)
from carrot.omop.mapping.format_inference import ColumnFormats, InferredSettings, ValueParsers
from carrot.omop.mapping.plan import CASE_HINT, SourcePlan
from carrot.omop.mapping.record_builder import RecordBuilder
from carrot.omop.mapping.value_converter import NO_FIELD, TRUNCATED, ValueConverter
from carrot.omop.rules.model import CodeLookup
from carrot.omop.state.catalog import MappingResult, Part
from carrot.omop.state.erasure_matcher import ERASED_ROW_ID
from carrot.omop.state.parts import PartWriter, decode_persons
from carrot.omop.state.store import ContentStore, StoreBatchWriter
from carrot.omop.state.stored_names import FileSuffix

if TYPE_CHECKING:
    from carrot.engine.cluster import Cluster
    from carrot.omop.source_sql.query_result import InputPaths, QueryResult
    from carrot.omop.source_sql.row_filter import RowFilter

FILES_PER_BATCH = 50
# Stored format: the catalog holds these warnings as text, and each later run shows them again.
COLUMN_WARNING = "column '{}': {}"
CASE_WARNING = (
    "{:,} cells are unmapped, but differ from a rule's value only by case. If case means nothing "
    "there, add the column to `ignore_case`."
)
EMPTY_RESULT_WARNING = "`sql`: the query returns no rows, from {:,}. Check its joins and conditions."
TRUNCATED_WARNING = "values cut to the width of {}: {:,}."
NO_FIELD_WARNING = "values that {} has no field for, whose records are kept without them: {:,}."
UNREADABLE_WARNING = "values that {} cannot hold, whose records are kept without them: {:,}."


def map_file(
    path: Path, plan: SourcePlan, store: ContentStore, report_progress: ProgressCallback | None = None
) -> MappingResult:
    """Map the file at `path` in this process. `report_progress` receives each batch's fraction of the first pass.

    Raises:
        InputError: The file cannot be read, most of its rows are unreadable, or a format is ambiguous.
    """
    first_pass = MappingPass(path, plan, store, InferredSettings())
    return _run_remaining_passes(first_pass, first_pass.run(None, report_progress), MappingPass.run)


def map_query(path: Path, input_paths: InputPaths, plan: SourcePlan, store: ContentStore) -> MappingResult:
    """Run the query of `plan` over `input_paths` in this process, and map its result. Messages call that `path`."""
    from carrot.omop.source_sql.query_result import open_query

    assert plan.query
    with open_query(plan.query, path, input_paths, plan.spill_directory) as query:
        query.get_column_indices(plan.columns)
        query.load_tables(skips_erased_rows=store.erasure_matcher is not None)
        first_pass = MappingPass(path, plan, store, InferredSettings(), query)
        result = _run_remaining_passes(first_pass, first_pass.run(), MappingPass.run)
    result.input_row_counts, result.driving_row_count = query.input_row_counts, query.driving_row_count
    if query.driving_row_count and not result.rows_read:
        result.warnings.append(EMPTY_RESULT_WARNING.format(query.driving_row_count))
    return result


def map_query_on_cluster(
    cluster: Cluster, path: Path, input_paths: InputPaths, plan: SourcePlan, store: ContentStore
) -> MappingResult:
    """Call `map_query` on one worker of `cluster`."""
    full_paths = {key: [file.absolute() for file in files] for key, files in input_paths.items()}
    files = [*chain(*full_paths.values()), *plan.reference_paths]
    try:
        [result] = cluster.map_items(
            partial(map_query, path, plan=plan, store=store), [full_paths], files, store.directory
        )
    except InputError as error:
        message = str(error)
        for file in chain(*input_paths.values()):
            message = message.replace(str(file.absolute()), str(file))
        raise InputError(message) from None
    return result


def map_file_on_cluster(cluster: Cluster, path: Path, plan: SourcePlan, store: ContentStore) -> MappingResult:
    """Map the file at `path` on `cluster`, with the same result as `map_file`. A large file is split by byte range."""
    full_path, ranges = path.absolute(), []
    files = [full_path, *plan.reference_paths]
    if full_path.is_file():
        ranges = split_into_byte_ranges(full_path, plan.read_options, cluster.wait_for_thread_count())

    def run_by_range(mapping_pass: MappingPass) -> MappingStatistics:
        with closing(cluster.map_items(mapping_pass.run, ranges, files, store.directory)) as range_statistics:
            return mapping_pass.merge_byte_ranges(range_statistics)

    if ranges and plan.options.number_of_rows_to_process is None:
        # If a byte range cannot be read, only mapping the whole file gives the correct result or error message.
        with suppress(InputError):
            first_pass = MappingPass(full_path, plan, store, InferredSettings())
            return _run_remaining_passes(first_pass, run_by_range(first_pass), run_by_range)
    try:
        [result] = cluster.map_items(partial(map_file, plan=plan, store=store), [full_path], files, store.directory)
    except InputError as error:
        raise InputError(str(error).replace(str(full_path), str(path))) from None
    return result


def map_small_files(
    files: Sequence[tuple[SourcePlan, Path]], store: ContentStore, context: Context
) -> Generator[MappingResult | None]:
    """Map `files` on the cluster or in a process pool. Yield the results in order, with None for a file that fails.

    Consecutive files with the same plan are sent to a worker together, so `files` should be grouped by plan.
    """
    file_batches = []
    for _, plan_files in groupby(files, lambda file: id(file[0])):
        for batch in batched(plan_files, FILES_PER_BATCH, strict=False):
            plans, paths = zip(*batch, strict=True)
            file_batches.append((plans[0], [path.absolute() for path in paths]))
    map_batch = partial(_map_file_batch, store)
    if context.cluster:
        batch_results = context.cluster.map_items(map_batch, file_batches, [], store.directory)
    else:
        batch_results = map_in_processes(map_batch, file_batches, get_worker_count())
    with closing(batch_results):
        for results in batch_results:
            yield from results


def _map_file_batch(store: ContentStore, file_batch: tuple[SourcePlan, list[Path]]) -> list[MappingResult | None]:
    plan, paths = file_batch
    results: list[MappingResult | None] = [None] * len(paths)
    for index, path in enumerate(paths):
        with suppress(InputError, FileNotFoundError):
            results[index] = map_file(path, plan, store)
    return results


def _run_remaining_passes(
    first_pass: MappingPass, statistics: MappingStatistics, run_pass: Callable[[MappingPass], MappingStatistics]
) -> MappingResult:
    """Given the `statistics` of `first_pass`, run further passes until no inferred format changes."""
    plan = first_pass.plan
    if specialized_plan := statistics.formats.specialize_plan(plan):
        plan = specialized_plan
        statistics = run_pass(replace(first_pass, plan=plan))
    read_all_columns = partial(read_table, first_pass.path, plan.columns, plan.read_options, all_columns=True)
    if first_pass.query:
        read_all_columns = partial(first_pass.query.read_batches, plan.columns)
    # A value late in the file can show that earlier dates or numbers were misparsed.
    while settings := statistics.parsers.infer_settings(read_all_columns):
        statistics = run_pass(replace(first_pass, plan=plan, inferred_settings=settings))
    return statistics.save_result(plan, first_pass.store)


class PassWriters(NamedTuple):
    """The open store files of a pass. `parts` has a writer for each table plan."""

    parts: list[PartWriter]
    rejects: StoreBatchWriter
    warnings: StoreBatchWriter


class PartFile(NamedTuple):
    """The store file that a pass wrote for one table plan."""

    name: str
    row_count: int
    record_count: int


@dataclass(frozen=True)
class MappingPass:
    """One pass over a source file, or over `query`, with fixed formats. It is pickled to run on a cluster."""

    path: Path
    plan: SourcePlan
    store: ContentStore
    inferred_settings: InferredSettings
    query: QueryResult | None = None

    def run(
        self, byte_range: ByteRange | None = None, report_progress: ProgressCallback | None = None
    ) -> MappingStatistics:
        """Map `byte_range`, or the whole file, and write its parts and row logs to the store."""
        with (
            self._open_writers() as (statistics, writers),
            self._open_row_filter() as row_filter,
            closing(self._read_and_count_rows(byte_range, row_filter, statistics)) as batches,
        ):
            for batch in batches:
                self._map_batch(batch, row_filter, statistics, writers)
                if report_progress:
                    report_progress(batch.file_fraction)
        return statistics

    def merge_byte_ranges(self, ranges: Iterable[MappingStatistics]) -> MappingStatistics:
        """Combine the statistics and store files of consecutive byte `ranges`, as if one pass had read them all."""
        with self._open_writers() as (total, writers):
            for statistics in ranges:
                row_offset = total.row_count
                total.merge_statistics(statistics)
                for writer, part_file in zip(writers.parts, statistics.part_files, strict=True):
                    for batch in self._read_with_row_offset(part_file.name, row_offset):
                        writer.write(decode_persons(batch))
                for batch in self._read_with_row_offset(statistics.result.rejects_file, row_offset):
                    total.rejects.add_batch(batch, statistics.rejects.causes)
                for batch in self._read_with_row_offset(statistics.result.warnings_file, row_offset):
                    total.warnings.add_batch(batch, statistics.warnings.causes)
                _flush_logs(total, writers)
        return total

    def _read_with_row_offset(self, file_name: str, row_offset: int) -> Iterator[pa.RecordBatch]:
        for batch in self.store.iter_batches(file_name) if file_name else ():
            yield batch.set_column(0, "row", pa.array(batch["row"].to_numpy() + row_offset))

    @contextmanager
    def _open_writers(self) -> Iterator[tuple[MappingStatistics, PassWriters]]:
        """Yield empty statistics and open writers. On success, finish the files and record them in the statistics."""
        statistics = MappingStatistics(self.path, self.plan, self.inferred_settings)
        with ExitStack() as stack:
            parts = [
                stack.enter_context(
                    PartWriter(self.store, table_plan.date_columns, table_plan.references, table_plan.key_aliases)
                )
                for table_plan in self.plan.table_plans
            ]
            rejects, warnings = (stack.enter_context(StoreBatchWriter(self.store)) for _ in range(2))
            yield statistics, PassWriters(parts, rejects, warnings)
            statistics.result.rejects_file = rejects.finish_file(FileSuffix.ROW_LOG)
            statistics.result.warnings_file = warnings.finish_file(FileSuffix.ROW_LOG)
            for part in parts:
                file_name = part.finish_file(FileSuffix.PART)
                statistics.part_files.append(PartFile(file_name, part.row_count, part.record_count))
                statistics.erased_rows += part.erased_rows

    @contextmanager
    def _open_row_filter(self) -> Iterator[RowFilter | None]:
        plan = self.plan
        if not plan.row_filter:
            yield None
            return
        from carrot.omop.source_sql.row_filter import open_row_filter

        if self.query:
            header_names = self.query.column_names
        else:
            with open_table(self.path, plan.columns, plan.read_options) as table:
                header_names = table.column_names
        with open_row_filter(plan.row_filter, self.path, header_names, plan.spill_directory) as row_filter:
            row_filter.load_tables()
            yield row_filter

    def _read_and_count_rows(
        self, byte_range: ByteRange | None, row_filter: RowFilter | None, statistics: MappingStatistics
    ) -> Generator[SourceBatch]:
        options = self.plan.options
        remaining_rows = options.number_of_rows_to_process
        read_options = replace(self.plan.read_options, byte_range=byte_range)
        columns = list(dict.fromkeys([*self.plan.columns, *(row_filter.columns if row_filter else ())]))
        batches = self.query.read_batches(columns) if self.query else read_table(self.path, columns, read_options)
        with closing(batches):
            for batch in batches if remaining_rows else combine_small_batches(batches):
                statistics.row_count += batch.consumed_row_count
                if remaining_rows is not None:
                    batch = batch.split_rows(remaining_rows)[0]
                    remaining_rows -= batch.input_row_count
                yield from batch.split_rows(options.number_of_rows_per_chunk or batch.input_row_count)
                if remaining_rows == 0:
                    return

    def _map_batch(
        self, batch: SourceBatch, row_filter: RowFilter | None, statistics: MappingStatistics, writers: PassWriters
    ) -> None:
        plan, parsers = self.plan, statistics.parsers
        statistics.result.rows_read += batch.input_row_count
        statistics.rejects.add_rows(batch.long_rows, "", TOO_MANY_FIELDS)
        statistics.rejects.add_rows(batch.short_rows, "", TOO_FEW_FIELDS)
        if self.store.erasure_matcher and plan.person:
            person_ids = batch.columns[plan.person.column]
            erased_indices = np.flatnonzero(pc.equal(person_ids, ERASED_ROW_ID))
            statistics.erased_rows.append(batch.row_numbers[erased_indices])
            batch = drop_rows(batch, erased_indices)
        if row_filter:
            row_count, batch = len(batch.row_numbers), row_filter.filter_rows(batch)
            statistics.result.rows_filtered += row_count - len(batch.row_numbers)
        if len(batch.row_numbers):
            for column in plan.id_columns:
                raise_if_rounded(batch.columns[column], batch.row_numbers, self.path, column)
            parsers.set_numeric_columns(plan, batch.numeric_columns)
            columns = ColumnCache(
                batch, plan, parsers.date_parsers, statistics.unmapped, statistics.formats, statistics.code_tables
            )
            builder = RecordBuilder(columns, statistics.converter, statistics.rejects, statistics.warnings)
            for table_plan, writer in zip(plan.table_plans, writers.parts, strict=True):
                if (records := builder.map_table_rows(table_plan)) is not None:
                    writer.write(records)
            statistics.result.rows_unmatched += int(np.count_nonzero(~builder.is_matched))
        _flush_logs(statistics, writers)


def _flush_logs(statistics: MappingStatistics, writers: PassWriters) -> None:
    for log, writer in ((statistics.rejects, writers.rejects), (statistics.warnings, writers.warnings)):
        if (rows := log.flush()) is not None:
            writer.write(rows)


class MappingStatistics:
    """The counts, format evidence and store files that one pass over a file or a byte range accumulates."""

    def __init__(self, path: Path, plan: SourcePlan, inferred_settings: InferredSettings) -> None:
        self._path = path
        self.parsers = ValueParsers(path, plan.reader_options, inferred_settings)
        self.converter = ValueConverter(path, plan.options, self.parsers)
        self.unmapped, self.formats = UnmappedValues(), ColumnFormats()
        self.rejects, self.warnings = RowLog(first_cause_only=True), RowLog(first_cause_only=False)
        self.code_tables: dict[CodeLookup, CodeTable] = {}
        self.result = MappingResult()
        self.part_files: list[PartFile] = []
        # Unlike `result.rows_read`, this includes blank rows.
        self.row_count = 0
        self.erased_rows: list[Indices] = []

    def merge_statistics(self, other: MappingStatistics) -> None:
        """Add the statistics of the next byte range, except for its store files and row logs."""
        self.parsers.merge_evidence(other.parsers)
        self.converter.loss_counts += other.converter.loss_counts
        self.unmapped.merge_counts(other.unmapped)
        for lookup, code_table in other.code_tables.items():
            if self.code_tables.setdefault(lookup, code_table) is not code_table:
                self.code_tables[lookup].merge_codes(code_table)
        self.erased_rows += (rows + self.row_count for rows in other.erased_rows)
        self.row_count += other.row_count
        self.formats.merge_results(other.formats)
        self.result.rows_read += other.result.rows_read
        self.result.rows_unmatched += other.result.rows_unmatched
        self.result.rows_filtered += other.result.rows_filtered

    def save_result(self, plan: SourcePlan, store: ContentStore) -> MappingResult:
        """Complete and return `result`, saving the rule tables, erased rows and unmapped values to `store`.

        Raises:
            InputError: More than half of the rows are unreadable.
        """
        result = self.result
        result.reject_causes, result.warning_causes = self.rejects.causes, self.warnings.causes
        result.rows_rejected = sum(row_count for _, _, row_count in result.reject_causes)
        result.person_id_prefix = plan.options.person_id_prefix
        self._raise_if_unreadable()
        result.parts = [
            Part(
                table_plan.table.name,
                part_file.name,
                store.save_table(table_plan.rule_table, FileSuffix.RULES),
                person.column if (person := table_plan.matcher_sets[0].person) else "",
                part_file.row_count,
                part_file.record_count,
                table_plan.key_column,
                {name: (reference.table, reference.label) for name, reference in table_plan.references.items()},
                table_plan.birth_column,
                table_plan.date_column,
                table_plan.has_separate_end,
                person is not None,
                table_plan.links,
            )
            for table_plan, part_file in zip(plan.table_plans, self.part_files, strict=True)
            if part_file.row_count
        ]
        if len(erased_rows := sort_unique(make_empty_indices(), *self.erased_rows)):
            result.erased_rows_file = store.save_array(erased_rows.astype(np.uint32), FileSuffix.ERASED_ROWS)
            result.erased_row_count = len(erased_rows)
        self._record_losses()
        self._save_codes(plan, store)
        self._save_unmapped_values(plan, store)
        return result

    def _save_codes(self, plan: SourcePlan, store: ContentStore) -> None:
        """Save the distinct codes, unless some were not kept, or some may be the free text of an erased person."""
        code_tables = self.code_tables.values()
        if plan.resolver and not self.result.erased_row_count and all(table.is_complete for table in code_tables):
            frames = [CODES_SCHEMA.to_frame(), *(table.list_codes(plan.code_systems) for table in code_tables)]
            codes = pl.concat(frames).unique().sort(pl.all())
            self.result.codes_file = store.save_table(codes, FileSuffix.CODES)
            self.result.targets_digest = compute_targets_digest(codes, plan.code_systems, plan.resolver)

    def _raise_if_unreadable(self) -> None:
        row_counts: Counter[RowCause] = Counter()
        for column, reason, row_count in self.result.reject_causes:
            if reason.startswith(UNREADABLE_REASONS):
                row_counts[RowCause(column, reason)] = row_count
        # `where` sees no ragged row, so its filtered rows are evidence only that the file's rows split correctly.
        has_bad_values = any(column for column, _ in row_counts)
        row_count = self.result.rows_read - (self.result.rows_filtered if has_bad_values else 0)
        if row_counts.total() * 2 > row_count:
            [((column, reason), _)] = row_counts.most_common(1)
            if column:
                hint = f" in column '{column}'. Check that column, `date_order`, `date_format` and `na_values`."
            else:
                hint = ". Check the header, `separator`, `quote_char` and `escape_char`."
            raise InputError(
                f"{self._path}: {row_counts.total():,} of {row_count:,} rows are unreadable, "
                f"most for this reason: {reason}{hint}"
            )

    def _record_losses(self) -> None:
        for loss, count in sorted(self.converter.loss_counts.items()):
            if loss.loss_type == TRUNCATED:
                self.result.values_truncated += count
                warning = TRUNCATED_WARNING.format(loss.field, count)
            elif loss.loss_type == NO_FIELD:
                self.result.values_without_field += count
                warning = NO_FIELD_WARNING.format(loss.field, count)
            else:
                self.result.values_unreadable += count
                warning = UNREADABLE_WARNING.format(loss.field, count)
            self.result.warnings.append(COLUMN_WARNING.format(loss.column, warning))

    def _save_unmapped_values(self, plan: SourcePlan, store: ContentStore) -> None:
        hint_sources: dict[ValueSource, HintSource] = dict([*plan.dictionaries.items(), *self.code_tables.items()])
        unmapped = all_values = self.unmapped.to_table(hint_sources)
        if unmapped is not None and store.erasure_matcher:
            unmapped = remove_erased_values(unmapped, store.erasure_matcher)
        if unmapped is not all_values:
            self.result.codes_file = ""
        if unmapped is None or not len(unmapped):
            return
        self.result.unmapped_file = store.save_table(unmapped, FileSuffix.UNMAPPED_VALUES)
        rule_columns = pa.array([expression.column for expression in plan.dictionaries], pa.string())
        case_mismatches = unmapped.filter(pc.starts_with(unmapped["hint"], CASE_HINT))
        case_mismatches = case_mismatches.filter(pc.is_in(case_mismatches["column"], rule_columns))
        counts_by_column: Counter[str] = Counter()
        for row in case_mismatches.select(["column", "count"]).to_pylist():
            counts_by_column[row["column"]] += row["count"]
        for column, count in counts_by_column.items():
            self.result.warnings.append(COLUMN_WARNING.format(column, CASE_WARNING.format(count)))
