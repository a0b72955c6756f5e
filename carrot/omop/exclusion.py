"""Implements `exclude_persons`: withholds the persons on an opt-out list from an output, reversibly.

A damaged list must not publish anyone, so it is quarantined. The state keeps the salted hashes of the last good list,
and the private table `excluded_ids` holds a copy of them for recovery. docs/opt-outs.md lists the cases.
"""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from carrot.arrays import Indices, Mask, pad_mask
from carrot.config.omop import ExcludePersonsConfig, OutputOptions, exceeds_percentage
from carrot.engine.context import Outcome
from carrot.engine.quarantine import Quarantine, QuarantineReview
from carrot.errors import InputError
from carrot.extract.parsers.identifiers import raise_if_rounded
from carrot.extract.readers.table import read_table
from carrot.files import compute_digest, compute_file_digest
from carrot.load.table_data import Chunk, OutputBatch, OutputTable
from carrot.load.target import TargetReader
from carrot.omop.ids.person_registry import PersonRegistry
from carrot.omop.ids.source_ids import build_prefix_pattern, hash_ids, normalize_ids
from carrot.omop.state.catalog import ExclusionState
from carrot.omop.state.store import ContentStore
from carrot.omop.state.stored_names import FileSuffix
from carrot.omop.table_specs import EXCLUDED_IDS_SPEC

# A list that lacks more than this fraction of the last good list's ids is quarantined.
MAX_ID_LOSS = "20%"
# Stored format: the digest by which a user accepts a missing or unreadable list covers one of these markers.
MISSING_MARKER, UNREADABLE_MARKER = "The file does not exist.", "unreadable"


