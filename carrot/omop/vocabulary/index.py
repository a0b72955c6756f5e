"""Reads Athena's vocabulary files with the column types of their CDM tables.

`Vocabulary` answers queries for the concept checks, the drug eras and the quality checks. `build_reference_tables`
streams whole tables to a database target.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import cached_property, partial
from itertools import chain
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from carrot.arrays import Indices, Mask, trim_whitespace
from carrot.config.reader_defaults import READER_VERSION
from carrot.engine.cancellation import raise_if_cancelled
from carrot.engine.ledger import Ledger
from carrot.errors import ConfigError, InputError
from carrot.extract.parsers.dates import DateParser
from carrot.extract.readers.batch import MissingValues, SourceBatch
from carrot.extract.readers.options import ReadOptions
from carrot.extract.readers.table import read_table
from carrot.files import compute_digest
from carrot.load.table_data import Chunk, OutputBatch, OutputTable
from carrot.load.table_spec import ColumnSpec
from carrot.omop import cdm
from carrot.omop.table_specs import VOCABULARY_TABLES
from carrot.omop.vocabulary.concept_index import CONCEPT_FIELDS, ConceptIndex, ConceptIndexBuilder
from carrot.omop.vocabulary.files import CPT4_FILE, find_vocabulary_files, is_database_export
from carrot.omop.vocabulary.index_files import IndexCache, IndexContent

# Athena's tab-separated files are not quoted, so a quotation mark is part of the value.
VOCABULARY_READ_OPTIONS = ReadOptions(unquoted_separators="\t")
# In a vocabulary's text columns, `NA` and `None` are valid names and codes.
ONLY_EMPTY = MissingValues(())
# What databases, R and pandas write for null. None of them is a valid flag, number or date.
NULL_TEXTS = ("NULL", "null", "NA", "NaN", "nan", "\\N", '""')
NULL_MARKERS = MissingValues(NULL_TEXTS)
FLAG_FIELDS = ("standard_concept", "invalid_reason")
DOWNLOAD_HINT = "Download the vocabulary again, and do not save it from a spreadsheet."
RELATIONSHIP_FIELDS = ("concept_id_1", "concept_id_2", "relationship_id", "invalid_reason")
ANCESTOR_SCHEMA = pl.Schema({"ancestor": pl.Int32, "descendant": pl.Int32})


class Vocabulary:
    """The vocabulary in `directory`. Each index is built on first use, and cached in the project's state directory."""

    def __init__(self, directory: Path, ledger: Ledger) -> None:
        if not (files := find_vocabulary_files(directory)):
            raise ConfigError("The database that `vocabulary` names has not been read yet. Run `carrot etl` first.")
        # The tables that only CDM 5.5 has are loaded into a database, but never queried.
        self.files = {name: path for name, path in files.items() if name in (CPT4_FILE, *cdm.get_tables("5.4"))}
        self.directory, self._ledger = directory, ledger
        self.has_hierarchy = "concept_ancestor" in self.files
        cache_name = compute_digest(ledger.get_relative_path(directory))[:16]
        self.index_cache = IndexCache(ledger, ledger.directory / "vocabularies" / cache_name, directory)

    def get_table_digest(self, table_name: str = "concept") -> str:
        """Return a digest of the table's files and of the reader version."""
        return compute_digest(_compute_file_digest(self.files, table_name, self._ledger), READER_VERSION)

    def get_hierarchy_digest(self) -> str:
        """Return a digest of `concept` and `concept_ancestor`, the inputs of `load_ingredient_pairs`."""
        return compute_digest(self.get_table_digest(), self.get_table_digest("concept_ancestor"))

    def get_mapping_digest(self) -> str:
        """Return a digest of `concept` and of any `concept_relationship`, the inputs of code lookups."""
        has_relationships = "concept_relationship" in self.files
        return compute_digest(
            self.get_table_digest(), has_relationships and self.get_table_digest("concept_relationship")
        )

    def read_version(self) -> str | None:
        """Return the version of the whole release, which by convention is that of the vocabulary with the id `None`."""
        if "vocabulary" not in self.files:
            return None
        frames = self._read_frames("vocabulary", "vocabulary_id", "vocabulary_version")
        versions: dict[str, str] = dict(row for frame in frames for row in frame.rows())
        return versions.get("None")

    def list_ids(self, table_name: str) -> list[str]:
        """Return the ids of a small table such as `domain`, or an empty list if it has no file."""
        frames = self._read_frames(table_name, f"{table_name}_id") if table_name in self.files else ()
        return [name for frame in frames for name in frame.to_series()]

    def lookup_concepts(self, ids: Indices) -> pl.DataFrame:
        """Return a row for each of `ids`, with its `domain`, its `class`, and whether it is valid and `standard`.

        All three are null for an id that is not in the vocabulary.
        """
        return self._concept_index.lookup_concepts(ids)

    def load_ingredient_pairs(self) -> pl.DataFrame:
        """Return the result of `load_descendant_pairs` for all standard drug ingredients."""

        def build_index() -> IndexContent:
            return self._read_descendants(pl.Series(self._concept_index.list_standard_ids("Ingredient")))

        return pl.DataFrame(
            self.index_cache.get_or_build("ingredients", self.get_hierarchy_digest, build_index).content.rows
        )

    def load_descendant_pairs(self, ancestor_ids: list[int]) -> pl.DataFrame:
        """Return each `ancestor` paired with itself and with each `descendant`, sorted by `descendant`."""

        def get_digest() -> str:
            return compute_digest(self.get_table_digest("concept_ancestor"), ancestor_ids)

        build_index = partial(self._read_descendants, pl.Series(ancestor_ids, dtype=pl.Int32))
        return pl.DataFrame(self.index_cache.get_or_build("descendants", get_digest, build_index).content.rows)

    def open_concept_index(self, build: Callable[[], IndexContent] | None = None) -> ConceptIndex:
        """Return the index of concept ids. `build` can supply a missing one from concepts already read."""
        return ConceptIndex(
            self.index_cache.get_or_build("concepts", self.get_table_digest, build or self._read_concepts)
        )

    def read_columns(self, table_name: str, *field_names: str) -> Iterator[dict[str, pa.Array]]:
        """Yield batches of a table's fields, with their CDM types."""
        for batch in _read_vocabulary_table(self.files, table_name, _get_columns(table_name, field_names)):
            raise_if_cancelled()
            yield batch.arrays

    def read_relationships(self, relationship_ids: Sequence[str]) -> Iterator[dict[str, pa.Array]]:
        """Yield batches of `RELATIONSHIP_FIELDS` for the rows with `relationship_ids`. Only those are converted."""

        def select_rows(batch: SourceBatch) -> SourceBatch:
            raise_if_cancelled()
            is_selected = pc.is_in(trim_whitespace(batch.columns["relationship_id"]), pa.array(relationship_ids))
            return batch.take_rows(np.flatnonzero(is_selected.to_numpy(False)))

        if path := self.files.get("concept_relationship"):
            for batch in read_typed_batches(
                path, _get_columns("concept_relationship", RELATIONSHIP_FIELDS), select_rows
            ):
                yield batch.arrays

    @cached_property
    def _concept_index(self) -> ConceptIndex:
        return self.open_concept_index()

    def _read_concepts(self) -> IndexContent:
        builder = ConceptIndexBuilder()
        for arrays in self.read_columns("concept", *CONCEPT_FIELDS):
            builder.add_batch(arrays)
        return builder.build_index()

    def _read_descendants(self, ancestor_ids: pl.Series) -> IndexContent:
        frames = [pl.DataFrame(dict.fromkeys(ANCESTOR_SCHEMA, ancestor_ids))]
        for frame in self._read_frames("concept_ancestor", "ancestor_concept_id", "descendant_concept_id"):
            frame.columns = ANCESTOR_SCHEMA.names()
            frames.append(frame.filter(pl.col("ancestor").is_in(ancestor_ids.implode())))
        pairs = pl.concat(frames).unique().sort("descendant", "ancestor")
        return IndexContent(pa.record_batch({column.name: column.to_numpy() for column in pairs}), {})

    def _read_frames(self, table_name: str, *field_names: str) -> Iterator[pl.DataFrame]:
        return map(pl.DataFrame, self.read_columns(table_name, *field_names))


