"""Detects a dump whose person ids or record keys already identify other persons or records.

A person id that gets another year of birth, or a record key whose start date moves far, has probably been reused. A few
such changes are corrections, so a dump fails only if their percentage exceeds its limit under `expect`.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import polars as pl

from carrot.arrays import MILLISECONDS_PER_DAY
from carrot.config.omop import Expectations, exceeds_percentage
from carrot.extract.parsers.placeholder_dates import BIRTH_PLACEHOLDER
from carrot.omop import cdm
from carrot.omop.dumps.identity import DumpMatch
from carrot.omop.dumps.snapshots import MappingResults
from carrot.omop.ids.person_registry import PersonRegistry
from carrot.omop.state.catalog import MappingResult, OutputCatalog
from carrot.omop.state.parts import KEY_COLUMN, PartReader
from carrot.omop.state.store import ContentStore

# A dump that describes fewer existing persons than this passes the check of birth years.
MIN_COMPARED_PERSONS = 10
MAX_START_SHIFT_DAYS = 90
BIRTH_YEAR_FIELD = cdm.BIRTH_FIELDS[0]

# For each dump, the results of its newly mapped files by source key.
type _ResultsByDump = dict[DumpMatch, dict[str, MappingResult]]


def add_collision_reasons(
    store: ContentStore,
    catalog: OutputCatalog,
    matches: list[DumpMatch],
    results: MappingResults,
    reasons: dict[DumpMatch, list[str]],
) -> None:
    """Append quarantine reasons to the values of `reasons`, whose keys are the dumps to check.

    Each of `matches` is compared with the published data, and with the earlier `matches` that pass.
    """
    if len(matches) == 1 and not catalog.birth_days_file:
        return
    results_by_dump: _ResultsByDump = {match: {} for match in matches}
    for (match, key), result in results.items():
        if result and match in results_by_dump:
            results_by_dump[match][key] = result
    replaced_ids = {id(match.stored_sources.get(key)) for match in matches for key in results_by_dump[match]}

    def read_published_starts(ids: pl.Series) -> pl.DataFrame | None:
        starts = _concatenate_frames(
            frame
            for _, source in catalog.iter_sources()
            # A superseded snapshot has no resolved parts.
            if id(source) not in replaced_ids and any(state.key_indices_file for state in source.part_states.values())
            for frame in _read_key_starts(store, source.table_key, source.mapping_result)
        )
        return None if starts is None else _select_ids(starts, ids).unique("id", keep="last")

    read_years, read_starts = partial(_read_birth_years, store), partial(_read_key_starts, store)
    for check in (
        _CollisionCheck(
            read_years, partial(_read_published_birth_years, store, catalog), 0, _find_excess_birth_changes
        ),
        _CollisionCheck(read_starts, read_published_starts, MAX_START_SHIFT_DAYS, _find_excess_moved_keys),
    ):
        check.add_reasons(results_by_dump, reasons)


@dataclass(frozen=True)
class _CollisionCheck:
    """Compares the `value` that each `id` has in a dump with the value that it had before: its baseline.

    All frames have those two columns. An `id` is a 64-bit hash of the identifying columns, which joins faster than
    their text.
    """

    # Takes a table key and the result of one file.
    read_values: Callable[[str, MappingResult], Iterator[pl.DataFrame]]
    # Returns one row for each published id. It may omit the ids that are not in its argument.
    read_published_values: Callable[[pl.Series], pl.DataFrame | None]
    max_difference: int
    # Takes the numbers of changed and of compared ids, and returns a quarantine reason if they exceed the limit.
    find_limit_violation: Callable[[int, int, Expectations], str | None]

    def add_reasons(self, results_by_dump: _ResultsByDump, reasons: dict[DumpMatch, list[str]]) -> None:
        """Check the dumps in order, and append to `reasons`. A dump that passes joins the baseline of later dumps."""
        values_by_dump = {
            match: values
            for match, results in results_by_dump.items()
            if (values := self._collect_values(match, results)) is not None
        }
        if reasons.keys().isdisjoint(values_by_dump):
            return
        ids = pl.concat(values["id"] for values in values_by_dump.values())
        baseline = self.read_published_values(ids)
        if len(values_by_dump) > 1:
            # Only published ids, and those that occur more than once, can collide.
            shared_ids = ids.filter(ids.is_duplicated())
            shared_ids = shared_ids if baseline is None else pl.concat([shared_ids, baseline["id"]])
            values_by_dump = _select_ids_by_dump(values_by_dump, shared_ids)
        last_match = next(reversed(values_by_dump), None)
        for match, values in values_by_dump.items():
            if (
                baseline is not None
                and match in reasons
                and (reason := self._find_quarantine_reason(match, values, baseline))
            ):
                reasons[match].append(reason)
            if match is not last_match and not reasons.get(match):
                baseline = values if baseline is None else pl.concat([baseline, values])
                baseline = baseline.unique("id", keep="last")

    def _find_quarantine_reason(self, match: DumpMatch, values: pl.DataFrame, baseline: pl.DataFrame) -> str | None:
        """Return a quarantine reason if the last value of too many ids differs from `baseline`."""
        pairs = values.join(baseline, "id", suffix=" before", maintain_order="left")
        is_changed = (pl.col("value") - pl.col("value before")).abs() > self.max_difference
        # With no change, the check passes at any count, so the cost of deduplicating is avoided.
        if pairs.select(is_changed.any()).item():
            pairs = pairs.unique("id", keep="last")
        changes = pairs.filter(is_changed)
        stored_results = {key: source.mapping_result for key, source in match.stored_sources.items()}
        # The values that an edited file already had were checked in an earlier run.
        if len(changes) and (stored_values := self._collect_values(match, stored_results)) is not None:
            changes = changes.join(stored_values, stored_values.columns, "anti")
        return self.find_limit_violation(len(changes), len(pairs), match.discovered.input.options.expect)

    def _collect_values(self, match: DumpMatch, results: dict[str, MappingResult]) -> pl.DataFrame | None:
        table_keys = match.discovered.table_keys
        return _concatenate_frames(
            frame for key in results for frame in self.read_values(table_keys[key], results[key])
        )


def _concatenate_frames(frames: Iterable[pl.DataFrame]) -> pl.DataFrame | None:
    """Concatenate `frames`, or return None if they have no rows."""
    non_empty = list(filter(len, frames))
    return pl.concat(non_empty) if non_empty else None


def _select_ids(frame: pl.DataFrame, ids: pl.Series) -> pl.DataFrame:
    return frame.filter(pl.col("id").is_in(ids.implode()))


def _select_ids_by_dump(frames: dict[DumpMatch, pl.DataFrame], ids: pl.Series) -> dict[DumpMatch, pl.DataFrame]:
    """Apply `_select_ids` to all `frames` in one pass, and drop those that become empty."""
    combined = pl.concat(frame.with_columns(dump=index) for index, frame in enumerate(frames.values()))
    partitions = _select_ids(combined, ids).partition_by("dump", as_dict=True, include_key=False)
    return {match: partitions[index,] for index, match in enumerate(frames) if (index,) in partitions}


def _find_excess_birth_changes(changed_count: int, compared_count: int, expectations: Expectations) -> str | None:
    limit = expectations.max_birth_changes
    if compared_count < MIN_COMPARED_PERSONS or not exceeds_percentage(changed_count, compared_count, limit):
        return None
    return (
        f"Of the {compared_count:,} known people that it describes, {changed_count:,} "
        f"({changed_count / compared_count:.0%}) get another year of birth, and `expect.max_birth_changes` is {limit}. "
        "If two sites use the same person ids, give each its own item with a `person_id_prefix`."
    )


def _find_excess_moved_keys(moved_count: int, compared_count: int, expectations: Expectations) -> str | None:
    limit = expectations.max_moved_keys
    if not exceeds_percentage(moved_count, compared_count, limit):
        return None
    return (
        f"Of the {compared_count:,} record keys that it repeats, {moved_count:,} ({moved_count / compared_count:.0%}) "
        f"move their start by more than {MAX_START_SHIFT_DAYS} days, and `expect.max_moved_keys` is {limit}. "
        "If the numbers were reused, add a column such as the date to `record_key`."
    )


def _read_birth_years(store: ContentStore, table_key: str, result: MappingResult) -> Iterator[pl.DataFrame]:
    """Yield the hashed source id and the year of birth of each `person` record that has a real year."""
    for part in result.parts:
        if part.table != "person":
            continue
        for records in PartReader(store, part).read_batches(["person"]):
            if (has_year := records.has_value(BIRTH_YEAR_FIELD)).any():
                ids = pl.Series(records.batch["person"]).hash().to_numpy()
                years = records.to_frame([BIRTH_YEAR_FIELD], has_year)[BIRTH_YEAR_FIELD].cast(pl.Int32)
                frame = pl.DataFrame({"id": records.expand_to_records(ids)[has_year], "value": years})
                yield frame.filter(pl.col("value") != BIRTH_PLACEHOLDER.year)


def _read_published_birth_years(store: ContentStore, catalog: OutputCatalog, ids: pl.Series) -> pl.DataFrame | None:
    if not catalog.birth_days_file:
        return None
    registry = PersonRegistry(store, catalog.registry_file)
    birth_days = store.load_array(catalog.birth_days_file, np.int32)
    years = pl.Series(birth_days).cast(pl.Date).dt.year()
    has_year = pl.Series(registry.is_valid_person[: len(years)]) & (years != BIRTH_PLACEHOLDER.year)
    frame = pl.DataFrame({"id": registry.source_ids.head(len(years)).hash(), "value": years}).filter(has_year)
    return _select_ids(frame, ids) if len(ids) < len(frame) // 2 else frame


def _read_key_starts(store: ContentStore, table_key: str, result: MappingResult) -> Iterator[pl.DataFrame]:
    """Yield the hashed record key and the start day of each row that has a key.

    The hash covers `table_key`, because `resolve.record_keys` rejects conflicts between different source tables.
    """
    for part in result.parts:
        if not part.key_column or part.table not in cdm.EVENT_TABLES:
            continue
        reader = PartReader(store, part)
        start_column = reader.date_columns[cdm.get_tables("5.4")[part.table].start_date_field]
        start_day = pl.col(start_column).to_physical() // MILLISECONDS_PER_DAY
        key_hash = pl.struct("person", KEY_COLUMN, table=pl.lit(f"{table_key} {part.table}")).hash()
        for batch in reader.read_columns(["person", KEY_COLUMN, start_column]):
            yield pl.DataFrame(batch).drop_nulls(KEY_COLUMN).select(id=key_hash, value=start_day)
