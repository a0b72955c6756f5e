"""Compiles the rule groups of each source table to lookup arrays, so that mapping time does not grow with the rules."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import xxhash

from carrot.config.omop import MappingOptions
from carrot.config.reader_defaults import READER_VERSION
from carrot.errors import ConfigError, collect_errors, raise_config_errors, suggest_name
from carrot.extract.discovery import find_source_name, normalize_table_name
from carrot.extract.readers.batch import MissingValues
from carrot.extract.readers.header import normalize_name
from carrot.files import compute_digest
from carrot.omop import cdm
from carrot.omop.mapping.concept_coverage import ConceptCoverage, get_coverages, has_zero_concept
from carrot.omop.mapping.plan import (
    DAYS_SUPPLY_FIELD,
    CodedLookup,
    FieldSource,
    FirstValue,
    LinkedDomain,
    MaskedCopy,
    MatcherSet,
    RuleMatcher,
    SourcePlan,
    TablePlan,
    TargetColumn,
    ValueDictionary,
)
from carrot.omop.mapping.record_dates import compile_date_fields
from carrot.omop.rules.code_lookups import list_lookup_fields
from carrot.omop.rules.config_locations import has_sql_clause
from carrot.omop.rules.model import (
    AGE_OPERATION,
    LOWER_CASE,
    RESULT_FIELD,
    SOURCE_CODE,
    ColumnExpression,
    Constant,
    Rule,
    RuleGroup,
    RuleSet,
    ValueLookup,
)
from carrot.omop.rules.padded_values import resolve_padded_values
from carrot.omop.rules.references import RECORD_KEY
from carrot.omop.state.catalog import PartLinks
from carrot.omop.state.parts import KEY_COLUMN
from carrot.omop.state.stored_names import IS_FALLBACK_RULE_COLUMN

if TYPE_CHECKING:
    from carrot.omop.source_sql.clauses import SourceSql

# Increment this when the same file and rules produce different records, so that files are mapped again.
MAPPER_VERSION = 2
# The age reference date of CaRROT-CDM, the tool that rules were written for until 2023.
FIXED_AGE_DATE = date(2020, 7, 1)


def compile_rules(
    path: Path | str, rules: RuleSet, cdm_version: str, options: MappingOptions, reference_digests: Mapping[Path, str]
) -> dict[str, SourcePlan]:
    """Return the plan of each source table in `rules`, by normalized table name. The groups are modified.

    Args:
        reference_digests: The digest of each file of `reference_tables`, by absolute path.

    Raises:
        ConfigError: `ignore_case` conflicts with the rules at `path`, they need an `age_reference_date`, or an `sql`
            or a `where` is invalid.
    """
    columns = [expression.column for group in rules.groups for expression in group.expressions]
    columns_by_key = {normalize_name(column): column for column in columns}
    for name in options.ignore_case:
        if normalize_name(name) not in columns_by_key:
            suggestion = suggest_name(name, columns_by_key.values())
            raise ConfigError(f"{path}: `ignore_case` names the column '{name}', which no rule reads. {suggestion}")
    groups_by_source = defaultdict(list)
    for group in rules.groups:
        groups_by_source[normalize_table_name(group.source)].append(group)
    plans, errors = {}, list[str]()
    for key, groups in groups_by_source.items():
        with collect_errors(errors):
            compiler = _PlanCompiler(path, RuleSet(rules.metadata, groups, rules.na_values), cdm_version, options)
            plans[key] = compiler.add_sql_clauses(compiler.compile_plan(), reference_digests)
    raise_config_errors(errors)
    return plans


class _PlanCompiler:
    """Compiles the `rules` of one source table. The constructor assigns a code to every listed value."""

    def __init__(self, path: Path | str, rules: RuleSet, cdm_version: str, options: MappingOptions) -> None:
        self._path, self._groups, self._metadata = path, rules.groups, rules.metadata
        self._cdm_version, self._tables = cdm_version, cdm.get_tables(cdm_version)
        self._options, self._source_name = options, rules.groups[0].source
        reader = options.get_reader_options(find_source_name(self._source_name, options.sources.readers))
        self._sql: SourceSql | None = None
        if has_sql_clause(options.sources, self._source_name):
            from carrot.omop.source_sql.clauses import compile_source_sql

            self._sql = compile_source_sql(self._source_name, options)
            reader = self._sql.reader_options
        self._reader_options = reader.model_copy(update={"na_values": (*reader.na_values, *rules.na_values)})
        self._ignore_case_columns = {normalize_name(name) for name in options.ignore_case}
        self._codes: dict[ColumnExpression, dict[str, int]] = defaultdict(dict)
        self._coverages: dict[ColumnExpression, list[ConceptCoverage]] = defaultdict(list)
        resolve_padded_values(self._groups)
        for group in self._groups:
            if group.match_column and self._is_case_insensitive(group.match_column.column):
                group.rules = self._drop_case_duplicates(group, group.match_column.column)
            for expression, values in group.get_listed_values():
                self._get_or_add_codes(expression, [value for value in values if value is not None])
            for coverage in get_coverages(self._tables[group.table], group):
                self._coverages[coverage.expression].append(coverage)
        self._dictionaries = {expression: self._build_dictionary(expression) for expression in self._codes}

    def compile_plan(self) -> SourcePlan:
        groups_by_table = defaultdict(list)
        for group in self._groups:
            groups_by_table[group.table].append(group)
        table_plans = [self._compile_table(self._tables[name], groups) for name, groups in groups_by_table.items()]
        table_plans.sort(key=_get_mapping_rank)
        expressions = dict.fromkeys(expression for group in self._groups for expression in group.expressions)
        columns = list(dict.fromkeys(expression.column for expression in expressions))
        date_columns = {expression.date_column for expression in expressions}
        uses_ages = any(AGE_OPERATION in expression.operations for expression in expressions)
        age_reference_date = self._get_age_reference_date() if uses_ages else None
        return SourcePlan(
            self._source_name,
            columns,
            self._dictionaries,
            {column: self._get_missing_values(column) for column in {*columns, *date_columns}},
            table_plans,
            self._options,
            self._reader_options,
            age_reference_date,
            self._compute_plan_digest(table_plans, columns, age_reference_date),
        )

    def add_sql_clauses(self, plan: SourcePlan, reference_digests: Mapping[Path, str]) -> SourcePlan:
        """Return `plan` with any `sql` and `where`. Its digest covers the reference tables, as part of the rules."""
        if not self._sql:
            return plan
        sql = self._sql.with_rules(plan.missing_values.keys() - {""}, self._is_listed_value)
        plan = replace(plan, query=sql.query, row_filter=sql.row_filter)
        inputs = [clause.list_digest_inputs() for clause in sql.clauses]
        file_digests = [reference_digests[path] for path in plan.reference_paths]
        return replace(plan, digest=compute_digest(plan.digest, inputs, file_digests))

    def _is_listed_value(self, value: str) -> bool:
        return any(
            (value.lower() if self._is_case_insensitive(expression.column) else value) in codes
            for expression, codes in self._codes.items()
        )

    def _compute_plan_digest(self, plans: list[TablePlan], columns: list[str], age_reference_date: date | None) -> str:
        # Stored format: any change here maps every file again. Named tuples are digested as JSON arrays.
        return compute_digest(
            MAPPER_VERSION,
            READER_VERSION,
            [_compute_table_digest(plan.rule_table.drop_columns("label")) for plan in plans],
            [
                (
                    group.table,
                    group.match_column,
                    len(group.rules),
                    sorted(group.copies.items()),
                    sorted(group.lookups.items()),
                    group.skip_if_empty,
                    bool(group.result_codes),
                )
                for group in self._groups
            ],
            sorted(filter(self._is_case_insensitive, columns)),
            self._reader_options.model_dump(exclude_defaults=True),
            self._options.number_of_rows_to_process,
            [self._options.format_level, self._cdm_version, age_reference_date],
            *(
                (plan.key_column, plan.references, matcher_set.keys, matcher_set.dates)
                for plan in plans
                for matcher_set in plan.matcher_sets
            ),
            *filter(None, [self._options.person_id_prefix]),
            *((index, features) for index, group in enumerate(self._groups) if any(features := _list_features(group))),
        )

    def _is_case_insensitive(self, column: str) -> bool:
        return normalize_name(column) in self._ignore_case_columns

    def _get_or_add_codes(self, expression: ColumnExpression, values: list[str]) -> list[int]:
        codes = self._codes[expression]
        if self._is_case_insensitive(expression.column):
            values = [value.lower() for value in values]
        return [codes.setdefault(value, len(codes)) for value in values]

    def _drop_case_duplicates(self, group: RuleGroup, column: str) -> list[Rule]:
        """Return the rules for the first spelling of each value. Raise `ConfigError` if spellings map differently."""
        constants_by_value = defaultdict(list)
        for rule in group.rules:
            constants_by_value[rule.value].append(rule.constants)
        first_spellings: dict[str | None, str | None] = {}
        for value, constants in constants_by_value.items():
            first_spelling = first_spellings.setdefault(value and value.lower(), value)
            if constants_by_value[first_spelling] != constants:
                raise ConfigError(
                    f"{self._path}: at {group.location}: '{first_spelling}' and '{value}' map differently, so their "
                    f"case matters. Remove '{column}' from `ignore_case`."
                )
        retained_values = set(first_spellings.values())
        return [rule for rule in group.rules if rule.value in retained_values]

    def _build_dictionary(self, expression: ColumnExpression) -> ValueDictionary:
        codes, coverages = self._codes[expression], self._coverages[expression]
        concept_coverages = [coverage for coverage in coverages if coverage.selects_concept]
        # The last two codes are `other_code` and `empty_code`.
        is_unmapped = np.full(len(codes) + 2, bool(coverages))
        for coverage in concept_coverages or coverages:
            is_mapped = np.full(len(is_unmapped), coverage.maps_other_values)
            is_mapped[self._get_or_add_codes(expression, coverage.zero_values)] = False
            is_mapped[self._get_or_add_codes(expression, coverage.mapped_values)] = True
            is_unmapped &= ~is_mapped
        is_unmapped[[-1, codes.get("", -1)]] = False
        selects_concept = any(coverage.mapped_values or coverage.zero_values for coverage in concept_coverages)
        values = pa.array(list(codes), pa.string())
        ignore_case = self._is_case_insensitive(expression.column)
        return ValueDictionary(values, ignore_case, is_unmapped, selects_concept, codes.get(""))

    def _get_missing_values(self, column: str) -> MissingValues:
        """Return the `na_values` of `column`, except those that a rule or a lookup lists."""
        codes = self._codes.get(ColumnExpression(column), {})
        normalize_case = str.lower if self._is_case_insensitive(column) else str
        na_values = map(str.strip, self._reader_options.na_values)
        return MissingValues([value for value in na_values if normalize_case(value) not in codes])

    def _get_age_reference_date(self) -> date:
        if self._options.age_reference_date:
            return self._options.age_reference_date
        year = self._metadata.get("date_created", "")[:4]
        if year.isdecimal() and int(year) < 2023:
            return FIXED_AGE_DATE
        raise ConfigError(
            f"{self._path}: the rules for {self._source_name} use {AGE_OPERATION}, which needs the date on which the "
            "ages were recorded. Set `age_reference_date`, as in 2024-12-31."
        )

    def _compile_table(self, table: cdm.CdmTable, groups: list[RuleGroup]) -> TablePlan:
        matcher_sets_by_key: dict[object, MatcherSet] = {}
        birth_columns = {group.copies["year_of_birth"].column for group in groups if "year_of_birth" in group.copies}
        first_rule_index = 0
        for group in groups:
            person = group.copies.get("person_id")
            dates = compile_date_fields(table, group, self._options.format_level, birth_columns)
            key_columns = {KEY_COLUMN: group.key_columns}
            key_columns |= {name: reference.columns for name, reference in group.references.items()}
            keys = {name: tuple(map(self._compile_key, columns)) for name, columns in key_columns.items() if columns}
            # A default end date depends on `days_supply`, and the records of a matcher set share their dates.
            days_supply = group.copies.get(DAYS_SUPPLY_FIELD), group.lookups.get(DAYS_SUPPLY_FIELD)
            content_keys = {KEY_COLUMN if name == RECORD_KEY else name: key for name, key in group.content_keys.items()}
            set_key = (person, days_supply, *dates.items(), *keys.items(), *content_keys.items())
            matcher_set = matcher_sets_by_key.setdefault(set_key, MatcherSet(person, dates, keys, [], content_keys))
            matcher_set.matchers.append(self._compile_matcher(table, group, first_rule_index))
            first_rule_index += len(group.rules)
        matcher_sets = list(matcher_sets_by_key.values())
        copied_fields = {
            name for matcher_set in matcher_sets for matcher in matcher_set.matchers for name in matcher.field_sources
        }
        return TablePlan(
            table,
            self._build_rule_table(table, groups),
            matcher_sets,
            [name for name in table.fields if name in copied_fields],
            _choose_date_columns(table, matcher_sets),
            ", ".join(max(group.key_columns for group in groups))
            or (KEY_COLUMN if table.name in cdm.SHARED_TABLES else ""),
            dict(sorted(item for group in groups for item in group.references.items())),
            _compile_links(groups),
        )

    def _compile_key(self, column: str) -> ColumnExpression:
        return ColumnExpression(column, (LOWER_CASE,) if self._is_case_insensitive(column) else ())

    def _find_constant_copies(self, table: cdm.CdmTable, group: RuleGroup) -> list[str]:
        """Return the text fields that copy the matched value, and so are constant for each rule of `group`."""
        column = group.match_column
        if not column or self._is_case_insensitive(column.column) or not all(rule.value for rule in group.rules):
            return []
        length = max((len(rule.value or "") for rule in group.rules), default=0)
        fields = [table.fields[name] for name, expression in group.copies.items() if expression == column]
        return [field.name for field in fields if field.data_type == "text" and length <= (field.max_length or length)]

    def _compile_matcher(self, table: cdm.CdmTable, group: RuleGroup, first_rule_index: int) -> RuleMatcher:
        # The matcher set or the rule table stores these fields.
        excluded_fields = {"person_id", *table.date_fields, *self._find_constant_copies(table, group)}
        sources = {name: self._compile_copy(group, name) for name in group.copies if name not in excluded_fields}
        sources |= {name: self._compile_lookup(lookup) for name, lookup in group.lookups.items()}

        sources |= group.computed_fields | _compile_linked_domains(group)
        _add_target_columns(table, group, sources)
        column = group.match_column
        codes = self._codes[column] if column else {}
        other_code, empty_code = len(codes), len(codes) + 1
        # Fallback rules have `other_code`.
        rule_codes = np.full(len(group.rules), other_code)
        if column:
            is_listed = np.array([rule.value is not None for rule in group.rules], bool)
            values = [rule.value for rule in group.rules if rule.value is not None]
            rule_codes[is_listed] = self._get_or_add_codes(column, values)
        counts = np.bincount(rule_codes, minlength=empty_code + 1)
        offsets = counts.cumsum() - counts
        # A value that only other groups list also matches this group's fallback rules. An empty value never does.
        uses_fallback = counts == 0
        uses_fallback[[empty_code, codes.get("", empty_code)]] = False
        if column:
            uses_fallback[self._get_or_add_codes(column, self._find_fallback_exclusions(table, group, column))] = False
        offsets[uses_fallback], counts[uses_fallback] = offsets[other_code], counts[other_code]
        indices = (np.argsort(rule_codes, kind="stable") + first_rule_index).astype(np.uint32)
        is_single = bool(counts.max() <= 1)
        return RuleMatcher(
            *(column, counts, counts > 0, is_single, offsets, indices, sources, group.skip_if_empty),
            code_lookups=tuple(group.code_lookups.values()),
            main_lookup=group.main_lookup,
            row_links={name: tuple(target for target, _ in targets) for name, targets in group.row_links.items()},
            derivation=group.derivation,
            linked_table=group.linked_table,
            mixed_value_fields=group.mixed_value_fields,
            unstored_columns=group.unstored_columns,
        )

    def _compile_copy(self, group: RuleGroup, field_name: str) -> FieldSource:
        expression = group.copies[field_name]
        if field_name == RESULT_FIELD and group.result_codes:
            normalize_case = str.lower if self._is_case_insensitive(expression.column) else str
            result_codes = set(map(normalize_case, group.result_codes))
            is_code = [value.strip() in result_codes for value in self._codes[expression]]
            return MaskedCopy(expression, np.array([*is_code, False, False]))
        has_codes = expression in self._dictionaries and self._dictionaries[expression].selects_concept
        if field_name.endswith("_source_value") and has_codes and not expression.operations:
            return expression.with_operation(SOURCE_CODE)
        return expression

    def _compile_lookup(self, lookup: ValueLookup) -> CodedLookup:
        codes = self._codes[lookup.expression]
        results = {value: str(constant) for value, constant in lookup.values}
        # The fallback result applies to every code except those of an empty value.
        results_by_code = [results.get(None)] * (len(codes) + 2)
        results_by_code[-1] = results_by_code[codes.get("", -1)] = None
        values = [value for value in results if value is not None]
        for code, value in zip(self._get_or_add_codes(lookup.expression, values), values, strict=True):
            results_by_code[code] = results[value]
        return CodedLookup(lookup.expression, pa.array(results_by_code, pa.string()))

    def _find_fallback_exclusions(self, table: cdm.CdmTable, group: RuleGroup, column: ColumnExpression) -> list[str]:
        """Return the values of `column` that skip the group's fallback to concept 0, as another group maps them."""
        if group.catches_unmapped:
            groups = [other for other in self._groups if other.table == "person" and other.match_column == column]
            return [rule.value for other in groups for rule in other.rules if rule.value is not None]
        fallback_rules = [rule for rule in group.rules if rule.value is None]
        if not fallback_rules or not all(has_zero_concept(table, group, rule) for rule in fallback_rules):
            return []
        return [
            value
            for coverage in self._coverages[column]
            if coverage.selects_concept and coverage.table_name not in (table.name, "person")
            for value in coverage.mapped_values
        ]

    def _build_rule_table(self, table: cdm.CdmTable, groups: list[RuleGroup]) -> pa.Table:
        """Return a row for each rule, with its identity and the fields that are constant in all of its records."""
        defaults: dict[str, Constant] = {}
        for name, field in table.fields.items():
            if name == table.type_concept_field:
                defaults[name] = self._options.type_concept_id
            elif field.is_required and name.endswith("_concept_id") and table.name != "person":
                defaults[name] = 0
        rules = [rule for group in groups for rule in group.rules]
        rule_groups = [group for group in groups for _ in group.rules]
        match_columns = [group.match_column.column if group.match_column else None for group in rule_groups]
        columns = {
            "column": pa.array(match_columns, pa.string()),
            "value": pa.array([rule.value for rule in rules], pa.string()),
            "label": pa.array([rule.label for rule in rules], pa.string()),
            IS_FALLBACK_RULE_COLUMN: pa.array([group.catches_unmapped for group in rule_groups], pa.bool_()),
        }
        constant_copies = [self._find_constant_copies(table, group) for group in groups]
        constant_fields = set(defaults).union(*constant_copies, *(rule.constants for rule in rules))
        for name in [name for name in table.fields if name in constant_fields]:
            default = defaults.get(name)
            values: list[Constant | None] = []
            for group, copied_fields in zip(groups, constant_copies, strict=True):
                if name in copied_fields:
                    values += [rule.value and rule.value.strip() for rule in group.rules]
                else:
                    values += [rule.constants.get(name, default) for rule in group.rules]
            columns[name] = pa.array(values, pa.int32() if table.fields[name].data_type == "integer" else pa.string())
        return pa.table(columns)