def build_reference_tables(files: dict[str, Path], cdm_version: str, ledger: Ledger) -> list[OutputTable]:
    """Return an output table for each table of `cdm_version` in the directory of `files`. Its rows are read lazily.

    A vocabulary that is already in a database has none, because its export lacks most rows and columns.
    """
    if not files or is_database_export(directory := files["concept"].parent):
        return []
    tables, files = [], find_vocabulary_files(directory)
    for name in files:
        if name in VOCABULARY_TABLES and name in cdm.get_tables(cdm_version):
            columns = list(cdm.get_tables(cdm_version)[name].fields.values())
            read_batches = partial(_read_vocabulary_table, files, name, columns)
            chunk = Chunk(_compute_file_digest(files, name, ledger), 0, read_batches)
            tables.append(OutputTable(name, columns, [chunk]))
    return tables


def read_typed_batches(
    path: Path, columns: Sequence[ColumnSpec], select_rows: Callable[[SourceBatch], SourceBatch] | None = None
) -> Iterator[OutputBatch]:
    """Yield `columns` of the vocabulary file at `path`, converted to their types after any `select_rows`.

    Raises:
        InputError: A row has the wrong number of fields, or a value is invalid for its column.
    """
    names = [column.name for column in columns]
    with closing(read_table(path, names, VOCABULARY_READ_OPTIONS)) as batches:
        for batch in map(select_rows, batches) if select_rows else batches:
            batch.raise_if_ragged(path, "Download it again.")
            if row_count := len(batch.row_numbers):
                yield OutputBatch(row_count, {column.name: _convert_column(path, batch, column) for column in columns})


