"""Updates a database's tables to match a publication, in one transaction with the load manifest."""

import logging
from collections.abc import Collection, Iterator
from dataclasses import replace

from carrot.engine.context import Context, ProgressCallback
from carrot.load.database.links import LinkTable
from carrot.load.database.rows import delete_ids, insert_rows, upsert_rows
from carrot.load.database.schema import DatabaseSchema
from carrot.load.reconciliation import LoadedChunk, LoadedTable, TableDiff
from carrot.load.table_data import OutputBatch, OutputTable
from carrot.load.table_spec import TableSpec
from carrot.load.target import MatchErasedIds, Publication
from carrot.sql.identifiers import quote_identifier

log = logging.getLogger(__name__)


def load_publication(schema: DatabaseSchema, publication: Publication, context: Context) -> list[str]:
    """Load `publication`, in which each table precedes those that refer to it, and return any warnings."""
    specs, warnings = schema.specs, []
    for table in publication.tables:
        schema.validate_columns(specs[table.name])
    keyed_tables = [table for table in publication.tables if specs[table.name].integer_key_column]
    diffs = [_compute_diff(schema, table, context.clean) for table in keyed_tables]
    table_names = {table.name for table in (*publication.tables, *publication.reference_tables)}
    physical_names = set(map(schema.get_physical_name, table_names))
    retired_tables = [
        (spec, name)
        for spec, name in schema.list_loaded_tables()
        if name not in physical_names and not spec.source_id_column
    ]
    referenced_tables = _find_referenced_tables(specs.values())
    with schema.database.transaction():
        schema.create_tables(spec for spec in specs.values() if not spec.is_optional or spec.name in table_names)
        _delete_owned_rows(
            schema, [(spec, name) for spec, name in retired_tables if spec.name not in referenced_tables]
        )
        for table in publication.reference_tables:
            warnings += _load_reference_table(schema, table, context)
        stable_tables = referenced_tables | {table.name for table in keyed_tables if table.has_stable_ids}
        retired_referenced_tables = [(spec, name) for spec, name in retired_tables if spec.name in referenced_tables]
        _apply_diffs(schema, diffs, stable_tables, retired_referenced_tables, context)
        for table in publication.tables:
            if (spec := specs[table.name]).is_link_table:
                LinkTable(schema, spec, schema.get_physical_name(table.name)).load_chunks(table, context.clean)
            elif not spec.integer_key_column:
                _load_unkeyed_table(schema, table, context.clean)
        schema.add_primary_keys()
        schema.manifest.recovery_metadata = publication.recovery_metadata
        schema.save_manifest()
    return warnings


def clean_tables(schema: DatabaseSchema, tables: Collection[str]) -> int:
    """Delete carrot's rows from `tables`, or from all but the private tables if it is empty. Return their count."""
    selected_tables = [(spec, name) for spec, name in schema.list_loaded_tables() if spec.should_clean(tables)]
    if not selected_tables:
        return 0
    with schema.database.transaction():
        deleted_count = _delete_owned_rows(schema, selected_tables)
        schema.save_manifest()
    return deleted_count


def purge_retired_tables(
    schema: DatabaseSchema, match_erased_ids: MatchErasedIds, current_tables: Collection[str]
) -> None:
    """Delete erased people from the id tables that are no longer published, which `load_publication` keeps."""
    current_names = set(map(schema.get_physical_name, current_tables))
    with schema.database.transaction():
        for spec, name in schema.list_loaded_tables():
            if spec.source_id_column and name not in current_names:
                state = schema.get_table_state(spec, name)
                keys = state.find_erased_keys(quote_identifier(spec.source_id_column.lower()), match_erased_ids)
                delete_ids(schema.database, state, keys)
                state.loaded_table.remove_ids(keys)
        if schema.stored_manifest_json:
            schema.save_manifest()


def _find_referenced_tables(specs: Collection[TableSpec]) -> set[str]:
    """Return the names of the tables whose primary key is also a column of another public table."""
    public_specs = [spec for spec in specs if not (spec.is_private or spec.is_reference)]
    foreign_keys = {column.name for spec in public_specs for column in spec.columns if column.name != spec.key_column}
    return {spec.name for spec in public_specs if spec.has_primary_key and spec.key_column in foreign_keys}


def _compute_diff(schema: DatabaseSchema, table: OutputTable, clean: bool) -> TableDiff:
    state, location = schema.get_table_state(schema.specs[table.name]), schema.database.display_name
    if state.invalid_ids:
        message = "%s: something else deleted or duplicated %d of carrot's rows in %s. They are reloaded."
        log.warning(message, location, len(state.invalid_ids), state.name)
    elif state.is_modified:
        message = "%s: something else wrote to carrot's rows in %s. Any changed values are restored."
        log.warning(message, location, state.name)
    diff = state.compute_diff(table.chunks, clean or state.is_modified)
    if state.spec.is_private:
        # carrot owns the whole table, and `table` already includes any rows that the manifest lacked.
        diff.removed_ids |= state.external_ids
    return diff


