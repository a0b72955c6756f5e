"""The compiled form of the rules for one source table, which `compiler` builds and `file_mapper` executes.

A `SourcePlan` has a `TablePlan` for each CDM table. That has `MatcherSet`s, and those have a `RuleMatcher` for each
rule group. A `ValueDictionary` encodes a column's values as integer codes, so that matching rules is array indexing.
"""

from dataclasses import dataclass, field
from datetime import date
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from carrot.arrays import Indices, Mask
from carrot.config.omop import MappingOptions
from carrot.config.reader_options import ReaderOptions
from carrot.extract.readers.batch import MissingValues
from carrot.extract.readers.options import ReadOptions
from carrot.omop import cdm
from carrot.omop.hash_index import ABSENT, HashIndex
from carrot.omop.mapping.code_resolver import CodeResolver
from carrot.omop.rules.model import (
    CodeLookup,
    CodeSystem,
    ColumnExpression,
    ComputedField,
    ContentKey,
    Derivation,
    LookupRole,
    RecordReference,
)
from carrot.omop.state.catalog import PartLinks
from carrot.omop.state.parts import list_key_columns
from carrot.omop.state.stored_names import IS_FALLBACK_RULE_COLUMN

if TYPE_CHECKING:
    from carrot.omop.source_sql.clauses import SqlClause

# Stored format: the columns of a rule table that identify the rule. Its other columns are CDM fields.
RULE_IDENTITY_COLUMNS = ("column", "value", "label", IS_FALLBACK_RULE_COLUMN)
DAYS_SUPPLY_FIELD = "days_supply"
# Arrow rehashes the listed values for each batch, which is fast only for a small dictionary.
MAX_SMALL_DICTIONARY_SIZE = 5000
# Output format: each hint is stored, and written to the report of unmapped values.
CASE_HINT = "differs only by case from"
LEADING_ZEROS_HINT = "differs only by zeros from"
ZERO_HINT = "the rules give it no concept"
NA_HINT = "counts as empty until a rule maps it"
# R writes this for a missing value, but it is also the code for sodium.
NA_CODE = "NA"
NORMALIZERS_BY_HINT = {
    CASE_HINT: pc.utf8_lower,
    LEADING_ZEROS_HINT: lambda text: pc.utf8_ltrim(pc.replace_substring_regex(text, r"\.0$", ""), "0"),
}


@dataclass(frozen=True)
class SourcePlan:
    """Everything that is needed to map a file of the source table `name`."""

    name: str
    columns: list[str]
    dictionaries: dict[ColumnExpression, ValueDictionary]
    # By source column.
    missing_values: dict[str, MissingValues]
    table_plans: list[TablePlan]
    options: MappingOptions
    reader_options: ReaderOptions
    age_reference_date: date | None
    # A file is mapped again when this changes.
    digest: str
    # What `ColumnFormats` has inferred from one file.
    float_code_columns: frozenset[str] = frozenset()
    time_expressions: frozenset[ColumnExpression] = frozenset()
    # A build sets this before it maps a file with `code_systems`.
    resolver: CodeResolver | None = None
    # The table's `sql` and `where`. A build sets the private `spill_directory` before it runs either.
    query: SqlClause | None = None
    row_filter: SqlClause | None = None
    spill_directory: Path | None = None

    @cached_property
    def code_systems(self) -> list[CodeSystem]:
        """The distinct systems of all code lookups."""
        matchers = (matcher for table_plan in self.table_plans for matcher in table_plan.matchers)
        lookups = (lookup for matcher in matchers for lookup in matcher.code_lookups)
        return list(dict.fromkeys(system for lookup in lookups for _, system in lookup.systems))

    @property
    def reference_paths(self) -> list[Path]:
        """The files of `reference_tables` that `query` and `row_filter` read."""
        clauses = filter(None, (self.query, self.row_filter))
        return [table.reference_path for clause in clauses for table in clause.tables if table.reference_path]

    @property
    def person(self) -> ColumnExpression | None:
        """The column of each row's person, or None if the rows have none."""
        return self.table_plans[0].matcher_sets[0].person if self.table_plans else None

    @cached_property
    def id_columns(self) -> list[str]:
        """The source columns that hold person ids, record keys and references."""
        matcher_sets = (matcher_set for table_plan in self.table_plans for matcher_set in table_plan.matcher_sets)
        return sorted(
            {
                key.column
                for matcher_set in matcher_sets
                for key in chain([matcher_set.person], *matcher_set.keys.values())
                if key
            }
        )

    @property
    def read_options(self) -> ReadOptions:
        return ReadOptions.from_config(self.reader_options, source_name=self.name)