def _get_columns(table_name: str, field_names: Sequence[str]) -> list[ColumnSpec]:
    return [cdm.get_tables("5.4")[table_name].fields[name] for name in field_names]


def _read_vocabulary_table(
    files: dict[str, Path], table_name: str, columns: Sequence[ColumnSpec]
) -> Iterator[OutputBatch]:
    """Read one table from its files. For `concept`, `columns` must include `concept_id`."""
    if table_name == "concept" and CPT4_FILE in files:
        return _read_concepts_with_cpt4(files, columns)
    return read_typed_batches(files[table_name], columns)


def _compute_file_digest(files: dict[str, Path], table_name: str, ledger: Ledger) -> str:
    """Return a digest of the files that `_read_vocabulary_table` reads for `table_name`."""
    digest = ledger.get_file_digest(files[table_name])
    if table_name == "concept" and CPT4_FILE in files:
        return compute_digest(digest, ledger.get_file_digest(files[CPT4_FILE]))
    return digest


def _read_concepts_with_cpt4(files: dict[str, Path], columns: Sequence[ColumnSpec]) -> Iterator[OutputBatch]:
    """Yield only the first row of each CPT4 concept, so that a named row in CONCEPT.csv takes precedence."""
    cpt4_batches = list(read_typed_batches(files[CPT4_FILE], columns))
    cpt4_ids = pa.chunked_array([batch.arrays["concept_id"] for batch in cpt4_batches], pa.int32())
    is_seen = np.zeros(len(cpt4_ids), bool)
    for batch in chain(read_typed_batches(files["concept"], columns), cpt4_batches):
        matches = pc.index_in(batch.arrays["concept_id"], cpt4_ids)
        is_selected = matches.is_null().to_numpy(False)
        cpt4_indices, first_matches = np.unique(matches.drop_null(), return_index=True)
        is_selected[np.flatnonzero(~is_selected)[first_matches]] = ~is_seen[cpt4_indices]
        is_seen[cpt4_indices] = True
        if is_selected.all():
            yield batch
        elif is_selected.any():
            yield OutputBatch.from_arrow(pa.table(batch.arrays).filter(is_selected))


def _convert_column(path: Path, batch: SourceBatch, column: ColumnSpec) -> pa.Array:
    """Return the validated values of `column` in its type. Floats stay as text."""
    if column.data_type == "text":
        return _convert_text(path, batch, column)
    text = NULL_MARKERS.replace_with_null(trim_whitespace(batch.columns[column.name]))
    if column.data_type == "date":
        encoded = text.dictionary_encode()
        parser = DateParser(f"{path}, column '{column.name}'")
        dates = parser.parse_dates(encoded.dictionary, np.zeros(len(encoded.dictionary), np.uint32))
        if "ambiguous" in parser.evidence.first_rows and not parser.evidence.get_order():
            raise InputError(f"{parser.location}: its dates could be day first or month first. {DOWNLOAD_HINT}")
        values = dates.timestamps.to_arrow().take(encoded.indices)
    else:
        dtype = pl.Int32 if column.data_type == "integer" else pl.Float64
        values = pl.Series(text).cast(dtype, strict=False).to_arrow()
        if column.data_type == "integer" and values.null_count > text.null_count:
            # pandas writes the integers of a column that has nulls as floats.
            values = pl.Series(text).str.strip_suffix(".0").cast(dtype, strict=False).to_arrow()
    if values.null_count > (0 if column.is_required else text.null_count):
        is_invalid: Mask = values.is_null().to_numpy(False) & (text.is_valid().to_numpy(False) | column.is_required)
        row = batch.row_numbers[is_invalid][0]
        raise InputError(f"{path}, row {row}, column '{column.name}': not a valid {column.data_type}. {DOWNLOAD_HINT}")
    return text if column.data_type == "float" else values


def _convert_text(path: Path, batch: SourceBatch, column: ColumnSpec) -> pa.Array:
    """Truncate names to `column.max_length`. Raise `InputError` for an id, code or flag, whose meaning would change."""
    values = batch.columns[column.name]
    is_flag = column.name in FLAG_FIELDS
    if is_flag or column.name.endswith("_id"):
        values = trim_whitespace(values)
    if is_flag:
        values = NULL_MARKERS.replace_with_null(values)
    elif not column.is_required:
        # Athena leaves some required names empty. Those stay as empty strings, so that they still load.
        values = ONLY_EMPTY.replace_with_null(values)
    if not column.max_length or (pc.max(pc.binary_length(values)).as_py() or 0) <= column.max_length:
        return values
    index = pc.index(pc.greater(pc.utf8_length(values), column.max_length), True).as_py()
    if index >= 0 and (is_flag or column.name.endswith(("_id", "_code"))):
        raise InputError(
            f"{path}, row {batch.row_numbers[index]}, column '{column.name}': "
            f"the value is longer than the CDM's maximum length of {column.max_length}. Correct that row."
        )
    return pc.utf8_slice_codeunits(values, 0, column.max_length)