def _apply_diffs(
    schema: DatabaseSchema,
    diffs: list[TableDiff],
    stable_tables: set[str],
    retired_tables: list[tuple[TableSpec, str]],
    context: Context,
) -> None:
    """Insert in the order of `diffs` and delete in reverse, so that foreign keys hold at every step.

    Args:
        stable_tables: The tables in which other rows may refer to a row that changes.
        retired_tables: The tables to empty once no row of `diffs` refers to them.
    """
    database = schema.database
    # Rows that others refer to, such as people and visits, are updated in place. So are those of an externally
    # modified table, most of which are still correct.
    merged_tables = {
        diff.state.name
        for diff in diffs
        if diff.removed_ids and (diff.state.spec.name in stable_tables or diff.state.is_modified)
    }
    for diff in reversed(diffs):
        state = diff.state
        delete_ids(database, state, state.duplicate_ids if state.name in merged_tables else diff.removed_ids)
    with context.track_progress("Loading", sum(diff.added_row_count for diff in diffs)) as advance:
        for diff in (diff for diff in diffs if diff.added_chunks):
            state, batches = diff.state, _iterate_with_progress(diff.read_and_record_batches(), advance)
            if state.name in merged_tables:
                upsert_rows(database, state, batches)
            else:
                insert_rows(database, state.table_sql, state.spec.columns, batches)
    obsolete_ids = [
        (diff.state, diff.removed_ids - diff.added_ids) for diff in diffs if diff.state.name in merged_tables
    ]
    for spec, name in retired_tables:
        state = schema.get_table_state(spec, name)
        obsolete_ids.append((state, state.owned_ids & state.present_ids))
        del schema.manifest.tables[name]
    load_order = list(schema.specs)
    for state, ids in sorted(obsolete_ids, key=lambda pair: load_order.index(pair[0].spec.name), reverse=True):
        delete_ids(database, state, ids)
    for diff in reversed(diffs):
        state = diff.state
        if state.name not in schema.created_tables:
            diff.verify_inserted_row_count(database.display_name)
        if diff.added_row_count > len(state.present_ids) / 10:
            schema.index_and_analyze(state.spec, state.name)
        if diff.added_chunks or diff.removed_ids:
            # A copy has no cached aggregates, so the checksum is read again.
            state = replace(state, loaded_table=diff.loaded_table, query=database.query)
        diff.loaded_table.digest = state.row_checksum
        schema.manifest.tables[state.name] = diff.loaded_table


def _iterate_with_progress(batches: Iterator[OutputBatch], advance: ProgressCallback) -> Iterator[OutputBatch]:
    for batch in batches:
        yield batch
        advance(batch.row_count)


def _delete_owned_rows(schema: DatabaseSchema, tables: list[tuple[TableSpec, str]]) -> int:
    """Delete carrot's rows, from referring tables first, and return their count. The tables leave the manifest."""
    deleted_count, load_order = 0, list(schema.specs)
    for spec, name in sorted(tables, key=lambda table: load_order.index(table[0].name), reverse=True):
        if spec.integer_key_column:
            state = schema.get_table_state(spec, name)
            deleted_count += state.count_owned_rows()
            delete_ids(schema.database, state, state.owned_ids & state.present_ids)
        elif spec.is_link_table:
            link_table = LinkTable(schema, spec, name)
            deleted_count += link_table.count_owned_rows()
            link_table.delete_owned_rows()
        elif schema.has_table(spec, name) and not schema.has_external_rows(spec, name):
            deleted_count += schema.count_rows(spec, name)
            schema.database.query(f"DELETE FROM {schema.get_qualified_name(spec, name)}")
        del schema.manifest.tables[name]
    return deleted_count


def _load_unkeyed_table(schema: DatabaseSchema, table: OutputTable, clean: bool) -> None:
    """Replace all rows of a small table with no integer key, unless it holds external rows."""
    spec, name = schema.specs[table.name], schema.get_physical_name(table.name)
    if schema.has_external_rows(spec, name):
        schema.manifest.tables.pop(name, None)
    elif clean or schema.manifest.tables.get(name) != _build_loaded_table(schema, table):
        _replace_all_rows(schema, table, lambda row_count: None)


def _load_reference_table(schema: DatabaseSchema, table: OutputTable, context: Context) -> list[str]:
    """Load a vocabulary table that is empty or outdated, unless others have changed it. Return any warning."""
    spec, name = schema.specs[table.name], schema.get_physical_name(table.name)
    if schema.has_rows(spec, name):
        loaded_table = schema.manifest.tables.get(name)
        is_current = loaded_table and loaded_table.chunks == _build_loaded_chunks(table)
        if not loaded_table or (is_current and not context.clean):
            return []
        if schema.has_external_rows(spec, name):
            warning = (
                f"{schema.database.display_name}: rows were added to or removed from {name}, so carrot does not "
                "replace it with the new file. Empty that table to have it loaded."
            )
            return [] if is_current else [warning]
    schema.validate_columns(spec)
    with context.track_progress(f"Loading {name}", 1) as advance:
        # The row count is unknown, so each batch reports activity but no progress.
        _replace_all_rows(schema, table, lambda row_count: advance(0))
    if not schema.database.has_secondary_index(schema.get_qualified_name(spec, name)):
        schema.schedule_indexes(spec, name)
    schema.index_and_analyze(spec, name)
    return []


def _replace_all_rows(schema: DatabaseSchema, table: OutputTable, advance: ProgressCallback) -> None:
    spec, name = schema.specs[table.name], schema.get_physical_name(table.name)
    table_sql = schema.get_qualified_name(spec, name)
    schema.database.query(f"DELETE FROM {table_sql}")
    batches = (batch for chunk in table.chunks for batch in chunk.read_batches())
    insert_rows(schema.database, table_sql, spec.columns, _iterate_with_progress(batches, advance))
    schema.manifest.tables[name] = _build_loaded_table(schema, table)


def _build_loaded_chunks(table: OutputTable) -> list[LoadedChunk]:
    return [LoadedChunk(chunk.key, chunk.source_label, []) for chunk in table.chunks]


def _build_loaded_table(schema: DatabaseSchema, table: OutputTable) -> LoadedTable:
    """Return the manifest entry for the chunks of `table` and the rows that the database has now."""
    digest = schema.compute_table_digest(schema.specs[table.name], schema.get_physical_name(table.name))
    return LoadedTable(table.name, _build_loaded_chunks(table), digest)