class PersonExclusion:
    """Applies the opt-out list during one build. `options.exclude_persons` must be set."""

    def __init__(
        self,
        store: ContentStore,
        stored_state: ExclusionState | None,
        options: OutputOptions,
        prefixes: Collection[str],
        reader: TargetReader,
        review: QuarantineReview,
        is_being_written: bool,
    ) -> None:
        """Read the list.

        Args:
            stored_state: The catalog's state, if it has one. The caller stores `state` in the catalog.
            prefixes: The `person_id_prefix` of each input, which may be empty.
            is_being_written: Whether the file is still changing. It then releases no one, and is not quarantined.
        """
        assert options.exclude_persons, "`exclude_persons` is not set"
        self._store, self._options, self._reader = store, options, reader
        self._prefixes, self._review = sorted(set(prefixes)), review
        self._path: Path = options.exclude_persons.file
        self.state = stored_state or _recover_exclusion_state(store, reader)
        self.salt = self.state.salt
        self._is_being_written = is_being_written
        self._ids, self._error_message = _read_exclusion_list(options.exclude_persons)
        self._normalized_ids = normalize_ids(self._ids, self._prefixes).unique().sort()
        ids_text = self._normalized_ids.str.join("\n").item()
        error_token = _compute_error_token(options.exclude_persons) if self._error_message else ""
        self._digest = compute_digest(self.salt, ids_text, error_token, self._prefixes)
        self._is_accepted = bool(review.get_and_retain_decision(str(self._path), self._digest))
        self._quarantine_reasons: list[str] = []
        self._warnings: list[str] = []

    @property
    def _is_on_hold(self) -> bool:
        """Whether no one may be released, and no new person published."""
        return bool(self._quarantine_reasons) or self._is_being_written

    @property
    def _is_trusted(self) -> bool:
        """Whether the current list alone decides who is withheld."""
        return not (self._is_on_hold or self._error_message)

    def apply_exclusion_list(self, registry: PersonRegistry, is_publishable: Mask) -> Mask:
        """Accept or quarantine the list, and return by person index who is withheld.

        `registry` must still have the statuses of the last build.
        """
        source_ids = normalize_ids(registry.source_ids, self._prefixes)
        is_listed = _is_in(source_ids, self._normalized_ids)
        self._warn_of_mismatches(registry.source_ids.filter(is_listed & is_publishable))
        is_unprefixed = self._select_unprefixed_matches(source_ids, is_publishable, is_listed)
        if not self._is_being_written:
            self._accept_or_quarantine_list(int(is_unprefixed.sum()))
        if self._is_trusted:
            return is_listed
        is_new = ~self._select_published_persons(registry)
        if not self._is_on_hold:
            # The user has accepted an unreadable list, so the last good list applies.
            is_listed[is_new] |= np.isin(hash_ids(source_ids.filter(is_new), self.salt), self._load_last_good_hashes())
            return is_listed
        was_excluded = pad_mask(registry.is_excluded, len(source_ids))
        return is_listed | is_unprefixed | was_excluded | (is_publishable & is_new)

    def match_excluded_ids(self, source_ids: pl.Series, registry: PersonRegistry) -> Mask:
        """Return which of `source_ids` are withheld. They need not be in `registry`."""
        if not self._is_trusted:
            return ~_is_in(source_ids, registry.source_ids.filter(registry.is_valid_person))
        return _is_in(normalize_ids(source_ids, self._prefixes), self._normalized_ids)

    def get_version_token(self, registry: PersonRegistry) -> str:
        """Return a digest that changes whenever the result of `match_excluded_ids` may."""
        return compute_digest(self._digest, self._is_trusted or registry.save_to_store())

    def report_problems(self, outcome: Outcome) -> None:
        """Add the warnings and any quarantine to `outcome`, and record the quarantine for `accept`."""
        outcome.warnings += self._warnings
        if self._quarantine_reasons:
            effect = "Everyone who was withheld stays withheld, and no new person is published. "
            if self._error_message:
                effect += "Fix the file. To continue with the last good list instead"
            else:
                effect += "If the list is right"
            quarantine = Quarantine(
                dump_path=str(self._path), content_digest=self._digest, reasons=self._quarantine_reasons, effect=effect
            )
            outcome.failures.append(self._review.add_quarantine(quarantine))
        elif not self._is_being_written:
            self._review.discard_decisions(str(self._path))

    def _accept_or_quarantine_list(self, unprefixed_count: int) -> None:
        """Collect the reasons for a quarantine. If there are none, a readable list becomes the last good list."""
        state, reasons = self.state, self._quarantine_reasons
        new_hashes = None
        if self._error_message:
            reasons.append(f"`exclude_persons` cannot read it. {self._error_message}")
        elif self._digest != state.digest:
            new_hashes = np.sort(hash_ids(self._normalized_ids, state.salt))
            old_hashes = self._load_last_good_hashes()
            lost_count = int(np.isin(old_hashes, new_hashes, assume_unique=True, invert=True).sum())
            if exceeds_percentage(lost_count, len(old_hashes), MAX_ID_LOSS):
                reasons.append(
                    f"It lacks {lost_count:,} of the {len(old_hashes):,} ids of the last good list "
                    f"({lost_count / len(old_hashes):.0%}), and the limit is {MAX_ID_LOSS}."
                )
        if unprefixed_count:
            reasons.append(
                f"It names {unprefixed_count:,} people only without their `person_id_prefix`. "
                "Write each id with its prefix."
            )
        if self._is_accepted or state.accepted_digest == self._digest:
            reasons.clear()
            state.accepted_digest = self._digest
        if reasons:
            return
        if self._error_message:
            self._warnings.append(f"`exclude_persons` cannot read {self._path}, so the last good list applies.")
        elif new_hashes is not None:
            state.hashes_file = self._store.save_array(new_hashes, FileSuffix.OPT_OUT_HASHES)
            state.digest = self._digest
        if state.accepted_digest != self._digest:
            state.accepted_digest = ""

    def _load_last_good_hashes(self) -> Indices:
        file = self.state.hashes_file
        return self._store.load_array(file, np.uint64) if file else np.zeros(0, np.uint64)

    def _warn_of_mismatches(self, matched_ids: pl.Series) -> None:
        """Warn if some of `matched_ids` match the list only after normalization, or if nothing matches."""
        if inexact_count := int(np.count_nonzero(~_is_in(matched_ids, self._ids))):
            self._warnings.append(
                f"{self._path}: {inexact_count:,} people are withheld whose id differs from a listed one only by case, "
                "leading zeros or a final .0."
            )
        if len(self._ids) and matched_ids.is_empty():
            self._warnings.append(
                f"{self._path}: none of its {len(self._ids):,} ids is a known person. Check that "
                "`exclude_persons.column` holds the ids that the rules read as the person id."
            )

    def _select_unprefixed_matches(self, source_ids: pl.Series, is_publishable: Mask, is_listed: Mask) -> Mask:
        """Return the persons whom an otherwise unmatched id names without their prefix. `source_ids` is normalized."""
        if not any(self._prefixes):
            return np.zeros(len(source_ids), bool)
        unmatched_ids = self._normalized_ids.filter(~_is_in(self._normalized_ids, source_ids.filter(is_publishable)))
        if not all(self._prefixes):
            # An id that the output never had may be a future person of the input that has no prefix.
            unmatched_ids = unmatched_ids.filter(_is_in(unmatched_ids, source_ids))
        unprefixed_ids = source_ids.str.replace(build_prefix_pattern(self._prefixes), "")
        return is_publishable & ~is_listed & _is_in(unprefixed_ids, unmatched_ids)

    def _select_published_persons(self, registry: PersonRegistry) -> Mask:
        """Return by person index who was published before. After a recovery, only the target has that information."""
        if registry.is_valid_person.any() or not self._reader.has_table("person"):
            return pad_mask(registry.is_valid_person, len(registry))
        published_ids = self._reader.read_rows("person").select("person_id").collect().to_series()
        person_ids = registry.get_published_ids(self._options.no_mask_person_id)
        return pad_mask(np.isin(person_ids, published_ids.cast(pl.Int32).to_numpy()), len(registry))


