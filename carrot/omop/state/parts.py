"""The file format of a part: the records that one source file gives to one CDM table.

A part is an Arrow file with one *row* for each source row that produced records. Its columns are:

- `row` and `person`: the row's number in the source file, and its source person id. If the file is sorted by person,
  that column is run-end encoded.
- One column for each distinct date. The schema's metadata maps each CDM date field to its column.
- Optionally the key columns: `key` for the row's record key, and one for each field that refers to another record.
  The metadata lists any of them that equals another, and so is not stored.
- `records`: a list of the row's *records*. A record holds `rule`, an index into the part's rule table, and the fields
  that are copied from source values. All other fields are constants of the rule, and are stored once in that table.
  A *row link* is a field that refers to another record of the same file. It is stored as `link <field>`.

So an array "by row" and an array "by record" differ in length where a source row matches several rules.
"""

import json
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from types import MappingProxyType
from weakref import WeakValueDictionary

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from carrot.arrays import Indices, Mask
from carrot.omop.state.catalog import Part
from carrot.omop.state.store import ContentStore, StoreBatchWriter

# Stored format, as are the other column names and the metadata keys of a part.
RECORDS_COLUMN, KEY_COLUMN = "records", "key"
# Whether the row's end date is empty in the source. Only parts with `has_separate_end` have this column.
OPEN_END_COLUMN = "open_end"
MAX_RECORDS_PER_BATCH = 200_000
# `person` is run-end encoded if a part's first rows have this many consecutive rows of a person, on average.
RUN_SAMPLE_ROWS, MIN_RUN_LENGTH = 1000, 3
NO_ALIASES: Mapping[str, str] = MappingProxyType({})
# Formatted with the CDM field.
ROW_LINK_FIELD = "link {}"
ORDINAL_BITS, TARGET_BITS = 16, 8


def build_part_batch(
    row_columns: dict[str, pa.Array], record_counts: Indices, record_fields: dict[str, pa.Array]
) -> pa.RecordBatch:
    """Return a batch in which row n has the next `record_counts[n]` elements of `record_fields`."""
    offsets = np.zeros(len(record_counts) + 1, np.int32)
    np.cumsum(record_counts, out=offsets[1:])
    records = pa.StructArray.from_arrays(list(record_fields.values()), list(record_fields))
    return pa.record_batch(row_columns | {RECORDS_COLUMN: pa.ListArray.from_arrays(offsets, records)})


def pack_row_links(target_indices: Indices | int, ordinals: Indices | int, row_offsets: Indices | int = 0) -> Indices:
    """Return a 64-bit row link for each referring record.

    Args:
        target_indices: The index in `PartLinks.row_targets` of the other record's table.
        ordinals: Its index among the records of its row.
        row_offsets: Its row number minus that of the referring record. Only a recovered part has others than 0.
    """
    targets = np.asarray(row_offsets, np.int64) << TARGET_BITS | np.asarray(target_indices, np.int64)
    links: Indices = targets << ORDINAL_BITS | np.asarray(ordinals, np.int64)
    return links


def unpack_row_links(links: Indices) -> tuple[Indices, Indices, Indices]:
    """Return the arguments of `pack_row_links`."""
    targets = links >> ORDINAL_BITS
    return targets & (1 << TARGET_BITS) - 1, links & (1 << ORDINAL_BITS) - 1, targets >> TARGET_BITS


def list_key_columns(key_column: str, references: Collection[str]) -> list[str]:
    """Return the key columns of a part with these values of `Part.key_column` and `Part.references`."""
    return [KEY_COLUMN, *references] if key_column else list(references)


def get_key_targets(part: Part) -> dict[str, str]:
    """Return for each key column of `part`, in order, the CDM table whose keys it holds."""
    targets = {column: table for column, (table, _) in part.references.items()}
    return {KEY_COLUMN: part.table} | targets if part.key_column else targets


