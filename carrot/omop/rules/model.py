"""The rule model that v1 rules, v2 rules and the config's `sources` key are all parsed into.

A `RuleSet` is a list of `RuleGroup`s. A group maps one source table to one CDM table. For each source row, the value
of its `match_column` selects some of its `Rule`s, and each selected rule produces one record. The record's fields
come from the rule's constants and from the group's copies, lookups and references. A `CodeLookup` of the main concept
repeats that record once for each target of the row's code.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from carrot.omop.cdm import ROUTED_TABLES

type Constant = int | str

# The fields of a measurement or an observation that hold a numeric result and a coded result.
RESULT_FIELD, ANSWER_FIELD = "value_as_number", "value_as_concept_id"

AGE_OPERATION = "get_datetime_from_age"
COLUMN_NAME_OPERATION = "get_source_field_name_as_value"
DATE_PART_OPERATIONS = ("get_year", "get_month", "get_day")
# The operations that a v1 rule may name.
OPERATIONS = ("get_datetime", "get_date", *DATE_PART_OPERATIONS, AGE_OPERATION, COLUMN_NAME_OPERATION)
# Stored format: a plan's digest covers the values of these internal operations, which rules cannot name.
# Applies `ignore_case` to a key column.
LOWER_CASE = "lower_case"
# The column holds a time of day, and the expression's `date_column` holds the date.
TIME_OF_DAY = "time_of_day"
# The column holds codes, so `NA` is a value rather than a null.
SOURCE_CODE = "source_code"
# Every row has the timestamp that follows in `operations`, and no column is read.
FIXED_DATE = "fixed_date"
# The block under `sources.<file>` whose records go to the table of their concept's domain.
EVENTS_KEY = "events"
# The tables in which each target of the main concept's code produces a record. A visit or a death is never repeated.
MULTI_TARGET_TABLES = (*ROUTED_TABLES, "note_nlp")


# Stored format: a plan's digest covers the fields of `ColumnExpression`, `ValueLookup` and `RecordReference` in order.
class ColumnExpression(NamedTuple):
    """A source column, and the operations that are applied to its values."""

    column: str
    operations: tuple[str, ...] = ()
    # For a datetime field: the column with the date, in case `column` holds only a time of day.
    date_column: str = ""

    @property
    def primary_column(self) -> str:
        """The date column if the date and the time are declared as two columns, and otherwise `column`."""
        return self.date_column if TIME_OF_DAY in self.operations else self.column

    def has_same_columns(self, other: ColumnExpression) -> bool:
        """Return whether `other` reads the same source columns, whatever its operations."""
        return (self.column, self.primary_column) == (other.column, other.primary_column)

    def with_operation(self, operation: str) -> ColumnExpression:
        """Return a copy that applies `operation` last."""
        return self._replace(operations=(*self.operations, operation))


class ValueLookup(NamedTuple):
    """Fills a field with the constant that the value of `expression` selects. It produces no record itself."""

    expression: ColumnExpression
    # Pairs of a source value and its constant. The value None matches every unlisted value.
    values: tuple[tuple[str | None, Constant], ...]


class CodeSystem(NamedTuple):
    """Where a code is looked up. The first of `values`, `concept_maps` and the vocabulary that lists it decides."""

    # The first of these that has the code decides. They also select the rows of a source-to-concept map.
    vocabulary_ids: tuple[str, ...] = ()
    # The paths of the files, as the config spells them. The first that has the code decides.
    concept_maps: tuple[str, ...] = ()
    # Pairs of a code and its concept, from `value_mappings`.
    values: tuple[tuple[str, int], ...] = ()
    # Whether a code with no exact match may differ by case, because its column is in `ignore_case`.
    ignore_case: bool = False


class LookupRole(StrEnum):
    """What the targets of a code do. Stored format: a plan's digest covers the values."""

    # The first target fills a field of the row's records.
    DETAIL = "detail"
    # Each target whose domain suits the lookup's table produces a record there. See `takes_first_target`.
    MAIN = "main"
    # Each target produces a record in the table of its domain. One with no concept goes to the lookup's table.
    ROUTED = "routed"
    # The same for the records derived from NLP, which need a concept whose domain has a table.
    DERIVED = "derived"


