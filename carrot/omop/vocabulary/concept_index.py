"""The index from a concept id to its domain, its class, and whether it is valid and standard."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from carrot.arrays import Indices, Mask
from carrot.omop.vocabulary.index_files import IndexContent, IndexFile

CONCEPT_FIELDS = ("concept_id", "domain_id", "concept_class_id", "standard_concept", "invalid_reason")
# `domain` and `class` index the lists of the same names in the metadata.
CONCEPT_SCHEMA = pa.schema({"id": pa.int32(), "domain": pa.uint16(), "class": pa.uint16(), "standard": pa.uint8()})


class Concept(NamedTuple):
    """What a lookup needs to know about a target concept."""

    domain_id: str
    is_standard: bool


class NameEncoder:
    """Numbers the distinct strings of a column across its batches."""

    def __init__(self) -> None:
        self._index_by_name: dict[str, int] = {}

    @property
    def names(self) -> list[str]:
        return list(self._index_by_name)

    def encode_names(self, values: pa.Array) -> Indices:
        """Return the index in `names` of each of `values`, adding the new ones."""
        encoded, known = values.dictionary_encode(), self._index_by_name
        indices = [known.setdefault(name, len(known)) for name in encoded.dictionary.to_pylist()]
        name_indices: Indices = np.array(indices, np.uint16).take(encoded.indices.to_numpy())
        return name_indices


class ConceptIndexBuilder:
    """Collects batches of `CONCEPT_FIELDS`."""

    def __init__(self) -> None:
        self.domains, self._classes = NameEncoder(), NameEncoder()
        self._batches: list[pa.RecordBatch] = []

    def add_batch(self, arrays: Mapping[str, pa.Array]) -> pa.RecordBatch:
        """Add the concepts in `arrays`, and return them with `CONCEPT_SCHEMA`."""
        is_standard = pc.and_(
            pc.equal(arrays["standard_concept"], "S").fill_null(False), arrays["invalid_reason"].is_null()
        )
        columns = [
            arrays["concept_id"],
            self.domains.encode_names(arrays["domain_id"]),
            self._classes.encode_names(arrays["concept_class_id"]),
            is_standard.cast(pa.uint8()),
        ]
        self._batches.append(pa.record_batch(columns, schema=CONCEPT_SCHEMA))
        return self._batches[-1]

    def build_index(self) -> IndexContent:
        """Return the index of all added concepts."""
        rows = concat_and_sort(self._batches, CONCEPT_SCHEMA, "id")
        return IndexContent(rows, {"domain": self.domains.names, "class": self._classes.names})


class ConceptIndex:
    """Looks up concept ids in an index that `ConceptIndexBuilder` built."""

    def __init__(self, file: IndexFile) -> None:
        self.file = file

    @property
    def domain_ids(self) -> list[str]:
        domain_ids: list[str] = self.file.content.metadata["domain"]
        return domain_ids

    def find_rows(self, ids: Indices) -> tuple[Indices, Mask]:
        """Return a row index for each of `ids`, and whether that row has the id."""
        sorted_ids = self.file.get_column("id")
        # With another type, NumPy would convert all of `sorted_ids`.
        indices = sorted_ids.searchsorted(ids.astype(np.int32))
        is_present = indices < len(sorted_ids)
        is_present[is_present] = sorted_ids.take(indices[is_present]) == ids[is_present]
        return indices, is_present

    def lookup_concepts(self, ids: Indices) -> pl.DataFrame:
        """Return the `domain`, `class` and `standard` of each of `ids`. They are null for an unknown id."""
        indices, is_present = self.find_rows(ids)
        rows = self.file.take_rows(pa.array(indices, mask=~is_present), CONCEPT_SCHEMA.names[1:])
        metadata = self.file.content.metadata
        names = {name: pa.array(metadata[name], pa.string()).take(rows[name]) for name in ("domain", "class")}
        return pl.DataFrame(names | {"standard": rows["standard"].cast(pa.bool_())})

    def get_concepts(self, ids: Iterable[int]) -> dict[int, Concept]:
        """Return each of `ids` that is in the vocabulary."""
        indices, is_present = self.find_rows(np.fromiter(ids, np.int64))
        columns = self.file.take_rows(indices[is_present], ("id", "domain", "standard")).to_pydict().values()
        return {
            concept_id: Concept(self.domain_ids[domain], bool(is_standard))
            for concept_id, domain, is_standard in zip(*columns, strict=True)
        }

    def list_standard_ids(self, concept_class_id: str) -> Indices:
        """Return the ids of all valid standard concepts of one class. This scans the index."""
        class_ids = self.file.content.metadata["class"]
        is_selected = self.file.get_column("class") == (
            class_ids.index(concept_class_id) if concept_class_id in class_ids else len(class_ids)
        )
        return self.file.get_column("id").compress(is_selected & (self.file.get_column("standard") == 1))


def concat_and_sort(batches: list[pa.RecordBatch], schema: pa.Schema, key_column: str) -> pa.RecordBatch:
    """Return the rows of `batches`, stably sorted by `key_column`. `batches` is cleared, to release their memory."""
    rows = pa.concat_batches(batches or [pa.RecordBatch.from_pylist([], schema)])
    batches.clear()
    return rows.take(np.argsort(rows[key_column].to_numpy(), kind="stable"))
