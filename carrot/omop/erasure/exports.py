"""Removes erased persons from the CSV files that are exported from a database input.

An erased row stays as a placeholder, so that row numbers and row counts do not change. A row is erased if it has an
erased person's id. In a table with no person column, it is erased if queries join it to erased rows and to no others.
"""

import csv
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from pydantic import Field

from carrot.arrays import Mask, trim_whitespace
from carrot.engine.cancellation import raise_if_cancelled
from carrot.engine.ledger import Ledger
from carrot.engine.stored_models import VersionedModel, stored_as
from carrot.errors import CarrotError
from carrot.files import MAX_ROW_BYTES, commit_file, compute_file_digest, write_atomically
from carrot.omop.erasure.export_links import ExportLinks, PersonColumn, TableLink
from carrot.omop.mapping.plan import SourcePlan
from carrot.omop.state.catalog import OutputCatalog, compute_query_digest
from carrot.omop.state.erasure_list import ErasureList
from carrot.omop.state.erasure_matcher import ERASED_ROW_ID, ErasedIdMatcher

REWRITES_FILE = ".rewrites"
KEY_SEPARATOR = "\x1f"


class ExportRewrites(VersionedModel):
    """Maps each earlier digest of an exported file to its digest after all later erasures."""

    digests: Annotated[dict[str, str], stored_as("digests")] = Field(default_factory=dict)

    @staticmethod
    def from_directory(directory: Path) -> ExportRewrites:
        """Load the rewrites of the exports in `directory`, which may have none."""
        path = directory / REWRITES_FILE
        return ExportRewrites.deserialize(path.read_bytes(), str(path)) if path.exists() else ExportRewrites()


def erase_from_exports(paths: dict[str, Path], plans: list[SourcePlan], erasures: ErasureList) -> None:
    """Rewrite each of `paths` that has an erased person.

    Args:
        paths: By the name of each exported file, its path or that of its staged version.
        plans: They determine which rows belong to a person. An export in which that is unknown is deleted.

    Raises:
        CarrotError: It is unknown in a staged file.
    """
    matcher, headers = ErasedIdMatcher(erasures), {file: _read_header(path) for file, path in paths.items()}
    links = ExportLinks(headers, plans)
    for file, message in links.untraceable_files.items():
        if paths[file].name != file:
            raise CarrotError(message)
        paths[file].unlink()
    masks = {file: _match_persons(paths[file], columns, matcher) for file, columns in links.person_columns.items()}
    for file, table_links in links.table_links.items():
        masks[file] = _match_linked_rows(paths[file], table_links, paths, masks)
    # A table is rewritten before those that identify its rows, so a killed run can find them again.
    for file, is_erased in reversed(masks.items()):
        if not is_erased.any():
            continue
        path, names = paths[file], headers[file]
        # A query may read any of the columns, and must recognize a placeholder by it.
        marked_names = names if file in links.query_files else [name for name, _ in links.person_columns[file]]
        copy_path = path.with_name(".erased.draft")
        _write_erased_copy(path, copy_path, names, marked_names, is_erased)
        # A staged file has not been mapped, so no catalog has its digest.
        if path.name == file:
            _record_rewrite(path, copy_path)
        commit_file(copy_path, path)


def _read_header(path: Path) -> list[str]:
    with path.open(newline="", encoding="utf-8", errors="replace") as text:
        return next(csv.reader(text))


def _match_persons(path: Path, id_columns: Collection[PersonColumn], matcher: ErasedIdMatcher) -> Mask:
    """Return whether each row of `path` has an erased person's id."""
    masks = [np.zeros(0, bool)]
    for batch in _read_batches(path, sorted({name for name, _ in id_columns})):
        masks.append(np.zeros(len(batch), bool))
        for name, prefix in id_columns:
            masks[-1] |= matcher.match_ids(pc.binary_replace_slice(trim_whitespace(batch[name]), 0, 0, prefix))
    return np.concatenate(masks)


def _match_linked_rows(path: Path, links: list[TableLink], paths: dict[str, Path], masks: dict[str, Mask]) -> Mask:
    """Return whether each row of `path` joins an erased row, and no retained row. `masks` has those of its parents."""
    is_erased: Mask = np.logical_or.reduce(
        [
            _match_keys(path, columns, _collect_keys(paths[parent], parent_columns, masks[parent]))
            for parent, parent_columns, columns in links
        ]
    )
    for parent, parent_columns, columns in links if is_erased.any() else ():
        is_shared = _match_keys(paths[parent], parent_columns, _collect_keys(path, columns, is_erased)) & ~masks[parent]
        is_erased &= ~_match_keys(path, columns, _collect_keys(paths[parent], parent_columns, is_shared))
    return is_erased