def _list_features(group: RuleGroup) -> tuple[object, ...]:
    """Return the settings that a plan's digest covers only for the groups that use any of them."""
    lookups = (group.code_lookups, group.computed_fields, group.mixed_value_fields, group.unstored_columns)
    return (*lookups, group.time_references, group.row_links, group.content_keys, group.derivation)


def _get_mapping_rank(plan: TablePlan) -> tuple[bool, bool]:
    """Return a sort key that puts a table after those whose records of the same row it needs."""
    return any(matcher.row_links for matcher in plan.matchers), any(matcher.derivation for matcher in plan.matchers)


def _compile_links(groups: list[RuleGroup]) -> PartLinks | None:
    time_references = dict(sorted(item for group in groups for item in group.time_references.items()))
    row_fields = sorted({name for group in groups for name in group.row_links})
    targets = (target for group in groups for targets in group.row_links.values() for target in targets)
    row_targets = list(dict.fromkeys((table, str(domain)) for table, domain in targets))
    has_routed_key = any(group.key_columns and group.is_routed for group in groups)
    links = PartLinks(time_references, row_fields, row_targets, has_routed_key)
    return None if links == PartLinks() else links


def _compile_linked_domains(group: RuleGroup) -> dict[str, FieldSource]:
    """Return the source of the domain of each row link. The links of derived records have theirs as constants."""
    return {
        cdm.DOMAIN_FIELDS[name]: LinkedDomain(*zip(*((table, str(domain)) for table, domain in targets), strict=True))
        for name, targets in group.row_links.items()
        if not group.linked_table
    }


