"""Compiles a rules file lazily, and caches a summary of it in the ledger.

A run with nothing to map needs only the summary, so it neither parses the rules nor imports a data library.
"""

from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import TypeAdapter

from carrot import __version__
from carrot.config.omop import MappingOptions
from carrot.engine.ledger import Ledger
from carrot.engine.stored_models import FORBID_UNKNOWN_KEYS, stored_as
from carrot.errors import CarrotError, ConfigError, format_os_error, suggest_name
from carrot.extract.discovery import find_source_name, normalize_table_name
from carrot.files import compute_digest, get_stat_signature
from carrot.omop.rules.config_locations import has_sql_clause
from carrot.omop.rules.model import CodeSystem, RuleSet

if TYPE_CHECKING:
    from carrot.omop.mapping.plan import SourcePlan
    from carrot.omop.source_sql.clauses import SqlClause

# Stored format: the name of the rules of an input that has no rules file.
CONFIG_RULES_NAME = "sources"


@dataclass(frozen=True)
class ClauseSummary:
    """What one `sql` or `where` reads. `SqlClause` describes the fields."""

    # The names of its dump tables, by table key.
    dump_tables: Annotated[dict[str, str], stored_as("tables")]
    driving_table_keys: Annotated[list[str], stored_as("driving_tables")]
    column_names: Annotated[list[str] | None, stored_as("columns")]

    @staticmethod
    def from_clause(clause: SqlClause) -> ClauseSummary:
        """Summarize `clause`."""
        return ClauseSummary(
            {table.key: table.name for table in clause.dump_tables},
            list(map(normalize_table_name, clause.analysis.driving_tables)),
            None if clause.column_names is None else sorted(clause.column_names),
        )


@FORBID_UNKNOWN_KEYS
@dataclass(frozen=True)
class RulesSummary:
    """What a build needs to know about the rules before it maps a file. A source key is a normalized table name."""

    metadata: Annotated[dict[str, str], stored_as("metadata")]
    # The CDM tables that the rules fill.
    tables: Annotated[list[str], stored_as("tables")]
    # By source key: the source table's name and the digest of its plan, and then the columns that the rules read.
    sources: Annotated[dict[str, tuple[str, str]], stored_as("sources")]
    columns: Annotated[dict[str, list[str]], stored_as("columns")]
    # The CDM tables that have a `record_key`, and those that `references` names.
    keyed_tables: Annotated[list[str], stored_as("keyed")]
    referenced_tables: Annotated[list[str], stored_as("referred_to")]
    # The keys of the source tables that fill `person`.
    person_source_keys: Annotated[list[str], stored_as("people")]
    # The source tables that are read only by rules that `tables`, `objects` or `max_rules` exclude.
    unselected_sources: Annotated[list[str], stored_as("unselected_sources")] = field(default_factory=list)
    # The CDM tables that are not in `tables`, and get records only if a code has their domain.
    conditional_tables: Annotated[list[str], stored_as("conditional_tables")] = field(default_factory=list)
    # The tables of the visits that a reference finds by time.
    timed_tables: Annotated[list[str], stored_as("timed_tables")] = field(default_factory=list)
    # By source key, for the source tables that have code lookups: `SourcePlan.code_systems`.
    code_systems: Annotated[dict[str, list[CodeSystem]], stored_as("code_systems")] = field(default_factory=dict)
    # Both by source key, for the source tables that have `sql` and `where`.
    queries: Annotated[dict[str, ClauseSummary], stored_as("queries")] = field(default_factory=dict)
    filters: Annotated[dict[str, ClauseSummary], stored_as("filters")] = field(default_factory=dict)

    @cached_property
    def file_tables(self) -> dict[str, str]:
        """The names of the tables that are read from a dump's files, by the rules or by a query, by table key."""
        names = {key: name for key, (name, _) in self.sources.items() if key not in self.queries}
        inputs = (item for query in self.queries.values() for item in query.dump_tables.items())
        return names | {key: name for key, name in inputs if key not in names}

    def is_mapped_directly(self, table_key: str) -> bool:
        """Return whether the rules read the files of `table_key` themselves, and not only through a query."""
        return table_key in self.sources and table_key not in self.queries


