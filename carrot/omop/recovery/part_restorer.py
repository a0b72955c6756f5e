"""Converts the published rows of a vanished source file back to parts."""

import logging
from functools import cached_property

import numpy as np
import polars as pl
import pyarrow as pa

from carrot.arrays import Indices
from carrot.errors import CarrotError
from carrot.load.id_ranges import IdRangeSet
from carrot.load.target import TargetReader
from carrot.omop import cdm
from carrot.omop.mapping.plan import RULE_IDENTITY_COLUMNS
from carrot.omop.resolve.deduplication import infer_open_ends
from carrot.omop.resolve.id_allocator import expand_id_ranges
from carrot.omop.rules.derived_records import FACT_TABLE, NLP_TABLE
from carrot.omop.state.catalog import Part, PartLinks, SourceFile
from carrot.omop.state.parts import (
    KEY_COLUMN,
    OPEN_END_COLUMN,
    ROW_LINK_FIELD,
    PartWriter,
    build_part_batch,
    pack_row_links,
)
from carrot.omop.state.recovery_metadata import SourceMetadata
from carrot.omop.state.store import ContentStore
from carrot.omop.state.stored_names import FileSuffix
from carrot.omop.table_specs import PERSON_IDS_TABLE, RECORD_KEY_COLUMN, get_key_table_spec

log = logging.getLogger(__name__)

# By CDM data type, the type in a part. Any other is stored as a string.
PART_TYPES = {"integer": pa.int32(), "date": pa.timestamp("ms"), "datetime": pa.timestamp("ms")}
# The column with each row's source person id, for a table that has no `person_id`.
PERSON_COLUMN = "source person id"


