"""Defines the tables whose records are published individually, with a chunk for each part, and their id tables."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import polars as pl
import pyarrow as pa
import xxhash

from carrot.arrays import Indices, make_empty_indices
from carrot.files import compute_digest
from carrot.load.table_data import CHUNK_ROWS, Chunk, DictionaryColumns, OutputBatch, OutputTable
from carrot.omop import cdm
from carrot.omop.hash_index import ABSENT
from carrot.omop.resolve.id_allocator import load_record_ids
from carrot.omop.resolve.key_table import RecordKeyTable
from carrot.omop.resolve.resolved_part import ResolvedPart
from carrot.omop.resolve.resolver import Resolution
from carrot.omop.resolve.row_links import list_row_link_fields, load_row_link_ids
from carrot.omop.resolve.time_links import get_time_references, load_time_link_ids
from carrot.omop.state.catalog import format_output_file_label
from carrot.omop.state.parts import KEY_COLUMN, PartBatch
from carrot.omop.state.stored_names import PERSON_INDEX_COLUMN
from carrot.omop.table_specs import get_key_table_spec


@dataclass(frozen=True)
class RecordTableBuilder:
    """Builds the tables of records, and the private `<table>_ids` tables that pair record ids with record keys."""

    resolution: Resolution
    # By person index.
    person_ids: Indices
    id_generation: tuple[str, bool]
    # The constant fields of each rule, by table and rules file. Many parts share them, and their formatted text.
    _rule_constants: dict[tuple[str, str], DictionaryColumns] = field(default_factory=dict)

    def build_table(self, table: cdm.CdmTable) -> OutputTable:
        """Return `table` with a chunk for each part that has published records, in order of id."""
        parts = [part for part in self.resolution.parts_by_table[table.name] if part.state.published_count]
        chunks = [
            Chunk(
                self._compute_chunk_key(part),
                part.state.published_count,
                partial(self._read_batches, table, part),
                format_output_file_label(part.dump.name, part.source),
            )
            for part in sorted(parts, key=lambda part: part.state.id_ranges[:1])
        ]
        has_keys = table.name in self.resolution.key_tables
        return OutputTable(table.name, list(table.fields.values()), chunks, is_splittable=True, has_stable_ids=has_keys)

    def build_key_tables(self) -> list[OutputTable]:
        """Return `<table>_ids` for each table in which a record key has an id."""
        key_tables = self.resolution.key_tables.items()
        return [self._build_key_table(name, key_table) for name, key_table in key_tables if key_table.state.id_ranges]

    def _compute_chunk_key(self, resolved_part: ResolvedPart) -> str:
        part, state = resolved_part.part, resolved_part.state
        linked_ids = [state.linked_ids_file] if part.references else []
        linked_ids += filter(
            None, [state.row_link_ids_file, *(f"{name} {file}" for name, (_, file) in state.time_link_files.items())]
        )
        return compute_digest(
            part.file, part.rules_file, state.ids_file, state.id_ranges, self.id_generation, *linked_ids
        )

    def _read_batches(self, table: cdm.CdmTable, resolved_part: ResolvedPart) -> Iterator[OutputBatch]:
        """Yield the part's published records. Dates are stored by row, and are repeated by record."""
        reader, part = resolved_part.reader, resolved_part.part
        if (cache_key := (table.name, part.rules_file)) not in self._rule_constants:
            values = reader.rule_table.select(name for name in table.fields if name in reader.rule_table).to_arrow()
            self._rule_constants[cache_key] = DictionaryColumns(values, make_empty_indices())
        for records in reader.read_batches():
            ids, rule_indices = load_record_ids(resolved_part, records.record_slice), records.rule_indices
            id_columns = _load_reference_ids(resolved_part, records)
            if "person_id" in table.fields:
                id_columns["person_id"] = self.person_ids.take(resolved_part.load_person_indices(records))
            # None stands for all records, and for one record in each row. Both save a copy.
            selection, row_indices = None, None
            if resolved_part.state.ids_file:
                selection = np.flatnonzero(ids)
                ids, rule_indices, row_indices = ids[selection], rule_indices[selection], records.row_indices[selection]
                id_columns = {name: values[selection] for name, values in id_columns.items()}
            elif len(records) > len(records.batch):
                row_indices = records.row_indices
            dates = {name: records.batch[name] for name in reader.date_columns.values()}
            if row_indices is not None:
                dates = {name: column.take(row_indices) for name, column in dates.items()}
            arrays = {
                **{
                    name: records.get_copied_field(name, selection)
                    for name in reader.copied_fields
                    if name in table.fields
                },
                **{name: dates[column] for name, column in reader.date_columns.items()},
                **{
                    name: pa.array(values) if name == "person_id" else mask_zero_ids(values)
                    for name, values in id_columns.items()
                    if name in table.fields
                },
            }
            if table.primary_key:
                arrays[table.primary_key] = pa.array(ids)
            # The rules of `payer_plan_period` may have no constant at all.
            constants = self._rule_constants[cache_key]
            dictionary = replace(constants, indices=rule_indices) if constants.values.schema else None
            yield OutputBatch(len(ids), arrays, dictionary)

    def _build_key_table(self, table: str, key_table: RecordKeyTable) -> OutputTable:
        """Return `<table>_ids`, which lists every key that ever had an id, except those of withheld persons.

        A shared table lists only the keys that have a record, since a key may be the address of a withheld person.
        `note_ids` lists a key once for each of the rows that share it.
        """
        spec, registry, listed_ids = get_key_table_spec(table), self.resolution.registry, key_table.ids
        is_shared = table in cdm.SHARED_TABLES
        if is_shared:
            listed_ids = np.abs(key_table.get_signed_ids()[:-1])
        elif (is_excluded := registry.is_excluded).any():
            listed_ids = key_table.ids * ~is_excluded[key_table.person_keys[PERSON_INDEX_COLUMN].to_numpy()]

        def read_batches(key_indices: Indices, ids: Indices) -> list[OutputBatch]:
            person_indices, keys = key_table.person_keys[key_indices]
            values = (ids, *([] if is_shared else [registry.source_ids.gather(person_indices)]), keys)
            names = (column.name for column in spec.columns)
            return [OutputBatch.from_arrow(pl.DataFrame(dict(zip(names, values, strict=True))).to_arrow())]

        chunks = []
        for start in range(0, len(key_table), CHUNK_ROWS):
            ids = listed_ids[start : start + CHUNK_ROWS]
            if len(key_indices := np.flatnonzero(ids) + start):
                chunk_key = compute_digest(self.id_generation, start, xxhash.xxh3_128_hexdigest(ids.data))
                read_chunk = partial(read_batches, key_indices, listed_ids[key_indices])
                chunks.append(Chunk(chunk_key, len(key_indices), read_chunk))
        for part in self.resolution.parts_by_table["note"] if table == "note" else ():
            note_keys, note_ids = _list_notes_with_shared_keys(part)
            if len(note_ids):
                chunk_key = compute_digest(self.id_generation, part.state.key_indices_file, part.state.ids_file)
                chunks.append(Chunk(chunk_key, len(note_ids), partial(read_batches, note_keys, note_ids)))
        return OutputTable(spec.name, spec.columns, chunks, is_private=True)


