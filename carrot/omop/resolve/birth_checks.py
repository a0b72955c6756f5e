"""Finds the rows that are dated before their person's birth.

A death may not precede the day of birth. Any other event may precede the year of birth by one year, which admits
prenatal care and a year of birth that was derived from an age.
"""

from functools import cache, partial

import numpy as np

from carrot.arrays import Indices, make_empty_indices
from carrot.engine.concurrency import map_in_threads
from carrot.omop.cdm import EVENT_TABLES, PERIOD_TABLE
from carrot.omop.resolve.person_merge import PersonTable
from carrot.omop.resolve.resolved_part import ResolvedPart, extract_person_indices
from carrot.omop.state.catalog import CachedArtifact, OutputCatalog
from carrot.omop.state.store import ContentStore
from carrot.omop.state.stored_names import FileSuffix

# Stored format: the exclusion code of such a row. `record_keys` defines the other codes.
BEFORE_BIRTH = 255
# Output format: these reasons are stored in the catalog, and written to the reports.
DEATH_BEFORE_BIRTH_REASON = "death before birth"
EVENT_BEFORE_BIRTH_REASON = "more than a year before the year of birth"
MAX_YEAR = 9999
CHECKED_TABLES = frozenset((*EVENT_TABLES, "death", PERIOD_TABLE))


def update_birth_codes(
    store: ContentStore, catalog: OutputCatalog, persons: PersonTable, person_count: int, parts: list[ResolvedPart]
) -> None:
    """Update the birth codes of the indexed `parts` that are new, or that have a person whose birth has changed."""
    birth_days = _compute_birth_days(persons, person_count)
    min_event_days = _compute_min_event_days(persons, person_count)
    file = catalog.birth_days_file
    checked_days = store.load_array(file, np.int32) if file else make_empty_indices()
    has_new_birth = np.zeros(person_count, bool)
    has_new_birth[: len(checked_days)] = birth_days[: len(checked_days)] != checked_days
    has_changes = has_new_birth.any()
    unchecked_parts = [
        part
        for part in parts
        if part.table in CHECKED_TABLES and part.state.person_day_keys_file
        if not part.state.is_birth_checked or (has_changes and part.has_any_person(has_new_birth))
    ]
    map_in_threads(partial(_update_part_codes, birth_days, min_event_days), unchecked_parts)
    if has_changes or len(checked_days) != person_count:
        catalog.birth_days_file = store.save_array(birth_days, FileSuffix.BIRTH_DAYS)


def get_before_birth_reason(table_name: str) -> str:
    """Return the reject reason of a `BEFORE_BIRTH` row in the table `table_name`."""
    return DEATH_BEFORE_BIRTH_REASON if table_name == "death" else EVENT_BEFORE_BIRTH_REASON


def _compute_birth_days(persons: PersonTable, person_count: int) -> Indices:
    """Return the day of birth by person index.

    A missing month or day counts as the first. A missing year counts as the year 0, and so sets no limit.
    """
    years, months, days = (persons.get_integers(f"{unit}_of_birth", person_count) for unit in ("year", "month", "day"))
    birth_days: Indices = _get_month_starts().take(years * 12 + months.clip(1, 12) - 1, mode="clip")
    birth_days += days.clip(1, 31) - 1
    return birth_days


def _compute_min_event_days(persons: PersonTable, person_count: int) -> Indices:
    """Return by person index the earliest valid day of an event: 1 January of the year before the year of birth."""
    years = persons.get_integers("year_of_birth", person_count)
    return _get_month_starts().take((years - 1) * 12, mode="clip")


def _update_part_codes(birth_days: Indices, min_event_days: Indices, part: ResolvedPart) -> None:
    min_days = birth_days if part.table == "death" else min_event_days
    is_early = np.concatenate(
        [keys.astype(np.int32) < min_days.take(extract_person_indices(keys)) for keys in part.iter_person_day_keys()]
    )
    file = ""
    if is_early.any():
        file = part.store.save_array(is_early.astype(np.uint8) * np.uint8(BEFORE_BIRTH), FileSuffix.EXCLUSION_CODES)
    if file != part.state.birth_codes_file:
        # These codes depend on no key. For a part with key columns, `resolve_record_keys` therefore sees
        # another input digest than it expects, and adds its codes.
        part.state.birth_codes_file, part.state.exclusion_codes = file, CachedArtifact(file)
    part.state.is_birth_checked = True


@cache
def _get_month_starts() -> Indices:
    """Return the first day of each month since the year 0, counted from 1970."""
    months = np.arange(-1970 * 12, (MAX_YEAR + 1 - 1970) * 12).astype("datetime64[M]")
    return months.astype("datetime64[D]").astype(np.int32)