class PartRestorer:
    """Converts published rows back to parts, which have source person ids and record keys instead of CDM ids."""

    def __init__(self, store: ContentStore, reader: TargetReader) -> None:
        self._store, self._reader = store, reader
        self._key_tables: dict[str, pl.DataFrame] = {}
        # By table: the rows in order of `person_id`, and those ids.
        self._merged_rows: dict[str, tuple[pl.DataFrame, Indices]] = {}
        # By table: the combinations of all other fields that occur both with an empty end and with an end.
        self._mixed_groups: dict[str, pl.DataFrame] = {}
        # By table, for a source with row links: the published `id`, the new `row` and the `person` of each record.
        self._restored_records: dict[str, pl.DataFrame] = {}

    def restore_part(
        self, source: SourceFile, table: cdm.CdmTable, rows: pl.LazyFrame, metadata: SourceMetadata
    ) -> None:
        """Write `rows` to the store as a part with one record for each row, and add it to `source`.

        The parts of `source` that those rows refer to must have been restored directly before.
        """
        result, links = source.mapping_result, metadata.links.get(table.name)
        key_targets = metadata.key_targets.get(table.name, {})
        if "note_id" in key_targets and "note_id" not in table.fields:
            rows = self._add_source_notes(table, rows, metadata)
        references = {name: (target, name) for name, target in key_targets.items() if name != KEY_COLUMN}
        linked_fields = {*references, *((*links.time_references, *links.row_fields) if links else ())}
        fields = [name for name in table.fields if name in rows.collect_schema() and name not in linked_fields]
        date_fields = [name for name in fields if name in table.date_fields]
        copied_fields = [name for name in fields if name not in (*date_fields, table.primary_key, "person_id")]
        if not result.parts:
            self._restored_records.clear()
        if "person_id" not in table.fields and PERSON_COLUMN not in rows.collect_schema():
            rows = self._add_persons(table, rows.collect(), metadata).lazy()
        has_separate_end, has_person, restored_records = False, True, []
        with PartWriter(self._store, {name: name for name in date_fields}, references) as writer:
            for batch in filter(len, rows.collect_batches()):
                # Row 1 is the header.
                row_numbers = np.arange(len(batch), dtype=np.uint32) + np.uint32(result.rows_read + 2)
                result.rows_read += len(batch)
                persons = (
                    batch[PERSON_COLUMN]
                    if PERSON_COLUMN in batch.columns
                    else self._lookup_source_ids(batch["person_id"])
                )
                has_person = not persons.has_nulls()
                row_columns = {
                    "row": pa.array(row_numbers),
                    "person": persons.fill_null("").rechunk().to_arrow().cast(pa.string()),
                    **{name: self._cast_field(batch[name], table) for name in date_fields},
                }
                if OPEN_END_COLUMN in batch.columns:
                    row_columns[OPEN_END_COLUMN] = batch[OPEN_END_COLUMN].rechunk().to_arrow()
                    has_separate_end |= not batch[OPEN_END_COLUMN].all()
                for name, target in key_targets.items():
                    id_field = str(table.primary_key) if name == KEY_COLUMN else name
                    row_columns[name] = self._lookup_keys(target, batch[id_field])
                record_columns = {"rule": pa.array(np.zeros(len(batch), np.uint32))}
                record_columns |= {name: self._cast_field(batch[name], table) for name in copied_fields}
                for name in links.row_fields if links else ():
                    offsets = batch[f"{name} row"].to_numpy() - row_numbers
                    record_columns[ROW_LINK_FIELD.format(name)] = pa.array(
                        pack_row_links(batch[f"{name} target"].to_numpy(), 0, offsets)
                    )
                writer.write(build_part_batch(row_columns, np.ones(len(batch), np.int32), record_columns))
                if table.primary_key and any(other.row_fields for other in metadata.links.values()):
                    columns = {"id": batch[table.primary_key], "row": row_numbers.astype(np.int64), "person": persons}
                    restored_records.append(pl.DataFrame(columns))
            if writer.row_count:
                rule_table = pa.table({name: pa.nulls(1, pa.string()) for name in RULE_IDENTITY_COLUMNS})
                files = writer.finish_file(FileSuffix.PART), self._store.save_table(rule_table, FileSuffix.RULES)
                counts = writer.row_count, writer.record_count
                key_column = KEY_COLUMN if KEY_COLUMN in key_targets else ""
                part = Part(table.name, *files, "", *counts, key_column, references, has_separate_end=has_separate_end)
                part.has_person, part.links = has_person, links
                result.parts.append(part)
        if restored_records:
            self._restored_records[table.name] = pl.concat(restored_records)

    def _add_persons(self, table: cdm.CdmTable, rows: pl.DataFrame, metadata: SourceMetadata) -> pl.DataFrame:
        """Add `PERSON_COLUMN` to the rows of a table with no `person_id`, from the records that they are tied to."""
        no_persons = rows.with_columns(pl.lit(None, pl.String).alias(PERSON_COLUMN))
        if table.name in metadata.tables_without_person:
            return no_persons
        if (links := metadata.links.get(table.name)) and links.row_fields:
            return self._add_row_links(rows, links)
        for name, target in metadata.key_targets.get(table.name, {}).items():
            if target in cdm.SHARED_TABLES or name == KEY_COLUMN or (keys := self.read_key_table(target)) is None:
                continue
            persons = rows[name].replace_strict(keys[:, 0], keys[:, 1], default=None).alias(PERSON_COLUMN)
            return rows.with_columns(persons).drop_nulls(PERSON_COLUMN)
        return no_persons

    def _add_source_notes(self, table: cdm.CdmTable, rows: pl.LazyFrame, metadata: SourceMetadata) -> pl.LazyFrame:
        """Add `note_id` to derived `rows`. It is not published with them, but with the terms that they link to."""
        links = metadata.links.get(FACT_TABLE)
        domains = dict(links.row_targets) if links else {}
        if not (table.name in domains and NLP_TABLE in domains and self._reader.has_table(FACT_TABLE)):
            return rows.with_columns(note_id=pl.lit(None, pl.String))
        notes = self._linked_notes.lazy().filter(
            domain_concept_id_1=domains[NLP_TABLE], domain_concept_id_2=domains[table.name]
        )
        notes = notes.select(pl.col("fact_id_2").alias(str(table.primary_key)), "note_id").unique(table.primary_key)
        return rows.join(notes, table.primary_key, "left", maintain_order="left")

    @cached_property
    def _linked_notes(self) -> pl.DataFrame:
        """The rows of `fact_relationship` with the `note_id` that they have if `fact_id_1` is a term."""
        terms = self._reader.read_rows(NLP_TABLE).select("note_id", fact_id_1="note_nlp_id")
        return self._reader.read_rows(FACT_TABLE).join(terms, "fact_id_1").collect()

    def read_home_addresses(self, published_rows: pl.LazyFrame, person_ids: IdRangeSet) -> pl.LazyFrame:
        """Return the locations in `published_rows` and those of `person_ids`, once for each of their residents.

        An address then stays until all of them are erased. One with no resident is left out: no erasure could find it.
        """
        addresses, location_ids = self._home_addresses, published_rows.select("location_id").collect().to_series()
        is_published = addresses["location_id"].is_in(location_ids.implode())
        addresses = addresses.filter(is_published | pl.Series(person_ids.contains(addresses["person_id"].to_numpy())))
        if lost_count := (~location_ids.is_in(addresses["location_id"].implode())).sum():
            log.warning("%d addresses of a missing file are not recovered, because no person has them.", lost_count)
        return addresses.drop("person_id").lazy()

    @cached_property
    def _home_addresses(self) -> pl.DataFrame:
        """The rows of `location`, with the integer `person_id` and the `PERSON_COLUMN` of each resident."""
        residents = self._reader.read_rows("person").select("location_id", "person_id")
        addresses = (
            self._reader.read_rows("location").join(residents, "location_id", maintain_order="left_right").collect()
        )
        source_ids = self._lookup_source_ids(addresses["person_id"]).alias(PERSON_COLUMN)
        return addresses.with_columns(source_ids, pl.col("person_id").cast(pl.Int64))

    def _add_row_links(self, rows: pl.DataFrame, links: PartLinks) -> pl.DataFrame:
        """Keep the `rows` that refer to restored records. Add each record's `<field> row` and `<field> target`."""
        frames = [
            records.with_columns(domain=pl.lit(domain), target=pl.lit(index, pl.Int64))
            for index, (table, domain) in enumerate(links.row_targets)
            if (records := self._restored_records.get(table)) is not None
        ]
        if not frames:
            return rows.clear()
        for name in links.row_fields:
            names = {"id": name, "domain": cdm.DOMAIN_FIELDS[name], "row": f"{name} row", "target": f"{name} target"}
            records = pl.concat(frames).rename(names | {"person": PERSON_COLUMN})
            rows = rows.drop(PERSON_COLUMN, strict=False).join(records, [name, names["domain"]], maintain_order="left")
        return rows

    def read_key_table(self, table: str) -> pl.DataFrame | None:
        """Return the published `<table>_ids`, if it exists."""
        name = get_key_table_spec(table).name
        if table not in self._key_tables and self._reader.has_table(name):
            self._key_tables[table] = self._reader.read_rows(name).collect().rechunk()
        return self._key_tables.get(table)

    def read_person_rows(self, table: cdm.CdmTable, person_ids: IdRangeSet) -> pl.LazyFrame:
        """Return the rows that `person` or `death` has for `person_ids`."""
        if table.name not in self._merged_rows:
            rows = self._reader.read_rows(table.name).collect().sort(pl.col("person_id").cast(pl.Int64))
            self._merged_rows[table.name] = rows, rows["person_id"].cast(pl.Int64).to_numpy()
        rows, sorted_ids = self._merged_rows[table.name]
        index_ranges = sorted_ids.searchsorted(person_ids.to_ranges()).reshape(-1, 2).tolist()
        return rows[expand_id_ranges([(start, end) for start, end in index_ranges])].lazy()

    def mark_open_ends(self, table: cdm.CdmTable, rows: pl.LazyFrame) -> pl.LazyFrame:
        """Return the published `rows` with the column `OPEN_END_COLUMN`, if `table` has an end date.

        A row with an empty end that was published beside the same row with an end is a separate record. It is not
        marked, because deduplication would then replace it.
        """
        if not table.end_date_field:
            return rows
        fields = [name for name in rows.collect_schema() if name not in (table.primary_key, *table.end_fields)]
        is_open = infer_open_ends(table, rows.collect_schema())
        if table.name not in self._mixed_groups:
            all_rows = self._reader.read_rows(table.name)
            closed_rows = all_rows.filter(~is_open).select(fields)
            groups = closed_rows.join(all_rows.filter(is_open), fields, "semi", nulls_equal=True)
            self._mixed_groups[table.name] = groups.unique().with_columns(is_mixed=True).collect()
        rows = rows.join(self._mixed_groups[table.name].lazy(), fields, "left", nulls_equal=True, maintain_order="left")
        return rows.with_columns((is_open & pl.col("is_mixed").is_null()).alias(OPEN_END_COLUMN))

    def _lookup_keys(self, table: str, record_ids: pl.Series) -> pa.Array:
        if (key_table := self.read_key_table(table)) is None:
            return pa.nulls(len(record_ids), pa.string())
        keys = record_ids.replace_strict(key_table[:, 0], key_table[RECORD_KEY_COLUMN], default=None)
        return keys.rechunk().to_arrow().cast(pa.string())

    @cached_property
    def _person_id_table(self) -> pl.DataFrame:
        return self._reader.read_rows(PERSON_IDS_TABLE).collect()

    def _lookup_source_ids(self, person_ids: pl.Series) -> pl.Series:
        """Return the source ids of `person_ids`. In an output with no `person_ids` table, the two are the same."""
        if self._reader.has_table(PERSON_IDS_TABLE):
            person_ids = person_ids.replace_strict(self._person_id_table[:, 1], self._person_id_table[:, 0])
        return person_ids.cast(pl.String)

    def _cast_field(self, values: pl.Series, table: cdm.CdmTable) -> pa.Array:
        try:
            return values.rechunk().to_arrow().cast(PART_TYPES.get(table.fields[values.name].data_type, pa.string()))
        except pa.ArrowInvalid:
            raise CarrotError(
                f"{self._reader.display_name}: {table.name}.{values.name} holds values of another type, so its records "
                "cannot be recovered. Restore the state directory or the source files."
            ) from None
