"""Applies table diffs to a BCLink host: deletes obsolete rows, and uploads new ones as TSV files.

The host has no transactions. So the manifest records an upload's ids before its job is queued, and the next run
uploads again any chunk whose rows did not all arrive.
"""

import logging
import os
import shutil
from collections.abc import Collection, Sequence
from pathlib import Path
from uuid import uuid4

import polars as pl
import pyarrow as pa

from carrot.arrays import Mask
from carrot.engine.context import Context, ProgressCallback
from carrot.engine.stored_models import parse_stored, to_stored_fields
from carrot.errors import CarrotError
from carrot.files import compute_digest, create_private_directory, replace_atomically
from carrot.load.bclink.client import BclinkClient, PendingUpload
from carrot.load.bclink.tables import BclinkTables, get_host_column_names
from carrot.load.formats.csv_writer import CsvWriter
from carrot.load.id_ranges import IdRangeSet
from carrot.load.reconciliation import LoadedTable, TableDiff, TableState
from carrot.load.table_data import OutputBatch, OutputTable
from carrot.load.table_spec import TableSpec
from carrot.load.target import MatchErasedIds

log = logging.getLogger(__name__)

# How long to look for the job of a run that was killed before it could record whether the job was queued.
QUEUE_TIMEOUT_SECONDS = 30
ROW_HASH_SCHEMA = pl.Schema({"id": pl.Int32, "hash": pl.UInt64})


def upload_tables(host: BclinkTables, tables: Sequence[OutputTable], directory: Path, context: Context) -> list[str]:
    """Make carrot's rows on the host equal to `tables`, with upload files in `directory`. Return any warnings."""
    tables = [table for table in tables if host.is_uploadable(table.name)]
    # All tables and columns are validated before the first change.
    for table in tables:
        if table.row_count:
            host.raise_if_missing(table.name)
    diffs = [host.get_table_state(table.name).compute_diff(table.chunks, context.clean) for table in tables]
    upload_specs = {diff.state.name: host.get_upload_spec(diff.state) for diff in diffs if diff.added_chunks}
    current_names = {diff.state.name for diff in diffs}
    retired_states = [state for state in host.list_loaded_tables() if state.name not in current_names]
    delete_owned_rows(host, [state for state in retired_states if not state.spec.source_id_column])
    shutil.rmtree(directory, ignore_errors=True)
    warnings = []
    with context.track_progress("Uploading", sum(diff.added_row_count for diff in diffs)) as advance:
        for table, diff in zip(tables, diffs, strict=True):
            if not (diff.added_chunks or diff.removed_ids or diff.loaded_table != diff.state.loaded_table):
                continue
            upload = TableUpload(host, diff, upload_specs.get(diff.state.name, diff.state.spec), directory)
            if upload.spec.is_private:
                upload.old_rows = HostIdPairs(host.client, diff)
            elif not (table.is_splittable or host.is_dry_run):
                upload.old_rows = UploadedRowHashes(host.state_directory / "hashes", diff, upload.spec, context.clean)
            upload.write_file(advance)
            upload.apply_diff()
            if names := ", ".join(sorted(upload.omitted_columns)):
                warnings.append(
                    f"BCLink's table {diff.state.name} has no column {names}, so only the cache has those values."
                )
    return warnings


def wait_for_pending_upload(host: BclinkTables) -> None:
    """Wait for the manifest's `pending_upload`, whose rows could otherwise arrive after this run's."""
    upload, timeout = parse_stored(PendingUpload, host.manifest.pending_upload), host.client.settings.timeout
    log.info("Waiting for an earlier run's upload to %s", upload.table)
    if host.has_table(upload.table):
        timeout = timeout if upload.is_queued else min(timeout, QUEUE_TIMEOUT_SECONDS)
        if not host.client.wait_for_job_report(upload, timeout) and upload.is_queued and not host.client.settings.clean:
            raise CarrotError(
                f"An earlier run's upload to {upload.table} has no report after `timeout`, {timeout:g} seconds, and "
                "may still add rows. Run again when that job has ended. If it was removed from the host's queue, run "
                "once with `bclink.clean: true`."
            )
    _save_pending_upload(host, None)