@dataclass(frozen=True)
class TablePlan:
    """The compiled rules from one source table to one CDM table."""

    table: cdm.CdmTable
    # One row per rule, with the fields that are constant for that rule. A record stores only its row index.
    rule_table: pa.Table
    matcher_sets: list[MatcherSet]
    # The fields that are stored for each record, because a matcher has a `FieldSource` for them.
    copied_fields: list[str]
    # The part column of each date field. Fields that are always equal are stored once, under the first one's name.
    date_columns: dict[str, str]
    # The source columns of the record key, as one label. It is stored, and is in the plan's digest.
    key_column: str
    references: dict[str, RecordReference]
    links: PartLinks | None = None

    @cached_property
    def matchers(self) -> list[RuleMatcher]:
        return [matcher for matcher_set in self.matcher_sets for matcher in matcher_set.matchers]

    @cached_property
    def field_sources(self) -> list[tuple[str, FieldSource]]:
        """The field sources of all matchers, each with its field's name."""
        return [item for matcher in self.matchers for item in matcher.field_sources.items()]

    @cached_property
    def key_aliases(self) -> dict[str, str]:
        """For each key column of the part that always equals an earlier one, the name of that one."""
        first_names: dict[object, str] = {}
        aliases = {}
        for name in list_key_columns(self.key_column, self.references):
            sources = tuple((item.keys.get(name), item.content_keys.get(name)) for item in self.matcher_sets)
            if first_names.setdefault(sources, name) != name:
                aliases[name] = first_names[sources]
        return aliases

    @cached_property
    def is_conditional(self) -> bool:
        """Whether it gets records only if some code turns out to have its domain."""
        lookups = (matcher.main_lookup for matcher in self.matchers)
        roles = (LookupRole.ROUTED, LookupRole.DERIVED)
        return all(lookup and lookup.role in roles and lookup.table != self.table.name for lookup in lookups)

    @property
    def has_derivation_links(self) -> bool:
        return any(matcher.linked_table for matcher in self.matchers)

    @cached_property
    def has_separate_end(self) -> bool:
        return any(matcher_set.get_separate_ends(self.table) for matcher_set in self.matcher_sets)

    @property
    def date_column(self) -> str:
        """The source column of the start date, for messages."""
        start = self.matcher_sets[0].dates.get(self.table.start_date_field)
        return start.expression.primary_column if start else ""

    @property
    def birth_column(self) -> str:
        """The source column of `year_of_birth`, or "" if it is not copied from one."""
        sources = (source for name, source in self.field_sources if name == "year_of_birth")
        return next((source.column for source in sources if isinstance(source, ColumnExpression)), "")


@dataclass(frozen=True)
class MatcherSet:
    """The matchers whose records take their person, dates and keys from the same columns."""

    person: ColumnExpression | None
    dates: dict[str, DateField]
    # The record key and each reference, by the part column that stores it.
    keys: dict[str, tuple[ColumnExpression, ...]]
    matchers: list[RuleMatcher]
    # By part column: the key of a row in which a column of `keys` is empty.
    content_keys: dict[str, ContentKey] = field(default_factory=dict)

    def get_separate_ends(self, table: cdm.CdmTable) -> list[DateField]:
        """Return the end date and datetime, except those that are read from the start's columns."""
        starts, ends = (
            [date for name, date in self.dates.items() if name.removesuffix("time") == date_name]
            for date_name in (table.start_date_field, table.end_date_field)
        )
        return [end for end in ends if not any(end.expression.has_same_columns(start.expression) for start in starts)]


class DateField(NamedTuple):
    """How one date field is filled. Stored format: the plan's digest covers these fields, in this order."""

    expression: ColumnExpression
    # Whether an empty value rejects the row.
    required: bool = False
    # Whether an unparsable value rejects the row, rather than causing a warning.
    rejects_unreadable: bool = False
    # For an end date: the start date that, with `days_supply`, gives its default where `expression` is empty.
    default_start: ColumnExpression | None = None
    # Whether the field is stored as text, for `format_level: 0`.
    is_verbatim: bool = False


@dataclass(frozen=True)
class RuleMatcher:
    """A rule group as arrays that are indexed by the code of the match column's value.

    Code `c` matches `rule_counts[c]` rules. Their rows in the rule table start at `rule_indices[rule_offsets[c]]`.
    """

    match_column: ColumnExpression | None
    rule_counts: Indices
    has_rules: Mask
    # Whether no code matches more than one rule.
    has_single_matches: bool
    rule_offsets: Indices
    rule_indices: Indices
    field_sources: dict[str, FieldSource]
    skip_if_empty: tuple[ColumnExpression, ...]
    # These are copies from the `RuleGroup`, except that `row_links` has only the tables.
    code_lookups: tuple[CodeLookup, ...] = ()
    main_lookup: CodeLookup | None = None
    row_links: dict[str, tuple[str, ...]] = field(default_factory=dict)
    derivation: Derivation | None = None
    linked_table: str = ""
    mixed_value_fields: tuple[str, ...] = ()
    unstored_columns: dict[str, str] = field(default_factory=dict)