def _add_target_columns(table: cdm.CdmTable, group: RuleGroup, sources: dict[str, FieldSource]) -> None:
    """Add to `sources` what the code lookups fill. A row's own value precedes one that its main code implies."""
    for field, lookup in sorted(group.code_lookups.items(), key=lambda item: item[1] == group.main_lookup):
        for name, column in list_lookup_fields(table, field, lookup).items():
            target = TargetColumn(lookup, column)
            sources[name] = FirstValue(sources[name], target) if name in sources else target


def _choose_date_columns(table: cdm.CdmTable, matcher_sets: list[MatcherSet]) -> dict[str, str]:
    """Return the part column of each mapped date field. Fields that are equal in all `matcher_sets` share a column."""
    columns_by_sources: dict[object, str] = {}
    date_columns = {}
    for name in table.date_fields:
        fields = [matcher_set.dates.get(name) for matcher_set in matcher_sets]
        if any(fields):
            sources = tuple(field and field._replace(required=False, rejects_unreadable=False) for field in fields)
            date_columns[name] = columns_by_sources.setdefault(sources, name)
    return date_columns


def _compute_table_digest(table: pa.Table) -> str:
    digest = xxhash.xxh3_128(repr(table.column_names).encode())
    for batch in table.to_batches():
        digest.update(batch.serialize())
    return digest.hexdigest()