def mask_zero_ids(ids: Indices) -> pa.Array:
    """Return `ids` with null for 0."""
    return pa.array(ids, mask=ids == 0)


def _list_notes_with_shared_keys(part: ResolvedPart) -> tuple[Indices, Indices]:
    """Return the key index and the id of each published record whose key identifies another row."""
    if KEY_COLUMN not in part.key_targets or not part.state.id_ranges:
        return make_empty_indices(), make_empty_indices()
    batches = part.reader.read_batches([])
    rows = np.concatenate([records.row_indices + records.first_row for records in batches])
    key_indices, ids = part.load_key_indices(KEY_COLUMN).take(rows), load_record_ids(part, slice(0, len(rows)))
    key_ids = part.load_linked_ids(KEY_COLUMN, slice(0, part.row_count)).take(rows)
    is_listed = (key_indices != ABSENT) & (key_ids == 0) & (ids != 0)
    return key_indices[is_listed], ids[is_listed]


def _load_reference_ids(part: ResolvedPart, records: PartBatch) -> dict[str, Indices]:
    """Return by field the id that each record refers to, or 0. A row with a key is not linked by time."""
    rows = records.row_slice
    ids_by_field = {name: part.load_linked_ids(name, rows) for name in part.part.references}
    for name in get_time_references(part):
        ids = load_time_link_ids(part, name, rows)
        if name in ids_by_field:
            ids = np.where(part.load_key_indices(name, rows) == ABSENT, ids, ids_by_field[name])
        ids_by_field[name] = ids
    ids_by_field = {name: records.expand_to_records(ids) for name, ids in ids_by_field.items()}
    for name in list_row_link_fields(part):
        ids_by_field[name] = load_row_link_ids(part, name, records.record_slice) + ids_by_field.get(name, 0)
    return ids_by_field