class CodedLookup(NamedTuple):
    """A `ValueLookup` as an array of text that is indexed by the code of the value of `expression`."""

    expression: ColumnExpression
    values_by_code: pa.Array


class MaskedCopy(NamedTuple):
    """Copies the value of `expression`, or gives null if `is_masked` is true at the value's code."""

    expression: ColumnExpression
    is_masked: Mask


class TargetColumn(NamedTuple):
    """Gives the column `name` of the target that `lookup` has found for the record."""

    lookup: CodeLookup
    name: str


class LinkedDomain(NamedTuple):
    """Gives the domain of the first of `tables` in which the row has a record."""

    tables: tuple[str, ...]
    domains: tuple[str, ...]


class FirstValue(NamedTuple):
    """Gives the value of `preferred` or, where that is null, of `fallback`."""

    preferred: FieldSource
    fallback: FieldSource


type FieldSource = (
    ColumnExpression | CodedLookup | MaskedCopy | TargetColumn | LinkedDomain | FirstValue | ComputedField
)


def get_source_column(source: FieldSource) -> str:
    """Return the source column that messages name for `source`."""
    match source:
        case ColumnExpression():
            return source.column
        case CodedLookup() | MaskedCopy():
            return source.expression.column
        case TargetColumn():
            return source.lookup.column
        case FirstValue():
            return get_source_column(source.preferred)
        case LinkedDomain():
            return ""
        case _:
            return ", ".join(source.columns)


@dataclass(frozen=True)
class ValueDictionary:
    """The source values that the rules and lookups list for one column expression.

    A value's code is its index in `values`, or else `other_code` or `empty_code`.
    """

    values: pa.Array
    ignore_case: bool
    # By code: whether the value gets no concept, or concept 0.
    is_unmapped: Mask
    # Whether listed values select a record's concept, in which case `NA` is likely to be a code.
    selects_concept: bool
    # The code of "", if the rules list it.
    listed_empty_code: int | None

    @property
    def other_code(self) -> int:
        return len(self.values)

    @property
    def empty_code(self) -> int:
        return len(self.values) + 1

    @property
    def is_large(self) -> bool:
        return len(self.values) > MAX_SMALL_DICTIONARY_SIZE

    @cached_property
    def accepts_float_codes(self) -> bool:
        """Whether `1.0` can only be the listed value `1`, saved as a float."""
        has_point = pc.any(pc.match_substring(self.values, ".")).as_py()
        return not has_point and bool(pc.any(pc.utf8_is_digit(self.values)).as_py())

    def encode_values(self, values: pa.Array, untrimmed_values: pa.Array) -> Indices:
        """Return the code of each of `values`. A listed value that equals the untrimmed value takes precedence."""
        codes = self._find_codes(values)
        if self._has_padded_values:
            exact_codes = self._find_codes(untrimmed_values)
            is_padded = np.asarray(pc.not_equal(values, untrimmed_values).fill_null(False))
            codes = np.where(is_padded & (exact_codes != self.other_code), exact_codes, codes)
        if values.null_count:
            null_code = self.empty_code if self.listed_empty_code is None else self.listed_empty_code
            codes[values.is_null().to_numpy(False)] = null_code
        return codes

    def get_hints(self, unmapped_values: pa.Array) -> pa.Array:
        """Return a likely reason why each value is unmapped, such as a similar listed value, or null."""
        hints = pc.if_else(self._find_codes(unmapped_values) != self.other_code, ZERO_HINT, None)
        if self.selects_concept:
            hints = pc.coalesce(hints, pc.if_else(pc.equal(unmapped_values, NA_CODE), NA_HINT, None))
        for hint, normalize in NORMALIZERS_BY_HINT.items():
            codes = pc.index_in(normalize(unmapped_values), self._normalized_values[hint])
            if codes.null_count < len(codes):
                hints = pc.coalesce(hints, pc.binary_join_element_wise(f"{hint} '", self.values.take(codes), "'", ""))
        return hints

    def _find_codes(self, values: pa.Array) -> Indices:
        keys = pc.utf8_lower(values) if self.ignore_case else values
        if self.is_large:
            codes = self._index.find_indices(pl.Series(keys.fill_null("")))
        else:
            codes = pc.index_in(keys, self.values).fill_null(ABSENT).to_numpy()
        return np.where(codes == ABSENT, self.other_code, codes)

    @cached_property
    def _has_padded_values(self) -> bool:
        return not self.values.equals(pc.utf8_trim_whitespace(self.values))

    @cached_property
    def _normalized_values(self) -> dict[str, pa.Array]:
        return {hint: normalize(self.values) for hint, normalize in NORMALIZERS_BY_HINT.items()}

    @cached_property
    def _index(self) -> HashIndex:
        return HashIndex(pl.Series(self.values))