class CodeLookup(NamedTuple):
    """Fills a concept field, with its source concept and source value, from the code in the source `column`."""

    column: str
    # Pairs of a value of `selector_column` and its system. The last has the value None, and applies to all other rows.
    systems: tuple[tuple[str | None, CodeSystem], ...]
    selector_column: str = ""
    # The field whose domain the targets must have, or "" if they are routed.
    field: str = ""
    role: LookupRole = LookupRole.DETAIL
    table: str = ""
    # The codes that a rule maps instead.
    skipped_codes: tuple[str, ...] = ()
    # For `LookupRole.MAIN`: whether a row with no code produces no record, rather than one with concept 0.
    needs_code: bool = False

    @property
    def columns(self) -> list[str]:
        return [self.column, self.selector_column] if self.selector_column else [self.column]

    @property
    def takes_first_target(self) -> bool:
        """Whether a code with several targets gives only the first."""
        return self.role in (LookupRole.DETAIL, LookupRole.MAIN) and self.table not in MULTI_TARGET_TABLES


class RowCondition(NamedTuple):
    """Matches a row if any column has one of its values, which are trimmed and in lower case."""

    values_by_column: tuple[tuple[str, tuple[str, ...]], ...] = ()

    @property
    def columns(self) -> list[str]:
        return [column for column, _ in self.values_by_column]


class ConditionFlag(NamedTuple):
    """Fills a field with one of two values, depending on whether the row matches `condition`."""

    condition: RowCondition
    if_matched: str
    otherwise: str

    @property
    def columns(self) -> list[str]:
        return self.condition.columns


class JoinedColumns(NamedTuple):
    """Fills a field with `column=value` for each of `columns` that is not empty, separated by commas."""

    columns: tuple[str, ...]


type ComputedField = ConditionFlag | JoinedColumns


class Derivation(NamedTuple):
    """Limits a group to the rows that produce a record in `table`, and that do not match `excluded`."""

    table: str
    excluded: RowCondition
    # The concepts of the rows of `fact_relationship` that link the two records.
    source_domain_concept_id: int
    domain_concept_id: int
    relationship_concept_id: int
    reverse_relationship_concept_id: int


class ContentKey(NamedTuple):
    """Identifies a record of a shared table that has no record key by the value of each of its fields."""

    # In the CDM's order. A value is a source column or a constant.
    values: tuple[tuple[str, ColumnExpression | str], ...]


class RecordReference(NamedTuple):
    """Fills a field with the id of the record in `table` whose key equals the values of the source `columns`."""

    table: str
    columns: tuple[str, ...]

    @property
    def label(self) -> str:
        """The columns, as the catalog stores them and the reports show them."""
        return ", ".join(self.columns)


class Rule(NamedTuple):
    """Produces one record, with `constants` by field name, from each row whose match column equals `value`.

    A rule whose `value` is None is a fallback: it matches every non-empty value that its group does not list.
    """

    value: str | None
    constants: dict[str, Constant]
    label: str = ""


@dataclass
class FieldOverrides:
    """Mappings, by field name, for every record that one source table produces in one CDM table."""

    copies: dict[str, ColumnExpression] = field(default_factory=dict)
    constants: dict[str, Constant] = field(default_factory=dict)
    lookups: dict[str, ValueLookup] = field(default_factory=dict)
    key_columns: tuple[str, ...] = ()
    references: dict[str, RecordReference] = field(default_factory=dict)
    code_lookups: dict[str, CodeLookup] = field(default_factory=dict)
    computed_fields: dict[str, ComputedField] = field(default_factory=dict)
    # The table of the visit that contains the record, and of the record that the same source row produces.
    time_references: dict[str, str] = field(default_factory=dict)
    row_references: dict[str, str] = field(default_factory=dict)
    # From `events`. See `RuleGroup`.
    mixed_value_fields: tuple[str, ...] = ()
    unstored_columns: dict[str, str] = field(default_factory=dict)
    # Overrides in the config take precedence over the rules. Those in a v2 block only fill fields that the rules omit.
    replaces_rules: bool = False
    # For overrides in the config: the key path of each field and of `record_key`, for messages.
    locations: dict[str, str] = field(default_factory=dict)

    @property
    def reference_fields(self) -> set[str]:
        return {*self.references, *self.time_references, *self.row_references}

    @property
    def fields(self) -> set[str]:
        values = (*self.copies, *self.constants, *self.lookups, *self.code_lookups, *self.computed_fields)
        return {*values, *self.reference_fields}