def find_exclusion_list_errors(config: ExcludePersonsConfig) -> list[str]:
    """Return the error of reading the list, if there is one."""
    message = _read_exclusion_list(config).error_message
    return [f"`exclude_persons` cannot read {config.file}. {message}"] if message else []


def build_excluded_ids_table(
    store: ContentStore, state: ExclusionState | None, reader: TargetReader
) -> list[OutputTable]:
    """Return the private table `excluded_ids`, or nothing if it has no rows and the target has none to clear."""
    name, chunks = EXCLUDED_IDS_SPEC.name, []
    if state and state.hashes_file and len(hashes := store.load_array(state.hashes_file, np.uint64)):
        rows = pl.DataFrame({"hash": hashes}).select(
            pl.int_range(1, pl.len() + 1, dtype=pl.Int32).alias("entry_id"),
            pl.lit(state.salt).alias("salt"),
            pl.col("hash").cast(pl.String),
        )
        key = compute_digest(state.salt, state.hashes_file)
        chunks.append(Chunk(key, len(rows), lambda: [OutputBatch.from_arrow(rows.to_arrow())]))
    elif not (reader.has_table(name) and reader.accepts_table(name) and reader.count_rows(name)):
        return []
    return [OutputTable(name, EXCLUDED_IDS_SPEC.columns, chunks, is_private=True)]


def trim_ids(ids: pl.Series) -> pl.Series:
    """Return `ids` without surrounding whitespace, and without the blank ones."""
    trimmed = ids.str.strip_chars()
    return trimmed.filter(trimmed != "")


class _ListContent(NamedTuple):
    """The trimmed ids that could be read, and the first error if the list is incomplete or invalid."""

    ids: pl.Series
    error_message: str


def _read_exclusion_list(config: ExcludePersonsConfig) -> _ListContent:
    """Read `config.file`. A bad row does not hide the ids of the other rows."""
    path, id_batches, errors = config.file, [pl.Series(dtype=pl.String)], []
    if not path.exists():
        return _ListContent(pl.Series(dtype=pl.String), "The file does not exist.")
    try:
        for batch in read_table(path, [config.column]):
            [ids] = batch.columns.values()
            id_batches.append(pl.Series(ids))
            try:
                batch.raise_if_ragged(path)
                raise_if_rounded(ids, batch.row_numbers, path, config.column)
            except InputError as error:
                errors.append(str(error))
    except InputError as error:
        errors.append(f"{error} (Reader options do not apply to this file.)")
    return _ListContent(trim_ids(pl.concat(id_batches)), errors[0] if errors else "")


def _compute_error_token(config: ExcludePersonsConfig) -> str:
    """Identify a missing or unreadable list by its content, so that an acceptance does not depend on a message."""
    if not config.file.exists():
        return MISSING_MARKER
    file_digests = []
    # If access is denied, the marker and the column alone identify the list.
    with suppress(OSError):
        # A Parquet table may be a directory.
        paths = sorted(config.file.rglob("*")) if config.file.is_dir() else [config.file]
        file_digests = [compute_file_digest(path) for path in paths if path.is_file()]
    return compute_digest(UNREADABLE_MARKER, config.column, file_digests)


def _recover_exclusion_state(store: ContentStore, reader: TargetReader) -> ExclusionState:
    """Return the state that the target's `excluded_ids` records, or a new one."""
    name = EXCLUDED_IDS_SPEC.name
    if not reader.has_table(name) or (rows := reader.read_rows(name).collect()).is_empty():
        return ExclusionState()
    hashes = rows["hash"].cast(pl.UInt64).sort().to_numpy()
    return ExclusionState(rows["salt"][0], store.save_array(hashes, FileSuffix.OPT_OUT_HASHES))


def _is_in(values: pl.Series, candidates: pl.Series) -> Mask:
    return values.is_in(candidates.implode()).fill_null(False).to_numpy(writable=True)
