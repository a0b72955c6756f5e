"""A user's SQL script: its statements with template variables substituted, and what it reads and writes.

The script is analyzed with a placeholder for each template variable, and the analysis is cached in the ledger. So a
new value needs no parsing, and a run with nothing to do never imports SQLGlot. `carrot.sql.analyzer` documents the
keys of the analysis.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from carrot import __version__
from carrot.engine.ledger import Ledger
from carrot.engine.templating import PLACEHOLDER_PATTERN, ParameterTemplate
from carrot.errors import ConfigError, format_os_error
from carrot.files import compute_digest
from carrot.sql.adapter import DatabaseAdapter
from carrot.sql.identifiers import TableName, quote_identifier, quote_literal

MAX_SQL_FILE_BYTES = 20_000_000
NUMBER_PATTERN = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?")
# Changes to a PostgreSQL session that the analysis of a statement does not show.
SESSION_STATE_PATTERN = re.compile(r"(?i)\b(set_config|pg_(try_)?advisory_lock\w*|pg_temp|temp(orary)?\s+sequence)\b")
DATA_FILE_PATTERN = re.compile(r"(?i)\.(csv|tsv|parquet|json|jsonl|ndjson)(\.gz|\.zst)?$")
# A quoted placeholder, an unquoted placeholder, or the marker before an unqualified table name.
SUBSTITUTION_PATTERN = re.compile(rf"'{PLACEHOLDER_PATTERN.pattern}'|{PLACEHOLDER_PATTERN.pattern}|\0([^\0]*)\0")
OPAQUE_ANALYSIS = {"is_opaque": True, "created": None, "reads": (), "makes": (), "alters": (), "drops": ()}
# The values that are allowed in each role where a value cannot be quoted.
SAFE_REGEX_BY_ROLE = {"table": r"[^\W\d]\w*(\.[^\W\d]\w*)?", "part": r"\w+", "plain": r"[\w .:/+-]*"}


@dataclass(frozen=True)
class SqlStatement:
    """One statement of a script, ready to run."""

    sql: str
    line_number: int
    is_query: bool
    # For CREATE TABLE or VIEW without IF NOT EXISTS: the name, its relation type, and the text after the name.
    created_relation: TableName | None
    relation_type: str
    body: str
    has_or_replace: bool
    # Whether `created_relation` is the result of a query.
    is_derived: bool
    changes_catalog: bool
    # The tables that it creates in any other way, such as SELECT INTO or a rename.
    creates: list[TableName]
    drops: list[TableName]


class SqlScript:
    """The statements of a script, and their combined effect.

    Args:
        template: The text, with the renderer of its template variables.
        adapter_class: The engine that runs it.
        ledger: Caches the analysis.
        default_schemas: The schema to read a table from, by its name, where the script gives none.

    Raises:
        ConfigError: The text cannot be tokenized, or a variable's value is not safe where it is used.
    """

    def __init__(
        self,
        template: ParameterTemplate,
        adapter_class: type[DatabaseAdapter],
        ledger: Ledger,
        default_schemas: Mapping[str, str] | None = None,
    ) -> None:
        text, variables = template.insert_placeholders()
        if "\0" in text:
            raise ConfigError("the SQL holds a NUL character. Save it as UTF-8.")
        cache_key = f"sql {compute_digest(text, adapter_class.dialect)}"
        script_analysis = ledger.get_or_compute(cache_key, __version__, partial(_analyze_script, text, adapter_class))
        self._default_schemas, self._is_case_sensitive = default_schemas or {}, adapter_class.is_case_sensitive
        # Both by placeholder number.
        self._roles: dict[str, str] = script_analysis["roles"]
        self._values = {number: template.renderer.evaluate_match(variables[int(number)]).text for number in self._roles}
        for number, value in self._values.items():
            if not re.fullmatch(SAFE_REGEX_BY_ROLE.get(self._roles[number], "(?s).*"), value):
                raise ConfigError(
                    f"the value of {variables[int(number)][0]} is not valid at that position in the SQL. A name may "
                    "hold only letters, digits and underscores. For a file, put the template variable in '...'."
                )
        self.digest = compute_digest(script_analysis["digest"], list(self._values.values()), self._default_schemas)
        analyses = script_analysis["statements"]
        # After a statement such as USE, an unqualified name could mean any table.
        if any(analysis["moves"] for analysis in analyses):
            analyses = [analysis | OPAQUE_ANALYSIS for analysis in analyses]

        def is_set_in_any(*keys: str) -> bool:
            return any(analysis[key] for analysis in analyses for key in keys)

        def collect_values(key: str) -> list[str]:
            return [value for analysis in analyses for value in analysis[key]]

        self.statements = list(map(self._build_statement, analyses))
        # Whether it may read or write tables that the analysis does not list.
        self.is_opaque = is_set_in_any("is_opaque")
        # Whether its result may differ from run to run, and whether that or a view that it defines may.
        self.is_volatile = any(analysis["is_changing"] and analysis["kind"] != "view" for analysis in analyses)
        self.has_volatile_view = is_set_in_any("is_changing")
        self.has_session_state = is_set_in_any("temporary", "is_setting")
        self.has_session_state |= any(SESSION_STATE_PATTERN.search(analysis["sql"]) for analysis in analyses)
        self.input_files = [Path(self._render_unquoted(path)) for path in collect_values("files")]
        self.output_files = [Path(self._render_unquoted(path)) for path in collect_values("exports")]
        self.defined_functions = collect_values("defines")
        self.called_functions = sorted(set(collect_values("calls")))
        self.has_foreign_keys = is_set_in_any("has_references")
        self._classify_tables(analyses)
        has_replace = any(statement.has_or_replace and statement.created_relation for statement in self.statements)
        only_inserts = all(analysis["only_adds"] for analysis in analyses)
        self.is_append_only = only_inserts and not (has_replace and self.read_write_tables)

    def _classify_tables(self, analyses: list[dict[str, Any]]) -> None:
        """Set `reads`, `creates`, `modifies` and `drops` by the net effect of the whole script on each table.

        A table that is read and then recreated is modified. A table that is created and then dropped is in no list.
        """
        reads: dict[TableName, None] = {}
        effects: dict[TableName, str] = {}
        for analysis in analyses:
            for parts in analysis["reads"]:
                if len(parts) == 1 and DATA_FILE_PATTERN.search(path := self._render_unquoted(parts[0][0])):
                    self.input_files.append(Path(path))
                elif effects.get(name := self._build_table_name(parts), "alters") == "alters":
                    reads[name._replace(schema=name.schema or self._default_schemas.get(name.name, ""))] = None
            for action in ("alters", "drops", "makes", "temporary"):
                for name in map(self._build_table_name, analysis[action]):
                    was_created = effects.get(name) in ("makes", "temporary")
                    if action == "drops" and was_created:
                        effects[name] = "none"
                    elif action == "makes" and name in reads:
                        effects[name] = "alters"
                    elif not (action == "alters" and was_created):
                        effects[name] = action
        self.creates = [name for name, effect in effects.items() if effect == "makes"]
        self.modifies = [name for name, effect in effects.items() if effect == "alters"]
        self.drops = [name for name, effect in effects.items() if effect == "drops"]
        self.reads = [name for name in reads if name not in effects]
        self.read_write_tables = [name for name in reads if name in self.modifies]

    def _build_statement(self, analysis: dict[str, Any]) -> SqlStatement:
        created_relation = self._build_table_name(analysis["created"]) if analysis["created"] else None
        return SqlStatement(
            sql=SUBSTITUTION_PATTERN.sub(self._render_substitution, analysis["sql"]),
            line_number=analysis["line"],
            is_query=analysis["is_query"],
            created_relation=created_relation,
            relation_type=analysis["kind"],
            body=SUBSTITUTION_PATTERN.sub(self._render_substitution, analysis["body"]),
            has_or_replace=analysis["replaces"],
            is_derived=analysis["is_derived"],
            changes_catalog=any(analysis[key] for key in ("kind", "makes", "drops", "is_opaque")),
            creates=[] if created_relation else list(map(self._build_table_name, analysis["makes"])),
            drops=list(map(self._build_table_name, analysis["drops"])),
        )

    def _render_substitution(self, match: re.Match[str]) -> str:
        """Return the SQL for a match of `SUBSTITUTION_PATTERN`: a value quoted for its role, or a schema prefix."""
        quoted_number, unquoted_number, table = match.groups()
        if table is not None:
            schema = self._default_schemas.get(self._render_unquoted(table).lower())
            return f"{quote_identifier(schema)}." if schema else ""
        number = quoted_number or unquoted_number
        value = self._values.get(number, "")
        match self._roles.get(number):
            case "literal":
                return format_sql_value(value)
            case "table":
                return TableName.parse(value).sql
            case "text":
                value = quote_literal(value)[1:-1]
            case "quoted":
                value = quote_identifier(value)[1:-1]
        return f"'{value}'" if quoted_number else value

    def _render_unquoted(self, text: str) -> str:
        return PLACEHOLDER_PATTERN.sub(lambda placeholder: self._values[placeholder[1]], text)

    def _build_table_name(self, parts: list[tuple[str, bool]]) -> TableName:
        names = []
        for text, is_quoted in parts:
            name = self._render_unquoted(text)
            if (placeholder := PLACEHOLDER_PATTERN.fullmatch(text)) and self._roles[placeholder[1]] == "table":
                names += name.lower().split(".")
            else:
                names.append(name if is_quoted and self._is_case_sensitive else name.lower())
        return TableName(".".join(names[:-1]), names[-1] if names else "")


def read_sql_file(path: Path, hint: str) -> str:
    """Return the text of an SQL file, or raise `ConfigError`. `hint` says what to do if it cannot be opened."""
    try:
        if path.stat().st_size > MAX_SQL_FILE_BYTES:
            raise ConfigError(f"{path}: a file of SQL may be at most {MAX_SQL_FILE_BYTES:,} bytes.")
        return path.read_text("utf-8-sig")
    except OSError as error:
        raise ConfigError(f"cannot read the SQL {format_os_error(error)}. {hint}") from None
    except UnicodeError:
        raise ConfigError(f"{path} is not readable as text. Save it as UTF-8.") from None


def format_sql_value(text: str) -> str:
    """Return `text` as a numeric literal if it is a number, and otherwise as a string literal."""
    if not NUMBER_PATTERN.fullmatch(text):
        return quote_literal(text)
    # After a minus sign, a negative number would start a comment.
    return f"({text})" if text.startswith("-") else text


def _analyze_script(text: str, adapter_class: type[DatabaseAdapter]) -> dict[str, Any]:
    # SQLGlot is slow to import, and a cached analysis does not need it.
    from carrot.sql.analyzer import analyze_script

    return analyze_script(text, adapter_class.dialect, adapter_class.can_access_files)
