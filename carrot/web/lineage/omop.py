"""The tables of an OMOP output, and the source columns that the rules map to each CDM field."""

from collections import Counter
from collections.abc import Collection, Iterable
from functools import partial
from typing import TYPE_CHECKING

from carrot.config.omop import MappingOptions
from carrot.errors import raise_config_errors
from carrot.extract.discovery import find_source_name
from carrot.omop import cdm
from carrot.omop.resolve.interval_specs import ERA_SOURCES
from carrot.omop.rules.code_lookups import list_lookup_fields
from carrot.omop.rules.loader import read_rules
from carrot.omop.rules.model import ColumnExpression, ContentKey, RuleGroup
from carrot.omop.task import OmopTask
from carrot.web.data_dictionary import DataDictionary, DerivationType, TableEntry

if TYPE_CHECKING:
    from sqlglot import exp

# The tables whose dates bound a person's observation period.
DATED_TABLES = (*cdm.EVENT_TABLES, "death")


def _find_file(files_by_name: dict[str, TableEntry], node: exp.Table) -> TableEntry | None:
    return files_by_name.get(node.name.lower())


class OmopLineage:
    """This derives the lineage of one OMOP output from its rules alone, without reading any data."""

    def __init__(self, task: OmopTask, asset_key: str, dictionary: DataDictionary) -> None:
        self._task, self._asset_key, self._dictionary = task, asset_key, dictionary
        self._cdm_tables = cdm.get_tables(task.options.cdm_version)
        # The entries added so far, by CDM table name.
        self._tables: dict[str, TableEntry] = {}
        # The number of rules that set a field, by CDM table name and field name.
        self._rule_counts: Counter[tuple[str, str]] = Counter()

    def add_to_dictionary(self) -> None:
        """Add the tables that the rules fill, and then the observation periods and eras derived from them."""
        options = self._task.options
        distinct_inputs = {(item.rules, item.options.model_dump_json()): item for item in self._task.inputs}
        for item in distinct_inputs.values():
            rules, errors = read_rules(item.rules, options.cdm_version, item.options)
            raise_config_errors(errors)
            source_names = dict.fromkeys(group.source for group in rules.groups)
            sources = {name: self._add_source(name, source_names, item.options) for name in source_names}
            for group in rules.groups:
                self._add_rule_group(group, sources[group.source])
        for (table_name, field), rule_count in self._rule_counts.items():
            expression = f"the value given by {rule_count:,} {'rules' if rule_count > 1 else 'rule'}"
            self._dictionary.get_or_add_column(self._tables[table_name], field).add_sources([], "mapped", expression)
        self._add_observation_periods()
        for era_name, event_table_name in ERA_SOURCES.items():
            # Drug eras need the vocabulary, to find each drug's ingredients.
            can_build = era_name == "condition_era" or options.vocabulary
            if options.eras and can_build and event_table_name in self._tables:
                self._add_era_table(era_name, event_table_name)

    def _get_or_add_table(self, name: str) -> TableEntry:
        if name not in self._tables:
            self._tables[name] = table = self._dictionary.get_or_add_table(f"{self._asset_key}.{name}", "OMOP table")
            primary_key = self._cdm_tables[name].primary_key
            table.asset_keys, table.primary_key = [self._asset_key], [primary_key] if primary_key else []
            for field in self._cdm_tables[name].fields.values():
                self._dictionary.get_or_add_column(table, field.name).data_type = field.data_type
        return self._tables[name]

    def _get_or_add_file(self, name: str) -> TableEntry:
        return self._dictionary.get_or_add_table(f"{name} (in each dump)", "source file")

    def _add_source(self, name: str, source_names: Collection[str], options: MappingOptions) -> TableEntry:
        """Return the entry of the source table `name`. That of a query has the lineage of its columns."""
        if not find_source_name(name, options.sources.queries):
            return self._get_or_add_file(name)
        from sqlglot import Dialect, exp

        from carrot.omop.source_sql.clauses import compile_source_sql
        from carrot.sql.analyzer import parse_statement
        from carrot.web.lineage.sql import add_query_lineage

        dictionary, query = self._dictionary, compile_source_sql(name, options).query
        assert query
        result = dictionary.get_or_add_table(f"{name} (query on each dump)", "query")
        result.sql_statements = [dictionary.redact_secrets(query.analysis.sql)]
        tree = parse_statement(result.sql_statements[0], Dialect.get_or_raise("duckdb"))
        for table in query.tables:
            if table.reference_path:
                file = dictionary.get_or_add_file(table.reference_path)
            else:
                file = self._get_or_add_file(find_source_name(table.name, source_names) or table.name)
            result.add_dependency(file)
            # No header is read. Tracing one table at a time attributes an unqualified column to each that may have it.
            if isinstance(tree, exp.Query) and not tree.find(exp.Pivot):
                find_file = partial(_find_file, {table.name.lower(): file})
                add_query_lineage(tree, result, [], "duckdb", find_file, dictionary)
        return result

    def _add_rule_group(self, group: RuleGroup, file: TableEntry) -> None:
        dictionary, table = self._dictionary, self._get_or_add_table(group.table)
        table.add_dependency(file)
        cdm_table = self._cdm_tables[group.table]

        def link_field(field: str, columns: Iterable[str], derivation: DerivationType, expression: str = "") -> None:
            sources = [dictionary.get_or_add_key(file, column) for column in columns if column]
            if field in cdm_table.fields:
                dictionary.get_or_add_column(table, field).add_sources(sources, derivation, expression)

        for field, expression in group.copies.items():
            is_masked = field == "person_id" and not self._task.options.no_mask_person_id
            operations = "a number for each source id" if is_masked else ", ".join(expression.operations)
            link_field(field, [expression.column], "transformed" if operations else "copied", operations)
        for field, lookup in group.lookups.items():
            link_field(field, [lookup.expression.column], "mapped")
            self._rule_counts[group.table, field] += len(lookup.values)
        for field, reference in group.references.items():
            content_key = group.content_keys.get(field, ContentKey(()))
            content = [value.column for _, value in content_key.values if isinstance(value, ColumnExpression)]
            link_field(
                field, reference.columns or content, "transformed", f"the id of the {reference.table} with this key"
            )
        for field, target in group.time_references.items():
            start = group.copies[cdm_table.start_date_field].primary_column
            link_field(field, [start], "transformed", f"the id of the shortest {target} that contains this time")
        for field in group.row_links:
            link_field(field, [], "transformed", "the id of a record of the same source row")
        for field, computed in group.computed_fields.items():
            link_field(field, computed.columns, "transformed")
        for field, code_lookup in group.code_lookups.items():
            names = (
                name for _, system in code_lookup.systems for name in (*system.concept_maps, *system.vocabulary_ids)
            )
            description = f"looked up in {', '.join(dict.fromkeys(names)) or '`value_mappings`'}"
            for name, target_column in list_lookup_fields(cdm_table, field, code_lookup).items():
                if target_column == "code":
                    link_field(name, [code_lookup.column], "copied")
                else:
                    link_field(name, code_lookup.columns, "mapped", description)
        for field, rule_count in Counter(field for rule in group.rules for field in rule.constants).items():
            link_field(field, [group.match_column.column] if group.match_column else [], "mapped")
            self._rule_counts[group.table, field] += rule_count

    def _add_observation_periods(self) -> None:
        event_tables = {name: table for name, table in self._tables.items() if name in DATED_TABLES}
        periods, get_or_add_key = self._get_or_add_table("observation_period"), self._dictionary.get_or_add_key
        dates = [get_or_add_key(table, self._cdm_tables[name].start_date_field) for name, table in event_tables.items()]
        periods.dependencies += [table.name for table in event_tables.values()]
        for field, bound in zip(self._cdm_tables["observation_period"].date_fields, ("first", "last"), strict=True):
            periods.columns[field].add_sources(dates, "aggregated", f"the day of a person's {bound} event")
        periods.columns["person_id"].add_sources([get_or_add_key(self._get_or_add_table("person"), "person_id")])

    def _add_era_table(self, era_name: str, event_table_name: str) -> None:
        eras, events = self._get_or_add_table(era_name), self._tables[event_table_name]
        eras.add_dependency(events)
        cdm_events = self._cdm_tables[event_table_name]
        start_field, end_field = self._cdm_tables[era_name].date_fields
        event_field_by_era_field = {
            "person_id": "person_id",
            cdm_events.main_concept_field: cdm_events.main_concept_field,
            start_field: cdm_events.start_date_field,
            end_field: cdm_events.end_date_field,
        }
        for field, event_field in event_field_by_era_field.items():
            source = self._dictionary.get_or_add_key(events, str(event_field))
            eras.columns[str(field)].add_sources([source], "aggregated", "events that lie within 30 days are joined")