class CompiledRules:
    """A rules file under one set of options. It is parsed only if its `summary` is not cached, or `plans` is read.

    Args:
        path: The rules file, or None if `options.sources` has all the rules.
        allow_partial: Skip invalid rules. `summary` then has only the source tables and columns of the valid ones.

    Raises:
        ConfigError: The file cannot be read or, without `allow_partial`, has invalid rules.
    """

    def __init__(
        self, path: Path | None, cdm_version: str, options: MappingOptions, ledger: Ledger, allow_partial: bool = False
    ) -> None:
        self.is_partial = allow_partial
        self.path = path
        self.options = options
        self._cdm_version = cdm_version
        # For messages.
        self.location = str(path or options.sources.get_location(()))
        self._stat_signatures = {
            file: get_stat_signature(file) for file in filter(None, (path, *options.reference_tables.values()))
        }
        self._reference_digests = {file.absolute(): "" for file in options.reference_tables.values()}
        for file in self._reference_digests:
            # `OmopTask.validate_config` reports a missing file, and reading it reports any other error.
            with suppress(OSError):
                self._reference_digests[file] = ledger.get_file_digest(file)
        try:
            file_digest = ledger.get_file_digest(path) if path else ""
        except OSError as error:
            raise ConfigError(f"Cannot read the rules {format_os_error(error)}. Correct `rules`.") from None
        self.name = ledger.get_relative_path(path) if path else CONFIG_RULES_NAME
        self.identity = compute_digest(self.name, cdm_version, options.model_dump())
        if allow_partial:
            self.summary = self._build_partial_summary()
        else:
            cache_key = " ".join((__version__, file_digest, *self._reference_digests.values()))
            stored_summary = ledger.get_or_compute(self.identity, cache_key, self._compile_stored_summary)
            self.summary = _get_summary_adapter().validate_python(stored_summary)

    @property
    def is_current(self) -> bool:
        """Whether the rules file and the reference tables are unchanged since this object was created."""
        return not self._find_changed_file()

    def _find_changed_file(self) -> Path | None:
        return next((file for file, old in self._stat_signatures.items() if get_stat_signature(file) != old), None)

    @property
    def plans(self) -> dict[str, SourcePlan]:
        """The plans by source key. The first access compiles the rules."""
        _, plans = self._metadata_and_plans
        return plans

    def check_source_settings(self) -> None:
        """Raise `ConfigError` with a message for each setting of a source file that has no effect."""
        sources, min_rows = self.options.sources, self.options.expect.min_rows
        if not (sources.readers or sources.files or sources.queries or sources.filters or min_rows):
            return
        summary = self.summary
        mapped_tables = [name for name, _ in summary.sources.values()] + summary.unselected_sources
        file_tables = [*summary.file_tables.values(), *summary.unselected_sources]
        tables = list(dict.fromkeys([*mapped_tables, *file_tables]))
        used_names = {find_source_name(table, min_rows) for table in tables}
        messages = [
            f"`expect.min_rows` names {name}, which no rule in {self.location} reads. {suggest_name(name, tables)}"
            for name in min_rows
            if name not in used_names
        ]
        for key, settings, valid_tables in (
            ("reader", sources.readers, [*tables, *self.options.reference_tables]),
            ("files", sources.files, file_tables),
            ("sql", sources.queries, mapped_tables),
            ("where", sources.filters, mapped_tables),
        ):
            used_names = {find_source_name(table, settings) for table in valid_tables}
            used_names_by_key = {normalize_table_name(name): name for name in used_names if name}
            for name in settings:
                if name in used_names:
                    continue
                if duplicate := used_names_by_key.get(normalize_table_name(name)):
                    cause = f"it names the same table as {duplicate}. Merge the two."
                elif key == "files" and name in sources.queries:
                    cause = f"{name} is a query. Set it on the tables that the query reads."
                elif key == "where" and find_source_name(name, file_tables):
                    cause = f"no rule reads {name}, and a query reads all its rows. Move the condition into the query."
                else:
                    cause = f"no rule in {self.location} reads {name}. {suggest_name(name, valid_tables)}"
                location = sources.get_location((name,))
                messages.append(f"{location}: `{key}` under `sources.{name}` has no effect: {cause}")
        if messages:
            raise ConfigError(*messages)

    def _read_rules(self, options: MappingOptions) -> tuple[RuleSet, list[str]]:
        from carrot.omop.rules.loader import read_rules

        return read_rules(self.path, self._cdm_version, options)

    @cached_property
    def _metadata_and_plans(self) -> tuple[dict[str, str], dict[str, SourcePlan]]:
        from carrot.omop.mapping.compiler import compile_rules

        rules, error_messages = self._read_rules(self.options)
        if error_messages:
            raise ConfigError(*error_messages)
        if changed_file := self._find_changed_file():
            raise CarrotError(f"{changed_file} changed while it was being read. Run again.")
        plans = compile_rules(self.location, rules, self._cdm_version, self.options, self._reference_digests)
        return rules.metadata, plans

    def _compile_stored_summary(self) -> dict[str, Any]:
        """Compile the rules, and return their `RulesSummary` in its stored form."""
        metadata, plans = self._metadata_and_plans
        table_plans = [table_plan for plan in plans.values() for table_plan in plan.table_plans]
        person_keys = [key for key in plans if any(plan.table.name == "person" for plan in plans[key].table_plans)]
        summary = RulesSummary(
            metadata=metadata,
            tables=sorted(tables := {plan.table.name for plan in table_plans if not plan.is_conditional}),
            sources={key: (plan.name, plan.digest) for key, plan in plans.items()},
            columns={key: plan.columns for key, plan in plans.items()},
            keyed_tables=sorted({plan.table.name for plan in table_plans if plan.key_column}),
            referenced_tables=sorted({target.table for plan in table_plans for target in plan.references.values()}),
            person_source_keys=person_keys,
            unselected_sources=self._find_unselected_sources(),
            conditional_tables=sorted({plan.table.name for plan in table_plans} - tables),
            timed_tables=sorted(
                {name for plan in table_plans if plan.links for name in plan.links.time_references.values()}
            ),
            code_systems={key: plan.code_systems for key, plan in plans.items() if plan.code_systems},
            queries={key: ClauseSummary.from_clause(plan.query) for key, plan in plans.items() if plan.query},
            filters={key: ClauseSummary.from_clause(plan.row_filter) for key, plan in plans.items() if plan.row_filter},
        )
        return dict(_get_summary_adapter().dump_python(summary, by_alias=True))

    def _find_unselected_sources(self) -> list[str]:
        if not (self.options.tables or self.options.objects or self.options.max_rules):
            return []
        rules, _ = self._read_rules(self.options.model_copy(update={"tables": (), "objects": (), "max_rules": None}))
        source_names = dict.fromkeys(group.source for group in rules.groups)
        names = [name for name in source_names if normalize_table_name(name) not in self.plans]
        queries = filter(None, map(self._summarize_query, names))
        return list(dict.fromkeys([*names, *(name for query in queries for name in query.dump_tables.values())]))

    def _summarize_query(self, source_name: str) -> ClauseSummary | None:
        """Return the summary of the `sql` of `source_name` without compiling its rules, or None if it has none."""
        if not has_sql_clause(self.options.sources, source_name):
            return None
        from carrot.omop.source_sql.clauses import compile_source_sql

        query = compile_source_sql(source_name, self.options).query
        return ClauseSummary.from_clause(query) if query else None

    def _build_partial_summary(self) -> RulesSummary:
        summary = RulesSummary({}, [], {}, {}, [], [], [])
        rules, _ = self._read_rules(self.options)
        for group in rules.groups:
            key = normalize_table_name(group.source)
            summary.sources.setdefault(key, (group.source, ""))
            columns = [*summary.columns.get(key, ()), *(expression.column for expression in group.expressions)]
            summary.columns[key] = list(dict.fromkeys(columns))
        for key, (name, _) in list(summary.sources.items()):
            try:
                if query := self._summarize_query(name):
                    summary.queries[key] = query
            except ConfigError:
                del summary.sources[key]
        return summary


@cache
def _get_summary_adapter() -> TypeAdapter[RulesSummary]:
    return TypeAdapter(RulesSummary)