@dataclass
class RuleGroup:
    """Rules from the source table `source` to the CDM `table` that differ only in their value and constants."""

    table: str
    source: str
    # With None, every row matches.
    match_column: ColumnExpression | None
    # By field name, as are `lookups` and `references`.
    copies: dict[str, ColumnExpression]
    lookups: dict[str, ValueLookup] = field(default_factory=dict)
    rules: list[Rule] = field(default_factory=list)
    # The key path of the group's first rule, for messages.
    location: str = ""
    # Whether the group only exists to keep a person's source value when no rule maps it to a concept.
    catches_unmapped: bool = False
    key_columns: tuple[str, ...] = ()
    references: dict[str, RecordReference] = field(default_factory=dict)
    # `normalize_groups` applies these, in order.
    overrides: tuple[FieldOverrides, ...] = ()
    # A row in which any of these is empty matches no rule.
    skip_if_empty: tuple[ColumnExpression, ...] = ()
    # The values of the column copied to `RESULT_FIELD` that are codes, and so must not be copied as numbers.
    result_codes: frozenset[str] = frozenset()
    code_lookups: dict[str, CodeLookup] = field(default_factory=dict)
    computed_fields: dict[str, ComputedField] = field(default_factory=dict)
    time_references: dict[str, str] = field(default_factory=dict)
    # `link_groups` turns each of these into one of `references` or of `row_links`.
    row_references: dict[str, str] = field(default_factory=dict)
    # The tables in which to find the first record of the same source row, each with the domain that stands for it.
    row_links: dict[str, tuple[tuple[str, Constant], ...]] = field(default_factory=dict)
    # For `record_key`, and for the references to it from the same row: the key of a row whose key columns are empty.
    content_keys: dict[str, ContentKey] = field(default_factory=dict)
    # In `fact_relationship`, this is that of `linked_table`, and the two rules are the two directions of its links.
    derivation: Derivation | None = None
    linked_table: str = ""
    # Copies of a column that holds both numbers and text. A number fills only `RESULT_FIELD`, and text only the other.
    mixed_value_fields: tuple[str, ...] = ()
    # The source column of each field of `events` that the table lacks. Its values are counted.
    unstored_columns: dict[str, str] = field(default_factory=dict)

    @property
    def main_lookup(self) -> CodeLookup | None:
        """The lookup whose targets each produce a record."""
        return next((lookup for lookup in self.code_lookups.values() if lookup.role != LookupRole.DETAIL), None)

    @property
    def is_routed(self) -> bool:
        """Whether it comes from an `events` block."""
        return bool(self.main_lookup and self.main_lookup.role == LookupRole.ROUTED)

    @property
    def reference_fields(self) -> set[str]:
        return {*self.references, *self.time_references, *self.row_references, *self.row_links}

    @property
    def person_column(self) -> ColumnExpression | None:
        """The column of the person id, even before `overrides` are applied."""
        all_copies = (self.copies, *(overrides.copies for overrides in self.overrides))
        return next((copies["person_id"] for copies in all_copies if "person_id" in copies), None)

    def get_listed_values(self) -> Iterator[tuple[ColumnExpression, list[str | None]]]:
        """Yield the match column and the expression of each lookup, with the source values listed for it."""
        if self.match_column:
            yield self.match_column, [rule.value for rule in self.rules]
        for expression, pairs in self.lookups.values():
            yield expression, [value for value, _ in pairs]

    def get_location(self, name: str) -> str:
        """Return the key path at which the config sets the field or key `name`, or else the group's location."""
        return next((item.locations[name] for item in self.overrides if name in item.locations), self.location)

    @property
    def expressions(self) -> list[ColumnExpression]:
        """Every expression that the group reads."""
        columns = [*self.key_columns, *(name for reference in self.references.values() for name in reference.columns)]
        columns += [copy.date_column for copy in self.copies.values() if TIME_OF_DAY in copy.operations]
        for reader in (*self.code_lookups.values(), *self.computed_fields.values()):
            columns += reader.columns
        columns += [*self.unstored_columns.values(), *(self.derivation.excluded.columns if self.derivation else ())]
        expressions = [copy for copy in self.copies.values() if FIXED_DATE not in copy.operations]
        expressions += [lookup.expression for lookup in self.lookups.values()]
        if self.match_column:
            expressions.append(self.match_column)
        return [*expressions, *map(ColumnExpression, filter(None, columns)), *self.skip_if_empty]


@dataclass
class RuleSet:
    """The contents of one rules file, with the config's overrides applied."""

    metadata: dict[str, str]
    groups: list[RuleGroup]
    # Source values that count as empty, in addition to the config's `na_values`.
    na_values: tuple[str, ...] = ()