def _read_keys(path: Path, columns: Sequence[str]) -> Iterator[pa.Array]:
    """Yield the values of `columns` as one text for each row, which is null if any of them is empty."""
    for batch in _read_batches(path, sorted(set(columns))):
        values = [trim_whitespace(batch[name]) for name in columns]
        yield pc.binary_join_element_wise(
            *(pc.if_else(pc.equal(text, ""), None, text) for text in values), KEY_SEPARATOR
        )


def _collect_keys(path: Path, columns: Sequence[str], is_selected: Mask) -> pa.Array:
    keys, offset = [], 0
    for batch_keys in _read_keys(path, columns):
        keys.append(batch_keys.filter(is_selected[offset : offset + len(batch_keys)]))
        offset += len(batch_keys)
    return pa.chunked_array(keys, pa.string()).drop_null().unique()


def _match_keys(path: Path, columns: Sequence[str], keys: pa.Array) -> Mask:
    masks = (np.asarray(pc.is_in(batch_keys, keys)) for batch_keys in _read_keys(path, columns))
    return np.concatenate([np.zeros(0, bool), *masks])


def _write_erased_copy(path: Path, copy_path: Path, names: list[str], marked_names: list[str], mask: Mask) -> None:
    """Write `path` to `copy_path`. The rows in `mask` get `ERASED_ROW_ID` in `marked_names`, and no other value."""
    offset = 0
    with pyarrow.csv.CSVWriter(copy_path, pa.schema(dict.fromkeys(names, pa.string()))) as writer:
        for batch in _read_batches(path, names):
            is_erased, offset = mask[offset : offset + len(batch)], offset + len(batch)
            columns = {
                name: pc.if_else(is_erased, ERASED_ROW_ID if name in marked_names else "", batch[name])
                for name in names
            }
            writer.write_batch(pa.record_batch(columns))


def _record_rewrite(path: Path, copy_path: Path) -> None:
    """Record that `copy_path`, which is about to replace `path`, differs only by an erasure."""
    old_digest, new_digest = compute_file_digest(path), compute_file_digest(copy_path)
    earlier_digests = ExportRewrites.from_directory(path.parent).digests
    digests = {before: new_digest if after == old_digest else after for before, after in earlier_digests.items()}
    rewrites = ExportRewrites(digests=digests | {old_digest: new_digest})
    write_atomically(path.parent / REWRITES_FILE, rewrites.serialize())


def apply_export_rewrites(catalog: OutputCatalog, ledger: Ledger) -> None:
    """Give the sources of rewritten exports their new digests, so that none is mapped again."""
    for dump in catalog.dumps:
        directory = ledger.project_directory / dump.path
        if not directory.is_relative_to(ledger.directory.resolve()):
            continue
        get_digest = partial(_get_rewritten_digest, directory, ExportRewrites.from_directory(directory), ledger)
        for source in dump.sources.values():
            inputs = [replace(item, digest=get_digest(item.file, item.digest)) for item in source.query_inputs]
            source.query_inputs = inputs
            source.digest = compute_query_digest(inputs) if inputs else get_digest(source.file, source.digest)


def _get_rewritten_digest(directory: Path, rewrites: ExportRewrites, ledger: Ledger, file: str, digest: str) -> str:
    """Return the digest of the export `file` if only erasures have changed it since `digest`, and else `digest`."""
    path, new_digest = directory / file, rewrites.digests.get(digest)
    return new_digest if new_digest and path.exists() and ledger.get_file_digest(path) == new_digest else digest


def _read_batches(path: Path, names: list[str]) -> Iterator[pa.RecordBatch]:
    with pyarrow.csv.open_csv(
        path,
        pyarrow.csv.ReadOptions(block_size=MAX_ROW_BYTES, use_threads=False),
        pyarrow.csv.ParseOptions(newlines_in_values=True),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), include_columns=names),
    ) as reader:
        for batch in reader:
            raise_if_cancelled()
            yield batch
