"""The column names and file suffixes in an output's store.

Every value here is a stored format: existing stores are read by it, and digests cover it.
"""

from enum import StrEnum

# In the merged person and death tables, their conflicts, record keys and intervals.
PERSON_INDEX_COLUMN = "slot"
# In the person registry.
PERSON_STATUS_COLUMN = "standing"
# In a table of record keys.
KEY_STATUS_COLUMN = "standing"

# In the merged person table: ranks the persons by their first person record, from 1.
FIRST_SEEN_RANK_COLUMN = "arrival"
# Changes whenever the records that describe a person do.
PROVENANCE_HASH_COLUMN = "history"
# Marks values that came without their concept. They only fill fields that would otherwise be empty.
FALLBACK_COLUMN_PREFIX = "loose "

# The part index and row number of a record. The merged person table adds a space and a field name.
ROW_LOCATOR_COLUMN = "origin"
# In a table of conflicts.
EARLIER_ROW_LOCATOR_COLUMN = "earlier_origin"
IS_LATER_SELECTED_COLUMN = "is_later_kept"

# In a part's rules table: whether the rule is the fallback for a person's unmapped values.
IS_FALLBACK_RULE_COLUMN = "catches_unmapped"


class FileSuffix(StrEnum):
    """The suffix that follows the content digest in a file's name."""

    PART = "part"
    RULES = "rules"
    ROW_LOG = "rows"
    UNMAPPED_VALUES = "unmapped"
    ERASED_ROWS = "erased"
    CODES = "codes"
    PERSON_REGISTRY = "registry"
    BIRTH_DAYS = "births"
    OPT_OUT_HASHES = "optouts"
    PERSON_DAY_KEYS = "footprints"
    RECORD_FLAGS = "repeats"
    EXCLUSION_CODES = "verdicts"
    RECORD_KEYS = "keys"
    KEY_INDICES = "entries"
    LINKED_IDS = "links"
    RECORD_IDS = "ids"
    CONFLICTS = "conflicts"
    INTERVALS = "intervals"
    INTERVAL_PASS = "pass"
    COVERED_PEOPLE = "covered"


# The catalog's key of each incremental aggregate, which is also the suffix of its file.
BASE_PERSON_AGGREGATE = "person"
DELTA_PERSON_AGGREGATE = "recent-person"
DEATH_AGGREGATE = "death"
OBSERVATION_BOUNDS_AGGREGATE = "spans"
UNMAPPED_VALUES_AGGREGATE = "unmapped"
# Formatted with the table of the visits.
VISIT_TIMES_AGGREGATE = "{}-times"