def delete_owned_rows(host: BclinkTables, states: list[TableState]) -> int:
    """Delete all of carrot's rows from the tables `states`, in reverse order of loading. Return their count."""
    row_count, load_order = 0, list(host.specs)
    for state in sorted(states, key=lambda state: -load_order.index(state.spec.name)):
        row_count += state.count_owned_rows()
        _delete_ids(host.client, state, state.owned_ids & state.present_ids)
        del host.manifest.tables[state.name]
        host.save_manifest()
    return row_count


def purge_retired_tables(host: BclinkTables, match_erased_ids: MatchErasedIds, current_tables: Collection[str]) -> None:
    """Delete erased people from the id tables that are no longer uploaded, which `upload_tables` does not empty."""
    current_names = {host.physical_names.get(table_name) for table_name in current_tables}
    for state in host.list_loaded_tables():
        if state.spec.source_id_column and state.name not in current_names:
            source_id_column = get_host_column_names(state.spec)[state.spec.source_id_column]
            erased_keys = state.find_erased_keys(source_id_column, match_erased_ids)
            _delete_ids(host.client, state, erased_keys)
            state.loaded_table.remove_ids(erased_keys)
            host.save_manifest()


class TableUpload:
    """An upload applies one table's diff: call `write_file`, and then `apply_diff`.

    Args:
        host: The host's tables.
        diff: The rows to delete and insert.
        spec: The table, with only the columns that the host has.
        directory: Where the upload file is written.
    """

    def __init__(self, host: BclinkTables, diff: TableDiff, spec: TableSpec, directory: Path) -> None:
        self._host, self._diff, self.spec = host, diff, spec
        self._path = create_private_directory(directory) / f"{spec.name}.{uuid4().hex}.tsv"
        # If set, it identifies the rows of replaced chunks that are unchanged. Those are neither deleted nor uploaded.
        self.old_rows: UploadedRowHashes | HostIdPairs | None = None
        self._unchanged_ids, self._row_count = IdRangeSet(), 0
        # The columns that have values, and that the host's table lacks.
        self.omitted_columns: set[str] = set()

    def write_file(self, advance: ProgressCallback) -> None:
        """Write the rows to upload, with the host's column names."""
        host_names, names = get_host_column_names(self._diff.state.spec), [column.name for column in self.spec.columns]
        reusable_ids = self._diff.removed_ids - self._diff.state.duplicate_ids
        with os.fdopen(os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            file.write(("\t".join(host_names[name] for name in names) + "\n").encode())
            writer = CsvWriter(file, self.spec.columns, "\t")
            for batch in self._diff.read_and_record_batches():
                advance(batch.row_count)
                self.omitted_columns |= _find_populated_columns(batch).difference(names)
                if self.old_rows:
                    ids = batch.arrays[str(self.spec.key_column)].to_numpy()
                    is_unchanged = reusable_ids.contains(ids) & self.old_rows.match_batch(batch)
                    self._unchanged_ids |= IdRangeSet.from_ids(ids[is_unchanged])
                    batch = OutputBatch.from_arrow(pa.table(batch.arrays).filter(~is_unchanged))
                writer.write_batch(batch)
                self._row_count += batch.row_count

    def apply_diff(self) -> None:
        """Delete the obsolete rows, upload the file, and verify the row count."""
        host, diff = self._host, self._diff
        _delete_ids(host.client, diff.state, diff.removed_ids - self._unchanged_ids)
        host.manifest.tables[diff.state.name] = diff.loaded_table
        if self._row_count:
            upload_file(host, diff.state.name, self._path)
        else:
            host.save_manifest()
        if not host.is_dry_run:
            self._path.unlink()
            diff.verify_inserted_row_count("BCLink")
        if isinstance(self.old_rows, UploadedRowHashes):
            self.old_rows.save_hashes()


class UploadedRowHashes:
    """A local file has a hash of each uploaded row, for a table whose chunks are blocks of people.

    The file is named by the chunk keys that it describes. If it is missing, changed chunks are uploaded whole.
    """

    def __init__(self, parent_directory: Path, diff: TableDiff, spec: TableSpec, clean: bool) -> None:
        self._directory, self._diff, self._spec = parent_directory / diff.state.name, diff, spec
        path = self._get_path(diff.state.loaded_table)
        self._old_hashes = pl.read_ipc(path.read_bytes()) if path.exists() and not clean else ROW_HASH_SCHEMA.to_frame()
        self._new_hashes: list[pl.DataFrame] = []

    def match_batch(self, batch: OutputBatch) -> Mask:
        """Return whether each row of `batch` was uploaded before, and collect its hash for `save_hashes`."""
        rows = pl.DataFrame(batch.to_arrow(self._spec.columns))
        self._new_hashes.append(pl.DataFrame({"id": rows[str(self._spec.key_column)], "hash": rows.hash_rows()}))
        return self._new_hashes[-1]["hash"].is_in(self._old_hashes["hash"].implode()).to_numpy()

    def save_hashes(self) -> None:
        """Replace the file. Call this only after verifying that the host has the rows."""
        replaced_ids = self._diff.removed_ids | self._diff.added_ids
        retained_hashes = self._old_hashes.filter(~replaced_ids.contains(self._old_hashes["id"].to_numpy()))
        for path in create_private_directory(self._directory).iterdir():
            path.unlink()
        with replace_atomically(self._get_path(self._diff.loaded_table)) as file:
            pl.concat([retained_hashes, *self._new_hashes]).write_ipc(file)

    def _get_path(self, loaded_table: LoadedTable) -> Path:
        return self._directory / compute_digest(sorted(chunk.key for chunk in loaded_table.chunks))


class HostIdPairs:
    """The rows that `diff` would delete from the id table are read from the host, because few of them ever differ."""

    def __init__(self, client: BclinkClient, diff: TableDiff) -> None:
        state = diff.state
        self._columns = str(state.spec.key_column), state.spec.source_id_column
        source_id_sql = get_host_column_names(state.spec)[state.spec.source_id_column]
        select = f"SELECT {state.key_sql}, {source_id_sql} FROM {state.name} WHERE "
        results = (client.select_rows(select + sql, max_splits=1) for sql in state.build_conditions(diff.removed_ids))
        self._pairs = pl.Series([" ".join(map(str.strip, row)) for rows in results for row in rows], dtype=pl.String)

    def match_batch(self, batch: OutputBatch) -> Mask:
        """Return whether the host has each row of `batch`."""
        pairs = pl.DataFrame(batch.arrays).select(pl.format("{} {}", *self._columns))
        return pairs.to_series().is_in(self._pairs.implode()).to_numpy()


def _find_populated_columns(batch: OutputBatch) -> set[str]:
    """Return the names of the columns that have at least one value."""
    dictionary_values = batch.dictionary.values if batch.dictionary else pa.table({})
    columns = batch.arrays | {name: dictionary_values[name] for name in dictionary_values.column_names}
    return {name for name, values in columns.items() if values.null_count < len(values)}


def upload_file(host: BclinkTables, physical_name: str, path: Path) -> None:
    """Queue an upload and wait for its report, recording each step so that a killed run can be resumed."""
    client, settings = host.client, host.client.settings
    upload = PendingUpload(physical_name, path.name, list(client.get_job_statuses(physical_name)))
    _save_pending_upload(host, upload)
    client.queue_upload(physical_name, path)
    if host.is_dry_run:
        return
    upload.is_queued = True
    _save_pending_upload(host, upload)
    if not (report := client.wait_for_job_report(upload, settings.timeout)):
        raise CarrotError(
            f"BCLink's upload to {physical_name} has no report in {settings.jobs_folder} after `timeout`, "
            f"{settings.timeout:g} seconds. Check the host's job queue. The next run waits for that job again, and "
            "uploads what is missing."
        )
    _save_pending_upload(host, None)
    if report.error_message:
        raise CarrotError(
            f"BCLink's job {report.job_id}, the upload to {physical_name}, {report.error_message}. See {report.path} "
            "for the cause. The next run uploads what is missing."
        )
    log.info("BCLink's job %s has loaded %s", report.job_id, physical_name)


def _save_pending_upload(host: BclinkTables, upload: PendingUpload | None) -> None:
    host.manifest.pending_upload = to_stored_fields(upload) if upload else {}
    host.save_manifest()


def _delete_ids(client: BclinkClient, state: TableState, ids: IdRangeSet) -> None:
    """Delete the rows `ids`, with a single command if the table has no others."""
    if ids and not state.present_ids - ids:
        # `present_ids` is cached, and other loaders may have added rows while earlier tables were uploaded.
        selected_count = state.count_rows(ids)
        if selected_count == int(client.select_rows(f"SELECT count(*) FROM {state.name}")[0][0]):
            client.delete_all_rows(state.name)
            return
    for condition in state.build_conditions(ids):
        client.delete_rows(state.name, condition)