def encode_persons(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Return `batch` with `person` run-end encoded."""
    return batch.set_column(batch.schema.get_field_index("person"), "person", pc.run_end_encode(batch["person"]))


def decode_persons(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Return `batch` with `person` as plain text, or `batch` itself if it has no encoded column."""
    index = batch.schema.get_field_index("person")
    if index < 0 or not pa.types.is_run_end_encoded(batch[index].type):
        return batch
    return batch.set_column(index, "person", pc.run_end_decode(batch[index]))


class PartWriter(StoreBatchWriter):
    """Writes a part in batches of about `MAX_RECORDS_PER_BATCH` records, without the rows of erased persons."""

    def __init__(
        self,
        store: ContentStore,
        date_columns: dict[str, str],
        references: Mapping[str, object],
        key_aliases: Mapping[str, str] = NO_ALIASES,
    ) -> None:
        """Each of `key_aliases` is a key column that is not stored, because it equals the column that it maps to."""
        metadata = {"date_columns": json.dumps(date_columns)}
        metadata |= {"key_aliases": json.dumps(dict(key_aliases))} if key_aliases else {}
        # Never read, but parts that refer to different tables must have different content digests.
        super().__init__(store, metadata | ({"links": json.dumps(references)} if references else {}))
        self._key_aliases = key_aliases
        self._encodes_persons: bool | None = None
        self.row_count = self.record_count = 0
        # The numbers of the omitted rows of erased persons.
        self.erased_rows: list[Indices] = []

    def write(self, batch: pa.RecordBatch) -> None:
        batch = batch.select([name for name in batch.column_names if name not in self._key_aliases])
        if self._encodes_persons is None:
            sample = batch["person"][:RUN_SAMPLE_ROWS]
            run_count = len(pc.run_end_encode(sample).values)
            self._encodes_persons = len(sample) == RUN_SAMPLE_ROWS and run_count * MIN_RUN_LENGTH <= len(sample)
        slice_count = -(-len(batch[RECORDS_COLUMN].values) // MAX_RECORDS_PER_BATCH)
        rows_per_slice = -(-len(batch) // slice_count)
        for start in range(0, len(batch), rows_per_slice):
            # Filtering after slicing gives the same file as erasing the person from a stored part.
            if len(rows := self._remove_erased_rows(batch.slice(start, rows_per_slice))):
                offsets = rows[RECORDS_COLUMN].offsets
                self.row_count += len(rows)
                self.record_count += offsets[-1].as_py() - offsets[0].as_py()
                super().write(encode_persons(rows) if self._encodes_persons else rows)

    def _remove_erased_rows(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        matcher = self._store.erasure_matcher
        if not matcher or not (is_erased := matcher.match_ids(batch["person"])).any():
            return batch
        self.erased_rows.append(batch["row"].to_numpy()[is_erased])
        return batch.filter(~is_erased)


@dataclass
class _RuleTable:
    frame: pl.DataFrame

    @cached_property
    def has_value_by_field(self) -> dict[str, Mask]:
        return {column.name: column.is_not_null().to_numpy() for column in self.frame}


# By file name. The parts of thousands of dumps may share one rule table.
_loaded_rule_tables = WeakValueDictionary[str, _RuleTable]()


class PartReader:
    """Reads a part in batches.

    Attributes:
        date_columns: The column that holds each CDM date field.
        copied_fields: The CDM fields that are stored with each record.
        has_open_ends: Whether the part has `OPEN_END_COLUMN`.
    """

    def __init__(self, store: ContentStore, part: Part) -> None:
        self._store = store
        self._part = part
        self._path = bytes(store.get_path(part.file))
        with pa.OSFile(self._path) as file:
            self._schema = pa.ipc.open_file(file).schema
        self.date_columns: dict[str, str] = json.loads(self._schema.metadata[b"date_columns"])
        self._key_aliases: dict[str, str] = json.loads(self._schema.metadata.get(b"key_aliases", b"{}"))
        self.copied_fields: list[str] = self._schema.field(RECORDS_COLUMN).type.value_type.names[1:]
        self.has_open_ends: bool = OPEN_END_COLUMN in self._schema.names

    @cached_property
    def _rules(self) -> _RuleTable:
        if (rules := _loaded_rule_tables.get(self._part.rules_file)) is None:
            rules = _RuleTable(self._store.load_table(self._part.rules_file))
            _loaded_rule_tables[self._part.rules_file] = rules
        return rules

    @property
    def rule_table(self) -> pl.DataFrame:
        """A row for each rule, with its constant fields."""
        return self._rules.frame

    @property
    def fields(self) -> set[str]:
        """All date fields, copied fields and columns of the rule table."""
        return {*self.date_columns, *self.copied_fields, *self.rule_table.columns}

    def select_rules_with_field(self, field: str) -> Mask:
        """Return whether each rule has a constant for `field`. The mask is empty if the rule table lacks `field`."""
        return self._rules.has_value_by_field.get(field, np.zeros(0, bool))

    def read_columns(self, columns: Collection[str]) -> Iterator[pa.RecordBatch]:
        """Yield the part's batches, reading only `columns` from the disk."""
        aliases = {alias: name for alias, name in self._key_aliases.items() if alias in columns}
        for batch in map(decode_persons, self._read_stored_columns([aliases.get(name, name) for name in columns])):
            for alias, name in aliases.items():
                batch = batch.append_column(alias, batch[name])
            yield batch

    def read_person_runs(
        self, other_columns: Collection[str]
    ) -> Iterator[tuple[pa.Array, Indices | int, pa.RecordBatch]]:
        """Yield for each batch its source person ids, the number of consecutive rows of each, and `other_columns`."""
        for batch in self._read_stored_columns(["person", *other_columns]):
            if pa.types.is_run_end_encoded((persons := batch["person"]).type):
                yield persons.values, np.diff(persons.run_ends.to_numpy(), prepend=0), batch
            else:
                yield persons, 1, batch

    def _read_stored_columns(self, columns: Collection[str]) -> Iterator[pa.RecordBatch]:
        column_indices = sorted({self._schema.get_field_index(column) for column in columns})
        options = pa.ipc.IpcReadOptions(included_fields=column_indices, use_threads=False)
        with pa.OSFile(self._path) as file:
            reader = pa.ipc.open_file(file, options=options)
            yield from map(reader.get_batch, range(reader.num_record_batches))

    def read_batches(self, row_columns: Collection[str] | None = None) -> Iterator[PartBatch]:
        """Yield the part's records with `row_columns`, which default to all date columns."""
        columns = self.date_columns.values() if row_columns is None else row_columns
        first_row = first_record = 0
        for batch in self.read_columns([*columns, RECORDS_COLUMN]):
            records = PartBatch(self, batch, first_row, first_record)
            yield records
            first_row += len(batch)
            first_record += len(records)


@dataclass(frozen=True)
class PartBatch:
    """One batch of a part, with its offset in the part. Its length is its number of records."""

    reader: PartReader
    batch: pa.RecordBatch
    first_row: int
    first_record: int

    @cached_property
    def _records(self) -> pa.StructArray:
        return self.batch[RECORDS_COLUMN].flatten()

    def __len__(self) -> int:
        return len(self._records)

    @property
    def row_slice(self) -> slice:
        """The batch's range in an array that has an element for each row of the part."""
        return slice(self.first_row, self.first_row + len(self.batch))

    @property
    def record_slice(self) -> slice:
        """The batch's range in an array that has an element for each record of the part."""
        return slice(self.first_record, self.first_record + len(self))

    @cached_property
    def row_indices(self) -> Indices:
        """For each record, the index of its row in this batch."""
        indices = np.arange(len(self.batch), dtype=np.uint32)
        if len(self) == len(indices):
            return indices
        return indices.repeat(np.diff(self.batch[RECORDS_COLUMN].offsets.to_numpy()))

    @cached_property
    def rule_indices(self) -> Indices:
        """For each record, the index of its rule in the rule table."""
        indices: Indices = self._records.field("rule").to_numpy()
        return indices

    @cached_property
    def _native_rule_indices(self) -> Indices:
        # `take` would convert `rule_indices` to this type at each call.
        return self.rule_indices.astype(np.intp)

    def expand_to_records[Scalar: np.generic](self, values_by_row: NDArray[Scalar]) -> NDArray[Scalar]:
        """Return for each record the value of its row."""
        return values_by_row if len(self) == len(values_by_row) else values_by_row.take(self.row_indices)

    def reduce_to_rows(self, record_mask: Mask) -> Mask:
        """Return whether each row has a record that is in `record_mask`."""
        row_mask = np.full(len(self.batch), record_mask.all())
        if not row_mask.any():
            row_mask[self.row_indices[record_mask]] = True
        return row_mask

    def has_value(self, field: str) -> Mask:
        """Return whether each record has a value in `field`, which must not be a date field."""
        has_value = np.zeros(len(self), bool)
        if (rule_mask := self.reader.select_rules_with_field(field)).any():
            has_value |= rule_mask.take(self._native_rule_indices)
        if field in self.reader.copied_fields:
            has_value |= self._records.field(field).is_valid().to_numpy(zero_copy_only=False)
        return has_value

    def get_copied_field(self, field: str, indices: Indices | None = None) -> pa.Array:
        """Return `field` for all records, or for those at `indices`. A null is replaced by the rule's constant."""
        values = self._records.field(field)
        values = values if indices is None else values.take(indices)
        if field in self.reader.rule_table.columns and values.null_count:
            constants = self.reader.rule_table[field].to_arrow().cast(values.type)
            rule_indices = self.rule_indices if indices is None else self.rule_indices[indices]
            return pc.coalesce(values, constants.take(rule_indices))
        return values

    def to_frame(self, fields: Collection[str], record_mask: Mask) -> pl.DataFrame:
        """Return the records in `record_mask`, with those of `fields` that the part has."""
        reader, indices = self.reader, np.flatnonzero(record_mask)
        rule_indices, row_indices = pl.Series(self.rule_indices[indices]), self.row_indices[indices]
        columns = {}
        for field in fields:
            if field in reader.date_columns:
                columns[field] = pl.Series(self.batch[reader.date_columns[field]].take(row_indices))
            elif field in reader.copied_fields:
                columns[field] = pl.Series(self.get_copied_field(field, indices))
            elif field in reader.rule_table.columns:
                columns[field] = reader.rule_table[field].gather(rule_indices)
        return pl.DataFrame(columns)
